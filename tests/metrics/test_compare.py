import dataclasses
import json
import math
import tracemalloc

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from ascendjax import AscendError, decode
from ascendjax._src.metrics.compare import compare
from ascendjax._src.metrics.standards import CHUNK

NAN, INF = math.nan, math.inf


def test_metrics_against_whole_array_formulas(rng):
    golden = rng.normal(size=(301, 200)).T  # Several chunks, and not contiguous.
    actual = (golden + rng.normal(size=golden.shape) / 100).astype(np.float32)
    result = compare(actual, golden, worst=7)
    error = np.abs(actual - golden)
    relative = error / (np.abs(golden) + 1e-7)
    ulps = error / 2.0 ** (np.floor(np.log2(np.abs(golden))) - 23)
    assert result.mismatches == golden.size > 3 * CHUNK
    assert (result.max_abs_error, result.max_rel_error) == (error.max(), relative.max())
    assert result.max_ulp_error == ulps.max()
    np.testing.assert_allclose(
        [result.mean_abs_error, result.mean_rel_error, result.mean_ulp_error, result.rmse],
        [error.mean(), relative.mean(), ulps.mean(), np.sqrt(np.mean(error**2))],
        rtol=1e-12,
    )
    norms = np.linalg.norm(actual.astype(float)) * np.linalg.norm(golden)
    assert result.cosine == pytest.approx(np.sum(actual * golden) / norms, rel=1e-12)
    order = np.unravel_index(np.argsort(-error, axis=None)[:7], error.shape)
    assert [x.index for x in result.worst] == list(zip(*order, strict=True))
    assert [x.actual for x in result.worst] == actual[order].tolist()


