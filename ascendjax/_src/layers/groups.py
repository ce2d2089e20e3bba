"""Rows that are grouped by expert, and how to quantize down them without mixing two groups.

`groups` is as `read_groups` gives it: `(E, 2)` pairs of an expert and a size, in row order.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.quantization.array import Static
from ascendjax._src.quantization.quantize import quantize_checked, round_trip
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import tiling_of


def without_spare_rows(x: jax.Array, groups: jax.Array) -> jax.Array:
    """Clears the rows past the last group, so that what they hold reaches no scale."""
    row = jnp.arange(len(x), dtype=groups.dtype)[:, None]
    return jnp.where(row < groups[:, 1].sum(dtype=groups.dtype), x, 0)


def round_trip_in_groups(
    x: jax.Array, quantizer: Quantizer, groups: jax.Array, key: jax.Array | None
) -> jax.Array:
    """The values of each group of rows, quantized by itself along the rows."""
    sizes = jnp.maximum(groups[:, 1], 0)
    spare = len(x) - sizes.sum(dtype=sizes.dtype)
    sizes = jnp.append(sizes, spare)  # The spare rows are one more group.
    group = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(x))
    block = tiling_of(quantizer.granularity).block[1]
    if block is None:
        static = _scales_of_groups(lax.stop_gradient(x), quantizer, group, len(sizes))
        each_by_itself = dataclasses.replace(quantizer, granularity=(1, 1))
        return round_trip(x, each_by_itself, -2, key, static)[1]
    # Zero rows change no scale. Enough of them go between the groups that each starts a block.
    gaps = -sizes % block
    place = jnp.arange(len(x), dtype=gaps.dtype) + (jnp.cumsum(gaps) - gaps)[group]
    height = len(x) + len(groups) * (block - 1)
    spread_out = jnp.zeros_like(x, shape=(height, x.shape[1])).at[place].set(x)
    return round_trip(spread_out, quantizer, -2, key)[1][place]


def _scales_of_groups(x: jax.Array, quantizer: Quantizer, group: jax.Array, count: int) -> Static:
    """For each element, the scale of its column within its group."""
    ends = [
        end(exact.widen(x), group, count, indices_are_sorted=True)
        for end in (jax.ops.segment_min, jax.ops.segment_max)
    ]
    # A column's least and greatest values have the scale that the whole column has.
    plain = dataclasses.replace(quantizer, rounding=None)
    q = quantize_checked(jnp.stack(ends), plain, -3, None, None)
    return jax.tree.map(lambda leaf: leaf[0][group], Static(q.scale, q.zero_point))
