"""How a device lays matrices out in memory: 4-bit codes and FRACTAL_NZ.

These only move bytes. JAX input gives JAX output, and NumPy or torch input gives NumPy output.
"""

from types import ModuleType
from typing import TypeVar, cast

import jax
import ml_dtypes
import numpy as np

from ascendjax._src.arguments import is_known
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.host_arrays import from_torch
from ascendjax._src.meshes import on_any_mesh

SameKind = TypeVar("SameKind", jax.Array, np.ndarray)

_FRACTAL_ROWS = 16
_FRACTAL_ROW_BYTES = 32


def _with_namespace(x: SameKind, argument: str) -> tuple[SameKind, ModuleType]:
    x = cast(SameKind, from_torch(x, argument))
    if not hasattr(x, "__array_namespace__"):
        raise AscendError(f"{argument} is a {type(x).__name__}; pass a NumPy, JAX or torch array.")
    return x, x.__array_namespace__()


@on_any_mesh()
def pack_fp4(codes: SameKind) -> SameKind:
    """Packs E2M1 codes two to a byte along the last axis, the even index in the low nibble.

    Args:
        codes: `(..., 2 * n)`, float4_e2m1fn.

    Returns:
        `(..., n)` uint8. There is no gradient.

    Example:
        >>> codes = aj.encode(np.float32([0.5, -6]), "float4_e2m1fn", saturate=True)
        >>> hex(aj.aclnn.pack_fp4(codes)[0])
        '0xf1'
    """
    codes, xp = _with_namespace(codes, "codes")
    if codes.dtype != ml_dtypes.float4_e2m1fn or codes.ndim == 0 or codes.shape[-1] % 2:
        raise AscendError(
            f"codes is {codes.dtype}{list(codes.shape)}; packing takes float4_e2m1fn with an even "
            "last axis. Use encode first, and pad an odd axis with a zero."
        )
    return _pack_nibbles(codes, xp)


def _pack_nibbles(codes: SameKind, xp: ModuleType) -> SameKind:
    # NumPy holds a 4-bit element in a byte, while JAX views it only as another 4-bit type.
    nibbles = codes.view(np.uint8) if xp is np else codes.view(ml_dtypes.uint4).astype(np.uint8)
    return (nibbles[..., 0::2] & 15) | (nibbles[..., 1::2] << 4)


@on_any_mesh()
def unpack_fp4(packed: SameKind) -> SameKind:
    """The inverse of `pack_fp4`: `(..., n)` uint8 to `(..., 2 * n)` float4_e2m1fn.

    Example:
        >>> aj.decode(aj.aclnn.unpack_fp4(np.uint8([0xF1]))).tolist()
        [0.5, -6.0]
    """
    packed, xp = _with_namespace(packed, "packed")
    if packed.dtype != np.uint8 or packed.ndim == 0:
        raise AscendError(
            f"packed is {packed.dtype}{list(packed.shape)}; pass uint8 with at least one axis."
        )
    return _unpack_nibbles(packed, ml_dtypes.float4_e2m1fn, xp)


def _unpack_nibbles(packed: SameKind, dtype: type, xp: ModuleType) -> SameKind:
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    nibbles = xp.stack([packed & 15, packed >> 4], axis=-1).reshape(shape)
    return (nibbles if xp is np else nibbles.astype(ml_dtypes.uint4)).view(dtype)


@on_any_mesh()
def pack_int4(codes: SameKind) -> SameKind:
    """Packs int4 codes eight to an int32 along the last axis, element i in bits 4i to 4i + 3.

    Args:
        codes: `(..., 8 * n)`, int4. Untraced, any signed integers from -8 to 7 will do.

    Returns:
        `(..., n)` int32. Its bytes hold two codes each, the even index in the low nibble.

    Example:
        >>> hex(aj.aclnn.pack_int4(np.int8([1, 2, 3, 4, 5, -8, -1, 7]))[0])
        '0x7f854321'
    """
    codes, xp = _with_namespace(codes, "codes")
    if codes.dtype.kind == "i" and is_known(codes):
        if ((codes < -8) | (codes > 7)).any():
            raise AscendError(
                f"codes runs from {codes.min()} to {codes.max()}, but int4 holds -8 to 7. "
                "Take 8 from unsigned codes, or use encode to saturate."
            )
        codes = codes.astype(ml_dtypes.int4)
    if codes.dtype != ml_dtypes.int4 or codes.ndim == 0 or codes.shape[-1] % 8:
        raise AscendError(
            f"codes is {codes.dtype}{list(codes.shape)}; packing takes int4 with a last axis that "
            "is a multiple of 8. Use encode or astype first, and pad the axis with zeros."
        )
    return _pack_nibbles(codes, xp).copy().view(np.int32)


