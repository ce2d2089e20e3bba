"""Checks the causes that the families propose, and picks the best.

`Search` tries each cause on the screen grid, then on the check grid, and then on the whole output.
`_find_claim` decides in which region of the output a cause holds. Every element there must fit,
except for blank elements and distant outliers, which get findings of their own.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.evidence import Cause, Evidence, Family, Grid, spread_sample
from ascendjax._src.diagnosis.injection import FAR, FITS, NEAR

# Work is counted in multiply-adds. This is the cost of reading an input and of judging a partial.
_READING_COST, _JUDGING_COST = 100, 300
# The work allowed for checks of the whole output, and again for checks of samples.
_WORK = 2**30
_MIN_FULL_CHECKS, _MAX_FULL_CHECKS = 3, 24
_MIN_SAMPLE_CHECKS, _MAX_SAMPLE_CHECKS = 3, 24
_MAX_REFITS = 4
# The arguments of `sample_grid` for a cause that is too slow to check on the whole output.
_COSTLY_WRONG, _COSTLY_ANY = (48, 192), (16, 64)
# A cause that explains this share of the wrong elements ranks as if it explained them all.
_NEARLY_ALL = 0.95
# Two causes of one of these kinds that fit the same output describe the same fault.
_KINDS_WITHOUT_TIES = "elementwise", "output_layout", "operand_layout"

# Fewer wrong elements than this can fit a wrong cause by chance, if it may choose its region.
MIN_ELEMENTS = 12
# A cause that holds only in some tiles must fit at least this many neighbours in a row.
_MIN_RUN = 4


class Claim(NamedTuple):
    """The region of a grid in which a cause holds.

    Attributes:
        explained_mask: marks the elements that the cause explains.
        rows, columns: the positions in the grid to which the cause is confined, or None for all.
        is_patchy: whether it holds only in some tiles of those rows and columns.
        is_loose: whether some elements need one or two more roundings than the operator has.
        exceptions: how many wrong elements of the region it does not explain.
        share: the fraction of `Evidence.must_explain` that it explains.
    """

    explained_mask: np.ndarray
    rows: np.ndarray | None
    columns: np.ndarray | None
    is_patchy: bool
    is_loose: bool
    exceptions: int
    share: float

    @property
    def is_whole(self) -> bool:
        return self.rows is None and self.columns is None and not self.is_patchy


class Explanation(NamedTuple):
    """A cause, the grid on which it was checked, and the region in which it holds."""

    cause: Cause
    grid: Grid
    claim: Claim

    @property
    def sort_key(self) -> tuple[float, bool, bool, bool, bool]:
        """A cause sorts earlier if it explains more, and then if it assumes less."""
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
        return self.sort_key == (-1.0, False, False, False, False)

    def is_as_good_as(self, other: "Explanation") -> bool:
        ours, theirs = self.claim, other.claim
        is_as_tight = (
            ours.exceptions <= theirs.exceptions and self.sort_key[:3] <= other.sort_key[:3]
        )
        return ours.share >= theirs.share and is_as_tight


class Budget:
    """Limits the number of checks. With uniform inputs, almost every cause would need one.

    Attributes:
        full_checks: how many checks of the whole output are left.
        sample_checks_per_family: how many causes of one family may be tried on the check grid.
        is_small: whether the output is small enough for slow checks too.
        exceeded: whether a possible tie was left unchecked.
    """

    def __init__(self, evidence: Evidence) -> None:
        whole_work = _work(evidence, evidence.whole)
        sample_work = _work(evidence, evidence.check_grid)
        self.full_checks = int(np.clip(_WORK // whole_work, _MIN_FULL_CHECKS, _MAX_FULL_CHECKS))
        sample_checks = max(_WORK, whole_work // 4) // sample_work
        self.sample_checks_per_family = int(
            np.clip(sample_checks, _MIN_SAMPLE_CHECKS, _MAX_SAMPLE_CHECKS)
        )
        self.is_small = whole_work <= _WORK
        self.exceeded = False


class Search:
    """Finds the best cause of the evidence, and those that tie with it."""

    def __init__(self, evidence: Evidence, budget: Budget) -> None:
        self._evidence, self._budget = evidence, budget
        self._candidates: list[tuple[Explanation, Family]] = []

    def best(self, families: Sequence[Family], fallbacks: Sequence[Family]) -> list[Explanation]:
        """Returns the best cause and its ties. The fallbacks run if the families explain little."""
        for family in families:
            if found := self._try_family(family):
                return found
        if found := self._best_candidate(_NEARLY_ALL):
            return found
        for family in fallbacks:
            self._try_family(family)
        return self._best_candidate(0)

    def _try_family(self, family: Family) -> list[Explanation]:
        """Returns a cause that no other can beat, and its ties. Keeps others as candidates."""
        causes = filter(self._passes_screen, family(self._evidence))
        for cause in itertools.islice(causes, self._budget.sample_checks_per_family):
            candidate = self._check_sample(cause)
            is_best = candidate is not None and candidate.is_best_possible
            if candidate and is_best:
                candidate = self._check_whole(candidate.cause)
            if is_best and candidate and candidate.claim.share >= _NEARLY_ALL:
                others = (x.cause for x in self._candidates_of(family) if x.claim.is_whole)
                return [candidate, *self._ties(candidate, itertools.chain(causes, others))]
            if candidate:
                self._candidates.append((candidate, family))
        return []

    def _best_candidate(self, min_share: float) -> list[Explanation]:
        """Returns the best candidate that also holds on the whole output, and its ties."""
        self._candidates.sort(key=lambda pair: pair[0].sort_key)
        while self._candidates and self._candidates[0][0].claim.share >= min_share:
            candidate, family = self._candidates.pop(0)
            is_checked = candidate.grid is self._evidence.whole
            found = candidate if is_checked else self._check_whole(candidate.cause)
            if found:
                others = (
                    x.cause
                    for x in self._candidates_of(family)
                    if x.sort_key[:3] == candidate.sort_key[:3]
                )
                return [found, *self._ties(found, others)]
        return []

    def _candidates_of(self, family: Family) -> list[Explanation]:
        """Returns the candidates that may tie. Another family's would restate the same fault."""
        return [candidate for candidate, source in self._candidates if source is family]

    def _passes_screen(self, cause: Cause) -> bool:
        evidence, grid = self._evidence, self._evidence.screen_grid
        grades, counted = cause.grade_fn(evidence.output(grid)), ~grid.of(evidence.ignored)
        if np.mean(grades[counted] == FAR) > 0.2:
            return False
        if cause.is_significant:
            return True
        if np.mean(grades[grid.of(evidence.must_explain)] == FITS) >= 0.75:
            return bool(np.mean(grades[counted] == FITS) >= 0.8) or evidence.has_large_errors
        return not cause.is_subtle and evidence.has_large_errors

    def _check_sample(self, cause: Cause) -> Explanation | None:
        """Checks a cause on the check grid, and refits its number if that helps."""
        evidence, grid = self._evidence, self._evidence.check_grid
        for _ in range(_MAX_REFITS):
            grades = cause.grade_fn(evidence.output(grid))
            claim = _find_claim(evidence, cause, grid, grades)
            if not (refitted := self._refit(cause, grid, grades, claim)):
                break
            cause = refitted
        if claim and self._rejects_correct_values(cause, claim):
            return Explanation(cause, grid, claim)
        return None

    def _rejects_correct_values(self, cause: Cause, claim: Claim) -> bool:
        """Whether the cause rejects the correct output. If not, its intervals are too wide."""
        evidence, grid = self._evidence, self._evidence.check_grid
        if cause.is_subtle or not evidence.has_large_errors:
            return True
        output = evidence.output(grid)
        explained = claim.explained_mask & grid.of(evidence.must_explain)
        grades = cause.grade_fn(output._replace(values=grid.of(evidence.golden)))
        return bool(np.mean(grades[explained] <= (NEAR if claim.is_loose else FITS)) < 0.5)

    def _check_whole(self, cause: Cause) -> Explanation | None:
        """Checks a cause on the whole output, if the budget allows that."""
        evidence, budget = self._evidence, self._budget
        if budget.full_checks <= 0:
            return None
        budget.full_checks -= 1
        grid = evidence.whole
        if cause.is_costly and not budget.is_small:
            grid = evidence.sample_grid(_COSTLY_WRONG, _COSTLY_ANY)
        for attempt in range(_MAX_REFITS + 1):
            grades = cause.grade_fn(evidence.output(grid))
            claim = _find_claim(evidence, cause, grid, grades)
            refitted = self._refit(cause, grid, grades, claim) if attempt < _MAX_REFITS else None
            if not refitted:
                break
            cause = refitted
        is_chance = cause.is_fitted and np.count_nonzero(evidence.must_explain) < MIN_ELEMENTS // 2
        return None if claim is None or is_chance else Explanation(cause, grid, claim)

    def _refit(
        self, cause: Cause, grid: Grid, grades: np.ndarray, claim: Claim | None
    ) -> Cause | None:
        """Fits the cause again, with some of the elements that it narrowly misses."""
        if cause.refit is None or (claim and not claim.is_loose and claim.share >= _NEARLY_ALL):
            return None
        wrong = grid.of(self._evidence.must_explain)
        missed = (grades == NEAR) & wrong.any(axis=0) & wrong.any(axis=1, keepdims=True)
        if not missed.any():
            missed = grades == NEAR
        rows, columns = np.divmod(spread_sample(np.flatnonzero(missed), 32), len(grid.columns))
        return cause.refit(Grid(grid.rows[rows], grid.columns[columns])) if rows.size else None

    def _ties(self, first: Explanation, others: Iterable[Cause]) -> list[Explanation]:
        """Returns those of the other causes that explain the output as well as `first` does."""
        ties, descriptions = [], {first.cause.description}
        for cause in itertools.islice(others, _MAX_FULL_CHECKS):
            is_restated = cause.kind == first.cause.kind and cause.kind in _KINDS_WITHOUT_TIES
            if is_restated or cause.description in descriptions:
                continue
            candidate = self._check_sample(cause)
            if candidate is None or candidate.sort_key[:3] > first.sort_key[:3]:
                continue
            if self._budget.full_checks <= 1:  # Keep one for the remaining errors.
                self._budget.exceeded = True
                break
            found = self._check_whole(candidate.cause)
            if found and found.is_as_good_as(first):
                ties.append(found)
                descriptions.add(cause.description)
        return sorted(ties, key=lambda found: found.sort_key)


