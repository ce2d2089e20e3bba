"""Cutting an array into blocks, and spreading one value over each.

A *block* gives, for each axis of an array, how many elements belong together. A *grid* holds one
value per block, and has as many axes as the array.
"""

import jax
import jax.numpy as jnp

from ascendjax._src.errors import AscendError, static_int

Shape = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    """ceil(a / b)."""
    return -(-a // b)


def axis_from_end(axis: int, ndim: int) -> int:
    """A negative axis, which stays right when a leading rank axis is added or mapped away."""
    if ndim == 0:
        raise AscendError("The array is 0-d and has no axis to contract; reshape it to (1,).")
    return static_int("axis", axis, -ndim, ndim - 1) % ndim - ndim


def grid_shape(shape: Shape, block: Shape) -> Shape:
    """How many blocks lie along each axis. A ragged last block counts."""
    return tuple(map(ceil_div, shape, block))


def to_blocks(x: jax.Array, block: Shape) -> jax.Array:
    """Pads `x` with zeros to whole blocks and splits each axis into (blocks, within a block)."""
    grid = grid_shape(x.shape, block)
    block = tuple(map(min, block, x.shape))
    padding = [(0, g * b - size) for g, b, size in zip(grid, block, x.shape, strict=True)]
    return jnp.pad(x, padding).reshape([n for pair in zip(grid, block, strict=True) for n in pair])


def from_blocks(blocks: jax.Array, shape: Shape) -> jax.Array:
    """The inverse of `to_blocks`, for an array of `shape`."""
    padded = [g * b for g, b in zip(blocks.shape[0::2], blocks.shape[1::2], strict=True)]
    return jax.lax.slice(blocks.reshape(padded), (0,) * len(shape), shape)


def per_block(grid: jax.Array) -> jax.Array:
    """Shapes a grid so that it broadcasts against the result of `to_blocks`."""
    return jnp.expand_dims(grid, range(1, 2 * grid.ndim, 2))


def expand(grid: jax.Array, block: Shape, shape: Shape) -> jax.Array:
    """Repeats each scale of a grid over its block, giving an array of `shape`."""
    sizes = [
        n for g, b, size in zip(grid.shape, block, shape, strict=True) for n in (g, min(b, size))
    ]
    return from_blocks(jnp.broadcast_to(per_block(grid), sizes), shape)
