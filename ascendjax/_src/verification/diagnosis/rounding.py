"""Is the output right but for another rounding, another order of the steps, or a saturation?"""

import itertools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis import casts
from ascendjax._src.verification.diagnosis.casts import HALVES, Function
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.claim import FEW
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.scene import Scene
from ascendjax._src.verification.diagnosis.words import in_turn
from ascendjax._src.verification.hypothesis import Detour
from ascendjax._src.verification.judge import FAIL, FAR, Output
from ascendjax._src.verification.rank_sums import USUAL, Allowed, Epilogue

_Steps = tuple[Step, ...]
_ROUNDINGS = Step.FLOAT16, Step.ROUND


def causes(evidence: Evidence) -> Iterator[Cause]:
    """The variations of the operator's own arithmetic, the smallest change first."""
    scene = evidence.scene
    if scene.plan.output_dtype != np.int32 and has_small_errors(evidence):
        yield from _other_orders(scene)
        yield from _other_weights(scene)
        yield from _last_rounding(scene)
        yield from _extra_roundings(scene)
        yield from _narrow_rank_sums(scene)
    yield from _limits(scene)


def has_small_errors(evidence: Evidence) -> bool:
    """Whether the finite errors are no larger than 8-bit floats would make."""
    grid = evidence.review
    values, golden = grid.of(evidence.floats), grid.of(evidence.golden)
    chosen = grid.of(evidence.wrong) & np.isfinite(values) & np.isfinite(golden)
    if not chosen.any():
        return True
    errors, sizes = np.abs(values - golden)[chosen], np.abs(golden[np.isfinite(golden)])
    return bool(np.median(errors) < 0.25 * np.median(sizes) or not evidence.is_gross)


def _cause(scene: Scene, what: str, advice: str = "", **fields: object) -> Cause:
    steps, dtype = scene.plan.steps, scene.plan.output_dtype
    own = f"computes {in_turn(steps)} in float32" if steps else "accumulates in float32"
    advice = advice or f"The operator {own}, and then rounds to the nearest {dtype}"
    return Cause("rounding", what, advice, scene.with_fields(**fields), is_subtle=True)


def _orders(scene: Scene) -> list[_Steps]:
    """The plan's steps, and the other ways to apply its scales with the bias on the same side."""
    steps = scene.plan.steps
    before = steps[: steps[:1] == (Step.BIAS,)]
    after = (Step.BIAS,) * (Step.BIAS in steps and not before)
    scalings: list[_Steps] = [()]
    if set(steps) - {Step.BIAS, *_ROUNDINGS}:
        scalings = [(Step.SCALES,), (Step.SCALES_19_BITS,)]
        if "x1_scale" in scene.arrays and "x2_scale" in scene.arrays:
            scalings += itertools.permutations((Step.X1_SCALE, Step.X2_SCALE))
    return list(dict.fromkeys([steps, *((*before, *x, *after) for x in scalings)]))


def _other_orders(scene: Scene) -> Iterator[Cause]:
    for steps in _orders(scene)[1:]:
        what = f"the accumulator y goes through {in_turn(steps)}"
        yield _cause(scene, what, plan=scene.plan._replace(steps=steps))


def _other_weights(scene: Scene) -> Iterator[Cause]:
    """Weight-only codes that are rounded more or less often on their way to weights."""
    own = scene.plan.weight_steps
    plain = tuple(step for step in own if step not in _ROUNDINGS)
    choices = itertools.product([(), (Step.ROUND,), (Step.FLOAT16,)], repeat=len(plain))
    for roundings in choices if own else ():
        steps = tuple(
            x for step, after in zip(plain, roundings, strict=True) for x in (step, *after)
        )
        if steps != own:
            what = f"the weights y go through {in_turn(steps)}"
            advice = f"The operator has {in_turn(own)}"
            yield _cause(scene, what, advice, plan=scene.plan._replace(weight_steps=steps))


def _last_rounding(scene: Scene) -> Iterator[Cause]:
    plan, name = scene.plan, scene.plan.output_dtype.name
    wide, last = plan._replace(output_dtype=np.dtype(np.float32)), (len(plan.steps),)
    advice = "The operator rounds to nearest, with ties to even; check the cast's rounding mode"
    for mode in casts.MODES if name in HALVES else ():
        cast = casts.directed(name, mode)
        detour, epilogue = Detour(last, cast), Epilogue(plan.output_dtype, cast=cast)
        if scene.hypothesis.ranks == 1:
            yield _cause(scene, f"the result is rounded {mode}", advice, detour=detour)
            continue
        yield _cause(scene, f"each partial is rounded {mode}", advice, detour=detour)
        for what, first in (
            ("the sum over ranks is", Detour(last, casts.nearest(name))),
            ("the partials and their sum are", detour),
            ("the partials are not rounded, and their sum is", None),
        ):
            fields = {"plan": wide, "detour": first, "epilogue": epilogue}
            yield _cause(scene, f"{what} rounded {mode}", advice, **fields)


