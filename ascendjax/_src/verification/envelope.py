"""Bounds the values that each rank's partial may have. `docs/verifying.md` derives the bound.

`tiles` splits a product into tiles, `accumulate` sums one tile in float64, and `partials` turns
those sums into intervals. `OperandTile` decodes the operands for them.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.formats.table import E8M0, FORMATS, values_of
from ascendjax._src.ops import int4
from ascendjax._src.ops.run import apply_weight_steps
from ascendjax._src.ops.terms import Terms
from ascendjax._src.targets.schema import Int4Kernel, Step
from ascendjax._src.verification import intervals
from ascendjax._src.verification.hypothesis import Hypothesis, Indexer
from ascendjax._src.verification.intervals import (
    FLUSH_SUBNORMALS,
    KEEP_SUBNORMALS,
    LARGEST,
    TINY,
    Interval,
    finite_part,
    hull,
    wrapped_to_int32,
)

# The roundings besides the k additions: a product, a product of scales, the scaling, and this
# module's own error.
_OTHER_ROUNDINGS = 5
# Sums of float32 values that are at least this large are zero or normal.
_FAR_FROM_SUBNORMAL = 2.0**-100

# The most elements in a tile, over all ranks: of x2, of x1 and of the accumulators.
_X2_ELEMENTS, _X1_ELEMENTS, _SUM_ELEMENTS = 2**24, 2**22, 2**23
# How many k indices the quick upper bound on the granularity looks at.
_QUICK_K = 64
# Twice the error of x1 in two int8 digits, and about 1.6 times that in three int4 digits.
_LAST_DIGIT = {8: 2.0**-15, 4: 2.0**-11}


class Gammas(NamedTuple):
    """The bounds on an accumulator's error, relative to the sum of its terms' magnitudes."""

    expected: float
    guaranteed: float


class AccumulatorSums(NamedTuple):
    """(ranks, rows, columns) arrays that describe the accumulators, without the bias.

    Attributes:
        center: the sum of the products.
        size: the sum of their finite magnitudes; None for an integer accumulator.
        granularity: a power of two that divides each product; None if no sum can be exact.
        slack: an absolute error to allow on top. Inf allows any value and NaN.
        extreme: whether any operand is not ordinary.
    """

    center: np.ndarray
    size: np.ndarray | None = None
    granularity: np.ndarray | None = None
    slack: np.ndarray | None = None
    extreme: bool = False

    def rows(self, rows: Indexer) -> "AccumulatorSums":
        center, size, granularity, slack = (None if x is None else x[:, rows] for x in self[:4])
        assert center is not None
        return AccumulatorSums(center, size, granularity, slack, self.extreme)


class _Extremes(NamedTuple):
    """The finite magnitudes of an operand, in float64.

    Attributes:
        sizes, codes: with and without the block scales.
        scales: those scales, and 0 where the code is 0.
        flushable: the sizes whose code or float scale is subnormal, if there are any.
        extreme_lines: the lines that hold a finite value that is not ordinary.
    """

    sizes: np.ndarray
    codes: np.ndarray
    scales: np.ndarray
    flushable: np.ndarray | None
    extreme_lines: np.ndarray


class OperandTile:
    """The decoded values of some rows of x1 or columns of x2, with block scales applied.

    `axis` is the axis of k: 2 selects x1, and 1 selects x2.
    """

    def __init__(self, hypothesis: Hypothesis, axis: int, lines: Indexer) -> None:
        x = hypothesis.inputs.x1 if axis == 2 else hypothesis.inputs.x2
        index = np.s_[:, lines] if axis == 2 else np.s_[:, :, lines]
        self.axis, self.lines, self._plan = axis, lines, hypothesis.plan
        self._type, self._stored = x.element_type, x.codes[index]
        self.scale, self.has_float_scales = None, False
        self._weight_terms: Terms[np.ndarray] | None = None
        if x.scale is not None and self._plan.weight_steps:
            scale, zero_point = (
                None if per_block is None else self.repeat_along_k(per_block[index])
                for per_block in (x.scale, x.zero_point)
            )
            self._weight_terms = Terms(x2_scale=scale, zero_point=zero_point)
        elif x.scale is not None and x.tiling is not None and hypothesis.scales_in_sum:
            self.has_float_scales = not x.tiling.powers_of_two
            self.scale = values_of(x.scale[index], "float32" if self.has_float_scales else E8M0)
        self.values = self.unscaled()
        if self.scale is not None:
            self.values *= self.repeat_along_k(self.scale)

    def unscaled(self) -> np.ndarray:
        """Returns the values in float64, without the block scales."""
        stored = self._stored
        if stored.dtype == np.float64:  # The operator reads such a matrix as float32.
            stored = stored.astype(np.float32)
        values = values_of(stored, self._type)
        if self._weight_terms is None:
            return values
        # Weight-only codes become floats before the product, and are judged as such.
        codes = values.astype(np.float32)
        weights = apply_weight_steps(
            self._plan, codes, self._weight_terms, intervals.KEEP_SUBNORMALS
        )
        return weights.astype(np.float64)

    def digit_slack(self, rows: np.ndarray) -> np.ndarray:
        """Bounds how far a digit kernel can be from `rows @ self.values`, for a tile of weights.

        A digit kernel never rounds the weights. It splits each row of x1 into integer digits. The
        last digit is worth a fixed fraction of the row's largest magnitude.
        """
        assert self._weight_terms is not None and self._weight_terms.x2_scale is not None
        scale, zero_point = self._weight_terms.x2_scale, self._weight_terms.zero_point
        codes, zeros = values_of(self._stored, self._type), 0 if zero_point is None else zero_point
        weight_rounding = np.abs(rows @ ((codes - zeros) * scale - self.values))
        weight_sizes = ((np.abs(codes) + np.abs(zeros)) * np.abs(scale)).sum(axis=1, keepdims=True)
        last_digit = _LAST_DIGIT[FORMATS[self._plan.x2.element_type].bits]
        largest = np.abs(rows).max(axis=2, keepdims=True, initial=0)
        return finite_part(weight_rounding + last_digit * largest * weight_sizes)

    def repeat_along_k(self, per_block: np.ndarray) -> np.ndarray:
        """Repeats a value of each k-block along k."""
        return self._first_along_k(
            np.repeat(per_block, self._plan.k_block, self.axis), self._plan.k
        )

    def _first_along_k(self, x: np.ndarray, count: int) -> np.ndarray:
        return x[:, :, :count] if self.axis == 2 else x[:, :count]

    @functools.cached_property
    def ordinary(self) -> bool:
        """Whether no value or scale is large enough to overflow, or small enough to underflow."""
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
    def extremes(self) -> _Extremes:
        """The magnitudes that the bound needs if some value is not ordinary."""
        float_scales = self.has_float_scales
        size = code = np.abs(finite_part(self.values))
        scale = np.ones((1, 1, 1))
        if self.scale is not None:
            code = np.abs(finite_part(self.unscaled()))
            scale = self.repeat_along_k(np.abs(finite_part(self.scale)))
        subnormal = ((code < TINY) | (float_scales & (scale < TINY))) & (size > 0)
        is_extreme = intervals.is_extreme(code) | (
            intervals.is_extreme(scale) & (float_scales | (code > 0))
        )
        flushable = size * subnormal if subnormal.any() else None
        return _Extremes(
            size, code, scale * (code > 0), flushable, is_extreme.any(self.axis, keepdims=True)
        )

    @functools.cached_property
    def granularity(self) -> np.ndarray:
        """For each row or column, the largest power of two that divides all its values."""
        if self._type in FORMATS and self._weight_terms is None and not self.has_float_scales:
            return self._granularity_of_codes()
        lines = [
            intervals.granularity_of(x).min(self.axis - 1, initial=np.inf) for x in self.values
        ]
        return np.expand_dims(lines, self.axis)

    def _granularity_of_codes(self) -> np.ndarray:
        """Looks the granularity up by code. A power-of-two scale multiplies that of its block."""
        codes = np.arange(256, dtype=np.uint8)
        table = intervals.granularity_of(values_of(codes, self._type)).astype(np.float32)
        width = self._plan.k if self.scale is None else self._plan.k_block
        lines = []
        for rank, stored in enumerate(self._stored):
            granularities = table[stored.view(np.uint8)]
            granularities = _block_minima(
                granularities.T if self.axis == 2 else granularities, max(width, 1)
            )
            if self.scale is not None:
                granularities = granularities * (
                    self.scale[rank].T if self.axis == 2 else self.scale[rank]
                )
            lines.append(np.fmin.reduce(granularities, axis=0, initial=np.inf, dtype=np.float64))
        return np.expand_dims(lines, self.axis)

    @functools.cached_property
    def granularity_upper_bound(self) -> np.ndarray:
        """A cheap upper bound on the granularity. For most data it shows that no sum is exact."""
        granularities = intervals.granularity_of(self._first_along_k(self.values, _QUICK_K))
        return granularities.min(self.axis, keepdims=True, initial=np.inf)


def tiles(
    hypothesis: Hypothesis, rows: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[slice, slice, OperandTile, OperandTile]]:
    """Splits the product of these rows and columns into tiles, to limit the memory used."""
    depth = hypothesis.ranks * max(hypothesis.plan.k, 1)
    width = max(min(_X2_ELEMENTS // depth, len(columns), 4096), 8)
    height = max(min(_X1_ELEMENTS // depth, _SUM_ELEMENTS // (hypothesis.ranks * width)), 8)
    for left in range(0, len(columns) if len(rows) else 0, width):
        across = slice(left, min(left + width, len(columns)))
        b = OperandTile(hypothesis, 1, as_slice_if_consecutive(columns[across]))
        for top in range(0, len(rows), height):
            down = slice(top, min(top + height, len(rows)))
            yield down, across, OperandTile(hypothesis, 2, as_slice_if_consecutive(rows[down])), b


def accumulate(hypothesis: Hypothesis, a: OperandTile, b: OperandTile) -> AccumulatorSums:
    """Returns the sums of products of one tile, and what is needed to bound their errors."""
    center = center_of(hypothesis, a, b)
    if hypothesis.plan.int4_kernel is Int4Kernel.PUBLISHED:  # Its order of additions is open.
        digits = np.abs(a.values) + 16 * (1 if a.scale is None else np.abs(a.scale[:, :, :1]))
        return AccumulatorSums(center, finite_part(digits @ np.abs(b.values) + np.abs(center)))
    if hypothesis.has_int32_accumulator or hypothesis.plan.int4_kernel:
        return AccumulatorSums(center)
    extreme = not (a.ordinary and b.ordinary)
    size = magnitude_sums(a, b, slice(None), slice(None))
    limits = zip(
        size,
        2.0**hypothesis.accumulator_bits * a.granularity_upper_bound,
        b.granularity_upper_bound,
        strict=True,
    )
    if any(_may_be_exact(*rank) for rank in limits):
        granularity = a.granularity * b.granularity
    else:
        granularity = None
    slack = _range_errors(hypothesis, a, b, center) if extreme else None
    if hypothesis.plan.may_use_digit_kernel:
        slack = b.digit_slack(a.values) + (0 if slack is None else slack)
        granularity = None
    return AccumulatorSums(center, size, granularity, slack, extreme)


def center_of(hypothesis: Hypothesis, a: OperandTile, b: OperandTile) -> np.ndarray:
    """Returns the float64 sums of one tile. In the int4 scheme they are the kernel's own result."""
    plan, (_, x2, bias, *_) = hypothesis.plan, hypothesis.inputs
    if plan.int4_kernel is None:
        return a.values @ b.values
    assert b.scale is not None
    weights, scales = b.unscaled()[0], b.scale[0].astype(np.float32)

    def sum_groups(rows: np.ndarray, add_group: int4.AddGroup[np.ndarray]) -> np.ndarray:
        total = -np.zeros((len(rows), weights.shape[1]), np.float32)
        for start, scale in zip(range(0, plan.k, plan.k_block), scales, strict=False):
            group = slice(start, start + plan.k_block)
            total = add_group(total, (rows[:, group] @ weights[group]).astype(np.float32), scale)
        return total

    terms = Terms(
        None if bias is None else bias[:, b.lines],
        None if a.scale is None else a.scale[0, :, :1].astype(np.float32),
        zero_point=None if x2.zero_point is None else x2.zero_point[0][:, b.lines],
    )
    y = int4.product(plan, a.unscaled()[0].astype(np.int8), terms, sum_groups, KEEP_SUBNORMALS)
    return y[None].astype(np.float64)


