"""Each chip's dynamic quantizers, and the vendor's static one, against their formulas in NumPy."""

import jax
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.quantization.chip_support import quantizing_chip
from tests.oracles.numbers import assert_same

F32, ONE = np.float32, np.float32(1)
HALVES = np.random.default_rng(0).standard_normal((256, 128)).astype(ml_dtypes.bfloat16)
X = HALVES.astype(F32)
AMAX = np.abs(X).max(1, keepdims=True)


def assert_quantizes(quantizer, target, unrounded, scale, zero_point=None):
    top = {"int8": 127, "int4": 7}[quantizer.format]
    q = jax.jit(lambda x: aj.quantize(x, quantizer, target=target))(HALVES)
    np.testing.assert_array_equal(aj.decode(q.codes), np.rint(unrounded).clip(-top - 1, top))
    jax.tree.map(assert_same, (q.scale, q.zero_point), (scale, zero_point))


@pytest.mark.parametrize(("format", "top"), [("int8", F32(127)), ("int4", F32(7))])
def test_a2_multiplies_by_a_reciprocal(format, top):
    scale, unrounded = AMAX * (ONE / top), X * (top / AMAX)
    assert (np.rint(unrounded) != np.rint(X / scale)).any()
    assert_quantizes(aj.Quantizer(format, "channel"), "A2", unrounded, scale)


def test_a2_in_blocks():
    factor, scale = np.maximum(ONE / AMAX * 127, 45), np.minimum(AMAX * (ONE / 127), ONE / 45)
    assert_quantizes(aj.Quantizer("int8", (1, 128), min_scale=45), "A3", X * factor, scale)


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["A2", "950"])
def test_the_chips_leave_a_zero_point_unrounded(target):
    high, low = X.max(1, keepdims=True), X.min(1, keepdims=True)
    scale = (high - low) / 255 if target == "A2" else (high - low) * (ONE / 255)
    zero_point = 127 - high / scale
    unrounded = (X * (ONE / scale) if target == "A2" else X / scale) + zero_point
    quantizer = aj.Quantizer("int8", "channel", symmetric=False)
    assert_quantizes(quantizer, target, unrounded, scale, zero_point)


def test_special_rows_on_a2():
    x = F32([[0, 0], [np.inf, 1], [np.nan, 1]])
    q = aj.quantize(x, aj.Quantizer("int8", "channel"), target="A2")
    assert not q.codes.any()
    np.testing.assert_array_equal(q.scale[:, 0], [0, np.inf, np.nan])


@pytest.mark.parametrize(
    ("quantizer", "target"),
    [
        (aj.Quantizer("e4m3", "tensor"), "A2"),
        (aj.Quantizer("int4", (1, 128)), "A2"),
        (aj.Quantizer("int8", (1, 128), symmetric=False), "950"),
        (aj.Quantizer("int8", "tensor"), "A2"),
        (aj.Quantizer("int8", "channel", rounding="stochastic"), "A2"),
        (aj.Quantizer("int4", (1, 128)), "950"),
        (aj.Quantizer("e4m3", (1, 32)), "950"),
        (aj.Quantizer("e4m3", "mx", rounding="ties_away"), "950"),
        (aj.Quantizer("e4m3", "mx", scale_rule="round_amax"), "950"),
        (aj.Quantizer("float4_e2m1fn", "channel"), "950"),
        (aj.Quantizer("hifloat8", (1, 128), dst_type_max=16), "950"),
    ],
)
def test_a_quantizer_that_the_chip_lacks_is_refused(quantizer, target):
    with pytest.raises(aj.AscendError, match="or use target=None"):
        aj.quantize(X, quantizer, target=target)
    assert quantizing_chip(quantizer, target) is None


def test_the_chip_quantizes_where_it_has_the_quantizer():
    assert quantizing_chip(aj.Quantizer("int8", "channel"), "A2") == "A2"
    assert quantizing_chip(aj.Quantizer("e4m3", (64, 192)), "950") == "950"


@pytest.mark.parametrize("div_mode", [False, True])
def test_the_static_quantizer_rounds_each_step(rng, div_mode):
    scale, offset = rng.uniform(0.5, 2, (2, 64, 1)).astype(F32)
    ties = rng.integers(-140, 140, (64, 32)).astype(F32) + F32(0.5) - offset
    x = ties * scale if div_mode else ties / scale
    expected = np.rint((x / scale if div_mode else x * scale) + offset).clip(-128, 127)
    codes = aj.aclnn.ascend_quant(x, scale[:, 0], offset, div_mode=div_mode, axis=0)
    np.testing.assert_array_equal(codes, expected.astype(np.int8), strict=True)
    with pytest.raises(aj.AscendError, match=r"scale has shape \(64, 1\)"):
        aj.aclnn.ascend_quant(x, scale, div_mode=div_mode)
