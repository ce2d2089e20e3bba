"""From a user's function and pytrees to a jaxpr on flat arrays, and back."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ascendjax._src.errors import AscendError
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
        lost_change: the path of an array that fn changes in place and does not return, or None.
    """

    body: Body
    arrays: list[Any]
    paths: list[str]
    result: Skeleton
    lost_change: str | None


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
    lost = None
    if assigned:
        # An NNX module updates its dropout counters and batch statistics in place, but on a copy.
        # NNX's transforms assign every array anew; one that is still its own input has not changed.
        names = [name for name, _ in _named_arguments(params, args, kwargs)]
        sources = zip(assigned, passed_through(jaxpr)[count:], strict=True)
        lost = next((name for name, i in sources if i is None or names[i] != name), None)
    body = Body(jaxpr.replace(outvars=jaxpr.outvars[:count]), consts)
    return Traced(body, arrays, paths, results[0], lost)


def trace_with_key(
    fn: Model, params: object, args: Sequence[object], kwargs: Mapping[str, Any], key: object
) -> Traced:
    """As `trace`, and fn gets `key=` if it takes that, by name or through `**kwargs`."""
    check_model(fn)
    parameters = [] if key is None else list(inspect.signature(fn).parameters.values())
    for index, parameter in enumerate(parameters):
        if parameter.name == "key":
            is_free = parameter.kind is parameter.KEYWORD_ONLY or index > len(args)
            return trace(fn, params, args, {**kwargs, "key": key} if is_free else kwargs)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        try:
            return trace(fn, params, args, {**kwargs, "key": key})
        except TypeError as error:
            # fn may pass its keywords on to a function without `key`, as Linen's `apply` does.
            # If the error comes from one that did take the key, it is the model's own.
            _, *frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            if any(isinstance(frame.f_locals.get("key"), jax.Array) for frame in frames):
                raise
    return trace(fn, params, args, kwargs)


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
