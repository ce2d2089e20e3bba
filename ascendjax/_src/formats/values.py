"""The values of stored elements, and the gaps between them, on the host. Imports no JAX."""

import ml_dtypes
import numpy as np

from ascendjax._src.errors import bad_argument
from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import FORMATS, FOUR_BIT


def is_float(type_name: str) -> bool:
    """Whether elements of this type are floats, and not integers or bools."""
    return "float" in type_name


def values_of(x: np.ndarray, type_name: str) -> np.ndarray:
    """The float64 values of an array whose elements have this type. Codes may come as uint8."""
    format = FORMATS.get(type_name)
    if format is None:
        return x.astype(np.float64)
    if format.kind == "int":
        return x.view(format.dtype).astype(np.float64)
    value_of_byte = np.resize(format.values(), 256).astype(np.float64)
    return value_of_byte[x.view(np.uint8)]


def ulp(magnitude: np.ndarray, type_name: str) -> np.ndarray:
    """The gap from the type's last value at or below each float64 magnitude to its next one."""
    if not is_float(type_name):
        return np.ones_like(magnitude)
    format = FORMATS.get(type_name)
    if format is not None and format.kind == "hifloat8":
        values = format.values().astype(np.float64)
        grid = np.unique(np.abs(values[np.isfinite(values)]))
        below = np.searchsorted(grid, magnitude, side="right") - 1
        return np.diff(grid)[np.minimum(below, grid.size - 2)]
    info = ml_dtypes.finfo(storage_dtype(type_name))
    clipped = np.clip(magnitude, float(info.smallest_normal), float(info.max))
    exponent_field = clipped.view(np.int64) & (0x7FF << 52)
    return exponent_field.view(np.float64) * 2.0**-info.nmant


def may_be_packed(dtype: np.dtype, type_name: str) -> bool:
    """Whether this is a 4-bit format given as bytes, each of which could hold two codes."""
    return dtype == np.uint8 and type_name in FOUR_BIT


def refuse_packed(codes: np.ndarray, type_name: str, argument: str) -> None:
    """Refuses bytes that hold two 4-bit codes."""
    if may_be_packed(codes.dtype, type_name) and codes.max(initial=0) > 15:
        kind = "int4" if type_name == "int4" else "FP4"
        raise bad_argument(
            argument,
            f"holds two {kind} codes a byte, but each must have its own; "
            f"use aclnn.unpack_{kind.lower()} first.",
        )
