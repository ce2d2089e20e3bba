"""Turns a dict of arrays and layers into the files of a checkpoint folder."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ascendjax._src.errors import AscendError, check_choice
from ascendjax._src.files import binary
from ascendjax._src.files.checkpoints import compressed_tensors, modelslim
from ascendjax._src.files.checkpoints.folder import (
    CONFIG,
    check_plain,
    checkpoint_files,
    owner,
    read_json,
)
from ascendjax._src.files.checkpoints.layout import FLOATS, CheckpointLayout, Fields, layer_tensors
from ascendjax._src.files.limits import brief
from ascendjax._src.files.stored import errors_with_path
from ascendjax._src.files.write import write_set
from ascendjax._src.formats.table import FORMATS, FOUR_BIT, dtype_name
from ascendjax._src.host_arrays import host_array
from ascendjax._src.layers.quantized_linear import QuantizedLinear, check_layer, folded_terms
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.tiling import tiling_of

_LAYOUT_FOR = {
    "modelslim": modelslim.layout_for,
    "compressed-tensors": compressed_tensors.layout_for,
}
_MODELSLIM_SHARD = "quant_model_weights-00001-of-00001.safetensors"
# The names that the tools give to a checkpoint's files. `open_checkpoint` accepts more.
_USUAL_NAME = re.compile(
    r"(config|model(\.safetensors)?|quant_model_(description|weights?)(_w\d+a\d+s?c?(_dynamic|_mix)?)?)"
    r"(-\d+-of-\d+)?\.(json|safetensors(\.index\.json)?)"
)
_SET_BY_SAVING = ("dtype", "torch_dtype", "quantization_config")


def save(
    folder: str | os.PathLike[str],
    params: Mapping[str, Any],
    format: str,
    config: Mapping[str, Any] | None,
    force: bool,
) -> None:
    """Does the work of `save_checkpoint`."""
    check_choice("format", format, _LAYOUT_FOR)
    layers, tensors = _read_params(params)
    settings = _read_config(config, layers)
    path = Path(os.path.expanduser(folder))
    existing = _files_to_replace(path, force, has_config=config is not None)
    float_layers = [
        name.removesuffix(".weight")
        for name, array in tensors.items()
        if name.endswith(".weight") and array.ndim == 2
    ]
    layouts = {name: _layout(name, layer, format) for name, layer in layers.items()}
    for name, layer in layers.items():
        fields = _fields(name, layer, layouts[name], tensors.get(f"{name}.bias"))
        tensors |= layer_tensors(name, layouts[name], fields)
        if "bias" in fields:
            bias = fields["bias"]
            tensors[f"{name}.bias"] = bias.astype(np.float32) if format == "modelslim" else bias

    documents: dict[str, object] = {}
    if format == "modelslim":
        shard = _MODELSLIM_SHARD
        documents["quant_model_weights.safetensors.index.json"] = {
            "metadata": {"total_size": sum(array.nbytes for array in tensors.values())},
            "weight_map": dict.fromkeys(tensors, shard),
        }
        documents["quant_model_description.json"] = modelslim.describe(layouts, list(tensors))
    else:
        shard = "model.safetensors"
        if layouts:
            settings["quantization_config"] = compressed_tensors.describe(layouts, float_layers)
    files = {shard: binary.serialize_safetensors(tensors, {"format": "pt"})}
    for name, document in (documents | {CONFIG: settings}).items():
        files[name] = [json.dumps(document, indent=2).encode() + b"\n"]
    write_set(path, files.items(), remove=[x for x in existing if x not in files], force=force)


def _files_to_replace(folder: Path, force: bool, *, has_config: bool) -> list[str]:
    """Returns the files of the folder's checkpoint. Refuses if anything else would be lost."""
    existing = checkpoint_files(folder)
    for name in existing:
        if not _USUAL_NAME.fullmatch(name):
            raise AscendError(
                f"{folder / name} may not belong to a checkpoint, but loading would take it for a "
                "part of one. Move it away, or choose another folder."
            )
    if existing and not force:
        raise AscendError(
            f"{folder / existing[0]} exists. Choose another folder, or pass force=True to replace "
            "the checkpoint in this one."
        )
    if not has_config and (folder / CONFIG).exists():
        with errors_with_path(folder):
            lost = [key for key in read_json(folder / CONFIG) if key not in _SET_BY_SAVING]
        if lost:
            raise AscendError(
                f"{folder / CONFIG} has entries that would be lost, such as {brief(lost[0])}. Pass "
                "its content as config=, or pass config={} to drop them."
            )
    return existing


