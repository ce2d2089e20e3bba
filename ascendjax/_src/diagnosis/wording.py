"""Formats counts, ranges and lists of rows, columns, ranks and k indices for findings."""

from collections.abc import Sequence

import numpy as np

from ascendjax._src.diagnosis.call_data import CallData, consecutive_runs
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.report import format_place

# A long list is shortened to this many items.
_MAX_LISTED = 4


def plural(noun: str) -> str:
    irregular = {"index": "indices", "k index": "k indices", "batch entry": "batch entries"}
    return irregular.get(noun, f"{noun}s")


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
        first = format_range(noun, *found[0])
        return f"{first} and again every {period} {plural(noun)} up to {indices[-1]}"
    parts = [str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in found]
    if len(parts) > _MAX_LISTED + 1:
        return f"{len(indices)} {plural(noun)} ({', '.join(parts[:_MAX_LISTED])}, ..., {parts[-1]})"
    return f"{plural(noun)} {format_list(parts)}"


def format_rows(call_data: CallData, rows: np.ndarray) -> str:
    """Describes sorted output rows. They are counted within their rank, if they have one."""
    plan, holders = call_data.plan, call_data.holders[rows]
    if holders[0] < 0:
        numbers = np.unique(call_data.piece_numbers[rows])
        names = [
            call_data.pieces[x].name for x in numbers[numbers >= 0] if call_data.pieces[x].name
        ]
        if not names and plan.batch:
            names = [format_indices("batch entry", np.unique(rows // plan.m))]
        return format_indices("row", rows) + (f" (of {format_list(names)})" if names else "")
    ranks_with_rows: dict[str, list[int]] = {}
    for rank in np.unique(holders).tolist():
        own = format_indices("row", rows[holders == rank] % plan.output_rows)
        ranks_with_rows.setdefault(own, []).append(rank)
    words = format_list(
        [f"{own} of {format_indices('rank', np.array(x))}" for own, x in ranks_with_rows.items()]
    )
    if plan.operator.gathers and len(senders := np.unique(rows // plan.m % plan.ranks)) == 1:
        words += f" (gathered from rank {senders[0]})"
    return words


def format_element(call_data: CallData, row: int, column: int) -> str:
    """Returns "(rank 1, row 3, column 5)" for an element of the whole output."""
    rows_per_rank = call_data.plan.output_rows if call_data.holders[row] >= 0 else None
    return f"({format_place((row, column), rows_per_rank)})"
