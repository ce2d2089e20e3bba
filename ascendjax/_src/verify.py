"""`verify` and `assert_verifies`: the verdict on a device's output, and its causes.

`verify` plans the call. `judge_call` then judges each piece with `verification`, asks `diagnosis`
about any wrong elements, and builds the report. The helpers read the output's dtype and shape.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import CommModeName, TargetName, as_array, flag
from ascendjax._src.diagnosis.call_data import CallData
from ascendjax._src.diagnosis.diagnose import diagnose
from ascendjax._src.diagnosis.evidence import Evidence
from ascendjax._src.errors import AscendError, static_int, warn
from ascendjax._src.formats.table import WIDE_FLOATS, storage_dtype
from ascendjax._src.ops.call import Call, GroupList, GroupSizeLike, Inputs, Matrix
from ascendjax._src.ops.group_list import GroupListType
from ascendjax._src.ops.operators import OperatorName, get_operator
from ascendjax._src.ops.plan import IGNORED_BIAS, Plan, check_sum_options, plan_call, try_plan
from ascendjax._src.ops.rank_sum import Accumulate, OrderName
from ascendjax._src.ops.torch_npu_names import explains_torch_npu_keywords
from ascendjax._src.verification.hypothesis import Hypothesis, Piece, on_host, split_into_pieces
from ascendjax._src.verification.intervals import USUAL_SUMS, allowed_sums
from ascendjax._src.verification.judge import (
    FAIL,
    SUSPECT,
    Judgement,
    Output,
    Progress,
    judge_output,
    select_kernel_variant,
)
from ascendjax._src.verification.report import (
    ErrorSize,
    Finding,
    Report,
    Verdict,
    describe_array,
    is_mostly_undecided,
)

_VERDICTS: tuple[Verdict, ...] = ("pass", "suspect", "fail")

# An array of these may have been widened from the dtype in which the device wrote it.
_WIDENED_DTYPES = ("float32", "float64")
_ELEMENTS_AT_ONCE = 2**20


class _JudgedPiece(NamedTuple):
    """A piece, the hypothesis that it was compared with, and the result."""

    piece: Piece
    hypothesis: Hypothesis
    judgement: Judgement


@explains_torch_npu_keywords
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
            to float32 or float64. For `matmul_all_reduce`, one `(m, n)` may stand for all.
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
        normalize_scales=True,
        adjust_call=functools.partial(_infer_output_dtype, values)
        if output_dtype is None
        else None,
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


@explains_torch_npu_keywords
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


def judge_call(
    plan: Plan,
    inputs: Inputs[jax.Array],
    actual: np.ndarray,
    *,
    rank: int | None,
    order: str | None,
    accumulate: str | None,
    accumulator_bits: int,
    progress: Progress | None,
    output_uncertainty: float = 0.0,
) -> Report:
    """Does the work of `verify` for a call that is already planned.

    `output_uncertainty` is how far the values read from a file may be from the device's.
    """
    bits = static_int("accumulator_bits", accumulator_bits, 8, 24)
    _check_dtype(actual, plan)
    check_sum_options(plan, order, accumulate)
    if plan.ignores_bias:
        warn(f"On {plan.target}, {IGNORED_BIAS}, so the output is judged without the bias.")
    allowed = allowed_sums(plan, order, accumulate)  # type: ignore[arg-type]  # It checks them.
    values, top = _as_rows(actual, plan, rank)
    stored = on_host(plan, inputs)
    pieces = split_into_pieces(plan, stored)
    _check_not_empty(values, pieces)
    copies = _count_equal_copies(values, plan) if rank is None else 0
    if copies:
        values, pieces = values[: plan.output_rows], [Piece(pieces[0].inputs)]
    status = np.zeros(values.shape, np.uint8)
    judged: list[_JudgedPiece] = []
    size = ErrorSize()
    for piece in pieces:
        start, stop = max(piece.rows.start, top), min(piece.rows.stop, top + len(values))
        if start >= stop:
            continue
        hypothesis = Hypothesis(plan, piece.inputs, allowed, bits, output_uncertainty)
        here, rows = slice(start - top, stop - top), np.arange(start, stop) - piece.top
        output = Output(values[here], rows, np.arange(plan.n), rows // hypothesis.rows_per_owner)
        report_progress = _offset_progress(here.start * plan.n, status.size, progress)
        with np.errstate(all="ignore"):
            hypothesis = select_kernel_variant(hypothesis, output)
            judgement = judge_output(hypothesis, output, size, piece.top, report_progress)
        status[here] = judgement.status
        judged.append(_JudgedPiece(piece, hypothesis, judgement))

    fitting = tuple(x for x in USUAL_SUMS if all(x in piece.judgement.fitting for piece in judged))
    findings: tuple[Finding, ...] = ()
    more_ties = False
    if status.any():
        call_data = CallData(judged[0].hypothesis, stored, pieces)
        evidence = Evidence(call_data, values, top, status, _golden(values, top, judged), fitting)
        findings, more_ties = diagnose(evidence)

    copies = max(copies, 1)
    status = np.tile(status, (copies, 1)) if copies > 1 else status
    elements = copies * sum(x.judgement.status.size for x in judged)
    worst = int(status.max(initial=0))
    first = None
    if worst:
        row, column = divmod(int(status.argmax()), plan.n)
        first = top + row, column
    undecided = copies * sum(x.judgement.undecided for x in judged)
    if is_mostly_undecided(undecided, copies * sum(x.judgement.nonzero for x in judged)):
        worst = max(worst, SUSPECT)
    sums_ranks = plan.operator.sums_ranks
    specs = plan.inputs.by_name()
    operands = {
        name: describe_array(specs[name].type, x.shape) for name, x in inputs.by_name().items()
    }
    operands["output"] = describe_array(plan.output_dtype, actual.shape)
    has_rank_rows = plan.ranks > 1 and (rank is not None or actual.size > plan.output_rows * plan.n)
    return Report(
        verdict=_VERDICTS[worst],
        findings=findings,
        more_ties=more_ties,
        elements=elements,
        failing=int(np.count_nonzero(status == FAIL)),
        suspect=int(np.count_nonzero(status == SUSPECT)),
        undecided=undecided,
        ignored_rows=len(status) - elements // plan.n,
        first=first,
        status_map=status,
        rank_sums=tuple(map(str, fitting)) if sums_ranks else (),
        rank=None if rank is None else int(rank),
        ranks=plan.ranks,
        operator=plan.operator.name,
        scheme=plan.scheme.name,
        output_dtype=plan.output_dtype.name,
        target=plan.target,
        comm_mode=plan.comm_mode,
        allowed=str(allowed) if sums_ranks else "",
        worst=size.worst,
        max_abs_error=size.largest,
        relative_error=size.relative,
        cosine=size.cosine,
        non_finite=copies * size.non_finite,
        operands=operands,
        rows_per_rank=plan.output_rows if has_rank_rows else None,
    )


def read_values(actual: object) -> np.ndarray:
    """Returns `actual` as a NumPy array, and refuses a dtype that no output has."""
    values = np.asarray(as_array(actual, "actual"))
    if values.dtype.name not in (*WIDE_FLOATS, "float64", "int32", "int8"):
        raise AscendError(
            f"actual is {values.dtype}, but an output is a float, int32 or int8. If "
            "it holds raw bits, view them as that dtype, as in actual.view(ml_dtypes.bfloat16)."
        )
    return values


def _check_concrete(**arrays: object) -> None:
    for name, x in arrays.items():
        leaves = jax.tree.leaves(x, is_leaf=lambda node: isinstance(node, list))
        if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
            raise AscendError(
                f"{name} is traced or abstract, but verify needs its values. "
                "Call it outside jit, vmap and grad, on the arrays that they return."
            )


def _check_not_empty(values: np.ndarray, pieces: list[Piece]) -> None:
    if not values.size:
        raise AscendError(f"The output has shape {values.shape}, so there is nothing to verify.")
    if not pieces:
        raise AscendError(
            f"group_list gives none of the {len(values)} rows to an expert, so there is nothing "
            "to verify. Pass the list that the kernel read."
        )


def _offset_progress(before: int, total: int, progress: Progress | None) -> Progress | None:
    """Turns a piece's progress into that of the whole call."""
    return progress and (lambda done, _: progress(before + done, total))


