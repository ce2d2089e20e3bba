"""Faults in the terms that are added to the product: the bias, the residual and the offset.

`misplaced_terms` tries each known mistake. `row_or_column_errors` is a fallback that fits a free
constant or factor to each row or column. It finds the misuses of a scale or a bias that no other
family knows.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    CallData,
    Crop,
    argument_values,
    multiply_argument,
    with_argument_values,
)
from ascendjax._src.diagnosis.evidence import (
    Cause,
    Evidence,
    FitSample,
    Grid,
    least_squares,
    spread_sample,
)
from ascendjax._src.diagnosis.injection import Epilogue, FaultHypothesis, Side
from ascendjax._src.diagnosis.screening import unrounded_partials
from ascendjax._src.diagnosis.wording import format_indices, format_rows, format_steps
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.report import FindingKind

_SCALING_STEPS = Step.SCALES, Step.SCALES_19_BITS, Step.X1_SCALE, Step.X2_SCALE

_MAX_UNKNOWNS = 64


class _LineModel(NamedTuple):
    """Which free numbers each row or column has: a constant, or factors on its products.

    Attributes:
        side: "x1" for the rows, and "x2" for the columns.
        is_constant: whether the number is added, and not multiplied.
        by_rank, by_block: whether each rank, and each k-block, has a factor of its own.
    """

    side: Side
    is_constant: bool = False
    by_rank: bool = False
    by_block: bool = False


def misplaced_terms(evidence: Evidence) -> Iterator[Cause]:
    """Tries a term that is missing, counts the wrong number of times, or comes at a wrong step."""
    call_data, steps = evidence.call_data, evidence.call_data.plan.steps
    for name in ("bias", "residual", "x2_offset"):
        if name not in call_data.arrays or not call_data.arrays[name].memory.any():
            continue
        if name == "bias" and Step.BIAS not in steps:
            for before, how in (((), ""), ((Step.FLOAT16,), " after a rounding to float16")):
                grade_fn = call_data.grader_with_fields(
                    plan=call_data.plan._replace(steps=(*steps, *before, Step.BIAS))
                )
                advice = "The vendor's kernel ignores the bias in this call"
                yield Cause("bias", f"the bias is added{how}", advice, grade_fn)
            continue
        yield from _wrong_counts(evidence, name)
        yield from _wrong_steps(call_data, name)
        if name == "bias":
            description = "the bias is indexed by the row"
            advice = "It has one value for each column"
            yield Cause("bias", description, advice, call_data.grader(_bias_by_row))
        if call_data.plan.operator.sums_ranks and name != "x2_offset":
            yield from _wrong_ranks(call_data, name)


def row_or_column_errors(evidence: Evidence) -> Iterator[Cause]:
    """Fits a constant or factors to each row or column. Models with fewer numbers come first."""
    call_data = evidence.call_data
    ranks, plan = call_data.hypothesis.ranks, call_data.plan
    blocks = -(-plan.k // plan.k_block) if plan.scale_block else 1
    sides: tuple[Side, Side] = "x2", "x1"
    models = [_LineModel(side, is_constant) for is_constant in (False, True) for side in sides]
    scaled = [side for side in sides if f"{side}_scale" in call_data.arrays]
    models += [_LineModel(side, by_rank=True) for side in scaled if ranks > 1]
    models += [_LineModel(side, by_rank=True, by_block=True) for side in scaled if blocks > 1]
    for model in models:
        unknowns = (ranks if model.by_rank else 1) * (blocks if model.by_block else 1)
        across = _crossing_lines(evidence, model, unknowns)
        # A line needs enough elements that the numbers cannot fit it by chance.
        if unknowns <= _MAX_UNKNOWNS and len(across) >= unknowns + max(unknowns // 2, 5):
            is_significant = _is_significant(evidence.fit_sample, model)
            if is_significant or evidence.has_large_errors:
                yield _line_cause(evidence, model, unknowns)._replace(is_significant=is_significant)


def _noun(name: str) -> str:
    return name if name == "x2_offset" else f"the {name}"


def _multiply_term(name: str, counts: np.ndarray, crop: Crop) -> FaultHypothesis:
    """Multiplies each rank's term by that rank's count."""
    return multiply_argument(crop.hypothesis, name, counts[:, None, None])


def _wrong_counts(evidence: Evidence, name: str) -> Iterator[Cause]:
    """Tries terms that are missing on some ranks, and terms whose counts come from a fit."""
    call_data = evidence.call_data
    sample = evidence.fit_sample
    ranks = evidence.call_data.hypothesis.ranks
    noun, per_rank_advice = _noun(name), f"Each rank adds its own {name} to its partial"

    def cause(description: str, advice: str, counts: np.ndarray, rank: int | None = None) -> Cause:
        grade_fn = call_data.grader(functools.partial(_multiply_term, name, counts))
        return Cause("bias", description, advice, grade_fn, rank)

    yield cause(f"{noun} is missing", "Check that it reaches the kernel", np.zeros(ranks))
    shares = sample.partials - unrounded_partials(
        _multiply_term(name, np.zeros(ranks), sample.crop)
    )
    ranks_with_term = np.flatnonzero(argument_values(sample.hypothesis, name).any(axis=(1, 2)))
    if ranks > 1 and len(ranks_with_term) > 1:
        for rank in ranks_with_term.tolist():
            is_this_rank = np.arange(ranks) == rank
            yield cause(
                f"{noun} is added once, only on rank {rank}",
                per_rank_advice,
                is_this_rank.astype(float),
                rank,
            )
            if len(ranks_with_term) > 2:
                yield cause(
                    f"{noun} is missing on rank {rank}",
                    per_rank_advice,
                    (~is_this_rank).astype(float),
                    rank,
                )
    (fitted,) = sample.counts(shares.sum(axis=0)[None])
    count = min(round(fitted), 1 / ranks, 0.5, key=lambda x: abs(x - fitted))
    if count == -1:
        advice = "Check its sign"
        if name == "x2_offset":
            advice = "The vendor's offset is added, where a zero point is subtracted"
        yield cause(f"{noun} is subtracted", advice, -np.ones(ranks))
    elif count not in (0, 1):
        advice = "Check that it is added once, and not for each tile of k or on each pass"
        if ranks > 1 and count in (ranks, 1 / ranks):
            advice = f"{per_rank_advice}, once, and does not divide it"
        whole = cause(f"{noun} is counted {count:g} times", advice, np.full(ranks, count))
        yield whole._replace(factor=float(count))
    counts = np.rint(sample.counts(shares))
    if len(set(counts)) > 1 and np.count_nonzero(counts) > 1:
        groups = (
            f"{x:g} times on {format_indices('rank', np.flatnonzero(counts == x))}"
            for x in set(counts) - {1}
        )
        yield cause(f"{noun} is counted {', and '.join(groups)}", per_rank_advice, counts + 0.0)


def _wrong_steps(call_data: CallData, name: str) -> Iterator[Cause]:
    """Tries the term on the other side of the scales, or between them."""
    plan = call_data.plan
    if name == "x2_offset":
        steps: tuple[Step, ...] = (Step.X2_SCALE, Step.OFFSET)
        if Step.ROUND in plan.weight_steps:
            steps += (Step.ROUND,)
        grade_fn = call_data.grader_with_fields(plan=plan._replace(weight_steps=steps))
        yield Cause(
            "bias",
            "x2_offset is added after x2_scale",
            "It must be added before the scale",
            grade_fn,
        )
    rest = tuple(step for step in plan.steps if step != Step.BIAS)
    if name == "residual" and set(rest) & set(_SCALING_STEPS):
        description, advice = (
            "the residual is added before the scales",
            "It must be added after them",
        )
        yield Cause(
            "bias", description, advice, call_data.grader(functools.partial(_scale_term, name))
        )
    if name != "bias" or not set(rest) & set(_SCALING_STEPS):
        return
    first = plan.steps[0] == Step.BIAS
    now, right = ("after", "before") if first else ("before", "after")
    moved = plan._replace(steps=(*rest, Step.BIAS) if first else (Step.BIAS, *rest))
    description, advice = (
        f"the bias is added {now} the scales",
        f"In this call it must be added {right} them",
    )
    yield Cause("bias", description, advice, call_data.grader_with_fields(plan=moved))
    if "x1_scale" in call_data.arrays and "x2_scale" in call_data.arrays:
        for one, other in itertools.permutations((Step.X1_SCALE, Step.X2_SCALE)):
            steps = one, Step.BIAS, other
            description = f"the bias is added between the scales: {format_steps(steps)}"
            yield Cause(
                "bias",
                description,
                advice,
                call_data.grader_with_fields(plan=plan._replace(steps=steps)),
            )


def _scale_term(name: str, crop: Crop) -> FaultHypothesis:
    """Multiplies the term by the scales, as if it were added before them."""
    values = argument_values(crop.hypothesis, name)
    terms = crop.hypothesis.terms(slice(None), slice(None))
    for scale in (terms.x1_scale, terms.x2_scale):
        values = values if scale is None else values * scale
    return with_argument_values(crop.hypothesis, name, values)


def _bias_by_row(crop: Crop) -> FaultHypothesis:
    """Indexes the bias by the row. It is added last, so it is scaled here if it belongs first."""
    hypothesis, bias = crop.hypothesis, crop.call_data.arrays["bias"]
    line = crop.coordinates(crop.call_data.arrays["x1"]).line % bias.extent[0]
    added = bias.read(crop.coordinates(bias)._replace(line=line))
    terms = hypothesis.terms(slice(None), slice(None))
    if hypothesis.plan.steps[0] == Step.BIAS:
        for scale in (terms.x1_scale, terms.x2_scale):
            added = added if scale is None else added * scale
    epilogue = Epilogue(hypothesis.plan.output_dtype, bias=added.sum(axis=0))
    return _multiply_term("bias", np.zeros(hypothesis.ranks), crop).replace(epilogue=epilogue)


def _add_after_sum(name: str, rank: int | None, is_extra: bool, crop: Crop) -> FaultHypothesis:
    """Adds one rank's term after the sum. `rank=None` means the rank that holds the row."""
    hypothesis = crop.hypothesis
    term = getattr(hypothesis.inputs, name)[crop.holder if rank is None else rank]
    if not is_extra:
        hypothesis = _multiply_term(name, np.zeros(hypothesis.ranks), crop)
    return hypothesis.replace(epilogue=Epilogue(hypothesis.plan.output_dtype, bias=term))


