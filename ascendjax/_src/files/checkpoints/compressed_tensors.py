"""The layouts that `quantization_config` in `config.json` describes.

Most of this file is for compressed-tensors. `_deepseek_layouts` reads DeepSeek-style FP8.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from ascendjax._src.arguments import Granularity
from ascendjax._src.errors import AscendError, check_choice, one_of
from ascendjax._src.files.checkpoints.layout import (
    FLOATS,
    CheckpointLayout,
    Part,
    Tensors,
    has_whole_groups,
    input_quantizer,
    unused_tensor_error,
)
from ascendjax._src.files.limits import brief
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.layers.quantized_linear import QuantizedLinear
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import MX_BLOCK

_METHOD = "compressed-tensors"
_E4M3, _E2M1 = "float8_e4m3fn", "float4_e2m1fn"
# By `type` and `num_bits`.
_ELEMENTS = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): _E4M3, ("float", 4): _E2M1}
# For each `format`: the elements that it holds, and whether their scales are MX.
_FORMATS = {
    "int-quantized": (("int8", "int4"), False),
    "pack-quantized": (("int8", "int4"), False),
    "float-quantized": ((_E4M3,), False),
    "naive-quantized": (("int8", "int4", _E4M3), False),
    "mxfp8-quantized": ((_E4M3,), True),
    "mxfp4-pack-quantized": ((_E2M1,), True),
}
_UNSUPPORTED = ("kv_cache_scheme", "sparsity_config", "moe_sparsity_config", "transform_config")

_Json = Mapping[str, Any]


def read_layouts(config: _Json, tensors: Tensors) -> dict[str, CheckpointLayout]:
    """Returns the layout of each quantized layer, from a `quantization_config`."""
    method = config.get("quant_method")
    if method == "fp8":
        return _deepseek_layouts(config, tensors)
    if method != _METHOD:
        raise AscendError(
            f"its quant_method is {brief(method)}, whose packing is not read. Use a checkpoint "
            f"from msmodelslim, or one whose quant_method is {_METHOD!r} or 'fp8'."
        )
    for key in _UNSUPPORTED:
        if config.get(key):
            raise unused_tensor_error(f"its {key}")
    by_target: dict[str, CheckpointLayout] = {}
    for name, group in config["config_groups"].items():
        layout = _read_group(name, group, group.get("format") or config["format"])
        by_target |= dict.fromkeys(group["targets"], layout)
    if "Embedding" in by_target:
        raise AscendError("it targets Embedding, which is a lookup. Quantize only Linear layers.")
    # As in compressed-tensors, a name comes before a pattern, and a pattern before a class.
    patterns = sorted(target for target in by_target if target.startswith("re:"))
    ignored = config.get("ignore") or []
    layouts = {}
    for name in _layers_with(("weight_scale", "weight_packed"), tensors):
        targets = [name, *(pattern for pattern in patterns if _matches(name, pattern)), "Linear"]
        found = next((by_target[target] for target in targets if target in by_target), None)
        if found is None or any(_matches(name, entry) for entry in ignored):
            raise AscendError(
                f"{name} is quantized, but quantization_config ignores it or has no target for "
                "it. Check that config.json belongs to these tensors."
            )
        layouts[name] = found
    return layouts


def layout_for(layer: QuantizedLinear) -> CheckpointLayout | None:
    """Returns the layout that can hold a layer, or None."""
    x, stored = input_quantizer(layer), layer.weight.quantizer
    w = Quantizer(stored.format, stored.granularity, symmetric=stored.symmetric)
    is_static = layer.x_scale is not None
    if w.granularity == "mx":
        format = "mxfp8-quantized" if w.format == _E4M3 else "mxfp4-pack-quantized"
    elif FORMATS[w.format].kind == "int":
        format = "pack-quantized" if x is None else "int-quantized"
    else:
        format = "naive-quantized" if x is None else "float-quantized"
    # The layer fits if loading its description gives the same quantizers again.
    try:
        layout = _read_group("", _group(format, x, w, is_static), format, layer.dtype.name)
    except AscendError:
        return None
    fits = (layout.x, layout.w) == (x, w) and has_whole_groups(layer) and not layer.also_dynamic
    return layout if fits and layer.deq_scale is None and layer.quant_bias is None else None


def describe(layouts: Mapping[str, CheckpointLayout], float_layers: list[str]) -> dict[str, object]:
    """Returns the `quantization_config`. The commonest scheme targets the class Linear."""
    schemes: dict[tuple[str, Quantizer | None, Quantizer, bool], list[str]] = {}
    for name, layout in layouts.items():
        is_static = layout.find("x_scale") is not None
        schemes.setdefault((layout.name, layout.x, layout.w, is_static), []).append(name)
    ordered = sorted(schemes.items(), key=lambda item: -len(item[1]))
    formats = {layout.name for layout in layouts.values()}
    # A head that is tied to the embedding has no tensor.
    ignored = {*float_layers, "lm_head"} - set(layouts)
    return {
        "quant_method": _METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": {"targets": names if i else ["Linear"]} | _group(*scheme)
            for i, (scheme, names) in enumerate(ordered)
        },
        "ignore": sorted(ignored),
    }


def _read_group(name: str, group: _Json, format: str, dtype: str = "float32") -> CheckpointLayout:
    """Returns the layout of one of the `config_groups`. Scales are written in `dtype`."""
    check_choice(f"the format of {name}", format, _FORMATS)
    if group.get("output_activations") or not group.get("weights"):
        raise AscendError(
            f"{name} quantizes outputs, or no weights. Quantize only weights and their inputs."
        )
    w = _read_quantizer(f"{name}.weights", group["weights"], format, is_weight=True)
    elements, is_mx = _FORMATS[format]
    if w.format not in elements or is_mx != (w.granularity == "mx"):
        raise AscendError(
            f"{name} has {w.format} weights with {w.granularity!r} scales, which its format "
            f"{format} does not hold. Use one of the presets W8A8, W4A16, FP8, MXFP8 or MXFP4."
        )
    floats = tuple(dict.fromkeys((dtype, *FLOATS)))
    parts = {"weight_scale": Part("scale", ("uint8",) if is_mx else floats)}
    is_packed = format == "pack-quantized"
    if is_packed:
        parts["weight_packed"] = Part("codes", ("int32",), packed_axis=1, unsigned=True)
        parts["weight_shape"] = Part("shape", ("int64", "int32"))
    elif w.format == _E2M1:
        parts["weight_packed"] = Part("codes", ("uint8",), packed_axis=1)
    else:
        parts["weight"] = Part("codes", (_E4M3 if w.format == _E4M3 else "int8",))
    if w.symmetric:
        parts["weight_zero_point"] = Part("zeros", ("int8", _E4M3), optional=True)
    elif is_packed and (group["weights"]["strategy"] in ("channel", "group")):
        parts["weight_zero_point"] = Part("zero_point", ("int32",), packed_axis=0, unsigned=True)
    else:
        parts["weight_zero_point"] = Part("zero_point", ("int8",))
    x = None
    if inputs := group.get("input_activations"):
        x = _read_quantizer(f"{name}.input_activations", inputs, format, is_weight=False)
        if not inputs.get("dynamic"):
            parts["input_scale"] = Part("x_scale", floats)
            if not x.symmetric:
                parts["input_zero_point"] = Part("x_zero_point", ("int8",))
    return CheckpointLayout(format, x, w, parts)


def _read_quantizer(name: str, arguments: _Json, format: str, *, is_weight: bool) -> Quantizer:
    """Reads a group's `weights` or `input_activations`."""
    element = _ELEMENTS.get((arguments.get("type", "int"), arguments.get("num_bits", 8)))
    size, is_dynamic = arguments.get("group_size"), arguments.get("dynamic", False)
    is_mx = size == MX_BLOCK and _FORMATS[format][1]
    strategies: dict[str, Any] = {"tensor": "tensor"}
    if is_weight or is_dynamic:
        strategies["channel" if is_weight else "token"] = "channel"
        strategies["group"] = "mx" if is_mx else (1, size)
    if is_weight:
        strategies["block"] = arguments.get("block_structure")
    if element is None or (element == _E2M1 and not is_mx):
        raise AscendError(
            f"{name} has {brief(arguments.get('num_bits'))} bits of type "
            f"{brief(arguments.get('type'))}. Use int8, int4, FP8, MXFP8 or MXFP4."
        )
    choices: dict[str, list[Any]] = {
        "strategy": [*strategies],
        "dynamic": [False] if is_weight else [False, True],
        "actorder": [None, False, "weight", "static"],
        "scale_dtype": [None, "torch.uint8"] if is_mx else [None, *(f"torch.{x}" for x in FLOATS)],
    }
    for key, allowed in choices.items():
        if (value := is_dynamic if key == "dynamic" else arguments.get(key)) not in allowed:
            raise AscendError(
                f"{name}.{key} is {brief(value)}. Quantize with {one_of(map(repr, allowed))}."
            )
    granularity = strategies[arguments["strategy"]]
    return Quantizer(element, granularity, symmetric=arguments.get("symmetric", True))


