"""Which recipe each of a model's products gets."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Collection, Mapping

from ascendjax._src.errors import AscendError, static_int, warn
from ascendjax._src.layers.recipe import Recipe, as_recipe
from ascendjax._src.model.products import Product, Reason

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


def deciding_pattern(rules: RuleTable, product: Product) -> str | None:
    """The first pattern that fits a product's path."""
    return next((pattern for pattern in rules if _fits(pattern, product)), None)


def rule_for(rules: RuleTable, product: Product) -> Rule | None:
    """What a product is computed with, or None if it stays as it is."""
    pattern = deciding_pattern(rules, product)
    return None if pattern is None or product.reason else rules[pattern]


def _fits(pattern: str, product: Product) -> bool:
    return bool(product.paths) and fnmatch.fnmatchcase(product.path, pattern)


def check_patterns(rules: RuleTable, products: Collection[Product]) -> None:
    """Refuses a pattern that fits no product, and warns of one that an earlier one hides."""
    for pattern in rules:
        if pattern == EVERYTHING:
            continue
        fitting = [product for product in products if _fits(pattern, product)]
        if not fitting:
            raise AscendError(
                f"The pattern {pattern!r} fits no product. {_hint(pattern, products)}"
            )
        deciders = [deciding_pattern(rules, product) for product in fitting]
        if pattern not in deciders:
            warn(
                f"The pattern {pattern!r} decides nothing, since the first that fits decides and "
                f"{deciders[0]!r} comes before it. Put the narrower pattern first."
            )


def _hint(pattern: str, products: Collection[Product]) -> str:
    paths = list(dict.fromkeys(product.path for product in products if product.paths))
    if not paths:
        return "No product of fn has an operand that comes from params alone."
    core = pattern.strip("*")

    def nearness(path: str) -> tuple[int, float]:
        matcher = difflib.SequenceMatcher(None, core, path)
        return sum(block.size for block in matcher.get_matching_blocks()), matcher.ratio()

    nearest = ", ".join(map(repr, sorted(paths, key=nearness, reverse=True)[:3]))
    return f"It must fit a whole path; the nearest are {nearest}. describe_model lists them all."


def check_recipes_apply(rules: RuleTable, products: Collection[Product]) -> None:
    """Refuses rules whose recipes would all be lost, and warns where a weight may be missed."""
    if any(product.reason is Reason.BACKWARD for product in products):
        warn(
            "fn takes a gradient itself, and its backward products stay unquantized. Transform the "
            "forward function, and take the gradient of the result."
        )
    with_recipe = {pattern for pattern, rule in rules.items() if rule is not None}
    wanted = [product for product in products if deciding_pattern(rules, product) in with_recipe]
    used = [p for p in wanted if p.reason in (None, Reason.OWN)]
    for pattern in rules:
        decided = [p for p in wanted if deciding_pattern(rules, p) == pattern]
        if pattern == EVERYTHING:  # It may be left with nothing, if another recipe applies.
            is_lost = pattern in with_recipe and not used
        else:
            is_lost = bool(decided) and all(p.reason not in (None, Reason.OWN) for p in decided)
        if is_lost:
            raise AscendError(_nothing_to_quantize(pattern, decided or products))
    in_a_weight = {path for product in products if not product.reason for path in product.paths}
    for product in wanted:
        if product.reason is Reason.TWO_WEIGHTS and not in_a_weight.issuperset(product.paths):
            warn(
                f"A product of {product.path!r} stays unquantized: {product.reason}. If fn closes "
                "over its input, make that an argument; otherwise give this path the rule None."
            )
            break


def _nothing_to_quantize(pattern: str, products: Collection[Product]) -> str:
    reasons = dict.fromkeys(str(product.reason or "its rule is None") for product in products)
    found = f"Left alone: {'; '.join(reasons)}." if reasons else "fn has no dot_general."
    return (
        f"The pattern {pattern!r} fits no product that can be quantized. {found} fn must take its "
        "weights in params, and its inputs as further arguments; see describe_model."
    )
