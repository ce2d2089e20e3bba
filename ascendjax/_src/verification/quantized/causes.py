"""Searches for the cause of a quantizer kernel's wrong scales, zero points or codes.

Each entry point tries a list of known faults in order, and returns the first that explains the
data. The checks for scales come first in this file, and then the checks for codes. Each check is a
generator that yields a finding if its fault fits.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.formats.table import E8M0_BIAS, FORMATS
from ascendjax._src.formats.tiles import fractal_nz_shape, untile
from ascendjax._src.quantization.quantizer import scaled_maximum
from ascendjax._src.verification.quantized.legal import (
    QUOTIENT_TOLERANCE,
    CodeRule,
    LegalRange,
    QuantizerCall,
    Ranges,
    all_follow_rule,
    block_ranges,
    broadcast_blocks,
    is_biased,
    legal_codes,
    legal_scales,
    matrix_shape,
    quotients,
    reduce_blocks,
    span_and_steps,
)
from ascendjax._src.verification.report import Finding

# A relative error up to this is in the last bits of a float32.
LAST_BITS = 1e-5
X_RTOL_ADVICE = "If the kernel computes its own x, as a fused kernel does, pass"
# A constant that is fitted to fewer blocks than this can match by chance.
_MIN_BLOCKS = 3
_LARGEST_MX_OFFSET = 16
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
# With fewer wrong codes than this, a loose cause such as one constant can match by chance.
_MIN_CODES = 8
_MIN_STOCHASTIC_CODES = 100


def scale_cause(
    call: QuantizerCall, ranges: Ranges, legal: LegalRange, target: str | None
) -> Finding:
    """Returns the first fault that explains the scales, or an "unexplained" finding."""
    wrong = ~legal.contains(call.scale)
    rules = _other_mx_rules(call, ranges[1]) if call.is_mx else _other_formulas(call, ranges, legal)
    causes = itertools.chain(
        _last_bits(call, legal, wrong),
        _special_blocks(call, legal, wrong),
        _permuted_scales(call, legal, wrong),
        rules,
        _other_maxima(call, ranges, target),
        _constant_scale(call, legal, wrong),
        _partial_maximum(call, ranges),
        _scales_from_other_data(call, ranges, legal, wrong),
    )
    unexplained = "No known fault gives these scales."
    if not call.x_rtol:
        unexplained += f" {X_RTOL_ADVICE} x_rtol."
    return next(causes, Finding("unexplained", unexplained))


def zero_point_cause(call: QuantizerCall, legal: LegalRange, ranges: Ranges) -> Finding:
    """Returns the first fault that explains the zero points. The scales must be correct."""
    is_meaningful = np.isfinite(legal.low)
    given, right = call.zero_point[is_meaningful], legal.exact[is_meaningful]
    unrounded = (call.format.max - ranges[1] / call.scale)[is_meaningful]
    guesses = {
        "have the wrong sign; a value is (code - zero_point) * scale": -right,
        "are computed for unsigned codes, but the codes are signed": right - call.format.min,
        "are not rounded to integers. A chip does not round them, so pass its target": unrounded,
        "are rounded to integers, but the chip does not round them": np.rint(unrounded),
        "are rounded toward zero": np.trunc(unrounded),
        "are rounded down": np.floor(unrounded),
        "are multiplied by the scale, but must be in units of codes": right
        * call.scale[is_meaningful],
        "are all 0": 0 * right,
    }
    slack = 1e-3 + (legal.high - legal.low)[is_meaningful] * (call.x_rtol > 0)
    for text, guess in guesses.items():
        # A guess that is close to the right values would fit any small error.
        is_distinct = (np.abs(guess - right) > 4 * slack).any()
        if (np.abs(given - guess) <= (slack if is_distinct else 1e-3)).all():
            return Finding("zero_point", f"The zero points {text}.")
    return Finding("unexplained", "No known fault gives these zero points.")


def code_cause(call: QuantizerCall, rule: CodeRule, wrong: np.ndarray) -> Finding | None:
    """Returns the first fault that explains the codes, or None.

    `wrong` holds the flat indices of the codes that break the rule.
    """
    causes = itertools.chain(
        _special_values(call, rule, wrong),
        _other_roundings(call, rule, wrong),
        _range_faults(call, rule, wrong),
        _other_layouts_and_formats(call, rule, wrong),
        _other_scales(call, rule, wrong),
        _imprecise_quotients(call, rule, wrong),
        _constant_code(call, wrong),
        _one_region(call, wrong),
    )
    return next(causes, None)


def bounding_box(call: QuantizerCall, wrong: np.ndarray) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the (start, stop) of the rows and of the columns that contain these positions."""
    rows, columns = ((int(x.min()), int(x.max()) + 1) for x in np.divmod(wrong, call.shape[-1]))
    return rows, columns


