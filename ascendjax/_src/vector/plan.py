"""The table of instructions, and the checks that turn a call into a static `VectorPlan`.

The table lists the element types of the Ascend 950. `plan_instruction` is the entry point. The
last functions check the alignment and overlap of views in a buffer, for active lanes only.
"""

import dataclasses
import functools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from ascendjax._src.arguments import Array, flag
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.vector import arithmetic
from ascendjax._src.vector.addressing import (
    BLOCK_BYTES,
    LaneSchedule,
    Layout,
    check_extent,
    describe_bytes,
)
from ascendjax._src.vector.arithmetic import ArithmeticMode, Compute
from ascendjax._src.vector.buffer import (
    LocalTensor,
    UnifiedBuffer,
    check_flat,
    check_view,
    needs_x64_enabled,
    truncation_hint,
)
from ascendjax._src.vector.params import BinaryConfig, Form, check_type

# A flat array, or a view of a buffer.
ArrayOrView = Array | LocalTensor
# A tensor or a scalar.
TensorOrScalar = ArrayOrView | arithmetic.Scalar


_INTS_8, _INTS_16, _INTS_32, _INTS_64 = ((f"int{bits}", f"uint{bits}") for bits in (8, 16, 32, 64))
_SIGNED = ("int16", "int32", *WIDE_FLOATS)
_16_AND_32_BIT = _INTS_16 + _INTS_32 + WIDE_FLOATS


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """The element types and the arithmetic of one instruction.

    Attributes:
        name: the public function's name.
        masked: the element types that every form takes.
        count_only: the element types that only the count form takes.
        compute: `(mode, *vector bits, scalar bits) -> bits`. The scalar always comes last,
            because instructions that take it on either side are commutative.
        formula: the same operation on floats. It defines the derivatives.
        bitwise: each bit of the result depends on that bit alone, so elements may be split.
        shifts: the scalar is a number of bits, not an element.
        accumulates: element types for which src1 may be what an earlier repeat wrote.
        only_950: the instruction does not exist on A2 and A3.
    """

    name: str
    masked: tuple[str, ...]
    count_only: tuple[str, ...]
    compute: Compute
    formula: Compute | None = None
    bitwise: bool = False
    shifts: bool = False
    accumulates: tuple[str, ...] = ()
    only_950: bool = False

    def check_dtype(self, argument: str, dtype: str, counted: bool, hint: str = "") -> None:
        """Refuses an element type that the instruction does not take in the form that is used."""
        if dtype not in self.masked + (self.count_only if counted else ()):
            fix = " Give count in place of the mask." if dtype in self.count_only else ""
            raise AscendError(
                f"{argument} is {dtype}; {self.name} takes {one_of(self.masked)}, and with count "
                f"also {one_of(self.count_only)}.{fix}{hint}"
            )


ANDS = Instruction(
    "ands", _INTS_16, _INTS_64, lambda mode, x, s: x & s, bitwise=True, only_950=True
)
ORS = Instruction("ors", _INTS_16, _INTS_64, lambda mode, x, s: x | s, bitwise=True, only_950=True)
ADDS = Instruction("adds", _SIGNED, _INTS_8 + _INTS_64, arithmetic.add, jnp.add)
MULS = Instruction("muls", _SIGNED, _INTS_64, arithmetic.multiply, jnp.multiply)
SHIFT_RIGHT = Instruction(
    "shift_right", _INTS_16 + _INTS_32, _INTS_8 + _INTS_64, arithmetic.shift_right, shifts=True
)
DUPLICATE = Instruction(
    "duplicate", _16_AND_32_BIT, _INTS_8 + _INTS_64, lambda mode, s: s, lambda s: s, bitwise=True
)
ADD = Instruction(
    "add",
    _16_AND_32_BIT,
    _INTS_8 + _INTS_64,
    arithmetic.add,
    jnp.add,
    accumulates=("float16", "float32", "int32"),
)
INSTRUCTIONS = {x.name: x for x in (ANDS, ORS, ADDS, MULS, SHIFT_RIGHT, DUPLICATE, ADD)}


@dataclasses.dataclass(frozen=True)
class VectorCall:
    """The unchecked arguments of a call, with the operands under their argument names.

    Attributes:
        tensors: dst, then the vector sources.
        layouts: the layout of each tensor.
        scalar: the scalar's name and value, if the instruction has one.
    """

    instruction: Instruction
    tensors: Mapping[str, TensorOrScalar]
    layouts: tuple[Layout, ...]
    scalar: tuple[str, TensorOrScalar] | None
    form: Form
    buffer: UnifiedBuffer | None
    saturate: bool = False
    round_en: bool = False


