"""Roundings and limits that a kernel may apply where it should not. All give float32.

Other orders in which a matrix can lie in memory. They serve operands, scales and the output.

The wrong indices that a kernel computes along one axis, and words for a map of indices.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.diagnosis.call_data import IndexMap, listed, plural, span
from ascendjax._src.formats.table import storage_dtype, ulp
from ascendjax._src.verification.intervals import round_to

Function = Callable[[np.ndarray], np.ndarray]
HALVES = "bfloat16", "float16"
MODES: dict[str, Function] = {
    "toward zero": np.trunc,
    "with ties away from zero": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "with ties upward": lambda x: np.floor(x + 0.5),
    "downward": np.floor,
    "upward": np.ceil,
    "away from zero": lambda x: np.copysign(np.ceil(np.abs(x)), x),
    "to odd": lambda x: np.where(x == np.trunc(x), x, 2 * np.floor(x / 2) + 1),
}


def nearest(name: str) -> Function:
    """The usual rounding to a type."""
    dtype = storage_dtype(name)
    return lambda x: round_to(x.astype(np.float32), dtype)


def directed(name: str, mode: str) -> Function:
    """One of the MODES of rounding to a float type."""

    def rounded(x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64)
        unit = ulp(np.abs(x), name)
        return np.where(np.isfinite(x), MODES[mode](x / unit) * unit, x).astype(np.float32)

    return rounded


def with_bits(bits: int, rounding: Function) -> Function:
    """A rounding to so many significant bits, with float32's range."""

    def rounded(x: np.ndarray) -> np.ndarray:
        fraction, exponent = np.frexp(x)
        return np.ldexp(rounding(fraction * 2**bits), exponent - bits).astype(np.float32)

    return rounded


def saturating(name: str) -> Function:
    """A rounding to a float type that stops at its largest value."""
    largest = float(ml_dtypes.finfo(storage_dtype(name)).max)
    return lambda x: nearest(name)(np.clip(x, -largest, largest))


def flushing(name: str) -> Function:
    """Replaces what is subnormal in a float type by zero."""
    least = float(ml_dtypes.finfo(storage_dtype(name)).smallest_normal)
    return lambda x: x * ~(np.abs(x) < least)


