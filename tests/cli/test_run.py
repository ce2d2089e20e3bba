import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file


@pytest.fixture
def checkpoint(tmp_path, rng):
    w = rng.normal(size=(24, 127)).astype(ml_dtypes.bfloat16)
    tensors = {"[b]w": w, "norm": w[0].copy(), "nan": w * np.nan, "codes": w.astype(np.int8)}
    save_file(tensors, tmp_path / "model.safetensors")


@pytest.mark.thorough
def test_every_scheme_on_a_checkpoints_matrix(cli, checkpoint):
    line = "run --weights model.safetensors --tensor [b]w --shape 8 --ranks 2"
    result = json.loads(cli(f"{line} --json"))
    assert (result["m"], result["k"], result["n"]) == (8, 127, 24)
    rows = {row["scheme"]: row for row in result["schemes"]}
    for scheme, bits in {
        "float16": 11,
        "bfloat16": 8,
        "int8": 7,
        "mxfp8": 4,
        "fp8": 4,
        "mxfp4": 2,
    }.items():
        assert 2.0 ** -(bits + 2) < rows[scheme]["relative_error"] < 2.0 ** -(bits - 1)
    assert rows["float32"]["relative_error"] < 1e-6
    assert rows["mxfp4"]["weight_bytes"] == 64 * 24 // 2 + 2 * 24
    assert rows["mxfp8"]["bytes_sent"] == 4 * 24 * 2
    table = cli(line)
    assert "[b]w (127, 24)" in table
    assert f"{rows['hifloat8']['relative_error']:.2e}" in table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--weights model.safetensors", "give --tensor"),
        ("--weights model.safetensors --tensor w", "'[b]w'"),
        ("--weights model.safetensors --tensor norm", "float matrix"),
        ("--weights model.safetensors --tensor codes", "unquantized"),
        ("--weights model.safetensors --tensor nan", "NaN"),
        ("--weights missing.safetensors", "no such file"),
        ("--tensor w", "--weights"),
        ("--shape 6x64x64", "zero rows to 8"),
        ("--shape 64x64", "MxKxN"),
        ("--shape 4000000x64x4000000", "GB of memory"),
    ],
)
def test_bad_input(cli, checkpoint, options, message):
    assert message in cli(f"run {options}", exit_code=2)
