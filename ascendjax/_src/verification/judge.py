"""Holds each element of an output against a hypothesis."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.formats.values import ulp
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.steps import Terms, apply_steps
from ascendjax._src.verification import accumulators, envelope
from ascendjax._src.verification.accumulators import Sums, as_lines
from ascendjax._src.verification.error_size import ErrorSize
from ascendjax._src.verification.floats import UNROUNDED
from ascendjax._src.verification.hypothesis import Hypothesis, Lines
from ascendjax._src.verification.intervals import Interval
from ascendjax._src.verification.rank_sums import USUAL, Summer
from ascendjax._src.verification.report import Element

PASS, SUSPECT, FAIL = 0, 1, 2
Progress = Callable[[int, int], object]
# Output elements that are judged at once, so that their partials stay in cache.
_CHUNK = 2**14
# Any output has a few elements that lie near zero by chance, and their intervals hold zero without
# being wide. So an interval is undecided only beyond this share of the output's median magnitude.
_TOLERABLE_SHARE = 0.1
_MEDIAN_SAMPLE = 2**16


class Output(NamedTuple):
    """A device's values, or some rows and columns of them.

    Attributes:
        values: (rows, columns), in any float dtype.
        rows, columns: their indices in the whole (m, n) sum.
        owner_ranks: for each row, the rank whose order of summation it follows.
    """

    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    owner_ranks: np.ndarray

    def take(self, rows: Lines, columns: Lines = slice(None)) -> "Output":
        """Picks rows and columns by their positions in this output."""
        values = self.values[rows][:, columns]
        return Output(values, self.rows[rows], self.columns[columns], self.owner_ranks[rows])


class Judgement(NamedTuple):
    """What a whole output is found to be.

    Attributes:
        status: PASS, SUSPECT or FAIL for each element.
        fitting: the usual rank sums that fit every element.
        undecided: how many elements have an interval too wide to tell anything.
    """

    status: np.ndarray
    fitting: tuple[RankSum, ...]
    undecided: int


class Chunk:
    """A small piece of an output, with its accumulators."""

    def __init__(self, hypothesis: Hypothesis, output: Output, sums: Sums) -> None:
        self._hypothesis, self._output, self._sums = hypothesis, output, sums
        is_int32 = hypothesis.plan.output_dtype == np.int32
        self._values = output.values.astype(np.float64 if is_int32 else np.float32)
        self._columns = as_lines(output.columns)
        self._terms = hypothesis.terms(output.rows, self._columns)
        self._gammas = envelope.gammas(hypothesis)
        self._possible = np.ones(self._values.shape, bool)
        self._expected = self._summer(self._gammas.expected)

    def _summer(self, gamma: float) -> Summer:
        partials = envelope.partials(self._hypothesis, self._sums, self._terms, gamma)
        if partials.nan is not None:
            poisoned = envelope.poisoned(self._sums, self._terms)
            self._possible = ~(poisoned & np.isfinite(self._values))
        plan = self._hypothesis.plan
        # An AllReduce shares the elements out among the ranks in a way that is not known.
        owner_ranks = None if plan.operator.sums_to_all else self._output.owner_ranks
        return Summer(partials, owner_ranks, plan.output_dtype)

    def _holds(self, total: Interval) -> np.ndarray:
        if epilogue := self._hypothesis.epilogue:
            bias = None if epilogue.bias is None else epilogue.bias[self._columns]
            total = epilogue._replace(bias=bias).apply(total)
        return total.holds(self._values) & self._possible

    def fits(self, rank_sums: Iterable[RankSum], summer: Summer | None = None) -> np.ndarray:
        """The elements that lie in the interval of one of these rank sums."""
        fit = np.zeros(self._values.shape, bool)
        for rank_sum in rank_sums:
            for total in (summer or self._expected).totals(rank_sum):
                fit |= self._holds(total)
                if fit.all():
                    return fit
        return fit

    def count_undecided(self, tolerable_width: float) -> int:
        """How many intervals tell nothing. The width hardly depends on which sum is taken."""
        total = next(self._expected.totals(self._hypothesis.allowed.sums[0]))
        return int(np.count_nonzero(total.undecided(tolerable_width)))

    def golden(self) -> np.ndarray:
        """The elements in float64, with no rounding."""
        terms = Terms(*(x if x is None else x.astype(np.float64) for x in self._terms))
        return apply_steps(self._hypothesis.plan, self._sums.center, terms, UNROUNDED).sum(axis=0)

    def _nearest(self, where: tuple[Lines, Lines]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ends of each element's nearest interval, and its distance from that in ulps."""
        values = self._values[where]
        low, high, least = (np.full(values.shape, np.nan, np.float32) for _ in range(3))
        for rank_sum in self._hypothesis.allowed.sums:
            for total in self._expected.totals(rank_sum):
                ends = total.ends[0][where], total.ends[-1][where]
                distance = np.maximum(ends[0] - values, values - ends[1])
                nearer = (distance < least) | np.isnan(least)
                for kept, new in zip((low, high, least), (*ends, distance), strict=True):
                    np.copyto(kept, new, where=nearer)
        size = np.maximum(np.abs(low), np.abs(high)).astype(np.float64)
        ulps = least / ulp(size, self._hypothesis.plan.output_dtype.name)
        return low, high, np.where(ulps > 0, ulps, np.inf)

    def measure(self, size: ErrorSize, status: np.ndarray, top: int) -> None:
        """Adds the chunk's errors to `size`. Its piece starts at row `top` of the whole output."""
        errors = size.add(self._output.values, self.golden())
        ulps = np.where(status, self._nearest(np.s_[:, :])[2], 0) if status.any() else None
        rows, columns = np.unravel_index(size.contenders(ulps, errors), errors.shape)
        if not rows.size:
            return
        for row, column, *ends, distance in zip(
            rows, columns, *self._nearest((rows, columns)), strict=True
        ):
            index = top + int(self._output.rows[row]), int(self._output.columns[column])
            value, distance = self._output.values[row, column], 0 if ulps is None else distance
            size.keep(Element(index, *map(float, (value, *ends, distance))), errors[row, column])

    def status(self) -> np.ndarray:
        """PASS, SUSPECT or FAIL for each element."""
        allowed = self._hypothesis.allowed
        expected = self.fits(allowed.sums)
        if expected.all():
            return np.zeros(expected.shape, np.uint8)
        summer = (
            self._expected if self._sums.size is None else self._summer(self._gammas.guaranteed)
        )
        if allowed.any_order:
            legal = self._holds(summer.any_order(allowed))
        else:
            legal = self.fits(allowed.sums, summer)
        return ~expected * (np.uint8(FAIL) - legal)


