"""Why a kernel's scales or zero points are wrong. A cause must account for every one of them.

Why a kernel's codes are wrong. A cause must account for every one of them.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.formats.table import E8M0_BIAS, FORMATS
from ascendjax._src.formats.tiles import fractal_nz_shape, untile
from ascendjax._src.verification.quantized.legal import (
    SLACK,
    CodeRule,
    Legal,
    Sample,
    all_follow,
    as_rows,
    extent_of,
    legal_codes,
    legal_scales,
    quotients,
    reduce_blocks,
    span_and_steps,
    spread,
)
from ascendjax._src.verification.report import Finding

_Extent = tuple[np.ndarray, np.ndarray]
# With fewer blocks than this, a fitted number explains anything.
_ENOUGH_BLOCKS = 3
_LARGEST_MX_OFFSET = 16


def scale_cause(sample: Sample, extent: _Extent, legal: Legal, target: str | None) -> Finding:
    """The first cause that fits, or what was seen."""
    wrong = ~legal.holds(sample.scale)
    rules = _mx_rules(sample, extent[1]) if sample.is_mx else _formulas(sample, extent, legal)
    causes = itertools.chain(
        _special_blocks(sample, legal, wrong),
        _moved(sample, legal, wrong),
        rules,
        _other_maxima(sample, extent, target),
        _constant_scale(sample, legal, wrong),
        _partial_maximum(sample, extent),
        _borrowed(sample, extent, legal, wrong),
    )
    unexplained = "No other maximum, rule, width or order of the scales gives these."
    return next(causes, Finding("unexplained", unexplained))


def zero_point_cause(sample: Sample, legal: Legal, extent: _Extent) -> Finding:
    """The same for zero points, where the scales are right."""
    means_something = np.isfinite(legal.low)
    given, right = sample.zero_point[means_something], legal.exact[means_something]
    unrounded = (sample.format.max - extent[1] / sample.scale)[means_something]
    guesses = {
        "have the wrong sign; a value is (code - zero_point) * scale": -right,
        "are those of unsigned codes": right - sample.format.min,
        "are not rounded to a code, as a chip's are not; give its target": unrounded,
        "are rounded to a code, which a chip does not do": np.rint(unrounded),
        "are rounded toward zero": np.trunc(unrounded),
        "are rounded down": np.floor(unrounded),
        "are multiplied by the scale, and must count codes": right * sample.scale[means_something],
        "are all 0": 0 * right,
    }
    for words, guess in guesses.items():
        if np.allclose(given, guess, rtol=0, atol=1e-3):
            return Finding("zero_point", f"The zero points {words}.")
    return Finding("unexplained", "No other sign, offset or rounding gives these zero points.")


def _close(scale: np.ndarray, guess: np.ndarray, usual: np.ndarray, rtol: float = SLACK) -> bool:
    return bool(np.allclose(scale[usual], guess[usual], rtol=2 * rtol, atol=0))


def _special_blocks(sample: Sample, legal: Legal, wrong: np.ndarray) -> Iterator[Finding]:
    if np.isnan(legal.exact[wrong]).all():
        yield Finding(
            "maximum",
            "Only blocks with a NaN or Inf are wrong. Those must reach the maximum, and make the "
            "scale NaN or Inf.",
        )
    elif not sample.x[wrong[sample.block_of]].any():
        zero = "code 0" if sample.is_mx else "0, with no epsilon"
        yield Finding("scale_rule", f"Only blocks of zeros are wrong. Their scale must be {zero}.")


def _moved(sample: Sample, legal: Legal, wrong: np.ndarray) -> Iterator[Finding]:
    if np.count_nonzero(wrong) < 2:
        return
    order = np.argsort(legal.exact)
    if Legal(*(end[order] for end in legal)).holds(np.sort(sample.scale)).all():
        yield Finding(
            "scale_layout",
            "The scales are the right ones in the wrong places. Check whether their grid is "
            "transposed, and how MX scales are paired.",
        )


def _mx_rules(sample: Sample, amax: np.ndarray) -> Iterator[Finding]:
    """Each known rule, as it is or with a wrong constant."""
    format = sample.format
    top, step = format.max_exponent, 2.0**-format.mantissa_bits
    usual = np.isfinite(amax) & (amax > 2.0**-100)
    if not usual.any():
        return
    amax, given = amax[usual], np.log2(sample.scale[usual])
    rules = {
        f'the "floor" rule, floor(log2(amax)) - {top}': np.floor(np.log2(amax)) - top,
        f'the "ceil" rule, ceil(log2(amax / {format.max:g}))': np.ceil(np.log2(amax / format.max)),
        f"ceil(log2(amax)) - {top}": np.ceil(np.log2(amax)) - top,
        f"round(log2(amax)) - {top}": np.rint(np.log2(amax)) - top,
        f"floor(log2(amax / {format.max:g}))": np.floor(np.log2(amax / format.max)),
        f"round(log2(amax / {format.max:g}))": np.rint(np.log2(amax / format.max)),
        "the floor rule after rounding amax to the format's mantissa": (
            np.floor(np.log2(amax / (1 - step / 4))) - top
        ),
        "the floor rule after rounding amax to bfloat16": (
            np.floor(np.log2(amax.astype(ml_dtypes.bfloat16).astype(np.float64))) - top
        ),
    }
    own = f'scale_rule "{sample.quantizer.scale_rule}"'
    offsets = {words: np.unique(given - exponent) for words, exponent in rules.items()}
    fitting = {words: float(found[0]) for words, found in offsets.items() if found.size == 1}
    for words, offset in sorted(fitting.items(), key=lambda item: item[1] != 0):
        if offset == 0:
            if f'"{sample.quantizer.scale_rule}"' not in words:
                yield Finding("scale_rule", f"The scales follow {words}, and not {own}.")
            return
        if abs(offset) <= _LARGEST_MX_OFFSET and amax.size >= _ENOUGH_BLOCKS:
            yield Finding(
                "scale_rule",
                f"The scales follow {words}, but each exponent is off by {offset:+g}. Check the "
                f"format's maximum, {format.max:g}, and the bias of E8M0, {E8M0_BIAS}.",
                factor=2.0**offset,
            )


def _formulas(sample: Sample, extent: _Extent, legal: Legal) -> Iterator[Finding]:
    """Other ways from a block's range to a float32 scale."""
    scale, right = sample.scale, legal.exact
    span, steps = span_and_steps(sample, extent)
    usual = right > 0
    if not usual.any() or legal.holds(scale)[usual].all():
        return
    if _close(scale, 1 / right, usual):
        yield Finding(
            "scale_rule",
            f"The scales are the reciprocals, {steps:g} / amax. A value is code * scale.",
        )
    # The largest code is a number of few bits, which tells it from a fit even in a single block.
    top = float(np.median((span / scale)[usual]))
    is_round = np.isclose(top, float(np.float32(top).astype(np.float16)), rtol=2 * SLACK, atol=0)
    is_fitted = np.unique(span[usual]).size >= _ENOUGH_BLOCKS
    is_other = not np.isclose(top, steps, rtol=1e-5)
    if (is_round or is_fitted) and is_other and top > 0 and _close(scale, span / top, usual):
        covered = "amax" if sample.quantizer.symmetric else "range"
        yield Finding(
            "maximum",
            f"The scales are {covered} / {top:.6g}, and must be {covered} / {steps:g}: the kernel "
            f"has the wrong maximum for {sample.format.name}.",
            factor=steps / top,
        )
    exponent = np.log2(scale[usual])
    if (exponent % 1 == 0).all() and (np.abs(exponent - np.log2(right[usual])) < 1.2).all():
        yield Finding(
            "scale_rule", "The scales are rounded to powers of two; keep them in float32."
        )
    for dtype in (ml_dtypes.bfloat16, np.float16):
        info, name = ml_dtypes.finfo(dtype), np.dtype(dtype).name
        is_near = np.isclose(scale, right, 2 * float(info.eps), float(info.smallest_subnormal))
        if is_near[usual].all() and (scale.astype(dtype).astype(float) == scale)[usual].all():
            yield Finding("rounding", f"The scales have only {name}'s precision; use float32.")
        if _close(scale, span.astype(dtype).astype(float) / steps, usual):
            yield Finding("rounding", f"The maximum is rounded to {name} before the division.")
    epsilon = float((scale - right)[usual][right[usual].argmin()])
    if is_fitted and epsilon > 0 and _close(scale, right + epsilon, usual):
        yield Finding("scale_rule", f"An epsilon, about {epsilon:.2g}, is added to each scale.")


