"""Is the output what another chip, comm mode or rank sum would give?"""

from collections.abc import Iterator

import numpy as np

from ascendjax._src.errors import one_of
from ascendjax._src.ops.call import Call
from ascendjax._src.ops.plan import Plan, plan_if_taken, steps_with_terms
from ascendjax._src.targets.chips import TARGETS
from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.words import in_turn
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import USUAL, Allowed, Epilogue, allowed_sums
from ascendjax._src.verification.report import name_sums

_PUBLISHED = "target=None"


def other_arithmetic(evidence: Evidence) -> Iterator[Cause]:
    """Another rank sum, another target's roundings, or partials that were never rounded."""
    scene, fitting = evidence.scene, evidence.fitting
    hypothesis, plan, others = scene.hypothesis, scene.plan, _other_plans(scene.plan.call)
    if fitting:
        homes = [
            name
            for name, other in others.items()
            if other.steps == plan.steps and not set(fitting).isdisjoint(allowed_sums(other).sums)
        ]
        advice = f"That is legal with {one_of(homes)}" if homes else ""
        order, width = fitting[0].order, fitting[0].accumulate
        advice = advice or f'If that is meant, pass order="{order}", accumulate="{width}"'
        what = f"the sum over ranks is not {hypothesis.allowed}, but "
        theory = scene.with_fields(allowed=Allowed(fitting))
        yield Cause("arithmetic", what + name_sums(tuple(map(str, fitting))), advice, theory)
        return
    yield from overflow(evidence)
    any_usual = Allowed(USUAL)
    # With one scale and no bias, these are the same single multiplication.
    alike = {(Step.SCALES,), (Step.X2_SCALE,)} if hypothesis.inputs.x1.scale is None else set()
    for steps, homes in _other_steps(hypothesis, others.get(_PUBLISHED)).items():
        if steps == plan.steps or {steps, plan.steps} == alike or _moves_bias(plan.steps, steps):
            continue
        what = f"the accumulator y goes through {in_turn(steps)}, not {in_turn(plan.steps)}"
        note = "; t19 cuts a scale to 19 bits" * (Step.SCALES_19_BITS in (*steps, *plan.steps))
        theory = scene.with_fields(plan=plan._replace(steps=steps), allowed=any_usual)
        advice = f"Those are the steps of {one_of(homes)}{note}"
        yield Cause("arithmetic", what, advice, theory, is_subtle=True)
    dtype = plan.output_dtype
    if plan.operator.sums_ranks and dtype.itemsize == 2:
        unrounded = plan._replace(output_dtype=np.dtype(np.float32))
        yield Cause(
            "arithmetic",
            f"the partials are summed in float32 without being rounded to {dtype} first",
            "That is more accurate, but the operator rounds them",
            scene.with_fields(plan=unrounded, allowed=any_usual, epilogue=Epilogue(dtype)),
            is_subtle=True,
        )


def overflow(evidence: Evidence) -> Iterator[Cause]:
    """Inf where the chip saturates."""
    scene, plan = evidence.scene, evidence.scene.plan
    if plan.saturates_at is not None and not np.isfinite(evidence.values).all():
        advice = (
            f"The chip clamps a scaled int32 accumulator to a magnitude of {plan.saturates_at:g}"
        )
        theory = scene.with_fields(plan=plan._replace(saturates_at=None))
        yield Cause("arithmetic", "an overflow gives Inf", advice, theory)


def _moves_bias(steps: tuple[Step, ...], other: tuple[Step, ...]) -> bool:
    """Whether the bias is dropped or changes sides, which `added_terms` has plainer words for."""
    return len({(Step.BIAS in x, x[:1] == (Step.BIAS,)) for x in (steps, other)}) > 1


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
