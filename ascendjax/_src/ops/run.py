"""Runs a planned call on one rank: the collective before, the matmul, and the collective after."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from ascendjax._src.formats.codecs import refuse_code_gradient
from ascendjax._src.kernels import grouped
from ascendjax._src.ops import collectives
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.reduce import sum_over_ranks, sum_to_all_ranks
from ascendjax._src.ops.steps import by_lines, rank_partial
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import Shape


@functools.partial(jax.jit, static_argnums=(0, 2))
def run_rank(plan: Plan, stored: Inputs[jax.Array], axis_name: Hashable = None) -> jax.Array:
    """This rank's result."""
    if plan.operator.has_experts:
        partial = _by_experts(plan, stored)
    elif plan.call.batch:
        partial = _by_batch(plan, plan.call.with_batch_axes(stored), plan.call.batch)
    else:
        inputs = by_lines(plan, stored)
        if plan.operator.gathers:
            inputs = inputs._replace(x1=_gathered(plan, inputs.x1, axis_name))
        partial = rank_partial(plan, inputs)
    if plan.operator.scatters:
        return sum_over_ranks(partial, plan.output_dtype, plan.rank_sum, axis_name)
    if plan.operator.sums_to_all:
        return sum_to_all_ranks(partial, plan.output_dtype, plan.rank_sum, axis_name)
    return partial.astype(plan.output_dtype)


def _gathered(plan: Plan, x1: Operand[jax.Array], axis_name: Hashable) -> Operand[jax.Array]:
    """The rows of all ranks, in rank order."""
    codes = collectives.all_gather(refuse_code_gradient(x1.codes, x1.element_type), axis_name)
    scale = x1.scale
    if scale is not None and plan.gathers_x1_scale:
        scale = collectives.all_gather(scale, axis_name)
    elif scale is not None:
        scale = jnp.broadcast_to(scale[:1], (len(codes), 1))
    return dataclasses.replace(x1, codes=codes, scale=scale)


def _by_batch(plan: Plan, stored: Inputs[jax.Array], batch: Shape) -> jax.Array:
    """Maps over the batch axes. An array that has length 1 on one is shared, not repeated."""
    if not batch:
        return rank_partial(plan, by_lines(plan, stored))
    axes = jax.tree.map(lambda x: 0 if len(x) == batch[0] else None, stored)
    arrays = jax.tree.map(lambda x: x if len(x) == batch[0] else x[0], stored)
    return jax.vmap(lambda entry: _by_batch(plan, entry, batch[1:]), in_axes=(axes,))(arrays)


def _by_experts(plan: Plan, stored: Inputs[jax.Array]) -> jax.Array:
    assert stored.groups is not None
    if 0 in plan.output_shape:
        return jnp.zeros(plan.output_shape, plan.output_dtype)
    # vmap's axes, in the shape of its argument: x1 is shared, and each expert has the rest.
    each_expert: object = Inputs(None, 0, 0)  # type: ignore[arg-type,type-var]
    arrays = Inputs(stored.x1, stored.x2, stored.bias)
    inputs = jax.vmap(functools.partial(by_lines, plan), (each_expert,), each_expert)(arrays)

    def multiply(
        x1: Operand[jax.Array], expert: tuple[Operand[jax.Array], jax.Array | None]
    ) -> jax.Array:
        return rank_partial(plan, Inputs(x1, *expert))

    experts = inputs.x2.as_bytes(), inputs.bias
    return grouped.product(multiply, inputs.x1.as_bytes(), experts, stored.groups)
