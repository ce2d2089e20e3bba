"""Is the output right but for another rounding, another order of the steps, or a saturation?

Is the output what another chip, comm mode or rank sum would give?

Is the sum over k held in 16 bits between its tiles, or are its factors rounded before it?
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ascendjax._src.diagnosis.call_data import Crop, Scene, Theory, in_turn, values_in, with_values
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Sample
from ascendjax._src.diagnosis.faults import catalogs
from ascendjax._src.diagnosis.faults.catalogs import HALVES, Function
from ascendjax._src.diagnosis.search import FEW
from ascendjax._src.errors import one_of
from ascendjax._src.formats.table import storage_dtype
from ascendjax._src.ops.plan import Plan, applicable_steps, try_plan_on
from ascendjax._src.targets.chips import TARGETS
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.envelope import OperandTile, Sums
from ascendjax._src.verification.hypothesis import Detour, Hypothesis
from ascendjax._src.verification.intervals import (
    USUAL,
    Allowed,
    Epilogue,
    allowed_sums,
    finite_part,
    precision,
    round_to,
)
from ascendjax._src.verification.judge import FAIL, FAR, FITS, NEAR, Chunk, Output
from ascendjax._src.verification.report import name_sums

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
        for how, function in catalogs.narrowings().items():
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
    for mode in catalogs.MODES if name in HALVES else ():
        cast = catalogs.directed(name, mode)
        detour, epilogue = Detour(last, cast), Epilogue(plan.output_dtype, cast=cast)
        if scene.hypothesis.ranks == 1:
            yield _cause(scene, f"the result is rounded {mode}", advice, detour=detour)
            continue
        yield _cause(scene, f"each partial is rounded {mode}", advice, detour=detour)
        for what, first in (
            ("the sum over ranks is", Detour(last, catalogs.nearest(name))),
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
        functions = catalogs.narrowings()
        if order:
            functions = {f"rounded to {name}": catalogs.nearest(name) for name in HALVES}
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
    for how, function in catalogs.narrowings().items() if plan.operator.sums_ranks else ():
        what = f"the sum over ranks is {how}"
        yield _cause(scene, what, epilogue=Epilogue(dtype, cast=function))


def _limits(scene: Scene) -> Iterator[Cause]:
    """Saturation, overflow and underflow in a type that the operator does not have there."""
    steps, ranks = scene.plan.steps, scene.hypothesis.ranks
    floats: dict[str, Function] = {
        "saturates at float16's largest value": lambda x: np.clip(x, -65504, 65504),
        "is rounded to float16, and saturates": catalogs.saturating("float16"),
        "is rounded to float16": catalogs.nearest("float16"),
        "is flushed to zero where it is subnormal in float16": catalogs.flushing("float16"),
    }
    integers = {f"saturates at {bits} bits": catalogs.clipped(bits) for bits in (8, 16, 24)}
    integers |= {f"wraps around at {bits} bits": catalogs.wrapped(bits) for bits in (8, 16, 24)}
    integers |= {"is rounded to float32": lambda x: x.astype(np.float32).astype(x.dtype)}
    integers |= {"is rounded to bfloat16": catalogs.nearest("bfloat16")}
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


_PUBLISHED = "target=None"


def other_arithmetic(evidence: Evidence) -> Iterator[Cause]:
    """Another rank sum, another target's roundings, or partials that were never rounded."""
    scene, fitting = evidence.scene, evidence.fitting
    hypothesis, plan, others = scene.hypothesis, scene.plan, _other_plans(scene.plan)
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


def _other_plans(plan: Plan) -> dict[str, Plan]:
    """The call's plan under each target and comm mode that takes it."""
    plans = {}
    for name, chip in TARGETS.items():
        support = chip.operators.get(plan.operator.name)
        for mode in support.comm_modes if support else ():
            label = f"{name} ({mode.name})" if mode.name else name
            plans[label] = try_plan_on(plan, name, mode.name)
    plans[_PUBLISHED] = try_plan_on(plan, None, None)
    return {name: other for name, other in plans.items() if other is not None}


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
                found.setdefault(applicable_steps(row.steps, plan.inputs), []).append(name)
    return found


_ALL = slice(None)
_WIDTHS = (512, 256, 128, 64, 32, 16, 8)
_LONGEST_K_BY_ELEMENT = 2048
_ADVICE = "The operator keeps the whole sum over k in a 32-bit accumulator"
# Whether each tile's own sum is rounded, and whether the running sum is.
_WAYS = {
    (False, True): "the running sum is rounded to {type} after {tile}",
    (True, True): "the sum of {tile} is rounded to {type}, and added up in {type}",
    (True, False): "the sum of {tile} is rounded to {type} before it is added",
}


