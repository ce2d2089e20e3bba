"""A training step of a model from `quantize_model`, beside one with layers placed by hand."""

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
BLOCKS, BATCH, LENGTH, WIDTH, HEADS = 4, 4, 128, 256, 4
Params = dict[str, jax.Array]
Model = Callable[[Params, jax.Array], jax.Array]


def suite() -> Iterator[Comparison]:
    """The loss and every weight's gradient of a small transformer, compiled and from scratch."""
    rng = np.random.default_rng(0)
    multiples = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    params = {
        name: jnp.asarray(rng.standard_normal((BLOCKS, k * WIDTH, n * WIDTH), np.float32) / 32)
        for name, (k, n) in multiples.items()
    }
    x = jnp.asarray(rng.standard_normal((BATCH, LENGTH, WIDTH), np.float32))
    models: dict[str, Model] = {
        OURS: aj.quantize_model(functools.partial(_loss, jnp.matmul), RECIPE),
        BY_HAND: functools.partial(_loss, functools.partial(aj.linear, recipe=RECIPE)),
    }
    steps = {
        name: functools.partial(jax.jit(jax.value_and_grad(model)), params, x)
        for name, model in models.items()
    }
    work = f"quantize_model, {RECIPE}, training step"
    yield Comparison(work, steps, [Goal((BY_HAND,), 1.1)], {BY_HAND: 1e-5}, rounds=21)
    first_calls = {name: functools.partial(_first_call, step) for name, step in steps.items()}
    yield Comparison(f"{work}, first call", first_calls, [Goal((BY_HAND,), 1.3)], rounds=3)


def _loss(
    dot: Callable[[jax.Array, jax.Array], jax.Array], params: Params, x: jax.Array
) -> jax.Array:
    def step(x: jax.Array, block: Params) -> tuple[jax.Array, None]:
        qkv = dot(jax.nn.standardize(x), block["qkv"]).reshape(BATCH, LENGTH, 3 * HEADS, -1)
        q, k, v = jnp.split(qkv, 3, axis=2)
        x += dot(jax.nn.dot_product_attention(q, k, v).reshape(x.shape), block["out"])
        x += dot(jax.nn.gelu(dot(jax.nn.standardize(x), block["up"])), block["down"])
        return x, None

    return jnp.mean(jax.lax.scan(step, x, params)[0] ** 2)


def _first_call(step: Callable[[], Any]) -> Any:
    """Traces, compiles and runs a step."""
    jax.clear_caches()
    return step()
