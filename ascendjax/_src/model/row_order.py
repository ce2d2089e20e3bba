"""Follows the rows of a `row_mask` through a jaxpr, from fn's arguments to each product.

A `Span` says where a value holds a part of the mask's index. An operation that is not known to keep
the order of an axis loses the spans on it, so that the mask is refused for the products after it.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from ascendjax._src.layers.dot_general import Axes
from ascendjax._src.model import tracing
from ascendjax._src.model.origins import ELEMENTWISE
from ascendjax._src.model.tracing import Body, Position, TracedModel, shape_of
from ascendjax._src.model.views import UNMOVED, strides_of

# These keep the order of each axis whose length they do not change.
_KEEP_ORDER = frozenset(
    {*ELEMENTWISE, *UNMOVED, "pvary", "slice", "dynamic_slice", "dynamic_update_slice", "split"}
    | {"neg", "abs", "sign", "not", "floor", "ceil", "round", "is_finite", "reduce_precision"}
    | {"exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "square", "integer_pow"}
    | {"tanh", "logistic", "erf", "erfc", "sin", "cos", "complex", "real", "imag", "concatenate"}
    | {"cumsum", "cumprod", "cummax", "cummin"}
)


class Span(NamedTuple):
    """Each of `size` steps of `stride` along `axis` is a step of `mask_stride` in the flat mask."""

    axis: int
    stride: int
    size: int
    mask_stride: int


Spans = frozenset[Span]


def follow_rows(traced: TracedModel, mask: Axes) -> dict[Position, list[Spans]]:
    """Returns the spans of the operands of each product, for a mask of this shape."""
    inputs = [
        _in_argument(x.shape, mask) if index >= len(traced.paths) else Spans()
        for index, x in enumerate(traced.arrays)
    ]
    products: dict[Position, list[Spans]] = {}
    _follow(traced.body, inputs, (), products)
    return products


def is_in_order(spans: Spans, shape: Axes, axes: Axes) -> bool:
    """Whether these axes of a value, if merged, are the rows of the flat mask in their order."""
    sizes = tuple(shape[axis] for axis in axes)
    strides = dict(zip(axes, strides_of(sizes), strict=True))
    covered = 1
    for span in sorted((x for x in spans if x.axis in axes), key=lambda x: x.mask_stride):
        if span.stride * strides[span.axis] != span.mask_stride or span.mask_stride > covered:
            return False
        covered = max(covered, span.mask_stride * span.size)
    return covered == math.prod(sizes)


def boundaries(sizes: Iterable[int]) -> set[int]:
    """Returns the number of elements in each run of leading axes."""
    return set(itertools.accumulate(sizes, operator.mul, initial=1))


def _in_argument(shape: Axes, mask: Axes) -> Spans:
    """The mask stands for the first run of axes that has its shape, apart from flattening."""
    for start, end in itertools.combinations(range(len(shape) + 1), 2):
        run, wanted = boundaries(shape[start:end]), boundaries(mask)
        if max(run) == max(wanted) and (run <= wanted or wanted <= run):
            return _cut(Span(0, math.prod(shape[end:]), max(run), 1), shape)
    return Spans()


def _follow(
    body: Body, inputs: list[Spans], start: Position, products: dict[Position, list[Spans]]
) -> list[Spans]:
    """Returns the spans of a body's outputs, and adds those of its products to `products`."""
    known = dict(zip(body.jaxpr.invars, inputs, strict=True))

    def read(atoms: Iterable[object]) -> list[Spans]:
        return [known.get(x, Spans()) if isinstance(x, Var) else Spans() for x in atoms]

    for index, eqn in enumerate(body.jaxpr.eqns):
        operands, position = read(eqn.invars), (*start, index)
        if eqn.primitive.name in tracing.PRODUCTS:
            products[position] = operands
        if tracing.kind_of(eqn):
            outputs = _call(eqn, operands, position, products)
        elif eqn.primitive.name == "optimization_barrier":
            outputs = operands
        else:
            outputs = [_result(eqn, operands, shape_of(output)) for output in eqn.outvars]
        known.update(zip(eqn.outvars, outputs, strict=True))
    return read(body.jaxpr.outvars)


def _call(
    eqn: JaxprEqn, inputs: list[Spans], position: Position, products: dict[Position, list[Spans]]
) -> list[Spans]:
    """After a loop or a branch, a value has only the spans that it has in every case."""
    kind, bodies = tracing.kind_of(eqn), tracing.bodies_of(eqn)

    def run(index: int, spans: list[Spans]) -> list[Spans]:
        return _follow(bodies[index], spans, (*position, index), products)

    def loop(index: int, consts: list[Spans], carry: list[Spans], xs: list[Spans]) -> list[Spans]:
        outputs = run(index, consts + carry + xs)
        common = [a & b for a, b in zip(carry, outputs, strict=False)]
        return carry + outputs[len(carry) :] if common == carry else loop(index, consts, common, xs)

    if kind == "scan":
        consts, carry, xs = tracing.split_scan(eqn, inputs)
        steps = Spans(span for x in xs for span in x if span.axis == 0)
        rows = [Spans(s._replace(axis=s.axis - 1) for s in x if s.axis) for x in xs]
        outputs = loop(0, consts, carry, rows)
        ys = [steps | {s._replace(axis=s.axis + 1) for s in y} for y in outputs[len(carry) :]]
        return outputs[: len(carry)] + ys
    if kind == "while":
        for_test, consts, carry = tracing.split_while(eqn, inputs)
        carry = loop(1, consts, carry, [])
        run(0, for_test + carry)
        return carry
    if kind == "cond":
        branches = (run(index, inputs[1:]) for index in range(len(bodies)))
        return [first.intersection(*others) for first, *others in zip(*branches, strict=True)]

    def unresized(spans: list[Spans], old: Iterable[object], new: Iterable[object]) -> list[Spans]:
        return [
            Spans(s for s in x if shape_of(a)[s.axis] == shape_of(b)[s.axis])
            for x, a, b in zip(spans, old, new, strict=True)
        ]

    inner = bodies[0].jaxpr  # shard_map changes the shapes on the way in and on the way out.
    outputs = run(0, unresized(inputs, eqn.invars, inner.invars))
    return unresized(outputs, inner.outvars, eqn.outvars)


