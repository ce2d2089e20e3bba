"""An output that does not verify, and the test that a supposed cause must pass."""

from typing import NamedTuple

import numpy as np

from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.judge import Output, first_misfits
from ascendjax._src.verification.report import Finding

_SAMPLE = 32, 128
# Checks of the whole output get this many multiply-adds, within the limits on their number.
_WORK, _FEWEST_CHECKS, _MOST_CHECKS = 2**40, 4, 256

# How findings that tie are ordered: the fewer free numbers an explanation has, the better.
PLAIN_TO_SEE, EXACT, FEW_ELEMENTS, FITTED = range(4)


class Cause(NamedTuple):
    """A finding, and its priority among those that tie."""

    priority: int
    finding: Finding


class Budget:
    """Limits the checks of the whole output, which uniform inputs could call for without end."""

    def __init__(self, work: int) -> None:
        self._left = min(max(_WORK // max(work, 1), _FEWEST_CHECKS), _MOST_CHECKS)
        self.exceeded = False

    def spend(self) -> bool:
        self._left -= 1
        self.exceeded = self._left < 0
        return not self.exceeded


class Evidence:
    """An output, its status under the user's hypothesis, and a sample that shows the fault.

    Attributes:
        rows, columns: the sample's positions in the output. Half are where most is wrong, and
            half are spread evenly.
    """

    def __init__(
        self,
        hypothesis: Hypothesis,
        output: Output,
        status: np.ndarray,
        budget: Budget | None = None,
    ) -> None:
        self.hypothesis, self.output, self.status = hypothesis, output, status
        self.budget = budget or Budget(hypothesis.ranks * hypothesis.plan.k * status.size)
        self.wrong_in_row = np.count_nonzero(status, axis=1)
        self.wrong_in_column = np.count_nonzero(status, axis=0)
        self.rows = _choose(self.wrong_in_row, _SAMPLE[0])
        self.columns = _choose(np.count_nonzero(status[self.rows], axis=0), _SAMPLE[1])
        row = int(self.wrong_in_row.argmax())
        self._glimpse = np.array([row]), np.flatnonzero(status[row])[:8]

    def within(self, rows: slice, columns: slice) -> "Evidence":
        """The evidence in a window that holds every wrong element."""
        output, status = self.output.take(rows, columns), self.status[rows, columns]
        return Evidence(self.hypothesis, output, status, self.budget)

    def explained_by(self, hypothesis: Hypothesis, output: Output | None = None) -> bool:
        """Whether every element passes under `hypothesis`. Most are refuted by a few."""
        output = self.output if output is None else output
        for lines in (self._glimpse, (self.rows, self.columns)):
            if first_misfits(hypothesis, output.take(*lines)).size:
                return False
        return self.budget.spend() and not first_misfits(hypothesis, output).size


def _choose(wrong: np.ndarray, count: int) -> np.ndarray:
    if len(wrong) <= count:
        return np.arange(len(wrong))
    worst = np.argsort(-wrong, kind="stable")[: count // 2]
    return np.union1d(worst, np.linspace(0, len(wrong) - 1, count // 2).astype(int))


def span(noun: str, start: int, stop: int) -> str:
    """ "row 3" or "rows 3 to 7"."""
    return f"{noun} {start}" if stop == start + 1 else f"{noun}s {start} to {stop - 1}"


def explains(cause: str, advice: str) -> str:
    """The message of a finding."""
    return f"{cause}; with that, all elements verify. {advice}."
