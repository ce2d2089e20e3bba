"""Saves and loads a tree of arrays, QuantizedArrays and QuantizedLinears as one safetensors file.

`docs/files.md` describes the format. JAX is imported inside the functions that need it, so that
importing `ascendjax.files` does not load JAX.
"""

import json
import math
import os
import stat
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.files import binary
from ascendjax._src.files.limits import brief, check_fits
from ascendjax._src.files.stored import (
    StoredTensor,
    check_path,
    check_size,
    damaged_file_error,
    errors_with_path,
    file_size,
    header_shape,
    to_jax,
)
from ascendjax._src.files.write import write_bytes
from ascendjax._src.formats.table import FOUR_BIT, dtype_name, storage_dtype
from ascendjax._src.host_arrays import host_array
from ascendjax._src.nibbles import pack_nibbles, unpack_nibbles

# Version 2 added QuantizedLinear. A tree without one is saved as 1, which older releases read.
_VERSIONS = ("1", "2")
_MAX_DEPTH = 64

_VERSION_KEY, _TREE_KEY, _CHECKSUM_KEY = "ascendjax.version", "ascendjax.tree", "ascendjax.crc32"
_LEAVES = ("codes", "scale", "zero_point")
_SEQUENCES = {"list": list, "tuple": tuple}

# The JSON that describes one node of the tree.
_Node = dict[str, Any]


def save_quantized(path: str | os.PathLike[str], tree: object, *, force: bool = False) -> None:
    """Saves arrays, QuantizedArrays and QuantizedLinears in one safetensors file, bit for bit.

    4-bit codes are packed two to a byte. The write is atomic: an existing file is replaced only
    after the new one is complete, and keeps its permissions.

    Args:
        path: the file. Its folder is created if necessary.
        tree: dicts, lists and tuples, nested up to 64 deep, of those three and None.
            A key is any string or integer.
        force: also replace a file that `save_quantized` did not write, or a read-only one.

    Examples:
        >>> w = aj.quantize(jnp.ones((64, 8)), aj.Quantizer("int4", (1, 32)), axis=0)
        >>> aj.files.save_quantized("quantized.safetensors", {"layer": {"w": w, "b": jnp.zeros(8)}})
        >>> aj.files.read_tensor("quantized.safetensors", name="layer/w/codes").shape
        (64, 4)
    """
    check_path(path)
    tensors: dict[str, np.ndarray] = {}
    description = json.dumps(_encode_tree(tree, (), tensors))
    checksum = _checksum(description, tensors)
    version = _VERSIONS['"kind": "linear"' in description]  # A key's quotes would be escaped.
    metadata = {_VERSION_KEY: version, _TREE_KEY: description, _CHECKSUM_KEY: checksum}
    parts = binary.serialize_safetensors(tensors, metadata)
    target = Path(os.path.expanduser(path))
    with errors_with_path(path):
        if not force and target.is_file():
            _check_replaceable(target)
    write_bytes(target, *parts, force=True)


def load_quantized(path: str | os.PathLike[str]) -> Any:
    """Loads what `save_quantized` saved.

    Returns:
        The same tree, with JAX arrays. While x64 is off, a 64-bit array is a NumPy array, since
        JAX would reduce it to 32 bits.

    Raises:
        AscendError: the file is missing, damaged, of a newer version, or another kind of file.

    Examples:
        >>> q = aj.quantize(jnp.ones((4, 64)), aj.Quantizer("float8_e4m3fn", "mx"))
        >>> aj.files.save_quantized("quantized.safetensors", {"w": q})
        >>> aj.files.load_quantized("quantized.safetensors")["w"].quantizer == q.quantizer
        True
    """
    check_path(path)
    with errors_with_path(path):
        source = Path(os.path.expanduser(path))
        if not source.is_file():
            raise AscendError("there is no such file; check the path.")
        # The file is opened only once, because a concurrent save may replace it.
        with source.open("rb") as file:
            metadata, found = binary.read_safetensors_header(file)
            _check_version(metadata.get(_VERSION_KEY))
            check_fits(file_size(file))
            tensors = {str(name): _read_flat(stored) for name, stored in found.items()}
        description = metadata.get(_TREE_KEY, "")
        is_intact = metadata.get(_CHECKSUM_KEY) == _checksum(description, tensors)
        try:
            tree = _decode_tree(json.loads(description), 0, tensors)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise damaged_file_error(
                f"its tree cannot be built ({str(error).rstrip('.'):.200})"
            ) from None
        if not is_intact:
            raise damaged_file_error("its contents do not match their checksum")
        return tree


