"""Finds a factor that lies in every element's interval of feasible factors.

The count of elements that do not pass grows with the distance from such a factor, so a search on
that count finds one even where an element's feasible set has gaps, as under several rank orders.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.sample import Estimate, Sample
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.judge import first_misfits

Family = Callable[[float], Hypothesis]
_REFITS, _STEPS = 6, 30


class Fit(NamedTuple):
    """A factor with which the whole output verifies, and the range that the sample allows."""

    factor: float
    range: tuple[float, float] | None


def fit_factor(evidence: Evidence, sample: Sample, family: Family, guess: Estimate) -> Fit | None:
    """Fits on the sample, and again with each element of the whole output that refutes the fit."""
    if not sample.misfits(family(1 + 2.0**-40)):
        return None  # The roundings that a factor is granted explain the errors without it.
    rows, columns = evidence.rows, evidence.columns
    for _ in range(_REFITS):
        misfits = functools.cache(lambda factor, on=sample: on.misfits(family(factor)))
        step = max(3 * guess.error, 2.0**-22 * abs(guess.factor), 2.0**-40)
        likely = _round_numbers(guess.factor, 2 * step, evidence.hypothesis.ranks)
        factor = next((x for x in likely if not misfits(x)), None)
        found = _search(misfits, guess.factor, step) if factor is None else factor
        if found is None or not evidence.budget.spend():
            return None
        low, high = (_edge(misfits, found, side * step) for side in (-1, 1))
        if factor is None:
            # The middle of the range is the likeliest to suit the elements outside the sample.
            middle = _round_numbers((low + high) / 2, (high - low) / 8, evidence.hypothesis.ranks)
            factor = next((x for x in middle if not misfits(x)), found)
        refuting = first_misfits(family(factor), evidence.output)[:8]
        if not refuting.size:
            return Fit(factor, (min(low, factor), max(high, factor)))
        rows, columns = np.union1d(rows, refuting[:, 0]), np.union1d(columns, refuting[:, 1])
        sample = Sample(evidence.hypothesis, evidence.output.take(rows, columns))
    return None


def _round_numbers(near: float, within: float, ranks: int) -> Iterator[float]:
    """The few numbers of that range that a fault is likeliest to have."""
    decimals = (round(near, digits) + 0.0 for digits in range(12))
    power = float(2 ** np.round(np.log2(abs(near))))
    numbers = dict.fromkeys([next(decimals), 1 / ranks, power, *decimals])
    yield from [x for x in numbers if abs(x - near) <= within and x != 1][:3]


def _search(misfits: Callable[[float], int], factor: float, step: float) -> float | None:
    for _ in range(_STEPS):
        if not (here := misfits(factor)):
            return factor
        counts = {x: misfits(x) for x in (factor - step, factor + step)}
        best = min(counts, key=counts.__getitem__)
        if counts[best] < 0.9 * here:
            factor = best
        elif max(counts.values()) < 1.3 * here:
            return None  # So flat a count cannot fall to zero in between.
        else:
            step /= 2
    return None


def _edge(misfits: Callable[[float], int], factor: float, step: float) -> float:
    """About the furthest feasible factor in the direction of `step`."""
    inside, outside = 0.0, step
    for _ in range(_STEPS):
        if misfits(factor + outside):
            break
        inside, outside = outside, 4 * outside
    for _ in range(10):
        if outside - inside == 0 or inside / outside > 0.7:
            break
        middle = (inside + outside) / 2
        inside, outside = (inside, middle) if misfits(factor + middle) else (middle, outside)
    return factor + inside
