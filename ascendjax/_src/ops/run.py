"""Runs a planned call on one rank.

`run_rank` runs the collective before the matmul, the matmul, and the collective after it.
`rank_partial` is the matmul: the scheme's accumulator, followed by the plan's steps. `apply_steps`
works on JAX arrays for the operators, and on NumPy arrays for `verify`.
"""

import dataclasses
import functools
from collections.abc import Hashable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import AnyArray
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.codecs import element_values, refuse_code_gradient
from ascendjax._src.formats.scale_words import truncate_to_19_bits
from ascendjax._src.formats.table import storage_dtype
from ascendjax._src.gradients import straight_through
from ascendjax._src.kernels import dot, few_rows, grouped, integer_groups
from ascendjax._src.kernels.floats import code_values
from ascendjax._src.ops import int4, reduce
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import IGNORED_BIAS, Plan
from ascendjax._src.ops.reduce import all_reduce_sum, reduce_scatter_sum
from ascendjax._src.ops.terms import Arithmetic, Terms, saturate
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import Shape
from ascendjax._src.targets.schema import X2_SCALE_STEPS, Step

_JAX_ARITHMETIC = Arithmetic(exact.add, exact.pin, exact.round_to, truncate_to_19_bits)


@functools.partial(jax.jit, static_argnums=(0, 2))
def run_rank(plan: Plan, stored: Inputs[jax.Array], axis_name: Hashable = None) -> jax.Array:
    """Returns this rank's result, from the arrays as the user stored them."""
    if 0 in plan.output_shape and not plan.operator.has_ranks:
        return jnp.zeros(plan.output_shape, plan.output_dtype)
    if plan.operator.has_experts:
        partial = _map_over_experts(plan, stored)
    elif plan.batch:
        partial = _map_over_batch(plan, plan.with_batch_axes(stored), plan.batch)
    else:
        inputs = canonical_inputs(plan, stored)
        if plan.operator.gathers:
            inputs = inputs._replace(x1=_gather_rows(plan, inputs.x1, axis_name))
        partial = rank_partial(plan, inputs)
    if plan.operator.scatters:
        return reduce_scatter_sum(partial, plan.output_dtype, plan.rank_sum, axis_name)
    if plan.operator.all_reduces:
        return all_reduce_sum(partial, plan.output_dtype, plan.rank_sum, axis_name)
    if plan.output_dtype == np.int8:  # It has no NaN for an invalid group list.
        partial = jnp.where(jnp.isnan(partial), -128, partial)
    return partial.astype(plan.output_dtype)


