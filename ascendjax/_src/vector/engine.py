"""Runs an instruction, on plain arrays or in a buffer, as one compiled call."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import Array
from ascendjax._src.errors import AscendError
from ascendjax._src.gradients import refuse_gradient, straight_through
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.vector import buffer
from ascendjax._src.vector.addressing import Sweep
from ascendjax._src.vector.arithmetic import is_float_dtype
from ascendjax._src.vector.buffer import WORD, LocalTensor, UnifiedBuffer, lacks_x64
from ascendjax._src.vector.movement import Compute, run_in_order, run_sweep
from ascendjax._src.vector.plan import VectorCall, VectorPlan, plan_instruction
from ascendjax._src.vector.scalars import to_element


def execute(call: VectorCall) -> Array | UnifiedBuffer:
    """Checks a call and returns its new dst, or its new buffer."""
    plan, arrays, scalar = plan_instruction(call)
    dtype = plan.mode.dtype
    if call.buffer is not None:
        if lacks_x64(dtype) and scalar is not None and scalar.dtype == dtype:
            scalar = np.asarray(scalar).reshape(-1)[:1].view(WORD)
        return UnifiedBuffer(_in_buffer(plan, call.buffer.words, scalar))
    tensors = [np.asarray(x, dtype) if isinstance(x, np.ndarray) else x for x in arrays]
    if not lacks_x64(dtype):
        return _on_arrays(plan, tensors, scalar)
    if any(isinstance(x, jax.core.Tracer) for x in (*tensors, scalar)):
        raise AscendError(
            f"dst is {dtype} and an operand is traced, but x64 is off, so JAX would cut the "
            "result to 32 bits. Enable x64, call this outside jit, or work in a UnifiedBuffer."
        )
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return np.array(_on_arrays(plan, tensors, scalar))


@on_any_mesh()
@functools.partial(jax.jit, static_argnums=0)
def _on_arrays(
    plan: VectorPlan, tensors: Sequence[jax.Array], scalar: jax.Array | None
) -> jax.Array:
    dtype, formula = plan.mode.dtype, plan.instruction.formula
    element = None if scalar is None else _element(plan, scalar)
    operands = exact.opaque(lax.stop_gradient((tensors, element)))
    (dst, *sources), bits = jax.tree.map(exact.to_unsigned, operands)
    new = run_sweep(_lanes(plan, bits), plan.sweep, plan.layouts, dst, sources)
    value = lax.bitcast_convert_type(new, dtype)
    if formula is None or not is_float_dtype(dtype):
        return value
    # In float32, so that a cotangent summed over many lanes is rounded once.
    (dst, *sources), wide = jax.tree.map(lambda x: x.astype(jnp.float32), (tensors, element))
    surrogate = run_sweep(_with_scalar(formula, wide), plan.sweep, plan.layouts, dst, sources)
    return straight_through(value, surrogate.astype(dtype))


@on_any_mesh()
@functools.partial(jax.jit, static_argnums=0)
def _in_buffer(plan: VectorPlan, words: jax.Array, scalar: jax.Array | None) -> jax.Array:
    sweep = plan.sweep
    if scalar is not None and is_float_dtype(scalar.dtype):
        scalar = refuse_gradient(scalar, buffer.NO_GRADIENT)
    if not sweep.repeats:
        return words
    if plan.instruction.bitwise and sweep.itemsize > 4:
        return _in_buffer_by_words(plan, words, scalar)
    if plan.scalar_view is not None:
        scalar = buffer.read_elements(words, plan.scalar_view)
    bits = None if scalar is None else exact.to_unsigned(_element(plan, scalar))
    # Words need no regrouping, so there the whole buffer is dst, and nothing is spliced.
    first, last = 0, len(words)
    if sweep.itemsize != WORD.itemsize:
        first, last = min(at.start for at in plan.layouts), max(map(sweep.extent, plan.layouts))
    region = LocalTensor(first * sweep.itemsize, f"uint{8 * sweep.itemsize}", last - first)
    memory = buffer.read_elements(words, region)
    layouts = [at._replace(start=at.start - first) for at in plan.layouts]
    if plan.chained:
        memory = run_in_order(_lanes(plan, bits), sweep, layouts, memory)
    else:
        memory = run_sweep(_lanes(plan, bits), sweep, layouts, memory, [memory] * len(layouts[1:]))
    return buffer.write_elements(words, memory, region.offset)


def _in_buffer_by_words(plan: VectorPlan, words: jax.Array, scalar: jax.Array | None) -> jax.Array:
    """A 64-bit bitwise instruction as a 16-bit one with a scalar four words long: no x64 needed."""
    if plan.scalar_view is not None:
        pattern = buffer.read_elements(words, plan.scalar_view.reinterpret(WORD))
    else:
        assert scalar is not None
        if scalar.dtype == np.int32:  # A Python int that jit traced: extend its sign.
            scalar = jnp.stack([scalar, scalar >> 31])
        pattern = buffer.regroup(scalar, WORD)[:4]
    dst = plan.layouts[0]
    sweep = Sweep.counted(WORD.itemsize, 4 * (plan.sweep.extent(dst) - dst.start))
    layouts = [at._replace(start=4 * at.start) for at in plan.layouts]
    as_words = dataclasses.replace(plan, mode=dataclasses.replace(plan.mode, dtype=WORD))
    return run_sweep(_lanes(as_words, pattern), sweep, layouts, words, [words] * len(layouts[1:]))


def _element(plan: VectorPlan, scalar: jax.Array) -> jax.Array:
    scalar = scalar[0] if scalar.ndim else scalar
    return to_element(scalar, plan.mode.dtype, plan.instruction.shifts)


def _lanes(plan: VectorPlan, scalar_bits: jax.Array | None) -> Compute:
    return _with_scalar(functools.partial(plan.instruction.compute, plan.mode), scalar_bits)


def _with_scalar(operation: Compute, scalar: jax.Array | None) -> Compute:
    def compute(like: jax.Array, *lanes: jax.Array) -> jax.Array:
        if scalar is None:
            return operation(*lanes)
        if scalar.ndim:  # The words of a 64-bit scalar, which repeat along the lanes.
            return operation(*lanes, jnp.resize(scalar, like.shape))
        return operation(*lanes, jnp.broadcast_to(scalar, like.shape))

    return compute
