"""The per-block scheme: `y += (x1_b @ x2_b) * (x1_scale_b * x2_scale_b)` for ascending k-blocks.

One batched dot gives the products of a few k-blocks for one tile of the output, and one pass adds
them up while they are still in cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.ops import dot
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.quantization.blocks import ceil_div

_BATCH = 8  # The most k-blocks in one dot.
_TILE = 256, 256
_LONE_TILE = 2**18  # An output of up to this many elements is not worth cutting.


class _Cut(NamedTuple):
    """The fewest equal parts that cover an axis, and the zeros that fill them up."""

    parts: int
    size: int
    padding: int


def accumulate(plan: Plan, loaded: Operands) -> jax.Array:
    """The float32 sum. Each multiplication and addition rounds by itself."""
    x1, x2, _, s1, s2 = loaded
    count = ceil_div(plan.k, plan.k_block)
    s1 = jnp.ones((plan.m, count), jnp.float32) if s1 is None else s1
    s2 = jnp.ones((count, plan.n), jnp.float32) if s2 is None else s2
    if plan.transpose_x2 and plan.m <= dot.FEW_ROWS:  # Cheaper to transpose all else than x2.
        mirrored = plan._replace(m=plan.n, n=plan.m, x1=plan.x2, x2=plan.x1, transpose_x2=False)
        return _by_tiles(mirrored, x2.T, x1.T, s2.T, s1.T).T
    return _by_tiles(plan, x1, x2, s1, s2)


def _by_tiles(plan: Plan, x1: jax.Array, x2: jax.Array, s1: jax.Array, s2: jax.Array) -> jax.Array:
    tile = (plan.m, plan.n) if plan.m * plan.n <= _LONE_TILE else _TILE
    rows, columns, depth = map(_cut, (plan.m, plan.n, len(s2)), (*tile, _BATCH))
    carrier, width = dot.carrier(plan), plan.k_block
    left = exact.to_unsigned(dot.carry(_batches(x1, 1, rows, depth, width), plan.x1.type, carrier))
    stored, k_axis = (x2.T, 1) if plan.transpose_x2 else (x2, 0)
    right = _batches(stored, k_axis, columns, depth, width)
    s1, s2 = _batches(s1, 1, rows, depth, 1), _batches(s2, 0, columns, depth, 1)
    zero = exact.opaque(dot.zeros_like_result((), x1, x2, s1, s2))  # XLA would drop 0 + -0.

    def add_batch(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, b_scales = state
        b = dot.carry(right[index].mT if k_axis else right[index], plan.x2.type, carrier)

        def add_to_tile(row: jax.Array, output: jax.Array) -> jax.Array:
            own = row * depth.parts + index % depth.parts
            products = jax.vmap(dot.carried_dot)(left[own].view(carrier), b)
            terms = [
                exact.pin(product * exact.pin(a_scale * b_scale))
                for product, a_scale, b_scale in zip(products, s1[own], b_scales, strict=True)
            ]
            corner = row * rows.size, index // depth.parts * columns.size
            total = lax.dynamic_slice(output, corner, terms[0].shape) if depth.parts > 1 else zero
            return lax.dynamic_update_slice(output, sum(terms, total), corner)

        # The scales are fetched a trip ahead: fused with their slice, the sum is not vectorised.
        return lax.fori_loop(0, rows.parts, add_to_tile, output), s2[(index + 1) % len(s2)]

    start = jnp.broadcast_to(zero, (plan.m + rows.padding, plan.n + columns.padding))
    output, _ = lax.fori_loop(0, len(s2), add_batch, (start, s2[0]))
    return output[: plan.m, : plan.n]


def _cut(length: int, most: int) -> _Cut:
    parts = ceil_div(length, most)
    return _Cut(parts, ceil_div(length, parts), -length % parts)


def _batches(x: jax.Array, k_axis: int, lines: _Cut, depth: _Cut, width: int) -> jax.Array:
    """Cuts a matrix into each tile's batches of k-blocks: `(tiles * batches, k-blocks, ·, ·)`."""
    # Whole blocks of zeros go in front, where they cannot even change a zero's sign.
    along_k = depth.padding * width, -x.shape[k_axis] % width
    if k_axis == 1:
        x = jnp.pad(x, ((0, lines.padding), along_k))
        x = x.reshape(lines.parts, lines.size, -1, width).transpose(0, 2, 1, 3)
    else:
        x = jnp.pad(x, (along_k, (0, lines.padding)))
        x = x.reshape(-1, width, lines.parts, lines.size).transpose(2, 0, 1, 3)
    return x.reshape(-1, depth.size, *x.shape[2:])
