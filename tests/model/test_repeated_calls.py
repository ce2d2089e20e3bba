"""A repeated call reuses the rewritten model, and never gives the result of an earlier call."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.model import quantize
from tests.model.support import NOISY, assert_same

W, V, X = jnp.asarray(np.random.default_rng(0).standard_normal((3, 8, 8), np.float32))


def layer(x, w):
    return aj.linear(x, w, recipe="int8")


def jitted_dot():
    return jax.jit(lambda params, x: x @ params["w"])


def test_a_jitted_model_is_rewritten_once(monkeypatch):
    calls = []
    for name in ("choose_products", "multiply"):
        real = getattr(quantize, name)
        monkeypatch.setattr(quantize, name, lambda *a, n=name, f=real: calls.append(n) or f(*a))
    model = aj.quantize_model(jitted_dot(), "int8")
    assert_same(model({"w": W}, X), layer(X, W))
    assert_same(model({"w": V}, W), layer(W, V))
    assert calls == ["choose_products", "multiply"]


@pytest.mark.thorough
def test_changed_closures_and_python_arguments_are_seen():
    dot, closure = jitted_dot(), {}

    def fn(params, x, factor, name):
        return closure["f"](dot({"w": params[name]}, x * factor) * closure["gain"])

    model, params = aj.quantize_model(fn, {"v": None, "w": "int8"}), {"w": W, "v": V}
    for f, gain, factor in [
        (jnp.abs, 2.0, 1.0),
        (jnp.abs, 4.0, 0.5),
        (jnp.abs, W, 0.5),
        (jnp.abs, V, 0.5),
        (jnp.negative, V, 0.5),
    ]:
        closure.update(f=f, gain=gain)
        assert_same(model(params, X, factor, "w"), f(layer(X * factor, W) * gain))
    assert_same(model(params, X, 0.5, "v"), -(dot({"w": V}, X * 0.5) * V))


def test_a_changed_static_argument_is_seen():
    fn = jax.jit(lambda w, x, factor: x @ w * factor, static_argnums=2)
    model = aj.quantize_model(fn, "int8")
    for factor in (2, 4, 2):
        assert_same(model(W, X, factor), layer(X, W) * factor)


@pytest.mark.thorough
def test_changed_keys_and_scales_are_seen():
    dot, scales = jitted_dot(), {}
    model = aj.quantize_model(dot, "int8", scales=scales)
    for scale in (0.5, 0.25):
        scales["w"] = {"x_scale": scale}
        assert_same(model({"w": W}, X), aj.linear(X, W, recipe="int8", x_scale=scale))
    noisy, keys = aj.quantize_model(dot, NOISY), [jax.random.key(seed) for seed in (0, 1)]
    first, second = (noisy({"w": W}, X, key=key) for key in keys)
    assert not np.array_equal(first, second)
    assert_same(second, aj.quantize_model(dot, NOISY)({"w": W}, X, key=keys[1]))


@pytest.mark.thorough
def test_changed_stored_weights_are_seen():
    dot = jitted_dot()
    model = aj.quantize_model(dot)
    for recipe, w in [("int8", W), ("int8", V), ("w8a16", V)]:
        stored = aj.quantize_params(dot, recipe, {"w": w}, X)
        assert_same(model(stored, X), stored["w"](X))


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_no_weight_or_tracer_is_kept(transform):
    model, w = aj.quantize_model(jitted_dot(), "int8"), W + 1
    with jax.checking_leaks():
        transform(lambda w: model({"w": w}, X))(w).block_until_ready()
    reference = weakref.ref(w)
    del w
    gc.collect()
    assert reference() is None
    assert_same(model({"w": V}, X), layer(X, V))
