"""The vendor's accuracy standards and torch_npu's tolerance, and the errors that they use.

Tensors are processed in chunks, in float64. `differences` computes the errors of a chunk,
`ErrorTotals` keeps their sums and maxima, and `Scorer` applies each standard.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Final, Literal, NamedTuple, NoReturn, get_args

import numpy as np

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import (
    dtype_name,
    is_float,
    refuse_packed,
    storage_dtype,
    ulp,
    values_of,
)
from ascendjax._src.host_arrays import host_array

StandardName = Literal[
    "exact",
    "mixed_tolerance",
    "mere_mare",
    "dual_benchmark_l0",
    "dual_benchmark_l1",
    "dual_benchmark_l2",
    "sample_isclose",
    "msprobe_compare",
    "msprobe_api",
    "torch_npu",
]
STANDARDS: tuple[StandardName, ...] = get_args(StandardName)
NOT_APPLICABLE: Final = "not_applicable"
# The first of these that applies decides, unless the user names another.
_DEFAULT_STANDARDS: tuple[StandardName, ...] = ("dual_benchmark_l1", "mixed_tolerance", "exact")
# The limits on the device's MARE, MERE and RMSE, as multiples of the benchmark's.
_DUAL_LEVELS: dict[StandardName, tuple[float, float, float]] = {
    "dual_benchmark_l0": (10, 2, 2),
    "dual_benchmark_l1": (5, 1.5, 1.5),
    "dual_benchmark_l2": (2, 1.2, 1.2),
}
# Pairs of a relative error and the fraction of elements that must be below it. Missing the first
# pair is a failure, and missing the second gives a warning.
_MSPROBE_FRACTIONS = {
    "float16": ((0.01, 0.99), (0.001, 0.999)),
    "bfloat16": ((0.01, 0.99), (0.001, 0.999)),
    "float32": ((0.001, 0.999), (0.0001, 0.9999)),
}
_SAMPLE_TOLERANCE = 1e-3
_TORCH_NPU_TOLERANCE = 0.05

CHUNK = 2**14  # Small enough for the temporaries to stay in cache.
_RELATIVE_FLOOR = 1e-7

_ZERO_NORM = 2.2e-16
_GROSS_FRACTION = 0.25


class _Tolerance(NamedTuple):
    rtol: float
    atol: float
    max_error: float


class _Limits(NamedTuple):
    threshold: float  # The limit on MERE in mere_mare.
    small_value: float  # Below this, the dual benchmark counts the errors above small_error.
    small_error: float


_MIXED_TOLERANCES = {
    "float16": _Tolerance(2**-10, 2**-10, 0.1),
    "bfloat16": _Tolerance(2**-7, 2**-7, 0.1),
    "float32": _Tolerance(2**-13, 2**-13, 0.01),
    "float8_e4m3fn": _Tolerance(2**-3, 2**-3, 1.0),
    "float8_e5m2": _Tolerance(2**-2, 2**-2, 1.0),
}


_LIMITS = {
    "float16": _Limits(2**-10, 2**-11, 2**-16),
    "bfloat16": _Limits(2**-7, 2**-8, 2**-16),
    "float32": _Limits(2**-13, 2**-14, 2**-30),
    "float8_e4m3fn": _Limits(2**-3, 2**-4, 2**-6),
    "float8_e5m2": _Limits(2**-2, 2**-3, 2**-5),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of one standard.

    Attributes:
        verdict: "pass", "fail" or "not_applicable".
        reason: the figures against their limits, or why the standard does not apply.

    Examples:
        >>> aj.compare(np.int16([1, 2]), np.int16([1, 3])).standards["exact"]
        Outcome(verdict='fail', reason='1 of 2 differ')
    """

    verdict: Literal["pass", "fail", "not_applicable"]
    reason: str

    def __bool__(self) -> NoReturn:
        refuse_bool("A standard's outcome")


class TypedArray(NamedTuple):
    """An array and its element type, which distinguishes HiFloat8 codes from uint8 integers."""

    array: np.ndarray
    type: str

    def values(self) -> np.ndarray:
        """Returns the values of the elements in float64."""
        return values_of(self.array, self.type)


