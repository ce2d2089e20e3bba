"""Describes how the device's call differs from the given one, and where an element lies."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ascendjax._src.diagnosis.vector import slips, solve
from ascendjax._src.diagnosis.vector.trial import Dump, Trial, to_value
from ascendjax._src.vector.addressing import Layout, describe_runs
from ascendjax._src.vector.arithmetic import is_float_dtype
from ascendjax._src.verification.report import Finding, VectorKind

_RUNS_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class VectorFinding(Finding):
    """A `Finding` with `arguments`, the changed arguments of the call that the device ran."""

    arguments: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)


class Change(NamedTuple):
    """One argument that differs: the device's value, the words for it, and a familiar reason."""

    value: Any
    text: str
    reason: str = ""


def findings(dump: Dump, cause: Trial, tie: bool) -> list[Finding]:
    """Returns one finding for each kind of change in a call that gives the device's bits."""
    kinds = changes(dump, cause)
    found: list[Finding] = []
    for kind, arguments in kinds.items():
        reasons = dict.fromkeys(x.reason for x in arguments.values() if x.reason)
        sentences = [f"The device ran {'; '.join(x.text for x in arguments.values())}.", *reasons]
        others = " and ".join(other for other in kinds if other != kind)
        together = f"Together with the change of {others}, that" if others else "That call"
        sentences.append(f"{together} gives the device's bits.")
        values = {name: x.value for name, x in arguments.items()}
        message = " ".join(sentences)
        found.append(VectorFinding(kind, message, tie=tie and not found, arguments=values))
    return found


def unexplained(dump: Dump, unchecked: Trial | None) -> Finding:
    """Describes the wrong elements of an output that no call explains."""
    call, wrong = dump.call, np.flatnonzero(dump.wrong)
    sentences = [
        "No other mask, count, stride, offset, scalar or instruction was found that gives these "
        f"bits. The first wrong element is {describe_element(dump, int(wrong[0]))}."
    ]
    writes = call.schedule.elements(call.layouts[0])
    repeats, lanes = np.nonzero(call.schedule.active() & dump.wrong.take(writes, mode="clip"))
    if len(repeats):
        sentences.append(
            f"The call's wrong results lie in {describe_numbers('repeat', repeats)}, "
            f"at {describe_numbers('lane', lanes)}."
        )
    if outside := len(np.setdiff1d(wrong, writes[repeats, lanes])):
        sentences.append(f"The call should not write {outside} of the wrong elements.")
    flipped = int(np.bitwise_or.reduce(dump.actual ^ dump.expected))
    if not dump.changed[wrong].any():
        sentences.append("Every wrong element still has the value that dst had before the call.")
    elif len(wrong) > 1 and np.ptp(dump.actual[wrong]) == 0:
        value = describe_bits(int(dump.actual[wrong[0]]), call.mode.dtype)
        sentences.append(f"Every wrong element is {value}.")
    elif flipped.bit_count() <= 2:
        sentences.append(f"Only the bits {flipped:#x} differ.")
    if unchecked is not None:
        texts = [x.text for kind in changes(dump, unchecked).values() for x in kind.values()]
        sentences.append(
            f"A call {'; '.join(texts)}, fits all elements that can be checked, but "
            f"{dump.run(unchecked).unknown} of its lanes read outside the source. To check those, "
            "pass the memory around the source too."
        )
    return VectorFinding("unexplained", " ".join(sentences))


def changes(dump: Dump, trial: Trial) -> dict[VectorKind, dict[str, Change]]:
    """Returns the arguments in which a call differs from the given one, by kind and name."""
    mask, count = _lane_changes(dump.call, trial)
    strides, offsets = _layout_changes(dump, trial)
    kinds: dict[VectorKind, dict[str, Change]] = {
        "instruction": _instruction_changes(dump.call, trial),
        "mask": mask,
        "count": count,
        "stride": strides,
        "offset": offsets,
        "scalar": _scalar_changes(dump, trial),
    }
    return {kind: arguments for kind, arguments in kinds.items() if arguments}


