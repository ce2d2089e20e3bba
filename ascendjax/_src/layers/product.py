"""The one product behind every layer: the operator's value with the dense product's gradient."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import AscendError
from ascendjax._src.gradients import straight_through
from ascendjax._src.layers import backward
from ascendjax._src.layers.fake import round_trip
from ascendjax._src.layers.recipe import Recipe, as_recipe
from ascendjax._src.ops import collectives, fused
from ascendjax._src.ops.dot import float_dot
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.reduce import sum_over_ranks
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.targets import check_comm_mode_type, get_target


class Layer(NamedTuple):
    """The static part of a product.

    Attributes:
        recipe: what is quantized.
        target, comm_mode: as for the operator.
        collective: "scatter" after the matmul, "gather" before it, or None.
        axis_name: the collective's mapped axis.
    """

    recipe: Recipe
    target: str | None
    comm_mode: str | None
    collective: str | None
    axis_name: Hashable


def make_layer(
    recipe: Recipe | str,
    target: str | None,
    comm_mode: str | None,
    collective: str | None = None,
    axis_name: Hashable = None,
) -> Layer:
    """Checks a user's static options."""
    check_comm_mode_type(comm_mode)
    if collective:
        collectives.axis_size(axis_name)
    target = None if target is None else get_target(target).name
    return Layer(as_recipe(recipe), target, comm_mode, collective, axis_name)


class _Operand(NamedTuple):
    """What the operator takes; its float32 values; and those values before quantization."""

    stored: Any
    values: jax.Array
    original: jax.Array


def product(
    layer: Layer,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    output_dtype: np.dtype,
    key: jax.Array | None = None,
    x_scale: jax.Array | None = None,
    w_scale: jax.Array | None = None,
) -> jax.Array:
    """`(m, k) @ (k, n)`, rounded to `output_dtype` but held in float32, as is its gradient.

    A QuantizedArray `w` must have its true contracted axis.
    """
    recipe = layer.recipe
    x, w, x_scale, w_scale = exact.opaque((x, w, x_scale, w_scale))
    x_key, w_key, *backward_keys = _noise_keys(layer, key)
    if layer.collective and layer.target and collectives.axis_size(layer.axis_name) == 1:
        layer = layer._replace(collective=None)  # Nothing is sent, so the rank rule does not apply.
    if recipe.x is not None and _needs_one_scale(layer, recipe.x):
        x_scale = _scale_of_all_ranks(layer, recipe.x, x, x_key, x_scale)
    left = _operand("x", x, recipe, -1, x_key, x_scale)
    right = _operand("w", w, recipe, -2, w_key, w_scale)
    value = exact.widen(_operator(layer, left.stored, right.stored, output_dtype))
    return straight_through(value, _dense(layer, left, right, backward_keys))


@contextlib.contextmanager
def explaining_forward_mode() -> Iterator[None]:
    """Rewords JAX's refusal, which arises here unless an outer jit defers it."""
    try:
        yield
    except TypeError as error:
        if "forward-mode" not in str(error):
            raise
        raise AscendError(
            "Recipe.grad quantizes the backward products, so it has no forward mode (jvp, jacfwd). "
            "Use grad or vjp, or a recipe with grad=None."
        ) from None


def _noise_keys(layer: Layer, key: jax.Array | None) -> list[jax.Array | None]:
    """Keys for x, w and the four operands of the backward products, all new on each rank."""
    quantizers = (layer.recipe.x, layer.recipe.w, layer.recipe.grad)
    if key is None or not any(q and q.rounding == "stochastic" for q in quantizers):
        return [None] * 6
    if layer.collective:
        key = jax.random.fold_in(key, lax.axis_index(layer.axis_name))
    return list(jax.random.split(key, 6))


def _needs_one_scale(layer: Layer, quantizer: Quantizer) -> bool:
    """Whether the chip will apply each rank's x scale to the rows of all ranks."""
    if layer.collective != "gather" or layer.target is None:
        return False
    return quantizer.granularity in get_target(layer.target).ungathered_scales


