"""What a file says about a tensor, before any of its data is read.

Elements that a file holds in a wider type than their own, as after `y.float().numpy()`.
"""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, Literal

import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import shape_is_within_limits
from ascendjax._src.formats.table import FORMATS, is_float, storage_dtype, values_of
from ascendjax._src.host_arrays import FLOAT_DTYPES


class ReadError(AscendError):
    """A refused file. `option` is the argument that may cure it, so a command can name its flag."""

    def __init__(
        self, message: str, option: Literal["dtype", "name", "layout"] | None = None
    ) -> None:
        super().__init__(message)
        self.option = option


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns whatever stops a file from being read into a refusal that starts with its path."""
    try:
        yield
    except AscendError as error:
        option = error.option if isinstance(error, ReadError) else None
        raise ReadError(f"{os.fspath(path)}: {error}", option) from None
    except OSError as error:
        raise AscendError(f"{os.fspath(path)}: {error.strerror or error}.") from None
    except MemoryError:
        raise AscendError(f"{os.fspath(path)}: the tensor does not fit in memory.") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stored:
    """One tensor in a file. Its reader has checked that the file holds what the header claims.

    Attributes:
        nbytes: the size of the data.
        read_data: returns the data as flat, writable uint8, in C order and native byte order.
        type: the element type's name, or None where the file does not say.
        shape: None where the file does not say.
        itemsize: the width of an element whose type the file does not name.
        layout: "fractal_nz" or "packed_fp4", where the file says so.
        disk_bytes: the room that the data takes in the file, where that may be less than nbytes.
        caveat: what the file's format has lost.
        uncertainty: how far that may have moved an element, where it is known.
    """

    nbytes: int
    read_data: Callable[[], np.ndarray]
    type: str | None = None
    shape: tuple[int, ...] | None = None
    itemsize: int | None = None
    layout: str | None = None
    disk_bytes: int | None = None
    caveat: str | None = None
    uncertainty: float = 0.0


# A tensor is examined only once it is picked, so an odd one does not spoil its neighbours.
# A file that holds one nameless tensor lists it under None.
Contents = Mapping[str | None, Callable[[], Stored]]


def header_shape(sizes: object) -> tuple[int, ...]:
    """Checks a shape that a header gives."""
    if not (
        isinstance(sizes, list | tuple)
        and all(type(size) is int and size >= 0 for size in sizes)
        and shape_is_within_limits(sizes)
    ):
        raise damaged(f"its header gives the shape {sizes!r:.80}")
    return tuple(sizes)


def damaged(symptom: str) -> AscendError:
    """The refusal of a file that contradicts itself."""
    return AscendError(f"{symptom}. The file is cut short or damaged; copy or write it again.")


def check_size(claimed: int, held: int) -> None:
    """Refuses data that is not as long as its header says."""
    if claimed != held:
        raise damaged(f"its header claims {claimed} bytes of data, but it holds {held}")


def size_of(file: BinaryIO) -> int:
    """The bytes of an open file. Its path may name another file by now."""
    return os.fstat(file.fileno()).st_size


def span(file: BinaryIO, offset: int, nbytes: int) -> Callable[[], np.ndarray]:
    """A function that reads this run of bytes, for `Stored.read_data`."""
    return functools.partial(_read_span, file, offset, nbytes)


def _read_span(file: BinaryIO, offset: int, nbytes: int) -> np.ndarray:
    file.seek(offset)
    data = np.fromfile(file, np.uint8, count=nbytes)
    check_size(nbytes, data.size)
    return data


_SIGNED_INTEGERS = ("int8", "int16", "int32", "int64")


def is_widened(own: str | None, asked: str) -> bool:
    """Whether elements of type `own` may be the values of the narrower type `asked`."""
    if own is None or _bits(asked) >= _bits(own):
        return False
    if asked in FORMATS and FORMATS[asked].kind == "int":
        return own in (*FLOAT_DTYPES, *_SIGNED_INTEGERS)
    return is_float(asked) and own in FLOAT_DTYPES


def narrowed(stored: Stored, asked: str) -> Stored:
    """The tensor as if it had been saved as `asked`. Reading refuses a value that would change."""
    assert stored.type is not None
    own = storage_dtype(stored.type)

    def read_data() -> np.ndarray:
        values = stored.read_data().view(own)
        elements = nearest(values, asked)
        if (changed := differs(elements, asked, values)).any():
            first = int(changed.argmax())
            raise cannot_hold(asked, repr(float(values[first])), first, stored.shape)
        return elements.view(np.uint8)

    nbytes = stored.nbytes // own.itemsize * storage_dtype(asked).itemsize
    return dataclasses.replace(stored, type=asked, nbytes=nbytes, read_data=read_data)


@np.errstate(all="ignore")
def nearest(values: np.ndarray, type_name: str) -> np.ndarray:
    """The nearest elements of this type. Where there is none near, the result is arbitrary."""
    if type_name != "hifloat8":
        wide = values.astype(np.float32) if values.dtype.name == "bfloat16" else values
        return wide.astype(storage_dtype(type_name))
    table, wide = FORMATS[type_name].values().astype(np.float64), values.astype(np.float64)
    *codes, nan_code = np.argsort(table).astype(np.uint8)
    midpoints = (table[codes[:-1]] + table[codes[1:]]) / 2
    midpoints[-1] = np.finfo(np.float64).max  # Inf itself lies past the last midpoint.
    return np.where(np.isnan(wide), nan_code, np.array(codes)[np.searchsorted(midpoints, wide)])


@np.errstate(all="ignore")
def differs(elements: np.ndarray, type_name: str, values: np.ndarray) -> np.ndarray:
    """Where the elements do not have these values. NaN equals NaN."""
    held, wanted = values_of(elements, type_name), values.astype(np.float64)
    return (held != wanted) & ~(np.isnan(held) & np.isnan(wanted))


def cannot_hold(type_name: str, value: str, place: int, shape: tuple[int, ...] | None) -> ReadError:
    """The refusal of a value, at this place in C order, that the stated type does not have."""
    index = np.unravel_index(place, shape) if shape and math.prod(shape) else (place,)
    return ReadError(
        f"dtype is {type_name}, but element {list(map(int, index))} is {value}, which {type_name} "
        "cannot hold, and nothing is rounded. Save the tensor as the device held it, or give the "
        "dtype that it had there.",
        option="dtype",
    )


def _bits(type_name: str) -> int:
    if type_name in FORMATS:
        return FORMATS[type_name].bits
    return 8 * storage_dtype(type_name).itemsize
