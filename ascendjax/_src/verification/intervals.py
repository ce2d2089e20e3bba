"""Sets of float32 values, held as their two ends."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.verification.floats import TINY, round_numbers_to, round_to


class Interval(NamedTuple):
    """For each element, the values that it may have.

    Attributes:
        ends: float32, with a leading axis for the low and the high end. That axis has length 1
            where all elements are single values. NaN ends mean that only NaN is possible.
        nan: where NaN is possible. None promises that sums of these intervals meet no NaN, Inf
            or subnormal, which makes them much cheaper.
    """

    ends: np.ndarray
    nan: np.ndarray | None = None

    def pick(self, *index: Any) -> "Interval":
        """Indexes the elements."""
        return Interval(self.ends[:, *index], None if self.nan is None else self.nan[index])

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Where the values are possible. The two zeros count as one value."""
        inside = (self.ends[0] <= values) & (values <= self.ends[-1])
        return inside if self.nan is None else inside | (self.nan & np.isnan(values))

    def undecided(self, tolerable_width: float) -> np.ndarray:
        """Where the interval is open on a side, or holds zero and is wider than is tolerable."""
        low, high = self.ends[0], self.ends[-1]
        width = high - low
        return np.isinf(width) | ((low <= 0) & (high >= 0) & (width > tolerable_width))

    def is_nonzero(self) -> np.ndarray:
        """Where a value other than zero is possible."""
        return (self.ends[0] != 0) | (self.ends[-1] != 0)

    def widened(self, margin: np.ndarray) -> "Interval":
        return self._replace(ends=np.stack([self.ends[0] - margin, self.ends[-1] + margin]))

    def rounded(self, dtype: DTypeLike) -> "Interval":
        rounding = round_numbers_to if self.nan is None else round_to
        return self._replace(ends=rounding(self.ends, dtype))

    def plus(self, other: "Interval", dtype: DTypeLike) -> "Interval":
        """The float32 sums, rounded to `dtype`."""
        if self.nan is None or other.nan is None:
            return Interval(self.ends + other.ends).rounded(dtype)
        ends = round_to(self.ends + other.ends, dtype)
        opposed = np.isnan(self.ends + other.ends[::-1]).any(axis=0)
        return hull(ends, self.nan | other.nan | opposed)


def hull(points: np.ndarray, nan: np.ndarray) -> Interval:
    """The interval that spans the points along axis 0, with subnormals flushed or kept."""
    low, high = np.fmin.reduce(points), np.fmax.reduce(points)
    low[(low > 0) & (low < TINY)] = 0
    high[(high < 0) & (high > -TINY)] = 0
    return Interval(np.stack([low, high]), nan | np.isnan(points).any(axis=0))
