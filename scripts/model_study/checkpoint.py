"""Reads a Llama or GPT-2 checkpoint and its tokenizer, as the Hugging Face hub stores them."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from language_model import Config, Weights

import ascendjax as aj
from ascendjax._src.errors import import_extra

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
# Our name for each part of a layer, and the checkpoint's.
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


def locate(model: str) -> Path:
    """Returns a model's folder, after downloading it if `model` is a Hugging Face name."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    hub = import_extra("huggingface_hub", "examples")
    files = ["config.json", "tokenizer.json", "model*.safetensors*"]
    try:
        return Path(hub.snapshot_download(model, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise aj.AscendError(
            f"model {model!r} is not a folder, and the hub did not supply it: {error}"
        ) from None


def load(folder: Path) -> tuple[Config, Weights]:
    """Reads a checkpoint, float or quantized, as a float32 model with stacked (k, n) matrices."""
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        config = _config(settings)
        stored = aj.files.load_checkpoint(folder, dtype=jnp.float32)
        tensors = {re.sub(r"^(model|transformer)\.", "", name): stored[name] for name in stored}
        tied = settings.get("tie_word_embeddings", config.family == "gpt2")
        return config, _weights(config, tensors, tied)
    except (json.JSONDecodeError, KeyError) as error:
        raise aj.AscendError(f"{folder} holds a damaged or incomplete model: {error!r}.") from None


def load_quantized(folder: Path, config: Config, weights: Weights) -> Weights:
    """Reads a quantized checkpoint of the model that `config` and `weights` describe."""
    own_config, stored = load(folder)
    ours, theirs = weights["embedding"], stored["embedding"]
    same_model = own_config == config and ours.shape == theirs.shape
    # A tool may have rounded the embedding to 16 bits.
    if not (same_model and jnp.linalg.norm(ours - theirs) < 0.01 * jnp.linalg.norm(ours)):
        raise aj.AscendError(
            f"{folder} has other settings or another embedding than --model. Give the model that "
            "it was made from. A model with a rotated residual stream is not supported."
        )
    return stored


def _weights(config: Config, tensors: Weights, tied: bool) -> Weights:
    llama = config.family == "llama"

    def part(name: str) -> Weights:
        weight = tensors[f"{name}.weight"]
        if isinstance(weight, aj.QuantizedLinear):
            weight = dataclasses.replace(weight, weight=weight.weight.T)
        elif llama:
            weight = weight.T
        return {"weight": weight} if llama else {"weight": weight, "bias": tensors[f"{name}.bias"]}

    def stack(name: str) -> Weights:
        parts = [part(f"{'layers' if llama else 'h'}.{i}.{name}") for i in range(config.layers)]
        if len({jax.tree.structure(layer) for layer in parts}) > 1:
            raise aj.AscendError(f"The scheme of {name} differs between layers; use one for all.")
        return jax.tree.map(lambda *arrays: jnp.asarray(np.stack(arrays)), *parts)

    embedding = tensors["embed_tokens.weight" if llama else "wte.weight"]
    return {
        "embedding": embedding,
        "positions": None if llama else tensors["wpe.weight"],
        "layers": {ours: stack(theirs) for ours, theirs in _PARTS[config.family].items()},
        "norm": part("norm" if llama else "ln_f"),
        "head": tensors.get("lm_head.weight", embedding) if tied else tensors["lm_head.weight"],
    }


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


def tokenize(folder: Path, path: Path) -> np.ndarray:
    """Returns the tokens of a UTF-8 text file."""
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
    return np.array(tokenizer.encode(text).ids, np.int32)
