"""Whether a chip takes a call, and the status with which it refuses one.

Holds a call against one of a chip's signatures, and words what does not fit.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import E8M0, FORMATS, storage_dtype
from ascendjax._src.ops.call import Call, Inputs, check_types
from ascendjax._src.ops.tilings import in_words, with_tilings
from ascendjax._src.quantization.operand import Operand, Spec
from ascendjax._src.quantization.tiling import MX_BLOCK, Tiling, ceil_div
from ascendjax._src.targets.chips import TARGETS, get_target
from ascendjax._src.targets.reduce_scatter import UNKNOWN_SUM
from ascendjax._src.targets.rows import (
    INVALID_ARGUMENT,
    CommMode,
    Scale,
    Signature,
    SumRule,
    Support,
)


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


class Violation(NamedTuple):
    """A broken rule. The chip's data gives each rule its status."""

    rule: str
    message: str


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


_GROUPS = {
    "of_32s": "groups along k that are a multiple of 32 and shorter than k",
    "dividing_k": "groups that divide k",
}


class Fit(NamedTuple):
    """How a call fits a signature. `inputs` have their tilings, or are None if those are wrong."""

    signature: Signature
    inputs: Inputs[Spec] | None
    violations: list[Violation]


def takes_types(signature: Signature, x1: str, x2: str) -> bool:
    """Whether a signature is for matrices of these element types."""
    return any(x1 in group and x2 in (signature.x2_types or group) for group in signature.inputs)


def scale_fits(scale: Spec | None, wanted: Scale) -> bool:
    """Whether a scale has a dtype and a number of axes that are wanted."""
    if scale is None:
        return wanted.optional
    return scale.type in wanted.types and len(scale.shape) in wanted.axes


def fit(call: Call, signature: Signature, alternatives: list[Signature]) -> Fit:
    """`alternatives` are all the signatures for the call's element types, for the messages."""
    x1, x2 = call.inputs.x1, call.inputs.x2
    kind = f"the {signature.scheme} scheme with {x1.element_type}"
    if x2.scale and x2.scale.type == "int64":
        kind += " and an int64 x2_scale"
    violations = [
        *_type_violations(call, signature, kind, alternatives),
        *_size_violations(call, signature, kind),
        *_group_violations(call, signature, kind),
    ]
    try:
        return Fit(signature, _with_chips_tilings(call, signature, alternatives), violations)
    except AscendError as error:
        # Where a signature has no blocks, a group_size is only a symptom of the wrong scales.
        symptoms = [x for x in violations if x.rule == "group_size" and not signature.group_size]
        causes = [x for x in violations if x not in symptoms]
        return Fit(signature, None, [*causes, Violation("scale_shape", str(error)), *symptoms])


def describe_scales(signatures: list[Signature]) -> str:
    """The scales of these signatures, as a sentence."""

    def describe(name: str, scale: Scale) -> str:
        if not scale.types:
            return f"no scale on {name}"
        kinds = [in_words(name, tiling) for tiling in _tilings_of(scale)]
        if scale.groups:
            kinds.append(_GROUPS[scale.groups])
        axes = one_of(f"{count}-D" for count in scale.axes)
        return f"{one_of(kinds)} ({axes} {one_of(scale.types)}) on {name}"

    ways = [f"{describe('x1', s.x1_scale)}, and {describe('x2', s.x2_scale)}" for s in signatures]
    return f"They need {'; or '.join(dict.fromkeys(ways))}."


def _tilings_of(scale: Scale) -> list[Tiling]:
    return [Tiling(block, "e8m0" if E8M0 in scale.types else "float32") for block in scale.blocks]


