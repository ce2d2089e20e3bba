"""Reads the scales and zero points that users bring: a checkpoint's, or static ones."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.arguments import Array, is_known, scale_array
from ascendjax._src.errors import bad_argument, renaming, warn
from ascendjax._src.formats.decode import codes_from_bytes
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.quantization.blocks import Shape
from ascendjax._src.quantization.default_axis import is_square
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import PER_LINE, tiling_of

E8M0_DTYPES = (E8M0, "uint8")


class Static(NamedTuple):
    """What a user gives to quantize with, in place of what the data would give."""

    scale: Array
    zero_point: Array | None = None


def stored_scale(scale: Array, quantizer: Quantizer, shape: Shape, axis: int) -> jax.Array:
    """Checks the scales of an array of `shape`, and lays them out as the operators take them."""
    granularity, tiling = quantizer.granularity, tiling_of(quantizer.granularity)
    expected, grid = tiling.stored_shape(shape, axis), tiling.grid_shape(shape, axis)
    if tiling.powers_of_two:
        if scale.dtype.name not in E8M0_DTYPES:
            complaint = f"is {scale.dtype}; MX scales are {E8M0} or its uint8 codes."
            raise bad_argument("scale", complaint)
        if scale.shape == grid:
            return tiling.from_grid(exact.opaque(jnp.array(scale)), axis)
        if scale.shape == expected:
            return codes_from_bytes(exact.opaque(jnp.array(scale)), FORMATS[E8M0])
    else:
        if not jnp.issubdtype(scale.dtype, jnp.floating) or scale.dtype.itemsize < 2:
            raise bad_argument("scale", f"is {scale.dtype}; {granularity!r} scales are float32.")
        spellings = [expected, grid]
        if tiling.per_tensor:
            spellings.append(())
        if tiling == PER_LINE:
            spellings.append(tuple(np.delete(grid, axis).tolist()))
        if scale.shape in spellings:
            return jnp.array(scale, jnp.float32).reshape(expected)
        if tiling.per_tensor and is_stack_of_scales(scale.shape, shape):
            return jnp.array(scale, jnp.float32)
    complaint = (
        f"has shape {scale.shape}, but {granularity!r} scales for shape {shape} with "
        f"contracted axis {axis} are {expected}. A ragged last block has a scale too; check axis."
    )
    if isinstance(granularity, tuple) and granularity[0] != granularity[1]:
        complaint += " A block's second size is the one along k, however the matrix is stored."
    raise bad_argument("scale", complaint)


def is_stack_of_scales(scale: Shape, shape: Shape) -> bool:
    """Whether these are per-tensor arrays stacked on leading axes, as vmap returns them."""
    stack = len(scale) - 1
    return scale == (*shape[:stack], 1) and stack < len(shape)


def static_grid(scale: Array, quantizer: Quantizer, shape: Shape, axis: int) -> jax.Array:
    """A static scale as a grid. One number serves every block."""
    tiling = tiling_of(quantizer.granularity)
    grid = tiling.grid_shape(shape, axis)
    whole = jnp.broadcast_to(scale.reshape(()), grid) if scale.size == 1 else scale
    stored = stored_scale(whole, quantizer, shape, axis)
    if not tiling.per_tensor:
        return tiling.to_grid(stored, shape, axis)
    if stored.size != math.prod(grid):
        complaint = f"has shape {scale.shape}, but a per-tensor scale is one number."
        raise bad_argument("scale", complaint)
    return stored.reshape(grid)


def read_zero_point(zero_point: object, argument: str, quantizer: Quantizer) -> Array | None:
    """A user's zero point in float32. An asymmetric quantizer needs one, and no other takes one."""
    if quantizer.symmetric:
        if zero_point is not None:
            fix = "Make it with symmetric=False, or leave the zero point out."
            raise bad_argument(argument, f"is given, but the quantizer is symmetric. {fix}")
        return None
    if zero_point is None:
        fix = "give one with the scale, as from quantizer.scale_and_zero_point_for."
        raise bad_argument(argument, f"is missing, but the quantizer has symmetric=False; {fix}")
    array = scale_array(zero_point, argument)
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if not (is_float or jnp.issubdtype(array.dtype, jnp.signedinteger)):
        raise bad_argument(
            argument,
            f"is {array.dtype}; pass signed integers or floats. The codes are signed, so take "
            f"{-FORMATS[quantizer.format].min:.0f} from the zero point of unsigned ones.",
        )
    return exact.widen(array) if isinstance(array, jax.Array) else array.astype(np.float32)


def read_static(
    scale: object, zero_point: object, prefix: str, x: Array, quantizer: Quantizer, axis: int
) -> Static | None:
    """The arguments `<prefix>scale` and `<prefix>zero_point`, if they are given.

    Call it outside jit, where values can be seen.
    """
    if scale is None and zero_point is None:
        return None
    zeros = read_zero_point(zero_point, f"{prefix}zero_point", quantizer)
    if scale is None:
        complaint = f"is given without {prefix}scale; give both, or neither for dynamic ones."
        raise bad_argument(f"{prefix}zero_point", complaint)
    return Static(_read_scale(scale, f"{prefix}scale", x, quantizer, axis), zeros)


def static_grids(
    static: Static, quantizer: Quantizer, shape: Shape, axis: int
) -> tuple[jax.Array, jax.Array | None]:
    """The scales and the zero points, each as a grid."""
    scales = static_grid(static.scale, quantizer, shape, axis)
    if static.zero_point is None:
        return scales, None
    with renaming(scale="zero_point"):
        return scales, static_grid(static.zero_point, quantizer, shape, axis)


def _read_scale(scale: object, argument: str, x: Array, quantizer: Quantizer, axis: int) -> Array:
    array, tiling = scale_array(scale, argument), tiling_of(quantizer.granularity)
    fits_either_axis = is_square(x.shape) and array.size > 1 and array.shape == x.shape[-1:]
    if tiling == PER_LINE and axis == -1 and fits_either_axis:
        warn(
            f"{argument} has shape {array.shape}, which fits either axis of a square matrix. It is "
            "read as one scale for each row, since a 'channel' scale cannot vary along k. "
            f"Pass shape {(*x.shape[:-1], 1)} to say that you mean rows."
        )
    if not tiling.powers_of_two and _zero_scale_meets_data(array, x, quantizer, axis):
        warn(
            f"{argument} holds 0, which turns every value under it into 0. Give a positive scale, "
            "such as quantizer.scale_for(amax) for an amax above 0."
        )
    return array


def _zero_scale_meets_data(scale: Array, x: Array, quantizer: Quantizer, axis: int) -> bool:
    """Whether a scale is known to be 0 on a block that is not known to hold only zeros."""
    if not is_known(scale):
        return False
    is_zero = np.asarray(scale).astype(np.float32) == 0
    if not is_zero.any():
        return False
    if not is_known(x):
        return True
    tiling = tiling_of(quantizer.granularity)
    grid = tiling.grid_shape(x.shape, axis)
    if is_zero.size not in (1, math.prod(grid)):
        return False  # Reading it as a grid will refuse it.
    is_zero = np.resize(is_zero, grid)
    nonzero = np.nonzero(np.asarray(x).astype(np.float32))
    block = tiling.block_in(x.shape, axis)
    return bool(is_zero[tuple(i // size for i, size in zip(nonzero, block, strict=True))].any())
