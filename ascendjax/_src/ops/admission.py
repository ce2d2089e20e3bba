"""Whether a chip takes a call, and the status with which it refuses one.

Holds a call against one of a chip's signatures, and words what does not fit.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import E8M0, FORMATS, storage_dtype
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

    If no signature does, it raises the error that the chip would report first.
    """
    _check_types_and_k(call, support)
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
    return best.signature, best.inputs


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


def sum_rule_of(call: Call, mode: CommMode, signature: Signature) -> SumRule:
    """The first of the comm mode's sums whose limits the call is within."""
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


def _error(call: Call, violation: Violation, signature: Signature | None = None) -> AscendError:
    return refusal(call.target, call.operator.name, violation, signature)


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
            complaint = f"{name} is {given}; it must be {one_of(dict.fromkeys(allowed))}"
            if call.target:
                complaint = f"On {call.target}, {complaint}, or take another target"
                if given == "float32" and name in ("x1", "x2"):
                    complaint += ". If it was saved widened, cast it back or set dtype in case.toml"
            raise AscendError(f"{complaint}.", INVALID_ARGUMENT)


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
    x1, x2 = call.arguments.x1.element_type, call.arguments.x2.element_type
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
    x1, x2 = call.arguments.x1, call.arguments.x2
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


class Fit(NamedTuple):
    """How a call fits a signature. `inputs` have their tilings, or are None if those are wrong."""

    signature: Signature
    inputs: Inputs[Spec] | None
    violations: list[Violation]


def takes_types(signature: Signature, x1: str, x2: str) -> bool:
    """Whether a signature is for matrices of these element types."""
    return any(x1 in group and x2 in (signature.x2_types or group) for group in signature.inputs)


def fit(call: Call, signature: Signature, alternatives: list[Signature]) -> Fit:
    """`alternatives` are all the signatures for the call's element types, for the messages."""
    x1, x2 = call.arguments.x1, call.arguments.x2
    kind = f"the {signature.scheme} scheme with {x1.element_type}"
    if x2.scale and x2.scale.type == "int64":
        kind += " and an int64 x2_scale"
    violations = [
        *_type_violations(call, signature, kind, alternatives),
        *_size_violations(call, signature, kind),
        *_group_violations(call, signature, kind),
    ]
    try:
        return Fit(signature, infer_chip_tilings(call, signature, alternatives), violations)
    except AscendError as error:
        # Where a signature has no blocks, a group_size is only a symptom of the wrong scales.
        symptoms = [x for x in violations if x.rule == "group_size" and not signature.group_size]
        causes = [x for x in violations if x not in symptoms]
        return Fit(signature, None, [*causes, Violation("scale_shape", str(error)), *symptoms])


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
    x2, bias = call.arguments.x2, call.arguments.bias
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
    x1, x2 = call.arguments.x1, call.arguments.x2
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
    if signature.needs_transposed_x2 and x2.k_axis != -1:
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
    elif own and call.operator.derives_group_size:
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