def _type_violations(
    call: Call, signature: Signature, kind: str, alternatives: list[Signature]
) -> Iterator[Violation]:
    if call.output_type not in signature.outputs:
        fix = f"use output_dtype {one_of(signature.outputs)}"
        has_words = "int64" in signature.x2_scale.types
        if not has_words and any(
            "int64" in s.x2_scale.types and call.output_type in s.outputs for s in alternatives
        ):
            fix += ", or give x2_scale as words from aclnn.pack_scale"
        yield Violation("output_type", f"{kind} cannot give {call.output_type}; {fix}.")
    x2, bias = call.inputs.x2, call.inputs.bias
    if x2.scale and x2.zero_point and x2.zero_point.type != x2.scale.type:
        message = (
            f"x2_offset is {x2.zero_point.type}; convert it to {x2.scale.type}, as x2_scale is."
        )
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
    x1, x2 = call.inputs.x1, call.inputs.x2
    takes = f"{call.operator.name} takes {kind} and an x2 of {x2.element_type} only"
    if signature.even_rows and (call.k % 2 or x2.codes.shape[1] % 2):
        yield Violation(
            "parity",
            f"{x1.element_type} comes two to a byte, so the last axes of x1 {x1.codes.shape} and "
            f"x2 {x2.codes.shape} must be even. Pad them with zeros.",
        )
    if signature.whole_scale_pairs and ceil_div(call.k, MX_BLOCK) % 2:
        message = f"{takes} with an even number of MX blocks along k, which is {call.k}. Pad k."
        yield Violation("parity", message)
    if signature.n_first_only and x2.k_axis != -1:
        yield Violation("layout", f"{takes} with x2 stored (n, k); pass it so, with transpose_x2.")
    for axis, size, multiple in (
        ("m", call.m, signature.m_multiple),
        ("k", call.k, signature.k_multiple),
        ("n", call.n, signature.n_multiple),
    ):
        if size % multiple:
            yield Violation(
                "multiple",
                f"{takes} where {axis} is a multiple of {multiple}, and it is {size}. "
                f"Pad {axis}, or use target=None.",
            )
    for axes, sizes, limit in (
        ("k and n", (call.k, call.n), signature.longest_axis),
        ("each last stored axis", (call.k, x2.codes.shape[1]), signature.longest_last_axis),
    ):
        if limit is not None and max(sizes) > limit:
            message = f"{takes} with {axes} up to {limit}, not {max(sizes)}. Split the call."
            yield Violation("size", message)


def _group_violations(call: Call, signature: Signature, kind: str) -> Iterator[Violation]:
    given, own = call.group_size, signature.group_size
    if given is None:
        return
    if signature.x2_scale.groups:
        if signature.x2_scale.groups == "of_32s" and given[2] >= max(call.k, 1):
            yield Violation(
                "group_size",
                f"group_size is {given[2]}, but a group must be shorter than k, which is {call.k}. "
                "One group is a scale per channel, so leave group_size out.",
            )
    elif any(size not in (0, wanted) for size, wanted in zip(given, own or (0, 0, 0), strict=True)):
        yield Violation("group_size", f"{kind} takes group_size {own or 0}, not {given}.")
    elif own and not call.operator.takes_checkpoints:
        # The chip derives a zero field as data extent over scale extent, and MX scales are paired.
        blocks_together = 2 if E8M0 in signature.x2_scale.types else 1
        units = (own[0], own[1], own[2] * blocks_together)
        extents = (call.m, call.n, call.k)
        for axis, size, extent, unit in zip("mnk", given, extents, units, strict=True):
            if size == 0 and extent % unit:
                yield Violation(
                    "group_size",
                    f"a zero in group_size is derived from the shapes, which fails as {axis} = "
                    f"{extent} is not a multiple of {unit}. Pass group_size={own}.",
                )


def _with_chips_tilings(
    call: Call, signature: Signature, alternatives: list[Signature]
) -> Inputs[Spec]:
    """Reads the scales as the chip does, by the signature's own block."""
    group_size = signature.group_size
    # Where a chip has a choice of blocks, the user makes it. It is never guessed from shapes.
    choices = {s.group_size for s in alternatives if s.scheme == signature.scheme}
    if signature.x2_scale.groups or (len(choices) > 1 and call.group_size is None):
        group_size = call.group_size
    try:
        inputs = with_tilings(call, group_size)
        fits = _covers(inputs.x1, signature.x1_scale) and _covers(inputs.x2, signature.x2_scale)
        if fits and not _is_for_the_block_kernel(inputs, signature, alternatives):
            return inputs
    except AscendError as error:
        # Speak of what the user meant, if the scales make sense without this chip.
        try:
            inputs = with_tilings(call, call.group_size)
        except AscendError:
            raise error from None
    x1, x2 = inputs.x1, inputs.x2
    raise AscendError(
        f"{call.operator.name} does not take {x1.element_type} with {in_words('x1', x1.tiling)} "
        f"on x1 and {in_words('x2', x2.tiling)} on x2. {describe_scales(alternatives)} "
        "Quantize them that way, or use target=None."
    )


def _is_for_the_block_kernel(
    inputs: Inputs[Spec], signature: Signature, alternatives: list[Signature]
) -> bool:
    """A single block covers what a per-tensor scale does, but its kernel rounds differently."""
    are_grids = all(x.tiling and x.tiling.varies_along_k for x in (inputs.x1, inputs.x2))
    has_block_kernel = any(s.scheme == "block" for s in alternatives)
    return signature.scheme == "channel" and are_grids and has_block_kernel


def _covers(x: Operand[Spec], wanted: Scale) -> bool:
    """Whether each scale of `x` covers the elements that the chip would apply it to."""
    if x.tiling is None or any(x.block == t.clipped(x.lines, x.k) for t in _tilings_of(wanted)):
        return True
    lines, group = x.block
    if lines > 1 or wanted.groups is None:
        return False
    return group % 32 == 0 if wanted.groups == "of_32s" else x.k % group == 0
