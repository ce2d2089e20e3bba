"""`quantize_params`: replaces a model's weights with `QuantizedLinear` leaves.

It follows each chosen weight to its products, which show the axes that form k, n and a stack.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.layers.dot_general import Axes
from ascendjax._src.layers.quantized_linear import (
    QuantizedLinear,
    WeightLayout,
    is_stored,
    with_layout,
)
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.model import tracing
from ascendjax._src.model.products import Product, Rules, read_rules, recipe_of
from ascendjax._src.model.quantize import ScalesLike, choose_products, read_scales_for
from ascendjax._src.model.tracing import Model, is_array, trace
from ascendjax._src.model.views import View, follow_weights, sources_of, strides_of
from ascendjax._src.quantization.quantize import quantize

Params = TypeVar("Params")


class _Use(NamedTuple):
    """A product of a weight, the side that the weight is on, and the weight's view there."""

    product: Product
    side: int
    view: View


def quantize_params(
    fn: Model,
    rules: Rules,
    params: Params,
    *args: object,
    scales: ScalesLike | None = None,
    **kwargs: object,
) -> Params:
    """Quantizes a model's weights once, and returns `params` with a QuantizedLinear for each.

    `quantize_model(fn)` then needs no rules, and gives the outputs that these rules give on the
    floats. The exception is a weight that `fn` or RowParallel cuts into parts: it is quantized
    whole, as a checkpoint stores it, so its parts can share scales. No bias is fused.

    Args:
        fn, rules, scales: as for `quantize_model`. The layers keep the static scales.
        params: `fn`'s first argument.
        *args, **kwargs: its other arguments. Only their shapes and dtypes are used.

    Examples:
        >>> fn, x = lambda params, x: x @ params["w"], jnp.ones(32)
        >>> stored = aj.quantize_params(fn, "mxfp8", {"w": jnp.full((32, 1), 17.0)}, x)
        >>> stored["w"].shape, aj.quantize_model(fn)(stored, x).tolist()
        ((32, 1), [512.0])
    """
    traced = trace(fn, params, args, kwargs)
    chosen, _ = choose_products(traced, read_rules(rules))
    static = read_scales_for(traced, chosen, scales)
    new = {at: c for at, c in chosen.items() if recipe_of(c.rule) and not c.product.stored}
    recipes = {choice.product.path: choice.layer.recipe for choice in new.values()}
    leaves = {leaf for leaf, path in enumerate(traced.paths) if path in recipes}
    uses: dict[int, list[_Use]] = {}
    for position, (side, view) in follow_weights(traced, leaves).products.items():
        if position in new and new[position].product.path == traced.paths[view.leaf]:
            uses.setdefault(view.leaf, []).append(_Use(new[position].product, side, view))
    layers = {}
    for leaf, own in uses.items():
        path = traced.paths[leaf]
        try:
            layers[leaf] = _layer(traced.arrays[leaf], recipes[path], own, static.get(path, {}))
        except AscendError as error:
            raise AscendError(f"The weight {path!r}: {error}", error.status) from None
    stored = _with_layers(params, layers)
    choose_products(trace(fn, stored, args, kwargs), {})  # Refuses a use that does not fit its k.
    return stored


def _with_layers(params: Params, layers: dict[int, QuantizedLinear]) -> Params:
    """Replaces arrays of params, which are numbered as `trace` numbers them."""
    leaves, structure = jax.tree.flatten(params, is_leaf=is_stored)
    places = [place for place, leaf in enumerate(leaves) if is_array(leaf) or is_stored(leaf)]
    for leaf, layer in layers.items():
        leaves[places[leaf]] = layer
    return cast(Params, jax.tree.unflatten(structure, leaves))


