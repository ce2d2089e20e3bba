"""The values that each rank's partial may have. `docs/verifying.md` derives the bound.

Each rank's sum of products in float64, with what is needed to bound a device's error in it.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.formats.table import E8M0, FORMATS, values_of
from ascendjax._src.ops.run import Arithmetic, Terms, apply_steps, apply_weight_steps
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification import intervals
from ascendjax._src.verification.hypothesis import Hypothesis, Lines, Part
from ascendjax._src.verification.intervals import (
    FLUSHING,
    KEEPING,
    LARGEST,
    TINY,
    Interval,
    finite_part,
    hull,
    wrapped_to_int32,
)

# Beyond the k additions: a product, a product of scales, the scaling, and this module's own error.
_OTHER_ROUNDINGS = 5
# Sums of float32 values that are at least this large are zero or normal.
_FAR_FROM_SUBNORMAL = 2.0**-100


class Gammas(NamedTuple):
    """An accumulator's error, as a share of the sum of its terms' magnitudes."""

    expected: float
    guaranteed: float


def gammas(hypothesis: Hypothesis) -> Gammas:
    """The two envelopes' factors."""
    count, unit = hypothesis.plan.k + _OTHER_ROUNDINGS, 2.0**-hypothesis.accumulator_bits
    growth = math.expm1(min(count * math.log1p(2 * unit), 40))
    # The sum of magnitudes is itself taken in float32, and may have come out low.
    guaranteed = growth * math.exp(min(count * 2.0**-23, 10))
    return Gammas(min(8 * math.sqrt(count) * unit, guaranteed), guaranteed)


def center_of(hypothesis: Hypothesis, center: np.ndarray, terms: Terms[np.ndarray]) -> np.ndarray:
    """The float64 accumulators, with the bias if that is one of their terms."""
    if not hypothesis.bias_in_sum or terms.bias is None:
        return center
    total = center + terms.bias
    if hypothesis.plan.adds_integers and np.abs(total).max(initial=0) >= 2**31:
        return wrapped_to_int32(total)
    return total


class Sums(NamedTuple):
    """(ranks, rows, columns) arrays that describe the accumulators, without the bias.

    Attributes:
        center: the sum of the products.
        size: the sum of their finite magnitudes; None for an integer accumulator.
        grid: a power of two that divides each product; None if no sum can be exact.
        slack: an absolute error to allow on top. Inf allows any value and NaN.
        extreme: whether any operand is not ordinary.
    """

    center: np.ndarray
    size: np.ndarray | None = None
    grid: np.ndarray | None = None
    slack: np.ndarray | None = None
    extreme: bool = False

    def rows(self, rows: Lines) -> "Sums":
        center, size, grid, slack = (None if x is None else x[:, rows] for x in self[:4])
        assert center is not None
        return Sums(center, size, grid, slack, self.extreme)


def partials(
    hypothesis: Hypothesis, sums: Sums, terms: Terms[np.ndarray], gamma: float
) -> Interval:
    """Bounds the partials of the accumulators `sums`, whose bias and scales are `terms`."""
    if hypothesis.plan.output_dtype == np.int32:  # Nothing rounds, so these stay in float64.
        exact = center_of(hypothesis, sums.center, terms)[None]
        return Interval(hypothesis.detour.function(exact) if hypothesis.detour else exact)
    extreme = sums.extreme or not all(map(intervals.is_ordinary, terms))
    start = _accumulators(hypothesis, sums, terms, gamma, extreme)
    plan = hypothesis.after_sum
    if not extreme:
        ends = _finished(hypothesis, start.ends, terms, KEEPING)
        size = np.abs(ends)
        # Twice the ranks leaves room for the rounding of a running sum.
        bounded = 2 * hypothesis.ranks * float(size.max()) < float(
            ml_dtypes.finfo(plan.output_dtype).max
        )
        if bounded and not intervals.has_small(size, _FAR_FROM_SUBNORMAL):
            scales = terms.x1_scale, terms.x2_scale
            may_swap = hypothesis.detour or any(x is not None and x.min() < 0 for x in scales)
            if len(ends) == 2 and may_swap:
                ends = np.stack([ends.min(axis=0), ends.max(axis=0)])
            return Interval(ends)
    # The steps are monotone, but for 0 * Inf; the point nearest to zero covers that.
    low, high = start.ends[0], start.ends[-1]
    points = np.stack([low, high, np.clip(np.float32(0), low, high)])
    flushed = Terms(*(x if x is None else intervals.flush(x) for x in terms))
    results = [
        _finished(hypothesis, points, terms, KEEPING),
        _finished(hypothesis, intervals.flush(points), flushed, FLUSHING),
    ]
    if plan.target is None and Step.SCALES in plan.steps:  # A device's product may be subnormal.
        in_float32 = KEEPING._replace(keeps_scale_range=False)
        results.append(_finished(hypothesis, points, terms, in_float32))
    nan = np.zeros(low.shape, bool) if start.nan is None else start.nan
    return hull(np.concatenate(results), nan)