def _wrong_ranks(call_data: CallData, name: str) -> Iterator[Cause]:
    """Tries one rank's term added after the sum, or added on every rank."""
    given = call_data.arrays[name].stored.reshape(call_data.plan.ranks, -1)
    ranks_with_term = np.flatnonzero(given.any(axis=1)).tolist()
    noun, per_rank_advice = _noun(name), f"Each rank adds its own {name} to its partial"
    is_shared = len(ranks_with_term) == 1 or bool((given == given[0]).all())
    sources: list[tuple[int | None, str]] = [(ranks_with_term[0], noun)]
    if not is_shared:
        sources = [(rank, f"rank {rank}'s {name}") for rank in ranks_with_term]
    if call_data.holders[0] >= 0 and (len(ranks_with_term) == 1 or not is_shared):
        sources.append((None, f"the {name} of the rank that holds the row"))
    for is_extra, (rank, term_name) in itertools.product((False, True), sources):
        change = functools.partial(_add_after_sum, name, rank, is_extra)
        grade_fn = call_data.grader(change, call_data.holders if rank is None else None)
        description = f"{term_name} is added {'once more' if is_extra else 'once'}, after the sum"
        yield Cause("bias", description, per_rank_advice, grade_fn, None if is_shared else rank)
    if len(ranks_with_term) == 1:

        def everywhere(crop: Crop) -> FaultHypothesis:
            values = argument_values(crop.hypothesis, name)
            return with_argument_values(
                crop.hypothesis, name, np.broadcast_to(values[ranks_with_term], values.shape)
            )

        description = f"rank {ranks_with_term[0]}'s {name} is added on every rank"
        yield Cause("bias", description, per_rank_advice, call_data.grader(everywhere))


