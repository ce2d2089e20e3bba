"""Finds a model's products, and each one's weight, by following its parameters through a jaxpr."""

import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.model import equations
from ascendjax._src.model.equations import Body, Position, shape_of
from ascendjax._src.model.tracing import Traced


class Reason(enum.StrEnum):
    """Why no recipe can apply to a product."""

    NO_WEIGHT = "no operand comes from params alone"
    CONSTANT = "an operand is a constant; pass it in params if it is a weight"
    TWO_WEIGHTS = "both operands come from params alone"
    OWN = "already computed by ascendjax"
    BACKWARD = "part of a backward pass"
    CONVOLUTION = "a convolution"
    NOT_FLOAT = "not a product of real floats"
    NO_SUM = "it sums nothing"


class Product(NamedTuple):
    """A dot, a ragged dot or a convolution of a model.

    Attributes:
        eqn: its equation.
        paths: the leaves of params that its weight is made from, the largest first.
        weight_is_left: whether the weight is the equation's first operand.
        layers: the scans that give it a new weight at each step, outermost first, with their
            lengths.
        reason: why it is left alone whatever the rules say, or None.
        barrier: the primitive around it, if that is one that cannot be rebuilt.
        in_custom_derivative: whether the model has its own derivative for it.
    """

    eqn: JaxprEqn
    paths: tuple[str, ...]
    weight_is_left: bool = False
    layers: tuple[tuple[Position, int], ...] = ()
    reason: Reason | None = None
    barrier: str | None = None
    in_custom_derivative: bool = False

    @property
    def path(self) -> str:
        """What the rules are matched against."""
        return self.paths[0] if self.paths else ""

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape of a value for each of the layers that share this equation."""
        return tuple(length for _, length in self.layers)


class _Origin(NamedTuple):
    """What a value depends on. With no leaves and no input, it is a constant.

    Attributes:
        leaves: indices of arrays of params.
        is_input: whether it depends on the model's other arguments.
        scans: those in which it changes from step to step, with their lengths.
    """

    leaves: frozenset[int] = frozenset()
    is_input: bool = False
    scans: frozenset[tuple[Position, int]] = frozenset()

    @property
    def is_weight(self) -> bool:
        return bool(self.leaves) and not self.is_input


_CONSTANT, _INPUT = _Origin(), _Origin(is_input=True)


def _join(origins: Iterable[_Origin]) -> _Origin:
    def both(a: _Origin, b: _Origin) -> _Origin:
        scans = a.scans | b.scans
        if a.is_input or b.is_input:
            return _INPUT._replace(scans=scans)
        return _Origin(a.leaves | b.leaves, False, scans)

    return functools.reduce(both, origins, _CONSTANT)


class _Scope(NamedTuple):
    """What encloses an equation."""

    position: Position = ()
    backward: bool = False
    in_custom_derivative: bool = False

    def at(self, index: int) -> "_Scope":
        return self._replace(position=(*self.position, index))


def find_products(traced: Traced) -> dict[Position, Product]:
    """Every product of a model, in the order in which it runs."""
    origins = [_INPUT] * len(traced.arrays)
    for index, array in enumerate(traced.arrays[: len(traced.paths)]):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        origins[index] = _CONSTANT if is_key else _Origin(frozenset({index}))
    finder = _Finder(traced)
    finder.follow(traced.body, origins, _Scope())
    return finder.found


class _Finder:
    """Runs a jaxpr on origins in place of values."""

    def __init__(self, traced: Traced) -> None:
        self.paths = traced.paths
        self.sizes = [math.prod(array.shape) for array in traced.arrays]
        # A loop's body is visited until its origins settle, and the last visit's findings stay.
        self.found: dict[Position, Product] = {}

    def follow(self, body: Body, inputs: list[_Origin], scope: _Scope) -> list[_Origin]:
        known = dict(zip(body.jaxpr.invars, inputs, strict=True))

        def read(atom: Var | Literal) -> _Origin:
            return _CONSTANT if isinstance(atom, Literal) else known.get(atom, _CONSTANT)

        for index, eqn in enumerate(body.jaxpr.eqns):
            here = scope.at(index)._replace(backward=scope.backward or equations.is_backward(eqn))
            outputs = self._equation(eqn, list(map(read, eqn.invars)), here)
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, body.jaxpr.outvars))

    def _equation(self, eqn: JaxprEqn, inputs: list[_Origin], scope: _Scope) -> list[_Origin]:
        if eqn.primitive.name in equations.PRODUCTS:
            return [self._product(eqn, inputs, scope)]
        if _picks_whole_matrices(eqn) and inputs[0].is_weight:
            return [inputs[0]._replace(scans=_join(inputs).scans)]
        kind = equations.kind_of(eqn)
        if kind is None or equations.is_own_function(eqn):
            return [self._closed_box(eqn, inputs, scope)] * len(eqn.outvars)
        bodies = equations.bodies_of(eqn)
        if kind == "scan":
            return self._scan(eqn, bodies[0], inputs, scope)
        if kind == "while":
            for_test, consts, carry = equations.split_while(eqn, inputs)
            carry = _settle(lambda c: self.follow(bodies[1], consts + c, scope.at(1)), carry)
            self.follow(bodies[0], for_test + carry, scope.at(0))
            return carry
        if kind == "cond":
            branches = [self.follow(b, inputs[1:], scope.at(i)) for i, b in enumerate(bodies)]
            return list(map(_join, zip(*branches, strict=True)))
        if kind == "custom":
            scope = scope._replace(in_custom_derivative=True)
        return self.follow(bodies[0], inputs, scope.at(0))

    def _scan(
        self, eqn: JaxprEqn, body: Body, inputs: list[_Origin], scope: _Scope
    ) -> list[_Origin]:
        consts, carry, xs = equations.split_scan(eqn, inputs)
        stepping = _Origin(scans=frozenset({(scope.position, eqn.params["length"])}))
        carry, xs = ([_join((origin, stepping)) for origin in part] for part in (carry, xs))
        outputs = _settle(lambda c: self.follow(body, consts + c + xs, scope.at(0)), carry)
        return [origin._replace(scans=origin.scans - stepping.scans) for origin in outputs]

    def _product(self, eqn: JaxprEqn, inputs: list[_Origin], scope: _Scope) -> _Origin:
        left, right = inputs[:2]
        weight = _join(origin for origin in (left, right) if origin.is_weight)
        reason = Reason.BACKWARD if scope.backward else _reason(eqn, left, right)
        self.found[scope.position] = Product(
            eqn,
            self._paths_of(weight),
            weight_is_left=left.is_weight and not right.is_weight,
            layers=tuple(sorted(weight.scans)),
            reason=reason,
            in_custom_derivative=scope.in_custom_derivative,
        )
        # A layer's output is an activation, even if the model closes over the layer's input.
        is_layer = reason in (None, Reason.CONVOLUTION) and left.is_weight != right.is_weight
        return _INPUT if is_layer else _join(inputs)

    def _closed_box(self, eqn: JaxprEqn, inputs: list[_Origin], scope: _Scope) -> _Origin:
        """Any other equation. Products that it holds are put down to the weights that enter it."""
        inner = list(equations.products_inside(eqn))
        if not inner:
            return _join(inputs)
        paths = self._paths_of(_join(origin for origin in inputs if origin.is_weight))
        if equations.is_own_function(eqn):
            # Of the routes that a layer holds, the last is its plain (m, k) @ (k, n).
            self.found[scope.position] = Product(inner[-1], paths, reason=Reason.OWN)
            return _INPUT
        reason = Reason.BACKWARD if scope.backward else None if paths else Reason.NO_WEIGHT
        product = Product(inner[0], paths, reason=reason, barrier=eqn.primitive.name)
        self.found[scope.position] = product
        return _join(inputs)

    def _paths_of(self, origin: _Origin) -> tuple[str, ...]:
        largest_first = sorted(origin.leaves, key=lambda leaf: (-self.sizes[leaf], leaf))
        return tuple(self.paths[leaf] for leaf in largest_first)


def _settle(step: Callable[[list[_Origin]], list[_Origin]], carry: list[_Origin]) -> list[_Origin]:
    """A loop's carry after any number of steps, followed by the other outputs of its body."""
    while True:
        outputs = step(carry)
        joined = list(map(_join, zip(carry, outputs, strict=False)))
        if joined == carry:
            return carry + outputs[len(carry) :]
        carry = joined


