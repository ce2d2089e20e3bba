"""A kernel's input and output, flat and on the host, with the block that each element is in."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ascendjax._src.formats.table import E8M0, FORMATS, Format, values_of
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import Shape, tiling_of

# Some elements, by their flat positions.
Where = slice | np.ndarray

_CHUNK = 2**16


@dataclasses.dataclass(frozen=True)
class Sample:
    """One call of a quantizer kernel. Its arrays are flat.

    Attributes:
        shape, block, grid: that of x, that of a block, and how many blocks lie along each axis.
        axis: the contracted one.
        source: x's own dtype.
        x, codes, block_of: for each element its float32 value, its code's byte and its block.
        scale, zero_point: the device's, one for each block, in float64. Symmetric codes have the
            zero point 0.
    """

    quantizer: Quantizer
    shape: Shape
    block: Shape
    grid: Shape
    axis: int
    source: np.dtype
    x: np.ndarray
    codes: np.ndarray
    block_of: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    @property
    def format(self) -> Format:
        return FORMATS[self.quantizer.format]

    @property
    def is_mx(self) -> bool:
        return self.quantizer.granularity == "mx"

    def values(self, where: Where) -> np.ndarray:
        """The values of the device's codes."""
        return values_of(self.codes[where], self.format.name)

    def chunks(self) -> Iterator[slice]:
        """All elements, in runs whose temporaries stay in the cache."""
        return (slice(start, start + _CHUNK) for start in range(0, self.x.size, _CHUNK))

    def reduce(self, ufunc: np.ufunc, elements: np.ndarray) -> np.ndarray:
        """One number for each block, from one for each element."""
        return reduce_blocks(ufunc, elements.reshape(self.shape), self.block).ravel()


def read_sample(q: QuantizedArray, x: np.ndarray) -> Sample:
    """The sample of a device's output and its input, which have one shape."""
    tiling = tiling_of(q.quantizer.granularity)
    scale, zero_point = (
        None if part is None else np.asarray(tiling.to_grid(part, q.shape, q.axis))
        for part in (q.scale, q.zero_point)
    )
    assert scale is not None
    block = tiling.block_in(q.shape, q.axis)
    if tiling.per_tensor:  # A stack of arrays has a scale for each.
        block = tuple(size // count for size, count in zip(q.shape, scale.shape, strict=True))
    numbers = np.arange(scale.size, dtype=np.min_scalar_type(scale.size)).reshape(scale.shape)
    scales = values_of(scale, E8M0) if tiling.powers_of_two else scale.astype(np.float64)
    return Sample(
        quantizer=q.quantizer,
        shape=q.shape,
        block=block,
        grid=scale.shape,
        axis=int(q.axis),
        source=np.dtype(np.float32) if x.dtype == np.float64 else x.dtype,
        x=x.astype(np.float32).ravel(),
        codes=np.asarray(q.codes).view(np.uint8).ravel(),
        block_of=spread(numbers, block, q.shape).ravel(),
        scale=scales.ravel(),
        zero_point=np.zeros(scale.size) if zero_point is None else zero_point.ravel().astype(float),
    )


def reduce_blocks(ufunc: np.ufunc, array: np.ndarray, block: Shape) -> np.ndarray:
    """Reduces each block of an array to one float64 number."""
    for axis in reversed(range(array.ndim)):
        if block[axis] > 1:
            array = ufunc.reduceat(array, np.arange(0, array.shape[axis], block[axis]), axis)
    return array.astype(np.float64)


def spread(grid: np.ndarray, block: Shape, shape: Shape) -> np.ndarray:
    """Gives each element of an array of `shape` the number of its block."""
    for axis, (size, length) in enumerate(zip(block, shape, strict=True)):
        grid = grid.take(np.arange(length) // size, axis)
    return grid


def as_rows(shape: Shape) -> tuple[int, int]:
    """The matrix as which a report shows an array: leading axes are joined along the rows."""
    return math.prod(shape[:-1]), shape[-1]
