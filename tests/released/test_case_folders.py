"""Case folders exactly as a release wrote them. They are never regenerated.

With 0.1.0:
    gen case_0.1.0_int8 --target A2 --scheme int8 --ranks 2 --shape 4x256x4 --bias --int64-scale
    gen case_0.1.0_mxfp4 --scheme mxfp4 --ranks 4 --shape 4x256x2 --transpose-x2
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ascendjax._src.cli.app import app


def verify(folder):
    result = CliRunner().invoke(app, ["verify", str(folder), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)["verdict"]


@pytest.mark.parametrize("name", ["case_0.1.0_int8", "case_0.1.0_mxfp4"])
def test_its_golden_verifies_and_a_wrong_sign_does_not(tmp_path, name):
    folder = shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    for golden in folder.glob("rank*/output/golden.bin"):
        shutil.copy(golden, golden.with_name("output.bin"))
    assert verify(folder) == (0, "pass")

    output = folder / "rank0/output/output.bin"
    data = bytearray(output.read_bytes())
    data[1] ^= 0x80
    output.write_bytes(data)
    assert verify(folder) == (1, "fail")
