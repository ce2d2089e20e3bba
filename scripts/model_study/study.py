"""Measures what each recipe does to a pretrained model: python scripts/model_study/study.py"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import language_model
import numpy as np
import typer
from language_model import RANKS, Config, Trace, Weights
from rich.progress import track
from rich.table import Table

import ascendjax as aj
from ascendjax._src.cli.console import console, refusing
from ascendjax._src.errors import import_extra
from ascendjax._src.layers.recipe import PRESETS

BUILT_IN_TEXT = Path(__file__).with_name("text.txt")


class Result(NamedTuple):
    """One recipe against float32. Each figure is a mean over tokens.

    Attributes:
        kl: KL(float32 || recipe) of the next-token distributions, in nats.
        top1: how often both rank the same token first.
        mlp_error: each layer's relative L2 error, where its MLP gets the float32 model's input.
        hidden_error: that of the residual stream after each layer, where errors accumulate.
    """

    kl: Any
    top1: Any
    mlp_error: Any
    hidden_error: Any


def study(
    config: Config, weights: Weights, tokens: np.ndarray, recipes: Mapping[str, aj.Recipe]
) -> dict[str, Result]:
    """Runs the model in float32, then with each recipe."""
    reference = jax.block_until_ready(
        language_model.forward(config, aj.Recipe(None, None), weights, tokens)
    )
    results = {}
    for name, recipe in track(recipes.items(), "Recipes", console=console(stderr=True)):
        trace = jax.block_until_ready(language_model.forward(config, recipe, weights, tokens))
        alone = jax.block_until_ready(
            language_model.each_mlp(recipe, weights, reference.mlp_inputs)
        )
        results[name] = jax.device_get(score(reference, trace._replace(mlp_outputs=alone)))
    return results


@jax.jit
def score(reference: Trace, trace: Trace) -> Result:
    """Compares two forward passes."""

    def relative_error(actual: jax.Array, exact: jax.Array) -> jax.Array:
        return (jnp.linalg.norm(actual - exact, axis=-1) / jnp.linalg.norm(exact, axis=-1)).mean(-1)

    p, q = jax.nn.log_softmax(reference.logits), jax.nn.log_softmax(trace.logits)
    return Result(
        (jnp.exp(p) * (p - q)).sum(-1).mean(),
        (p.argmax(-1) == q.argmax(-1)).mean(),
        relative_error(trace.mlp_outputs, reference.mlp_outputs),
        relative_error(trace.hidden, reference.hidden),
    )


def tokenize(folder: Path, path: Path) -> np.ndarray:
    """The tokens of a UTF-8 text file."""
    tokenizers = import_extra("tokenizers", "examples")
    if not (vocabulary := folder / "tokenizer.json").is_file():
        raise aj.AscendError(f"{folder} has no tokenizer.json; save the model's tokenizer there.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise aj.AscendError(f"{path} is not UTF-8 text ({error}); save it as UTF-8.") from None
    tokenizer = tokenizers.Tokenizer.from_file(str(vocabulary))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    tokens = tokenizer.encode(text).ids
    if len(tokens) < RANKS:
        raise aj.AscendError(
            f"{path} holds {len(tokens)} tokens; the study needs at least {RANKS}."
        )
    return np.array(tokens, np.int32)


def tabulate(results: Mapping[str, Result]) -> Table:
    """One row for each recipe."""
    table = Table("recipe", "KL (nats)", "top-1", "mean MLP error", "worst (layer)", box=None)
    for name, result in results.items():
        errors = result.mlp_error
        worst = f"{errors.max():.1%} ({errors.argmax()})"
        table.add_row(name, f"{result.kl:.4f}", f"{result.top1:.1%}", f"{errors.mean():.1%}", worst)
    return table


def draw(figure: Any, results: Mapping[str, Result], title: str) -> None:
    """Plots the KL divergence and both errors per layer."""
    bars, alone, carried = figure.subplots(1, 3)
    for index, (name, result) in enumerate(results.items()):
        colour = f"C{index}"
        bars.bar_label(bars.barh(name, result.kl, color=colour), fmt="%.3f", padding=3)
        alone.plot(100 * result.mlp_error, ".-", color=colour)
        carried.plot(100 * result.hidden_error, ".-", color=colour)
    bars.set(title="KL divergence from float32", xlabel="nats per token")
    bars.margins(x=0.2)
    bars.invert_yaxis()
    for axes, heading in ((alone, "Each MLP alone"), (carried, "Residual stream")):
        axes.set(title=heading, xlabel="layer", ylabel="relative error (%)", yscale="log")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.yaxis.get_minor_locator().set_params(subs=(2, 3, 5))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    figure.suptitle(title, parse_math=False)


@refusing
def main(
    model: Annotated[
        str, typer.Option(help="A Llama or GPT-2 model: its hub name, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text: Annotated[
        Path | None, typer.Option(help="A UTF-8 text file, in place of the built-in text.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=RANKS, help="The most tokens to use.")] = 512,
    recipe: Annotated[
        list[str] | None, typer.Option(help="A preset; repeat it for several. Default: all.")
    ] = None,
    hifloat8_max: Annotated[
        list[float] | None, typer.Option(help="Also try hifloat8 with this maximum; repeatable.")
    ] = None,
    plot: Annotated[Path, typer.Option(help="Where the plot goes.")] = Path("model_study.png"),
    force: Annotated[bool, typer.Option("--force", help="Replace an existing plot.")] = False,
) -> None:
    """Runs a language model with quantized MLPs over 4 ranks, and compares it with float32."""
    aj.use_virtual_devices(RANKS + 1)  # A spare device keeps queued collectives from deadlocking.
    recipes = {name: aj.Recipe.preset(name) for name in recipe or PRESETS}
    for top in hifloat8_max or ():
        quantizer = aj.Quantizer("hifloat8", "tensor", dst_type_max=top)
        recipes[f"hifloat8, max {top:g}"] = aj.Recipe(quantizer, quantizer)
    figure = import_extra("matplotlib.figure", "examples").Figure((13, 4.2), layout="constrained")
    _check_plot(plot, figure, force)
    folder = language_model.locate(model)
    found = tokenize(folder, text or BUILT_IN_TEXT)
    config, weights = language_model.load(folder)
    count = min(len(found), tokens, config.context) // RANKS * RANKS
    results = study(config, weights, found[:count], recipes)
    title = f"{model}, the first {count} of {len(found)} tokens, MLPs over {RANKS} ranks"
    console().print(title, tabulate(results))
    draw(figure, results, title)
    figure.savefig(plot, dpi=100)
    console().print(f"Wrote {plot}")


def _check_plot(plot: Path, figure: Any, force: bool) -> None:
    """Refuses before the long run what would fail after it."""
    if plot.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise aj.AscendError(f"--plot is {plot}; give a name that ends in .png, .svg or .pdf.")
    if not plot.parent.is_dir():
        raise aj.AscendError(f"--plot is {plot}, but {plot.parent} is not a folder; create it.")
    if plot.exists() and not force:
        raise aj.AscendError(f"{plot} exists. Pass --force to replace it, or another --plot.")


if __name__ == "__main__":
    typer.run(main)
