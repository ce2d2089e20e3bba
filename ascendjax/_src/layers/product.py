"""The matrix product that every layer uses.

`product` quantizes both operands. It takes its value from the chip's operator, and its gradient
from the dense product of the dequantized operands.

The second half of the file is the quantized backward pass. There, each operand is quantized along
the axis that its backward product contracts:

    dx = Q(g, along n) @ Q(w, along n).T
    dw = Q(x, along m).T @ Q(g, along m)

Where rows are grouped by expert, `groups` is the result of `read_groups`: `(E, 2)` pairs of an
expert and a size, in row order. Rows of different groups never share a scale along m.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import one_of, renaming
from ascendjax._src.gradients import refuse_forward_mode, straight_through
from ascendjax._src.kernels import grouped
from ascendjax._src.kernels.floats import float_dot
from ascendjax._src.layers.fused import Fused, FusedPlan, plan_fused
from ascendjax._src.layers.recipe import Recipe, as_recipe
from ascendjax._src.layers.storage import MaybeQuantized
from ascendjax._src.ops import reduce
from ascendjax._src.ops.admission import Violation, refusal
from ascendjax._src.ops.call import Inputs, Keywords
from ascendjax._src.ops.operators import ALL_REDUCE, MATMUL, QUANT_MATMUL, Operator
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.reduce import all_reduce_sum, reduce_scatter_sum
from ascendjax._src.ops.run import run_rank
from ascendjax._src.quantization.array import QuantizedArray, StaticScale, dequantized, split_k
from ascendjax._src.quantization.chip_support import quantizing_chip
from ascendjax._src.quantization.quantize import quantize_checked, round_trip
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import tiling_of
from ascendjax._src.targets.chips import check_comm_mode_type, get_target

Pair = tuple[jax.Array, jax.Array]
Key = jax.Array | None
Tree = TypeVar("Tree")

MAX_RANKS = 64
# This is psum_scatter's order on CPU devices. Under vmap it has another.
_SIMULATED_SUM = RankSum("ascending", from_zero=True)
_SIMULATED_AXIS = "ascendjax_simulated_rank"
_NO_FORWARD_MODE = (
    "Recipe.grad quantizes the backward products, so it has no forward mode (jvp, jacfwd). "
    "Use grad or vjp, or a recipe with grad=None."
)


class Layer(NamedTuple):
    """The options of a layer, which are static under jit.

    Attributes:
        recipe: how the operands are quantized.
        target, comm_mode: the operator's arguments of these names.
        operator: the operator that computes the value.
        axis_name: the mapped axis of its ranks, if it has any.
        simulated_ranks: the number of ranks that share k, if the layer simulates them with vmap.
            With an operator that has no ranks, an AllReduce follows it.
    """

    recipe: Recipe
    target: str | None
    comm_mode: str | None
    operator: Operator
    axis_name: Hashable
    simulated_ranks: int | None = None


class LayerOperand(NamedTuple):
    """One operand of a layer: x with shape `(m, k)`, or w with shape `(k, n)`.

    Attributes:
        stored: the array that is passed to the operator. It has no gradient.
        values: its dequantized float32 values, which carry the gradient.
        original: the floats before quantization, for the backward products.
    """

    stored: MaybeQuantized
    values: jax.Array
    original: jax.Array


def make_layer(
    recipe: Recipe | str,
    target: str | None,
    comm_mode: str | None,
    operator: Operator = MATMUL,
    axis_name: Hashable = None,
) -> Layer:
    """Checks the user's options, and returns them as a Layer."""
    check_comm_mode_type(comm_mode)
    if operator.has_ranks:
        reduce.axis_size(axis_name)
    target = None if target is None else get_target(target).name
    if target is not None and comm_mode is not None and not operator.has_ranks:
        _check_comm_mode_exists(target, comm_mode)
    return Layer(as_recipe(recipe), target, comm_mode, operator, axis_name)


