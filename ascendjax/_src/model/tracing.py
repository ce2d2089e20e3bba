"""Traces a model to a jaxpr on flat arrays, and reads the equations of that jaxpr.

`trace` and its helpers come first, followed by the functions that inspect equations. All the code
that depends on the JAX version is in this file.
"""

import collections
import dataclasses
import inspect
import math
import re
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from ascendjax._src.errors import AscendError
from ascendjax._src.layers.dot_general import DimensionNumbers
from ascendjax._src.layers.quantized_linear import QuantizedLinear, check_layer, is_stored

Model = Callable[..., Any]
# An equation's location: the (equation, body) indices of each enclosing equation, then its index.
Position = tuple[int, ...]
Kind = Literal["jit", "remat", "shard_map", "custom", "scan", "while", "cond"]

DOT, RAGGED_DOT, CONVOLUTION = "dot_general", "ragged_dot_general", "conv_general_dilated"
PRODUCTS = (DOT, RAGGED_DOT, CONVOLUTION)

# The primitives that can be rebuilt around new bodies, with the parameters that hold the bodies.
_BODY_PARAMETERS: dict[str, tuple[Kind, tuple[str, ...]]] = {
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


@dataclasses.dataclass(frozen=True)
class TreeTemplate:
    """A pytree with its arrays removed. Other leaves, such as functions and flags, are kept.

    Attributes:
        structure: the structure of the pytree.
        leaves: its leaves, with None in place of each array. None is never a real leaf.
    """

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[object, ...]

    def with_arrays(self, arrays: Sequence[object]) -> Any:
        """Rebuilds the pytree with these arrays."""
        rest = iter(arrays)
        return self.structure.unflatten(next(rest) if x is None else x for x in self.leaves)


class Body(NamedTuple):
    """A jaxpr with the values of its constants."""

    jaxpr: Jaxpr
    consts: list[Any]


class TracedModel(NamedTuple):
    """The result of tracing one call of a model.

    Attributes:
        body: the jaxpr that maps `arrays` to the arrays of the result.
        arrays: the arrays of `params`, followed by those of the other arguments.
        paths: the path of each array of `params`.
        result: the template that turns the jaxpr's outputs into the model's result.
        mutated_path: the path of an array that fn changes in place and does not return, or None.
        layers: the QuantizedLinear leaves of `params`, by their index in `arrays`. There, each has
            only the shape and dtype of its weight.
    """

    body: Body
    arrays: list[Any]
    paths: list[str]
    result: TreeTemplate
    mutated_path: str | None
    layers: dict[int, QuantizedLinear]


def trace(
    fn: Model, params: object, args: Sequence[object], kwargs: Mapping[str, Any]
) -> TracedModel:
    """Traces `fn(params, *args, **kwargs)`."""
    check_model(fn)
    params, layers = _without_stored_layers(params)
    paths = [path for path, _ in _named_arrays(params)]
    if not paths:
        raise AscendError(
            f"params is a {type(params).__name__} that holds no arrays as pytree leaves. fn takes "
            "the weights first: a pytree of arrays, or an NNX or Equinox module."
        )
    arrays, arguments = split_arrays((params, args, kwargs))
    results: list[TreeTemplate] = []
    assigned: list[str] = []  # Paths of arguments that fn assigned to, but did not return.

    def on_arrays(*arrays: jax.Array) -> list[object]:
        params, args, kwargs = arguments.with_arrays(arrays)
        outputs, result = split_arrays(fn(params, *args, **kwargs))
        kept = set(map(id, (*arrays, *outputs)))
        new = {name: x for name, x in _named_arguments(params, args, kwargs) if id(x) not in kept}
        results.append(result)
        assigned.extend(new)
        return [*outputs, *new.values()]

    jaxpr, consts = _as_body(jax.make_jaxpr(on_arrays)(*arrays))
    count = len(jaxpr.outvars) - len(assigned)
    mutated = None
    if assigned:
        # An NNX module updates its dropout counters and batch statistics in place, but on a copy.
        # NNX's transforms reassign every array, so an array that is only forwarded is unchanged.
        names = [name for name, _ in _named_arguments(params, args, kwargs)]
        sources = zip(assigned, _forwarded_inputs(jaxpr)[count:], strict=True)
        mutated = next((name for name, i in sources if i is None or names[i] != name), None)
    body = Body(jaxpr.replace(outvars=jaxpr.outvars[:count]), consts)
    return TracedModel(body, arrays, paths, results[0], mutated, layers)


def _without_stored_layers(params: object) -> tuple[object, dict[int, QuantizedLinear]]:
    """Replaces each QuantizedLinear with the type of its weight, and returns the layers too."""
    leaves, structure = jax.tree.flatten(params, is_leaf=is_stored)
    arrays = (leaf for leaf in leaves if is_array(leaf) or is_stored(leaf))
    layers = {index: leaf for index, leaf in enumerate(arrays) if is_stored(leaf)}

    def weight_type(layer: QuantizedLinear) -> jax.ShapeDtypeStruct:
        check_layer(layer)
        dtype = jax.dtypes.canonicalize_dtype(layer.dtype)
        codes = jax.typeof(layer.weight.codes)
        sharding = codes.sharding.update(spec=jax.P()) if layer.layout else codes.sharding
        on_mesh = None if sharding.mesh.empty else sharding
        return jax.ShapeDtypeStruct(
            layer.shape, dtype, sharding=on_mesh, manual_axis_type=codes.mat
        )

    types = [weight_type(x) if is_stored(x) else x for x in leaves]
    return jax.tree.unflatten(structure, types), layers


def trace_with_key(
    fn: Model, params: object, args: Sequence[object], kwargs: Mapping[str, Any], key: object
) -> TracedModel:
    """Like `trace`, but passes `key=` to fn if fn accepts it, by name or through `**kwargs`."""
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
            # If the error comes from one that did take the key, it is a real error in the model.
            _, *frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            if any(isinstance(frame.f_locals.get("key"), jax.Array) for frame in frames):
                raise
    return trace(fn, params, args, kwargs)


def structure_of(traced: TracedModel) -> Hashable | None:
    """Returns a value that is equal for two traces only if they differ in nothing but their data.

    The data are the arrays, constants and literals. Bodies compare by identity, and only a jitted
    function has the same body each time. So with any other kind of body, the result is None.
    """
    jaxpr = traced.body.jaxpr
    if any(kind_of(eqn) not in (None, "jit") for eqn in jaxpr.eqns):
        return None
    variables = [*jaxpr.constvars, *jaxpr.invars, *(x for eqn in jaxpr.eqns for x in eqn.outvars)]
    numbers = {variable: number for number, variable in enumerate(variables)}

    def names(atoms: Sequence[Any]) -> Hashable:
        return tuple(numbers[x] if isinstance(x, Var) else (x.aval,) for x in atoms)

    equations = tuple(
        (eqn.primitive, tuple(eqn.params.items()), names(eqn.invars), is_differentiated(eqn))
        for eqn in jaxpr.eqns
    )
    leaves, layers = jax.tree.flatten(traced.layers)
    types = (*(variable.aval for variable in variables), *map(jax.typeof, leaves))
    ends = names(jaxpr.invars), names(jaxpr.outvars)
    return tuple(traced.paths), layers, types, ends, equations


def check_model(fn: object) -> None:
    """Refuses an fn that is not callable, or that holds weights.

    If fn were a module, its input would be mistaken for its weights.
    """
    if not callable(fn):
        raise AscendError(f"fn is a {type(fn).__name__}; pass a function fn(params, *args).")
    if not isinstance(fn, jax.tree_util.Partial) and _named_arrays(fn):
        raise AscendError(
            f"fn, of type {type(fn).__name__}, holds weights of its own. Pass "
            "`lambda model, x: model(x)` as fn, and the module as its first argument."
        )


def split_arrays(tree: object) -> tuple[list[Any], TreeTemplate]:
    """Splits a pytree into its arrays and a template that holds everything else."""
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    return [leaf for leaf in leaves if is_array(leaf)], TreeTemplate(structure, others)


def is_array(leaf: object) -> bool:
    """Whether a leaf is an array of numbers, or the shape of one."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _named_arrays(params: object) -> list[tuple[str, object]]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/"), leaf)
        for path, leaf in jax.tree.leaves_with_path(params)
        if is_array(leaf)
    ]


def _named_arguments(params: object, args: object, kwargs: object) -> list[tuple[str, object]]:
    parts = {"params": params, "args": args, "kwargs": kwargs}
    return [named for name, part in parts.items() for named in _named_arrays({name: part})]


def _as_body(jaxpr: Jaxpr | ClosedJaxpr) -> Body:
    """Converts a jaxpr to a Body. JAX 0.10 has open and closed jaxprs; 0.12 has one class."""
    return Body(jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else Body(jaxpr, [])


def kind_of(eqn: JaxprEqn) -> Kind | None:
    """Returns the kind of a call or control-flow equation, or None for any other equation."""
    return (
        _BODY_PARAMETERS[eqn.primitive.name][0] if eqn.primitive.name in _BODY_PARAMETERS else None
    )


def bodies_of(eqn: JaxprEqn) -> list[Body]:
    """Returns the bodies of an equation whose kind is known."""
    held = (eqn.params[name] for name in _BODY_PARAMETERS[eqn.primitive.name][1])
    return [_as_body(j) for part in held for j in (part if isinstance(part, tuple) else (part,))]


def split_scan(eqn: JaxprEqn, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a scan's inputs into the constants, the initial carry and the scanned arrays."""
    if "ft_in" in eqn.params:  # JAX 0.12.
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    return inputs[:consts], inputs[consts : consts + carry], inputs[consts + carry :]


def split_while(eqn: JaxprEqn, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a while loop's inputs into the test's constants, the body's, and the carry."""
    test = eqn.params["cond_nconsts"]
    both = test + eqn.params["body_nconsts"]
    return inputs[:test], inputs[test:both], inputs[both:]


def shape_of(variable: Any) -> tuple[int, ...]:
    """Returns the shape of an equation's input or output."""
    return variable.aval.shape


def type_of(variable: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of an equation's input or output, without any sharding."""
    return jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype)


def enclosing_equations(body: Body, position: Position) -> dict[Position, JaxprEqn]:
    """Returns the calls, loops and branches around an equation, by their positions."""
    found = {}
    for end in range(1, len(position), 2):
        found[position[:end]] = eqn = body.jaxpr.eqns[position[end - 1]]
        body = bodies_of(eqn)[position[end]]
    return found


def only_users(jaxpr: Jaxpr) -> dict[Var, int]:
    """For each value whose only use is in one equation, returns that equation's index."""
    uses = [(x, index) for index, eqn in enumerate(jaxpr.eqns) for x in eqn.invars]
    uses += [(x, -1) for x in jaxpr.outvars]
    counts = collections.Counter(x for x, _ in uses if isinstance(x, Var))
    return {x: index for x, index in uses if isinstance(x, Var) and counts[x] == 1 and index >= 0}


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a shape has two or more axes that are longer than 1."""
    return sum(size > 1 for size in shape) >= 2


def free_shape(eqn: JaxprEqn, side: int) -> tuple[int, ...]:
    """Returns the sizes of a dot operand's axes that are neither contracted nor batch axes.

    `side` is 0 for the left operand and 1 for the right.
    """
    summed, batch = dimension_numbers(eqn)
    shape = shape_of(eqn.invars[side])
    return tuple(size for axis, size in enumerate(shape) if axis not in summed[side] + batch[side])


def dimension_numbers(eqn: JaxprEqn) -> DimensionNumbers:
    """Returns the contracted axes and the batch axes of a dot or a ragged dot."""
    if eqn.primitive.name == RAGGED_DOT:
        numbers = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    else:
        numbers = eqn.params["dimension_numbers"]
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = numbers
    return (tuple(lhs_k), tuple(rhs_k)), (tuple(lhs_batch), tuple(rhs_batch))


def matrix_sizes(eqn: JaxprEqn) -> tuple[int, int, int]:
    """Returns `(m, k, n)` of a product, for one entry of its batch axes or one group."""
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
    """Yields the products in the bodies of any equation, at any depth."""
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            if inner.primitive.name in PRODUCTS:
                yield inner
            yield from products_inside(inner)


def _forwarded_inputs(jaxpr: Jaxpr) -> list[int | None]:
    """For each output, returns the index of the input that it equals, or None if computed."""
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
            inner = (_forwarded_inputs(body.jaxpr) for body in bodies)
            for output, first, *others in zip(eqn.outvars, *inner, strict=True):
                if first is not None and all(other == first for other in others):
                    sources[output] = inputs[first]
    return list(map(read, jaxpr.outvars))


def is_library_call(eqn: JaxprEqn) -> bool:
    """Whether an equation calls a layer, an operator or a quantizer of this library."""
    if kind_of(eqn) != "jit":
        return False
    file = Path(bodies_of(eqn)[0].jaxpr.debug_info.func_filename or "")
    return file.is_relative_to(_MODEL_FOLDER.parent) and not file.is_relative_to(_MODEL_FOLDER)


def is_differentiated(eqn: JaxprEqn) -> bool:
    """Whether a `grad`, a `vjp` or a `jvp` inside the model made this equation."""
    return re.search(r"\b(jvp|transpose)\(", str(eqn.source_info.name_stack)) is not None
