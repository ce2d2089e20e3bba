"""Computes the scales, zero points and codes that a correct quantizer kernel may return.

`QuantizerCall` holds a kernel's input and output. `legal_scales` and `legal_zero_points` give an
interval for each block, and `legal_codes` gives one for each element.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.formats.table import E8M0, FORMATS, Format, values_of
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.quantize import MIN_RECIPROCAL_SCALE
from ascendjax._src.quantization.quantizer import Quantizer, scaled_maximum
from ascendjax._src.quantization.tiling import Shape, tiling_of
from ascendjax._src.targets.chips import get_target

# A selection of elements, by their indices in the flattened array.
Positions = slice | np.ndarray
# The low and the high end of each block's values.
Ranges = tuple[np.ndarray, np.ndarray]

# The largest relative error of a float32 quotient. It covers two multiplications and a division
# that is one ULP from the correctly rounded result, as the chip's may be.
QUOTIENT_TOLERANCE = 2.5 * 2.0**-23
_SMALLEST_NORMAL = 2.0**-126
_CHUNK = 2**16
_FIRST_CHECKED = 256
# By Hoeffding's bound, the sum of n independent draws is further than this times sqrt(n) from its
# mean with a probability below 1e-10.
_BIAS_THRESHOLD = 3.5


@dataclasses.dataclass(frozen=True)
class QuantizerCall:
    """The input and output of one call of a quantizer kernel, as flat NumPy arrays.

    Attributes:
        quantizer: the quantizer that the kernel should follow.
        shape: the shape of x.
        block: the shape of a block of elements that share a scale.
        grid: the number of blocks along each axis.
        axis: the contracted axis.
        source: the dtype in which the kernel read x.
        x: each element's value, in float32.
        codes: each element's code, as a byte.
        block_of: the index of each element's block.
        scale: the device's scale for each block, in float64.
        zero_point: the device's zero point for each block, in float64. It is 0 if symmetric.
        x_rtol: the allowed relative difference between each element and the kernel's own value.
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
    x_rtol: float = 0.0

    @property
    def tolerance(self) -> float:
        """The allowed relative error of a quotient."""
        division = 0.0 if self.is_mx else QUOTIENT_TOLERANCE
        # With x_rtol, x may have been rounded to float32, and the exact scale is unknown.
        return self.x_rtol + 2.0**-24 + 2 * division if self.x_rtol else division

    @property
    def format(self) -> Format:
        return FORMATS[self.quantizer.format]

    @property
    def is_mx(self) -> bool:
        return self.quantizer.granularity == "mx"

    def values(self, positions: Positions) -> np.ndarray:
        """Returns the decoded values of the device's codes."""
        return values_of(self.codes[positions], self.format.name)

    def chunks(self) -> Iterator[slice]:
        """Splits the elements into slices whose temporary arrays fit in the cache."""
        return (slice(start, start + _CHUNK) for start in range(0, self.x.size, _CHUNK))

    def reduce(self, ufunc: np.ufunc, elements: np.ndarray) -> np.ndarray:
        """Reduces a flat array with one number for each element to one for each block."""
        return reduce_blocks(ufunc, elements.reshape(self.shape), self.block).ravel()


class LegalRange(NamedTuple):
    """The allowed interval of each block's scale or zero point, and its exact value.

    All three are NaN for a block in which only NaN or Inf is allowed.
    """

    low: np.ndarray
    exact: np.ndarray
    high: np.ndarray

    def contains(self, values: np.ndarray) -> np.ndarray:
        """Returns a mask of the values that are allowed."""
        inside = (self.low <= values) & (values <= self.high)
        is_open = (self.low == -np.inf) & (self.high == np.inf)
        return np.where(np.isnan(self.low), ~np.isfinite(values), inside | is_open)


class CodeRule(NamedTuple):
    """How a kernel converts values to codes.

    Attributes:
        scales: the possible divisors for each block. There can be several, because a kernel that
            multiplies by `MAX / amax` does not use the rounded scale that it returns.
        zero_point: the zero point of each block.
        rounding: a rounding mode of `encode` or of `_round_to`.
        tolerance: the allowed relative error of a quotient.
    """

    scales: tuple[np.ndarray, ...]
    zero_point: np.ndarray
    rounding: str
    tolerance: float