def _result(eqn: JaxprEqn, operands: list[Spans], new: Axes) -> Spans:
    """Returns the spans of an output, of shape `new`, of an equation without a body."""
    if eqn.primitive.name in ("reshape", "squeeze"):
        is_transposed = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
        return Spans() if is_transposed else _reshaped(operands[0], shape_of(eqn.invars[0]), new)
    found = set()
    for side, spans in enumerate(operands):
        moved = _moved_axes(eqn, side, operands) if spans else {}
        for span in spans:
            if (
                span.axis in moved
                and shape_of(eqn.invars[side])[span.axis] == new[moved[span.axis]]
            ):
                found.add(span._replace(axis=moved[span.axis]))
    return Spans(found)


def _moved_axes(eqn: JaxprEqn, side: int, operands: list[Spans]) -> Mapping[int, int]:
    """Maps each axis of an operand that keeps its order to its axis of the result."""
    name, params = eqn.primitive.name, eqn.params
    axes = range(len(shape_of(eqn.invars[side])))

    def without(removed: Iterable[int], among: Iterable[int] = axes) -> list[int]:
        return sorted(set(among) - set(removed))

    def numbered(kept: Iterable[int], first: int = 0) -> dict[int, int]:
        return {axis: number for number, axis in enumerate(kept, first)}

    if name in _KEEP_ORDER or (name.startswith("scatter") and side == 0):
        return numbered(axes)
    if name == "transpose":
        return numbered(params["permutation"])
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name.startswith(("reduce_", "argm")) and "axes" in params:
        return numbered(without(params["axes"]))
    if name == "unstack":
        return numbered(without([params["axis"]]))
    if name == "stack":
        return {axis: axis + (axis >= params["axis"]) for axis in axes}
    if name == "rev":
        return {axis: axis for axis in without(params["dimensions"])}
    if name == "pad":
        return {axis: axis for axis in axes if not any(params["padding_config"][axis])}
    if name == tracing.CONVOLUTION and side == 0:
        numbers = params["dimension_numbers"]
        return {
            a: b
            for a, b in zip(numbers.lhs_spec, numbers.out_spec, strict=True)
            if a != numbers.lhs_spec[1]
        }
    if name == tracing.DOT:
        summed, batch = tracing.dimension_numbers(eqn)
        first = len(batch[0]) + side * len(tracing.free_shape(eqn, 0))
        return numbered(batch[side]) | numbered(without(summed[side] + batch[side]), first)
    if name == "gather":
        numbers, table = params["dimension_numbers"], shape_of(eqn.invars[0])
        if side == 0:
            kept = without(numbers.collapsed_slice_dims + numbers.operand_batching_dims)
            return dict(zip(kept, numbers.offset_dims, strict=True))
        # A lookup gives its result the order of the indices, unless it selects among the rows.
        if all(
            params["slice_sizes"][x.axis] == table[x.axis]
            or x.axis in numbers.operand_batching_dims
            for x in operands[0]
        ):
            return dict(
                enumerate(without(numbers.offset_dims, range(len(shape_of(eqn.outvars[0])))))
            )
    return {}


def _reshaped(spans: Spans, old: Axes, new: Axes) -> Spans:
    """Joins the spans that are adjacent in the flat value, and cuts them at the new axes."""
    joined: list[Span] = []
    for span in sorted(
        x._replace(axis=0, stride=x.stride * strides_of(old)[x.axis]) for x in spans
    ):
        last = joined[-1] if joined else span
        if (last.stride * last.size, last.mask_stride * last.size) == (
            span.stride,
            span.mask_stride,
        ):
            joined[-1] = last._replace(size=last.size * span.size)
        else:
            joined.append(span)
    return Spans(part for span in joined for part in _cut(span, new))


def _cut(flat: Span, shape: Axes) -> Spans:
    """Returns the parts of a span of the flat value that each lie evenly within one axis."""
    parts, end = set(), flat.stride * flat.size
    for axis, (stride, size) in enumerate(zip(strides_of(shape), shape, strict=True)):
        low, high = max(stride, flat.stride), min(stride * size, end)
        pairs = (low, stride), (low, flat.stride), (high, low), (end, high), (stride * size, high)
        if 0 < low < high and not any(a % b for a, b in pairs):
            parts.add(Span(axis, low // stride, high // low, flat.mask_stride * low // flat.stride))
    return Spans(parts)
