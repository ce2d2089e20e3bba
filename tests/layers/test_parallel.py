import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import ascendjax as aj
from tests.layers.support import (
    MODES,
    assert_close,
    case_name,
    combinations,
    fake,
    gradients,
    mapped,
    normal,
    pullback,
)
from tests.oracles.numbers import assert_same
from tests.selection import quick_cases

R = 4
INT8, FP8, MXFP8 = map(aj.Recipe.preset, ("int8", "fp8", "mxfp8"))
RECIPES = {
    "int8": INT8,
    "mxfp8": MXFP8,
    "fp8_block": aj.Recipe.preset("fp8_block"),
    "int8_training": dataclasses.replace(INT8, grad=INT8.x),
    "mx_training": dataclasses.replace(MXFP8, grad=MXFP8.x),
}
LAYERS = {"row": aj.row_parallel_linear, "column": aj.column_parallel_linear}
ALL_CASES = list(itertools.product(LAYERS, MODES, RECIPES, ["b", "wb", "x"]))
MAIN_CASES = [
    ("row", "pmap", "mxfp8", "b"),
    ("row", "pmap", "int8_training", "wb"),
    ("row", "shard_map", "mxfp8", "b"),
    ("row", "shard_map", "int8_training", "wb"),
    ("row", "vmap", "int8", "x"),
    ("column", "vmap", "int8_training", "wb"),
    ("column", "shard_map_unchecked", "int8_training", "x"),
]


def reference(kind, recipe, x, w, b, g):
    """(y, dx, dw, db) for arrays that all have a leading rank axis."""
    qx, qw = (
        np.stack([fake(a, recipe.x, 1) for a in x]),
        np.stack([fake(a, recipe.w, 0) for a in w]),
    )
    if kind == "row":
        y = (qx @ qw).sum(0).reshape(g.shape)
        grads = [gradients(x[r], w[r], np.concatenate(g), recipe) for r in range(len(x))]
        dx, dw = map(np.stack, zip(*grads, strict=True))
    else:
        y = np.concatenate(qx) @ qw
        grads = [gradients(np.concatenate(x), w[r], g[r], recipe) for r in range(len(x))]
        dx = sum(dx for dx, _ in grads).reshape(x.shape)
        dw = np.stack([dw for _, dw in grads]) if recipe.grad else np.concatenate(qx).T @ g
    return y + b[:, None], dx, dw, g.sum(1)


