"""The table of low-precision formats, the names of element types, and their values on the host.

`FORMATS` describes each format. `dtype_name` gives each element type one name, whether it is
spelled as in NumPy, torch, safetensors or the vendor's tools. This file does not import JAX.
"""

import dataclasses
import functools
from typing import Literal, cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import AscendError, bad_argument, check_choice, one_of

WIDE_FLOATS = ("float16", "bfloat16", "float32")
E8M0 = "float8_e8m0fnu"
E8M0_BIAS = 127
E8M0_NAN = 255
HIFLOAT8_MIN_NORMAL_EXPONENT = -15
# (the range of |exponent|, its prefix, the position of the exponent's sign bit, mantissa bits)
_HIFLOAT8_EXPONENT_RANGES = (
    (range(0, 1), 0x08, 3, 3),
    (range(1, 2), 0x10, 3, 3),
    (range(2, 4), 0x20, 4, 3),
    (range(4, 8), 0x40, 4, 2),
    (range(8, 16), 0x60, 4, 1),
)


_SPELLINGS = {
    "float64": "double f64 fp64",
    "float32": "float f32 fp32 single",
    "float16": "half f16 fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "float8_e4m3 fp8_e4m3fn fp8_e4m3 f8_e4m3 e4m3fn e4m3",
    "float8_e5m2": "fp8_e5m2 f8_e5m2 e5m2",
    "hifloat8": "hif8",
    "float4_e2m1fn": "float4_e2m1 fp4_e2m1 e2m1fn e2m1 f4 fp4 float4",
    "float8_e8m0fnu": "float8_e8m0 fp8_e8m0 f8_e8m0 e8m0fnu e8m0",
    "int4": "i4 s4",
    "int8": "i8 s8",
    "int16": "i16 s16 short",
    "int32": "i32 s32",
    "int64": "i64 s64 long",
    "uint8": "u8 ubyte",
    "uint16": "u16 ushort",
    "uint32": "u32",
    "uint64": "u64",
    "bool": "bool_",
}
_NAMES = {word: name for name, words in _SPELLINGS.items() for word in (name, *words.split())}
_PREFIXES = (
    "torch_npu.",
    "torch.",
    "numpy.",
    "np.",
    "jax.numpy.",
    "jnp.",
    "ml_dtypes.",
    "ge::",
    "acl_",
    "dt_",
)


@dataclasses.dataclass(frozen=True)
class Format:
    """A number format of 8 bits or fewer.

    Attributes:
        name: the name that users give.
        kind: how a code is read. An "int" is two's complement. A "minifloat" has a sign, an
            exponent and a mantissa of fixed widths, and in "hifloat8" the widths vary. An
            "exponent" is a power of two, with no sign.
        bits: the width of a code.
        max: the largest finite value.
        min_exponent: every value is a multiple of 2**min_exponent.
        mantissa_bits: stored mantissa bits; for HiFloat8, the most that any value has.
        rounding: the format's default rounding mode.
        nan_code: what a NaN becomes in a cast that does not saturate, where the format has one.
        overflow_code: the magnitude code that an overflow becomes in such a cast.
    """

    name: str
    kind: Literal["int", "minifloat", "hifloat8", "exponent"]
    bits: int
    max: float
    min_exponent: int
    mantissa_bits: int
    rounding: str
    nan_code: int | None = None
    overflow_code: int | None = None

    @property
    def dtype(self) -> np.dtype:
        """The dtype of this format's codes."""
        return storage_dtype(self.name)

    @property
    def min(self) -> float:
        """The lowest finite value."""
        if self.kind == "int":
            return -self.max - 1
        return 2.0**self.min_exponent if self.kind == "exponent" else -self.max

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest finite value, floor(log2(max))."""
        return int(self.max).bit_length() - 1

    def values(self) -> np.ndarray:
        """Returns a read-only array with the float32 value of each of the 2**bits codes."""
        return _code_values(self)

    def resolve_rounding(self, rounding: str | None) -> str:
        """Checks and returns a rounding mode. None selects the format's default."""
        modes = [None, "ties_even", "ties_away", "floor", "stochastic"]
        if self.kind == "hifloat8":
            modes.append("hybrid")
        check_choice(f"rounding for {self.name}", rounding, modes)
        return rounding or self.rounding


