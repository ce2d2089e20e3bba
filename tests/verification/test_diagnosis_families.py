"""Each planted bug gets its finding, also beside a second fault. Noise gets none."""

import itertools

import numpy as np
import pytest

from tests.selection import quick_cases
from tests.verification.plain_kernel import BF16, K, M
from tests.verification.planted_bugs import (
    BIASED,
    BLOCK,
    BUGS,
    DROPPED,
    EXPERTS,
    INT8,
    INT32,
    ONE_INT8,
    PLAIN,
    SHARE,
    WEIGHTS,
    first,
    inputs,
    only_in,
    own_partial,
    put,
    result,
    roll,
)

# One or more bugs for each file of `diagnosis/faults`, and for an unwritten output.
QUICK_BUGS = (
    "output transposed",
    "gathered in another order",
    "peers are read at shard 0",
    "accumulator never cleared, in blocks",
    "x2 one k off",
    "square weight transposed",
    "one of each MX pair",
    "a group's edge off by one",
    "bias by rows",
    "channel scales shuffled",
    "channel scale left out",
    "bfloat16 inputs as float16",
    "groups of 32 for 64",
    "a ring one step short",
    "each tile one short",
    "output truncated",
    "a 16-bit accumulator",
    "int16 saturation",
    "a clamp",
    "float16 output as bfloat16",
    "never ran",
)

_ = np.s_


@pytest.mark.parametrize("name", quick_cases(BUGS, *QUICK_BUGS))
def test_the_first_finding_names_the_bug(name):
    case, bug, kind, words, *rank = BUGS[name]
    report = case.verify(np.asarray(bug(case)).reshape(-1, case.x2.shape[2]))
    finding = report.findings[0]
    assert (finding.kind, words in finding.message) == (kind, True), str(report)
    assert [finding.rank] == rank or not rank
    assert all(x.tie for x in report.findings[1:]), str(report)


def test_the_kernel_is_right_without_a_bug():
    for case in {id(bug[0]): bug[0] for bug in BUGS.values()}.values():
        assert case.verify(case.run()).verdict == "pass"


SECOND_FAULTS = {
    "one NaN": (put(_[9, 5], np.nan), (9, 10), (5, 6)),
    "one huge value": (put(_[9, 5], 1e30), (9, 10), (5, 6)),
    "a tile of zeros": (put(_[16:32, 32:64], 0), (16, 32), (32, 64)),
    "a tile of garbage": (put(_[:16, :16], lambda y: y[::-1] * 3 + 500), (0, 16), (0, 16)),
}


FIRST_FAULTS = "rank dropped", "channel 0's scale for all", "x @ w + b", "output in NZ"


@pytest.mark.parametrize(
    ("name", "second_fault"),
    quick_cases(
        itertools.product(FIRST_FAULTS, SECOND_FAULTS),
        "rank dropped, one NaN",
        "x @ w + b, a tile of zeros",
        "output in NZ, a tile of garbage",
        name=", ".join,
    ),
)
def test_a_second_small_fault_does_not_hide_the_first(name, second_fault):
    case, bug, kind, words = BUGS.get(name, (PLAIN, DROPPED, "rank_factor", "rank 2 is missing"))
    add_fault, *place = SECOND_FAULTS[second_fault]
    report = case.verify(add_fault(bug(case)))
    main, rest = (x for x in report.findings if not x.tie)
    assert (main.kind, words in main.message) == (kind, True), str(report)
    assert [rest.kind, rest.rows, rest.columns] == ["region", *place]
    assert "all other elements pass" not in rest.message


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        (BIASED, {"bias": None, "x1": put(_[..., 240:], 0)}, ["bias is missing", "240 to 255"]),
        (INT8, {"x1": put(3, 0), "x2": put(1, first(0))}, ["3 is missing", "rank 1 uses rank 0"]),
    ],
)
def test_two_faults_in_the_same_elements_are_both_named(case, changes, words):
    findings = [x for x in case.verify(case.but(**changes).run()).findings if not x.tie]
    assert [sum(x in finding.message for finding in findings) for x in words] == [1, 1]
    assert len(findings) == 2


@pytest.mark.thorough
def test_a_second_fault_cannot_be_that_the_first_is_undone(rng):
    stale = INT8.but(x1=put(_[:, :40], rng.integers(-127, 128, (4, 40, K))))
    assert [x.kind for x in INT8.verify(stale.run()).findings] == ["unexplained"]


@pytest.mark.thorough
def test_moved_shards_do_not_hide_another_fault():
    findings = PLAIN.verify(np.roll(DROPPED(PLAIN), SHARE, axis=0)).findings
    assert [(x.kind, x.rank) for x in findings] == [("shard_order", None), ("rank_factor", 2)]


@pytest.mark.thorough
def test_a_missing_part_does_not_tie_with_a_small_scale_applied_twice():
    (finding,) = INT8.verify(only_in(_[:16], inputs(x1=put(_[1, :, 128:], 0)))(INT8)).findings
    assert (finding.kind, finding.rank, finding.rows) == ("k_block_factor", 1, (0, 16))


def test_uninitialized_memory_with_some_nans_is_one_region(rng):
    output = put(_[8:16], rng.normal(size=(8, 96)) * 1e5)(PLAIN.run())
    output[[9, 12], [5, 40]] = np.nan
    (finding,) = PLAIN.verify(output).findings
    assert (finding.kind, finding.rows) == ("region", (8, 16))


@pytest.mark.thorough
def test_two_faults_in_two_places_are_both_named():
    output = only_in(_[:16], DROPPED)(INT8)
    output[48:] = INT8.but(x2_scale=first(2)).run()[48:]
    found = {(x.kind, x.rows) for x in INT8.verify(output).findings if not x.tie}
    assert found == {("rank_factor", (0, 16)), ("line_factor", (48, 64))}


NOISY_CASES = {
    "plain": PLAIN,
    "int8": ONE_INT8,
    "block": BLOCK,
    "weights": WEIGHTS,
    "experts": EXPERTS,
    "int32": INT32,
}


@pytest.mark.parametrize(
    ("name", "size"),
    quick_cases(
        itertools.product(NOISY_CASES, (0.1, 3)),
        "plain-0.1",
        "int32-0.1",
        "experts-3",
        name=lambda case: "{}-{}".format(*case),
    ),
)
def test_noise_gets_no_cause(rng, name, size):
    case = NOISY_CASES[name]
    output = case.run()
    (finding,) = case.verify(output + size * output.std() * rng.normal(size=output.shape)).findings
    assert finding.kind == "unexplained"
    assert "median error" in finding.message
    assert "Ruled out" in finding.message
    assert ("x2_scale" in finding.message) == (case.x2_scale is not None)


@pytest.mark.thorough
def test_a_rank_with_unknown_inputs_is_named(rng):
    output = PLAIN.but(x1=put(1, rng.uniform(-2, 2, (M, K)).astype(BF16))).run()
    (finding,) = PLAIN.verify(output).findings
    assert (finding.kind, "all ranks except rank 1" in finding.message) == ("unexplained", True)


@pytest.mark.thorough
def test_advice_mentions_scales_only_if_the_call_has_some():
    for case in (PLAIN, INT8):
        (finding,) = case.verify(case.run() * 1.25).findings
        assert ("scale" in finding.message) == (case is INT8)


def test_one_shard_is_diagnosed_on_its_own():
    for bug, kind in ((own_partial, "operand_rank"), (result(roll(SHARE, 0)), "shard_order")):
        assert BIASED.verify(bug(BIASED)[SHARE : 2 * SHARE], rank=1).findings[0].kind == kind
