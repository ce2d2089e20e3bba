"""The collectives on JAX arrays: `reduce_scatter`, the sums over ranks, and the all-gather.

Data that moves between the ranks of a mapped axis keeps every bit.
"""

import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import as_array
from ascendjax._src.errors import AscendError, check_choice, one_of
from ascendjax._src.formats.codecs import bytes_from_codes
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.gradients import straight_through
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.ops.plan import check_rows_divide
from ascendjax._src.ops.rank_sum import ACCUMULATES, Accumulate, RankSum, RunnableOrder
from ascendjax._src.quantization.tiling import Shape, ceil_div
from ascendjax._src.targets.schema import INVALID_ARGUMENT


@on_any_mesh()
def reduce_scatter(
    partial: ArrayLike,
    *,
    axis_name: Hashable,
    order: RunnableOrder | None = None,
    accumulate: Accumulate = "float32",
) -> jax.Array:
    """Sums the ranks' partials and gives rank d the d-th share of the rows.

    An explicit order gives the same bits under pmap, shard_map and vmap, and across processes.
    NaN and Inf follow IEEE rules. The gradient is an all-gather, whatever the order.

    Args:
        partial: `(m, ...)` in float16, bfloat16 or float32, with m divisible by the R ranks.
        axis_name: the mapped axis of the ranks.
        order: None leaves it to `lax.psum_scatter`. For rank d's rows, "ascending" adds ranks 0
            to R - 1; "own_first" starts with d, then the others ascending; "ring" starts with
            d + 1 and ends with d; "nhr" adds pairs counted from d, then pairs of those.
        accumulate: "float32" rounds once at the end. "stepwise" rounds to the partial's dtype
            after each addition, and needs an order.

    Returns:
        `(m / R, ...)` in the partial's dtype.

    Examples:
        >>> partials = jnp.array([256, 1, 1, 1], jnp.bfloat16)[:, None].repeat(4, axis=1)
        >>> f = lambda p: aj.reduce_scatter(p, axis_name="r", order="ring", accumulate="stepwise")
        >>> jax.vmap(f, axis_name="r")(partials).ravel().tolist()
        [260.0, 260.0, 256.0, 256.0]
    """
    check_choice("accumulate", accumulate, ACCUMULATES)
    rank_sum = RankSum().with_overrides(order, accumulate)
    partial = jnp.asarray(as_array(partial, "partial"))
    if partial.dtype.name not in WIDE_FLOATS or partial.ndim == 0:
        raise AscendError(
            f"partial is {partial.dtype} of shape {partial.shape}; "
            f"pass rows of {one_of(WIDE_FLOATS)}.",
            INVALID_ARGUMENT,
        )
    check_rows_divide(partial.shape[0], axis_size(axis_name))
    return _reduce_scatter(partial, rank_sum, axis_name)


