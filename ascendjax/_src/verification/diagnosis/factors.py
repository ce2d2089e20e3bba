"""Does one part of the sum count the wrong number of times: all of it, a rank, or some of k?"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid
from ascendjax._src.verification.diagnosis.fit import Fit, Scaling, Shape, fit_factor
from ascendjax._src.verification.diagnosis.k_ranges import likeliest_ranges
from ascendjax._src.verification.diagnosis.sample import Sample
from ascendjax._src.verification.diagnosis.words import span
from ascendjax._src.verification.hypothesis import Hypothesis, Part
from ascendjax._src.verification.intervals import Epilogue, finite_part, precision
from ascendjax._src.verification.report import FindingKind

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
            for side, lines in zip(("x1", "x2"), self._evidence.focus, strict=True):
                if len(lines) == 1 < self._evidence.values.shape[side == "x2"]:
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
