"""Whether a chip takes a call, and the status with which it refuses one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.ops.call import Call, Inputs, check_types
from ascendjax._src.ops.tilings import in_words, with_tilings
from ascendjax._src.quantization.blocks import ceil_div
from ascendjax._src.quantization.operand import Operand, Spec
from ascendjax._src.quantization.tiling import Tiling
from ascendjax._src.targets.chips import get_target
from ascendjax._src.targets.rows import (
    INVALID_ARGUMENT,
    TILING_FAILED,
    CommMode,
    Scale,
    Signature,
    SumRule,
    Support,
)


class Violation(NamedTuple):
    """A broken rule. The chip's data gives each rule its status."""

    rule: str
    message: str


class Admitted(NamedTuple):
    """What a chip makes of a call that it takes. The inputs have their tilings."""

    mode: CommMode
    signature: Signature
    inputs: Inputs[Spec]


def admit(call: Call) -> Admitted:
    """Matches a call to one of the chip's signatures, or raises the chip's first refusal."""
    support = get_target(call.target).operators[call.operator.name]
    _check_types_and_k(call, support)
    mode = next((m for m in support.comm_modes if call.comm_mode in m.names), support.comm_modes[0])
    errors = [_error(call, violation) for violation in _call_violations(call, support)]
    try:
        signature = _match(call, mode)
        errors += [_error(call, v, signature) for v in _signature_violations(call, signature)]
        admitted = Admitted(mode, signature, _with_chips_tilings(call, mode, signature))
    except AscendError as error:
        errors.append(error)
    if errors:
        raise first_refusal(errors)
    return admitted


def refusal(
    target: str | None, operator: str, violation: Violation, signature: Signature | None = None
) -> AscendError:
    """The error for a broken rule, with the chip's status for it."""
    chip = get_target(target)
    statuses = {**chip.operators[operator].statuses, **(signature.statuses if signature else {})}
    status = statuses.get(violation.rule, TILING_FAILED)
    return AscendError(f"On {chip.name}, {violation.message}", status)


def first_refusal(errors: Iterable[AscendError]) -> AscendError:
    """The one that a chip reports: it checks in the order of the status codes."""
    return min(errors, key=lambda error: (error.status is None, error.status))


def sum_rule_of(call: Call, admitted: Admitted) -> SumRule:
    """The first of the comm mode's sums whose limits the call is within."""
    return next(
        rule
        for rule in admitted.mode.sums
        if (rule.ranks is None or call.ranks in rule.ranks)
        and rule.scheme in (None, admitted.signature.scheme)
        and (rule.max_m is None or call.m <= rule.max_m)
        and (rule.min_n is None or call.n >= rule.min_n)
        and (rule.max_output_elements is None or call.m * call.n <= rule.max_output_elements)
    )


def _error(call: Call, violation: Violation, signature: Signature | None = None) -> AscendError:
    return refusal(call.target, call.operator.name, violation, signature)


def _check_types_and_k(call: Call, support: Support) -> None:
    """The checks that every chip's wrapper makes first."""
    signatures = [s for mode in support.comm_modes for s in mode.signatures]
    inputs = [t for s in signatures for group in s.inputs for t in group]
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
        names = one_of(repr(mode.names[0]) for mode in modes)
        yield Violation("comm_mode", f"comm_mode cannot be {call.comm_mode!r}; use {names}.")
    if call.operator.has_ranks and call.ranks not in support.ranks:
        yield Violation("ranks", f"there must be {one_of(support.ranks)} ranks, not {call.ranks}.")
    if 0 in (call.m, call.n) and (x1_type in FORMATS or not support.takes_empty_floats):
        message = f"{x1_type} matrices cannot be empty (m={call.m}, n={call.n}); skip the call."
        yield Violation("empty", message)
    if support.size_cap:
        rows, limit = support.size_cap
        size = ceil_div(call.m, rows) * call.n * storage_dtype(call.output_type).itemsize
        if size > limit:
            yield Violation(
                "size",
                f"ceil(m / {rows}) output rows must fit in {limit} bytes, and here they take "
                f"{size}. Split the call along m or n.",
            )


def _rows_for_types(call: Call, mode: CommMode) -> list[Signature]:
    types = {call.inputs.x1.element_type, call.inputs.x2.element_type}
    return [s for s in mode.signatures if any(types <= set(group) for group in s.inputs)]


