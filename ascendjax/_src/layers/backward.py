"""The quantized backward pass: each operand is quantized along the axis that its product contracts.

dx = Q(g, along n) @ Q(w, along n).T        dw = Q(x, along m).T @ Q(g, along m)
"""

import functools

import jax
import jax.numpy as jnp

from ascendjax._src.gradients import refuse_forward_mode
from ascendjax._src.kernels.dot import float_dot
from ascendjax._src.quantization.fake import round_trip
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import tiling_of

Pair = tuple[jax.Array, jax.Array]
Keys = tuple[jax.Array | None, jax.Array | None]

_NO_FORWARD_MODE = (
    "Recipe.grad quantizes the backward products, so it has no forward mode (jvp, jacfwd). "
    "Use grad or vjp, or a recipe with grad=None."
)


def fits_both_axes(quantizer: Quantizer) -> bool:
    """Whether the blocks are the same whichever axis is contracted, so one set of codes serves."""
    return tiling_of(quantizer.granularity).same_on_both_axes


def dot_with_quantized_gradients(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, keys: Keys
) -> jax.Array:
    """`x @ w`, whose backward products take the `requantized` pair and a quantized cotangent."""
    x, w = refuse_forward_mode(x, w, message=_NO_FORWARD_MODE)
    return _dot(quantizer, _vary_like(x, w, keys), _vary_like(w, x, keys), requantized, keys)


def _vary_like(x: jax.Array, *others: jax.Array | Keys) -> jax.Array:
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
def _dot(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, keys: Keys
) -> jax.Array:
    del quantizer, requantized, keys
    return float_dot(x, w)


def _forward(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, keys: Keys
) -> tuple[jax.Array, tuple[Pair, Keys]]:
    del quantizer
    return float_dot(x, w), (requantized, keys)


def _backward(
    quantizer: Quantizer, saved: tuple[Pair, Keys], g: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    (x, w), keys = saved
    _, along_n = round_trip(g, quantizer, -1, keys[0])
    along_m = along_n if fits_both_axes(quantizer) else round_trip(g, quantizer, -2, keys[1])[1]
    return float_dot(along_n, w.T), float_dot(x.T, along_m), None, None


_dot.defvjp(_forward, _backward)