def _golden(values: np.ndarray, top: int, judged: list[_JudgedPiece]) -> np.ndarray:
    """Returns the golden in float32. In a chunk that passes, the output is used in its place."""
    golden = values.astype(np.float32)
    for piece, _, judgement in judged:
        own = golden[max(piece.top - top, 0) :]
        while judgement.goldens:  # Popping frees each as it is copied.
            rows, columns, chunk = judgement.goldens.pop()
            own[rows, columns] = chunk
    return golden


@np.errstate(all="ignore")
def _infer_output_dtype(values: np.ndarray, call: Call) -> Call:
    """Returns the call with the output dtype that `values` has, or was widened from.

    A 16-bit array has its own dtype. For a wider one, this takes the operator's default if that can
    represent all the values, and otherwise the narrowest legal dtype that can.
    """
    given = values.dtype.name
    for name in (call.output_type, *WIDE_FLOATS) if given in _WIDENED_DTYPES else (given,):
        candidate = call._replace(output_type=name)
        if try_plan(candidate) and _first_unrepresentable(values, name) is None:
            return candidate
    return call


def _check_dtype(values: np.ndarray, plan: Plan) -> None:
    """Refuses values that cannot have been written in the plan's output dtype."""
    given, wanted = values.dtype.name, plan.output_dtype.name
    if given != wanted and given not in _WIDENED_DTYPES:
        raise AscendError(
            f"actual is {given}, but the output dtype is {wanted}. If the device wrote {given} and "
            "the call supports it, pass it as output_dtype. If the dump was read with the wrong "
            "dtype, read it again: converting its values would round them twice."
        )
    if (inexact := _first_unrepresentable(values, wanted)) is not None:
        raise AscendError(
            f"actual is {given} and holds {inexact!r}, which the output dtype {wanted} cannot "
            "represent. Pass the output as the device wrote it, or name its dtype in "
            "output_dtype. To measure an unrounded result, use compare."
        )


