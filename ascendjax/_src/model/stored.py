"""Runs the equations of a model that use a stored weight.

The model is traced with floats in place of each QuantizedLinear, and runs with an index there, as
`layers/stored_dot.py` describes. `read_stored_use` checks a product, and `overrides` gives the
equations that must run differently: those that move an index, and those that add a fused bias.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ascendjax._src import exact
from ascendjax._src.errors import AscendError
from ascendjax._src.layers.dot_general import Axes
from ascendjax._src.layers.product import Key, Layer
from ascendjax._src.layers.quantized_linear import QuantizedLinear, weight_axes
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.layers.stored_dot import StoredDot, stored_dot, stored_ragged_dot, whole_index
from ascendjax._src.model import tracing
from ascendjax._src.model.rewrite import Overrides, Values, bind
from ascendjax._src.model.tracing import Position, TracedModel, shape_of
from ascendjax._src.model.views import ANY_MATRIX, UNMOVED, View, WeightUses, k_axes, whole_axes

# The equations from a product to the addition of a parameter, which is the last of them.
BiasAddition = Sequence[tuple[Position, JaxprEqn]]


class StoredUse(NamedTuple):
    """How a product uses a stored weight.

    Attributes:
        leaf: the weight's index among the arrays of params.
        recipe: its recipe.
        dot: the product's axes.
        index_shape: the shape of the operand that stands for the weight.
        bias_addition: the equations that add the layer's bias. It is empty if none is fused.
    """

    leaf: int
    recipe: Recipe
    dot: StoredDot
    index_shape: Axes
    bias_addition: BiasAddition


class _WithBias(NamedTuple):
    """A product with and without its layer's bias, on its way to the model's own addition."""

    y: jax.Array
    bias: jax.Array
    without_bias: jax.Array


def read_stored_use(
    eqn: JaxprEqn, side: int, view: View, layer: QuantizedLinear, bias_addition: BiasAddition
) -> StoredUse:
    """Describes a product whose operand `side` is a view of `layer`, or refuses it."""
    summed, batch = tracing.dimension_numbers(eqn)
    shape, x_shape = shape_of(eqn.invars[side]), shape_of(eqn.invars[1 - side])
    k = k_axes(view, shape, layer)
    assert k is not None
    unit_k = tuple(axis for axis in summed[side] if shape[axis] == 1)
    if set(k + unit_k) != set(summed[side]):
        raise AscendError(
            f"Its stored weight {layer.shape} has k on axes {weight_axes(layer)[1]}, but fn sums "
            "over others. Transpose the weight in fn, or quantize it along the summed axis."
        )
    free = tuple(axis for axis in range(len(shape)) if axis not in summed[side] + batch[side])
    x_rows = tuple(i for i in range(len(x_shape)) if i not in summed[1 - side] + batch[1 - side])
    stack, columns = _stack_and_columns(eqn, view, free, layer)
    # The axes of x are numbered after those of the weight, to put both in one list.
    x_labels = tuple(len(shape) + axis for axis in x_rows)
    computed = batch[side] + stack + x_labels + columns
    wanted = batch[side] + (x_labels + free if side else free + x_labels)
    partner = dict(zip(summed[side], summed[1 - side], strict=True))

    def are_whole(axes: Axes, in_leaf: Axes) -> bool:
        longer = tuple(axis for axis in axes if shape[axis] > 1)
        return whole_axes(view, shape, layer.shape, in_leaf) == longer

    dot = StoredDot(
        x_batch=batch[1 - side],
        x_rows=x_rows,
        x_k=tuple(partner[axis] for axis in k + unit_k),
        batch=batch[side],
        stack=stack,
        columns=columns,
        order=tuple(map(computed.index, wanted)),
        has_all_columns=are_whole(columns, weight_axes(layer)[2]),
        has_all_matrices=are_whole(stack, weight_axes(layer)[0]),
        may_be_missing=bool(view.gathered),
    )
    addition = () if layer.bias is None else bias_addition
    return StoredUse(view.leaf, layer.recipe, dot, _index_shape(view, shape, layer), addition)


def multiply_stored(
    eqn: JaxprEqn,
    use: StoredUse,
    options: Layer,
    operands: Sequence[jax.Array],
    layer: QuantizedLinear,
    key: Key,
) -> Any:
    """Computes a product on its stored codes. `operands` has x first, and then the index."""
    result: Any = eqn.outvars[0].aval
    splits = tuple((x,) if isinstance(x, str) else x or () for x in result.sharding.spec)
    static = options, use.dot, result.dtype, splits
    x, index, *sizes = operands
    if sizes:
        return stored_ragged_dot(x, index, sizes[0], layer, key, *static)
    y, bias = stored_dot(x, index, layer, key, *static, bool(use.bias_addition))
    if bias is None:
        return y
    return _WithBias(y, bias, stored_dot(x, index, layer, key, *static, False)[0])


def model_inputs(traced: TracedModel) -> Values:
    """Returns the arrays to run the model on, with an index for each stored weight."""
    layers = traced.layers
    return [whole_index(layers[i]) if i in layers else x for i, x in enumerate(traced.arrays)]


def overrides(traced: TracedModel, uses: WeightUses, products: Iterable[StoredUse]) -> Overrides:
    """Returns the equations, other than products, that stored weights change."""
    equations = {}
    for position, (eqn, view) in uses.moves.items():
        shape = _index_shape(view, shape_of(eqn.outvars[0]), traced.layers[view.leaf])
        equations[position] = functools.partial(_move_index, eqn, shape)
    for use in products:
        for position, eqn in use.bias_addition:
            step = _add_bias if eqn.primitive.name == "add" else _move_with_bias
            equations[position] = functools.partial(step, eqn)
    return Overrides(equations, uses.calls)


def _stack_and_columns(
    eqn: JaxprEqn, view: View, free: Axes, layer: QuantizedLinear
) -> tuple[Axes, Axes]:
    """Divides the weight's free axes into those along which the matrix changes, and the others."""
    in_stack, _, in_n = weight_axes(layer)
    stack = tuple(i for i in free if set(view.axes[i].sources) & {*in_stack, ANY_MATRIX})
    if eqn.primitive.name == tracing.RAGGED_DOT:
        experts = tuple(eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions)
        stack = tuple(dict.fromkeys(experts + stack))
        are_separate = stack == experts
    else:
        are_separate = True
    if not are_separate or any(set(view.axes[i].sources) & set(in_n) for i in stack):
        raise AscendError(
            f"Its stored weight {layer.shape} has a stack on axes {in_stack} and n on {in_n}, and "
            "fn mixes the two. Keep one axis for the layers or experts, and another for n."
        )
    return stack, tuple(axis for axis in free if axis not in stack)


