"""Formats by enumeration: list every value, then search the list."""

import functools

import ml_dtypes
import numpy as np

WIDE = ("float16", "bfloat16", "float32")
ELEMENT_FORMATS = ("int8", "float8_e4m3fn", "float8_e5m2", "hifloat8", "float4_e2m1fn")
DTYPES = {
    name: np.dtype(np.uint8 if name == "hifloat8" else getattr(ml_dtypes, name, name))
    for name in (*WIDE, *ELEMENT_FORMATS, "int4", "float8_e8m0fnu", "int32", "int64")
}


def raw(x):
    x = np.asarray(x)
    return x.view(f"u{x.itemsize}")


def assert_same(actual, expected):
    """Equal in dtype, shape and every bit, but for the sign and payload of a NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        nan = expected != expected
        np.testing.assert_array_equal(actual != actual, nan)
    differ = (raw(actual) != raw(expected)) & ~nan
    assert not differ.any(), (
        f"{differ.sum()} differ: {actual[differ][:5]} for {expected[differ][:5]}"
    )


def hifloat8_value(code):
    """Reads the bits of a code as text."""
    sign, bits = (-1) ** (code >> 7), f"{code & 127:07b}"
    if bits == "1101111":
        return sign * np.inf
    if bits == "0000000":
        return np.nan if code else 0.0
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits, 2) - 23)
    prefixes = {"0001": 0, "001": 1, "01": 2, "10": 3, "11": 4}
    prefix = next(p for p in prefixes if bits.startswith(p))
    field, mantissa = (
        bits[len(prefix) :][: prefixes[prefix]],
        bits[len(prefix) + prefixes[prefix] :],
    )
    exponent = (-1) ** int(field[0]) * int("1" + field[1:], 2) if field else 0
    return sign * 2.0**exponent * int("1" + mantissa, 2) / 2 ** len(mantissa)


@functools.cache
def table(format):
    """The float64 value of each code."""
    if format == "hifloat8":
        return np.array([hifloat8_value(code) for code in range(256)])
    codes = np.arange(16 if format in ("float4_e2m1fn", "int4") else 256, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        return codes.view(DTYPES[format]).astype(np.float64)


def values(x, format):
    if format in WIDE:
        return np.asarray(x).astype(np.float64)
    return table(format)[raw(x)]


def grid(format):
    return np.unique(table(format)[np.isfinite(table(format))])


def neighbours(x, format):
    """The values next below and above, after clamping to the finite range."""
    points = grid(format)
    x = np.clip(x, points[0], points[-1])
    return points[np.searchsorted(points, x, "right") - 1], points[np.searchsorted(points, x)]


def round_saturating(x, format, rounding=None):
    """The rounded values, in float64. NaN gives 0."""
    rounding = rounding or ("ties_away" if format == "hifloat8" else "ties_even")
    x = np.nan_to_num(np.asarray(x, np.float64), nan=0.0, posinf=1e300, neginf=-1e300)
    below, above = neighbours(x, format)
    if rounding == "floor":
        return below
    middle = (below + above) / 2
    with np.errstate(invalid="ignore", divide="ignore"):
        up_on_tie = x > 0 if rounding == "ties_away" else below / (above - below) % 2 == 1
    return np.where((x > middle) | ((x == middle) & up_on_tie), above, below)


def codes_of(numbers, format):
    """The codes of values that the format holds exactly."""
    if format != "hifloat8":
        return np.asarray(numbers, np.float32).astype(DTYPES[format])
    order = np.argsort(table(format))
    codes = order[np.searchsorted(table(format)[order], numbers)].astype(np.uint8)
    assert (table(format)[codes] == numbers).all()
    return codes
