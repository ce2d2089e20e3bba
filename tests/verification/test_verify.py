import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.ops.operators import REDUCE_SCATTER
from ascendjax._src.ops.plan import plan_call
from ascendjax._src.verification import envelope, intervals, judge
from ascendjax._src.verification.intervals import USUAL_SUMS
from ascendjax._src.verification.judge import golden
from tests.campaign.device import Device
from tests.campaign.jobs import USUAL_ORDERS, Setup, draw_job, keywords

BF16, E4M3 = ml_dtypes.bfloat16, "float8_e4m3fn"
SHAPE = 4, 8, 300, 24
PLAIN = Setup("950", "ccu", "unquantized", ("bfloat16",) * 2, "bfloat16", SHAPE, bias=True)
INT8 = Setup("A3", "aiv", "channel", ("int8",) * 2, "float16", SHAPE, bias=True)
TENSOR = Setup("950", "ccu", "tensor", (E4M3,) * 2, "float32", SHAPE, bias=True)
BLOCK = replace(TENSOR, scheme="block", bias=False)
MX = replace(TENSOR, scheme="mx")
ASCENDING = Device("sequential", "ascending", False)
OWN_FIRST = Device("sequential", "own_first", True)


def golden_of(job, **more):
    return golden(*plan_call(REDUCE_SCATTER, **keywords(job)), **more)


def next_up(x):
    return (x.view(f"i{x.itemsize}") + 1).view(x.dtype)


def coarse(rng, job):
    """Small integers and power-of-two scales, on which every accumulator is exact."""

    def integers(x):
        return None if x is None else rng.integers(-8, 9, x.shape).astype("f4").astype(x.dtype)

    job = replace(job, x1=integers(job.x1), x2=integers(job.x2), bias=integers(job.bias))
    for name in ("x1_scale", "x2_scale") if job.scheme in ("block", "mx") else ():
        exponents = rng.integers(-2, 2, getattr(job, name).shape)
        scale = (127 + exponents).astype("u1") if job.scheme == "mx" else np.float32(2.0**exponents)
        job = replace(job, **{name: scale})
    return job


@pytest.mark.parametrize("setup", [PLAIN, TENSOR, BLOCK, MX], ids=lambda x: x.scheme)
def test_exact_sums_are_checked_bit_for_bit(rng, setup):
    job = coarse(rng, draw_job(rng, setup))
    output = ASCENDING.run(job)
    assert golden_of(job).tobytes() == output.tobytes()
    assert aj.verify(output, **keywords(job)).verdict == "pass"
    assert aj.verify(next_up(output), **keywords(job)).failing == output.size


@pytest.mark.thorough
@pytest.mark.parametrize("setup", [INT8, replace(INT8, word=True)], ids=["float", "word"])
def test_int8_is_checked_bit_for_bit(rng, setup):
    job = draw_job(rng, setup)
    output, options = OWN_FIRST.run(job), keywords(job) | {"order": "own_first"}
    assert golden_of(job).tobytes() == output.tobytes()
    assert aj.verify(output, **options).verdict == "pass"
    assert aj.verify(next_up(output), **options).failing == output.size


def test_a_bias_off_the_grid_is_not_exact():
    x1, x2 = np.zeros((1, 1, 3), np.float32), np.ones((1, 3, 1), np.float32)
    x1[0, 0, :2], bias = (2.0**20, -(2.0**20)), np.float32([[0.01]])
    for output in (0.0, 0.01):  # The bias is added first, or last.
        assert not aj.verify(
            np.float32([[output]]), x1, x2, bias=bias, target=None
        ).status_map.any()


def test_a_sum_just_past_the_exact_range_may_round():
    x1, x2 = np.float32([[[2**24 - 2, 1, 1, 1]]]), np.ones((1, 4, 1), np.float32)
    assert aj.verify(np.float32([[2**24 + 2]]), x1, x2, target=None).verdict == "pass"
    x1 = np.float32([[[2**24 - 4, 1, 1, 1]]])
    assert aj.verify(np.float32([[2**24]]), x1, x2, target=None).verdict == "fail"


def test_the_two_envelopes_have_the_documented_widths(rng):
    k = 4096
    x1, x2 = rng.normal(size=(1, 1, k)).astype("f4"), rng.normal(size=(1, k, 1)).astype("f4")
    center, size = x1[0].astype(float) @ x2[0], np.abs(x1[0]) @ np.abs(x2[0])
    expected, guaranteed = 8 * k**0.5 * 2.0**-24, k * 2.0**-23
    offsets = 0.99 * expected, 1.01 * expected, guaranteed, 1.01 * guaranteed
    for sign in (1, -1):
        outputs = [np.float32(center + sign * x * size) for x in offsets]
        verdicts = [aj.verify(y, x1, x2, target=None).verdict for y in outputs]
        assert verdicts == ["pass", "suspect", "suspect", "fail"]


