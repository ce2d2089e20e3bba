"""The float32 operations that all kernels share."""

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.codecs import element_values
from ascendjax._src.kernels import host
from ascendjax._src.quantization.operand import JaxOperand

# A float32 sum of this many int8 products is exact: 1024 * 128 * 128 = 2**24.
EXACT_INT8_TERMS = 1024


def code_values(x: JaxOperand) -> jax.Array:
    """Returns the float32 values of the codes, without scales."""
    return element_values(x.codes, x.element_type)


def float_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b`, accumulated in float32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return lax.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def float_dot_dtype(*element_types: str) -> type:
    """Returns the fastest float dtype for a dot that holds these types. bfloat16 holds 8 bits."""
    fits = {"float16", "float32"}.isdisjoint(element_types)
    return jnp.bfloat16 if fits and host.has_fast_bfloat16_dot() else jnp.float32


def drop_zero_bits(values: jax.Array, dtype: type) -> jax.Array:
    """Converts float32 values that are exact in `dtype`, by truncation, which halves the time."""
    if dtype != jnp.bfloat16:
        return values.astype(dtype)
    return (exact.to_bits(values) >> 16).astype(jnp.int16).view(jnp.bfloat16)


def zeros_like_result(shape: tuple[int, ...], *operands: jax.Array) -> jax.Array:
    """Returns float32 zeros that vary over the operands' mesh axes, as a loop carry must."""
    zeros = [jnp.zeros_like(x, jnp.float32, shape=()) for x in operands]
    # With a constant zero, XLA (JAX 0.10 and 0.12) would compute 0 + -0 as -0 instead of +0.
    return jnp.broadcast_to(exact.opaque(sum(zeros[1:], zeros[0])), shape)
