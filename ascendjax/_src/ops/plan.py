"""The plan: a validated, hashable account of what a call computes.

All validation happens while making it, so the arithmetic holds none.

What an operator takes and computes with `target=None`: its published formula, for any shape.

The checks that a cached plan cannot make: on values, and warnings that each call repeats.

A value that is traced cannot be refused, so it gives NaN instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from ascendjax._src import exact
from ascendjax._src.arguments import is_known
from ascendjax._src.errors import AscendError, one_of, warn
from ascendjax._src.formats.table import E8M0, FORMATS, WIDE_FLOATS, storage_dtype
from ascendjax._src.ops import admission
from ascendjax._src.ops.call import Call, Inputs, Keywords, check_types, read_call
from ascendjax._src.ops.group_list import read_groups
from ascendjax._src.ops.operators import ALL_REDUCE, MATMUL, RANK_PARTIAL, REDUCE_SCATTER, Operator
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.schemes import (
    PER_CHANNEL,
    PER_TENSOR,
    SCHEMES,
    WEIGHT_ONLY,
    Scheme,
    scheme_of,
)
from ascendjax._src.ops.tilings import with_tilings
from ascendjax._src.quantization.operand import Operand, Spec, common_k_block
from ascendjax._src.quantization.tiling import Shape
from ascendjax._src.targets.rows import INVALID_ARGUMENT, TILING_FAILED, OnChip, Step

_LONGEST_INT8_SUM = (2**31 - 1) // 128**2


class Plan(NamedTuple):
    """What one rank computes, and what the ranks do with it.

    Attributes:
        call: what was asked.
        x1, x2: one rank's operands, with their tilings.
        scheme: how their scales enter the product.
        steps: from the accumulator to the partial, before its rounding to the output dtype.
        output_dtype: of the partial and the result.
        weight_steps: for weight-only calls, from x2's codes to the weights that are multiplied.
        other_steps: those of the chip's other kernels, which are as legal as `steps`.
        saturates_at: the magnitude to which the product with x2's scale is clamped, if it is.
        may_use_digits: whether the chip may run a digit kernel, which `verify` can only bound.
        rank_sum: how the partials are added, if they are.
        sum_on_chip: how the chip's own sum relates to that, as in `SumRule.on_chip`.
        comm_mode: its canonical name, or None for the published formulas.
        zero_bias_only, zero_offset_only: whether the chip takes no bias, or no offset, but zeros.
        gathers_x1_scale: whether x1's scales travel with its rows, if those are gathered.
        stops_at_empty_pair: whether a list of pairs ends at its first empty group.
    """

    call: Call
    x1: Operand[Spec]
    x2: Operand[Spec]
    scheme: Scheme
    steps: tuple[Step, ...]
    output_dtype: np.dtype
    weight_steps: tuple[Step, ...] = ()
    other_steps: tuple[tuple[Step, ...], ...] = ()
    saturates_at: float | None = None
    may_use_digits: bool = False
    rank_sum: RankSum = RankSum()
    sum_on_chip: OnChip = "unknown"
    comm_mode: str | None = None
    zero_bias_only: bool = False
    zero_offset_only: bool = False
    gathers_x1_scale: bool = True
    stops_at_empty_pair: bool = False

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
    def scale_block(self) -> int | None:
        """What `Operand.by_lines` takes: `k_block`, or None if no scale varies along k."""
        varies = any(x.tiling and x.tiling.varies_along_k for x in (self.x1, self.x2))
        return self.k_block if varies else None

    @property
    def adds_integers(self) -> bool:
        """Whether the bias, if any, is added to an int32 accumulator before that is rounded."""
        bias = self.call.inputs.bias
        return self.output_dtype == np.int32 or (bias is not None and bias.type == "int32")

    @property
    def output_shape(self) -> Shape:
        """The shape of each rank's result."""
        return *self.call.batch, self.operator.output_rows(self.m, self.ranks), self.n

    @property
    def output_rows(self) -> int:
        """The rows of each rank's result, with any batch axes merged into them."""
        return math.prod(self.output_shape[:-1])

    def rows_of(self, rank: int) -> slice:
        """Where a rank's result lies when those of all ranks are joined along the rows."""
        return slice(rank * self.output_rows, (rank + 1) * self.output_rows)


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
    call = review(call) if review else call
    try:
        plan = make_plan(call)
    except AscendError as error:
        raise _naming_another_operator(call, error) from None
    inputs = inputs._replace(
        x1=dataclasses.replace(inputs.x1, tiling=plan.x1.tiling),
        x2=dataclasses.replace(inputs.x2, tiling=plan.x2.tiling),
    )
    if call.group_list_type is not None:
        groups = read_groups(
            keywords.get("group_list"),
            call.group_list_type,
            call.experts,
            call.m,
            empty_pairs_last=plan.stops_at_empty_pair,
        )
        inputs = inputs._replace(groups=groups)
    return plan, checked_values(plan, inputs)


