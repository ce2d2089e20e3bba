import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.sharding import PartitionSpec as P

import ascendjax as aj
from tests.layers.support import assert_close, fake, gradients, normal, pullback
from tests.oracles.numbers import assert_same

INT8 = aj.Recipe.preset("int8")
MATMUL = (((1,), (0,)), ((), ()))
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("lhs_shape", "rhs_shape", "numbers"),
    [
        ((4, 2, 5, 3, 6), (3, 7, 2, 4), (([3, 0], [0, 3]), ([1], [2]))),
        ((5,), (5,), (((0,), (0,)), ((), ()))),
        pytest.param((3,), (4, 2), (((), ()), ((), ())), marks=slow),
        pytest.param((2, 3, 4), (3, 4, 2), (((2,), (1,)), ((1, 0), (0, 2))), marks=slow),
    ],
)
def test_any_dimension_numbers(rng, lhs_shape, rhs_shape, numbers):
    def per_channel(x, axes):
        scale = np.abs(x).max(tuple(axes), keepdims=True) * (1 / np.float32(127))
        return np.rint(x / scale) * scale

    lhs, rhs = normal(rng, *lhs_shape), normal(rng, *rhs_shape)
    g = normal(rng, *jax.eval_shape(lambda: lax.dot_general(lhs, rhs, numbers)).shape)
    dot_general = aj.dot_general_with("int8")
    actual = pullback(lambda a, b: dot_general(a, b, numbers), g, lhs, rhs)
    operands = map(per_channel, (lhs, rhs), numbers[0])
    expected = pullback(lambda a, b: lax.dot_general(a, b, numbers, "highest"), g, *operands)
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        ("bfloat16", "float32", None),
        ("bfloat16", "bfloat16", "float32"),
        ("float16", "float16", None),
        ("int32", "float32", None),
    ],
)
def test_dtypes_follow_lax(lhs, rhs, preferred):
    x, w = jnp.full((2, 3), 129, lhs), jnp.full((3, 2), 3, rhs)
    options = {"precision": "highest", "preferred_element_type": preferred, "out_sharding": None}
    actual = aj.dot_general_with(aj.Recipe(None, None))(x, w, MATMUL, **options)
    assert_same(actual, lax.dot_general(x, w, MATMUL, **options))


def test_explicit_sharding(rng):
    x, w, g = normal(rng, 4, 8), normal(rng, 8, 6), normal(rng, 4, 6)
    dot_general = aj.dot_general_with("int8")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "r"))):
        arrays = jax.device_put((g, x, w), (P("data", None), P("data", "r"), P("r", None)))
        y, grads = pullback(lambda a, b: dot_general(a, b, MATMUL, out_sharding=P("data")), *arrays)
    assert y.sharding.spec == P("data", None)
    assert_close(y, fake(x, INT8.x, 1) @ fake(w, INT8.w, 0))
    jax.tree.map(assert_close, grads, gradients(x, w, g, INT8))


@pytest.mark.thorough
def test_each_batch_entry_draws_its_own_noise():
    dot_general = aj.dot_general_with(
        aj.Recipe(aj.Quantizer("int8", "tensor", rounding="stochastic"), None)
    )
    x, w = np.tile(np.float32([127, 0.5]), (400, 1)), np.tile(np.float32([0, 1]), (400, 1))
    y = dot_general(x, w, (((1,), (1,)), ((0,), (0,))), key=jax.random.PRNGKey(0))
    assert set(y.tolist()) == {0, 1} and 0.4 < y.mean() < 0.6


@pytest.mark.parametrize(
    ("dtype", "k", "message"), [(np.int8, 3, "would be int8"), (np.float32, 4, "contracting")]
)
def test_refusals(dtype, k, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.dot_general_with("int8")(np.ones((2, 3), dtype), np.ones((k, 2), dtype), MATMUL)


def test_linen_dense(rng):
    x, w, b, g = normal(rng, 3, 8), normal(rng, 8, 4), normal(rng, 4), normal(rng, 3, 4)
    dense = linen.Dense(4, dot_general=aj.dot_general_with("int8"))
    y, (grads,) = pullback(lambda p: dense.apply({"params": p}, x), g, {"kernel": w, "bias": b})
    assert_close(y, fake(x, INT8.x, 1) @ fake(w, INT8.w, 0) + b)
    assert_close(grads["kernel"], gradients(x, w, g, INT8)[1])


@pytest.mark.thorough
def test_nnx_linear_trains_with_optax_and_compiles_once(rng, nnx):
    recipe = dataclasses.replace(INT8, grad=INT8.x)
    x = normal(rng, 64, 8)
    y = x @ normal(rng, 8, 4)

    @nnx.jit
    @chex.assert_max_traces(1)
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    sgd = optax.sgd(0.5)
    for seed in range(2):  # A second model with an equal recipe shares the compiled step.
        model = nnx.Linear(8, 4, dot_general=aj.dot_general_with(recipe), rngs=nnx.Rngs(seed))
        optimizer = nnx.Optimizer(model, sgd, wrt=nnx.Param)
        losses = [float(step(model, optimizer)) for _ in range(60)]
        # It stops at the noise of int8, where a float32 layer would go on to 1e-6.
        assert losses[0] > 1 and 2e-5 < losses[-1] < 2e-3


@pytest.mark.thorough
def test_renaming_an_einsum_letter_changes_nothing(rng):
    x = rng.normal(size=(2, 3, 4, 32)).astype(np.float32)
    w = (rng.normal(size=(4, 32, 5)) * 4.0 ** np.arange(4)[:, None, None]).astype(np.float32)
    expected = aj.linear(x.reshape(2, 3, 128), w.reshape(128, 5), recipe="mxfp4")
    for subscripts in ("btnh,nhd->btd", "bthk,hkd->btd"):
        found = jnp.einsum(subscripts, x, w, _dot_general=aj.dot_general_with("mxfp4"))
        assert found.tolist() == expected.tolist()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "shape", "axis", "numbers"),
    [
        ("mxfp8", (3, 96, 2), 1, (((1,), (1,)), ((), ()))),
        ("w4a16", (2, 5, 96), 2, (((1,), (2,)), ((0,), (0,)))),
        ("fp8_block", (2, 96, 5), 2, (((1,), (1,)), ((0,), (0,)))),
        ("fp8", (96, 2), 1, (((0, 1), (1, 0)), ((), ()))),
    ],
)
def test_a_quantized_rhs_gives_what_its_floats_give(rng, recipe, shape, axis, numbers):
    x, w = normal(rng, 2, 96), normal(rng, *shape)
    dot_general = aj.dot_general_with(recipe)
    q = aj.quantize(w, aj.Recipe.preset(recipe).w, axis=axis)
    np.testing.assert_array_equal(dot_general(x, q, numbers), dot_general(x, w, numbers))


def test_a_quantized_rhs_must_be_contracted_along_its_axis():
    x = np.ones((4, 4), np.float32)
    with pytest.raises(aj.AscendError, match="along axis 1, but the product contracts"):
        aj.dot_general_with("int8")(x, aj.quantize(x, INT8.w), (((1,), (0,)), ((), ())))
