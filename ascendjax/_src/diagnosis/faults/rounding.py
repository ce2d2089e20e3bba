"""Faults in the precision or the order of the arithmetic.

`other_arithmetic` tries what another chip, comm mode or rank sum would compute. `wrong_roundings`
tries other rounding modes, extra casts, other orders of the steps and saturation.
`narrow_accumulators` tries a sum over k in 16 bits.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    CallData,
    Crop,
    GradeFn,
    argument_values,
    with_argument_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence
from ascendjax._src.diagnosis.faults import catalogs
from ascendjax._src.diagnosis.faults.catalogs import HALF_TYPES, ArrayFn
from ascendjax._src.diagnosis.injection import (
    FITS,
    Epilogue,
    FaultHypothesis,
    GradedChunk,
    InjectedStep,
)
from ascendjax._src.diagnosis.wording import format_steps
from ascendjax._src.errors import one_of
from ascendjax._src.formats.table import storage_dtype
from ascendjax._src.ops.plan import Plan, applicable_steps, try_plan_on
from ascendjax._src.targets.chips import TARGETS
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.envelope import AccumulatorSums, OperandTile
from ascendjax._src.verification.intervals import (
    USUAL_SUMS,
    AllowedSums,
    allowed_sums,
    round_to,
)
from ascendjax._src.verification.judge import Output
from ascendjax._src.verification.report import format_rank_sums

_Steps = tuple[Step, ...]
_ROUNDINGS = Step.FLOAT16, Step.ROUND

# The name of the published formulas in a finding.
_PUBLISHED = "target=None"

_ALL = slice(None)
_TILE_WIDTHS = (512, 256, 128, 64, 32, 16, 8)
# A rounding after every single product is tried only up to this k, since it is slow.
_LONGEST_K_BY_ELEMENT = 2048
_ACCUMULATOR_ADVICE = "The operator keeps the whole sum over k in a 32-bit accumulator"
# The key says whether each tile's own sum is rounded, and whether the running sum is.
_NARROW_SUMS = {
    (False, True): "the running sum is rounded to {type} after {tile}",
    (True, True): "the sum of {tile} is rounded to {type}, and added up in {type}",
    (True, False): "the sum of {tile} is rounded to {type} before it is added",
}


def other_arithmetic(evidence: Evidence) -> Iterator[Cause]:
    """Tries another rank sum, another target's steps, and partials that were not rounded."""
    call_data, fitting = evidence.call_data, evidence.fitting
    hypothesis, plan, others = call_data.hypothesis, call_data.plan, _other_plans(call_data.plan)
    if fitting:
        targets = [
            name
            for name, other in others.items()
            if other.steps == plan.steps and not set(fitting).isdisjoint(allowed_sums(other).sums)
        ]
        if targets:
            advice = f"That is correct for {one_of(targets)}"
        else:
            order, width = fitting[0].order, fitting[0].accumulate
            advice = f'If that is intended, pass order="{order}", accumulate="{width}"'
        found = format_rank_sums(tuple(map(str, fitting)))
        description = f"the sum over ranks is {found} (expected: {hypothesis.allowed})"
        grade_fn = call_data.grader_with_fields(allowed=AllowedSums(fitting))
        yield Cause("arithmetic", description, advice, grade_fn)
        return
    yield from overflow(evidence)
    any_usual = AllowedSums(USUAL_SUMS)
    # With one scale and no bias, these are the same single multiplication.
    equivalent = {(Step.SCALES,), (Step.X2_SCALE,)} if hypothesis.inputs.x1.scale is None else set()
    for steps, targets in _other_steps(hypothesis, others.get(_PUBLISHED)).items():
        if (
            steps == plan.steps
            or {steps, plan.steps} == equivalent
            or _moves_bias(plan.steps, steps)
        ):
            continue
        description = (
            f"the accumulator y has the steps {format_steps(steps)} "
            f"(expected: {format_steps(plan.steps)})"
        )
        grade_fn = call_data.grader_with_fields(plan=plan._replace(steps=steps), allowed=any_usual)
        advice = f"Those are the steps of {one_of(targets)}"
        if Step.SCALES_19_BITS in (*steps, *plan.steps):
            advice += "; t19 keeps only the first 19 bits of a float32 scale"
        yield Cause("arithmetic", description, advice, grade_fn, is_subtle=True)
    dtype = plan.output_dtype
    if plan.operator.sums_ranks and dtype.itemsize == 2:
        unrounded = plan._replace(output_dtype=np.dtype(np.float32))
        yield Cause(
            "arithmetic",
            f"the partials are summed in float32 without being rounded to {dtype} first",
            "That is more accurate, but the operator rounds them",
            call_data.grader_with_fields(
                plan=unrounded, allowed=any_usual, epilogue=Epilogue(dtype)
            ),
            is_subtle=True,
        )


