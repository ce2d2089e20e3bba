"""The one-card matmuls, against their formulas in torch. The inputs make every sum exact."""

import gc

import pytest
from jax.extend.backend import get_backend

import ascendjax as aj
from ascendjax._src import lru_jit
from ascendjax._src.torch_npu import product
from ascendjax._src.verification import hypothesis
from tests.selection import quick_cases
from tests.torch_npu.support import (
    A2,
    A950,
    E8M0,
    FP4,
    assert_equal,
    check,
    cut_to_19_bits,
    integers,
    mx_matrix,
    pack_fp4,
    pack_int4,
    powers_of_two,
    scales,
    torch,
)

BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
QUANT, WEIGHT = "npu_quant_matmul", "npu_weight_quant_batchmatmul"


def test_per_token_with_a_square_transposed_weight():
    x, w, s, t = integers(8, 64), integers(64, 64), scales(64), powers_of_two(8)
    expected = (x.float() @ w.float().t() * s * t[:, None]).to(BF16)
    check(A2, QUANT, expected, x, w.t(), s, pertoken_scale=t, output_dtype=BF16)


@pytest.mark.parametrize(("dtype", "is_cut"), [(F16, True), (BF16, False)])
def test_a_float32_scale_is_cut_where_torch_npu_cuts_it(dtype, is_cut):
    x, w, s, bias = integers(8, 64), integers(64, 64), scales(64), integers(64, dtype=torch.int32)
    sums = x.float() @ w.float() + bias
    cut, whole = (sums * cut_to_19_bits(s)).to(dtype), (sums * s).to(dtype)
    assert not torch.equal(cut, whole)
    check(A2, QUANT, cut if is_cut else whole, x, w, s, bias=bias, output_dtype=dtype)


@pytest.mark.thorough
def test_the_scale_of_fp8_is_cut_for_bfloat16_too():
    x, w, s = integers(8, 64, dtype=E4M3), integers(64, 64, dtype=E4M3), scales(64)
    expected = (x.float() @ w.float() * cut_to_19_bits(s)).to(BF16)
    check(A950, QUANT, expected, x, w, s, output_dtype=BF16)


def test_the_default_output_is_int8_with_the_offset_after_rounding():
    x, w, s, offset = integers(2, 8, 64), integers(64, 16), scales(16) / 2, scales(16) * 9
    rounded = (x.float() @ w.float() * cut_to_19_bits(s)).round().clamp(-256, 255)
    expected = (rounded + offset.round()).clamp(-128, 127).to(torch.int8)
    check(A2, QUANT, expected, x, w, s, offset=offset)
    words = A2.npu_trans_quant_param(s, offset)
    assert_equal(A2.npu_quant_matmul(x, w, words, offset=offset), expected)


@pytest.mark.parametrize("transposed", quick_cases([False, True], "True"))
def test_w4a4_is_packed_along_the_axis_that_is_contiguous(transposed):
    x, w, s = integers(8, 64), integers(64, 32), powers_of_two(32)
    packed = pack_int4(w.t()).contiguous().t() if transposed else pack_int4(w)
    expected = (x.float() @ w.float() * s).to(F16)
    check(A2, QUANT, expected, pack_int4(x), packed, s, output_dtype=F16)


