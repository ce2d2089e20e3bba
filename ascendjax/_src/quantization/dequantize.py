"""From codes and scales back to floats."""

import jax
import jax.numpy as jnp

from ascendjax._src import exact
from ascendjax._src.formats.codecs import element_values
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.tiling import Tiling


def dequantize(
    codes: jax.Array,
    element_type: str,
    scale: jax.Array,
    tiling: Tiling,
    axis: int,
    zero_point: jax.Array | None = None,
) -> jax.Array:
    """`(code - zero_point) * scale` in float32. The zero points are laid out as the scales are."""
    values = element_values(codes, element_type)
    if zero_point is not None:
        values -= tiling.spread(tiling.to_grid(zero_point, codes.shape, axis), codes.shape, axis)
    grid = tiling.to_grid(scale, codes.shape, axis)
    if not tiling.varies_along_k:
        return exact.pin(values * grid)
    values = blocks.to_blocks(values, tiling.block_in(codes.shape, axis))
    grid = blocks.per_block(grid)
    if tiling.powers_of_two:
        scaled = exact.ldexp(values, grid.astype(jnp.int32) - E8M0_BIAS)
        scaled = jnp.where(grid == E8M0_NAN, exact.NAN, scaled)
    else:
        scaled = exact.pin(values * grid)
    return blocks.from_blocks(scaled, codes.shape)
