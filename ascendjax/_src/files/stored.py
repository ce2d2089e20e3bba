"""What a file says about a tensor, before any of its data is read."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, Literal

import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import shape_is_within_limits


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
