"""The verdict on a device's output."""

import functools

import jax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import CommModeName, TargetName, flag
from ascendjax._src.errors import AscendError
from ascendjax._src.ops.call import GroupList, GroupSizeLike, Matrix
from ascendjax._src.ops.group_list import GroupListType
from ascendjax._src.ops.operators import OperatorName, get_operator
from ascendjax._src.ops.plan import plan_call
from ascendjax._src.ops.rank_sum import Accumulate, OrderName
from ascendjax._src.verification.actual import read_values, with_dtype_of
from ascendjax._src.verification.judge import Progress
from ascendjax._src.verification.judge_call import judge_call
from ascendjax._src.verification.report import Report


def verify(
    actual: ArrayLike,
    x1: Matrix,
    x2: Matrix,
    *,
    target: TargetName | None,
    operator: OperatorName = "matmul_reduce_scatter",
    rank: int | None = None,
    order: OrderName | None = None,
    accumulate: Accumulate | None = None,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    x2_offset: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    group_list: GroupList | None = None,
    group_list_type: GroupListType | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    comm_mode: CommModeName | None = None,
    accumulator_bits: int = 24,
    progress: Progress | None = None,
) -> Report:
    """Judges a device's output of an operator, and says why it is wrong.

    Each rank's float64 accumulator is widened by `gamma * (|x1| @ |x2| + |bias|)`, and both ends
    go through the operator's roundings and its sum over ranks. An element **fails** outside the
    envelope that holds for any order of additions (`gamma` about `k * 2**-23`), and is **suspect**
    outside the expected one (about `8 * sqrt(k) * 2**-24`). A provably exact sum has `gamma` 0.

    NaN and Inf must stand where IEEE arithmetic can put them. Float32 subnormals may be kept or
    flushed, and -0 equals +0. This runs in NumPy: it cannot be traced and has no gradient.

    Args:
        actual: the results of all ranks, stacked or joined along the rows: for
            `matmul_reduce_scatter`, `(R, m / R, n)` or `(m, n)`. In the output dtype, or widened
            to float32 or float64. For `matmul_all_reduce`, one `(m, n)` serves for all ranks.
        x1: `(R, m, k)`. It and the other operands are those of `simulate`.
        x2: `(R, k, n)`.
        target: the chip, or None for the published formulas. It has no default.
        operator: the name of its function. The arrays of a one-card operator have no rank axis.
        rank: says that `actual` is only this rank's result.
        order: the order of the rank sum, if you know it: one of `reduce_scatter`'s, or
            "reverse_ring", "tree", "halving", "rotated_own_first" or "rotated_ascending".
        accumulate: its width, if you know it: "float32" or "stepwise".
        output_dtype: by default that of a 16-bit `actual`. For a wider `actual`, the operator's
            default if that holds all its values, and else the narrowest legal dtype that does.
        accumulator_bits: the significant bits of the float accumulator, from 8 to 24. Lower it
            for hardware that adds with fewer than float32.
        progress: called with the elements judged so far and their total.

    Returns:
        A report with `verdict`, `findings` and a readable `str`. It has no truth value. An output
        whose elements are mostly `undecided` is "suspect" at best.

    Raises:
        AscendError: the call is invalid, or leaves no element to judge.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> x1 = rng.normal(size=(4, 16, 256)).astype(np.float16)
        >>> x2 = rng.normal(size=(4, 256, 32)).astype(np.float16)
        >>> aj.verify(aj.simulate(x1, x2, target="A3"), x1, x2, target="A3").verdict
        'pass'
        >>> faulty = x1.copy()
        >>> faulty[2, :, 128:] *= 2
        >>> report = aj.verify(aj.simulate(faulty, x2, target="A3"), x1, x2, target="A3")
        >>> cause = report.findings[0]
        >>> report.verdict, cause.kind, cause.rank, cause.k_block, cause.factor
        ('fail', 'k_block_factor', 2, 1, 2.0)
    """
    _check_concrete(actual=actual, x1=x1, x2=x2, bias=bias, x1_scale=x1_scale, x2_scale=x2_scale)
    _check_concrete(x2_offset=x2_offset, residual=residual, group_list=group_list)
    if progress is not None and not callable(progress):
        raise AscendError(f"progress is {progress!r}; pass a function of (done, total), or None.")
    values = read_values(actual)
    plan, inputs = plan_call(
        get_operator(operator),
        x1,
        x2,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        x2_offset=x2_offset,
        residual=residual,
        group_list=group_list,
        group_list_type=group_list_type,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
        as_held=True,
        review=functools.partial(with_dtype_of, values) if output_dtype is None else None,
    )
    return judge_call(
        plan,
        inputs,
        values,
        rank=rank,
        order=order,
        accumulate=accumulate,
        accumulator_bits=accumulator_bits,
        progress=progress,
    )


def assert_verifies(
    actual: ArrayLike,
    x1: Matrix,
    x2: Matrix,
    *,
    target: TargetName | None,
    operator: OperatorName = "matmul_reduce_scatter",
    allow_suspect: bool = False,
    rank: int | None = None,
    order: OrderName | None = None,
    accumulate: Accumulate | None = None,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    x2_offset: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    group_list: GroupList | None = None,
    group_list_type: GroupListType | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    comm_mode: CommModeName | None = None,
    accumulator_bits: int = 24,
    progress: Progress | None = None,
) -> Report:
    """Raises an `AssertionError` that holds the report, unless `verify` passes the output.

    The arguments, shapes and special values are those of `verify`.

    Args:
        allow_suspect: accept "suspect" too: errors that are possible but unusually large, or
            an output that is mostly undecided.

    Returns:
        The report.

    Examples:
        >>> x1, x2 = np.ones((2, 2, 8), np.float32), np.ones((2, 8, 1), np.float32)
        >>> aj.assert_verifies(np.float32([[16], [16]]), x1, x2, target=None).verdict
        'pass'
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    allow_suspect = flag(allow_suspect, "allow_suspect")
    report = verify(
        actual,
        x1,
        x2,
        target=target,
        operator=operator,
        rank=rank,
        order=order,
        accumulate=accumulate,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        x2_offset=x2_offset,
        residual=residual,
        group_list=group_list,
        group_list_type=group_list_type,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        comm_mode=comm_mode,
        accumulator_bits=accumulator_bits,
        progress=progress,
    )
    if report.verdict == "fail" or (report.verdict == "suspect" and not allow_suspect):
        raise AssertionError(str(report))
    return report


def _check_concrete(**arrays: object) -> None:
    for name, x in arrays.items():
        leaves = jax.tree.leaves(x, is_leaf=lambda node: isinstance(node, list))
        if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
            raise AscendError(
                f"{name} is traced or abstract, but verify needs its values. "
                "Call it outside jit, vmap and grad, on the arrays that they return."
            )