def _layer(
    w: Any, recipe: Recipe, uses: Sequence[_Use], static: dict[str, jax.Array]
) -> QuantizedLinear:
    """Quantizes one leaf for all of its products."""
    if recipe.w is None or recipe.w.rounding == "stochastic":
        raise AscendError(
            "Its recipe has no fixed codes for the weight, as recipe.w is None or stochastic. Give "
            "this path None here, and its rule in quantize_model."
        )
    if not isinstance(w, jax.Array | np.ndarray) or w.dtype.name not in FLOAT_DTYPES:
        raise AscendError(f"It is a {type(w).__name__} of {w.dtype}; pass an array of floats.")
    w = jnp.asarray(w)
    dtype, shape, casts = w.dtype, w.shape, {use.view.casts for use in uses}
    if len(casts) > 1:
        raise AscendError("Its products cast it to different dtypes. Cast it once, outside fn.")
    for cast_dtype in casts.pop():
        w = w.astype(cast_dtype)
    stack, k, n = _axes_of(shape, uses)
    is_plain = stack == tuple(range(len(shape) - 2)) and len(k) == len(n) == 1
    if not is_plain:
        sizes = [shape[axis] for axis in stack] + [math.prod(shape[i] for i in x) for x in (k, n)]
        w = w.transpose(stack + k + n).reshape(sizes)
    quantize_each = functools.partial(
        quantize, quantizer=recipe.w, axis=k[0] - len(shape) if is_plain else -2
    )
    for _ in stack:
        quantize_each = jax.vmap(quantize_each)  # type: ignore[assignment]
    scales: dict[str, Any] = {
        name: _for_each_matrix(x, shape, stack, uses) for name, x in static.items()
    }
    layer = QuantizedLinear(quantize_each(w), recipe, dtype=dtype, **scales)
    if is_plain:
        return layer
    start = min(k + n)
    groups = (tuple(i - len(shape) for i in axes if i >= start) for axes in (stack, k, n))
    return with_layout(layer, WeightLayout(shape[start:], *groups))


def _axes_of(shape: Axes, uses: Sequence[_Use]) -> tuple[Axes, Axes, Axes]:
    """Returns the axes of a leaf that form the stack, k and n, slowest first."""
    k: Axes = ()
    free: list[int] = []
    selected: set[int] = set()
    for product, side, view in uses:
        summed, batch = (axes[side] for axes in tracing.dimension_numbers(product.eqn))
        if product.eqn.primitive.name == tracing.RAGGED_DOT:
            batch += tuple(product.eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions)
        k = k or sources_of(view.axes[axis] for axis in sorted(summed))
        free += sources_of(x for i, x in enumerate(view.axes) if i not in summed + batch)
        selected |= view.gathered | set(sources_of(view.axes[axis] for axis in batch))
    if not k or min(k) < 0:
        raise AscendError("fn does not sum over an axis of this leaf. Give this path None.")
    candidates = [axis for axis in dict.fromkeys(free) if axis not in k and axis >= 0]
    n = [axis for axis in candidates if axis not in selected] or candidates
    n += [axis for axis in range(len(shape))[-2:] if shape[axis] == 1]
    return tuple(axis for axis in range(len(shape)) if axis not in (*k, *n)), k, tuple(n)


def _for_each_matrix(
    values: jax.Array, shape: Axes, stack: Axes, uses: Sequence[_Use]
) -> jax.Array:
    """Rearranges static values, which may be one for each step of some scans, to the stack."""
    if values.size == 1:
        return values.reshape(())
    offsets = sum(np.ix_(*(np.arange(shape[i]) * strides_of(shape)[i] for i in stack)), np.array(0))
    found = set()
    for product, _, view in uses:
        axes = [dict(view.scanned).get(scan) for scan, _ in product.layers]
        in_stack = all(x and x.stride and set(x.sources) <= set(stack) for x in axes)
        found.add(tuple(x.stride for x in axes if x and x.stride) if in_stack else None)
    strides = found.pop()
    if strides is None or found:
        raise AscendError(
            "It has a static scale for each step of a loop, but that loop is not one scan over its "
            "stack. Pass the stack to lax.scan as xs, or give this path one number in scales."
        )
    return values[tuple(offsets // s % size for s, size in zip(strides, values.shape, strict=True))]
