"""The MX scheme: each 32 values along k share a power-of-two scale.

Multiplying a code by its scale is exact, so one dense dot does the work, as long as no value or
product leaves float32's normal range. Where one might, the blocks are summed one by one instead.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.codecs import element_values, look_up
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, FORMATS
from ascendjax._src.kernels import dot, few_rows
from ascendjax._src.kernels.floats import float_dot
from ascendjax._src.quantization import tiling
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import MX, MX_BLOCK

_LOWEST, _HIGHEST = -126, 127  # The exponents of normal float32 and bfloat16 values.
# A sum of 32 products of values below 2**60 cannot overflow.
_HIGHEST_FOLDED = 60
_SMALL_OUTPUT = 2**18  # A second buffer of this many elements costs less than compiling a loop.
_ROWS = 128  # How many are summed block by block at a time.


def product(
    x1: Operand[jax.Array], x2: Operand[jax.Array], bias: jax.Array | None, finish: dot.Finish
) -> jax.Array:
    """The finished sum, right for every pair of E8M0 codes."""
    if few_rows.applies(x1, x2):
        y = few_rows.product(_fold(x1, jnp.float32), x2, lambda strip: _fold(strip, jnp.float32))
    else:
        dtype = dot.dot_dtype(x1, x2)
        a, b = _fold(x1, dtype), _fold(x2, dtype)
        y = float_dot(a, dot.transposed(b) if x2.k_axis == -1 else b)
    may_underflow = _lowest_exponent(x1) + _lowest_exponent(x2) < _LOWEST
    # A NaN in x1 fills a row of the product, and one in x2 a column.
    has_nan = jnp.isnan(jnp.concatenate([y[:, 0], y[0]])).any()
    y = _redo_by_blocks(x1, x2, y, may_underflow | has_nan)
    # For a plain pass over a loop's result, XLA (JAX 0.10) allocates a second (m, n) buffer, while
    # a loop updates it in place. So the steps run in a loop whose one trip XLA cannot see.
    if y.size <= _SMALL_OUTPUT:
        return finish(y, bias)
    one_trip = exact.opaque(jnp.int32(1))
    return lax.fori_loop(0, one_trip, lambda _, y: finish(y, bias), y)


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent` by two normal factors, so that only the result can leave the range."""
    exponent = jnp.clip(exponent, 2 * _LOWEST, 2 * _HIGHEST)
    half = exponent >> 1
    return exact.pin(exact.pin(x * exact.power_of_two(half)) * exact.power_of_two(exponent - half))


def _foldable_codes(x: Operand[jax.Array]) -> range:
    """The scale codes under which every value of x's format is normal, and at most 2**60."""
    format = FORMATS.get(x.element_type)
    if format is None:  # Wide floats have no useful bound, so scaled ones always go block by block.
        return range(0)
    least = _LOWEST - format.min_exponent + E8M0_BIAS
    return range(least, _HIGHEST_FOLDED - format.max_exponent + E8M0_BIAS)


def _fold(x: Operand[jax.Array], dtype: type) -> jax.Array:
    """The values with their scales multiplied in. One that cannot be folded becomes NaN.

    A zero stays zero under any scale, so the common all-zero block, whose code is 0, is folded.
    """
    x = x.as_bytes()
    if x.scale is None:
        return dot.to_dot_dtype(x.codes, x.element_type, dtype)
    codes = np.array(_foldable_codes(x), int)
    factors = np.zeros(256, np.float32)
    factors[codes] = 2.0 ** (codes - E8M0_BIAS)
    factors[E8M0_NAN] = exact.NAN
    factor = tiling.per_block(look_up(factors, x.scale))
    values = element_values(x.codes, x.element_type)
    values = tiling.to_blocks(values, MX.block_in(x.codes.shape, x.k_axis))
    folded = jnp.where((factor == 0) & (values != 0), exact.NAN, values * factor)
    return tiling.from_blocks(dot.drop_zero_bits(folded, dtype), x.codes.shape)


def _lowest_exponent(x: Operand[jax.Array]) -> jax.Array | int:
    """A bound on the exponents of the folded values that are neither zero nor NaN."""
    foldable = _foldable_codes(x)
    if x.scale is None or not foldable:
        return 0
    # In uint8, the codes below the least foldable one wrap around to the top.
    above_least = (x.scale - np.uint8(foldable.start)).min()
    return _LOWEST + above_least.astype(jnp.int32)


def _redo_by_blocks(
    x1: Operand[jax.Array], x2: Operand[jax.Array], y: jax.Array, extreme: jax.Array
) -> jax.Array:
    """Replaces `y` if `extreme`. A loop with no trips costs 10% less than a conditional.

    It is one flat loop over tiles of rows and their k-blocks, as every layer has to compile it.
    """
    m, count = x1.lines, tiling.ceil_div(x1.k, MX_BLOCK)
    rows, width = min(m, _ROWS), min(x1.k, MX_BLOCK)

    def add_block(trip: jax.Array, y: jax.Array) -> jax.Array:
        tile, block = (jnp.int32(0), trip) if rows == m else (trip // count, trip % count)
        top = jnp.minimum(tile * rows, m - rows)  # The last rows may be done twice.
        # XLA (JAX 0.10) moves work that does not depend on the index out of a loop, and would
        # copy both matrices even when there are no trips. The barrier ties them to the index.
        (left, right), _ = lax.optimization_barrier(((x1, x2), trip))
        left = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, top, rows), left.as_bytes())
        (a, a_code), (b, b_code) = (_k_block(x, block, width) for x in (left, right.as_bytes()))
        if x2.k_axis == -1:
            b, b_code = b.T, b_code.T
        term = jnp.where(jnp.maximum(a_code, b_code) == E8M0_NAN, exact.NAN, float_dot(a, b))
        term = times_power_of_two(term, a_code + b_code - 2 * E8M0_BIAS)
        total = jnp.where(block == 0, 0, lax.dynamic_slice_in_dim(y, top, rows))
        return lax.dynamic_update_slice_in_dim(y, total + term, top, 0)

    trips = jnp.where(extreme, jnp.int32(tiling.ceil_div(m, rows) * count), 0)
    return lax.fori_loop(jnp.int32(0), trips, add_block, y)


def _k_block(x: Operand[jax.Array], block: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """One block's float32 values, and its int32 scale codes, as x is stored."""
    axis = 2 + x.k_axis
    codes = x.codes
    if x.k % width:
        padding = [(0, -x.k % width if i == axis else 0) for i in range(2)]
        codes = jnp.pad(codes, padding)
    values = element_values(
        lax.dynamic_slice_in_dim(codes, block * width, width, axis), x.element_type
    )
    if x.scale is None:
        return values, jnp.full((1, 1), E8M0_BIAS, jnp.int32)
    return values, lax.dynamic_slice_in_dim(x.scale, block, 1, axis).astype(jnp.int32)
