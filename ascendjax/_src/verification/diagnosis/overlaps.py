"""Two faults in the same elements, where one is a term that counts a whole number of times.

Such a count shows in a fit however much else is wrong. Once it is supposed, the other fault is
sought as if it were alone.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import times
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.probe import partials_of
from ascendjax._src.verification.diagnosis.scene import Crop
from ascendjax._src.verification.diagnosis.words import span
from ascendjax._src.verification.floats import finite_part
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.report import Finding

_WIDTHS = (16, 32, 64, 128, 256)
_LARGEST_ERROR = 0.12


class Term(NamedTuple):
    """A part of the sum.

    Attributes:
        finding: names it, with no message but the noun.
        arrays: those that it is linear in.
    """

    finding: Finding
    arrays: tuple[str, ...]

    def counted(self, count: float, crop: Crop) -> Hypothesis:
        """The crop's hypothesis, with this term counting so many times."""
        hypothesis, rank, k_range = crop.hypothesis, self.finding.rank, self.finding.k_range
        counts = np.ones((hypothesis.ranks, 1, hypothesis.plan.k if k_range else 1), np.float32)
        counts[slice(None) if rank is None else rank, :, slice(*k_range or [None])] = count
        for name in self.arrays:
            hypothesis = times(hypothesis, name, counts)
        return hypothesis


def _terms(evidence: Evidence) -> Iterator[Term]:
    scene, k = evidence.scene, evidence.scene.plan.k
    added = tuple(name for name in ("bias", "residual") if name in scene.arrays)
    for name in added:
        yield Term(Finding("bias", f"the {name}"), (name,))
    for rank in range(scene.hypothesis.ranks) if scene.hypothesis.ranks > 1 else ():
        yield Term(Finding("rank_factor", f"rank {rank}", rank), ("x1", *added))
    ends = [(0, x) for x in _WIDTHS] + [((k - 1) // x * x, k) for x in _WIDTHS]
    for start, stop in dict.fromkeys(x for x in ends if 0 < x[1] - x[0] < k):
        what = f"a range of k ({span('column', start, stop)})"
        yield Term(Finding("k_block_factor", what, k_range=(start, stop)), ("x1",))


def first_faults(evidence: Evidence) -> list[tuple[Finding, Term, float]]:
    """The terms with a wrong whole count, and that count. The one that explains most is first."""
    sample, found = evidence.sample, []
    total, residual = sample.partials.sum(axis=0), sample.residual * sample.usable
    for term in _terms(evidence):
        # The sample's weights go by the wrong values, which would bias a fit that leaves much.
        shape = finite_part(total - partials_of(term.counted(0, sample.crop)).sum(axis=0))
        norm = (shape**2 * sample.usable).sum()
        excess = (shape * residual).sum() / norm
        error = np.sqrt(((residual - excess * shape) ** 2).mean() / norm)
        if error < _LARGEST_ERROR and abs(excess - np.rint(excess)) < 0.3 < abs(excess):
            count = 1.0 + round(excess)
            verb = f"counts {count:g} times" if count else "is missing"
            message = f"{term.finding.message} {verb}"
            finding = dataclasses.replace(term.finding, message=message, factor=count)
            found.append((excess**2 * norm, (finding, term, count)))
    return [fault for _, fault in sorted(found, key=lambda pair: -pair[0])]


def given(evidence: Evidence, term: Term, count: float) -> Evidence:
    """The evidence if that count were the right one. This costs as much as a verdict."""
    scene = evidence.scene.given(functools.partial(term.counted, count))
    found = np.zeros((2, *evidence.values.shape), np.float32)
    output = evidence.output(evidence.whole)
    scene.survey(output, found, lambda chunk: np.stack([~chunk.passing(), chunk.golden()]))
    status = found[0].astype(np.uint8) * np.uint8(FAIL)
    return Evidence(scene, evidence.values, evidence.top, status, found[1], ())
