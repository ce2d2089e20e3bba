"""Finds the products of a model, and decides which rule applies to each.

The types come first. `read_rules`, `decide` and `check_decisions` are the entry points, followed by
the helpers that match patterns to paths. `_find_products`, at the end, follows the parameters
through the jaxpr to find each product's weight.
"""

import dataclasses
import difflib
import enum
import fnmatch
import math
import typing
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from ascendjax._src.errors import AscendError, check_choice, static_int
from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.layers.product import MAX_RANKS
from ascendjax._src.layers.quantized_linear import QuantizedLinear
from ascendjax._src.layers.recipe import Recipe, as_recipe
from ascendjax._src.model import tracing
from ascendjax._src.model.origins import Origin, Role, computed_from, join, result_of
from ascendjax._src.model.stored import BiasAddition, StoredUse, read_stored_use
from ascendjax._src.model.tracing import Body, Position, TracedModel, is_matrix, shape_of
from ascendjax._src.model.views import View, WeightUses

_CONSTANT_PATH = "<constant>"  # The path of a product of an activation by a constant matrix.
_CATCH_ALL = "*"
_DIFFERENTIATED = (
    "fn itself takes a derivative of it, with grad, vjp or jvp, which would not be the layer's "
    "derivative. Quantize the forward function, and differentiate the result."
)

RowParallelOperator = typing.Literal["matmul_reduce_scatter", "matmul_all_reduce", "matmul"]


@dataclasses.dataclass(frozen=True)
class RowParallel:
    """A rule's recipe for a product whose k is shared by several cards.

    The numbers are those of `row_parallel_linear` on that many devices: each rank quantizes its
    own shard of k, and the partials are rounded and summed as the target does it. The model is not
    resharded, and any number of devices will do.

    Attributes:
        recipe: a Recipe, or a preset's name. None takes the weight as it is: a QuantizedLinear
            with its own recipe, or floats unquantized.
        ranks: from 1 to 64. They must divide k.
        operator: "matmul_reduce_scatter", for which zero rows are added until the ranks can share
            m; "matmul_all_reduce"; or "matmul", the one-card operator followed by an AllReduce,
            which is assumed to add in float32, in ascending order.

    Examples:
        >>> x, w = jnp.array([[127.0, 0.4]]), jnp.ones((2, 1))
        >>> int8_x = aj.Recipe(aj.Quantizer("int8", "tensor"), None)
        >>> on_two_cards = aj.quantize_model(lambda w, x: x @ w, aj.RowParallel(int8_x, ranks=2))
        >>> round(on_two_cards(w, x).item(), 1)  # The second card has a scale of its own.
        127.4
    """

    recipe: Recipe | str | None
    ranks: int
    operator: RowParallelOperator = "matmul_reduce_scatter"

    def __post_init__(self) -> None:
        recipe_of(self)
        check_choice("operator", self.operator, get_args(RowParallelOperator))
        object.__setattr__(self, "ranks", static_int("ranks", self.ranks, 1, MAX_RANKS))


Rule = Recipe | str | RowParallel
Rules = Mapping[str, Rule | None] | Rule
RuleTable = dict[str, Rule | None]


class SkipReason(enum.StrEnum):
    """Why a product is not a layer, so that no recipe can apply to it."""

    NO_WEIGHT = "no operand comes from params alone"
    CONSTANT = "an activation by a constant matrix"
    WEIGHT_BY_CONSTANT = "a weight by a constant"
    TWO_WEIGHTS = "both operands come from params alone"
    LOOKUP = "a lookup"
    LIBRARY_CALL = "already computed by ascendjax"
    CONVOLUTION = "a convolution"
    NOT_FLOAT = "not a product of real floats"
    NO_SUM = "it sums nothing"


