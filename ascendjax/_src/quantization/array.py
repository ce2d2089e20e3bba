"""Codes with their scales, as a pytree."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.decode import (
    as_array,
    check_unpacked,
    codes_from_bytes,
    element_values,
    packed_by_mistake,
    plain_codes,
)
from ascendjax._src.formats.table import E8M0, E8M0_BIAS, E8M0_NAN, FORMATS
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.blocks import Shape
from ascendjax._src.quantization.quantizer import Quantizer, check_quantizer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedArray:
    """An array held as codes times scales. Make one with `quantize` or `from_codes`.

    It is a pytree whose leaves are `codes` and `scale`, so it passes through jit, vmap, pmap and
    shard_map, and may carry leading rank axes.

    Attributes:
        codes: one code per element, in the format's JAX dtype; uint8 for HiFloat8.
        scale: as the operator takes it. `(1,)` per tensor, else one float32 per block, or for MX
            float8_e8m0fnu with the blocks of the contracted axis in pairs on a new last axis.
        quantizer: static; gives the format and the block.
        axis: static; the contracted axis, counted from the end.
        k: static; that axis's length when the scales were made, which exposes a shard that
            starts inside a block.
        kept: static; the same for the other axis of a 2-D block, and otherwise None.

    Example:
        >>> q = aj.quantize(jnp.ones((4, 96)), aj.Quantizer("float8_e4m3fn", "mx"))
        >>> q.codes.shape, q.scale.shape
        ((4, 96), (4, 2, 2))
    """

    codes: jax.Array
    scale: jax.Array
    quantizer: Quantizer = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    k: int = dataclasses.field(metadata={"static": True})
    kept: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the codes."""
        return self.codes.shape

    @classmethod
    def from_codes(
        cls, codes: chex.Array, scale: chex.Array, quantizer: Quantizer, *, axis: int = -1
    ) -> "QuantizedArray":
        """Wraps codes and scales from a checkpoint or a device, checking that they fit.

        Args:
            codes: in the format's dtype, or uint8 with one code a byte.
            scale: laid out as `scale` is. A per-tensor scale may be a scalar, a per-channel one
                may lack the contracted axis, and MX scales may be uint8, and unpaired.
            quantizer: says the format and the block, which is never guessed from shapes.
            axis: the contracted axis.

        Example:
            >>> q = aj.QuantizedArray.from_codes(
            ...     np.int8([[1, 2], [3, 4]]), np.float32([1, 10]), aj.Quantizer("int8", "channel"))
            >>> q.dequantize().tolist()
            [[1.0, 2.0], [30.0, 40.0]]
        """
        check_quantizer(quantizer)
        format = FORMATS[quantizer.format]
        given = plain_codes(as_array(codes, "codes"))
        if given.dtype not in (format.dtype, np.uint8):
            raise AscendError(
                f"codes is {given.dtype}, but the quantizer's format is {format.name}. Pass codes "
                "of that format or their uint8 bytes; to make codes from values, use quantize."
            )
        check_unpacked(given, format.name, "codes")
        axis = blocks.axis_from_end(axis, given.ndim)
        stored = stored_scale(scale, quantizer, given.shape, axis)
        if (packed := packed_by_mistake(given, format.name)) is not False:
            stored = jnp.where(packed.any(), np.array(np.nan, stored.dtype), stored)
        typed = codes_from_bytes(exact.opaque(jnp.array(given)), format)
        return whole_array(typed, stored, quantizer, axis)

    def dequantize(self) -> jax.Array:
        """Returns each code's value times its scale, in float32.

        A NaN or Inf scale makes its whole block NaN. Differentiable in a float scale.

        Example:
            >>> q = aj.quantize(jnp.array([1.0, 17.0]), aj.Quantizer("float8_e4m3fn", "mx"))
            >>> q.dequantize().tolist()
            [1.0, 16.0]
        """
        return _dequantize(self)


def whole_array(
    codes: jax.Array, scale: jax.Array, quantizer: Quantizer, axis: int
) -> QuantizedArray:
    """An array whose first block starts at its first element."""
    granularity = quantizer.granularity
    spans_lines = isinstance(granularity, tuple) and granularity[0] > 1 and codes.ndim > 1
    kept = codes.shape[-3 - axis] if spans_lines else None
    return QuantizedArray(codes, scale, quantizer, axis, codes.shape[axis], kept)