def _reason(eqn: JaxprEqn, left: _Origin, right: _Origin) -> Reason | None:
    if eqn.primitive.name == equations.CONVOLUTION:
        return Reason.CONVOLUTION
    if not equations.dimension_numbers(eqn)[0][0] or 0 in equations.matrix_sizes(eqn):
        return Reason.NO_SUM
    if not (left.is_weight or right.is_weight):
        return Reason.NO_WEIGHT if left.is_input and right.is_input else Reason.CONSTANT
    if left.is_weight and right.is_weight:
        return Reason.TWO_WEIGHTS
    dtypes = [atom.aval.dtype for atom in (*eqn.invars[:2], *eqn.outvars)]  # type: ignore[attr-defined]
    is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    if is_complex or dtypes[-1].name not in FLOAT_DTYPES:
        return Reason.NOT_FLOAT
    return None


def _picks_whole_matrices(eqn: JaxprEqn) -> bool:
    """Whether this is `stack[i]`, as when a router picks an expert. An embedding picks rows."""
    if eqn.primitive.name not in ("gather", "dynamic_slice"):
        return False
    axes = list(zip(eqn.params["slice_sizes"], shape_of(eqn.invars[0]), strict=True))
    whole = sum(taken == size > 1 for taken, size in axes)
    return whole >= 2 and all(taken in (1, size) for taken, size in axes)
