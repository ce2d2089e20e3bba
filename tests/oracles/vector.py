"""The vector engine as the chip runs it: one repeat after another, one lane at a time."""

import numpy as np


def lanes_of(mask, width):
    """The active lanes of a contiguous or bitwise mask."""
    if isinstance(mask, int):
        return list(range(mask))
    return [j for j in range(width) if mask[j // 64] >> (j % 64) & 1]


def schedule(dtype, *, count=None, mask=None, repeat_time=None):
    """The active lanes of each repeat. A count is the count form, or counter mode."""
    width = 256 // np.dtype(dtype).itemsize
    if count is not None:
        return [list(range(min(width, count - done))) for done in range(0, count, width)]
    return [lanes_of(mask, width)] * repeat_time


def element(dtype, repeat, lane, strides):
    """The element of one lane, for (block stride, repeat stride)."""
    block = 32 // np.dtype(dtype).itemsize
    return (repeat * strides[1] + lane // block * strides[0]) * block + lane % block


def needed(dtype, repeats, strides):
    """The length that a tensor needs."""
    places = [element(dtype, r, j, strides) for r, lanes in enumerate(repeats) for j in lanes]
    return max(places, default=-1) + 1


def run(operation, dst, sources, repeats, strides):
    """Writes into dst, which may share memory with the sources. `strides` has dst's first."""
    for r, lanes in enumerate(repeats):
        results = [
            operation(
                *(x[element(dst.dtype, r, j, s)] for x, s in zip(sources, strides[1:], strict=True))
            )
            for j in lanes
        ]
        for j, result in zip(lanes, results, strict=True):
            dst[element(dst.dtype, r, j, strides[0])] = result
    return dst


def random_bits(rng, dtype, shape):
    """An array whose bit patterns are uniformly random."""
    itemsize = np.dtype(dtype).itemsize
    return rng.integers(0, 2 ** (8 * itemsize), shape, f"u{itemsize}").view(dtype)
