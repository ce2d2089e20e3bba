"""`gen` and `verify`, with a device played by the tests' own oracle reading the raw files."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.oracles.matmul import Case, rank_sum
from tests.oracles.numbers import DTYPES, assert_same

SMALL = "--shape 32x288x20"
SCALINGS = {"int8": "channel", "fp8": "tensor", "hifloat8": "tensor", "fp8_block": (128, 128)}
SCALINGS |= {"mxfp8": "mx", "mxfp4": "mx"}


def read(table, ranks):
    stack = []
    for rank in range(ranks):
        data = np.fromfile(Path("case", table["file"].format(rank=rank)), np.uint8)
        if table.get("layout") == "packed_fp4":
            data = np.stack([data & 15, data >> 4], axis=1)
        stack.append(data.ravel().view(DTYPES[table["dtype"]]).reshape(table["shape"]))
    return np.stack(stack)


def device(scheme):
    """The partials that a device would compute from the folder, and the folder's golden."""
    toml = tomllib.loads(Path("case/case.toml").read_text())
    names = {"x1", "x2", "bias", "x1_scale", "x2_scale"} & toml.keys()
    scaling = SCALINGS.get(scheme)
    case = Case(
        toml["x1"]["dtype"],
        toml["x2"]["dtype"],
        scaling if "x1_scale" in toml else None,
        "word" if toml.get("x2_scale", {}).get("dtype") == "int64" else scaling,
        out=toml["output"]["dtype"],
        transpose=toml["transpose_x2"],
        target=None if toml["target"] == "none" else toml["target"],
    )
    partials = case.partials({name: read(toml[name], toml["ranks"]) for name in names})
    return partials, read(toml["golden"], toml["ranks"])


def dump(shards):
    for rank, shard in enumerate(shards):
        shard.tofile(f"case/rank{rank}/output/output.bin")


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("bfloat16", "--target A2 --bias --ranks 8"),
        ("int8", "--target A3 --int64-scale --bias --transpose-x2"),
        ("hifloat8", "--bias --output-dtype float16"),
        ("fp8_block", "--target none --transpose-x2"),
        ("mxfp4", "--bias --comm-mode ccu"),
    ],
)
def test_exact_inputs_give_the_golden_in_every_order(cli, scheme, options):
    cli(f"gen case --exact --scheme {scheme} {SMALL} {options}")
    partials, golden = device(scheme)
    assert len(np.unique(golden)) > 20
    for order in ("ascending", "own_first", "ring"):
        np.testing.assert_array_equal(rank_sum(partials, order, "stepwise"), golden)
    dump(golden)
    assert cli("verify case").startswith("pass")
    golden.view(np.uint16).ravel()[np.abs(golden).argmax()] ^= 1
    dump(golden)
    assert "1 fail" in cli("verify case", exit_code=1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("scheme", "options"),
    [("bfloat16", ""), ("int8", "--target none"), ("fp8", "--output-dtype float16"), ("mxfp4", "")],
)
def test_a_probe_tells_the_order_and_the_width(cli, scheme, options):
    cli(f"gen case --probe --scheme {scheme} --shape 128x256x20 {options}")
    partials, _ = device(scheme)
    for order, accumulate in (("ring", "stepwise"), ("ring", "float32"), ("own_first", "float32")):
        dump(rank_sum(partials, order, accumulate))
        report = json.loads(cli(f"verify case --json --order {order} --accumulate {accumulate}"))
        assert [name for name in report["rank_sums"] if "rotated" not in name] == [
            f"{order}/{accumulate}"
        ]


def test_a_fault_is_named_and_drawn(cli):
    cli(f"gen case --scheme int8 --target A2 {SMALL}")
    partials, golden = device("int8")
    assert_same(rank_sum(partials, "own_first", "stepwise", from_zero=False), golden)
    partials[2] = 0
    dump(rank_sum(partials, "own_first", "stepwise"))
    (cause,) = json.loads(cli("verify case --json --plot errors.png", exit_code=1))["findings"]
    assert (cause["kind"], cause["rank"], cause["factor"]) == ("rank_factor", 2, 0)
    assert Path("errors.png").read_bytes().startswith(b"\x89PNG")
    assert "of rank 1" in cli("verify case/case.toml --rank 1 --plot shard.svg", exit_code=1)
    np.save("case/whole.npy", golden.reshape(32, 20))
    cli("verify case --actual whole.npy --rank 3")


@pytest.mark.thorough
def test_an_unusual_order_is_suspect(cli):
    cli("gen case --probe --scheme bfloat16 --ranks 8 --shape 64x256x20")
    dump(rank_sum(device("bfloat16")[0][[5, 2, 7, 0, 3, 6, 1, 4]], "ascending", "stepwise"))
    cli("verify case", exit_code=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--scheme int8", "'A2' or 'A3' takes this call"),
        ("--scheme fp9", "mxfp8"),
        ("--exact --probe", "choose one"),
        ("--probe --bias", "--bias"),
        ("--int64-scale", "int8 only"),
        ("--shape 6x256x8", "zero rows"),
        ("--scheme float16 --target A2 --comm-mode aicpu --bias", "zero bias"),
        ("--target none --shape 4000000x64x4000000", "GB of memory"),
    ],
)
def test_gen_refuses_and_writes_nothing(cli, options, message):
    assert message in cli(f"gen case {options}", exit_code=2)
    assert not Path("case").exists()


