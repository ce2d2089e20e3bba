"""Puts the findings together: the causes, best first, and then whatever they leave."""

import dataclasses
import itertools

import numpy as np

from ascendjax._src.verification.diagnosis import (
    added_terms,
    arithmetic,
    carried_sums,
    counts,
    elementwise,
    entries,
    factors,
    input_formats,
    leftovers,
    line_fits,
    misuses,
    moved_lines,
    moved_values,
    narrow_sums,
    output_formats,
    overlaps,
    overruns,
    rounding,
    scale_spans,
    sent_shards,
    shifts,
    wrong_indices,
)
from ascendjax._src.verification.diagnosis.cause import Family
from ascendjax._src.verification.diagnosis.claim import FEW
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.search import Budget, Found, Search
from ascendjax._src.verification.diagnosis.words import counted, extent, lines, only_holder, whose
from ascendjax._src.verification.report import Finding

# The search stops at the first cause that explains everything with no fitted number. So of two
# families that can describe one fault, the plainer comes first.
_FAMILIES: tuple[Family, ...] = (
    arithmetic.other_arithmetic,
    added_terms.misplaced_terms,
    factors.wrong_factors,
    counts.miscounted_ranks,
    elementwise.known_functions,
    moved_lines.moved_rows_or_columns,
    sent_shards.wrong_shards,
    output_formats.wrong_output_formats,
    input_formats.wrong_input_formats,
    entries.wrong_entries,
    misuses.misapplied_inputs,
    moved_values.moved_values,
    wrong_indices.wrong_indices,
    counts.miscounted_k_indices,
    shifts.shifted_reads,
    scale_spans.wrong_scale_spans,
    carried_sums.uncleared_accumulators,
    overruns.reads_past_k,
    rounding.wrong_roundings,
    narrow_sums.narrow_accumulators,
)
# These say what kind of fault it is, but not by which rule.
_FALLBACKS: tuple[Family, ...] = (
    line_fits.row_or_column_errors,
    elementwise.any_function,
    rounding.any_rounding,
)
# With uniform inputs, or only a few suspect elements, the other families could fit by chance.
_FOR_LITTLE_EVIDENCE = (
    arithmetic.other_arithmetic,
    added_terms.misplaced_terms,
    factors.wrong_factors,
    input_formats.wrong_input_formats,
)
_MOST_CAUSES = 3


@np.errstate(all="ignore")
def diagnose(evidence: Evidence) -> tuple[tuple[Finding, ...], bool]:
    """The findings, and whether more might tie with them than could be checked."""
    budget, findings = Budget(evidence), []
    if evidence.only_blanks and leftovers.looks_unwritten(evidence):
        return _unwritten(evidence, budget), False
    for turn in range(_MOST_CAUSES):
        found = _best(evidence, budget)
        if not found and (narrowed := evidence.narrowed()):  # There may be two faults.
            evidence = narrowed
            found = _best(evidence, budget)
        if not found and not turn and (overlapping := _overlapping(evidence, budget)):
            first, evidence, found = overlapping
            findings.append(first)
        if not found:
            break
        findings += [_finding(evidence, x, x is not found[0], is_first=not turn) for x in found]
        if found[0].grid is not evidence.whole:  # What was not checked cannot be reported on.
            return tuple(findings), budget.exceeded
        evidence = evidence.without(found[0].claim.accounted)
        is_spent = budget.checks <= 0 or turn == _MOST_CAUSES - 1
        if is_spent or np.count_nonzero(evidence.wrong) < FEW or evidence.only_blanks:
            break
        if evidence.focus.of(evidence.telling).mean() < 0.5:  # Strays have no cause to find.
            break
    if evidence.wrong.any():
        findings += leftovers.remaining_findings(evidence, is_all=not findings)
    return tuple(findings), budget.exceeded


def _best(evidence: Evidence, budget: Budget) -> list[Found]:
    if evidence.says_little:
        return Search(evidence, budget).best(_FOR_LITTLE_EVIDENCE, ())
    return Search(evidence, budget).best(_FAMILIES, _FALLBACKS)


def _overlapping(
    evidence: Evidence, budget: Budget
) -> tuple[Finding, Evidence, list[Found]] | None:
    """A first fault, the evidence once that is supposed, and a second fault that explains it."""
    faults = () if evidence.says_little else overlaps.first_faults(evidence)
    for finding, rest in itertools.islice(faults, 1 + budget.is_small):
        found = Search(rest, budget).best(_FAMILIES, ()) if rest.wrong.any() else []
        if found and found[0].claim.share > 0.99:
            message = f"{finding.message}. That is one of two faults; the next finding supposes it."
            return dataclasses.replace(finding, message=message), rest, found
    return None


def _unwritten(evidence: Evidence, budget: Budget) -> tuple[Finding, ...]:
    """The finding for blank tiles. A wrong format or an overflow can leave NaN or Inf there too."""
    plain = leftovers.remaining_findings(evidence, is_all=True)
    families: list[Family] = [arithmetic.overflow]
    if np.isnan(evidence.floats).all():
        families = [input_formats.byte_formats]
    elif evidence.scene.plan.saturates_at is None:
        return tuple(plain)
    found = Search(evidence, budget).best(families, [])
    causes = [_finding(evidence, x, tie=x is not found[0]) for x in found]
    return *causes, *(dataclasses.replace(x, tie=bool(found)) for x in plain)


def _finding(evidence: Evidence, found: Found, tie: bool, is_first: bool = True) -> Finding:
    (cause, grid, claim), scene = found, evidence.scene
    rows = evidence.top + (grid.rows if claim.rows is None else grid.rows[claim.rows])
    columns = grid.columns if claim.columns is None else grid.columns[claim.columns]
    places = []
    if claim.rows is not None:
        places.append(lines("row", rows) + whose(scene, rows))
    if claim.columns is not None:
        places.append(lines("column", columns))
    where = ""
    if places:
        where = f" in {'some tiles of ' * claim.is_patchy}output {', '.join(places)} only"
    left = np.count_nonzero(grid.of(evidence.wrong) & ~claim.accounted)
    which = (
        f"all but {counted(claim.exceptions, 'element')}" if claim.exceptions else "all elements"
    )
    if grid is not evidence.whole:
        which += f" of a sample of {len(grid.rows)} rows and {len(grid.columns)} columns"
    elif left > claim.exceptions or not is_first:
        which += " there" * bool(places)
    leeway = ", give or take a rounding" * claim.is_loose
    rank = cause.rank
    if rank is None and (claim.rows is not None or not scene.plan.operator.sums_ranks):
        wrong_rows = grid.rows[(grid.of(evidence.wrong) & claim.accounted).any(axis=1)]
        rank = only_holder(scene, evidence.top + wrong_rows)
    return Finding(
        cause.kind,
        f"{cause.what}{where}; with that, {which} verify{leeway}. {cause.advice}.",
        rank,
        cause.k_block,
        cause.factor,
        cause.factor_range,
        cause.k_range,
        None if claim.rows is None else extent(rows),
        None if claim.columns is None else extent(columns),
        tie,
    )
