"""Classifies each value of a model as a constant, a weight or an activation.

An `Origin` says what a value depends on. `result_of` computes the origin of an equation's outputs
from those of its inputs, and `products.py` applies it to a whole jaxpr.
"""

import enum
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ascendjax._src.model import tracing
from ascendjax._src.model.tracing import Position, is_matrix, shape_of

_SUMS = frozenset({"add", "add_any", "sub"})
_ARITHMETIC = _SUMS | {"mul", "div", "rem", "pow", "max", "min", "clamp", "select_n"}
ELEMENTWISE = _ARITHMETIC | {"and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge"}
# These move, repeat or cast the elements of their first operand.
_DATA_MOVEMENT = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "pad"}
    | {"dynamic_slice", "gather", "convert_element_type", "stop_gradient", "copy", "name"}
    | {"device_put", "sharding_constraint", "reshard", "pvary", "all_gather"}
)


class Role(enum.IntEnum):
    """What a value depends on. A value that could have two roles gets the greater one."""

    CONSTANT = enum.auto()
    WEIGHT = enum.auto()  # Depends on params, and on no other argument.
    INPUT = enum.auto()  # Depends on another argument, and has passed no layer or lookup.
    # These two are matrices of params that an argument changes elementwise. The user may mean
    # them as weights or as activations.
    SCALED_MATRIX = enum.auto()  # The argument is a scalar.
    CHANGED_MATRIX = enum.auto()  # The argument is an array.
    HIDDEN = enum.auto()  # Depends on the result of a layer or a lookup.


class Origin(NamedTuple):
    """Where a value comes from.

    Attributes:
        role: its role. INPUT and all greater roles are activations.
        leaves: the indices of the arrays of params that a weight or a changed matrix is made from.
        scans: the position and length of each scan in which it changes from step to step.
        is_one_hot: whether it is the result of `==`.
        is_quantized: whether fn has quantized it.
        transforms: for a weight, the weight-by-constant products that it is computed from.
    """

    role: Role = Role.CONSTANT
    leaves: frozenset[int] = frozenset()
    scans: frozenset[tuple[Position, int]] = frozenset()
    is_one_hot: bool = False
    is_quantized: bool = False
    transforms: frozenset[Position] = frozenset()

    @property
    def is_weight(self) -> bool:
        """Whether it depends on params, and on nothing else but constants."""
        return self.role is Role.WEIGHT

    @property
    def is_activation(self) -> bool:
        """Whether it depends on one of fn's other arguments."""
        return self.role >= Role.INPUT

    @property
    def is_changed_matrix(self) -> bool:
        """Whether it is an activation, such as `w * mask`, that may be meant as a weight."""
        return self.role in (Role.SCALED_MATRIX, Role.CHANGED_MATRIX)


def join(origins: Iterable[Origin], role: Role | None = None) -> Origin:
    """Returns the origin of a value that combines these values, or may be any one of them."""
    origins = list(origins)
    role = role or max((origin.role for origin in origins), default=Role.CONSTANT)
    has_leaves = role not in (Role.INPUT, Role.HIDDEN)
    return Origin(
        role,
        frozenset().union(*(origin.leaves for origin in origins if has_leaves)),
        frozenset().union(*(origin.scans for origin in origins)),
        bool(origins) and all(origin.is_one_hot for origin in origins),
        any(origin.is_quantized for origin in origins),
        frozenset().union(*(origin.transforms for origin in origins if role is Role.WEIGHT)),
    )


def computed_from(origins: Iterable[Origin], role: Role | None = None) -> Origin:
    """Like `join`, for newly computed values, which are neither one-hot nor quantized."""
    return join(origins, role)._replace(is_one_hot=False, is_quantized=False)


def result_of(eqn: JaxprEqn, inputs: list[Origin], matrix_leaves: frozenset[int]) -> Origin:
    """Returns the origin of an equation's outputs.

    The equation has no body to follow, and is not a product with k > 1. `matrix_leaves` holds the
    indices of the arrays of params that are matrices.
    """
    name = eqn.primitive.name
    if name in ELEMENTWISE or name == tracing.DOT:
        result = _elementwise_result(eqn, inputs, matrix_leaves)
    elif _selects_matrices(eqn) and inputs[0].leaves:
        result = inputs[0]._replace(scans=join(inputs).scans)
    else:
        # An embedding is a hidden state. So is a softmax, even if its input has a learned bias.
        is_lookup = any(x.leaves for x in inputs) and any(x.role is Role.INPUT for x in inputs)
        is_softmax = name == "exp" and inputs[0].is_changed_matrix
        result = join(inputs, Role.HIDDEN if is_lookup or is_softmax else None)
    if name in _DATA_MOVEMENT:
        is_one_hot, is_quantized = inputs[0].is_one_hot, inputs[0].is_quantized
    elif name == "select_n":  # As in where(a == b, 1.0, 0.0).
        is_one_hot = inputs[0].is_one_hot and all(x.role is Role.CONSTANT for x in inputs[1:])
        is_quantized = any(x.is_quantized for x in inputs[1:])
    else:
        is_one_hot = name == "eq" or (name == "concatenate" and join(inputs).is_one_hot)
        is_quantized = name in (*_ARITHMETIC, "concatenate") and join(inputs).is_quantized
    is_quantized |= _is_quantizing_cast(eqn) or (name == "round" and not result.is_activation)
    return result._replace(is_one_hot=is_one_hot, is_quantized=is_quantized)


def _elementwise_result(
    eqn: JaxprEqn, inputs: list[Origin], matrix_leaves: frozenset[int]
) -> Origin:
    """Returns the origin of the result of an elementwise operation.

    A matrix of params that is combined with an activation is either a changed matrix or a bias.
    """
    operands = list(zip(inputs, map(shape_of, eqn.invars), strict=True))
    matrices = [
        (x, shape) for x, shape in operands if x.leaves & matrix_leaves and is_matrix(shape)
    ]
    others = [(x, math.prod(shape)) for x, shape in operands if x.is_activation and not x.leaves]
    if not (matrices and others):
        return join(inputs)
    size = max(math.prod(shape) for _, shape in matrices)
    hidden = max((count for x, count in others if x.role is Role.HIDDEN), default=0)
    if hidden > size or (hidden == size and eqn.primitive.name in _SUMS):
        return join(inputs)  # The matrix is a bias or a gain on a layer's result.
    role = Role.SCALED_MATRIX if all(count == 1 for _, count in others) else Role.CHANGED_MATRIX
    return join((x for x, _ in matrices), max(role, *(x.role for x, _ in matrices)))


def _selects_matrices(eqn: JaxprEqn) -> bool:
    """Whether this is `stack[i]`, as when a router selects an expert.

    An embedding lookup selects rows and not matrices, so it does not count.
    """
    if eqn.primitive.name not in ("gather", "dynamic_slice"):
        return False
    slice_sizes, stack = tuple(eqn.params["slice_sizes"]), shape_of(eqn.invars[0])
    selects_one = any(part == 1 < size for part, size in zip(slice_sizes, stack, strict=True))
    return is_matrix(slice_sizes) and (selects_one or slice_sizes == stack)


def _is_quantizing_cast(eqn: JaxprEqn) -> bool:
    """Whether this casts floats to at most 8 bits, except to bool or to uint8 (for pixels)."""
    if eqn.primitive.name != "convert_element_type":
        return False
    old: Any = eqn.invars[0].aval
    new = jnp.dtype(eqn.params["new_dtype"])
    is_narrow = new.itemsize == 1 and new.name not in ("bool", "uint8")
    return is_narrow and jax.dtypes.issubdtype(old.dtype, jnp.floating)
