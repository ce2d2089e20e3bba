"""Cuts an output into chunks, and holds each element against its interval.

Judges a whole piece of an output against a hypothesis.

An expected output that does not depend on how this machine orders a float32 matmul.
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
from ascendjax._src.ops.run import Terms, apply_steps
from ascendjax._src.targets.chips import get_target
from ascendjax._src.verification import envelope
from ascendjax._src.verification.envelope import Sums, as_lines, center_of, tiles
from ascendjax._src.verification.hypothesis import Hypothesis, Lines, on_host, pieces_of
from ascendjax._src.verification.intervals import (
    KEEPING,
    UNROUNDED,
    USUAL,
    Interval,
    Summer,
    allowed_sums,
    finite_part,
    precision,
)
from ascendjax._src.verification.report import Element, ErrorSize

PASS, SUSPECT, FAIL = 0, 1, 2
FITS, NEAR, FAR = 0, 1, 2
_Where = tuple[Lines, Lines]
_EVERYWHERE: _Where = slice(None), slice(None)
# Output elements that are judged at once, so that their partials stay in cache.
_CHUNK = 2**14
# A fitted number is good to no more bits than this, even in a float32 output.
_BITS_OF_A_FIT = 20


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
        owner_ranks = None if plan.operator.all_reduces else self._output.owner_ranks
        return Summer(partials, owner_ranks, plan.output_dtype)

    def _after_sum(self, total: Interval, where: _Where = _EVERYWHERE) -> Interval:
        if (epilogue := self._hypothesis.epilogue) is not None:
            total = epilogue._replace(bias=self._late_bias(where)).apply(total)
        if uncertainty := self._hypothesis.output_uncertainty:
            total = total.widened(np.array(uncertainty, np.float64))
        return total

    def _late_bias(self, where: _Where) -> np.ndarray | None:
        epilogue, inputs = self._hypothesis.epilogue, self._hypothesis.inputs
        if epilogue is None or epilogue.bias is None:
            return None
        whole = np.broadcast_to(epilogue.bias, (inputs.x1.lines, inputs.x2.lines))
        return whole[as_lines(self._output.rows)][:, self._columns][where]

    def _holds(self, total: Interval, where: _Where = _EVERYWHERE) -> np.ndarray:
        return self._after_sum(total, where).holds(self._values[where]) & self._possible[where]

    def fits(self, rank_sums: Iterable[RankSum]) -> np.ndarray:
        """The elements that lie in the interval of one of these rank sums."""
        return self._fits(rank_sums, self._expected, _EVERYWHERE)

    def fitting(self, rank_sums: tuple[RankSum, ...]) -> tuple[RankSum, ...]:
        """Those of the rank sums that fit every element. One bound mostly settles the wide ones."""
        wide = [x for x in rank_sums if x.accumulate == "float32"]
        certain = (
            self._expected.in_every_float32_order() if wide and self._hypothesis.ranks > 2 else None
        )
        summer, where = self._expected, _EVERYWHERE
        if certain is not None:
            rows, columns = (x[:, None] for x in np.nonzero(~self._holds(certain)))
            if not rows.size:
                return tuple(x for x in rank_sums if x in wide or self.fits([x]).all())
            summer, where = summer.only(rows, columns), (rows, columns)
        return tuple(
            x
            for x in rank_sums
            if (self._fits([x], summer, where) if x in wide else self.fits([x])).all()
        )

    def _fits(self, rank_sums: Iterable[RankSum], summer: Summer, where: _Where) -> np.ndarray:
        fit = np.zeros(self._values[where].shape, bool)
        for rank_sum in rank_sums:
            for total in summer.totals(rank_sum):
                fit |= self._holds(total, where)
                if fit.all():
                    return fit
        return fit

    def _fits_among(self, chosen: np.ndarray, summer: Summer) -> np.ndarray:
        """Those of the chosen elements that fit an allowed sum. The last few are summed alone."""
        left, own, size = chosen.copy(), summer, chosen.size
        where: _Where = _EVERYWHERE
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
        """The allowed sums: the plan's own, and last those in float32, which hardly differ."""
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
        """The expected intervals under any order of the rank sum, before any epilogue."""
        if self._hypothesis.ranks <= 2:
            return self._first_total
        return self._expected.any_order(self._hypothesis.allowed)

    @property
    def partials(self) -> np.ndarray:
        """The (ends, ranks, rows, columns) expected partials."""
        return self._expected.ends

    def passing(self) -> np.ndarray:
        """`fits` for the allowed sums. It tries them all only on elements that come close."""
        fit = self._holds(self._first_total)
        if self._hypothesis.ranks <= 2 or fit.all():
            return fit
        return fit | self._fits_among(~fit & self._holds(self.bounds), self._expected)

    def grades(self) -> np.ndarray:
        """FITS where an element passes, NEAR where it would but for a few roundings, else FAR."""
        fit = self.passing()
        if fit.all():
            return np.zeros(fit.shape, np.uint8)
        total, epilogue = self._after_sum(self.bounds), self._hypothesis.epilogue
        sizes = self._expected.reach()
        if epilogue:
            # A cast may read the bits anew, and then the partials' size says nothing.
            factor = 0 if epilogue.cast else abs(epilogue.factor)
            sizes = sizes * factor + finite_part(np.abs(total.ends[0]))
        # A rounding before the terms cancel is as large as on the element's row and column.
        typical = sizes.mean(axis=0) * (sizes.mean(axis=1, keepdims=True) / sizes.mean())
        dtype = epilogue.dtype if epilogue else self._hypothesis.plan.output_dtype
        unit = 0 if dtype == np.int32 else 2.0 ** -min(precision(dtype), _BITS_OF_A_FIT)
        near = total.widened(unit * (3 * sizes + finite_part(typical))).holds(self._values)
        return ~fit * (np.uint8(FAR) - near)

    def count_undecided(self, tolerable_width: float) -> int:
        """How many intervals tell nothing. The width hardly depends on which sum is taken."""
        undecided = self._after_sum(self._first_total).undecided(tolerable_width)
        return int(np.count_nonzero(undecided & self._first_total.is_nonzero()))

    def count_nonzero(self) -> int:
        """How many elements may be other than zero."""
        return int(np.count_nonzero(self._first_total.is_nonzero()))

    def golden(self) -> np.ndarray:
        """The elements in float64, with no rounding."""
        terms = Terms(*(x if x is None else x.astype(np.float64) for x in self._terms))
        return apply_steps(self._hypothesis.plan, self._sums.center, terms, UNROUNDED).sum(axis=0)

    def _nearest(self, rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
        """The ends of each element's nearest interval, and its distance from that in ulps."""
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
            # The first sum's interval is never nearer than the nearest, so it rules most out.
            first = self._first_total.ends
            ulps = np.where(status, self._ulps(self._values, first[0], first[-1]), 0)
            rows, columns = np.nonzero((ulps > 0) & (ulps >= size.least_ulps))
            if not rows.size:
                return
            ulps = np.zeros(errors.shape)
            ulps[rows, columns] = self._nearest(rows, columns)[2]
        rows, columns = np.unravel_index(size.contenders(ulps, errors), errors.shape)
        if not rows.size:
            return
        for row, column, *ends, distance in zip(
            rows, columns, *self._nearest(rows, columns), strict=True
        ):
            index = top + int(self._output.rows[row]), int(self._output.columns[column])
            value, distance = self._output.values[row, column], 0 if ulps is None else distance
            size.keep(Element(index, *map(float, (value, *ends, distance))), errors[row, column])

    def status(self) -> np.ndarray:
        """PASS, SUSPECT or FAIL for each element."""
        allowed, expected = self._hypothesis.allowed, self.passing()
        if expected.all():
            return np.zeros(expected.shape, np.uint8)
        is_exact = self._sums.size is None
        summer = self._expected if is_exact else self._summer(self._gammas.guaranteed)
        if self._hypothesis.ranks <= 2:
            legal = self._holds(next(summer.totals(allowed.sums[0])))
        else:
            legal = self._holds(self.bounds if is_exact else summer.any_order(allowed))
            if not allowed.any_order:
                legal = self._fits_among(legal & ~expected, summer)
        return ~expected * (np.uint8(FAIL) - legal)


def chunks(hypothesis: Hypothesis, output: Output) -> Iterator[tuple[slice, slice, Chunk]]:
    """Every chunk of an output, with its position there."""
    for down, across, a, b in envelope.tiles(hypothesis, output.rows, output.columns):
        sums = envelope.accumulate(hypothesis, a, b)
        share = None if hypothesis.part is None else envelope.part_of(sums, a, b, hypothesis.part)
        height = max(_CHUNK // (across.stop - across.start), 1)
        for top in range(down.start, down.stop, height):
            rows = slice(top, min(top + height, down.stop))
            within = slice(rows.start - down.start, rows.stop - down.start)
            own = sums.rows(within)
            if share is not None:
                own = envelope.with_fault(hypothesis, own, share.rows(within))
            yield rows, across, Chunk(hypothesis, output.take(rows, across), own)


Progress = Callable[[int, int], object]
# Any output has a few elements that lie near zero by chance, and their intervals hold zero without
# being wide. So an interval is undecided only beyond this share of the output's median magnitude.
_TOLERABLE_SHARE = 0.1
_MEDIAN_SAMPLE = 2**16


class Judgement(NamedTuple):
    """What a whole output is found to be.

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
    tolerable_width = _TOLERABLE_SHARE * _median_magnitude(output.values)
    fitting, undecided, nonzero, done, goldens = USUAL, 0, 0, 0, []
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


def _median_magnitude(values: np.ndarray) -> float:
    """The median size of the finite values, from an even sample if there are many."""
    positions = np.linspace(0, values.size - 1, min(values.size, _MEDIAN_SAMPLE)).astype(int)
    sample = values.flat[positions].astype(np.float64)
    sizes = np.abs(sample[np.isfinite(sample)])
    return float(np.median(sizes)) if sizes.size else 0.0


def with_fitting_steps(hypothesis: Hypothesis, output: Output) -> Hypothesis:
    """The hypothesis with the steps of another of the chip's kernels, if those fit the output."""
    plan = hypothesis.plan
    others = [hypothesis.with_plan(steps=steps) for steps in plan.other_steps]
    may_overflow = plan.saturates_at is not None and get_target(plan.target).saturation_is_assumed
    if may_overflow and not np.isfinite(output.values).all():
        others.append(hypothesis.with_plan(saturates_at=None))
    for other in others:
        if all(chunk.passing().all() for _, _, chunk in chunks(other, output)):
            return other
    return hypothesis


@np.errstate(all="ignore")
def golden(plan: Plan, inputs: Inputs[jax.Array], progress: Progress | None = None) -> np.ndarray:
    """Each rank's result, stacked: float64 accumulators, then the plan's steps and rank sum.

    Subnormals are kept. `progress(done, total)` counts output elements.
    """
    joined = np.zeros((plan.ranks * plan.output_rows, plan.n), plan.output_dtype)
    copies = plan.ranks if plan.operator.all_reduces else 1
    pieces, done = pieces_of(plan, on_host(plan, inputs)), 0
    for piece in pieces[: len(pieces) // copies]:
        result = joined[piece.rows.start : piece.rows.stop]
        for down, across, values in _tiles_of(Hypothesis(plan, piece.inputs, allowed_sums(plan))):
            result[down, across] = values
            done += values.size * copies
            if progress:
                progress(done, joined.size)
    results = joined.reshape(plan.ranks, *plan.output_shape)
    results[1:copies] = results[0]
    return results


def _tiles_of(hypothesis: Hypothesis) -> Iterator[tuple[slice, slice, np.ndarray]]:
    plan = hypothesis.plan
    rows = np.arange(hypothesis.inputs.x1.lines)
    for down, across, a, b in tiles(hypothesis, rows, np.arange(plan.n)):
        terms = hypothesis.terms(down, across)
        sums = center_of(hypothesis, a.values @ b.values, terms)
        if plan.output_dtype != np.int32:
            sums = sums.astype(np.float32)
        partials = Interval(apply_steps(hypothesis.after_sum, sums, terms, KEEPING)[None])
        owner_ranks = rows[down] // hypothesis.rows_per_owner
        (total,) = Summer(partials, owner_ranks, plan.output_dtype).totals(plan.rank_sum)
        values = total.ends[0]
        if plan.operator.sums_ranks and plan.rank_sum.never_negative_zero:
            values = values + 0  # This turns -0 into +0, as a sum that starts from +0 does.
        yield down, across, values
