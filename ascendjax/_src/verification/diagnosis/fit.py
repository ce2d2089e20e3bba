"""Finds a factor that lies in every element's interval of feasible factors.

The count of elements that do not pass grows with the distance from such a factor, so a search on
that count finds one even where an element's feasible set has gaps, as under several rank orders.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis.sample import Sample
from ascendjax._src.verification.hypothesis import Hypothesis

# A change to a hypothesis that has one free number, and the share of a sample that it multiplies.
Scaling = Callable[[Hypothesis, float], Hypothesis]
Shape = Callable[[Sample], np.ndarray]
_STEPS = 30


class Fit(NamedTuple):
    """A factor with which a sample verifies, and the range that the sample allows.

    Without a range, the sample verifies only give or take a rounding. `is_evident` is a `Cause`'s.
    """

    factor: float
    range: tuple[float, float] | None
    is_evident: bool = False


def fit_factor(sample: Sample, scaling: Scaling, shape_of: Shape) -> Fit | None:
    """The roundest factor that suits every element of the sample but for strays."""
    shape = shape_of(sample)
    (guess,) = sample.estimates(shape[None])
    (start,) = sample.counts(shape[None]).tolist()
    left = sample.residual - (start - 1) * shape
    among = sample.usable & ~sample.strays(left)
    if sample.size(left) > 0.1:
        return None  # No rounding leaves that much.

    @functools.cache
    def misfits(factor: float) -> int:
        return sample.misfits(scaling(sample.hypothesis, factor), among)

    if not misfits(1 + 2.0**-40):
        return None  # The roundings that a factor is granted explain the errors without it.
    step, ranks = max(3 * guess.error, 2.0**-22 * abs(start), 2.0**-40), sample.hypothesis.ranks
    factor = next((x for x in _round_numbers(start, 2 * step, ranks) if not misfits(x)), None)
    found = _search(misfits, start, step) if factor is None else factor
    if found is None:
        # The fault may come with a rounding of its own.
        is_evident = sample.is_evident(left, 1)
        if not is_evident and sample.size(left) > sample.size(sample.residual) / 16:
            return None
        return Fit(next(_round_numbers(start, 2 * step, ranks), start), None, is_evident)
    low, high = (_edge(misfits, found, side * step) for side in (-1, 1))
    if factor is None:
        # The middle of the range is the likeliest to suit the elements outside the sample.
        middle = _round_numbers((low + high) / 2, (high - low) / 8, ranks)
        factor = next((x for x in middle if not misfits(x)), found)
    return Fit(factor, (min(low, factor), max(high, factor)))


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