@jax.jit
def _dequantize(q: QuantizedArray) -> jax.Array:
    q = exact.opaque(q)
    grid, block = scale_grid(q)
    values = blocks.to_blocks(element_values(q.codes, q.quantizer.format), block)
    scale = blocks.per_block(grid)
    if q.quantizer.granularity == "mx":
        scaled = exact.ldexp(values, scale.astype(jnp.int32) - E8M0_BIAS)
        return blocks.from_blocks(jnp.where(scale == E8M0_NAN, exact.NAN, scaled), q.shape)
    return blocks.from_blocks(exact.pin(values * scale), q.shape)


def scale_grid(q: QuantizedArray) -> tuple[jax.Array, Shape]:
    """The scales as a grid, uint8 codes for MX, and the block that each covers."""
    check_intact(q, "The QuantizedArray")
    block = blocks.block_shape(q.quantizer, q.shape, q.axis)
    if q.quantizer.granularity == "mx":
        return blocks.unpair_scales(q.scale, q.axis, q.shape[q.axis]), block
    if q.quantizer.granularity == "tensor":
        stack = q.scale.shape[:-1]
        grid = q.scale.reshape(stack + (1,) * (len(q.shape) - len(stack)))
        return grid, (1,) * len(stack) + block[len(stack) :]
    return q.scale, block


def check_intact(q: QuantizedArray, argument: str) -> None:
    """Refuses an array whose codes were sliced or sharded so that its scales no longer fit."""
    granularity = q.quantizer.granularity
    if len(q.shape) < (2 if q.kept else -q.axis):
        raise AscendError(f"{argument} has lost an axis of its blocks: its codes are {q.shape}.")
    block = blocks.block_shape(q.quantizer, q.shape, q.axis)
    for axis, whole in ((q.axis, q.k), (-3 - q.axis, q.kept)):
        if granularity in ("tensor", "channel") or whole is None:
            continue
        if q.shape[axis] != whole and q.shape[axis] % block[axis]:
            raise AscendError(
                f"{argument} holds {q.shape[axis]} of the {whole} values that were quantized along "
                f"axis {axis}, which is not a multiple of the block, {block[axis]}. So some shard "
                "starts inside a block and would take the wrong scales. Quantize each shard by "
                "itself, or use split_k."
            )
    expected = blocks.scale_shape(q.quantizer, q.shape, q.axis)
    if q.scale.shape != expected and not _is_stack(q.quantizer, q.scale.shape, q.shape):
        raise AscendError(
            f"{argument} has codes {q.shape} and scale {q.scale.shape}, but {granularity!r} scales "
            f"for those codes are {expected}. Shard both alike, as split_k does."
        )


def stored_scale(scale: Any, quantizer: Quantizer, shape: Shape, axis: int) -> jax.Array:
    """Checks a user's scale for an array of `shape`, and lays it out as the operator takes it."""
    given = as_array(scale, "scale")
    granularity = quantizer.granularity
    expected = blocks.scale_shape(quantizer, shape, axis)
    grid = blocks.grid_shape(shape, blocks.block_shape(quantizer, shape, axis))
    if granularity == "mx":
        if given.dtype.name not in (E8M0, "uint8"):
            raise AscendError(f"scale is {given.dtype}; MX scales are {E8M0} or its uint8 codes.")
        if given.shape == grid:
            return blocks.pair_scales(exact.opaque(jnp.array(given)), axis)
        if given.shape == expected:
            return codes_from_bytes(exact.opaque(jnp.array(given)), FORMATS[E8M0])
    else:
        if not jnp.issubdtype(given.dtype, jnp.floating) or given.dtype.itemsize < 2:
            raise AscendError(f"scale is {given.dtype}; {granularity!r} scales are float32.")
        squeezed = tuple(np.delete(grid, axis).tolist())
        spellings = {"tensor": (), "channel": squeezed}
        if given.shape in (expected, grid, spellings.get(str(granularity))):
            return jnp.array(given, jnp.float32).reshape(expected)
        if _is_stack(quantizer, given.shape, shape):
            return jnp.array(given, jnp.float32)
    raise AscendError(
        f"scale has shape {given.shape}, but {granularity!r} scales for shape {shape} with "
        f"contracted axis {axis} are {expected}. A ragged last block has a scale too; check axis."
    )


def _is_stack(quantizer: Quantizer, scale: Shape, shape: Shape) -> bool:
    """Whether these are per-tensor arrays stacked on leading axes, as vmap returns them."""
    stack = len(scale) - 1
    return quantizer.granularity == "tensor" and scale == (*shape[:stack], 1) and stack < len(shape)
