"""A square (k, n) weight quantized with the default axis would be read as (n, k): it is refused."""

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


# Planning refuses, so most routes need only be traced.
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
        W.astype(np.int8), np.ones((4, 1), np.float32), CHANNEL, **axis
    ),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_only_the_default_axis_is_refused(route, make):
    default, stated = make(), make(axis=-1)
    jax.eval_shape(lambda: route(stated))
    with pytest.raises(aj.AscendError, match=r"square.*axis=-2.*axis=-1"):
        jax.eval_shape(lambda: route(default))


def test_jit_distinguishes_the_default_axis_from_a_stated_one():
    default, layer = aj.quantize(W, CHANNEL), jax.jit(ROUTES["linear"])
    assert_same(layer(aj.quantize(W, CHANNEL, axis=-1)), W.T)
    for w in (default, jax.jit(lambda w: aj.quantize(w, CHANNEL))(W), default.T.T):
        with pytest.raises(aj.AscendError, match="square"):
            layer(w)
    with pytest.raises(aj.AscendError, match="square"):
        aj.verify(W.T, EYE, default, target=None, operator="quant_matmul")
    assert_same(aj.quant_matmul(EYE, default, transpose_x2=True), W.T)
    assert_same(aj.quant_matmul(default, EYE, output_dtype="float32"), W)


def test_a_square_per_tensor_weight():
    default = aj.quantize(W, TENSOR)
    for route in ("linear", "quant_matmul", "split_k"):
        with pytest.raises(aj.AscendError, match="square"):
            ROUTES[route](default)
    assert_same(ROUTES["linear"](aj.quantize(W, TENSOR, axis=-1)), W.T)
    assert_same(aj.quant_matmul(EYE, default, transpose_x2=False), W)


@pytest.mark.parametrize("rows", [4, 3])
@pytest.mark.parametrize("quantizer", [CHANNEL, TENSOR])
def test_the_axis_never_overrides_a_stated_transpose_x2(quantizer, rows):
    w = aj.quantize(W[:rows], quantizer, axis=-1)
    for stored, transposed in ((w, False), (w.T, True)):
        with pytest.raises(aj.AscendError, match=f"transpose_x2={transposed}"):
            aj.quant_matmul(EYE, stored, transpose_x2=transposed)
    assert_same(aj.quant_matmul(EYE, w.T, transpose_x2=False), W[:rows].T)


def test_a_shard_is_refused_if_only_cutting_made_it_square():
    tall = aj.quantize(np.concatenate([W, W]), CHANNEL)
    with pytest.raises(aj.AscendError, match="square"):
        ROUTES["linear"](jax.tree.map(lambda leaf: leaf[:4], tall))
    wide = aj.split_k(aj.quantize(np.concatenate([W, W], axis=1), CHANNEL), 2)
    jax.eval_shape(lambda: aj.simulate(two(EYE), wide))  # split_k cut the axis that was quantized.


@pytest.mark.parametrize("stack", [(), (3,)])
def test_flat_scales_on_square_codes_need_an_axis(stack):
    codes, flat = np.ones((*stack, 2, 2), np.int8), np.broadcast_to(np.float32([2, 3]), (*stack, 2))
    with pytest.raises(aj.AscendError, match=r"^scale .*either axis"):
        aj.QuantizedArray.from_codes(codes, flat, CHANNEL)
    asymmetric = aj.Quantizer("int8", "channel", symmetric=False)
    with pytest.raises(aj.AscendError, match=r"^zero_point .*either axis"):
        aj.QuantizedArray.from_codes(codes, flat[..., None], asymmetric, zero_point=flat)
    for axis, expected in ((-1, [[2, 2], [3, 3]]), (-2, [[2, 3], [2, 3]])):
        values = aj.QuantizedArray.from_codes(codes, flat, CHANNEL, axis=axis).dequantize()
        np.testing.assert_array_equal(values, np.broadcast_to(expected, codes.shape))


def test_a_1_by_1_weight_needs_no_stated_axis():
    x, w = np.float32([[2]]), aj.quantize(np.float32([[127]]), TENSOR)
    assert aj.linear(x, w, recipe=WEIGHT_ONLY).item() == aj.quant_matmul(x, w).item() == 254
