"""The wrong indices that a kernel computes along one axis, and words for a map of indices."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import IndexMap
from ascendjax._src.verification.diagnosis.words import listed, plural, span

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
