"""Why a kernel's scales or zero points are wrong. A cause must account for every one of them."""

import itertools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.formats.table import E8M0_BIAS
from ascendjax._src.verification.quantized.legal_scales import (
    SLACK,
    Legal,
    extent_of,
    legal_scales,
    span_and_steps,
)
from ascendjax._src.verification.quantized.sample import Sample, reduce_blocks, spread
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
