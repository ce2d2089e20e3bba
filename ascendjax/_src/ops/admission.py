"""Whether a chip takes a call, and the status with which it refuses one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.ops.call import Call, Spec, check_types
from ascendjax._src.ops.scaling import Side, clip_block, read_scales
from ascendjax._src.quantization.blocks import ceil_div
from ascendjax._src.targets import (
    INVALID_ARGUMENT,
    TILING_FAILED,
    CommMode,
    Signature,
    SumRule,
    Target,
)

# (rule, message). The chip's data gives each rule its status.
Violation = tuple[str, str]

_SCALE_AXES = {"tensor": (1,), "channel": (1, 2), "block": (2,), "mx": (3,)}


class Admitted(NamedTuple):
    """What a chip makes of a call that it takes."""

    mode: CommMode
    signature: Signature
    x1: Side
    x2: Side


def refusal(
    chip: Target, rule: str, message: str, signature: Signature | None = None
) -> AscendError:
    """The error for a broken rule, with the chip's status for it."""
    statuses = {"unknown": None, **chip.statuses, **(signature.statuses if signature else {})}
    return AscendError(f"On {chip.name}, {message}", statuses.get(rule, TILING_FAILED))


def first_refusal(errors: Iterable[AscendError]) -> AscendError:
    """The one that a chip reports: it checks in the order of the status codes."""
    return min(errors, key=lambda error: (error.status is None, error.status))


def check_types_and_k(call: Call, chip: Target) -> None:
    """The checks that every chip's wrapper makes first."""
    signatures = [s for mode in chip.comm_modes for s in mode.signatures]
    inputs = [t for s in signatures for group in s.inputs for t in group]
    outputs = [t for s in signatures for t in s.outputs]
    biases = [t for s in signatures for t in s.bias if t != "output"] + outputs
    check_types(call, inputs, biases, outputs)
    low, high = chip.k_range
    if not low <= call.k <= high:
        raise AscendError(
            f"On {chip.name}, k on each rank must be from {low} to {high}, not {call.k}. "
            "Pad k with zeros or change the rank count; target=None takes any k.",
            INVALID_ARGUMENT,
        )


def admit(call: Call, chip: Target) -> Admitted:
    """Matches a call to one of the chip's signatures, or raises the chip's first refusal."""
    errors = [refusal(chip, *violation) for violation in _call_violations(call, chip)]
    mode = next((m for m in chip.comm_modes if call.comm_mode in m.names), chip.comm_modes[0])
    try:
        signature = _match(call, chip, mode)
        errors += [
            refusal(chip, *v, signature) for v in _signature_violations(call, chip, signature)
        ]
        admitted = Admitted(mode, signature, *_sides(call, chip, signature))
    except AscendError as error:
        errors.append(error)
    if errors:
        raise first_refusal(errors)
    return admitted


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


def _call_violations(call: Call, chip: Target) -> Iterator[Violation]:
    names = [mode.names[0] for mode in chip.comm_modes]
    if call.comm_mode is not None and all(call.comm_mode not in m.names for m in chip.comm_modes):
        yield (
            "comm_mode",
            f"comm_mode cannot be {call.comm_mode!r}; use {one_of(map(repr, names))}.",
        )
    if call.ranks is not None and call.ranks not in chip.ranks:
        yield "ranks", f"there must be {one_of(chip.ranks)} ranks, not {call.ranks}."
    if 0 in (call.m, call.n) and (call.x1.type in FORMATS or not chip.takes_empty_floats):
        yield (
            "empty",
            f"{call.x1.type} matrices cannot be empty (m={call.m}, n={call.n}); skip the call.",
        )
    if chip.size_cap and not call.gather:
        rows, limit = chip.size_cap
        size = ceil_div(call.m, rows) * call.n * storage_dtype(call.output_type).itemsize
        if size > limit:
            yield (
                "size",
                (
                    f"ceil(m / {rows}) output rows must fit in {limit} bytes, and here they take "
                    f"{size}. Split the call along m or n."
                ),
            )
    if call.gather and call.bias and not chip.gather_bias:
        yield "bias_type", "all_gather_matmul takes no bias; add it to the result."


