"""Runs a planned instruction on plain arrays, as one compiled call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.vector.movement import run_sweep
from ascendjax._src.vector.plan import Plan


def lacks_x64(dtype: np.dtype) -> bool:
    """Whether JAX would now cut elements of this type in half."""
    return dtype.itemsize == 8 and not jax.config.read("jax_enable_x64")


def run_on_arrays(plan: Plan, tensors: Sequence[Any], scalar: Any) -> Any:
    """Returns the new dst, which is `tensors[0]`."""
    tensors = [np.asarray(x, plan.dtype) if isinstance(x, np.ndarray) else x for x in tensors]
    if not lacks_x64(plan.dtype):
        return _run(plan, tensors, scalar)
    if any(isinstance(x, jax.core.Tracer) for x in (*tensors, scalar)):
        raise AscendError(
            f"dst is {plan.dtype} and an operand is traced, but x64 is off, so JAX would cut the "
            "result to 32 bits. Enable x64, or call this outside jit."
        )
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return np.array(_run(plan, tensors, scalar))


@functools.partial(jax.jit, static_argnums=0)
def _run(plan: Plan, tensors: Sequence[jax.Array], scalar: jax.Array) -> jax.Array:
    element = jnp.asarray(scalar).astype(plan.dtype)

    def compute(like: jax.Array, lanes: jax.Array) -> jax.Array:
        return plan.instruction.compute(lanes, element)

    return run_sweep(compute, plan.sweep, plan.layouts, tensors[0], tensors[1:])
