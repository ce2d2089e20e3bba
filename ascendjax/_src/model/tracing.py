"""From a user's function and pytrees to a jaxpr on flat arrays, and back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ascendjax._src.errors import AscendError, warn
from ascendjax._src.model.equations import Body, as_body, passed_through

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
        body: from `arrays` to the arrays of the result.
        arrays: those of `params`, and then those of the other arguments.
        paths: the path of each array of `params`.
        result: what turns the jaxpr's outputs into the model's result.
    """

    body: Body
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
    if paths == [""] and len(arrays) == 1:
        warn(
            "fn's only array is its first argument, so that is taken for a weight. If it is the "
            "input, write fn(params, x) and pass the weights too. Otherwise put it in a dict."
        )
    results: list[Skeleton] = []
    assigned: list[str] = []  # Where fn gave an argument a new array, and did not return it.

    def on_arrays(*arrays: jax.Array) -> list[object]:
        params, args, kwargs = arguments.filled(arrays)
        outputs, result = split_arrays(fn(params, *args, **kwargs))
        kept = set(map(id, (*arrays, *outputs)))
        new = {name: x for name, x in _named_arguments(params, args, kwargs) if id(x) not in kept}
        results.append(result)
        assigned.extend(new)
        return [*outputs, *new.values()]

    jaxpr, consts = as_body(jax.make_jaxpr(on_arrays)(*arrays))
    count = len(jaxpr.outvars) - len(assigned)
    if assigned:
        names = [name for name, _ in _named_arguments(params, args, kwargs)]
        _warn_of_lost_changes(assigned, passed_through(jaxpr)[count:], names)
    body = Body(jaxpr.replace(outvars=jaxpr.outvars[:count]), consts)
    return Traced(body, arrays, paths, results[0])


def check_model(fn: object) -> None:
    """Refuses what cannot be called, and a module, whose input would be taken for its weights."""
    if not callable(fn):
        raise AscendError(f"fn is a {type(fn).__name__}; pass a function fn(params, *args).")
    if not isinstance(fn, jax.tree_util.Partial) and _named_arrays(fn):
        raise AscendError(
            f"fn, of type {type(fn).__name__}, holds weights of its own. Pass "
            "`lambda model, x: model(x)` as fn, and the module as its first argument."
        )


def _named_arrays(params: object) -> list[tuple[str, object]]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/"), leaf)
        for path, leaf in jax.tree.leaves_with_path(params)
        if _is_array(leaf)
    ]


def _named_arguments(params: object, args: object, kwargs: object) -> list[tuple[str, object]]:
    parts = {"params": params, "args": args, "kwargs": kwargs}
    return [named for name, part in parts.items() for named in _named_arrays({name: part})]


def _warn_of_lost_changes(assigned: list[str], sources: list[int | None], names: list[str]) -> None:
    """An NNX module updates its dropout counters and batch statistics in place, but on a copy.

    NNX's transforms assign every array anew, so one that is still its own input has not changed.
    """
    for name, source in zip(assigned, sources, strict=True):
        if source is None or names[source] != name:
            warn(
                f"fn changes an argument in place, at {name!r}. As under jax.jit, it works on a "
                "copy, so the change is lost. Return the changed object from fn, or put the module "
                "in eval mode."
            )
            return
