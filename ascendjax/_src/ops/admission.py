"""Decides whether a chip takes a call, and with which status it refuses one.

`match_signature` compares a call with the chip's signatures in `targets`. Each `_*_violations`
function checks one group of rules and yields a `Violation` for each rule that is broken. The chip's
tables give the status of each rule. The rules on the layout of scales are in `scale_layouts`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ascendjax._src.errors import AscendError, NotModelledError, one_of
from ascendjax._src.formats.table import E8M0, FORMATS, FOUR_BIT, storage_dtype
from ascendjax._src.ops.call import Call, Inputs
from ascendjax._src.ops.scale_layouts import describe_scales, infer_chip_tilings, scale_fits
from ascendjax._src.quantization.operand import Spec
from ascendjax._src.quantization.tiling import MX_BLOCK, ceil_div
from ascendjax._src.targets.chips import TARGETS, get_target
from ascendjax._src.targets.reduce_scatter import UNKNOWN_SUM
from ascendjax._src.targets.schema import (
    INVALID_ARGUMENT,
    CommMode,
    Signature,
    SumRule,
    Support,
)


class Violation(NamedTuple):
    """A rule that a call breaks. `rule` is its key in the `statuses` of the chip's tables."""

    rule: str
    message: str


class _SignatureMatch(NamedTuple):
    """The result of comparing a call with one signature.

    `inputs` is None if a tiling is wrong, or if the signature is not modelled.
    """

    signature: Signature
    inputs: Inputs[Spec] | None
    violations: list[Violation]


def operator_support(call: Call) -> Support:
    """Returns the table entry for the call's operator on the call's chip."""
    name = call.operator.name
    support = get_target(call.target).operators.get(name)
    if support is None:
        chips = one_of(repr(chip.name) for chip in TARGETS.values() if name in chip.operators)
        raise AscendError(f"The {call.target} has no {name}; use target {chips}.")
    return support


def comm_mode_of(call: Call, support: Support) -> CommMode:
    """Returns the comm mode that the call names, or else the default one."""
    return next((m for m in support.comm_modes if call.comm_mode in m.names), support.comm_modes[0])


def match_signature(call: Call, support: Support, mode: CommMode) -> tuple[Signature, Inputs[Spec]]:
    """Returns the first signature that accepts the call, and the inputs with their tilings.

    If no signature does, it raises the error that the chip would report first. If the signature
    is not modelled, it raises a NotModelledError.
    """
    _check_types_and_k(call, support)
    errors = [_error(call, violation) for violation in _call_violations(call, support)]
    try:
        candidates = _signatures_for_types(call, support, mode)
        matches = [_compare(call, s, candidates) for s in _signatures_for_scales(call, candidates)]
    except AscendError as error:
        raise first_refusal([*errors, error]) from None
    # The first signature that matches is used. If none does, the closest one gives the message.
    best = min(matches, key=_distance)
    errors += [_error(call, violation, best.signature) for violation in best.violations]
    if errors:
        raise first_refusal(errors)
    if best.inputs is None:
        raise NotModelledError(
            f"The {call.target} has {call.operator.name} for {best.signature.not_modelled}, but "
            "ascendjax does not model that arithmetic. Use target=None for the published formula."
        )
    return best.signature, best.inputs


def sum_rule_of(call: Call, mode: CommMode, signature: Signature) -> SumRule:
    """Returns the comm mode's first sum rule whose limits include the call."""
    rules = (
        rule
        for rule in mode.sums
        if (rule.ranks is None or call.ranks in rule.ranks)
        and rule.scheme in (None, signature.scheme)
        and (rule.max_m is None or call.m <= rule.max_m)
        and (rule.min_n is None or call.n >= rule.min_n)
        and (rule.max_k is None or call.k <= rule.max_k)
        and (rule.max_output_elements is None or call.m * call.n <= rule.max_output_elements)
    )
    return next(rules, UNKNOWN_SUM)


def check_types(
    call: Call, inputs: Sequence[str], biases: Sequence[str], outputs: Sequence[str]
) -> None:
    """Refuses a matrix, bias or output whose type is not among these."""
    x1, x2, bias = call.arguments.x1, call.arguments.x2, call.arguments.bias
    if bias and bias.type == "int32" and not call.operator.takes_int32:
        raise AscendError(
            f"bias is int32, which {call.operator.name} does not take. Such a bias goes before the "
            "scales, so do not convert it to a float: use matmul, or matmul_all_reduce.",
            INVALID_ARGUMENT,
        )
    for name, given, allowed in (
        ("x1", x1.element_type, inputs),
        ("x2", x2.element_type, inputs),
        ("bias", bias and bias.type, biases),
        ("output_dtype", call.output_type, outputs),
    ):
        if given and given not in allowed:
            message = f"{name} is {given}; it must be {one_of(dict.fromkeys(allowed))}"
            if call.target:
                message = f"On {call.target}, {message}"
            raise AscendError(f"{message}.", INVALID_ARGUMENT)


