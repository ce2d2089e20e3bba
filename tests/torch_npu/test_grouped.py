"""`npu_grouped_matmul`, against one product in torch for each group."""

import pytest

import ascendjax as aj
from tests.selection import quick_cases
from tests.torch_npu.support import (
    A2,
    A950,
    E8M0,
    FP4,
    check,
    integers,
    mx_matrix,
    pack_int4,
    powers_of_two,
    torch,
)

BF16, F16, GROUPED = torch.bfloat16, torch.float16, "npu_grouped_matmul"
SIZES, TOTALS = [3, 0, 5], [3, 3, 8]
BY_SIZES = {"group_list": torch.tensor(SIZES), "group_list_type": 1, "group_type": 0}
ONE_RESULT = BY_SIZES | {"split_item": 2}


def products(x, weights):
    return torch.cat([a.float() @ w.float() for a, w in zip(x.split(SIZES), weights, strict=True)])


@pytest.mark.parametrize(
    ("x_form", "weight_form", "split_item"),
    quick_cases(
        [
            (x_form, weight_form, split_item)
            for x_form, weight_form in (("one", "stacked"), ("one", "list"), ("list", "list"))
            for split_item in range(4)
        ],
        "one-stacked-3",
        "one-list-1",
        "list-list-2",
        name=lambda case: "-".join(map(str, case)),
    ),
)
def test_every_form_of_int8(x_form, weight_form, split_item):
    x, t, w = integers(8, 32), powers_of_two(8), integers(3, 32, 32).transpose(1, 2)
    s, bias = powers_of_two(3, 32), integers(3, 32, dtype=torch.int32)
    of_row = torch.arange(3).repeat_interleave(torch.tensor(SIZES))
    y = ((products(x, w) + bias[of_row]) * s[of_row] * t[:, None]).to(F16)
    x, t = ([v] if x_form == "one" else list(v.split(SIZES)) for v in (x, t))
    w, s, bias = ([v] if weight_form == "stacked" else list(v) for v in (w, s, bias))
    call = {"scale": s, "bias": bias, "per_token_scale": t, "output_dtype": F16, "group_type": 0}
    call |= {"group_list": torch.tensor(TOTALS), "split_item": split_item, "group_list_type": None}
    check(A2, GROUPED, [y] if split_item >= 2 else list(y.split(SIZES)), x, w, **call)


def test_separate_products_differ_in_shape_and_the_report_names_the_wrong_one():
    x = [integers(2, 3, 16, dtype=F16), integers(2, 5, 32, dtype=F16)]
    w = [integers(16, 8, dtype=F16), integers(32, 24, dtype=F16)]
    y = [(a.float() @ b.float()).half() for a, b in zip(x, w, strict=True)]
    check(A2, GROUPED, y, x, w, group_type=-1)
    report = A2.verify([y[0], y[1] + 1], GROUPED, x, w, group_type=-1)
    assert (report.elements, report.failing) == (48 + 240, 240)
    assert {"x[1]", "weight[1]", "output[1]"} <= set(report.operands)


@pytest.mark.thorough
def test_a_python_list_of_totals_needs_no_group_type_and_int8_stays_int8():
    x, w = integers(8, 32), [integers(32, 16) for _ in SIZES]
    words = [A2.npu_trans_quant_param(torch.full((16,), 0.125))] * 3
    y = (products(x, w) / 8).round().to(torch.int8)
    check(A2, GROUPED, [y], [x], w, scale=words, group_list=TOTALS, split_item=3)


@pytest.mark.parametrize("transposed", quick_cases([False, True], "True"))
def test_the_group_size_of_int4_comes_from_the_scale(transposed):
    x, w = integers(8, 256, dtype=F16), integers(3, 256, 8)
    s, offset = powers_of_two(3, 8, 8, dtype=F16), integers(3, 8, 8, dtype=F16)
    y = products(x, (w + offset.repeat_interleave(32, 1)) * s.repeat_interleave(32, 1)).half()
    packed = pack_int4(w.mT).contiguous().mT if transposed else pack_int4(w)
    call = {"antiquant_scale": [s], "antiquant_offset": [offset]}
    check(A2, GROUPED, [y], [x], [packed], **call, **ONE_RESULT)


