"""Reads one tensor from a file of any supported format.

`read_tensor` and `read_file_tensor` check the arguments and select a tensor. `_file_contents`
detects the format from the content of the file, because suffixes are often wrong.
"""

import codecs
import contextlib
import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import AscendError, check_choice, static_int
from ascendjax._src.files import binary, tables
from ascendjax._src.files.interpret import (
    LAYOUTS,
    NZ_LAYOUTS,
    PACKED_TYPES,
    ReadOptions,
    can_view_as,
    interpret,
)
from ascendjax._src.files.limits import MAX_AXES, MAX_ELEMENTS, brief, check_fits
from ascendjax._src.files.stored import (
    FileContents,
    ReadError,
    StoredTensor,
    bytes_reader,
    check_path,
    damaged_file_error,
    errors_with_path,
    file_size,
)
from ascendjax._src.files.text import decode_text, dump_tensor_contents, is_dump_tensor_log
from ascendjax._src.formats.table import dtype_name

_HEAD_BYTES = 2**16
_BYTES_PER_CHARACTER = 4  # Reading text keeps this many copies of it in memory.
_RAW_SUFFIXES = (".bin", ".raw", ".dat")
_TEXT_SUFFIXES = (".txt", ".log", ".csv", ".tsv", ".json")
_SUFFIXES_WITH_HEADER = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_ROW_OF_NUMBERS = re.compile(r'^(?=.*[0-9])(?:[-+.,;0-9eE \t"]|nan|inf)+$', re.MULTILINE)
_SAFETENSORS_START = re.compile(rb'.{4}\0{4}\{\s*("[^\0]{16}|\}\s*\Z)', re.DOTALL)
# A protocol, then a frame, a global, a container or the number that old torch files start with.
_PICKLE_START = re.compile(
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03](c[\w.]+\n\w+\n|[}\]]q\0|\x8a\nl\xfc\x9cF)",
    re.DOTALL,
)

# The packed tensors of compressed-tensors, GPTQ and AWQ.
_UNSIGNED_INT4 = ("weight_packed", "weight_zero_point", "qweight", "qzeros")

_NAMES_SHOWN = 8


class FileTensor(NamedTuple):
    """A tensor, with the other information that its file gives.

    Attributes:
        array: as `read_tensor` returns it.
        type: its element type. For HiFloat8 this differs from the dtype, which is uint8.
        caveat: a note for the user, if the file's format has lost information.
        uncertainty: the largest error that this loss can cause in an element, or 0 if unknown.
        named: whether the file names its tensors.
    """

    array: np.ndarray
    type: str
    caveat: str | None
    uncertainty: float
    named: bool


def read_tensor(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    shape: Sequence[int] | int | None = None,
    name: str | int | None = None,
    layout: str | None = None,
) -> np.ndarray:
    """Reads a tensor, bit for bit, from raw, NumPy, safetensors, torch, ATB or text files.

    The content decides the kind of file. Only the chosen tensor is read, and only once its size
    is known to be right. Nothing is rounded, and no pickled code runs.

    Args:
        path: the file.
        dtype: the element type, as NumPy, torch or the vendor spell it. Raw data needs it. Where
            the file has another type, that must be an integer of the same width, which holds the
            bits, or a wider type in which every value is one of `dtype`'s.
        shape: the result's shape. Raw data is flat without it. Where the file has a shape, this
            may only merge or split its axes.
        name: the tensor, in a file that holds several. For DumpTensor text it is the desc, and
            "5.0", "5.1" and so on where desc 5 repeats.
        layout: "fractal_nz", with the matrix's `shape`; "fractal_nz_16" for 32-bit elements in
            tiles of 16 x 16; or "packed_fp4" or "packed_int4", two codes per byte.

    Returns:
        A writable NumPy array in C order and native byte order. bfloat16, FP8, E8M0 and FP4 have
        their ml_dtypes dtype, HiFloat8 codes are uint8, and 64-bit integers keep all bits.

    Raises:
        AscendError: the file is missing, damaged or unsafe, or contradicts the arguments.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "output.bin")
        ...     np.arange(6, dtype=np.float16).tofile(path)
        ...     aj.files.read_tensor(path, dtype="half", shape=(2, 3)).tolist()
        [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]
    """
    return read_file_tensor(path, dtype=dtype, shape=shape, name=name, layout=layout).array