def clipped(bits: int) -> Function:
    """The saturation of a signed integer."""
    return lambda x: np.clip(x, -(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1).astype(x.dtype)


def wrapped(bits: int) -> Function:
    """The overflow of a signed integer."""
    half = 2.0 ** (bits - 1)
    return lambda x: ((x.astype(np.float64) + half) % (2 * half) - half).astype(x.dtype)


def narrowings() -> dict[str, Function]:
    """The ways to lose bits of a value, by words that complete "it is ..."."""
    found = {f"rounded to {name}": nearest(name) for name in HALVES}
    found |= {f"truncated to {name}": directed(name, "toward zero") for name in HALVES}
    found["cut to 11 significant bits (19 in all)"] = with_bits(11, np.trunc)
    found["rounded to 11 significant bits (TF32)"] = with_bits(11, np.rint)
    found["rounded to 12 significant bits (HF32)"] = with_bits(12, np.rint)
    return found | {f"rounded to {x}": saturating(x) for x in ("float8_e4m3fn", "float8_e5m2")}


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


_POWERS = tuple(2**power for power in range(10))


class Rule(NamedTuple):
    """Index i is taken for another.

    Attributes:
        formula: that other index, in terms of "{i}", or "" if only the note can say it.
        note: the rule in plain words, if the formula needs them.
        apply: the map. An index outside the axis stands for a zero.
        is_local: whether it is likely in a single tile, as when a buffer is stale.
    """

    formula: str
    note: str
    apply: IndexMap
    is_local: bool = False

    def words(self, noun: str, letter: str) -> tuple[str, str]:
        """ "row i", and "row i + 1 (a note)"."""
        if not self.formula:
            return f"{noun} {letter}", f"another {noun} ({self.note})"
        note = f" ({self.note})" if self.note else ""
        return f"{noun} {letter}", f"{noun} {self.formula.format(i=letter)}{note}"


def rules(size: int, widths: Iterable[int] = (), *, edges: bool = False) -> Iterator[Rule]:
    """The rules for an axis, the plainest first.

    Args:
        widths: tile widths to try beside the powers of two.
        edges: whether to tell apart the ways in which a shift can treat the axis's ends.
    """
    if size < 2:
        return
    tiles = [x for x in dict.fromkeys((*_POWERS, *widths, size // 2)) if 0 < x < size]
    yield Rule("0", "the first serves for all", lambda i: 0 * i, True)
    yield Rule(f"{size - 1}", "the last serves for all", lambda i: 0 * i + size - 1)
    for width in tiles[1:]:
        note = f"the first {width} serve again and again, as if a tile's offset were left out"
        yield Rule(f"{{i}} % {width}", note, lambda i, w=width: i % w, width >= 16)  # type: ignore[misc]
    for width in tiles:
        yield from _shifts(size, width, edges)
    yield Rule(f"{size - 1} - {{i}}", "the order is reversed", lambda i: size - 1 - i)
    for width in tiles:
        if size % (2 * width) == 0 or width == 1:
            note = (
                "neighbours are swapped" if width == 1 else f"runs of {width} are swapped in pairs"
            )
            yield Rule(f"{{i}} ^ {width}", note, lambda i, w=width: _swapped(i, w, size))  # type: ignore[misc]
        if width > 1:
            yield from _within_runs(size, width)
    for step in (2, 4):
        yield Rule(f"{{i}} // {step}", "it advances too slowly", lambda i, s=step: i // s)  # type: ignore[misc]
    yield Rule("2 * {i}", "it advances too fast, and wraps", lambda i: 2 * i % size)
    yield Rule("2 * {i}", "it advances too fast", lambda i: np.minimum(2 * i, size - 1))


def _swapped(i: np.ndarray, width: int, size: int) -> np.ndarray:
    other = i + np.where(i // width % 2, -width, width)
    return np.where(other < size, other, i)


def _shifts(size: int, width: int, edges: bool) -> Iterator[Rule]:
    for by in (-width, width):
        formula = f"{{i}} {'-' if by < 0 else '+'} {width}"
        stale = ", as from a stale buffer" * (by <= -16)
        is_local = width == 1 or width >= 16
        yield Rule(formula, f"modulo {size}{stale}", lambda i, by=by: (i + by) % size, is_local)  # type: ignore[misc]

        def staying(i: np.ndarray, by: int = by) -> np.ndarray:
            return np.where((i + by >= 0) & (i + by < size), i + by, i)

        yield Rule(formula, f"where there is one{stale}", staying)
        if edges:
            yield Rule(formula, "with zeros past the end", lambda i, by=by: i + by)  # type: ignore[misc]
        if edges and 1 < width <= 32:
            clipped = lambda i, by=by: np.clip(i + by, 0, size - 1)  # noqa: E731
            yield Rule(formula, "held at the end", clipped)


def _within_runs(size: int, width: int) -> Iterator[Rule]:
    note = f"one serves for each run of {width}"
    yield Rule(f"{{i}} // {width} * {width}", note, lambda i: i // width * width)
    if width == 2:
        yield Rule("{i} | 1", "the odd ones serve for the even ones too", lambda i: i | 1)
    if width >= 16:
        yield Rule(f"{{i}} // {width}", "a tile's number serves as the index", lambda i: i // width)
    if size % width or width < 4:
        return
    note = f"the order is reversed within each {width}"
    yield Rule("", note, lambda i: i + width - 1 - 2 * (i % width))
    half = width // 2
    if width in (8, 16, 32, 64, size // 2):
        note = f"the halves of each {width} are interleaved"
        yield Rule("", note, lambda i: i - i % width + i % width // 2 + i % 2 * half)
        note = f"within each {width}, the even ones come before the odd ones"
        yield Rule("", note, lambda i: i - i % width + i % half * 2 + i % width // half)


def map_in_words(noun: str, letter: str, held: np.ndarray, sources: np.ndarray, size: int) -> str:
    """Says that the lines `held` have what belongs in the lines `sources`."""
    if len(np.unique(np.diff(sources) - np.diff(held))) > 1 or np.ptp(sources - held):
        for rule in rules(size, _divisors(size)):
            if np.array_equal(rule.apply(held), sources):
                return "{} holds what belongs in {}".format(*rule.words(noun, letter))
        shift = (sources - held) % size
        if not np.ptp(shift):
            by = int(shift[0]) if 2 * shift[0] <= size else int(shift[0]) - size
            other = f"{noun} {letter} {'-' if by < 0 else '+'} {abs(by)}"
            return f"{noun} {letter} holds what belongs in {other}, wrapping around"
        for count in _divisors(size):
            if np.array_equal(held % (size // count) * count + held // (size // count), sources):
                return (
                    f"the {plural(noun)} are interleaved: they come as 0, {count}, {2 * count}, ..."
                )
    breaks = np.flatnonzero((np.diff(held) != 1) | (np.diff(sources) != 1)) + 1
    moves = []
    for here, there in zip(np.split(held, breaks), np.split(sources, breaks), strict=True):
        to, of = (span(noun, int(x[0]), int(x[-1]) + 1) for x in (here, there))
        moves.append(f"{to} {'holds' if len(here) == 1 else 'hold'} what belongs in {of}")
    return listed(moves)


def _divisors(size: int) -> list[int]:
    return [x for x in range(2, min(size, 1025)) if size % x == 0]
