"""Stock Flax and Equinox layers equal the same layers with their products replaced one by one."""

import dataclasses
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

import ascendjax as aj
from tests.model.support import assert_same, assert_same_values_and_gradients, normal, slow

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # As for the fixture of that name.

X = normal(2, 3, 8)
DOT_GENERAL = aj.dot_general_with("int8")


@pytest.fixture(autouse=True)
def as_the_frameworks_expect():
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.enable_x64(False),
        warnings.catch_warnings(action="error", category=aj.AscendWarning),
    ):
        yield


def call(model, x):
    return model(x)


def with_random_floats(make):
    """A model whose initializers never run, since compiling them takes longer than the test."""
    shapes, structure = jax.tree.flatten(eqx.filter_eval_shape(make))
    return structure.unflatten(
        normal(*x.shape, seed=seed) / 3 if isinstance(x, jax.ShapeDtypeStruct) else x
        for seed, x in enumerate(shapes)
    )


class NnxStack(nnx.Module):
    def __init__(self, rngs):
        keys = jax.random.split(rngs(), 3)
        self.layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x):
        step = nnx.remat(lambda x, layer: nnx.relu(layer(x)))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


def nnx_pair(make, fn=call):
    def by_hand(model, x):
        model = nnx.clone(model)
        for _, layer in nnx.iter_modules(model):
            if isinstance(layer, nnx.Linear | nnx.LinearGeneral):
                layer.dot_general = DOT_GENERAL
            if isinstance(layer, nnx.Einsum):
                layer.einsum_op = aj.einsum_with("int8")
        return fn(model, x)

    return fn, by_hand, with_random_floats(lambda: make(nnx.Rngs(0)))


class LinenStack(linen.Module):
    @linen.compact
    def __call__(self, x):
        def step(_, x, __):
            return linen.relu(linen.Dense(8)(x)), None

        axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}}
        return linen.scan(linen.remat(step), length=3, **axes)(self, x, None)[0]


def linen_pair(module):
    def replace_dot_general(method, args, kwargs, context):
        if isinstance(context.module, linen.Dense | linen.DenseGeneral):
            object.__setattr__(context.module, "dot_general", DOT_GENERAL)
        return method(*args, **kwargs)

    def by_hand(params, x):
        with linen.intercept_methods(replace_dot_general):
            return module.apply(params, x)

    return module.apply, by_hand, with_random_floats(lambda: module.init(jax.random.key(0), X))


@dataclasses.dataclass
class QuantizingWeight:
    """Stands in for an Equinox layer's `(n, k)` weight."""

    weight: jax.Array

    def __matmul__(self, x):
        return aj.linear(x, self.weight.T, recipe="int8")


def equinox_pair(make, fn):
    arrays, rest = eqx.partition(with_random_floats(lambda: make(jax.random.key(0))), eqx.is_array)

    def model(arrays, x):
        return jax.vmap(fn, (None, 0))(eqx.combine(arrays, rest), x)

    def by_hand(arrays, x):
        return model(jax.tree.map(lambda w: QuantizingWeight(w) if w.ndim == 2 else w, arrays), x)

    return model, by_hand, arrays


def recur(cell, xs):
    return lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(8), xs)[0]


MODELS = {
    "nnx attention": lambda: nnx_pair(lambda r: nnx.MultiHeadAttention(2, 8, decode=False, rngs=r)),
    "equinox mlp": lambda: equinox_pair(
        lambda key: eqx.nn.MLP(8, 8, 8, 1, key=key), lambda mlp, x: jax.vmap(mlp)(x)
    ),
}
MORE_MODELS = {
    "nnx scan": lambda: nnx_pair(NnxStack),
    "nnx einsum": lambda: nnx_pair(lambda r: nnx.Einsum("btd,ndh->bnth", (2, 8, 4), rngs=r)),
    "nnx general": lambda: nnx_pair(lambda r: nnx.LinearGeneral((3, 8), 4, axis=(1, 2), rngs=r)),
    "nnx gru": lambda: nnx_pair(
        lambda r: nnx.GRUCell(8, 8, rngs=r), lambda cell, x: cell(x[:, 0], x[:, 1])[1]
    ),
    "linen scan": lambda: linen_pair(LinenStack()),
    "linen attention": lambda: linen_pair(linen.MultiHeadDotProductAttention(2)),
    "linen lstm": lambda: linen_pair(linen.RNN(linen.LSTMCell(8))),
    "equinox attention": lambda: equinox_pair(
        lambda key: eqx.nn.MultiheadAttention(2, 8, key=key), lambda attend, x: attend(x, x, x)
    ),
    "equinox gru": lambda: equinox_pair(lambda key: eqx.nn.GRUCell(8, 8, key=key), recur),
}


