"""Reads the arrays that users hand to a layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.formats.decode import as_array
from ascendjax._src.formats.table import WIDE_FLOATS


def float_array(x: Any, argument: str) -> Any:
    """An array of 16-bit or wider floats."""
    x = as_array(x, argument)
    if x.dtype.name not in (*WIDE_FLOATS, "float64"):
        raise AscendError(
            f"{argument} is {x.dtype}; pass float16, bfloat16 or float32 values. For codes that "
            "exist already, use QuantizedArray.from_codes or quant_matmul."
        )
    return x


def narrow(x: jax.Array) -> jax.Array:
    """Rounds float64 to float32, the widest type that the operator has."""
    return x.astype(jnp.float32) if x.dtype == jnp.float64 else x


def scale_array(scale: Any, argument: str) -> Any:
    """A static scale, or None. A Python number, also after jit has made it an array, is a value."""
    if scale is None:
        return None
    if type(scale) in (int, float):
        return np.float32(scale)
    weak = getattr(scale, "weak_type", False)
    return scale.astype(np.float32) if weak else as_array(scale, argument)


def prng_key(key: Any) -> jax.Array | None:
    """One typed PRNG key, or None."""
    if key is None:
        return None
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and len(shape or ()) == 1:
        return jax.random.wrap_key_data(key)
    found = repr(key) if dtype is None else f"{dtype} of shape {shape}"
    raise AscendError(f"key is {found}; pass one PRNG key, such as jax.random.key(0).")
