"""Times the first call of a training step and of a model: tracing, compiling and running it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ascendjax as aj

from . import peers, workloads
from .harness import OURS, Comparison, Goal

ALLOCATORS = ("default",)
LAYERS, M, WIDTH = 24, 128, 512
# For each preset that qwix has, the limit on our time divided by qwix's time.
LIMITS = {"mxfp8": 2, "mxfp4": 2, "int8": 2, "fp8": 2, "fp8_block": 2.5, "fp8_deepseek": 2.5}
# The sizes of SmolLM2-135M, which has 211 products.
BLOCKS, MODEL_WIDTH, KEY_WIDTH, HEAD_WIDTH, HIDDEN, VOCABULARY = 30, 576, 192, 64, 1536, 49152
FLOAT_MODEL = "the float model"
MODEL_LIMIT = 5 if hasattr(jax, "Inline") else 9  # JAX 0.10 optimizes every layer again.
Params = dict[str, Any]


def suite() -> Iterator[Comparison]:
    """Yields the training steps, and then the models."""
    yield from _training_steps()
    yield from _models()


def _training_steps() -> Iterator[Comparison]:
    """Compares with qwix on 24 unrolled layers of (128, 512, 512), with all weight gradients."""
    weights = [jnp.asarray(w / WIDTH**0.5) for w in workloads.gaussian(LAYERS, WIDTH, WIDTH)]

    def compare(name: str, preset: str, stored: bool = False, **options: Any) -> Comparison:
        ours = functools.partial(aj.linear, recipe=preset, **options)
        quantizer = aj.Recipe.preset(preset).w
        assert quantizer is not None
        own = [aj.quantize(w, quantizer, axis=0) for w in weights] if stored else weights
        steps = {OURS: _step(ours, own, stored)}
        steps |= {n: _step(layer, weights, stored) for n, layer in peers.qwix_layer(preset).items()}
        goal = Goal(("qwix",), default=LIMITS[preset])
        return Comparison(f"first call, {LAYERS} layers, {name}", steps, [goal], rounds=3)

    for preset in LIMITS:
        yield compare(preset, preset)
    yield compare("950, mxfp8", "mxfp8", target="950")
    yield compare("stored mxfp8", "mxfp8", stored=True)


def _step(layer: peers.Layer, weights: list[Any], frozen: bool) -> Callable[[], object]:
    """Returns the first call of a step. With frozen weights, it takes the gradient in x."""

    def loss(weights: list[Any], x: jax.Array) -> jax.Array:
        for w in weights:
            x = jnp.tanh(layer(x, w))
        return (x**2).mean()

    x = jnp.asarray(workloads.gaussian(M, WIDTH))
    return lambda: first_call(jax.jit(jax.value_and_grad(loss, int(frozen))), weights, x)


def _models() -> Iterator[Comparison]:
    """Compares with the float model on a forward pass of 128 tokens, with the blocks unrolled."""
    tokens = np.arange(M, dtype=np.int32)

    @functools.cache
    def params(stored: bool) -> object:
        if stored:
            return aj.quantize_params(_language_model, "mxfp8", params(False), tokens)
        return _random_params()

    def run(model: Callable[[], Callable[..., jax.Array]], stored: bool = False) -> object:
        return first_call(jax.jit(model()), params(stored), tokens)

    quantized = functools.partial(aj.quantize_model, _language_model)
    for name, ours in {
        "mxfp8": lambda: run(lambda: quantized("mxfp8")),
        "950, mxfp8": lambda: run(lambda: quantized("mxfp8", target="950")),
        "stored mxfp8": lambda: run(quantized, stored=True),
    }.items():
        contenders = {OURS: ours, FLOAT_MODEL: lambda: run(lambda: _language_model)}
        goal = Goal((FLOAT_MODEL,), default=MODEL_LIMIT)
        yield Comparison(f"first call, SmolLM2, {name}", contenders, [goal], rounds=3)


def first_call(function: Callable[..., object], *args: object) -> object:
    """Clears JAX's caches, so that the call traces and compiles."""
    jax.clear_caches()
    return function(*args)


def _random_params() -> Params:
    def weight(k: int, n: int) -> jax.Array:
        return jnp.asarray(workloads.gaussian(k, n) / k**0.5)

    d = MODEL_WIDTH
    shapes = {"q": (d, d), "k": (d, KEY_WIDTH), "v": (d, KEY_WIDTH), "out": (d, d)}
    shapes |= {"gate": (d, HIDDEN), "up": (d, HIDDEN), "down": (HIDDEN, d)}
    gains = {"norm1": jnp.ones(d), "norm2": jnp.ones(d)}
    blocks = [{name: weight(*s) for name, s in shapes.items()} | gains for _ in range(BLOCKS)]
    ends = {"embedding": weight(VOCABULARY, d), "head": weight(d, VOCABULARY)}
    return {"blocks": blocks, "norm": jnp.ones(d), **ends}


def _language_model(params: Params, tokens: jax.Array) -> jax.Array:
    """Llama's architecture, for one sequence."""
    angles = np.outer(np.arange(M), 1e5 ** -np.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False))
    cos, sin = (f(angles[:, None]).astype(np.float32) for f in (np.cos, np.sin))

    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain[None]

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x = params["embedding"][tokens]
    for block in params["blocks"]:
        h = norm(x, block["norm1"])
        q, k, v = ((h @ block[name]).reshape(M, -1, HEAD_WIDTH) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += mixed.reshape(M, -1) @ block["out"]
        h = norm(x, block["norm2"])
        x += (jax.nn.silu(h @ block["gate"]) * (h @ block["up"])) @ block["down"]
    return norm(x, params["norm"]) @ params["head"]