def _read_params(params: object) -> tuple[dict[str, QuantizedLinear], dict[str, np.ndarray]]:
    """Returns the layers, by their names without ".weight", and the other tensors."""
    if not isinstance(params, Mapping):
        raise AscendError(f"params is a {type(params).__name__}; pass a flat dict by tensor name.")
    layers, tensors = {}, {}
    for name, value in params.items():
        if not isinstance(name, str) or name == binary.SAFETENSORS_METADATA_KEY:
            raise AscendError(f"params has the key {brief(name)}; use the tensors' names.")
        where = f"params[{name!r}]"
        if (
            isinstance(value, QuantizedLinear)
            and name.endswith(".weight")
            and len(value.shape) == 2
            and value.layout is None
        ):
            layers[name.removesuffix(".weight")] = value
        elif isinstance(value, QuantizedLinear | QuantizedArray | Mapping):
            raise AscendError(
                f"{where} is a {type(value).__name__}, but a checkpoint is flat, and holds arrays "
                'and QuantizedLinear matrices named "P.weight". Give each layer or expert its own '
                "entry, or use save_quantized."
            )
        else:
            tensors[name] = host_array(value, where)
            type_name = dtype_name(tensors[name].dtype, f"The dtype of {where}")
            if type_name in FOUR_BIT:
                raise AscendError(f"{where} is {type_name}; wrap it in a QuantizedLinear.")
            check_plain(name, type_name)
    for name in tensors:
        if (layer := owner(name, layers)) and name != f"{layer}.bias":
            raise AscendError(
                f"params[{name!r}] lies under the quantized layer {layer}, where serving stacks "
                "take only a bias. Save it separately, or merge it before quantizing."
            )
    return layers, tensors


def _read_config(config: object, layers: Mapping[str, QuantizedLinear]) -> dict[str, Any]:
    """Returns a copy of the user's config, with the layers' dtype and no quantization entry."""
    try:
        settings = json.loads(json.dumps({} if config is None else {**config}))  # type: ignore[dict-item]
    except (TypeError, ValueError) as error:
        raise AscendError(
            f"config must be a dict of JSON values ({error}). Pass the result of json.load, or "
            "of a transformers config's to_dict()."
        ) from None
    dtypes = {layer.dtype.name: name for name, layer in layers.items()}
    if len(dtypes) > 1:
        found = " and ".join(f"{name} is {dtype}" for dtype, name in dtypes.items())
        raise AscendError(f"A checkpoint has one dtype, but {found}. Give the layers the same one.")
    settings.pop("quantization_config", None)
    for dtype in dtypes:
        settings |= dict.fromkeys({"dtype"} | (settings.keys() & {"torch_dtype"}), dtype)
    return settings


def _layout(name: str, layer: QuantizedLinear, format: str) -> CheckpointLayout:
    with errors_with_path(name):
        check_layer(layer)
    if layout := _LAYOUT_FOR[format](layer):
        return layout
    others = [f'format="{other}"' for other, find in _LAYOUT_FOR.items() if find(layer)]
    fields = ("x_scale", "deq_scale", "quant_bias")
    stored = "".join(f", {field}" for field in fields if getattr(layer, field) is not None)
    raise AscendError(
        f"The {format} format cannot hold {name}, which has k = {layer.weight.k}{stored}, "
        f"x: {layer.recipe.x} and w: {layer.weight.quantizer}. Use "
        f"{others[0] if others else 'save_quantized'}, or a recipe from the manual's page on "
        "checkpoints."
    )


def _fields(
    name: str, layer: QuantizedLinear, layout: CheckpointLayout, bias: np.ndarray | None
) -> Fields:
    """Returns a layer's fields as NumPy arrays. `bias` replaces the layer's own."""
    w = layer.weight if layer.weight.axis == -1 else layer.weight.T
    tiling = tiling_of(w.quantizer.granularity)
    given = {
        "codes": w.codes,
        "scale": tiling.to_grid(w.scale, w.shape, -1) if tiling.paired else w.scale,
        "zero_point": w.zero_point,
        "bias": layer.bias if bias is None else bias,
        "x_scale": layer.x_scale,
        "x_zero_point": layer.x_zero_point,
    }
    fields = {key: host_array(x, f"{name}.weight") for key, x in given.items() if x is not None}
    fields["codes"] = fields["codes"].view(FORMATS[w.quantizer.format].dtype)
    for key in fields.keys() & {"x_scale", "x_zero_point"}:
        fields[key] = fields[key].reshape(1)
    if bias is not None and (bias.shape != w.shape[:1] or bias.dtype.name not in FLOATS):
        raise AscendError(
            f"{name}.bias is {bias.dtype} {bias.shape}; give {w.shape[0]} floats of 16 or 32 bits."
        )
    if layout.find("quant_bias"):
        fields |= _static_fields(name, layer, fields)
    return fields


def _static_fields(name: str, layer: QuantizedLinear, fields: Fields) -> Fields:
    """Returns `deq_scale` and `quant_bias`. Those that the layer holds are kept."""
    terms = folded_terms(layer) if layer.quant_bias is None else layer
    deq_scale, start = np.asarray(terms.deq_scale), np.asarray(terms.quant_bias)
    unfused = np.asarray(fields.get("bias", 0), np.float64)
    if layer.quant_bias is not None and layer.bias is not None:
        unfused = unfused - np.asarray(layer.bias, np.float64)
    with np.errstate(all="ignore"):
        quant_bias = np.rint(start + np.where(unfused == 0, 0, unfused / deq_scale))
    if not (np.abs(quant_bias) < 2**31).all() or np.isnan(deq_scale).any():
        raise AscendError(
            f"The bias or the zero point of {name} does not fit in quant_bias, which is int32. "
            "Use a larger scale, or dynamic activations."
        )
    return {"deq_scale": deq_scale, "quant_bias": quant_bias.astype(np.int32)}
