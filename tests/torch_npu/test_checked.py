"""`checked`, around a stand-in for a device that has planted bugs."""

import shlex
import types

import pytest
from typer.testing import CliRunner

import ascendjax as aj
from ascendjax._src.cli.app import app
from tests.selection import quick_cases
from tests.torch_npu.support import (
    A2,
    A950,
    E8M0,
    FP4,
    integers,
    mx_matrix,
    pack_int4,
    scales,
    torch,
)

BF16 = torch.bfloat16
X, W, S, T = integers(8, 64), integers(32, 64), scales(32), scales(8)


class Device:
    """Two of torch_npu's functions in plain torch. `bug` selects a mistake."""

    hifloat8, bug = 290, None

    def npu_quant_matmul(self, x1, x2, scale, *, pertoken_scale, output_dtype, **others):
        pertoken_scale = pertoken_scale[:1] if self.bug == "first token" else pertoken_scale
        y = (x1.float() @ x2.float() * scale * pertoken_scale[:, None]).to(output_dtype)
        return y.t() if self.bug == "shape" else y

    def npu_dynamic_quant(self, x):
        scale = x.float().abs().amax(-1) / 127
        quotient = x / scale[:, None]
        return (quotient if self.bug == "truncation" else quotient.round()).to(torch.int8), scale


def matmul(module, **more):
    return module.npu_quant_matmul(X, W.t(), S, pertoken_scale=T, output_dtype=BF16, **more)


def test_every_nth_call_of_each_function_is_judged():
    device = Device()
    checked = A2.checked(device, every=3)
    for _ in range(4):
        checked.npu_dynamic_quant(torch.randn(8, 64).half())
        assert torch.equal(matmul(checked), matmul(device))
    assert checked.judged == {"npu_dynamic_quant": 2, "npu_quant_matmul": 2}
    assert checked.hifloat8 == 290 and not hasattr(checked, "npu_quantize")
    device.bug = "first token"
    matmul(checked), matmul(checked)
    with pytest.raises(AssertionError, match="Call 7 of npu_quant_matmul") as caught:
        matmul(checked)
    cause = caught.value.report.findings[0]
    assert cause.kind == "line_factor" and "pertoken_scale" in cause.message
    assert "x1_scale" not in str(caught.value)


def test_a_wrong_quantizer_and_a_wrong_shape_fail():
    device = Device()
    device.bug = "truncation"
    with pytest.raises(AssertionError) as caught:
        A2.checked(device).npu_dynamic_quant(torch.randn(8, 64).half())
    assert caught.value.report.findings[0].kind == "rounding"
    device.bug = "shape"
    with pytest.raises(AssertionError, match=r"gives bfloat16 of shape \(8, 32\)"):
        matmul(A2.checked(device))


@pytest.mark.parametrize("factor", [1, 1.37])
def test_a_float32_result_of_a_16_bit_call_fails(factor):
    real = types.SimpleNamespace(npu_quant_matmul=lambda *_, **__: matmul(A2).float() * factor)
    with pytest.raises(AssertionError, match=r"is wrong: .*float32.*bfloat16"):
        matmul(A2.checked(real))


@pytest.mark.parametrize("more", [{"y_scale": S}, {"from_a_later_release": 1}])
def test_a_call_that_cannot_be_judged_warns_and_goes_on(more):
    checked = A2.checked(Device())
    with pytest.warns(aj.AscendWarning, match=f"was not judged: .*{next(iter(more))}"):
        assert matmul(checked, **more).shape == (8, 32)
    assert not checked.judged


def failing_calls():
    x, x_scale, _ = mx_matrix(8, 128, fp4=True)
    w, w_scale, _ = mx_matrix(16, 128, fp4=True)
    mx = {"x1_dtype": FP4, "x2_dtype": FP4, "scale_dtype": E8M0, "pertoken_scale_dtype": E8M0}
    mx |= {"pertoken_scale": x_scale, "output_dtype": BF16, "group_sizes": [1, 1, 32]}
    groups = {"antiquant_group_size": 32}
    experts = {"group_list": torch.tensor([3, 8]), "group_type": 0, "split_item": 3}
    weight = pack_int4(W).t(), scales(32, 2).half().t()
    return {
        "int8": (
            A2,
            "npu_quant_matmul",
            (X, W.t(), S),
            {"pertoken_scale": T, "output_dtype": BF16},
        ),
        "int8 output": (A2, "npu_quant_matmul", (X[None], W.t(), S / 8), {"offset": S * 4}),
        "mxfp4": (A950, "npu_quant_matmul", (x, w.t(), w_scale.transpose(0, 1)), mx),
        "int4": (A950, "npu_weight_quant_batchmatmul", (X.half(), *weight), groups),
        "experts": (A2, "npu_grouped_matmul", ([X.half()], [W.t().half()] * 2), experts),
    }


@pytest.mark.parametrize("kind", quick_cases(failing_calls(), "int8"))
def test_a_failing_call_is_saved_and_the_command_replays_it(kind, tmp_path):
    module, function, args, kwargs = failing_calls()[kind]

    def with_one_wrong_row(*args, **kwargs):
        result = getattr(module, function)(*args, **kwargs)
        (result[0] if isinstance(result, list) else result)[..., 2, :] = 99
        return result

    device = types.SimpleNamespace(**{function: with_one_wrong_row})
    with pytest.raises(AssertionError) as caught:
        getattr(module.checked(device, save_to=tmp_path / "bad calls"), function)(*args, **kwargs)
    _, report, *_, advice = str(caught.value).splitlines()
    replay = CliRunner().invoke(app, shlex.split(advice.partition("run: ascendjax ")[2]))
    assert replay.exit_code == 1 and report in replay.output, replay.output


def test_a_collective_is_saved_with_all_its_ranks(tmp_path):
    x, w = integers(2, 8, 256), integers(2, 32, 256)
    partials = (x.float() @ w.float().mT * S).to(BF16)
    without_rank_1 = list(partials[0].chunk(2))
    device = types.SimpleNamespace(npu_mm_reduce_scatter_base=lambda *_, **__: without_rank_1)
    with pytest.raises(AssertionError) as caught:
        A2.checked(device, save_to=tmp_path).npu_mm_reduce_scatter_base(
            list(x), list(w.mT), "hcom", 2, x2_scale=S[None], comm_mode="aiv"
        )
    cause = caught.value.report.findings[0]
    assert (cause.rank, cause.factor) == (1, 0)
    replay = CliRunner().invoke(app, ["verify", str(next(tmp_path.iterdir()))])
    assert replay.exit_code == 1 and str(caught.value).splitlines()[1] in replay.output