def _finished(
    hypothesis: Hypothesis,
    y: np.ndarray,
    terms: Terms[np.ndarray],
    arithmetic: Arithmetic[np.ndarray],
) -> np.ndarray:
    """Takes accumulators through the steps that follow them, and through any detour."""
    plan, detour = hypothesis.after_sum, hypothesis.detour
    if detour is None:
        return apply_steps(plan, y, terms, arithmetic)
    if not detour.places:
        return apply_steps(plan, y, terms, arithmetic._replace(truncate=detour.function))
    steps, unrounded = hypothesis.plan.steps, plan._replace(output_dtype=np.dtype(np.float32))
    for place in range(hypothesis.bias_in_sum, len(steps) + 1):
        if place in detour.places:
            y = detour.function(y)
        one_step = unrounded._replace(steps=steps[place : place + 1])
        y = apply_steps(one_step, y, terms._replace(residual=None), arithmetic)
    return apply_steps(plan._replace(steps=()), y, terms, arithmetic)


def _accumulators(
    hypothesis: Hypothesis, sums: Sums, terms: Terms[np.ndarray], gamma: float, extreme: bool
) -> Interval:
    """Rounding is monotone and an accumulator is a float32, so the ends may round to nearest."""
    center, slack = center_of(hypothesis, sums.center, terms), sums.slack
    if sums.size is None:
        return Interval(center[None].astype(np.float32) if slack is None else _ends(center, slack))
    size, grid = sums.size.astype(np.float64) if extreme else sums.size, sums.grid
    if hypothesis.bias_in_sum and terms.bias is not None:
        # A bias to which only zeros are added stays exact, but a digit kernel may round its tie
        # away from zero.
        may_move = (size > 0) | hypothesis.plan.may_use_digit_kernel
        size = size + np.abs(finite_part(terms.bias)) * may_move
        grid = grid if grid is None else np.minimum(grid, intervals.grid_of(terms.bias))
    if extreme:
        # Each product and each sum may be flushed.
        slack = 2 * (hypothesis.plan.k + 2) * TINY * (size > 0) + (0 if slack is None else slack)
    error = size * gamma if slack is None else size * gamma + slack
    if grid is not None:
        # Any error would be a multiple of the grid, so one that is bounded below it is zero.
        exact = size < 2.0**hypothesis.accumulator_bits * grid
        error[exact if slack is None else exact & (slack < grid)] = 0
    ends = _ends(center, error)
    if not extreme:
        return Interval(ends)
    # A running sum can overflow only if all the terms of its sign together do.
    anything = np.isinf(error)
    falls = ((size - center) / 2 + error > LARGEST) | anything
    rises = ((size + center) / 2 + error > LARGEST) | anything
    ends[0][falls], ends[1][rises] = -np.inf, np.inf
    return Interval(ends, (falls & rises) | (np.isinf(center) & (size + error > LARGEST)))


def _ends(center: np.ndarray, error: np.ndarray) -> np.ndarray:
    ends = np.empty((2, *center.shape), np.float32)
    error = error.astype(np.float64, copy=False)
    ends[0], ends[1] = center - error, center + error
    return ends


def poisoned(sums: Sums, terms: Terms[np.ndarray]) -> np.ndarray:
    """The output elements that a NaN or Inf operand reaches. No arithmetic makes them finite."""
    clean = np.isfinite(sums.center)
    for x in terms:
        if x is not None:
            clean &= np.isfinite(x)
    return ~clean.all(axis=0)


