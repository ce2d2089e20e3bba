"""ATB's tensor dumps: `key=value` lines up to `$End`, then the data."""

import math
import re
from pathlib import Path

from ascendjax._src.errors import AscendError
from ascendjax._src.files.stored import Contents, Stored, check_size, damaged, header_shape, span
from ascendjax._src.formats.names import storage_dtype

# The keys come in any order, and msit writes no $Version. A header that is cut before its $End
# still shows by how it starts.
_HEADER = re.compile(
    rb"\$(Version|Object\.\w+)="
    rb"|((format|dtype|dims)=[0-9, ]*\r?\n){2}"
    rb"|([\w$.]+ *=[^\n\0]*\n)+\$End\b"
)
_MAX_HEADER_BYTES = 2**16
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


def is_dump(head: bytes) -> bool:
    """Whether a file starts with an ATB header."""
    return _HEADER.match(head) is not None


def contents(path: Path) -> Contents:
    """Lists the dump's one tensor."""
    with path.open("rb") as file:
        head = file.read(_MAX_HEADER_BYTES)
    end = re.search(rb"^\$End\b.*\n", head, re.MULTILINE)
    if end is None:
        raise damaged("its ATB header has no $End line")
    lines = head[: end.start()].decode("latin-1").splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition("=") for x in lines)}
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
    nbytes = path.stat().st_size - end.end()
    is_nz = fields.get("format") == _FRACTAL_NZ
    # With FRACTAL_NZ, dims may be those of the matrix or of its tiles, so the caller gives them.
    if not is_nz:
        check_size(math.prod(shape) * storage_dtype(type_name).itemsize, nbytes)
    stored = Stored(
        nbytes=nbytes,
        read_data=span(path, end.end(), nbytes),
        type=type_name,
        shape=None if is_nz else shape,
        layout="fractal_nz" if is_nz else None,
    )
    return {None: lambda: stored}
