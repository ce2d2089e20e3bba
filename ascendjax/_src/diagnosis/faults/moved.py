"""Faults in which correct values end up in the wrong place.

`moved_rows_or_columns` matches each wrong row or column with all the correct ones. `moved_values`
tries other layouts of the output, and searches for tiles that moved. `wrong_shards` fits which
shard of each partial went into each rank's sum. `uncleared_accumulators` looks for tiles that hold
their own sum plus that of another tile.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    CallData,
    Coordinates,
    Crop,
    GradeFn,
    IndexMap,
    StoredArray,
    single_holder,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Grid, least_squares, spread_sample
from ascendjax._src.diagnosis.faults import catalogs
from ascendjax._src.diagnosis.faults.catalogs import TILE_SIZES, describe_index_map
from ascendjax._src.diagnosis.injection import FAR, FITS, Epilogue, FaultHypothesis
from ascendjax._src.diagnosis.screening import Misreading, Screener, unrounded_partials
from ascendjax._src.diagnosis.wording import format_element, format_indices, format_list
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.judge import Output

# Rows and columns are matched on at most, and at least, this many elements.
_MAX_MATCHED, _MIN_MATCHED = 24, 3
_DISTANCES_AT_ONCE = 2**22

# A moved tile is located by this many consecutive values. At most `_MAX_MOVES` are located.
_RUN_LENGTH, _MAX_MOVES = 8, 16
_ELEMENTS_AT_ONCE = 2**20
_OUTPUT_TILE_SIZES = (16, 32, 64, 128, 256)
_LAYOUT_ADVICE = "The output is row-major; check the kernel's last copy, and how the dump is read"

# The fit of shards has ranks ** 2 unknowns, and uses this many rows of each rank's result.
_MAX_RANKS, _SHARD_ROWS = 16, 4
_SHARD_ADVICE = (
    "Rank d adds shard d of every partial; check the offsets in the other ranks' buffers"
)

# An uncleared accumulator is followed through at most this many tiles.
_MAX_TILES = 32
_ACCUMULATOR_ADVICE = (
    "Check that the accumulator is cleared before each tile, and the offsets of atomic adds"
)


class _Move(NamedTuple):
    """The values that start at `place` belong at `source`, which is `distance` elements later."""

    place: str
    source: str
    distance: int


def moved_rows_or_columns(evidence: Evidence) -> Iterator[Cause]:
    """Searches for rows, shards or columns that are in the wrong place."""
    yield from _moved_rows(evidence)
    yield from _moved_columns(evidence)


def moved_values(evidence: Evidence) -> Iterator[Cause]:
    """Tries other layouts of the output, and then searches for tiles that have moved."""
    if not evidence.has_large_errors:
        return
    grid, seen = evidence.screen_grid, set()
    flat = _flat_indices(evidence, grid)[grid.of(evidence.must_explain)]
    for description, source in _output_layouts(evidence):
        sources = source(flat)
        # Compare with the golden first, since the intervals are slow to compute.
        if sources.tobytes() not in seen and np.mean(_is_near(evidence, flat, sources)) > 0.7:
            seen.add(sources.tobytes())
            yield Cause(
                "output_layout",
                description,
                _LAYOUT_ADVICE,
                _grader_for_sources(evidence, [source]),
            )
    yield from _moved_tiles(evidence)


def wrong_shards(evidence: Evidence) -> Iterator[Cause]:
    """Searches for ranks whose partials are added from the wrong shard."""
    call_data, ranks = evidence.call_data, evidence.call_data.plan.ranks
    if (
        not call_data.plan.operator.scatters
        or not 1 < ranks <= _MAX_RANKS
        or not evidence.has_large_errors
    ):
        return
    holders = call_data.holders[evidence.top + evidence.whole.rows]
    wrong = evidence.must_explain.any(axis=1)
    shards, moves = np.repeat(np.arange(ranks)[:, None], ranks, axis=1), []
    for holder in np.unique(holders[wrong]).tolist():
        found = _shards_in(
            evidence, spread_sample(np.flatnonzero(wrong & (holders == holder)), _SHARD_ROWS)
        )
        if found is None:
            return
        shards[holder] = found
        for shard in sorted(set(found.tolist()) - {holder}):
            senders = format_indices("rank", np.flatnonzero(found == shard))
            moves.append(f"rank {holder} adds shard {shard} of {senders}")
    if moves:
        names = tuple(name for name in ("x1", "x1_scale") if name in call_data.arrays)
        misreading = Misreading(
            "shard_order", "", "", names, functools.partial(_read_shards, shards)
        )
        affected = np.flatnonzero((shards != np.arange(ranks)[:, None]).any(axis=0))
        grade_fn = call_data.grader(misreading.apply, call_data.holders)
        rank = int(affected[0]) if len(affected) == 1 else None
        yield Cause("shard_order", format_list(moves), _SHARD_ADVICE, grade_fn, rank)


def uncleared_accumulators(evidence: Evidence) -> Iterator[Cause]:
    """Tries sums that are carried over from the previous tiles, and then from any tile."""
    if evidence.has_large_errors:
        yield from Screener(evidence).causes(_sums_of_earlier_tiles(evidence.call_data))
        yield from _sums_of_any_tiles(evidence)


def row_cause(call_data: CallData, moved: np.ndarray, sources: np.ndarray) -> Cause:
    """Describes that the rows `moved` hold the values of the rows `sources`.

    The caller must set the cause's `grade_fn`, if it needs one.
    """
    plan, ranks = call_data.plan, call_data.plan.ranks
    size, local = plan.output_rows, moved % plan.output_rows
    if plan.operator.scatters:
        advice = f"Rank d gets the {size} rows that start at row d * {size}; check the rank numbers"
        if moves := _moved_blocks(moved, sources, size):
            description = ", ".join(f"rank {to} holds shard {of}" for to, of in moves)
            return Cause("shard_order", description, advice, call_data.grades)
        if np.array_equal(local * ranks + moved // size, sources):
            description = f"rank d holds rows d, d + {ranks}, d + {2 * ranks} and so on"
            return Cause("shard_order", description, advice, call_data.grades)
    if plan.operator.gathers and (moves := _moved_blocks(moved, sources, plan.m)):
        advice = "The rows of x1 are gathered in the order of the ranks; check their offsets"
        return Cause("shard_order", _describe_gather_order(moves, ranks), advice, call_data.grades)
    advice = "Check the row offsets at which x1 is read and the output is written"
    description = describe_index_map("row", "i", moved, sources, len(call_data.holders))
    if call_data.holders[0] >= 0:
        description = f"with the rows of all ranks numbered together, {description}"
        pairs = np.unique([local, sources % size], axis=1)
        is_within_ranks = np.array_equal(moved // size, sources // size)
        if is_within_ranks and len(np.unique(pairs[0])) == pairs.shape[1]:
            within = describe_index_map("row", "i", pairs[0], pairs[1], size)
            description = f"on {format_indices('rank', np.unique(moved // size))}, {within}"
    rank = single_holder(call_data, moved)
    return Cause("output_layout", description, advice, call_data.grades, rank)


def _moved_rows(evidence: Evidence) -> Iterator[Cause]:
    call_data, columns = evidence.call_data, spread_sample(evidence.fit_grid.columns, _MAX_MATCHED)
    actual, top = evidence.floats[:, columns], evidence.top
    is_wrong = evidence.must_explain[:, columns].any(axis=1)
    sources = np.arange(len(call_data.holders))
    # Each rank that has a whole output of its own is matched within that.
    pools = [sources[call_data.piece_numbers >= 0]]
    if call_data.plan.operator.has_ranks:
        pools = [np.array(piece.rows) for piece in call_data.pieces]
    for pool in pools:
        wrong = np.intersect1d(np.flatnonzero(is_wrong), pool - top)
        if wrong.size:
            correct = _correct_rows(evidence, pool, columns)
            found = _match_lines(
                actual, correct, wrong, spread_sample(wrong, 4), evidence.rounding_tolerance
            )
            if found is not None:
                sources[top + wrong[found >= 0]] = pool[found[found >= 0]]
    moved = np.flatnonzero(sources != np.arange(len(sources)))
    if not moved.size:
        return

    def grade_fn(output: Output) -> np.ndarray:
        # The rows were summed either where they belong or where they ended up.
        there = output._replace(rows=sources[output.rows])
        grades = call_data.grades(there._replace(owner_ranks=call_data.owners(there.rows)))
        is_near = grades.any() and np.mean(grades == FAR) < 0.5 and call_data.plan.operator.scatters
        return np.minimum(grades, call_data.grades(there)) if is_near else grades

    yield row_cause(call_data, moved, sources[moved])._replace(grade_fn=grade_fn)


def _moved_columns(evidence: Evidence) -> Iterator[Cause]:
    call_data, rows = evidence.call_data, spread_sample(evidence.fit_grid.rows, _MAX_MATCHED)
    wrong = np.flatnonzero(evidence.wrong[rows].any(axis=0) & ~evidence.ignored[rows].all(axis=0))
    actual, correct = evidence.floats[rows].T, evidence.golden[rows].T
    found = _match_lines(
        actual, correct, wrong, evidence.screen_grid.columns, evidence.rounding_tolerance
    )
    if found is None or not (moved := (found >= 0) & (found != wrong)).any():
        return
    sources = np.arange(call_data.plan.n)
    sources[wrong[moved]] = found[moved]
    yield Cause(
        "output_layout",
        describe_index_map("column", "j", wrong[moved], found[moved], call_data.plan.n),
        "Check the column offsets at which x2 is read and the output is written",
        lambda output: call_data.grades(output._replace(columns=sources[output.columns])),
    )


def _nearest_lines(actual: np.ndarray, correct: np.ndarray, noise: float) -> np.ndarray:
    """Returns, for each actual line, the index of the correct line that it equals, or -1."""
    actual, correct = (finite_part(x.astype(np.float64)) for x in (actual, correct))
    # Normalize and clip, or a few large elements and outliers would decide the match.
    unit = np.abs(correct).mean(axis=0) + 1e-300
    correct = correct / unit
    actual = np.clip(actual / unit, correct.min(axis=0), correct.max(axis=0))
    squares, step = (correct**2).sum(axis=1), max(_DISTANCES_AT_ONCE // len(correct), 1)
    batches = (actual[start : start + step] for start in range(0, len(actual), step))
    found = np.concatenate([(squares - 2 * x @ correct.T).argmin(axis=1) for x in batches])
    errors = np.median(np.abs(actual - correct[found]), axis=1)
    return np.where(errors <= noise * np.abs(correct[found]).mean(axis=1), found, -1)


def _match_lines(
    actual: np.ndarray, correct: np.ndarray, wrong: np.ndarray, likely: np.ndarray, noise: float
) -> np.ndarray | None:
    """Matches the wrong lines. It gives up early if most of the `likely` ones have no match."""
    if (
        actual.shape[1] < _MIN_MATCHED
        or np.mean(_nearest_lines(actual[likely], correct, noise) < 0) > 0.5
    ):
        return None
    return _nearest_lines(actual[wrong], correct, noise)


def _correct_rows(evidence: Evidence, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns the correct values of these rows. It computes those that were not judged."""
    if evidence.top <= rows[0] and rows[-1] < evidence.top + len(evidence.values):
        return evidence.golden[:, columns][rows - evidence.top]
    return unrounded_partials(evidence.call_data.crop(rows, columns).hypothesis).sum(axis=0)