class Ambiguity(enum.Enum):
    """Why a product has two possible meanings. Each value is a message with a fix for both."""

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
        paths: the paths of the leaves that its weight is computed from, largest matrix first.
        weight_is_left: whether the weight is the equation's first operand.
        layers: the scans that give it a new weight at each step, outermost first, with their
            lengths.
        reason: why no recipe can apply to it, or None.
        opaque_primitive: the name of an enclosing primitive that cannot be rebuilt, or None.
        in_custom_derivative: whether the model has its own derivative for it.
        is_differentiated: whether the model itself takes a derivative of it.
        ambiguity: why it needs a rule that names its path, or None.
        alternative: if both operands are changed matrices, the same product with the other
            operand as its weight.
        bias_addition: if its only use is the addition of a parameter, the equations up to that.
        stored: how it uses its weight, if that is a QuantizedLinear.
    """

    eqn: JaxprEqn
    paths: tuple[str, ...]
    weight_is_left: bool = False
    layers: tuple[tuple[Position, int], ...] = ()
    reason: SkipReason | None = None
    opaque_primitive: str | None = None
    in_custom_derivative: bool = False
    is_differentiated: bool = False
    ambiguity: Ambiguity | None = None
    alternative: "Product | None" = None
    bias_addition: BiasAddition = ()
    stored: StoredUse | None = None

    @property
    def path(self) -> str:
        """The path that the rules are matched against."""
        return self.paths[0] if self.paths else ""

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape of an array with one value for each layer that shares this equation."""
        return tuple(length for _, length in self.layers)


class Decision(NamedTuple):
    """What the rules do with a product.

    Attributes:
        product: the product. If either operand could be its weight, the rules have chosen one.
        pattern: the first pattern that matches its path, or None.
        rule: the rule to compute it with. None leaves it unchanged, or runs it as it is stored.
        refusal: why the model cannot run under these rules, or None.
    """

    product: Product
    pattern: str | None
    rule: Rule | None
    refusal: str | None = None


def read_rules(rules: Rules | None) -> RuleTable:
    """Checks the user's rules, and returns them as a dict. One recipe applies to all paths."""
    if rules is None:
        return {}
    if not isinstance(rules, Mapping | Rule) or rules == {}:
        raise AscendError(
            f'rules is {rules!r}; pass a recipe, or a dict such as {{"*head*": None, "*": "int8"}}.'
            " To run only the QuantizedLinear leaves of params, pass None."
        )
    table: RuleTable = dict(rules) if isinstance(rules, Mapping) else {_CATCH_ALL: rules}
    for pattern, rule in table.items():
        if not isinstance(pattern, str):
            raise AscendError(f'rules has the key {pattern!r}; use a pattern such as "*mlp*".')
        try:
            recipe_of(rule)
        except AscendError as error:
            raise AscendError(f"In the rule for {pattern!r}: {error}") from None
    return table


def recipe_of(rule: Rule | None) -> Recipe | None:
    """Returns the Recipe that a rule states, if any."""
    recipe = rule.recipe if isinstance(rule, RowParallel) else rule
    return None if recipe is None else as_recipe(recipe)


def decide(
    rules: RuleTable, traced: TracedModel, uses: WeightUses
) -> tuple[dict[Position, Decision], set[str]]:
    """Returns a decision for each product, and the unused patterns.

    A pattern is unused if it applies to a leaf of params that this call does not read. `uses` are
    those of the stored weights.
    """
    if not (rules or traced.layers):
        raise AscendError(
            "rules is None, and params holds no QuantizedLinear, so nothing would be quantized; "
            'pass a recipe, or a dict such as {"*head*": None, "*": "int8"}.'
        )
    products, unread = _find_products(traced)
    paths = dict.fromkeys([*traced.paths, _CONSTANT_PATH])
    matches = {pattern: _matching_paths(pattern, paths) for pattern in rules}
    pattern_of_path = {path: pattern for pattern in reversed(rules) for path in matches[pattern]}
    decisions = {
        at: _decide_product(rules, pattern_of_path, product) for at, product in products.items()
    }
    for at, (side, view) in uses.products.items():
        path = traced.paths[view.leaf]
        layer, pattern = traced.layers[view.leaf], pattern_of_path.get(path)
        rule = None if pattern is None else rules[pattern]
        try:
            product = _with_stored_weight(products[at], path, side, view, layer, rule)
            decisions[at] = Decision(product, pattern, rule)
        except AscendError as error:
            product = products[at]._replace(paths=(path,))
            decisions[at] = Decision(product, pattern, None, str(error))
    candidates = [r for p in products.values() for r in (p, p.alternative) if r and r.paths]
    _check_patterns(rules, matches, pattern_of_path, candidates, unread)
    return decisions, {pattern_of_path[path] for path in unread if path in pattern_of_path}


