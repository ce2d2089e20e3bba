"""The plan: a validated, hashable account of what a call computes.

All validation happens while making it, so the arithmetic holds none.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.arguments import is_known
from ascendjax._src.errors import AscendError, warn
from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import E8M0, FORMATS, WIDE_FLOATS
from ascendjax._src.ops import admission
from ascendjax._src.ops.call import Call, Inputs, Keywords, check_types, read_call
from ascendjax._src.ops.operators import Operator
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.schemes import SCHEMES, Scheme, scheme_of
from ascendjax._src.ops.tilings import with_tilings
from ascendjax._src.quantization.operand import Operand, Spec, common_k_block
from ascendjax._src.targets.rows import INVALID_ARGUMENT, TILING_FAILED, OnChip, Step

_INPUT_TYPES = (*WIDE_FLOATS, *(name for name in FORMATS if name != E8M0))
_LONGEST_INT8_SUM = (2**31 - 1) // 128**2


class Plan(NamedTuple):
    """What one rank computes, and what the ranks do with it.

    Attributes:
        call: what was asked.
        x1, x2: one rank's operands, with their tilings.
        scheme: how their scales enter the product.
        steps: from the accumulator to the partial, before its rounding to the output dtype.
        output_dtype: of the partial and the result.
        rank_sum: how the partials are added, if they are.
        sum_on_chip: how the chip's own sum relates to that, as in `SumRule.on_chip`.
        comm_mode: its canonical name, or None for the published formulas.
        zero_bias_only: whether the comm mode takes no bias but zeros.
        gathers_x1_scale: whether x1's scales travel with its rows, if those are gathered.
    """

    call: Call
    x1: Operand[Spec]
    x2: Operand[Spec]
    scheme: Scheme
    steps: tuple[Step, ...]
    output_dtype: np.dtype
    rank_sum: RankSum = RankSum()
    sum_on_chip: OnChip = "unknown"
    comm_mode: str | None = None
    zero_bias_only: bool = False
    gathers_x1_scale: bool = True

    @property
    def operator(self) -> Operator:
        return self.call.operator

    @property
    def target(self) -> str | None:
        return self.call.target

    @property
    def ranks(self) -> int:
        return self.call.ranks

    @property
    def m(self) -> int:
        return self.x1.lines

    @property
    def k(self) -> int:
        return self.x1.k

    @property
    def n(self) -> int:
        return self.x2.lines

    @property
    def k_block(self) -> int:
        """The longest run of k over which no scale changes."""
        return common_k_block(self.x1, self.x2)

    @property
    def output_shape(self) -> tuple[int, int]:
        """The shape of each rank's result."""
        return self.operator.output_rows(self.m, self.ranks), self.n

    def rows_of(self, rank: int) -> slice:
        """Where a rank's result lies when those of all ranks are joined along the rows."""
        rows = self.output_shape[0]
        return slice(rank * rows, (rank + 1) * rows)


def plan_call(
    operator: Operator,
    x1: object,
    x2: object,
    *,
    ranks: int | None = None,
    review: Callable[[Call], Call] | None = None,
    as_held: bool = False,
    **keywords: Unpack[Keywords],
) -> tuple[Plan, Inputs[jax.Array]]:
    """Validates a user's call. This is the one way to a plan, so all give the same warnings.

    Args:
        ranks: their number, where the arrays are one rank's. If None, the arrays of a collective
            operator have a leading rank axis.
        review: sees the call before it is planned, and may refuse it or return another.
        as_held: takes scales as frameworks hold them, even where the chip's operator would not.
    """
    call, inputs = read_call(operator, x1, x2, ranks, keywords, as_held=as_held)
    plan = make_plan(review(call) if review else call)
    if inputs.bias is not None:
        _check_bias(plan, inputs.bias)
    left = dataclasses.replace(inputs.x1, tiling=plan.x1.tiling)
    right = dataclasses.replace(inputs.x2, tiling=plan.x2.tiling)
    if right.scale is not None and right.tiling and right.tiling.scale_type == "word":
        right = dataclasses.replace(right, scale=_checked_words(right.scale))
    return plan, inputs._replace(x1=left, x2=right)


def plan_if_taken(call: Call) -> Plan | None:
    """The plan of a variation on a user's call, or None if that would be refused."""
    try:
        return make_plan(call)
    except AscendError:
        return None


def _checked_words(words: jax.Array) -> jax.Array:
    """Catches plain integers, such as 2, given as scales. As words they are subnormal: zero."""
    if isinstance(words, jax.core.Tracer):
        is_plain = (words > 0) & (words < exact.IMPLICIT_ONE.astype(words.dtype))
        return jnp.where(is_plain, exact.NAN.view(np.int32).astype(words.dtype), words)
    if is_known(words) and np.any((np.asarray(words) > 0) & (np.asarray(words) < 2**23)):
        warn(
            "x2_scale holds small integers, which are read as packed words and so mean 0. "
            "Pass float32 scales, or words from aclnn.pack_scale."
        )
    return words