def overflow(evidence: Evidence) -> Iterator[Cause]:
    """Tries a device that gives Inf where the chip saturates."""
    call_data, plan = evidence.call_data, evidence.call_data.plan
    if plan.saturates_at is not None and not np.isfinite(evidence.values).all():
        advice = (
            f"The chip clamps a scaled int32 accumulator to a magnitude of {plan.saturates_at:g}"
        )
        grade_fn = call_data.grader_with_fields(plan=plan._replace(saturates_at=None))
        yield Cause(
            "arithmetic", "the result does not saturate: an overflow gives Inf", advice, grade_fn
        )


def wrong_roundings(evidence: Evidence) -> Iterator[Cause]:
    """Tries variations of the operator's own arithmetic, the smallest change first."""
    call_data = evidence.call_data
    overflows = not np.isfinite(evidence.check_grid.of(evidence.floats)).all()
    if overflows:
        yield from range_limits(evidence)
    if call_data.plan.output_dtype != np.int32 and _has_small_errors(evidence):
        yield from _other_orders(call_data)
        yield from _other_weights(call_data)
        yield from _last_rounding(call_data)
        yield from _extra_roundings(call_data)
        yield from _narrow_rank_sums(call_data)
    yield from _narrow_scale_product(call_data)
    if not overflows:
        yield from range_limits(evidence)