def canonical_inputs(plan: Plan, stored: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """Converts one rank's inputs to the layout of `Operand.with_canonical_scales`."""
    if plan.ignores_bias:  # The chip takes this call, so planning does not refuse it.
        raise AscendError(
            f"On {plan.target}, {IGNORED_BIAS}. To have it added, pass a float32 x2_scale or an "
            "x1_scale of ones. For the chip's own result, leave the bias out."
        )
    x1, x2, bias, residual, _ = exact.opaque(stored)
    if bias is not None:
        bias = bias.reshape(plan.n) if plan.adds_integers else exact.widen(bias).reshape(plan.n)
    residual = None if residual is None else exact.widen(residual)
    return Inputs(
        x1.with_canonical_scales(plan.scale_block),
        x2.with_canonical_scales(plan.scale_block),
        bias,
        residual,
    )


def rank_partial(plan: Plan, inputs: Inputs[jax.Array]) -> jax.Array:
    """Returns the partial of canonical inputs, rounded to the output dtype but held in float32.

    Its gradient is that of the scheme's formula, and is not rounded. An int32 output stays int32.
    """
    chex.assert_equal(inputs.x1.k, inputs.x2.k)
    if plan.int4_kernel:
        return _int4_partial(plan, inputs)
    if plan.signature and plan.signature.bias_starts_sum:
        plan, inputs = plan._replace(steps=()), _with_bias_as_first_block(inputs, plan.k_block)
    partial = _integer_partial(plan, inputs) if plan.adds_integers else _float_partial(plan, inputs)
    return _add_residual(plan, partial, inputs.residual, _JAX_ARITHMETIC)


def apply_steps(
    plan: Plan, y: AnyArray, terms: Terms[AnyArray], arithmetic: Arithmetic[AnyArray]
) -> AnyArray:
    """Applies the plan's steps to an accumulator, rounds it, and adds any residual."""
    if plan.target is not None:  # A chip multiplies its scales in float32.
        arithmetic = arithmetic._replace(keeps_scale_range=False)
    for step in plan.steps:
        y = arithmetic.finalize(_apply_step(step, y, terms, plan.output_dtype, arithmetic))
        if step in X2_SCALE_STEPS and terms.x2_scale is not None:
            y = saturate(y, terms.x2_scale, plan.saturates_at)
    return _add_residual(
        plan, arithmetic.round_to(y, plan.output_dtype), terms.residual, arithmetic
    )


def apply_weight_steps(
    plan: Plan, codes: AnyArray, terms: Terms[AnyArray], arithmetic: Arithmetic[AnyArray]
) -> AnyArray:
    """Dequantizes the float32 values of weight-only codes. Any rounding is to x1's dtype."""
    weights, dtype = codes, storage_dtype(plan.x1.element_type)
    for step in plan.weight_steps:
        weights = arithmetic.finalize(_apply_step(step, weights, terms, dtype, arithmetic))
    return weights


def _gather_rows(plan: Plan, x1: Operand[jax.Array], axis_name: Hashable) -> Operand[jax.Array]:
    """Returns the rows of x1 from all ranks, in rank order."""
    codes = reduce.all_gather(refuse_code_gradient(x1.codes, x1.element_type), axis_name)
    scale = x1.scale
    if scale is not None and plan.gathers_x1_scale:
        scale = reduce.all_gather(scale, axis_name)
    elif scale is not None:
        scale = jnp.broadcast_to(scale[:1], (len(codes), 1))
    return dataclasses.replace(x1, codes=codes, scale=scale)


def _map_over_batch(plan: Plan, stored: Inputs[jax.Array], batch: Shape) -> jax.Array:
    """Maps over the batch axes. An array that has length 1 on one is shared, not repeated."""
    if not batch:
        return rank_partial(plan, canonical_inputs(plan, stored))
    axes = jax.tree.map(lambda x: 0 if len(x) == batch[0] else None, stored)
    arrays = jax.tree.map(lambda x: x if len(x) == batch[0] else x[0], stored)
    return jax.vmap(lambda entry: _map_over_batch(plan, entry, batch[1:]), in_axes=(axes,))(arrays)


def _map_over_experts(plan: Plan, stored: Inputs[jax.Array]) -> jax.Array:
    """Multiplies each group of rows by its expert."""
    assert stored.groups is not None
    # The axes for vmap: all experts share x1, and each has its own x2 and bias.
    each_expert: object = Inputs(None, 0, 0)  # type: ignore[arg-type,type-var]
    arrays = Inputs(stored.x1, stored.x2, stored.bias)
    inputs = jax.vmap(functools.partial(canonical_inputs, plan), (each_expert,), each_expert)(
        arrays
    )

    def multiply(
        x1: Operand[jax.Array], expert: tuple[Operand[jax.Array], jax.Array | None]
    ) -> jax.Array:
        return rank_partial(plan, Inputs(x1, *expert))

    return grouped.product(multiply, inputs.x1.as_bytes(), (inputs.x2, inputs.bias), stored.groups)


def _integer_partial(plan: Plan, inputs: Inputs[jax.Array]) -> jax.Array:
    """Computes a partial whose bias is added to the int32 accumulator."""
    x1, x2 = inputs.x1, inputs.x2
    total = dot.integer_product(x1, x2)
    if inputs.bias is not None:
        total += inputs.bias[None, :]
    if plan.output_dtype == np.int32:
        return total
    after_bias = plan._replace(steps=tuple(x for x in plan.steps if x is not Step.BIAS))
    x2 = x2.k_first()
    scales = Terms(x1_scale=x1.scale, x2_scale=x2.scale, zero_point=x2.zero_point)
    return apply_steps(after_bias, total.astype(jnp.float32), scales, _JAX_ARITHMETIC)


def _int4_partial(plan: Plan, inputs: Inputs[jax.Array]) -> jax.Array:
    x1, x2 = inputs.x1, inputs.x2
    terms = Terms(
        None if inputs.bias is None else inputs.bias[None, :],
        None if x1.scale is None else x1.scale[:, :1],
        zero_point=x2.k_first().zero_point,
    )
    sum_groups = functools.partial(integer_groups.sum_groups, x2)
    codes = dot.to_dot_dtype(x1.codes, x1.element_type, jnp.int8)
    product = functools.partial(int4.product, plan, codes, terms, sum_groups, _JAX_ARITHMETIC)
    # XLA (JAX 0.10 and 0.12) is many times slower if it adds the digits while it writes a tile.
    has_digit_tiles = plan.operator.has_experts and terms.bias is not None
    y = exact.compute_unfused(product) if has_digit_tiles else product()
    return exact.round_to(y, plan.output_dtype)


def _with_bias_as_first_block(inputs: Inputs[jax.Array], width: int) -> Inputs[jax.Array]:
    """Puts a k-block in front whose product is 1, and whose scales are 1 and the bias."""

    def extended(x: Operand[jax.Array], first_scale: jax.Array) -> Operand[jax.Array]:
        assert x.scale is not None and x.k_axis == -1
        codes = jnp.pad(x.codes, ((0, 0), (width, 0))).at[:, 0].set(1)
        scale = jnp.concatenate([first_scale[:, None], x.scale], axis=1)
        return dataclasses.replace(x, codes=codes, scale=scale)

    assert inputs.bias is not None
    ones = jnp.ones(inputs.x1.lines, jnp.float32)
    return Inputs(extended(inputs.x1, ones), extended(inputs.x2, inputs.bias))


def _float_partial(plan: Plan, inputs: Inputs[jax.Array]) -> jax.Array:
    """Computes the value with the scheme's kernel, and the gradient with its formula."""
    x1, x2 = inputs.x1, _dequantize_weights(plan, inputs.x2) if plan.weight_steps else inputs.x2
    scales = (None, None) if plan.scheme.scales_in_sum else (x1.scale, x2.k_first().scale)

    def finish(y: jax.Array, bias: jax.Array | None) -> jax.Array:
        row_of_bias = None if bias is None else bias[None, :]
        return apply_steps(plan, y, Terms(row_of_bias, *scales), _JAX_ARITHMETIC)

    total = plan.scheme.formula(x1, x2)
    if plan.weight_steps and few_rows.applies(x1, inputs.x2):
        left, codes = lax.stop_gradient((code_values(x1), inputs.x2))
        value = few_rows.product(
            left, codes, lambda part: _dequantize_weights(plan, part).codes, dot.dot_dtype(x1, x2)
        )
        total = straight_through(value, total)
    plain = finish(total, inputs.bias)
    if plan.scheme.kernel is None or 0 in (x1.lines, x1.k, x2.lines):
        return plain
    return straight_through(
        plan.scheme.kernel(*lax.stop_gradient((x1, x2, inputs.bias)), finish), plain
    )


def _dequantize_weights(plan: Plan, x2: Operand[jax.Array]) -> Operand[jax.Array]:
    """Dequantizes a weight-only x2. The result is held in float32, and so is its gradient."""
    assert x2.tiling is not None
    tiling, shape = x2.tiling, x2.codes.shape
    scale, zero_point = jax.tree.map(
        lambda grid: tiling.spread(grid, shape, x2.k_axis), (x2.scale, x2.zero_point)
    )
    codes = element_values(x2.codes, x2.element_type)
    weights = apply_weight_steps(
        plan, codes, Terms(x2_scale=scale, zero_point=zero_point), _JAX_ARITHMETIC
    )
    is_rounded = plan.weight_steps[-1] is Step.ROUND
    return Operand(
        weights, None, plan.x1.element_type if is_rounded else "float32", None, x2.k_axis
    )


def _add_residual(
    plan: Plan, partial: AnyArray, residual: AnyArray | None, arithmetic: Arithmetic[AnyArray]
) -> AnyArray:
    if residual is None:
        return partial
    total = arithmetic.finalize(arithmetic.add(partial, residual))
    return arithmetic.round_to(total, plan.output_dtype)


def _apply_step(
    step: Step,
    y: AnyArray,
    terms: Terms[AnyArray],
    dtype: np.dtype,
    arithmetic: Arithmetic[AnyArray],
) -> AnyArray:
    match step:
        case Step.BIAS:
            return arithmetic.add(y, _required(terms.bias))
        case Step.OFFSET:
            return y - _required(terms.zero_point)
        case Step.X1_SCALE:
            return y * _required(terms.x1_scale)
        case Step.X2_SCALE:
            return y * _required(terms.x2_scale)
        case Step.SCALES:
            scales = terms.x1_scale, terms.x2_scale
            if arithmetic.keeps_scale_range and not any(x is None for x in scales):
                x1_scale, x2_scale = (exact.split_scale(_required(x)) for x in scales)
                return exact.times_scales(y, x1_scale, x2_scale, arithmetic.finalize)
            return y * _scale_product(terms, arithmetic)
        case Step.SCALES_19_BITS:
            return y * arithmetic.truncate(_scale_product(terms, arithmetic))
        case Step.TO_INT8:
            return (y.round().clip(-256, 255) - _required(terms.zero_point)).clip(-128, 127)
        case Step.FLOAT16:
            return arithmetic.round_to(y, np.float16)
        case Step.ROUND:
            return arithmetic.round_to(y, dtype)


def _scale_product(terms: Terms[AnyArray], arithmetic: Arithmetic[AnyArray]) -> AnyArray:
    if terms.x1_scale is None:
        return _required(terms.x2_scale)
    if terms.x2_scale is None:
        return terms.x1_scale
    return arithmetic.finalize(terms.x1_scale * terms.x2_scale)


def _required(term: AnyArray | None) -> AnyArray:
    assert term is not None, "A plan has no step whose term is absent."
    return term
