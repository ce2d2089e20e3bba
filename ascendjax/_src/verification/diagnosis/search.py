"""Tries each proposed cause on a probe, then on a sample, and then on the whole output."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis.cause import Cause, Family
from ascendjax._src.verification.diagnosis.claim import FEW, Claim, claim_of
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid, spread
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
