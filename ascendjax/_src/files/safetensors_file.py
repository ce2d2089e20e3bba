"""safetensors: a header's length, a JSON header, then the data."""

import functools
import json
from pathlib import Path
from typing import TypedDict

import safetensors

from ascendjax._src.files.stored import Contents, Stored, check_size, damaged, header_shape, span
from ascendjax._src.formats.names import dtype_name

MAX_HEADER_BYTES = 100_000_000


class _Entry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


def contents(path: Path) -> Contents:
    """Lists the tensors. The library checks the header, but cannot load FP8 into NumPy."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, MAX_HEADER_BYTES):
            raise damaged(f"it claims a header of {start} bytes, and holds {size} in all")
        text = file.read(start - 8)
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        end = max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        raise damaged("its safetensors header is not a JSON table of tensors") from None
    check_size(end, size - start)
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise damaged(f"safetensors refuses it ({error})") from None
    return {name: functools.partial(_stored, path, start, entry) for name, entry in header.items()}


def _stored(path: Path, start: int, entry: _Entry) -> Stored:
    first, last = entry["data_offsets"]
    type_name = dtype_name(entry["dtype"], "its dtype")
    return Stored(
        nbytes=last - first,
        read_data=span(path, start + first, last - first),
        type=type_name,
        shape=header_shape(entry["shape"]),
        layout="packed_fp4" if type_name == "float4_e2m1fn" else None,
    )
