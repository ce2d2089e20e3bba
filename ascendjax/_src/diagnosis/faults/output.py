"""Faults that happen to the finished result, or to the finished partials.

`known_functions` tries activations, clamps and other reductions than a sum.
`wrong_output_formats` reads the bits of the output, or of the partials, as another type.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import CallData
from ascendjax._src.diagnosis.evidence import Cause, Evidence, least_squares
from ascendjax._src.diagnosis.faults.catalogs import ArrayFn
from ascendjax._src.diagnosis.faults.misused import SAME_WIDTH
from ascendjax._src.diagnosis.injection import FAR, FITS, NEAR, Epilogue, InjectedStep
from ascendjax._src.formats.table import storage_dtype
from ascendjax._src.verification.intervals import (
    USUAL_SUMS,
    AllowedSums,
    precision,
    round_to,
)
from ascendjax._src.verification.judge import Output
from ascendjax._src.verification.report import FindingKind

_ADVICE = "The operator has no such step; check the last steps of the kernel"
_REDUCTIONS = {"maximum": np.maximum, "minimum": np.minimum, "product": np.multiply}


class _Candidate(NamedTuple):
    """A function that may have been applied to the result. The last two fields are `Cause`'s."""

    name: str
    function: ArrayFn
    kind: FindingKind = "elementwise"
    is_fitted: bool = False


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gelu(x: np.ndarray) -> np.ndarray:
    """The form with erf, by Abramowitz and Stegun's 7.1.26, whose error is below 2e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x) / 2**0.5)
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    tail = series * np.exp(-x * x / 2) / 2
    return x * np.where(x < 0, tail, 1 - tail)


# Each key is the subject of "... is applied to the result".
_FUNCTIONS: dict[str, ArrayFn] = {
    "ReLU": lambda x: np.maximum(x, 0),
    "the absolute value": np.abs,
    "min(y, 0)": lambda x: np.minimum(x, 0),
    "GELU": _gelu,
    "GELU, in its tanh form,": lambda x: x * _sigmoid(1.5957691216 * (x + 0.044715 * x**3)),
    "GELU, in its fast form,": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "a sigmoid": _sigmoid,
    "tanh": np.tanh,
    "squaring": np.square,
    "a truncation to whole numbers": np.trunc,
    "a rounding to whole numbers": np.rint,
    "a rounding down to whole numbers": np.floor,
}


def known_functions(evidence: Evidence) -> Iterator[Cause]:
    """Tries a function of the result, another reduction, and a function between the steps."""
    yield from _functions_of_the_result(evidence)
    call_data, steps = evidence.call_data, evidence.call_data.plan.steps
    places = {}
    if call_data.hypothesis.ranks > 1:
        advice = "Check the reduce operation of the collective"
        for name, reduce in _REDUCTIONS.items():
            description = f"the ranks' partials are reduced to their {name}, not their sum"
            yield Cause(
                "elementwise",
                description,
                advice,
                functools.partial(_grade_reduction, evidence, reduce),
            )
        places[len(steps)] = "each rank's partial"
    places |= {place: f"the accumulator y, before {step.value}" for place, step in enumerate(steps)}
    for place, where in places.items():
        for name in ("ReLU", "the absolute value", "GELU", "SiLU"):
            grade_fn = call_data.grader_with_fields(
                injected_step=InjectedStep((place,), _keep_dtype(_FUNCTIONS[name]))
            )
            yield Cause("elementwise", f"{name} is applied to {where}", _ADVICE, grade_fn)


def wrong_output_formats(evidence: Evidence) -> Iterator[Cause]:
    """Tries each other type of the same width, for the output and for the partials."""
    yield from _wrong_result_formats(evidence)
    if (
        evidence.call_data.hypothesis.ranks > 1
        and evidence.call_data.plan.output_dtype.itemsize == 2
    ):
        yield from _wrong_partial_formats(evidence.call_data)


def _functions_of_the_result(evidence: Evidence) -> Iterator[Cause]:
    grid = evidence.check_grid
    wrong = grid.of(evidence.wrong)
    # These functions are graded under any order of the rank sum, which alone may fit the output.
    unchanged = _grade_function(evidence, lambda x: x, evidence.output(grid))[wrong]
    if not np.mean(unchanged == FITS) < 0.5:
        return
    values, golden = (grid.of(x)[wrong].astype(float) for x in (evidence.floats, evidence.golden))
    candidates = [_Candidate(name, function) for name, function in _FUNCTIONS.items()]
    if evidence.has_large_errors:
        candidates += _fitted_functions(evidence, values, golden)
    for name, function, kind, is_fitted in candidates:
        result = function(golden)
        errors = np.abs(result - values)
        is_nearer = 2 * errors < np.abs(golden - values)
        if (
            np.mean(
                is_nearer & (errors <= evidence.rounding_tolerance * (abs(result) + abs(golden)))
            )
            > 0.4
        ):
            description = f"{name} is applied to the result"
            grade_fn = functools.partial(_grade_function, evidence, function)
            yield Cause(kind, description, _ADVICE, grade_fn, is_fitted=is_fitted)


def _grade_reduction(evidence: Evidence, reduce: np.ufunc, output: Output) -> np.ndarray:
    ends = np.zeros((2, *output.values.shape))
    evidence.call_data.measure_chunks(
        output, ends, lambda chunk: reduce.reduce(chunk.partials, axis=1)
    )
    low, high = np.sort(ends, axis=0)
    is_product = reduce is np.multiply  # A product rounds, unlike a maximum or a minimum.
    margin = evidence.rounding_tolerance * np.abs(low) * is_product
    is_near = (low - margin <= output.values) & (output.values <= high + margin)
    return np.where(is_near, np.uint8(NEAR if is_product else FITS), np.uint8(FAR))


def _keep_dtype(function: ArrayFn) -> ArrayFn:
    return lambda x: function(x).astype(x.dtype)


def _reaches_a_dtype_limit(values: np.ndarray) -> bool:
    return np.abs(values).max(initial=0) in (127, 128, 448, 32767, 32768, 57344, 65504, 65536)


def _fitted_functions(
    evidence: Evidence, values: np.ndarray, golden: np.ndarray
) -> Iterator[_Candidate]:
    """Yields a clamp, a leaky ReLU, an affine map and a coarse rounding, fitted to the values."""
    clamp_kind: FindingKind = "rounding" if _reaches_a_dtype_limit(values) else "elementwise"
    finite = np.isfinite(values) & np.isfinite(golden)
    values, golden = values[finite], golden[finite]
    if values.size < 2:
        return
    raised, lowered = values[values > golden], values[values < golden]
    low = float(np.median(raised)) if raised.size else -np.inf
    high = float(np.median(lowered)) if lowered.size else np.inf
    if low < high:
        yield _Candidate(
            f"a clamp to [{low:g}, {high:g}]", lambda x: np.clip(x, low, high), clamp_kind
        )
    if np.mean(golden < 0) > 0.9:
        slope = float(f"{np.median(values / golden):.2g}")
        name = f"a leaky ReLU of slope {slope:g}"
        yield _Candidate(name, lambda x: np.where(x < 0, slope * x, x), is_fitted=True)
    # The smallest values round least, so they show a constant best.
    smallest = np.argsort(np.abs(values) + np.abs(golden))[: len(values) // 2 + 1]
    constant = float(np.median((values - golden)[smallest]))
    for shown in dict.fromkeys(float(f"{constant:.{digits}g}") for digits in (2, 6)):
        name = f"an addition of {shown:g}"
        yield _Candidate(name, functools.partial(np.add, shown), is_fitted=True)
    factor, shift = least_squares(np.stack([golden, np.ones_like(golden)]), values)
    if (
        abs(shift) > evidence.rounding_tolerance * np.abs(values).mean()
        and abs(factor - 1) > evidence.rounding_tolerance
    ):
        name = f"{factor:.4g} * y + {shift:.4g}"
        yield _Candidate(name, lambda x: factor * x + shift, is_fitted=True)
    step = np.diff(np.unique(values)).min(initial=np.inf)
    if evidence.rounding_tolerance * np.abs(values).max() < step < np.inf:
        step = np.abs(values).max() / np.rint(np.abs(values).max() / step)
        name = f"a rounding to multiples of {step:.4g}"
        yield _Candidate(name, lambda x: np.rint(x / step) * step, is_fitted=True)


def _bounds(evidence: Evidence, output: Output) -> np.ndarray:
    is_whole = output.values.shape == evidence.values.shape
    return evidence.bounds if is_whole else evidence.call_data.bounds(output)


def _grade_function(evidence: Evidence, function: ArrayFn, output: Output) -> np.ndarray:
    """Grades the output as `function` of a correct value. NEAR allows for an extra rounding."""
    dtype, bounds = evidence.call_data.plan.output_dtype, _bounds(evidence, output)
    grades = np.full(output.values.shape, FAR, np.uint8)
    for rows in np.array_split(np.arange(len(grades)), -(-grades.size // 2**16)):
        (low, high), values = bounds[:, rows], output.values[rows]
        for grade, share in ((NEAR, 2.0 ** (1 - min(precision(dtype), 20))), (FITS, 0)):
            start, stop = low - share * np.abs(low), high + share * np.abs(high)
            results = function(np.stack([start, stop, np.clip(0, start, stop)]))
            least, most = results.min(axis=0), results.max(axis=0)
            ends = np.stack([least - share * np.abs(least), most + share * np.abs(most)])
            ends = round_to(ends.astype(bounds.dtype), dtype)
            inside = (ends[0] <= values) & (values <= ends[1])
            grades[rows] = np.where(
                inside | (np.isnan(low) & np.isnan(values)), grade, grades[rows]
            )
    return grades


def _reinterpret(given: np.dtype, taken: np.dtype, x: np.ndarray) -> np.ndarray:
    """Casts to `given`, with wrapping for an integer type, and views the bits as `taken`."""
    held = x.astype(np.int64) if given.kind == "i" else x
    return held.astype(given).view(taken).astype(np.float32)


def _wrong_partial_formats(call_data: CallData) -> Iterator[Cause]:
    plan, dtype = call_data.plan, call_data.plan.output_dtype
    for other in (storage_dtype(name) for name in SAME_WIDTH[2] if name != dtype.name):
        grade_fn = call_data.grader_with_fields(
            plan=plan._replace(output_dtype=np.dtype(np.float32) if other.kind == "i" else other),
            allowed=AllowedSums(USUAL_SUMS),
            injected_step=InjectedStep(
                (len(plan.steps),), functools.partial(_reinterpret, dtype, other)
            ),
            epilogue=Epilogue(dtype, cast=functools.partial(_reinterpret, other, dtype)),
        )
        description = f"the partials are {dtype}, but their bits are summed over ranks as {other}"
        yield Cause("format", description, "Check the dtype of the collective", grade_fn)


def _wrong_result_formats(evidence: Evidence) -> Iterator[Cause]:
    call_data, dtype = evidence.call_data, evidence.call_data.plan.output_dtype
    advice = "Check the dtype that the kernel writes, and the one with which its dump is read"

    def grade_as_type(name: str, output: Output) -> np.ndarray:
        other = storage_dtype(name)
        values = output.values.astype(dtype).view(other).astype(np.float64)
        plan = call_data.plan._replace(output_dtype=other)
        return call_data.grader_with_fields(plan=plan, allowed=AllowedSums(USUAL_SUMS))(
            output._replace(values=values)
        )

    def grade_bytes_swapped(output: Output) -> np.ndarray:
        bits = output.values.astype(dtype).view(f"u{dtype.itemsize}").byteswap()
        return call_data.grades(output._replace(values=bits.view(dtype).astype(np.float64)))

    others = [x for x in SAME_WIDTH[dtype.itemsize] if x not in (dtype.name, "int16")]
    if dtype.itemsize == 2 or call_data.hypothesis.has_int32_accumulator:
        for name in others:
            description = f"the output's bits are {name}, but are read as {dtype}"
            yield Cause("format", description, advice, functools.partial(grade_as_type, name))
    yield Cause("format", "the output's bytes are swapped", advice, grade_bytes_swapped)
