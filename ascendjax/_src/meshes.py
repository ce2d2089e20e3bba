"""Lets array functions run on a mesh with explicit axes, which `jax.make_mesh` gives by default.

On such a mesh a sharding is part of an array's type, and JAX refuses each reshape, gather or loop
whose result's sharding it cannot infer. So a function runs with those axes made automatic, and
only its result is given a sharding. That is what `jax.sharding.auto_axes` does, but it must be
told the result's sharding before the result's shape is known, and it makes every argument an array.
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
# From a call's arguments, by name, to the splits that its result should have.
SplitRule = Callable[[Mapping[str, Any]], Splits]


def splits_of(x: object) -> Splits:
    """The explicit splits of an array, or of the first one in a pytree."""
    arrays = [leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, jax.Array | np.ndarray)]
    if not arrays:
        return []
    if isinstance(arrays[0], np.ndarray):
        return [()] * arrays[0].ndim
    spec = jax.typeof(arrays[0]).sharding.spec
    return [(names,) if isinstance(names, str) else names or () for names in spec]


def like_first_array(arguments: Mapping[str, Any]) -> Splits:
    """The rule for a result that is laid out as the first array among the arguments is."""
    return splits_of(list(arguments.values()))


def on_any_mesh(
    rule: SplitRule = like_first_array,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """A decorator. It changes nothing unless a mesh with explicit axes is set or holds an argument.

    Axes that `shard_map` made manual stay so. Each array of the result is split as `rule` says,
    along those of its axes that divide evenly.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
            ambient = jax.sharding.get_abstract_mesh()
            mesh = _explicit_mesh_of(arrays, default=ambient) if ambient.empty else ambient
            if not mesh.explicit_axes:
                return function(*args, **kwargs)
            automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
            # In an eager call with no mesh set, an abstract mesh has no devices, and a step with
            # only NumPy inputs would fail under it. vmap, though, needs one (JAX 0.10 and 0.12).
            eager = not any(isinstance(x, jax.core.Tracer) for x in arrays)
            with jax.sharding.use_abstract_mesh(ambient if ambient.empty and eager else automatic):
                inner_args, inner_kwargs = _move((args, kwargs), mesh, automatic, [])
                result = function(*inner_args, **inner_kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return _move(result, automatic, mesh, rule(bound.arguments))

        return wrapper

    return decorate


def _explicit_mesh_of(arrays: list[jax.Array], default: AbstractMesh) -> AbstractMesh:
    """The mesh of the first array that lies on explicit axes."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), default)


def _move(tree: Result, source: AbstractMesh, target: AbstractMesh, splits: Splits) -> Result:
    """Gives the JAX arrays of a pytree a type on `target`."""

    def move(leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        if not isinstance(leaf, jax.core.Tracer) and jax.typeof(leaf).sharding.mesh != source:
            return leaf  # A constant that is on no mesh stays one, so that checks can read it.
        return jax.sharding.reshard(leaf, NamedSharding(target, _fit(splits, leaf.shape, target)))

    return jax.tree.map(move, tree)


def _fit(splits: Splits, shape: tuple[int, ...], mesh: AbstractMesh) -> PartitionSpec:
    """Leaves out each split that is uneven, or that uses a mesh axis a second time."""
    if 0 in shape:  # np.asarray fails on an empty array that is split (JAX 0.10).
        return PartitionSpec()
    spec: list[tuple[str, ...] | None] = []
    used: set[str] = set()
    for names, size in zip(splits, shape, strict=False):
        pieces = math.prod(mesh.shape[name] for name in names)
        if names and size % pieces == 0 and used.isdisjoint(names):
            spec.append(names)
            used.update(names)
        else:
            spec.append(None)
    return PartitionSpec(*spec)