def takes_types(signature: Signature, x1: str, x2: str) -> bool:
    """Whether a signature is for matrices of these element types."""
    return any(x1 in group and x2 in (signature.x2_types or group) for group in signature.inputs)


def refusal(
    target: str | None, operator: str, violation: Violation, signature: Signature | None = None
) -> AscendError:
    """Returns the error for a broken rule, with the chip's status for that rule."""
    chip = get_target(target)
    support = chip.operators[operator]
    statuses = {**support.statuses, **(signature.statuses if signature else {})}
    status = statuses.get(violation.rule, support.usual_status)
    return AscendError(f"On {chip.name}, {violation.message}", status)


def first_refusal(errors: Iterable[AscendError]) -> AscendError:
    """Returns the error that a chip reports. A chip checks in the order of its status codes."""
    return min(errors, key=lambda error: (error.status is None, error.status))


def _distance(match: _SignatureMatch) -> tuple[bool, int]:
    """How far a call is from a signature. Scales that do not fit count most."""
    return any(x.rule == "scale_shape" for x in match.violations), len(match.violations)


def _error(call: Call, violation: Violation, signature: Signature | None = None) -> AscendError:
    return refusal(call.target, call.operator.name, violation, signature)


def _check_types_and_k(call: Call, support: Support) -> None:
    """Makes the checks that come first on every chip."""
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
    """Checks the limits that do not depend on the signature."""
    modes, x1_type = support.comm_modes, call.arguments.x1.element_type
    if call.comm_mode is not None and all(call.comm_mode not in mode.names for mode in modes):
        names = [repr(mode.name) for mode in modes if mode.names]
        fix = (
            f"use {one_of(names)}" if names else f"{call.operator.name} sends nothing; leave it out"
        )
        yield Violation("comm_mode", f"comm_mode cannot be {call.comm_mode!r}; {fix}.")
    if call.operator.has_ranks and call.ranks not in support.ranks:
        yield Violation("ranks", f"there must be {one_of(support.ranks)} ranks, not {call.ranks}.")
    is_quantized = x1_type in FORMATS
    empty = {axis for axis, size in zip("mkn", (call.m, call.k, call.n), strict=True) if not size}
    if empty and empty.isdisjoint(support.empty_codes if is_quantized else support.empty_floats):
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
    if len(call.batch) > support.max_batch_axes:
        limit = support.max_batch_axes
        message = f"there may be at most {limit} batch axes, not {call.batch}; merge some."
        yield Violation("batch", message)
    if call.experts > support.max_experts:
        limit = support.max_experts
        message = f"there may be at most {limit} experts, not {call.experts}; split the call."
        yield Violation("experts", message)
    if call.group_list_type == "pairs" and support.pairs_need_quantized_x1 and not is_quantized:
        yield Violation("pairs", 'a list of pairs needs a quantized x1; use "sizes" or "totals".')


def _signatures_for_types(call: Call, support: Support, mode: CommMode) -> list[Signature]:
    """Returns the signatures for the element types of x1 and x2, and raises if there are none."""
    x1, x2 = call.arguments.x1.element_type, call.arguments.x2.element_type
    found = [s for s in mode.signatures if takes_types(s, x1, x2)]
    if found:
        return found
    modelled = [s for s in mode.signatures if not s.not_modelled]
    same_types = ["/".join(group) for s in modelled if not s.x2_types for group in s.inputs]
    mixed = [f"{s.inputs[0][0]} with {x2_type}" for s in modelled for x2_type in s.x2_types or ()]
    fix = f"make both {one_of(dict.fromkeys(same_types))}"
    if mixed:
        fix += f", or pair {one_of(dict.fromkeys(mixed))}"
    subject = f"comm_mode {mode.name!r}" if mode.names else call.operator.name
    message = f"{subject} does not take x1 of {x1} and x2 of {x2}; {fix}."
    pair = f"{x1} with {x2}"
    raise _error(call, Violation(pair if pair in support.statuses else "pairing", message))


