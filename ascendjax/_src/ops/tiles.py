"""Computes an accumulator one output tile at a time, so that the work stays in cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src.ops import dot
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.quantization.blocks import ceil_div

Accumulate = Callable[[Plan, Operands], jax.Array]


def _tile(plan: Plan) -> tuple[int, int]:
    """The most rows and columns of a tile. One dense dot is fastest whole."""
    if plan.scheme == "block":  # The running sum is read and written for every k-block.
        return 512, 512
    if plan.scheme == "mx" and plan.m <= 64 and not plan.transpose_x2:  # Scaling x2 dominates.
        return plan.m, 256
    return plan.m, plan.n


def by_tiles(accumulate: Accumulate, plan: Plan, loaded: Operands) -> jax.Array:
    """`accumulate(plan, loaded)`, put together from tiles."""
    tile = _tile(plan)
    down, across = ceil_div(plan.m, tile[0]), ceil_div(plan.n, tile[1])
    if down == across == 1:
        return accumulate(plan, loaded)
    small = plan._replace(m=ceil_div(plan.m, down), n=ceil_div(plan.n, across), transpose_x2=False)

    def fill(index: jax.Array, output: jax.Array) -> jax.Array:
        # A last tile that would stick out moves back, and redoes a few lines of its neighbour.
        top = jnp.minimum(index % down * small.m, plan.m - small.m)
        left = jnp.minimum(index // down * small.n, plan.n - small.n)
        lines = lax.dynamic_slice_in_dim
        part = Operands(
            lines(loaded.x1, top, small.m, 0),
            lines(loaded.x2, left, small.n, 1),
            None,
            None if loaded.x1_scale is None else lines(loaded.x1_scale, top, small.m, 0),
            None if loaded.x2_scale is None else lines(loaded.x2_scale, left, small.n, 1),
        )
        return lax.dynamic_update_slice(output, accumulate(small, part), (top, left))

    start = dot.zeros_like_result((plan.m, plan.n), *jax.tree.leaves(loaded._replace(bias=None)))
    return lax.fori_loop(0, down * across, fill, start)
