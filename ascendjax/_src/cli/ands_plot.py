"""Draws the elements that each repeat of a call reads and writes, and those that are wrong."""

import io
from typing import Any

import numpy as np

from ascendjax._src.cli.error_map import PLOT_SUFFIXES
from ascendjax._src.errors import check_choice, import_extra
from ascendjax._src.vector.addressing import LaneSchedule, Layout, runs_of

# Block boundaries are drawn only if they are far enough apart to read.
_MAX_BLOCK_LINES = 96
_MAX_ROWS = 256
# An inactive, an active and a wrong lane.
_LANE_COLOURS = np.array([[1.0] * 3, [0.8] * 3, [0.0] * 3])


def draw(
    schedule: LaneSchedule,
    layouts: tuple[Layout, ...],
    dtype: str,
    shown: int,
    suffix: str,
    wrong: np.ndarray | None,
) -> bytes:
    """Returns a plot of the first `shown` repeats, in the format of this file suffix.

    `wrong` marks the elements of dst in which a device's output differs, if one was checked.
    """
    check_choice("--plot's suffix", suffix.lower(), PLOT_SUFFIXES)
    figures = import_extra("matplotlib.figure", "plot")
    ticker = import_extra("matplotlib.ticker", "plot")
    height = min(2.6 + 0.4 * shown, 10)
    figure = figures.Figure((9, height * (1 if wrong is None else 1.5)), layout="constrained")
    top = figure
    if wrong is not None:
        top, bottom = figure.subfigures(2, height_ratios=(2, 1))
        _draw_wrong_lanes(bottom.subplots(), schedule, layouts[0], wrong, ticker)
    dst, src = layouts
    panels = [("Reads from src", src, "#0072b2"), ("Writes to dst", dst, "#d55e00")]
    right = schedule.block
    for axes, (title, layout, colour) in zip(top.subplots(2, sharex=True), panels, strict=True):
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


def _draw_wrong_lanes(
    axes: Any, schedule: LaneSchedule, dst: Layout, wrong: np.ndarray, ticker: Any
) -> None:
    """Draws each (repeat, lane) by the call's strides, with one repeat more than the call runs."""
    repeats = schedule.repeats + 1
    elements = LaneSchedule.counted(schedule.itemsize, repeats * schedule.width).elements(dst)
    active = np.pad(schedule.active(), ((0, 1), (0, 0)))
    # Where an active and an inactive lane share an element, the error is drawn at the active one.
    owns = active | ~np.isin(elements, elements[active])
    is_wrong = owns & (elements < len(wrong)) & np.append(wrong, False).take(elements, mode="clip")
    elsewhere = np.count_nonzero(wrong) - len(np.unique(elements[is_wrong]))
    # Several repeats share a row if there are too many to draw, and any error in them shows.
    rows = np.arange(0, repeats, -(-repeats // _MAX_ROWS))
    states = np.maximum.reduceat(np.where(is_wrong, 2, active), rows)
    extent = (-0.5, schedule.width - 0.5, repeats - 0.5, -0.5)
    axes.imshow(_LANE_COLOURS[states], extent=extent, aspect="auto", interpolation="nearest")
    title = f"Wrong elements: {np.count_nonzero(wrong)}, in black. Active lanes are grey"
    if elsewhere:
        title += f". {elsewhere} lie outside these repeats"
    axes.set_title(title, loc="left", fontsize=11)
    axes.set(xlabel="lane", ylabel="repeat")
    axes.xaxis.set_major_locator(ticker.MultipleLocator(schedule.block))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
