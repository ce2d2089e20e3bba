"""From a model to its twin in a chip's arithmetic.

Computes one of a model's products as a layer.

A model's static scales: for each path, the `x_scale` and `x_zero_point` that `linear` takes.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from ascendjax._src.arguments import CommModeName, TargetName, is_known, prng_key, scale_array
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.layers.dot_general import Numbers, layer_dot
from ascendjax._src.layers.product import Layer, make_layer
from ascendjax._src.layers.ragged_dot import layer_ragged_dot
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.layers.storage import keys_for
from ascendjax._src.model import tracing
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
from ascendjax._src.model.rewrite import Context, State, Values, rewrite
from ascendjax._src.model.tracing import Position, Traced, check_model, trace_with_key
from ascendjax._src.quantization.array import Static, read_zero_point
from ascendjax._src.quantization.calibrated import Calibrated, range_name
from ascendjax._src.quantization.quantizer import Quantizer

Result = TypeVar("Result")
# Folded into the user's key, so that no noise repeats what the model draws from its splits.
_NOISE_STREAM = 0x41534344


ScalesLike = Mapping[str, Mapping[str, ArrayLike]]


def quantize_model(
    fn: Callable[..., Result],
    rules: Rules,
    *,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    scales: ScalesLike | None = None,
) -> Callable[..., Result]:
    """Returns `fn`, with each layer computed as `linear` computes it.

    A layer is a `dot_general` or a `ragged_dot` of a weight and an activation, over k > 1. The
    weight comes from `params` alone, and its path is that leaf's, joined with "/". Values, special
    values and gradients are those of layers placed by hand. The result traces `fn` at each call,
    so put it under `jit`; `describe_model` shows what it will do.

    Args:
        fn: a forward pass `fn(params, *args)`. `params` is any pytree, such as an NNX or Equinox
            module. Leaves that are not arrays are passed as they are.
        rules: a dict from `fnmatch` patterns to a recipe, a RowParallel or None. The first pattern
            that fits a path decides; None, or no pattern, leaves the product alone. One recipe
            stands for `{"*": recipe}`. A product that can be read in two ways, such as one with a
            constant matrix, is refused under "*" until a rule names it.
        target: "A2", "A3" or "950", for what that chip refuses and where its products round.
        comm_mode: the chip's.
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
    check_chip(target, comm_mode)

    def quantized(params: object, *args: object, key: object = None, **kwargs: object) -> Result:
        traced = trace_with_key(fn, params, args, kwargs, key)
        if traced.lost_change is not None:
            raise AscendError(
                f"fn changes an argument in place, at {traced.lost_change!r}, but it works on a "
                "copy, so the change would be lost. Put the module in eval mode, or return it from "
                "fn and apply nnx.update(model, nnx.state(returned))."
            )
        chosen = choose(traced, table, target, comm_mode)

        def replacement(
            position: Position, operands: Values, context: Context, state: State
        ) -> tuple[jax.Array, State]:
            return chosen[position].compute(operands, context, context.given), state

        context = Context(noise_key(key), {}, scales_for(traced, chosen, scales))
        outputs, _ = rewrite(traced, chosen, replacement, traced.arrays, context, {})
        return traced.result.filled(outputs)

    return quantized


Scales = dict[str, dict[str, jax.Array]]


class Choice(NamedTuple):
    """A product, the layer that replaces it, and its number among all products."""

    product: Product
    layer: Layer
    number: int

    def compute(self, operands: Values, context: Context, scales: Scales) -> jax.Array:
        """The layer's result."""
        context = context.folded(self.number)
        # Inside shard_map, each device that has a product of its own has noise of its own.
        for name in sorted(jax.typeof(operands[0]).mat.varying, key=str):
            context = context.folded(lax.axis_index(name))
        static = static_now(scales, self.product, context)
        return multiply(self.product, self.layer, operands, context.key, static)


def choose(
    traced: Traced, rules: RuleTable, target: str | None = None, comm_mode: str | None = None
) -> dict[Position, Choice]:
    """The products that the rules give a recipe, after all checks of those rules."""
    decisions, spare = decide(rules, traced)
    check_decisions(rules, decisions.values(), spare)
    chosen = {}
    for number, (position, (product, _, rule, _)) in enumerate(decisions.items()):
        if rule is not None:
            check_reachable(product)
            chosen[position] = Choice(product, layer_for(rule, target, comm_mode), number)
    return chosen


def check_chip(target: str | None, comm_mode: str | None) -> None:
    """Refuses an unknown target at once, and not at the first product."""
    make_layer(Recipe(None, None), target, comm_mode)


def scales_for(traced: Traced, chosen: dict[Position, Choice], scales: ScalesLike | None) -> Scales:
    """A user's scales, checked against the chosen products."""
    quantized = ((choice.product, choice.layer.recipe.x) for choice in chosen.values())
    return read_scales(scales, quantized, traced.paths)


def noise_key(key: object) -> jax.Array | None:
    """The key from which all products draw."""
    typed = prng_key(key)
    return None if typed is None else jax.random.fold_in(typed, _NOISE_STREAM)


def layer_for(rule: Rule, target: str | None, comm_mode: str | None) -> Layer:
    """The static part of a product under a rule."""
    layer = make_layer(recipe_of(rule), target, comm_mode)
    return layer._replace(simulated_ranks=rule.ranks if isinstance(rule, RowParallel) else None)


def check_reachable(product: Product) -> None:
    """Refuses a product that has a recipe but cannot be replaced."""
    if product.barrier:
        raise AscendError(
            f"The product of {product.path!r} is inside the primitive {product.barrier}, which "
            "cannot be rewritten. Give this path the rule None, or place a layer there by hand."
        )
    if product.eqn.primitive.name == tracing.RAGGED_DOT:
        _check_ragged_layout(product)