def reduce_scatter_sum(
    partial: jax.Array, dtype: np.dtype, rank_sum: RankSum, axis_name: Hashable
) -> jax.Array:
    """Sums float32 partials whose values are exact in `dtype`, and scatters the rows."""
    ranks = lax.axis_size(axis_name)
    shards = partial.reshape(ranks, partial.shape[0] // ranks, *partial.shape[1:])
    if partial.size == 0:
        return shards[0].astype(dtype)
    total = lax.psum_scatter(partial, axis_name, tiled=True)
    if rank_sum.order is not None:
        # The psum_scatter above then serves only as the derivative.
        received = _all_to_all(lax.stop_gradient(shards).astype(dtype), axis_name)
        in_order = _add_in_order(received, lax.axis_index(axis_name), dtype, rank_sum)
        total = straight_through(in_order, total)
    return round_sum(total, dtype, rank_sum)


def all_reduce_sum(
    partial: jax.Array, dtype: np.dtype, rank_sum: RankSum, axis_name: Hashable
) -> jax.Array:
    """Sums int32 partials, or float32 ones that are exact in `dtype`, for every rank."""
    partial = mark_varying(partial, axis_name)
    if partial.dtype == jnp.int32:
        return lax.psum(partial, axis_name)
    total = lax.psum(partial, axis_name)
    if rank_sum.order is not None and partial.size:
        # The psum above then serves only as the derivative.
        shares = into_shares(lax.stop_gradient(partial), lax.axis_size(axis_name))
        received = _all_to_all(shares.astype(dtype), axis_name)
        own = _add_in_order(received, lax.axis_index(axis_name), dtype, rank_sum)
        in_order = from_shares(_all_gather_invariant(own, axis_name), partial.shape)
        total = straight_through(in_order, total)
    return round_sum(total, dtype, rank_sum)


def into_shares(x: jax.Array, ranks: int) -> jax.Array:
    """Splits the elements of `x` into an array `(ranks, 1, share)`, padded with zeros."""
    return jnp.pad(x.ravel(), (0, -x.size % ranks)).reshape(ranks, 1, ceil_div(x.size, ranks))


def from_shares(shares: jax.Array, shape: Shape) -> jax.Array:
    """Reverses `into_shares`."""
    return shares.ravel()[: math.prod(shape)].reshape(shape)


def add(a: jax.Array, b: jax.Array, dtype: np.dtype, rank_sum: RankSum) -> jax.Array:
    """Makes one addition of a rank sum, on float32 arrays. `dtype` is the output's."""
    return exact.round_to(a + b, rank_sum.running_dtype(dtype))


def round_sum(total: jax.Array, dtype: np.dtype, rank_sum: RankSum) -> jax.Array:
    """Rounds a finished sum. If it started from +0, a result of -0 becomes +0."""
    if rank_sum.never_negative_zero:
        positive = jnp.where(exact.to_bits(total) == exact.SIGN, 0, lax.stop_gradient(total))
        total = straight_through(positive, total)
    return total.astype(dtype)


def axis_size(axis_name: Hashable) -> int:
    """Returns the number of ranks. Refuses an axis name that no enclosing map binds."""
    try:
        if axis_name is not None:
            return lax.axis_size(axis_name)
    except (NameError, TypeError):
        pass
    raise AscendError(
        f"axis_name {axis_name!r} is not bound. Call this inside jax.pmap, jax.vmap or "
        "jax.shard_map with that axis name, or use simulate on arrays with a leading rank axis."
    )


def mark_varying(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Marks `x` as varying over the ranks. Under vmap, collectives go wrong without that."""
    return jnp.where(lax.axis_index(axis_name) >= 0, x, x)


def all_gather(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Concatenates every rank's `x` along the first axis. Narrow float codes arrive as bytes."""
    return lax.all_gather(mark_varying(bytes_from_codes(x), axis_name), axis_name, tiled=True)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _reduce_scatter(partial: jax.Array, rank_sum: RankSum, axis_name: Hashable) -> jax.Array:
    return reduce_scatter_sum(
        exact.widen(exact.opaque(partial)), partial.dtype, rank_sum, axis_name
    )


def _add_in_order(
    partials: jax.Array, owner: jax.Array | int, dtype: np.dtype, rank_sum: RankSum
) -> jax.Array:
    """Sums `(ranks, ...)` partials in the order that `owner` uses, and returns float32."""
    ranks = len(partials)
    term_ranks = jnp.asarray(rank_sum.term_ranks(np.arange(ranks), ranks))[owner]
    terms = [
        exact.widen(lax.dynamic_index_in_dim(partials, term_ranks[place], keepdims=False))
        for place in range(ranks)
    ]
    return rank_sum.fold(terms, lambda a, b: add(a, b, dtype, rank_sum))


def _all_to_all(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Sends `x[d]` to rank d. The result's entry r came from rank r."""
    return lax.all_to_all(mark_varying(exact.to_unsigned(x), axis_name), axis_name, 0, 0).view(
        x.dtype
    )


def _all_gather_invariant(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Stacks every rank's float32 `x`. shard_map knows that the result is the same on all.

    Each rank adds its bits to the others' zeros. `all_gather(to="invarying")` fails an assertion
    when it is traced outside shard_map (JAX 0.10).
    """
    ranks = lax.broadcasted_iota(jnp.int32, (lax.axis_size(axis_name), *x.shape), 0)
    placed = jnp.where(ranks == lax.axis_index(axis_name), exact.to_bits(x)[None], 0)
    return exact.from_bits(lax.psum(placed, axis_name))
