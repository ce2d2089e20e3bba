"""Carries out a sweep on arrays.

`run_sweep` has no loop over repeats and no scatter. The sweep is inverted while tracing, into the
source element that each element of dst takes. What is left for XLA is a slice or a gather of whole
blocks, the arithmetic and one select, which it fuses into a single pass.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src.arguments import Array
from ascendjax._src.vector.addressing import Layout, Sweep

Compute = Callable[..., jax.Array]

# Selecting over all of dst takes one pass where splicing a piece into it takes two. It pays if
# the piece is a fair share of dst, and dst is small enough to tabulate.
_WHOLE_SHARE = 4
_WHOLE_LIMIT = 2**20


def run_sweep(
    compute: Compute,
    sweep: Sweep,
    layouts: Sequence[Layout],
    dst: jax.Array,
    sources: Sequence[jax.Array],
) -> jax.Array:
    """Returns dst with `compute(like, *source lanes)` in the active lanes; the last repeat wins.

    `like` is the piece of dst being replaced, for its shape. Layouts are dst's, then the sources'.
    """
    if not sweep.repeats:
        return dst
    target, *others = layouts
    start, stop = target.start, sweep.extent(target)
    span = stop - start
    if len(dst) <= min(_WHOLE_SHARE * span, _WHOLE_LIMIT):
        start, stop = 0, len(dst)
    old = dst[start:stop]
    pairs = list(zip(sources, others, strict=True))
    if len(old) == span and all(map(sweep.is_dense, layouts)):
        new = compute(old, *(x[layout.start : layout.start + span] for x, layout in pairs))
    else:
        writer = np.full(len(old), -1)
        targets = sweep.touched(target) - start
        np.maximum.at(writer, targets, np.arange(len(targets)))
        written = writer >= 0
        lanes = [_fetch(x, sweep.touched(at)[writer], written, sweep.block) for x, at in pairs]
        new = compute(old, *lanes) if written.all() else compute_where(written, compute, old, lanes)
    return splice(dst, new, start)


def compute_where(
    active: Array, compute: Compute, old: jax.Array, lanes: Sequence[jax.Array]
) -> jax.Array:
    """`compute(old, *lanes)` where `active`, and `old` elsewhere."""
    if jnp.issubdtype(old.dtype, jnp.floating):
        # An Inf or NaN in an inactive lane would turn its zero cotangent into NaN.
        lanes = [lax.select(active, lane, jnp.zeros_like(lane)) for lane in lanes]
    return lax.select(active, compute(old, *lanes), old)


def run_listed(
    compute: Compute, places: Sequence[Array], dst: jax.Array, sources: Sequence[jax.Array]
) -> jax.Array:
    """`run_sweep` from each operand's element for each lane. A negative one is skipped.

    No two lanes may have the same element of dst.
    """
    lanes = [
        x.at[place].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        for x, place in zip((dst, *sources), places, strict=True)
    ]
    return dst.at[places[0]].set(
        compute(*lanes), mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def run_in_order(compute: Compute, places: Sequence[Array], memory: jax.Array) -> jax.Array:
    """`run_listed` within one array, a row of `places` at a time: a row reads what others wrote."""

    def repeat(memory: jax.Array, row: list[jax.Array]) -> tuple[jax.Array, None]:
        return run_listed(compute, row, memory, [memory] * len(row[1:])), None

    return lax.scan(repeat, memory, list(map(jnp.asarray, places)))[0]


def splice(whole: jax.Array, piece: jax.Array, start: int) -> jax.Array:
    """Replaces `whole[start:start + len(piece)]`. Under vmap this beats `dynamic_update_slice`."""
    if len(piece) == len(whole):
        return piece
    return jnp.concatenate([whole[:start], piece, whole[start + len(piece) :]])


def _fetch(source: jax.Array, picks: np.ndarray, written: np.ndarray, block: int) -> jax.Array:
    """`source[picks]` where `written`, and anything elsewhere, by the cheapest means."""
    size = len(picks)
    places = np.flatnonzero(written)
    shifts = picks[places] - places
    shift = int(shifts[0])
    if (shifts == shift).all() and 0 <= shift <= len(source) - size:
        return source[shift : shift + size]
    # A lane keeps its place within a block, so whole blocks can move, unless the source ends
    # inside one that is read, or colliding repeats fill one block of dst from two.
    whole_blocks = len(source) // block
    rows = np.zeros(-(-size // block), int)
    rows[places // block] = picks[places] // block
    if rows.max() < whole_blocks and (rows[places // block] == picks[places] // block).all():
        return _take(source[: whole_blocks * block].reshape(-1, block), rows).reshape(-1)[:size]
    return _take(source, picks)


def _take(x: jax.Array, indices: np.ndarray) -> jax.Array:
    return x.at[indices.astype(np.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)
