"""Causes with no free number: something is read, placed or rounded in another way."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.ops.call import Call, Operands
from ascendjax._src.ops.plan import Plan, make_plan
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.targets import TARGETS, Step
from ascendjax._src.verification.diagnosis.evidence import EXACT, Cause, Evidence, explains
from ascendjax._src.verification.diagnosis.sample import Sample
from ascendjax._src.verification.floats import finite_part
from ascendjax._src.verification.judge import Output
from ascendjax._src.verification.model import Model, load_on_host
from ascendjax._src.verification.rank_sums import USUAL, Allowed, Epilogue, allowed_sums
from ascendjax._src.verification.report import Finding, FindingKind, name_sums

_BYTE_FORMATS = [name for name, format in FORMATS.items() if format.bits == 8 and name != E8M0]
_SIDES = (("x1", "x2"), ("x2",), ("x1",))
_PUBLISHED = "target=None"
_Rearrangement = Callable[[np.ndarray], np.ndarray]


def _cause(kind: FindingKind, cause: str, advice: str, rank: int | None = None) -> Cause:
    return Cause(EXACT, Finding(kind, explains(cause, advice), rank))


def bias(evidence: Evidence) -> Iterator[Cause]:
    """A bias that is missing, added too seldom or too often, or on the wrong side of the scale."""
    for model, cause, advice, rank in _bias_models(evidence.model):
        if evidence.explained_by(model):
            yield _cause("bias", cause, advice, rank)


def _bias_models(model: Model) -> Iterator[tuple[Model, str, str, int | None]]:
    given, steps = model.loaded.bias, model.plan.steps
    if given is None or not given.any():
        return
    if Step.BIAS not in steps:
        for before, how in (((), ""), ((Step.FLOAT16,), " after a rounding to float16")):
            added = model.with_plan(steps=(*steps, *before, Step.BIAS))
            yield added, f"the bias is added{how}", "The vendor's kernel here drops it", None
        return
    rest = tuple(step for step in steps if step != Step.BIAS)
    without = model.with_plan(steps=rest)
    yield without, "the bias is missing", "Check that it reaches the kernel", None
    if rest:
        first = steps[0] == Step.BIAS
        moved = model.with_plan(steps=(*rest, Step.BIAS) if first else (Step.BIAS, *rest))
        now, right = ("after", "before") if first else ("before", "after")
        yield moved, f"the bias is added {now} the scales", f"Here it belongs {right} them", None
    holders = np.flatnonzero(given.any(axis=1)).tolist()
    own = "Each rank adds its own bias to its partial"
    if len(holders) == 1 or (given == given[0]).all():
        late = Epilogue(model.plan.output_dtype, bias=given[holders[0]])
        yield without._replace(epilogue=late), "the bias is added once, after the sum", own, None
    if len(holders) == 1:
        everywhere = model.with_operands(bias=np.broadcast_to(given[holders[0]], given.shape))
        yield everywhere, f"rank {holders[0]}'s bias is added on every rank", own, None
        return
    for rank in holders:
        mine = (np.arange(model.ranks) == rank)[:, None]
        only = model.with_operands(bias=np.where(mine, given, np.float32(0)))
        yield only, f"the bias is added once, on rank {rank} alone", own, rank
        if len(holders) > 2:
            others = model.with_operands(bias=np.where(mine, np.float32(0), given))
            yield others, f"the bias is missing on rank {rank}", own, rank


def shard_order(evidence: Evidence) -> Iterator[Cause]:
    """Shards on the wrong ranks, or rows dealt out in turn."""
    model, output = evidence.model, evidence.output
    ranks, share = model.ranks, model.plan.m // model.ranks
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
        if any(evidence.explained_by(model, x) for x in moved):
            advice = f"Rank d gets the {share} rows from d * {share}; check the ranks' numbering"
            yield _cause("shard_order", cause, advice)


def _nearest_shards(evidence: Evidence) -> np.ndarray:
    """For each rank with a wrong element, the shard that its values are closest to."""
    model, output = evidence.model, evidence.output
    ranks, share = model.ranks, model.plan.m // model.ranks
    wrong = evidence.wrong_in_row.reshape(-1, share)
    local = np.argsort(-wrong.sum(axis=0), kind="stable")[:2]
    columns = evidence.columns[:: max(len(evidence.columns) // 32, 1)]
    rows = (np.arange(ranks)[:, None] * share + local).ravel()
    blank = Output(
        np.zeros((len(rows), len(columns))), rows, output.columns[columns], rows // share
    )
    expected = finite_part(Sample(model, blank).partials.sum(axis=0)).reshape(ranks, -1)
    sources = np.arange(ranks)
    for position in np.flatnonzero(wrong.any(axis=1)):
        held = finite_part(output.take(position * share + local, columns).values.astype(np.float64))
        distances = np.abs(expected - held.ravel()).sum(axis=1)
        sources[output.owner_ranks[position * share]] = distances.argmin()
    return sources


def scale_layout(evidence: Evidence, stored: Operands) -> Iterator[Cause]:
    """Block or MX scales whose memory is read in another layout."""
    model = evidence.model
    if not model.scales_in_sum:
        return
    seen = {_fingerprint(model.loaded)}
    for sides, (how, rearrange) in itertools.product(_SIDES, _rearrangements(model.plan)):
        names = [f"{x}_scale" for x in sides if getattr(model.plan, x).scaling in ("block", "mx")]
        scales = {name: np.asarray(getattr(stored, name)) for name in names}
        read = {
            name: np.stack([rearrange(x).reshape(x.shape) for x in scale])
            for name, scale in scales.items()
        }
        names = [name for name in names if read[name].tobytes() != scales[name].tobytes()]
        if not names:
            continue
        loaded = load_on_host(
            model.plan, stored._replace(**read, x1=model.loaded.x1, x2=model.loaded.x2)
        )
        supposed = model.with_operands(x1_scale=loaded.x1_scale, x2_scale=loaded.x2_scale)
        if _fingerprint(loaded) not in seen and evidence.explained_by(supposed):
            cause = f"{' and '.join(names)} {'are' if names[1:] else 'is'} read {how}"
            layouts = " and ".join(str(scales[name].shape[1:]) for name in names)
            yield _cause("scale_layout", cause, f"The operator takes {layouts}, row-major")
        seen.add(_fingerprint(loaded))


def _fingerprint(loaded: Operands) -> tuple[bytes, ...]:
    return tuple(x.tobytes() for x in loaded[3:] if x is not None)


def _rearrangements(plan: Plan) -> Iterator[tuple[str, _Rearrangement]]:
    """Each swap of two axes, as the writer's mistake and as the reader's."""
    swaps = {(0, 1): "transposed"}
    if plan.scheme == "mx":
        swaps[1, 2] = "with its MX pairs not interleaved"
        yield "with the halves of each MX pair swapped", lambda x: x[..., ::-1]
    for axes, how in swaps.items():
        yield how, lambda x, axes=axes: x.swapaxes(*axes)  # type: ignore[misc]
        yield how, lambda x, axes=axes: x.reshape(x.swapaxes(*axes).shape).swapaxes(*axes)  # type: ignore[misc]


def formats(evidence: Evidence) -> Iterator[Cause]:
    """Codes that are read as another 8-bit format."""
    plan = evidence.model.plan
    for sides, name in itertools.product(_SIDES, _BYTE_FORMATS):
        types = [getattr(plan, side).type for side in sides]
        if name in types or not set(types) <= set(_BYTE_FORMATS):
            continue
        changes = {side: getattr(plan, side)._replace(type=name) for side in sides}
        if evidence.explained_by(evidence.model.with_plan(**changes)):
            cause = f"the codes of {' and '.join(sides)} are read as {name}"
            given = " and ".join(dict.fromkeys(types))
            yield _cause("format", cause, f"They are {given}; check the dtype that the kernel gets")


def arithmetic(evidence: Evidence, call: Call, fitting: tuple[RankSum, ...]) -> Iterator[Cause]:
    """Another rank sum, another target's roundings, or partials that were never rounded."""
    model, others = evidence.model, _other_plans(call)
    steps = model.plan.steps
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
            "arithmetic", f"the sum over ranks is not {model.allowed}, but {names}", advice
        )
        return
    any_usual = model._replace(allowed=Allowed(USUAL))
    # With one scale and no bias, these are the same single multiplication.
    alike = {(Step.SCALES,), (Step.X2_SCALE,)} if model.loaded.x1_scale is None else set()
    for other, homes in _other_steps(model, others.get(_PUBLISHED)).items():
        if other == steps or {other, steps} == alike:
            continue
        if evidence.explained_by(any_usual.with_plan(steps=other)):
            now, right = (", then ".join(step.value for step in x) for x in (other, steps))
            cause = f"the accumulator y goes through {now}, not {right}"
            note = "; t19 cuts a scale to 19 bits" * (Step.SCALES_19_BITS in (*other, *steps))
            yield _cause("arithmetic", cause, f"Those are the steps of {one_of(homes)}{note}")
    dtype = model.plan.output_dtype
    unrounded = any_usual.with_plan(output_dtype=np.dtype(np.float32))
    if dtype != np.float32 and evidence.explained_by(unrounded._replace(epilogue=Epilogue(dtype))):
        cause = f"the partials are summed in float32 without being rounded to {dtype} first"
        yield _cause("arithmetic", cause, "That is more accurate, but the operator rounds them")


