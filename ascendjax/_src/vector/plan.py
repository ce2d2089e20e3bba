"""Checks a call and reduces it to a static plan. The engine that runs it checks nothing."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from ascendjax._src.arguments import Array, flag
from ascendjax._src.errors import AscendError
from ascendjax._src.vector import overlap, scalars
from ascendjax._src.vector.addressing import Layout, Sweep, check_extent
from ascendjax._src.vector.arithmetic import Mode
from ascendjax._src.vector.buffer import (
    LocalTensor,
    UnifiedBuffer,
    check_flat,
    check_view,
    lacks_x64,
    truncation_hint,
)
from ascendjax._src.vector.masks import Form
from ascendjax._src.vector.params import BinaryConfig, check_type
from ascendjax._src.vector.table import Instruction

# A flat array, or a view of a buffer.
Tensor = Array | LocalTensor
# A tensor or a scalar.
Source = Tensor | scalars.Scalar


@dataclasses.dataclass(frozen=True)
class VectorCall:
    """A call as it came, with operands under their argument names.

    Attributes:
        tensors: dst, then the vector sources.
        layouts: one for each of those.
        scalar: the scalar's name and value, if the instruction has one.
    """

    instruction: Instruction
    tensors: Mapping[str, Source]
    layouts: tuple[Layout, ...]
    scalar: tuple[str, Source] | None
    form: Form
    buffer: UnifiedBuffer | None
    saturate: bool = False
    round_en: bool = False


@dataclasses.dataclass(frozen=True)
class VectorPlan:
    """All that is static about a call.

    Attributes:
        layouts: dst's, then each vector source's. In a buffer they start from its first byte.
        scalar_view: the buffer's element that is the scalar, if one is.
        chained: a repeat reads what an earlier one wrote.
    """

    instruction: Instruction
    mode: Mode
    sweep: Sweep
    layouts: tuple[Layout, ...]
    scalar_view: LocalTensor | None = None
    chained: bool = False


def split_sources(
    src0: Source, src1: Source, config: BinaryConfig
) -> tuple[dict[str, Source], tuple[str, Source]]:
    """Returns the vector source by name, then the scalar's name and value."""
    check_type("config", config, BinaryConfig)
    left, right = scalars.is_scalar(src0), scalars.is_scalar(src1)
    if left and right:
        raise AscendError("src0 and src1 are both scalars; one of them must be a flat tensor.")
    if left or (not right and config.scalar_tensor_index == 0):
        return {"src1": src1}, ("src0", src0)
    return {"src0": src0}, ("src1", src1)


def plan_instruction(call: VectorCall) -> tuple[VectorPlan, list[Array], Array | None]:
    """Returns the plan, then the tensors and the scalar, of those that lie outside a buffer."""
    arrays, views = {}, {}
    for argument, given in call.tensors.items():
        if call.buffer is None:
            arrays[argument] = check_flat(argument, given)
        else:
            views[argument] = check_view(argument, given, call.buffer)
    tensors: dict[str, Tensor] = {**arrays, **views}
    mode = _mode(call, tensors["dst"].dtype.newbyteorder("="))
    sweep = call.form.sweep(mode.dtype, call.layouts)
    if not call.instruction.only_950:
        call.form.check_same_on_every_chip()
    for (argument, tensor), layout in zip(tensors.items(), call.layouts, strict=True):
        scalars.check_same_dtype(argument, tensor.dtype, mode.dtype)
        verb, hint = ("writes", "") if argument == "dst" else ("reads", _side_hint(call))
        check_extent(argument, _length(tensor), sweep, layout, verb, hint)
    plan = VectorPlan(call.instruction, mode, sweep, call.layouts)
    scalar_name, scalar = "", None
    if call.scalar is not None:
        scalar_name, given = call.scalar
        checked = _scalar(call, mode.dtype, scalar_name, given)
        if isinstance(checked, LocalTensor):
            plan = dataclasses.replace(plan, scalar_view=checked)
        else:
            scalar = checked
    if views:
        plan = _place(plan, tuple(views.items()), scalar_name, call.form.count is not None)
    return plan, list(arrays.values()), scalar


def _length(tensor: Tensor) -> int:
    return tensor.length if isinstance(tensor, LocalTensor) else len(tensor)


def _mode(call: VectorCall, dtype: np.dtype) -> Mode:
    row, counted = call.instruction, call.form.count is not None
    row.check_dtype(
        "dst", dtype.name, counted, truncation_hint(dtype) if call.buffer is None else ""
    )
    if call.buffer is not None and lacks_x64(dtype) and not row.bitwise:
        raise AscendError(
            f"dst is {dtype}, and in a buffer {row.name} needs x64 for that. "
            "Enable x64, or call it on NumPy arrays."
        )
    mode = Mode(dtype, flag(call.saturate, "saturate"), flag(call.round_en, "round_en"))
    if mode.round_en and (counted or dtype.kind != "i"):
        raise AscendError(
            f"round_en is True with {'count' if counted else dtype}; "
            "it exists for int16 and int32, with mask and repeat_time."
        )
    if mode.saturate and dtype.name == "bfloat16":
        raise AscendError(
            "saturate is True with bfloat16, where the result depends on the chip: A2 and A3 can "
            "clamp it, and the 950 is assumed not to. Leave saturate out to keep Inf and NaN."
        )
    return mode


def _side_hint(call: VectorCall) -> str:
    if call.scalar is None or call.scalar[0] == "scalar" or scalars.is_scalar(call.scalar[1]):
        return ""
    return f" The scalar is {call.scalar[0]}[0]; config=BinaryConfig(...) chooses the side."


def _scalar(call: VectorCall, dtype: np.dtype, name: str, value: Source) -> Tensor:
    shifts = call.instruction.shifts
    if scalars.is_scalar(value):
        return scalars.checked_scalar(name, value, dtype, shifts)
    if shifts or value is None:
        raise AscendError(f"{name} is of type {type(value).__name__}; it must be one number.")
    tensor: Tensor
    if call.buffer is not None and isinstance(value, LocalTensor):
        tensor = check_view(name, value, call.buffer)
    else:
        tensor = check_flat(name, value)
    scalars.check_same_dtype(name, tensor.dtype, dtype)
    if not _length(tensor):
        raise AscendError(f"{name} is empty; its element 0 is the scalar.")
    if isinstance(tensor, LocalTensor):
        return tensor[:1]
    return np.asarray(tensor[:1], dtype) if isinstance(tensor, np.ndarray) else tensor


@functools.lru_cache(maxsize=1024)
def _place(
    plan: VectorPlan, views: tuple[tuple[str, LocalTensor], ...], scalar_name: str, counted: bool
) -> VectorPlan:
    """Moves the layouts to their views' addresses, and applies the rules on those."""
    sweep = plan.sweep
    for argument, view in views:
        overlap.check_alignment(argument, view)
    dst, *sources = (
        layout._replace(start=view.offset // sweep.itemsize)
        for layout, (_, view) in zip(plan.layouts, views, strict=True)
    )
    if plan.scalar_view is not None:
        overlap.check_scalar_apart(
            scalar_name, sweep, dst, plan.scalar_view.offset // sweep.itemsize
        )
    chained = False
    for (argument, _), source in zip(views[1:], sources, strict=True):
        may_chain = (
            argument == "src1"
            and plan.mode.dtype.name in plan.instruction.accumulates
            and 0 in (dst.repeat_stride, source.repeat_stride)
        )
        chained |= overlap.check_overlap(
            argument, sweep, dst, source, counted=counted, may_chain=may_chain
        )
    return dataclasses.replace(plan, layouts=(dst, *sources), chained=chained)
