"""HiFloat8: a sign, a prefix that gives the exponent's width, the exponent, the mantissa.

The further the exponent is from 0, the fewer mantissa bits remain. The exponent is
sign-magnitude, so codes are not ordered by value.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.rounding import look_up, round_magnitude
from ascendjax._src.formats.table import FORMATS, HIFLOAT8_MIN_NORMAL_EXPONENT

_FORMAT = FORMATS["hifloat8"]
_IGNORED_BITS = 19
_UNDERFLOW_BITS = np.float32(2.0**-23).view(np.int32)


def _step(exponent: jax.Array) -> jax.Array:
    """log2 of the distance between values that have this exponent."""
    size = jnp.abs(exponent)
    width = 3 - (size >= 4).astype(jnp.int32) - (size >= 8).astype(jnp.int32)
    subnormal = exponent < HIFLOAT8_MIN_NORMAL_EXPONENT
    return jnp.where(subnormal, jnp.maximum(exponent, _FORMAT.min_exponent), exponent - width)


def _round_hybrid(x: jax.Array, bits: jax.Array, step: jax.Array) -> jax.Array:
    """Ties away near 1; elsewhere the input's own low bits serve as a random threshold."""
    magnitude = bits & exact.MAGNITUDE
    exponent = (magnitude >> 23) - 127
    if x.dtype == jnp.float16:
        compared, threshold = 2, 2 * (x.view(jnp.int16).astype(jnp.int32) & 1) + 1
    else:
        compared, threshold = 14, magnitude & 0x3FFF
    fine = round_magnitude(magnitude, step - compared, "floor", None)
    dithered = (fine >> compared) + ((fine & (2**compared - 1)) >= threshold).astype(jnp.int32)
    nearest = round_magnitude(bits, step, "ties_away", None)
    return jnp.where((jnp.abs(exponent) <= 3) | (magnitude < _UNDERFLOW_BITS), nearest, dithered)


def _nearest_codes(saturate: bool) -> np.ndarray:
    """The code, rounded ties away, of each pattern of a float32's top 13 bits.

    Every tie has 4 mantissa bits at most, so the lower bits cannot change the code.
    """
    table = _FORMAT.values()[:128].astype(np.float64)
    table[_FORMAT.overflow_code] = 1.5 * _FORMAT.max  # The value whose place Inf has.
    order = np.argsort(table)[: 127 if saturate else 128]
    ties = (table[order[1:]] + table[order[:-1]]) / 2
    patterns = np.arange(2**12) << _IGNORED_BITS
    positive = order[np.searchsorted(ties.astype(np.float32).view(np.int32), patterns, "right")]
    return np.concatenate([positive, np.where(positive, positive | 0x80, 0)]).astype(np.uint8)


def _round(x: jax.Array, rounding: str, key: jax.Array | None) -> jax.Array:
    """The float32 pattern of `x`, rounded to a value of the format or past its largest."""
    bits = exact.to_bits(exact.widen(x))
    step = _step(((bits & exact.MAGNITUDE) >> 23) - 127)
    if rounding == "hybrid":
        count = _round_hybrid(x, bits, step)
    else:
        count = round_magnitude(bits, step, rounding, key)
    return exact.to_bits(count.astype(jnp.float32) * exact.power_of_two(step)) | (bits & exact.SIGN)


def encode_hifloat8(
    x: jax.Array, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    """Rounds float16, bfloat16 or float32 values to uint8 codes."""
    wide = exact.widen(x)
    bits = exact.to_bits(wide) if rounding == "ties_away" else _round(x, rounding, key)
    top_bits = lax.shift_right_logical(bits, np.int32(_IGNORED_BITS))
    code = look_up(_nearest_codes(saturate), top_bits)
    return jnp.where(jnp.isnan(wide), np.uint8(0 if saturate else 0x80), code)
