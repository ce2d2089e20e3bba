"""The arithmetic of one lane, and the conversion of the scalar operand to an element.

`add`, `multiply` and `shift_right` take and return unsigned bit patterns. The reason is that dst
must keep the bits of its inactive lanes, and XLA on CPU turns a bfloat16 NaN such as 0x7F81 into
0x7FC0 even when it only selects or concatenates arrays (JAX 0.10).

Float arithmetic also works on bits. XLA on CPU gives 0 for the float32 sum 1e-40 + 1e-40, and
rounds `a * b + c` once instead of twice (JAX 0.10 and 0.12). The chip does neither. So
`_add_floats` and `_multiply_floats` take and return the int32 patterns of float32 values, and
their results pass through integer selects, which XLA cannot fuse with float operations. Every NaN
result is the positive quiet NaN.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import Array
from ascendjax._src.errors import AscendError
from ascendjax._src.exact import FRACTION, IMPLICIT_ONE, INFINITY, MAGNITUDE, SIGN
from ascendjax._src.gradients import straight_through
from ascendjax._src.host_arrays import from_torch

# The function that an instruction applies to the active lanes.
Compute = Callable[..., jax.Array]
# A number, or a 0-d array.
Scalar = int | float | np.number | Array

_FLOAT16_INFINITY = np.uint16(0x7C00)


_QUIET_NAN = np.int32(0x7FC00000)
# A subnormal is less than half an ulp of any value from 2**-100 up, so such a sum may flush it.
# Smaller operands are scaled up before they are added.
_TINY = np.int32((127 - 100) << 23)
_SCALE_UP_EXPONENT = np.int32(64)

# The chip truncates a shift count to int16.
_MAX_SHIFT = 2**15 - 1


@dataclasses.dataclass(frozen=True)
class ArithmeticMode:
    """The element type, and the options that change the result of a lane."""

    dtype: np.dtype
    saturate: bool = False
    round_en: bool = False


def add(mode: ArithmeticMode, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the bits of a + b."""
    if is_float_dtype(mode.dtype):
        return _in_float32(_add_floats, mode, a, b)
    if not mode.saturate:
        return a + b
    x, y = (lax.bitcast_convert_type(bits, mode.dtype) for bits in (a, b))
    total = x + y
    return _saturate(total, overflowed=(total < x) != (y < 0), negative=y < 0)


