"""IEEE addition and multiplication on bit patterns, with subnormals kept.

XLA on CPU gives 0 for the float32 sum 1e-40 + 1e-40, and rounds `a * b + c` once, not twice (JAX
0.10 and 0.12). The chip does neither. These functions take and return the int32 patterns of
float32 values, and their results pass through integer selects that XLA cannot fuse across. Every
NaN comes out as the positive quiet NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.exact import FRACTION, IMPLICIT_ONE, INFINITY, MAGNITUDE, SIGN

_QUIET_NAN = np.int32(0x7FC00000)
# Beside a value of 2**-100 or more, a subnormal is under half an ulp, so flushing it is harmless.
_TINY = np.int32((127 - 100) << 23)
_LIFT = np.int32(64)


def to_float32_bits(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The float32 pattern of the same value, from the unsigned pattern of a `dtype` element."""
    if dtype.name == "float16":
        return exact.to_bits(lax.bitcast_convert_type(x, dtype).astype(jnp.float32))
    return x.astype(jnp.int32) << (32 - 8 * dtype.itemsize)


def from_float32_bits(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds a float32 pattern to the nearest even `dtype` element, as an unsigned pattern."""
    if dtype.name == "float16":
        return lax.bitcast_convert_type(exact.from_bits(bits).astype(dtype), jnp.uint16)
    if dtype.name == "bfloat16":
        rounded = exact.shift_ties_even(bits & MAGNITUDE, 16) | ((bits & SIGN) >> 16)
        return rounded.astype(jnp.uint16)
    return bits.astype(jnp.uint32)


def add_floats(a: jax.Array, b: jax.Array) -> jax.Array:
    """The correctly rounded sum."""
    x, y = exact.from_bits(a), exact.from_bits(b)
    lift = jnp.full_like(a, _LIFT)
    lifted = exact.ldexp(exact.ldexp(x, lift) + exact.ldexp(y, lift), -lift)
    both_tiny = jnp.maximum(a & MAGNITUDE, b & MAGNITUDE) < _TINY
    total = exact.to_bits(jnp.where(both_tiny, lifted, x + y))
    # XLA drops the addition of a constant zero, so -0 + 0 gives -0 (JAX 0.10 and 0.12).
    total = jnp.where((total & MAGNITUDE) == 0, a & b & SIGN, total)
    return jnp.where((total & MAGNITUDE) > INFINITY, _QUIET_NAN, total)


def multiply_floats(a: jax.Array, b: jax.Array) -> jax.Array:
    """The correctly rounded product."""
    x, y = a & MAGNITUDE, b & MAGNITUDE
    (x_significand, x_field), (y_significand, y_field) = _unpack(x), _unpack(y)
    rounded = exact.to_bits(x_significand.astype(jnp.float32) * y_significand.astype(jnp.float32))
    carry = (rounded >> 23) - (127 + 46)
    significand = (rounded & FRACTION) | IMPLICIT_ONE
    field = x_field + y_field + carry - 127
    # A subnormal result is rounded again, so it needs the sign of the first rounding's error.
    # That error is under 2**24, so the low 32 bits of the exact product give it.
    error = x_significand * y_significand - (significand << (23 + carry))
    tiny = exact.shift_ties_even((significand << 2) + jnp.sign(error), jnp.clip(3 - field, 3, 28))
    product = jnp.where(field > 0, (field << 23) | (rounded & FRACTION), tiny)
    least, most = jnp.minimum(x, y), jnp.maximum(x, y)
    product = jnp.where((field > 254) | (most == INFINITY), INFINITY, product)
    product = jnp.where(least == 0, 0, product) | ((a ^ b) & SIGN)
    invalid = (most > INFINITY) | ((most == INFINITY) & (least == 0))
    return jnp.where(invalid, _QUIET_NAN, product)


def _unpack(magnitude: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The 24-bit significand and the biased exponent, which is below 1 for a subnormal."""
    subnormal = magnitude < IMPLICIT_ONE
    normal = jnp.where(subnormal, exact.to_bits(magnitude.astype(jnp.float32)), magnitude)
    field = normal >> 23
    return (normal & FRACTION) | IMPLICIT_ONE, jnp.where(subnormal, field - 149, field)
