"""With no target, a product of two scales counts even where float32 cannot hold it."""

import jax
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.kernels import few_rows
from tests.oracles.matmul import Case
from tests.oracles.numbers import assert_same

ZERO_POINT = aj.Recipe(
    aj.Quantizer("int8", "tensor", symmetric=False), aj.Quantizer("int8", "channel")
)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_deepseek", ZERO_POINT], ids=["fp8", "block", "zp"])
def test_a_layer_scales_with_its_operands(recipe):
    rng = np.random.default_rng(0)
    x, w = np.float32(rng.uniform(1, 2, (2, 128))), np.float32(rng.uniform(1, 2, (128, 3)))
    small = np.float32(2.0**-58)
    expected = np.asarray(aj.linear(x, w, recipe=recipe)) * small * small
    assert_same(aj.linear(x * small, w * small, recipe=recipe), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("scaling", ["tensor", "channel", (128, 128)], ids=str)
def test_the_operator_the_reference_and_verify_agree_with_the_oracle(scaling):
    case = Case("int8", "int8", scaling, scaling, out="float32", shape=(2, 256, 3))
    arrays, options = case.draw(np.random.default_rng(0), 1)
    arrays = {name: x[0] for name, x in arrays.items()}
    x1, x2 = np.abs(arrays["x1"] // 2), np.abs(arrays["x2"] // 2)
    formula = aj.reference.per_block if scaling == (128, 128) else aj.reference.per_channel
    for exponents in ((-62, -62), (-110, -14), (-110, 120)):
        scales = {
            name: np.ldexp(np.abs(arrays[name]) + np.float32(0.02), exponent)
            for name, exponent in zip(("x1_scale", "x2_scale"), exponents, strict=True)
        }
        expected = case.partial(x1, x2, **scales)
        assert (expected > 2.0**-126).all()
        assert_same(aj.quant_matmul(x1, x2, **scales, **options), expected)
        assert_same(jax.jit(formula)(x1, x2, **scales), expected)
        for output, verdict in ((expected, "pass"), (0 * expected, "fail")):
            report = aj.verify(output, x1, x2, operator="quant_matmul", **scales, **options)
            assert report.verdict == verdict


def test_a_product_of_scales_that_overflows():
    x, scale = np.float32([[2.0**-20], [0]]), np.float32([2.0**70])
    y = aj.quant_matmul(x, x[:1], x1_scale=scale, x2_scale=scale)
    assert y.tolist() == [[2.0**100], [0]]


@pytest.mark.parametrize("axis", [-1, -2])
def test_few_rows_of_a_large_weight(axis):
    size = int(few_rows.MIN_WEIGHT_SIZE**0.5)
    block, scale = aj.Quantizer("int8", (128, 128)), np.full((size // 128,) * 2, 2.0**-66, "f4")
    w = aj.QuantizedArray.from_codes(np.full((size, size), 8, np.int8), scale, block, axis=axis)
    x = aj.QuantizedArray.from_codes(np.full((1, size), 8, np.int8), scale[:1], block)
    y = aj.quant_matmul(x, w, output_dtype="float32")
    assert_same(y, np.full((1, size), size * 64 * 2.0**-132, np.float32))


def test_the_gradient_in_a_tiny_scale():
    x, scale = np.full((1, 1), 64, np.int8), np.float32([2.0**-66])

    def output(s):
        return aj.quant_matmul(x, x, x1_scale=s, x2_scale=scale, output_dtype="float32").sum()

    assert jax.grad(output)(scale).item() == 2.0**-54