def multiply(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None = None,
    static: Static | None = None,
) -> jax.Array:
    """What stands in for a product's equation."""
    check_reachable(product)
    compute = _ragged_dot if product.eqn.primitive.name == tracing.RAGGED_DOT else _dot
    try:
        return compute(product, layer, operands, key, static)
    except AscendError as error:
        raise AscendError(f"The product of {product.path!r}: {error}", error.status) from None


def activations(product: Product, operands: Sequence[jax.Array]) -> jax.Array:
    """The operand that is x. Rows that no expert of a ragged dot takes are zeros."""
    x = operands[1 if product.weight_is_left else 0]
    if product.eqn.primitive.name != tracing.RAGGED_DOT:
        return x
    taken = jnp.sum(operands[2], -1, keepdims=True)[..., None]
    return jnp.where(jax.lax.broadcasted_iota(taken.dtype, x.shape, x.ndim - 2) < taken, x, 0)


def _dot(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None,
    static: Static | None,
) -> jax.Array:
    result: Any = product.eqn.outvars[0].aval
    numbers, (x, w) = tracing.dimension_numbers(product.eqn), operands
    axes = list(range(result.ndim))  # Where each axis of the layer's result belongs.
    if product.weight_is_left:
        numbers, x, w = _swapped(numbers), w, x
        (_, w_k), (_, batch) = numbers
        start, end = len(batch), len(tracing.shape_of(product.eqn.invars[0])) - len(w_k)
        axes = axes[:start] + axes[end:] + axes[start:end]
    sharding = None
    if _states_sharding(product, operands):
        splits = result.sharding.spec
        sharding = result.sharding.update(spec=PartitionSpec(*(splits[axis] for axis in axes)))
    y = layer_dot(layer, numbers, result.dtype, sharding, x, w, key, static)
    return y.transpose([axes.index(axis) for axis in range(result.ndim)])


def _swapped(numbers: Numbers) -> Numbers:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = numbers
    return (rhs_k, lhs_k), (rhs_batch, lhs_batch)


def _ragged_dot(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None,
    static: Static | None,
) -> jax.Array:
    if layer.simulated_ranks is not None:
        raise AscendError("It is a ragged_dot, which RowParallel cannot split; give it a recipe.")
    result: Any = product.eqn.outvars[0].aval
    x, w, sizes = operands
    (_, w_k), _ = tracing.dimension_numbers(product.eqn)
    if w_k == (w.ndim - 1,):
        w = w.swapaxes(-1, -2)

    def run(x: jax.Array, w: jax.Array, sizes: jax.Array, key: jax.Array | None) -> jax.Array:
        if x.ndim == 2:
            return layer_ragged_dot(layer, result.dtype, x, w, sizes, key, static)
        return jax.vmap(run)(x, w, sizes, keys_for(x, key))

    y = run(x, w, jnp.broadcast_to(sizes, w.shape[:-2]), key)
    return jax.sharding.reshard(y, result.sharding) if _states_sharding(product, operands) else y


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


def _states_sharding(product: Product, operands: Sequence[jax.Array]) -> bool:
    """Whether the model asks for a sharding. `describe_model` plans its products on no mesh."""
    on_a_mesh = any(jax.typeof(operand).sharding.mesh.explicit_axes for operand in operands)
    return on_a_mesh and product.eqn.params["out_sharding"] is not None


def read_scales(
    scales: ScalesLike | None,
    quantized: Iterable[tuple[Product, Quantizer | None]],
    leaves: Collection[str],
) -> Scales:
    """Checks a user's scales against the products that are quantized, and their quantizers of x.

    An entry for any other of the `leaves` of params is not used, as this call may not reach it.
    """
    if scales is None:
        return {}
    if not isinstance(scales, Mapping):
        raise AscendError(f"scales is a {type(scales).__name__}; pass what calibrate returns.")
    quantized = list(quantized)
    spare = set(leaves) - {product.path for product, _ in quantized}
    read = {
        product.path: _read_entry(scales[product.path], product, quantizer)
        for product, quantizer in quantized
        if product.path in scales and quantizer is not None
    }
    if unused := [path for path in scales if path not in read and path not in spare]:
        raise AscendError(
            f"scales has the path {unused[0]!r}, but no product with that path quantizes its x. "
            "Calibrate with these rules, or take the entry out."
        )
    return read


def _read_entry(entry: object, product: Product, quantizer: Quantizer) -> dict[str, jax.Array]:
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
    is_factor = quantizer.granularity != "mx"  # An MX scale may be given as its exponent's code.
    if is_factor and not is_known(scale) and jnp.issubdtype(scale.dtype, jnp.floating):
        arrays["x_scale"] = jnp.where(scale < 0, jnp.nan, scale)  # The layer gives NaN for 0.
    if is_factor and is_known(scale) and not (np.asarray(scale) > 0).all():
        raise AscendError(
            f"{where} has an x_scale that is not above 0. Calibrate it, or take the entry out."
        )
    return {name: jnp.asarray(array) for name, array in arrays.items()}


def layer_index(product: Product, context: Context) -> tuple[jax.Array, ...]:
    """Which of the layers that share a product's equation is running."""
    return tuple(context.steps[scan] for scan, _ in product.layers)


def static_now(scales: Scales, product: Product, context: Context) -> Static | None:
    """The static scale and zero point of the layer that is running, if it has any."""
    if product.path not in scales:
        return None
    index = layer_index(product, context)
    now = {name: x[index] if x.ndim else x for name, x in scales[product.path].items()}
    return Static(now["x_scale"], now.get("x_zero_point"))