@pytest.mark.thorough
@pytest.mark.parametrize("groups", [1, 2])
def test_w4a8_takes_its_correction_as_offset(groups):
    x, w = integers(4, 512, low=-128, high=128), integers(512, 16, low=-1, high=2)
    s, t = powers_of_two(1, 16).expand(groups, 16).contiguous(), powers_of_two(4, 1)
    values = w * s.repeat_interleave(512 // groups, 0)
    call = {"offset": 8 * values.sum(0), "output_dtype": BF16, "pertoken_scale": t[:, 0]}
    words = s.view(torch.int32).long()
    if groups > 1:
        call |= {"pertoken_scale": t, "group_sizes": [0, 0, 256]}
    expected = (x.float() @ values * t).to(BF16)
    check(A2, QUANT, expected, x, pack_int4(w), words.squeeze(0), **call)


@pytest.mark.parametrize("kind", quick_cases(["fp8", "fp4", "torch's fp4", "w4a8"], "fp4"))
def test_mx(kind):
    x, x_scale, x_values = mx_matrix(8, 128, fp4="fp4" in kind)
    w, w_scale, w_values = mx_matrix(16, 128, fp4=kind != "fp8")
    call = {"scale_dtype": E8M0, "pertoken_scale_dtype": A950.float8_e8m0fnu}
    call |= {"fp4": {"x1_dtype": FP4, "x2_dtype": FP4}, "w4a8": {"x2_dtype": FP4}}.get(kind, {})
    if kind == "torch's fp4":
        x, w = x.view(torch.float4_e2m1fn_x2), w.view(torch.float4_e2m1fn_x2)
    call |= {"pertoken_scale": x_scale, "output_dtype": BF16, "group_sizes": [1, 1, 32]}
    expected = (x_values @ w_values.t()).to(BF16)
    check(A950, QUANT, expected, x, w.t(), w_scale.transpose(0, 1), **call)
    with pytest.raises(RuntimeError, match="scale and x2 must both be transposed"):
        A950.npu_quant_matmul(x, w.t(), w_scale.transpose(0, 1).contiguous(), **call)


@pytest.mark.thorough
def test_a_square_grid_of_blocks_is_transposed_with_its_weight():
    x, w = integers(4, 256, dtype=E4M3), integers(256, 256, dtype=E4M3)
    t, s = powers_of_two(4, 2), torch.tensor([[1, 0.5], [0.25, 2]])
    values = w.float() * s.repeat_interleave(128, 0).repeat_interleave(128, 1)
    expected = ((x.float() * t.repeat_interleave(128, 1)) @ values.t()).to(BF16)
    call = {"pertoken_scale": t, "group_sizes": [1, 128, 128], "output_dtype": BF16}
    check(A950, QUANT, expected, x, w.t(), s.t(), **call)


@pytest.mark.thorough
def test_a_tag_gives_bytes_their_format():
    x, w = integers(8, 64, dtype=torch.float32), integers(64, 16, dtype=torch.float32)
    one, expected = torch.ones(1), (x @ w).to(F16)
    for tag, format in ((A950.hifloat8, "hifloat8"), (A950.float8_e5m2, "float8_e5m2")):
        a, b = (aj.to_torch(aj.encode(v, format, saturate=True)).view(torch.uint8) for v in (x, w))
        check(A950, QUANT, expected, a, b, one, x1_dtype=tag, x2_dtype=tag, output_dtype=F16)


@pytest.mark.parametrize("transposed", quick_cases([False, True], "True"))
def test_int4_weights_in_groups(transposed):
    x, w = integers(4, 256, dtype=F16), integers(256, 8)
    s, offset, bias = powers_of_two(8, 8, dtype=F16), integers(8, 8, dtype=F16), scales(8).round()
    values = (w + offset.repeat_interleave(32, 0)) * s.repeat_interleave(32, 0)
    expected = (x.float() @ values.float() + bias).to(F16)
    weight = [pack_int4(w), s, offset]
    if transposed:
        weight = [v.contiguous().t() for v in (pack_int4(w.t()), s.t(), offset.t())]
    check(A950, WEIGHT, expected, x, *weight, None, None, bias.to(F16), 32)


X, W, S = integers(8, 64), integers(64, 16), scales(16)
PER_TOKEN = {"pertoken_scale": scales(8), "output_dtype": F16}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        # Users have reported the first two from devices.
        (lambda: A2.npu_quant_matmul(X, W, S.half(), **PER_TOKEN), "pertoken_scale .* and scale"),
        (
            lambda: A2.npu_weight_quant_batchmatmul(X.to(BF16), W, S.to(BF16), bias=S.to(BF16)),
            "no bias of bfloat16; convert it to float32",
        ),
        (lambda: A2.npu_quant_matmul(X, W.t(), S, **PER_TOKEN), "k differs"),
        (lambda: A2.npu_quant_matmul(X, W, S[:5], **PER_TOKEN), r"\bscale has shape \(5,\)"),
        (lambda: A2.npu_quant_matmul(X, W, S.double()), "scale is float64"),
        (lambda: A2.npu_quant_matmul(X, W, S.int()), "scale is int32"),
        (lambda: A2.npu_quant_matmul(X, W, S.byte()), "scale_dtype=torch_npu.float8_e8m0fnu"),
        (lambda: A2.npu_quant_matmul(X, W.byte(), S), "x2_dtype=torch_npu.hifloat8"),
        (lambda: A2.npu_quant_matmul(X.half(), W, S), "use npu_weight_quant_batchmatmul"),
        (lambda: A2.npu_quant_matmul(X.numpy(), W, S), "x1 is a ndarray"),
        (lambda: A2.npu_quant_matmul(X, W, S, x1_dtype=F16), "x1_dtype is float16, but x1"),
        (lambda: A2.npu_quant_matmul(X, W, S, output_dtype="half"), "pass a torch dtype"),
        (lambda: A2.npu_quant_matmul(X, W, S, offset=S, output_dtype=F16), "takes no offset"),
        (lambda: A2.npu_quant_matmul(X.to(E4M3), W.to(E4M3), S, **PER_TOKEN), "target '950'"),
        (lambda: A2.npu_weight_quant_batchmatmul(X, W, S), "use npu_quant_matmul"),
        (lambda: A2.npu_weight_quant_batchmatmul(X.half(), W.half(), S.half()), "antiquant_scale"),
        (lambda: aj.TorchNpu("H100"), "target is 'H100'"),
    ],
)
def test_refusals_are_runtime_errors_in_torch_npu_names(call, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        call()
    assert isinstance(caught.value, aj.AscendError)
    assert not isinstance(caught.value, aj.NotModelledError)
    for ours in ("x1_scale", "x2_scale", "x2_offset", "transpose_x2", "target=None"):
        assert ours not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A2.npu_quant_matmul(X, W, S, y_scale=S), "y_scale"),
        (lambda: A950.npu_quant_matmul(X, W, S, x1_dtype=A950.float4_e1m2fn_x2), "e1m2"),
        (lambda: A2.npu_weight_quant_batchmatmul(X.half(), W, S.half(), None, S), "quant_scale"),
        (lambda: A2.npu_weight_quant_batchmatmul(X.half(), W, S.half(), inner_precise=1), "inner"),
        (lambda: A950.npu_weight_quant_batchmatmul(X.half(), W.to(E4M3), S.half()), "FP8"),
        (lambda: A2.npu_swiglu, "npu_swiglu is not modelled. These are: .*npu_quant_matmul"),
    ],
)
def test_what_is_not_modelled_says_so(call, message):
    with pytest.raises(aj.NotModelledError, match=message) as caught:
        call()
    assert isinstance(caught.value, RuntimeError) and caught.value.status is None


