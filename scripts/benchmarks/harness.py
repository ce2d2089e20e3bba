"""Times several implementations in turn.

Absolute times vary between runs, so only ratios within one run are reported.
"""

import dataclasses
import importlib.util
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

OURS = "ascendjax"


@dataclasses.dataclass(frozen=True)
class Goal:
    """A limit on ascendjax's time divided by another implementation's time.

    Attributes:
        rivals: the names of the other implementations. The fastest one is used.
        at_most: the limit with the warm allocator.
        default: the limit with glibc's default allocator.
    """

    rivals: tuple[str, ...]
    at_most: float | None = None
    default: float | None = None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Several implementations of the same work, to be timed against each other.

    Attributes:
        work: a description of what is timed.
        contenders: functions that each do the work once and return the result. The key of
            ascendjax's is OURS.
        goals: the ratios to report. A goal is skipped if none of its rivals is installed.
        tolerances: for each rival that computes the same result, the largest allowed relative L2
            distance from ascendjax's result. 0 requires equality.
        rounds: how often each contender is timed.
    """

    work: str
    contenders: Mapping[str, Callable[[], Any]]
    goals: Sequence[Goal]
    tolerances: Mapping[str, float] = dataclasses.field(default_factory=dict)
    rounds: int = 11


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Measures the peak memory of a new process that runs `code`. `at_most` is in gigabytes."""

    work: str
    code: str
    at_most: float | None = None


@dataclasses.dataclass(frozen=True)
class Ratio:
    """A ratio that needs no timing."""

    work: str
    over: str
    compute: Callable[[], float]
    at_most: float | None = None


def footprint(item: Footprint) -> tuple[float, float]:
    """Returns the run time in seconds and the peak resident memory in gigabytes. Linux only."""
    # Unlike getrusage, this figure does not inherit the parent's peak.
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", item.code + report], cwd=Path(__file__).parents[1]
    )
    return time.perf_counter() - start, int(output.split()[-1]) * 1024 / 1e9


def optional(module: str) -> Any:
    """Imports a module, or returns None if it is not installed."""
    installed = importlib.util.find_spec(module.partition(".")[0])
    return importlib.import_module(module) if installed else None


def measure(comparison: Comparison, rounds: int | None = None) -> dict[str, list[float]]:
    """Warms up, checks that results agree, and returns each contender's seconds per round."""
    first = _warm_up(comparison)
    # Only the fastest rival of a goal is reported, so skip those that are ten times slower.
    best = {
        goal: min(first.get(name, math.inf) for name in goal.rivals) for goal in comparison.goals
    }
    too_slow = {name for name in first if any(name in goal.rivals for goal in best)} - {
        name for goal in best for name in goal.rivals if first.get(name, 0) < 10 * best[goal]
    }
    names = [name for name in first if name not in too_slow]
    seconds: dict[str, list[float]] = {name: [] for name in names}
    shuffler = np.random.default_rng(0)
    for _ in range(rounds or comparison.rounds):
        for index in shuffler.permutation(len(names)):
            start = time.perf_counter()
            jax.block_until_ready(comparison.contenders[names[index]]())
            seconds[names[index]].append(time.perf_counter() - start)
    return seconds


def ratio(seconds: Mapping[str, list[float]], goal: Goal) -> tuple[str, float] | None:
    """Returns the goal's fastest rival, and the median ratio of ascendjax's time to its time."""
    present = [name for name in goal.rivals if name in seconds]
    if not present:
        return None
    rival = min(present, key=lambda name: statistics.median(seconds[name]))
    return rival, float(np.median(np.divide(seconds[OURS], seconds[rival])))


def _warm_up(comparison: Comparison) -> dict[str, float]:
    """Runs and checks each contender, and returns the seconds of that first run."""
    seconds, ours = {}, None
    for name in sorted(comparison.contenders, key=lambda name: name != OURS):
        start = time.perf_counter()
        result = jax.block_until_ready(comparison.contenders[name]())
        seconds[name] = time.perf_counter() - start
        if name == OURS:
            ours = result
        elif name in comparison.tolerances:
            _check_agreement(
                f"{comparison.work}: {name}", result, ours, comparison.tolerances[name]
            )
    return seconds


def _check_agreement(label: str, theirs: Any, ours: Any, tolerance: float) -> None:
    for a, b in zip(jax.tree.leaves(theirs), jax.tree.leaves(ours), strict=True):
        a, b = (np.asarray(x).astype(np.float64).ravel() for x in (a, b))
        if a.shape != b.shape or not np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b):
            raise SystemExit(f"{label} disagrees with {OURS}")
