"""From a model to its twin in a chip's arithmetic."""

import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import lax

from ascendjax._src.arguments import CommModeName, TargetName, prng_key
from ascendjax._src.layers.product import Layer, make_layer
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.model.equations import Position
from ascendjax._src.model.multiply import check_reachable, layer_for, multiply
from ascendjax._src.model.products import Product, find_products
from ascendjax._src.model.rewrite import Context, State, Values, rewrite
from ascendjax._src.model.rules import (
    Rules,
    RuleTable,
    check_patterns,
    check_recipes_apply,
    read_rules,
    rule_for,
)
from ascendjax._src.model.scales import Scales, ScalesLike, read_scales, static_now
from ascendjax._src.model.tracing import Model, Traced, check_model, trace

Result = TypeVar("Result")
# Folded into the user's key, so that no noise repeats what the model draws from its splits.
_NOISE_STREAM = 0x41534344


def quantize_model(
    fn: Callable[..., Result],
    rules: Rules,
    *,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    scales: ScalesLike | None = None,
) -> Callable[..., Result]:
    """Returns `fn`, with each product that has a weight computed as `linear` computes it.

    A product is a `dot_general` or a `ragged_dot`, however it is spelled and wherever it is. Its
    weight is the operand that comes from `params` alone, and its path is that leaf's, joined with
    "/". Values, special values and gradients are those of layers placed by hand. The result traces
    `fn` at each call, so put it under `jit`; `describe_model` shows what it will do.

    Args:
        fn: a forward pass `fn(params, *args)`. `params` is any pytree, such as an NNX or Equinox
            module. Leaves that are not arrays are passed as they are.
        rules: a dict from `fnmatch` patterns to a recipe, a RowParallel or None. The first pattern
            that fits a path decides; None, or no pattern, leaves the product alone. One recipe
            stands for `{"*": recipe}`. A pattern that fits no product is refused.
        target: "A2", "A3" or "950", for what that chip refuses and where its products round.
        comm_mode: the chip's.
        scales: static scales for the activations, from `calibrate`. They may be traced and learned.
            A path without an entry computes its scales from the data.

    Returns:
        A function with `fn`'s arguments and `key=`, from which each product and each step of a loop
        draws its own noise for stochastic rounding. If `fn` has a keyword `key`, it gets it too.

    Examples:
        >>> params = {"up": jnp.full((32, 1), 17.0), "head": jnp.full((1, 1), 17.0)}
        >>> fn = lambda params, x: x @ params["up"] @ params["head"]
        >>> aj.quantize_model(fn, {"head": None, "*": "mxfp8"})(params, jnp.ones(32)).tolist()
        [8704.0]
    """
    check_model(fn)
    table = read_rules(rules)
    check_chip(target, comm_mode)

    def quantized(params: object, *args: object, key: object = None, **kwargs: object) -> Result:
        if key is not None and _takes_key(fn, 1 + len(args)):
            kwargs["key"] = key
        traced = trace(fn, params, args, kwargs)
        chosen = choose(traced, table, target, comm_mode)

        def replacement(
            position: Position, operands: Values, context: Context, state: State
        ) -> tuple[jax.Array, State]:
            return chosen[position].compute(operands, context, context.given), state

        context = Context(noise_key(key), {}, scales_for(chosen, scales))
        outputs, _ = rewrite(traced, chosen, replacement, traced.arrays, context, {})
        return traced.result.filled(outputs)

    return quantized


class Choice(NamedTuple):
    """A product, the layer that replaces it, and its number among all products."""

    product: Product
    layer: Layer
    number: int

    def compute(self, operands: Values, context: Context, scales: Scales) -> jax.Array:
        """The layer's result."""
        context = context.folded(self.number)
        # Inside shard_map, each device that has a product of its own has noise of its own.
        for name in sorted(jax.typeof(operands[0]).mat.varying, key=str):
            context = context.folded(lax.axis_index(name))
        static = static_now(scales, self.product, context)
        return multiply(self.product, self.layer, operands, context.key, static)


def choose(
    traced: Traced, rules: RuleTable, target: str | None = None, comm_mode: str | None = None
) -> dict[Position, Choice]:
    """The products that the rules give a recipe, after all checks of those rules."""
    products = find_products(traced)
    check_patterns(rules, products.values())
    check_recipes_apply(rules, products.values())
    chosen = {}
    for number, (position, product) in enumerate(products.items()):
        if (rule := rule_for(rules, product)) is not None:
            check_reachable(product)
            chosen[position] = Choice(product, layer_for(rule, target, comm_mode), number)
    return chosen


def check_chip(target: str | None, comm_mode: str | None) -> None:
    """Refuses an unknown target at once, and not at the first product."""
    make_layer(Recipe(None, None), target, comm_mode)


def scales_for(chosen: dict[Position, Choice], scales: ScalesLike | None) -> Scales:
    """A user's scales, checked against the chosen products."""
    return read_scales(scales, ((c.product, c.layer.recipe.x) for c in chosen.values()))


def noise_key(key: object) -> jax.Array | None:
    """The key from which all products draw."""
    typed = prng_key(key)
    return None if typed is None else jax.random.fold_in(typed, _NOISE_STREAM)


def _takes_key(fn: Model, positional: int) -> bool:
    """Whether `fn` names an argument `key` that the positional ones do not fill."""
    parameters = inspect.signature(fn).parameters.values()
    return any(
        p.name == "key" and (p.kind is p.KEYWORD_ONLY or index >= positional)
        for index, p in enumerate(parameters)
    )
