"""Quantized values that carry straight-through gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, flag, float_array, prng_key
from ascendjax._src.formats.codecs import element_values
from ascendjax._src.formats.table import E8M0_BIAS, FORMATS
from ascendjax._src.gradients import refuse_gradient, straight_through
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.default_axis import read_axis
from ascendjax._src.quantization.given_scales import Static, read_static, static_grid
from ascendjax._src.quantization.quantize import key_for, quantize_checked
from ascendjax._src.quantization.quantizer import Quantizer, check_quantizer
from ascendjax._src.quantization.tiling import tiling_of

# amax / (amax * (1 / MAX)) rounds three times, so a block's own maximum can land just past MAX.
_ROUNDING_SLACK = np.float32(1 + 2.0**-21)
_HALF_A_STEP = np.float32(0.5 + 2.0**-13)  # With that slack on a quotient of up to 255.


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
    """`quantize(x).dequantize()` in x's dtype, with a straight-through gradient.

    The derivative in x is 1, and a scale computed from x is a constant. The derivative in a given
    float32 `scale` is that of learned step size quantization, with no further factor:
    `code - x / scale`, or `code` where the cast clipped. There `code` has had any zero point
    taken from it, and the derivative in a given zero point is `-scale` where the cast clipped and
    0 elsewhere. Both modes work, to any order. A block that holds NaN or Inf becomes NaN.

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


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fake_quantize(
    x: jax.Array,
    key: jax.Array | None,
    static: Static | None,
    quantizer: Quantizer,
    axis: int,
    zero_saturated: bool,
) -> jax.Array:
    x, static = exact.opaque((x, static))
    _, values = round_trip(x, quantizer, axis, key, static, zero_saturated)
    return values.astype(x.dtype)


def round_trip(
    x: jax.Array,
    quantizer: Quantizer,
    axis: int,
    key: jax.Array | None,
    static: Static | None = None,
    zero_saturated: bool = False,
) -> tuple[QuantizedArray, jax.Array]:
    """Quantizes `x`. Returns the codes, and their float32 values with the gradient."""
    tiling = tiling_of(quantizer.granularity)
    if tiling.powers_of_two and static is not None:
        message = "MX scales are powers of two and cannot be learned."
        static = Static(refuse_gradient(jnp.asarray(static.scale), message))
    constant, fixed = lax.stop_gradient((x, static))
    q = quantize_checked(constant, quantizer, axis, key_for(quantizer, key), fixed)
    surrogate = exact.widen(x)
    learned = None if tiling.powers_of_two else static
    if zero_saturated or learned is not None:
        clipped, slope = _against_grid(exact.widen(constant), q)
        if zero_saturated:
            surrogate = jnp.where(clipped, 0, surrogate)
        if learned is not None:
            surrogate += slope * _for_each_element(learned.scale, q)
            if learned.zero_point is not None:
                surrogate -= jnp.where(clipped, _spread(q.scale, q), 0) * _for_each_element(
                    learned.zero_point, q
                )
    return q, straight_through(q.dequantize(), surrogate)


def _against_grid(x: jax.Array, q: QuantizedArray) -> tuple[jax.Array, jax.Array]:
    """Where the cast clipped, and each value's derivative in its scale."""
    scale = _spread(q.scale, q)
    if tiling_of(q.quantizer.granularity).powers_of_two:
        scaled = exact.ldexp(x, E8M0_BIAS - scale.astype(jnp.int32))
    else:
        scaled = jnp.where(x == 0, 0, exact.divide(x, scale))
    format = FORMATS[q.quantizer.format]
    code = element_values(q.codes, format.name)
    at_an_end = (code == format.max) | (code == format.min)
    if q.zero_point is None:
        clipped = at_an_end & (jnp.abs(scaled) > jnp.abs(code) * _ROUNDING_SLACK)
    else:
        code -= _spread(q.zero_point, q)
        # Rounding the zero point moves a block's own ends by up to half a step, which is no clip.
        clipped = at_an_end & (jnp.abs(scaled - code) > _HALF_A_STEP)
    return clipped, jnp.where(clipped, code, code - scaled)


def _spread(stored: jax.Array, q: QuantizedArray) -> jax.Array:
    """q's scale or its zero point, once for each code."""
    tiling = tiling_of(q.quantizer.granularity)
    return tiling.spread(tiling.to_grid(stored, q.shape, q.axis), q.shape, q.axis)


def _for_each_element(given: Array, q: QuantizedArray) -> jax.Array:
    """A static scale or zero point, in a shape that broadcasts against the codes."""
    scale = exact.widen(jnp.asarray(given))
    if scale.size == 1:
        return scale.reshape(())
    grid = static_grid(scale, q.quantizer, q.shape, q.axis)
    return tiling_of(q.quantizer.granularity).spread(grid, q.shape, q.axis)
