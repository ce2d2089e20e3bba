"""`compare`, which measures a tensor against a golden without the operator's inputs.

Its result types, `Comparison` and `Mismatch`, come first. `standards.py` computes the errors and
applies the standards.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ascendjax._src.errors import AscendError, check_choice, static_int
from ascendjax._src.formats.table import FORMATS, dtype_name, is_float
from ascendjax._src.metrics.standards import (
    NOT_APPLICABLE,
    STANDARDS,
    Outcome,
    Scorer,
    StandardName,
    TypedArray,
    as_typed_array,
    choose_standard,
    chunks,
    differences,
    refuse_bool,
)
from ascendjax._src.vector.addressing import BLOCK_BYTES, REPEAT_BYTES


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """An element that differs.

    Attributes:
        index: its position.
        actual, golden: its two values; integers are exact.
        absolute, relative, ulp: its errors, which are Inf for a mismatched NaN or Inf.
        repeat, block, lane: for integers, where a vector instruction with the default strides
            handles it. The block and the lane count from the start of the repeat.

    Examples:
        >>> (wrong,) = aj.compare(np.float32([1, 2.5]), np.float32([1, 2])).worst
        >>> wrong.index, wrong.actual, wrong.golden, wrong.absolute
        ((1,), 2.5, 2.0, 0.5)
    """

    index: tuple[int, ...]
    actual: int | float
    golden: int | float
    absolute: float
    relative: float
    ulp: float
    repeat: int | None = None
    block: int | None = None
    lane: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """How far a tensor is from its golden. Errors are taken where both values are finite.

    Attributes:
        verdict: "pass" if `standard` passes and every NaN and Inf matches, else "fail". Unless a
            standard was named, it is also "fail" if `has_gross_error` is true.
        standard: the name of the standard that decided.
        standards: each standard's `.verdict` and `.reason`, by name.
        shape, actual_dtype, golden_dtype: what was compared.
        mismatches: the number of elements that differ at all.
        nonfinite_mismatches: those of them with a NaN or Inf on either side.
        has_gross_error: whether an error, beyond a correct rounding, is above a quarter of both
            its own golden value and the golden's root mean square.
        max_abs_error, mean_abs_error, rmse: statistics of the absolute error |actual - golden|.
        max_rel_error, mean_rel_error: statistics of the absolute error divided by |golden| + 1e-7.
            The vendor calls them MARE and MERE.
        max_ulp_error, mean_ulp_error: statistics of the absolute error divided by the spacing of
            actual's type at golden.
        cosine: the cosine similarity of the two tensors. It is NaN if only one is all zero.
        worst: the largest absolute errors, NaN and Inf first; for integers, the first mismatches.
        lanes: for integers, every lane that has a mismatch in some repeat.

    Examples:
        >>> result = aj.compare(np.float32([1, 1.0005]), np.float32([1, 1]))
        >>> result.verdict, result.standard, result.mismatches
        ('fail', 'mixed_tolerance', 1)
    """

    verdict: Literal["pass", "fail"]
    standard: StandardName
    standards: Mapping[StandardName, Outcome] = dataclasses.field(hash=False)
    shape: tuple[int, ...]
    actual_dtype: str
    golden_dtype: str
    mismatches: int
    nonfinite_mismatches: int
    has_gross_error: bool
    max_abs_error: float
    mean_abs_error: float
    rmse: float
    max_rel_error: float
    mean_rel_error: float
    max_ulp_error: float
    mean_ulp_error: float
    cosine: float
    worst: tuple[Mismatch, ...]
    lanes: tuple[int, ...]

    def __bool__(self) -> NoReturn:
        refuse_bool("A comparison")

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as strict JSON data: NaN and Inf become "nan", "inf" and "-inf"."""
        return jsonable(self)

    def __str__(self) -> str:
        lines = [
            f"{self.verdict} ({self.standard}): {self.mismatches} of {math.prod(self.shape)} "
            f"elements differ; {self.actual_dtype} against {self.golden_dtype}, shape {self.shape}"
        ]
        if self.nonfinite_mismatches:
            lines.append(
                f"{self.nonfinite_mismatches} of them have a NaN or Inf, which always fails; "
                "the errors below leave those out"
            )
        if not is_float(self.actual_dtype):
            return "\n".join(lines + self._integer_lines())
        if self.has_gross_error and self.standards[self.standard].verdict == "pass":
            lines.append(
                f"{self.standard} accepts an error above a quarter of the golden's size, "
                "which fails unless you name the standard"
            )
        errors = [
            ("error", "max", "mean"),
            ("absolute", f"{self.max_abs_error:.4g}", f"{self.mean_abs_error:.4g}"),
            ("relative", f"{self.max_rel_error:.4g}", f"{self.mean_rel_error:.4g}"),
            ("ULP", f"{self.max_ulp_error:.4g}", f"{self.mean_ulp_error:.4g}"),
        ]
        outcomes = [
            (name, outcome.verdict.replace(NOT_APPLICABLE, "n/a"), outcome.reason)
            for name, outcome in self.standards.items()
        ]
        digits = 17 if self.actual_dtype == "float64" else 9
        worst = [
            (
                str(list(x.index)),
                *(f"{value:.{digits}g}" for value in (x.actual, x.golden)),
                *(f"{error:.4g}" for error in (x.absolute, x.relative, x.ulp)),
            )
            for x in self.worst
        ]
        lines += [*_format_table(errors), f"cosine {self.cosine:.8f}, RMSE {self.rmse:.4g}"]
        lines += _format_table([("standard", "verdict", "figures (limits)"), *outcomes])
        if worst:
            lines += _format_table(
                [("worst", "actual", "golden", "absolute", "relative", "ULP"), *worst]
            )
        return "\n".join(lines)

    def _integer_lines(self) -> list[str]:
        if not self.mismatches:
            return []
        rows = [("index", "repeat", "block", "lane", "actual", "golden")]
        for x in self.worst:
            actual = _format_with_bits(x.actual, self.actual_dtype)
            golden = _format_with_bits(x.golden, self.golden_dtype)
            position = (str(list(x.index)), str(x.repeat), str(x.block), str(x.lane))
            rows.append((*position, actual, golden))
        lines = [f"lanes with a mismatch: {_format_ranges(self.lanes)}", *_format_table(rows)]
        if hidden := self.mismatches - len(self.worst):
            lines.append(f"and {hidden} more; set worst to {self.mismatches} to list them all")
        return lines


