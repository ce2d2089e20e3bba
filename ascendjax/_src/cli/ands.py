"""`ascendjax ands`: shows the elements that a call reads and writes, and checks its output."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ascendjax._src.cli.console import Exit, parse_shape, print_json, print_lines, refusing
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
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".log")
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
    actual: Annotated[
        Path | None,
        typer.Option(help="Check this file, the device's dst, and name the cause of any errors."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, help="Write random --input and --dst files that can show every fault."),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(help="The shape of the .txt, .csv, .tsv or .log files, such as 4x128."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    unfold: Annotated[
        bool, typer.Option("--unfold", help=f"List up to {_REPEATS_SHOWN} repeats of a long table.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite existing files.")] = False,
) -> None:
    """Show which elements each repeat of Ands reads and writes, or check a device's output.

    With --input and --scalar, --golden writes the golden and --actual checks an output.
    Exit codes: 0 pass, 1 fail, 2 bad input, 3 suspect.
    """
    prepare_address_space(JAX_BYTES)
    import numpy as np

    from ascendjax._src.cli.ands_plot import draw
    from ascendjax._src.diagnosis.vector.verify import verify_vector
    from ascendjax._src.files.write import check_writable, write_bytes
    from ascendjax._src.formats.table import dtype_name
    from ascendjax._src.vector import instructions
    from ascendjax._src.vector.addressing import LaneSchedule, check_extent
    from ascendjax._src.vector.arithmetic import checked_scalar
    from ascendjax._src.vector.params import Form, MaskRegister, UnaryRepeatParams, layouts_of
    from ascendjax._src.vector.plan import ANDS

    paths = {
        "--input": source,
        "--dst": dst,
        "--golden": golden,
        "--actual": actual,
        "--plot": plot,
    }
    _check_options(paths, scalar, seed, dst_length, as_json)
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

    files, notes, report = {}, [], None
    if source is not None and scalar is not None:
        element = checked_scalar("--scalar", _parse_int(scalar, "--scalar"), np.dtype(name), False)
        text_shape = None if shape is None else parse_shape(shape, "--shape")
        output = None if actual is None else _read(actual, name, text_shape)
        length = schedule.extent(layouts[0]) if output is None else len(output)
        if seed is not None:
            # Whole repeats and one more, so that a mask or a count that is too long shows.
            whole = LaneSchedule.counted(schedule.itemsize, (schedule.repeats + 1) * schedule.width)
            length = max(map(whole.extent, layouts))
        length = length if dst_length is None else dst_length
        if dst is None or seed is not None:
            flag = "--actual" if output is not None and dst_length is None else "--dst-length"
            check_extent(flag, length, schedule, layouts[0], "writes")
            check_fits(_DST_COPIES * length * schedule.itemsize)
        if seed is not None and dst is not None:
            src, before = _random_inputs(seed, np.asarray(element), length, schedule, layouts)
            files = {source: _serialize(src, source), dst: _serialize(before, dst)}
            notes.append(f"The input has {len(src)} elements and dst {length}. Load both whole.")
            if not element:
                notes.append("With a scalar of 0, no input can show which elements were read.")
        else:
            src = _read(source, name, text_shape)
            check_extent("--input", len(src), schedule, layouts[1], "reads")
            before = np.zeros(length, name) if dst is None else _read(dst, name, text_shape)
            check_extent("--dst", len(before), schedule, layouts[0], "writes")
        keywords = {"repeat_params": params, **vars(form)}
        if golden is not None:
            result = np.asarray(instructions.ands(before, src, element, **keywords))
            files[golden] = _serialize(result, golden)
            kept = "are 0" if dst is None else f"are those of {dst}"
            notes.append(f"The golden has {len(result)} elements; any that no lane writes {kept}.")
            if dst is None and dst_length is None and output is None:
                notes.append(
                    "It ends at the last lane written; for a longer dst, give --dst-length."
                )
        if output is not None:
            report = verify_vector(output, instructions.ands, before, src, element, **keywords)
            if dst is None and report.failing:
                notes.append(
                    "dst was taken as all zeros before the call. If it was not, give --dst."
                )
    if plot is not None:
        wrong = None if report is None else report.status_map[0] > 0
        files[plot] = draw(schedule, layouts, name, shown, plot.suffix, wrong)
    for path in files:
        check_writable(path, force=force)
    for path, data in files.items():
        write_bytes(path, data, force=force)
        notes.append(f"Wrote {path}")
    if report is not None:
        if as_json:
            print_json(report.to_dict())
        else:
            print_lines(*str(report).splitlines(), *notes)
        raise typer.Exit(Exit[report.verdict.upper()])
    if not unfold and schedule.repeats > 2 * _REPEATS_WHEN_FOLDED:
        shown = _REPEATS_WHEN_FOLDED
        notes.insert(
            0, f"The table of {schedule.repeats} repeats is shortened; --unfold lists more."
        )
    print_lines(*_table_lines(schedule, layouts, name, shown), *notes)


def _check_options(
    paths: dict[str, Path | None],
    scalar: str | None,
    seed: int | None,
    dst_length: int | None,
    as_json: bool,
) -> None:
    """Refuses options that are incomplete or contradict each other."""
    options = paths | {"--scalar": scalar, "--seed": seed, "--dst-length": dst_length}
    given = {flag for flag, value in options.items() if value is not None}
    if as_json and "--actual" not in given:
        raise AscendError("--json prints the report on a device's output; add --actual.")
    if {"--seed", "--actual"} <= given:
        raise AscendError("--seed writes new inputs; leave it out to check --actual against them.")
    purpose, needed = "the golden", ["--input", "--scalar", "--golden"]
    if "--seed" in given:
        purpose, needed = "--seed", ["--input", "--scalar", "--dst"]
    elif "--actual" in given:
        purpose, needed = "--actual", ["--input", "--scalar"]
    missing = [flag for flag in needed if flag not in given]
    if missing and given - {"--plot"}:
        raise AscendError(
            f"{purpose} needs {', '.join(needed[:-1])} and {needed[-1]}; "
            f"add {' and '.join(missing)}."
        )
    if {"--dst", "--dst-length"} <= given and seed is None:
        raise AscendError("--dst sets the length of the golden; leave --dst-length out.")
    # A golden may replace the file that it was made from, but not one that is still needed.
    distinct = ["--plot", "--golden", "--actual"] + ["--input", "--dst"] * (seed is not None)
    flag_of: dict[str, str] = {}
    for flag in distinct:
        if (path := paths[flag]) is not None:
            other = flag_of.setdefault(os.path.realpath(path), flag)
            if other != flag:
                raise AscendError(f"{other} and {flag} are both {path}; name two files.")


def _random_inputs(
    seed: int,
    scalar: "np.ndarray",
    length: int,
    schedule: "LaneSchedule",
    layouts: "tuple[Layout, ...]",
) -> "tuple[np.ndarray, np.ndarray]":
    """Returns a src that shows each bit of the scalar, and a dst that no result equals."""
    import numpy as np

    rng, unsigned = np.random.default_rng(seed), np.dtype(f"u{scalar.itemsize}")
    lengths = max(length, schedule.extent(layouts[1])), length
    check_fits(_DST_COPIES * lengths[0] * scalar.itemsize)
    src, dst = (rng.integers(1, np.iinfo(unsigned).max, n, unsigned) for n in lengths)
    # Each element of dst has a bit that the scalar clears, or else one that src does not have.
    cleared = int(~scalar.view(unsigned))
    dst |= cleared & -cleared
    if not cleared:
        src, dst = src & ~unsigned.type(1), dst | 1
    if schedule.repeats:
        last = schedule.repeats - 1
        src[schedule.touched_in(last, layouts[1])[-1]] = np.iinfo(unsigned).max
        dst[schedule.touched_in(last, layouts[0])[-1]] = cleared or 1
    return src.view(scalar.dtype), dst.view(scalar.dtype)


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


def _read(path: Path, dtype: str, text_shape: tuple[int, ...] | None) -> "np.ndarray":
    from ascendjax._src.files.read import read_tensor

    shape = text_shape if path.suffix.lower() in _TEXT_SUFFIXES else None
    return read_tensor(path, dtype=dtype, shape=shape).reshape(-1)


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
