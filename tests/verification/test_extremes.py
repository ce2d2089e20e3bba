"""Correct outputs pass, and wrong ones do not, at the edges of float32's range."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.campaign.jobs import draw_device, draw_job, draw_setup, keywords, order_is_known, pick

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0)


@np.errstate(all="ignore")
def distort(rng, x, name):
    """Moves a whole array, its lines or its elements towards the ends of its range."""
    if x is None or rng.random() < 0.4:
        return x
    shape = [pick(rng, (1, size)) for size in x.shape]
    rare = rng.random(x.shape) < pick(rng, (0, 0, 2 / x.size))
    if x.dtype == np.int64:
        return (distort(rng, x.astype(np.uint32).view("f4"), name).view("u4")).astype(np.int64)
    if x.dtype == np.uint8 and name == "scale":
        shifted = np.clip(x + rng.integers(-130, 140, shape), 0, 254)
        return np.where(rare, 255, shifted).astype(np.uint8)
    if x.dtype.itemsize == 1:
        codes = (0, 8) if name == "float4_e2m1fn" else (0x80, 0x6F, 0x7C, 0xFC, 0x7F)
        blank = rng.random(shape) < 0.1
        bits = np.where(rare, rng.choice(codes, x.shape), x.view(np.uint8) * ~blank)
        return bits.astype(np.uint8).view(x.dtype)
    reach = 20 if x.dtype == np.float16 else pick(rng, (20, 70, 130))
    exponent = pick(rng, (rng.integers(-reach, reach, shape), reach - 6, -reach))
    moved = x.astype(float) * 2.0**exponent * (rng.random(shape) > 0.05)
    if rng.random() < 0.8:
        largest = float(ml_dtypes.finfo(x.dtype).max)
        moved = np.clip(moved, -largest, largest)
    return np.where(rare, rng.choice(SPECIALS, x.shape), moved).astype(x.dtype)


def extreme_job(seed):
    rng = np.random.default_rng(seed)
    setup = draw_setup(rng)
    ranks = setup.shape[0]
    job = draw_job(rng, replace(setup, shape=(ranks, 2 * ranks, 288, 8)))
    names = {"x1": job.x1_type, "x2": job.x2_type, "bias": "bias"}
    names |= {"x1_scale": "scale", "x2_scale": "scale"}
    job = replace(job, **{key: distort(rng, getattr(job, key), x) for key, x in names.items()})
    return job, draw_device(rng, job)


def worst(report):
    """The worst element's status. Many outputs here are suspect only for being undecided."""
    return ("pass", "suspect", "fail")[report.status_map.max()]


def check_kept(seed):
    job, device = extreme_job(seed)
    assert worst(aj.verify(device.run(job), **keywords(job))) == "pass", seed
    if not order_is_known(job):
        output = replace(device, order="random_tree").run(job)
        assert aj.verify(output, **keywords(job)).verdict != "fail", seed


def check_flushed(seed):
    job, _ = extreme_job(seed)
    output = aj.simulate(**keywords(job), driver="serial")
    assert worst(aj.verify(output, **keywords(job))) == "pass", seed


@pytest.mark.thorough
def test_a_device_that_keeps_subnormals_never_fails():
    for seed in range(60):
        check_kept(seed)


@pytest.mark.slow
def test_many_devices_that_keep_or_flush_subnormals_never_fail():
    for seed in range(60, 600):
        check_kept(seed)
    for seed in range(40):
        check_flushed(seed)


def verdicts(values, x1, x2, dtype=np.float32, **options):
    """The status of an output that is each of the values everywhere."""
    shape = x1.shape[1], x2.shape[2]
    options = {"target": None, "output_dtype": dtype} | options
    return [worst(aj.verify(np.full(shape, x, dtype), x1, x2, **options)) for x in values]


def partials(values, dtype):
    """Operands whose ranks have these partials in every element."""
    x1 = np.zeros((len(values), len(values), 256), dtype)
    x1[:, :, 0] = np.array(values)[:, None]
    return x1, np.ones((len(values), 256, 1), dtype)


def test_subnormal_inputs_may_be_kept_or_flushed_but_no_more():
    x1, x2 = np.full((1, 1, 4), 2.0**-130, BF16), np.full((1, 4, 1), 2.0**100, BF16)
    assert verdicts([2.0**-28, 0, 2.0**-26], x1, x2) == ["pass", "pass", "fail"]
    assert worst(aj.verify(aj.simulate(x1, x2), x1, x2, target=None)) == "pass"


