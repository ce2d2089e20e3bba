"""A few rows and columns of an output, on which many causes can be tried quickly."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.ops.run import apply_steps
from ascendjax._src.verification import envelope
from ascendjax._src.verification.diagnosis.scene import Crop
from ascendjax._src.verification.envelope import OperandTile, Sums, center_of
from ascendjax._src.verification.hypothesis import Hypothesis, Lines, Part
from ascendjax._src.verification.intervals import UNBIASED, finite_part, precision
from ascendjax._src.verification.judge import Chunk, Output

# A residual is a stray's if it is this many times the size that nine in ten stay below.
_STRAY = 10
_EVIDENT_ELEMENTS = 200


class Estimate(NamedTuple):
    """A least-squares factor, its standard error, and the squared residual that it removes."""

    factor: float
    error: float
    gain: float


class Sample:
    """An output's elements next to their unrounded values.

    Attributes:
        usable: the elements that a fit may go by.
        gains: (ranks, rows, columns), the scales that follow each accumulator.
        partials: the same shape, before any rounding to the output dtype.
        residual: the output less the sum of those.
        weights: one over the variance of each residual's rounding noise, up to a constant.
    """

    def __init__(self, crop: Crop, output: Output, usable: np.ndarray) -> None:
        self.crop, self.output, self.usable = crop, output, usable
        self.hypothesis = hypothesis = crop.hypothesis
        self.a, self.b = (
            OperandTile(hypothesis, 2, output.rows),
            OperandTile(hypothesis, 1, output.columns),
        )
        self.sums = envelope.accumulate(hypothesis, self.a, self.b)
        terms = hypothesis.terms(output.rows, output.columns)
        self.gains = np.ones_like(self.sums.center)
        for scale in (terms.x1_scale, terms.x2_scale):
            self.gains *= 1 if scale is None else finite_part(scale)
        start = center_of(hypothesis, self.sums.center, terms)
        self.partials = apply_steps(hypothesis.after_sum, start, terms, UNBIASED)
        values = output.values.astype(np.float64)
        noise = values**2 + (self.partials**2).sum(axis=0)
        if self.sums.size is not None:
            noise += ((self.gains * self.sums.size / 256) ** 2).sum(axis=0)
        dtype = hypothesis.plan.output_dtype
        noise += 1.0 if dtype == np.int32 else float(ml_dtypes.finfo(dtype).tiny) ** 2
        self.weights = finite_part(usable / noise)
        self.residual = finite_part(values - self.partials.sum(axis=0))
        self._total = float((self.weights * self.residual**2).sum())
        self._shares: dict[Part, Sums] = {}

    def estimates(self, shapes: np.ndarray) -> list[Estimate]:
        """For each (rows, columns) contribution to the output, how many times it seems to count."""
        flat = finite_part(shapes).reshape(len(shapes), -1)
        along = flat @ (self.weights * self.residual).ravel()
        norm = flat**2 @ self.weights.ravel()
        excess = finite_part(along / norm)
        left = np.maximum(self._total - excess * along, 0) / max(self.weights.size - 1, 1)
        errors = np.sqrt(finite_part(left / norm))
        return list(
            map(Estimate, (1 + excess).tolist(), errors.tolist(), (excess * along).tolist())
        )

    @functools.cached_property
    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The finite (ranks, rows, k) and (ranks, k, columns) values that are multiplied."""
        return finite_part(self.a.values), finite_part(self.b.values)

    def strays(self, left: np.ndarray) -> np.ndarray:
        """The few elements whose residual, after a fit, is far beyond those of the others."""
        sizes = np.abs(finite_part(left)) * np.sqrt(self.weights)
        return sizes > _STRAY * np.quantile(sizes, 0.9) + 2.0**-20

    def size(self, residual: np.ndarray) -> float:
        """The median size of a residual, as a share of the values that were rounded."""
        sizes = np.abs(finite_part(residual)) * np.sqrt(self.weights)
        return float(np.median(sizes[self.usable])) if self.usable.any() else 0.0

    def is_evident(self, left: np.ndarray, unknowns: int) -> bool:
        """Whether a fit of so many numbers leaves only rounding, where there was clearly more."""
        freedom, plan = np.count_nonzero(self.usable) - unknowns, self.hypothesis.plan
        if freedom < _EVIDENT_ELEMENTS:
            return False
        size = self.size(left) * np.sqrt(1 + unknowns / freedom)
        is_stepwise = any(x.accumulate == "stepwise" for x in self.hypothesis.allowed.sums)
        roundings = max(self.hypothesis.ranks / 2 * is_stepwise, 1)
        rounding = 0.5 * 2.0 ** -precision(plan.output_dtype) * np.sqrt(roundings)
        return bool(size <= rounding and 1.4 * size < self.size(self.residual))

    def counts(self, shapes: np.ndarray, rows: Lines = slice(None)) -> np.ndarray:
        """How many times each contribution counts, fitted all together, and without strays."""
        shapes = finite_part(shapes)
        chosen = np.zeros(self.weights.shape)
        chosen[rows] = self.weights[rows]
        excess = self._solved(shapes, chosen)
        left = (self.residual - np.tensordot(excess, shapes, 1)) * (chosen > 0)
        strays = self.strays(left) if isinstance(rows, slice) else np.zeros(left.shape, bool)
        return 1 + (self._solved(shapes, chosen * ~strays) if strays.any() else excess)

    def _solved(self, shapes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        roots = np.sqrt(weights).ravel()
        flat = shapes.reshape(len(shapes), -1) * roots
        return least_squares(flat, self.residual.ravel() * roots)

    def misfits(self, hypothesis: Hypothesis, among: np.ndarray) -> int:
        """How many of these elements do not pass, under a hypothesis with the same x1 and x2."""
        sums = self.sums
        if (part := hypothesis.part) is not None:
            if part not in self._shares:
                self._shares = {part: envelope.part_of(sums, self.a, self.b, part)}
            sums = envelope.with_fault(hypothesis, sums, self._shares[part])
        return int(np.count_nonzero(among & ~Chunk(hypothesis, self.output, sums).passing()))


def least_squares(shapes: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The weights of (..., unknowns, elements) shapes whose sum is nearest to the target.

    A shape that is all zeros gets the weight 0.
    """
    norms = np.sqrt((shapes**2).sum(axis=-1, keepdims=True))
    shapes = finite_part(shapes / norms)
    gram = shapes @ shapes.swapaxes(-1, -2) + 1e-12 * np.eye(shapes.shape[-2])
    return finite_part(np.linalg.solve(gram, shapes @ finite_part(target)[..., None]) / norms)[
        ..., 0
    ]
