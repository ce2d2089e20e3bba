"""Times a training step through `quantize_model` against the same model written with `linear`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ascendjax as aj

from .harness import OURS, Comparison, Goal

ALLOCATORS = ("warm",)
RECIPE, BY_HAND = "mxfp8", "layers placed by hand"
BLOCKS, TOKENS, WIDTH, HIDDEN = 4, 512, 256, 1024
Params = dict[str, jax.Array]
Model = Callable[[Params, jax.Array], jax.Array]


def suite() -> Iterator[Comparison]:
    """Times the loss and gradients of a stack of MLPs, after compilation and on the first call."""
    rng = np.random.default_rng(0)
    shapes = {"up": (BLOCKS, WIDTH, HIDDEN), "down": (BLOCKS, HIDDEN, WIDTH)}
    params = {
        name: jnp.asarray(rng.standard_normal(shape, np.float32) / 32)
        for name, shape in shapes.items()
    }
    x = jnp.asarray(rng.standard_normal((TOKENS, WIDTH), np.float32))
    models: dict[str, Model] = {
        OURS: aj.quantize_model(functools.partial(_loss, jnp.matmul), RECIPE),
        BY_HAND: functools.partial(_loss, functools.partial(aj.linear, recipe=RECIPE)),
    }
    steps = {
        name: functools.partial(jax.jit(jax.value_and_grad(model)), params, x)
        for name, model in models.items()
    }
    work = f"quantize_model, {RECIPE}, training step"
    yield Comparison(work, steps, [Goal((BY_HAND,), 1.1)], {BY_HAND: 1e-5}, rounds=15)
    first_calls = {name: functools.partial(_first_call, step) for name, step in steps.items()}
    yield Comparison(f"{work}, first call", first_calls, [Goal((BY_HAND,), 1.3)], rounds=3)


def _loss(
    dot: Callable[[jax.Array, jax.Array], jax.Array], params: Params, x: jax.Array
) -> jax.Array:
    def step(x: jax.Array, block: Params) -> tuple[jax.Array, None]:
        return x + dot(jax.nn.gelu(dot(x, block["up"])), block["down"]), None

    return jnp.mean(jax.lax.scan(step, x, params)[0] ** 2)


def _first_call(step: Callable[[], Any]) -> Any:
    """Traces, compiles and runs a step."""
    jax.clear_caches()
    return step()
