"""A square (k, n) weight quantized with the default axis is read as (n, k), so that warns."""

import warnings

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import assert_same

CHANNEL, TENSOR = aj.Quantizer("int8", "channel"), aj.Quantizer("int8", "tensor")
WEIGHT_ONLY = aj.Recipe(None, None)
EYE = np.eye(4, dtype=np.float32)
W = np.where(EYE == 1, 127, np.arange(16, dtype=np.float32).reshape(4, 4))


def two(x):
    return jax.tree.map(lambda leaf: np.stack([leaf] * 2), x)


def on_ranks(function):
    return lambda w: jax.vmap(function, axis_name="r")(two(EYE), two(w))


# Planning gives the warning, so most routes need only be traced.
ROUTES = {
    "quant_matmul": lambda w: aj.quant_matmul(EYE, w),
    "linear": lambda w: aj.linear(EYE, w, recipe=WEIGHT_ONLY),
    "reduce_scatter": on_ranks(lambda x, w: aj.matmul_reduce_scatter(x, w, axis_name="r")),
    "all_gather": on_ranks(lambda x, w: aj.all_gather_matmul(x, w, axis_name="r")),
    "row": on_ranks(lambda x, w: aj.row_parallel_linear(x, w, axis_name="r", recipe=WEIGHT_ONLY)),
    "split_k": lambda w: aj.simulate(aj.split_k(EYE, 2), aj.split_k(w, 2)),
}
MAKERS = {
    "quantize": lambda **axis: aj.quantize(W, CHANNEL, **axis),
    "from_codes": lambda **axis: aj.QuantizedArray.from_codes(
        W.astype(np.int8), np.ones(4, np.float32), CHANNEL, **axis
    ),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_only_the_default_axis_warns(route, make):
    default, stated = make(), make(axis=-1)
    with pytest.warns(aj.AscendWarning, match="square") as caught:
        jax.eval_shape(lambda: route(default))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda: route(stated))


def test_the_value_is_kept_and_a_cached_call_warns_too():
    default, stated = aj.quantize(W, CHANNEL), aj.quantize(W, CHANNEL, axis=-1)
    assert jax.tree.structure(default) == jax.tree.structure(stated)
    with warnings.catch_warnings(action="error"):
        assert_same(ROUTES["linear"](stated), W.T)
        assert_same(aj.quant_matmul(EYE, default, transpose_x2=True), W.T)
        assert_same(aj.quant_matmul(default, EYE, output_dtype="float32"), W)
    with pytest.warns(aj.AscendWarning, match="square"):
        assert_same(ROUTES["linear"](default), W.T)
    with pytest.warns(aj.AscendWarning, match="square"):
        aj.verify(W.T, EYE, default, target=None, operator="quant_matmul")


def test_a_square_per_tensor_weight():
    for route in ("linear", "quant_matmul"):
        with pytest.raises(aj.AscendError, match="square"):
            ROUTES[route](aj.quantize(W, TENSOR))
        assert_same(ROUTES[route](aj.quantize(W, TENSOR, axis=-1)), W.T)
    with pytest.warns(aj.AscendWarning, match="shard"):
        jax.eval_shape(lambda: ROUTES["split_k"](aj.quantize(W, TENSOR)))


def test_a_shard_warns_if_only_cutting_made_it_square():
    tall = aj.quantize(np.concatenate([W, W]), CHANNEL)
    with pytest.warns(aj.AscendWarning, match="square"):
        ROUTES["linear"](jax.tree.map(lambda leaf: leaf[:4], tall))
    wide = aj.split_k(aj.quantize(np.concatenate([W, W], axis=1), CHANNEL), 2)
    with warnings.catch_warnings(action="error"):  # split_k cut the axis that was quantized.
        jax.eval_shape(lambda: aj.simulate(two(EYE), wide))


def test_a_1_by_1_weight_has_no_wrong_way_round():
    x, w = np.float32([[2]]), aj.quantize(np.float32([[127]]), TENSOR)
    assert aj.linear(x, w, recipe=WEIGHT_ONLY).item() == aj.quant_matmul(x, w).item() == 254
