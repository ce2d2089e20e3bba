"""Float32 steps that XLA must not rewrite.

Each guard's docstring names the wrong result that it prevents, and the JAX versions that give it
on a CPU. A guard works only while XLA's optimiser cannot remove it, so `tests/test_exact.py`
compares each with its unguarded form. The GPU faults were seen on an H200 with JAX 0.11.2.
"""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.gradients import straight_through

Tree = TypeVar("Tree")
Floats = TypeVar("Floats", jax.Array, np.ndarray)

SIGN = np.int32(-(2**31))
MAGNITUDE = np.int32(0x7FFFFFFF)
INFINITY = np.int32(0x7F800000)
FRACTION = np.int32(0x007FFFFF)
IMPLICIT_ONE = np.int32(0x00800000)
NAN = np.float32("nan")
SMALLEST_NORMAL = 2.0**-126


def opaque(arrays: Tree) -> Tree:
    """Returns its input unchanged, but hides from XLA that an array is a constant.

    JAX 0.10 and 0.12 return the elements in the wrong order when they fold the bitcast of a
    constant that was transposed inside a loop. They also drop an addition of constant zeros, so
    that 0 + -0 gives -0.
    """
    return jax.tree.map(lax.optimization_barrier, arrays)


def compute_unfused(compute: Callable[[], Tree]) -> Tree:
    """Returns `compute()`, and makes XLA store the result in memory before it is used.

    XLA (JAX 0.10 and 0.12) would copy the computation into every consumer, across any
    barrier, and compile every copy. It cannot do so across a conditional.
    """
    template = compute()  # Only its types are used.
    return lax.cond(opaque(jnp.bool(True)), compute, lambda: jax.tree.map(jnp.zeros_like, template))


@functools.partial(jax.jit, inline=True)
def where(condition: ArrayLike, a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Like `jnp.where`, but it compiles faster. Use it in code that every layer runs.

    `jnp.where` becomes a call, which XLA copies for each layer even if the result is not used.
    """
    dtype = jnp.result_type(a, b)
    return lax.select(
        *jnp.broadcast_arrays(condition, jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    )


def to_bits(x: jax.Array) -> jax.Array:
    """Returns the int32 bit pattern of a float32 array."""
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    """Returns the float32 array with this 32-bit pattern."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def to_unsigned(x: jax.Array) -> jax.Array:
    """Returns the unsigned bit patterns of `x`, which XLA can move without changing them.

    XLA widens a narrow float even to concatenate it, which changes the bits of its NaNs: those of
    E5M2 in JAX 0.10 and 0.12, and of bfloat16 in 0.10.
    """
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def widen(x: jax.Array) -> jax.Array:
    """Converts to float32, and keeps the rounding that made a 16-bit float.

    In JAX 0.10 and 0.12, `(a + b).astype(float32)` of two bfloat16 arrays is the unrounded sum.
    """
    if x.dtype == jnp.float16:
        return lax.platform_dependent(x, cpu=_to_float32, default=widen_float16_on_gpu)
    if x.dtype != jnp.bfloat16:
        return x.astype(jnp.float32)
    half = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.uint16)
    return straight_through(from_bits(half.astype(jnp.int32) << 16), x.astype(jnp.float32))


def _to_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def widen_float16_on_gpu(x: jax.Array) -> jax.Array:
    """Widens float16 on a GPU, whose cast may skip the rounding and loses the sign of a NaN."""
    half = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.int16)
    magnitude = to_bits(_to_float32((half & 0x7FFF).view(jnp.float16)))
    return straight_through(from_bits(magnitude | (half.astype(jnp.int32) & SIGN)), _to_float32(x))


def pin(x: jax.Array) -> jax.Array:
    """Makes XLA round `x` before the next operation. It changes only one NaN payload.

    JAX 0.10 and 0.12 round `a * b + c` once, as a fused multiply-add. 0.10 also computes
    `(a * c1) * c2` as `a * (c1 * c2)` for constants, and fuses across an `optimization_barrier`.
    """
    return where(to_bits(x) == np.int32(0x7FC00001), NAN, x)


def add(y: jax.Array, term: jax.Array) -> jax.Array:
    """Returns `y + term`, correctly even if the term is a constant zero.

    JAX 0.10 drops that addition, even behind `opaque`, and so leaves -0 where the sum is +0.
    """
    return y + where(to_bits(lax.stop_gradient(y)) == np.int32(0x7FC00001), NAN, term)


def divide(a: jax.Array, b: jax.Array | np.float32) -> jax.Array:
    """Returns the correctly rounded `a / b`.

    XLA computes `a * (1 / b)`, which can be an ulp off, where `b` is constant (JAX 0.10 and 0.12)
    or broadcast to a's shape (0.10). A divisor that depends on `a` is neither.
    """
    divisor = where(jnp.isnan(a), NAN, b)
    return lax.platform_dependent(
        a, divisor, a / divisor, cpu=_keep_quotient, default=correct_quotient
    )


