"""Products of a few rows with a large quantized weight, as in decoding.

The time then goes into turning codes into floats. Done whole, that writes a float32 copy of the
weight to memory and reads it back. So it is done one strip at a time, which stays in cache.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.codecs import bytes_from_codes, element_values
from ascendjax._src.formats.table import FORMATS, FOUR_BIT
from ascendjax._src.kernels import host
from ascendjax._src.kernels.floats import EXACT_INT8_TERMS, float_dot, zeros_like_result
from ascendjax._src.quantization.operand import JaxOperand
from ascendjax._src.quantization.tiling import ceil_div

MOST_ROWS = 16
LEAST_WEIGHTS = 2**20
STRIP_ELEMENTS = 2**17  # Half a megabyte of float32.


def applies(x1: JaxOperand, x2: JaxOperand) -> bool:
    """Whether strips are faster than one dot."""
    is_large = x2.element_type in FORMATS and x2.codes.size >= LEAST_WEIGHTS
    return is_large and x1.lines <= MOST_ROWS and host.is_cpu()


def product(
    left: jax.Array, x2: JaxOperand, values_of: Callable[[JaxOperand], jax.Array]
) -> jax.Array:
    """`left @ x2` in float32, where `values_of` gives the float32 values of a strip of x2."""
    if x2.k_axis == -1:
        return _over_strips_of_lines(
            lambda strip: _strip_times(values_of(strip), left), left, x2, jnp.float32
        )

    def add(total: jax.Array, top: jax.Array | int, strip: JaxOperand) -> jax.Array:
        return total + _times_strip(left, top, values_of(strip))

    return _over_strips(add, _zeros((len(left), x2.lines), left, x2), x2, _height(x2))


def integer_product(x1: JaxOperand, x2: JaxOperand) -> jax.Array:
    """`x1 @ x2` of integer codes in int32, from float32 dots that are short enough to be exact."""
    left = code_values(x1)

    def lines(strip: JaxOperand) -> jax.Array:
        right = code_values(strip)
        runs = [slice(top, top + EXACT_INT8_TERMS) for top in range(0, x1.k, EXACT_INT8_TERMS)]
        sums = [_strip_times(right[:, run], left[:, run]).astype(jnp.int32) for run in runs]
        return sum(sums[1:], sums[0])

    def add(total: jax.Array, top: jax.Array | int, strip: JaxOperand) -> jax.Array:
        return total + _times_strip(left, top, code_values(strip)).astype(jnp.int32)

    if x2.k_axis == -1:
        return _over_strips_of_lines(lines, left, x2, jnp.int32)
    start = _zeros((x1.lines, x2.lines), left, x2).astype(jnp.int32)
    return _over_strips(add, start, x2, min(_height(x2), EXACT_INT8_TERMS))


def per_block_product(x1: JaxOperand, x2: JaxOperand, width: int) -> jax.Array:
    """The per-block sum over ascending k-blocks of this width. Each operation rounds by itself."""
    left, count = code_values(x1), ceil_div(x1.k, width)
    row_scales = jnp.ones((x1.lines, count), jnp.float32) if x1.scale is None else x1.scale
    column_scales = x2.k_first().scale
    column_scales = jnp.ones((count, 1), jnp.float32) if column_scales is None else column_scales
    scales = exact.split_scale(row_scales.T[:, :, None]), exact.split_scale(column_scales[:, None])

    def add_block(total: jax.Array, product: jax.Array, block: jax.Array | int) -> jax.Array:
        rows, columns = jax.tree.map(lambda x: x[block], scales)
        return total + exact.times_scales(product, rows, columns, exact.pin)

    def add(total: jax.Array, top: jax.Array | int, strip: JaxOperand) -> jax.Array:
        return add_block(total, _times_strip(left, top, code_values(strip)), top // width)

    start = _zeros((x1.lines, x2.lines), x1, x2)
    if x2.k_axis == -2:
        return _over_strips(add, start, x2, width)

    def in_blocks(x: jax.Array) -> jax.Array:
        """From (lines, k) to (k-blocks, lines, width)."""
        return jnp.pad(x, ((0, 0), (0, -x1.k % width))).reshape(len(x), count, width).swapaxes(0, 1)

    def products_of(strip: JaxOperand) -> jax.Array:
        right = element_values(in_blocks(strip.codes), strip.element_type)
        return jax.vmap(_strip_times)(right, in_blocks(left)).swapaxes(0, 1)

    # With few rows, the products of all k-blocks are small beside the weight.
    products = _over_strips_of_lines(
        products_of, left, x2, jnp.float32, (count, x1.lines)
    ).swapaxes(0, 1)
    return lax.fori_loop(0, count, lambda i, total: add_block(total, products[i], i), start)


def code_values(x: JaxOperand) -> jax.Array:
    """The float32 values of the codes, before any scale."""
    return element_values(x.codes, x.element_type)


def _times_strip(left: jax.Array, top: jax.Array | int, strip: jax.Array) -> jax.Array:
    """The product with a (k, n) strip that starts at this k."""
    along_k = lax.dynamic_slice_in_dim(left, top, len(strip), axis=1)
    return float_dot(_at_least_two_rows(along_k), strip)[: len(left)]


def _strip_times(strip: jax.Array, left: jax.Array) -> jax.Array:
    """The transposed product with an (n, k) strip."""
    return float_dot(strip, _at_least_two_rows(left).T)[:, : len(left)]


def _at_least_two_rows(left: jax.Array) -> jax.Array:
    """JAX 0.12 takes up to six times as long for a single row as for two."""
    return jnp.pad(left, ((0, 1), (0, 0))) if len(left) == 1 else left


def _over_strips_of_lines(
    multiply: Callable[[JaxOperand], jax.Array],
    left: jax.Array,
    x2: JaxOperand,
    dtype: type,
    shape_of_line: tuple[int, ...] | None = None,
) -> jax.Array:
    """For x2 stored (n, k). `multiply` gives a strip's lines first; the result has them last."""

    def write(output: jax.Array, top: jax.Array | int, strip: JaxOperand) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(output, multiply(strip), top, 0)

    start = _zeros((x2.lines, *(shape_of_line or (len(left),))), left, x2).astype(dtype)
    return _over_strips(write, start, x2, _height(x2)).T


