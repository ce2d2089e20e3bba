"""`ascendjax ands`: shows the elements that a call reads and writes, and writes its golden."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ascendjax._src.cli.console import print_lines, refusing
from ascendjax._src.cli.startup import JAX_BYTES, prepare_address_space
from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import brief, check_fits

if TYPE_CHECKING:
    import numpy as np

    from ascendjax._src.vector.addressing import LaneSchedule, Layout

# The largest repeat_time. Only a count gives more repeats, and those all follow one pattern.
_REPEATS_SHOWN = 255
_REPEATS_WHEN_FOLDED = 8
_RUNS_SHOWN = 8
_MAX_INTEGER_LENGTH = 200  # Enough characters for 64 binary digits with separators.
_DST_COPIES = 4  # Making a golden keeps this many copies of dst in memory.
_STRIDE_UNIT = "in 32-byte blocks"


@refusing
def ands(
    dtype: Annotated[str, typer.Option(help="int16 or uint16; with --count also int64 or uint64.")],
    mask: Annotated[
        str | None,
        typer.Option(
            help="The number of active lanes in each repeat, such as 64, or a bit mask as "
            "LOW,HIGH, such as 0xFF00,0."
        ),
    ] = None,
    repeat_time: Annotated[
        int | None, typer.Option(help="The number of repeats, from 0 to 255. Use it with --mask.")
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(help="The number of elements to process. Use it instead of --mask."),
    ] = None,
    counter: Annotated[
        bool,
        typer.Option("--counter", help="Counter mode: --mask is the total number of elements."),
    ] = False,
    dst_blk_stride: Annotated[
        int, typer.Option(help=f"Stride between blocks of dst, {_STRIDE_UNIT}.")
    ] = 1,
    src_blk_stride: Annotated[
        int, typer.Option(help=f"Stride between blocks of src, {_STRIDE_UNIT}.")
    ] = 1,
    dst_rep_stride: Annotated[
        int, typer.Option(help=f"Stride between repeats of dst, {_STRIDE_UNIT}.")
    ] = 8,
    src_rep_stride: Annotated[
        int, typer.Option(help=f"Stride between repeats of src, {_STRIDE_UNIT}.")
    ] = 8,
    plot: Annotated[
        Path | None, typer.Option(help="Save a plot of the table as .png, .svg or .pdf.")
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option("--input", help="The file with src: raw bytes, .npy or another format."),
    ] = None,
    scalar: Annotated[str | None, typer.Option(help="The scalar, such as 0x7F80 or -2.")] = None,
    golden: Annotated[
        Path | None, typer.Option(help="Write dst here: raw bytes, unless it ends in .npy.")
    ] = None,
    dst: Annotated[
        Path | None,
        typer.Option(help="The file with dst before the call. By default dst is all zeros."),
    ] = None,
    dst_length: Annotated[
        int | None,
        typer.Option(min=0, help="The golden's length, to match a dump of the whole buffer."),
    ] = None,
    unfold: Annotated[
        bool, typer.Option("--unfold", help=f"List up to {_REPEATS_SHOWN} repeats of a long table.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite existing files.")] = False,
) -> None:
    """Show which elements each repeat of Ands reads and writes, and write its golden.

    For the golden, give --input, --scalar and --golden.
    """
    prepare_address_space(JAX_BYTES)
    import numpy as np

    from ascendjax._src.cli.ands_plot import draw
    from ascendjax._src.files.write import check_writable, write_bytes
    from ascendjax._src.formats.table import dtype_name
    from ascendjax._src.vector import instructions
    from ascendjax._src.vector.addressing import check_extent
    from ascendjax._src.vector.arithmetic import checked_scalar
    from ascendjax._src.vector.params import Form, MaskRegister, UnaryRepeatParams, layouts_of
    from ascendjax._src.vector.plan import ANDS

    _check_files(
        {"--input": source, "--scalar": scalar, "--golden": golden}, dst or dst_length, plot
    )
    if dst is not None and dst_length is not None:
        raise AscendError("--dst sets the length of the golden; leave --dst-length out.")
    if mask is None and count is None:
        raise AscendError("give --mask with --repeat-time, or --count.")
    if counter and count is not None:
        raise AscendError("--counter and --count are both given; in counter mode use --mask.")
    name = dtype_name(dtype, "--dtype")
    ANDS.check_dtype("--dtype", name, count is not None)
    params = UnaryRepeatParams(dst_blk_stride, src_blk_stride, dst_rep_stride, src_rep_stride)
    layouts = layouts_of(params, UnaryRepeatParams)
    form = Form(count, _parse_mask(mask), repeat_time, True, MaskRegister(counter=counter))
    schedule = form.schedule(np.dtype(name), layouts)
    shown = min(schedule.repeats, _REPEATS_SHOWN)

    files, notes = {}, []
    if plot is not None:
        files[plot] = draw(schedule, layouts, name, shown, plot.suffix)
    if source is not None and scalar is not None and golden is not None:
        element = checked_scalar("--scalar", _parse_int(scalar, "--scalar"), np.dtype(name), False)
        src = _read_operand("--input", source, name, schedule, layouts[1], "reads")
        if dst is None:
            length = schedule.extent(layouts[0]) if dst_length is None else dst_length
            check_extent("--dst-length", length, schedule, layouts[0], "writes")
            check_fits(_DST_COPIES * length * schedule.itemsize)
            before = np.zeros(length, name)
        else:
            before = _read_operand("--dst", dst, name, schedule, layouts[0], "writes")
        result = np.asarray(
            instructions.ands(before, src, element, repeat_params=params, **vars(form))
        )
        files[golden] = _serialize(result, golden)
        kept = "are 0" if dst is None else f"are those of {dst}"
        notes.append(f"The golden has {len(result)} elements; any that no lane writes {kept}.")
        if dst is None and dst_length is None:
            notes.append("It ends at the last lane written; for a longer dst, give --dst-length.")
    for path in files:
        check_writable(path, force=force)
    for path, data in files.items():
        write_bytes(path, data, force=force)
        notes.append(f"Wrote {path}")
    if not unfold and schedule.repeats > 2 * _REPEATS_WHEN_FOLDED:
        shown = _REPEATS_WHEN_FOLDED
        notes.insert(
            0, f"The table of {schedule.repeats} repeats is shortened; --unfold lists more."
        )
    print_lines(*_table_lines(schedule, layouts, name, shown), *notes)


def _check_files(
    for_golden: dict[str, Path | str | None], dst: Path | int | None, plot: Path | None
) -> None:
    """Rejects incomplete options for the golden, and one path for both golden and plot."""
    missing = [flag for flag, value in for_golden.items() if value is None]
    if missing and (dst is not None or len(missing) < len(for_golden)):
        raise AscendError(
            f"the golden needs --input, --scalar and --golden; add {' and '.join(missing)}."
        )
    golden = for_golden["--golden"]
    if plot and golden and os.path.realpath(plot) == os.path.realpath(golden):
        raise AscendError(f"--plot and --golden are both {plot}; name two files.")


def _parse_int(text: str, flag: str) -> int:
    if len(text) > _MAX_INTEGER_LENGTH:
        raise AscendError(f"{flag} has {brief(text)}; give an integer of at most 64 bits.")
    try:
        # Kernels write 0xFFULL; u and l are never digits, so they are safe to remove.
        return int(text.strip().rstrip("uUlL"), 0)
    except ValueError:
        raise AscendError(
            f"{flag} has {text!r}; give an integer with no leading zero, such as 64, 0xFF or 0b101."
        ) from None


def _parse_mask(text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    inner = text.strip(" []{}()")
    words = [_parse_int(word, "--mask") for word in inner.replace(",", " ").split() or [text]]
    return words[0] if len(words) == 1 and inner == text.strip() else words


def _read_operand(
    flag: str, path: Path, dtype: str, schedule: "LaneSchedule", layout: "Layout", verb: str
) -> "np.ndarray":
    from ascendjax._src.files.read import read_tensor
    from ascendjax._src.vector.addressing import check_extent

    tensor = read_tensor(path, dtype=dtype).reshape(-1)
    check_extent(flag, len(tensor), schedule, layout, verb)
    return tensor


def _serialize(array: "np.ndarray", path: Path) -> bytes:
    import numpy as np

    if path.suffix.lower() != ".npy":
        return array.tobytes()
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def _table_lines(
    schedule: "LaneSchedule", layouts: "tuple[Layout, ...]", dtype: str, shown: int
) -> list[str]:
    """Returns the lines of the table of repeats, and the sizes that src and dst need."""
    from ascendjax._src.vector.addressing import describe_runs

    dst, src = layouts

    def row(repeat: int) -> tuple[str, ...]:
        cells = (describe_runs(schedule.touched_in(repeat, at), _RUNS_SHOWN) for at in (src, dst))
        return str(repeat), *cells

    rows = [("repeat", "reads src", "writes dst"), *map(row, range(shown))]
    if schedule.repeats > shown + 1:
        rows.append(("...", "...", "..."))
    if schedule.repeats > shown:
        rows.append(row(schedule.repeats - 1))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{r:>{widths[0]}}  {reads:<{widths[1]}}  {writes}" for r, reads, writes in rows]
    if not schedule.repeats:
        lines = ["No lane is active, so dst is unchanged."]
    for argument, layout in (("src", src), ("dst", dst)):
        length = schedule.extent(layout)
        lines.append(
            f"{argument} needs {length} {dtype} elements ({length * schedule.itemsize} bytes)."
        )
    return lines
