"""Multiplies one row by a large quantized weight, in a single pass over its codes.

The pass decodes, multiplies and adds a few products at a time, so the weight's values are never
written to memory. A second pass adds these short sums.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.table import FOUR_BIT
from ascendjax._src.kernels.floats import code_values, zeros_like_result
from ascendjax._src.quantization.operand import JaxOperand, Operand

# The length of a short sum. XLA (JAX 0.10 and 0.12) takes twice as long for most longer ones, but
# not for FP8 codes that are adjacent in memory.
_TERMS, _ADJACENT_FP8_TERMS = 8, 32


def applies(left: jax.Array, width: int) -> bool:
    """Returns whether `left` is one row, and the pass can divide its k into blocks of `width`."""
    rows, k = left.shape
    return rows == 1 and k % width == 0 and width % _TERMS == 0


def block_products(
    left: jax.Array,
    x2: JaxOperand,
    width: int,
    values_of: Callable[[JaxOperand], jax.Array] = code_values,
) -> jax.Array:
    """Returns the product of each block of `width` along k, with shape (k-blocks, 1, n).

    `values_of` gives the float32 values of x2, whose columns it may get in another order.
    """
    n, blocks = x2.lines, x2.k // width
    if x2.k_axis == -1:
        is_fp8 = x2.element_type.startswith("float8")
        terms = _ADJACENT_FP8_TERMS if is_fp8 and width % _ADJACENT_FP8_TERMS == 0 else _TERMS
        row = left.reshape(1, -1, terms)
        sums = _short_sums(lambda: values_of(x2).reshape(n, -1, terms) * row, 2)
        sums = sums.reshape(n, blocks, -1)
        totals = _short_sums(lambda: sums, 2) if 1 < width // terms <= _TERMS else sums.sum(axis=2)
        return totals.T[:, None]
    # XLA vectorises the pass only if each half of a byte has its own run of columns.
    halves = 2 if x2.codes.dtype.name in FOUR_BIT and n % 2 == 0 else 1

    def products() -> jax.Array:
        right = values_of(_even_columns_first(x2) if halves == 2 else x2)
        return right.reshape(-1, _TERMS, halves, n // halves) * left.reshape(-1, _TERMS, 1, 1)

    totals = _short_sums(products, 1).reshape(blocks, -1, halves, n // halves).sum(axis=1)
    return totals.mT.reshape(blocks, 1, n)


def sum_in_order(terms: jax.Array) -> jax.Array:
    """Adds along the first axis in ascending order, starting from +0."""
    start = zeros_like_result(terms.shape[1:], terms)
    return lax.scan(lambda total, term: (total + term, None), start, terms, unroll=8)[0]


def _short_sums(products: Callable[[], jax.Array], axis: int) -> jax.Array:
    """Sums `products()` along an axis, in the loop that computes them."""

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        # This rounding changes nothing. XLA (JAX 0.10 and 0.12) hands a plain sum to a library,
        # which is ten times slower here, because the products must first be stored.
        return lax.reduce_precision(a + b, exponent_bits=8, mantissa_bits=23)

    return exact.compute_unfused(lambda: lax.reduce(products(), np.float32(0), add, (axis,)))


def _even_columns_first(x2: JaxOperand) -> JaxOperand:
    """Unpacks a 4-bit (k, n) weight into bytes, with the even columns before the odd ones."""
    byte = jnp.int8 if x2.is_integer else jnp.uint8
    pairs = lax.bitcast_convert_type(x2.codes.reshape(x2.k, 1, -1, 2), byte)
    codes = (pairs << (4 - 4 * lax.broadcasted_iota(byte, (1, 2, 1), 1))) >> 4
    scale, zero_point = jax.tree.map(
        lambda grid: jnp.concatenate([grid[:, 0::2], grid[:, 1::2]], axis=1),
        (x2.scale, x2.zero_point),
    )
    element_type = "int8" if x2.is_integer else x2.element_type
    return Operand(codes.reshape(x2.k, -1), scale, element_type, x2.tiling, -2, zero_point)
