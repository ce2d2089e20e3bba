"""Runs a language model with each recipe, and on each number of cards."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import language_model
import numpy as np
from language_model import Config, Trace, Weights

import ascendjax as aj
from ascendjax._src.arguments import CommModeName, TargetName
from ascendjax._src.layers.recipe import PRESETS
from ascendjax._src.model.products import Rules

PROJECTIONS = "layers/*"  # Every projection except the output head.
DOWN = "layers/down/weight"
MLP_PATHS = ("layers/gate/weight", "layers/up/weight", DOWN)
CARDS = (1, 2, 4, 8)
LEAST_K = 256  # A chip refuses a shorter shard.

CardRow = tuple[str, TargetName, CommModeName]
CARD_ROWS: tuple[CardRow, ...] = (
    ("bfloat16", "950", "ai_cpu"),
    ("bfloat16", "950", "ccu"),
    ("bfloat16", "A2", "aiv"),
    ("bfloat16", "A2", "ai_cpu"),
    ("fp8", "950", "ai_cpu"),
    ("fp8", "950", "ccu"),
    ("int8", "A2", "aiv"),
)


class Setting(NamedTuple):
    """How the projections are quantized.

    Attributes:
        recipe: the recipe of all projections.
        static: whether the activations' scales are calibrated.
        dynamic_paths: the projections that still compute their scales from the data.
    """

    recipe: aj.Recipe
    static: bool = False
    dynamic_paths: tuple[str, ...] = ()


def settings() -> dict[str, Setting]:
    """Returns the presets and their variants, by name."""
    ceil = aj.Quantizer("float8_e4m3fn", "mx", scale_rule="ceil")
    found = {}
    for name, recipe in PRESETS.items():
        found[name] = Setting(recipe)
        if name == "mxfp8":  # List the two scale rules next to each other.
            found["mxfp8_ceil"] = Setting(aj.Recipe(ceil, ceil))
    for name, symmetric in (("int8_static", True), ("int8_static_zero_point", False)):
        x = aj.Quantizer("int8", "tensor", symmetric=symmetric)
        found[name] = Setting(aj.Recipe(x, PRESETS["int8"].w), static=True)
    found["int8_static_except_down"] = Setting(PRESETS["int8"], True, (DOWN,))
    return found


class Result(NamedTuple):
    """The errors of one run, compared with float32. Each figure is a mean over tokens.

    Attributes:
        kl: KL(float32 || run) of the next-token distributions, in nats.
        top1: how often both rank the same token first.
        mlp_error: each layer's relative L2 error, where its MLP gets the float32 model's input.
        hidden_error: the accumulated relative L2 error of the residual stream after each layer.
    """

    kl: float
    top1: float
    mlp_error: list[float]
    hidden_error: list[float]


@dataclasses.dataclass
class Study:
    """A model, with windows of tokens for scoring it and other windows for calibration."""

    config: Config
    weights: Weights
    tokens: np.ndarray
    calibration: np.ndarray

    def model(self, weights: Weights, tokens: np.ndarray) -> Trace:
        """Runs the model. This is the function that `quantize_model` transforms."""
        return language_model.forward(self.config, weights, tokens)

    def each_mlp(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        return language_model.each_mlp(self.config, weights, inputs)

    @functools.cached_property
    def reference(self) -> Trace:
        return jax.jit(self.model)(self.weights, self.tokens)

    def with_recipe(self, setting: Setting) -> Result:
        """Scores the model with one recipe for every projection, on one card."""
        rules, scales = {PROJECTIONS: setting.recipe}, {}
        if setting.static:
            scales = aj.calibrate(self.model, rules, self.weights, [(self.calibration,)])
            scales = {path: scales[path] for path in scales if path not in setting.dynamic_paths}
        return self._run(self.weights, rules, scales)

    def with_stored(self, weights: Weights) -> Result:
        """Scores the weights of a quantized checkpoint, on one card."""
        return self._run(weights, None, {})

    def _run(self, weights: Weights, rules: Rules | None, scales: dict[str, Any]) -> Result:
        model = aj.quantize_model(self.model, rules, scales=scales)
        mlp_scales = {path: entry for path, entry in scales.items() if path in MLP_PATHS}
        each_mlp = aj.quantize_model(self.each_mlp, rules, scales=mlp_scales)
        trace = jax.jit(model)(weights, self.tokens)
        alone = jax.jit(each_mlp)(weights, self.reference.mlp_inputs[:, :1])
        return score(self.reference, trace._replace(mlp_outputs=alone))

    def on_cards(self, row: CardRow, cards: int) -> Result:
        """Scores the model with row-parallel bfloat16 down projections, in a chip's arithmetic."""
        name, target, comm_mode = row
        recipe = aj.Recipe(None, None) if name == "bfloat16" else name
        rules = {DOWN: aj.RowParallel(recipe, ranks=cards)}
        model = aj.quantize_model(self.model, rules, target=target, comm_mode=comm_mode)
        return score(self.reference, jax.jit(model)(self._weights_for_cards, self.tokens))

    @functools.cached_property
    def _weights_for_cards(self) -> Weights:
        layers = padded_mlps(self.weights["layers"])
        down = layers["down"] | {"weight": layers["down"]["weight"].astype(jnp.bfloat16)}
        return self.weights | {"layers": layers | {"down": down}}


def card_name(row: CardRow, cards: int) -> str:
    """Returns the name under which a result of `on_cards` is saved."""
    return f"{' '.join(row)} on {cards} cards"


def padded_mlps(layers: Weights) -> Weights:
    """Pads each shard with zero hidden units, up to the smallest k that a chip accepts."""
    cards = max(CARDS)

    def pad(x: jax.Array, axis: int) -> jax.Array:
        units = jnp.moveaxis(x, axis, 0)
        shards = jnp.array_split(units, cards)
        size = max(len(shards[0]), LEAST_K)
        padded = [jnp.zeros_like(s, shape=(size, *s.shape[1:])).at[: len(s)].set(s) for s in shards]
        return jnp.moveaxis(jnp.concatenate(padded), 0, axis)

    inward = {name: layers[name] for name in ("gate", "up") if name in layers}
    down = layers["down"] | {"weight": pad(layers["down"]["weight"], 1)}
    return layers | jax.tree.map(lambda x: pad(x, -1), inward) | {"down": down}


def score(reference: Trace, trace: Trace) -> Result:
    """Compares two forward passes. The MLP outputs of `trace` may cover only the first windows."""
    return Result(*(figure.tolist() for figure in _figures(reference, trace)))


@jax.jit
def _figures(reference: Trace, trace: Trace) -> tuple[jax.Array, ...]:
    def relative_error(actual: jax.Array, exact: jax.Array) -> jax.Array:
        exact = exact[:, : actual.shape[1]]
        errors = jnp.linalg.norm(actual - exact, axis=-1) / jnp.linalg.norm(exact, axis=-1)
        return errors.mean((1, 2))

    p, q = jax.nn.log_softmax(reference.logits), jax.nn.log_softmax(trace.logits)
    return (
        (jnp.exp(p) * (p - q)).sum(-1).mean(),
        (p.argmax(-1) == q.argmax(-1)).mean(),
        relative_error(trace.mlp_outputs, reference.mlp_outputs),
        relative_error(trace.hidden, reference.hidden),
    )
