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
from ascendjax._src.kernels import dot, few_rows
from ascendjax._src.kernels.floats import EXACT_INT8_TERMS, zeros_like_result
from ascendjax._src.quantization.operand import Operand, common_k_block
from ascendjax._src.quantization.tiling import ceil_div

Index = jax.Array | int
State = TypeVar("State")

_BATCH = 8  # The most k-blocks in one dot.
_TILE = 256, 256
_LONE_TILE = 2**18  # An output of up to this many elements is not worth cutting.


class _Cut(NamedTuple):
    """The fewest equal parts that cover an axis, and the zeros that fill them up."""

    parts: int
    size: int
    padding: int


class _Fetched(NamedTuple):
    """What one trip needs for its columns."""

    bias: jax.Array | None
    x2_scales: jax.Array


def product(
    x1: Operand[jax.Array], x2: Operand[jax.Array], bias: jax.Array | None, finish: dot.Finish
) -> jax.Array:
    """The finished sum. Each multiplication and addition rounds by itself."""
    width = common_k_block(x1, x2)
    # Strips multiply in float32, where only so many integer products sum exactly.
    if few_rows.applies(x1, x2) and width <= EXACT_INT8_TERMS:
        return finish(few_rows.per_block_product(x1, x2, width), bias)
    x1, x2 = x1.as_bytes(), x2.as_bytes()
    if x2.k_axis == -1 and x1.lines <= dot.SMALL_M:
        # Transposing x1 and the result costs less than transposing x2.
        mirrored = _by_tiles(x2, x1.transposed(), None, lambda y, _: y)
        return finish(mirrored.T, bias)
    return _by_tiles(x1, x2, bias, finish)


def _by_tiles(
    x1: Operand[jax.Array], x2: Operand[jax.Array], bias: jax.Array | None, finish: dot.Finish
) -> jax.Array:
    m, n, width, dtype = x1.lines, x2.lines, common_k_block(x1, x2), dot.dot_dtype(x1, x2)
    count = ceil_div(x1.k, width)
    tile_rows, tile_columns = (m, n) if m * n <= _LONE_TILE else _TILE
    rows, columns, depth = _cut(m, tile_rows), _cut(n, tile_columns), _cut(count, _BATCH)
    zero = zeros_like_result((), *jax.tree.leaves((x1, x2, bias)))
    trips = columns.parts * depth.parts

    left = exact.to_unsigned(dot.to_dot_dtype(x1.codes, x1.element_type, dtype))
    left = _batches(left, -1, rows, depth, width)
    # Each trip decodes its own part of x2, in cache. For a single one, this compiles faster.
    right = dot.to_dot_dtype(x2.codes, x2.element_type, dtype) if trips == 1 else x2.codes
    right = _batches(right, x2.k_axis, columns, depth, width)
    s1, s2 = x1.scale, x2.k_first().scale
    s1 = _batches(jnp.ones((m, count), jnp.float32) if s1 is None else s1, -1, rows, depth, 1)
    s2 = _batches(jnp.ones((count, n), jnp.float32) if s2 is None else s2, -2, columns, depth, 1)
    # Fused into the sum, these would be split again for each element of the output.
    scales = s1, s2
    s1, s2 = exact.computed_apart(lambda: [jnp.stack(exact.split_scale(s), 2) for s in scales])
    if bias is not None:
        bias = jnp.pad(bias, (0, columns.padding)).reshape(-1, columns.size).repeat(depth.parts, 0)

    def fetch(trip: Index) -> _Fetched:
        # Sliced in the trip that uses them, these are fused into the sum, which XLA (JAX 0.10)
        # then does not vectorise. So each trip fetches them for the next.
        return jax.tree.map(lambda x: x[trip % trips], _Fetched(bias, s2))

    def add_batch(trip: Index, state: tuple[jax.Array, _Fetched]) -> tuple[jax.Array, _Fetched]:
        output, fetched = state
        b = right[trip].mT if x2.k_axis == -1 else right[trip]
        b = dot.to_dot_dtype(b, x2.element_type, dtype)
        column, batch = trip // depth.parts, trip % depth.parts

        def add_to_tile(row: Index, output: jax.Array) -> jax.Array:
            own = row * depth.parts + batch
            corner = row * rows.size, column * columns.size
            products = jax.vmap(dot.exact_dot)(left[own].view(dtype), b)
            y = lax.dynamic_slice(output, corner, products.shape[1:]) if depth.parts > 1 else zero
            for block, *scales in zip(products, s1[own], fetched.x2_scales, strict=True):
                a_scale, b_scale = (exact.SplitScale(*parts) for parts in scales)
                y += exact.times_scales(block, a_scale, b_scale, exact.pin)
            y = jnp.where(batch == depth.parts - 1, finish(y, fetched.bias), y)
            return lax.dynamic_update_slice(output, y, corner)

        return _loop(rows.parts, add_to_tile, output), fetch(trip + 1)

    start = jnp.broadcast_to(zero, (m + rows.padding, n + columns.padding))
    output, _ = _loop(trips, add_batch, (start, fetch(0)))
    return output[:m, :n]


def _loop(trips: int, body: Callable[[Index, State], State], start: State) -> State:
    """A loop. XLA would remove one of a single trip too, but slowly, and in every layer."""
    return body(0, start) if trips == 1 else lax.fori_loop(0, trips, body, start)


def _cut(length: int, most: int) -> _Cut:
    parts = ceil_div(length, most)
    return _Cut(parts, ceil_div(length, parts), -length % parts)


def _batches(x: jax.Array, k_axis: int, lines: _Cut, depth: _Cut, width: int) -> jax.Array:
    """Cuts a matrix into each tile's batches of k-blocks: `(tiles * batches, k-blocks, ·, ·)`."""
    # Whole blocks of zeros go in front, where they cannot even change a zero's sign.
    along_k = depth.padding * width, -x.shape[k_axis] % width
    if k_axis == -1:
        x = jnp.pad(x, ((0, lines.padding), along_k))
        x = x.reshape(lines.parts, lines.size, -1, width).transpose(0, 2, 1, 3)
    else:
        x = jnp.pad(x, (along_k, (0, lines.padding)))
        x = x.reshape(-1, width, lines.parts, lines.size).transpose(2, 0, 1, 3)
    return x.reshape(-1, depth.size, *x.shape[2:])
