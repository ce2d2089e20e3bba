"""What an output is judged against: a plan, its operands in NumPy, and perhaps a supposed fault.

Cuts any operator's call into plain matrix products, which is all that the judging knows.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.run import Terms
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import Shape, Tiling
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.intervals import Allowed, Epilogue

Lines = np.ndarray | slice
Side = Literal["x1", "x2"]


class Part(NamedTuple):
    """The products of one rank, or of all if `rank` is None, with k from `start` up to `stop`."""

    rank: int | None
    start: int
    stop: int

    @property
    def ranks(self) -> slice:
        return slice(None) if self.rank is None else slice(self.rank, self.rank + 1)


class Detour(NamedTuple):
    """A function of each partial, before those of the plan's steps whose numbers are `places`.

    The place after the last step precedes the rounding to the output dtype. With no places, the
    function takes the place of the cut to 19 bits in a product of scales.
    """

    places: tuple[int, ...]
    function: Callable[[np.ndarray], np.ndarray]


class Hypothesis(NamedTuple):
    """The arithmetic that a device is held to, for one (m, n) piece of its output.

    Attributes:
        plan: the call.
        inputs: the piece's, as `pieces.Piece` describes them.
        allowed: the legal rank sums.
        accumulator_bits: the significant bits of a float accumulator.
        output_uncertainty: how far the values read from a file may be from the device's.
        part, factor: a supposed fault, in which these products count `factor` times.
        detour: a supposed fault between the steps.
        epilogue: a supposed fault that follows the sum over ranks.
        has_fractions: whether a supposed fault has made integer codes other than whole numbers.
    """

    plan: Plan
    inputs: Inputs[np.ndarray]
    allowed: Allowed
    accumulator_bits: int = 24
    output_uncertainty: float = 0.0
    part: Part | None = None
    factor: float = 1.0
    detour: Detour | None = None
    epilogue: Epilogue | None = None
    has_fractions: bool = False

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
        return self.plan.scheme.scales_in_sum

    @property
    def integer(self) -> bool:
        """Whether the accumulator is an int32."""
        has_integers = self.plan.x1.is_integer and self.plan.x2.is_integer
        return has_integers and not self.scales_in_sum and not self.has_fractions

    @property
    def bias_in_sum(self) -> bool:
        """Whether the bias is one more term of the accumulator, at any place in its order."""
        is_first = self.plan.steps[:1] == (Step.BIAS,)
        is_apart = self.integer or (self.detour is not None and 0 in self.detour.places)
        return is_first and (self.plan.adds_integers or not is_apart)

    @property
    def after_sum(self) -> Plan:
        """The plan with only those steps that follow the accumulator."""
        return self.plan._replace(steps=self.plan.steps[self.bias_in_sum :])

    def terms(self, rows: Lines, columns: Lines) -> Terms[np.ndarray]:
        """The bias and the scales that the steps use for these rows and columns, and no others."""
        bias, x1_scale, x2_scale = self.inputs.bias, self.inputs.x1.scale, self.inputs.x2.scale
        if bias is not None and not self.bias_in_sum:
            bias = bias.astype(np.float32, copy=False)
        residual = self.inputs.residual
        return Terms(
            None if bias is None or Step.BIAS not in self.plan.steps else bias[:, None, columns],
            None if x1_scale is None or self.scales_in_sum else x1_scale[:, rows],
            None if x2_scale is None or self.scales_in_sum else x2_scale[:, :, columns],
            None if residual is None else residual[:, rows][:, :, columns],
        )

    def with_plan(self, **changes: object) -> "Hypothesis":
        return self._replace(plan=self.plan._replace(**changes))  # type: ignore[arg-type]

    def with_bias(self, bias: np.ndarray) -> "Hypothesis":
        return self._replace(inputs=self.inputs._replace(bias=bias))

    def with_operand(self, side: Side, **changes: object) -> "Hypothesis":
        operand = dataclasses.replace(getattr(self.inputs, side), **changes)
        return self._replace(inputs=self.inputs._replace(**{side: operand}))


class Piece(NamedTuple):
    """One (m, k) @ (k, n) product, or the sum of one on each rank.

    Attributes:
        inputs: in NumPy, with a leading axis for the ranks that are summed. x1 is (m, k) and x2 is
            (k, n), both canonical, and the bias is float32, or float64 if it was int32.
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


