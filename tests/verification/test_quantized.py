"""Tests `verify_quantized` on correct and faulty kernels that are written in NumPy."""

import dataclasses
import json

import jax
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles import numbers
from tests.oracles.quantizer import F, Kernel, ceil_rule, floor_rule, nearest

BF16, E4M3 = ml_dtypes.bfloat16, "float8_e4m3fn"
X = (np.random.default_rng(1).normal(size=(24, 160)) * np.logspace(-2, 2, 24)[:, None]).astype(BF16)

INT8, INT4 = aj.Quantizer("int8", "channel"), aj.Quantizer("int4", (1, 64))
FP8, BLOCKS = aj.Quantizer(E4M3, "tensor"), aj.Quantizer("float8_e5m2", (16, 128))
HIF8 = aj.Quantizer("hifloat8", "channel", dst_type_max=15)
MX8, MX4 = aj.Quantizer(E4M3, "mx"), aj.Quantizer("float4_e2m1fn", "mx")
CEIL = aj.Quantizer(E4M3, "mx", scale_rule="ceil")
AFFINE8, AFFINE4 = (aj.Quantizer(name, "channel", symmetric=False) for name in ("int8", "int4"))


def one_ulp_off(x, direction):
    return np.nextafter(x, x * F(1 + direction))


CORRECT = {
    "divides": Kernel(),
    "950": Kernel(scale=lambda a, top: a * (F(1) / top)),
    "A2": Kernel(scale=lambda a, top: F(1) / (top / a), quotient=lambda x, s, a, t: x * (t / a)),
    "A2 blocks": Kernel(quotient=lambda x, s, a, top: x * (F(1) / a * top)),
    "normalises": Kernel(quotient=lambda x, s, a, top: x / a * top),
    "ulp up": Kernel(
        scale=lambda a, t: one_ulp_off(a / t, 1),
        quotient=lambda x, s, *_: x * one_ulp_off(F(1) / s, 1),
    ),
    "ulp down": Kernel(
        scale=lambda a, t: one_ulp_off(a / t, -1), quotient=lambda x, s, *_: one_ulp_off(x / s, -1)
    ),
}
ON_CHIP = Kernel(amax=np.ptp, zero_point=lambda x, s, top: top - x.max() / s)
ROUNDED = Kernel(
    amax=lambda x: max(x.max(), 0) - min(x.min(), 0),
    zero_point=lambda x, s, top: np.rint(-min(x.min(), 0) / s) - top - 1,
)


@pytest.mark.parametrize("quantizer", [INT8, INT4, FP8, BLOCKS, HIF8], ids=lambda q: q.format)
def test_every_correct_formula_passes(quantizer):
    outputs = [kernel(X, quantizer) for kernel in CORRECT.values()]
    for name, q in zip(CORRECT, outputs, strict=True):
        report = aj.verify_quantized(q, X, target=None)
        assert (name, report.verdict, report.findings) == (name, "pass", ())
    assert len({np.asarray(q.scale).tobytes() for q in outputs}) > 1


@pytest.mark.parametrize(
    ("kernel", "quantizer", "target"),
    [
        (Kernel(scale=floor_rule), MX8, "950"),
        (Kernel(scale=floor_rule), MX4, "950"),
        (Kernel(scale=ceil_rule), CEIL, "950"),
        (ON_CHIP, AFFINE8, "A2"),
        (dataclasses.replace(ON_CHIP, quotient=lambda x, s, *_: x * (F(1) / s)), AFFINE4, "950"),
        (ROUNDED, AFFINE8, None),
        (ROUNDED, dataclasses.replace(INT4, symmetric=False), None),
    ],
)
def test_mx_and_zero_points_pass(kernel, quantizer, target):
    for x in (X, np.abs(X) + BF16(1)):
        report = aj.verify_quantized(kernel(x, quantizer), x, target=target)
        assert report.verdict == "pass", str(report)


