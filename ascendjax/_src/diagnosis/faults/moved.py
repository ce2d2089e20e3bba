"""Does a row or a column hold the right values of another? Each is matched against them all.

Are the right values elsewhere in the output: in another layout, or in tiles that moved?

Which shard of each rank's partial went into each rank's sum? All are fitted at once.

Does a tile hold its own sum on top of another's, as when an accumulator is not cleared?
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    Array,
    Crop,
    IndexMap,
    Scene,
    Theory,
    Where,
    lines,
    listed,
    only_holder,
    whose,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Grid, least_squares, spread
from ascendjax._src.diagnosis.faults import catalogs
from ascendjax._src.diagnosis.faults.catalogs import map_in_words
from ascendjax._src.diagnosis.screening import Misreading, Probe, partials_of
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import Epilogue, finite_part
from ascendjax._src.verification.judge import FAR, FITS, Output

_FEATURES, _FEWEST_FEATURES, _DISTANCES_AT_ONCE = 24, 3, 2**22


def moved_rows_or_columns(evidence: Evidence) -> Iterator[Cause]:
    """Rows, shards or columns in the wrong places."""
    yield from _rows(evidence)
    yield from _columns(evidence)


def _nearest(held: np.ndarray, right: np.ndarray, noise: float) -> np.ndarray:
    """For each line that is held, the right line that it is, or -1."""
    held, right = (finite_part(x.astype(np.float64)) for x in (held, right))
    # Without this, a few large features would decide alone. Strays are clipped for the same reason.
    unit = np.abs(right).mean(axis=0) + 1e-300
    right = right / unit
    held = np.clip(held / unit, right.min(axis=0), right.max(axis=0))
    squares, step = (right**2).sum(axis=1), max(_DISTANCES_AT_ONCE // len(right), 1)
    batches = (held[start : start + step] for start in range(0, len(held), step))
    found = np.concatenate([(squares - 2 * x @ right.T).argmin(axis=1) for x in batches])
    errors = np.median(np.abs(held - right[found]), axis=1)
    return np.where(errors <= noise * np.abs(right[found]).mean(axis=1), found, -1)


def _matched(
    held: np.ndarray, right: np.ndarray, wrong: np.ndarray, likely: np.ndarray, noise: float
) -> np.ndarray | None:
    """The sources of the wrong lines, unless the likeliest lines have none."""
    if held.shape[1] < _FEWEST_FEATURES or np.mean(_nearest(held[likely], right, noise) < 0) > 0.5:
        return None
    return _nearest(held[wrong], right, noise)


def _columns(evidence: Evidence) -> Iterator[Cause]:
    scene, rows = evidence.scene, spread(evidence.focus.rows, _FEATURES)
    wrong = np.flatnonzero(evidence.wrong[rows].any(axis=0) & ~evidence.excused[rows].all(axis=0))
    held, right = evidence.floats[rows].T, evidence.golden[rows].T
    found = _matched(held, right, wrong, evidence.probe.columns, evidence.noise)
    if found is None or not (moved := (found >= 0) & (found != wrong)).any():
        return
    sources = np.arange(scene.plan.n)
    sources[wrong[moved]] = found[moved]
    yield Cause(
        "output_layout",
        map_in_words("column", "j", wrong[moved], found[moved], scene.plan.n),
        "Check the column offsets at which x2 is read and the output is written",
        lambda output: scene.grades(output._replace(columns=sources[output.columns])),
    )


def _right_rows(evidence: Evidence, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The golden, also of rows that were not judged."""
    if evidence.top <= rows[0] and rows[-1] < evidence.top + len(evidence.values):
        return evidence.golden[:, columns][rows - evidence.top]
    return partials_of(evidence.scene.crop(rows, columns).hypothesis).sum(axis=0)


def _rows(evidence: Evidence) -> Iterator[Cause]:
    scene, columns = evidence.scene, spread(evidence.focus.columns, _FEATURES)
    held, top = evidence.floats[:, columns], evidence.top
    is_wrong = evidence.telling[:, columns].any(axis=1)
    sources = np.arange(len(scene.holders))
    # Each rank that has a whole output of its own is matched within that.
    pools = [sources[scene.piece_numbers >= 0]]
    if scene.plan.operator.has_ranks:
        pools = [np.array(piece.rows) for piece in scene.pieces]
    for pool in pools:
        wrong = np.intersect1d(np.flatnonzero(is_wrong), pool - top)
        if wrong.size:
            right = _right_rows(evidence, pool, columns)
            found = _matched(held, right, wrong, spread(wrong, 4), evidence.noise)
            if found is not None:
                sources[top + wrong[found >= 0]] = pool[found[found >= 0]]
    moved = np.flatnonzero(sources != np.arange(len(sources)))
    if not moved.size:
        return

    def theory(output: Output) -> np.ndarray:
        # The rows were summed either where they belong or where they ended up.
        there = output._replace(rows=sources[output.rows])
        grades = scene.grades(there._replace(owner_ranks=scene.owners(there.rows)))
        is_near = grades.any() and np.mean(grades == FAR) < 0.5 and scene.plan.operator.scatters
        return np.minimum(grades, scene.grades(there)) if is_near else grades

    yield row_cause(scene, moved, sources[moved])._replace(theory=theory)


