"""Are the bias, the residual and the offset added where they belong, and as often?"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis.arrays import times, values_in, with_values
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.probe import partials_of
from ascendjax._src.verification.diagnosis.scene import Crop, Scene
from ascendjax._src.verification.diagnosis.words import in_turn, lines
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import Epilogue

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
