"""Checks and converts each kind of argument that users pass, and defines the types for them."""

from typing import Literal, TypeGuard, TypeVar

import jax
import numpy as np

from ascendjax._src.errors import bad_argument
from ascendjax._src.host_arrays import FLOAT_DTYPES, host_array

# An array on a device or on the host. NumPy arrays are kept on the host, because JAX would
# truncate their 64-bit elements to 32 bits.
Array = jax.Array | np.ndarray
AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray)  # Either kind, and the same kind throughout.

TargetName = Literal["A2", "A3", "950"]
CommModeName = Literal["aiv", "ai_cpu", "aicpu", "ccu"]
Rounding = Literal["ties_even", "ties_away", "floor", "stochastic", "hybrid"]
Granularity = Literal["tensor", "channel", "mx"] | tuple[int, int]


def as_array(x: object, argument: str) -> Array:
    """Returns a JAX array unchanged, and anything else as a NumPy array, so that no bit is lost."""
    return x if isinstance(x, jax.Array) else host_array(x, argument)


def float_array(x: object, argument: str) -> Array:
    """Returns `x` as an array, and refuses anything but floats of 16 bits or more."""
    array = as_array(x, argument)
    if array.dtype.name not in FLOAT_DTYPES:
        raise bad_argument(
            argument,
            f"is {array.dtype}; pass float16, bfloat16 or float32 values. For codes that exist "
            "already, use QuantizedArray.from_codes or quant_matmul.",
        )
    return array


def scale_array(scale: object, argument: str, *, may_be_words: bool = False) -> Array:
    """Returns a scale as an array. A Python number is a float32 value, never a code or a word."""
    if type(scale) in (int, float):
        return np.asarray(scale, np.float32)
    array = as_array(scale, argument)
    # jit turns a Python number into a weakly typed array, and so does jnp.full.
    was_a_number = isinstance(array, jax.Array) and array.weak_type
    holds_words = may_be_words and array.ndim > 0 and array.dtype.kind == "i"
    if was_a_number and not holds_words:
        return array.astype(np.float32)
    return array


def flag(value: object, argument: str) -> bool:
    """Returns `value` as a Python bool, and refuses anything else, including a tracer."""
    if not isinstance(value, bool | np.bool_):
        raise bad_argument(argument, f"is {value!r}; pass True or False, static under jit.")
    return bool(value)


def prng_key(key: object, *, needed: bool = False) -> jax.Array | None:
    """Returns one typed PRNG key, or None if no key is given and none is `needed`."""
    if key is None and not needed:
        return None
    found = repr(key)
    if isinstance(key, jax.Array | np.ndarray):
        typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        if isinstance(key, jax.Array) and typed and key.ndim == 0:
            return key
        if not typed and key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jax.numpy.asarray(key))
        found = f"{key.dtype} of shape {key.shape}"
    raise bad_argument(
        "key", f"is {found}; stochastic rounding needs one PRNG key, such as jax.random.key(0)."
    )


def is_known(x: object) -> TypeGuard[Array]:
    """Returns whether `x` is an array whose values can be read now: not a tracer or a shape."""
    if isinstance(x, jax.Array):
        return not isinstance(x, jax.core.Tracer) and x.is_fully_addressable
    return isinstance(x, np.ndarray | np.generic)
