"""The text that Ascend C's DumpTensor prints, anywhere in a log.

What a launcher or a logger puts before each line of a log: a timestamp, `[rank0]:` or both.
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
from ascendjax._src.files.stored import Contents, Stored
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
_NOTICE = re.compile(r"shape[^\n\[]{0,20}\[([0-9, ]+)\]", re.IGNORECASE)
_MISSING = "-"
# Printing moves a value by up to half of this, and taking the nearest element does so again.
LAST_DECIMAL = 1e-6
_CAVEAT = "DumpTensor prints 6 decimals, which are too few to tell these values apart."
_E8M0_CAVEAT = "DumpTensor prints E8M0 codes 0 to 106 alike, as 0.000000; they are read as code 0."


def decode_text(data: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors="replace")


def is_dump_tensor_log(head: bytes) -> bool:
    """Whether the start of a file has a DumpTensor header."""
    return _HEADER.search(decode_text(head)) is not None


def dump_tensor_contents(text: str) -> Contents:
    """Lists the dumps by desc, if the text has any.

    Those that share a desc are numbered in order: 5.0, 5.1 and so on. Where the lines name several
    ranks, each dump is also listed under its rank, as rank1.5.
    """
    text = _COLOUR.sub("", text)
    headers = list(_HEADER.finditer(text))
    dumps = [functools.partial(_dumped_tensor, text, header) for header in headers]
    descs = [_fields(header).get("desc", "") for header in headers]
    found: dict[str | None, Callable[[], Stored]] = dict(zip(_numbered(descs), dumps, strict=True))
    ranks = [rank_in(_prefix(header)) for header in headers]
    if None not in ranks and len(set(ranks)) > 1:
        names = [f"rank{rank}.{desc}" for rank, desc in zip(ranks, descs, strict=True)]
        found = dict(zip(_numbered(names), dumps, strict=True)) | found
    return found


def _numbered(names: list[str]) -> Iterator[str]:
    totals, seen = collections.Counter(names), collections.Counter[str]()
    for name in names:
        yield name if totals[name] == 1 else f"{name}.{seen[name]}"
        seen[name] += 1


def _fields(header: re.Match[str]) -> dict[str, str]:
    return {key.lower(): value for key, value in _FIELD.findall(header[1])}


def _prefix(header: re.Match[str]) -> str:
    """What stands before a header on its line."""
    return header.string[header.string.rfind("\n", 0, header.start()) + 1 : header.start()]


def _own_text(log: str, header: re.Match[str]) -> tuple[str, int]:
    """A dump's text after its fields, with each line at its number in the log, and its start."""
    fields_end = header.start(1) + len(header[1].partition("[")[0])
    rest_of_line, *later = log[fields_end:].split("\n")
    lines = []
    for line in itertools.chain([rest_of_line], lines_of_writer(_prefix(header), later)):
        following = _HEADER.search(line)
        lines.append(line[: following.start()] if following else line)
        if following:
            break
    start = log.count("\n", 0, fields_end)
    return "\n" * start + "\n".join(lines), start


