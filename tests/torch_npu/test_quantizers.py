"""The quantizers and the packing functions, against their formulas in torch."""

import pytest

import ascendjax as aj
from tests.selection import quick_cases
from tests.torch_npu.support import (
    A2,
    A950,
    E2M1_VALUES,
    assert_equal,
    check,
    cut_to_19_bits,
    integers,
    pack_fp4,
    pack_int4,
    scales,
    torch,
)

E4M3 = torch.float8_e4m3fn


def check_pair(module, function, codes, scale, x, **kwargs):
    """The function gives these codes and scales, and `verify` finds that either is wrong."""
    ours = getattr(module, function)(x, **kwargs)
    assert ours[0].dtype == codes.dtype
    assert_equal((ours[0].view(torch.uint8), ours[1]), (codes.view(torch.uint8), scale))
    report = module.verify((codes, scale), function, x, **kwargs)
    assert (report.verdict, report.operator) == ("pass", function)
    for wrong in ((codes.view(torch.uint8).flip(0).view(codes.dtype), scale), (codes, scale + 1)):
        assert module.verify(wrong, function, x, **kwargs).verdict == "fail"


@pytest.mark.parametrize("form", quick_cases(["plain", "smooth", "experts", "int4"], "experts"))
def test_dynamic_on_a2(form):
    x, smooth = torch.randn(2, 3, 64).half(), scales(3, 64, dtype=torch.float16)
    call, factors = {
        "plain": ({}, 1),
        "int4": ({"dst_type": torch.quint4x2}, 1),
        "smooth": ({"smooth_scales": smooth[0]}, smooth[0]),
        "experts": (
            {"smooth_scales": smooth, "group_index": torch.tensor([2, 2, 6]).int()},
            smooth[[0, 0, 2, 2, 2, 2]].view(2, 3, 64),
        ),
    }[form]
    values, largest = x.float() * factors, torch.tensor(7.0 if form == "int4" else 127.0)
    amax = values.abs().amax(-1)
    codes = (values * (largest / amax)[..., None]).round().to(torch.int8)
    codes = pack_int4(codes) if form == "int4" else codes
    check_pair(A2, "npu_dynamic_quant", codes, amax * (1 / largest), x, **call)


@pytest.mark.parametrize("mode", quick_cases(["pertoken", "perchannel", "pertensor"], "perchannel"))
def test_dynamic_fp8_on_950(mode):
    x, axis = torch.randn(2, 16, 16).bfloat16(), -2 if mode == "perchannel" else -1
    smooth = scales(16, dtype=torch.bfloat16)
    values = x.float() * (smooth[:, None] if mode == "perchannel" else smooth)
    amax = values.abs().amax((0, 1, 2) if mode == "pertensor" else axis, keepdim=True)
    scale = amax * (1 / torch.tensor(448.0))
    codes = (values / scale).clamp(-448, 448).to(E4M3)
    scale = scale.view(1) if mode == "pertensor" else scale.squeeze(axis)
    call = {"dst_type": E4M3, "quant_mode": mode, "smooth_scales": smooth}
    check_pair(A950, "npu_dynamic_quant", codes, scale, x, **call)


@pytest.mark.parametrize(
    ("axis", "scale_alg"), quick_cases([(-1, 0), (-1, 1), (1, 0), (0, 1)], "(1, 0)")
)
def test_mx_fp8(axis, scale_alg):
    lines = torch.randn(3, 5, 128).bfloat16()
    amax = lines.float().unflatten(-1, (4, 32)).abs().amax(-1).double()
    exponent = (amax / 448).log2().ceil() if scale_alg else amax.log2().floor() - 8
    codes = (lines / (2**exponent).repeat_interleave(32, -1)).clamp(-448, 448).to(E4M3)
    scale = (exponent + 127).byte().unflatten(-1, (2, 2)).movedim(2, axis % 3)
    x, codes = (v.movedim(2, axis).contiguous() for v in (lines, codes))
    call = {"axis": axis, "dst_type": A950.float8_e4m3fn, "scale_alg": scale_alg}
    check_pair(A950, "npu_dynamic_mx_quant", codes, scale, x, **call)


@pytest.mark.parametrize(
    ("call", "scale", "values"),
    quick_cases(
        [
            ({}, 127, [6, 2, -2, 1]),
            ({"round_mode": "round"}, 127, [6, 3, -3, 1]),
            ({"round_mode": "floor"}, 127, [6, 2, -3, 0.5]),
            ({"scale_alg": 2}, 128, [3, 1, -1, 0.5]),
            ({"scale_alg": 2, "dst_type_max": 7.0}, 127, [6, 2, -2, 1]),
        ],
        "{}",
        name=lambda case: str(case[0]),
    ),
)
def test_mx_is_fp4_by_default(call, scale, values):
    x = torch.tensor([6.5, 2.5, -2.5, 0.875] * 16).half()[None]
    codes = torch.tensor([E2M1_VALUES.tolist().index(value) for value in values] * 16)[None]
    expected = pack_fp4(codes), torch.full((1, 1, 2), scale, dtype=torch.uint8)
    assert_equal(A950.npu_dynamic_mx_quant(x, **call), expected)
    assert A950.verify(expected, "npu_dynamic_mx_quant", x, **call).verdict == "pass"


