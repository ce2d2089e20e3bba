"""Is the output right but for a factor, or a constant, on each row or column?

These fits need no rule, so they catch the misuses of the scales and the bias that have none here.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis.arrays import times
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid, spread
from ascendjax._src.verification.diagnosis.sample import Sample, least_squares
from ascendjax._src.verification.diagnosis.scene import Crop
from ascendjax._src.verification.diagnosis.words import lines
from ascendjax._src.verification.hypothesis import Hypothesis, Side
from ascendjax._src.verification.intervals import Epilogue, finite_part

_MOST_UNKNOWNS = 64


class _Model(NamedTuple):
    """The free numbers of each line: a constant, or factors on its products.

    Attributes:
        side: "x1" for the rows, and "x2" for the columns.
        by_rank, by_block: whether each rank, and each k-block, has a factor of its own.
    """

    side: Side
    is_constant: bool = False
    by_rank: bool = False
    by_block: bool = False


def row_or_column_errors(evidence: Evidence) -> Iterator[Cause]:
    """Fits each model, the one with the fewest numbers first."""
    scene = evidence.scene
    ranks, plan = scene.hypothesis.ranks, scene.plan
    blocks = -(-plan.k // plan.k_block) if plan.scale_block else 1
    sides: tuple[Side, Side] = "x2", "x1"
    models = [_Model(side, is_constant) for is_constant in (False, True) for side in sides]
    scaled = [side for side in sides if f"{side}_scale" in scene.arrays]
    models += [_Model(side, by_rank=True) for side in scaled if ranks > 1]
    models += [_Model(side, by_rank=True, by_block=True) for side in scaled if blocks > 1]
    for model in models:
        unknowns = (ranks if model.by_rank else 1) * (blocks if model.by_block else 1)
        across = _across(evidence, model, unknowns)
        # A line must have so many elements that no such numbers fit it by chance.
        if unknowns <= _MOST_UNKNOWNS and len(across) >= unknowns + max(unknowns // 2, 5):
            is_evident = _is_evident(evidence.sample, model)
            if is_evident or evidence.is_gross:
                yield _cause(evidence, model, unknowns)._replace(is_evident=is_evident)


def _across(
    evidence: Evidence, model: _Model, unknowns: int, crop: Crop | None = None
) -> np.ndarray:
    """The lines of the other side on which each line is fitted."""
    count = max(4 * unknowns, 32)
    if model.side == "x1":
        return spread(np.flatnonzero(evidence.telling[evidence.focus.rows].any(axis=0)), count)
    numbers = evidence.scene.piece_numbers
    row = evidence.top + evidence.focus.rows[0] if crop is None else crop.rows[0]
    in_piece = np.flatnonzero(numbers[evidence.top + evidence.whole.rows] == numbers[row])
    return spread(in_piece[evidence.telling[in_piece].any(axis=1)], count)


def _shapes(sample: Sample, model: _Model) -> np.ndarray:
    """The (unknowns, rows, columns) contributions that the model's numbers multiply."""
    if model.is_constant:
        return np.ones((1, *sample.residual.shape))
    (a, b), plan = sample.factors, sample.hypothesis.plan
    width = plan.k_block if model.by_block else plan.k
    blocks = [a[:, :, x : x + width] @ b[:, x : x + width] for x in range(0, plan.k, width)]
    shapes = np.stack(blocks, axis=1) * sample.gains[:, None]
    bias = sample.hypothesis.inputs.bias
    scales_bias = plan.steps[:1] == (Step.BIAS,) and not plan.scheme.scales_in_sum
    if bias is not None and scales_bias and f"{model.side}_scale" in sample.crop.scene.arrays:
        shapes = shapes + (bias[:, None] * sample.gains)[:, None]
    shapes = shapes if model.by_rank else shapes.sum(axis=0, keepdims=True)
    return finite_part(shapes.reshape(-1, *sample.residual.shape))


