"""Validates a call and returns its `Plan`, a hashable description of what the call computes.

`plan_call` is the entry point. All validation happens here, so the arithmetic needs none. The
cached `make_plan` checks shapes and dtypes: against a chip's tables, or without a target against
the published formula. `ops.values` then checks the values, on every call.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Unpack, cast

import jax
import ml_dtypes
import numpy as np

from ascendjax._src.arguments import AnyArray
from ascendjax._src.errors import AscendError, NotModelledError, one_of
from ascendjax._src.formats.table import E8M0, FORMATS, WIDE_FLOATS, storage_dtype
from ascendjax._src.ops import admission, values
from ascendjax._src.ops.call import Arguments, Call, Inputs, Keywords, MatrixArgument
from ascendjax._src.ops.group_list import GroupListName, read_groups
from ascendjax._src.ops.operators import ALL_REDUCE, MATMUL, QUANT_MATMUL, REDUCE_SCATTER, Operator
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.ops.read import read_call
from ascendjax._src.ops.scale_layouts import infer_tilings
from ascendjax._src.ops.schemes import (
    INT4,
    PER_CHANNEL,
    PER_TENSOR,
    SCHEMES,
    WEIGHT_ONLY,
    Scheme,
    scheme_of,
)
from ascendjax._src.quantization.operand import Operand, Spec, common_k_block
from ascendjax._src.quantization.tiling import Shape
from ascendjax._src.targets.chips import TARGETS
from ascendjax._src.targets.schema import (
    INVALID_ARGUMENT,
    TILING_FAILED,
    CommMode,
    Int4Kernel,
    Signature,
    Step,
    SumRule,
    Support,
)

IGNORED_BIAS = "the kernel for an int64 x2_scale without x1_scale never adds the bias"
_PUBLISHED_WEIGHT_STEPS = Step.OFFSET, Step.X2_SCALE
_INPUT_TYPES = (*WIDE_FLOATS, *(name for name in FORMATS if name != E8M0))
_FLOAT32_GROUP = 256  # The only group length that `Int4Kernel.DIGITS_FLOAT32` is chosen for.


class Plan(NamedTuple):
    """A validated call: what one rank computes, and how the ranks combine their results.

    Attributes:
        operator, target, ranks, batch, experts, group_list_type: as in `Call`.
        inputs: the shapes, types and tilings of one product's arrays.
        output_dtype: the dtype of the partial and of the result.
        scheme: how the scales enter the product.
        steps: the operations from the accumulator to the partial, before the final rounding.
        weight_steps: in a weight-only call, the operations that dequantize x2.
        int4_kernel: the kernel of the int4 scheme.
        saturates_at: the magnitude to which the product with x2's scale is clamped, or None.
        may_use_digit_kernel: whether the chip may run a digit kernel. `verify` can only bound the
            result of that kernel.
        rank_sum: how the partials are added, if the operator adds them.
        support, mode, signature, sum_rule: the entries of the chip's tables that apply to the call.
            They are None without a target.
    """

    operator: Operator
    target: str | None
    ranks: int
    batch: Shape
    experts: int
    group_list_type: GroupListName | None
    inputs: Inputs[Spec]
    output_dtype: np.dtype
    scheme: Scheme
    steps: tuple[Step, ...]
    weight_steps: tuple[Step, ...]
    int4_kernel: Int4Kernel | None = None
    saturates_at: float | None = None
    may_use_digit_kernel: bool = False
    rank_sum: RankSum = RankSum()
    support: Support | None = None
    mode: CommMode | None = None
    signature: Signature | None = None
    sum_rule: SumRule | None = None

    @property
    def x1(self) -> Operand[Spec]:
        return self.inputs.x1

    @property
    def x2(self) -> Operand[Spec]:
        return self.inputs.x2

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
        """The length of the longest stretch of k in which no scale changes."""
        return common_k_block(self.x1, self.x2)

    @property
    def scale_block(self) -> int | None:
        """The block of canonical scales: `k_block`, or None if no scale varies along k."""
        varies = any(x.tiling and x.tiling.varies_along_k for x in (self.x1, self.x2))
        return self.k_block if varies else None

    @property
    def adds_integers(self) -> bool:
        """Whether the accumulator is an int32 to which any bias is added before rounding."""
        bias = self.inputs.bias
        return self.output_dtype.kind == "i" or (bias is not None and bias.type == "int32")

    @property
    def has_integer_pipeline(self) -> bool:
        """Whether the kernel is one for int8 output or of the int4 scheme, which fix every bit."""
        return self.output_dtype == np.int8 or self.int4_kernel is not None

    @property
    def output_shape(self) -> Shape:
        """The shape of each rank's result."""
        return *self.batch, self.operator.output_rows(self.m, self.ranks), self.n

    @property
    def output_rows(self) -> int:
        """The number of rows in each rank's result, with any batch axes merged into them."""
        return math.prod(self.output_shape[:-1])

    @property
    def comm_mode(self) -> str | None:
        """The canonical name of the comm mode, or None if there is no comm mode."""
        return self.mode.name if self.mode else None

    @property
    def gathers_x1_scale(self) -> bool:
        """Whether an AllGather sends x1's scales together with its rows."""
        return self.signature is None or self.signature.gathers_x1_scale

    @property
    def ignores_bias(self) -> bool:
        """Whether the call has a bias that the chip's kernel accepts but never adds."""
        if self.signature is None or self.inputs.bias is None or self.int4_kernel:
            return False
        return Step.BIAS not in self.signature.steps

    @property
    def other_steps(self) -> tuple[tuple[Step, ...], ...]:
        """The steps of the chip's other kernels for this call. Their results are legal too."""
        if self.signature is None:
            return ()
        usual = applicable_steps(self.signature.steps, self.inputs)
        others = (applicable_steps(steps, self.inputs) for steps in self.signature.other_steps)
        return tuple(steps for steps in dict.fromkeys(others) if steps != usual)

    @property
    def other_int4_kernels(self) -> tuple[Int4Kernel, ...]:
        """The kernels that a tuning hint may select for this call. Their results are legal too."""
        kernels = self.signature.int4_kernels[1:] if self.signature else ()
        has_such_groups = self.k > self.k_block == _FLOAT32_GROUP
        return tuple(x for x in kernels if has_such_groups or x is not Int4Kernel.DIGITS_FLOAT32)

    def with_batch_axes(self, inputs: Inputs[AnyArray]) -> Inputs[AnyArray]:
        """Gives every array all the batch axes, with length 1 for those that it lacks."""

        def add_axes(x: AnyArray, spec: Spec) -> AnyArray:
            missing = len(self.batch) + len(spec.shape) - x.ndim
            return x.reshape((1,) * missing + x.shape)

        return cast(Inputs[AnyArray], jax.tree.map(add_axes, inputs, self.inputs))

    def rows_of(self, rank: int) -> slice:
        """Returns the rows of one rank's result when all results are joined along the rows."""
        return slice(rank * self.output_rows, (rank + 1) * self.output_rows)


