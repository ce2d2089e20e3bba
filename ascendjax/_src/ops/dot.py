"""The product of two matrices of codes, by the fastest route on which it is exact."""

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src.formats.decode import element_values
from ascendjax._src.ops import host
from ascendjax._src.ops.plan import Plan
from ascendjax._src.quantization.blocks import ceil_div

# A float32 sum of this many int8 products is exact: 1024 * 128 * 128 = 2**24.
_EXACT_INT8_TERMS = 1024


def carrier(plan: Plan) -> type:
    """The dtype in which the matrices enter the dot. Every 8-bit value is exact in bfloat16."""
    types = {plan.x1.type, plan.x2.type}
    if host.has_fast_bfloat16_dot() and types.isdisjoint({"float16", "float32"}):
        return jnp.bfloat16
    return jnp.int8 if types == {"int8"} and plan.scheme != "mx" else jnp.float32


def carry(x: jax.Array, name: str, dtype: type) -> jax.Array:
    """The values of `x`, whose elements have type `name`, in the carrier `dtype`."""
    return x if x.dtype == dtype else element_values(x, name).astype(dtype)


def float_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, accumulated in float32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return lax.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def dot(plan: Plan, a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` for carried matrices, as float32. An int8 sum is exact, then rounded once."""
    if a.dtype == jnp.int8:
        return lax.dot(a, b, preferred_element_type=jnp.int32).astype(jnp.float32)
    if {plan.x1.type, plan.x2.type} != {"int8"} or a.shape[1] <= _EXACT_INT8_TERMS:
        return float_dot(a, b)
    chunks = ceil_div(a.shape[1], _EXACT_INT8_TERMS)
    width = ceil_div(a.shape[1], chunks)
    a, b = pad_k(a, b, width)

    def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
        return total + float_dot(*k_block_of(a, b, chunk, width)).astype(jnp.int32)

    start = zeros_like_result((a.shape[0], b.shape[1]), a, b).astype(jnp.int32)
    return lax.fori_loop(0, a.shape[1] // width, add_chunk, start).astype(jnp.float32)


def pad_k(a: jax.Array, b: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Pads k with zeros to whole blocks."""
    extra = -a.shape[1] % width
    return jnp.pad(a, ((0, 0), (0, extra))), jnp.pad(b, ((0, extra), (0, 0)))


def k_block_of(
    a: jax.Array, b: jax.Array, index: jax.Array, width: int
) -> tuple[jax.Array, jax.Array]:
    """The columns of `a` and the rows of `b` in one block of k."""
    start = index * width
    return lax.dynamic_slice_in_dim(a, start, width, 1), lax.dynamic_slice_in_dim(
        b, start, width, 0
    )


def zeros_like_result(shape: tuple[int, ...], *operands: jax.Array) -> jax.Array:
    """Float32 zeros that vary over every mesh axis that an operand does, as a loop carry must."""
    zeros = [jnp.zeros_like(x, jnp.float32, shape=()) for x in operands]
    return jnp.broadcast_to(sum(zeros[1:], zeros[0]), shape)
