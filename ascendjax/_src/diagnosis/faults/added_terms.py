"""Are the bias, the residual and the offset added where they belong, and as often?

Is the output right but for a factor, or a constant, on each row or column?

These fits need no rule, so they catch the misuses of the scales and the bias that have none here.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    Crop,
    Scene,
    in_turn,
    lines,
    times,
    values_in,
    with_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Grid, Sample, least_squares, spread
from ascendjax._src.diagnosis.screening import partials_of
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.hypothesis import Hypothesis, Side
from ascendjax._src.verification.intervals import Epilogue, finite_part

_SCALINGS = Step.SCALES, Step.SCALES_19_BITS, Step.X1_SCALE, Step.X2_SCALE


def misplaced_terms(evidence: Evidence) -> Iterator[Cause]:
    """A term that is missing, added too seldom or too often, or at the wrong step."""
    scene, steps = evidence.scene, evidence.scene.plan.steps
    for name in ("bias", "residual", "x2_offset"):
        if name not in scene.arrays or not scene.arrays[name].memory.any():
            continue
        if name == "bias" and Step.BIAS not in steps:
            for before, how in (((), ""), ((Step.FLOAT16,), " after a rounding to float16")):
                theory = scene.with_fields(
                    plan=scene.plan._replace(steps=(*steps, *before, Step.BIAS))
                )
                advice = "The vendor's kernel here drops it"
                yield Cause("bias", f"the bias is added{how}", advice, theory)
            continue
        yield from _counted(evidence, name)
        yield from _at_other_steps(scene, name)
        if name == "bias":
            what, advice = "the bias is indexed by the row", "It has one value for each column"
            yield Cause("bias", what, advice, scene.supposing(_by_rows))
        if scene.plan.operator.sums_ranks and name != "x2_offset":
            yield from _across_ranks(scene, name)


def _noun(name: str) -> str:
    return name if name == "x2_offset" else f"the {name}"


def _times(name: str, counts: np.ndarray, crop: Crop) -> Hypothesis:
    return times(crop.hypothesis, name, counts[:, None, None])


def _counted(evidence: Evidence, name: str) -> Iterator[Cause]:
    """Each rank's term counts 0 times, or as many times as a fit says."""
    scene, sample, ranks = evidence.scene, evidence.sample, evidence.scene.hypothesis.ranks
    noun, own = _noun(name), f"Each rank adds its own {name} to its partial"

    def cause(what: str, advice: str, counts: np.ndarray, rank: int | None = None) -> Cause:
        theory = scene.supposing(functools.partial(_times, name, counts))
        return Cause("bias", what, advice, theory, rank)

    yield cause(f"{noun} is missing", "Check that it reaches the kernel", np.zeros(ranks))
    shares = sample.partials - partials_of(_times(name, np.zeros(ranks), sample.crop))
    holders = np.flatnonzero(values_in(sample.hypothesis, name).any(axis=(1, 2)))
    if ranks > 1 and len(holders) > 1:
        for rank in holders.tolist():
            mine = np.arange(ranks) == rank
            yield cause(f"{noun} is added once, on rank {rank} alone", own, 1.0 * mine, rank)
            if len(holders) > 2:
                yield cause(f"{noun} is missing on rank {rank}", own, 1.0 * ~mine, rank)
    (fitted,) = sample.counts(shares.sum(axis=0)[None])
    count = min(round(fitted), 1 / ranks, 0.5, key=lambda x: abs(x - fitted))
    if count == -1:
        advice = "The vendor's offset is added, where a zero point is subtracted"
        advice = advice if name == "x2_offset" else "Check its sign"
        yield cause(f"{noun} is subtracted", advice, -np.ones(ranks))
    elif count not in (0, 1):
        advice = "Check that it is added once, and not for each tile of k or on each pass"
        if ranks > 1 and count in (ranks, 1 / ranks):
            advice = f"{own}, once and undivided"
        whole = cause(f"{noun} counts {count:g} times", advice, np.full(ranks, count))
        yield whole._replace(factor=float(count))
    counts = np.rint(sample.counts(shares))
    if len(set(counts)) > 1 and np.count_nonzero(counts) > 1:
        groups = (
            f"{x:g} times on {lines('rank', np.flatnonzero(counts == x))}"
            for x in set(counts) - {1}
        )
        yield cause(f"{noun} counts {', and '.join(groups)}", own, counts + 0.0)