def test_a_short_sum_leaves_room_for_five_other_roundings(rng):
    half = rng.normal(size=8).astype("f4")
    x1, x2 = np.append(half, -half).reshape(1, 1, 16), np.full((1, 16, 1), 1.1, "f4")
    unit = 2.0**-24 * (np.abs(x1[0]) @ x2[0])
    # 16 + 5 roundings: 8 * sqrt(21) = 36.7 units are expected, and 2 * 21 guaranteed.
    reports = [aj.verify(n * unit, x1, x2, target=None) for n in (36.5, 37, 41.9, 42.1)]
    assert [report.status_map.item() for report in reports] == [0, 1, 1, 2]


@pytest.mark.thorough
def test_a_truncating_accumulator_is_at_worst_suspect_and_a_narrow_one_can_be_declared(rng):
    x1, x2 = rng.random((1, 4, 2048), "f4"), rng.random((1, 2048, 4), "f4")

    def truncated(bits):
        total = np.zeros((4, 4))
        for a, b in zip(x1[0].T, x2[0], strict=True):
            total = ((total + np.outer(a, b)).view("i8") & -(1 << 53 - bits)).view(float)
        return total.astype("f4")

    assert aj.verify(truncated(24), x1, x2, target=None).verdict == "suspect"
    assert aj.verify(truncated(18), x1, x2, target=None).verdict == "fail"
    assert aj.verify(truncated(18), x1, x2, target=None, accumulator_bits=18).verdict == "suspect"


def spread_partials(values):
    x1 = np.zeros((len(values), len(values), 256), BF16)
    x1[:, :, 0] = np.array(values)[:, None]
    return x1, np.ones((len(values), 256, 1), BF16)


def test_a_value_between_two_rotations_fails():
    # Rank 0 gets 256 + 1 - 256 + 1 = 1, 256 - 256 + 1 + 1 = 2 or 256 + 1 + 1 - 256 = 0.
    x1, x2 = spread_partials([256, 1, -256, 1])
    verdicts = [
        aj.verify(np.full((1, 1), y, BF16), x1, x2, target="A3", rank=0).verdict
        for y in (0, 1, 2, 0.5, 3)
    ]
    assert verdicts == ["pass", "pass", "pass", "fail", "fail"]


def test_an_unknown_order_has_three_verdicts():
    x1, x2 = spread_partials([256, 1, -256, 1])
    verdicts = [
        aj.verify(np.full((1, 1), y, BF16), x1, x2, target="950", rank=0).verdict
        for y in (2, 1, 0.5, 8)
    ]
    assert verdicts == ["pass", "pass", "suspect", "fail"]
    x1, x2 = spread_partials([25, 1, -25, 1])  # Exact in any order.
    assert aj.verify(next_up(np.full((4, 1), 2, BF16)), x1, x2, target="950").failing == 4


@pytest.mark.thorough
def test_an_unknown_order_allows_one_rounding_for_each_addition():
    x1, x2 = spread_partials([256, 1, -256, 1])  # 2 +- 3 * 258 * 2**-8
    verdicts = [
        aj.verify(np.full((1, 1), y, BF16), x1, x2, target="950", rank=0).verdict
        for y in (-1.0625, -1, 5, 5.0625)
    ]
    assert verdicts == ["fail", "suspect", "suspect", "fail"]


@pytest.mark.parametrize("order", [*USUAL_ORDERS, "rotated_own_first", "rotated_ascending"])
def test_exact_partials_identify_the_rank_sum(rng, order):
    job = coarse(rng, draw_job(rng, replace(PLAIN, comm_mode="ai_cpu", shape=(8, 16, 256, 64))))
    output = Device("tiled", order, True).run(job)
    report = aj.verify(output, **keywords(job))
    assert report.rank_sums[0] == f"{order}/stepwise"
    assert all(name.startswith("rotated") for name in report.rank_sums[1:])
    assert f"{order}/stepwise" in str(report)
    assert aj.verify(output, **keywords(job), order=order).verdict == "pass"
    assert aj.verify(output, **keywords(job), accumulate="float32").verdict == "fail"


