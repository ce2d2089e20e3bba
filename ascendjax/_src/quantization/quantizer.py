"""`Quantizer`, which holds a format and a granularity, and the rules that compute scales.

The functions below the class turn a block's largest magnitude (amax), or its range, into a scale.
"""

import dataclasses
import math
import numbers
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import Granularity, Rounding, flag, float_array, is_known, scale_array
from ascendjax._src.errors import AscendError, check_choice, one_of, static_int
from ascendjax._src.formats.table import E8M0, E8M0_NAN, FORMATS, get_format
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.quantization.tiling import tiling_of
from ascendjax._src.targets.schema import E2M1

_MX_FORMATS = [name for name, format in FORMATS.items() if format.kind == "minifloat"]


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """How to quantize an array. Frozen and hashable, so it can be a static argument of jit.

    Attributes:
        format: "int8", "int4", "float8_e4m3fn", "float8_e5m2", "hifloat8" or "float4_e2m1fn".
        granularity: which elements share a scale. "tensor": all. "channel": each line along the
            contracted axis, so per token for activations. "mx": each 32 along that axis, with a
            power-of-two scale. `(kept, contracted)`: a 2-D block, however the matrix is stored.
        rounding: as for `encode`.
        scale_rule: MX only. "floor" (the default) is the OCP rule, under which a block's largest
            values can saturate; "ceil" rounds the scale up to prevent that. For E2M1 the kernel
            first narrows the largest magnitude to bfloat16, so a value just above it can saturate.
            "round_amax" is the floor rule, with the scale doubled where the significand of the
            largest magnitude is 1.75 or more. msmodelslim (MXFP4) and compressed-tensors use it.
            No chip has it.
        min_scale: 2-D blocks only. The vendor's option, which despite its name caps the scale at
            `1 / min_scale`.
        dst_type_max: the value that a block's largest magnitude maps to, in place of the format's
            largest. For HiFloat8 it is up to 32768. For E2M1 with the "ceil" rule it is from 6 to
            12, which is the chip's `scale_alg=2`.
        symmetric: False, for int8 and int4, gives each scale a zero point, so that the codes
            cover a block's range from minimum to maximum, instead of from -amax to amax.

    Examples:
        >>> aj.Quantizer("float8_e4m3fn", "mx").scale_rule
        'floor'
    """

    format: str
    granularity: Granularity
    _: dataclasses.KW_ONLY
    rounding: Rounding | None = None
    scale_rule: Literal["floor", "ceil", "round_amax"] | None = None
    min_scale: float | None = None
    dst_type_max: float | None = None
    symmetric: bool = True

    def __post_init__(self) -> None:
        # Defaults are filled in, so that equivalent quantizers compare equal.
        format = get_format(self.format)
        granularity = _checked_granularity(self.granularity)
        is_mx = granularity == "mx"
        if format.name == E8M0:
            raise AscendError(f'{E8M0} is a format for scales. Use granularity "mx" to get them.')
        if is_mx and format.name not in _MX_FORMATS:
            raise AscendError(f"MX elements cannot be {format.name}; use {one_of(_MX_FORMATS)}.")
        check_choice("scale_rule", self.scale_rule, (None, "floor", "ceil", "round_amax"))
        normalized = {
            "format": format.name,
            "granularity": granularity,
            "rounding": format.resolve_rounding(self.rounding),
            "scale_rule": self.scale_rule or ("floor" if is_mx else None),
            "min_scale": _positive_or_none("min_scale", self.min_scale, math.inf),
            "dst_type_max": _checked_dst_type_max(self.dst_type_max, format.name),
            "symmetric": flag(self.symmetric, "symmetric"),
        }
        if not self.symmetric and format.kind != "int":
            raise AscendError(f"symmetric=False applies to int8 and int4, not {format.name}.")
        for option, applies, where in (
            ("scale_rule", is_mx, 'granularity "mx"'),
            (
                "min_scale",
                isinstance(granularity, tuple) and self.symmetric,
                "symmetric 2-D blocks",
            ),
            (
                "dst_type_max",
                format.name == "hifloat8" or (format.name == E2M1 and self.scale_rule == "ceil"),
                f'hifloat8, and to {E2M1} with scale_rule="ceil",',
            ),
        ):
            if normalized[option] is not None and not applies:
                raise AscendError(f"{option} applies to {where} only; leave it out.")
        for field, value in normalized.items():
            object.__setattr__(self, field, value)

    @on_any_mesh()
    def scale_for(self, amax: ArrayLike) -> jax.Array:
        """Returns the scale that `quantize` would give a block whose largest magnitude is `amax`.

        Use it to turn a calibrated or remembered maximum into a static `scale=`. An amax of 0
        gives a scale of 0, which is valid only for a block of zeros.

        Args:
            amax: floats of any shape.

        Returns:
            Shaped like `amax`: float32, or float8_e8m0fnu for MX.

        Examples:
            >>> aj.Recipe.preset("hifloat8").x.scale_for(30.0).item()
            2.0
        """
        if not self.symmetric:
            raise AscendError(
                "This quantizer has symmetric=False, so its scale depends on both ends of a "
                "block's range; use scale_and_zero_point_for(minimum, maximum)."
            )
        given = _float_argument(amax, "amax")
        scale = scale_of(jnp.abs(exact.widen(exact.opaque(given))), given.dtype, self)
        return scale.view(jnp.float8_e8m0fnu) if scale.dtype == jnp.uint8 else scale

    @on_any_mesh()
    def scale_and_zero_point_for(
        self, minimum: ArrayLike, maximum: ArrayLike
    ) -> tuple[jax.Array, jax.Array]:
        """Returns what `quantize` would give a block with this range, if `symmetric` is False.

        Args:
            minimum, maximum: floats of one shape. The range is widened to hold 0.

        Returns:
            The scale and the zero point, an integer: float32, shaped like the arguments.

        Examples:
            >>> int4 = aj.Quantizer("int4", "tensor", symmetric=False)
            >>> [part.item() for part in int4.scale_and_zero_point_for(-5.0, 10.0)]
            [1.0, -3.0]
        """
        if self.symmetric:
            raise AscendError("This quantizer is symmetric and has no zero point; use scale_for.")
        low, high = _float_argument(minimum, "minimum"), _float_argument(maximum, "maximum")
        if low.shape != high.shape:
            raise AscendError(f"minimum is {low.shape} and maximum {high.shape}; give one shape.")
        low, high = map(exact.widen, exact.opaque((low, high)))
        if is_known(swapped := low > high) and swapped.any():
            raise AscendError("minimum is above maximum; pass the lower end of the range first.")
        return scale_and_zero_point_of(jnp.where(swapped, exact.NAN, low), high, self)