# Elements over all ranks: of x2 and of x1 in float64, and of a tile's accumulators.
_PANEL, _BAND, _TILE = 2**24, 2**22, 2**23
_GLANCE = 64
# Twice the error of x1 in two int8 digits, and about 1.6 times that in three int4 digits.
_LAST_DIGIT = {8: 2.0**-15, 4: 2.0**-11}
# A supposed factor reaches a device through a few float32 roundings.
_FACTOR_ERROR = 2.0**-20


class _Extremes(NamedTuple):
    """A factor's finite magnitudes in float64.

    Attributes:
        sizes, codes: with and without the block scales.
        scales: those scales, and 0 where the code is 0.
        flushable: the sizes whose code or float scale is subnormal, if there are any.
        odd_lines: the lines that hold a finite value that is not ordinary.
    """

    sizes: np.ndarray
    codes: np.ndarray
    scales: np.ndarray
    flushable: np.ndarray | None
    odd_lines: np.ndarray


class OperandTile:
    """Some rows of x1 (`axis` 2 is k) or columns of x2 (`axis` 1), with block scales applied."""

    def __init__(self, hypothesis: Hypothesis, axis: int, lines: Lines) -> None:
        x = hypothesis.inputs.x1 if axis == 2 else hypothesis.inputs.x2
        index = np.s_[:, lines] if axis == 2 else np.s_[:, :, lines]
        self.axis, self._plan = axis, hypothesis.plan
        self._type, self._stored = x.element_type, x.codes[index]
        self.scale, self.has_float_scales = None, False
        self._weight_terms: Terms[np.ndarray] | None = None
        if x.scale is not None and self._plan.weight_steps:
            scale, zero_point = (
                None if grid is None else self.spread(grid[index])
                for grid in (x.scale, x.zero_point)
            )
            self._weight_terms = Terms(x2_scale=scale, zero_point=zero_point)
        elif x.scale is not None and x.tiling is not None and hypothesis.scales_in_sum:
            self.has_float_scales = not x.tiling.powers_of_two
            self.scale = values_of(x.scale[index], "float32" if self.has_float_scales else E8M0)
        self.values = self.unscaled()
        if self.scale is not None:
            self.values *= self.spread(self.scale)

    def unscaled(self) -> np.ndarray:
        stored = self._stored
        if stored.dtype == np.float64:  # The operator reads such a matrix as float32.
            stored = stored.astype(np.float32)
        values = values_of(stored, self._type)
        if self._weight_terms is None:
            return values
        # Weight-only codes become floats before the product, and are judged as such.
        codes = values.astype(np.float32)
        weights = apply_weight_steps(self._plan, codes, self._weight_terms, intervals.KEEPING)
        return weights.astype(np.float64)

    def digit_slack(self, rows: np.ndarray) -> np.ndarray:
        """How far from `rows @ self.values` a digit kernel can be, for a tile of weights.

        Such a kernel never rounds the weights. It cuts each row of x1 into integer digits, whose
        last is worth a fixed share of the row's largest magnitude.
        """
        assert self._weight_terms is not None and self._weight_terms.x2_scale is not None
        scale, zero_point = self._weight_terms.x2_scale, self._weight_terms.zero_point
        codes, zeros = values_of(self._stored, self._type), 0 if zero_point is None else zero_point
        not_rounding = np.abs(rows @ ((codes - zeros) * scale - self.values))
        reach = ((np.abs(codes) + np.abs(zeros)) * np.abs(scale)).sum(axis=1, keepdims=True)
        last_digit = _LAST_DIGIT[FORMATS[self._plan.x2.element_type].bits]
        largest = np.abs(rows).max(axis=2, keepdims=True, initial=0)
        return finite_part(not_rounding + last_digit * largest * reach)

    def spread(self, per_block: np.ndarray) -> np.ndarray:
        """Repeats a value of each k-block along k."""
        return self._first(np.repeat(per_block, self._plan.k_block, self.axis), self._plan.k)

    def _first(self, x: np.ndarray, count: int) -> np.ndarray:
        return x[:, :, :count] if self.axis == 2 else x[:, :count]

    @functools.cached_property
    def ordinary(self) -> bool:
        if self.scale is not None:
            if self.has_float_scales and not intervals.is_ordinary(self.scale):
                return False
            if self._type not in FORMATS and not intervals.is_ordinary(self.unscaled()):
                return False
        return all(map(intervals.is_ordinary, self.values))

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The magnitudes in float32, for ordinary values only."""
        sizes = self.values.astype(np.float32)
        return np.abs(sizes, out=sizes)

    @functools.cached_property
    def extremes(self) -> "_Extremes":
        """What the bound needs to know where some value is not ordinary."""
        float_scales = self.has_float_scales
        size = code = np.abs(finite_part(self.values))
        scale = np.ones((1, 1, 1))
        if self.scale is not None:
            code = np.abs(finite_part(self.unscaled()))
            scale = self.spread(np.abs(finite_part(self.scale)))
        subnormal = ((code < TINY) | (float_scales & (scale < TINY))) & (size > 0)
        odd = intervals.is_extreme(code) | (
            intervals.is_extreme(scale) & (float_scales | (code > 0))
        )
        flushable = size * subnormal if subnormal.any() else None
        return _Extremes(
            size, code, scale * (code > 0), flushable, odd.any(self.axis, keepdims=True)
        )

    @functools.cached_property
    def grid(self) -> np.ndarray:
        """For each line, the largest power of two that divides all its values."""
        if self._type in FORMATS and self._weight_terms is None and not self.has_float_scales:
            return self._grid_of_codes()
        lines = [intervals.grid_of(x).min(self.axis - 1, initial=np.inf) for x in self.values]
        return np.expand_dims(lines, self.axis)

    def _grid_of_codes(self) -> np.ndarray:
        """`grid`, from a table. A scale that is a power of two only multiplies its block's grid."""
        codes = np.arange(256, dtype=np.uint8)
        table = intervals.grid_of(values_of(codes, self._type)).astype(np.float32)
        width = self._plan.k if self.scale is None else self._plan.k_block
        lines = []
        for rank, stored in enumerate(self._stored):
            grids = table[stored.view(np.uint8)]
            grids = _least_of_blocks(grids.T if self.axis == 2 else grids, max(width, 1))
            if self.scale is not None:
                grids = grids * (self.scale[rank].T if self.axis == 2 else self.scale[rank])
            lines.append(np.fmin.reduce(grids, axis=0, initial=np.inf, dtype=np.float64))
        return np.expand_dims(lines, self.axis)

    @functools.cached_property
    def grid_at_most(self) -> np.ndarray:
        """A cheap bound on `grid`, which rules exactness out for most data."""
        grids = intervals.grid_of(self._first(self.values, _GLANCE))
        return grids.min(self.axis, keepdims=True, initial=np.inf)


