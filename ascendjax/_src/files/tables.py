"""Reads text files with rows of numbers, as np.savetxt and spreadsheets write them.

`_find_table` finds the rows and the delimiter. If the text can be read in two ways, the caller must
give the shape. `_table_tensor` then parses the rows with NumPy, and checks that the numbers have
enough digits for their dtype.
"""

import contextlib
import decimal
import math
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import AscendError
from ascendjax._src.files import stored
from ascendjax._src.files.interpret import ReadOptions
from ascendjax._src.files.stored import FileContents, ReadError, StoredTensor
from ascendjax._src.formats.table import is_float, ulp, values_of

_NO_DTYPE_CAVEAT = "The text has no dtype and none was given, so it is read as float64."
_FEW_DIGITS_CAVEAT = (
    "The text has too few digits to tell all {0} values apart; each is read as the nearest."
)

CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b\x0e-\x1a\x1c-\x1f]")
# A spreadsheet's #N/A, #DIV/0! or ######## and an old printf's 1.#INF are cells, not comments.
_COMMENT = re.compile(r"(^|\s)#(?!N/?[ADV]\b|[^\sa-z]+[!?]|#{2,}+ *($|[-+.,;\t#0-9])).*")
# Starts with a letter, and is not a name for a missing or special value.
_WORD = re.compile(
    r"(?!(nan|inf|infinity|n/?a|null|none|true|false)\b)[^\W\d]|\ufffd", re.IGNORECASE
)
_ONE_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


class _TextTable(NamedTuple):
    """The rows of a table, with points as decimal marks.

    Attributes:
        rows: the text of each row, by line number.
        delimiter: the separator of the cells, or None for spaces.
    """

    rows: dict[int, str]
    delimiter: str | None


def table_contents(text: str, options: ReadOptions, *, is_csv: bool) -> FileContents:
    """Lists the one tensor of a text file. Its type is the caller's, or float64 by default."""
    is_integer = options.type is not None and not is_float(options.type)
    count = None if options.shape is None else math.prod(options.shape)
    if options.layout is not None:  # The shape does not count the numbers in the file.
        count = None
    table = _find_table(text, count, is_integer=is_integer, is_csv=is_csv)
    return {None: lambda: _table_tensor(table, options.type)}


def _find_table(text: str, count: int | None, *, is_integer: bool, is_csv: bool) -> _TextTable:
    """Returns the rows of numbers in a text, without comments, title and header.

    The cells are not checked yet. `count` is the number of elements in the caller's shape, which is
    later checked against the table.
    """
    lines = enumerate((_COMMENT.sub("", line).lstrip(" ") for line in text.split("\n")), 1)
    rows = {number: line for number, line in lines if line.strip()}
    nonempty = [number for number, row in rows.items() if row.strip(',;\t "')]
    if not nonempty:
        raise AscendError("it is text with no numbers; check the program that writes it.")
    numeric = (rows[n] for n in nonempty if re.match(r'[\s"]*[-+.0-9]', rows[n]))
    sample = next(numeric, rows[nonempty[-1]])
    delimiter = _delimiter(sample)
    width = len(_cells(sample, delimiter))
    if width > 1:  # A line of # is too short to be a row.
        nonempty = [number for number in nonempty if rows[number].strip("# ")]
    first = next((n for n in nonempty if not _is_heading(rows[n], delimiter, width)), nonempty[0])
    above = [number for number in nonempty if number < first]
    heading = rows[above[-1]] if above else ""
    header = _cells(heading, delimiter) if above else []
    if count is None:
        # Spreadsheets put an empty row below a title, but not below a header.
        start = first if above and len(header) != width else max(above, default=0)
        _check_no_empty_cells({n: row for n, row in rows.items() if n >= start})

    rows = {number: rows[number].rstrip(" \t,;") for number in nonempty if number >= first}
    table = _TextTable(rows, delimiter)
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
    """Returns whether a line is a title or a header, and not a row with invalid cells."""
    cells = _cells(row, delimiter)
    if CONTROL_CHARACTER.search(row) or not _WORD.match(cells[0]):
        return False
    words = sum(bool(_WORD.match(cell)) for cell in cells)
    if len(cells) != width:
        return 2 * words > len(cells)
    # A single cell such as "about 1.5" or "y=3" holds a value, and "rank 0" does not.
    return words == width and (width > 1 or not re.search(r"[=:]\s*[-+.\d]|\d[.,]\d", row))