def _moved_blocks(moved: np.ndarray, sources: np.ndarray, size: int) -> list[tuple[int, int]]:
    """Returns the (to, from) numbers of blocks of rows, if only whole blocks have moved."""
    moves = np.unique([moved // size, sources // size], axis=1)
    is_whole = len(moved) == moves.shape[1] * size and np.array_equal(moved % size, sources % size)
    return list(zip(*moves.tolist(), strict=True)) if is_whole else []


def _describe_gather_order(moves: list[tuple[int, int]], ranks: int) -> str:
    orders: dict[int, list[int]] = {}
    for to, of in moves:
        orders.setdefault(to // ranks, list(range(ranks)))[to % ranks] = of % ranks
    if len(orders) == ranks and all(order == orders[0] for order in orders.values()):
        return f"every rank gathers the ranks' rows in the order {orders[0]}"
    each = format_list([f"{order} on rank {rank}" for rank, order in orders.items()])
    return f"the ranks' rows are gathered in the order {each}"


def _flat_indices(evidence: Evidence, grid: Grid) -> np.ndarray:
    return grid.rows[:, None] * evidence.values.shape[1] + grid.columns


def _is_near(evidence: Evidence, flat: np.ndarray, sources: np.ndarray) -> np.ndarray:
    values, golden = evidence.floats.take(flat), evidence.golden.take(sources, mode="clip")
    size = np.abs(values) + np.abs(values).mean() / 2
    return (np.abs(values - golden) <= evidence.rounding_tolerance * size) & (sources >= 0)


def _grader_for_sources(evidence: Evidence, sources: list[IndexMap]) -> GradeFn:
    """Returns the grading function under which an element may hold any of its sources' values."""

    def grades(output: Output) -> np.ndarray:
        rows, columns = evidence.grid(output)
        fit = np.zeros(output.values.shape, bool)
        low, high = (x.ravel() for x in evidence.bounds)
        step = max(_ELEMENTS_AT_ONCE // len(columns), 1)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            flat, values = _flat_indices(evidence, Grid(rows[some], columns)), output.values[some]
            for source in sources:
                there = source(flat)
                ends = low.take(there, mode="clip"), high.take(there, mode="clip")
                is_inside = (there >= 0) & (there < low.size)
                fit[some] |= is_inside & (ends[0] <= values) & (values <= ends[1])
        return np.where(fit, np.uint8(FITS), np.uint8(FAR))

    return grades


def _in_each_block(size: int, source: IndexMap, flat: np.ndarray) -> np.ndarray:
    """Applies the map `source` within each block of `size` elements. -1 means no source."""
    there = source(flat % size)
    return np.where((there >= 0) & (there < size), flat - flat % size + there, -1)


def _output_layouts(evidence: Evidence) -> Iterator[tuple[str, IndexMap]]:
    """Yields each wrong layout: of one rank's or batch entry's result, and of the whole output."""
    plan, (height, n) = evidence.call_data.plan, evidence.values.shape
    own = plan.output_shape[-2]
    scopes = {own: "each rank's result" if plan.operator.has_ranks else "each batch entry"}
    scopes[height] = "the output"
    for rows, subject in scopes.items():
        itemsize = plan.output_dtype.itemsize
        for layout in (
            *catalogs.plain_layouts(rows, n, itemsize),
            *catalogs.tiled_layouts(rows, n, _OUTPUT_TILE_SIZES),
            *catalogs.wrong_row_strides(rows, n),
        ):
            description = f"{subject} is written {layout.name}"
            yield description, functools.partial(_in_each_block, rows * n, layout.element)
            description = f"{subject} is converted back as if it had been stored {layout.name}"
            yield description, functools.partial(_in_each_block, rows * n, layout.address)
    if len(plan.batch) or plan.operator.has_ranks:
        shape = height // own, own, n
        for axes, description in (((1, 0, 2), "rows"), ((1, 2, 0), "elements")):
            layout = catalogs.reordered("", shape, axes)
            yield (
                f"the {description} of the {height // own} results are interleaved",
                layout.element,
            )
    row = int(evidence.fit_grid.rows[-1])
    wrong, margins = evidence.must_explain[row], _margins(evidence, row)
    if found := _locate_run(evidence.floats, evidence.golden, row, wrong, margins):
        yield from _layouts_from_one_move(evidence, scopes, *found)


def _layouts_from_one_move(
    evidence: Evidence, scopes: dict[int, str], place: int, source: int
) -> Iterator[tuple[str, IndexMap]]:
    """Yields the start address and the row stride that would move `source` to `place`."""
    n = evidence.values.shape[1]
    by = place - source
    for rows, subject in scopes.items():
        size = rows * n
        if abs(by) % n and np.mean(evidence.check_grid.of(evidence.wrong)) > 0.5:
            shortest = (by + size // 2) % size - size // 2
            when = "late" if shortest > 0 else "early"
            description = (
                f"{subject} is written {abs(shortest)} elements too {when}, wrapping around"
            )
            shift: Callable[..., np.ndarray] = lambda flat, size=size: (flat - by) % size  # noqa: E731
            yield description, functools.partial(_in_each_block, size, shift)
        row = source % size // n
        if row and by % row == 0 and n + by // row > 0:
            layout = catalogs.with_row_stride(rows, n, n + by // row)
            description = f"{subject} is written {layout.name}"
            yield description, functools.partial(_in_each_block, size, layout.element)


def _locate_run(
    values: np.ndarray, source: np.ndarray, row: int, wrong: np.ndarray, margins: np.ndarray
) -> tuple[int, int] | None:
    """Searches `source` for a run of wrong elements from one row of `values`.

    `wrong` and `margins` belong to that row. Returns the run's flat index in both arrays.
    """
    columns, flat = np.flatnonzero(wrong), source.ravel()
    starts = columns[: 1 - _RUN_LENGTH][
        columns[_RUN_LENGTH - 1 :] - columns[: 1 - _RUN_LENGTH] == _RUN_LENGTH - 1
    ]
    if not starts.size:
        return None
    for start in dict.fromkeys(starts[[0, -1]].tolist()):
        run, margin = values[row, start : start + _RUN_LENGTH], margins[start : start + _RUN_LENGTH]
        first = flat[: flat.size - _RUN_LENGTH + 1]
        places = np.flatnonzero((first >= run[0] - margin[0]) & (first <= run[0] + margin[0]))
        for step in range(1, _RUN_LENGTH):
            places = places[np.abs(flat[places + step] - run[step]) <= margin[step]]
        places = places[places != row * len(wrong) + start]
        if places.size:
            errors = np.abs(flat[places[:, None] + np.arange(_RUN_LENGTH)] - run).sum(axis=1)
            return row * len(wrong) + start, int(places[errors.argmin()])
    return None


def _margins(evidence: Evidence, rows: np.ndarray | int) -> np.ndarray:
    """Returns how far each element of these rows may be from a value that it matches."""
    sizes = finite_part(np.abs(evidence.floats[rows]))
    return evidence.rounding_tolerance * (sizes + sizes.mean(axis=-1, keepdims=True) / 2)


def _find_moves(evidence: Evidence, values: np.ndarray, source: np.ndarray) -> list[_Move]:
    """Locates runs of wrong values in `source`, until the moves cover most of them."""
    rows, n = np.union1d(evidence.check_grid.rows, evidence.fit_grid.rows), values.shape[1]
    flat, left = _flat_indices(evidence, Grid(rows, np.arange(n))), evidence.must_explain[rows]
    margins = _margins(evidence, rows)
    moves: list[_Move] = []
    while len(moves) < _MAX_MOVES and (counts := left.sum(axis=1)).max() >= _RUN_LENGTH:
        at = int(np.argmax(counts >= _RUN_LENGTH))
        if not (found := _locate_run(values, source, rows[at], left[at], margins[at])):
            break
        distance = int(found[1] - found[0])
        is_near = np.abs(source.take(flat + distance, mode="clip") - values[rows]) <= margins
        left = left & ~is_near
        place, there = (
            format_element(evidence.call_data, evidence.top + x // n, x % n) for x in found
        )
        moves.append(_Move(place, there, distance))
    return moves if 2 * left.sum() < evidence.must_explain[rows].sum() else []


def _moved_tiles(evidence: Evidence) -> Iterator[Cause]:
    if moves := _find_moves(evidence, evidence.floats, evidence.golden):
        places = format_list(
            [f"the values that start at {x.place} belong at {x.source}" for x in moves]
        )
        description = f"tiles hold the correct values of other tiles: {places}"
        advice = "Check the tiles' offsets, and that no buffer is copied out before it is refilled"
        grade_fn = _grader_for_sources(
            evidence, [functools.partial(np.add, x.distance) for x in moves]
        )
        yield Cause("output_layout", description, advice, grade_fn, is_fitted=True)


def _shards_in(evidence: Evidence, rows: np.ndarray) -> np.ndarray | None:
    """Fits which shard of each rank's partial these rows contain. One rank must hold them all."""
    call_data = evidence.call_data
    ranks = evidence.call_data.plan.ranks
    shard_rows = evidence.call_data.plan.output_rows
    columns = spread_sample(
        np.flatnonzero(evidence.must_explain[rows].any(axis=0)), max(ranks**2, 16)
    )
    if len(rows) * len(columns) < 2 * ranks**2:
        return None
    grid = Grid(rows, columns)
    rows_in_each_shard = np.arange(ranks)[:, None] * shard_rows + (evidence.top + rows) % shard_rows
    partials = unrounded_partials(call_data.crop(rows_in_each_shard.ravel(), columns).hypothesis)
    usable = ~grid.of(evidence.ignored).ravel()
    contributions = finite_part(partials).reshape(ranks**2, -1) * usable
    counts = least_squares(contributions, grid.of(evidence.floats).ravel() * usable).reshape(
        ranks, ranks
    )
    found = counts.argmax(axis=1)
    return found if np.abs(counts - np.eye(ranks)[found]).max() < 0.3 else None


def _read_shards(
    shards: np.ndarray, array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    shard_rows = crop.call_data.plan.output_rows
    return array.read(
        where._replace(line=shards[crop.holder][where.entry] * shard_rows + where.line % shard_rows)
    )


def _sums_of_earlier_tiles(call_data: CallData) -> Iterator[Misreading]:
    for side, noun in (("x2", "columns"), ("x1", "rows")):
        lines = call_data.arrays[side].extent[0]
        widths = (*TILE_SIZES, call_data.plan.output_rows) if side == "x1" else TILE_SIZES
        for width in (x for x in dict.fromkeys(widths) if x < lines):
            before = (lines - 1) // width
            tile_counts = (before, 1) if 1 < before <= _MAX_TILES else (1,)
            for tiles in tile_counts:
                earlier = "those of all earlier tiles" if tiles > 1 else "that of the previous tile"
                description = f"the sum of each tile of {width} {noun} is added to {earlier}"
                reader = functools.partial(_read_plus_earlier_tiles, width, tiles)
                yield Misreading("output_layout", description, _ACCUMULATOR_ADVICE, (side,), reader)


def _read_plus_earlier_tiles(
    width: int, tiles: int, array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    """Adds the lines of earlier tiles to a matrix. By linearity, that adds their sums."""
    scale = crop.call_data.arrays.get(f"{array.name}_scale")
    offset, total = crop.call_data.arrays.get(f"{array.name}_offset"), array.read(where)
    for tile in range(1, min(tiles, int(where.line.max()) // width) + 1):
        there = where._replace(line=where.line - tile * width)
        codes = array.read(there) - (0 if offset is None else offset.read(there))
        if scale is not None and crop.hypothesis.scales_in_sum:
            codes = codes * finite_part(scale.read(there) / scale.read(where))
        total = total + codes
    return total


def _sums_of_any_tiles(evidence: Evidence) -> Iterator[Cause]:
    """Searches for each element's excess among the correct values, and in the output itself."""
    excess = evidence.floats - evidence.golden
    for noun, source in (("correct values", evidence.golden), ("output", evidence.floats)):
        moves = _find_moves(evidence, excess, source)
        if moves:
            places = format_list([f"the tile at {x.source} is added at {x.place}" for x in moves])
            description = f"tiles have the {noun} of other tiles added to their own: {places}"
            grade_fn = functools.partial(
                _grade_with_added_tiles, evidence, source, [x.distance for x in moves]
            )
            yield Cause("output_layout", description, _ACCUMULATOR_ADVICE, grade_fn, is_fitted=True)


def _grade_with_added_tiles(
    evidence: Evidence, source: np.ndarray, distances: list[int], output: Output
) -> np.ndarray:
    def with_added(crop: Crop) -> FaultHypothesis:
        flat = (crop.rows - evidence.top)[:, None] * source.shape[1] + crop.columns
        excess = evidence.floats.take(flat) - evidence.golden.take(flat)
        added = source.take(flat + distances[0], mode="clip")
        for distance in distances[1:]:
            other = source.take(flat + distance, mode="clip")
            added = np.where(np.abs(other - excess) < np.abs(added - excess), other, added)
        epilogue = Epilogue(crop.hypothesis.plan.output_dtype, bias=added)
        return crop.hypothesis.replace(epilogue=epilogue)

    return evidence.call_data.grades(output, with_added)