def _height(x2: JaxOperand) -> int:
    """How many stored rows make a strip. Along k, they are whole blocks."""
    height = max(STRIP_ELEMENTS // x2.codes.shape[1], 1)
    block = _rows_per_scale(x2) or 1
    return ceil_div(height, block) * block


def _rows_per_scale(x2: JaxOperand) -> int | None:
    """How many stored rows share a row of scales; None if all do."""
    if x2.k_axis == -1:
        return 1
    return x2.tiling.block[1] if x2.tiling else None


def _over_strips(
    step: Callable[[jax.Array, jax.Array | int, JaxOperand], jax.Array],
    start: jax.Array,
    x2: JaxOperand,
    height: int,
) -> jax.Array:
    """Folds `step(so far, a strip's first stored row, the strip)` over x2, from the top."""
    whole_strips, rest = divmod(len(x2.codes), height)

    def next_strip(index: jax.Array, state: jax.Array) -> jax.Array:
        # XLA (JAX 0.10) moves work that does not depend on the index out of a loop, and would
        # copy the whole weight to view it as bytes. The barrier ties the weight to the index.
        weight, _ = lax.optimization_barrier((x2, index))
        return step(state, index * height, _strip(weight, index * height, height))

    state = lax.fori_loop(0, whole_strips, next_strip, start) if whole_strips else start
    top = whole_strips * height
    return step(state, top, _strip(x2, top, rest)) if rest else state


def _strip(x2: JaxOperand, top: jax.Array | int, height: int) -> JaxOperand:
    strip, rows = _strip_of_codes(x2, top, height), _rows_per_scale(x2)
    if rows is None:
        return strip
    scale, zero_point = jax.tree.map(
        lambda grid: lax.dynamic_slice_in_dim(grid, top // rows, ceil_div(height, rows)),
        (x2.scale, x2.zero_point),
    )
    return dataclasses.replace(strip, scale=scale, zero_point=zero_point)


def _strip_of_codes(x2: JaxOperand, top: jax.Array | int, height: int) -> JaxOperand:
    """x2 with some stored rows of its codes, one in each byte."""
    width = x2.codes.shape[1]
    if x2.codes.dtype.name not in FOUR_BIT or width % 2:
        codes = lax.dynamic_slice_in_dim(x2.as_bytes().codes, top, height)
        return dataclasses.replace(x2, codes=codes)
    byte = jnp.int8 if x2.is_integer else jnp.uint8

    def unpack(packed: jax.Array) -> jax.Array:
        pairs = lax.dynamic_slice_in_dim(packed.reshape(-1, width // 2, 2), top, height)
        return pairs.astype(byte) if x2.is_integer else bytes_from_codes(pairs)

    def never(packed: jax.Array) -> jax.Array:
        return jnp.zeros_like(packed, byte, shape=(height, width // 2, 2))

    # XLA (JAX 0.10 and 0.12) holds two such codes in a byte. It unpacks them five times as fast if
    # each pair is an axis, and the conditional keeps that axis from being fused away.
    codes = lax.cond(exact.opaque(jnp.bool(True)), unpack, never, x2.codes).reshape(height, width)
    element_type = "int8" if x2.is_integer else x2.element_type
    return dataclasses.replace(x2, codes=codes, element_type=element_type)


def _zeros(shape: tuple[int, ...], *operands: jax.Array | JaxOperand) -> jax.Array:
    return zeros_like_result(shape, *jax.tree.leaves(operands))
