"""Linear layers: on one rank, before a ReduceScatter, or after an AllGather."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from ascendjax._src import exact
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.layers.arguments import float_array, narrow, prng_key, scale_array
from ascendjax._src.layers.product import Layer, explaining_forward_mode, make_layer, product
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.ops import collectives
from ascendjax._src.ops.call import Matrix
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.array import QuantizedArray, check_intact
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.targets import INVALID_ARGUMENT


def linear(
    x: chex.Array,
    w: Matrix,
    b: chex.Array | None = None,
    *,
    recipe: Recipe | str,
    target: str | None = None,
    comm_mode: str | None = None,
    key: jax.Array | None = None,
    x_scale: chex.Numeric | None = None,
    w_scale: chex.Numeric | None = None,
) -> jax.Array:
    """`quant_matmul(quantize(x), quantize(w)) + b`, in x's dtype, with x's batch axes merged.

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
        comm_mode: the chip's.
        key: a PRNG key, for stochastic rounding. Each operand draws its own noise from it.
        x_scale: a static or learned scale for x: one number, or laid out as `quantize` takes it.
        w_scale: the same for w.

    Returns:
        `(..., n)`.

    Example:
        >>> x, w = jnp.full((3, 1, 32), 17.0), jnp.ones((32, 2))
        >>> aj.linear(x, w, jnp.ones(2), recipe="mxfp8")[0].tolist()
        [[513.0, 513.0]]
    """
    return _call(make_layer(recipe, target, comm_mode), 0, x, w, b, key, x_scale, w_scale)


def row_parallel_linear(
    x: chex.Array,
    w: Matrix,
    b: chex.Array | None = None,
    *,
    axis_name: Hashable,
    recipe: Recipe | str,
    scatter_axis: int = 0,
    target: str | None = None,
    comm_mode: str | None = None,
    key: jax.Array | None = None,
    x_scale: chex.Numeric | None = None,
    w_scale: chex.Numeric | None = None,
) -> jax.Array:
    """`matmul_reduce_scatter(quantize(x), quantize(w)) + b`, on this rank's shard of k.

    Call it inside pmap, shard_map or vmap, and differentiate outside. Each rank quantizes its own
    shards, with its own noise. `b` is added once, after the sum. The other arguments, special
    values and gradients are those of `linear`.

    Args:
        axis_name: the mapped axis of the R ranks.
        scatter_axis: the batch axis of x that the ranks share out. It goes first when the batch
            axes are merged into rows.

    Returns:
        `(..., n)`, with `scatter_axis` R times shorter.

    Example:
        >>> b = jnp.ones(1)
        >>> f = lambda x, w: aj.row_parallel_linear(x, w, b, axis_name="r", recipe="mxfp8")
        >>> jax.pmap(f, axis_name="r")(np.ones((2, 2, 32)), np.ones((2, 32, 1))).tolist()
        [[[65.0]], [[65.0]]]
    """
    layer = make_layer(recipe, target, comm_mode, "scatter", axis_name)
    return _call(layer, scatter_axis, x, w, b, key, x_scale, w_scale)


def column_parallel_linear(
    x: chex.Array,
    w: Matrix,
    b: chex.Array | None = None,
    *,
    axis_name: Hashable,
    recipe: Recipe | str,
    gather_axis: int = 0,
    target: str | None = None,
    comm_mode: str | None = None,
    key: jax.Array | None = None,
    x_scale: chex.Numeric | None = None,
    w_scale: chex.Numeric | None = None,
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

    Example:
        >>> f = lambda x, w: aj.column_parallel_linear(x, w, axis_name="r", recipe="int8")
        >>> jax.pmap(f, axis_name="r")(np.ones((4, 2, 32)), np.ones((4, 32, 3))).shape
        (4, 8, 3)
    """
    layer = make_layer(recipe, target, comm_mode, "gather", axis_name)
    return _call(layer, gather_axis, x, w, b, key, x_scale, w_scale)