def _group(format: str, x: Quantizer | None, w: Quantizer, is_static: bool) -> dict[str, Any]:
    """Returns one of the `config_groups`, without its targets."""

    def arguments(quantizer: Quantizer, line: str, dynamic: bool) -> dict[str, object]:
        element = FORMATS[quantizer.format]
        return _strategy(quantizer.granularity, line) | {
            "type": "int" if element.kind == "int" else "float",
            "num_bits": element.bits,
            "symmetric": quantizer.symmetric,
            "dynamic": dynamic,
        }

    return {
        "format": format,
        "weights": arguments(w, "channel", False),
        "input_activations": x and arguments(x, "token", not is_static),
        "output_activations": None,
    }


def _strategy(granularity: Granularity, line: str) -> dict[str, object]:
    if granularity == "mx":
        return {"strategy": "group", "group_size": MX_BLOCK, "scale_dtype": "torch.uint8"}
    if isinstance(granularity, str):
        return {"strategy": line if granularity == "channel" else granularity}
    if granularity[0] == 1:
        return {"strategy": "group", "group_size": granularity[1]}
    return {"strategy": "block", "block_structure": list(granularity)}


def _deepseek_layouts(config: _Json, tensors: Tensors) -> dict[str, CheckpointLayout]:
    check_choice("its activation_scheme", config.get("activation_scheme", "dynamic"), ["dynamic"])
    check_choice("its fmt", config.get("fmt", "e4m3"), ["e4m3"])
    if config.get("scale_fmt") == "ue8m0":
        raise AscendError(
            "its scale_fmt is 'ue8m0', which rounds the scales of x up to powers of two, and that "
            "is not modelled. To run the same weights with float scales for x, which gives other "
            "results, set scale_fmt to 'float' in config.json."
        )
    check_choice("its scale_fmt", config.get("scale_fmt"), [None, "float"])
    if not config.get("weight_block_size"):
        raise AscendError("its quant_method 'fp8' has no weight_block_size. Quantize in blocks.")
    w = Quantizer(_E4M3, config["weight_block_size"])
    x = dataclasses.replace(w, granularity=(1, config["weight_block_size"][1]))
    scales = (*FLOATS, E8M0, "uint8")
    # Despite its name, weight_scale_inv multiplies the codes.
    parts = {"weight": Part("codes", (_E4M3,)), "weight_scale_inv": Part("scale", scales)}
    return dict.fromkeys(
        _layers_with(("weight_scale_inv",), tensors), CheckpointLayout("fp8", x, w, parts)
    )


def _layers_with(keys: tuple[str, ...], tensors: Tensors) -> list[str]:
    """Returns the layers that have a tensor with one of these keys."""
    names = (name.rpartition(".") for name in tensors)
    return list(dict.fromkeys(layer for layer, _, key in names if key in keys))


def _matches(name: str, target: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name
