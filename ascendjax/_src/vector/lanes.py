"""Applies a function to the active lanes of a call, on arrays or in a buffer.

Three classes describe the lanes to a compiled program. Under `jit` they are constants
(`ConstantLanes`), which gives the fastest program. In an eager call they are run-time arguments
(`ConsecutiveLanes` or `IndexedLanes`), padded to a few sizes, so that a new mask, count, stride or
offset needs no new program.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import Array
from ascendjax._src.vector.addressing import LaneSchedule, Layout
from ascendjax._src.vector.arithmetic import Compute
from ascendjax._src.vector.buffer import (
    WORD,
    bitcast_flat,
    read_at,
    replace_slice,
    write_at,
)

_MIN_PADDED_SIZE = 4096

# A select over all of dst takes one pass, and replacing a slice of dst takes two. The select is
# used if the written span is a large enough part of dst, and an index table for dst is small.
_MAX_DST_TO_SPAN_RATIO = 4
_MAX_DST_LENGTH = 2**20


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ConstantLanes:
    """Any lanes, as constants of the program. The fields are those of `VectorPlan`."""

    schedule: LaneSchedule
    layouts: tuple[Layout, ...]
    chained: bool

    def on_arrays(
        self, compute: Compute, dst: jax.Array, sources: Sequence[jax.Array]
    ) -> jax.Array:
        """Returns the new dst."""
        return _run_schedule(compute, self.schedule, self.layouts, dst, sources)

    def in_buffer(self, compute: Compute, words: jax.Array, dtype: np.dtype) -> jax.Array:
        """Returns the new words of a buffer. `compute` works on elements of `dtype`."""
        schedule = self.schedule
        if not schedule.repeats:
            return words
        # 16-bit elements need no bitcast, so for them the whole buffer is dst and is not sliced.
        first, last = 0, len(words)
        if dtype != WORD:
            first = min(layout.start for layout in self.layouts)
            last = max(map(schedule.extent, self.layouts))
        memory = read_at(words, first * dtype.itemsize, dtype, last - first)
        layouts = tuple(layout._replace(start=layout.start - first) for layout in self.layouts)
        if self.chained:
            memory = _run_repeats_in_order(
                compute, _indices_by_repeat(schedule, layouts, schedule.repeats), memory
            )
        else:
            memory = _run_schedule(compute, schedule, layouts, memory, [memory] * len(layouts[1:]))
        return write_at(words, first * dtype.itemsize, memory)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConsecutiveLanes:
    """Consecutive elements of each operand, given as run-time arguments.

    Attributes:
        bounds: the count, then the word at which each operand starts in a buffer.
        size: how many elements are computed, of which the first `count` are kept.
        overruns: whether `size` elements of some operand would go past the end of the buffer.
    """

    bounds: Array
    size: int = dataclasses.field(metadata={"static": True})
    overruns: bool = dataclasses.field(metadata={"static": True})

    def on_arrays(
        self, compute: Compute, dst: jax.Array, sources: Sequence[jax.Array]
    ) -> jax.Array:
        """Returns the new dst."""
        active = lax.iota(np.int32, self.size) < self.bounds[0]
        old, *lanes = (x[: self.size] for x in (dst, *sources))
        return replace_slice(dst, _compute_where(active, compute, old, lanes), 0)

    def in_buffer(self, compute: Compute, words: jax.Array, dtype: np.dtype) -> jax.Array:
        """Returns the new words of a buffer. `compute` works on elements of `dtype`."""
        length = self.size * dtype.itemsize // WORD.itemsize
        # XLA would shift a dynamic slice that goes past the end, so pad the buffer first.
        padded = jnp.pad(words, (0, length)) if self.overruns else words
        starts = [self.bounds[i] for i in range(1, len(self.bounds))]
        dst, *sources = (
            bitcast_flat(lax.dynamic_slice(padded, [i], [length]), dtype) for i in starts
        )
        # Fused into the update, float arithmetic is three times slower (CPU, JAX 0.10).
        new = exact.compute_unfused(lambda: self.on_arrays(compute, dst, sources))
        return lax.dynamic_update_slice(padded, bitcast_flat(new, WORD), starts[:1])[: len(words)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexedLanes:
    """Any lanes, given as run-time arrays of indices.

    Attributes:
        indices: for each operand, the element index of each lane, negative if it is inactive.
            If a repeat reads what an earlier one wrote, the shape is (repeats, lanes).
    """

    indices: Sequence[Array]

    def on_arrays(
        self, compute: Compute, dst: jax.Array, sources: Sequence[jax.Array]
    ) -> jax.Array:
        """Returns the new dst."""
        return _run_indexed(compute, self.indices, dst, sources)

    def in_buffer(self, compute: Compute, words: jax.Array, dtype: np.dtype) -> jax.Array:
        """Returns the new words of a buffer. `compute` works on elements of `dtype`."""
        memory = read_at(words, 0, dtype, len(words) * WORD.itemsize // dtype.itemsize)
        if self.indices[0].ndim > 1:
            return write_at(words, 0, _run_repeats_in_order(compute, self.indices, memory))
        return write_at(words, 0, self.on_arrays(compute, memory, [memory] * len(self.indices[1:])))


Lanes = ConstantLanes | ConsecutiveLanes | IndexedLanes


def for_eager_call(lanes: ConstantLanes, lengths: Sequence[int]) -> Lanes:
    """Returns the same lanes in a form that lets many calls share one compiled program.

    `lengths` are the numbers of elements in dst and the sources, or in the buffer.
    """
    schedule, layouts = lanes.schedule, lanes.layouts
    if not schedule.repeats:
        return ConstantLanes(LaneSchedule.counted(schedule.itemsize, 0), (), False)
    if not all(map(schedule.is_dense, layouts)):
        return _indexed_lanes(lanes)
    count = schedule.extent(Layout())
    if count == lengths[0]:
        # The call covers all of dst or of the buffer, so the program depends only on the shapes.
        return lanes
    size, starts = min(_padded_size(count), *lengths), [layout.start for layout in layouts]
    bounds = np.array([count, *(start * schedule.itemsize // WORD.itemsize for start in starts)])
    return ConsecutiveLanes(bounds.astype(np.int32), size, max(starts) + size > lengths[0])


@functools.lru_cache(maxsize=8)
def _indexed_lanes(lanes: ConstantLanes) -> IndexedLanes:
    schedule, layouts = lanes.schedule, lanes.layouts
    if lanes.chained:
        repeats = _padded_size(schedule.repeats * schedule.width) // schedule.width
        return IndexedLanes(_indices_by_repeat(schedule, layouts, repeats))
    dst_indices = schedule.touched(layouts[0])
    # If several lanes write the same element, keep only the last one.
    last = len(dst_indices) - 1 - np.unique(dst_indices[::-1], return_index=True)[1]
    indices = np.tile(_inactive_indices(_padded_size(len(last))), (len(layouts), 1))
    indices[:, : len(last)] = [schedule.touched(layout)[last] for layout in layouts]
    return IndexedLanes(tuple(indices))


def _indices_by_repeat(
    schedule: LaneSchedule, layouts: Sequence[Layout], repeats: int
) -> tuple[np.ndarray, ...]:
    """Returns the indices of each operand, padded to the shape (repeats, lanes)."""
    indices = np.tile(_inactive_indices(schedule.width), (len(layouts), repeats, 1))
    np.copyto(
        indices[:, : schedule.repeats],
        list(map(schedule.elements, layouts)),
        where=schedule.active(),
    )
    return tuple(indices)


def _inactive_indices(size: int) -> np.ndarray:
    """Returns negative indices for inactive lanes. They are unique, as the scatter requires."""
    return -1 - np.arange(size, dtype=np.int32)


def _padded_size(size: int) -> int:
    return max(_MIN_PADDED_SIZE, 1 << (size - 1).bit_length())


def _run_schedule(
    compute: Compute,
    schedule: LaneSchedule,
    layouts: Sequence[Layout],
    dst: jax.Array,
    sources: Sequence[jax.Array],
) -> jax.Array:
    """Returns dst with `compute(old, *source lanes)` in the active lanes; the last repeat wins.

    `old` is the part of dst that is replaced, and gives the shape. dst's layout comes first.

    There is no loop over repeats and no scatter. The source index for each element of dst is
    computed while tracing. XLA then only needs a slice or a gather, the arithmetic and one select,
    which it fuses into a single pass.
    """
    if not schedule.repeats:
        return dst
    dst_layout, *source_layouts = layouts
    start, stop = dst_layout.start, schedule.extent(dst_layout)
    span = stop - start
    if len(dst) <= min(_MAX_DST_TO_SPAN_RATIO * span, _MAX_DST_LENGTH):
        start, stop = 0, len(dst)
    old = dst[start:stop]
    pairs = list(zip(sources, source_layouts, strict=True))
    if len(old) == span and all(map(schedule.is_dense, layouts)):
        new = compute(old, *(x[layout.start : layout.start + span] for x, layout in pairs))
    else:
        writer = np.full(len(old), -1)
        dst_indices = schedule.touched(dst_layout) - start
        np.maximum.at(writer, dst_indices, np.arange(len(dst_indices)))
        written = writer >= 0
        lanes = [
            _gather_source(x, schedule.touched(layout)[writer], written, schedule.block)
            for x, layout in pairs
        ]
        if written.all():
            new = compute(old, *lanes)
        else:
            new = _compute_where(written, compute, old, lanes)
    return replace_slice(dst, new, start)


def _compute_where(
    active: Array, compute: Compute, old: jax.Array, lanes: Sequence[jax.Array]
) -> jax.Array:
    """Returns `compute(old, *lanes)` where `active`, and `old` elsewhere."""
    if jnp.issubdtype(old.dtype, jnp.floating):
        # An Inf or NaN in an inactive lane would turn its zero cotangent into NaN.
        lanes = [lax.select(active, lane, jnp.zeros_like(lane)) for lane in lanes]
    return lax.select(active, compute(old, *lanes), old)


def _run_indexed(
    compute: Compute, indices: Sequence[Array], dst: jax.Array, sources: Sequence[jax.Array]
) -> jax.Array:
    """Returns the new dst, from each operand's index for each lane. Negative ones are skipped.

    No two lanes may have the same element of dst.
    """
    lanes = [
        x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        for x, index in zip((dst, *sources), indices, strict=True)
    ]
    return dst.at[indices[0]].set(
        compute(*lanes), mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def _run_repeats_in_order(
    compute: Compute, indices: Sequence[Array], memory: jax.Array
) -> jax.Array:
    """Runs one repeat at a time within one array, so that each sees the earlier results."""

    def repeat(memory: jax.Array, row: list[jax.Array]) -> tuple[jax.Array, None]:
        return _run_indexed(compute, row, memory, [memory] * len(row[1:])), None

    return lax.scan(repeat, memory, list(map(jnp.asarray, indices)))[0]


def _gather_source(
    source: jax.Array, source_indices: np.ndarray, written: np.ndarray, block: int
) -> jax.Array:
    """Returns `source[source_indices]` where `written`, and unspecified values elsewhere.

    It uses a slice if possible, then a gather of whole blocks, and otherwise a gather of elements.
    """
    size = len(source_indices)
    indices = np.flatnonzero(written)
    shifts = source_indices[indices] - indices
    shift = int(shifts[0])
    if (shifts == shift).all() and 0 <= shift <= len(source) - size:
        return source[shift : shift + size]
    # A lane has the same position within a block in every operand, so gather whole blocks. This
    # fails if the source ends inside a block that is read, or if two source blocks fill one of dst.
    whole_blocks = len(source) // block
    blocks = np.zeros(-(-size // block), int)
    blocks[indices // block] = source_indices[indices] // block
    if (
        blocks.max() < whole_blocks
        and (blocks[indices // block] == source_indices[indices] // block).all()
    ):
        return _take(source[: whole_blocks * block].reshape(-1, block), blocks).reshape(-1)[:size]
    return _take(source, source_indices)


def _take(x: jax.Array, indices: np.ndarray) -> jax.Array:
    return x.at[indices.astype(np.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)