def plan_call(
    operator: Operator,
    x1: object,
    x2: object,
    *,
    ranks: int | None = None,
    adjust_call: Callable[[Call], Call] | None = None,
    normalize_scales: bool = False,
    **keywords: Unpack[Keywords],
) -> tuple[Plan, Inputs[jax.Array]]:
    """Validates a user's call, and returns its plan and its arrays.

    The operators, the layers, `aclnn`, `verify` and the commands all plan through this function.

    Args:
        ranks: the number of ranks, if the arrays are those of one rank. If it is None, the arrays
            of a collective operator have a leading rank axis.
        adjust_call: receives the call before it is planned, and may refuse it or return another.
        normalize_scales: accepts scales as frameworks store them, even where the chip would not.
            Without a target they are always accepted.
    """
    call, arguments = read_call(
        operator, x1, x2, ranks, keywords, normalize_scales=normalize_scales
    )
    call = adjust_call(call) if adjust_call else call
    try:
        plan = make_plan(call)
    except NotModelledError:
        raise
    except AscendError as error:
        raise AscendError(f"{error}{_advice(call)}", error.status) from None
    inputs = arguments.with_tilings(plan.x1.tiling, plan.x2.tiling)
    has_values = not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(inputs))
    if plan.group_list_type is not None:
        if has_values:
            _refuse_misread_groups(call, plan)
        groups = read_groups(
            keywords.get("group_list"),
            plan.group_list_type,
            call.experts,
            call.m,
            empty_pairs_last=plan.support is not None and plan.support.stops_at_empty_pair,
        )
        inputs = inputs._replace(groups=groups)
    inputs = values.check(inputs, plan.target, plan.mode)
    if not has_values:
        return plan, inputs
    return _as_the_kernel_reads(call, plan, inputs)


@functools.lru_cache(maxsize=1024)
def make_plan(call: Call) -> Plan:
    """Validates a call from its shapes and dtypes alone, and returns its plan."""
    _check_sizes(call)
    plan = _published_plan(call) if call.target is None else _chip_plan(call)
    _check_sum_fits_int32(plan)
    return plan


