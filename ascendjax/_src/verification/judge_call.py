"""Judges each piece of a planned call, and puts the report together."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from ascendjax._src.errors import static_int, warn
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan, check_sum_is_made
from ascendjax._src.verification.actual import check_dtype, equal_copies, locate
from ascendjax._src.verification.diagnosis.diagnose import diagnose
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.error_size import ErrorSize
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.judge import (
    FAIL,
    SUSPECT,
    Judgement,
    Output,
    Progress,
    judge_output,
    with_fitting_steps,
)
from ascendjax._src.verification.pieces import Piece, on_host, pieces_of
from ascendjax._src.verification.rank_sums import USUAL, allowed_sums
from ascendjax._src.verification.report import Finding, Report, Verdict, describe_undecided

_VERDICTS: tuple[Verdict, ...] = ("pass", "suspect", "fail")
_PIECES_DIAGNOSED = 8


class _Judged(NamedTuple):
    """A piece, with its number among the call's, and what its output was found to be."""

    number: int
    piece: Piece
    hypothesis: Hypothesis
    output: Output
    judgement: Judgement


@np.errstate(all="ignore")
def judge_call(
    plan: Plan,
    inputs: Inputs[jax.Array],
    actual: np.ndarray,
    *,
    rank: int | None,
    order: str | None,
    accumulate: str | None,
    accumulator_bits: int,
    progress: Progress | None,
) -> Report:
    """`verify`, for a call that has been planned."""
    bits = static_int("accumulator_bits", accumulator_bits, 8, 24)
    check_dtype(actual, plan)
    check_sum_is_made(plan, order, accumulate)
    allowed = allowed_sums(plan, order, accumulate)  # type: ignore[arg-type]  # It checks them.
    values, top = locate(actual, plan, rank)
    stored = on_host(plan, inputs)
    pieces = pieces_of(plan, stored)
    copies = equal_copies(values, plan) if rank is None else 0
    if copies:
        values, pieces = values[: plan.output_rows], [Piece(pieces[0].inputs)]
    status = np.zeros(values.shape, np.uint8)
    judged: list[_Judged] = []
    size = ErrorSize()
    for number, piece in enumerate(pieces):
        start, stop = max(piece.rows.start, top), min(piece.rows.stop, top + len(values))
        if start >= stop:
            continue
        hypothesis = Hypothesis(plan, piece.inputs, allowed, bits)
        here, rows = slice(start - top, stop - top), np.arange(start, stop) - piece.top
        output = Output(values[here], rows, np.arange(plan.n), rows // hypothesis.rows_per_owner)
        hypothesis = with_fitting_steps(hypothesis, output)
        report_progress = _counting_from(here.start * plan.n, status.size, progress)
        judgement = judge_output(hypothesis, output, size, piece.top, report_progress)
        status[here] = judgement.status
        judged.append(_Judged(number, piece, hypothesis, output, judgement))

    copies = max(copies, 1)
    status = np.tile(status, (copies, 1)) if copies > 1 else status
    elements = copies * sum(x.judgement.status.size for x in judged)
    worst = int(status.max(initial=0))
    first = None
    if worst:
        row, column = divmod(int(status.argmax()), plan.n)
        first = top + row, column
    findings, more_ties = _findings(judged, stored)
    undecided = copies * sum(x.judgement.undecided for x in judged)
    _warn_if_undecided(undecided, elements, bits)
    sums_ranks = plan.operator.sums_ranks
    fitting = [x for x in USUAL if all(x in piece.judgement.fitting for piece in judged)]
    return Report(
        verdict=_VERDICTS[worst],
        findings=findings,
        more_ties=more_ties,
        elements=elements,
        failing=int(np.count_nonzero(status == FAIL)),
        suspect=int(np.count_nonzero(status == SUSPECT)),
        undecided=undecided,
        first=first,
        status_map=status,
        rank_sums=tuple(map(str, fitting)) if sums_ranks else (),
        rank=None if rank is None else int(rank),
        ranks=plan.ranks,
        operator=plan.operator.name,
        scheme=plan.scheme.name,
        output_dtype=plan.output_dtype.name,
        target=plan.target,
        comm_mode=plan.comm_mode,
        allowed=str(allowed) if sums_ranks else "",
        worst=size.worst,
        max_abs_error=size.largest,
        relative_error=size.relative,
        cosine=size.cosine,
    )


def _counting_from(before: int, total: int, progress: Progress | None) -> Progress | None:
    """Turns a piece's progress into that of the whole call."""
    return progress and (lambda done, _: progress(before + done, total))


def _findings(
    judged: list[_Judged], stored: Inputs[np.ndarray]
) -> tuple[tuple[Finding, ...], bool]:
    """The causes in the pieces that do not pass, and whether there may be more."""
    wrong = [x for x in judged if x.judgement.status.any()]
    more = len(wrong) > _PIECES_DIAGNOSED
    alike: dict[str, list[tuple[Piece, Finding]]] = {}
    for x in wrong[:_PIECES_DIAGNOSED]:
        evidence = Evidence(x.hypothesis, x.output, x.judgement.status)
        findings, more_ties = diagnose(evidence, stored, x.number, x.judgement.fitting)
        if not x.piece.name:
            return findings, more_ties
        more |= more_ties
        for finding in findings:
            alike.setdefault(finding.message, []).append((x.piece, finding))
    return tuple(map(_in_whole_output, alike.values())), more


def _in_whole_output(alike: list[tuple[Piece, Finding]]) -> Finding:
    """One finding for pieces that have the same, with their names and their rows."""
    (first, finding), (last, _) = alike[0], alike[-1]
    start, stop = finding.rows or (0, len(last.rows))
    names = ", ".join(piece.name for piece, _ in alike)
    return dataclasses.replace(
        finding,
        message=f"in the output of {names}: {finding.message}",
        rank=first.rank if finding.rank is None and first is last else finding.rank,
        rows=(first.top + start, last.top + stop),
    )


def _warn_if_undecided(undecided: int, elements: int, accumulator_bits: int) -> None:
    if 2 * undecided <= elements:
        return
    wider = f"a larger accumulator_bits than {accumulator_bits}, " if accumulator_bits < 24 else ""
    warn(
        f"{describe_undecided(undecided, elements)}. A pass says little here. Use {wider}"
        "a shorter k, small integers (whose sums are exact), or values that neither cancel "
        "nor overflow."
    )