def product(
    layer: Layer,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    output_dtype: np.dtype,
    key: jax.Array | None = None,
    x_static: StaticScale | None = None,
    w_static: StaticScale | None = None,
    fused: Fused | None = None,
) -> jax.Array:
    """Computes `(m, k) @ (k, n)`, rounded to `output_dtype`.

    The result and its gradient are held in float32. If `w` is a QuantizedArray, `w.axis` must be
    the axis that is contracted.
    """
    recipe = layer.recipe
    x, w, x_static, w_static = exact.opaque((x, w, x_static, w_static))
    x_key, w_key, *backward_keys = noise_keys(layer, key)
    if layer.operator.moves_rows and layer.target and reduce.axis_size(layer.axis_name) == 1:
        layer = layer._replace(operator=QUANT_MATMUL)  # Nothing is sent, so any chip takes it.
    left = quantize_x(layer, x, x_key, x_static)
    right = quantize_operand("w", w, recipe.w, -2, w_key, w_static, recipe.zero_saturated)
    plan, inputs, unfused_bias = _plan(layer, left, right, fused, output_dtype)
    if layer.operator.gathers and not plan.gathers_x1_scale:
        x_static = StaticScale(_largest_scale_of_ranks(layer, inputs, x_static))
        left = quantize_x(layer, x, x_key, x_static)
        plan, inputs, unfused_bias = _plan(layer, left, right, fused, output_dtype)
    if layer.simulated_ranks and plan.rank_sum.order is None:
        plan = plan._replace(rank_sum=_SIMULATED_SUM)
    value = exact.widen(run_rank(plan, inputs, layer.axis_name))
    if unfused_bias is not None:
        bias = exact.widen(exact.opaque(unfused_bias))
        bias = lax.psum(bias, layer.axis_name) if layer.operator.sums_ranks else bias
        value = exact.round_to(exact.add(value, bias[None, :]), output_dtype)
    return straight_through(value, _dense_product(layer, left, right, backward_keys))


def product_on_simulated_ranks(
    layer: Layer,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    output_dtype: np.dtype,
    key: jax.Array | None,
    x_static: StaticScale | None,
    fused: Fused | None = None,
) -> jax.Array:
    """Like `product`, but splits k over simulated ranks, and returns the whole result."""
    ranks, rows = layer.simulated_ranks, len(x)
    assert ranks is not None
    operator, whole = layer.operator, fused or Fused()
    if layer.target is None and whole.quant_bias is not None and not operator.takes_int32:
        operator = ALL_REDUCE  # Without a chip it gives the same sum, and it takes this bias.
    on_each_rank = layer._replace(operator=operator, axis_name=_SIMULATED_AXIS)

    def rank(x: jax.Array, w: jax.Array | QuantizedArray) -> jax.Array:
        biases = whole.bias, whole.quant_bias
        bias, quant_bias = on_first_rank(lax.axis_index(_SIMULATED_AXIS), biases)
        own = whole._replace(bias=bias, quant_bias=quant_bias)
        y = product(on_each_rank, x, w, output_dtype, key, x_static, fused=own)
        if operator.sums_ranks:
            return y
        total = all_reduce_sum(y, output_dtype, _SIMULATED_SUM, _SIMULATED_AXIS)
        return straight_through(exact.widen(total), lax.psum(y, _SIMULATED_AXIS))

    padded = jnp.pad(x, ((0, -rows % ranks), (0, 0))) if operator.scatters else x
    shares = jax.vmap(rank, axis_name=_SIMULATED_AXIS)(
        split_k(padded, ranks),
        split_k(w, ranks, axis=w.axis if isinstance(w, QuantizedArray) else 0),
    )
    return shares.reshape(len(padded), shares.shape[-1])[:rows] if operator.scatters else shares[0]


