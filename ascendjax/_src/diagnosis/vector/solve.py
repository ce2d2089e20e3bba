"""Reads a call's mask, count and scalar from the device's output, given its other arguments.

These are proposals. The search runs each one before it is named.
"""

from collections.abc import Iterator

import numpy as np

from ascendjax._src.diagnosis.vector.trial import Dump, Trial, to_bits, to_value
from ascendjax._src.vector.arithmetic import is_float_dtype

_MAX_REPEAT_TIME = 255
_LANES_SOLVED = 6


def schedules(dump: Dump, trial: Trial) -> Iterator[Trial]:
    """Yields the call with the masks, repeats and counts that the written lanes suggest."""
    every = trial.with_all_lanes(reach(dump, trial))
    elements = [every.schedule.elements(layout) for layout in trial.layouts]
    seen = dump.is_seen(elements[0])
    if dump.chained:
        values = dump.values_in_order(trial, elements, seen)
    else:
        values = dump.values(trial, elements)
    changed = seen & dump.changed.take(elements[0], mode="clip")
    matches = values == dump.actual.take(elements[0], mode="clip")
    ran, skipped = changed & matches, seen & ~changed & ~matches
    if not ran.any():
        return
    # Where repeats write the same elements, a few lanes of a later repeat can match by chance.
    hits = ran.sum(axis=1)
    ends = [np.flatnonzero(hits >= least)[-1] + 1 for least in (1, hits.max() / 2, hits.max())]
    for repeats in dict.fromkeys([trial.schedule.repeats, *map(int, ends)]):
        yield trial.with_mask(trial.mask, repeats)
        on, off = (_as_mask(x[:repeats].any(axis=0)) for x in (ran, skipped))
        yield trial.with_mask((1 << on.bit_length()) - 1, repeats)
        yield trial.with_mask((on | trial.mask) & ~off, repeats)
        yield trial.with_mask(on & ~off, repeats)
    yield trial.with_count(int(np.flatnonzero(ran)[-1]) + 1)
    yield trial.with_count(int(np.flatnonzero(changed)[-1]) + 1)


def reach(dump: Dump, trial: Trial) -> int:
    """Returns a number of repeats after which this call can write no element that changed."""
    layout, schedule = trial.layouts[0], trial.schedule
    limit = max(_MAX_REPEAT_TIME, len(dump.actual) // schedule.width + 1)
    if not layout.repeat_stride:
        return max(schedule.repeats, _MAX_REPEAT_TIME)
    last = int(np.flatnonzero(dump.changed).max(initial=0))
    needed = (last - layout.start) // (layout.repeat_stride * schedule.block) + 1
    return max(schedule.repeats, min(needed, limit))


def scalars(dump: Dump, trial: Trial) -> Iterator[int]:
    """Yields the bits of scalars that may turn the source into the output, by any instruction."""
    dtype = trial.mode.dtype
    if trial.instruction.shifts:
        yield from range(8 * dtype.itemsize + 1)
        return
    writes, reads = (trial.schedule.touched(trial.layouts[i]) for i in (0, -1))
    last_writer = np.full(len(dump.actual), -1)
    seen = dump.is_seen(writes)
    last_writer[writes[seen]] = np.flatnonzero(seen)
    # Lanes that kept their value may not have run.
    written = last_writer >= 0
    lanes = last_writer[written & dump.changed if (written & dump.changed).any() else written]
    if not len(lanes):
        return
    x, y = (
        dump.memory[trial.tensors[-1]].take(reads[lanes], mode="clip"),
        dump.actual[writes[lanes]],
    )
    if trial.instruction.bitwise:
        given = trial.scalar or 0
        # Bits that the source hides stay as they were given.
        yield int(np.bitwise_or.reduce(y)) | given & ~int(np.bitwise_or.reduce(x))
        yield int(np.bitwise_and.reduce(y)) & (given | ~int(np.bitwise_and.reduce(x)))
        yield int(y[0])
    elif is_float_dtype(dtype):
        yield from _float_scalars(x, y, dtype)
    else:
        yield from _integer_scalars(x, y, dtype)


def _integer_scalars(x: np.ndarray, y: np.ndarray, dtype: np.dtype) -> Iterator[int]:
    # Small results have not saturated. A product is solved by the x with fewest factors of 2.
    smallest = np.argsort(np.abs(y.view(dtype).astype(float)))[:_LANES_SOLVED]
    for lane in (*smallest, np.argmin((x & -x) - 1)):
        a, b = to_value(int(x[lane]), dtype), to_value(int(y[lane]), dtype)
        yield to_bits(b - a, dtype)
        if a:
            twos = int(a) & -int(a)
            yield to_bits(b // a, dtype)
            yield to_bits(b // twos * pow(int(a) // twos, -1, 256**dtype.itemsize), dtype)


def _float_scalars(x: np.ndarray, y: np.ndarray, dtype: np.dtype) -> Iterator[int]:
    """Each lane allows an interval of scalars. Yields values from the part that all allow."""
    source, result, *neighbours = (z.view(dtype).astype(float) for z in (x, y, y - 1, y + 1))
    edges = (result + np.stack(neighbours)) / 2
    for bounds in (edges - source, edges / source):
        bounds = bounds[:, np.isfinite(bounds).all(axis=0)]
        if bounds.size:
            middle = (bounds.min(axis=0).max() + bounds.max(axis=0).min()) / 2
            for step in (0, -1, 1):
                yield (to_bits(middle, dtype) + step) % 256**dtype.itemsize
    yield from (0, int(y[0]))


def _as_mask(lanes: np.ndarray) -> int:
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")
