"""`verify_quantized`: checks a kernel's scales, then its codes, and builds the report."""

import dataclasses
import numbers
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ascendjax._src.arguments import TargetName, flag, float_array, is_known
from ascendjax._src.errors import AscendError
from ascendjax._src.quantization.array import QuantizedArray, check_leaves_match
from ascendjax._src.quantization.chip_support import check_chip_supports
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.targets.chips import get_target
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.quantized.causes import (
    LAST_BITS,
    X_RTOL_ADVICE,
    bounding_box,
    code_cause,
    scale_cause,
    zero_point_cause,
)
from ascendjax._src.verification.quantized.legal import (
    CodeRule,
    LegalRange,
    QuantizerCall,
    all_follow_rule,
    block_ranges,
    finite_values,
    is_biased,
    legal_codes,
    legal_divisors,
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
    describe_array,
    is_mostly_undecided,
)

_ELEMENTS_SHOWN = 3
_BIAS_MESSAGE = (
    "Each code is a neighbour of its value, but the rounding is biased. Check that the kernel "
    "rounds stochastically, with a new random number for each element."
)
_MAX_X_RTOL = 0.1
# The values of x_rtol that a report may suggest. The last two cover a rounding to 16 bits.
_NEAR_MISS_RTOLS = (1e-6, LAST_BITS, 1e-4, 1e-3, 4e-3)
_SCHEME_NAMES = {"tensor": "per_tensor", "channel": "per_channel", "mx": "mx"}


def verify_quantized(
    actual: QuantizedArray,
    x: ArrayLike,
    *,
    target: TargetName | None,
    static: bool = False,
    x_rtol: float = 0.0,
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
        x_rtol: for a fused kernel, which computes its own x. Each of its elements may differ from
            the given one by this fraction of it, up to 0.1.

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
    if not (isinstance(x_rtol, numbers.Real) and 0 <= float(x_rtol) <= _MAX_X_RTOL):
        raise AscendError(f"x_rtol is {x_rtol!r}; give a number from 0 to {_MAX_X_RTOL}.")
    chip = None if target is None else get_target(target).name
    values = _read_input(actual, x)
    if chip is not None and not static:
        check_chip_supports(actual.quantizer, chip)
    arrays = {"x": values, "codes": actual.codes, "scale": actual.scale}
    if actual.zero_point is not None:
        arrays["zero_point"] = actual.zero_point
    operands = {name: describe_array(x.dtype, x.shape) for name, x in arrays.items()}
    with np.errstate(all="ignore"):
        return _judge(read_call(actual, values, float(x_rtol)), chip, static, operands)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class QuantizerReport(Report):
    """A Report whose text describes codes and scales. It also records the quantizer and x_rtol."""

    quantizer: Quantizer
    x_rtol: float

    def _note_lines(self) -> list[str]:
        lines = []
        if self.undecided:
            lines.append(f"{self.undecided} elements have more than one code that passes")
        if self.verdict == "suspect" and not self.findings:
            lines.append(
                "For most elements, more than two codes would pass. Use a smaller x_rtol, or test "
                "with values whose scales are positive and not subnormal."
            )
        return lines

    def _worst_lines(self) -> list[str]:
        lines = [
            f"  {self._place(x.index)}: {dataclasses.replace(x, ulps=0)._comparison()}"
            for x in self.worst[:_ELEMENTS_SHOWN]
            if x.ulps
        ]
        return ["worst codes:", *lines] if lines else []

    def _error_lines(self) -> list[str]:
        lines = super()._error_lines()
        return [x.replace("against the float64 golden", "dequantized, against x") for x in lines]

    def _call_lines(self) -> list[str]:
        chip = self.target or "the published formulas"
        call = f"checked for {chip}: {self.quantizer}, x_rtol={self.x_rtol:g}"
        if self.scheme == "static":
            call += ", static scales"
        return [call, *super()._call_lines()[1:]]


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


def _judge(
    call: QuantizerCall, target: str | None, static: bool, operands: dict[str, dict[str, Any]]
) -> Report:
    rule, wrong_blocks = _judge_scales(call, target, static)
    findings = [_scale_finding(call, rule, target)] if wrong_blocks.any() else []
    is_wrong, undecided, wide_count, size = _judge_codes(call, rule)
    if is_wrong.any():
        findings += _code_findings(call, rule, _device_rule(call) if findings else None, is_wrong)

    status = np.where(is_wrong | wrong_blocks[call.block_of], np.uint8(FAIL), np.uint8(0))
    failing = int(np.count_nonzero(status))
    granularity = call.quantizer.granularity
    is_inconclusive = is_mostly_undecided(wide_count, int(np.count_nonzero(call.x)))
    if failing and (x_rtol := _passing_x_rtol(call, target, static, np.flatnonzero(is_wrong))):
        findings = _near_miss_findings(findings, x_rtol)
    if not failing and rule.rounding == "stochastic" and is_biased(call, rule):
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
        non_finite=size.non_finite,
        operands=operands,
        quantizer=call.quantizer,
        x_rtol=call.x_rtol,
    )