def compare(
    actual: ArrayLike,
    golden: ArrayLike,
    *,
    benchmark: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    standard: StandardName | None = None,
    worst: int = 10,
) -> Comparison:
    """Measures `actual` against `golden`, and scores it under each of the vendor's standards.

    The absolute error is |actual - golden|, in float64. The relative error divides it by
    |golden| + 1e-7, and the error in ULP by the spacing of actual's type at golden. Integers are
    compared exactly, 64-bit ones too. NaN matches NaN, Inf matches Inf of its sign, and -0 matches
    0; any other NaN or Inf fails. It runs on the host, in chunks, so it has no gradient and does
    not work under `jit`. If you have the operator's inputs, `verify` is more precise.

    Args:
        actual: the device's output, in the device's dtype, which selects each standard's limits.
        golden: the expected values, of the same shape and any dtype.
        benchmark: another result of actual's precision, for the dual-benchmark standard.
        dtype: the format of the codes in those arrays that are uint8, such as "hifloat8".
            Without it they are integers.
        standard: the one that decides the verdict. By default "dual_benchmark_l1" given a
            benchmark, else "mixed_tolerance", and "exact" for types that those leave out. Their
            tolerances are partly absolute, so the default also fails an error above a quarter of
            both its own golden value and the golden's root mean square.
        worst: how many mismatches to list.

    Returns:
        A `Comparison`, with `.verdict` ("pass" or "fail"), `.standards`, the errors, `.cosine` and
        `.worst`. `str()` gives a report and `bool()` raises.

    Examples:
        >>> result = aj.compare(np.float16([1, 2, 3.004]), np.float32([1, 2, 3]))
        >>> result.verdict, result.max_ulp_error, result.worst[0].index
        ('pass', 2.0, (2,))
        >>> result.standards["sample_isclose"].verdict
        'pass'
    """
    type_name = None if dtype is None else dtype_name(dtype)
    code_format = type_name if type_name in FORMATS and FORMATS[type_name].kind != "int" else None
    given = {"actual": actual, "golden": golden}
    if benchmark is not None:
        given["benchmark"] = benchmark
    tensors = [as_typed_array(x, argument, code_format) for argument, x in given.items()]
    if type_name is not None and type_name not in (x.type for x in tensors):
        raise AscendError(
            f"dtype is {type_name}, but actual is {tensors[0].type} and golden is "
            f"{tensors[1].type}. dtype only names the format of uint8 codes; "
            "to convert values, use .astype."
        )
    return compare_typed(*tensors, standard=standard, worst=worst)


