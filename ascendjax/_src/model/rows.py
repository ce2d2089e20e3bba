"""A tuple of results that prints as a table."""

from collections.abc import Sequence
from typing import ClassVar, Protocol, TypeVar


class Row(Protocol):
    """A result that knows its table's headings and its own line."""

    HEADINGS: ClassVar[tuple[str, ...]]

    def cells(self) -> tuple[str, ...]: ...


AnyRow = TypeVar("AnyRow", bound=Row)


class Rows(tuple[AnyRow, ...]):
    """Index it and loop over it as any tuple, or print it."""

    def __repr__(self) -> str:
        if not self:
            return "no products"
        lines: list[Sequence[str]] = [self[0].HEADINGS]
        lines += [list(map(_printable, row.cells())) for row in self]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _printable(cell: str) -> str:
    """Paths are users' text, and must not steer a terminal."""
    return cell if cell.isprintable() else repr(cell)