def _first_unrepresentable(values: np.ndarray, name: str) -> float | None:
    """Returns the first value that the dtype `name` cannot represent, if there is one."""
    if values.dtype.name == name:
        return None
    flat = values.reshape(-1)
    for start in range(0, flat.size, _ELEMENTS_AT_ONCE):
        some = flat[start : start + _ELEMENTS_AT_ONCE]
        inexact = (some.astype(storage_dtype(name)).astype(some.dtype) != some) & ~np.isnan(some)
        if inexact.any():
            return float(some[inexact][0])
    return None


def _as_rows(values: np.ndarray, plan: Plan, rank: int | None) -> tuple[np.ndarray, int]:
    """Returns the values as a matrix, and its first row within the joined results of all ranks."""
    own = plan.output_shape
    joined = (plan.ranks * plan.output_rows, plan.n)
    if rank is None and plan.operator.all_reduces and values.shape == own:
        return values, 0  # The one sum, which every rank holds.
    whole = [(plan.ranks, *own), joined] if plan.operator.has_ranks else [own, joined]
    shard = [own, (1, *own), (plan.output_rows, plan.n)]
    if rank is None:
        top, rows, shapes = 0, joined[0], whole
        expected = f"the output is {' or '.join(map(str, dict.fromkeys(whole)))}"
        is_shard = plan.operator.has_ranks and values.shape in shard
        fix = "If this is one rank's shard, pass that rank as rank=" if is_shard else ""
    else:
        top = plan.rows_of(static_int("rank", rank, 0, plan.ranks - 1)).start
        rows, shapes = plan.output_rows, shard
        expected = f"rank {rank}'s shard is {own}"
        fix = "For the whole output, leave rank out" if values.shape in whole else ""
    if values.shape in shapes:
        return values.reshape(rows, plan.n), top
    if not fix and values.size == rows * plan.n:
        fix = f"If it is flat or batched, reshape it to {shapes[0]}; if transposed, transpose it"
    raise AscendError(
        f"actual has shape {values.shape}, but {expected}. "
        f"{fix or 'Check that it comes from these operands'}."
    )


def _count_equal_copies(values: np.ndarray, plan: Plan) -> int:
    """Counts the copies of one AllReduce result in these rows. Returns 0 if they are not copies."""
    if not plan.operator.all_reduces or not values.size:
        return 0
    first, *others = (copy.tobytes() for copy in np.split(values, len(values) // plan.output_rows))
    return 1 + len(others) if all(other == first for other in others) else 0
