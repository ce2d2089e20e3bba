"""Converts a layer's quantized operands to a form that its operator accepts, and plans the call.

`plan_product` is the entry point. For a chip it tries the conversions that are listed in
`_candidates_on_chip`, in that order. The helpers that build a call's arguments are last.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.errors import AscendError, NotModelledError
from ascendjax._src.formats.codecs import codes_from_bytes, element_values
from ascendjax._src.formats.table import FORMATS
from ascendjax._src.kernels import integer_groups
from ascendjax._src.ops.call import Inputs, Keywords
from ascendjax._src.ops.operators import MATMUL, QUANT_MATMUL, Operator
from ascendjax._src.ops.plan import Plan, plan_call
from ascendjax._src.quantization.array import QuantizedArray, unsharded_array
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import PER_LINE, Tiling, other_axis, tiling_of
from ascendjax._src.targets.schema import INVALID_ARGUMENT

MaybeQuantized = jax.Array | QuantizedArray


class _Product(NamedTuple):
    """The product that a layer wants to compute."""

    operator: Operator
    x: MaybeQuantized
    w: MaybeQuantized
    output_dtype: np.dtype


class _Candidate(NamedTuple):
    """An operator, and arguments with which it would compute the product."""

    operator: Operator
    x1: MaybeQuantized
    x2: MaybeQuantized
    keywords: Keywords


def plan_product(
    operator: Operator,
    x: MaybeQuantized,
    w: MaybeQuantized,
    output_dtype: np.dtype,
    ranks: int | None,
    options: Keywords,
) -> tuple[Plan, Inputs[jax.Array]]:
    """Tries each conversion of the operands, and plans the first call that the chip accepts.

    If the chip accepts none, this raises its error for the first. But if it would accept one that
    is not modelled, this raises that NotModelledError.
    """
    target, errors = options.get("target"), []
    if target is None:
        candidates = iter([_candidate_without_target(operator, x, w)])
    else:
        candidates = _candidates_on_chip(_Product(operator, x, w, output_dtype), target)
    for candidate in candidates:
        if "bias" in options and "bias" in candidate.keywords:
            continue  # The conversion's own bias would replace the layer's.
        keywords = options | candidate.keywords
        keywords["output_dtype"] = output_dtype
        if target is not None and not candidate.operator.has_comm_mode:
            keywords["comm_mode"] = None
        try:
            plan, inputs = plan_call(
                candidate.operator, candidate.x1, candidate.x2, ranks=ranks, **keywords
            )
        except AscendError as error:
            errors.append(error)
        else:
            return _in_stored_layout(plan, inputs, w)
    for refusal in errors:
        if isinstance(refusal, NotModelledError):
            raise refusal
    hint = "In a layer, x1 is x with its batch axes merged, x2 is w, and output_dtype is x's."
    if target is not None and output_dtype == np.float32:
        hint += (
            " If the chip cannot give float32, cast x, or a model's activations, to bfloat16 or "
            "float16."
        )
    raise AscendError(f"{errors[0]} {hint}", errors[0].status)


def _in_stored_layout(
    plan: Plan, inputs: Inputs[jax.Array], w: MaybeQuantized
) -> tuple[Plan, Inputs[jax.Array]]:
    """Transposes x2 back if an MX or int4 kernel of the chip takes only the other layout.

    XLA cancels the two transpositions, so the weight is not copied at each call.
    """
    was_transposed = isinstance(w, QuantizedArray) and inputs.x2.k_axis != w.axis
    if not was_transposed or plan.scheme.name not in ("mx", "int4"):
        return plan, inputs
    x2 = inputs.x2.transposed()
    specs = jax.tree.map(
        lambda array, spec: spec._replace(shape=array.shape[array.ndim - len(spec.shape) :]),
        x2,
        dataclasses.replace(plan.x2, k_axis=x2.k_axis),
    )
    return plan._replace(inputs=plan.inputs._replace(x2=specs)), inputs._replace(x2=x2)


def _candidates_on_chip(product: _Product, target: str) -> Iterator[_Candidate]:
    """Yields the result of each conversion that applies, in order of preference.

    A conversion returns None for a product that it does not apply to. The manual has the same
    conversions in a table, in docs/training.md under "Under a target".
    """
    conversions: list[Callable[[_Product], _Candidate | None]]
    if _has_zero_point(product.x):
        if not (product.operator.takes_int32 and _can_fold(product.x, product.w)):
            raise _zero_point_error(product.operator, target)
        conversions = [_zero_point_as_bias, _zero_point_as_bias_with_narrow_scale]
    else:
        conversions = [
            _int4_words,
            _no_conversion,
            _weight_only_scales_in_x_dtype,
            _weight_only_with_offsets,
            _weight_only_in_shorter_groups,
            _scale_per_token_and_channel,
            _bfloat16_weight_scales,
            _zero_bias,
        ]
    candidates = []
    for convert in conversions:
        if (candidate := convert(product)) is not None:
            candidates.append(candidate)
            yield candidate
    if product.operator.takes_weight_only:
        yield from map(_transposed_weight, candidates)
        if _is_weight_only(product) and 0 in (*product.x.shape, *product.w.shape):
            yield _with_keywords(candidates[0], target=None, comm_mode=None)  # It has no sum.


def _zero_point_as_bias(product: _Product) -> _Candidate:
    """Folds x's zero point into an int32 bias, with `x_scale * w_scale` in float32."""
    operator, x, w, _ = product
    assert isinstance(x, QuantizedArray) and isinstance(w, QuantizedArray)
    return _fold_zero_point(operator, x, w)


