"""`verify` passes every legal output of the layer operators, and fails the nearest wrong ones."""

import dataclasses
import warnings

import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.layer_operators import (
    ALL_REDUCE,
    BF16,
    F16,
    F32,
    GROUPED,
    I32,
    MATMUL,
    Call,
    all_reduce,
    digit_kernel,
)
from tests.oracles.numbers import DTYPES, codes_of

slow = pytest.mark.slow
DYNAMIC = {"x1": "int8", "x2": "int8", "s1": "channel", "s2": "channel", "s2_dtype": F32}


def verdict(actual, call, arrays, **more):
    return aj.verify(actual, **arrays, **call.options, **more, operator=call.operator).verdict


def test_an_int32_output_is_judged_to_the_last_bit(rng):
    call = Call(MATMUL, "A2", "int8", "int8", None, "channel", F32, I32, I32)
    arrays = call.draw(rng, (4, 64, 8)) | {"bias": np.full(8, 2**30 + 1, np.int32)}
    right = call.product(**arrays)
    assert verdict(right, call, arrays) == "pass"
    right[1, 2] += 1
    report = aj.verify(right, **arrays, **call.options, operator=MATMUL)
    assert (report.verdict, report.max_abs_error) == ("fail", 1)


def test_an_int32_sum_wraps_as_the_accumulator_does():
    x, bias = np.ones((1, 1), np.int8), np.int32([2**31 - 1])
    actual = aj.matmul(x, x, bias=bias)
    assert actual.item() == -(2**31)
    assert aj.verify(actual, x, x, bias=bias, target=None, operator=MATMUL).verdict == "pass"


def test_a2s_second_per_token_kernel_passes_only_where_it_exists(rng):
    call = Call(MATMUL, "A2", **DYNAMIC, out=F16)
    arrays = call.draw(rng, (128, 64, 256))
    scales = np.outer(arrays["x1_scale"], arrays["x2_scale"])
    second = np.float16(scales * (np.float32(arrays["x1"]) @ arrays["x2"]))
    assert (second != call.product(**arrays)).any()
    assert verdict(second, call, arrays) == "pass"
    assert verdict(second, dataclasses.replace(call, target="950"), arrays) == "fail"


def test_an_int32_bias_added_after_the_scales_fails(rng):
    call = Call(MATMUL, "A2", **DYNAMIC, bias=I32, out=BF16)
    arrays = call.draw(rng, (4, 64, 8))
    late = dataclasses.replace(call, bias=F32).product(**arrays)
    assert verdict(late, call, arrays) == "fail"


def weight_only(rng, dtype, bits, shape, groups, rows):
    m, k, n = shape
    top = 2 ** (bits - 1)
    x = rng.normal(size=(m, k))
    if rows == "outlier":
        x[:, 0] *= 1000
    x = np.abs(x) if rows == "positive" else x
    w = rng.integers(-top, top, (k, n))
    scale, offset = rng.uniform(0.002, 0.02, (groups, n)), rng.normal(0, top / 4, (groups, n))
    x, scale, offset = (a.astype(DTYPES[dtype]) for a in (x, scale, offset))
    bias = rng.normal(size=n).astype(np.float16 if dtype == F16 else np.float32)
    actual = digit_kernel(x, w, scale, offset, bias, bits)
    arrays = {"x2": codes_of(w, f"int{bits}"), "x2_scale": scale, "x2_offset": offset}
    if bits == 4 and groups == 1:
        arrays = {name: a.T for name, a in arrays.items()} | {"transpose_x2": True}
    group_size = k // groups if groups > 1 else None
    return actual, arrays | {"x1": x, "bias": bias, "group_size": group_size}


@pytest.mark.parametrize("rows", ["normal", "outlier", "positive"])
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(
    ("bits", "k", "groups"), [(8, 32, 1), (8, 512, 1), (4, 64, 1), (4, 256, 4)]
)
def test_a2s_digit_kernels_never_fail(rng, dtype, bits, k, groups, rows):
    actual, operands = weight_only(rng, dtype, bits, (8, k, 64), groups, rows)
    with warnings.catch_warnings(action="ignore", category=aj.AscendWarning):
        assert aj.verify(actual, **operands, target="A2", operator=MATMUL).verdict == "pass"


