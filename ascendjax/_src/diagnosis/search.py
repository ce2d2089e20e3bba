"""Tries each proposed cause on a probe, then on a sample, and then on the whole output.

Decides where in an output a cause holds, if anywhere.

Within the region that it claims, every element must fit. The only exceptions are blank elements
and far-off strays, which get findings of their own.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.evidence import Cause, Evidence, Family, Grid, spread
from ascendjax._src.verification.judge import FAR, FITS, NEAR

# Work is counted in multiply-adds. Reading an operand's element and judging a partial cost:
_READING, _JUDGING = 100, 300
# However small the output, this much may go into checks of the whole, and as much into samples.
_WORK = 2**30
_FEWEST_CHECKS, _MOST_CHECKS, _REFITS = 3, 24, 4
_FEWEST_REVIEWS, _MOST_REVIEWS = 3, 24
_COSTLY_WRONG, _COSTLY_ANY = (48, 192), (16, 64)
_NEARLY_ALL = 0.95
# Two causes of these kinds that fit the same output are one fault in other words.
_SAID_ONCE = "elementwise", "output_layout", "operand_layout"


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


class Found(NamedTuple):
    """A cause, and what it claims of a grid."""

    cause: Cause
    grid: Grid
    claim: Claim

    @property
    def order(self) -> tuple[float, bool, bool, bool, bool]:
        """The more it explains, and the less it has to assume, the earlier."""
        claim = self.claim
        share = 1.0 if claim.share >= _NEARLY_ALL else round(claim.share - 0.05, 1)
        return (
            -share,
            claim.is_loose,
            not claim.is_whole,
            self.cause.is_fitted,
            claim.exceptions > 0,
        )

    @property
    def is_best_possible(self) -> bool:
        return self.order == (-1.0, False, False, False, False)

    def is_as_good_as(self, other: "Found") -> bool:
        ours, theirs = self.claim, other.claim
        is_as_tight = ours.exceptions <= theirs.exceptions and self.order[:3] <= other.order[:3]
        return ours.share >= theirs.share and is_as_tight


class Budget:
    """Limits the checks of the whole output, which uniform inputs could call for without end."""

    def __init__(self, evidence: Evidence) -> None:
        whole, review = (_work(evidence, grid) for grid in (evidence.whole, evidence.review))
        self.checks = int(np.clip(_WORK // whole, _FEWEST_CHECKS, _MOST_CHECKS))
        reviews = max(_WORK, whole // 4) // review
        self.reviews_a_family = int(np.clip(reviews, _FEWEST_REVIEWS, _MOST_REVIEWS))
        self.is_small = whole <= _WORK
        self.exceeded = False


def _work(evidence: Evidence, grid: Grid) -> int:
    (rows, columns), hypothesis = map(len, grid), evidence.scene.hypothesis
    products = hypothesis.plan.k * (rows * columns + _READING * (rows + columns))
    return hypothesis.ranks * (products + _JUDGING * rows * columns)


class Search:
    """Finds the best cause of the evidence, and those that tie with it."""

    def __init__(self, evidence: Evidence, budget: Budget) -> None:
        self._evidence, self._budget = evidence, budget
        self._leads: list[tuple[Found, Family]] = []

    def best(self, families: Sequence[Family], fallbacks: Sequence[Family]) -> list[Found]:
        """Asks the families in turn, and the fallbacks if those leave much unexplained."""
        for family in families:
            if found := self._ask(family):
                return found
        if found := self._best_lead(_NEARLY_ALL):
            return found
        for family in fallbacks:
            self._ask(family)
        return self._best_lead(0)

    def _ask(self, family: Family) -> list[Found]:
        """A cause that none can beat, with its ties. Any other is kept as a lead."""
        causes = filter(self._fits_probe, family(self._evidence))
        for cause in itertools.islice(causes, self._budget.reviews_a_family):
            lead = self._reviewed(cause)
            is_best = lead is not None and lead.is_best_possible
            if lead and is_best:
                lead = self._checked(lead.cause)
            if is_best and lead and lead.claim.share >= _NEARLY_ALL:
                rivals = (x.cause for x in self._rivals(family) if x.claim.is_whole)
                return [lead, *self._ties(lead, itertools.chain(causes, rivals))]
            if lead:
                self._leads.append((lead, family))
        return []

    def _best_lead(self, least_share: float) -> list[Found]:
        self._leads.sort(key=lambda pair: pair[0].order)
        while self._leads and self._leads[0][0].claim.share >= least_share:
            lead, family = self._leads.pop(0)
            if found := lead if lead.grid is self._evidence.whole else self._checked(lead.cause):
                rivals = (x.cause for x in self._rivals(family) if x.order[:3] == lead.order[:3])
                return [found, *self._ties(found, rivals)]
        return []

    def _rivals(self, family: Family) -> list[Found]:
        """The leads that may tie. Another family's is the same fault in a more roundabout form."""
        return [lead for lead, source in self._leads if source is family]

    def _fits_probe(self, cause: Cause) -> bool:
        evidence, probe = self._evidence, self._evidence.probe
        grades, counted = cause.theory(evidence.output(probe)), ~probe.of(evidence.excused)
        if np.mean(grades[counted] == FAR) > 0.2:
            return False
        if cause.is_evident:
            return True
        if np.mean(grades[probe.of(evidence.telling)] == FITS) >= 0.75:
            return bool(np.mean(grades[counted] == FITS) >= 0.8) or evidence.is_gross
        return not cause.is_subtle and evidence.is_gross

    def _reviewed(self, cause: Cause) -> Found | None:
        evidence, grid = self._evidence, self._evidence.review
        for _ in range(_REFITS):
            grades = cause.theory(evidence.output(grid))
            claim = claim_of(evidence, cause, grid, grades)
            if not (refitted := self._refitted(cause, grid, grades, claim)):
                break
            cause = refitted
        return Found(cause, grid, claim) if claim and self._rules_out_right(cause, claim) else None

    def _rules_out_right(self, cause: Cause, claim: Claim) -> bool:
        """Whether the right values would not fit as well. Intervals so wide explain nothing."""
        evidence, grid = self._evidence, self._evidence.review
        if cause.is_subtle or not evidence.is_gross:
            return True
        output, explained = evidence.output(grid), claim.accounted & grid.of(evidence.telling)
        grades = cause.theory(output._replace(values=grid.of(evidence.golden)))
        return bool(np.mean(grades[explained] <= (NEAR if claim.is_loose else FITS)) < 0.5)

    def _checked(self, cause: Cause) -> Found | None:
        evidence, budget = self._evidence, self._budget
        if budget.checks <= 0:
            return None
        budget.checks -= 1
        grid = evidence.whole
        if cause.is_costly and not budget.is_small:
            grid = evidence.spread_grid(_COSTLY_WRONG, _COSTLY_ANY)
        for turn in range(_REFITS + 1):
            grades = cause.theory(evidence.output(grid))
            claim = claim_of(evidence, cause, grid, grades)
            refitted = self._refitted(cause, grid, grades, claim) if turn < _REFITS else None
            if not refitted:
                break
            cause = refitted
        is_chance = cause.is_fitted and np.count_nonzero(evidence.telling) < FEW // 2
        return None if claim is None or is_chance else Found(cause, grid, claim)

    def _refitted(
        self, cause: Cause, grid: Grid, grades: np.ndarray, claim: Claim | None
    ) -> Cause | None:
        """The cause, fitted also to some elements that it only just misses."""
        if cause.refit is None or (claim and not claim.is_loose and claim.share >= _NEARLY_ALL):
            return None
        wrong = grid.of(self._evidence.telling)
        missed = (grades == NEAR) & wrong.any(axis=0) & wrong.any(axis=1, keepdims=True)
        if not missed.any():
            missed = grades == NEAR
        rows, columns = np.divmod(spread(np.flatnonzero(missed), 32), len(grid.columns))
        return cause.refit(Grid(grid.rows[rows], grid.columns[columns])) if rows.size else None

    def _ties(self, first: Found, rivals: Iterable[Cause]) -> list[Found]:
        ties, said = [], {first.cause.what}
        for cause in itertools.islice(rivals, _MOST_CHECKS):
            if cause.what in said or (cause.kind == first.cause.kind and cause.kind in _SAID_ONCE):
                continue
            lead = self._reviewed(cause)
            if lead is None or lead.order[:3] > first.order[:3]:
                continue
            if self._budget.checks <= 1:  # One is kept for what the first cause leaves.
                self._budget.exceeded = True
                break
            found = self._checked(lead.cause)
            if found and found.is_as_good_as(first):
                ties.append(found)
                said.add(cause.what)
        return sorted(ties, key=lambda found: found.order)


# Fewer wrong elements than this can fit a wrong cause by chance, if it may choose its region.
FEW = 12
_RUN = 4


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
