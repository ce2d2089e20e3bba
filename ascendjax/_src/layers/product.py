"""The one product behind every layer: the operator's value with the dense product's gradient."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import one_of
from ascendjax._src.gradients import straight_through
from ascendjax._src.kernels.floats import float_dot
from ascendjax._src.layers import backward
from ascendjax._src.layers.factors import Factor, factor
from ascendjax._src.layers.recipe import Recipe, as_recipe
from ascendjax._src.layers.storage import plan_product
from ascendjax._src.ops import reduce
from ascendjax._src.ops.admission import Violation, refusal
from ascendjax._src.ops.call import Inputs, Keywords
from ascendjax._src.ops.operators import MATMUL, RANK_PARTIAL, Operator
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.reduce import sum_over_ranks, sum_to_all_ranks
from ascendjax._src.ops.run import run_rank
from ascendjax._src.quantization.array import QuantizedArray, Static
from ascendjax._src.targets.chips import check_comm_mode_type, get_target


class Layer(NamedTuple):
    """The static part of a product.

    Attributes:
        recipe: what is quantized.
        target, comm_mode: as for the operator.
        operator: the one that gives the value.
        axis_name: the mapped axis of its ranks, if it has any.
        simulated_ranks: how many ranks share k, where the layer maps that axis by itself.
    """

    recipe: Recipe
    target: str | None
    comm_mode: str | None
    operator: Operator
    axis_name: Hashable
    simulated_ranks: int | None = None


def make_layer(
    recipe: Recipe | str,
    target: str | None,
    comm_mode: str | None,
    operator: Operator = MATMUL,
    axis_name: Hashable = None,
) -> Layer:
    """Checks a user's static options."""
    check_comm_mode_type(comm_mode)
    if operator.has_ranks:
        reduce.axis_size(axis_name)
    target = None if target is None else get_target(target).name
    if target is not None and comm_mode is not None and not operator.has_ranks:
        _check_comm_mode_exists(target, comm_mode)
    return Layer(as_recipe(recipe), target, comm_mode, operator, axis_name)


def _check_comm_mode_exists(target: str, comm_mode: str) -> None:
    """On one card a comm mode has no effect, but a misspelt one is still refused."""
    modes = get_target(target).operators[RANK_PARTIAL.name].comm_modes
    if all(comm_mode not in mode.names for mode in modes):
        names = one_of(repr(mode.names[0]) for mode in modes)
        violation = Violation("comm_mode", f"comm_mode cannot be {comm_mode!r}; use {names}.")
        raise refusal(target, RANK_PARTIAL.name, violation)


def product(
    layer: Layer,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    output_dtype: np.dtype,
    key: jax.Array | None = None,
    x_static: Static | None = None,
    w_static: Static | None = None,
) -> jax.Array:
    """`(m, k) @ (k, n)`, rounded to `output_dtype` but held in float32, as is its gradient.

    A QuantizedArray `w` must have its true contracted axis.
    """
    recipe = layer.recipe
    x, w, x_static, w_static = exact.opaque((x, w, x_static, w_static))
    x_key, w_key, *backward_keys = noise_keys(layer, key)
    if layer.operator.moves_rows and layer.target and reduce.axis_size(layer.axis_name) == 1:
        layer = layer._replace(operator=RANK_PARTIAL)  # Nothing is sent, so any chip takes it.
    left = factor("x", x, recipe.x, -1, x_key, x_static, recipe.zero_saturated)
    right = factor("w", w, recipe.w, -2, w_key, w_static, recipe.zero_saturated)
    plan, inputs = _plan(layer, left, right, output_dtype)
    if layer.operator.gathers and not plan.gathers_x1_scale:
        x_static = Static(_scale_of_all_ranks(layer, inputs, x_static))
        left = factor("x", x, recipe.x, -1, x_key, x_static, recipe.zero_saturated)
        plan, inputs = _plan(layer, left, right, output_dtype)
    if layer.simulated_ranks and plan.rank_sum.order is None:
        # This is psum_scatter's order on CPU devices. Under vmap it has another.
        plan = plan._replace(rank_sum=RankSum("ascending", from_zero=True))
    value = exact.widen(run_rank(plan, inputs, layer.axis_name))
    return straight_through(value, _dense(layer, left, right, backward_keys))


def noise_keys(layer: Layer, key: jax.Array | None) -> list[jax.Array | None]:
    """Keys for x, w and the four operands of the backward products, all new on each rank."""
    quantizers = (layer.recipe.x, layer.recipe.w, layer.recipe.grad)
    if key is None or not any(q and q.rounding == "stochastic" for q in quantizers):
        return [None] * 6
    if layer.operator.has_ranks:
        key = jax.random.fold_in(key, lax.axis_index(layer.axis_name))
    return list(jax.random.split(key, 6))


def _scale_of_all_ranks(
    layer: Layer, inputs: Inputs[jax.Array], static: Static | None
) -> jax.Array:
    """The largest of the ranks' scales for x, so NaN or Inf on one rank reaches all of them.

    The chip applies each rank's own scale to the rows of all ranks, so they must agree on one.
    """
    assert inputs.x1.scale is not None
    own = inputs.x1.scale.reshape(1)
    if static is not None:
        own = straight_through(own, exact.widen(jnp.asarray(static.scale)).reshape(1))
    return reduce.all_gather(own, layer.axis_name).max()


def _plan(
    layer: Layer, x: Factor, w: Factor, output_dtype: np.dtype
) -> tuple[Plan, Inputs[jax.Array]]:
    ranks = reduce.axis_size(layer.axis_name) if layer.operator.has_ranks else None
    options: Keywords = {"target": layer.target, "comm_mode": layer.comm_mode}
    return plan_product(layer.operator, x.stored, w.stored, output_dtype, ranks, options)


def _dense(layer: Layer, x: Factor, w: Factor, keys: list[jax.Array | None]) -> jax.Array:
    """The product of the dequantized operands. Only its derivatives are ever computed."""
    if layer.operator.gathers:
        values = reduce.all_gather(x.values, layer.axis_name)
        original = reduce.all_gather(x.original, layer.axis_name)
        # Under vmap a gathered array is one for all ranks. With a replicated w, their cotangents
        # would then be summed before they are quantized.
        x = x._replace(values=reduce.vary(values, layer.axis_name), original=original)
    if layer.recipe.grad is None:
        y = float_dot(x.values, w.values)
    else:
        y = backward.dot_with_quantized_gradients(layer.recipe, x, w, keys)
    if not layer.operator.sums_ranks:
        return y
    add_ranks = sum_over_ranks if layer.operator.scatters else sum_to_all_ranks
    return add_ranks(y, np.dtype(jnp.float32), RankSum(), layer.axis_name)
