"""Faults in which part of the sum counts the wrong number of times.

`wrong_factors` finds one part with any factor: the whole sum, a rank, or a range of k.
`miscounted_ranks` and `miscounted_k_indices` find any number of parts with whole-number counts.

`_fit_factor` starts from a least-squares estimate, and then minimizes the number of elements that
do not pass. That number grows with the distance from the true factor. So the search works even if
the factors that an element allows have gaps, as they do under several rank orders.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    Crop,
    argument_values,
    consecutive_runs,
    index_range,
    multiply_argument,
    with_argument_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, FitSample, Grid, spread_sample
from ascendjax._src.diagnosis.injection import Epilogue, FaultHypothesis, ProductRange
from ascendjax._src.diagnosis.wording import format_indices, format_list, format_range
from ascendjax._src.targets.schema import Step
from ascendjax._src.verification.intervals import finite_part, precision
from ascendjax._src.verification.report import FindingKind

# A range of k is first searched for among at most `_MAX_CUTS` multiples of `_STRIDE`.
_STRIDE, _MAX_CUTS = 8, 256
# The (rows, columns) that are used to compare the ranges.
_RANGE_ELEMENTS = (6, 8)
_REFINEMENTS = 4

# The width of a k-block in a finding, if the call has no block scales.
_DEFAULT_K_BLOCK = 128
# Candidates are tried best first, until this many in a row fail or need a fitted number.
_PATIENCE = 2
_Candidate = TypeVar("_Candidate")

# Returns the hypothesis in which some part of the sum is multiplied by a factor.
_ApplyFactor = Callable[[FaultHypothesis, float], FaultHypothesis]
# Returns what that part contributes to each element of a sample.
_ContributionFn = Callable[[FitSample], np.ndarray]

# The limits of a joint fit of counts along k.
_MAX_UNKNOWNS, _ELEMENTS_PER_UNKNOWN = 256, 3
_TILE_WIDTHS = tuple(2**power for power in range(12))

_MAX_SEARCH_STEPS = 30


class _FactorFit(NamedTuple):
    """A factor with which a sample verifies.

    Attributes:
        range: the factors that the sample allows, or None if it needs extra roundings to verify.
        is_significant: as in `Cause`.
    """

    factor: float
    range: tuple[float, float] | None
    is_significant: bool = False


def wrong_factors(evidence: Evidence) -> Iterator[Cause]:
    """Sorts the parts of the sum by how well they match the residual, and fits the best ones."""
    fitted = []
    for cause in _FactorSearch(evidence).causes():
        if cause.is_fitted and evidence.is_uniform:  # Any part then fits with some factor.
            fitted.append(cause)
        else:
            yield cause
    yield from fitted


def miscounted_ranks(evidence: Evidence) -> Iterator[Cause]:
    """Fits how many times each rank's partial counts in each rank's result."""
    call_data, ranks = evidence.call_data, evidence.call_data.hypothesis.ranks
    if ranks == 1:
        return
    holders = np.maximum(call_data.holders, 0)
    own_holders, table = holders[evidence.top + evidence.whole.rows], np.ones((ranks, ranks))
    wrong_rows, wrong_holders = evidence.must_explain.any(axis=1), []
    for holder in np.unique(own_holders[wrong_rows]).tolist():
        rows = spread_sample(np.flatnonzero(wrong_rows & (own_holders == holder)), 6)
        columns = spread_sample(
            np.flatnonzero(evidence.must_explain[rows].any(axis=0)), max(16, 3 * ranks)
        )
        sample = evidence.sample_at(Grid(rows, columns))
        if (counts := _whole_numbers(sample.counts(sample.partials))) is None:
            return
        table[holder] = counts
        if (counts != 1).any():
            wrong_holders.append(holder)
    if not wrong_holders:
        return
    wrong_counts = table[wrong_holders]
    if (wrong_counts == wrong_counts[0]).all():
        table[:] = counts = wrong_counts[0]
        is_one_factor = np.count_nonzero(counts != 1) <= 1 or len(set(counts)) == 1
        if is_one_factor and not _is_own_only(wrong_counts, wrong_holders):
            return

    def change(crop: Crop) -> FaultHypothesis:
        hypothesis, counts = crop.hypothesis, table[max(crop.holder, 0), :, None, None]
        for name in {"x1", "bias", "residual"} & set(call_data.arrays):
            hypothesis = multiply_argument(hypothesis, name, counts)
        return hypothesis

    description = _describe_rank_counts(
        wrong_counts, wrong_holders if call_data.holders[0] >= 0 else None
    )
    is_dropping = wrong_counts.max() <= 1 and (wrong_counts == wrong_counts[0]).all()
    kind: FindingKind = (
        "rank_factor" if is_dropping and wrong_counts[0].sum() > 1 else "operand_rank"
    )
    affected = np.flatnonzero((wrong_counts == 0).all(axis=0))
    advice = "Every rank's partial must be added once; check the collective and its ranks"
    if wrong_counts.max() > 1 and wrong_counts.min() == 0:
        advice += ", because one rank may be read in place of another"
    rank = int(affected[0]) if len(affected) == 1 else None
    yield Cause(kind, description, advice, call_data.grader(change, holders), rank)


def miscounted_k_indices(evidence: Evidence) -> Iterator[Cause]:
    """Fits how many times each tile of k counts, and each position within the tiles."""
    call_data, sample, k = evidence.call_data, evidence.fit_sample, evidence.call_data.plan.k
    ranks = call_data.hypothesis.ranks
    most = min(_MAX_UNKNOWNS, sample.residual.size // _ELEMENTS_PER_UNKNOWN)
    if most < 2 or k < 2:
        return
    index = np.arange(k)
    tile = next((width for width in _TILE_WIDTHS if k <= most * width), k)
    period = max(width for width in _TILE_WIDTHS if width <= most)
    # The faulty rank's partial matches the residual best, whichever of its k indices are wrong.
    suspect = int(np.argmax([x.gain for x in sample.estimates(sample.partials)]))
    groupings = [index // tile, index % period] if tile > 1 else [index]
    rank_choices = [None, suspect] if ranks > 1 else [None]
    for classes in groupings:
        for rank in rank_choices:
            counts = _whole_numbers(sample.counts(_class_contributions(sample, classes, rank)))
            if counts is None or (counts == 1).all():
                continue
            # `wrong_factors` already finds a single range with a single count.
            wrong_ranges = consecutive_runs(np.flatnonzero(counts[classes] != 1))
            if len(set(counts) - {1}) > 1 or len(wrong_ranges) > 1:
                yield _k_cause(evidence, counts[classes], rank)


class _FactorSearch:
    """Tries the whole sum, each rank, each k-block, single k indices, and then other ranges."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._sample = evidence, evidence.fit_sample
        self._plan, self._ranks = evidence.call_data.plan, evidence.call_data.hypothesis.ranks
        self._k = self._plan.k
        has_blocks = self._plan.scheme.scales_in_sum and self._plan.scale_block
        self._width = self._plan.k_block if has_blocks else _DEFAULT_K_BLOCK
        # A fault is on one rank, or on all of them, which None stands for.
        self._rank_choices: list[int | None] = (
            [*range(self._ranks), None] if self._ranks > 1 else [0]
        )

    def causes(self) -> Iterator[Cause]:
        if cause := self._fit_partial(None):
            yield cause
        if self._ranks > 1:
            gains = [x.gain for x in self._sample.estimates(self._sample.partials)]
            yield from _best_first(np.argsort(gains)[::-1].tolist(), self._fit_partial)
        if not self._k:
            return
        starts = range(0, self._k, self._width) if self._k > self._width else ()
        blocks = [(start, min(start + self._width, self._k)) for start in starts]
        yield from _best_first(self._sorted_ranges(blocks), self._fit_range)
        for elements in self._sorted_indices():
            yield from _best_first(elements, self._dropped_or_doubled_index)
        yield from _best_first(self._likeliest_indices(), self._index_with_any_factor)
        ranges = [
            part
            for part in _likeliest_ranges(self._sample, self._rank_choices)
            if part[1:] not in blocks
        ]
        yield from _best_first(ranges, self._fit_range)

    def _sorted_ranges(self, ranges: list[tuple[int, int]]) -> list[ProductRange]:
        """Returns these ranges of k on each choice of ranks, the best match first."""
        found, (a, b) = [], self._sample.factors
        for start, stop in ranges:
            contributions = a[:, :, start:stop] @ b[:, start:stop] * self._sample.scales
            estimates = self._sample.estimates(
                np.concatenate([contributions, contributions.sum(axis=0)[None]])
            )
            found += [
                (x.gain, ProductRange(r, start, stop))
                for r, x in zip(self._rank_choices, estimates, strict=False)
            ]
        return [part for _, part in sorted(found, key=lambda pair: -pair[0])]

    @functools.cached_property
    def _projections(self) -> tuple[np.ndarray, np.ndarray]:
        """For each rank and k index, the dot of its products with the residual, and with itself."""
        sample, (a, b) = self._sample, self._sample.factors
        b = b.swapaxes(1, 2)
        projection = ((sample.weights * sample.residual * sample.scales) @ b * a).sum(axis=1)
        return projection, ((sample.weights * sample.scales**2) @ b**2 * a**2).sum(axis=1)

    def _likeliest_indices(self) -> Iterator[ProductRange]:
        """Yields the k index that fits best with a free factor: on one rank, and on all."""
        projection, norm = self._projections
        rank, k = divmod(int(finite_part(projection**2 / norm).argmax()), self._k)
        yield ProductRange(rank, k, k + 1)
        if self._ranks > 1:
            k = int(finite_part(projection.sum(axis=0) ** 2 / norm.sum(axis=0)).argmax())
            yield ProductRange(None, k, k + 1)

    def _index_with_any_factor(self, part: ProductRange) -> Cause | None:
        """Fits a factor to one k index. The factors 0 and 2 have already been tried."""
        cause = self._fit_range(part, "k_element")
        return None if cause is None or cause.factor in (0, 2) else cause

    def _sorted_indices(self) -> Iterator[Iterator[tuple[ProductRange, float]]]:
        """Sorts the k indices by how well dropping or doubling one fits: per rank, then on all."""
        projection, norm = self._projections

        def ranked(
            projection: np.ndarray, norm: np.ndarray, own: bool
        ) -> Iterator[tuple[ProductRange, float]]:
            for index in np.argsort(norm - 2 * np.abs(projection), axis=None, kind="stable"):
                rank, k = divmod(int(index), self._k)
                factor = 2.0 if projection.flat[index] > 0 else 0.0
                yield ProductRange(rank if own else None, k, k + 1), factor

        yield ranked(projection, norm, own=True)
        if self._ranks > 1:
            yield ranked(projection.sum(axis=0), norm.sum(axis=0), own=False)

    def _fit_partial(self, rank: int | None) -> Cause | None:
        """Fits a factor to a partial: with its added terms, without them, or after the rank sum."""
        part = ProductRange(rank, 0, self._k)

        def partial(sample: FitSample) -> np.ndarray:
            return sample.partials[part.ranks].sum(axis=0)

        variants: list[tuple[_ApplyFactor, _ContributionFn, bool]] = [
            (functools.partial(_scale_range, part, True), partial, False)
        ]
        if Step.BIAS in self._plan.steps or self._sample.hypothesis.inputs.residual is not None:
            products = functools.partial(_range_contribution, part)
            variants.append((functools.partial(_scale_range, part, False), products, True))
        if rank is None:
            variants.append((_scale_after_sum, partial, False))
        approximate = None
        for apply_factor, contribution, is_product_only in variants:
            make_cause = functools.partial(self._partial_cause, rank, is_product_only)
            cause = self._fit(self._evidence.fit_grid, apply_factor, contribution, make_cause)
            if cause and cause.factor_range:
                return cause
            approximate = approximate or cause
        return approximate

    def _partial_cause(
        self, rank: int | None, is_product_only: bool, fit: _FactorFit, apply_factor: _ApplyFactor
    ) -> Cause:
        factor, arrays = fit.factor, self._evidence.call_data.arrays
        has_scales = "x1_scale" in arrays or "x2_scale" in arrays
        if rank is not None:
            if factor == 0:
                advice = "Check that its partial reaches the sum"
            elif factor == 2:
                advice = "Check that its partial is added once"
                if has_scales:
                    advice += ", and its scales"
            elif has_scales:
                advice = "Check that rank's scales"
            else:
                advice = "Check how its partial is added"
            description = f"the product of rank {rank}" if is_product_only else f"rank {rank}"
            cause = self._make_cause("rank_factor", description, advice, fit, apply_factor)
            return cause._replace(rank=rank)
        advice = "Check the scales" if has_scales else "Look for an extra multiplication"
        if factor == 0:
            advice = "Check that the product is computed and reaches the output"
        elif factor == -1:
            advice = "Look for a subtraction in place of an addition"
        elif self._ranks > 1 and factor == 1 / self._ranks:
            advice = "Check for a mean in place of the sum"
        elif self._ranks > 1 and factor == self._ranks:
            advice = "Check for a second reduction"
        elif factor == 2:
            advice = "Check that nothing is computed or added twice"
            if has_scales:
                advice += ", and the scales"
        if self._plan.scheme.name == "mx" and np.frexp(factor)[0] == 0.5:
            advice += "; a power of two can also come from a wrong exponent bias in the E8M0 scales"
        description = "the product x1 @ x2" if is_product_only else "the whole sum"
        return self._make_cause("uniform_factor", description, advice, fit, apply_factor)

    def _fit_range(self, part: ProductRange, kind: FindingKind = "k_block_factor") -> Cause | None:
        apply_factor = functools.partial(_scale_range, part, False)
        contribution = functools.partial(_range_contribution, part)
        make_cause = functools.partial(self._range_cause, kind, part)
        return self._fit(self._evidence.fit_grid, apply_factor, contribution, make_cause)

    def _dropped_or_doubled_index(self, candidate: tuple[ProductRange, float]) -> Cause | None:
        (part, factor), sample = candidate, self._sample
        if self._k > self._width and part.start % self._width == 0 == self._k - part.stop:
            return None  # It is a whole block.
        apply_factor = functools.partial(_scale_range, part, False)
        outliers = sample.outliers(
            sample.residual - (factor - 1) * _range_contribution(part, sample)
        )
        if sample.count_misfits(apply_factor(sample.hypothesis, factor), sample.usable & ~outliers):
            return None
        return self._range_cause("k_element", part, _FactorFit(factor, None), apply_factor)

    def _fit(
        self,
        grid: Grid,
        apply_factor: _ApplyFactor,
        contribution: _ContributionFn,
        make_cause: Callable[[_FactorFit, _ApplyFactor], Cause],
    ) -> Cause | None:
        """Fits the factor on a grid, and returns a cause that can be refitted on a larger one."""
        evidence = self._evidence
        sample = self._sample if grid is evidence.fit_grid else evidence.sample_at(grid)
        if (fit := _fit_factor(sample, apply_factor, contribution)) is None:
            return None

        def refit(missed: Grid) -> Cause | None:
            rows = missed.rows[evidence.is_in_fit_piece(missed.rows)]
            wider = Grid(np.union1d(grid.rows, rows), np.union1d(grid.columns, missed.columns))
            cause = self._fit(wider, apply_factor, contribution, make_cause)
            return cause if cause and cause.factor != fit.factor else None

        return make_cause(fit, apply_factor)._replace(refit=refit)

    def _range_cause(
        self, kind: FindingKind, part: ProductRange, fit: _FactorFit, apply_factor: _ApplyFactor
    ) -> Cause:
        rank, start, stop = part
        block, span = start // self._width, format_range("index", start, stop)
        is_block = start % self._width == 0 and stop == min(start + self._width, self._k)
        if kind == "k_element":
            description, advice = f"k index {start}", "Check the bounds of the loop over k"
            sizes = self._evidence.values.shape
            for side, indices, size in zip(
                ("x1", "x2"), self._evidence.fit_grid, sizes, strict=True
            ):
                if len(indices) == 1 and size > 1:
                    advice = f"That is a single value of {side}; check how it is loaded"
        elif stop == self._k and not fit.factor and not (is_block and stop - start == self._width):
            description = f"the tail of k ({span})"
            advice = "Check that the number of tiles is rounded up"
            if 2 * start <= stop:
                advice = "Check the bound of the loop over k, and that every tile is added"
        elif is_block:
            description = f"k-block {block} ({span})"
            scaled = fit.factor and self._plan.scale_block
            advice = "Check that block's scale" if scaled else "Check the loop over k-blocks"
        else:
            description = f"a range of k ({span})"
            advice = "Check the bounds of the tiles along k"
        if start == 0 and not fit.factor and kind != "k_element":
            advice += ", and that no later tile overwrites the accumulator"
        if not self._plan.operator.sums_ranks:
            rank = None
        elif rank is None:
            description = f"on every rank, {description}"
        else:
            description = f"rank {rank}, {description}"
        cause = self._make_cause(kind, description, advice, fit, apply_factor)
        return cause._replace(rank=rank, k_block=block, k_range=(start, stop))

    def _make_cause(
        self,
        kind: FindingKind,
        description: str,
        advice: str,
        fit: _FactorFit,
        apply_factor: _ApplyFactor,
    ) -> Cause:
        factor = fit.factor
        shown = float(f"{factor:.9g}")
        verb = f"is multiplied by {shown:.9g}" if factor else "is missing"
        if shown > 1 and shown.is_integer():
            verb = f"is counted {shown:.9g} times"
        if abs(factor - 1) < 2.0**-10:
            advice += ". A factor so near 1 may also come from rounding in one direction"
        is_expected_factor = (
            factor in (0, -1, 1 / self._ranks, self._ranks) or np.frexp(factor)[0] == 0.5
        )
        return Cause(
            kind,
            f"{description} {verb}",
            advice,
            self._evidence.call_data.grader(lambda crop: apply_factor(crop.hypothesis, factor)),
            factor=factor,
            factor_range=fit.range,
            is_fitted=not is_expected_factor,
            is_significant=fit.is_significant,
        )


