"""One rank's partial: the accumulator of its scheme, then the plan's rounding steps."""

import chex
import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.decode import element_values
from ascendjax._src.formats.scale_words import truncate_to_19_bits
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN
from ascendjax._src.gradients import straight_through
from ascendjax._src.ops import dot, mx, per_block
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.quantization import blocks
from ascendjax._src.targets import Step


def partial(plan: Plan, loaded: Operands) -> jax.Array:
    """The (m, n) partial, rounded to the output dtype but held in float32, as is its gradient."""
    chex.assert_shape(loaded.x1, (plan.m, plan.k))
    chex.assert_shape(loaded.x2, (plan.k, plan.n))
    return finish(plan, accumulate(plan, loaded), loaded)


def accumulate(plan: Plan, loaded: Operands) -> jax.Array:
    """The float32 accumulator, block and MX scales included, with the dense formula's gradient."""
    dense = dot.float_dot(
        _dense(plan, loaded.x1, plan.x1.type, loaded.x1_scale, (1, plan.k_block)),
        _dense(plan, loaded.x2, plan.x2.type, loaded.x2_scale, (plan.k_block, 1)),
    )
    if 0 in (plan.m, plan.k, plan.n):
        return dense
    scheme = {"block": per_block.accumulate, "mx": mx.accumulate}.get(plan.scheme, _plain)
    return straight_through(scheme(plan, lax.stop_gradient(loaded)), dense)


def finish(plan: Plan, y: jax.Array, loaded: Operands) -> jax.Array:
    """Takes an accumulator through the plan's steps and the rounding to the output dtype."""
    for step in plan.steps:
        y = exact.pin(_apply(step, y, loaded))
    return exact.round_to(y, plan.output_dtype)


def _apply(step: Step, y: jax.Array, loaded: Operands) -> jax.Array:
    match step:
        case Step.BIAS:
            return y + loaded.bias[None, :]
        case Step.X1_SCALE:
            return y * loaded.x1_scale
        case Step.X2_SCALE:
            return y * loaded.x2_scale
        case Step.SCALES:
            return y * _both_scales(loaded)
        case Step.SCALES_19_BITS:
            return y * truncate_to_19_bits(_both_scales(loaded))
        case Step.FLOAT16:
            return exact.round_to(y, jnp.float16)


def _both_scales(loaded: Operands) -> jax.Array:
    if loaded.x1_scale is None or loaded.x2_scale is None:
        return loaded.x2_scale if loaded.x1_scale is None else loaded.x1_scale
    return exact.pin(loaded.x1_scale * loaded.x2_scale)


def _plain(plan: Plan, loaded: Operands) -> jax.Array:
    carrier = dot.carrier(plan)
    if plan.transpose_x2:  # Convert in the stored order; the dot takes either.
        b = dot.carry(loaded.x2.T, plan.x2.type, carrier).T
    else:
        b = dot.carry(loaded.x2, plan.x2.type, carrier)
    return dot.dot(plan, dot.carry(loaded.x1, plan.x1.type, carrier), b)


def _dense(
    plan: Plan, x: jax.Array, name: str, scale: jax.Array | None, block: tuple[int, int]
) -> jax.Array:
    """One factor of the dense formula, with the scales that vary along k multiplied in."""
    values = element_values(x, name)
    if scale is None or plan.scheme not in ("block", "mx"):
        return values
    scale = blocks.expand(scale, block, x.shape)
    if plan.scheme == "block":
        return values * scale
    scaled = mx.times_power_of_two(values, scale.astype(jnp.int32) - E8M0_BIAS)
    return jnp.where(scale == E8M0_NAN, exact.NAN, scaled)
