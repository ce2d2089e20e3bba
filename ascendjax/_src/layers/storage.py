"""Stores a layer's quantized operands in a way that its operator takes, and plans the call.

x or w on its way through a layer: codes for the operator, and values for the gradient.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import AscendError, renaming
from ascendjax._src.formats.codecs import codes_from_bytes, element_values
from ascendjax._src.formats.table import FORMATS
from ascendjax._src.ops.call import Inputs, Keywords
from ascendjax._src.ops.operators import MATMUL, QUANT_MATMUL, Operator
from ascendjax._src.ops.plan import Plan, plan_call
from ascendjax._src.quantization.array import QuantizedArray, Static, whole_array
from ascendjax._src.quantization.quantize import round_trip
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import PER_LINE, Tiling, tiling_of
from ascendjax._src.targets.schema import INVALID_ARGUMENT

MaybeQuantized = jax.Array | QuantizedArray


class _Way(NamedTuple):
    """One spelling of the product, as an operator's arguments."""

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
    """Plans the first way that is taken. If none is, raises the refusal of the first."""
    target, refusals = options.get("target"), []
    if target is None:
        ways = iter([_published_way(operator, x, w)])
    else:
        ways = _chips_ways(operator, x, w, output_dtype, target)
    for way in ways:
        keywords = options | way.keywords
        keywords["output_dtype"] = output_dtype
        if target is not None and not way.operator.has_comm_mode:
            keywords["comm_mode"] = None
        try:
            return plan_call(way.operator, way.x1, way.x2, ranks=ranks, **keywords)
        except AscendError as error:
            refusals.append(error)
    names = "In a layer, x1 is x with its batch axes merged, x2 is w, and output_dtype is x's."
    if output_dtype == np.float32 and "output_dtype" in str(refusals[0]):
        names += " So cast x, or a model's activations, to bfloat16 or float16."
    raise AscendError(f"{refusals[0]} {names}", refusals[0].status)


def _published_way(operator: Operator, x: MaybeQuantized, w: MaybeQuantized) -> _Way:
    """With no chip to follow, every recipe has a way."""
    if isinstance(x, QuantizedArray) and isinstance(w, QuantizedArray):
        if operator.takes_int32 and _can_fold(x, w):
            return _folded_at_any_scale(operator, x, w)
    elif operator.takes_weight_only and _has_zero_point(w):
        return _as_they_are(operator, x, w)
    # This row multiplies the two scales first, as a folded zero point does.
    operator = QUANT_MATMUL if operator is MATMUL else operator
    if isinstance(w, QuantizedArray) and _has_zero_point(w):
        w = (w if w.axis == -2 else w.T).dequantize()
    if not isinstance(x, QuantizedArray) or x.zero_point is None:
        return _as_they_are(operator, x, w)
    if _tiling(x).varies_along_k:
        return _as_they_are(operator, x.dequantize(), w)
    shifted = element_values(x.codes, x.quantizer.format) - x.zero_point.reshape(-1, 1)
    return _with(_as_they_are(operator, shifted, w), x1_scale=x.scale)


def _chips_ways(
    operator: Operator, x: MaybeQuantized, w: MaybeQuantized, output_dtype: np.dtype, target: str
) -> Iterator[_Way]:
    """The ways to try, those that lose nothing first."""
    if isinstance(x, QuantizedArray) and _has_zero_point(x):
        if not (operator.takes_int32 and isinstance(w, QuantizedArray) and _can_fold(x, w)):
            raise _cannot_fold(operator, target)
        yield from _with_narrower_scales(_folded(operator, x, w), output_dtype)
        return
    if not isinstance(w, QuantizedArray):
        yield _as_they_are(operator, x, w)
    elif not isinstance(x, QuantizedArray):
        yield (_weight_only if operator.takes_weight_only else _as_they_are)(operator, x, w)
    elif not operator.has_1d_scales:
        yield _as_they_are(operator, x, w)
    else:
        yield _as_they_are(operator, x, w)
        if _tiling(w).powers_of_two:
            yield _as_they_are(operator, x, w.T)
        elif not _tiling(w).varies_along_k and not _has_zero_point(w):
            per_line = _as_they_are(operator, _per_line(x), _per_line(w))
            yield per_line
            if output_dtype == jnp.bfloat16:
                yield _spelled_out(operator, per_line.x1, _per_line(w), output_dtype)
    if operator is MATMUL:
        yield _as_they_are(QUANT_MATMUL, x, w)  # What only the fused operator's kernels take.


def _as_they_are(operator: Operator, x: MaybeQuantized, w: MaybeQuantized) -> _Way:
    return _Way(operator, x, w, {"transpose_x2": isinstance(w, QuantizedArray) and w.axis == -1})


def _with(way: _Way, **keywords: Unpack[Keywords]) -> _Way:
    return way._replace(keywords={**way.keywords, **keywords})


def _spelled_out(
    operator: Operator, x: MaybeQuantized, w: QuantizedArray, scale_dtype: np.dtype
) -> _Way:
    """w as its codes, with its scale and its offset rounded to `scale_dtype`."""
    scale, offset = w.scale, None if w.zero_point is None else -w.zero_point
    if _tiling(w) == PER_LINE:
        scale, offset = jax.tree.map(lambda leaf: leaf.squeeze(w.axis), (scale, offset))
    scale, offset = jax.tree.map(lambda leaf: leaf.astype(scale_dtype), (scale, offset))
    keywords: Keywords = {"x2_scale": scale, "x2_offset": offset, "x2_dtype": w.quantizer.format}
    codes = codes_from_bytes(w.codes, FORMATS[w.quantizer.format])
    return _Way(operator, x, codes, {**keywords, "transpose_x2": w.axis == -1})