def _crossing_lines(
    evidence: Evidence, model: _LineModel, unknowns: int, crop: Crop | None = None
) -> np.ndarray:
    """Returns the columns on which each row is fitted, or the rows for each column."""
    count = max(4 * unknowns, 32)
    if model.side == "x1":
        return spread_sample(
            np.flatnonzero(evidence.must_explain[evidence.fit_grid.rows].any(axis=0)), count
        )
    piece_numbers = evidence.call_data.piece_numbers
    row = evidence.top + evidence.fit_grid.rows[0] if crop is None else crop.rows[0]
    in_piece = np.flatnonzero(
        piece_numbers[evidence.top + evidence.whole.rows] == piece_numbers[row]
    )
    return spread_sample(in_piece[evidence.must_explain[in_piece].any(axis=1)], count)


def _contributions(sample: FitSample, model: _LineModel) -> np.ndarray:
    """Returns the (unknowns, rows, columns) contributions that the model's numbers multiply."""
    if model.is_constant:
        return np.ones((1, *sample.residual.shape))
    (a, b), plan = sample.factors, sample.hypothesis.plan
    width = plan.k_block if model.by_block else plan.k
    blocks = [a[:, :, x : x + width] @ b[:, x : x + width] for x in range(0, plan.k, width)]
    contributions = np.stack(blocks, axis=1) * sample.scales[:, None]
    bias = sample.hypothesis.inputs.bias
    scales_bias = plan.steps[:1] == (Step.BIAS,) and not plan.scheme.scales_in_sum
    if bias is not None and scales_bias and f"{model.side}_scale" in sample.crop.call_data.arrays:
        contributions = contributions + (bias[:, None] * sample.scales)[:, None]
    contributions = contributions if model.by_rank else contributions.sum(axis=0, keepdims=True)
    return finite_part(contributions.reshape(-1, *sample.residual.shape))


