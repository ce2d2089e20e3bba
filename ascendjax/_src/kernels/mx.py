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
from ascendjax._src.kernels import dot
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import MX, MX_BLOCK

_LOWEST, _HIGHEST = -126, 127  # The exponents of normal float32 and bfloat16 values.
_ROWS = 128  # How many are summed block by block at a time.


class _Folded(NamedTuple):
    """A matrix with its scales multiplied in.

    Attributes:
        values: in the dot's dtype.
        low, high: bounds on the exponents of the nonzero values.
        marked: whether a block's scale is too small to fold, as every all-zero block's is. The
            bounds leave such blocks out, and a nonzero value in one becomes NaN.
    """

    values: jax.Array
    low: jax.Array
    high: jax.Array
    marked: jax.Array


def product(
    x1: Operand[jax.Array], x2: Operand[jax.Array], bias: jax.Array | None, finish: dot.Finish
) -> jax.Array:
    """The finished sum, right for every pair of E8M0 codes."""
    dtype = dot.dot_dtype(x1, x2)
    a, b = _fold(x1.as_bytes(), dtype), _fold(x2.as_bytes(), dtype)
    y = dot.float_dot(a.values, dot.transposed(b.values) if x2.k_axis == -1 else b.values)
    low = jnp.minimum(jnp.minimum(a.low, b.low), a.low + b.low)
    # A sum of 32 products, each below 2**(a.high + b.high + 2), must not overflow either.
    high = jnp.maximum(jnp.maximum(a.high, b.high), a.high + b.high + 7)
    # A NaN in x1 fills a row of the product, and one in x2 a column.
    lost = (a.marked & jnp.isnan(y[:, 0]).any()) | (b.marked & jnp.isnan(y[0]).any())
    y = _redo_by_blocks(x1, x2, y, (low < _LOWEST) | (high > _HIGHEST) | lost)
    # For a plain pass over a loop's result, XLA (JAX 0.10) allocates a second (m, n) buffer, while
    # a loop updates it in place. So the steps run in a loop whose one trip XLA cannot see.
    one_trip = exact.opaque(jnp.int32(1))
    return lax.fori_loop(0, one_trip, lambda _, y: finish(y, bias), y)


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent` by two normal factors, so that only the result can leave the range."""
    exponent = jnp.clip(exponent, 2 * _LOWEST, 2 * _HIGHEST)
    half = exponent >> 1
    return exact.pin(exact.pin(x * exact.power_of_two(half)) * exact.power_of_two(exponent - half))


def _fold(x: Operand[jax.Array], dtype: type) -> _Folded:
    scale = x.scale
    if scale is None:
        values = dot.to_dot_dtype(x.codes, x.element_type, dtype)
        return _Folded(values, jnp.int32(0), jnp.int32(0), jnp.bool(False))
    # Wide floats have no useful bound, so scaled ones always go block by block.
    format = FORMATS.get(x.element_type)
    below, above = (format.min_exponent, format.max_exponent + 1) if format else (-512, 0)
    least = min(_LOWEST - below + E8M0_BIAS, E8M0_NAN)  # The least code that can be folded.
    factors = np.zeros(256, np.float32)
    factors[least:E8M0_NAN] = 2.0 ** (np.arange(least, E8M0_NAN) - E8M0_BIAS)
    factors[E8M0_NAN] = exact.NAN
    factor = blocks.per_block(look_up(factors, scale))
    tiles = blocks.to_blocks(x.codes, MX.block_in(x.codes.shape, x.k_axis))
    values = element_values(tiles, x.element_type)
    folded = jnp.where((factor == 0) & (values != 0), exact.NAN, values * factor)
    return _Folded(
        blocks.from_blocks(dot.drop_zero_bits(folded, dtype), x.codes.shape),
        jnp.where(scale < least, E8M0_NAN, scale).min().astype(jnp.int32) - E8M0_BIAS + below,
        jnp.where(scale == E8M0_NAN, 0, scale).max().astype(jnp.int32) - E8M0_BIAS + above,
        scale.min() < least,
    )


def _redo_by_blocks(
    x1: Operand[jax.Array], x2: Operand[jax.Array], y: jax.Array, extreme: jax.Array
) -> jax.Array:
    """Replaces `y` if `extreme`. A loop with no trips costs 10% less than a conditional."""
    m = x1.lines
    rows = min(m, _ROWS)

    def redo_rows(index: jax.Array, y: jax.Array) -> jax.Array:
        top = jnp.minimum(index * rows, m - rows)  # The last rows may be done twice.
        # XLA (JAX 0.10) moves work that does not depend on the index out of a loop, and would
        # copy both matrices even when there are no trips. The barrier ties them to the index.
        (left, right), _ = lax.optimization_barrier(((x1, x2), index))
        left = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, top, rows), left.as_bytes())
        sums = _sum_blocks(left, right.as_bytes().k_first())
        return lax.dynamic_update_slice_in_dim(y, sums, top, 0)

    trips = jnp.where(extreme, jnp.int32(blocks.ceil_div(m, rows)), 0)
    return lax.fori_loop(0, trips, redo_rows, y)


def _sum_blocks(x1: Operand[jax.Array], x2: Operand[jax.Array]) -> jax.Array:
    tail = 0, -x1.k % MX_BLOCK
    left, right = jnp.pad(x1.codes, ((0, 0), tail)), jnp.pad(x2.codes, (tail, (0, 0)))

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        a = lax.dynamic_slice_in_dim(left, block * MX_BLOCK, MX_BLOCK, 1)
        b = lax.dynamic_slice_in_dim(right, block * MX_BLOCK, MX_BLOCK, 0)
        term = dot.float_dot(element_values(a, x1.element_type), element_values(b, x2.element_type))
        exponent = jnp.int32(0)
        for scale, axis in ((x1.scale, 1), (x2.scale, 0)):
            if scale is not None:
                code = lax.dynamic_index_in_dim(scale, block, axis)
                exponent += code.astype(jnp.int32) - E8M0_BIAS
                term = jnp.where(code == E8M0_NAN, exact.NAN, term)
        return total + times_power_of_two(term, exponent)

    start = dot.zeros_like_result((x1.lines, x2.lines), *jax.tree.leaves((x1, x2)))
    return lax.fori_loop(0, len(right) // MX_BLOCK, add_block, start)
