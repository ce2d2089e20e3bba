"""Whether a user stated the contracted axis, or left it at its default, the last one.

A square (k, n) weight that is quantized with the default would be read as (n, k), and no shape
shows the mistake. So a QuantizedArray records the fact in its tree structure.
"""

from typing import Literal

from ascendjax._src.quantization.tiling import Shape, axis_from_end

# The shards of a square matrix stay in doubt, though they are not square.
AxisSource = Literal["stated", "default", "default of a square"]


def is_square(shape: Shape) -> bool:
    """Whether the last two axes could be taken for each other."""
    return len(shape) > 1 and shape[-1] == shape[-2] > 1


def read_axis(axis: int | None, shape: Shape) -> tuple[int, AxisSource]:
    """A user's contracted axis, counted from the end, and where it came from."""
    if axis is not None:
        return axis_from_end(axis, len(shape)), "stated"
    return axis_from_end(-1, len(shape)), "default of a square" if is_square(shape) else "default"
