"""Reads the scales and zero points that users bring: a checkpoint's, or static ones."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.arguments import Array, is_known, scale_array
from ascendjax._src.errors import bad_argument, renaming
from ascendjax._src.formats.codecs import codes_from_bytes
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.quantization.blocks import Shape
from ascendjax._src.quantization.default_axis import is_square, read_axis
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
    scale: object, zero_point: object, prefix: str, x: Array, quantizer: Quantizer, axis: int | None
) -> Static | None:
    """The arguments `<prefix>scale` and `<prefix>zero_point`, if they are given.

    Call it outside jit, where values can be seen. `axis` is None where the user stated none.
    """
    if scale is None and zero_point is None:
        return None
    zeros = read_zero_point(zero_point, f"{prefix}zero_point", quantizer)
    if scale is None:
        complaint = f"is given without {prefix}scale; give both, or neither for dynamic ones."
        raise bad_argument(f"{prefix}zero_point", complaint)
    static = Static(scale_array(scale, f"{prefix}scale"), zeros)
    if axis is None:
        check_fits_one_axis(static, prefix, quantizer, x.shape)
    if _zero_scale_meets_data(static.scale, x, quantizer, read_axis(axis, x.shape)[0]):
        raise bad_argument(
            f"{prefix}scale",
            "holds 0, which would turn every value under it into 0. Give a positive scale, such "
            "as quantizer.scale_for(amax) for an amax above 0.",
        )
    return static


def static_grids(
    static: Static, quantizer: Quantizer, shape: Shape, axis: int
) -> tuple[jax.Array, jax.Array | None]:
    """The scales and the zero points, each as a grid."""
    scales = static_grid(static.scale, quantizer, shape, axis)
    if static.zero_point is None:
        return scales, None
    with renaming(scale="zero_point"):
        return scales, static_grid(static.zero_point, quantizer, shape, axis)


def check_fits_one_axis(given: Static, prefix: str, quantizer: Quantizer, shape: Shape) -> None:
    """Refuses flat per-channel scales or zero points for a square matrix of no stated axis."""
    if tiling_of(quantizer.granularity) != PER_LINE or not is_square(shape):
        return
    for name, array in given._asdict().items():
        if array is not None and array.shape == shape[:-1]:
            columns = "pass axis=-2"
            if prefix:
                columns = "divide x by them first: a 'channel' scale cannot vary along k"
            raise bad_argument(
                prefix + name,
                f"has shape {array.shape}, which fits either axis of a square matrix. If there is "
                f"one for each row, pass shape {(*shape[:-1], 1)}. If one for each column, "
                f"{columns}.",
            )


def _zero_scale_meets_data(scale: Array, x: Array, quantizer: Quantizer, axis: int) -> bool:
    """Whether a scale is known to be 0 on a block that is known to hold more than zeros."""
    tiling = tiling_of(quantizer.granularity)
    if tiling.powers_of_two or not (is_known(scale) and is_known(x)):
        return False
    is_zero = np.abs(np.asarray(scale).astype(np.float32)) < exact.LEAST_NORMAL
    if not is_zero.any():
        return False
    grid = tiling.grid_shape(x.shape, axis)
    if is_zero.size not in (1, math.prod(grid)):
        return False  # Reading it as a grid will refuse it.
    is_zero = np.resize(is_zero, grid)
    nonzero = np.nonzero(np.asarray(x).astype(np.float32))
    block = tiling.block_in(x.shape, axis)
    return bool(is_zero[tuple(i // size for i, size in zip(nonzero, block, strict=True))].any())
