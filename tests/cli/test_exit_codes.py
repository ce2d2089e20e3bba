"""Exit code 1 is a verdict on a kernel, so no input and no accident may end in it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ascendjax._src.cli.app import main

GEN = "--scheme float16 --target none --shape 4x8x2 --ranks 2"
ANDS = "ands --dtype int16"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit and /dev/full")


def shell(line, **options):
    """Runs a line in which `ascendjax` is the real command."""
    define = f'ascendjax() {{ exec "{sys.executable}" -m ascendjax "$@"; }}'
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        ["bash", "-c", f"{define}; {line}"],
        env=os.environ | {"PYTHONPATH": paths},
        text=True,
        timeout=120,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )


@pytest.fixture
def ones(cli):
    np.save("ones.npy", np.ones((2, 2), np.float32))


@pytest.mark.parametrize("digits", [400, 5000])
@pytest.mark.parametrize(
    "line",
    [
        "gen case --ranks N",
        "gen case --target none --shape 4x4xN",
        "run --shape 4xNx4",
        "check --target A2 --ranks N --x1 f16:8x256 --x2 f16:256x8",
        "check --target A2 --ranks 2 --x1 f16:Nx256 --x2 f16:256x8",
        "compare ones.npy ones.npy --shape 0xN",
        "compare ones.npy ones.npy --plot map.png --ranks N",
        "compare ones.npy ones.npy --plot map.png --block Nx1",
        f"{ANDS} --mask 0xN --repeat-time 1",
        f"{ANDS} --count N",
    ],
)
def test_a_huge_number_is_bad_input(cli, ones, line, digits):
    cli(line.replace("N", "9" * digits), exit_code=2)


def test_an_empty_output_is_bad_input(cli):
    Path("empty.bin").touch()
    Path("case.toml").write_text(
        """version = 1
        target = "950"
        ranks = 2
        x1 = {file = "x1.npy"}
        x2 = {file = "empty.bin", dtype = "half", shape = [256, 0]}
        output = {file = "empty.bin", dtype = "half"}"""
    )
    np.save("x1.npy", np.ones((2, 256), np.float16))
    assert "nothing to verify" in cli("verify .", exit_code=2)


def test_running_out_of_memory_is_bad_input(cli, monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", lambda seed: np.empty(2**58, np.uint8))
    assert "not enough memory" in cli(f"gen case {GEN}", exit_code=2)


def test_a_crash_has_a_code_of_its_own(cli, monkeypatch, capsys):
    monkeypatch.setattr(np.random, "default_rng", lambda seed: 1 / 0)
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it.
    monkeypatch.setattr(sys, "argv", f"ascendjax gen case {GEN}".split())
    with pytest.raises(SystemExit, match=r"^4$"):
        main()
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_control_characters_in_names_stay_text(cli):
    name, shown = "a\x1b[2J\npass\u202e", r"a\x1b[2J\npass\u202e"
    for printed in (cli(["verify", name], exit_code=2), cli(["gen", name, *GEN.split()])):
        assert shown in printed
        assert not {"\x1b", "\u202e"} & set(printed) and "\npass" not in printed


@linux_only
def test_a_name_that_stdout_cannot_encode(cli):
    result = shell(f"PYTHONIOENCODING=latin-1 ascendjax gen 用例$'\\xff' {GEN}")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(r"Wrote \u7528\u4f8b\udcff:")


@pytest.mark.thorough
@linux_only
@pytest.mark.parametrize("line", ["--help", "compare ones.npy ones.npy"])
def test_a_closed_pipe_ends_the_command_quietly(ones, line):
    reader, writer = os.pipe()
    os.close(reader)
    result = shell(f"ascendjax {line}", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")


@pytest.mark.thorough
@linux_only
def test_a_full_disk_under_both_streams_is_no_verdict(ones):
    assert shell("ascendjax compare ones.npy ones.npy &> /dev/full").returncode not in (0, 1, 3)


@pytest.mark.thorough
@linux_only
def test_work_past_ulimit_is_refused_at_once(cli):
    result = shell("ulimit -v 4000000; ascendjax gen case --target none --shape 20000x64x20000")
    assert (result.returncode, "ulimit leaves" in result.stderr) == (2, True), result.stderr


@linux_only
@pytest.mark.parametrize("line", ["compare ones.npy ones.npy", f"gen case {GEN}"])
def test_a_ulimit_too_low_to_start_under_is_refused(ones, line):
    result = shell(f"ulimit -v 100000; ascendjax {line}")
    assert (result.returncode, "to start" in result.stderr) == (2, True), result.stderr
