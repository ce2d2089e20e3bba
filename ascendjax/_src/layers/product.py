"""The one product behind every layer: the operator's value with the dense product's gradient.

The quantized backward pass: each operand is quantized along the axis that its product contracts.

dx = Q(g, along n) @ Q(w, along n).T        dw = Q(x, along m).T @ Q(g, along m)

Rows that are grouped by expert, and how to quantize down them without mixing two groups.

`groups` is as `read_groups` gives it: `(E, 2)` pairs of an expert and a size, in row order.

A row-parallel product of whole matrices, with the ranks on an axis of vmap.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import one_of
from ascendjax._src.gradients import refuse_forward_mode, straight_through
from ascendjax._src.kernels import grouped
from ascendjax._src.kernels.floats import float_dot
from ascendjax._src.layers.recipe import Recipe, as_recipe
from ascendjax._src.layers.storage import Factor, factor, keys_for, plan_product
from ascendjax._src.ops import reduce
from ascendjax._src.ops.admission import Violation, refusal
from ascendjax._src.ops.call import Inputs, Keywords
from ascendjax._src.ops.operators import MATMUL, QUANT_MATMUL, REDUCE_SCATTER, Operator
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.reduce import all_reduce_sum, reduce_scatter_sum
from ascendjax._src.ops.run import run_rank
from ascendjax._src.quantization.array import QuantizedArray, Static, split_k
from ascendjax._src.quantization.quantize import quantize_checked, round_trip
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import tiling_of
from ascendjax._src.targets.chips import check_comm_mode_type, get_target


class Layer(NamedTuple):
    """The static part of a product.

    Attributes:
        recipe: what is quantized.
        target, comm_mode: as for the operator.
        operator: the one that gives the value.
        axis_name: the mapped axis of its ranks, if it has any.
        simulated_ranks: how many ranks share k, where the layer maps that axis by itself.
    """

    recipe: Recipe
    target: str | None
    comm_mode: str | None
    operator: Operator
    axis_name: Hashable
    simulated_ranks: int | None = None


def make_layer(
    recipe: Recipe | str,
    target: str | None,
    comm_mode: str | None,
    operator: Operator = MATMUL,
    axis_name: Hashable = None,
) -> Layer:
    """Checks a user's static options."""
    check_comm_mode_type(comm_mode)
    if operator.has_ranks:
        reduce.axis_size(axis_name)
    target = None if target is None else get_target(target).name
    if target is not None and comm_mode is not None and not operator.has_ranks:
        _check_comm_mode_exists(target, comm_mode)
    return Layer(as_recipe(recipe), target, comm_mode, operator, axis_name)


def _check_comm_mode_exists(target: str, comm_mode: str) -> None:
    """On one card a comm mode has no effect, but a misspelt one is still refused."""
    modes = get_target(target).operators[QUANT_MATMUL.name].comm_modes
    if all(comm_mode not in mode.names for mode in modes):
        names = one_of(repr(mode.names[0]) for mode in modes)
        violation = Violation("comm_mode", f"comm_mode cannot be {comm_mode!r}; use {names}.")
        raise refusal(target, QUANT_MATMUL.name, violation)


def product(
    layer: Layer,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    output_dtype: np.dtype,
    key: jax.Array | None = None,
    x_static: Static | None = None,
    w_static: Static | None = None,
) -> jax.Array:
    """`(m, k) @ (k, n)`, rounded to `output_dtype` but held in float32, as is its gradient.

    A QuantizedArray `w` must have its true contracted axis.
    """
    recipe = layer.recipe
    x, w, x_static, w_static = exact.opaque((x, w, x_static, w_static))
    x_key, w_key, *backward_keys = noise_keys(layer, key)
    if layer.operator.moves_rows and layer.target and reduce.axis_size(layer.axis_name) == 1:
        layer = layer._replace(operator=QUANT_MATMUL)  # Nothing is sent, so any chip takes it.
    left = factor("x", x, recipe.x, -1, x_key, x_static, recipe.zero_saturated)
    right = factor("w", w, recipe.w, -2, w_key, w_static, recipe.zero_saturated)
    plan, inputs = _plan(layer, left, right, output_dtype)
    if layer.operator.gathers and not plan.gathers_x1_scale:
        x_static = Static(_scale_of_all_ranks(layer, inputs, x_static))
        left = factor("x", x, recipe.x, -1, x_key, x_static, recipe.zero_saturated)
        plan, inputs = _plan(layer, left, right, output_dtype)
    if layer.simulated_ranks and plan.rank_sum.order is None:
        # This is psum_scatter's order on CPU devices. Under vmap it has another.
        plan = plan._replace(rank_sum=RankSum("ascending", from_zero=True))
    value = exact.widen(run_rank(plan, inputs, layer.axis_name))
    return straight_through(value, _dense(layer, left, right, backward_keys))


