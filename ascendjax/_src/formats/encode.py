"""Casts from floats to the codes of a low-precision format."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, Rounding, as_array, flag, prng_key
from ascendjax._src.errors import bad_argument
from ascendjax._src.formats import hifloat8
from ascendjax._src.formats.decode import codes_from_bytes
from ascendjax._src.formats.rounding import round_magnitude
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, Format, get_format
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.meshes import on_any_mesh


def encode(
    x: ArrayLike,
    format: DTypeLike,
    *,
    saturate: bool,
    rounding: Rounding | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """Rounds each value, once and with no scale, to a code of `format`.

    With `saturate`, overflow and Inf become the largest value of their sign and NaN becomes 0.
    Without it, overflow gives NaN in E4M3FN and Inf in E5M2 and HiFloat8, and integers wrap. E2M1
    always saturates. E8M0 keeps NaN; saturating, it drops the sign and takes 0 to 2**-127, and
    otherwise 0, negatives and Inf are NaN. Differentiating raises: use `fake_quantize`.

    Args:
        x: real values of any shape.
        format: "int8", "int4", "float8_e4m3fn", "float8_e5m2", "hifloat8", "float4_e2m1fn" or
            "float8_e8m0fnu".
        saturate: whether to clamp to the finite range.
        rounding: "ties_even", "ties_away", "floor" (toward -Inf), "stochastic" or, for HiFloat8,
            "hybrid". None is ties away for HiFloat8, floor for E8M0 and ties to even otherwise.
        key: a PRNG key, for stochastic rounding.

    Returns:
        Codes shaped like `x`, in the format's JAX dtype; uint8 for HiFloat8.

    Examples:
        >>> aj.decode(aj.encode(np.float32([17, 465]), "float8_e4m3fn", saturate=True)).tolist()
        [16.0, 448.0]
    """
    spec = get_format(format)
    mode = spec.resolve_rounding(rounding)
    saturate = flag(saturate, "saturate")
    key = prng_key(key, needed=True) if mode == "stochastic" else None
    values = as_array(x, "x")
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise bad_argument("x", f"is {values.dtype}; pass real numbers.")
    if values.dtype == np.float64:
        values = _round_to_odd(values)
    elif values.dtype.kind in "iu" and values.dtype.itemsize >= 4:
        wraps = spec.kind == "int" and not saturate
        values = values.astype(np.int8) if wraps else _integers_as_float32(values)
    return _encode(values, spec, saturate, mode, key)


def _round_to_odd(x: Array) -> Array:
    """Float64 to float32: of two neighbours, the odd one, which no later rounding can notice."""
    xp = x.__array_namespace__()
    with np.errstate(over="ignore"):
        near = x.astype(np.float32)
    error = xp.abs(near.astype(np.float64)) - xp.abs(xp.where(xp.isfinite(x), x, 0))
    inexact = xp.isfinite(x) & (error != 0)
    toward_zero = near.view(np.int32) - (error > 0).astype(np.int32)
    return xp.where(inexact, (toward_zero | 1).view(np.float32), near)


def _integers_as_float32(x: Array) -> Array:
    """The leading 24 bits or fewer of each, the last of them set if any that follows was.

    So a later rounding gives what it would give the integer. NumPy input stays on the host, as JAX
    would cut int64 to its low half.
    """
    xp = x.__array_namespace__()
    _, length = xp.frexp(x.astype(np.float32))
    dropped = xp.maximum(length - 24, 0).astype(x.dtype)
    kept = x >> dropped
    is_inexact = kept << dropped != x
    return ((kept | is_inexact.astype(x.dtype)) << dropped).astype(np.float32)


@on_any_mesh()
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _encode(
    x: jax.Array, format: Format, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    x = refuse_gradient(x, "encode has no gradient. For a straight-through one, use fake_quantize.")
    return cast(exact.opaque(x), format, saturate, rounding, key)


def cast(
    x: jax.Array, format: Format, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    """`encode` on checked arguments, free to fuse with what computes `x`."""
    if format.kind == "hifloat8":
        return hifloat8.encode_hifloat8(x, saturate, rounding, key)
    bits = exact.to_bits(exact.widen(x))
    if format.kind == "int":
        return _encode_int(bits, format, saturate, rounding, key)
    if format.kind == "exponent":
        return codes_from_bytes(_encode_e8m0(bits, saturate, rounding, key), format)
    return codes_from_bytes(_encode_minifloat(bits, format, saturate, rounding, key), format)


def _encode_minifloat(
    bits: jax.Array, format: Format, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    magnitude = bits & exact.MAGNITUDE
    if rounding == "ties_even":
        code = _nearest_code(magnitude, format)
    else:
        step = jnp.maximum((magnitude >> 23) - (127 + format.mantissa_bits), format.min_exponent)
        count = round_magnitude(bits, step, rounding, key)
        code = ((step - format.min_exponent) << format.mantissa_bits) + count
    sign = lax.shift_right_logical(bits & exact.SIGN, np.int32(32 - format.bits))
    is_nan = magnitude > exact.INFINITY
    if saturate or format.nan_code is None or format.overflow_code is None:
        max_code = int(np.array(format.max, format.dtype).view(np.uint8))
        code = jnp.where(is_nan, 0, jnp.minimum(code, max_code) | sign)
    else:
        code = jnp.where(is_nan, format.nan_code, jnp.minimum(code, format.overflow_code)) | sign
    return code.astype(jnp.uint8)


def _nearest_code(magnitude: jax.Array, format: Format) -> jax.Array:
    """Ties to even with constant shifts only, which is twice as fast."""
    least_field = 127 + format.min_exponent + format.mantissa_bits
    normal = exact.shift_ties_even(magnitude, 23 - format.mantissa_bits)
    # Adding a number whose last bit is the format's least value rounds to a multiple of that.
    anchor = np.float32(2.0 ** (format.min_exponent + 23))
    subnormal = exact.to_bits(exact.from_bits(magnitude) + anchor) - anchor.view(np.int32)
    is_subnormal = magnitude < least_field << 23
    return jnp.where(is_subnormal, subnormal, normal - ((least_field - 1) << format.mantissa_bits))


def _encode_e8m0(
    bits: jax.Array, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    magnitude = bits & exact.MAGNITUDE
    field = magnitude >> 23
    count = round_magnitude(magnitude, field - E8M0_BIAS, rounding, key)
    code = jnp.maximum(field + count - 1, 0)
    if saturate:
        code = jnp.where(magnitude > exact.INFINITY, E8M0_NAN, jnp.minimum(code, E8M0_NAN - 1))
    else:
        code = jnp.where(bits <= 0, E8M0_NAN, jnp.minimum(code, E8M0_NAN))
    return code.astype(jnp.uint8)


def _encode_int(
    bits: jax.Array, format: Format, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    if saturate and rounding == "ties_even":  # The usual case, in a fifth of the operations.
        # A float32 this large is whole, so the sum is rounded, and has the code in its low byte.
        total = exact.from_bits(bits).clip(format.min, format.max) + np.float32(1.5 * 2**23)
        low_byte = jnp.where(jnp.isnan(total), 0, exact.to_bits(total)).astype(jnp.int8)
        return low_byte.astype(format.dtype)
    magnitude = bits & exact.MAGNITUDE
    size, top = exact.from_bits(magnitude), int(format.max)
    # From 2**23 on every float32 is whole, and from 2**31 on a multiple of 256.
    whole = jnp.where(size < 2.0**31, size, 0).astype(jnp.int32)
    count = jnp.where(size < 2.0**23, round_magnitude(bits, 0, rounding, key), whole)
    clamps = size >= top + 1 if saturate else magnitude == exact.INFINITY
    count = jnp.where(clamps, top + 1, count)
    positive = jnp.where(clamps | saturate, count.clip(max=top), count)
    value = jnp.where(bits < 0, -count, positive)
    return jnp.where(magnitude > exact.INFINITY, 0, value).astype(format.dtype)
