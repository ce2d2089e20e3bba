"""The scalar operand: which values an element type takes, and how they become elements."""

import math
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import Array
from ascendjax._src.errors import AscendError
from ascendjax._src.gradients import straight_through
from ascendjax._src.host_arrays import from_torch
from ascendjax._src.vector.arithmetic import is_float_dtype

# A number, or a 0-d array.
Scalar = int | float | np.number | Array

# The chip cuts a shift count to int16.
_LONGEST_SHIFT = 2**15 - 1


def is_scalar(value: object) -> TypeGuard[Scalar]:
    """Whether this is a number or a 0-d array, and not a tensor."""
    return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()


def check_same_dtype(argument: str, came: np.dtype, dtype: np.dtype) -> None:
    """Refuses an operand whose type is not dst's."""
    if came.name != dtype.name:
        raise AscendError(
            f"{argument} is {came.name}, but dst is {dtype.name}; all operands share one dtype. "
            "Convert it with astype, or reinterpret its bits."
        )


def checked_scalar(argument: str, value: Scalar, dtype: np.dtype, shifts: bool) -> Array:
    """Returns a 0-d NumPy array of `dtype`, or a JAX scalar for `to_element`.

    A number, Python's or NumPy's, stands for its value. An array has a type, which must be the
    tensors', unless it is the weak one that `jit` gives a Python number, or it counts a shift.
    """
    value = from_torch(value, argument)
    weak = getattr(value, "weak_type", False)
    if isinstance(value, np.ndarray | jax.Array) and not weak and not shifts:
        check_same_dtype(argument, value.dtype, dtype)
        return value if isinstance(value, jax.Array) else value.astype(dtype)
    came = np.dtype(value.dtype if hasattr(value, "dtype") else type(value))
    if not (came.kind in "iu" or (is_float_dtype(dtype) and is_float_dtype(came))):
        wanted = "a real number" if is_float_dtype(dtype) else "an integer"
        raise AscendError(f"{argument} is {value!r}; a scalar for {dtype} must be {wanted}.")
    if isinstance(value, jax.core.Tracer):
        return value
    if shifts:
        return _shift(argument, int(value), dtype)
    if is_float_dtype(dtype):
        return _real(argument, value, dtype)
    return _integer(argument, int(value), dtype)


def to_element(scalar: jax.Array, dtype: np.dtype, shifts: bool) -> jax.Array:
    """Converts a traced number as `checked_scalar` converts a known one, but refuses nothing."""
    if shifts:
        width = 8 * dtype.itemsize
        scalar = jnp.where((scalar < 0) | (scalar > width), width, scalar)
    if is_float_dtype(dtype) and scalar.dtype != dtype:
        scalar = _to_float32(scalar)
    return lax.convert_element_type(scalar, dtype)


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


def _integer(argument: str, number: int, dtype: np.dtype) -> np.ndarray:
    bits = 8 * dtype.itemsize
    low, high = -(2 ** (bits - 1)), 2**bits - 1
    if not low <= number <= high:
        raise AscendError(
            f"{argument} is {number}, which fits neither int{bits} nor uint{bits}; "
            f"a scalar for {dtype} must be from {low} to {high}."
        )
    return np.array(number & high, f"uint{bits}").view(dtype)


def _shift(argument: str, number: int, dtype: np.dtype) -> np.ndarray:
    if not 0 <= number <= _LONGEST_SHIFT:
        raise AscendError(f"{argument} is {number}; a shift must be from 0 to {_LONGEST_SHIFT}.")
    return np.array(min(number, 8 * dtype.itemsize), dtype)


def _real(argument: str, value: Scalar, dtype: np.dtype) -> np.ndarray:
    # Through float32, as jit takes a Python float, so that both give the same bits.
    with np.errstate(over="ignore"):
        element = np.array(float(value), np.float32).astype(dtype)
    if math.isinf(element) and not math.isinf(value):
        raise AscendError(
            f"{argument} is {value}, beyond {dtype}'s largest, {float(jnp.finfo(dtype).max)}. "
            "Use a wider type, or give inf if that is meant."
        )
    return element
