"""The fused collectives: over gloo in four processes, and with a list of each rank's tensors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ascendjax as aj
from tests.torch_npu.support import A2, A3, A950, cut_to_19_bits, integers, scales, torch

BF16, F16 = torch.bfloat16, torch.float16
SCATTER, QUANT_SCATTER = "npu_mm_reduce_scatter_base", "npu_quant_mm_reduce_scatter"
GATHER, ALL_REDUCE = "npu_all_gather_base_mm", "npu_mm_all_reduce_base"
X, W, S = integers(2, 8, 256), integers(2, 256, 16), scales(1, 16)
SUMS = X.float() @ W.float()


@pytest.mark.thorough
def test_every_collective_in_four_processes(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    logs = [tmp_path / f"rank{rank}.txt" for rank in range(4)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = ["-m", "tests.torch_npu.rank_program", str(rank), tmp_path / "store"]
            with log.open("w") as output:
                options = {"stdout": output, "stderr": output, "cwd": Path(__file__).parents[2]}
                processes.append(
                    subprocess.Popen([sys.executable, *command], env=environment, **options)
                )
        codes = [process.wait(400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    printed = [log.read_text() for log in logs]
    assert codes == [0] * 4 and all("finished" in text for text in printed), "\n".join(printed)


def shards(partials):
    return list((partials[0] + partials[1]).chunk(2))


def test_the_output_is_bfloat16_by_default_and_a_report_names_the_rank():
    args, call = (list(X), list(W), "hcom", 2), {"x2_scale": S, "comm_mode": "aiv"}
    partials = (SUMS * S).to(BF16)
    assert A2.verify(shards(partials), SCATTER, *args, **call).verdict == "pass"
    partials[1] *= 2
    report = A2.verify(shards(partials), SCATTER, *args, **call)
    assert (report.verdict, report.findings[0].rank, report.operator) == ("fail", 1, SCATTER)
    assert "input" in report.operands


def test_words_give_float16_whatever_output_dtype_says():
    call = {"x2_scale": A2.npu_trans_quant_param(S), "comm_mode": "aiv", "output_dtype": BF16}
    y = shards((SUMS * cut_to_19_bits(S)).half())
    with pytest.warns(aj.AscendWarning, match="always gives float16"):
        assert A2.verify(y, SCATTER, list(X), list(W), "hcom", 2, **call).verdict == "pass"


@pytest.mark.parametrize(
    ("module", "function", "mode"),
    [(A2, SCATTER, "ai_cpu"), (A2, QUANT_SCATTER, "aiv"), (A950, QUANT_SCATTER, "ai_cpu")],
)
def test_each_function_has_its_own_default_comm_mode(module, function, mode):
    y = [(rows, None) if function == QUANT_SCATTER else rows for rows in shards(SUMS.half())]
    report = module.verify(y, function, list(X.half()), list(W.half()), "hcom", 2)
    assert (report.verdict, report.comm_mode) == ("pass", mode)


def test_the_gathered_input_is_verified_too():
    x, args = X.flatten(0, 1).half(), (list(X.half()), list(W.half()), "hcom", 2)
    results = [((x.float() @ w.float()).half(), x) for w in W]
    assert A2.verify(results, GATHER, *args).verdict == "pass"
    report = A2.verify([results[0], (results[1][0], x.roll(8, 0))], GATHER, *args)
    assert (report.verdict, report.findings[0].rank) == ("fail", 1)


def test_all_reduce_takes_its_output_dtype_from_the_scale():
    scale = S[0].to(BF16)
    y = sum((SUMS * scale).to(BF16))
    report = A2.verify([y, y], ALL_REDUCE, list(X), list(W), "hcom", dequant_scale=scale)
    assert (report.verdict, report.output_dtype) == ("pass", "bfloat16")


@pytest.mark.parametrize(
    ("module", "function", "call", "message"),
    [
        (A2, SCATTER, {"world_size": 2, "x2_scale": S}, 'With comm_mode="aiv" the chip takes'),
        (A2, SCATTER, {"world_size": 4}, "world_size is 4, but there are 2 ranks"),
        (A950, SCATTER, {"world_size": 64}, "world_size is 64; it must be from 2 to 32"),
        (A2, SCATTER, {"world_size": 2, "reduce_op": "max"}, "reduce_op must be 'sum'"),
        (A2, SCATTER, {"world_size": 2, "bias": [S[0]]}, "must have all 2 ranks"),
        (A2, GATHER, {"world_size": 2, "gather_index": 1}, "gather_index must be 0"),
        (A2, QUANT_SCATTER, {"world_size": 2, "x2_scale": S}, "y_dtype is required"),
        (A2, QUANT_SCATTER, {"world_size": 2, "amax_output": True}, "amax_output must be False"),
        (A2, QUANT_SCATTER, {"world_size": 2, "block_size": 8}, "block_size is not modelled"),
        (A2, ALL_REDUCE, {"antiquant_scale": S}, "antiquant_scale is not for an x1 of int8"),
        (A2, ALL_REDUCE, {"comm_quant_scale_1": S}, "comm_quant_scale_1 is not modelled"),
        (A3, ALL_REDUCE, {"dequant_scale": S}, "The A3 has no npu_mm_all_reduce_base"),
    ],
)
def test_refusals(module, function, call, message):
    with pytest.raises(RuntimeError, match=message):
        module.verify(shards(SUMS), function, list(X), list(W), "hcom", **call)


def test_a_collective_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        A2.npu_mm_reduce_scatter_base(X[0].half(), W[0].half(), "hcom", 2)