def on_first_rank(rank: jax.Array, arrays: Tree) -> Tree:
    """Returns `arrays` on rank 0 and zeros on the others, so that a sum counts them once."""
    return jax.tree.map(lambda x: jnp.where(rank == 0, x, 0), arrays)


def quantize_x(layer: Layer, x: jax.Array, key: Key, static: StaticScale | None) -> LayerOperand:
    """Quantizes the activations, with the target's own quantizer where it has one."""
    quantizer, chip = layer.recipe.x, None
    # A chip leaves a dynamic zero point unrounded, and an int32 bias cannot cancel that.
    if quantizer is not None and quantizer.symmetric and static is None:
        chip = quantizing_chip(quantizer, layer.target)
    return quantize_operand("x", x, quantizer, -1, key, static, layer.recipe.zero_saturated, chip)


def quantize_operand(
    name: str,
    x: MaybeQuantized,
    quantizer: Quantizer | None,
    axis: int,
    key: jax.Array | None,
    static: StaticScale | None,
    zero_saturated: bool,
    chip: str | None = None,
) -> LayerOperand:
    """Quantizes the argument `name` along `axis`, unless it is quantized already."""
    if isinstance(x, QuantizedArray):
        values = dequantized(x) if x.axis == axis else dequantized(x).T
        return LayerOperand(lax.stop_gradient(x), values, values)
    if quantizer is None:
        return LayerOperand(lax.stop_gradient(x), exact.widen(x), x)
    with renaming(scale=f"{name}_scale", zero_point=f"{name}_zero_point"):
        stored, values = round_trip(x, quantizer, axis, key, static, zero_saturated, chip)
    return LayerOperand(stored, values, x)


def key_per_matrix(stack: jax.Array, key: jax.Array | None) -> jax.Array | None:
    """Splits `key` into one key for each matrix of a stack."""
    return None if key is None else jax.random.split(key, len(stack))


def noise_keys(layer: Layer, key: jax.Array | None) -> list[jax.Array | None]:
    """Returns keys for x, w and the four backward operands. They differ on each rank."""
    quantizers = (layer.recipe.x, layer.recipe.w, layer.recipe.grad)
    if key is None or not any(q and q.rounding == "stochastic" for q in quantizers):
        return [None] * 6
    if layer.operator.has_ranks or layer.simulated_ranks:
        key = jax.random.fold_in(key, lax.axis_index(layer.axis_name))
    return list(jax.random.split(key, 6))


def _check_comm_mode_exists(target: str, comm_mode: str) -> None:
    """Refuses an unknown comm mode, even on one card, where the mode has no effect."""
    modes = get_target(target).operators[QUANT_MATMUL.name].comm_modes
    if all(comm_mode not in mode.names for mode in modes):
        names = one_of(repr(mode.names[0]) for mode in modes)
        violation = Violation("comm_mode", f"comm_mode cannot be {comm_mode!r}; use {names}.")
        raise refusal(target, QUANT_MATMUL.name, violation)


def _largest_scale_of_ranks(
    layer: Layer, inputs: Inputs[jax.Array], static: StaticScale | None
) -> jax.Array:
    """Returns the largest of the ranks' scales for x. NaN or Inf on one rank reaches all ranks.

    The chip applies each rank's own scale to the rows of all ranks, so they must agree on one.
    """
    assert inputs.x1.scale is not None
    own = inputs.x1.scale.reshape(1)
    if static is not None:
        own = straight_through(own, exact.widen(jnp.asarray(static.scale)).reshape(1))
    return reduce.all_gather(own, layer.axis_name).max()


def _plan(
    layer: Layer, x: LayerOperand, w: LayerOperand, fused: Fused | None, output_dtype: np.dtype
) -> FusedPlan:
    ranks = reduce.axis_size(layer.axis_name) if layer.operator.has_ranks else None
    options: Keywords = {"target": layer.target, "comm_mode": layer.comm_mode}
    return plan_fused(layer.operator, x.stored, w.stored, fused, output_dtype, ranks, options)