def read_file_tensor(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    shape: Sequence[int] | int | None = None,
    name: str | int | None = None,
    layout: str | None = None,
    default_dtype: DTypeLike | None = None,
    default_name: str | None = None,
) -> FileTensor:
    """Like `read_tensor`, but returns a `FileTensor` and accepts defaults.

    The defaults are for callers that apply one dtype or name to files of several formats.
    `default_dtype` is used only if the file gives no type, holds the bit patterns of that type, or
    is text with values of that type. `default_name` is used only if the file names its tensors.
    """
    check_path(path)
    options = _read_options(dtype, shape, layout)
    with_default = options
    if options.type is None and default_dtype is not None:
        with_default = _read_options(default_dtype, shape, layout)
    with errors_with_path(path), contextlib.ExitStack() as opened:
        file = Path(os.path.expanduser(path))
        contents = _file_contents(file, with_default, opened)
        named = None not in contents
        wanted = default_name if named else None
        if name is not None:
            wanted = str(name)
        try:
            stored = _select_tensor(contents, wanted)
        except ReadError as error:
            if with_default is options or error.option != "dtype":
                raise
            # The file is text with values outside the default dtype, such as a float32 golden.
            stored = _select_tensor(_file_contents(file, options, opened), wanted)
        if layout == "packed_int4":
            _check_signed_packing(wanted or next(iter(contents)))
        if can_view_as(stored, with_default.type):
            options = with_default
        return FileTensor(*interpret(stored, options), stored.caveat, stored.uncertainty, named)


def _check_signed_packing(name: str | None) -> None:
    """Refuses the tensors whose names show that their int4 codes are packed in another way."""
    if (name or "").rpartition(".")[2] in _UNSIGNED_INT4:
        raise ReadError(
            f"layout is 'packed_int4', which is two's complement, but {name} holds each code plus "
            "8. Read a compressed-tensors folder with ascendjax.files.load_checkpoint, or leave "
            "layout out to get the stored words.",
            option="layout",
        )


def _read_options(
    dtype: DTypeLike | None, shape: Sequence[int] | int | None, layout: str | None
) -> ReadOptions:
    check_choice("layout", layout, LAYOUTS)
    type_name = None if dtype is None else dtype_name(dtype)
    if dtype is not None and not isinstance(dtype, str) and getattr(dtype, "byteorder", "") == ">":
        raise AscendError(
            f"dtype is big-endian ({dtype}), but raw data is read as little-endian and other files "
            f"give their own order. Pass {type_name}; for raw data, call .byteswap() on the array."
        )
    if layout in PACKED_TYPES:
        codes = PACKED_TYPES[layout]
        if type_name not in (None, codes):
            raise AscendError(f"layout is {layout!r}, but dtype is {type_name}; use {codes}.")
        type_name = codes
    sizes = None if shape is None else _checked_shape(shape)
    if layout in NZ_LAYOUTS and len(sizes or ()) < 2:
        raise AscendError(
            f"shape is {sizes}, but layout {layout!r} needs the matrix's (rows, columns), "
            "without padding."
        )
    return ReadOptions(type_name, sizes, layout)


def _checked_shape(shape: object) -> tuple[int, ...]:
    """Checks the caller's shape, and returns it as a tuple."""
    given = shape.tolist() if hasattr(shape, "tolist") else shape
    listed = given if isinstance(given, list | tuple | range) else [given]
    if len(listed) > MAX_AXES or not all(
        isinstance(size, int | np.integer) and 0 <= size < MAX_ELEMENTS for size in listed
    ):
        raise AscendError(
            f"shape is {brief(shape)}; pass integers, such as (64, 256): up to {MAX_AXES} of them, "
            "each at least 0 and below 2^59."
        )
    return tuple(static_int("A size in shape", size) for size in listed)


def _select_tensor(contents: FileContents, name: str | None) -> StoredTensor:
    """Returns the tensor with this name, or the only tensor if no name is given."""
    if name in contents:
        return contents[name]()
    if name is None and len(contents) == 1:
        return next(iter(contents.values()))()
    if not contents:
        raise AscendError("it holds no tensors.")
    if None in contents:
        raise ReadError(
            f"name is {name!r}, but it holds one unnamed tensor; leave name out.", option="name"
        )
    names = [str(key) for key in contents]
    if name is not None:
        containing = [key for key in names if name.lower() in key.lower()]
        similar = difflib.get_close_matches(name, names, _NAMES_SHOWN, cutoff=0.0)
        names = list(dict.fromkeys(containing + similar + names))
    listed = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN} more"
    if name is None:
        raise ReadError(f"it holds {len(names)} tensors; give a name: {listed}.", option="name")
    raise ReadError(
        f"it has no tensor named {name!r}. The most similar names are {listed}.", option="name"
    )


