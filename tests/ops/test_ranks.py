"""The sum over ranks, under every map and driver."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.mapping import AXIS, MAPS
from tests.oracles.matmul import Case, rank_sum
from tests.oracles.numbers import DTYPES, assert_same
from tests.selection import quick_cases

E4M3, F16, BF16, F32 = "float8_e4m3fn", "float16", "bfloat16", "float32"
SMALL = (8, 258, 6)
INT8 = Case("int8", "int8", "channel", "channel", F32, F16, shape=SMALL)
BLOCK = Case("hifloat8", "hifloat8", (128, 128), (128, 128), None, BF16, shape=(8, 258, 515))
MX = Case(E4M3, E4M3, "mx", "mx", F32, BF16, transpose=True, shape=SMALL)


def fused(options, operator=aj.matmul_reduce_scatter):
    return lambda arrays: operator(**arrays, **options, axis_name=AXIS)


@pytest.mark.parametrize(
    ("case", "ranks", "mode"),
    quick_cases(
        [(*call, mode) for call in [(INT8, 8), (BLOCK, 2), (MX, 4), (INT8, 1)] for mode in MAPS],
        "int8-8-pmap",
        "hifloat8-2-vmap",
        "float8_e4m3fn-4-shard_map",
        "int8-1-shard_map_unchecked",
        name=lambda case: f"{case[0].x1}-{case[1]}-{case[2]}",
    ),
)
def test_operator_under_each_map(rng, mode, case, ranks):
    arrays, options = case.draw(rng, ranks)
    assert_same(MAPS[mode](fused(options))(arrays), rank_sum(case.partials(arrays)))


@pytest.mark.parametrize("case", quick_cases([BLOCK, MX], "hifloat8", name=lambda case: case.x1))
def test_some_operands_may_be_the_same_on_every_rank(rng, case):
    arrays, options = case.draw(rng, 2)
    shared = {name: x[0] for name, x in arrays.items() if name != "x2_scale"}
    result = MAPS["shard_map"](fused(options | shared))({"x2_scale": arrays["x2_scale"]})
    arrays |= {name: np.stack([x, x]) for name, x in shared.items()}
    assert_same(result, rank_sum(case.partials(arrays)))


@pytest.mark.parametrize("driver", quick_cases(["pmap", "shard_map", "serial"], "shard_map"))
def test_drivers_give_the_same_bits_also_under_jit(rng, driver):
    case = Case("int8", "int8", "channel", "channel", F32, F32, shape=(64, 40, 100))
    arrays, options = case.draw(rng, 8)
    run, expected = (
        functools.partial(aj.simulate, driver=driver, **options),
        rank_sum(case.partials(arrays)),
    )
    assert_same(run(**arrays), expected)
    assert_same(jax.jit(run)(**arrays), expected)


def test_simulate_takes_arrays_wherever_they_live():
    x = jnp.ones((4, 4, 4), F32)
    spread = jax.pmap(lambda x: x)(jnp.ones((8, 4, 4), F32))
    for given in (jax.device_put(x, jax.devices()[5]), spread[:4], jax.pmap(lambda x: x)(x)):
        for driver in ("pmap", "shard_map", "serial"):
            assert_same(aj.simulate(given, x, driver=driver), np.full((4, 1, 4), 16, np.float32))
    elsewhere = jax.device_put(x, jax.devices()[5]), spread[:4]
    assert_same(aj.simulate(*elsewhere, driver="serial"), np.full((4, 1, 4), 16, np.float32))


def test_the_default_sum_is_a_psum_scatter_of_float32():
    x = jnp.ones((2, 2, 2), jnp.float16)
    text = MAPS["pmap"](fused({})).lower({"x1": x, "x2": x}).compile().as_text()
    assert "f32[1,2]{1,0} reduce-scatter(" in text
    assert "all-to-all" not in text


def test_every_rank_adds_its_bias_inside_the_scales():
    zeros = np.zeros((4, 4, 32), np.int8)
    scales = {"x1_scale": np.full(4, 1.5, F32), "x2_scale": np.full(4, 2.0, F32)}
    assert (aj.simulate(zeros, zeros.mT, bias=np.ones((4, 4), F32), **scales) == 12).all()


def test_one_trace_serves_new_values():
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(aj.simulate, n=1))
    for value in (1.0, 2.0):
        q = aj.quantize(np.full((4, 64), value), aj.Quantizer(E4M3, "mx"))
        assert (run(aj.split_k(q, 2), aj.split_k(q, 2)) == 64 * value**2).all()


def awkward_partials(rng, ranks, dtype):
    partials = (
        rng.normal(size=(ranks, ranks, 64)) * 2.0 ** rng.integers(-4, 5, (ranks, 1, 64))
    ).astype(DTYPES[dtype])
    partials[:, :, 0] = -0.0
    partials[:, :, 1] = np.repeat([40000, -40000], ranks // 2)[:, None]
    partials[0, :, 2], partials[1, :, 3] = np.nan, np.inf
    return partials


@pytest.mark.parametrize(
    ("order", "accumulate", "dtype", "ranks"),
    quick_cases(
        [
            ("ascending", "stepwise", F16, 4),
            ("ascending", "float32", BF16, 2),
            ("own_first", "stepwise", BF16, 8),
            ("own_first", "float32", F32, 4),
            ("ring", "stepwise", BF16, 4),
            ("ring", "float32", F32, 8),
        ],
        "ascending-stepwise",
        "ring-float32",
        name=lambda case: f"{case[0]}-{case[1]}",
    ),
)
def test_explicit_orders_have_the_same_bits_under_each_map(rng, order, accumulate, dtype, ranks):
    partials = awkward_partials(rng, ranks, dtype)
    run = functools.partial(aj.reduce_scatter, axis_name=AXIS, order=order, accumulate=accumulate)
    for mode in ("pmap", "shard_map", "vmap"):
        assert_same(
            MAPS[mode](run)(partials), rank_sum(partials, order, accumulate, from_zero=False)
        )


@pytest.mark.parametrize("ranks", quick_cases([16, 64], "16"))
def test_explicit_orders_on_many_ranks(rng, ranks):
    partials = awkward_partials(rng, ranks, BF16)
    run = functools.partial(aj.reduce_scatter, axis_name=AXIS, order="ring", accumulate="stepwise")
    assert_same(
        MAPS["vmap"](run)(partials), rank_sum(partials, "ring", "stepwise", from_zero=False)
    )


def test_a_partial_that_vmap_does_not_batch():
    def run(_):
        return aj.reduce_scatter(jnp.arange(4.0, dtype=jnp.float32), axis_name=AXIS, order="ring")

    assert MAPS["vmap"](run)(np.zeros(2)).tolist() == [[0, 2], [4, 6]]


@pytest.mark.parametrize(
    ("target", "comm_mode", "n", "ranks", "expected"),
    quick_cases(
        [
            ("A2", None, 512, 4, ("own_first", "stepwise", False)),
            ("A2", "aiv", 513, 4, ("ascending", "stepwise", True)),
            ("A3", None, 513, 8, ("own_first", "stepwise", False)),
            ("A3", "aicpu", 64, 4, ("own_first", "stepwise", False)),
            ("950", "ccu", 64, 8, ("ascending", "float32", True)),
            ("950", "ccu", 64, 16, ("ascending", "float32", False)),
            ("950", None, 64, 64, ("own_first", "stepwise", False)),
        ],
        "A2-None-512-4",
        "950-ccu-64-8",
        name=lambda case: "-".join(map(str, case[:4])),
    ),
)
def test_each_chip_sums_its_own_way(rng, target, comm_mode, n, ranks, expected):
    x1, x2 = np.zeros((ranks, ranks, 256), np.float16), np.zeros((ranks, 256, n), np.float16)
    x1[:, :, 0], x2[:, 0] = rng.normal(size=(ranks, ranks)), rng.normal(size=(ranks, n))
    x1[:, 0, 0], x2[:, 0, 0] = -1e-7, 1e-7  # Partials that underflow to -0.
    partials = (x1[:, :, :1].astype(np.float32) * x2[:, :1].astype(np.float32)).astype(np.float16)
    for driver in ("serial", None):
        result = aj.simulate(x1, x2, target=target, comm_mode=comm_mode, driver=driver)
        assert_same(result, rank_sum(partials, *expected))


@pytest.mark.parametrize(
    ("case", "mode"),
    quick_cases(
        [
            (Case(BF16, BF16, bias=F32, shape=SMALL), "vmap"),
            (Case(E4M3, E4M3, "tensor", "tensor", F32, F32, shape=SMALL), "pmap"),
            (Case("int8", "int8", "channel", "channel", shape=SMALL, target="A2"), "shard_map"),
            (BLOCK, "shard_map"),
            (
                Case("float4_e2m1fn", "float4_e2m1fn", "mx", "mx", F32, F16, True, SMALL, "950"),
                "pmap",
            ),
        ],
        "int8-shard_map",
        name=lambda case: f"{case[0].x1}-{case[1]}",
    ),
)
def test_all_gather_matmul_moves_rows_with_their_scales(rng, case, mode):
    arrays, options = case.draw(rng, 4)

    def pairing(source, rank):
        return {name: x[source if name.startswith("x1") else rank] for name, x in arrays.items()}

    expected = [np.concatenate([case.partial(**pairing(s, r)) for s in range(4)]) for r in range(4)]
    assert_same(MAPS[mode](fused(options, aj.all_gather_matmul))(arrays), np.stack(expected))


def test_the_950_does_not_gather_a_per_tensor_scale(rng):
    case = Case(E4M3, E4M3, "tensor", "tensor", F32, F32, shape=SMALL, target="950")
    arrays, options = case.draw(rng, 2)
    result = MAPS["vmap"](fused(options, aj.all_gather_matmul))(arrays)
    assert_same(
        result, case.partials(arrays | {"x1": np.stack([np.concatenate(arrays["x1"])] * 2)})
    )


@pytest.mark.parametrize("driver", quick_cases(["pmap", "serial"], "pmap"))
@pytest.mark.parametrize(
    ("m", "k", "n", "target"),
    quick_cases(
        [(0, 256, 4, "950"), (4, 256, 0, "950"), (4, 0, 4, None)],
        "(0, 256, 4, '950')",
        "(4, 0, 4, None)",
    ),
)
def test_empty_matrices(driver, m, k, n, target):
    x1, x2 = np.ones((2, m, k), np.float16), np.ones((2, k, n), np.float16)
    assert_same(
        aj.simulate(x1, x2, target=target, driver=driver), np.zeros((2, m // 2, n), np.float16)
    )
