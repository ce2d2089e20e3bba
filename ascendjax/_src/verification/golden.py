"""An expected output that does not depend on how this machine orders a float32 matmul."""

import numpy as np

from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.steps import finish
from ascendjax._src.verification.accumulators import tiles
from ascendjax._src.verification.envelope import center_of
from ascendjax._src.verification.floats import KEEPING
from ascendjax._src.verification.intervals import Interval
from ascendjax._src.verification.judge import Progress
from ascendjax._src.verification.model import Model, load_on_host
from ascendjax._src.verification.rank_sums import Summer, allowed_sums


@np.errstate(all="ignore")
def golden(plan: Plan, stacked: Operands, progress: Progress | None = None) -> np.ndarray:
    """The (R, m / R, n) output: float64 accumulators, then the plan's steps and rank sum.

    Subnormals are kept. `progress(done, total)` counts output elements.
    """
    model = Model(plan, load_on_host(plan, stacked), allowed_sums(plan))
    share, rank_sum = plan.m // model.ranks, plan.rank_sum
    rows, result, done = np.arange(plan.m), np.empty((plan.m, plan.n), plan.output_dtype), 0
    for down, across, a, b in tiles(model, rows, np.arange(plan.n)):
        operands = model.step_operands(down, across)
        sums = center_of(model, a.values @ b.values, operands).astype(np.float32)
        partials = Interval(finish(model.after_sum, sums, operands, KEEPING)[None])
        (total,) = Summer(partials, rows[down] // share, plan.output_dtype).totals(rank_sum)
        # Adding +0 turns -0 into +0, as a sum that starts from +0 does.
        result[down, across] = total.ends[0] + 0 if rank_sum.never_negative_zero else total.ends[0]
        done += total.ends.size
        if progress:
            progress(done, result.size)
    return result.reshape(model.ranks, share, plan.n)
