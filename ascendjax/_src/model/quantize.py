"""`quantize_model`: runs a model with its products replaced by quantized layers.

Below the entry point are the steps that `calibrate` and the reports share with it: choosing the
products, computing one product as a layer, and reading the static scales.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from ascendjax._src.arguments import CommModeName, TargetName, is_known, prng_key, scale_array
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.layers.dot_general import DimensionNumbers, layer_dot
from ascendjax._src.layers.product import Layer, key_per_matrix, make_layer
from ascendjax._src.layers.quantized_linear import QuantizedLinear
from ascendjax._src.layers.ragged_dot import layer_ragged_dot
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.model import stored, tracing
from ascendjax._src.model.products import (
    Product,
    RowParallel,
    Rule,
    Rules,
    RuleTable,
    check_decisions,
    decide,
    read_rules,
    recipe_of,
)
from ascendjax._src.model.rewrite import (
    Context,
    JittedCalls,
    Measurements,
    Overrides,
    Values,
    rewrite,
)
from ascendjax._src.model.tracing import Position, TracedModel, check_model, trace_with_key
from ascendjax._src.model.views import follow_weights
from ascendjax._src.ops.operators import get_operator
from ascendjax._src.quantization.array import StaticScale, read_zero_point
from ascendjax._src.quantization.calibrated import Calibrated, range_name
from ascendjax._src.quantization.quantizer import Quantizer

Result = TypeVar("Result")
# Folded into the user's key, so that the rounding noise is independent of the model's own draws.
_NOISE_STREAM = 0x41534344
_KEPT_REWRITES = 16  # For each quantized function.

ScalesLike = Mapping[str, Mapping[str, ArrayLike]]
Scales = dict[str, dict[str, jax.Array]]


def quantize_model(
    fn: Callable[..., Result],
    rules: Rules | None = None,
    *,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    scales: ScalesLike | None = None,
) -> Callable[..., Result]:
    """Returns `fn`, with each layer computed as `linear` computes it.

    A layer is a `dot_general` or a `ragged_dot` of a weight and an activation, over k > 1. The
    weight comes from `params` alone, and its path is that leaf's, joined with "/". Values, special
    values and gradients are those of layers placed by hand. The result traces `fn` at each call,
    so it sees every change. Put it, or `fn`, under `jit` to trace only once. `describe_model` shows
    what it will do.

    Args:
        fn: a forward pass `fn(params, *args)`. `params` is any pytree, such as an NNX or Equinox
            module. Leaves that are not arrays are passed as they are. `fn` sees a QuantizedLinear
            leaf as its float weight, and its products run on the stored codes, with no rule needed.
        rules: a dict from `fnmatch` patterns to a recipe, a RowParallel or None. The first pattern
            that matches a path applies; None, or no match, leaves the product alone. One recipe
            stands for `{"*": recipe}`. A product that can be read in two ways, such as one with a
            constant matrix, is refused under "*" until a rule names it.
        target: "A2", "A3" or "950", for what that chip refuses and where its products round.
        comm_mode: one of the chip's communication modes.
        scales: static scales for the activations, from `calibrate`. They may be traced and learned.
            A path without an entry computes its scales from the data.

    Returns:
        A function with `fn`'s arguments and `key=`, from which each product and each step of a loop
        draws its own noise for stochastic rounding. If `fn` takes `key=`, it gets it too.

    Examples:
        >>> params = {"up": jnp.full((32, 1), 17.0), "head": jnp.full((32, 1), 17.0)}
        >>> fn = lambda params, x: x @ params["up"] + x @ params["head"]
        >>> aj.quantize_model(fn, {"head": None, "*": "mxfp8"})(params, jnp.ones(32)).tolist()
        [1056.0]
    """
    check_model(fn)
    table = read_rules(rules)
    check_target(target, comm_mode)

    @functools.lru_cache(_KEPT_REWRITES)
    def rewrite_for(structure: Hashable) -> _Rewrite:
        return _Rewrite()

    def quantized(params: object, *args: object, key: object = None, **kwargs: object) -> Result:
        traced = trace_with_key(fn, params, args, kwargs, key)
        if traced.mutated_path is not None:
            raise AscendError(
                f"fn changes an argument in place, at {traced.mutated_path!r}, but it works on a "
                "copy, so the change would be lost. Put the module in eval mode, or return it from "
                "fn and apply nnx.update(model, nnx.state(returned))."
            )
        structure = tracing.structure_of(traced)
        kept = _Rewrite() if structure is None else rewrite_for(structure)
        kept.choice = kept.choice or choose_products(traced, table, target, comm_mode)
        chosen, overrides = kept.choice

        def replacement(
            position: Position, operands: Values, context: Context, state: Measurements
        ) -> tuple[jax.Array, Measurements]:
            return chosen[position].compute(operands, context, context.extra), state

        context = Context(
            noise_key(key), {}, read_scales_for(traced, chosen, scales), traced.layers
        )
        arrays = stored.model_inputs(traced)
        outputs, _ = rewrite(
            traced, chosen, replacement, arrays, context, {}, overrides, kept.jitted
        )
        return traced.result.with_arrays(outputs)

    return quantized


class ChosenProduct(NamedTuple):
    """A product that a layer replaces.

    Attributes:
        product: the product.
        rule: its rule. It is None for a stored weight that no rule names.
        layer: the options of the layer.
        number: its index among all of the model's products.
    """

    product: Product
    rule: Rule | None
    layer: Layer
    number: int

    def compute(self, operands: Values, context: Context, scales: Scales) -> jax.Array:
        """Computes the product with its layer, its own noise and its static scale."""
        context = context.fold_in(self.number)
        # Inside shard_map, devices that compute different products get different noise.
        for name in sorted(jax.typeof(operands[0]).mat.varying, key=str):
            context = context.fold_in(lax.axis_index(name))
        static = _current_static_scale(scales, self.product, context)
        return multiply(self.product, self.layer, operands, context.key, static, context.layers)


@dataclasses.dataclass
class _Rewrite:
    """The work that calls with the same `tracing.structure_of` share. The first call fills it."""

    choice: tuple[dict[Position, ChosenProduct], Overrides] | None = None
    jitted: JittedCalls = dataclasses.field(default_factory=dict)


def choose_products(
    traced: TracedModel, rules: RuleTable, target: str | None = None, comm_mode: str | None = None
) -> tuple[dict[Position, ChosenProduct], Overrides]:
    """Checks the rules against the model.

    Returns the products that have a rule or a stored weight, and the other equations that change.
    """
    uses = follow_weights(traced, traced.layers)
    decisions, unquantized = decide(rules, traced, uses)
    check_decisions(rules, decisions.values(), unquantized)
    chosen = {}
    for number, (position, (product, _, rule, _)) in enumerate(decisions.items()):
        if rule is not None or product.stored:
            _check_replaceable(product)
            layer = layer_for(product, rule, target, comm_mode)
            chosen[position] = ChosenProduct(product, rule, layer, number)
    stored_uses = filter(None, (choice.product.stored for choice in chosen.values()))
    return chosen, stored.overrides(traced, uses, stored_uses)


def check_target(target: str | None, comm_mode: str | None) -> None:
    """Refuses an unknown target or comm mode before any product is traced."""
    make_layer(Recipe(None, None), target, comm_mode)


def noise_key(key: object) -> jax.Array | None:
    """Derives the key from which all products draw their rounding noise."""
    typed = prng_key(key)
    return None if typed is None else jax.random.fold_in(typed, _NOISE_STREAM)


def layer_for(
    product: Product, rule: Rule | None, target: str | None, comm_mode: str | None
) -> Layer:
    """Returns the layer options for a product with this rule."""
    recipe = product.stored.recipe if product.stored else recipe_of(rule)
    layer = make_layer(recipe or Recipe(None, None), target, comm_mode)
    if not isinstance(rule, RowParallel):
        return layer
    return layer._replace(simulated_ranks=rule.ranks, operator=get_operator(rule.operator))


def multiply(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None,
    static: StaticScale | None,
    stored_layers: Mapping[int, QuantizedLinear],
) -> jax.Array:
    """Computes a product's equation with a layer. An error names the product's path."""
    _check_replaceable(product)
    is_ragged, use = product.eqn.primitive.name == tracing.RAGGED_DOT, product.stored
    try:
        if is_ragged and layer.simulated_ranks is not None:
            raise AscendError(
                "It is a ragged_dot, which RowParallel cannot split; give it a recipe."
            )
        if use is None:
            return (_ragged_dot if is_ragged else _dot)(product, layer, operands, key, static)
        x_first = operands[::-1] if product.weight_is_left else operands
        return stored.multiply_stored(
            product.eqn, use, layer, x_first, stored_layers[use.leaf], key
        )
    except AscendError as error:
        raise type(error)(f"The product of {product.path!r}: {error}", error.status) from None


def activations(product: Product, operands: Sequence[jax.Array]) -> jax.Array:
    """Returns the operand x. In a ragged dot, rows that belong to no expert are set to zero."""
    x = operands[1 if product.weight_is_left else 0]
    if product.eqn.primitive.name != tracing.RAGGED_DOT:
        return x
    used_rows = jnp.sum(operands[2], -1, keepdims=True)[..., None]
    return jnp.where(
        jax.lax.broadcasted_iota(used_rows.dtype, x.shape, x.ndim - 2) < used_rows, x, 0
    )


def _dot(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None,
    static: StaticScale | None,
) -> jax.Array:
    """Computes a `dot_general` with a layer, whichever side its weight is on."""
    result: Any = product.eqn.outvars[0].aval
    numbers, (x, w) = tracing.dimension_numbers(product.eqn), operands
    axes = list(range(result.ndim))  # Where each axis of the layer's result belongs.
    if product.weight_is_left:
        numbers, x, w = _swapped(numbers), w, x
        (_, w_k), (_, batch) = numbers
        start, end = len(batch), len(tracing.shape_of(product.eqn.invars[0])) - len(w_k)
        axes = axes[:start] + axes[end:] + axes[start:end]
    sharding = None
    if _has_out_sharding(product, operands):
        splits = result.sharding.spec
        sharding = result.sharding.update(spec=PartitionSpec(*(splits[axis] for axis in axes)))
    y = layer_dot(layer, numbers, result.dtype, sharding, x, w, key, static)
    return y.transpose([axes.index(axis) for axis in range(result.ndim)])


def _swapped(numbers: DimensionNumbers) -> DimensionNumbers:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = numbers
    return (rhs_k, lhs_k), (rhs_batch, lhs_batch)


def _ragged_dot(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None,
    static: StaticScale | None,
) -> jax.Array:
    result: Any = product.eqn.outvars[0].aval
    x, w, sizes = operands
    (_, w_k), _ = tracing.dimension_numbers(product.eqn)
    if w_k == (w.ndim - 1,):
        w = w.swapaxes(-1, -2)

    def run(x: jax.Array, w: jax.Array, sizes: jax.Array, key: jax.Array | None) -> jax.Array:
        if x.ndim == 2:
            return layer_ragged_dot(layer, result.dtype, x, w, sizes, key, static)
        return jax.vmap(run)(x, w, sizes, key_per_matrix(x, key))

    y = run(x, w, jnp.broadcast_to(sizes, w.shape[:-2]), key)
    return jax.sharding.reshard(y, result.sharding) if _has_out_sharding(product, operands) else y


def _check_replaceable(product: Product) -> None:
    """Refuses a product that has a recipe but cannot be replaced."""
    if product.opaque_primitive:
        raise AscendError(
            f"The product of {product.path!r} is inside the primitive "
            f"{product.opaque_primitive}, which cannot be rewritten. Give this path the rule None, "
            "or place a layer there by hand."
        )
    if product.eqn.primitive.name == tracing.RAGGED_DOT:
        _check_ragged_layout(product)


def _check_ragged_layout(product: Product) -> None:
    """Refuses a `ragged_dot_general` that is not `(..., m, k)` by `(..., experts, k, n)`."""
    params = product.eqn.params
    numbers = params["ragged_dot_dimension_numbers"]
    (x_k, _), (x_batch, w_batch) = tracing.dimension_numbers(product.eqn)
    batch = len(x_batch)
    found = (
        [len(tracing.shape_of(operand)) for operand in product.eqn.invars[:2]],
        [x_batch, w_batch, x_k],
        [*numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions],
    )
    leading = tuple(range(batch))
    usual = [batch + 2, batch + 3], [leading, leading, (batch + 1,)], [batch, batch]
    if found != usual or product.weight_is_left or params["group_offset"] is not None:
        raise AscendError(
            f"The ragged_dot of {product.path!r} is not rows by a stack of experts' weights, with "
            "no group_offset. Give this path the rule None."
        )


def _has_out_sharding(product: Product, operands: Sequence[jax.Array]) -> bool:
    """Whether the product has an `out_sharding` that applies.

    None applies without a mesh, which is how `describe_model` plans its products.
    """
    on_a_mesh = any(jax.typeof(operand).sharding.mesh.explicit_axes for operand in operands)
    return on_a_mesh and product.eqn.params["out_sharding"] is not None


def read_scales_for(
    traced: TracedModel, chosen: dict[Position, ChosenProduct], scales: ScalesLike | None
) -> Scales:
    """Checks the user's scales against the chosen products, and returns them as arrays."""
    quantized = ((choice.product, choice.layer.recipe.x) for choice in chosen.values())
    return _read_scales(scales, quantized, traced.paths)


