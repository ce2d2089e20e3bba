"""`verify_quantized`: judges the scales, then the codes under them, and names the causes."""

import dataclasses
import textwrap

import jax
import numpy as np
from jax.typing import ArrayLike

from ascendjax._src.arguments import TargetName, flag, float_array, is_known
from ascendjax._src.errors import AscendError
from ascendjax._src.quantization.array import QuantizedArray, check_intact
from ascendjax._src.quantization.quantize import check_chip_has
from ascendjax._src.targets.chips import get_target
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.quantized.causes import (
    bounds,
    code_cause,
    scale_cause,
    zero_point_cause,
)
from ascendjax._src.verification.quantized.legal import (
    SLACK,
    CodeRule,
    Legal,
    Sample,
    all_follow,
    as_rows,
    extent_of,
    is_biased,
    legal_codes,
    legal_scales,
    legal_zero_points,
    points_of,
    read_sample,
)
from ascendjax._src.verification.report import (
    Element,
    ErrorSize,
    Finding,
    Report,
    Verdict,
    is_mostly_undecided,
)

_ELEMENTS_SHOWN = 3
_BIASED = (
    "Each code is a neighbour of its value, but they lean one way far more than chance allows. "
    "Check that the kernel rounds stochastically, with new noise for each element."
)
_SCHEMES = {"tensor": "per_tensor", "channel": "per_channel", "mx": "mx"}


class QuantizerReport(Report):
    """A Report in the words that fit codes and scales."""

    def __str__(self) -> str:
        chip = self.target or "the published formulas"
        lines = [
            self._headline(),
            f"held to {chip}: {self.output_dtype} codes, {self.scheme} scales",
            f"dequantized, against x: largest error {self.max_abs_error:.3g}, "
            f"relative error {self.relative_error:.3g}, cosine {self.cosine:.6f}",
            *(f"code {x}" for x in self.worst[:_ELEMENTS_SHOWN] if x.ulps),
            *(f"{x.kind}: {x.message}" for x in self.findings),
        ]
        if self.undecided:
            lines.append(f"{self.undecided} elements have more than one code that passes")
        if self.verdict == "suspect" and not self.findings:
            lines.append(
                "Most codes could be almost anything, because their values are subnormal or "
                "their scales are not normal positive numbers. Test with other values."
            )
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def verify_quantized(
    actual: QuantizedArray, x: ArrayLike, *, target: TargetName | None, static: bool = False
) -> Report:
    """Judges a quantizer kernel's codes and scales, and says why they are wrong.

    Right kernels differ: one divides by the scale and another multiplies by a reciprocal, and the
    chip's division may be one ulp off. So a float32 scale passes within one ulp of any such form,
    and a code passes if a quotient within that error rounds to it, which matters only at a tie.
    MX has no division, and so no such room. This runs in NumPy, and cannot be traced.

    Args:
        actual: the device's output, from `QuantizedArray.from_codes`. Its quantizer and its axis
            say what the kernel should have done.
        x: the kernel's input, in the dtype that the kernel read.
        target: the chip, or None for `quantize`'s own formulas. It has no default. It decides how
            zero points are found, and refuses a quantizer that the chip lacks.
        static: says that the scales and zero points were given to the kernel, so that only the
            codes are judged.

    Returns:
        A report. An element fails if its code does, or its block's scale or zero point. If none
        fails, but more than two codes would pass for most nonzero values, the verdict is "suspect".
        So it is if stochastic codes are biased.
        Scales and codes can each have a finding. `worst` lists codes, with `ulps` counted in codes,
        `undecided` counts the elements for which several codes pass, and the errors are those of
        the dequantized array against x.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
        >>> scale = np.abs(x).max(axis=1, keepdims=True) / 127
        >>> int8 = aj.Quantizer("int8", "channel")
        >>> right = aj.QuantizedArray.from_codes(np.rint(x / scale).astype(np.int8), scale, int8)
        >>> aj.verify_quantized(right, x, target="A2").verdict
        'pass'
        >>> cut = aj.QuantizedArray.from_codes((x / scale).astype(np.int8), scale, int8)
        >>> aj.verify_quantized(cut, x, target="A2").findings[0].kind
        'rounding'
    """
    static, chip = flag(static, "static"), None if target is None else get_target(target).name
    values = _read_input(actual, x)
    if chip is not None and not static:
        check_chip_has(actual.quantizer, chip)
    with np.errstate(all="ignore"):
        return _judge(read_sample(actual, values), chip, static)