def check_quantizer(quantizer: object, argument: str = "quantizer") -> None:
    """Refuses anything but a Quantizer."""
    if not isinstance(quantizer, Quantizer):
        raise AscendError(
            f'{argument} is {quantizer!r}; pass one such as Quantizer("float8_e4m3fn", "mx"). '
            "Under jit, close over it or make it a static argument."
        )


def scale_of(amax: jax.Array, source: np.dtype, quantizer: Quantizer) -> jax.Array:
    """Returns a float32 scale or an E8M0 code for each float32 `amax` of data of dtype `source`."""
    if not tiling_of(quantizer.granularity).powers_of_two:
        return _float_scale(amax, quantizer)
    is_e2m1_ceil = quantizer.format == E2M1 and quantizer.scale_rule == "ceil"
    if is_e2m1_ceil and quantizer.dst_type_max in (None, 7):
        amax = _amax_in_bfloat16(amax, source)
    return _mx_scale(amax, quantizer)


def scaled_maximum(quantizer: Quantizer) -> float:
    """Returns the number that the scale rule divides a block's largest magnitude by."""
    return quantizer.dst_type_max or FORMATS[quantizer.format].max


def scale_and_zero_point_of(
    minimum: jax.Array, maximum: jax.Array, quantizer: Quantizer
) -> tuple[jax.Array, jax.Array]:
    """Maps each float32 range, widened to include 0, onto the codes of an integer format.

    The zero point is then a code, so that 0 is exact and an int32 bias can cancel it.
    """
    format = FORMATS[quantizer.format]
    low, high = jnp.minimum(minimum, 0), jnp.maximum(maximum, 0)
    # Halving is exact, and keeps a range that is wider than float32's largest value finite.
    scale = exact.pin((high / 2 - low / 2) * (np.float32(2) / np.float32(format.max - format.min)))
    zero_point = jnp.rint(format.max - exact.divide(high, scale))
    usable = (scale > 0) & jnp.isfinite(scale)
    return scale, jnp.where(usable & (zero_point != 0), zero_point, 0)


