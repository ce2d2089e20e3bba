"""Formats the study's results as tables and a plot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from experiments import CARD_ROWS, CARDS, Result, card_name
from rich.table import Table


def recipe_table(results: Mapping[str, Result]) -> Table:
    """Returns a table with one row for each recipe."""
    table = Table("recipe", "KL (nats)", "top-1", "mean MLP error", "worst (layer)", box=None)
    for name, result in results.items():
        errors = np.array(result.mlp_error)
        worst = f"{errors.max():.1%} ({errors.argmax()})"
        table.add_row(name, f"{result.kl:.4f}", f"{result.top1:.1%}", f"{errors.mean():.1%}", worst)
    return table


def card_table(results: Mapping[str, Result]) -> Table:
    """Returns a table of the KL divergence for each comm mode and number of cards."""
    counts = ["1 card" if cards == 1 else f"{cards} cards" for cards in CARDS]
    table = Table("down projection", "chip", "comm mode", *counts, box=None)
    for row in CARD_ROWS:
        table.add_row(*row, *(f"{results[card_name(row, cards)].kl:.2e}" for cards in CARDS))
    return table


def draw(figure: Any, results: Mapping[str, Result], title: str) -> None:
    """Plots the KL divergence and both errors per layer."""
    bars, alone, carried = figure.subplots(1, 3)
    for index, (name, result) in enumerate(results.items()):
        # There are ten colours, so later recipes are also dashed and hatched.
        colour, reused = f"C{index}", index >= 10
        hatch = "//" if reused else ""
        bar = bars.barh(name, result.kl, color=colour, hatch=hatch, edgecolor="white")
        bars.bar_label(bar, fmt="%.3f", padding=3)
        for axes, errors in ((alone, result.mlp_error), (carried, result.hidden_error)):
            axes.plot(100 * np.array(errors), "--" if reused else ".-", color=colour, label=name)
    bars.set(title="KL divergence from float32", xlabel="nats per token", xscale="log")
    bars.margins(x=0.3)
    bars.invert_yaxis()
    for axes, heading in ((alone, "Each MLP alone"), (carried, "Residual stream")):
        axes.set(title=heading, xlabel="layer", ylabel="relative error (%)", yscale="log")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.yaxis.get_minor_locator().set_params(subs=(2, 3, 5))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    figure.legend(*alone.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title, parse_math=False)
