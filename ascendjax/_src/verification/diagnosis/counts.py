"""How many times does each rank, or each k index, count? All are fitted at once.

`factors` finds one part with any factor. This finds any number of parts with whole-number counts.
"""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import times, values_in, with_values
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid, spread
from ascendjax._src.verification.diagnosis.sample import Sample
from ascendjax._src.verification.diagnosis.scene import Crop
from ascendjax._src.verification.diagnosis.words import extent, lines, listed, runs
from ascendjax._src.verification.hypothesis import Hypothesis

_MOST_UNKNOWNS, _ELEMENTS_AN_UNKNOWN = 256, 3
_WIDTHS = tuple(2**power for power in range(12))


def _whole_numbers(counts: np.ndarray) -> np.ndarray | None:
    rounded = np.rint(counts) + 0.0
    return rounded if np.abs(counts - rounded).max() < 0.3 else None


def _in_words(noun: str, counts: np.ndarray) -> str:
    clauses = []
    for count in sorted(set(counts.tolist()) - {1}):
        chosen = np.flatnonzero(counts == count)
        be, counts_ = ("is", "counts") if len(chosen) == 1 else ("are", "count")
        verb = f"{counts_} {count:g} times" if count else f"{be} missing"
        clauses.append(f"{lines(noun, chosen)} {verb}")
    return listed(clauses)


def miscounted_ranks(evidence: Evidence) -> Iterator[Cause]:
    """Which partials each rank's result holds."""
    scene, ranks = evidence.scene, evidence.scene.hypothesis.ranks
    if ranks == 1:
        return
    holders = np.maximum(scene.holders, 0)
    own_holders, table = holders[evidence.top + evidence.whole.rows], np.ones((ranks, ranks))
    wrong_rows, fitted = evidence.telling.any(axis=1), []
    for holder in np.unique(own_holders[wrong_rows]).tolist():
        rows = spread(np.flatnonzero(wrong_rows & (own_holders == holder)), 6)
        columns = spread(np.flatnonzero(evidence.telling[rows].any(axis=0)), max(16, 3 * ranks))
        sample = evidence.sample_at(Grid(rows, columns))
        if (counts := _whole_numbers(sample.counts(sample.partials))) is None:
            return
        table[holder] = counts
        fitted += [holder] * bool((counts != 1).any())
    if not fitted:
        return
    rows_of_table = table[fitted]
    if (rows_of_table == rows_of_table[0]).all():
        table[:] = counts = rows_of_table[0]
        is_one_factor = np.count_nonzero(counts != 1) <= 1 or len(set(counts)) == 1
        if is_one_factor and not _is_own_only(rows_of_table, fitted):
            return

    def change(crop: Crop) -> Hypothesis:
        hypothesis, counts = crop.hypothesis, table[max(crop.holder, 0), :, None, None]
        for name in {"x1", "bias", "residual"} & set(scene.arrays):
            hypothesis = times(hypothesis, name, counts)
        return hypothesis

    what = _table_in_words(rows_of_table, fitted if scene.holders[0] >= 0 else None)
    is_dropping = rows_of_table.max() <= 1 and (rows_of_table == rows_of_table[0]).all()
    kind = "rank_factor" if is_dropping and rows_of_table[0].sum() > 1 else "operand_rank"
    odd = np.flatnonzero((rows_of_table == 0).all(axis=0))
    advice = "Every rank's partial must be added once; check the collective and its peers"
    if rows_of_table.max() > 1 and rows_of_table.min() == 0:
        advice += ", for one may be read in place of another"
    rank = int(odd[0]) if len(odd) == 1 else None
    yield Cause(kind, what, advice, scene.supposing(change, holders), rank)  # type: ignore[arg-type]


def _is_own_only(table: np.ndarray, holders: list[int]) -> bool:
    return np.array_equal(table, np.eye(table.shape[1])[holders])


