"""What one lane computes. Elements come and go as unsigned bit patterns.

Unsigned, because dst must keep the bits of its inactive lanes, and XLA on CPU turns a bfloat16
NaN such as 0x7F81 into 0x7FC0 when it merely selects or joins arrays (JAX 0.10).
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.vector import floats

_FLOAT16_INFINITY = np.uint16(0x7C00)


@dataclasses.dataclass(frozen=True)
class Mode:
    """The element type, and the switches that change a lane's result."""

    dtype: np.dtype
    saturate: bool = False
    round_en: bool = False


def is_float_dtype(dtype: np.dtype) -> bool:
    """Whether this is a floating-point type, bfloat16 included."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def add(mode: Mode, a: jax.Array, b: jax.Array) -> jax.Array:
    """a + b."""
    if is_float_dtype(mode.dtype):
        return _in_float32(floats.add_floats, mode, a, b)
    if not mode.saturate:
        return a + b
    x, y = (lax.bitcast_convert_type(bits, mode.dtype) for bits in (a, b))
    total = x + y
    return _clamp(total, overflowed=(total < x) != (y < 0), negative=y < 0)


def multiply(mode: Mode, a: jax.Array, b: jax.Array) -> jax.Array:
    """a * b."""
    if is_float_dtype(mode.dtype):
        return _in_float32(floats.multiply_floats, mode, a, b)
    if not mode.saturate:
        return a * b
    x, y = (lax.bitcast_convert_type(bits, mode.dtype) for bits in (a, b))
    product, negative = x * y, (x < 0) != (y < 0)
    # The sign test catches min * -1, whose wrapped product divides back to min.
    intact = (lax.div(product, y) == x) & ((product < 0) == negative)
    return _clamp(product, overflowed=~intact & (x != 0) & (y != 0), negative=negative)


def shift_right(mode: Mode, a: jax.Array, shift: jax.Array) -> jax.Array:
    """a >> shift, arithmetic for signed types. Past the width, XLA gives what the chip does."""
    shifted = lax.shift_right_arithmetic if mode.dtype.kind == "i" else lax.shift_right_logical
    if not mode.round_en:
        return shifted(a, shift)
    return shifted(a, shift) + jnp.where(shift == 0, 0, shifted(a, shift - 1) & 1)


def _clamp(wrapped: jax.Array, overflowed: jax.Array, negative: jax.Array) -> jax.Array:
    info, element = np.iinfo(wrapped.dtype), wrapped.dtype.type
    limit = jnp.where(negative, element(info.min), element(info.max))
    return exact.to_unsigned(jnp.where(overflowed, limit, wrapped))


def _in_float32(
    operation: Callable[[jax.Array, jax.Array], jax.Array], mode: Mode, a: jax.Array, b: jax.Array
) -> jax.Array:
    # Rounding twice is harmless here: float32 has over twice the digits of either 16-bit type.
    dtype = mode.dtype
    result = operation(floats.to_float32_bits(a, dtype), floats.to_float32_bits(b, dtype))
    bits = floats.from_float32_bits(result, dtype)
    if not (mode.saturate and dtype.name == "float16"):
        return bits
    magnitude = bits & 0x7FFF
    finite = jnp.where(magnitude == _FLOAT16_INFINITY, bits - 1, bits)
    return jnp.where(magnitude > _FLOAT16_INFINITY, 0, finite)
