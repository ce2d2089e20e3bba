"""Faults in which an input is read from the wrong place.

`wrong_indices` tries the layouts, strides and index rules of `catalogs.py`. `shifted_reads`
searches for a shift by any number of rows or columns. `wrong_entries` tries the arrays of another
rank, expert or batch entry.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    CallData,
    Coordinates,
    Crop,
    IndexMap,
    StoredArray,
    index_range,
    with_argument_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Grid, marked_grid, spread_sample
from ascendjax._src.diagnosis.faults import catalogs
from ascendjax._src.diagnosis.faults.catalogs import IndexRule, MemoryLayout, index_rules
from ascendjax._src.diagnosis.screening import (
    ArrayGroup,
    Misreading,
    Screener,
    array_groups,
    finding_kind,
    format_subject,
    names_of,
    unrounded_partials,
)
from ascendjax._src.diagnosis.wording import format_indices, format_list, format_range, plural
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.report import FindingKind

# Wrong start addresses to try, in elements.
_START_OFFSETS = (1, -1, 2, 4, 8, 16, 32)

# The search for a shift reads at most about this many elements for each line.
_SHIFT_ELEMENTS = 2**20
# It tests this many lines, on this many elements of each, in at most this many pieces.
_SHIFT_LINES, _SHIFT_WIDTH, _MAX_PIECES = 3, 6, 16

# A row is matched to an expert or a batch entry on this many columns.
_MATCHED_COLUMNS = 8
# At most this many pairs of entries are tried as swapped.
_MAX_PAIRS = 28
# Maps the entries that should be read to those that are read.
_EntryChoice = Callable[[np.ndarray, Crop], np.ndarray]

_Edge = Literal["zero", "wrap", "clip"]


def wrong_indices(evidence: Evidence) -> Iterator[Cause]:
    """Tries wrong layouts, strides, lines and k indices on each group of arrays."""
    call_data, screener = evidence.call_data, Screener(evidence)
    for propose in (_wrong_layouts, _wrong_strides, _wrong_lines, _wrong_k_indices):
        for group in array_groups(call_data):
            misreadings = propose(call_data, group)
            # If all of a matrix were misread, the errors would be large.
            if group[0].is_matrix and not evidence.has_large_errors:
                misreadings = (x for x in misreadings if x.by_tile)
            if not all(array.is_constant for array in group):
                yield from screener.causes(misreadings)


def shifted_reads(evidence: Evidence) -> Iterator[Cause]:
    """Searches for a shift of rows or columns. Each expert or batch entry may have its own."""
    call_data, screener = evidence.call_data, Screener(evidence)
    numbers = call_data.piece_numbers[evidence.top + evidence.whole.rows]
    wrong = np.flatnonzero(evidence.must_explain.any(axis=1))
    first = int(numbers[evidence.fit_grid.rows[0]])
    for group in array_groups(call_data):
        is_one_side = len({array.side for array in group}) == 1
        if not is_one_side or group[0].block[0] > 1 or all(x.is_constant for x in group):
            continue
        if group[0].is_matrix and not evidence.has_large_errors:
            continue
        distance = _best_shift(evidence, group, evidence.fit_grid)
        if distance == 0:
            continue
        distances = {first: distance}
        for number in np.unique(numbers[wrong]).tolist()[:_MAX_PIECES]:
            rows = wrong[numbers[wrong] == number]
            grid = Grid(rows, np.flatnonzero(evidence.must_explain[rows].any(axis=0)))
            distances.setdefault(number, _best_shift(evidence, group, grid))
        yield from screener.causes([_shift_misreading(evidence, group, distances)])


def wrong_entries(evidence: Evidence) -> Iterator[Cause]:
    """Tries the arrays of another rank, expert or batch entry.

    For ranks it tries a list of rules. There can be many experts or batch entries, so there it
    matches each wrong row to the one that fits it best.
    """
    call_data, screener = evidence.call_data, Screener(evidence)
    whole_x2 = tuple(x for x in call_data.arrays.values() if x.side == "x2")
    for group in {names_of(x): x for x in (*array_groups(call_data), whole_x2)}.values():
        count = group[0].entries
        if count < 2 or any(x.entries != count for x in group) or all(x.is_constant for x in group):
            continue
        if call_data.plan.operator.has_ranks or group[0].side == "x1":
            yield from screener.causes(_entry_rules(call_data, group))
        elif any(
            screener.causes(_entry_misreading(group, "", _always(entry)) for entry in range(count))
        ):
            yield from _match_rows_to_entries(evidence, group)
        if all(array.grid[1] > 1 for array in group) and group[0].name != "residual":
            description = f"{format_subject(group)} taken from the previous {call_data.entry_noun}"
            stale = _entry_misreading(group, description, lambda own, crop: np.maximum(own - 1, 0))
            yield from screener.causes([stale._replace(by_tile=True)])


def _wrong_layouts(call_data: CallData, group: ArrayGroup) -> Iterator[Misreading]:
    """Yields each layout twice: as a mistake in reading the array, and in storing it."""
    if len(group) > 1 and group[0].is_matrix:
        return
    each = [{layout.name: layout for layout in _layouts(array)} for array in group[1:]]
    for layout in _layouts(group[0]):
        if not all(layout.name in x for x in each):
            continue
        chosen = dict(zip(names_of(group), [layout, *(x[layout.name] for x in each)], strict=True))
        advice = _stored_advice(group)
        if group[0].name == "x2" and layout.is_transpose:
            advice += "; check transpose_x2"
        verb = "read" if layout.is_rearrangement else "read as if stored"
        addresses = {name: x.address for name, x in chosen.items()}
        elements = {name: x.element for name, x in chosen.items()}
        for how, maps in (
            (f"{verb} {layout.name}", addresses),
            (f"stored {layout.name}, but read as row-major", elements),
        ):
            description = f"{format_subject(group)} {how}"
            reader = functools.partial(_read_in_layout, maps)
            yield Misreading(finding_kind(group), description, advice, names_of(group), reader)


def _wrong_strides(call_data: CallData, group: ArrayGroup) -> Iterator[Misreading]:
    """Yields wrong row strides and start addresses.

    What a read past the end gives is not known, so three possibilities are tried.
    """
    array, shape = group[0], group[0].stored.shape[1:]
    if len(group) > 1 or min(array.grid) == 1:
        return
    rows, columns = shape[0], array.stored[0].size // shape[0]
    # Each move has a description, a map of addresses, and whether it can read outside the array.
    moves: list[tuple[str, IndexMap, bool]] = []
    for layout in catalogs.wrong_row_strides(rows, columns):
        moves.append((f"is read {layout.name}", layout.address, True))
        if layout.address(np.array(columns)) > columns:
            moves.append(
                (f"is stored {layout.name}, but read without that padding", layout.element, False)
            )
    for by in _START_OFFSETS:
        how = f"is read with an offset of {by:+} elements"
        moves.append((how, functools.partial(np.add, by), True))
    for how, move, may_overrun in moves:
        first, last = move(np.array([0, rows * columns - 1]))
        overruns = may_overrun and (first < 0 or last >= rows * columns)
        edges: tuple[_Edge, ...] = ("zero", "wrap", "clip") if overruns else ("zero",)
        for edge in edges:
            reader = functools.partial(_read_with_edge, move, edge)
            description = f"{array.name} {how}"
            yield Misreading(
                finding_kind(group), description, _stored_advice(group), (array.name,), reader
            )


def _wrong_lines(call_data: CallData, group: ArrayGroup) -> Iterator[Misreading]:
    """Yields wrong rows for the arrays of x1's side, and wrong columns for those of x2's."""
    first, plan = group[0], call_data.plan
    if any(array.side != first.side for array in group):
        return
    unit, noun = first.block[0], "row" if first.side == "x1" else "column"
    count, shard_rows = first.grid[0], plan.output_rows if plan.operator.scatters else 0
    advice = f"Check the {noun} offset with which {format_subject(group)} read"
    if first.side == "x1" and len(call_data.pieces) > 1 and not plan.operator.has_ranks:
        description = f"{format_subject(group)} read from row 0 for each {call_data.entry_noun}"
        yield Misreading(
            finding_kind(group), description, advice, names_of(group), _read_from_row_zero
        )
    if first.side == "x1" and shard_rows:
        names = format_list(names_of(group))
        description = f"each rank reads its own shard's rows of {names} for every shard"
        reader = functools.partial(_read_own_shard, shard_rows)
        yield Misreading(finding_kind(group), description, advice, names_of(group), reader)
    widths = []
    if first.side == "x1":
        widths = [shard_rows * x // unit for x in range(1, min(plan.ranks, 5))]
    for rule in index_rules(count, widths):
        yield _rule_misreading(
            group, "line", noun if unit == 1 else f"{noun} block", rule, unit, advice
        )
    if 1 < unit < first.extent[0]:  # The kernel may put the edges of the blocks elsewhere.
        for rule in index_rules(first.extent[0]):
            if rule.changes_rate or rule.is_local:
                yield _rule_misreading(group, "line", noun, rule, 1, advice)


def _wrong_k_indices(call_data: CallData, group: ArrayGroup) -> Iterator[Misreading]:
    """Yields wrong indices along k: in a matrix, in its block scales, or in both."""
    if any(array.grid[1] == 1 for array in group):
        return
    unit, extent = max(array.block[1] for array in group), group[0].extent[1]
    noun = "k index" if unit == 1 else "k-block"
    if group[0].name == "residual":
        noun = "column"
    advice = f"Check the {noun} with which {format_subject(group)} read"
    if group[0].type in ("int4", "float4_e2m1fn"):
        advice += ", and the order of the two codes in a byte"
    for rule in index_rules(-(-extent // unit), edges=True):
        misreading = _rule_misreading(group, "k", noun, rule, unit, advice)
        if group[0].paired and rule.swaps_neighbours:
            description = f"{format_subject(group)} read with the halves of each MX pair swapped"
            misreading = misreading._replace(description=description, advice=_stored_advice(group))
        if _moves_whole_side(call_data, group, rule, unit):
            misreading = misreading._replace(advice_if_all_k=_either_side_advice(group))
            if len(group) == 1 and rule.swaps_neighbours:
                description = misreading.description.replace(format_subject(group), "x1 or x2 is")
                advice_for_both = advice.replace(format_subject(group), "x1 and x2 are")
                misreading = misreading._replace(description=description, advice=advice_for_both)
        yield misreading


def _moves_whole_side(call_data: CallData, group: ArrayGroup, rule: IndexRule, unit: int) -> bool:
    """Whether the rule only reorders a matrix along k, and each code keeps its own scale."""
    k = np.arange(group[0].extent[1])
    source = rule.apply(k // unit) * unit + k % unit
    if not group[0].is_matrix or not np.array_equal(np.sort(source), k):
        return False
    return all(
        name in names_of(group) or np.array_equal(source // x.block[1], k // x.block[1])
        for name, x in call_data.arrays.items()
        if name.startswith(group[0].side)
    )


def _either_side_advice(group: ArrayGroup) -> str:
    other = "x1" if group[0].side == "x2" else "x2"
    return (
        f". The data cannot tell x1 from x2: the opposite mistake in {other} gives the same output"
    )


def _stored_advice(group: ArrayGroup) -> str:
    return f"The operator takes {format_list([str(x.stored.shape[1:]) for x in group])}, row-major"


def _layouts(array: StoredArray) -> Iterator[MemoryLayout]:
    shape = array.stored.shape[1:]
    if array.paired:
        for name, axes in (
            ("transposed", (1, 0, 2)),
            ("with its MX pairs not interleaved", (0, 2, 1)),
            ("transposed and unpaired", (1, 2, 0)),
            ("with its MX pairs in two planes", (2, 0, 1)),
        ):
            yield catalogs.reordered(name, shape, axes, is_rearrangement=True)
        yield catalogs.reordered("with all its axes reversed", shape, (2, 1, 0))
    elif len(shape) == 2:
        yield from catalogs.plain_layouts(*shape, array.stored.itemsize)
        if array.is_matrix:
            yield from catalogs.tiled_layouts(*shape, (16, 32))


def _read_in_layout(
    maps: dict[str, IndexMap], array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    return array.read(where, maps[array.name])


def _read_with_edge(
    move: IndexMap, edge: _Edge, array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    """Reads at moved addresses. `edge` says what an address outside the array gives."""
    size = array.stored[0].size
    if edge == "wrap":
        return array.read(where, lambda flat: move(flat) % size)
    if edge == "clip":
        return array.read(where, lambda flat: np.clip(move(flat), 0, size - 1))
    return array.read(where, move)


def _read_by_rule(
    axis: str, rule: IndexRule, unit: int, array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    """Reads with the rule applied along `axis`, to blocks of `unit` indices."""
    index = getattr(where, axis)
    return array.read(where._replace(**{axis: rule.apply(index // unit) * unit + index % unit}))


def _rule_misreading(
    group: ArrayGroup, axis: str, noun: str, rule: IndexRule, unit: int, advice: str
) -> Misreading:
    wanted, taken = rule.describe(noun, "i")
    description = f"for {wanted}, {format_subject(group)} read at {taken}"
    reader = functools.partial(_read_by_rule, axis, rule, unit)
    by_tile = rule.is_local and group[0].name != "residual" and all(x.grid[1] > 1 for x in group)
    return Misreading(
        finding_kind(group), description, advice, names_of(group), reader, by_tile=by_tile
    )


def _read_from_row_zero(array: StoredArray, where: Coordinates, crop: Crop) -> np.ndarray:
    line = where.line - crop.piece.top if crop.call_data.plan.operator.has_experts else where.line
    return array.read(where._replace(entry=0 * where.entry, line=line))


def _read_own_shard(
    shard_rows: int, array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    return array.read(where._replace(line=where.entry * shard_rows + where.line % shard_rows))


def _best_shift(evidence: Evidence, group: ArrayGroup, grid: Grid) -> int:
    """Returns the shift that best explains a few lines, on one rank or on all, or else 0."""
    call_data, is_rows, count = evidence.call_data, group[0].side == "x1", group[0].extent[0]
    reach = max(
        _SHIFT_ELEMENTS
        // (2 * call_data.hypothesis.ranks * _arrays_to_shift(call_data, group)[0].grid[1]),
        16,
    )
    distances = np.arange(-min(reach, count // 2), min(reach, (count + 1) // 2))
    lines, across = grid if is_rows else grid[::-1]
    across, errors = spread_sample(across, _SHIFT_WIDTH), np.zeros((1, 1))
    for line in spread_sample(lines, 1 if group[0].is_matrix else _SHIFT_LINES):
        one = np.array([line])
        output = evidence.output(Grid(one, across) if is_rows else Grid(across, one))
        crop = call_data.crop(output.rows, output.columns)
        right = unrounded_partials(crop.hypothesis)
        moved = _shifted_partials(crop, group, distances)
        totals = np.concatenate([moved.sum(axis=0)[None], right.sum(axis=0) + moved - right])
        distances_to_output = np.abs(totals - output.values) / np.abs(output.values).mean()
        errors = errors + np.nan_to_num(
            np.median(distances_to_output, axis=2 if is_rows else 1), nan=np.inf
        )
    best = np.unravel_index(errors.argmin(), errors.shape)
    if errors[best] < _SHIFT_LINES * evidence.rounding_tolerance:
        return int(distances[best[1]])
    return 0


def _shifted_partials(crop: Crop, group: ArrayGroup, distances: np.ndarray) -> np.ndarray:
    """Returns the partials of a crop that has one line, with a result for each shift of it."""
    hypothesis = crop.hypothesis
    for array in _arrays_to_shift(crop.call_data, group):
        where = crop.coordinates(array)
        by = distances if array.name in names_of(group) else np.zeros_like(distances)
        where = where._replace(line=(where.line + by[:, None]) % array.extent[0])
        hypothesis = with_argument_values(hypothesis, array.name, array.read(where))
    return unrounded_partials(hypothesis)


def _arrays_to_shift(call_data: CallData, group: ArrayGroup) -> ArrayGroup:
    """Returns the arrays that need a line for each shift. Codes and block scales go together."""
    if not call_data.hypothesis.scales_in_sum or not group[0].name.startswith(group[0].side):
        return group
    together = (x for x in call_data.arrays.values() if x.name.startswith(group[0].side))
    return *together, *(x for x in group if x.name == "bias")


def _read_shifted(
    distances: dict[int, int], array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    distance = distances.get(int(crop.call_data.piece_numbers[crop.rows[0]]), 0)
    return array.read(where._replace(line=(where.line + distance) % array.extent[0]))


def _shift_misreading(
    evidence: Evidence, group: ArrayGroup, distances: dict[int, int]
) -> Misreading:
    """Describes a shift by the indices that are read, since its direction cannot be known."""
    call_data, is_rows, size = evidence.call_data, group[0].side == "x1", group[0].extent[0]
    noun, shifts = "row" if is_rows else "column", []
    numbers = call_data.piece_numbers[evidence.top + evidence.whole.rows]
    for number, by in sorted(distances.items()):
        rows, columns = marked_grid(evidence.must_explain & (numbers == number)[:, None])
        start, stop = index_range(np.unique((evidence.top + rows) % size) if is_rows else columns)
        name, wrap = call_data.pieces[number].name, int(np.clip(-by % size, start, stop))
        for first, end in ((start, wrap), (wrap, stop)):
            if by and first < end:
                source = (first + by) % size
                shift = f"at {format_range(noun, source, source + end - first)} in place of "
                shifts.append(
                    shift + format_range(noun, first, end) + (f" for {name}" if name else "")
                )
    advice = f"Check the {noun} offset with which {format_subject(group)} read"
    reader = functools.partial(_read_shifted, distances)
    description = f"{format_subject(group)} read {format_list(shifts)}"
    return Misreading(finding_kind(group), description, advice, names_of(group), reader)


def _entry_kind(group: ArrayGroup) -> FindingKind:
    return "bias" if names_of(group) == ("bias",) else "operand_rank"


def _always(entry: int) -> _EntryChoice:
    return lambda own, crop: np.full_like(own, entry)


def _read_from_entry(
    choice: _EntryChoice, array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    return array.read(where._replace(entry=choice(where.entry, crop)))


def _entry_misreading(group: ArrayGroup, description: str, choice: _EntryChoice) -> Misreading:
    advice = f"Check the address from which {format_subject(group)} read"
    reader = functools.partial(_read_from_entry, choice)
    return Misreading(_entry_kind(group), description, advice, names_of(group), reader)


def _entry_rules(call_data: CallData, group: ArrayGroup) -> Iterator[Misreading]:
    """Yields the usual ways to confuse ranks: a fixed one, a neighbour, or a swapped pair."""
    count, noun, names = group[0].entries, call_data.entry_noun, format_list(names_of(group))
    is_gathered = call_data.plan.operator.gathers and group[0].side == "x1"
    each = f"{noun} r uses the {names}"
    if is_gathered:
        each = f"the rows gathered from rank r have the {names}"
    sums_ranks = call_data.plan.operator.sums_ranks
    for entry in range(count):
        description = f"{noun} {entry}'s {names} is used in place of another {noun}'s own"
        if sums_ranks:
            description = f"uses rank {entry}'s {names}"
        elif is_gathered:
            description = f"the gathered rows of other ranks have rank {entry}'s {names}"
        yield _entry_misreading(group, description, _always(entry))._replace(
            rank_is_subject=sums_ranks
        )
    if call_data.holders[0] >= 0:
        description = (
            f"the rank that holds a row uses its own {names} in place of those of the others"
        )
        holders = _entry_misreading(
            group, description, lambda own, crop: np.full_like(own, crop.holder)
        )
        yield holders._replace(by_holder=True)
    ranks = np.arange(count)
    maps = {f"r {'+' if by > 0 else '-'} {abs(by)}": (ranks + by) % count for by in (1, -1, 2, -2)}
    maps |= {"r - 1, or its own if it is the first": np.maximum(ranks - 1, 0)}
    maps |= {"r + 1, or its own if it is the last": np.minimum(ranks + 1, count - 1)}
    maps |= {f"{count - 1} - r": ranks[::-1], "r ^ 1": (ranks ^ 1) % count, "r // 2": ranks // 2}
    maps |= {f"r % {size}": ranks % size for size in (2, 4, 8) if size < count}
    maps |= {f"r + {count // 2}": (ranks + count // 2) % count}
    tables = {f"{each} of {noun} {formula}": table for formula, table in maps.items()}
    for one, other in itertools.islice(itertools.combinations(range(count), 2), _MAX_PAIRS):
        table = np.where(ranks == one, other, np.where(ranks == other, one, ranks))
        tables[f"{plural(noun)} {one} and {other} have each other's {names}"] = table
    own_side = {name for name in call_data.arrays if name.startswith(group[0].side)}
    for description, table in tables.items():
        misreading = _entry_misreading(group, description, functools.partial(_look_up, table))
        if sums_ranks and own_side == set(names_of(group)) and len(set(table)) == count:
            misreading = misreading._replace(advice_if_all_k=_either_side_advice(group))
        yield misreading


def _look_up(table: np.ndarray, own: np.ndarray, crop: Crop) -> np.ndarray:
    return table[own]


def _match_rows_to_entries(evidence: Evidence, group: ArrayGroup) -> Iterator[Cause]:
    """Finds, for each wrong row, the entry whose arrays reproduce it best."""
    call_data = evidence.call_data
    rows = np.flatnonzero(evidence.must_explain.any(axis=1))
    grid = Grid(rows, spread_sample(evidence.fit_grid.columns, _MATCHED_COLUMNS))
    own = np.array([piece.entry for piece in call_data.pieces])[call_data.piece_numbers]
    used = own.copy()
    for _, crop, part in call_data.crops(evidence.output(grid)):
        errors = []
        for entry in range(group[0].entries):
            (total,) = unrounded_partials(_entry_misreading(group, "", _always(entry)).apply(crop))
            errors.append(np.median(np.abs(total - part.values), axis=1))
        size = np.abs(finite_part(part.values)).mean(axis=1)
        is_near = np.fmin.reduce(errors) <= evidence.rounding_tolerance * size
        used[crop.rows[is_near]] = np.nan_to_num(errors, nan=np.inf).argmin(axis=0)[is_near]
    if (used != own).any():
        misreading = _entry_misreading(
            group, "", lambda entry, crop: np.full_like(entry, used[crop.rows[0]])
        )
        description, advice = _describe_entries(call_data, format_list(names_of(group)), own, used)
        grade_fn = call_data.grader(misreading.apply, used)
        yield Cause(_entry_kind(group), description, advice or misreading.advice, grade_fn)


def _describe_entries(
    call_data: CallData, names: str, own: np.ndarray, used: np.ndarray
) -> tuple[str, str]:
    """Returns the description of the fault, and advice if the group list is the likely cause."""
    noun, judged = call_data.entry_noun, call_data.piece_numbers >= 0
    rows = np.flatnonzero(judged & (own != used))
    pairs = sorted(set(zip(own[rows].tolist(), used[rows].tolist(), strict=True)))
    if all((used[judged & (own == right)] == taken).all() for right, taken in pairs):
        moves = format_list([f"{noun} {right} uses {noun} {taken}'s" for right, taken in pairs])
        if len(pairs) > 1 and not np.ptp(used[judged]):
            return f"every {noun} uses {noun} {pairs[0][1]}'s {names}", ""
        if len(pairs) > 1 and np.array_equal(used[judged], call_data.piece_numbers[judged]):
            advice = "Check that an empty group also has an expert, and the order within each pair"
            return (
                f"the groups that have rows use the {names} of experts 0, 1, 2 and so on: {moves}",
                advice,
            )
        if len(pairs) == 1:
            return f"{moves} {names}", ""
        return f"the wrong {noun}'s {names} is used: {moves}", ""
    moves = format_list(
        [
            _describe_misrouted_rows(noun, rows[(own[rows] == a) & (used[rows] == b)], a, b)
            for a, b in pairs
        ]
    )
    if not call_data.plan.operator.has_experts:
        return f"some rows use another {noun}'s {names}: {moves}", ""
    mistake = _describe_group_list_mistake(call_data, used)
    description = f"the boundaries between the groups are wrong for {names}{mistake}"
    advice = (
        "Check where each group starts and ends, tiles that contain two groups, and group_list_type"
    )
    return f"{description}: {moves}", advice


def _describe_misrouted_rows(noun: str, rows: np.ndarray, right: int, taken: int) -> str:
    verb = "go" if len(rows) > 1 else "goes"
    return f"{format_indices('row', rows)} of {noun} {right} {verb} to {noun} {taken}"


def _describe_group_list_mistake(call_data: CallData, used: np.ndarray) -> str:
    """Describes the misreading of the group list that selects these experts, if there is one."""
    assert call_data.stored.groups is not None
    sizes, rows = call_data.stored.groups[:, 1], np.flatnonzero(call_data.piece_numbers >= 0)
    ends = {
        "cumulative sums were read as sizes": sizes.cumsum().cumsum(),
        "sizes were read as cumulative sums": np.maximum.accumulate(sizes),
        "all groups had the same size": np.arange(1, len(sizes) + 1) * (len(used) // len(sizes)),
    }
    for reading, stops in ends.items():
        experts = np.searchsorted(stops, rows, side="right")
        if (experts == used[rows])[experts < len(sizes)].all() and stops[-1] > sizes[0]:
            return f", as if {reading}"
    return ""