def narrow_accumulators(evidence: Evidence) -> Iterator[Cause]:
    """Follows the supposed accumulator tile by tile, on intervals."""
    scene, k = evidence.scene, evidence.scene.plan.k
    if scene.plan.output_dtype == np.int32 or not has_small_errors(evidence):
        return
    yield from (x for x in _rounded_factors(scene) if _tells_apart(evidence, x.theory))
    splits = [-(-k // parts) for parts in (2, 3, 4, 8)]
    widths = [*splits, scene.plan.k_block, *_WIDTHS, *[1] * (k <= _LONGEST_K_BY_ELEMENT)]
    has_scales = not scene.hypothesis.scales_in_sum and len(scene.arrays.keys() - {"bias"}) > 2
    for width, name, way in itertools.product(dict.fromkeys(widths), HALVES, _WAYS):
        tile = "each product" if width == 1 else f"each {width} indices of k"
        what = _WAYS[way].format(type=name, tile=tile)
        for is_scaled in (False, True)[: 1 + has_scales] if 0 < width < k else ():
            sums = functools.partial(_sums, width, catalogs.nearest(name), way, is_scaled)
            theory = functools.partial(_grades, scene, sums)
            words = what + ", with the scales applied" * is_scaled
            if _tells_apart(evidence, theory):
                yield Cause("rounding", words, _ADVICE, theory, is_subtle=True, is_costly=True)


def _tells_apart(evidence: Evidence, theory: Theory) -> bool:
    """Whether the errors fit and their opposites do not. Intervals can come to hold both."""
    if np.mean(theory(evidence.output(evidence.probe)) == FITS) < 0.8:
        return False
    grid, output = evidence.focus, evidence.output(evidence.focus)
    opposite = round_to(
        2 * grid.of(evidence.golden) - output.values, evidence.scene.plan.output_dtype
    )
    fit = theory(output._replace(values=opposite)) == FITS
    return bool(fit[grid.of(evidence.telling)].mean() < 0.5)


def _grades(scene: Scene, sums: Callable[[Crop], Sums], output: Output) -> np.ndarray:
    grades = np.zeros(output.values.shape, np.uint8)
    for positions, crop, part in scene.crops(output):
        grades[positions] = Chunk(crop.hypothesis, part, sums(crop)).grades()
    return grades


def _sums(
    width: int,
    rounded: Function,
    way: tuple[bool, bool],
    is_scaled: bool,
    crop: Crop,
) -> Sums:
    hypothesis, exact = crop.hypothesis, crop.sums
    a, b = (OperandTile(hypothesis, axis, _ALL).values for axis in (2, 1))
    terms, gains = hypothesis.terms(_ALL, _ALL), np.ones((1, 1, 1))
    for scale in (terms.x1_scale, terms.x2_scale) if is_scaled else ():
        gains = gains if scale is None else gains * scale
    is_exact = exact.size is None or (exact.grid is not None and exact.size < 2**24 * exact.grid)
    error = (np.sqrt(width) + 3) * 2.0**-22 * (is_scaled | ~np.asarray(is_exact))
    rounds_tiles, rounds_total = way
    ends = np.zeros((2, len(a), a.shape[1], b.shape[2]))
    signs = np.reshape([-1, 1], (2, 1, 1, 1)) * error
    for start in range(0, a.shape[2], width):
        left, right = a[:, :, start : start + width], b[:, start : start + width]
        tile = left @ right * gains + signs * (np.abs(left) @ np.abs(right) * np.abs(gains))
        ends = ends + (rounded(tile) if rounds_tiles else tile)
        ends = rounded(ends).astype(np.float64) if rounds_total else ends
    center, radius = ends.mean(axis=0) / gains, np.abs((ends[1] - ends[0]) / gains) / 2
    slack = np.nan_to_num(radius + 2.0**-21 * np.abs(center), nan=0, posinf=0)
    return Sums(center, slack=slack, extreme=not np.isfinite(center).all())


def _rounded_factors(scene: Scene) -> Iterator[Cause]:
    """A kernel that dequantizes first, into 16 bits, and then multiplies."""
    sides = tuple(side for side in ("x1", "x2") if f"{side}_scale" in scene.arrays)
    if scene.plan.weight_steps:
        return
    for chosen, name in itertools.product(dict.fromkeys([sides, sides[:1], sides[1:]]), HALVES):
        if chosen:
            what = f"{' and '.join(chosen)} {'are' if chosen[1:] else 'is'} dequantized to {name}"
            advice = "The operator multiplies the codes, and scales their sum in float32"
            theory = scene.supposing(
                functools.partial(_dequantized, chosen, catalogs.nearest(name))
            )
            yield Cause("rounding", f"{what} before the product", advice, theory, is_subtle=True)


def _dequantized(sides: tuple[str, ...], rounded: Function, crop: Crop) -> Hypothesis:
    hypothesis, plan = crop.hypothesis, crop.scene.plan
    for side in sides:
        scale = values_in(hypothesis, f"{side}_scale")
        spread = np.repeat(scale, plan.k_block, axis=2)[:, :, : plan.k]
        # A bias that precedes the scales still has to be multiplied by them, so they stay.
        values = rounded(values_in(hypothesis, side) * spread)
        hypothesis = with_values(hypothesis, side, np.nan_to_num(values / spread))
    return hypothesis
