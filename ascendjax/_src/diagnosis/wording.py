"""Formats counts, ranges and lists of rows, columns, ranks and k indices for findings."""

from collections.abc import Sequence

import numpy as np

from ascendjax._src.diagnosis.call_data import CallData, consecutive_runs
from ascendjax._src.targets.schema import Step

# A long list is shortened to this many items.
_MAX_LISTED = 4


def plural(noun: str) -> str:
    return {"k index": "k indices", "batch entry": "batch entries"}.get(noun, f"{noun}s")


def format_count(count: int, noun: str) -> str:
    """Returns "1 row" or "3 rows"."""
    return f"{count} {noun if count == 1 else plural(noun)}"


def format_range(noun: str, start: int, stop: int) -> str:
    """Returns "row 3" or "rows 3 to 7"."""
    return f"{noun} {start}" if stop == start + 1 else f"{plural(noun)} {start} to {stop - 1}"


def format_list(items: Sequence[str]) -> str:
    """Returns "a, b and c". A long list ends in "and 5 more"."""
    if len(items) > _MAX_LISTED + 1:
        return f"{', '.join(items[:_MAX_LISTED])} and {len(items) - _MAX_LISTED} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def format_steps(steps: Sequence[Step]) -> str:
    """Returns the formulas of the steps, in order."""
    return ", then ".join(step.value for step in steps) or "no step"


def format_indices(noun: str, indices: np.ndarray) -> str:
    """Describes sorted indices as ranges, or as a pattern that repeats."""
    found = consecutive_runs(indices)
    if len(found) == 1:
        return format_range(noun, *found[0])
    starts, lengths = np.array([(start, stop - start) for start, stop in found]).T
    repeats = not np.ptp(np.diff(starts)) and not np.ptp(lengths[:-1]) and lengths[-1] <= lengths[0]
    if len(found) > 2 and repeats:
        period = starts[1] - starts[0]
        return f"{format_range(noun, *found[0])} and the same every {period} up to {indices[-1]}"
    parts = [str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in found]
    if len(parts) > _MAX_LISTED + 1:
        return f"{len(indices)} {plural(noun)} ({', '.join(parts[:_MAX_LISTED])}, ..., {parts[-1]})"
    return f"{plural(noun)} {format_list(parts)}"


def format_holders(call_data: CallData, rows: np.ndarray) -> str:
    """Names the ranks, experts or batch entries of these output rows, in parentheses."""
    plan, holders = call_data.plan, np.unique(call_data.holders[rows])
    if holders[0] < 0:
        numbers = np.unique(call_data.piece_numbers[rows])
        names = [
            call_data.pieces[x].name for x in numbers[numbers >= 0] if call_data.pieces[x].name
        ]
        if not names and plan.batch:
            names = [format_indices("batch entry", np.unique(rows // plan.m))]
        return f" (of {format_list(names)})" if names else ""
    words = f"held by {format_indices('rank', holders)}"
    if plan.operator.gathers and len(senders := np.unique(rows // plan.m % plan.ranks)) == 1:
        words += f", and gathered from rank {senders[0]}"
    return f" ({words})"
