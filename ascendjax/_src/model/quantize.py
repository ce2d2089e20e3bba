"""From a model to its twin in a chip's arithmetic."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import lax

from ascendjax._src.arguments import CommModeName, TargetName, prng_key
from ascendjax._src.errors import AscendError
from ascendjax._src.layers.product import Layer, make_layer
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.model.equations import Position
from ascendjax._src.model.multiply import check_reachable, layer_for, multiply
from ascendjax._src.model.products import Product
from ascendjax._src.model.rewrite import Context, State, Values, rewrite
from ascendjax._src.model.rules import Rules, RuleTable, check_decisions, decide, read_rules
from ascendjax._src.model.scales import Scales, ScalesLike, read_scales, static_now
from ascendjax._src.model.tracing import Traced, check_model, trace_with_key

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
    """Returns `fn`, with each layer computed as `linear` computes it.

    A layer is a `dot_general` or a `ragged_dot` of a weight and an activation, over k > 1. The
    weight comes from `params` alone, and its path is that leaf's, joined with "/". Values, special
    values and gradients are those of layers placed by hand. The result traces `fn` at each call,
    so put it under `jit`; `describe_model` shows what it will do.

    Args:
        fn: a forward pass `fn(params, *args)`. `params` is any pytree, such as an NNX or Equinox
            module. Leaves that are not arrays are passed as they are.
        rules: a dict from `fnmatch` patterns to a recipe, a RowParallel or None. The first pattern
            that fits a path decides; None, or no pattern, leaves the product alone. One recipe
            stands for `{"*": recipe}`. A product that can be read in two ways, such as one with a
            constant matrix, is refused under "*" until a rule names it.
        target: "A2", "A3" or "950", for what that chip refuses and where its products round.
        comm_mode: the chip's.
        scales: static scales for the activations, from `calibrate`. They may be traced and learned.
            A path without an entry computes its scales from the data.

    Returns:
        A function with `fn`'s arguments and `key=`, from which each product and each step of a loop
        draws its own noise for stochastic rounding. If `fn` takes `key=`, it gets it too.

    Examples:
        >>> params = {"up": jnp.full((32, 1), 17.0), "head": jnp.full((32, 1), 17.0)}
        >>> fn = lambda params, x: x @ params["up"] + x @ params["head"]
        >>> aj.quantize_model(fn, {"head": None, "*": "mxfp8"})(params, jnp.ones(32)).tolist()
        [1056.0]
    """
    check_model(fn)
    table = read_rules(rules)
    check_chip(target, comm_mode)

    def quantized(params: object, *args: object, key: object = None, **kwargs: object) -> Result:
        traced = trace_with_key(fn, params, args, kwargs, key)
        if traced.lost_change is not None:
            raise AscendError(
                f"fn changes an argument in place, at {traced.lost_change!r}, but it works on a "
                "copy, so the change would be lost. Put the module in eval mode, or return it from "
                "fn and apply nnx.update(model, nnx.state(returned))."
            )
        chosen = choose(traced, table, target, comm_mode)

        def replacement(
            position: Position, operands: Values, context: Context, state: State
        ) -> tuple[jax.Array, State]:
            return chosen[position].compute(operands, context, context.given), state

        context = Context(noise_key(key), {}, scales_for(traced, chosen, scales))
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
    decisions, spare = decide(rules, traced)
    check_decisions(rules, decisions.values(), spare)
    chosen = {}
    for number, (position, (product, _, rule, _)) in enumerate(decisions.items()):
        if rule is not None:
            check_reachable(product)
            chosen[position] = Choice(product, layer_for(rule, target, comm_mode), number)
    return chosen


def check_chip(target: str | None, comm_mode: str | None) -> None:
    """Refuses an unknown target at once, and not at the first product."""
    make_layer(Recipe(None, None), target, comm_mode)


def scales_for(traced: Traced, chosen: dict[Position, Choice], scales: ScalesLike | None) -> Scales:
    """A user's scales, checked against the chosen products."""
    quantized = ((choice.product, choice.layer.recipe.x) for choice in chosen.values())
    return read_scales(scales, quantized, traced.paths)


def noise_key(key: object) -> jax.Array | None:
    """The key from which all products draw."""
    typed = prng_key(key)
    return None if typed is None else jax.random.fold_in(typed, _NOISE_STREAM)
