"""The public instructions."""

from typing import Any

from ascendjax._src.errors import AscendError
from ascendjax._src.vector import scalars, table
from ascendjax._src.vector.engine import run_on_arrays
from ascendjax._src.vector.params import BinaryConfig, UnaryRepeatParams, check_type
from ascendjax._src.vector.plan import check_tensor, make_plan, split_sources

_CONSECUTIVE = UnaryRepeatParams()
_SCALAR_LAST = BinaryConfig()


def ands(
    dst: Any,
    src0: Any,
    src1: Any,
    count: int | None = None,
    *,
    mask: Any = None,
    repeat_time: int | None = None,
    repeat_params: UnaryRepeatParams = _CONSECUTIVE,
    config: BinaryConfig = _SCALAR_LAST,
) -> Any:
    """Returns dst with `vector & scalar` in every element that an active lane writes.

    Example:
        >>> x = np.int16([1, 2, 3, 4])
        >>> aj.ands(np.full(4, -1, np.int16), x, 6, 3)
        Array([ 0,  2,  2, -1], dtype=int16)
    """
    check_type("repeat_params", repeat_params, UnaryRepeatParams)
    vectors, name, scalar = split_sources(src0, src1, config)
    hint = ""
    if not scalars.is_scalar(scalar):
        check_tensor(name, scalar)
        if not len(scalar):
            raise AscendError(f"{name} is empty; its element 0 is the scalar.")
        scalar = scalar[:1].reshape(())
        hint = f" The scalar is {name}[0]; config=BinaryConfig(...) chooses the side."
    tensors = {"dst": dst, **vectors}
    plan = make_plan(table.ANDS, tensors, count, mask, repeat_time, repeat_params, hint)
    return run_on_arrays(plan, list(tensors.values()), scalars.as_element(name, scalar, plan.dtype))