def multiply(mode: ArithmeticMode, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the bits of a * b."""
    if is_float_dtype(mode.dtype):
        return _in_float32(_multiply_floats, mode, a, b)
    if not mode.saturate:
        return a * b
    x, y = (lax.bitcast_convert_type(bits, mode.dtype) for bits in (a, b))
    product, negative = x * y, (x < 0) != (y < 0)
    # The sign test detects min * -1: its wrapped product divided by -1 is min again.
    fits = (lax.div(product, y) == x) & ((product < 0) == negative)
    return _saturate(product, overflowed=~fits & (x != 0) & (y != 0), negative=negative)


def shift_right(mode: ArithmeticMode, a: jax.Array, shift: jax.Array) -> jax.Array:
    """Returns the bits of a >> shift. The shift is arithmetic for signed types.

    For a shift larger than the element width, XLA gives the same result as the chip.
    """
    shifted = lax.shift_right_arithmetic if mode.dtype.kind == "i" else lax.shift_right_logical
    if not mode.round_en:
        return shifted(a, shift)
    return shifted(a, shift) + jnp.where(shift == 0, 0, shifted(a, shift - 1) & 1)


def checked_scalar(argument: str, value: Scalar, dtype: np.dtype, shifts: bool) -> Array:
    """Checks a scalar, and returns a 0-d NumPy array of `dtype` or a JAX scalar for `to_element`.

    A Python or NumPy number is converted by value. A 0-d array must have the dtype of the tensors,
    unless it is a shift count or is weakly typed, as a Python number is under `jit`.
    """
    value = from_torch(value, argument)
    weak = getattr(value, "weak_type", False)
    if isinstance(value, np.ndarray | jax.Array) and not weak and not shifts:
        check_same_dtype(argument, value.dtype, dtype)
        return value if isinstance(value, jax.Array) else value.astype(dtype)
    found = np.dtype(value.dtype if hasattr(value, "dtype") else type(value))
    if not (found.kind in "iu" or (is_float_dtype(dtype) and is_float_dtype(found))):
        wanted = "a real number" if is_float_dtype(dtype) else "an integer"
        raise AscendError(f"{argument} is {value!r}; a scalar for {dtype} must be {wanted}.")
    if isinstance(value, jax.core.Tracer):
        return value
    if shifts:
        return _shift_scalar(argument, int(value), dtype)
    if is_float_dtype(dtype):
        return _float_scalar(argument, value, dtype)
    return _integer_scalar(argument, int(value), dtype)


def to_element(scalar: jax.Array, dtype: np.dtype, shifts: bool) -> jax.Array:
    """Converts a traced number as `checked_scalar` converts a known one, without range checks."""
    if shifts:
        width = 8 * dtype.itemsize
        scalar = jnp.where((scalar < 0) | (scalar > width), width, scalar)
    if is_float_dtype(dtype) and scalar.dtype != dtype:
        scalar = _to_float32(scalar)
    return lax.convert_element_type(scalar, dtype)


def is_scalar(value: object) -> TypeGuard[Scalar]:
    """Returns whether `value` is a number or a 0-d array."""
    return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()


def is_float_dtype(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is a floating-point type, including bfloat16."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def check_same_dtype(argument: str, found: np.dtype, dtype: np.dtype) -> None:
    """Refuses an operand whose dtype differs from that of dst."""
    if found.name != dtype.name:
        raise AscendError(
            f"{argument} is {found.name}, but dst is {dtype.name}; all operands share one dtype. "
            "Convert it with astype, or reinterpret its bits."
        )


def _saturate(wrapped: jax.Array, overflowed: jax.Array, negative: jax.Array) -> jax.Array:
    """Replaces each result that overflowed with the type's minimum or maximum."""
    info, element = np.iinfo(wrapped.dtype), wrapped.dtype.type
    limit = jnp.where(negative, element(info.min), element(info.max))
    return exact.to_unsigned(jnp.where(overflowed, limit, wrapped))


def _in_float32(
    operation: Callable[[jax.Array, jax.Array], jax.Array],
    mode: ArithmeticMode,
    a: jax.Array,
    b: jax.Array,
) -> jax.Array:
    """Applies a float32 operation to elements of any float type, and rounds to that type."""
    # Double rounding is exact here: float32 has over twice the precision of either 16-bit type.
    dtype = mode.dtype
    result = operation(_to_float32_bits(a, dtype), _to_float32_bits(b, dtype))
    bits = _from_float32_bits(result, dtype)
    if not (mode.saturate and dtype.name == "float16"):
        return bits
    magnitude = bits & 0x7FFF
    finite = jnp.where(magnitude == _FLOAT16_INFINITY, bits - 1, bits)
    return jnp.where(magnitude > _FLOAT16_INFINITY, 0, finite)


def _to_float32_bits(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Converts the unsigned pattern of a `dtype` element to the float32 pattern of its value."""
    if dtype.name == "float16":
        return exact.to_bits(lax.bitcast_convert_type(x, dtype).astype(jnp.float32))
    return x.astype(jnp.int32) << (32 - 8 * dtype.itemsize)


def _from_float32_bits(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds a float32 pattern to `dtype`, ties to even, and returns the unsigned pattern."""
    if dtype.name == "float16":
        return lax.bitcast_convert_type(exact.from_bits(bits).astype(dtype), jnp.uint16)
    if dtype.name == "bfloat16":
        rounded = exact.shift_ties_even(bits & MAGNITUDE, 16) | ((bits & SIGN) >> 16)
        return rounded.astype(jnp.uint16)
    return bits.astype(jnp.uint32)


def _add_floats(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the correctly rounded sum, and keeps subnormals."""
    x, y = exact.from_bits(a), exact.from_bits(b)
    exponent = jnp.full_like(a, _SCALE_UP_EXPONENT)
    scaled_sum = exact.ldexp(exact.ldexp(x, exponent) + exact.ldexp(y, exponent), -exponent)
    both_tiny = jnp.maximum(a & MAGNITUDE, b & MAGNITUDE) < _TINY
    total = exact.to_bits(jnp.where(both_tiny, scaled_sum, x + y))
    # XLA drops the addition of a constant zero, so -0 + 0 gives -0 (JAX 0.10 and 0.12).
    total = jnp.where((total & MAGNITUDE) == 0, a & b & SIGN, total)
    return jnp.where((total & MAGNITUDE) > INFINITY, _QUIET_NAN, total)


def _multiply_floats(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the correctly rounded product, and keeps subnormals."""
    x, y = a & MAGNITUDE, b & MAGNITUDE
    (x_significand, x_field), (y_significand, y_field) = (
        _significand_and_exponent(x),
        _significand_and_exponent(y),
    )
    rounded = exact.to_bits(x_significand.astype(jnp.float32) * y_significand.astype(jnp.float32))
    carry = (rounded >> 23) - (127 + 46)
    significand = (rounded & FRACTION) | IMPLICIT_ONE
    field = x_field + y_field + carry - 127
    # A subnormal result is rounded again, so it needs the sign of the first rounding's error.
    # That error is under 2**24, so the low 32 bits of the exact product give it.
    error = x_significand * y_significand - (significand << (23 + carry))
    tiny = exact.shift_ties_even((significand << 2) + jnp.sign(error), jnp.clip(3 - field, 3, 28))
    product = jnp.where(field > 0, (field << 23) | (rounded & FRACTION), tiny)
    smaller, larger = jnp.minimum(x, y), jnp.maximum(x, y)
    product = jnp.where((field > 254) | (larger == INFINITY), INFINITY, product)
    product = jnp.where(smaller == 0, 0, product) | ((a ^ b) & SIGN)
    invalid = (larger > INFINITY) | ((larger == INFINITY) & (smaller == 0))
    return jnp.where(invalid, _QUIET_NAN, product)


def _significand_and_exponent(magnitude: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the 24-bit significand and the biased exponent, which is below 1 for a subnormal."""
    subnormal = magnitude < IMPLICIT_ONE
    normal = jnp.where(subnormal, exact.to_bits(magnitude.astype(jnp.float32)), magnitude)
    field = normal >> 23
    return (normal & FRACTION) | IMPLICIT_ONE, jnp.where(subnormal, field - 149, field)


def _to_float32(x: jax.Array) -> jax.Array:
    single = x.astype(jnp.float32)
    if x.dtype != np.float64:
        return single
    # XLA's cast gives 0 for 1e-40, or any other float32 subnormal (CPU, JAX 0.10 and 0.12).
    value = lax.stop_gradient(x)
    steps = jnp.round(jnp.abs(value) * 2.0**149).astype(jnp.int32)
    subnormal = exact.from_bits(jnp.where(jnp.signbit(value), steps | exact.SIGN, steps))
    kept = jnp.where(jnp.abs(value) < 2.0**-126, subnormal, lax.stop_gradient(single))
    return straight_through(kept, single)


def _integer_scalar(argument: str, number: int, dtype: np.dtype) -> np.ndarray:
    bits = 8 * dtype.itemsize
    low, high = -(2 ** (bits - 1)), 2**bits - 1
    if not low <= number <= high:
        raise AscendError(
            f"{argument} is {number}, which fits neither int{bits} nor uint{bits}; "
            f"a scalar for {dtype} must be from {low} to {high}."
        )
    return np.array(number & high, f"uint{bits}").view(dtype)


def _shift_scalar(argument: str, number: int, dtype: np.dtype) -> np.ndarray:
    if not 0 <= number <= _MAX_SHIFT:
        raise AscendError(f"{argument} is {number}; a shift must be from 0 to {_MAX_SHIFT}.")
    return np.array(min(number, 8 * dtype.itemsize), dtype)


def _float_scalar(argument: str, value: Scalar, dtype: np.dtype) -> np.ndarray:
    # Round to float32 first, as jit does with a Python float, so that both give the same bits.
    with np.errstate(over="ignore"):
        element = np.array(float(value), np.float32).astype(dtype)
    if math.isinf(element) and not math.isinf(value):
        raise AscendError(
            f"{argument} is {value}, beyond {dtype}'s largest, {float(jnp.finfo(dtype).max)}. "
            "Use a wider type, or give inf if that is meant."
        )
    return element