def partials(
    hypothesis: Hypothesis, sums: AccumulatorSums, terms: Terms[np.ndarray], gamma: float
) -> Interval:
    """Bounds the partials of the accumulators `sums`, whose bias and scales are `terms`."""
    if hypothesis.plan.output_dtype == np.int32:  # Nothing rounds, so these stay in float64.
        exact = add_bias_to_sums(hypothesis, sums.center, terms)[None]
        return Interval(hypothesis.finish_int32(exact))
    if hypothesis.plan.output_dtype == np.int8:
        exact = add_bias_to_sums(hypothesis, sums.center, terms)[None].astype(np.float32)
        return Interval(hypothesis.finish(exact, terms, KEEP_SUBNORMALS))
    extreme = sums.extreme or not all(map(intervals.is_ordinary, terms))
    start = _accumulator_intervals(hypothesis, sums, terms, gamma, extreme)
    plan = hypothesis.remaining_plan
    if not extreme:
        ends = hypothesis.finish(start.ends, terms, KEEP_SUBNORMALS)
        size = np.abs(ends)
        # Twice the ranks leaves room for the rounding of a running sum.
        largest = float(ml_dtypes.finfo(plan.output_dtype).max)
        bounded = 2 * hypothesis.ranks * float(size.max()) < largest
        if bounded and not intervals.has_small(size, _FAR_FROM_SUBNORMAL):
            scales = terms.x1_scale, terms.x2_scale
            has_negative_scale = any(x is not None and x.min() < 0 for x in scales)
            if len(ends) == 2 and (has_negative_scale or not hypothesis.preserves_order):
                ends = np.stack([ends.min(axis=0), ends.max(axis=0)])
            return Interval(ends)
    # The steps are monotone except for 0 * Inf, so the point nearest to zero is evaluated too.
    low, high = start.ends[0], start.ends[-1]
    points = np.stack([low, high, np.clip(np.float32(0), low, high)])
    flushed = Terms(*(x if x is None else intervals.flush(x) for x in terms))
    results = [
        hypothesis.finish(points, terms, KEEP_SUBNORMALS),
        hypothesis.finish(intervals.flush(points), flushed, FLUSH_SUBNORMALS),
    ]
    if plan.target is None and Step.SCALES in plan.steps:  # A device's product may be subnormal.
        in_float32 = KEEP_SUBNORMALS._replace(keeps_scale_range=False)
        results.append(hypothesis.finish(points, terms, in_float32))
    nan = np.zeros(low.shape, bool) if start.nan is None else start.nan
    return hull(np.concatenate(results), nan)


