import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.layers.support import (
    PRESETS,
    assert_close,
    case_name,
    combinations,
    fake,
    gradients,
    normal,
    pullback,
)
from tests.oracles.numbers import assert_same
from tests.selection import quick_cases

INT8, FP8, MXFP8 = map(aj.Recipe.preset, ("int8", "fp8", "mxfp8"))
E5M2 = aj.Quantizer("float8_e5m2", "tensor")
RECIPES = {name: aj.Recipe.preset(name) for name in PRESETS} | {
    "weights_only": aj.Recipe(None, MXFP8.w),
    "activations_only": aj.Recipe(INT8.x, None),
    "unquantized": aj.Recipe(None, None),
    "fp8_training": dataclasses.replace(FP8, grad=E5M2),
    "mx_training": dataclasses.replace(MXFP8, grad=aj.Quantizer("float8_e5m2", "mx")),
    "mixed_training": aj.Recipe(aj.Quantizer("e4m3", (1, 16)), INT8.w, MXFP8.x),
    "gradients_only": aj.Recipe(None, None, INT8.x),
}


@pytest.mark.parametrize(
    "name", quick_cases(RECIPES, "fp8_deepseek", "weights_only", "fp8_training", "mixed_training")
)
def test_values_and_gradients_match_numpy(rng, name):
    recipe = RECIPES[name]
    x, w, b, g = normal(rng, 40, 136), normal(rng, 136, 36), normal(rng, 36), normal(rng, 40, 36)
    x[3] = 0
    layer = functools.partial(aj.linear, recipe=recipe)
    y, (dx, dw, db) = pullback(layer, g.reshape(5, 8, 36), x.reshape(5, 8, 136), w, b)
    assert_close(y.reshape(40, 36), fake(x, recipe.x, 1) @ fake(w, recipe.w, 0) + b)
    np.testing.assert_array_equal(y[0, 3], b)
    expected = gradients(x, w, g, recipe)
    assert_close(dx.reshape(x.shape), expected[0])
    assert_close(dw, expected[1])
    assert_close(db, g.sum(0))


ON_CHIPS = [
    *((name, None, "float32") for name in PRESETS),
    *((name, "950", "bfloat16") for name in PRESETS if name not in ("int8", "fp8_deepseek")),
    ("fp8", "950", "float32"),
    ("int8", "A2", "float16"),
    ("int8", "A3", "bfloat16"),
]


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    quick_cases(ON_CHIPS, "fp8-950-float32", "int8-A2-float16", name=case_name),
)
def test_the_forward_product_is_the_operators(rng, name, target, dtype):
    recipe, x, w = RECIPES[name], normal(rng, 6, 256, dtype=jnp.dtype(dtype)), normal(rng, 256, 10)
    operands = aj.quantize(x, recipe.x), aj.quantize(w, recipe.w, axis=0)
    expected = aj.quant_matmul(*operands, output_dtype=dtype, target=target)
    assert_same(aj.linear(x, w, recipe=name, target=target), expected)


@pytest.mark.thorough
def test_half_precision_gradients_are_rounded_once(rng):
    # Rounding a dequantized int8 operand, or a running sum for b, to bfloat16 would show here.
    x, w, b, g = (normal(rng, *s, dtype=jnp.bfloat16) for s in [(600, 8), (8, 4), (4,), (600, 4)])
    y, grads = pullback(functools.partial(aj.linear, recipe="int8"), g, x, w, b)
    assert y.dtype == jnp.bfloat16
    for actual, exact in zip(
        grads, (*gradients(x, w, g, INT8), g.astype(float).sum(0)), strict=True
    ):
        assert_same(actual, exact.astype(jnp.bfloat16))


@pytest.mark.thorough
def test_jvp_and_hessian(rng):
    x, w, tangent = normal(rng, 3, 4), normal(rng, 4, 1), normal(rng, 3, 4)
    qx, qw = fake(x, INT8.x, 1), fake(w, INT8.w, 0)

    @jax.jit
    def both(x, w):
        _, pushed = jax.jvp(lambda x: aj.linear(x, w, recipe="int8"), (x,), (tangent,))

        def loss(w):  # Through a scan, where JAX 0.10 loses custom second derivatives.
            return (jax.lax.map(lambda row: aj.linear(row, w, recipe="int8"), x) ** 2).sum()

        return pushed, jax.hessian(loss)(w)

    pushed, hessian = both(x, w)
    assert_close(pushed, tangent @ qw)
    assert_close(hessian.reshape(4, 4), 2 * qx.T @ qx)


