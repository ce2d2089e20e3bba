"""Multiplies a few rows by a large quantized weight, as in decoding.

Most of the time then goes into converting codes to floats. Converting the whole weight would write
a float32 copy to memory and read it back. So the weight is converted one strip at a time. A strip
is a range of stored rows that is small enough to stay in cache. A single row goes to `one_row`.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.codecs import bytes_from_codes, element_values
from ascendjax._src.formats.table import FORMATS, FOUR_BIT
from ascendjax._src.kernels import host, one_row
from ascendjax._src.kernels.floats import (
    code_values,
    drop_zero_bits,
    float_dot,
    float_dot_dtype,
    zeros_like_result,
)
from ascendjax._src.quantization.operand import JaxOperand
from ascendjax._src.quantization.tiling import ceil_div

_MAX_ROWS = 16
MIN_WEIGHT_SIZE = 2**20
STRIP_ELEMENTS = 2**20  # XLA does not share the work on a much smaller strip among cores.


def applies(x1: JaxOperand, x2: JaxOperand) -> bool:
    """Returns whether working in strips, or in one pass, is faster than a single dot."""
    is_large = x2.element_type in FORMATS and x2.codes.size >= MIN_WEIGHT_SIZE
    return is_large and x1.lines <= _MAX_ROWS and host.is_cpu()


def product(
    left: jax.Array, x2: JaxOperand, values_of: Callable[[JaxOperand], jax.Array], dtype: type
) -> jax.Array:
    """Returns `left @ x2` in float32.

    `values_of` gives the float32 values of a part of x2. They and `left` must be exact in `dtype`.
    """
    if one_row.applies(left, x2.k):
        return one_row.block_products(left, x2, x2.k, values_of)[0]
    if x2.k_axis == -1:  # In this layout, a bfloat16 dot is no faster.
        return _map_over_nk_strips(
            lambda strip: _dot_with_nk_strip(values_of(strip), left), left, x2
        )

    def add(total: jax.Array, first_row: jax.Array | int, strip: JaxOperand) -> jax.Array:
        return total + _dot_with_kn_strip(left, first_row, values_of(strip), dtype)

    return _loop_over_strips(add, _zeros((len(left), x2.lines), left, x2), x2, _strip_height(x2))


def integer_product(x1: JaxOperand, x2: JaxOperand) -> jax.Array:
    """Returns `x1 @ x2` for integer codes in int32, from float32 sums short enough to be exact."""
    left, x2, dtype = code_values(x1), _without_scales(x2), float_dot_dtype()
    largest_product = 2 ** sum(FORMATS[x.element_type].bits - 1 for x in (x1, x2))
    width = 2**24 // largest_product
    if x2.k <= width:
        return product(left, x2, code_values, dtype).astype(jnp.int32)
    if (products := _block_products(left, x2, width)) is not None:
        return products.astype(jnp.int32).sum(axis=0, dtype=jnp.int32)

    def add(total: jax.Array, first_row: jax.Array | int, strip: JaxOperand) -> jax.Array:
        term = _dot_with_kn_strip(left, first_row, code_values(strip), dtype)
        return total + term.astype(jnp.int32)

    start = _zeros((x1.lines, x2.lines), left, x2).astype(jnp.int32)
    return _loop_over_strips(add, start, x2, min(_strip_height(x2), width))


def per_block_product(x1: JaxOperand, x2: JaxOperand, width: int) -> jax.Array:
    """Returns the per-block sum over k-blocks of `width`, in order, rounding each operation."""
    left, count = code_values(x1), ceil_div(x1.k, width)
    row_scales = jnp.ones((x1.lines, count), jnp.float32) if x1.scale is None else x1.scale
    column_scales = x2.k_first().scale
    column_scales = jnp.ones((count, 1), jnp.float32) if column_scales is None else column_scales
    scales = exact.split_scale(row_scales.T[:, :, None]), exact.split_scale(column_scales[:, None])
    start, x2 = _zeros((x1.lines, x2.lines), x1, x2), _without_scales(x2)
    if (products := _block_products(left, x2, width)) is not None:
        return one_row.sum_in_order(exact.times_scales(products, *scales, exact.pin))

    def add(total: jax.Array, first_row: jax.Array | int, strip: JaxOperand) -> jax.Array:
        dtype = float_dot_dtype(x1.element_type)
        term = _dot_with_kn_strip(left, first_row, code_values(strip), dtype)
        rows, columns = jax.tree.map(lambda x: x[first_row // width], scales)
        return total + exact.times_scales(term, rows, columns, exact.pin)

    return _loop_over_strips(add, start, x2, width)


def _block_products(left: jax.Array, x2: JaxOperand, width: int) -> jax.Array | None:
    """Returns the product of the codes in each k-block, with shape (k-blocks, m, n).

    Returns None if strips along k are faster, as their products need not be stored.
    """
    if one_row.applies(left, width):
        return one_row.block_products(left, x2, width)
    if x2.k_axis == -2:
        return None
    count = ceil_div(x2.k, width)

    def in_blocks(x: jax.Array) -> jax.Array:
        """Reshapes (lines, k) to (k-blocks, lines, width)."""
        return jnp.pad(x, ((0, 0), (0, -x2.k % width))).reshape(len(x), count, width).swapaxes(0, 1)

    def products_of(strip: JaxOperand) -> jax.Array:
        right = element_values(in_blocks(strip.codes), strip.element_type)
        return jax.vmap(_dot_with_nk_strip)(right, in_blocks(left)).swapaxes(0, 1)

    return _map_over_nk_strips(products_of, left, x2, (count,)).swapaxes(0, 1)


def _dot_with_kn_strip(
    left: jax.Array, first_row: jax.Array | int, strip: jax.Array, dtype: type
) -> jax.Array:
    """Returns the product with a (k, n) strip that starts at k = `first_row`."""
    along_k = _at_least_two_rows(lax.dynamic_slice_in_dim(left, first_row, len(strip), axis=1))
    return float_dot(drop_zero_bits(along_k, dtype), drop_zero_bits(strip, dtype))[: len(left)]


def _dot_with_nk_strip(strip: jax.Array, left: jax.Array) -> jax.Array:
    """Returns the transposed product with an (n, k) strip."""
    return float_dot(strip, _at_least_two_rows(left).T)[:, : len(left)]


def _at_least_two_rows(left: jax.Array) -> jax.Array:
    """Pads a single row to two, because JAX 0.12 takes up to six times as long for one row."""
    return jnp.pad(left, ((0, 1), (0, 0))) if len(left) == 1 else left


def _map_over_nk_strips(
    multiply: Callable[[JaxOperand], jax.Array],
    left: jax.Array,
    x2: JaxOperand,
    blocks: tuple[int, ...] = (),
) -> jax.Array:
    """Applies `multiply` to each strip of an x2 that is stored as (n, k).

    `multiply` returns the strip's lines on its first axis. The result has them on its last axis.
    """

    def write(output: jax.Array, first_row: jax.Array | int, strip: JaxOperand) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(output, multiply(strip), first_row, 0)

    start = _zeros((x2.lines, *blocks, len(left)), left, x2)
    return _loop_over_strips(write, start, x2, _strip_height(x2)).T


def _strip_height(x2: JaxOperand) -> int:
    """Returns the number of stored rows in a strip. Along k, a strip holds whole blocks."""
    height = max(STRIP_ELEMENTS // x2.codes.shape[1], 1)
    block = _rows_per_scale(x2) or 1
    return ceil_div(height, block) * block


def _rows_per_scale(x2: JaxOperand) -> int | None:
    """Returns how many stored rows share a row of scales, or None if all of them do."""
    if x2.k_axis == -1:
        return 1
    return x2.tiling.block[1] if x2.tiling else None


def _loop_over_strips(
    step: Callable[[jax.Array, jax.Array | int, JaxOperand], jax.Array],
    start: jax.Array,
    x2: JaxOperand,
    height: int,
) -> jax.Array:
    """Calls `step(carry, first_row, strip)` for each strip of x2 in order; returns the carry."""
    whole_strips, remainder = divmod(len(x2.codes), height)

    def next_strip(index: jax.Array, state: jax.Array) -> jax.Array:
        # XLA (JAX 0.10) moves work that does not depend on the index out of a loop, and would
        # copy the whole weight to view it as bytes. The barrier ties the weight to the index.
        weight, _ = lax.optimization_barrier((x2, index))
        return step(state, index * height, _strip(weight, index * height, height))

    state = lax.fori_loop(0, whole_strips, next_strip, start) if whole_strips else start
    first_row = whole_strips * height
    return step(state, first_row, _strip(x2, first_row, remainder)) if remainder else state


def _strip(x2: JaxOperand, first_row: jax.Array | int, height: int) -> JaxOperand:
    strip, rows = strip_of_codes(x2, first_row, height), _rows_per_scale(x2)
    if rows is None:
        return strip
    scale, zero_point = jax.tree.map(
        lambda grid: lax.dynamic_slice_in_dim(grid, first_row // rows, ceil_div(height, rows)),
        (x2.scale, x2.zero_point),
    )
    return dataclasses.replace(strip, scale=scale, zero_point=zero_point)


def strip_of_codes(x2: JaxOperand, first_row: jax.Array | int, height: int) -> JaxOperand:
    """Returns x2 with only the codes of one strip, stored one to a byte."""
    width = x2.codes.shape[1]
    if x2.codes.dtype.name not in FOUR_BIT or width % 2:
        codes = lax.dynamic_slice_in_dim(x2.as_bytes().codes, first_row, height)
        return dataclasses.replace(x2, codes=codes)
    byte = jnp.int8 if x2.is_integer else jnp.uint8

    def unpack(packed: jax.Array) -> jax.Array:
        pairs = packed.reshape(len(packed), width // 2, 2)
        pairs = lax.dynamic_slice_in_dim(pairs, first_row, height)
        return pairs.astype(byte) if x2.is_integer else bytes_from_codes(pairs)

    def unused_branch(packed: jax.Array) -> jax.Array:
        return jnp.zeros_like(packed, byte, shape=(height, width // 2, 2))

    # XLA (JAX 0.10 and 0.12) holds two such codes in a byte. It unpacks them five times as fast if
    # each pair is an axis, and the conditional keeps that axis from being fused away.
    codes = lax.cond(exact.opaque(jnp.bool(True)), unpack, unused_branch, x2.codes).reshape(
        height, width
    )
    element_type = "int8" if x2.is_integer else x2.element_type
    return dataclasses.replace(x2, codes=codes, element_type=element_type)


def _without_scales(x2: JaxOperand) -> JaxOperand:
    return dataclasses.replace(x2, scale=None, zero_point=None, tiling=None)


def _zeros(shape: tuple[int, ...], *operands: jax.Array | JaxOperand) -> jax.Array:
    return zeros_like_result(shape, *jax.tree.leaves(operands))
