"""Other orders in which a matrix can lie in memory. They serve operands, scales and the output."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import IndexMap

TILES = (8, 16, 32, 64, 128, 256, 512)
_NZ_HEIGHT = 16


class Layout(NamedTuple):
    """An order of a matrix's elements. Both maps work on row-major flat indices.

    Attributes:
        name: completes "the matrix is stored ...".
        address: where each element lies in this order.
        element: which element lies at each address, or -1 for padding.
    """

    name: str
    address: IndexMap
    element: IndexMap


def _permuted(shape: tuple[int, ...], axes: tuple[int, ...], flat: np.ndarray) -> np.ndarray:
    index = np.unravel_index(flat % math.prod(shape), shape)
    return np.ravel_multi_index([index[axis] for axis in axes], [shape[axis] for axis in axes])


def reordered(name: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> Layout:
    """The order of `matrix.reshape(shape).transpose(axes)`."""
    back = tuple(shape[axis] for axis in axes), tuple(np.argsort(axes).tolist())
    return Layout(
        name, functools.partial(_permuted, shape, axes), functools.partial(_permuted, *back)
    )


def _in_strips(rows: int, columns: int, height: int, width: int, name: str) -> Layout:
    """Strips of `width` columns one after another, each padded to `height` rows."""

    def address(flat: np.ndarray) -> np.ndarray:
        row, column = np.divmod(flat, columns)
        return (column // width * height + row) * width + column % width

    def element(flat: np.ndarray) -> np.ndarray:
        strip, row = np.divmod(flat // width, height)
        column = strip * width + flat % width
        return np.where((row < rows) & (column < columns), row * columns + column, -1)

    return Layout(name, address, element)


def pitched(rows: int, columns: int, pitch: int) -> Layout:
    """Rows that start `pitch` elements apart."""

    def element(flat: np.ndarray) -> np.ndarray:
        row = np.minimum(flat // pitch, rows - 1)
        column = flat - row * pitch
        return np.where(column < columns, row * columns + column, -1)

    name = f"with a row stride of {pitch}, not {columns}"
    return Layout(name, lambda flat: flat // columns * pitch + flat % columns, element)


def plain_layouts(rows: int, columns: int, itemsize: int) -> Iterator[Layout]:
    """The transpose, and FRACTAL_NZ with the strips that these elements have, and with others."""
    if rows == 1 or columns == 1:
        return
    yield reordered("transposed", (rows, columns), (1, 0))
    padded = -(-rows // _NZ_HEIGHT) * _NZ_HEIGHT
    for width in dict.fromkeys((32 // itemsize, 16, 32, 8, 64)):
        for height in dict.fromkeys((padded, rows)) if width < columns else ():
            name = f"in FRACTAL_NZ order (strips of {width} columns)"
            yield _in_strips(rows, columns, height, width, name)


def pitches(rows: int, columns: int) -> Iterator[Layout]:
    """The row strides that come from padding, from the other axis or from being off by one."""
    aligned = [f(columns / tile) * tile for f in (math.ceil, math.floor) for tile in TILES[:6]]
    others = rows, columns // 2, 2 * columns, *(columns + x for x in (1, -1, 8, 16, 32))
    for pitch in dict.fromkeys((*aligned, *others)) if rows > 1 else ():
        if pitch > 0 and pitch != columns:
            yield pitched(rows, columns, pitch)


_TILE_ORDERS = {
    (0, 2, 1, 3): "tile by tile",
    (2, 0, 1, 3): "tile by tile, down the columns",
    (0, 2, 3, 1): "tile by tile, each tile transposed (FRACTAL_ZN)",
    (2, 0, 3, 1): "tile by tile, down the columns, each tile transposed",
    (0, 3, 2, 1): "with each tile transposed in place",
    (2, 1, 0, 3): "with the grid of tiles transposed",
}


def tilings(rows: int, columns: int, sizes: tuple[int, ...]) -> Iterator[Layout]:
    """Orders that go by tiles whose sides have these sizes."""
    for height, width in itertools.product(sizes, repeat=2):
        if rows % height or columns % width or (height, width) == (rows, columns):
            continue
        shape = rows // height, height, columns // width, width
        for axes, how in _TILE_ORDERS.items():
            yield reordered(f"{how}, in tiles of {height} x {width}", shape, axes)
        # Tiles that are numbered down the columns, and placed along the rows.
        grid = reordered("", shape[::2], (1, 0))
        name = f"with its {height} x {width} tiles numbered down the columns"
        moves = (functools.partial(_moved_tiles, shape, x) for x in grid[1:])
        yield Layout(name, *moves)


def _moved_tiles(shape: tuple[int, ...], move: IndexMap, flat: np.ndarray) -> np.ndarray:
    down, row, across, column = np.unravel_index(flat % math.prod(shape), shape)
    down, across = np.divmod(move(down * shape[2] + across), shape[2])
    return np.ravel_multi_index((down, row, across, column), shape)
