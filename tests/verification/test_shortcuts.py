"""The verdict's optimizations give the same results as the direct computations."""

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.verification import envelope, intervals, judge


def fields(report):
    return report.rank_sums, report.status_map.tobytes(), report.worst


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 1, 3]])
def test_one_bound_for_the_float32_sums(rng, monkeypatch, dtype, order):
    # Two large partials cancel, so the order of the float32 sum shows in some elements.
    x1 = np.ones((4, 4, 1), dtype)
    x2 = rng.normal(size=(4, 1, 512)) * np.reshape([4096, 1, 2.0**-10, 2.0**-12], (4, 1, 1))
    x2[1] = -x2[0]
    x2 = x2.astype(dtype)
    output = sum((x1.astype("f4") @ x2.astype("f4"))[order]).astype(dtype)
    quick = aj.verify(output, x1, x2, target=None)
    monkeypatch.setattr(intervals.RankSummer, "common_float32_range", lambda self: None)
    monkeypatch.setattr(judge.Chunk, "passing", lambda x: x.fits(x._hypothesis.allowed.sums))
    assert fields(quick) == fields(aj.verify(output, x1, x2, target=None))
    assert ("ascending/float32" in quick.rank_sums) == (order == sorted(order))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float4_e2m1fn"])
def test_the_granularity_from_a_table_of_codes(rng, monkeypatch, name):
    x = rng.integers(-6, 7, (2, 8, 80)) * 2.0 ** rng.integers(-3, 4, (2, 8, 1))
    x[0, 3] = 0
    q = aj.quantize(x[0].astype("f4"), aj.Quantizer(name, "mx"))
    w = aj.quantize(x[1].T.astype("f4"), aj.Quantizer(name, "mx"), axis=0)
    from_table, checked = envelope.OperandTile._granularity_of_codes, []

    def compared(tile):
        granularity = from_table(tile)
        np.testing.assert_array_equal(
            granularity, intervals.granularity_of(tile.values).min(tile.axis, keepdims=True)
        )
        checked.append(tile.axis)
        return granularity

    monkeypatch.setattr(envelope.OperandTile, "_granularity_of_codes", compared)
    aj.verify(np.asarray(aj.matmul(q, w)), q, w, operator="matmul", target=None)
    assert sorted(checked) == [1, 2]