# Version 1 of the format. Every later release must read this text.
OWN_CASE = """version = 1
target = 950
ranks = 2
transpose_x2 = true

[x1]
file = "dumps.npz"
name = "x{rank}"

[x2]
file = 'sub\\w.bin'
dtype = "Half"
shape = [3, 256]

[output]
file = "y.bin"
dtype = "ACL_FLOAT16"
"""


@pytest.fixture
def own_dumps(cli):
    Path("sub").mkdir()
    np.savez("dumps.npz", x0=np.ones((2, 256), np.float16), x1=np.full((2, 256), 2, np.float16))
    np.ones((3, 256), np.float16).tofile("sub/w.bin")
    np.full((2, 3), 768, np.float16).tofile("y.bin")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_case_written_by_its_user(cli, own_dumps, encoding, newline):
    Path("case.toml").write_text(OWN_CASE, encoding, newline=newline)
    assert cli("verify .").startswith("pass: all 6 elements")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "Upgrade"),
        ("version = 1", "", "version = 1"),
        ("version = 1", 'version = "1"', "because it is in quotes"),
        ("target = 950", "", "target is missing"),
        ("transpose_x2", "Transpose", "use transpose_x2"),
        ("true", '"false"', "true or false"),
        ("ranks = 2", "ranks = 3", "'x2'"),
        ("[3, 256]", "3x256", "[64, 256]"),
        ("shape = [3, 256]", "", "one rank's matrix"),
        ("[3, 256]", "[4, 256]", "2048"),
        ('"y.bin"', '"out\\rank.bin"', "forward slashes"),
        ('"y.bin"', '"y.bin"\ncomm_mode = "ccu"', "move it above"),
        ('"y.bin"', '"y.bin"\nshape = [3, 2]', "[2, 3]"),
        ('"y.bin"', '"z.bin"', "[output]"),
        ('"y.bin"', '"y.bin"\nshape = ["2", "3"]', "with no quotes"),
        ('"y.bin"', '"y.bin"\nshape = [[2], 3]', "flat list"),
        ('"y.bin"', '"y.bin"\nlayout = "nz"', "layout in [output]"),
        ('"y.bin"', '"~nobody-here/y.bin"', "no such file"),
        ("ACL_FLOAT16", "hif8", "x1 and x2 only"),
        ("[3, 256]", f"[0, {2**62}]", "2^59"),
        ("ranks = 2", "ranks = 4097", "from 1 to 4096"),
        ("ranks = 2", "ranks = " + "9" * 400, "64-bit"),
        ("ranks = 2", "ranks = " + "9" * 5000, "thousands of digits"),
        ("version = 1", "version = 0x" + "f" * 5000, "thousands of digits"),
        ("[3, 256]", "[" * 3000, "hundreds deep"),
        ("ranks = 2", "ranks = 2\n#" + "-" * 70_000, "may have 65536"),
        ("ranks = 2", 'ranks = 2\ngroup_size = ["1", 1, 32]', "case.toml: group_size"),
        ("ranks = 2", "world_size = 2", "use ranks."),
        ("ranks = 2", 'ranks = 2\ncomm_mode = "cpu"', "case.toml: comm_mode is 'cpu'; use"),
        ("ranks = 2", "worldSize = 2", "use ranks."),
        ("ranks = 2", 'ranks = 2\noutput_dtype = "half"', "dtype in [output]"),
        ('"y.bin"', '"y.bin"\nworld_size = 2', "use ranks, above"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_case_toml_is_named(cli, own_dumps, old, new, message):
    Path("case.toml").write_text(OWN_CASE.replace(old, new))
    assert message in cli("verify .", exit_code=2)


def test_a_tensor_that_all_ranks_share_counts_once_for_each(cli, own_dumps, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 1024)  # A machine with 1 MiB.
    text = OWN_CASE.replace("x{rank}", "x0").replace("ranks = 2", "ranks = 512")
    np.savez("w.npz", w=np.ones((3, 256), np.float16))
    Path("case.toml").write_text(text.replace("'sub\\w.bin'", '"w.npz"\nname = "w"'))
    assert "GB of memory" in cli("verify .", exit_code=2)


def test_a_large_checkpoint_counts_only_for_the_tensors_that_are_read(cli, own_dumps, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 1024)
    np.savez("dumps.npz", **np.load("dumps.npz"), others=np.zeros(2**20, np.uint8))
    Path("case.toml").write_text(OWN_CASE)
    assert cli("verify .").startswith("pass")


@pytest.mark.parametrize(
    ("operator", "ranks", "rows"), [("all_gather_matmul", "--ranks 2", 8), ("quant_matmul", "", 4)]
)
def test_another_operator(cli, operator, ranks, rows):
    call = f"--operator {operator} --target A2 {ranks}"
    checked = cli(f"check {call} --x1 float16:4x256 --x2 float16:256x6 --json")
    assert json.loads(checked)["output"] == f"float16:{rows}x6"
    cli(f"gen case {call} --scheme float16 --shape 4x256x6 --exact")
    toml = tomllib.loads(Path("case/case.toml").read_text())
    x1, x2 = (read(toml[name], toml["ranks"]).astype(np.float32) for name in ("x1", "x2"))
    for rank, product in enumerate(x1.reshape(rows, 256) @ x2):
        product.astype(np.float16).tofile(f"case/rank{rank}/output/output.bin")
    assert_same(read(toml["golden"], toml["ranks"]), read(toml["output"], toml["ranks"]))
    cli("verify case")
    np.ones((rows, 6), np.float16).tofile("case/rank0/output/output.bin")
    cli("verify case", exit_code=1)
