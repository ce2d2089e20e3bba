"""The result of `verify`, as data and as text.

`Report`, `Finding` and `Element` are public. `ErrorSize` collects the error statistics and the
worst elements, chunk by chunk.
"""

import dataclasses
import math
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import numpy as np

from ascendjax import __version__
from ascendjax._src.errors import one_of
from ascendjax._src.metrics.compare import jsonable
from ascendjax._src.metrics.standards import inner_product, refuse_bool
from ascendjax._src.verification.intervals import USUAL_SUMS

QuantizerKind = Literal["maximum", "scale_rule", "zero_point"]
VectorKind = Literal["mask", "count", "stride", "offset", "scalar", "instruction"]
Verdict = Literal["pass", "suspect", "fail"]
FindingKind = Literal[
    "uniform_factor",
    "rank_factor",
    "k_block_factor",
    "k_element",
    "bias",
    "shard_order",
    "scale_layout",
    "format",
    "arithmetic",
    "region",
    "unwritten",
    "output_layout",
    "operand_layout",
    "operand_rank",
    "line_factor",
    "rounding",
    "elementwise",
    "unexplained",
]

_TIES_SHOWN, _ELEMENTS_SHOWN = 3, 3

_WORST_KEPT = 5
# A larger distance says nothing about roundings, and near zero it has no useful limit.
_MAX_ULPS_SHOWN = 100


@dataclasses.dataclass(frozen=True)
class Finding:
    """A cause with which the output verifies, in the place that it names.

    A field that does not apply is None.

    Attributes:
        kind: one of the kinds in `docs/diagnosis.md`, `docs/verifying-quantizers.md` or
            `docs/vector-unit.md`.
        message: the cause and what to check, in words.
        rank: the rank at fault; None also where it is every rank.
        k_block: the block of that rank's k, counted in scale blocks or else in 128s.
        factor: how many times the part counts: 0 if it is dropped.
        factor_range: the factors that a sample of the output allows, where one was fitted.
        k_range, rows, columns: the `(start, stop)` to which the fault is confined, along k and in
            the whole `(m, n)` sum.
        tie: whether it explains the same elements as the finding before it, and not others.

    Examples:
        >>> x1, x2 = np.ones((2, 2, 8), np.float32), np.ones((2, 8, 1), np.float32)
        >>> finding = aj.verify(np.float32([[8], [8]]), x1, x2, target=None).findings[0]
        >>> finding.kind, finding.factor
        ('uniform_factor', 0.5)
    """

    kind: FindingKind | QuantizerKind | VectorKind
    message: str
    rank: int | None = None
    k_block: int | None = None
    factor: float | None = None
    factor_range: tuple[float, float] | None = None
    k_range: tuple[int, int] | None = None
    rows: tuple[int, int] | None = None
    columns: tuple[int, int] | None = None
    tie: bool = False


