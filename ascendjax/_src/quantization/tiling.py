"""Which elements share a scale, and how those scales are stored."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src.arguments import AnyArray, Granularity
from ascendjax._src.errors import AscendError
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.blocks import Shape, ceil_div

MX_BLOCK = 32
WHOLE = None
Block = tuple[int | None, int | None]


class Tiling(NamedTuple):
    """How scales cover an array. In every method, `axis` is the contracted one, from the end.

    Attributes:
        block: the (kept, contracted) elements that share a scale. WHOLE stands for a whole axis.
        scale_type: "float32", "e8m0" for a power of two, or "word" for a packed int64.
        paired: whether the blocks along k are stored two by two on a new last axis, as the
            device stores MX scales.
    """

    block: Block
    scale_type: Literal["float32", "e8m0", "word"] = "float32"
    paired: bool = False

    @property
    def per_tensor(self) -> bool:
        return self.block == (WHOLE, WHOLE)

    @property
    def varies_along_k(self) -> bool:
        """Whether the scales belong inside the sum over k, and cannot be applied after it."""
        return self.block[1] is not WHOLE

    @property
    def powers_of_two(self) -> bool:
        return self.scale_type == "e8m0"

    @property
    def same_on_both_axes(self) -> bool:
        """Whether the blocks are the same whichever axis of a matrix is contracted."""
        return self.block[0] == self.block[1]

    def clipped(self, lines: int, k: int) -> tuple[int, int]:
        """The block within a matrix. Tilings that cover it alike then have equal blocks."""
        kept, contracted = self.block
        return max(min(kept or lines, lines), 1), max(min(contracted or k, k), 1)

    def block_in(self, shape: Shape, axis: int) -> Shape:
        """The block's size along each axis of an array."""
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
        """How many scales lie along each axis of an array."""
        return blocks.grid_shape(shape, self.block_in(shape, axis))

    def stored_shape(self, shape: Shape, axis: int) -> Shape:
        """The shape in which the operators take the scales of an array."""
        if self.per_tensor:
            return (1,)
        grid = self.grid_shape(shape, axis)
        return (*_with_size(grid, axis, ceil_div(grid[axis], 2)), 2) if self.paired else grid

    def to_grid(self, scale: jax.Array, shape: Shape, axis: int) -> jax.Array:
        """Stored scales as a grid for an array of `shape`. E8M0 scales come as uint8 codes."""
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
        """The inverse of `to_grid`. Paired, block b stands at `[..., b // 2, ..., b % 2]`."""
        if self.per_tensor:
            return grid.reshape(1) if grid.size else jnp.zeros(1, grid.dtype)
        if not self.paired:
            return grid
        position = grid.ndim + axis
        padding = [(0, size % 2 if i == position else 0) for i, size in enumerate(grid.shape)]
        padded = jnp.pad(grid.view(jnp.uint8), padding)
        before, (count, *after) = padded.shape[:position], padded.shape[position:]
        pairs = padded.reshape(*before, count // 2, 2, *after)
        return jnp.moveaxis(pairs, position + 1, -1).view(jnp.float8_e8m0fnu)

    def transpose(self, scale: AnyArray) -> AnyArray:
        """The stored scales of the transposed matrix."""
        if self.per_tensor:
            return scale
        return scale.swapaxes(-2, -3) if self.paired else scale.swapaxes(-1, -2)

    def spread(self, grid: jax.Array, shape: Shape, axis: int) -> jax.Array:
        """Gives each element of an array of `shape` the value of its block."""
        if not self.varies_along_k:
            return jnp.broadcast_to(grid, shape)
        return blocks.expand(grid, self.block_in(shape, axis), shape)


PER_TENSOR = Tiling((WHOLE, WHOLE))
PER_LINE = Tiling((1, WHOLE))  # Per token in x1, and per channel in x2.
MX = Tiling((1, MX_BLOCK), "e8m0", paired=True)


def tiling_of(granularity: Granularity) -> Tiling:
    """The tiling that a Quantizer's granularity stands for."""
    if isinstance(granularity, tuple):
        return Tiling(granularity)
    return {"tensor": PER_TENSOR, "channel": PER_LINE, "mx": MX}[granularity]


def other_axis(axis: int) -> int:
    """The other one of a matrix's axes, -1 and -2."""
    return -3 - axis


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
