"""Runs a planned call on one rank: the collective before, the matmul, and the collective after."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from ascendjax._src.formats.decode import refuse_code_gradient
from ascendjax._src.ops import collectives
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.reduce import sum_over_ranks
from ascendjax._src.ops.steps import by_lines, rank_partial
from ascendjax._src.quantization.operand import Operand


@functools.partial(jax.jit, static_argnums=(0, 2))
def run_rank(plan: Plan, stored: Inputs[jax.Array], axis_name: Hashable = None) -> jax.Array:
    """This rank's result."""
    inputs = by_lines(plan, stored)
    if plan.operator.gathers:
        inputs = inputs._replace(x1=_gathered(plan, inputs.x1, axis_name))
    partial = rank_partial(plan, inputs)
    if plan.operator.scatters:
        return sum_over_ranks(partial, plan.output_dtype, plan.rank_sum, axis_name)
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
