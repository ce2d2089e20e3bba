"""Multiplies each group of rows by its own expert, for group sizes that may be traced.

The rows are cut into tiles that each belong to one group, so the program does not grow with the
number of experts. `lax.ragged_dot` on CPU (JAX 0.10 and 0.12) multiplies all rows by all experts.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src.gradients import straight_through
from ascendjax._src.kernels.floats import zeros_like_result
from ascendjax._src.quantization.tiling import ceil_div

Rows = TypeVar("Rows")  # A pytree whose leaves have one entry for each of the M rows.
Experts = TypeVar("Experts")  # The same for each expert.

INVALID = np.int32(-1)  # Fills the groups of a traced list that is wrong.
_SHORTEST_TILE, _TALLEST_TILE = 8, 256


class Tiles(NamedTuple):
    """Runs of rows that each belong to one group. Only the first `used` have rows.

    Attributes:
        experts, starts, stops: for each tile, its expert and its rows.
    """

    used: jax.Array
    experts: jax.Array
    starts: jax.Array
    stops: jax.Array


def cut_into_tiles(groups: jax.Array, rows: int, height: int) -> Tiles:
    """Tiles of at most `height` rows, for `(E, 2)` groups of an expert and a size, in row order."""
    experts, sizes = jnp.maximum(groups, 0).T
    tiles_in_group = (sizes + (height - 1)) // height
    tiles_so_far, rows_so_far = jnp.cumsum(tiles_in_group), jnp.cumsum(sizes)
    # Each group ends in at most one tile that is not full.
    most = min(rows // height + len(groups), rows)
    tile = jnp.arange(most, dtype=tiles_so_far.dtype)
    group = jnp.minimum((tile[:, None] >= tiles_so_far[None, :]).sum(axis=1), len(groups) - 1)
    place_in_group = tile - (tiles_so_far - tiles_in_group)[group]
    starts = (rows_so_far - sizes)[group] + place_in_group * height
    stops = jnp.clip(rows_so_far[group], starts, starts + height)
    return Tiles(*(x.astype(jnp.int32) for x in (tiles_so_far[-1], experts[group], starts, stops)))


def product(
    multiply: Callable[[Rows, Experts], jax.Array], rows: Rows, experts: Experts, groups: jax.Array
) -> jax.Array:
    """`multiply(a group's rows, its expert)` for each group, in float32 or int32.

    Rows past the last group are zero. INVALID groups give NaN, or in int32 the lowest value.
    The derivatives are those of `multiply`, to any order.
    """
    value = _tile_by_tile(multiply, *lax.stop_gradient((rows, experts)), groups)
    if value.dtype == jnp.int32:
        return jnp.where((groups == INVALID).any(), np.iinfo(np.int32).min, value)
    # The product makes the derivatives NaN too.
    poison = jnp.where((groups == INVALID).any(), np.float32("nan"), np.float32(1))
    value = jnp.where(jnp.isnan(poison), poison, value)
    return straight_through(value, all_tiles_at_once(multiply, rows, experts, groups) * poison)


def _tile_by_tile(
    multiply: Callable[[Rows, Experts], jax.Array], rows: Rows, experts: Experts, groups: jax.Array
) -> jax.Array:
    """The value. It skips empty tiles, by a loop of traced length, which has no reverse mode."""
    m = len(jax.tree.leaves(rows)[0])
    # Half a tile of each group is wasted, but each tile also reads its expert's weights once more.
    height = min(max(m // (2 * len(groups)), _SHORTEST_TILE), _TALLEST_TILE, m)
    tiles = cut_into_tiles(groups, m, height)

    def one_tile(top: jax.Array, expert: jax.Array) -> jax.Array:
        own_rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, top, height), rows)
        weights = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, expert, 0, False), experts)
        return multiply(own_rows, weights)

    def write_tile(tile: jax.Array, output: jax.Array) -> jax.Array:
        start, stop = tiles.starts[tile], tiles.stops[tile]
        top = jnp.minimum(start, m - height)
        row = (top + jnp.arange(height, dtype=top.dtype))[:, None]
        before = lax.dynamic_slice_in_dim(output, top, height)
        after = jnp.where((row >= start) & (row < stop), one_tile(top, tiles.experts[tile]), before)
        return lax.dynamic_update_slice_in_dim(output, after, top, 0)

    result = jax.eval_shape(one_tile, tiles.used, tiles.used)
    zeros = zeros_like_result((m, result.shape[1]), *jax.tree.leaves((rows, experts, groups)))
    return lax.fori_loop(
        jnp.zeros_like(tiles.used), tiles.used, write_tile, zeros.astype(result.dtype)
    )


def all_tiles_at_once(
    multiply: Callable[[Rows, Experts], jax.Array], rows: Rows, experts: Experts, groups: jax.Array
) -> jax.Array:
    """The same sums as one batched product, which is differentiable.

    With tiles as tall as the mean group, it holds at most twice the rows and twice the weights.
    """
    m = len(jax.tree.leaves(rows)[0])
    height = ceil_div(m, len(groups))
    tiles = cut_into_tiles(groups, m, height)
    row = tiles.starts[:, None] + jnp.arange(height, dtype=jnp.int32)[None, :]
    row = jnp.where(row < tiles.stops[:, None], row, m)  # Read as zeros, and not written.
    tile_rows = jax.tree.map(lambda x: x.at[row].get(mode="fill", fill_value=0), rows)
    weights = jax.tree.map(lambda x: x[tiles.experts], experts)
    products = jax.vmap(multiply)(tile_rows, weights)
    return (
        jnp.zeros_like(products, shape=(m, products.shape[-1])).at[row].add(products, mode="drop")
    )
