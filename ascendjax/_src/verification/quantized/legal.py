"""A kernel's input and output, flat and on the host, with the block that each element is in.

The scales and zero points that a right kernel can give each block.

The codes that a kernel can give each element, if it follows a rule.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.formats.table import E8M0, FORMATS, Format, values_of
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.quantize import LEAST_RECIPROCAL_SCALE
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import Shape, tiling_of
from ascendjax._src.targets.chips import get_target

# Some elements, by their flat positions.
Where = slice | np.ndarray

_CHUNK = 2**16


@dataclasses.dataclass(frozen=True)
class Sample:
    """One call of a quantizer kernel. Its arrays are flat.

    Attributes:
        shape, block, grid: that of x, that of a block, and how many blocks lie along each axis.
        axis: the contracted one.
        source: x's own dtype.
        x, codes, block_of: for each element its float32 value, its code's byte and its block.
        scale, zero_point: the device's, one for each block, in float64. Symmetric codes have the
            zero point 0.
    """

    quantizer: Quantizer
    shape: Shape
    block: Shape
    grid: Shape
    axis: int
    source: np.dtype
    x: np.ndarray
    codes: np.ndarray
    block_of: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    @property
    def format(self) -> Format:
        return FORMATS[self.quantizer.format]

    @property
    def is_mx(self) -> bool:
        return self.quantizer.granularity == "mx"

    def values(self, where: Where) -> np.ndarray:
        """The values of the device's codes."""
        return values_of(self.codes[where], self.format.name)

    def chunks(self) -> Iterator[slice]:
        """All elements, in runs whose temporaries stay in the cache."""
        return (slice(start, start + _CHUNK) for start in range(0, self.x.size, _CHUNK))

    def reduce(self, ufunc: np.ufunc, elements: np.ndarray) -> np.ndarray:
        """One number for each block, from one for each element."""
        return reduce_blocks(ufunc, elements.reshape(self.shape), self.block).ravel()


