"""A rewritten model equals one with layers placed by hand, whatever encloses its products."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

import ascendjax as aj
from tests.model.support import (
    INT8,
    NOISY,
    PER_TENSOR,
    assert_same,
    assert_same_to_rounding,
    assert_same_values_and_gradients,
    by_hand,
    normal,
    plain,
    slow,
    with_gradients,
)

PARAMS = {"w": normal(8, 8), "stack": normal(3, 8, 8)}
X = normal(4, 8)


def two_devices():
    return Mesh(jax.devices()[:2], ("d",))


def mlp(dot, p, x):
    return dot(jax.nn.relu(dot(x, p["w"])), p["stack"][1])


def scanned(dot, p, x):
    layer = jax.checkpoint(lambda x, w: (dot(x, w), x.max()))
    last, peaks = lax.scan(jax.jit(layer), x, p["stack"], reverse=True)
    return last + peaks[0]


def branched(dot, p, x):
    branches = [lambda: x, lambda: dot(x, p["w"]), lambda: dot(x, p["stack"][0])]
    return lax.switch(1 + (x[0, 0] > 99).astype(int), branches)


def counted(dot, p, x):
    return lax.fori_loop(0, 3, lambda i, x: dot(x, p["stack"][i]), x)


def routed(dot, p, x):
    return dot(x, p["stack"][x[0, :3].argmax()])


def sharded(dot, p, x):
    def on_device(x, w):
        return lax.psum(dot(x, w), "d")

    specs = {"in_specs": (P(None, "d"), P("d")), "out_specs": P()}
    return jax.shard_map(on_device, mesh=two_devices(), **specs)(x, p["w"])


def mapped(dot, p, x):
    return jax.vmap(dot)(jnp.stack([x, 2 * x, x[::-1]]), p["stack"])


def custom_vjp(dot, p, x):
    f = jax.custom_vjp(lambda x, w: dot(x, w))
    f.defvjp(lambda x, w: (f(x, w), (x, w)), lambda r, g: (2 * g @ r[1].T, r[0].T @ g))
    return f(x, p["w"])


def custom_jvp(dot, p, x):
    f = jax.custom_jvp(lambda x, w: dot(x, w))
    f.defjvp(lambda a, t: (f(*a), 3 * t[0] @ a[1] + a[0] @ t[1]))
    return f(x, p["w"])


def looped(dot, p, x):
    def goes_on(carry):
        return (carry[0] < 9) & (jnp.abs(dot(carry[1], p["stack"][0])).max() < 200)

    return lax.while_loop(goes_on, lambda c: (c[0] + 1, dot(c[1], p["w"])), (0, x))


@pytest.mark.parametrize(
    "model",
    [scanned, branched, sharded, custom_vjp]
    + [slow(model) for model in (mlp, counted, routed, mapped, custom_jvp)],
)
def test_values_and_gradients(model):
    assert_same_values_and_gradients(
        aj.quantize_model(plain(model), "int8"), by_hand(model), PARAMS, X
    )


def test_a_while_loop_with_a_product_in_its_test():
    steps, y = jax.jit(aj.quantize_model(plain(looped), "int8"))(PARAMS, X)
    assert 1 < steps < 9
    assert_same((steps, y), jax.jit(by_hand(looped))(PARAMS, X))


@pytest.mark.slow
def test_a_while_loop_that_the_model_maps():
    def model(dot, p, x):
        return jax.vmap(lambda row: looped(dot, p, row))(x * jnp.float32([[0.1], [1], [9], [99]]))

    steps, y = jax.jit(aj.quantize_model(plain(model), "int8"))(PARAMS, X)
    assert len(set(steps.tolist())) > 2
    assert_same((steps, y), jax.jit(by_hand(model))(PARAMS, X))


@pytest.mark.thorough
def test_a_quantized_backward_pass():
    recipe = dataclasses.replace(PER_TENSOR, grad=INT8)
    assert_same_values_and_gradients(
        aj.quantize_model(plain(scanned), recipe), by_hand(scanned, recipe), PARAMS, X
    )


@pytest.mark.thorough
@pytest.mark.parametrize("outer", ["pmap", *map(slow, ["eager", "vmap", "shard_map", "jvp"])])
def test_under_transforms(outer):
    def run(fn):
        if outer == "eager":
            return fn(PARAMS, X)
        if outer == "jvp":
            return jax.jit(lambda x: jax.jvp(functools.partial(fn, PARAMS), (x,), (x,))[1])(X)
        if outer == "shard_map":
            specs = {"in_specs": (P(), P("d")), "out_specs": P("d")}
            return jax.jit(jax.shard_map(fn, mesh=two_devices(), **specs))(PARAMS, X)
        return getattr(jax, outer)(fn, in_axes=(None, 0))(PARAMS, np.reshape(X, (2, 2, 8)))

    quantized = aj.quantize_model(plain(scanned), PER_TENSOR)
    check = assert_same_to_rounding if outer == "jvp" else assert_same
    check(run(quantized), run(by_hand(scanned, PER_TENSOR)))


@pytest.mark.thorough
@pytest.mark.parametrize("rule", ["int8", aj.RowParallel("int8", ranks=2)], ids=["one", "two"])
@pytest.mark.parametrize("kind", [slow("Auto"), "Explicit"])
def test_sharded_jit(kind, rule):
    def model(w, x):
        out = P(None, "d") if jax.typeof(x).sharding.mesh.explicit_axes else None
        return jnp.einsum("nk,mk->nm", w, x, out_sharding=out)

    quantized, w = aj.quantize_model(model, rule), normal(6, 8)
    expected = with_gradients(quantized)(w, X)
    cotangent = np.asarray(normal(6, 4, seed=9))
    mesh = jax.make_mesh((2,), ("d",), (getattr(jax.sharding.AxisType, kind),))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("d")))
        y = jax.jit(quantized)(w, x)
        dw = jax.jit(jax.grad(lambda w, x: (quantized(w, x) * cotangent).sum()))(w, x)
    assert kind == "Auto" or y.sharding.spec == P(None, "d")
    assert_same(y, expected[0])
    assert_same_to_rounding(dw, expected[1][0])


@pytest.mark.thorough
@pytest.mark.parametrize("check_vma", [True, slow(False)])
def test_each_product_step_and_device_draws_its_own_noise(check_vma):
    def model(w, x):
        def twice(*_):
            return None, jnp.stack([x @ w, x @ w])

        def store(carry):
            return carry[0] + 1, carry[1].at[carry[0]].set(x @ w)

        steps = lax.scan(twice, None, length=2)[1].reshape(4, -1)
        turns = lax.while_loop(lambda c: c[0] < 2, store, (0, jnp.zeros((2, len(x)), x.dtype)))[1]
        specs = {"in_specs": (P("d"), P()), "out_specs": P("d"), "check_vma": check_vma}
        devices = jax.shard_map(jnp.matmul, mesh=two_devices(), **specs)(jnp.stack([x, x]), w)
        return jnp.concatenate([steps, turns, devices])

    quantized = jax.jit(aj.quantize_model(model, NOISY))
    first, again, other = (
        np.asarray(quantized(jnp.eye(64, dtype="f4"), normal(64), key=jax.random.key(seed)))
        for seed in (0, 0, 1)
    )
    assert_same(first, again)
    assert len(np.unique(np.concatenate([first, other]), axis=0)) == 16


def test_a_model_with_a_key_of_its_own_gets_it():
    def model(w, x, *, key):
        return x @ w, jax.random.key_data(key)

    key = jax.random.key(3)
    _, seen = aj.quantize_model(model, "int8")(PARAMS["w"], X, key=key)
    assert_same(seen, jax.random.key_data(key))


def test_a_model_that_fails_on_its_key_does_not_run_without_it():
    def model(w, x, key=None):
        return x @ w if key is None else len(None)

    quantized = aj.quantize_model(lambda *args, **kwargs: model(*args, **kwargs), "int8")
    with pytest.raises(TypeError, match="has no len"):
        quantized(PARAMS["w"], X, key=jax.random.key(3))


def test_a_checkpoint_stays_one():
    jaxpr = str(jax.make_jaxpr(aj.quantize_model(plain(scanned), "int8"))(PARAMS, X))
    assert jaxpr.count("prevent_cse=True") == 1
