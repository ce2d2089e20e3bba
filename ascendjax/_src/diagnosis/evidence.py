"""What a family of faults receives, `Evidence`, and what it yields, `Cause`.

The evidence also chooses small grids of the output on which a cause is tried first. `FitSample`
holds the elements of one grid, and estimates a fault's numbers from them by least squares.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.diagnosis.call_data import CallData, Crop, GradeFn, consecutive_runs
from ascendjax._src.diagnosis.injection import (
    FAR,
    FaultHypothesis,
    GradedChunk,
    ProductRange,
    apply_factor,
    sums_of_range,
)
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.run import apply_steps
from ascendjax._src.verification import envelope
from ascendjax._src.verification.envelope import (
    AccumulatorSums,
    OperandTile,
    add_bias_to_sums,
    as_slice_if_consecutive,
)
from ascendjax._src.verification.intervals import UNROUNDED_BUT_TRUNCATING, finite_part, precision
from ascendjax._src.verification.judge import FAIL, Output
from ascendjax._src.verification.report import FindingKind

# The (rows, columns) of the fit grid, and of any grid when all correct values are equal.
_FIT_SHAPE, _UNIFORM_SHAPE = (32, 128), (4, 4)
# The screen grid has about this many rows and columns.
_SCREEN_SIZE = 4
# With fewer suspect elements than this, and none that fails, the evidence is inconclusive.
_FEW_SUSPECTS = 12
# The (rows, columns) of the check grid that have wrong elements, and that come from anywhere.
_CHECK_WRONG_SHAPE, _CHECK_ANY_SHAPE = (12, 40), (6, 12)

# A residual is an outlier if it exceeds this multiple of the 90th percentile.
_OUTLIER_RATIO = 10
# A significant fit needs at least this many degrees of freedom.
_MIN_DEGREES_OF_FREEDOM = 200


class Grid(NamedTuple):
    """Some rows and columns, as positions in the judged output."""

    rows: np.ndarray
    columns: np.ndarray

    def of(self, table: np.ndarray) -> np.ndarray:
        """Selects the grid's elements from an array of the output's shape."""
        return table[as_slice_if_consecutive(self.rows)][:, as_slice_if_consecutive(self.columns)]


class Cause(NamedTuple):
    """A possible fault, not yet checked. `Finding` describes the fields that both have.

    Attributes:
        description: the fault in words, without its place in the output.
        advice: what the user should check.
        grade_fn: grades the output, assuming that the device has this fault.
        is_fitted: whether it has a number that was fitted to the output. It then ranks lower.
        is_subtle: whether it changes values so little that it fits many elements by chance.
        is_significant: whether a fit shows that it is no coincidence, however small the errors are.
        is_costly: whether it is so slow to grade that only part of a large output is checked.
        refit: fits the cause again with more elements. It returns None if no number fits them.
    """

    kind: FindingKind
    description: str
    advice: str
    grade_fn: GradeFn
    rank: int | None = None
    k_block: int | None = None
    factor: float | None = None
    factor_range: tuple[float, float] | None = None
    k_range: tuple[int, int] | None = None
    is_fitted: bool = False
    is_subtle: bool = False
    is_significant: bool = False
    is_costly: bool = False
    refit: "Callable[[Grid], Cause | None] | None" = None


class Estimate(NamedTuple):
    """A least-squares factor, its standard error, and the squared residual that it removes."""

    factor: float
    error: float
    gain: float


class FitSample:
    """Some output elements and their correct unrounded values, prepared for least squares.

    Attributes:
        usable: marks the elements that a fit may use.
        scales: (ranks, rows, columns), the product of the scales that follow each accumulator.
        partials: each rank's correct partial, of the same shape, before any rounding.
        residual: the output minus the sum of the partials.
        weights: the inverse variance of each residual's rounding noise, up to a constant.
    """

    def __init__(self, crop: Crop, output: Output, usable: np.ndarray) -> None:
        self.crop, self.output, self.usable = crop, output, usable
        self.hypothesis = hypothesis = crop.hypothesis
        self.a = OperandTile(hypothesis, 2, output.rows)
        self.b = OperandTile(hypothesis, 1, output.columns)
        self.sums = envelope.accumulate(hypothesis, self.a, self.b)
        terms = hypothesis.terms(output.rows, output.columns)
        self.scales = np.ones_like(self.sums.center)
        for scale in (terms.x1_scale, terms.x2_scale):
            self.scales *= 1 if scale is None else finite_part(scale)
        start = add_bias_to_sums(hypothesis, self.sums.center, terms)
        self.partials = apply_steps(
            hypothesis.remaining_plan, start, terms, UNROUNDED_BUT_TRUNCATING
        )
        values = output.values.astype(np.float64)
        # The rounding noise grows with the output, the partials and the accumulated terms.
        noise = values**2 + (self.partials**2).sum(axis=0)
        if self.sums.size is not None:
            noise += ((self.scales * self.sums.size / 256) ** 2).sum(axis=0)
        dtype = hypothesis.plan.output_dtype
        noise += 1.0 if dtype == np.int32 else float(ml_dtypes.finfo(dtype).tiny) ** 2
        self.weights = finite_part(usable / noise)
        self.residual = finite_part(values - self.partials.sum(axis=0))
        self._total = float((self.weights * self.residual**2).sum())
        self._shares: dict[ProductRange, AccumulatorSums] = {}

    def estimates(self, contributions: np.ndarray) -> list[Estimate]:
        """Fits each (rows, columns) contribution on its own, to find how many times it counts."""
        flat = finite_part(contributions).reshape(len(contributions), -1)
        projection = flat @ (self.weights * self.residual).ravel()
        norm = flat**2 @ self.weights.ravel()
        excess = finite_part(projection / norm)
        remainder = np.maximum(self._total - excess * projection, 0) / max(self.weights.size - 1, 1)
        errors = np.sqrt(finite_part(remainder / norm))
        return list(
            map(Estimate, (1 + excess).tolist(), errors.tolist(), (excess * projection).tolist())
        )

    @functools.cached_property
    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The finite (ranks, rows, k) and (ranks, k, columns) values that are multiplied."""
        return finite_part(self.a.values), finite_part(self.b.values)

    def outliers(self, remainder: np.ndarray) -> np.ndarray:
        """Marks the elements whose residual after a fit, `remainder`, is far above the others."""
        sizes = np.abs(finite_part(remainder)) * np.sqrt(self.weights)
        return sizes > _OUTLIER_RATIO * np.quantile(sizes, 0.9) + 2.0**-20

    def size(self, residual: np.ndarray) -> float:
        """Returns the median size of a residual, relative to the values that were rounded."""
        sizes = np.abs(finite_part(residual)) * np.sqrt(self.weights)
        return float(np.median(sizes[self.usable])) if self.usable.any() else 0.0

    def is_significant(self, remainder: np.ndarray, unknowns: int) -> bool:
        """Whether a fit of `unknowns` numbers reduced a clear error to rounding noise."""
        freedom, plan = np.count_nonzero(self.usable) - unknowns, self.hypothesis.plan
        if freedom < _MIN_DEGREES_OF_FREEDOM:
            return False
        size = self.size(remainder) * np.sqrt(1 + unknowns / freedom)
        is_stepwise = any(x.accumulate == "stepwise" for x in self.hypothesis.allowed.sums)
        roundings = max(self.hypothesis.ranks / 2, 1) if is_stepwise else 1
        rounding = 0.5 * 2.0 ** -precision(plan.output_dtype) * np.sqrt(roundings)
        return bool(size <= rounding and 1.4 * size < self.size(self.residual))

    def counts(self, contributions: np.ndarray) -> np.ndarray:
        """Fits all contributions jointly, without outliers. Returns how often each counts."""
        contributions = finite_part(contributions)
        excess = self._solve(contributions, self.weights)
        remainder = (self.residual - np.tensordot(excess, contributions, 1)) * (self.weights > 0)
        outliers = self.outliers(remainder)
        if outliers.any():
            excess = self._solve(contributions, self.weights * ~outliers)
        return 1 + excess

    def _solve(self, contributions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        roots = np.sqrt(weights).ravel()
        flat = contributions.reshape(len(contributions), -1) * roots
        return least_squares(flat, self.residual.ravel() * roots)

    def count_misfits(self, hypothesis: FaultHypothesis, among: np.ndarray) -> int:
        """Counts the elements of `among` that do not pass. x1 and x2 must be unchanged."""
        sums = self.sums
        if (part := hypothesis.part) is not None:
            if part not in self._shares:
                self._shares = {part: sums_of_range(sums, self.a, self.b, part)}
            sums = apply_factor(hypothesis, sums, self._shares[part])
        return int(np.count_nonzero(among & ~GradedChunk(hypothesis, self.output, sums).passing()))


@dataclasses.dataclass(frozen=True)
class Evidence:
    """An output that does not verify, and what the verdict found out about it.

    Attributes:
        values: the judged rows, of which the first is row `top` of the whole output.
        status: PASS, SUSPECT or FAIL. An element that a finding already explains counts as PASS.
        golden: the correct value of each element, to within its roundings.
        fitting: the usual rank sums that fit every element.
        window: if given, the rows and columns to which `fit_grid` is limited.
    """

    call_data: CallData
    values: np.ndarray
    top: int
    status: np.ndarray
    golden: np.ndarray
    fitting: tuple[RankSum, ...]
    window: tuple[slice, slice] | None = None

    @functools.cached_property
    def floats(self) -> np.ndarray:
        """The values in a dtype that NumPy computes in quickly."""
        is_int32 = self.call_data.plan.output_dtype == np.int32
        return self.values.astype(np.float64 if is_int32 else np.float32, copy=False)

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        """Marks the elements that are suspect or fail."""
        return self.status != 0

    @functools.cached_property
    def fill_value(self) -> float | None:
        """A value other than zero that many wrong elements share, although they should differ."""
        wrong = self.check_grid.of(self.wrong)
        values = self.check_grid.of(self.floats)[wrong]
        golden = self.check_grid.of(self.golden)[wrong]
        distinct, counts = np.unique(
            values[np.isfinite(values) & (values != 0)], return_counts=True
        )
        if not counts.size or counts.max() < max(8, len(values) / 50):
            return None
        value = distinct[counts.argmax()]
        return float(value) if np.ptp(golden[values == value]) > np.std(golden) else None

    @functools.cached_property
    def blank(self) -> np.ndarray:
        """Marks the elements that may be unwritten: zero, not finite, or the fill value."""
        blank = (self.floats == 0) | ~np.isfinite(self.floats)
        return blank if self.fill_value is None else blank | (self.floats == self.fill_value)

    @functools.cached_property
    def all_wrong_are_blank(self) -> bool:
        """Whether every wrong element is blank."""
        return not (self.wrong & ~self.blank).any()

    @functools.cached_property
    def ignored(self) -> np.ndarray:
        """Marks the blank elements, which would hide a cause, unless no others are wrong."""
        return np.zeros_like(self.wrong) if self.all_wrong_are_blank else self.blank

    @functools.cached_property
    def must_explain(self) -> np.ndarray:
        """Marks the wrong elements that are not ignored."""
        return self.wrong & ~self.ignored

    @functools.cached_property
    def whole(self) -> Grid:
        """The grid of all judged elements."""
        return Grid(*map(np.arange, self.values.shape))

    @functools.cached_property
    def check_grid(self) -> Grid:
        """A sample of the whole output on which causes are checked. It favours wrong lines."""
        if self.is_uniform:
            return self.sample_grid(_UNIFORM_SHAPE, _UNIFORM_SHAPE)
        return self.sample_grid(_CHECK_WRONG_SHAPE, _CHECK_ANY_SHAPE)

    def sample_grid(self, wrong: tuple[int, int], others: tuple[int, int]) -> Grid:
        """Samples `wrong` (rows, columns) that have wrong elements, and `others` from anywhere."""
        rows = spread_sample(np.flatnonzero(self.wrong.any(axis=1)), wrong[0])
        columns = spread_sample(np.flatnonzero(self.wrong[rows].any(axis=0)), wrong[1])
        anywhere = map(spread_sample, self.whole, others)
        return Grid(*map(np.union1d, (rows, columns), anywhere))

    @functools.cached_property
    def fit_grid(self) -> Grid:
        """Rows of one piece, and columns, that seem to have one fault. Fits use these."""
        must_explain = self.must_explain
        if self.window:
            must_explain = np.zeros_like(must_explain)
            must_explain[self.window] = self.must_explain[self.window]
        # Start from the row with the most errors, and add rows that are wrong in its columns.
        counts = np.count_nonzero(must_explain, axis=1)
        row, numbers = counts.argmax(), self.call_data.piece_numbers[self.top + self.whole.rows]
        counts = counts * (numbers == numbers[row])
        wrong_there = spread_sample(np.flatnonzero(must_explain[row]), _FIT_SHAPE[1])
        overlap = np.count_nonzero(must_explain[:, wrong_there], axis=1) * (counts > 0)
        rows = np.flatnonzero(4 * overlap > overlap.max())
        if len(rows) < _SCREEN_SIZE:  # The wrong elements are sparse, or lie in a few rows.
            rows = np.flatnonzero(4 * counts > counts.max())
        height, width = _UNIFORM_SHAPE if self.is_uniform else _FIT_SHAPE
        rows = spread_sample(rows, height)
        counts = np.count_nonzero(must_explain[rows], axis=0)
        return Grid(rows, spread_sample(np.flatnonzero(8 * counts > counts.max()), width))

    @functools.cached_property
    def screen_grid(self) -> Grid:
        """About 16 elements of `fit_grid`, for the first test of a cause. Each row has an error."""
        rows, columns = self.fit_grid
        must_explain = self.fit_grid.of(self.must_explain)
        height = _SCREEN_SIZE**2 // min(len(columns), _SCREEN_SIZE)
        chosen = spread_sample(np.flatnonzero(must_explain.any(axis=1)), height)
        width = max(_SCREEN_SIZE**2 // len(chosen), _SCREEN_SIZE)
        across = []
        for turn, row in enumerate(np.resize(chosen, width)):
            wrong = spread_sample(columns[must_explain[row]], width)
            across.append(wrong[turn * len(wrong) // width])
        return Grid(rows[chosen], np.unique(across))

    @functools.cached_property
    def fit_sample(self) -> FitSample:
        """The elements of `fit_grid`, prepared for least squares."""
        return self.sample_at(self.fit_grid)

    def sample_at(self, grid: Grid) -> FitSample:
        """Prepares a grid for least squares. Its rows must all lie in one piece."""
        output = self.output(grid)
        crop = self.call_data.crop(output.rows, output.columns)
        return FitSample(crop, crop.renumbered(output), ~grid.of(self.ignored))

    def is_in_fit_piece(self, rows: np.ndarray) -> np.ndarray:
        """Marks the rows that lie in the same piece as `fit_grid`."""
        numbers = self.call_data.piece_numbers
        return numbers[self.top + rows] == numbers[self.top + self.fit_grid.rows[0]]

    @functools.cached_property
    def has_large_errors(self) -> bool:
        """Whether most errors are far larger than a rounding or two could make."""
        must_explain = self.check_grid.of(self.must_explain)
        grades = self.call_data.grades(self.output(self.check_grid))[must_explain]
        return bool(grades.size and np.mean(grades == FAR) >= 0.7)

    @functools.cached_property
    def is_uniform(self) -> bool:
        """Whether all correct values are equal. Many faults then give the same output."""
        return self.golden.size > 1 and bool((self.golden == self.golden[0, 0]).all())

    @functools.cached_property
    def is_inconclusive(self) -> bool:
        """Whether the output is uniform, or has no more than a few suspect elements."""
        has_few_suspects = np.count_nonzero(self.wrong) < _FEW_SUSPECTS and self.status.max() < FAIL
        return self.is_uniform or bool(has_few_suspects)

    @property
    def rounding_tolerance(self) -> float:
        """A generous bound on the relative rounding error of an element, for quick tests."""
        bits = min(precision(self.call_data.plan.output_dtype), 13)
        return (self.call_data.hypothesis.ranks + 3) * 2.0**-bits

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """The (2, rows, columns) ends of all correct intervals. This is as slow as a verdict."""
        return self.call_data.bounds(self.output(self.whole))

    def output(self, grid: Grid) -> Output:
        """Returns the grid's part of the output, as a grading function takes it."""
        rows = self.top + grid.rows
        return Output(grid.of(self.floats), rows, grid.columns, self.call_data.owners(rows))

    def grid(self, output: Output) -> Grid:
        """Returns the grid of a part of the output. This is the inverse of `output`."""
        return Grid(output.rows - self.top, output.columns)

    def narrowed(self) -> "Evidence | None":
        """Limits `fit_grid` to the largest patch of wrong elements, if there are several."""
        is_wrong_everywhere = self.check_grid.of(self.must_explain).mean() > 0.9
        rows, columns = (
            slice(*max(consecutive_runs(x), key=lambda run: run[1] - run[0]))
            for x in marked_grid(self.must_explain)
        )
        window = rows, columns
        is_patch = self.must_explain[window].mean() > 0.5 and not is_wrong_everywhere
        in_window = np.count_nonzero(self.must_explain[window])
        if not is_patch or in_window > 0.9 * self.must_explain.sum():
            return None
        return dataclasses.replace(self, window=window)

    def without(self, explained_mask: np.ndarray) -> "Evidence":
        """Returns the evidence in which the marked elements count as passing."""
        return dataclasses.replace(
            self, status=self.status * ~explained_mask, fitting=(), window=None
        )


# A function that proposes causes of one kind. `diagnose.py` lists them all.
Family = Callable[[Evidence], Iterator[Cause]]


def marked_grid(mask: np.ndarray) -> Grid:
    """Returns the rows and columns in which `mask` has a true element."""
    return Grid(np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0)))


def spread_sample(indices: np.ndarray, count: int) -> np.ndarray:
    """Picks at most `count` indices from the whole range.

    The spacing is irregular, so that a periodic fault is not missed.
    """
    if len(indices) <= count:
        return indices
    jitter = np.arange(count) * 0.618034 % 1
    return np.unique(indices[((np.arange(count) + jitter) * len(indices) / count).astype(int)])


def least_squares(contributions: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns the coefficients with which the contributions best add up to `target`.

    The contributions have the shape (..., unknowns, elements). One that is all zeros gets 0.
    """
    norms = np.sqrt((contributions**2).sum(axis=-1, keepdims=True))
    contributions = finite_part(contributions / norms)
    gram = contributions @ contributions.swapaxes(-1, -2) + 1e-12 * np.eye(contributions.shape[-2])
    solution = np.linalg.solve(gram, contributions @ finite_part(target)[..., None])
    return finite_part(solution / norms)[..., 0]
