"""The rules that turn a block's largest magnitude, or its range, into its scale."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.formats.table import E8M0_NAN, FORMATS
from ascendjax._src.quantization.tiling import tiling_of

if TYPE_CHECKING:
    from ascendjax._src.quantization.quantizer import Quantizer


def scale_of(amax: jax.Array, source: np.dtype, quantizer: "Quantizer") -> jax.Array:
    """The scale for each float32 `amax` of data in dtype `source`: float32, or an E8M0 code."""
    if not tiling_of(quantizer.granularity).powers_of_two:
        return _float_scale(amax, quantizer)
    if quantizer.scale_rule == "ceil" and FORMATS[quantizer.format].bits == 4:
        amax = _as_the_e2m1_kernel_sees(amax, source)
    return _mx_scale(amax, quantizer)


def scale_and_zero_point_of(
    minimum: jax.Array, maximum: jax.Array, quantizer: "Quantizer"
) -> tuple[jax.Array, jax.Array]:
    """Spreads an integer format over each float32 range, which is first widened to hold 0.

    The zero point is then a code, so that 0 is exact and an int32 bias can undo it.
    """
    format = FORMATS[quantizer.format]
    low, high = jnp.minimum(minimum, 0), jnp.maximum(maximum, 0)
    # Halving is exact, and keeps a range that is wider than float32's largest value finite.
    scale = exact.pin((high / 2 - low / 2) * (np.float32(2) / np.float32(format.max - format.min)))
    zero_point = jnp.rint(format.max - exact.divide(high, scale))
    usable = (scale > 0) & jnp.isfinite(scale)
    return scale, jnp.where(usable & (zero_point != 0), zero_point, 0)


def _as_the_e2m1_kernel_sees(amax: jax.Array, source: np.dtype) -> jax.Array:
    """amax in bfloat16: rounded from float16, but truncated from float32."""
    if source == np.float16:
        return exact.round_to(amax, jnp.bfloat16)
    return exact.from_bits(exact.to_bits(amax) & np.int32(-(2**16)))


def _float_scale(amax: jax.Array, quantizer: "Quantizer") -> jax.Array:
    """The float32 scale. NaN and Inf pass into it, since the cast sends them to 0."""
    top = np.float32(quantizer.dst_type_max or FORMATS[quantizer.format].max)
    if not tiling_of(quantizer.granularity).varies_along_k:
        # This kernel multiplies by a rounded reciprocal; the block kernel divides.
        return exact.pin(amax * (np.float32(1) / top))
    scale = exact.pin(exact.divide(amax, top))
    if quantizer.min_scale is None:
        return scale
    cap = np.float32(1) / np.float32(quantizer.min_scale)
    return jnp.where(jnp.isfinite(scale), jnp.minimum(scale, cap), scale)


def _mx_scale(amax: jax.Array, quantizer: "Quantizer") -> jax.Array:
    """The E8M0 code as uint8: 0 for an all-zero block, 255 for one with NaN or Inf."""
    format = FORMATS[quantizer.format]
    bits = exact.to_bits(amax)
    if quantizer.scale_rule == "floor":
        code = jnp.maximum((bits >> 23) - format.max_exponent, 0)
    else:
        reciprocal = np.float32(1) / np.float32(format.max)
        code = (exact.to_bits(amax * reciprocal) + exact.FRACTION) >> 23
        # A subnormal product, which a CPU flushes and a GPU keeps, has code 1 only above 2**-127.
        code = jnp.where(amax > _largest_with_code_0(reciprocal), jnp.maximum(code, 1), 0)
    return jnp.where(bits >= exact.INFINITY, E8M0_NAN, code).astype(jnp.uint8)


def _largest_with_code_0(reciprocal: np.float32) -> np.float32:
    bound = (2.0**-127 + 2.0**-150) / float(reciprocal)
    nearest = np.float32(bound)
    return nearest if float(nearest) <= bound else np.nextafter(nearest, np.float32(0))