def _work(evidence: Evidence, grid: Grid) -> int:
    """Estimates the cost of grading a grid, in multiply-adds."""
    (rows, columns), hypothesis = map(len, grid), evidence.call_data.hypothesis
    products = hypothesis.plan.k * (rows * columns + _READING_COST * (rows + columns))
    return hypothesis.ranks * (products + _JUDGING_COST * rows * columns)


def _find_claim(evidence: Evidence, cause: Cause, grid: Grid, grades: np.ndarray) -> Claim | None:
    """Returns the region of the grid in which the cause holds, given its grades there."""
    if not grades.any():
        return Claim(np.ones(grades.shape, bool), None, None, False, False, 0, 1.0)
    claim = _claim_up_to_grade(evidence, grid, grades, FITS)
    if (claim is None or claim.share < 1) and (cause.is_significant or not cause.is_subtle):
        near = np.count_nonzero(grades == NEAR)
        # A fitted number has limited precision, so it may narrowly miss a few of many elements.
        is_rare = cause.is_fitted and 1000 * near < np.count_nonzero(grid.of(evidence.must_explain))
        if near and (is_rare or cause.is_significant or evidence.has_large_errors):
            loose = _claim_up_to_grade(evidence, grid, grades, NEAR)
            if loose and (claim is None or loose.share > claim.share):
                claim = loose
    if claim and evidence.all_wrong_are_blank and not (claim.is_whole and not claim.exceptions):
        return None
    is_partial = claim is not None and claim.share < 0.9 and not claim.is_whole
    return None if cause.is_subtle and is_partial else claim