def _dense_product(
    layer: Layer, x: LayerOperand, w: LayerOperand, keys: list[jax.Array | None]
) -> jax.Array:
    """Multiplies the dequantized operands. Only the derivatives of the result are used."""
    if layer.operator.gathers:
        values = reduce.all_gather(x.values, layer.axis_name)
        original = reduce.all_gather(x.original, layer.axis_name)
        # Under vmap all ranks share one gathered array. With a replicated w, the ranks' cotangents
        # would then be summed before they are quantized.
        x = x._replace(values=reduce.mark_varying(values, layer.axis_name), original=original)
    if layer.recipe.grad is None:
        y = float_dot(x.values, w.values)
    else:
        y = dot_with_quantized_gradients(layer.recipe, x, w, keys)
    if not layer.operator.sums_ranks:
        return y
    add_ranks = reduce_scatter_sum if layer.operator.scatters else all_reduce_sum
    return add_ranks(y, np.dtype(jnp.float32), RankSum(), layer.axis_name)


class _BackwardInputs(NamedTuple):
    """Further inputs of the backward pass: two keys for quantizing g, and the groups, if any."""

    keys: tuple[Key, Key]
    groups: jax.Array | None


def dot_with_quantized_gradients(
    recipe: Recipe,
    x: LayerOperand,
    w: LayerOperand,
    keys: list[Key],
    groups: jax.Array | None = None,
) -> jax.Array:
    """Computes `x @ w` with a quantized backward pass. With `groups`, w is a stack of experts."""
    assert recipe.grad is not None
    x_along_m, w_along_n = x.values, w.values
    if recipe.x is not None and not _same_blocks_on_both_axes(recipe.x):
        x_along_m = _round_trip_along_m(x.original, recipe.x, keys[0], groups)
    if recipe.w is not None and not _same_blocks_on_both_axes(recipe.w):
        w_along_n = _round_trip_along_n(w.original, recipe.w, keys[1])
    a, b = refuse_forward_mode(x.values, w.values, message=_NO_FORWARD_MODE)
    requantized, extra = (x_along_m, w_along_n), _BackwardInputs((keys[2], keys[3]), groups)
    return _dot(recipe.grad, _vary_like(a, b, extra), _vary_like(b, a, extra), requantized, extra)


def plain_dot(x: jax.Array, w: jax.Array, groups: jax.Array | None) -> jax.Array:
    """Computes `x @ w` in float32. With `groups`, each group of rows uses its expert's weight."""
    return float_dot(x, w) if groups is None else grouped.product(float_dot, x, w, groups)


def _same_blocks_on_both_axes(quantizer: Quantizer) -> bool:
    """Whether the blocks do not depend on the contracted axis, so the codes can be reused."""
    return tiling_of(quantizer.granularity).same_on_both_axes


def _round_trip_along_m(
    x: jax.Array, quantizer: Quantizer, key: Key, groups: jax.Array | None
) -> jax.Array:
    """Quantizes and dequantizes x or g with m as the contracted axis."""
    if groups is None:
        return round_trip(x, quantizer, -2, key)[1]
    return _round_trip_in_groups(x, quantizer, groups, key)


def _round_trip_along_n(w: jax.Array, quantizer: Quantizer, key: Key) -> jax.Array:
    """Quantizes and dequantizes a weight, or each expert, with n as the contracted axis."""
    if w.ndim == 2:
        return round_trip(w, quantizer, -1, key)[1]
    return jax.vmap(_round_trip_along_n, (0, None, 0))(w, quantizer, key_per_matrix(w, key))


