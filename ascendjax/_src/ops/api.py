"""The public operators. Each lists its keywords, plans the call and runs it.

`operator_splits` and `layer_splits` tell `on_any_mesh` how to shard a product on a mesh with
explicit axes: its rows as those of the left matrix, and its columns as those of the right one.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import CommModeName, TargetName
from ascendjax._src.meshes import Splits, on_any_mesh, splits_of
from ascendjax._src.ops import operators, reduce
from ascendjax._src.ops.call import GroupList, GroupSizeLike, Matrix
from ascendjax._src.ops.group_list import GroupListType
from ascendjax._src.ops.plan import plan_call
from ascendjax._src.ops.run import run_rank
from ascendjax._src.ops.torch_npu_names import explains_torch_npu_keywords
from ascendjax._src.quantization.array import QuantizedArray


def operator_splits(arguments: Mapping[str, Any]) -> Splits:
    """Returns the sharding of the result of a function of x1 and x2."""
    x2_k_axis = -1 if arguments.get("transpose_x2") else -2
    return _without_k(arguments["x1"], -1) + _without_k(arguments["x2"], x2_k_axis)[-1:]


def layer_splits(arguments: Mapping[str, Any]) -> Splits:
    """Returns the sharding of the result of a function of x and w."""
    return _without_k(arguments["x"], -1) + _without_k(arguments["w"], -2)


@explains_torch_npu_keywords
@on_any_mesh(operator_splits)
def quant_matmul(
    x1: Matrix,
    x2: Matrix,
    *,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
) -> jax.Array:
    """One rank's partial product, rounded once to the output dtype.

    The scales select the scheme. With `target=None` it computes the published formulas:

    - unquantized: `x1 @ x2 + bias`
    - per-tensor and per-channel: `(x1_scale * x2_scale) * (x1 @ x2 + bias)`
    - per-block and MX: `sum over k-blocks of (x1_b @ x2_b) * (x1_scale_b * x2_scale_b) + bias`

    int8 accumulates exactly, all else in float32. NaN and Inf follow IEEE rules, and values below
    2**-126 count as zero. Differentiable to any order in 16- and 32-bit matrices, float32 scales
    and bias; each rounding passes its gradient straight through.

    Args:
        x1: `(m, k)`, an array or a QuantizedArray, which brings its own scale, block and axis.
        x2: `(k, n)`, likewise.
        bias: `(n,)`, in float16, bfloat16 or float32.
        x1_scale: float32 `(1,)`, `(m, 1)` or a grid of blocks; or E8M0 `(m, ceil(k / 64), 2)`.
        x2_scale: float32 `(1,)`, `(1, n)` or a grid of blocks; E8M0 `(ceil(k / 64), n, 2)`; or
            int64 words `(1, n)`.
        group_size: the block `(M, N, K)`, or the vendor's packed integer. None is 128 each for
            float grids and `(1, 1, 32)` for MX.
        transpose_x2: x2 is stored `(n, k)`, and its block or MX scale n-first. By default an array
            is `(k, n)`, and a QuantizedArray follows its axis, which a stated value must match.
        x1_dtype: the format of uint8 codes, such as "hifloat8".
        x2_dtype: the same for x2.
        output_dtype: float16, bfloat16 or float32. The default is x1's dtype where it is one of
            those, float16 with int64 words, and otherwise bfloat16.
        target: "A2", "A3" or "950", to refuse and round as that chip does.
        comm_mode: the chip's; by default "aiv" on A2 and A3, and "ai_cpu" on 950.

    Returns:
        `(m, n)`.

    Examples:
        >>> x1, x2 = np.int8([[1, 2]]), np.int8([[3], [4]])
        >>> aj.quant_matmul(x1, x2, x2_scale=np.float32([[0.5]])).tolist()
        [[5.5]]
    """
    plan, inputs = plan_call(
        operators.QUANT_MATMUL,
        x1,
        x2,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
    )
    return run_rank(plan, inputs)


@explains_torch_npu_keywords
@on_any_mesh(operator_splits)
def matmul_reduce_scatter(
    x1: Matrix,
    x2: Matrix,
    *,
    axis_name: Hashable,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
) -> jax.Array:
    """MatmulReduceScatterV2: sums `quant_matmul` over R ranks, and gives each m / R of the rows.

    Call it inside pmap, shard_map or vmap, on this rank's shard of k. Every rank adds its own
    bias. With `target=None` the rounded partials are summed in float32 by `lax.psum_scatter` and
    rounded once; a chip uses its own order. The other arguments, special values and gradients
    are those of `quant_matmul`.

    Args:
        axis_name: the mapped axis of the ranks.

    Returns:
        `(m / R, n)`.

    Examples:
        >>> f = lambda x1, x2: aj.matmul_reduce_scatter(x1, x2, axis_name="rank")
        >>> jax.pmap(f, axis_name="rank")(np.ones((2, 2, 32)), np.ones((2, 32, 1))).tolist()
        [[[64.0]], [[64.0]]]
    """
    plan, inputs = plan_call(
        operators.REDUCE_SCATTER,
        x1,
        x2,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
        ranks=reduce.axis_size(axis_name),
    )
    return run_rank(plan, inputs, axis_name)


@explains_torch_npu_keywords
@on_any_mesh(operator_splits)
def all_gather_matmul(
    x1: Matrix,
    x2: Matrix,
    *,
    axis_name: Hashable,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
) -> jax.Array:
    """AllGatherMatmulV2: `quant_matmul` of every rank's x1, stacked in rank order, with this x2.

    Rows travel with their scales, except that the 950 applies this rank's per-tensor x1_scale to
    all of them. Nothing is summed over ranks, so the bias counts once. The other arguments,
    special values and gradients are those of `quant_matmul`.

    Args:
        axis_name: the mapped axis of the ranks.

    Returns:
        `(R * m, n)`.

    Examples:
        >>> f = lambda x1, x2: aj.all_gather_matmul(x1, x2, axis_name="rank")
        >>> jax.pmap(f, axis_name="rank")(np.ones((4, 2, 32)), np.ones((4, 32, 3))).shape
        (4, 8, 3)
    """
    plan, inputs = plan_call(
        operators.ALL_GATHER,
        x1,
        x2,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
        ranks=reduce.axis_size(axis_name),
    )
    return run_rank(plan, inputs, axis_name)


@explains_torch_npu_keywords
@on_any_mesh(operator_splits)
def matmul(
    x1: Matrix,
    x2: Matrix,
    *,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    x2_offset: ArrayLike | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
) -> jax.Array:
    """The one-card matmuls: `npu_quant_matmul`, `npu_weight_quant_batchmatmul` and 16-bit.

    With `target=None` it computes the published formulas:

    - with an int32 bias: `(x1 @ x2 + bias) * x2_scale * x1_scale`, the sum in int32
    - with a float bias: `(x1 @ x2) * x2_scale * x1_scale + bias`
    - weight-only, for float x1 and int8 or int4 x2: `x1 @ ((x2 + x2_offset) * x2_scale) + bias`
    - integer W4A8, for int8 x1 and int4 x2 with words: `((x1 - 8) @ (x2 * x2_scale) + bias) *
      x1_scale`, where the bias is the vendor's correction, `8 * sum(x2 * x2_scale)` over k
    - unquantized, per-block and MX: as `quant_matmul`

    The arguments not listed here, special values and gradients are those of `quant_matmul`.

    Args:
        x1: `(..., m, k)`.
        x2: `(..., k, n)`. The batch axes of the two broadcast.
        bias: `(n,)` or `(1, n)`, in a float type or, for integer codes, int32.
        x1_scale: also `(m,)`, and 16-bit. With batch axes it is `(..., m, 1)`, or one for all.
        x2_scale: also `(n,)`, and 16-bit. For groups along k, `(ceil(k / g), n)`.
        x2_offset: weight-only, shaped as x2_scale. It is added, so it is minus a zero point.
        group_size: the size of a block of scales or, for weight-only calls and int4 weights
            with words, the group g along k.
        output_dtype: may also be int32, for `x1 @ x2 + bias` of integer codes. Scales then go
            unused, as on the chip. It is the default for integer codes that have no scale. int8
            needs words that hold the scale and the offset, as a NumPy int64 array.
        comm_mode: must be None, as nothing is sent.

    Returns:
        `(..., m, n)`.

    Examples:
        >>> x1, x2 = np.full((1, 256), 5, np.int8), np.full((256, 1), 2, np.int8)
        >>> bias, scale = np.int32([-1536]), np.float32([0.125])
        >>> aj.matmul(x1, x2, bias=bias, x2_scale=scale, target="A2").tolist()
        [[128.0]]
    """
    plan, inputs = plan_call(
        operators.MATMUL,
        x1,
        x2,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        x2_offset=x2_offset,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
    )
    return run_rank(plan, inputs)


@explains_torch_npu_keywords
@on_any_mesh(operator_splits)
def matmul_all_reduce(
    x1: Matrix,
    x2: Matrix,
    *,
    axis_name: Hashable,
    residual: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    x2_offset: ArrayLike | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
) -> jax.Array:
    """MatmulAllReduce: sums the partial products over R ranks, and gives every rank the whole sum.

    Call it inside pmap, shard_map or vmap, on this rank's shard of k. m may be any number. Every
    rank adds its own bias and its own residual. With `target=None` a bias of either kind goes
    before the scales, and the rounded partials are summed in float32 by `lax.psum`. The other
    arguments, special values and gradients are those of `matmul`, without batch axes.

    Args:
        axis_name: the mapped axis of the ranks.
        residual: the vendor's x3, `(m, n)`. It is added to the rounded partial, which is then
            rounded again.
        comm_mode: the chip's; by default "ai_cpu".

    Returns:
        `(m, n)`.

    Examples:
        >>> f = lambda x1, x2: aj.matmul_all_reduce(x1, x2, axis_name="rank")
        >>> jax.pmap(f, axis_name="rank")(np.ones((2, 1, 32)), np.ones((2, 32, 1))).tolist()
        [[[64.0]], [[64.0]]]
    """
    plan, inputs = plan_call(
        operators.ALL_REDUCE,
        x1,
        x2,
        residual=residual,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        x2_offset=x2_offset,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
        ranks=reduce.axis_size(axis_name),
    )
    return run_rank(plan, inputs, axis_name)


@explains_torch_npu_keywords
@on_any_mesh(operator_splits)
def grouped_matmul(
    x1: Matrix,
    x2: Matrix,
    group_list: GroupList,
    *,
    group_list_type: GroupListType,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    x2_offset: ArrayLike | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
) -> jax.Array:
    """GroupedMatmul: multiplies each group of consecutive rows by its own expert, as `matmul` does.

    A group may be empty. Rows past the last group are zero here; a chip leaves them unwritten. The
    other arguments, special values and gradients are those of `matmul`.

    Args:
        x1: `(M, k)`, with its rows sorted by expert. x1_scale covers all M rows. For 8-bit
            floats it may instead have one value for each expert.
        x2: `(E, k, n)`. x2_scale, x2_offset and bias have that leading axis too.
        group_list: integers, which may be traced. A list with a negative size, or with more than
            M rows in all, is refused if it is known. If it is traced the whole result is NaN, or
            the lowest value of an integer output.
        group_list_type: "totals" (the vendor's 0) for `(E,)` running totals, "sizes" (1) for
            `(E,)` sizes, or "pairs" (2) for `(E, 2)` pairs of an expert and a size.

    Returns:
        `(M, n)`.

    Examples:
        >>> x1, x2 = np.ones((4, 1), np.float32), np.float32([[[1]], [[2]], [[3]]])
        >>> aj.grouped_matmul(x1, x2, [1, 0, 2], group_list_type="sizes").ravel().tolist()
        [1.0, 3.0, 3.0, 0.0]
    """
    plan, inputs = plan_call(
        operators.GROUPED,
        x1,
        x2,
        group_list=group_list,
        group_list_type=group_list_type,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        x2_offset=x2_offset,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
    )
    return run_rank(plan, inputs)


def _without_k(x: object, k_axis: int) -> Splits:
    splits = splits_of(x)
    if splits:
        del splits[x.axis if isinstance(x, QuantizedArray) else k_axis]
    return splits
