"""Multiplies int8 rows by integer weights, one group along k at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src.kernels import dot
from ascendjax._src.kernels.floats import zeros_like_result
from ascendjax._src.quantization.operand import JaxOperand, Operand


def sum_groups(
    x2: JaxOperand,
    rows: jax.Array,
    add_group: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
) -> jax.Array:
    """Calls `add_group(total, sums, scales)` for each group of x2 in order, starting from -0."""
    x1, weights = Operand(rows, None, "int8", None, -1), x2.k_first()
    assert weights.scale is not None
    start = -zeros_like_result((len(rows), x2.lines), rows, x2.codes, weights.scale)
    if not x2.k:
        return -start
    if len(weights.scale) == 1:
        return add_group(start, dot.product(x1, x2), weights.scale)
    width, dtype = x2.block[1], dot.dot_dtype(x1, x2)
    padding = -x2.k % width
    left = jnp.pad(dot.to_dot_dtype(rows, "int8", dtype), ((0, 0), (0, padding)))
    right = jnp.pad(dot.to_dot_dtype(weights.codes, x2.element_type, dtype), ((0, padding), (0, 0)))

    def step(total: jax.Array, group: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        a, b, scales = group
        return add_group(total, dot.exact_dot(a, b), scales[None, :]), None

    left, right = left.reshape(len(rows), -1, width), right.reshape(-1, width, x2.lines)
    return lax.scan(step, start, (left.swapaxes(0, 1), right, weights.scale))[0]