def _check_replaceable(path: Path) -> None:
    """Raises an error unless the file is writable, and is empty or from `save_quantized`.

    Only the start of the file is checked, so a file with a damaged end can be replaced.
    """
    expected_start = (
        json.dumps({binary.SAFETENSORS_METADATA_KEY: {_VERSION_KEY: ""}}).encode().rstrip(b'"}')
    )
    with path.open("rb") as file:
        start = file.read(8 + len(expected_start))
    fix = "Choose another name, or pass force=True to replace it."
    if start and start[8:] != expected_start:
        raise AscendError(f"it exists, and save_quantized did not write it. {fix}")
    if not path.stat().st_mode & stat.S_IWUSR:
        raise AscendError(f"it is read-only. {fix}")


def _encode_tree(x: object, keys: tuple[str | int, ...], tensors: dict[str, np.ndarray]) -> _Node:
    """Returns the JSON description of a tree, and adds its arrays to `tensors`."""
    from ascendjax._src.layers import quantized_linear as linear
    from ascendjax._src.quantization.array import QuantizedArray, check_leaves_match, to_json
    from ascendjax._src.quantization.calibrated import Calibrated

    where = "tree" + "".join(f"[{key!r}]" for key in keys)
    if isinstance(x, Mapping | list | tuple) and len(keys) >= _MAX_DEPTH:
        raise AscendError(f"tree contains itself, or is nested over {_MAX_DEPTH} deep; flatten it.")
    if x is None:
        return {"kind": "none"}
    if isinstance(x, Mapping):
        for key in x:
            if not isinstance(key, str | int):
                raise AscendError(f"{where} has the key {brief(key)}; use strings or integers.")
        items = [[key, _encode_tree(x[key], (*keys, key), tensors)] for key in x]
        made_for = {"made_for": x.made_for} if isinstance(x, Calibrated) else {}
        return {"kind": "dict", "items": items} | made_for
    if isinstance(x, list | tuple):
        if type(x) not in _SEQUENCES.values():
            raise AscendError(f"{where} is a {type(x).__name__}; convert it to a dict.")
        nodes = [_encode_tree(item, (*keys, i), tensors) for i, item in enumerate(x)]
        return {"kind": type(x).__name__, "items": nodes}
    if isinstance(x, QuantizedArray):
        leaves = {name: _encode_tree(getattr(x, name), (*keys, name), tensors) for name in _LEAVES}
        check_leaves_match(x, where)
        fields = to_json((x.quantizer, x.axis, x.k, x.kept, x.axis_source))
        return {"kind": "quantized"} | fields | leaves
    if isinstance(x, linear.QuantizedLinear):
        linear.check_layer(x)
        fields = linear.static_to_json(x.tree_flatten()[1])
        for name in linear.ARRAY_FIELDS:
            fields[name] = _encode_tree(getattr(x, name), (*keys, name), tensors)
        return {"kind": "linear"} | fields
    if callable(x):
        raise AscendError(
            f"{where} is a {type(x).__name__}; pass its weights as a dict, such as "
            "nnx.to_pure_dict(nnx.state(model)), or as a list from jax.tree.leaves."
        )
    array = host_array(x, where)
    type_name = dtype_name(array.dtype, f"The dtype of {where}")
    name = _unused_name(keys, tensors)
    tensors[name] = _pack_codes(array) if type_name in FOUR_BIT else array
    return {"kind": "array", "tensor": name, "dtype": type_name, "shape": array.shape}


