"""The three forms in which a compiled program is given the lanes of a call.

Under `jit` they are constants, which gives the fastest program. In an eager call they are data,
padded to a few sizes, so that a new mask, count, stride or offset needs no new program.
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
from ascendjax._src.vector.addressing import Layout, Sweep
from ascendjax._src.vector.buffer import (
    WORD,
    Compute,
    compute_where,
    read_at,
    regroup,
    run_in_order,
    run_listed,
    run_sweep,
    splice,
    write_at,
)

_SMALLEST_SIZE = 4096


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ConstantLanes:
    """Any lanes, as part of the program. The fields are those of the call's plan."""

    sweep: Sweep
    layouts: tuple[Layout, ...]
    chained: bool

    def on_arrays(
        self, compute: Compute, dst: jax.Array, sources: Sequence[jax.Array]
    ) -> jax.Array:
        """The new dst."""
        return run_sweep(compute, self.sweep, self.layouts, dst, sources)

    def in_buffer(self, compute: Compute, words: jax.Array, dtype: np.dtype) -> jax.Array:
        """The new words of a buffer, in which `compute` works on elements of `dtype`."""
        sweep = self.sweep
        if not sweep.repeats:
            return words
        # Words need no regrouping, so there the whole buffer is dst, and nothing is spliced.
        first, last = 0, len(words)
        if dtype != WORD:
            first = min(at.start for at in self.layouts)
            last = max(map(sweep.extent, self.layouts))
        memory = read_at(words, first * dtype.itemsize, dtype, last - first)
        layouts = tuple(at._replace(start=at.start - first) for at in self.layouts)
        if self.chained:
            memory = run_in_order(compute, _by_repeat(sweep, layouts, sweep.repeats), memory)
        else:
            memory = run_sweep(compute, sweep, layouts, memory, [memory] * len(layouts[1:]))
        return write_at(words, first * dtype.itemsize, memory)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConsecutiveLanes:
    """Consecutive elements of each operand, as data.

    Attributes:
        bounds: the count, then the word at which each operand starts in a buffer.
        size: how many elements are computed, of which the first `count` are kept.
        overruns: `size` elements of some operand would pass the buffer's end.
    """

    bounds: Array
    size: int = dataclasses.field(metadata={"static": True})
    overruns: bool = dataclasses.field(metadata={"static": True})

    def on_arrays(
        self, compute: Compute, dst: jax.Array, sources: Sequence[jax.Array]
    ) -> jax.Array:
        """The new dst."""
        active = lax.iota(np.int32, self.size) < self.bounds[0]
        old, *lanes = (x[: self.size] for x in (dst, *sources))
        return splice(dst, compute_where(active, compute, old, lanes), 0)

    def in_buffer(self, compute: Compute, words: jax.Array, dtype: np.dtype) -> jax.Array:
        """The new words of a buffer, in which `compute` works on elements of `dtype`."""
        length = self.size * dtype.itemsize // WORD.itemsize
        # A dynamic slice that passed the buffer's end would be moved back.
        padded = jnp.pad(words, (0, length)) if self.overruns else words
        starts = [self.bounds[i] for i in range(1, len(self.bounds))]
        dst, *sources = (regroup(lax.dynamic_slice(padded, [i], [length]), dtype) for i in starts)
        # Fused into the update, float arithmetic is three times slower (CPU, JAX 0.10).
        new = exact.computed_apart(lambda: self.on_arrays(compute, dst, sources))
        return lax.dynamic_update_slice(padded, regroup(new, WORD), starts[:1])[: len(words)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ListedLanes:
    """Any lanes, as data.

    Attributes:
        places: for each operand, the element of each lane; negative for a lane that does nothing.
            Where a repeat reads what an earlier one wrote, each has a row for every repeat.
    """

    places: Sequence[Array]

    def on_arrays(
        self, compute: Compute, dst: jax.Array, sources: Sequence[jax.Array]
    ) -> jax.Array:
        """The new dst."""
        return run_listed(compute, self.places, dst, sources)

    def in_buffer(self, compute: Compute, words: jax.Array, dtype: np.dtype) -> jax.Array:
        """The new words of a buffer, in which `compute` works on elements of `dtype`."""
        memory = read_at(words, 0, dtype, len(words) * WORD.itemsize // dtype.itemsize)
        if self.places[0].ndim > 1:
            return write_at(words, 0, run_in_order(compute, self.places, memory))
        return write_at(words, 0, self.on_arrays(compute, memory, [memory] * len(self.places[1:])))


Lanes = ConstantLanes | ConsecutiveLanes | ListedLanes


def for_eager_call(lanes: ConstantLanes, lengths: Sequence[int]) -> Lanes:
    """The same lanes in a form that many calls share.

    `lengths` are the numbers of elements in dst and the sources, or in the buffer.
    """
    sweep, layouts = lanes.sweep, lanes.layouts
    if not sweep.repeats:
        return ConstantLanes(Sweep.counted(sweep.itemsize, 0), (), False)
    if not all(map(sweep.is_dense, layouts)):
        return _listed(lanes)
    count = sweep.extent(Layout())
    if count == lengths[0]:  # All of dst, or of the buffer: the shapes alone decide the program.
        return lanes
    size, starts = min(_padded(count), *lengths), [at.start for at in layouts]
    bounds = np.array([count, *(start * sweep.itemsize // WORD.itemsize for start in starts)])
    return ConsecutiveLanes(bounds.astype(np.int32), size, max(starts) + size > lengths[0])


@functools.lru_cache(maxsize=8)
def _listed(lanes: ConstantLanes) -> ListedLanes:
    sweep, layouts = lanes.sweep, lanes.layouts
    if lanes.chained:
        rows = _padded(sweep.repeats * sweep.width) // sweep.width
        return ListedLanes(_by_repeat(sweep, layouts, rows))
    targets = sweep.touched(layouts[0])
    # Of the lanes that write one element, only the last is listed.
    last = len(targets) - 1 - np.unique(targets[::-1], return_index=True)[1]
    places = np.tile(_unused(_padded(len(last))), (len(layouts), 1))
    places[:, : len(last)] = [sweep.touched(at)[last] for at in layouts]
    return ListedLanes(tuple(places))


def _by_repeat(sweep: Sweep, layouts: Sequence[Layout], rows: int) -> tuple[np.ndarray, ...]:
    places = np.tile(_unused(sweep.width), (len(layouts), rows, 1))
    np.copyto(places[:, : sweep.repeats], list(map(sweep.elements, layouts)), where=sweep.active())
    return tuple(places)


def _unused(size: int) -> np.ndarray:
    """Places for lanes that do nothing. They differ, as the places of a scatter must."""
    return -1 - np.arange(size, dtype=np.int32)


def _padded(size: int) -> int:
    return max(_SMALLEST_SIZE, 1 << (size - 1).bit_length())
