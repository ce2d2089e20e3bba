"""One rank's partial: the accumulator of its scheme, then the plan's rounding steps."""

import chex
import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.decode import element_values
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN
from ascendjax._src.gradients import straight_through
from ascendjax._src.ops import dot, mx, per_block
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.steps import finish
from ascendjax._src.quantization import blocks

# These take the steps themselves, as XLA would give a pass after their loops a second output.
_BY_BLOCKS = {"block": per_block.partial, "mx": mx.partial}


def partial(plan: Plan, loaded: Operands) -> jax.Array:
    """The (m, n) partial, rounded to the output dtype but held in float32.

    Its gradient is that of the dense formula, and is not rounded.
    """
    chex.assert_shape(loaded.x1, (plan.m, plan.k))
    chex.assert_shape(loaded.x2, (plan.k, plan.n))
    dense = dot.float_dot(
        _dense(plan, loaded.x1, plan.x1.type, loaded.x1_scale, (1, plan.k_block)),
        _dense(plan, loaded.x2, plan.x2.type, loaded.x2_scale, (plan.k_block, 1)),
    )
    if 0 in (plan.m, plan.k, plan.n):
        return finish(plan, dense, loaded)
    fixed = lax.stop_gradient(loaded)
    if plan.scheme in _BY_BLOCKS:
        return straight_through(_BY_BLOCKS[plan.scheme](plan, fixed), finish(plan, dense, loaded))
    return finish(plan, straight_through(dot.dot(plan, fixed.x1, fixed.x2), dense), loaded)


def _dense(
    plan: Plan, x: jax.Array, name: str, scale: jax.Array | None, block: tuple[int, int]
) -> jax.Array:
    """One factor of the dense formula, with the scales that vary along k multiplied in."""
    values = element_values(x, name)
    if scale is None or plan.scheme not in _BY_BLOCKS:
        return values
    scale = blocks.expand(scale, block, x.shape)
    if plan.scheme == "block":
        return values * scale
    scaled = mx.times_power_of_two(values, scale.astype(jnp.int32) - E8M0_BIAS)
    return jnp.where(scale == E8M0_NAN, exact.NAN, scaled)