@pytest.mark.parametrize("name", quick_cases(["fp8_training", "mxfp8"], "fp8_training"))
def test_checkpoint_inside_scan(rng, name):
    recipe, xs, w, gs = RECIPES[name], normal(rng, 3, 4, 8), normal(rng, 8, 2), normal(rng, 3, 4, 2)
    layer = jax.checkpoint(functools.partial(aj.linear, recipe=recipe))
    _, (dxs, dw) = pullback(
        lambda xs, w: jax.lax.scan(lambda w, x: (w, layer(x, w)), w, xs)[1], gs, xs, w
    )
    expected = [gradients(x, w, g, recipe) for x, g in zip(xs, gs, strict=True)]
    assert_close(dxs, [dx for dx, _ in expected])
    assert_close(dw, sum(dw for _, dw in expected))


def test_a_quantized_backward_pass_refuses_forward_mode():
    x = np.ones((2, 2), np.float32)
    with pytest.raises(aj.AscendError, match=r"Recipe\.grad .* no forward mode"):
        jax.jvp(lambda x: aj.linear(x, x, recipe=RECIPES["gradients_only"]), (x,), (x,))


def test_a_quantized_backward_pass_is_itself_straight_through(rng):
    recipe, x, w = RECIPES["gradients_only"], normal(rng, 3, 4), normal(rng, 4, 1)
    first = jax.grad(lambda w: (aj.linear(x, w, recipe=recipe) ** 2).sum())
    assert_close(jax.jit(jax.jacrev(first))(w).reshape(4, 4), 2 * x.T @ x)


@pytest.mark.thorough
def test_nan_reaches_the_output_and_the_gradients(rng):
    x, w = normal(rng, 3, 4), normal(rng, 4, 2)
    x[1, 2] = np.nan
    layer = functools.partial(aj.linear, recipe="int8", x_scale=0.1)
    y, (dx, dw) = pullback(layer, np.ones((3, 2), np.float32), x, w)
    assert np.isnan(y).tolist() == [[False] * 2, [True] * 2, [False] * 2]
    assert np.isnan(dw).all() and np.isfinite(dx).all()


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("int8", "nk"),
        ("fp8", "default_axis"),
        *combinations(["fp8", "mxfp4", "fp8_block", "mx_training"], ["kn", "nk"], quick=[]),
    ],
)
def test_weights_quantized_beforehand(rng, name, stored):
    recipe, x, w, g = RECIPES[name], normal(rng, 3, 40), normal(rng, 40, 6), normal(rng, 3, 6)
    q = aj.quantize(w.T if stored == "nk" else w, recipe.w, axis=0 if stored == "kn" else -1)
    y, (dx,) = pullback(lambda x: aj.linear(x, q, recipe=recipe), g, x)
    assert_close(y, fake(x, recipe.x, 1) @ fake(w, recipe.w, 0))
    assert_close(dx, gradients(x, fake(w, recipe.w, 0) if recipe.grad else w, g, recipe)[0])


@pytest.mark.thorough
def test_learned_scales_and_saturation(rng):
    recipe = dataclasses.replace(INT8, zero_saturated=True)
    x, w, g = normal(rng, 2, 3, 16), normal(rng, 16, 4), normal(rng, 2, 3, 4)
    x_scale, w_scale = rng.uniform(0.005, 0.02, (2, 3, 1)).astype(np.float32), np.float32(0.01)

    def reference(values, scale):
        ratio = (values / scale).astype(np.float64)
        code, inside = np.clip(np.rint(ratio), -128, 127), (ratio >= -128) & (ratio <= 127)
        assert 0 < inside.mean() < 1
        return code * scale, inside, code - ratio * inside

    def layer(x, w, x_scale, w_scale):
        return aj.linear(x, w, recipe=recipe, x_scale=x_scale, w_scale=w_scale)

    y, (dx, dw, dx_scale, dw_scale) = pullback(layer, g, x, w, x_scale, w_scale)
    (qx, x_inside, x_slope), (qw, w_inside, w_slope) = reference(x, x_scale), reference(w, w_scale)
    dqx, dqw = g @ qw.T, np.einsum("bsk,bsn->kn", qx, g)
    assert_close(y, qx @ qw)
    assert_close(dx, dqx * x_inside)
    assert_close(dw, dqw * w_inside)
    assert_close(dx_scale, (dqx * x_slope).sum(-1, keepdims=True))
    assert_close(dw_scale, (dqw * w_slope).sum())


