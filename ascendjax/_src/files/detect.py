"""Tells what kind of file this is. The content decides, as suffixes often lie."""

import codecs
import contextlib
import re
from pathlib import Path
from typing import BinaryIO

from ascendjax._src.errors import AscendError
from ascendjax._src.files import (
    atb_file,
    dump_text,
    npy_file,
    safetensors_file,
    safetensors_index,
    table_rows,
    table_text,
    torch_file,
)
from ascendjax._src.files.interpret import ReadOptions
from ascendjax._src.files.limits import check_fits
from ascendjax._src.files.stored import Contents, ReadError, Stored, damaged, size_of, span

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

    if head.startswith(npy_file.MAGIC):
        return npy_file.npy_contents(file)
    if atb_file.is_atb_dump(head):
        return atb_file.atb_contents(file, opened)
    if head.startswith(b"version https://git-lfs"):
        raise AscendError("it is a Git LFS pointer, not the data; run `git lfs pull`.")
    if _SAFETENSORS.match(head) or (suffix == ".safetensors" and head[8:9] == b"{"):
        return safetensors_file.safetensors_contents(file)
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
    if dump_text.is_dump_tensor_log(head) or (size and suffix in _TEXT_SUFFIXES):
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
    text = dump_text.decode_text(head).replace("\r", "\n")
    if table_rows.CONTROL_CHARACTER.search(text):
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
    text = re.sub(r"\r+\n|\r", "\n", dump_text.decode_text(file.read()))
    if dumps := dump_text.dump_tensor_contents(text):
        return dumps
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return safetensors_index.safetensors_index_contents(text, path.parent, opened)
    return table_text.table_contents(text, options, is_csv=path.suffix.lower() in (".csv", ".tsv"))


def _archive_contents(file: BinaryIO) -> Contents:
    with npy_file.open_zip(file) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/data.pkl") for member in members):
        return torch_file.torch_contents(file, members)
    if len({member.filename for member in members}) < len(members):
        raise damaged("the archive has two members of one name")
    return npy_file.npz_contents(file, members)
