"""An output that does not verify, and the samples of it on which causes are tried first.

A few rows and columns of an output, on which many causes can be tried quickly.

A cause that a family of questions proposes, before it has been checked.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ascendjax._src.diagnosis.call_data import Crop, Scene, Theory, runs
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.run import apply_steps
from ascendjax._src.verification import envelope
from ascendjax._src.verification.envelope import OperandTile, Sums, as_lines, center_of
from ascendjax._src.verification.hypothesis import Hypothesis, Lines, Part
from ascendjax._src.verification.intervals import UNBIASED, finite_part, precision
from ascendjax._src.verification.judge import FAIL, FAR, Chunk, Output
from ascendjax._src.verification.report import FindingKind

_FOCUS, _UNIFORM_FOCUS, _PROBE = (32, 128), (4, 4), 4
_FEW_SUSPECTS = 12
_REVIEWED_WRONG, _REVIEWED_ANY = (12, 40), (6, 12)


class Grid(NamedTuple):
    """Some rows and columns, as positions in the judged output."""

    rows: np.ndarray
    columns: np.ndarray

    def of(self, table: np.ndarray) -> np.ndarray:
        """Their elements in an array of the output's shape."""
        return table[as_lines(self.rows)][:, as_lines(self.columns)]


def lines_of(mask: np.ndarray) -> Grid:
    """The rows and columns in which a mask marks something."""
    return Grid(np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0)))


