"""Which element each lane of each repeat touches. All of it is static, and done in NumPy."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ascendjax._src.errors import AscendError

BLOCK_BYTES = 32
BLOCKS_PER_REPEAT = 8
REPEAT_BYTES = BLOCK_BYTES * BLOCKS_PER_REPEAT


class Layout(NamedTuple):
    """How one operand is walked: strides in blocks, from element `start` of its array."""

    block_stride: int = 1
    repeat_stride: int = BLOCKS_PER_REPEAT
    start: int = 0


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The lanes that a call activates, which all its operands share.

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
    def masked(cls, itemsize: int, lanes: int, repeats: int) -> "Sweep":
        """The same lanes in every repeat."""
        return cls(itemsize, repeats if lanes else 0, lanes, lanes)

    @classmethod
    def counted(cls, itemsize: int, count: int) -> "Sweep":
        """`count` lanes in all: full repeats, then what is left."""
        width = REPEAT_BYTES // itemsize
        last = (count - 1) % width + 1
        return cls(itemsize, -(-count // width), (1 << width) - 1, (1 << last) - 1)

    @property
    def block(self) -> int:
        """Elements in a block."""
        return BLOCK_BYTES // self.itemsize

    @property
    def width(self) -> int:
        """Lanes in a repeat."""
        return REPEAT_BYTES // self.itemsize

    def active(self, first: int = 0) -> np.ndarray:
        """Whether each (repeat, lane) is active, for the repeats from `first` on."""
        words = (self.lanes, self.last_lanes)
        packed = np.frombuffer(b"".join(w.to_bytes(32, "little") for w in words), np.uint8)
        rows = np.unpackbits(packed, bitorder="little").reshape(2, -1)[:, : self.width]
        is_last = np.arange(first, self.repeats) == self.repeats - 1
        return rows.astype(bool)[is_last.astype(int)]

    def elements(self, layout: Layout, first: int = 0) -> np.ndarray:
        """The element of each (repeat, lane), active or not, for the repeats from `first` on."""
        block, within = np.divmod(np.arange(self.width), self.block)
        blocks = np.arange(first, self.repeats)[:, None] * layout.repeat_stride
        return layout.start + (blocks + block * layout.block_stride) * self.block + within

    def touched(self, layout: Layout, first: int = 0) -> np.ndarray:
        """The elements of the active lanes, in the order in which they are issued."""
        return self.elements(layout, first)[self.active(first)]

    def touched_in(self, repeat: int, layout: Layout) -> np.ndarray:
        """The elements of one repeat's active lanes."""
        lanes = self.last_lanes if repeat == self.repeats - 1 else self.lanes
        return Sweep.masked(self.itemsize, lanes, repeat + 1).touched(layout, repeat)

    def extent(self, layout: Layout) -> int:
        """One past the highest element that an active lane touches; 0 if there is none."""
        if self.repeats and self.is_dense(layout):
            return layout.start + (self.repeats - 1) * self.width + self.last_lanes.bit_length()
        return int(self.touched(layout, max(self.repeats - 2, 0)).max(initial=-1)) + 1

    def is_dense(self, layout: Layout) -> bool:
        """Whether the lanes touch consecutive elements from the layout's start, once each."""
        full = self.repeats <= 1 or self.lanes == (1 << self.width) - 1
        no_gaps = self.last_lanes & (self.last_lanes + 1) == 0
        return full and no_gaps and layout[:2] == Layout()[:2]


def check_extent(
    argument: str, length: int, sweep: Sweep, layout: Layout, verb: str, hint: str = ""
) -> None:
    """Refuses a tensor that an active lane would overrun, naming the first repeat that does."""
    needed = sweep.extent(layout)
    if needed <= length:
        return
    # No repeat before this one reaches the end, and a count may be far too large to list.
    reach = dataclasses.replace(sweep, repeats=1, last_lanes=sweep.lanes).extent(layout)
    step = layout.repeat_stride * sweep.block
    repeat = max(0, -(-(length + 1 - reach) // step)) if step else 0
    elements = sweep.touched_in(repeat, layout)
    raise AscendError(
        f"{argument} has {length} elements ({length * sweep.itemsize} bytes), but the call needs "
        f"{needed}: repeat {repeat} {verb} {describe_bytes(elements[elements >= length], sweep)} "
        f"of it, past its end. Lengthen {argument}, or lower the count, repeats or strides.{hint}"
    )


def runs_of(numbers: np.ndarray) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers, in ascending order."""
    numbers = np.unique(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return [(int(run[0]), int(run[-1])) for run in runs]


def describe_runs(numbers: np.ndarray, limit: int) -> str:
    """Lists numbers as at most `limit` inclusive ranges: "0..15, 32, ..., 96..111"."""
    texts = [f"{first}..{last}" if last > first else f"{first}" for first, last in runs_of(numbers)]
    return ", ".join(texts if len(texts) <= limit else [*texts[: limit - 1], "...", texts[-1]])


def describe_bytes(elements: np.ndarray, sweep: Sweep) -> str:
    """Names the bytes that these elements occupy."""
    occupied = elements[:, None] * sweep.itemsize + np.arange(sweep.itemsize)
    return f"bytes {describe_runs(occupied, 4)}"
