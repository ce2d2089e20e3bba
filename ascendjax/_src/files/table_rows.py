"""Finds the rows of numbers in a text. What could be read in two ways needs the shape."""

import re
from typing import NamedTuple

from ascendjax._src.errors import AscendError

CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b\x0e-\x1a\x1c-\x1f]")
# A spreadsheet's #N/A, #DIV/0! or ######## and an old printf's 1.#INF are cells, not comments.
_COMMENT = re.compile(r"(^|\s)#(?!N/?[ADV]\b|[^\sa-z]+[!?]|#{2,}+ *($|[-+.,;\t#0-9])).*")
# Starts with a letter, and is no name for a missing or special value.
_WORD = re.compile(
    r"(?!(nan|inf|infinity|n/?a|null|none|true|false)\b)[^\W\d]|\ufffd", re.IGNORECASE
)
_ONE_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


class Table(NamedTuple):
    """Rows of cells with decimal points.

    Attributes:
        rows: by line number.
        delimiter: None for spaces.
    """

    rows: dict[int, str]
    delimiter: str | None


def find_table(text: str, count: int | None, *, is_integer: bool, is_csv: bool) -> Table:
    """The numbers of a text, without comments, title and header. The cells are not yet checked.

    `count` is the number of elements in the caller's shape, which is later held against the table.
    """
    lines = enumerate((_COMMENT.sub("", line).lstrip(" ") for line in text.split("\n")), 1)
    rows = {number: line for number, line in lines if line.strip()}
    filled = [number for number, row in rows.items() if row.strip(',;\t "')]
    if not filled:
        raise AscendError("it is text with no numbers; check the program that writes it.")
    numeric = (rows[n] for n in filled if re.match(r'[\s"]*[-+.0-9]', rows[n]))
    sample = next(numeric, rows[filled[-1]])
    delimiter = _delimiter(sample)
    width = len(_cells(sample, delimiter))
    if width > 1:  # A line of # is too short to be a row.
        filled = [number for number in filled if rows[number].strip("# ")]
    first = next((n for n in filled if not _is_heading(rows[n], delimiter, width)), filled[0])
    above = [number for number in filled if number < first]
    heading = rows[above[-1]] if above else ""
    header = _cells(heading, delimiter) if above else []
    if count is None:
        # Spreadsheets put an empty row below a title, but not below a header.
        start = first if above and len(header) != width else max(above, default=0)
        _check_no_empty_cells({n: row for n, row in rows.items() if n >= start})

    rows = {number: rows[number].rstrip(" \t,;") for number in filled if number >= first}
    table = Table(rows, delimiter)
    has_two_names = len(header) == 2 and ", " not in heading
    if delimiter == "," and width == 2 and not has_two_names:
        table = _one_or_two_columns(table, count, is_integer)
    elif delimiter in (";", "\t"):
        table = _with_decimal_points(table)
    table = _without_column_numbers(table, count, is_csv)
    if count is None and width > 1:
        _check_no_row_numbers(table, has_header=bool(above))
    return table


def _delimiter(row: str) -> str | None:
    if ";" in row:
        return ";"
    if "\t" in row.strip() and not re.search(r",\s", row):
        return "\t"
    return "," if "," in row else None


def _cells(row: str, delimiter: str | None) -> list[str]:
    return [cell.strip(' "') for cell in row.rstrip(" \t,;").split(delimiter)]


def _is_heading(row: str, delimiter: str | None, width: int) -> bool:
    """Whether a line is a title or a header, and not a row with some bad cells."""
    cells = _cells(row, delimiter)
    if CONTROL_CHARACTER.search(row) or not _WORD.match(cells[0]):
        return False
    words = sum(bool(_WORD.match(cell)) for cell in cells)
    if len(cells) != width:
        return 2 * words > len(cells)
    # A lone cell such as "about 1.5" or "y=3" holds a value, and "rank 0" does not.
    return words == width and (width > 1 or not re.search(r"[=:]\s*[-+.\d]|\d[.,]\d", row))


def _check_no_empty_cells(rows: dict[int, str]) -> None:
    """A last separator may be printf's, and an empty row a gap. But pandas writes NaN so too."""
    for number, row in rows.items():
        if not row.strip(',;\t "') or (row[-1] in ",;\t" and not _WORD.match(row)):
            raise AscendError(
                f"line {number} is {row[-60:]!r}, whose last cell is empty. If values are "
                "missing, write them, or nan. If not, delete the empty cells or give the shape."
            )


def _one_or_two_columns(table: Table, count: int | None, is_integer: bool) -> Table:
    rows = table.rows.values()
    if count == 2 * len(rows) or not all(map(_ONE_COMMA.fullmatch, rows)):
        return table
    if next(iter(rows)) == "0,1" and count == 2 * len(rows) - 2:  # With pandas' header.
        if count != len(rows):
            return table
    elif count == len(rows):
        return _with_decimal_points(table._replace(delimiter=";"))
    if is_integer and not all(_THOUSANDS.fullmatch(row) or row.endswith(",00") for row in rows):
        return table
    number, row = next(iter(table.rows.items()))
    raise AscendError(
        f"line {number} is {row[:60]!r}, which could be one number with a comma or two numbers. "
        f"Give the shape, ({len(rows)},) or ({len(rows)}, 2), or write decimal points."
    )


def _with_decimal_points(table: Table) -> Table:
    with_commas = {number: row for number, row in table.rows.items() if "," in row}
    if not with_commas:
        return table
    cells = (cell for row in with_commas.values() for cell in _cells(row, table.delimiter))
    may_be_thousands = all(_THOUSANDS.fullmatch(cell) for cell in cells if "," in cell)
    if may_be_thousands or any("." in row for row in table.rows.values()):
        number, row = next(iter(with_commas.items()))
        raise AscendError(
            f"line {number} is {row[:60]!r}, where a comma could mark decimals or thousands. "
            "Write the numbers with decimal points and no thousands separators."
        )
    return table._replace(rows={n: row.replace(",", ".") for n, row in table.rows.items()})


def _check_no_row_numbers(table: Table, *, has_header: bool) -> None:
    rows = table.rows.values()
    # With no header, only pandas' index stands out: integers from 0, beside floats.
    starts = (0, 1) if has_header else (0,) if all("." in row for row in rows) else ()
    column = [row.split(table.delimiter, 1)[0].strip(' "') for row in rows]
    if len(column) > 1 and any(column == _counting(start, len(column)) for start in starts):
        raise AscendError(
            "its first column counts the rows, so it could be an index or data. Delete an index, "
            "as pandas does with index=False. If it is data, give the shape, or write its "
            "first number with a decimal point."
        )


def _without_column_numbers(table: Table, count: int | None, is_csv: bool) -> Table:
    """pandas names the columns 0, 1, 2 and so on, which could also be a row of data."""
    rest = dict(table.rows)
    number = next(iter(rest))
    row = rest.pop(number)
    cells = _cells(row, table.delimiter)
    if not rest or cells != _counting(0, len(cells)) or count == len(cells) * len(table.rows):
        return table
    # np.savetxt puts spaces between integers, and pandas does not.
    if not (is_csv or table.delimiter or all("." in other for other in rest.values())):
        return table
    if count == len(cells) * len(rest):
        return table._replace(rows=rest)
    raise AscendError(
        f"line {number} is {row[:60]!r}, which could be pandas' header or data. Give the shape, "
        "or delete a header, or write the first 0 of data as 0.0."
    )


def _counting(start: int, length: int) -> list[str]:
    return [str(number) for number in range(start, start + length)]