def check_decisions(
    rules: RuleTable, decisions: Collection[Decision], unused_patterns: set[str]
) -> None:
    """Raises the first refusal among the decisions, and refuses a recipe that has no effect.

    `unused_patterns` is the second result of `decide`.
    """
    decided: dict[str | None, list[Product]] = {}
    for product, pattern, _, refusal in decisions:
        if refusal:
            raise AscendError(f"The product of {product.path!r}: {refusal}")
        decided.setdefault(pattern, []).append(product)

    def has_layer(pattern: str | None) -> bool:
        return any(p.reason in (None, SkipReason.LIBRARY_CALL) for p in decided.get(pattern, []))

    with_recipe = [pattern for pattern, rule in rules.items() if rule is not None]
    named = [pattern for pattern in with_recipe if not _is_catch_all(pattern)]
    for pattern in named:
        if pattern in decided and pattern not in unused_patterns and not has_layer(pattern):
            raise AscendError(_nothing_to_quantize_message(pattern, decided[pattern]))
    # If the rules before a catch-all give None to every layer, the user means to quantize nothing.
    patterns = with_recipe if named == with_recipe else list(rules)
    if with_recipe and not any(map(has_layer, patterns)) and unused_patterns.isdisjoint(named):
        raise AscendError(
            _nothing_to_quantize_message(with_recipe[0], [d.product for d in decisions])
        )


def _is_catch_all(pattern: str) -> bool:
    return set(pattern) == {_CATCH_ALL}


def _matching_paths(pattern: str, paths: Collection[str]) -> list[str]:
    """Returns the paths that a pattern matches.

    "<constant>" is matched only by its own name and by a catch-all pattern.
    """
    if not set(pattern) & set("*?["):
        return [pattern] if pattern in paths else []
    named = (path for path in paths if path != _CONSTANT_PATH or _is_catch_all(pattern))
    return [path for path in named if fnmatch.fnmatchcase(path, pattern)]


def _decide_product(
    rules: RuleTable, pattern_of_path: dict[str, str], product: Product
) -> Decision:
    pattern = pattern_of_path.get(product.path) if product.paths else None
    if pattern is None or rules[pattern] is None or (product.reason and not product.ambiguity):
        decision = Decision(product, pattern, None)
    elif product.is_differentiated:
        decision = Decision(product, pattern, None, _DIFFERENTIATED)
    elif product.ambiguity and (product.reason or _is_catch_all(pattern)):
        decision = Decision(
            product, pattern, None, product.ambiguity.value.format(path=product.path)
        )
    else:
        decision = Decision(product, pattern, rules[pattern])
    if product.alternative is None:
        return decision
    other = _decide_product(rules, pattern_of_path, product.alternative)
    if decision.rule and other.rule:
        refusal = (
            f"Its other operand is {other.product.path!r}. An argument changes both, and both have "
            "a recipe. Give None to the one that is not the weight."
        )
        return Decision(product, pattern, None, refusal)
    return max(decision, other, key=lambda d: (d.rule is not None, d.refusal is not None))


def _with_stored_weight(
    product: Product, path: str, side: int, view: View, layer: QuantizedLinear, rule: Rule | None
) -> Product:
    """Returns a product whose operand `side` is a view of `layer`, or raises the reason why not."""
    if product.is_differentiated:
        raise AscendError(_DIFFERENTIATED)
    if product.reason not in (None, SkipReason.NO_SUM) or product.path != path:
        found = product.reason or "its stored weight is used as an activation"
        raise AscendError(
            f"It has a stored weight, but it is not a layer: {found}. Pass fn's inputs as "
            "arguments. To use the weight's values, as in an embedding, give that use a leaf of "
            "its own, such as layer.dequantize()."
        )
    if recipe_of(rule) not in (None, layer.recipe):
        raise AscendError(
            "Its weight is stored under another recipe than its rule gives. Give this path None, "
            "or RowParallel(None, ranks), to run it as it is stored."
        )
    use = read_stored_use(product.eqn, side, view, layer, product.bias_addition)
    return product._replace(weight_is_left=side == 0, reason=None, ambiguity=None, stored=use)