def _index_shape(view: View, shape: Axes, layer: QuantizedLinear) -> Axes:
    k = k_axes(view, shape, layer) or ()
    return tuple(1 if axis in k else size for axis, size in enumerate(shape))


def _move_index(eqn: JaxprEqn, shape: Axes, operands: Values) -> Values:
    """Does to an index what `eqn` does to the weight. `shape` is that of the new index."""
    name, params, index = eqn.primitive.name, dict(eqn.params), operands[0]
    if name in UNMOVED:
        return [index]
    if name == "reshape":
        return [index.reshape(shape)]
    if name == "broadcast_in_dim":
        return [jax.lax.broadcast_in_dim(index, shape, params["broadcast_dimensions"])]
    for sizes in ("limit_indices", "slice_sizes"):
        if sizes in params:
            params[sizes] = tuple(map(min, params[sizes], index.shape))
    if name == "gather":
        params["fill_value"] = -1
    return bind(eqn.replace(params=params), operands)


def _move_with_bias(eqn: JaxprEqn, operands: Values) -> Values:
    return [_WithBias(*(bind(eqn, [array])[0] for array in operands[0]))]


def _add_bias(eqn: JaxprEqn, operands: Values) -> Values:
    """Gives the fused result where the model adds the layer's own bias, and else the plain sum.

    Subtracting the layer's bias from the fused result would not undo its rounding.
    """
    (y, fused, plain), bias = operands if isinstance(operands[0], _WithBias) else operands[::-1]
    total = bind(eqn, [plain, bias])[0]
    if total.dtype != jnp.float64:
        y, fused, bias = map(exact.widen, (y, fused, jnp.asarray(bias)))
    excess = fused - bias  # Where it is zero, it still carries the gradient of the model's bias.
    return [jnp.where(excess == 0, (y - excess).astype(total.dtype), total)]
