"""Findings for wrong elements that no cause explains: what they hold, and where they lie."""

import numpy as np

from ascendjax._src.verification.diagnosis.claim import FEW
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid, lines_of
from ascendjax._src.verification.diagnosis.words import (
    extent,
    lines,
    listed,
    only_holder,
    runs,
    whose,
)
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.report import Finding, FindingKind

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