def plan_if_taken(call: Call) -> Plan | None:
    """The plan of a variation on a user's call, or None if that would be refused."""
    try:
        return make_plan(call)
    except AscendError:
        return None


def _naming_another_operator(call: Call, error: AscendError) -> AscendError:
    """The refusal of a call, with the operator that does take it, if there is one."""
    others: tuple[Operator, ...] = ()
    if call.operator.sums_ranks:
        others = REDUCE_SCATTER, ALL_REDUCE
    if call.ranks == 1 and not call.operator.has_experts:
        others = MATMUL, RANK_PARTIAL
    for other in others:
        has_arguments = (other.has_batch_axes or not call.batch) and (
            call.inputs.residual is None or "residual" in other.extra_inputs
        )
        if has_arguments and plan_if_taken(call._replace(operator=other, comm_mode=None)):
            where = f" on {call.target}" if call.target else ""
            return AscendError(
                f"{error} The operator {other.name} takes this call{where}.", error.status
            )
    return error


@functools.lru_cache(maxsize=1024)
def make_plan(call: Call) -> Plan:
    """Validates a call from its shapes and dtypes alone."""
    _check_sizes(call)
    plan = _published_plan(call) if call.target is None else _chip_plan(call)
    if plan.x1.is_integer and plan.x2.is_integer and plan.k_block > _LONGEST_INT8_SUM:
        raise AscendError(
            f"k is {call.k}, but an int32 sum of int8 products can overflow past "
            f"{_LONGEST_INT8_SUM} terms. Split k over more ranks.",
            INVALID_ARGUMENT,
        )
    steps = steps_with_terms(plan.steps, call.inputs)
    others = {steps_with_terms(other, call.inputs) for other in plan.other_steps} - {steps}
    weight_steps = steps_with_terms(plan.weight_steps, call.inputs)
    return plan._replace(steps=steps, other_steps=tuple(others), weight_steps=weight_steps)


def steps_with_terms(steps: tuple[Step, ...], inputs: Inputs[Spec]) -> tuple[Step, ...]:
    """Leaves out each step whose bias, scale or offset is absent."""
    terms = {
        Step.BIAS: inputs.bias,
        Step.X1_SCALE: inputs.x1.scale,
        Step.X2_SCALE: inputs.x2.scale,
        Step.OFFSET: inputs.x2.zero_point,
    }
    return tuple(step for step in steps if step not in terms or terms[step] is not None)


def _published_plan(call: Call) -> Plan:
    inputs, scheme, steps = admit_published(call)
    return Plan(
        call,
        inputs.x1,
        inputs.x2,
        scheme,
        steps,
        storage_dtype(call.output_type),
        weight_steps=WEIGHT_STEPS if call.is_weight_only else (),
    )


