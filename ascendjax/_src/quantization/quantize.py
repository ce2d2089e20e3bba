"""Quantizes floats to codes and scales.

`quantize` returns the codes, and `fake_quantize` returns their values with a straight-through
gradient. The helpers compute those gradients, and each chip's dynamic scales.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, TargetName, flag, float_array, prng_key
from ascendjax._src.errors import AscendError
from ascendjax._src.formats import codecs
from ascendjax._src.formats.codecs import element_values
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, FORMATS
from ascendjax._src.gradients import refuse_gradient, straight_through
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.quantization.array import (
    QuantizedArray,
    StaticScale,
    dequantized,
    read_static,
    static_grid,
    static_grids,
    unsharded_array,
)
from ascendjax._src.quantization.chip_support import check_chip_supports
from ascendjax._src.quantization.default_axis import read_axis
from ascendjax._src.quantization.quantizer import (
    Quantizer,
    check_quantizer,
    scale_and_zero_point_of,
    scale_of,
)
from ascendjax._src.quantization.tiling import from_blocks, per_block, tiling_of, to_blocks
from ascendjax._src.targets.chips import get_target

MIN_RECIPROCAL_SCALE = np.float32(1e-12)


_ONE = np.float32(1)

_MAX_REDUCTION_LENGTH = 32
_SHIFT_TO_ZERO = -512  # A shift that takes every finite value to zero.


# amax / (amax * (1 / MAX)) rounds three times, so a block's maximum can come out just above MAX.
_CLIP_TOLERANCE = np.float32(1 + 2.0**-21)
_HALF_STEP_TOLERANCE = np.float32(0.5 + 2.0**-13)  # Includes that error, for quotients up to 255.
_NO_GRADIENT = (
    "quantize cannot be differentiated: only the scale would carry a gradient. Use fake_quantize, "
    "linear or row_parallel_linear, or put stop_gradient on the input."
)


@on_any_mesh()
def quantize(
    x: ArrayLike,
    quantizer: Quantizer,
    *,
    axis: int | None = None,
    key: jax.Array | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    target: TargetName | None = None,
) -> QuantizedArray:
    """Quantizes as the Ascend 950 kernels do: `codes = encode(x / scale)`, saturating.

    With amax the largest magnitude of a block and MAX the format's, the scale is `amax * (1 / MAX)`
    per tensor or channel, `amax / MAX` for 2-D blocks, and a power of two for MX. A partial last
    block uses the elements it has. An all-zero block has scale 0 (MX: code 0). A block with NaN or
    Inf has zero codes and a NaN or Inf scale, so it dequantizes to NaN. Differentiating raises:
    use `fake_quantize`.

    With `symmetric=False`, `codes = encode(x / scale + zero_point)`. A block's range is widened to
    hold 0, and its zero point is rounded to a code, as in a checkpoint.

    Args:
        x: float16, bfloat16 or float32, of any shape. float64 is rounded to float32 first.
        quantizer: the format and the granularity.
        axis: the axis that a matmul will contract: -1 for x1, 0 for an x2 stored `(k, n)`. By
            default the last, but a square weight must state it: its shape cannot show a mistake.
        key: a PRNG key, for stochastic rounding.
        scale: a static scale to use instead, laid out as for `QuantizedArray.from_codes`, or one
            scalar for every block. Blocks with NaN or Inf still get a NaN scale. A scale of 0
            is for a block of zeros: on any other it is refused, or gives NaN if either is traced.
        zero_point: goes with `scale` where the quantizer has `symmetric=False`; same layout.
        target: follows that chip's dynamic quantizer. "A2" and "A3" multiply by `MAX / amax`, which
            can break a tie the other way, and have integer formats only. Every chip takes a zero
            point from the range as it is, and leaves it unrounded. A static scale always divides.
            A dynamic quantizer that the chip does not have is refused.

    Examples:
        >>> q = aj.quantize(jnp.array([[1.0, -127.0]]), aj.Quantizer("int8", "channel"))
        >>> q.codes.tolist(), q.scale.tolist()
        ([[1, -127]], [[1.0]])
    """
    check_quantizer(quantizer)
    values = float_array(x, "x")
    k_axis, source = read_axis(axis, values.shape)
    static = read_static(scale, zero_point, "", values, quantizer, axis)
    chip = None if target is None else get_target(target).name
    if chip is not None and static is None:
        check_chip_supports(quantizer, chip)
    q = quantize_checked(values, quantizer, k_axis, _rounding_key(quantizer, key), static, chip)
    return dataclasses.replace(q, axis_source=source)


@on_any_mesh()
def fake_quantize(
    x: ArrayLike,
    quantizer: Quantizer,
    *,
    axis: int | None = None,
    key: jax.Array | None = None,
    scale: ArrayLike | None = None,
    zero_saturated: bool = False,
    zero_point: ArrayLike | None = None,
) -> jax.Array:
    """Returns `quantize(x).dequantize()` in x's dtype, with a straight-through gradient.

    The derivative in x is 1, and a scale computed from x is a constant. The derivative in a given
    float32 `scale` is that of learned step size quantization, with no further factor:
    `code - x / scale`, or `code` where the cast clipped. Here any zero point is subtracted from
    `code`, and the derivative in a given zero point is `-scale` where the cast clipped and
    0 elsewhere. Forward and reverse mode work, to any order. A block with NaN or Inf becomes NaN.

    Args:
        x: float16, bfloat16 or float32, of any shape. float64 is computed in float32.
        quantizer: the format and the granularity.
        axis: the axis that a matmul will contract, by default the last.
        key: a PRNG key, for stochastic rounding.
        scale: a static or learned scale, as for `quantize`.
        zero_saturated: whether the derivative in x is 0 where the cast clipped.
        zero_point: static or learned, as for `quantize`.

    Examples:
        >>> int8 = aj.Quantizer("int8", "tensor")
        >>> f = lambda x: aj.fake_quantize(x, int8, scale=1.0, zero_saturated=True)
        >>> x = jnp.array([2.4, 300.0])
        >>> f(x).tolist(), jax.grad(lambda x: f(x).sum())(x).tolist()
        ([2.0, 127.0], [1.0, 0.0])
    """
    check_quantizer(quantizer)
    zero_saturated = flag(zero_saturated, "zero_saturated")
    values = float_array(x, "x")
    k_axis, _ = read_axis(axis, values.shape)
    static = read_static(scale, zero_point, "", values, quantizer, axis)
    return _fake_quantize(values, prng_key(key), static, quantizer, k_axis, zero_saturated)


@functools.partial(jax.jit, static_argnums=(1, 2, 5))
def quantize_checked(
    x: jax.Array,
    quantizer: Quantizer,
    axis: int,
    key: jax.Array | None,
    static: StaticScale | None,
    target: str | None = None,
) -> QuantizedArray:
    """Does the work of `quantize`, on arguments that have been checked."""
    if x.shape[axis] == 0:
        raise AscendError(f"x has shape {x.shape}, with nothing along k; skip the call.")
    x, static = exact.opaque((refuse_gradient(x, _NO_GRADIENT), static))
    tiling = tiling_of(quantizer.granularity)
    blocks = to_blocks(x, tiling.block_in(x.shape, axis))
    amax = _largest_magnitude(blocks)
    format, rounding = FORMATS[quantizer.format], str(quantizer.rounding)
    if static is None:
        scaling = _dynamic_scaling(blocks, amax, quantizer, target)
    else:
        static = jax.tree.map(lambda given: refuse_gradient(given, _NO_GRADIENT), static)
        grid, zeros = static_grids(static, quantizer, x.shape, axis)
        nan = np.uint8(E8M0_NAN) if tiling.powers_of_two else exact.NAN
        usable = jnp.isfinite(amax)
        if not tiling.powers_of_two:
            # A block this small has a dynamic scale of 0 too, which layers pass on as a static one.
            usable &= (grid != 0) | (amax < exact.SMALLEST_NORMAL * (format.max - format.min))
        scaling = _BlockScaling(jnp.where(usable, grid, nan), zeros)
    cast = functools.partial(codecs.cast, format=format, saturate=True, rounding=rounding, key=key)
    grids = scaling.scale, scaling.zero_point
    if tiling.powers_of_two:
        scaled = functools.partial(
            _divide_by_mx_scales, blocks, grids[0], quantizer, static is not None
        )
        codes, grids = exact.compute_unfused(lambda: (cast(scaled()), grids))
    else:
        codes = cast(scaling.apply(blocks))
    scale, zero_point = jax.tree.map(lambda grid: tiling.from_grid(grid, axis), grids)
    return unsharded_array(from_blocks(codes, x.shape), scale, quantizer, axis, zero_point)


def round_trip(
    x: jax.Array,
    quantizer: Quantizer,
    axis: int,
    key: jax.Array | None,
    static: StaticScale | None = None,
    zero_saturated: bool = False,
    target: str | None = None,
) -> tuple[QuantizedArray, jax.Array]:
    """Quantizes `x`. Returns the codes, and their float32 values with the gradient."""
    tiling = tiling_of(quantizer.granularity)
    if tiling.powers_of_two and static is not None:
        message = "MX scales are powers of two and cannot be learned."
        static = StaticScale(refuse_gradient(jnp.asarray(static.scale), message))
    constant, constant_static = lax.stop_gradient((x, static))
    key = _rounding_key(quantizer, key)
    q = quantize_checked(constant, quantizer, axis, key, constant_static, target)
    surrogate = exact.widen(x)
    learned = None if tiling.powers_of_two else static
    if zero_saturated or learned is not None:
        clipped, scale_derivative = _clipping_and_scale_derivative(exact.widen(constant), q)
        if zero_saturated:
            surrogate = jnp.where(clipped, 0, surrogate)
        if learned is not None:
            surrogate += scale_derivative * _expand_static(learned.scale, q)
            if learned.zero_point is not None:
                clipped_scale = jnp.where(clipped, _expand_stored(q.scale, q), 0)
                surrogate -= clipped_scale * _expand_static(learned.zero_point, q)
    return q, straight_through(dequantized(q), surrogate)


def _rounding_key(quantizer: Quantizer, key: object) -> jax.Array | None:
    """Returns the PRNG key for stochastic rounding, or None if the quantizer needs no key."""
    return prng_key(key, needed=True) if quantizer.rounding == "stochastic" else None


def _largest_magnitude(blocks: jax.Array) -> jax.Array:
    """Returns each block's amax. It compares bits, so NaN is largest and subnormals are kept."""
    magnitude = exact.to_bits(exact.widen(blocks)) & exact.MAGNITUDE
    if blocks.shape[-1] > _MAX_REDUCTION_LENGTH and blocks.shape[-1] % _MAX_REDUCTION_LENGTH == 0:
        # XLA (JAX 0.10) copies the input of a longer integer reduction, which is 4 times slower.
        runs = magnitude.reshape(
            *blocks.shape[:-1], blocks.shape[-1] // _MAX_REDUCTION_LENGTH, _MAX_REDUCTION_LENGTH
        )
        magnitude = lax.optimization_barrier(runs.max(axis=-1))
    return exact.from_bits(magnitude.max(axis=range(1, blocks.ndim, 2), initial=0))