def _file_contents(path: Path, options: ReadOptions, opened: contextlib.ExitStack) -> FileContents:
    """Detects the format of a file, and lists its tensors.

    The file stays open in `opened`. So the header and the data come from the same file, even if a
    concurrent save replaces it.
    """
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir())
        raise AscendError(f"it is a folder; pass a file in it. It holds {names[:8]}.")
    if not path.is_file():
        raise AscendError(
            "it is a pipe or a device; save its data to a file first."
            if path.exists()
            else "there is no such file; check the path."
        )
    file = opened.enter_context(path.open("rb"))
    size, suffix, head = file_size(file), path.suffix.lower(), file.read(_HEAD_BYTES)

    if head.startswith(binary.NPY_MAGIC):
        return binary.npy_contents(file)
    if binary.is_atb_dump(head):
        return binary.atb_contents(file, opened)
    if head.startswith(b"version https://git-lfs"):
        raise AscendError("it is a Git LFS pointer, not the data; run `git lfs pull`.")
    if _SAFETENSORS_START.match(head) or (suffix == ".safetensors" and head[8:9] == b"{"):
        return binary.safetensors_contents(file)
    if _PICKLE_START.match(head):
        raise AscendError(
            "it is a pickle, which could run code when read. Save the tensor with np.save, "
            "safetensors, or torch.save in its default zip format."
        )
    raw: FileContents = {
        None: lambda: StoredTensor(nbytes=size, read_data=bytes_reader(file, 0, size))
    }
    # Raw data can start with a short signature by chance. An exact size shows that it is raw.
    fits = options.fits(size)
    if head.startswith((b"PK\3\4", b"PK\5\6")) and not (fits and suffix in _RAW_SUFFIXES):
        return _archive_contents(file)
    if is_dump_tensor_log(head) or (size and suffix in _TEXT_SUFFIXES):
        return _text_contents(file, options, opened)
    is_known_raw = suffix == ".raw" or (suffix == ".bin" and fits)
    if not is_known_raw and _may_be_text(head, any_words=suffix != ".bin"):
        if fits or suffix in _RAW_SUFFIXES:
            raise AscendError(
                f"it could be text or raw data: it starts with {head[:24]!r}. "
                "Give it the suffix .txt if it is text, or .raw if it is raw data."
            )
        if suffix not in _SUFFIXES_WITH_HEADER:
            return _text_contents(file, options, opened)
    if fits:
        return raw
    if size == 0:
        raise AscendError("it is empty; check that the program that writes it ran to the end.")
    if head.startswith(b"\x1f\x8b\x08"):
        raise AscendError("it is compressed with gzip; unpack it first.")
    if suffix in _SUFFIXES_WITH_HEADER:
        raise ReadError(
            f"its {size} bytes do not start as a {suffix} file does. If they are raw data, give "
            "a dtype and shape of that size; otherwise copy or write the file again.",
            option="dtype",
        )
    return raw


def _may_be_text(head: bytes, *, any_words: bool) -> bool:
    """Returns whether the start of a file looks like text that has a row of numbers.

    With `any_words`, lines of any text are enough.
    """
    text = decode_text(head).replace("\r", "\n")
    if tables.CONTROL_CHARACTER.search(text):
        return False
    if _ROW_OF_NUMBERS.search(text) and re.search(r"[ \t\n,;]", text):
        return True
    # Small 16-bit integers decode as UTF-16. The head may end inside a character.
    is_encoded = b"\0" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return any_words and is_encoded and "\n" in text.lstrip() and "\ufffd" not in text[:-1]


def _text_contents(
    file: BinaryIO, options: ReadOptions, opened: contextlib.ExitStack
) -> FileContents:
    check_fits(_BYTES_PER_CHARACTER * file_size(file))
    path = Path(file.name)
    file.seek(0)
    text = re.sub(r"\r+\n|\r", "\n", decode_text(file.read()))
    if dumps := dump_tensor_contents(text):
        return dumps
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return binary.safetensors_index_contents(text, path.parent, opened)
    return tables.table_contents(text, options, is_csv=path.suffix.lower() in (".csv", ".tsv"))


def _archive_contents(file: BinaryIO) -> FileContents:
    with binary.open_zip(file) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/data.pkl") for member in members):
        return binary.torch_contents(file, members)
    if len({member.filename for member in members}) < len(members):
        raise damaged_file_error("the archive has two members of one name")
    return binary.npz_contents(file, members)
