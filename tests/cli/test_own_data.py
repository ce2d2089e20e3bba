"""The commands on data and names as engineers hold and type them."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.targets.chips import get_target

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
CASE = """version = 1
target = "Ascend950"
ranks = 2
comm_mode = "CCU"
transpose_x2 = true
x1 = {file = "x1_{rank:02d}.npy", dtype = "e4m3"}
x2 = {file = "x2.npy", dtype = "e4m3"}
x1_scale = {file = "s1.npy"}
x2_scale = {file = "s2.npy"}
output = {file = "y.npy", dtype = "BF16"}
"""


@pytest.fixture(params=["unpaired MX", "0-d"])
def held(request, cli, rng):
    """A case with FP8 viewed as int8 or widened, and its operands and output."""
    x1, x2 = rng.integers(-2, 3, (2, 4, 288)), rng.integers(-2, 3, (6, 288))
    if request.param == "0-d":
        s1, s2 = np.float32(0.5), np.float32(4)
        left, right = x1 * s1, x2 * s2
    else:
        s1, s2 = (rng.integers(126, 129, (lines, 9), np.uint8) for lines in (4, 6))
        left, right = (x * np.repeat(2.0 ** (s - 127.0), 32, -1) for x, s in ((x1, s1), (x2, s2)))
    y = (left @ right.T).astype(BF16).astype(np.float32).sum(0).astype(BF16)
    files = {f"x1_0{rank}": x1[rank].astype(E4M3).view(np.int8) for rank in range(2)}
    for name, x in (files | {"x2": np.float32(x2), "s1": s1, "s2": s2, "y": np.float32(y)}).items():
        np.save(name, x)
    Path("case.toml").write_text(CASE)
    s1, s2 = (np.stack([s, s]) if s.ndim else s for s in (s1, s2))
    return y, x1.astype(E4M3), np.stack([x2, x2]).astype(E4M3), s1, s2


def test_scales_and_elements_as_they_are_held(cli, held):
    y, x1, x2, s1, s2 = held
    assert cli("verify .").startswith("pass")
    operands = {"x1_scale": s1, "x2_scale": s2, "transpose_x2": True}
    assert aj.verify(y, x1, x2, target="950", **operands).verdict == "pass"
    np.testing.assert_array_equal(aj.simulate(x1, x2, **operands).reshape(y.shape), y)
    with pytest.raises(aj.AscendError, match="x1_scale"):
        aj.simulate(x1, x2, target="950", **operands)


@pytest.mark.parametrize("held", ["0-d"], indirect=True)
def test_actual_is_the_ranks_shard_or_the_whole(cli, held):
    y = held[0]
    np.save("bits.npy", y[2:].view(np.int16))
    np.float32(y[2:]).tofile("wide.bin")  # As many bytes as the whole output has.
    np.savetxt("shard.csv", np.float32(y[2:]), delimiter=",")
    y.tofile("whole.bin")
    for file in ("bits.npy", "wide.bin", "shard.csv", "whole.bin"):
        assert "of rank 1" in cli(f"verify . --rank 1 --actual {file} --order ASCENDING")
    cli("verify . --rank 0 --actual bits.npy", exit_code=1)
    assert "output, give --rank" in cli("verify . --actual bits.npy", exit_code=2)
    np.save("y.npy", np.float32(y) + np.float32(0.001))
    assert "nothing is rounded" in cli("verify .", exit_code=2)


def test_compare_narrows_the_actual_and_never_the_golden(cli):
    golden = np.float32([0.1, 0.7, 300.5])
    np.save("wide.npy", np.float32(golden.astype(BF16)))
    np.save("bits.npy", golden.astype(BF16).view(np.int16))
    np.save("golden.npy", golden)
    np.savetxt("golden.txt", golden)
    assert "bfloat16 against float32" in cli("compare wide.npy golden.npy --dtype bf16")
    assert "bfloat16 against float64" in cli("compare bits.npy golden.txt --dtype bf16")
    cli("compare wide.npy bits.npy --dtype bf16 --standard EXACT")


def test_a_dump_of_the_whole_buffer(cli):
    np.arange(256, dtype=np.int16).tofile("x.bin")
    np.pad(np.arange(40, dtype=np.int16) & 6, (0, 216)).tofile("dump.bin")
    ands = "ands --dtype int16 --count 40 --input x.bin --scalar 6 --golden g.bin --force"
    assert "--dst-length" in cli(ands)
    assert "--dst-length 256" in cli("compare dump.bin g.bin --dtype int16", exit_code=2)
    cli(f"{ands} --dst-length 256")
    cli("compare dump.bin g.bin --dtype int16")


def test_a_long_lane_table_is_folded(cli):
    lines = cli("ands --dtype int16 --mask 1 --repeat-time 255").splitlines()
    assert [line.split()[0] for line in lines[8:11]] == ["7", "...", "254"]


def test_the_vendors_names_for_its_chips():
    names = {
        "A2": ["Ascend910B", "910B3", "ascend910b4-1", "910B2C", "Atlas A2"],
        "A3": ["Ascend910_93", "Ascend910_9391", "910C", 910_93],
        "950": ["Ascend950", "Ascend 950PR", "Ascend950DT_9591", "Ascend910_95", 950],
    }
    assert {chip: {get_target(x).name for x in names[chip]} for chip in names} == {
        chip: {chip} for chip in names
    }
    for other in ("Ascend910", "910A", "Ascend310P3", "9500", ""):
        with pytest.raises(aj.AscendError, match="use 'A2'"):
            get_target(other)


def test_any_letter_case_version_and_short_help(cli):
    assert cli("--version") == f"ascendjax {aj.__version__}\n"
    assert "--accumulate" in cli("verify -h")
    cli("gen case --target 910B3 --scheme BF16 --comm-mode AIV --ranks 2 --shape 4x256x8")
    assert 'target = "A2"\nranks = 2\ncomm_mode = "aiv"' in Path("case/case.toml").read_text()