def _other_maxima(sample: Sample, extent: _Extent, target: str | None) -> Iterator[Finding]:
    """The right formula, on another range than each block's own."""
    for words, other in _other_extents(sample, extent, target):
        if legal_scales(sample, other, target).holds(sample.scale).all():
            yield Finding("maximum", f"The scales come from {words}.")


def _other_extents(
    sample: Sample, extent: _Extent, target: str | None
) -> Iterator[tuple[str, _Extent]]:
    if sample.quantizer.symmetric:
        signed = np.abs(sample.reduce(np.maximum, sample.x))
        yield "the largest value, and not the largest magnitude: abs is missing", (-signed, signed)
    elif target is None:
        yield "a range that is not widened to hold 0, as on a chip", extent_of(sample, "950")
    else:
        yield "a range that is widened to hold 0, which a chip does not do", extent_of(sample, None)

    def merged(block: tuple[int, ...]) -> _Extent:
        low, high = (
            spread(reduce_blocks(ufunc, end.reshape(sample.grid), block), block, sample.grid)
            for ufunc, end in zip((np.minimum, np.maximum), extent, strict=True)
        )
        return low.ravel(), high.ravel()

    yield "the maximum of the whole tensor, and not of each block", merged(sample.grid)
    for axis, count in enumerate(sample.grid):
        for together in sorted({x for x in (2, 4, 8, 128, count) if 1 < x <= count}):
            block = tuple(together if i == axis else 1 for i in range(len(sample.grid)))
            yield f"one maximum for {together} blocks along axis {axis}", merged(block)
    if sample.quantizer.symmetric and sample.quantizer.granularity == "channel":
        magnitudes = np.abs(sample.x).reshape(sample.shape)
        for axis, length in enumerate(sample.shape):
            if length == sample.shape[sample.axis] and sample.grid[axis] > 1:
                amax = magnitudes.max(axis=axis).ravel().astype(np.float64)
                yield f"the maximum along axis {axis}, which is the wrong one", (-amax, amax)


