"""Readers for binary tensor files, and a writer for safetensors.

Each format has a `*_contents` function that lists the tensors of a file. These come first, and
their helpers follow in the same order: .npy and .npz, safetensors, torch.save and ATB dumps.

The .npy and safetensors readers are our own, because NumPy cannot read back all the extension
dtypes that it writes, and the safetensors library cannot load FP8 into NumPy.
"""

import ast
import contextlib
import functools
import json
import math
import os
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO, TypedDict

import numpy as np
import safetensors

from ascendjax._src.errors import AscendError, import_extra
from ascendjax._src.files.stored import (
    FileContents,
    StoredTensor,
    bytes_reader,
    check_size,
    damaged_file_error,
    file_size,
    header_shape,
)
from ascendjax._src.formats.table import dtype_name, storage_dtype
from ascendjax._src.host_arrays import TORCH_FP4, check_dense, tensor_words

NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER_BYTES = 10_000
_MAX_DEFLATE_RATIO = 1032
_READ_BYTES = 2**20
# Only two of ml_dtypes' types can be recognized from the `descr` in an .npy header.
_NPY_EXTENSION_TYPES = {"V2": "bfloat16", "f1": "float8_e5m2", "V1": None}

# Takes an offset and a size, and returns a function that reads those bytes.
_ReaderFactory = Callable[[int, int], Callable[[], np.ndarray]]

_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000
SAFETENSORS_METADATA_KEY = "__metadata__"
# Any other type is named by the first letter of its kind and its width in bits, as in F32.
_SAFETENSORS_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}

# The keys come in any order, and msit writes no $Version. A header that ends before its $End
# is still recognized by its first lines.
_ATB_HEADER = re.compile(
    rb"\$(Version|Object\.\w+)="
    rb"|((format|dtype|dims)=[0-9, ]*\r?\n){2}"
    rb"|([\w$.]+ *=[^\n\0]*\n)+\$E(nd|ND)\b"
)
_MAX_ATB_HEADER_BYTES = 2**16
# The values of aclDataType and aclFormat.
_ATB_TYPES = {
    "0": "float32",
    "1": "float16",
    "2": "int8",
    "3": "int32",
    "4": "uint8",
    "6": "int16",
    "7": "uint16",
    "8": "uint32",
    "9": "int64",
    "10": "uint64",
    "11": "float64",
    "12": "bool",
    "27": "bfloat16",
    "34": "hifloat8",
    "35": "float8_e5m2",
    "36": "float8_e4m3fn",
    "37": "float8_e8m0fnu",
}
_ATB_FRACTAL_NZ = "29"
_ATB_TENSOR_KEYS = ("dtype", "dims", "format")


class _NpyHeader(TypedDict):
    descr: object
    fortran_order: bool
    shape: object


class _SafetensorsEntry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


def npy_contents(file: BinaryIO) -> FileContents:
    """Lists the one tensor of an .npy file."""
    file.seek(0)
    stored = _npy_tensor(file, file_size(file), functools.partial(bytes_reader, file))
    return {None: lambda: stored}


def npz_contents(file: BinaryIO, members: list[zipfile.ZipInfo]) -> FileContents:
    """Lists the tensors of an .npz file."""
    return {
        member.filename.removesuffix(".npy"): functools.partial(_npz_tensor, file, member)
        for member in members
        if member.filename.endswith(".npy")
    }


@contextlib.contextmanager
def open_zip(file: BinaryIO) -> Iterator[zipfile.ZipFile]:
    """Opens a zip archive. An error while it is open is reported as a damaged file."""
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except AscendError:
        raise
    except (zipfile.error, zlib.error, EOFError, RuntimeError, OSError, ValueError) as error:
        raise damaged_file_error(f"it cannot be read as a zip archive ({error})") from None


def safetensors_contents(file: BinaryIO) -> FileContents:
    """Lists the tensors of a safetensors file."""
    return read_safetensors_header(file)[1]


def safetensors_index_contents(
    text: str, folder: Path, opened: contextlib.ExitStack
) -> FileContents:
    """Lists the tensors that the `.index.json` of a sharded checkpoint names.

    Only the shard that holds the chosen tensor has to exist.
    """
    return {
        name: functools.partial(_indexed_tensor, folder, shard, name, opened)
        for name, shard in read_weight_map(text).items()
    }


def read_weight_map(text: str | bytes) -> dict[str, str]:
    """Returns the name of the shard that holds each tensor, from the text of an `.index.json`."""
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged_file_error(f"it is not valid JSON ({error})") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(x, str) for x in shards.values()):
        raise AscendError(
            'it is JSON, but has no "weight_map" from tensors to files. '
            "Pass the checkpoint's .safetensors.index.json, or one of its .safetensors files."
        )
    return shards


