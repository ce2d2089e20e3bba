"""Draws the elements that each repeat of a call reads and writes."""

import io

from ascendjax._src.cli.error_map import PLOT_SUFFIXES
from ascendjax._src.errors import check_choice, import_extra
from ascendjax._src.vector.addressing import LaneSchedule, Layout, runs_of

# Block boundaries are drawn only if they are far enough apart to read.
_MAX_BLOCK_LINES = 96


def draw(
    schedule: LaneSchedule, layouts: tuple[Layout, ...], dtype: str, shown: int, suffix: str
) -> bytes:
    """Returns a plot of the first `shown` repeats, in the format of this file suffix."""
    check_choice("--plot's suffix", suffix.lower(), PLOT_SUFFIXES)
    figures = import_extra("matplotlib.figure", "plot")
    ticker = import_extra("matplotlib.ticker", "plot")
    figure = figures.Figure((9, min(2.6 + 0.4 * shown, 10)), layout="constrained")
    dst, src = layouts
    panels = [("Reads from src", src, "#0072b2"), ("Writes to dst", dst, "#d55e00")]
    right = schedule.block
    for axes, (title, layout, colour) in zip(figure.subplots(2, sharex=True), panels, strict=True):
        for repeat in range(shown):
            runs = runs_of(schedule.touched_in(repeat, layout))
            bars = [(first, last + 1 - first) for first, last in runs]
            axes.broken_barh(bars, (repeat - 0.4, 0.8), color=colour, linewidth=0.2)
            right = max(right, runs[-1][1] + 1)
        axes.set_title(
            f"{title}: block stride {layout.block_stride}, repeat stride {layout.repeat_stride}, "
            f"needs {schedule.extent(layout)} elements",
            loc="left",
            fontsize=11,
        )
        axes.set_ylabel("repeat" if shown == schedule.repeats else f"repeat (first {shown})")
        axes.set_ylim(max(shown, 1) - 0.5, -0.5)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="x", which="both", color="0.85", linewidth=0.6)
        axes.set_axisbelow(True)
    blocks = -(-right // schedule.block)
    axes.set_xlim(0, blocks * schedule.block)
    axes.xaxis.set_major_locator(
        ticker.MultipleLocator(schedule.block << (blocks // 10).bit_length())
    )
    if blocks <= _MAX_BLOCK_LINES:
        axes.xaxis.set_minor_locator(ticker.MultipleLocator(schedule.block))
    axes.set_xlabel(f"{dtype} element ({schedule.block} to a 32-byte block)")
    file = io.BytesIO()
    figure.savefig(file, format=suffix[1:].lower(), dpi=110)
    return file.getvalue()