def _check_patterns(
    rules: RuleTable,
    matches: dict[str, list[str]],
    pattern_of_path: dict[str, str],
    products: Collection[Product],
    unread: set[str],
) -> None:
    """Refuses a pattern that matches nothing, or that another rule would silently override."""
    named = unread | {product.path for product in products}
    main_path = {part: p.path for p in products if not p.reason for part in p.paths[1:]}

    def differs(pattern: str, other: str | None) -> bool:
        return rules[pattern] != (None if other is None else rules[other])

    for pattern, paths in matches.items():
        if not paths:
            raise AscendError(
                f"The pattern {pattern!r} matches no product, and no leaf of params. "
                + _suggest_paths(pattern, products)
            )
        if _is_catch_all(pattern) or any(
            pattern_of_path[p] == pattern for p in paths if p in named
        ):
            continue
        for path in paths:
            if path in named and differs(pattern, pattern_of_path[path]):
                raise AscendError(
                    f"The pattern {pattern!r} has no effect, since the first matching pattern "
                    f"applies and {pattern_of_path[path]!r} comes before it. Put the narrower "
                    "pattern first."
                )
            if path in main_path and differs(pattern, pattern_of_path.get(main_path[path])):
                raise AscendError(
                    f"The pattern {pattern!r} has no effect, since {path!r} is part of a weight "
                    f"whose path is {main_path[path]!r}. Give the rule to that path."
                )


def _suggest_paths(pattern: str, products: Collection[Product]) -> str:
    paths = list(dict.fromkeys(product.path for product in products))
    if not paths:
        return "No product of fn has an operand that comes from params alone."
    core = pattern.strip("*")

    def similarity(path: str) -> tuple[int, float]:
        matcher = difflib.SequenceMatcher(None, core, path)
        return sum(block.size for block in matcher.get_matching_blocks()), matcher.ratio()

    nearest = ", ".join(map(repr, sorted(paths, key=similarity, reverse=True)[:3]))
    return f"It must match a whole path; the nearest are {nearest}. describe_model lists all."


def _nothing_to_quantize_message(pattern: str, products: Collection[Product]) -> str:
    reasons = dict.fromkeys(str(product.reason or "it has no recipe") for product in products)
    found = f"Left alone: {'; '.join(reasons)}." if reasons else "fn has no dot_general."
    return (
        f"The pattern {pattern!r} matches no product that can be quantized. {found} fn must take "
        "its weights in params, and its inputs as further arguments; see describe_model."
    )


def _find_products(traced: TracedModel) -> tuple[dict[Position, Product], set[str]]:
    """Returns all products in execution order, and the paths that this call does not read."""
    origins = [Origin(Role.INPUT)] * len(traced.arrays)
    for index, array in enumerate(traced.arrays[: len(traced.paths)]):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        origins[index] = Origin() if is_key else Origin(Role.WEIGHT, frozenset({index}))
    finder = _ProductFinder(traced)
    finder.follow(traced.body, origins, _Scope())
    for position, product in finder.found.items():
        if (
            product.reason is SkipReason.WEIGHT_BY_CONSTANT
            and position not in finder.used_transforms
        ):
            finder.found[position] = product._replace(ambiguity=Ambiguity.CLOSED_OVER_INPUT)
    return finder.found, {path for leaf, path in enumerate(traced.paths) if leaf not in finder.read}


class _Scope(NamedTuple):
    """The position of an equation, and facts about the equations that enclose it."""

    position: Position = ()
    is_differentiated: bool = False
    in_custom_derivative: bool = False

    def at(self, index: int) -> "_Scope":
        return self._replace(position=(*self.position, index))


