"""Reads a checkpoint's JSON files and tensor headers, and checks that they agree."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import AscendError, check_choice
from ascendjax._src.files import binary
from ascendjax._src.files.checkpoints import compressed_tensors, modelslim
from ascendjax._src.files.checkpoints.layout import (
    FLOATS,
    CheckpointLayout,
    StoredLayer,
    check_headers,
    unused_tensor_error,
)
from ascendjax._src.files.stored import StoredTensor, damaged_file_error, errors_with_path
from ascendjax._src.formats.table import dtype_name, storage_dtype

CONFIG = "config.json"
_DESCRIPTIONS = "quant_model_description*.json"
_MODELSLIM_STEM, _HUGGING_FACE_STEM = "quant_model_weight", "model"
_SHARDS, _INDEX = "{}*.safetensors", "{}*.safetensors.index.json"
# The names of tensors that only make sense to the code that applies a quantization.
_QUANTIZATION_TENSOR = re.compile(
    r"(^|\.)(q(weight|zeros)|(weight_)?g_idx|(mul|deq|[qkv]|kv_cache)_scale|quant_bias|scale_bias"
    r"|(weight|input|output)_(global_)?(scale\w*|offset|zero_point)|weight_(packed|shape))$"
)


class Checkpoint(NamedTuple):
    """The contents of a folder, before any data is read.

    Attributes:
        layers: the quantized layers.
        others: the tensors that belong to none of them, by name.
        dtype: the model's. It is None only if there are no layers.
    """

    layers: list[StoredLayer]
    others: dict[str, StoredTensor]
    dtype: np.dtype | None


@contextlib.contextmanager
def open_checkpoint(
    folder: str | os.PathLike[str], dtype: DTypeLike | None, dtype_argument: str = "dtype"
) -> Iterator[Checkpoint]:
    """Opens a folder. An error while it is open starts with its path."""
    given = None if dtype is None else _model_dtype(dtype, dtype_argument)
    with errors_with_path(folder), contextlib.ExitStack() as opened:
        path = Path(os.path.expanduser(folder))
        if not path.is_dir():
            raise AscendError("there is no such folder. Pass the one that holds the tensor files.")
        config = read_json(path / CONFIG) if (path / CONFIG).exists() else {}
        description = _only(path, _DESCRIPTIONS)
        tensors = _list_tensors(
            path, _MODELSLIM_STEM if description else _HUGGING_FACE_STEM, opened
        )
        try:
            config = (config.get("text_config") or {}) | {k: v for k, v in config.items() if v}
            if description:
                layouts = modelslim.read_layouts(read_json(description), tensors)
            elif quantization := config.get("quantization_config"):
                layouts = compressed_tensors.read_layouts(quantization, tensors)
            else:
                layouts = {}
        except (TypeError, LookupError, AttributeError, re.error) as error:
            raise AscendError(
                f"the quantization_config in its {CONFIG} lacks an entry, or has one of the wrong "
                f"type ({error!r:.200}). Copy that file again."
            ) from None
        layers, others = _sort_into_layers(layouts, tensors)
        if given is None and layers:
            if not (stated := config.get("dtype") or config.get("torch_dtype")):
                raise AscendError(
                    f"it has no {CONFIG} that gives the model's dtype. Pass {dtype_argument}: "
                    "the bfloat16, float16 or float32 in which the model is served."
                )
            given = _model_dtype(stated, f"the dtype in its {CONFIG}")
        yield Checkpoint(layers, others, given)


def checkpoint_files(folder: Path) -> list[str]:
    """Returns the names of the files in a folder that `open_checkpoint` could read."""
    stems = (_MODELSLIM_STEM, _HUGGING_FACE_STEM)
    patterns = [
        CONFIG,
        _DESCRIPTIONS,
        *(x.format(stem) for x in (_SHARDS, _INDEX) for stem in stems),
    ]
    return sorted(path.name for pattern in patterns for path in folder.glob(pattern))


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged_file_error(f"{path.name} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise damaged_file_error(f"{path.name} is not a JSON object")
    return content


def check_plain(name: str, type_name: str) -> None:
    """Refuses a tensor outside the quantized layers that a model could not use as it is."""
    if name.endswith((".qweight", ".qzeros")):
        raise AscendError(
            f"{name} is packed by GPTQ or AWQ, which is not read. Run that algorithm with "
            "llmcompressor or msmodelslim, and load the folder that it writes."
        )
    has_codes = name.endswith(".weight") and storage_dtype(type_name).itemsize == 1
    if has_codes:
        raise AscendError(
            f"{name} is {type_name}, but no scale or label says how it is quantized. "
            "A quantized folder needs all its shards and its JSON files."
        )
    if _QUANTIZATION_TENSOR.search(name):
        raise unused_tensor_error(name)


def owner(name: str, layers: dict[str, Any]) -> str | None:
    """Returns the layer that a tensor lies under, at any depth, or None."""
    while name := name.rpartition(".")[0]:
        if name in layers:
            return name
    return None


def _sort_into_layers(
    layouts: dict[str, CheckpointLayout], tensors: dict[str, StoredTensor]
) -> tuple[list[StoredLayer], dict[str, StoredTensor]]:
    owned: dict[str, dict[str, StoredTensor]] = {name: {} for name in layouts}
    others = {}
    for name, stored in tensors.items():
        if layer := owner(name, owned):
            owned[layer][name.removeprefix(f"{layer}.")] = stored
        else:
            others[name] = stored
    for name in sorted(others):
        check_plain(name, str(others[name].type))
    layers = [StoredLayer(name, layouts[name], owned[name]) for name in sorted(layouts)]
    for stored_layer in layers:
        check_headers(stored_layer)
    return layers, others


def _list_tensors(folder: Path, stem: str, opened: contextlib.ExitStack) -> dict[str, StoredTensor]:
    """Lists the tensors of all shards. The index, if any, must agree with them."""
    pattern = _SHARDS.format(stem)
    if index := _only(folder, _INDEX.format(stem)):
        with errors_with_path(index.name):
            listed = binary.read_weight_map(index.read_bytes())
            shards = {x: binary.shard_path(folder, x, name) for name, x in listed.items()}
        for path in folder.glob(pattern):
            if path not in shards.values():
                raise AscendError(f"{index.name} does not list {path.name}. Remove the older one.")
    elif (single := _only(folder, pattern)) is None:
        raise AscendError(
            f"it has no file {pattern}. Pass a folder of safetensors files, as msmodelslim or "
            "save_pretrained writes it."
        )
    elif re.search(r"-of-(?!0*1\.)\d+\.safetensors$", single.name):
        raise AscendError(f"{single.name} is one of several shards. Copy the others and the index.")
    else:
        shards = {single.name: single}
    tensors = {}
    for shard, path in shards.items():
        with errors_with_path(shard):
            contents = binary.safetensors_contents(opened.enter_context(path.open("rb")))
            for name, describe in contents.items():
                if index and listed.get(str(name)) != shard:
                    raise AscendError(
                        f"it holds {name}, which {index.name} does not put there. "
                        "The two files belong to different checkpoints."
                    )
                tensors[str(name)] = describe()
    if index and (missing := sorted(listed.keys() - tensors.keys())):
        raise AscendError(
            f"{index.name} puts {missing[0]} in {listed[missing[0]]}, which has no such tensor. "
            "The two files belong to different checkpoints."
        )
    return tensors


def _only(folder: Path, pattern: str) -> Path | None:
    """Returns the one file that matches a pattern, or None."""
    paths = sorted(folder.glob(pattern))
    if len(paths) > 1:
        raise AscendError(
            f"it has {len(paths)} files {pattern}, such as {paths[0].name}. Keep one checkpoint in "
            "the folder, with its index if it has shards."
        )
    return paths[0] if paths else None


def _model_dtype(dtype: object, argument: str) -> np.dtype:
    name = dtype_name(dtype, argument)
    check_choice(argument, name, FLOATS)
    return storage_dtype(name)
