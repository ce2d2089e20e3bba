"""From floats to codes and scales."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import as_array, prng_key
from ascendjax._src.errors import AscendError
from ascendjax._src.formats import encode
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, FORMATS, WIDE_FLOATS
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.quantization import blocks, scales
from ascendjax._src.quantization.array import QuantizedArray, stored_scale, whole_array
from ascendjax._src.quantization.quantizer import Quantizer, check_quantizer

_SHORT_RUN = 32
# From this scale code on, a subnormal input is below 2**-47 of any format's least value.
_SMALL_MX_CODE = 64
_NO_GRADIENT = (
    "quantize cannot be differentiated: only the scale would carry a gradient. Use fake_quantize, "
    "linear or row_parallel_linear, or put stop_gradient on the input."
)


def quantize(
    x: chex.Array,
    quantizer: Quantizer,
    *,
    axis: int = -1,
    key: jax.Array | None = None,
    scale: chex.Numeric | None = None,
) -> QuantizedArray:
    """Quantizes as the Ascend 950 kernels do: `codes = encode(x / scale)`, saturating.

    With amax the largest magnitude of a block and MAX the format's, the scale is `amax * (1 / MAX)`
    per tensor or channel, `amax / MAX` for 2-D blocks, and a power of two for MX. A ragged last
    block uses the elements it has. An all-zero block has scale 0 (MX: code 0). A block with NaN or
    Inf has zero codes and a NaN or Inf scale, so it dequantizes to NaN. Differentiating raises:
    use `fake_quantize`.

    Args:
        x: float16, bfloat16 or float32, of any shape. float64 is rounded to float32 first.
        quantizer: the format and the granularity.
        axis: the axis that a matmul will contract: -1 for x1, 0 for an x2 stored `(k, n)`.
        key: a PRNG key, for stochastic rounding.
        scale: a static scale to use instead, laid out as for `QuantizedArray.from_codes`, or one
            scalar for every block. Blocks with NaN or Inf still get a NaN scale.

    Example:
        >>> q = aj.quantize(jnp.array([[1.0, -127.0]]), aj.Quantizer("int8", "channel"))
        >>> q.codes.tolist(), q.scale.tolist()
        ([[1, -127]], [[1.0]])
    """
    check_quantizer(quantizer)
    key = prng_key(key, needed=True) if quantizer.rounding == "stochastic" else None
    x = as_array(x, "x")
    if x.dtype.name not in (*WIDE_FLOATS, "float64"):
        raise AscendError(
            f"x is {x.dtype}; quantize takes float16, bfloat16 or float32. "
            "To wrap codes that exist already, use QuantizedArray.from_codes."
        )
    axis = blocks.axis_from_end(axis, x.ndim)
    if x.shape[axis] == 0:
        raise AscendError(f"x has shape {x.shape}, with nothing along k; skip the call.")
    static = None if scale is None else _static_grid(scale, quantizer, x.shape, axis)
    return _quantize(x, quantizer, axis, key, static)


def _static_grid(scale: Any, quantizer: Quantizer, shape: blocks.Shape, axis: int) -> jax.Array:
    scale = as_array(float(scale) if isinstance(scale, int) else scale, "scale")
    grid = blocks.grid_shape(shape, blocks.block_shape(quantizer, shape, axis))
    if scale.size == 1:
        scale = jnp.broadcast_to(scale.reshape(()), grid)
    stored = stored_scale(scale, quantizer, shape, axis)
    if quantizer.granularity == "mx":
        return blocks.unpair_scales(stored, axis, shape[axis])
    if stored.size != np.prod(grid):
        raise AscendError(f"scale has shape {scale.shape}, but a per-tensor scale is one number.")
    return stored.reshape(grid)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(
    x: jax.Array, quantizer: Quantizer, axis: int, key: jax.Array | None, static: jax.Array | None
) -> QuantizedArray:
    x, static = exact.opaque((refuse_gradient(x, _NO_GRADIENT), static))
    tiles = blocks.to_blocks(x, blocks.block_shape(quantizer, x.shape, axis))
    amax = _largest_magnitude(tiles)
    is_mx = quantizer.granularity == "mx"
    if static is not None:
        nan = np.uint8(E8M0_NAN) if is_mx else exact.NAN
        grid = jnp.where(jnp.isfinite(amax), refuse_gradient(static, _NO_GRADIENT), nan)
    else:
        grid = (scales.mx_scale if is_mx else scales.float_scale)(amax, quantizer)
    format, rounding = FORMATS[quantizer.format], str(quantizer.rounding)
    cast = functools.partial(encode.cast, format=format, saturate=True, rounding=rounding, key=key)
    if is_mx:
        zeroes_code_0 = static is None and quantizer.scale_rule == "floor"
        codes = _mx_codes(tiles, grid, amax, cast, quantizer.rounding == "floor", zeroes_code_0)
        stored = blocks.pair_scales(grid, axis)
    else:
        codes = cast(exact.divide(exact.widen(tiles), blocks.per_block(grid)))
        stored = grid if quantizer.granularity != "tensor" else _only_scale(grid)
    return whole_array(blocks.from_blocks(codes, x.shape), stored, quantizer, axis)


def _only_scale(grid: jax.Array) -> jax.Array:
    return grid.reshape(1) if grid.size else jnp.zeros(1, jnp.float32)


def _largest_magnitude(tiles: jax.Array) -> jax.Array:
    """Each block's amax, taken on the bits, where NaN is largest and subnormals count."""
    magnitude = exact.to_bits(exact.widen(tiles)) & exact.MAGNITUDE
    if tiles.shape[-1] > _SHORT_RUN and tiles.shape[-1] % _SHORT_RUN == 0:
        # XLA copies its input before a longer integer reduction, which is four times slower.
        runs = magnitude.reshape(*tiles.shape[:-1], tiles.shape[-1] // _SHORT_RUN, _SHORT_RUN)
        magnitude = lax.optimization_barrier(runs.max(axis=-1))
    return exact.from_bits(magnitude.max(axis=range(1, tiles.ndim, 2), initial=0))


def _mx_codes(
    tiles: jax.Array,
    grid: jax.Array,
    amax: jax.Array,
    cast: Callable[[jax.Array], jax.Array],
    rounds_down: bool,
    zeroes_code_0: bool,
) -> jax.Array:
    """`cast(tiles / scale)`, by a plain multiplication unless a subnormal could change a code."""
    code = grid.astype(jnp.int32)
    factor = jnp.where(code == E8M0_NAN, exact.NAN, exact.power_of_two(E8M0_BIAS - code))

    def multiply() -> jax.Array:
        return cast(exact.widen(tiles) * blocks.per_block(factor))

    def on_the_bits() -> jax.Array:
        shift = jnp.where((code == 0) & zeroes_code_0, -512, E8M0_BIAS - code)
        scaled = exact.ldexp(exact.widen(tiles), blocks.per_block(shift))
        return cast(jnp.where(blocks.per_block(code == E8M0_NAN), exact.NAN, scaled))

    if rounds_down:  # However small, a negative value then has a nonzero code.
        return on_the_bits()
    extreme = ((code < _SMALL_MX_CODE) | (code == E8M0_NAN - 1)) & (exact.to_bits(amax) != 0)
    return lax.cond(extreme.any(), on_the_bits, multiply)
