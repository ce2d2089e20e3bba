"""Times the first call of a training step: tracing, compiling and running it."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import ascendjax as aj

from . import peers, workloads
from .harness import OURS, Comparison, Goal

ALLOCATORS = ("default",)
LAYERS, M, WIDTH = 24, 128, 512
# For each preset that qwix has, the limit on our time divided by qwix's time.
LIMITS = {"mxfp8": 2.5, "mxfp4": 2, "int8": 2, "fp8": 2, "fp8_block": 2.5, "fp8_deepseek": 2.5}


def suite() -> Iterator[Comparison]:
    """Compares with qwix on 24 unrolled layers of (128, 512, 512), with all weight gradients."""
    for preset, limit in LIMITS.items():
        layers: dict[str, peers.Layer] = {OURS: functools.partial(aj.linear, recipe=preset)}
        layers |= peers.qwix_layer(preset)
        yield Comparison(
            f"first call, {LAYERS} layers, {preset}",
            {name: first_call(layer) for name, layer in layers.items()},
            [Goal(("qwix",), default=limit)],
            rounds=3,
        )


def first_call(layer: peers.Layer, layers: int = LAYERS) -> Callable[[], object]:
    """Returns a function that clears JAX's caches and then runs one training step."""
    x = jnp.asarray(workloads.gaussian(M, WIDTH))
    weights = [jnp.asarray(w / WIDTH**0.5) for w in workloads.gaussian(layers, WIDTH, WIDTH)]

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in weights:
            x = jnp.tanh(layer(x, w))
        return (x**2).mean()

    def run() -> object:
        jax.clear_caches()
        return jax.jit(jax.value_and_grad(loss))(weights, x)

    return run
