"""From `count`, `mask` and `repeat_time`, as users give them, to the lanes that run."""

from typing import Any

import jax
import numpy as np

from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.vector.addressing import REPEAT_BYTES, Sweep
from ascendjax._src.vector.params import U8

Mask = int | tuple[int, ...]

_WORD = 64
_LARGEST_COUNT = 2**31 - 1


def read_mask(mask: Any) -> Mask:
    """Returns a contiguous mask as an int, and a bitwise one as a tuple of its words."""
    if not isinstance(mask, list | tuple) and np.ndim(mask) == 0:
        return static_int("mask", mask, 0)
    if len(mask) not in (1, 2):
        raise AscendError(
            f"mask has {len(mask)} entries; a bitwise mask is two 64-bit words, [low, high], "
            "with one bit for each lane."
        )
    if isinstance(mask, np.ndarray | jax.Array) and mask.dtype.kind == "f":
        raise AscendError(
            f"mask is a {mask.dtype} array, which cannot hold 64 bits exactly. "
            "Pass a list of ints, or build the array with dtype=np.uint64."
        )
    if isinstance(mask, jax.Array) and mask.dtype.itemsize < 8:
        raise AscendError(
            f"mask is a JAX array of {mask.dtype}, so its words may have lost their top halves. "
            "Pass a list of Python ints, known while tracing."
        )
    return tuple(static_int(f"mask[{i}]", word, 0, 2**_WORD - 1) for i, word in enumerate(mask))


def _lanes(mask: Mask, dtype: np.dtype) -> int:
    width = REPEAT_BYTES // dtype.itemsize
    if isinstance(mask, int):
        if mask > width:
            raise AscendError(
                f"mask is {mask}, but a repeat has {width} lanes of {dtype}; it must be from 0 to "
                f"{width}. A contiguous mask counts the lanes of one repeat: for a total, give "
                "count; for a bit pattern, give [low, high]."
            )
        return (1 << mask) - 1
    if len(mask) * _WORD < width:
        raise AscendError(
            f"mask has one word, but a repeat has {width} lanes of {dtype}; give [low, high]."
        )
    lanes = sum(word << (_WORD * i) for i, word in enumerate(mask))
    if lanes >> width:
        raise AscendError(
            f"mask[1] is {mask[1]:#x}, but a repeat has only {width} lanes of {dtype}; it must be "
            "0. The order is [low, high]."
        )
    return lanes


def _repeats(repeat_time: Any) -> int:
    if repeat_time is None:
        raise AscendError(f"repeat_time is missing; with a mask, give it too, from 0 to {U8}.")
    repeats = static_int("repeat_time", repeat_time, 0)
    if repeats > U8:
        raise AscendError(
            f"repeat_time is {repeats}; it must be from 0 to {U8}, and the chip would read it as "
            f"{repeats % (U8 + 1)}. Split the call, or use count."
        )
    return repeats


def plan_sweep(dtype: np.dtype, count: Any, mask: Any, repeat_time: Any) -> Sweep:
    """The sweep of a call in any of its forms."""
    if count is not None:
        if mask is not None or repeat_time is not None:
            extra = "repeat_time" if mask is None else "mask"
            raise AscendError(
                f"count and {extra} are both given; give count, or mask with repeat_time."
            )
        return Sweep.counted(dtype.itemsize, static_int("count", count, 0, _LARGEST_COUNT))
    if mask is None:
        raise AscendError("count and mask are both missing; give count, or mask with repeat_time.")
    return Sweep.masked(dtype.itemsize, _lanes(read_mask(mask), dtype), _repeats(repeat_time))
