"""The published formulas of MatmulReduceScatterV2, related operators and Ands, to be read in order.

Each rank holds a slice of k: x1 is (m, k) and x2 is (k, n), as values, so `decode` HiFloat8 codes
first. A formula makes its float32 partial, and `reduce_scatter` sums the partials. Nothing is
validated or tuned, and gradients are JAX's own. With `target=None` the operators give the same bits
wherever the sums over k are exact. `pin`, `opaque` and `on_any_mesh` change no value: the first two
keep XLA from rewriting a step, and the last lets sharded arrays be indexed and scattered.
"""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.exact import opaque, pin, power_of_two, split_scale, times_scales
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.vector.params import UnaryRepeatParams

__all__ = ["ands", "mx", "per_block", "per_channel", "per_tensor", "reduce_scatter", "unquantized"]
__all__ += ["one_card", "weight_only"]
Input = ArrayLike


def unquantized(x1: Input, x2: Input, bias: Input | None = None) -> Array:
    """`x1 @ x2 + bias`, with one bias for each column.

    >>> aj.reference.unquantized(np.float16([[1, 2]]), np.float16([[3], [4]]), np.ones(1)).item()
    12.0
    """
    return _add_bias(jnp.float32(_matmul(x1, x2)), bias)


def per_tensor(
    x1: Input, x2: Input, x1_scale: Input, x2_scale: Input, bias: Input | None = None
) -> Array:
    """`(x1_scale * x2_scale) * (x1 @ x2 + bias)`, with one scale for each matrix.

    >>> aj.reference.per_tensor(np.ones((1, 8)), np.ones((8, 1)), 0.5, 3.0).item()
    12.0
    """
    return _scaled(unquantized(x1, x2, bias), x1_scale, x2_scale)


def per_channel(
    x1: Input, x2: Input, x1_scale: Input | None, x2_scale: Input, bias: Input | None = None
) -> Array:
    """The same, with a scale for each row of x1 (a token), or None, and for each column of x2.

    >>> aj.reference.per_channel(np.int8([[3]]), np.int8([[1, 1]]), None, np.float32([[1, 2]]))
    Array([[3., 6.]], dtype=float32)
    """
    return _scaled(unquantized(x1, x2, bias), 1 if x1_scale is None else x1_scale, x2_scale)


def per_block(
    x1: Input,
    x2: Input,
    x1_scale: Input,
    x2_scale: Input,
    bias: Input | None = None,
    *,
    group_size: tuple[int, int, int] = (128, 128, 128),
) -> Array:
    """The sum over k-blocks b of `(x1_b @ x2_b) * (x1_scale_b * x2_scale_b)`, plus bias.

    `group_size` is (M, N, K). x1 has a scale for each M x K block and x2 for each K x N block.

    >>> x, scale = np.ones((1, 130)), np.float32([[1, 10]])  # Blocks of 128 and of 2.
    >>> aj.reference.per_block(x, x.T, scale, scale.T).item()
    328.0
    """
    m, n = np.shape(x1)[0], np.shape(x2)[1]
    block_m, block_n, block_k = group_size
    row_scales = jnp.repeat(x1_scale, block_m, axis=0)[:m]  # (m, k-blocks)
    column_scales = jnp.repeat(x2_scale, block_n, axis=1)[:, :n]  # (k-blocks, n)
    y = opaque(jnp.zeros((m, n), jnp.float32))
    for b, product in enumerate(_block_products(x1, x2, block_k)):
        y += _scaled(product, row_scales[:, b], column_scales[b])
    return _add_bias(y, bias)


