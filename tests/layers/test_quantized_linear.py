"""`QuantizedLinear` against NumPy formulas, the operators and `linear`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import ascendjax as aj
from tests.layers.support import assert_close, fake, normal

BF16 = jnp.bfloat16
INT8 = aj.Recipe.preset("int8")
STATIC = aj.Recipe(aj.Quantizer("int8", "tensor", symmetric=False), INT8.w)
N, K = 8, 64


def stored(rng, recipe, dtype=BF16, n=N, k=K, **fields):
    recipe = aj.Recipe.preset(recipe) if isinstance(recipe, str) else recipe
    weight = aj.quantize(normal(rng, n, k), recipe.w, axis=-1)
    return aj.QuantizedLinear(weight, recipe, dtype=dtype, **fields)


def static_layer(rng, dtype=BF16):
    """Its deq_scale and quant_bias do not follow from its other fields, so they must be used."""
    return stored(
        rng,
        STATIC,
        dtype,
        bias=normal(rng, N),
        x_scale=np.float32([1 / 32]),
        x_zero_point=np.float32([5]),
        deq_scale=np.float32(rng.uniform(1e-4, 2e-4, N)),
        quant_bias=np.int32(rng.integers(-9999, 9999, N)),
    )


def static_formula(layer, x, ranks=1, deq_scale=None):
    """Each rank's rounded partial, of which only the first has quant_bias, added in float32."""
    codes = np.clip(np.rint(x.astype(np.float32) * 32 + 5), -128, 127).astype(np.int32)
    w = np.asarray(layer.weight.codes, np.int32)
    sums = [a @ b.T for a, b in zip(np.split(codes, ranks, 1), np.split(w, ranks, 1), strict=True)]
    sums[0] = sums[0] + np.asarray(layer.quant_bias)
    scale = np.asarray(layer.deq_scale) if deq_scale is None else deq_scale
    partials = [(s.astype(np.float32) * scale).astype(x.dtype).astype(np.float32) for s in sums]
    return sum(partials).astype(x.dtype)


def same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@pytest.mark.parametrize(("target", "ranks"), [(None, 1), ("A2", 4)])
def test_a_static_layer_uses_its_stored_terms_and_adds_the_bias_once(rng, target, ranks):
    layer, x = static_layer(rng), normal(rng, 3, K, dtype=BF16)
    same(layer(x, target, ranks), static_formula(layer, x, ranks))


def test_a_float16_static_layer_cuts_its_scale_to_19_bits_on_a_chip(rng):
    layer, x = static_layer(rng, np.float16), normal(rng, 16, K, dtype=np.float16)
    cut = (np.asarray(layer.deq_scale).view(np.int32) & -(2**13)).view(np.float32)
    same(layer(x, "A2"), static_formula(layer, x, deq_scale=cut))
    assert (static_formula(layer, x, deq_scale=cut) != static_formula(layer, x)).any()


def test_nan_in_x_reaches_the_result_of_a_static_layer(rng):
    x = normal(rng, 3, K, dtype=BF16)
    x[1, 2] = np.nan
    assert np.isnan(np.asarray(static_layer(rng)(x), np.float32)[1]).all()


def test_the_operator_adds_the_bias_before_it_rounds(rng):
    bias, x = normal(rng, N), normal(rng, 16, K, dtype=BF16)
    layer = stored(rng, INT8, bias=bias)
    q = aj.quantize(x, INT8.x, target="A2")
    sums = np.asarray(q.codes, np.int32) @ np.asarray(layer.weight.codes, np.int32).T
    y = sums.astype(np.float32) * np.asarray(layer.weight.scale).T * np.asarray(q.scale)
    same(layer(x, "A2"), (y + bias).astype(BF16))
    assert (
        (y + bias).astype(BF16) != (y.astype(BF16).astype(np.float32) + bias).astype(BF16)
    ).any()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "target"),
    [("fp8_block", "950"), (aj.Recipe(STATIC.x, INT8.w), None)],
    ids=["block scales", "zero point"],
)
def test_a_bias_that_the_operator_cannot_take_is_added_afterwards(rng, recipe, target):
    layer, x = stored(rng, recipe, k=128, bias=normal(rng, N)), normal(rng, 2, 128, dtype=BF16)
    same(layer(x, target), aj.linear(x, layer.weight, layer.bias, recipe=recipe, target=target))


@pytest.mark.parametrize("recipe", ["w4a16", pytest.param("mxfp4", marks=pytest.mark.thorough)])
def test_values_and_the_gradient_in_x_on_two_ranks(rng, recipe):
    layer = stored(rng, recipe, np.float32, k=256, bias=normal(rng, N))
    x, g = normal(rng, 3, 256), normal(rng, 3, N)
    y, back = jax.vjp(jax.jit(lambda x: layer(x, ranks=2)), x)
    w = np.asarray(layer.dequantize(), np.float64)
    assert_close(y, fake(x, layer.recipe.x, 1) @ w.T + np.asarray(layer.bias))
    assert_close(back(g)[0], g @ w)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["pmap", "shard_map"])
def test_split_k_gives_each_device_its_layer(rng, mode):
    layer, x = static_layer(rng), normal(rng, 3, K, dtype=BF16)

    def rank(layer, x):
        return jax.lax.psum(layer(x, "A2").astype(jnp.float32), "r").astype(BF16)

    if mode == "pmap":
        run = jax.pmap(rank, "r")
    else:
        mesh = Mesh(jax.devices()[:2], ("r",))
        run = jax.jit(jax.shard_map(jax.vmap(rank), mesh=mesh, in_specs=P("r"), out_specs=P()))
    same(run(layer.split_k(2), aj.split_k(x, 2))[0], static_formula(layer, x, 2))