def noise_keys(layer: Layer, key: jax.Array | None) -> list[jax.Array | None]:
    """Keys for x, w and the four operands of the backward products, all new on each rank."""
    quantizers = (layer.recipe.x, layer.recipe.w, layer.recipe.grad)
    if key is None or not any(q and q.rounding == "stochastic" for q in quantizers):
        return [None] * 6
    if layer.operator.has_ranks:
        key = jax.random.fold_in(key, lax.axis_index(layer.axis_name))
    return list(jax.random.split(key, 6))


def _scale_of_all_ranks(
    layer: Layer, inputs: Inputs[jax.Array], static: Static | None
) -> jax.Array:
    """The largest of the ranks' scales for x, so NaN or Inf on one rank reaches all of them.

    The chip applies each rank's own scale to the rows of all ranks, so they must agree on one.
    """
    assert inputs.x1.scale is not None
    own = inputs.x1.scale.reshape(1)
    if static is not None:
        own = straight_through(own, exact.widen(jnp.asarray(static.scale)).reshape(1))
    return reduce.all_gather(own, layer.axis_name).max()


def _plan(
    layer: Layer, x: Factor, w: Factor, output_dtype: np.dtype
) -> tuple[Plan, Inputs[jax.Array]]:
    ranks = reduce.axis_size(layer.axis_name) if layer.operator.has_ranks else None
    options: Keywords = {"target": layer.target, "comm_mode": layer.comm_mode}
    return plan_product(layer.operator, x.stored, w.stored, output_dtype, ranks, options)


def _dense(layer: Layer, x: Factor, w: Factor, keys: list[jax.Array | None]) -> jax.Array:
    """The product of the dequantized operands. Only its derivatives are ever computed."""
    if layer.operator.gathers:
        values = reduce.all_gather(x.values, layer.axis_name)
        original = reduce.all_gather(x.original, layer.axis_name)
        # Under vmap a gathered array is one for all ranks. With a replicated w, their cotangents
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


Pair = tuple[jax.Array, jax.Array]
Key = jax.Array | None

_NO_FORWARD_MODE = (
    "Recipe.grad quantizes the backward products, so it has no forward mode (jvp, jacfwd). "
    "Use grad or vjp, or a recipe with grad=None."
)


class _Rest(NamedTuple):
    """What the backward pass needs besides the operands: the two keys for g, and any groups."""

    keys: tuple[Key, Key]
    groups: jax.Array | None


def _fits_both_axes(quantizer: Quantizer) -> bool:
    """Whether the blocks are the same whichever axis is contracted, so one set of codes serves."""
    return tiling_of(quantizer.granularity).same_on_both_axes


def dot_with_quantized_gradients(
    recipe: Recipe, x: Factor, w: Factor, keys: list[Key], groups: jax.Array | None = None
) -> jax.Array:
    """`x @ w` of the values, with quantized backward products. With `groups`, w holds experts."""
    assert recipe.grad is not None
    x_along_m, w_along_n = x.values, w.values
    if recipe.x is not None and not _fits_both_axes(recipe.x):
        x_along_m = _along_m(x.original, recipe.x, keys[0], groups)
    if recipe.w is not None and not _fits_both_axes(recipe.w):
        w_along_n = _weights_along_n(w.original, recipe.w, keys[1])
    a, b = refuse_forward_mode(x.values, w.values, message=_NO_FORWARD_MODE)
    requantized, rest = (x_along_m, w_along_n), _Rest((keys[2], keys[3]), groups)
    return _dot(recipe.grad, _vary_like(a, b, rest), _vary_like(b, a, rest), requantized, rest)


def plain_dot(x: jax.Array, w: jax.Array, groups: jax.Array | None) -> jax.Array:
    """The float32 product, of one weight or of each group's."""
    return float_dot(x, w) if groups is None else grouped.product(float_dot, x, w, groups)


def _along_m(x: jax.Array, quantizer: Quantizer, key: Key, groups: jax.Array | None) -> jax.Array:
    if groups is None:
        return round_trip(x, quantizer, -2, key)[1]
    return round_trip_in_groups(x, quantizer, groups, key)


def _weights_along_n(w: jax.Array, quantizer: Quantizer, key: Key) -> jax.Array:
    if w.ndim == 2:
        return round_trip(w, quantizer, -1, key)[1]
    return jax.vmap(_weights_along_n, (0, None, 0))(w, quantizer, keys_for(w, key))


