"""Runs calls that the device may have made, legal or not, on the bits of the user's arrays.

Addresses come from `LaneSchedule` and values from the table of instructions, as in a real call.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ascendjax._src.lru_jit import lru_jit
from ascendjax._src.vector.addressing import LaneSchedule, Layout
from ascendjax._src.vector.arithmetic import ArithmeticMode, is_float_dtype
from ascendjax._src.vector.plan import Instruction

# Lanes are computed in pieces of two sizes, so that all trials share two compiled programs.
_ONE_REPEAT, _MANY_REPEATS = 256, 2**15


class Fill(NamedTuple):
    """What a device writes to inactive lanes.

    Attributes:
        bits: one value for all of them, or None for a copy of the first source.
        whole_repeat: whether it also writes the blocks that have no active lane.
    """

    bits: int | None
    whole_repeat: bool


@dataclasses.dataclass(frozen=True)
class Trial:
    """A call that the device may have run.

    Attributes:
        counted: whether the lanes are given as a total, and not as a mask and repeats.
        tensors: the names of dst and of the vector sources.
        layouts: the layout of each of them.
        scalar: the scalar's bits, or None if the instruction has no scalar.
    """

    instruction: Instruction
    mode: ArithmeticMode
    schedule: LaneSchedule
    counted: bool
    tensors: tuple[str, ...]
    layouts: tuple[Layout, ...]
    scalar: int | None
    fill: Fill | None = None

    @property
    def count(self) -> int:
        """The number of active lanes in all repeats."""
        schedule = self.schedule
        full = (schedule.repeats - 1) * schedule.lanes.bit_count()
        return full + schedule.last_lanes.bit_count() if schedule.repeats else 0

    @property
    def mask(self) -> int:
        """The active lanes of the first repeat, one bit each."""
        return self.schedule.last_lanes if self.schedule.repeats == 1 else self.schedule.lanes

    def with_mask(self, lanes: int, repeats: int) -> "Trial":
        """Returns this call with a mask and a number of repeats."""
        schedule = LaneSchedule.masked(self.schedule.itemsize, lanes, repeats)
        return dataclasses.replace(self, schedule=schedule, counted=False)

    def with_count(self, count: int) -> "Trial":
        """Returns this call with a total number of lanes."""
        schedule = LaneSchedule.counted(self.schedule.itemsize, count)
        return dataclasses.replace(self, schedule=schedule, counted=True)

    def with_all_lanes(self, repeats: int) -> "Trial":
        """Returns this call with every lane active."""
        return self.with_mask((1 << self.schedule.width) - 1, repeats)

    def compute(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the result bits for the sources' bits and then the scalar's, which broadcast."""
        arrays = np.broadcast_arrays(*operands)
        size = arrays[0].size
        piece = _ONE_REPEAT if size <= _ONE_REPEAT else _MANY_REPEATS
        padded = np.zeros((len(arrays), max(-(-size // piece), 1), piece), arrays[0].dtype)
        for row, array in zip(padded, arrays, strict=True):
            row.reshape(-1)[:size] = array.reshape(-1)
        with jax.enable_x64(padded.itemsize == 8):
            pieces = [_compute((self.instruction, self.mode), x) for x in padded.swapaxes(0, 1)]
        return np.concatenate(pieces)[:size].reshape(arrays[0].shape)


class Outcome(NamedTuple):
    """The result of a trial.

    Attributes:
        bits: dst, or the whole buffer, after the call.
        unknown: how many lanes read outside a source. They are given the device's bits.
    """

    bits: np.ndarray
    unknown: int


@dataclasses.dataclass(frozen=True, eq=False)
class Dump:
    """The call that was meant, and the bits before and after the device ran.

    Attributes:
        memory: each tensor's bits before the call. In a buffer, each is the whole buffer.
        actual: the device's bits for `memory["dst"]`. Outside `seen` they are the old ones.
        seen: the part of that which the user gave.
        scalar_tensor: the name and first element of the tensor that holds the scalar, if any.
        chained: whether a repeat of the call reads what an earlier one wrote.
    """

    call: Trial
    memory: Mapping[str, np.ndarray]
    actual: np.ndarray
    seen: slice
    in_buffer: bool
    scalar_tensor: tuple[str, int] | None
    chained: bool

    @property
    def before(self) -> np.ndarray:
        """The bits of dst, or of the buffer, before the call."""
        return self.memory["dst"]

    @functools.cached_property
    def expected(self) -> np.ndarray:
        """The bits that a correct device gives."""
        return self.run(self.call).bits

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        """Whether each element differs from the expected one."""
        return self.actual != self.expected

    @functools.cached_property
    def changed(self) -> np.ndarray:
        """Whether the device changed each element."""
        return self.actual != self.before

    def is_seen(self, elements: np.ndarray) -> np.ndarray:
        """Returns whether the device's output holds these elements."""
        return (elements >= self.seen.start) & (elements < self.seen.stop)

    def run(self, trial: Trial) -> Outcome:
        """Returns what a device writes if it runs this call. It may write past the end of dst."""
        bits, schedule = self.before.copy(), trial.schedule
        active = schedule.active()
        elements = [schedule.elements(layout) for layout in trial.layouts]
        inside = (elements[0] >= 0) & (elements[0] < len(bits))
        if trial.fill is not None:
            blocks = active.reshape(len(active), 8, schedule.block).any(axis=2)
            filled = inside & ~active
            if not trial.fill.whole_repeat:
                filled &= blocks.repeat(schedule.block, axis=1)
            if trial.fill.bits is None:
                source = self.memory[trial.tensors[1]]
                bits[elements[0][filled]] = source.take(elements[1][filled], mode="clip")
            else:
                bits[elements[0][filled]] = trial.fill.bits
        active &= inside
        if self.in_buffer and _reads_own_results(elements, active, len(bits)):
            values = self.values_in_order(trial, elements, active)[active]
            writes, *reads = (x[active] for x in elements)
        else:
            writes, *reads = (x[active] for x in elements)
            values = self.values(trial, [writes, *reads])
        unknown = ~self.is_readable(trial, [writes, *reads]) & self.is_seen(writes)
        values[unknown] = self.actual[writes[unknown]]
        bits[writes] = values
        for unseen in (slice(self.seen.start), slice(self.seen.stop, None)):
            bits[unseen] = self.before[unseen]
        return Outcome(bits, int(unknown.sum()))

    def values(
        self, trial: Trial, elements: Sequence[np.ndarray], scalar: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the results of lanes with these elements of dst and of each source."""
        operands = [
            self.memory[name].take(index, mode="clip")
            for name, index in zip(trial.tensors[1:], elements[1:], strict=True)
        ]
        if trial.scalar is not None:
            scalar = np.array(trial.scalar, self.actual.dtype) if scalar is None else scalar
            operands.append(
                scalar if operands else scalar + np.zeros_like(elements[0], scalar.dtype)
            )
        values, dtype = trial.compute(operands), trial.mode.dtype
        if trial.instruction.bitwise or not is_float_dtype(dtype):
            return values
        # The vendor does not publish the bits of a NaN result, so the device's NaN is taken.
        actual = self.actual.take(elements[0], mode="clip")
        return np.where(np.isnan(values.view(dtype)) & np.isnan(actual.view(dtype)), actual, values)

    def values_in_order(
        self, trial: Trial, elements: Sequence[np.ndarray], active: np.ndarray
    ) -> np.ndarray:
        """Like `values` for (repeat, lane) in a buffer, where each repeat sees earlier results."""
        bits = self.before.copy()
        running = dataclasses.replace(self, memory=dict.fromkeys(self.memory, bits))
        values = np.empty(active.shape, bits.dtype)
        for repeat, lanes in enumerate(active):
            values[repeat] = running.values(trial, [x[repeat] for x in elements])
            bits[elements[0][repeat, lanes]] = values[repeat, lanes]
        return values

    def is_readable(self, trial: Trial, elements: Sequence[np.ndarray]) -> np.ndarray:
        """Returns whether each lane reads inside all its sources."""
        readable = np.ones(elements[0].shape, bool)
        for name, index in zip(trial.tensors[1:], elements[1:], strict=True):
            readable = readable & (index >= 0) & (index < len(self.memory[name]))
        return readable


def to_value(bits: int, dtype: np.dtype) -> int | float:
    """Returns the number that these bits mean in `dtype`."""
    element = np.array(bits, f"u{dtype.itemsize}").view(dtype)
    return float(element) if is_float_dtype(dtype) else int(element)


def to_bits(value: float, dtype: np.dtype) -> int:
    """Returns the bits of a number in `dtype`. An integer wraps around, and a float is rounded."""
    if is_float_dtype(dtype):
        return int(np.array(value).astype(dtype).view(f"u{dtype.itemsize}"))
    return int(value) % 2 ** (8 * dtype.itemsize)


def _reads_own_results(elements: Sequence[np.ndarray], active: np.ndarray, length: int) -> bool:
    repeats = np.nonzero(active)[0]
    first_writer = np.full(length, len(active))
    first_writer[elements[0][active][::-1]] = repeats[::-1]
    return any((first_writer.take(x[active], mode="clip") < repeats).any() for x in elements[1:])


@lru_jit
def _compute(operation: tuple[Instruction, ArithmeticMode], operands: jax.Array) -> jax.Array:
    instruction, mode = operation
    return instruction.compute(mode, *operands)
