"""Causes in which some of the products count the wrong number of times."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.diagnosis.evidence import (
    EXACT,
    FITTED,
    Cause,
    Evidence,
    explains,
    span,
)
from ascendjax._src.verification.diagnosis.fit import Family, Fit, fit_factor
from ascendjax._src.verification.diagnosis.sample import Estimate, Sample
from ascendjax._src.verification.floats import finite_part, precision
from ascendjax._src.verification.hypothesis import Hypothesis, Part
from ascendjax._src.verification.rank_sums import Epilogue
from ascendjax._src.verification.report import Finding, FindingKind

_PLAIN_BLOCK = 128
_TILE_WIDTHS = (16, 32, 64, 128, 256, 512)
# Candidates are tried best first, until this many in a row explain nothing.
_PATIENCE = 2
_Candidate = TypeVar("_Candidate")


class FactorSearch:
    """Ranks the parts of the sum by how well they match the residual, and tries the best.

    `where` words the window of the output to which the evidence is confined, if it is.
    """

    def __init__(self, evidence: Evidence, where: str = "") -> None:
        self._evidence, self._hypothesis, self._where = evidence, evidence.hypothesis, where
        self._sample = Sample(
            evidence.hypothesis, evidence.output.take(evidence.rows, evidence.columns)
        )
        self._k, ranks = evidence.hypothesis.plan.k, evidence.hypothesis.ranks
        self._width = (
            self._hypothesis.plan.k_block if self._hypothesis.scales_in_sum else _PLAIN_BLOCK
        )
        self._sums_ranks = self._hypothesis.plan.operator.sums_ranks
        # Whose products a part may be: each rank's alone, and then those of all ranks.
        self._owners: list[int | None] = [*range(ranks), None] if ranks > 1 else [0]
        self._a, self._b = finite_part(self._sample.a.values), finite_part(self._sample.b.values)

    def causes(self) -> Iterator[Cause]:
        if cause := self._whole(None):
            yield cause
        if self._hypothesis.ranks > 1:
            gains = [
                max(x.gain for _, x in self._variants(r)) for r in range(self._hypothesis.ranks)
            ]
            yield from self._best_first(np.argsort(gains)[::-1].tolist(), self._whole)
        starts = range(0, self._k, self._width) if self._k > self._width else ()
        blocks = [(start, min(start + self._width, self._k)) for start in starts]
        tails = {(self._k - self._k % width, self._k) for width in _TILE_WIDTHS if width < self._k}
        tails = {(start, stop) for start, stop in tails - {*blocks} if stop - start > 1}
        yield from self._best_first(self._ranked(blocks), self._block)
        yield from self._best_first(self._ranked(sorted(tails)), self._tail)
        for elements in self._ranked_elements():
            yield from self._best_first(elements, self._element)

    def _best_first(
        self, candidates: Iterable[_Candidate], attempt: Callable[[_Candidate], Cause | None]
    ) -> Iterator[Cause]:
        misses = 0
        for candidate in candidates:
            if misses == _PATIENCE or self._evidence.budget.exceeded:
                return
            cause = attempt(candidate)
            misses = 0 if cause else misses + 1
            if cause:
                yield cause

    def _ranked(self, ranges: list[tuple[int, int]]) -> list[tuple[Part, Estimate]]:
        found = []
        for start, stop in ranges:
            shapes = self._a[:, :, start:stop] @ self._b[:, start:stop] * self._sample.gains
            estimates = self._sample.estimates(np.concatenate([shapes, shapes.sum(axis=0)[None]]))
            found += [
                (Part(r, start, stop), x) for r, x in zip(self._owners, estimates, strict=False)
            ]
        return sorted(found, key=lambda pair: -pair[1].gain)

    def _ranked_elements(self) -> Iterator[Iterator[tuple[Part, float]]]:
        """The k indices of single ranks, then of all, by how well dropping or doubling one fits."""
        sample, a, b = self._sample, self._a, self._b.swapaxes(1, 2)
        along = ((sample.weights * sample.residual * sample.gains) @ b * a).sum(axis=1)
        norm = ((sample.weights * sample.gains**2) @ b**2 * a**2).sum(axis=1)

        def ranked(along: np.ndarray, norm: np.ndarray, own: bool) -> Iterator[tuple[Part, float]]:
            for index in np.argsort(norm - 2 * np.abs(along), axis=None, kind="stable"):
                rank, k = divmod(int(index), self._k)
                yield Part(rank if own else None, k, k + 1), 2.0 if along.flat[index] > 0 else 0.0

        yield ranked(along, norm, own=True)
        if self._hypothesis.ranks > 1:
            yield ranked(along.sum(axis=0), norm.sum(axis=0), own=False)

    def _variants(self, rank: int | None) -> list[tuple[Family, Estimate]]:
        """The ways to scale a whole partial: with its bias, without, or after the sum."""
        hypothesis, sample, part = self._hypothesis, self._sample, Part(rank, 0, self._k)
        partial = sample.partials[part.ranks].sum(axis=0)
        variants: list[tuple[Family, np.ndarray]] = [
            (functools.partial(_scaled, hypothesis, part, True), partial)
        ]
        if Step.BIAS in hypothesis.plan.steps:
            products = (sample.sums.center * sample.gains)[part.ranks].sum(axis=0)
            variants.append((functools.partial(_scaled, hypothesis, part, False), products))
        if rank is None:
            variants.append((functools.partial(_scaled_afterwards, hypothesis), partial))
        return [(family, sample.estimates(shape[None])[0]) for family, shape in variants]

    def _whole(self, rank: int | None) -> Cause | None:
        fits = (fit_factor(self._evidence, self._sample, *x) for x in self._variants(rank))
        if (fit := next(filter(None, fits), None)) is None:
            return None
        if rank is not None:
            advice = {
                0.0: "Check that its partial reaches the sum",
                2.0: "Check that its partial is added once, and its scales",
            }.get(fit.factor, "Check that rank's scales")
            return self._cause("rank_factor", f"rank {rank}", advice, fit, rank=rank)
        advice = "Check the scales that all ranks share" if self._sums_ranks else "Check the scales"
        if (ranks := self._hypothesis.ranks) > 1:
            advice = {
                1 / ranks: "Check for a mean in place of the sum",
                float(ranks): "Check for a second reduction",
            }.get(fit.factor, advice)
        return self._cause("uniform_factor", "the whole sum", advice, fit)

    def _block(self, candidate: tuple[Part, Estimate]) -> Cause | None:
        part, guess = candidate
        family = functools.partial(_scaled, self._hypothesis, part, False)
        fit = fit_factor(self._evidence, self._sample, family, guess)
        return fit and self._along_k("k_block_factor", part, fit)

    def _tail(self, candidate: tuple[Part, Estimate]) -> Cause | None:
        return self._fixed("k_block_factor", candidate[0], 0.0)

    def _element(self, candidate: tuple[Part, float]) -> Cause | None:
        part = candidate[0]
        is_a_block = self._k > self._width and part.start % self._width == 0 == self._k - part.stop
        return None if is_a_block else self._fixed("k_element", *candidate)

    def _fixed(self, kind: FindingKind, part: Part, factor: float) -> Cause | None:
        hypothesis = _scaled(self._hypothesis, part, False, factor)
        if self._sample.misfits(hypothesis) or not self._evidence.explained_by(hypothesis):
            return None
        return self._along_k(kind, part, Fit(factor, None))

    def _along_k(self, kind: FindingKind, part: Part, fit: Fit) -> Cause:
        rank, start, stop = part
        block, columns = start // self._width, span("column", start, stop)
        if kind == "k_element":
            what, advice = f"k index {start}", "Check the bounds of the loop over k"
        elif stop == self._k and not fit.factor and (stop - start != self._width):
            what, advice = f"the tail of k ({columns})", "Check that the count of tiles rounds up"
        else:
            what = f"k-block {block} ({columns})"
            scaled = fit.factor and self._hypothesis.scales_in_sum
            advice = "Check that block's scale" if scaled else "Check the loop over k-blocks"
        if not self._sums_ranks:
            rank = None
        else:
            what = f"{'on every rank' if rank is None else f'rank {rank}'}, {what}"
        return self._cause(kind, what, advice, fit, rank=rank, k_block=block, k_range=(start, stop))

    def _cause(
        self, kind: FindingKind, what: str, advice: str, fit: Fit, **fields: object
    ) -> Cause:
        factor, ranks = fit.factor, self._hypothesis.ranks
        verb = f"counts {float(f'{factor:.9g}')} times" if factor else "is missing"
        if abs(factor - 1) < 2.0**-10:
            advice += "; so near 1, it may also be rounding that leans one way"
        message = explains(f"{what} {verb}{self._where}", advice)
        finding = Finding(kind, message, factor=factor, factor_range=fit.range)
        plain = factor in (0, -1, 1 / ranks, ranks) or np.frexp(factor)[0] == 0.5
        return Cause(EXACT if plain else FITTED, dataclasses.replace(finding, **fields))  # type: ignore[arg-type]


def _scaled(hypothesis: Hypothesis, part: Part, with_bias: bool, factor: float) -> Hypothesis:
    if with_bias and hypothesis.inputs.bias is not None:
        bias = hypothesis.inputs.bias.copy()
        bias[part.ranks] = factor * bias[part.ranks].astype(np.float64)
        hypothesis = hypothesis.with_bias(bias)
    return hypothesis._replace(part=part, factor=factor)


def _scaled_afterwards(hypothesis: Hypothesis, factor: float) -> Hypothesis:
    dtype = hypothesis.plan.output_dtype
    # A second reduction adds R equal values, and may round after each.
    tolerance = (factor - 1) * 2.0 ** -precision(dtype) if factor == hypothesis.ranks else 2.0**-22
    return hypothesis._replace(epilogue=Epilogue(dtype, factor, tolerance=tolerance))