def _best_first(
    candidates: Iterable[_Candidate], attempt: Callable[[_Candidate], Cause | None]
) -> Iterator[Cause]:
    """Tries the candidates in order, until several in a row give no simple cause."""
    failures = 0
    for candidate in candidates:
        if failures == _PATIENCE:
            return
        cause = attempt(candidate)
        failures = 0 if cause and not cause.is_fitted else failures + 1
        if cause:
            yield cause


def _fit_factor(
    sample: FitSample, apply_factor: _ApplyFactor, contribution_of: _ContributionFn
) -> _FactorFit | None:
    """Returns the simplest factor with which the sample verifies, apart from outliers."""
    contribution = contribution_of(sample)
    (guess,) = sample.estimates(contribution[None])
    (start,) = sample.counts(contribution[None]).tolist()
    remainder = sample.residual - (start - 1) * contribution
    among = sample.usable & ~sample.outliers(remainder)
    if sample.size(remainder) > 0.1:
        return None  # The remaining error is too large to be a rounding.

    @functools.cache
    def misfits(factor: float) -> int:
        return sample.count_misfits(apply_factor(sample.hypothesis, factor), among)

    if not misfits(1 + 2.0**-40):
        return None  # The tolerance that comes with any factor already covers the errors.
    step, ranks = max(3 * guess.error, 2.0**-22 * abs(start), 2.0**-40), sample.hypothesis.ranks
    factor = next((x for x in _round_numbers(start, 2 * step, ranks) if not misfits(x)), None)
    found = _minimize_misfits(misfits, start, step) if factor is None else factor
    if found is None:
        # The fault may come with a rounding of its own.
        is_significant = sample.is_significant(remainder, 1)
        if not is_significant and sample.size(remainder) > sample.size(sample.residual) / 16:
            return None
        return _FactorFit(next(_round_numbers(start, 2 * step, ranks), start), None, is_significant)
    low, high = (_range_end(misfits, found, side * step) for side in (-1, 1))
    if factor is None:
        # The middle of the range is the likeliest to suit the elements outside the sample.
        middle = _round_numbers((low + high) / 2, (high - low) / 8, ranks)
        factor = next((x for x in middle if not misfits(x)), found)
    return _FactorFit(factor, (min(low, factor), max(high, factor)))


