"""Why a kernel's codes are wrong. A cause must account for every one of them."""

import dataclasses
import itertools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.formats.table import FORMATS
from ascendjax._src.formats.tiles import fractal_nz_shape, untile
from ascendjax._src.verification.quantized.legal_codes import (
    CodeRule,
    all_follow,
    legal_codes,
    quotients,
)
from ascendjax._src.verification.quantized.sample import Sample, as_rows
from ascendjax._src.verification.report import Finding

_ROUNDINGS = {
    "ties_even": "to nearest with ties to even",
    "ties_away": "to nearest with ties away from zero",
    "ties_up": "to nearest with ties up, as floor(x + 0.5) does",
    "ties_to_zero": "to nearest with ties toward zero",
    "ties_down": "to nearest with ties down",
    "toward_zero": "toward zero (truncated)",
    "half_then_toward_zero": "by adding 0.5 and truncating, which is wrong below zero",
    "floor": "down (floor)",
    "ceil": "up (ceil)",
    "stochastic": "to either neighbour, as stochastic rounding does",
    "hybrid": "in HiFloat8's hybrid mode",
}
# With fewer wrong codes than this, "some neighbour" or "one constant" would explain anything.
_ENOUGH_CODES = 8


def code_cause(sample: Sample, rule: CodeRule, wrong: np.ndarray) -> Finding | None:
    """The first cause that fits. `wrong` holds the positions of the codes that break the rule."""
    causes = itertools.chain(
        _special_values(sample, rule, wrong),
        _other_roundings(sample, rule, wrong),
        _limits(sample, rule, wrong),
        _other_bytes(sample, rule, wrong),
        _other_factors(sample, rule, wrong),
        _narrow_quotients(sample, rule, wrong),
        _constant_code(sample, wrong),
        _one_region(sample, wrong),
    )
    return next(causes, None)