def _read_scales(
    scales: ScalesLike | None,
    quantized: Iterable[tuple[Product, Quantizer | None]],
    leaves: Collection[str],
) -> Scales:
    """Checks the user's scales against the quantized products and their quantizers for x.

    An entry for another of the `leaves` of params is ignored, since this call may not reach it.
    """
    if scales is None:
        return {}
    if not isinstance(scales, Mapping):
        raise AscendError(f"scales is a {type(scales).__name__}; pass what calibrate returns.")
    quantized = list(quantized)
    if own := [
        product.path for product, _ in quantized if product.stored and product.path in scales
    ]:
        raise AscendError(
            f"scales has the path {own[0]!r}, whose QuantizedLinear holds its own static scales. "
            "Take the entry out, or pass it to quantize_params with the float weights."
        )
    unquantized = set(leaves) - {product.path for product, _ in quantized}
    read = {
        product.path: _read_entry(scales[product.path], product, quantizer)
        for product, quantizer in quantized
        if product.path in scales and quantizer is not None
    }
    if unused := [path for path in scales if path not in read and path not in unquantized]:
        raise AscendError(
            f"scales has the path {unused[0]!r}, but no product with that path quantizes its x. "
            "Calibrate with these rules, or take the entry out."
        )
    return read


def _read_entry(entry: object, product: Product, quantizer: Quantizer) -> dict[str, jax.Array]:
    """Checks one path's entry of the scales, and returns its arrays."""
    where = f"scales[{product.path!r}]"
    names = ["x_scale"] if quantizer.symmetric else ["x_scale", "x_zero_point"]
    if not isinstance(entry, Mapping) or set(entry) != set(names):
        found = f"has {list(entry)}" if isinstance(entry, Mapping) else "is not a dict"
        raise AscendError(f"{where} {found}; this path's recipe takes a dict with {names}.")
    if isinstance(entry, Calibrated) and entry.made_for != range_name(quantizer):
        raise AscendError(
            f"{where} was calibrated for {entry.made_for}, but this path's recipe quantizes x to "
            f"{range_name(quantizer)}. Calibrate with these rules, or take the entry out."
        )
    arrays = {"x_scale": scale_array(entry["x_scale"], f"{where}['x_scale']")}
    zero_point = read_zero_point(entry.get("x_zero_point"), f"{where}['x_zero_point']", quantizer)
    if zero_point is not None:
        arrays["x_zero_point"] = zero_point
    shapes = list(dict.fromkeys([(), product.layer_shape]))
    for name, array in arrays.items():
        if array.shape not in shapes:
            raise AscendError(
                f"{where}[{name!r}] has shape {array.shape}; give {one_of(shapes)}: one number, or "
                "one for each layer of a scan."
            )
    scale = arrays["x_scale"]
    is_multiplier = (
        quantizer.granularity != "mx"
    )  # An MX scale may be given as its exponent's code.
    if is_multiplier and not is_known(scale) and jnp.issubdtype(scale.dtype, jnp.floating):
        arrays["x_scale"] = jnp.where(scale < 0, jnp.nan, scale)  # The layer gives NaN for 0.
    if is_multiplier and is_known(scale) and not (np.asarray(scale) > 0).all():
        raise AscendError(
            f"{where} has an x_scale that is not above 0. Calibrate it, or take the entry out."
        )
    return {name: jnp.asarray(array) for name, array in arrays.items()}


def layer_index(product: Product, context: Context) -> tuple[jax.Array, ...]:
    """Returns the index of the running layer, among those that share a product's equation."""
    return tuple(context.steps[scan] for scan, _ in product.layers)


def _current_static_scale(scales: Scales, product: Product, context: Context) -> StaticScale | None:
    """Returns the static scale and zero point of the running layer, or None."""
    if product.path not in scales:
        return None
    index = layer_index(product, context)
    current = {name: x[index] if x.ndim else x for name, x in scales[product.path].items()}
    return StaticScale(current["x_scale"], current.get("x_zero_point"))