def _divide_by_mx_scales(
    blocks: jax.Array, grid: jax.Array, quantizer: Quantizer, is_static: bool
) -> jax.Array:
    """Returns `blocks / scale`. It is exact wherever that affects a code, even for subnormals."""
    shift = E8M0_BIAS - grid.astype(jnp.int32)
    if not is_static and quantizer.scale_rule == "floor":
        shift = exact.where(grid == 0, _SHIFT_TO_ZERO, shift)
    x, shift, is_nan = exact.widen(blocks), per_block(shift), per_block(grid == E8M0_NAN)
    # Only a static scale can be 2**127, whose reciprocal is subnormal. And rounding down gives a
    # negative quotient a nonzero code, however small it is.
    if is_static or quantizer.rounding == "floor":
        return exact.where(is_nan, exact.NAN, exact.ldexp(x, shift))
    # A subnormal is its bits, read as an integer, times 2**-149.
    bits = exact.to_bits(x)
    magnitude = bits & exact.MAGNITUDE
    is_subnormal = magnitude < exact.IMPLICIT_ONE
    as_integer = exact.to_bits(magnitude.astype(jnp.float32)) | (bits ^ magnitude)
    factor = exact.power_of_two(jnp.maximum(exact.where(is_subnormal, shift - 149, shift), -127))
    scaled = exact.where(is_subnormal, exact.from_bits(as_integer), x) * factor
    return exact.where(is_nan, exact.NAN, scaled)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fake_quantize(
    x: jax.Array,
    key: jax.Array | None,
    static: StaticScale | None,
    quantizer: Quantizer,
    axis: int,
    zero_saturated: bool,
) -> jax.Array:
    x, static = exact.opaque((x, static))
    _, values = round_trip(x, quantizer, axis, key, static, zero_saturated)
    return values.astype(x.dtype)


