"""Runs the diagnosis, and turns the causes that it finds into findings.

`diagnose` searches for up to three causes, one after another. If no single cause fits, two faults
may affect the same elements. The second half of this file then looks for a first fault that is
visible despite the other: reordered rows, or a term that counts a whole number of times. It assumes
that fault, and searches again.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import CallData, index_range, single_holder
from ascendjax._src.diagnosis.evidence import Evidence, Family, marked_grid, spread_sample
from ascendjax._src.diagnosis.faults import (
    added_terms,
    miscounted,
    misread,
    misused,
    moved,
    output,
    rounding,
)
from ascendjax._src.diagnosis.faults.moved import row_cause
from ascendjax._src.diagnosis.screening import unrounded_partials
from ascendjax._src.diagnosis.search import MIN_ELEMENTS, Budget, Claim, Explanation, Search
from ascendjax._src.diagnosis.unexplained import looks_unwritten, remaining_findings
from ascendjax._src.diagnosis.wording import (
    format_count,
    format_indices,
    format_range,
    format_rows,
)
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.report import Finding, FindingKind

# The search stops at the first cause that explains everything with no fitted number. So if two
# families can describe the same fault, the one with the simpler description comes first.
_FAMILIES: tuple[Family, ...] = (
    rounding.other_arithmetic,
    added_terms.misplaced_terms,
    miscounted.wrong_factors,
    miscounted.miscounted_ranks,
    output.known_functions,
    moved.moved_rows_or_columns,
    moved.wrong_shards,
    output.wrong_output_formats,
    misused.wrong_input_formats,
    misread.wrong_entries,
    misused.misapplied_inputs,
    moved.moved_values,
    misread.wrong_indices,
    miscounted.miscounted_k_indices,
    misread.shifted_reads,
    misused.wrong_scale_spans,
    moved.uncleared_accumulators,
    misused.reads_past_k,
    rounding.wrong_roundings,
    rounding.narrow_accumulators,
)
# This family finds the kind of a fault, but not its exact rule.
_FALLBACKS: tuple[Family, ...] = (added_terms.row_or_column_errors,)
# With uniform inputs, or only a few suspect elements, the other families could fit by chance.
_FAMILIES_IF_INCONCLUSIVE = (
    rounding.other_arithmetic,
    added_terms.misplaced_terms,
    miscounted.wrong_factors,
    misused.wrong_input_formats,
)
_MAX_CAUSES = 3

# The tile widths for which the first or the last tile of k may be miscounted.
_TILE_WIDTHS = (16, 32, 64, 128, 256)
# Rows are matched on this many columns, and in batches of this many rows.
_MATCHED_COLUMNS, _ROWS_AT_ONCE = 128, 512
# The cosine above which a row is considered a damaged copy of another.
_MIN_COSINE = 0.5
# The largest standard error with which a term's fitted count is trusted.
_MAX_COUNT_ERROR = 0.12


class _SumTerm(NamedTuple):
    """A term of the sum that may count the wrong number of times.

    Attributes:
        kind, rank, k_range: as in `Finding`.
        name: the term in words.
        arrays: the arguments to multiply in order to multiply the term.
    """

    kind: FindingKind
    name: str
    arrays: tuple[str, ...]
    rank: int | None = None
    k_range: tuple[int, int] | None = None

    def with_count(self, count: float, call_data: CallData) -> CallData:
        """Returns the call in which this term counts `count` times."""
        depth = call_data.plan.k if self.k_range else 1
        ranks = slice(None) if self.rank is None else self.rank
        k = slice(*self.k_range) if self.k_range else slice(None)
        counts = np.ones((call_data.hypothesis.ranks, 1, depth), np.float32)
        counts[ranks, :, k] = count
        return call_data.with_multipliers(dict.fromkeys(self.arrays, counts))


@np.errstate(all="ignore")
def diagnose(evidence: Evidence) -> tuple[tuple[Finding, ...], bool]:
    """Returns the findings, and whether the budget left possible ties unchecked."""
    if evidence.call_data.plan.has_integer_pipeline:  # The families do not model these kernels.
        return tuple(remaining_findings(evidence, is_first=True)), False
    budget, findings = Budget(evidence), []
    if evidence.all_wrong_are_blank and looks_unwritten(evidence):
        return _unwritten_findings(evidence, budget), False
    for attempt in range(_MAX_CAUSES):
        found = _best_causes(evidence, budget)
        if not found and (narrowed := evidence.narrowed()):  # There may be two faults.
            evidence = narrowed
            found = _best_causes(evidence, budget)
        if not found and attempt == 0:
            overlapping = _two_overlapping_faults(evidence, budget)
            if overlapping:
                first, evidence, found = overlapping
                findings.append(first)
        if not found:
            break
        findings += [
            _make_finding(evidence, x, x is not found[0], is_first=attempt == 0) for x in found
        ]
        if found[0].grid is not evidence.whole:  # The rest of the output was not checked.
            return tuple(findings), budget.exceeded
        evidence = evidence.without(_accounted_for(evidence, found[0].claim))
        if budget.full_checks <= 0 or attempt == _MAX_CAUSES - 1:
            break
        if np.count_nonzero(evidence.wrong) < MIN_ELEMENTS or evidence.all_wrong_are_blank:
            break
        if evidence.fit_grid.of(evidence.must_explain).mean() < 0.5:
            break  # The remaining errors are isolated outliers.
    if evidence.wrong.any():
        findings += remaining_findings(evidence, is_first=not findings)
    return tuple(findings), budget.exceeded


def _best_causes(evidence: Evidence, budget: Budget) -> list[Explanation]:
    if evidence.is_inconclusive:
        return Search(evidence, budget).best(_FAMILIES_IF_INCONCLUSIVE, ())
    return Search(evidence, budget).best(_FAMILIES, _FALLBACKS)


def _accounted_for(evidence: Evidence, claim: Claim) -> np.ndarray:
    """Marks the elements that need no further finding.

    A cause that fits only with extra roundings misses a few elements by chance. Those are no sign
    of a second fault, unless they are blank, fill a tile, or have much larger errors than the rest.
    """
    if not claim.is_loose:
        return claim.explained_mask
    explained = claim.explained_mask & evidence.must_explain
    errors = np.abs(evidence.floats - evidence.golden)
    missed = evidence.must_explain & ~explained & (errors <= 2 * errors[explained].max())
    missed &= explained.any(axis=0) & explained.any(axis=1, keepdims=True)
    count = np.count_nonzero(missed)
    is_tile = count >= MIN_ELEMENTS and 2 * count > marked_grid(missed).of(missed).size
    return claim.explained_mask if is_tile else claim.explained_mask | missed


def _two_overlapping_faults(
    evidence: Evidence, budget: Budget
) -> tuple[Finding, Evidence, list[Explanation]] | None:
    """Returns a first fault, the evidence that assumes it, and the causes of what is left."""
    if evidence.is_inconclusive:
        return None
    for finding, rest in itertools.islice(_first_faults(evidence), 2 if budget.is_small else 1):
        found = Search(rest, budget).best(_FAMILIES, ()) if rest.wrong.any() else []
        if found and found[0].claim.share > 0.99:
            message = (
                f"{finding.message}. This is one of two faults; the next finding is the other."
            )
            return dataclasses.replace(finding, message=message), rest, found
    return None


def _unwritten_findings(evidence: Evidence, budget: Budget) -> tuple[Finding, ...]:
    """Reports blank tiles. NaN may also come from a wrong format, and Inf from an overflow."""
    plain = remaining_findings(evidence, is_first=True)
    is_nan = np.isnan(evidence.floats).all()
    families: list[Family] = []
    if is_nan:
        families = [misused.byte_formats]
    elif np.isinf(evidence.floats[evidence.wrong]).all():
        families = [rounding.overflow, rounding.range_limits]
    found = Search(evidence, budget).best(families, [])
    causes = [_make_finding(evidence, x, tie=x is not found[0]) for x in found]
    # Test buffers are often filled with NaN before a run, but not with Inf.
    if found and not is_nan:
        return tuple(causes)
    return *causes, *(dataclasses.replace(x, tie=bool(found)) for x in plain)


def _make_finding(
    evidence: Evidence, found: Explanation, tie: bool, is_first: bool = True
) -> Finding:
    """Adds to a cause's description where it holds, and how many elements it explains."""
    (cause, grid, claim), call_data = found, evidence.call_data
    rows = evidence.top + (grid.rows if claim.rows is None else grid.rows[claim.rows])
    columns = grid.columns if claim.columns is None else grid.columns[claim.columns]
    places = []
    if claim.rows is not None:
        places.append(format_rows(call_data, rows))
    if claim.columns is not None:
        places.append(format_indices("column", columns))
    where = ""
    if places:
        region = "some tiles of output" if claim.is_patchy else "output"
        where = f", only in {region} {', '.join(places)}"
    left = np.count_nonzero(grid.of(evidence.wrong) & ~claim.explained_mask)
    which = "all elements"
    if claim.exceptions:
        which = f"all but {format_count(claim.exceptions, 'element')}"
    if grid is not evidence.whole:
        which += f" of a sample of {len(grid.rows)} rows and {len(grid.columns)} columns"
    elif places and (left > claim.exceptions or not is_first):
        which += " there"
    leeway = ", if about three extra roundings are allowed" if claim.is_loose else ""
    rank = cause.rank
    if rank is None and (claim.rows is not None or not call_data.plan.operator.sums_ranks):
        wrong_rows = grid.rows[(grid.of(evidence.wrong) & claim.explained_mask).any(axis=1)]
        rank = single_holder(call_data, evidence.top + wrong_rows)
    return Finding(
        cause.kind,
        f"{cause.description}{where}; this explains {which}{leeway}. {cause.advice}.",
        rank,
        cause.k_block,
        cause.factor,
        cause.factor_range,
        cause.k_range,
        None if claim.rows is None else index_range(rows),
        None if claim.columns is None else index_range(columns),
        tie,
    )


