import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.layers.support import assert_close, combinations, fake, normal, pullback
from tests.oracles import numbers
from tests.selection import quick_cases

INT8 = aj.Quantizer("int8", "tensor")
MX = aj.Quantizer("float8_e4m3fn", "mx")


@pytest.mark.parametrize(("dtype", "axis"), [(np.float32, 0), (jnp.bfloat16, 1)])
def test_values_are_dequantized_and_the_cotangent_is_untouched(rng, dtype, axis):
    x, g = normal(rng, 40, 36, dtype=dtype), normal(rng, 40, 36, dtype=dtype)
    g[0, :3] = 1e-30, 0.3, 1e30
    y, (dx,) = pullback(lambda x: aj.fake_quantize(x, MX, axis=axis), g, x)
    np.testing.assert_array_equal(y, fake(x, MX, axis).astype(dtype), strict=True)
    numbers.assert_same(dx, g)


def test_second_derivatives_are_straight_through():
    hessian = jax.hessian(lambda x: 0.05 * (aj.fake_quantize(x, INT8, scale=1) ** 3).sum())
    assert_close(jax.jit(hessian)(np.float32([1.2, 2.9])), np.diag([0.3, 0.9]))


@pytest.mark.thorough
@pytest.mark.parametrize("zero_saturated", [False, True])
def test_a_learned_scale_gets_the_step_size_gradient(zero_saturated):
    x = np.float32([[0.6, -1.1, 100, -100], [0.6, 254, -255.2, 0], [0, 0, 0, 0]])
    quantizer = aj.Quantizer("int8", "channel")

    def f(x, scale):
        return aj.fake_quantize(x, quantizer, scale=scale, zero_saturated=zero_saturated)

    y, (dx, ds) = pullback(f, np.ones_like(x), x, np.float32([0.5, 2, 0]))
    np.testing.assert_array_equal(y, [[0.5, -1, 63.5, -64], [0, 254, -256, 0], [0, 0, 0, 0]])
    np.testing.assert_allclose(ds, [-0.2 + 0.2 + 127 - 128, -0.3 - 0.4, 0], atol=2e-5)
    kept = [[1, 1, 0, 0], [1, 1, 1, 1], [1, 1, 1, 1]]
    np.testing.assert_array_equal(dx, kept if zero_saturated else np.ones_like(x))
    x[2, 3] = 3  # A scale of 0 cannot represent this value.
    assert np.isnan(pullback(f, np.ones_like(x), x, np.float32([0.5, 2, 0]))[0][2]).all()


@pytest.mark.parametrize(
    ("format", "granularity"),
    combinations(numbers.ELEMENT_FORMATS, ["channel", (1, 8)], quick=["float8_e4m3fn-channel"]),
)
def test_a_blocks_own_maximum_does_not_count_as_clipped(rng, format, granularity):
    x, quantizer = normal(rng, 2000, 8), aj.Quantizer(format, granularity)
    f = jax.grad(lambda x: aj.fake_quantize(x, quantizer, zero_saturated=True).sum())
    np.testing.assert_array_equal(jax.jit(f)(x), np.ones_like(x))


def test_only_a_few_roundings_past_the_maximum_are_forgiven():
    x = np.float32([127, 127 * (1 + 2**-22), 127 * (1 + 2**-20)])
    f = jax.grad(lambda x: aj.fake_quantize(x, INT8, scale=1, zero_saturated=True).sum())
    assert jax.jit(f)(x).tolist() == [1, 1, 0]


def test_the_mx_floor_rule_clips_the_top_of_a_block():
    x = np.float32([[448, 449, -500, 440, 1], [0, 0, 0, 0, 0]]) * np.float32(2**-20)
    f = jax.grad(lambda x: aj.fake_quantize(x, MX, zero_saturated=True).sum())
    assert jax.jit(f)(x).tolist() == [[1, 0, 0, 1, 1], [1, 1, 1, 1, 1]]


@pytest.mark.parametrize("scale", [None, 0.5])
def test_nan_and_inf_spoil_their_own_block_only(scale):
    x = np.float32([[np.nan, 1], [np.inf, 1], [0, 0]])
    y = aj.fake_quantize(x, aj.Quantizer("int8", "channel"), scale=scale)
    np.testing.assert_array_equal(y, [[np.nan, np.nan], [np.nan, np.nan], [0, 0]])


@pytest.mark.parametrize("format", quick_cases(numbers.ELEMENT_FORMATS, "hifloat8"))
def test_stochastic_rounding_is_unbiased(format):
    x, draws = np.float32([0.3, -1.07, 2.6, 5.1]), 40_000
    quantizer = aj.Quantizer(format, "tensor", rounding="stochastic")
    y = aj.fake_quantize(np.tile(x, (draws, 1)), quantizer, scale=1.0, key=jax.random.key(0))
    below, above = numbers.neighbours(x, format)
    assert np.all((np.asarray(y) == below) | (np.asarray(y) == above))
    deviation = np.sqrt((x - below) * (above - x) / draws)
    assert np.all(np.abs(np.asarray(y, np.float64).mean(0) - x) < 4 * deviation)


def test_a_vmap_over_scales_alone():
    def f(x):
        return jax.vmap(lambda s: aj.fake_quantize(x, MX, scale=s))(np.uint8([127, 137]))

    y, (dx,) = pullback(f, np.float32([[1], [2]]), np.float32([1.5]))
    assert (y.tolist(), dx.tolist()) == ([[1.5], [2]], [3])


def test_mx_scales_cannot_be_learned():
    scale = jnp.ones((), jnp.float8_e8m0fnu)
    with pytest.raises(aj.AscendError, match="cannot be learned"):
        jax.grad(lambda s: aj.fake_quantize(np.ones(32, np.float32), MX, scale=s).sum())(scale)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones(4, np.int8)}, "x is int8"),
        ({"quantizer": "mxfp8"}, "quantizer is 'mxfp8'"),
        ({"axis": 1}, "axis is 1"),
        ({"key": 0}, "key is 0"),
        ({"zero_saturated": "no"}, "zero_saturated is 'no'"),
        ({"scale": np.ones(3, np.float32)}, r"scale has shape \(3,\)"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.fake_quantize(**{"x": np.ones(4, np.float32), "quantizer": INT8} | change)