def _clipping_and_scale_derivative(x: jax.Array, q: QuantizedArray) -> tuple[jax.Array, jax.Array]:
    """Returns where the cast clipped, and each value's derivative with respect to its scale."""
    scale = _expand_stored(q.scale, q)
    if tiling_of(q.quantizer.granularity).powers_of_two:
        scaled = exact.ldexp(x, E8M0_BIAS - scale.astype(jnp.int32))
    else:
        scaled = jnp.where(x == 0, 0, exact.divide(x, scale))
    format = FORMATS[q.quantizer.format]
    code = element_values(q.codes, format.name)
    is_min_or_max = (code == format.max) | (code == format.min)
    if q.zero_point is None:
        clipped = is_min_or_max & (jnp.abs(scaled) > jnp.abs(code) * _CLIP_TOLERANCE)
    else:
        code -= _expand_stored(q.zero_point, q)
        # Rounding the zero point shifts a block's range by up to half a step. Allow for that.
        clipped = is_min_or_max & (jnp.abs(scaled - code) > _HALF_STEP_TOLERANCE)
    return clipped, jnp.where(clipped, code, code - scaled)


def _expand_stored(stored: jax.Array, q: QuantizedArray) -> jax.Array:
    """Repeats the scale or the zero point of `q` so that there is one for each code."""
    tiling = tiling_of(q.quantizer.granularity)
    return tiling.spread(tiling.to_grid(stored, q.shape, q.axis), q.shape, q.axis)