def _round_numbers(near: float, within: float, ranks: int) -> Iterator[float]:
    """Yields up to three simple numbers that are at most `within` away from `near`."""
    decimals = (round(near, digits) + 0.0 for digits in range(12))
    power = float(2 ** np.round(np.log2(abs(near))))
    numbers = dict.fromkeys([next(decimals), 1 / ranks, power, *decimals])
    yield from [x for x in numbers if abs(x - near) <= within and x != 1][:3]


def _minimize_misfits(misfits: Callable[[float], int], factor: float, step: float) -> float | None:
    """Searches near `factor` for one with no misfits. Returns None if it finds none."""
    for _ in range(_MAX_SEARCH_STEPS):
        if not (here := misfits(factor)):
            return factor
        counts = {x: misfits(x) for x in (factor - step, factor + step)}
        best = min(counts, key=counts.__getitem__)
        if counts[best] < 0.9 * here:
            factor = best
        elif max(counts.values()) < 1.3 * here:
            return None  # The count is too flat to reach zero between these points.
        else:
            step /= 2
    return None


def _range_end(misfits: Callable[[float], int], factor: float, step: float) -> float:
    """Estimates the furthest factor with no misfits, in the direction of `step`."""
    inside, outside = 0.0, step
    for _ in range(_MAX_SEARCH_STEPS):
        if misfits(factor + outside):
            break
        inside, outside = outside, 4 * outside
    for _ in range(10):
        if outside - inside == 0 or inside / outside > 0.7:
            break
        middle = (inside + outside) / 2
        inside, outside = (inside, middle) if misfits(factor + middle) else (middle, outside)
    return factor + inside