def _read_input(actual: object, x: object) -> np.ndarray:
    if not isinstance(actual, QuantizedArray):
        raise AscendError(
            f"actual is a {type(actual).__name__}; pass the device's output first, as "
            "QuantizedArray.from_codes(codes, scale, quantizer), and then x."
        )
    values = float_array(x, "x")
    if not all(map(is_known, jax.tree.leaves((actual, values)))):
        raise AscendError(
            "actual or x is traced or abstract, but verify_quantized needs their values. "
            "Call it outside jit, vmap and grad."
        )
    check_intact(actual, "actual")
    if values.shape != actual.shape:
        raise AscendError(
            f"actual has shape {actual.shape} and x has {values.shape}; they must be the same. "
            "Unpack 4-bit codes first, and pass x as the kernel read it."
        )
    if not values.size:
        raise AscendError(f"x has shape {values.shape}, so there is nothing to verify.")
    return np.asarray(values)


def _judge(sample: Sample, target: str | None, static: bool) -> Report:
    slack, rounding = 0 if sample.is_mx else SLACK, str(sample.quantizer.rounding)
    own = right = CodeRule((sample.scale,), sample.zero_point, rounding, slack)
    wrong_blocks = np.zeros(sample.scale.size, bool)
    findings: list[Finding] = []
    if not static:
        right, wrong_blocks, findings = _judge_scales(sample, own, target)
    is_wrong, undecided, wide, size = _judge_codes(sample, right)
    if is_wrong.any():
        findings += _code_findings(sample, right, own if findings else None, is_wrong)

    status = np.where(is_wrong | wrong_blocks[sample.block_of], np.uint8(FAIL), np.uint8(0))
    failing = int(np.count_nonzero(status))
    granularity = sample.quantizer.granularity
    says_little = is_mostly_undecided(wide, int(np.count_nonzero(sample.x)))
    if not failing and rounding == "stochastic" and is_biased(sample, right):
        findings.append(Finding("rounding", _BIASED))
    verdict: Verdict = "fail" if failing else "suspect" if says_little or findings else "pass"
    return QuantizerReport(
        verdict=verdict,
        findings=tuple(findings),
        more_ties=False,
        elements=status.size,
        failing=failing,
        suspect=0,
        undecided=undecided,
        first=divmod(int(status.argmax()), sample.shape[-1]) if failing else None,
        status_map=status.reshape(as_rows(sample.shape)),
        rank_sums=(),
        rank=None,
        ranks=1,
        operator="quantize",
        scheme="static" if static else _SCHEMES.get(str(granularity), "per_block"),
        output_dtype=sample.format.name,
        target=target,
        comm_mode=None,
        allowed="",
        worst=size.worst,
        max_abs_error=size.largest,
        relative_error=size.relative,
        cosine=size.cosine,
    )


