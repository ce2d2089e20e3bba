"""`ascendjax gen`: writes a case folder with inputs and goldens."""

import shlex
import warnings
from pathlib import Path
from typing import Annotated

import typer

from ascendjax._src.cli.console import parse_sizes, print_json, print_lines, progress, refusing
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
from ascendjax._src.errors import AscendError, check_choice
from ascendjax._src.files.limits import check_fits

_NAMES_SHOWN = 8


@refusing
def gen(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the case.")],
    operator: OperatorOption = "matmul_reduce_scatter",
    scheme: Annotated[
        str,
        typer.Option(
            help="float16, bfloat16, float32, int8, fp8, hifloat8, fp8_block, fp8_deepseek, "
            "int8_block, mxfp8, mxfp4, w4a8, w4a8_group, w4a4, w4a8_mx, w8a16 or w4a16."
        ),
    ] = "mxfp8",
    target: Annotated[
        str, typer.Option(help="A2, A3, 950, or none for the published formulas.")
    ] = "950",
    comm_mode: Annotated[str | None, typer.Option(help="aiv, ai_cpu or ccu.")] = None,
    ranks: RanksOption = None,
    shape: Annotated[str, typer.Option(help="The shape on each rank, as MxKxN.")] = "256x512x256",
    output_dtype: OutputDtypeOption = None,
    transpose_x2: Annotated[
        bool, typer.Option("--transpose-x2", help="Store x2 as (n, k).")
    ] = False,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias on each rank.")] = False,
    bias_dtype: Annotated[
        str | None, typer.Option(help="Add a bias of this dtype, such as int32.")
    ] = None,
    x1_scale: Annotated[
        bool, typer.Option(help="For int8, whether there is a per-token scale.")
    ] = True,
    int64_scale: Annotated[
        bool, typer.Option("--int64-scale", help="For int8, pack x2_scale into 64-bit words.")
    ] = False,
    scale_dtype: Annotated[
        str | None, typer.Option(help="x2_scale's dtype, such as bfloat16.")
    ] = None,
    x2_offset: Annotated[
        bool,
        typer.Option("--x2-offset", help="Add offsets to x2: weight-only, or w4a8."),
    ] = False,
    residual: Annotated[
        bool, typer.Option("--residual", help="Add a residual on each rank of an AllReduce.")
    ] = False,
    experts: Annotated[
        int | None, typer.Option(min=1, help="The number of experts in grouped_matmul. Default: 4.")
    ] = None,
    group_list_type: ListTypeOption = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Make inputs whose sums are exact in any order.")
    ] = False,
    probe: Annotated[
        bool,
        typer.Option(
            "--probe", help="Make inputs that reveal the order and precision of the rank sum."
        ),
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="The random seed for the inputs.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Overwrite an earlier case.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Write a case folder: each rank's inputs and golden as raw .bin, and a case.toml."""
    prepare_address_space(JAX_BYTES)
    import numpy as np

    from ascendjax._src.cases import inputs
    from ascendjax._src.cases.case import NO_TARGET, Case
    from ascendjax._src.cases.folder import check_folder_writable, describe_tensor, write_folder
    from ascendjax._src.cases.spec import (
        SCHEME_NAMES,
        CaseSpec,
        complete_spec,
        preset_name,
    )
    from ascendjax._src.ops.operators import get_operator
    from ascendjax._src.verification.judge import golden

    if exact and probe:
        raise AscendError("--exact and --probe make different inputs; choose one.")
    scheme = preset_name(scheme)
    check_choice("--scheme", scheme, SCHEME_NAMES)
    m, k, n = parse_sizes(shape, "--shape", "MxKxN")
    chip = None if target.lower() == NO_TARGET else target
    op = get_operator(operator.lower())
    ranks = read_ranks(ranks, op, default=4)
    if experts is not None and not op.has_experts:
        raise AscendError(f"{op.name} has no experts; leave --experts out.")
    if int64_scale and scale_dtype is not None:
        raise AscendError("--int64-scale and --scale-dtype both set x2_scale's dtype; choose one.")
    if op.has_experts and scheme in ("w4a8", "w4a8_group"):  # The chip reads any list as sizes.
        group_list_type = group_list_type or "sizes"
    spec = CaseSpec(
        scheme=scheme,
        ranks=ranks,
        m=m,
        k=k,
        n=n,
        target=chip,
        comm_mode=comm_mode,
        output_dtype=read_dtype(output_dtype, "--output-dtype"),
        transpose_x2=transpose_x2,
        bias=bias or bias_dtype is not None,
        bias_dtype=read_dtype(bias_dtype, "--bias-dtype"),
        x1_scale=x1_scale,
        scale_dtype="int64" if int64_scale else read_dtype(scale_dtype, "--scale-dtype"),
        x2_offset=x2_offset,
        residual=residual,
        experts=(experts or 4) if op.has_experts else 0,
        group_list_type=read_list_type(group_list_type, op),
        operator=op,
    )
    spec = complete_spec(spec)
    structs = spec.shapes()
    plan, _ = spec.plan(structs)
    if spec.bias and plan.mode and plan.mode.zero_bias_only:
        raise AscendError(
            f"On {plan.target}, {plan.comm_mode} takes only a zero bias; leave --bias out."
        )
    check_fits(spec.peak_bytes)
    element_types = {"x1": plan.x1.element_type, "x2": plan.x2.element_type}
    tensors = {
        name: describe_tensor(name, element_types.get(name, x.dtype.name), x.shape[1:])
        for name, x in structs.items()
    } | {
        name: describe_tensor(name, plan.output_dtype.name, plan.output_shape)
        for name in ("output", "golden")
    }
    case = Case(
        plan.target,
        ranks,
        tensors,
        plan.comm_mode,
        spec.transpose_x2,
        spec.group_size,
        op.name,
        spec.group_list_type,
    )
    check_folder_writable(folder, case, force=force)

    if exact:
        draw = inputs.exact
    elif probe:
        draw = inputs.probe
    else:
        draw = inputs.gaussian
    with progress("Computing the golden") as report, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Planning has already shown the warnings.
        stacks = draw(spec, np.random.default_rng(seed))
        stacks["golden"] = golden(*spec.plan(stacks), report)
    summary = f"{scheme}, {draw.__name__} inputs, seed {seed}"
    changes = write_folder(folder, case, stacks, f"Made by ascendjax gen: {summary}.", force=force)

    output = tensors["output"]
    stale = (folder / output.of_rank(0).file).exists()
    if as_json:
        print_json({"folder": str(folder), "case": case, "stale_output": stale} | changes._asdict())
        return
    size = f"{ranks} ranks of {m}x{k}x{n}" if op.has_ranks else f"{m}x{k}x{n}"
    print_lines(
        f"Wrote {folder}: {summary}; {size} on {plan.target or 'no chip'}.",
        f"Have each rank write its {output.dtype} {output.shape} to {output.file}, "
        f"then run: ascendjax verify {shlex.quote(str(folder))}",
    )
    if op.takes_16_bit_scales:  # Its signatures differ in dtypes and layouts, so show them.
        described = [f"{name} {tensors[name].dtype} {tensors[name].shape}" for name in structs]
        stored = "; x2 is stored (n, k)" if spec.transpose_x2 else ""
        print_lines(f"Inputs: {', '.join(described)}{stored}.")
    if exact and plan.may_use_digit_kernel:
        print_lines("With so few rows the chip may run a digit kernel, which is not bit-exact.")
    for heading, names in (
        ("Removed, because only the earlier case.toml listed them", changes.removed),
        ("Replaced, though they were links or no case.toml listed them", changes.replaced),
        ("Not part of this case, and not changed", changes.kept),
    ):
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            print_lines(f"{heading}: {', '.join(names[:_NAMES_SHOWN])}{more}.")
    if stale:
        print_lines("The output.bin files there are from earlier inputs, and were not changed.")
