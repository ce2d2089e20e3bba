"""Finds the range of k whose products are most like what an output has too much or little of.

Does one part of the sum count the wrong number of times: all of it, a rank, or some of k?

How many times does each rank, or each k index, count? All are fitted at once.

`factors` finds one part with any factor. This finds any number of parts with whole-number counts.

Finds a factor that lies in every element's interval of feasible factors.

The count of elements that do not pass grows with the distance from such a factor, so a search on
that count finds one even where an element's feasible set has gaps, as under several rank orders.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    Crop,
    extent,
    lines,
    listed,
    runs,
    span,
    times,
    values_in,
    with_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Grid, Sample, spread
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.hypothesis import Hypothesis, Part
from ascendjax._src.verification.intervals import Epilogue, finite_part, precision
from ascendjax._src.verification.report import FindingKind

# Ranges of k are sought between multiples of this, and so many elements tell them apart.
_STRIDE, _MOST_STARTS, _RANGE_ELEMENTS = 8, 256, (6, 8)
_REFINEMENTS = 4


def likeliest_ranges(sample: Sample, owners: list[int | None]) -> list[Part]:
    """For each owner, the range of k whose sum is most like the residual of a few elements."""
    (a, b), (height, width) = sample.factors, _RANGE_ELEMENTS
    ranks, _, k = a.shape
    rows = slice(None, None, max(a.shape[1] // height, 1))
    columns = slice(None, None, max(b.shape[2] * len(a[0, rows]) // (height * width), 1))
    roots = np.sqrt(sample.weights)[rows, columns]
    residual = (sample.residual[rows, columns] * roots).ravel()
    products = a[:, rows, None] * b[:, :, columns].swapaxes(1, 2)[:, None]
    running = np.zeros((ranks, roots.size, k + 1))
    np.cumsum(products.reshape(ranks, -1, k), axis=2, out=running[:, :, 1:])
    running *= (sample.gains[:, rows, columns] * roots).reshape(ranks, -1, 1)
    stride = _STRIDE * -(-k // (_STRIDE * _MOST_STARTS))
    cuts = np.append(np.arange(0, k, stride), k)
    found = []
    for owner in owners:
        own = running.sum(axis=0) if owner is None else running[owner]
        # Both ends are found among the cuts, and then in turn among all indices.
        gain, ends = _best_range(own, residual, cuts, cuts)
        for _ in range(_REFINEMENTS):
            gain, ends = _best_range(own, residual, np.array(ends), np.arange(k + 1))
        if 1 < ends[1] - ends[0] < k:
            found.append((gain, Part(owner, *ends)))
    return [part for _, part in sorted(found, key=lambda pair: -pair[0])]


def _best_range(
    running: np.ndarray, residual: np.ndarray, some: np.ndarray, others: np.ndarray
) -> tuple[float, tuple[int, int]]:
    """The most of the residual that a range with one end in each set removes, and that range."""
    a, b = running[:, some], running[:, others]
    squares = (a**2).sum(axis=0)[:, None] + (b**2).sum(axis=0)
    norms = squares - 2 * a.T @ b
    along = (residual @ a)[:, None] - residual @ b
    gains = np.where(norms > 1e-9 * squares, along**2 / norms, 0)
    first, second = np.unravel_index(gains.argmax(), gains.shape)
    start, stop = sorted((int(some[first]), int(others[second])))
    return float(gains.max()), (start, stop)


_PLAIN_BLOCK = 128
# Candidates are tried best first, until this many in a row fail or need a fitted number.
_PATIENCE = 2
_Candidate = TypeVar("_Candidate")


def wrong_factors(evidence: Evidence) -> Iterator[Cause]:
    """Ranks the parts of the sum by how well they match the residual, and fits the best."""
    fitted = []
    for cause in _FactorSearch(evidence).causes():
        if cause.is_fitted and evidence.is_uniform:  # Any part then fits with some factor.
            fitted.append(cause)
        else:
            yield cause
    yield from fitted


class Fit(NamedTuple):
    """A factor with which a sample verifies, and the range that the sample allows.

    Without a range, the sample verifies only give or take a rounding. `is_evident` is a `Cause`'s.
    """

    factor: float
    range: tuple[float, float] | None
    is_evident: bool = False


# A change to a hypothesis that has one free number, and the share of a sample that it multiplies.
Scaling = Callable[[Hypothesis, float], Hypothesis]
Shape = Callable[[Sample], np.ndarray]


class _FactorSearch:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._sample = evidence, evidence.sample
        self._plan, self._ranks = evidence.scene.plan, evidence.scene.hypothesis.ranks
        self._k = self._plan.k
        has_blocks = self._plan.scheme.scales_in_sum and self._plan.scale_block
        self._width = self._plan.k_block if has_blocks else _PLAIN_BLOCK
        # Whose products a part may be: each rank's alone, and then those of all ranks.
        self._owners: list[int | None] = [*range(self._ranks), None] if self._ranks > 1 else [0]

    def causes(self) -> Iterator[Cause]:
        if cause := self._whole(None):
            yield cause
        if self._ranks > 1:
            gains = [x.gain for x in self._sample.estimates(self._sample.partials)]
            yield from _best_first(np.argsort(gains)[::-1].tolist(), self._whole)
        if not self._k:
            return
        starts = range(0, self._k, self._width) if self._k > self._width else ()
        blocks = [(start, min(start + self._width, self._k)) for start in starts]
        yield from _best_first(self._ranked(blocks), self._block)
        for elements in self._ranked_elements():
            yield from _best_first(elements, self._element)
        yield from _best_first(self._likeliest_elements(), self._repeated)
        ranges = [
            part for part in likeliest_ranges(self._sample, self._owners) if part[1:] not in blocks
        ]
        yield from _best_first(ranges, self._block)

    def _ranked(self, ranges: list[tuple[int, int]]) -> list[Part]:
        found, (a, b) = [], self._sample.factors
        for start, stop in ranges:
            shapes = a[:, :, start:stop] @ b[:, start:stop] * self._sample.gains
            estimates = self._sample.estimates(np.concatenate([shapes, shapes.sum(axis=0)[None]]))
            found += [
                (x.gain, Part(r, start, stop))
                for r, x in zip(self._owners, estimates, strict=False)
            ]
        return [part for _, part in sorted(found, key=lambda pair: -pair[0])]

    @functools.cached_property
    def _likeness(self) -> tuple[np.ndarray, np.ndarray]:
        """For each rank and k index, its products' dot with the residual, and with themselves."""
        sample, (a, b) = self._sample, self._sample.factors
        b = b.swapaxes(1, 2)
        along = ((sample.weights * sample.residual * sample.gains) @ b * a).sum(axis=1)
        return along, ((sample.weights * sample.gains**2) @ b**2 * a**2).sum(axis=1)

    def _likeliest_elements(self) -> Iterator[Part]:
        """The k index of one rank, and that of all, which fits best with a free factor."""
        along, norm = self._likeness
        rank, k = divmod(int(finite_part(along**2 / norm).argmax()), self._k)
        yield Part(rank, k, k + 1)
        if self._ranks > 1:
            k = int(finite_part(along.sum(axis=0) ** 2 / norm.sum(axis=0)).argmax())
            yield Part(None, k, k + 1)

    def _repeated(self, part: Part) -> Cause | None:
        cause = self._block(part, "k_element")
        return None if cause is None or cause.factor in (0, 2) else cause

    def _ranked_elements(self) -> Iterator[Iterator[tuple[Part, float]]]:
        """The k indices of single ranks, then of all, by how well dropping or doubling one fits."""
        along, norm = self._likeness

        def ranked(along: np.ndarray, norm: np.ndarray, own: bool) -> Iterator[tuple[Part, float]]:
            for index in np.argsort(norm - 2 * np.abs(along), axis=None, kind="stable"):
                rank, k = divmod(int(index), self._k)
                yield Part(rank if own else None, k, k + 1), 2.0 if along.flat[index] > 0 else 0.0

        yield ranked(along, norm, own=True)
        if self._ranks > 1:
            yield ranked(along.sum(axis=0), norm.sum(axis=0), own=False)

    def _whole(self, rank: int | None) -> Cause | None:
        """Scales a whole partial: with what is added to it, without, or after the sum."""
        part = Part(rank, 0, self._k)

        def partial(sample: Sample) -> np.ndarray:
            return sample.partials[part.ranks].sum(axis=0)

        variants: list[tuple[Scaling, Shape, str]] = [
            (functools.partial(_scaled, part, True), partial, "")
        ]
        if Step.BIAS in self._plan.steps or self._sample.hypothesis.inputs.residual is not None:
            products = functools.partial(_products, part)
            variants.append((functools.partial(_scaled, part, False), products, "the product of "))
        if rank is None:
            variants.append((_scaled_afterwards, partial, ""))
        rough = None
        for scaling, shape, prefix in variants:
            words = functools.partial(self._whole_words, rank, prefix)
            cause = self._fitted(self._evidence.focus, scaling, shape, words)
            if cause and cause.factor_range:
                return cause
            rough = rough or cause
        return rough

    def _whole_words(self, rank: int | None, prefix: str, fit: Fit, scaling: Scaling) -> Cause:
        factor, arrays = fit.factor, self._evidence.scene.arrays
        has_scales = "x1_scale" in arrays or "x2_scale" in arrays
        if rank is not None:
            other = "Check that rank's scales" if has_scales else "Check how its partial is added"
            advice = {
                0.0: "Check that its partial reaches the sum",
                2.0: "Check that its partial is added once" + ", and its scales" * has_scales,
            }.get(factor, other)
            what = f"{prefix}rank {rank}"
            return self._cause("rank_factor", what, advice, fit, scaling)._replace(rank=rank)
        advice = "Check the scales" if has_scales else "Look for a stray multiplication"
        if factor == 0:
            advice = "Check that the product is computed and reaches the output"
        elif factor == -1:
            advice = "Look for a subtraction in place of an addition"
        elif self._ranks > 1 and factor == 1 / self._ranks:
            advice = "Check for a mean in place of the sum"
        elif self._ranks > 1 and factor == self._ranks:
            advice = "Check for a second reduction"
        elif factor == 2:
            advice = (
                "Check that nothing is computed or added twice" + ", and the scales" * has_scales
            )
        if self._plan.scheme.name == "mx" and np.frexp(factor)[0] == 0.5:
            advice += "; a power of two can also come from a wrong exponent bias in the E8M0 scales"
        what = "the product x1 @ x2" if prefix else "the whole sum"
        return self._cause("uniform_factor", what, advice, fit, scaling)

    def _block(self, part: Part, kind: FindingKind = "k_block_factor") -> Cause | None:
        scaling, shape = functools.partial(_scaled, part, False), functools.partial(_products, part)
        words = functools.partial(self._along_k, kind, part)
        return self._fitted(self._evidence.focus, scaling, shape, words)

    def _element(self, candidate: tuple[Part, float]) -> Cause | None:
        (part, factor), sample = candidate, self._sample
        if self._k > self._width and part.start % self._width == 0 == self._k - part.stop:
            return None  # It is a whole block.
        scaling = functools.partial(_scaled, part, False)
        strays = sample.strays(sample.residual - (factor - 1) * _products(part, sample))
        if sample.misfits(scaling(sample.hypothesis, factor), sample.usable & ~strays):
            return None
        return self._along_k("k_element", part, Fit(factor, None), scaling)

    def _fitted(
        self, grid: Grid, scaling: Scaling, shape: Shape, words: Callable[[Fit, Scaling], Cause]
    ) -> Cause | None:
        evidence = self._evidence
        sample = self._sample if grid is evidence.focus else evidence.sample_at(grid)
        if (fit := fit_factor(sample, scaling, shape)) is None:
            return None

        def refit(missed: Grid) -> Cause | None:
            rows = missed.rows[evidence.is_in_focus_piece(missed.rows)]
            wider = Grid(np.union1d(grid.rows, rows), np.union1d(grid.columns, missed.columns))
            cause = self._fitted(wider, scaling, shape, words)
            return cause if cause and cause.factor != fit.factor else None

        return words(fit, scaling)._replace(refit=refit)

    def _along_k(self, kind: FindingKind, part: Part, fit: Fit, scaling: Scaling) -> Cause:
        rank, start, stop = part
        block, columns = start // self._width, span("column", start, stop)
        is_block = start % self._width == 0 and stop == min(start + self._width, self._k)
        if kind == "k_element":
            what, advice = f"k index {start}", "Check the bounds of the loop over k"
            for side, indices in zip(("x1", "x2"), self._evidence.focus, strict=True):
                if len(indices) == 1 < self._evidence.values.shape[side == "x2"]:
                    advice = f"That is a single value of {side}; check how it is loaded"
        elif stop == self._k and not fit.factor and not (is_block and stop - start == self._width):
            what, advice = f"the tail of k ({columns})", "Check that the count of tiles rounds up"
            if 2 * start <= stop:
                advice = "Check the bound of the loop over k, and that its tiles all add up"
        elif is_block:
            what = f"k-block {block} ({columns})"
            scaled = fit.factor and self._plan.scale_block
            advice = "Check that block's scale" if scaled else "Check the loop over k-blocks"
        else:
            what, advice = f"a range of k ({columns})", "Check the bounds of the tiles along k"
        if start == 0 and not fit.factor and kind != "k_element":
            advice += ", and that no later tile overwrites the accumulator"
        if not self._plan.operator.sums_ranks:
            rank = None
        else:
            what = f"{'on every rank' if rank is None else f'rank {rank}'}, {what}"
        cause = self._cause(kind, what, advice, fit, scaling)
        return cause._replace(rank=rank, k_block=block, k_range=(start, stop))

    def _cause(
        self, kind: FindingKind, what: str, advice: str, fit: Fit, scaling: Scaling
    ) -> Cause:
        factor = fit.factor
        verb = f"counts {float(f'{factor:.9g}')} times" if factor else "is missing"
        if abs(factor - 1) < 2.0**-10:
            advice += "; so near 1, it may also be rounding that leans one way"
        plain = factor in (0, -1, 1 / self._ranks, self._ranks) or np.frexp(factor)[0] == 0.5
        return Cause(
            kind,
            f"{what} {verb}",
            advice,
            self._evidence.scene.supposing(lambda crop: scaling(crop.hypothesis, factor)),
            factor=factor,
            factor_range=fit.range,
            is_fitted=not plain,
            is_evident=fit.is_evident,
        )


