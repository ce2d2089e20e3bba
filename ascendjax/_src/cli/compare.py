"""`ascendjax compare`: compares two tensor files."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from ascendjax._src.cli.console import (
    Exit,
    parse_shape,
    print_json,
    print_lines,
    progress,
    refusing,
)
from ascendjax._src.cli.startup import NUMPY_BYTES, prepare_address_space
from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import MAX_RANKS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ascendjax._src.metrics.standards import StandardName, TypedArray


@refusing
def compare(
    actual: Annotated[Path, typer.Argument(help="The device's output.")],
    golden: Annotated[Path, typer.Argument(help="The expected values.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            help="The element type of ACTUAL, and of any other file that does not give its own."
        ),
    ] = None,
    golden_dtype: Annotated[
        str | None, typer.Option(help="The element type of GOLDEN, if it differs.")
    ] = None,
    shape: Annotated[str | None, typer.Option(help="The shape, such as 64x256.")] = None,
    name: Annotated[
        str | None,
        typer.Option(help="The tensor's name or DumpTensor desc, if the files have names."),
    ] = None,
    golden_name: Annotated[
        str | None, typer.Option(help="The tensor's name in GOLDEN, if it differs.")
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(help="How ACTUAL is stored: fractal_nz, fractal_nz_16 or packed_fp4."),
    ] = None,
    golden_layout: Annotated[str | None, typer.Option(help="How GOLDEN is stored.")] = None,
    benchmark: Annotated[
        Path | None,
        typer.Option(help="Another result, stored like ACTUAL, for the dual-benchmark standard."),
    ] = None,
    standard: Annotated[
        str | None,
        typer.Option(
            help="The standard that sets the exit code, named as in the report. Default: "
            "mixed_tolerance; dual_benchmark_l1 with --benchmark; exact for integers. "
            "The default also fails an error above a quarter of the golden's size."
        ),
    ] = None,
    worst: Annotated[int, typer.Option(min=0, help="How many mismatches to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Save a map of the errors as .png, .svg or .pdf.")
    ] = None,
    ranks: Annotated[
        int, typer.Option(min=1, max=MAX_RANKS, help="In the plot, mark this many shards of rows.")
    ] = 1,
    block: Annotated[
        str | None, typer.Option(help="In the plot, mark blocks of this shape, such as 128x128.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the plot.")] = False,
) -> None:
    """Measure a tensor against a golden, under each of the vendor's standards.

    Reads raw .bin, .npy, .npz, safetensors, .pt, ATB dumps, CSV and DumpTensor text.
    Exit codes: 0 pass, 1 fail, 2 bad input.
    """
    prepare_address_space(NUMPY_BYTES)
    from ascendjax._src.cli import error_map
    from ascendjax._src.files.read import read_file_tensor
    from ascendjax._src.files.stored import ReadError
    from ascendjax._src.metrics.compare import compare_typed
    from ascendjax._src.metrics.standards import TypedArray

    layout, golden_layout, standard = (x and x.lower() for x in (layout, golden_layout, standard))
    sizes = None if shape is None else parse_shape(shape, "--shape")
    tile = None if block is None else parse_shape(block, "--block")
    if tile is not None and (len(tile) != 2 or 0 in tile):
        raise AscendError(f"--block is {block!r}; give rows and columns, such as 128x128.")
    if plot is not None:
        error_map.check_plot(plot, force=force)
    elif tile is not None or ranks > 1:
        raise AscendError("--ranks and --block only mark the plot; add --plot FILE.")

    read = functools.partial(read_file_tensor, shape=sizes, default_dtype=dtype, default_name=name)
    try:
        files = [
            read(actual, dtype=dtype, layout=layout),
            read(golden, dtype=golden_dtype, name=golden_name, layout=golden_layout),
        ]
        if benchmark is not None:
            files.append(read(benchmark, layout=layout))
    except ReadError as error:
        if (option := error.option) is None:
            raise
        raise AscendError(
            f"{error} Give the {option} with --{option}, "
            f"or with --golden-{option} for the golden alone."
        ) from None
    if name is not None and not any(file.named for file in files):
        raise AscendError(f"--name is {name!r}, but no file names its tensors; leave it out.")
    # A flat array, such as raw data, gets the shape of the other files.
    arrays = [file.array for file in files]
    shaped = max(arrays, key=lambda array: array.ndim)
    arrays = [x.reshape(shaped.shape) if x.shape == (shaped.size,) else x for x in arrays]
    dumped, expected = arrays[:2]
    if dumped.dtype.kind in "iu" and expected.ndim == 1 and dumped.size > expected.size:
        raise AscendError(
            f"ACTUAL has {dumped.size} elements and GOLDEN has {expected.size}; they must be the "
            "same tensor. A golden of `ascendjax ands` ends at the last lane written: for a dump "
            f"of the whole buffer, write it with --dst-length {dumped.size}."
        )
    tensors = [TypedArray(array, file.type) for array, file in zip(arrays, files, strict=True)]

    judge = functools.partial(compare_typed, standard=cast("StandardName | None", standard))
    with progress("Comparing") as report:
        result = judge(*tensors, worst=worst, progress=report)
    notes = list(dict.fromkeys(file.caveat for file in files if file.caveat and result.mismatches))
    uncertainty = files[0].uncertainty + files[1].uncertainty
    if uncertainty and result.verdict == "fail":
        nearest = _nearest_golden(tensors[0], tensors[1], uncertainty)
        if judge(tensors[0], nearest, *tensors[2:]).verdict == "pass":
            raise AscendError(
                f"The output cannot be judged: it fails only by errors of up to {uncertainty:g}, "
                f"which printing can cause. {' '.join(notes)} Compare .bin or .npy files, or text "
                "with all digits."
            )
    if plot is not None:
        title = f"{actual.name} against {golden.name}: {result.verdict} ({result.standard})"
        error_map.save(_figure(tensors[0], tensors[1], title, ranks, tile), plot, force=force)

    if as_json:
        print_json(result.to_dict() | {"notes": notes})
    else:
        print_lines(*"\n\n".join([str(result), *notes]).splitlines())
    raise typer.Exit(Exit.PASS if result.verdict == "pass" else Exit.FAIL)


def _nearest_golden(actual: "TypedArray", golden: "TypedArray", uncertainty: float) -> "TypedArray":
    """Returns the golden, with actual's value wherever that is within `uncertainty` of it."""
    import numpy as np

    values, expected = actual.values(), golden.values()
    is_near = np.isclose(values, expected, rtol=0, atol=uncertainty)
    return golden._replace(array=np.where(is_near, values, expected), type="float64")


