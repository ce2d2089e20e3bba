"""The sum over ranks."""

import functools
from collections.abc import Hashable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import AscendError, check_choice, one_of
from ascendjax._src.formats.decode import as_array
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.gradients import straight_through
from ascendjax._src.ops import collectives
from ascendjax._src.ops.plan import check_rows_divide
from ascendjax._src.targets import INVALID_ARGUMENT, RankSum


def reduce_scatter(
    partial: chex.Array,
    *,
    axis_name: Hashable,
    order: str | None = None,
    accumulate: str = "float32",
) -> jax.Array:
    """Sums the ranks' partials and gives rank d the d-th share of the rows.

    An explicit order gives the same bits under pmap, shard_map and vmap, and across processes.
    NaN and Inf follow IEEE rules. The gradient is an all-gather, whatever the order.

    Args:
        partial: `(m, ...)` in float16, bfloat16 or float32, with m divisible by the R ranks.
        axis_name: the mapped axis of the ranks.
        order: None leaves it to `lax.psum_scatter`. For rank d's rows, "ascending" adds ranks 0
            to R - 1; "own_first" starts with d, then the others ascending; "ring" starts with
            d + 1 and ends with d.
        accumulate: "float32" rounds once at the end. "stepwise" rounds to the partial's dtype
            after each addition, and needs an order.

    Returns:
        `(m / R, ...)` in the partial's dtype.

    Example:
        >>> partials = jnp.array([256, 1, 1, 1], jnp.bfloat16)[:, None].repeat(4, axis=1)
        >>> f = lambda p: aj.reduce_scatter(p, axis_name="r", order="ring", accumulate="stepwise")
        >>> jax.vmap(f, axis_name="r")(partials).ravel().tolist()
        [260.0, 260.0, 256.0, 256.0]
    """
    rank_sum = read_rank_sum(order, accumulate)
    partial = jnp.asarray(as_array(partial, "partial"))
    if partial.dtype.name not in WIDE_FLOATS or partial.ndim == 0:
        raise AscendError(
            f"partial is {partial.dtype} of shape {partial.shape}; "
            f"pass rows of {one_of(WIDE_FLOATS)}.",
            INVALID_ARGUMENT,
        )
    check_rows_divide(partial.shape[0], collectives.axis_size(axis_name))
    return _reduce_scatter(partial, rank_sum, axis_name)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _reduce_scatter(partial: jax.Array, rank_sum: RankSum, axis_name: Hashable) -> jax.Array:
    return sum_over_ranks(exact.widen(exact.opaque(partial)), partial.dtype, rank_sum, axis_name)


def read_rank_sum(order: str | None, accumulate: str) -> RankSum:
    """Checks a user's description of a rank sum."""
    check_choice("order", order, (None, "ascending", "own_first", "ring"))
    check_choice("accumulate", accumulate, ("float32", "stepwise"))
    if order is None and accumulate == "stepwise":
        raise AscendError(
            'accumulate="stepwise" depends on the order; pass order="ascending", say.'
        )
    return RankSum(order, accumulate)


def rank_order(order: str | None, ranks: int) -> np.ndarray:
    """Row d lists the ranks in the order in which rank d's rows are summed."""
    destination, turn = np.indices((ranks, ranks))
    if order == "ring":
        return (destination + 1 + turn) % ranks
    if order == "own_first":
        return np.where(turn == 0, destination, turn - (turn <= destination))
    return turn


def add(total: jax.Array, term: jax.Array, dtype: np.dtype, rank_sum: RankSum) -> jax.Array:
    """One addition of a rank sum, on float32 arrays."""
    return exact.round_to(total + term, dtype if rank_sum.accumulate == "stepwise" else np.float32)


def close(total: jax.Array, dtype: np.dtype, rank_sum: RankSum) -> jax.Array:
    """Rounds a finished sum. One that started from +0 differs only in never being -0."""
    if rank_sum.from_zero or rank_sum.order is None:
        positive = jnp.where(exact.to_bits(total) == exact.SIGN, 0, lax.stop_gradient(total))
        total = straight_through(positive, total)
    return total.astype(dtype)


def sum_over_ranks(
    partial: jax.Array, dtype: np.dtype, rank_sum: RankSum, axis_name: Hashable
) -> jax.Array:
    """Reduces and scatters float32 partials whose values are exact in `dtype`."""
    ranks = lax.axis_size(axis_name)
    shards = partial.reshape(ranks, partial.shape[0] // ranks, *partial.shape[1:])
    if partial.size == 0:
        return shards[0].astype(dtype)
    total = lax.psum_scatter(partial, axis_name, tiled=True)
    if rank_sum.order is not None:
        received = collectives.all_to_all(lax.stop_gradient(shards).astype(dtype), axis_name)
        turns = jnp.asarray(rank_order(rank_sum.order, ranks))[lax.axis_index(axis_name)]
        terms = [
            exact.widen(lax.dynamic_index_in_dim(received, turns[turn], keepdims=False))
            for turn in range(ranks)
        ]
        folded = functools.reduce(lambda a, b: add(a, b, dtype, rank_sum), terms)
        total = straight_through(folded, total)
    return close(total, dtype, rank_sum)
