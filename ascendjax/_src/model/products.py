"""Finds a model's products, and each one's weight, by following its parameters through a jaxpr."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.model import equations
from ascendjax._src.model.equations import Body, Position, is_matrix, shape_of
from ascendjax._src.model.origins import Origin, Role, computed_from, join, result_of
from ascendjax._src.model.tracing import Traced

CONSTANT_PATH = "<constant>"  # The path of a product of an activation by a constant matrix.


class Reason(enum.StrEnum):
    """Why a product is no layer, so that no recipe can apply to it."""

    NO_WEIGHT = "no operand comes from params alone"
    CONSTANT = "an activation by a constant matrix"
    WEIGHT_BY_CONSTANT = "a weight by a constant"
    TWO_WEIGHTS = "both operands come from params alone"
    LOOKUP = "a lookup"
    OWN = "already computed by ascendjax"
    CONVOLUTION = "a convolution"
    NOT_FLOAT = "not a product of real floats"
    NO_SUM = "it sums nothing"


class Doubt(enum.Enum):
    """Why a product can be read in two ways. Each value says so, with the fix for each reading."""

    CLOSED_OVER_WEIGHT = (
        "It multiplies an activation by a constant matrix. If that is a weight that fn closes "
        "over, pass it in params. If it is a fixed transform, put {path!r}: None first in the "
        "rules."
    )
    CLOSED_OVER_INPUT = (
        "It multiplies an array of params by a constant, and the result meets no activation. If "
        "fn closes over its input or its weights, write fn(params, x) and pass both. Otherwise "
        "put {path!r}: None first in the rules."
    )
    CHANGED_MATRIX = (
        "An argument changes this matrix of params elementwise, so it may be a weight or an "
        "activation. Put {path!r} first in the rules: with a recipe if it is the weight, or with "
        "None if it is not."
    )
    QUANTIZED = (
        "fn has already quantized an operand. Put {path!r} first in the rules: with None to keep "
        "the product as it is, or with a recipe to quantize it again."
    )


class Product(NamedTuple):
    """A dot, a ragged dot or a convolution of a model.

    Attributes:
        eqn: its equation.
        paths: the leaves of params that its weight is made from, the largest matrix first.
        weight_is_left: whether the weight is the equation's first operand.
        layers: the scans that give it a new weight at each step, outermost first, with their
            lengths.
        reason: why it is left alone whatever the rules say, or None.
        barrier: the primitive around it, if that is one that cannot be rebuilt.
        in_custom_derivative: whether the model has its own derivative for it.
        is_differentiated: whether the model itself takes a derivative of it.
        doubt: why only a rule that names it can decide, or None.
        other_reading: where both operands are changed matrices, this with the other as the weight.
    """

    eqn: JaxprEqn
    paths: tuple[str, ...]
    weight_is_left: bool = False
    layers: tuple[tuple[Position, int], ...] = ()
    reason: Reason | None = None
    barrier: str | None = None
    in_custom_derivative: bool = False
    is_differentiated: bool = False
    doubt: Doubt | None = None
    other_reading: "Product | None" = None

    @property
    def path(self) -> str:
        """What the rules are matched against."""
        return self.paths[0] if self.paths else ""

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape of a value for each of the layers that share this equation."""
        return tuple(length for _, length in self.layers)


class _Scope(NamedTuple):
    """What encloses an equation."""

    position: Position = ()
    is_differentiated: bool = False
    in_custom_derivative: bool = False

    def at(self, index: int) -> "_Scope":
        return self._replace(position=(*self.position, index))


def find_products(traced: Traced) -> tuple[dict[Position, Product], set[str]]:
    """Every product of a model, in running order, and the paths that this call does not read."""
    origins = [Origin(Role.INPUT)] * len(traced.arrays)
    for index, array in enumerate(traced.arrays[: len(traced.paths)]):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        origins[index] = Origin() if is_key else Origin(Role.WEIGHT, frozenset({index}))
    finder = _Finder(traced)
    finder.follow(traced.body, origins, _Scope())
    for position, product in finder.found.items():
        if product.reason is Reason.WEIGHT_BY_CONSTANT and position not in finder.met:
            finder.found[position] = product._replace(doubt=Doubt.CLOSED_OVER_INPUT)
    return finder.found, {path for leaf, path in enumerate(traced.paths) if leaf not in finder.read}


