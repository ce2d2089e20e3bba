import pytest
from typer.testing import CliRunner

from ascendjax._src.cli.app import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, checks its exit code, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, exit_code=0):
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run
