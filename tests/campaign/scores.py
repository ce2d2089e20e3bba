"""Runs and judges single cases of the campaign, and summarizes their results."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import ascendjax as aj
from ascendjax._src.metrics.standards import StandardName
from tests.campaign.device import unrounded
from tests.campaign.faults import FAULTS, Planted
from tests.campaign.jobs import (
    DATA,
    draw_device,
    draw_job,
    draw_setup,
    keywords,
    order_is_known,
    pick,
)

# "unusual" outputs are correct, but sum the ranks in random trees where the order is unknown.
COUNTS = {"correct": 1000, "unusual": 100, "faulty": 20 * len(FAULTS)}
_STANDARDS: tuple[StandardName, ...] = (
    "mixed_tolerance",
    "mere_mare",
    "dual_benchmark_l1",
    "sample_isclose",
    "msprobe_compare",
    "msprobe_api",
    "torch_npu",
)
Record = dict[str, Any]


def run_case(seed: int, group: str, number: int, longest_k: int = 4096) -> Record:
    """Draws one case, runs the device, and judges its output."""
    rng = np.random.default_rng([seed, list(COUNTS).index(group), number])
    fault = FAULTS[number % len(FAULTS)] if group == "faulty" else None
    while True:
        setup = draw_setup(rng, longest_k)
        has_unknown_order = setup.comm_mode not in ("aiv", "ccu") and setup.shape[0] > 2
        is_usable = fault.fits(setup) if fault else (group == "correct" or has_unknown_order)
        if is_usable:
            break
    data = pick(rng, DATA[:2] if fault else DATA)
    job = draw_job(rng, setup, data)
    device = draw_device(rng, job)
    if group == "unusual":
        device = dataclasses.replace(device, order="random_tree")
    planted = fault.plant(rng, job, device) if fault else Planted(device.run(job), job)
    report = aj.verify(planted.output, **keywords(planted.job))
    # The dual standard's benchmark is another correct device, with the same width of rank sum.
    other = dataclasses.replace(device, accumulation="tiled", order="ascending", seed=0)
    scores = aj.compare(planted.output, unrounded(planted.job), benchmark=other.run(planted.job))
    found = [[x.kind, x.rank, x.k_block] for x in report.findings]
    return {
        "case": [seed, group, number, longest_k],
        "setup": dataclasses.asdict(setup),
        "data": data,
        "device": [device.accumulation, device.order, device.stepwise],
        "known": order_is_known(job),
        "fault": fault and fault.name,
        "verdict": report.verdict,
        "found": found,
        "right": fault is not None and found[:1] == [[fault.kind, planted.rank, planted.k_block]],
        "standards": {name: scores.standards[name].verdict for name in _STANDARDS},
    }


def _rate(records: Sequence[Record], predicate: Callable[[Record], bool]) -> str:
    count = sum(map(predicate, records))
    return f"{count} ({count / len(records):.1%})" if records else "-"


def _has_verdict(*verdicts: str) -> Callable[[Record], bool]:
    return lambda record: record["verdict"] in verdicts


def _rejected_by(standard: str) -> Callable[[Record], bool]:
    return lambda record: record["standards"][standard] == "fail"


def _mode(record: Record) -> str:
    setup = record["setup"]
    name = f"`{setup['comm_mode']}`" if setup["target"] else "`target=None`"
    if setup["comm_mode"] in ("aiv", "ccu"):
        return name
    return f"{name}, 2 ranks" if record["known"] else f"{name}, order unknown"


def _hccl_order(record: Record) -> str | None:
    """Returns the device's order if it models HCCL on more than two ranks, otherwise None."""
    by_hccl = record["setup"]["comm_mode"] == "ai_cpu" and not record["known"]
    return record["device"][1] if by_hccl else None


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _group_by(records: Iterable[Record], key: Callable[[Record], str]) -> dict[str, list[Record]]:
    groups = collections.defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def _fault_row(name: str, records: Sequence[Record]) -> list[object]:
    caught = [record for record in records if record["verdict"] != "pass"]
    rates = _rate(records, _has_verdict("fail", "suspect")), _rate(records, _has_verdict("fail"))
    return [name, len(records), *rates, _rate(caught, lambda record: record["right"])]


def tables(records: Sequence[Record]) -> str:
    """Returns the results as Markdown tables."""
    correct, unusual, faulty = ([x for x in records if x["case"][1] == name] for name in COUNTS)
    right = dict(sorted(_group_by(correct, _mode).items())) | {"**all**": correct}
    for order, name in (("own_first", "mesh"), ("chunked_mesh", "chunked mesh"), ("nhr", "NHR")):
        right[f"of those, HCCL's {name}"] = [x for x in correct if _hccl_order(x) == order]
    right["random trees, order unknown"] = unusual
    wrong = dict(sorted(_group_by(faulty, _mode).items()))
    wrong["**order known**"] = [x for x in faulty if x["known"]]
    wrong["**order unknown**"] = [x for x in faulty if not x["known"]]
    by_fault = _group_by(faulty, lambda record: record["fault"])
    subtle = [*by_fault["one rank's scale off by 1%"], *by_fault["one k element dropped"]]
    judges = {
        "`verify`: fail": _has_verdict("fail"),
        "`verify`: fail or suspect": _has_verdict("fail", "suspect"),
    }
    judges |= {f"`{name}`": _rejected_by(name) for name in _STANDARDS}
    columns = ("cases", "not passed", "failed", "right cause first, of those not passed")
    groups = {"correct": correct, "faulty": faulty, "1% scale or dropped element": subtle}
    return "\n\n".join(
        [
            _table(
                ("correct outputs", "cases", "failed", "suspect"),
                (
                    [n, len(x), _rate(x, _has_verdict("fail")), _rate(x, _has_verdict("suspect"))]
                    for n, x in right.items()
                ),
            ),
            _table(("faulty outputs", *columns), (_fault_row(*x) for x in wrong.items())),
            _table(("fault", *columns), (_fault_row(*x) for x in by_fault.items())),
            _table(
                ("rejected by", *(f"{name} ({len(x)})" for name, x in groups.items())),
                (
                    [name, *(_rate(x, judge) for x in groups.values())]
                    for name, judge in judges.items()
                ),
            ),
        ]
    )


def shortfalls(records: Sequence[Record]) -> list[str]:
    """Returns the goals that these results miss."""
    correct, unusual, faulty = ([x for x in records if x["case"][1] == name] for name in COUNTS)
    known = [x for x in faulty if x["known"]]
    caught = [x for x in known if x["verdict"] != "pass"]
    goals = {
        "no correct output fails": not any(map(_has_verdict("fail"), correct + unusual)),
        "no correct output is given a cause": all(
            kind in ("unexplained", "arithmetic")
            for x in correct + unusual
            for kind, *_ in x["found"]
        ),
        "at most 1% are suspect": sum(map(_has_verdict("suspect"), correct)) <= 0.01 * len(correct),
        "98% of faults do not pass": len(caught) >= 0.98 * len(known),
        "95% of those get the right cause": sum(x["right"] for x in caught) >= 0.95 * len(caught),
    }
    return [goal for goal, met in goals.items() if not met]
