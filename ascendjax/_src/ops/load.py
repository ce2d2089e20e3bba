"""Brings a rank's operands from their stored layouts into the one form that the arithmetic uses."""

import jax
import jax.numpy as jnp

from ascendjax._src import exact
from ascendjax._src.formats.decode import bytes_from_codes
from ascendjax._src.formats.scale_words import unpack_scale
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.scaling import Side
from ascendjax._src.quantization import blocks


def load(plan: Plan, stored: Operands) -> Operands:
    """Returns x1 (m, k), x2 (k, n), a float32 bias, and a scale for each line and k-block.

    The scales are (m, blocks) and (blocks, n), with blocks of `plan.k_block` along k: float32
    values, or uint8 codes for MX. The matrices keep their codes.
    """
    stored = exact.opaque(stored)
    x2_axis = -1 if plan.transpose_x2 else -2
    x2_scale = _line_scales(plan, plan.x2, stored.x2_scale, plan.n, x2_axis)
    bias = None if stored.bias is None else exact.widen(stored.bias)
    if bias is not None and plan.zero_bias_only:
        # A traced bias cannot be refused, so what the chip would not take shows as NaN.
        bias = jnp.where(bias == 0, bias, exact.NAN)
    return Operands(
        stored.x1,
        stored.x2.T if plan.transpose_x2 else stored.x2,
        bias,
        _line_scales(plan, plan.x1, stored.x1_scale, plan.m, -1),
        None if x2_scale is None else x2_scale.T,
    )


def as_bytes(plan: Plan, loaded: Operands) -> Operands:
    """Gives narrow float codes as bytes, which XLA can pad and slice without widening them."""
    x2 = bytes_from_codes(loaded.x2.T).T if plan.transpose_x2 else bytes_from_codes(loaded.x2)
    return loaded._replace(x1=bytes_from_codes(loaded.x1), x2=x2)


def _line_scales(
    plan: Plan, side: Side, scale: jax.Array | None, lines: int, axis: int
) -> jax.Array | None:
    if scale is None:
        return None
    if side.scaling == "mx":
        scale = refuse_gradient(scale, "E8M0 scales have no gradient; use float32 block scales.")
        grid = blocks.unpair_scales(scale, axis, plan.k)
        return grid if axis == -1 else grid.T
    scale = unpack_scale(scale) if side.word else scale
    if side.scaling != "block":
        count = blocks.ceil_div(plan.k, plan.k_block) if plan.scheme == "block" else 1
        return jnp.broadcast_to(scale.reshape(scale.size, 1), (lines, count))
    block = side.block[0], blocks.ceil_div(side.block[1], plan.k_block)
    shape = lines, blocks.ceil_div(plan.k, plan.k_block)
    return blocks.expand(scale if axis == -1 else scale.T, block, shape)