@dataclasses.dataclass(frozen=True)
class Differences:
    """The errors of a flat chunk. A pair with a NaN or Inf has 0 as its values and errors.

    Attributes:
        actual, golden: the values.
        magnitude: |golden|.
        absolute: |actual - golden|.
        relative: absolute / (magnitude + 1e-7), as the vendor defines it.
        ulp: the spacing of actual's type at golden.
        finite: where both values are finite.
        special_mismatch: where a NaN or Inf does not match the other side.
        nan_mismatch: where just one side is NaN.
    """

    actual: np.ndarray
    golden: np.ndarray
    magnitude: np.ndarray
    absolute: np.ndarray
    relative: np.ndarray
    ulp: np.ndarray
    finite: np.ndarray
    nonfinite_mismatch: np.ndarray
    nan_mismatch: np.ndarray

    def severity(self) -> np.ndarray:
        """Returns the absolute error, with Inf for a NaN or Inf that does not match."""
        return np.where(self.nonfinite_mismatch, np.inf, self.absolute)


@dataclasses.dataclass
class ErrorTotals:
    """Running totals. Errors count only where both values are finite."""

    size: int = 0
    finite_pairs: int = 0
    mismatches: int = 0
    nonfinite_mismatches: int = 0
    max_absolute: float = 0.0
    max_relative: float = 0.0
    max_ulp: float = 0.0
    # The largest error that is above both a quarter of its golden value and half a ULP.
    max_gross: float = 0.0
    sum_absolute: float = 0.0
    sum_relative: float = 0.0
    sum_ulp: float = 0.0
    sum_squares: float = 0.0
    dot: float = 0.0
    actual_squares: float = 0.0
    golden_squares: float = 0.0

    def add(self, diff: Differences, where: np.ndarray | None = None) -> None:
        """Adds a chunk, or the elements of it that `where` selects."""
        if where is not None:
            diff = Differences(*(array[where] for array in vars(diff).values()))
        ulps = diff.absolute / diff.ulp
        nonfinite = int(np.count_nonzero(diff.nonfinite_mismatch))
        self.size += diff.finite.size
        self.finite_pairs += int(np.count_nonzero(diff.finite))
        self.mismatches += int(np.count_nonzero(diff.absolute > 0)) + nonfinite
        self.nonfinite_mismatches += nonfinite
        self.max_absolute = float(diff.absolute.max(initial=self.max_absolute))
        self.max_relative = float(diff.relative.max(initial=self.max_relative))
        self.max_ulp = float(ulps.max(initial=self.max_ulp))
        gross = (diff.absolute > _GROSS_FRACTION * diff.magnitude) & (ulps > 0.5)
        self.max_gross = float(diff.absolute[gross].max(initial=self.max_gross))
        self.sum_absolute += float(diff.absolute.sum())
        self.sum_relative += float(diff.relative.sum())
        self.sum_ulp += float(ulps.sum())
        self.sum_squares += inner_product(diff.absolute, diff.absolute)
        self.dot += inner_product(diff.actual, diff.golden)
        self.actual_squares += inner_product(diff.actual, diff.actual)
        self.golden_squares += inner_product(diff.golden, diff.golden)

    def mean(self, total: float) -> float:
        """Divides a total by the number of finite pairs. Returns 0 if there are none."""
        return total / max(self.finite_pairs, 1)

    @property
    def rmse(self) -> float:
        """The root mean square error."""
        return math.sqrt(self.mean(self.sum_squares))

    @property
    def has_gross_error(self) -> bool:
        """Whether an error is above a quarter of both its golden value and the golden's RMS."""
        return self.max_gross > _GROSS_FRACTION * math.sqrt(self.mean(self.golden_squares))

    @property
    def cosine(self) -> float:
        """The cosine similarity as in msprobe: 1 if both sides are near zero, NaN if one is."""
        a, g = math.sqrt(self.actual_squares), math.sqrt(self.golden_squares)
        if self.mismatches == self.nonfinite_mismatches or max(a, g) <= _ZERO_NORM:
            return 1.0
        return math.nan if min(a, g) <= _ZERO_NORM else float(np.clip(self.dot / a / g, -1, 1))