def locate(dump: Dump, element: int) -> tuple[int, int, bool] | None:
    """Returns an element's repeat and lane by the call's strides, and whether the call runs it."""
    call, layout = dump.call, dump.call.layouts[0]
    repeats, lanes = np.nonzero(
        call.schedule.active() & (call.schedule.elements(layout) == element)
    )
    if len(repeats):
        return int(repeats[-1]), int(lanes[-1]), True
    every = call.with_all_lanes(solve.reach(dump, call)).schedule
    repeats, lanes = np.nonzero(every.elements(layout) == element)
    return (int(repeats[0]), int(lanes[0]), False) if len(repeats) else None


def describe_element(dump: Dump, element: int) -> str:
    """Returns text such as "dst[800] (repeat 5, block 0, lane 0)"."""
    schedule, index = dump.call.schedule, element - dump.call.layouts[0].start
    name = f"dst[{index}]" if index >= 0 else f"byte {element * schedule.itemsize} of the buffer"
    place = locate(dump, element)
    if place is None:
        return f"{name} (in no repeat of the call)"
    repeat, lane, runs = place
    state = "" if runs else ", inactive" if repeat < schedule.repeats else ", past the last repeat"
    return f"{name} (repeat {repeat}, block {lane // schedule.block}, lane {lane}{state})"


def describe_numbers(noun: str, numbers: np.ndarray) -> str:
    """Returns text such as "repeat 3" or "lanes 0..15, 32"."""
    return f"{noun}{'s' * bool(np.ptp(numbers))} {describe_runs(numbers, _RUNS_SHOWN)}"


def describe_bits(bits: int, dtype: np.dtype) -> str:
    """Returns an element's value and its bits, such as "-2 (0xFFFE)"."""
    value = to_value(bits, dtype)
    number = f"{value:.9g}" if is_float_dtype(dtype) else value
    return f"{number} (0x{bits:0{2 * dtype.itemsize}X})"


def describe_arguments(call: Trial) -> str:
    """Returns a call's lanes, its scalar, and the strides that are not the default."""
    parts = [_describe_lanes(call)]
    for name, layout in zip(call.tensors, call.layouts, strict=True):
        strides = zip(_stride_names(call, name), layout, Layout(), strict=False)
        parts += [f"{argument}={x}" for argument, x, default in strides if x != default]
    if call.scalar is not None:
        parts.append(f"scalar {describe_bits(call.scalar, call.mode.dtype)}")
    return ", ".join(parts)


def _describe_lanes(call: Trial) -> str:
    if call.counted:
        return f"count={call.count}"
    return f"mask={_mask_argument(call)[1]}, repeat_time={call.schedule.repeats}"


def _stride_names(call: Trial, tensor: str) -> tuple[str, str]:
    prefix = "src" if tensor != "dst" and len(call.tensors) == 2 else tensor
    return f"{prefix}_blk_stride", f"{prefix}_rep_stride"


def _lane_changes(call: Trial, trial: Trial) -> tuple[dict[str, Change], dict[str, Change]]:
    """Returns the changes of the mask, and those of the count or the repeats."""
    mask, count = {}, {}
    repeats, own_repeats = trial.schedule.repeats, call.schedule.repeats
    own_mask = _mask_argument(call)[1]
    own = _describe_lanes(call)
    if trial.counted:
        if (trial.count, trial.counted) != (call.count, call.counted):
            reason = _reason(slips.counts(call), trial.count)
            count["count"] = Change(trial.count, f"with count={trial.count}, not {own}", reason)
    else:
        if repeats and (trial.mask != call.mask or (call.counted and repeats == own_repeats)):
            value, text = _mask_argument(trial)
            text = f"with mask={text}" + (f", not {own}" if call.counted else f", not {own_mask}")
            mask["mask"] = Change(value, text, _reason(slips.masks(call), trial.mask))
        if repeats != own_repeats:
            text = f"with repeat_time={repeats}, not {own_repeats}"
            reason = _reason(slips.repeat_times(call), repeats)
            if call.counted:
                text = f"with repeat_time={repeats} and a mask for each repeat, not {own}"
                reason = "Check that counter mode was set."
            count["repeat_time"] = Change(repeats, text, reason)
    if trial.fill is not None:
        bits, dtype = trial.fill.bits, call.mode.dtype
        what = "a copy of the source" if bits is None else describe_bits(bits, dtype)
        where = "each repeat" if trial.fill.whole_repeat else "each partly active block"
        mask["inactive_lanes"] = Change(
            "source" if bits is None else to_value(bits, dtype),
            f"with {what} written to the inactive lanes of {where}",
            "Inactive lanes must keep the value of dst.",
        )
    return mask, count


