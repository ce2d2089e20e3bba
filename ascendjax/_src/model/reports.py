"""Two reports on a model: `describe_model` and `sensitivity`.

`describe_model` lists what `quantize_model` would do to each product. `sensitivity` ranks the paths
by the error that quantizing each one alone causes. Both return a `ReportTable`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascendjax._src.arguments import CommModeName, TargetName
from ascendjax._src.errors import AscendError
from ascendjax._src.layers.quantized_linear import QuantizedLinear
from ascendjax._src.layers.recipe import PRESETS, Recipe, as_recipe
from ascendjax._src.model import tracing
from ascendjax._src.model.products import (
    Decision,
    Product,
    RowParallel,
    Rule,
    Rules,
    decide,
    read_rules,
)
from ascendjax._src.model.quantize import (
    ScalesLike,
    check_target,
    choose_products,
    layer_for,
    multiply,
    noise_key,
    read_scales_for,
)
from ascendjax._src.model.rewrite import Context, Measurements, Values, bind, rewrite
from ascendjax._src.model.stored import StoredUse, model_inputs
from ascendjax._src.model.tracing import Model, Position, split_arrays, trace, trace_with_key
from ascendjax._src.model.views import follow_weights
from ascendjax._src.ops.operators import REDUCE_SCATTER
from ascendjax._src.quantization.quantizer import Quantizer

_NO_PATH = -1  # In `sensitivity`, the path index that leaves every product unquantized.


class _TableEntry(Protocol):
    """An entry of a report, which provides the headings and its own cells."""

    HEADINGS: ClassVar[tuple[str, ...]]

    def cells(self) -> tuple[str, ...]: ...


Entry = TypeVar("Entry", bound=_TableEntry)


class ReportTable(tuple[Entry, ...]):
    """A tuple of entries that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no products"
        lines: list[Sequence[str]] = [self[0].HEADINGS]
        lines += [list(map(_printable, entry.cells())) for entry in self]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclasses.dataclass(frozen=True)
class ProductEntry:
    """One product, `(m, k) @ (k, n)` for each entry of its batch axes.

    Attributes:
        path: the path of its weight. It is "<constant>" for an activation by a constant matrix,
            and "" for another product without a weight.
        m, k, n: its sizes, with the weight as `(k, n)`.
        recipe: the rule that applies to it, or None if the product is left alone.
        note: why it is left alone or would be refused, and any other remarks. It may be "".
    """

    path: str
    m: int
    k: int
    n: int
    recipe: Rule | None
    note: str

    HEADINGS: ClassVar[tuple[str, ...]] = ("path", "m", "k", "n", "recipe", "note")

    def cells(self) -> tuple[str, ...]:
        """Returns the text of each column."""
        sizes = map(str, (self.m, self.k, self.n))
        return self.path or "-", *sizes, _rule_name(self.recipe), self.note


@dataclasses.dataclass(frozen=True)
class SensitivityEntry:
    """The error that quantizing one path causes.

    Attributes:
        path: the path of a weight.
        error: the metric when this path alone is quantized. By default, the relative L2 change.
    """

    path: str
    error: float

    HEADINGS: ClassVar[tuple[str, ...]] = ("path", "error")

    def cells(self) -> tuple[str, ...]:
        """Returns the text of each column."""
        return self.path, f"{self.error:.3g}"


def describe_model(
    fn: Model,
    rules: Rules | None,
    params: object,
    *args: object,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    **kwargs: object,
) -> ReportTable[ProductEntry]:
    """Lists every product of a model, with its recipe or the reason that it is left alone.

    It computes nothing, so arrays may be `jax.ShapeDtypeStruct`s. The arguments are those of
    `quantize_model` and of `fn`. Where that would refuse a product, the note starts with "refused".

    Returns:
        Entries with `path`, `m`, `k`, `n`, `recipe` and `note`, in the order in which the products
        run. They print as a table. The layers of a scan share an entry.

    Examples:
        >>> fn = lambda params, x: x @ params["w"] @ x.T
        >>> aj.describe_model(fn, "int8", {"w": jnp.ones((8, 8))}, jnp.ones((2, 8)))
        path  m  k  n  recipe  note
        w     2  8  8  int8
        -     2  8  2  -       no operand comes from params alone
    """
    table = read_rules(rules)
    check_target(target, comm_mode)
    traced = trace(fn, params, args, kwargs)
    decisions, _ = decide(table, traced, follow_weights(traced, traced.layers))
    return ReportTable(
        _describe_product(decision, traced.layers, target, comm_mode)
        for decision in decisions.values()
    )


