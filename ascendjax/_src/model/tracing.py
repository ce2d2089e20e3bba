"""From a user's function and pytrees to a jaxpr on flat arrays, and back.

Reading a jaxpr's equations. All that differs between JAX versions is here.
"""

import dataclasses
import inspect
import math
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from ascendjax._src.errors import AscendError
from ascendjax._src.layers.dot_general import Numbers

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


class Body(NamedTuple):
    """A jaxpr with the values of its constants."""

    jaxpr: Jaxpr
    consts: list[Any]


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


# Where an equation stands: its index, after the (equation, body) indices of all that enclose it.
Position = tuple[int, ...]
Kind = Literal["jit", "remat", "shard_map", "custom", "scan", "while", "cond"]

DOT, RAGGED_DOT, CONVOLUTION = "dot_general", "ragged_dot_general", "conv_general_dilated"
PRODUCTS = (DOT, RAGGED_DOT, CONVOLUTION)

# The primitives that can be rebuilt around new bodies, and the parameters that hold those.
_HOLDERS: dict[str, tuple[Kind, tuple[str, ...]]] = {
    "jit": ("jit", ("jaxpr",)),
    "remat2": ("remat", ("jaxpr",)),
    "shard_map": ("shard_map", ("jaxpr",)),
    "custom_jvp_call": ("custom", ("call_jaxpr",)),
    "custom_vjp_call": ("custom", ("call_jaxpr",)),
    "scan": ("scan", ("jaxpr",)),
    "while": ("while", ("cond_jaxpr", "body_jaxpr")),
    "cond": ("cond", ("branches",)),
}
_MODEL_FOLDER = Path(__file__).parent


def as_body(jaxpr: Jaxpr | ClosedJaxpr) -> Body:
    """JAX 0.10 has open and closed jaxprs; 0.12 has one class for both."""
    return Body(jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else Body(jaxpr, [])


def kind_of(eqn: JaxprEqn) -> Kind | None:
    """What kind of call or control flow an equation is, if it is a known one."""
    return _HOLDERS[eqn.primitive.name][0] if eqn.primitive.name in _HOLDERS else None


def bodies_of(eqn: JaxprEqn) -> list[Body]:
    """The bodies of an equation of a known kind."""
    held = (eqn.params[name] for name in _HOLDERS[eqn.primitive.name][1])
    return [as_body(j) for part in held for j in (part if isinstance(part, tuple) else (part,))]


def split_scan(eqn: JaxprEqn, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's inputs: the constants, the first carry, and those that it steps through."""
    if "ft_in" in eqn.params:  # JAX 0.12.
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    return inputs[:consts], inputs[consts : consts + carry], inputs[consts + carry :]


def split_while(eqn: JaxprEqn, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A while loop's inputs: the constants of its test, those of its body, and the first carry."""
    test = eqn.params["cond_nconsts"]
    both = test + eqn.params["body_nconsts"]
    return inputs[:test], inputs[test:both], inputs[both:]


def shape_of(variable: Any) -> tuple[int, ...]:
    """The shape of an equation's input or output."""
    return variable.aval.shape


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a shape has two or more axes that are longer than 1."""
    return sum(size > 1 for size in shape) >= 2


def free_shape(eqn: JaxprEqn, side: int) -> tuple[int, ...]:
    """The axes of a dot's left (0) or right (1) operand that are neither summed nor batch axes."""
    summed, batch = dimension_numbers(eqn)
    shape = shape_of(eqn.invars[side])
    return tuple(size for axis, size in enumerate(shape) if axis not in summed[side] + batch[side])


def dimension_numbers(eqn: JaxprEqn) -> Numbers:
    """The contracted axes and the batch axes of a dot or a ragged dot."""
    if eqn.primitive.name == RAGGED_DOT:
        numbers = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    else:
        numbers = eqn.params["dimension_numbers"]
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = numbers
    return (tuple(lhs_k), tuple(rhs_k)), (tuple(lhs_batch), tuple(rhs_batch))


def matrix_sizes(eqn: JaxprEqn) -> tuple[int, int, int]:
    """A product as `(m, k) @ (k, n)`, for one entry of its batch axes or one of its groups."""
    lhs, rhs = map(shape_of, eqn.invars[:2])
    if eqn.primitive.name == CONVOLUTION:
        n = max(rhs[eqn.params["dimension_numbers"].rhs_spec[0]], 1)
        return math.prod(shape_of(eqn.outvars[0])) // n, math.prod(rhs) // n, n
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = dimension_numbers(eqn)
    if eqn.primitive.name == RAGGED_DOT:
        rhs_batch += tuple(eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions)
    return (
        math.prod(size for axis, size in enumerate(lhs) if axis not in lhs_k + lhs_batch),
        math.prod(lhs[axis] for axis in lhs_k),
        math.prod(size for axis, size in enumerate(rhs) if axis not in rhs_k + rhs_batch),
    )


def products_inside(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The products in the bodies of any equation, at any depth."""
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            if inner.primitive.name in PRODUCTS:
                yield inner
            yield from products_inside(inner)


def passed_through(jaxpr: Jaxpr) -> list[int | None]:
    """For each output, the index of the input that it is, or None if it is computed."""
    sources: dict[Var, int | None] = {var: index for index, var in enumerate(jaxpr.invars)}

    def read(atom: object) -> int | None:
        return sources.get(atom) if isinstance(atom, Var) else None

    for eqn in jaxpr.eqns:
        inputs = list(map(read, eqn.invars))
        if eqn.primitive.name == "transpose":  # Maps and scans move their axis, and move it back.
            sources[eqn.outvars[0]] = inputs[0]
        elif kind_of(eqn) and any(source is not None for source in inputs):
            bodies = bodies_of(eqn)[1:] if kind_of(eqn) == "while" else bodies_of(eqn)
            # A branch's index, and the constants of a loop's test, come first.
            inputs = inputs[len(inputs) - len(bodies[0].jaxpr.invars) :]
            inner = (passed_through(body.jaxpr) for body in bodies)
            for output, first, *others in zip(eqn.outvars, *inner, strict=True):
                if first is not None and all(other == first for other in others):
                    sources[output] = inputs[first]
    return list(map(read, jaxpr.outvars))


def is_own_function(eqn: JaxprEqn) -> bool:
    """Whether an equation calls a layer, an operator or a quantizer of this library."""
    if kind_of(eqn) != "jit":
        return False
    file = Path(bodies_of(eqn)[0].jaxpr.debug_info.func_filename or "")
    return file.is_relative_to(_MODEL_FOLDER.parent) and not file.is_relative_to(_MODEL_FOLDER)


def is_differentiated(eqn: JaxprEqn) -> bool:
    """Whether a `grad`, a `vjp` or a `jvp` inside the model made this equation."""
    return re.search(r"\b(jvp|transpose)\(", str(eqn.source_info.name_stack)) is not None