def _special_values(sample: Sample, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    if np.isnan(quotients(sample, rule, wrong)[0]).all():
        yield Finding(
            "rounding",
            "Only codes whose quotient is NaN are wrong, as 0 / 0 is in a block of zeros. The cast "
            "must saturate, which turns NaN into 0.",
        )


def _other_roundings(sample: Sample, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    for mode in [mode for mode in _ROUNDINGS if mode not in ("stochastic", "hybrid")]:
        if all_follow(sample, rule._replace(rounding=mode), wrong):
            yield _rounded(mode, rule)


def _rounded(mode: str, rule: CodeRule) -> Finding:
    found, wanted = _ROUNDINGS[mode], _ROUNDINGS[rule.rounding]
    return Finding("rounding", f"The codes are rounded {found}, and must be rounded {wanted}.")


def _limits(sample: Sample, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    """Faults at the ends of the format's range."""
    format, given = sample.format, sample.values(wrong)
    low, high = quotients(sample, rule, wrong)
    is_beyond = (high > format.max) | (low < format.min) | np.isnan(low)
    if is_beyond.all() and (~np.isfinite(given) | (given * high < 0)).all():
        yield Finding(
            "rounding",
            f"Only values beyond {format.max:g} are wrong: the cast overflows, and must saturate.",
        )
    right = np.minimum(*map(np.abs, legal_codes(sample, rule, wrong)))
    limit, *others = np.unique(np.abs(given))
    if not others and 0 < limit < right.min() and (given * high > 0).all():
        side = np.sign(given[0]) if np.ptp(given) == 0 else None
        values = sample.values(slice(None))
        if not ((np.abs(values) if side is None else side * values) > limit).any():
            yield Finding(
                "maximum",
                f"The codes are clamped at {limit * (side or 1):g}, but {format.name} runs from "
                f"{format.min:g} to {format.max:g}.",
            )
    least_normal = 2.0 ** (format.min_exponent + format.mantissa_bits)
    if format.kind == "minifloat" and not given.any() and (np.abs(high) < least_normal).all():
        yield Finding("rounding", f"The subnormals of {format.name} are flushed to zero.")


def _narrow_quotients(sample: Sample, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    """Codes that are at most a little further from their quotients than they may be."""
    if len(wrong) < _ENOUGH_CODES:
        return
    for dtype in (np.float16, ml_dtypes.bfloat16):
        slack = 1.5 * float(ml_dtypes.finfo(dtype).eps)
        if all_follow(sample, rule._replace(slack=slack), wrong):
            yield Finding(
                "rounding",
                f"The codes fit a quotient that has the precision of {np.dtype(dtype).name}. "
                "Divide in float32, and round once.",
            )
    if all_follow(sample, rule._replace(rounding="stochastic"), wrong):
        yield _rounded("stochastic", rule)


def _other_bytes(sample: Sample, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    """The right codes in another order or another format."""
    for finding, other in _readings(sample):
        if all_follow(other, rule, wrong):
            yield finding


def _readings(sample: Sample) -> Iterator[tuple[Finding, Sample]]:
    def with_codes(codes: np.ndarray) -> Sample:
        return dataclasses.replace(sample, codes=codes.ravel())

    format, codes, (rows, columns) = sample.format, sample.codes, as_rows(sample.shape)
    if columns % 2 == 0:
        words = "Neighbouring codes are swapped; packed, the even index is in the low nibble."
        yield Finding("output_layout", words), with_codes(codes.reshape(-1, 2)[:, ::-1])
    words = "The codes are transposed."
    yield Finding("output_layout", words), with_codes(codes.reshape(columns, rows).T)
    if format.bits == 8 and rows % 16 == 0 and columns % 32 == 0:
        tiles = codes.reshape(fractal_nz_shape((rows, columns), codes.dtype))
        words = "The codes are laid out as FRACTAL_NZ."
        yield Finding("output_layout", words), with_codes(untile(tiles, rows, columns))
    words = "The codes have lost their sign."
    yield Finding("format", words), dataclasses.replace(sample, x=np.abs(sample.x))
    if format.kind == "int":
        words = f"The codes are unsigned: each is {-format.min:g} too large."
        yield Finding("format", words), with_codes(codes ^ np.uint8(-format.min))
        return
    for other in FORMATS.values():
        if (
            other.bits == format.bits
            and other.kind in ("minifloat", "hifloat8")
            and not (other == format or (other.kind == "hifloat8" and sample.is_mx))
        ):
            quantizer = dataclasses.replace(
                sample.quantizer, format=other.name, rounding=None, dst_type_max=None
            )
            words = f"The codes are {other.name}, and not {format.name}."
            yield Finding("format", words), dataclasses.replace(sample, quantizer=quantizer)


def _other_factors(sample: Sample, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    """Codes that were made with another scale or zero point than the one beside them."""
    grid = rule.scales[0].reshape(sample.grid)
    divisors = {"are not scaled at all": grid**0, "are multiplied by the scale": 1 / grid}
    for axis in (axis for axis, count in enumerate(grid.shape) if count > 1):
        first = np.broadcast_to(grid.take([0], axis), grid.shape)
        divisors[f"all use the scale of the first block along axis {axis}"] = first
        for words, shift in (("previous", 1), ("next", -1)):
            divisors[f"use the {words} block's scale along axis {axis}"] = np.roll(
                grid, shift, axis
            )
    for words, divisor in divisors.items():
        if all_follow(sample, rule._replace(scales=(divisor.ravel(),)), wrong):
            yield Finding("scale_layout", f"The codes {words}; each must be divided by its own.")
    if sample.quantizer.symmetric:
        return
    guesses = {
        "leave the zero point out": 0 * rule.zero_point,
        "subtract the zero point, and must add it": -rule.zero_point,
        "add a rounded zero point, and must add it before the rounding": np.rint(rule.zero_point),
    }
    for words, guess in guesses.items():
        if all_follow(sample, rule._replace(zero_point=guess), wrong):
            yield Finding("zero_point", f"The codes {words}.")


def _constant_code(sample: Sample, wrong: np.ndarray) -> Iterator[Finding]:
    byte, *others = np.unique(sample.codes[wrong])
    if not others and len(wrong) >= _ENOUGH_CODES:
        rows, columns = bounds(sample, wrong)
        yield Finding(
            "unwritten",
            f"Every wrong code is {int(byte):#04x}, as if it was never written.",
            rows=rows,
            columns=columns,
        )


def _one_region(sample: Sample, wrong: np.ndarray) -> Iterator[Finding]:
    rows, columns = bounds(sample, wrong)
    area = (rows[1] - rows[0]) * (columns[1] - columns[0])
    if len(wrong) >= max(_ENOUGH_CODES, area / 2) and area <= sample.x.size / 2:
        words = "One rectangle is wrong and the rest is right. Check its tile, tail or core."
        yield Finding("region", words, rows=rows, columns=columns)


def bounds(sample: Sample, wrong: np.ndarray) -> tuple[tuple[int, int], tuple[int, int]]:
    """The (start, stop) of the rows, and of the columns, in which these positions lie."""
    rows, columns = ((int(x.min()), int(x.max()) + 1) for x in np.divmod(wrong, sample.shape[-1]))
    return rows, columns