def row_cause(scene: Scene, held: np.ndarray, sources: np.ndarray) -> Cause:
    """The words for rows that hold others."""
    plan, ranks = scene.plan, scene.plan.ranks
    size, local = plan.output_rows, held % plan.output_rows
    if plan.operator.scatters:
        advice = f"Rank d gets the {size} rows from d * {size}; check the ranks' numbering"
        if moves := _moved_blocks(held, sources, size):
            what = ", ".join(f"rank {to} holds shard {of}" for to, of in moves)
            return Cause("shard_order", what, advice, scene.grades)
        if np.array_equal(local * ranks + held // size, sources):
            what = f"rank d holds rows d, d + {ranks}, d + {2 * ranks} and so on"
            return Cause("shard_order", what, advice, scene.grades)
    if plan.operator.gathers and (moves := _moved_blocks(held, sources, plan.m)):
        advice = "The rows of x1 are gathered in the order of the ranks; check their offsets"
        return Cause("shard_order", _gathered(moves, ranks), advice, scene.grades)
    advice = "Check the row offsets at which x1 is read and the output is written"
    if plan.operator.has_ranks and np.array_equal(held // size, sources // size):
        pairs = np.unique([local, sources % size], axis=1)
        if len(np.unique(held // size)) > 1 and len(np.unique(pairs[0])) == pairs.shape[1]:
            what = f"within a rank's result, {map_in_words('row', 'i', *pairs, size)}"  # type: ignore[call-arg]
            return Cause("output_layout", what, advice, scene.grades)
    what = map_in_words("row", "i", held, sources, len(scene.holders))
    return Cause(
        "output_layout", what + whose(scene, held), advice, scene.grades, only_holder(scene, held)
    )


def _moved_blocks(held: np.ndarray, sources: np.ndarray, size: int) -> list[tuple[int, int]]:
    """The (to, from) numbers of blocks of rows, if the rows move only as whole blocks."""
    moves = np.unique([held // size, sources // size], axis=1)
    is_whole = len(held) == moves.shape[1] * size and np.array_equal(held % size, sources % size)
    return list(zip(*moves.tolist(), strict=True)) if is_whole else []


def _gathered(moves: list[tuple[int, int]], ranks: int) -> str:
    orders: dict[int, list[int]] = {}
    for to, of in moves:
        orders.setdefault(to // ranks, list(range(ranks)))[to % ranks] = of % ranks
    if len(orders) == ranks and all(order == orders[0] for order in orders.values()):
        return f"every rank gathers the ranks' rows in the order {orders[0]}"
    each = listed([f"{order} on rank {rank}" for rank, order in orders.items()])
    return f"the ranks' rows are gathered in the order {each}"


_RUN, _MOST_MOVES, _ELEMENTS_AT_ONCE = 8, 16, 2**20
_TILES = (16, 32, 64, 128, 256)
_LAYOUT_ADVICE = "The output is row-major; check the kernel's last copy, and how the dump is read"


def moved_values(evidence: Evidence) -> Iterator[Cause]:
    """Screens each rule against the golden, before any interval is computed."""
    if not evidence.is_gross:
        return
    probe, seen = evidence.probe, set()
    flat = _flat(evidence, probe)[probe.of(evidence.telling)]
    for what, source in _rules(evidence):
        sources = source(flat)
        if sources.tobytes() not in seen and np.mean(_is_near(evidence, flat, sources)) > 0.7:
            seen.add(sources.tobytes())
            yield Cause("output_layout", what, _LAYOUT_ADVICE, _theory(evidence, [source]))
    yield from _moved_tiles(evidence)


def _flat(evidence: Evidence, grid: Grid) -> np.ndarray:
    return grid.rows[:, None] * evidence.values.shape[1] + grid.columns


def _is_near(evidence: Evidence, flat: np.ndarray, sources: np.ndarray) -> np.ndarray:
    values, golden = evidence.floats.take(flat), evidence.golden.take(sources, mode="clip")
    size = np.abs(values) + np.abs(values).mean() / 2
    return (np.abs(values - golden) <= evidence.noise * size) & (sources >= 0)


def _theory(evidence: Evidence, sources: list[IndexMap]) -> Theory:
    """Each element holds the right value of one of its sources."""

    def grades(output: Output) -> np.ndarray:
        rows, columns = evidence.grid(output)
        fit = np.zeros(output.values.shape, bool)
        low, high = (x.ravel() for x in evidence.bounds)
        step = max(_ELEMENTS_AT_ONCE // len(columns), 1)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            flat, values = _flat(evidence, Grid(rows[some], columns)), output.values[some]
            for source in sources:
                there = source(flat)
                ends = low.take(there, mode="clip"), high.take(there, mode="clip")
                is_inside = (there >= 0) & (there < low.size)
                fit[some] |= is_inside & (ends[0] <= values) & (values <= ends[1])
        return np.where(fit, np.uint8(FITS), np.uint8(FAR))

    return grades


def _in_each(size: int, source: IndexMap, flat: np.ndarray) -> np.ndarray:
    there = source(flat % size)
    return np.where((there >= 0) & (there < size), flat - flat % size + there, -1)


def _rules(evidence: Evidence) -> Iterator[tuple[str, IndexMap]]:
    """Each layout, of one rank's or batch entry's result and of the whole."""
    plan, (height, n) = evidence.scene.plan, evidence.values.shape
    own = plan.output_shape[-2]
    scopes = {own: "each rank's result" if plan.operator.has_ranks else "each batch entry"}
    scopes[height] = "the output"
    for rows, subject in scopes.items():
        itemsize = plan.output_dtype.itemsize
        for layout in (
            *catalogs.plain_layouts(rows, n, itemsize),
            *catalogs.tilings(rows, n, _TILES),
            *catalogs.pitches(rows, n),
        ):
            what = f"{subject} is written {layout.name}"
            yield what, functools.partial(_in_each, rows * n, layout.element)
            what = f"{subject} is converted back as if it had been stored {layout.name}"
            yield what, functools.partial(_in_each, rows * n, layout.address)
    if len(plan.batch) or plan.operator.has_ranks:
        shape = height // own, own, n
        for axes, what in (((1, 0, 2), "rows"), ((1, 2, 0), "elements")):
            layout = catalogs.reordered("", shape, axes)
            yield f"the {what} of the {height // own} results are interleaved", layout.element
    row = int(evidence.focus.rows[-1])
    wrong, margins = evidence.telling[row], _margins(evidence, row)
    if found := _located(evidence.floats, evidence.golden, row, wrong, margins):
        yield from _displaced(evidence, scopes, *found)


def _displaced(
    evidence: Evidence, scopes: dict[int, str], place: int, source: int
) -> Iterator[tuple[str, IndexMap]]:
    """The start address, or the row stride, that puts one element where it was found."""
    n = evidence.values.shape[1]
    by = place - source
    for rows, subject in scopes.items():
        size = rows * n
        if abs(by) % n and np.mean(evidence.review.of(evidence.wrong)) > 0.5:
            shortest = (by + size // 2) % size - size // 2
            when = "late" if shortest > 0 else "early"
            what = f"{subject} is written {abs(shortest)} elements too {when}"
            shift: Callable[..., np.ndarray] = lambda flat, size=size: (flat - by) % size  # noqa: E731
            yield what, functools.partial(_in_each, size, shift)
        row = source % size // n
        if row and by % row == 0 and n + by // row > 0:
            layout = catalogs.pitched(rows, n, n + by // row)
            what = f"{subject} is written {layout.name}"
            yield what, functools.partial(_in_each, size, layout.element)


def _located(
    values: np.ndarray, source: np.ndarray, row: int, wrong: np.ndarray, margins: np.ndarray
) -> tuple[int, int] | None:
    """The flat places of a run of wrong elements in a row of `values`, and of its like in `source`.

    `wrong` and `margins` are those of the row.
    """
    columns, flat = np.flatnonzero(wrong), source.ravel()
    starts = columns[: 1 - _RUN][columns[_RUN - 1 :] - columns[: 1 - _RUN] == _RUN - 1]
    for start in dict.fromkeys(starts[[0, -1]].tolist()) if starts.size else ():
        run, margin = values[row, start : start + _RUN], margins[start : start + _RUN]
        first = flat[: flat.size - _RUN + 1]
        places = np.flatnonzero((first >= run[0] - margin[0]) & (first <= run[0] + margin[0]))
        for step in range(1, _RUN):
            places = places[np.abs(flat[places + step] - run[step]) <= margin[step]]
        places = places[places != row * len(wrong) + start]
        if places.size:
            errors = np.abs(flat[places[:, None] + np.arange(_RUN)] - run).sum(axis=1)
            return row * len(wrong) + start, int(places[errors.argmin()])
    return None


def _margins(evidence: Evidence, rows: np.ndarray | int) -> np.ndarray:
    sizes = finite_part(np.abs(evidence.floats[rows]))
    return evidence.noise * (sizes + sizes.mean(axis=-1, keepdims=True) / 2)


class Move(NamedTuple):
    """The values from `place` on are those at `source`, which is `distance` elements further."""

    place: tuple[int, int]
    source: tuple[int, int]
    distance: int


def moves_of(evidence: Evidence, values: np.ndarray, source: np.ndarray) -> list[Move]:
    """Finds a run of wrong values in `source`, and again for those that its move does not cover."""
    rows, n = np.union1d(evidence.review.rows, evidence.focus.rows), values.shape[1]
    flat, left = _flat(evidence, Grid(rows, np.arange(n))), evidence.telling[rows]
    margins = _margins(evidence, rows)
    moves: list[Move] = []
    while len(moves) < _MOST_MOVES and (counts := left.sum(axis=1)).max() >= _RUN:
        at = int(np.argmax(counts >= _RUN))
        if not (found := _located(values, source, rows[at], left[at], margins[at])):
            break
        distance = int(found[1] - found[0])
        is_near = np.abs(source.take(flat + distance, mode="clip") - values[rows]) <= margins
        left = left & ~is_near
        place, there = ((evidence.top + int(x) // n, int(x) % n) for x in found)
        moves.append(Move(place, there, distance))
    return moves if 2 * left.sum() < evidence.telling[rows].sum() else []


def _moved_tiles(evidence: Evidence) -> Iterator[Cause]:
    if moves := moves_of(evidence, evidence.floats, evidence.golden):
        places = listed([f"the values from {x.place} on belong at {x.source}" for x in moves])
        what = f"tiles hold the right values of other tiles: {places}"
        advice = "Check the tiles' offsets, and that no buffer is copied out before it is refilled"
        theory = _theory(evidence, [functools.partial(np.add, x.distance) for x in moves])
        yield Cause("output_layout", what, advice, theory, is_fitted=True)


_MOST_RANKS, _ROWS = 16, 4
_SHARD_ADVICE = "Rank d adds shard d of every partial; check the offsets in the peers' buffers"


def wrong_shards(evidence: Evidence) -> Iterator[Cause]:
    """A rank that sends, or is read at, the rows of another shard."""
    scene, ranks = evidence.scene, evidence.scene.plan.ranks
    if not scene.plan.operator.scatters or not 1 < ranks <= _MOST_RANKS or not evidence.is_gross:
        return
    holders, wrong = scene.holders[evidence.top + evidence.whole.rows], evidence.telling.any(axis=1)
    shards, moves = np.repeat(np.arange(ranks)[:, None], ranks, axis=1), []
    for holder in np.unique(holders[wrong]).tolist():
        found = _shards_in(evidence, spread(np.flatnonzero(wrong & (holders == holder)), _ROWS))
        if found is None:
            return
        shards[holder] = found
        for shard in sorted(set(found.tolist()) - {holder}):
            senders = lines("rank", np.flatnonzero(found == shard))
            moves.append(f"rank {holder} adds shard {shard} of {senders}")
    if moves:
        names = tuple(name for name in ("x1", "x1_scale") if name in scene.arrays)
        misreading = Misreading("shard_order", "", "", names, functools.partial(_read, shards))
        odd = np.flatnonzero((shards != np.arange(ranks)[:, None]).any(axis=0))
        theory = scene.supposing(misreading.applied, scene.holders)
        yield Cause(
            "shard_order",
            listed(moves),
            _SHARD_ADVICE,
            theory,
            int(odd[0]) if len(odd) == 1 else None,
        )


def _shards_in(evidence: Evidence, rows: np.ndarray) -> np.ndarray | None:
    """For each rank, the one shard of its partial that these rows of one holder contain."""
    scene, ranks, share = evidence.scene, evidence.scene.plan.ranks, evidence.scene.plan.output_rows
    columns = spread(np.flatnonzero(evidence.telling[rows].any(axis=0)), max(ranks**2, 16))
    if len(rows) * len(columns) < 2 * ranks**2:
        return None
    grid, every = (
        Grid(rows, columns),
        np.arange(ranks)[:, None] * share + (evidence.top + rows) % share,
    )
    partials = partials_of(scene.crop(every.ravel(), columns).hypothesis)
    usable = ~grid.of(evidence.excused).ravel()
    shapes = finite_part(partials).reshape(ranks**2, -1) * usable
    counts = least_squares(shapes, grid.of(evidence.floats).ravel() * usable).reshape(ranks, ranks)
    found = counts.argmax(axis=1)
    return found if np.abs(counts - np.eye(ranks)[found]).max() < 0.3 else None


def _read(shards: np.ndarray, array: Array, where: Where, crop: Crop) -> np.ndarray:
    share = crop.scene.plan.output_rows
    return array.read(
        where._replace(line=shards[crop.holder][where.entry] * share + where.line % share)
    )


_WIDTHS, _MOST_TILES = (8, 16, 32, 64, 128, 256, 512), 32
_ACCUMULATOR_ADVICE = (
    "Check that the accumulator is cleared before each tile, and the offsets of atomic adds"
)


def uncleared_accumulators(evidence: Evidence) -> Iterator[Cause]:
    """Tiles that follow each other along one axis, and then a search for what was added."""
    if evidence.is_gross:
        yield from Probe(evidence).causes(_along_one_axis(evidence.scene))
        yield from _found_elsewhere(evidence)


def _along_one_axis(scene: Scene) -> Iterator[Misreading]:
    for side, noun in (("x2", "columns"), ("x1", "rows")):
        lines = scene.arrays[side].extent[0]
        share = (scene.plan.output_rows,) * (side == "x1")
        for width in (x for x in dict.fromkeys((*_WIDTHS, *share)) if x < lines):
            before = (lines - 1) // width
            for tiles in dict.fromkeys((before, 1)) if before <= _MOST_TILES else (1,):
                earlier = "those of all earlier tiles" if tiles > 1 else "that of the tile before"
                what = f"the sum of each tile of {width} {noun} is added to {earlier}"
                reader = functools.partial(_with_earlier, width, tiles)
                yield Misreading("output_layout", what, _ACCUMULATOR_ADVICE, (side,), reader)


def _with_earlier(width: int, tiles: int, array: Array, where: Where, crop: Crop) -> np.ndarray:
    """A product is linear in each matrix, so adding lines of it adds their sums."""
    scale = crop.scene.arrays.get(f"{array.name}_scale")
    offset, total = crop.scene.arrays.get(f"{array.name}_offset"), array.read(where)
    for tile in range(1, min(tiles, int(where.line.max()) // width) + 1):
        there = where._replace(line=where.line - tile * width)
        codes = array.read(there) - (0 if offset is None else offset.read(there))
        if scale is not None and crop.hypothesis.scales_in_sum:
            codes = codes * finite_part(scale.read(there) / scale.read(where))
        total = total + codes
    return total


def _found_elsewhere(evidence: Evidence) -> Iterator[Cause]:
    """The excess is sought among the right values, and among those of the output itself."""
    excess = evidence.floats - evidence.golden
    for noun, source in (("right values", evidence.golden), ("output", evidence.floats)):
        moves = moves_of(evidence, excess, source)
        if moves:
            places = listed([f"from {x.place} on, that of {x.source}" for x in moves])
            what = f"tiles have the {noun} of other tiles added to their own: {places}"
            theory = functools.partial(_grades, evidence, source, [x.distance for x in moves])
            yield Cause("output_layout", what, _ACCUMULATOR_ADVICE, theory, is_fitted=True)


def _grades(
    evidence: Evidence, source: np.ndarray, distances: list[int], output: Output
) -> np.ndarray:
    def with_added(crop: Crop) -> Hypothesis:
        flat = (crop.rows - evidence.top)[:, None] * source.shape[1] + crop.columns
        excess = evidence.floats.take(flat) - evidence.golden.take(flat)
        added = source.take(flat + distances[0], mode="clip")
        for distance in distances[1:]:
            other = source.take(flat + distance, mode="clip")
            added = np.where(np.abs(other - excess) < np.abs(added - excess), other, added)
        epilogue = Epilogue(crop.hypothesis.plan.output_dtype, bias=added)
        return crop.hypothesis._replace(epilogue=epilogue)

    return evidence.scene.grades(output, with_added)
