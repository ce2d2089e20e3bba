"""Words for sets of rows, columns, ranks and k indices."""

from collections.abc import Sequence

import numpy as np

from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis.scene import Scene

_LISTED = 4


def plural(noun: str) -> str:
    return {"k index": "k indices", "batch entry": "batch entries"}.get(noun, f"{noun}s")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun if count == 1 else plural(noun)}"


def span(noun: str, start: int, stop: int) -> str:
    """ "row 3" or "rows 3 to 7"."""
    return f"{noun} {start}" if stop == start + 1 else f"{plural(noun)} {start} to {stop - 1}"


def listed(items: Sequence[str]) -> str:
    """ "a, b and c", cut short if there are many."""
    if len(items) > _LISTED + 1:
        return f"{', '.join(items[:_LISTED])} and {len(items) - _LISTED} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def in_turn(steps: Sequence[Step]) -> str:
    return ", then ".join(step.value for step in steps) or "no step"


def extent(indices: np.ndarray) -> tuple[int, int]:
    """The (start, stop) of sorted indices."""
    return int(indices[0]), int(indices[-1]) + 1


def runs(indices: np.ndarray) -> list[tuple[int, int]]:
    """The (start, stop) of each run of consecutive indices."""
    return [extent(run) for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)]


def lines(noun: str, indices: np.ndarray) -> str:
    """Sorted indices as runs, or as a pattern that repeats."""
    found = runs(indices)
    if len(found) == 1:
        return span(noun, *found[0])
    starts, lengths = np.array([(start, stop - start) for start, stop in found]).T
    repeats = not np.ptp(np.diff(starts)) and not np.ptp(lengths[:-1]) and lengths[-1] <= lengths[0]
    if len(found) > 2 and repeats:
        period = starts[1] - starts[0]
        return f"{span(noun, *found[0])} and the same every {period} up to {indices[-1]}"
    parts = [str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in found]
    if len(parts) > _LISTED + 1:
        return f"{len(indices)} {plural(noun)} ({', '.join(parts[:_LISTED])}, ..., {parts[-1]})"
    return f"{plural(noun)} {listed(parts)}"


def whose(scene: Scene, rows: np.ndarray) -> str:
    """In brackets, the ranks, experts or batch entries to which rows of the output belong."""
    plan, holders = scene.plan, np.unique(scene.holders[rows])
    if holders[0] < 0:
        numbers = np.unique(scene.piece_numbers[rows])
        names = [scene.pieces[x].name for x in numbers[numbers >= 0] if scene.pieces[x].name]
        if not names and plan.call.batch:
            names = [lines("batch entry", np.unique(rows // plan.m))]
        return f" (of {listed(names)})" if names else ""
    words = f"held by {lines('rank', holders)}"
    if plan.operator.gathers and len(senders := np.unique(rows // plan.m % plan.ranks)) == 1:
        words += f", and gathered from rank {senders[0]}"
    return f" ({words})"


def only_holder(scene: Scene, rows: np.ndarray) -> int | None:
    """The rank that holds all these rows, if one does."""
    holders = np.unique(scene.holders[rows])
    return int(holders[0]) if len(holders) == 1 and holders[0] >= 0 else None
