"""`AscendError`, `AscendWarning`, and the argument checks that do not need arrays."""

import contextlib
import importlib
import operator
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from types import ModuleType
from typing import SupportsIndex


class AscendError(ValueError):
    """A refused call. The message names the argument, what is wrong with it, and the fix.

    Attributes:
        status: the aclnn status code of the same refusal, or None where there is none.
        argument: the wrong argument, where the message starts with its name; otherwise None.

    Examples:
        >>> try:
        ...     aj.decode(np.zeros(4, np.uint8))
        ... except aj.AscendError as error:
        ...     print(error.status)
        None
    """

    def __init__(
        self, message: str, status: int | None = None, *, argument: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.argument = argument


class NotModelledError(AscendError):
    """A call that the chip accepts, but that this library cannot compute. Its status is None.

    Examples:
        >>> x, w = np.ones((1, 8), np.float16), np.ones((8, 1), jnp.float8_e4m3fn)
        >>> try:
        ...     aj.matmul(x, w, x2_scale=np.float16([1]), target="950")
        ... except aj.NotModelledError as error:
        ...     print(error.status)
        None
    """


class AscendWarning(UserWarning):
    """A call that is legal, but whose result is probably not the one that was meant.

    Examples:
        >>> issubclass(aj.AscendWarning, UserWarning)
        True
    """


def warn(message: str) -> None:
    """Issues an AscendWarning that points at the user's line of code, however deep the call is."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("ascendjax", "jax", "contextlib"):
            break
        level += 1
    warnings.warn(message, AscendWarning, stacklevel=level)


def bad_argument(argument: str, complaint: str, status: int | None = None) -> AscendError:
    """Returns the error "<argument> <complaint>". `renaming` can change the argument's name."""
    return AscendError(f"{argument} {complaint}", status, argument=argument)


@contextlib.contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Renames the argument in errors from an inner function to the name that the user knows."""
    try:
        yield
    except AscendError as error:
        if error.argument is None or error.argument not in names:
            raise
        complaint = str(error).removeprefix(f"{error.argument} ")
        raise bad_argument(names[error.argument], complaint, error.status) from None


def one_of(choices: Iterable[object]) -> str:
    """Joins choices for a message: "a, b or c"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def check_choice(argument: str, value: object, choices: Collection[object]) -> None:
    """Refuses a value that is not among `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise AscendError(f"{argument} is {value!r}; use {one_of(map(repr, choices))}.")


def static_int(
    argument: str, value: object, low: int | None = None, high: int | None = None
) -> int:
    """Returns `value` as a Python int within [low, high], refusing bools, floats and tracers."""
    try:
        if isinstance(value, bool) or not isinstance(value, SupportsIndex):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise AscendError(
            f"{argument} is {value!r}; it must be a Python int, known while tracing. "
            "Under jit, close over it or list it in static_argnames."
        ) from None
    if (low is not None and number < low) or (high is not None and number > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise AscendError(f"{argument} is {number}; it must be {bounds}.")
    return number


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency. If it is missing, the error names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise AscendError(
            f"This needs {module.partition('.')[0]}, from the '{extra}' extra. "
            f'In a clone of ascendjax, run: pip install ".[{extra}]"'
        ) from error
