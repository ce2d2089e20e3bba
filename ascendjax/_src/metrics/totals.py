"""Sums and maxima of errors, gathered chunk by chunk."""

import dataclasses
import math

import numpy as np

from ascendjax._src.metrics.differences import Differences

_ZERO_NORM = 2.2e-16
_GROSS_SHARE = 0.25


@dataclasses.dataclass
class Totals:
    """Running totals. Errors count only where both values are finite."""

    size: int = 0
    measured: int = 0
    mismatches: int = 0
    special_mismatches: int = 0
    max_absolute: float = 0.0
    max_relative: float = 0.0
    max_ulp: float = 0.0
    # The largest error that is a gross share of its own golden, and more than a rounding.
    max_gross: float = 0.0
    sum_absolute: float = 0.0
    sum_relative: float = 0.0
    sum_ulp: float = 0.0
    sum_squares: float = 0.0
    dot: float = 0.0
    actual_squares: float = 0.0
    golden_squares: float = 0.0

    def add(self, part: Differences, where: np.ndarray | None = None) -> None:
        """Adds a chunk, or the elements of it that `where` selects."""
        if where is not None:
            part = Differences(*(array[where] for array in vars(part).values()))
        ulps = part.absolute / part.ulp
        special = int(np.count_nonzero(part.special_mismatch))
        self.size += part.finite.size
        self.measured += int(np.count_nonzero(part.finite))
        self.mismatches += int(np.count_nonzero(part.absolute > 0)) + special
        self.special_mismatches += special
        self.max_absolute = float(part.absolute.max(initial=self.max_absolute))
        self.max_relative = float(part.relative.max(initial=self.max_relative))
        self.max_ulp = float(ulps.max(initial=self.max_ulp))
        gross = (part.absolute > _GROSS_SHARE * part.magnitude) & (ulps > 0.5)
        self.max_gross = float(part.absolute[gross].max(initial=self.max_gross))
        self.sum_absolute += float(part.absolute.sum())
        self.sum_relative += float(part.relative.sum())
        self.sum_ulp += float(ulps.sum())
        self.sum_squares += inner_product(part.absolute, part.absolute)
        self.dot += inner_product(part.actual, part.golden)
        self.actual_squares += inner_product(part.actual, part.actual)
        self.golden_squares += inner_product(part.golden, part.golden)

    def mean(self, total: float) -> float:
        """A sum over the finite pairs, divided by their number; 0 if there are none."""
        return total / max(self.measured, 1)

    @property
    def rmse(self) -> float:
        """The root of the mean squared error."""
        return math.sqrt(self.mean(self.sum_squares))

    @property
    def has_gross_error(self) -> bool:
        """Whether an error is a gross share of its own golden, and of the golden's typical size."""
        return self.max_gross > _GROSS_SHARE * math.sqrt(self.mean(self.golden_squares))

    @property
    def cosine(self) -> float:
        """As msprobe has it: 1 if both sides are all but zero, NaN if only one is."""
        a, g = math.sqrt(self.actual_squares), math.sqrt(self.golden_squares)
        if self.mismatches == self.special_mismatches or max(a, g) <= _ZERO_NORM:
            return 1.0
        return math.nan if min(a, g) <= _ZERO_NORM else float(np.clip(self.dot / a / g, -1, 1))


def inner_product(a: np.ndarray, b: np.ndarray) -> float:
    """The sum of `a * b`. BLAS would wake its threads for every small chunk."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))