def _check_no_empty_cells(rows: dict[int, str]) -> None:
    """Rejects empty rows and trailing delimiters.

    They may be harmless: a blank row, or a delimiter that printf put after each value. But pandas
    also writes NaN as an empty cell.
    """
    for number, row in rows.items():
        if not row.strip(',;\t "') or (row[-1] in ",;\t" and not _WORD.match(row)):
            raise AscendError(
                f"line {number} is {row[-60:]!r}, whose last cell is empty. If values are "
                "missing, write them, or nan. If not, delete the empty cells or give the shape."
            )


def _one_or_two_columns(table: _TextTable, count: int | None, is_integer: bool) -> _TextTable:
    """Decides whether rows such as "1,5" are two numbers, or one with a decimal comma."""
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


def _with_decimal_points(table: _TextTable) -> _TextTable:
    """Replaces decimal commas with points. Rejects commas that could separate thousands."""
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


def _check_no_row_numbers(table: _TextTable, *, has_header: bool) -> None:
    """Rejects a first column that could be a row index."""
    rows = table.rows.values()
    # With no header, only pandas' index can be recognized: integers from 0, beside floats.
    if not has_header and not all("." in row for row in rows):
        return
    starts = (0, 1) if has_header else (0,)
    column = [row.split(table.delimiter, 1)[0].strip(' "') for row in rows]
    if len(column) > 1 and any(
        column == _consecutive_integers(start, len(column)) for start in starts
    ):
        raise AscendError(
            "its first column counts the rows, so it could be an index or data. Delete an index, "
            "as pandas does with index=False. If it is data, give the shape, or write its "
            "first number with a decimal point."
        )


def _without_column_numbers(table: _TextTable, count: int | None, is_csv: bool) -> _TextTable:
    """Removes pandas' default header 0, 1, 2 and so on, if the shape shows that it is not data."""
    rest = dict(table.rows)
    number = next(iter(rest))
    row = rest.pop(number)
    cells = _cells(row, table.delimiter)
    if (
        not rest
        or cells != _consecutive_integers(0, len(cells))
        or count == len(cells) * len(table.rows)
    ):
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


def _consecutive_integers(start: int, length: int) -> list[str]:
    return [str(number) for number in range(start, start + length)]


def _table_tensor(table: _TextTable, type_name: str | None) -> StoredTensor:
    numbers, uncertainty = _parse_rows(table, np.float64), 0.0
    if type_name is None:
        _check_not_rounded(table, numbers)
        elements, caveat = numbers, _NO_DTYPE_CAVEAT
    elif type_name in ("int64", "uint64") and (np.abs(numbers) >= 2**53).any():
        elements, caveat = _parse_rows(table, type_name), None  # float64 has rounded some.
    else:
        elements = stored.round_to_type(numbers, type_name)
        uncertainty = _check_digits(table, numbers, elements, type_name)
        caveat = _FEW_DIGITS_CAVEAT.format(type_name) if uncertainty else None
    return StoredTensor(
        nbytes=elements.nbytes,
        read_data=lambda: elements.reshape(-1).view(np.uint8),
        type=type_name or "float64",
        shape=elements.shape,
        caveat=caveat,
        uncertainty=uncertainty,
    )


def _parse_rows(table: _TextTable, dtype: DTypeLike) -> np.ndarray:
    def parse(*rows: str) -> np.ndarray:
        # NumPy would split "1 234" at a no-break space, which only ever groups digits.
        lines = (row.replace("\xa0", "?").replace("\u202f", "?") for row in rows)
        return np.loadtxt(
            lines, dtype, comments=None, delimiter=table.delimiter, quotechar='"', ndmin=1
        )

    with contextlib.suppress(ValueError):
        return parse(*table.rows.values())
    # NumPy's own message counts only the lines that it was given.
    first = next(iter(table.rows.values()))
    for number, row in table.rows.items():
        try:
            parse(first, row)
        except ValueError:
            raise AscendError(
                f"line {number} is {row[:60]!r}. Text must be rows of equally many "
                f"{np.dtype(dtype)} numbers, with no empty cells and no index column; put # "
                "before a line that is not a row. In a log, keep the 'DumpTensor: desc=...' line "
                "above each list. Give raw data the suffix .raw."
            ) from None
    raise AscendError("it is not a table of numbers; save it with np.savetxt.")