def _best_first(
    candidates: Iterable[_Candidate], attempt: Callable[[_Candidate], Cause | None]
) -> Iterator[Cause]:
    misses = 0
    for candidate in candidates:
        if misses == _PATIENCE:
            return
        cause = attempt(candidate)
        misses = 0 if cause and not cause.is_fitted else misses + 1
        if cause:
            yield cause


def _products(part: Part, sample: Sample) -> np.ndarray:
    (a, b), ranks, k = sample.factors, part.ranks, slice(part.start, part.stop)
    return (a[ranks, :, k] @ b[ranks, k] * sample.gains[ranks]).sum(axis=0)


def _scaled(part: Part, with_terms: bool, hypothesis: Hypothesis, factor: float) -> Hypothesis:
    for name in ("bias", "residual") if with_terms else ():
        if (term := getattr(hypothesis.inputs, name)) is not None:
            term = term.copy()
            term[part.ranks] = factor * term[part.ranks].astype(np.float64)
            hypothesis = hypothesis._replace(inputs=hypothesis.inputs._replace(**{name: term}))
    return hypothesis._replace(part=part, factor=factor)


def _scaled_afterwards(hypothesis: Hypothesis, factor: float) -> Hypothesis:
    dtype = hypothesis.plan.output_dtype
    # A second reduction adds R equal values, and may round after each.
    tolerance = (factor - 1) * 2.0 ** -precision(dtype) if factor == hypothesis.ranks else 2.0**-22
    return hypothesis._replace(epilogue=Epilogue(dtype, factor, tolerance=tolerance))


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


