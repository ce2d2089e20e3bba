"""Converts floats to the codes of a low-precision format, and codes back to floats.

`encode` and `decode` are the public functions. After them come the functions that other modules
use, then the encoders of each kind of format, the rounding step that they share, and the decoders.

A HiFloat8 code has a sign, a prefix that gives the width of the exponent, the exponent and the
mantissa. The further the exponent is from 0, the fewer mantissa bits remain. The exponent is
stored as sign and magnitude, so codes are not ordered by value.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, Rounding, as_array, flag, is_known, prng_key
from ascendjax._src.errors import bad_argument
from ascendjax._src.formats.table import (
    E8M0_BIAS,
    E8M0_NAN,
    FORMATS,
    FOUR_BIT,
    HIFLOAT8_MIN_NORMAL_EXPONENT,
    Format,
    element_type,
    get_format,
    may_be_packed,
    refuse_packed,
)
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.meshes import on_any_mesh

_HIFLOAT8 = FORMATS["hifloat8"]
_HIFLOAT8_IGNORED_BITS = 19
_HIFLOAT8_UNDERFLOW_BITS = np.float32(2.0**-23).view(np.int32)


# A significand has 24 bits, so all longer shifts round the same way. 1 << 30 still fits int32.
_MAX_SHIFT = 30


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


def decode(codes: ArrayLike, format: DTypeLike | None = None) -> jax.Array:
    """Returns the float32 value of each code, exactly.

    NaN and Inf codes give NaN and Inf. E8M0 code 0 gives the subnormal 2**-127, which XLA on CPU
    reads as 0 in later arithmetic. Differentiating with respect to codes raises.

    Args:
        codes: an array in the format's JAX dtype, or its uint8 bit patterns.
        format: needed for uint8 only.

    Examples:
        >>> aj.decode(np.uint8([0x08, 0x6E, 0x6F]), "hifloat8").tolist()
        [1.0, 32768.0, inf]
    """
    given = as_array(codes, "codes")
    name = element_type(given.dtype, format, "codes", "format")
    check_unpacked(given, name, "codes")
    return _decode(plain_codes(given), get_format(name, "The type of codes"))


def cast(
    x: jax.Array, format: Format, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    """Encodes as `encode` does, without checks. XLA may fuse it with the computation of `x`."""
    if format.kind == "hifloat8":
        return _encode_hifloat8(x, saturate, rounding, key)
    bits = exact.to_bits(exact.widen(x))
    if format.kind == "int":
        return _encode_int(bits, format, saturate, rounding, key)
    if format.kind == "exponent":
        return codes_from_bytes(_encode_e8m0(bits, saturate, rounding, key), format)
    return codes_from_bytes(_encode_minifloat(bits, format, saturate, rounding, key), format)


def element_values(x: jax.Array, name: str) -> jax.Array:
    """Returns `x` as float32. `name` is its element type: a format or a wide float type."""
    if name not in FORMATS:
        return exact.widen(x)
    x = refuse_code_gradient(x, name)
    format = FORMATS[name]
    if format.kind == "int" and (format.bits == 8 or x.dtype == format.dtype):
        return x.view(format.dtype).astype(jnp.float32)
    codes = bytes_from_codes(x)
    if format.kind == "exponent":
        return _e8m0_values(codes)
    if format.kind == "minifloat":
        return _minifloat_values(codes, format)
    table = np.full(256, exact.NAN)  # A byte that is not a valid 4-bit code gives NaN.
    table[: 2**format.bits] = format.values()
    return look_up(table, codes)


def refuse_code_gradient(x: jax.Array, name: str) -> jax.Array:
    """Returns `x`. If `name` is a format, differentiating the result raises an error."""
    message = (
        f"{name} codes have no gradient: it would be rounded to {name}. Differentiate with respect "
        "to the scale alone, or keep the values in floats and use fake_quantize or a layer."
    )
    return refuse_gradient(x, message) if name in FORMATS else x


def packed_byte_mask(codes: Array, name: str) -> Array | Literal[False]:
    """Marks the bytes that hold two 4-bit codes instead of one.

    Traced values cannot be refused, so callers turn the marked elements into NaN.
    """
    return codes > 15 if may_be_packed(codes.dtype, name) else False


def check_unpacked(codes: object, name: str, argument: str) -> None:
    """Refuses packed 4-bit codes, unless their values are traced."""
    if is_known(codes) and may_be_packed(codes.dtype, name):
        refuse_packed(np.asarray(codes), name, argument)


def bytes_from_codes(x: jax.Array) -> jax.Array:
    """Returns the uint8 bit patterns of FP8, FP4 and int4 codes, and other arrays unchanged.

    Codes must be moved as bytes. XLA on CPU converts FP8 even to select, pad or concatenate it,
    which changes E5M2's NaN code 0x7D to 0x7F (JAX 0.10) or 0x7E (JAX 0.12).
    """
    if x.dtype.name in FOUR_BIT:
        return x.view(jnp.uint4).astype(jnp.uint8)
    return x.view(jnp.uint8) if x.dtype.name.startswith("float8") else x


def codes_from_bytes(x: jax.Array, format: Format) -> jax.Array:
    """Converts uint8 bit patterns, with one code in each, to the format's dtype."""
    if x.dtype == format.dtype:
        return x
    return lax.bitcast_convert_type(x.astype(jnp.uint4) if format.bits == 4 else x, format.dtype)