def _mask_argument(trial: Trial) -> tuple[int | list[int], str]:
    mask = trial.mask
    if mask & (mask + 1) == 0:
        return mask.bit_length(), str(mask.bit_length())
    words = [mask >> shift & (2**64 - 1) for shift in range(0, max(trial.schedule.width, 128), 64)]
    return words, f"[{', '.join(f'0x{word:X}' for word in words)}]"


def _layout_changes(dump: Dump, trial: Trial) -> tuple[dict[str, Change], dict[str, Change]]:
    """Returns the changes of the strides, and those of the offsets."""
    call, strides, offsets = dump.call, {}, {}
    block, given = call.schedule.block, dict(zip(call.tensors, call.layouts, strict=True))
    own_strides, new_strides = ([x for at in c.layouts for x in at[:2]] for c in (call, trial))
    reordered = sorted(own_strides) == sorted(new_strides)
    for name, layout in zip(trial.tensors, trial.layouts, strict=True):
        own = given.get(name, layout)
        for field, argument in enumerate(_stride_names(call, name)):
            old, new = own[field], layout[field]
            if new != old:
                reason = _reason(slips.strides(old, bool(field), block), new)
                if reordered:
                    reason = "The strides are swapped. Check the order of the repeat parameters."
                strides[argument] = Change(new, f"with {argument}={new}, not {old}", reason)
        if shift := layout.start - own.start:
            distance = f"{abs(shift)} element{'s' * (abs(shift) > 1)}"
            text = (
                f"with {name} starting {distance} ({abs(shift) * call.schedule.itemsize} bytes) "
                f"{'later' if shift > 0 else 'earlier'}"
            )
            reason = "That is not a whole number of 32-byte blocks." if shift % block else ""
            for other, at in given.items():
                if dump.in_buffer and at.start == layout.start:
                    reason = f"The device's {name} is at the address of {other}."
            offsets[f"{name}_offset"] = Change(shift, text, reason)
    return strides, offsets


def _scalar_changes(dump: Dump, trial: Trial) -> dict[str, Change]:
    call, dtype = dump.call, dump.call.mode.dtype
    if trial.instruction is call.instruction and trial.tensors != call.tensors:
        side = int(call.tensors[1] == "src1")
        text = f"with {call.tensors[1]}[0] as the scalar and {trial.tensors[1]} as the vector"
        return {"scalar_tensor_index": Change(side, text, "Check the BinaryConfig.")}
    if trial.scalar is None or call.scalar in (None, trial.scalar):
        return {}
    assert call.scalar is not None
    text = f"with the scalar {describe_bits(trial.scalar, dtype)}"
    text += f", not {describe_bits(call.scalar, dtype)}"
    reason = _reason(slips.scalars(dump), trial.scalar) if trial.scalar else ""
    return {"scalar": Change(to_value(trial.scalar, dtype), text, reason)}


def _instruction_changes(call: Trial, trial: Trial) -> dict[str, Change]:
    found = {}
    if trial.instruction is not call.instruction:
        name = text = trial.instruction.name
        if call.scalar is None and trial.scalar is not None:
            operands = [*trial.tensors[1:], describe_bits(trial.scalar, call.mode.dtype)]
            text += f" of {' and '.join(operands)}"
        found["instruction"] = Change(name, f"{text}, not {call.instruction.name}")
    for option, new in vars(trial.mode).items():
        if new != (old := getattr(call.mode, option)):
            value = new.name if option == "dtype" else new
            found[option] = Change(value, f"with {option}={new}, not {old}")
    return found


def _reason(familiar: slips.Slips, value: int) -> str:
    return next((words for slip, words in familiar if slip == value), "")
