"""What each chip takes, its status for what it does not, and the two-phase call."""

import jax
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import aclnn
from ascendjax._src.ops.operators import REDUCE_SCATTER
from ascendjax._src.ops.plan import plan_call
from tests.mapping import AXIS, MAPS
from tests.oracles.matmul import Case, rank_sum
from tests.oracles.numbers import DTYPES, assert_same

E4M3, E2M1, E8M0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"
F16, BF16, F32 = "float16", "bfloat16", "float32"
ACCEPTED = "accepted"


def t(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, DTYPES[dtype])


def call(dtype, target, m=64, k=256, n=128, **more):
    return {"x1": t(dtype, m, k), "x2": t(dtype, k, n), "target": target, "world_size": 4} | more


def mx(dtype, k=256, n=128, **more):
    scales = {"x1_scale": t(E8M0, 64, -(-k // 64), 2), "x2_scale": t(E8M0, -(-k // 64), n, 2)}
    return call(dtype, "950", k=k, n=n, **scales | more)


INT8 = call("int8", "A2", x2_scale=t(F32, 1, 128))
TENSOR = call(E4M3, "950", x1_scale=t(F32, 1), x2_scale=t(F32, 1))
BLOCK = call(E4M3, "950", x1_scale=t(F32, 1, 2), x2_scale=t(F32, 2, 1))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (call(F16, "a3", k=65534), ACCEPTED),
        (call(F16, "A3", k=65535), 161002),
        (call(F16, "A3", k=255), 161002),
        (call(F16, "A3", m=6), 161002),
        (call(F16, "A3", world_size=16), 561002),
        (call(F16, "950", world_size=64), ACCEPTED),
        (call(F16, "950", world_size=1), 561002),
        (call(F16, "310"), 561000),
        (call(F16, "A2", x1=None), 161001),
        (call(F16, "A2", group=None), 161001),
        (call(F16, "A2", reduce_op="max"), 161002),
        (call(F16, "A2", comm_turn=1), 161002),
        (call(F16, "A2", stream_mode=0), 161002),
        (call(F32, "A2"), 161002),
        (call(F16, "A2", comm_mode="ccu"), 561002),
        (call(F16, "950", comm_mode="aiv"), 161002),
        (call(F16, "A2", x2=t(BF16, 256, 128)), 561002),
        (call(F16, "950", x2=t(BF16, 256, 128)), 161002),
        (call(F16, "A2", bias=t(F32, 128)), ACCEPTED),
        (call(F16, "A2", bias=t(BF16, 128)), 561002),
        (call(F16, "950", bias=t(F32, 128)), 161002),
        (call(F16, "950", bias=t(F16, 64)), 561002),
        (call(F16, "A2", output_dtype=BF16), 561002),
        (call(F16, "A2", x2_scale=t(F32, 1, 128)), None),
        (call(F16, "950", x1_scale=t(F32, 1), x2_scale=t(F32, 1)), 561002),
        (call(F16, "A2", m=0), None),
        (call(F16, "950", m=0), ACCEPTED),
        (call(F16, "950", m=63 * 1024, n=2**17), ACCEPTED),
        (call(F16, "950", m=63 * 1024 + 4, n=2**17), 561002),
        (call(F16, "950", block_size=1), 561002),
        (call(F16, "950", quant_scale=t(F32, 1)), 561002),
        (call(F16, "950", k=8, quant_scale=t(F32, 1)), 161002),
        (call(F16, "950", amax_out=t(F32, 0)), 161002),
        (call(F16, "A2", amax_out=t(F32, 0)), ACCEPTED),
        (call(F16, "A2", amax_out=t(F32, 1)), None),
        (INT8 | {"x1_scale": t(F32, 64), "x2_scale": t(F32, 128)}, ACCEPTED),
        (INT8 | {"x2_scale": None}, 561002),
        (INT8 | {"x2_scale": t(F32, 1)}, None),
        (INT8 | {"x2_scale": t("int64", 1, 128), "output_dtype": BF16}, 561002),
        (INT8 | {"output_dtype": F32}, 161002),
        (INT8 | {"comm_mode": "aicpu"}, 561002),
        (INT8 | {"group_size": 32}, None),
        (INT8 | {"target": "950"}, 161002),
        (TENSOR | {"block_size": 128, "group_size": 0}, ACCEPTED),
        (TENSOR | {"x1_scale": None}, 161002),
        (TENSOR | {"x1_scale": None, "world_size": 1}, 161002),
        (TENSOR | {"x2_scale": t(F32, 128)}, 561002),
        (TENSOR | {"x1_scale": t(F32, 64, 1), "x2_scale": t(F32, 1, 128)}, 561002),
        (TENSOR | {"bias": t(F16, 128)}, 561002),
        (TENSOR | {"group_size": (128, 128, 128)}, 561002),
        (TENSOR | {"x1": t(E4M3, 0, 256)}, 161002),
        (BLOCK, ACCEPTED),
        (BLOCK | {"group_size": (128, 0, 0)}, ACCEPTED),
        (BLOCK | {"group_size": 0}, 561002),
        (BLOCK | {"x1_scale": t(F32, 64, 2), "group_size": (1, 128, 128)}, 561002),
        (BLOCK | {"bias": t(F32, 128)}, 561002),
        (mx(E4M3, group_size=0), ACCEPTED),
        (mx(E4M3, k=288, group_size=0), 561002),
        (mx(E4M3, k=257), ACCEPTED),
        (mx("hifloat8", x1_dtype="hifloat8", x2_dtype="hifloat8"), 561002),
        (mx(E2M1), ACCEPTED),
        (mx(E2M1, k=257), 161002),
        (mx(E2M1, n=127), 161002),
        (mx(E2M1, x1_scale=t(F32, 1), x2_scale=t(F32, 1)), 161002),
        (mx(E2M1, x2=t(E4M3, 256, 128)), 161002),
    ],
)
def test_verdict_and_status(arguments, status):
    try:
        size, executor = aclnn.matmul_reduce_scatter_v2_get_workspace_size(**arguments)
    except aj.AscendError as error:
        assert error.status == status, error
    else:
        assert status == ACCEPTED
        m, n = arguments["x1"].shape[0], arguments["x2"].shape[1]
        assert (size, executor.output.shape) == (4 * m * n, (m // arguments["world_size"], n))


@pytest.mark.parametrize("granularity", ["channel", (1, 128), (100, 128)])
def test_the_950_refuses_quantized_arrays_in_other_blocks(granularity):
    q = aj.quantize(np.ones((200, 256)), aj.Quantizer(E4M3, granularity))
    with pytest.raises(aj.AscendError, match="On 950") as refusal:
        aj.quant_matmul(q, q, target="950")
    assert refusal.value.status == 561002


def test_the_second_phase_runs_what_the_first_planned(rng):
    case = Case(
        "hifloat8", "hifloat8", "tensor", "tensor", F32, F32, True, (8, 256, 6), "950", "ccu"
    )
    arrays, options = case.draw(rng, 4)
    _, executor = aclnn.matmul_reduce_scatter_v2_get_workspace_size(
        **{name: x[0] for name, x in arrays.items()}, **options, world_size=4, group=AXIS
    )
    run = MAPS["pmap"](lambda arrays: aclnn.matmul_reduce_scatter_v2(executor, **arrays))
    assert_same(run(arrays), rank_sum(case.partials(arrays)))
    with pytest.raises(aj.AscendError, match="bias is None"):
        run(arrays | {"bias": None})
    with pytest.raises(aj.AscendError, match="world_size is 2"):
        run({name: x[:2] for name, x in arrays.items()})


def test_a_bias_that_the_kernel_drops_is_refused_but_its_output_can_be_verified():
    x1, x2 = np.ones((1, 256), np.int8), np.ones((256, 1), np.int8)
    operands = {"x2_scale": aclnn.pack_scale([[1.0]]), "bias": np.float32([7])}
    assert aj.quant_matmul(x1, x2, **operands) == 263
    with pytest.raises(aj.AscendError, match="never adds the bias") as refused:
        aj.quant_matmul(x1, x2, **operands, target="A2")
    assert refused.value.status is None  # The chip itself accepts the call.
    assert aj.quant_matmul(x1, x2, x2_scale=operands["x2_scale"], target="A2") == 256
    assert aj.quant_matmul(x1, x2, **operands, x1_scale=np.float32([1]), target="A2") == 263
    for output, verdict in ((256, "pass"), (263, "fail")):
        with pytest.warns(UserWarning, match="judged without the bias"):
            report = aj.verify(
                np.float16([[output]]), x1, x2, **operands, operator="quant_matmul", target="A2"
            )
        assert report.verdict == verdict


@pytest.mark.parametrize("comm_mode", ["aicpu", "ai_cpu"])
def test_the_older_mode_takes_only_a_zero_bias(comm_mode):
    x = np.ones((2, 256), np.float16)

    def run(bias):
        return aj.quant_matmul(x, x.T, bias=bias, target="A2", comm_mode=comm_mode)[0]

    assert run(np.float16([0, -0.0])).tolist() == [256, 256]
    with pytest.raises(aj.AscendError, match="zeros"):
        run(np.float16([0, 1]))
    assert_same(jax.jit(run)(np.float16([0, 1])), np.float16([256, np.nan]))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(F16, F16, bias=F16, out=F16, target="A2"), "no bias"),
        (Case(E4M3, E4M3, (128, 128), (128, 128), target="950"), "multiple of 128"),
        (Case(E2M1, E2M1, "mx", "mx", shape=(2, 256, 3), target="950"), "even"),
    ],
    ids=str,
)
def test_all_gather_matmul_refuses_what_a_chip_lacks(rng, case, message):
    arrays, options = case.draw(rng, 2)
    with pytest.raises(aj.AscendError, match=message):
        MAPS["vmap"](lambda a: aj.all_gather_matmul(**a, **options, axis_name=AXIS))(arrays)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "order"),
    [
        (F16, 2048, 513, "ascending"),
        (F16, 2050, 513, "own_first"),
        (BF16, 2, 45 * 2**20 - 1, "ascending"),
        (BF16, 2, 45 * 2**20, "own_first"),  # 180 MiB of output.
        ("int8", 2048, 513, "own_first"),
    ],
)
def test_the_limits_of_the_a2s_small_m_sum(dtype, m, n, order):
    scale = t(F32, 1, n) if dtype == "int8" else None
    x1, x2 = t(dtype, m, 256), t(dtype, 256, n)
    plan, _ = plan_call(REDUCE_SCATTER, x1, x2, x2_scale=scale, target="A2", ranks=2)
    assert plan.rank_sum.order == order


@pytest.mark.parametrize("ranks", [2, 4, 8, 16, 32, 64])
def test_the_950s_ccu_sum_is_known_for_4_and_8_ranks_only(ranks):
    x1, x2 = t(F16, 64, 256), t(F16, 256, 8)
    plan, _ = plan_call(REDUCE_SCATTER, x1, x2, target="950", comm_mode="ccu", ranks=ranks)
    assert plan.sum_rule.on_chip == ("same" if ranks in (4, 8) else "unknown")
