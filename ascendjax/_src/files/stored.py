"""`StoredTensor`, which describes a tensor in a file before its data is read.

The checks and errors that all readers share come after it. The last functions convert values that
were saved in a wider type, as by `y.float().numpy()`, back to their own type.
"""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, Literal

import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import shape_is_within_limits
from ascendjax._src.formats.table import FORMATS, is_float, storage_dtype, values_of
from ascendjax._src.host_arrays import FLOAT_DTYPES

_SIGNED_INTEGERS = ("int8", "int16", "int32", "int64")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """One tensor in a file. Its reader has checked that the file holds what the header claims.

    Attributes:
        nbytes: the size of the data.
        read_data: returns the data as flat, writable uint8, in C order and native byte order.
        type: the element type's name, or None where the file does not say.
        shape: None where the file does not say.
        itemsize: the width of an element whose type the file does not name.
        layout: "fractal_nz" or "packed_fp4", where the file says so.
        disk_bytes: the size of the data in the file, where that may be less than nbytes.
        caveat: a note for the user, if the file's format has lost information.
        uncertainty: the largest error that this loss can cause in an element, or 0 if unknown.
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


# The tensors of a file, by name. A single unnamed tensor is listed under None. Each is checked only
# when it is selected, so one unsupported tensor does not prevent reading the others.
FileContents = Mapping[str | None, Callable[[], StoredTensor]]


class ReadError(AscendError):
    """An error in reading a file.

    `option` is the argument that may fix it, so that a command can name the matching flag.
    """

    def __init__(
        self, message: str, option: Literal["dtype", "name", "layout"] | None = None
    ) -> None:
        super().__init__(message)
        self.option = option


@contextlib.contextmanager
def errors_with_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns any error in reading a file into an AscendError that starts with the path."""
    try:
        yield
    except AscendError as error:
        option = error.option if isinstance(error, ReadError) else None
        raise ReadError(f"{os.fspath(path)}: {error}", option) from None
    except OSError as error:
        raise AscendError(f"{os.fspath(path)}: {error.strerror or error}.") from None
    except MemoryError:
        raise AscendError(f"{os.fspath(path)}: the tensor does not fit in memory.") from None


def check_path(path: object, argument: str = "path") -> None:
    """Refuses an argument that is not a path."""
    if not isinstance(path, str | os.PathLike):
        raise AscendError(
            f"{argument} is a {type(path).__name__}; pass a str or a pathlib.Path first."
        )


def header_shape(sizes: object) -> tuple[int, ...]:
    """Checks a shape from a file's header, and returns it as a tuple."""
    if not (
        isinstance(sizes, list | tuple)
        and all(type(size) is int and size >= 0 for size in sizes)
        and shape_is_within_limits(sizes)
    ):
        raise damaged_file_error(f"its header gives the shape {sizes!r:.80}")
    return tuple(sizes)


def check_size(claimed: int, actual: int) -> None:
    """Raises an error if the data does not have the size that its header gives."""
    if claimed != actual:
        raise damaged_file_error(
            f"its header claims {claimed} bytes of data, but it holds {actual}"
        )


def damaged_file_error(problem: str) -> AscendError:
    """Returns the error for a file whose contents are inconsistent."""
    return AscendError(f"{problem}. The file is cut short or damaged; copy or write it again.")


def file_size(file: BinaryIO) -> int:
    """Returns the size of an open file. Its path may refer to another file by now."""
    return os.fstat(file.fileno()).st_size


def bytes_reader(file: BinaryIO, offset: int, nbytes: int) -> Callable[[], np.ndarray]:
    """Returns a function that reads this range of bytes, for `StoredTensor.read_data`."""
    return functools.partial(_read_bytes, file, offset, nbytes)


def to_jax(array: np.ndarray) -> Any:
    """Returns a JAX array. While x64 is off, a 64-bit array stays as it is, to keep its bits."""
    import jax

    is_kept = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if is_kept else array


def is_widened(file_type: str | None, given_type: str) -> bool:
    """Returns whether elements of type `file_type` can be widened `given_type` values."""
    if file_type is None or _bits(given_type) >= _bits(file_type):
        return False
    if given_type in FORMATS and FORMATS[given_type].kind == "int":
        return file_type in (*FLOAT_DTYPES, *_SIGNED_INTEGERS)
    return is_float(given_type) and file_type in FLOAT_DTYPES


def narrow_tensor(stored: StoredTensor, given_type: str) -> StoredTensor:
    """Describes the tensor as if it had been saved as `given_type`.

    Reading its data raises an error if the conversion would change a value.
    """
    assert stored.type is not None
    file_dtype = storage_dtype(stored.type)

    def read_data() -> np.ndarray:
        values = stored.read_data().view(file_dtype)
        elements = round_to_type(values, given_type)
        if (changed := differs(elements, given_type, values)).any():
            first = int(changed.argmax())
            raise unrepresentable_error(given_type, repr(float(values[first])), first, stored.shape)
        return elements.view(np.uint8)

    nbytes = stored.nbytes // file_dtype.itemsize * storage_dtype(given_type).itemsize
    return dataclasses.replace(stored, type=given_type, nbytes=nbytes, read_data=read_data)


@np.errstate(all="ignore")
def round_to_type(values: np.ndarray, type_name: str) -> np.ndarray:
    """Rounds values to this type. For a value outside its range, the result is arbitrary."""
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
    """Returns a mask of the elements that differ from these values. NaN equals NaN."""
    represented, wanted = values_of(elements, type_name), values.astype(np.float64)
    return (represented != wanted) & ~(np.isnan(represented) & np.isnan(wanted))


def unrepresentable_error(
    type_name: str, value: str, flat_index: int, shape: tuple[int, ...] | None
) -> ReadError:
    """Returns the error for a value that the type cannot represent. `flat_index` is in C order."""
    index = np.unravel_index(flat_index, shape) if shape and math.prod(shape) else (flat_index,)
    return ReadError(
        f"dtype is {type_name}, but element {list(map(int, index))} is {value}, which {type_name} "
        "cannot hold, and nothing is rounded. Save the tensor in the dtype that it had on "
        "the device, or give that dtype.",
        option="dtype",
    )


def _read_bytes(file: BinaryIO, offset: int, nbytes: int) -> np.ndarray:
    file.seek(offset)
    data = np.fromfile(file, np.uint8, count=nbytes)
    check_size(nbytes, data.size)
    return data


def _bits(type_name: str) -> int:
    if type_name in FORMATS:
        return FORMATS[type_name].bits
    return 8 * storage_dtype(type_name).itemsize
