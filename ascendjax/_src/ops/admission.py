"""Whether a chip takes a call, and the status with which it refuses one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import E8M0, FORMATS, storage_dtype
from ascendjax._src.ops.call import Call, Inputs, check_types
from ascendjax._src.ops.signatures import Violation, describe_scales, fit, scale_fits, takes_types
from ascendjax._src.quantization.operand import Spec
from ascendjax._src.quantization.tiling import ceil_div
from ascendjax._src.targets.chips import TARGETS, get_target
from ascendjax._src.targets.reduce_scatter import UNKNOWN_SUM
from ascendjax._src.targets.rows import INVALID_ARGUMENT, CommMode, Signature, SumRule, Support


class Admitted(NamedTuple):
    """What a chip makes of a call that it takes. The inputs have their tilings."""

    support: Support
    mode: CommMode
    signature: Signature
    inputs: Inputs[Spec]


def admit(call: Call) -> Admitted:
    """Matches a call to one of the chip's signatures, or raises the chip's first refusal."""
    support = _support_of(call)
    _check_types_and_k(call, support)
    mode = next((m for m in support.comm_modes if call.comm_mode in m.names), support.comm_modes[0])
    errors = [_error(call, violation) for violation in _call_violations(call, support)]
    try:
        of_these_types = _signatures_for_types(call, mode)
        fits = [fit(call, s, of_these_types) for s in _signatures_for_scales(call, of_these_types)]
    except AscendError as error:
        raise first_refusal([*errors, error]) from None
    # The first that fits is taken. If none does, the nearest says what to change.
    best = min(fits, key=lambda x: (x.inputs is None, len(x.violations)))
    errors += [_error(call, violation, best.signature) for violation in best.violations]
    if errors or best.inputs is None:
        raise first_refusal(errors)
    return Admitted(support, mode, best.signature, best.inputs)


def refusal(
    target: str | None, operator: str, violation: Violation, signature: Signature | None = None
) -> AscendError:
    """The error for a broken rule, with the chip's status for it."""
    chip = get_target(target)
    support = chip.operators[operator]
    statuses = {**support.statuses, **(signature.statuses if signature else {})}
    status = statuses.get(violation.rule, support.usual_status)
    return AscendError(f"On {chip.name}, {violation.message}", status)


def first_refusal(errors: Iterable[AscendError]) -> AscendError:
    """The one that a chip reports: it checks in the order of the status codes."""
    return min(errors, key=lambda error: (error.status is None, error.status))


def sum_rule_of(call: Call, admitted: Admitted) -> SumRule:
    """The first of the comm mode's sums whose limits the call is within."""
    rules = (
        rule
        for rule in admitted.mode.sums
        if (rule.ranks is None or call.ranks in rule.ranks)
        and rule.scheme in (None, admitted.signature.scheme)
        and (rule.max_m is None or call.m <= rule.max_m)
        and (rule.min_n is None or call.n >= rule.min_n)
        and (rule.max_k is None or call.k <= rule.max_k)
        and (rule.max_output_elements is None or call.m * call.n <= rule.max_output_elements)
    )
    return next(rules, UNKNOWN_SUM)


def _error(call: Call, violation: Violation, signature: Signature | None = None) -> AscendError:
    return refusal(call.target, call.operator.name, violation, signature)


def _support_of(call: Call) -> Support:
    name = call.operator.name
    support = get_target(call.target).operators.get(name)
    if support is None:
        chips = one_of(repr(chip.name) for chip in TARGETS.values() if name in chip.operators)
        raise AscendError(f"The {call.target} has no {name}; use target {chips}.")
    return support


def _check_types_and_k(call: Call, support: Support) -> None:
    """The checks that every chip's wrapper makes first."""
    signatures = [s for mode in support.comm_modes for s in mode.signatures]
    inputs = [t for s in signatures for group in (*s.inputs, s.x2_types or ()) for t in group]
    outputs = [t for s in signatures for t in s.outputs]
    biases = [t for s in signatures for t in s.bias if t != "output"] + outputs
    check_types(call, inputs, biases, outputs)
    low, high = support.k_range
    if not low <= call.k <= high:
        raise AscendError(
            f"On {call.target}, k on each rank must be from {low} to {high}, not {call.k}. "
            "Pad k with zeros or change the rank count; target=None takes any k.",
            INVALID_ARGUMENT,
        )


