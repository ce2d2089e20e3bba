"""An expected output that does not depend on how this machine orders a float32 matmul."""

from collections.abc import Iterator

import jax
import numpy as np

from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.run import apply_steps
from ascendjax._src.verification.accumulators import tiles
from ascendjax._src.verification.envelope import center_of
from ascendjax._src.verification.floats import KEEPING
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import Interval
from ascendjax._src.verification.judge import Progress
from ascendjax._src.verification.pieces import on_host, pieces_of
from ascendjax._src.verification.rank_sums import Summer, allowed_sums


@np.errstate(all="ignore")
def golden(plan: Plan, inputs: Inputs[jax.Array], progress: Progress | None = None) -> np.ndarray:
    """Each rank's result, stacked: float64 accumulators, then the plan's steps and rank sum.

    Subnormals are kept. `progress(done, total)` counts output elements.
    """
    joined = np.zeros((plan.ranks * plan.output_rows, plan.n), plan.output_dtype)
    copies = plan.ranks if plan.operator.sums_to_all else 1
    pieces, done = pieces_of(plan, on_host(plan, inputs)), 0
    for piece in pieces[: len(pieces) // copies]:
        result = joined[piece.rows.start : piece.rows.stop]
        for down, across, values in _tiles_of(Hypothesis(plan, piece.inputs, allowed_sums(plan))):
            result[down, across] = values
            done += values.size * copies
            if progress:
                progress(done, joined.size)
    results = joined.reshape(plan.ranks, *plan.output_shape)
    results[1:copies] = results[0]
    return results


def _tiles_of(hypothesis: Hypothesis) -> Iterator[tuple[slice, slice, np.ndarray]]:
    plan = hypothesis.plan
    rows = np.arange(hypothesis.inputs.x1.lines)
    for down, across, a, b in tiles(hypothesis, rows, np.arange(plan.n)):
        terms = hypothesis.terms(down, across)
        sums = center_of(hypothesis, a.values @ b.values, terms)
        if plan.output_dtype != np.int32:
            sums = sums.astype(np.float32)
        partials = Interval(apply_steps(hypothesis.after_sum, sums, terms, KEEPING)[None])
        owner_ranks = rows[down] // hypothesis.rows_per_owner
        (total,) = Summer(partials, owner_ranks, plan.output_dtype).totals(plan.rank_sum)
        values = total.ends[0]
        if plan.operator.sums_ranks and plan.rank_sum.never_negative_zero:
            values = values + 0  # This turns -0 into +0, as a sum that starts from +0 does.
        yield down, across, values
