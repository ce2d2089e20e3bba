"""The linear layers: `linear`, `row_parallel_linear` and `column_parallel_linear`.

All three check their arguments in `_check_and_run`. `_linear` then merges x's batch axes into rows,
calls `product`, and adds the bias.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, CommModeName, TargetName, float_array, prng_key
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.layers.product import Layer, make_layer, product
from ascendjax._src.layers.recipe import Recipe, check_fits_recipe
from ascendjax._src.layers.shared_code import jit_layer
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.ops import operators, reduce
from ascendjax._src.ops.api import layer_splits
from ascendjax._src.ops.call import Matrix
from ascendjax._src.quantization.array import QuantizedArray, StaticScale, read_static
from ascendjax._src.quantization.operand import weight_axis
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import Shape, other_axis, tiling_of
from ascendjax._src.targets.schema import INVALID_ARGUMENT


def linear(
    x: ArrayLike,
    w: Matrix,
    b: ArrayLike | None = None,
    *,
    recipe: Recipe | str,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    key: jax.Array | None = None,
    x_scale: ArrayLike | None = None,
    w_scale: ArrayLike | None = None,
    x_zero_point: ArrayLike | None = None,
) -> jax.Array:
    """`matmul(quantize(x), quantize(w)) + b`, in x's dtype, with x's batch axes merged.

    The gradients are those of the float32 product of the `fake_quantize`d operands, to any order
    and in both modes, unless `recipe.grad` quantizes the backward products. NaN or Inf in an
    operand makes NaN of every output that its block enters. Zero rows stay zero.

    Args:
        x: `(..., k)` in float16, bfloat16 or float32. float64 is computed in float32.
        w: `(k, n)` floats. Or a QuantizedArray, stored either way, of `recipe.w`'s format and
            granularity; with `recipe.w=None`, of any.
        b: `(n,)`, added in float32 to the rounded product.
        recipe: a Recipe, or a preset's name such as "mxfp8".
        target: "A2", "A3" or "950", for what that chip refuses and where its product rounds.
        comm_mode: one of the chip's communication modes. Only the parallel layers use it.
        key: a PRNG key, for stochastic rounding. Each operand draws its own noise from it.
        x_scale: a static or learned scale for x: one number, or laid out as `quantize` takes it.
        w_scale: the same for w.
        x_zero_point: goes with `x_scale` where `recipe.x` has `symmetric=False`.

    Returns:
        `(..., n)`.

    Examples:
        >>> x, w = jnp.full((3, 1, 32), 17.0), jnp.ones((32, 2))
        >>> aj.linear(x, w, jnp.ones(2), recipe="mxfp8")[0].tolist()
        [[513.0, 513.0]]
    """
    layer = make_layer(recipe, target, comm_mode)
    return _check_and_run(layer, 0, x, w, b, key, x_scale, w_scale, x_zero_point)


def row_parallel_linear(
    x: ArrayLike,
    w: Matrix,
    b: ArrayLike | None = None,
    *,
    axis_name: Hashable,
    recipe: Recipe | str,
    scatter_axis: int | None = 0,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    key: jax.Array | None = None,
    x_scale: ArrayLike | None = None,
    w_scale: ArrayLike | None = None,
    x_zero_point: ArrayLike | None = None,
) -> jax.Array:
    """`matmul_reduce_scatter(quantize(x), quantize(w)) + b`, on this rank's shard of k.

    Call it inside pmap, shard_map or vmap, and differentiate outside. Each rank quantizes its own
    shards, with its own noise. `b` is added once, after the sum. The other arguments, special
    values and gradients are those of `linear`.

    Args:
        axis_name: the mapped axis of the R ranks.
        scatter_axis: the batch axis of x that is split over the ranks. It goes first when the batch
            axes are merged into rows. None runs `matmul_all_reduce`, which takes any number of
            rows and gives them all to every rank.

    Returns:
        `(..., n)`, with any `scatter_axis` R times shorter.

    Examples:
        >>> b = jnp.ones(1)
        >>> f = lambda x, w: aj.row_parallel_linear(x, w, b, axis_name="r", recipe="mxfp8")
        >>> jax.pmap(f, axis_name="r")(np.ones((2, 2, 32)), np.ones((2, 32, 1))).tolist()
        [[[65.0]], [[65.0]]]
    """
    operator = operators.ALL_REDUCE if scatter_axis is None else operators.REDUCE_SCATTER
    layer = make_layer(recipe, target, comm_mode, operator, axis_name)
    return _check_and_run(layer, scatter_axis, x, w, b, key, x_scale, w_scale, x_zero_point)


def column_parallel_linear(
    x: ArrayLike,
    w: Matrix,
    b: ArrayLike | None = None,
    *,
    axis_name: Hashable,
    recipe: Recipe | str,
    gather_axis: int = 0,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    key: jax.Array | None = None,
    x_scale: ArrayLike | None = None,
    w_scale: ArrayLike | None = None,
    x_zero_point: ArrayLike | None = None,
) -> jax.Array:
    """`all_gather_matmul(quantize(x), quantize(w)) + b`, with this rank's columns of w and b.

    Call it inside pmap, shard_map or vmap, and differentiate outside. Each rank quantizes its own
    rows, with its own noise. The 950 gathers no per-tensor scales, so there all ranks use the
    largest of theirs. The other arguments, special values and gradients are those of `linear`.

    Args:
        axis_name: the mapped axis of the R ranks.
        gather_axis: the batch axis along which the ranks' x are joined. It goes first when the
            batch axes are merged into rows.

    Returns:
        `(..., n)`, with `gather_axis` R times longer.

    Examples:
        >>> f = lambda x, w: aj.column_parallel_linear(x, w, axis_name="r", recipe="int8")
        >>> jax.pmap(f, axis_name="r")(np.ones((4, 2, 32)), np.ones((4, 32, 3))).shape
        (4, 8, 3)
    """
    layer = make_layer(recipe, target, comm_mode, operators.ALL_GATHER, axis_name)
    return _check_and_run(layer, gather_axis, x, w, b, key, x_scale, w_scale, x_zero_point)


@on_any_mesh(layer_splits)
def _check_and_run(
    layer: Layer,
    axis: int | None,
    x: ArrayLike,
    w: Matrix,
    b: ArrayLike | None,
    key: jax.Array | None,
    x_scale: ArrayLike | None,
    w_scale: ArrayLike | None,
    x_zero_point: ArrayLike | None,
) -> jax.Array:
    """Checks the arguments and runs the layer. It is outside jit, so that it can check values."""
    rows = float_array(x, "x")
    axis = _row_axis(layer, axis, rows.shape)
    weights, n = _read_weights(w, layer.recipe.w, rows.shape)
    bias = None if b is None else float_array(b, "b")
    if bias is not None and bias.shape != (n,):
        raise AscendError(f"b has shape {bias.shape}; give one value per column of this w, ({n},).")
    x_static = _read_static_scale("x", x_scale, x_zero_point, rows, layer.recipe.x, None)
    w_static = _read_static_scale("w", w_scale, None, weights, layer.recipe.w, -2)
    return _linear(layer, axis, rows, weights, bias, prng_key(key), x_static, w_static)


def _read_static_scale(
    name: str,
    scale: object,
    zero_point: object,
    x: Array | QuantizedArray,
    quantizer: Quantizer | None,
    axis: int | None,
) -> StaticScale | None:
    """Checks the static scale and zero point of the operand `name`. Returns None without them."""
    if scale is None and zero_point is None:
        return None
    if quantizer is None:
        given = "zero_point" if scale is None else "scale"
        raise AscendError(f"{name}_{given} is given, but recipe.{name} is None; leave it out.")
    if isinstance(x, QuantizedArray):
        raise AscendError(
            f"{name} is a QuantizedArray, which has its scale; leave {name}_scale out."
        )
    if name == "w" and not quantizer.symmetric:
        raise AscendError(
            "w_scale is given, but recipe.w has symmetric=False, so it needs a zero point too. "
            "Pass quantize(w, recipe.w, axis=0, scale=..., zero_point=...) as w."
        )
    return read_static(scale, zero_point, f"{name}_", x, quantizer, axis)


@jit_layer(static_argnums=(0, 1))
def _linear(
    layer: Layer,
    axis: int,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    b: jax.Array | None,
    key: jax.Array | None,
    x_static: StaticScale | None,
    w_static: StaticScale | None,
) -> jax.Array:
    batch = list(x.shape[:-1])
    if layer.recipe.x is not None and x_static is not None:
        merge = functools.partial(_merge_scale_axes, layer.recipe.x, x.shape, axis)
        scale, zero_point = x_static
        if zero_point is not None:
            zero_point = merge(zero_point, "x_zero_point")
        x_static = StaticScale(merge(scale, "x_scale"), zero_point)
    rows = _merge_batch_axes(_at_most_float32(x), len(batch), axis)
    w = w if isinstance(w, QuantizedArray) else _at_most_float32(w)
    y = product(layer, rows, w, rows.dtype, key, x_static, w_static)
    if b is not None:
        y = exact.add(y, exact.widen(exact.opaque(b))[None, :])
    if layer.operator.moves_rows:
        ranks = reduce.axis_size(layer.axis_name)
        batch.insert(0, layer.operator.output_rows(batch.pop(axis), ranks))
    return jnp.moveaxis(y.reshape(*batch, y.shape[1]), 0, axis).astype(x.dtype)


def _at_most_float32(x: jax.Array) -> jax.Array:
    """Rounds float64 to float32, the widest type that the operators have."""
    return x.astype(jnp.float32) if x.dtype == jnp.float64 else x


def _merge_batch_axes(x: jax.Array, batch_axes: int, axis: int) -> jax.Array:
    """Merges the leading axes into one, with `axis` varying slowest."""
    return jnp.moveaxis(x, axis, 0).reshape(math.prod(x.shape[:batch_axes]), *x.shape[batch_axes:])


def _merge_scale_axes(
    quantizer: Quantizer, shape: Shape, axis: int, scale: Array, argument: str
) -> Array:
    """Merges the batch axes of per-row scales or zero points as x's are merged."""
    tiling = tiling_of(quantizer.granularity)
    if scale.size == 1 or tiling.block[0] != 1:
        return scale
    if scale.shape[: len(shape) - 1] != shape[:-1]:
        raise AscendError(
            f"{argument} has shape {scale.shape}, but {quantizer.granularity!r} scales for x "
            f"{shape} are {tiling.stored_shape(shape, -1)}. Pass those, or one number."
        )
    return _merge_batch_axes(jnp.asarray(scale), len(shape) - 1, axis)