def spread(indices: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the indices, from all over. The steps vary, to miss no periodic fault."""
    if len(indices) <= count:
        return indices
    jitter = np.arange(count) * 0.618034 % 1
    return np.unique(indices[((np.arange(count) + jitter) * len(indices) / count).astype(int)])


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


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The output, and what the verdict found.

    Attributes:
        values: the judged rows, of which the first is row `top` of the whole output.
        status: PASS, SUSPECT or FAIL. An element that a finding accounts for counts as PASS.
        golden: what each element should be, to within its roundings.
        fitting: the usual rank sums that fit every element.
        window: where to look for the focus, if not everywhere.
    """

    scene: Scene
    values: np.ndarray
    top: int
    status: np.ndarray
    golden: np.ndarray
    fitting: tuple[RankSum, ...]
    window: tuple[slice, slice] | None = None

    @functools.cached_property
    def floats(self) -> np.ndarray:
        """The values in a dtype that NumPy computes in quickly."""
        is_int32 = self.scene.plan.output_dtype == np.int32
        return self.values.astype(np.float64 if is_int32 else np.float32, copy=False)

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        return self.status != 0

    @functools.cached_property
    def filler(self) -> float | None:
        """A value other than zero that many wrong elements share, although they should differ."""
        wrong = self.review.of(self.wrong)
        values, golden = self.review.of(self.floats)[wrong], self.review.of(self.golden)[wrong]
        distinct, counts = np.unique(
            values[np.isfinite(values) & (values != 0)], return_counts=True
        )
        if not counts.size or counts.max() < max(8, len(values) / 50):
            return None
        value = distinct[counts.argmax()]
        return float(value) if np.ptp(golden[values == value]) > np.std(golden) else None

    @functools.cached_property
    def blank(self) -> np.ndarray:
        """The elements that may never have been written: zero, not finite, or the filler."""
        blank = (self.floats == 0) | ~np.isfinite(self.floats)
        return blank if self.filler is None else blank | (self.floats == self.filler)

    @functools.cached_property
    def only_blanks(self) -> bool:
        """Whether every wrong element is blank."""
        return not (self.wrong & ~self.blank).any()

    @functools.cached_property
    def excused(self) -> np.ndarray:
        """The elements that a cause need not explain, since they would hide it."""
        return np.zeros_like(self.wrong) if self.only_blanks else self.blank

    @functools.cached_property
    def telling(self) -> np.ndarray:
        """The wrong elements that a cause has to explain."""
        return self.wrong & ~self.excused

    @functools.cached_property
    def whole(self) -> Grid:
        return Grid(*map(np.arange, self.values.shape))

    @functools.cached_property
    def review(self) -> Grid:
        """A sample of the whole output, most of it where something is wrong."""
        if self.is_uniform:
            return self.spread_grid(_UNIFORM_FOCUS, _UNIFORM_FOCUS)
        return self.spread_grid(_REVIEWED_WRONG, _REVIEWED_ANY)

    def spread_grid(self, wrong: tuple[int, int], others: tuple[int, int]) -> Grid:
        """So many rows and columns with wrong elements, and so many from anywhere."""
        rows = spread(np.flatnonzero(self.wrong.any(axis=1)), wrong[0])
        columns = spread(np.flatnonzero(self.wrong[rows].any(axis=0)), wrong[1])
        anywhere = map(spread, self.whole, others)
        return Grid(*map(np.union1d, (rows, columns), anywhere))

    @functools.cached_property
    def focus(self) -> Grid:
        """Rows of one piece, and columns, that seem to lie wholly within one fault."""
        telling = self.telling
        if self.window:
            telling = np.zeros_like(telling)
            telling[self.window] = self.telling[self.window]
        counts = np.count_nonzero(telling, axis=1)
        row, numbers = counts.argmax(), self.scene.piece_numbers[self.top + self.whole.rows]
        counts = counts * (numbers == numbers[row])
        wrong_there = spread(np.flatnonzero(telling[row]), _FOCUS[1])
        overlap = np.count_nonzero(telling[:, wrong_there], axis=1) * (counts > 0)
        rows = np.flatnonzero(4 * overlap > overlap.max())
        if len(rows) < _PROBE:  # The wrong elements are sparse, or lie in a few rows.
            rows = np.flatnonzero(4 * counts > counts.max())
        height, width = _UNIFORM_FOCUS if self.is_uniform else _FOCUS
        rows = spread(rows, height)
        counts = np.count_nonzero(telling[rows], axis=0)
        return Grid(rows, spread(np.flatnonzero(8 * counts > counts.max()), width))

    @functools.cached_property
    def probe(self) -> Grid:
        """About 16 elements of the focus, with a wrong one in each row."""
        rows, columns = self.focus
        telling = self.focus.of(self.telling)
        height = _PROBE**2 // min(len(columns), _PROBE)
        chosen = spread(np.flatnonzero(telling.any(axis=1)), height)
        width = max(_PROBE**2 // len(chosen), _PROBE)
        across = []
        for turn, row in enumerate(np.resize(chosen, width)):
            wrong = spread(columns[telling[row]], width)
            across.append(wrong[turn * len(wrong) // width])
        return Grid(rows[chosen], np.unique(across))

    @functools.cached_property
    def sample(self) -> Sample:
        """The focus, ready for fits."""
        return self.sample_at(self.focus)

    def sample_at(self, grid: Grid) -> Sample:
        """Rows of one piece, and columns, ready for fits."""
        output = self.output(grid)
        crop = self.scene.crop(output.rows, output.columns)
        return Sample(crop, crop.own(output), ~grid.of(self.excused))

    def is_in_focus_piece(self, rows: np.ndarray) -> np.ndarray:
        numbers = self.scene.piece_numbers
        return numbers[self.top + rows] == numbers[self.top + self.focus.rows[0]]

    @functools.cached_property
    def is_gross(self) -> bool:
        """Whether most errors are far larger than a rounding or two could make."""
        telling = self.review.of(self.telling)
        grades = self.scene.grades(self.output(self.review))[telling]
        return bool(grades.size and np.mean(grades == FAR) >= 0.7)

    @functools.cached_property
    def is_uniform(self) -> bool:
        """Whether all right values are the same, so that little can be told apart."""
        return self.golden.size > 1 and bool((self.golden == self.golden[0, 0]).all())

    @functools.cached_property
    def says_little(self) -> bool:
        """Whether the output is uniform, or has no more than a few suspect elements."""
        is_faint = np.count_nonzero(self.wrong) < _FEW_SUSPECTS and self.status.max() < FAIL
        return self.is_uniform or bool(is_faint)

    @property
    def noise(self) -> float:
        """A generous share of a value's size that its roundings stay within, for screening."""
        bits = min(precision(self.scene.plan.output_dtype), 13)
        return (self.scene.hypothesis.ranks + 3) * 2.0**-bits

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """The (2, rows, columns) ends of all right intervals. They cost as much as a verdict."""
        return self.scene.bounds(self.output(self.whole))

    def output(self, grid: Grid) -> Output:
        rows = self.top + grid.rows
        return Output(grid.of(self.floats), rows, grid.columns, self.scene.owners(rows))

    def grid(self, output: Output) -> Grid:
        """The inverse of `output`."""
        return Grid(output.rows - self.top, output.columns)

    def narrowed(self) -> "Evidence | None":
        """The evidence with its focus in one patch of wrong elements, if there are others."""
        whole = self.review.of(self.telling).mean() > 0.9
        rows, columns = (
            slice(*max(runs(x), key=lambda run: run[1] - run[0])) for x in lines_of(self.telling)
        )
        window = rows, columns
        is_patch = self.telling[window].mean() > 0.5 and not whole
        if not is_patch or np.count_nonzero(self.telling[window]) > 0.9 * self.telling.sum():
            return None
        return dataclasses.replace(self, window=window)

    def without(self, accounted: np.ndarray) -> "Evidence":
        """The evidence that is left once a finding accounts for these elements."""
        return dataclasses.replace(self, status=self.status * ~accounted, fitting=(), window=None)


# A residual is a stray's if it is this many times the size that nine in ten stay below.
_STRAY = 10
_EVIDENT_ELEMENTS = 200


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


class Cause(NamedTuple):
    """A supposed fault, and the words for it. The fields of `Finding` mean what they do there.

    Attributes:
        what: the fault, without its place in the output.
        advice: what to check.
        theory: grades the output as if the fault were there.
        is_fitted: whether it has a number that was chosen to suit the output.
        is_subtle: whether it moves values so little that it fits many elements by chance.
        is_evident: whether a fit shows it beyond chance, however small the errors are.
        is_costly: whether only part of a large output can be checked.
        refit: gives the cause fitted to these elements too, or None if no number suits them.
    """

    kind: FindingKind
    what: str
    advice: str
    theory: Theory
    rank: int | None = None
    k_block: int | None = None
    factor: float | None = None
    factor_range: tuple[float, float] | None = None
    k_range: tuple[int, int] | None = None
    is_fitted: bool = False
    is_subtle: bool = False
    is_evident: bool = False
    is_costly: bool = False
    refit: "Callable[[Grid], Cause | None] | None" = None


Family = Callable[[Evidence], Iterator[Cause]]
