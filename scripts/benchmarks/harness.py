"""Interleaved timing. Times drift between runs, so only ratios within one run are reported."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

OURS = "ascendjax"


@dataclasses.dataclass(frozen=True)
class Goal:
    """Our time over a rival's should be at most `at_most` with a warm allocator.

    With several rivals the fastest counts. `default` is the limit with glibc's own allocator.
    """

    rivals: tuple[str, ...]
    at_most: float | None = None
    default: float | None = None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Contenders for one piece of work, ours under the key OURS.

    Attributes:
        work: what is timed.
        contenders: each does the work once and returns its result.
        goals: the ratios to report. A goal none of whose rivals is present is left out.
        tolerances: for each rival that computes the same thing, the relative L2 distance from our
            result that it may have; 0 demands equality.
        rounds: how often each contender is timed.
    """

    work: str
    contenders: Mapping[str, Callable[[], Any]]
    goals: Sequence[Goal]
    tolerances: Mapping[str, float] = dataclasses.field(default_factory=dict)
    rounds: int = 11


def measure(comparison: Comparison) -> dict[str, list[float]]:
    """Warms up, checks that results agree, and returns each contender's seconds per round."""
    ours = jax.block_until_ready(comparison.contenders[OURS]())
    for name, run in comparison.contenders.items():
        result = jax.block_until_ready(run())
        if name in comparison.tolerances:
            _check_agreement(
                f"{comparison.work}: {name}", result, ours, comparison.tolerances[name]
            )
    del ours, result
    names = list(comparison.contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    shuffler = np.random.default_rng(0)
    for _ in range(comparison.rounds):
        for index in shuffler.permutation(len(names)):
            start = time.perf_counter()
            jax.block_until_ready(comparison.contenders[names[index]]())
            seconds[names[index]].append(time.perf_counter() - start)
    return seconds


def ratio(seconds: Mapping[str, list[float]], goal: Goal) -> tuple[str, float] | None:
    """The goal's fastest rival, and the median over rounds of our time over its time."""
    present = [name for name in goal.rivals if name in seconds]
    if not present:
        return None
    rival = min(present, key=lambda name: statistics.median(seconds[name]))
    return rival, float(np.median(np.divide(seconds[OURS], seconds[rival])))


def _check_agreement(label: str, theirs: Any, ours: Any, tolerance: float) -> None:
    for a, b in zip(jax.tree.leaves(theirs), jax.tree.leaves(ours), strict=True):
        a, b = (np.asarray(x).astype(np.float64).ravel() for x in (a, b))
        if a.shape != b.shape or not np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b):
            raise SystemExit(f"{label} disagrees with {OURS}")
