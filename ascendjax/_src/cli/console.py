"""Code that all commands share: exit codes, error reporting, printing and parsing of shapes."""

import contextlib
import enum
import functools
import json
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import ParamSpec

import typer
from rich.console import Console

from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import brief, check_shape

_P = ParamSpec("_P")
# Unicode's controls, invisible format marks, line separators and undecodable bytes.
_UNPRINTABLE = ("Cc", "Cf", "Zl", "Zp", "Cs")


class Exit(enum.IntEnum):
    """The exit codes. FAIL is only for a verdict, so errors must not exit with Python's default."""

    PASS = 0
    FAIL = 1
    BAD_INPUT = 2
    SUSPECT = 3
    CRASH = 4


def refusing(command: Callable[_P, None]) -> Callable[_P, None]:
    """Makes a command report bad input in one message, with no traceback."""

    @functools.wraps(command)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default", UserWarning)
                warnings.showwarning = _show_warning
                command(*args, **kwargs)
            return
        except MemoryError:
            message = "There is not enough memory for this. Use a smaller shape or fewer ranks."
        except (AscendError, OSError) as error:
            message = str(error)
        with contextlib.suppress(OSError):  # stderr may also be full or closed.
            print_lines(f"error: {message}", stderr=True)
        raise typer.Exit(Exit.BAD_INPUT)

    return guarded


def console(*, stderr: bool = False) -> Console:
    """Returns a console that prints text unchanged, and never interprets it as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escapes control characters, so that a file or tensor name cannot hide or fake a line."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNPRINTABLE else character
        for character in text
    )


def print_lines(*lines: str, stderr: bool = False) -> None:
    """Prints each text as one line."""
    print(*map(printable, lines), sep="\n", file=sys.stderr if stderr else sys.stdout, flush=True)


def print_json(result: Mapping[str, object]) -> None:
    """Prints strict JSON, in which NaN and Inf are strings."""
    from ascendjax._src.metrics.compare import jsonable

    print(json.dumps(jsonable(result), indent=2, allow_nan=False), flush=True)


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a `report(done, total)` function that draws a temporary progress bar on a terminal."""
    from rich.progress import Progress

    errors = console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print_lines(f"warning: {message}", stderr=True)


def parse_shape(text: str, flag: str) -> tuple[int, ...]:
    """Reads a shape typed as 64x256, 64,256 or (64, 256)."""
    sizes = re.split(r"\s*[x,*]\s*|\s+", text.lower().strip(" ()[],"))
    if not all(size.isdecimal() for size in sizes):
        raise AscendError(f"{flag} is {text!r}; give a shape, such as 64x256.")
    if max(map(len, sizes)) > 100:  # int() itself refuses thousands of digits.
        raise AscendError(f"{flag} is {brief(text)}; a size has too many digits.")
    shape = tuple(map(int, sizes))
    check_shape(flag, shape)
    return shape


def parse_sizes(text: str, flag: str, form: str) -> tuple[int, ...]:
    """Reads a shape of positive sizes that has the axes of `form`, such as MxKxN."""
    sizes = parse_shape(text, flag)
    if len(sizes) != len(form.split("x")) or 0 in sizes:
        raise AscendError(f"{flag} is {text!r}; give {form}, with no size of 0.")
    return sizes
