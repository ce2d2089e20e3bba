"""The per-block scheme: `y += (x1_b @ x2_b) * (x1_scale_b * x2_scale_b)` for ascending k-blocks."""

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.ops import dot
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.quantization.blocks import ceil_div

# A tile's running sum stays in cache over all k-blocks.
_TILE = (256, 256)


def accumulate(plan: Plan, loaded: Operands) -> jax.Array:
    """The float32 sum. Each multiplication and addition rounds by itself."""
    carrier, width = dot.carrier(plan), plan.k_block
    x1, x2 = dot.pad_k(
        dot.carry(loaded.x1, plan.x1.type, carrier),
        dot.carry(loaded.x2, plan.x2.type, carrier),
        width,
    )
    count = x1.shape[1] // width
    s1 = jnp.ones((plan.m, count), jnp.float32) if loaded.x1_scale is None else loaded.x1_scale
    s2 = jnp.ones((count, plan.n), jnp.float32) if loaded.x2_scale is None else loaded.x2_scale
    down, across = ceil_div(plan.m, _TILE[0]), ceil_div(plan.n, _TILE[1])
    rows, columns = ceil_div(plan.m, down), ceil_div(plan.n, across)

    def fill_tile(tile: jax.Array, output: jax.Array) -> jax.Array:
        # A last tile that would stick out moves back, and redoes a few lines of its neighbour.
        top = jnp.minimum(tile % down * rows, plan.m - rows)
        left = jnp.minimum(tile // down * columns, plan.n - columns)

        def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
            a = lax.dynamic_slice(x1, (top, block * width), (rows, width))
            b = lax.dynamic_slice(x2, (block * width, left), (width, columns))
            scale = lax.dynamic_slice(s1, (top, block), (rows, 1)) * lax.dynamic_slice(
                s2, (block, left), (1, columns)
            )
            return total + exact.pin(dot.dot(plan, a, b) * exact.pin(scale))

        start = dot.zeros_like_result((rows, columns), x1, x2, s1, s2)
        return lax.dynamic_update_slice(
            output, lax.fori_loop(0, count, add_block, start), (top, left)
        )

    output = dot.zeros_like_result((plan.m, plan.n), x1, x2, s1, s2)
    return lax.fori_loop(0, down * across, fill_tile, output)
