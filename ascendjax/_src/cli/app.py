"""The `ascendjax` command."""

import contextlib
import io
import signal
import sys
import traceback
from typing import Annotated

import typer

from ascendjax import __version__
from ascendjax._src.cli.ands import ands
from ascendjax._src.cli.check import check
from ascendjax._src.cli.compare import compare
from ascendjax._src.cli.console import Exit, print_lines
from ascendjax._src.cli.gen import gen
from ascendjax._src.cli.run import run
from ascendjax._src.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print_lines(f"ascendjax {__version__}")
        raise typer.Exit


@app.callback()
def _ascendjax(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A reference for Huawei Ascend's low-precision arithmetic.

    Exit codes: 0 pass, 1 fail, 2 bad input, 3 suspect, 4 a crash of this program.
    """


for _command in (run, check, gen, verify, compare, ands):
    app.command()(_command)


def main() -> None:
    """Runs the command line."""
    if hasattr(signal, "SIGPIPE"):
        # End by SIGPIPE when a reader such as `head` closes the pipe. Python would exit with 1.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="ascendjax")
    except Exception:
        with contextlib.suppress(OSError, MemoryError):
            advice = "ascendjax crashed. This does not mean that the kernel is wrong."
            print_lines(*traceback.format_exc().split("\n"), advice, stderr=True)
        sys.exit(Exit.CRASH)
