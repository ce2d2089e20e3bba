"""The vendor's accuracy standards, and torch_npu's tolerance.

Two tensors' differences, element by element, in float64 and a chunk at a time.

Sums and maxima of errors, gathered chunk by chunk.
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
    "mixed_tolerance_2026_07",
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
_DEFAULTS: tuple[StandardName, ...] = ("dual_benchmark_l1", "mixed_tolerance", "exact")


class _Tolerance(NamedTuple):
    rtol: float
    atol: float
    max_error: float


# The vendor's current table, and the one of 15 July 2026 that it replaced. The rule is the same.
_MIXED_TOLERANCES: dict[StandardName, dict[str, _Tolerance]] = {
    "mixed_tolerance": {
        "float16": _Tolerance(2**-10, 2**-10, 0.1),
        "bfloat16": _Tolerance(2**-7, 2**-7, 0.1),
        "float32": _Tolerance(2**-13, 2**-13, 0.01),
        "float8_e4m3fn": _Tolerance(2**-3, 2**-3, 1.0),
        "float8_e5m2": _Tolerance(2**-2, 2**-2, 1.0),
    },
    "mixed_tolerance_2026_07": {
        "float16": _Tolerance(2**-9, 2**-9, 0.1),
        "bfloat16": _Tolerance(2**-6, 2**-6, 1.0),
        "float32": _Tolerance(2**-10, 2**-16, 0.01),
        "float8_e4m3fn": _Tolerance(2**-2, 2**-4, 1.0),
        "float8_e5m2": _Tolerance(2**-1, 2**-3, 0.1),
    },
}


class _Limits(NamedTuple):
    threshold: float  # Of MERE, in mere_mare.
    small_value: float  # Below this, the dual benchmark counts the errors above small_error.
    small_error: float


_LIMITS = {
    "float16": _Limits(2**-10, 2**-11, 2**-16),
    "bfloat16": _Limits(2**-7, 2**-8, 2**-16),
    "float32": _Limits(2**-13, 2**-14, 2**-30),
    "float8_e4m3fn": _Limits(2**-3, 2**-4, 2**-6),
    "float8_e5m2": _Limits(2**-2, 2**-3, 2**-5),
}
# The most that the device's MARE, MERE and RMSE may be, as multiples of the benchmark's.
_DUAL_LEVELS: dict[StandardName, tuple[float, float, float]] = {
    "dual_benchmark_l0": (10, 2, 2),
    "dual_benchmark_l1": (5, 1.5, 1.5),
    "dual_benchmark_l2": (2, 1.2, 1.2),
}
# (relative error, share that must be below it): one for an error, one for a warning.
_MSPROBE_SHARES = {
    "float16": ((0.01, 0.99), (0.001, 0.999)),
    "bfloat16": ((0.01, 0.99), (0.001, 0.999)),
    "float32": ((0.001, 0.999), (0.0001, 0.9999)),
}
_SAMPLE_TOLERANCE = 1e-3
_TORCH_NPU_TOLERANCE = 0.05


def refuse_bool(what: str) -> NoReturn:
    """Stops `assert result` from passing whatever the verdict."""
    raise AscendError(f'{what} is neither true nor false; test .verdict == "pass".')


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one standard says.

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


def _outcome(passed: bool, reason: str) -> Outcome:
    return Outcome("pass" if passed else "fail", reason)


def _ratio(device: float, benchmark: float) -> float:
    return device / benchmark if benchmark else math.inf if device else 0.0


class Typed(NamedTuple):
    """An array and its element type, which tells HiFloat8 codes from uint8 integers."""

    array: np.ndarray
    type: str

    def values(self) -> np.ndarray:
        """The elements' values in float64."""
        return values_of(self.array, self.type)


@dataclasses.dataclass(frozen=True)
class Differences:
    """A flat run of elements. A pair with a NaN or Inf is set aside: it is 0 in every array here.

    Attributes:
        actual, golden: the values.
        magnitude: |golden|.
        absolute: |actual - golden|.
        relative: absolute / (magnitude + 1e-7), as the vendor defines it.
        ulp: the spacing of actual's type at golden.
        finite: where both values are finite.
        special_mismatch: where a NaN or Inf is not met by the same on the other side.
        nan_mismatch: where just one side is NaN.
    """

    actual: np.ndarray
    golden: np.ndarray
    magnitude: np.ndarray
    absolute: np.ndarray
    relative: np.ndarray
    ulp: np.ndarray
    finite: np.ndarray
    special_mismatch: np.ndarray
    nan_mismatch: np.ndarray

    def severity(self) -> np.ndarray:
        """The absolute error, with Inf for a NaN or Inf that does not match."""
        return np.where(self.special_mismatch, np.inf, self.absolute)