def _fitted(sample: Sample, model: _Model) -> np.ndarray:
    """The (lines, unknowns) numbers, less those of a right output."""
    roots, axis = np.sqrt(sample.weights), 1 if model.side == "x1" else 2
    shapes, target = _shapes(sample, model) * roots, sample.residual * roots
    return least_squares(np.moveaxis(shapes, axis, 0), target if axis == 1 else target.T)


def _is_evident(sample: Sample, model: _Model) -> bool:
    numbers = _fitted(sample, model)
    per_line = numbers.T[:, :, None] if model.side == "x1" else numbers.T[:, None]
    left = sample.residual - (_shapes(sample, model) * per_line).sum(axis=0)
    return sample.is_evident(left, numbers.size)


def _refitted(evidence: Evidence, model: _Model, unknowns: int, crop: Crop) -> Hypothesis:
    """The crop's hypothesis, with the numbers that suit each of its lines."""
    hypothesis, across = crop.hypothesis, _across(evidence, model, unknowns, crop)
    if len(across) < unknowns + 3:
        return hypothesis
    is_rows = model.side == "x1"
    grid = Grid(crop.rows - evidence.top, across) if is_rows else Grid(across, crop.columns)
    numbers = _fitted(evidence.sample_at(grid), model)
    numbers *= np.reshape(grid.of(evidence.telling).any(axis=int(is_rows)), (-1, 1))
    if model.is_constant:
        constants = numbers if is_rows else numbers.T
        constants = np.rint(constants) if hypothesis.plan.output_dtype == np.int32 else constants
        return hypothesis._replace(epilogue=Epilogue(hypothesis.plan.output_dtype, bias=constants))
    name = f"{model.side}_scale" if f"{model.side}_scale" in evidence.scene.arrays else model.side
    factors = 1 + numbers.reshape(len(numbers), hypothesis.ranks if model.by_rank else 1, -1)
    return times(hypothesis, name, factors.swapaxes(0, 1))


def _cause(evidence: Evidence, model: _Model, unknowns: int) -> Cause:
    scene, noun = evidence.scene, "row" if model.side == "x1" else "column"
    theory = scene.supposing(functools.partial(_refitted, evidence, model, unknowns))
    numbers = _fitted(evidence.sample, model)
    wrong = np.flatnonzero(evidence.telling.any(axis=int(model.side == "x1")))
    which = lines(noun, wrong + evidence.top * (noun == "row"))
    if model.is_constant:
        sizes = f"from {numbers.min():.3g} to {numbers.max():.3g} in a sample"
        what = f"a constant is added to each of {which}, {sizes}"
        advice = "Look for a zero point, a padding or a buffer's old contents that enter the sum"
        if "bias" in scene.arrays and noun == "column":
            advice = "Check how the bias is read and added"
        elif "bias" in scene.arrays:
            advice = "Check that the bias goes with the columns"
        return Cause("bias", what, advice, theory, is_fitted=True)
    scale = f"{model.side}_scale"
    advice = f"Check how {scale} is read and applied"
    if scale not in scene.arrays:
        advice = f"The call has no {scale}; look for a stray multiplication"
    parts = numbers.reshape(len(numbers), scene.hypothesis.ranks if model.by_rank else 1, -1)
    spans = np.abs(parts).mean(axis=0)
    ranks, blocks = (np.flatnonzero(spans.max(axis=x) > spans.max() / 8) for x in (1, 0))
    what = f"each of {which} is right but for a factor"
    if model.by_block:
        what += f" on each of {lines('k-block', blocks)}"
    if model.by_rank and scene.hypothesis.ranks > 1:
        what += f" {'of' if model.by_block else 'on the partial of'} {lines('rank', ranks)}"
    what += f", from {1 + numbers.min():.3g} to {1 + numbers.max():.3g} in a sample"
    kind = "scale_layout" if model.by_block else "line_factor"
    rank = (
        int(ranks[0]) if len(ranks) == 1 and scene.hypothesis.ranks > 1 and model.by_rank else None
    )
    return Cause(kind, what, advice, theory, rank, is_fitted=True, is_costly=unknowns > 1)  # type: ignore[arg-type]