@pytest.mark.thorough
def test_the_digit_kernels_bound_holds_only_where_they_run_and_still_sees_faults(rng):
    actual, operands = weight_only(rng, F16, 8, (96, 64, 32), 1, "normal")
    assert aj.verify(actual, **operands, target="A2", operator=MATMUL).verdict == "fail"
    actual, operands["x1"] = actual[:8], operands["x1"][:8]
    assert aj.verify(actual, **operands, target="950", operator=MATMUL).verdict == "fail"
    operands["x2_offset"] = -operands["x2_offset"]
    assert aj.verify(actual, **operands, target="A2", operator=MATMUL).verdict == "fail"


def test_a_digit_kernel_may_round_a_padding_rows_bias_away_from_zero():
    x, w = np.zeros((1, 32), DTYPES[BF16]), np.ones((32, 32), np.int8)
    scale, tie = np.ones((1, 32), x.dtype), np.full(32, 257, np.float32)
    actual = digit_kernel(x, w, scale, 0 * scale, tie, 8)
    assert (actual == 258).all()
    operands = {"x2_scale": scale, "bias": tie, "operator": MATMUL}
    assert aj.verify(actual, x, w, **operands, target="A2").verdict == "pass"
    assert aj.verify(actual, x, w, **operands, target="950").verdict == "fail"


def test_a_grouped_digit_kernel_passes(rng):
    actual, operands = weight_only(rng, F16, 8, (8, 64, 32), 1, "outlier")
    operands |= {name: operands[name][None] for name in ("x2", "bias")}
    groups = {"group_list": [8], "group_list_type": "sizes", "operator": GROUPED}
    assert aj.verify(actual, **operands, **groups, target="A2").verdict == "pass"


@pytest.mark.parametrize(
    ("target", "ranks"),
    [("A2", 4), ("950", 4), *(pytest.param(*x, marks=slow) for x in [("A2", 8), ("950", 16)])],
)
def test_the_librarys_all_reduce_passes_in_a_usual_order_and_fails_in_none(rng, target, ranks):
    call = Call(ALL_REDUCE, target, BF16, BF16, bias=BF16, residual=True)
    arrays = call.draw(rng, (3, 32, 32), ranks)
    partials = call.partials(arrays)
    assert verdict(all_reduce(partials), call, arrays) == "pass"
    is_known = (target, ranks) == ("950", 4)
    # A ring starts each chunk of the output at another rank.
    rings = [all_reduce(partials, list(np.roll(range(ranks), r)), True) for r in range(ranks)]
    ring = np.choose(np.arange(32) * ranks // 32, np.float32(rings)).astype(partials.dtype)
    assert verdict(ring, call, arrays) == ("fail" if is_known else "pass")
    shuffled = all_reduce(partials, list(rng.permutation(ranks)), stepwise=True)
    assert (verdict(shuffled, call, arrays) == "fail") == is_known
    assert verdict(all_reduce(partials[1:]), call, arrays) == "fail"


def test_each_ranks_copy_of_an_all_reduce_is_judged(rng):
    call = Call(ALL_REDUCE, "A2", F16, F16, out=F16, residual=True)
    arrays = call.draw(rng, (1, 32, 8))
    copies = np.stack([all_reduce(call.partials(arrays))] * 2)
    assert verdict(copies, call, arrays) == "pass"
    copies[1, 0, 3] += 1
    assert verdict(copies, call, arrays) == "fail"
    assert [verdict(copies[r], call, arrays, rank=r) for r in (0, 1)] == ["pass", "fail"]


def test_rows_past_the_last_group_are_ignored_and_another_experts_rows_fail(rng):
    call = Call(GROUPED, "A2", **DYNAMIC, bias=I32, out=F16)
    arrays, groups = call.draw(rng, (8, 32, 8), 3), {"group_list_type": "pairs"}
    groups["group_list"] = [[2, 3], [0, 2], [1, 0]]
    actual = call.grouped(arrays, groups["group_list"])
    actual[5:] = [[np.nan], [np.inf], [7]]
    report = aj.verify(actual, **arrays, **call.options, **groups, operator=GROUPED)
    assert report.verdict == "pass"
    assert report.relative_error < 1e-3
    assert verdict(call.grouped(arrays, [(2, 2), (0, 3)]), call, arrays, **groups) == "fail"
    with pytest.raises(aj.AscendError, match="group_list"):
        verdict(actual, call, arrays, group_list=[4, 4, 4], group_list_type="sizes")
