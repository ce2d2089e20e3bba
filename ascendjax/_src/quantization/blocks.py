"""Which elements share a scale, and where that scale is stored.

A *block* gives, for each axis of an array, how many elements share a scale. A *grid* holds one
scale per block and has as many axes as the array. The stored layout differs from the grid for a
per-tensor scale, which is `(1,)`, and for MX, whose scales are stored in pairs.
"""

import jax
import jax.numpy as jnp

from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.quantization.quantizer import MX_BLOCK, Quantizer

Shape = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    """ceil(a / b)."""
    return -(-a // b)


def axis_from_end(axis: int, ndim: int) -> int:
    """A negative axis, which stays right when a leading rank axis is added or mapped away."""
    if ndim == 0:
        raise AscendError("The array is 0-d and has no axis to contract; reshape it to (1,).")
    return static_int("axis", axis, -ndim, ndim - 1) % ndim - ndim


def block_shape(quantizer: Quantizer, shape: Shape, axis: int) -> Shape:
    """The block of an array of `shape` whose contracted axis, counted from the end, is `axis`."""
    granularity = quantizer.granularity
    if granularity == "tensor":
        return tuple(max(size, 1) for size in shape)
    block = [1] * len(shape)
    if isinstance(granularity, str):
        block[axis] = MX_BLOCK if granularity == "mx" else max(shape[axis], 1)
        return tuple(block)
    kept, block[axis] = granularity
    if kept > 1 and axis < -2:
        raise AscendError(
            f"A {granularity} block spans the last two axes, but the contracted axis is "
            f"{axis + len(shape)} of {len(shape)}. Move it to one of the last two."
        )
    if kept > 1 and len(shape) > 1:
        block[-3 - axis] = kept
    return tuple(block)


def grid_shape(shape: Shape, block: Shape) -> Shape:
    """How many blocks lie along each axis. A ragged last block counts."""
    return tuple(map(ceil_div, shape, block))


def paired_shape(grid: Shape, axis: int) -> Shape:
    """The stored shape of a grid of MX scales."""
    return (*_with_size(grid, axis, ceil_div(grid[axis], 2)), 2)


def scale_shape(quantizer: Quantizer, shape: Shape, axis: int) -> Shape:
    """The stored shape of the scale of an array of `shape`."""
    if quantizer.granularity == "tensor":
        return (1,)
    grid = grid_shape(shape, block_shape(quantizer, shape, axis))
    return paired_shape(grid, axis) if quantizer.granularity == "mx" else grid


def pair_scales(grid: jax.Array, axis: int) -> jax.Array:
    """Stores a grid of E8M0 codes as the device does: block b at `[..., b // 2, ..., b % 2]`."""
    position = grid.ndim + axis
    padding = [(0, size % 2 if i == position else 0) for i, size in enumerate(grid.shape)]
    padded = jnp.pad(grid.view(jnp.uint8), padding)
    before, (count, *after) = padded.shape[:position], padded.shape[position:]
    pairs = padded.reshape(*before, count // 2, 2, *after)
    return jnp.moveaxis(pairs, position + 1, -1).view(jnp.float8_e8m0fnu)


def unpair_scales(paired: jax.Array, axis: int, k: int) -> jax.Array:
    """The uint8 grid of paired E8M0 codes, without the unused half of the last pair."""
    shape = _with_size(paired.shape[:-1], axis, 2 * paired.shape[axis - 1])
    grid = jnp.moveaxis(paired.view(jnp.uint8), -1, axis).reshape(shape)
    return jax.lax.slice_in_dim(grid, 0, ceil_div(k, MX_BLOCK), axis=grid.ndim + axis)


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


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