def _zero_point_as_bias_with_narrow_scale(product: _Product) -> _Candidate:
    """Folds x's zero point, with the scale in bfloat16 or truncated to a scale word's 19 bits."""
    candidate = _zero_point_as_bias(product)
    scale = candidate.keywords["x2_scale"]
    assert isinstance(scale, jax.Array)
    return _with_keywords(candidate, x2_scale=narrow_scale(scale, product.output_dtype))


def narrow_scale(scale: jax.Array, output_dtype: np.dtype) -> jax.Array:
    """Converts a static float32 scale to bfloat16 for that output, and otherwise to words."""
    return scale.astype(jnp.bfloat16) if output_dtype == jnp.bfloat16 else exact.to_bits(scale)


def _int4_words(product: _Product) -> _Candidate | None:
    """Passes int4 weights with scale words, and for an int8 x with the correction of W4A8."""
    operator, x, w, _ = product
    if not (isinstance(x, QuantizedArray) and isinstance(w, QuantizedArray)):
        return None
    is_w4a8 = x.quantizer.format == "int8"
    needs_words = is_w4a8 or (x.quantizer.format == "int4" and operator.has_experts)
    if not (operator.takes_int4_words and needs_words and w.quantizer.format == "int4"):
        return None
    stored = _broadcast_scales(w)
    w = stored if stored.axis == -2 else stored.T
    channels, group = _tiling(w).block
    if channels != 1 or _tiling(w).powers_of_two:
        return None
    keywords: Keywords = {"x2_scale": exact.to_bits(w.scale), "group_size": group}
    if w.zero_point is not None:
        keywords["x2_offset"] = -w.zero_point * w.scale
    if is_w4a8:
        keywords["bias"] = w4a8_correction(stored)
    return _Candidate(
        operator, _broadcast_scales(x), codes_from_bytes(w.codes, FORMATS["int4"]), keywords
    )


def w4a8_correction(w: QuantizedArray) -> jax.Array:
    """Returns the bias of integer W4A8: 8 times the sum over k of the codes times their scales.

    Each group's integer sum is scaled. Per channel, that gives the bits of a checkpoint's tensor.
    """
    if len(w.shape) > 2:
        return jax.vmap(w4a8_correction)(w)
    x2 = Operand(w.codes, w.scale, "int4", _tiling(w), w.axis)
    return integer_groups.sum_groups(
        x2,
        jnp.full((1, x2.k), 8, jnp.int8),
        lambda total, sums, scale: total + exact.pin(sums * scale),
    )[0]


