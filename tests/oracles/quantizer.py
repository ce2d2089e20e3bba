"""A quantizer kernel in NumPy, block by block, whose every step can be replaced."""

import dataclasses
from collections.abc import Callable

import ml_dtypes
import numpy as np

import ascendjax as aj
from tests.oracles import numbers

F = np.float32
TOP = {"int8": 127, "int4": 7, "float8_e4m3fn": 448, "float8_e5m2": 57344, "hifloat8": 32768}
TOP["float4_e2m1fn"] = 6


def nearest(quotient, format):
    if format.startswith("int"):
        return np.clip(np.rint(np.nan_to_num(quotient)), -TOP[format] - 1, TOP[format])
    return numbers.round_saturating(quotient, format)


def floor_rule(amax, top):
    return F(2) ** max(np.floor(np.log2(np.float64(amax))) - np.floor(np.log2(top)), -127)


def ceil_rule(amax, top):
    return F(2) ** max(np.ceil(np.log2(np.float64(amax) / top)), -127)


def threshold_rule(amax, top, threshold, inclusive):
    """The floor rule, doubled where amax's significand is above a threshold, or reaches it."""
    significand, exponent = np.frexp(np.float64(amax))
    rises = 2 * significand >= threshold if inclusive else 2 * significand > threshold
    return F(2) ** max(exponent - 1 + rises - np.floor(np.log2(top)), -127)


def round_amax_rule(amax, top):
    return threshold_rule(amax, top, 1.75, inclusive=True)


def e2m1_rule(amax, top, source=F):
    """The chip's scale_alg 2, where top is dst_type_max and source is the dtype of x."""
    if top not in (6, 7):
        return ceil_rule(amax * (F(1) / top), 1)
    if source == np.float16:
        amax = F(amax.astype(ml_dtypes.bfloat16))
    return threshold_rule((amax.view(np.uint32) >> 16 << 16).view(F), 6, top / 4, inclusive=False)


@dataclasses.dataclass
class Kernel:
    """With `zero_point`, amax is the width of a block's range, and top that of the codes."""

    amax: Callable = lambda block: np.abs(block).max()
    scale: Callable = lambda amax, top: amax / top
    quotient: Callable = lambda block, scale, amax, top: block / scale
    round: Callable = nearest
    zero_point: Callable | None = None  # Of the block, the scale and the largest code.
    stored: Callable = lambda codes, scales: (codes, scales)

    @np.errstate(all="ignore")
    def __call__(self, x, quantizer):
        """Quantizes the rows of a matrix."""
        x, format = x.astype(F), quantizer.format
        sizes = {"tensor": x.shape, "channel": (1, x.shape[1]), "mx": (1, 32)}
        rows, columns = sizes.get(quantizer.granularity, quantizer.granularity)
        grid = -(-x.shape[0] // rows), -(-x.shape[1] // columns)
        values, scales, zeros = np.zeros(x.shape), np.zeros(grid, F), np.zeros(grid, F)
        top = F(2 * TOP[format] + 1 if self.zero_point else quantizer.dst_type_max or TOP[format])
        for i, j in np.ndindex(grid):
            where = np.s_[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
            amax = F(self.amax(x[where]))
            scales[i, j] = self.scale(amax, top)
            quotient = self.quotient(x[where], scales[i, j], amax, top)
            if self.zero_point:
                zeros[i, j] = self.zero_point(x[where], scales[i, j], F(TOP[format]))
            values[where] = self.round(quotient + zeros[i, j], format)
        if format.startswith("int"):
            codes = values.astype(np.int8).astype(getattr(ml_dtypes, format, format))
        else:
            codes = numbers.codes_of(values, format)
        codes, scales = self.stored(codes, scales)
        if quantizer.granularity == "mx":
            scales = scales.astype(ml_dtypes.float8_e8m0fnu)
        zero_point = zeros if self.zero_point else None
        return aj.QuantizedArray.from_codes(codes, scales, quantizer, zero_point=zero_point)
