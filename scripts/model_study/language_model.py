"""Llama and GPT-2 checkpoints in JAX, with their MLPs tensor-parallel and all else in float32."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from safetensors import SafetensorError, safe_open

import ascendjax as aj
from ascendjax._src.errors import import_extra
from ascendjax.files import read_tensor

RANKS = 4
Weights = dict[str, Any]
Reader = Callable[[str], np.ndarray]

# Settings that would change the arithmetic, with the only value that is implemented.
_FIXED = {
    "llama": {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_scaling": None,
    },
    "gpt2": {
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
}
# Our name for each (weight, bias) of a layer, and the checkpoint's.
_PARTS = {
    "llama": {
        "norm1": "input_layernorm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "out": "self_attn.o_proj",
        "norm2": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
    "gpt2": {
        "norm1": "ln_1",
        "qkv": "attn.c_attn",
        "out": "attn.c_proj",
        "norm2": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The static facts of a model. GPT-2 has no `rope_theta`."""

    family: str
    layers: int
    heads: int
    key_heads: int
    context: int
    epsilon: float
    rope_theta: float | None = None


class Trace(NamedTuple):
    """A forward pass. All but the logits have a leading axis of layers."""

    logits: jax.Array
    hidden: jax.Array
    mlp_inputs: jax.Array
    mlp_outputs: jax.Array


def locate(model: str) -> Path:
    """The folder of a model, downloading it if `model` is a name on the Hugging Face hub."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    hub = import_extra("huggingface_hub", "examples")
    files = ["config.json", "tokenizer.json", "model*.safetensors"]
    try:
        return Path(hub.snapshot_download(model, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise aj.AscendError(
            f"model {model!r} is not a folder, and the hub did not supply it: {error}"
        ) from None


def load(folder: Path) -> tuple[Config, Weights]:
    """Reads a checkpoint. Each matrix becomes float32 (k, n), and the layers are stacked."""
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        config, read = _config(settings), _reader(folder)
    except (json.JSONDecodeError, KeyError, SafetensorError) as error:
        raise aj.AscendError(f"{folder} holds a damaged or incomplete model: {error!r}.") from None
    llama = config.family == "llama"

    def part(name: str) -> tuple[np.ndarray, np.ndarray | None]:
        weight = read(f"{name}.weight")
        return (weight.T, None) if llama else (weight, read(f"{name}.bias"))

    stem = "layers" if llama else "h"
    layers = [
        {ours: part(f"{stem}.{index}.{theirs}") for ours, theirs in _PARTS[config.family].items()}
        for index in range(config.layers)
    ]
    if (width := layers[0]["up"][0].shape[1]) % RANKS:
        raise aj.AscendError(f"The MLPs are {width} wide, which {RANKS} ranks cannot share.")
    embedding = jnp.asarray(read("embed_tokens.weight" if llama else "wte.weight"))
    tied = settings.get("tie_word_embeddings", not llama)
    weights = {
        "embedding": embedding,
        "positions": None if llama else read("wpe.weight"),
        "layers": jax.tree.map(lambda *arrays: np.stack(arrays), *layers),
        "norm": part("norm" if llama else "ln_f"),
        "head": embedding if tied else read("lm_head.weight"),
    }
    return config, jax.tree.map(jnp.asarray, weights)


def _config(settings: dict[str, Any]) -> Config:
    family = settings.get("model_type")
    if family not in _FIXED:
        raise aj.AscendError(f"model_type is {family!r}; use a 'llama' or 'gpt2' model.")
    rope = settings.get("rope_parameters") or {}
    for name, wanted in (_FIXED[family] | {"rope_type": "default"}).items():
        if (found := (settings | rope).get(name, wanted)) != wanted:
            raise aj.AscendError(f"The model's {name} is {found!r}; only {wanted!r} is supported.")
    if family == "gpt2":
        names = ("n_layer", "n_head", "n_head", "n_positions", "layer_norm_epsilon")
        return Config(family, *(settings[name] for name in names))
    heads = settings["num_attention_heads"]
    return Config(
        family,
        settings["num_hidden_layers"],
        heads,
        settings.get("num_key_value_heads") or heads,
        settings["max_position_embeddings"],
        settings["rms_norm_eps"],
        (settings | rope).get("rope_theta", 10000.0),
    )


def _reader(folder: Path) -> Reader:
    homes: dict[str, tuple[Path, str]] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            names = file.keys()
        homes |= {n.removeprefix("model.").removeprefix("transformer."): (path, n) for n in names}

    def read(name: str) -> np.ndarray:
        if name not in homes:
            raise aj.AscendError(f"No model*.safetensors in {folder} holds {name}.")
        path, stored = homes[name]
        return read_tensor(path, name=stored).astype(np.float32)

    return read


@functools.partial(jax.jit, static_argnums=(0, 1))
def forward(config: Config, recipe: aj.Recipe, weights: Weights, tokens: jax.Array) -> Trace:
    """Runs one sequence, whose length the ranks must be able to share."""

    def block(x: jax.Array, layer: Weights) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        x += _attention(config, layer, _norm(config, x, *layer["norm1"]))
        inputs = _norm(config, x, *layer["norm2"])
        outputs = _mlp(recipe, layer, inputs)
        return x + outputs, (x + outputs, inputs, outputs)

    x = weights["embedding"][tokens]
    if weights["positions"] is not None:
        x += weights["positions"][: len(tokens)]
    x, per_layer = lax.scan(block, x, weights["layers"])
    return Trace(_norm(config, x, *weights["norm"]) @ weights["head"].T, *per_layer)


@functools.partial(jax.jit, static_argnums=0)
def each_mlp(recipe: aj.Recipe, weights: Weights, inputs: jax.Array) -> jax.Array:
    """Each layer's MLP on an input of its own, so that no error is passed on."""
    return lax.map(lambda pair: _mlp(recipe, *pair), (weights["layers"], inputs))


