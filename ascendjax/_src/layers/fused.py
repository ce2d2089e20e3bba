"""Plans a layer's product together with the terms that the chip's operator fuses into it.

Those are a float bias, or the `deq_scale` and `quant_bias` of a static W8A8 checkpoint.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.errors import AscendError
from ascendjax._src.layers.storage import MaybeQuantized, narrow_scale, plan_product
from ascendjax._src.ops.call import Inputs, Keywords
from ascendjax._src.ops.operators import Operator
from ascendjax._src.ops.plan import Plan, plan_call
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.targets.schema import Step


class Fused(NamedTuple):
    """The terms that one rank's operator applies to its accumulator. They have no gradient.

    Attributes:
        bias: floats, added after the scales.
        deq_scale: replaces the scales of both operands.
        quant_bias: int32, added before `deq_scale`. It replaces `bias` and x's zero point.
    """

    bias: jax.Array | None = None
    deq_scale: jax.Array | None = None
    quant_bias: jax.Array | None = None


class FusedPlan(NamedTuple):
    """A planned call, and the bias to add to its result if the operator cannot add it."""

    plan: Plan
    inputs: Inputs[jax.Array]
    unfused_bias: jax.Array | None = None


def plan_fused(
    operator: Operator,
    x: MaybeQuantized,
    w: MaybeQuantized,
    fused: Fused | None,
    output_dtype: np.dtype,
    ranks: int | None,
    options: Keywords,
) -> FusedPlan:
    """Like `plan_product`, with the terms of `fused`."""
    fused = fused or Fused()
    if fused.deq_scale is not None:
        assert isinstance(x, QuantizedArray) and isinstance(w, QuantizedArray)
        return _plan_static(operator, x, w, fused, output_dtype, ranks, options)
    plain, inputs = plan_product(operator, x, w, output_dtype, ranks, options)
    if fused.bias is None or inputs.bias is not None:  # An operator takes one bias only.
        return FusedPlan(plain, inputs, fused.bias)
    for dtype in dict.fromkeys([fused.bias.dtype, np.dtype(np.float32), output_dtype]):
        with_bias: Keywords = {**options, "bias": fused.bias.astype(dtype)}
        try:
            plan, biased_inputs = plan_product(operator, x, w, output_dtype, ranks, with_bias)
        except AscendError:
            continue
        if plan.target is None:  # Some published formulas have the bias before the scales.
            plan = plan._replace(steps=(*plain.steps, Step.BIAS))
        if _adds_bias_last(plan):
            return FusedPlan(plan, biased_inputs)
    return FusedPlan(plain, inputs, fused.bias)


def _adds_bias_last(plan: Plan) -> bool:
    """Whether the operator adds a bias as a layer means it: to the product with all its scales."""
    return plan.steps[-1:] == (Step.BIAS,) and not (plan.mode and plan.mode.zero_bias_only)


def _plan_static(
    operator: Operator,
    x: QuantizedArray,
    w: QuantizedArray,
    fused: Fused,
    output_dtype: np.dtype,
    ranks: int | None,
    options: Keywords,
) -> FusedPlan:
    """Plans `(x.codes @ w.codes + quant_bias) * deq_scale`, with a narrower scale if need be."""
    assert fused.deq_scale is not None
    keywords: Keywords = {**options, "output_dtype": output_dtype, "bias": fused.quant_bias}
    keywords["transpose_x2"] = w.axis == -1
    if not operator.has_comm_mode:
        keywords["comm_mode"] = None
    # A NaN or Inf in x shows in its scale and not in its codes. So does a scale of 0 under jit.
    deq_scale = jnp.where(jnp.isfinite(x.scale).all(), fused.deq_scale, exact.NAN)
    codes, errors = w.codes.view(jnp.int8), []
    for scale in (deq_scale, narrow_scale(deq_scale, output_dtype)):
        keywords["x2_scale"] = scale
        try:
            return FusedPlan(*plan_call(operator, x.codes, codes, ranks=ranks, **keywords))
        except AscendError as error:
            errors.append(error)
    raise errors[0]
