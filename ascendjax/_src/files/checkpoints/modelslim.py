"""The layouts of msmodelslim, and its description file, which gives each tensor a label."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ascendjax._src.arguments import Granularity
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.files.checkpoints.layout import (
    FLOATS,
    CheckpointLayout,
    Part,
    Tensors,
    has_whole_groups,
    input_quantizer,
    matrix_shape,
    unused_tensor_error,
)
from ascendjax._src.files.limits import brief
from ascendjax._src.layers.quantized_linear import QuantizedLinear
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import ceil_div, tiling_of

_E4M3 = "float8_e4m3fn"
_INT8, _INT4, _FP8 = (Quantizer(format, "channel") for format in ("int8", "int4", _E4M3))
_MXFP8, _MXFP4 = Quantizer(_E4M3, "mx"), Quantizer("float4_e2m1fn", "mx")
_STATIC_INT8 = Quantizer("int8", "tensor", symmetric=False)

_BYTES = {"weight": Part("codes", ("int8",))}
_FP8_BYTES = {"weight": Part("codes", (_E4M3,))}
_PAIRS_ALONG_N = {"weight": Part("codes", ("int8",), packed_axis=0)}
_PAIRS_ALONG_K = {"weight": Part("codes", ("int8",), packed_axis=1)}
_FP4_PAIRS = {"weight": Part("codes", ("uint8",), packed_axis=1)}
_SYMMETRIC = {"weight_scale": Part("scale", FLOATS), "weight_offset": Part("zeros", FLOATS)}
_ASYMMETRIC = _SYMMETRIC | {"weight_offset": Part("zero_point", FLOATS)}
_OF_OLDER_API = {key: part._replace(optional=True) for key, part in _SYMMETRIC.items()}
_MX = {"weight_scale": Part("scale", ("uint8",))}
_SCALE_BIAS = {"scale_bias": Part("scale_bias", ("float32",))}
_STATIC = _BYTES | {
    "input_scale": Part("x_scale", FLOATS),
    "input_offset": Part("x_zero_point", FLOATS),
    "deq_scale": Part("deq_scale", ("float32", "int64")),
    "quant_bias": Part("quant_bias", ("int32",)),
}

_LAYOUTS = {
    layout.name: layout
    for layout in (
        CheckpointLayout("W8A8", _STATIC_INT8, _INT8, _STATIC | _OF_OLDER_API),
        CheckpointLayout("W8A8_MIX", _STATIC_INT8, _INT8, _STATIC | _SYMMETRIC, also_dynamic=True),
        CheckpointLayout("W8A8_DYNAMIC", _INT8, _INT8, _BYTES | _SYMMETRIC),
        CheckpointLayout("WFP8AFP8_DYNAMIC", _FP8, _FP8, _FP8_BYTES | _SYMMETRIC),
        CheckpointLayout("W8A16", None, _INT8, _BYTES | _ASYMMETRIC),
        CheckpointLayout("W4A16", None, _INT4, _PAIRS_ALONG_K | _ASYMMETRIC),
        CheckpointLayout("W4A8_DYNAMIC", _INT8, _INT4, _PAIRS_ALONG_N | _SYMMETRIC | _SCALE_BIAS),
        CheckpointLayout("W8A8_MXFP8", _MXFP8, _MXFP8, _FP8_BYTES | _MX),
        CheckpointLayout("W4A4_MXFP4", _MXFP4, _MXFP4, _FP4_PAIRS | _MX),
        CheckpointLayout("W4A8_MXFP", _MXFP8, _MXFP4, _FP4_PAIRS | _MX),
    )
}
_FLOAT = "FLOAT"
_VERSION = "1.0.0"
_SETTINGS = ("version", "model_quant_type", "group_size", "metadata")


def read_layouts(description: Mapping[str, Any], tensors: Tensors) -> dict[str, CheckpointLayout]:
    """Returns the layout of each quantized layer, which the label of its weight decides."""
    if description.get("version", _VERSION) != _VERSION:
        raise AscendError(
            f"its description has version {brief(description['version'])}, and this release reads "
            f"{_VERSION}. If it is newer, upgrade ascendjax."
        )
    for key, value in description.items():
        if key in tensors or key in _SETTINGS or not value:
            continue
        if "." not in key:
            raise unused_tensor_error(f"the description's entry {key} = {brief(value)}")
        raise AscendError(f"its description lists {key}, which no file holds. Copy all its shards.")
    layouts = {}
    for name in tensors:
        label = description.get(name)
        if label not in (_FLOAT, *_LAYOUTS):
            raise AscendError(
                f"{name} has {'no label' if label is None else f'the label {brief(label)}'} in the "
                f"description. Quantize the model as {one_of(_LAYOUTS)}."
            )
        if label != _FLOAT and name.endswith(".weight"):
            layouts[name.removesuffix(".weight")] = _LAYOUTS[str(label)]
    for name in tensors:
        if description[name] != _FLOAT and name.rpartition(".")[0] not in layouts:
            raise unused_tensor_error(name)
    return {
        name: _read_w4a16(name, description, tensors) if layout.name == "W4A16" else layout
        for name, layout in layouts.items()
    }


def layout_for(layer: QuantizedLinear) -> CheckpointLayout | None:
    """Returns the layout that can hold a layer, or None."""
    x, w = input_quantizer(layer), layer.weight.quantizer
    if not has_whole_groups(layer):
        return None
    if layer.x_scale is not None:
        if x is None or dataclasses.replace(x, symmetric=True) != Quantizer("int8", "tensor"):
            return None
        x = _STATIC_INT8
    elif x == _STATIC_INT8:
        return None
    lines, group = tiling_of(w.granularity).block
    if x is None and w.format == "int4" and lines == 1 and group is not None:
        return _w4a16((1, group), _PAIRS_ALONG_N)
    wanted = x, Quantizer(w.format, w.granularity), layer.also_dynamic
    for layout in _LAYOUTS.values():
        if (layout.x, layout.w, layout.also_dynamic) == wanted and (w.symmetric or x is None):
            if layout.find("deq_scale") and layer.dtype != "bfloat16":
                words = {"deq_scale": Part("deq_scale", ("int64",))}
                return dataclasses.replace(layout, parts={**layout.parts, **words})
            return layout
    return None


def describe(layouts: Mapping[str, CheckpointLayout], names: list[str]) -> dict[str, object]:
    """Returns the description of a checkpoint that has the tensors `names`."""
    groups = {tiling_of(layout.w.granularity).block[1]: name for name, layout in layouts.items()}
    groups.pop(None, None)
    if len(groups) > 1:
        raise AscendError(
            "A msmodelslim folder has one group size, but "
            f"{' and '.join(f'{name} has {size}' for size, name in groups.items())}. "
            'Quantize them alike, or use format="compressed-tensors".'
        )
    labels = [layout.name for layout in layouts.values()] or [_FLOAT]
    description: dict[str, object] = dict.fromkeys(names, _FLOAT)
    for name, layout in layouts.items():
        owned = (f"{name}.{key}" for key, part in layout.parts.items() if not part.optional)
        description |= dict.fromkeys(owned, layout.name)
    return description | {
        "version": _VERSION,
        "model_quant_type": max(dict.fromkeys(labels), key=labels.count),
        "group_size": next(iter(groups), 0),
        "metadata": {},
        "optional": {},
    }


def _read_w4a16(name: str, description: Mapping[str, Any], tensors: Tensors) -> CheckpointLayout:
    """Finds the packing and the group size, which the label W4A16 does not give."""
    own = {
        key: tensors[x] for key in ("weight", "weight_scale") if (x := f"{name}.{key}") in tensors
    }
    rows, k = matrix_shape(name, "weight", own)
    n, groups = matrix_shape(name, "weight_scale", own)
    is_packed = "version" in description
    if groups == 1 and rows == n:
        return _LAYOUTS["W4A16"] if is_packed else _w4a16("channel", _BYTES)
    group = description.get("group_size") or (None if k % groups else k // groups)
    if type(group) is not int or group < 1 or ceil_div(k, group) != groups:
        raise AscendError(
            f"{name} has {groups} scales for k = {k}, but the description's group_size is "
            f"{brief(description.get('group_size'))}. Set it to the size that was used."
        )
    return _w4a16((1, group), _PAIRS_ALONG_N if is_packed else _BYTES)


def _w4a16(granularity: Granularity, codes: dict[str, Part]) -> CheckpointLayout:
    return CheckpointLayout("W4A16", None, Quantizer("int4", granularity), codes | _ASYMMETRIC)
