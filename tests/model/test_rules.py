"""Nothing is skipped silently: the table and the refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascendjax as aj
from tests.model.support import NOISY, assert_same, normal

PARAMS = {"mlp": {"up": normal(8, 6), "down": normal(6, 8)}, "head": [normal(8, 3)]}
X = normal(2, 5, 8)


def model(p, x):
    return x @ p["mlp"]["up"] @ p["mlp"]["down"] @ p["head"][0]


def trace(fn, rules, params=PARAMS, x=X, **options):
    return jax.eval_shape(aj.quantize_model(fn, rules, **options), params, x)


def test_the_first_matching_pattern_applies():
    actual = aj.quantize_model(model, {"*/up": None, "mlp/*": "int8"})(PARAMS, X)
    hidden = aj.linear(X @ PARAMS["mlp"]["up"], PARAMS["mlp"]["down"], recipe="int8")
    assert_same(actual, hidden @ PARAMS["head"][0])


def test_the_table():
    rules = {"head/*": None, "*down": aj.RowParallel("int8", ranks=2), "*": NOISY}
    shapes = jax.eval_shape(lambda: (PARAMS, X))
    assert str(aj.describe_model(model, rules, *shapes)).splitlines() == [
        "path      m   k  n  recipe                             note",
        "mlp/up    10  8  6  x int8/tensor/rounding=stochastic",
        "mlp/down  10  6  8  int8 on 2 ranks",
        "head/0    10  8  3  -                                  the rule for 'head/*' is None",
    ]


def test_a_path_cannot_steer_the_terminal():
    name = "\x1b[2J\n"
    rows = aj.describe_model(lambda p, x: x @ p[name], "int8", {name: normal(8, 2)}, X)
    assert rows[0].path == name and "\x1b" not in str(rows)


def test_every_product_is_listed_with_its_reason():
    def fn(p, x):
        yield x @ (p["w"] + p["a"] @ p["b"])
        yield x @ x.T
        yield x @ np.ones((8, 2), np.float32)
        yield x.astype("i4") @ p["codes"]
        yield jnp.einsum("md,d->md", x, p["gain"])
        yield lax.conv(x[None], p["kernel"], (1,), "VALID")
        yield p["unruled"] @ x.T

    shapes = {"w": (8, 8), "a": (8, 2), "b": (2, 8), "gain": (8,), "kernel": (5, 4, 3)}
    params = {name: normal(*shape) for name, shape in (shapes | {"unruled": (3, 8)}).items()}
    params["codes"] = np.ones((8, 2), np.int32)
    rows = aj.describe_model(lambda *a: list(fn(*a)), {"[!u]*": "int8"}, params, normal(4, 8))
    assert [(r.path, r.m, r.k, r.n, r.recipe, r.note) for r in rows] == [
        ("a", 8, 2, 8, None, "both operands come from params alone; also made from b"),
        ("w", 4, 8, 8, "int8", "also made from a, b"),
        ("", 4, 8, 4, None, "no operand comes from params alone"),
        ("<constant>", 4, 8, 2, None, "an activation by a constant matrix"),
        ("codes", 4, 8, 2, None, "not a product of real floats"),
        ("gain", 4, 1, 1, None, "it sums nothing"),
        ("kernel", 6, 12, 5, None, "a convolution"),
        ("unruled", 4, 8, 3, None, "no pattern matches"),
    ]


def test_a_carry_that_meets_the_input_is_no_weight():
    def fn(p, xs):
        return lax.scan(lambda h, x: (h @ p["w"] + x, None), p["start"], xs)[0]

    params = {"w": normal(8, 8), "start": normal(9, 8)}
    (row,) = aj.describe_model(fn, "int8", params, normal(2, 9, 8))
    assert (row.path, row.recipe, row.note) == ("w", "int8", "")


@pytest.mark.parametrize(
    ("rules", "options", "message"),
    [
        ({"*donw*": "int8"}, {}, r"'\*donw\*' matches no product.*nearest are 'mlp/down'"),
        ({"head": None, "*": "int8"}, {}, "whole path; the nearest are 'head/0'"),
        ({"*up": "int7"}, {}, r"rule for '\*up': recipe is 'int7'"),
        ({"*": "int8", "head/*": None}, {}, "has no effect.*narrower pattern first"),
        ({"*": None, "head/*": "int8"}, {}, "has no effect"),
        ({0: "int8"}, {}, "has the key 0"),
        ({}, {}, "pass a recipe.*pass None"),
        (None, {}, "pass a recipe"),
        ("int8", {"target": "B1"}, "target is 'B1'"),
        ({"*down": "mxfp8"}, {"target": "A2"}, "The product of 'mlp/down': .*A2"),
        ({"*down": aj.RowParallel("int8", ranks=4)}, {}, "'mlp/down': k is 6, which 4 ranks"),
        (NOISY, {}, "'mlp/up': key is None"),
    ],
)
def test_refusals(rules, options, message):
    with pytest.raises(aj.AscendError, match=message):
        trace(model, rules, **options)


@pytest.mark.parametrize("ranks", [0, 65, 2.0])
def test_bad_ranks(ranks):
    with pytest.raises(aj.AscendError, match="ranks is"):
        aj.RowParallel("int8", ranks=ranks)


def test_the_table_shows_every_refusal():
    rows = aj.describe_model(model, "mxfp8", PARAMS, X, target="A2")
    assert [row.note.split(":")[0] for row in rows] == [
        f"refused. The product of {path!r}" for path in ("mlp/up", "mlp/down", "head/0")
    ]


def test_a_model_that_closes_over_its_weights_is_refused():
    with pytest.raises(aj.AscendError, match="pass it in params"):
        trace(lambda _, x: model(PARAMS, x), "int8")
    with pytest.raises(aj.AscendError, match="holds no arrays"):
        trace(lambda _, x: model(PARAMS, x), "int8", params=None)


def test_a_recipe_for_a_convolution_is_refused():
    def fn(p, x):
        return lax.conv(x, p["kernel"], (1,), "SAME") @ p["w"]

    params = {"kernel": normal(5, 5, 3), "w": normal(8, 2)}
    assert trace(fn, {"kernel": None, "*": "int8"}, params) == trace(fn, "int8", params)
    with pytest.raises(aj.AscendError, match="Left alone: a convolution"):
        trace(fn, {"kernel": "int8", "w": "int8"}, params)


def test_a_primitive_that_cannot_be_rebuilt_is_refused_by_name():
    def fn(p, x):
        return jax.custom_batching.sequential_vmap(lambda x, w: x @ w)(x, p["a"]) @ p["b"]

    params = {"a": normal(8, 8), "b": normal(8, 2)}
    with pytest.raises(aj.AscendError, match="'a' is inside the primitive custom_vmap_call"):
        trace(fn, "int8", params)
    assert trace(fn, {"a": None, "*": "int8"}, params).shape == (2, 5, 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_a_derivative_inside_fn_is_refused(wrap):
    def gradient(p, x):
        return jax.grad(lambda x: wrap(model)(p, x).sum())(x)

    def tangent(p, x):
        return jax.jvp(lambda x: wrap(model)(p, x), (x,), (x,))[1]

    for fn in (gradient, tangent):
        with pytest.raises(aj.AscendError, match="takes a derivative"):
            trace(fn, "int8")


@pytest.mark.thorough
def test_a_derivative_away_from_the_layers_is_taken():
    def fn(w, x):
        return jax.grad(lambda x: (x * x).sum())(x) @ w

    w = normal(8, 3)
    assert_same(aj.quantize_model(fn, "int8")(w, X), aj.linear(2 * X, w, recipe="int8"))


@pytest.mark.thorough
def test_rules_and_scales_may_name_what_a_call_does_not_reach():
    def up(p, x):
        return x @ p["mlp"]["up"]

    scales = {"mlp/up": {"x_scale": 0.5}, "mlp/down": {"x_scale": 2.0}}
    quantized = aj.quantize_model(up, {"head/0": None, "*down": "fp8", "*": "int8"}, scales=scales)
    assert_same(quantized(PARAMS, X), aj.linear(X, PARAMS["mlp"]["up"], recipe="int8", x_scale=0.5))
    for rules in ({"*down": "int8"}, {"mlp/up": None, "mlp/*": "int8"}):
        assert_same(aj.quantize_model(up, rules)(PARAMS, X), up(PARAMS, X))


def test_a_rule_for_a_part_of_a_weight_is_refused():
    def fn(p, x):
        return x @ jnp.concatenate([p["mlp"]["up"], p["head"][0]], 1)

    with pytest.raises(aj.AscendError, match="part of a weight whose path is 'mlp/up'"):
        trace(fn, {"head/0": None, "*": "int8"})


def test_each_path_may_have_a_rule_of_its_own():
    params = {f"w{i}": normal(8, 8) for i in range(400)}
    rules = {path: "int8" if path == "w7" else None for path in params}
    rows = aj.describe_model(lambda p, x: [x @ w for w in p.values()], rules, params, X)
    assert {row.path: row.recipe for row in rows} == rules
