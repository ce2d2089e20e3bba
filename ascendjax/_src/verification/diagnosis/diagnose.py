"""Collects the causes that explain an output, best first."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.verification.diagnosis import mixups
from ascendjax._src.verification.diagnosis.evidence import (
    FEW_ELEMENTS,
    PLAIN_TO_SEE,
    Cause,
    Evidence,
    span,
)
from ascendjax._src.verification.diagnosis.factors import FactorSearch
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.report import Finding

# A free factor can explain fewer elements than this by chance.
_FEW = 16


def diagnose(
    evidence: Evidence, stored: Inputs[np.ndarray], piece: int, fitting: tuple[RankSum, ...]
) -> tuple[tuple[Finding, ...], bool]:
    """The findings, and whether more might tie with them than could be checked.

    The evidence is about piece number `piece` of the call whose arrays are `stored`.
    """
    causes = [
        *mixups.bias(evidence),
        *mixups.arithmetic(evidence, fitting),
        *mixups.shard_order(evidence),
        *mixups.scale_layout(evidence, stored, piece),
        *mixups.formats(evidence),
        *FactorSearch(evidence).causes(),
    ]
    rows, columns = _extent(evidence.wrong_in_row), _extent(evidence.wrong_in_column)
    for window in _windows(evidence, rows, columns):
        causes = causes or list(_causes_within(evidence, *window))
    region = _region(evidence, rows, columns)
    if region and (
        not causes or region.priority == PLAIN_TO_SEE or evidence.wrong_in_row.sum() < _FEW
    ):
        causes.append(region)
    findings = tuple(cause.finding for cause in sorted(causes, key=lambda cause: cause.priority))
    return findings or (_unexplained(evidence, rows, columns),), evidence.budget.exceeded


def _extent(wrong: np.ndarray) -> slice:
    lines = np.flatnonzero(wrong)
    return slice(int(lines[0]), int(lines[-1]) + 1)


def _bounds(indices: np.ndarray) -> tuple[int, int]:
    return int(indices[0]), int(indices[-1]) + 1


def _windows(evidence: Evidence, rows: slice, columns: slice) -> Iterator[tuple[slice, slice]]:
    """The lines of one scale, or one shard, if they hold every wrong element."""
    plan, output, everything = evidence.hypothesis.plan, evidence.output, slice(None)
    for axis, size in (
        (0, plan.x1.block[0]),
        (1, plan.x2.block[0]),
        (0, evidence.hypothesis.rows_per_owner),
    ):
        groups = (output.rows, output.columns)[axis] // size
        inside = groups == groups[(rows, columns)[axis].start]
        window = (_extent(inside), everything) if axis == 0 else (everything, _extent(inside))
        confined = inside[(rows, columns)[axis].stop - 1] and not inside.all()
        if confined and evidence.status[window].size >= _FEW:
            yield window


def _causes_within(evidence: Evidence, rows: slice, columns: slice) -> Iterator[Cause]:
    window = evidence.within(rows, columns)
    by_rows = columns == slice(None)
    bounds = _bounds(window.output.rows if by_rows else window.output.columns)
    where = f" in output {span('row' if by_rows else 'column', *bounds)} only"
    for priority, finding in FactorSearch(window, where).causes():
        placed = {"rows": bounds if by_rows else None, "columns": None if by_rows else bounds}
        yield Cause(priority, dataclasses.replace(finding, **placed))  # type: ignore[arg-type]


def _region(evidence: Evidence, rows: slice, columns: slice) -> Cause | None:
    """A rectangle that is mostly wrong, while the rest, at least half of the output, is right."""
    status, box = evidence.status[rows, columns], evidence.output.take(rows, columns)
    if 2 * status.size > evidence.status.size or not (status == FAIL).any():
        return None
    values = box.values.astype(np.float32)
    if np.isnan(values).all():
        content, priority = "NaN", PLAIN_TO_SEE
    elif (values == values[0, 0]).all() and (values.size > 1 or not values.any()):
        content, priority = f"the value {values[0, 0]:g}" if values.any() else "zeros", PLAIN_TO_SEE
    elif 2 * np.count_nonzero(status) > status.size:
        content, priority = "wrong values", FEW_ELEMENTS
    else:
        return None
    down, across = _bounds(box.rows), _bounds(box.columns)
    held_by, rank = "", None
    if evidence.hypothesis.plan.operator.scatters:
        owners = _bounds(box.owner_ranks)
        held_by = f" (held by {span('rank', *owners)})"
        rank = owners[0] if owners[1] == owners[0] + 1 else None
    message = (
        f"the output has {content} in {span('row', *down)}, {span('column', *across)}"
        f"{held_by}; all other elements verify. "
        "Check the tile's offsets, and that it is written before it is read."
    )
    return Cause(priority, Finding("region", message, rank, rows=down, columns=across))


def _unexplained(evidence: Evidence, rows: slice, columns: slice) -> Finding:
    output = evidence.output
    down, across = _bounds(output.rows[rows]), _bounds(output.columns[columns])
    if (evidence.status == FAIL).any():
        advice = "Check that the operands are those that the device had, and look for two faults"
    else:
        advice = "The errors are possible, but unusual. Suspect a small fault, an accumulator that "
        advice += "truncates or is narrow (see accumulator_bits), or very regular inputs"
        advice += (
            "; or the ranks are summed in an unusual order" * evidence.hypothesis.allowed.any_order
        )
    message = (
        f"no single known cause explains the elements that do not pass, which lie within "
        f"{span('row', *down)}, {span('column', *across)}. {advice}."
    )
    return Finding("unexplained", message, rows=down, columns=across)