def _at_other_steps(scene: Scene, name: str) -> Iterator[Cause]:
    plan = scene.plan
    if name == "x2_offset":
        steps = Step.X2_SCALE, Step.OFFSET, *([Step.ROUND] * (Step.ROUND in plan.weight_steps))
        theory = scene.with_fields(plan=plan._replace(weight_steps=steps))
        yield Cause("bias", "x2_offset is added after x2_scale", "It belongs before it", theory)
    rest = tuple(step for step in plan.steps if step != Step.BIAS)
    if name == "residual" and set(rest) & set(_SCALINGS):
        what, advice = "the residual is added before the scales", "It belongs after them"
        yield Cause("bias", what, advice, scene.supposing(functools.partial(_scaled_too, name)))
    if name != "bias" or not set(rest) & set(_SCALINGS):
        return
    first = plan.steps[0] == Step.BIAS
    now, right = ("after", "before") if first else ("before", "after")
    moved = plan._replace(steps=(*rest, Step.BIAS) if first else (Step.BIAS, *rest))
    what, advice = f"the bias is added {now} the scales", f"Here it belongs {right} them"
    yield Cause("bias", what, advice, scene.with_fields(plan=moved))
    if "x1_scale" in scene.arrays and "x2_scale" in scene.arrays:
        for one, other in itertools.permutations((Step.X1_SCALE, Step.X2_SCALE)):
            steps = one, Step.BIAS, other
            what = f"the bias is added between the scales: {in_turn(steps)}"
            yield Cause("bias", what, advice, scene.with_fields(plan=plan._replace(steps=steps)))


def _scaled_too(name: str, crop: Crop) -> Hypothesis:
    values, terms = (
        values_in(crop.hypothesis, name),
        crop.hypothesis.terms(slice(None), slice(None)),
    )
    for scale in (terms.x1_scale, terms.x2_scale):
        values = values if scale is None else values * scale
    return with_values(crop.hypothesis, name, values)


def _by_rows(crop: Crop) -> Hypothesis:
    """A bias that precedes the scales is multiplied by them here, to be added at the end."""
    hypothesis, bias = crop.hypothesis, crop.scene.arrays["bias"]
    line = crop.where(crop.scene.arrays["x1"]).line % bias.extent[0]
    added = bias.read(crop.where(bias)._replace(line=line))
    terms = hypothesis.terms(slice(None), slice(None))
    for scale in (terms.x1_scale, terms.x2_scale) if hypothesis.plan.steps[0] == Step.BIAS else ():
        added = added if scale is None else added * scale
    epilogue = Epilogue(hypothesis.plan.output_dtype, bias=added.sum(axis=0))
    return _times("bias", np.zeros(hypothesis.ranks), crop)._replace(epilogue=epilogue)


def _late(name: str, rank: int | None, is_extra: bool, crop: Crop) -> Hypothesis:
    """One rank's term is added to the sum. With no rank, it is that of the row's holder."""
    hypothesis = crop.hypothesis
    term = getattr(hypothesis.inputs, name)[crop.holder if rank is None else rank]
    if not is_extra:
        hypothesis = _times(name, np.zeros(hypothesis.ranks), crop)
    return hypothesis._replace(epilogue=Epilogue(hypothesis.plan.output_dtype, bias=term))


def _across_ranks(scene: Scene, name: str) -> Iterator[Cause]:
    given = scene.arrays[name].stored.reshape(scene.plan.ranks, -1)
    holders = np.flatnonzero(given.any(axis=1)).tolist()
    noun, own = _noun(name), f"Each rank adds its own {name} to its partial"
    is_one = len(holders) == 1 or bool((given == given[0]).all())
    sources: list[tuple[int | None, str]] = [(holders[0], noun)]
    if not is_one:
        sources = [(rank, f"rank {rank}'s {name}") for rank in holders]
    if scene.holders[0] >= 0 and (len(holders) == 1 or not is_one):
        sources.append((None, f"the {name} of the rank that holds the row"))
    for is_extra, (rank, whose) in itertools.product((False, True), sources):
        change = functools.partial(_late, name, rank, is_extra)
        theory = scene.supposing(change, scene.holders if rank is None else None)
        what = f"{whose} is added {'once more' if is_extra else 'once'}, after the sum"
        yield Cause("bias", what, own, theory, None if is_one else rank)
    if len(holders) == 1:

        def everywhere(crop: Crop) -> Hypothesis:
            values = values_in(crop.hypothesis, name)
            return with_values(
                crop.hypothesis, name, np.broadcast_to(values[holders], values.shape)
            )

        what = f"rank {holders[0]}'s {name} is added on every rank"
        yield Cause("bias", what, own, scene.supposing(everywhere))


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
