"""Times `quantize_model`: a training step against `linear`, and one token on stored weights."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import ascendjax as aj

from .first_call import first_call
from .harness import OURS, Comparison, Goal

ALLOCATORS = ("warm",)
RECIPE, BY_HAND = "mxfp8", "layers placed by hand"
BLOCKS, TOKENS, WIDTH, HIDDEN = 4, 512, 256, 1024
ON_FLOATS, TOKEN_WIDTH, TOKEN_HIDDEN = "float weights", 1024, 4096
Params = dict[str, jax.Array]
Model = Callable[[Params, jax.Array], jax.Array]


def suite() -> Iterator[Comparison]:
    """Yields the training steps, and then one token for each kind of stored weight."""
    yield from _training_steps()
    yield from map(_one_token, ("int8", "mxfp8", "w4a16"))


def _training_steps() -> Iterator[Comparison]:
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
    first_calls = {name: functools.partial(first_call, step) for name, step in steps.items()}
    yield Comparison(f"{work}, first call", first_calls, [Goal((BY_HAND,), 1.3)], rounds=3)


def _one_token(recipe: str) -> Comparison:
    """Times one token through two MLPs, after `quantize_params` and on the float weights."""
    rng = np.random.default_rng(0)
    shapes = [(TOKEN_HIDDEN, TOKEN_WIDTH), (TOKEN_WIDTH, TOKEN_HIDDEN)] * 2
    floats = [jnp.asarray(rng.standard_normal(s, np.float32) / 32, jnp.bfloat16) for s in shapes]
    x = jnp.asarray(rng.standard_normal((1, TOKEN_WIDTH), np.float32), jnp.bfloat16)
    stored = aj.quantize_params(_mlps, recipe, floats, x)
    contenders = {
        OURS: functools.partial(jax.jit(aj.quantize_model(_mlps)), stored, x),
        ON_FLOATS: functools.partial(jax.jit(aj.quantize_model(_mlps, recipe)), floats, x),
    }
    work = f"quantize_params, {recipe}, one token"
    return Comparison(work, contenders, [Goal((ON_FLOATS,), 0.25)], {ON_FLOATS: 1e-2})


def _mlps(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x += jax.nn.gelu(x @ up.T) @ down.T
    return x


def _loss(
    dot: Callable[[jax.Array, jax.Array], jax.Array], params: Params, x: jax.Array
) -> jax.Array:
    def step(x: jax.Array, block: Params) -> tuple[jax.Array, None]:
        return x + dot(jax.nn.gelu(dot(x, block["up"])), block["down"]), None

    return jnp.mean(jax.lax.scan(step, x, params)[0] ** 2)
