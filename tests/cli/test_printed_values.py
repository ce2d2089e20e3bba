"""`verify` on tensors that were printed with too few digits."""

import json
from pathlib import Path

import numpy as np
import pytest

CASE = """version = 1
operator = "matmul"
target = "none"
x1 = {file = "x1.npy"}
x2 = {file = "x2.npy"}
x2_scale = {file = "scale.SCALE", dtype = "float32"}
output = {file = "y.OUTPUT", dtype = "float32"}
"""


def save(name, x):
    np.save(name, x)
    np.savetxt(f"{name}.csv", x, fmt="%.2g", delimiter=",")
    listed = ", ".join(f"{value:.6f}" for value in x.ravel())
    Path(f"{name}.log").write_text(f"DumpTensor: desc=1, data_type=float\n[{listed}]")


@pytest.fixture
def verify(cli, rng):
    def run(exit_code, scales, scale_file="npy", output_file="npy", factor=1):
        x1, x2 = rng.integers(1, 9, (4, 8), np.int8), rng.integers(1, 9, (8, 3), np.int8)
        scale = np.float32(scales) * np.ones(3, np.float32)
        save("x1", x1)
        save("x2", x2)
        save("scale", scale)
        save("y", np.float32(x1.astype(int) @ x2) * scale * np.float32(factor))
        Path("case.toml").write_text(
            CASE.replace("SCALE", scale_file).replace("OUTPUT", output_file)
        )
        return cli("verify . --json", exit_code)

    return run


@pytest.mark.parametrize(("kind", "scale"), [("log", 1.234567e-4), ("csv", 0.1234567)])
def test_scales_that_lost_digits_give_no_false_fail(verify, kind, scale):
    verify(0, scale)
    assert "cannot be judged. [x2_scale]" in verify(2, scale, scale_file=kind)
    verify(0, 0.25, scale_file=kind)


def test_scales_that_lost_nothing_can_fail_an_output(verify):
    verify(1, 32, scale_file="log", factor=2)


def test_scales_that_print_as_zero_give_no_false_pass(verify):
    assert "read as 0" in verify(2, 1e-7, scale_file="log", factor=0)


def test_six_decimals_of_an_output_are_allowed_for(verify):
    verify(0, 1.234567e-4, output_file="log")
    verify(1, 1.234567e-4, output_file="log", factor=1.001)
    report = json.loads(verify(3, 1e-10, output_file="log"))
    assert (report["verdict"], report["undecided"]) == ("suspect", 12)


def test_an_output_with_few_digits_fails_only_beyond_them(verify):
    assert "cannot be judged. [output]" in verify(2, 1.234567e-2, output_file="csv")
    verify(1, 1.234567e-2, output_file="csv", factor=2)