class Scorer:
    """Counts what each standard needs, one chunk at a time, and then applies the standards."""

    def __init__(self, actual_type: str, golden_type: str) -> None:
        self.totals = ErrorTotals()
        self._type = actual_type
        self._epsilon = float(np.finfo("f8" if golden_type == "float64" else "f4").eps)
        self._counts = collections.Counter[str]()
        self._dual: dict[str, ErrorTotals] = {}

    def add(
        self, actual: TypedArray, golden: TypedArray, benchmark: TypedArray | None = None
    ) -> Differences:
        """Adds a chunk, and returns its differences."""
        diff = differences(actual, golden)
        self.totals.add(diff)
        if not is_float(self._type):
            return diff
        error, magnitude, nonfinite = diff.absolute, diff.magnitude, diff.nonfinite_mismatch

        def exceeds(limit: np.ndarray | float) -> np.ndarray:
            return (error > limit) | nonfinite

        self._count("nan", diff.nan_mismatch)
        self._count("sample", exceeds(_SAMPLE_TOLERANCE + _SAMPLE_TOLERANCE * magnitude))
        tolerance = _TORCH_NPU_TOLERANCE
        if self._type == "bfloat16":
            self._count("torch_close", exceeds(tolerance + tolerance * magnitude))
        else:
            floor = 6e-8 if self._type == "float16" else 1e-9
            larger = np.maximum(np.abs(diff.actual), magnitude)
            self._count("torch_relative", exceeds(tolerance * (larger + floor)))
            self._count("torch_absolute", exceeds(tolerance))
        if self._type in _MSPROBE_FRACTIONS:
            relative = error / np.where(magnitude == 0, self._epsilon, magnitude)
            for bound, _ in _MSPROBE_FRACTIONS[self._type]:
                self._count(f"below {bound}", relative < bound)
        if limits := _LIMITS.get(self._type):
            rtol, atol, max_error = _MIXED_TOLERANCES[self._type]
            self._count("mixed_missed", exceeds(atol + rtol * magnitude))
            self._count("mixed_large", (error > max_error) & (error > 32 * diff.ulp))
            if benchmark is not None:
                other = differences(benchmark, golden)
                a, b = actual.values(), benchmark.values()
                shared = (a == b) | (np.isnan(a) & np.isnan(b))
                self._count("dual_nonfinite", nonfinite & ~shared)
                self._add_dual({"device": diff, "benchmark": other}, limits)
        return diff

    def _count(self, key: str, where: np.ndarray) -> None:
        self._counts[key] += int(np.count_nonzero(where))

    def _add_dual(self, sides: dict[str, Differences], limits: _Limits) -> None:
        for name, diff in sides.items():
            small = diff.magnitude < limits.small_value
            self._dual.setdefault(name, ErrorTotals()).add(diff, ~small)
            self._count(f"small {name}", small & (diff.absolute > limits.small_error))

    def outcomes(self) -> dict[StandardName, Outcome]:
        """Returns the outcome of every standard, in the order of STANDARDS."""
        totals = self.totals
        exact = _outcome(not totals.mismatches, f"{totals.mismatches} of {totals.size} differ")
        if not is_float(self._type):
            skipped = Outcome(NOT_APPLICABLE, "integers are compared exactly")
            return {name: exact if name == "exact" else skipped for name in STANDARDS}
        skipped = Outcome(NOT_APPLICABLE, f"it has no limits for {self._type}")
        outcomes = dict.fromkeys(STANDARDS, skipped)
        outcomes["exact"] = exact
        outcomes["sample_isclose"] = self._sample_isclose()
        outcomes["msprobe_compare"] = self._fail_on_nonfinite(self._msprobe_compare())
        if self._type in _MSPROBE_FRACTIONS:
            outcomes["msprobe_api"] = self._fail_on_nonfinite(self._msprobe_api())
        if self._type in (*_MSPROBE_FRACTIONS, "float64"):
            outcomes["torch_npu"] = self._torch_npu()
        if limits := _LIMITS.get(self._type):
            outcomes["mixed_tolerance"] = self._fail_on_nonfinite(self._mixed_tolerance())
            outcomes["mere_mare"] = self._fail_on_nonfinite(self._mere_mare(limits))
            outcomes |= {
                name: self._dual_benchmark(max_ratios) for name, max_ratios in _DUAL_LEVELS.items()
            }
        return outcomes

    def _fail_on_nonfinite(self, outcome: Outcome) -> Outcome:
        """Turns an outcome into a failure if any NaN or Inf is mismatched.

        This is for the standards whose statistics such a value would make meaningless.
        """
        nonfinite = self.totals.nonfinite_mismatches
        return (
            _outcome(False, f"{nonfinite} with a mismatched NaN or Inf") if nonfinite else outcome
        )

    def _fraction(self, key: str) -> float:
        return self._counts[key] / self.totals.size

    def _mixed_tolerance(self) -> Outcome:
        missed, large = self._fraction("mixed_missed"), self._counts["mixed_large"]
        max_error = _MIXED_TOLERANCES[self._type].max_error
        return _outcome(
            missed <= 0.01 and not large,
            f"{missed:.3%} outside the tolerance (at most 1%); "
            f"{large} off by over {max_error:g} and 32 ULP (at most 0)",
        )

    def _mere_mare(self, limits: _Limits) -> Outcome:
        mere, mare = self.totals.mean(self.totals.sum_relative), self.totals.max_relative
        return _outcome(
            mere < limits.threshold and mare < 10 * limits.threshold,
            f"MERE {mere:.3g} (needs under {limits.threshold:.3g}); "
            f"MARE {mare:.3g} (needs under {10 * limits.threshold:.3g})",
        )

    def _dual_benchmark(self, max_ratios: tuple[float, ...]) -> Outcome:
        if not self._dual:
            return Outcome(NOT_APPLICABLE, "it needs a benchmark tensor")
        if nonfinite := self._counts["dual_nonfinite"]:
            return _outcome(
                False, f"{nonfinite} with a NaN or Inf that matches neither golden nor benchmark"
            )
        device, benchmark = (
            (side.max_relative, side.mean(side.sum_relative), side.rmse)
            for side in self._dual.values()
        )
        ratios = [*map(_ratio, device, benchmark)]
        ratios.append(self._counts["small device"] / max(self._counts["small benchmark"], 1))
        checks = list(zip(("MARE", "MERE", "RMSE", "small"), ratios, (*max_ratios, 2), strict=True))
        return _outcome(
            all(ratio <= limit for _, ratio, limit in checks),
            "; ".join(f"{name} x{ratio:.3g} (max {limit:g})" for name, ratio, limit in checks),
        )

    def _sample_isclose(self) -> Outcome:
        missed = self._fraction("sample")
        return _outcome(missed <= _SAMPLE_TOLERANCE, f"{missed:.3%} not close (at most 0.1%)")

    def _msprobe_compare(self) -> Outcome:
        cosine, error = self.totals.cosine, self.totals.max_absolute
        return _outcome(
            cosine >= 0.9 and error <= 1 and (cosine >= 0.99 or error <= 0.001),
            f"cosine {cosine:.6f} (needs {0.9 if error <= 0.001 else 0.99}); "
            f"max error {error:.3g} (at most 1)",
        )

    def _msprobe_api(self) -> Outcome:
        cosine, error = self.totals.cosine, self.totals.max_absolute
        if not cosine > 0.99:
            return _outcome(False, f"cosine {cosine:.6f} (needs over 0.99)")
        if error < 0.001:
            return _outcome(True, f"max error {error:.3g} (needs under 0.001)")
        met, texts = [], []
        for bound, needed in _MSPROBE_FRACTIONS[self._type]:
            fraction = self._fraction(f"below {bound}")
            met.append(fraction > needed)
            texts.append(f"{fraction:.3%} within {bound:g} relative (needs over {100 * needed:g}%)")
        warning = f"; warning: {texts[1]}" if met[0] and not met[1] else ""
        return _outcome(met[0], texts[0] + warning)

    def _torch_npu(self) -> Outcome:
        if nonfinite := self._counts["nan"]:
            return _outcome(False, f"{nonfinite} with NaN on one side only")
        if self._type == "bfloat16":
            missed = self._counts["torch_close"]
            return _outcome(not missed, f"{missed} not close within 0.05 (at most 0)")
        relative, absolute = self._fraction("torch_relative"), self._fraction("torch_absolute")
        return _outcome(
            min(relative, absolute) <= _TORCH_NPU_TOLERANCE,
            f"{relative:.3%} over 0.05 relative, {absolute:.3%} over 0.05 absolute "
            "(one must be at most 5%)",
        )


