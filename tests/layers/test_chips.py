"""How layers store their operands for a chip, zero points among them, against NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.layers.support import (
    MODES,
    WEIGHT_PRESETS,
    assert_close,
    combinations,
    fake,
    gradients,
    mapped,
    normal,
    pullback,
)
from tests.oracles.numbers import DTYPES, assert_same
from tests.selection import quick_cases

F32 = np.float32
INT8 = aj.Recipe.preset("int8")
PER_TENSOR = aj.Quantizer("int8", "tensor", symmetric=False)
PER_LINE = aj.Quantizer("int8", "channel", symmetric=False)
STATIC = aj.Recipe(PER_TENSOR, INT8.w)
RECIPES = {name: aj.Recipe.preset(name) for name in ("int8", *WEIGHT_PRESETS)} | {
    "folded": STATIC,
    "per_token": aj.Recipe(PER_LINE, INT8.w),
    "blocks": aj.Recipe(dataclasses.replace(PER_LINE, granularity=(1, 16)), PER_LINE),
    "weights": aj.Recipe(None, aj.Quantizer("int4", (1, 32), symmetric=False)),
    "training": aj.Recipe(PER_TENSOR, PER_LINE, PER_LINE),
}


def cut_to_19_bits(scale):
    return (scale.view(np.uint32) & np.uint32(0xFFFFE000)).view(F32)


@pytest.mark.parametrize("name", quick_cases(RECIPES, "w4a16", "per_token", "weights"))
def test_values_and_gradients_match_numpy(rng, name):
    recipe, x, w, g = RECIPES[name], normal(rng, 3, 160) + 1, normal(rng, 160, 6), normal(rng, 3, 6)
    y, grads = pullback(functools.partial(aj.linear, recipe=recipe), g, x, w)
    assert_close(y, fake(x, recipe.x, 1) @ fake(w, recipe.w, 0))
    jax.tree.map(assert_close, grads, gradients(x, w, g, recipe))


@pytest.mark.parametrize(
    ("target", "dtype"), [(None, "float32"), ("A2", "float16"), ("950", "bfloat16")]
)
def test_a_static_zero_point_becomes_an_int32_bias(rng, target, dtype):
    # With this k the sums pass 2**24, where a float32 correction would round.
    x = rng.uniform(0, 5, (3, 4096)).astype(DTYPES[dtype])
    codes, w_scale = (
        rng.integers(0, 128, (4096, 16), np.int8),
        rng.uniform(1e-4, 1e-3, 16).astype(F32),
    )
    w = aj.QuantizedArray.from_codes(codes.T, w_scale, INT8.w)
    y = aj.linear(x, w, recipe=STATIC, target=target, x_scale=0.02, x_zero_point=-121)
    x_codes = np.rint(x.astype(F32) / F32(0.02) - 121).clip(-128, 127).astype(np.int64)
    scale = w_scale * F32(0.02)
    scale = cut_to_19_bits(scale) if dtype == "float16" else scale
    assert_same(y, (((x_codes + 121) @ codes).astype(F32) * scale).astype(x.dtype))


def test_a_zero_point_that_is_not_whole_or_not_near(rng):
    x, w = normal(rng, 3, 64), normal(rng, 64, 4)
    layer = jax.jit(lambda zero: aj.linear(x, w, recipe=STATIC, x_scale=0.03, x_zero_point=zero))
    values = (np.rint(x / F32(0.03) + F32(2.3)) - F32(2.3)) * F32(0.03)
    half_a_unit = 0.5 * 0.03 * np.abs(w).max() / 127
    np.testing.assert_allclose(layer(2.3), values @ fake(w, INT8.w, 0), atol=1.1 * half_a_unit)
    assert np.isnan(layer(np.nan)).all() and np.isnan(layer(3e9)).all()


@pytest.mark.thorough
def test_a_zero_point_can_be_learned():
    def total(zero):
        x, w = F32([[1, 500]]), F32([[1], [127]])
        return aj.linear(x, w, recipe=STATIC, x_scale=2.0, x_zero_point=zero).sum()

    assert jax.grad(total)(5.0) == -2 * 127  # Only the 500 is clipped.


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "target", "dtype", "k"),
    [
        ("w8a16", "A2", "float16", 64),
        ("weights", "950", "bfloat16", 80),
        ("w4a16", "A3", "float16", 64),
    ],
)
def test_weight_only_scales_are_stored_in_the_dtype_of_x(rng, name, target, dtype, k):
    x, w = np.eye(k, dtype=DTYPES[dtype]), normal(rng, k, 8)
    q = aj.quantize(w, RECIPES[name].w, axis=0)
    rounded = dataclasses.replace(q, scale=q.scale.astype(x.dtype).astype(F32))
    expected = rounded.dequantize().astype(x.dtype)
    assert (expected != q.dequantize().astype(x.dtype)).any()
    assert_same(aj.linear(x, w, recipe=RECIPES[name], target=target) + 0, expected + 0)


@pytest.mark.thorough
def test_w4a8_is_transposed_for_the_950(rng):
    x, w, recipe = normal(rng, 3, 64, dtype=np.float16), normal(rng, 64, 8), RECIPES["w4a8_mx"]
    expected = (fake(x, recipe.x, 1) @ fake(w, recipe.w, 0)).astype(np.float16)
    assert_same(aj.linear(x, w, recipe=recipe, target="950"), expected)


@pytest.mark.thorough
def test_a2_takes_an_int8_head_of_more_than_65535_columns():
    x, w = np.ones((1, 256), np.float16), np.ones((256, 65536), np.float16)
    y = aj.linear(x, w, recipe="int8", target="A2", x_scale=np.ones((1, 1), F32), w_scale=1)
    assert_same(y, np.full((1, 65536), 256, np.float16))


def test_a_chip_refuses_zero_points_that_no_bias_can_hold():
    x, w = np.ones((2, 2, 256), np.float16), np.ones((2, 256, 4), F32)
    with pytest.raises(aj.AscendError, match="one value for each column"):
        aj.linear(x, w[0], recipe=RECIPES["per_token"], target="A2")
    layer = functools.partial(aj.row_parallel_linear, axis_name="r", recipe=STATIC, target="A2")
    with pytest.raises(aj.AscendError, match="scatter_axis=None"):
        jax.vmap(layer, axis_name="r")(x, w)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mode", "name"),
    combinations(MODES, ["int8", "folded", "training"], quick=["shard_map-folded", "vmap-int8"]),
)
def test_all_reduce_takes_one_token_and_adds_the_bias_once(rng, mode, name):
    recipe, x, w, b = RECIPES[name], normal(rng, 4, 24), normal(rng, 4, 24, 5), normal(rng, 5)
    options = {"axis_name": "r", "recipe": recipe, "scatter_axis": None}
    layer = mapped(mode, functools.partial(aj.row_parallel_linear, **options), (0, 0, None), 4)
    g = rng.integers(-99, 99, (4, 5)).astype(F32)
    y, (dx, dw, db) = pullback(layer, g, x, w, b)
    total = sum(fake(x[[r]], recipe.x, 1) @ fake(w[r], recipe.w, 0) for r in range(4))
    assert_close(y, np.tile(total + b, (4, 1)))
    expected = [gradients(x[[r]], w[r], g.sum(0, keepdims=True), recipe) for r in range(4)]
    assert_close(dx, [dx[0] for dx, _ in expected])
    assert_close(dw, [dw for _, dw in expected])
    assert_close(db, g.sum(0))


@pytest.mark.thorough
def test_all_reduce_on_a_chip_is_the_operator(rng):
    x, w = normal(rng, 2, 3, 32, dtype=jnp.bfloat16), normal(rng, 2, 32, 8)
    options = {"axis_name": "r", "target": "A2"}

    def both(x, w):
        qx, qw = aj.quantize(x, INT8.x), aj.quantize(w, INT8.w, axis=0)
        layer = aj.row_parallel_linear(x, w, recipe="int8", scatter_axis=None, **options)
        scale = qw.scale.astype(jnp.bfloat16)
        return layer, aj.matmul_all_reduce(qx, qw.codes, x2_scale=scale, **options)

    assert_same(*jax.jit(jax.vmap(both, axis_name="r"))(x, w))


@pytest.mark.parametrize(("target", "code"), [("A2", 63), ("950", 64)])
def test_x_is_quantized_as_the_chip_does_it(target, code):
    amax = np.float32(15)
    by_chip = {"A2": amax / 2 * (127 / amax), "950": amax / 2 / (amax * np.float32(1 / 127))}
    assert np.rint(by_chip[target]) == code
    x, w = np.float16([[amax, amax / 2]]), np.float16([[0], [127]])
    y = aj.linear(x, w, recipe="int8", target=target)
    np.testing.assert_allclose(np.float32(y), [[code * amax]], rtol=1e-3)
