"""A finding claims no more than the data shows."""

import itertools
import json

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.selection import quick_cases
from tests.verification.plain_kernel import BF16, F32, Call
from tests.verification.planted_bugs import BLOCK, EXPERTS, INT8, ONE, PLAIN, WEIGHTS

CASES = {
    "plain": PLAIN,
    "float16": Call("matmul", np.float16, *(x[:1].astype("f2") for x in (PLAIN.x1, PLAIN.x2))),
    "bias": ONE,
    "int8": INT8,
    "block": BLOCK,
    "weights": WEIGHTS,
    "experts": EXPERTS,
}


@pytest.mark.parametrize(
    ("name", "size", "kind"),
    quick_cases(
        itertools.product(CASES, (0.005, 0.01, 0.05), ("relative", "absolute")),
        "plain-0.01-relative",
        "float16-0.05-absolute",
        name=lambda case: "{}-{}-{}".format(*case),
    ),
)
def test_small_noise_is_described_and_gets_no_cause(rng, name, size, kind):
    output = CASES[name].run()
    noise = size * rng.normal(size=output.shape) * (output if kind == "relative" else output.std())
    report = CASES[name].verify(output + noise)
    assert [x.kind for x in report.findings] == ["unexplained"], str(report)
    assert "function f" not in report.findings[0].message


@pytest.mark.parametrize("seed", quick_cases(range(12), "0", "1", name=str))
def test_what_an_approximate_cause_misses_is_no_second_fault(seed):
    rng = np.random.default_rng(seed)
    x1, x2 = rng.normal(size=(32, 384)).astype(np.float16), rng.integers(-8, 8, (384, 48))
    scale = rng.uniform(0.01, 0.02, (4, 48)).astype(np.float16)
    weights = x2.astype(np.float16) * scale[np.arange(384) // 128]  # It rounds them too.
    output = (x1.astype(float) @ weights).astype(np.float16)
    call = {"x2_scale": scale, "group_size": (0, 0, 96), "operator": "matmul", "target": None}
    report = aj.verify(output, x1, x2.astype(ml_dtypes.int4), **call)
    assert [x.kind for x in report.findings] == ["scale_layout"], str(report)
    assert "is 128, not 96" in report.findings[0].message
    output[3, 5] = 1000
    last = aj.verify(output, x1, x2.astype(ml_dtypes.int4), **call).findings[-1]
    assert (last.kind, last.rows, last.columns) == ("region", (3, 4), (5, 6))


def test_one_error_in_the_last_bit_is_no_wrong_tile(rng):
    x1, x2 = (rng.integers(1, 5, x).astype(F32) for x in ((16, 64), (64, 32)))
    output = x1 @ x2
    output[3, 5] = np.nextafter(output[3, 5], F32(0))
    (finding,) = aj.verify(output, x1, x2, operator="matmul", target=None).findings
    assert (finding.kind, "(row 3, column 5)" in finding.message) == ("unexplained", True)


@pytest.mark.thorough
def test_swapped_mxfp4_codes_are_blamed_on_either_matrix(rng):
    shapes = (1, 32, 256), (1, 256, 48)
    x1, x2 = ((2 * rng.normal(size=x)).astype(ml_dtypes.float4_e2m1fn) for x in shapes)
    scales = (rng.integers(125, 130, x, np.uint8) for x in ((1, 32, 4, 2), (1, 4, 48, 2)))
    case = Call("matmul", BF16, x1, x2, *scales)
    (finding,) = case.verify(case.but(x1=x1[..., np.arange(256) ^ 1]).run()).findings
    assert "x1 or x2 is read at k index i ^ 1" in finding.message


def test_swapped_ranks_are_blamed_on_either_matrix():
    finding = PLAIN.verify(PLAIN.but(x1=PLAIN.x1[[1, 0, 2, 3]]).run()).findings[0]
    assert "cannot tell x1 from x2" in finding.message


def test_a_shift_is_given_by_the_indices_that_were_read(rng):
    x1, x2 = (rng.integers(-127, 128, x, np.int8) for x in ((32, 256), (256, 300)))
    scale = rng.uniform(0.001, 0.002, 300).astype(F32)
    output = ((x1.astype(int) @ x2).astype(F32) * scale[np.arange(300) % 168]).astype(np.float16)
    (finding,) = aj.verify(output, x1, x2, x2_scale=scale, operator="matmul", target=None).findings
    assert "read at columns 0 to 131 in place of columns 168 to 299," in finding.message


def test_a_missing_saturation_is_not_also_an_unwritten_output():
    x1, x2 = np.full((16, 256), 127, np.int8), np.full((256, 32), 127, np.int8)
    call = {"x2_scale": aj.aclnn.pack_scale(1 / 32), "operator": "matmul", "target": "950"}
    report = aj.verify(np.full((16, 32), np.inf, np.float16), x1, x2, **call)
    assert [(x.kind, "saturate" in x.message) for x in report.findings] == [("arithmetic", True)]
    assert "largest error" not in str(report)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["max_abs_error"], data["cosine"], data["non_finite"]) == ("nan", "nan", 512)


def test_an_overflow_in_a_narrow_buffer_is_not_an_unwritten_output(rng):
    x1, x2 = (rng.uniform(20, 30, x).astype(BF16) for x in ((16, 256), (256, 32)))
    report = aj.verify(np.full((16, 32), np.inf, BF16), x1, x2, operator="matmul", target=None)
    assert {(x.kind, "float16" in x.message) for x in report.findings} == {("rounding", True)}