def _constant_scale(sample: Sample, legal: Legal, wrong: np.ndarray) -> Iterator[Finding]:
    value, *others = np.unique(sample.scale[wrong])
    if others:
        return
    right = legal.exact
    if not value > 2.0**-127:
        yield Finding("unwritten", f"Every wrong scale is {value:g}, as if it was never written.")
    elif np.count_nonzero(wrong) >= _ENOUGH_BLOCKS:
        if not wrong.all() and ((right < value * (1 - SLACK)) == wrong).all():
            yield Finding("scale_rule", f"The scales have a floor of {value:.6g}; there is none.")
        elif not wrong.all() and ((right > value * (1 + SLACK)) == wrong).all():
            yield Finding("scale_rule", f"The scales are capped at {value:.6g}.")
        elif not legal.holds(np.full_like(right, value)).any():
            yield Finding(
                "unwritten",
                f"Every wrong scale is {value:.9g}, as if it was never written. "
                "For a scale that is meant to be fixed, pass static=True.",
            )


def _borrowed(
    sample: Sample, extent: _Extent, legal: Legal, wrong: np.ndarray
) -> Iterator[Finding]:
    """Whether each wrong scale comes from another block, or from another element of its own.

    Powers of two would also do so by chance.
    """
    if sample.is_mx or not sample.quantizer.symmetric or np.count_nonzero(wrong) < _ENOUGH_BLOCKS:
        return
    top = span_and_steps(sample, extent)[1]
    implied = (sample.scale * top)[sample.block_of]
    is_source = np.isclose(np.abs(sample.x), implied, rtol=2 * SLACK, atol=0)
    if sample.reduce(np.maximum, is_source)[wrong].all():
        words = (
            "Each wrong scale comes from a smaller element of its block: the maximum skips some."
        )
        yield Finding("maximum", words)
    order = np.argsort(legal.high)
    nearest = order[np.searchsorted(legal.high[order], sample.scale).clip(max=order.size - 1)]
    if Legal(*(end[nearest] for end in legal)).holds(sample.scale).all():
        yield Finding(
            "scale_layout",
            "Each wrong scale equals another block's. Check the index of the scales, and that the "
            "maximum starts afresh for each block.",
        )


def _partial_maximum(sample: Sample, extent: _Extent) -> Iterator[Finding]:
    """Whether each scale is right for a part of its block, which leaves the same places out."""
    if not sample.quantizer.symmetric:
        return
    scale, magnitudes = sample.scale[sample.block_of], np.abs(sample.x)
    top = span_and_steps(sample, extent)[1]
    if sample.is_mx and sample.quantizer.scale_rule == "floor":
        top = 2.0 ** (sample.format.max_exponent + 1) * (1 - 2.0**-24)
    too_large = (magnitudes > scale * top * (1 + 2 * SLACK * (not sample.is_mx))).reshape(
        sample.shape
    )
    for axis, size in enumerate(sample.block):
        others = tuple(i for i in range(len(sample.shape)) if i != axis)
        place = np.arange(sample.shape[axis]) % size
        missed = place[too_large.any(axis=others)]
        if not missed.size:
            return
        first, last = int(missed.min()), int(missed.max())
        for start, stop in ((first, size), (0, last + 1)):
            is_seen = np.expand_dims((place < start) | (place >= stop), others)
            amax = sample.reduce(np.maximum, np.where(is_seen, magnitudes.reshape(sample.shape), 0))
            if (
                is_seen.any()
                and legal_scales(sample, (-amax, amax), None).holds(sample.scale).all()
            ):
                yield Finding(
                    "maximum",
                    f"The maximum leaves out elements {start} to {stop - 1} of each block, along "
                    f"axis {axis}. Check the loop's tail and its mask.",
                )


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
