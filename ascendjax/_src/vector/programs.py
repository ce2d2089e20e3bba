"""When a call is compiled, and how long its program is kept."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from ascendjax._src import exact

# A program takes about 1 MB, and `jax.jit` alone would keep thousands.
PROGRAMS_KEPT = 64


def is_compiling() -> bool:
    """Whether the caller is traced to be compiled, as by jit or scan. vmap and grad do not."""
    return isinstance(exact.opaque(np.False_), jax.core.Tracer)


def is_traced(*operands: object) -> bool:
    """Whether any of these is an array that a transformation traces."""
    return any(isinstance(x, jax.core.Tracer) for x in operands)


def bounded_jit(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`jax.jit` with a static first argument, which keeps only the programs that were used last."""

    @functools.lru_cache(maxsize=PROGRAMS_KEPT)
    def program(static: Hashable, *_: Hashable) -> Callable[..., jax.Array]:
        # JAX frees what it compiled for a function together with that function.
        return jax.jit(functools.partial(function, static))

    @functools.wraps(function)
    def call(static: Hashable, *arrays: Any) -> jax.Array:
        leaves, structure = jax.tree.flatten(arrays)
        return program(static, structure, *(x.shape for x in leaves))(*arrays)

    return call
