"""`ascendjax check FOLDER`."""

import json

import jax
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.files import stored
from tests.checkpoint_folders import BF16, KINDS, K, files_of, write_folder
from tests.selection import quick_cases


def rows_of(cli, options, exit_code=0):
    return json.loads(cli(f"check . --json {options}", exit_code))["layers"]


def test_kinds_of_layer_are_counted_from_the_headers_alone(cli, tmp_path, rng, monkeypatch):
    layers = {f"layers.{i}.{x}": KINDS["ms W8A8"](rng) for i in (0, 1) for x in ("o_proj", "up")}
    layers |= {f"experts.{i}.down_proj": KINDS["ms W8A8_DYNAMIC"](rng) for i in range(3)}
    layers["layers.2.up"] = KINDS["ms MXFP8"](rng)
    write_folder(tmp_path, *files_of(layers), shards=2)
    monkeypatch.setattr(stored, "_read_bytes", lambda *_: pytest.fail("data was read"))
    *table, empty, reason = cli("check . --target A2 --ranks 2", 1).splitlines()
    assert [" ".join(line.split()) for line in table] == [
        "layer count n k cut scheme x w verdict",
        "experts.*.down_proj 3 16 64 experts W8A8_DYNAMIC int8/token int8/channel accepted",
        "layers.*.o_proj 2 16 64 k W8A8 int8/tensor static int8/channel accepted",
        "layers.*.up 2 16 64 n W8A8 int8/tensor static int8/channel accepted",
        "layers.2.up 1 16 64 n W8A8_MXFP8 float8_e4m3fn/mx float8_e4m3fn/mx refused",
    ]
    assert not empty and reason.startswith("layers.2.up: ") and "A2" in reason


@pytest.mark.parametrize("kind", quick_cases(KINDS, "ms W4A16 groups"))
@pytest.mark.parametrize("target", ["A2", "950"])
def test_the_verdict_is_that_of_the_loaded_layer(cli, tmp_path, rng, kind, target):
    write_folder(tmp_path, *files_of({"down_proj": KINDS[kind](rng)}))
    layer = aj.files.load_checkpoint(tmp_path)["down_proj.weight"]
    try:
        jax.eval_shape(lambda x: layer(x, target, 2), np.zeros((16, K), BF16))
        expected = 0, "accepted"
    except aj.AscendError as error:
        expected = (3, "not modelled") if isinstance(error, aj.NotModelledError) else (1, "refused")
    [row] = rows_of(cli, f"--target {target} --ranks 2", expected[0])
    assert row["verdict"] == expected[1]


def test_ranks_need_whole_blocks(cli, tmp_path, rng):
    write_folder(tmp_path, *files_of({x: KINDS["ct FP8 block"](rng) for x in ("o_proj", "up")}))
    along_k, along_n = (row["reason"] for row in rows_of(cli, "--target 950 --ranks 4", 1))
    assert "k is 64, which 4 ranks cannot share in whole blocks of 32" in along_k
    assert "n is 16, which 4 ranks cannot share in whole blocks of 12" in along_n


@pytest.mark.thorough
def test_bad_input_is_not_a_refusal(cli, tmp_path, rng):
    tensors, documents = files_of({"p": KINDS["ms W8A8_DYNAMIC"](rng)})
    del documents["config.json"]
    write_folder(tmp_path, tensors, documents)
    write_folder(tmp_path / "floats", {"p.weight": np.ones((2, 2), BF16)}, {})
    assert "Pass --output-dtype" in cli("check . --target A2", 2)
    assert rows_of(cli, "--target A2 --output-dtype half")[0]["verdict"] == "accepted"
    assert "no quantized layer" in cli("check floats --target A2", 2)
    assert "no such folder" in cli("check absent --target A2", 2)
    assert "takes only" in cli("check . --target A2 --x1 int8:4x4", 2)
    assert "--x1 and --x2" in cli("check --target A2", 2)
    assert "A9" in cli("check . --target A9 --output-dtype half", 2)