def _unused_name(keys: tuple[str | int, ...], taken: Mapping[str, object]) -> str:
    """Returns a unique tensor name. It is for other tools; loading uses the keys in the tree."""
    name = "/".join(map(str, keys)).encode(errors="replace").decode() or "array"
    while name in taken or name == binary.SAFETENSORS_METADATA_KEY:
        name += f"#{len(taken)}"
    return name


def _pack_codes(codes: np.ndarray) -> np.ndarray:
    """Packs two codes per byte: along the last axis if its size is even, otherwise flattened."""
    if codes.ndim == 0 or codes.shape[-1] % 2:
        codes = np.concatenate([codes.reshape(-1), np.zeros(codes.size % 2, codes.dtype)])
    return pack_nibbles(codes)


def _checksum(description: str, tensors: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32(description.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(binary.bytes_of(tensors[name]), crc)
    return f"{crc:08x}"


def _check_version(version: str | None) -> None:
    if version is None:
        raise AscendError(
            "it is a safetensors file that save_quantized did not write. Load its folder with "
            "load_checkpoint, or read its tensors with read_tensor."
        )
    if version not in _VERSIONS:
        raise AscendError(
            f"its format version is {brief(version)}, and this release reads up to "
            f"{_VERSIONS[-1]}. If it is newer, upgrade ascendjax."
        )


def _read_flat(describe_tensor: Callable[[], StoredTensor]) -> np.ndarray:
    stored = describe_tensor()
    return stored.read_data().view(storage_dtype(str(stored.type)))


def _decode_tree(node: _Node, depth: int, tensors: dict[str, np.ndarray]) -> object:
    """Builds the tree that a node describes, and removes each tensor it uses from `tensors`."""
    from ascendjax._src.layers import quantized_linear as linear
    from ascendjax._src.quantization.array import QuantizedArray, check_leaves_match, from_json
    from ascendjax._src.quantization.calibrated import Calibrated

    kind = node["kind"]
    if kind in ("dict", *_SEQUENCES) and depth >= _MAX_DEPTH:
        raise AscendError(f"it is nested over {_MAX_DEPTH} deep")
    if kind == "none":
        return None
    if kind == "dict":
        items = [(key, _decode_tree(item, depth + 1, tensors)) for key, item in node["items"]]
        return Calibrated(str(node["made_for"]), items) if "made_for" in node else dict(items)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_decode_tree(item, depth + 1, tensors) for item in node["items"])
    if kind == "quantized":
        codes, scale, zero_point = (
            _decode_tree(node[name], depth + 1, tensors) for name in _LEAVES
        )
        quantizer, axis, k, kept, source = from_json(node)
        q = QuantizedArray(codes, scale, quantizer, axis, k, kept, zero_point, source)  # type: ignore[arg-type]
        check_leaves_match(q, "A QuantizedArray")
        return q
    if kind == "linear":
        arrays = [_decode_tree(node[name], depth + 1, tensors) for name in linear.ARRAY_FIELDS]
        layer = linear.QuantizedLinear.tree_unflatten(linear.static_from_json(node), arrays)
        linear.check_layer(layer)
        return layer
    flat, shape = tensors.pop(node["tensor"]), header_shape(node["shape"])
    dtype, size = storage_dtype(dtype_name(node["dtype"])), math.prod(shape)
    if dtype.name in FOUR_BIT:
        check_size(-(-size // 2), flat.nbytes)
        flat = unpack_nibbles(flat.view(np.uint8), dtype)[:size]
    if flat.dtype != dtype:
        raise AscendError(f"{node['tensor']!r} is {flat.dtype}, not {dtype}")
    return to_jax(flat.reshape(shape))
