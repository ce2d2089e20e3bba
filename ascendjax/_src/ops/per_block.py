"""The per-block scheme: `y += (x1_b @ x2_b) * (x1_scale_b * x2_scale_b)` for ascending k-blocks.

One batched dot gives the products of a few k-blocks for one tile of the output, and one pass adds
them up while they are still in cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.ops import dot
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.load import as_bytes
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.steps import finish
from ascendjax._src.quantization.blocks import ceil_div

_BATCH = 8  # The most k-blocks in one dot.
_TILE = 256, 256
_LONE_TILE = 2**18  # An output of up to this many elements is not worth cutting.
_State = tuple[jax.Array, Operands]  # The output so far, and what was fetched for the next trip.


class _Cut(NamedTuple):
    """The fewest equal parts that cover an axis, and the zeros that fill them up."""

    parts: int
    size: int
    padding: int


def partial(plan: Plan, loaded: Operands) -> jax.Array:
    """The sum after the plan's steps. Each multiplication and addition rounds by itself."""
    x1, x2, bias, s1, s2 = as_bytes(plan, loaded)
    count = ceil_div(plan.k, plan.k_block)
    s1 = jnp.ones((plan.m, count), jnp.float32) if s1 is None else s1
    s2 = jnp.ones((count, plan.n), jnp.float32) if s2 is None else s2
    if plan.transpose_x2 and plan.m <= dot.FEW_ROWS:  # Cheaper to transpose all else than x2.
        mirrored = plan._replace(m=plan.n, n=plan.m, x1=plan.x2, x2=plan.x1, transpose_x2=False)
        mirrored = mirrored._replace(steps=(), output_dtype=np.dtype(np.float32))
        return finish(plan, _by_tiles(mirrored, Operands(x2.T, x1.T, None, s2.T, s1.T)).T, loaded)
    return _by_tiles(plan, Operands(x1, x2, bias, s1, s2))


def _by_tiles(plan: Plan, loaded: Operands) -> jax.Array:
    x1, x2, bias, s1, s2 = loaded
    tile = (plan.m, plan.n) if plan.m * plan.n <= _LONE_TILE else _TILE
    rows, columns, depth = map(_cut, (plan.m, plan.n, len(s2)), (*tile, _BATCH))
    carrier, width = dot.carrier(plan), plan.k_block
    left = exact.to_unsigned(dot.carry(_batches(x1, 1, rows, depth, width), plan.x1.type, carrier))
    stored, k_axis = (x2.T, 1) if plan.transpose_x2 else (x2, 0)
    right = _batches(stored, k_axis, columns, depth, width)
    s1, s2 = _batches(s1, 1, rows, depth, 1), _batches(s2, 0, columns, depth, 1)
    if bias is not None:
        bias = jnp.pad(bias, (0, columns.padding)).reshape(-1, columns.size).repeat(depth.parts, 0)
    zero = dot.zeros_like_result((), *jax.tree.leaves(loaded))

    def fetch(index: jax.Array | int) -> Operands:
        """A trip's bias and x2 scales. Fused with their slices, the sum is not vectorised."""
        return jax.tree.map(lambda x: x[index % len(s2)], Operands(None, None, bias, None, s2))

    def add_batch(index: jax.Array, state: _State) -> _State:
        output, fetched = state
        b = dot.carry(right[index].mT if k_axis else right[index], plan.x2.type, carrier)
        column, batch = index // depth.parts, index % depth.parts

        def add_to_tile(row: jax.Array, output: jax.Array) -> jax.Array:
            own, corner = row * depth.parts + batch, (row * rows.size, column * columns.size)
            products = jax.vmap(dot.carried_dot)(left[own].view(carrier), b)
            y = lax.dynamic_slice(output, corner, products.shape[1:]) if depth.parts > 1 else zero
            for product, a_scale, b_scale in zip(products, s1[own], fetched.x2_scale, strict=True):
                y += exact.pin(product * exact.pin(a_scale * b_scale))
            y = jnp.where(batch == depth.parts - 1, finish(plan, y, fetched), y)
            return lax.dynamic_update_slice(output, y, corner)

        return lax.fori_loop(0, rows.parts, add_to_tile, output), fetch(index + 1)

    start = jnp.broadcast_to(zero, (plan.m + rows.padding, plan.n + columns.padding))
    output, _ = lax.fori_loop(0, len(s2), add_batch, (start, fetch(0)))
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