@dataclasses.dataclass(frozen=True)
class VectorPlan:
    """The checked, static description of a call.

    Attributes:
        layouts: dst's, then each vector source's. In a buffer they start from its first byte.
        scalar_view: the view of the scalar, if it is an element of the buffer.
        chained: whether a repeat reads what an earlier one wrote.
    """

    instruction: Instruction
    mode: ArithmeticMode
    schedule: LaneSchedule
    layouts: tuple[Layout, ...]
    scalar_view: LocalTensor | None = None
    chained: bool = False


def plan_instruction(call: VectorCall) -> tuple[VectorPlan, list[Array], Array | None]:
    """Checks a call, and returns its plan and the tensors and scalar that are not views."""
    arrays, views = {}, {}
    for argument, given in call.tensors.items():
        if call.buffer is None:
            arrays[argument] = check_flat(argument, given)
        else:
            views[argument] = check_view(argument, given, call.buffer)
    tensors: dict[str, ArrayOrView] = {**arrays, **views}
    mode = _checked_mode(call, tensors["dst"].dtype.newbyteorder("="))
    schedule = call.form.schedule(mode.dtype, call.layouts)
    if not call.instruction.only_950:
        call.form.refuse_chip_dependent_count()
    for (argument, tensor), layout in zip(tensors.items(), call.layouts, strict=True):
        arithmetic.check_same_dtype(argument, tensor.dtype, mode.dtype)
        verb, hint = ("writes", "") if argument == "dst" else ("reads", _scalar_side_hint(call))
        check_extent(argument, _length(tensor), schedule, layout, verb, hint)
    plan = VectorPlan(call.instruction, mode, schedule, call.layouts)
    scalar_name, scalar = "", None
    if call.scalar is not None:
        scalar_name, given = call.scalar
        checked = _checked_scalar_operand(call, mode.dtype, scalar_name, given)
        if isinstance(checked, LocalTensor):
            plan = dataclasses.replace(plan, scalar_view=checked)
        else:
            scalar = checked
    if views:
        plan = _with_buffer_addresses(
            plan, tuple(views.items()), scalar_name, call.form.count is not None
        )
    return plan, list(arrays.values()), scalar


def split_sources(
    src0: TensorOrScalar, src1: TensorOrScalar, config: BinaryConfig
) -> tuple[dict[str, TensorOrScalar], tuple[str, TensorOrScalar]]:
    """Returns the vector source by its argument name, and the scalar's name and value."""
    check_type("config", config, BinaryConfig)
    left, right = arithmetic.is_scalar(src0), arithmetic.is_scalar(src1)
    if left and right:
        raise AscendError("src0 and src1 are both scalars; one of them must be a flat tensor.")
    if left or (not right and config.scalar_tensor_index == 0):
        return {"src1": src1}, ("src0", src0)
    return {"src0": src0}, ("src1", src1)


def _length(tensor: ArrayOrView) -> int:
    return tensor.length if isinstance(tensor, LocalTensor) else len(tensor)


def _checked_mode(call: VectorCall, dtype: np.dtype) -> ArithmeticMode:
    instruction, counted = call.instruction, call.form.count is not None
    hint = truncation_hint(dtype) if call.buffer is None else ""
    instruction.check_dtype("dst", dtype.name, counted, hint)
    if call.buffer is not None and needs_x64_enabled(dtype) and not instruction.bitwise:
        raise AscendError(
            f"dst is {dtype}, and in a buffer {instruction.name} needs x64 for that. "
            "Enable x64, or call it on NumPy arrays."
        )
    mode = ArithmeticMode(dtype, flag(call.saturate, "saturate"), flag(call.round_en, "round_en"))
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


def _scalar_side_hint(call: VectorCall) -> str:
    """Returns a hint for a message if both sources are tensors, and otherwise ""."""
    if call.scalar is None or call.scalar[0] == "scalar" or arithmetic.is_scalar(call.scalar[1]):
        return ""
    return f" The scalar is {call.scalar[0]}[0]; config=BinaryConfig(...) chooses the side."


def _checked_scalar_operand(
    call: VectorCall, dtype: np.dtype, name: str, value: TensorOrScalar
) -> ArrayOrView:
    shifts = call.instruction.shifts
    if arithmetic.is_scalar(value):
        return arithmetic.checked_scalar(name, value, dtype, shifts)
    if shifts or value is None:
        raise AscendError(f"{name} is of type {type(value).__name__}; it must be one number.")
    tensor: ArrayOrView
    if call.buffer is not None and isinstance(value, LocalTensor):
        tensor = check_view(name, value, call.buffer)
    else:
        tensor = check_flat(name, value)
    arithmetic.check_same_dtype(name, tensor.dtype, dtype)
    if not _length(tensor):
        raise AscendError(f"{name} is empty; its element 0 is the scalar.")
    if isinstance(tensor, LocalTensor):
        return tensor[:1]
    return np.asarray(tensor[:1], dtype) if isinstance(tensor, np.ndarray) else tensor