def _table_in_words(table: np.ndarray, holders: list[int] | None) -> str:
    """The (holders, ranks) counts."""
    if holders is not None and _is_own_only(table, holders):
        return "there is no reduction: a rank's result is its own partial alone"
    if holders is None or (table == table[0]).all():
        counts = table[0]
        if np.array_equal(np.sort(counts), np.eye(len(counts))[-1]):
            return f"there is no reduction: the result is rank {counts.argmax()}'s partial alone"
        return _in_words("rank", counts)
    relative = np.array([np.roll(row, -holder) for row, holder in zip(table, holders, strict=True)])
    if (relative == relative[0]).all():
        clauses = []
        for count in sorted(set(relative[0].tolist()) - {1}):
            steps = np.flatnonzero(relative[0] == count).tolist()
            peers = listed([_peer(step, table.shape[1]) for step in steps])
            clauses.append(f"{f'{count:g} times' if count else 'nothing of'} rank {peers}")
        return f"the sum on each rank d has {listed(clauses)}"
    each = [f"on rank {d}, {_in_words('rank', row)}" for d, row in zip(holders, table, strict=True)]
    return "the sums differ: " + "; ".join(each[:4]) + "; and so on" * (len(each) > 4)


def _peer(step: int, ranks: int) -> str:
    return "d" if not step else f"d + {step}" if 2 * step <= ranks else f"d - {ranks - step}"


def miscounted_k_indices(evidence: Evidence) -> Iterator[Cause]:
    """Which tiles of k count, or which places within every tile."""
    scene, sample, k = evidence.scene, evidence.sample, evidence.scene.plan.k
    ranks = scene.hypothesis.ranks
    most = min(_MOST_UNKNOWNS, sample.residual.size // _ELEMENTS_AN_UNKNOWN)
    if most < 2 or k < 2:
        return
    index = np.arange(k)
    tile = next((width for width in _WIDTHS if k <= most * width), k)
    period = max(width for width in _WIDTHS if width <= most)
    # A rank that is wrong along k is most like the residual, whichever indices it gets wrong.
    suspect = int(np.argmax([x.gain for x in sample.estimates(sample.partials)]))
    for classes in [index // tile] + [index % period] * (tile > 1):
        for rank in (None, suspect) if ranks > 1 else (None,):
            counts = _whole_numbers(sample.counts(_shapes(sample, classes, rank)))
            if counts is None or (counts == 1).all():
                continue
            # One range with one count is for `factors` to find.
            if len(set(counts) - {1}) > 1 or len(runs(np.flatnonzero(counts[classes] != 1))) > 1:
                yield _k_cause(evidence, counts[classes], rank)


def _shapes(sample: Sample, classes: np.ndarray, rank: int | None) -> np.ndarray:
    """What each class of k indices adds to the sample."""
    ranks = slice(None) if rank is None else slice(rank, rank + 1)
    a, b, gains = sample.factors[0][ranks], sample.factors[1][ranks], sample.gains[ranks]
    members = (np.flatnonzero(classes == number) for number in range(classes.max() + 1))
    return np.stack([(a[:, :, k] @ b[:, k] * gains).sum(axis=0) for k in members])


def _recounted(counts: np.ndarray, rank: int | None, crop: Crop) -> Hypothesis:
    values = values_in(crop.hypothesis, "x1").copy()
    values[slice(None) if rank is None else rank] *= counts
    return with_values(crop.hypothesis, "x1", values)


def _k_cause(evidence: Evidence, counts: np.ndarray, rank: int | None) -> Cause:
    what = _in_words("k index", counts)
    if evidence.scene.plan.operator.sums_ranks:
        what = f"on {'every rank' if rank is None else f'rank {rank}'}, {what}"
    advice = "Check the step and the bounds of the loop over k"
    if counts.min() == 0 and counts.max() > 1:
        advice += ", and that no tile is used again in place of the next"
    odd = np.flatnonzero(counts != 1)
    is_single = all(stop == start + 1 for start, stop in runs(odd))
    theory = evidence.scene.supposing(functools.partial(_recounted, counts, rank))
    kind = "k_element" if is_single else "k_block_factor"
    return Cause(kind, what, advice, theory, rank, k_range=extent(odd))  # type: ignore[arg-type]