@pytest.mark.thorough
def test_each_operand_draws_its_own_noise():
    # In the first corner y = x * w, dx = g * w and dw = x * g, where each 0.5 becomes 0 or 1.
    # A product averages 1/4 for independent noise, and 1/2 for shared.
    tensor = aj.Quantizer("int8", "tensor", rounding="stochastic")
    x = w = np.eye(2, dtype=np.float32) / 2
    g = np.float32([[0.5, 0], [0, 127]])  # The 127 sets the gradient's scale to 1.
    options = {"recipe": aj.Recipe(tensor, tensor, tensor), "x_scale": 1, "w_scale": 1}

    def step(key):
        return pullback(functools.partial(aj.linear, key=key, **options), g, x, w)

    for product in jax.tree.leaves(jax.vmap(step)(jax.random.split(jax.random.key(0), 2000))):
        assert abs(product[:, 0, 0].mean() - 0.25) < 0.04


@pytest.mark.thorough
def test_the_two_backward_products_draw_their_own_noise():
    # dx and dw are g rounded by rows and by columns, each with scale 1.
    recipe = aj.Recipe(None, None, aj.Quantizer("int8", "channel", rounding="stochastic"))
    eye, g = np.eye(2, dtype=np.float32), np.float32([[0.5, 127], [127, 127]])

    def step(key):
        return pullback(functools.partial(aj.linear, key=key, recipe=recipe), g, eye, eye)[1]

    dx, dw = jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), 2000))
    assert abs((dx * dw)[:, 0, 0].mean() - 0.25) < 0.04


@pytest.mark.thorough
def test_a_vmap_over_keys_that_only_the_backward_pass_uses():
    recipe = aj.Recipe(None, None, aj.Quantizer("int8", "tensor", rounding="stochastic"))
    keys, g = jax.random.split(jax.random.key(0), 400), np.tile(np.float32([127, 0.5]), (400, 1))

    def layers(w):
        return jax.vmap(lambda key: aj.linear(ones(1), w, ones(2), recipe=recipe, key=key))(keys)

    _, (dw,) = pullback(layers, g, ones(1, 2))
    # Rounding the summed cotangent, [50800, 200], could only give 0 or 400.
    assert 160 < dw[0, 1] < 240


@pytest.mark.parametrize("name", quick_cases(["int8", "fp8_training"], "int8"))
def test_no_product_is_computed_twice(rng, name):
    x, w, g = normal(rng, 64, 64), normal(rng, 64, 64), normal(rng, 64, 64)
    layer = functools.partial(aj.linear, recipe=RECIPES[name])
    for f, dots in ((layer, 1), (lambda x, w: pullback(layer, g, x, w), 3)):
        assert len(re.findall(r" dot\(", jax.jit(f).lower(x, w).compile().as_text())) == dots


@pytest.mark.parametrize(("shape", "n"), [((8,), 3), ((0, 8), 3), ((2, 8), 0)])
def test_vectors_and_empty_arrays(shape, n):
    x, w = np.ones(shape, np.float32), np.ones((shape[-1], n), np.float32)
    np.testing.assert_allclose(aj.linear(x, w, recipe="int8"), x @ w, 1e-6, strict=True)


@pytest.mark.thorough
def test_float64_stays_float64(rng):
    x, w = normal(rng, 3, 4, dtype=float), normal(rng, 4, 2, dtype=float)
    with jax.enable_x64(True):
        layer = functools.partial(aj.linear, recipe="int8")
        y, (dx, _) = pullback(layer, np.ones((3, 2)), x, w)
    assert y.dtype == dx.dtype == np.float64
    assert_close(np.asarray(y), fake(x, INT8.x, 1) @ fake(w, INT8.w, 0))


