"""The result of `compare`, as data and as text."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

from ascendjax._src.formats.table import is_float
from ascendjax._src.metrics.standards import NOT_APPLICABLE, Outcome, StandardName, refuse_bool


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
            standard was named, a gross error fails too.
        standard: the name of the standard that decided.
        standards: each standard's `.verdict` and `.reason`, by name.
        shape, actual_dtype, golden_dtype: what was compared.
        mismatches: the number of elements that differ at all.
        nonfinite_mismatches: those of them with a NaN or Inf on either side.
        has_gross_error: whether an error, beyond a correct rounding, is above a quarter of both
            its own golden value and the golden's root mean square.
        max_abs_error, mean_abs_error, rmse: of |actual - golden|.
        max_rel_error, mean_rel_error: of that over |golden| + 1e-7; the vendor's MARE and MERE.
        max_ulp_error, mean_ulp_error: of that over the spacing of actual's type at golden.
        cosine: of the angle between the two; NaN if only one is all zero.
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
        """The fields, fit for strict JSON: NaN and Inf become "nan", "inf" and "-inf"."""
        return jsonable(self)

    def __str__(self) -> str:
        lines = [
            f"{self.verdict} ({self.standard}): {self.mismatches} of {math.prod(self.shape)} "
            f"elements differ; {self.actual_dtype} against {self.golden_dtype}, shape {self.shape}"
        ]
        if self.nonfinite_mismatches:
            lines.append(
                f"{self.nonfinite_mismatches} of them by a NaN or Inf, which always fails; "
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
        lines += [*_table(errors), f"cosine {self.cosine:.8f}, RMSE {self.rmse:.4g}"]
        lines += _table([("standard", "verdict", "figures (limits)"), *outcomes])
        if worst:
            lines += _table([("worst", "actual", "golden", "absolute", "relative", "ULP"), *worst])
        return "\n".join(lines)

    def _integer_lines(self) -> list[str]:
        if not self.mismatches:
            return []
        rows = [("index", "repeat", "block", "lane", "actual", "golden")]
        for x in self.worst:
            actual, golden = _with_bits(x.actual, self.actual_dtype), x.golden
            place = (str(list(x.index)), str(x.repeat), str(x.block), str(x.lane))
            rows.append((*place, actual, _with_bits(golden, self.golden_dtype)))
        lines = [f"lanes with a mismatch: {_runs(self.lanes)}", *_table(rows)]
        if hidden := self.mismatches - len(self.worst):
            lines.append(f"and {hidden} more; set worst to {self.mismatches} to list them all")
        return lines


def _with_bits(value: int | float, type_name: str) -> str:
    if "int" not in type_name:
        return str(value)
    bits = int(type_name.rpartition("int")[2])
    return f"{value} (0x{int(value) % 2**bits:0{bits // 4}x})"


def _runs(numbers: Sequence[int]) -> str:
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """A blank line, then the rows in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]


def jsonable(value: object) -> Any:
    """Turns dataclasses, mappings and tuples into what strict JSON can hold."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