def test_rank_sums_are_not_mentioned_when_all_fit():
    x1, x2 = spread_partials([1, 2, 3, 4])
    report = aj.verify(np.full((4, 1), 10, BF16), x1, x2, target="950")
    assert len(report.rank_sums) == len(USUAL_SUMS)
    assert "fit" not in str(report)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("w", "x"),
    [
        (("hifloat8", "tensor"), ("hifloat8", "tensor")),
        ((E4M3, (128, 128)), (E4M3, (1, 128))),
        (("float4_e2m1fn", "mx"), None),
    ],
    ids=["hifloat8", "deepseek", "weights_only"],
)
def test_quantized_arrays_with_x2_stored_n_first(rng, w, x):
    def stacked(shape, how):
        values = jnp.asarray(rng.normal(size=shape), jnp.bfloat16)
        quantize = jax.vmap(lambda own: aj.quantize(own, aj.Quantizer(*how)))
        return jax.jit(quantize)(values) if how else values

    x1, x2 = stacked((2, 4, 288), x), stacked((2, 136, 288), w)
    output = aj.simulate(x1, x2, transpose_x2=True)
    assert aj.verify(output, x1, x2, transpose_x2=True, target=None).verdict == "pass"
    assert aj.verify(output[::-1], x1, x2, transpose_x2=True, target=None).verdict == "fail"


@pytest.mark.parametrize("ranks", [1, 3, 64])
def test_rank_counts(rng, ranks):
    job = draw_job(rng, replace(PLAIN, target=None, comm_mode=None, shape=(ranks, ranks, 20, 8)))
    assert aj.verify(Device("tiled", "ring", False).run(job), **keywords(job)).verdict == "pass"
    assert aj.verify(2 * golden_of(job), **keywords(job)).findings[0].kind == "uniform_factor"


@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 4), (4, 8, 0), (4, 0, 4)])
def test_empty_axes(m, k, n):
    x1, x2 = np.ones((2, m, k), BF16), np.ones((2, k, n), BF16)
    bias, options = np.ones((2, n), BF16), {"target": None}
    output = golden(*plan_call(REDUCE_SCATTER, x1, x2, bias=bias))
    assert output.tolist() == np.full((2, m // 2, n), 2).tolist()
    if not output.size:
        with pytest.raises(aj.AscendError, match="nothing to verify"):
            aj.verify(output, x1, x2, bias=bias, **options)
        return
    report = aj.verify(output, x1, x2, bias=bias, **options)
    assert (report.verdict, report.status_map.shape) == ("pass", (m, n))
    assert aj.verify(output * 0, x1, x2, bias=bias, **options).failing == m * n


def test_one_shard_alone(rng):
    job = draw_job(rng, INT8)
    output = OWN_FIRST.run(job)
    assert aj.verify(output[2], **keywords(job), rank=2).verdict == "pass"
    report = aj.verify(output[1], **keywords(job), rank=2)
    assert (report.status_map.shape, report.first[0]) == ((2, 24), 4)
    assert "rank 2 holds shard 1" in report.findings[0].message


@pytest.mark.thorough
def test_the_tile_size_does_not_change_the_verdict(rng, monkeypatch):
    job = draw_job(rng, replace(MX, output="bfloat16", shape=(4, 20, 300, 20)))
    output = replace(ASCENDING, gains=np.array([[1], [1], [1.01], [1]])).run(job)
    whole, expected, calls = aj.verify(output, **keywords(job)), golden_of(job), []
    for module, name in (
        (envelope, "_X2_ELEMENTS"),
        (envelope, "_X1_ELEMENTS"),
        (judge, "_CHUNK_ELEMENTS"),
    ):
        monkeypatch.setattr(module, name, 24)
    tiled = aj.verify(output, **keywords(job), progress=lambda *x: calls.append(x))
    assert np.array_equal(tiled.status_map, whole.status_map)
    assert tiled.findings == whole.findings
    assert len(calls) > 9
    assert sorted(calls) == calls
    assert calls[-1] == (400, 400)
    assert golden_of(job, progress=lambda *x: calls.append(x)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("x64", [False, True])
def test_scale_words_mean_the_same_with_x64_on_and_off(rng, x64):
    job = draw_job(rng, replace(INT8, word=True))
    with jax.enable_x64(x64):
        assert aj.verify(OWN_FIRST.run(job), **keywords(job)).verdict == "pass"


@jax.enable_x64(False)
def test_float64_operands_are_narrowed_as_the_operator_narrows_them():
    x1, x2 = np.full((1, 1, 1), 1 + 2.0**-30), np.ones((1, 1, 1))
    assert aj.verify(np.float32([[1]]), x1, x2, target=None).verdict == "pass"
    assert aj.verify(next_up(np.float32([[1]])), x1, x2, target=None).verdict == "fail"


@pytest.mark.parametrize("container", [None, np.float32, np.float64])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_output_dtype_is_read_from_actual(rng, dtype, container):
    job = draw_job(rng, replace(TENSOR, output=dtype))
    output = ASCENDING.run(job)
    options = keywords(job) | {"output_dtype": None}
    report = aj.verify(output.astype(container or output.dtype).reshape(8, 24), **options)
    assert (report.verdict, report.output_dtype) == ("pass", dtype)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda y: y[0], {}, "pass that rank as rank="),
        (lambda y: y, {"rank": 1}, "leave rank out"),
        (lambda y: y[0], {"rank": 4}, "rank is 4; it must be from 0 to 3"),
        (np.ravel, {}, r"reshape it to \(4, 2, 24\)"),
        (lambda y: y[:, :, :3], {}, r"actual has shape \(4, 2, 3\)"),
        (lambda y: y.view(np.uint16), {}, "raw bits"),
        (lambda y: y.astype("f4") * 1.001, {}, "bfloat16 cannot represent"),
        (lambda y: y.astype("f4") * 1.001, {"output_dtype": None}, "bfloat16 cannot represent"),
        (lambda y: y.astype("f2"), {}, "actual is float16, but the output dtype is bfloat16"),
        (lambda y: None, {}, "actual is a NoneType"),
        (lambda y: y, {"order": "random"}, "order is 'random'"),
        (lambda y: y, {"accumulate": "wide"}, "accumulate is 'wide'"),
        (lambda y: y, {"accumulator_bits": 32}, "from 8 to 24"),
        (lambda y: y, {"progress": True}, "progress is True"),
        (lambda y: y, {"target": "A2"}, "comm_mode cannot be"),
    ],
)
def test_refusals(rng, change, options, message):
    job = draw_job(rng, PLAIN)
    with pytest.raises(aj.AscendError, match=message):
        aj.verify(change(golden_of(job)), **keywords(job) | options)


