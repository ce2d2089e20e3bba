"""Models written once, with the product as an argument, so that layers can be placed by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj

INT8 = aj.Quantizer("int8", "tensor")
PER_TENSOR = aj.Recipe(INT8, INT8)
NOISY = aj.Recipe(aj.Quantizer("int8", "tensor", rounding="stochastic"), None)


def slow(*values):
    """A case that the default suite leaves out, since its compilation takes long."""
    return pytest.param(*values, marks=pytest.mark.slow)


def normal(*shape, seed=0, dtype=np.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype))


def plain(model):
    return functools.partial(model, jnp.matmul)


def by_hand(model, recipe="int8", **options):
    return functools.partial(model, functools.partial(aj.linear, recipe=recipe, **options))


def with_gradients(fn):
    """The output, and the gradients in both arguments of its sum with uneven weights."""

    def both(params, x):
        y, back = jax.vjp(fn, params, x)
        return y, back(normal(*y.shape, seed=9, dtype=y.dtype))

    return jax.jit(both)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


def assert_same_to_rounding(actual, expected):
    """For float32 sums that XLA orders by their layout. A code is 1000 times coarser."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=4e-6 * np.abs(b).max(), strict=True)


def assert_same_values_and_gradients(actual, expected, params, x):
    (y, gradients), (y_expected, expected_gradients) = (
        with_gradients(fn)(params, x) for fn in (actual, expected)
    )
    assert_same(y, y_expected)
    assert_same_to_rounding(gradients, expected_gradients)