def read_call(q: QuantizedArray, x: np.ndarray, x_rtol: float) -> QuantizerCall:
    """Flattens a device's output and its input, which must have the same shape."""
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
    return QuantizerCall(
        quantizer=q.quantizer,
        shape=q.shape,
        block=block,
        grid=scale.shape,
        axis=int(q.axis),
        source=np.dtype(np.float32) if x.dtype == np.float64 else x.dtype,
        x=x.astype(np.float32).ravel(),
        codes=np.asarray(q.codes).view(np.uint8).ravel(),
        block_of=broadcast_blocks(numbers, block, q.shape).ravel(),
        scale=scales.ravel(),
        zero_point=np.zeros(scale.size) if zero_point is None else zero_point.ravel().astype(float),
        x_rtol=x_rtol,
    )


def block_ranges(call: QuantizerCall, target: str | None) -> Ranges:
    """Returns the low and high ends of the range that each block's codes must cover."""
    if call.quantizer.symmetric:
        amax = call.reduce(np.maximum, np.abs(call.x))
        return -amax, amax
    low, high = call.reduce(np.minimum, call.x), call.reduce(np.maximum, call.x)
    return (np.minimum(low, 0), np.maximum(high, 0)) if target is None else (low, high)


def span_and_steps(call: QuantizerCall, ranges: Ranges) -> tuple[np.ndarray, float]:
    """Returns the numerator and the denominator of a float32 scale.

    These are amax and the largest code or, with a zero point, the widths of the block's range and
    of the format's range.
    """
    format, (low, high) = call.format, ranges
    if call.quantizer.symmetric:
        return high, scaled_maximum(call.quantizer)
    return high - low, format.max - format.min


def legal_scales(call: QuantizerCall, ranges: Ranges, target: str | None) -> LegalRange:
    """Returns the allowed scales for blocks with these ranges, whose ends may be off by x_rtol."""
    legal = _scales_for(call, ranges, target)
    if not call.x_rtol:
        return legal
    (low, high), rtol = ranges, call.x_rtol + 2.0**-24
    # The kernel's own x need not fit the dtype of the given one.
    wide = dataclasses.replace(call, source=np.dtype(np.float32))
    smallest, largest = (
        _scales_for(wide, (low - step * np.abs(low), high + step * np.abs(high)), target)
        for step in (-rtol, rtol)
    )
    ends = np.fmin(legal.low, smallest.low), legal.exact, np.fmax(legal.high, largest.high)
    return LegalRange(*np.where(np.isnan(legal.exact), np.nan, ends))