@pytest.mark.thorough
@pytest.mark.parametrize("has_offset", [False, True])
def test_w4a8(has_offset):
    x, w = integers(8, 64, low=-128, high=128), integers(3, 64, 16, low=-2, high=3)
    s, t, offset = powers_of_two(3, 1, 16), powers_of_two(8, 1), powers_of_two(3, 1, 16)
    y = (products(x, w * s + offset * has_offset) * t).half()
    call = {"scale": [s.view(torch.int32).long()], "bias": [8 * (w * s).sum(1)]}
    call |= (
        {"offset": [offset], "per_token_scale": [t]}
        if has_offset
        else {"per_token_scale": [t[:, 0]]}
    )
    check(A2, GROUPED, [y], [x], [pack_int4(w)], output_dtype=F16, **call, **ONE_RESULT)


@pytest.mark.thorough
@pytest.mark.parametrize("has_fp4_weights", [False, True])
def test_mx(has_fp4_weights):
    x, x_scale, x_values = mx_matrix(8, 128)
    w, w_scale, w_values = mx_matrix(3, 64, 128, fp4=has_fp4_weights)
    call = {"scale": [w_scale.transpose(1, 2)], "scale_dtype": E8M0}
    if has_fp4_weights:
        call = {"antiquant_scale": call["scale"], "weight_dtype": FP4}
    call |= {"per_token_scale": [x_scale], "per_token_scale_dtype": E8M0, "output_dtype": BF16}
    y = products(x_values, w_values.mT).to(BF16)
    check(A950, GROUPED, [y], [x], [w.mT], **call, **ONE_RESULT)


@pytest.mark.thorough
def test_fp8_blocks():
    x, w = (integers(*shape, dtype=torch.float8_e4m3fn) for shape in ((8, 256), (3, 256, 256)))
    t, s = powers_of_two(8, 2), powers_of_two(3, 2, 2)
    values = w.float() * s.repeat_interleave(128, 1).repeat_interleave(128, 2)
    y = products(x.float() * t.repeat_interleave(128, 1), values.mT).to(BF16)
    call = {"scale": [s.mT], "per_token_scale": [t], "output_dtype": BF16}
    check(A950, GROUPED, [y], [x], [w.mT], **call, **ONE_RESULT)


X, W = integers(8, 16, dtype=F16), integers(3, 16, 16, dtype=F16)
WIDE = integers(16, 32, dtype=F16)


@pytest.mark.parametrize(
    ("x", "weight", "changes", "message"),
    [
        (X, [W], {}, r"x must be a list of tensors; for one tensor, pass \[x\]"),
        ([], [W], {}, "x is empty"),
        ([X], [W], {"group_type": None}, "group_type is None"),
        ([X], [W], {"group_type": -1}, "takes split_item 0 or 1 and no group_list"),
        ([X], [W], {"group_list": None}, "pass one for each, or a group_list"),
        ([X], [W], {"split_item": 4}, "split_item is 4"),
        ([X], [W], {"split_item": 0}, "group_list_type must be 0"),
        ([X], [W], {"group_list": torch.tensor([3, 3, 3])}, "more than the 8 rows of x\\."),
        ([X], [W], {"group_list": torch.tensor(SIZES).int()}, "group_list is int32"),
        ([X], [W], {"scale": [X]}, "scale is not for an x of float16; use antiquant_scale"),
        ([X], list(W), {"bias": [X[0]]}, "bias has 1 tensors and weight has 3"),
        ([X], [W[0], W[1], WIDE], {}, "weight must be the same for every expert"),
        ([X], [W[0], W[1].t(), W[2]], {}, "whether weight is transposed must be the same"),
        ([X.t().contiguous().t()], [W], {}, "x is a transposed view"),
        (list(X.split([4, 1, 3])), list(W), {}, "group_list gives groups of"),
        (list(X.split(SIZES)), [W[0], W[1], WIDE], {}, "weight has matrices with n"),
    ],
)
def test_refusals(x, weight, changes, message):
    with pytest.raises(RuntimeError, match=message):
        A2.npu_grouped_matmul(x, weight, **ONE_RESULT | changes)


@pytest.mark.parametrize(
    "change",
    [{"group_type": 2}, {"act_type": 1}, {"tuning_config": [8]}, {"activation_input": [X]}],
)
def test_what_is_not_modelled_says_so(change):
    with pytest.raises(aj.NotModelledError, match=next(iter(change))):
        A2.npu_grouped_matmul([X], [W], **ONE_RESULT | change)