def _mlp(recipe: aj.Recipe, layer: Weights, x: jax.Array) -> jax.Array:
    """The ranks share the tokens outside the MLP, and its hidden units inside."""
    columns, rows = (P(None, "rank"), P("rank")), (P("rank"), P())
    specs = {n: s for n, s in (("gate", columns), ("up", columns), ("down", rows)) if n in layer}

    def on_rank(x: jax.Array, parts: Weights) -> jax.Array:
        def column(name: str) -> jax.Array:
            return aj.column_parallel_linear(x, *parts[name], axis_name="rank", recipe=recipe)

        h = column("up")
        h = jax.nn.silu(column("gate")) * h if "gate" in parts else jax.nn.gelu(h)
        return aj.row_parallel_linear(h, *parts["down"], axis_name="rank", recipe=recipe)

    mesh = Mesh(jax.devices("cpu")[:RANKS], ("rank",))
    mapped = jax.shard_map(on_rank, mesh=mesh, in_specs=(P("rank"), specs), out_specs=P("rank"))
    return mapped(x, {name: layer[name] for name in specs})


def _affine(x: jax.Array, w: jax.Array, b: jax.Array | None) -> jax.Array:
    return x @ w if b is None else x @ w + b[None]


def _norm(config: Config, x: jax.Array, gain: jax.Array, bias: jax.Array | None) -> jax.Array:
    if config.family == "gpt2":
        x -= x.mean(-1, keepdims=True)
    x = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + config.epsilon) * gain[None]
    return x if bias is None else x + bias[None]


def _attention(config: Config, layer: Weights, x: jax.Array) -> jax.Array:
    if "qkv" in layer:
        q, k, v = jnp.split(_affine(x, *layer["qkv"]), 3, axis=-1)
    else:
        q, k, v = (_affine(x, *layer[name]) for name in "qkv")
    q = q.reshape(len(x), config.heads, -1)
    k, v = (a.reshape(len(x), config.key_heads, -1) for a in (k, v))
    if config.rope_theta is not None:
        q, k = _rotate(q, config.rope_theta), _rotate(k, config.rope_theta)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return _affine(mixed.reshape(len(x), -1), *layer["out"])


def _rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotary positions, pairing each feature with the one half a head further on."""
    length, _, size = x.shape
    angle = np.outer(np.arange(length), theta ** -(np.arange(0, size, 2) / size))[:, None]
    cos, sin = np.cos(angle).astype(np.float32), np.sin(angle).astype(np.float32)
    low, high = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