def try_plan(call: Call) -> Plan | None:
    """Returns the plan of a call, or None if it is refused. A NotModelledError is no refusal."""
    try:
        return make_plan(call)
    except NotModelledError:
        raise
    except AscendError:
        return None


def try_plan_on(plan: Plan, target: str | None, comm_mode: str | None) -> Plan | None:
    """Returns the plan of the same product on another target, or None if there is none."""
    x1, x2 = (
        MatrixArgument(x.codes, x.scale, x.element_type, x.k_axis, x.zero_point, x.tiling)
        for x in (plan.x1, plan.x2)
    )
    call = Call(
        plan.operator,
        Arguments(x1, x2, plan.inputs.bias, plan.inputs.residual),
        group_size=None,  # The tilings hold the block sizes.
        output_type=plan.output_dtype.name,
        target=target,
        comm_mode=comm_mode,
        ranks=plan.ranks,
        batch=plan.batch,
        experts=plan.experts,
        group_list_type=plan.group_list_type,
    )
    return _modelled_plan(call)


def applicable_steps(steps: tuple[Step, ...], inputs: Inputs[Spec]) -> tuple[Step, ...]:
    """Returns the steps without those whose bias, scale or offset is absent."""
    terms = {
        Step.BIAS: inputs.bias,
        Step.X1_SCALE: inputs.x1.scale,
        Step.X2_SCALE: inputs.x2.scale,
        Step.OFFSET: inputs.x2.zero_point,
    }
    return tuple(step for step in steps if step not in terms or terms[step] is not None)


def check_rows_divide(m: int, ranks: int) -> None:
    """Refuses a number of rows that ReduceScatter cannot divide among the ranks."""
    if m % ranks:
        raise AscendError(
            f"m is {m}, which is not divisible by the {ranks} ranks that share the rows. "
            f"Pad it with zero rows to {m + -m % ranks}.",
            INVALID_ARGUMENT,
        )


def check_sum_options(plan: Plan, order: str | None, accumulate: str | None) -> None:
    """Refuses `order` and `accumulate` for an operator that has no sum over ranks."""
    if (order or accumulate) and not plan.operator.sums_ranks:
        raise AscendError(
            f"{plan.operator.name} adds nothing over ranks; leave order and accumulate out."
        )


def _refuse_misread_groups(call: Call, plan: Plan) -> None:
    """Refuses a grouped call that the chip accepts, but may not read as the user means it."""
    if plan.group_list_type != call.group_list_type:
        raise AscendError(
            f"On {plan.target}, integer W4A8 reads group_list as sizes, although group_list_type "
            f'is {call.group_list_type!r}. Pass the sizes of the groups, with "sizes". For the '
            'result that the chip gives, pass this list unchanged, with "sizes".'
        )
    if call.m == call.experts and "x1_scale" in dict(call.leading_axes):
        raise AscendError(
            f"There are {call.m} rows and {call.m} experts, so an x1_scale of ({call.m}, 1) could "
            f"be for either. If it has one scale for each row, pass shape ({call.m},). The 950 "
            "reads it as one for each expert: for that, repeat each scale for its expert's rows, "
            f"and pass shape ({call.m},)."
        )


def _as_the_kernel_reads(
    call: Call, plan: Plan, inputs: Inputs[jax.Array]
) -> tuple[Plan, Inputs[jax.Array]]:
    """Converts the arguments that a kernel reads in a way of its own."""
    x1, x2 = plan.x1, plan.x2
    if call.has_x1_scale_per_expert:
        inputs = values.with_x1_scale_per_row(inputs)
        x1 = dataclasses.replace(x1, scale=Spec((call.m,), "float32"), tiling=inputs.x1.tiling)
    if plan.output_dtype == np.int8 and x2.scale:
        inputs = inputs._replace(x2=values.with_offsets_of_words(inputs.x2))
        x2 = dataclasses.replace(x2, zero_point=Spec(x2.scale.shape, "float32"))
    if plan.int4_kernel and x2.scale:
        inputs = inputs._replace(x2=values.with_whole_scales(inputs.x2))
        x2 = dataclasses.replace(x2, scale=Spec(x2.scale.shape, "float32"), tiling=inputs.x2.tiling)
    if inputs.bias is not None and plan.signature and plan.signature.bias_shift:
        inputs = inputs._replace(bias=values.shift_and_back(inputs.bias, plan.signature.bias_shift))
    return plan._replace(inputs=plan.inputs._replace(x1=x1, x2=x2)), inputs