def _least_of_blocks(x: np.ndarray, height: int) -> np.ndarray:
    """The least value in each column of each `height` rows."""
    blocks = [x[top : top + height].min(axis=0) for top in range(0, len(x), height)]
    return np.reshape(blocks, (len(blocks), x.shape[1]))


def accumulate(hypothesis: Hypothesis, a: OperandTile, b: OperandTile) -> Sums:
    """The sums of one tile, with no supposed fault."""
    center = a.values @ b.values
    if hypothesis.integer:
        return Sums(center)
    extreme = not (a.ordinary and b.ordinary)
    size = _sizes(a, b, slice(None), slice(None))
    limits = zip(
        size, 2.0**hypothesis.accumulator_bits * a.grid_at_most, b.grid_at_most, strict=True
    )
    grid = a.grid * b.grid if any(_may_be_exact(*rank) for rank in limits) else None
    slack = _hazards(hypothesis, a, b, center) if extreme else None
    if hypothesis.plan.may_use_digit_kernel:
        slack = b.digit_slack(a.values) + (0 if slack is None else slack)
        grid = None
    return Sums(center, size, grid, slack, extreme)


def _may_be_exact(size: np.ndarray, row_limits: np.ndarray, column_grids: np.ndarray) -> bool:
    rows = size.min(axis=1) < row_limits[:, 0] * column_grids.max()
    return bool(((size[rows] < row_limits[rows] * column_grids) & (size[rows] > 0)).any())


def _sizes(a: OperandTile, b: OperandTile, ranks: slice, k: slice) -> np.ndarray:
    if a.ordinary and b.ordinary:
        return a.sizes[ranks, :, k] @ b.sizes[ranks, k]
    return a.extremes.sizes[ranks, :, k] @ b.extremes.sizes[ranks, k]