def _likeliest_ranges(sample: FitSample, rank_choices: list[int | None]) -> list[ProductRange]:
    """Returns the range of k that best matches the residual, for each rank (None means all)."""
    (a, b), (height, width) = sample.factors, _RANGE_ELEMENTS
    ranks, _, k = a.shape
    rows = slice(None, None, max(a.shape[1] // height, 1))
    columns = slice(None, None, max(b.shape[2] * len(a[0, rows]) // (height * width), 1))
    roots = np.sqrt(sample.weights)[rows, columns]
    residual = (sample.residual[rows, columns] * roots).ravel()
    products = a[:, rows, None] * b[:, :, columns].swapaxes(1, 2)[:, None]
    running = np.zeros((ranks, roots.size, k + 1))
    np.cumsum(products.reshape(ranks, -1, k), axis=2, out=running[:, :, 1:])
    running *= (sample.scales[:, rows, columns] * roots).reshape(ranks, -1, 1)
    stride = _STRIDE * -(-k // (_STRIDE * _MAX_CUTS))
    cuts = np.append(np.arange(0, k, stride), k)
    found = []
    for rank in rank_choices:
        own = running.sum(axis=0) if rank is None else running[rank]
        # Both ends are found among the cuts, and then in turn among all indices.
        gain, ends = _best_range(own, residual, cuts, cuts)
        for _ in range(_REFINEMENTS):
            gain, ends = _best_range(own, residual, np.array(ends), np.arange(k + 1))
        if 1 < ends[1] - ends[0] < k:
            found.append((gain, ProductRange(rank, *ends)))
    return [part for _, part in sorted(found, key=lambda pair: -pair[0])]


def _best_range(
    running: np.ndarray, residual: np.ndarray, some: np.ndarray, others: np.ndarray
) -> tuple[float, tuple[int, int]]:
    """Finds the range, with one end in each set, that reduces the squared residual most.

    Returns that reduction, and the range.
    """
    a, b = running[:, some], running[:, others]
    squares = (a**2).sum(axis=0)[:, None] + (b**2).sum(axis=0)
    norms = squares - 2 * a.T @ b
    projection = (residual @ a)[:, None] - residual @ b
    gains = np.where(norms > 1e-9 * squares, projection**2 / norms, 0)
    first, second = np.unravel_index(gains.argmax(), gains.shape)
    start, stop = sorted((int(some[first]), int(others[second])))
    return float(gains.max()), (start, stop)


def _range_contribution(part: ProductRange, sample: FitSample) -> np.ndarray:
    (a, b), ranks, k = sample.factors, part.ranks, slice(part.start, part.stop)
    return (a[ranks, :, k] @ b[ranks, k] * sample.scales[ranks]).sum(axis=0)


def _scale_range(
    part: ProductRange, with_terms: bool, hypothesis: FaultHypothesis, factor: float
) -> FaultHypothesis:
    """Multiplies the products in `part`, and with `with_terms` also the bias and the residual."""
    for name in ("bias", "residual"):
        term = getattr(hypothesis.inputs, name)
        if with_terms and term is not None:
            term = term.copy()
            term[part.ranks] = factor * term[part.ranks].astype(np.float64)
            hypothesis = hypothesis.replace(inputs=hypothesis.inputs._replace(**{name: term}))
    return hypothesis.replace(part=part, factor=factor)


def _scale_after_sum(hypothesis: FaultHypothesis, factor: float) -> FaultHypothesis:
    dtype = hypothesis.plan.output_dtype
    # A second reduction adds R equal values, and may round after each.
    tolerance = (factor - 1) * 2.0 ** -precision(dtype) if factor == hypothesis.ranks else 2.0**-22
    return hypothesis.replace(epilogue=Epilogue(dtype, factor, tolerance=tolerance))


def _whole_numbers(counts: np.ndarray) -> np.ndarray | None:
    """Returns the counts rounded, or None if one is not close to a whole number."""
    rounded = np.rint(counts) + 0.0  # The addition turns -0 into 0.
    return rounded if np.abs(counts - rounded).max() < 0.3 else None


def _describe_counts(noun: str, counts: np.ndarray) -> str:
    clauses = []
    for count in sorted(set(counts.tolist()) - {1}):
        chosen = np.flatnonzero(counts == count)
        if len(chosen) == 1:
            verb = f"is counted {count:g} times" if count else "is missing"
        else:
            verb = f"are counted {count:g} times" if count else "are missing"
        clauses.append(f"{format_indices(noun, chosen)} {verb}")
    return format_list(clauses)


def _is_own_only(table: np.ndarray, holders: list[int]) -> bool:
    """Whether each of these ranks has only its own partial in its result."""
    return np.array_equal(table, np.eye(table.shape[1])[holders])


def _describe_rank_counts(table: np.ndarray, holders: list[int] | None) -> str:
    """Describes the (holders, ranks) counts. `holders` is None if there is only one result."""
    if holders is not None and _is_own_only(table, holders):
        return "there is no reduction: a rank's result is only its own partial"
    if holders is None or (table == table[0]).all():
        counts = table[0]
        if np.array_equal(np.sort(counts), np.eye(len(counts))[-1]):
            return f"there is no reduction: the result is only rank {counts.argmax()}'s partial"
        return _describe_counts("rank", counts)
    relative = np.array([np.roll(row, -holder) for row, holder in zip(table, holders, strict=True)])
    if (relative == relative[0]).all():
        clauses = []
        for count in sorted(set(relative[0].tolist()) - {1}):
            steps = np.flatnonzero(relative[0] == count).tolist()
            peers = format_list([_describe_peer(step, table.shape[1]) for step in steps])
            clauses.append(
                f"adds {count:g} copies of rank {peers}" if count else f"lacks rank {peers}"
            )
        return f"the sum on each rank d {format_list(clauses)}"
    each = [
        f"on rank {d}, {_describe_counts('rank', row)}"
        for d, row in zip(holders, table, strict=True)
    ]
    if len(each) > 4:
        each = [*each[:4], "and so on"]
    return "the sums differ: " + "; ".join(each)


def _describe_peer(step: int, ranks: int) -> str:
    """Names the rank that is `step` places after rank d in the ring."""
    if step == 0:
        return "d"
    return f"d + {step}" if 2 * step <= ranks else f"d - {ranks - step}"


def _class_contributions(sample: FitSample, classes: np.ndarray, rank: int | None) -> np.ndarray:
    """Returns what each class of k indices contributes to the sample."""
    ranks = slice(None) if rank is None else slice(rank, rank + 1)
    a, b, gains = sample.factors[0][ranks], sample.factors[1][ranks], sample.scales[ranks]
    members = (np.flatnonzero(classes == number) for number in range(classes.max() + 1))
    return np.stack([(a[:, :, k] @ b[:, k] * gains).sum(axis=0) for k in members])


def _apply_k_counts(counts: np.ndarray, rank: int | None, crop: Crop) -> FaultHypothesis:
    values = argument_values(crop.hypothesis, "x1").copy()
    values[slice(None) if rank is None else rank] *= counts
    return with_argument_values(crop.hypothesis, "x1", values)


def _k_cause(evidence: Evidence, counts: np.ndarray, rank: int | None) -> Cause:
    description = _describe_counts("k index", counts)
    if evidence.call_data.plan.operator.sums_ranks:
        if rank is None:
            description = f"on every rank, {description}"
        else:
            description = f"on rank {rank}, {description}"
    advice = "Check the step and the bounds of the loop over k"
    if counts.min() == 0 and counts.max() > 1:
        advice += ", and that no tile is used again in place of the next"
    affected = np.flatnonzero(counts != 1)
    is_single = all(stop == start + 1 for start, stop in consecutive_runs(affected))
    grade_fn = evidence.call_data.grader(functools.partial(_apply_k_counts, counts, rank))
    kind: FindingKind = "k_element" if is_single else "k_block_factor"
    return Cause(kind, description, advice, grade_fn, rank, k_range=index_range(affected))