def test_only_a_tie_has_two_codes():
    x = F([[127, 2.5, 2.5, 2.50001, 2.49999]])

    def failing(codes, scale=1):
        q = aj.QuantizedArray.from_codes(np.int8([codes]), F([scale]), INT8)
        return aj.verify_quantized(q, x, target="950").status_map[0].tolist()

    assert failing([127, 2, 3, 3, 2]) == [0, 0, 0, 0, 0]
    assert failing([126, 1, 4, 2, 3]) == [2, 2, 2, 2, 2]
    assert failing([127, 2, 3, 3, 2], 1 + 2**-23) == [0, 0, 0, 0, 0]
    assert failing([127, 2, 3, 3, 2], 1 + 3 * 2**-23) == [2, 2, 2, 2, 2]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("quantizer", "target"),
    [
        (INT8, "A2"),
        (AFFINE8, "A2"),
        (AFFINE4, "950"),
        (AFFINE4, None),
        (aj.Quantizer(E4M3, (2, 32), min_scale=0.5, rounding="stochastic"), None),
        (aj.Quantizer("hifloat8", "channel", rounding="hybrid"), None),
        (aj.Quantizer("float4_e2m1fn", "mx", scale_rule="ceil", rounding="floor"), "950"),
        (MX8, None),
    ],
)
def test_quantize_passes_on_extreme_blocks(quantizer, target, rng):
    sizes = F([0, 1e-44, 1e-39, 1e-37, 1e-35, 1e-13, 1, 1, 1, 1, 1, 3e38])
    x = rng.uniform(-1, 1, (2, 40, 12)).astype(F) * sizes
    x[0, 3, 6], x[0, 4, 7], x[1, :, 8] = np.nan, -np.inf, 5
    q = aj.quantize(x, quantizer, axis=1, target=target, key=jax.random.key(0))
    report = aj.verify_quantized(q, x, target=target)
    assert report.verdict == "pass", str(report)


def round_ties_away(quotient, format):
    return numbers.round_saturating(quotient, format, "ties_away")


def with_steps(kernel, **steps):
    return dataclasses.replace(kernel, **steps)


def zero_tail(codes, scales):
    codes[:, 128:] = 0
    return codes, scales


MX = Kernel(scale=floor_rule)
WRONG = [
    (Kernel(round=lambda q, _: np.trunc(q)), INT8, "rounding", "toward zero"),
    (Kernel(round=lambda q, _: np.floor(q)), INT4, "rounding", "down (floor)"),
    (with_steps(MX, round=round_ties_away), MX4, "rounding", "ties away"),
    (Kernel(quotient=lambda x, s, *_: F((x / s).astype(BF16))), INT8, "rounding", "bfloat16"),
    (
        with_steps(MX, round=lambda q, _: q.astype(ml_dtypes.float8_e4m3fn)),
        MX8,
        "rounding",
        "saturate",
    ),
    (Kernel(scale=lambda a, _: a / F(128)), INT8, "maximum", "amax / 128,"),
    (Kernel(scale=lambda a, _: a / F(240)), FP8, "maximum", "amax / 240,"),
    (Kernel(scale=lambda a, _: a / F(32768)), HIF8, "maximum", "must be amax / 15"),
    (Kernel(round=lambda q, f: nearest(q.clip(-240, 240), f)), FP8, "maximum", "clamped at 240"),
    (Kernel(amax=np.max), INT8, "maximum", "abs is missing"),
    (Kernel(amax=lambda _: np.abs(X).max()), BLOCKS, "maximum", "whole tensor"),
    (Kernel(amax=lambda x: np.abs(x[:, :128]).max()), INT8, "maximum", "leaves out elements 1"),
    (Kernel(scale=lambda a, top: BF16(a / top)), INT8, "rounding", "bfloat16's precision"),
    (Kernel(stored=lambda codes, s: (codes, 1 / s)), BLOCKS, "scale_rule", "reciprocals"),
    (Kernel(scale=lambda a, top: max(a / top, 1e-3)), INT8, "scale_rule", "lower limit of 0.001"),
    (Kernel(scale=ceil_rule), MX8, "scale_rule", 'the "ceil" rule'),
    (MX, CEIL, "scale_rule", 'the "floor" rule'),
    (Kernel(scale=lambda a, _: floor_rule(a, 57344)), MX8, "scale_rule", "off by -7"),
    (
        with_steps(MX, stored=lambda c, s: (c, s.T.reshape(s.shape))),
        MX8,
        "scale_layout",
        "wrong places",
    ),
    (Kernel(stored=zero_tail), INT8, "unwritten", "columns 128:160"),
    (
        with_steps(MX, stored=lambda c, s: (c[:, np.arange(160) ^ 1], s)),
        MX4,
        "output_layout",
        "nibble",
    ),
    (
        with_steps(ROUNDED, zero_point=lambda *a: -ROUNDED.zero_point(*a)),
        AFFINE8,
        "zero_point",
        "sign",
    ),
    (Kernel(round=lambda q, _: np.trunc(q + 0.5)), INT8, "rounding", "adding 0.5"),
    (Kernel(quotient=lambda x, *_: x), BLOCKS, "scale_layout", "not scaled"),
    (Kernel(quotient=lambda x, s, *_: abs(x) / s), FP8, "format", "lost their sign"),
    (Kernel(amax=lambda x: np.abs(x[:, ::2]).max()), INT8, "maximum", "skips some"),
    (Kernel(stored=lambda c, s: (c, s[[12] * 24])), INT8, "scale_layout", "another block's"),
    (Kernel(stored=lambda c, s: (c[:, np.r_[:144, :16]], s)), INT8, "region", "columns 144:160"),
    (ON_CHIP, AFFINE4, "zero_point", "not rounded"),
]