def _hazards(
    hypothesis: Hypothesis, a: OperandTile, b: OperandTile, center: np.ndarray
) -> np.ndarray:
    """What subnormal operands, and steps that leave float32's range before a scale, can cost."""
    float_scales = a.has_float_scales or b.has_float_scales
    x, y = a.extremes, b.extremes
    slack = np.zeros_like(center)
    for left, right in ((x.flushable, y.sizes), (x.sizes, y.flushable)):
        if left is not None and right is not None:
            slack += left @ right
    # Inf times a flushed value is NaN.
    anything = np.isinf(center) & (x.odd_lines | y.odd_lines)
    if hypothesis.scales_in_sum:
        unscaled = x.codes @ y.codes
        # A chip may flush a product of two scales. The published formula may only round it.
        lost = TINY if hypothesis.plan.target else 2.0**-149
        slack += 2 * TINY * (x.scales @ y.scales) + lost * float_scales * unscaled
        anything |= unscaled > LARGEST / 2
    if float_scales:
        s1, s2 = (np.ones((1, 1, 1)) if f.scale is None else np.abs(f.scale) for f in (a, b))
        for block in range(max(s1.shape[2], s2.shape[1])):
            both = s1.take([block], 2, mode="clip") * s2.take([block], 1, mode="clip")
            anything |= both > LARGEST
    return np.where(anything, np.inf, slack)


def part_of(sums: Sums, a: OperandTile, b: OperandTile, part: Part) -> Sums:
    """The share of `sums` that `part` contributes, for its ranks only."""
    ranks, k = part.ranks, slice(part.start, part.stop)
    if part.stop - part.start == a.values.shape[2]:
        return Sums(sums.center[ranks], None if sums.size is None else sums.size[ranks])
    center = a.values[ranks, :, k] @ b.values[ranks, k]
    return Sums(center, None if sums.size is None else _sizes(a, b, ranks, k))


def with_fault(hypothesis: Hypothesis, sums: Sums, share: Sums) -> Sums:
    """The sums once the hypothesis's part, whose share is given, counts `factor` times."""
    assert hypothesis.part is not None
    ranks, factor = hypothesis.part.ranks, hypothesis.factor
    center, size, slack = sums.center.copy(), sums.size, sums.slack
    whole = hypothesis.part.stop - hypothesis.part.start == hypothesis.plan.k
    center[ranks] = factor * share.center + (0 if whole else center[ranks] - share.center)
    if size is not None and share.size is not None:
        size = size.copy()
        size[ranks] = np.abs(size[ranks] + (abs(factor) - 1) * share.size)
    if factor not in (0, 2):
        # A wrong scale that was packed into words lost other bits in each column.
        tiling = hypothesis.plan.x2.tiling
        in_words = tiling is not None and tiling.scale_type == "word"
        error = 2.0**-10 if in_words and whole and factor % 0.125 else _FACTOR_ERROR
        slack = np.zeros_like(center) if slack is None else slack * max(abs(factor), 1)
        slack[ranks] += error * finite_part(
            np.abs(center[ranks]) + np.abs(factor * share.center) * (not whole)
        )
    grid = sums.grid
    if grid is not None and factor not in (0, 2):
        grid = grid.copy()
        grid[ranks] = 0
    return Sums(center, size, grid, slack, sums.extreme)


def tiles(
    hypothesis: Hypothesis, rows: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[slice, slice, OperandTile, OperandTile]]:
    """Cuts the product of these rows and columns into tiles of bounded memory."""
    depth = hypothesis.ranks * max(hypothesis.plan.k, 1)
    width = max(min(_PANEL // depth, len(columns), 4096), 8)
    height = max(min(_BAND // depth, _TILE // (hypothesis.ranks * width)), 8)
    for left in range(0, len(columns) if len(rows) else 0, width):
        across = slice(left, min(left + width, len(columns)))
        b = OperandTile(hypothesis, 1, as_lines(columns[across]))
        for top in range(0, len(rows), height):
            down = slice(top, min(top + height, len(rows)))
            yield down, across, OperandTile(hypothesis, 2, as_lines(rows[down])), b


def as_lines(index: np.ndarray) -> Lines:
    """A slice where the indices are consecutive, since slicing copies nothing."""
    return slice(index[0], index[-1] + 1) if (np.diff(index) == 1).all() else index
