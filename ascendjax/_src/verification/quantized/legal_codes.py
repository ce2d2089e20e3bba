"""The codes that a kernel can give each element, if it follows a rule."""

from typing import NamedTuple

import numpy as np

from ascendjax._src.formats.table import Format
from ascendjax._src.verification.quantized.legal_scales import LEAST_NORMAL
from ascendjax._src.verification.quantized.sample import Sample, Where

_SAMPLED = 256
# By Hoeffding's bound, n independent draws sum to this times sqrt(n) from their mean with a
# probability below 1e-10.
_BEYOND_CHANCE = 3.5


class CodeRule(NamedTuple):
    """How a kernel gets from values to codes.

    Attributes:
        scales: for each block, those that it may divide by: a kernel that multiplies by
            `MAX / amax` never uses the rounded scale that it returns.
        zero_point: for each block.
        rounding: a mode of `encode`, or one that `round_to` knows.
        slack: how far a quotient may be off, relatively.
    """

    scales: tuple[np.ndarray, ...]
    zero_point: np.ndarray
    rounding: str
    slack: float


def quotients(sample: Sample, rule: CodeRule, where: Where) -> tuple[np.ndarray, np.ndarray]:
    """The interval in which each element lies before it is rounded."""
    x, block = sample.x[where].astype(np.float64), sample.block_of[where]
    scales = [scale[block] for scale in rule.scales]
    each = [x / scale for scale in scales]
    low, high = np.minimum.reduce(each), np.maximum.reduce(each)
    # Subnormals may be kept or flushed, and the reciprocal of a subnormal scale may be Inf.
    tiny_scale = (scales[0] < LEAST_NORMAL) & (x != 0)
    may_vanish = tiny_scale | (np.abs(x) < LEAST_NORMAL) | (np.abs(low) < LEAST_NORMAL)
    low = np.where(may_vanish, np.fmin(low, 0), low)
    high = np.where(may_vanish, np.fmax(high, 0), high)
    if not sample.is_mx:
        low = np.where(tiny_scale & (x < 0), -np.inf, low)
        high = np.where(tiny_scale & (x > 0), np.inf, high)
    low, high = low * (1 - rule.slack * np.sign(low)), high * (1 + rule.slack * np.sign(high))
    if sample.quantizer.symmetric:
        return low, high
    zero_point = rule.zero_point[block]
    low, high = low + zero_point, high + zero_point
    low, high = low * (1 - 2.0**-24 * np.sign(low)), high * (1 + 2.0**-24 * np.sign(high))
    # Under such a scale every code stands for 0, or for NaN.
    no_range = (scales[0] < LEAST_NORMAL) | ~np.isfinite(scales[0])
    return np.where(no_range, -np.inf, low), np.where(no_range, np.inf, high)


def legal_codes(sample: Sample, rule: CodeRule, where: Where) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value that each element's code may have."""
    low, high = quotients(sample, rule, where)
    points = points_of(sample.format)
    if rule.rounding not in ("stochastic", "hybrid"):
        return round_to(points, low, rule.rounding), round_to(points, high, rule.rounding)
    ends = round_to(points, low, "floor"), round_to(points, high, "ceil")
    if rule.rounding == "stochastic":
        return ends
    is_near_one = (np.abs(low) >= 2.0**-3) & (np.abs(low) < 2.0**4)
    return (
        np.where(is_near_one, round_to(points, low, "ties_away"), ends[0]),
        np.where(is_near_one, round_to(points, high, "ties_away"), ends[1]),
    )


def follows(sample: Sample, rule: CodeRule, where: Where) -> np.ndarray:
    """Which of these elements have a code that the rule allows."""
    low, high = legal_codes(sample, rule, where)
    values = sample.values(where)
    return (low <= values) & (values <= high)


def all_follow(sample: Sample, rule: CodeRule, suspects: np.ndarray) -> bool:
    """Whether every code follows the rule. A few of the `suspects` rule most guesses out."""
    parts: list[Where] = [suspects[:: max(len(suspects) // _SAMPLED, 1)], *sample.chunks()]
    return all(follows(sample, rule, where).all() for where in parts)


def is_biased(sample: Sample, rule: CodeRule) -> bool:
    """Whether stochastic codes lean up or down, toward or from zero, or toward the nearest."""
    points, leanings, count = points_of(sample.format), np.zeros(3), 0
    for where in sample.chunks():
        low, high = legal_codes(sample, rule, where)
        least, most = quotients(sample, rule, where)
        # A quotient that is uncertain, or next to a code, has no known chance of rounding up.
        is_drawn = np.minimum(least - low, high - most) > 100 * (most - least)
        is_drawn &= np.searchsorted(points, high) - np.searchsorted(points, low) == 1
        chance = ((least - low) / (high - low))[is_drawn]
        excess = (sample.values(where) == high)[is_drawn] - chance
        leanings += [(excess * np.sign(x)).sum() for x in (1, least[is_drawn], chance - 0.5)]
        count += excess.size
    return bool(np.abs(leanings).max() > _BEYOND_CHANCE * np.sqrt(count))


def points_of(format: Format) -> np.ndarray:
    """The format's finite values, in order."""
    values = format.values().astype(np.float64)
    return np.unique(values[np.isfinite(values)]) + 0.0  # Adding 0 turns -0 into 0.


def round_to(points: np.ndarray, x: np.ndarray, rounding: str) -> np.ndarray:
    """Rounds to one of the points, saturating. NaN gives 0."""
    if rounding == "half_then_toward_zero":
        x, rounding = x + 0.5, "toward_zero"
    x = np.clip(np.where(np.isnan(x), 0, x), points[0], points[-1])
    place = np.maximum(np.searchsorted(points, x), 1)
    below, above = points[place - 1], points[place]
    if rounding in ("floor", "ceil", "toward_zero"):
        up = {"floor": False, "ceil": True, "toward_zero": x < 0}[rounding]
        return np.where((x == above) | (up & (x != below)), above, below)
    middle = (below + above) / 2
    up = x > middle
    ties = np.flatnonzero(x == middle)
    up[ties] = {
        "ties_even": below[ties] / (above[ties] - below[ties]) % 2 == 1,
        "ties_away": x[ties] > 0,
        "ties_to_zero": x[ties] < 0,
        "ties_up": True,
        "ties_down": False,
    }[rounding]
    return np.where(up, above, below)
