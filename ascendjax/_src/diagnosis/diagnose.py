"""Puts the findings together: the causes, best first, and then whatever they leave.

Two faults in the same elements, where one shows however much else is wrong.

That is a term that counts a whole number of times, or rows that have changed places. Once it is
supposed, the other fault is sought as if it were alone.

Findings for wrong elements that no cause explains: what they hold, and where they lie.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    Scene,
    counted,
    extent,
    lines,
    listed,
    only_holder,
    runs,
    span,
    whose,
)
from ascendjax._src.diagnosis.evidence import Evidence, Family, Grid, lines_of, spread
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
from ascendjax._src.diagnosis.screening import partials_of
from ascendjax._src.diagnosis.search import FEW, Budget, Found, Search
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.report import Finding, FindingKind

# The search stops at the first cause that explains everything with no fitted number. So of two
# families that can describe one fault, the plainer comes first.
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
# These say what kind of fault it is, but not by which rule.
_FALLBACKS: tuple[Family, ...] = (
    added_terms.row_or_column_errors,
    output.any_function,
    rounding.any_rounding,
)
# With uniform inputs, or only a few suspect elements, the other families could fit by chance.
_FOR_LITTLE_EVIDENCE = (
    rounding.other_arithmetic,
    added_terms.misplaced_terms,
    miscounted.wrong_factors,
    misused.wrong_input_formats,
)
_MOST_CAUSES = 3


@np.errstate(all="ignore")
def diagnose(evidence: Evidence) -> tuple[tuple[Finding, ...], bool]:
    """The findings, and whether more might tie with them than could be checked."""
    budget, findings = Budget(evidence), []
    if evidence.only_blanks and looks_unwritten(evidence):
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
        findings += remaining_findings(evidence, is_all=not findings)
    return tuple(findings), budget.exceeded


def _best(evidence: Evidence, budget: Budget) -> list[Found]:
    if evidence.says_little:
        return Search(evidence, budget).best(_FOR_LITTLE_EVIDENCE, ())
    return Search(evidence, budget).best(_FAMILIES, _FALLBACKS)


def _overlapping(
    evidence: Evidence, budget: Budget
) -> tuple[Finding, Evidence, list[Found]] | None:
    """A first fault, the evidence once that is supposed, and a second fault that explains it."""
    faults = () if evidence.says_little else first_faults(evidence)
    for finding, rest in itertools.islice(faults, 1 + budget.is_small):
        found = Search(rest, budget).best(_FAMILIES, ()) if rest.wrong.any() else []
        if found and found[0].claim.share > 0.99:
            message = f"{finding.message}. That is one of two faults; the next finding supposes it."
            return dataclasses.replace(finding, message=message), rest, found
    return None


def _unwritten(evidence: Evidence, budget: Budget) -> tuple[Finding, ...]:
    """The finding for blank tiles. A wrong format or an overflow can leave NaN or Inf there too."""
    plain = remaining_findings(evidence, is_all=True)
    families: list[Family] = [rounding.overflow]
    if np.isnan(evidence.floats).all():
        families = [misused.byte_formats]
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


_WIDTHS = (16, 32, 64, 128, 256)
_FEATURES, _ROWS_AT_ONCE = 128, 512
# The cosine above which a row is taken for a spoiled copy of another.
_ALIKE = 0.5
_LARGEST_ERROR = 0.12


class Term(NamedTuple):
    """A part of the sum.

    Attributes:
        finding: names it, with no message but the noun.
        arrays: those that it is linear in.
    """

    finding: Finding
    arrays: tuple[str, ...]

    def counted(self, count: float, scene: Scene) -> Scene:
        """The scene in which this term counts so many times."""
        rank, k_range = self.finding.rank, self.finding.k_range
        counts = np.ones((scene.hypothesis.ranks, 1, scene.plan.k if k_range else 1), np.float32)
        counts[slice(None) if rank is None else rank, :, slice(*k_range or [None])] = count
        return scene.with_counts(dict.fromkeys(self.arrays, counts))


def _terms(evidence: Evidence) -> Iterator[Term]:
    scene, k = evidence.scene, evidence.scene.plan.k
    added = tuple(name for name in ("bias", "residual") if name in scene.arrays)
    for name in added:
        yield Term(Finding("bias", f"the {name}"), (name,))
    for rank in range(scene.hypothesis.ranks) if scene.hypothesis.ranks > 1 else ():
        yield Term(Finding("rank_factor", f"rank {rank}", rank), ("x1", *added))
    ends = [(0, x) for x in _WIDTHS] + [((k - 1) // x * x, k) for x in _WIDTHS]
    for start, stop in dict.fromkeys(x for x in ends if 0 < x[1] - x[0] < k):
        what = f"a range of k ({span('column', start, stop)})"
        yield Term(Finding("k_block_factor", what, k_range=(start, stop)), ("x1",))


def first_faults(evidence: Evidence) -> Iterator[tuple[Finding, Evidence]]:
    """Each likely first fault, and the evidence once it is supposed. Each costs a verdict."""
    if (sources := _row_sources(evidence)) is not None:
        moved = np.flatnonzero(sources != evidence.whole.rows)
        cause = row_cause(evidence.scene, evidence.top + moved, evidence.top + sources[moved])
        in_place = evidence.values[np.argsort(sources)]
        yield Finding(cause.kind, cause.what), _judged(evidence, evidence.scene, in_place)
    # A term's count is the same all over the output, so it leaves few elements right.
    is_everywhere = np.count_nonzero(evidence.wrong) > evidence.wrong.size / 2
    for finding, term, count in _miscounted(evidence) if is_everywhere else ():
        yield finding, _judged(evidence, term.counted(count, evidence.scene), evidence.values)


def _row_sources(evidence: Evidence) -> np.ndarray | None:
    """For each row, the right row that it is most like, if that is another order of the rows."""
    columns = spread(evidence.whole.columns, _FEATURES)
    held, right = (finite_part(x[:, columns]) for x in (evidence.floats, evidence.golden))
    held, right = (finite_part(x / np.linalg.norm(x, axis=1, keepdims=True)) for x in (held, right))
    if evidence.scene.piece_numbers.min() < 0 or np.mean((held * right).sum(axis=1) > _ALIKE) > 0.9:
        return None
    size = len(held) if evidence.scene.plan.operator.scatters else evidence.scene.plan.output_rows
    sources = []
    for top in range(0, len(held), size):  # Rows move only within one rank's result.
        for some in np.array_split(held[top : top + size], -(-size // _ROWS_AT_ONCE)):
            likeness = some @ right[top : top + size].T
            if likeness.max(axis=1).min() < _ALIKE:
                return None
            sources += (top + likeness.argmax(axis=1)).tolist()
    is_an_order = sorted(sources) == list(range(len(held))) != sources
    return np.array(sources) if is_an_order else None


def _miscounted(evidence: Evidence) -> list[tuple[Finding, Term, float]]:
    """The terms with a wrong whole count, and that count. The one that explains most is first."""
    sample, found = evidence.sample, []
    total, residual = sample.partials.sum(axis=0), sample.residual * sample.usable
    right, held = (finite_part(x) * sample.usable for x in (total, sample.output.values))
    if (right * held).sum() < _ALIKE / 2 * np.linalg.norm(right) * np.linalg.norm(held):
        return []  # Every term seems to be missing from an output that is like none of them.
    for term in _terms(evidence):
        # The sample's weights go by the wrong values, which would bias a fit that leaves much.
        without = term.counted(0, evidence.scene).crop(sample.crop.rows, sample.crop.columns)
        shape = finite_part(total - partials_of(without.hypothesis).sum(axis=0))
        norm = (shape**2 * sample.usable).sum()
        excess = (shape * residual).sum() / norm
        error = np.sqrt(((residual - excess * shape) ** 2).mean() / norm)
        if error < _LARGEST_ERROR and abs(excess - np.rint(excess)) < 0.3 < abs(excess):
            count = 1.0 + round(excess)
            verb = f"counts {count:g} times" if count else "is missing"
            message = f"{term.finding.message} {verb}"
            finding = dataclasses.replace(term.finding, message=message, factor=count)
            found.append((excess**2 * norm, (finding, term, count)))
    return [fault for _, fault in sorted(found, key=lambda pair: -pair[0])]


def _judged(evidence: Evidence, scene: Scene, values: np.ndarray) -> Evidence:
    found = np.zeros((2, *values.shape), np.float32)
    output = evidence.output(evidence.whole)._replace(values=values)
    scene.survey(output, found, lambda chunk: np.stack([~chunk.passing(), chunk.golden()]))
    status = found[0].astype(np.uint8) * np.uint8(FAIL)
    return Evidence(scene, values, evidence.top, status, found[1], ())


_RUN = 8
_TILE_ADVICE = "Check the tile's offsets, and that it is written before it is read"


def remaining_findings(evidence: Evidence, is_all: bool) -> list[Finding]:
    """Describes the wrong elements. `is_all` says that no other finding precedes these."""
    blanks, rest = [], evidence.wrong
    for content, same in _blank_sets(evidence):
        wrong = same & evidence.wrong
        is_plain = content == "NaN" or np.array_equal(wrong, evidence.wrong)
        if wrong.any() and (is_plain or _is_tiled(same, wrong, least=_RUN if is_all else 1)):
            blanks.append((content, same, wrong))
            rest = rest & ~wrong
    if blanks and rest.any():  # Old bytes hold a NaN or a zero here and there.
        box = _box(lines_of(rest))
        blanks = [
            x for x in blanks if box.of(x[2]).sum() < x[2].sum() or not _is_speckled(box, x[1])
        ]
        rest = evidence.wrong & ~np.logical_or.reduce(
            [np.zeros_like(rest), *(x[2] for x in blanks)]
        )
    is_alone = is_all and len(blanks) + bool(rest.any()) == 1
    found = [(np.count_nonzero(x[2]), _blank(evidence, *x, is_alone)) for x in blanks]
    if rest.any():
        finding = _garbage(evidence, rest, is_alone) or _unexplained(evidence, rest, is_all)
        found.append((np.count_nonzero(rest), finding))
    return [finding for _, finding in sorted(found, key=lambda pair: -pair[0])]


def looks_unwritten(evidence: Evidence) -> bool:
    """Whether the wrong elements all hold one value, in whole tiles or lines."""
    return any(
        not (evidence.wrong & ~same).any() and _is_tiled(same, evidence.wrong, least=1)
        for _, same in _blank_sets(evidence)
    )


def _blank_sets(evidence: Evidence) -> list[tuple[str, np.ndarray]]:
    values = evidence.floats
    sets = [("zeros", values == 0), ("NaN", np.isnan(values)), ("Inf", np.isinf(values))]
    if evidence.filler is not None:
        sets.append((f"the value {evidence.filler:g}", values == evidence.filler))
    return sets


def _is_tiled(same: np.ndarray, wrong: np.ndarray, least: int) -> bool:
    """Whether the wrong elements fill some rows and columns, or lie in long runs along the rows."""
    count = np.count_nonzero(wrong)
    if count >= least and lines_of(wrong).of(same).all():
        return True
    width = same.shape[1] // _RUN * _RUN
    full = same[:, :width].reshape(len(same), -1, _RUN).all(axis=2)
    return bool(np.count_nonzero(wrong[:, :width] & full.repeat(_RUN, axis=1)) >= 0.8 * count)


def _region_finding(
    evidence: Evidence, kind: FindingKind, grid: Grid, before: str, after: str
) -> Finding:
    """A finding whose message has the grid's place between two texts."""
    scene, rows = evidence.scene, evidence.top + grid.rows
    place = f"{lines('row', rows)}, {lines('column', grid.columns)}{whose(scene, rows)}"
    return Finding(
        kind,
        f"{before} {place}{after}.",
        only_holder(scene, rows),
        rows=extent(rows),
        columns=extent(grid.columns),
    )


