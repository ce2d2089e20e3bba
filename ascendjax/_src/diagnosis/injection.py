"""Adds a fault to the verdict's model of a device, and grades an output against the result.

`FaultHypothesis` is a `Hypothesis` with optional faults, and `GradedChunk` is a `Chunk` that can
grade its elements. A fault in an input needs no field here: it replaces the input's values.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Self

import numpy as np

from ascendjax._src.ops.run import apply_steps
from ascendjax._src.ops.terms import Arithmetic, Terms
from ascendjax._src.verification import envelope
from ascendjax._src.verification.envelope import (
    AccumulatorSums,
    OperandTile,
    as_slice_if_consecutive,
    magnitude_sums,
)
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import Interval, finite_part, hull, precision, round_to
from ascendjax._src.verification.judge import ALL_ELEMENTS, Chunk, Output, Selection, chunk_rows

# The grades of an element: inside its interval, a few roundings outside it, or further away.
FITS, NEAR, FAR = 0, 1, 2
# A fitted number is accurate to at most this many bits, even in a float32 output.
_FITTED_BITS = 20
# The relative error of a factor that reaches a device through a few float32 roundings.
_FACTOR_ERROR = 2.0**-20


Side = Literal["x1", "x2"]


class ProductRange(NamedTuple):
    """The products of one rank, or of all if `rank` is None, with k from `start` up to `stop`."""

    rank: int | None
    start: int
    stop: int

    @property
    def ranks(self) -> slice:
        return slice(None) if self.rank is None else slice(self.rank, self.rank + 1)


class InjectedStep(NamedTuple):
    """An extra function, such as a cast, that a faulty device applies to each partial.

    Attributes:
        places: the function runs before the plan's steps with these numbers. The number after the
            last step means just before the rounding to the output dtype. If this is empty, the
            function replaces the truncation of the product of the scales to 19 bits.
        function: maps an array to an array of the same shape.
    """

    places: tuple[int, ...]
    function: Callable[[np.ndarray], np.ndarray]


class Epilogue(NamedTuple):
    """An extra step after the sum over ranks: `dtype(sum * factor + bias)`.

    `bias` broadcasts to the piece's (m, n). `tolerance` is a relative error that is allowed before
    the rounding. `cast`, if given, is applied just before that rounding.
    """

    dtype: np.dtype
    factor: float = 1.0
    bias: np.ndarray | None = None
    tolerance: float = 0.0
    cast: Callable[[np.ndarray], np.ndarray] | None = None

    def apply(self, total: Interval) -> Interval:
        points = total.ends.astype(np.float64) * self.factor
        if self.bias is not None:
            points = points + self.bias
        points = np.concatenate([points * (1 - self.tolerance), points * (1 + self.tolerance)])
        nan = np.zeros(points.shape[1:], bool) if total.nan is None else total.nan
        if self.dtype != np.int32:
            points = points.astype(np.float32)
        return hull(round_to(self.cast(points) if self.cast else points, self.dtype), nan)


@dataclasses.dataclass(frozen=True, eq=False)
class FaultHypothesis(Hypothesis):
    """The arithmetic of a device that may have a fault. By default it has none.

    Attributes:
        part, factor: the products in `part` count `factor` times.
        injected_step: an extra function between the plan's steps.
        epilogue: an extra step after the sum over ranks.
        has_fractions: whether a fault has turned integer codes into fractions.
    """

    part: ProductRange | None = None
    factor: float = 1.0
    injected_step: InjectedStep | None = None
    epilogue: Epilogue | None = None
    has_fractions: bool = False

    def with_bias(self, bias: np.ndarray) -> Self:
        return self.replace(inputs=self.inputs._replace(bias=bias))

    def with_operand(self, side: Side, **changes: object) -> Self:
        operand = dataclasses.replace(getattr(self.inputs, side), **changes)
        return self.replace(inputs=self.inputs._replace(**{side: operand}))

    @property
    def has_int32_accumulator(self) -> bool:
        return super().has_int32_accumulator and not self.has_fractions

    @property
    def _converts_before_bias(self) -> bool:
        injected = self.injected_step
        return super()._converts_before_bias or (injected is not None and 0 in injected.places)

    @property
    def preserves_order(self) -> bool:
        return self.injected_step is None

    def finish(
        self, y: np.ndarray, terms: Terms[np.ndarray], arithmetic: Arithmetic[np.ndarray]
    ) -> np.ndarray:
        injected = self.injected_step
        if injected is None:
            return super().finish(y, terms, arithmetic)
        if not injected.places:
            return super().finish(y, terms, arithmetic._replace(truncate=injected.function))
        steps, unrounded = self.plan.steps, self.plan._replace(output_dtype=np.dtype(np.float32))
        for place in range(1 if self.bias_in_sum else 0, len(steps) + 1):
            if place in injected.places:
                y = injected.function(y)
            one_step = unrounded._replace(steps=steps[place : place + 1])
            y = apply_steps(one_step, y, terms._replace(residual=None), arithmetic)
        return apply_steps(self.plan._replace(steps=()), y, terms, arithmetic)

    def finish_int32(self, y: np.ndarray) -> np.ndarray:
        return y if self.injected_step is None else self.injected_step.function(y)


class GradedChunk(Chunk):
    """A chunk under a `FaultHypothesis`. It applies the epilogue, which `bounds` leaves out."""

    _hypothesis: FaultHypothesis

    def grades(self) -> np.ndarray:
        """Returns FITS, NEAR or FAR for each element."""
        fit = self.passing()
        if fit.all():
            return np.zeros(fit.shape, np.uint8)
        total, epilogue = self._after_rank_sum(self.bounds), self._hypothesis.epilogue
        sizes = self._expected.magnitude_sum()
        if epilogue:
            # A cast may reinterpret the bits, and then the size of the partials is irrelevant.
            factor = 0 if epilogue.cast else abs(epilogue.factor)
            sizes = sizes * factor + finite_part(np.abs(total.ends[0]))
        # A rounding made before the terms cancel is as large as is typical of the row and column.
        typical = sizes.mean(axis=0) * (sizes.mean(axis=1, keepdims=True) / sizes.mean())
        dtype = epilogue.dtype if epilogue else self._hypothesis.plan.output_dtype
        unit = 0 if dtype == np.int32 else 2.0 ** -min(precision(dtype), _FITTED_BITS)
        near = total.widened(unit * (3 * sizes + finite_part(typical))).holds(self._values)
        return ~fit * np.where(near, np.uint8(NEAR), np.uint8(FAR))

    @property
    def partials(self) -> np.ndarray:
        """The expected partials, with the shape (ends, ranks, rows, columns)."""
        return self._expected.ends

    def _after_rank_sum(self, total: Interval, where: Selection = ALL_ELEMENTS) -> Interval:
        epilogue, inputs = self._hypothesis.epilogue, self._hypothesis.inputs
        if epilogue is not None:
            if epilogue.bias is not None:
                whole = np.broadcast_to(epilogue.bias, (inputs.x1.lines, inputs.x2.lines))
                bias = whole[as_slice_if_consecutive(self._output.rows)][:, self._columns][where]
                epilogue = epilogue._replace(bias=bias)
            total = epilogue.apply(total)
        return super()._after_rank_sum(total, where)


def graded_chunks(
    hypothesis: FaultHypothesis, output: Output
) -> Iterator[tuple[slice, slice, GradedChunk]]:
    """Yields every chunk of an output, with its rows and columns there."""
    for down, across, a, b in envelope.tiles(hypothesis, output.rows, output.columns):
        sums = envelope.accumulate(hypothesis, a, b)
        share = None if hypothesis.part is None else sums_of_range(sums, a, b, hypothesis.part)
        for rows, in_tile in chunk_rows(down, across):
            own = sums.rows(in_tile)
            if share is not None:
                own = apply_factor(hypothesis, own, share.rows(in_tile))
            yield rows, across, GradedChunk(hypothesis, output.take(rows, across), own)


def sums_of_range(
    sums: AccumulatorSums, a: OperandTile, b: OperandTile, part: ProductRange
) -> AccumulatorSums:
    """Returns what the products in `part` contribute to `sums`, for its ranks only."""
    ranks, k = part.ranks, slice(part.start, part.stop)
    if part.stop - part.start == a.values.shape[2]:
        return AccumulatorSums(sums.center[ranks], None if sums.size is None else sums.size[ranks])
    center = a.values[ranks, :, k] @ b.values[ranks, k]
    return AccumulatorSums(center, None if sums.size is None else magnitude_sums(a, b, ranks, k))


def apply_factor(
    hypothesis: FaultHypothesis, sums: AccumulatorSums, share: AccumulatorSums
) -> AccumulatorSums:
    """Returns the sums in which `part` counts `factor` times. `share` holds its own sums."""
    assert hypothesis.part is not None
    ranks, factor = hypothesis.part.ranks, hypothesis.factor
    center, size, slack = sums.center.copy(), sums.size, sums.slack
    whole = hypothesis.part.stop - hypothesis.part.start == hypothesis.plan.k
    center[ranks] = factor * share.center + (0 if whole else center[ranks] - share.center)
    if size is not None and share.size is not None:
        size = size.copy()
        size[ranks] = np.abs(size[ranks] + (abs(factor) - 1) * share.size)
    if factor not in (0, 2):
        # Packing a wrong scale into a word truncates it differently in each column.
        tiling = hypothesis.plan.x2.tiling
        in_words = tiling is not None and tiling.scale_type == "word"
        error = 2.0**-10 if in_words and whole and factor % 0.125 else _FACTOR_ERROR
        slack = np.zeros_like(center) if slack is None else slack * max(abs(factor), 1)
        affected = np.abs(center[ranks])
        if not whole:
            affected = affected + np.abs(factor * share.center)
        slack[ranks] += error * finite_part(affected)
    granularity = sums.granularity
    if granularity is not None and factor not in (0, 2):
        granularity = granularity.copy()
        granularity[ranks] = 0
    return AccumulatorSums(center, size, granularity, slack, sums.extreme)