@pytest.mark.parametrize(
    "name",
    ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float8_e8m0fnu"],
)
def test_neighbours_are_one_ulp_apart(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    info = ml_dtypes.finfo(dtype)
    last = int(np.array(info.max, dtype).view(f"u{dtype.itemsize}"))
    values = np.arange(last + 1, dtype=f"u{dtype.itemsize}").view(dtype)
    result = compare(values[1:], values[:-1])
    assert result.max_ulp_error == result.mean_ulp_error == 1


def test_hifloat8_only_when_named():
    values = np.asarray(decode(np.arange(128, dtype=np.uint8), "hifloat8"))
    codes = np.argsort(values)[:-1].astype(np.uint8)
    result = compare(codes[1:], values[codes[:-1]], dtype="HiFloat8")
    assert result.max_ulp_error == result.mean_ulp_error == 1
    assert result.standards["mixed_tolerance"].verdict == "not_applicable"
    assert compare(codes, values[codes], dtype="hifloat8").verdict == "pass"
    assert compare(np.uint8([8]), np.uint8([9])).max_abs_error == 1
    assert compare(np.uint8([8]), np.uint8([9]), dtype="hifloat8").max_abs_error == 0.125


@pytest.mark.parametrize("a", [NAN, INF, -INF, 0.0])
@pytest.mark.parametrize("g", [NAN, INF, -INF, -0.0])
def test_nan_and_inf_by_position_and_sign(a, g):
    actual, golden = np.ones((2, 5000), np.float32)
    actual[7], golden[7] = a, g
    result = compare(actual, golden, standard="sample_isclose")
    same = a == g or (math.isnan(a) and math.isnan(g))
    assert result.standards["sample_isclose"].verdict == "pass"  # It forgives 1 in 1000.
    assert result.verdict == result.standards["mixed_tolerance"].verdict
    assert (result.verdict, result.nonfinite_mismatches) == (("pass", 0) if same else ("fail", 1))
    assert [x.index for x in result.worst] == ([] if same else [(7,)])
    assert result.max_abs_error == 0
    json.dumps(result.to_dict(), allow_nan=False)


def test_cosine_of_zeros():
    assert compare(np.zeros(3), np.zeros(3)).cosine == 1
    result = compare(np.zeros(3, "f4"), np.full(3, 1e-4))
    assert result.to_dict()["cosine"] == "nan"
    assert result.standards["msprobe_compare"].verdict == "fail"


def test_64_bit_integers_are_exact():
    result = compare(np.uint64([2**64 - 1, 5]), np.uint64([2**64 - 2, 5]))
    assert (result.verdict, result.mismatches, result.max_abs_error) == ("fail", 1, 1)
    assert (result.worst[0].actual, result.worst[0].golden) == (2**64 - 1, 2**64 - 2)
    assert compare(np.int64([-1]), np.uint64([2**64 - 1])).max_abs_error == 2.0**64
    assert compare(np.int64([2**62 + 1]), np.uint64([2**62 + 1])).verdict == "pass"
    assert compare(np.int64([-(2**63)]), np.int64([2**63 - 1])).max_abs_error == 2.0**64


@pytest.mark.parametrize(("dtype", "per_block"), [("int16", 16), ("uint64", 4)])
def test_integer_mismatches_are_located(dtype, per_block):
    places = [(0, 0, 1), (3, 5, 5 * per_block + 2), (700, 7, 8 * per_block - 1)]
    golden = np.zeros((701, 8 * per_block), dtype)
    actual = golden.copy()
    for size, (repeat, _, lane) in enumerate(places, 1):
        actual[repeat, lane] = size
    result = compare(actual.ravel(), golden.ravel())
    assert [(x.repeat, x.block, x.lane) for x in result.worst] == places
    assert result.lanes == tuple(lane for *_, lane in places)
    assert (result.verdict, result.standard) == ("fail", "exact")
    assert "and 2 more" in str(compare(actual, golden, worst=1))


def verdict(standard, count, error, value=1.0, dtype="float16"):
    """Scores 10000 elements of `value`, of which `count` are off by `error`."""
    golden = np.full(10_000, value)
    actual = golden.astype(getattr(ml_dtypes, dtype, dtype))
    actual[:count] = value + error
    return compare(actual, golden, standard=standard).verdict


@pytest.mark.parametrize(
    ("standard", "passing", "failing"),
    [
        ("exact", (0, 0), (1, 2**-10)),
        ("mixed_tolerance", (100, 0.05), (101, 0.05)),
        ("mixed_tolerance", (1, 0.099), (1, 0.101)),
        ("mixed_tolerance", (1, 32, 1024), (1, 33, 1024)),
        ("mere_mare", (4999, 2**-9), (5001, 2**-9)),
        ("mere_mare", (1, 9 * 2**-10), (1, 11 * 2**-10)),
        ("sample_isclose", (10, 5), (11, 5)),
        ("sample_isclose", (11, 2**-9), (11, 3 * 2**-10)),
        ("msprobe_compare", (1, 1), (1, 1.01)),
        ("msprobe_compare", (1000, -4e-4, 4e-4), (1000, -0.5, 0.5)),
        ("msprobe_compare", (1800, -4e-4, 4e-4), (2000, -4e-4, 4e-4)),
        ("msprobe_api", (99, 0.02), (100, 0.02)),
        ("msprobe_api", (9, 0.002, 1, "float32"), (10, 0.002, 1, "float32")),
        ("msprobe_api", (500, 9e-4, 0.01), (500, 11e-4, 0.01)),
        ("torch_npu", (500, 100), (501, 100)),
        ("torch_npu", (10_000, 0.049, 0), (10_000, 0.051, 0)),
        ("torch_npu", (10_000, 5.25, 100), (10_000, 5.375, 100)),
        ("torch_npu", (1, 0.09, 1, "bfloat16"), (1, 0.11, 1, "bfloat16")),
    ],
)
def test_each_side_of_each_limit(standard, passing, failing):
    assert (verdict(standard, *passing), verdict(standard, *failing)) == ("pass", "fail")


@pytest.mark.parametrize(
    ("dtype", "rtol", "atol", "limit"),
    [
        ("float16", 2**-10, 2**-10, 0.1),
        ("bfloat16", 2**-7, 2**-7, 0.1),
        ("float32", 2**-13, 2**-13, 0.01),
        ("float8_e4m3fn", 2**-3, 2**-3, 1),
        ("float8_e5m2", 2**-2, 2**-2, 1),
    ],
)
def test_every_figure_of_the_mixed_tolerance(dtype, rtol, atol, limit):
    def judge(actual, golden):
        actual = np.asarray(actual).astype(getattr(ml_dtypes, dtype, dtype))
        return compare(actual, golden, standard="mixed_tolerance").verdict

    for value in (1, 4):  # The golden at which `value` is off by just the tolerance.
        edge = (value - atol) / (1 + rtol)
        assert (judge(value, edge + 1e-12), judge(value, edge - 1e-12)) == ("pass", "fail")
    golden = np.zeros(200)
    one_off = np.arange(200) == 0
    assert judge(one_off * 0.8 * limit, golden) == "pass"
    assert judge(one_off * 1.25 * limit, golden) == "fail"


def test_the_default_is_the_mixed_tolerance():
    result = compare(np.float32([1.0005]), np.float32([1]))
    assert (result.standard, result.verdict) == ("mixed_tolerance", "fail")


@pytest.mark.parametrize(
    ("count", "factor", "levels"),
    [(100, 1.1, 3), (100, 1.4, 2), (100, 1.9, 1), (100, 2.1, 0), (1, 3, 2), (1, 6, 1), (1, 11, 0)],
)
def test_dual_benchmark_levels(count, factor, levels):
    golden, benchmark = np.ones(100), np.full(100, 1 + 2**-10, np.float32)
    actual = benchmark.copy()
    actual[:count] = 1 + factor * 2**-10
    result = compare(actual, golden, benchmark=benchmark)
    verdicts = [result.standards[f"dual_benchmark_l{level}"].verdict for level in range(3)]
    assert verdicts == ["pass"] * levels + ["fail"] * (3 - levels)
    assert (result.standard, result.verdict) == ("dual_benchmark_l1", verdicts[1])


def test_dual_benchmark_edge_cases():
    def dual(actual, golden, benchmark):
        result = compare(np.float16(actual), golden, benchmark=np.float16(benchmark))
        return result.standards["dual_benchmark_l0"].verdict

    assert dual([1, 1, 0], [0.0] * 3, [0] * 3) == "pass"  # Small values are only counted.
    assert dual([1, 1, 1], [0.0] * 3, [0] * 3) == "fail"
    assert dual([1.001], [1.0], [1]) == "fail"
    assert dual([INF], [7e4], [INF]) == "pass"
    assert dual([INF], [6e4], [6e4]) == "fail"


@pytest.mark.parametrize(
    ("dtype", "bound", "error"),
    [
        ("float16", 2**-11, 2**-16),
        ("bfloat16", 2**-8, 2**-16),
        ("float32", 2**-14, 2**-30),
        ("float8_e4m3fn", 2**-4, 2**-6),
        ("float8_e5m2", 2**-3, 2**-5),
    ],
)
def test_dual_benchmark_small_value_limits(dtype, bound, error):
    def dual(count, actual, golden):
        a, b = (np.full(count, x).astype(getattr(jnp, dtype)) for x in (actual, golden))
        return (
            compare(a, np.full(count, golden), benchmark=b).standards["dual_benchmark_l1"].verdict
        )

    assert (dual(1, 1, 0.75 * bound), dual(1, 1, bound)) == ("pass", "fail")
    assert (dual(3, error, 0.0), dual(3, 1.25 * error, 0.0)) == ("pass", "fail")


def test_result_is_frozen_and_has_no_truth_value():
    result = compare(jnp.ones(3, jnp.bfloat16), np.ones(3, ">f4"))
    assert str(result).startswith("pass (mixed_tolerance): 0 of 3 elements differ")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.verdict = "fail"
    for value in (result, result.standards["exact"]):
        with pytest.raises(AscendError, match="verdict"):
            bool(value)


def test_scalars_and_bools():
    assert compare(np.float32(1), 3).worst[0].index == ()
    assert "True" in str(compare([True, False], [True, True]))


@pytest.mark.parametrize(
    ("actual", "golden", "options", "message"),
    [
        (np.ones((2, 3)), np.ones(3), {}, "must be the same"),
        (np.ones((2, 3)), np.ones((3, 2)), {}, "transpose"),
        (np.ones(3), np.ones(3), {"benchmark": np.ones(1)}, "benchmark has"),
        (np.ones(0), np.ones(0), {}, "nothing to compare"),
        (np.ones(3, "u1"), np.ones(3), {}, "hifloat8"),
        (np.ones(3, "f2"), np.ones(3), {"dtype": "bf16"}, "only names"),
        (np.int64([2**53 + 1]), np.float64([2**53]), {}, "too large"),
        ([2**64 - 1, -1], [2**64 - 2, -1], {}, "give it a dtype"),
        (np.ones(3, complex), np.ones(3), {}, "dtype of actual"),
        ("a.npy", np.ones(3), {}, "read_tensor"),
        (np.ones(3), np.ones(3), {"standard": "best"}, "mixed_tolerance"),
        (np.ones(3, "f2"), np.ones(3), {"standard": "dual_benchmark_l0"}, "needs a benchmark"),
        (np.ones(3), np.ones(3), {"worst": -1}, "at least 0"),
    ],
)
def test_refusals(actual, golden, options, message):
    with pytest.raises(AscendError, match=message):
        compare(actual, golden, **options)


def test_large_outputs_are_not_widened_whole():
    actual = np.ones((2048, 1024), np.float16)
    tracemalloc.start()
    try:
        assert compare(actual.T, actual.reshape(1024, 2048)).verdict == "pass"
        assert tracemalloc.get_traced_memory()[1] < actual.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("dtype", "size"), [(ml_dtypes.bfloat16, 1e-3), (np.float16, 1e-4), (np.float32, 1e-30)]
)
def test_an_error_as_large_as_a_small_golden_fails_by_default(rng, dtype, size):
    golden = (rng.normal(size=4096) * size).astype(np.float32)
    right = golden.astype(dtype)
    assert compare(right, golden).verdict == "pass"
    one_tile = np.concatenate([0 * right[:16], right[16:]])
    for wrong in (0 * right, -right / 4, right / 2, one_tile):
        result = compare(wrong.astype(dtype), golden)
        assert (result.verdict, result.standards["mixed_tolerance"].verdict) == ("fail", "pass")
        assert "a quarter of the golden" in str(result)
        assert compare(wrong.astype(dtype), golden, benchmark=right).verdict == "fail"
        assert compare(wrong.astype(dtype), golden, standard="mixed_tolerance").verdict == "pass"


def test_cancellation_and_underflow_are_no_gross_errors():
    assert compare(np.float16([1e-3, 1e-5]), np.float32([1e-3, 0])).verdict == "pass"
    assert compare(np.float16([0, 0]), np.float32([1e-9, 2e-9])).verdict == "pass"
