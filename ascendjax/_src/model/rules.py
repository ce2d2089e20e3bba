"""Which recipe each of a model's products gets."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.layers.recipe import Recipe, as_recipe
from ascendjax._src.model.equations import Position
from ascendjax._src.model.products import CONSTANT_PATH, Product, Reason, find_products
from ascendjax._src.model.tracing import Traced

EVERYTHING = "*"
_MOST_RANKS = 64


@dataclasses.dataclass(frozen=True)
class RowParallel:
    """A rule's recipe for a product whose k is shared by several cards.

    The numbers are those of `row_parallel_linear` on that many devices: each rank quantizes its
    own shard of k, and the partials are rounded and summed as the target does it. The model is not
    resharded, and any number of devices will do. Zero rows are added until the ranks can share m.

    Attributes:
        recipe: a Recipe, or a preset's name.
        ranks: from 1 to 64. They must divide k.

    Examples:
        >>> x, w = jnp.array([[127.0, 0.4]]), jnp.ones((2, 1))
        >>> int8_x = aj.Recipe(aj.Quantizer("int8", "tensor"), None)
        >>> on_two_cards = aj.quantize_model(lambda w, x: x @ w, aj.RowParallel(int8_x, ranks=2))
        >>> round(on_two_cards(w, x).item(), 1)  # The second card has a scale of its own.
        127.4
    """

    recipe: Recipe | str
    ranks: int

    def __post_init__(self) -> None:
        as_recipe(self.recipe)
        object.__setattr__(self, "ranks", static_int("ranks", self.ranks, 1, _MOST_RANKS))


Rule = Recipe | str | RowParallel
Rules = Mapping[str, Rule | None] | Rule
RuleTable = dict[str, Rule | None]


def recipe_of(rule: Rule) -> Recipe:
    """The quantizers that a rule uses."""
    return as_recipe(rule.recipe if isinstance(rule, RowParallel) else rule)


def read_rules(rules: Rules) -> RuleTable:
    """A checked copy of a user's rules. One recipe stands for all paths."""
    if not isinstance(rules, Mapping | Rule) or rules == {}:
        raise AscendError(
            f'rules is {rules!r}; pass a recipe, or a dict such as {{"*head*": None, "*": "int8"}}.'
        )
    table: RuleTable = dict(rules) if isinstance(rules, Mapping) else {EVERYTHING: rules}
    for pattern, rule in table.items():
        if not isinstance(pattern, str):
            raise AscendError(f'rules has the key {pattern!r}; use a pattern such as "*mlp*".')
        try:
            if rule is not None:
                recipe_of(rule)
        except AscendError as error:
            raise AscendError(f"In the rule for {pattern!r}: {error}") from None
    return table


class Decision(NamedTuple):
    """What the rules do with a product.

    Attributes:
        product: with the weight that the rules choose, where either operand could be it.
        pattern: the first that fits its path, if any does.
        rule: what it is computed with, or None if it stays as it is.
        refusal: why the model cannot run under these rules, or None.
    """

    product: Product
    pattern: str | None
    rule: Rule | None
    refusal: str | None = None


def decide(rules: RuleTable, traced: Traced) -> tuple[dict[Position, Decision], set[str]]:
    """A decision for each product, and the patterns for leaves that this call does not read."""
    products, unread = find_products(traced)
    paths = dict.fromkeys([*traced.paths, CONSTANT_PATH])
    fitting = {pattern: _fitting(pattern, paths) for pattern in rules}
    deciders = {path: pattern for pattern in reversed(rules) for path in fitting[pattern]}
    decisions = {at: _decision(rules, deciders, product) for at, product in products.items()}
    readings = [r for p in products.values() for r in (p, p.other_reading) if r and r.paths]
    _check_patterns(rules, fitting, deciders, readings, unread)
    return decisions, {deciders[path] for path in unread if path in deciders}


def _is_catch_all(pattern: str) -> bool:
    return set(pattern) == {EVERYTHING}


def _fitting(pattern: str, paths: Collection[str]) -> list[str]:
    """The paths that a pattern fits. Only its own name and a catch-all fit the constant's."""
    if not set(pattern) & set("*?["):
        return [pattern] if pattern in paths else []
    named = (path for path in paths if path != CONSTANT_PATH or _is_catch_all(pattern))
    return [path for path in named if fnmatch.fnmatchcase(path, pattern)]


