"""A refusal or a warning speaks of what the user passed."""

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import DTYPES

E4M3 = "float8_e4m3fn"
ONES = np.ones((4, 256), np.float32)
CODES = np.ones((2, 256), np.int8), np.ones((256, 2), np.int8)


def refusal(function, *arguments, **keywords):
    with pytest.raises(aj.AscendError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def test_per_token_fp8_on_the_950():
    q = aj.quantize(ONES, aj.Quantizer(E4M3, "channel"))
    plain = {"x1_scale": q.scale, "x2_scale": q.scale.T}
    for message in (
        refusal(aj.quant_matmul, q, q, target="950"),
        refusal(aj.quant_matmul, q.codes, q.codes.T, **plain, target="950"),
    ):
        assert "with per-token scales on x1" in message
        assert "a per-tensor scale" in message
        assert "group_size" not in message


@pytest.mark.parametrize("shape", [(), (1,)])
def test_per_tensor_int8_on_a2(shape):
    scale = np.ones(shape, np.float32)
    message = refusal(aj.quant_matmul, *CODES, x1_scale=scale, x2_scale=scale, target="A2")
    assert "need per-token scales" in message


@pytest.mark.parametrize("target", [None, "950"])
def test_the_published_pages_mixfp8_shapes(target):
    x1, x2 = np.ones((2, 256), DTYPES[E4M3]), np.ones((256, 6), DTYPES[E4M3])
    x1_scale, n_first = np.full((2, 4, 2), 127, np.uint8), np.full((6, 4, 2), 127, np.uint8)

    def call(x2, x2_scale, **more):
        return aj.quant_matmul(x1, x2, x1_scale=x1_scale, x2_scale=x2_scale, target=target, **more)

    message = refusal(call, x2, n_first)
    assert "x2.T with transpose_x2=True" in message
    assert "x2_scale.swapaxes(0, 1)" in message
    assert jax.eval_shape(lambda: call(x2.T, n_first, transpose_x2=True)).shape == (2, 6)
    assert jax.eval_shape(lambda: call(x2, n_first.swapaxes(0, 1))).shape == (2, 6)


def test_plain_integers_as_words_are_refused_where_known_and_are_nan_where_traced():
    words = np.int32([[2, 3]])
    with pytest.raises(aj.AscendError, match="packed words"):
        aj.aclnn.matmul_reduce_scatter_v2_get_workspace_size(
            *CODES, x2_scale=words, world_size=2, target="A2"
        )
    with pytest.raises(aj.AscendError, match="packed words"):
        zeros = np.zeros((2, 2), np.float16)
        aj.verify(zeros, *CODES, x2_scale=words, target=None, operator="quant_matmul")
    for plain in ([2, 3], [-2, -3]):
        with pytest.raises(aj.AscendError, match="packed words"):
            aj.quant_matmul(*CODES, x2_scale=plain)
    traced = jax.jit(lambda words: aj.quant_matmul(*CODES, x2_scale=words))
    assert np.isnan(traced(words)).all()
    assert traced(np.int32([[0x40000000, 0]]))[0].tolist() == [512, 0]


def test_a_layers_scale_error_names_the_layers_argument():
    with pytest.raises(aj.AscendError, match=r"^w_scale has shape \(3,\)") as caught:
        aj.linear(ONES, ONES.T, recipe="int8", w_scale=np.ones(3, np.float32))
    assert caught.value.argument == "w_scale"