def _other_plans(call: Call) -> dict[str, Plan]:
    """The call's plan under each target and comm mode that takes it."""
    modes = [(name, mode.names[0]) for name, chip in TARGETS.items() for mode in chip.comm_modes]
    plans = {}
    for target, mode in [*modes, (None, None)]:
        try:
            plan = make_plan(call._replace(target=target, comm_mode=mode))
        except AscendError:
            continue
        plans[f"{target} ({mode})" if target else _PUBLISHED] = plan
    return plans


def _other_steps(model: Model, published: Plan | None) -> dict[tuple[Step, ...], list[str]]:
    """The steps that each target has for such scales, whether or not it takes the call's sizes."""
    plan, loaded = model.plan, model.loaded
    absent = {Step.BIAS: loaded.bias is None, Step.X1_SCALE: loaded.x1_scale is None}
    x1_scale = None if loaded.x1_scale is None else "float32"
    x2_scale = None if loaded.x2_scale is None else "int64" if plan.x2.word else "float32"
    found = {} if published is None else {published.steps: [_PUBLISHED]}
    for name, chip in TARGETS.items():
        for row in chip.comm_modes[0].signatures if plan.scheme in ("tensor", "channel") else ():
            if row.scheme == plan.scheme and x1_scale in row.x1_scale and x2_scale in row.x2_scale:
                steps = tuple(step for step in row.steps if not absent.get(step))
                found.setdefault(steps, []).append(name)
    return found