def _decision(rules: RuleTable, deciders: dict[str, str], product: Product) -> Decision:
    pattern = deciders.get(product.path) if product.paths else None
    if pattern is None or rules[pattern] is None or (product.reason and not product.doubt):
        decision = Decision(product, pattern, None)
    elif product.is_differentiated:
        refusal = (
            "fn itself takes a derivative of it, with grad, vjp or jvp, which would not be the "
            "layer's derivative. Quantize the forward function, and differentiate the result."
        )
        decision = Decision(product, pattern, None, refusal)
    elif product.doubt and (product.reason or _is_catch_all(pattern)):
        decision = Decision(product, pattern, None, product.doubt.value.format(path=product.path))
    else:
        decision = Decision(product, pattern, rules[pattern])
    if product.other_reading is None:
        return decision
    other = _decision(rules, deciders, product.other_reading)
    if decision.rule and other.rule:
        refusal = (
            f"Its other operand is {other.product.path!r}. An argument changes both, and both have "
            "a recipe. Give None to the one that is not the weight."
        )
        return Decision(product, pattern, None, refusal)
    return max(decision, other, key=lambda d: (d.rule is not None, d.refusal is not None))


def _check_patterns(
    rules: RuleTable,
    fitting: dict[str, list[str]],
    deciders: dict[str, str],
    products: Collection[Product],
    unread: set[str],
) -> None:
    """Refuses a pattern that fits nothing, and one that another rule silently overrides."""
    named = unread | {product.path for product in products}
    wholes = {part: p.path for p in products if not p.reason for part in p.paths[1:]}

    def differs(pattern: str, other: str | None) -> bool:
        return rules[pattern] != (None if other is None else rules[other])

    for pattern, paths in fitting.items():
        if not paths:
            raise AscendError(
                f"The pattern {pattern!r} fits no product, and no leaf of params. "
                + _hint(pattern, products)
            )
        if _is_catch_all(pattern) or any(deciders[p] == pattern for p in paths if p in named):
            continue
        for path in paths:
            if path in named and differs(pattern, deciders[path]):
                raise AscendError(
                    f"The pattern {pattern!r} decides nothing, since the first that fits decides "
                    f"and {deciders[path]!r} comes before it. Put the narrower pattern first."
                )
            if path in wholes and differs(pattern, deciders.get(wholes[path])):
                raise AscendError(
                    f"The pattern {pattern!r} decides nothing, since {path!r} is part of a weight "
                    f"whose path is {wholes[path]!r}. Give the rule to that path."
                )


def _hint(pattern: str, products: Collection[Product]) -> str:
    paths = list(dict.fromkeys(product.path for product in products))
    if not paths:
        return "No product of fn has an operand that comes from params alone."
    core = pattern.strip("*")

    def nearness(path: str) -> tuple[int, float]:
        matcher = difflib.SequenceMatcher(None, core, path)
        return sum(block.size for block in matcher.get_matching_blocks()), matcher.ratio()

    nearest = ", ".join(map(repr, sorted(paths, key=nearness, reverse=True)[:3]))
    return f"It must fit a whole path; the nearest are {nearest}. describe_model lists them all."


def check_decisions(rules: RuleTable, decisions: Collection[Decision], spare: set[str]) -> None:
    """Raises the first refusal, and refuses recipes that are lost. `spare` is as `decide` gives."""
    decided: dict[str | None, list[Product]] = {}
    for product, pattern, _, refusal in decisions:
        if refusal:
            raise AscendError(f"The product of {product.path!r}: {refusal}")
        decided.setdefault(pattern, []).append(product)

    def has_layer(pattern: str | None) -> bool:
        return any(p.reason in (None, Reason.OWN) for p in decided.get(pattern, []))

    with_recipe = [pattern for pattern, rule in rules.items() if rule is not None]
    named = [pattern for pattern in with_recipe if not _is_catch_all(pattern)]
    for pattern in named:
        if pattern in decided and pattern not in spare and not has_layer(pattern):
            raise AscendError(_nothing_to_quantize(pattern, decided[pattern]))
    # Nothing is quantized on purpose, where the rules before a catch-all give every layer None.
    patterns = with_recipe if named == with_recipe else list(rules)
    if with_recipe and not any(map(has_layer, patterns)) and spare.isdisjoint(named):
        raise AscendError(_nothing_to_quantize(with_recipe[0], [d.product for d in decisions]))


def _nothing_to_quantize(pattern: str, products: Collection[Product]) -> str:
    reasons = dict.fromkeys(str(product.reason or "it has no recipe") for product in products)
    found = f"Left alone: {'; '.join(reasons)}." if reasons else "fn has no dot_general."
    return (
        f"The pattern {pattern!r} fits no product that can be quantized. {found} fn must take its "
        "weights in params, and its inputs as further arguments; see describe_model."
    )
