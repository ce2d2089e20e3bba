"""The plan: a validated, hashable account of what a call computes.

All validation happens while making it, so the arithmetic holds none.
"""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import E8M0, FORMATS, WIDE_FLOATS
from ascendjax._src.ops import admission
from ascendjax._src.ops.call import Call, Operands, check_types, describe
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.scaling import Side, read_scales
from ascendjax._src.targets import INVALID_ARGUMENT, TILING_FAILED, OnChip, Step, get_target

_INPUT_TYPES = (*WIDE_FLOATS, *(name for name in FORMATS if name != E8M0))
_LONGEST_INT8_SUM = (2**31 - 1) // 128**2


class Plan(NamedTuple):
    """What one rank computes, and how the ranks are summed.

    Attributes:
        scheme: "unquantized", "tensor", "channel", "block" or "mx".
        m, k, n: one rank's sizes.
        x1, x2: how each matrix is scaled.
        transpose_x2: whether x2 is stored (n, k).
        steps: from the accumulator to the partial, before its rounding to the output dtype.
        output_dtype: of the partial and the result.
        ranks: their number, or None for one rank's partial alone.
        rank_sum: how they are added.
        sum_on_chip: how the chip's own sum relates to that, as in `SumRule.on_chip`.
        zero_bias_only: whether the comm mode takes no bias but zeros.
        target, comm_mode: their canonical names, or None for the published formulas.
    """

    scheme: str
    m: int
    k: int
    n: int
    x1: Side
    x2: Side
    transpose_x2: bool
    steps: tuple[Step, ...]
    output_dtype: np.dtype
    ranks: int | None
    rank_sum: RankSum
    sum_on_chip: OnChip
    zero_bias_only: bool
    target: str | None
    comm_mode: str | None

    @property
    def k_block(self) -> int:
        """The longest run of k over which neither side's scale changes."""
        widths = [side.block[1] for side in (self.x1, self.x2) if side.block[1] < self.k]
        return math.gcd(*widths) or max(self.k, 1)


def plan_call(given: Operands, **options: Any) -> tuple[Plan, Operands]:
    """Validates a user's call. `options` are those of `describe`."""
    call, arrays = describe(given, **options)
    plan = make_plan(call)
    check_bias(plan, arrays.bias, stacklevel=4)
    if plan.x2.word and _known(arrays.x2_scale):
        _warn_of_plain_integers(np.asarray(arrays.x2_scale))
    return plan, arrays


def _known(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct)


def _warn_of_plain_integers(words: np.ndarray) -> None:
    if ((words > 0) & (words < 2**23)).any():  # As float32 patterns, these are subnormal.
        warnings.warn(
            "x2_scale holds small integers, which are read as packed words and so mean 0. "
            "Pass float32 scales, or words from aclnn.pack_scale.",
            stacklevel=4,
        )


def check_bias(plan: Plan, bias: Any, *, stacklevel: int) -> None:
    """The checks on a bias that a cached plan cannot make: its values, and a warning each time."""
    if bias is None:
        return
    if Step.BIAS not in plan.steps:
        warnings.warn(
            f"On {plan.target}, the kernel for an int64 x2_scale without x1_scale never adds the "
            "bias, and neither does this model. Pass a float32 x2_scale, or an x1_scale of ones.",
            stacklevel=stacklevel,
        )
    if plan.zero_bias_only and _known(bias) and np.asarray(bias).astype(np.float32).any():
        raise AscendError(
            f"On {plan.target}, comm_mode {plan.comm_mode!r} takes only a bias of zeros. "
            'Leave it out, or use comm_mode="aiv".'
        )


@functools.lru_cache(maxsize=1024)
def make_plan(call: Call) -> Plan:
    """Validates a call from its shapes and dtypes alone."""
    _check_sizes(call)
    steps: tuple[Step, ...]
    sum_on_chip: OnChip
    if call.target is None:
        _check_published(call)
        scheme, x1, x2 = read_scales(call, call.group_size)
        steps = (Step.BIAS, Step.SCALES) if scheme in ("tensor", "channel") else (Step.BIAS,)
        rank_sum, sum_on_chip, zero_bias_only, comm_mode = RankSum(), "unknown", False, None
    else:
        chip = get_target(call.target)
        admission.check_types_and_k(call, chip)
        mode, signature, x1, x2 = admitted = admission.admit(call, chip)
        scheme, steps = signature.scheme, signature.steps
        rule = admission.sum_rule_of(call, admitted)
        rank_sum, sum_on_chip = RankSum(rule.order, rule.accumulate, rule.from_zero), rule.on_chip
        zero_bias_only, comm_mode = mode.zero_bias_only, mode.names[0]
    absent = {
        Step.BIAS: call.bias is None,
        Step.X1_SCALE: call.x1_scale is None,
        Step.X2_SCALE: call.x2_scale is None,
    }
    plan = Plan(
        scheme,
        call.m,
        call.k,
        call.n,
        x1,
        x2,
        call.transpose_x2,
        tuple(step for step in steps if not absent.get(step)),
        storage_dtype(call.output_type),
        call.ranks,
        rank_sum,
        sum_on_chip,
        zero_bias_only,
        call.target,
        comm_mode,
    )
    if x1.type == x2.type == "int8" and plan.k_block > _LONGEST_INT8_SUM:
        raise AscendError(
            f"k is {call.k}, but an int32 sum of int8 products can overflow past "
            f"{_LONGEST_INT8_SUM} terms. Split k over more ranks.",
            INVALID_ARGUMENT,
        )
    return plan


def check_rows_divide(m: int, ranks: int) -> None:
    """Refuses rows that ReduceScatter cannot share out."""
    if m % ranks:
        raise AscendError(
            f"m is {m}, which is not divisible by the {ranks} ranks that share the rows. "
            f"Pad it with zero rows to {m + -m % ranks}.",
            INVALID_ARGUMENT,
        )


def _check_sizes(call: Call) -> None:
    k = call.x2.shape[1 if call.transpose_x2 else 0]
    if k != call.k:
        if call.x2_granularity is None:
            fix = "transpose_x2=True means that x2 is stored (n, k), and False (k, n)"
        else:
            fix = "Quantize x2 along its k: axis=0 if it is stored (k, n)"
        raise AscendError(
            f"k differs: x1 {call.x1.shape} has {call.k} and x2 {call.x2.shape} has {k}. {fix}.",
            INVALID_ARGUMENT,
        )
    if call.ranks is not None and not call.gather:
        check_rows_divide(call.m, call.ranks)


def _check_published(call: Call) -> None:
    if call.comm_mode is not None:
        raise AscendError(
            f'comm_mode is {call.comm_mode!r}, which needs a chip; pass target="950", say.'
        )
    check_types(call, _INPUT_TYPES, WIDE_FLOATS, WIDE_FLOATS)
    if call.bias and call.bias.shape != (call.n,):
        raise AscendError(
            f"bias has shape {call.bias.shape}; give one value per column, ({call.n},).",
            TILING_FAILED,
        )
