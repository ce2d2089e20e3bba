"""Findings for the wrong elements that no cause explains: what they hold, and where they are.

Such elements are blank (zero, NaN, Inf or one fill value), or fill a rectangle, or are reported as
unexplained, with what their errors look like. That is an observation and no cause: a margin or a
curve that is taken from the errors themselves would fit any output.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import index_range, single_holder
from ascendjax._src.diagnosis.evidence import Evidence, FitSample, Grid, marked_grid, spread_sample
from ascendjax._src.diagnosis.search import MIN_ELEMENTS
from ascendjax._src.diagnosis.wording import (
    format_count,
    format_element,
    format_indices,
    format_list,
    format_rows,
)
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.report import Finding, FindingKind

# Unwritten elements come in runs of at least this length along a row.
_MIN_RUN = 8
# The shape of the errors is described only if there are this many points.
_MIN_POINTS = 256

_TILE_ADVICE = "Check the tile's offsets, and that it is written before it is read"
_NO_SEARCH = (
    "Causes are not searched for an int8 output or in the int4 scheme. Compare the kernel with "
    "the steps that `ascendjax check` prints"
)


class _Blanks(NamedTuple):
    """The elements that hold one kind of blank value.

    Attributes:
        name: that value in words.
        same: marks the elements that hold it.
        wrong: marks those of them that are wrong.
        is_nan: whether the value is NaN, which is reported even if it does not fill tiles.
    """

    name: str
    same: np.ndarray
    wrong: np.ndarray
    is_nan: bool = False


def remaining_findings(evidence: Evidence, is_first: bool) -> list[Finding]:
    """Describes the wrong elements. `is_first` says that no other finding comes before these."""
    blanks, rest = [], evidence.wrong
    min_count = _MIN_RUN if is_first else 1
    for x in _blank_sets(evidence):
        is_clear = x.is_nan or np.array_equal(x.wrong, evidence.wrong)
        if x.wrong.any() and (is_clear or _is_tiled(x.same, x.wrong, min_count)):
            blanks.append(x)
            rest = rest & ~x.wrong
    if blanks and rest.any():
        # Uninitialized memory contains a few NaNs and zeros. They belong to the region around them.
        box = _bounding_box(marked_grid(rest))
        blanks = [
            x
            for x in blanks
            if box.of(x.wrong).sum() < x.wrong.sum() or not _is_scattered(box, x.same)
        ]
        rest = evidence.wrong
        for x in blanks:
            rest = rest & ~x.wrong
    is_alone = is_first and len(blanks) + bool(rest.any()) == 1
    found = [(np.count_nonzero(x.wrong), _blank_finding(evidence, x, is_alone)) for x in blanks]
    if rest.any():
        finding = _wrong_region_finding(evidence, rest, is_alone) or _unexplained_finding(
            evidence, rest, is_first
        )
        found.append((np.count_nonzero(rest), finding))
    return [finding for _, finding in sorted(found, key=lambda pair: -pair[0])]


def looks_unwritten(evidence: Evidence) -> bool:
    """Whether the wrong elements all hold one value, in whole tiles or lines."""
    return any(
        not (evidence.wrong & ~x.same).any() and _is_tiled(x.same, evidence.wrong, min_count=1)
        for x in _blank_sets(evidence)
    )


def _blank_sets(evidence: Evidence) -> Iterator[_Blanks]:
    def blanks(name: str, same: np.ndarray, is_nan: bool = False) -> _Blanks:
        return _Blanks(name, same, same & evidence.wrong, is_nan)

    values = evidence.floats
    yield blanks("zeros", values == 0)
    yield blanks("NaN", np.isnan(values), is_nan=True)
    yield blanks("Inf", np.isinf(values))
    if evidence.fill_value is not None:
        yield blanks(f"the value {evidence.fill_value:g}", values == evidence.fill_value)


def _is_tiled(same: np.ndarray, wrong: np.ndarray, min_count: int) -> bool:
    """Whether the wrong elements fill some rows and columns, or lie in long runs along the rows."""
    count = np.count_nonzero(wrong)
    if count >= min_count and marked_grid(wrong).of(same).all():
        return True
    width = same.shape[1] // _MIN_RUN * _MIN_RUN
    full = same[:, :width].reshape(len(same), -1, _MIN_RUN).all(axis=2)
    return bool(np.count_nonzero(wrong[:, :width] & full.repeat(_MIN_RUN, axis=1)) >= 0.8 * count)


def _region_finding(
    evidence: Evidence, kind: FindingKind, grid: Grid, before: str, after: str
) -> Finding:
    """Returns a finding whose message names the grid between the texts `before` and `after`."""
    call_data, rows = evidence.call_data, evidence.top + grid.rows
    place = f"{format_rows(call_data, rows)}, {format_indices('column', grid.columns)}"
    return Finding(
        kind,
        f"{before} {place}{after}.",
        single_holder(call_data, rows),
        rows=index_range(rows),
        columns=index_range(grid.columns),
    )


def _is_scattered(box: Grid, same: np.ndarray) -> bool:
    """Whether the box is small, and the marked elements in it do not form tiles."""
    inside = box.of(same)
    return 2 * inside.size <= same.size and not _is_tiled(inside, inside, min_count=_MIN_RUN)


def _bounding_box(grid: Grid) -> Grid:
    return Grid(*(np.arange(*index_range(x)) for x in grid))


def _blank_finding(evidence: Evidence, blanks: _Blanks, is_alone: bool) -> Finding:
    """Reports blank elements. `is_alone` says that no other element is wrong."""
    content, same, wrong, _ = blanks
    grid, others = marked_grid(wrong), "; all other elements pass" if is_alone else ""
    box, has = _bounding_box(grid), f"the output has {content} in"
    if same.all():
        advice = "Check that the kernel ran, that it wrote to this buffer, and that it had finished"
        return _region_finding(evidence, "unwritten", grid, f"{has} every element:", f". {advice}")
    if box.of(same).all() and 2 * box.of(same).size <= same.size:
        return _region_finding(evidence, "region", box, has, f"{others}. {_TILE_ADVICE}")
    advice = "They may be unwritten; check which core writes each tile, and each copy's length"
    if box.of(same).all():
        grid = box
    elif not grid.of(same).all():
        row, column = divmod(int(wrong.argmax()), wrong.shape[1])
        first = format_element(evidence.call_data, evidence.top + row, column)
        has += f" {np.count_nonzero(wrong)} elements, from {first} on, within"
        if not _is_tiled(same, wrong, min_count=1):
            advice = "Check the masks of the writes, and look for an overflow or a race"
    return _region_finding(evidence, "unwritten", grid, has, f"{others}. {advice}")


def _wrong_region_finding(evidence: Evidence, wrong: np.ndarray, is_alone: bool) -> Finding | None:
    """Reports a rectangle that is mostly wrong and covers at most half of the output, if any."""
    box = _bounding_box(marked_grid(wrong))
    inside = box.of(wrong)
    is_dense = 2 * np.count_nonzero(inside) > inside.size
    if 2 * inside.size > wrong.size or not is_dense or not (box.of(evidence.status) == FAIL).any():
        return None
    is_exact = evidence.call_data.plan.has_integer_pipeline
    if np.count_nonzero(wrong) < MIN_ELEMENTS and (is_exact or not evidence.has_large_errors):
        return None  # A few errors in the last bits are no sign of a wrong tile.
    others = "; all other elements pass" if is_alone else ""
    after = f"{others}. {_TILE_ADVICE}"
    return _region_finding(evidence, "region", box, "the output has wrong values in", after)


def _unexplained_finding(evidence: Evidence, wrong: np.ndarray, is_first: bool) -> Finding:
    grid, count = marked_grid(wrong), int(np.count_nonzero(wrong))
    before = (
        f"no known cause explains {format_count(count, 'element' if is_first else 'more element')}"
    )
    if count < MIN_ELEMENTS:
        indices = (np.argwhere(wrong) + np.array([evidence.top, 0])).tolist()
        before += f", at {format_list([format_element(evidence.call_data, *x) for x in indices])}"
    before += ". The errors are within"
    sentences = [_describe_errors(evidence, wrong)]
    if evidence.call_data.plan.has_integer_pipeline:
        after = f". {sentences[0]}. {_NO_SEARCH}"
        return _region_finding(evidence, "unexplained", grid, before, after)
    if count >= MIN_ELEMENTS and evidence.has_large_errors:
        sentences += _missing_ranks(evidence)
    if is_first:
        sentences += _describe_shape(evidence)
        sentences.append(f"Ruled out as the only fault: {_ruled_out(evidence)}")
    sentences.append(_advice(evidence, wrong, count))
    return _region_finding(
        evidence, "unexplained", grid, before, "".join(f". {x}" for x in sentences)
    )


def _describe_errors(evidence: Evidence, wrong: np.ndarray) -> str:
    """Describes how large the errors are, and in which direction they go."""
    places = np.flatnonzero(wrong)
    places = places[:: max(len(places) // 2**14, 1)]
    values, golden = (x.flat[places].astype(float) for x in (evidence.floats, evidence.golden))
    finite = np.isfinite(values) & np.isfinite(golden)
    if not finite.any():
        return "These values, or the correct ones, are NaN or Inf"
    values, golden = values[finite], golden[finite]
    error, size = np.median(np.abs(values - golden)), np.median(np.abs(golden))
    words = f"The median error is {error:.3g}, on values of about {size:.3g}"
    if len(values) < 4 * MIN_ELEMENTS:
        return words
    smaller = np.mean(np.abs(values) < np.abs(golden))
    if abs(values @ golden) < 0.3 * np.linalg.norm(values) * np.linalg.norm(golden):
        return f"{words}, and the values are unrelated to the correct ones"
    if abs(smaller - 0.5) > 0.35:
        return (
            f"{words}, and most values are too {'small' if smaller > 0.5 else 'large'} in magnitude"
        )
    return words


def _describe_shape(evidence: Evidence) -> list[str]:
    """Says whether the errors follow the correct value, or look like noise all over the output."""
    grid = evidence.sample_grid((48, 96), (16, 32))
    golden, values = (grid.of(x).ravel().astype(float) for x in (evidence.golden, evidence.floats))
    order = np.argsort(golden)
    order = order[np.isfinite(golden[order] + values[order])]
    if len(order) < _MIN_POINTS or evidence.is_inconclusive:
        return []
    golden, values = golden[order], values[order]
    if all(np.abs(np.diff(x)).mean() < 0.05 * x.std() for x in (values, values - golden)):
        shown = spread_sample(np.arange(len(golden)), 4)
        examples = ", ".join(f"f({golden[i]:.3g}) = {values[i]:.3g}" for i in shown)
        return [f"The output looks like a function f of the correct value, with {examples}"]
    is_spread = all(evidence.wrong.any(axis=axis).all() for axis in (0, 1))
    if is_spread and not _has_pattern(evidence.fit_sample):
        return ["The errors show no pattern by row, column or rank"]
    return []


def _has_pattern(sample: FitSample) -> bool:
    """Whether the errors depend on a rank, row, column or k index. Noise does not."""
    errors = sample.residual * np.sqrt(sample.weights)
    for x in (errors, errors * np.sign(sample.partials.sum(axis=0))):
        for axis in (0, 1):
            if x.shape[axis] * x.mean(axis=axis).var() > 3 * x.var():
                return True
    # A few wrong indices of k leave errors of low rank.
    energies = np.linalg.svd(sample.residual * sample.usable, compute_uv=False) ** 2
    if len(energies) >= 8 and energies[len(energies) // 2 :].sum() < 0.02 * energies.sum():
        return True
    fits = sample.estimates(sample.partials)
    usual = np.median([fit.factor for fit in fits])
    return any(abs(fit.factor - usual) > 6 * fit.error for fit in fits)


def _missing_ranks(evidence: Evidence) -> list[str]:
    """Names the ranks whose partials are absent from the output, if the others are present."""
    sample = evidence.fit_sample
    if len(sample.partials) < 2 or sample.residual.size < 64 * len(sample.partials):
        return []
    counts = sample.counts(sample.partials)
    absent = np.flatnonzero(counts < 0.3)
    if not absent.size or np.count_nonzero(abs(counts - 1) < 0.3) != len(counts) - len(absent):
        return []
    if len(absent) == len(counts):
        return []
    return [
        f"The output contains the partials of all ranks except {format_indices('rank', absent)}"
    ]


def _ruled_out(evidence: Evidence) -> str:
    """Lists the kinds of fault that were searched for."""
    call_data = evidence.call_data
    parts = "the sum, a rank or a range of k" if call_data.hypothesis.ranks > 1 else "a range of k"
    if evidence.is_inconclusive:
        return f"another rank sum; the steps of another chip; a factor on {parts}; another format"
    questions = [
        f"a factor on {parts}, or on each row or column",
        "correct values in the wrong places",
        "common activation functions",
        "common rounding mistakes",
        f"common mistakes in reading {', '.join(call_data.arrays)}",
    ]
    return "; ".join(questions)


def _advice(evidence: Evidence, wrong: np.ndarray, count: int) -> str:
    if not (evidence.status[wrong] == FAIL).any():
        advice = (
            "A correct device rarely has such errors. Look for a small fault, an accumulator that "
            "truncates or is narrow (see accumulator_bits), or very regular inputs"
        )
        if evidence.call_data.hypothesis.allowed.any_order:
            advice += ". The ranks may also be summed in an unusual order"
        return advice
    if not evidence.has_large_errors:
        return "Many errors are as small as a few roundings. Test with small integers as inputs"
    if count < MIN_ELEMENTS or 100 * count < wrong.size:
        return "Run the kernel again, and see whether the same elements are wrong"
    return (
        "Check that the device had these same operands, and that its buffers are cleared. Then "
        "test with small integers as inputs, whose sums need no rounding"
    )
