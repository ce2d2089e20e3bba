"""Follows weights through a jaxpr, from their leaves of params to the products that use them.

A `View` says how a value was made from one weight by moving, casting or selecting its elements.
`follow_weights` finds all views, and refuses any other use of those weights. The functions after it
give the view of each primitive's result, and those at the end compare a view with a stored layer.
"""

import itertools
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ascendjax._src.errors import AscendError
from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.layers.dot_general import Axes
from ascendjax._src.layers.quantized_linear import QuantizedLinear, weight_axes
from ascendjax._src.model import tracing
from ascendjax._src.model.tracing import Body, Position, TracedModel, shape_of

# The source of an axis along which any matrix of a stack may stand, such as a scan's outputs.
ANY_MATRIX = -1
# These keep every element where it is.
UNMOVED = frozenset(
    {"convert_element_type", "stop_gradient", "copy", "name", "device_put"}
    | {"sharding_constraint", "reshard"}
)

_USE_FLOATS = "To use its values, put layer.dequantize() in params, or do not quantize it."
_LOOKUP_FIX = (
    "If it is also an embedding table, give the lookup a leaf of its own, such as "
    "layer.dequantize(), or do not quantize it."
)
_STACK_FIX = "Stack layers or experts outside fn, with jax.tree.map, or join the products' results."
_SCALE_FIX = "Scale the product's result instead."
_FIXES = {
    "add": "For LoRA, write x @ w + (x @ a) @ b.",
    "mul": _SCALE_FIX,
    "div": _SCALE_FIX,
    "concatenate": _STACK_FIX,
    "stack": _STACK_FIX,
}


class Axis(NamedTuple):
    """One axis of a view.

    Attributes:
        sources: the axes of the leaf that change along it.
        stride: its step in the flattened leaf, or None if it was cut or has no single step.
    """

    sources: Axes = ()
    stride: int | None = None


class View(NamedTuple):
    """A value that holds only elements of one weight.

    Attributes:
        leaf: the weight's index among the arrays of params.
        axes: one for each axis of the value.
        casts: the dtypes that it was cast to, in order.
        gathered: the axes of the leaf that an array of indices selects from.
        scanned: each enclosing scan that runs over it, and the axis that the scan removed.
    """

    leaf: int
    axes: tuple[Axis, ...]
    casts: tuple[np.dtype, ...] = ()
    gathered: frozenset[int] = frozenset()
    scanned: tuple[tuple[Position, Axis], ...] = ()


class WeightUses(NamedTuple):
    """The equations that use the followed weights.

    Attributes:
        products: for each product, the side that is a view, 0 or 1, and that view.
        moves: each equation that makes views from a view, and the first of them.
        calls: the calls, loops and branches that take a view.
    """

    products: dict[Position, tuple[int, View]]
    moves: dict[Position, tuple[JaxprEqn, View]]
    calls: set[Position]


Views = list[View | None]


def follow_weights(traced: TracedModel, leaves: Collection[int]) -> WeightUses:
    """Finds every use of these arrays of params, and refuses those that codes cannot serve."""
    follower = _Follower(traced)
    if leaves:
        inputs = [
            whole_view(i, x.shape) if i in leaves else None for i, x in enumerate(traced.arrays)
        ]
        for view in filter(None, follower.follow(traced.body, inputs, ())):
            follower.refuse(view, "fn returns it", "Return only the results of its products.")
    return follower.uses


def whole_view(leaf: int, shape: Axes) -> View:
    """Returns the view of a leaf itself."""
    axes = (Axis((axis,), stride) for axis, stride in enumerate(strides_of(shape)))
    return View(leaf, _without_unit_axes(axes, shape))


