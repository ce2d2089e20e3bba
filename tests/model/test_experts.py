import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascendjax as aj
from tests.model.support import PER_TENSOR, assert_same, assert_same_values_and_gradients, normal

SIZES = np.int32([2, 0, 3])
W, X = normal(3, 8, 4), normal(6, 8)


def experts(ragged_dot, w, x):
    return ragged_dot(x, w, SIZES)


MODEL = functools.partial(experts, lax.ragged_dot)
BY_HAND = functools.partial(experts, aj.ragged_dot_with(PER_TENSOR))


def test_values_and_gradients():
    assert_same_values_and_gradients(aj.quantize_model(MODEL, PER_TENSOR), BY_HAND, W, X)
    (row,) = aj.describe_model(MODEL, "int8", W, X)
    assert (row.m, row.k, row.n, row.note) == (6, 8, 4, "")


@pytest.mark.slow
def test_mapped_experts_that_are_stored_transposed():
    numbers = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])

    def model(w, x):
        one = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
        return jax.vmap(one)(x, w.swapaxes(2, 3), np.stack([SIZES, SIZES]))

    w, x = normal(2, 3, 8, 4), normal(2, 6, 8)
    assert_same(jax.jit(aj.quantize_model(model, PER_TENSOR))(w, x), jax.vmap(BY_HAND)(w, x))


@pytest.mark.slow
def test_calibration_leaves_out_rows_that_no_expert_takes():
    x = X.at[4, 0].set(254).at[5].set(jnp.nan)
    scales = aj.calibrate(MODEL, PER_TENSOR, W, [(x,)])
    assert scales[""]["x_scale"] == 2
    actual = aj.quantize_model(MODEL, PER_TENSOR, scales=scales)(W, X)
    assert_same(actual[:2], aj.linear(X[:2], W[0], recipe=PER_TENSOR, x_scale=2.0))


def test_refusals():
    with pytest.raises(aj.AscendError, match="RowParallel cannot split"):
        aj.quantize_model(MODEL, aj.RowParallel("int8", ranks=2))(W, X)
    with pytest.raises(aj.AscendError, match="not rows by a stack"):
        aj.quantize_model(lambda x, w: MODEL(w, x), "int8")(X, W)
