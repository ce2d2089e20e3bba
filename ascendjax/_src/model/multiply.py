"""Computes one of a model's products as a layer."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ascendjax._src.errors import AscendError
from ascendjax._src.layers.dot_general import Numbers, layer_dot
from ascendjax._src.layers.product import Layer, make_layer
from ascendjax._src.layers.ragged_dot import layer_ragged_dot
from ascendjax._src.layers.storage import keys_for
from ascendjax._src.model import equations
from ascendjax._src.model.products import Product
from ascendjax._src.model.rules import RowParallel, Rule, recipe_of
from ascendjax._src.quantization.array import Static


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
    if product.eqn.primitive.name == equations.RAGGED_DOT:
        _check_ragged_layout(product)


def multiply(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None = None,
    static: Static | None = None,
) -> jax.Array:
    """What stands in for a product's equation."""
    check_reachable(product)
    compute = _ragged_dot if product.eqn.primitive.name == equations.RAGGED_DOT else _dot
    try:
        return compute(product, layer, operands, key, static)
    except AscendError as error:
        raise AscendError(f"The product of {product.path!r}: {error}", error.status) from None


def activations(product: Product, operands: Sequence[jax.Array]) -> jax.Array:
    """The operand that is x. Rows that no expert of a ragged dot takes are zeros."""
    x = operands[1 if product.weight_is_left else 0]
    if product.eqn.primitive.name != equations.RAGGED_DOT:
        return x
    taken = jnp.sum(operands[2], -1, keepdims=True)[..., None]
    return jnp.where(jax.lax.broadcasted_iota(taken.dtype, x.shape, x.ndim - 2) < taken, x, 0)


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
    if _states_sharding(product, operands):
        splits = result.sharding.spec
        sharding = result.sharding.update(spec=PartitionSpec(*(splits[axis] for axis in axes)))
    y = layer_dot(layer, numbers, result.dtype, sharding, x, w, key, static)
    return y.transpose([axes.index(axis) for axis in range(result.ndim)])


def _swapped(numbers: Numbers) -> Numbers:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = numbers
    return (rhs_k, lhs_k), (rhs_batch, lhs_batch)


def _ragged_dot(
    product: Product,
    layer: Layer,
    operands: Sequence[jax.Array],
    key: jax.Array | None,
    static: Static | None,
) -> jax.Array:
    if layer.simulated_ranks is not None:
        raise AscendError("It is a ragged_dot, which RowParallel cannot split; give it a recipe.")
    result: Any = product.eqn.outvars[0].aval
    x, w, sizes = operands
    (_, w_k), _ = equations.dimension_numbers(product.eqn)
    if w_k == (w.ndim - 1,):
        w = w.swapaxes(-1, -2)

    def run(x: jax.Array, w: jax.Array, sizes: jax.Array, key: jax.Array | None) -> jax.Array:
        if x.ndim == 2:
            return layer_ragged_dot(layer, result.dtype, x, w, sizes, key, static)
        return jax.vmap(run)(x, w, sizes, keys_for(x, key))

    y = run(x, w, jnp.broadcast_to(sizes, w.shape[:-2]), key)
    return jax.sharding.reshard(y, result.sharding) if _states_sharding(product, operands) else y


def _check_ragged_layout(product: Product) -> None:
    """Refuses a `ragged_dot_general` that is not `(..., m, k)` by `(..., experts, k, n)`."""
    params = product.eqn.params
    numbers = params["ragged_dot_dimension_numbers"]
    (x_k, _), (x_batch, w_batch) = equations.dimension_numbers(product.eqn)
    batch = len(x_batch)
    found = (
        [len(equations.shape_of(operand)) for operand in product.eqn.invars[:2]],
        [x_batch, w_batch, x_k],
        [*numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions],
    )
    leading = tuple(range(batch))
    usual = [batch + 2, batch + 3], [leading, leading, (batch + 1,)], [batch, batch]
    if found != usual or product.weight_is_left or params["group_offset"] is not None:
        raise AscendError(
            f"The ragged_dot of {product.path!r} is not rows by a stack of experts' weights, with "
            "no group_offset. Give this path the rule None."
        )


def _states_sharding(product: Product, operands: Sequence[jax.Array]) -> bool:
    """Whether the model asks for a sharding. `describe_model` plans its products on no mesh."""
    on_a_mesh = any(jax.typeof(operand).sharding.mesh.explicit_axes for operand in operands)
    return on_a_mesh and product.eqn.params["out_sharding"] is not None