def _signatures_for_scales(call: Call, signatures: list[Signature]) -> list[Signature]:
    """Keeps the signatures whose scales have the call's dtypes and numbers of axes."""
    x1, x2 = call.arguments.x1, call.arguments.x2
    pair = f"x1 of {x1.element_type} and x2 of {x2.element_type}"
    is_quantized = x1.element_type in FORMATS
    for name, scale, wanted in (
        ("x2_scale", x2.scale, [s.x2_scale for s in signatures]),
        ("x1_scale", x1.scale, [s.x1_scale for s in signatures]),
    ):
        if scale is None and not any(rule.optional for rule in wanted):
            raise _error(call, Violation("missing_scale", f"{pair} need {name}; pass it."))
        if scale is not None and 0 in scale.shape and is_quantized and call.m and call.n:
            raise _error(call, Violation("empty_scale", f"{name} cannot be empty; it is {scale}."))
    if x1.scale and is_quantized and not call.has_x1_scale_per_expert:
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


def _compare(call: Call, signature: Signature, alternatives: list[Signature]) -> _SignatureMatch:
    """Compares a call with one signature.

    `alternatives` are all the signatures for the call's element types. Messages list their scales.
    """
    x1, x2 = call.arguments.x1, call.arguments.x2
    kind = f"the {signature.scheme} scheme with {x1.element_type}"
    if x2.scale and x2.scale.type == "int64":
        kind += " and an int64 x2_scale"
    violations = [
        *_type_violations(call, signature, kind, alternatives),
        *_size_violations(call, signature, kind),
        *_batch_violations(call, signature, kind),
    ]
    if signature.not_modelled:  # The layout of its scales is not checked.
        return _SignatureMatch(signature, None, violations)
    violations += _group_violations(call, signature, kind)
    try:
        return _SignatureMatch(
            signature, infer_chip_tilings(call, signature, alternatives), violations
        )
    except AscendError as error:
        # If the signature has no blocks, the wrong scales are the cause, so group_size comes last.
        symptoms = [x for x in violations if x.rule == "group_size" and not signature.group_size]
        causes = [x for x in violations if x not in symptoms]
        return _SignatureMatch(
            signature, None, [*causes, Violation("scale_shape", str(error)), *symptoms]
        )


def _type_violations(
    call: Call, signature: Signature, kind: str, alternatives: list[Signature]
) -> Iterator[Violation]:
    """Checks the dtypes of the output and the offset, and the dtype and shape of the bias."""
    if call.output_type not in signature.outputs:
        fix = f"use output_dtype {one_of(signature.outputs)}"
        has_words = "int64" in signature.x2_scale.types
        if not has_words and any(
            "int64" in s.x2_scale.types and call.output_type in s.outputs for s in alternatives
        ):
            fix += ", or give x2_scale as words from aclnn.pack_scale"
        yield Violation("output_type", f"{kind} cannot give {call.output_type}; {fix}.")
    x2, bias = call.arguments.x2, call.arguments.bias
    for name in signature.required:
        if name not in call.arguments.by_name():
            fix = "the correction 8 * sum(x2 * scale) over k" if call.has_int4_words else "zeros"
            yield Violation("missing", f"{kind} needs {name}; if you have none, pass {fix}.")
    offset, offset_types = x2.zero_point, signature.offset_types
    if offset and call.operator.takes_weight_only and offset.type not in offset_types:
        message = f"x2_offset is {offset.type}; convert it to {'/'.join(offset_types)}."
        if not offset_types:
            message = f"{kind} takes no x2_offset or zero point here; quantize x2 symmetrically."
        yield Violation("scale_type", message)
    if bias is None:
        return
    types = [call.output_type if t == "output" else t for t in signature.bias]
    if not types:
        message = f"{call.operator.name} takes no bias in {kind}; add it to the result."
        yield Violation("bias_type", message)
    elif bias.type not in types:
        fix = f"convert it to {one_of(dict.fromkeys(types))}"
        if "int32" in (bias.type, *types):  # Converting would change what it means.
            fix = f"it takes {one_of(types)}. An int32 bias is in the units of the codes' sum"
        yield Violation("bias_type", f"{kind} takes no bias of {bias.type}; {fix}.")
    if bias.shape not in call.bias_shapes:
        yield Violation("bias_shape", f"bias must have shape ({call.n},), not {bias.shape}.")


