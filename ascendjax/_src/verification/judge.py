"""Judges a whole piece of an output against a hypothesis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.targets.chips import get_target
from ascendjax._src.verification.chunks import Output, chunks
from ascendjax._src.verification.error_size import ErrorSize
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.rank_sums import USUAL

Progress = Callable[[int, int], object]
# Any output has a few elements that lie near zero by chance, and their intervals hold zero without
# being wide. So an interval is undecided only beyond this share of the output's median magnitude.
_TOLERABLE_SHARE = 0.1
_MEDIAN_SAMPLE = 2**16


class Judgement(NamedTuple):
    """What a whole output is found to be.

    Attributes:
        status: PASS, SUSPECT or FAIL for each element.
        fitting: the usual rank sums that fit every element.
        undecided: how many elements have an interval too wide to tell anything.
        nonzero: how many may be other than zero.
        goldens: the float32 golden of each chunk that does not pass, with its position.
    """

    status: np.ndarray
    fitting: tuple[RankSum, ...]
    undecided: int
    nonzero: int
    goldens: list[tuple[slice, slice, np.ndarray]]


def judge_output(
    hypothesis: Hypothesis, output: Output, size: ErrorSize, top: int, progress: Progress | None
) -> Judgement:
    """Judges every element of the piece that starts at row `top`, and adds its errors to `size`."""
    status = np.zeros(output.values.shape, np.uint8)
    tolerable_width = _TOLERABLE_SHARE * _median_magnitude(output.values)
    fitting, undecided, nonzero, done, goldens = USUAL, 0, 0, 0, []
    for rows, columns, chunk in chunks(hypothesis, output):
        fitting = chunk.fitting(fitting)
        if set(fitting).isdisjoint(hypothesis.allowed.sums):
            status[rows, columns] = chunk.status()
        golden = chunk.golden()
        if status[rows, columns].any():
            goldens.append((rows, columns, golden.astype(np.float32)))
        chunk.measure(size, golden, status[rows, columns], top)
        undecided += chunk.count_undecided(tolerable_width)
        nonzero += chunk.count_nonzero()
        done += status[rows, columns].size
        if progress:
            progress(done, status.size)
    return Judgement(status, fitting, undecided, nonzero, goldens)


def _median_magnitude(values: np.ndarray) -> float:
    """The median size of the finite values, from an even sample if there are many."""
    positions = np.linspace(0, values.size - 1, min(values.size, _MEDIAN_SAMPLE)).astype(int)
    sample = values.flat[positions].astype(np.float64)
    sizes = np.abs(sample[np.isfinite(sample)])
    return float(np.median(sizes)) if sizes.size else 0.0


def with_fitting_steps(hypothesis: Hypothesis, output: Output) -> Hypothesis:
    """The hypothesis with the steps of another of the chip's kernels, if those fit the output."""
    plan = hypothesis.plan
    others = [hypothesis.with_plan(steps=steps) for steps in plan.other_steps]
    may_overflow = plan.saturates_at is not None and get_target(plan.target).saturation_is_assumed
    if may_overflow and not np.isfinite(output.values).all():
        others.append(hypothesis.with_plan(saturates_at=None))
    for other in others:
        if all(chunk.passing().all() for _, _, chunk in chunks(other, output)):
            return other
    return hypothesis
