"""Computes which element each lane of each repeat reads or writes.

A repeat processes 8 blocks of 32 bytes, and a lane is one element position in a repeat. Addresses
are static, so this file uses NumPy only and does not import JAX.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ascendjax._src.errors import AscendError

BLOCK_BYTES = 32
BLOCKS_PER_REPEAT = 8
REPEAT_BYTES = BLOCK_BYTES * BLOCKS_PER_REPEAT


class Layout(NamedTuple):
    """The addressing of one operand: strides in blocks, from element `start` of its array."""

    block_stride: int = 1
    repeat_stride: int = BLOCKS_PER_REPEAT
    start: int = 0


@dataclasses.dataclass(frozen=True)
class LaneSchedule:
    """The active lanes of each repeat of a call. All operands of the call share them.

    Attributes:
        itemsize: bytes in an element.
        repeats: how many repeats run.
        lanes: bit j is set where lane j is active, in every repeat but the last.
        last_lanes: the same for the last repeat.
    """

    itemsize: int
    repeats: int
    lanes: int
    last_lanes: int

    @classmethod
    def masked(cls, itemsize: int, lanes: int, repeats: int) -> "LaneSchedule":
        """Returns a schedule with the same active lanes in every repeat."""
        return cls(itemsize, repeats if lanes else 0, lanes, lanes)

    @classmethod
    def counted(cls, itemsize: int, count: int) -> "LaneSchedule":
        """Returns a schedule of `count` lanes in total. Only its last repeat may be partial."""
        width = REPEAT_BYTES // itemsize
        last = (count - 1) % width + 1
        return cls(itemsize, -(-count // width), (1 << width) - 1, (1 << last) - 1)

    @property
    def block(self) -> int:
        """The number of elements in a block."""
        return BLOCK_BYTES // self.itemsize

    @property
    def width(self) -> int:
        """The number of lanes in a repeat."""
        return REPEAT_BYTES // self.itemsize

    def active(self, first: int = 0) -> np.ndarray:
        """Returns whether each (repeat, lane) is active, starting at repeat `first`."""
        words = (self.lanes, self.last_lanes)
        packed = np.frombuffer(b"".join(w.to_bytes(32, "little") for w in words), np.uint8)
        masks = np.unpackbits(packed, bitorder="little").reshape(2, -1)[:, : self.width]
        is_last = np.arange(first, self.repeats) == self.repeats - 1
        return masks.astype(bool)[is_last.astype(int)]

    def elements(self, layout: Layout, first: int = 0) -> np.ndarray:
        """Returns the element index of every (repeat, lane), starting at repeat `first`."""
        return self.element_at(
            layout, np.arange(first, self.repeats)[:, None], np.arange(self.width)
        )

    def element_at(self, layout: Layout, repeat: np.ndarray, lane: np.ndarray) -> np.ndarray:
        """Returns the element index of these lanes. The arguments broadcast."""
        block, within = np.divmod(lane, self.block)
        blocks = repeat * layout.repeat_stride + block * layout.block_stride
        return layout.start + (blocks * self.block + within)

    def touched(self, layout: Layout, first: int = 0) -> np.ndarray:
        """Returns the element indices of the active lanes, in the order of execution."""
        return self.elements(layout, first)[self.active(first)]

    def touched_in(self, repeat: int, layout: Layout) -> np.ndarray:
        """Returns the element indices of the active lanes of one repeat."""
        lanes = self.last_lanes if repeat == self.repeats - 1 else self.lanes
        return LaneSchedule.masked(self.itemsize, lanes, repeat + 1).touched(layout, repeat)

    def extent(self, layout: Layout) -> int:
        """Returns the highest element index of an active lane plus 1, or 0 if none is active."""
        if self.repeats and self.is_dense(layout):
            return layout.start + (self.repeats - 1) * self.width + self.last_lanes.bit_length()
        return int(self.touched(layout, max(self.repeats - 2, 0)).max(initial=-1)) + 1

    def is_dense(self, layout: Layout) -> bool:
        """Returns whether the lanes access consecutive elements from `layout.start`, once each."""
        full = self.repeats <= 1 or self.lanes == (1 << self.width) - 1
        no_gaps = self.last_lanes & (self.last_lanes + 1) == 0
        return full and no_gaps and layout[:2] == Layout()[:2]


def check_extent(
    argument: str, length: int, schedule: LaneSchedule, layout: Layout, verb: str, hint: str = ""
) -> None:
    """Refuses a tensor that is too short for the call, and names the first repeat that overruns."""
    needed = schedule.extent(layout)
    if needed <= length:
        return
    # Compute the first repeat that overruns: a count may be too large to list all its lanes.
    first_extent = dataclasses.replace(schedule, repeats=1, last_lanes=schedule.lanes).extent(
        layout
    )
    step = layout.repeat_stride * schedule.block
    repeat = max(0, -(-(length + 1 - first_extent) // step)) if step else 0
    elements = schedule.touched_in(repeat, layout)
    past_end = describe_bytes(elements[elements >= length], schedule)
    raise AscendError(
        f"{argument} has {length} elements ({length * schedule.itemsize} bytes), but the call "
        f"needs {needed}: repeat {repeat} {verb} {past_end} "
        f"of it, past its end. Lengthen {argument}, or lower the count, repeats or strides.{hint}"
    )


def runs_of(numbers: np.ndarray) -> list[tuple[int, int]]:
    """Returns the first and last number of each run of consecutive numbers, in ascending order."""
    numbers = np.unique(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return [(int(run[0]), int(run[-1])) for run in runs]


def describe_runs(numbers: np.ndarray, limit: int) -> str:
    """Lists numbers as at most `limit` inclusive ranges: "0..15, 32, ..., 96..111"."""
    texts = [f"{first}..{last}" if last > first else f"{first}" for first, last in runs_of(numbers)]
    return ", ".join(texts if len(texts) <= limit else [*texts[: limit - 1], "...", texts[-1]])


def describe_bytes(elements: np.ndarray, schedule: LaneSchedule) -> str:
    """Returns text for a message that lists the bytes that these elements occupy."""
    occupied = elements[:, None] * schedule.itemsize + np.arange(schedule.itemsize)
    return f"bytes {describe_runs(occupied, 4)}"
