"""`ascendjax check`: reports whether a chip accepts a call, and how it computes the result."""

import math
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ascendjax._src.cli.console import Exit, parse_shape, print_json, print_lines, refusing
from ascendjax._src.cli.options import (
    ListTypeOption,
    OperatorOption,
    OutputDtypeOption,
    RanksOption,
    read_dtype,
    read_list_type,
    read_ranks,
)
from ascendjax._src.cli.startup import JAX_BYTES, prepare_address_space
from ascendjax._src.errors import AscendError, NotModelledError

if TYPE_CHECKING:
    from ascendjax._src.ops.plan import Plan
    from ascendjax._src.targets.schema import Step

_TENSOR = "DTYPE:SHAPE"
_RANK_SUM_NOTES = {
    "same": "",
    "rotated": " (on the chip, each element may start at another rank)",
    "hccl": " (on the chip, HCCL may choose another order)",
    "unknown": " (the chip's order is not known)",
}


@refusing
def check(
    target: Annotated[str, typer.Option(help="A2, A3 or 950.")],
    folder: Annotated[
        str | None, typer.Argument(help="A checkpoint, to check each kind of its layers.")
    ] = None,
    x1: Annotated[
        str | None, typer.Option(metavar=_TENSOR, help="One rank's x1, such as int8:4096x640.")
    ] = None,
    x2: Annotated[
        str | None,
        typer.Option(metavar=_TENSOR, help="One rank's x2, with the shape in which it is stored."),
    ] = None,
    operator: OperatorOption = "matmul_reduce_scatter",
    ranks: RanksOption = None,
    bias: Annotated[str | None, typer.Option(metavar=_TENSOR)] = None,
    x1_scale: Annotated[str | None, typer.Option(metavar=_TENSOR)] = None,
    x2_scale: Annotated[str | None, typer.Option(metavar=_TENSOR)] = None,
    x2_offset: Annotated[str | None, typer.Option(metavar=_TENSOR)] = None,
    residual: Annotated[str | None, typer.Option(metavar=_TENSOR)] = None,
    group_list: Annotated[
        str | None,
        typer.Option(metavar=_TENSOR, help="By default, a list with one entry for each expert."),
    ] = None,
    group_list_type: ListTypeOption = None,
    transpose_x2: Annotated[bool, typer.Option("--transpose-x2", help="x2 is (n, k).")] = False,
    group_size: Annotated[
        str | None,
        typer.Option(help="MxNxK, the packed integer, or the length of x2's groups along k."),
    ] = None,
    output_dtype: OutputDtypeOption = None,
    comm_mode: Annotated[str | None, typer.Option(help="aiv, ai_cpu or ccu.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check whether a chip accepts a call, or a checkpoint's layers, from shapes and dtypes.

    Exit codes: 0 accepted, 1 refused, 2 bad input, 3 not modelled.
    """
    prepare_address_space(JAX_BYTES)
    import warnings

    from ascendjax._src.cases.case import check_comm_mode_name
    from ascendjax._src.cli.check_checkpoint import check_checkpoint
    from ascendjax._src.ops.call import read_group_size
    from ascendjax._src.ops.operators import get_operator
    from ascendjax._src.ops.plan import plan_call
    from ascendjax._src.targets.chips import get_target

    # An unknown name is bad input. Check names first, so that they are not reported as refused.
    get_target(target)
    given = {"x1": x1, "x2": x2, "bias": bias, "x1_scale": x1_scale, "x2_scale": x2_scale}
    given |= {"x2_offset": x2_offset, "residual": residual, "group_list": group_list}
    if folder is not None:
        of_one_call = (*given.values(), group_list_type, transpose_x2, group_size, comm_mode)
        if any(of_one_call) or operator != "matmul_reduce_scatter":
            raise AscendError("A folder takes only --target, --ranks, --output-dtype and --json.")
        return check_checkpoint(folder, target, ranks or 1, output_dtype, as_json)
    if x1 is None or x2 is None:
        raise AscendError("Give --x1 and --x2, or the folder of a checkpoint.")
    op = get_operator(operator.lower())
    ranks = read_ranks(ranks, op)
    check_comm_mode_name("--comm-mode", comm_mode)
    list_type = read_list_type(group_list_type, op)
    operands: dict[str, Any] = {"group_list_type": list_type}
    for name, text in given.items():
        if text is not None:
            operands |= _parse_tensor(name, text)
    if op.has_experts and group_list is None:
        pair = "x2" if list_type == "pairs" else ""
        operands |= _parse_tensor("group_list", f"int64:{operands['x2'].shape[0]}{pair}")
    tokens = operands["x1"].shape[:-1]
    if op.all_reduces and len(tokens) == 2:
        operands |= _tokens_as_rows(operands, tokens)
    if group_size is not None:
        sizes = parse_shape(group_size, "--group-size")
        operands["group_size"] = sizes[0] if len(sizes) == 1 else sizes
        read_group_size(operands["group_size"])
    operands["output_dtype"] = read_dtype(output_dtype, "--output-dtype")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            plan, _ = plan_call(
                op,
                **operands,
                ranks=ranks,
                target=target,
                transpose_x2=transpose_x2,
                comm_mode=comm_mode,
            )
    except NotModelledError as error:
        if as_json:
            print_json({"accepted": None, "status": None, "reason": str(error)})
        else:
            print_lines(f"not modelled: {error}")
        raise typer.Exit(Exit.SUSPECT) from None
    except AscendError as error:
        if as_json:
            print_json({"accepted": False, "status": error.status, "reason": str(error)})
        else:
            status = f"status {error.status}" if error.status else "outside the documented contract"
            print_lines(f"refused ({status}): {error}")
        raise typer.Exit(Exit.FAIL) from None
    shape = (*tokens, plan.n) if op.all_reduces else plan.output_shape
    description = _describe_plan(plan, shape, [str(warning.message) for warning in caught])
    if as_json:
        print_json({"accepted": True, "status": 0} | description)
        return
    print_lines(f"accepted by {plan.target}")
    shown = {name: value for name, value in description.items() if value}
    width = max(10, *map(len, shown))
    for name, value in shown.items():
        print_lines(f"  {name:<{width}} {'; '.join(value) if isinstance(value, list) else value}")


def _tokens_as_rows(operands: dict[str, Any], tokens: tuple[int, ...]) -> dict[str, object]:
    """Reshapes x1 and the residual from 3-D (b, s, k) to (b * s, k), as the AllReduce does."""
    return {
        name: x.update(shape=(math.prod(tokens), x.shape[-1]))
        for name, x in operands.items()
        if name in ("x1", "residual") and x.shape[:-1] == tokens
    }


def _describe_plan(
    plan: "Plan", output_shape: tuple[int, ...], warnings: list[str]
) -> dict[str, str | list[str] | None]:
    """Describes how the chip computes a call that it accepts."""
    from ascendjax._src.ops.plan import IGNORED_BIAS
    from ascendjax._src.targets.schema import X2_SCALE_STEPS

    inputs, rounding = plan.inputs, f"{plan.output_dtype}(y)"

    def step_texts(steps: "tuple[Step, ...]") -> list[str]:
        saturating = () if plan.saturates_at is None else X2_SCALE_STEPS
        texts = (f"saturate({x.value})" if x in saturating else x.value for x in steps)
        return [text.replace("output_dtype", plan.output_dtype.name) for text in texts]

    ending = [rounding] if inputs.residual is None else [rounding, "y + residual", rounding]
    other_kernels = [", ".join(step_texts(steps) + ending) for steps in plan.other_steps]
    other_kernels += [kernel.value for kernel in plan.other_int4_kernels]
    if plan.may_use_digit_kernel:
        other_kernels.append("a digit kernel for few rows, which verify allows for")
    steps = step_texts(plan.steps)
    if plan.int4_kernel:
        steps = [plan.int4_kernel.value]
        steps += ["y + bias"] * (inputs.bias is not None)
        steps += ["y + rowsum(x1) * x2_offset"] * (inputs.x2.zero_point is not None)
        steps += ["y * x1_scale"] * (inputs.x1.scale is not None)
    if (signature := plan.signature) and inputs.bias is not None:
        if signature.bias_starts_sum:
            steps = ["the sum over blocks starts from the bias"]
        if factor := signature.bias_shift and 2**signature.bias_shift:
            steps = [f"y + {factor} * {inputs.bias.type}(bias / {factor})"]
    rank_sum = None
    if plan.operator.sums_ranks and plan.sum_rule:
        caveat = _RANK_SUM_NOTES[plan.sum_rule.on_chip]
        rank_sum = f"{plan.rank_sum.order}, {plan.rank_sum.accumulate}{caveat}"
    notes = list(warnings)
    if plan.ignores_bias:
        notes.append(f"On {plan.target}, {IGNORED_BIAS}.")
    if plan.mode and plan.mode.zero_bias_only and inputs.bias is not None:
        notes.append("The bias must be all zeros.")
    if plan.output_dtype.name == "int8" and inputs.x2.zero_point is not None:
        notes.append("x2_offset is never read. The offset is in the words of x2_scale.")
    return {
        "scheme": plan.scheme.name,
        "comm_mode": plan.comm_mode,
        "output": f"{plan.output_dtype}:{'x'.join(map(str, output_shape))}",
        "weight_steps": [re.sub(r"\by\b", "x2", text) for text in step_texts(plan.weight_steps)],
        "steps": steps + ending,
        "other_kernels": other_kernels,
        "rank_sum": rank_sum,
        "warnings": notes,
    }


def _parse_tensor(name: str, text: str) -> dict[str, object]:
    """Parses DTYPE:SHAPE into the keywords for one tensor. HiFloat8 also needs a dtype keyword."""
    import jax

    from ascendjax._src.formats.table import dtype_name, storage_dtype

    flag = f"--{name.replace('_', '-')}"
    dtype, colon, shape = text.rpartition(":")
    if not colon:
        raise AscendError(f"{flag} is {text!r}; give a dtype and a shape, as in float16:64x256.")
    type_name = dtype_name(dtype, f"The dtype of {flag}")
    struct = jax.ShapeDtypeStruct(
        parse_shape(shape, f"The shape of {flag}"), storage_dtype(type_name)
    )
    if type_name != "hifloat8":
        return {name: struct}
    if name not in ("x1", "x2"):
        raise AscendError(f"{flag} cannot be hifloat8, which is a format for the matrices.")
    return {name: struct, f"{name}_dtype": type_name}