FORMATS = {
    format.name: format
    for format in (
        Format("int8", "int", 8, 127.0, 0, 7, "ties_even"),
        Format("int4", "int", 4, 7.0, 0, 3, "ties_even"),
        Format("float8_e4m3fn", "minifloat", 8, 448.0, -9, 3, "ties_even", 0x7F, 0x7F),
        Format("float8_e5m2", "minifloat", 8, 57344.0, -16, 2, "ties_even", 0x7E, 0x7C),
        Format("hifloat8", "hifloat8", 8, 32768.0, -22, 3, "ties_away", 0x80, 0x6F),
        Format("float4_e2m1fn", "minifloat", 4, 6.0, -1, 1, "ties_even"),
        Format(E8M0, "exponent", 8, 2.0**127, -127, 0, "floor", E8M0_NAN, E8M0_NAN),
    )
}
FOUR_BIT = tuple(name for name, format in FORMATS.items() if format.bits == 4)


def get_format(format: object, argument: str = "format") -> Format:
    """Returns the format that has this name or dtype."""
    try:
        return FORMATS[dtype_name(format)]
    except (AscendError, KeyError):
        raise bad_argument(argument, f"is {format!r}; use {one_of(FORMATS)}.") from None


def dtype_name(dtype: object, argument: str = "dtype") -> str:
    """Returns the canonical name of a dtype, or of its name in any common spelling or case."""
    try:
        # Aliases apply only to strings: the ml_dtypes type float8_e4m3 is not E4M3FN.
        if not isinstance(dtype, str | None):
            name = np.dtype(cast(DTypeLike, dtype)).name
            if name in _SPELLINGS:
                return name
    except TypeError:  # For example a torch dtype, whose str() is its name.
        dtype = str(dtype)
    if isinstance(dtype, str):
        word = dtype.strip().lower().removesuffix("_t")
        for prefix in _PREFIXES:
            word = word.removeprefix(prefix)
        if word in _NAMES:
            return _NAMES[word]
    raise bad_argument(argument, f"is {dtype!r}, not a known type; use {one_of(_SPELLINGS)}.")


def element_type(dtype: np.dtype, label: object, argument: str, label_argument: str) -> str:
    """Returns the name of an array's element type: its dtype, or the format `label` for uint8."""
    if label is None:
        if dtype == np.uint8:
            raise bad_argument(
                argument,
                "is uint8, which does not say what its codes mean. "
                f'Name their format, as in {label_argument}="hifloat8".',
            )
        return dtype.name
    name = dtype_name(label, label_argument)
    if name != dtype.name and not (dtype == np.uint8 and name in FORMATS):
        raise bad_argument(
            label_argument,
            f"is {name}, but {argument} is {dtype.name}. Only uint8 codes take a "
            "label, which names a low-precision format; to convert values, use encode or quantize.",
        )
    return name


def storage_dtype(name: str) -> np.dtype:
    """Returns the NumPy dtype that stores this type. HiFloat8 codes are stored as uint8."""
    return np.dtype(np.uint8 if name == "hifloat8" else getattr(ml_dtypes, name, name))


def is_float(type_name: str) -> bool:
    """Returns whether this is a floating-point type."""
    return "float" in type_name


def values_of(x: np.ndarray, type_name: str) -> np.ndarray:
    """Returns the float64 values of an array of this element type. Codes may be given as uint8."""
    format = FORMATS.get(type_name)
    if format is None:
        return x.astype(np.float64)
    if format.kind == "int":
        return x.view(format.dtype).astype(np.float64)
    value_of_byte = np.resize(format.values(), 256).astype(np.float64)
    return value_of_byte[x.view(np.uint8)]


def ulp(magnitude: np.ndarray, type_name: str) -> np.ndarray:
    """Returns the spacing of the type's values at each float64 magnitude.

    This is the distance from the last value at or below the magnitude to the next value.
    """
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
    """Returns whether 4-bit codes are given as bytes, each of which could hold two codes."""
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


@functools.cache
def _code_values(format: Format) -> np.ndarray:
    if format.kind == "hifloat8":
        values = _hifloat8_values(format)
    else:
        values = np.arange(2**format.bits, dtype=np.uint8).view(format.dtype).astype(np.float32)
        values[np.isnan(values)] = np.nan  # Drop the sign and payload of every NaN.
    values.flags.writeable = False
    return values


def _hifloat8_values(format: Format) -> np.ndarray:
    positive = np.zeros(128, np.float32)
    positive[1:8] = 2.0 ** np.arange(format.min_exponent, HIFLOAT8_MIN_NORMAL_EXPONENT)
    for sizes, prefix, sign_bit, mantissa_bits in _HIFLOAT8_EXPONENT_RANGES:
        mantissas = np.arange(2**mantissa_bits)
        for size in sizes:
            for exponent in {size, -size}:
                first = prefix | (exponent < 0) << sign_bit | (size - sizes[0]) << mantissa_bits
                positive[first + mantissas] = 2.0**exponent * (1 + mantissas / 2**mantissa_bits)
    positive[format.overflow_code] = np.inf
    values = np.concatenate([positive, -positive])
    values[format.nan_code] = np.nan
    return values
