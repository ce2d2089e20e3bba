"""The quantized backward pass: each operand is quantized along the axis that its product contracts.

dx = Q(g, along n) @ Q(w, along n).T        dw = Q(x, along m).T @ Q(g, along m)
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ascendjax._src.layers.fake import round_trip
from ascendjax._src.ops.dot import float_dot
from ascendjax._src.quantization.quantizer import Quantizer

Pair = tuple[jax.Array, jax.Array]
Keys = tuple[jax.Array | None, jax.Array | None]


def fits_both_axes(quantizer: Quantizer) -> bool:
    """Whether the blocks are the same whichever axis is contracted, so one set of codes serves."""
    granularity = quantizer.granularity
    return granularity == "tensor" or (
        isinstance(granularity, tuple) and granularity[0] == granularity[1]
    )


def dot_with_quantized_gradients(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, turned: Pair, keys: Keys
) -> jax.Array:
    """`x @ w`, whose backward products take `turned` for x and w, and quantize the cotangent."""
    return _dot(quantizer, _vary_like(x, w, keys), _vary_like(w, x, keys), turned, keys)


def _vary_like(x: jax.Array, *others: Any) -> jax.Array:
    """Marks `x` as varying over every mesh axis that one of `others` does.

    A custom derivative must keep its operand's type, so the sum of a replicated operand's gradient
    over such an axis has to lie outside it. This puts it here, without knowing the axis's name.
    """
    for other in jax.tree.leaves(others):
        if jax.dtypes.issubdtype(other.dtype, jax.dtypes.prng_key):
            # Reading the key also carries a vmap over keys alone to the backward pass.
            x = jnp.where(jax.random.key_data(other).any(), x, x)
        else:
            x = jnp.where(jnp.zeros_like(other, bool, shape=()), x, x)
    return x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dot(quantizer: Quantizer, x: jax.Array, w: jax.Array, turned: Pair, keys: Keys) -> jax.Array:
    del quantizer, turned, keys
    return float_dot(x, w)


def _forward(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, turned: Pair, keys: Keys
) -> tuple[jax.Array, tuple[Pair, Keys]]:
    del quantizer
    return float_dot(x, w), (turned, keys)


def _backward(
    quantizer: Quantizer, saved: tuple[Pair, Keys], g: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    (x, w), keys = saved
    _, along_n = round_trip(g, quantizer, -1, keys[0])
    along_m = along_n if fits_both_axes(quantizer) else round_trip(g, quantizer, -2, keys[1])[1]
    return float_dot(along_n, w.T), float_dot(x.T, along_m), None, None


_dot.defvjp(_forward, _backward)