class Scorer:
    """Counts, chunk by chunk, what the standards ask about, then judges by each."""

    def __init__(self, actual_type: str, golden_type: str) -> None:
        self.totals = Totals()
        self._type = actual_type
        self._epsilon = float(np.finfo("f8" if golden_type == "float64" else "f4").eps)
        self._counts = collections.Counter[str]()
        self._dual: dict[str, Totals] = {}

    def add(self, actual: Typed, golden: Typed, benchmark: Typed | None = None) -> Differences:
        """Adds a chunk, and returns its differences."""
        part = differences(actual, golden)
        self.totals.add(part)
        if not is_float(self._type):
            return part
        error, magnitude, special = part.absolute, part.magnitude, part.special_mismatch

        def beyond(limit: np.ndarray | float) -> np.ndarray:
            return (error > limit) | special

        self._count("nan", part.nan_mismatch)
        self._count("sample", beyond(_SAMPLE_TOLERANCE + _SAMPLE_TOLERANCE * magnitude))
        tolerance = _TORCH_NPU_TOLERANCE
        if self._type == "bfloat16":
            self._count("torch_close", beyond(tolerance + tolerance * magnitude))
        else:
            floor = 6e-8 if self._type == "float16" else 1e-9
            larger = np.maximum(np.abs(part.actual), magnitude)
            self._count("torch_relative", beyond(tolerance * (larger + floor)))
            self._count("torch_absolute", beyond(tolerance))
        if self._type in _MSPROBE_SHARES:
            relative = error / np.where(magnitude == 0, self._epsilon, magnitude)
            for bound, _ in _MSPROBE_SHARES[self._type]:
                self._count(f"below {bound}", relative < bound)
        if limits := _LIMITS.get(self._type):
            over_32_ulp = error > 32 * part.ulp
            for name, table in _MIXED_TOLERANCES.items():
                rtol, atol, max_error = table[self._type]
                self._count(f"{name} missed", beyond(atol + rtol * magnitude))
                self._count(f"{name} gross", (error > max_error) & over_32_ulp)
            if benchmark is not None:
                other = differences(benchmark, golden)
                a, b = actual.values(), benchmark.values()
                shared = (a == b) | (np.isnan(a) & np.isnan(b))
                self._count("dual_special", special & ~shared)
                self._add_dual({"device": part, "benchmark": other}, limits)
        return part

    def _count(self, key: str, where: np.ndarray) -> None:
        self._counts[key] += int(np.count_nonzero(where))

    def _add_dual(self, sides: dict[str, Differences], limits: _Limits) -> None:
        for name, part in sides.items():
            small = part.magnitude < limits.small_value
            self._dual.setdefault(name, Totals()).add(part, ~small)
            self._count(f"small {name}", small & (part.absolute > limits.small_error))

    def outcomes(self) -> dict[StandardName, Outcome]:
        """Every standard's outcome, in the order of STANDARDS."""
        totals = self.totals
        exact = _outcome(not totals.mismatches, f"{totals.mismatches} of {totals.size} differ")
        if not is_float(self._type):
            skipped = Outcome(NOT_APPLICABLE, "integers are compared exactly")
            return {name: exact if name == "exact" else skipped for name in STANDARDS}
        skipped = Outcome(NOT_APPLICABLE, f"it has no limits for {self._type}")
        found = dict.fromkeys(STANDARDS, skipped)
        found["exact"] = exact
        found["sample_isclose"] = self._sample()
        found["msprobe_compare"] = self._strictly(self._msprobe_compare())
        if self._type in _MSPROBE_SHARES:
            found["msprobe_api"] = self._strictly(self._msprobe_api())
        if self._type in (*_MSPROBE_SHARES, "float64"):
            found["torch_npu"] = self._torch_npu()
        if limits := _LIMITS.get(self._type):
            for name in _MIXED_TOLERANCES:
                found[name] = self._strictly(self._mixed(name))
            found["mere_mare"] = self._strictly(self._mere_mare(limits))
            found |= {name: self._dual_benchmark(most) for name, most in _DUAL_LEVELS.items()}
        return found

    def _strictly(self, outcome: Outcome) -> Outcome:
        """For a standard whose figures a stray NaN or Inf would spoil."""
        strays = self.totals.special_mismatches
        return _outcome(False, f"{strays} with a mismatched NaN or Inf") if strays else outcome

    def _share(self, key: str) -> float:
        return self._counts[key] / self.totals.size

    def _mixed(self, name: StandardName) -> Outcome:
        missed, gross = self._share(f"{name} missed"), self._counts[f"{name} gross"]
        max_error = _MIXED_TOLERANCES[name][self._type].max_error
        return _outcome(
            missed <= 0.01 and not gross,
            f"{missed:.3%} miss (at most 1%); "
            f"{gross} off by over {max_error:g} and 32 ULP (none may be)",
        )

    def _mere_mare(self, limits: _Limits) -> Outcome:
        mere, mare = self.totals.mean(self.totals.sum_relative), self.totals.max_relative
        return _outcome(
            mere < limits.threshold and mare < 10 * limits.threshold,
            f"MERE {mere:.3g} (needs under {limits.threshold:.3g}); "
            f"MARE {mare:.3g} (needs under {10 * limits.threshold:.3g})",
        )

    def _dual_benchmark(self, most: tuple[float, ...]) -> Outcome:
        if not self._dual:
            return Outcome(NOT_APPLICABLE, "it needs a benchmark tensor")
        if strays := self._counts["dual_special"]:
            return _outcome(False, f"{strays} with a NaN or Inf unlike golden and benchmark")
        device, benchmark = (
            (side.max_relative, side.mean(side.sum_relative), side.rmse)
            for side in self._dual.values()
        )
        ratios = [*map(_ratio, device, benchmark)]
        ratios.append(self._counts["small device"] / max(self._counts["small benchmark"], 1))
        rows = list(zip(("MARE", "MERE", "RMSE", "small"), ratios, (*most, 2), strict=True))
        return _outcome(
            all(ratio <= limit for _, ratio, limit in rows),
            "; ".join(f"{name} x{ratio:.3g} (max {limit:g})" for name, ratio, limit in rows),
        )

    def _sample(self) -> Outcome:
        missed = self._share("sample")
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
        for bound, needed in _MSPROBE_SHARES[self._type]:
            share = self._share(f"below {bound}")
            met.append(share > needed)
            texts.append(f"{share:.3%} within {bound:g} relative (needs over {100 * needed:g}%)")
        warning = f"; warning: {texts[1]}" if met[0] and not met[1] else ""
        return _outcome(met[0], texts[0] + warning)

    def _torch_npu(self) -> Outcome:
        if strays := self._counts["nan"]:
            return _outcome(False, f"{strays} with NaN on one side only")
        if self._type == "bfloat16":
            missed = self._counts["torch_close"]
            return _outcome(not missed, f"{missed} not close within 0.05 (none may be)")
        relative, absolute = self._share("torch_relative"), self._share("torch_absolute")
        return _outcome(
            min(relative, absolute) <= _TORCH_NPU_TOLERANCE,
            f"{relative:.3%} miss 0.05 relative, {absolute:.3%} absolute (one at most 5%)",
        )


