"""Is the output right but for another rounding, another order of the steps, or a saturation?"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.formats.table import storage_dtype
from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis import casts
from ascendjax._src.verification.diagnosis.casts import HALVES, Function
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.claim import FEW
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.sample import Sample
from ascendjax._src.verification.diagnosis.scene import Scene
from ascendjax._src.verification.diagnosis.words import in_turn
from ascendjax._src.verification.hypothesis import Detour
from ascendjax._src.verification.intervals import USUAL, Allowed, Epilogue, finite_part, precision
from ascendjax._src.verification.judge import FAIL, FAR, NEAR, Output

_Steps = tuple[Step, ...]
# Median errors, as shares of the values: what float32 can make, and a bfloat16 accumulator.
_FLOAT32_ERRORS, _LARGEST_ERRORS = 2.0**-15, 2.0**-5
# No rounding error is so many times the median one.
_SPREAD = 12
_ROUNDINGS = Step.FLOAT16, Step.ROUND


def wrong_roundings(evidence: Evidence) -> Iterator[Cause]:
    """The variations of the operator's own arithmetic, the smallest change first."""
    scene = evidence.scene
    overflows = not np.isfinite(evidence.review.of(evidence.floats)).all()
    if overflows:
        yield from _limits(scene)
    if scene.plan.output_dtype != np.int32 and has_small_errors(evidence):
        yield from _other_orders(scene)
        yield from _other_weights(scene)
        yield from _last_rounding(scene)
        yield from _extra_roundings(scene)
        yield from _narrow_rank_sums(scene)
    yield from _narrow_scale_product(scene)
    if not overflows:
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


def _narrow_scale_product(scene: Scene) -> Iterator[Cause]:
    if not {"x1_scale", "x2_scale"} <= scene.arrays.keys():
        return
    for steps in (x for x in _orders(scene) if Step.SCALES_19_BITS in x):
        for how, function in casts.narrowings().items():
            what, plan = (
                f"the product x1_scale * x2_scale is {how}",
                scene.plan._replace(steps=steps),
            )
            cause = _cause(scene, what, plan=plan, detour=Detour((), function))
            yield cause._replace(is_subtle=not how.endswith(" float16"))  # That can underflow.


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
    advice = "It overflows or underflows there; check the width of each buffer that it goes through"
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


def _has_pattern(sample: Sample) -> bool:
    """Whether the errors follow one rank, row, column or k index, as those of roundings do not."""
    errors = sample.residual * np.sqrt(sample.weights)
    for x in (errors, errors * np.sign(sample.partials.sum(axis=0))):
        for axis in (0, 1):
            if x.shape[axis] * x.mean(axis=axis).var() > 3 * x.var():
                return True
    # A few wrong indices of k leave errors of low rank.
    energies = np.linalg.svd(sample.residual * sample.usable, compute_uv=False) ** 2
    if len(energies) >= 8 and energies[len(energies) // 2 :].sum() < 0.02 * energies.sum():
        return True
    fits = sample.estimates(sample.partials)
    usual = np.median([fit.factor for fit in fits])
    return any(abs(fit.factor - usual) > 6 * fit.error for fit in fits)


def any_rounding(evidence: Evidence) -> Iterator[Cause]:
    """Errors all over the output that have no pattern, and the size of 16-bit roundings."""
    grid, dtype = evidence.review, evidence.scene.plan.output_dtype
    is_spread = min(np.mean(evidence.wrong.any(axis=axis)) for axis in (0, 1)) > 0.5
    if dtype == np.int32 or not is_spread or np.count_nonzero(evidence.status == FAIL) < FEW:
        return
    sample, wrong = evidence.sample, grid.of(evidence.wrong)
    size = sample.size(sample.residual)
    if not _FLOAT32_ERRORS < size < _LARGEST_ERRORS or _has_pattern(sample):
        return
    smaller = np.mean((np.abs(grid.of(evidence.floats)) < np.abs(grid.of(evidence.golden)))[wrong])
    lean = ""
    if abs(smaller - 0.5) > 0.3:
        lean = f", leaning {'toward' if smaller > 0.5 else 'away from'} zero"
    name = "bfloat16" if size > 2.0**-9 or dtype.name == "bfloat16" else "float16"
    is_few = size < 1.5 * 2.0 ** -precision(storage_dtype(name))
    how_many = "one or two more" if is_few else "many"
    what = (
        f"the errors have no pattern, and are of the size of {how_many} roundings to {name}{lean}"
    )
    advice = "Look for a narrow buffer or accumulator; inputs of small integers would show where"
    theory = functools.partial(_within, evidence, _SPREAD * size)
    yield Cause("rounding", what, advice, theory, is_fitted=True, is_subtle=True, is_evident=True)


def _within(evidence: Evidence, share: float, output: Output) -> np.ndarray:
    """Grades by the golden, with a margin set by the sizes in the element's row and column."""
    golden = evidence.grid(output).of(evidence.golden)
    sizes = finite_part(np.abs(golden))
    typical = sizes.mean(axis=0) * (sizes.mean(axis=1, keepdims=True) / sizes.mean())
    is_near = np.abs(output.values - golden) <= share * (sizes + 2 * typical)
    is_near |= ~evidence.grid(output).of(evidence.wrong)
    return np.where(is_near, np.uint8(NEAR), np.uint8(FAR))
