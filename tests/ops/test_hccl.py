"""The sums of the `ai_cpu` mode, against HCCL's algorithms run message by message."""

import functools

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.mapping import AXIS, MAPS
from tests.oracles import hccl
from tests.oracles.matmul import rank_sum
from tests.oracles.numbers import DTYPES, assert_same


def draw_partials(rng, ranks, dtype="float16", n=48):
    return rng.normal(size=(ranks, ranks, n)).astype(DTYPES[dtype])


def operands_for(partials):
    """An x1 and x2 whose products are exactly these partials."""
    ranks, m, n = partials.shape
    x1, x2 = np.zeros((ranks, m, 256), partials.dtype), np.zeros((ranks, 256, n), partials.dtype)
    x1[:, :, :m], x2[:, :m] = np.eye(m), partials
    return x1, x2


@pytest.mark.parametrize("target", ["A2", "A3", "950"])
def test_ai_cpu_is_the_mesh_and_rounds_after_each_addition(rng, target):
    partials = draw_partials(rng, 4)
    partials[:, :, 0] = np.float16([2048, 1, 1, 1])[:, None]
    output = aj.simulate(*operands_for(partials), target=target, comm_mode="ai_cpu")
    assert output[0, 0, 0] == 2048
    assert_same(output, hccl.mesh(partials))


@pytest.mark.parametrize(
    ("mode", "ranks", "dtype"),
    [
        ("pmap", 8, "float16"),
        ("shard_map", 4, "bfloat16"),
        ("vmap", 1, "float16"),
        ("vmap", 7, "float32"),
        ("vmap", 12, "bfloat16"),
    ],
)
def test_reduce_scatter_runs_nhr(rng, mode, ranks, dtype):
    partials = draw_partials(rng, ranks, dtype)
    partials[:, :, 0], partials[0, :, 1] = -0.0, np.inf
    run = functools.partial(aj.reduce_scatter, axis_name=AXIS, order="nhr", accumulate="stepwise")
    assert_same(MAPS[mode](run)(partials), hccl.nhr(partials))


@pytest.mark.parametrize("driver", ["pmap", "serial"])
def test_simulate_takes_another_sum_than_the_targets(rng, driver):
    partials = draw_partials(rng, 4)
    partials[:, :, 0] = np.float16([2048, 1, 1, 1])[:, None]
    run = functools.partial(aj.simulate, *operands_for(partials), target="950", driver=driver)
    assert run(order="nhr")[0, 0, 0] == 2050
    assert_same(run(order="nhr"), hccl.nhr(partials))
    assert_same(run(order="ring", accumulate="float32"), rank_sum(partials, "ring", "float32"))


@pytest.mark.thorough
def test_the_serial_tree_has_the_gradient_of_a_sum(rng):
    x1, x2, weights = (
        rng.integers(-4, 5, shape).astype("f4") for shape in ((3, 3, 2), (3, 2, 2), (3, 1, 2))
    )
    gradient = jax.grad(lambda x: (aj.simulate(x, x2, order="nhr") * weights).sum())(x1)
    assert_same(gradient, weights[:, 0] @ x2.mT)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"order": "mesh"}, "order is 'mesh'"), ({"accumulate": "stepwise"}, "depends on the order")],
)
def test_simulate_refuses_a_sum_that_it_cannot_run(options, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.simulate(np.ones((2, 2, 2), "f2"), np.ones((2, 2, 2), "f2"), **options)


@pytest.mark.parametrize(
    ("target", "ranks", "dtype"),
    [("A2", 4, "bfloat16"), ("A3", 8, "float16"), ("950", 8, "bfloat16"), ("950", 32, "float16")],
)
def test_verify_passes_and_names_each_algorithm(rng, target, ranks, dtype):
    partials = draw_partials(rng, ranks, dtype)
    x1, x2 = operands_for(partials)
    for output, name in (
        (hccl.mesh(partials), "own_first/stepwise"),
        (hccl.chunked_mesh(partials), "rotated_own_first/stepwise"),
        (hccl.nhr(partials), "nhr/stepwise"),
        (rank_sum(partials, "ascending", "float32"), "ascending/float32"),
    ):
        report = aj.verify(output, x1, x2, target=target, comm_mode="ai_cpu")
        assert (report.verdict, report.rank_sums[0]) == ("pass", name)


def test_verify_holds_an_output_to_a_stated_algorithm(rng):
    partials = draw_partials(rng, 8)
    call = functools.partial(aj.verify, target="950", order="nhr", accumulate="stepwise")
    assert call(hccl.nhr(partials), *operands_for(partials)).verdict == "pass"
    assert call(hccl.mesh(partials), *operands_for(partials)).verdict == "fail"