_STEPS = 30


def fit_factor(sample: Sample, scaling: Scaling, shape_of: Shape) -> Fit | None:
    """The roundest factor that suits every element of the sample but for strays."""
    shape = shape_of(sample)
    (guess,) = sample.estimates(shape[None])
    (start,) = sample.counts(shape[None]).tolist()
    left = sample.residual - (start - 1) * shape
    among = sample.usable & ~sample.strays(left)
    if sample.size(left) > 0.1:
        return None  # No rounding leaves that much.

    @functools.cache
    def misfits(factor: float) -> int:
        return sample.misfits(scaling(sample.hypothesis, factor), among)

    if not misfits(1 + 2.0**-40):
        return None  # The roundings that a factor is granted explain the errors without it.
    step, ranks = max(3 * guess.error, 2.0**-22 * abs(start), 2.0**-40), sample.hypothesis.ranks
    factor = next((x for x in _round_numbers(start, 2 * step, ranks) if not misfits(x)), None)
    found = _search(misfits, start, step) if factor is None else factor
    if found is None:
        # The fault may come with a rounding of its own.
        is_evident = sample.is_evident(left, 1)
        if not is_evident and sample.size(left) > sample.size(sample.residual) / 16:
            return None
        return Fit(next(_round_numbers(start, 2 * step, ranks), start), None, is_evident)
    low, high = (_edge(misfits, found, side * step) for side in (-1, 1))
    if factor is None:
        # The middle of the range is the likeliest to suit the elements outside the sample.
        middle = _round_numbers((low + high) / 2, (high - low) / 8, ranks)
        factor = next((x for x in middle if not misfits(x)), found)
    return Fit(factor, (min(low, factor), max(high, factor)))


