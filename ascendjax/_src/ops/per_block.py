"""The per-block scheme: `y += (x1_b @ x2_b) * (x1_scale_b * x2_scale_b)` for ascending k-blocks."""

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.ops import dot
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan


def accumulate(plan: Plan, loaded: Operands) -> jax.Array:
    """The float32 sum. Each multiplication and addition rounds by itself."""
    width = plan.k_block
    x1, x2 = dot.pad_k(loaded.x1, loaded.x2, width)
    count = x1.shape[1] // width
    s1 = jnp.ones((plan.m, count), jnp.float32) if loaded.x1_scale is None else loaded.x1_scale
    s2 = jnp.ones((count, plan.n), jnp.float32) if loaded.x2_scale is None else loaded.x2_scale

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        product = dot.dot(plan, *dot.k_block_of(x1, x2, block, width))
        return total + exact.pin(
            product * exact.pin(jnp.multiply(*dot.k_block_of(s1, s2, block, 1)))
        )

    start = dot.zeros_like_result((plan.m, plan.n), x1, x2, s1, s2)
    return lax.fori_loop(0, count, add_block, start)
