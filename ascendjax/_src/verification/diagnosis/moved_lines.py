"""Does a row or a column hold the right values of another? Each is matched against them all."""

from collections.abc import Iterator

import numpy as np

from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, spread
from ascendjax._src.verification.diagnosis.index_rules import map_in_words
from ascendjax._src.verification.diagnosis.probe import partials_of
from ascendjax._src.verification.diagnosis.scene import Scene
from ascendjax._src.verification.diagnosis.words import listed, only_holder, whose
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.judge import FAR, Output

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
