"""A whole call as the diagnosis sees it: one table of rows, any part of which can be cut out.

A call's arrays as they lie in memory, to be read at any coordinates, right or wrong.

Words for sets of rows, columns, ranks and k indices.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ascendjax._src.formats.table import E8M0, values_of
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.envelope import OperandTile, Sums, accumulate, as_lines
from ascendjax._src.verification.hypothesis import Hypothesis, Piece, Side, canonical_host_inputs
from ascendjax._src.verification.judge import Chunk, Output, chunks

# A supposed fault. It grades any rows and columns of the output: FITS, NEAR or FAR.
Theory = Callable[[Output], np.ndarray]
Change = Callable[["Crop"], Hypothesis]


class Where(NamedTuple):
    """Elements of an array, as index arrays that broadcast to (ranks, lines, depth).

    Attributes:
        entry: the rank, expert or batch entry whose array is read.
        line: the row of x1 or the column of x2.
        k: the place along k, in elements even for a scale. For a residual it is the column.
    """

    entry: np.ndarray
    line: np.ndarray
    k: np.ndarray


IndexMap = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Array:
    """One argument of a call.

    Attributes:
        name: the argument's.
        side: "x1" if its lines are the output's rows, and "x2" if they are the columns.
        stored: with a leading axis for the entries.
        type: what its elements are.
        extent: the (lines, k) that it covers.
        block: the (lines, k) that one of its elements covers.
        k_last: whether its lines are stored one after another.
        paired: whether its blocks along k are stored two by two, as MX scales are.
        sign: -1 for an offset, which is held as a zero point.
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
        """How many of its elements lie across the lines, and along k."""
        return -(-self.extent[0] // self.block[0]), -(-self.extent[1] // self.block[1])

    @property
    def is_matrix(self) -> bool:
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
    def table(self) -> np.ndarray:
        """All its values, as (entries, lines, depth)."""
        lines, k = (np.arange(0, *x) for x in zip(self.extent, self.block, strict=True))
        return self.read(Where(*np.ix_(np.arange(self.entries), lines, k)))

    def address(self, where: Where) -> np.ndarray:
        """The place of each element within its entry, or -1 outside the array."""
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

    def elements(self, where: Where) -> np.ndarray:
        """The stored elements, at coordinates that all lie inside the array."""
        return self.memory[where.entry * self.stored[0].size + self.address(where)]

    def read(self, where: Where, layout: IndexMap | None = None) -> np.ndarray:
        """The values, with `layout` applied to each address. What lies outside reads as zero."""
        size, address = self.stored[0].size, self.address(where)
        address = address if layout is None else layout(address)
        inside = (address >= 0) & (address < size)
        values = decoded(self.memory[where.entry * size + address * inside], self.type)
        return values if inside.all() else np.where(inside, values, 0)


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


def decoded(stored: np.ndarray, type_name: str) -> np.ndarray:
    """The values in float32, or in float64 for int32."""
    if stored.dtype.itemsize > 1:
        return stored.astype(np.float64 if type_name == "int32" else np.float32)
    return _value_of_byte(type_name).take(stored.view(np.uint8))


@functools.cache
def _value_of_byte(type_name: str) -> np.ndarray:
    return values_of(np.arange(256, dtype=np.uint8), type_name).astype(np.float32)


def arrays_of(plan: Plan, stored: Inputs[np.ndarray]) -> Iterator[Array]:
    """Each array that the call has, but for the groups."""
    sides: tuple[Side, Side] = "x1", "x2"
    for side in sides:
        x = getattr(stored, side)
        extent, k_last = (x.lines, x.k), x.k_axis == -1
        yield Array(side, side, x.codes, x.element_type, extent, k_last=k_last)
        if x.scale is None:
            continue
        scale, layout = x.scale, (extent, x.block, k_last, x.tiling.paired)
        if x.tiling.scale_type == "word":
            unpacked = getattr(canonical_host_inputs(plan, stored), side).scale
            scale = unpacked.reshape(len(unpacked), -1)[:, :: x.block[0]]
        scale_type = E8M0 if x.tiling.powers_of_two else scale.dtype.name
        yield Array(f"{side}_scale", side, scale, scale_type, *layout)
        if (zeros := x.zero_point) is not None:
            yield Array(f"{side}_offset", side, zeros, zeros.dtype.name, *layout, sign=-1)
    if (bias := stored.bias) is not None:
        whole_k = max(plan.k, 1)
        yield Array("bias", "x2", bias, bias.dtype.name, (plan.n, whole_k), (1, whole_k))
    if (residual := stored.residual) is not None:
        yield Array("residual", "x1", residual, residual.dtype.name, (plan.m, plan.n))


def values_in(hypothesis: Hypothesis, name: str) -> np.ndarray:
    """The (ranks, lines, depth) values that a hypothesis has for an argument."""
    held = hypothesis.inputs.by_name()[name]
    if name in ("bias", "residual"):
        return held.reshape(*held.shape[:2], -1)
    operand = getattr(hypothesis.inputs, name[:2])
    if name in ("x1", "x2"):
        held = decoded(held, operand.element_type)
    elif operand.tiling.powers_of_two:
        held = decoded(held, E8M0)
    return held.swapaxes(1, 2) if name.startswith("x2") else held


def with_values(hypothesis: Hypothesis, name: str, values: np.ndarray) -> Hypothesis:
    """The hypothesis with other (ranks, lines, depth) values for an argument."""
    if name == "bias":
        assert hypothesis.inputs.bias is not None
        return hypothesis.with_bias(values[:, :, 0].astype(hypothesis.inputs.bias.dtype))
    values = values.astype(np.float32, copy=False)
    if name == "residual":
        return hypothesis._replace(inputs=hypothesis.inputs._replace(residual=values))
    side: Side = "x1" if name.startswith("x1") else "x2"
    values = values if side == "x1" else values.swapaxes(1, 2)
    if name == side:
        if hypothesis.integer and (values - np.rint(values) != 0).any():
            hypothesis = hypothesis._replace(has_fractions=True)
        return hypothesis.with_operand(side, codes=values, element_type="float32")
    if name.endswith("offset"):
        return hypothesis.with_operand(side, zero_point=values)
    tiling = getattr(hypothesis.inputs, side).tiling._replace(scale_type="float32")
    return hypothesis.with_operand(side, scale=values, tiling=tiling)


def times(hypothesis: Hypothesis, name: str, factors: np.ndarray) -> Hypothesis:
    """The hypothesis with an argument's (ranks, lines, depth) values multiplied."""
    return with_values(hypothesis, name, values_in(hypothesis, name) * factors)


_LISTED = 4


def plural(noun: str) -> str:
    return {"k index": "k indices", "batch entry": "batch entries"}.get(noun, f"{noun}s")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun if count == 1 else plural(noun)}"


