"""Multiplies each group of rows by its own expert, for group sizes that may be traced.

The rows are split into tiles that each belong to one group, so the program does not grow with the
number of experts. `lax.ragged_dot` on CPU (JAX 0.10 and 0.12) multiplies all rows by all experts.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src.gradients import straight_through
from ascendjax._src.kernels import few_rows
from ascendjax._src.kernels.floats import zeros_like_result
from ascendjax._src.quantization.operand import JaxOperand, Operand
from ascendjax._src.quantization.tiling import ceil_div

_RowTree = TypeVar("_RowTree")  # A pytree whose leaves have one entry per row.
_ExpertTree = TypeVar("_ExpertTree")  # The same, with one entry per expert.

INVALID = np.int32(-1)  # Marks every group of an invalid traced group list.
_MIN_TILE_HEIGHT, _MAX_TILE_HEIGHT = 8, 256


def product(
    multiply: Callable[[_RowTree, _ExpertTree], jax.Array],
    rows: _RowTree,
    experts: _ExpertTree,
    groups: jax.Array,
) -> jax.Array:
    """Computes `multiply(rows of a group, its expert)` for each group, in float32 or int32.

    Rows past the last group are zero. INVALID groups give NaN, or in int32 the lowest value.
    The derivatives are those of `multiply`, to any order.
    """
    value = _tile_by_tile(multiply, *lax.stop_gradient((rows, experts)), groups)
    if value.dtype == jnp.int32:
        return jnp.where((groups == INVALID).any(), np.iinfo(np.int32).min, value)
    # The surrogate is multiplied by this, so that the derivatives are NaN too.
    nan_if_invalid = jnp.where((groups == INVALID).any(), np.float32("nan"), np.float32(1))
    value = jnp.where(jnp.isnan(nan_if_invalid), nan_if_invalid, value)
    return straight_through(
        value, _all_tiles_at_once(multiply, rows, experts, groups) * nan_if_invalid
    )


class _RowTiles(NamedTuple):
    """Ranges of rows that each belong to one group. Only the first `used` are not empty.

    Attributes:
        experts, starts, stops: for each tile, its expert and its rows.
    """

    used: jax.Array
    experts: jax.Array
    starts: jax.Array
    stops: jax.Array


def _split_into_tiles(groups: jax.Array, rows: int, height: int) -> _RowTiles:
    """Splits the rows into tiles of at most `height` rows.

    `groups` is `(E, 2)`: the expert and the size of each group, in row order.
    """
    experts, sizes = jnp.maximum(groups, 0).T
    tiles_in_group = (sizes + (height - 1)) // height
    tiles_so_far, rows_so_far = jnp.cumsum(tiles_in_group), jnp.cumsum(sizes)
    # Each group ends in at most one tile that is not full.
    max_tiles = min(rows // height + len(groups), rows)
    tile = jnp.arange(max_tiles, dtype=tiles_so_far.dtype)
    group = jnp.minimum((tile[:, None] >= tiles_so_far[None, :]).sum(axis=1), len(groups) - 1)
    place_in_group = tile - (tiles_so_far - tiles_in_group)[group]
    starts = (rows_so_far - sizes)[group] + place_in_group * height
    stops = jnp.clip(rows_so_far[group], starts, starts + height)
    return _RowTiles(
        *(x.astype(jnp.int32) for x in (tiles_so_far[-1], experts[group], starts, stops))
    )


def _tile_by_tile(
    multiply: Callable[[_RowTree, _ExpertTree], jax.Array],
    rows: _RowTree,
    experts: _ExpertTree,
    groups: jax.Array,
) -> jax.Array:
    """Computes the value, and skips empty tiles.

    The loop has a traced length, so it does not support reverse mode.
    """
    m = len(jax.tree.leaves(rows)[0])
    # Half a tile of each group is wasted, but each tile also reads its expert's weights once more.
    height = min(max(m // (2 * len(groups)), _MIN_TILE_HEIGHT), _MAX_TILE_HEIGHT, m)
    tiles = _split_into_tiles(groups, m, height)

    def one_tile(first_row: jax.Array, expert: jax.Array) -> jax.Array:
        tile_rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first_row, height), rows)
        weights = jax.tree.map(lambda x: _one_expert(x, expert), experts, is_leaf=_is_operand)
        return multiply(tile_rows, weights)

    def write_tile(tile: jax.Array, output: jax.Array) -> jax.Array:
        start, stop = tiles.starts[tile], tiles.stops[tile]
        first_row = jnp.minimum(start, m - height)
        row = (first_row + jnp.arange(height, dtype=first_row.dtype))[:, None]
        before = lax.dynamic_slice_in_dim(output, first_row, height)
        after = jnp.where(
            (row >= start) & (row < stop), one_tile(first_row, tiles.experts[tile]), before
        )
        return lax.dynamic_update_slice_in_dim(output, after, first_row, 0)

    result = jax.eval_shape(one_tile, tiles.used, tiles.used)
    zeros = zeros_like_result((m, result.shape[1]), *jax.tree.leaves((rows, experts, groups)))
    return lax.fori_loop(
        jnp.zeros_like(tiles.used), tiles.used, write_tile, zeros.astype(result.dtype)
    )


def _one_expert(x: jax.Array | JaxOperand, index: jax.Array) -> jax.Array | JaxOperand:
    """Returns one entry of a stack. Only that entry's codes are converted to bytes."""
    if not isinstance(x, Operand):
        return lax.dynamic_index_in_dim(x, index, 0, False)
    count, height, width = x.codes.shape
    scale, zero_point = jax.tree.map(lambda grid: _one_expert(grid, index), (x.scale, x.zero_point))
    # The barrier keeps XLA (JAX 0.10) from converting the whole stack before the loop.
    codes, _ = lax.optimization_barrier((x.codes.reshape(count * height, width), index))
    stack = dataclasses.replace(x, codes=codes, scale=scale, zero_point=zero_point)
    return few_rows.strip_of_codes(stack, index * height, height)


def _is_operand(x: object) -> bool:
    return isinstance(x, Operand)


def _all_tiles_at_once(
    multiply: Callable[[_RowTree, _ExpertTree], jax.Array],
    rows: _RowTree,
    experts: _ExpertTree,
    groups: jax.Array,
) -> jax.Array:
    """Computes the same sums as one batched product, which is differentiable.

    With tiles as tall as the mean group, it holds at most twice the rows and twice the weights.
    """
    m = len(jax.tree.leaves(rows)[0])
    height = ceil_div(m, len(groups))
    tiles = _split_into_tiles(groups, m, height)
    row = tiles.starts[:, None] + jnp.arange(height, dtype=jnp.int32)[None, :]
    row = jnp.where(row < tiles.stops[:, None], row, m)  # Read as zeros, and not written.
    tile_rows = jax.tree.map(lambda x: x.at[row].get(mode="fill", fill_value=0), rows)
    experts = jax.tree.map(
        lambda x: x.as_bytes() if _is_operand(x) else x, experts, is_leaf=_is_operand
    )
    weights = jax.tree.map(lambda x: x[tiles.experts], experts)
    products = jax.vmap(multiply)(tile_rows, weights)
    return (
        jnp.zeros_like(products, shape=(m, products.shape[-1])).at[row].add(products, mode="drop")
    )
