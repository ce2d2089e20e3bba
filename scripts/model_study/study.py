"""Measures what each recipe does to a pretrained model: python scripts/model_study/study.py"""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import checkpoint
import experiments
import numpy as np
import report
import typer
from experiments import CARD_ROWS, CARDS, Result, Setting, Study
from rich.progress import track

import ascendjax as aj
from ascendjax._src.cli.console import console, refusing
from ascendjax._src.errors import check_choice, import_extra
from ascendjax._src.layers.recipe import ALIASES

BUILT_IN_TEXT = Path(__file__).with_name("text.txt")
WINDOW = 256
LEAST_TOKENS = 4
RESULTS_VERSION = 1


def windows(found: np.ndarray, most: int, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts a text into windows for scoring, and keeps about the last fifth for calibration."""
    length = min(WINDOW, most, context, len(found) // 2)
    whole = found[: len(found) // length * length].reshape(-1, length)
    held_out = min(max(len(whole) // 5, 1), max(most // length, 1))
    return whole[:-held_out][: most // length], whole[-held_out:]


def run_all(
    runs: Mapping[str, Callable[[], Result]], path: Path | None, about: Mapping[str, object]
) -> dict[str, Result]:
    """Runs what `path` has no result for, and saves each new result there immediately."""
    header = {"version": RESULTS_VERSION, **about}
    results = _saved(path, header) if path and path.exists() else {}
    missing = [name for name in runs if name not in results]
    for name in track(missing, "Runs", console=console(stderr=True)):
        results[name] = runs[name]()
        if path:
            rows = {name: result._asdict() for name, result in results.items()}
            unfinished = path.with_name(f"{path.name}.unfinished")
            unfinished.write_text(json.dumps(header | {"rows": rows}), encoding="utf-8")
            unfinished.replace(path)
    return results


def _saved(path: Path, header: Mapping[str, object]) -> dict[str, Result]:
    try:
        saved = json.loads(path.read_bytes())
        if all(saved[name] == value for name, value in header.items()):
            return {name: Result(**row) for name, row in saved["rows"].items()}
    except (ValueError, KeyError, TypeError):
        pass
    raise aj.AscendError(f"{path} holds no results for this model and text; use another --results.")


@refusing
def main(
    model: Annotated[
        str, typer.Option(help="A Llama or GPT-2 model: its hub name, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text: Annotated[
        Path | None, typer.Option(help="A UTF-8 text file, in place of the built-in text.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=LEAST_TOKENS, help="The most tokens to score.")] = 2048,
    recipe: Annotated[
        list[str] | None, typer.Option(help="A recipe's name; repeat it for several. Default: all.")
    ] = None,
    hifloat8_max: Annotated[
        list[float] | None, typer.Option(help="Also try hifloat8 with this maximum; repeatable.")
    ] = None,
    quantized: Annotated[
        list[Path] | None, typer.Option(help="Also score this quantized checkpoint; repeatable.")
    ] = None,
    cards: Annotated[bool, typer.Option("--cards", help="Also run on 1 to 8 cards.")] = False,
    results: Annotated[
        Path | None, typer.Option(help="A JSON file that keeps each result, to resume from.")
    ] = None,
    plot: Annotated[Path, typer.Option(help="Where the plot goes.")] = Path("model_study.png"),
    force: Annotated[bool, typer.Option("--force", help="Replace an existing plot.")] = False,
) -> None:
    """Runs a language model with quantized projections, and compares it with float32."""
    settings = _chosen(recipe, hifloat8_max or [])
    figure = import_extra("matplotlib.figure", "examples").Figure((15, 5), layout="constrained")
    _check_plot(plot, figure, force)
    if results and not results.parent.is_dir():
        raise aj.AscendError(f"--results is {results}, but {results.parent} is not a folder.")
    folder = checkpoint.locate(model)
    found = checkpoint.tokenize(folder, text or BUILT_IN_TEXT)
    if len(found) < LEAST_TOKENS:
        raise aj.AscendError(f"{text} holds {len(found)} tokens; give at least {LEAST_TOKENS}.")
    config, weights = checkpoint.load(folder)
    study = Study(config, weights, *windows(found, tokens, config.context))
    runs = {name: functools.partial(study.with_recipe, s) for name, s in settings.items()}
    for path in quantized or []:
        stored = checkpoint.load_quantized(path, config, weights)
        runs[f"{path}/"] = functools.partial(study.with_stored, stored)
    rows = list(runs)
    for row, count in itertools.product(CARD_ROWS if cards else (), CARDS):
        runs[experiments.card_name(row, count)] = functools.partial(study.on_cards, row, count)
    title = f"{model}, the first {study.tokens.size} of {len(found)} tokens"
    about = {"title": title, "text": hashlib.sha256(found.tobytes()).hexdigest()}
    measured = run_all(runs, results, about)
    by_recipe = {name: measured[name] for name in rows}
    console().print(title, report.recipe_table(by_recipe))
    if cards:
        console().print("KL (nats)", report.card_table(measured))
    report.draw(figure, by_recipe, title)
    figure.savefig(plot, dpi=100)
    console().print(f"Wrote {plot}")


def _chosen(names: list[str] | None, hifloat8_maxima: list[float]) -> dict[str, Setting]:
    known, chosen = experiments.settings(), {}
    for name in names or known:
        check_choice("--recipe", ALIASES.get(name, name), known)
        chosen[name] = known[ALIASES.get(name, name)]
    for top in hifloat8_maxima:
        quantizer = aj.Quantizer("hifloat8", "tensor", dst_type_max=top)
        chosen[f"hifloat8, max {top:g}"] = Setting(aj.Recipe(quantizer, quantizer))
    return chosen


def _check_plot(plot: Path, figure: Any, force: bool) -> None:
    """Checks that the plot can be written, before the long run starts."""
    if plot.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise aj.AscendError(f"--plot is {plot}; give a name that ends in .png, .svg or .pdf.")
    if not plot.parent.is_dir():
        raise aj.AscendError(f"--plot is {plot}, but {plot.parent} is not a folder; create it.")
    if plot.exists() and not force:
        raise aj.AscendError(f"{plot} exists. Pass --force to replace it, or another --plot.")


if __name__ == "__main__":
    typer.run(main)
