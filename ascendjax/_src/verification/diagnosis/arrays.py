"""A call's arrays as they lie in memory, to be read at any coordinates, right or wrong."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.formats.table import E8M0, values_of
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.verification.hypothesis import Hypothesis, Side, all_by_lines

IndexMap = Callable[[np.ndarray], np.ndarray]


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
            unpacked = getattr(all_by_lines(plan, stored), side).scale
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