def _modelled_plan(call: Call) -> Plan | None:
    """Returns the plan of a call, or None if it is refused or not modelled."""
    with contextlib.suppress(NotModelledError):
        return try_plan(call)
    return None


def _advice(call: Call) -> str:
    """Returns sentences on what else takes a refused call: another operator, or another chip."""
    if call.comm_mode is not None and _modelled_plan(call._replace(comm_mode=None)):
        return ""  # Only the comm mode is wrong.
    others: tuple[Operator, ...] = ()
    if call.operator.sums_ranks:
        others = REDUCE_SCATTER, ALL_REDUCE
    if call.ranks == 1 and not call.operator.has_experts:
        others = MATMUL, QUANT_MATMUL
    for other in others:
        if call.batch and not other.has_batch_axes:
            continue
        if call.arguments.residual is not None and "residual" not in other.extra_inputs:
            continue
        if _modelled_plan(call._replace(operator=other, comm_mode=None)):
            where = f" on {call.target}" if call.target else ""
            return f" The operator {other.name} takes this call{where}."
    if call.target is None:
        return ""
    if chips := [repr(name) for name in TARGETS if _modelled_plan(call._replace(target=name))]:
        return f" The target {one_of(chips)} takes this call."
    if "float32" in (call.arguments.x1.element_type, call.arguments.x2.element_type):
        return " If a float32 matrix was saved widened, give it the dtype that the device used."
    return ""


def _check_sum_fits_int32(plan: Plan) -> None:
    if not (plan.x1.is_integer and plan.x2.is_integer):
        return
    bits = sum(FORMATS[x.element_type].bits - 1 for x in (plan.x1, plan.x2))
    if plan.k_block > (limit := (2**31 - 1) >> bits):
        message = (
            f"k is {plan.k}, but an int32 sum of {plan.x1.element_type} products can overflow past "
            f"{limit} terms. Split k over more ranks."
        )
        raise NotModelledError(message) if plan.target else AscendError(message, INVALID_ARGUMENT)


def _check_sizes(call: Call) -> None:
    """Checks the sizes that must agree with each other, with or without a target."""
    x1, x2 = call.arguments.x1, call.arguments.x2
    if call.ranks < 1:
        raise AscendError(f"There are {call.ranks} ranks; give their number.", TILING_FAILED)
    if x1.k != x2.k:
        fix = "Quantize x2 along its k: axis=0 if it is stored (k, n)"
        if x2.quantizer_tiling is None:
            fix = "transpose_x2=True means that x2 is stored (n, k), and False (k, n)"
        raise AscendError(
            f"k differs: x1 {x1.codes.shape} has {x1.k} and x2 {x2.codes.shape} has {x2.k}. {fix}.",
            INVALID_ARGUMENT,
        )
    if call.operator.scatters:
        check_rows_divide(call.m, call.ranks)
    residual = call.arguments.residual
    if residual is not None:
        types = WIDE_FLOATS if call.target is None else (call.output_type,)
        if call.output_type == "int32":
            raise AscendError("An int32 output takes no residual; leave it out.", INVALID_ARGUMENT)
        if residual.shape != (call.m, call.n) or residual.type not in types:
            raise AscendError(
                f"residual is {residual}; it must be {one_of(types)} of shape {(call.m, call.n)}.",
                INVALID_ARGUMENT,
            )


def _new_plan(
    call: Call,
    inputs: Inputs[Spec],
    scheme: Scheme,
    steps: tuple[Step, ...],
    weight_steps: tuple[Step, ...],
) -> Plan:
    """Returns a plan that refers to no chip's tables yet."""
    return Plan(
        call.operator,
        call.target,
        call.ranks,
        call.batch,
        call.experts,
        call.group_list_type,
        inputs,
        storage_dtype(call.output_type),
        scheme,
        applicable_steps(steps, inputs),
        applicable_steps(weight_steps, inputs),
    )