def gammas(hypothesis: Hypothesis) -> Gammas:
    """Returns the relative error bounds of the expected and of the guaranteed envelope."""
    count, unit = hypothesis.plan.k + _OTHER_ROUNDINGS, 2.0**-hypothesis.accumulator_bits
    growth = math.expm1(min(count * math.log1p(2 * unit), 40))
    # The sum of magnitudes is itself taken in float32, and may have come out low.
    guaranteed = growth * math.exp(min(count * 2.0**-23, 10))
    return Gammas(min(8 * math.sqrt(count) * unit, guaranteed), guaranteed)


def add_bias_to_sums(
    hypothesis: Hypothesis, center: np.ndarray, terms: Terms[np.ndarray]
) -> np.ndarray:
    """Adds the bias to the float64 sums, if the device adds it inside its accumulator."""
    if not hypothesis.bias_in_sum or terms.bias is None:
        return center
    total = center + terms.bias
    if hypothesis.plan.adds_integers and np.abs(total).max(initial=0) >= 2**31:
        return wrapped_to_int32(total)
    return total


def reached_by_non_finite(sums: AccumulatorSums, terms: Terms[np.ndarray]) -> np.ndarray:
    """Marks the output elements that depend on a NaN or Inf operand. They cannot be finite."""
    clean = np.isfinite(sums.center)
    for x in terms:
        if x is not None:
            clean &= np.isfinite(x)
    return ~clean.all(axis=0)


