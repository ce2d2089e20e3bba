"""The tiles of FRACTAL_NZ. This file does not import JAX, so files can be read without it."""

import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.formats.table import FOUR_BIT
from ascendjax._src.nibbles import SameKind

_FRACTAL_ROWS = 16
_FRACTAL_ROW_BYTES = 32


def fractal_nz_shape(
    shape: tuple[int, ...], dtype: np.dtype, *, square: bool = False
) -> tuple[int, ...]:
    """Returns the FRACTAL_NZ shape of a `(..., rows, columns)` array.

    A tile's row is 32 bytes. With `square`, 32-bit elements are in the 16 x 16 tiles that the
    matrix unit outputs.
    """
    if len(shape) < 2 or dtype.itemsize > 4 or dtype.name in FOUR_BIT:
        raise AscendError(
            f"FRACTAL_NZ is defined for matrices of 8- to 32-bit elements, not {dtype}"
            f"{list(shape)}. Keep other arrays in plain row-major order."
        )
    *batch, rows, columns = shape
    width = _FRACTAL_ROW_BYTES // dtype.itemsize
    if square and dtype.itemsize == 4:
        width = _FRACTAL_ROWS
    return (*batch, -(-columns // width), -(-rows // _FRACTAL_ROWS), _FRACTAL_ROWS, width)


def untile(nz: SameKind, rows: int, columns: int) -> SameKind:
    """Returns the matrix that these tiles hold, without the padding."""
    xp = nz.__array_namespace__()
    expected = fractal_nz_shape((rows, columns), nz.dtype, square=nz.shape[-1:] == (_FRACTAL_ROWS,))
    column_tiles, row_tiles, height, width = expected
    if nz.shape[-4:] != expected:
        raise AscendError(
            f"nz has shape {nz.shape}, but a {nz.dtype} matrix of {rows} x {columns} is laid out "
            f"as {expected}. Check shape; a transposed weight is (n, k)."
        )
    padded = xp.moveaxis(nz, -4, -2).reshape(
        *nz.shape[:-4], row_tiles * height, column_tiles * width
    )
    return padded[..., :rows, :columns]
