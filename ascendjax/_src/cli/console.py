"""What every command shares: exit codes, refusals, output and shapes typed as text."""

import contextlib
import enum
import functools
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import typer
from rich.console import Console

from ascendjax._src.errors import AscendError


class Exit(enum.IntEnum):
    """The exit codes."""

    PASS = 0
    FAIL = 1
    BAD_INPUT = 2
    SUSPECT = 3


def console(*, stderr: bool = False) -> Console:
    """A console that prints users' text as it is, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(result: dict[str, Any]) -> None:
    """Prints strict JSON, in which NaN and Inf are strings."""
    from ascendjax._src.metrics.comparison import jsonable

    typer.echo(json.dumps(jsonable(result), indent=2, allow_nan=False))


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a `report(done, total)` that draws a bar on a terminal, gone when the work ends."""
    from rich.progress import Progress

    errors = console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def refusing(command: Callable[..., None]) -> Callable[..., None]:
    """Makes a command report bad input in one message, with no traceback."""

    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default", UserWarning)
                warnings.showwarning = _show_warning
                command(*args, **kwargs)
        except BrokenPipeError:
            raise
        except (AscendError, OSError) as error:
            console(stderr=True).print(f"error: {error}")
            raise typer.Exit(Exit.BAD_INPUT) from None

    return guarded


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    console(stderr=True).print(f"warning: {message}")


def parse_shape(text: str, flag: str) -> tuple[int, ...]:
    """Reads a shape typed as 64x256, 64,256 or (64, 256)."""
    sizes = re.split(r"\s*[x,*]\s*|\s+", text.lower().strip(" ()[],"))
    if not all(size.isdecimal() for size in sizes):
        raise AscendError(f"{flag} is {text!r}; give a shape, such as 64x256.")
    return tuple(map(int, sizes))


def parse_sizes(text: str, flag: str, form: str) -> tuple[int, ...]:
    """Reads a shape of positive sizes that has the axes of `form`, such as MxKxN."""
    sizes = parse_shape(text, flag)
    if len(sizes) != len(form.split("x")) or 0 in sizes:
        raise AscendError(f"{flag} is {text!r}; give {form}, with no size of 0.")
    return sizes