def _row_axis(layer: Layer, axis: int | None, shape: Shape) -> int:
    """Checks the batch axis that the collective works on, and returns its non-negative index."""
    operator, moves_rows = layer.operator, layer.operator.moves_rows
    if len(shape) < (2 if moves_rows else 1):
        expected = "(m, ..., k), with a batch axis" if moves_rows else "(..., k)"
        raise AscendError(f"x has shape {shape}; this layer takes {expected}.")
    if not moves_rows:
        return 0
    argument = "scatter_axis" if operator.scatters else "gather_axis"
    position = static_int(argument, axis, -len(shape), len(shape) - 1) % len(shape)
    if position == len(shape) - 1:
        raise AscendError(
            f"{argument} is {axis}, the contracted axis of x {shape}; "
            f"use a batch axis, from 0 to {position - 1}."
        )
    size, ranks = shape[position], reduce.axis_size(layer.axis_name)
    if operator.scatters and size % ranks:
        raise AscendError(
            f"x {shape} has {size} entries on scatter_axis {axis}, which is not divisible by the "
            f"{ranks} ranks. Pad that axis with zeros to {size + -size % ranks}, use another, "
            "or give every rank all rows with scatter_axis=None.",
            INVALID_ARGUMENT,
        )
    return position


def _read_weights(
    w: Matrix, quantizer: Quantizer | None, x_shape: Shape
) -> tuple[Array | QuantizedArray, int]:
    """Checks the weights, and returns them with their number of columns n."""
    weights = w if isinstance(w, QuantizedArray) else float_array(w, "w")
    shape = weights.shape
    if len(shape) != 2:
        raise AscendError(f"w has shape {shape}; pass one (k, n) matrix, or vmap over a stack.")
    k_axis, fix = -2, "w is (k, n), so transpose one that is stored (n, k)"
    if isinstance(weights, QuantizedArray):
        weights = _with_contracted_axis(weights, quantizer, x_shape[-1])
        k_axis, fix = weights.axis, "Quantize w along its k: axis=0 if it is stored (k, n)"
    if shape[k_axis] != x_shape[-1]:
        raise AscendError(
            f"k differs: x {x_shape} has {x_shape[-1]} and w {shape} has {shape[k_axis]}. {fix}.",
            INVALID_ARGUMENT,
        )
    return weights, shape[other_axis(k_axis)]


def _with_contracted_axis(w: QuantizedArray, wanted: Quantizer | None, k: int) -> QuantizedArray:
    """Checks quantized weights against the recipe, and sets `axis` to the contracted axis."""
    check_fits_recipe(w, wanted, "w")
    axis = weight_axis("w", w, k)
    return dataclasses.replace(w, axis=axis, k=w.k if axis == w.axis else k, axis_source="stated")