def _figure(
    actual: "TypedArray",
    golden: "TypedArray",
    title: str,
    ranks: int,
    block: tuple[int, ...] | None,
) -> "Figure":
    import numpy as np

    from ascendjax._src.cli.error_map import draw
    from ascendjax._src.formats.table import is_float
    from ascendjax._src.metrics.standards import ulp_errors
    from ascendjax._src.vector.addressing import BLOCK_BYTES, REPEAT_BYTES

    errors = ulp_errors(actual, golden)
    unit = "absolute error"
    if is_float(actual.type):
        # Next to a golden of 0, any error is a huge number of ULP, and would dominate the scale.
        errors = np.where(np.isfinite(errors), np.minimum(errors, 1e6), errors)
        unit = f"error in ULP of {actual.type}, up to a million"
    if errors.ndim < 2:
        if ranks > 1 or block is not None:
            raise AscendError("--ranks and --block need rows and columns; give --shape.")
        lanes, in_block = (size // actual.array.itemsize for size in (REPEAT_BYTES, BLOCK_BYTES))
        errors = np.pad(errors.reshape(-1), (0, -errors.size % lanes)).reshape(-1, lanes)
        return draw(
            errors, title=title, unit=unit, block=(None, in_block), axis_names=("repeat", "lane")
        )
    if errors.ndim == 3 and ranks == 1:
        ranks = len(errors) if len(errors) <= 64 else 1
    errors = errors.reshape(-1, errors.shape[-1])
    if len(errors) % ranks:
        raise AscendError(f"--ranks is {ranks}; it must divide the {len(errors)} rows.")
    return draw(errors, title=title, unit=unit, shards=ranks, block=block or (None, None))
