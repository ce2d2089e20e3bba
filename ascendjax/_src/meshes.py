"""Lets array functions run on a mesh with explicit axes, which `jax.make_mesh` gives by default.

On such a mesh the sharding is part of an array's type, and JAX refuses any reshape, gather or loop
whose output sharding it cannot infer. So `on_any_mesh` runs a function with those axes made
automatic, and gives a sharding only to its result. `jax.sharding.auto_axes` is similar, but it
needs the output sharding before the output shape is known, and converts every argument to an array.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# For each axis of an array, the mesh axes that split it.
Splits = list[tuple[str, ...]]
# A function from a call's arguments, by name, to the splits that its result should have.
SplitRule = Callable[[Mapping[str, Any]], Splits]


def splits_of(x: object) -> Splits:
    """Returns the explicit mesh axes that split each axis of the first array in a pytree."""
    arrays = [leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, jax.Array | np.ndarray)]
    if not arrays:
        return []
    if isinstance(arrays[0], np.ndarray):
        return [()] * arrays[0].ndim
    spec = jax.typeof(arrays[0]).sharding.spec
    return [(names,) if isinstance(names, str) else names or () for names in spec]


def _splits_of_first_array(arguments: Mapping[str, Any]) -> Splits:
    """The default rule: the result is sharded like the first array among the arguments."""
    return splits_of(list(arguments.values()))


def on_any_mesh(
    rule: SplitRule = _splits_of_first_array,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Returns a decorator that has an effect only on a mesh with explicit axes.

    The mesh is the current one, or else that of an argument. Axes that `shard_map` made manual stay
    manual. Each array of the result is split as `rule` says, along the axes that divide evenly.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
            current = jax.sharding.get_abstract_mesh()
            mesh = _explicit_mesh_of(arrays, default=current) if current.empty else current
            if not mesh.explicit_axes:
                return function(*args, **kwargs)
            automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
            # In an eager call with no mesh set, an abstract mesh has no devices, and a step with
            # only NumPy inputs would fail under it. vmap, though, needs one (JAX 0.10 and 0.12).
            eager = not any(isinstance(x, jax.core.Tracer) for x in arrays)
            with jax.sharding.use_abstract_mesh(current if current.empty and eager else automatic):
                inner_args, inner_kwargs = _reshard((args, kwargs), mesh, automatic, [])
                result = function(*inner_args, **inner_kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return _reshard(result, automatic, mesh, rule(bound.arguments))

        return wrapper

    return decorate


def _explicit_mesh_of(arrays: list[jax.Array], default: AbstractMesh) -> AbstractMesh:
    """Returns the mesh of the first array that is on a mesh with explicit axes."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), default)


def _reshard(tree: Result, source: AbstractMesh, target: AbstractMesh, splits: Splits) -> Result:
    """Moves the JAX arrays of a pytree from the mesh `source` to `target`."""

    def reshard_leaf(leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        if not isinstance(leaf, jax.core.Tracer) and jax.typeof(leaf).sharding.mesh != source:
            return leaf  # Keep a constant off the mesh, so that checks can read its values.
        return jax.sharding.reshard(
            leaf, NamedSharding(target, _valid_spec(splits, leaf.shape, target))
        )

    return jax.tree.map(reshard_leaf, tree)


def _valid_spec(splits: Splits, shape: tuple[int, ...], mesh: AbstractMesh) -> PartitionSpec:
    """Returns a spec without the splits that are uneven or that use a mesh axis a second time."""
    if 0 in shape:  # np.asarray fails on an empty array that is split (JAX 0.10).
        return PartitionSpec()
    spec: list[tuple[str, ...] | None] = []
    used: set[str] = set()
    for names, size in zip(splits, shape, strict=False):
        shards = math.prod(mesh.shape[name] for name in names)
        if names and size % shards == 0 and used.isdisjoint(names):
            spec.append(names)
            used.update(names)
        else:
            spec.append(None)
    return PartitionSpec(*spec)