def _round_numbers(near: float, within: float, ranks: int) -> Iterator[float]:
    """The few numbers of that range that a fault is likeliest to have."""
    decimals = (round(near, digits) + 0.0 for digits in range(12))
    power = float(2 ** np.round(np.log2(abs(near))))
    numbers = dict.fromkeys([next(decimals), 1 / ranks, power, *decimals])
    yield from [x for x in numbers if abs(x - near) <= within and x != 1][:3]


def _search(misfits: Callable[[float], int], factor: float, step: float) -> float | None:
    for _ in range(_STEPS):
        if not (here := misfits(factor)):
            return factor
        counts = {x: misfits(x) for x in (factor - step, factor + step)}
        best = min(counts, key=counts.__getitem__)
        if counts[best] < 0.9 * here:
            factor = best
        elif max(counts.values()) < 1.3 * here:
            return None  # So flat a count cannot fall to zero in between.
        else:
            step /= 2
    return None


def _edge(misfits: Callable[[float], int], factor: float, step: float) -> float:
    """About the furthest feasible factor in the direction of `step`."""
    inside, outside = 0.0, step
    for _ in range(_STEPS):
        if misfits(factor + outside):
            break
        inside, outside = outside, 4 * outside
    for _ in range(10):
        if outside - inside == 0 or inside / outside > 0.7:
            break
        middle = (inside + outside) / 2
        inside, outside = (inside, middle) if misfits(factor + middle) else (middle, outside)
    return factor + inside