def narrow_accumulators(evidence: Evidence) -> Iterator[Cause]:
    """Tries operands that are dequantized to 16 bits, and 16-bit sums of the tiles of k."""
    call_data, k = evidence.call_data, evidence.call_data.plan.k
    if call_data.plan.output_dtype == np.int32 or not _has_small_errors(evidence):
        return
    yield from (
        x
        for x in _dequantized_operands(call_data)
        if _rejects_opposite_errors(evidence, x.grade_fn)
    )
    splits = [-(-k // parts) for parts in (2, 3, 4, 8)]
    widths = [*splits, call_data.plan.k_block, *_TILE_WIDTHS]
    if k <= _LONGEST_K_BY_ELEMENT:
        widths.append(1)
    widths = [width for width in dict.fromkeys(widths) if 0 < width < k]
    has_scales = (
        not call_data.hypothesis.scales_in_sum and len(call_data.arrays.keys() - {"bias"}) > 2
    )
    scalings = (False, True) if has_scales else (False,)
    for width, name, variant, is_scaled in itertools.product(
        widths, HALF_TYPES, _NARROW_SUMS, scalings
    ):
        sums = functools.partial(
            _narrow_sums, width, catalogs.round_to_nearest(name), variant, is_scaled
        )
        grade_fn = functools.partial(_grade_sums, call_data, sums)
        if _rejects_opposite_errors(evidence, grade_fn):
            tile = "each product" if width == 1 else f"each tile of {width} k indices"
            description = _NARROW_SUMS[variant].format(type=name, tile=tile)
            if is_scaled:
                description += ", with the scales applied"
            yield Cause(
                "rounding",
                description,
                _ACCUMULATOR_ADVICE,
                grade_fn,
                is_subtle=True,
                is_costly=True,
            )


def _has_small_errors(evidence: Evidence) -> bool:
    """Whether the finite errors are no larger than 8-bit floats would make."""
    grid = evidence.check_grid
    values, golden = grid.of(evidence.floats), grid.of(evidence.golden)
    chosen = grid.of(evidence.wrong) & np.isfinite(values) & np.isfinite(golden)
    if not chosen.any():
        return True
    errors, sizes = np.abs(values - golden)[chosen], np.abs(golden[np.isfinite(golden)])
    return bool(np.median(errors) < 0.25 * np.median(sizes) or not evidence.has_large_errors)


def _rounding_cause(
    call_data: CallData, description: str, advice: str = "", **fields: object
) -> Cause:
    """Returns a cause that replaces these fields of the hypothesis."""
    steps, dtype = call_data.plan.steps, call_data.plan.output_dtype
    own = f"computes {format_steps(steps)} in float32" if steps else "accumulates in float32"
    advice = advice or f"The operator {own}, and then rounds to the nearest {dtype}"
    return Cause(
        "rounding", description, advice, call_data.grader_with_fields(**fields), is_subtle=True
    )


def _step_orders(call_data: CallData) -> list[_Steps]:
    """Returns the plan's steps, and the other ways to apply its scales. The bias stays in place."""
    steps = call_data.plan.steps
    before: _Steps = ()
    after: _Steps = ()
    if steps[:1] == (Step.BIAS,):
        before = (Step.BIAS,)
    elif Step.BIAS in steps:
        after = (Step.BIAS,)
    scalings: list[_Steps] = [()]
    if set(steps) - {Step.BIAS, *_ROUNDINGS}:
        scalings = [(Step.SCALES,), (Step.SCALES_19_BITS,)]
        if "x1_scale" in call_data.arrays and "x2_scale" in call_data.arrays:
            scalings += itertools.permutations((Step.X1_SCALE, Step.X2_SCALE))
    return list(dict.fromkeys([steps, *((*before, *x, *after) for x in scalings)]))


def _other_orders(call_data: CallData) -> Iterator[Cause]:
    for steps in _step_orders(call_data)[1:]:
        description = f"the accumulator y has the steps {format_steps(steps)}"
        yield _rounding_cause(call_data, description, plan=call_data.plan._replace(steps=steps))


def _narrow_scale_product(call_data: CallData) -> Iterator[Cause]:
    """Tries a product of the two scales that is computed in a narrower type."""
    if not {"x1_scale", "x2_scale"} <= call_data.arrays.keys():
        return
    for steps in (x for x in _step_orders(call_data) if Step.SCALES_19_BITS in x):
        plan = call_data.plan._replace(steps=steps)
        for how, function, dtype in catalogs.narrowings():
            description = f"the product x1_scale * x2_scale is {how}"
            cause = _rounding_cause(
                call_data, description, plan=plan, injected_step=InjectedStep((), function)
            )
            yield cause._replace(is_subtle=dtype != "float16")  # In float16 it can underflow.


def _other_weights(call_data: CallData) -> Iterator[Cause]:
    """Tries more or fewer roundings in the conversion of weight-only codes to weights."""
    own = call_data.plan.weight_steps
    if not own:
        return
    plain = tuple(step for step in own if step not in _ROUNDINGS)
    choices = itertools.product([(), (Step.ROUND,), (Step.FLOAT16,)], repeat=len(plain))
    for roundings in choices:
        steps = tuple(
            x for step, after in zip(plain, roundings, strict=True) for x in (step, *after)
        )
        if steps != own:
            description = f"the weights y have the steps {format_steps(steps)}"
            advice = f"The operator's steps are {format_steps(own)}"
            yield _rounding_cause(
                call_data, description, advice, plan=call_data.plan._replace(weight_steps=steps)
            )


def _last_rounding(call_data: CallData) -> Iterator[Cause]:
    """Tries other modes for the rounding to the output dtype."""
    plan, name = call_data.plan, call_data.plan.output_dtype.name
    if name not in HALF_TYPES:
        return
    wide, last = plan._replace(output_dtype=np.dtype(np.float32)), (len(plan.steps),)
    advice = "The operator rounds to nearest, with ties to even; check the cast's rounding mode"
    for mode in catalogs.ROUNDING_MODES:
        cast = catalogs.round_in_mode(name, mode)
        injected_step, epilogue = InjectedStep(last, cast), Epilogue(plan.output_dtype, cast=cast)
        if call_data.hypothesis.ranks == 1:
            yield _rounding_cause(
                call_data, f"the result is rounded {mode}", advice, injected_step=injected_step
            )
            continue
        yield _rounding_cause(
            call_data, f"each partial is rounded {mode}", advice, injected_step=injected_step
        )
        for description, first in (
            ("the sum over ranks is", InjectedStep(last, catalogs.round_to_nearest(name))),
            ("the partials and their sum are", injected_step),
            ("the partials are not rounded, and their sum is", None),
        ):
            fields = {"plan": wide, "injected_step": first, "epilogue": epilogue}
            yield _rounding_cause(call_data, f"{description} rounded {mode}", advice, **fields)


def _describe_place(steps: _Steps, place: int, ranks: int) -> str:
    if place < len(steps):
        return f"before {steps[place].value}"
    return "before it is summed over ranks" if ranks > 1 else "before the last rounding"


def _extra_roundings(call_data: CallData) -> Iterator[Cause]:
    """Tries a cast to a narrower type at one place among the steps, or at all of them."""
    plan, ranks = call_data.plan, call_data.hypothesis.ranks
    for steps in _step_orders(call_data):
        other = plan._replace(steps=steps)
        if steps == plan.steps:
            order, narrowings = "", catalogs.narrowings()
        else:
            order = f", and the steps are {format_steps(steps)}"
            narrowings = catalogs.roundings_to_half()
        for how, function, cast_type in narrowings:
            # After the last step, a cast to the output dtype is what `_last_rounding` tries.
            places = len(steps) if cast_type == plan.output_dtype.name else len(steps) + 1
            for place in range(places):
                description = (
                    f"the accumulator y is {how} {_describe_place(steps, place, ranks)}{order}"
                )
                yield _rounding_cause(
                    call_data,
                    description,
                    plan=other,
                    injected_step=InjectedStep((place,), function),
                )
            if cast_type not in HALF_TYPES:
                continue
            for first in range(min(2, len(steps) - 1)):
                when = "after" if first else "before and after"
                description = f"the accumulator y is {how} {when} every step{order}"
                injected_step = InjectedStep(tuple(range(first, len(steps) + 1)), function)
                yield _rounding_cause(
                    call_data, description, plan=other, injected_step=injected_step
                )
    if "residual" in call_data.arrays:
        wide, dtype = plan._replace(output_dtype=np.dtype(np.float32)), plan.output_dtype
        description = (
            "the residual is added before the partial is rounded, and only the final sum is rounded"
        )
        yield _rounding_cause(call_data, description, plan=wide, epilogue=Epilogue(dtype))


def _narrow_rank_sums(call_data: CallData) -> Iterator[Cause]:
    """Tries partials that are sent and added in another dtype than the output's."""
    plan, dtype = call_data.plan, call_data.plan.output_dtype
    if not plan.operator.sums_ranks:
        return
    for name in HALF_TYPES:
        if name != dtype.name:
            description = f"the partials are sent and summed as {name}"
            fields = {"allowed": AllowedSums(USUAL_SUMS), "epilogue": Epilogue(dtype)}
            narrow = plan._replace(output_dtype=storage_dtype(name))
            yield _rounding_cause(
                call_data, description, f"The operator sends {dtype}", plan=narrow, **fields
            )
    for how, function, _ in catalogs.narrowings():
        description = f"the sum over ranks is {how}"
        yield _rounding_cause(call_data, description, epilogue=Epilogue(dtype, cast=function))


def range_limits(evidence: Evidence) -> Iterator[Cause]:
    """Tries saturation, overflow and underflow in a type that the operator does not use there."""
    call_data = evidence.call_data
    steps, ranks = call_data.plan.steps, call_data.hypothesis.ranks
    floats: dict[str, ArrayFn] = {
        "saturates at float16's largest value": lambda x: np.clip(x, -65504, 65504),
        "is rounded to float16, and saturates": catalogs.saturating("float16"),
        "is rounded to float16": catalogs.round_to_nearest("float16"),
        "is flushed to zero where it is subnormal in float16": catalogs.flushing("float16"),
    }
    integers = {f"saturates at {bits} bits": catalogs.clipped(bits) for bits in (8, 16, 24)}
    integers |= {f"wraps around at {bits} bits": catalogs.wrapped(bits) for bits in (8, 16, 24)}
    integers |= {"is rounded to float32": lambda x: x.astype(np.float32).astype(x.dtype)}
    integers |= {"is rounded to bfloat16": catalogs.round_to_nearest("bfloat16")}
    advice = "It overflows or underflows there; check the dtype of each buffer that holds it"
    for place in range(len(steps) + 1):
        functions = floats | (
            integers if call_data.hypothesis.has_int32_accumulator and place <= 1 else {}
        )
        for how, function in functions.items():
            description = f"the accumulator y {how} {_describe_place(steps, place, ranks)}"
            if call_data.plan.output_dtype == np.int32:
                description = f"the int32 sum {how}"
            cause = _rounding_cause(
                call_data, description, advice, injected_step=InjectedStep((place,), function)
            )
            yield cause._replace(is_subtle=False)
        if call_data.plan.output_dtype == np.int32:
            return


def _moves_bias(steps: tuple[Step, ...], other: tuple[Step, ...]) -> bool:
    """Whether the bias is dropped or moves across the scales. `added_terms` reports that."""
    return len({(Step.BIAS in x, x[:1] == (Step.BIAS,)) for x in (steps, other)}) > 1


def _other_plans(plan: Plan) -> dict[str, Plan]:
    """Returns the call's plan under each target and comm mode that accepts it."""
    plans = {}
    for name, chip in TARGETS.items():
        support = chip.operators.get(plan.operator.name)
        if support is None:
            continue
        for mode in support.comm_modes:
            label = f"{name} ({mode.name})" if mode.name else name
            plans[label] = try_plan_on(plan, name, mode.name)
    plans[_PUBLISHED] = try_plan_on(plan, None, None)
    return {name: other for name, other in plans.items() if other is not None}


def _other_steps(
    hypothesis: FaultHypothesis, published: Plan | None
) -> dict[tuple[Step, ...], list[str]]:
    """Returns the steps that each target uses for such scales, whatever the call's sizes are."""
    plan = hypothesis.plan
    found = {} if published is None else {published.steps: [_PUBLISHED]}
    if plan.scheme.scales_in_sum or plan.x2.scale is None:
        return found
    for name, chip in TARGETS.items():
        support = chip.operators.get(plan.operator.name)
        if support is None:
            continue
        for signature in support.comm_modes[0].signatures:
            takes_scales = all(
                wanted.optional if x.scale is None else x.scale.type in wanted.types
                for x, wanted in ((plan.x1, signature.x1_scale), (plan.x2, signature.x2_scale))
            )
            is_comparable = not signature.not_modelled and Step.TO_INT8 not in signature.steps
            if signature.scheme == plan.scheme.name and takes_scales and is_comparable:
                found.setdefault(applicable_steps(signature.steps, plan.inputs), []).append(name)
    return found


def _rejects_opposite_errors(evidence: Evidence, grade_fn: GradeFn) -> bool:
    """Whether the errors fit, and their negations do not. Wide intervals would contain both."""
    if np.mean(grade_fn(evidence.output(evidence.screen_grid)) == FITS) < 0.8:
        return False
    grid, output = evidence.fit_grid, evidence.output(evidence.fit_grid)
    opposite = round_to(
        2 * grid.of(evidence.golden) - output.values, evidence.call_data.plan.output_dtype
    )
    fit = grade_fn(output._replace(values=opposite)) == FITS
    return bool(fit[grid.of(evidence.must_explain)].mean() < 0.5)


def _grade_sums(
    call_data: CallData, sums: Callable[[Crop], AccumulatorSums], output: Output
) -> np.ndarray:
    grades = np.zeros(output.values.shape, np.uint8)
    for positions, crop, part in call_data.crops(output):
        grades[positions] = GradedChunk(crop.hypothesis, part, sums(crop)).grades()
    return grades


def _narrow_sums(
    width: int,
    rounded: ArrayFn,
    variant: tuple[bool, bool],
    is_scaled: bool,
    crop: Crop,
) -> AccumulatorSums:
    """Follows a narrow accumulator through the tiles of k, on intervals."""
    hypothesis, exact = crop.hypothesis, crop.sums
    a, b = (OperandTile(hypothesis, axis, _ALL).values for axis in (2, 1))
    terms, scales = hypothesis.terms(_ALL, _ALL), np.ones((1, 1, 1))
    for scale in (terms.x1_scale, terms.x2_scale):
        if is_scaled and scale is not None:
            scales = scales * scale
    is_exact = exact.size is None or (
        exact.granularity is not None and exact.size < 2**24 * exact.granularity
    )
    error = (np.sqrt(width) + 3) * 2.0**-22 * (is_scaled | ~np.asarray(is_exact))
    rounds_tiles, rounds_total = variant
    ends = np.zeros((2, len(a), a.shape[1], b.shape[2]))
    signs = np.reshape([-1, 1], (2, 1, 1, 1)) * error
    for start in range(0, a.shape[2], width):
        left, right = a[:, :, start : start + width], b[:, start : start + width]
        tile = left @ right * scales + signs * (np.abs(left) @ np.abs(right) * np.abs(scales))
        ends = ends + (rounded(tile) if rounds_tiles else tile)
        ends = rounded(ends).astype(np.float64) if rounds_total else ends
    center, radius = ends.mean(axis=0) / scales, np.abs((ends[1] - ends[0]) / scales) / 2
    slack = np.nan_to_num(radius + 2.0**-21 * np.abs(center), nan=0, posinf=0)
    return AccumulatorSums(center, slack=slack, extreme=not np.isfinite(center).all())


def _dequantized_operands(call_data: CallData) -> Iterator[Cause]:
    """Tries a kernel that dequantizes to 16 bits first, and then multiplies."""
    sides = tuple(side for side in ("x1", "x2") if f"{side}_scale" in call_data.arrays)
    if call_data.plan.weight_steps:
        return
    for chosen, name in itertools.product(dict.fromkeys([sides, sides[:1], sides[1:]]), HALF_TYPES):
        if chosen:
            description = (
                f"{' and '.join(chosen)} {'are' if chosen[1:] else 'is'} dequantized to {name}"
            )
            advice = "The operator multiplies the codes, and scales their sum in float32"
            grade_fn = call_data.grader(
                functools.partial(_dequantize, chosen, catalogs.round_to_nearest(name))
            )
            yield Cause(
                "rounding", f"{description} before the product", advice, grade_fn, is_subtle=True
            )


def _dequantize(sides: tuple[str, ...], rounded: ArrayFn, crop: Crop) -> FaultHypothesis:
    hypothesis, plan = crop.hypothesis, crop.call_data.plan
    for side in sides:
        scale = argument_values(hypothesis, f"{side}_scale")
        per_element = np.repeat(scale, plan.k_block, axis=2)[:, :, : plan.k]
        # A bias that precedes the scales still has to be multiplied by them, so they stay.
        values = rounded(argument_values(hypothesis, side) * per_element)
        hypothesis = with_argument_values(hypothesis, side, np.nan_to_num(values / per_element))
    return hypothesis