def plain_codes(x: Array) -> Array:
    """Views an array of en_dtypes' hifloat8, which JAX does not accept, as uint8 codes."""
    return x.view(np.uint8) if x.dtype.name == "hifloat8" else x


@on_any_mesh()
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _encode(
    x: jax.Array, format: Format, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    x = refuse_gradient(x, "encode has no gradient. For a straight-through one, use fake_quantize.")
    return cast(exact.opaque(x), format, saturate, rounding, key)


def _round_to_odd(x: Array) -> Array:
    """Rounds float64 to the odd float32 neighbour, so that a later rounding stays correct."""
    xp = x.__array_namespace__()
    with np.errstate(over="ignore"):
        nearest = x.astype(np.float32)
    error = xp.abs(nearest.astype(np.float64)) - xp.abs(xp.where(xp.isfinite(x), x, 0))
    inexact = xp.isfinite(x) & (error != 0)
    toward_zero = nearest.view(np.int32) - (error > 0).astype(np.int32)
    return xp.where(inexact, (toward_zero | 1).view(np.float32), nearest)


def _integers_as_float32(x: Array) -> Array:
    """Converts integers to float32 with round-to-odd, so that a later rounding stays correct.

    It keeps at most the leading 24 bits, and sets the last one if any dropped bit was set. NumPy
    input stays on the host, because JAX would truncate int64 to its low 32 bits.
    """
    xp = x.__array_namespace__()
    _, length = xp.frexp(x.astype(np.float32))
    dropped = xp.maximum(length - 24, 0).astype(x.dtype)
    kept = x >> dropped
    is_inexact = kept << dropped != x
    return ((kept | is_inexact.astype(x.dtype)) << dropped).astype(np.float32)


def _encode_minifloat(
    bits: jax.Array, format: Format, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    magnitude = bits & exact.MAGNITUDE
    if saturate or format.nan_code is None or format.overflow_code is None:
        nan_code, last_code = None, int(np.array(format.max, format.dtype).view(np.uint8))
    else:
        nan_code, last_code = format.nan_code, format.overflow_code
    if rounding == "ties_even":
        code = _minifloat_code_ties_even(magnitude, format, last_code)
    else:
        step = jnp.maximum((magnitude >> 23) - (127 + format.mantissa_bits), format.min_exponent)
        count = _round_magnitude(bits, step, rounding, key)
        code = jnp.minimum(
            ((step - format.min_exponent) << format.mantissa_bits) + count, last_code
        )
    sign = lax.shift_right_logical(bits & exact.SIGN, np.int32(32 - format.bits))
    for_nan = 0 if nan_code is None else nan_code | sign
    return exact.where(magnitude > exact.INFINITY, for_nan, code | sign).astype(jnp.uint8)


def _minifloat_code_ties_even(magnitude: jax.Array, format: Format, last_code: int) -> jax.Array:
    """Rounds ties to even with one float32 addition. The code is the low byte of the result."""
    min_normal_field = 127 + format.min_exponent + format.mantissa_bits
    dropped_bits, codes_per_field = 23 - format.mantissa_bits, 2**format.mantissa_bits
    largest = (last_code + (min_normal_field - 1) * codes_per_field) << dropped_bits
    magnitude = jnp.minimum(magnitude, largest)
    field = jnp.maximum(magnitude >> 23, min_normal_field)
    # The ulp of `offset` is the format's step at this magnitude, so the sum counts whole steps in
    # its low bits. Those start at (field - min_normal_field) * codes_per_field, which is even.
    constant = (dropped_bits << 23) - min_normal_field * codes_per_field
    offset = field * (2**23 + codes_per_field) + constant
    return exact.to_bits(exact.from_bits(magnitude) + exact.from_bits(offset))


def _encode_e8m0(
    bits: jax.Array, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    magnitude = bits & exact.MAGNITUDE
    field = magnitude >> 23
    count = _round_magnitude(magnitude, field - E8M0_BIAS, rounding, key)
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
        # A float32 this large is an integer, so the sum is rounded and its low byte is the code.
        total = exact.from_bits(bits).clip(format.min, format.max) + np.float32(1.5 * 2**23)
        low_byte = jnp.where(jnp.isnan(total), 0, exact.to_bits(total)).astype(jnp.int8)
        return low_byte.astype(format.dtype)
    magnitude = bits & exact.MAGNITUDE
    size, max_code = exact.from_bits(magnitude), int(format.max)
    # Every float32 from 2**23 up is an integer, and from 2**31 up it is a multiple of 256.
    whole = jnp.where(size < 2.0**31, size, 0).astype(jnp.int32)
    count = jnp.where(size < 2.0**23, _round_magnitude(bits, 0, rounding, key), whole)
    clamps = (size >= max_code + 1) if saturate else (magnitude == exact.INFINITY)
    count = jnp.where(clamps, max_code + 1, count)
    positive = jnp.where(clamps | saturate, count.clip(max=max_code), count)
    value = jnp.where(bits < 0, -count, positive)
    return jnp.where(magnitude > exact.INFINITY, 0, value).astype(format.dtype)


def _encode_hifloat8(
    x: jax.Array, saturate: bool, rounding: str, key: jax.Array | None
) -> jax.Array:
    """Rounds float16, bfloat16 or float32 values to uint8 codes."""
    wide = exact.widen(x)
    bits = exact.to_bits(wide) if rounding == "ties_away" else _round_to_hifloat8(x, rounding, key)
    top_bits = lax.shift_right_logical(bits, np.int32(_HIFLOAT8_IGNORED_BITS))
    code = look_up(_hifloat8_code_table(saturate), top_bits)
    return jnp.where(jnp.isnan(wide), np.uint8(0 if saturate else 0x80), code)


def _round_to_hifloat8(x: jax.Array, rounding: str, key: jax.Array | None) -> jax.Array:
    """Returns the float32 bits of `x` rounded to HiFloat8's precision. Overflow is not clamped."""
    bits = exact.to_bits(exact.widen(x))
    step = _hifloat8_step(((bits & exact.MAGNITUDE) >> 23) - 127)
    if rounding == "hybrid":
        count = _round_hybrid(x, bits, step)
    else:
        count = _round_magnitude(bits, step, rounding, key)
    return exact.to_bits(count.astype(jnp.float32) * exact.power_of_two(step)) | (bits & exact.SIGN)


def _hifloat8_step(exponent: jax.Array) -> jax.Array:
    """Returns log2 of the spacing of the HiFloat8 values that have this exponent."""
    size = jnp.abs(exponent)
    width = 3 - (size >= 4).astype(jnp.int32) - (size >= 8).astype(jnp.int32)
    subnormal = exponent < HIFLOAT8_MIN_NORMAL_EXPONENT
    return jnp.where(subnormal, jnp.maximum(exponent, _HIFLOAT8.min_exponent), exponent - width)


def _round_hybrid(x: jax.Array, bits: jax.Array, step: jax.Array) -> jax.Array:
    """Rounds ties away near 1. Elsewhere, the low bits of the input are a random threshold."""
    magnitude = bits & exact.MAGNITUDE
    exponent = (magnitude >> 23) - 127
    if x.dtype == jnp.float16:
        compared, threshold = 2, 2 * (x.view(jnp.int16).astype(jnp.int32) & 1) + 1
    else:
        compared, threshold = 14, magnitude & 0x3FFF
    fine = _round_magnitude(magnitude, step - compared, "floor", None)
    dithered = (fine >> compared) + ((fine & (2**compared - 1)) >= threshold).astype(jnp.int32)
    nearest = _round_magnitude(bits, step, "ties_away", None)
    return jnp.where(
        (jnp.abs(exponent) <= 3) | (magnitude < _HIFLOAT8_UNDERFLOW_BITS), nearest, dithered
    )


def _hifloat8_code_table(saturate: bool) -> np.ndarray:
    """Returns the code, rounded ties away, for each pattern of the top 13 bits of a float32.

    Every tie has 4 mantissa bits at most, so the lower bits cannot change the code.
    """
    table = _HIFLOAT8.values()[:128].astype(np.float64)
    table[_HIFLOAT8.overflow_code] = 1.5 * _HIFLOAT8.max  # Its value if it were finite.
    order = np.argsort(table)[: 127 if saturate else 128]
    ties = (table[order[1:]] + table[order[:-1]]) / 2
    patterns = np.arange(2**12) << _HIFLOAT8_IGNORED_BITS
    positive = order[np.searchsorted(ties.astype(np.float32).view(np.int32), patterns, "right")]
    return np.concatenate([positive, np.where(positive, positive | 0x80, 0)]).astype(np.uint8)


def _round_magnitude(
    bits: jax.Array, step: jax.Array | int, rounding: str, key: jax.Array | None
) -> jax.Array:
    """Rounds |x| / 2**step to an integer, where `bits` is x's float32 pattern.

    2**step must exceed the ulp of x. "floor" is toward minus infinity, so it rounds the
    magnitude of a negative number up.
    """
    magnitude = bits & exact.MAGNITUDE
    field = jnp.maximum(magnitude >> 23, 1)
    significand = magnitude - ((field - 1) << 23)
    wanted = step + 150 - field
    shift = jnp.minimum(wanted, _MAX_SHIFT)
    if rounding == "ties_even":
        return exact.shift_ties_even(significand, shift)
    if rounding == "ties_away":
        return (significand + (1 << (shift - 1))) >> shift
    dropped = (1 << shift) - 1
    if rounding == "floor":
        return (significand + jnp.where(bits < 0, dropped, 0)) >> shift
    assert key is not None
    noise = jax.random.bits(key, bits.shape, jnp.uint32).astype(jnp.int32)
    return ((significand >> jnp.minimum(wanted - shift, 24)) + (noise & dropped)) >> shift


@on_any_mesh()
@functools.partial(jax.jit, static_argnums=1)
def _decode(codes: jax.Array, format: Format) -> jax.Array:
    return element_values(exact.opaque(codes), format.name)


def _e8m0_values(codes: jax.Array) -> jax.Array:
    """Decodes E8M0. A code is a float32 exponent field, except 0, whose 2**-127 is subnormal."""
    bits = jnp.maximum(codes.astype(jnp.int32) << 23, exact.IMPLICIT_ONE >> 1)
    return jnp.where(codes == E8M0_NAN, exact.NAN, exact.from_bits(bits))


def _minifloat_values(codes: jax.Array, format: Format) -> jax.Array:
    """Decodes by moving the fields into a float16.

    This is twice as fast as XLA's own conversion (CPU, JAX 0.10).
    """
    unused_bits, fields = 8 - format.bits, 2 ** (format.bits - 1) - 1
    shift = 10 - format.mantissa_bits
    sign_and_fields = np.int16(-0x8000 | fields << shift)
    signed = (codes << unused_bits if unused_bits else codes).view(jnp.int8).astype(jnp.int16)
    half = (signed << (shift - unused_bits)) & sign_and_fields
    # Code 1 has become the float16 2**(shift - 24), and must be 2**min_exponent.
    rebias = 2.0 ** (format.min_exponent + 24 - shift)
    values = half.view(jnp.float16).astype(jnp.float32) * rebias
    # The 4-bit format has no NaN code. For it, a byte that is not a valid code gives NaN.
    is_nan = (codes >> format.bits != 0) if unused_bits else (codes & fields == format.nan_code)
    return exact.where(is_nan, exact.NAN, values)


def look_up(table: np.ndarray, index: jax.Array) -> jax.Array:
    """Returns `table[index]` for indices that are known to be in range."""
    entries = jnp.asarray(table).at[index.astype(jnp.int32)]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)
