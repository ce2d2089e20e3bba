"""What a launcher or a logger puts before each line of a log: a timestamp, `[rank0]:` or both."""

import re
from collections.abc import Iterable, Iterator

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