def _device_rule(call: QuantizerCall) -> CodeRule:
    """Returns the rule with the device's own scales and zero points."""
    return CodeRule((call.scale,), call.zero_point, str(call.quantizer.rounding), call.tolerance)


def _judge_scales(
    call: QuantizerCall, target: str | None, static: bool
) -> tuple[CodeRule, np.ndarray]:
    """Checks the scales and zero points.

    Returns:
        The rule for checking the codes, and a mask of the wrong blocks. The rule uses the device's
        scale and zero point if they pass, and the correct ones otherwise.
    """
    if static:
        return _device_rule(call), np.zeros(call.scale.size, bool)
    ranges = block_ranges(call, target)
    scales = legal_scales(call, ranges, target)
    has_scale = scales.contains(call.scale)
    divisors = legal_divisors(call, scales, has_scale)
    zeros = legal_zero_points(call, ranges, divisors[0], target)
    is_right = has_scale & _has_zero_point(call, zeros, target)
    zero_point = np.where(is_right, call.zero_point, zeros.exact)
    return _device_rule(call)._replace(scales=divisors, zero_point=zero_point), ~is_right


def _has_zero_point(call: QuantizerCall, legal: LegalRange, target: str | None) -> np.ndarray:
    """Returns a mask of the zero points that pass. Without a target they must be integers."""
    is_inside = legal.contains(call.zero_point)
    return is_inside if target else is_inside & ((call.zero_point % 1 == 0) | np.isinf(legal.low))


def _scale_finding(call: QuantizerCall, rule: CodeRule, target: str | None) -> Finding:
    """Returns the finding for the wrong scales or, if they all pass, for the wrong zero points."""
    ranges = block_ranges(call, target)
    scales = legal_scales(call, ranges, target)
    if (wrong := ~scales.contains(call.scale)).any():
        cause = scale_cause(call, ranges, scales, target)
        return _with_example(cause, "scales", call, call.scale, scales, wrong)
    zeros = legal_zero_points(call, ranges, rule.scales[0], target)
    cause, wrong = zero_point_cause(call, zeros, ranges), ~_has_zero_point(call, zeros, target)
    return _with_example(cause, "zero points", call, call.zero_point, zeros, wrong)


def _passing_x_rtol(
    call: QuantizerCall, target: str | None, static: bool, wrong_codes: np.ndarray
) -> float | None:
    """Returns the smallest of the usual values of x_rtol with which nothing fails, if any."""
    passing = None
    for x_rtol in reversed([x for x in _NEAR_MISS_RTOLS if x > call.x_rtol]):
        looser = dataclasses.replace(call, x_rtol=x_rtol)
        rule, wrong_blocks = _judge_scales(looser, target, static)
        if wrong_blocks.any() or not all_follow_rule(looser, rule, wrong_codes):
            break
        passing = x_rtol
    return passing


def _near_miss_findings(findings: list[Finding], x_rtol: float) -> list[Finding]:
    """Returns the one finding for an output that passes with this x_rtol.

    Errors this small fit some faults by chance. So a cause is kept only if it is the only one, and
    is a rounding or, above the last bits, a formula.
    """
    first, is_last_bits = findings[0], x_rtol <= LAST_BITS
    kept = ("rounding",) if is_last_bits else ("rounding", "maximum", "scale_rule", "zero_point")
    advice = f"{X_RTOL_ADVICE} x_rtol={x_rtol:g}. No element fails with that."
    if len(findings) == 1 and first.kind in kept and X_RTOL_ADVICE not in first.message:
        return [dataclasses.replace(first, message=f"{first.message} {advice}")]
    if is_last_bits:
        return [
            Finding("rounding", f"A change in the last bits of x explains all errors. {advice}")
        ]
    return [Finding("unexplained", f"The errors are small, and their cause is unknown. {advice}")]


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
        f"{np.count_nonzero(wrong)} of {wrong.size} {what} are wrong. The first is block {index}: "
        f"expected {legal.exact[first]:.9g}, got {given[first]:.9g}."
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
            fields = values[i], low[i], high[i], 0 if ulps is None else ulps[i]
            index = divmod(positions.start + i, call.shape[-1])
            size.keep(Element(index, *map(float, fields)), float(errors[i]))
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
    unexplained = "No known fault gives these codes."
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