@functools.lru_cache(maxsize=1024)
def _with_buffer_addresses(
    plan: VectorPlan, views: tuple[tuple[str, LocalTensor], ...], scalar_name: str, counted: bool
) -> VectorPlan:
    """Returns the plan with each layout at its view's address; checks alignment and overlap."""
    schedule = plan.schedule
    for argument, view in views:
        _check_alignment(argument, view)
    dst, *sources = (
        layout._replace(start=view.offset // schedule.itemsize)
        for layout, (_, view) in zip(plan.layouts, views, strict=True)
    )
    if plan.scalar_view is not None:
        _check_scalar_outside_dst(
            scalar_name, schedule, dst, plan.scalar_view.offset // schedule.itemsize
        )
    chained = False
    for (argument, _), source in zip(views[1:], sources, strict=True):
        may_chain = (
            argument == "src1"
            and plan.mode.dtype.name in plan.instruction.accumulates
            and 0 in (dst.repeat_stride, source.repeat_stride)
        )
        chained |= _check_overlap(
            argument, schedule, dst, source, counted=counted, may_chain=may_chain
        )
    return dataclasses.replace(plan, layouts=(dst, *sources), chained=chained)


def _check_alignment(argument: str, view: LocalTensor) -> None:
    """Refuses a vector operand that does not start on a block boundary."""
    if view.offset % BLOCK_BYTES:
        before = view.offset - view.offset % BLOCK_BYTES
        raise AscendError(
            f"{argument} starts at byte {view.offset}, so repeat 0 is off a {BLOCK_BYTES}-byte "
            f"boundary. Start it at byte {before} or {before + BLOCK_BYTES}, and use a bitwise "
            "mask to skip lanes."
        )


def _check_overlap(
    argument: str,
    schedule: LaneSchedule,
    dst: Layout,
    source: Layout,
    *,
    counted: bool,
    may_chain: bool,
) -> bool:
    """Refuses a source that overlaps dst illegally. Layouts start from the buffer's first byte.

    Args:
        argument: the source's name.
        schedule: the call's lanes.
        dst: dst's layout.
        source: the source's layout.
        counted: whether this is the count form, where a source must equal dst or not overlap it.
        may_chain: whether a repeat may read what an earlier one wrote.

    Returns:
        Whether a repeat reads what an earlier one wrote.
    """
    if dst.start >= schedule.extent(source) or source.start >= schedule.extent(dst):
        return False
    if dst == source and schedule.is_dense(dst):
        return False
    repeats = np.nonzero(schedule.active())[0]
    writes, reads = schedule.touched(dst), schedule.touched(source)
    size = max(writes.max(), reads.max()) + 1
    # Give each repeat its own index range, to find elements that one repeat both reads and writes.
    shared = np.isin(repeats * size + reads, repeats * size + writes)
    shifted_repeats = repeats[reads != writes]
    partial_overlap = shared & np.isin(repeats, shifted_repeats)
    if partial_overlap.any():
        repeat = repeats[partial_overlap][0]
        elements = reads[partial_overlap & (repeats == repeat)]
        raise AscendError(
            f"dst and {argument} overlap in part: repeat {repeat} both reads and writes "
            f"{describe_bytes(elements, schedule)}, but not lane for "
            f"lane. Make them the same view with the same strides, or move them apart."
        )
    first_writer = np.full(size, schedule.repeats)
    np.minimum.at(first_writer, writes, repeats)
    writers = first_writer[reads]
    chained = writers < repeats
    conflicts = chained
    if counted:
        conflicts = (writers < schedule.repeats) & (reads != writes)
    if conflicts.any() and not may_chain:
        repeat, writer = repeats[conflicts][0], writers[conflicts][0]
        elements = reads[conflicts & (repeats == repeat) & (writers == writer)]
        if counted:
            rule = "With count, a source must be the same view as dst or not overlap it"
        else:
            rule = "No repeat may read what an earlier one wrote"
        raise AscendError(
            f"dst and {argument} overlap across repeats: repeat {writer} writes "
            f"{describe_bytes(elements, schedule)}, which repeat {repeat} reads. {rule}: move them "
            "apart, or split the call."
        )
    return bool(chained.any())


def _check_scalar_outside_dst(
    argument: str, schedule: LaneSchedule, dst: Layout, element: int
) -> None:
    """Refuses a call that would overwrite the element that holds its scalar."""
    repeats = np.nonzero((schedule.elements(dst) == element) & schedule.active())[0]
    if len(repeats):
        raise AscendError(
            f"dst overlaps the scalar, {argument}[0]: repeat {repeats[0]} writes "
            f"{describe_bytes(np.array([element]), schedule)}, which hold it. "
            "Keep the scalar outside dst, or pass its value."
        )