def _no_conversion(product: _Product) -> _Candidate | None:
    """Passes the operands unchanged, except for weight-only quantization."""
    if _is_weight_only(product):
        return None
    return _unconverted(product.operator, product.x, product.w)


def _weight_only_scales_in_x_dtype(product: _Product) -> _Candidate | None:
    """Rounds the scales and zero points of the weights to x's dtype, as the chips require."""
    if not _is_weight_only(product):
        return None
    operator, x, w, _ = product
    assert not isinstance(x, QuantizedArray) and isinstance(w, QuantizedArray)
    _, group_size = _tiling(w).block
    if group_size is None or group_size >= w.shape[w.axis]:
        # The chips treat a single group along k as per-channel quantization.
        return _with_explicit_scales(operator, x, _broadcast_scales(w), x.dtype)
    return _with_keywords(_with_explicit_scales(operator, x, w, x.dtype), group_size=group_size)


def _weight_only_with_offsets(product: _Product) -> _Candidate | None:
    """Adds offsets of zero, for a chip that requires offsets."""
    candidate = _weight_only_scales_in_x_dtype(product)
    if candidate is None or _has_zero_point(product.w):
        return None
    zeros = jax.tree.map(jnp.zeros_like, candidate.keywords["x2_scale"])
    return _with_keywords(candidate, x2_offset=zeros)


def _weight_only_in_shorter_groups(product: _Product) -> _Candidate | None:
    """Repeats the scales of each group, so that the groups' length divides 256 and k."""
    if not _is_weight_only(product):
        return None
    w = product.w
    assert isinstance(w, QuantizedArray)
    if (group := _tiling(w).block[1]) is None:
        return None
    length, k = math.gcd(group, w.shape[w.axis], 256), w.shape[w.axis]
    source = np.arange(0, k, length) // group
    scale, zero_point = jax.tree.map(lambda x: x.take(source, w.axis), (w.scale, w.zero_point))
    quantizer = dataclasses.replace(w.quantizer, granularity=(1, length))
    shorter = unsharded_array(w.codes, scale, quantizer, w.axis, zero_point)
    return _weight_only_scales_in_x_dtype(product._replace(w=shorter))


def _zero_bias(product: _Product) -> _Candidate | None:
    """Adds a bias of zeros to int8 in blocks, for a chip that requires a bias."""
    operator, x, w, _ = product
    if operator != MATMUL or not isinstance(w, QuantizedArray):
        return None
    if w.quantizer.format != "int8" or not _tiling(w).varies_along_k:
        return None
    zeros = jnp.zeros(w.shape[other_axis(w.axis)], jnp.float32)
    return _with_keywords(_unconverted(operator, x, w), bias=zeros)


def _transposed_weight(candidate: _Candidate) -> _Candidate:
    """Stores the weight the other way round. int4 is packed in pairs, so an odd k gains a zero."""
    operator, x1, x2, keywords = candidate
    if isinstance(x2, QuantizedArray):
        return _Candidate(operator, x1, x2.T, {**keywords, "transpose_x2": x2.axis == -2})
    was_transposed = bool(keywords.get("transpose_x2"))
    scale, offset = jax.tree.map(
        lambda leaf: leaf.mT if leaf.ndim == x2.ndim else leaf,
        (keywords.get("x2_scale"), keywords.get("x2_offset")),
    )
    codes, transposed = x2.mT, not was_transposed
    if x2.dtype == jnp.int4 and not isinstance(x1, QuantizedArray) and x1.shape[-1] % 2:
        n_first = x2 if was_transposed else codes
        x1, codes = (jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)]) for x in (x1, n_first))
        if was_transposed:
            return _Candidate(operator, x1, codes, keywords)
    keywords = {**keywords, "x2_scale": scale, "x2_offset": offset, "transpose_x2": transposed}
    return _Candidate(operator, x1, codes, keywords)