def choose_standard(
    requested: StandardName | None, outcomes: dict[StandardName, Outcome]
) -> StandardName:
    """Returns the standard that decides: the requested one, or the first default that applies."""
    usable = [name for name, outcome in outcomes.items() if outcome.verdict != NOT_APPLICABLE]
    if requested is None:
        return next(name for name in _DEFAULT_STANDARDS if name in usable)
    if requested not in usable:
        raise AscendError(
            f"standard is {requested!r}, but {outcomes[requested].reason}; use {one_of(usable)}."
        )
    return requested


def as_typed_array(x: object, argument: str, code_format: str | None = None) -> TypedArray:
    """Converts any array to a `TypedArray`. A uint8 array holds `code_format` codes, if given."""
    array = host_array(x, argument)
    if (
        array.dtype == np.float64
        and isinstance(x, list | tuple)
        and abs(array).max(initial=0) >= 2**53
    ):
        elements = np.asarray(x, object).flat
        if any(isinstance(value, int) and abs(value) > 2**53 for value in elements):
            raise AscendError(f"{argument} has integers that NumPy would round; give it a dtype.")
    name = dtype_name(array.dtype, f"The dtype of {argument}")
    if name == "uint8" and code_format is not None:
        name = code_format
        refuse_packed(array, name, argument)
    return TypedArray(array.view(storage_dtype(name)), name)