def chunks(hypothesis: Hypothesis, output: Output) -> Iterator[tuple[slice, slice, Chunk]]:
    """Every chunk of an output, with its position there."""
    for down, across, a, b in accumulators.tiles(hypothesis, output.rows, output.columns):
        sums = accumulators.accumulate(hypothesis, a, b)
        share = (
            None if hypothesis.part is None else accumulators.part_of(sums, a, b, hypothesis.part)
        )
        height = max(_CHUNK // (across.stop - across.start), 1)
        for top in range(down.start, down.stop, height):
            rows = slice(top, min(top + height, down.stop))
            within = slice(rows.start - down.start, rows.stop - down.start)
            own = sums.rows(within)
            if share is not None:
                own = accumulators.with_fault(hypothesis, own, share.rows(within))
            yield rows, across, Chunk(hypothesis, output.take(rows, across), own)


def judge_output(
    hypothesis: Hypothesis, output: Output, size: ErrorSize, top: int, progress: Progress | None
) -> Judgement:
    """Judges every element of the piece that starts at row `top`, and adds its errors to `size`."""
    status = np.zeros(output.values.shape, np.uint8)
    tolerable_width = _TOLERABLE_SHARE * _median_magnitude(output.values)
    fitting, undecided, done = USUAL, 0, 0
    for rows, columns, chunk in chunks(hypothesis, output):
        fitting = tuple(rank_sum for rank_sum in fitting if chunk.fits([rank_sum]).all())
        if set(fitting).isdisjoint(hypothesis.allowed.sums):
            status[rows, columns] = chunk.status()
        chunk.measure(size, status[rows, columns], top)
        undecided += chunk.count_undecided(tolerable_width)
        done += status[rows, columns].size
        if progress:
            progress(done, status.size)
    return Judgement(status, fitting, undecided)


def _median_magnitude(values: np.ndarray) -> float:
    """The median size of the finite values, from an even sample if there are many."""
    positions = np.linspace(0, values.size - 1, min(values.size, _MEDIAN_SAMPLE)).astype(int)
    sample = values.flat[positions].astype(np.float64)
    sizes = np.abs(sample[np.isfinite(sample)])
    return float(np.median(sizes)) if sizes.size else 0.0


def with_fitting_steps(hypothesis: Hypothesis, output: Output) -> Hypothesis:
    """The hypothesis with the steps of another of the chip's kernels, if those fit the output."""
    for steps in hypothesis.plan.other_steps:
        other = hypothesis.with_plan(steps=steps)
        if not first_misfits(other, output).size:
            return other
    return hypothesis


def first_misfits(hypothesis: Hypothesis, output: Output) -> np.ndarray:
    """The (row, column) positions that do not pass in the first chunk that has any."""
    for rows, columns, chunk in chunks(hypothesis, output):
        fit = chunk.fits(hypothesis.allowed.sums)
        if not fit.all():
            return np.argwhere(~fit) + np.array([rows.start, columns.start])
    return np.empty((0, 2), int)
