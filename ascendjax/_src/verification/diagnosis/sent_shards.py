"""Which shard of each rank's partial went into each rank's sum? All are fitted at once."""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import Array, Where
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid, spread
from ascendjax._src.verification.diagnosis.probe import Misreading, partials_of
from ascendjax._src.verification.diagnosis.sample import least_squares
from ascendjax._src.verification.diagnosis.scene import Crop
from ascendjax._src.verification.diagnosis.words import lines, listed
from ascendjax._src.verification.intervals import finite_part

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
