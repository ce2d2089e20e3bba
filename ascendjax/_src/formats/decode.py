"""The values of low-precision codes."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, as_array, is_known
from ascendjax._src.formats.rounding import look_up
from ascendjax._src.formats.table import (
    E8M0_NAN,
    FORMATS,
    FOUR_BIT,
    Format,
    element_type,
    get_format,
)
from ascendjax._src.formats.values import may_be_packed, refuse_packed
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.meshes import on_any_mesh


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


@on_any_mesh()
@functools.partial(jax.jit, static_argnums=1)
def _decode(codes: jax.Array, format: Format) -> jax.Array:
    return element_values(exact.opaque(codes), format.name)


def element_values(x: jax.Array, name: str) -> jax.Array:
    """Widens an array whose elements have type `name`, a format or a wide float, to float32."""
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
    table = np.full(256, exact.NAN)  # A byte that is no code of a 4-bit format gives NaN.
    table[: 2**format.bits] = format.values()
    return look_up(table, codes)


def _e8m0_values(codes: jax.Array) -> jax.Array:
    """A code is a float32's exponent field, but for code 0, whose 2**-127 is subnormal."""
    bits = jnp.maximum(codes.astype(jnp.int32) << 23, exact.IMPLICIT_ONE >> 1)
    return jnp.where(codes == E8M0_NAN, exact.NAN, exact.from_bits(bits))


def _minifloat_values(codes: jax.Array, format: Format) -> jax.Array:
    """Moves the fields into a float16: XLA's own conversion is half as fast (CPU, JAX 0.10)."""
    spare, fields = 8 - format.bits, 2 ** (format.bits - 1) - 1
    shift = 10 - format.mantissa_bits
    sign_and_fields = np.int16(-0x8000 | fields << shift)
    signed = (codes << spare).view(jnp.int8).astype(jnp.int16)
    half = (signed << (shift - spare)) & sign_and_fields
    # Code 1 has become the float16 2**(shift - 24), and must be 2**min_exponent.
    rebias = 2.0 ** (format.min_exponent + 24 - shift)
    values = half.view(jnp.float16).astype(jnp.float32) * rebias
    is_nan = codes >> format.bits != 0 if spare else codes & fields == format.nan_code
    return jnp.where(is_nan, exact.NAN, values)


def refuse_code_gradient(x: jax.Array, name: str) -> jax.Array:
    """Returns `x`, which cannot then be differentiated if it holds the codes of a format."""
    message = (
        f"{name} codes have no gradient: it would be rounded to {name}. Differentiate with respect "
        "to the scale alone, or keep the values in floats and use fake_quantize or a layer."
    )
    return refuse_gradient(x, message) if name in FORMATS else x


def packed_by_mistake(codes: Array, name: str) -> Array | Literal[False]:
    """Marks bytes that hold two 4-bit codes. Traced ones cannot be refused, so they become NaN."""
    return codes > 15 if may_be_packed(codes.dtype, name) else False


def check_unpacked(codes: object, name: str, argument: str) -> None:
    """Refuses packed 4-bit codes where the values are known."""
    if is_known(codes) and may_be_packed(codes.dtype, name):
        refuse_packed(np.asarray(codes), name, argument)


def bytes_from_codes(x: jax.Array) -> jax.Array:
    """The uint8 bit patterns of FP8, FP4 and int4. Other arrays stay as they are.

    Move codes as bytes: XLA on CPU converts FP8 even to select, pad or join it, and so rewrites
    E5M2's NaN code 0x7D as 0x7F (JAX 0.10) or 0x7E (JAX 0.12).
    """
    if x.dtype.name in FOUR_BIT:
        return x.view(jnp.uint4).astype(jnp.uint8)
    return x.view(jnp.uint8) if x.dtype.name.startswith("float8") else x


def codes_from_bytes(x: jax.Array, format: Format) -> jax.Array:
    """Gives uint8 bit patterns, one code each, the format's dtype."""
    if x.dtype == format.dtype:
        return x
    return lax.bitcast_convert_type(x.astype(jnp.uint4) if format.bits == 4 else x, format.dtype)


def plain_codes(x: Array) -> Array:
    """Views an array of en_dtypes' hifloat8, which JAX refuses, as its uint8 codes."""
    return x.view(np.uint8) if x.dtype.name == "hifloat8" else x
