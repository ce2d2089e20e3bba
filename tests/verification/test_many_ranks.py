"""Memory grows as the input does. With m = R that is R squared, so twice the ranks cost 4 times."""

import tracemalloc

import jax
import numpy as np
import pytest

import ascendjax as aj


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_verify_tries_every_rotation_in_little_memory(rng):
    def peak(ranks):
        x1, x2 = rng.normal(size=(ranks, ranks, 1)).astype("f2"), np.ones((ranks, 1, 1), "f2")
        output = x1.astype("f4").sum(axis=0).astype("f2")
        return peak_bytes(lambda: aj.assert_verifies(output, x1, x2, target=None))

    peak(2)  # The first call imports modules.
    assert peak(96) < 4.5 * peak(48)


@pytest.mark.parametrize("order", [None, "own_first", "ring"])
def test_simulate_schedules_many_ranks_in_little_memory(order):
    def peak(ranks):
        x1, x2 = (jax.ShapeDtypeStruct((ranks, m, 1), "f2") for m in (ranks, 1))
        return peak_bytes(lambda: jax.eval_shape(lambda *x: aj.simulate(*x, order=order), x1, x2))

    peak(2)
    assert peak(600) < 4.5 * peak(300)
