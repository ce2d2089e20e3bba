"""int4, and quantizers with symmetric=False."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj

F32 = np.float32
TOPS = {"int8": 127, "int4": 7}
X = np.random.default_rng(0).standard_normal((5, 20), F32) + F32([[0], [1], [9], [-9], [0]])
X[4] = 0


def asymmetric(format="int8", granularity="channel"):
    return aj.Quantizer(format, granularity, symmetric=False)


def by_hand(x, format, block):
    """(codes, scales, zero points), each once for every element."""
    top, parts = TOPS[format], np.zeros((3, *x.shape), F32)
    for i in range(0, x.shape[0], block[0]):
        for j in range(0, x.shape[1], block[1]):
            where = np.s_[i : i + block[0], j : j + block[1]]
            low, high = min(x[where].min(), F32(0)), max(x[where].max(), F32(0))
            if scale := (high - low) * (F32(1) / F32(2 * top + 1)):
                zero = np.rint(F32(top) - high / scale)
                parts[0][where] = np.rint(x[where] / scale + zero).clip(-top - 1, top)
                parts[1][where], parts[2][where] = scale, zero
    return parts


def test_int4_rounds_saturates_and_wraps():
    x = F32([-100, -8.5, -7.5, -0.5, 1.5, 2.5, 7.4, 7.5, 9, np.inf, np.nan])
    codes = aj.encode(x, "torch.int4", saturate=True)
    assert codes.dtype == jnp.int4
    assert aj.decode(codes).tolist() == [-8, -8, -8, 0, 2, 2, 7, 7, 7, 7, 0]
    assert aj.decode(aj.encode(x[6:9], "int4", saturate=False)).tolist() == [7, -8, -7]
    assert aj.decode(np.arange(16, dtype=np.uint8), "int4").tolist() == [*range(8), *range(-8, 0)]


def test_packed_int4_is_refused_or_nan():
    with pytest.raises(aj.AscendError, match="unpack_int4"):
        aj.decode(np.uint8([0x21]), "int4")
    assert np.isnan(jax.jit(lambda codes: aj.decode(codes, "int4"))(np.uint8([0x21])))


def test_symmetric_int4():
    q = aj.quantize(X[:4], aj.Quantizer("int4", "channel"))
    scale = np.abs(X[:4]).max(1, keepdims=True) * (F32(1) / F32(7))
    np.testing.assert_array_equal(q.dequantize(), np.rint(X[:4] / scale) * scale)
    assert q.zero_point is None
    assert len(jax.tree.leaves(q)) == 2


@pytest.mark.parametrize(
    ("format", "granularity", "block"),
    [("int8", "tensor", X.shape), ("int8", "channel", (1, 20)), ("int4", (2, 8), (2, 8))],
)
def test_dynamic_zero_points(format, granularity, block):
    q = aj.quantize(X, asymmetric(format, granularity))
    codes, scale, zero = by_hand(X, format, block)
    np.testing.assert_array_equal(aj.decode(q.codes), codes)
    np.testing.assert_array_equal(q.dequantize(), (codes - zero) * scale)
    np.testing.assert_array_equal(q.T.dequantize(), ((codes - zero) * scale).T)
    assert (np.abs(q.dequantize() - X) <= 0.5001 * scale).all()
    assert not np.asarray(q.dequantize())[4].any()


@pytest.mark.thorough
def test_a_range_gives_what_quantize_gives():
    quantizer = asymmetric()
    q = aj.quantize(X, quantizer)
    scale, zero = quantizer.scale_and_zero_point_for(X.min(1), X.max(1))
    static = aj.quantize(X, quantizer, scale=scale, zero_point=zero.astype(np.int8))
    jax.tree.map(np.testing.assert_array_equal, static, q)


def test_nan_and_inf_affect_only_their_own_block():
    x = X.copy()
    x[0, 0], x[1, 0], x[2, :2] = np.nan, -np.inf, [3e38, -2e38]
    values = np.asarray(aj.quantize(x, asymmetric()).dequantize())
    assert np.isnan(values[:2]).all()
    assert np.isfinite(values[2:]).all()


def test_codes_from_a_checkpoint_split_with_their_zero_points():
    codes = np.arange(-8, 8).reshape(8, 2).astype(ml_dtypes.int4)
    scale, zero = F32([[1, 2], [3, 4]]), np.int8([[0, 1], [-2, 3]])
    quantizer = asymmetric("int4", (1, 4))
    q = aj.QuantizedArray.from_codes(codes, scale, quantizer, axis=0, zero_point=zero)
    expected = (codes.astype(F32) - zero.repeat(4, 0)) * scale.repeat(4, 0)
    np.testing.assert_array_equal(q.dequantize(), expected)
    np.testing.assert_array_equal(aj.split_k(q, 2).dequantize(), expected.reshape(2, 4, 2))
    for zero_point in (None, q.zero_point[:1], q.zero_point.astype(jnp.bfloat16)):
        with pytest.raises(aj.AscendError, match="zero point"):
            dataclasses.replace(q, zero_point=zero_point).dequantize()


@pytest.mark.thorough
def test_gradients_in_x_the_scale_and_the_zero_point():
    def f(x, scale, zero):
        quantizer = asymmetric("int4", "tensor")
        return aj.fake_quantize(x, quantizer, scale=scale, zero_point=zero, zero_saturated=True)

    x = F32([-9, -2.5, 0.5, 20.5, 40])  # The codes span -4 to 26.
    assert f(x, 2.0, -6.0).tolist() == [-4, -2, 0, 20, 26]
    by_x, by_scale, by_zero = jax.jacfwd(f, (0, 1, 2))(x, 2.0, -6.0)
    assert np.diag(by_x).tolist() == [0, 1, 1, 1, 0]
    assert by_scale.tolist() == [-2, 0.25, -0.25, -0.25, 13]
    assert by_zero.tolist() == [-2, 0, 0, 0, -2]


def test_a_dynamic_quantizer_clips_nothing():
    f = jax.grad(lambda x: aj.fake_quantize(x, asymmetric(), zero_saturated=True).sum())
    assert (f(X) == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: asymmetric("e4m3"), "int8 and int4"),
        (lambda: asymmetric().scale_for(1.0), "scale_and_zero_point_for"),
        (lambda: asymmetric().scale_and_zero_point_for(2.0, 1.0), "lower end"),
        (lambda: aj.quantize(X, asymmetric(), scale=1.0), "zero_point is missing"),
        (lambda: aj.quantize(X, asymmetric(), zero_point=1), "without scale"),
        (lambda: aj.quantize(X, asymmetric(), scale=1, zero_point=np.uint8(3)), "take 128"),
        (lambda: aj.quantize(X, asymmetric(), scale=1, zero_point=[1, 2]), "zero_point has shape"),
        (lambda: aj.quantize(X, aj.Quantizer("int8", "tensor"), zero_point=1), "is symmetric"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(aj.AscendError, match=message):
        call()


@pytest.mark.parametrize(("format", "middle"), [("int4", 8), ("int8", 128)])
def test_uint8_codes_are_refused_and_both_conversions_work(format, middle):
    codes, quantizer = np.uint8([[2 * middle - 1, 0]]), aj.Quantizer(format, "tensor")
    both = f"- {middle}.*bits of signed codes"
    with pytest.raises(aj.AscendError, match=both):
        aj.QuantizedArray.from_codes(codes, 1.0, quantizer)
    with pytest.raises(aj.AscendError, match=both):
        aj.matmul(np.ones((1, 1), np.float32), codes, x2_scale=1.0, x2_dtype=format)
    dtype = getattr(jnp, format)
    for held in (codes, jnp.asarray(codes)):
        unsigned = (held.astype(jnp.int16) - middle).astype(dtype)
        bits = held.view(dtype) if format == "int8" else held.astype(dtype)
        for signed, expected in ((unsigned, [middle - 1, -middle]), (bits, [-1, 0])):
            q = aj.QuantizedArray.from_codes(signed, 1.0, quantizer)
            assert q.dequantize().tolist() == [expected]