def _fit_lines(sample: FitSample, model: _LineModel) -> np.ndarray:
    """Returns the (lines, unknowns) fitted numbers. They are all 0 for a correct output."""
    roots, axis = np.sqrt(sample.weights), 1 if model.side == "x1" else 2
    contributions, target = _contributions(sample, model) * roots, sample.residual * roots
    return least_squares(np.moveaxis(contributions, axis, 0), target if axis == 1 else target.T)


def _is_significant(sample: FitSample, model: _LineModel) -> bool:
    coefficients = _fit_lines(sample, model)
    per_line = coefficients.T[:, :, None] if model.side == "x1" else coefficients.T[:, None]
    remainder = sample.residual - (_contributions(sample, model) * per_line).sum(axis=0)
    return sample.is_significant(remainder, coefficients.size)


def _apply_line_fit(
    evidence: Evidence, model: _LineModel, unknowns: int, crop: Crop
) -> FaultHypothesis:
    """Fits each line of the crop, and returns the hypothesis with those numbers applied."""
    hypothesis, across = crop.hypothesis, _crossing_lines(evidence, model, unknowns, crop)
    if len(across) < unknowns + 3:
        return hypothesis
    is_rows = model.side == "x1"
    grid = Grid(crop.rows - evidence.top, across) if is_rows else Grid(across, crop.columns)
    coefficients = _fit_lines(evidence.sample_at(grid), model)
    coefficients *= np.reshape(
        grid.of(evidence.must_explain).any(axis=1 if is_rows else 0), (-1, 1)
    )
    if model.is_constant:
        constants = coefficients if is_rows else coefficients.T
        constants = np.rint(constants) if hypothesis.plan.output_dtype == np.int32 else constants
        return hypothesis.replace(epilogue=Epilogue(hypothesis.plan.output_dtype, bias=constants))
    if f"{model.side}_scale" in evidence.call_data.arrays:
        name = f"{model.side}_scale"
    else:
        name = model.side
    factors = 1 + coefficients.reshape(
        len(coefficients), hypothesis.ranks if model.by_rank else 1, -1
    )
    return multiply_argument(hypothesis, name, factors.swapaxes(0, 1))


def _line_cause(evidence: Evidence, model: _LineModel, unknowns: int) -> Cause:
    call_data, is_rows = evidence.call_data, model.side == "x1"
    grade_fn = call_data.grader(functools.partial(_apply_line_fit, evidence, model, unknowns))
    coefficients = _fit_lines(evidence.fit_sample, model)
    wrong = np.flatnonzero(evidence.must_explain.any(axis=1 if is_rows else 0))
    if is_rows:
        which = format_rows(call_data, evidence.top + wrong)
    else:
        which = format_indices("column", wrong)
    if model.is_constant:
        sizes = f"from {coefficients.min():.3g} to {coefficients.max():.3g} in a sample"
        description = f"a constant is added to each of {which}, {sizes}"
        advice = "Check whether a zero point, padding or old data in a buffer is added to the sum"
        if "bias" in call_data.arrays and not is_rows:
            advice = "Check how the bias is read and added"
        elif "bias" in call_data.arrays:
            advice = "Check that the bias is indexed by the column"
        return Cause("bias", description, advice, grade_fn, is_fitted=True)
    scale = f"{model.side}_scale"
    advice = f"Check how {scale} is read and applied"
    if scale not in call_data.arrays:
        advice = f"The call has no {scale}; look for an extra multiplication"
    parts = coefficients.reshape(
        len(coefficients), call_data.hypothesis.ranks if model.by_rank else 1, -1
    )
    spans = np.abs(parts).mean(axis=0)
    ranks, blocks = (np.flatnonzero(spans.max(axis=x) > spans.max() / 8) for x in (1, 0))
    description = f"each of {which} is multiplied by its own factor"
    if model.by_block:
        description += f" on each of {format_indices('k-block', blocks)}"
    if model.by_rank and call_data.hypothesis.ranks > 1:
        description += (
            f" {'of' if model.by_block else 'on the partial of'} {format_indices('rank', ranks)}"
        )
    description += (
        f", from {1 + coefficients.min():.3g} to {1 + coefficients.max():.3g} in a sample"
    )
    kind: FindingKind = "scale_layout" if model.by_block else "line_factor"
    rank = None
    if model.by_rank and call_data.hypothesis.ranks > 1 and len(ranks) == 1:
        rank = int(ranks[0])
    return Cause(kind, description, advice, grade_fn, rank, is_fitted=True, is_costly=unknowns > 1)
