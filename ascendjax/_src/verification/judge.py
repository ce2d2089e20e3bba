"""Compares each element of an output with its interval, and computes goldens.

`judge_output` judges one piece of a call. It works in `Chunk`s that are small enough to stay in the
processor's cache. `golden` computes an expected output from the same float64 sums, so that it does
not depend on the order in which this machine adds a float32 matmul.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from ascendjax._src.formats.table import ulp
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.run import apply_steps
from ascendjax._src.ops.terms import Terms
from ascendjax._src.targets.chips import get_target
from ascendjax._src.verification import envelope
from ascendjax._src.verification.envelope import (
    AccumulatorSums,
    add_bias_to_sums,
    as_slice_if_consecutive,
    tiles,
)
from ascendjax._src.verification.hypothesis import Hypothesis, Indexer, on_host, split_into_pieces
from ascendjax._src.verification.intervals import (
    KEEP_SUBNORMALS,
    UNROUNDED,
    USUAL_SUMS,
    Interval,
    RankSummer,
    allowed_sums,
)
from ascendjax._src.verification.report import Element, ErrorSize

PASS, SUSPECT, FAIL = 0, 1, 2
Selection = tuple[Indexer, Indexer]
ALL_ELEMENTS: Selection = slice(None), slice(None)
# Output elements that are judged at once, so that their partials stay in cache.
_CHUNK_ELEMENTS = 2**14

Progress = Callable[[int, int], object]
# A few elements of any output are near zero by chance, so their narrow intervals contain zero. An
# interval is undecided only if it is wider than this fraction of the output's median magnitude.
_TOLERABLE_FRACTION = 0.1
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

    def take(self, rows: Indexer, columns: Indexer = slice(None)) -> "Output":
        """Picks rows and columns by their positions in this output."""
        values = self.values[rows][:, columns]
        return Output(values, self.rows[rows], self.columns[columns], self.owner_ranks[rows])


class Judgement(NamedTuple):
    """The result of judging one piece of an output.

    Attributes:
        status: PASS, SUSPECT or FAIL for each element.
        fitting: the usual rank sums that fit every element.
        undecided: how many elements have an interval too wide to tell anything.
        nonzero: how many may be other than zero.
        goldens: the float32 golden of each chunk that does not pass, with its position.
    """

    status: np.ndarray
    fitting: tuple[RankSum, ...]
    undecided: int
    nonzero: int
    goldens: list[tuple[slice, slice, np.ndarray]]


def judge_output(
    hypothesis: Hypothesis, output: Output, size: ErrorSize, top: int, progress: Progress | None
) -> Judgement:
    """Judges every element of the piece that starts at row `top`, and adds its errors to `size`."""
    status = np.zeros(output.values.shape, np.uint8)
    tolerable_width = _TOLERABLE_FRACTION * _median_magnitude(output.values)
    fitting, undecided, nonzero, done, goldens = USUAL_SUMS, 0, 0, 0, []
    for rows, columns, chunk in chunks(hypothesis, output):
        fitting = chunk.fitting(fitting)
        if set(fitting).isdisjoint(hypothesis.allowed.sums):
            status[rows, columns] = chunk.status()
        golden = chunk.golden()
        if status[rows, columns].any():
            goldens.append((rows, columns, golden.astype(np.float32)))
        chunk.measure(size, golden, status[rows, columns], top)
        undecided += chunk.count_undecided(tolerable_width)
        nonzero += chunk.count_nonzero()
        done += status[rows, columns].size
        if progress:
            progress(done, status.size)
    return Judgement(status, fitting, undecided, nonzero, goldens)


def select_kernel_variant(hypothesis: Hypothesis, output: Output) -> Hypothesis:
    """Switches to another of the chip's kernels, if the whole output fits that one."""
    plan = hypothesis.plan
    others = [hypothesis.with_plan(steps=steps) for steps in plan.other_steps]
    others += [hypothesis.with_plan(int4_kernel=kernel) for kernel in plan.other_int4_kernels]
    may_overflow = plan.saturates_at is not None and get_target(plan.target).saturation_is_assumed
    if may_overflow and not np.isfinite(output.values).all():
        others += [x.with_plan(saturates_at=None) for x in (hypothesis, *others)]
    for other in others:
        if all(chunk.passing().all() for _, _, chunk in chunks(other, output)):
            return other
    return hypothesis