@dataclasses.dataclass(frozen=True)
class Element:
    """One element of an output, beside the values that would pass.

    Attributes:
        index: its (row, column) in the whole sum.
        actual: its value.
        low, high: its interval. Where several rank sums are legal, the nearest of theirs.
        ulps: its distance from that interval, in units in the last place of the output dtype there.
            It is 0 inside, and Inf for a NaN or Inf that does not belong.
    """

    index: tuple[int, ...]
    actual: float
    low: float
    high: float
    ulps: float

    def __str__(self) -> str:
        return f"{self.index}: {self._comparison()}"

    def _comparison(self) -> str:
        """Returns "expected X, got Y". It uses all of float32's digits only if it needs them."""
        numbers = self.low, self.high, self.actual
        digits = 6 if len({f"{x:.6g}" for x in numbers}) == len(set(numbers)) else 9
        is_whole = all(abs(x) <= 2**32 and x == int(x) for x in numbers)
        low, high, actual = (f"{x:.{10 if is_whole else digits}g}" for x in numbers)
        distance = f" ({self.ulps:.3g} ulp away)" if 0 < self.ulps <= _MAX_ULPS_SHOWN else ""
        return f"expected {low if low == high else f'{low} to {high}'}, got {actual}{distance}"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Report:
    """A verdict on a device's output, and its causes.

    Attributes:
        verdict: "pass", "suspect" or "fail". An output is also suspect, with no element at fault,
            if more than half of the elements that can be nonzero are `undecided`.
        findings: best first, and empty if no element is at fault. Those marked `tie` are
            alternatives.
        more_ties: whether further causes might tie, which were too many to check.
        elements, failing, suspect: how many were judged, and how many have each status.
        undecided: how many have an interval too wide to tell anything: it is open on a side, or
            it holds zero and is wider than a tenth of the output's median magnitude.
        ignored_rows: how many rows lie past the last group of experts, and were not judged.
        first: the (row, column) in the whole sum of the first element with the worst status.
        status_map: uint8 `(rows, n)` for the judged rows: 0 pass, 1 suspect, 2 fail.
        rank_sums: the usual rank sums that fit every element, as "order/accumulate", whether or
            not the target allows them.
        rank: the rank whose shard alone was judged, or None.
        ranks, operator, scheme, output_dtype, target, comm_mode, allowed: the computation that the
            output was compared with. `allowed` describes the legal rank sums, and is empty where
            nothing is summed.
        operands: the "dtype" and "shape" of each array of the call, by its argument's name.
        rows_per_rank: the height of each rank's result, or None if the rows belong to no one rank.
            The text counts rows within their rank; the fields count them in the whole output.
        worst: the five wrong elements with the largest absolute errors, NaN and Inf first. In a
            pass, the five that are furthest from the golden.
        non_finite: how many elements are NaN or Inf, in the output or in the golden.
        max_abs_error, relative_error, cosine: against the golden, which is computed in float64 and
            never rounded, over the elements where both are finite. `relative_error` is the norm of
            the errors over that of the golden. All three are NaN if no such element exists.

    Examples:
        >>> x1, x2 = np.ones((2, 2, 8), np.float32), np.ones((2, 8, 1), np.float32)
        >>> report = aj.verify(np.float32([[16], [17]]), x1, x2, target=None)
        >>> report.verdict, report.failing, report.first
        ('fail', 1, (1, 0))
    """

    verdict: Verdict
    findings: tuple[Finding, ...]
    more_ties: bool
    elements: int
    failing: int
    suspect: int
    undecided: int
    first: tuple[int, int] | None
    status_map: np.ndarray
    rank_sums: tuple[str, ...]
    rank: int | None
    ranks: int
    operator: str
    scheme: str
    output_dtype: str
    target: str | None
    comm_mode: str | None
    allowed: str
    ignored_rows: int = 0
    worst: tuple[Element, ...] = ()
    max_abs_error: float = 0.0
    relative_error: float = 0.0
    cosine: float = 1.0
    non_finite: int = 0
    operands: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    rows_per_rank: int | None = None

    def __bool__(self) -> NoReturn:
        refuse_bool("A report")

    def to_dict(self) -> dict[str, Any]:
        """The version of ascendjax, and every field but `status_map`, fit for strict JSON."""
        fields = {name: x for name, x in vars(self).items() if name != "status_map"}
        return jsonable({"version": __version__, **fields})

    def __repr__(self) -> str:
        return f"<Report {self._headline()}>"

    def __str__(self) -> str:
        # The report on another kind of output overrides some of these parts, and `_place`.
        lines = [
            self._headline(),
            *self._finding_lines(),
            *self._note_lines(),
            *self._worst_lines(),
            *self._error_lines(),
            *self._call_lines(),
        ]
        return "\n".join(
            textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False)
            for line in lines
        )

    def _finding_lines(self) -> list[str]:
        groups: list[list[Finding]] = []
        for finding in self.findings:
            if not (finding.tie and groups):
                groups.append([])
            groups[-1].append(finding)
        lines = []
        for ties in groups:
            if len(ties) > 1:
                lines.append(f"{len(ties)} causes fit, and the data cannot tell them apart:")
            lines += [f"{x.kind}: {x.message}" for x in ties[:_TIES_SHOWN]]
            if len(ties) > _TIES_SHOWN:
                lines.append(f"and {len(ties) - _TIES_SHOWN} more, in the findings")
        if self.more_ties:
            lines.append("Other causes may fit too. Test with random inputs to tell them apart.")
        return lines

    def _note_lines(self) -> list[str]:
        lines = []
        if self.undecided:
            lines.append(
                f"{self.undecided} of {self.elements} elements are undecided: their intervals are "
                "so wide that zero, or an overflow, would pass"
            )
        if self.verdict == "suspect" and self.first is None:
            lines.append(
                "Use a shorter k, small integers (whose sums are exact), values that neither "
                "cancel, overflow nor print as zero, or more accumulator_bits if you lowered them."
            )
        if 0 < len(self.rank_sums) < len(USUAL_SUMS):
            lines.append(f"rank sums that fit every element: {format_rank_sums(self.rank_sums)}")
        return lines

    def _worst_lines(self) -> list[str]:
        wrong = [x for x in self.worst[:_ELEMENTS_SHOWN] if x.ulps]
        lines = [f"  {self._place(x.index)}: {x._comparison()}" for x in wrong]
        return ["worst elements:", *lines] if lines else []

    def _error_lines(self) -> list[str]:
        if math.isnan(self.max_abs_error):
            return ["errors: not measured, because every element or its golden is NaN or Inf"]
        left_out = f" (without {self.non_finite} NaN or Inf)" if self.non_finite else ""
        return [
            f"against the float64 golden{left_out}: largest error {self.max_abs_error:.3g}, "
            f"relative error {self.relative_error:.3g}, cosine {self.cosine:.6f}"
        ]

    def _call_lines(self) -> list[str]:
        chip = self.target or "the published formulas"
        if self.comm_mode:
            chip += f" ({self.comm_mode})"
        call = f"checked as {self.operator} for {chip}: {self.scheme} scheme"
        if self.allowed:
            noun = "ranks" if self.ranks > 1 else "rank"
            call += f", {self.ranks} {noun}, sum {self.allowed}"
        arrays = (f"{name} {x['dtype']}{list(x['shape'])}" for name, x in self.operands.items())
        return [call, f"arrays: {', '.join(x.replace(', ', ',') for x in arrays)}"]

    def _place(self, index: tuple[int, ...]) -> str:
        return format_place(index, self.rows_per_rank)

    def _headline(self) -> str:
        elements = f"{self.elements} elements"
        if self.rank is not None:
            elements += f" of rank {self.rank}"
        if self.first is not None:
            found = (
                f"of {elements}, {self.failing} fail and {self.suspect} are suspect; "
                f"the first is at {self._place(self.first)}"
            )
        elif self.verdict == "pass":
            found = f"all {elements} verify"
        else:
            found = f"none of {elements} fails, but that does not show that the output is right"
        if self.ignored_rows:
            rows = f"{self.ignored_rows} of {len(self.status_map)} rows"
            found += f"; ignored {rows}, which lie past the last group"
        return f"{self.verdict}: {found}"


