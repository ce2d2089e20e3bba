"""Decides where in an output a cause holds, if anywhere.

Within the region that it claims, every element must fit. The only exceptions are blank elements
and far-off strays, which get findings of their own.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid
from ascendjax._src.verification.judge import FAR, FITS, NEAR

# Fewer wrong elements than this can fit a wrong cause by chance, if it may choose its region.
FEW = 12
_RUN = 4


class Claim(NamedTuple):
    """The elements of a grid that a cause accounts for.

    Attributes:
        accounted: marks them.
        rows, columns: the positions in the grid to which the cause is confined, or None for all.
        is_patchy: whether it holds only in some tiles of those rows and columns.
        is_loose: whether some elements need a rounding or two more than the operator has.
        exceptions: how many elements of the region it does not account for.
        share: of the wrong elements that a cause has to explain, how many it does.
    """

    accounted: np.ndarray
    rows: np.ndarray | None
    columns: np.ndarray | None
    is_patchy: bool
    is_loose: bool
    exceptions: int
    share: float

    @property
    def is_whole(self) -> bool:
        return self.rows is None and self.columns is None and not self.is_patchy


def claim_of(evidence: Evidence, cause: Cause, grid: Grid, grades: np.ndarray) -> Claim | None:
    """The cause's claim on a grid, whose elements its theory gave these grades."""
    if not grades.any():
        return Claim(np.ones(grades.shape, bool), None, None, False, False, 0, 1.0)
    claim = _claim(evidence, grid, grades, FITS)
    if (claim is None or claim.share < 1) and (cause.is_evident or not cause.is_subtle):
        near = np.count_nonzero(grades == NEAR)
        # A fitted number has only so many digits, which a huge output can run out of.
        is_rare = cause.is_fitted and 1000 * near < np.count_nonzero(grid.of(evidence.telling))
        if near and (is_rare or cause.is_evident or evidence.is_gross):
            loose = _claim(evidence, grid, grades, NEAR)
            if loose and (claim is None or loose.share > claim.share):
                claim = loose
    if claim and evidence.only_blanks and not (claim.is_whole and not claim.exceptions):
        return None
    is_partial = claim is not None and claim.share < 0.9 and not claim.is_whole
    return None if cause.is_subtle and is_partial else claim


def _claim(evidence: Evidence, grid: Grid, grades: np.ndarray, worst: int) -> Claim | None:
    fit, telling = grades <= worst, grid.of(evidence.telling)
    explained, refuting = fit & telling, ~fit & ~grid.of(evidence.excused)
    count, total = int(np.count_nonzero(explained)), int(np.count_nonzero(telling))
    if not count or (count < FEW and not fit.all()):
        return None
    may_stray = refuting & telling & (grades == FAR)
    for rows, columns in _regions(evidence, grid, explained, telling):
        inside = rows[:, None] & columns
        count = int(np.count_nonzero(explained & inside))
        if (count >= FEW or fit.all()) and _are_strays(refuting & inside, may_stray, count):
            accounted = fit & inside
            is_loose = bool((grades[accounted] == NEAR).any())
            exceptions = int(np.count_nonzero(inside & ~fit & grid.of(evidence.wrong)))
            down, across = (None if x.all() else np.flatnonzero(x) for x in (rows, columns))
            return Claim(accounted, down, across, False, is_loose, exceptions, count / total)
    if not evidence.is_gross:
        return None
    # A sample's columns are not neighbours, so its runs say nothing.
    accounted = explained if grid is evidence.review else explained & _in_runs(fit)
    count = int(np.count_nonzero(accounted & telling))
    if count < max(FEW, 0.9 * total):
        return None
    rows, columns = (np.flatnonzero(accounted.any(axis=axis)) for axis in (1, 0))
    is_loose = bool((grades[accounted] == NEAR).any())
    return Claim(accounted, rows, columns, True, is_loose, 0, count / total)


def _regions(
    evidence: Evidence, grid: Grid, explained: np.ndarray, telling: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Masks of rows and columns that may be the region, the largest first."""
    yield np.ones(len(grid.rows), bool), np.ones(len(grid.columns), bool)
    rows = _mostly(explained, telling, axis=1)
    columns = _mostly(explained[rows], telling[rows], axis=0)
    if not columns.any():
        return
    scene, whole_rows = evidence.scene, evidence.top + grid.rows
    groups = scene.holders if scene.holders[0] >= 0 else scene.piece_numbers
    same_group = np.isin(groups[whole_rows], groups[whole_rows[rows]])
    down = _distinct(np.ones_like(rows), same_group, _hull(rows), rows)
    across = _distinct(np.ones_like(columns), _hull(columns), columns)
    yield from list(itertools.product(down, across))[1:]


def _mostly(explained: np.ndarray, telling: np.ndarray, axis: int) -> np.ndarray:
    return 2 * np.count_nonzero(explained, axis=axis) > np.count_nonzero(telling, axis=axis)


def _hull(mask: np.ndarray) -> np.ndarray:
    return np.logical_or.accumulate(mask) & np.logical_or.accumulate(mask[::-1])[::-1]


def _distinct(*masks: np.ndarray) -> list[np.ndarray]:
    return list({mask.tobytes(): mask for mask in masks}.values())


def _are_strays(refuting: np.ndarray, may_stray: np.ndarray, explained: int) -> bool:
    """Whether what does not fit is a fault of its own: a few far-off elements, or one tile."""
    count, far = np.count_nonzero(refuting), np.count_nonzero(refuting & may_stray)
    if count == far and count <= max(explained / 100, min(explained / FEW, 8)):
        return True
    box = np.count_nonzero(refuting.any(axis=0)) * np.count_nonzero(refuting.any(axis=1))
    return bool(3 * count <= explained and far >= 0.8 * box)


def _in_runs(fit: np.ndarray) -> np.ndarray:
    """Marks the elements that lie in a run of fitting ones along their row."""
    count = max(fit.shape[1] - _RUN + 1, 0)
    starts = np.logical_and.reduce([fit[:, step : step + count] for step in range(_RUN)])
    inside = np.zeros_like(fit)
    for step in range(_RUN):
        inside[:, step : step + count] |= starts
    return inside
