"""Static scales that users give, and `Quantizer.scale_for`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import DTYPES, raw

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
CHANNEL, TENSOR = aj.Quantizer("int8", "channel"), aj.Quantizer("int8", "tensor")
X = np.float32([[1, 2], [0, 0]])
USES = {
    "quantize": lambda x, scale: aj.quantize(x, CHANNEL, scale=scale),
    "fake_quantize": lambda x, scale: aj.fake_quantize(x, CHANNEL, scale=scale),
    "linear": lambda x, scale: aj.linear(x, X, recipe="int8", x_scale=scale),
}


@pytest.mark.parametrize(
    "quantizer",
    [
        aj.Recipe.preset("hifloat8").x,
        CHANNEL,
        aj.Quantizer(E4M3, (1, 32), min_scale=4.0),
        aj.Quantizer(E4M3, "mx"),
        aj.Quantizer(E2M1, "mx", scale_rule="ceil"),
    ],
    ids=str,
)
def test_scale_for_is_the_scale_that_quantize_computes(quantizer):
    for amax in np.float32([0, 6.02, 17.3, 3e4]):
        found = aj.quantize(np.float32([[-amax, 0]]), quantizer).scale.ravel()[0]
        assert np.asarray(quantizer.scale_for(amax)).tobytes() == np.asarray(found).tobytes()


@pytest.mark.parametrize(
    ("amax", "dtype", "code"),
    [
        (6.0, "float32", 127),
        (6.02, "float32", 127),  # Truncated to 6.
        (6.04, "float32", 128),
        (6.012, "float16", 127),  # Rounded to 6.
        (6.02, "float16", 128),  # Rounded to 6.03125.
    ],
)
def test_e2m1_ceil_rule_narrows_amax_to_bfloat16(amax, dtype, code):
    quantizer, x = aj.Quantizer(E2M1, "mx", scale_rule="ceil"), np.array([[amax]], dtype)
    assert raw(aj.quantize(x, quantizer).scale).ravel()[0] == code
    # Under either scale the nearest value is 6, but a 0.5 beside it survives only under 2**0.
    x, second = np.array([[amax, 0.5]], dtype), np.array([[0], [1]], dtype)
    assert aj.linear(x, second, recipe=aj.Recipe(quantizer, None)).item() == 0.5 * (code == 127)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_zero_scale_on_data_is_refused_or_nan_and_on_zeros_is_zero(use):
    def values(x, scale):
        y = use(x, scale)
        return y.dequantize() if isinstance(y, aj.QuantizedArray) else y

    for scale in (0, 1e-40, np.float32([[0], [1]])):
        with pytest.raises(aj.AscendError, match="scale holds 0"):
            use(X, scale)
    for y in (jax.jit(values)(X, 0.0), jax.jit(lambda x: values(x, 0.0))(X)):
        np.testing.assert_array_equal(y, [[np.nan, np.nan], [0, 0]])
    np.testing.assert_allclose(values(X, np.float32([[1], [0]])), X, rtol=1e-6)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_flat_scale_that_fits_either_axis_is_refused(use):
    with pytest.raises(aj.AscendError, match=r"either axis.*\(2, 1\)"):
        jax.eval_shape(use, X, np.ones(2, np.float32))
    jax.eval_shape(use, np.ones((3, 2), np.float32), np.ones(3, np.float32))


def test_a_flat_scale_is_accepted_with_a_stated_axis():
    x, scale = np.full((2, 2), 6, np.float32), np.float32([2, 3])
    assert aj.quantize(x, CHANNEL, axis=-1, scale=scale).codes.tolist() == [[3, 3], [2, 2]]
    assert aj.quantize(x, CHANNEL, axis=0, scale=scale).codes.tolist() == [[3, 2], [3, 2]]


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_flat_scale_that_fits_neither_axis_is_only_refused(use):
    with pytest.raises(aj.AscendError, match="shape"):
        jax.eval_shape(use, X, np.ones(3, np.float32))


def test_a_python_int_is_a_scale_traced_or_not():
    def codes(scale):
        return aj.quantize(np.float32([4, 6]), TENSOR, scale=scale).codes.tolist

    traced = jax.jit(lambda scale: aj.quantize(np.float32([4, 6]), TENSOR, scale=scale).codes)
    assert codes(2)() == traced(2).tolist() == [2, 3]


@pytest.mark.parametrize("function", [aj.quantize, aj.fake_quantize])
def test_a_batch_of_keys_is_refused(function):
    stochastic = aj.Quantizer("int8", "tensor", rounding="stochastic")
    with pytest.raises(aj.AscendError, match="one PRNG key"):
        function(X, stochastic, key=jax.random.split(jax.random.key(0)))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.uint8, jnp.float8_e8m0fnu])
def test_e8m0_scales_on_blocks(dtype):
    scale, ones = np.uint8([[120, 121], [122, 123]]).view(dtype), np.ones((256, 256), DTYPES[E4M3])
    w = aj.QuantizedArray.from_codes(ones, scale, aj.Quantizer(E4M3, (128, 128)), axis=-1)
    assert aj.quant_matmul(np.ones((1, 256), np.float32), w)[0, ::128].tolist() == [3, 12]
