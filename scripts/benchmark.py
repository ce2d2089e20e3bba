"""Measures ascendjax's speed relative to a plain matmul and to other libraries.

Each suite runs in its own process, once with a warm allocator and once with glibc's default.
Libraries that are not installed are skipped; `pip install ".[benchmark]"` installs them.
"""

import argparse
import importlib
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path

SUITES = sorted(
    path.stem
    for path in Path(__file__).with_name("benchmarks").glob("*.py")
    if "def suite(" in path.read_text(encoding="utf-8")
)
# By default, glibc maps new memory for every large temporary array, so each call has page faults.
# These settings make it reuse memory. We call that the warm allocator.
WARM = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8589934592:glibc.malloc.arena_max=1"
# The measurements of each suite that --quick runs, with the default allocator.
QUICK = {
    "matmul": ["operator, int8", "operator, MXFP8"],
    "vector": ["ands, masked and strided"],
    "layer_operators": ["grouped_matmul, int8, 32 experts"],
    "few_rows": ["m = 1, stored (k, n), mxfp8"],
    "first_call": ["layers, mxfp8"],
}
QUICK_ROUNDS = 3
ROW = "{:<52} {:>10}  {:<30} {:>7} {:>7} {}"


def run_suite(name: str, allocator: str, only: list[str], rounds: int | None) -> None:
    """Runs one suite in this process, which must have been started with this allocator."""
    import ascendjax as aj

    module = importlib.import_module(f"benchmarks.{name}")
    if allocator not in getattr(module, "ALLOCATORS", ("warm", "default")):
        return
    aj.use_virtual_devices(4)
    import jax
    from benchmarks import harness

    print(f"\n{name}: {allocator} allocator, JAX {jax.__version__}, {jax.default_backend()}")
    print(ROW.format("work", "ours", "over", "ratio", "goal", ""))
    for item in module.suite():
        if only and not any(text in item.work for text in only):
            continue
        if isinstance(item, harness.Footprint):
            seconds, gigabytes = harness.footprint(item)
            print_row(item.work, seconds, "peak memory, GB", gigabytes, item.at_most)
            continue
        if isinstance(item, harness.Ratio):
            print_row(item.work, None, item.over, item.compute(), item.at_most)
            continue
        times = harness.measure(item, rounds)
        for goal in item.goals:
            if found := harness.ratio(times, goal):
                limit = goal.at_most if allocator == "warm" else goal.default
                print_row(item.work, statistics.median(times[harness.OURS]), *found, limit)


def start_suite(name: str, allocator: str, only: list[str], rounds: int | None) -> None:
    """Runs a suite in a new process, since glibc reads its settings only at the start."""
    command = [sys.executable, __file__, name, "--child", "--allocator", allocator]
    command += [f"--only={text}" for text in only]
    if rounds:
        command.append(f"--rounds={rounds}")
    tunables = WARM if allocator == "warm" else ""
    if subprocess.run(command, env=os.environ | {"GLIBC_TUNABLES": tunables}).returncode:
        sys.exit(f"The {name} suite failed.")


def print_row(
    work: str, seconds: float | None, over: str, ratio: float, limit: float | None
) -> None:
    """Prints one ratio, and marks it if it misses its goal."""
    goal = "" if limit is None else f"{limit:.3g}"
    verdict = "MISSED" if limit is not None and ratio > limit else ""
    print(
        ROW.format(
            work,
            "" if seconds is None else f"{seconds * 1e3:.5g} ms",
            over,
            f"{ratio:.3g}",
            goal,
            verdict,
        ),
        flush=True,
    )


def main() -> None:
    """Runs the chosen suites."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--allocator", choices=["warm", "default"], help="by default both")
    parser.add_argument(
        "--only", action="append", default=[], help="only the work whose name contains this text"
    )
    parser.add_argument("--quick", action="store_true", help="the main figures, in two minutes")
    parser.add_argument("--rounds", type=int, help="how often to time each measurement")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if args.child:
        run_suite(args.suites[0], args.allocator, args.only, args.rounds)
        return
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        flush=True,
    )
    if args.quick:
        for name in [name for name in QUICK if name in (args.suites or QUICK)]:
            start_suite(name, args.allocator or "default", QUICK[name], args.rounds or QUICK_ROUNDS)
        return
    for name in args.suites or SUITES:
        for allocator in [args.allocator] if args.allocator else ["warm", "default"]:
            start_suite(name, allocator, args.only, args.rounds)


if __name__ == "__main__":
    main()