def _size_violations(call: Call, signature: Signature, kind: str) -> Iterator[Violation]:
    """Checks the sizes of the matrices, and how x2 is stored."""
    x1, x2 = call.arguments.x1, call.arguments.x2
    # The start of each message, which continues with "with ..." or "where ...".
    takes = f"{call.operator.name} takes {kind} and an x2 of {x2.element_type} only"
    for name, x in (("x1", x1), ("x2", x2)):
        if signature.needs_even_axes and x.element_type in FOUR_BIT and x.codes.shape[1] % 2:
            yield Violation(
                "parity",
                f"{x.element_type} is packed two to a byte, so the last axis of {name} "
                f"{x.codes.shape} must be even. Pad it with zeros.",
            )
    if signature.needs_whole_scale_pairs and ceil_div(call.k, MX_BLOCK) % 2:
        message = f"{takes} with an even number of MX blocks along k, which is {call.k}. Pad k."
        yield Violation("parity", message)
    if (wanted := signature.transpose_x2) not in (None, x2.k_axis == -1):
        stored = "(n, k)" if wanted else "(k, n)"
        message = f"{takes} with x2 stored {stored}; transpose it and set transpose_x2={wanted}."
        yield Violation("layout", message)
    for axis, size, (low, high, multiple) in (
        ("m", call.m, signature.m),
        ("k", call.k, signature.k),
        ("n", call.n, signature.n),
    ):
        if size % multiple:
            yield Violation(
                "multiple",
                f"{takes} where {axis} is a multiple of {multiple}, and it is {size}. "
                f"Pad {axis}, or use target=None.",
            )
        if size < low:
            fix = f"Pad {axis}" if size else "Skip the call"
            yield Violation("size", f"{takes} where {axis} is at least {low}, not {size}. {fix}.")
        if high is not None and size > high:
            message = f"{takes} with {axis} up to {high}, not {size}. Split the call."
            yield Violation("size", message)
    last_axis, limit = max(call.k, x2.codes.shape[1]), signature.max_last_axis
    if limit is not None and last_axis > limit:
        message = f"{takes} with each last stored axis up to {limit}, not {last_axis}."
        yield Violation("size", f"{message} Split the call.")


def _batch_violations(call: Call, signature: Signature, kind: str) -> Iterator[Violation]:
    """Checks which arrays have batch axes."""
    if not call.batch or signature.scheme == "unquantized":
        return
    axes = dict(call.leading_axes)
    fix = "Reshape the batch axes of x1 into m, or map the call with vmap."
    for name in ("x1", "x2", "bias"):
        if name in axes and name not in signature.batched:
            yield Violation("batch", f"{kind} takes no batch axes on {name}. {fix}")
            return
    if "bias" in axes and not (axes["bias"] == call.batch and len(call.batch) == 1):
        message = "a bias with a batch axis must be (batch, 1, n), in a call with one batch axis."
        yield Violation("batch", f"{message} Merge the batch axes.")
    for name in ("x1", "x2"):
        own, of_scale = axes.get(name, ()), axes.get(f"{name}_scale", ())
        if signature.scheme not in ("block", "mx"):
            if math.prod(of_scale) > 1:
                yield Violation("batch", f"{name}_scale cannot differ by batch entry. {fix}")
        elif of_scale != own:
            message = f"{name}_scale must have the batch axes of {name}, {own}, not {of_scale}."
            yield Violation("batch", f"{message} Broadcast it to those.")


def _group_violations(call: Call, signature: Signature, kind: str) -> Iterator[Violation]:
    """Checks a `group_size` that the user stated."""
    given, required = call.group_size, signature.group_size
    if given is None:
        return
    if signature.x2_scale.groups:
        if not signature.x2_scale.whole_groups and given[2] >= max(call.k, 1):
            yield Violation(
                "group_size",
                f"group_size is {given[2]}, but a group must be shorter than k, which is {call.k}. "
                "One group is a scale per channel, so leave group_size out.",
            )
    elif any(
        size not in (0, wanted) for size, wanted in zip(given, required or (0, 0, 0), strict=True)
    ):
        yield Violation("group_size", f"{kind} takes group_size {required or 0}, not {given}.")
    elif required and call.operator.derives_group_size:
        # For a zero, the chip divides the matrix's size by the scale's. MX scales come in pairs.
        blocks_together = 2 if E8M0 in signature.x2_scale.types else 1
        units = (required[0], required[1], required[2] * blocks_together)
        extents = (call.m, call.n, call.k)
        for axis, size, extent, unit in zip("mnk", given, extents, units, strict=True):
            if size == 0 and extent % unit:
                yield Violation(
                    "group_size",
                    f"a zero in group_size is derived from the shapes, which fails as {axis} = "
                    f"{extent} is not a multiple of {unit}. Pass group_size={required}.",
                )
