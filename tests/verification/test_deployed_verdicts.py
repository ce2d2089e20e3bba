"""`verify` passes each kernel that the chip may choose for a deployed call, and nothing else."""

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles import deployed as oracle

SIZES, N = (9, 0, 7), 32


def verdicts(y, x, w, **call):
    """Returns the verdict on y, and on y with the last bit of one element changed."""
    wrong = y.copy()
    wrong.view(f"u{y.itemsize}")[1, 2] ^= 1
    return [aj.verify(output, x, w, **call).verdict for output in (y, wrong)]


@pytest.mark.parametrize("groups", [1, 3])
def test_each_grouped_w4a8_kernel_passes_bit_for_bit(groups):
    rng, k = np.random.default_rng(0), 256 * groups
    x = rng.integers(-128, 128, (sum(SIZES), k)).astype(np.int8)
    w = rng.integers(-8, 8, (3, k, N)).astype(ml_dtypes.int4)
    s1, s2 = (np.float32(rng.uniform(0.005, 0.02, s)) for s in (len(x), (3, groups, N)))
    words = s2.view(np.uint32).astype(np.int64)
    c = np.stack(list(map(oracle.w4a8_correction, w, words)))
    call = {"operator": "grouped_matmul", "group_list": SIZES, "group_list_type": "sizes"}
    call |= {"x1_scale": s1, "x2_scale": words, "bias": c, "group_size": 256, "target": "A2"}

    def run(model, correction=None, **shared):
        each = {"w": w, "words": words, "correction": correction}
        return oracle.by_expert(model, SIZES, {"x": x, "s1": s1}, each, dtype=oracle.BF16, **shared)

    unsplit = run(oracle.unsplit if groups > 1 else oracle.w4a8_unsplit_per_channel)
    for y in (run(oracle.w4a8, c), unsplit):
        assert verdicts(y, x, w, **call) == ["pass", "fail"]
    tuned = run(oracle.w4a8, c, group_sum=oracle.float32_group_sum)
    assert aj.verify(tuned, x, w, **call).verdict == ("pass" if groups > 1 else "fail")
    report = aj.verify(run(oracle.w4a8, 0 * c), x, w, **call)
    assert [finding.kind for finding in report.findings] == ["unexplained"]
    assert "Ruled out" not in str(report)


def test_an_int8_output_must_match_exactly():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-20, 20, shape).astype(np.int8) for shape in ((16, 32), (32, N)))
    words = aj.aclnn.pack_scale(rng.uniform(0.1, 0.2, N), rng.integers(-50, 50, N))
    y = oracle.int8_output(x, w, words)
    call = {"x2_scale": words, "operator": "matmul", "target": "950"}
    assert verdicts(y, x, w, **call) == ["pass", "fail"]
    assert aj.verify(y[::-1], x, w, **call).verdict == "fail"
    y[4:8] = 0
    assert aj.verify(y, x, w, **call).findings[0].rows == (4, 8)


@pytest.mark.thorough
def test_an_x1_scale_for_each_expert_is_judged_and_diagnosed():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-4, 5, s).astype(ml_dtypes.float8_e4m3fn) for s in ((16, 32), (3, 32, N)))
    s1, s2 = np.float32(rng.uniform(1, 2, (2, 3)))
    y = oracle.by_expert(
        oracle.cut_scale, SIZES, {"x": x}, {"w": w, "s2": s1 * s2}, dtype=np.float32
    )
    call = {"operator": "grouped_matmul", "group_list": SIZES, "group_list_type": "sizes"}
    call |= {"x1_scale": s1, "x2_scale": s2, "output_dtype": "float32", "target": "950"}
    assert verdicts(y, x, w, **call) == ["pass", "fail"]
    assert aj.verify(2 * y, x, w, **call).findings[0].factor == 2