class _ProductFinder:
    """An abstract interpreter: it runs a jaxpr on origins instead of values."""

    def __init__(self, traced: TracedModel) -> None:
        self.paths = traced.paths
        self.has_stored_biases = any(x.bias is not None for x in traced.layers.values())
        self.sizes = [math.prod(array.shape) for array in traced.arrays]
        self.matrices = frozenset(i for i, x in enumerate(traced.arrays) if is_matrix(x.shape))
        # A loop's body is visited until its origins stop changing. The last visit's results stay.
        self.found: dict[Position, Product] = {}
        self.read: set[int] = set()  # The leaves that some equation computes with.
        # The weight-by-constant products whose result is later combined with an activation.
        self.used_transforms: set[Position] = set()

    def follow(self, body: Body, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        """Visits each equation of a body, and returns the origins of the body's outputs."""
        known = dict(zip(body.jaxpr.invars, inputs, strict=True))

        def read(atom: Var | Literal) -> Origin:
            return Origin() if isinstance(atom, Literal) else known.get(atom, Origin())

        for index, eqn in enumerate(body.jaxpr.eqns):
            is_differentiated = scope.is_differentiated or tracing.is_differentiated(eqn)
            here = scope.at(index)._replace(is_differentiated=is_differentiated)
            outputs = self._equation(eqn, list(map(read, eqn.invars)), here)
            known.update(zip(eqn.outvars, outputs, strict=True))
        if self.has_stored_biases:
            self._find_bias_additions(body.jaxpr, read, scope.position)
        return list(map(read, body.jaxpr.outvars))

    def _find_bias_additions(
        self, jaxpr: Jaxpr, read: Callable[[Var | Literal], Origin], start: Position
    ) -> None:
        """Marks each dot of a body whose only use is the addition of a parameter."""
        users = tracing.only_users(jaxpr)
        for index, dot in enumerate(jaxpr.eqns):
            if dot.primitive.name != tracing.DOT:
                continue
            steps, eqn = [], dot
            while (eqn is dot or _keeps_float_values(eqn)) and eqn.outvars[0] in users:
                user = users[eqn.outvars[0]]
                eqn = jaxpr.eqns[user]
                steps.append(((*start, user), eqn))
            is_addition = eqn.primitive.name == "add" and any(read(x).is_weight for x in eqn.invars)
            product = self.found[*start, index]
            self.found[*start, index] = product._replace(bias_addition=steps if is_addition else ())

    def _equation(self, eqn: JaxprEqn, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        kind = tracing.kind_of(eqn)
        if kind is None or tracing.is_library_call(eqn):
            self.read.update(*(origin.leaves for origin in inputs))
            if any(origin.is_activation for origin in inputs):
                self.used_transforms.update(*(origin.transforms for origin in inputs))
            step = self._product if eqn.primitive.name in tracing.PRODUCTS else self._other_equation
            return [step(eqn, inputs, scope)] * len(eqn.outvars)
        bodies = tracing.bodies_of(eqn)
        if kind == "scan":
            return self._scan(eqn, bodies[0], inputs, scope)
        if kind == "while":
            for_test, consts, carry = tracing.split_while(eqn, inputs)
            carry = _fixed_point(lambda c: self.follow(bodies[1], consts + c, scope.at(1)), carry)
            self.follow(bodies[0], for_test + carry, scope.at(0))
            return carry
        if kind == "cond":
            branches = [self.follow(b, inputs[1:], scope.at(i)) for i, b in enumerate(bodies)]
            return list(map(join, zip(*branches, strict=True)))
        if kind == "custom":
            scope = scope._replace(in_custom_derivative=True)
        return self.follow(bodies[0], inputs, scope.at(0))

    def _scan(self, eqn: JaxprEqn, body: Body, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        consts, carry, xs = tracing.split_scan(eqn, inputs)
        this = {(scope.position, eqn.params["length"])}
        carry, xs = ([x._replace(scans=x.scans | this) for x in part] for part in (carry, xs))
        outputs = _fixed_point(lambda c: self.follow(body, consts + c + xs, scope.at(0)), carry)
        return [origin._replace(scans=origin.scans - this) for origin in outputs]

    def _product(self, eqn: JaxprEqn, inputs: list[Origin], scope: _Scope) -> Origin:
        """Records a product, and returns the origin of its result."""
        operands = inputs[:2]
        reason = _skip_reason(eqn, *operands)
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
        if reason is SkipReason.CONSTANT:
            product = product._replace(
                paths=(_CONSTANT_PATH,), ambiguity=Ambiguity.CLOSED_OVER_WEIGHT
            )
        elif reason or weights:
            if not reason and join(operands).is_quantized:
                product = product._replace(ambiguity=Ambiguity.QUANTIZED)
            product = with_weight(*weights)
        else:
            product = product._replace(ambiguity=Ambiguity.CHANGED_MATRIX)
            first, *others = (with_weight(i) for i in (1, 0) if operands[i].is_changed_matrix)
            product = first._replace(alternative=others[0] if others else None)
        self.found[scope.position] = product
        return self._product_result(product, inputs, scope)

    def _product_result(self, product: Product, inputs: list[Origin], scope: _Scope) -> Origin:
        eqn, result, roles = product.eqn, computed_from(inputs), {x.role for x in inputs[:2]}
        if product.reason is SkipReason.NO_SUM:
            return result_of(eqn, inputs, self.matrices)
        if product.reason is SkipReason.WEIGHT_BY_CONSTANT:
            return result._replace(transforms=result.transforms | {scope.position})
        if product.reason is SkipReason.LOOKUP:
            side = int(inputs[0].is_one_hot)
            if inputs[side].leaves and is_matrix(tracing.free_shape(eqn, side)):
                return inputs[side]._replace(scans=result.scans)  # It selects from a stack.
        # The second condition keeps `w + s * a @ b` classified as a changed matrix.
        if Role.CONSTANT in roles or roles == {Role.SCALED_MATRIX, Role.WEIGHT}:
            return result
        is_hidden = result.is_activation and any(origin.leaves for origin in inputs[:2])
        return computed_from(inputs, Role.HIDDEN) if is_hidden else result

    def _other_equation(self, eqn: JaxprEqn, inputs: list[Origin], scope: _Scope) -> Origin:
        """Returns the origin of the result of an equation whose bodies are not followed.

        If it contains products, one is recorded, with the paths of the equation's weight inputs.
        """
        inner, is_library_call = list(tracing.products_inside(eqn)), tracing.is_library_call(eqn)
        if not inner:  # A call of this library that has no product quantizes or dequantizes.
            result = result_of(eqn, inputs, self.matrices)
            return result._replace(is_quantized=True) if is_library_call else result
        paths = self._paths_of(join(origin for origin in inputs if origin.is_weight))
        if is_library_call:
            # A layer contains several dots. The last one has the plain shape (m, k) @ (k, n).
            self.found[scope.position] = Product(inner[-1], paths, reason=SkipReason.LIBRARY_CALL)
            return computed_from(inputs, Role.HIDDEN)
        result = computed_from(inputs)
        paths = paths or self._paths_of(result)
        product = Product(inner[0], paths, opaque_primitive=eqn.primitive.name)
        shapes = [shape_of(v) for x, v in zip(inputs, eqn.invars, strict=True) if x == Origin()]
        if not paths and result.is_activation and any(map(is_matrix, shapes)):
            ambiguity = Ambiguity.CLOSED_OVER_WEIGHT
            product = product._replace(
                paths=(_CONSTANT_PATH,), reason=SkipReason.CONSTANT, ambiguity=ambiguity
            )
        elif not paths:
            product = product._replace(reason=SkipReason.NO_WEIGHT)
        self.found[scope.position] = product
        return computed_from(inputs, Role.HIDDEN) if result.is_activation else result

    def _paths_of(self, origin: Origin) -> tuple[str, ...]:
        def order(leaf: int) -> tuple[bool, int, int]:
            return leaf not in self.matrices, -self.sizes[leaf], leaf

        return tuple(self.paths[leaf] for leaf in sorted(origin.leaves, key=order))


def _keeps_float_values(eqn: JaxprEqn) -> bool:
    """Whether an equation may stand between a product and the addition of its bias."""
    if eqn.primitive.name == "convert_element_type":
        return jnp.dtype(eqn.params["new_dtype"]).name in FLOAT_DTYPES
    return eqn.primitive.name in ("transpose", "reshape", "squeeze")


def _fixed_point(step: Callable[[list[Origin]], list[Origin]], carry: list[Origin]) -> list[Origin]:
    """Returns the origins of a loop's carry after any number of steps, then its other outputs."""
    while True:
        outputs = step(carry)
        joined = list(map(join, zip(carry, outputs, strict=False)))
        if joined == carry:
            return carry + outputs[len(carry) :]
        carry = joined


def _skip_reason(eqn: JaxprEqn, left: Origin, right: Origin) -> SkipReason | None:
    """Returns why a product is not a layer, or None if it is one or may be one."""
    if eqn.primitive.name == tracing.CONVOLUTION:
        return SkipReason.CONVOLUTION
    m, k, n = tracing.matrix_sizes(eqn)
    if k <= 1 or 0 in (m, n):
        return SkipReason.NO_SUM
    if left.is_one_hot or right.is_one_hot:
        return SkipReason.LOOKUP
    if left.is_weight and right.is_weight:
        return SkipReason.TWO_WEIGHTS
    dtypes = [atom.aval.dtype for atom in (*eqn.invars[:2], *eqn.outvars)]  # type: ignore[attr-defined]
    is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    if is_complex or dtypes[-1].name not in FLOAT_DTYPES:
        return SkipReason.NOT_FLOAT
    for side, (this, other) in enumerate([(left, right), (right, left)]):
        if this.role is Role.CONSTANT:
            if other.is_weight:
                return SkipReason.WEIGHT_BY_CONSTANT
            is_constant_matrix = other.is_activation and tracing.free_shape(eqn, side)
            return SkipReason.CONSTANT if is_constant_matrix else SkipReason.NO_WEIGHT
    return None if left.leaves or right.leaves else SkipReason.NO_WEIGHT