def sensitivity(
    fn: Model,
    rules: Rules,
    params: object,
    *args: object,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    scales: ScalesLike | None = None,
    key: jax.Array | None = None,
    progress: Callable[[int, int], object] | None = None,
    metric: Callable[[Any, Any], ArrayLike] | None = None,
    **kwargs: object,
) -> ReportTable[SensitivityEntry]:
    """Quantizes one path at a time, and measures how much the model's output changes.

    The model compiles once, and runs once for each path that has a recipe and once unquantized.
    The other arguments are those of `quantize_model`, of its result and of `fn`. QuantizedLinear
    leaves run on their codes every time, and are not listed.

    Args:
        progress: called after each path, with the number that are done and their total.
        metric: takes `fn`'s result with one path quantized, and then its unquantized result.
            Returns one number that is larger for a worse result, such as a KL divergence.

    Returns:
        Entries with `path` and `error`, worst first, which print as a table. Without a metric,
        `error` is the relative L2 change of all the floats that `fn` returns. NaN comes first.

    Examples:
        >>> params = {"exact": jnp.full((32, 1), 16.0), "rounded": jnp.full((32, 1), 17.0)}
        >>> fn = lambda params, x: x @ params["exact"] + x @ params["rounded"]
        >>> aj.sensitivity(fn, "mxfp8", params, jnp.ones(32))
        path     error
        rounded  0.0303
        exact    0
    """
    table = read_rules(rules)
    check_target(target, comm_mode)
    if progress is not None and not callable(progress):
        raise AscendError(f"progress is {progress!r}; pass a function of (done, total).")
    if metric is not None and not callable(metric):
        raise AscendError(f"metric is {metric!r}; pass a function of (quantized, unquantized).")
    traced = trace_with_key(fn, params, args, kwargs, key)
    chosen, overrides = choose_products(traced, table, target, comm_mode)
    paths = list(dict.fromkeys(c.product.path for c in chosen.values() if not c.product.stored))
    if traced.layers and not paths:
        raise AscendError(
            "No float weight has a recipe, and a QuantizedLinear has no unquantized form to "
            "compare with. Pass the model's float weights."
        )

    def replacement(
        position: Position, operands: Values, context: Context, state: Measurements
    ) -> tuple[jax.Array, Measurements]:
        choice, (selected, static) = chosen[position], context.extra
        if choice.product.stored:
            return choice.compute(operands, context, static), state
        result = lax.cond(
            selected == paths.index(choice.product.path),
            lambda: choice.compute(operands, context, static),
            lambda: bind(choice.product.eqn, operands)[0],
        )
        return result, state

    @jax.jit
    def outputs(arrays: Values, context: Context) -> Values:
        return rewrite(traced, chosen, replacement, arrays, context, {}, overrides)[0]

    arrays = jax.device_put(model_inputs(traced))
    noise = noise_key(key)
    static = read_scales_for(traced, chosen, scales)

    def run(selected: int) -> object:
        context = Context(noise, {}, (np.int32(selected), static), traced.layers)
        return traced.result.with_arrays(outputs(arrays, context))

    reference = run(_NO_PATH)
    metric = metric or functools.partial(_relative_distance, _reference_norm(_floats(reference)))
    entries = []
    for index, path in enumerate(paths):
        entries.append(SensitivityEntry(path, _one_number(metric(run(index), reference))))
        if progress is not None:
            progress(index + 1, len(paths))
    return ReportTable(
        sorted(entries, key=lambda entry: -math.inf if math.isnan(entry.error) else -entry.error)
    )