@on_any_mesh()
def unpack_int4(packed: SameKind) -> SameKind:
    """The inverse of `pack_int4`: `(..., n)` int32 to `(..., 8 * n)` int4.

    It also takes the same bytes as int8 or uint8, with two codes in each.

    Example:
        >>> aj.decode(aj.aclnn.unpack_int4(np.uint8([0xF1]))).tolist()
        [1.0, -1.0]
    """
    packed, xp = _with_namespace(packed, "packed")
    if packed.dtype not in (np.int32, np.int8, np.uint8) or packed.ndim == 0:
        raise AscendError(
            f"packed is {packed.dtype}{list(packed.shape)}; pass int32, int8 or uint8 with at "
            "least one axis."
        )
    return _unpack_nibbles(packed.copy().view(np.uint8), ml_dtypes.int4, xp)


def fractal_nz_shape(
    shape: tuple[int, ...], dtype: np.dtype, *, square: bool = False
) -> tuple[int, ...]:
    """The FRACTAL_NZ shape of a `(..., rows, columns)` array.

    A tile's row is 32 bytes. With `square`, 32-bit elements are in the 16 x 16 tiles in which the
    matrix unit leaves its results.
    """
    if len(shape) < 2 or dtype.itemsize > 4 or dtype == ml_dtypes.float4_e2m1fn:
        raise AscendError(
            f"FRACTAL_NZ is defined for matrices of 8- to 32-bit elements, not {dtype}"
            f"{list(shape)}. Keep other arrays in plain row-major order."
        )
    *batch, rows, columns = shape
    width = (
        _FRACTAL_ROWS if square and dtype.itemsize == 4 else _FRACTAL_ROW_BYTES // dtype.itemsize
    )
    return (*batch, -(-columns // width), -(-rows // _FRACTAL_ROWS), _FRACTAL_ROWS, width)


@on_any_mesh()
def pack_fractal_nz(matrix: SameKind) -> SameKind:
    """Lays a matrix out as FRACTAL_NZ: `nz[j // c, i // 16, i % 16, j % c] = matrix[i, j]`.

    Args:
        matrix: `(..., rows, columns)` as stored. c is 32, 16 or 8 for elements of 8, 16 or 32 bits.

    Returns:
        `(..., ceil(columns / c), ceil(rows / 16), 16, c)`, padded with zeros.

    Example:
        >>> aj.aclnn.pack_fractal_nz(np.ones((20, 40), np.int8)).shape
        (2, 2, 16, 32)
    """
    matrix, xp = _with_namespace(matrix, "matrix")
    *batch, across, down, height, width = fractal_nz_shape(matrix.shape, matrix.dtype)
    rows, columns = matrix.shape[-2:]
    padding = [(0, 0)] * len(batch) + [(0, down * height - rows), (0, across * width - columns)]
    tiles = xp.pad(matrix, padding).reshape(*batch, down, height, across, width)
    return xp.moveaxis(tiles, -2, -4).copy()


@on_any_mesh()
def unpack_fractal_nz(nz: SameKind, shape: tuple[int, int]) -> SameKind:
    """The inverse of `pack_fractal_nz`. `shape` is the matrix's `(rows, columns)` as stored.

    32-bit elements may also be in tiles of 16 x 16, as the matrix unit leaves its results.

    Example:
        >>> nz = aj.aclnn.pack_fractal_nz(np.ones((20, 40), np.int8))
        >>> aj.aclnn.unpack_fractal_nz(nz, (20, 40)).shape
        (20, 40)
    """
    nz, xp = _with_namespace(nz, "nz")
    if np.shape(shape) != (2,):
        raise AscendError(f"shape is {shape!r}; pass the matrix's (rows, columns).")
    rows, columns = (static_int("shape", size, 0) for size in shape)
    expected = fractal_nz_shape((rows, columns), nz.dtype, square=nz.shape[-1:] == (_FRACTAL_ROWS,))
    across, down, height, width = expected
    if nz.shape[-4:] != expected:
        raise AscendError(
            f"nz has shape {nz.shape}, but a {nz.dtype} matrix of {rows} x {columns} is laid out "
            f"as {expected}. Check shape; a transposed weight is (n, k)."
        )
    padded = xp.moveaxis(nz, -4, -2).reshape(*nz.shape[:-4], down * height, across * width)
    return padded[..., :rows, :columns]