def test_float16_subnormals_must_be_kept():
    x1, x2 = partials([2.0**-20, 2.0**-24], np.float16)
    assert verdicts([2.0**-20 + 2.0**-24, 2.0**-20, 0], x1, x2, np.float16) == [
        "pass",
        "fail",
        "fail",
    ]


def test_a_subnormal_scale_or_result_may_be_flushed():
    x1, x2 = np.ones((1, 1, 4), np.int8), np.ones((1, 4, 1), np.int8)
    scale = np.full((1, 1, 1), 2.0**-128, np.float32)
    assert verdicts([2.0**-126, 0, 2.0**-125], x1, x2, x2_scale=scale) == ["pass", "pass", "fail"]


def test_a_running_sum_may_be_flushed_in_an_unusual_order():
    # Of the true 12.5 units, half a unit is flushed if ranks 0 and 3 are added first.
    x1, x2 = np.ones((4, 4, 1), np.int8), np.ones((4, 1, 1), np.int8)
    scale = np.float32([1.5, 4, 8, -1]).reshape(4, 1, 1) * np.float32(2.0**-126)
    verdicts = [
        aj.verify(
            np.float32([[y * 2.0**-126]]), x1, x2, x2_scale=scale, target=None, rank=0
        ).verdict
        for y in (12.5, 12, 32)
    ]
    assert verdicts == ["pass", "suspect", "fail"]


def test_the_least_mx_scale_is_not_zero():
    x1, x2 = np.ones((1, 1, 32), E4M3), np.ones((1, 32, 1), E4M3)
    scales = {"x1_scale": np.uint8([[[[0, 255]]]]), "x2_scale": np.uint8([[[[254, 255]]]])}
    values = [32, 0, np.nextafter(np.float32(32), 64), np.nan]
    assert verdicts(values, x1, x2, **scales) == ["pass", "fail", "fail", "fail"]


def test_a_partial_that_overflows_is_lost():
    x1, x2 = partials([60000, -60000], np.float16)
    assert verdicts([np.nan, 0, np.inf], x1, 2 * x2, np.float16) == ["pass", "fail", "fail"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "950", "comm_mode": "ccu"}, ["pass", "fail", "fail"]),
        ({"target": "950"}, ["pass", "pass", "pass"]),
        (
            {"target": "950", "order": "ascending", "accumulate": "stepwise"},
            ["fail", "pass", "fail"],
        ),
    ],
)
def test_a_running_sum_overflows_only_where_the_order_allows(options, expected):
    x1, x2 = partials([40000, 40000, -40000, -40000], np.float16)
    assert verdicts([0, np.inf, np.nan], x1, x2, np.float16, **options) == expected


def test_aiv_overflows_in_the_direction_of_each_rank():
    x1, x2 = partials([40000, 40000, -40000, -40000], np.float16)
    report = aj.verify(np.full((4, 1), np.inf, np.float16), x1, x2, target="A3")
    assert report.status_map.ravel().tolist() == [0, 0, 2, 2]
    report = aj.verify(np.full((4, 1), np.nan, np.float16), x1, x2, target="A3")
    assert report.failing == 4
    x1, x2 = partials([40000, 40000, 1, -40000], np.float16)
    report = aj.verify(np.full((4, 1), np.inf, np.float16), x1, x2, target="A3")
    assert report.status_map.ravel().tolist() == [0, 0, 0, 2]


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_input_must_reach_its_row(special):
    x1, x2 = partials([1, 2, 3, 4], BF16)
    x1[2, :, 7] = special
    values = [np.nan, np.inf, -np.inf, 10]
    expected = ["pass" if str(x) == str(special) else "fail" for x in values]
    assert verdicts(values, x1, x2, BF16, target="950") == expected


def test_an_infinite_block_scale_leaves_nothing_finite():
    x1, x2 = np.ones((1, 1, 256), E4M3), np.ones((1, 256, 1), E4M3)
    x1[..., 0] = 0
    scales = {"x1_scale": np.float32([[[np.inf, 1]]]), "x2_scale": np.ones((1, 2, 1), np.float32)}
    assert verdicts([np.inf, 128, 0], x1, x2, **scales) == ["pass", "fail", "fail"]


def test_either_sign_of_zero_passes():
    x1, x2 = partials([0, -0.0], BF16)
    assert verdicts([0.0, -0.0, 2.0**-133], x1, x2, BF16) == ["pass", "pass", "fail"]
