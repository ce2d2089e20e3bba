"""What torch.save writes, loaded as weights only."""

import functools
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from ascendjax._src.errors import AscendError, import_extra
from ascendjax._src.files.npy_file import open_zip
from ascendjax._src.files.stored import Contents, Stored, damaged, header_shape
from ascendjax._src.formats.table import dtype_name
from ascendjax._src.host_arrays import TORCH_FP4, check_dense, tensor_words


def torch_contents(file: BinaryIO, members: list[zipfile.ZipInfo]) -> Contents:
    """Lists the tensors. Those in dicts and lists are named by their keys, joined with dots."""
    # torch maps the data in place, which would misread a compressed record.
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise AscendError(
            "it is TorchScript, or was compressed after torch.save wrote it. "
            "Save the tensors with torch.save."
        )
    # torch checks no CRC, and can be told to write zeros in their place.
    checksums = {member.CRC for member in members if member.file_size} - {0}
    with open_zip(file) as archive:
        for member in members:
            if member.CRC and member.filename.split("/")[-2:-1] != ["data"]:
                archive.read(member)  # zipfile checks it. A tensor's data is checked when read.
    torch = import_extra("torch", "torch")
    try:
        saved = torch.load(file.name, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise AscendError(
            f"it holds {culprit[1] if culprit else 'something'} that is not a plain tensor and "
            "could run code when read. Save tensor.cpu() or a state dict with torch.save."
        ) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise damaged(f"torch refuses it ({str(error).partition(chr(10))[0]:.200})") from None

    found: dict[str | None, Callable[[], Stored]] = {}
    for name, tensor in _tensors(saved, torch.Tensor):
        if name in found:
            raise AscendError(f"two of its tensors are both named {name!r}; rename one.")
        found[name] = functools.partial(_torch_tensor, torch, tensor, checksums)
    return found


def _tensors(saved: object, tensor_type: type) -> Iterator[tuple[str | None, object]]:
    pending: list[tuple[str | None, object]] = [(None, saved)]
    seen = set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, tensor_type):
            yield name, value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            prefix = "" if name is None else f"{name}."
            pending += [(f"{prefix}{key}", item) for key, item in reversed(items)]


# torch is optional, and so are its types.
def _torch_tensor(torch: Any, tensor: Any, checksums: set[int]) -> Stored:
    check_dense(tensor, "it")
    shape = header_shape(tuple(tensor.shape))
    packed = str(tensor.dtype) == TORCH_FP4
    if not packed:
        type_name = dtype_name(str(tensor.dtype), "its dtype")
    else:
        type_name, shape = "float4_e2m1fn", (*shape[:-1], 2 * shape[-1]) if shape else (2,)

    def read_data() -> np.ndarray:
        record = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        if checksums and zlib.crc32(record) not in {0, *checksums}:
            raise damaged("the tensor's data does not match its checksum")
        return np.array(tensor_words(tensor, "it"), order="C").reshape(-1).view(np.uint8)

    return Stored(
        nbytes=tensor.numel() * tensor.element_size(),
        read_data=read_data,
        type=type_name,
        shape=shape,
        layout="packed_fp4" if packed else None,
        disk_bytes=tensor.untyped_storage().nbytes(),
    )
