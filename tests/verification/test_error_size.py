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
    assert "then: (3, 0) is 510, 4 ulp from [512, 512]" in str(report)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data["worst"][1] == {"index": [3, 0], "actual": 510, "low": 512, "high": 512, "ulps": 4}
