"""Detects whether a call is being traced or compiled."""

import jax
import numpy as np

from ascendjax._src import exact


def is_compiling() -> bool:
    """Returns whether the caller is traced for compilation: by jit or scan, not vmap or grad."""
    return isinstance(exact.opaque(np.False_), jax.core.Tracer)


def is_traced(*operands: object) -> bool:
    """Returns whether any operand is a JAX tracer."""
    return any(isinstance(x, jax.core.Tracer) for x in operands)