def _is_speckled(box: Grid, same: np.ndarray) -> bool:
    inside = box.of(same)
    return 2 * inside.size <= same.size and not _is_tiled(inside, inside, least=_RUN)


def _box(grid: Grid) -> Grid:
    return Grid(*(np.arange(*extent(x)) for x in grid))


def _blank(
    evidence: Evidence, content: str, same: np.ndarray, wrong: np.ndarray, is_alone: bool
) -> Finding:
    grid, others = lines_of(wrong), "; all other elements verify" * is_alone
    box, has = _box(grid), f"the output has {content} in"
    if same.all():
        advice = "Check that the kernel ran, that it wrote to this buffer, and that it had finished"
        return _region_finding(evidence, "unwritten", grid, f"{has} every element:", f". {advice}")
    if box.of(same).all() and 2 * box.of(same).size <= same.size:
        return _region_finding(evidence, "region", box, has, f"{others}. {_TILE_ADVICE}")
    advice = "They look unwritten: check how the cores share the tiles, and each store's length"
    if box.of(same).all():
        grid = box
    elif not grid.of(same).all():
        row = wrong[grid.rows[0]]
        first = lines("column", np.arange(*runs(np.flatnonzero(row))[0]))
        start = f"the first in row {evidence.top + grid.rows[0]}, {first}"
        has += f" {np.count_nonzero(wrong)} elements ({start}), within"
        if not _is_tiled(same, wrong, least=1):
            advice = "Check the masks of the writes, and look for an overflow or a race"
    return _region_finding(evidence, "unwritten", grid, has, f"{others}. {advice}")


