"""Two tensors' differences, element by element, in float64 and a chunk at a time."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.formats.table import (
    dtype_name,
    is_float,
    refuse_packed,
    storage_dtype,
    ulp,
    values_of,
)
from ascendjax._src.host_arrays import host_array

CHUNK = 2**14  # Small enough for the temporaries to stay in cache.
_RELATIVE_FLOOR = 1e-7


class Typed(NamedTuple):
    """An array and its element type, which tells HiFloat8 codes from uint8 integers."""

    array: np.ndarray
    type: str

    def values(self) -> np.ndarray:
        """The elements' values in float64."""
        return values_of(self.array, self.type)


def typed(x: object, argument: str, label: str | None = None) -> Typed:
    """Takes any array. `label` is the format of its codes, if it is uint8."""
    array = host_array(x, argument)
    if (
        array.dtype == np.float64
        and isinstance(x, list | tuple)
        and abs(array).max(initial=0) >= 2**53
    ):
        elements = np.asarray(x, object).flat
        if any(isinstance(value, int) and abs(value) > 2**53 for value in elements):
            raise AscendError(f"{argument} has integers that NumPy would round; give it a dtype.")
    name = dtype_name(array.dtype, f"The dtype of {argument}")
    if name == "uint8" and label is not None:
        name = label
        refuse_packed(array, name, argument)
    return Typed(array.view(storage_dtype(name)), name)


def _integer_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b|, rounded once, for any two integer types. It is 0 only where they are equal."""
    halves = []
    for x in (a, b):
        wide = x if x.dtype == np.uint64 else x.astype(np.int64)
        halves.append(((wide >> 32).astype(np.float64), (wide & 0xFFFFFFFF).astype(np.float64)))
    (a_high, a_low), (b_high, b_low) = halves
    return np.abs((a_high - b_high) * 2.0**32 + (a_low - b_low))


@dataclasses.dataclass(frozen=True)
class Differences:
    """A flat run of elements. A pair with a NaN or Inf is set aside: it is 0 in every array here.

    Attributes:
        actual, golden: the values.
        magnitude: |golden|.
        absolute: |actual - golden|.
        relative: absolute / (magnitude + 1e-7), as the vendor defines it.
        ulp: the spacing of actual's type at golden.
        finite: where both values are finite.
        special_mismatch: where a NaN or Inf is not met by the same on the other side.
        nan_mismatch: where just one side is NaN.
    """

    actual: np.ndarray
    golden: np.ndarray
    magnitude: np.ndarray
    absolute: np.ndarray
    relative: np.ndarray
    ulp: np.ndarray
    finite: np.ndarray
    special_mismatch: np.ndarray
    nan_mismatch: np.ndarray

    def severity(self) -> np.ndarray:
        """The absolute error, with Inf for a NaN or Inf that does not match."""
        return np.where(self.special_mismatch, np.inf, self.absolute)


def differences(actual: Typed, golden: Typed) -> Differences:
    """Compares two runs of equal length."""
    a, g = actual.values(), golden.values()
    finite = np.isfinite(a) & np.isfinite(g)
    special_mismatch = nan_mismatch = ~finite
    if not finite.all():
        nan_mismatch = np.isnan(a) != np.isnan(g)
        special_mismatch = ~finite & (a != g) & ~(np.isnan(a) & np.isnan(g))
        a, g = np.where(finite, a, 0.0), np.where(finite, g, 0.0)
    if is_float(actual.type) or is_float(golden.type):
        for side, values in ((actual, a), (golden, g)):
            if not is_float(side.type) and np.abs(values).max() >= 2**53:
                raise AscendError(
                    f"actual is {actual.type} and golden is {golden.type}, with integers too large "
                    "to compare as floats. Give both an integer dtype."
                )
        absolute = np.abs(a - g)
    else:
        absolute = _integer_distance(actual.array, golden.array)
    magnitude = np.abs(g)
    relative = absolute / (magnitude + _RELATIVE_FLOOR)
    spacing = ulp(magnitude, actual.type)
    return Differences(
        a, g, magnitude, absolute, relative, spacing, finite, special_mismatch, nan_mismatch
    )


def chunks(*tensors: Typed) -> Iterator[list[Typed]]:
    """Walks tensors of one shape together in C order, whatever their strides, without a copy."""
    flat = [x.array.reshape(-1) if x.array.flags.c_contiguous else x.array.flat for x in tensors]
    for start in range(0, tensors[0].array.size, CHUNK):
        yield [
            Typed(run[start : start + CHUNK], x.type) for run, x in zip(flat, tensors, strict=True)
        ]


def ulp_errors(actual: Typed, golden: Typed) -> np.ndarray:
    """Each element's error in ULP, as float32: Inf for a NaN or Inf that does not match."""
    errors = np.empty(actual.array.size, np.float32)
    limits = np.finfo(np.float32)
    with np.errstate(all="ignore"):
        for number, pair in enumerate(chunks(actual, golden)):
            part = differences(*pair)
            # Clipped, so that float32 turns no error into 0 or Inf.
            size = np.clip(part.absolute / part.ulp, limits.tiny, limits.max)
            size = np.where(part.absolute > 0, size, 0)
            errors[number * CHUNK : (number + 1) * CHUNK] = np.where(
                part.special_mismatch, np.inf, size
            )
    return errors.reshape(actual.array.shape)
