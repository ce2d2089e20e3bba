"""`ascendjax check`."""

from typing import Annotated, Any

import typer

from ascendjax._src.cli.console import Exit, parse_shape, print_json, print_lines, refusing
from ascendjax._src.cli.options import OperatorOption, RanksOption, read_ranks
from ascendjax._src.cli.startup import JAX_BYTES, make_room
from ascendjax._src.errors import AscendError

_TENSOR = "DTYPE:SHAPE"
_CAVEATS = {
    "same": "",
    "rotated": " (on the chip, each element may start at another rank)",
    "hccl": " (on the chip, HCCL may choose another order)",
    "unknown": " (the chip's own is not known)",
}


@refusing
def check(
    target: Annotated[str, typer.Option(help="A2, A3 or 950.")],
    x1: Annotated[str, typer.Option(metavar=_TENSOR, help="One rank's, as in int8:4096x640.")],
    x2: Annotated[str, typer.Option(metavar=_TENSOR, help="As it is stored.")],
    operator: OperatorOption = "matmul_reduce_scatter",
    ranks: RanksOption = None,
    bias: Annotated[str | None, typer.Option(metavar=_TENSOR)] = None,
    x1_scale: Annotated[str | None, typer.Option(metavar=_TENSOR)] = None,
    x2_scale: Annotated[str | None, typer.Option(metavar=_TENSOR)] = None,
    transpose_x2: Annotated[bool, typer.Option("--transpose-x2", help="x2 is (n, k).")] = False,
    group_size: Annotated[
        str | None, typer.Option(help="MxNxK or the packed integer; by default the scheme's own.")
    ] = None,
    output_dtype: Annotated[str | None, typer.Option(help="float16, bfloat16 or float32.")] = None,
    comm_mode: Annotated[str | None, typer.Option(help="aiv, ai_cpu or ccu.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Say whether a chip takes a call, from shapes and dtypes.

    Exit codes: 0 accepted, 1 refused, 2 bad input.
    """
    make_room(JAX_BYTES)
    import warnings

    from ascendjax._src.cases.case import check_comm_mode_name
    from ascendjax._src.formats.names import dtype_name
    from ascendjax._src.ops.group_size import read_group_size
    from ascendjax._src.ops.operators import get_operator
    from ascendjax._src.ops.plan import plan_call
    from ascendjax._src.targets.chips import get_target

    # What no chip knows is a typing mistake. It is raised here, so that it is not a refusal.
    get_target(target)
    row = get_operator(operator)
    ranks = read_ranks(ranks, row)
    check_comm_mode_name("--comm-mode", comm_mode)
    given = {"x1": x1, "x2": x2, "bias": bias, "x1_scale": x1_scale, "x2_scale": x2_scale}
    operands: dict[str, Any] = {}
    for name, text in given.items():
        if text is not None:
            operands |= _tensor(name, text)
    if group_size is not None:
        sizes = parse_shape(group_size, "--group-size")
        operands["group_size"] = sizes[0] if len(sizes) == 1 else sizes
        read_group_size(operands["group_size"])
    if output_dtype is not None:
        operands["output_dtype"] = dtype_name(output_dtype, "--output-dtype")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            plan, _ = plan_call(
                row,
                **operands,
                ranks=ranks,
                target=target,
                transpose_x2=transpose_x2,
                comm_mode=comm_mode,
            )
    except AscendError as error:
        if as_json:
            print_json({"accepted": False, "status": error.status, "reason": str(error)})
        else:
            status = f"status {error.status}" if error.status else "outside the documented contract"
            print_lines(f"refused ({status}): {error}")
        raise typer.Exit(Exit.FAIL) from None
    rank_sum = None
    if row.sums_ranks:
        rank_sum = f"{plan.rank_sum.order}, {plan.rank_sum.accumulate}{_CAVEATS[plan.sum_on_chip]}"
    notes = [str(warning.message) for warning in caught]
    if plan.zero_bias_only and bias is not None:
        notes.append("The bias must be all zeros.")
    facts: dict[str, str | list[str] | None] = {
        "scheme": plan.scheme.name,
        "comm_mode": plan.comm_mode,
        "output": f"{plan.output_dtype}:{'x'.join(map(str, plan.output_shape))}",
        "steps": [*(step.value for step in plan.steps), f"{plan.output_dtype}(y)"],
        "rank_sum": rank_sum,
        "warnings": notes,
    }
    if as_json:
        print_json({"accepted": True, "status": 0} | facts)
        return
    print_lines(f"accepted by {plan.target}")
    for name, value in facts.items():
        if value:
            print_lines(f"  {name:<10} {'; '.join(value) if isinstance(value, list) else value}")


def _tensor(name: str, text: str) -> dict[str, object]:
    """The keywords for one tensor: its shape and dtype, and for a matrix its label."""
    import jax

    from ascendjax._src.formats.names import dtype_name, storage_dtype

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
