"""Experts, against a NumPy reference that takes them one at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascendjax as aj
from tests.layers.support import (
    MODES,
    PRESETS,
    WEIGHT_PRESETS,
    assert_close,
    fake,
    gradients,
    mapped,
    normal,
    pullback,
)
from tests.oracles.numbers import assert_same
from tests.selection import quick_cases

SIZES = np.int32([35, 0, 1, 9])  # Of 48 rows. The second expert is idle, and 3 rows are spare.
INT8, FP8, MXFP8 = map(aj.Recipe.preset, ("int8", "fp8", "mxfp8"))
SHIFTED = aj.Quantizer("int8", "channel", symmetric=False)
RECIPES = {name: aj.Recipe.preset(name) for name in (*PRESETS, *WEIGHT_PRESETS)} | {
    "zero_points": aj.Recipe(SHIFTED, SHIFTED),
    "folded": aj.Recipe(dataclasses.replace(SHIFTED, granularity="tensor"), INT8.w),
    "int8_training": aj.Recipe(SHIFTED, INT8.w, INT8.x),
    "mx_training": dataclasses.replace(MXFP8, grad=MXFP8.x),
}


def operands(rng):
    """Each expert has its own magnitude, so a scale that two of them shared would show."""
    of_experts = np.float32([1, 1e3, 30, 0.1])
    of_rows = np.append(of_experts.repeat(SIZES), [np.nan] * 3).astype(np.float32)[:, None]
    x, w, g = normal(rng, 48, 40), normal(rng, 4, 40, 6), normal(rng, 48, 6)
    return x * np.sqrt(of_rows), w / np.sqrt(of_experts[:, None, None]), g / np.sqrt(of_rows)


def reference(x, w, g, recipe):
    y, dx, dw = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    quantized = fake(x[: SIZES.sum()], recipe.x, 1)
    for expert, (size, end) in enumerate(zip(SIZES, SIZES.cumsum(), strict=True)):
        if size:
            rows, weights = np.s_[end - size : end], fake(w[expert], recipe.w, 0)
            y[rows] = quantized[rows] @ weights
            if recipe.grad is None:
                dx[rows], dw[expert] = g[rows] @ weights.T, quantized[rows].T @ g[rows]
            else:
                dx[rows], dw[expert] = gradients(x[rows], w[expert], g[rows], recipe)
    return y, (dx, dw)


@pytest.mark.parametrize("name", quick_cases(RECIPES, "fp8", "mx_training"))
def test_values_and_gradients_with_traced_sizes(rng, name):
    x, w, g = operands(rng)

    @jax.jit
    def both(sizes):
        return pullback(lambda x, w: aj.ragged_dot_with(RECIPES[name])(x, w, sizes), g, x, w)

    jax.tree.map(assert_close, both(SIZES), reference(x, w, g, RECIPES[name]))


@pytest.mark.thorough
def test_it_stands_in_for_lax(rng):
    x, w = (rng.integers(-9, 9, shape).astype(jnp.bfloat16) for shape in ((48, 4), (4, 4, 3)))
    for arguments in ((), ("highest", np.float32)):
        actual = aj.ragged_dot_with(aj.Recipe(None, None))(x, w, SIZES, *arguments)
        assert_same(actual + 0, lax.ragged_dot(x, w, SIZES, *arguments) + 0)


@pytest.mark.thorough
def test_quantized_experts_give_what_their_floats_give(rng):
    x, w, _ = operands(rng)
    ragged_dot = aj.ragged_dot_with("w4a16")
    q = aj.quantize(w, RECIPES["w4a16"].w, axis=1)
    assert_same(ragged_dot(x, q, SIZES), ragged_dot(x, w, SIZES))
    with pytest.raises(aj.AscendError, match="along axis 2"):
        ragged_dot(x, aj.quantize(w, RECIPES["w4a16"].w), SIZES)


@pytest.mark.thorough
def test_a_chip_gets_its_own_kind_of_scale(rng):
    x, w = normal(rng, 48, 32, dtype=jnp.bfloat16), normal(rng, 4, 32, 8)
    qx, qw = aj.quantize(x, INT8.x, target="A2"), aj.quantize(w, INT8.w, axis=1)
    scale = qw.scale[:, 0].astype(jnp.bfloat16)
    options = {"group_list_type": "sizes", "target": "A2"}
    expected = aj.grouped_matmul(qx, qw.codes, SIZES, x2_scale=scale, **options)
    ragged_dot = aj.ragged_dot_with("int8", target="A2")
    assert_same(ragged_dot(x, w, SIZES, preferred_element_type=x.dtype), expected)


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype"),
    quick_cases(
        [("float32", "float16"), ("float16", "bfloat16")], "float16-bfloat16", name="-".join
    ),
)
def test_mixed_operands_give_the_dtype_that_lax_gives(x_dtype, w_dtype):
    x, w = jnp.ones((4, 32), x_dtype), jnp.ones((2, 32, 3), w_dtype)
    sizes = np.int32([1, 2])
    assert_same(aj.ragged_dot_with("mxfp8")(x, w, sizes), lax.ragged_dot(x, w, sizes))


def test_wrong_sizes_are_refused_or_nan():
    ragged_dot, x, w = aj.ragged_dot_with("int8"), np.ones((4, 2), "f"), np.ones((2, 2, 3), "f")
    for sizes in ([3, 2], [-1, 2]):
        with pytest.raises(aj.AscendError, match="at most the 4 rows"):
            ragged_dot(x, w, sizes)
        assert np.isnan(jax.jit(ragged_dot)(x, w, np.int32(sizes))).all()
    with pytest.raises(aj.AscendError, match=r"pass \(m, k\) and \(experts, k, n\)"):
        ragged_dot(x, w[0], [1, 1])
    assert ragged_dot(x[:0], w, [0, 0]).shape == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8", "int8_training"])
@pytest.mark.parametrize("mode", MODES)
def test_experts_that_all_devices_share(rng, mode, name):
    (x, w, g), recipe = operands(rng), RECIPES[name]
    layer = mapped(mode, aj.ragged_dot_with(recipe), (0, None, 0), 2)
    sizes = np.stack([SIZES] * 2)
    y, (dx, dw) = pullback(lambda x, w: layer(x, w, sizes), np.stack([g] * 2), np.stack([x] * 2), w)
    jax.tree.map(assert_close, (y[1], (dx[1], dw / 2)), reference(x, w, g, recipe))


@pytest.mark.slow
def test_each_expert_draws_its_own_noise():
    noisy = aj.Quantizer("int8", "channel", rounding="stochastic")
    ragged_dot = aj.ragged_dot_with(aj.Recipe(None, noisy, noisy))
    w = np.tile(np.float32([[0.5], [127]]), (2, 1, 400))
    x, key = np.float32([[1, 0]] * 2), jax.random.key(0)
    y, (_, dw) = pullback(lambda x, w: ragged_dot(x, w, [1, 1], key=key), w[:, 0], x, w)
    assert abs((y[0] * y[1]).mean() - 0.25) < 0.08
    np.testing.assert_allclose(dw[:, 0], 0.5, 0.01)
