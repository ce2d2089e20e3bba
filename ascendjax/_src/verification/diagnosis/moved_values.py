"""Are the right values elsewhere in the output: in another layout, or in tiles that moved?"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis import layouts
from ascendjax._src.verification.diagnosis.arrays import IndexMap
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid
from ascendjax._src.verification.diagnosis.scene import Theory
from ascendjax._src.verification.diagnosis.words import listed
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.judge import FAR, FITS, Output

_RUN, _MOST_MOVES, _ELEMENTS_AT_ONCE = 8, 16, 2**20
_TILES = (16, 32, 64, 128, 256)
_LAYOUT_ADVICE = "The output is row-major; check the kernel's last copy, and how the dump is read"


def moved_values(evidence: Evidence) -> Iterator[Cause]:
    """Screens each rule against the golden, before any interval is computed."""
    if not evidence.is_gross:
        return
    probe, seen = evidence.probe, set()
    flat = _flat(evidence, probe)[probe.of(evidence.telling)]
    for what, source in _rules(evidence):
        sources = source(flat)
        if sources.tobytes() not in seen and np.mean(_is_near(evidence, flat, sources)) > 0.7:
            seen.add(sources.tobytes())
            yield Cause("output_layout", what, _LAYOUT_ADVICE, _theory(evidence, [source]))
    yield from _moved_tiles(evidence)


def _flat(evidence: Evidence, grid: Grid) -> np.ndarray:
    return grid.rows[:, None] * evidence.values.shape[1] + grid.columns


def _is_near(evidence: Evidence, flat: np.ndarray, sources: np.ndarray) -> np.ndarray:
    values, golden = evidence.floats.take(flat), evidence.golden.take(sources, mode="clip")
    size = np.abs(values) + np.abs(values).mean() / 2
    return (np.abs(values - golden) <= evidence.noise * size) & (sources >= 0)


def _theory(evidence: Evidence, sources: list[IndexMap]) -> Theory:
    """Each element holds the right value of one of its sources."""

    def grades(output: Output) -> np.ndarray:
        rows, columns = evidence.grid(output)
        fit = np.zeros(output.values.shape, bool)
        low, high = (x.ravel() for x in evidence.bounds)
        step = max(_ELEMENTS_AT_ONCE // len(columns), 1)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            flat, values = _flat(evidence, Grid(rows[some], columns)), output.values[some]
            for source in sources:
                there = source(flat)
                ends = low.take(there, mode="clip"), high.take(there, mode="clip")
                is_inside = (there >= 0) & (there < low.size)
                fit[some] |= is_inside & (ends[0] <= values) & (values <= ends[1])
        return np.where(fit, np.uint8(FITS), np.uint8(FAR))

    return grades


def _in_each(size: int, source: IndexMap, flat: np.ndarray) -> np.ndarray:
    there = source(flat % size)
    return np.where((there >= 0) & (there < size), flat - flat % size + there, -1)


def _rules(evidence: Evidence) -> Iterator[tuple[str, IndexMap]]:
    """Each layout, of one rank's or batch entry's result and of the whole."""
    plan, (height, n) = evidence.scene.plan, evidence.values.shape
    own = plan.output_shape[-2]
    scopes = {own: "each rank's result" if plan.operator.has_ranks else "each batch entry"}
    scopes[height] = "the output"
    for rows, subject in scopes.items():
        itemsize = plan.output_dtype.itemsize
        for layout in (
            *layouts.plain_layouts(rows, n, itemsize),
            *layouts.tilings(rows, n, _TILES),
            *layouts.pitches(rows, n),
        ):
            what = f"{subject} is written {layout.name}"
            yield what, functools.partial(_in_each, rows * n, layout.element)
            what = f"{subject} is converted back as if it had been stored {layout.name}"
            yield what, functools.partial(_in_each, rows * n, layout.address)
    if len(plan.call.batch) or plan.operator.has_ranks:
        shape = height // own, own, n
        for axes, what in (((1, 0, 2), "rows"), ((1, 2, 0), "elements")):
            layout = layouts.reordered("", shape, axes)
            yield f"the {what} of the {height // own} results are interleaved", layout.element
    row = int(evidence.focus.rows[-1])
    wrong, margins = evidence.telling[row], _margins(evidence, row)
    if found := _located(evidence.floats, evidence.golden, row, wrong, margins):
        yield from _displaced(evidence, scopes, *found)


def _displaced(
    evidence: Evidence, scopes: dict[int, str], place: int, source: int
) -> Iterator[tuple[str, IndexMap]]:
    """The start address, or the row stride, that puts one element where it was found."""
    n = evidence.values.shape[1]
    by = place - source
    for rows, subject in scopes.items():
        size = rows * n
        if abs(by) % n and np.mean(evidence.review.of(evidence.wrong)) > 0.5:
            shortest = (by + size // 2) % size - size // 2
            when = "late" if shortest > 0 else "early"
            what = f"{subject} is written {abs(shortest)} elements too {when}"
            shift: Callable[..., np.ndarray] = lambda flat, size=size: (flat - by) % size  # noqa: E731
            yield what, functools.partial(_in_each, size, shift)
        row = source % size // n
        if row and by % row == 0 and n + by // row > 0:
            layout = layouts.pitched(rows, n, n + by // row)
            what = f"{subject} is written {layout.name}"
            yield what, functools.partial(_in_each, size, layout.element)


def _located(
    values: np.ndarray, source: np.ndarray, row: int, wrong: np.ndarray, margins: np.ndarray
) -> tuple[int, int] | None:
    """The flat places of a run of wrong elements in a row of `values`, and of its like in `source`.

    `wrong` and `margins` are those of the row.
    """
    columns, flat = np.flatnonzero(wrong), source.ravel()
    starts = columns[: 1 - _RUN][columns[_RUN - 1 :] - columns[: 1 - _RUN] == _RUN - 1]
    for start in dict.fromkeys(starts[[0, -1]].tolist()) if starts.size else ():
        run, margin = values[row, start : start + _RUN], margins[start : start + _RUN]
        first = flat[: flat.size - _RUN + 1]
        places = np.flatnonzero((first >= run[0] - margin[0]) & (first <= run[0] + margin[0]))
        for step in range(1, _RUN):
            places = places[np.abs(flat[places + step] - run[step]) <= margin[step]]
        places = places[places != row * len(wrong) + start]
        if places.size:
            errors = np.abs(flat[places[:, None] + np.arange(_RUN)] - run).sum(axis=1)
            return row * len(wrong) + start, int(places[errors.argmin()])
    return None


def _margins(evidence: Evidence, rows: np.ndarray | int) -> np.ndarray:
    sizes = finite_part(np.abs(evidence.floats[rows]))
    return evidence.noise * (sizes + sizes.mean(axis=-1, keepdims=True) / 2)


class Move(NamedTuple):
    """The values from `place` on are those at `source`, which is `distance` elements further."""

    place: tuple[int, int]
    source: tuple[int, int]
    distance: int


def moves_of(evidence: Evidence, values: np.ndarray, source: np.ndarray) -> list[Move]:
    """Finds a run of wrong values in `source`, and again for those that its move does not cover."""
    rows, n = np.union1d(evidence.review.rows, evidence.focus.rows), values.shape[1]
    flat, left = _flat(evidence, Grid(rows, np.arange(n))), evidence.telling[rows]
    margins = _margins(evidence, rows)
    moves: list[Move] = []
    while len(moves) < _MOST_MOVES and (counts := left.sum(axis=1)).max() >= _RUN:
        at = int(np.argmax(counts >= _RUN))
        if not (found := _located(values, source, rows[at], left[at], margins[at])):
            break
        distance = int(found[1] - found[0])
        is_near = np.abs(source.take(flat + distance, mode="clip") - values[rows]) <= margins
        left = left & ~is_near
        place, there = ((evidence.top + int(x) // n, int(x) % n) for x in found)
        moves.append(Move(place, there, distance))
    return moves if 2 * left.sum() < evidence.telling[rows].sum() else []


def _moved_tiles(evidence: Evidence) -> Iterator[Cause]:
    if moves := moves_of(evidence, evidence.floats, evidence.golden):
        places = listed([f"the values from {x.place} on belong at {x.source}" for x in moves])
        what = f"tiles hold the right values of other tiles: {places}"
        advice = "Check the tiles' offsets, and that no buffer is copied out before it is refilled"
        theory = _theory(evidence, [functools.partial(np.add, x.distance) for x in moves])
        yield Cause("output_layout", what, advice, theory, is_fitted=True)
