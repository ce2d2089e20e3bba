"""Runs the manual, the docstrings' examples and the notebooks, and checks what they print."""

import contextlib
import doctest
import io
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
from tests.selection import quick_cases
from tests.test_surface import public_objects

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# A block of code, and the block of text right below it that shows what it prints.
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)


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


def assert_printed(shown, printed, source):
    """`...` in what the page shows stands for any text."""
    shown, printed = ("\n".join(map(str.rstrip, x.splitlines())) for x in (shown, printed))
    fits = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
    assert fits, f"{source}\nshows\n{shown}\nbut prints\n{printed}"


def run_python(code, shown, namespace):
    if "flax" in code:
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    if re.search(r"^import torch$", code, re.M):
        pytest.importorskip("torch")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, namespace)
    assert_printed(shown, printed.getvalue(), code)


def run_commands(block):
    """Runs each line that starts with `$`. The lines below it, if any, are its output."""
    before, *commands = re.split(r"^\$ ascendjax ", block.replace("\\\n", " "), flags=re.M)
    assert commands and not before
    for command in commands:
        line, _, shown = command.partition("\n")
        line, _, exit_code = line.partition("  # exit ")
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == int(exit_code or 0), result.output
        if shown:
            assert_printed(shown, result.output, line)


def run_page(text):
    namespace = {"__name__": "__main__"}
    for language, block, shown in BLOCK.findall(text):
        if language == "python":
            run_python(block, shown, namespace)
        else:
            run_commands(block)


def marks_of(page):
    if "import transformers" in page.read_text(encoding="utf-8"):  # It downloads a model.
        return [pytest.mark.slow]
    return [] if page.parent == ROOT else [pytest.mark.thorough]


@pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=marks_of(p)) for p in PAGES])
def test_page(page, as_a_user):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    run_page(text)


@pytest.mark.parametrize(
    "text",
    [
        '```python\nprint("fail")\n```\n\n```text\npass\n```\n',
        '```python\nprint("not shown")\n```\n',
        "```console\n$ ascendjax --version\nascendjax 0.0.0\n```\n",
    ],
)
def test_a_page_that_shows_the_wrong_output_fails(text):
    with pytest.raises(AssertionError, match="but prints"):
        run_page(text)


def test_the_api_reference_lists_every_public_name():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    listed = re.findall(r"^::: ascendjax\.(\S+)", pages, re.M)
    objects = public_objects()
    assert {objects[name] for name in listed} == set(objects.values())


@pytest.mark.parametrize(
    "name", quick_cases(public_objects(), "matmul_reduce_scatter", "ands", "quantize", "verify")
)
def test_docstring_example(name, as_a_user):
    if name in ("to_torch", "TorchNpu"):
        pytest.importorskip("torch")
    names = {"aj": aj, "jax": jax, "jnp": jnp, "np": np}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(public_objects()[name], name, globs=names):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def printed_words(notebook):
    """What each cell prints, less the figures: those of a training run vary by processor."""

    def words(cell):
        streams = [x["text"] for x in cell.get("outputs", []) if x.get("name") == "stdout"]
        return re.findall(r"\b[A-Za-z_]{2,}\b", "".join(streams))

    return [words(cell) for cell in notebook.cells]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name
)
def test_notebook(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("JAX_ENABLE_X64", raising=False)
    notebook = nbformat.read(path, as_version=4)
    stored = printed_words(notebook)
    assert any(stored)
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    assert printed_words(notebook) == stored
