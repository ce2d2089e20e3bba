"""case.toml: what a folder of dumps holds. `docs/command-line.md` describes the format."""

import dataclasses
import difflib
import json
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.files.dump_text import decode_text

VERSION = 1
FILE_NAME = "case.toml"
INPUTS = ("x1", "x2", "bias", "x1_scale", "x2_scale")
NO_TARGET = "none"

_SETTINGS: dict[str, tuple[type, ...]] = {
    "version": (int,),
    "target": (str, int),
    "ranks": (int,),
    "comm_mode": (str,),
    "transpose_x2": (bool,),
    "group_size": (list, int),
} | dict.fromkeys((*INPUTS, "output", "golden"), (dict,))
_TENSOR_KEYS: dict[str, tuple[type, ...]] = {
    "file": (str,),
    "dtype": (str,),
    "shape": (list,),
    "name": (str, int),
    "layout": (str,),
}
_KINDS = {
    int: "a whole number",
    str: "text in quotes",
    bool: "true or false",
    list: "a list such as [64, 256]",
    dict: "a [table]",
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor is, and `read_tensor`'s arguments. `{rank}` stands for a rank's number."""

    file: str
    dtype: str | None = None
    shape: list[int] | None = None
    name: str | int | None = None
    layout: str | None = None

    @property
    def per_rank(self) -> bool:
        """Whether each rank has its own."""
        return "{rank}" in f"{self.file} {self.name}"

    def of_rank(self, rank: int) -> "Tensor":
        """This rank's."""
        name = None if self.name is None else str(self.name).replace("{rank}", str(rank))
        return dataclasses.replace(self, file=self.file.replace("{rank}", str(rank)), name=name)


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of the operator on every rank."""

    target: str | None
    ranks: int
    tensors: dict[str, Tensor]
    comm_mode: str | None = None
    transpose_x2: bool = False
    group_size: list[int] | int | None = None


def format_case(case: Case, comment: str) -> str:
    """The text of case.toml."""

    def lines(fields: dict[str, Any]) -> list[str]:
        return [
            f"{key} = {json.dumps(value)}" for key, value in fields.items() if value is not None
        ]

    settings = (
        {"version": VERSION} | vars(case) | {"target": case.target or NO_TARGET, "tensors": None}
    )
    text = [f"# {comment}", *lines(settings)]
    for name, tensor in case.tensors.items():
        text += ["", f"[{name}]", *lines(vars(tensor))]
    return "\n".join(text) + "\n"


def read_case(path: Path) -> Case:
    """Reads and checks a case.toml."""
    if not path.is_file():
        raise AscendError(f"There is no {path}. Make one with `ascendjax gen`, or write your own.")
    try:
        return _case(tomllib.loads("\n".join(decode_text(path.read_bytes()).splitlines())))
    except tomllib.TOMLDecodeError as error:
        raise AscendError(
            f"{path} is not valid TOML: {error}. Use straight quotes and plain spaces; a shape "
            "is written [64, 256], and a path with forward slashes."
        ) from None
    except AscendError as error:
        raise AscendError(f"{path}: {error}") from None


def _case(table: dict[str, Any]) -> Case:
    if (version := table.get("version")) != VERSION:
        newer = isinstance(version, int) and version > VERSION
        fix = "Upgrade ascendjax" if newer else f"Start the file with: version = {VERSION}"
        found = "missing" if version is None else repr(version)
        raise AscendError(f"version is {found}, and this release reads version {VERSION}. {fix}")
    _check_table(table, _SETTINGS, ("target", "ranks", "x1", "x2", "output"), "")
    if table["ranks"] < 1:
        raise AscendError(f"ranks is {table['ranks']}; give the number of ranks.")
    names = [name for name, value in table.items() if isinstance(value, dict)]
    tensors = {name: _tensor(name, table[name]) for name in names}
    target = str(table["target"]).strip()
    options = {
        key: value for key, value in table.items() if key not in (*names, "version", "target")
    }
    return Case(None if target.lower() == NO_TARGET else target, tensors=tensors, **options)


def _tensor(name: str, table: dict[str, Any]) -> Tensor:
    _check_table(
        table, _TENSOR_KEYS, ("file", "dtype") if name == "output" else ("file",), f" in [{name}]"
    )
    if any(character < " " for character in table["file"]):
        raise AscendError(
            f"file in [{name}] is {table['file']!r}: in double quotes a backslash is an escape. "
            "Use forward slashes."
        )
    return Tensor(**table | {"file": table["file"].replace("\\", "/")})


def _check_table(
    table: dict[str, Any], types: dict[str, tuple[type, ...]], required: Collection[str], where: str
) -> None:
    for key, value in table.items():
        if key not in types:
            near = difflib.get_close_matches(key.lower(), types, 1) or types
            fix = (
                "move it above the first [table]"
                if where and key in _SETTINGS
                else f"use {one_of(near)}"
            )
            raise AscendError(f"{key!r}{where} is not known; {fix}.")
        if type(value) not in types[key]:
            raise AscendError(f"{key}{where} is {value!r}; it must be {_KINDS[types[key][0]]}.")
    for key in required:
        if key not in table:
            raise AscendError(f"{key}{where} is missing; add it, as {_KINDS[types[key][0]]}.")
