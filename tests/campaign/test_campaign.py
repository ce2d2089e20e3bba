import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_the_device_its_jobs_and_its_faults_import_nothing_of_the_library():
    result = python("-c", "import sys, tests.campaign.faults; print('ascendjax' in sys.modules)")
    assert result.stdout == "False\n", result.stderr


@pytest.mark.slow
def test_the_command_prints_its_tables_and_keeps_a_log(tmp_path):
    options = ["--correct=2", "--unusual=0", "--faulty=1", "--longest-k=256"]
    result = python("-m", "tests.campaign", *options, f"--log={tmp_path / 'log'}")
    assert result.returncode == 0, result.stderr
    assert "| **all** | 2 | 0 (0.0%) | 0 (0.0%) |" in result.stdout
    assert len((tmp_path / "log").read_text().splitlines()) == 3
