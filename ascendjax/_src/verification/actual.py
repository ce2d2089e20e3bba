"""Reads a device's output: which dtype it was computed in, and which rows it holds."""

import contextlib
from typing import Any

import numpy as np

from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.formats.decode import as_array
from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.ops.call import Call
from ascendjax._src.ops.plan import Plan, make_plan
from ascendjax._src.verification.judge import Output

_CONTAINERS = ("float32", "float64")
_PIECE = 2**20


def read_values(actual: Any) -> np.ndarray:
    """`actual` as a NumPy array of floats."""
    values = np.asarray(as_array(actual, "actual"))
    if values.dtype.name not in (*WIDE_FLOATS, "float64"):
        raise AscendError(
            f"actual is {values.dtype}, but an output is float16, bfloat16 or float32. If it holds "
            "raw bits, view them as that dtype, as in actual.view(ml_dtypes.bfloat16)."
        )
    return values


def plan_for(values: np.ndarray, call: Call, stated: bool) -> Plan:
    """The plan whose output dtype `values` has, or was widened from.

    Unless the user `stated` that dtype, a 16-bit array gives it. A wider one has the operator's
    default if that holds all its values, and else the narrowest legal dtype that does.
    """
    given, default = values.dtype.name, call.output_type
    wide = given in _CONTAINERS
    for name in (default,) if stated else (default, *WIDE_FLOATS) if wide else (given,):
        with contextlib.suppress(AscendError):
            plan = make_plan(call._replace(output_type=name))
            if name == given or (wide and _first_stray(values, name) is None):
                return plan
    make_plan(call)  # A refusal of the call itself comes first.
    if not wide:
        fix = "correct output_dtype" if stated else "this call cannot give any other"
        raise AscendError(
            f"actual is {given}, but the output dtype is {default}; {fix}. If the dump was read "
            "with the wrong dtype, read it again: converting its values would round them twice."
        )
    raise AscendError(
        f"actual is {given} and holds {_first_stray(values, default)!r}, which is no {default} "
        f"value, but the output dtype is {default}. Pass the output as the device wrote it, or "
        "name its dtype in output_dtype. To measure an unrounded result, use compare."
    )


def _first_stray(values: np.ndarray, name: str) -> float | None:
    """The first value that the dtype `name` cannot hold."""
    flat = values.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        stray = (piece.astype(storage_dtype(name)).astype(piece.dtype) != piece) & ~np.isnan(piece)
        if stray.any():
            return float(piece[stray][0])
    return None


def locate(values: np.ndarray, plan: Plan, ranks: int, rank: int | None) -> Output:
    """Places the values in the whole (m, n) sum."""
    share, n = plan.m // ranks, plan.n
    whole, shard = [(ranks, share, n), (plan.m, n)], [(share, n), (1, share, n)]
    if rank is None:
        rows, shapes = np.arange(plan.m), whole
        fix = "For one rank's shard, say whose it is with rank=" if values.shape in shard else ""
    else:
        start = static_int("rank", rank, 0, ranks - 1) * share
        rows, shapes = np.arange(start, start + share), shard
        fix = "For the whole output, leave rank out" if values.shape in whole else ""
    if values.shape not in shapes:
        if not fix and values.size == len(rows) * n:
            fix = (
                f"If it is flat or batched, reshape it to {shapes[0]}; if transposed, transpose it"
            )
        expected = f"rank {rank}'s shard is {shard[0]}"
        if rank is None:
            expected = f"the output is {whole[0]} or {whole[1]}"
        raise AscendError(
            f"actual has shape {values.shape}, but {expected}. "
            f"{fix or 'Check that it comes from these operands'}."
        )
    return Output(values.reshape(len(rows), n), rows, np.arange(n), rows // max(share, 1))
