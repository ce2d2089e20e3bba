import json

import numpy as np
import pytest

import ascendjax as aj
from tests.campaign.device import Device, unrounded
from tests.campaign.jobs import Setup, draw_job, keywords

INT8 = Setup("A3", "aiv", "channel", ("int8",) * 2, "bfloat16", (4, 128, 256, 160), bias=True)


@pytest.mark.parametrize("gain", [1, 1.25])
def test_the_errors_are_those_against_the_float64_golden(rng, gain):
    job = draw_job(rng, INT8)
    output = Device("tiled", "own_first", True, gains=np.full((4, 1), gain)).run(job)
    report = aj.verify(output, **keywords(job))
    actual, golden = output.astype(float).ravel(), unrounded(job).ravel()
    errors, norm = np.abs(actual - golden), np.linalg.norm
    assert report.max_abs_error == pytest.approx(errors.max())
    assert report.relative_error == pytest.approx(norm(errors) / norm(golden))
    assert report.cosine == pytest.approx(actual @ golden / norm(actual) / norm(golden), abs=1e-12)
    if gain == 1:
        assert [x.index for x in report.worst] == [divmod(i, 160) for i in np.argsort(-errors)[:5]]
        assert all(x.low <= x.actual <= x.high and x.ulps == 0 for x in report.worst)


def test_the_worst_elements_come_with_their_intervals():
    x1, x2 = np.ones((2, 4, 256), np.float16), np.ones((2, 256, 3), np.float16)
    shard = np.float16([[512, 512.5, 512], [510, 512, np.nan]])
    report = aj.verify(shard, x1, x2, target="A3", rank=1)
    assert [(x.index, x.low, x.high, x.ulps) for x in report.worst] == [
        ((3, 2), 512, 512, np.inf),
        ((3, 0), 512, 512, 4),
        ((2, 1), 512, 512, 1),
    ]
    assert report.max_abs_error == 2
    assert "rank 1, row 1, column 0: expected 512, got 510 (4 ulp away)" in str(report)
    assert "golden (without 1 NaN or Inf): largest error 2," in str(report)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data["worst"][1] == {"index": [3, 0], "actual": 510, "low": 512, "high": 512, "ulps": 4}
    assert data["version"] == aj.__version__
    assert data["operands"] == {
        "x1": {"dtype": "float16", "shape": [2, 4, 256]},
        "x2": {"dtype": "float16", "shape": [2, 256, 3]},
        "output": {"dtype": "float16", "shape": [2, 3]},
    }


def test_the_worst_elements_are_the_largest_errors_and_follow_the_cause(rng):
    x1, x2 = (rng.integers(-3, 4, x).astype(np.float32) for x in ((300, 16), (16, 200)))
    golden = x1 @ x2  # It has many exact zeros, where every error is a huge number of ulps.
    output = golden + rng.normal(size=golden.shape).astype(np.float32)
    report = aj.verify(output, x1, x2, operator="matmul", target=None)
    largest = np.argsort(-np.abs(output - golden).ravel())[:5]
    assert [x.index for x in report.worst] == [divmod(i, 200) for i in largest]
    assert str(report).splitlines()[1].startswith(f"{report.findings[0].kind}: ")
    assert "ulp" not in str(report)