def _garbage(evidence: Evidence, wrong: np.ndarray, is_alone: bool) -> Finding | None:
    """A rectangle that is mostly wrong, and at most half of the output."""
    box = _box(lines_of(wrong))
    inside = box.of(wrong)
    is_dense = 2 * np.count_nonzero(inside) > inside.size
    if 2 * inside.size > wrong.size or not is_dense or not (box.of(evidence.status) == FAIL).any():
        return None
    after = f"{'; all other elements verify' * is_alone}. {_TILE_ADVICE}"
    return _region_finding(evidence, "region", box, "the output has wrong values in", after)


def _unexplained(evidence: Evidence, wrong: np.ndarray, is_all: bool) -> Finding:
    grid, count = lines_of(wrong), int(np.count_nonzero(wrong))
    if count < FEW:
        places = [f"({evidence.top + row}, {column})" for row, column in np.argwhere(wrong)]
        before = f"{count}{' more' * (not is_all)} stray elements, at {listed(places)}, lie within"
    else:
        before = (
            f"no known cause explains {count}{' more' * (not is_all)} elements, which lie within"
        )
    sentences = [_size(evidence, wrong)]
    if count >= FEW and evidence.is_gross:
        sentences += _missing_ranks(evidence)
    if is_all:
        sentences.append(f"Ruled out, each on its own: {_ruled_out(evidence)}")
    sentences.append(_advice(evidence, wrong, count))
    return _region_finding(
        evidence, "unexplained", grid, before, "".join(f". {x}" for x in sentences)
    )