def _check_bias(plan: Plan, bias: jax.Array) -> None:
    """The checks that a cached plan cannot make: on the bias's values, and a warning each time."""
    if Step.BIAS not in plan.steps:
        warn(
            f"On {plan.target}, the kernel for an int64 x2_scale without x1_scale never adds the "
            "bias, and neither does this model. Pass a float32 x2_scale, or an x1_scale of ones."
        )
    if plan.zero_bias_only and is_known(bias) and np.asarray(bias).astype(np.float32).any():
        raise AscendError(
            f"On {plan.target}, comm_mode {plan.comm_mode!r} takes only a bias of zeros. "
            'Leave it out, or use comm_mode="aiv".'
        )


@functools.lru_cache(maxsize=1024)
def make_plan(call: Call) -> Plan:
    """Validates a call from its shapes and dtypes alone."""
    _check_sizes(call)
    plan = _published_plan(call) if call.target is None else _chip_plan(call)
    if plan.x1.element_type == plan.x2.element_type == "int8" and plan.k_block > _LONGEST_INT8_SUM:
        raise AscendError(
            f"k is {call.k}, but an int32 sum of int8 products can overflow past "
            f"{_LONGEST_INT8_SUM} terms. Split k over more ranks.",
            INVALID_ARGUMENT,
        )
    return plan._replace(steps=steps_with_terms(plan.steps, call.inputs))


def steps_with_terms(steps: tuple[Step, ...], inputs: Inputs[Spec]) -> tuple[Step, ...]:
    """Leaves out each step whose bias or scale is absent."""
    terms = {Step.BIAS: inputs.bias, Step.X1_SCALE: inputs.x1.scale, Step.X2_SCALE: inputs.x2.scale}
    return tuple(step for step in steps if step not in terms or terms[step] is not None)


def _published_plan(call: Call) -> Plan:
    if call.comm_mode is not None:
        raise AscendError(
            f'comm_mode is {call.comm_mode!r}, which needs a chip; pass target="950", say.'
        )
    check_types(call, _INPUT_TYPES, WIDE_FLOATS, WIDE_FLOATS)
    if call.inputs.bias and call.inputs.bias.shape != (call.n,):
        raise AscendError(
            f"bias has shape {call.inputs.bias.shape}; give one value per column, ({call.n},).",
            TILING_FAILED,
        )
    x1, x2, _ = with_tilings(call.inputs, call.group_size)
    scheme = scheme_of(x1.tiling, x2.tiling)
    return Plan(call, x1, x2, scheme, scheme.published_steps, storage_dtype(call.output_type))


def _chip_plan(call: Call) -> Plan:
    mode, signature, inputs = admitted = admission.admit(call)
    rule = admission.sum_rule_of(call, admitted)
    return Plan(
        call,
        inputs.x1,
        inputs.x2,
        SCHEMES[signature.scheme],
        signature.steps,
        storage_dtype(call.output_type),
        RankSum(rule.order, rule.accumulate, rule.from_zero),
        rule.on_chip,
        mode.names[0],
        mode.zero_bias_only,
        signature.gathers_x1_scale,
    )


def check_rows_divide(m: int, ranks: int) -> None:
    """Refuses rows that ReduceScatter cannot share out."""
    if m % ranks:
        raise AscendError(
            f"m is {m}, which is not divisible by the {ranks} ranks that share the rows. "
            f"Pad it with zero rows to {m + -m % ranks}.",
            INVALID_ARGUMENT,
        )


def check_sum_is_made(plan: Plan, order: str | None, accumulate: str | None) -> None:
    """Refuses a description of the sum over ranks, for an operator that has none."""
    if (order or accumulate) and not plan.operator.sums_ranks:
        raise AscendError(
            f"{plan.operator.name} adds nothing over ranks; leave order and accumulate out."
        )


def _check_sizes(call: Call) -> None:
    x1, x2 = call.inputs.x1, call.inputs.x2
    if call.ranks < 1:
        raise AscendError(f"There are {call.ranks} ranks; give their number.", TILING_FAILED)
    if x1.k != x2.k:
        fix = "Quantize x2 along its k: axis=0 if it is stored (k, n)"
        if x2.tiling is None:
            fix = "transpose_x2=True means that x2 is stored (n, k), and False (k, n)"
        raise AscendError(
            f"k differs: x1 {x1.codes.shape} has {x1.k} and x2 {x2.codes.shape} has {x2.k}. {fix}.",
            INVALID_ARGUMENT,
        )
    if call.operator.scatters:
        check_rows_divide(call.m, call.ranks)