def read_sample(q: QuantizedArray, x: np.ndarray) -> Sample:
    """The sample of a device's output and its input, which have one shape."""
    tiling = tiling_of(q.quantizer.granularity)
    scale, zero_point = (
        None if part is None else np.asarray(tiling.to_grid(part, q.shape, q.axis))
        for part in (q.scale, q.zero_point)
    )
    assert scale is not None
    block = tiling.block_in(q.shape, q.axis)
    if tiling.per_tensor:  # A stack of arrays has a scale for each.
        block = tuple(size // count for size, count in zip(q.shape, scale.shape, strict=True))
    numbers = np.arange(scale.size, dtype=np.min_scalar_type(scale.size)).reshape(scale.shape)
    scales = values_of(scale, E8M0) if tiling.powers_of_two else scale.astype(np.float64)
    return Sample(
        quantizer=q.quantizer,
        shape=q.shape,
        block=block,
        grid=scale.shape,
        axis=int(q.axis),
        source=np.dtype(np.float32) if x.dtype == np.float64 else x.dtype,
        x=x.astype(np.float32).ravel(),
        codes=np.asarray(q.codes).view(np.uint8).ravel(),
        block_of=spread(numbers, block, q.shape).ravel(),
        scale=scales.ravel(),
        zero_point=np.zeros(scale.size) if zero_point is None else zero_point.ravel().astype(float),
    )


def reduce_blocks(ufunc: np.ufunc, array: np.ndarray, block: Shape) -> np.ndarray:
    """Reduces each block of an array to one float64 number."""
    for axis in reversed(range(array.ndim)):
        if block[axis] > 1:
            array = ufunc.reduceat(array, np.arange(0, array.shape[axis], block[axis]), axis)
    return array.astype(np.float64)


def spread(grid: np.ndarray, block: Shape, shape: Shape) -> np.ndarray:
    """Gives each element of an array of `shape` the number of its block."""
    for axis, (size, length) in enumerate(zip(block, shape, strict=True)):
        grid = grid.take(np.arange(length) // size, axis)
    return grid


def as_rows(shape: Shape) -> tuple[int, int]:
    """The matrix as which a report shows an array: leading axes are joined along the rows."""
    return math.prod(shape[:-1]), shape[-1]


# The most that a float32 quotient is off, relatively, after a division that is one ulp from the
# rounded one, as the chip's may be, and two multiplications.
SLACK = 2.5 * 2.0**-23
LEAST_NORMAL = 2.0**-126


class Legal(NamedTuple):
    """For each block, the interval that passes and the unrounded number in it.

    All three are NaN where only a NaN or an Inf passes.
    """

    low: np.ndarray
    exact: np.ndarray
    high: np.ndarray

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Which of these values pass."""
        inside = (self.low <= values) & (values <= self.high)
        is_open = (self.low == -np.inf) & (self.high == np.inf)
        return np.where(np.isnan(self.low), ~np.isfinite(values), inside | is_open)


def extent_of(sample: Sample, target: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the range that each block's codes must cover."""
    if sample.quantizer.symmetric:
        amax = sample.reduce(np.maximum, np.abs(sample.x))
        return -amax, amax
    low, high = sample.reduce(np.minimum, sample.x), sample.reduce(np.maximum, sample.x)
    return (np.minimum(low, 0), np.maximum(high, 0)) if target is None else (low, high)


def span_and_steps(
    sample: Sample, extent: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, float]:
    """The two numbers whose quotient is a float32 scale: amax and MAX, or the two ranges."""
    format, (low, high) = sample.format, extent
    if sample.quantizer.symmetric:
        return high, sample.quantizer.dst_type_max or format.max
    return high - low, format.max - format.min


def legal_scales(
    sample: Sample, extent: tuple[np.ndarray, np.ndarray], target: str | None
) -> Legal:
    """The scales for blocks that cover `extent`."""
    if tiling_of(sample.quantizer.granularity).powers_of_two:
        return _mx_scales(sample, extent[1], target)
    span, steps = span_and_steps(sample, extent)
    # quantize without a target halves the range, so that it cannot overflow.
    half = 2 if target is None and not sample.quantizer.symmetric else 1
    top, amax, one = np.float32(steps / half), (span / half).astype(np.float32), np.float32(1)
    forms = np.stack([amax / top, amax * (one / top), one / (top / amax)])
    low = np.nextafter(forms.min(axis=0), np.float32(0)).astype(np.float64)
    high = np.nextafter(forms.max(axis=0), np.float32(np.inf)).astype(np.float64)
    exact = np.where(np.isfinite(amax), span / steps, np.nan)
    # A subnormal scale may be flushed, and its reciprocal may overflow.
    legal = np.stack([np.where(low < LEAST_NORMAL, 0, low), exact, np.where(span == 0, 0, high)])
    if sample.quantizer.min_scale is not None:
        cap = 1 / float(np.float32(sample.quantizer.min_scale))
        legal = np.minimum(legal, cap * np.array([[1 - SLACK], [1], [1 + SLACK]]))
    if target and get_target(target).quantizes_by_reciprocal and not sample.quantizer.symmetric:
        legal = np.maximum(legal, float(LEAST_RECIPROCAL_SCALE))
    return Legal(*np.where(np.isnan(exact), np.nan, legal))


def _mx_scales(sample: Sample, amax: np.ndarray, target: str | None) -> Legal:
    """The rule's own code. Under the ceil rule, a division may stand for its reciprocal."""
    own = values_of(np.asarray(sample.quantizer.scale_for(amax.astype(sample.source))), E8M0)
    # The chip's E2M1 kernel narrows amax first, which no division does.
    if sample.quantizer.scale_rule == "floor" or (target and sample.format.bits == 4):
        return Legal(own, own, own)
    quotient = (amax / sample.format.max).astype(np.float32).astype(np.float64)
    divided = np.maximum(2 ** np.ceil(np.log2(quotient)), 2.0**-127)
    return Legal(np.minimum(own, divided), own, np.maximum(own, divided))


def legal_zero_points(
    sample: Sample, extent: tuple[np.ndarray, np.ndarray], scale: np.ndarray, target: str | None
) -> Legal:
    """The zero points that go with these scales, found from either end of the range."""
    if sample.quantizer.symmetric:
        return Legal(*np.zeros((3, scale.size)))
    format, (least, most) = sample.format, extent
    exact = format.max - most / scale
    # A chip's floor on the scale leaves the range short of the codes, so that only one end holds.
    fills_codes = np.isclose((most - least) / scale, format.max - format.min, rtol=4 * SLACK)
    other = np.where(fills_codes, format.min - least / scale, exact)
    error = SLACK * (np.maximum(np.abs(least), np.abs(most)) / scale + format.max)
    low, high = np.minimum(exact, other) - error, np.maximum(exact, other) + error
    if target is None:
        low, exact, high = np.ceil(low - 0.5), np.rint(exact), np.floor(high + 0.5)
    # Under a scale of 0, NaN or Inf, a zero point means nothing.
    means_something = (scale >= LEAST_NORMAL) & np.isfinite(scale)
    nothing = np.array([[-np.inf], [0], [np.inf]])
    return Legal(*np.where(means_something, np.stack([low, exact, high]), nothing))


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
