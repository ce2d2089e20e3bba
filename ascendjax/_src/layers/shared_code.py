"""Lets XLA optimize a layer once, however many times a model calls it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")


def jit_layer(**options: Any) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Like `jax.jit`, but asks XLA to inline the function only after it has optimized it.

    JAX 0.10 has no such option. On a mesh, XLA (JAX 0.12) fails to partition such a call.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        plain = jax.jit(function, **options)
        if not hasattr(jax, "Inline"):
            return plain
        late = jax.jit(function, inline=jax.Inline.XLA_LATE, **options)

        @functools.wraps(function)
        def wrapper(*args: object, **kwargs: object) -> Result:
            arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
            meshes = [jax.typeof(x).sharding.mesh for x in arrays]
            has_no_mesh = all(mesh.empty for mesh in [jax.sharding.get_abstract_mesh(), *meshes])
            return (late if has_no_mesh else plain)(*args, **kwargs)

        return wrapper

    return decorate
