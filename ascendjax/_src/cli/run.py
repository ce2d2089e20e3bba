"""`ascendjax run`: compares all schemes on one layer."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ascendjax._src.cli.console import (
    console,
    parse_sizes,
    print_json,
    print_lines,
    progress,
    refusing,
)
from ascendjax._src.cli.startup import JAX_BYTES, prepare_address_space
from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import check_fits

if TYPE_CHECKING:
    import numpy as np

    from ascendjax._src.cases.survey import SchemeResult

_DEFAULT_M = 256


@refusing
def run(
    ranks: Annotated[
        int, typer.Option(min=1, max=64, help="The number of virtual devices that k is split over.")
    ] = 4,
    shape: Annotated[
        str | None,
        typer.Option(
            help="The whole layer as MxKxN, by default 256x2048x1024. With --weights, give only M."
        ),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(help="A checkpoint, such as model.safetensors.")
    ] = None,
    tensor: Annotated[
        str | None, typer.Option(help="The name of a matrix in the checkpoint.")
    ] = None,
    transpose_x2: Annotated[
        bool,
        typer.Option(
            help="Whether the matrix is stored as (n, k), like torch's Linear. GPT-2 uses (k, n)."
        ),
    ] = True,
    seed: Annotated[int, typer.Option(min=0, help="The random seed for the Gaussian data.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run one row-parallel layer under pmap in every scheme, and compare it with float64."""
    prepare_address_space(JAX_BYTES)
    import numpy as np

    from ascendjax._src.cases.spec import CASE_PRESETS
    from ascendjax._src.cases.survey import peak_bytes, survey
    from ascendjax._src.ops.plan import check_rows_divide
    from ascendjax._src.ops.simulate import use_virtual_devices

    m, w = _DEFAULT_M + -_DEFAULT_M % ranks, None
    if weights is not None:
        w = _read_weights(weights, tensor, transpose_x2)
        (m,) = parse_sizes(shape, "--shape with --weights", "M") if shape else (m,)
        k, n = w.shape
    elif tensor is not None:
        raise AscendError("--tensor names a matrix in a checkpoint; give that with --weights.")
    else:
        m, k, n = parse_sizes(shape, "--shape", "MxKxN") if shape else (m, 2048, 1024)
    check_rows_divide(m, ranks)
    check_fits(peak_bytes(m, k, n, ranks))
    use_virtual_devices(ranks)
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((m, k), np.float32)
    if w is None:
        w = rng.standard_normal((k, n), np.float32) * np.float32(k**-0.5)
    results = []
    with progress("Running schemes") as report:
        for result in survey(x, w, ranks):
            results.append(result)
            report(len(results), len(CASE_PRESETS))
    if as_json:
        print_json(
            {"m": m, "k": k, "n": n, "ranks": ranks, "schemes": [r._asdict() for r in results]}
        )
        return
    source = "Gaussian weights" if weights is None else tensor or weights.name
    print_lines(f"Gaussian x ({m}, {k}) @ {source} ({k}, {n}), k split over {ranks} ranks")
    _print_table(results)


def _read_weights(path: Path, tensor: str | None, transposed: bool) -> "np.ndarray":
    import numpy as np

    from ascendjax._src.files.read import read_tensor
    from ascendjax._src.files.stored import ReadError
    from ascendjax._src.host_arrays import FLOAT_DTYPES

    try:
        w = read_tensor(path, name=tensor)
    except ReadError as error:
        if error.option != "name":
            raise
        raise AscendError(f"{error} For the name, give --tensor.") from None
    if w.ndim != 2 or w.size == 0 or w.dtype.name not in FLOAT_DTYPES:
        raise AscendError(
            f"{tensor or path} is {w.dtype} of shape {w.shape}; choose an unquantized float matrix."
        )
    w = w.astype(np.float32)
    if not np.isfinite(w).all():
        raise AscendError(f"{tensor or path} holds NaN or Inf, so no error can be measured.")
    return w.T if transposed else w


def _print_table(results: list["SchemeResult"]) -> None:
    from rich.table import Table

    table = Table("scheme", "output", box=None, pad_edge=False)
    for title in ("rel. error", "max error", "weight bytes", "bytes sent", "time"):
        table.add_column(title, justify="right")
    for result in results:
        table.add_row(
            result.scheme,
            result.output_dtype,
            f"{result.relative_error:.2e}",
            f"{result.max_error:.2e}",
            f"{result.weight_bytes:,}",
            f"{result.bytes_sent:,}",
            f"{result.seconds * 1e3:.1f} ms",
        )
    terminal = console()
    with terminal.capture() as drawn:  # On a closed pipe, rich would exit with code 1.
        terminal.print(table)
    print(drawn.get(), end="")
    print_lines(
        "Errors are against float64; the relative one is in the L2 norm. Bytes are per rank,",
        "as a chip holds and sends them. Times are for this CPU, not for a chip.",
    )
