"""The MX scheme: each 32 values along k share a power-of-two scale.

Multiplying a code by its scale is exact, so the scales are folded (multiplied) into the values
and one dense dot is enough. This holds while no value or product leaves the normal range of
float32. If one might, the blocks are summed one by one instead.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.codecs import element_values, look_up
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, FORMATS
from ascendjax._src.kernels import dot, few_rows, one_row
from ascendjax._src.kernels.floats import code_values, drop_zero_bits, float_dot
from ascendjax._src.quantization import tiling
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import MX, MX_BLOCK

_MIN_EXPONENT, _MAX_EXPONENT = -126, 127  # Of normal float32 and bfloat16 values.
# A sum of 32 products of values below 2**60 cannot overflow.
_MAX_FOLDED_EXPONENT = 60
_SMALL_OUTPUT = 2**18  # A second buffer of this many elements costs less than compiling a loop.
_ROWS_PER_TILE = 128  # The block-by-block sum handles this many rows at a time.
_slice = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)


def product(
    x1: Operand[jax.Array], x2: Operand[jax.Array], bias: jax.Array | None, finish: dot.Finish
) -> jax.Array:
    """Returns the sum with `finish` applied. It is correct for every pair of E8M0 codes."""
    dtype, left = dot.dot_dtype(x1, x2), code_values(x1)
    are_mx = all(x.scale is not None for x in (x1, x2))
    if are_mx and few_rows.applies(x1, x2) and one_row.applies(left, MX_BLOCK):
        products = one_row.block_products(left, x2, MX_BLOCK)
        a_code, b_code = x1.scale, x2.k_first().scale
        assert a_code is not None and b_code is not None
        a_code, b_code = a_code.T[:, :, None], b_code[:, None]
        return finish(one_row.sum_in_order(_times_scales(products, a_code, b_code)), bias)
    if few_rows.applies(x1, x2):
        fold = functools.partial(_fold_scales, dtype=jnp.float32)
        y = few_rows.product(fold(x1), x2, fold, dtype)
    else:
        a, b = _fold_scales(x1, dtype), _fold_scales(x2, dtype)
        y = float_dot(a, dot.transposed(b) if x2.k_axis == -1 else b)
    may_underflow = _lowest_exponent(x1) + _lowest_exponent(x2) < _MIN_EXPONENT
    # A NaN in x1 fills a row of the product, and one in x2 a column.
    has_nan = jnp.isnan(jnp.concatenate([y[:, 0], y[0]])).any()
    y = _recompute_by_blocks(x1, x2, y, may_underflow | has_nan)
    # For a plain pass over a loop's result, XLA (JAX 0.10) allocates a second (m, n) buffer, while
    # a loop updates it in place. So the steps run in a loop of length 1, hidden from XLA.
    if y.size <= _SMALL_OUTPUT:
        return finish(y, bias)
    one_iteration = exact.opaque(jnp.int32(1))
    return lax.fori_loop(0, one_iteration, lambda _, y: finish(y, bias), y)


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """Returns `x * 2**exponent`, by two normal factors: only the result can leave the range."""
    exponent = jnp.minimum(jnp.maximum(exponent, 2 * _MIN_EXPONENT), 2 * _MAX_EXPONENT)
    half = exponent >> 1
    return exact.pin(exact.pin(x * exact.power_of_two(half)) * exact.power_of_two(exponent - half))


def _times_scales(product: jax.Array, a_code: jax.Array, b_code: jax.Array) -> jax.Array:
    """Returns the product of a block times its two E8M0 scales."""
    a_code, b_code = a_code.astype(jnp.int32), b_code.astype(jnp.int32)
    product = exact.where(jnp.maximum(a_code, b_code) == E8M0_NAN, exact.NAN, product)
    return times_power_of_two(product, a_code + b_code - 2 * E8M0_BIAS)


def _foldable_codes(x: Operand[jax.Array]) -> range:
    """Returns the scale codes for which every value of x's format is normal and at most 2**60."""
    format = FORMATS.get(x.element_type)
    if format is None:  # Wide floats have no useful bound, so scaled ones always go block by block.
        return range(0)
    first = _MIN_EXPONENT - format.min_exponent + E8M0_BIAS
    return range(first, _MAX_FOLDED_EXPONENT - format.max_exponent + E8M0_BIAS)


def _fold_scales(x: Operand[jax.Array], dtype: type) -> jax.Array:
    """Returns the values times their scales. A value that cannot be folded becomes NaN.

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
    folded = exact.where((factor == 0) & (values != 0), exact.NAN, values * factor)
    return tiling.from_blocks(drop_zero_bits(folded, dtype), x.codes.shape)


def _lowest_exponent(x: Operand[jax.Array]) -> jax.Array | int:
    """Returns a lower bound on the exponents of the folded values that are not zero or NaN."""
    foldable = _foldable_codes(x)
    if x.scale is None or not foldable:
        return 0
    # In uint8, the codes below the first foldable one wrap around to large values.
    above_minimum = (x.scale - np.uint8(foldable.start)).min()
    return _MIN_EXPONENT + above_minimum.astype(jnp.int32)


def _recompute_by_blocks(
    x1: Operand[jax.Array], x2: Operand[jax.Array], y: jax.Array, needed: jax.Array
) -> jax.Array:
    """Returns `y`, or if `needed`, the sum computed block by block.

    A loop with zero iterations costs 10% less than a conditional. It is a single loop over tiles of
    rows and their k-blocks, because every layer has to compile it.
    """
    m, count = x1.lines, tiling.ceil_div(x1.k, MX_BLOCK)
    rows, width = min(m, _ROWS_PER_TILE), min(x1.k, MX_BLOCK)

    def add_block(iteration: jax.Array, y: jax.Array) -> jax.Array:
        tile, block = (
            (jnp.int32(0), iteration) if rows == m else (iteration // count, iteration % count)
        )
        first_row = jnp.minimum(tile * rows, m - rows)  # The last rows may be repeated.
        # XLA (JAX 0.10) moves work that does not depend on the index out of a loop, and would
        # copy both matrices even for zero iterations. The barrier ties them to the index.
        (left, right), _ = lax.optimization_barrier(((x1, x2), iteration))
        left = jax.tree.map(lambda x: _slice(x, first_row, rows), left.as_bytes())
        (a, a_code), (b, b_code) = (_k_block(x, block, width) for x in (left, right.as_bytes()))
        if x2.k_axis == -1:
            b, b_code = b.T, b_code.T
        term = _times_scales(float_dot(a, b), a_code, b_code)
        total = exact.where(block == 0, 0, _slice(y, first_row, rows))
        return lax.dynamic_update_slice_in_dim(
            y, total + term, first_row, 0, allow_negative_indices=False
        )

    iterations = exact.where(needed, jnp.int32(tiling.ceil_div(m, rows) * count), 0)
    return lax.fori_loop(jnp.int32(0), iterations, add_block, y)


def _k_block(x: Operand[jax.Array], block: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Returns one block's float32 values and int32 scale codes, in the stored layout of x."""
    axis = 2 + x.k_axis
    codes = x.codes
    if x.k % width:
        padding = [(0, -x.k % width if i == axis else 0) for i in range(2)]
        codes = jnp.pad(codes, padding)
    values = element_values(_slice(codes, block * width, width, axis), x.element_type)
    if x.scale is None:
        return values, jnp.full((1, 1), E8M0_BIAS, jnp.int32)
    return values, _slice(x.scale, block, 1, axis).astype(jnp.int32)