def _float_argument(x: ArrayLike, argument: str) -> jax.Array:
    return jnp.asarray(float_array(scale_array(x, argument), argument))


def _checked_granularity(value: object) -> str | tuple[int, int]:
    if isinstance(value, tuple | list) and len(value) == 2:
        return static_int("granularity[0]", value[0], 1), static_int("granularity[1]", value[1], 1)
    if not isinstance(value, str) or value not in ("tensor", "channel", "mx"):
        raise AscendError(
            f'granularity is {value!r}; use "tensor", "channel" (also for per-token), "mx" or a '
            "block (kept, contracted) such as (128, 128)."
        )
    return value


def _positive_or_none(argument: str, value: object, high: float) -> float | None:
    """Checks an option and returns it as a float. As in the vendor's API, 0 turns it off."""
    if value is None:
        return None
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and 0 <= float(value) <= high):
        raise AscendError(f"{argument} is {value!r}; give a finite number from 0 to {high}.")
    return float(value) or None


def _checked_dst_type_max(value: object, format: str) -> float | None:
    if format != E2M1:
        return _positive_or_none("dst_type_max", value, 32768)
    if value is None:
        return None
    if not (isinstance(value, numbers.Real) and (value == 0 or 6 <= float(value) <= 12)):
        raise AscendError(f"dst_type_max is {value!r}; for {E2M1}, give a number from 6 to 12.")
    return None if value in (0, 6) else float(value)


def _amax_in_bfloat16(amax: jax.Array, source: np.dtype) -> jax.Array:
    """Narrows amax to bfloat16 like the E2M1 kernel: it rounds float16 and truncates float32."""
    if source == np.float16:
        return exact.round_to(amax, jnp.bfloat16)
    return exact.from_bits(exact.to_bits(amax) & np.int32(-(2**16)))


def _float_scale(amax: jax.Array, quantizer: Quantizer) -> jax.Array:
    """Returns the float32 scale. It keeps NaN and Inf, because the codes cannot hold them."""
    max_value = np.float32(scaled_maximum(quantizer))
    if not tiling_of(quantizer.granularity).varies_along_k:
        # This kernel multiplies by a rounded reciprocal; the block kernel divides.
        return exact.pin(amax * (np.float32(1) / max_value))
    scale = exact.pin(exact.divide(amax, max_value))
    if quantizer.min_scale is None:
        return scale
    cap = np.float32(1) / np.float32(quantizer.min_scale)
    return jnp.where(jnp.isfinite(scale), jnp.minimum(scale, cap), scale)


def _mx_scale(amax: jax.Array, quantizer: Quantizer) -> jax.Array:
    """Returns the E8M0 code as uint8: 0 for an all-zero block, 255 for one with NaN or Inf."""
    format = FORMATS[quantizer.format]
    bits = exact.to_bits(amax)
    if quantizer.scale_rule == "floor":
        code = jnp.maximum((bits >> 23) - format.max_exponent, 0)
    elif quantizer.scale_rule == "round_amax":
        # Adding a quarter to the significand carries into the exponent from 1.75 on.
        code = jnp.maximum(((bits + (1 << 21)) >> 23) - format.max_exponent, 0)
    else:
        reciprocal = np.float32(1) / np.float32(scaled_maximum(quantizer))
        code = (exact.to_bits(amax * reciprocal) + exact.FRACTION) >> 23
        # A subnormal product, which a CPU flushes and a GPU keeps, has code 1 only above 2**-127.
        code = exact.where(amax > _largest_amax_with_code_0(reciprocal), jnp.maximum(code, 1), 0)
    return exact.where(bits >= exact.INFINITY, E8M0_NAN, code).astype(jnp.uint8)


def _largest_amax_with_code_0(reciprocal: np.float32) -> np.float32:
    bound = (2.0**-127 + 2.0**-150) / float(reciprocal)
    nearest = np.float32(bound)
    return nearest if float(nearest) <= bound else np.nextafter(nearest, np.float32(0))