def _scale_per_token_and_channel(product: _Product) -> _Candidate | None:
    """Repeats a per-tensor scale for each token or channel, for a chip that takes no single one."""
    operator, x, w, _ = product
    if not (isinstance(x, QuantizedArray) and isinstance(w, QuantizedArray)):
        return None
    if not operator.has_1d_scales or _tiling(w).varies_along_k or _has_zero_point(w):
        return None
    return _unconverted(operator, _broadcast_scales(x), _broadcast_scales(w))


def _bfloat16_weight_scales(product: _Product) -> _Candidate | None:
    """Rounds w's per-channel scales to bfloat16, for a bfloat16 result."""
    if product.output_dtype != jnp.bfloat16:
        return None
    repeated = _scale_per_token_and_channel(product)
    if repeated is None:
        return None
    assert isinstance(repeated.x2, QuantizedArray)
    return _with_explicit_scales(product.operator, repeated.x1, repeated.x2, product.output_dtype)


def _candidate_without_target(
    operator: Operator, x: MaybeQuantized, w: MaybeQuantized
) -> _Candidate:
    """Returns the one candidate for `target=None`, where every recipe can be computed."""
    if isinstance(x, QuantizedArray) and isinstance(w, QuantizedArray):
        if operator.takes_int32 and _can_fold(x, w):
            return _fold_zero_point_without_underflow(operator, x, w)
    elif operator.takes_weight_only and _has_zero_point(w):
        return _unconverted(operator, x, w)
    # quant_matmul multiplies the two scales first, as a product with a folded zero point does.
    operator = QUANT_MATMUL if operator == MATMUL else operator
    if isinstance(w, QuantizedArray) and _has_zero_point(w):
        w = (w if w.axis == -2 else w.T).dequantize()
    if not isinstance(x, QuantizedArray) or x.zero_point is None:
        return _unconverted(operator, x, w)
    if _tiling(x).varies_along_k:
        return _unconverted(operator, x.dequantize(), w)
    shifted = element_values(x.codes, x.quantizer.format) - x.zero_point.reshape(-1, 1)
    return _with_keywords(_unconverted(operator, shifted, w), x1_scale=x.scale)


def _is_weight_only(product: _Product) -> bool:
    """Whether x is float, and w has float scales with a granularity for weight-only calls."""
    operator, x, w, _ = product
    if isinstance(x, QuantizedArray) or not isinstance(w, QuantizedArray):
        return False
    tiling = _tiling(w)
    return operator.takes_weight_only and tiling.block[0] in (None, 1) and not tiling.powers_of_two


def _unconverted(operator: Operator, x: MaybeQuantized, w: MaybeQuantized) -> _Candidate:
    return _Candidate(
        operator, x, w, {"transpose_x2": isinstance(w, QuantizedArray) and w.axis == -1}
    )


def _with_keywords(candidate: _Candidate, **keywords: Unpack[Keywords]) -> _Candidate:
    return candidate._replace(keywords={**candidate.keywords, **keywords})


def _with_explicit_scales(
    operator: Operator, x: MaybeQuantized, w: QuantizedArray, scale_dtype: np.dtype
) -> _Candidate:
    """Passes w as codes, with its scale and its offset as arguments in `scale_dtype`."""
    scale, offset = w.scale, None if w.zero_point is None else -w.zero_point
    if _tiling(w) == PER_LINE:
        scale, offset = jax.tree.map(lambda leaf: leaf.squeeze(w.axis), (scale, offset))
    scale, offset = jax.tree.map(lambda leaf: leaf.astype(scale_dtype), (scale, offset))
    keywords: Keywords = {"x2_scale": scale, "x2_offset": offset, "x2_dtype": w.quantizer.format}
    codes = codes_from_bytes(w.codes, FORMATS[w.quantizer.format])
    return _Candidate(operator, x, codes, {**keywords, "transpose_x2": w.axis == -1})


