"""`ascendjax verify`: checks a device's output against the inputs of a case folder."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from ascendjax._src.cli.console import Exit, print_json, print_lines, progress, refusing
from ascendjax._src.cli.startup import JAX_BYTES, prepare_address_space

if TYPE_CHECKING:
    import jax
    import numpy as np
    from matplotlib.figure import Figure

    from ascendjax._src.ops.call import Inputs
    from ascendjax._src.ops.plan import Plan
    from ascendjax._src.ops.rank_sum import Accumulate, OrderName
    from ascendjax._src.verification.report import Report


@refusing
def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A case folder, or its case.toml.")],
    actual: Annotated[
        str | None,
        typer.Option(
            help="Check this file instead of the one in [output]. It holds the whole output, or "
            "with --rank that rank's shard. The path is relative to DIR, or else to the current "
            "folder, and may contain {rank}."
        ),
    ] = None,
    rank: Annotated[int | None, typer.Option(help="Check only this rank's shard.")] = None,
    order: Annotated[
        str | None, typer.Option(help="The order of the rank sum, if known, such as ring.")
    ] = None,
    accumulate: Annotated[
        str | None,
        typer.Option(help="The precision of the rank sum, if known: float32 or stepwise."),
    ] = None,
    accumulator_bits: Annotated[
        int, typer.Option(help="Significant bits of the matrix unit's accumulator.")
    ] = 24,
    plot: Annotated[
        Path | None, typer.Option(help="Save a map of the errors as .png, .svg or .pdf.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the plot.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check a device's output against its inputs, and explain any errors.

    Exit codes: 0 pass, 1 fail, 2 bad input, 3 suspect.
    """
    prepare_address_space(JAX_BYTES)
    from ascendjax._src.cases.case import FILE_NAME, read_case
    from ascendjax._src.cases.folder import (
        cannot_judge_error,
        check_case_fits,
        read_inputs,
        read_output,
    )
    from ascendjax._src.cli import error_map
    from ascendjax._src.files.text import LAST_DECIMAL
    from ascendjax._src.verify import judge_call, read_values

    if plot is not None:
        error_map.check_plot(plot, force=force)
    path = folder if folder.is_file() else folder / FILE_NAME
    case = read_case(path)
    check_case_fits(path.parent, case)
    plan, inputs, caveats = read_inputs(path.parent, case)
    tensor = case.tensors["output"]
    if actual is not None:
        tensor = dataclasses.replace(tensor, file=actual, shape=None)
        first = tensor.of_rank(rank or 0).file
        if not (path.parent / first).exists() and Path(first).exists():
            tensor = dataclasses.replace(tensor, file=str(Path(actual).absolute()))
    output = read_output(path.parent, tensor, plan, rank)
    with progress("Verifying") as advance:
        judge = functools.partial(
            judge_call,
            plan,
            inputs,
            read_values(output.array),
            rank=rank,
            # verify refuses other names.
            order=cast("OrderName | None", order and order.lower()),
            accumulate=cast("Accumulate | None", accumulate and accumulate.lower()),
            accumulator_bits=accumulator_bits,
            progress=advance,
        )
        report = judge(output_uncertainty=output.uncertainty)
        # With more uncertainty than DumpTensor's, a fail is certain but a pass could hide a fault.
        if output.uncertainty > LAST_DECIMAL and report.verdict != "fail":
            report, caveats = judge(), caveats | {"output": str(output.caveat)}
    if caveats and report.first is not None:
        finding = (
            f"With the values as read, {report.failing + report.suspect} of {report.elements} "
            f"elements do not verify, and the relative error is {report.relative_error:.3g}."
        )
        raise cannot_judge_error(caveats, finding)
    if as_json:
        print_json(report.to_dict())
    else:
        print_lines(*str(report).splitlines())
    if plot is not None:
        error_map.save(_figure(report, output.array, plan, inputs), plot, force=force)
    raise typer.Exit(Exit[report.verdict.upper()])


def _figure(
    report: "Report", output: "np.ndarray", plan: "Plan", inputs: "Inputs[jax.Array]"
) -> "Figure":
    import numpy as np

    from ascendjax._src.cli.error_map import draw
    from ascendjax._src.ops.schemes import PER_BLOCK
    from ascendjax._src.verification.judge import golden

    joined = golden(plan, inputs).reshape(plan.ranks * plan.output_rows, plan.n)
    # The output may be one rank's, or a single copy of the result of an AllReduce.
    expected = joined[plan.rows_of(report.rank or 0).start :][: len(output)]
    with np.errstate(all="ignore"):
        errors = np.abs(output.astype(np.float32) - expected.astype(np.float32))
    # A shard's rows need not start on a block, so only the whole output shows row blocks.
    has_blocks = plan.scheme is PER_BLOCK
    rows, columns = (x.block[0] if has_blocks and x.scale else 0 for x in (plan.x1, plan.x2))
    return draw(
        np.where(report.status_map > 0, errors, 0),
        title=": ".join([report.verdict, *(finding.kind for finding in report.findings[:1])]),
        unit="distance from the golden, where an element does not verify",
        shards=len(output) // max(plan.output_rows, 1),
        block=(rows if rows > 1 and report.rank is None else None, columns or None),
    )