def _match(call: Call, mode: CommMode) -> Signature:
    """The signature with the call's element types, and its scales' dtypes and numbers of axes."""
    x1, x2 = call.inputs.x1, call.inputs.x2
    pair = f"x1 of {x1.element_type} and x2 of {x2.element_type}"
    found = _rows_for_types(call, mode)
    if not found:
        groups = dict.fromkeys("/".join(g) for s in mode.signatures for g in s.inputs)
        message = f"comm_mode {mode.names[0]!r} does not take {pair}; make both {one_of(groups)}."
        raise _error(call, Violation("pairing", message))
    is_quantized = x1.element_type in FORMATS
    for name, scale, wanted in (
        ("x2_scale", x2.scale, [s.x2_scale for s in found]),
        ("x1_scale", x1.scale, [s.x1_scale for s in found]),
    ):
        if scale is None and not any(row.optional for row in wanted):
            raise _error(call, Violation("missing_scale", f"{pair} need {name}; pass it."))
        if scale is not None and 0 in scale.shape and is_quantized:
            raise _error(call, Violation("empty_scale", f"{name} cannot be empty; it is {scale}."))
    if x1.scale and is_quantized:
        axes = len(x1.scale.shape)
        if axes not in (1, 2) and (axes, x1.scale.type) != (3, E8M0):
            message = f"x1_scale cannot be {x1.scale}. {_what_is_taken(found)}"
            raise _error(call, Violation("scale_axes", message))
    for signature in found:
        if _scale_fits(x1.scale, signature.x1_scale) and _scale_fits(x2.scale, signature.x2_scale):
            return signature
    message = f"{pair} cannot have x1_scale {x1.scale} and x2_scale {x2.scale}. "
    raise _error(call, Violation("scale_type", message + _what_is_taken(found)), found[0])


def _scale_fits(scale: Spec | None, wanted: Scale) -> bool:
    if scale is None:
        return wanted.optional
    return scale.type in wanted.types and len(scale.shape) in wanted.axes


def _what_is_taken(signatures: list[Signature]) -> str:
    """The scales of these signatures, as a sentence."""

    def describe(name: str, scale: Scale) -> str:
        if not scale.types:
            return f"no scale on {name}"
        kinds = one_of(in_words(name, tiling) for tiling in _tilings_of(scale))
        axes = one_of(f"{count}-D" for count in scale.axes)
        return f"{kinds} ({axes} {one_of(scale.types)}) on {name}"

    ways = [f"{describe('x1', s.x1_scale)} with {describe('x2', s.x2_scale)}" for s in signatures]
    return f"They need {'; or '.join(dict.fromkeys(ways))}."


def _tilings_of(scale: Scale) -> list[Tiling]:
    return [Tiling(block, "e8m0" if E8M0 in scale.types else "float32") for block in scale.blocks]


def _signature_violations(call: Call, signature: Signature) -> Iterator[Violation]:
    x1, x2, bias = call.inputs
    kind = f"the {signature.scheme} scheme with {x1.element_type}"
    if x2.scale and x2.scale.type == "int64":
        kind += " and an int64 x2_scale"
    if call.output_type not in signature.outputs:
        outputs = one_of(signature.outputs)
        message = f"{kind} cannot give {call.output_type}; use output_dtype {outputs}."
        yield Violation("output_type", message)
    biases = [call.output_type if t == "output" else t for t in signature.bias]
    if bias and not biases:
        message = f"{call.operator.name} takes no bias in {kind}; add it to the result."
        yield Violation("bias_type", message)
    elif bias and bias.type not in biases:
        message = f"{kind} takes no bias of {bias.type}; convert it to {one_of(biases)}."
        yield Violation("bias_type", message)
    if bias and bias.shape != (call.n,):
        yield Violation("bias_shape", f"bias must have shape ({call.n},), not {bias.shape}.")
    if signature.even_rows and (call.k % 2 or x2.codes.shape[1] % 2):
        yield Violation(
            "parity",
            f"{x1.element_type} comes two to a byte, so the last axes of x1 {x1.codes.shape} and "
            f"x2 {x2.codes.shape} must be even. Pad them with zeros.",
        )
    if call.m % signature.m_multiple:
        yield Violation(
            "row_blocks",
            f"{call.operator.name} takes {kind} only where m is a multiple of "
            f"{signature.m_multiple}, and it is {call.m}. Pad m, or use target=None.",
        )
    yield from _group_violations(call, signature, kind)


def _group_violations(call: Call, signature: Signature, kind: str) -> Iterator[Violation]:
    given, own = call.group_size, signature.group_size
    if given is None:
        return
    if any(size not in (0, wanted) for size, wanted in zip(given, own or (0, 0, 0), strict=True)):
        yield Violation("group_size", f"{kind} takes group_size {own or 0}, not {given}.")
    elif own:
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


def _with_chips_tilings(call: Call, mode: CommMode, signature: Signature) -> Inputs[Spec]:
    """Reads the scales as the chip does, by the signature's own block."""
    try:
        inputs = with_tilings(call.inputs, signature.group_size)
        if _covers(inputs.x1, signature.x1_scale) and _covers(inputs.x2, signature.x2_scale):
            return inputs
    except AscendError as error:
        # Speak of what the user meant, if the scales make sense without this chip.
        try:
            inputs = with_tilings(call.inputs, call.group_size)
        except AscendError:
            raise _error(call, Violation("scale_shape", str(error))) from None
    x1, x2, taken = inputs.x1, inputs.x2, _what_is_taken(_rows_for_types(call, mode))
    message = (
        f"{call.operator.name} does not take {x1.element_type} with {in_words('x1', x1.tiling)} "
        f"on x1 and {in_words('x2', x2.tiling)} on x2. {taken} "
        "Quantize them that way, or use target=None."
    )
    raise _error(call, Violation("scale_shape", message))


def _covers(x: Operand[Spec], wanted: Scale) -> bool:
    """Whether each scale of `x` covers the elements that the chip would apply it to."""
    return x.tiling is None or any(x.block == t.clipped(x.lines, x.k) for t in _tilings_of(wanted))