def _describe_product(
    decision: Decision,
    layers: Mapping[int, QuantizedLinear],
    target: str | None,
    comm_mode: str | None,
) -> ProductEntry:
    product, pattern, rule, refusal = decision
    m, k, n = tracing.matrix_sizes(product.eqn)
    if product.weight_is_left:
        m, n = n, m
    if refusal:
        notes = [f"refused. {refusal}"]
    elif product.reason:
        notes = [str(product.reason)]
    elif product.stored:
        notes = _refusal_notes(product, rule, layers, target, comm_mode)
        notes.append(_stored_note(product.stored, layers[product.stored.leaf]))
        recipe = product.stored.recipe
        rule = dataclasses.replace(rule, recipe=recipe) if isinstance(rule, RowParallel) else recipe
    elif rule is None:
        notes = ["no pattern matches" if pattern is None else f"the rule for {pattern!r} is None"]
    else:
        notes = _refusal_notes(product, rule, layers, target, comm_mode)
        if product.in_custom_derivative:
            notes.append("its gradient is the model's custom one")
    if len(product.paths) > 1:
        notes.append(f"also made from {', '.join(product.paths[1:])}")
    return ProductEntry(product.path, m, k, n, rule, "; ".join(notes))


def _stored_note(use: StoredUse, layer: QuantizedLinear) -> str:
    if layer.bias is None:
        return "stored"
    if use.bias_addition:
        return "stored, with its bias"
    return "stored, without its bias, as fn does not add a parameter next"


def _refusal_notes(
    product: Product,
    rule: Rule | None,
    layers: Mapping[int, QuantizedLinear],
    target: str | None,
    comm_mode: str | None,
) -> list[str]:
    """Plans the product alone, on shapes and without a mesh. Returns a note if it is refused."""
    operands, own = list(map(tracing.type_of, product.eqn.invars)), {}
    if use := product.stored:
        operands[0 if product.weight_is_left else 1] = jax.ShapeDtypeStruct(
            use.index_shape, "int32"
        )
        own[use.leaf] = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), layers[use.leaf]
        )
    compute = functools.partial(multiply, product, layer_for(product, rule, target, comm_mode))
    try:
        jax.eval_shape(compute, operands, jax.eval_shape(jax.random.key, 0), None, own)
    except AscendError as error:
        return [f"refused. {error}"]
    return []


def _rule_name(rule: Rule | None) -> str:
    if rule is None:
        return "-"
    if isinstance(rule, RowParallel):
        name = f"{_rule_name(rule.recipe or Recipe(None, None))} on {rule.ranks} ranks"
        return name if rule.operator == REDUCE_SCATTER.name else f"{name} by {rule.operator}"
    recipe = as_recipe(rule)
    for name, preset in PRESETS.items():
        if preset == recipe:
            return name
    quantizers = {"x": recipe.x, "w": recipe.w, "grad": recipe.grad}
    parts = [f"{side} {_quantizer_name(q)}" for side, q in quantizers.items() if q]
    return ", ".join(parts) or "unquantized"


def _quantizer_name(quantizer: Quantizer) -> str:
    """Names a quantizer by its format, its granularity and each option that is not the default."""
    plain = Quantizer(quantizer.format, quantizer.granularity)
    options = [f"{name}={x}" for name, x in vars(quantizer).items() if x != getattr(plain, name)]
    return "/".join([quantizer.format, str(quantizer.granularity), *options])


def _one_number(error: object) -> float:
    array = np.asarray(error)
    if array.shape or not jnp.issubdtype(array.dtype, jnp.number):
        raise AscendError(
            f"metric returned {array.dtype} of shape {array.shape}; return one number."
        )
    return float(array)


def _floats(result: object) -> list[np.ndarray]:
    return [np.asarray(x) for x in split_arrays(result)[0] if jnp.issubdtype(x.dtype, jnp.floating)]


def _relative_distance(norm: float, actual: object, reference: object) -> float:
    return math.hypot(*map(_distance, _floats(actual), _floats(reference))) / norm


def _reference_norm(reference: list[np.ndarray]) -> float:
    """Returns the L2 norm of the unquantized output, ignoring infinities such as masked logits."""
    wide = (x.astype(np.float64) for x in reference)
    norm = math.hypot(*(np.linalg.norm(x[~np.isinf(x)]) for x in wide))
    if not norm > 0:
        raise AscendError(
            "The unquantized model's output holds NaN, or no floats other than 0, so a relative "
            "change has no meaning. Let fn return its logits or its loss, on a real batch."
        )
    return norm


def _distance(actual: np.ndarray, reference: np.ndarray) -> float:
    changed = actual != reference
    difference = actual[changed].astype(np.float64) - reference[changed].astype(np.float64)
    return float(np.linalg.norm(difference))


def _printable(cell: str) -> str:
    """Escapes control characters, since paths come from the user and are printed to a terminal."""
    return cell if cell.isprintable() else repr(cell)