def chunks(*tensors: TypedArray) -> Iterator[list[TypedArray]]:
    """Yields matching chunks of tensors of one shape in C order, without copying whole tensors."""
    flat = [x.array.reshape(-1) if x.array.flags.c_contiguous else x.array.flat for x in tensors]
    for start in range(0, tensors[0].array.size, CHUNK):
        yield [
            TypedArray(run[start : start + CHUNK], x.type)
            for run, x in zip(flat, tensors, strict=True)
        ]


def differences(actual: TypedArray, golden: TypedArray) -> Differences:
    """Returns the errors between two chunks of equal length."""
    a, g = actual.values(), golden.values()
    finite = np.isfinite(a) & np.isfinite(g)
    nonfinite_mismatch = nan_mismatch = ~finite
    if not finite.all():
        nan_mismatch = np.isnan(a) != np.isnan(g)
        nonfinite_mismatch = ~finite & (a != g) & ~(np.isnan(a) & np.isnan(g))
        a, g = np.where(finite, a, 0.0), np.where(finite, g, 0.0)
    if is_float(actual.type) or is_float(golden.type):
        for side, values in ((actual, a), (golden, g)):
            if not is_float(side.type) and np.abs(values).max() >= 2**53:
                raise AscendError(
                    f"actual is {actual.type} and golden is {golden.type}, with integers too large "
                    "to compare as floats. Give both an integer dtype."
                )
        absolute = np.abs(a - g)
    else:
        absolute = _integer_distance(actual.array, golden.array)
    magnitude = np.abs(g)
    relative = absolute / (magnitude + _RELATIVE_FLOOR)
    spacing = ulp(magnitude, actual.type)
    return Differences(
        a, g, magnitude, absolute, relative, spacing, finite, nonfinite_mismatch, nan_mismatch
    )


def ulp_errors(actual: TypedArray, golden: TypedArray) -> np.ndarray:
    """Returns each element's error in ULP as float32, with Inf for a mismatched NaN or Inf."""
    errors = np.empty(actual.array.size, np.float32)
    limits = np.finfo(np.float32)
    with np.errstate(all="ignore"):
        for number, pair in enumerate(chunks(actual, golden)):
            diff = differences(*pair)
            # Clipped, so that float32 turns no error into 0 or Inf.
            size = np.clip(diff.absolute / diff.ulp, limits.tiny, limits.max)
            size = np.where(diff.absolute > 0, size, 0)
            errors[number * CHUNK : (number + 1) * CHUNK] = np.where(
                diff.nonfinite_mismatch, np.inf, size
            )
    return errors.reshape(actual.array.shape)


def inner_product(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the sum of `a * b`. It avoids BLAS, which would wake its threads for each chunk."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def refuse_bool(what: str) -> NoReturn:
    """Raises an error, so that `assert result` cannot pass regardless of the verdict."""
    raise AscendError(f'{what} is neither true nor false; test .verdict == "pass".')


def _outcome(passed: bool, reason: str) -> Outcome:
    return Outcome("pass" if passed else "fail", reason)


def _ratio(device: float, benchmark: float) -> float:
    if benchmark:
        return device / benchmark
    return math.inf if device else 0.0


def _integer_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns |a - b|, rounded once, for any two integer types. It is 0 only where a equals b."""
    halves = []
    for x in (a, b):
        wide = x if x.dtype == np.uint64 else x.astype(np.int64)
        halves.append(((wide >> 32).astype(np.float64), (wide & 0xFFFFFFFF).astype(np.float64)))
    (a_high, a_low), (b_high, b_low) = halves
    return np.abs((a_high - b_high) * 2.0**32 + (a_low - b_low))
