"""Reads the tensors that Ascend C's DumpTensor prints into a log.

`dump_tensor_contents` finds the header of each dump, and `_dumped_tensor` parses its list of
values. The last functions remove the prefix that a launcher or a logger puts before each line, such
as a timestamp or `[rank0]:`, and separate the lines of different ranks.
"""

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.files import stored
from ascendjax._src.files.limits import MAX_AXES
from ascendjax._src.files.stored import FileContents, StoredTensor
from ascendjax._src.formats.table import E8M0, dtype_name, is_float, storage_dtype, ulp, values_of

_HEADER = re.compile(r"DumpTensor\s*:\s*(desc\s*=.*)", re.IGNORECASE)
_FIELD = re.compile(r"(\w+)\s*=\s*([^\s,;\[]+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FLOAT = r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf(?:inity)?|nan)"
_INTEGER = r"[-+]?[0-9]{1,30}"
_TOKEN = re.compile(r"[\[\],]|[^\s\[\],]+")
# Log lines start with brackets too, as "[INFO]", "[2026-01-05 ...]" and "[12] done" do.
_LIST_START = re.compile(
    rf"^[^\S\n]*\[(?=\s*(?:\[|\Z|(?:{_FLOAT}|-|true|false)\s*(?:,|\Z|\][^\S\n]*$)|\]\s*$))",
    re.IGNORECASE | re.MULTILINE,
)
_SHAPE_NOTICE = re.compile(r"shape[^\n\[]{0,20}\[([0-9, ]+)\]", re.IGNORECASE)
_MISSING = "-"
# Printing moves a value by up to half of this, and rounding to the dtype can add as much again.
LAST_DECIMAL = 1e-6
_DECIMALS_CAVEAT = "DumpTensor prints 6 decimals, which are too few to tell these values apart."
_E8M0_CAVEAT = "DumpTensor prints E8M0 codes 0 to 106 as 0.000000; they are read as code 0."

_TIMESTAMP = re.compile(
    r"\d{2,4}[-/]\d\d[-/]\d\d"  # A date.
    r"|\d\d?:\d\d:\d\d(?:[.,:]\d+)*"  # A time of day.
    r"|\d+\.\d{3,}|\d{10,}"  # Seconds.
)
_MAX_PREFIX_LENGTH = 200


def dump_tensor_contents(text: str) -> FileContents:
    """Lists the dumps by desc, if the text has any.

    Those that share a desc are numbered in order: 5.0, 5.1 and so on. Where the lines name several
    ranks, each dump is also listed under its rank, as rank1.5.
    """
    text = _COLOUR.sub("", text)
    headers = list(_HEADER.finditer(text))
    dumps = [functools.partial(_dumped_tensor, text, header) for header in headers]
    descs = [_fields(header).get("desc", "") for header in headers]
    found: dict[str | None, Callable[[], StoredTensor]] = dict(
        zip(_numbered(descs), dumps, strict=True)
    )
    ranks = [_rank_in_prefix(_prefix(header)) for header in headers]
    if None not in ranks and len(set(ranks)) > 1:
        names = [f"rank{rank}.{desc}" for rank, desc in zip(ranks, descs, strict=True)]
        found = dict(zip(_numbered(names), dumps, strict=True)) | found
    return found


def is_dump_tensor_log(head: bytes) -> bool:
    """Returns whether the start of a file has a DumpTensor header."""
    return _HEADER.search(decode_text(head)) is not None


def decode_text(data: bytes) -> str:
    """Decodes UTF-8 or UTF-16, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _numbered(names: list[str]) -> Iterator[str]:
    """Yields the names, with .0, .1 and so on added to those that occur more than once."""
    totals, seen = collections.Counter(names), collections.Counter[str]()
    for name in names:
        yield name if totals[name] == 1 else f"{name}.{seen[name]}"
        seen[name] += 1


def _fields(header: re.Match[str]) -> dict[str, str]:
    return {key.lower(): value for key, value in _FIELD.findall(header[1])}


def _prefix(header: re.Match[str]) -> str:
    """Returns the text before a header on its line."""
    return header.string[header.string.rfind("\n", 0, header.start()) + 1 : header.start()]


def _dump_text(log: str, header: re.Match[str]) -> tuple[str, int]:
    """Returns the text of one dump after its header, and the offset at which it starts.

    Empty lines are put in front, so that each line keeps its line number from the log.
    """
    fields_end = header.start(1) + len(header[1].partition("[")[0])
    rest_of_line, *later = log[fields_end:].split("\n")
    lines = []
    for line in itertools.chain([rest_of_line], _lines_of_writer(_prefix(header), later)):
        following = _HEADER.search(line)
        lines.append(line[: following.start()] if following else line)
        if following:
            break
    start = log.count("\n", 0, fields_end)
    return "\n" * start + "\n".join(lines), start


def _dumped_tensor(log: str, header: re.Match[str]) -> StoredTensor:
    text, start = _dump_text(log, header)
    fields, end = _fields(header), len(text)
    where = f"the dump at line {_line_number(text, start)}"
    type_name = dtype_name(fields.get("data_type"), f"data_type of {where}")
    opening = _LIST_START.search(text[start:end])
    if opening is None:
        raise AscendError(
            f"{where} has no list of values. Each of its lines must start with the values "
            "themselves, or with the header's own prefix; DumpTensor prints none for a tensor "
            "that overflows its buffer."
        )
    tokens, shape = _parse_list(text, start + opening.start(), end)

    padded = len(tokens)
    while tokens and tokens[-1][0] == _MISSING:
        tokens.pop()
    values = _parse_values(text, tokens, type_name)
    stated = fields.get("dump_size", str(len(tokens)))
    # A kernel may pass a shape that shows only part of the dump; a notice then gives that shape.
    notice = _SHAPE_NOTICE.search(text, start, start + opening.start())
    announced = notice and re.findall("[0-9]+", notice[1]) == [str(size) for size in shape]
    if stated != str(len(tokens)) and not (announced and len(tokens) == padded):
        raise AscendError(
            f"{where} has dump_size={stated}, but lists {len(tokens)} values. "
            "Copy the whole dump from the log."
        )
    caveat = _caveat(values, type_name)
    return StoredTensor(
        nbytes=values.nbytes,
        read_data=lambda: values.view(np.uint8),
        type=type_name,
        shape=shape if len(tokens) == padded else (len(tokens),),
        caveat=caveat,
        uncertainty=LAST_DECIMAL if caveat else 0.0,
    )


def _caveat(values: np.ndarray, type_name: str) -> str | None:
    if not is_float(type_name):
        return None
    if type_name == E8M0:
        return _E8M0_CAVEAT if (values.view(np.uint8) == 0).any() else None
    sizes = np.abs(values_of(values, type_name))
    return (
        _DECIMALS_CAVEAT
        if (ulp(sizes[np.isfinite(sizes)], type_name) < LAST_DECIMAL).any()
        else None
    )


def _line_number(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _unexpected_token_error(text: str, token: re.Match[str], expected: str) -> AscendError:
    return AscendError(
        f"line {_line_number(text, token.start())} has {token[0][:40]!r} where {expected} "
        "should be. Restore the list as DumpTensor printed it, with no other output inside."
    )


def _parse_list(text: str, start: int, end: int) -> tuple[list[re.Match[str]], tuple[int, ...]]:
    """Reads a nested list, and returns its elements in order and its shape."""
    elements: list[re.Match[str]] = []
    counts: list[int] = []  # The number of entries so far in each open list.
    sizes: dict[int, int] = {}  # The length of the lists at each depth.
    depth, previous = None, ","  # `depth` is the nesting depth of the elements.
    for token in _TOKEN.finditer(text, start, end):
        word = token[0]
        if word == "]":
            count = counts.pop()
            if sizes.setdefault(len(counts), count) != count:
                raise _unexpected_token_error(
                    text, token, f"a row of {sizes[len(counts)]}, not of {count},"
                )
            if not counts:
                shape = tuple(sizes[axis] for axis in range(len(sizes)))
                if depth not in (None, len(shape)):
                    raise _unexpected_token_error(text, token, "the end of a rectangular list")
                return elements, shape
        elif word == ",":
            if previous in ("[", ","):
                raise _unexpected_token_error(text, token, "a value")
        else:
            if previous not in ("[", ",") and (previous, word) != ("]", "["):
                raise _unexpected_token_error(text, token, "a comma")
            if counts:
                counts[-1] += 1
            if word == "[":
                counts.append(0)
            else:
                elements.append(token)
                depth = depth or len(counts)
            if len(counts) > (depth or MAX_AXES) or (word != "[" and len(counts) != depth):
                raise _unexpected_token_error(text, token, "an entry like those before it")
        previous = word
    raise AscendError(
        f"the list that starts at line {_line_number(text, start)} never closes. "
        "Copy the whole dump from the log."
    )


def _parse_values(text: str, tokens: list[re.Match[str]], type_name: str) -> np.ndarray:
    dtype = storage_dtype(type_name)
    if not is_float(type_name):
        pattern = "[01]|true|false" if dtype == np.bool_ else _INTEGER
    elif dtype.itemsize == 1:  # Numbers without a decimal point could be codes or values.
        pattern = rf"(?![-+]?[0-9]+\Z){_FLOAT}"
    else:
        pattern = _FLOAT
    grammar = re.compile(pattern, re.IGNORECASE)
    for token in tokens:
        if not grammar.fullmatch(token[0]):
            raise _unexpected_token_error(text, token, f"a value of {type_name}")
    words = [token[0].lower() for token in tokens]
    if dtype == np.bool_:
        return np.array([word in ("1", "true") for word in words], dtype)
    if is_float(type_name):
        values, wrong = _elements_from_printed(np.array([float(word) for word in words]), type_name)
    else:
        limits, numbers = ml_dtypes.iinfo(dtype), [int(word) for word in words]
        wrong = np.array([not limits.min <= number <= limits.max for number in numbers])
        values = np.array([] if wrong.any() else numbers, dtype)
    if wrong.any():
        raise _unexpected_token_error(
            text, tokens[int(wrong.argmax())], f"a value that {type_name} can hold"
        )
    return values


def _elements_from_printed(printed: np.ndarray, type_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the elements that print as these numbers, and a mask of the numbers with none."""
    with np.errstate(all="ignore"):
        # E8M0 has no zero: what prints as 0.000000 is taken as its least value, code 0.
        meant = np.where(printed == 0, 2.0**-127, printed) if type_name == E8M0 else printed
        elements = stored.round_to_type(meant, type_name)
        values = values_of(elements, type_name)
        wrong = (np.isnan(values) != np.isnan(printed)) | (np.isinf(values) != np.isinf(printed))
        if elements.itemsize == 1:
            wrong |= np.abs(values - printed) > 1e-6 + 1e-5 * np.abs(printed)
    return elements, wrong


def _lines_of_writer(prefix: str, lines: Iterable[str]) -> Iterator[str]:
    """Yields the lines that follow a line with this prefix, with the prefix removed.

    Ranks write to one log in any order, and the lines of other writers are yielded as empty lines.
    A line belongs to another writer if its prefix differs in a number that is not a timestamp. A
    line without a prefix continues the line before it.
    """
    is_prefix = re.search("[A-Za-z:]", prefix) or ("," not in prefix and _TIMESTAMP.search(prefix))
    if not is_prefix or len(prefix) > _MAX_PREFIX_LENGTH:  # It may be the end of an earlier list.
        yield from lines
        return
    own, any_writer = (_prefix_pattern(prefix.strip(), any_number) for any_number in (False, True))
    is_own = True
    for line in lines:
        match = own.match(line)
        is_own = bool(match) or (is_own and not any_writer.match(line))
        if match:
            yield line[match.end() :]
        else:
            yield line if is_own else ""


def _rank_in_prefix(prefix: str) -> int | None:
    """Returns the rank in a prefix, such as torchrun's `[rank3]:` or `[default3]:`."""
    match = re.search(r"(?:rank|\[default)[ _=:]?(\d{1,4})\b", prefix, re.IGNORECASE)
    return int(match[1]) if match else None


def _prefix_pattern(prefix: str, any_number: bool) -> re.Pattern[str]:
    """Returns a pattern for this prefix with any timestamp, and optionally any other numbers."""

    def literal(text: str) -> str:
        words = (re.escape(word) for word in text.split())
        pattern = r"\s*".join(words)
        # A rank's number ends where its digits do: rank1 is not the start of rank10.
        return re.sub(r"\d+", r"\\d+" if any_number else r"\g<0>(?!\\d)", pattern)

    timestamp = rf"\s*(?:{_TIMESTAMP.pattern})\s*"
    return re.compile(r"\s*" + timestamp.join(map(literal, _TIMESTAMP.split(prefix))))