def _scale_of_all_ranks(
    layer: Layer,
    quantizer: Quantizer,
    x: jax.Array,
    key: jax.Array | None,
    static: jax.Array | None,
) -> jax.Array:
    """The largest of the ranks' scales, so NaN or Inf on one rank reaches all of them."""
    own = _operand("x", x, Recipe(quantizer, None), -1, key, static).stored.scale
    if static is not None:
        own = straight_through(own, exact.widen(static).reshape(1))
    return collectives.all_gather(own, layer.axis_name).max()


def _operand(
    name: str,
    x: jax.Array | QuantizedArray,
    recipe: Recipe,
    axis: int,
    key: jax.Array | None,
    scale: jax.Array | None,
) -> _Operand:
    if isinstance(x, QuantizedArray):
        values = x.dequantize() if x.axis == axis else x.dequantize().T
        return _Operand(lax.stop_gradient(x), values, values)
    wide, quantizer = exact.widen(x), getattr(recipe, name)
    if quantizer is None:
        return _Operand(lax.stop_gradient(x), wide, wide)
    try:
        return _Operand(*round_trip(wide, quantizer, axis, key, scale, recipe.zero_saturated), wide)
    except AscendError as error:
        if not str(error).startswith("scale "):
            raise
        raise AscendError(f"{name}_{error}", error.status) from None


def _operator(layer: Layer, x1: Any, x2: Any, output_dtype: np.dtype) -> jax.Array:
    if layer.collective == "gather" and layer.target and _is_k_first_mxfp4(x2):
        # The chip's AllGather matmul takes FP4 weights only when they are stored (n, k).
        x2 = dataclasses.replace(x2, codes=x2.codes.T, scale=x2.scale.swapaxes(0, 1), axis=-1)
    options: dict[str, Any] = {
        "output_dtype": output_dtype,
        "target": layer.target,
        "comm_mode": layer.comm_mode,
        "transpose_x2": isinstance(x2, QuantizedArray) and x2.axis == -1,
    }
    try:
        if layer.collective is None:
            return fused.quant_matmul(x1, x2, **options)
        if layer.collective == "scatter":
            return fused.matmul_reduce_scatter(x1, x2, axis_name=layer.axis_name, **options)
        return fused.all_gather_matmul(x1, x2, axis_name=layer.axis_name, **options)
    except AscendError as error:
        names = "In a layer, x1 is x with its batch axes merged, x2 is w, and output_dtype is x's."
        raise AscendError(f"{error} {names}", error.status) from None


def _is_k_first_mxfp4(w: Any) -> bool:
    if not isinstance(w, QuantizedArray):
        return False
    return (w.quantizer.format, w.quantizer.granularity, w.axis) == ("float4_e2m1fn", "mx", -2)


def _dense(layer: Layer, x: _Operand, w: _Operand, keys: list[jax.Array | None]) -> jax.Array:
    """The product of the dequantized operands. Only its derivatives are ever computed."""
    if layer.collective == "gather":
        values, original = (collectives.all_gather(a, layer.axis_name) for a in x[1:])
        # Under vmap a gathered array is one for all ranks. With a replicated w, their cotangents
        # would then be summed before they are quantized.
        x = _Operand(None, collectives.vary(values, layer.axis_name), original)
    recipe = layer.recipe
    if recipe.grad is None:
        y = float_dot(x.values, w.values)
    else:
        turned = _turned(x, recipe.x, -2, keys[0]), _turned(w, recipe.w, -1, keys[1])
        y = backward.dot_with_quantized_gradients(
            recipe.grad, x.values, w.values, turned, (keys[2], keys[3])
        )
    if layer.collective == "scatter":
        return sum_over_ranks(y, np.dtype(jnp.float32), RankSum(), layer.axis_name)
    return y


def _turned(
    operand: _Operand, quantizer: Quantizer | None, axis: int, key: jax.Array | None
) -> jax.Array:
    """An operand's values when quantized along the axis that its backward product contracts."""
    if quantizer is None or backward.fits_both_axes(quantizer):
        return operand.values
    return round_trip(operand.original, quantizer, axis, key)[1]