def _chip_plan(call: Call) -> Plan:
    """Plans a call by the tables of its chip."""
    support = admission.operator_support(call)
    mode = admission.comm_mode_of(call, support)
    signature, inputs = admission.match_signature(call, support, mode)
    sum_rule = admission.sum_rule_of(call, mode, signature)
    scheme = SCHEMES[signature.scheme]
    plan = _new_plan(call, inputs, scheme, signature.steps, signature.weight_steps)
    # The chip chooses one kernel for all groups, by their mean size.
    has_few_rows = 0 < call.m <= signature.digit_kernel_rows * max(call.experts, 1)
    is_aligned = call.k % 32 == 0 and call.n % 32 == 0
    scaled_type = np.float16 if signature.int4_kernels else plan.output_dtype
    return plan._replace(
        group_list_type="sizes" if signature.reads_sizes else call.group_list_type,
        int4_kernel=next(iter(signature.int4_kernels), None),
        saturates_at=float(ml_dtypes.finfo(scaled_type).max) if signature.saturates else None,
        may_use_digit_kernel=has_few_rows and (call.experts > 0 or is_aligned),
        rank_sum=RankSum(sum_rule.order, sum_rule.accumulate, sum_rule.from_zero),
        support=support,
        mode=mode,
        signature=signature,
        sum_rule=sum_rule,
    )


def _published_plan(call: Call) -> Plan:
    """Plans a call without a target: the published formula, for any shape."""
    if call.comm_mode is not None:
        raise AscendError(
            f'comm_mode is {call.comm_mode!r}, which needs a chip; pass one, such as target="950".'
        )
    bias_types = (*WIDE_FLOATS, "int32") if call.operator.takes_int32 else WIDE_FLOATS
    output_types = (*bias_types, "int8") if call.operator.takes_int8_output else bias_types
    admission.check_types(call, _INPUT_TYPES, bias_types, output_types)
    bias = call.arguments.bias
    if bias and bias.shape not in call.bias_shapes:
        raise AscendError(
            f"bias has shape {bias.shape}; give one value per column, ({call.n},).", TILING_FAILED
        )
    inputs = infer_tilings(call, call.group_size)
    scheme = WEIGHT_ONLY if call.is_weight_only else scheme_of(inputs.x1.tiling, inputs.x2.tiling)
    _check_int32_types(call, scheme)
    if call.output_type == "int8":
        _check_int8_output(call, scheme)
    elif _is_published_int4(call, scheme):
        return _new_plan(call, inputs, INT4, (), ())._replace(int4_kernel=Int4Kernel.PUBLISHED)
    weight_steps = _PUBLISHED_WEIGHT_STEPS if call.is_weight_only else ()
    return _new_plan(call, inputs, scheme, _published_steps(call, scheme), weight_steps)


def _is_published_int4(call: Call, scheme: Scheme) -> bool:
    """Whether int4 weights with words have groups, an offset or the correction of W4A8."""
    x1, x2, bias, _ = call.arguments
    if not call.has_int4_words:
        return False
    is_w4a8, has_float_bias = x1.element_type == "int8", bias and bias.type != "int32"
    if not (scheme.scales_in_sum or x2.zero_point or (is_w4a8 and has_float_bias)):
        return False
    if call.output_type == "int32" or (bias and not (is_w4a8 and has_float_bias)):
        raise AscendError(
            "With words in groups or an offset, the output is a float, and the only bias is the "
            "float correction of an int8 x1. Add any other bias to the result.",
            INVALID_ARGUMENT,
        )
    return True


def _check_int8_output(call: Call, scheme: Scheme) -> None:
    x1, x2, bias, _ = call.arguments
    has_words = x2.scale is not None and x2.scale.type == "int64" and not scheme.scales_in_sum
    are_integers = x1.is_integer and x2.is_integer and (bias is None or bias.type == "int32")
    if not (has_words and are_integers and x1.scale is None):
        raise AscendError(
            "output_dtype is int8, which needs integer matrices, x2_scale as words from "
            "aclnn.pack_scale, no x1_scale and no float bias. Pass those, or use a float output.",
            INVALID_ARGUMENT,
        )


def _check_int32_types(call: Call, scheme: Scheme) -> None:
    """Refuses an int32 bias or output unless the accumulator is an int32."""
    x1, x2, bias = call.arguments.x1, call.arguments.x2, call.arguments.bias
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


def _published_steps(call: Call, scheme: Scheme) -> tuple[Step, ...]:
    """Returns the steps of the published formula."""
    if call.output_type == "int32":
        return (Step.BIAS,)
    if call.output_type == "int8":
        return Step.BIAS, Step.X2_SCALE, Step.TO_INT8
    if scheme not in (PER_TENSOR, PER_CHANNEL):
        return scheme.published_steps
    steps = call.operator.published_steps or scheme.published_steps
    if call.arguments.bias and call.arguments.bias.type == "int32":
        # An int32 bias is in the units of the codes, so it is added before the scales.
        return Step.BIAS, *(step for step in steps if step is not Step.BIAS)
    return steps