def as_slice_if_consecutive(index: np.ndarray) -> Indexer:
    """Returns a slice if the indices are consecutive, since slicing copies nothing."""
    return slice(index[0], index[-1] + 1) if (np.diff(index) == 1).all() else index


def _accumulator_intervals(
    hypothesis: Hypothesis,
    sums: AccumulatorSums,
    terms: Terms[np.ndarray],
    gamma: float,
    extreme: bool,
) -> Interval:
    """Bounds the accumulators.

    Rounding is monotone and an accumulator is a float32, so the ends may be rounded to nearest.
    """
    center, slack = add_bias_to_sums(hypothesis, sums.center, terms), sums.slack
    if sums.size is None:
        return Interval(
            center[None].astype(np.float32) if slack is None else _interval_ends(center, slack)
        )
    size, granularity = sums.size.astype(np.float64) if extreme else sums.size, sums.granularity
    if hypothesis.bias_in_sum and terms.bias is not None:
        # A bias to which only zeros are added stays exact, but a digit kernel may round its tie
        # away from zero.
        may_move = (size > 0) | hypothesis.plan.may_use_digit_kernel
        size = size + np.abs(finite_part(terms.bias)) * may_move
        if granularity is None:
            granularity = granularity
        else:
            granularity = np.minimum(granularity, intervals.granularity_of(terms.bias))
    if extreme:
        # Each product and each sum may be flushed.
        slack = 2 * (hypothesis.plan.k + 2) * TINY * (size > 0) + (0 if slack is None else slack)
    error = size * gamma if slack is None else size * gamma + slack
    if granularity is not None:
        # Any error is a multiple of the granularity, so an error that is smaller must be zero.
        exact = size < 2.0**hypothesis.accumulator_bits * granularity
        error[exact if slack is None else exact & (slack < granularity)] = 0
    ends = _interval_ends(center, error)
    if not extreme:
        return Interval(ends)
    # A running sum can overflow only if all the terms of its sign together do.
    is_unbounded = np.isinf(error)
    may_be_minus_inf = ((size - center) / 2 + error > LARGEST) | is_unbounded
    may_be_plus_inf = ((size + center) / 2 + error > LARGEST) | is_unbounded
    ends[0][may_be_minus_inf], ends[1][may_be_plus_inf] = -np.inf, np.inf
    return Interval(
        ends, (may_be_minus_inf & may_be_plus_inf) | (np.isinf(center) & (size + error > LARGEST))
    )


