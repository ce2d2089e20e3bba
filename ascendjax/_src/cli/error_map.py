"""Draws a map of the errors in a matrix."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ascendjax._src.cli.console import printable
from ascendjax._src.errors import AscendError, import_extra, one_of
from ascendjax._src.files.write import check_writable, write_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# Few enough that a cell is several pixels wide, and a grid line does not hide it.
_MAX_CELLS = 128
_MAX_LINES = 64
_NONFINITE_COLOUR = "#0072b2"


def check_plot(path: Path, *, force: bool) -> None:
    """Raises an error early if the plot could not be saved, before the work for it is done."""
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise AscendError(f"--plot is {str(path)!r}; end its name with {one_of(PLOT_SUFFIXES)}.")
    check_writable(path, force=force)
    import_extra("matplotlib.figure", "plot")


def draw(
    errors: np.ndarray,
    *,
    title: str,
    unit: str,
    shards: int = 1,
    block: Sequence[int | None] = (None, None),
    axis_names: Sequence[str] = ("row", "column"),
) -> "Figure":
    """Returns a matplotlib figure of the errors.

    Args:
        errors: `(rows, columns)`. 0 is drawn white, and NaN or Inf in a separate colour.
        title: shown as it is, never as markup.
        unit: what the errors measure.
        shards: the number of ranks that share the rows equally.
        block: the rows and the columns between block boundaries; None draws none.
        axis_names: what the rows and the columns are.
    """
    figures, colors, patches, ticker = (
        import_extra(f"matplotlib.{name}", "plot")
        for name in ("figure", "colors", "patches", "ticker")
    )
    if errors.size == 0:
        raise AscendError("The tensor is empty, so there is nothing to draw; leave --plot out.")
    rows, columns = errors.shape
    cells, (cell_rows, cell_columns) = max_pool(errors)
    figure = figures.Figure(figsize=(9, 6), dpi=120, layout="constrained")
    axes = figure.subplots()
    extent = (-0.5, cells.shape[1] * cell_columns - 0.5, cells.shape[0] * cell_rows - 0.5, -0.5)
    image_options = {"extent": extent, "aspect": "auto", "interpolation": "nearest"}

    nonfinite = ~np.isfinite(cells)
    sizes = np.ma.masked_where(nonfinite | (cells == 0), cells.astype(np.float64))
    if sizes.count():
        low = max(sizes.min(), sizes.max() * 1e-8)
        norm = colors.LogNorm(min(low, sizes.max() / 10), sizes.max())
        ramp = colors.LinearSegmentedColormap.from_list("", ["#fbd872", "#e8590c", "#4a0010"])
        image = axes.imshow(sizes, cmap=ramp, norm=norm, **image_options)
        figure.colorbar(image, ax=axes).set_label(unit, parse_math=False)
    legend = [patches.Patch(facecolor="white", edgecolor="0.5", label="no error")]
    if nonfinite.any():
        solid = colors.ListedColormap([_NONFINITE_COLOUR])
        axes.imshow(
            np.ma.masked_where(~nonfinite, np.ones(nonfinite.shape)), cmap=solid, **image_options
        )
        legend.append(patches.Patch(color=_NONFINITE_COLOUR, label="NaN or Inf"))
    legend += _draw_boundaries(axes, errors.shape, shards, block)

    # The margin keeps the frame off the outer cells, and leaves a partial last cell visible.
    left, right, bottom, top = extent
    axes.set_xlim(left - columns / 100, right + columns / 100)
    axes.set_ylim(bottom + rows / 100, top - rows / 100)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5], min_n_ticks=1))
    pooled = (
        f" (a cell shows the worst of {cell_rows} x {cell_columns})"
        if cell_rows * cell_columns > 1
        else ""
    )
    axes.set(ylabel=axis_names[0], xlabel=axis_names[1] + pooled)
    axes.set_title(printable(title), parse_math=False)
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


def save(figure: "Figure", path: Path, *, force: bool) -> None:
    """Writes a figure in the format that its suffix names."""
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix.lower()[1:])
    write_bytes(path, picture.getvalue(), force=force)


def max_pool(errors: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """Returns the largest error in each cell of a small grid, and the shape of a cell."""
    rows, columns = errors.shape
    # Powers of two, so that cells do not cross the usual block boundaries.
    cell_rows, cell_columns = (
        1 << ((size - 1) // _MAX_CELLS).bit_length() for size in (rows, columns)
    )
    bands = np.stack(
        [errors[row : row + cell_rows].max(axis=0) for row in range(0, rows, cell_rows)]
    )
    return np.maximum.reduceat(bands, np.arange(0, columns, cell_columns), axis=1), (
        cell_rows,
        cell_columns,
    )


def _draw_boundaries(
    axes: "Axes", shape: tuple[int, ...], shards: int, block: Sequence[int | None]
) -> list["Line2D"]:
    """Draws the shard and block boundaries, and returns one line of each kind for the legend."""
    legend = {}
    for line, size, step in zip((axes.axhline, axes.axvline), shape, block, strict=True):
        if step and size <= step * _MAX_LINES:
            for edge in range(step, size, step):
                legend["block"] = line(
                    edge - 0.5, color="0.6", linewidth=0.4, label="block boundary"
                )
    if shards > 1:
        height = shape[0] / shards
        for rank in range(1, shards):
            top = rank * height - 0.5
            legend["shard"] = axes.axhline(top, color="0.1", linewidth=0.8, label="shard boundary")
        labelled_ranks = range(0, shards, -(-shards // 16))
        side = axes.secondary_yaxis("right")
        side.set_yticks(
            [(r + 0.5) * height - 0.5 for r in labelled_ranks],
            [f"rank {r}" for r in labelled_ranks],
        )
        side.tick_params(length=0)
    return list(legend.values())