def _expand_static(given: Array, q: QuantizedArray) -> jax.Array:
    """Returns a static scale or zero point in a shape that broadcasts against the codes."""
    scale = exact.widen(jnp.asarray(given))
    if scale.size == 1:
        return scale.reshape(())
    grid = static_grid(scale, q.quantizer, q.shape, q.axis)
    return tiling_of(q.quantizer.granularity).spread(grid, q.shape, q.axis)


class _BlockScaling(NamedTuple):
    """The factors that map values to codes. Each array is a grid, with one entry per block.

    Attributes:
        scale, zero_point: as a QuantizedArray holds them.
        factor: what the kernel multiplies by, or None if it divides by the scale.
    """

    scale: jax.Array
    zero_point: jax.Array | None = None
    factor: jax.Array | None = None

    def apply(self, blocks: jax.Array) -> jax.Array:
        """Returns the codes before rounding, for an array from `to_blocks`."""
        if self.factor is None:
            scaled = exact.divide(exact.widen(blocks), per_block(self.scale))
        else:
            scaled = exact.widen(blocks) * per_block(self.factor)
        if self.zero_point is None:
            return scaled
        return exact.pin(scaled) + per_block(self.zero_point)


def _dynamic_scaling(
    blocks: jax.Array, amax: jax.Array, quantizer: Quantizer, target: str | None
) -> _BlockScaling:
    """Computes the scaling of each block as the chip does. `amax` is its largest magnitude."""
    by_reciprocal = target is not None and get_target(target).quantizes_by_reciprocal
    if quantizer.symmetric:
        if by_reciprocal:
            return _symmetric_by_reciprocal(amax, quantizer)
        return _BlockScaling(scale_of(amax, blocks.dtype, quantizer))
    low, high = _min_and_max(blocks, amax)
    if target is None:
        return _BlockScaling(*scale_and_zero_point_of(low, high, quantizer))
    format = FORMATS[quantizer.format]
    steps = np.float32(format.max - format.min)
    if by_reciprocal:
        scale = jnp.maximum(exact.divide(high - low, steps), MIN_RECIPROCAL_SCALE)
    else:
        scale = exact.pin((high - low) * (_ONE / steps))
    zero_point = format.max - exact.pin(exact.divide(high, scale))
    return _BlockScaling(
        scale, zero_point, _divide_constant(_ONE, scale) if by_reciprocal else None
    )


def _symmetric_by_reciprocal(amax: jax.Array, quantizer: Quantizer) -> _BlockScaling:
    """Computes the symmetric scaling of a chip that multiplies by `MAX / amax`."""
    max_value = np.float32(FORMATS[quantizer.format].max)
    scale = exact.pin(amax * (_ONE / max_value))
    if not tiling_of(quantizer.granularity).varies_along_k:
        return _BlockScaling(scale, factor=_divide_constant(max_value, amax))
    factor = exact.pin(_divide_constant(_ONE, amax) * max_value)
    if quantizer.min_scale is None:
        return _BlockScaling(scale, factor=factor)
    min_scale = np.float32(quantizer.min_scale)
    scale = jnp.where(jnp.isfinite(scale), jnp.minimum(scale, _ONE / min_scale), scale)
    return _BlockScaling(
        scale, factor=jnp.where(jnp.isfinite(amax), jnp.maximum(factor, min_scale), factor)
    )


def _divide_constant(number: np.float32, x: jax.Array) -> jax.Array:
    return exact.pin(exact.divide(jnp.full_like(x, number), x))


def _min_and_max(blocks: jax.Array, amax: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each block's minimum and maximum. The maximum is NaN if any value is NaN."""
    values, within = exact.widen(blocks), range(1, blocks.ndim, 2)
    high = jnp.where(jnp.isnan(amax), exact.NAN, values.max(axis=within, initial=-np.inf))
    return values.min(axis=within, initial=np.inf), high
