"""safetensors: a header's length, a JSON header, then the data."""

import functools
import json
from collections.abc import Mapping
from typing import BinaryIO, TypedDict

import numpy as np
import safetensors

from ascendjax._src.errors import AscendError
from ascendjax._src.files.stored import (
    Contents,
    Stored,
    check_size,
    damaged,
    header_shape,
    size_of,
    span,
)
from ascendjax._src.formats.table import dtype_name

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"
# The other types are their kind's initial and their bits, as in F32.
_TYPE_WORDS = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}


class _Entry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


def safetensors_contents(file: BinaryIO) -> Contents:
    """Lists the tensors."""
    return read_header(file)[1]


def read_header(file: BinaryIO) -> tuple[dict[str, str], Contents]:
    """The metadata and the tensors. The library checks them, but cannot load FP8 into NumPy."""
    size = size_of(file)
    file.seek(0)
    start = 8 + int.from_bytes(file.read(8), "little")
    if start > min(size, MAX_HEADER_BYTES):
        raise damaged(f"it claims a header of {start} bytes, and holds {size} in all")
    text = file.read(start - 8)
    try:
        header = json.loads(text)
        metadata = header.pop(METADATA, None) or {}
        end = max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        raise damaged("its safetensors header is not a JSON table of tensors") from None
    check_size(end, size - start)
    try:
        with safetensors.safe_open(file.name, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise damaged(f"safetensors refuses it ({error})") from None
    return metadata, {
        name: functools.partial(_safetensors_tensor, file, start, entry)
        for name, entry in header.items()
    }


def serialize(
    tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> list[bytes | memoryview]:
    """The parts of a file, in order. The widest elements come first, so that all are aligned."""
    header: dict[str, object] = {METADATA: metadata}
    parts, offset = [], 0
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        word = _TYPE_WORDS.get(array.dtype.name, f"{array.dtype.kind.upper()}{8 * array.itemsize}")
        offsets = [offset, offset + array.nbytes]
        header[name] = _Entry(dtype=word, shape=list(array.shape), data_offsets=offsets)
        parts.append(bytes_of(array))
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if 8 + len(text) > MAX_HEADER_BYTES:
        raise AscendError(
            f"The header would take {len(text)} bytes, and safetensors allows {MAX_HEADER_BYTES}. "
            "Save fewer arrays in one file, or under shorter keys."
        )
    return [len(text).to_bytes(8, "little"), text, *parts]


def bytes_of(array: np.ndarray) -> memoryview:
    """An array's data in C order, copied only if it is held in another."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _safetensors_tensor(file: BinaryIO, start: int, entry: _Entry) -> Stored:
    first, last = entry["data_offsets"]
    type_name = dtype_name(entry["dtype"], "its dtype")
    return Stored(
        nbytes=last - first,
        read_data=span(file, start + first, last - first),
        type=type_name,
        shape=header_shape(entry["shape"]),
        layout="packed_fp4" if type_name == "float4_e2m1fn" else None,
    )