def test_tracers_are_refused_and_the_target_must_be_given():
    x1, x2 = spread_partials([1, 2])
    with pytest.raises(aj.AscendError, match="x1 is traced"):
        jax.jit(lambda x: aj.verify(np.ones((2, 1), BF16), x, x2, target=None))(x1)
    with pytest.raises(TypeError, match="target"):
        aj.verify(np.ones((2, 1), BF16), x1, x2)


def test_the_report_and_the_assertion():
    x1, x2 = spread_partials([256, 1, -256, 1])
    right, unusual, wrong = (np.array([[2], [2], [x], [2]], BF16) for x in (2, 0.5, np.nan))
    report = aj.assert_verifies(right, x1, x2, target="950")
    with pytest.raises(aj.AscendError, match="verdict"):
        bool(report)
    with pytest.raises(AssertionError, match="suspect: of 4 elements, 0 fail and 1 are suspect"):
        aj.assert_verifies(unusual, x1, x2, target="950")
    assert aj.assert_verifies(unusual, x1, x2, target="950", allow_suspect=True).suspect == 1
    with pytest.raises(AssertionError, match="NaN in row 0 of rank 2, column 0"):
        aj.assert_verifies(wrong, x1, x2, target="950", allow_suspect=True)
    report = aj.verify(wrong, x1, x2, target="950")
    assert (report.status_map.dtype, report.status_map.ravel().tolist()) == (np.uint8, [0, 0, 2, 0])
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["verdict"], data["first"], data["findings"][0]["rank"]) == ("fail", [2, 0], 2)


@np.errstate(all="ignore")
def test_the_fast_float16_rounding_equals_numpys(rng):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype("f4").view("i4")
    near = halves[:, None] + np.int32([-1, 0, 1, 0xFFF, 0x1000, 0x1001])
    small = (np.arange(-4096, 4096, dtype="f4") * np.float32(2.0**-26)).view("i4")
    x = np.concatenate([near.ravel(), small, rng.integers(-(2**31), 2**31, 10**5, "i4")]).view("f4")
    ours, expected = intervals.round_to(x, np.float16), x.astype(np.float16).astype("f4")
    np.testing.assert_array_equal(ours, expected)
    assert np.array_equal(np.signbit(ours), np.signbit(expected))


def test_the_fast_bfloat16_rounding_equals_that_of_ml_dtypes():
    low_halves = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = ((np.arange(2**16, dtype="u4") << 16)[:, None] + low_halves).view("f4")
    x = x[~np.isnan(x)]
    assert intervals.round_without_nan(x, BF16).tobytes() == x.astype(BF16).astype("f4").tobytes()
