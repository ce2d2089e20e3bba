"""`verify_quantized`: checks a kernel's scales, then its codes, and builds the report."""

import dataclasses
import textwrap

import jax
import numpy as np
from jax.typing import ArrayLike

from ascendjax._src.arguments import TargetName, flag, float_array, is_known
from ascendjax._src.errors import AscendError
from ascendjax._src.quantization.array import QuantizedArray, check_leaves_match
from ascendjax._src.quantization.chip_support import check_chip_supports
from ascendjax._src.targets.chips import get_target
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.quantized.causes import (
    bounding_box,
    code_cause,
    scale_cause,
    zero_point_cause,
)
from ascendjax._src.verification.quantized.legal import (
    QUOTIENT_TOLERANCE,
    CodeRule,
    LegalRange,
    QuantizerCall,
    all_follow_rule,
    block_ranges,
    finite_values,
    is_biased,
    legal_codes,
    legal_scales,
    legal_zero_points,
    matrix_shape,
    read_call,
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
_BIAS_MESSAGE = (
    "Each code is a neighbour of its value, but they lean one way far more than chance allows. "
    "Check that the kernel rounds stochastically, with new noise for each element."
)
_SCHEME_NAMES = {"tensor": "per_tensor", "channel": "per_channel", "mx": "mx"}


def verify_quantized(
    actual: QuantizedArray, x: ArrayLike, *, target: TargetName | None, static: bool = False
) -> Report:
    """Checks a quantizer kernel's codes and scales, and finds the cause if they are wrong.

    Correct kernels can differ. One divides by the scale, another multiplies by its reciprocal, and
    the chip's division may be off by one ULP. So a float32 scale passes within one ULP of any such
    formula. A code passes if a quotient within that error rounds to it, which matters only near a
    tie. MX needs no division, so it has no such tolerance. This function uses NumPy, and cannot be
    traced.

    Args:
        actual: the device's output, from `QuantizedArray.from_codes`. Its quantizer and its axis
            say what the kernel should have done.
        x: the kernel's input, in the dtype that the kernel read.
        target: the chip, or None for `quantize`'s own formulas. It decides how zero points are
            computed. A quantizer that the chip does not support is refused.
        static: whether the kernel received its scales and zero points as inputs. If so, only the
            codes are checked.

    Returns:
        A report. An element fails if its code, scale or zero point is wrong. If none fails, the
        verdict is still "suspect" if more than two codes would pass for most nonzero values, or if
        stochastic rounding is biased. The scales and the codes can each have a finding. `worst`
        lists codes, and its `ulps` counts steps between codes. `undecided` counts the elements for
        which several codes pass. The errors compare the dequantized array with x.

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
    static = flag(static, "static")
    chip = None if target is None else get_target(target).name
    values = _read_input(actual, x)
    if chip is not None and not static:
        check_chip_supports(actual.quantizer, chip)
    with np.errstate(all="ignore"):
        return _judge(read_call(actual, values), chip, static)


class QuantizerReport(Report):
    """A Report whose text describes codes and scales."""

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
    check_leaves_match(actual, "actual")
    if values.shape != actual.shape:
        raise AscendError(
            f"actual has shape {actual.shape} and x has {values.shape}; they must be the same. "
            "Unpack 4-bit codes first, and pass x as the kernel read it."
        )
    if not values.size:
        raise AscendError(f"x has shape {values.shape}, so there is nothing to verify.")
    return np.asarray(values)


def _judge(call: QuantizerCall, target: str | None, static: bool) -> Report:
    tolerance = 0 if call.is_mx else QUOTIENT_TOLERANCE
    rounding = str(call.quantizer.rounding)
    device_rule = rule = CodeRule((call.scale,), call.zero_point, rounding, tolerance)
    wrong_blocks = np.zeros(call.scale.size, bool)
    findings: list[Finding] = []
    if not static:
        rule, wrong_blocks, findings = _judge_scales(call, device_rule, target)
    is_wrong, undecided, wide_count, size = _judge_codes(call, rule)
    if is_wrong.any():
        findings += _code_findings(call, rule, device_rule if findings else None, is_wrong)

    status = np.where(is_wrong | wrong_blocks[call.block_of], np.uint8(FAIL), np.uint8(0))
    failing = int(np.count_nonzero(status))
    granularity = call.quantizer.granularity
    is_inconclusive = is_mostly_undecided(wide_count, int(np.count_nonzero(call.x)))
    if not failing and rounding == "stochastic" and is_biased(call, rule):
        findings.append(Finding("rounding", _BIAS_MESSAGE))
    verdict: Verdict = "pass"
    if failing:
        verdict = "fail"
    elif is_inconclusive or findings:
        verdict = "suspect"
    return QuantizerReport(
        verdict=verdict,
        findings=tuple(findings),
        more_ties=False,
        elements=status.size,
        failing=failing,
        suspect=0,
        undecided=undecided,
        first=divmod(int(status.argmax()), call.shape[-1]) if failing else None,
        status_map=status.reshape(matrix_shape(call.shape)),
        rank_sums=(),
        rank=None,
        ranks=1,
        operator="quantize",
        scheme="static" if static else _SCHEME_NAMES.get(str(granularity), "per_block"),
        output_dtype=call.format.name,
        target=target,
        comm_mode=None,
        allowed="",
        worst=size.worst,
        max_abs_error=size.largest,
        relative_error=size.relative,
        cosine=size.cosine,
    )


def _judge_scales(
    call: QuantizerCall, device_rule: CodeRule, target: str | None
) -> tuple[CodeRule, np.ndarray, list[Finding]]:
    """Checks the scales and zero points.

    Returns:
        The rule for checking the codes, a mask of the wrong blocks, and the findings. The rule uses
        the device's scale and zero point if they pass, and the correct ones otherwise.
    """
    ranges = block_ranges(call, target)
    scales = legal_scales(call, ranges, target)
    has_scale = scales.contains(call.scale)
    scale = np.where(has_scale, call.scale, scales.exact)
    zeros = legal_zero_points(call, ranges, scale, target)
    has_zero = zeros.contains(call.zero_point)
    if target is None:
        has_zero &= (call.zero_point % 1 == 0) | np.isinf(zeros.low)
    zero_point = np.where(has_scale & has_zero, call.zero_point, zeros.exact)
    divisors = (scale,) if call.is_mx else (scale, scales.exact)

    findings = []
    if not has_scale.all():
        cause = scale_cause(call, ranges, scales, target)
        findings = [_with_example(cause, "scales", call, call.scale, scales, ~has_scale)]
    elif not has_zero.all():
        cause = zero_point_cause(call, zeros, ranges)
        findings = [_with_example(cause, "zero points", call, call.zero_point, zeros, ~has_zero)]
    return (
        device_rule._replace(scales=divisors, zero_point=zero_point),
        ~(has_scale & has_zero),
        findings,
    )


def _with_example(
    cause: Finding,
    what: str,
    call: QuantizerCall,
    given: np.ndarray,
    legal: LegalRange,
    wrong: np.ndarray,
) -> Finding:
    """Adds the number of wrong blocks, and the first of them, to a finding's message."""
    first = int(wrong.argmax())
    index = tuple(map(int, np.unravel_index(first, call.grid)))
    detail = (
        f"{np.count_nonzero(wrong)} of {wrong.size} {what} are wrong; that of block {index} is "
        f"{given[first]:.9g}, and should be {legal.exact[first]:.9g}."
    )
    return dataclasses.replace(cause, message=f"{cause.message} {detail}")


def _judge_codes(call: QuantizerCall, rule: CodeRule) -> tuple[np.ndarray, int, int, ErrorSize]:
    """Checks the codes against a rule.

    Returns:
        A mask of the wrong codes, the number of elements that allow several codes, the number of
        nonzero elements that allow more than two, and the error statistics.
    """
    is_wrong, undecided, wide_count, size = np.zeros(call.x.size, bool), 0, 0, ErrorSize()
    points = finite_values(call.format)
    for positions in call.chunks():
        low, high = legal_codes(call, rule, positions)
        values, block = call.values(positions), call.block_of[positions]
        is_wrong[positions] = ~((low <= values) & (values <= high))
        several = np.flatnonzero(low != high)
        undecided += several.size
        gaps = np.searchsorted(points, high[several]) - np.searchsorted(points, low[several])
        wide_count += int(np.count_nonzero((gaps > 1) & (call.x[positions][several] != 0)))
        dequantized = (values - call.zero_point[block]) * call.scale[block]
        errors, ulps = size.add(dequantized, call.x[positions].astype(np.float64)), None
        if is_wrong[positions].any():
            place, nearest = (np.searchsorted(points, x) for x in (values, values.clip(low, high)))
            ulps = np.where(np.isfinite(values), np.abs(place - nearest), np.inf)
        for i in size.worst_candidates(ulps, errors).tolist():
            numbers = values[i], low[i], high[i], 0 if ulps is None else ulps[i]
            index = divmod(positions.start + i, call.shape[-1])
            size.keep(Element(index, *map(float, numbers)), float(errors[i]))
    return is_wrong, undecided, wide_count, size


def _code_findings(
    call: QuantizerCall, rule: CodeRule, device_rule: CodeRule | None, is_wrong: np.ndarray
) -> list[Finding]:
    """Returns the finding for the wrong codes.

    `device_rule` is given if the device's scales or zero points are wrong. If the codes are correct
    for those, they have no fault of their own, and the result is empty.
    """
    wrong = np.flatnonzero(is_wrong)
    if device_rule is not None:
        if all_follow_rule(call, device_rule, wrong):
            return []
        against_own = np.flatnonzero(_judge_codes(call, device_rule)[0])
        if cause := code_cause(call, device_rule, against_own):
            return [_with_place(cause, call, against_own)]
    unexplained = "No other rounding, limit, width, order or format gives these codes."
    cause = code_cause(call, rule, wrong) or Finding("unexplained", unexplained)
    return [_with_place(cause, call, wrong)]


def _with_place(cause: Finding, call: QuantizerCall, wrong: np.ndarray) -> Finding:
    """Adds the number and the location of the wrong codes to a finding's message."""
    rows, columns = bounding_box(call, wrong)
    detail = (
        f"{len(wrong)} of {call.x.size} codes are wrong, within rows {rows[0]}:{rows[1]} and "
        f"columns {columns[0]}:{columns[1]}."
    )
    return dataclasses.replace(cause, message=f"{cause.message} {detail}")
