"""The quantized backward pass: each operand is quantized along the axis that its product contracts.

dx = Q(g, along n) @ Q(w, along n).T        dw = Q(x, along m).T @ Q(g, along m)
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ascendjax._src.gradients import refuse_forward_mode
from ascendjax._src.kernels import grouped
from ascendjax._src.kernels.floats import float_dot
from ascendjax._src.layers.factors import Factor, keys_for
from ascendjax._src.layers.groups import round_trip_in_groups, without_spare_rows
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.quantization.quantize import round_trip
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import tiling_of

Pair = tuple[jax.Array, jax.Array]
Key = jax.Array | None

_NO_FORWARD_MODE = (
    "Recipe.grad quantizes the backward products, so it has no forward mode (jvp, jacfwd). "
    "Use grad or vjp, or a recipe with grad=None."
)


class _Rest(NamedTuple):
    """What the backward pass needs besides the operands: the two keys for g, and any groups."""

    keys: tuple[Key, Key]
    groups: jax.Array | None


def _fits_both_axes(quantizer: Quantizer) -> bool:
    """Whether the blocks are the same whichever axis is contracted, so one set of codes serves."""
    return tiling_of(quantizer.granularity).same_on_both_axes


def dot_with_quantized_gradients(
    recipe: Recipe, x: Factor, w: Factor, keys: list[Key], groups: jax.Array | None = None
) -> jax.Array:
    """`x @ w` of the values, with quantized backward products. With `groups`, w holds experts."""
    assert recipe.grad is not None
    x_along_m, w_along_n = x.values, w.values
    if recipe.x is not None and not _fits_both_axes(recipe.x):
        x_along_m = _along_m(x.original, recipe.x, keys[0], groups)
    if recipe.w is not None and not _fits_both_axes(recipe.w):
        w_along_n = _weights_along_n(w.original, recipe.w, keys[1])
    a, b = refuse_forward_mode(x.values, w.values, message=_NO_FORWARD_MODE)
    requantized, rest = (x_along_m, w_along_n), _Rest((keys[2], keys[3]), groups)
    return _dot(recipe.grad, _vary_like(a, b, rest), _vary_like(b, a, rest), requantized, rest)


def plain_dot(x: jax.Array, w: jax.Array, groups: jax.Array | None) -> jax.Array:
    """The float32 product, of one weight or of each group's."""
    return float_dot(x, w) if groups is None else grouped.product(float_dot, x, w, groups)


def _along_m(x: jax.Array, quantizer: Quantizer, key: Key, groups: jax.Array | None) -> jax.Array:
    if groups is None:
        return round_trip(x, quantizer, -2, key)[1]
    return round_trip_in_groups(x, quantizer, groups, key)


def _weights_along_n(w: jax.Array, quantizer: Quantizer, key: Key) -> jax.Array:
    if w.ndim == 2:
        return round_trip(w, quantizer, -1, key)[1]
    return jax.vmap(_weights_along_n, (0, None, 0))(w, quantizer, keys_for(w, key))


def _vary_like(x: jax.Array, *others: jax.Array | _Rest) -> jax.Array:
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
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, rest: _Rest
) -> jax.Array:
    del quantizer, requantized
    return plain_dot(x, w, rest.groups)


def _forward(
    quantizer: Quantizer, x: jax.Array, w: jax.Array, requantized: Pair, rest: _Rest
) -> tuple[jax.Array, tuple[Pair, _Rest]]:
    del quantizer
    return plain_dot(x, w, rest.groups), (requantized, rest)


def _backward(
    quantizer: Quantizer, saved: tuple[Pair, _Rest], g: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    (x, w), (keys, groups) = saved
    g = g if groups is None else without_spare_rows(g, groups)
    _, along_n = round_trip(g, quantizer, -1, keys[0])
    along_m = along_n if _fits_both_axes(quantizer) else _along_m(g, quantizer, keys[1], groups)
    if groups is None:
        dw = float_dot(x.T, along_m)
    else:
        (dw,) = jax.vjp(lambda w: plain_dot(x, w, groups), _vary_like(w, g))[1](along_m)
    return plain_dot(along_n, w.mT, groups), dw, None, None


_dot.defvjp(_forward, _backward)
