"""The default `axis=-1`, which remembers that nobody chose it.

A square (k, n) weight that is quantized with the default is read as (n, k), and no shape shows
the mistake. The marks here equal -1, so they change no pytree's structure.
"""

from ascendjax._src.quantization.blocks import Shape


class DefaultAxis(int):
    """An axis that was left at its default."""


class DefaultAxisOfSquare(DefaultAxis):
    """The same for a square matrix, whose shards stay in doubt though they are not square."""


DEFAULT_AXIS = DefaultAxis(-1)


def is_square(shape: Shape) -> bool:
    """Whether the last two axes could be taken for each other."""
    return len(shape) > 1 and shape[-1] == shape[-2] > 1


def marked(axis: int, given: int, shape: Shape) -> int:
    """The checked `axis` of an array of `shape`, marked if the user's `given` is the default."""
    if not isinstance(given, DefaultAxis):
        return axis
    return DefaultAxisOfSquare(axis) if is_square(shape) else given
