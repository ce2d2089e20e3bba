"""What an operator takes and computes with `target=None`: its published formula, for any shape."""

from ascendjax._src.errors import AscendError
from ascendjax._src.formats.table import E8M0, FORMATS, WIDE_FLOATS
from ascendjax._src.ops.call import Call, Inputs, check_types
from ascendjax._src.ops.schemes import PER_CHANNEL, PER_TENSOR, WEIGHT_ONLY, Scheme, scheme_of
from ascendjax._src.ops.tilings import with_tilings
from ascendjax._src.quantization.operand import Spec
from ascendjax._src.targets.rows import INVALID_ARGUMENT, TILING_FAILED, Step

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
