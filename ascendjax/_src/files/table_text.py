"""Numbers in rows, as np.savetxt and spreadsheets write them. NumPy's reader parses them."""

import decimal
import re

import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import AscendError
from ascendjax._src.files import narrow
from ascendjax._src.files.stored import Contents, Stored
from ascendjax._src.formats.values import is_float, ulp, values_of

# A spreadsheet's #N/A or #DIV/0! and an old printf's 1.#INF are cells, and must not hide a row.
_COMMENT = re.compile(r"(^|\s)#(?!N/A|[A-Z/0]+[!?]).*")
_UNTYPED = "Text does not say its dtype and none was given, so it is read as float64."
_FEW_DIGITS = (
    "The text has too few digits to tell all {0} values apart; each is read as the nearest."
)


def contents(text: str, type_name: str | None) -> Contents:
    """Lists the one tensor, whose elements have this type, or else float64."""
    # printf leaves a separator after each row, and a spreadsheet fills empty rows with them.
    rows = [_COMMENT.sub("", line).rstrip(" \t,;") for line in text.split("\n")]
    if not any(rows):
        raise AscendError("it is text with no numbers; check the program that writes it.")
    return {None: lambda: _stored(rows, type_name)}


def _stored(rows: list[str], type_name: str | None) -> Stored:
    numbers = _load(rows, np.float64)
    if type_name is None:
        elements, caveat = numbers, _UNTYPED
    elif type_name in ("int64", "uint64") and (np.abs(numbers) >= 2**53).any():
        elements, caveat = _load(rows, type_name), None  # float64 has rounded some.
    else:
        elements = narrow.nearest(numbers, type_name)
        caveat = _check_digits(rows, numbers, elements, type_name)
    return Stored(
        nbytes=elements.nbytes,
        read_data=lambda: elements.reshape(-1).view(np.uint8),
        type=type_name or "float64",
        shape=elements.shape,
        caveat=caveat,
    )


def _load(rows: list[str], dtype: DTypeLike) -> np.ndarray:
    filled = [row for row in rows if row]
    first = filled[0]
    delimiter = next((mark for mark in ";," if mark in first), None)
    try:
        return np.loadtxt(filled, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
    except ValueError:
        raise _bad_row(rows, first, dtype, delimiter) from None


def _bad_row(rows: list[str], first: str, dtype: DTypeLike, delimiter: str | None) -> AscendError:
    """Finds the line at fault. NumPy's own message counts only the lines that it has kept."""
    for number, row in enumerate(rows, 1):
        try:
            np.loadtxt([first, row], dtype, comments=None, delimiter=delimiter, quotechar='"')
        except ValueError:
            return AscendError(
                f"line {number} is {row[:60]!r}. Text must be rows of equally many "
                f"{np.dtype(dtype)} numbers, with decimal points and no empty cells; put # before "
                "a title or a header. In a log, keep the 'DumpTensor: desc=...' line above each "
                "list. Give raw data the suffix .bin."
            )
    return AscendError("it is not a table of numbers; save it with np.savetxt.")


def _check_digits(
    rows: list[str], numbers: np.ndarray, elements: np.ndarray, type_name: str
) -> str | None:
    """Refuses a number that no element prints as, and returns a caveat if several do."""
    places = np.flatnonzero(narrow.differs(elements, type_name, numbers))
    if not places.size:
        return None
    words = _load(rows, str).reshape(-1)[places].tolist()
    last_digit = np.array([_last_digit(word) for word in words]) * is_float(type_name)
    printed, held = numbers.reshape(-1)[places], values_of(elements.reshape(-1)[places], type_name)
    with np.errstate(invalid="ignore"):
        prints_so = np.abs(held - printed) <= last_digit / 2 + np.abs(printed) * 2.0**-51
    prints_so &= np.isfinite(printed) & (last_digit > 0)
    if not prints_so.all():
        first = int(prints_so.argmin())
        raise narrow.cannot_hold(type_name, words[first].strip(), places[first], numbers.shape)
    is_unsure = last_digit > ulp(np.abs(held), type_name)
    return _FEW_DIGITS.format(type_name) if is_unsure.any() else None


def _last_digit(word: str) -> float:
    """What a 1 in a number's last place is worth; 0 for Inf and NaN."""
    if not re.fullmatch(r"\s*[-+]?[0-9.]+([eE][-+]?[0-9]{1,4})?\s*", word):
        return 0.0
    return float(f"1e{decimal.Decimal(word).as_tuple().exponent}")
