"""Reads a Llama or GPT-2 checkpoint and its tokenizer, as the Hugging Face hub stores them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from language_model import Config, Weights
from safetensors import SafetensorError, safe_open

import ascendjax as aj
from ascendjax._src.errors import import_extra
from ascendjax.files import read_tensor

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

    def part(name: str) -> Weights:
        weight = read(f"{name}.weight")
        return {"weight": weight.T} if llama else {"weight": weight, "bias": read(f"{name}.bias")}

    stem = "layers" if llama else "h"
    layers = [
        {ours: part(f"{stem}.{index}.{theirs}") for ours, theirs in _PARTS[config.family].items()}
        for index in range(config.layers)
    ]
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
    locations: dict[str, tuple[Path, str]] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            names = file.keys()
        locations |= {
            n.removeprefix("model.").removeprefix("transformer."): (path, n) for n in names
        }

    def read(name: str) -> np.ndarray:
        if name not in locations:
            raise aj.AscendError(f"No model*.safetensors in {folder} holds {name}.")
        path, stored = locations[name]
        return read_tensor(path, name=stored).astype(np.float32)

    return read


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