def shard_path(folder: Path, shard: str, name: str) -> Path:
    """Returns the file in which an index puts the tensor `name`. It must be in the folder."""
    where = f"it puts {name!r} in {shard!r}"
    if Path(shard).is_absolute() or ".." in Path(shard).parts:
        raise AscendError(f"{where}, outside its folder. Move that file there, and edit the index.")
    if not (folder / shard).is_file():
        raise AscendError(f"{where}, which is not in its folder. Copy that file there too.")
    return folder / shard


def read_safetensors_header(file: BinaryIO) -> tuple[dict[str, str], FileContents]:
    """Returns the metadata and the tensors of a safetensors file.

    The file holds the length of its header, the header in JSON, and then the data. The safetensors
    library is used only to validate it.
    """
    size = file_size(file)
    file.seek(0)
    start = 8 + int.from_bytes(file.read(8), "little")
    if start > min(size, _MAX_SAFETENSORS_HEADER_BYTES):
        raise damaged_file_error(f"it claims a header of {start} bytes, and holds {size} in all")
    text = file.read(start - 8)
    try:
        header = json.loads(text)
        metadata = header.pop(SAFETENSORS_METADATA_KEY, None) or {}
        end = max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        raise damaged_file_error("its safetensors header is not a JSON table of tensors") from None
    check_size(end, size - start)
    try:
        with safetensors.safe_open(file.name, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise damaged_file_error(f"safetensors cannot read it ({error})") from None
    return metadata, {
        name: functools.partial(_safetensors_tensor, file, start, entry)
        for name, entry in header.items()
    }


def serialize_safetensors(
    tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> list[bytes | memoryview]:
    """Returns the parts of a safetensors file, in order.

    Tensors with the widest elements come first, so that all tensors are aligned.
    """
    header: dict[str, object] = {SAFETENSORS_METADATA_KEY: metadata}
    parts, offset = [], 0
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        type_code = _SAFETENSORS_TYPES.get(
            array.dtype.name, f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        )
        offsets = [offset, offset + array.nbytes]
        header[name] = _SafetensorsEntry(
            dtype=type_code, shape=list(array.shape), data_offsets=offsets
        )
        parts.append(bytes_of(array))
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if 8 + len(text) > _MAX_SAFETENSORS_HEADER_BYTES:
        raise AscendError(
            f"The header would take {len(text)} bytes, and safetensors allows "
            f"{_MAX_SAFETENSORS_HEADER_BYTES}. Save fewer arrays in one file, or use shorter keys."
        )
    return [len(text).to_bytes(8, "little"), text, *parts]


def bytes_of(array: np.ndarray) -> memoryview:
    """Returns an array's bytes in C order. It copies only an array that has another order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def torch_contents(file: BinaryIO, members: list[zipfile.ZipInfo]) -> FileContents:
    """Lists the tensors of a file from torch.save, which is loaded as weights only.

    A tensor inside dicts and lists is named by its keys, joined with dots.
    """
    # torch maps the data in place, which would misread a compressed record.
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise AscendError(
            "it is TorchScript, or was compressed after torch.save wrote it. "
            "Save the tensors with torch.save."
        )
    # torch does not check CRCs, and it has an option to write them as zeros.
    checksums = {member.CRC for member in members if member.file_size} - {0}
    with open_zip(file) as archive:
        for member in members:
            if member.CRC and member.filename.split("/")[-2:-1] != ["data"]:
                archive.read(member)  # This checks the CRC. Tensor data is checked when read.
    torch = import_extra("torch", "torch")
    try:
        saved = torch.load(file.name, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        unsafe_global = re.search(r"GLOBAL (\S+)", str(error))
        raise AscendError(
            f"it holds {unsafe_global[1] if unsafe_global else 'something'} that is not a plain "
            "tensor and could run code when read. "
            "Save tensor.cpu() or a state dict with torch.save."
        ) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise damaged_file_error(
            f"torch cannot read it ({str(error).partition(chr(10))[0]:.200})"
        ) from None

    found: dict[str | None, Callable[[], StoredTensor]] = {}
    for name, tensor in _named_tensors(saved, torch.Tensor):
        if name in found:
            raise AscendError(f"two of its tensors are both named {name!r}; rename one.")
        found[name] = functools.partial(_torch_tensor, torch, tensor, checksums)
    return found


def is_atb_dump(head: bytes) -> bool:
    """Returns whether a file starts with an ATB header."""
    return _ATB_HEADER.match(head) is not None


def atb_contents(file: BinaryIO, opened: contextlib.ExitStack) -> FileContents:
    """Lists the one tensor of an ATB dump.

    A dump has `key=value` lines up to `$End`, and then the data. If it has a `data=` line instead
    of data, the data is in the dump that this line names.
    """
    fields, start = _atb_header(file)
    if "data" in fields and start == file_size(file):
        file, start = _open_referenced_dump(Path(file.name).parent, fields, opened)
    stored = _atb_tensor(file, fields, start)
    return {None: lambda: stored}


def _npz_tensor(file: BinaryIO, member: zipfile.ZipInfo) -> StoredTensor:
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_DEFLATE_RATIO}
    if member.compress_type not in ratio:
        raise AscendError("it is compressed in a way that NumPy never uses; unzip it first.")
    disk_bytes = min(member.compress_size, file_size(file))
    if member.file_size > disk_bytes * ratio[member.compress_type]:
        raise damaged_file_error(
            f"the archive claims {member.file_size} bytes, but stores only {disk_bytes}"
        )

    def member_reader(offset: int, nbytes: int) -> Callable[[], np.ndarray]:
        return functools.partial(_unzip, file, member, offset, nbytes)

    with open_zip(file) as archive, archive.open(member) as inner:
        return _npy_tensor(inner, member.file_size, member_reader, disk_bytes)


def _unzip(file: BinaryIO, member: zipfile.ZipInfo, offset: int, nbytes: int) -> np.ndarray:
    data = bytearray()  # Not allocated in advance, because the size in the archive may be false.
    with open_zip(file) as archive, archive.open(member) as inner:
        inner.read(offset)
        while piece := inner.read(_READ_BYTES):
            data += piece
    check_size(nbytes, len(data))
    return np.frombuffer(data, np.uint8)


def _npy_tensor(
    file: IO[bytes], size: int, make_reader: _ReaderFactory, disk_bytes: int | None = None
) -> StoredTensor:
    """Describes the tensor of an .npy file, or of a member of an .npz file, of `size` bytes."""
    header = _npy_header(file)
    shape, descr = header_shape(header["shape"]), header["descr"]
    if descr in ("|O", "O"):
        raise AscendError(
            "it holds pickled Python objects, which could run code when read. "
            "Save each tensor as a numeric array, with np.save or np.savez."
        )
    match = re.fullmatch(r"([<>|=]?)(b1|[iuf][1248]|V[12])", str(descr))
    if match is None:
        raise AscendError(f"its dtype is {descr!r:.80}; save real numbers, integers or bools.")
    order, code = match.groups()
    itemsize = int(code[1])
    nbytes, offset = math.prod(shape) * itemsize, file.tell()
    check_size(nbytes, size - offset)

    def read_data() -> np.ndarray:
        words = make_reader(offset, nbytes)().view(f"{order}u{itemsize}")
        words = words.reshape(shape, order="F" if header["fortran_order"] else "C")
        return np.asarray(words, f"=u{itemsize}", order="C").reshape(-1).view(np.uint8)

    return StoredTensor(
        nbytes=nbytes,
        read_data=read_data,
        type=_NPY_EXTENSION_TYPES[code]
        if code in _NPY_EXTENSION_TYPES
        else dtype_name(np.dtype(code)),
        shape=shape,
        itemsize=itemsize,
        disk_bytes=disk_bytes,
    )


def _npy_header(file: IO[bytes]) -> _NpyHeader:
    start = file.read(8)
    if start[:7] not in (NPY_MAGIC + b"\1", NPY_MAGIC + b"\2", NPY_MAGIC + b"\3"):
        raise damaged_file_error("it does not start as an .npy file of version 1, 2 or 3")
    length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    if length > _MAX_NPY_HEADER_BYTES or len(text := file.read(length)) < length:
        raise damaged_file_error(f"it claims an .npy header of {length} bytes")
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(text.decode("latin-1"))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        header = None
    if (
        not isinstance(header, dict)
        or header.keys() != {"descr", "fortran_order", "shape"}
        or not isinstance(header["fortran_order"], bool)
    ):
        raise damaged_file_error("its .npy header does not give descr, fortran_order and shape")
    return _NpyHeader(
        descr=header["descr"], fortran_order=header["fortran_order"], shape=header["shape"]
    )


def _safetensors_tensor(file: BinaryIO, start: int, entry: _SafetensorsEntry) -> StoredTensor:
    first, last = entry["data_offsets"]
    type_name = dtype_name(entry["dtype"], "its dtype")
    return StoredTensor(
        nbytes=last - first,
        read_data=bytes_reader(file, start + first, last - first),
        type=type_name,
        shape=header_shape(entry["shape"]),
        layout="packed_fp4" if type_name == "float4_e2m1fn" else None,
    )


def _indexed_tensor(
    folder: Path, shard: str, name: str, opened: contextlib.ExitStack
) -> StoredTensor:
    where, path = f"it puts {name!r} in {shard!r}", shard_path(folder, shard, name)
    try:
        found = safetensors_contents(opened.enter_context(path.open("rb")))
    except AscendError as error:
        raise AscendError(f"{where}, but {error}") from None
    if name not in found:
        raise AscendError(
            f"{where}, which has no such tensor. The two files belong to different checkpoints."
        )
    return found[name]()


def _named_tensors(saved: object, tensor_type: type) -> Iterator[tuple[str | None, object]]:
    """Yields each tensor in nested dicts, lists and tuples, with its name."""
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


# torch is an optional dependency, so its types cannot be used in annotations.
def _torch_tensor(torch: Any, tensor: Any, checksums: set[int]) -> StoredTensor:
    check_dense(tensor, "it")
    shape = header_shape(tuple(tensor.shape))
    packed = str(tensor.dtype) == TORCH_FP4
    if not packed:
        type_name = dtype_name(str(tensor.dtype), "its dtype")
    else:
        type_name = "float4_e2m1fn"
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)

    def read_data() -> np.ndarray:
        record = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        if checksums and zlib.crc32(record) not in {0, *checksums}:
            raise damaged_file_error("the tensor's data does not match its checksum")
        return np.array(tensor_words(tensor, "it"), order="C").reshape(-1).view(np.uint8)

    return StoredTensor(
        nbytes=tensor.numel() * tensor.element_size(),
        read_data=read_data,
        type=type_name,
        shape=shape,
        layout="packed_fp4" if packed else None,
        disk_bytes=tensor.untyped_storage().nbytes(),
    )


def _atb_header(file: BinaryIO) -> tuple[dict[str, str], int]:
    """Returns the fields of the header, and the offset at which the data starts."""
    file.seek(0)
    head = file.read(_MAX_ATB_HEADER_BYTES)
    end = re.search(rb"^\$E(nd|ND)\b.*\n", head, re.MULTILINE)
    if end is None:
        raise damaged_file_error("its ATB header has no $End line")
    lines = os.fsdecode(head[: end.start()]).split("\n")
    fields = {key.strip(): value.strip() for key, _, value in (x.partition("=") for x in lines)}
    return fields, end.end()


def _open_referenced_dump(
    folder: Path, fields: dict[str, str], opened: contextlib.ExitStack
) -> tuple[BinaryIO, int]:
    """Opens the dump that a `data=` line names, and returns it with the offset of its data."""
    path = folder / fields["data"]
    where = f"its ATB header says that the data is in {fields['data']!r:.300}"
    if not path.is_file():
        raise AscendError(f"{where}, which is not there. Get that file, and pass it instead.")
    file = opened.enter_context(path.open("rb"))
    other: dict[str, str] = {}
    start = 0
    if is_atb_dump(file.read(_MAX_ATB_HEADER_BYTES)):
        other, start = _atb_header(file)
    if "data" in other or any(other.get(key) != fields.get(key) for key in _ATB_TENSOR_KEYS):
        raise AscendError(
            f"{where}, which is not a dump with data of this dtype, dims and format. "
            "If it is the right file, pass it instead."
        )
    return file, start


def _atb_tensor(file: BinaryIO, fields: dict[str, str], start: int) -> StoredTensor:
    if fields.get("dtype") not in _ATB_TYPES:
        raise AscendError(
            f"its ATB header gives dtype={fields.get('dtype')!r:.40}; the known codes are "
            f"{', '.join(f'{code} ({name})' for code, name in _ATB_TYPES.items())}."
        )
    type_name = _ATB_TYPES[fields["dtype"]]
    dims = fields.get("dims")
    if dims is None or not re.fullmatch(r"( *[0-9]{1,18} *(,|$))*", dims):
        raise damaged_file_error(f"its ATB header gives dims={dims!r:.80}")
    shape = header_shape([int(size) for size in dims.split(",") if size])
    nbytes = file_size(file) - start
    if nbytes == 0 and 0 not in shape:
        raise AscendError(
            "it has an ATB header and no data. Dump it again, without --only-save-desc."
        )
    is_nz = fields.get("format") == _ATB_FRACTAL_NZ
    # With FRACTAL_NZ, dims may be those of the matrix or of its tiles, so the caller gives them.
    if not is_nz:
        check_size(math.prod(shape) * storage_dtype(type_name).itemsize, nbytes)
    return StoredTensor(
        nbytes=nbytes,
        read_data=bytes_reader(file, start, nbytes),
        type=type_name,
        shape=None if is_nz else shape,
        layout="fractal_nz" if is_nz else None,
    )
