"""Each rank's sum of products in float64, with what is needed to bound a device's error in it."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.formats.table import E8M0, FORMATS, values_of
from ascendjax._src.ops.run import Terms, apply_weight_steps
from ascendjax._src.verification import floats
from ascendjax._src.verification.floats import LARGEST, TINY, finite_part
from ascendjax._src.verification.hypothesis import Hypothesis, Lines, Part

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
        weights = apply_weight_steps(self._plan, codes, self._weight_terms, floats.KEEPING)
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
            if self.has_float_scales and not floats.is_ordinary(self.scale):
                return False
            if self._type not in FORMATS and not floats.is_ordinary(self.unscaled()):
                return False
        return all(map(floats.is_ordinary, self.values))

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
        odd = floats.is_extreme(code) | (floats.is_extreme(scale) & (float_scales | (code > 0)))
        flushable = size * subnormal if subnormal.any() else None
        return _Extremes(
            size, code, scale * (code > 0), flushable, odd.any(self.axis, keepdims=True)
        )

    @functools.cached_property
    def grid(self) -> np.ndarray:
        """For each line, the largest power of two that divides all its values."""
        if self._type in FORMATS and self._weight_terms is None and not self.has_float_scales:
            return self._grid_of_codes()
        lines = [floats.grid_of(x).min(self.axis - 1, initial=np.inf) for x in self.values]
        return np.expand_dims(lines, self.axis)

    def _grid_of_codes(self) -> np.ndarray:
        """`grid`, from a table. A scale that is a power of two only multiplies its block's grid."""
        codes = np.arange(256, dtype=np.uint8)
        table = floats.grid_of(values_of(codes, self._type)).astype(np.float32)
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
        grids = floats.grid_of(self._first(self.values, _GLANCE))
        return grids.min(self.axis, keepdims=True, initial=np.inf)


def _least_of_blocks(x: np.ndarray, height: int) -> np.ndarray:
    """The least value in each column of each `height` rows."""
    blocks = [x[top : top + height].min(axis=0) for top in range(0, len(x), height)]
    return np.reshape(blocks, (len(blocks), x.shape[1]))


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
    if hypothesis.plan.may_use_digits:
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
