"""An output that does not verify, and the samples of it on which causes are tried first."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.verification.diagnosis.sample import Sample
from ascendjax._src.verification.diagnosis.scene import Scene
from ascendjax._src.verification.diagnosis.words import runs
from ascendjax._src.verification.envelope import as_lines
from ascendjax._src.verification.intervals import precision
from ascendjax._src.verification.judge import FAIL, FAR, Output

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
