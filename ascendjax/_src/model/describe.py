"""Lists what `quantize_model` would do to each product."""

import dataclasses
import functools
from typing import ClassVar

import jax

from ascendjax._src.arguments import CommModeName, TargetName
from ascendjax._src.errors import AscendError
from ascendjax._src.layers.recipe import PRESETS
from ascendjax._src.model import equations
from ascendjax._src.model.multiply import layer_for, multiply
from ascendjax._src.model.products import Product
from ascendjax._src.model.quantize import check_chip
from ascendjax._src.model.rows import Rows
from ascendjax._src.model.rules import (
    Decision,
    RowParallel,
    Rule,
    Rules,
    decide,
    read_rules,
    recipe_of,
)
from ascendjax._src.model.tracing import Model, trace
from ascendjax._src.quantization.quantizer import Quantizer


@dataclasses.dataclass(frozen=True)
class ProductRow:
    """One product, `(m, k) @ (k, n)` for each entry of its batch axes.

    Attributes:
        path: its weight's, "<constant>" for an activation by a constant matrix, or else "".
        m, k, n: its sizes, with the weight as `(k, n)`.
        recipe: as the rules give it, or None if the product is left alone.
        note: why it is left alone or would be refused, or what else is special; often "".
    """

    path: str
    m: int
    k: int
    n: int
    recipe: Rule | None
    note: str

    HEADINGS: ClassVar[tuple[str, ...]] = ("path", "m", "k", "n", "recipe", "note")

    def cells(self) -> tuple[str, ...]:
        """Its line of the table."""
        sizes = map(str, (self.m, self.k, self.n))
        return self.path or "-", *sizes, _name(self.recipe), self.note


def describe_model(
    fn: Model,
    rules: Rules,
    params: object,
    *args: object,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
) -> Rows[ProductRow]:
    """Lists every product of a model, with its recipe or the reason that it is left alone.

    It computes nothing, so arrays may be `jax.ShapeDtypeStruct`s. The arguments are those of
    `quantize_model` and of `fn`. Where that would refuse a product, the note starts with "refused".

    Returns:
        Rows with `path`, `m`, `k`, `n`, `recipe` and `note`, in the order in which the products
        run. They print as a table. The layers of a scan share a row.

    Examples:
        >>> fn = lambda params, x: x @ params["w"] @ x.T
        >>> aj.describe_model(fn, "int8", {"w": jnp.ones((8, 8))}, jnp.ones((2, 8)))
        path  m  k  n  recipe  note
        w     2  8  8  int8
        -     2  8  2  -       no operand comes from params alone
    """
    table = read_rules(rules)
    check_chip(target, comm_mode)
    decisions, _ = decide(table, trace(fn, params, args, {}))
    return Rows(_row(decision, target, comm_mode) for decision in decisions.values())


def _row(decision: Decision, target: str | None, comm_mode: str | None) -> ProductRow:
    product, pattern, rule, refusal = decision
    m, k, n = equations.matrix_sizes(product.eqn)
    if product.weight_is_left:
        m, n = n, m
    if refusal:
        notes = [f"refused. {refusal}"]
    elif product.reason:
        notes = [str(product.reason)]
    elif rule is None:
        notes = ["no pattern fits" if pattern is None else f"the rule for {pattern!r} is None"]
    else:
        notes = _refusals(product, rule, target, comm_mode)
        if product.in_custom_derivative:
            notes.append("its gradient is the model's custom one")
    if len(product.paths) > 1:
        notes.append(f"also made from {', '.join(product.paths[1:])}")
    return ProductRow(product.path, m, k, n, rule, "; ".join(notes))


def _refusals(product: Product, rule: Rule, target: str | None, comm_mode: str | None) -> list[str]:
    """Plans the product by itself, on its operands' shapes and away from any mesh."""
    operands = [
        jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype)  # type: ignore[attr-defined]
        for atom in product.eqn.invars
    ]
    compute = functools.partial(multiply, product, layer_for(rule, target, comm_mode))
    try:
        jax.eval_shape(compute, operands, jax.eval_shape(jax.random.key, 0))
    except AscendError as error:
        return [f"refused. {error}"]
    return []


def _name(rule: Rule | None) -> str:
    if rule is None:
        return "-"
    if isinstance(rule, RowParallel):
        return f"{_name(rule.recipe)} on {rule.ranks} ranks"
    recipe = recipe_of(rule)
    presets = [name for name, preset in PRESETS.items() if preset == recipe]
    quantizers = {"x": recipe.x, "w": recipe.w, "grad": recipe.grad}
    parts = [f"{side} {_quantizer_name(q)}" for side, q in quantizers.items() if q]
    return presets[0] if presets else ", ".join(parts) or "unquantized"


def _quantizer_name(quantizer: Quantizer) -> str:
    """Its format, its granularity and each option that is not the default."""
    plain = Quantizer(quantizer.format, quantizer.granularity)
    options = [f"{name}={x}" for name, x in vars(quantizer).items() if x != getattr(plain, name)]
    return "/".join([quantizer.format, str(quantizer.granularity), *options])
