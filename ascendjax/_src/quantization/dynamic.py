"""How each chip's dynamic quantizer finds float32 scales, and applies them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.table import FORMATS
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.scales import scale_and_zero_point_of, scale_of
from ascendjax._src.quantization.tiling import tiling_of
from ascendjax._src.targets.chips import get_target

_ONE = np.float32(1)
LEAST_RECIPROCAL_SCALE = np.float32(1e-12)


class Scaling(NamedTuple):
    """What takes values to codes. Each array is a grid, with one entry for each block.

    Attributes:
        scale, zero_point: as a QuantizedArray holds them.
        factor: what the kernel multiplies by, or None if it divides by the scale.
    """

    scale: jax.Array
    zero_point: jax.Array | None = None
    factor: jax.Array | None = None

    def apply(self, tiles: jax.Array) -> jax.Array:
        """The codes before they are rounded, for an array from `blocks.to_blocks`."""
        if self.factor is None:
            scaled = exact.divide(exact.widen(tiles), blocks.per_block(self.scale))
        else:
            scaled = exact.widen(tiles) * blocks.per_block(self.factor)
        if self.zero_point is None:
            return scaled
        return exact.pin(scaled) + blocks.per_block(self.zero_point)


def check_chip_has(quantizer: Quantizer, target: str) -> None:
    """Refuses a quantizer for which the chip has no kernel to follow."""
    in_blocks = tiling_of(quantizer.granularity).varies_along_k
    if in_blocks and not quantizer.symmetric:
        raise AscendError(
            f"{target} finds zero points per tensor or channel only, not for "
            f"{quantizer.granularity} blocks. Leave target out."
        )
    if not get_target(target).quantizes_by_reciprocal:
        return
    found = quantizer.format, quantizer.granularity
    if FORMATS[quantizer.format].kind != "int" or (in_blocks and found != ("int8", (1, 128))):
        raise AscendError(
            f"{target} quantizes to int8 or int4 per tensor or channel, and to int8 in (1, 128) "
            f"blocks, but the quantizer is {found}. Use one of those, or leave target out."
        )


def scaling_of(
    tiles: jax.Array, amax: jax.Array, quantizer: Quantizer, target: str | None
) -> Scaling:
    """The scaling of each block of `tiles`, whose largest magnitudes are `amax`."""
    by_reciprocal = target is not None and get_target(target).quantizes_by_reciprocal
    if quantizer.symmetric:
        if by_reciprocal:
            return _symmetric_by_reciprocal(amax, quantizer)
        return Scaling(scale_of(amax, tiles.dtype, quantizer))
    low, high = _range(tiles, amax)
    if target is None:
        return Scaling(*scale_and_zero_point_of(low, high, quantizer))
    format = FORMATS[quantizer.format]
    steps = np.float32(format.max - format.min)
    if by_reciprocal:
        scale = jnp.maximum(exact.divide(high - low, steps), LEAST_RECIPROCAL_SCALE)
    else:
        scale = exact.pin((high - low) * (_ONE / steps))
    zero_point = format.max - exact.pin(exact.divide(high, scale))
    return Scaling(scale, zero_point, _over(_ONE, scale) if by_reciprocal else None)


def _symmetric_by_reciprocal(amax: jax.Array, quantizer: Quantizer) -> Scaling:
    top = np.float32(FORMATS[quantizer.format].max)
    scale = exact.pin(amax * (_ONE / top))
    if not tiling_of(quantizer.granularity).varies_along_k:
        return Scaling(scale, factor=_over(top, amax))
    factor = exact.pin(_over(_ONE, amax) * top)
    if quantizer.min_scale is None:
        return Scaling(scale, factor=factor)
    least = np.float32(quantizer.min_scale)
    scale = jnp.where(jnp.isfinite(scale), jnp.minimum(scale, _ONE / least), scale)
    return Scaling(scale, factor=jnp.where(jnp.isfinite(amax), jnp.maximum(factor, least), factor))


def _over(number: np.float32, x: jax.Array) -> jax.Array:
    return exact.pin(exact.divide(jnp.full_like(x, number), x))


def _range(tiles: jax.Array, amax: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each block's least and greatest value. The greatest is NaN if any is."""
    values, within = exact.widen(tiles), range(1, tiles.ndim, 2)
    high = jnp.where(jnp.isnan(amax), exact.NAN, values.max(axis=within, initial=-np.inf))
    return values.min(axis=within, initial=np.inf), high
