"""Checks a call and reduces it to a static plan. The engine that runs it checks nothing.

The instructions, as data. Element types are those of the Ascend 950.

The rules on where views may lie in a buffer. Only the elements of active lanes count.

Runs an instruction, on plain arrays or in a buffer, as one compiled call.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import Array, flag
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.gradients import refuse_gradient, straight_through
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.vector import arithmetic, buffer
from ascendjax._src.vector.addressing import (
    BLOCK_BYTES,
    Layout,
    Sweep,
    check_extent,
    describe_bytes,
)
from ascendjax._src.vector.arithmetic import Mode, is_float_dtype, to_element
from ascendjax._src.vector.buffer import (
    WORD,
    Compute,
    LocalTensor,
    UnifiedBuffer,
    check_flat,
    check_view,
    lacks_x64,
    truncation_hint,
)
from ascendjax._src.vector.lanes import ConstantLanes, Lanes, for_eager_call
from ascendjax._src.vector.params import BinaryConfig, Form, check_type
from ascendjax._src.vector.programs import bounded_jit, is_compiling, is_traced

# A flat array, or a view of a buffer.
Tensor = Array | LocalTensor
# A tensor or a scalar.
Source = Tensor | arithmetic.Scalar


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One instruction.

    Attributes:
        name: the public function's name.
        masked: element types of every form.
        count_only: further element types of the count form.
        compute: `(mode, *vector bits, scalar bits) -> bits`. Those that take the scalar on either
            side commute, so it always comes last.
        formula: the same on floats, whose derivatives the instruction has.
        bitwise: each bit of the result depends on that bit alone, so elements may be split.
        shifts: the scalar is a number of bits, not an element.
        accumulates: element types for which src1 may be what an earlier repeat wrote.
        only_950: A2 and A3 lack the instruction.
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
        """Refuses an element type that the count form, or else the masked forms, lack."""
        if dtype not in self.masked + (self.count_only if counted else ()):
            fix = " Give count in place of the mask." if dtype in self.count_only else ""
            raise AscendError(
                f"{argument} is {dtype}; {self.name} takes {one_of(self.masked)}, and with count "
                f"also {one_of(self.count_only)}.{fix}{hint}"
            )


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
    left, right = arithmetic.is_scalar(src0), arithmetic.is_scalar(src1)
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
        arithmetic.check_same_dtype(argument, tensor.dtype, mode.dtype)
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
    if call.scalar is None or call.scalar[0] == "scalar" or arithmetic.is_scalar(call.scalar[1]):
        return ""
    return f" The scalar is {call.scalar[0]}[0]; config=BinaryConfig(...) chooses the side."


def _scalar(call: VectorCall, dtype: np.dtype, name: str, value: Source) -> Tensor:
    shifts = call.instruction.shifts
    if arithmetic.is_scalar(value):
        return arithmetic.checked_scalar(name, value, dtype, shifts)
    if shifts or value is None:
        raise AscendError(f"{name} is of type {type(value).__name__}; it must be one number.")
    tensor: Tensor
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
def _place(
    plan: VectorPlan, views: tuple[tuple[str, LocalTensor], ...], scalar_name: str, counted: bool
) -> VectorPlan:
    """Moves the layouts to their views' addresses, and applies the rules on those."""
    sweep = plan.sweep
    for argument, view in views:
        check_alignment(argument, view)
    dst, *sources = (
        layout._replace(start=view.offset // sweep.itemsize)
        for layout, (_, view) in zip(plan.layouts, views, strict=True)
    )
    if plan.scalar_view is not None:
        check_scalar_apart(scalar_name, sweep, dst, plan.scalar_view.offset // sweep.itemsize)
    chained = False
    for (argument, _), source in zip(views[1:], sources, strict=True):
        may_chain = (
            argument == "src1"
            and plan.mode.dtype.name in plan.instruction.accumulates
            and 0 in (dst.repeat_stride, source.repeat_stride)
        )
        chained |= check_overlap(argument, sweep, dst, source, counted=counted, may_chain=may_chain)
    return dataclasses.replace(plan, layouts=(dst, *sources), chained=chained)


_8, _16, _32, _64 = ((f"int{bits}", f"uint{bits}") for bits in (8, 16, 32, 64))
_SIGNED = ("int16", "int32", *WIDE_FLOATS)
_ALL = _16 + _32 + WIDE_FLOATS

ANDS = Instruction("ands", _16, _64, lambda mode, x, s: x & s, bitwise=True, only_950=True)
ORS = Instruction("ors", _16, _64, lambda mode, x, s: x | s, bitwise=True, only_950=True)
ADDS = Instruction("adds", _SIGNED, _8 + _64, arithmetic.add, jnp.add)
MULS = Instruction("muls", _SIGNED, _64, arithmetic.multiply, jnp.multiply)
SHIFT_RIGHT = Instruction("shift_right", _16 + _32, _8 + _64, arithmetic.shift_right, shifts=True)
DUPLICATE = Instruction("duplicate", _ALL, _8 + _64, lambda mode, s: s, lambda s: s, bitwise=True)
ADD = Instruction(
    "add", _ALL, _8 + _64, arithmetic.add, jnp.add, accumulates=("float16", "float32", "int32")
)


def check_alignment(argument: str, view: LocalTensor) -> None:
    """Refuses a vector operand that starts inside a block."""
    if view.offset % BLOCK_BYTES:
        before = view.offset - view.offset % BLOCK_BYTES
        raise AscendError(
            f"{argument} starts at byte {view.offset}, so repeat 0 is off a {BLOCK_BYTES}-byte "
            f"boundary. Start it at byte {before} or {before + BLOCK_BYTES}, and use a bitwise "
            "mask to skip lanes."
        )


def check_overlap(
    argument: str, sweep: Sweep, dst: Layout, source: Layout, *, counted: bool, may_chain: bool
) -> bool:
    """Refuses a source that overlaps dst illegally. Layouts start from the buffer's first byte.

    Args:
        argument: the source's name.
        sweep: the call's lanes.
        dst: dst's layout.
        source: the source's layout.
        counted: the count form, in which a source is dst itself or apart from it.
        may_chain: a repeat may read what an earlier one wrote.

    Returns:
        Whether one does.
    """
    if dst.start >= sweep.extent(source) or source.start >= sweep.extent(dst):
        return False
    if dst == source and sweep.is_dense(dst):
        return False
    repeats = np.nonzero(sweep.active())[0]
    writes, reads = sweep.touched(dst), sweep.touched(source)
    size = max(writes.max(), reads.max()) + 1
    # Numbering the elements apart for each repeat finds those that one repeat reads and writes.
    shared = np.isin(repeats * size + reads, repeats * size + writes)
    shifted_repeats = repeats[reads != writes]
    in_part = shared & np.isin(repeats, shifted_repeats)
    if in_part.any():
        repeat = repeats[in_part][0]
        raise AscendError(
            f"dst and {argument} overlap in part: repeat {repeat} both reads and writes "
            f"{describe_bytes(reads[in_part & (repeats == repeat)], sweep)}, but not lane for "
            f"lane. Make them the same view with the same strides, or move them apart."
        )
    first_writer = np.full(size, sweep.repeats)
    np.minimum.at(first_writer, writes, repeats)
    writers = first_writer[reads]
    chained = writers < repeats
    clashes = (writers < sweep.repeats) & (reads != writes) if counted else chained
    if clashes.any() and not may_chain:
        repeat, writer = repeats[clashes][0], writers[clashes][0]
        elements = reads[clashes & (repeats == repeat) & (writers == writer)]
        rule = (
            "The count form works exactly in place or not in place at all"
            if counted
            else "No repeat may read what an earlier one wrote"
        )
        raise AscendError(
            f"dst and {argument} overlap across repeats: repeat {writer} writes "
            f"{describe_bytes(elements, sweep)}, which repeat {repeat} reads. {rule}: move them "
            "apart, or split the call."
        )
    return bool(chained.any())


def check_scalar_apart(argument: str, sweep: Sweep, dst: Layout, element: int) -> None:
    """Refuses a dst that covers the element that is the scalar."""
    repeats = np.nonzero((sweep.elements(dst) == element) & sweep.active())[0]
    if len(repeats):
        raise AscendError(
            f"dst overlaps the scalar, {argument}[0]: repeat {repeats[0]} writes "
            f"{describe_bytes(np.array([element]), sweep)}, which hold it. "
            "Keep the scalar outside dst, or pass its value."
        )


class _Operation(NamedTuple):
    """What each active lane computes."""

    instruction: Instruction
    mode: Mode

    @property
    def by_words(self) -> bool:
        """Whether a buffer runs it on words, with a scalar four words long: no x64 is needed."""
        return self.instruction.bitwise and self.mode.dtype.itemsize > 4


def execute(call: VectorCall) -> Array | UnifiedBuffer:
    """Checks a call and returns its new dst, or its new buffer."""
    plan, arrays, scalar = plan_instruction(call)
    if call.buffer is not None:
        return UnifiedBuffer(_execute_in_buffer(plan, call.buffer.words, scalar))
    dtype, operation = plan.mode.dtype, _Operation(plan.instruction, plan.mode)
    tensors = [np.asarray(x, dtype) if isinstance(x, np.ndarray) else x for x in arrays]
    traced = is_traced(*tensors, scalar)
    constant = ConstantLanes(plan.sweep, plan.layouts, plan.chained)
    eager = not (traced and is_compiling())
    lanes = for_eager_call(constant, list(map(len, tensors))) if eager else constant
    if not lacks_x64(dtype):
        return _on_arrays(operation, tensors, scalar, lanes)
    if traced or is_compiling():
        raise AscendError(
            f"dst is {dtype} and the call is traced, but x64 is off, so JAX would cut the "
            "result to 32 bits. Enable x64, call this outside jit, or work in a UnifiedBuffer."
        )
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return np.array(_on_arrays(operation, tensors, scalar, lanes))


def _execute_in_buffer(plan: VectorPlan, words: jax.Array, scalar: Array | None) -> jax.Array:
    dtype, operation = plan.mode.dtype, _Operation(plan.instruction, plan.mode)
    sweep, layouts, view = plan.sweep, plan.layouts, plan.scalar_view
    if operation.by_words:
        count = max(sweep.extent(layouts[0]) - layouts[0].start, 0)
        sweep = Sweep.counted(WORD.itemsize, 4 * count)
        layouts = tuple(at._replace(start=4 * at.start) for at in layouts)
    if view is not None:
        scalar = buffer.read_elements(words, view.reinterpret(WORD) if operation.by_words else view)
    elif lacks_x64(dtype) and scalar is not None and scalar.dtype == dtype:
        scalar = np.asarray(scalar).reshape(-1)[:1].view(WORD)
    constant = ConstantLanes(sweep, layouts, plan.chained)
    eager = not (is_traced(words, scalar) and is_compiling())
    length = len(words) * WORD.itemsize // sweep.itemsize
    lanes = for_eager_call(constant, [length]) if eager else constant
    return _in_buffer(operation, words, scalar, lanes)


@on_any_mesh()
@bounded_jit
def _on_arrays(
    operation: _Operation, tensors: Sequence[jax.Array], scalar: jax.Array | None, lanes: Lanes
) -> jax.Array:
    dtype, formula = operation.mode.dtype, operation.instruction.formula
    element = None if scalar is None else _element(operation, scalar)
    operands = exact.opaque(lax.stop_gradient((tensors, element)))
    (dst, *sources), bits = jax.tree.map(exact.to_unsigned, operands)
    new = lanes.on_arrays(_on_bits(operation, bits), dst, sources)
    value = lax.bitcast_convert_type(new, dtype)
    if formula is None or not is_float_dtype(dtype):
        return value
    # In float32, so that a cotangent summed over many lanes is rounded once.
    (dst, *sources), wide = jax.tree.map(lambda x: x.astype(jnp.float32), (tensors, element))
    surrogate = lanes.on_arrays(_with_scalar(formula, wide), dst, sources)
    return straight_through(value, surrogate.astype(dtype))


@on_any_mesh()
@bounded_jit
def _in_buffer(
    operation: _Operation, words: jax.Array, scalar: jax.Array | None, lanes: Lanes
) -> jax.Array:
    if scalar is not None and is_float_dtype(scalar.dtype):
        scalar = refuse_gradient(scalar, buffer.NO_GRADIENT)
    if operation.by_words:
        assert scalar is not None
        if scalar.dtype == np.int32:  # A Python int that jit traced: extend its sign.
            scalar = jnp.stack([scalar, scalar >> 31])
        return lanes.in_buffer(_on_bits(operation, buffer.regroup(scalar, WORD)[:4]), words, WORD)
    bits = None if scalar is None else exact.to_unsigned(_element(operation, scalar))
    unsigned = np.dtype(f"u{operation.mode.dtype.itemsize}")
    return lanes.in_buffer(_on_bits(operation, bits), words, unsigned)


def _element(operation: _Operation, scalar: jax.Array) -> jax.Array:
    scalar = scalar[0] if scalar.ndim else scalar
    return to_element(scalar, operation.mode.dtype, operation.instruction.shifts)


def _on_bits(operation: _Operation, scalar_bits: jax.Array | None) -> Compute:
    compute = functools.partial(operation.instruction.compute, operation.mode)
    return _with_scalar(compute, scalar_bits)


def _with_scalar(operation: Compute, scalar: jax.Array | None) -> Compute:
    def compute(like: jax.Array, *lanes: jax.Array) -> jax.Array:
        if scalar is None:
            return operation(*lanes)
        if scalar.ndim:  # The words of a 64-bit scalar, which repeat along the lanes.
            return operation(*lanes, jnp.resize(scalar, like.shape))
        return operation(*lanes, jnp.broadcast_to(scalar, like.shape))

    return compute
