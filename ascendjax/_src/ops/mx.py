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
from ascendjax._src.formats.decode import bytes_from_codes, element_values
from ascendjax._src.formats.rounding import look_up
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, FORMATS
from ascendjax._src.ops import dot
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.load import as_bytes
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.steps import finish
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.quantizer import MX_BLOCK

_LOWEST, _HIGHEST = -126, 127  # The exponents of normal float32 and bfloat16 values.
_ROWS = 128  # How many are summed block by block at a time.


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


def partial(plan: Plan, loaded: Operands) -> jax.Array:
    """The sum after the plan's steps, right for every pair of E8M0 codes."""
    x1, x2, _, s1, s2 = as_bytes(plan, loaded)
    carrier = dot.carrier(plan)
    a = _fold(x1, plan.x1.type, s1, -1, carrier)
    if plan.transpose_x2:
        b = _fold(x2.T, plan.x2.type, None if s2 is None else s2.T, -1, carrier)
        b = b._replace(values=dot.transposed(b.values))
    else:
        b = _fold(x2, plan.x2.type, s2, -2, carrier)
    y = dot.float_dot(a.values, b.values)
    low = jnp.minimum(jnp.minimum(a.low, b.low), a.low + b.low)
    # A sum of 32 products, each below 2**(a.high + b.high + 2), must not overflow either.
    high = jnp.maximum(jnp.maximum(a.high, b.high), a.high + b.high + 7)
    # A NaN in x1 fills a row of the product, and one in x2 a column.
    lost = (a.marked & jnp.isnan(y[:, 0]).any()) | (b.marked & jnp.isnan(y[0]).any())
    y = _redo_by_blocks(plan, loaded, y, (low < _LOWEST) | (high > _HIGHEST) | lost)
    # After a loop, only another loop may overwrite y. XLA must not know that it has one trip.
    return lax.fori_loop(0, exact.opaque(jnp.int32(1)), lambda _, y: finish(plan, y, loaded), y)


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


def _redo_by_blocks(plan: Plan, loaded: Operands, y: jax.Array, extreme: jax.Array) -> jax.Array:
    """Replaces `y` if `extreme`. A loop with no trips costs less than a conditional."""
    rows = min(plan.m, _ROWS)
    stored = loaded.x1, loaded.x2.T if plan.transpose_x2 else loaded.x2

    def redo_rows(index: jax.Array, y: jax.Array) -> jax.Array:
        top = jnp.minimum(index * rows, plan.m - rows)  # The last rows may be done twice.
        # Tied to the index, or XLA would copy the matrices even for a loop with no trips.
        x1, x2 = map(bytes_from_codes, lax.optimization_barrier((stored, index))[0])
        x1, s1 = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, top, rows), (x1, loaded.x1_scale)
        )
        part = Operands(x1, x2.T if plan.transpose_x2 else x2, None, s1, loaded.x2_scale)
        return lax.dynamic_update_slice_in_dim(y, _sum_blocks(plan, part), top, 0)

    trips = jnp.where(extreme, jnp.int32(blocks.ceil_div(plan.m, rows)), 0)
    return lax.fori_loop(0, trips, redo_rows, y)


def _sum_blocks(plan: Plan, part: Operands) -> jax.Array:
    tail = 0, -plan.k % MX_BLOCK
    x1, x2 = jnp.pad(part.x1, ((0, 0), tail)), jnp.pad(part.x2, (tail, (0, 0)))

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        a = lax.dynamic_slice_in_dim(x1, block * MX_BLOCK, MX_BLOCK, 1)
        b = lax.dynamic_slice_in_dim(x2, block * MX_BLOCK, MX_BLOCK, 0)
        term = dot.float_dot(element_values(a, plan.x1.type), element_values(b, plan.x2.type))
        exponent = jnp.int32(0)
        for scale, axis in ((part.x1_scale, 1), (part.x2_scale, 0)):
            if scale is not None:
                code = lax.dynamic_index_in_dim(scale, block, axis)
                exponent += code.astype(jnp.int32) - E8M0_BIAS
                term = jnp.where(code == E8M0_NAN, exact.NAN, term)
        return total + times_power_of_two(term, exponent)

    start = dot.zeros_like_result((len(x1), plan.n), *jax.tree.leaves(part))
    return lax.fori_loop(0, len(x2) // MX_BLOCK, add_block, start)