def strides_of(shape: Axes) -> list[int]:
    """Returns each axis's step in the flattened array."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class _Follower:
    """An abstract interpreter: it runs a jaxpr on views, with None for every other value."""

    def __init__(self, traced: TracedModel) -> None:
        self.traced = traced
        self.uses = WeightUses({}, {}, set())

    def follow(self, body: Body, inputs: Views, start: Position) -> Views:
        """Visits each equation of a body, and returns the views of the body's outputs."""
        known: dict[Var, View | None] = {}

        def write(variables: Iterable[Var], views: Views) -> None:
            for variable, view in zip(variables, views, strict=True):
                known[variable] = view and self._checked(view, shape_of(variable))

        def read(atoms: Iterable[object]) -> Views:
            return [known.get(atom) if isinstance(atom, Var) else None for atom in atoms]

        write(body.jaxpr.invars, inputs)
        for index, eqn in enumerate(body.jaxpr.eqns):
            if any(operands := read(eqn.invars)):
                write(eqn.outvars, self._equation(eqn, operands, (*start, index)))
        return read(body.jaxpr.outvars)

    def refuse(self, view: View, cause: str, fix: str = _USE_FLOATS) -> NoReturn:
        """Raises the error for a use of a weight that its codes cannot serve."""
        is_lookup = view.gathered and len(self.traced.arrays[view.leaf].shape) == 2
        raise AscendError(
            f"The weight {self.traced.paths[view.leaf]!r} cannot run on stored codes, because "
            f"{cause}. {_LOOKUP_FIX if is_lookup else fix}"
        )

    def _checked(self, view: View, shape: Axes) -> View:
        view = view._replace(axes=_without_unit_axes(view.axes, shape))
        layer = self.traced.layers.get(view.leaf)
        if layer is not None and k_axes(view, shape, layer) is None:
            fix = "For several cards, use RowParallel, or layer.split_k outside fn."
            self.refuse(view, "fn cuts or reorders its k, or merges k with another axis", fix)
        return view

    def _equation(self, eqn: JaxprEqn, inputs: Views, position: Position) -> Views:
        name, views = eqn.primitive.name, list(filter(None, inputs))
        if tracing.is_library_call(eqn):
            fix = "Use a plain product, or pass the layer in another argument and call it."
            self.refuse(views[0], "fn passes it to a layer or a quantizer of ascendjax", fix)
        if tracing.kind_of(eqn) not in (None, "custom"):
            self.uses.calls.add(position)
            return self._call(eqn, inputs, position)
        if name in (tracing.DOT, tracing.RAGGED_DOT) and len(views) == 1 and any(inputs[:2]):
            self.uses.products[position] = inputs.index(views[0]), views[0]
            return [None]
        is_only_operand = inputs[0] is not None and len(views) == 1
        leaf_shape = self.traced.arrays[views[0].leaf].shape
        outputs = _moved(eqn, views[0], leaf_shape) if is_only_operand else None
        if outputs is None:
            culprit = next((view for view in views if view.gathered), views[0])
            self.refuse(culprit, f"fn passes it to {name}", _FIXES.get(name, _USE_FLOATS))
        self.uses.moves[position] = eqn, outputs[0]
        return list(outputs)

    def _call(self, eqn: JaxprEqn, inputs: Views, position: Position) -> Views:
        kind, bodies = tracing.kind_of(eqn), tracing.bodies_of(eqn)

        def run(index: int, views: Views) -> Views:
            return self.follow(bodies[index], views, (*position, index))

        if kind == "scan":
            consts, carry, xs = tracing.split_scan(eqn, inputs)
            outputs = run(0, consts + carry + [x and _one_step(x, position) for x in xs])
            ys = [
                y and y._replace(axes=(Axis((ANY_MATRIX,)), *y.axes)) for y in outputs[len(carry) :]
            ]
            return self._same(carry, outputs[: len(carry)]) + ys
        if kind == "while":
            for_test, consts, carry = tracing.split_while(eqn, inputs)
            run(0, for_test + carry)
            return self._same(carry, run(1, consts + carry))
        if kind == "cond":
            first, *others = (run(index, inputs[1:]) for index in range(len(bodies)))
            for other in others:
                self._same(first, other)
            return first
        inner = bodies[0].jaxpr  # shard_map changes the shapes on the way in and on the way out.
        outputs = run(0, _all_resized(inputs, eqn.invars, inner.invars))
        return _all_resized(outputs, inner.outvars, eqn.outvars)

    def _same(self, first: Views, second: Views) -> Views:
        for a, b in zip(first, second, strict=True):
            if a != b and (view := a or b):
                fix = "Put the products in the branches, or stack the weights and index them."
                self.refuse(view, "a loop or a branch replaces it with another value", fix)
        return first


def _moved(eqn: JaxprEqn, view: View, leaf_shape: Axes) -> list[View] | None:
    """Returns the views of an equation's outputs, or None if they are not views."""
    name, params = eqn.primitive.name, eqn.params
    old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    axes: Iterable[Axis]
    if 0 in new:
        return None
    if name == "convert_element_type":
        dtype = np.dtype(params["new_dtype"])
        return [view._replace(casts=(*view.casts, dtype))] if dtype.name in FLOAT_DTYPES else None
    if name in UNMOVED or name in ("pvary", "slice", "dynamic_slice", "split"):
        return [_resized(view, old, shape_of(output)) for output in eqn.outvars]
    if name == "gather":
        return [_gathered(view, old, len(new), params)]
    if name == "transpose":
        axes = (view.axes[axis] for axis in params["permutation"])
    elif name == "rev":
        axes = (
            Axis(x.sources) if i in params["dimensions"] else x for i, x in enumerate(view.axes)
        )
    elif name == "unstack":
        axes = (x for i, x in enumerate(view.axes) if i != params["axis"])
    elif name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], view.axes, strict=True))
        axes = (placed.get(axis, Axis()) for axis in range(len(new)))
    elif name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        axes = (
            _reshaped(view, old, *span, leaf_shape)
            for span in zip(strides_of(new), new, strict=True)
        )
    else:
        return None
    return [view._replace(axes=tuple(axes))] * len(eqn.outvars)


