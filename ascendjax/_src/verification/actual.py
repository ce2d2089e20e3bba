"""Reads a device's output: which dtype it was computed in, and which rows it holds."""

import numpy as np

from ascendjax._src.arguments import as_array
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.formats.table import WIDE_FLOATS, storage_dtype
from ascendjax._src.ops.call import Call
from ascendjax._src.ops.plan import Plan, plan_if_taken

# An array of these may have been widened from the dtype in which the device wrote it.
_CONTAINERS = ("float32", "float64")
_ELEMENTS_AT_ONCE = 2**20


def read_values(actual: object) -> np.ndarray:
    """`actual` as a NumPy array."""
    values = np.asarray(as_array(actual, "actual"))
    if values.dtype.name not in (*WIDE_FLOATS, "float64", "int32"):
        raise AscendError(
            f"actual is {values.dtype}, but an output is float16, bfloat16, float32 or int32. If "
            "it holds raw bits, view them as that dtype, as in actual.view(ml_dtypes.bfloat16)."
        )
    return values


@np.errstate(all="ignore")
def with_dtype_of(values: np.ndarray, call: Call) -> Call:
    """The call with the output dtype that `values` has, or was widened from.

    A 16-bit array gives it. A wider one has the operator's default if that holds all its values,
    and else the narrowest legal dtype that does.
    """
    given = values.dtype.name
    for name in (call.output_type, *WIDE_FLOATS) if given in _CONTAINERS else (given,):
        candidate = call._replace(output_type=name)
        if plan_if_taken(candidate) and _first_stray(values, name) is None:
            return candidate
    return call


def check_dtype(values: np.ndarray, plan: Plan) -> None:
    """Refuses values that cannot have been written in the plan's output dtype."""
    given, wanted = values.dtype.name, plan.output_dtype.name
    if given != wanted and given not in _CONTAINERS:
        raise AscendError(
            f"actual is {given}, but the output dtype is {wanted}; correct output_dtype, unless "
            "this call cannot give any other. If the dump was read with the wrong dtype, read it "
            "again: converting its values would round them twice."
        )
    if (stray := _first_stray(values, wanted)) is not None:
        raise AscendError(
            f"actual is {given} and holds {stray!r}, which is no {wanted} value, but the output "
            f"dtype is {wanted}. Pass the output as the device wrote it, or name its dtype in "
            "output_dtype. To measure an unrounded result, use compare."
        )


def _first_stray(values: np.ndarray, name: str) -> float | None:
    """The first value that the dtype `name` cannot hold."""
    if values.dtype.name == name:
        return None
    flat = values.reshape(-1)
    for start in range(0, flat.size, _ELEMENTS_AT_ONCE):
        some = flat[start : start + _ELEMENTS_AT_ONCE]
        stray = (some.astype(storage_dtype(name)).astype(some.dtype) != some) & ~np.isnan(some)
        if stray.any():
            return float(some[stray][0])
    return None


def locate(values: np.ndarray, plan: Plan, rank: int | None) -> tuple[np.ndarray, int]:
    """The values as rows, and the first of them in the joined results of all ranks."""
    own = plan.output_shape
    joined = (plan.ranks * plan.output_rows, plan.n)
    if rank is None and plan.operator.sums_to_all and values.shape == own:
        return values, 0  # The one sum, which every rank holds.
    whole = [(plan.ranks, *own), joined] if plan.operator.has_ranks else [own, joined]
    shard = [own, (1, *own), (plan.output_rows, plan.n)]
    if rank is None:
        top, rows, shapes = 0, joined[0], whole
        expected = f"the output is {' or '.join(map(str, dict.fromkeys(whole)))}"
        is_shard = plan.operator.has_ranks and values.shape in shard
        fix = "For one rank's shard, say whose it is with rank=" if is_shard else ""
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


def equal_copies(values: np.ndarray, plan: Plan) -> int:
    """How many copies of one AllReduce result these rows are, or 0 if they are not such copies."""
    if not plan.operator.sums_to_all or not values.size:
        return 0
    first, *others = (copy.tobytes() for copy in np.split(values, len(values) // plan.output_rows))
    return 1 + len(others) if all(other == first for other in others) else 0
