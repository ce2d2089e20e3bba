"""The rules on where views may lie in a buffer. Only the elements of active lanes count."""

import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.vector.addressing import BLOCK_BYTES, Layout, Sweep, describe_bytes
from ascendjax._src.vector.buffer import LocalTensor


def check_alignment(argument: str, view: LocalTensor) -> None:
    """Refuses a vector operand that starts inside a block."""
    if view.offset % BLOCK_BYTES:
        before = view.offset - view.offset % BLOCK_BYTES
        raise AscendError(
            f"{argument} starts at byte {view.offset}, so repeat 0 is off a {BLOCK_BYTES}-byte "
            f"boundary. Start it at byte {before} or {before + BLOCK_BYTES}, and use a bitwise "
            "mask to skip lanes."
        )


def check_overlap(
    argument: str, sweep: Sweep, dst: Layout, source: Layout, *, counted: bool, may_chain: bool
) -> bool:
    """Refuses a source that overlaps dst illegally. Layouts start from the buffer's first byte.

    Args:
        argument: the source's name.
        sweep: the call's lanes.
        dst: dst's layout.
        source: the source's layout.
        counted: the count form, in which a source is dst itself or apart from it.
        may_chain: a repeat may read what an earlier one wrote.

    Returns:
        Whether one does.
    """
    if dst.start >= sweep.extent(source) or source.start >= sweep.extent(dst):
        return False
    if dst == source and sweep.is_dense(dst):
        return False
    repeats = np.nonzero(sweep.active())[0]
    writes, reads = sweep.touched(dst), sweep.touched(source)
    size = max(writes.max(), reads.max()) + 1
    # Numbering the elements apart for each repeat finds those that one repeat reads and writes.
    shared = np.isin(repeats * size + reads, repeats * size + writes)
    shifted_repeats = repeats[reads != writes]
    in_part = shared & np.isin(repeats, shifted_repeats)
    if in_part.any():
        repeat = repeats[in_part][0]
        raise AscendError(
            f"dst and {argument} overlap in part: repeat {repeat} both reads and writes "
            f"{describe_bytes(reads[in_part & (repeats == repeat)], sweep)}, but not lane for "
            f"lane. Make them the same view with the same strides, or move them apart."
        )
    first_writer = np.full(size, sweep.repeats)
    np.minimum.at(first_writer, writes, repeats)
    writers = first_writer[reads]
    chained = writers < repeats
    clashes = (writers < sweep.repeats) & (reads != writes) if counted else chained
    if clashes.any() and not may_chain:
        repeat, writer = repeats[clashes][0], writers[clashes][0]
        elements = reads[clashes & (repeats == repeat) & (writers == writer)]
        rule = (
            "The count form works exactly in place or not in place at all"
            if counted
            else "No repeat may read what an earlier one wrote"
        )
        raise AscendError(
            f"dst and {argument} overlap across repeats: repeat {writer} writes "
            f"{describe_bytes(elements, sweep)}, which repeat {repeat} reads. {rule}: move them "
            "apart, or split the call."
        )
    return bool(chained.any())


def check_scalar_apart(argument: str, sweep: Sweep, dst: Layout, element: int) -> None:
    """Refuses a dst that covers the element that is the scalar."""
    repeats = np.nonzero((sweep.elements(dst) == element) & sweep.active())[0]
    if len(repeats):
        raise AscendError(
            f"dst overlaps the scalar, {argument}[0]: repeat {repeats[0]} writes "
            f"{describe_bytes(np.array([element]), sweep)}, which hold it. "
            "Keep the scalar outside dst, or pass its value."
        )