def span(noun: str, start: int, stop: int) -> str:
    """ "row 3" or "rows 3 to 7"."""
    return f"{noun} {start}" if stop == start + 1 else f"{plural(noun)} {start} to {stop - 1}"


def listed(items: Sequence[str]) -> str:
    """ "a, b and c", cut short if there are many."""
    if len(items) > _LISTED + 1:
        return f"{', '.join(items[:_LISTED])} and {len(items) - _LISTED} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def in_turn(steps: Sequence[Step]) -> str:
    return ", then ".join(step.value for step in steps) or "no step"


def extent(indices: np.ndarray) -> tuple[int, int]:
    """The (start, stop) of sorted indices."""
    return int(indices[0]), int(indices[-1]) + 1


def runs(indices: np.ndarray) -> list[tuple[int, int]]:
    """The (start, stop) of each run of consecutive indices."""
    return [extent(run) for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)]


def lines(noun: str, indices: np.ndarray) -> str:
    """Sorted indices as runs, or as a pattern that repeats."""
    found = runs(indices)
    if len(found) == 1:
        return span(noun, *found[0])
    starts, lengths = np.array([(start, stop - start) for start, stop in found]).T
    repeats = not np.ptp(np.diff(starts)) and not np.ptp(lengths[:-1]) and lengths[-1] <= lengths[0]
    if len(found) > 2 and repeats:
        period = starts[1] - starts[0]
        return f"{span(noun, *found[0])} and the same every {period} up to {indices[-1]}"
    parts = [str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in found]
    if len(parts) > _LISTED + 1:
        return f"{len(indices)} {plural(noun)} ({', '.join(parts[:_LISTED])}, ..., {parts[-1]})"
    return f"{plural(noun)} {listed(parts)}"


def whose(scene: Scene, rows: np.ndarray) -> str:
    """In brackets, the ranks, experts or batch entries to which rows of the output belong."""
    plan, holders = scene.plan, np.unique(scene.holders[rows])
    if holders[0] < 0:
        numbers = np.unique(scene.piece_numbers[rows])
        names = [scene.pieces[x].name for x in numbers[numbers >= 0] if scene.pieces[x].name]
        if not names and plan.batch:
            names = [lines("batch entry", np.unique(rows // plan.m))]
        return f" (of {listed(names)})" if names else ""
    words = f"held by {lines('rank', holders)}"
    if plan.operator.gathers and len(senders := np.unique(rows // plan.m % plan.ranks)) == 1:
        words += f", and gathered from rank {senders[0]}"
    return f" ({words})"


def only_holder(scene: Scene, rows: np.ndarray) -> int | None:
    """The rank that holds all these rows, if one does."""
    holders = np.unique(scene.holders[rows])
    return int(holders[0]) if len(holders) == 1 and holders[0] >= 0 else None
