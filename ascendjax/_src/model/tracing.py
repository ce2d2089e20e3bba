"""From a user's function and pytrees to a jaxpr on flat arrays, and back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from ascendjax._src.errors import AscendError, warn

Model = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays. Modules also hold functions and flags, which stay as they are.

    Attributes:
        structure: the pytree's.
        leaves: its leaves, with None, which is never a leaf, in place of each array.
    """

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[object, ...]

    def filled(self, arrays: Sequence[object]) -> Any:
        """The pytree, with these arrays."""
        rest = iter(arrays)
        return self.structure.unflatten(next(rest) if x is None else x for x in self.leaves)


def split_arrays(tree: object) -> tuple[list[Any], Skeleton]:
    """The arrays of a pytree, and all else."""
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
    return [leaf for leaf in leaves if _is_array(leaf)], Skeleton(structure, others)


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


class Traced(NamedTuple):
    """One call of a model.

    Attributes:
        jaxpr: from `arrays` to the arrays of the result.
        arrays: those of `params`, and then those of the other arguments.
        paths: the path of each array of `params`.
        result: what turns the jaxpr's outputs into the model's result.
    """

    jaxpr: ClosedJaxpr
    arrays: list[Any]
    paths: list[str]
    result: Skeleton


def trace(fn: Model, params: object, args: Sequence[object], kwargs: Mapping[str, Any]) -> Traced:
    """Traces `fn(params, *args, **kwargs)`."""
    check_model(fn)
    paths = [path for path, _ in _named_arrays(params)]
    if not paths:
        raise AscendError(
            f"params is a {type(params).__name__} that holds no arrays as pytree leaves. fn takes "
            "the weights first: a pytree of arrays, or an NNX or Equinox module."
        )
    arrays, arguments = split_arrays((params, args, kwargs))
    results = []

    def on_arrays(*arrays: jax.Array) -> list[jax.Array]:
        params, args, kwargs = arguments.filled(arrays)
        before = _named_arrays(params)
        outputs, result = split_arrays(fn(params, *args, **kwargs))
        _warn_of_lost_changes(before, _named_arrays(params), outputs)
        results.append(result)
        return outputs

    return Traced(jax.make_jaxpr(on_arrays)(*arrays), arrays, paths, results[0])


def check_model(fn: object) -> None:
    """Refuses what cannot be called."""
    if not callable(fn):
        raise AscendError(f"fn is a {type(fn).__name__}; pass a function fn(params, *args).")


def _named_arrays(params: object) -> list[tuple[str, object]]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/"), leaf)
        for path, leaf in jax.tree.leaves_with_path(params)
        if _is_array(leaf)
    ]


def _warn_of_lost_changes(
    before: list[tuple[str, object]], after: list[tuple[str, object]], outputs: list[jax.Array]
) -> None:
    """An NNX module updates its dropout counters and batch statistics in place, but on a copy."""
    kept = {id(array) for _, array in before} | set(map(id, outputs))
    if lost := [path for path, array in after if id(array) not in kept]:
        warn(
            f"fn changes params in place, at {lost[0]!r}. As under jax.jit, it works on a copy, so "
            "the change is lost. Return the changed module from fn, or put it in eval mode."
        )
