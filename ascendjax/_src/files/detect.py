"""Tells what kind of file this is. The content decides, as suffixes often lie."""

import re
from pathlib import Path

from ascendjax._src.errors import AscendError
from ascendjax._src.files import (
    atb_file,
    dump_text,
    npy_file,
    safetensors_file,
    safetensors_index,
    table_text,
    torch_file,
)
from ascendjax._src.files.interpret import ReadOptions
from ascendjax._src.files.limits import check_fits
from ascendjax._src.files.stored import Contents, ReadError, Stored, damaged, span

_HEAD_BYTES = 2**16
_BYTES_PER_CHARACTER = 4  # The copies that reading text holds at once.
_RAW_SUFFIXES = (".bin", ".raw", ".dat")
_TEXT_SUFFIXES = (".txt", ".log", ".csv", ".tsv", ".json")
_HEADED_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_SAFETENSORS = re.compile(rb'.{4}\0{4}\{\s*("[^\0]{16}|\}\s*\Z)', re.DOTALL)
# A protocol, then a frame, a global, a container or the number that old torch files start with.
_PICKLE = re.compile(
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03](c[\w.]+\n\w+\n|[}\]]q\0|\x8a\nl\xfc\x9cF)",
    re.DOTALL,
)


def contents(path: Path, options: ReadOptions) -> Contents:
    """Lists the tensors in a file of any supported kind."""
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir())
        raise AscendError(f"it is a folder; name a file in it. It holds {names[:8]}.")
    if not path.is_file():
        raise AscendError(
            "it is a pipe or a device; save its data to a file first."
            if path.exists()
            else "there is no such file; check the path."
        )
    size, suffix = path.stat().st_size, path.suffix.lower()
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)

    if head.startswith(npy_file.MAGIC):
        return npy_file.contents(path)
    if atb_file.is_dump(head):
        return atb_file.contents(path)
    if head.startswith(b"version https://git-lfs"):
        raise AscendError("it is a Git LFS pointer, not the data; run `git lfs pull`.")
    if _SAFETENSORS.match(head) or (suffix == ".safetensors" and head[8:9] == b"{"):
        return safetensors_file.contents(path)
    if _PICKLE.match(head):
        raise AscendError(
            "it is a pickle, which could run code when read. Save the tensor with np.save, "
            "safetensors, or torch.save in its default zip format."
        )
    raw: Contents = {None: lambda: Stored(nbytes=size, read_data=span(path, 0, size))}
    # Raw data can start with a short signature by chance. A size that fits exactly settles it.
    fits = options.fits(size)
    if head.startswith((b"PK\3\4", b"PK\5\6")) and not (fits and suffix in _RAW_SUFFIXES):
        return _archive_contents(path)
    if dump_text.is_dump(head) or (size and suffix in _TEXT_SUFFIXES):
        return _text_contents(path, options)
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
    if suffix not in _RAW_SUFFIXES and re.fullmatch(rb"[\t\n\r\x1b -~]+\n[\t\n\r\x1b -~]*", head):
        return _text_contents(path, options)
    return raw


def _text_contents(path: Path, options: ReadOptions) -> Contents:
    check_fits(_BYTES_PER_CHARACTER * path.stat().st_size)
    text = re.sub(r"\r+\n|\r", "\n", dump_text.decode_text(path.read_bytes()))
    if dumps := dump_text.contents(text):
        return dumps
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return safetensors_index.contents(text, path.parent)
    return table_text.contents(text, options.type)


def _archive_contents(path: Path) -> Contents:
    with npy_file.open_zip(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/data.pkl") for member in members):
        return torch_file.archive_contents(path, members)
    if len({member.filename for member in members}) < len(members):
        raise damaged("the archive has two members of one name")
    return npy_file.archive_contents(path, members)