@np.errstate(all="ignore")
def golden(plan: Plan, inputs: Inputs[jax.Array], progress: Progress | None = None) -> np.ndarray:
    """Returns the ranks' results, stacked: float64 accumulators, then the steps and the rank sum.

    Subnormals are kept. `progress(done, total)` counts output elements.
    """
    joined = np.zeros((plan.ranks * plan.output_rows, plan.n), plan.output_dtype)
    copies = plan.ranks if plan.operator.all_reduces else 1
    pieces, done = split_into_pieces(plan, on_host(plan, inputs)), 0
    for piece in pieces[: len(pieces) // copies]:
        result = joined[piece.rows.start : piece.rows.stop]
        for down, across, values in _golden_tiles(
            Hypothesis(plan, piece.inputs, allowed_sums(plan))
        ):
            result[down, across] = values
            done += values.size * copies
            if progress:
                progress(done, joined.size)
    results = joined.reshape(plan.ranks, *plan.output_shape)
    results[1:copies] = results[0]
    return results


class Chunk:
    """A small block of an output, with the intervals that its elements are compared with."""

    def __init__(self, hypothesis: Hypothesis, output: Output, sums: AccumulatorSums) -> None:
        self._hypothesis, self._output, self._sums = hypothesis, output, sums
        is_int32 = hypothesis.plan.output_dtype == np.int32
        self._values = output.values.astype(np.float64 if is_int32 else np.float32)
        self._columns = as_slice_if_consecutive(output.columns)
        self._terms = hypothesis.terms(output.rows, self._columns)
        self._gammas = envelope.gammas(hypothesis)
        self._possible = np.ones(self._values.shape, bool)
        self._expected = self._make_summer(self._gammas.expected)

    def _make_summer(self, gamma: float) -> RankSummer:
        partials = envelope.partials(self._hypothesis, self._sums, self._terms, gamma)
        if partials.nan is not None:
            non_finite = envelope.reached_by_non_finite(self._sums, self._terms)
            self._possible = ~(non_finite & np.isfinite(self._values))
        plan = self._hypothesis.plan
        # An AllReduce divides the elements among the ranks in a way that is not known.
        owner_ranks = None if plan.operator.all_reduces else self._output.owner_ranks
        return RankSummer(partials, owner_ranks, plan.output_dtype)

    def _after_rank_sum(self, total: Interval, where: Selection = ALL_ELEMENTS) -> Interval:
        """Turns the sums of the elements `where` into the intervals of their stored values."""
        if uncertainty := self._hypothesis.output_uncertainty:
            total = total.widened(np.array(uncertainty, np.float64))
        return total

    def _contains(self, total: Interval, where: Selection = ALL_ELEMENTS) -> np.ndarray:
        return self._after_rank_sum(total, where).holds(self._values[where]) & self._possible[where]

    def fits(self, rank_sums: Iterable[RankSum]) -> np.ndarray:
        """Marks the elements that lie in the interval of at least one of these rank sums."""
        return self._fits(rank_sums, self._expected, ALL_ELEMENTS)

    def fitting(self, rank_sums: tuple[RankSum, ...]) -> tuple[RankSum, ...]:
        """Returns those of the rank sums that fit every element.

        One common range decides most elements for all the float32 orders at once.
        """
        wide = [x for x in rank_sums if x.accumulate == "float32"]
        certain = None
        if wide and self._hypothesis.ranks > 2:
            certain = self._expected.common_float32_range()
        summer, where = self._expected, ALL_ELEMENTS
        if certain is not None:
            rows, columns = (x[:, None] for x in np.nonzero(~self._contains(certain)))
            if not rows.size:
                return tuple(x for x in rank_sums if x in wide or self.fits([x]).all())
            summer, where = summer.only(rows, columns), (rows, columns)
        return tuple(
            x
            for x in rank_sums
            if (self._fits([x], summer, where) if x in wide else self.fits([x])).all()
        )

    def _fits(
        self, rank_sums: Iterable[RankSum], summer: RankSummer, where: Selection
    ) -> np.ndarray:
        fit = np.zeros(self._values[where].shape, bool)
        for rank_sum in rank_sums:
            for total in summer.totals(rank_sum):
                fit |= self._contains(total, where)
                if fit.all():
                    return fit
        return fit

    def _fits_among(self, chosen: np.ndarray, summer: RankSummer) -> np.ndarray:
        """Marks the chosen elements that fit an allowed sum.

        Once few are left, only those are summed.
        """
        left, own, size = chosen.copy(), summer, chosen.size
        where: Selection = ALL_ELEMENTS
        for rank_sum in self._likeliest_first:
            count = int(np.count_nonzero(left))
            if not count:
                break
            if 3 * count < size:
                rows, columns = (x[:, None] for x in np.nonzero(left))
                where, own, size = (rows, columns), summer.only(rows, columns), count
            left[where] &= ~self._fits([rank_sum], own, where)
        return chosen & ~left

    @functools.cached_property
    def _likeliest_first(self) -> list[RankSum]:
        """The allowed sums. The plan's own is first, and the similar float32 ones are last."""
        own = self._hypothesis.plan.rank_sum
        return sorted(
            self._hypothesis.allowed.sums,
            key=lambda x: (
                (x.order, x.accumulate) != (own.order, own.accumulate),
                x.accumulate == "float32" and x.order != "ascending",
            ),
        )

    @functools.cached_property
    def _first_total(self) -> Interval:
        return next(self._expected.totals(self._likeliest_first[0]))

    @functools.cached_property
    def bounds(self) -> Interval:
        """The expected intervals under any order of the rank sum."""
        if self._hypothesis.ranks <= 2:
            return self._first_total
        return self._expected.any_order(self._hypothesis.allowed)

    def passing(self) -> np.ndarray:
        """Marks the elements that fit an allowed sum. Only those within `bounds` try them all."""
        fit = self._contains(self._first_total)
        if self._hypothesis.ranks <= 2 or fit.all():
            return fit
        return fit | self._fits_among(~fit & self._contains(self.bounds), self._expected)

    def count_undecided(self, tolerable_width: float) -> int:
        """Counts the intervals that are too wide to be useful. Any rank sum has a similar width."""
        undecided = self._after_rank_sum(self._first_total).undecided(tolerable_width)
        return int(np.count_nonzero(undecided & self._first_total.is_nonzero()))

    def count_nonzero(self) -> int:
        """Counts the elements that may be other than zero."""
        return int(np.count_nonzero(self._first_total.is_nonzero()))

    def golden(self) -> np.ndarray:
        """Returns the correct elements in float64, with no rounding."""
        terms = Terms(*(x if x is None else x.astype(np.float64) for x in self._terms))
        return apply_steps(self._hypothesis.plan, self._sums.center, terms, UNROUNDED).sum(axis=0)

    def _nearest_intervals(self, rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
        """Returns the ends of each element's nearest interval, and its distance in ulps."""
        values = self._values[rows, columns]
        summer = self._expected.only(rows[:, None], columns[:, None])
        sums = self._hypothesis.allowed.sums[: 1 if self._hypothesis.ranks <= 2 else None]
        totals = [total for rank_sum in sums for total in summer.totals(rank_sum)]
        lows, highs = (np.stack([x.ends[end, :, 0] for x in totals]) for end in (0, -1))
        distances = np.maximum(lows - values, values - highs)
        best = np.where(np.isnan(distances), np.inf, distances).argmin(axis=0), range(len(rows))
        return [lows[best], highs[best], self._ulps(values, lows[best], highs[best])]

    def _ulps(self, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        size = np.maximum(np.abs(low), np.abs(high)).astype(np.float64)
        unit = ulp(size, self._hypothesis.plan.output_dtype.name)
        ulps = np.maximum(low - values, values - high) / unit
        return np.where(ulps > 0, ulps, np.inf)

    def measure(self, size: ErrorSize, golden: np.ndarray, status: np.ndarray, top: int) -> None:
        """Adds the chunk's errors to `size`. Its piece starts at row `top` of the whole output."""
        errors = size.add(self._output.values, golden)
        ulps = None
        if status.any():
            # The distance to the first sum's interval is an upper bound, which excludes most.
            first = self._first_total.ends
            ulps = np.where(status, self._ulps(self._values, first[0], first[-1]), 0)
            rows, columns = np.nonzero((ulps > 0) & (ulps >= size.least_ulps))
            if not rows.size:
                return
            ulps = np.zeros(errors.shape)
            ulps[rows, columns] = self._nearest_intervals(rows, columns)[2]
        rows, columns = np.unravel_index(size.worst_candidates(ulps, errors), errors.shape)
        if not rows.size:
            return
        for row, column, *ends, distance in zip(
            rows, columns, *self._nearest_intervals(rows, columns), strict=True
        ):
            index = top + int(self._output.rows[row]), int(self._output.columns[column])
            value, distance = self._output.values[row, column], 0 if ulps is None else distance
            size.keep(Element(index, *map(float, (value, *ends, distance))), errors[row, column])

    def status(self) -> np.ndarray:
        """Returns PASS, SUSPECT or FAIL for each element."""
        allowed, expected = self._hypothesis.allowed, self.passing()
        if expected.all():
            return np.zeros(expected.shape, np.uint8)
        is_exact = self._sums.size is None
        summer = self._expected if is_exact else self._make_summer(self._gammas.guaranteed)
        if self._hypothesis.ranks <= 2:
            legal = self._contains(next(summer.totals(allowed.sums[0])))
        else:
            legal = self._contains(self.bounds if is_exact else summer.any_order(allowed))
            if not allowed.any_order:
                legal = self._fits_among(legal & ~expected, summer)
        return ~expected * np.where(legal, np.uint8(SUSPECT), np.uint8(FAIL))


def chunks(hypothesis: Hypothesis, output: Output) -> Iterator[tuple[slice, slice, Chunk]]:
    """Yields every chunk of an output, with its rows and columns there."""
    for down, across, a, b in envelope.tiles(hypothesis, output.rows, output.columns):
        sums = envelope.accumulate(hypothesis, a, b)
        for rows, in_tile in chunk_rows(down, across):
            yield rows, across, Chunk(hypothesis, output.take(rows, across), sums.rows(in_tile))


def chunk_rows(down: slice, across: slice) -> Iterator[tuple[slice, slice]]:
    """Splits a tile into chunks. Yields the rows of each, in the output and in the tile."""
    height = max(_CHUNK_ELEMENTS // (across.stop - across.start), 1)
    for top in range(down.start, down.stop, height):
        stop = min(top + height, down.stop)
        yield slice(top, stop), slice(top - down.start, stop - down.start)


def _median_magnitude(values: np.ndarray) -> float:
    """Returns the median magnitude of the finite values, from an even sample if there are many."""
    positions = np.linspace(0, values.size - 1, min(values.size, _MEDIAN_SAMPLE)).astype(int)
    sample = values.flat[positions].astype(np.float64)
    sizes = np.abs(sample[np.isfinite(sample)])
    return float(np.median(sizes)) if sizes.size else 0.0


def _golden_tiles(hypothesis: Hypothesis) -> Iterator[tuple[slice, slice, np.ndarray]]:
    plan = hypothesis.plan
    rows = np.arange(hypothesis.inputs.x1.lines)
    for down, across, a, b in tiles(hypothesis, rows, np.arange(plan.n)):
        terms = hypothesis.terms(down, across)
        sums = add_bias_to_sums(hypothesis, envelope.center_of(hypothesis, a, b), terms)
        if plan.output_dtype != np.int32:
            sums = sums.astype(np.float32)
        partials = Interval(
            apply_steps(hypothesis.remaining_plan, sums, terms, KEEP_SUBNORMALS)[None]
        )
        owner_ranks = rows[down] // hypothesis.rows_per_owner
        (total,) = RankSummer(partials, owner_ranks, plan.output_dtype).totals(plan.rank_sum)
        values = total.ends[0]
        if plan.operator.sums_ranks and plan.rank_sum.never_negative_zero:
            values = values + 0  # This turns -0 into +0, as a sum that starts from +0 does.
        yield down, across, values