def test_recipes_are_values():
    assert len({aj.Recipe.preset("mixfp8"), MXFP8, aj.Recipe(MXFP8.x, MXFP8.w)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        MXFP8.grad = E5M2
    with pytest.raises(aj.AscendError, match=r"Recipe\.w is 'int8'"):
        aj.Recipe(None, "int8")
    with pytest.raises(aj.AscendError, match="pairs MX scales only"):
        aj.Recipe(MXFP8.x, INT8.w)


def ones(*shape):
    return np.ones(shape, np.float32)


def codes(shape, recipe, axis):
    scale = ones(1 if recipe is FP8 else shape[1 - axis])
    dtype = np.uint8 if recipe is FP8 else np.int8
    return aj.QuantizedArray.from_codes(np.zeros(shape, dtype), scale, recipe.w, axis=axis)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"recipe": "fp9"}, "recipe is 'fp9'; use 'int8'"),
        (lambda: {"recipe": E5M2}, "recipe is Quantizer"),
        (lambda: {"x": np.ones((2, 256), np.int32)}, "x is int32"),
        (lambda: {"x": np.float32(1)}, r"x has shape \(\)"),
        (lambda: {"w": ones(4, 256)}, "k differs"),
        (lambda: {"w": ones(2, 256, 4)}, "w has shape"),
        (lambda: {"b": ones(2, 4)}, "b has shape"),
        (lambda: {"key": 3}, "key is 3"),
        (lambda: {"x_scale": ones(3)}, "x_scale has shape"),
        (lambda: {"w_scale": ones(3)}, "w_scale has shape"),
        (lambda: {"recipe": RECIPES["weights_only"], "x_scale": 1}, "recipe.x is None"),
        (lambda: {"w": codes((256, 4), INT8, 0), "w_scale": 1}, "leave w_scale out"),
        (lambda: {"w": codes((256, 4), INT8, 1)}, "k differs.*axis=0"),
        (lambda: {"w": codes((256, 4), FP8, 0)}, "but recipe.w is"),
        (lambda: {"w": aj.quantize(ones(256, 256), FP8.w), "recipe": "fp8"}, "k is unclear"),
        (lambda: {"target": "A2"}, "On A2, .* cannot give float32.*output_dtype is x's"),
        (lambda: {"target": "950", "recipe": "int8"}, "cannot give float32;.* cast x"),
        (lambda: {"target": "950", "comm_mode": "aiv"}, "comm_mode cannot be 'aiv'"),
        (lambda: {"comm_mode": "aiv"}, "needs a chip"),
        (
            lambda: {"recipe": aj.Recipe(None, dataclasses.replace(E5M2, rounding="stochastic"))},
            "key",
        ),
    ],
)
def test_refusals(change, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.linear(**{"x": ones(2, 256), "w": ones(256, 4), "recipe": "int8"} | change())


def test_a_closed_over_zero_bias_is_still_added():
    x, w, b = np.float16([[-1e-4]]), np.float16([[1e-4]]), np.zeros(1, np.float16)
    layer = jax.jit(lambda x: aj.linear(x, w, b, recipe=aj.Recipe(None, None)))
    assert not np.signbit(layer(x)).any()  # The product underflows to -0, and -0 + 0 is +0.


@pytest.mark.thorough
def test_layers_in_a_program_that_is_sharded_only_from_outside():
    """Such layers see no mesh, so XLA inlines them late, and must still partition them."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "a")
    rows, columns = (jax.NamedSharding(mesh, spec) for spec in (jax.P("a"), jax.P(None, "a")))
    x, w = np.random.default_rng(0).integers(-4, 4, (2, 64, 64)).astype(np.float32)

    def two_layers(x, w):
        return aj.linear(x, w, recipe="mxfp8") + aj.linear(w, x, recipe="mxfp8")

    y = jax.jit(two_layers, in_shardings=(rows, columns), out_shardings=columns)(x, w)
    np.testing.assert_array_equal(y, x @ w + w @ x)