def _vary_like(x: jax.Array, *others: jax.Array | _Rest) -> jax.Array:
    """Marks `x` as varying over every mesh axis that one of `others` does.

    A custom derivative must keep its operand's type, so the sum of a replicated operand's gradient
    over such an axis has to lie outside it. This puts it here, without knowing the axis's name.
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
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, rest: _Rest
) -> jax.Array:
    del quantizer, requantized
    return plain_dot(x, w, rest.groups)


def _forward(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, rest: _Rest
) -> tuple[jax.Array, tuple[Pair, _Rest]]:
    del quantizer
    return plain_dot(x, w, rest.groups), (requantized, rest)


def _backward(
    quantizer: Quantizer, saved: tuple[Pair, _Rest], g: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    (x, w), (keys, groups) = saved
    g = g if groups is None else without_spare_rows(g, groups)
    _, along_n = round_trip(g, quantizer, -1, keys[0])
    along_m = along_n if _fits_both_axes(quantizer) else _along_m(g, quantizer, keys[1], groups)
    if groups is None:
        dw = float_dot(x.T, along_m)
    else:
        (dw,) = jax.vjp(lambda w: plain_dot(x, w, groups), _vary_like(w, g))[1](along_m)
    return plain_dot(along_n, w.mT, groups), dw, None, None


_dot.defvjp(_forward, _backward)


def without_spare_rows(x: jax.Array, groups: jax.Array) -> jax.Array:
    """Clears the rows past the last group, so that what they hold reaches no scale."""
    row = jnp.arange(len(x), dtype=groups.dtype)[:, None]
    return jnp.where(row < groups[:, 1].sum(dtype=groups.dtype), x, 0)


def round_trip_in_groups(
    x: jax.Array, quantizer: Quantizer, groups: jax.Array, key: jax.Array | None
) -> jax.Array:
    """The values of each group of rows, quantized by itself along the rows."""
    sizes = jnp.maximum(groups[:, 1], 0)
    spare = len(x) - sizes.sum(dtype=sizes.dtype)
    sizes = jnp.append(sizes, spare)  # The spare rows are one more group.
    group = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(x))
    block = tiling_of(quantizer.granularity).block[1]
    if block is None:
        static = _scales_of_groups(lax.stop_gradient(x), quantizer, group, len(sizes))
        each_by_itself = dataclasses.replace(quantizer, granularity=(1, 1))
        return round_trip(x, each_by_itself, -2, key, static)[1]
    # Zero rows change no scale. Enough of them go between the groups that each starts a block.
    gaps = -sizes % block
    place = jnp.arange(len(x), dtype=gaps.dtype) + (jnp.cumsum(gaps) - gaps)[group]
    height = len(x) + len(groups) * (block - 1)
    spread_out = jnp.zeros_like(x, shape=(height, x.shape[1])).at[place].set(x)
    return round_trip(spread_out, quantizer, -2, key)[1][place]


def _scales_of_groups(x: jax.Array, quantizer: Quantizer, group: jax.Array, count: int) -> Static:
    """For each element, the scale of its column within its group."""
    ends = [
        end(exact.widen(x), group, count, indices_are_sorted=True)
        for end in (jax.ops.segment_min, jax.ops.segment_max)
    ]
    # A column's least and greatest values have the scale that the whole column has.
    plain = dataclasses.replace(quantizer, rounding=None)
    q = quantize_checked(jnp.stack(ends), plain, -3, None, None)
    return jax.tree.map(lambda leaf: leaf[0][group], Static(q.scale, q.zero_point))


_AXIS = "ascendjax_simulated_rank"


def product_on_simulated_ranks(
    layer: Layer,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    output_dtype: np.dtype,
    key: jax.Array | None,
    x_static: Static | None,
) -> jax.Array:
    """`product`, with k shared by `layer.simulated_ranks` ranks and their rows joined again."""
    ranks, rows = layer.simulated_ranks, len(x)
    assert ranks is not None
    on_each_rank = layer._replace(operator=REDUCE_SCATTER, axis_name=_AXIS)

    def rank(x: jax.Array, w: jax.Array | QuantizedArray) -> jax.Array:
        return product(on_each_rank, x, w, output_dtype, key, x_static)

    padded = jnp.pad(x, ((0, -rows % ranks), (0, 0)))
    shares = jax.vmap(rank, axis_name=_AXIS)(split_k(padded, ranks), split_k(w, ranks, axis=0))
    return shares.reshape(len(padded), shares.shape[-1])[:rows]