def _chip_plan(call: Call) -> Plan:
    support, mode, signature, inputs = admitted = admission.admit(call)
    rule = admission.sum_rule_of(call, admitted)
    # The chip chooses one kernel for all groups, by their mean size.
    has_few_rows = call.m <= signature.digit_kernel_rows * max(call.experts, 1)
    output_dtype = storage_dtype(call.output_type)
    return Plan(
        call,
        inputs.x1,
        inputs.x2,
        SCHEMES[signature.scheme],
        signature.steps,
        output_dtype,
        weight_steps=signature.weight_steps,
        other_steps=signature.other_steps,
        saturates_at=float(ml_dtypes.finfo(output_dtype).max) if signature.saturates else None,
        may_use_digits=has_few_rows and (call.experts > 0 or call.k % 32 == call.n % 32 == 0),
        rank_sum=RankSum(rule.order, rule.accumulate, rule.from_zero),
        sum_on_chip=rule.on_chip,
        comm_mode=mode.name,
        zero_bias_only=mode.zero_bias_only,
        zero_offset_only=signature.zero_offset_only,
        gathers_x1_scale=signature.gathers_x1_scale,
        stops_at_empty_pair=support.stops_at_empty_pair,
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
    residual = call.inputs.residual
    if residual is not None:
        types = WIDE_FLOATS if call.target is None else (call.output_type,)
        if call.output_type == "int32":
            raise AscendError("An int32 output takes no residual; leave it out.", INVALID_ARGUMENT)
        if residual.shape != (call.m, call.n) or residual.type not in types:
            raise AscendError(
                f"residual is {residual}; it must be {one_of(types)} of shape {(call.m, call.n)}.",
                INVALID_ARGUMENT,
            )


WEIGHT_STEPS = Step.OFFSET, Step.X2_SCALE
_INPUT_TYPES = (*WIDE_FLOATS, *(name for name in FORMATS if name != E8M0))


def admit_published(call: Call) -> tuple[Inputs[Spec], Scheme, tuple[Step, ...]]:
    """The call's inputs with their tilings, its scheme and its steps."""
    if call.comm_mode is not None:
        raise AscendError(
            f'comm_mode is {call.comm_mode!r}, which needs a chip; pass target="950", say.'
        )
    sums = (*WIDE_FLOATS, "int32") if call.operator.takes_checkpoints else WIDE_FLOATS
    check_types(call, _INPUT_TYPES, sums, sums)
    bias = call.inputs.bias
    if bias and bias.shape not in call.bias_shapes:
        raise AscendError(
            f"bias has shape {bias.shape}; give one value per column, ({call.n},).", TILING_FAILED
        )
    inputs = with_tilings(call, call.group_size)
    scheme = WEIGHT_ONLY if call.is_weight_only else scheme_of(inputs.x1.tiling, inputs.x2.tiling)
    _check_integers(call, scheme)
    return inputs, scheme, _steps(call, scheme)


def _check_integers(call: Call, scheme: Scheme) -> None:
    x1, x2, bias = call.inputs.x1, call.inputs.x2, call.inputs.bias
    sums_integers = x1.is_integer and x2.is_integer and not scheme.scales_in_sum
    for name, given in (("bias", bias and bias.type), ("output_dtype", call.output_type)):
        if given == "int32" and not sums_integers:
            raise AscendError(
                f"{name} is int32, which needs a sum of integers, but x1 is {x1.element_type} and "
                f"x2 is {x2.element_type} in the {scheme.name} scheme. Use a float {name}.",
                INVALID_ARGUMENT,
            )
    if call.output_type == "int32" and bias and bias.type != "int32":
        raise AscendError(
            f"bias is {bias.type}, but an int32 output takes an int32 bias; or use a float "
            "output_dtype, with scales.",
            INVALID_ARGUMENT,
        )


def _steps(call: Call, scheme: Scheme) -> tuple[Step, ...]:
    if call.output_type == "int32":
        return (Step.BIAS,)
    if scheme not in (PER_TENSOR, PER_CHANNEL):
        return scheme.published_steps
    steps = call.operator.published_steps or scheme.published_steps
    if call.inputs.bias and call.inputs.bias.type == "int32":  # It is in the units of the codes.
        return Step.BIAS, *(step for step in steps if step is not Step.BIAS)
    return steps


if TYPE_CHECKING:
    pass


def checked_values(plan: "Plan", inputs: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """The inputs, with NaN for any traced value that would have been refused."""
    x2, bias = inputs.x2, inputs.bias
    if bias is not None and Step.BIAS not in plan.steps:
        warn(
            f"On {plan.target}, the kernel for an int64 x2_scale without x1_scale never adds the "
            "bias, and neither does this model. Pass a float32 x2_scale, or an x1_scale of ones."
        )
    if bias is not None and plan.zero_bias_only:
        bias = _zeros_only(
            bias,
            f"On {plan.target}, comm_mode {plan.comm_mode!r} takes only a bias of zeros. "
            'Leave it out, or use comm_mode="aiv".',
        )
    if x2.zero_point is not None and plan.zero_offset_only:
        zeros = _zeros_only(
            x2.zero_point,
            f"On {plan.target}, {plan.operator.name} takes only offsets of zero with groups along "
            "k. Quantize symmetrically, or per channel.",
        )
        x2 = dataclasses.replace(x2, zero_point=zeros)
    if x2.scale is not None and x2.tiling and x2.tiling.scale_type == "word":
        x2 = dataclasses.replace(x2, scale=_checked_words(x2.scale))
    return inputs._replace(x2=x2, bias=bias)


def _zeros_only(x: jax.Array, refusal: str) -> jax.Array:
    if is_known(x) and np.asarray(x).astype(np.float32).any():
        raise AscendError(refusal)
    return jnp.where(x == 0, x, np.array(np.nan, x.dtype)) if isinstance(x, jax.core.Tracer) else x


def _checked_words(words: jax.Array) -> jax.Array:
    """Catches plain integers, such as 2, given as scales. As words they are subnormal: zero."""
    if not (is_known(words) or isinstance(words, jax.core.Tracer)):
        return words
    values = np.asarray(words) if is_known(words) else words
    is_plain = (values != 0) & (values < exact.IMPLICIT_ONE.astype(values.dtype))
    if values.dtype.kind == "i":
        is_plain &= values > -exact.IMPLICIT_ONE
    if not is_known(words):
        return jnp.where(is_plain, exact.NAN.view(np.int32).astype(words.dtype), words)
    if is_plain.any():
        raise AscendError(
            "x2_scale holds small integers, but integer scales are read as packed words, and "
            "these would mean 0 or NaN. Pass float32 scales, or words from aclnn.pack_scale."
        )
    return words
