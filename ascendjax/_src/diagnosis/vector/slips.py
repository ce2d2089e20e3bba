"""Familiar wrong values of a call's arguments, each with the words that describe it.

Where several mistakes give one value, the first is named.
"""

import math
from collections.abc import Iterator

import numpy as np

from ascendjax._src.diagnosis.vector.trial import Dump, Trial, to_bits, to_value
from ascendjax._src.vector.addressing import BLOCK_BYTES, BLOCKS_PER_REPEAT
from ascendjax._src.vector.arithmetic import is_float_dtype

Slips = Iterator[tuple[int, str]]

_WORD = 2**64 - 1
_SCALAR_ELEMENTS_TRIED = 32


def masks(call: Trial) -> Slips:
    """Yields wrong masks, with one bit for each lane."""
    width, mask = call.schedule.width, call.mask
    every = (1 << width) - 1
    yield every, "Every lane was active. Check is_set_mask and the mask register."
    if call.counted:
        yield call.schedule.last_lanes, "The mask of the last repeat was used in every repeat."
    if width == 128:
        swapped = mask >> 64 | (mask & _WORD) << 64
        yield (
            swapped,
            (
                "The mask's two words are swapped. A mask array is [low, high], but SetVectorMask "
                "takes (high, low)."
            ),
        )
    if mask & (mask + 1) == 0:
        for lanes, words in _lengths(mask.bit_length(), call):
            yield (1 << min(lanes, width)) - 1, words
        yield mask.bit_length() & every, "The number of lanes was used as a bit mask."
    if width == 128:
        yield mask & _WORD, "The mask's high word is missing."
        yield mask & ~_WORD, "The mask's low word is missing."
        yield (mask & _WORD) * (1 + 2**64), "The mask's low word was used for both words."
    yield mask & 0xFFFFFFFF * (1 + 2**64), "Each word of the mask was cut to 32 bits."
    yield mask ^ every, "The mask is inverted."
    yield int(f"{mask:0{width}b}"[::-1], 2), "The mask's bits are in reverse order."
    yield mask << 1 & every, "The mask is shifted by one lane."
    yield mask >> 1, "The mask is shifted by one lane."


def counts(call: Trial) -> Slips:
    """Yields wrong totals of lanes."""
    count, width = call.count, call.schedule.width
    yield 0, "Nothing was written."
    if not call.counted:
        yield call.mask.bit_length(), "The mask was used as a total, as in counter mode."
        yield count, "The lanes were consecutive, as with count."
        return
    yield from _lengths(count, call)
    yield -(-count // width) * width, "The tail was rounded up to a whole repeat."
    yield count // width * width, "The tail after the last whole repeat was dropped."
    yield count // width % 256 * width, "The number of repeats was cut to 8 bits."
    yield count % 2**16, "The count was cut to 16 bits."


def repeat_times(call: Trial) -> Slips:
    """Yields wrong numbers of repeats."""
    repeats = call.schedule.repeats
    yield 0, "Nothing was written."
    yield max(repeats - 1, 0), "The last repeat is missing."
    yield repeats + 1, "One repeat too many ran."
    yield 1, "Only the first repeat ran. Counter mode does that too, if it was left on."


def strides(stride: int, between_repeats: bool, block: int) -> Slips:
    """Yields wrong values of one stride, for `block` elements in a block."""
    default = BLOCKS_PER_REPEAT if between_repeats else 1
    field = 2**8 if between_repeats else 2**16
    yield 0, "A stride runs from start to start, so with 0 the same elements are used again."
    for factor, unit in ((block, "elements"), (BLOCK_BYTES, "bytes")):
        words = f"That is the stride in {unit}, but strides count 32-byte blocks."
        yield stride * factor, words
        yield stride * factor % field, f"{words} It also overflowed its field."
    yield default, "That is the default stride."
    yield max(stride - default, 0), "That is the gap, but a stride runs from start to start."
    if stride % block == 0:
        yield stride // block, "The stride was taken as elements, but it counts 32-byte blocks."


def scalars(dump: Dump) -> Slips:
    """Yields the bits of wrong scalars."""
    bits, dtype = dump.call.scalar, dump.call.mode.dtype
    if bits is None:
        return
    value, size = to_value(bits, dtype), dtype.itemsize
    if not dump.call.instruction.shifts:
        yield to_bits(-value, dtype), "The scalar has the opposite sign."
        yield bits ^ 1 << (8 * size - 1), "The scalar's sign bit is flipped."
        yield bits ^ (256**size - 1), "The scalar's bits are inverted."
        yield int.from_bytes(bits.to_bytes(size, "big"), "little"), "Its bytes are swapped."
    if not is_float_dtype(dtype):
        for width in (x for x in (32, 16, 8) if x < 8 * size):
            low = bits % 2**width
            yield low, f"The scalar was cut to {width} bits, or its sign was not extended."
            signed = low - (low >> (width - 1) << width)
            yield to_bits(signed, dtype), f"The scalar was read as int{width}, with its sign."
    elif math.isfinite(value):
        yield to_bits(float(math.trunc(value)), dtype), "The scalar was cut to an integer."
        yield to_bits(float(np.float16(value)), dtype), "The scalar was rounded to float16."
    if dump.scalar_tensor is not None:
        name, start = dump.scalar_tensor
        for i, element in enumerate(dump.memory[name][start + 1 : start + _SCALAR_ELEMENTS_TRIED]):
            yield int(element), f"That is {name}[{i + 1}], but the scalar is {name}[0]."


def _lengths(length: int, call: Trial) -> Slips:
    block, itemsize = call.schedule.block, call.schedule.itemsize
    yield -(-length // block) * block, "The tail was rounded up to a whole 32-byte block."
    yield length // block * block, "The tail was rounded down to a whole 32-byte block."
    yield length + 1, "That is one element too many."
    yield max(length - 1, 0), "That is one element too few."
    yield length * itemsize, "That is the length in bytes, but it counts elements."
    yield length // itemsize, "The length was taken as bytes, but it counts elements."
