"""Computes one of a model's products as a layer."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ascendjax._src.errors import AscendError
from ascendjax._src.layers.dot_general import Numbers, layer_dot
from ascendjax._src.layers.product import Layer, make_layer
from ascendjax._src.model import equations
from ascendjax._src.model.products import Product
from ascendjax._src.model.rules import RowParallel, Rule, recipe_of
from ascendjax._src.quantization.given_scales import Static


def layer_for(rule: Rule, target: str | None, comm_mode: str | None) -> Layer:
    """The static part of a product under a rule."""
    layer = make_layer(recipe_of(rule), target, comm_mode)
    return layer._replace(simulated_ranks=rule.ranks if isinstance(rule, RowParallel) else None)


def check_reachable(product: Product) -> None:
    """Refuses a product that has a recipe but cannot be replaced."""
    if product.barrier:
        raise AscendError(
            f"The product of {product.path!r} is inside the primitive {product.barrier}, which "
            "cannot be rewritten. Give this path the rule None, or place a layer there by hand."
        )


def multiply(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None = None,
    static: Static | None = None,
) -> jax.Array:
    """What stands in for a product's equation."""
    check_reachable(product)
    try:
        return _dot(product, layer, operands, key, static)
    except AscendError as error:
        raise AscendError(f"The product of {product.path!r}: {error}", error.status) from None


def _dot(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None,
    static: Static | None,
) -> jax.Array:
    result: Any = product.eqn.outvars[0].aval
    numbers, (x, w) = equations.dimension_numbers(product.eqn), operands
    axes = list(range(result.ndim))  # Where each axis of the layer's result belongs.
    if product.weight_is_left:
        numbers, x, w = _swapped(numbers), w, x
        (_, w_k), (_, batch) = numbers
        start, end = len(batch), len(equations.shape_of(product.eqn.invars[0])) - len(w_k)
        axes = axes[:start] + axes[end:] + axes[start:end]
    sharding = None
    on_a_mesh = any(jax.typeof(operand).sharding.mesh.explicit_axes for operand in operands)
    if on_a_mesh and product.eqn.params["out_sharding"] is not None:
        splits = result.sharding.spec
        sharding = result.sharding.update(spec=PartitionSpec(*(splits[axis] for axis in axes)))
    y = layer_dot(layer, numbers, result.dtype, sharding, x, w, key, static)
    return y.transpose([axes.index(axis) for axis in range(result.ndim)])


def _swapped(numbers: Numbers) -> Numbers:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = numbers
    return (rhs_k, lhs_k), (rhs_batch, lhs_batch)
