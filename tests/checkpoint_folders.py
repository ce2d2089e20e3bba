"""Builds small checkpoint folders with NumPy alone, from the tools' layouts, and reads them back.

Each entry of `KINDS` makes the tensors of one layer, and the weight that they stand for.
"""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

N, K = 16, 64
BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
TYPES = {"F32": "f4", "F16": "f2", "BF16": BF16, "F8_E4M3": E4M3, "I8": "i1", "U8": "u1"}
TYPES |= {"I32": "i4", "I64": "i8", "F8_E8M0": ml_dtypes.float8_e8m0fnu}
DESCRIPTION = "quant_model_description.json"


class Layer(NamedTuple):
    scheme: str | dict  # A label of msmodelslim, a group of compressed-tensors, or an FP8 config.
    tensors: dict
    weight: np.ndarray


def write_tensors(path, tensors):
    header, offset = {}, 0
    for name, x in tensors.items():
        code = next(code for code, dtype in TYPES.items() if x.dtype == dtype)
        header[name] = {
            "dtype": code,
            "shape": x.shape,
            "data_offsets": [offset, offset + x.nbytes],
        }
        offset += x.nbytes
    text = json.dumps(header).encode()
    data = b"".join(x.tobytes() for x in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def stored_bytes(folder):
    """The dtype, shape and bytes of each tensor in a folder."""
    found = {}
    for path in folder.glob("*.safetensors"):
        whole = path.read_bytes()
        start = 8 + int.from_bytes(whole[:8], "little")
        for name, entry in json.loads(whole[8:start]).items():
            if name != "__metadata__":
                first, last = entry["data_offsets"]
                found[name] = entry["dtype"], entry["shape"], whole[start + first : start + last]
    return found


def files_of(layers):
    """The contents of a folder that holds these layers: its tensors, and its JSON files by name."""
    tensors = {"norm.weight": np.arange(K).astype(BF16)}
    labels, groups, config = {"norm.weight": "FLOAT"}, {}, {"dtype": "bfloat16"}
    for name, (scheme, own, _) in layers.items():
        for key, x in own.items():
            tensors[f"{name}.{key}"] = x
            labels[f"{name}.{key}"] = "FLOAT" if key == "bias" else scheme
        if isinstance(scheme, dict):
            groups[f"group_{len(groups)}"] = json.loads(json.dumps(scheme)) | {"targets": [name]}
    if not groups:
        description = labels | {"version": "1.0.0", "group_size": 0, "optional": {}}
        return tensors, {"config.json": config, DESCRIPTION: description}
    quantization = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    quantization |= {"config_groups": groups, "ignore": ["lm_head"], "sparsity_config": {}}
    if "quant_method" in scheme:
        quantization = dict(scheme)
    return tensors, {"config.json": config | {"quantization_config": quantization}}


def write_folder(folder, tensors, documents, shards=1):
    folder.mkdir(exist_ok=True)
    stem = "quant_model_weights" if DESCRIPTION in documents else "model"
    if shards == 1:
        write_tensors(folder / f"{stem}.safetensors", tensors)
    else:
        names = [f"{stem}-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        where = {name: names[i % shards] for i, name in enumerate(tensors)}
        for shard in names:
            write_tensors(folder / shard, {x: tensors[x] for x in tensors if where[x] == shard})
        documents = documents | {f"{stem}.safetensors.index.json": {"weight_map": where}}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def pack(codes, bits, dtype, axis):
    """Puts the first code in the lowest bits."""
    count = 8 * np.dtype(dtype).itemsize // bits
    lines = np.moveaxis(codes.astype(np.int64) % 2**bits, axis, -1)
    words = sum(lines[:, i::count] << (bits * i) for i in range(count))
    return np.moveaxis(words, -1, axis).astype(dtype)


def random_layer(rng, element, block, asymmetric=False):
    """Returns codes, scales, zero points and the weight. The scales are exact in bfloat16."""
    grid = -(-N // block[0]), -(-K // block[1])
    if element in (4, 8):
        codes = rng.integers(-(2 ** (element - 1)), 2 ** (element - 1), (N, K)).astype(np.int8)
    else:
        codes = rng.normal(0, 2, (N, K)).astype(element)
    scale = (rng.integers(1, 200, grid) / 1024).astype(np.float32)
    if block == (1, 32) and element not in (4, 8):
        scale = 2 ** np.floor(np.log2(scale))
    zero = (rng.integers(-7, 8, grid) * asymmetric).astype(np.float32)
    s, z = (np.kron(x, np.ones(block))[:N, :K] for x in (scale, zero))
    return codes, scale, zero, (codes.astype(np.float64) - z) * s


def modelslim(label, element, block=(1, K), packed_axis=None, asymmetric=False):
    def make(rng):
        codes, scale, zero, weight = random_layer(rng, element, block, asymmetric)
        own = {"weight": codes, "weight_scale": scale, "weight_offset": zero}
        own["bias"] = (rng.integers(-99, 99, N) / 8).astype(np.float32)
        if packed_axis is not None:
            own["weight"] = pack(codes.view("u1"), 4, "i1" if element == 4 else "u1", packed_axis)
        if "MXFP" in label:
            own["weight_scale"] = (np.log2(scale) + 127).astype(np.uint8)
            del own["weight_offset"]
        if label == "W4A8_DYNAMIC":
            own["scale_bias"] = 8 * weight.sum(1, keepdims=True).astype(np.float32)
        if label in ("W8A8", "W8A8_MIX"):
            own |= {"input_scale": np.float32([0.25]), "input_offset": np.float32([-3])}
            own["deq_scale"] = scale[:, 0] / 4
            own["quant_bias"] = np.int32(np.rint(own["bias"] / own["deq_scale"] + 3 * codes.sum(1)))
        if label == "W8A8":
            del own["weight_scale"], own["weight_offset"]
        return Layer(label, own, weight)

    return make


def compressed(format, element, block, x=None, asymmetric=False):
    def make(rng):
        codes, scale, zero, weight = random_layer(rng, element, block, asymmetric)
        bits = {E4M3: 8, E2M1: 4}.get(element, element)
        w = {"num_bits": bits, "type": "int" if element in (4, 8) else "float", "dynamic": False}
        strategy = {"strategy": "block", "block_structure": block}
        if block[0] == 1 or block == (N, K):
            strategy = {"strategy": "channel" if block[0] == 1 else "tensor"}
        if block[0] == 1 and block[1] < K:
            strategy = {"strategy": "group", "group_size": block[1]}
        shape = (1,) if block == (N, K) else scale.shape
        own = {"weight": codes, "weight_scale": scale.astype(BF16).reshape(shape)}
        if asymmetric:
            own["weight_zero_point"] = zero.astype(np.int8).reshape(shape)
        if format == "pack-quantized":
            middle = 2 ** (bits - 1)
            own["weight_packed"] = pack(own.pop("weight").astype(int) + middle, bits, "i4", 1)
            own["weight_shape"] = np.int64([N, K])
            if asymmetric and shape != (1,):
                own["weight_zero_point"] = pack(zero + middle, bits, "i4", 0)
        if format.startswith("mx"):
            own["weight_scale"] = (np.log2(scale) + 127).astype(np.uint8)
            strategy["scale_dtype"] = "torch.uint8"
        if element == E2M1:
            own["weight_packed"] = pack(own.pop("weight").view("u1"), 4, "u1", 1)
        if x and not x["dynamic"]:
            own["input_scale"] = np.array([0.25], BF16)
            if not x["symmetric"]:
                own["input_zero_point"] = np.int8([-3])
        weights = w | strategy | {"symmetric": not asymmetric}
        return Layer({"format": format, "weights": weights, "input_activations": x}, own, weight)

    return make


def deepseek(scale_type):
    def make(rng):
        codes, scale, _, weight = random_layer(rng, E4M3, (12, 48))
        if scale_type == "e8m0":
            power = 2 ** np.floor(np.log2(scale))
            weight = codes.astype(np.float64) * np.kron(power, np.ones((12, 48)))[:N, :K]
            scale = power.astype(ml_dtypes.float8_e8m0fnu)
        config = {"quant_method": "fp8", "weight_block_size": [12, 48], "scale_fmt": "float"}
        return Layer(config, {"weight": codes, "weight_scale_inv": scale}, weight)

    return make


def inputs(type, strategy, dynamic=True, symmetric=True, **more):
    arguments = {"num_bits": 8, "type": type, "strategy": strategy}
    return arguments | {"dynamic": dynamic, "symmetric": symmetric} | more


MX = inputs("float", "group", group_size=32, scale_dtype="torch.uint8")
KINDS = {
    "ms W8A8": modelslim("W8A8", 8),
    "ms W8A8_MIX": modelslim("W8A8_MIX", 8),
    "ms W8A8_DYNAMIC": modelslim("W8A8_DYNAMIC", 8),
    "ms FP8": modelslim("WFP8AFP8_DYNAMIC", E4M3),
    "ms W8A16": modelslim("W8A16", 8),
    "ms W8A16 asymmetric": modelslim("W8A16", 8, asymmetric=True),
    "ms W4A16": modelslim("W4A16", 4, packed_axis=1, asymmetric=True),
    "ms W4A16 groups": modelslim("W4A16", 4, (1, 32), packed_axis=0),
    "ms W4A8": modelslim("W4A8_DYNAMIC", 4, packed_axis=0),
    "ms MXFP8": modelslim("W8A8_MXFP8", E4M3, (1, 32)),
    "ms MXFP4": modelslim("W4A4_MXFP4", E2M1, (1, 32), packed_axis=1),
    "ms W4A8_MXFP": modelslim("W4A8_MXFP", E2M1, (1, 32), packed_axis=1),
    "ct W8A8": compressed("int-quantized", 8, (1, K), inputs("int", "token")),
    "ct W8A8 static": compressed("int-quantized", 8, (1, K), inputs("int", "tensor", False, False)),
    "ct W4A8": compressed("int-quantized", 4, (1, K), inputs("int", "token")),
    "ct W4A16": compressed("pack-quantized", 4, (1, 16), asymmetric=True),
    "ct W4A16 tensor": compressed("pack-quantized", 4, (N, K), asymmetric=True),
    "ct W8A16": compressed("pack-quantized", 8, (1, K), asymmetric=True),
    "ct FP8 static": compressed("float-quantized", E4M3, (N, K), inputs("float", "tensor", False)),
    "ct FP8 block": compressed(
        "float-quantized", E4M3, (12, 32), inputs("float", "group", group_size=32)
    ),
    "ct MXFP8": compressed("mxfp8-quantized", E4M3, (1, 32), MX),
    "ct MXFP4 weights": compressed("mxfp4-pack-quantized", E2M1, (1, 32)),
    "ds float": deepseek("float"),
    "ds e8m0": deepseek("e8m0"),
}
