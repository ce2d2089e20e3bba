"""Causes with no free number: something is read, placed or rounded in another way."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ascendjax._src.errors import one_of
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.ops.call import Call, Inputs
from ascendjax._src.ops.plan import Plan, plan_if_taken, steps_with_terms
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.targets.chips import TARGETS
from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis.evidence import EXACT, Cause, Evidence, explains
from ascendjax._src.verification.diagnosis.sample import Sample
from ascendjax._src.verification.floats import finite_part
from ascendjax._src.verification.hypothesis import Hypothesis, Side
from ascendjax._src.verification.judge import Output
from ascendjax._src.verification.pieces import pieces_of
from ascendjax._src.verification.rank_sums import USUAL, Allowed, Epilogue, allowed_sums
from ascendjax._src.verification.report import Finding, FindingKind, name_sums

_BYTE_FORMATS = [name for name, format in FORMATS.items() if format.bits == 8 and name != E8M0]
_SIDES: tuple[tuple[Side, ...], ...] = (("x1", "x2"), ("x2",), ("x1",))
_PUBLISHED = "target=None"
_Rearrangement = Callable[[np.ndarray], np.ndarray]


def _cause(kind: FindingKind, cause: str, advice: str, rank: int | None = None) -> Cause:
    return Cause(EXACT, Finding(kind, explains(cause, advice), rank))


def bias(evidence: Evidence) -> Iterator[Cause]:
    """A bias that is missing, added too seldom or too often, or on the wrong side of the scale."""
    for hypothesis, cause, advice, rank in _bias_hypotheses(evidence.hypothesis):
        if evidence.explained_by(hypothesis):
            yield _cause("bias", cause, advice, rank)


def _bias_hypotheses(hypothesis: Hypothesis) -> Iterator[tuple[Hypothesis, str, str, int | None]]:
    given, steps = hypothesis.inputs.bias, hypothesis.plan.steps
    if given is None or not given.any():
        return
    if Step.BIAS not in steps:
        for before, how in (((), ""), ((Step.FLOAT16,), " after a rounding to float16")):
            added = hypothesis.with_plan(steps=(*steps, *before, Step.BIAS))
            yield added, f"the bias is added{how}", "The vendor's kernel here drops it", None
        return
    rest = tuple(step for step in steps if step != Step.BIAS)
    without = hypothesis.with_plan(steps=rest)
    yield without, "the bias is missing", "Check that it reaches the kernel", None
    if rest:
        first = steps[0] == Step.BIAS
        moved = hypothesis.with_plan(steps=(*rest, Step.BIAS) if first else (Step.BIAS, *rest))
        now, right = ("after", "before") if first else ("before", "after")
        yield moved, f"the bias is added {now} the scales", f"Here it belongs {right} them", None
    if not hypothesis.plan.operator.sums_ranks:
        return
    holders = np.flatnonzero(given.any(axis=1)).tolist()
    own = "Each rank adds its own bias to its partial"
    if len(holders) == 1 or (given == given[0]).all():
        late = Epilogue(hypothesis.plan.output_dtype, bias=given[holders[0]])
        yield without._replace(epilogue=late), "the bias is added once, after the sum", own, None
    if len(holders) == 1:
        everywhere = hypothesis.with_bias(np.broadcast_to(given[holders[0]], given.shape))
        yield everywhere, f"rank {holders[0]}'s bias is added on every rank", own, None
        return
    for rank in holders:
        mine = (np.arange(hypothesis.ranks) == rank)[:, None]
        only = hypothesis.with_bias(np.where(mine, given, np.float32(0)))
        yield only, f"the bias is added once, on rank {rank} alone", own, rank
        if len(holders) > 2:
            others = hypothesis.with_bias(np.where(mine, np.float32(0), given))
            yield others, f"the bias is missing on rank {rank}", own, rank


def shard_order(evidence: Evidence) -> Iterator[Cause]:
    """Shards on the wrong ranks, or rows dealt out in turn."""
    hypothesis, output = evidence.hypothesis, evidence.output
    if not hypothesis.plan.operator.scatters:
        return
    ranks, share = hypothesis.ranks, hypothesis.rows_per_owner
    sources = _nearest_shards(evidence)
    moves = [f"rank {d} holds shard {s}" for d, s in enumerate(sources) if s != d]
    local = output.rows % share
    layouts = {
        ", ".join(moves): sources[output.owner_ranks] * share + local,
        f"rank d holds rows d, d + {ranks}, d + {2 * ranks} and so on": local * ranks
        + output.owner_ranks,
    }
    tried = [output.rows]
    for cause, rows in layouts.items():
        if any(np.array_equal(rows, other) for other in tried):
            continue
        tried.append(rows)
        # The rows were summed either where they belong or where they ended up.
        moved = (
            output._replace(rows=rows, owner_ranks=x) for x in (rows // share, output.owner_ranks)
        )
        if any(evidence.explained_by(hypothesis, x) for x in moved):
            advice = f"Rank d gets the {share} rows from d * {share}; check the ranks' numbering"
            yield _cause("shard_order", cause, advice)


def _nearest_shards(evidence: Evidence) -> np.ndarray:
    """For each rank with a wrong element, the shard that its values are closest to."""
    hypothesis, output = evidence.hypothesis, evidence.output
    ranks, share = hypothesis.ranks, hypothesis.rows_per_owner
    wrong = evidence.wrong_in_row.reshape(-1, share)
    local = np.argsort(-wrong.sum(axis=0), kind="stable")[:2]
    columns = evidence.columns[:: max(len(evidence.columns) // 32, 1)]
    rows = (np.arange(ranks)[:, None] * share + local).ravel()
    blank = Output(
        np.zeros((len(rows), len(columns))), rows, output.columns[columns], rows // share
    )
    expected = finite_part(Sample(hypothesis, blank).partials.sum(axis=0)).reshape(ranks, -1)
    sources = np.arange(ranks)
    for position in np.flatnonzero(wrong.any(axis=1)):
        held = finite_part(output.take(position * share + local, columns).values.astype(np.float64))
        distances = np.abs(expected - held.ravel()).sum(axis=1)
        sources[output.owner_ranks[position * share]] = distances.argmin()
    return sources


def scale_layout(evidence: Evidence, stored: Inputs[np.ndarray], piece: int) -> Iterator[Cause]:
    """Block or MX scales whose memory is read in another layout."""
    hypothesis = evidence.hypothesis
    if not hypothesis.scales_in_sum:
        return
    seen = {_fingerprint(hypothesis.inputs)}
    for sides, (how, rearrange) in itertools.product(_SIDES, _rearrangements(hypothesis.plan)):
        misread = {}
        for side in sides:
            x = getattr(stored, side)
            if x.tiling and x.tiling.varies_along_k:
                scale = np.stack([rearrange(own).reshape(own.shape) for own in x.scale])
                if scale.tobytes() != x.scale.tobytes():
                    misread[side] = dataclasses.replace(x, scale=scale)
        if not misread:
            continue
        inputs = pieces_of(hypothesis.plan, stored._replace(**misread))[piece].inputs
        is_new = _fingerprint(inputs) not in seen
        seen.add(_fingerprint(inputs))
        if is_new and evidence.explained_by(hypothesis._replace(inputs=inputs)):
            names = " and ".join(f"{side}_scale" for side in misread)
            cause = f"{names} {'are' if len(misread) > 1 else 'is'} read {how}"
            layouts = " and ".join(str(x.scale.shape[1:]) for x in misread.values())
            yield _cause("scale_layout", cause, f"The operator takes {layouts}, row-major")


def _fingerprint(inputs: Inputs[np.ndarray]) -> tuple[bytes, ...]:
    return tuple(x.scale.tobytes() for x in (inputs.x1, inputs.x2) if x.scale is not None)


def _rearrangements(plan: Plan) -> Iterator[tuple[str, _Rearrangement]]:
    """Each swap of two axes, as the writer's mistake and as the reader's."""
    swaps = {(0, 1): "transposed"}
    if any(x.tiling and x.tiling.paired for x in (plan.x1, plan.x2)):
        swaps[1, 2] = "with its MX pairs not interleaved"
        yield "with the halves of each MX pair swapped", lambda x: x[..., ::-1]
    for axes, how in swaps.items():
        yield how, lambda x, axes=axes: x.swapaxes(*axes)  # type: ignore[misc]
        yield how, lambda x, axes=axes: x.reshape(x.swapaxes(*axes).shape).swapaxes(*axes)  # type: ignore[misc]


def formats(evidence: Evidence) -> Iterator[Cause]:
    """Codes that are read as another 8-bit format."""
    for sides, name in itertools.product(_SIDES, _BYTE_FORMATS):
        supposed = evidence.hypothesis
        types = [getattr(supposed.inputs, side).element_type for side in sides]
        if name in types or not set(types) <= set(_BYTE_FORMATS):
            continue
        for side in sides:
            supposed = supposed.with_operand(side, element_type=name)
        if evidence.explained_by(supposed):
            cause = f"the codes of {' and '.join(sides)} are read as {name}"
            given = " and ".join(dict.fromkeys(types))
            yield _cause("format", cause, f"They are {given}; check the dtype that the kernel gets")


def arithmetic(evidence: Evidence, fitting: tuple[RankSum, ...]) -> Iterator[Cause]:
    """Another rank sum, another target's roundings, or partials that were never rounded."""
    hypothesis, others = evidence.hypothesis, _other_plans(evidence.hypothesis.plan.call)
    steps = hypothesis.plan.steps
    if fitting:
        homes = [
            name
            for name, plan in others.items()
            if plan.steps == steps and not set(fitting).isdisjoint(allowed_sums(plan).sums)
        ]
        advice = f"That is legal with {one_of(homes)}" if homes else ""
        order, width = fitting[0].order, fitting[0].accumulate
        advice = advice or f'If that is meant, pass order="{order}", accumulate="{width}"'
        names = name_sums(tuple(map(str, fitting)))
        yield _cause(
            "arithmetic", f"the sum over ranks is not {hypothesis.allowed}, but {names}", advice
        )
        return
    any_usual = hypothesis._replace(allowed=Allowed(USUAL))
    # With one scale and no bias, these are the same single multiplication.
    alike = {(Step.SCALES,), (Step.X2_SCALE,)} if hypothesis.inputs.x1.scale is None else set()
    for other, homes in _other_steps(hypothesis, others.get(_PUBLISHED)).items():
        if other == steps or {other, steps} == alike:
            continue
        if evidence.explained_by(any_usual.with_plan(steps=other)):
            now, right = (", then ".join(step.value for step in x) for x in (other, steps))
            cause = f"the accumulator y goes through {now}, not {right}"
            note = "; t19 cuts a scale to 19 bits" * (Step.SCALES_19_BITS in (*other, *steps))
            yield _cause("arithmetic", cause, f"Those are the steps of {one_of(homes)}{note}")
    dtype = hypothesis.plan.output_dtype
    unrounded = any_usual.with_plan(output_dtype=np.dtype(np.float32))
    if dtype != np.float32 and evidence.explained_by(unrounded._replace(epilogue=Epilogue(dtype))):
        cause = f"the partials are summed in float32 without being rounded to {dtype} first"
        yield _cause("arithmetic", cause, "That is more accurate, but the operator rounds them")


