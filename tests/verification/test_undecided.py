"""Elements whose interval is too wide to show whether they are correct."""

import numpy as np
import pytest

import ascendjax as aj

pytestmark = pytest.mark.filterwarnings("error::ascendjax.AscendWarning")


def draw(rng, k):
    return rng.normal(size=(2, 8, k)).astype("f2"), rng.normal(size=(2, k, 16)).astype("f2")


def output_of(x1, x2):
    return (x1.astype(float) @ x2.astype(float)).astype("f2").sum(axis=0)


@pytest.mark.parametrize("padding", [0, 6])
def test_zeros_that_fit_a_narrow_accumulator_are_suspect(rng, padding):
    x1, x2 = draw(rng, 4096)
    x1[:, :padding] = 0
    call, count = {"target": "950", "accumulator_bits": 12}, 16 * (8 - padding)
    report = aj.verify(np.zeros((8, 16), "f2"), x1, x2, **call)
    assert (report.verdict, report.to_dict()["undecided"], report.failing) == ("suspect", count, 0)
    with pytest.raises(AssertionError, match=f"(?s)^suspect.*{count} of 128 elements are undec"):
        aj.assert_verifies(np.zeros((8, 16), "f2"), x1, x2, **call)


def test_a_right_output_is_as_undecided_as_a_wrong_one(rng):
    x1, x2 = draw(rng, 4096)
    report = aj.verify(output_of(x1, x2), x1, x2, target="950", accumulator_bits=12)
    assert (report.verdict, report.undecided) == ("suspect", 128)


def test_ordinary_data_and_exact_zeros_are_decided(rng):
    x1, x2 = draw(rng, 4096)
    x1[1, 0], x2[1, :, 0] = -x1[0, 0], x2[0, :, 0]  # One element happens to be zero.
    for rows in (0, 8):
        x1[:, :rows] = 0
        report = aj.verify(output_of(x1, x2), x1, x2, target="950")
        assert (report.verdict, report.undecided) == ("pass", 0)
        assert "undecided" not in str(report)


def test_terms_that_cancel_or_overflow_are_counted_and_half_still_passes():
    x1 = np.float32([[[1e9, 1.1, -1e9], [3e38, 3e38, -3e38], [1, 1.1, 1], [1, 2, 3]]])
    x2, output = np.ones((1, 3, 1), "f4"), np.float32([[0], [np.inf], [3.1], [6]])
    report = aj.verify(output, x1, x2, target=None)
    assert (report.verdict, report.undecided) == ("pass", 2)
    assert aj.verify(output[:3], x1[:, :3], x2, target=None).verdict == "suspect"


def test_rows_past_the_last_group_are_counted_and_cannot_be_all():
    x1, x2, output = np.ones((4, 8), "f2"), np.ones((2, 8, 3), "f2"), np.full((4, 3), 8, "f2")
    call = {"operator": "grouped_matmul", "group_list_type": "sizes", "target": "950"}
    report = aj.verify(output, x1, x2, group_list=np.int64([1, 0]), **call)
    assert (report.verdict, report.elements, report.to_dict()["ignored_rows"]) == ("pass", 3, 3)
    assert "ignored 3 of 4 rows" in str(report)
    with pytest.raises(aj.AscendError, match="none of the 4 rows"):
        aj.verify(output, x1, x2, group_list=np.int64([0, 0]), **call)


@pytest.mark.parametrize(("size", "verdict"), [(1e-37, "suspect"), (1, "fail"), (0, "pass")])
def test_codes_of_zero_under_subnormal_scales_are_suspect(rng, size, verdict):
    x = (rng.normal(size=(4, 64)) * size).astype("f4")
    scale, int8 = np.abs(x).max(axis=1, keepdims=True) / 127, aj.Quantizer("int8", "channel")
    actual = aj.QuantizedArray.from_codes(np.zeros(x.shape, np.int8), scale, int8)
    assert aj.verify_quantized(actual, x, target="950").verdict == verdict


@pytest.mark.parametrize("rounding", [None, np.floor, np.trunc, np.rint])
def test_stochastic_codes_must_be_unbiased(rng, rounding):
    x = rng.normal(size=(8, 256)).astype("f4")
    scale = np.abs(x).max(axis=1, keepdims=True) / 127
    codes = rounding(x / scale) if rounding else np.floor(x / scale + rng.random(x.shape))
    quantizer = aj.Quantizer("int8", "channel", rounding="stochastic")
    actual = aj.QuantizedArray.from_codes(codes.clip(-128, 127).astype(np.int8), scale, quantizer)
    report = aj.verify_quantized(actual, x, target=None)
    expected = ("suspect", ["rounding"]) if rounding else ("pass", [])
    assert (report.verdict, [finding.kind for finding in report.findings]) == expected
