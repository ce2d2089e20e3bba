"""E2M1's dst_type_max and the "round_amax" rule, against the NumPy kernel."""

import functools

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.quantizer import F, Kernel, e2m1_rule, round_amax_rule

E2M1, BF16 = "float4_e2m1fn", ml_dtypes.bfloat16
ROUND_AMAX = aj.Quantizer(E2M1, "mx", scale_rule="round_amax")


def up_to(dst_type_max):
    return aj.Quantizer(E2M1, "mx", scale_rule="ceil", dst_type_max=dst_type_max)


def blocks_around_thresholds(dtype):
    """Each row is a block whose maximum is on a threshold of some rule, or next to one."""
    steps = np.array([0, 2.0**-23, 2.0**-10, 2.0**-8, 2.0**-8 + 2.0**-10, 2.0**-7])
    amax = np.add.outer([1, 1.125, 1.5, 1.625, 1.75], np.r_[steps, -steps]).ravel()
    amax = np.outer([2.0**-9, 1, 2.0**12], amax).reshape(-1, 1)
    return (amax * np.linspace(-1, 0.9, 32)).astype(dtype)


@pytest.mark.parametrize(
    ("quantizer", "dtype"),
    [
        *((up_to(7), dtype) for dtype in (F, np.float16, BF16)),
        (up_to(6.5), np.float16),
        (up_to(9), F),
        (up_to(12), F),
        (ROUND_AMAX, F),
        (aj.Quantizer("float8_e4m3fn", "mx", scale_rule="round_amax"), BF16),
    ],
)
def test_scales_and_codes(quantizer, dtype):
    x, on_chip = blocks_around_thresholds(dtype), quantizer.scale_rule == "ceil"
    rule = functools.partial(e2m1_rule, source=dtype) if on_chip else round_amax_rule
    expected, target = Kernel(scale=rule)(x, quantizer), "950" if on_chip else None
    q = aj.quantize(x, quantizer, target=target)
    assert np.asarray(q.scale).tobytes() == np.asarray(expected.scale).tobytes()
    np.testing.assert_array_equal(aj.decode(q.codes), aj.decode(expected.codes))
    scale = quantizer.scale_for(np.abs(x).max(axis=1))
    assert np.asarray(scale).tobytes() == np.asarray(expected.scale)[:, 0, 0].tobytes()
    assert aj.verify_quantized(expected, x, target=target).verdict == "pass"


@pytest.mark.thorough
def test_the_two_rules_differ_at_a_significand_of_1_75():
    x = F([[7, 1] * 16])
    assert aj.fake_quantize(x, up_to(7))[0, :2].tolist() == [6, 1]
    assert aj.fake_quantize(x, ROUND_AMAX)[0, :2].tolist() == [8, 1]
    report = aj.verify_quantized(aj.quantize(x, ROUND_AMAX), x, target=None)
    assert report.verdict == "pass"
    x = blocks_around_thresholds(BF16)
    report = aj.verify_quantized(Kernel(scale=round_amax_rule)(x, up_to(7)), x, target="950")
    assert '"round_amax" rule' in report.findings[0].message


@pytest.mark.thorough
@pytest.mark.parametrize(("quantizer", "value"), [(up_to(7), 6), (ROUND_AMAX, 8)])
def test_layers_and_files_keep_the_rule(quantizer, value, tmp_path):
    x = np.full((2, 64), 7, BF16)
    aj.files.save_quantized(tmp_path / "w.safetensors", {"w": aj.quantize(x.T, quantizer, axis=0)})
    w = aj.files.load_quantized(tmp_path / "w.safetensors")["w"]
    assert w.quantizer == quantizer
    y = aj.linear(x, w, recipe=aj.Recipe(x=quantizer, w=quantizer), target="950")
    np.testing.assert_array_equal(y.astype(F), np.full((2, 2), 64 * value**2))


def test_dst_type_max_is_checked():
    assert up_to(0) == up_to(6) == up_to(None)
    for value in (5, 12.5, np.nan, "7"):
        with pytest.raises(aj.AscendError, match="from 6 to 12"):
            up_to(value)
    with pytest.raises(aj.AscendError, match='with scale_rule="ceil"'):
        aj.Quantizer(E2M1, "mx", dst_type_max=7)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_every_code_dequantizes_exactly_under_every_scale(name):
    codes = (np.arange(256) % (16 if "4_" in name else 256)).astype(np.uint8).view(name)
    scales = np.arange(256, dtype=np.uint8).view("float8_e8m0fnu")
    q = aj.QuantizedArray.from_codes(
        np.tile(codes, (256, 1)),
        np.tile(scales[:, None, None], (1, 4, 2)),
        aj.Quantizer(name, "mx"),
        axis=-1,
    )
    with np.errstate(over="ignore"):
        expected = np.outer(scales.astype(float), codes.astype(float)).astype(np.float32)
    actual, is_number = np.asarray(q.dequantize()), ~np.isnan(expected)
    np.testing.assert_array_equal(~np.isnan(actual), is_number)
    np.testing.assert_array_equal(
        actual[is_number].view(np.int32), expected[is_number].view(np.int32)
    )