@pytest.mark.parametrize(
    ("axis", "div_mode", "varies_along"),
    quick_cases(
        [(1, True, 1), (0, True, 0), (1, False, 2), (-2, False, 1)], "(1, True, 1)", "(1, False, 2)"
    ),
)
def test_static(axis, div_mode, varies_along):
    x, scale = (torch.randn(8, 8, 8) * 40).half(), scales(8) * torch.tensor([1, -1] * 4)
    offset = integers(8, dtype=torch.int32) if div_mode else scales(8)
    s, o = (v.view([8] + [1] * (2 - varies_along)) for v in (scale, offset))
    codes = ((x / s if div_mode else x * s) + o).round().clamp(-128, 127).to(torch.int8)
    check(A2, "npu_quantize", codes, x, scale, offset, torch.qint8, axis, div_mode)


def test_static_int4_saturates_and_is_packed():
    x = torch.randn(4, 16) * 6
    codes = pack_int4(x.round().clamp(-8, 7))
    check(A2, "npu_quantize", codes, x, torch.ones(1), None, torch.quint4x2, -1, False)


def test_packing():
    codes, scale = integers(4, 16, dtype=torch.int32), scales(16)
    assert_equal(A2.npu_convert_weight_to_int4pack(codes), pack_int4(codes))
    fp4 = A950.npu_convert_weight_to_int4pack(E2M1_VALUES[codes + 8])
    assert fp4.dtype == torch.float32
    assert_equal(fp4.view(torch.uint8), pack_fp4(codes + 8))
    words = cut_to_19_bits(scale).view(torch.int32).long() + 2**46 + (3 << 37)
    assert_equal(A2.npu_trans_quant_param(scale, torch.tensor([3.0])), words)


def test_format_cast_keeps_values_and_strides():
    w = integers(4, 16).t()
    cast = A2.npu_format_cast(w, 29)
    assert_equal(cast, w)
    assert cast.stride() == w.stride() and cast.data_ptr() != w.data_ptr()


X, ONE = torch.ones(4, 64).half(), torch.ones(1)
SMOOTH = {"smooth_scales": X[:2]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A2.npu_dynamic_quant(X.float()), "input is float32; convert it to float16"),
        (lambda: A2.npu_dynamic_quant(X[0]), "at least two axes"),
        (lambda: A2.npu_dynamic_quant(X, dst_type=E4M3), "A2 quantizes to int8 or int4"),
        (lambda: A2.npu_dynamic_quant(X[:, :6], dst_type=torch.quint4x2), "multiple of 8"),
        (lambda: A2.npu_dynamic_quant(X, **SMOOTH), "smooth_scales has shape"),
        (
            lambda: A2.npu_dynamic_quant(X, **SMOOTH, group_index=torch.tensor([1, 3]).int()),
            "4 rows",
        ),
        (lambda: A2.npu_dynamic_quant(X, group_index=ONE.int()), "pass those too"),
        (lambda: A2.npu_dynamic_quant(X, dst_type_max=100.0), "dst_type_max"),
        (lambda: A2.npu_dynamic_mx_quant(X), "A2 quantizes to int8"),
        (lambda: A950.npu_dynamic_mx_quant(X, scale_alg=1), "dst_type with scale_alg=1"),
        (lambda: A950.npu_dynamic_mx_quant(X, dst_type=E4M3, round_mode="floor"), "not floor"),
        (lambda: A950.npu_dynamic_mx_quant(X, block_size=48), "multiple of 32"),
        (lambda: A2.npu_quantize(X, torch.ones(5), None, torch.qint8), "scales has shape"),
        (lambda: A2.npu_convert_weight_to_int4pack(X.int() * 8), "values that int4 does not have"),
        (lambda: A2.npu_trans_quant_param(ONE.half()), "scale is float16"),
        (lambda: A2.verify(ONE, "npu_trans_quant_param", ONE), "torch.equal"),
        (lambda: A2.verify(X, "npu_dynamic_quant", X), "tuple or list of length 2"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        call()
    assert not isinstance(caught.value, aj.NotModelledError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A950.npu_dynamic_mx_quant(X, block_size=64), "block_size"),
        (lambda: A950.npu_dynamic_mx_quant(X, max_low_bound=0.1), "max_low_bound"),
        (lambda: A950.npu_dynamic_mx_quant(X, dst_type_max=7.0), "dst_type_max"),
        (lambda: A2.npu_quantize(X, ONE, None, torch.quint8), "dtype is uint8"),
        (lambda: A2.npu_convert_weight_to_int4pack(X.int(), 2), "inner_k_tiles"),
        (lambda: A2.npu_format_cast(X, 3), "acl_format"),
    ],
)
def test_what_is_not_modelled_says_so(call, message):
    with pytest.raises(aj.NotModelledError, match=message):
        call()
