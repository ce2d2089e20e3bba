"""x or w on its way through a layer: codes for the operator, and values for the gradient."""

from typing import NamedTuple

import jax
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import renaming
from ascendjax._src.quantization.array import QuantizedArray, Static
from ascendjax._src.quantization.quantize import round_trip
from ascendjax._src.quantization.quantizer import Quantizer

MaybeQuantized = jax.Array | QuantizedArray


class Factor(NamedTuple):
    """x as `(m, k)`, or w as `(k, n)`.

    Attributes:
        stored: what the operator takes. It has no gradient.
        values: its float32 values, which carry the gradient.
        original: the floats before quantization, for the backward products.
    """

    stored: MaybeQuantized
    values: jax.Array
    original: jax.Array


def factor(
    name: str,
    x: MaybeQuantized,
    quantizer: Quantizer | None,
    axis: int,
    key: jax.Array | None,
    static: Static | None,
    zero_saturated: bool,
) -> Factor:
    """Quantizes the argument `name` along `axis`, unless it is quantized already."""
    if isinstance(x, QuantizedArray):
        values = x.dequantize() if x.axis == axis else x.dequantize().T
        return Factor(lax.stop_gradient(x), values, values)
    if quantizer is None:
        return Factor(lax.stop_gradient(x), exact.widen(x), x)
    with renaming(scale=f"{name}_scale", zero_point=f"{name}_zero_point"):
        stored, values = round_trip(x, quantizer, axis, key, static, zero_saturated)
    return Factor(stored, values, x)


def keys_for(stack: jax.Array, key: jax.Array | None) -> jax.Array | None:
    """A key for each matrix of a stack."""
    return None if key is None else jax.random.split(key, len(stack))