@pytest.mark.parametrize(
    ("kind", "mode", "name", "replicated"),
    [
        *quick_cases(
            MAIN_CASES,
            "row-pmap-mxfp8-b",
            "row-shard_map-int8_training-wb",
            "column-vmap-int8_training-wb",
            name=case_name,
        ),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in ALL_CASES
            if case not in MAIN_CASES
        ),
    ],
)
def test_values_and_gradients_match_numpy(rng, kind, mode, name, replicated):
    shapes = {"x": (8, 40), "w": (40, 6), "b": (6,)}
    args = {n: normal(rng, *s if n in replicated else (R, *s)) for n, s in shapes.items()}
    g = normal(rng, R, 8 // R if kind == "row" else 8 * R, 6)
    layer = functools.partial(LAYERS[kind], axis_name="r", recipe=RECIPES[name])
    f = mapped(mode, layer, tuple(None if n in replicated else 0 for n in shapes), R)
    if mode == "pmap":  # pmap is not meant to stand inside jit.
        y, back = jax.vjp(f, *args.values())
        grads = back(g)
    else:
        y, grads = pullback(f, g, *args.values())
    stacked = [np.broadcast_to(args[n], (R, *s)) for n, s in shapes.items()]
    expected_y, *expected = reference(kind, RECIPES[name], *stacked, g)
    assert_close(y, expected_y)
    for n, actual, per_rank in zip(shapes, grads, expected, strict=True):
        assert_close(actual, per_rank.sum(0) if n in replicated else per_rank)


@pytest.mark.parametrize(("name", "check_vma"), combinations(RECIPES, [True, False], quick=[]))
def test_an_mlp_on_a_data_by_tensor_mesh(rng, name, check_vma):
    recipe, x, g = RECIPES[name], normal(rng, 2, R, 2, 8), normal(rng, 2, R, 2, 6)
    w1, b1, w2, b2 = normal(rng, R, 8, 5), normal(rng, R, 5), normal(rng, R, 5, 6), normal(rng, 6)

    @functools.partial(
        jax.shard_map,
        mesh=Mesh(np.reshape(jax.devices(), (2, R)), ("data", "r")),
        in_specs=(P("data", "r"), P("r"), P("r"), P("r"), P()),
        out_specs=P("data", "r"),
        check_vma=check_vma,
    )
    def mlp(x, w1, b1, w2, b2):
        h = aj.column_parallel_linear(x[0, 0], w1[0], b1[0], axis_name="r", recipe=recipe)
        return aj.row_parallel_linear(h, w2[0], b2, axis_name="r", recipe=recipe)[None, None]

    y, (dx, *parameters) = pullback(mlp, g, x, w1, b1, w2, b2)
    totals = []
    for d in range(2):
        h = reference("column", recipe, x[d], w1, b1, np.ones((R, 2 * R, 5)))[0]
        expected, dh, dw2, db2 = reference("row", recipe, h, w2, np.tile(b2, (R, 1)), g[d])
        _, expected_dx, dw1, db1 = reference("column", recipe, x[d], w1, b1, dh)
        assert_close(np.asarray(y)[d], expected)
        assert_close(np.asarray(dx)[d], expected_dx)
        totals.append((dw1, db1, dw2, db2.sum(0)))
    for actual, first, second in zip(parameters, *totals, strict=True):
        assert_close(actual, first + second)


ON_CHIPS = [
    ("row", "int8", "A2", None),
    ("row", "hifloat8", "950", "ccu"),
    ("row", "mxfp4", "950", None),
    ("row", "fp8_deepseek", None, None),
    ("column", "fp8", None, None),
    ("column", "int8", "A3", None),
    ("column", "mxfp8", "950", None),
    ("column", "mxfp4", "950", None),
]


@pytest.mark.parametrize(
    ("kind", "name", "target", "comm_mode"),
    quick_cases(ON_CHIPS, "row-int8-A2-None", name=case_name),
)
def test_the_forward_product_is_the_operators(rng, kind, name, target, comm_mode):
    recipe, options = aj.Recipe.preset(name), {"target": target, "comm_mode": comm_mode}
    operator = aj.matmul_reduce_scatter if kind == "row" else aj.all_gather_matmul

    def both(x, w):
        chip = target if name == "int8" else None  # A2 and A3 have an int8 quantizer of their own.
        operands = aj.quantize(x, recipe.x, target=chip), aj.quantize(w, recipe.w, axis=0)
        expected = operator(*operands, axis_name="r", output_dtype=x.dtype, **options)
        return LAYERS[kind](x, w, axis_name="r", recipe=name, **options), expected

    x, w = normal(rng, R, 8, 256, dtype=jnp.bfloat16), normal(rng, R, 256, 6)
    assert_same(*jax.pmap(both, axis_name="r")(x, w))


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "axis"), combinations(LAYERS, [0, 1, 2, -2], quick=["row-1"]))
def test_any_batch_axis_with_per_token_scales(rng, kind, axis):
    codes, w = rng.integers(-99, 99, (2, 4, 6, 2, 8)), rng.integers(-9, 9, (2, 8, 3))
    scale = np.float32(2.0 ** rng.integers(-3, 3, (2, 4, 6, 2, 1)))
    x = np.float32(codes * scale)
    options = {"scatter_axis" if kind == "row" else "gather_axis": axis, "w_scale": 1}

    def layer(x, w, scale):
        return LAYERS[kind](x, w, axis_name="r", recipe="int8", x_scale=scale, **options)

    y = jax.jit(jax.vmap(layer, axis_name="r"))(x, np.float32(w), scale)
    if kind == "row":
        expected = np.split(x[0] @ w[0] + x[1] @ w[1], 2, axis)
    else:
        expected = [np.concatenate(x, axis) @ columns for columns in w]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mode", "static"), combinations(MODES[1:], [False, True], quick=["vmap-False"])
)
def test_the_950_gathers_rows_under_one_scale(rng, mode, static):
    x = normal(rng, 2, 2, 256) * np.float32([1, 50])[:, None, None]
    w, g = normal(rng, 2, 256, 4), normal(rng, 2, 4, 4)
    scale = np.abs(x).max() * (1 / np.float32(448))

    def layer(x, w, scale):
        options = {"recipe": "fp8", "target": "950", "x_scale": scale if static else None}
        return aj.column_parallel_linear(x, w, axis_name="r", **options)

    step = jax.jit(functools.partial(pullback, mapped(mode, layer, (0, 0, None), 2)))
    y, (_, dw, dscale) = step(g, x, w, scale)
    rows = np.concatenate(x)
    qx, qw = fake(rows, FP8.x, 1), np.stack([fake(a, FP8.w, 0) for a in w])
    # The chip truncates the product of the scales to 11 significant bits.
    np.testing.assert_allclose(y, qx @ qw, rtol=2**-10, atol=1e-3)
    assert_close(dw, qx.T @ g)
    slope = ((g @ qw.mT).sum(0) * (qx - rows) / scale).sum()
    np.testing.assert_allclose(dscale, slope if static else 0, rtol=1e-3)
    for bad in (np.nan, np.inf):
        x[0, 0, 0] = bad
        assert np.isnan(step(g, x, w, scale)[0]).all()


