"""From floats to codes and scales."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import TargetName, float_array, prng_key
from ascendjax._src.errors import AscendError
from ascendjax._src.formats import codecs
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN, FORMATS
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.array import QuantizedArray, whole_array
from ascendjax._src.quantization.default_axis import read_axis
from ascendjax._src.quantization.dynamic import Scaling, check_chip_has, scaling_of
from ascendjax._src.quantization.given_scales import Static, read_static, static_grids
from ascendjax._src.quantization.quantizer import Quantizer, check_quantizer
from ascendjax._src.quantization.tiling import tiling_of
from ascendjax._src.targets.chips import get_target

_SHORT_RUN = 32
_TO_ZERO = -512  # A shift that takes every finite value to zero.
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
    per tensor or channel, `amax / MAX` for 2-D blocks, and a power of two for MX. A ragged last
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
        zero_point: goes with `scale` where the quantizer has `symmetric=False`; laid out alike.
        target: follows that chip's dynamic quantizer. "A2" and "A3" multiply by `MAX / amax`, which
            can break a tie the other way, and have integer formats only. Every chip takes a zero
            point from the range as it is, and leaves it unrounded. A static scale always divides.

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
        check_chip_has(quantizer, chip)
    q = quantize_checked(values, quantizer, k_axis, key_for(quantizer, key), static, chip)
    return dataclasses.replace(q, axis_source=source)


def key_for(quantizer: Quantizer, key: object) -> jax.Array | None:
    """The key that a quantizer rounds with, or None if it needs none."""
    return prng_key(key, needed=True) if quantizer.rounding == "stochastic" else None


@functools.partial(jax.jit, static_argnums=(1, 2, 5))
def quantize_checked(
    x: jax.Array,
    quantizer: Quantizer,
    axis: int,
    key: jax.Array | None,
    static: Static | None,
    target: str | None = None,
) -> QuantizedArray:
    """`quantize`, on arguments that have been read."""
    if x.shape[axis] == 0:
        raise AscendError(f"x has shape {x.shape}, with nothing along k; skip the call.")
    x, static = exact.opaque((refuse_gradient(x, _NO_GRADIENT), static))
    tiling = tiling_of(quantizer.granularity)
    tiles = blocks.to_blocks(x, tiling.block_in(x.shape, axis))
    amax = _largest_magnitude(tiles)
    format, rounding = FORMATS[quantizer.format], str(quantizer.rounding)
    if static is None:
        scaling = scaling_of(tiles, amax, quantizer, target)
    else:
        static = jax.tree.map(lambda given: refuse_gradient(given, _NO_GRADIENT), static)
        grid, zeros = static_grids(static, quantizer, x.shape, axis)
        nan = np.uint8(E8M0_NAN) if tiling.powers_of_two else exact.NAN
        usable = jnp.isfinite(amax)
        if not tiling.powers_of_two:
            # A block this small has a dynamic scale of 0 too, which layers pass on as a static one.
            usable &= (grid != 0) | (amax < exact.LEAST_NORMAL * (format.max - format.min))
        scaling = Scaling(jnp.where(usable, grid, nan), zeros)
    cast = functools.partial(codecs.cast, format=format, saturate=True, rounding=rounding, key=key)
    grids = scaling.scale, scaling.zero_point
    if tiling.powers_of_two:
        scaled = functools.partial(_over_mx_scales, tiles, grids[0], quantizer, static is not None)
        codes, grids = exact.computed_apart(lambda: (cast(scaled()), grids))
    else:
        codes = cast(scaling.apply(tiles))
    scale, zero_point = jax.tree.map(lambda grid: tiling.from_grid(grid, axis), grids)
    return whole_array(blocks.from_blocks(codes, x.shape), scale, quantizer, axis, zero_point)


def _largest_magnitude(tiles: jax.Array) -> jax.Array:
    """Each block's amax, taken on the bits, where NaN is largest and subnormals count."""
    magnitude = exact.to_bits(exact.widen(tiles)) & exact.MAGNITUDE
    if tiles.shape[-1] > _SHORT_RUN and tiles.shape[-1] % _SHORT_RUN == 0:
        # Before a longer integer reduction XLA (JAX 0.10) copies its input: four times slower.
        runs = magnitude.reshape(*tiles.shape[:-1], tiles.shape[-1] // _SHORT_RUN, _SHORT_RUN)
        magnitude = lax.optimization_barrier(runs.max(axis=-1))
    return exact.from_bits(magnitude.max(axis=range(1, tiles.ndim, 2), initial=0))


def _over_mx_scales(
    tiles: jax.Array, grid: jax.Array, quantizer: Quantizer, is_static: bool
) -> jax.Array:
    """`tiles / scale`, exact wherever that could change a code, and so for subnormals too."""
    shift = E8M0_BIAS - grid.astype(jnp.int32)
    if not is_static and quantizer.scale_rule == "floor":
        shift = jnp.where(grid == 0, _TO_ZERO, shift)
    x, shift, is_nan = (
        exact.widen(tiles),
        blocks.per_block(shift),
        blocks.per_block(grid == E8M0_NAN),
    )
    # Only a static scale can be 2**127, whose reciprocal is subnormal. And rounding down gives a
    # negative quotient a nonzero code, however small it is.
    if is_static or quantizer.rounding == "floor":
        return jnp.where(is_nan, exact.NAN, exact.ldexp(x, shift))
    # A subnormal is its bits, read as an integer, times 2**-149.
    bits = exact.to_bits(x)
    magnitude = bits & exact.MAGNITUDE
    is_subnormal = magnitude < exact.IMPLICIT_ONE
    as_integer = exact.to_bits(magnitude.astype(jnp.float32)) | (bits ^ magnitude)
    factor = exact.power_of_two(jnp.maximum(jnp.where(is_subnormal, shift - 149, shift), -127))
    scaled = jnp.where(is_subnormal, exact.from_bits(as_integer), x) * factor
    return jnp.where(is_nan, exact.NAN, scaled)