def _weight_only(operator: Operator, x: jax.Array, w: QuantizedArray) -> _Way:
    """The chips take integer weights with scales in x's dtype, and count one group as none."""
    kept, group = _tiling(w).block
    if FORMATS[w.quantizer.format].kind != "int" or kept not in (None, 1):
        return _as_they_are(operator, x, w)
    if group is None or group >= w.shape[w.axis]:
        return _spelled_out(operator, x, _per_line(w), x.dtype)
    return _with(_spelled_out(operator, x, w, x.dtype), group_size=group)


def _per_line(q: QuantizedArray) -> QuantizedArray:
    """The same values with a scale for each line, if no scale of `q` varies along k."""
    tiling, shape = _tiling(q), PER_LINE.grid_shape(q.shape, q.axis)
    if tiling.block[0] not in (None, 1) or tiling.grid_shape(q.shape, q.axis)[q.axis] > 1:
        return q
    scale, zero_point = jax.tree.map(
        lambda leaf: jnp.broadcast_to(tiling.to_grid(leaf, q.shape, q.axis), shape),
        (q.scale, q.zero_point),
    )
    quantizer = dataclasses.replace(q.quantizer, granularity="channel", min_scale=None)
    return whole_array(q.codes, scale, quantizer, q.axis, zero_point)


def _can_fold(x: QuantizedArray, w: QuantizedArray) -> bool:
    """Whether x has one zero point, which an `(n,)` int32 bias can undo."""
    are_int8 = x.quantizer.format == w.quantizer.format == "int8"
    w_fits = not _has_zero_point(w) and not _tiling(w).varies_along_k
    return _has_zero_point(x) and _tiling(x).per_tensor and are_int8 and w_fits


def _folded(operator: Operator, x: QuantizedArray, w: QuantizedArray) -> _Way:
    """A static W8A8 layer, as a checkpoint holds it: a scale and an int32 bias for each column."""
    assert x.zero_point is not None
    zero_point = x.zero_point.reshape(())
    sums = w.codes.view(jnp.int8).sum(axis=w.axis, dtype=jnp.int32)
    whole = jnp.rint(zero_point)
    fraction = jnp.rint((zero_point - whole) * sums.astype(jnp.float32))
    bias = -(whole.astype(jnp.int32) * sums + fraction.astype(jnp.int32))
    scale = exact.pin(_per_line(w).scale.squeeze(w.axis) * x.scale.reshape(()))
    # A zero point that is NaN, or so far out that the int32 sum could wrap, shows as NaN.
    largest_sum = jnp.abs(zero_point) * jnp.abs(sums.astype(jnp.float32)) + 128.0**2 * x.k
    scale = jnp.where(largest_sum < 2.0**31, scale, exact.NAN)
    return _with(_spelled_out(operator, x.codes, w, scale.dtype), x2_scale=scale, bias=bias)


def _folded_at_any_scale(operator: Operator, x: QuantizedArray, w: QuantizedArray) -> _Way:
    """`_folded`, where a power of two stays apart if a product of the scales would underflow."""
    underflows = ((w.scale * x.scale.reshape(()) == 0) & (w.scale != 0)).any()
    shift = jnp.where(underflows, np.float32(2**32), np.float32(1))  # An int32 sum is less.
    shifted = dataclasses.replace(x, scale=exact.pin(x.scale * shift))
    return _with(_folded(operator, shifted, w), x1_scale=1 / shift.reshape(1))


def _with_narrower_scales(way: _Way, output_dtype: np.dtype) -> Iterator[_Way]:
    """Scales that stand alone: in float32, then in bfloat16 or cut to the 19 bits of a word."""
    scale = way.keywords["x2_scale"]
    assert isinstance(scale, jax.Array)
    yield way
    narrow = scale.astype(output_dtype) if output_dtype == jnp.bfloat16 else exact.to_bits(scale)
    yield _with(way, x2_scale=narrow)


def _cannot_fold(operator: Operator, target: str) -> AscendError:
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


class Factor(NamedTuple):
    """x as `(m, k)`, or w as `(k, n)`.

    Attributes:
        stored: what the operator takes. It has no gradient.
        values: its float32 values, which carry the gradient.
        original: the floats before quantization, for the backward products.
    """

    stored: MaybeQuantized
    values: jax.Array
    original: jax.Array


def factor(
    name: str,
    x: MaybeQuantized,
    quantizer: Quantizer | None,
    axis: int,
    key: jax.Array | None,
    static: Static | None,
    zero_saturated: bool,
) -> Factor:
    """Quantizes the argument `name` along `axis`, unless it is quantized already."""
    if isinstance(x, QuantizedArray):
        values = x.dequantize() if x.axis == axis else x.dequantize().T
        return Factor(lax.stop_gradient(x), values, values)
    if quantizer is None:
        return Factor(lax.stop_gradient(x), exact.widen(x), x)
    with renaming(scale=f"{name}_scale", zero_point=f"{name}_zero_point"):
        stored, values = round_trip(x, quantizer, axis, key, static, zero_saturated)
    return Factor(stored, values, x)


def keys_for(stack: jax.Array, key: jax.Array | None) -> jax.Array | None:
    """A key for each matrix of a stack."""
    return None if key is None else jax.random.split(key, len(stack))