def on_host(plan: Plan, inputs: Inputs[jax.Array]) -> Inputs[np.ndarray]:
    """A call's arrays in NumPy, as they are stored.

    Each but the groups has one leading axis: for the ranks, the experts or the merged batch axes.
    It has length 1 where there are none, and for an operand that all of them share.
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
    """Every entry of the stored arrays, in the layout of a piece's."""
    bias, residual = stored.bias, stored.residual
    if bias is not None:  # float64 holds every int32.
        wide = np.float64 if bias.dtype == np.int32 else np.float32
        bias = bias.astype(wide).reshape(len(bias), plan.n)
    residual = None if residual is None else residual.astype(np.float32)
    x1, x2 = (
        _with_canonical_scales(plan, stored.x1),
        _with_canonical_scales(plan, stored.x2).k_first(),
    )
    return Inputs(x1, x2, bias, residual)


def pieces_of(plan: Plan, stored: Inputs[np.ndarray]) -> list[Piece]:
    """The pieces of a call, in the order of their rows. The matrices are viewed, not copied."""
    inputs = canonical_host_inputs(plan, stored)
    if plan.operator.gathers:
        return [_after_gather(plan, inputs, rank) for rank in range(plan.ranks)]
    if plan.operator.all_reduces:
        ranks = range(plan.ranks)
        return [Piece(inputs, plan.rows_of(rank).start, rank, f"rank {rank}") for rank in ranks]
    if stored.groups is not None:
        return list(_by_experts(inputs, stored.groups))
    return list(_by_batch(plan, inputs)) if plan.batch else [Piece(inputs)]


def _entry(inputs: Inputs[np.ndarray], index: int) -> Inputs[np.ndarray]:
    """One entry of the leading axis, which stays with length 1."""
    return jax.tree.map(lambda x: x[index : index + 1], inputs)


def _joined_rows(x1: Operand[np.ndarray]) -> Operand[np.ndarray]:
    return jax.tree.map(lambda x: x.reshape(1, len(x) * x.shape[1], x.shape[2]), x1)


def _by_experts(inputs: Inputs[np.ndarray], groups: np.ndarray) -> Iterator[Piece]:
    """Rows past the last group are in no piece, so they are not judged."""
    top = 0
    for expert, size in groups.tolist():
        if size:
            x1 = jax.tree.map(operator.itemgetter(np.s_[:, top : top + size]), inputs.x1)
            own = _entry(inputs, expert)._replace(x1=x1)
            yield Piece(own, top, name=f"expert {expert}", entry=expert)
        top += size


def _by_batch(plan: Plan, inputs: Inputs[np.ndarray]) -> Iterator[Piece]:
    if len(inputs.x2.codes) == 1:  # With one weight, the batch is only more rows.
        yield Piece(inputs._replace(x1=_joined_rows(inputs.x1)))
        return
    for number, index in enumerate(np.ndindex(plan.batch)):
        name = f"batch entry {list(index)}"
        yield Piece(_entry(inputs, number), number * plan.m, name=name, entry=number)


def _after_gather(plan: Plan, inputs: Inputs[np.ndarray], rank: int) -> Piece:
    x1 = inputs.x1
    if x1.scale is not None and not plan.gathers_x1_scale:
        x1 = dataclasses.replace(x1, scale=np.broadcast_to(x1.scale[rank], x1.scale.shape))
    own = _entry(inputs, rank)._replace(x1=_joined_rows(x1))
    return Piece(own, plan.rows_of(rank).start, rank, f"rank {rank}", rank)


def _with_canonical_scales(plan: Plan, x: Operand[np.ndarray]) -> Operand[np.ndarray]:
    """`Operand.with_canonical_scales` on every rank. Only the scales go to JAX and back."""
    if x.scale is None or x.tiling is None:
        return x
    layout = x.codes.shape[1:], x.tiling, x.k_axis, plan.scale_block
    fine = _canonical_scales(x.scale, x.zero_point, *layout)
    scale, zero_point = jax.tree.map(np.asarray, (fine.scale, fine.zero_point))
    return dataclasses.replace(x, scale=scale, zero_point=zero_point, tiling=fine.tiling)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _canonical_scales(
    scales: jax.Array,
    zero_points: jax.Array | None,
    shape: Shape,
    tiling: Tiling,
    k_axis: int,
    k_block: int | None,
) -> Operand[jax.Array]:
    def one_entry(scale: jax.Array, zero_point: jax.Array | None) -> Operand[jax.Array]:
        stored = Operand(jnp.empty(shape, jnp.int8), scale, "int8", tiling, k_axis, zero_point)
        return dataclasses.replace(stored.with_canonical_scales(k_block), codes=jnp.empty(0))

    return jax.vmap(one_entry)(scales, zero_points)
