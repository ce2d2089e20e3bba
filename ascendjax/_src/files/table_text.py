"""Numbers in rows, as np.savetxt and spreadsheets write them. NumPy's reader parses them."""

import contextlib
import decimal
import math
import re

import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import AscendError
from ascendjax._src.files import narrow
from ascendjax._src.files.interpret import ReadOptions
from ascendjax._src.files.stored import Contents, ReadError, Stored
from ascendjax._src.files.table_rows import Table, find_table
from ascendjax._src.formats.table import is_float, ulp, values_of

_UNTYPED = "Text does not say its dtype and none was given, so it is read as float64."
_FEW_DIGITS = (
    "The text has too few digits to tell all {0} values apart; each is read as the nearest."
)


def table_contents(text: str, options: ReadOptions, *, is_csv: bool) -> Contents:
    """Lists the one tensor, whose elements have the stated type, or else float64."""
    is_integer = options.type is not None and not is_float(options.type)
    count = None if options.shape is None else math.prod(options.shape)
    if options.layout is not None:  # The shape does not count the numbers in the file.
        count = None
    table = find_table(text, count, is_integer=is_integer, is_csv=is_csv)
    return {None: lambda: _table_tensor(table, options.type)}


def _table_tensor(table: Table, type_name: str | None) -> Stored:
    numbers, uncertainty = _load(table, np.float64), 0.0
    if type_name is None:
        _check_not_rounded(table, numbers)
        elements, caveat = numbers, _UNTYPED
    elif type_name in ("int64", "uint64") and (np.abs(numbers) >= 2**53).any():
        elements, caveat = _load(table, type_name), None  # float64 has rounded some.
    else:
        elements = narrow.nearest(numbers, type_name)
        uncertainty = _check_digits(table, numbers, elements, type_name)
        caveat = _FEW_DIGITS.format(type_name) if uncertainty else None
    return Stored(
        nbytes=elements.nbytes,
        read_data=lambda: elements.reshape(-1).view(np.uint8),
        type=type_name or "float64",
        shape=elements.shape,
        caveat=caveat,
        uncertainty=uncertainty,
    )


def _load(table: Table, dtype: DTypeLike) -> np.ndarray:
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
                "before a line that is no row. In a log, keep the 'DumpTensor: desc=...' line "
                "above each list. Give raw data the suffix .raw."
            ) from None
    raise AscendError("it is not a table of numbers; save it with np.savetxt.")


def _check_not_rounded(table: Table, numbers: np.ndarray) -> None:
    """Refuses a long integer, such as a packed scale, that float64 has changed."""
    if (is_long := np.isfinite(numbers) & (np.abs(numbers) >= 2**53)).any():
        for word, number in zip(_load(table, str)[is_long], numbers[is_long], strict=True):
            if re.fullmatch(r"\s*[-+]?[0-9]{1,20}\s*", word) and int(word) != int(number):
                raise ReadError(
                    f"it holds {word.strip()}, which float64 would round; give a dtype, such as "
                    "int64 or uint64.",
                    option="dtype",
                )


def _check_digits(table: Table, numbers: np.ndarray, elements: np.ndarray, type_name: str) -> float:
    """Refuses a number that no element prints as, or that has lost bits. Gives the uncertainty."""
    places = np.flatnonzero(narrow.differs(elements, type_name, numbers))
    if not places.size:
        return 0.0
    words = _load(table, str).reshape(-1)[places].tolist()
    last_digit = np.array([_last_digit(word) for word in words]) * is_float(type_name)
    printed, held = numbers.reshape(-1)[places], values_of(elements.reshape(-1)[places], type_name)
    with np.errstate(invalid="ignore"):
        prints_so = np.abs(held - printed) <= last_digit / 2 + np.abs(printed) * 2.0**-51
    prints_so &= np.isfinite(printed) & (last_digit > 0)
    if not prints_so.all():
        first = int(prints_so.argmin())
        raise narrow.cannot_hold(type_name, words[first].strip(), places[first], numbers.shape)
    is_unsure = last_digit > ulp(np.abs(held), type_name)
    if not is_unsure.any():
        return 0.0
    if _is_cut(words, is_unsure):
        raise ReadError(
            f"its numbers, such as {words[is_unsure.argmax()].strip()}, have too few digits to "
            f"tell {type_name} values apart. Print them in full, as np.savetxt does, or leave the "
            "dtype out to read the printed values as float64.",
            option="dtype",
        )
    # Longer numbers that were not cut show that the writer printed every digit that it needed.
    return float(last_digit[is_unsure].max()) if _digits(words).max() <= 3 else 0.0


def _is_cut(words: list[str], is_unsure: np.ndarray) -> bool:
    """Whether numbers were printed to a fixed precision, as by %.4f or %g, which loses bits.

    A typed 0.1, or the shortest text that Python and pandas print, means the nearest value.
    """
    mantissas = [word.strip().lower().partition("e")[0] for word in words]
    decimals = [mantissa.partition(".")[2] for mantissa in mantissas]
    is_padded = np.array([len(part) > 1 and part.endswith("0") for part in decimals])
    is_even = len(words) > 1 and len(decimals[0]) > 2 and len(set(map(len, decimals))) == 1
    digits = _digits(words)
    are_longest_unsure = digits.max() > 3 and is_unsure[digits == digits.max()].mean() > 0.5
    return bool(is_padded.any() or is_even or are_longest_unsure)


def _digits(words: list[str]) -> np.ndarray:
    """How many significant digits each number has."""
    mantissas = (word.strip().lower().partition("e")[0] for word in words)
    return np.array([len(mantissa.replace(".", "").strip("+-0")) for mantissa in mantissas])


def _last_digit(word: str) -> float:
    """What a 1 in a number's last place is worth; 0 for Inf and NaN."""
    if not re.fullmatch(r"\s*[-+]?[0-9.]+([eE][-+]?[0-9]{1,4})?\s*", word):
        return 0.0
    return float(f"1e{decimal.Decimal(word).as_tuple().exponent}")
