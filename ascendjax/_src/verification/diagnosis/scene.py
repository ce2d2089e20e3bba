"""A whole call as the diagnosis sees it: one table of rows, any part of which can be cut out."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ascendjax._src.ops.call import Inputs
from ascendjax._src.verification.diagnosis.arrays import Array, Where, arrays_of, times
from ascendjax._src.verification.envelope import OperandTile, Sums, accumulate, as_lines
from ascendjax._src.verification.hypothesis import Hypothesis, Piece
from ascendjax._src.verification.judge import Chunk, Output, chunks

# A supposed fault. It grades any rows and columns of the output: FITS, NEAR or FAR.
Theory = Callable[[Output], np.ndarray]
Change = Callable[["Crop"], Hypothesis]
Reader = Callable[[Array, Where, "Crop"], np.ndarray]
_ELEMENTS_AT_ONCE = 2**20
# Crops of so few lines are samples, which are cut out once and used many times.
_LINES_KEPT = 80


@dataclasses.dataclass(frozen=True)
class Crop:
    """Some rows of one piece, and some columns.

    Attributes:
        rows, columns: their indices in the whole output.
        hypothesis: the user's, with arrays that hold these lines and no others.
    """

    scene: "Scene"
    piece: Piece
    rows: np.ndarray
    columns: np.ndarray
    hypothesis: Hypothesis

    @property
    def holder(self) -> int:
        """The rank that holds the first row."""
        return int(self.scene.holders[self.rows[0]])

    @functools.cached_property
    def sums(self) -> Sums:
        """The accumulators, all at once."""
        a, b = (OperandTile(self.hypothesis, axis, slice(None)) for axis in (2, 1))
        return accumulate(self.hypothesis, a, b)

    def chunks(self, changed: Hypothesis, own: Output) -> Iterator[tuple[slice, slice, Chunk]]:
        """The chunks under another hypothesis. A sample's sums serve all that do not alter them."""
        right, new = self.hypothesis, changed.inputs
        has_same_sums = (
            new.x1 is right.inputs.x1
            and new.x2 is right.inputs.x2
            and changed.part is None
            and changed.plan.weight_steps == right.plan.weight_steps
        )
        if has_same_sums and len(self.rows) + len(self.columns) <= _LINES_KEPT:
            return iter([(slice(None), slice(None), Chunk(changed, own, self.sums))])
        return chunks(changed, own)

    def own(self, output: Output) -> Output:
        """These rows and columns of the output, numbered as `hypothesis` numbers them."""
        return output._replace(rows=np.arange(len(self.rows)), columns=np.arange(len(self.columns)))

    def where(self, array: Array, lines: slice = slice(None)) -> Where:
        """The elements of an array that these rows or columns need."""
        plan, piece = self.scene.plan, self.piece
        line, entry = self.columns[lines], np.array([piece.entry])
        if array.side == "x1":
            line = self.rows[lines] - (piece.top if plan.operator.has_ranks else 0)
            entry, line = np.divmod(line, plan.m)
            if array.name == "x1_scale" and plan.operator.gathers and not plan.gathers_x1_scale:
                entry = np.array([piece.entry])
        entry = np.arange(plan.ranks)[:, None] if plan.operator.sums_ranks else entry[None]
        k = np.arange(0, plan.k, 1 if array.is_matrix else plan.scale_block or plan.k)
        k = {"bias": k[:1], "residual": self.columns}.get(array.name, k)
        return Where(entry[:, :, None], line[None, :, None], k[None, None])

    def read(self, array: Array, reader: Reader) -> np.ndarray:
        """The (ranks, lines, depth) values that `reader` finds in place of the right ones."""
        count = len(self.rows if array.side == "x1" else self.columns)
        step = max(_ELEMENTS_AT_ONCE // (self.hypothesis.ranks * array.grid[1]), 8)
        batches = []
        for start in range(0, count, step):
            where = self.where(array, slice(start, start + step))
            shape = len(where.entry), where.line.size, where.k.size
            batches.append(np.broadcast_to(reader(array, where, self), shape))
        values, counts = np.concatenate(batches, axis=1), self.scene.counts.get(array.name)
        return values if counts is None else values * counts


class Scene:
    """The call, with the results of all ranks, experts or batch entries joined along the rows.

    Attributes:
        hypothesis: the user's, for one of the pieces.
        piece_numbers: for each row, its piece, or -1 past the last group.
        holders: for each row, the rank that holds it, or -1.
        counts: a fault that is already supposed: (ranks, 1, depth) factors on some arrays.
    """

    def __init__(
        self, hypothesis: Hypothesis, stored: Inputs[np.ndarray], pieces: list[Piece]
    ) -> None:
        self.hypothesis, self.stored, self.pieces = hypothesis, stored, pieces
        self._samples: dict[tuple[bytes, bytes], Crop] = {}
        self.counts: dict[str, np.ndarray] = {}
        self.plan = plan = hypothesis.plan
        rows = np.arange(plan.ranks * plan.output_rows)
        self.piece_numbers = np.full(len(rows), -1)
        for number, piece in enumerate(pieces):
            self.piece_numbers[piece.top : piece.rows.stop] = number
        has_holders = plan.operator.scatters or pieces[0].rank is not None
        self.holders = rows // plan.output_rows if has_holders else np.full(len(rows), -1)

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:
        return {array.name: array for array in arrays_of(self.plan, self.stored)}

    @property
    def entry_noun(self) -> str:
        """What the leading axis of the arrays counts."""
        operator = self.plan.operator
        return "rank" if operator.has_ranks else "expert" if operator.has_experts else "batch entry"

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """The rank in whose order each row is summed."""
        return self.holders[rows] if self.plan.operator.scatters else np.zeros_like(rows)

    def crop(self, rows: np.ndarray, columns: np.ndarray) -> Crop:
        """Cuts out rows, which all lie in one piece, and columns."""
        if len(rows) + len(columns) > _LINES_KEPT:
            return self._cut(rows, columns)
        key = rows.tobytes(), columns.tobytes()
        if key not in self._samples:
            self._samples[key] = self._cut(rows, columns)
        return self._samples[key]

    def _cut(self, rows: np.ndarray, columns: np.ndarray) -> Crop:
        piece = self.pieces[self.piece_numbers[rows[0]]]
        down, across = as_lines(rows - piece.top), as_lines(columns)
        x1, x2, bias, residual, _ = piece.inputs
        inputs = Inputs(
            jax.tree.map(lambda x: x[:, down], x1),
            jax.tree.map(lambda x: _columns_of(x, across), x2),
            None if bias is None else bias[:, across],
            None if residual is None else residual[:, down][:, :, across],
        )
        hypothesis = self.hypothesis._replace(inputs=inputs)
        for name, counts in self.counts.items():
            hypothesis = times(hypothesis, name, counts)
        return Crop(self, piece, rows, columns, hypothesis)

    def with_counts(self, counts: dict[str, np.ndarray]) -> "Scene":
        scene = copy.copy(self)
        scene.counts, scene._samples = counts, {}
        return scene

    def crops(
        self, output: Output, labels: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Crop, Output]]:
        """Cuts an output by piece, and by its rows' `labels`. Gives each part's positions too."""
        numbers = self.piece_numbers[output.rows]
        keys = numbers if labels is None else labels[output.rows] * len(self.pieces) + numbers
        for key in np.unique(keys[numbers >= 0]):
            positions = np.flatnonzero((keys == key) & (numbers >= 0))
            part = output.take(as_lines(positions))
            crop = self.crop(part.rows, part.columns)
            yield positions, crop, crop.own(part)

    def survey(
        self,
        output: Output,
        result: np.ndarray,
        measure: Callable[[Chunk], np.ndarray],
        change: Change | None = None,
        labels: np.ndarray | None = None,
    ) -> np.ndarray:
        """Fills the last two axes of `result` with a measure of each chunk of the output."""
        for positions, crop, part in self.crops(output, labels):
            for rows, columns, chunk in crop.chunks(
                change(crop) if change else crop.hypothesis, part
            ):
                result[..., positions[rows], columns] = measure(chunk)
        return result

    def grades(
        self, output: Output, change: Change | None = None, labels: np.ndarray | None = None
    ) -> np.ndarray:
        """How well each element fits once `change` has been made to the user's hypothesis."""
        result = np.zeros(output.values.shape, np.uint8)
        return self.survey(output, result, Chunk.grades, change, labels)

    def supposing(self, change: Change, labels: np.ndarray | None = None) -> Theory:
        """The theory that makes a change. It sees rows of only one label at a time."""
        return functools.partial(self.grades, change=change, labels=labels)

    def with_fields(self, **fields: object) -> Theory:
        """The theory that replaces fields of the hypothesis which do not depend on the lines."""
        return self.supposing(lambda crop: crop.hypothesis._replace(**fields))  # type: ignore[arg-type]

    def bounds(self, output: Output) -> np.ndarray:
        """The (2, rows, columns) ends of the right intervals, under any order of the rank sum."""
        dtype = np.float64 if self.plan.output_dtype == np.int32 else np.float32
        result = np.full((2, *output.values.shape), np.nan, dtype)
        return self.survey(output, result, lambda chunk: chunk.bounds.ends)


def _columns_of(x: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
    # Indexing would put the columns outermost in memory, where matrix products are slow.
    return (
        x[:, :, columns] if isinstance(columns, slice) else np.ascontiguousarray(x[:, :, columns])
    )
