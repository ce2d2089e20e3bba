"""Quantized values that carry straight-through gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import flag, float_array, prng_key
from ascendjax._src.formats.decode import element_values
from ascendjax._src.formats.table import E8M0_BIAS, FORMATS
from ascendjax._src.gradients import refuse_gradient, straight_through
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.given_scales import read_static_scale, static_grid
from ascendjax._src.quantization.quantize import key_for, quantize_checked
from ascendjax._src.quantization.quantizer import Quantizer, check_quantizer
from ascendjax._src.quantization.tiling import tiling_of

# amax / (amax * (1 / MAX)) rounds three times, so a block's own maximum can land just past MAX.
_ROUNDING_SLACK = np.float32(1 + 2.0**-21)


@on_any_mesh()
def fake_quantize(
    x: ArrayLike,
    quantizer: Quantizer,
    *,
    axis: int = -1,
    key: jax.Array | None = None,
    scale: ArrayLike | None = None,
    zero_saturated: bool = False,
) -> jax.Array:
    """`quantize(x).dequantize()` in x's dtype, with a straight-through gradient.

    The derivative in x is 1, and a scale computed from x is a constant. The derivative in a given
    float32 `scale` is that of learned step size quantization, with no further factor:
    `code - x / scale`, or `code` where the cast clipped. Both modes work, to any order. A block
    that holds NaN or Inf becomes NaN.

    Args:
        x: float16, bfloat16 or float32, of any shape. float64 is computed in float32.
        quantizer: the format and the granularity.
        axis: the axis that a matmul will contract.
        key: a PRNG key, for stochastic rounding.
        scale: a static or learned scale, as for `quantize`.
        zero_saturated: whether the derivative in x is 0 where the cast clipped.

    Example:
        >>> int8 = aj.Quantizer("int8", "tensor")
        >>> f = lambda x: aj.fake_quantize(x, int8, scale=1.0, zero_saturated=True)
        >>> x = jnp.array([2.4, 300.0])
        >>> f(x).tolist(), jax.grad(lambda x: f(x).sum())(x).tolist()
        ([2.0, 127.0], [1.0, 0.0])
    """
    check_quantizer(quantizer)
    zero_saturated = flag(zero_saturated, "zero_saturated")
    values = float_array(x, "x")
    axis = blocks.axis_from_end(axis, values.ndim)
    static = read_static_scale(scale, "scale", values, quantizer, axis)
    return _fake_quantize(values, prng_key(key), static, quantizer, axis, zero_saturated)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fake_quantize(
    x: jax.Array,
    key: jax.Array | None,
    scale: jax.Array | None,
    quantizer: Quantizer,
    axis: int,
    zero_saturated: bool,
) -> jax.Array:
    x, scale = exact.opaque((x, scale))
    _, values = round_trip(x, quantizer, axis, key, scale, zero_saturated)
    return values.astype(x.dtype)


def round_trip(
    x: jax.Array,
    quantizer: Quantizer,
    axis: int,
    key: jax.Array | None,
    scale: jax.Array | None = None,
    zero_saturated: bool = False,
) -> tuple[QuantizedArray, jax.Array]:
    """Quantizes `x`. Returns the codes, and their float32 values with the gradient."""
    tiling = tiling_of(quantizer.granularity)
    if tiling.powers_of_two and scale is not None:
        scale = refuse_gradient(scale, "MX scales are powers of two and cannot be learned.")
    constant, static = lax.stop_gradient((x, scale))
    q = quantize_checked(constant, quantizer, axis, key_for(quantizer, key), static)
    surrogate = exact.widen(x)
    learned = None if tiling.powers_of_two else scale
    if zero_saturated or learned is not None:
        clipped, slope = _against_grid(exact.widen(constant), q)
        if zero_saturated:
            surrogate = jnp.where(clipped, 0, surrogate)
        if learned is not None:
            surrogate += slope * _for_each_element(learned, q)
    return q, straight_through(q.dequantize(), surrogate)


def _against_grid(x: jax.Array, q: QuantizedArray) -> tuple[jax.Array, jax.Array]:
    """Where the cast clipped, and each value's derivative in its scale."""
    tiling = tiling_of(q.quantizer.granularity)
    scale = tiling.spread(tiling.to_grid(q.scale, x.shape, q.axis), x.shape, q.axis)
    if tiling.powers_of_two:
        scaled = exact.ldexp(x, E8M0_BIAS - scale.astype(jnp.int32))
    else:
        scaled = jnp.where(x == 0, 0, exact.divide(x, scale))
    format = FORMATS[q.quantizer.format]
    code = element_values(q.codes, format.name)
    at_an_end = (code == format.max) | (code == format.min)
    clipped = at_an_end & (jnp.abs(scaled) > jnp.abs(code) * _ROUNDING_SLACK)
    return clipped, jnp.where(clipped, code, code - scaled)


def _for_each_element(scale: jax.Array, q: QuantizedArray) -> jax.Array:
    """A static scale in a shape that broadcasts against the codes."""
    scale = exact.widen(scale)
    if scale.size == 1:
        return scale.reshape(())
    grid = static_grid(scale, q.quantizer, q.shape, q.axis)
    return tiling_of(q.quantizer.granularity).spread(grid, q.shape, q.axis)