def _dumped_tensor(log: str, header: re.Match[str]) -> Stored:
    text, start = _own_text(log, header)
    fields, end = _fields(header), len(text)
    where = f"the dump at line {_line(text, start)}"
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
    values = _values(text, tokens, type_name)
    stated = fields.get("dump_size", str(len(tokens)))
    # A kernel may pass a shape that shows only part of the dump; a notice then gives that shape.
    notice = _NOTICE.search(text, start, start + opening.start())
    announced = notice and re.findall("[0-9]+", notice[1]) == [str(size) for size in shape]
    if stated != str(len(tokens)) and not (announced and len(tokens) == padded):
        raise AscendError(
            f"{where} has dump_size={stated}, but lists {len(tokens)} values. "
            "Copy the whole dump from the log."
        )
    caveat = _caveat(values, type_name)
    return Stored(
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
    return _CAVEAT if (ulp(sizes[np.isfinite(sizes)], type_name) < LAST_DECIMAL).any() else None


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _unexpected(text: str, token: re.Match[str], expected: str) -> AscendError:
    return AscendError(
        f"line {_line(text, token.start())} has {token[0][:40]!r} where {expected} should be. "
        "Restore the list as DumpTensor printed it, with no other output inside."
    )


def _parse_list(text: str, start: int, end: int) -> tuple[list[re.Match[str]], tuple[int, ...]]:
    """Reads a nested list, and returns its elements in order and its shape."""
    elements: list[re.Match[str]] = []
    counts: list[int] = []  # of each list that is open
    sizes: dict[int, int] = {}  # of the lists at each depth
    depth, previous = None, ","  # the depth at which elements lie
    for token in _TOKEN.finditer(text, start, end):
        word = token[0]
        if word == "]":
            count = counts.pop()
            if sizes.setdefault(len(counts), count) != count:
                raise _unexpected(text, token, f"a row of {sizes[len(counts)]}, not of {count},")
            if not counts:
                shape = tuple(sizes[axis] for axis in range(len(sizes)))
                if depth not in (None, len(shape)):
                    raise _unexpected(text, token, "the end of a rectangular list")
                return elements, shape
        elif word == ",":
            if previous in ("[", ","):
                raise _unexpected(text, token, "a value")
        else:
            if previous not in ("[", ",") and (previous, word) != ("]", "["):
                raise _unexpected(text, token, "a comma")
            if counts:
                counts[-1] += 1
            if word == "[":
                counts.append(0)
            else:
                elements.append(token)
                depth = depth or len(counts)
            if len(counts) > (depth or MAX_AXES) or (word != "[" and len(counts) != depth):
                raise _unexpected(text, token, "an entry like those before it")
        previous = word
    raise AscendError(
        f"the list that starts at line {_line(text, start)} never closes. "
        "Copy the whole dump from the log."
    )


def _values(text: str, tokens: list[re.Match[str]], type_name: str) -> np.ndarray:
    dtype = storage_dtype(type_name)
    if not is_float(type_name):
        pattern = "[01]|true|false" if dtype == np.bool_ else _INTEGER
    elif dtype.itemsize == 1:  # Bare integers could be codes or values.
        pattern = rf"(?![-+]?[0-9]+\Z){_FLOAT}"
    else:
        pattern = _FLOAT
    grammar = re.compile(pattern, re.IGNORECASE)
    for token in tokens:
        if not grammar.fullmatch(token[0]):
            raise _unexpected(text, token, f"a value of {type_name}")
    words = [token[0].lower() for token in tokens]
    if dtype == np.bool_:
        return np.array([word in ("1", "true") for word in words], dtype)
    if is_float(type_name):
        values, wrong = _nearest(np.array([float(word) for word in words]), type_name)
    else:
        limits, numbers = ml_dtypes.iinfo(dtype), [int(word) for word in words]
        wrong = np.array([not limits.min <= number <= limits.max for number in numbers])
        values = np.array([] if wrong.any() else numbers, dtype)
    if wrong.any():
        raise _unexpected(text, tokens[int(wrong.argmax())], f"a value that {type_name} can hold")
    return values


def _nearest(printed: np.ndarray, type_name: str) -> tuple[np.ndarray, np.ndarray]:
    """The elements that were printed as these numbers, and where there is no such element."""
    with np.errstate(all="ignore"):
        # E8M0 has no zero: what prints as 0.000000 is taken as its least value, code 0.
        meant = np.where(printed == 0, 2.0**-127, printed) if type_name == E8M0 else printed
        elements = stored.nearest(meant, type_name)
        values = values_of(elements, type_name)
        wrong = (np.isnan(values) != np.isnan(printed)) | (np.isinf(values) != np.isinf(printed))
        if elements.itemsize == 1:
            wrong |= np.abs(values - printed) > 1e-6 + 1e-5 * np.abs(printed)
    return elements, wrong


_TIMESTAMP = re.compile(
    r"\d{2,4}[-/]\d\d[-/]\d\d"  # A date.
    r"|\d\d?:\d\d:\d\d(?:[.,:]\d+)*"  # A time of day.
    r"|\d+\.\d{3,}|\d{10,}"  # Seconds.
)
_LONGEST = 200


def lines_of_writer(prefix: str, lines: Iterable[str]) -> Iterator[str]:
    """The lines that follow one with this prefix, without it. Other writers' come out empty.

    Ranks write into one log in any order. A line is another writer's if its prefix differs in a
    number that is no timestamp, and a line with no prefix continues the one before it.
    """
    is_prefix = re.search("[A-Za-z:]", prefix) or ("," not in prefix and _TIMESTAMP.search(prefix))
    if not is_prefix or len(prefix) > _LONGEST:  # It may be the end of an earlier list.
        yield from lines
        return
    own, anyone = (_pattern(prefix.strip(), any_number) for any_number in (False, True))
    is_own = True
    for line in lines:
        match = own.match(line)
        is_own = bool(match) or (is_own and not anyone.match(line))
        yield line[match.end() if match else 0 :] if is_own else ""


def rank_in(prefix: str) -> int | None:
    """The rank that a prefix names, as torchrun's `[rank3]:` and `[default3]:` do."""
    match = re.search(r"(?:rank|\[default)[ _=:]?(\d{1,4})\b", prefix, re.IGNORECASE)
    return int(match[1]) if match else None


def _pattern(prefix: str, any_number: bool) -> re.Pattern[str]:
    def literal(text: str) -> str:
        words = (re.escape(word) for word in text.split())
        pattern = r"\s*".join(words)
        # A rank's number ends where its digits do: rank1 is not the start of rank10.
        return re.sub(r"\d+", r"\\d+" if any_number else r"\g<0>(?!\\d)", pattern)

    timestamp = rf"\s*(?:{_TIMESTAMP.pattern})\s*"
    return re.compile(r"\s*" + timestamp.join(map(literal, _TIMESTAMP.split(prefix))))
