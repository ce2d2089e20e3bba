"""Elements whose interval is too wide for a pass to mean anything."""

import numpy as np
import pytest

import ascendjax as aj

pytestmark = pytest.mark.filterwarnings("error::ascendjax.AscendWarning")


def draw(rng, k):
    return rng.normal(size=(2, 8, k)).astype("f2"), rng.normal(size=(2, k, 16)).astype("f2")


def output_of(x1, x2):
    return (x1.astype(float) @ x2.astype(float)).astype("f2").sum(axis=0)


@pytest.mark.parametrize("check", [aj.verify, aj.assert_verifies])
def test_zeros_that_pass_a_narrow_accumulator_are_warned_of(rng, check):
    x1, x2 = draw(rng, 4096)
    with pytest.warns(aj.AscendWarning, match="128 of 128 .* accumulator_bits than 12") as caught:
        report = check(np.zeros((8, 16), "f2"), x1, x2, target="950", accumulator_bits=12)
    assert caught[0].filename == __file__
    assert (report.verdict, report.undecided, report.to_dict()["undecided"]) == ("pass", 128, 128)
    assert "128 of 128 elements are undecided" in str(report)


def test_a_right_output_is_as_undecided_as_a_wrong_one(rng):
    x1, x2 = draw(rng, 4096)
    with pytest.warns(aj.AscendWarning, match="128 of 128"):
        aj.verify(output_of(x1, x2), x1, x2, target="950", accumulator_bits=12)


def test_ordinary_data_and_exact_zeros_are_decided(rng):
    x1, x2 = draw(rng, 4096)
    x1[1, 0], x2[1, :, 0] = -x1[0, 0], x2[0, :, 0]  # One element happens to be zero.
    for rows in (0, 8):
        x1[:, :rows] = 0
        report = aj.verify(output_of(x1, x2), x1, x2, target="950")
        assert (report.verdict, report.undecided) == ("pass", 0)
        assert "undecided" not in str(report)


def test_terms_that_cancel_or_overflow_are_counted_and_half_gives_no_warning():
    x1 = np.float32([[[1e9, 1.1, -1e9], [3e38, 3e38, -3e38], [1, 1.1, 1], [1, 2, 3]]])
    x2, output = np.ones((1, 3, 1), "f4"), np.float32([[0], [np.inf], [3.1], [6]])
    report = aj.verify(output, x1, x2, target=None)
    assert (report.verdict, report.undecided) == ("pass", 2)
    with pytest.warns(aj.AscendWarning, match="2 of 3 .* Use a shorter k"):
        aj.verify(output[:3], x1[:, :3], x2, target=None)
