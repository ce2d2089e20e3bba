"""Values and gradients of the vector instructions under pmap, against the lane-by-lane oracle."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from ascendjax import vector
from tests.oracles import vector as oracle

RANKS = 2


def test_ands_in_value_and_gradient_under_pmap(rng):
    """Integers have no gradient, so a float input gets only that of its other uses."""
    x = rng.uniform(1, 100, (RANKS, 128)).astype(np.float16)
    scalars = np.uint16([0x7C00, 0x7E00])

    def loss(x, scalar):
        bits = x.view(jnp.uint16)
        truncated = vector.ands(bits, bits, scalar, mask=100, repeat_time=1).view(x.dtype)
        return (x * truncated).astype(jnp.float32).sum(), truncated

    gradient, truncated = jax.pmap(jax.grad(loss, has_aux=True))(x, scalars)
    expected = x.copy()
    expected.view(np.uint16)[:, :100] &= scalars[:, None]
    assert_array_equal(truncated, expected, strict=True)
    assert_array_equal(gradient, expected, strict=True)


def test_duplicate_adds_muls_and_add_in_value_and_gradient_under_pmap(rng):
    dst, x, weights = rng.integers(-4, 5, (3, RANKS, 128)).astype(np.float32)
    scalars = np.float32([2, -3])
    lanes = {"mask": [0xF0F0_0000_FF01, 0], "repeat_time": 2}

    def loss(dst, x, s, weights):
        product = vector.muls(dst, vector.adds(dst, x, s, **lanes), s, **lanes)
        y = vector.add(dst, product, vector.duplicate(dst, s, **lanes), **lanes)
        return (y * weights).sum(), y

    (d_dst, d_x, d_s), y = jax.pmap(jax.grad(loss, (0, 1, 2), has_aux=True))(
        dst, x, scalars, weights
    )
    repeats = oracle.schedule(np.float32, **lanes)
    active = oracle.run(lambda: 1, np.zeros(128, np.float32), [], repeats, [(1, 8)]) == 1
    s = scalars[:, None]
    assert_array_equal(y, np.where(active, (x + s) * s + s, dst))
    assert_array_equal(d_dst, np.where(active, 0, weights))
    assert_array_equal(d_x, np.where(active, weights * s, 0))
    assert_array_equal(d_s, np.where(active, weights * (x + 2 * s + 1), 0).sum(axis=1))
