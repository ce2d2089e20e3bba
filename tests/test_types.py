"""What a type checker tells a user of the installed package, away from this project's settings."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("tool", [["-m", "mypy", "--strict"], []], ids=["mypy", "python"])
def test_mypy_finds_the_mistakes_and_the_rest_runs(tool, tmp_path):
    program = shutil.copy(Path(__file__).with_name("typed_program.py"), tmp_path)
    command = [sys.executable, *tool, program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
