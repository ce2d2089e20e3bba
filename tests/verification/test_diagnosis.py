from dataclasses import replace

import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.verification import envelope
from tests.campaign.device import Device, read, unrounded
from tests.campaign.faults import FAULTS
from tests.campaign.jobs import Setup, draw_job, keywords
from tests.campaign.scores import run_case, shortfalls, tables

E4M3 = "float8_e4m3fn"
PLAIN = Setup("950", "ccu", "unquantized", ("bfloat16",) * 2, "bfloat16", (4, 16, 300, 24), True)
BLOCK = Setup("950", "ccu", "block", (E4M3,) * 2, "bfloat16", (4, 8, 768, 264))
INT8 = Setup("A3", "aiv", "channel", ("int8",) * 2, "bfloat16", (4, 16, 300, 24))
DEVICE = Device("tiled", "ascending", False)


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.thorough
def test_a_quick_campaign():
    counts = {"correct": 24, "unusual": 3, "faulty": len(FAULTS)}
    records = [run_case(0, group, i, 512) for group in counts for i in range(counts[group])]
    assert shortfalls(records) == []
    assert [x["fault"] for x in records if x["fault"] and not x["right"]] == []
    assert "| **all** | 24 | 0 (0.0%) | 0 (0.0%) |" in tables(records)
    assert shortfalls([records[0] | {"verdict": "fail"}]) == ["no correct output fails"]


def test_a_doubled_block_scale(rng):
    job, gains = draw_job(rng, BLOCK), np.ones((4, 6))
    gains[2, 5] = 2
    (finding,) = aj.verify(replace(DEVICE, gains=gains).run(job), **keywords(job)).findings
    assert finding.message == (
        "rank 2, k-block 5 (indices 640 to 767) is counted 2 times; "
        "this explains all elements. Check that block's scale."
    )
    assert 1.999 < finding.factor_range[0] <= finding.factor <= finding.factor_range[1] < 2.001


@pytest.mark.thorough
def test_one_wrong_entry_of_a_scale_grid(rng):
    job = draw_job(rng, BLOCK)
    scale = job.x2_scale.copy()
    scale[1, 3, 1] *= 1.5
    (x,) = aj.verify(DEVICE.run(replace(job, x2_scale=scale)), **keywords(job)).findings
    assert (x.kind, x.rank, x.k_block, x.factor) == ("k_block_factor", 1, 3, 1.5)
    assert (x.rows, x.columns) == (None, (128, 256))


def test_a_rank_that_misses_one_destination(rng):
    job = draw_job(rng, PLAIN)
    partials = DEVICE.partials(job)
    partials[3, 4:8] = 0
    (x,) = aj.verify(DEVICE.reduce(partials), **keywords(job)).findings
    assert (x.kind, x.rank, x.factor, x.rows) == ("rank_factor", 3, 0, (4, 8))


@pytest.mark.thorough
def test_a_factor_that_only_the_whole_output_determines(rng):
    job, factor = draw_job(rng, replace(INT8, shape=(4, 256, 256, 512))), 1.0123456
    device = Device("tiled", "rotated_own_first", True, gains=np.array([[1], [factor], [1], [1]]))
    (x,) = aj.verify(device.run(job), **keywords(job)).findings
    assert (x.kind, x.rank) == ("rank_factor", 1)
    assert x.factor == pytest.approx(factor, abs=3e-6)
    assert x.factor_range[0] <= factor <= x.factor_range[1]


def test_one_element_outside_the_sample_that_a_cause_does_not_explain_is_reported(rng):
    job = draw_job(rng, replace(PLAIN, shape=(4, 64, 256, 320)))
    partials = DEVICE.partials(job)
    partials[1] = 0
    output = DEVICE.reduce(partials)
    assert kinds(aj.verify(output, **keywords(job))) == ["rank_factor"]
    for position in ((3, 14, 317), (2, 9, 201)):
        spoiled = output.copy()
        spoiled[position] += 1
        cause, stray = aj.verify(spoiled, **keywords(job)).findings
        assert (cause.kind, "all but 1 element" in cause.message) == ("rank_factor", True)
        assert (stray.rows[0], stray.columns[0]) == (position[0] * 16 + position[1], position[2])


def test_ties_are_all_reported():
    x1, x2 = np.ones((4, 4, 256), np.float32), np.ones((4, 256, 8), np.float32)
    report = aj.verify(np.full((4, 8), 1024 - 128, np.float32), x1, x2, target=None)
    found = {(x.kind, x.rank, x.k_block, x.factor) for x in report.findings}
    assert found >= {("k_block_factor", r, b, 0) for r in range(4) for b in range(2)}
    assert found >= {("rank_factor", r, None, 0.5) for r in range(4)}
    assert ("uniform_factor", None, None, 0.875) in found
    assert report.findings[0].factor != 0.875
    assert "cannot tell them apart" in str(report)
    assert not report.more_ties


def test_the_number_of_ties_is_limited_and_the_report_says_so():
    x1, x2 = np.ones((2, 2, 200), np.float32), np.ones((2, 200, 2), np.float32)
    report = aj.verify(np.full((2, 2), 399, np.float32), x1, x2, target=None)
    assert (report.findings[0].kind, report.more_ties) == ("k_element", True)
    assert "Other causes may fit" in str(report)