def _keep_quotient(a: jax.Array, b: jax.Array, quotient: jax.Array) -> jax.Array:
    return quotient


def correct_quotient(a: jax.Array, b: jax.Array, quotient: jax.Array) -> jax.Array:
    """Corrects a quotient that is a few ulps off, as on a GPU, if all three inputs are normal."""
    a_bits, b_bits, bits = (to_bits(lax.stop_gradient(x)) for x in (a, b, quotient))
    numerator, denominator, estimate = (
        (x & FRACTION) | IMPLICIT_ONE for x in (a_bits, b_bits, bits)
    )
    a_field, b_field, estimate_field = ((x & MAGNITUDE) >> 23 for x in (a_bits, b_bits, bits))
    below_one = (numerator < denominator).astype(jnp.int32)
    field = a_field - b_field + 127 - below_one
    # The estimate and the true quotient may be on different sides of a power of two.
    estimate = jnp.select(
        [estimate_field > field, estimate_field < field], [estimate << 1, estimate >> 1], estimate
    )
    # Both terms wrap, but their difference is small. No quotient of two float32 values is a tie.
    remainder = (numerator << (23 + below_one)) - estimate * denominator
    significand = estimate + (2 * remainder + denominator) // (2 * denominator)
    corrected = from_bits((((field - 1) << 23) + significand) | (bits & SIGN))
    fields = jnp.stack([a_field, b_field, estimate_field, field])
    normal = ((fields > 0) & (fields < 255)).all(axis=0)
    return straight_through(where(normal, corrected, lax.stop_gradient(quotient)), quotient)


def round_to(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 to `dtype` and widens it again. The gradient passes through unrounded.

    JAX 0.10 and 0.12 drop a plain pair of casts through bfloat16 before a large sum.
    """
    if np.dtype(dtype) == np.float32:
        return pin(x)
    return straight_through(widen(lax.stop_gradient(x).astype(dtype)), x)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Returns 2**exponent for int32 exponents from -126 to 127, and 0 for -127.

    In JAX 0.10, `exp2` is inexact for most integers.
    """
    return from_bits((exponent + 127) << 23)


class SplitScale(NamedTuple, Generic[Floats]):
    """A scale as `moderate * power`, where `power` is a power of two: 1 for an ordinary scale.

    `moderate` lies from 2**-63 to 2**64, so the product of two of them is a normal float32.
    """

    moderate: Floats
    power: Floats


def split_scale(scale: Floats) -> SplitScale[Floats]:
    """Splits a JAX or NumPy scale for `times_scales`."""
    field, one = scale.astype(np.float32).view(np.int32) & INFINITY, np.int32(127 << 23)
    excess = (field - field.clip(one - (63 << 23), one + (63 << 23))) * (field > 0).astype(np.int32)
    return SplitScale(scale * (one - excess).view(np.float32), (one + excess).view(np.float32))


def times_scales(
    y: Floats, a: SplitScale[Floats], b: SplitScale[Floats], settle: Callable[[Floats], Floats]
) -> Floats:
    """Returns `y * (a * b)`, even where `a * b` alone would underflow or overflow in float32.

    Two scales of 1e-20 would turn every y into 0. `settle` forces a rounding: it is `pin` for
    JAX arrays.
    """
    return settle(y * settle(a.moderate * b.moderate) * (a.power * b.power))


def shift_ties_even(value: jax.Array, shift: jax.Array | int) -> jax.Array:
    """Returns `value / 2**shift`, rounded ties to even, for int32 value >= 0 and shift >= 1."""
    return (value + ((1 << (shift - 1)) - 1) + ((value >> shift) & 1)) >> shift


def ldexp(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """Returns the correctly rounded `x * 2**exponent`, and keeps subnormal inputs and results.

    XLA's float arithmetic, `jnp.ldexp` included, treats subnormals as zero (JAX 0.10 and 0.12).
    """
    bits = to_bits(x)
    magnitude = bits & MAGNITUDE
    subnormal = magnitude < IMPLICIT_ONE
    # A subnormal is its bits, read as an integer, times 2**-149. That integer is a normal float.
    normalised = where(subnormal, to_bits(magnitude.astype(jnp.float32)), magnitude)
    field = (normalised >> 23) + where(subnormal, exponent - 149, exponent)
    fraction = normalised & FRACTION
    tiny = shift_ties_even(fraction | IMPLICIT_ONE, jnp.minimum(jnp.maximum(1 - field, 1), 25))
    scaled = where(field > 0, (field << 23) | fraction, tiny)
    scaled = where(field > 254, INFINITY, scaled)
    unchanged = (magnitude == 0) | (magnitude >= INFINITY)
    return from_bits(where(unchanged, bits, scaled | (bits & SIGN)))
