"""Runs every code block of the manual, every docstring's example and every notebook."""

import doctest
import re
import shlex
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import ascendjax as aj
from ascendjax._src.cli.app import app
from tests.test_surface import public_objects

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def as_a_user(tmp_path, monkeypatch):
    """An empty folder, and JAX's usual promotion rules."""
    monkeypatch.chdir(tmp_path)
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.enable_x64(False),
    ):
        yield


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, as_a_user):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for language, block in re.findall(r"^```(python|console)\n(.*?)^```", text, re.S | re.M):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
            continue
        commands = re.findall(
            r"^\$ ascendjax (.*?)(?: +# exit (\d))?$", block.replace("\\\n", " "), re.M
        )
        assert commands
        for line, exit_code in commands:
            result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
            assert result.exit_code == int(exit_code or 0), result.output


@pytest.mark.parametrize("name", public_objects())
def test_docstring_example(name, as_a_user):
    if name == "to_torch":
        pytest.importorskip("torch")
    names = {"aj": aj, "jax": jax, "jnp": jnp, "np": np}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(public_objects()[name], name, globs=names):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name
)
def test_notebook(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("JAX_ENABLE_X64", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
