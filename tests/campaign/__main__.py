"""Scores `verify`, and the vendor's standards, on a simulated device's right and wrong outputs.

    python -m tests.campaign --seed 2026 --log campaign.jsonl

Each case depends only on the seed, its group and its number. With --log, finished cases are kept
and skipped next time, so a run can be cut into pieces with --seconds.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

from tests.campaign.scores import COUNTS, run_case, shortfalls, tables


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tests.campaign", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--seed", type=int, default=2026)
    for group, count in COUNTS.items():
        parser.add_argument(f"--{group}", type=int, default=count, help="cases of this group")
    parser.add_argument("--longest-k", type=int, default=4096)
    parser.add_argument("--log", type=Path, help="keeps one line of JSON for each finished case")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    options = parser.parse_args()
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    done = {tuple(record["case"]): record for record in map(json.loads, logged)}
    cases = [
        (options.seed, group, number, options.longest_k)
        for group in COUNTS
        for number in range(getattr(options, group))
    ]
    deadline = time.monotonic() + options.seconds
    for position, case in enumerate(cases):
        if case in done:
            continue
        if time.monotonic() > deadline:
            print(f"Stopped at case {position} of {len(cases)}; run again with the same --log.")
            return 3
        done[case] = run_case(*case)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps(done[case]), file=log)
    records = [done[case] for case in cases]
    print(tables(records))
    for goal in shortfalls(records):
        print(f"Missed: {goal}.", file=sys.stderr)
    return 1 if shortfalls(records) else 0


if __name__ == "__main__":
    sys.exit(main())
