"""The product of two matrices of codes, by the fastest route on which it is exact."""

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.decode import element_values
from ascendjax._src.ops import host
from ascendjax._src.ops.plan import Plan

# A float32 sum of this many int8 products is exact: 1024 * 128 * 128 = 2**24.
_EXACT_INT8_TERMS = 1024
FEW_ROWS = 64  # Up to this m, converting or moving x2 takes about as long as the dot.


def carrier(plan: Plan) -> type:
    """The dtype in which the matrices enter the dot. Every 8-bit value is exact in bfloat16."""
    types = {plan.x1.type, plan.x2.type}
    bfloat16 = host.has_fast_bfloat16_dot() and types.isdisjoint({"float16", "float32"})
    if types == {"int8"} and plan.scheme != "mx":
        faster = bfloat16 and plan.m > FEW_ROWS and not host.has_fast_int8_dot()
        return jnp.bfloat16 if faster and plan.k_block <= _EXACT_INT8_TERMS else jnp.int8
    return jnp.bfloat16 if bfloat16 else jnp.float32


def carry(x: jax.Array, name: str, dtype: type) -> jax.Array:
    """The values of `x`, whose elements have type `name`, in the carrier `dtype`."""
    return x if x.dtype == dtype else narrow(element_values(x, name), dtype)


def narrow(values: jax.Array, dtype: type) -> jax.Array:
    """Converts float32 values that are exact in `dtype`. Not rounding halves the time."""
    if dtype != jnp.bfloat16:
        return values.astype(dtype)
    return (exact.to_bits(values) >> 16).astype(jnp.int16).view(jnp.bfloat16)


def transposed(b: jax.Array) -> jax.Array:
    """`b.mT`, for the right side of a dot.

    XLA chooses a dot's kernel early. If it then sees a transposed narrow operand, it takes one that
    is 2 to 10 times slower. A select that changes nothing hides the transposition that long.
    """
    if b.dtype == jnp.float32:
        return b.mT
    bits = exact.to_unsigned(b.mT)
    always = lax.broadcasted_iota(jnp.int32, bits.shape, b.ndim - 2) >= exact.opaque(jnp.int32(0))
    return jnp.where(always, bits, 0).view(b.dtype)


def float_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, accumulated in float32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return lax.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def dot(plan: Plan, x1: jax.Array, x2: jax.Array) -> jax.Array:
    """`x1 @ x2` without scales, as float32."""
    a = carry(x1, plan.x1.type, carrier(plan))
    if plan.transpose_x2:  # Convert in the stored order.
        b = transposed(carry(x2.T, plan.x2.type, carrier(plan)))
    else:
        b = carry(x2, plan.x2.type, carrier(plan))
    return carried_dot(a, b)


def carried_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` for matrices in a carrier, as float32. An int8 sum is exact, then rounded once."""
    if a.dtype == jnp.int8:
        return lax.dot(a, b, preferred_element_type=jnp.int32).astype(jnp.float32)
    return float_dot(a, b)


def zeros_like_result(shape: tuple[int, ...], *operands: jax.Array) -> jax.Array:
    """Float32 zeros that vary over every mesh axis that an operand does, as a loop carry must."""
    zeros = [jnp.zeros_like(x, jnp.float32, shape=()) for x in operands]
    # Knowing the value, XLA would take 0 + -0 for -0.
    return jnp.broadcast_to(exact.opaque(sum(zeros[1:], zeros[0])), shape)
