"""How far an output is from the float64 golden, and its worst elements, gathered chunk by chunk."""

import dataclasses
import math

import numpy as np

from ascendjax._src.metrics.standards import inner_product
from ascendjax._src.verification.report import Element

WORST_KEPT = 5


@dataclasses.dataclass
class ErrorSize:
    """Running totals. They leave out each pair of values that holds a NaN or Inf."""

    largest: float = 0.0
    error_squares: float = 0.0
    actual_squares: float = 0.0
    golden_squares: float = 0.0
    dot: float = 0.0
    # Each element follows its sort key: its distance from the interval, then from the golden.
    _worst: list[tuple[tuple[float, float], Element]] = dataclasses.field(default_factory=list)

    def add(self, actual: np.ndarray, golden: np.ndarray) -> np.ndarray:
        """Counts these values in, and returns the size of each one's error."""
        actual = actual.astype(np.float64)
        errors = np.abs(actual - golden)
        if not np.isfinite(errors.max(initial=0)):
            finite = np.isfinite(errors)
            actual, golden, errors = (np.where(finite, x, 0) for x in (actual, golden, errors))
        self.largest = float(errors.max(initial=self.largest))
        self.error_squares += inner_product(errors, errors)
        self.actual_squares += inner_product(actual, actual)
        self.golden_squares += inner_product(golden, golden)
        self.dot += inner_product(actual, golden)
        return errors

    @property
    def least_ulps(self) -> float:
        """How far from its interval an element must be to be among the worst."""
        return self._worst[-1][0][0] if len(self._worst) == WORST_KEPT else 0.0

    def contenders(self, ulps: np.ndarray | None, errors: np.ndarray) -> np.ndarray:
        """The flat positions that may be among the worst. `ulps` is None where all are 0."""
        least = self._worst[-1][0] if len(self._worst) == WORST_KEPT else (0.0, -1.0)
        if ulps is None:
            chosen = np.flatnonzero(errors > (math.inf if least[0] else least[1]))
            return chosen[np.argsort(-errors.flat[chosen], kind="stable")[:WORST_KEPT]]
        chosen = np.flatnonzero((ulps > 0) & (ulps >= least[0]))
        return chosen[np.lexsort((-errors.flat[chosen], -ulps.flat[chosen]))[:WORST_KEPT]]

    def keep(self, element: Element, error: float) -> None:
        """Remembers an element while it is among the worst."""
        self._worst.append(((element.ulps, error), element))
        self._worst.sort(key=lambda pair: pair[0], reverse=True)
        del self._worst[WORST_KEPT:]

    @property
    def worst(self) -> tuple[Element, ...]:
        """Worst first. Once an element lies outside its interval, none that is inside is listed."""
        elements = tuple(element for _, element in self._worst)
        return tuple(x for x in elements if x.ulps) or elements

    @property
    def relative(self) -> float:
        """The norm of the errors over that of the golden."""
        if not self.golden_squares:
            return math.inf if self.error_squares else 0.0
        return math.sqrt(self.error_squares / self.golden_squares)

    @property
    def cosine(self) -> float:
        """1 if nothing differs, and otherwise NaN if a side is all zeros."""
        norms = math.sqrt(self.actual_squares) * math.sqrt(self.golden_squares)
        if not self.error_squares:
            return 1.0
        return max(min(self.dot / norms, 1.0), -1.0) if norms else math.nan