class _Finder:
    """Runs a jaxpr on origins in place of values."""

    def __init__(self, traced: Traced) -> None:
        self.paths = traced.paths
        self.sizes = [math.prod(array.shape) for array in traced.arrays]
        self.matrices = frozenset(i for i, x in enumerate(traced.arrays) if is_matrix(x.shape))
        # A loop's body is visited until its origins settle, and the last visit's findings stay.
        self.found: dict[Position, Product] = {}
        self.read: set[int] = set()  # The leaves that some equation computes with.
        self.met: set[Position] = set()  # The transforms whose result meets an activation.

    def follow(self, body: Body, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        known = dict(zip(body.jaxpr.invars, inputs, strict=True))

        def read(atom: Var | Literal) -> Origin:
            return Origin() if isinstance(atom, Literal) else known.get(atom, Origin())

        for index, eqn in enumerate(body.jaxpr.eqns):
            is_differentiated = scope.is_differentiated or equations.is_differentiated(eqn)
            here = scope.at(index)._replace(is_differentiated=is_differentiated)
            outputs = self._equation(eqn, list(map(read, eqn.invars)), here)
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, body.jaxpr.outvars))

    def _equation(self, eqn: JaxprEqn, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        kind = equations.kind_of(eqn)
        if kind is None or equations.is_own_function(eqn):
            self.read.update(*(origin.leaves for origin in inputs))
            if any(origin.is_activation for origin in inputs):
                self.met.update(*(origin.transforms for origin in inputs))
            step = self._product if eqn.primitive.name in equations.PRODUCTS else self._closed_box
            return [step(eqn, inputs, scope)] * len(eqn.outvars)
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
            return list(map(join, zip(*branches, strict=True)))
        if kind == "custom":
            scope = scope._replace(in_custom_derivative=True)
        return self.follow(bodies[0], inputs, scope.at(0))

    def _scan(self, eqn: JaxprEqn, body: Body, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        consts, carry, xs = equations.split_scan(eqn, inputs)
        this = {(scope.position, eqn.params["length"])}
        carry, xs = ([x._replace(scans=x.scans | this) for x in part] for part in (carry, xs))
        outputs = _settle(lambda c: self.follow(body, consts + c + xs, scope.at(0)), carry)
        return [origin._replace(scans=origin.scans - this) for origin in outputs]

    def _product(self, eqn: JaxprEqn, inputs: list[Origin], scope: _Scope) -> Origin:
        operands = inputs[:2]
        reason = _reason(eqn, *operands)
        product = Product(
            eqn,
            (),
            reason=reason,
            in_custom_derivative=scope.in_custom_derivative,
            is_differentiated=scope.is_differentiated,
        )

        def with_weight(*sides: int) -> Product:
            weight = join(operands[side] for side in sides)
            paths, layers = self._paths_of(weight), tuple(sorted(weight.scans))
            return product._replace(paths=paths, weight_is_left=sides == (0,), layers=layers)

        weights = [side for side in (0, 1) if operands[side].is_weight]
        if reason is Reason.CONSTANT:
            product = product._replace(paths=(CONSTANT_PATH,), doubt=Doubt.CLOSED_OVER_WEIGHT)
        elif reason or weights:
            if not reason and join(operands).is_quantized:
                product = product._replace(doubt=Doubt.QUANTIZED)
            product = with_weight(*weights)
        else:
            product = product._replace(doubt=Doubt.CHANGED_MATRIX)
            first, *others = (with_weight(i) for i in (1, 0) if operands[i].is_changed_matrix)
            product = first._replace(other_reading=others[0] if others else None)
        self.found[scope.position] = product
        return self._product_result(product, inputs, scope)

    def _product_result(self, product: Product, inputs: list[Origin], scope: _Scope) -> Origin:
        eqn, result, roles = product.eqn, computed_from(inputs), {x.role for x in inputs[:2]}
        if product.reason is Reason.NO_SUM:
            return result_of(eqn, inputs, self.matrices)
        if product.reason is Reason.WEIGHT_BY_CONSTANT:
            return result._replace(transforms=result.transforms | {scope.position})
        if product.reason is Reason.LOOKUP:
            side = int(inputs[0].is_one_hot)
            if inputs[side].leaves and is_matrix(equations.free_shape(eqn, side)):
                return inputs[side]._replace(scans=result.scans)  # It picks from a stack.
        # The second of these keeps `w + s * a @ b` a changed matrix.
        if Role.CONSTANT in roles or roles == {Role.SCALED_MATRIX, Role.WEIGHT}:
            return result
        is_hidden = result.is_activation and any(origin.leaves for origin in inputs[:2])
        return computed_from(inputs, Role.HIDDEN) if is_hidden else result

    def _closed_box(self, eqn: JaxprEqn, inputs: list[Origin], scope: _Scope) -> Origin:
        """Any other equation. Products that it holds are put down to the weights that enter it."""
        inner, is_own = list(equations.products_inside(eqn)), equations.is_own_function(eqn)
        if not inner:  # A function of this library without a product quantizes or dequantizes.
            result = result_of(eqn, inputs, self.matrices)
            return result._replace(is_quantized=True) if is_own else result
        paths = self._paths_of(join(origin for origin in inputs if origin.is_weight))
        if is_own:
            # Of the routes that a layer holds, the last is its plain (m, k) @ (k, n).
            self.found[scope.position] = Product(inner[-1], paths, reason=Reason.OWN)
            return computed_from(inputs, Role.HIDDEN)
        result = computed_from(inputs)
        paths = paths or self._paths_of(result)
        product = Product(inner[0], paths, barrier=eqn.primitive.name)
        shapes = [shape_of(v) for x, v in zip(inputs, eqn.invars, strict=True) if x == Origin()]
        if not paths and result.is_activation and any(map(is_matrix, shapes)):
            doubt = Doubt.CLOSED_OVER_WEIGHT
            product = product._replace(paths=(CONSTANT_PATH,), reason=Reason.CONSTANT, doubt=doubt)
        elif not paths:
            product = product._replace(reason=Reason.NO_WEIGHT)
        self.found[scope.position] = product
        return computed_from(inputs, Role.HIDDEN) if result.is_activation else result

    def _paths_of(self, origin: Origin) -> tuple[str, ...]:
        def order(leaf: int) -> tuple[bool, int, int]:
            return leaf not in self.matrices, -self.sizes[leaf], leaf

        return tuple(self.paths[leaf] for leaf in sorted(origin.leaves, key=order))


def _settle(step: Callable[[list[Origin]], list[Origin]], carry: list[Origin]) -> list[Origin]:
    """A loop's carry after any number of steps, followed by the other outputs of its body."""
    while True:
        outputs = step(carry)
        joined = list(map(join, zip(carry, outputs, strict=False)))
        if joined == carry:
            return carry + outputs[len(carry) :]
        carry = joined


def _reason(eqn: JaxprEqn, left: Origin, right: Origin) -> Reason | None:
    """Why a product is no layer. It is None for one that may be a layer, too."""
    if eqn.primitive.name == equations.CONVOLUTION:
        return Reason.CONVOLUTION
    m, k, n = equations.matrix_sizes(eqn)
    if k <= 1 or 0 in (m, n):
        return Reason.NO_SUM
    if left.is_one_hot or right.is_one_hot:
        return Reason.LOOKUP
    if left.is_weight and right.is_weight:
        return Reason.TWO_WEIGHTS
    dtypes = [atom.aval.dtype for atom in (*eqn.invars[:2], *eqn.outvars)]  # type: ignore[attr-defined]
    is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    if is_complex or dtypes[-1].name not in FLOAT_DTYPES:
        return Reason.NOT_FLOAT
    for side, (this, other) in enumerate([(left, right), (right, left)]):
        if this.role is Role.CONSTANT:
            if other.is_weight:
                return Reason.WEIGHT_BY_CONSTANT
            is_constant_matrix = other.is_activation and equations.free_shape(eqn, side)
            return Reason.CONSTANT if is_constant_matrix else Reason.NO_WEIGHT
    return None if left.leaves or right.leaves else Reason.NO_WEIGHT
