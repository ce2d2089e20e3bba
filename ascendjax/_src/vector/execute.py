"""Runs an instruction, on plain arrays or in a buffer, as one compiled call.

`plan.py` checks the arguments first. The only refusal here is of a traced 64-bit call with x64 off.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import Array
from ascendjax._src.errors import AscendError
from ascendjax._src.gradients import refuse_gradient, straight_through
from ascendjax._src.lru_jit import lru_jit
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.vector import buffer
from ascendjax._src.vector.addressing import (
    LaneSchedule,
)
from ascendjax._src.vector.arithmetic import ArithmeticMode, Compute, is_float_dtype, to_element
from ascendjax._src.vector.buffer import (
    WORD,
    UnifiedBuffer,
    needs_x64_enabled,
)
from ascendjax._src.vector.lanes import ConstantLanes, Lanes, for_eager_call
from ascendjax._src.vector.plan import Instruction, VectorCall, VectorPlan, plan_instruction
from ascendjax._src.vector.programs import is_compiling, is_traced


class _Operation(NamedTuple):
    """The instruction and its mode, which together define what each active lane computes."""

    instruction: Instruction
    mode: ArithmeticMode

    @property
    def runs_on_words(self) -> bool:
        """Whether a 64-bit element in a buffer is processed as four words, which needs no x64."""
        return self.instruction.bitwise and self.mode.dtype.itemsize > 4


def execute(call: VectorCall) -> Array | UnifiedBuffer:
    """Checks a call and returns its new dst, or its new buffer."""
    plan, arrays, scalar = plan_instruction(call)
    if call.buffer is not None:
        return UnifiedBuffer(_execute_in_buffer(plan, call.buffer.words, scalar))
    dtype, operation = plan.mode.dtype, _Operation(plan.instruction, plan.mode)
    tensors = [np.asarray(x, dtype) if isinstance(x, np.ndarray) else x for x in arrays]
    traced = is_traced(*tensors, scalar)
    constant = ConstantLanes(plan.schedule, plan.layouts, plan.chained)
    eager = not (traced and is_compiling())
    lanes = for_eager_call(constant, list(map(len, tensors))) if eager else constant
    if not needs_x64_enabled(dtype):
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
    schedule, layouts, view = plan.schedule, plan.layouts, plan.scalar_view
    if operation.runs_on_words:
        count = max(schedule.extent(layouts[0]) - layouts[0].start, 0)
        schedule = LaneSchedule.counted(WORD.itemsize, 4 * count)
        layouts = tuple(layout._replace(start=4 * layout.start) for layout in layouts)
    if view is not None:
        scalar = buffer.read_elements(
            words, view.reinterpret(WORD) if operation.runs_on_words else view
        )
    elif needs_x64_enabled(dtype) and scalar is not None and scalar.dtype == dtype:
        scalar = np.asarray(scalar).reshape(-1)[:1].view(WORD)
    constant = ConstantLanes(schedule, layouts, plan.chained)
    eager = not (is_traced(words, scalar) and is_compiling())
    length = len(words) * WORD.itemsize // schedule.itemsize
    lanes = for_eager_call(constant, [length]) if eager else constant
    return _in_buffer(operation, words, scalar, lanes)


@on_any_mesh()
@lru_jit
def _on_arrays(
    operation: _Operation, tensors: Sequence[jax.Array], scalar: jax.Array | None, lanes: Lanes
) -> jax.Array:
    dtype, formula = operation.mode.dtype, operation.instruction.formula
    element = None if scalar is None else _scalar_element(operation, scalar)
    operands = exact.opaque(lax.stop_gradient((tensors, element)))
    (dst, *sources), bits = jax.tree.map(exact.to_unsigned, operands)
    new = lanes.on_arrays(_compute_on_bits(operation, bits), dst, sources)
    value = lax.bitcast_convert_type(new, dtype)
    if formula is None or not is_float_dtype(dtype):
        return value
    # Differentiate in float32, so that a cotangent summed over many lanes is rounded once.
    (dst, *sources), wide = jax.tree.map(lambda x: x.astype(jnp.float32), (tensors, element))
    surrogate = lanes.on_arrays(_with_scalar(formula, wide), dst, sources)
    return straight_through(value, surrogate.astype(dtype))


@on_any_mesh()
@lru_jit
def _in_buffer(
    operation: _Operation, words: jax.Array, scalar: jax.Array | None, lanes: Lanes
) -> jax.Array:
    if scalar is not None and is_float_dtype(scalar.dtype):
        scalar = refuse_gradient(scalar, buffer.NO_GRADIENT)
    if operation.runs_on_words:
        assert scalar is not None
        if scalar.dtype == np.int32:  # A Python int that jit traced: extend its sign.
            scalar = jnp.stack([scalar, scalar >> 31])
        return lanes.in_buffer(
            _compute_on_bits(operation, buffer.bitcast_flat(scalar, WORD)[:4]), words, WORD
        )
    bits = None if scalar is None else exact.to_unsigned(_scalar_element(operation, scalar))
    unsigned = np.dtype(f"u{operation.mode.dtype.itemsize}")
    return lanes.in_buffer(_compute_on_bits(operation, bits), words, unsigned)


def _scalar_element(operation: _Operation, scalar: jax.Array) -> jax.Array:
    scalar = scalar[0] if scalar.ndim else scalar
    return to_element(scalar, operation.mode.dtype, operation.instruction.shifts)


def _compute_on_bits(operation: _Operation, scalar_bits: jax.Array | None) -> Compute:
    """Returns the instruction's function on bit patterns, with the mode and scalar bound."""
    compute = functools.partial(operation.instruction.compute, operation.mode)
    return _with_scalar(compute, scalar_bits)


def _with_scalar(operation: Compute, scalar: jax.Array | None) -> Compute:
    """Returns a function of (old dst, *lanes) that calls `operation` with the scalar last."""

    def compute(old: jax.Array, *lanes: jax.Array) -> jax.Array:
        if scalar is None:
            return operation(*lanes)
        if scalar.ndim:  # The words of a 64-bit scalar, which repeat along the lanes.
            return operation(*lanes, jnp.resize(scalar, old.shape))
        return operation(*lanes, jnp.broadcast_to(scalar, old.shape))

    return compute
