"""The float32 operations that all kernels share."""

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact

# A float32 sum of this many int8 products is exact: 1024 * 128 * 128 = 2**24.
EXACT_INT8_TERMS = 1024


def float_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b`, accumulated in float32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return lax.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def zeros_like_result(shape: tuple[int, ...], *operands: jax.Array) -> jax.Array:
    """Returns float32 zeros that vary over the operands' mesh axes, as a loop carry must."""
    zeros = [jnp.zeros_like(x, jnp.float32, shape=()) for x in operands]
    # With a constant zero, XLA (JAX 0.10 and 0.12) would compute 0 + -0 as -0 instead of +0.
    return jnp.broadcast_to(exact.opaque(sum(zeros[1:], zeros[0])), shape)
