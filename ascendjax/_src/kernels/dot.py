"""Multiplies two matrices of codes, in the fastest dtype in which the product is exact."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.codecs import element_values
from ascendjax._src.kernels import few_rows, host
from ascendjax._src.kernels.floats import (
    EXACT_INT8_TERMS,
    code_values,
    drop_zero_bits,
    float_dot,
    float_dot_dtype,
    zeros_like_result,
)
from ascendjax._src.quantization.operand import Operand, common_k_block

# A function of an accumulator and its columns' bias that applies the steps after the sum.
Finish = Callable[[jax.Array, jax.Array | None], jax.Array]

SMALL_M = 64  # Up to this m, converting or moving x2 takes about as long as the dot.


def product(x1: Operand[jax.Array], x2: Operand[jax.Array]) -> jax.Array:
    """Returns `x1 @ x2` without scales, as float32."""
    if not few_rows.applies(x1, x2):
        return exact_dot(*_dot_inputs(x1, x2))
    if x1.is_integer and x2.is_integer:
        return few_rows.integer_product(x1, x2).astype(jnp.float32)
    return few_rows.product(code_values(x1), x2, code_values, dot_dtype(x1, x2))


def integer_product(x1: Operand[jax.Array], x2: Operand[jax.Array]) -> jax.Array:
    """Returns `x1 @ x2` for integer codes, as int32."""
    if 0 in (x1.lines, x1.k, x2.lines):
        return zeros_like_result((x1.lines, x2.lines), x1.codes, x2.codes).astype(jnp.int32)
    if few_rows.applies(x1, x2):
        return few_rows.integer_product(x1, x2)
    a, b = _dot_inputs(x1, x2)
    return int8_dot(a, b) if a.dtype == jnp.int8 else float_dot(a, b).astype(jnp.int32)


def _dot_inputs(x1: Operand[jax.Array], x2: Operand[jax.Array]) -> tuple[jax.Array, jax.Array]:
    dtype = dot_dtype(x1, x2)
    a = to_dot_dtype(x1.codes, x1.element_type, dtype)
    b = to_dot_dtype(x2.codes, x2.element_type, dtype)
    return a, transposed(b) if x2.k_axis == -1 else b


def dot_dtype(x1: Operand[jax.Array], x2: Operand[jax.Array]) -> type:
    """Returns the dtype of the dot's inputs."""
    floats = float_dot_dtype(x1.element_type, x2.element_type)
    scales_folded_in = any(x.tiling and x.tiling.powers_of_two for x in (x1, x2))
    if x1.is_integer and x2.is_integer and not scales_folded_in:
        faster = floats == jnp.bfloat16 and x1.lines > SMALL_M and not host.has_fast_int8_dot()
        is_exact = common_k_block(x1, x2) <= EXACT_INT8_TERMS
        return jnp.bfloat16 if faster and is_exact else jnp.int8
    return floats


def to_dot_dtype(codes: jax.Array, element_type: str, dtype: type) -> jax.Array:
    """Returns the values of `codes` in `dtype`."""
    if codes.dtype == dtype:
        return codes
    return drop_zero_bits(element_values(codes, element_type), dtype)


def transposed(b: jax.Array) -> jax.Array:
    """Returns `b.mT`, for use as the right operand of a dot.

    XLA (JAX 0.10 and 0.12) chooses a dot's kernel early. If it then sees a transposed 8- or 16-bit
    operand, it takes one that is 2 to 10 times slower. A select that changes nothing hides the
    transposition until the choice is made.
    """
    if b.dtype == jnp.float32:
        return b.mT
    bits = exact.to_unsigned(b.mT)
    always = lax.broadcasted_iota(jnp.int32, bits.shape, b.ndim - 2) >= exact.opaque(jnp.int32(0))
    return jnp.where(always, bits, 0).view(b.dtype)


def exact_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b` as float32. An int8 sum is computed exactly, and then rounded once."""
    if a.dtype == jnp.int8:
        return int8_dot(a, b).astype(jnp.float32)
    return float_dot(a, b)


def int8_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b` in int32.

    On a GPU, the integer dot of JAX 0.11 gave wrong sums for an unknown reason, so it is not used.
    """
    return lax.platform_dependent(a, b, cpu=_integer_dot, default=int8_dot_in_floats)


def _integer_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.dot(a, b, preferred_element_type=jnp.int32)


def int8_dot_in_floats(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b` in int32, from bfloat16 dots that are each short enough to be exact."""
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    chunks = [
        slice(start, start + EXACT_INT8_TERMS) for start in range(0, len(b), EXACT_INT8_TERMS)
    ]
    sums = [float_dot(a[:, chunk], b[chunk]).astype(jnp.int32) for chunk in chunks]
    return sum(sums[1:], sums[0])
