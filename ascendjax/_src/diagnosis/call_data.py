"""Gives the diagnosis access to a call's arrays, and to any part of its output.

`CallData` joins the results of all ranks, experts or batch entries into one matrix. A `Crop` is
some of its rows and columns, with just the inputs that they need. A `StoredArray` is one argument
as it lies in memory, and can be read at correct or incorrect `Coordinates`.

Two terms are used throughout the diagnosis. A "line" is a row of x1 or a column of x2. An "entry"
is an index of the leading axis: a rank, an expert or a batch entry.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from ascendjax._src.diagnosis.injection import FaultHypothesis, GradedChunk, Side, graded_chunks
from ascendjax._src.formats.table import E8M0, values_of
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.verification.envelope import (
    AccumulatorSums,
    OperandTile,
    accumulate,
    as_slice_if_consecutive,
)
from ascendjax._src.verification.hypothesis import Hypothesis, Piece, canonical_host_inputs
from ascendjax._src.verification.judge import Output

# Grades any rows and columns of the output as FITS, NEAR or FAR, assuming some fault.
GradeFn = Callable[[Output], np.ndarray]
# Returns a crop's hypothesis with a fault added.
HypothesisChange = Callable[["Crop"], FaultHypothesis]

# Maps each index or address to another one.
IndexMap = Callable[[np.ndarray], np.ndarray]

_ELEMENTS_AT_ONCE = 2**20
# A crop with at most this many rows and columns is a sample that is used often, so it is cached.
_MAX_CACHED_LINES = 80


class Coordinates(NamedTuple):
    """Positions in an array, as index arrays that broadcast to (ranks, lines, depth).

    Attributes:
        entry: the rank, expert or batch entry whose array is read.
        line: the row of x1 or the column of x2.
        k: the place along k, in elements even for a scale. For a residual it is the column.
    """

    entry: np.ndarray
    line: np.ndarray
    k: np.ndarray


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """One array argument of a call, as it lies in memory.

    Attributes:
        name: the argument's name, such as "x2_scale".
        side: "x1" if its lines are the output's rows, and "x2" if they are the columns.
        stored: the elements, with a leading axis for the entries.
        type: the name of the elements' format or dtype.
        extent: the size (lines, k) of the matrix that it applies to.
        block: the size (lines, k) of the block that one of its elements applies to.
        k_last: whether k is the last axis in memory.
        paired: whether its blocks along k are stored in pairs, as MX scales are.
        sign: -1 for an offset, which is stored as a zero point, and otherwise 1.
    """

    name: str
    side: Side
    stored: np.ndarray
    type: str
    extent: tuple[int, int]
    block: tuple[int, int] = (1, 1)
    k_last: bool = True
    paired: bool = False
    sign: int = 1

    @property
    def entries(self) -> int:
        return len(self.stored)

    @property
    def grid(self) -> tuple[int, int]:
        """Its number of elements along the lines, and along k."""
        return -(-self.extent[0] // self.block[0]), -(-self.extent[1] // self.block[1])

    @property
    def is_matrix(self) -> bool:
        """Whether it is x1 or x2 itself, and not a scale, an offset, the bias or the residual."""
        return self.name == self.side

    @functools.cached_property
    def memory(self) -> np.ndarray:
        return self.stored.reshape(-1)

    @functools.cached_property
    def is_constant(self) -> bool:
        """Whether all elements are the same, so that no wrong index can matter."""
        first = self.memory[:1]
        return bool((self.memory[:256] == first).all() and (self.memory == first).all())

    @functools.cached_property
    def all_values(self) -> np.ndarray:
        """All its decoded values, with the shape (entries, lines, depth)."""
        lines, k = (np.arange(0, *x) for x in zip(self.extent, self.block, strict=True))
        return self.read(Coordinates(*np.ix_(np.arange(self.entries), lines, k)))

    def address(self, where: Coordinates) -> np.ndarray:
        """Returns the flat index of each element within its entry, or -1 outside the array."""
        line, k = where.line // self.block[0], where.k // self.block[1]
        lines, depth = self.grid
        if not self.paired:
            place = line * depth + k if self.k_last else k * lines + line
        elif self.k_last:
            place = line * (depth + depth % 2) + k
        else:
            place = (k // 2 * lines + line) * 2 + k % 2
        inside = ((line >= 0) & (line < lines), (k >= 0) & (k < depth))
        return place if all(x.all() for x in inside) else np.where(inside[0] & inside[1], place, -1)

    def elements(self, where: Coordinates) -> np.ndarray:
        """Returns the undecoded elements. All coordinates must lie inside the array."""
        return self.memory[where.entry * self.stored[0].size + self.address(where)]

    def read(self, where: Coordinates, layout: IndexMap | None = None) -> np.ndarray:
        """Returns the decoded values, or zero outside the array. `layout` maps each address."""
        size, address = self.stored[0].size, self.address(where)
        address = address if layout is None else layout(address)
        inside = (address >= 0) & (address < size)
        values = decode(self.memory[where.entry * size + address * inside], self.type)
        return values if inside.all() else np.where(inside, values, 0)


# Returns the values that a faulty kernel uses, in place of those at the given coordinates.
Reader = Callable[[StoredArray, Coordinates, "Crop"], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Crop:
    """Some rows and columns of one piece of the output.

    Attributes:
        rows, columns: their indices in the whole output.
        hypothesis: the computation of just these rows and columns.
    """

    call_data: "CallData"
    piece: Piece
    rows: np.ndarray
    columns: np.ndarray
    hypothesis: FaultHypothesis

    @property
    def holder(self) -> int:
        """The rank that holds the first row."""
        return int(self.call_data.holders[self.rows[0]])

    @functools.cached_property
    def sums(self) -> AccumulatorSums:
        """The accumulators of the whole crop."""
        a, b = (OperandTile(self.hypothesis, axis, slice(None)) for axis in (2, 1))
        return accumulate(self.hypothesis, a, b)

    def chunks(
        self, changed: FaultHypothesis, output: Output
    ) -> Iterator[tuple[slice, slice, GradedChunk]]:
        """Yields the chunks under a changed hypothesis. It reuses the sums where it can."""
        original, new = self.hypothesis, changed.inputs
        has_same_sums = (
            new.x1 is original.inputs.x1
            and new.x2 is original.inputs.x2
            and changed.part is None
            and changed.plan.weight_steps == original.plan.weight_steps
        )
        if has_same_sums and len(self.rows) + len(self.columns) <= _MAX_CACHED_LINES:
            return iter([(slice(None), slice(None), GradedChunk(changed, output, self.sums))])
        return graded_chunks(changed, output)

    def renumbered(self, output: Output) -> Output:
        """Returns the crop's output, with its rows and columns numbered from 0."""
        return output._replace(rows=np.arange(len(self.rows)), columns=np.arange(len(self.columns)))

    def coordinates(self, array: StoredArray, lines: slice = slice(None)) -> Coordinates:
        """Returns the coordinates of the elements of `array` that this crop needs."""
        plan, piece = self.call_data.plan, self.piece
        line, entry = self.columns[lines], np.array([piece.entry])
        if array.side == "x1":
            line = self.rows[lines] - (piece.top if plan.operator.has_ranks else 0)
            entry, line = np.divmod(line, plan.m)
            if array.name == "x1_scale" and plan.operator.gathers and not plan.gathers_x1_scale:
                entry = np.array([piece.entry])
        entry = np.arange(plan.ranks)[:, None] if plan.operator.sums_ranks else entry[None]
        k = np.arange(0, plan.k, 1 if array.is_matrix else plan.scale_block or plan.k)
        if array.name == "bias":
            k = k[:1]
        elif array.name == "residual":
            k = self.columns
        return Coordinates(entry[:, :, None], line[None, :, None], k[None, None])

    def read(self, array: StoredArray, reader: Reader) -> np.ndarray:
        """Returns the (ranks, lines, depth) values that `reader` gives for this crop."""
        count = len(self.rows if array.side == "x1" else self.columns)
        step = max(_ELEMENTS_AT_ONCE // (self.hypothesis.ranks * array.grid[1]), 8)
        batches = []
        for start in range(0, count, step):
            where = self.coordinates(array, slice(start, start + step))
            shape = len(where.entry), where.line.size, where.k.size
            batches.append(np.broadcast_to(reader(array, where, self), shape))
        values = np.concatenate(batches, axis=1)
        multipliers = self.call_data.multipliers.get(array.name)
        return values if multipliers is None else values * multipliers


class CallData:
    """A call, with the results of all ranks, experts or batch entries joined along the rows.

    Attributes:
        hypothesis: the correct computation of one of the pieces.
        piece_numbers: for each row, its piece, or -1 past the last group.
        holders: for each row, the rank that holds it in the end, or -1 if no single rank does.
        multipliers: a fault that is already assumed, as (ranks, 1, depth) factors on arguments.
    """

    def __init__(
        self, hypothesis: Hypothesis, stored: Inputs[np.ndarray], pieces: list[Piece]
    ) -> None:
        self.hypothesis = FaultHypothesis(**vars(hypothesis))
        self.stored, self.pieces = stored, pieces
        self._cached_crops: dict[tuple[bytes, bytes], Crop] = {}
        self.multipliers: dict[str, np.ndarray] = {}
        self.plan = plan = hypothesis.plan
        rows = np.arange(plan.ranks * plan.output_rows)
        self.piece_numbers = np.full(len(rows), -1)
        for number, piece in enumerate(pieces):
            self.piece_numbers[piece.top : piece.rows.stop] = number
        has_holders = plan.operator.scatters or pieces[0].rank is not None
        self.holders = rows // plan.output_rows if has_holders else np.full(len(rows), -1)

    @functools.cached_property
    def arrays(self) -> dict[str, StoredArray]:
        return {array.name: array for array in _stored_arrays(self.plan, self.stored)}

    @property
    def entry_noun(self) -> str:
        """The word for an index of the arrays' leading axis."""
        operator = self.plan.operator
        if operator.has_ranks:
            return "rank"
        return "expert" if operator.has_experts else "batch entry"

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """Returns, for each row, the rank in whose order it is summed."""
        return self.holders[rows] if self.plan.operator.scatters else np.zeros_like(rows)

    def crop(self, rows: np.ndarray, columns: np.ndarray) -> Crop:
        """Returns the crop of these rows and columns. The rows must all lie in one piece."""
        if len(rows) + len(columns) > _MAX_CACHED_LINES:
            return self._make_crop(rows, columns)
        key = rows.tobytes(), columns.tobytes()
        if key not in self._cached_crops:
            self._cached_crops[key] = self._make_crop(rows, columns)
        return self._cached_crops[key]

    def _make_crop(self, rows: np.ndarray, columns: np.ndarray) -> Crop:
        piece = self.pieces[self.piece_numbers[rows[0]]]
        down, across = as_slice_if_consecutive(rows - piece.top), as_slice_if_consecutive(columns)
        x1, x2, bias, residual, _ = piece.inputs
        inputs = Inputs(
            jax.tree.map(lambda x: x[:, down], x1),
            jax.tree.map(lambda x: _take_columns(x, across), x2),
            None if bias is None else bias[:, across],
            None if residual is None else residual[:, down][:, :, across],
        )
        hypothesis = self.hypothesis.replace(inputs=inputs)
        for name, multipliers in self.multipliers.items():
            hypothesis = multiply_argument(hypothesis, name, multipliers)
        return Crop(self, piece, rows, columns, hypothesis)

    def with_multipliers(self, multipliers: dict[str, np.ndarray]) -> "CallData":
        """Returns a copy in which the named arguments are multiplied by these factors."""
        call_data = copy.copy(self)
        call_data.multipliers, call_data._cached_crops = multipliers, {}
        return call_data

    def crops(
        self, output: Output, labels: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Crop, Output]]:
        """Splits an output into crops, each with rows of one piece and one of the `labels`.

        Yields the positions of the rows in `output`, the crop, and its renumbered output.
        """
        numbers = self.piece_numbers[output.rows]
        keys = numbers if labels is None else labels[output.rows] * len(self.pieces) + numbers
        for key in np.unique(keys[numbers >= 0]):
            positions = np.flatnonzero((keys == key) & (numbers >= 0))
            part = output.take(as_slice_if_consecutive(positions))
            crop = self.crop(part.rows, part.columns)
            yield positions, crop, crop.renumbered(part)

    def measure_chunks(
        self,
        output: Output,
        result: np.ndarray,
        measure: Callable[[GradedChunk], np.ndarray],
        change: HypothesisChange | None = None,
        labels: np.ndarray | None = None,
    ) -> np.ndarray:
        """Fills the last two axes of `result` with `measure` of each chunk of the output."""
        for positions, crop, part in self.crops(output, labels):
            hypothesis = change(crop) if change else crop.hypothesis
            for rows, columns, chunk in crop.chunks(hypothesis, part):
                result[..., positions[rows], columns] = measure(chunk)
        return result

    def grades(
        self,
        output: Output,
        change: HypothesisChange | None = None,
        labels: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns FITS, NEAR or FAR for each element, under the fault that `change` adds."""
        result = np.zeros(output.values.shape, np.uint8)
        return self.measure_chunks(output, result, GradedChunk.grades, change, labels)

    def grader(self, change: HypothesisChange, labels: np.ndarray | None = None) -> GradeFn:
        """Returns the grading function for the fault that `change` adds.

        `labels` has a number for each row. The rows of each crop then have the same label.
        """
        return functools.partial(self.grades, change=change, labels=labels)

    def grader_with_fields(self, **fields: object) -> GradeFn:
        """Returns the grading function for a fault that replaces fields of the hypothesis."""
        return self.grader(lambda crop: crop.hypothesis.replace(**fields))

    def bounds(self, output: Output) -> np.ndarray:
        """Returns the (2, rows, columns) ends of the correct intervals, for any rank order."""
        dtype = np.float64 if self.plan.output_dtype == np.int32 else np.float32
        result = np.full((2, *output.values.shape), np.nan, dtype)
        return self.measure_chunks(output, result, lambda chunk: chunk.bounds.ends)


def argument_values(hypothesis: FaultHypothesis, name: str) -> np.ndarray:
    """Returns the (ranks, lines, depth) values of the argument `name` in a hypothesis."""
    values = hypothesis.inputs.by_name()[name]
    if name in ("bias", "residual"):
        return values.reshape(*values.shape[:2], -1)
    operand = getattr(hypothesis.inputs, name[:2])
    if name in ("x1", "x2"):
        values = decode(values, operand.element_type)
    elif operand.tiling.powers_of_two:
        values = decode(values, E8M0)
    return values.swapaxes(1, 2) if name.startswith("x2") else values


def with_argument_values(
    hypothesis: FaultHypothesis, name: str, values: np.ndarray
) -> FaultHypothesis:
    """Returns the hypothesis with other (ranks, lines, depth) values for the argument `name`."""
    if name == "bias":
        assert hypothesis.inputs.bias is not None
        return hypothesis.with_bias(values[:, :, 0].astype(hypothesis.inputs.bias.dtype))
    values = values.astype(np.float32, copy=False)
    if name == "residual":
        return hypothesis.replace(inputs=hypothesis.inputs._replace(residual=values))
    side: Side = "x1" if name.startswith("x1") else "x2"
    values = values if side == "x1" else values.swapaxes(1, 2)
    if name == side:
        if hypothesis.has_int32_accumulator and (values - np.rint(values) != 0).any():
            hypothesis = hypothesis.replace(has_fractions=True)
        return hypothesis.with_operand(side, codes=values, element_type="float32")
    if name.endswith("offset"):
        return hypothesis.with_operand(side, zero_point=values)
    tiling = getattr(hypothesis.inputs, side).tiling._replace(scale_type="float32")
    return hypothesis.with_operand(side, scale=values, tiling=tiling)


def multiply_argument(
    hypothesis: FaultHypothesis, name: str, factors: np.ndarray
) -> FaultHypothesis:
    """Returns the hypothesis with the values of the argument `name` multiplied by `factors`."""
    return with_argument_values(hypothesis, name, argument_values(hypothesis, name) * factors)


def decode(stored: np.ndarray, type_name: str) -> np.ndarray:
    """Returns the values of stored elements in float32, or in float64 for int32."""
    if stored.dtype.itemsize > 1:
        return stored.astype(np.float64 if type_name == "int32" else np.float32)
    return _value_of_byte(type_name).take(stored.view(np.uint8))


def single_holder(call_data: CallData, rows: np.ndarray) -> int | None:
    """Returns the rank that holds all these rows, or None if no single rank does."""
    holders = np.unique(call_data.holders[rows])
    return int(holders[0]) if len(holders) == 1 and holders[0] >= 0 else None


def index_range(indices: np.ndarray) -> tuple[int, int]:
    """Returns the (start, stop) of sorted indices."""
    return int(indices[0]), int(indices[-1]) + 1


def consecutive_runs(indices: np.ndarray) -> list[tuple[int, int]]:
    """Returns the (start, stop) of each run of consecutive indices."""
    return [
        index_range(run) for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    ]


def _take_columns(x: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
    # Indexing would put the columns outermost in memory, where matrix products are slow.
    if isinstance(columns, slice):
        return x[:, :, columns]
    return np.ascontiguousarray(x[:, :, columns])


@functools.cache
def _value_of_byte(type_name: str) -> np.ndarray:
    return values_of(np.arange(256, dtype=np.uint8), type_name).astype(np.float32)


def _stored_arrays(plan: Plan, stored: Inputs[np.ndarray]) -> Iterator[StoredArray]:
    """Yields each array argument of the call, except the group list."""
    sides: tuple[Side, Side] = "x1", "x2"
    for side in sides:
        x = getattr(stored, side)
        extent, k_last = (x.lines, x.k), x.k_axis == -1
        yield StoredArray(side, side, x.codes, x.element_type, extent, k_last=k_last)
        if x.scale is None:
            continue
        scale, layout = x.scale, (extent, x.block, k_last, x.tiling.paired)
        if x.tiling.scale_type == "word":
            unpacked = getattr(canonical_host_inputs(plan, stored), side).scale
            scale = unpacked.reshape(len(unpacked), -1)[:, :: x.block[0]]
        scale_type = E8M0 if x.tiling.powers_of_two else scale.dtype.name
        yield StoredArray(f"{side}_scale", side, scale, scale_type, *layout)
        if (zeros := x.zero_point) is not None:
            yield StoredArray(f"{side}_offset", side, zeros, zeros.dtype.name, *layout, sign=-1)
    if (bias := stored.bias) is not None:
        whole_k = max(plan.k, 1)
        yield StoredArray("bias", "x2", bias, bias.dtype.name, (plan.n, whole_k), (1, whole_k))
    if (residual := stored.residual) is not None:
        yield StoredArray("residual", "x1", residual, residual.dtype.name, (plan.m, plan.n))