@pytest.mark.parametrize(("kernel", "quantizer", "kind", "text"), WRONG)
def test_a_wrong_kernel_is_named(kernel, quantizer, kind, text):
    report = aj.verify_quantized(kernel(X, quantizer), X, target=None)
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("fail", [kind])
    assert text in report.findings[0].message


def test_a_fault_in_the_scales_and_one_in_the_codes_are_both_named():
    kernel = Kernel(scale=lambda a, _: a / F(120), round=lambda q, _: np.trunc(q))
    report = aj.verify_quantized(kernel(X, INT8), X, target="A2")
    assert [finding.kind for finding in report.findings] == ["maximum", "rounding"]


def test_the_report_on_one_wrong_code():
    q = Kernel()(X, INT8)
    codes = np.array(q.codes)
    right, codes[3, 7] = int(codes[3, 7]), codes[3, 7] - 5
    report = aj.verify_quantized(dataclasses.replace(q, codes=codes), X, target="950")
    (worst,), (finding,) = report.worst, report.findings
    assert (report.failing, report.first, finding.kind) == (1, (3, 7), "unexplained")
    assert dataclasses.astuple(worst) == ((3, 7), right - 5, right, right, 5)
    errors = codes * np.asarray(q.scale, float) - X.astype(float)
    assert report.max_abs_error == np.abs(errors).max()
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["operator"] == "quantize"
    lines = str(report).splitlines()
    assert lines[0].startswith("fail") and lines[1].startswith("unexplained")
    assert f"  row 3, column 7: expected {right}, got {right - 5}" in lines
    fields = json.loads(json.dumps(report.to_dict()))
    assert (fields["version"], fields["quantizer"]["format"]) == (aj.__version__, "int8")
    assert fields["operands"]["x"] == {"dtype": "bfloat16", "shape": [24, 160]}


def test_static_scales_and_stacks():
    q = Kernel(scale=lambda *_: 0.3)(X, INT8)
    assert "static=True" in aj.verify_quantized(q, X, target=None).findings[0].message
    assert aj.verify_quantized(q, X, target=None, static=True).verdict == "pass"
    halves = X.reshape(2, 12, 160)
    stack = jax.tree.map(lambda *x: np.stack(x), *(Kernel()(x, FP8) for x in halves))
    assert aj.verify_quantized(stack, halves, target=None).verdict == "pass"
    assert aj.verify_quantized(stack, halves[::-1], target=None).verdict == "fail"


def test_refusals():
    q = Kernel()(X, FP8)
    for call, message in [
        (lambda: aj.verify_quantized(X, q, target=None), "from_codes"),
        (lambda: aj.verify_quantized(q, X.T, target=None), "must be the same"),
        (lambda: aj.verify_quantized(q, X, target="A2"), "A2 quantizes to int8"),
        (lambda: jax.jit(lambda x: aj.verify_quantized(q, x, target=None))(X), "traced"),
    ]:
        with pytest.raises(aj.AscendError, match=message):
            call()
