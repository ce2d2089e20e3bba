"""ATB's tensor dumps: `key=value` lines up to `$End`, then the data."""

import contextlib
import math
import os
import re
from pathlib import Path
from typing import BinaryIO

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
from ascendjax._src.formats.table import storage_dtype

# The keys come in any order, and msit writes no $Version. A header that is cut before its $End
# still shows by how it starts.
_HEADER = re.compile(
    rb"\$(Version|Object\.\w+)="
    rb"|((format|dtype|dims)=[0-9, ]*\r?\n){2}"
    rb"|([\w$.]+ *=[^\n\0]*\n)+\$E(nd|ND)\b"
)
_MAX_ATB_HEADER_BYTES = 2**16
# The values of aclDataType and aclFormat.
_TYPES = {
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
_FRACTAL_NZ = "29"
_DESCRIPTION = ("dtype", "dims", "format")


def is_atb_dump(head: bytes) -> bool:
    """Whether a file starts with an ATB header."""
    return _HEADER.match(head) is not None


def atb_contents(file: BinaryIO, opened: contextlib.ExitStack) -> Contents:
    """Lists the dump's one tensor, whose data may be in the dump that a `data=` line names."""
    fields, start = _atb_header(file)
    if "data" in fields and start == size_of(file):
        file, start = _referred_dump(Path(file.name).parent, fields, opened)
    stored = _atb_tensor(file, fields, start)
    return {None: lambda: stored}


def _atb_header(file: BinaryIO) -> tuple[dict[str, str], int]:
    """The fields, and where the data starts."""
    file.seek(0)
    head = file.read(_MAX_ATB_HEADER_BYTES)
    end = re.search(rb"^\$E(nd|ND)\b.*\n", head, re.MULTILINE)
    if end is None:
        raise damaged("its ATB header has no $End line")
    lines = os.fsdecode(head[: end.start()]).split("\n")
    fields = {key.strip(): value.strip() for key, _, value in (x.partition("=") for x in lines)}
    return fields, end.end()


def _referred_dump(
    folder: Path, fields: dict[str, str], opened: contextlib.ExitStack
) -> tuple[BinaryIO, int]:
    path = folder / fields["data"]
    where = f"its ATB header says that the data is in {fields['data']!r:.300}"
    if not path.is_file():
        raise AscendError(f"{where}, which is not there. Fetch that file, and name it instead.")
    file = opened.enter_context(path.open("rb"))
    other, start = _atb_header(file) if is_atb_dump(file.read(_MAX_ATB_HEADER_BYTES)) else ({}, 0)
    if "data" in other or any(other.get(key) != fields.get(key) for key in _DESCRIPTION):
        raise AscendError(
            f"{where}, which is not a dump with data of this dtype, dims and format. "
            "If it is the right file, name it instead."
        )
    return file, start


def _atb_tensor(file: BinaryIO, fields: dict[str, str], start: int) -> Stored:
    if fields.get("dtype") not in _TYPES:
        raise AscendError(
            f"its ATB header gives dtype={fields.get('dtype')!r:.40}; the known codes are "
            f"{', '.join(f'{code} ({name})' for code, name in _TYPES.items())}."
        )
    type_name = _TYPES[fields["dtype"]]
    dims = fields.get("dims")
    if dims is None or not re.fullmatch(r"( *[0-9]{1,18} *(,|$))*", dims):
        raise damaged(f"its ATB header gives dims={dims!r:.80}")
    shape = header_shape([int(size) for size in dims.split(",") if size])
    nbytes = size_of(file) - start
    if nbytes == 0 and 0 not in shape:
        raise AscendError(
            "it has an ATB header and no data. Dump it again, without --only-save-desc."
        )
    is_nz = fields.get("format") == _FRACTAL_NZ
    # With FRACTAL_NZ, dims may be those of the matrix or of its tiles, so the caller gives them.
    if not is_nz:
        check_size(math.prod(shape) * storage_dtype(type_name).itemsize, nbytes)
    return Stored(
        nbytes=nbytes,
        read_data=span(file, start, nbytes),
        type=type_name,
        shape=None if is_nz else shape,
        layout="fractal_nz" if is_nz else None,
    )