def _without_unit_axes(axes: Iterable[Axis], shape: Axes) -> tuple[Axis, ...]:
    return tuple(axis if size > 1 else Axis() for axis, size in zip(axes, shape, strict=True))


def _resized(view: View, old: Axes, new: Axes) -> View:
    """Marks the axes whose length has changed as cut."""
    axes = zip(view.axes, old, new, strict=True)
    return view._replace(axes=tuple(x if a == b else Axis(x.sources) for x, a, b in axes))


def _all_resized(views: Views, old: Iterable[object], new: Iterable[object]) -> Views:
    triples = zip(views, old, new, strict=True)
    return [view and _resized(view, shape_of(a), shape_of(b)) for view, a, b in triples]


def _one_step(view: View, scan: Position) -> View:
    return view._replace(axes=view.axes[1:], scanned=(*view.scanned, (scan, view.axes[0])))


def _gathered(view: View, shape: Axes, ndim: int, params: dict[str, Any]) -> View:
    numbers, sizes = params["dimension_numbers"], tuple(params["slice_sizes"])
    selected = sources_of(x for x, a, b in zip(view.axes, shape, sizes, strict=True) if a != b)
    removed = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (x for i, x in enumerate(_resized(view, shape, sizes).axes) if i not in removed)
    axes = [next(kept) if i in numbers.offset_dims else Axis(selected) for i in range(ndim)]
    return view._replace(axes=tuple(axes), gathered=view.gathered | set(selected))


def _reshaped(view: View, old: Axes, stride: int, size: int, leaf_shape: Axes) -> Axis:
    """Returns the axis of a reshaped view that has this stride and size."""
    parts = [(view.axes[i], strides_of(old)[i]) for i in _axes_within(old, stride, size)]
    if not parts:
        return Axis()
    inner, inner_stride = parts[-1]
    if inner.stride is None or stride % inner_stride:
        return Axis(sources_of(x for x, _ in parts))
    if any(x.stride != inner.stride * (step // inner_stride) for x, step in parts):
        return Axis(sources_of(x for x, _ in parts))
    in_leaf = inner.stride * (stride // inner_stride)
    return Axis(_axes_within(leaf_shape, in_leaf, size), in_leaf)


def _axes_within(shape: Axes, stride: int, size: int) -> Axes:
    """Returns the axes of `shape` that `size` steps of `stride` move along."""
    spans = enumerate(zip(strides_of(shape), shape, strict=True))
    return tuple(i for i, (low, n) in spans if max(low, stride) < min(low * n, stride * size))


def sources_of(axes: Iterable[Axis]) -> Axes:
    """Returns the axes of the leaf that these axes are made from, in order and once each."""
    return tuple(dict.fromkeys(itertools.chain.from_iterable(axis.sources for axis in axes)))


def k_axes(view: View, shape: Axes, layer: QuantizedLinear) -> Axes | None:
    """Returns the axes of a view that hold the layer's k, slowest first, or None if none do."""
    return whole_axes(view, shape, layer.shape, weight_axes(layer)[1])


def whole_axes(view: View, shape: Axes, leaf_shape: Axes, wanted: Axes) -> Axes | None:
    """Returns the axes of a view that, if merged, are the leaf's axes `wanted`, or else None."""
    wanted = tuple(axis for axis in wanted if leaf_shape[axis] > 1)
    found = {i: x for i, x in enumerate(view.axes) if set(x.sources) & set(wanted)}
    if any(x.stride is None or not set(x.sources) <= set(wanted) for x in found.values()):
        return None
    order = sorted(
        found, key=lambda i: (wanted.index(found[i].sources[0]), -(found[i].stride or 0))
    )
    is_whole = math.prod(shape[i] for i in order) == math.prod(leaf_shape[i] for i in wanted)
    return tuple(order) if is_whole and sources_of(found[i] for i in order) == wanted else None
