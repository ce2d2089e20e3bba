"""Describes which elements share a scale, and how those scales are stored.

A *block* gives, for each axis of an array, how many elements share a scale. A *grid* holds one
value per block, and has as many axes as the array. `Tiling` converts between grids and stored
scales, and `dequantize` applies the scales. The functions after it split arrays into blocks.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import AnyArray, Granularity
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.formats.codecs import element_values
from ascendjax._src.formats.table import E8M0_NAN

MX_BLOCK = 32
WHOLE = None
Block = tuple[int | None, int | None]
Shape = tuple[int, ...]


class Tiling(NamedTuple):
    """How scales cover an array. In every method, `axis` is the contracted one, from the end.

    Attributes:
        block: how many elements share a scale, along (m or n, k), in whatever order the matrix is
            stored. WHOLE stands for a whole axis.
        scale_type: "float32", "e8m0" for a power of two, or "word" for a packed int64.
        paired: whether the blocks along k are stored in pairs on a new last axis, as the
            device stores MX scales.
    """

    block: Block
    scale_type: Literal["float32", "e8m0", "word"] = "float32"
    paired: bool = False

    @property
    def per_tensor(self) -> bool:
        """Whether one scale covers the whole array."""
        return self.block == (WHOLE, WHOLE)

    @property
    def varies_along_k(self) -> bool:
        """Whether the scales belong inside the sum over k, and cannot be applied after it."""
        return self.block[1] is not WHOLE

    @property
    def powers_of_two(self) -> bool:
        """Whether the scales are E8M0 codes."""
        return self.scale_type == "e8m0"

    @property
    def same_on_both_axes(self) -> bool:
        """Whether the blocks are the same whichever axis of a matrix is contracted."""
        return self.block[0] == self.block[1]

    def clipped(self, lines: int, k: int) -> tuple[int, int]:
        """Returns the block, limited to a matrix's size, so that equivalent tilings are equal."""
        kept, contracted = self.block
        return max(min(kept or lines, lines), 1), max(min(contracted or k, k), 1)

    def block_in(self, shape: Shape, axis: int) -> Shape:
        """Returns the block's size along each axis of an array."""
        if self.per_tensor:
            return tuple(max(size, 1) for size in shape)
        kept, contracted = self.block[0] or 1, self.block[1] or max(shape[axis], 1)
        if kept > 1 and axis < -2:
            raise AscendError(
                f"A {self.block} block spans the last two axes, but the contracted axis is "
                f"{axis + len(shape)} of {len(shape)}. Move it to one of the last two."
            )
        block = [1] * len(shape)
        block[axis] = contracted
        if kept > 1 and len(shape) > 1:
            block[other_axis(axis)] = kept
        return tuple(block)

    def grid_shape(self, shape: Shape, axis: int) -> Shape:
        """Returns the number of scales along each axis of an array."""
        return grid_shape(shape, self.block_in(shape, axis))

    def stored_shape(self, shape: Shape, axis: int) -> Shape:
        """Returns the shape in which the operators take the scales of an array."""
        if self.per_tensor:
            return (1,)
        grid = self.grid_shape(shape, axis)
        return (*_with_size(grid, axis, ceil_div(grid[axis], 2)), 2) if self.paired else grid

    def to_grid(self, scale: jax.Array, shape: Shape, axis: int) -> jax.Array:
        """Converts stored scales to a grid for an array of `shape`. E8M0 becomes uint8 codes."""
        if self.per_tensor:
            stack = scale.shape[:-1]  # vmap stacks per-tensor arrays, each with its own scale.
            return scale.reshape(stack + (1,) * (len(shape) - len(stack)))
        grid_shape = self.grid_shape(shape, axis)
        if not self.paired:
            return scale.reshape(grid_shape)
        padded_shape = _with_size(scale.shape[:-1], axis, 2 * scale.shape[axis - 1])
        padded = jnp.moveaxis(scale.view(jnp.uint8), -1, axis).reshape(padded_shape)
        return lax.slice_in_dim(padded, 0, grid_shape[axis], axis=padded.ndim + axis)

    def from_grid(self, grid: jax.Array, axis: int) -> jax.Array:
        """The inverse of `to_grid`. If paired, block b is at `[..., b // 2, ..., b % 2]`."""
        if self.per_tensor:
            return grid.reshape(1) if grid.size else jnp.zeros(1, grid.dtype)
        if not self.paired:
            return grid
        position = grid.ndim + axis
        padding = [size % 2 if i == position else 0 for i, size in enumerate(grid.shape)]
        padded = _pad_at_end(grid.view(jnp.uint8), padding)
        before, (count, *after) = padded.shape[:position], padded.shape[position:]
        pairs = padded.reshape(*before, count // 2, 2, *after)
        return jnp.moveaxis(pairs, position + 1, -1).view(jnp.float8_e8m0fnu)

    def transpose(self, scale: AnyArray) -> AnyArray:
        """Returns the stored scales of the transposed matrix."""
        if self.per_tensor:
            return scale
        return scale.swapaxes(-2, -3) if self.paired else scale.swapaxes(-1, -2)

    def spread(self, grid: jax.Array, shape: Shape, axis: int) -> jax.Array:
        """Gives each element of an array of `shape` the value of its block."""
        if not self.varies_along_k:
            return jnp.broadcast_to(grid, shape)
        return expand(grid, self.block_in(shape, axis), shape)


PER_TENSOR = Tiling((WHOLE, WHOLE))
# A line is a vector along k: a token in x1, or a channel in x2.
PER_LINE = Tiling((1, WHOLE))
MX = Tiling((1, MX_BLOCK), "e8m0", paired=True)


def tiling_of(granularity: Granularity) -> Tiling:
    """Returns the tiling for a Quantizer's granularity."""
    if isinstance(granularity, tuple):
        return Tiling(granularity)
    return {"tensor": PER_TENSOR, "channel": PER_LINE, "mx": MX}[granularity]


def dequantize(
    codes: jax.Array,
    element_type: str,
    scale: jax.Array,
    tiling: Tiling,
    axis: int,
    zero_point: jax.Array | None = None,
) -> jax.Array:
    """Returns `(code - zero_point) * scale` in float32. Zero points have the scales' layout."""
    values = element_values(codes, element_type)
    if zero_point is not None:
        values -= tiling.spread(tiling.to_grid(zero_point, codes.shape, axis), codes.shape, axis)
    grid = tiling.to_grid(scale, codes.shape, axis)
    if not tiling.varies_along_k:
        return exact.pin(values * grid)
    values = to_blocks(values, tiling.block_in(codes.shape, axis))
    grid = per_block(grid)
    if tiling.powers_of_two:
        scaled = _times_e8m0(values, grid.astype(jnp.int32))
    else:
        scaled = exact.pin(values * grid)
    return from_blocks(scaled, codes.shape)


def _times_e8m0(values: jax.Array, code: jax.Array) -> jax.Array:
    """Scales the values of a format exactly. They have too few bits to be rounded as subnormals."""
    # Code 0 is the subnormal 2**-127, so it is applied as two factors.
    normal = exact.from_bits(jnp.maximum(code, 1) << 23)
    scaled = exact.where(code == 0, values * 0.5, values) * normal
    scaled = exact.where(code == E8M0_NAN, exact.NAN, scaled)
    # XLA has flushed subnormal results to 0. Their bits are the magnitude in units of 2**-149.
    units = jnp.abs(values) * exact.from_bits((jnp.minimum(code, 105) + 149) << 23)
    return exact.from_bits(
        exact.to_bits(scaled) | exact.where(scaled == 0, units, 0).astype(jnp.int32)
    )


def grid_shape(shape: Shape, block: Shape) -> Shape:
    """Returns the number of blocks along each axis, including a partial last block."""
    return tuple(map(ceil_div, shape, block))


def to_blocks(x: jax.Array, block: Shape) -> jax.Array:
    """Pads `x` with zeros to whole blocks and splits each axis into (blocks, within a block)."""
    grid = grid_shape(x.shape, block)
    block = tuple(map(min, block, x.shape))
    padding = [g * b - size for g, b, size in zip(grid, block, x.shape, strict=True)]
    return _pad_at_end(x, padding).reshape(
        [n for pair in zip(grid, block, strict=True) for n in pair]
    )


def from_blocks(blocks: jax.Array, shape: Shape) -> jax.Array:
    """The inverse of `to_blocks`, for an array of `shape`."""
    padded = [g * b for g, b in zip(blocks.shape[0::2], blocks.shape[1::2], strict=True)]
    return jax.lax.slice(blocks.reshape(padded), (0,) * len(shape), shape)


def per_block(grid: jax.Array) -> jax.Array:
    """Reshapes a grid so that it broadcasts against the result of `to_blocks`."""
    return jnp.expand_dims(grid, range(1, 2 * grid.ndim, 2))


def expand(grid: jax.Array, block: Shape, shape: Shape) -> jax.Array:
    """Repeats each scale of a grid over its block, giving an array of `shape`."""
    sizes = [
        n for g, b, size in zip(grid.shape, block, shape, strict=True) for n in (g, min(b, size))
    ]
    return from_blocks(jnp.broadcast_to(per_block(grid), sizes), shape)


def other_axis(axis: int) -> int:
    """Returns -2 for axis -1, and -1 for axis -2."""
    return -3 - axis


def axis_from_end(axis: int, ndim: int) -> int:
    """Returns a negative axis, which stays valid when a leading rank axis is added or removed."""
    if ndim == 0:
        raise AscendError("The array is 0-d and has no axis to contract; reshape it to (1,).")
    return static_int("axis", axis, -ndim, ndim - 1) % ndim - ndim


def ceil_div(a: int, b: int) -> int:
    """Returns ceil(a / b)."""
    return -(-a // b)


def _pad_at_end(x: jax.Array, padding: list[int]) -> jax.Array:
    return jnp.pad(x, [(0, count) for count in padding]) if any(padding) else x


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
