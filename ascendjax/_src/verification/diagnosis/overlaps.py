"""Two faults in the same elements, where one shows however much else is wrong.

That is a term that counts a whole number of times, or rows that have changed places. Once it is
supposed, the other fault is sought as if it were alone.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.diagnosis.evidence import Evidence, spread
from ascendjax._src.verification.diagnosis.moved_lines import row_cause
from ascendjax._src.verification.diagnosis.probe import partials_of
from ascendjax._src.verification.diagnosis.scene import Scene
from ascendjax._src.verification.diagnosis.words import span
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.report import Finding

_WIDTHS = (16, 32, 64, 128, 256)
_FEATURES, _ROWS_AT_ONCE = 128, 512
# The cosine above which a row is taken for a spoiled copy of another.
_ALIKE = 0.5
_LARGEST_ERROR = 0.12


class Term(NamedTuple):
    """A part of the sum.

    Attributes:
        finding: names it, with no message but the noun.
        arrays: those that it is linear in.
    """

    finding: Finding
    arrays: tuple[str, ...]

    def counted(self, count: float, scene: Scene) -> Scene:
        """The scene in which this term counts so many times."""
        rank, k_range = self.finding.rank, self.finding.k_range
        counts = np.ones((scene.hypothesis.ranks, 1, scene.plan.k if k_range else 1), np.float32)
        counts[slice(None) if rank is None else rank, :, slice(*k_range or [None])] = count
        return scene.with_counts(dict.fromkeys(self.arrays, counts))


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


def first_faults(evidence: Evidence) -> Iterator[tuple[Finding, Evidence]]:
    """Each likely first fault, and the evidence once it is supposed. Each costs a verdict."""
    if (sources := _row_sources(evidence)) is not None:
        moved = np.flatnonzero(sources != evidence.whole.rows)
        cause = row_cause(evidence.scene, evidence.top + moved, evidence.top + sources[moved])
        in_place = evidence.values[np.argsort(sources)]
        yield Finding(cause.kind, cause.what), _judged(evidence, evidence.scene, in_place)
    # A term's count is the same all over the output, so it leaves few elements right.
    is_everywhere = np.count_nonzero(evidence.wrong) > evidence.wrong.size / 2
    for finding, term, count in _miscounted(evidence) if is_everywhere else ():
        yield finding, _judged(evidence, term.counted(count, evidence.scene), evidence.values)


def _row_sources(evidence: Evidence) -> np.ndarray | None:
    """For each row, the right row that it is most like, if that is another order of the rows."""
    columns = spread(evidence.whole.columns, _FEATURES)
    held, right = (finite_part(x[:, columns]) for x in (evidence.floats, evidence.golden))
    held, right = (finite_part(x / np.linalg.norm(x, axis=1, keepdims=True)) for x in (held, right))
    if evidence.scene.piece_numbers.min() < 0 or np.mean((held * right).sum(axis=1) > _ALIKE) > 0.9:
        return None
    size = len(held) if evidence.scene.plan.operator.scatters else evidence.scene.plan.output_rows
    sources = []
    for top in range(0, len(held), size):  # Rows move only within one rank's result.
        for some in np.array_split(held[top : top + size], -(-size // _ROWS_AT_ONCE)):
            likeness = some @ right[top : top + size].T
            if likeness.max(axis=1).min() < _ALIKE:
                return None
            sources += (top + likeness.argmax(axis=1)).tolist()
    is_an_order = sorted(sources) == list(range(len(held))) != sources
    return np.array(sources) if is_an_order else None


def _miscounted(evidence: Evidence) -> list[tuple[Finding, Term, float]]:
    """The terms with a wrong whole count, and that count. The one that explains most is first."""
    sample, found = evidence.sample, []
    total, residual = sample.partials.sum(axis=0), sample.residual * sample.usable
    right, held = (finite_part(x) * sample.usable for x in (total, sample.output.values))
    if (right * held).sum() < _ALIKE / 2 * np.linalg.norm(right) * np.linalg.norm(held):
        return []  # Every term seems to be missing from an output that is like none of them.
    for term in _terms(evidence):
        # The sample's weights go by the wrong values, which would bias a fit that leaves much.
        without = term.counted(0, evidence.scene).crop(sample.crop.rows, sample.crop.columns)
        shape = finite_part(total - partials_of(without.hypothesis).sum(axis=0))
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


def _judged(evidence: Evidence, scene: Scene, values: np.ndarray) -> Evidence:
    found = np.zeros((2, *values.shape), np.float32)
    output = evidence.output(evidence.whole)._replace(values=values)
    scene.survey(output, found, lambda chunk: np.stack([~chunk.passing(), chunk.golden()]))
    status = found[0].astype(np.uint8) * np.uint8(FAIL)
    return Evidence(scene, values, evidence.top, status, found[1], ())
