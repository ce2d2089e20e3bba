"""Float32 arithmetic in NumPy, which keeps subnormals and compiles nothing."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.ops.run import Arithmetic

TINY = 2.0**-126
LARGEST = float(np.finfo(np.float32).max)
# Products of three such values, and sums of them, stay far inside float32's normal range.
_ORDINARY = 2.0**-36, 2.0**36
_EXPONENT = np.int32(0x7F800000)
_FLOAT16_EXPONENTS = np.array([2.0**-14, 2.0**16], np.float32).view(np.int32)


def round_to(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Rounds float32 to `dtype` and widens it again."""
    if dtype == np.int32:  # Such sums are held in float64, where they are exact.
        return x
    if dtype != np.float16:
        return x.astype(dtype, copy=False).astype(np.float32, copy=False)
    # NumPy's own cast is several times slower. Adding 1.5 * 2**13 times x's power of two drops the
    # bits that float16 lacks, and the two products turn 2**16 and above into Inf.
    power = x.view(np.int32) & _EXPONENT
    np.maximum(power, _FLOAT16_EXPONENTS[0], out=power)
    np.minimum(power, _FLOAT16_EXPONENTS[1], out=power)
    power += np.int32(13 << 23 | 1 << 22)
    y = x + power.view(np.float32)
    y -= power.view(np.float32)
    y *= np.float32(2.0**112)
    y *= np.float32(2.0**-112)
    return np.copysign(y, x, out=y)


def round_numbers_to(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`round_to` for an array that holds no NaN, which is faster for bfloat16."""
    if dtype != ml_dtypes.bfloat16:
        return round_to(x, dtype)
    bits = x.view(np.int32) >> 16
    bits &= 1
    bits += 0x7FFF
    bits += x.view(np.int32)
    bits &= -(2**16)
    return bits.view(np.float32)


def wrapped_to_int32(x: np.ndarray) -> np.ndarray:
    """What an int32 sum makes of whole float64 values."""
    return (x + 2.0**31) % 2.0**32 - 2.0**31


def flush(x: np.ndarray) -> np.ndarray:
    """Replaces float32 subnormals by zero."""
    return np.where(np.abs(x) < TINY, np.float32(0), x)


def _flush_result(x: np.ndarray) -> np.ndarray:
    """As `flush`, and also what may have been rounded up to the least normal value."""
    return np.where(np.abs(x) <= TINY, np.float32(0), x)


def _truncate(x: np.ndarray) -> np.ndarray:
    return (x.view(np.int32) & np.int32(-(2**13))).view(np.float32)


KEEPING = Arithmetic(np.add, lambda x: x, round_to, _truncate)
FLUSHING = Arithmetic(np.add, _flush_result, round_to, _truncate)
UNROUNDED: Arithmetic[np.ndarray] = Arithmetic(np.add, lambda x: x, lambda x, dtype: x, lambda x: x)
# It keeps the cut of a scale to 19 bits, which moves a whole partial one way.
UNBIASED = UNROUNDED._replace(truncate=_truncate)


def precision(dtype: DTypeLike) -> int:
    """The significant bits of an output dtype."""
    if dtype == np.int32:
        return 31
    return int(ml_dtypes.finfo(dtype).nmant) + 1


def is_ordinary(x: np.ndarray | None) -> bool:
    """Whether all of x is zero or of a size that can neither overflow nor underflow."""
    if x is None or not x.size:
        return True
    size = np.abs(x)
    return bool(size.max() <= _ORDINARY[1]) and not has_small(size, _ORDINARY[0])


def has_small(size: np.ndarray, limit: float) -> bool:
    """Whether any of these magnitudes lies between 0 and `limit`."""
    return bool(np.count_nonzero(size < limit) > np.count_nonzero(size == 0))


def is_extreme(x: np.ndarray) -> np.ndarray:
    """Marks the finite values that are not ordinary."""
    size = np.abs(finite_part(x))
    return (size > _ORDINARY[1]) | ((size < _ORDINARY[0]) & (size > 0))


def finite_part(x: np.ndarray) -> np.ndarray:
    """x with zeros for NaN and Inf."""
    return np.where(np.isfinite(x), x, 0)


def grid_of(x: np.ndarray) -> np.ndarray:
    """The largest power of two that divides each value, in float64; Inf for zero, NaN and Inf."""
    size = np.abs(x, dtype=np.float64)
    bits = size.view(np.int64)
    # Clearing the lowest set bit takes that power away. A power of two has no such bit in store.
    cleared = (bits - 1) & bits
    cleared *= (bits << 12) != 0
    size -= cleared.view(np.float64)
    size[~(size > 0)] = np.inf
    return size
