"""The MX scheme: each 32 values along k share a power-of-two scale.

Multiplying a code by its scale is exact, so one dense dot does the work, as long as no value or
product leaves float32's normal range. Where one might, the blocks are summed one by one instead.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.decode import element_values
from ascendjax._src.formats.rounding import look_up
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, FORMATS
from ascendjax._src.ops import dot
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.quantizer import MX_BLOCK

_LOWEST, _HIGHEST = -126, 127  # The exponents of normal float32 and bfloat16 values.


class _Folded(NamedTuple):
    """A matrix with its scales multiplied in.

    Attributes:
        values: in the carrier dtype.
        low, high: bounds on the exponents of the nonzero values.
        marked: whether a block's scale is too small to fold, as every all-zero block's is. The
            bounds leave such blocks out, and a nonzero value in one becomes NaN.
    """

    values: jax.Array
    low: jax.Array
    high: jax.Array
    marked: jax.Array


def accumulate(plan: Plan, loaded: Operands) -> jax.Array:
    """The float32 sum, right for every pair of E8M0 codes."""
    carrier = dot.carrier(plan)
    a = _fold(loaded.x1, plan.x1.type, loaded.x1_scale, -1, carrier)
    if plan.transpose_x2:
        scale = None if loaded.x2_scale is None else loaded.x2_scale.T
        b = _fold(loaded.x2.T, plan.x2.type, scale, -1, carrier)
        b = b._replace(values=dot.transposed(b.values))
    else:
        b = _fold(loaded.x2, plan.x2.type, loaded.x2_scale, -2, carrier)
    total = dot.float_dot(a.values, b.values)
    low = jnp.minimum(jnp.minimum(a.low, b.low), a.low + b.low)
    # A sum of 32 products, each below 2**(a.high + b.high + 2), must not overflow either.
    high = jnp.maximum(jnp.maximum(a.high, b.high), a.high + b.high + 7)
    # A NaN in x1 fills a row of the product, and one in x2 a column.
    lost = (a.marked & jnp.isnan(total[:, 0]).any()) | (b.marked & jnp.isnan(total[0]).any())
    return _redo_by_blocks(plan, loaded, total, (low < _LOWEST) | (high > _HIGHEST) | lost)


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent` by two normal factors, so that only the result can leave the range."""
    exponent = jnp.clip(exponent, 2 * _LOWEST, 2 * _HIGHEST)
    half = exponent >> 1
    return exact.pin(exact.pin(x * exact.power_of_two(half)) * exact.power_of_two(exponent - half))


def _fold(x: jax.Array, name: str, scale: jax.Array | None, axis: int, carrier: type) -> _Folded:
    if scale is None:
        return _Folded(dot.carry(x, name, carrier), jnp.int32(0), jnp.int32(0), jnp.bool(False))
    # Wide floats have no useful bound, so scaled ones always go block by block.
    format = FORMATS.get(name)
    below, above = (format.min_exponent, format.max_exponent + 1) if format else (-512, 0)
    least = min(_LOWEST - below + E8M0_BIAS, E8M0_NAN)  # The least code that can be folded.
    factors = np.zeros(256, np.float32)
    factors[least:E8M0_NAN] = 2.0 ** (np.arange(least, E8M0_NAN) - E8M0_BIAS)
    factors[E8M0_NAN] = exact.NAN
    factor = blocks.per_block(look_up(factors, scale))
    block = (1, MX_BLOCK) if axis == -1 else (MX_BLOCK, 1)
    values = element_values(blocks.to_blocks(x, block), name)
    folded = jnp.where((factor == 0) & (values != 0), exact.NAN, values * factor)
    return _Folded(
        blocks.from_blocks(dot.narrow(folded, carrier), x.shape),
        jnp.where(scale < least, E8M0_NAN, scale).min().astype(jnp.int32) - E8M0_BIAS + below,
        jnp.where(scale == E8M0_NAN, 0, scale).max().astype(jnp.int32) - E8M0_BIAS + above,
        scale.min() < least,
    )


def _redo_by_blocks(
    plan: Plan, loaded: Operands, total: jax.Array, extreme: jax.Array
) -> jax.Array:
    """Replaces `total` if `extreme`. A loop with no trips costs less than a conditional."""
    tail, count = (0, -plan.k % MX_BLOCK), blocks.ceil_div(plan.k, MX_BLOCK)
    x1, x2 = jnp.pad(loaded.x1, ((0, 0), tail)), jnp.pad(loaded.x2, (tail, (0, 0)))
    # In the stored order, or even a loop with no trips has x2 copied.
    x2, k_axis = (x2.T, 1) if plan.transpose_x2 else (x2, 0)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        a, b = (
            element_values(lax.dynamic_slice_in_dim(x, block * MX_BLOCK, MX_BLOCK, axis), side.type)
            for x, axis, side in ((x1, 1, plan.x1), (x2, k_axis, plan.x2))
        )
        term = dot.float_dot(a, b.T if plan.transpose_x2 else b)
        exponent = jnp.int32(0)
        for scale, axis in ((loaded.x1_scale, 1), (loaded.x2_scale, 0)):
            if scale is not None:
                code = lax.dynamic_index_in_dim(scale, block, axis)
                exponent += code.astype(jnp.int32) - E8M0_BIAS
                term = jnp.where(code == E8M0_NAN, exact.NAN, term)
        return jnp.where(block == 0, 0, total) + times_power_of_two(term, exponent)

    return lax.fori_loop(0, jnp.where(extreme, count, 0), add_block, total)
