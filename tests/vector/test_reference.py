"""Compares `ands` with `ascendjax.reference.ands`, on seeded masks and strides."""

import jax
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import reference
from tests.oracles.numbers import assert_same


def draw_mask(rng):
    return (
        int(rng.integers(129))
        if rng.random() < 0.5
        else rng.integers(0, 2**64, 2, np.uint64).tolist()
    )


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_ands_writes_the_references_lanes(rng, dtype):
    dst, src = rng.integers(0, 2**16, (2, 1024)).astype(dtype)
    calls = [(128, 4, aj.UnaryRepeatParams()), (0, 2, aj.UnaryRepeatParams())]
    calls += [([2**64 - 1, 1], 3, aj.UnaryRepeatParams(dst_rep_stride=0))]  # The repeats collide.
    for _ in range(10):
        strides = rng.integers((1, 0, 0, 0), (4, 4, 13, 13)).tolist()
        calls.append((draw_mask(rng), int(rng.integers(5)), aj.UnaryRepeatParams(*strides)))
    scalars = rng.integers(-(2**15), 2**16, len(calls)).tolist()

    @jax.jit
    def run_all(dst, src):
        return [
            (
                aj.ands(dst, src, scalar, mask=mask, repeat_time=repeats, repeat_params=strides),
                reference.ands(dst, src, scalar, mask, repeats, strides),
            )
            for scalar, (mask, repeats, strides) in zip(scalars, calls, strict=True)
        ]

    for actual, expected in run_all(dst, src):
        assert_same(actual, expected)


def test_the_reference_runs_under_pmap_with_a_scalar_for_each_rank():
    src = np.arange(8, dtype=np.int16).reshape(2, 4)
    out = jax.pmap(lambda x, scalar: reference.ands(-x, x, scalar, 3, 1))(src, np.int16([1, 6]))
    assert out.tolist() == [[0, 1, 0, -3], [4, 4, 6, -7]]
