"""The values of low-precision codes."""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import AscendError
from ascendjax._src.formats import hifloat8
from ascendjax._src.formats.table import (
    E8M0,
    E8M0_NAN,
    FORMATS,
    Format,
    element_type,
    get_format,
)
from ascendjax._src.gradients import refuse_gradient


def decode(codes: chex.Array, format: str | None = None) -> jax.Array:
    """Returns the float32 value of each code, exactly.

    NaN and Inf codes give NaN and Inf. E8M0 code 0 gives the subnormal 2**-127, which XLA on CPU
    reads as 0 in later arithmetic. Differentiating with respect to codes raises.

    Args:
        codes: an array in the format's JAX dtype, or its uint8 bit patterns.
        format: needed for uint8 only.

    Example:
        >>> aj.decode(np.uint8([0x08, 0x6E, 0x6F]), "hifloat8").tolist()
        [1.0, 32768.0, inf]
    """
    codes = as_array(codes, "codes")
    name = element_type(codes.dtype, format, "codes", "format")
    check_unpacked(codes, name, "codes")
    return _decode(plain_codes(codes), get_format(name, "The type of codes"))


@functools.partial(jax.jit, static_argnums=1)
def _decode(codes: jax.Array, format: Format) -> jax.Array:
    return element_values(codes, format.name)


def element_values(x: jax.Array, name: str) -> jax.Array:
    """Widens an array whose elements have type `name`, a format or a wide float, to float32."""
    if name not in FORMATS:
        return exact.widen(x)
    x = refuse_code_gradient(x, name)
    if name == "hifloat8":
        return jnp.asarray(hifloat8.values()).at[x.astype(jnp.int32)].get(mode="promise_in_bounds")
    if name == E8M0:
        field = x.view(jnp.uint8).astype(jnp.int32)
        value = exact.from_bits(jnp.maximum(field << 23, exact.IMPLICIT_ONE >> 1))
        return jnp.where(field == E8M0_NAN, exact.NAN, value)
    values = codes_from_bytes(x, FORMATS[name]).astype(jnp.float32)
    return jnp.where(packed_by_mistake(x, name), exact.NAN, values)


def refuse_code_gradient(x: jax.Array, name: str) -> jax.Array:
    """Returns `x`, which cannot then be differentiated if it holds the codes of a format."""
    message = (
        f"{name} codes have no gradient: it would be rounded to {name}. Differentiate with respect "
        "to the scale alone, or keep the values in floats and use fake_quantize or a layer."
    )
    return refuse_gradient(x, message) if name in FORMATS else x


def packed_by_mistake(codes: Any, name: str) -> Any:
    """Marks bytes that hold two FP4 codes. Traced ones cannot be refused, so they become NaN."""
    return codes > 15 if name == "float4_e2m1fn" and codes.dtype == np.uint8 else False


def check_unpacked(codes: Any, name: str, argument: str) -> None:
    """Refuses packed FP4 where the values are known."""
    known = isinstance(codes, np.ndarray | jax.Array) and not isinstance(codes, jax.core.Tracer)
    if known and name == "float4_e2m1fn" and np.any(packed_by_mistake(np.asarray(codes), name)):
        raise AscendError(
            f"{argument} holds two FP4 codes a byte, but each must have its own; "
            "use aclnn.unpack_fp4 first."
        )


def codes_from_bytes(x: jax.Array, format: Format) -> jax.Array:
    """Gives uint8 bit patterns, one code each, the format's dtype."""
    if x.dtype == format.dtype:
        return x
    return lax.bitcast_convert_type(x.astype(jnp.uint4) if format.bits == 4 else x, format.dtype)


def as_array(x: Any, argument: str) -> Any:
    """Leaves JAX arrays alone and makes anything else a NumPy array, so no bit is lost yet."""
    if isinstance(x, jax.Array):
        return x
    try:
        array = np.asarray(x)
    except (TypeError, ValueError) as error:
        raise AscendError(f"{argument} is not an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise AscendError(f"{argument} is a {type(x).__name__}; pass a NumPy or JAX array.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def plain_codes(x: Any) -> Any:
    """Views an array of en_dtypes' hifloat8, which JAX refuses, as its uint8 codes."""
    return x.view(np.uint8) if x.dtype.name == "hifloat8" else x