def mx(x1: Input, x2: Input, x1_scale: Input, x2_scale: Input, bias: Input | None = None) -> Array:
    """MX ("mixfp8"): the same sum, with a scale for each 32 values of a row of x1 or column of x2.

    A scale is an E8M0 code c, which means `2 ** (c - 127)`, or NaN if c is 255. Consecutive blocks'
    codes come in pairs: x1_scale is (m, ceil(k / 64), 2) and x2_scale is (ceil(k / 64), n, 2).

    >>> x, codes = np.ones((1, 64)), np.uint8([[[127, 128]]])
    >>> aj.reference.mx(x, x.T, codes, codes).item()  # 32 * 1 * 1 + 32 * 2 * 2
    160.0
    """
    m, n = np.shape(x1)[0], np.shape(x2)[1]
    codes1, codes2 = _e8m0_codes(x1_scale), _e8m0_codes(x2_scale)
    y = opaque(jnp.zeros((m, n), jnp.float32))
    for b, product in enumerate(_block_products(x1, x2, 32)):
        c1, c2 = codes1[:, b // 2, b % 2, None], codes2[b // 2, None, :, b % 2]  # (m, 1), (1, n)
        exponent = (c1 - 127) + (c2 - 127)
        half = exponent // 2  # 2 ** exponent may not fit in float32, so it is applied in halves.
        term = pin(product * power_of_two(half)) * power_of_two(exponent - half)
        y += jnp.where((c1 == 255) | (c2 == 255), jnp.nan, pin(term))
    return _add_bias(y, bias)


def one_card(
    x1: Input, x2: Input, x1_scale: Input, x2_scale: Input, bias: Input | None = None
) -> Array:
    """`matmul`, and each expert: `x1 @ x2 * x2_scale * x1_scale + bias`. An int32 bias goes first.

    >>> aj.reference.one_card([[5]], [[2]], 1, 0.5, np.int32([-6])).item()
    2.0
    """
    y = _matmul(x1, x2)
    if bias is not None and jnp.result_type(bias) == jnp.int32:
        y, bias = y + jnp.asarray(bias)[None, :], None
    y = _scaled(jnp.float32(y), 1, x2_scale)
    return _add_bias(_scaled(y, x1_scale, 1), bias)


def weight_only(x1: Input, x2: Input, x2_scale: Input, x2_offset: Input = 0) -> Array:
    """`x1 @ ((x2 + x2_offset) * x2_scale)`, before any bias. For groups, repeat the scales along k.

    >>> aj.reference.weight_only([[2.0]], [[7]], [[0.5]], [[-1]]).item()
    6.0
    """
    return _matmul(x1, pin(jnp.float32(x2) + jnp.float32(x2_offset)) * jnp.float32(x2_scale))


@on_any_mesh()
def reduce_scatter(partial: Input, axis_name: Hashable, output_dtype: DTypeLike) -> Array:
    """Rounds each rank's partial, sums them in float32, and rounds each rank's share of the rows.

    >>> rank = lambda partial: aj.reference.reduce_scatter(partial, "rank", jnp.bfloat16)
    >>> jax.vmap(rank, axis_name="rank")(np.float32([[257, 1], [1, 1]])).tolist()
    [[256.0], [2.0]]
    """
    sent = pin(jnp.asarray(partial).astype(output_dtype).astype(jnp.float32))
    return jax.lax.psum_scatter(sent, axis_name, tiled=True).astype(output_dtype)


@on_any_mesh()
def ands(
    dst: Input,
    src: Input,
    scalar: Input,
    mask: int | Sequence[int],
    repeat_time: int,
    repeat_params: UnaryRepeatParams = UnaryRepeatParams(),  # noqa: B008 (it is frozen)
) -> Array:
    """dst, with `src & scalar` written by each active lane of each repeat.

    A repeat is 8 blocks of 32 bytes, so 128 lanes of 16 bits, and strides count blocks. `mask` is
    the number of leading lanes that are active, or `[low, high]` with one bit for each lane.

    >>> aj.reference.ands(np.int16([9, 9, 9]), np.int16([5, 6, 7]), 3, [0b101, 0], 1).tolist()
    [1, 9, 3]
    """
    dst, src, p = jnp.asarray(dst), jnp.asarray(src), repeat_params
    low, high = (2 ** int(mask) - 1, 0) if isinstance(mask, int | np.integer) else mask
    bits = int(low) + (int(high) << 64)
    width = 32 // dst.dtype.itemsize  # The elements in a block.
    lanes = np.flatnonzero([(bits >> lane) & 1 for lane in range(8 * width)])
    block, offset = lanes // width, lanes % width
    for repeat in range(repeat_time):
        read = (repeat * p.src_rep_stride + block * p.src_blk_stride) * width + offset
        write = (repeat * p.dst_rep_stride + block * p.dst_blk_stride) * width + offset
        dst = dst.at[write].set(src[read] & jnp.asarray(scalar).astype(dst.dtype))
    return dst


def _matmul(x1: Input, x2: Input) -> Array:
    """`x1 @ x2`. Integers are summed exactly, in int32, and all else in float32."""
    x1, x2 = opaque(jnp.asarray(x1)), opaque(jnp.asarray(x2))
    integers = jnp.issubdtype(x1.dtype, jnp.integer) and jnp.issubdtype(x2.dtype, jnp.integer)
    wide = jnp.int32 if integers else jnp.float32
    return jnp.matmul(x1.astype(wide), x2.astype(wide), precision="highest")


def _block_products(x1: Input, x2: Input, size: int) -> list[Array]:
    """`x1_b @ x2_b` for each block b of `size` values along k. The last block may be shorter."""
    x1, x2 = jnp.asarray(x1), jnp.asarray(x2)
    return [unquantized(x1[:, i : i + size], x2[i : i + size]) for i in range(0, len(x2), size)]


def _scaled(y: Array, row_scales: Input, column_scales: Input) -> Array:
    """`y * (row's scale * column's)`, even if that product alone is out of float32's range."""
    rows, cols = jnp.float32(row_scales).reshape(-1, 1), jnp.float32(column_scales).reshape(1, -1)
    return times_scales(y, split_scale(opaque(rows)), split_scale(opaque(cols)), pin)


def _add_bias(y: Array, bias: Input | None) -> Array:
    return y if bias is None else y + jnp.float32(bias)[None, :]


def _e8m0_codes(scale: Input) -> Array:
    """The codes as int32, from integers or from the E8M0 dtype."""
    scale = opaque(jnp.asarray(scale))
    return jnp.int32(scale.view(jnp.uint8) if scale.dtype == jnp.float8_e8m0fnu else scale)
