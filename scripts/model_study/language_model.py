"""Llama and GPT-2 in plain JAX, with no code for quantization."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Weights = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Config:
    """The hyperparameters of a model. GPT-2 has no `rope_theta`."""

    family: str
    layers: int
    heads: int
    key_heads: int
    context: int
    epsilon: float
    rope_theta: float | None = None


class Trace(NamedTuple):
    """The results of a forward pass. Each except the logits has a leading axis of layers."""

    logits: jax.Array
    hidden: jax.Array
    mlp_inputs: jax.Array
    mlp_outputs: jax.Array


def forward(config: Config, weights: Weights, tokens: jax.Array | np.ndarray) -> Trace:
    """Runs the model on tokens of shape `(batch, length)`."""

    def block(x: jax.Array, layer: Weights) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        x += _attention(config, layer, _norm(config, layer["norm1"], x))
        outputs = _mlp(config, layer, x)
        return x + outputs, (x + outputs, x, outputs)

    x = weights["embedding"][tokens]
    if weights["positions"] is not None:
        x += weights["positions"][None, : tokens.shape[1]]
    x, per_layer = lax.scan(block, x, weights["layers"])
    return Trace(_norm(config, weights["norm"], x) @ weights["head"].T, *per_layer)


def each_mlp(config: Config, weights: Weights, inputs: jax.Array) -> jax.Array:
    """Runs each layer's MLP on its own input, so that errors do not accumulate."""
    return lax.map(lambda pair: _mlp(config, *pair), (weights["layers"], inputs))


def _mlp(config: Config, layer: Weights, x: jax.Array) -> jax.Array:
    """Includes the norm, because a quantized checkpoint may have moved factors into it."""
    x = _norm(config, layer["norm2"], x)
    h = _project(layer["up"], x)
    h = jax.nn.silu(_project(layer["gate"], x)) * h if "gate" in layer else jax.nn.gelu(h)
    return _project(layer["down"], h)


def _project(part: Weights, x: jax.Array) -> jax.Array:
    """Multiplies in the weight's dtype. The rest of the model uses float32."""
    return _add_bias(part, (x.astype(part["weight"].dtype) @ part["weight"]).astype(x.dtype))


def _norm(config: Config, part: Weights, x: jax.Array) -> jax.Array:
    if config.family == "gpt2":
        x -= x.mean(-1, keepdims=True)
    x *= lax.rsqrt((x * x).mean(-1, keepdims=True) + config.epsilon)
    return _add_bias(part, x * part["weight"][None, None])


def _add_bias(part: Weights, x: jax.Array) -> jax.Array:
    return x + part["bias"][None, None] if "bias" in part else x


def _attention(config: Config, layer: Weights, x: jax.Array) -> jax.Array:
    if "qkv" in layer:
        q, k, v = jnp.split(_project(layer["qkv"], x), 3, axis=-1)
    else:
        q, k, v = (_project(layer[name], x) for name in "qkv")
    q = q.reshape(*x.shape[:2], config.heads, -1)
    k, v = (a.reshape(*x.shape[:2], config.key_heads, -1) for a in (k, v))
    if config.rope_theta is not None:
        q, k = _rotate(q, config.rope_theta), _rotate(k, config.rope_theta)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return _project(layer["out"], mixed.reshape(*x.shape[:2], -1))


def _rotate(x: jax.Array, theta: float) -> jax.Array:
    """Applies rotary position embeddings, pairing feature i with feature i + size / 2."""
    _, length, _, size = x.shape
    angle = np.outer(np.arange(length), theta ** -(np.arange(0, size, 2) / size))[None, :, None]
    cos, sin = np.cos(angle).astype(np.float32), np.sin(angle).astype(np.float32)
    low, high = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