def _judge_scales(
    sample: Sample, own: CodeRule, target: str | None
) -> tuple[CodeRule, np.ndarray, list[Finding]]:
    """The rule for the codes, the blocks whose scale or zero point is wrong, and the cause.

    The rule has the device's scale and zero point where those pass, and elsewhere the right ones.
    """
    extent = extent_of(sample, target)
    scales = legal_scales(sample, extent, target)
    has_scale = scales.holds(sample.scale)
    scale = np.where(has_scale, sample.scale, scales.exact)
    zeros = legal_zero_points(sample, extent, scale, target)
    has_zero = zeros.holds(sample.zero_point)
    if target is None:
        has_zero &= (sample.zero_point % 1 == 0) | np.isinf(zeros.low)
    zero_point = np.where(has_scale & has_zero, sample.zero_point, zeros.exact)
    divisors = (scale,) if sample.is_mx else (scale, scales.exact)

    findings = []
    if not has_scale.all():
        cause = scale_cause(sample, extent, scales, target)
        findings = [_with_example(cause, "scales", sample, sample.scale, scales, ~has_scale)]
    elif not has_zero.all():
        cause = zero_point_cause(sample, zeros, extent)
        findings = [
            _with_example(cause, "zero points", sample, sample.zero_point, zeros, ~has_zero)
        ]
    return own._replace(scales=divisors, zero_point=zero_point), ~(has_scale & has_zero), findings


def _with_example(
    cause: Finding, what: str, sample: Sample, given: np.ndarray, legal: Legal, wrong: np.ndarray
) -> Finding:
    first = int(wrong.argmax())
    index = tuple(map(int, np.unravel_index(first, sample.grid)))
    seen = (
        f"{np.count_nonzero(wrong)} of {wrong.size} {what} are wrong; that of block {index} is "
        f"{given[first]:.9g}, and should be {legal.exact[first]:.9g}."
    )
    return dataclasses.replace(cause, message=f"{cause.message} {seen}")


def _judge_codes(sample: Sample, rule: CodeRule) -> tuple[np.ndarray, int, int, ErrorSize]:
    """The wrong codes, how many elements allow several, and more than two, and the error's size."""
    is_wrong, undecided, wide, size = np.zeros(sample.x.size, bool), 0, 0, ErrorSize()
    points = points_of(sample.format)
    for where in sample.chunks():
        low, high = legal_codes(sample, rule, where)
        values, block = sample.values(where), sample.block_of[where]
        is_wrong[where] = ~((low <= values) & (values <= high))
        several = np.flatnonzero(low != high)
        undecided += several.size
        gaps = np.searchsorted(points, high[several]) - np.searchsorted(points, low[several])
        wide += int(np.count_nonzero((gaps > 1) & (sample.x[where][several] != 0)))
        dequantized = (values - sample.zero_point[block]) * sample.scale[block]
        errors, ulps = size.add(dequantized, sample.x[where].astype(np.float64)), None
        if is_wrong[where].any():
            place, nearest = (np.searchsorted(points, x) for x in (values, values.clip(low, high)))
            ulps = np.where(np.isfinite(values), np.abs(place - nearest), np.inf)
        for i in size.contenders(ulps, errors).tolist():
            numbers = values[i], low[i], high[i], 0 if ulps is None else ulps[i]
            index = divmod(where.start + i, sample.shape[-1])
            size.keep(Element(index, *map(float, numbers)), float(errors[i]))
    return is_wrong, undecided, wide, size


def _code_findings(
    sample: Sample, right: CodeRule, own: CodeRule | None, is_wrong: np.ndarray
) -> list[Finding]:
    """The cause in the codes, unless they merely follow the device's `own` wrong scales."""
    wrong = np.flatnonzero(is_wrong)
    if own is not None:
        if all_follow(sample, own, wrong):
            return []
        against_own = np.flatnonzero(_judge_codes(sample, own)[0])
        if cause := code_cause(sample, own, against_own):
            return [_with_place(cause, sample, against_own)]
    unexplained = "No other rounding, limit, width, order or format gives these codes."
    cause = code_cause(sample, right, wrong) or Finding("unexplained", unexplained)
    return [_with_place(cause, sample, wrong)]


def _with_place(cause: Finding, sample: Sample, wrong: np.ndarray) -> Finding:
    rows, columns = bounds(sample, wrong)
    seen = (
        f"{len(wrong)} of {sample.x.size} codes are wrong, within rows {rows[0]}:{rows[1]} and "
        f"columns {columns[0]}:{columns[1]}."
    )
    return dataclasses.replace(cause, message=f"{cause.message} {seen}")
