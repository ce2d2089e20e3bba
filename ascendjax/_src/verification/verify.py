"""The verdict on a device's output."""

from typing import Any

import chex
import jax
import numpy as np
from jax.typing import DTypeLike

from ascendjax._src.errors import AscendError, static_int, warn
from ascendjax._src.ops.call import GroupSizeLike, Matrix, Operands, describe
from ascendjax._src.ops.plan import check_bias
from ascendjax._src.ops.rank_sum import Accumulate, OrderName
from ascendjax._src.verification.actual import locate, plan_for, read_values
from ascendjax._src.verification.diagnosis.diagnose import diagnose
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.judge import FAIL, SUSPECT, Progress, judge_output
from ascendjax._src.verification.model import Model, load_on_host
from ascendjax._src.verification.rank_sums import allowed_sums
from ascendjax._src.verification.report import Finding, Report, describe_undecided


def verify(
    actual: chex.Array,
    x1: Matrix,
    x2: Matrix,
    *,
    target: str | None,
    rank: int | None = None,
    order: OrderName | None = None,
    accumulate: Accumulate | None = None,
    bias: chex.Array | None = None,
    x1_scale: chex.Numeric | None = None,
    x2_scale: chex.Numeric | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool = False,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    comm_mode: str | None = None,
    accumulator_bits: int = 24,
    progress: Progress | None = None,
) -> Report:
    """Judges a device's output of `matmul_reduce_scatter`, and says why it is wrong.

    Each rank's float64 accumulator is widened by `gamma * (|x1| @ |x2| + |bias|)`, and both ends
    go through the operator's roundings and its sum over ranks. An element **fails** outside the
    envelope that holds for any order of additions (`gamma` about `k * 2**-23`), and is **suspect**
    outside the expected one (about `8 * sqrt(k) * 2**-24`). A provably exact sum has `gamma` 0.

    NaN and Inf must stand where IEEE arithmetic can put them. Float32 subnormals may be kept or
    flushed, and -0 equals +0. This runs in NumPy: it cannot be traced and has no gradient.

    Args:
        actual: `(R, m / R, n)` or `(m, n)`, in the output dtype or widened to float32 or float64.
        x1: `(R, m, k)`. It and the other operands are those of `simulate`.
        x2: `(R, k, n)`.
        target: the chip, or None for the published formulas. It has no default.
        rank: says that `actual` is only this rank's `(m / R, n)` shard.
        order: the order of the rank sum, if you know it: one of `reduce_scatter`'s, or
            "reverse_ring", "tree", "halving", "rotated_own_first" or "rotated_ascending".
        accumulate: its width, if you know it: "float32" or "stepwise".
        output_dtype: by default that of a 16-bit `actual`. For a wider `actual`, the operator's
            default if that holds all its values, and else the narrowest legal dtype that does.
        accumulator_bits: the significant bits of the float accumulator, from 8 to 24. Lower it
            for hardware that adds with fewer than float32.
        progress: called with the elements judged so far and their total.

    Returns:
        A report with `verdict`, `findings` and a readable `str`. It has no truth value.

    Warns:
        AscendWarning: if most elements are `undecided`, so that a pass says little.

    Example:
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
    given = Operands(x1, x2, bias, x1_scale, x2_scale)
    _check_concrete(actual=actual, **given._asdict())
    if progress is not None and not callable(progress):
        raise AscendError(f"progress is {progress!r}; pass a function of (done, total), or None.")
    bits = static_int("accumulator_bits", accumulator_bits, 8, 24)
    call, arrays = describe(
        given,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
        stacked=True,
    )
    with np.errstate(all="ignore"):
        values = read_values(actual)
        plan = plan_for(values, call, stated=output_dtype is not None)
        check_bias(plan, arrays.bias, stacklevel=3)
        allowed = allowed_sums(plan, order, accumulate)
        output = locate(values, plan, len(arrays.x1), rank)
        model = Model(plan, load_on_host(plan, arrays), allowed, bits)
        status, fitting, undecided = judge_output(model, output, progress)
        worst = int(status.max(initial=0))
        findings: tuple[Finding, ...] = ()
        more_ties, first = False, None
        if worst:
            row, column = divmod(int(status.argmax()), plan.n)
            first = int(output.rows[row]), column
            call = call._replace(output_type=plan.output_dtype.name)
            findings, more_ties = diagnose(Evidence(model, output, status), call, arrays, fitting)
    if 2 * undecided > status.size:
        wider = f"a larger accumulator_bits than {bits}, " if bits < 24 else ""
        warn(
            f"{describe_undecided(undecided, status.size)}. A pass says little here. Use {wider}"
            "a shorter k, small integers (whose sums are exact), or values that neither cancel "
            "nor overflow."
        )
    return Report(
        verdict=("pass", "suspect", "fail")[worst],
        findings=findings,
        more_ties=more_ties,
        elements=status.size,
        failing=int(np.count_nonzero(status == FAIL)),
        suspect=int(np.count_nonzero(status == SUSPECT)),
        undecided=undecided,
        first=first,
        status_map=status,
        rank_sums=tuple(map(str, fitting)),
        rank=None if rank is None else int(rank),
        ranks=model.ranks,
        scheme=plan.scheme,
        output_dtype=plan.output_dtype.name,
        target=plan.target,
        comm_mode=plan.comm_mode,
        allowed=str(allowed),
    )


def assert_verifies(
    actual: chex.Array,
    x1: Matrix,
    x2: Matrix,
    *,
    target: str | None,
    allow_suspect: bool = False,
    rank: int | None = None,
    order: OrderName | None = None,
    accumulate: Accumulate | None = None,
    bias: chex.Array | None = None,
    x1_scale: chex.Numeric | None = None,
    x2_scale: chex.Numeric | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool = False,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    comm_mode: str | None = None,
    accumulator_bits: int = 24,
    progress: Progress | None = None,
) -> Report:
    """Raises an `AssertionError` that holds the report, unless `verify` passes the output.

    The arguments, shapes and special values are those of `verify`.

    Args:
        allow_suspect: accept "suspect" too: errors that are possible, but unusually large.

    Returns:
        The report.

    Example:
        >>> x1, x2 = np.ones((2, 2, 8), np.float32), np.ones((2, 8, 1), np.float32)
        >>> aj.assert_verifies(np.float32([[16], [16]]), x1, x2, target=None).verdict
        'pass'
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    if not isinstance(allow_suspect, bool | np.bool_):
        raise AscendError(f"allow_suspect is {allow_suspect!r}; pass True or False.")
    report = verify(
        actual,
        x1,
        x2,
        target=target,
        rank=rank,
        order=order,
        accumulate=accumulate,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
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


def _check_concrete(**arrays: Any) -> None:
    for name, x in arrays.items():
        leaves = jax.tree.leaves(x, is_leaf=lambda node: isinstance(node, list))
        if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
            raise AscendError(
                f"{name} is traced or abstract, but verify needs its values. "
                "Call it outside jit, vmap and grad, on the arrays that they return."
            )
