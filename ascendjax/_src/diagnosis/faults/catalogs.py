"""Catalogs of common mistakes, which several families of faults share.

There are three: casts that lose precision or range, other orders of a matrix in memory
(`MemoryLayout`), and wrong indices along one axis (`IndexRule`).
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.diagnosis.call_data import IndexMap
from ascendjax._src.diagnosis.wording import format_list, format_range, plural
from ascendjax._src.formats.table import storage_dtype, ulp
from ascendjax._src.verification.intervals import round_to

ArrayFn = Callable[[np.ndarray], np.ndarray]
HALF_TYPES = "bfloat16", "float16"
# Rounding modes other than "to nearest even". Each rounds to a whole number.
ROUNDING_MODES: dict[str, ArrayFn] = {
    "toward zero": np.trunc,
    "with ties away from zero": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "with ties upward": lambda x: np.floor(x + 0.5),
    "downward": np.floor,
    "upward": np.ceil,
    "away from zero": lambda x: np.copysign(np.ceil(np.abs(x)), x),
    "to odd": lambda x: np.where(x == np.trunc(x), x, 2 * np.floor(x / 2) + 1),
}

TILE_SIZES = (8, 16, 32, 64, 128, 256, 512)
_NZ_HEIGHT = 16

# The orders of the axes (tile row, row, tile column, column) in memory. The second value is
# `MemoryLayout.is_rearrangement`.
_TILE_ORDERS = {
    (0, 2, 1, 3): ("tile by tile", False),
    (2, 0, 1, 3): ("tile by tile, down the columns", False),
    (0, 2, 3, 1): ("tile by tile, each tile transposed (FRACTAL_ZN)", True),
    (2, 0, 3, 1): ("tile by tile, down the columns, each tile transposed", True),
    (0, 3, 2, 1): ("with each tile transposed in place", True),
    (2, 1, 0, 3): ("with the grid of tiles transposed", True),
}

_POWERS_OF_TWO = tuple(2**power for power in range(10))


class Narrowing(NamedTuple):
    """A cast that loses precision.

    Attributes:
        description: completes the sentence "the value is ...".
        function: the cast. It returns float32.
        dtype: the name of the type that it casts to, or None if it only shortens the fraction.
    """

    description: str
    function: ArrayFn
    dtype: str | None = None


class MemoryLayout(NamedTuple):
    """An order of a matrix's elements in memory. Both maps use row-major flat indices.

    Attributes:
        name: completes the sentence "the matrix is stored ...".
        address: maps each element to its address in this order.
        element: maps each address to the element that is there, or to -1 for padding.
        is_rearrangement: whether the name also completes "the matrix is read ...", as "transposed"
            does. Other names need "read as if stored ...".
        is_transpose: whether this is the plain transpose of a matrix.
    """

    name: str
    address: IndexMap
    element: IndexMap
    is_rearrangement: bool = False
    is_transpose: bool = False


class IndexRule(NamedTuple):
    """A mistake in which the kernel uses another index in place of the index i.

    Attributes:
        formula: that other index for a finding, in terms of "{i}", or "" if it has no short form.
        note: the rule in words, if the formula needs them.
        apply: the map of indices. An index outside the axis reads as zero.
        is_local: whether it is likely to affect a single tile, as a stale buffer does.
        changes_rate: whether the index is divided or multiplied, as with a wrong block size.
        swaps_neighbours: whether it exchanges each even index with the next odd one.
    """

    formula: str
    note: str
    apply: IndexMap
    is_local: bool = False
    changes_rate: bool = False
    swaps_neighbours: bool = False

    def describe(self, noun: str, letter: str) -> tuple[str, str]:
        """Returns the correct and the wrong index in words: "row i", and "row i + 1 (a note)"."""
        if not self.formula:
            return f"{noun} {letter}", f"another {noun} ({self.note})"
        note = f" ({self.note})" if self.note else ""
        return f"{noun} {letter}", f"{noun} {self.formula.format(i=letter)}{note}"


def narrowings() -> list[Narrowing]:
    """Returns the casts that a kernel is likely to make by mistake."""
    float8_types = "float8_e4m3fn", "float8_e5m2"
    return [
        *roundings_to_half(),
        *(Narrowing(f"truncated to {x}", round_in_mode(x, "toward zero"), x) for x in HALF_TYPES),
        Narrowing(
            "truncated to 11 significant bits (19 bits in all)", _round_to_bits(11, np.trunc)
        ),
        Narrowing("rounded to 11 significant bits (TF32)", _round_to_bits(11, np.rint)),
        Narrowing("rounded to 12 significant bits (HF32)", _round_to_bits(12, np.rint)),
        *(Narrowing(f"rounded to {x}", saturating(x), x) for x in float8_types),
    ]


def roundings_to_half() -> list[Narrowing]:
    """Returns the usual roundings to the 16-bit float types."""
    return [Narrowing(f"rounded to {x}", round_to_nearest(x), x) for x in HALF_TYPES]


def round_to_nearest(name: str) -> ArrayFn:
    """Returns the function that rounds to the nearest value of a type, and gives float32."""
    dtype = storage_dtype(name)
    return lambda x: round_to(x.astype(np.float32), dtype)


def round_in_mode(name: str, mode: str) -> ArrayFn:
    """Returns the function that rounds to a float type in one of the `ROUNDING_MODES`."""

    def rounded(x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64)
        unit = ulp(np.abs(x), name)
        return np.where(np.isfinite(x), ROUNDING_MODES[mode](x / unit) * unit, x).astype(np.float32)

    return rounded


def saturating(name: str) -> ArrayFn:
    """Returns the function that rounds to a float type, and saturates at its largest value."""
    largest = float(ml_dtypes.finfo(storage_dtype(name)).max)
    return lambda x: round_to_nearest(name)(np.clip(x, -largest, largest))


def flushing(name: str) -> ArrayFn:
    """Returns the function that replaces the subnormals of a float type by zero."""
    least = float(ml_dtypes.finfo(storage_dtype(name)).smallest_normal)
    return lambda x: x * ~(np.abs(x) < least)


def clipped(bits: int) -> ArrayFn:
    """Returns the function that saturates as a signed integer of this width does."""
    return lambda x: np.clip(x, -(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1).astype(x.dtype)


def wrapped(bits: int) -> ArrayFn:
    """Returns the function that wraps around as a signed integer of this width does."""
    half = 2.0 ** (bits - 1)
    return lambda x: ((x.astype(np.float64) + half) % (2 * half) - half).astype(x.dtype)


def plain_layouts(rows: int, columns: int, itemsize: int) -> Iterator[MemoryLayout]:
    """Yields the transpose, and FRACTAL_NZ with the usual strip width and with others."""
    if rows == 1 or columns == 1:
        return
    yield reordered("transposed", (rows, columns), (1, 0), is_rearrangement=True)
    padded = -(-rows // _NZ_HEIGHT) * _NZ_HEIGHT
    for width in dict.fromkeys((32 // itemsize, 16, 32, 8, 64)):
        if width >= columns:
            continue
        for height in dict.fromkeys((padded, rows)):
            name = f"in FRACTAL_NZ order (strips of {width} columns)"
            yield _in_strips(rows, columns, height, width, name)


def tiled_layouts(rows: int, columns: int, sizes: tuple[int, ...]) -> Iterator[MemoryLayout]:
    """Yields layouts that store the matrix in tiles, whose sides have these sizes."""
    for height, width in itertools.product(sizes, repeat=2):
        if rows % height or columns % width or (height, width) == (rows, columns):
            continue
        shape = rows // height, height, columns // width, width
        for axes, (how, is_rearrangement) in _TILE_ORDERS.items():
            yield reordered(f"{how}, in tiles of {height} x {width}", shape, axes, is_rearrangement)
        # Tiles that are numbered down the columns, and placed along the rows.
        grid = reordered("", shape[::2], (1, 0))
        name = f"with its {height} x {width} tiles numbered down the columns"
        address = functools.partial(_moved_tiles, shape, grid.address)
        element = functools.partial(_moved_tiles, shape, grid.element)
        yield MemoryLayout(name, address, element)


def wrong_row_strides(rows: int, columns: int) -> Iterator[MemoryLayout]:
    """Yields layouts whose row stride is padded, taken from the other axis, or slightly off."""
    if rows <= 1:
        return
    aligned = [f(columns / tile) * tile for f in (math.ceil, math.floor) for tile in TILE_SIZES[:6]]
    others = rows, columns // 2, 2 * columns, *(columns + x for x in (1, -1, 8, 16, 32))
    for stride in dict.fromkeys((*aligned, *others)):
        if stride > 0 and stride != columns:
            yield with_row_stride(rows, columns, stride)


def with_row_stride(rows: int, columns: int, stride: int) -> MemoryLayout:
    """Returns the layout in which the rows start `stride` elements apart."""

    def element(flat: np.ndarray) -> np.ndarray:
        row = np.minimum(flat // stride, rows - 1)
        column = flat - row * stride
        return np.where(column < columns, row * columns + column, -1)

    name = f"with a row stride of {stride}, not {columns}"
    return MemoryLayout(name, lambda flat: flat // columns * stride + flat % columns, element)


def reordered(
    name: str, shape: tuple[int, ...], axes: tuple[int, ...], is_rearrangement: bool = False
) -> MemoryLayout:
    """Returns the layout of `matrix.reshape(shape).transpose(axes)`."""
    new_shape, inverse = tuple(shape[axis] for axis in axes), tuple(np.argsort(axes).tolist())
    address = functools.partial(_permuted, shape, axes)
    element = functools.partial(_permuted, new_shape, inverse)
    return MemoryLayout(name, address, element, is_rearrangement, is_transpose=axes == (1, 0))


def index_rules(
    size: int, widths: Iterable[int] = (), *, edges: bool = False
) -> Iterator[IndexRule]:
    """Yields the rules for an axis of this size, the simplest first.

    Args:
        widths: tile widths to try besides the powers of two.
        edges: whether to try more ways in which a shift can treat the ends of the axis.
    """
    if size < 2:
        return
    tiles = [x for x in dict.fromkeys((*_POWERS_OF_TWO, *widths, size // 2)) if 0 < x < size]
    yield IndexRule("0", "the first is used for all", lambda i: 0 * i, is_local=True)
    yield IndexRule(f"{size - 1}", "the last is used for all", lambda i: 0 * i + size - 1)
    for width in tiles[1:]:
        note = f"the first {width} are repeated, as if the tile's offset were missing"
        yield IndexRule(
            f"{{i}} % {width}", note, functools.partial(_modulo, width), is_local=width >= 16
        )
    for width in tiles:
        yield from _shifts(size, -width, edges)
        yield from _shifts(size, width, edges)
    yield IndexRule(f"{size - 1} - {{i}}", "the order is reversed", lambda i: size - 1 - i)
    for width in tiles:
        if size % (2 * width) == 0 or width == 1:
            note = f"neighbouring groups of {width} are swapped"
            if width == 1:
                note = "neighbours are swapped"
            swap = functools.partial(_swap_runs, width=width, size=size)
            yield IndexRule(f"{{i}} ^ {width}", note, swap, swaps_neighbours=width == 1)
        if width > 1:
            yield from _within_runs(size, width)
    yield IndexRule("{i} // 2", "the index grows too slowly", lambda i: i // 2, changes_rate=True)
    yield IndexRule("{i} // 4", "the index grows too slowly", lambda i: i // 4, changes_rate=True)
    note = "the index grows too fast"
    yield IndexRule(
        "2 * {i}", f"{note}, and wraps around", lambda i: 2 * i % size, changes_rate=True
    )
    yield IndexRule("2 * {i}", note, lambda i: np.minimum(2 * i, size - 1), changes_rate=True)


def describe_index_map(
    noun: str, letter: str, positions: np.ndarray, sources: np.ndarray, size: int
) -> str:
    """Describes rows or columns at `positions` whose values belong at `sources`."""
    if len(np.unique(np.diff(sources) - np.diff(positions))) > 1 or np.ptp(sources - positions):
        for rule in index_rules(size, _divisors(size)):
            if np.array_equal(rule.apply(positions), sources):
                return "{} holds the values of {}".format(*rule.describe(noun, letter))
        shift = (sources - positions) % size
        if not np.ptp(shift):
            by = int(shift[0]) if 2 * shift[0] <= size else int(shift[0]) - size
            other = f"{noun} {letter} {'-' if by < 0 else '+'} {abs(by)}"
            return f"{noun} {letter} holds the values of {other}, wrapping around"
        for count in _divisors(size):
            if np.array_equal(
                positions % (size // count) * count + positions // (size // count), sources
            ):
                return f"the {plural(noun)} have the order 0, {count}, {2 * count}, ..."
    breaks = np.flatnonzero((np.diff(positions) != 1) | (np.diff(sources) != 1)) + 1
    moves = []
    for here, there in zip(np.split(positions, breaks), np.split(sources, breaks), strict=True):
        to, of = (format_range(noun, int(x[0]), int(x[-1]) + 1) for x in (here, there))
        moves.append(f"{to} {'holds' if len(here) == 1 else 'hold'} the values of {of}")
    return format_list(moves)


def _round_to_bits(bits: int, rounding: ArrayFn) -> ArrayFn:
    """Returns the function that rounds to `bits` significant bits, with float32's range."""

    def rounded(x: np.ndarray) -> np.ndarray:
        fraction, exponent = np.frexp(x)
        return np.ldexp(rounding(fraction * 2**bits), exponent - bits).astype(np.float32)

    return rounded


