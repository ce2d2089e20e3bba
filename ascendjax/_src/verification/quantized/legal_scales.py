"""The scales and zero points that a right kernel can give each block."""

from typing import NamedTuple

import numpy as np

from ascendjax._src.formats.table import E8M0, values_of
from ascendjax._src.quantization.quantize import LEAST_RECIPROCAL_SCALE
from ascendjax._src.quantization.tiling import tiling_of
from ascendjax._src.targets.chips import get_target
from ascendjax._src.verification.quantized.sample import Sample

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