def legal_divisors(
    call: QuantizerCall, legal: LegalRange, has_scale: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Returns the `scales` of a CodeRule. The first is the device's, wherever `has_scale`."""
    scale = np.where(has_scale, call.scale, legal.exact)
    if call.x_rtol and not has_scale.all():
        return scale, legal.low, legal.high
    if call.is_mx:
        return (scale,)
    is_own = (call.x_rtol > 0) & (scale >= _SMALLEST_NORMAL)
    return scale, np.where(is_own, scale, legal.exact)


def legal_zero_points(
    call: QuantizerCall, ranges: Ranges, scale: np.ndarray, target: str | None
) -> LegalRange:
    """Returns the allowed zero points for these scales, computed from either end of a range."""
    if call.quantizer.symmetric:
        return LegalRange(*np.zeros((3, scale.size)))
    format, (smallest, largest) = call.format, ranges
    exact = format.max - largest / scale
    # If a chip's lower limit raises the scale, the range no longer fills all the codes. Then only
    # the formula for the high end applies.
    fills_codes = np.isclose(
        (largest - smallest) / scale, format.max - format.min, rtol=4 * QUOTIENT_TOLERANCE
    )
    other = np.where(fills_codes, format.min - smallest / scale, exact)
    amax = np.maximum(np.abs(smallest), np.abs(largest))
    error = call.tolerance * amax / scale + QUOTIENT_TOLERANCE * format.max
    low, high = np.minimum(exact, other) - error, np.maximum(exact, other) + error
    if target is None:
        low, exact, high = np.ceil(low - 0.5), np.rint(exact), np.floor(high + 0.5)
    # If the scale is 0, NaN or Inf, any zero point is allowed.
    is_meaningful = (scale >= _SMALLEST_NORMAL) & np.isfinite(scale)
    unbounded = np.array([[-np.inf], [0], [np.inf]])
    return LegalRange(*np.where(is_meaningful, np.stack([low, exact, high]), unbounded))


def quotients(
    call: QuantizerCall, rule: CodeRule, positions: Positions
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the interval of each scaled element, before it is rounded to a code."""
    x, block = call.x[positions].astype(np.float64), call.block_of[positions]
    scales = [scale[block] for scale in rule.scales]
    each = [x / scale for scale in scales]
    low, high = np.minimum.reduce(each), np.maximum.reduce(each)
    # Subnormals may be kept or flushed, and the reciprocal of a subnormal scale may be Inf.
    tiny_scale = (scales[0] < _SMALLEST_NORMAL) & (x != 0)
    may_vanish = tiny_scale | (np.abs(x) < _SMALLEST_NORMAL) | (np.abs(low) < _SMALLEST_NORMAL)
    low = np.where(may_vanish, np.fmin(low, 0), low)
    high = np.where(may_vanish, np.fmax(high, 0), high)
    if not call.is_mx:
        low = np.where(tiny_scale & (x < 0), -np.inf, low)
        high = np.where(tiny_scale & (x > 0), np.inf, high)
    low, high = (
        low * (1 - rule.tolerance * np.sign(low)),
        high * (1 + rule.tolerance * np.sign(high)),
    )
    if call.quantizer.symmetric:
        return low, high
    zero_point = rule.zero_point[block]
    low, high = low + zero_point, high + zero_point
    low, high = low * (1 - 2.0**-24 * np.sign(low)), high * (1 + 2.0**-24 * np.sign(high))
    # With a tiny or non-finite scale, every code dequantizes to 0 or NaN, so any code is allowed.
    no_range = (scales[0] < _SMALLEST_NORMAL) | ~np.isfinite(scales[0])
    return np.where(no_range, -np.inf, low), np.where(no_range, np.inf, high)


def legal_codes(
    call: QuantizerCall, rule: CodeRule, positions: Positions
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the smallest and the largest allowed value of each element's code."""
    low, high = quotients(call, rule, positions)
    points = finite_values(call.format)
    if rule.rounding not in ("stochastic", "hybrid"):
        return _round_to(points, low, rule.rounding), _round_to(points, high, rule.rounding)
    ends = _round_to(points, low, "floor"), _round_to(points, high, "ceil")
    if rule.rounding == "stochastic":
        return ends
    is_near_one = (np.abs(low) >= 2.0**-3) & (np.abs(low) < 2.0**4)
    return (
        np.where(is_near_one, _round_to(points, low, "ties_away"), ends[0]),
        np.where(is_near_one, _round_to(points, high, "ties_away"), ends[1]),
    )


def all_follow_rule(call: QuantizerCall, rule: CodeRule, likely_wrong: np.ndarray) -> bool:
    """Returns whether every code follows the rule.

    A few of the `likely_wrong` positions are checked first, which rejects most rules quickly.
    """
    parts: list[Positions] = [
        likely_wrong[:: max(len(likely_wrong) // _FIRST_CHECKED, 1)],
        *call.chunks(),
    ]
    return all(_follows_rule(call, rule, positions).all() for positions in parts)


def is_biased(call: QuantizerCall, rule: CodeRule) -> bool:
    """Returns whether stochastic rounding is biased by direction, magnitude or distance."""
    points, biases, count = finite_values(call.format), np.zeros(3), 0
    for positions in call.chunks():
        low, high = legal_codes(call, rule, positions)
        smallest, largest = quotients(call, rule, positions)
        # Skip quotients that are uncertain or close to a code: their probabilities are unknown.
        is_random = np.minimum(smallest - low, high - largest) > 100 * (largest - smallest)
        is_random &= np.searchsorted(points, high) - np.searchsorted(points, low) == 1
        chance = ((smallest - low) / (high - low))[is_random]
        excess = (call.values(positions) == high)[is_random] - chance
        biases += [(excess * np.sign(x)).sum() for x in (1, smallest[is_random], chance - 0.5)]
        count += excess.size
    return bool(np.abs(biases).max() > _BIAS_THRESHOLD * np.sqrt(count))


def _scales_for(call: QuantizerCall, ranges: Ranges, target: str | None) -> LegalRange:
    if tiling_of(call.quantizer.granularity).powers_of_two:
        return _mx_scales(call, ranges[1], target)
    span, steps = span_and_steps(call, ranges)
    # quantize without a target halves the range, so that it cannot overflow.
    half = 2 if target is None and not call.quantizer.symmetric else 1
    max_code, amax, one = np.float32(steps / half), (span / half).astype(np.float32), np.float32(1)
    forms = np.stack([amax / max_code, amax * (one / max_code), one / (max_code / amax)])
    low = np.nextafter(forms.min(axis=0), np.float32(0)).astype(np.float64)
    high = np.nextafter(forms.max(axis=0), np.float32(np.inf)).astype(np.float64)
    exact = np.where(np.isfinite(amax), span / steps, np.nan)
    # A subnormal scale may be flushed, and its reciprocal may overflow.
    legal = np.stack(
        [np.where(low < _SMALLEST_NORMAL, 0, low), exact, np.where(span == 0, 0, high)]
    )
    if call.quantizer.min_scale is not None:
        cap = 1 / float(np.float32(call.quantizer.min_scale))
        legal = np.minimum(
            legal, cap * np.array([[1 - QUOTIENT_TOLERANCE], [1], [1 + QUOTIENT_TOLERANCE]])
        )
    if target and get_target(target).quantizes_by_reciprocal and not call.quantizer.symmetric:
        legal = np.maximum(legal, float(MIN_RECIPROCAL_SCALE))
    return LegalRange(*np.where(np.isnan(exact), np.nan, legal))


def _mx_scales(call: QuantizerCall, amax: np.ndarray, target: str | None) -> LegalRange:
    """Returns the scale rule's result. The ceil rule may also divide by the format's maximum."""
    by_rule = values_of(np.asarray(call.quantizer.scale_for(amax.astype(call.source))), E8M0)
    # The chip's E2M1 kernel first reduces the precision of amax, so a division is not equivalent.
    if call.quantizer.scale_rule != "ceil" or (target and call.format.bits == 4):
        return LegalRange(by_rule, by_rule, by_rule)
    quotient = (amax / scaled_maximum(call.quantizer)).astype(np.float32).astype(np.float64)
    divided = np.maximum(2 ** np.ceil(np.log2(quotient)), 2.0**-127)
    return LegalRange(np.minimum(by_rule, divided), by_rule, np.maximum(by_rule, divided))


def _follows_rule(call: QuantizerCall, rule: CodeRule, positions: Positions) -> np.ndarray:
    """Returns a mask of the elements whose code the rule allows."""
    low, high = legal_codes(call, rule, positions)
    values = call.values(positions)
    return (low <= values) & (values <= high)


def reduce_blocks(ufunc: np.ufunc, array: np.ndarray, block: Shape) -> np.ndarray:
    """Reduces each block of an array to one float64 number."""
    for axis in reversed(range(array.ndim)):
        if block[axis] > 1:
            array = ufunc.reduceat(array, np.arange(0, array.shape[axis], block[axis]), axis)
    return array.astype(np.float64)


def broadcast_blocks(grid: np.ndarray, block: Shape, shape: Shape) -> np.ndarray:
    """Expands a grid with one value for each block to an array of `shape`."""
    for axis, (size, length) in enumerate(zip(block, shape, strict=True)):
        grid = grid.take(np.arange(length) // size, axis)
    return grid


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Returns the 2-D shape that a report uses, with all leading axes merged into the rows."""
    return math.prod(shape[:-1]), shape[-1]


def finite_values(format: Format) -> np.ndarray:
    """Returns the format's finite values, in ascending order."""
    values = format.values().astype(np.float64)
    return np.unique(values[np.isfinite(values)]) + 0.0  # Adding 0 turns -0 into 0.


def _round_to(points: np.ndarray, x: np.ndarray, rounding: str) -> np.ndarray:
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