def _permuted(shape: tuple[int, ...], axes: tuple[int, ...], flat: np.ndarray) -> np.ndarray:
    index = np.unravel_index(flat % math.prod(shape), shape)
    return np.ravel_multi_index([index[axis] for axis in axes], [shape[axis] for axis in axes])


def _in_strips(rows: int, columns: int, height: int, width: int, name: str) -> MemoryLayout:
    """Returns the layout with strips of `width` columns, each padded to `height` rows."""

    def address(flat: np.ndarray) -> np.ndarray:
        row, column = np.divmod(flat, columns)
        return (column // width * height + row) * width + column % width

    def element(flat: np.ndarray) -> np.ndarray:
        strip, row = np.divmod(flat // width, height)
        column = strip * width + flat % width
        return np.where((row < rows) & (column < columns), row * columns + column, -1)

    return MemoryLayout(name, address, element)


def _moved_tiles(shape: tuple[int, ...], move: IndexMap, flat: np.ndarray) -> np.ndarray:
    down, row, across, column = np.unravel_index(flat % math.prod(shape), shape)
    down, across = np.divmod(move(down * shape[2] + across), shape[2])
    return np.ravel_multi_index((down, row, across, column), shape)


def _modulo(width: int, i: np.ndarray) -> np.ndarray:
    return i % width


def _swap_runs(i: np.ndarray, width: int, size: int) -> np.ndarray:
    other = i + np.where(i // width % 2, -width, width)
    return np.where(other < size, other, i)


def _shifts(size: int, by: int, edges: bool) -> Iterator[IndexRule]:
    """Yields the rules that add `by` to the index. They differ at the ends of the axis."""

    def shift_inside(i: np.ndarray) -> np.ndarray:
        return np.where((i + by >= 0) & (i + by < size), i + by, i)

    width = abs(by)
    formula = f"{{i}} {'-' if by < 0 else '+'} {width}"
    stale = ", as if a buffer held old data" if by <= -16 else ""
    is_local = width == 1 or width >= 16
    yield IndexRule(formula, f"modulo {size}{stale}", lambda i: (i + by) % size, is_local)
    yield IndexRule(formula, f"if that index exists{stale}", shift_inside)
    if edges:
        yield IndexRule(formula, "with zeros past the end", lambda i: i + by)
    if edges and 1 < width <= 32:
        yield IndexRule(
            formula, "limited to the valid indices", lambda i: np.clip(i + by, 0, size - 1)
        )


def _within_runs(size: int, width: int) -> Iterator[IndexRule]:
    """Yields the rules that act on each run of `width` consecutive indices."""
    note = f"one is used for each group of {width}"
    yield IndexRule(
        f"{{i}} // {width} * {width}", note, lambda i: i // width * width, changes_rate=True
    )
    if width == 2:
        yield IndexRule(
            "{i} | 1", "each odd index is also used for the even one before it", lambda i: i | 1
        )
    if width >= 16:
        note = "the tile's number is used as the index"
        yield IndexRule(f"{{i}} // {width}", note, lambda i: i // width, changes_rate=True)
    if size % width or width < 4:
        return
    note = f"the order is reversed within each group of {width}"
    yield IndexRule("", note, lambda i: i + width - 1 - 2 * (i % width))
    half = width // 2
    if width in (8, 16, 32, 64, size // 2):
        note = f"the halves of each group of {width} are interleaved"
        yield IndexRule("", note, lambda i: i - i % width + i % width // 2 + i % 2 * half)
        note = f"within each group of {width}, the even indices come before the odd ones"
        yield IndexRule("", note, lambda i: i - i % width + i % half * 2 + i % width // half)


def _divisors(size: int) -> list[int]:
    return [x for x in range(2, min(size, 1025)) if size % x == 0]