def test_shard_map_cuts_a_layer_along_n_but_not_with_its_bias_along_k(rng):
    layer, x = static_layer(rng), normal(rng, 3, K, dtype=BF16)

    def run(specs, x_spec):
        mesh = Mesh(jax.devices()[:2], ("r",))
        call = jax.shard_map(
            lambda layer, x: layer(x), mesh=mesh, in_specs=(specs, x_spec), out_specs=P(None, "r")
        )
        return jax.jit(call)(layer, x)

    same(
        run(jax.tree.map(lambda a: P("r") if a.ndim else P(), layer), P()), static_formula(layer, x)
    )
    along_k = jax.tree.map(lambda a: P(None, "r") if a.shape == (N, K) else P(), layer)
    with pytest.raises(aj.AscendError, match=r"every rank would add.*split_k"):
        run(along_k, P(None, "r"))


def test_a_layer_on_an_explicit_mesh(rng):
    layer, x = static_layer(rng), normal(rng, 4, K, dtype=BF16)
    with jax.set_mesh(jax.make_mesh((2,), ("r",), (jax.sharding.AxisType.Explicit,))):
        y = jax.jit(lambda layer, x: layer(x))(layer, jax.device_put(x, P("r")))
        assert jax.typeof(y).sharding.spec == P("r", None)
    same(y, static_formula(layer, x))


def test_an_exported_function_takes_a_layer(rng):
    pytest.importorskip("flatbuffers")
    layer, x = static_layer(rng), normal(rng, 3, K, dtype=BF16)
    exported = jax.export.export(jax.jit(lambda layer, x: layer(x)))(layer, x)
    same(jax.export.deserialize(exported.serialize()).call(layer, x), static_formula(layer, x))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight": np.ones((N, K))}, "pass a QuantizedArray"),
        ({"recipe": "mxfp8"}, "recipe.w is"),
        ({"dtype": np.int8}, "the model's dtype"),
        ({"bias": np.ones(K, np.float32)}, r"bias is float32 of shape \(64,\)"),
        ({"x_scale": 0.0}, "not above 0"),
        ({"x_scale": np.ones(K, np.float32)}, "x_scale is float32 of shape"),
        ({"x_zero_point": None}, "x_zero_point is missing"),
        ({"deq_scale": None}, "give all three"),
        ({"deq_scale": np.ones(N, np.int64)}, "deq_scale is int64"),
        ({"quant_bias": np.ones(N, np.float32)}, "pass int32"),
    ],
)
def test_fields_that_do_not_fit_are_refused(rng, fields, message):
    with pytest.raises(aj.AscendError, match=message):
        dataclasses.replace(static_layer(rng), **fields)


@pytest.mark.thorough
def test_calls_that_do_not_fit_are_refused(rng):
    layer, x = stored(rng, "mxfp8"), normal(rng, 2, K)
    with pytest.raises(aj.AscendError, match="whole blocks of 32"):
        layer(x, ranks=4)
    with pytest.raises(aj.AscendError, match=r"takes \(..., 64\)"):
        layer(x[:, :32])
    with pytest.raises(aj.AscendError, match="a stack of"):
        jax.tree.map(lambda leaf: leaf[None], layer)(x)
    with pytest.raises(aj.AscendError, match="is_leaf"):
        jax.tree.map(lambda leaf: leaf.astype(BF16), layer)(x)
    with pytest.raises(aj.AscendError, match="its k is unclear"):
        aj.QuantizedLinear(aj.quantize(np.ones((4, 4)), INT8.w), INT8, dtype=BF16)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "target", "operator"),
    [
        ("int8", None, "matmul"),
        ("w8a16", None, "matmul_all_reduce"),
        ("fp8", "950", "matmul_reduce_scatter"),
        ("fp8", "950", "matmul_all_reduce"),
    ],
)
def test_a_float_bias_is_never_scaled(rng, recipe, target, operator):
    """These operators add their own bias before the scales."""
    layer, x = stored(rng, recipe, k=512, bias=20 * normal(rng, N)), normal(rng, 2, 512)
    rule = aj.RowParallel(None, 2, operator)
    model = aj.quantize_model(lambda p, x: x @ p[0].T + p[1][None], rule, target=target)
    y = jax.jit(model)((dataclasses.replace(layer, dtype="f4"), layer.bias), x)
    rounded = np.hstack([fake(half, layer.recipe.x, 1) for half in np.split(x, 2, 1)])
    expected = rounded @ np.float64(layer.dequantize()).T + np.asarray(layer.bias)
    np.testing.assert_allclose(y, expected, atol=0.1)  # The 950 cuts one scale to 19 bits.


@pytest.mark.thorough
def test_an_explicit_mesh_does_not_change_the_order_of_the_scales(rng):
    layer, x = stored(rng, INT8), normal(rng, 4, K)
    for run in (lambda x: layer(x), lambda x: aj.linear(x, layer.weight, recipe=INT8)):
        with jax.set_mesh(jax.make_mesh((2,), ("r",), (jax.sharding.AxisType.Explicit,))):
            y = jax.jit(run)(jax.device_put(x, P("r")))
        same(y, layer(x))