def describe_array(dtype: object, shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns an entry of `Report.operands`."""
    return {"dtype": str(dtype), "shape": shape}


def is_mostly_undecided(undecided: int, nonzero: int) -> bool:
    """Whether over half of the elements that may be nonzero are undecided."""
    return 2 * undecided > nonzero


def format_place(index: tuple[int, ...], rows_per_rank: int | None) -> str:
    """Names an element of the whole output. Its row is counted within its rank, if it has one."""
    row, column = index
    if rows_per_rank is None:
        return f"row {row}, column {column}"
    return f"rank {row // rows_per_rank}, row {row % rows_per_rank}, column {column}"


def format_rank_sums(names: tuple[str, ...]) -> str:
    """Lists rank sums, with one entry for all the orders in float32."""
    wide = [str(rank_sum) for rank_sum in USUAL_SUMS if rank_sum.accumulate == "float32"]
    if set(wide) <= set(names):
        names = ("float32 in every usual order", *(x for x in names if x not in wide))
    return one_of(names)


@dataclasses.dataclass
class ErrorSize:
    """Running error statistics. They skip each pair of values that contains a NaN or Inf."""

    largest: float = math.nan
    non_finite: int = 0
    error_squares: float = 0.0
    actual_squares: float = 0.0
    golden_squares: float = 0.0
    dot: float = 0.0
    # The largest error of the values that were added last.
    _latest: float = 0.0
    # Pairs of a sort key and an element. The key is the element's `_severity`, and its error.
    _worst: list[tuple[tuple[int, float], Element]] = dataclasses.field(default_factory=list)

    def add(self, actual: np.ndarray, golden: np.ndarray) -> np.ndarray:
        """Adds these values to the statistics, and returns their absolute errors."""
        actual = actual.astype(np.float64)
        errors = np.abs(actual - golden)
        count = errors.size
        if not np.isfinite(errors.max(initial=0)):
            finite = np.isfinite(errors)
            actual, golden, errors = (np.where(finite, x, 0) for x in (actual, golden, errors))
            count = int(np.count_nonzero(finite))
        self.non_finite += errors.size - count
        self._latest = float(errors.max(initial=0))
        if count:
            self.largest = float(np.fmax(self.largest, self._latest))
        self.error_squares += inner_product(errors, errors)
        self.actual_squares += inner_product(actual, actual)
        self.golden_squares += inner_product(golden, golden)
        self.dot += inner_product(actual, golden)
        return errors

    @property
    def least_ulps(self) -> float:
        """How far from its interval one of the latest values must be to be among the worst."""
        is_full = len(self._worst) == _WORST_KEPT
        return math.inf if is_full and self._worst[-1][0] >= (1, self._latest) else 0.0

    def worst_candidates(self, ulps: np.ndarray | None, errors: np.ndarray) -> np.ndarray:
        """Returns the flat positions that may be among the worst. `ulps` is None if all are 0."""
        least = self._worst[-1][0] if len(self._worst) == _WORST_KEPT else (0, -1.0)
        if ulps is None:
            chosen = np.flatnonzero(errors > (math.inf if least[0] else least[1]))
            return chosen[np.argsort(-errors.flat[chosen], kind="stable")[:_WORST_KEPT]]
        chosen = np.flatnonzero((ulps > 0) & (ulps >= self.least_ulps))
        order = np.lexsort((-errors.flat[chosen], -_severity(ulps.flat[chosen])))
        return chosen[order[:_WORST_KEPT]]

    def keep(self, element: Element, error: float) -> None:
        """Remembers an element while it is among the worst."""
        self._worst.append(((int(_severity(np.array(element.ulps))), error), element))
        self._worst.sort(key=lambda pair: pair[0], reverse=True)
        del self._worst[_WORST_KEPT:]

    @property
    def worst(self) -> tuple[Element, ...]:
        """The worst elements, in order. If any is outside its interval, only such are listed."""
        elements = tuple(element for _, element in self._worst)
        return tuple(x for x in elements if x.ulps) or elements

    @property
    def relative(self) -> float:
        """The norm of the errors over that of the golden."""
        if math.isnan(self.largest):
            return math.nan
        if not self.golden_squares:
            return math.inf if self.error_squares else 0.0
        return math.sqrt(self.error_squares / self.golden_squares)

    @property
    def cosine(self) -> float:
        """1 if nothing differs, and otherwise NaN if a side is all zeros."""
        norms = math.sqrt(self.actual_squares) * math.sqrt(self.golden_squares)
        if not self.error_squares and not math.isnan(self.largest):
            return 1.0
        return max(min(self.dot / norms, 1.0), -1.0) if norms else math.nan


def _severity(ulps: np.ndarray) -> np.ndarray:
    """Returns 0 inside the interval, 1 outside it, and 2 for a NaN or Inf that does not belong."""
    return (ulps > 0).astype(int) + np.isinf(ulps)
