"""Kernels that compute their own x and then quantize it, checked against a float64 golden."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.quantizer import F, Kernel, ceil_rule, floor_rule, nearest

BF16 = ml_dtypes.bfloat16
GATE, UP = np.random.default_rng(2).normal(size=(2, 48, 256)).astype(np.float16)
INT8, FP8 = aj.Quantizer("int8", "channel"), aj.Quantizer("float8_e4m3fn", (1, 128))
MX8, MX4 = aj.Quantizer("float8_e4m3fn", "mx"), aj.Quantizer("float4_e2m1fn", "mx")
AFFINE = aj.Quantizer("int8", "channel", symmetric=False)
MX = Kernel(scale=floor_rule)
OFFSET = Kernel(amax=np.ptp, zero_point=lambda x, s, top: top - x.max() / s)
BY_RECIPROCAL = Kernel(quotient=lambda x, s, a, top: x * (top / a))


def swiglu(dtype):
    gate, up = GATE.astype(dtype), UP.astype(dtype)
    return gate * (1 / (1 + np.exp(-gate))) * up


def rms_norm(dtype):
    x = GATE.astype(dtype)
    return x * (1 / np.sqrt((x * x).mean(1, keepdims=True) + dtype(1e-6))) * UP[0].astype(dtype)


def off_by_ulps(x):
    ulps = np.random.default_rng(3).integers(-4, 5, x.shape, np.int32)
    return (x.astype(F).view(np.int32) + ulps).view(F)


SWIGLU, NORM = swiglu(np.float64), rms_norm(np.float64)
# The kernel's own x, the golden's, and the x_rtol that the kernel needs.
INPUTS = {
    "float32": (off_by_ulps(swiglu(F)), SWIGLU, 2e-6),
    "norm": (off_by_ulps(rms_norm(F)), NORM, 2e-6),
    "float16": (swiglu(F).astype(np.float16).astype(F), SWIGLU, 2**-10),
    "bfloat16": (rms_norm(F).astype(BF16), NORM, 2**-8),
}
# A float16 subnormal has no bound on its relative error.
INPUTS["float16"][0][np.abs(SWIGLU) < 2**-14] = SWIGLU[np.abs(SWIGLU) < 2**-14]


def check(name, kernel, quantizer, factor=1):
    own, golden, x_rtol = INPUTS[name]
    actual = kernel(own, quantizer)
    return aj.verify_quantized(actual, golden, target="950", x_rtol=x_rtol * factor)


@pytest.mark.parametrize(
    ("name", "kernel", "quantizer"),
    [
        ("float32", Kernel(), INT8),
        ("float32", BY_RECIPROCAL, FP8),
        ("float32", OFFSET, AFFINE),
        ("norm", BY_RECIPROCAL, INT8),
        ("float16", Kernel(), INT8),
        ("float16", MX, MX8),
        ("bfloat16", Kernel(), FP8),
        ("bfloat16", Kernel(), aj.Quantizer("int8", "tensor")),
        ("bfloat16", MX, MX4),
        ("bfloat16", OFFSET, AFFINE),
        ("bfloat16", Kernel(scale=ceil_rule), dataclasses.replace(MX8, scale_rule="ceil")),
    ],
)
def test_a_correct_kernel_passes_with_x_rtol_and_is_a_near_miss_without(name, kernel, quantizer):
    report = check(name, kernel, quantizer)
    assert report.verdict == "pass", str(report)
    report = check(name, kernel, quantizer, factor=0)
    assert {finding.kind for finding in report.findings} <= {"rounding", "unexplained"}
    advised = float(report.findings[0].message.split("x_rtol=")[1].split()[0].rstrip("."))
    assert check(name, kernel, quantizer, advised / INPUTS[name][2]).verdict == "pass"


FAULTY = [
    (Kernel(amax=lambda x: np.abs(x[:, ::2]).max()), INT8, "maximum", "skips some"),
    (Kernel(amax=lambda x: np.abs(x[:, :192]).max()), INT8, "maximum", "leaves out elements"),
    (Kernel(amax=np.max), FP8, "maximum", "abs is missing"),
    (Kernel(scale=lambda a, _: a / F(240)), FP8, "maximum", "must be amax / 448"),
    (Kernel(round=lambda q, _: np.trunc(q)), INT8, "rounding", "toward zero"),
    (Kernel(stored=lambda c, s: (c, 1 / s)), INT8, "scale_rule", "reciprocals"),
    (Kernel(stored=lambda c, s: (c, np.roll(s, 1, 0))), INT8, "scale_layout", "wrong places"),
    (Kernel(scale=ceil_rule), MX8, "scale_rule", '"ceil" rule'),
    (Kernel(round=lambda q, f: nearest(q.clip(-240, 240), f)), FP8, "maximum", "clamped at 240"),
    (
        dataclasses.replace(OFFSET, zero_point=lambda *a: -OFFSET.zero_point(*a)),
        AFFINE,
        "zero_point",
        "sign",
    ),
]


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@pytest.mark.parametrize(("kernel", "quantizer", "kind", "text"), FAULTY)
def test_a_faulty_kernel_is_named_with_x_rtol(name, kernel, quantizer, kind, text):
    report = check(name, kernel, quantizer)
    assert (report.verdict, [x.kind for x in report.findings]) == ("fail", [kind]), str(report)
    assert text in report.findings[0].message


def test_a_wrong_activation_gets_no_cause():
    report = aj.verify_quantized(Kernel()(GATE * UP, INT8), SWIGLU, target="950", x_rtol=2e-6)
    assert {finding.kind for finding in report.findings} == {"unexplained"}


@pytest.mark.parametrize(("kernel", "quantizer"), [(Kernel(), INT8), (MX, MX4), (OFFSET, AFFINE)])
@pytest.mark.parametrize("noise", [2e-3, 1e-2, 5e-2])
def test_noise_gets_no_cause(kernel, quantizer, noise, rng):
    actual = kernel(SWIGLU * rng.uniform(1 - noise, 1 + noise, SWIGLU.shape), quantizer)
    for x_rtol in (0, noise / 2.5):
        report = aj.verify_quantized(actual, SWIGLU, target="950", x_rtol=x_rtol)
        assert {finding.kind for finding in report.findings} == {"unexplained"}, str(report)


def test_stochastic_rounding_is_named(rng):
    kernel = Kernel(round=lambda q, _: np.floor(q + rng.random(q.shape)).clip(-128, 127))
    assert "stochastic rounding" in check("float32", kernel, INT8).findings[0].message


def test_x_rtol_allows_no_more_than_it_says():
    for error, verdict in (
        (0.9e-4, "pass"),
        (-0.9e-4, "pass"),
        (1.1e-4, "fail"),
        (-1.1e-4, "fail"),
    ):
        actual = Kernel()(SWIGLU * (1 + error), INT8)
        assert aj.verify_quantized(actual, SWIGLU, target="950", x_rtol=1e-4).verdict == verdict


@pytest.mark.parametrize("x_rtol", [-1e-6, 0.5, np.nan, "1e-6", None])
def test_a_bad_x_rtol_is_refused(x_rtol):
    with pytest.raises(aj.AscendError, match="x_rtol is"):
        aj.verify_quantized(Kernel()(GATE, INT8), GATE, target=None, x_rtol=x_rtol)
