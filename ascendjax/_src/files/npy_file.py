"""NumPy's .npy and .npz, with the extension dtypes that NumPy writes but cannot read back."""

import ast
import contextlib
import functools
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, BinaryIO, TypedDict

import numpy as np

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

MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER_BYTES = 10_000
_MAX_DEFLATE_RATIO = 1032
_READ_BYTES = 2**20
# Of ml_dtypes' types, only these two can be told from their descr.
_EXTENSION_TYPES = {"V2": "bfloat16", "f1": "float8_e5m2", "V1": None}

_Span = Callable[[int, int], Callable[[], np.ndarray]]


class _Header(TypedDict):
    descr: object
    fortran_order: bool
    shape: object


def npy_contents(file: BinaryIO) -> Contents:
    """Lists the one tensor of an .npy file."""
    file.seek(0)
    stored = _npy_tensor(file, size_of(file), functools.partial(span, file))
    return {None: lambda: stored}


@contextlib.contextmanager
def open_zip(file: BinaryIO) -> Iterator[zipfile.ZipFile]:
    """Opens an archive, and refuses it if it turns out damaged while open."""
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except AscendError:
        raise
    except (zipfile.error, zlib.error, EOFError, RuntimeError, OSError, ValueError) as error:
        raise damaged(f"it cannot be read as a zip archive ({error})") from None


def npz_contents(file: BinaryIO, members: list[zipfile.ZipInfo]) -> Contents:
    """Lists the tensors of an .npz file."""
    return {
        member.filename.removesuffix(".npy"): functools.partial(_member, file, member)
        for member in members
        if member.filename.endswith(".npy")
    }


def _member(file: BinaryIO, member: zipfile.ZipInfo) -> Stored:
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_DEFLATE_RATIO}
    if member.compress_type not in ratio:
        raise AscendError("it is compressed in a way that NumPy never uses; unzip it first.")
    room = min(member.compress_size, size_of(file))
    if member.file_size > room * ratio[member.compress_type]:
        raise damaged(f"the archive claims {member.file_size} bytes, which {room} cannot hold")

    def member_span(offset: int, nbytes: int) -> Callable[[], np.ndarray]:
        return functools.partial(_unzip, file, member, offset, nbytes)

    with open_zip(file) as archive, archive.open(member) as inner:
        return _npy_tensor(inner, member.file_size, member_span, room)


def _unzip(file: BinaryIO, member: zipfile.ZipInfo, offset: int, nbytes: int) -> np.ndarray:
    data = bytearray()  # Grows with what arrives, not with what the archive claims.
    with open_zip(file) as archive, archive.open(member) as inner:
        inner.read(offset)
        while piece := inner.read(_READ_BYTES):
            data += piece
    check_size(nbytes, len(data))
    return np.frombuffer(data, np.uint8)


def _npy_tensor(file: IO[bytes], size: int, span: _Span, disk_bytes: int | None = None) -> Stored:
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
        words = span(offset, nbytes)().view(f"{order}u{itemsize}")
        words = words.reshape(shape, order="F" if header["fortran_order"] else "C")
        return np.asarray(words, f"=u{itemsize}", order="C").reshape(-1).view(np.uint8)

    return Stored(
        nbytes=nbytes,
        read_data=read_data,
        type=_EXTENSION_TYPES[code] if code in _EXTENSION_TYPES else dtype_name(np.dtype(code)),
        shape=shape,
        itemsize=itemsize,
        disk_bytes=disk_bytes,
    )


def _npy_header(file: IO[bytes]) -> _Header:
    start = file.read(8)
    if start[:7] not in (MAGIC + b"\1", MAGIC + b"\2", MAGIC + b"\3"):
        raise damaged("it does not start as an .npy file of version 1, 2 or 3")
    length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    if length > _MAX_NPY_HEADER_BYTES or len(text := file.read(length)) < length:
        raise damaged(f"it claims an .npy header of {length} bytes")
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
        raise damaged("its .npy header does not give descr, fortran_order and shape")
    return _Header(
        descr=header["descr"], fortran_order=header["fortran_order"], shape=header["shape"]
    )
