"""One rank's partial: its scheme's accumulator, then the plan's rounding steps.

The steps serve JAX arrays in the operators, and NumPy arrays in `verify`.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ascendjax._src import exact
from ascendjax._src.arguments import AnyArray
from ascendjax._src.formats.scale_words import truncate_to_19_bits
from ascendjax._src.gradients import straight_through
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.targets.rows import Step


class Terms(NamedTuple, Generic[AnyArray]):
    """What the steps add to an (m, n) accumulator, or multiply it by. Each broadcasts to it."""

    bias: AnyArray | None = None
    x1_scale: AnyArray | None = None
    x2_scale: AnyArray | None = None


class Arithmetic(NamedTuple, Generic[AnyArray]):
    """What the steps need besides `+` and `*`. Each takes and returns float32 arrays.

    Attributes:
        settle: applied to the result of each operation.
        round_to: rounds to a dtype and widens again.
        truncate: cuts to 19 bits.
    """

    settle: Callable[[AnyArray], AnyArray]
    round_to: Callable[[AnyArray, DTypeLike], AnyArray]
    truncate: Callable[[AnyArray], AnyArray]


XLA = Arithmetic(exact.pin, exact.round_to, truncate_to_19_bits)


def by_lines(plan: Plan, stored: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """One rank's inputs in the layout that the arithmetic knows; see `Operand.by_lines`."""
    x1, x2, bias = exact.opaque(stored)
    if bias is not None:
        bias = exact.widen(bias)
        if plan.zero_bias_only:
            # A traced bias cannot be refused, so what the chip would not take shows as NaN.
            bias = jnp.where(bias == 0, bias, exact.NAN)
    k_block = plan.k_block if plan.scheme.scales_in_sum else None
    return Inputs(x1.by_lines(k_block), x2.by_lines(k_block), bias)


def rank_partial(plan: Plan, inputs: Inputs[jax.Array]) -> jax.Array:
    """The partial of inputs that are `by_lines`: rounded to the output dtype, held in float32.

    Its gradient is that of the scheme's formula, and is not rounded.
    """
    x1, x2, bias = inputs
    chex.assert_equal(x1.k, x2.k)
    scales = (None, None) if plan.scheme.scales_in_sum else (x1.scale, x2.k_first().scale)

    def finish(y: jax.Array, bias: jax.Array | None) -> jax.Array:
        row_of_bias = None if bias is None else bias[None, :]
        return apply_steps(plan, y, Terms(row_of_bias, *scales), XLA)

    plain = finish(plan.scheme.formula(x1, x2), bias)
    if plan.scheme.kernel is None or 0 in (x1.lines, x1.k, x2.lines):
        return plain
    fixed = lax.stop_gradient(inputs)
    return straight_through(plan.scheme.kernel(fixed.x1, fixed.x2, fixed.bias, finish), plain)


def apply_steps(
    plan: Plan, y: AnyArray, terms: Terms[AnyArray], arithmetic: Arithmetic[AnyArray]
) -> AnyArray:
    """Takes an accumulator through the plan's steps and the rounding to the output dtype."""
    for step in plan.steps:
        y = arithmetic.settle(_apply(step, y, terms, arithmetic))
    return arithmetic.round_to(y, plan.output_dtype)


def _apply(
    step: Step, y: AnyArray, terms: Terms[AnyArray], arithmetic: Arithmetic[AnyArray]
) -> AnyArray:
    match step:
        case Step.BIAS:
            return y + _present(terms.bias)
        case Step.X1_SCALE:
            return y * _present(terms.x1_scale)
        case Step.X2_SCALE:
            return y * _present(terms.x2_scale)
        case Step.SCALES:
            return y * _both_scales(terms, arithmetic)
        case Step.SCALES_19_BITS:
            return y * arithmetic.truncate(_both_scales(terms, arithmetic))
        case Step.FLOAT16:
            return arithmetic.round_to(y, np.float16)


def _both_scales(terms: Terms[AnyArray], arithmetic: Arithmetic[AnyArray]) -> AnyArray:
    if terms.x1_scale is None:
        return _present(terms.x2_scale)
    if terms.x2_scale is None:
        return terms.x1_scale
    return arithmetic.settle(terms.x1_scale * terms.x2_scale)


def _present(term: AnyArray | None) -> AnyArray:
    assert term is not None, "A plan has no step whose term is absent."
    return term
