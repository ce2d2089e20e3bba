"""Roundings and limits that a kernel may apply where it should not. All give float32."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from ascendjax._src.formats.table import storage_dtype, ulp
from ascendjax._src.verification.intervals import round_to

Function = Callable[[np.ndarray], np.ndarray]
HALVES = "bfloat16", "float16"
MODES: dict[str, Function] = {
    "toward zero": np.trunc,
    "with ties away from zero": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "with ties upward": lambda x: np.floor(x + 0.5),
    "downward": np.floor,
    "upward": np.ceil,
    "away from zero": lambda x: np.copysign(np.ceil(np.abs(x)), x),
    "to odd": lambda x: np.where(x == np.trunc(x), x, 2 * np.floor(x / 2) + 1),
}


def nearest(name: str) -> Function:
    """The usual rounding to a type."""
    dtype = storage_dtype(name)
    return lambda x: round_to(x.astype(np.float32), dtype)


def directed(name: str, mode: str) -> Function:
    """One of the MODES of rounding to a float type."""

    def rounded(x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64)
        unit = ulp(np.abs(x), name)
        return np.where(np.isfinite(x), MODES[mode](x / unit) * unit, x).astype(np.float32)

    return rounded


def with_bits(bits: int, rounding: Function) -> Function:
    """A rounding to so many significant bits, with float32's range."""

    def rounded(x: np.ndarray) -> np.ndarray:
        fraction, exponent = np.frexp(x)
        return np.ldexp(rounding(fraction * 2**bits), exponent - bits).astype(np.float32)

    return rounded


def saturating(name: str) -> Function:
    """A rounding to a float type that stops at its largest value."""
    largest = float(ml_dtypes.finfo(storage_dtype(name)).max)
    return lambda x: nearest(name)(np.clip(x, -largest, largest))


def flushing(name: str) -> Function:
    """Replaces what is subnormal in a float type by zero."""
    least = float(ml_dtypes.finfo(storage_dtype(name)).smallest_normal)
    return lambda x: x * ~(np.abs(x) < least)


def clipped(bits: int) -> Function:
    """The saturation of a signed integer."""
    return lambda x: np.clip(x, -(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1).astype(x.dtype)


def wrapped(bits: int) -> Function:
    """The overflow of a signed integer."""
    half = 2.0 ** (bits - 1)
    return lambda x: ((x.astype(np.float64) + half) % (2 * half) - half).astype(x.dtype)


def narrowings() -> dict[str, Function]:
    """The ways to lose bits of a value, by words that complete "it is ..."."""
    found = {f"rounded to {name}": nearest(name) for name in HALVES}
    found |= {f"truncated to {name}": directed(name, "toward zero") for name in HALVES}
    found["cut to 11 significant bits (19 in all)"] = with_bits(11, np.trunc)
    found["rounded to 11 significant bits (TF32)"] = with_bits(11, np.rint)
    found["rounded to 12 significant bits (HF32)"] = with_bits(12, np.rint)
    return found | {f"rounded to {x}": saturating(x) for x in ("float8_e4m3fn", "float8_e5m2")}