def _call(
    layer: Layer, axis: int, x: Any, w: Any, b: Any, key: Any, x_scale: Any, w_scale: Any
) -> jax.Array:
    x = float_array(x, "x")
    axis = _row_axis(layer, axis, x.shape)
    w, n = _weights(w, layer.recipe.w, x.shape)
    if b is not None and (b := float_array(b, "b")).shape != (n,):
        raise AscendError(f"b has shape {b.shape}; give one value per column of this w, ({n},).")
    for name, scale in (("x", x_scale), ("w", w_scale)):
        if scale is not None and getattr(layer.recipe, name) is None:
            raise AscendError(f"{name}_scale is given, but recipe.{name} is None; leave it out.")
    if w_scale is not None and isinstance(w, QuantizedArray):
        raise AscendError("w is a QuantizedArray, which has its scale; leave w_scale out.")
    scales = scale_array(x_scale, "x_scale"), scale_array(w_scale, "w_scale")
    with explaining_forward_mode():
        return _linear(layer, axis, x, w, b, prng_key(key), *scales)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linear(
    layer: Layer,
    axis: int,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    b: jax.Array | None,
    key: jax.Array | None,
    x_scale: jax.Array | None,
    w_scale: jax.Array | None,
) -> jax.Array:
    batch = list(x.shape[:-1])
    if layer.recipe.x is not None and x_scale is not None:
        x_scale = _scale_of_rows(x_scale, layer.recipe.x, x.shape, axis)
    rows = _merge(narrow(x), len(batch), axis)
    w = w if isinstance(w, QuantizedArray) else narrow(w)
    y = product(layer, rows, w, rows.dtype, key, x_scale, w_scale)
    if b is not None:
        y += exact.widen(b)[None, :]
    if layer.collective:
        size, ranks = batch.pop(axis), collectives.axis_size(layer.axis_name)
        batch.insert(0, size // ranks if layer.collective == "scatter" else size * ranks)
    return jnp.moveaxis(y.reshape(*batch, y.shape[1]), 0, axis).astype(x.dtype)


def _merge(x: jax.Array, batch_axes: int, axis: int) -> jax.Array:
    """Merges the leading axes into one, with `axis` varying slowest."""
    return jnp.moveaxis(x, axis, 0).reshape(math.prod(x.shape[:batch_axes]), *x.shape[batch_axes:])


def _scale_of_rows(
    scale: jax.Array, quantizer: Quantizer, shape: blocks.Shape, axis: int
) -> jax.Array:
    """Merges the batch axes of per-row scales as x's are merged."""
    block = blocks.block_shape(quantizer, (2, shape[-1]), -1)
    if scale.size == 1 or block[0] > 1:
        return scale
    if scale.shape[: len(shape) - 1] != shape[:-1]:
        raise AscendError(
            f"x_scale has shape {scale.shape}, but {quantizer.granularity!r} scales for x {shape} "
            f"are {blocks.scale_shape(quantizer, shape, -1)}. Pass those, or one number."
        )
    return _merge(scale, len(shape) - 1, axis)


def _row_axis(layer: Layer, axis: int, shape: blocks.Shape) -> int:
    """The checked, non-negative batch axis that the collective works on."""
    if len(shape) < (2 if layer.collective else 1):
        expected = "(m, ..., k), with a batch axis" if layer.collective else "(..., k)"
        raise AscendError(f"x has shape {shape}; this layer takes {expected}.")
    if layer.collective is None:
        return 0
    argument = f"{layer.collective}_axis"
    position = static_int(argument, axis, -len(shape), len(shape) - 1) % len(shape)
    if position == len(shape) - 1:
        raise AscendError(
            f"{argument} is {axis}, the contracted axis of x {shape}; "
            f"use a batch axis, from 0 to {position - 1}."
        )
    size, ranks = shape[position], collectives.axis_size(layer.axis_name)
    if layer.collective == "scatter" and size % ranks:
        raise AscendError(
            f"x {shape} has {size} entries on scatter_axis {axis}, which is not divisible by the "
            f"{ranks} ranks. Pad that axis with zeros to {size + -size % ranks}, or use another.",
            INVALID_ARGUMENT,
        )
    return position


def _weights(w: Any, quantizer: Quantizer | None, x_shape: blocks.Shape) -> tuple[Any, int]:
    """The checked weights, and their n."""
    w = w if isinstance(w, QuantizedArray) else float_array(w, "w")
    if len(w.shape) != 2:
        raise AscendError(f"w has shape {w.shape}; pass one (k, n) matrix, or vmap over a stack.")
    k, n = w.shape
    fix = "w is (k, n), so transpose one that is stored (n, k)"
    if isinstance(w, QuantizedArray):
        w = _quantized_weights(w, quantizer, x_shape[-1])
        k, n = w.shape[w.axis], w.shape[-3 - w.axis]
        fix = "Quantize w along its k: axis=0 if it is stored (k, n)"
    if k != x_shape[-1]:
        raise AscendError(
            f"k differs: x {x_shape} has {x_shape[-1]} and w {w.shape} has {k}. {fix}.",
            INVALID_ARGUMENT,
        )
    return w, n


def _quantized_weights(w: QuantizedArray, wanted: Quantizer | None, k: int) -> QuantizedArray:
    check_intact(w, "w")
    found = w.quantizer.format, w.quantizer.granularity
    if wanted is not None and found != (wanted.format, wanted.granularity):
        raise AscendError(
            f"w is quantized as {found}, but recipe.w is {(wanted.format, wanted.granularity)}. "
            "Quantize w with recipe.w, or use Recipe(recipe.x, None) to take it as it is."
        )
    # One scale fits either way, so people leave a per-tensor array's axis at its default.
    if w.quantizer.granularity != "tensor" or w.axis != -1 or w.shape[0] != k:
        return w
    if w.shape[0] == w.shape[1] > 1:
        raise AscendError(
            "w is square and was quantized per tensor with axis=-1, so its k is unclear. Store it "
            "(k, n), transposing it if need be, and quantize it with axis=0."
        )
    return dataclasses.replace(w, axis=-2, k=k)