def choose_standard(
    asked: StandardName | None, outcomes: dict[StandardName, Outcome]
) -> StandardName:
    """The standard that decides: the one asked for, or else the best that applies."""
    usable = [name for name, outcome in outcomes.items() if outcome.verdict != NOT_APPLICABLE]
    if asked is None:
        return next(name for name in _DEFAULTS if name in usable)
    if asked not in usable:
        raise AscendError(
            f"standard is {asked!r}, but {outcomes[asked].reason}; use {one_of(usable)}."
        )
    return asked


CHUNK = 2**14  # Small enough for the temporaries to stay in cache.
_RELATIVE_FLOOR = 1e-7


def typed(x: object, argument: str, label: str | None = None) -> Typed:
    """Takes any array. `label` is the format of its codes, if it is uint8."""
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
    if name == "uint8" and label is not None:
        name = label
        refuse_packed(array, name, argument)
    return Typed(array.view(storage_dtype(name)), name)


def _integer_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b|, rounded once, for any two integer types. It is 0 only where they are equal."""
    halves = []
    for x in (a, b):
        wide = x if x.dtype == np.uint64 else x.astype(np.int64)
        halves.append(((wide >> 32).astype(np.float64), (wide & 0xFFFFFFFF).astype(np.float64)))
    (a_high, a_low), (b_high, b_low) = halves
    return np.abs((a_high - b_high) * 2.0**32 + (a_low - b_low))


def differences(actual: Typed, golden: Typed) -> Differences:
    """Compares two runs of equal length."""
    a, g = actual.values(), golden.values()
    finite = np.isfinite(a) & np.isfinite(g)
    special_mismatch = nan_mismatch = ~finite
    if not finite.all():
        nan_mismatch = np.isnan(a) != np.isnan(g)
        special_mismatch = ~finite & (a != g) & ~(np.isnan(a) & np.isnan(g))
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
        a, g, magnitude, absolute, relative, spacing, finite, special_mismatch, nan_mismatch
    )


def chunks(*tensors: Typed) -> Iterator[list[Typed]]:
    """Walks tensors of one shape together in C order, whatever their strides, without a copy."""
    flat = [x.array.reshape(-1) if x.array.flags.c_contiguous else x.array.flat for x in tensors]
    for start in range(0, tensors[0].array.size, CHUNK):
        yield [
            Typed(run[start : start + CHUNK], x.type) for run, x in zip(flat, tensors, strict=True)
        ]


def ulp_errors(actual: Typed, golden: Typed) -> np.ndarray:
    """Each element's error in ULP, as float32: Inf for a NaN or Inf that does not match."""
    errors = np.empty(actual.array.size, np.float32)
    limits = np.finfo(np.float32)
    with np.errstate(all="ignore"):
        for number, pair in enumerate(chunks(actual, golden)):
            part = differences(*pair)
            # Clipped, so that float32 turns no error into 0 or Inf.
            size = np.clip(part.absolute / part.ulp, limits.tiny, limits.max)
            size = np.where(part.absolute > 0, size, 0)
            errors[number * CHUNK : (number + 1) * CHUNK] = np.where(
                part.special_mismatch, np.inf, size
            )
    return errors.reshape(actual.array.shape)


