"""How a device lays matrices out in memory: 4-bit codes and FRACTAL_NZ.

Only bytes are moved. JAX input gives JAX output, and NumPy or torch input gives NumPy output.
"""

from typing import cast

import ml_dtypes
import numpy as np

from ascendjax._src.arguments import is_known
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.formats.tiles import fractal_nz_shape, untile
from ascendjax._src.host_arrays import from_torch
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.nibbles import SameKind, pack_nibbles, unpack_nibbles


@on_any_mesh()
def pack_fp4(codes: SameKind) -> SameKind:
    """Packs E2M1 codes two to a byte along the last axis, the even index in the low nibble.

    Args:
        codes: `(..., 2 * n)`, float4_e2m1fn.

    Returns:
        `(..., n)` uint8. There is no gradient.

    Examples:
        >>> codes = aj.encode(np.float32([0.5, -6]), "float4_e2m1fn", saturate=True)
        >>> hex(aj.aclnn.pack_fp4(codes)[0])
        '0xf1'
    """
    codes = _checked_array(codes, "codes")
    if codes.dtype != ml_dtypes.float4_e2m1fn or codes.ndim == 0 or codes.shape[-1] % 2:
        raise AscendError(
            f"codes is {codes.dtype}{list(codes.shape)}; packing takes float4_e2m1fn with an even "
            "last axis. Use encode first, and pad an odd axis with a zero."
        )
    return pack_nibbles(codes)


@on_any_mesh()
def unpack_fp4(packed: SameKind) -> SameKind:
    """The inverse of `pack_fp4`: `(..., n)` uint8 to `(..., 2 * n)` float4_e2m1fn.

    Examples:
        >>> aj.decode(aj.aclnn.unpack_fp4(np.uint8([0xF1]))).tolist()
        [0.5, -6.0]
    """
    packed = _checked_array(packed, "packed")
    if packed.dtype != np.uint8 or packed.ndim == 0:
        raise AscendError(
            f"packed is {packed.dtype}{list(packed.shape)}; pass uint8 with at least one axis."
        )
    return unpack_nibbles(packed, ml_dtypes.float4_e2m1fn)


@on_any_mesh()
def pack_int4(codes: SameKind) -> SameKind:
    """Packs int4 codes eight to an int32 along the last axis, element i in bits 4i to 4i + 3.

    Args:
        codes: `(..., 8 * n)`, int4. Outside `jit`, any signed integers from -8 to 7 are accepted.

    Returns:
        `(..., n)` int32. Its bytes hold two codes each, the even index in the low nibble.

    Examples:
        >>> hex(aj.aclnn.pack_int4(np.int8([1, 2, 3, 4, 5, -8, -1, 7]))[0])
        '0x7f854321'
    """
    codes = _checked_array(codes, "codes")
    if codes.dtype.kind == "i" and is_known(codes):
        if ((codes < -8) | (codes > 7)).any():
            raise AscendError(
                f"codes runs from {codes.min()} to {codes.max()}, but int4 holds -8 to 7. "
                "Subtract 8 from unsigned codes, or use encode to saturate."
            )
        codes = codes.astype(ml_dtypes.int4)
    if codes.dtype != ml_dtypes.int4 or codes.ndim == 0 or codes.shape[-1] % 8:
        raise AscendError(
            f"codes is {codes.dtype}{list(codes.shape)}; packing takes int4 with a last axis that "
            "is a multiple of 8. Use encode or astype first, and pad the axis with zeros."
        )
    return pack_nibbles(codes).copy().view(np.int32)


@on_any_mesh()
def unpack_int4(packed: SameKind) -> SameKind:
    """The inverse of `pack_int4`: `(..., n)` int32 to `(..., 8 * n)` int4.

    It also takes the same bytes as int8 or uint8, with two codes in each.

    Examples:
        >>> aj.decode(aj.aclnn.unpack_int4(np.uint8([0xF1]))).tolist()
        [1.0, -1.0]
    """
    packed = _checked_array(packed, "packed")
    if packed.dtype not in (np.int32, np.int8, np.uint8) or packed.ndim == 0:
        raise AscendError(
            f"packed is {packed.dtype}{list(packed.shape)}; pass int32, int8 or uint8 with at "
            "least one axis."
        )
    return unpack_nibbles(packed.copy().view(np.uint8), ml_dtypes.int4)


@on_any_mesh()
def pack_fractal_nz(matrix: SameKind) -> SameKind:
    """Lays a matrix out as FRACTAL_NZ: `nz[j // c, i // 16, i % 16, j % c] = matrix[i, j]`.

    Args:
        matrix: `(..., rows, columns)` as stored. c is 32, 16 or 8 for elements of 8, 16 or 32 bits.

    Returns:
        `(..., ceil(columns / c), ceil(rows / 16), 16, c)`, padded with zeros.

    Examples:
        >>> aj.aclnn.pack_fractal_nz(np.ones((20, 40), np.int8)).shape
        (2, 2, 16, 32)
    """
    matrix = _checked_array(matrix, "matrix")
    xp = matrix.__array_namespace__()
    *batch, column_tiles, row_tiles, height, width = fractal_nz_shape(matrix.shape, matrix.dtype)
    rows, columns = matrix.shape[-2:]
    padding = [(0, 0)] * len(batch) + [
        (0, row_tiles * height - rows),
        (0, column_tiles * width - columns),
    ]
    tiles = xp.pad(matrix, padding).reshape(*batch, row_tiles, height, column_tiles, width)
    return xp.moveaxis(tiles, -2, -4).copy()


@on_any_mesh()
def unpack_fractal_nz(nz: SameKind, shape: tuple[int, int]) -> SameKind:
    """The inverse of `pack_fractal_nz`. `shape` is the matrix's `(rows, columns)` as stored.

    32-bit elements may also be in tiles of 16 x 16, as in the output of the matrix unit.

    Examples:
        >>> nz = aj.aclnn.pack_fractal_nz(np.ones((20, 40), np.int8))
        >>> aj.aclnn.unpack_fractal_nz(nz, (20, 40)).shape
        (20, 40)
    """
    nz = _checked_array(nz, "nz")
    if np.shape(shape) != (2,):
        raise AscendError(f"shape is {shape!r}; pass the matrix's (rows, columns).")
    rows, columns = (static_int("shape", size, 0) for size in shape)
    return untile(nz, rows, columns)


def _checked_array(x: SameKind, argument: str) -> SameKind:
    x = cast(SameKind, from_torch(x, argument))
    if not hasattr(x, "__array_namespace__"):
        raise AscendError(f"{argument} is a {type(x).__name__}; pass a NumPy, JAX or torch array.")
    return x
