"""The terms and operations of the steps after a sum, for JAX arrays and for NumPy arrays."""

from collections.abc import Callable
from typing import Generic, NamedTuple, cast

from jax.typing import DTypeLike

from ascendjax._src.arguments import AnyArray


class Terms(NamedTuple, Generic[AnyArray]):
    """The arrays that the steps add to an (m, n) accumulator or multiply it by."""

    bias: AnyArray | None = None
    x1_scale: AnyArray | None = None
    x2_scale: AnyArray | None = None
    residual: AnyArray | None = None
    zero_point: AnyArray | None = None


class Arithmetic(NamedTuple, Generic[AnyArray]):
    """The operations, other than `*`, that the steps use. Each takes and returns float32 arrays.

    Attributes:
        add: adds two arrays.
        finalize: is applied to the result of each operation, for example to prevent fusion.
        round_to: rounds to a dtype, and converts back to float32.
        truncate: truncates to 19 bits.
        keeps_scale_range: whether, without a target, the result stays right when the product of the
            two scales is outside float32's range.
    """

    add: Callable[[AnyArray, AnyArray], AnyArray]
    finalize: Callable[[AnyArray], AnyArray]
    round_to: Callable[[AnyArray, DTypeLike], AnyArray]
    truncate: Callable[[AnyArray], AnyArray]
    keeps_scale_range: bool = True


def saturate(y: AnyArray, scale: AnyArray, largest: float | None) -> AnyArray:
    """Clamps a scaled accumulator. An Inf that comes from an infinite scale is kept."""
    if largest is None:
        return y
    xp = y.__array_namespace__()
    return cast(AnyArray, xp.where(xp.isfinite(scale), xp.clip(y, -largest, largest), y))