@pytest.mark.parametrize("kind", quick_cases(LAYERS, "row"))
def test_one_rank_is_exempt_from_the_rank_rule(kind):
    layer = functools.partial(LAYERS[kind], axis_name="r", recipe="int8", target="A2")
    x, w = np.ones((3, 3, 256), np.float16), np.ones((3, 256, 2), np.float16)
    assert mapped("shard_map", layer, (0, 0), 1)(x[:1], w[:1]).tolist() == [[[256, 256]] * 3]
    with pytest.raises(aj.AscendError, match="2, 4 or 8 ranks, not 3"):
        jax.vmap(layer, axis_name="r")(x, w)


@pytest.mark.parametrize(("kind", "mode"), combinations(LAYERS, MODES[1:], quick=[]))
def test_each_rank_draws_its_own_noise(kind, mode):
    coin = aj.Quantizer("int8", "tensor", rounding="stochastic")
    recipe = aj.Recipe(None, coin, coin)
    x, w = np.eye(32, dtype=np.float32), np.full((32, 32), 0.5, np.float32)
    g = np.full((2, 16 if kind == "row" else 64, 32), 0.5, np.float32)
    g[:, 0, 0] = 127

    def layer(x, w):
        key = jax.random.key(0)
        return LAYERS[kind](x, w, axis_name="r", recipe=recipe, key=key, w_scale=1)

    y, (_, dw) = pullback(mapped(mode, layer, (None, 0), 2), g, x, np.stack([w, w]))
    y, dw = np.asarray(y), np.asarray(dw)
    # With one noise for both ranks, a row-parallel sum would be 0 or 2, never 1.
    assert 0.4 < (y == 1 if kind == "row" else y[0] != y[1]).mean() < 0.6
    assert (dw[0] != dw[1]).mean() > 0.4


@pytest.mark.parametrize("mode", quick_cases(MODES[1:]))
def test_weights_quantized_whole_and_then_split(rng, mode):
    x, w, g = normal(rng, 4, 64), normal(rng, 64, 6), normal(rng, 4, 6)
    shards = aj.split_k(aj.quantize(w, MXFP8.w, axis=0), 2)
    layer = functools.partial(aj.row_parallel_linear, axis_name="r", recipe="mxfp8")
    f = mapped(mode, layer, (0, 0), 2)
    y, (dx,) = pullback(lambda x: f(aj.split_k(x, 2), shards).reshape(4, 6), g, x)
    assert_close(y, fake(x, MXFP8.x, 1) @ fake(w, MXFP8.w, 0))
    assert_close(dx, gradients(x, w, g, MXFP8)[0])


def test_a_step_has_one_collective_each_way():
    layer = functools.partial(aj.row_parallel_linear, axis_name="r", recipe="int8")
    x, w, g = (np.ones((2, *shape), np.float32) for shape in [(4, 8), (8, 6), (2, 6)])
    step = jax.jit(functools.partial(pullback, mapped("shard_map", layer, (0, 0), 2)))
    text = step.lower(g, x, w).compile().as_text()
    found = re.findall(r" (reduce-scatter|all-gather|all-reduce|all-to-all)\(", text)
    assert sorted(found) == ["all-gather", "reduce-scatter"]


@pytest.mark.parametrize(
    ("kind", "shape", "options", "message"),
    [
        ("row", (4, 6, 8), {"scatter_axis": 1}, "6 entries on scatter_axis 1.*Pad .* to 8"),
        ("row", (4, 8), {"scatter_axis": -1}, "scatter_axis is -1, the contracted axis"),
        ("column", (4, 8), {"gather_axis": 2}, "gather_axis is 2"),
        ("column", (8,), {}, "with a batch axis"),
        ("row", (4, 8), {"axis_name": "other"}, "'other' is not bound"),
    ],
)
def test_refusals(kind, shape, options, message):
    def layer(x):
        return LAYERS[kind](x, np.ones((8, 2)), **{"axis_name": "r", "recipe": "int8"} | options)

    with pytest.raises(aj.AscendError, match=message):
        jax.vmap(layer, axis_name="r")(np.ones((R, *shape)))