def _check_not_rounded(table: _TextTable, numbers: np.ndarray) -> None:
    """Rejects a long integer, such as a packed scale, that float64 has rounded."""
    if (is_long := np.isfinite(numbers) & (np.abs(numbers) >= 2**53)).any():
        for word, number in zip(_parse_rows(table, str)[is_long], numbers[is_long], strict=True):
            if re.fullmatch(r"\s*[-+]?[0-9]{1,20}\s*", word) and int(word) != int(number):
                raise ReadError(
                    f"it holds {word.strip()}, which float64 would round; give a dtype, such as "
                    "int64 or uint64.",
                    option="dtype",
                )


def _check_digits(
    table: _TextTable, numbers: np.ndarray, elements: np.ndarray, type_name: str
) -> float:
    """Checks the printed numbers against the type, and returns their uncertainty.

    It rejects a number that is not the printed form of any value of the type, and numbers that lost
    bits when they were printed.
    """
    inexact = np.flatnonzero(stored.differs(elements, type_name, numbers))
    if not inexact.size:
        return 0.0
    words = _parse_rows(table, str).reshape(-1)[inexact].tolist()
    if is_float(type_name):
        last_digit = np.array([_last_digit_unit(word) for word in words])
    else:  # Integers must be printed exactly.
        last_digit = np.zeros(len(words))
    printed, rounded = (
        numbers.reshape(-1)[inexact],
        values_of(elements.reshape(-1)[inexact], type_name),
    )
    with np.errstate(invalid="ignore"):
        matches_text = np.abs(rounded - printed) <= last_digit / 2 + np.abs(printed) * 2.0**-51
    matches_text &= np.isfinite(printed) & (last_digit > 0)
    if not matches_text.all():
        first = int(matches_text.argmin())
        raise stored.unrepresentable_error(
            type_name, words[first].strip(), inexact[first], numbers.shape
        )
    is_ambiguous = last_digit > ulp(np.abs(rounded), type_name)
    if not is_ambiguous.any():
        return 0.0
    if _has_fixed_precision(words, is_ambiguous):
        raise ReadError(
            f"its numbers, such as {words[is_ambiguous.argmax()].strip()}, have too few digits to "
            f"tell {type_name} values apart. Print them in full, as np.savetxt does, or leave the "
            "dtype out to read the printed values as float64.",
            option="dtype",
        )
    # Longer numbers without a fixed precision show that the writer printed all necessary digits.
    return float(last_digit[is_ambiguous].max()) if _significant_digits(words).max() <= 3 else 0.0


def _has_fixed_precision(words: list[str], is_ambiguous: np.ndarray) -> bool:
    """Returns whether the numbers were printed with a fixed precision, as by %.4f or %g.

    That loses bits. In contrast, a typed 0.1, or the shortest form that Python and pandas print,
    means the nearest value.
    """
    mantissas = [word.strip().lower().partition("e")[0] for word in words]
    decimals = [mantissa.partition(".")[2] for mantissa in mantissas]
    is_padded = np.array([len(part) > 1 and part.endswith("0") for part in decimals])
    has_equal_decimals = (
        len(words) > 1 and len(decimals[0]) > 2 and len(set(map(len, decimals))) == 1
    )
    digits = _significant_digits(words)
    are_longest_ambiguous = digits.max() > 3 and is_ambiguous[digits == digits.max()].mean() > 0.5
    return bool(is_padded.any() or has_equal_decimals or are_longest_ambiguous)


def _significant_digits(words: list[str]) -> np.ndarray:
    """Returns the number of significant digits of each number."""
    mantissas = (word.strip().lower().partition("e")[0] for word in words)
    return np.array([len(mantissa.replace(".", "").strip("+-0")) for mantissa in mantissas])


def _last_digit_unit(word: str) -> float:
    """Returns the value of one unit in a number's last digit, or 0 for Inf and NaN."""
    if not re.fullmatch(r"\s*[-+]?[0-9.]+([eE][-+]?[0-9]{1,4})?\s*", word):
        return 0.0
    return float(f"1e{decimal.Decimal(word).as_tuple().exponent}")