def _claim_up_to_grade(
    evidence: Evidence, grid: Grid, grades: np.ndarray, worst: int
) -> Claim | None:
    """Returns the largest region whose elements all have the grade `worst` or better."""
    fit, must_explain = grades <= worst, grid.of(evidence.must_explain)
    explained, contradicting = fit & must_explain, ~fit & ~grid.of(evidence.ignored)
    count, total = int(np.count_nonzero(explained)), int(np.count_nonzero(must_explain))
    if not count or (count < MIN_ELEMENTS and not fit.all()):
        return None
    may_be_outlier = contradicting & must_explain & (grades == FAR)
    for rows, columns in _regions(evidence, grid, explained, must_explain):
        inside = rows[:, None] & columns
        count = int(np.count_nonzero(explained & inside))
        is_enough = count >= MIN_ELEMENTS or fit.all()
        if is_enough and _is_separate_fault(contradicting & inside, may_be_outlier, count):
            explained_mask = fit & inside
            is_loose = bool((grades[explained_mask] == NEAR).any())
            exceptions = int(np.count_nonzero(inside & ~fit & grid.of(evidence.wrong)))
            down, across = (None if x.all() else np.flatnonzero(x) for x in (rows, columns))
            return Claim(explained_mask, down, across, False, is_loose, exceptions, count / total)
    if not evidence.has_large_errors:
        return None
    # The columns of the check grid are not neighbours, so runs have no meaning there.
    explained_mask = explained if grid is evidence.check_grid else explained & _in_runs(fit)
    count = int(np.count_nonzero(explained_mask & must_explain))
    if count < max(MIN_ELEMENTS, 0.9 * total):
        return None
    rows, columns = (np.flatnonzero(explained_mask.any(axis=axis)) for axis in (1, 0))
    is_loose = bool((grades[explained_mask] == NEAR).any())
    return Claim(explained_mask, rows, columns, True, is_loose, 0, count / total)


