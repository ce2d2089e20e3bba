"""The scalar operand: which values an element type takes, and how they become elements."""

from typing import Any

import jax
import numpy as np

from ascendjax._src.errors import AscendError


def is_scalar(value: Any) -> bool:
    """Whether this is a number or a 0-d array, and not a tensor."""
    return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()


def as_element(argument: str, value: Any, dtype: np.dtype) -> Any:
    """Returns a 0-d NumPy array of `dtype`, or a JAX scalar that the engine converts to it.

    A number, Python's or NumPy's, stands for its value. An array has a type, which must be the
    tensors', unless it is the weak one that `jit` gives a Python number.
    """
    if isinstance(value, np.ndarray | jax.Array) and not getattr(value, "weak_type", False):
        check_same_dtype(argument, value.dtype, dtype)
        return value if isinstance(value, jax.Array) else value.astype(dtype)
    if isinstance(value, bool) or not (
        isinstance(value, int) or value.dtype.kind in "iu"
        if not isinstance(value, float | complex)
        else False
    ):
        raise AscendError(f"{argument} is {value!r}; a scalar for {dtype} must be an integer.")
    if isinstance(value, jax.core.Tracer):
        return value
    return _integer(argument, int(value), dtype)


def check_same_dtype(argument: str, came: np.dtype, dtype: np.dtype) -> None:
    """Refuses an operand whose type is not dst's."""
    if came.name != dtype.name:
        raise AscendError(
            f"{argument} is {came.name}, but dst is {dtype.name}; all operands share one dtype. "
            "Convert it with astype, or reinterpret its bits with view."
        )


def _integer(argument: str, number: int, dtype: np.dtype) -> np.ndarray:
    bits = 8 * dtype.itemsize
    low, high = -(2 ** (bits - 1)), 2**bits - 1
    if not low <= number <= high:
        raise AscendError(
            f"{argument} is {number}, which fits neither int{bits} nor uint{bits}; "
            f"a scalar for {dtype} must be from {low} to {high}."
        )
    return np.array(number & high, f"uint{bits}").view(dtype)