def _other_plans(call: Call) -> dict[str, Plan]:
    """The call's plan under each target and comm mode that takes it."""
    calls = {}
    for name, chip in TARGETS.items():
        support = chip.operators.get(call.operator.name)
        for mode in support.comm_modes if support else ():
            label = f"{name} ({mode.name})" if mode.name else name
            calls[label] = call._replace(target=name, comm_mode=mode.name)
    calls[_PUBLISHED] = call._replace(target=None, comm_mode=None)
    return {name: plan for name, other in calls.items() if (plan := plan_if_taken(other))}


def _other_steps(
    hypothesis: Hypothesis, published: Plan | None
) -> dict[tuple[Step, ...], list[str]]:
    """The steps that each target has for such scales, whether or not it takes the call's sizes."""
    plan = hypothesis.plan
    found = {} if published is None else {published.steps: [_PUBLISHED]}
    if plan.scheme.scales_in_sum or plan.x2.scale is None:
        return found
    for name, chip in TARGETS.items():
        support = chip.operators.get(plan.operator.name)
        for row in support.comm_modes[0].signatures if support else ():
            takes_scales = all(
                wanted.optional if x.scale is None else x.scale.type in wanted.types
                for x, wanted in ((plan.x1, row.x1_scale), (plan.x2, row.x2_scale))
            )
            if row.scheme == plan.scheme.name and takes_scales:
                found.setdefault(steps_with_terms(row.steps, plan.call.inputs), []).append(name)
    return found
