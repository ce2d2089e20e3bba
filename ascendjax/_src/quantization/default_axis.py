"""Records whether a user stated the contracted axis or left it at its default, the last axis.

A square (k, n) weight that is quantized with the default would be read as (n, k), and no shape
shows the mistake. So a QuantizedArray records the fact in its tree structure.
"""

from typing import Literal

from ascendjax._src.quantization.tiling import Shape, axis_from_end

# The shards of a square matrix keep "default of a square", although they are not square.
AxisSource = Literal["stated", "default", "default of a square"]


def is_square(shape: Shape) -> bool:
    """Returns whether the last two axes have the same length, and so could be confused."""
    return len(shape) > 1 and shape[-1] == shape[-2] > 1


def read_axis(axis: int | None, shape: Shape) -> tuple[int, AxisSource]:
    """Returns the contracted axis, counted from the end, and whether the user stated it."""
    if axis is not None:
        return axis_from_end(axis, len(shape)), "stated"
    return axis_from_end(-1, len(shape)), "default of a square" if is_square(shape) else "default"