def _match(call: Call, chip: Target, mode: CommMode) -> Signature:
    pair = f"x1 of {call.x1.type} and x2 of {call.x2.type}"
    found = [
        s for s in mode.signatures if any({call.x1.type, call.x2.type} <= {*g} for g in s.inputs)
    ]
    if not found:
        groups = dict.fromkeys("/".join(g) for s in mode.signatures for g in s.inputs)
        message = f"comm_mode {mode.names[0]!r} does not take {pair}; make both {one_of(groups)}."
        raise refusal(chip, "pairing", message)
    scales = {"x2_scale": call.x2_scale, "x1_scale": call.x1_scale}
    for name, scale in scales.items():
        if scale is None and all(None not in getattr(s, name) for s in found):
            raise refusal(chip, "missing_scale", f"{pair} need {name}; pass it.")
        if scale is not None and 0 in scale.shape and call.x1.type in FORMATS:
            raise refusal(chip, "empty_scale", f"{name} cannot be empty; it is {scale}.")
    if call.x1_scale and call.x1.type in FORMATS:
        axes = len(call.x1_scale.shape)
        if axes not in (1, 2) and (axes, call.x1_scale.type) != (3, E8M0):
            message = f"x1_scale cannot be {call.x1_scale}; make it 1-D, 2-D, or 3-D {E8M0}."
            raise refusal(chip, "scale_axes", message)
    for signature in found:
        if all(_scale_fits(scale, signature, name) for name, scale in scales.items()):
            return signature
    message = (
        f"{pair} cannot have x1_scale {call.x1_scale} and x2_scale {call.x2_scale}. "
        f"They take {one_of(dict.fromkeys(map(_describe_scales, found)))}."
    )
    raise refusal(chip, "scale_type", message, found[0])


def _scale_fits(scale: Spec | None, signature: Signature, name: str) -> bool:
    types = getattr(signature, name)
    if scale is None:
        return None in types
    return scale.type in types and len(scale.shape) in _SCALE_AXES[signature.scheme]


def _describe_scales(signature: Signature) -> str:
    if signature.scheme == "unquantized":
        return "no scales"
    axes = one_of(f"{count}-D" for count in _SCALE_AXES[signature.scheme])
    return f"{signature.scheme} scales ({axes}, x2_scale of {signature.x2_scale[0]})"


def _signature_violations(call: Call, chip: Target, signature: Signature) -> Iterator[Violation]:
    kind = f"the {signature.scheme} scheme with {call.x1.type}"
    if call.x2_scale and call.x2_scale.type == "int64":
        kind += " and an int64 x2_scale"
    if call.output_type not in signature.outputs:
        yield (
            "output_type",
            f"{kind} cannot give {call.output_type}; use output_dtype {one_of(signature.outputs)}.",
        )
    biases = [call.output_type if t == "output" else t for t in signature.bias]
    if call.bias and call.bias.type not in biases:
        fix = f"convert it to {one_of(biases)}" if biases else "add it to the result"
        yield "bias_type", f"{kind} takes no bias of {call.bias.type}; {fix}."
    if call.bias and call.bias.shape != (call.n,):
        yield "bias_shape", f"bias must have shape ({call.n},), not {call.bias.shape}."
    if signature.even_rows and (call.k % 2 or call.x2.shape[1] % 2):
        yield (
            "parity",
            (
                f"{call.x1.type} comes two to a byte, so the last axes of x1 {call.x1.shape} and "
                f"x2 {call.x2.shape} must be even. Pad them with zeros."
            ),
        )
    yield from _group_violations(call, signature, kind)
    if call.gather:
        yield from _gather_violations(call, signature)


def _group_violations(call: Call, signature: Signature, kind: str) -> Iterator[Violation]:
    given, own = call.group_size, signature.group_size
    if given is None:
        return
    if any(size not in (0, wanted) for size, wanted in zip(given, own or (0, 0, 0), strict=True)):
        yield "group_size", f"{kind} takes group_size {own or 0}, not {given}."
    elif own:
        # The chip derives a zero field as data extent over scale extent, and MX scales are paired.
        units = (own[0], own[1], own[2] * (2 if signature.scheme == "mx" else 1))
        for axis, size, extent, unit in zip(
            "mnk", given, (call.m, call.n, call.k), units, strict=True
        ):
            if size == 0 and extent % unit:
                yield (
                    "group_size",
                    (
                        f"a zero in group_size is derived from the shapes, which fails as {axis} = "
                        f"{extent} is not a multiple of {unit}. Pass group_size={own}."
                    ),
                )


def _gather_violations(call: Call, signature: Signature) -> Iterator[Violation]:
    if signature.even_rows and not call.transpose_x2:
        yield "gather", f"all_gather_matmul takes {call.x2.type} only with transpose_x2=True."
    if signature.group_size and call.m % signature.group_size[0]:
        yield (
            "unknown",
            (
                f"how all_gather_matmul aligns row blocks when m = {call.m} is not a multiple of "
                f"{signature.group_size[0]} is not known. Pad m, or use target=None."
            ),
        )


def _sides(call: Call, chip: Target, signature: Signature) -> tuple[Side, Side]:
    try:
        _, x1, x2 = read_scales(call, signature.group_size)
    except AscendError as error:
        raise refusal(chip, "scale_shape", str(error)) from None
    gm, gn, gk = signature.group_size or (1, 1, call.k)
    for name, side, kept, rows in (("x1", x1, call.m, gm), ("x2", x2, call.n, gn)):
        wanted = clip_block((kept if signature.scheme == "tensor" else rows, gk), (kept, call.k))
        if side.scaling and side.block != wanted:
            message = (
                f"each {name}_scale of {side.type} covers {wanted} elements (kept, contracted), "
                f"but here it covers {side.block}. Quantize {name} that way, or use target=None."
            )
            raise refusal(chip, "scale_shape", message)
    return x1, x2