def _interval_ends(center: np.ndarray, error: np.ndarray) -> np.ndarray:
    ends = np.empty((2, *center.shape), np.float32)
    error = error.astype(np.float64, copy=False)
    ends[0], ends[1] = center - error, center + error
    return ends


def _block_minima(x: np.ndarray, height: int) -> np.ndarray:
    """Returns the minimum of each column within each block of `height` rows."""
    blocks = [x[top : top + height].min(axis=0) for top in range(0, len(x), height)]
    return np.reshape(blocks, (len(blocks), x.shape[1]))


def _may_be_exact(
    size: np.ndarray, row_limits: np.ndarray, column_granularities: np.ndarray
) -> bool:
    """Whether any of one rank's sums is small enough to be exact in the accumulator."""
    rows = size.min(axis=1) < row_limits[:, 0] * column_granularities.max()
    return bool(((size[rows] < row_limits[rows] * column_granularities) & (size[rows] > 0)).any())


def magnitude_sums(a: OperandTile, b: OperandTile, ranks: slice, k: slice) -> np.ndarray:
    """Returns `|a| @ |b|` for these ranks and k indices, over the finite values."""
    if a.ordinary and b.ordinary:
        return a.sizes[ranks, :, k] @ b.sizes[ranks, k]
    return a.extremes.sizes[ranks, :, k] @ b.extremes.sizes[ranks, k]


def _range_errors(
    hypothesis: Hypothesis, a: OperandTile, b: OperandTile, center: np.ndarray
) -> np.ndarray:
    """Bounds the error from subnormal operands, and from overflow or underflow before a scale."""
    float_scales = a.has_float_scales or b.has_float_scales
    x, y = a.extremes, b.extremes
    slack = np.zeros_like(center)
    for left, right in ((x.flushable, y.sizes), (x.sizes, y.flushable)):
        if left is not None and right is not None:
            slack += left @ right
    # Inf times a flushed value is NaN.
    is_unbounded = np.isinf(center) & (x.extreme_lines | y.extreme_lines)
    if hypothesis.scales_in_sum:
        unscaled = x.codes @ y.codes
        # A chip may flush a product of two scales. The published formula may only round it.
        lost = TINY if hypothesis.plan.target else 2.0**-149
        slack += 2 * TINY * (x.scales @ y.scales) + lost * float_scales * unscaled
        is_unbounded |= unscaled > LARGEST / 2
    if float_scales:
        s1, s2 = (np.ones((1, 1, 1)) if f.scale is None else np.abs(f.scale) for f in (a, b))
        for block in range(max(s1.shape[2], s2.shape[1])):
            both = s1.take([block], 2, mode="clip") * s2.take([block], 1, mode="clip")
            is_unbounded |= both > LARGEST
    return np.where(is_unbounded, np.inf, slack)