def _broadcast_scales(q: QuantizedArray) -> QuantizedArray:
    """Gives `q` one scale per token or channel. Scales of smaller or 2-D blocks are kept."""
    tiling, shape = _tiling(q), PER_LINE.grid_shape(q.shape, q.axis)
    if tiling.block[0] not in (None, 1) or tiling.grid_shape(q.shape, q.axis)[q.axis] > 1:
        return q
    scale, zero_point = jax.tree.map(
        lambda leaf: jnp.broadcast_to(tiling.to_grid(leaf, q.shape, q.axis), shape),
        (q.scale, q.zero_point),
    )
    quantizer = dataclasses.replace(q.quantizer, granularity="channel", min_scale=None)
    return unsharded_array(q.codes, scale, quantizer, q.axis, zero_point)


def _can_fold(x: MaybeQuantized, w: MaybeQuantized) -> bool:
    """Whether x has a single zero point, which an `(n,)` int32 bias can compensate."""
    if not (isinstance(x, QuantizedArray) and isinstance(w, QuantizedArray)):
        return False
    are_int8 = x.quantizer.format == w.quantizer.format == "int8"
    w_is_supported = not _has_zero_point(w) and not _tiling(w).varies_along_k
    return _has_zero_point(x) and _tiling(x).per_tensor and are_int8 and w_is_supported


def _fold_zero_point(operator: Operator, x: QuantizedArray, w: QuantizedArray) -> _Candidate:
    """Returns a static W8A8 call as checkpoints store it: a scale and int32 bias per column."""
    assert x.zero_point is not None
    scale, bias = folded_zero_point(w, x.scale.reshape(()), x.zero_point.reshape(()))
    return _with_keywords(
        _with_explicit_scales(operator, x.codes, w, scale.dtype), x2_scale=scale, bias=bias
    )


def folded_zero_point(
    w: QuantizedArray, x_scale: jax.Array, zero_point: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns each column's scale and int32 bias. x has one scale, or one for each of a stack."""
    if x_scale.ndim:
        x_scale, zero_point = x_scale[..., None], zero_point[..., None]
    sums = w.codes.view(jnp.int8).sum(axis=w.axis, dtype=jnp.int32)
    whole = jnp.rint(zero_point)
    fraction = jnp.rint((zero_point - whole) * sums.astype(jnp.float32))
    bias = -(whole.astype(jnp.int32) * sums + fraction.astype(jnp.int32))
    scale = exact.pin(_broadcast_scales(w).scale.squeeze(w.axis) * x_scale)
    # The result is NaN if the zero point is NaN, or so large that the int32 sum could overflow.
    largest_sum = (
        jnp.abs(zero_point) * jnp.abs(sums.astype(jnp.float32)) + 128.0**2 * w.shape[w.axis]
    )
    return jnp.where(largest_sum < 2.0**31, scale, exact.NAN), bias


def _fold_zero_point_without_underflow(
    operator: Operator, x: QuantizedArray, w: QuantizedArray
) -> _Candidate:
    """Like `_fold_zero_point`, but applies a power of two separately if the scales underflow."""
    underflows = ((w.scale * x.scale.reshape(()) == 0) & (w.scale != 0)).any()
    # An int32 sum is less than 2**32, so this shift is enough.
    shift = jnp.where(underflows, np.float32(2**32), np.float32(1))
    shifted = dataclasses.replace(x, scale=exact.pin(x.scale * shift))
    return _with_keywords(_fold_zero_point(operator, shifted, w), x1_scale=1 / shift.reshape(1))


def _zero_point_error(operator: Operator, target: str) -> AscendError:
    start = f"On {target}, x's zero point goes into an int32 bias"
    if not operator.takes_int32:
        fix = "Use linear, row_parallel_linear with scatter_axis=None, or target=None."
        return AscendError(f"{start}, which {operator.name} lacks. {fix}", INVALID_ARGUMENT)
    return AscendError(
        f'{start} with one value for each column. So x must be int8 with granularity "tensor", '
        'and w symmetric int8 with "tensor" or "channel". Quantize them so, or use target=None.',
        INVALID_ARGUMENT,
    )


def _has_zero_point(x: MaybeQuantized) -> bool:
    return isinstance(x, QuantizedArray) and x.zero_point is not None


def _tiling(q: QuantizedArray) -> Tiling:
    return tiling_of(q.quantizer.granularity)