@pytest.mark.parametrize(("value", "kind"), [(0, "unwritten"), (32768 - 128, "k_block_factor")])
def test_uniform_inputs_get_a_few_findings_from_a_few_checks(monkeypatch, value, kind):
    x1, x2 = np.ones((8, 64, 4096), np.float16), np.ones((8, 4096, 64), np.float16)
    elements, accumulate = [], envelope.accumulate

    def counting(hypothesis, a, b):
        elements.append(a.values.shape[1] * b.values.shape[2])
        return accumulate(hypothesis, a, b)

    monkeypatch.setattr(envelope, "accumulate", counting)
    report = aj.verify(np.full((64, 64), value, np.float16), x1, x2, target="A3")
    assert kinds(report)[0] == kind
    assert len(report.findings) <= 3
    assert 1 <= sum(elements) / 64**2 < 5


@pytest.mark.thorough
def test_a_suspect_output_is_diagnosed(rng):
    job = draw_job(rng, replace(PLAIN, shape=(16, 32, 300, 48)))
    output = Device("tiled", "rotated_own_first", True).run(job)
    report = aj.verify(output, **keywords(job))
    assert (report.verdict, kinds(report)) == ("suspect", ["arithmetic"])
    assert "correct for 950 (ai_cpu)" in report.findings[0].message
    report = aj.verify(Device("tiled", "random_tree", True).run(job), **keywords(job))
    assert (report.verdict, kinds(report)) == ("suspect", ["unexplained"])
    assert "unusual order" in report.findings[0].message


@pytest.mark.thorough
def test_an_unusual_sum_of_exact_partials_gets_no_cause(rng):
    job = draw_job(rng, Setup(None, None, "channel", ("int8",) * 2, "float32", (8, 16, 2048, 32)))
    report = aj.verify(Device("tiled", "random_tree", False).run(job), **keywords(job))
    assert (report.verdict, kinds(report)) == ("suspect", ["unexplained"])


def test_a_golden_with_unrounded_partials(rng):
    job = draw_job(rng, PLAIN)
    (finding,) = aj.verify(unrounded(job).astype(job.x1.dtype), **keywords(job)).findings
    assert finding.kind == "arithmetic"
    assert "without being rounded to bfloat16" in finding.message


def test_a_bias_added_after_the_sum(rng):
    job = draw_job(rng, PLAIN)
    output = DEVICE.run(replace(job, bias=None)) + job.bias[0]
    assert "once, after the sum" in aj.verify(output, **keywords(job)).findings[0].message


def test_a_bias_that_the_vendors_kernel_drops(rng):
    job = draw_job(rng, replace(INT8, output="float16", word=True, per_token=False, bias=True))
    fixed = replace(job, x1_scale=np.ones((4, 16, 1), np.float32))
    device = Device("tiled", "own_first", True)
    with pytest.warns(UserWarning, match="never adds the bias"):
        assert aj.verify(device.run(job), **keywords(job)).verdict == "pass"
    with pytest.warns(UserWarning, match="never adds the bias"):
        assert kinds(aj.verify(device.run(fixed), **keywords(job)))[0] == "bias"


def test_rows_distributed_round_robin(rng):
    job = draw_job(rng, PLAIN)
    output = DEVICE.run(job).swapaxes(0, 1)
    assert "rows d, d + 4" in aj.verify(output, **keywords(job)).findings[0].message


def test_a_block_that_is_nan_in_the_inputs_does_not_hide_a_fault(rng):
    job = draw_job(rng, PLAIN)
    job.x1[0, 5, 9] = np.nan
    counts = np.ones((4, 300))
    counts[2, 77] = 0
    (x,) = aj.verify(replace(DEVICE, counts=counts).run(job), **keywords(job)).findings
    assert (x.kind, x.rank, x.k_range) == ("k_element", 2, (77, 78))


@pytest.mark.parametrize(("rows", "kind"), [(8, "region"), (9, "unexplained")])
def test_a_region_is_at_most_half_of_the_output(rng, rows, kind):
    job = draw_job(rng, PLAIN)
    output = DEVICE.run(job).reshape(16, 24)
    output[:rows] = rng.normal(size=(rows, 24)) + 100
    (finding,) = aj.verify(output, **keywords(job)).findings
    assert (finding.kind, finding.rows, finding.columns) == (kind, (0, rows), (0, 24))


def test_scattered_errors_are_no_region(rng):
    job = draw_job(rng, PLAIN)
    output = DEVICE.run(job).reshape(16, 24)
    output[[1, 6], [2, 9]] = 100
    assert kinds(aj.verify(output, **keywords(job))) == ["unexplained"]


def test_the_simulated_device_reads_hifloat8_as_the_library_does():
    codes = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(read(codes, "hifloat8"), aj.decode(codes, "hifloat8"))


def test_last_bit_errors_in_exact_sums_are_not_blamed_on_a_factor(rng):
    x1, x2 = (rng.integers(1, 9, shape).astype("f4") for shape in ((2, 8, 256), (2, 256, 24)))
    output = (x1 @ x2).sum(axis=0)
    output = (output.view("i4") + (rng.random(output.shape) < 0.3)).astype("i4").view("f4")
    assert kinds(aj.verify(output, x1, x2, target=None)) == ["unexplained"]
