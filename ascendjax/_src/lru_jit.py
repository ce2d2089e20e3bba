"""`lru_jit`, which limits how many compiled programs are kept."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

# A program takes about 1 MB, and `jax.jit` alone would keep thousands.
MAX_CACHED_PROGRAMS = 64
_Result = TypeVar("_Result")


def lru_jit(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Like `jax.jit` with a static first argument, but frees the least recently used programs."""

    @functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
    def program(static: Hashable, *_: Hashable) -> Callable[..., _Result]:
        # JAX frees what it compiled for a function together with that function.
        return jax.jit(functools.partial(function, static))

    @functools.wraps(function)
    def call(static: Hashable, *arrays: Any) -> _Result:
        leaves, structure = jax.tree.flatten(arrays)
        return program(static, structure, *(x.shape for x in leaves))(*arrays)

    return call
