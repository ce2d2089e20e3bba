"""The per-block scheme: `y += (x1_b @ x2_b) * (x1_scale_b * x2_scale_b)` for ascending k-blocks.

One batched dot gives the products of a few k-blocks for one tile of the output, and one pass adds
them up while they are still in cache.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.kernels import dot, few_rows, host
from ascendjax._src.kernels.floats import EXACT_INT8_TERMS, zeros_like_result
from ascendjax._src.quantization.operand import Operand, common_k_block
from ascendjax._src.quantization.tiling import ceil_div

_Index = jax.Array | int
_Carry = TypeVar("_Carry")

_MAX_BLOCKS_PER_DOT = 8
# XLA shares a large tile among cores. If ranks keep those busy, one that fits in cache is faster.
_LARGE_TILE, _SMALL_TILE = (512, 512), (256, 256)
_MAX_SINGLE_TILE = 2**18  # An output of up to this many elements is computed as one tile.


def product(
    x1: Operand[jax.Array], x2: Operand[jax.Array], bias: jax.Array | None, finish: dot.Finish
) -> jax.Array:
    """Returns the sum with `finish` applied. Each multiplication and addition is rounded."""
    width = common_k_block(x1, x2)
    # Strips multiply in float32, which sums only a limited number of integer products exactly.
    if few_rows.applies(x1, x2) and width <= EXACT_INT8_TERMS:
        return finish(few_rows.per_block_product(x1, x2, width), bias)
    x1, x2 = x1.as_bytes(), x2.as_bytes()
    if x2.k_axis == -1 and x1.lines <= dot.SMALL_M:
        # Transposing x1 and the result costs less than transposing x2.
        transposed_product = _by_tiles(x2, x1.transposed(), None, lambda y, _: y)
        return finish(transposed_product.T, bias)
    return _by_tiles(x1, x2, bias, finish)


class _Partition(NamedTuple):
    """The division of an axis into the fewest equal parts, and the padding that this needs."""

    parts: int
    size: int
    padding: int


class _ColumnData(NamedTuple):
    """The bias and the scales of the columns that one iteration handles."""

    bias: jax.Array | None
    x2_scales: jax.Array


def _by_tiles(
    x1: Operand[jax.Array], x2: Operand[jax.Array], bias: jax.Array | None, finish: dot.Finish
) -> jax.Array:
    m, n, width, dtype = x1.lines, x2.lines, common_k_block(x1, x2), dot.dot_dtype(x1, x2)
    count = ceil_div(x1.k, width)
    tile = _SMALL_TILE if host.ranks_share_cores() else _LARGE_TILE
    tile_rows, tile_columns = (m, n) if m * n <= _MAX_SINGLE_TILE else tile
    rows, columns, depth = (
        _partition(m, tile_rows),
        _partition(n, tile_columns),
        _partition(count, _MAX_BLOCKS_PER_DOT),
    )
    zero = zeros_like_result((), *jax.tree.leaves((x1, x2, bias)))
    iterations = columns.parts * depth.parts

    left = exact.to_unsigned(dot.to_dot_dtype(x1.codes, x1.element_type, dtype))
    left = _batches(left, -1, rows, depth, width)
    # Each iteration decodes its own part of x2, in cache. With one, decode it here:
    # that compiles faster.
    right = dot.to_dot_dtype(x2.codes, x2.element_type, dtype) if iterations == 1 else x2.codes
    right = _batches(right, x2.k_axis, columns, depth, width)
    s1, s2 = x1.scale, x2.k_first().scale
    s1 = _batches(jnp.ones((m, count), jnp.float32) if s1 is None else s1, -1, rows, depth, 1)
    s2 = _batches(jnp.ones((count, n), jnp.float32) if s2 is None else s2, -2, columns, depth, 1)
    # Fused into the sum, the scales would be split again for each element of the output.
    scales = s1, s2
    s1, s2 = exact.compute_unfused(lambda: [jnp.stack(exact.split_scale(s), 2) for s in scales])
    if bias is not None:
        bias = jnp.pad(bias, (0, columns.padding)).reshape(-1, columns.size).repeat(depth.parts, 0)

    def fetch(iteration: _Index) -> _ColumnData:
        # If the iteration that uses these sliced them, XLA (JAX 0.10) would fuse the slices into
        # the sum and not vectorise it. So each iteration fetches them for the next one.
        return jax.tree.map(lambda x: x[iteration % iterations], _ColumnData(bias, s2))

    def add_batch(
        iteration: _Index, state: tuple[jax.Array, _ColumnData]
    ) -> tuple[jax.Array, _ColumnData]:
        output, fetched = state
        b = right[iteration].mT if x2.k_axis == -1 else right[iteration]
        b = dot.to_dot_dtype(b, x2.element_type, dtype)
        column, batch = iteration // depth.parts, iteration % depth.parts

        def add_to_tile(row: _Index, output: jax.Array) -> jax.Array:
            own = row * depth.parts + batch
            corner = row * rows.size, column * columns.size
            products = jax.vmap(dot.exact_dot)(left[own].view(dtype), b)
            y = lax.dynamic_slice(output, corner, products.shape[1:]) if depth.parts > 1 else zero
            for block, *scales in zip(products, s1[own], fetched.x2_scales, strict=True):
                a_scale, b_scale = (exact.SplitScale(*parts) for parts in scales)
                y += exact.times_scales(block, a_scale, b_scale, exact.pin)
            y = jnp.where(batch == depth.parts - 1, finish(y, fetched.bias), y)
            return lax.dynamic_update_slice(output, y, corner)

        return _loop(rows.parts, add_to_tile, output), fetch(iteration + 1)

    start = jnp.broadcast_to(zero, (m + rows.padding, n + columns.padding))
    output, _ = _loop(iterations, add_batch, (start, fetch(0)))
    return output[:m, :n]


def _loop(iterations: int, body: Callable[[_Index, _Carry], _Carry], start: _Carry) -> _Carry:
    """Runs `fori_loop`, but inlines a single iteration, which XLA would do too but slowly."""
    return body(0, start) if iterations == 1 else lax.fori_loop(0, iterations, body, start)


def _partition(length: int, max_size: int) -> _Partition:
    parts = ceil_div(length, max_size)
    return _Partition(parts, ceil_div(length, parts), -length % parts)


def _batches(
    x: jax.Array, k_axis: int, lines: _Partition, depth: _Partition, width: int
) -> jax.Array:
    """Splits a matrix into the batches of k-blocks of each tile.

    The result has the shape `(tiles * batches, k-blocks, rows, columns)`.
    """
    # Whole blocks of zeros go in front, where they cannot even change a zero's sign.
    along_k = depth.padding * width, -x.shape[k_axis] % width
    if k_axis == -1:
        x = jnp.pad(x, ((0, lines.padding), along_k))
        x = x.reshape(lines.parts, lines.size, -1, width).transpose(0, 2, 1, 3)
    else:
        x = jnp.pad(x, (along_k, (0, lines.padding)))
        x = x.reshape(-1, width, lines.parts, lines.size).transpose(2, 0, 1, 3)
    return x.reshape(-1, depth.size, *x.shape[2:])