def _terms(evidence: Evidence) -> Iterator[_SumTerm]:
    """Yields the bias, the residual, each rank's partial, and the first and last tiles of k."""
    call_data, k = evidence.call_data, evidence.call_data.plan.k
    added = tuple(name for name in ("bias", "residual") if name in call_data.arrays)
    for name in added:
        yield _SumTerm("bias", f"the {name}", (name,))
    if call_data.hypothesis.ranks > 1:
        for rank in range(call_data.hypothesis.ranks):
            yield _SumTerm("rank_factor", f"rank {rank}", ("x1", *added), rank)
    ends = [(0, x) for x in _TILE_WIDTHS] + [((k - 1) // x * x, k) for x in _TILE_WIDTHS]
    for start, stop in dict.fromkeys(x for x in ends if 0 < x[1] - x[0] < k):
        description = f"a range of k ({format_range('index', start, stop)})"
        yield _SumTerm("k_block_factor", description, ("x1",), k_range=(start, stop))


def _first_faults(evidence: Evidence) -> Iterator[tuple[Finding, Evidence]]:
    """Yields each likely first fault, and the evidence that assumes it. Each costs a verdict."""
    if (sources := _row_sources(evidence)) is not None:
        moved = np.flatnonzero(sources != evidence.whole.rows)
        cause = row_cause(evidence.call_data, evidence.top + moved, evidence.top + sources[moved])
        in_place = evidence.values[np.argsort(sources)]
        yield (
            Finding(cause.kind, cause.description),
            _judge_again(evidence, evidence.call_data, in_place),
        )
    # A term's count is the same all over the output, so it makes most elements wrong.
    if np.count_nonzero(evidence.wrong) > evidence.wrong.size / 2:
        for finding, term, count in _miscounted_terms(evidence):
            yield (
                finding,
                _judge_again(evidence, term.with_count(count, evidence.call_data), evidence.values),
            )


def _row_sources(evidence: Evidence) -> np.ndarray | None:
    """Matches each row to the most similar correct row. Returns None unless rows are permuted."""
    columns = spread_sample(evidence.whole.columns, _MATCHED_COLUMNS)
    actual, correct = (finite_part(x[:, columns]) for x in (evidence.floats, evidence.golden))
    actual, correct = (
        finite_part(x / np.linalg.norm(x, axis=1, keepdims=True)) for x in (actual, correct)
    )
    if (
        evidence.call_data.piece_numbers.min() < 0
        or np.mean((actual * correct).sum(axis=1) > _MIN_COSINE) > 0.9
    ):
        return None
    if evidence.call_data.plan.operator.scatters:
        size = len(actual)
    else:
        size = evidence.call_data.plan.output_rows
    sources = []
    for top in range(0, len(actual), size):  # Rows move only within one rank's result.
        for some in np.array_split(actual[top : top + size], -(-size // _ROWS_AT_ONCE)):
            cosines = some @ correct[top : top + size].T
            if cosines.max(axis=1).min() < _MIN_COSINE:
                return None
            sources += (top + cosines.argmax(axis=1)).tolist()
    is_permutation = sorted(sources) == list(range(len(actual))) != sources
    return np.array(sources) if is_permutation else None


def _miscounted_terms(evidence: Evidence) -> list[tuple[Finding, _SumTerm, float]]:
    """Returns the terms with a wrong whole count. The one that explains the most is first."""
    sample, found = evidence.fit_sample, []
    total, residual = sample.partials.sum(axis=0), sample.residual * sample.usable
    correct, actual = (finite_part(x) * sample.usable for x in (total, sample.output.values))
    if (correct * actual).sum() < _MIN_COSINE / 2 * np.linalg.norm(correct) * np.linalg.norm(
        actual
    ):
        return []  # The output is unrelated to the sum, so every term would seem to be missing.
    for term in _terms(evidence):
        # This fit is unweighted: the weights depend on the wrong values, and would bias it.
        without = term.with_count(0, evidence.call_data).crop(sample.crop.rows, sample.crop.columns)
        contribution = finite_part(total - unrounded_partials(without.hypothesis).sum(axis=0))
        norm = (contribution**2 * sample.usable).sum()
        excess = (contribution * residual).sum() / norm
        error = np.sqrt(((residual - excess * contribution) ** 2).mean() / norm)
        if error < _MAX_COUNT_ERROR and abs(excess - np.rint(excess)) < 0.3 < abs(excess):
            count = 1.0 + round(excess)
            verb = f"is counted {count:g} times" if count else "is missing"
            message = f"{term.name} {verb}"
            finding = Finding(term.kind, message, term.rank, factor=count, k_range=term.k_range)
            found.append((excess**2 * norm, (finding, term, count)))
    return [fault for _, fault in sorted(found, key=lambda pair: -pair[0])]


def _judge_again(evidence: Evidence, call_data: CallData, values: np.ndarray) -> Evidence:
    """Returns the evidence for `values` as the output of this call."""
    found = np.zeros((2, *values.shape), np.float32)
    output = evidence.output(evidence.whole)._replace(values=values)
    call_data.measure_chunks(
        output, found, lambda chunk: np.stack([~chunk.passing(), chunk.golden()])
    )
    status = found[0].astype(np.uint8) * np.uint8(FAIL)
    return Evidence(call_data, values, evidence.top, status, found[1], ())
