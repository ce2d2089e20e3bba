"""Reads one tensor from any of the files that people hold."""

import contextlib
import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import AscendError, check_choice, static_int
from ascendjax._src.files import detect
from ascendjax._src.files.interpret import (
    LAYOUTS,
    NZ_LAYOUTS,
    PACKED_TYPES,
    ReadOptions,
    interpret,
    takes_label,
)
from ascendjax._src.files.limits import MAX_AXES, MAX_ELEMENTS, brief
from ascendjax._src.files.stored import Contents, ReadError, Stored, naming
from ascendjax._src.formats.table import dtype_name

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
        found = detect.file_contents(file, assumed, opened)
        named = None not in found
        wanted = str(name) if name is not None else default_name if named else None
        try:
            stored = _pick(found, wanted)
        except ReadError as error:
            if assumed is options or error.option != "dtype":
                raise
            # Text with values that the default cannot hold, such as a golden in float32.
            stored = _pick(detect.file_contents(file, options, opened), wanted)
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
