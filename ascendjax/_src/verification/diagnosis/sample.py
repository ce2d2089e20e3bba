"""A few rows and columns of an output, on which many causes can be tried quickly."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.ops.steps import apply_steps
from ascendjax._src.verification import accumulators
from ascendjax._src.verification.accumulators import OperandTile, Sums
from ascendjax._src.verification.envelope import center_of
from ascendjax._src.verification.floats import KEEPING, finite_part
from ascendjax._src.verification.hypothesis import Hypothesis, Part
from ascendjax._src.verification.judge import Chunk, Output


class Estimate(NamedTuple):
    """A least-squares factor, its standard error, and the squared residual that it removes."""

    factor: float
    error: float
    gain: float


class Sample:
    """An output's elements next to their unrounded values.

    Attributes:
        gains: (ranks, rows, columns), the scales that follow each accumulator.
        partials: the same shape, before any rounding to the output dtype.
        residual: the output less the sum of those.
        weights: one over the variance of each residual's rounding noise, up to a constant.
    """

    def __init__(self, hypothesis: Hypothesis, output: Output) -> None:
        self.hypothesis, self.output = hypothesis, output
        self.a, self.b = (
            OperandTile(hypothesis, 2, output.rows),
            OperandTile(hypothesis, 1, output.columns),
        )
        self.sums = accumulators.accumulate(hypothesis, self.a, self.b)
        terms = hypothesis.terms(output.rows, output.columns)
        self.gains = np.ones_like(self.sums.center)
        for scale in (terms.x1_scale, terms.x2_scale):
            self.gains *= 1 if scale is None else finite_part(scale)
        unrounded = hypothesis.after_sum._replace(output_dtype=np.dtype(np.float32))
        start = center_of(hypothesis, self.sums.center, terms).astype(np.float32)
        self.partials = apply_steps(unrounded, start, terms, KEEPING).astype(np.float64)
        values = output.values.astype(np.float64)
        noise = values**2 + (self.partials**2).sum(axis=0)
        if self.sums.size is not None:
            noise += ((self.gains * self.sums.size / 256) ** 2).sum(axis=0)
        dtype = hypothesis.plan.output_dtype
        noise += 1.0 if dtype == np.int32 else float(ml_dtypes.finfo(dtype).tiny) ** 2
        self.weights = finite_part(1 / noise)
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

    def misfits(self, hypothesis: Hypothesis) -> int:
        """How many elements do not pass under a hypothesis that has the sample's x1 and x2."""
        sums = self.sums
        if (part := hypothesis.part) is not None:
            if part not in self._shares:
                self._shares = {part: accumulators.part_of(sums, self.a, self.b, part)}
            sums = accumulators.with_fault(hypothesis, sums, self._shares[part])
        return int(
            np.count_nonzero(~Chunk(hypothesis, self.output, sums).fits(hypothesis.allowed.sums))
        )
