"""Judges each piece of a planned call, and puts the report together."""

from typing import NamedTuple

import jax
import numpy as np

from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan, check_sum_is_made
from ascendjax._src.verification.actual import check_dtype, equal_copies, locate
from ascendjax._src.verification.diagnosis.diagnose import diagnose
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.scene import Scene
from ascendjax._src.verification.hypothesis import Hypothesis, Piece, on_host, pieces_of
from ascendjax._src.verification.intervals import USUAL, allowed_sums
from ascendjax._src.verification.judge import (
    FAIL,
    SUSPECT,
    Judgement,
    Output,
    Progress,
    judge_output,
    with_fitting_steps,
)
from ascendjax._src.verification.report import (
    ErrorSize,
    Finding,
    Report,
    Verdict,
    is_mostly_undecided,
)

_VERDICTS: tuple[Verdict, ...] = ("pass", "suspect", "fail")


class _Judged(NamedTuple):
    """A piece, what it was held to, and what its output was found to be."""

    piece: Piece
    hypothesis: Hypothesis
    judgement: Judgement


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
    output_uncertainty: float = 0.0,
) -> Report:
    """`verify`, for a call that has been planned. `Hypothesis` describes `output_uncertainty`."""
    bits = static_int("accumulator_bits", accumulator_bits, 8, 24)
    check_dtype(actual, plan)
    check_sum_is_made(plan, order, accumulate)
    allowed = allowed_sums(plan, order, accumulate)  # type: ignore[arg-type]  # It checks them.
    values, top = locate(actual, plan, rank)
    stored = on_host(plan, inputs)
    pieces = pieces_of(plan, stored)
    _check_not_empty(values, pieces)
    copies = equal_copies(values, plan) if rank is None else 0
    if copies:
        values, pieces = values[: plan.output_rows], [Piece(pieces[0].inputs)]
    status = np.zeros(values.shape, np.uint8)
    judged: list[_Judged] = []
    size = ErrorSize()
    for piece in pieces:
        start, stop = max(piece.rows.start, top), min(piece.rows.stop, top + len(values))
        if start >= stop:
            continue
        hypothesis = Hypothesis(plan, piece.inputs, allowed, bits, output_uncertainty)
        here, rows = slice(start - top, stop - top), np.arange(start, stop) - piece.top
        output = Output(values[here], rows, np.arange(plan.n), rows // hypothesis.rows_per_owner)
        report_progress = _counting_from(here.start * plan.n, status.size, progress)
        with np.errstate(all="ignore"):
            hypothesis = with_fitting_steps(hypothesis, output)
            judgement = judge_output(hypothesis, output, size, piece.top, report_progress)
        status[here] = judgement.status
        judged.append(_Judged(piece, hypothesis, judgement))

    fitting = tuple(x for x in USUAL if all(x in piece.judgement.fitting for piece in judged))
    findings: tuple[Finding, ...] = ()
    more_ties = False
    if status.any():
        scene = Scene(judged[0].hypothesis, stored, pieces)
        evidence = Evidence(scene, values, top, status, _golden(values, top, judged), fitting)
        findings, more_ties = diagnose(evidence)

    copies = max(copies, 1)
    status = np.tile(status, (copies, 1)) if copies > 1 else status
    elements = copies * sum(x.judgement.status.size for x in judged)
    worst = int(status.max(initial=0))
    first = None
    if worst:
        row, column = divmod(int(status.argmax()), plan.n)
        first = top + row, column
    undecided = copies * sum(x.judgement.undecided for x in judged)
    if is_mostly_undecided(undecided, copies * sum(x.judgement.nonzero for x in judged)):
        worst = max(worst, SUSPECT)
    sums_ranks = plan.operator.sums_ranks
    return Report(
        verdict=_VERDICTS[worst],
        findings=findings,
        more_ties=more_ties,
        elements=elements,
        failing=int(np.count_nonzero(status == FAIL)),
        suspect=int(np.count_nonzero(status == SUSPECT)),
        undecided=undecided,
        ignored_rows=len(status) - elements // plan.n,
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


def _check_not_empty(values: np.ndarray, pieces: list[Piece]) -> None:
    if not values.size:
        raise AscendError(f"The output has shape {values.shape}, so there is nothing to verify.")
    if not pieces:
        raise AscendError(
            f"group_list gives none of the {len(values)} rows to an expert, so there is nothing "
            "to verify. Pass the list that the kernel read."
        )


def _counting_from(before: int, total: int, progress: Progress | None) -> Progress | None:
    """Turns a piece's progress into that of the whole call."""
    return progress and (lambda done, _: progress(before + done, total))


def _golden(values: np.ndarray, top: int, judged: list[_Judged]) -> np.ndarray:
    """The golden in float32. Where a whole chunk passes, the output itself stands for it."""
    golden = values.astype(np.float32)
    for piece, _, judgement in judged:
        own = golden[max(piece.top - top, 0) :]
        while judgement.goldens:  # Popping frees each as it is copied.
            rows, columns, chunk = judgement.goldens.pop()
            own[rows, columns] = chunk
    return golden
