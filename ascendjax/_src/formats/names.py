"""One name per element type, from the spellings of NumPy, torch, safetensors and the vendor."""

from typing import cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import bad_argument, one_of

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


def dtype_name(dtype: object, argument: str = "dtype") -> str:
    """The project's name for a dtype, or for its name in any common spelling and letter case."""
    try:
        # A real dtype is never respelled: ml_dtypes' float8_e4m3 is not E4M3FN.
        if not isinstance(dtype, str | None):
            name = np.dtype(cast(DTypeLike, dtype)).name
            if name in _SPELLINGS:
                return name
    except TypeError:  # Such as a torch dtype, which prints its name.
        dtype = str(dtype)
    if isinstance(dtype, str):
        word = dtype.strip().lower().removesuffix("_t")
        for prefix in _PREFIXES:
            word = word.removeprefix(prefix)
        if word in _NAMES:
            return _NAMES[word]
    raise bad_argument(argument, f"is {dtype!r}, not a known type; use {one_of(_SPELLINGS)}.")


def storage_dtype(name: str) -> np.dtype:
    """The NumPy dtype that holds elements of this type. HiFloat8 codes are held as uint8."""
    return np.dtype(np.uint8 if name == "hifloat8" else getattr(ml_dtypes, name, name))