def compare_typed(
    actual: TypedArray,
    golden: TypedArray,
    benchmark: TypedArray | None = None,
    *,
    standard: StandardName | None = None,
    worst: int = 10,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """Runs `compare` on arrays with known element types. `progress` counts elements."""
    check_choice("standard", standard, (None, *STANDARDS))
    worst = static_int("worst", worst, 0)
    others = {"golden": golden}
    if benchmark is not None:
        others["benchmark"] = benchmark
    _check_comparable(actual, others)

    scorer = Scorer(actual.type, golden.type)
    lanes = np.zeros(REPEAT_BYTES // actual.array.itemsize, bool)
    flat_indices, severities = np.zeros(0, np.int64), np.zeros(0)
    with np.errstate(all="ignore"):
        for chunk in chunks(actual, *others.values()):
            start = scorer.totals.size
            severity = scorer.add(*chunk).severity()
            if not is_float(actual.type):
                severity = np.sign(severity)  # All are equally wrong, so the first are listed.
                lanes[(start + np.flatnonzero(severity)) % lanes.size] = True
            if worst:
                least_listed = severities[-1] if severities.size == worst else 0
                new = np.flatnonzero(severity > least_listed)
                flat_indices = np.append(flat_indices, start + new)
                severities = np.append(severities, severity[new])
                kept = np.argsort(-severities, kind="stable")[:worst]
                flat_indices, severities = flat_indices[kept], severities[kept]
            progress(start + severity.size, actual.array.size)
        listed = _mismatches(actual, golden, flat_indices)

    totals, outcomes = scorer.totals, scorer.outcomes()
    chosen = choose_standard(standard, outcomes)
    passed = outcomes[chosen].verdict == "pass" and not totals.nonfinite_mismatches
    if standard is None and totals.has_gross_error:
        passed = False
    return Comparison(
        verdict="pass" if passed else "fail",
        standard=chosen,
        standards=outcomes,
        shape=actual.array.shape,
        actual_dtype=actual.type,
        golden_dtype=golden.type,
        mismatches=totals.mismatches,
        nonfinite_mismatches=totals.nonfinite_mismatches,
        has_gross_error=totals.has_gross_error,
        max_abs_error=totals.max_absolute,
        mean_abs_error=totals.mean(totals.sum_absolute),
        rmse=totals.rmse,
        max_rel_error=totals.max_relative,
        mean_rel_error=totals.mean(totals.sum_relative),
        max_ulp_error=totals.max_ulp,
        mean_ulp_error=totals.mean(totals.sum_ulp),
        cosine=totals.cosine,
        worst=listed,
        lanes=tuple(np.flatnonzero(lanes).tolist()),
    )


def jsonable(value: object) -> Any:
    """Converts dataclasses, mappings and tuples to data that strict JSON can represent."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _check_comparable(actual: TypedArray, others: dict[str, TypedArray]) -> None:
    """Raises an error unless the tensors have one non-empty shape and comparable types."""
    shape = actual.array.shape
    for argument, other in others.items():
        if other.array.shape != shape:
            fix = "Check that they are the same tensor."
            if other.array.size == actual.array.size:
                fix = "They are equal in size, so reshape or transpose one."
            raise AscendError(
                f"actual has shape {shape} and {argument} has {other.array.shape}; "
                f"they must be the same. {fix}"
            )
        pair = (actual.type, other.type)
        if "uint8" in pair and any(map(is_float, pair)):
            raise AscendError(
                f"actual is {actual.type} and {argument} is {other.type}, and uint8 does not say "
                "what its bytes mean. Give their format as dtype, such as hifloat8; "
                "if they are integers, convert them with .astype."
            )
    if not math.prod(shape):
        raise AscendError(f"actual has shape {shape}, so there is nothing to compare.")


def _mismatches(
    actual: TypedArray, golden: TypedArray, flat_indices: np.ndarray
) -> tuple[Mismatch, ...]:
    """Describes the elements at these flat indices."""
    if not flat_indices.size:
        return ()
    pair = [TypedArray(x.array.flat[flat_indices], x.type) for x in (actual, golden)]
    diff = differences(*pair)
    actuals, goldens = ((x.values() if is_float(x.type) else x.array).tolist() for x in pair)
    absolutes, relatives, ulps = (
        np.where(diff.nonfinite_mismatch, np.inf, error).tolist()
        for error in (diff.absolute, diff.relative, diff.absolute / diff.ulp)
    )
    listed = []
    for i, position in enumerate(flat_indices.tolist()):
        index = tuple(map(int, np.unravel_index(position, actual.array.shape)))
        mismatch = Mismatch(index, actuals[i], goldens[i], absolutes[i], relatives[i], ulps[i])
        if not is_float(actual.type):
            repeat, offset = divmod(position * actual.array.itemsize, REPEAT_BYTES)
            block, lane = offset // BLOCK_BYTES, offset // actual.array.itemsize
            mismatch = dataclasses.replace(mismatch, repeat=repeat, block=block, lane=lane)
        listed.append(mismatch)
    return tuple(listed)


def _format_with_bits(value: int | float, type_name: str) -> str:
    """Formats a value. An integer is followed by its bits in hexadecimal."""
    if "int" not in type_name:
        return str(value)
    bits = int(type_name.rpartition("int")[2])
    return f"{value} (0x{int(value) % 2**bits:0{bits // 4}x})"


def _format_ranges(numbers: Sequence[int]) -> str:
    """Formats sorted numbers as ranges, such as "0 to 3, 7"."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a blank line, and then the rows in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