def _close(
    scale: np.ndarray, guess: np.ndarray, checked: np.ndarray, rtol: float = QUOTIENT_TOLERANCE
) -> bool:
    return bool(np.allclose(scale[checked], guess[checked], rtol=2 * rtol, atol=0))


def _matches_beyond_chance(call: QuantizerCall, match: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Returns whether all scales match, and slightly different scales would not.

    With a large x_rtol, almost any scale is close to some element or to another block's scale.
    """
    if not match(call.scale).all():
        return False
    others = np.stack([match(call.scale * (1 + i * call.tolerance)) for i in (-10, -5, 5, 10)])
    return bool(others.mean() ** others.shape[1] < 1e-4)


def _last_bits(call: QuantizerCall, legal: LegalRange, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks whether the scales are almost right. Many other faults would then fit by chance."""
    if np.allclose(call.scale[wrong], legal.exact[wrong], rtol=LAST_BITS, atol=0):
        text = f"The scales differ only in their last bits. {X_RTOL_ADVICE} x_rtol={LAST_BITS:g}."
        yield Finding("rounding", text)


def _special_blocks(call: QuantizerCall, legal: LegalRange, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks whether only blocks of zeros, or only blocks with NaN or Inf, are wrong."""
    if np.isnan(legal.exact[wrong]).all():
        yield Finding(
            "maximum",
            "Only blocks with a NaN or Inf are wrong. The maximum must keep those values, so that "
            "the scale is NaN or Inf.",
        )
    elif not call.x[wrong[call.block_of]].any():
        zero = "code 0" if call.is_mx else "0, with no epsilon"
        yield Finding("scale_rule", f"Only blocks of zeros are wrong. Their scale must be {zero}.")


def _permuted_scales(
    call: QuantizerCall, legal: LegalRange, wrong: np.ndarray
) -> Iterator[Finding]:
    """Checks for the correct scales in the wrong order."""
    # Scales with small errors can also look like a permutation, once they are sorted.
    is_near = np.isclose(call.scale, legal.exact, rtol=8 * call.tolerance, atol=0)
    if np.count_nonzero(wrong) < 2 or is_near[wrong].mean() > 0.5:
        return
    order = np.argsort(legal.exact)
    if LegalRange(*(end[order] for end in legal)).contains(np.sort(call.scale)).all():
        yield Finding(
            "scale_layout",
            "The scales have the right values, but are in the wrong places. Check whether their "
            "grid is transposed, and how MX scales are paired.",
        )


def _other_mx_rules(call: QuantizerCall, amax: np.ndarray) -> Iterator[Finding]:
    """Checks for another MX scale rule, or a rule with a constant error in the exponent."""
    format, quantizer = call.format, call.quantizer
    checked = np.isfinite(amax) & (amax > 2.0**-100)
    if not checked.any():
        return
    amax, given = amax[checked], np.log2(call.scale[checked])
    required_name = f'scale_rule "{quantizer.scale_rule}"'
    if quantizer.dst_type_max:
        required_name += f" with dst_type_max={quantizer.dst_type_max:g}"
    required = np.log2(legal_scales(call, (-amax, amax), None).exact)
    rules = _mx_exponents(call, np.outer([1 - call.tolerance, 1, 1 + call.tolerance], amax))
    # A block says nothing about a rule if x_rtol allows it two exponents.
    offsets = {text: np.unique((given - x[1])[x[0] == x[2]]) for text, x in rules.items()}
    fitting = {text: float(found[0]) for text, found in offsets.items() if found.size == 1}
    for text, offset in sorted(fitting.items(), key=lambda item: item[1] != 0):
        if offset == 0:
            if not np.array_equal(rules[text][1], required):
                yield Finding("scale_rule", f"The scales follow {text}, and not {required_name}.")
            return
        if abs(offset) <= _LARGEST_MX_OFFSET and amax.size >= _MIN_BLOCKS:
            yield Finding(
                "scale_rule",
                f"The scales follow {text}, but each exponent is off by {offset:+g}. Check the "
                f"format's maximum, {format.max:g}, and the bias of E8M0, {E8M0_BIAS}.",
                factor=2.0**offset,
            )


def _mx_exponents(call: QuantizerCall, amax: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the exponent of the scale under each known rule, by the rule's description."""
    emax, top, step = call.format.max_exponent, call.format.max, 2.0**-call.format.mantissa_bits
    other_tops = (*range(7, 13), scaled_maximum(call.quantizer)) if call.format.bits == 4 else ()

    def floor_rule(x: np.ndarray) -> np.ndarray:
        return np.floor(np.log2(x.astype(np.float64))) - emax

    return {
        f'the "floor" rule, floor(log2(amax)) - {emax}': floor_rule(amax),
        f'the "ceil" rule, ceil(log2(amax / {top:g}))': np.ceil(np.log2(amax / top)),
        f'the "round_amax" rule, floor(log2(amax / 0.875)) - {emax}': floor_rule(amax / 0.875),
        **{
            f'the "ceil" rule with dst_type_max={x:g}': np.ceil(np.log2(amax / x))
            for x in other_tops
        },
        f"ceil(log2(amax)) - {emax}": np.ceil(np.log2(amax)) - emax,
        f"round(log2(amax)) - {emax}": np.rint(np.log2(amax)) - emax,
        f"floor(log2(amax / {top:g}))": np.floor(np.log2(amax / top)),
        f"round(log2(amax / {top:g}))": np.rint(np.log2(amax / top)),
        "the floor rule after rounding amax to the format's mantissa": (
            floor_rule(amax / (1 - step / 4))
        ),
        "the floor rule after rounding amax to bfloat16": (
            floor_rule(amax.astype(ml_dtypes.bfloat16))
        ),
    }


def _other_formulas(call: QuantizerCall, ranges: Ranges, legal: LegalRange) -> Iterator[Finding]:
    """Checks for a wrong formula from a block's range to its float32 scale."""
    scale, right = call.scale, legal.exact
    span, steps = span_and_steps(call, ranges)
    checked = right > 0
    if not checked.any() or legal.contains(scale)[checked].all():
        return
    if _close(scale, 1 / right, checked, call.tolerance):
        yield Finding(
            "scale_rule",
            f"The scales are the reciprocals, {steps:g} / amax. Return the scale for "
            "which a value is code * scale.",
        )
    # A wrong maximum, such as 128 or 240, has few significant bits. If the fitted value does too,
    # one block is enough evidence.
    max_code = float(np.median((span / scale)[checked]))
    is_round = np.isclose(
        max_code,
        float(np.float32(max_code).astype(np.float16)),
        rtol=2 * QUOTIENT_TOLERANCE,
        atol=0,
    )
    is_round |= abs(max_code - np.rint(max_code)) <= call.tolerance * max_code < 1e-3
    is_fitted = np.unique(span[checked]).size >= _MIN_BLOCKS
    is_other = not np.isclose(max_code, steps, rtol=max(LAST_BITS, call.tolerance))
    if (
        (is_round or is_fitted)
        and is_other
        and max_code > 0
        and _close(scale, span / max_code, checked, call.tolerance)
    ):
        digits = int(np.clip(-np.log10(call.tolerance), 3, 6))
        found = float(f"{max_code:.{digits}g}")
        covered = "amax" if call.quantizer.symmetric else "range"
        yield Finding(
            "maximum",
            f"The scales are {covered} / {found:g}, and must be {covered} / {steps:g}. "
            f"Check the kernel's maximum for {call.format.name}.",
            factor=steps / max_code,
        )
    exponent = np.log2(scale[checked])
    if (exponent % 1 == 0).all() and (np.abs(exponent - np.log2(right[checked])) < 1.2).all():
        yield Finding(
            "scale_rule", "The scales are rounded to powers of two; keep them in float32."
        )
    for dtype in (ml_dtypes.bfloat16, np.float16):
        info, name = ml_dtypes.finfo(dtype), np.dtype(dtype).name
        is_near = np.isclose(scale, right, 2 * float(info.eps), float(info.smallest_subnormal))
        if is_near[checked].all() and (scale.astype(dtype).astype(float) == scale)[checked].all():
            yield Finding("rounding", f"The scales have only {name}'s precision; use float32.")
        if _close(scale, span.astype(dtype).astype(float) / steps, checked):
            yield Finding("rounding", f"The maximum is rounded to {name} before the division.")
    epsilon = float((scale - right)[checked][right[checked].argmin()])
    is_large = epsilon > 8 * call.tolerance * right[checked].min()
    if is_fitted and is_large and _close(scale, right + epsilon, checked, call.tolerance):
        yield Finding("scale_rule", f"An epsilon, about {epsilon:.2g}, is added to each scale.")


def _other_maxima(call: QuantizerCall, ranges: Ranges, target: str | None) -> Iterator[Finding]:
    """Checks for the correct formula applied to the wrong range of values."""
    for text, other in _other_ranges(call, ranges, target):
        if legal_scales(call, other, target).contains(call.scale).all():
            yield Finding("maximum", f"The scales come from {text}.")


def _other_ranges(
    call: QuantizerCall, ranges: Ranges, target: str | None
) -> Iterator[tuple[str, Ranges]]:
    """Yields ranges that a kernel could use by mistake, each with its description."""
    if call.quantizer.symmetric:
        signed = np.abs(call.reduce(np.maximum, call.x))
        yield "the largest value, and not the largest magnitude: abs is missing", (-signed, signed)
    elif target is None:
        yield (
            "a range that is not widened to include 0. A chip does this, so pass its target",
            block_ranges(call, "950"),
        )
    else:
        yield (
            "a range that is widened to include 0, but the chip does not widen it",
            block_ranges(call, None),
        )

    def merged(block: tuple[int, ...]) -> Ranges:
        low, high = (
            broadcast_blocks(reduce_blocks(ufunc, end.reshape(call.grid), block), block, call.grid)
            for ufunc, end in zip((np.minimum, np.maximum), ranges, strict=True)
        )
        return low.ravel(), high.ravel()

    yield "the maximum of the whole tensor, and not of each block", merged(call.grid)
    for axis, count in enumerate(call.grid):
        for together in sorted({x for x in (2, 4, 8, 128, count) if 1 < x <= count}):
            block = tuple(together if i == axis else 1 for i in range(len(call.grid)))
            yield f"one maximum for {together} blocks along axis {axis}", merged(block)
    if call.quantizer.symmetric and call.quantizer.granularity == "channel":
        magnitudes = np.abs(call.x).reshape(call.shape)
        for axis, length in enumerate(call.shape):
            if length == call.shape[call.axis] and call.grid[axis] > 1:
                amax = magnitudes.max(axis=axis).ravel().astype(np.float64)
                yield f"the maximum along axis {axis} instead of axis {call.axis}", (-amax, amax)


def _constant_scale(call: QuantizerCall, legal: LegalRange, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks whether all wrong scales are equal, from a limit or from unwritten memory."""
    value, *others = np.unique(call.scale[wrong])
    if others:
        return
    right = legal.exact
    if not value > 2.0**-127:
        yield Finding("unwritten", f"Every wrong scale is {value:g}, as if it was never written.")
    elif np.count_nonzero(wrong) >= _MIN_BLOCKS:
        if not wrong.all() and ((legal.high < value) == wrong).all():
            yield Finding("scale_rule", f"The scales have a lower limit of {value:.6g}; remove it.")
        elif not wrong.all() and ((legal.low > value) == wrong).all():
            yield Finding("scale_rule", f"The scales have an upper limit of {value:.6g}.")
        elif not legal.contains(np.full_like(right, value)).any():
            yield Finding(
                "unwritten",
                f"Every wrong scale is {value:.9g}, as if it was never written. "
                "For a scale that is meant to be fixed, pass static=True.",
            )


def _scales_from_other_data(
    call: QuantizerCall, ranges: Ranges, legal: LegalRange, wrong: np.ndarray
) -> Iterator[Finding]:
    """Checks whether each wrong scale comes from another block, or from a smaller element.

    MX scales are skipped, because powers of two would often match by chance.
    """
    if call.is_mx or not call.quantizer.symmetric or np.count_nonzero(wrong) < _MIN_BLOCKS:
        return
    max_code = span_and_steps(call, ranges)[1]
    order = np.argsort(legal.high)

    def is_smaller_element(scale: np.ndarray) -> np.ndarray:
        implied = (scale * max_code)[call.block_of]
        is_source = np.isclose(np.abs(call.x), implied, rtol=2 * call.tolerance, atol=0)
        is_smaller = scale < legal.exact * (1 - LAST_BITS)
        return (is_smaller & (call.reduce(np.maximum, is_source) > 0))[wrong]

    def is_another_scale(scale: np.ndarray) -> np.ndarray:
        nearest = order[np.searchsorted(legal.high[order], scale).clip(max=order.size - 1)]
        return LegalRange(*(end[nearest] for end in legal)).contains(scale)[wrong]

    if _matches_beyond_chance(call, is_smaller_element):
        yield Finding(
            "maximum",
            "Each wrong scale comes from a smaller element of its block, so the maximum skips some "
            "elements. Check the stride and the mask of the reduction.",
        )
    if _matches_beyond_chance(call, is_another_scale):
        yield Finding(
            "scale_layout",
            "Each wrong scale equals another block's. Check the index of the scales, and that the "
            "maximum is reset for each block.",
        )


def _partial_maximum(call: QuantizerCall, ranges: Ranges) -> Iterator[Finding]:
    """Checks whether the maximum skips the same first or last elements of every block."""
    if not call.quantizer.symmetric:
        return
    scale, magnitudes = call.scale[call.block_of], np.abs(call.x)
    max_code = span_and_steps(call, ranges)[1]
    if call.is_mx and call.quantizer.scale_rule == "floor":
        max_code = 2.0 ** (call.format.max_exponent + 1) * (1 - 2.0**-24)
    elif call.quantizer.scale_rule == "round_amax":
        max_code = 1.75 * 2.0**call.format.max_exponent * (1 - 2.0**-24)
    margin = 2 * call.tolerance
    too_large = (magnitudes > scale * max_code * (1 + margin)).reshape(call.shape)
    for axis, size in enumerate(call.block):
        others = tuple(i for i in range(len(call.shape)) if i != axis)
        place = np.arange(call.shape[axis]) % size
        missed = place[too_large.any(axis=others)]
        if not missed.size:
            return
        first, last = int(missed.min()), int(missed.max())
        for start, stop in ((first, size), (0, last + 1)):
            is_seen = np.expand_dims((place < start) | (place >= stop), others)
            amax = call.reduce(np.maximum, np.where(is_seen, magnitudes.reshape(call.shape), 0))
            if is_seen.any() and legal_scales(call, (-amax, amax), None).contains(call.scale).all():
                yield Finding(
                    "maximum",
                    f"The maximum leaves out elements {start} to {stop - 1} of each block, along "
                    f"axis {axis}. Check the loop's tail and its mask.",
                )


def _special_values(call: QuantizerCall, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks whether only the codes of NaN quotients are wrong."""
    if np.isnan(quotients(call, rule, wrong)[0]).all():
        yield Finding(
            "rounding",
            "Codes are wrong only where x / scale is NaN, such as 0 / 0 in a block of zeros. Use a "
            "saturating cast, which turns NaN into 0.",
        )


def _other_roundings(call: QuantizerCall, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks for another deterministic rounding mode."""
    for mode in [mode for mode in _ROUNDINGS if mode not in ("stochastic", "hybrid")]:
        if all_follow_rule(call, rule._replace(rounding=mode), wrong):
            yield _rounding_finding(mode, rule)


def _rounding_finding(mode: str, rule: CodeRule) -> Finding:
    found, wanted = _ROUNDINGS[mode], _ROUNDINGS[rule.rounding]
    return Finding("rounding", f"The codes are rounded {found}, and must be rounded {wanted}.")


def _range_faults(call: QuantizerCall, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks for overflow, a wrong clamp, and subnormal codes that are flushed to zero."""
    format, given = call.format, call.values(wrong)
    low, high = quotients(call, rule, wrong)
    is_beyond = (high > format.max) | (low < format.min) | np.isnan(low)
    if is_beyond.all() and (~np.isfinite(given) | (given * high < 0)).all():
        yield Finding(
            "rounding",
            f"Only values beyond {format.max:g} are wrong: the cast overflows, and must saturate.",
        )
    right = np.minimum(*map(np.abs, legal_codes(call, rule, wrong)))
    limit, *others = np.unique(np.abs(given))
    if not others and 0 < limit < right.min() and (given * high > 0).all():
        side = np.sign(given[0]) if np.ptp(given) == 0 else None
        values = call.values(slice(None))
        if not ((np.abs(values) if side is None else side * values) > limit).any():
            yield Finding(
                "maximum",
                f"The codes are clamped at {limit * (side or 1):g}, but the range of {format.name} "
                f"is {format.min:g} to {format.max:g}.",
            )
    least_normal = 2.0 ** (format.min_exponent + format.mantissa_bits)
    if format.kind == "minifloat" and not given.any() and (np.abs(high) < least_normal).all():
        magnitudes = np.abs(call.values(slice(None)))
        if not ((magnitudes > 0) & (magnitudes < least_normal)).any():
            yield Finding("rounding", f"The subnormals of {format.name} are flushed to zero.")


def _imprecise_quotients(
    call: QuantizerCall, rule: CodeRule, wrong: np.ndarray
) -> Iterator[Finding]:
    """Checks for a 16-bit quotient, or for stochastic rounding."""
    if len(wrong) < _MIN_CODES:
        return
    scale = rule.scales[0].astype(np.float32)[call.block_of]
    unscaled = rule._replace(scales=(np.ones_like(call.scale),))
    for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16)):
        for quotient in _narrow_quotients(call.x, scale, dtype):
            if all_follow_rule(dataclasses.replace(call, x=quotient), unscaled, wrong):
                text = f"x / scale is computed in {dtype.name}. Divide in float32, and round once."
                yield Finding("rounding", text)
    # Small errors in x also give neighbouring codes, but only near ties, which counts as a bias.
    stochastic = rule._replace(rounding="stochastic")
    is_frequent = len(wrong) >= max(_MIN_STOCHASTIC_CODES, np.count_nonzero(call.x) / 5)
    if is_frequent and all_follow_rule(call, stochastic, wrong) and not is_biased(call, stochastic):
        yield _rounding_finding("stochastic", rule)


def _narrow_quotients(x: np.ndarray, scale: np.ndarray, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yields `x / scale` in `dtype`, by division and by a reciprocal, with each input rounded."""

    def narrow(value: np.ndarray) -> np.ndarray:
        return value.astype(dtype).astype(np.float32)

    for operation, factor in ((np.divide, scale), (np.multiply, 1 / scale)):
        for pair in itertools.product((x, narrow(x)), (factor, narrow(factor))):
            yield narrow(operation(*pair))


def _other_layouts_and_formats(
    call: QuantizerCall, rule: CodeRule, wrong: np.ndarray
) -> Iterator[Finding]:
    """Checks for the correct codes in another order or another format."""
    for finding, other in _reinterpretations(call):
        if all_follow_rule(other, rule, wrong):
            yield finding


def _reinterpretations(call: QuantizerCall) -> Iterator[tuple[Finding, QuantizerCall]]:
    """Yields each fault of layout or format, together with the call with that fault undone."""

    def with_codes(codes: np.ndarray) -> QuantizerCall:
        return dataclasses.replace(call, codes=codes.ravel())

    format, codes, (rows, columns) = call.format, call.codes, matrix_shape(call.shape)
    if columns % 2 == 0:
        text = "Each pair of codes is swapped. In packed codes, the first must be the low nibble."
        yield Finding("output_layout", text), with_codes(codes.reshape(-1, 2)[:, ::-1])
    text = "The codes are transposed."
    yield Finding("output_layout", text), with_codes(codes.reshape(columns, rows).T)
    if format.bits == 8 and rows % 16 == 0 and columns % 32 == 0:
        tiles = codes.reshape(fractal_nz_shape((rows, columns), codes.dtype))
        text = "The codes are laid out as FRACTAL_NZ."
        yield Finding("output_layout", text), with_codes(untile(tiles, rows, columns))
    text = "The codes have lost their sign."
    yield Finding("format", text), dataclasses.replace(call, x=np.abs(call.x))
    if format.kind == "int":
        text = f"The codes are unsigned: each is {-format.min:g} too large."
        yield Finding("format", text), with_codes(codes ^ np.uint8(-format.min))
        return
    for other in FORMATS.values():
        if (
            other.bits == format.bits
            and other.kind in ("minifloat", "hifloat8")
            and not (other == format or (other.kind == "hifloat8" and call.is_mx))
        ):
            quantizer = dataclasses.replace(
                call.quantizer, format=other.name, rounding=None, dst_type_max=None
            )
            text = f"The codes are {other.name}, and not {format.name}."
            yield Finding("format", text), dataclasses.replace(call, quantizer=quantizer)


def _other_scales(call: QuantizerCall, rule: CodeRule, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks for codes made with another scale or zero point than the one returned."""
    grid = rule.scales[0].reshape(call.grid)
    divisors = {"are not scaled at all": grid**0, "are multiplied by the scale": 1 / grid}
    for axis, count in enumerate(grid.shape):
        if count <= 1:
            continue
        first = np.broadcast_to(grid.take([0], axis), grid.shape)
        divisors[f"all use the scale of the first block along axis {axis}"] = first
        for text, shift in (("previous", 1), ("next", -1)):
            divisors[f"use the {text} block's scale along axis {axis}"] = np.roll(grid, shift, axis)
    for text, divisor in divisors.items():
        if all_follow_rule(call, rule._replace(scales=(divisor.ravel(),)), wrong):
            yield Finding("scale_layout", f"The codes {text}. Divide x by its own block's scale.")
    if call.quantizer.symmetric:
        return
    guesses = {
        "are computed without the zero point": 0 * rule.zero_point,
        "have the zero point subtracted instead of added": -rule.zero_point,
        "have a rounded zero point added. Add the zero point first, and then round": np.rint(
            rule.zero_point
        ),
    }
    for text, guess in guesses.items():
        if all_follow_rule(call, rule._replace(zero_point=guess), wrong):
            yield Finding("zero_point", f"The codes {text}.")


def _constant_code(call: QuantizerCall, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks whether all wrong codes are equal, as in memory that was never written."""
    byte, *others = np.unique(call.codes[wrong])
    if not others and len(wrong) >= _MIN_CODES:
        rows, columns = bounding_box(call, wrong)
        yield Finding(
            "unwritten",
            f"Every wrong code is {int(byte):#04x}, as if it was never written.",
            rows=rows,
            columns=columns,
        )


def _one_region(call: QuantizerCall, wrong: np.ndarray) -> Iterator[Finding]:
    """Checks whether the wrong codes fill most of one rectangle."""
    rows, columns = bounding_box(call, wrong)
    area = (rows[1] - rows[0]) * (columns[1] - columns[0])
    if len(wrong) >= max(_MIN_CODES, area / 2) and area <= call.x.size / 2:
        text = "All wrong codes are in one rectangle. Check the tile or the core that writes it."
        yield Finding("region", text, rows=rows, columns=columns)
