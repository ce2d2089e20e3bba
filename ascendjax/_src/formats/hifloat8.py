"""HiFloat8: a sign, a prefix that gives the exponent's width, the exponent, the mantissa.

The further the exponent is from 0, the fewer mantissa bits remain. The exponent is
sign-magnitude, so codes are not ordered by value.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.formats.rounding import round_magnitude
from ascendjax._src.formats.table import FORMATS

_FORMAT = FORMATS["hifloat8"]
_MIN_NORMAL_EXPONENT = -15
_MAX_CODE = 0x6E
_MAX_BITS = np.float32(_FORMAT.max).view(np.int32)
_UNDERFLOW_BITS = np.float32(2.0**-23).view(np.int32)

# (least |exponent|, prefix, position of the exponent's sign bit, mantissa bits)
_BANDS = ((0, 0x08, 3, 3), (1, 0x10, 3, 3), (2, 0x20, 4, 3), (4, 0x40, 4, 2), (8, 0x60, 4, 1))


def values() -> np.ndarray:
    """The float32 value of each of the 256 codes."""
    table = np.zeros(128, np.float32)
    table[1:8] = 2.0 ** np.arange(_FORMAT.min_exponent, _MIN_NORMAL_EXPONENT)
    for least, prefix, sign_bit, width in _BANDS:
        for size in range(least, max(2 * least, 1)):
            for exponent in {size, -size}:
                first = prefix | (exponent < 0) << sign_bit | (size - least) << width
                steps = np.arange(2**width)
                table[first + steps] = 2.0**exponent * (1 + steps / 2**width)
    table[_FORMAT.overflow_code] = np.inf
    signed = np.concatenate([table, -table])
    signed[_FORMAT.nan_code] = np.nan
    return signed


def _step(exponent: jax.Array) -> jax.Array:
    """log2 of the distance between values that have this exponent."""
    size = jnp.abs(exponent)
    width = 3 - (size >= 4).astype(jnp.int32) - (size >= 8).astype(jnp.int32)
    subnormal = exponent < _MIN_NORMAL_EXPONENT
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


def _magnitude_code(magnitude: jax.Array) -> jax.Array:
    """The code of a positive float32 pattern that HiFloat8 holds exactly."""
    exponent = (magnitude >> 23) - 127
    size, negative = jnp.abs(exponent), (exponent < 0).astype(jnp.int32)
    code = jnp.zeros_like(magnitude)
    for least, prefix, sign_bit, width in _BANDS:
        mantissa = (magnitude & exact.FRACTION) >> (23 - width)
        in_band = prefix | negative << sign_bit | (size - least) << width | mantissa
        code = jnp.where(size >= least, in_band, code)
    subnormal = jnp.maximum(exponent - _FORMAT.min_exponent + 1, 0)
    return jnp.where(exponent < _MIN_NORMAL_EXPONENT, subnormal, code)


def encode(x: jax.Array, saturate: bool, rounding: str, key: jax.Array | None) -> jax.Array:
    """Rounds float16, bfloat16 or float32 values to uint8 codes."""
    bits = exact.to_bits(exact.widen(x))
    magnitude = bits & exact.MAGNITUDE
    step = _step(jnp.minimum((magnitude >> 23) - 127, 127))
    if rounding == "hybrid":
        count = _round_hybrid(x, bits, step)
    else:
        count = round_magnitude(bits, step, rounding, key)
    rounded = exact.to_bits(count.astype(jnp.float32) * exact.power_of_two(step))
    overflow = _MAX_CODE if saturate else _FORMAT.overflow_code
    code = jnp.where(rounded > _MAX_BITS, overflow, _magnitude_code(rounded))
    code = jnp.where((bits < 0) & (code != 0), code | 0x80, code)
    nan = 0 if saturate else _FORMAT.nan_code
    return jnp.where(magnitude > exact.INFINITY, nan, code).astype(jnp.uint8)
