"""Elements that a file holds in a wider type than their own, as after `y.float().numpy()`."""

import dataclasses
import math

import numpy as np

from ascendjax._src.files.stored import ReadError, Stored
from ascendjax._src.formats.table import FORMATS, is_float, storage_dtype, values_of
from ascendjax._src.host_arrays import FLOAT_DTYPES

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
