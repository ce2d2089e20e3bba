import json

import pytest

A2 = "check --target a2 --ranks 8 --x1 int8:4096x640 --x2 torch.int8:640x5120"
HIF8 = "check --target 950 --ranks 4 --x1 hif8:64x256 --x2 HiFloat8:8x256 --transpose-x2"


def test_an_accepted_call_shows_its_arithmetic(cli):
    result = json.loads(cli(f"{A2} --x2-scale f32:1x5120 --bias f32:5120 --json"))
    assert result["output"] == "bfloat16:512x5120"
    assert result["steps"] == ["y * x2_scale", "y + bias", "bfloat16(y)"]
    assert result["rank_sum"].startswith("own_first, stepwise")


def test_a_dropped_bias_is_mentioned(cli):
    assert "never adds the bias" in cli(f"{A2} --x2-scale int64:1x5120 --bias f32:5120")


def test_a_refusal_gives_the_reason_and_the_code(cli):
    assert cli(A2, exit_code=1).startswith("refused (status 561002): On A2")
    grids = f"{HIF8} --x1-scale f32:1x2 --x2-scale f32:1x2"
    assert "block" in cli(f"{grids} --group-size 549764202624")
    result = json.loads(cli(f"{grids} --group-size 0 --json", exit_code=1))
    assert result["status"] == 561002
    assert "group_size=(128, 128, 128)" in result["reason"]


@pytest.mark.parametrize(
    "option", ["--bias 5120", "--bias real:5120", "--bias f32:-1", "--output-dtype x"]
)
def test_a_typing_mistake_is_bad_input_and_not_a_refusal(cli, option):
    assert option.split()[0] in cli(f"{A2} {option}", exit_code=2)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--target 905", "'950'"),
        ("--comm-mode avi", "'aiv'"),
        ("--group-size 128x128", "(M, N, K)"),
        ("--ranks 0", "--ranks"),
    ],
)
def test_what_no_chip_knows_is_bad_input(cli, option, message):
    assert message in cli(f"{A2} {option}", exit_code=2)


def test_the_steps_show_a_saturation(cli):
    line = "check --operator matmul --target 950 --x1 int8:4x256 --x2 int8:256x8 --x2-scale int64:8"
    assert "saturate(y * x2_scale)" in cli(line)
