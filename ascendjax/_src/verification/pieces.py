"""Cuts any operator's call into plain matrix products, which is all that the judging knows."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.quantization.blocks import Shape
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import Tiling


class Piece(NamedTuple):
    """One (m, k) @ (k, n) product, or the sum of one on each rank.

    Attributes:
        inputs: in NumPy, with a leading axis for the ranks that are summed. x1 is (m, k) and x2 is
            (k, n), both `by_lines`, and the bias is float32.
        top: its first row, when the results of all ranks are joined along the rows.
        rank: the only rank that holds it, if there is one.
        name: what a finding calls it, or "" if it is the whole output.
    """

    inputs: Inputs[np.ndarray]
    top: int = 0
    rank: int | None = None
    name: str = ""

    @property
    def rows(self) -> range:
        return range(self.top, self.top + self.inputs.x1.lines)


def on_host(plan: Plan, inputs: Inputs[jax.Array]) -> Inputs[np.ndarray]:
    """A call's arrays in NumPy, as they are stored, and always with a leading rank axis."""
    arrays = jax.tree.map(np.asarray, inputs)
    return arrays if plan.operator.has_ranks else jax.tree.map(lambda x: x[None], arrays)


def pieces_of(plan: Plan, stored: Inputs[np.ndarray]) -> list[Piece]:
    """The pieces of a call, in the order of their rows. The matrices are viewed, not copied."""
    bias = None if stored.bias is None else stored.bias.astype(np.float32)
    inputs = Inputs(_by_lines(plan, stored.x1), _by_lines(plan, stored.x2).k_first(), bias)
    if plan.operator.gathers:
        return [_after_gather(plan, inputs, rank) for rank in range(plan.ranks)]
    return [Piece(inputs)]


def _after_gather(plan: Plan, inputs: Inputs[np.ndarray], rank: int) -> Piece:
    x1 = inputs.x1
    if x1.scale is not None and not plan.gathers_x1_scale:
        x1 = dataclasses.replace(x1, scale=np.broadcast_to(x1.scale[rank], x1.scale.shape))
    joined = jax.tree.map(lambda x: x.reshape(1, plan.output_shape[0], x.shape[-1]), x1)
    own = jax.tree.map(lambda x: x[rank : rank + 1], inputs)
    return Piece(own._replace(x1=joined), plan.rows_of(rank).start, rank, f"rank {rank}")


def _by_lines(plan: Plan, x: Operand[np.ndarray]) -> Operand[np.ndarray]:
    """`Operand.by_lines` on every rank. Only the scales go to JAX and back."""
    if x.scale is None or x.tiling is None:
        return x
    k_block = plan.k_block if plan.scheme.scales_in_sum else None
    fine = _scales_by_lines(x.scale, x.codes.shape[1:], x.tiling, x.k_axis, k_block)
    return dataclasses.replace(x, scale=np.asarray(fine.scale), tiling=fine.tiling)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _scales_by_lines(
    scales: jax.Array, shape: Shape, tiling: Tiling, k_axis: int, k_block: int | None
) -> Operand[jax.Array]:
    def one_rank(scale: jax.Array) -> Operand[jax.Array]:
        fine = Operand(jnp.empty(shape, jnp.int8), scale, "int8", tiling, k_axis).by_lines(k_block)
        return dataclasses.replace(fine, codes=jnp.empty(0))

    return jax.vmap(one_rank)(scales)