def _size(evidence: Evidence, wrong: np.ndarray) -> str:
    places = np.flatnonzero(wrong)
    places = places[:: max(len(places) // 2**14, 1)]
    values, golden = (x.flat[places].astype(float) for x in (evidence.floats, evidence.golden))
    finite = np.isfinite(values) & np.isfinite(golden)
    if not finite.any():
        return "They, or the right values, are not finite"
    values, golden = values[finite], golden[finite]
    error, size = np.median(np.abs(values - golden)), np.median(np.abs(golden))
    words = f"Their median error is {error:.3g}, on values of about {size:.3g}"
    if len(values) < 4 * FEW:
        return words
    smaller = np.mean(np.abs(values) < np.abs(golden))
    if abs(values @ golden) < 0.3 * np.linalg.norm(values) * np.linalg.norm(golden):
        return f"{words}, and they bear no likeness to the right ones"
    if abs(smaller - 0.5) > 0.35:
        return f"{words}, and most are too {'near' if smaller > 0.5 else 'far from'} zero"
    return words


def _missing_ranks(evidence: Evidence) -> list[str]:
    """Which ranks' partials the output shows no trace of, if it does show the others."""
    sample = evidence.sample
    if len(sample.partials) < 2 or sample.residual.size < 64 * len(sample.partials):
        return []
    counts = sample.counts(sample.partials)
    absent = np.flatnonzero(counts < 0.3)
    if not absent.size or np.count_nonzero(abs(counts - 1) < 0.3) != len(counts) - len(absent):
        return []
    if len(absent) == len(counts):
        return []
    return [f"They follow the partials of all ranks but {lines('rank', absent)}, so look there"]


def _ruled_out(evidence: Evidence) -> str:
    scene = evidence.scene
    parts = "the sum, a rank or a range of k" if scene.hypothesis.ranks > 1 else "a range of k"
    if evidence.says_little:
        return f"another rank sum or chip's steps; a factor on {parts}; another format"
    questions = [
        f"a factor on {parts}, or on each row or column",
        "right values in the wrong places",
        "a function of the right value",
        "the usual other roundings",
        f"the usual misreadings of {', '.join(scene.arrays)}",
    ]
    return "; ".join(questions)


def _advice(evidence: Evidence, wrong: np.ndarray, count: int) -> str:
    if not (evidence.status[wrong] == FAIL).any():
        order = "; or the ranks are summed in an unusual order"
        return (
            "The errors are possible, but unusual. Suspect a small fault, an accumulator that "
            "truncates or is narrow (see accumulator_bits), or very regular inputs"
            f"{order * evidence.scene.hypothesis.allowed.any_order}"
        )
    if not evidence.is_gross:
        return "Errors so small point to a rounding; inputs of small integers would show which"
    if count < FEW or 100 * count < wrong.size:
        return "So few elements point to a race or a write out of bounds; see whether they move"
    return "Check that the operands are those that the device had, and that its buffers start clear"