@pytest.mark.parametrize("name", [*MODELS, *map(slow, MORE_MODELS)])
def test_values_and_gradients(name):
    fn, by_hand, params = (MODELS | MORE_MODELS)[name]()
    assert_same_values_and_gradients(aj.quantize_model(fn, "int8"), by_hand, params, X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nnx scan", "linen attention", "equinox gru"])
def test_under_maps_and_sharded_jit(name):
    fn, by_hand, params = MORE_MODELS[name]()
    quantized, expected = aj.quantize_model(fn, "int8"), jax.jit(by_hand)(params, X)
    for transform in (jax.vmap, jax.pmap):
        mapped = transform(quantized, in_axes=(None, 0))(params, np.asarray(X)[:, None])
        np.testing.assert_allclose(np.asarray(mapped)[:, 0], expected, rtol=0, atol=1e-6)
    sharded = jax.device_put(X, NamedSharding(Mesh(jax.devices()[:2], ("d",)), P("d")))
    np.testing.assert_allclose(jax.jit(quantized)(params, sharded), expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_a_tied_embedding():
    embed, tokens = with_random_floats(lambda: nnx.Embed(5, 8, rngs=nnx.Rngs(0))), np.int32([4, 1])
    quantized = aj.quantize_model(lambda embed, tokens: embed.attend(embed(tokens)), "int8")
    expected = aj.linear(embed(tokens), embed.embedding[...].T, recipe="int8")
    assert_same(nnx.jit(quantized)(embed, tokens), expected)


def test_the_paths_of_each_framework():
    def paths(fn, _, params):
        return [row.path for row in aj.describe_model(fn, "int8", params, X) if row.recipe]

    assert paths(*nnx_pair(NnxStack)) == ["layers/kernel/value"]
    assert paths(*linen_pair(LinenStack())) == ["params/Dense_0/kernel"]
    whole_module = eqx.filter_eval_shape(eqx.nn.MLP, 8, 8, 8, 1, key=jax.random.key(0))
    mapped = paths(lambda mlp, x: jax.vmap(mlp)(x[0]), None, whole_module)
    assert mapped == ["layers/0/weight", "layers/1/weight"]


@pytest.mark.parametrize(
    "transformed",
    [
        call,
        nnx.jit(call),
        nnx.remat(call),
        nnx.vmap(call, in_axes=(None, 0)),
        lambda m, x: nnx.cond(x.max() > 0, call, call, m, x),
        lambda m, x: nnx.fori_loop(0, 2, lambda _, c: (c[0], call(*c)), (m, x))[1],
        lambda m, x: nnx.while_loop(lambda c: c[1].any(), lambda c: (c[0], call(*c)), (m, x))[1],
    ],
    ids=["call", "jit", "remat", "vmap", "cond", "scan", "while"],
)
def test_only_a_real_change_in_place_is_refused(transformed):
    def trace(fn, deterministic):
        def make():
            dropout = nnx.Dropout(0.5, deterministic=deterministic, rngs=nnx.Rngs(0))
            return nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), dropout)

        return jax.eval_shape(aj.quantize_model(fn, "int8"), nnx.eval_shape(make), X)

    trace(transformed, deterministic=True)
    trace(lambda model, x: (transformed(model, x), model), deterministic=False)
    with pytest.raises(aj.AscendError, match="in place, at 'params/layers/1/rngs/count/value'"):
        trace(transformed, deterministic=False)


def test_random_streams_that_are_an_argument_are_refused_too():
    def fn(w, x, rngs):
        return nnx.Dropout(0.5)(x @ w, rngs=rngs)

    with pytest.raises(aj.AscendError, match="in place, at 'args/1/default/count/value'"):
        aj.quantize_model(fn, "int8")(normal(8, 8), X, nnx.Rngs(0))


def test_a_module_is_not_mistaken_for_a_function_of_its_weights():
    layer = with_random_floats(lambda: nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    for module in (layer, with_random_floats(lambda: eqx.nn.Linear(8, 8, key=jax.random.key(0)))):
        with pytest.raises(aj.AscendError, match="holds weights of its own"):
            aj.quantize_model(module, "w8a16")
    with pytest.raises(aj.AscendError, match="closes over its input or its weights"):
        jax.eval_shape(aj.quantize_model(lambda x: layer(x), "w8a16"), X)


@pytest.mark.thorough
def test_a_key_reaches_a_linen_module_that_takes_one():
    class Dropping(linen.Module):
        @linen.compact
        def __call__(self, x, key=None):
            x = linen.Dropout(0.5, deterministic=key is None)(x, rng=key)
            return linen.Dense(8, use_bias=False)(x)

    key, w = jax.random.key(1), normal(8, 8)
    params = {"params": {"Dense_0": {"kernel": w}}}
    dropped = linen.Dropout(0.5, deterministic=False).apply({}, X, rng=key)
    quantized = aj.quantize_model(Dropping().apply, "int8")
    assert_same(quantized(params, X, key=key), aj.linear(dropped, w, recipe="int8"))
    exact = Dropping().apply(params, X, key=key)
    error = np.linalg.norm(quantized(params, X, key=key) - exact) / np.linalg.norm(exact)
    (row,) = aj.sensitivity(Dropping().apply, "int8", params, X, key=key)
    assert row.error == pytest.approx(error, rel=1e-3)
    without_key = aj.quantize_model(linen.Dense(8, use_bias=False).apply, "int8")
    actual = without_key({"params": {"kernel": w}}, X, key=key)
    assert_same(actual, aj.linear(X, w, recipe="int8"))


@pytest.mark.parametrize("operator", ["Fp8DotGeneral", "Fp8DirectDotGeneralOp"])
def test_an_fp8_layer_of_flax_needs_a_rule_of_its_own(operator):
    layer = linen.Dense(8, dot_general_cls=getattr(linen.fp8_ops, operator))
    params = jax.eval_shape(layer.init, jax.random.key(0), X)
    with pytest.raises(aj.AscendError, match="'params/kernel': fn has already quantized"):
        jax.eval_shape(aj.quantize_model(layer.apply, "int8"), params, X)
