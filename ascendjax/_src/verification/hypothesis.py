"""Describes the computation that an output is compared with.

`on_host` copies a call's arrays to NumPy, and `split_into_pieces` splits any operator's call into
plain matrix products. A `Hypothesis` holds one such piece and the arithmetic that the device may
use.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.lru_jit import lru_jit
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.run import apply_steps
from ascendjax._src.ops.terms import Arithmetic, Terms
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import Shape, Tiling
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.intervals import AllowedSums

# Selects rows or columns of an array.
Indexer = np.ndarray | slice


class Piece(NamedTuple):
    """One (m, k) @ (k, n) product, or the sum of one on each rank.

    Attributes:
        inputs: in NumPy, with a leading axis for the ranks that are summed. x1 is (m, k) and x2 is
            (k, n), with one scale for each row or column and k-block. The bias is float32, or
            float64 if it was int32.
        top: its first row, when the results of all ranks are joined along the rows.
        rank: the only rank that holds it, if there is one.
        name: what a finding calls it, or "" if it is the whole output.
        entry: which x2 it uses, where the call has one for each expert, batch entry or rank.
    """

    inputs: Inputs[np.ndarray]
    top: int = 0
    rank: int | None = None
    name: str = ""
    entry: int = 0

    @property
    def rows(self) -> range:
        return range(self.top, self.top + self.inputs.x1.lines)


@dataclasses.dataclass(frozen=True, eq=False)
class Hypothesis:
    """The arithmetic that a correct device uses for one (m, n) piece of its output.

    The diagnosis overrides some methods, to model a faulty device.

    Attributes:
        plan: the planned call.
        inputs: the piece's arrays, in the layout that `Piece` describes.
        allowed: the legal sums over ranks.
        accumulator_bits: the significant bits of a float accumulator.
        output_uncertainty: how far the values read from a file may be from the device's.
    """

    plan: Plan
    inputs: Inputs[np.ndarray]
    allowed: AllowedSums
    accumulator_bits: int = 24
    output_uncertainty: float = 0.0

    @property
    def ranks(self) -> int:
        """How many partials are summed."""
        return len(self.inputs.x1.codes)

    @property
    def rows_per_owner(self) -> int:
        """How many consecutive rows one rank receives, and sums in its own order."""
        return max(
            self.plan.output_shape[0] if self.plan.operator.scatters else self.inputs.x1.lines, 1
        )

    @property
    def scales_in_sum(self) -> bool:
        """Whether the scales are applied inside the sum over k, and not after it."""
        return self.plan.scheme.scales_in_sum

    @property
    def has_int32_accumulator(self) -> bool:
        """Whether the products are summed exactly, as integers."""
        return self.plan.x1.is_integer and self.plan.x2.is_integer and not self.scales_in_sum

    @property
    def bias_in_sum(self) -> bool:
        """Whether the bias is a term of the accumulator, which may be added in any order."""
        is_first = self.plan.steps[:1] == (Step.BIAS,)
        return is_first and (self.plan.adds_integers or not self._converts_before_bias)

    @property
    def _converts_before_bias(self) -> bool:
        return self.has_int32_accumulator

    @property
    def preserves_order(self) -> bool:
        """Whether `finish` never maps a larger value to a smaller one, given positive scales."""
        return True

    @property
    def remaining_plan(self) -> Plan:
        """The plan with only the steps that follow the accumulator."""
        steps = self.plan.steps
        return self.plan._replace(steps=steps[1:] if self.bias_in_sum else steps)

    def finish(
        self, y: np.ndarray, terms: Terms[np.ndarray], arithmetic: Arithmetic[np.ndarray]
    ) -> np.ndarray:
        """Turns float32 accumulators into partials, by applying the remaining steps."""
        return apply_steps(self.remaining_plan, y, terms, arithmetic)

    def finish_int32(self, y: np.ndarray) -> np.ndarray:
        """Turns accumulators into the partials of an int32 output, which has no further step."""
        return y

    def terms(self, rows: Indexer, columns: Indexer) -> Terms[np.ndarray]:
        """Returns the bias, scales and residual that the steps use for these rows and columns."""
        bias, x1_scale, x2_scale = self.inputs.bias, self.inputs.x1.scale, self.inputs.x2.scale
        if bias is not None and not self.bias_in_sum:
            bias = bias.astype(np.float32, copy=False)
        residual = self.inputs.residual
        offsets = self.inputs.x2.zero_point if Step.TO_INT8 in self.plan.steps else None
        return Terms(
            None if bias is None or Step.BIAS not in self.plan.steps else bias[:, None, columns],
            None if x1_scale is None or self.scales_in_sum else x1_scale[:, rows],
            None if x2_scale is None or self.scales_in_sum else x2_scale[:, :, columns],
            None if residual is None else residual[:, rows][:, :, columns],
            None if offsets is None else offsets[:, :, columns],
        )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_plan(self, **changes: Any) -> Self:
        return self.replace(plan=self.plan._replace(**changes))


def on_host(plan: Plan, inputs: Inputs[jax.Array]) -> Inputs[np.ndarray]:
    """Returns a call's arrays in NumPy, in the layout in which they are stored.

    Every array except the groups has one leading axis: for the ranks, the experts or the merged
    batch axes. Its length is 1 if the call has none of these, or if all of them share the operand.
    """
    arrays: Inputs[np.ndarray] = jax.tree.map(np.asarray, inputs)
    if plan.operator.has_ranks:
        return arrays
    if plan.operator.has_experts:
        return arrays._replace(x1=jax.tree.map(lambda x: x[None], arrays.x1))
    batch = plan.batch
    x1, x2, bias, *_ = plan.with_batch_axes(arrays)

    def merged(x: np.ndarray, shared: bool) -> np.ndarray:
        own = x.shape[len(batch) :]
        if shared:
            return x.reshape(1, *own)
        return np.broadcast_to(x, batch + own).reshape(math.prod(batch), *own)

    has_one_weight = all(math.prod(x.shape[: len(batch)]) == 1 for x in jax.tree.leaves((x2, bias)))
    x2, bias = jax.tree.map(lambda x: merged(x, has_one_weight), (x2, bias))
    return Inputs(jax.tree.map(lambda x: merged(x, False), x1), x2, bias)


def canonical_host_inputs(plan: Plan, stored: Inputs[np.ndarray]) -> Inputs[np.ndarray]:
    """Converts the stored arrays to the layout that `Piece` describes, for all entries at once."""
    bias, residual = stored.bias, stored.residual
    if bias is not None:  # float64 holds every int32.
        wide = np.float64 if bias.dtype == np.int32 else np.float32
        bias = bias.astype(wide).reshape(len(bias), plan.n)
    residual = None if residual is None else residual.astype(np.float32)
    x1 = _with_canonical_scales(plan, stored.x1)
    x2 = _with_canonical_scales(plan, stored.x2).k_first()
    return Inputs(x1, x2, bias, residual)


def split_into_pieces(plan: Plan, stored: Inputs[np.ndarray]) -> list[Piece]:
    """Returns the pieces of a call, in the order of their rows. The matrices are not copied."""
    inputs = canonical_host_inputs(plan, stored)
    if plan.operator.gathers:
        return [_gathered_piece(plan, inputs, rank) for rank in range(plan.ranks)]
    if plan.operator.all_reduces:
        ranks = range(plan.ranks)
        return [Piece(inputs, plan.rows_of(rank).start, rank, f"rank {rank}") for rank in ranks]
    if stored.groups is not None:
        return list(_expert_pieces(inputs, stored.groups))
    return list(_batch_pieces(plan, inputs)) if plan.batch else [Piece(inputs)]


def _select_entry(inputs: Inputs[np.ndarray], index: int) -> Inputs[np.ndarray]:
    """Selects one entry of the leading axis, and keeps that axis with length 1."""
    return jax.tree.map(lambda x: x[index : index + 1], inputs)


def _merge_entries_into_rows(x1: Operand[np.ndarray]) -> Operand[np.ndarray]:
    return jax.tree.map(lambda x: x.reshape(1, len(x) * x.shape[1], x.shape[2]), x1)


def _expert_pieces(inputs: Inputs[np.ndarray], groups: np.ndarray) -> Iterator[Piece]:
    """Yields a piece for each group. Rows past the last group are in no piece, and not judged."""
    top = 0
    for expert, size in groups.tolist():
        if size:
            x1 = jax.tree.map(operator.itemgetter(np.s_[:, top : top + size]), inputs.x1)
            own = _select_entry(inputs, expert)._replace(x1=x1)
            yield Piece(own, top, name=f"expert {expert}", entry=expert)
        top += size


def _batch_pieces(plan: Plan, inputs: Inputs[np.ndarray]) -> Iterator[Piece]:
    if len(inputs.x2.codes) == 1:  # With one weight, the batch is only more rows.
        yield Piece(inputs._replace(x1=_merge_entries_into_rows(inputs.x1)))
        return
    for number, index in enumerate(np.ndindex(plan.batch)):
        name = f"batch entry {list(index)}"
        yield Piece(_select_entry(inputs, number), number * plan.m, name=name, entry=number)


def _gathered_piece(plan: Plan, inputs: Inputs[np.ndarray], rank: int) -> Piece:
    """Returns one rank's product of the gathered rows and its own x2."""
    x1 = inputs.x1
    if x1.scale is not None and not plan.gathers_x1_scale:
        x1 = dataclasses.replace(x1, scale=np.broadcast_to(x1.scale[rank], x1.scale.shape))
    own = _select_entry(inputs, rank)._replace(x1=_merge_entries_into_rows(x1))
    return Piece(own, plan.rows_of(rank).start, rank, f"rank {rank}", rank)


def _with_canonical_scales(plan: Plan, x: Operand[np.ndarray]) -> Operand[np.ndarray]:
    """Gives each entry one scale per line and k-block. Only the scales pass through JAX."""
    if x.scale is None or x.tiling is None:
        return x
    layout = x.codes.shape[1:], x.tiling, x.k_axis, plan.scale_block
    fine = _canonical_scales(layout, x.scale, x.zero_point)
    scale, zero_point = jax.tree.map(np.asarray, (fine.scale, fine.zero_point))
    return dataclasses.replace(x, scale=scale, zero_point=zero_point, tiling=fine.tiling)


@lru_jit
def _canonical_scales(
    layout: tuple[Shape, Tiling, int, int | None], scales: jax.Array, zero_points: jax.Array | None
) -> Operand[jax.Array]:
    shape, tiling, k_axis, k_block = layout

    def one_entry(scale: jax.Array, zero_point: jax.Array | None) -> Operand[jax.Array]:
        stored = Operand(jnp.empty(shape, jnp.int8), scale, "int8", tiling, k_axis, zero_point)
        return dataclasses.replace(stored.with_canonical_scales(k_block), codes=jnp.empty(0))

    return jax.vmap(one_entry)(scales, zero_points)