def _call_violations(call: Call, support: Support) -> Iterator[Violation]:
    modes, x1_type = support.comm_modes, call.inputs.x1.element_type
    if call.comm_mode is not None and all(call.comm_mode not in mode.names for mode in modes):
        names = [repr(mode.name) for mode in modes if mode.names]
        fix = (
            f"use {one_of(names)}" if names else f"{call.operator.name} sends nothing; leave it out"
        )
        yield Violation("comm_mode", f"comm_mode cannot be {call.comm_mode!r}; {fix}.")
    if call.operator.has_ranks and call.ranks not in support.ranks:
        yield Violation("ranks", f"there must be {one_of(support.ranks)} ranks, not {call.ranks}.")
    is_quantized = x1_type in FORMATS
    if 0 in (call.m, call.k, call.n) and (is_quantized or not support.takes_empty_floats):
        sizes = f"m={call.m}, k={call.k}, n={call.n}"
        yield Violation("empty", f"{x1_type} matrices cannot be empty ({sizes}); skip the call.")
    if support.size_cap:
        rows, limit = support.size_cap
        size = ceil_div(call.m, rows) * call.n * storage_dtype(call.output_type).itemsize
        if size > limit:
            yield Violation(
                "size",
                f"ceil(m / {rows}) output rows must fit in {limit} bytes, and here they take "
                f"{size}. Split the call along m or n.",
            )
    if len(call.batch) > support.most_batch_axes:
        message = (
            f"there may be {support.most_batch_axes} batch axes, not {call.batch}; merge some."
        )
        yield Violation("batch", message)
    if call.experts > support.most_experts:
        message = (
            f"there may be {support.most_experts} experts, not {call.experts}; split the call."
        )
        yield Violation("experts", message)
    if call.group_list_type == "pairs" and support.pairs_need_codes and not is_quantized:
        yield Violation("pairs", 'a list of pairs needs a quantized x1; use "sizes" or "totals".')


def _signatures_for_types(call: Call, mode: CommMode) -> list[Signature]:
    x1, x2 = call.inputs.x1.element_type, call.inputs.x2.element_type
    found = [s for s in mode.signatures if takes_types(s, x1, x2)]
    if found:
        return found
    alike = ["/".join(group) for s in mode.signatures if not s.x2_types for group in s.inputs]
    mixed = [f"{s.inputs[0][0]} with {'/'.join(s.x2_types)}" for s in mode.signatures if s.x2_types]
    fix = f"make both {one_of(dict.fromkeys(alike))}"
    if mixed:
        fix += f", or pair {one_of(dict.fromkeys(mixed))}"
    subject = f"comm_mode {mode.name!r}" if mode.names else call.operator.name
    message = f"{subject} does not take x1 of {x1} and x2 of {x2}; {fix}."
    raise _error(call, Violation("pairing", message))


def _signatures_for_scales(call: Call, signatures: list[Signature]) -> list[Signature]:
    """Those whose scales have the call's dtypes and numbers of axes."""
    x1, x2 = call.inputs.x1, call.inputs.x2
    pair = f"x1 of {x1.element_type} and x2 of {x2.element_type}"
    is_quantized = x1.element_type in FORMATS
    for name, scale, wanted in (
        ("x2_scale", x2.scale, [s.x2_scale for s in signatures]),
        ("x1_scale", x1.scale, [s.x1_scale for s in signatures]),
    ):
        if scale is None and not any(row.optional for row in wanted):
            raise _error(call, Violation("missing_scale", f"{pair} need {name}; pass it."))
        if scale is not None and 0 in scale.shape and is_quantized:
            raise _error(call, Violation("empty_scale", f"{name} cannot be empty; it is {scale}."))
    if x1.scale and is_quantized:
        axes = len(x1.scale.shape)
        if axes not in (1, 2) and (axes, x1.scale.type) != (3, E8M0):
            message = f"x1_scale cannot be {x1.scale}. {describe_scales(signatures)}"
            raise _error(call, Violation("scale_axes", message))
    found = [
        s
        for s in signatures
        if scale_fits(x1.scale, s.x1_scale) and scale_fits(x2.scale, s.x2_scale)
    ]
    if found:
        return found
    message = f"{pair} cannot have x1_scale {x1.scale} and x2_scale {x2.scale}. "
    raise _error(
        call, Violation("scale_type", message + describe_scales(signatures)), signatures[0]
    )