def _place(steps: _Steps, place: int, ranks: int) -> str:
    if place < len(steps):
        return f"before {steps[place].value}"
    return "before it is summed over ranks" if ranks > 1 else "before the last rounding"


def _extra_roundings(scene: Scene) -> Iterator[Cause]:
    """A narrower type at one place among the steps, or at all of them."""
    plan, ranks = scene.plan, scene.hypothesis.ranks
    own = f"to {plan.output_dtype}"
    for steps in _orders(scene):
        other = plan._replace(steps=steps)
        order = "" if steps == plan.steps else f", and the steps are {in_turn(steps)}"
        functions = casts.narrowings()
        if order:
            functions = {f"rounded to {name}": casts.nearest(name) for name in HALVES}
        for how, function in functions.items():
            # As the last step, a cast to the output dtype is the usual rounding or another mode.
            for place in range(len(steps) + (not how.endswith(own))):
                what = f"the accumulator y is {how} {_place(steps, place, ranks)}{order}"
                yield _cause(scene, what, plan=other, detour=Detour((place,), function))
            for first in range(min(2, len(steps) - 1)) if how.endswith(HALVES) else ():
                what = f"y is {how} {'after' if first else 'before and after'} every step{order}"
                detour = Detour(tuple(range(first, len(steps) + 1)), function)
                yield _cause(scene, what, plan=other, detour=detour)
    if "residual" in scene.arrays:
        wide, dtype = plan._replace(output_dtype=np.dtype(np.float32)), plan.output_dtype
        what = (
            "the residual is added before the partial is rounded, and nothing rounds until the end"
        )
        yield _cause(scene, what, plan=wide, epilogue=Epilogue(dtype))


def _narrow_rank_sums(scene: Scene) -> Iterator[Cause]:
    """Partials that travel, and are added, in another dtype than the output's."""
    plan, dtype = scene.plan, scene.plan.output_dtype
    for name in HALVES if plan.operator.sums_ranks else ():
        if name != dtype.name:
            what = f"the partials are sent and summed as {name}"
            fields = {"allowed": Allowed(USUAL), "epilogue": Epilogue(dtype)}
            narrow = plan._replace(output_dtype=storage_dtype(name))
            yield _cause(scene, what, f"The operator sends {dtype}", plan=narrow, **fields)
    for how, function in casts.narrowings().items() if plan.operator.sums_ranks else ():
        what = f"the sum over ranks is {how}"
        yield _cause(scene, what, epilogue=Epilogue(dtype, cast=function))


def _limits(scene: Scene) -> Iterator[Cause]:
    """Saturation, overflow and underflow in a type that the operator does not have there."""
    steps, ranks = scene.plan.steps, scene.hypothesis.ranks
    floats: dict[str, Function] = {
        "saturates at float16's largest value": lambda x: np.clip(x, -65504, 65504),
        "is rounded to float16, and saturates": casts.saturating("float16"),
        "is rounded to float16": casts.nearest("float16"),
        "is flushed to zero where it is subnormal in float16": casts.flushing("float16"),
    }
    integers = {f"saturates at {bits} bits": casts.clipped(bits) for bits in (8, 16, 24)}
    integers |= {f"wraps around at {bits} bits": casts.wrapped(bits) for bits in (8, 16, 24)}
    integers |= {"is rounded to float32": lambda x: x.astype(np.float32).astype(x.dtype)}
    integers |= {"is rounded to bfloat16": casts.nearest("bfloat16")}
    advice = "Check the width of the accumulator, and of each buffer that it passes through"
    for place in range(len(steps) + 1):
        functions = floats | (integers if scene.hypothesis.integer and place <= 1 else {})
        for how, function in functions.items():
            what = f"the accumulator y {how} {_place(steps, place, ranks)}"
            if scene.plan.output_dtype == np.int32:
                what = f"the int32 sum {how}"
            yield _cause(scene, what, advice, detour=Detour((place,), function))._replace(
                is_subtle=False
            )
        if scene.plan.output_dtype == np.int32:
            return


def any_rounding(evidence: Evidence) -> Iterator[Cause]:
    """Errors all over the output, none of them larger than a rounding or two."""
    scene, grid = evidence.scene, evidence.review
    wrong, dtype = grid.of(evidence.wrong), scene.plan.output_dtype
    is_spread = min(np.mean(evidence.wrong.any(axis=axis)) for axis in (0, 1)) > 0.5
    if dtype.itemsize != 2 or not is_spread or np.count_nonzero(evidence.status == FAIL) < FEW:
        return
    smaller = np.mean((np.abs(grid.of(evidence.floats)) < np.abs(grid.of(evidence.golden)))[wrong])
    lean = (
        ", and lean toward zero"
        if smaller > 0.8
        else ", and lean away from zero" * bool(smaller < 0.2)
    )

    def theory(output: Output) -> np.ndarray:
        grades = scene.grades(output)
        return np.where(grades == FAR, grades, 0)

    what = f"the errors are those of one or two more roundings to {dtype}{lean}"
    advice = "Which step has them is not known; inputs of small integers would show it"
    yield Cause("rounding", what, advice, theory, is_fitted=True, is_subtle=True)
