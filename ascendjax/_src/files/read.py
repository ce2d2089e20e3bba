"""Tells what kind of file this is. The content decides, as suffixes often lie.

Reads one tensor from any of the files that people hold.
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
    interpret,
    takes_label,
)
from ascendjax._src.files.limits import MAX_AXES, MAX_ELEMENTS, brief, check_fits
from ascendjax._src.files.stored import Contents, ReadError, Stored, damaged, naming, size_of, span
from ascendjax._src.files.text import decode_text, dump_tensor_contents, is_dump_tensor_log
from ascendjax._src.formats.table import dtype_name

_HEAD_BYTES = 2**16
_BYTES_PER_CHARACTER = 4  # The copies that reading text holds at once.
_RAW_SUFFIXES = (".bin", ".raw", ".dat")
_TEXT_SUFFIXES = (".txt", ".log", ".csv", ".tsv", ".json")
_HEADED_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_ROW_OF_NUMBERS = re.compile(r'^(?=.*[0-9])(?:[-+.,;0-9eE \t"]|nan|inf)+$', re.MULTILINE)
_SAFETENSORS = re.compile(rb'.{4}\0{4}\{\s*("[^\0]{16}|\}\s*\Z)', re.DOTALL)
# A protocol, then a frame, a global, a container or the number that old torch files start with.
_PICKLE = re.compile(
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03](c[\w.]+\n\w+\n|[}\]]q\0|\x8a\nl\xfc\x9cF)",
    re.DOTALL,
)


def file_contents(path: Path, options: ReadOptions, opened: contextlib.ExitStack) -> Contents:
    """Lists the tensors in a file of any supported kind.

    The file stays open in `opened`, so header and data are of one file even if a save replaces it.
    """
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir())
        raise AscendError(f"it is a folder; name a file in it. It holds {names[:8]}.")
    if not path.is_file():
        raise AscendError(
            "it is a pipe or a device; save its data to a file first."
            if path.exists()
            else "there is no such file; check the path."
        )
    file = opened.enter_context(path.open("rb"))
    size, suffix, head = size_of(file), path.suffix.lower(), file.read(_HEAD_BYTES)

    if head.startswith(binary.MAGIC):
        return binary.npy_contents(file)
    if binary.is_atb_dump(head):
        return binary.atb_contents(file, opened)
    if head.startswith(b"version https://git-lfs"):
        raise AscendError("it is a Git LFS pointer, not the data; run `git lfs pull`.")
    if _SAFETENSORS.match(head) or (suffix == ".safetensors" and head[8:9] == b"{"):
        return binary.safetensors_contents(file)
    if _PICKLE.match(head):
        raise AscendError(
            "it is a pickle, which could run code when read. Save the tensor with np.save, "
            "safetensors, or torch.save in its default zip format."
        )
    raw: Contents = {None: lambda: Stored(nbytes=size, read_data=span(file, 0, size))}
    # Raw data can start with a short signature by chance. A size that fits exactly settles it.
    fits = options.fits(size)
    if head.startswith((b"PK\3\4", b"PK\5\6")) and not (fits and suffix in _RAW_SUFFIXES):
        return _archive_contents(file)
    if is_dump_tensor_log(head) or (size and suffix in _TEXT_SUFFIXES):
        return _text_contents(file, options, opened)
    is_stated_raw = suffix == ".raw" or (suffix == ".bin" and fits)
    if not is_stated_raw and _may_be_text(head, any_words=suffix != ".bin"):
        if fits or suffix in _RAW_SUFFIXES:
            raise AscendError(
                f"it could be text or raw data: it starts with {head[:24]!r}. "
                "Give it the suffix .txt if it is text, or .raw if it is raw data."
            )
        if suffix not in _HEADED_SUFFIXES:
            return _text_contents(file, options, opened)
    if fits:
        return raw
    if size == 0:
        raise AscendError("it is empty; check that the program that writes it ran to the end.")
    if head.startswith(b"\x1f\x8b\x08"):
        raise AscendError("it is compressed with gzip; unpack it first.")
    if suffix in _HEADED_SUFFIXES:
        raise ReadError(
            f"its {size} bytes do not start as a {suffix} file does. If they are raw data, give "
            "a dtype and shape of that size; otherwise copy or write the file again.",
            option="dtype",
        )
    return raw


def _may_be_text(head: bytes, *, any_words: bool) -> bool:
    """Whether a file starts as text with a row of numbers, or with `any_words` as any lines do."""
    text = decode_text(head).replace("\r", "\n")
    if tables.CONTROL_CHARACTER.search(text):
        return False
    if _ROW_OF_NUMBERS.search(text) and re.search(r"[ \t\n,;]", text):
        return True
    # Small 16-bit integers decode as UTF-16. The head may end inside a character.
    is_encoded = b"\0" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return any_words and is_encoded and "\n" in text.lstrip() and "\ufffd" not in text[:-1]


def _text_contents(file: BinaryIO, options: ReadOptions, opened: contextlib.ExitStack) -> Contents:
    check_fits(_BYTES_PER_CHARACTER * size_of(file))
    path = Path(file.name)
    file.seek(0)
    text = re.sub(r"\r+\n|\r", "\n", decode_text(file.read()))
    if dumps := dump_tensor_contents(text):
        return dumps
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return binary.safetensors_index_contents(text, path.parent, opened)
    return tables.table_contents(text, options, is_csv=path.suffix.lower() in (".csv", ".tsv"))


def _archive_contents(file: BinaryIO) -> Contents:
    with binary.open_zip(file) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/data.pkl") for member in members):
        return binary.torch_contents(file, members)
    if len({member.filename for member in members}) < len(members):
        raise damaged("the archive has two members of one name")
    return binary.npz_contents(file, members)


_NAMES_SHOWN = 8


class FileTensor(NamedTuple):
    """A tensor and what else its file says.

    Attributes:
        array: as `read_tensor` returns it.
        type: its element type, which for HiFloat8 is not its dtype.
        caveat: what the file's format has lost.
        uncertainty: how far that may have moved an element, where it is known.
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
            tiles of 16 x 16; or "packed_fp4" or "packed_int4", two codes a byte.

    Returns:
        A writable NumPy array in C order and native byte order. bfloat16, FP8, E8M0 and FP4 have
        their ml_dtypes dtype, HiFloat8 codes are uint8, and 64-bit integers are whole.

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
    """`read_tensor` for callers that apply one dtype or name to files of several kinds.

    `default_dtype` counts only where the file gives no type, holds that type's bit patterns or
    is text with its values, and `default_name` only where it names its tensors.
    """
    if not isinstance(path, str | os.PathLike):
        raise AscendError(f"path is a {type(path).__name__}; pass a str or a pathlib.Path.")
    options = _read_options(dtype, shape, layout)
    assumed = options
    if options.type is None and default_dtype is not None:
        assumed = _read_options(default_dtype, shape, layout)
    with naming(path), contextlib.ExitStack() as opened:
        file = Path(os.path.expanduser(path))
        found = file_contents(file, assumed, opened)
        named = None not in found
        wanted = str(name) if name is not None else default_name if named else None
        try:
            stored = _pick(found, wanted)
        except ReadError as error:
            if assumed is options or error.option != "dtype":
                raise
            # Text with values that the default cannot hold, such as a golden in float32.
            stored = _pick(file_contents(file, options, opened), wanted)
        if takes_label(stored, assumed.type):
            options = assumed
        return FileTensor(*interpret(stored, options), stored.caveat, stored.uncertainty, named)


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
    sizes = None if shape is None else _sizes(shape)
    if layout in NZ_LAYOUTS and len(sizes or ()) < 2:
        raise AscendError(
            f"shape is {sizes}, but layout {layout!r} needs the matrix's (rows, columns), "
            "without padding."
        )
    return ReadOptions(type_name, sizes, layout)


def _sizes(shape: object) -> tuple[int, ...]:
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


def _pick(found: Contents, name: str | None) -> Stored:
    if name in found:
        return found[name]()
    if name is None and len(found) == 1:
        return next(iter(found.values()))()
    if not found:
        raise AscendError("it holds no tensors.")
    if None in found:
        raise ReadError(
            f"name is {name!r}, but it holds one nameless tensor; leave name out.", option="name"
        )
    names = [str(key) for key in found]
    if name is not None:
        containing = [key for key in names if name.lower() in key.lower()]
        near = difflib.get_close_matches(name, names, _NAMES_SHOWN, cutoff=0.0)
        names = list(dict.fromkeys(containing + near + names))
    listed = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN} more"
    if name is None:
        raise ReadError(f"it holds {len(names)} tensors; give a name: {listed}.", option="name")
    raise ReadError(
        f"it has no tensor named {name!r}. Nearest first, it has {listed}.", option="name"
    )