def _regions(
    evidence: Evidence, grid: Grid, explained: np.ndarray, must_explain: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields masks of the rows and columns of each possible region, the largest first."""
    yield np.ones(len(grid.rows), bool), np.ones(len(grid.columns), bool)
    rows = _is_mostly_explained(explained, must_explain, axis=1)
    columns = _is_mostly_explained(explained[rows], must_explain[rows], axis=0)
    if not columns.any():
        return
    call_data, whole_rows = evidence.call_data, evidence.top + grid.rows
    groups = call_data.holders if call_data.holders[0] >= 0 else call_data.piece_numbers
    same_group = np.isin(groups[whole_rows], groups[whole_rows[rows]])
    down = _distinct(np.ones_like(rows), same_group, _fill_gaps(rows), rows)
    across = _distinct(np.ones_like(columns), _fill_gaps(columns), columns)
    yield from list(itertools.product(down, across))[1:]


def _is_mostly_explained(explained: np.ndarray, must_explain: np.ndarray, axis: int) -> np.ndarray:
    return 2 * np.count_nonzero(explained, axis=axis) > np.count_nonzero(must_explain, axis=axis)


def _fill_gaps(mask: np.ndarray) -> np.ndarray:
    """Marks everything from the first true element to the last."""
    return np.logical_or.accumulate(mask) & np.logical_or.accumulate(mask[::-1])[::-1]


def _distinct(*masks: np.ndarray) -> list[np.ndarray]:
    return list({mask.tobytes(): mask for mask in masks}.values())


def _is_separate_fault(
    contradicting: np.ndarray, may_be_outlier: np.ndarray, explained: int
) -> bool:
    """Whether the elements that do not fit are another fault: a few outliers, or one tile."""
    count, far = np.count_nonzero(contradicting), np.count_nonzero(contradicting & may_be_outlier)
    if count == far and count <= max(explained / 100, min(explained / MIN_ELEMENTS, 8)):
        return True
    box = np.count_nonzero(contradicting.any(axis=0)) * np.count_nonzero(contradicting.any(axis=1))
    return bool(3 * count <= explained and far >= 0.8 * box)


def _in_runs(fit: np.ndarray) -> np.ndarray:
    """Marks the elements that lie in a run of fitting ones along their row."""
    count = max(fit.shape[1] - _MIN_RUN + 1, 0)
    starts = np.logical_and.reduce([fit[:, step : step + count] for step in range(_MIN_RUN)])
    inside = np.zeros_like(fit)
    for step in range(_MIN_RUN):
        inside[:, step : step + count] |= starts
    return inside