def _vary_like(x: jax.Array, *others: jax.Array | _BackwardInputs) -> jax.Array:
    """Marks `x` as varying over every mesh axis that one of `others` varies over.

    A custom derivative must keep its operand's type. So the gradient of a replicated operand must
    be summed over such an axis outside the custom derivative. This function makes JAX put the sum
    here, and does not need the axis's name.
    """
    for other in jax.tree.leaves(others):
        if jax.dtypes.issubdtype(other.dtype, jax.dtypes.prng_key):
            # Reading the key also carries a vmap over keys alone to the backward pass.
            x = jnp.where(jax.random.key_data(other).any(), x, x)
        else:
            x = jnp.where(jnp.zeros_like(other, bool, shape=()), x, x)
    return x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dot(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, extra: _BackwardInputs
) -> jax.Array:
    del quantizer, requantized
    return plain_dot(x, w, extra.groups)


def _dot_forward(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, extra: _BackwardInputs
) -> tuple[jax.Array, tuple[Pair, _BackwardInputs]]:
    del quantizer
    return plain_dot(x, w, extra.groups), (requantized, extra)


def _dot_backward(
    quantizer: Quantizer, saved: tuple[Pair, _BackwardInputs], g: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    (x, w), (keys, groups) = saved
    g = g if groups is None else zero_unused_rows(g, groups)
    _, along_n = round_trip(g, quantizer, -1, keys[0])
    along_m = (
        along_n
        if _same_blocks_on_both_axes(quantizer)
        else _round_trip_along_m(g, quantizer, keys[1], groups)
    )
    if groups is None:
        dw = float_dot(x.T, along_m)
    else:
        (dw,) = jax.vjp(lambda w: plain_dot(x, w, groups), _vary_like(w, g))[1](along_m)
    return plain_dot(along_n, w.mT, groups), dw, None, None


_dot.defvjp(_dot_forward, _dot_backward)


def zero_unused_rows(x: jax.Array, groups: jax.Array) -> jax.Array:
    """Sets the rows after the last group to zero, so that they affect no scale."""
    row = jnp.arange(len(x), dtype=groups.dtype)[:, None]
    return jnp.where(row < groups[:, 1].sum(dtype=groups.dtype), x, 0)


def _round_trip_in_groups(
    x: jax.Array, quantizer: Quantizer, groups: jax.Array, key: jax.Array | None
) -> jax.Array:
    """Quantizes and dequantizes each group of rows separately, along the row axis."""
    sizes = jnp.maximum(groups[:, 1], 0)
    unused = len(x) - sizes.sum(dtype=sizes.dtype)
    sizes = jnp.append(sizes, unused)  # The unused rows form one more group.
    group = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(x))
    block = tiling_of(quantizer.granularity).block[1]
    if block is None:
        static = _scales_of_groups(lax.stop_gradient(x), quantizer, group, len(sizes))
        per_element = dataclasses.replace(quantizer, granularity=(1, 1))
        return round_trip(x, per_element, -2, key, static)[1]
    # Insert zero rows, which change no scale, so that each group starts at a block boundary.
    padding = -sizes % block
    position = jnp.arange(len(x), dtype=padding.dtype) + (jnp.cumsum(padding) - padding)[group]
    height = len(x) + len(groups) * (block - 1)
    aligned = jnp.zeros_like(x, shape=(height, x.shape[1])).at[position].set(x)
    return round_trip(aligned, quantizer, -2, key)[1][position]


def _scales_of_groups(
    x: jax.Array, quantizer: Quantizer, group: jax.Array, count: int
) -> StaticScale:
    """Returns, for each element, the scale of its column within its group."""
    extremes = [
        segment_reduce(exact.widen(x), group, count, indices_are_sorted=True)
        for segment_reduce in (jax.ops.segment_min, jax.ops.segment_max)
    ]
    # Quantizing only a column's minimum and maximum gives the scale of the whole column.
    plain = dataclasses.replace(quantizer, rounding=None)
    q = quantize_checked(jnp.stack(extremes), plain, -3, None, None)
    return jax.tree.map(lambda leaf: leaf[0][group], StaticScale(q.scale, q.zero_point))