_ZERO_NORM = 2.2e-16
_GROSS_SHARE = 0.25


@dataclasses.dataclass
class Totals:
    """Running totals. Errors count only where both values are finite."""

    size: int = 0
    measured: int = 0
    mismatches: int = 0
    special_mismatches: int = 0
    max_absolute: float = 0.0
    max_relative: float = 0.0
    max_ulp: float = 0.0
    # The largest error that is a gross share of its own golden, and more than a rounding.
    max_gross: float = 0.0
    sum_absolute: float = 0.0
    sum_relative: float = 0.0
    sum_ulp: float = 0.0
    sum_squares: float = 0.0
    dot: float = 0.0
    actual_squares: float = 0.0
    golden_squares: float = 0.0

    def add(self, part: Differences, where: np.ndarray | None = None) -> None:
        """Adds a chunk, or the elements of it that `where` selects."""
        if where is not None:
            part = Differences(*(array[where] for array in vars(part).values()))
        ulps = part.absolute / part.ulp
        special = int(np.count_nonzero(part.special_mismatch))
        self.size += part.finite.size
        self.measured += int(np.count_nonzero(part.finite))
        self.mismatches += int(np.count_nonzero(part.absolute > 0)) + special
        self.special_mismatches += special
        self.max_absolute = float(part.absolute.max(initial=self.max_absolute))
        self.max_relative = float(part.relative.max(initial=self.max_relative))
        self.max_ulp = float(ulps.max(initial=self.max_ulp))
        gross = (part.absolute > _GROSS_SHARE * part.magnitude) & (ulps > 0.5)
        self.max_gross = float(part.absolute[gross].max(initial=self.max_gross))
        self.sum_absolute += float(part.absolute.sum())
        self.sum_relative += float(part.relative.sum())
        self.sum_ulp += float(ulps.sum())
        self.sum_squares += inner_product(part.absolute, part.absolute)
        self.dot += inner_product(part.actual, part.golden)
        self.actual_squares += inner_product(part.actual, part.actual)
        self.golden_squares += inner_product(part.golden, part.golden)

    def mean(self, total: float) -> float:
        """A sum over the finite pairs, divided by their number; 0 if there are none."""
        return total / max(self.measured, 1)

    @property
    def rmse(self) -> float:
        """The root of the mean squared error."""
        return math.sqrt(self.mean(self.sum_squares))

    @property
    def has_gross_error(self) -> bool:
        """Whether an error is a gross share of its own golden, and of the golden's typical size."""
        return self.max_gross > _GROSS_SHARE * math.sqrt(self.mean(self.golden_squares))

    @property
    def cosine(self) -> float:
        """As msprobe has it: 1 if both sides are all but zero, NaN if only one is."""
        a, g = math.sqrt(self.actual_squares), math.sqrt(self.golden_squares)
        if self.mismatches == self.special_mismatches or max(a, g) <= _ZERO_NORM:
            return 1.0
        return math.nan if min(a, g) <= _ZERO_NORM else float(np.clip(self.dot / a / g, -1, 1))


def inner_product(a: np.ndarray, b: np.ndarray) -> float:
    """The sum of `a * b`. BLAS would wake its threads for every small chunk."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))
