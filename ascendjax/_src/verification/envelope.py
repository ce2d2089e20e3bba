"""The values that each rank's partial may have. `docs/verifying.md` derives the bound."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.ops.run import Arithmetic, Terms, apply_steps
from ascendjax._src.targets.rows import Step
from ascendjax._src.verification import floats
from ascendjax._src.verification.accumulators import Sums
from ascendjax._src.verification.floats import (
    FLUSHING,
    KEEPING,
    LARGEST,
    TINY,
    finite_part,
    wrapped_to_int32,
)
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import Interval, hull

# Beyond the k additions: a product, a product of scales, the scaling, and this module's own error.
_OTHER_ROUNDINGS = 5
# Sums of float32 values that are at least this large are zero or normal.
_FAR_FROM_SUBNORMAL = 2.0**-100


class Gammas(NamedTuple):
    """An accumulator's error, as a share of the sum of its terms' magnitudes."""

    expected: float
    guaranteed: float


def gammas(hypothesis: Hypothesis) -> Gammas:
    """The two envelopes' factors."""
    count, unit = hypothesis.plan.k + _OTHER_ROUNDINGS, 2.0**-hypothesis.accumulator_bits
    growth = math.expm1(min(count * math.log1p(2 * unit), 40))
    # The sum of magnitudes is itself taken in float32, and may have come out low.
    guaranteed = growth * math.exp(min(count * 2.0**-23, 10))
    return Gammas(min(8 * math.sqrt(count) * unit, guaranteed), guaranteed)


def center_of(hypothesis: Hypothesis, center: np.ndarray, terms: Terms[np.ndarray]) -> np.ndarray:
    """The float64 accumulators, with the bias if that is one of their terms."""
    if not hypothesis.bias_in_sum or terms.bias is None:
        return center
    total = center + terms.bias
    if hypothesis.plan.adds_integers and np.abs(total).max(initial=0) >= 2**31:
        return wrapped_to_int32(total)
    return total


def partials(
    hypothesis: Hypothesis, sums: Sums, terms: Terms[np.ndarray], gamma: float
) -> Interval:
    """Bounds the partials of the accumulators `sums`, whose bias and scales are `terms`."""
    if hypothesis.plan.output_dtype == np.int32:  # Nothing rounds, so these stay in float64.
        exact = center_of(hypothesis, sums.center, terms)[None]
        return Interval(hypothesis.detour.function(exact) if hypothesis.detour else exact)
    extreme = sums.extreme or not all(map(floats.is_ordinary, terms))
    start = _accumulators(hypothesis, sums, terms, gamma, extreme)
    plan = hypothesis.after_sum
    if not extreme:
        ends = _finished(hypothesis, start.ends, terms, KEEPING)
        size = np.abs(ends)
        # Twice the ranks leaves room for the rounding of a running sum.
        bounded = 2 * hypothesis.ranks * float(size.max()) < float(
            ml_dtypes.finfo(plan.output_dtype).max
        )
        if bounded and not floats.has_small(size, _FAR_FROM_SUBNORMAL):
            scales = terms.x1_scale, terms.x2_scale
            may_swap = hypothesis.detour or any(x is not None and x.min() < 0 for x in scales)
            if len(ends) == 2 and may_swap:
                ends = np.stack([ends.min(axis=0), ends.max(axis=0)])
            return Interval(ends)
    # The steps are monotone, but for 0 * Inf; the point nearest to zero covers that.
    low, high = start.ends[0], start.ends[-1]
    points = np.stack([low, high, np.clip(np.float32(0), low, high)])
    flushed = Terms(*(x if x is None else floats.flush(x) for x in terms))
    results = [
        _finished(hypothesis, points, terms, KEEPING),
        _finished(hypothesis, floats.flush(points), flushed, FLUSHING),
    ]
    if plan.target is None and Step.SCALES in plan.steps:  # A device's product may be subnormal.
        in_float32 = KEEPING._replace(keeps_scale_range=False)
        results.append(_finished(hypothesis, points, terms, in_float32))
    nan = np.zeros(low.shape, bool) if start.nan is None else start.nan
    return hull(np.concatenate(results), nan)


def _finished(
    hypothesis: Hypothesis,
    y: np.ndarray,
    terms: Terms[np.ndarray],
    arithmetic: Arithmetic[np.ndarray],
) -> np.ndarray:
    """Takes accumulators through the steps that follow them, and through any detour."""
    plan, detour = hypothesis.after_sum, hypothesis.detour
    if detour is None:
        return apply_steps(plan, y, terms, arithmetic)
    if not detour.places:
        return apply_steps(plan, y, terms, arithmetic._replace(truncate=detour.function))
    steps, unrounded = hypothesis.plan.steps, plan._replace(output_dtype=np.dtype(np.float32))
    for place in range(hypothesis.bias_in_sum, len(steps) + 1):
        if place in detour.places:
            y = detour.function(y)
        one_step = unrounded._replace(steps=steps[place : place + 1])
        y = apply_steps(one_step, y, terms._replace(residual=None), arithmetic)
    return apply_steps(plan._replace(steps=()), y, terms, arithmetic)


def _accumulators(
    hypothesis: Hypothesis, sums: Sums, terms: Terms[np.ndarray], gamma: float, extreme: bool
) -> Interval:
    """Rounding is monotone and an accumulator is a float32, so the ends may round to nearest."""
    center, slack = center_of(hypothesis, sums.center, terms), sums.slack
    if sums.size is None:
        return Interval(center[None].astype(np.float32) if slack is None else _ends(center, slack))
    size, grid = sums.size.astype(np.float64) if extreme else sums.size, sums.grid
    if hypothesis.bias_in_sum and terms.bias is not None:
        # A bias to which only zeros are added stays exact, but a digit kernel may round its tie
        # away from zero.
        may_move = (size > 0) | hypothesis.plan.may_use_digits
        size = size + np.abs(finite_part(terms.bias)) * may_move
        grid = grid if grid is None else np.minimum(grid, floats.grid_of(terms.bias))
    if extreme:
        # Each product and each sum may be flushed.
        slack = 2 * (hypothesis.plan.k + 2) * TINY * (size > 0) + (0 if slack is None else slack)
    error = size * gamma if slack is None else size * gamma + slack
    if grid is not None:
        # Any error would be a multiple of the grid, so one that is bounded below it is zero.
        exact = size < 2.0**hypothesis.accumulator_bits * grid
        error[exact if slack is None else exact & (slack < grid)] = 0
    ends = _ends(center, error)
    if not extreme:
        return Interval(ends)
    # A running sum can overflow only if all the terms of its sign together do.
    anything = np.isinf(error)
    falls = ((size - center) / 2 + error > LARGEST) | anything
    rises = ((size + center) / 2 + error > LARGEST) | anything
    ends[0][falls], ends[1][rises] = -np.inf, np.inf
    return Interval(ends, (falls & rises) | (np.isinf(center) & (size + error > LARGEST)))


def _ends(center: np.ndarray, error: np.ndarray) -> np.ndarray:
    ends = np.empty((2, *center.shape), np.float32)
    error = error.astype(np.float64, copy=False)
    ends[0], ends[1] = center - error, center + error
    return ends


def poisoned(sums: Sums, terms: Terms[np.ndarray]) -> np.ndarray:
    """The output elements that a NaN or Inf operand reaches. No arithmetic makes them finite."""
    clean = np.isfinite(sums.center)
    for x in terms:
        if x is not None:
            clean &= np.isfinite(x)
    return ~clean.all(axis=0)
