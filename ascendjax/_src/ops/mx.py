"""The MX scheme: each 32 values along k share a power-of-two scale.

Multiplying a code by its scale is exact, so one dense dot does the work, as long as no value or
product leaves float32's normal range. Where one might, the blocks are summed one by one instead.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.decode import element_values
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, FORMATS
from ascendjax._src.ops import dot
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.quantizer import MX_BLOCK

_LOWEST, _HIGHEST = -126, 127  # The exponents of normal float32 and bfloat16 values.


def accumulate(plan: Plan, loaded: Operands) -> jax.Array:
    """The float32 sum, right for every pair of E8M0 codes."""
    carrier = dot.carrier(plan)
    a, low1, high1 = _fold(loaded.x1, plan.x1.type, loaded.x1_scale, -1, carrier)
    if plan.transpose_x2:
        scale = None if loaded.x2_scale is None else loaded.x2_scale.T
        b, low2, high2 = _fold(loaded.x2.T, plan.x2.type, scale, -1, carrier)
        b = b.T
    else:
        b, low2, high2 = _fold(loaded.x2, plan.x2.type, loaded.x2_scale, -2, carrier)
    low = jnp.minimum(jnp.minimum(low1, low2), low1 + low2)
    # A sum of 32 products, each below 2**(high1 + high2 + 2), must not overflow either.
    high = jnp.maximum(jnp.maximum(high1, high2), high1 + high2 + 7)
    extreme = (low < _LOWEST) | (high > _HIGHEST)
    return _redo_by_blocks(plan, loaded, dot.float_dot(a, b), extreme)


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent` by two normal factors, so that only the result can leave the range."""
    exponent = jnp.clip(exponent, 2 * _LOWEST, 2 * _HIGHEST)
    half = exponent >> 1
    return exact.pin(exact.pin(x * exact.power_of_two(half)) * exact.power_of_two(exponent - half))


def _fold(
    x: jax.Array, name: str, scale: jax.Array | None, axis: int, carrier: type
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The scaled values, and bounds on the exponents of the nonzero ones."""
    if scale is None:
        return dot.carry(x, name, carrier), jnp.int32(0), jnp.int32(0)
    block = (1, MX_BLOCK) if axis == -1 else (MX_BLOCK, 1)
    codes = blocks.to_blocks(x, block)
    exponent = scale.astype(jnp.int32) - E8M0_BIAS
    factor = jnp.where(scale == E8M0_NAN, exact.NAN, exact.power_of_two(exponent))
    values = element_values(codes, name)
    folded = blocks.from_blocks((values * blocks.per_block(factor)).astype(carrier), x.shape)
    # All-zero blocks are common and have code 0, which must not count as extreme.
    counts = _any_nonzero(codes, name) & (scale != E8M0_NAN)
    # Wide floats have no useful bound, so scaled ones always go block by block.
    format = FORMATS.get(name)
    below, above = (format.min_exponent, format.max_exponent + 1) if format else (-512, 0)
    low = jnp.where(counts, exponent + below, _HIGHEST).min()
    high = jnp.where(counts, exponent + above, _LOWEST).max()
    return folded, low, high


def _any_nonzero(codes: jax.Array, name: str) -> jax.Array:
    """For each block, whether it holds anything but zeros."""
    format = FORMATS.get(name)
    if format is None:
        return (codes != 0).any(axis=(1, 3))
    has_minus_zero = name.startswith("float")
    magnitudes = codes.view(jnp.uint8) & (2 ** (format.bits - has_minus_zero) - 1)
    # A reduction down columns is not vectorised; a chain of ORs is.
    merged = functools.reduce(jnp.bitwise_or, jnp.unstack(magnitudes, axis=1))
    return merged.max(axis=-1) != 0


def _redo_by_blocks(
    plan: Plan, loaded: Operands, total: jax.Array, extreme: jax.Array
) -> jax.Array:
    """Replaces `total` if `extreme`. A loop with no trips costs less than a conditional."""
    x1, x2 = dot.pad_k(loaded.x1, loaded.x2, MX_BLOCK)
    count = x1.shape[1] // MX_BLOCK

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        a, b = dot.k_block_of(x1, x2, block, MX_BLOCK)
        term = dot.float_dot(element_values(a, plan.x1.type), element_values(b, plan.x2.type))
        exponent = jnp.int32(0)
        for scale, axis in ((loaded.x1_scale, 1), (loaded.x2_scale, 0)):
            if scale is not None:
                code = lax.dynamic_index_in_dim(scale, block, axis)
                exponent += code.astype(jnp.int32) - E8M0_BIAS
                term = jnp.where(code == E8M0_NAN, exact.NAN, term)
        return jnp.where(block == 0, 0, total) + times_power_of_two(term, exponent)

    return lax.fori_loop(0, jnp.where(extreme, count, 0), add_block, total)
