"""The `ascendjax` command."""

import typer

from ascendjax._src.cli.ands import ands
from ascendjax._src.cli.check import check
from ascendjax._src.cli.compare import compare
from ascendjax._src.cli.gen import gen
from ascendjax._src.cli.run import run
from ascendjax._src.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _ascendjax() -> None:
    """A reference for Huawei Ascend's low-precision arithmetic.

    Exit codes: 0 pass, 1 fail, 2 bad input, 3 suspect.
    """


for _command in (run, check, gen, verify, compare, ands):
    app.command()(_command)


def main() -> None:
    """Runs the command line."""
    app(prog_name="ascendjax")