def test_hasattr_tells_which_functions_exist():
    assert hasattr(A2, "npu_quantize") and not hasattr(A2, "npu_swiglu") and not hasattr(A2, "npu")


def test_a_refusal_keeps_the_status_of_the_chip():
    with pytest.raises(aj.AscendError) as caught:
        A2.npu_quant_matmul(X, W, S.half(), **PER_TOKEN)
    assert caught.value.status == 161002


@pytest.mark.thorough
def test_fp4_that_is_not_transposed_is_packed_along_n():
    x, x_scale, x_values = mx_matrix(8, 128, fp4=True)
    w, w_scale, w_values = mx_matrix(16, 128, fp4=True)
    codes = torch.stack([w & 15, w >> 4], -1).flatten(1)
    call = {"x1_dtype": FP4, "x2_dtype": FP4, "scale_dtype": E8M0, "pertoken_scale_dtype": E8M0}
    weight = pack_fp4(codes.t()).contiguous(), w_scale.transpose(0, 1).contiguous()
    y = A950.npu_quant_matmul(x, *weight, pertoken_scale=x_scale, output_dtype=BF16, **call)
    assert_equal(y, (x_values @ w_values.t()).to(BF16))


@pytest.mark.thorough
def test_programs_of_old_row_counts_are_freed(monkeypatch):
    monkeypatch.setattr(lru_jit, "MAX_CACHED_PROGRAMS", 2)
    for module, name in ((product, "_run"), (hypothesis, "_canonical_scales")):
        monkeypatch.setattr(module, name, lru_jit.lru_jit(getattr(module, name).__wrapped__))

    def live_after(row_counts):
        for rows in row_counts:
            x, t = A2.npu_dynamic_quant(torch.ones(rows, 64, dtype=F16))
            A2.checked(A2).npu_quant_matmul(x, W, S, pertoken_scale=t, output_dtype=F16)
        gc.collect()
        return len(get_backend().live_executables())

    assert live_after([1, 2]) >= live_after([3, 4, 5])
