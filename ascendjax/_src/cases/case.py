"""Reads and writes case.toml, which describes the tensors in a folder of dumps.

`docs/command-line.md` describes the format.
"""

import dataclasses
import difflib
import json
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ascendjax._src.errors import AscendError, check_choice, one_of
from ascendjax._src.files.interpret import LAYOUTS
from ascendjax._src.files.limits import MAX_RANKS, brief, check_shape
from ascendjax._src.files.text import decode_text
from ascendjax._src.formats.table import dtype_name
from ascendjax._src.ops.call import read_group_size
from ascendjax._src.ops.group_list import read_group_list_type
from ascendjax._src.ops.operators import REDUCE_SCATTER, get_operator
from ascendjax._src.targets.chips import TARGETS, get_target

_VERSION = 1
FILE_NAME = "case.toml"
INPUTS = ("x1", "x2", "bias", "x1_scale", "x2_scale", "x2_offset", "residual", "group_list")
NO_TARGET = "none"
_MAX_FILE_BYTES = 2**16
_RANK = re.compile(r"\{rank(?::(0?[1-9]?d?))?\}")

_SETTINGS: dict[str, tuple[type, ...]] = {
    "version": (int,),
    "operator": (str,),
    "target": (str, int),
    "ranks": (int,),
    "comm_mode": (str,),
    "transpose_x2": (bool,),
    "group_size": (list, int),
    "group_list_type": (str, int),
} | dict.fromkeys((*INPUTS, "output", "golden"), (dict,))
_TENSOR_KEYS: dict[str, tuple[type, ...]] = {
    "file": (str,),
    "dtype": (str,),
    "shape": (list,),
    "name": (str, int),
    "layout": (str,),
}
_TYPE_NAMES = {
    int: "a whole number",
    str: "text in quotes",
    bool: "true or false",
    list: "a list such as [64, 256]",
    dict: "a [table]",
}
# The names that other tools use for our keys. Without these, the suggestion for world_size would
# be group_size, which has the most similar spelling.
_SYNONYMS = {
    "ranks": "world_size rank_size rank_num rank_count num_ranks tp tp_size devices",
    "operator": "op op_type op_name",
    "target": "chip soc soc_version device",
    "transpose_x2": "trans_b is_trans_b transpose_b",
    "output": "y out actual",
    "residual": "x3",
    "x1_scale": "pertoken_scale",
    "x2_scale": "dequant_scale antiquant_scale",
    "x2_offset": "antiquant_offset",
    "file": "path",
    "dtype": "data_type",
    "shape": "dims size",
    "name": "tensor key desc",
    "layout": "format",
}

# A table from tomllib. `_check_table` checks the types of its values.
_TomlTable = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The file of a tensor, and the other arguments for `read_tensor`.

    `{rank}` stands for a rank's number, and `{rank:02d}` for the same with two digits.
    """

    file: str
    dtype: str | None = None
    shape: list[int] | None = None
    name: str | int | None = None
    layout: str | None = None

    @property
    def per_rank(self) -> bool:
        """Whether each rank has a tensor of its own."""
        return _RANK.search(f"{self.file} {self.name}") is not None

    def of_rank(self, rank: int) -> "Tensor":
        """Returns the same tensor, with `{rank}` replaced by this rank."""

        def fill(text: str) -> str:
            return _RANK.sub(lambda field: format(rank, field[1] or ""), text)

        name = None if self.name is None else fill(str(self.name))
        return dataclasses.replace(self, file=fill(self.file), name=name)


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of an operator on all ranks. An operator that runs on one card has one rank."""

    target: str | None
    ranks: int
    tensors: dict[str, Tensor]
    comm_mode: str | None = None
    transpose_x2: bool = False
    group_size: list[int] | int | None = None
    operator: str = REDUCE_SCATTER.name
    group_list_type: str | None = None


def read_case(path: Path) -> Case:
    """Reads a case.toml, and checks it without opening the files that it names."""
    if not path.is_file():
        raise AscendError(f"There is no {path}. Make one with `ascendjax gen`, or write your own.")
    try:
        return _case_from_table(_parse_toml(path))
    except AscendError as error:
        raise AscendError(f"{path}: {error}") from None


def format_case(case: Case, comment: str) -> str:
    """Returns the text of a case.toml."""

    def lines(fields: Mapping[str, object]) -> list[str]:
        return [
            f"{key} = {json.dumps(value)}" for key, value in fields.items() if value is not None
        ]

    settings = (
        {"version": _VERSION} | vars(case) | {"target": case.target or NO_TARGET, "tensors": None}
    )
    text = [f"# {comment}", *lines(settings)]
    for name, tensor in case.tensors.items():
        text += ["", f"[{name}]", *lines(vars(tensor))]
    return "\n".join(text) + "\n"


def check_comm_mode_name(argument: str, name: str | None) -> None:
    """Rejects a mode that no chip has. The plan later checks it for the chosen chip."""
    supports = [support for chip in TARGETS.values() for support in chip.operators.values()]
    modes = [mode for support in supports for mode in support.comm_modes]
    if name is not None:
        check_choice(
            argument, name.lower(), sorted({known for mode in modes for known in mode.names})
        )


def _parse_toml(path: Path) -> _TomlTable:
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise AscendError(
            f"it holds {size} bytes, and a {FILE_NAME} may have {_MAX_FILE_BYTES}. "
            f"Pass the case's folder or its {FILE_NAME}."
        )
    lines = decode_text(path.read_bytes()).splitlines()
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        raise AscendError(
            f"it is not valid TOML: {error}. Use straight quotes and plain spaces; a shape "
            "is written [64, 256], and a path with forward slashes."
        ) from None
    except ValueError:
        raise AscendError("it has a number that is thousands of digits long.") from None
    except RecursionError:
        raise AscendError(
            "it nests lists or tables hundreds deep; a shape is a flat list."
        ) from None


def _case_from_table(table: _TomlTable) -> Case:
    """Checks the parsed TOML, and converts it to a Case."""
    _check_version(table.get("version"))
    _check_table(table, _SETTINGS, ("target", "x1", "x2", "output"), "")
    operator = get_operator(table.get("operator", REDUCE_SCATTER.name).lower())
    if not operator.has_ranks and table.setdefault("ranks", 1) != 1:
        raise AscendError(f"{operator.name} runs on one card; leave ranks out.")
    _check_table(table, _SETTINGS, ("ranks",), "")
    if not 1 <= table["ranks"] <= MAX_RANKS:
        raise AscendError(
            f"ranks is {table['ranks']}; give the number of ranks, from 1 to {MAX_RANKS}."
        )
    check_comm_mode_name("comm_mode", table.get("comm_mode"))
    read_group_size(table.get("group_size"))
    list_type = table.get("group_list_type")
    if operator.has_experts:
        _check_table(table, _SETTINGS, ("group_list",), "")
        if list_type is None:
            raise AscendError('group_list_type is missing; add it: "totals", "sizes" or "pairs".')
    if list_type is not None:
        list_type = read_group_list_type(list_type.lower() if type(list_type) is str else list_type)
    target = str(table["target"]).strip()
    names = [name for name, value in table.items() if isinstance(value, dict)]
    return Case(
        target=None if target.lower() == NO_TARGET else get_target(target).name,
        ranks=table["ranks"],
        tensors={name: _tensor_from_table(name, table[name]) for name in names},
        comm_mode=table.get("comm_mode"),
        transpose_x2=table.get("transpose_x2", False),
        group_size=table.get("group_size"),
        operator=operator.name,
        group_list_type=list_type,
    )


def _check_version(version: object) -> None:
    if isinstance(version, str):
        raise AscendError(
            f"version is {brief(version)}, which is text because it is in quotes. "
            f"Write it without quotes: version = {_VERSION}"
        )
    if version != _VERSION:
        is_newer = isinstance(version, int) and version > _VERSION
        fix = "Upgrade ascendjax" if is_newer else f"Start the file with: version = {_VERSION}"
        found = "missing" if version is None else brief(version)
        raise AscendError(f"version is {found}, and this release reads version {_VERSION}. {fix}")


def _tensor_from_table(name: str, table: _TomlTable) -> Tensor:
    """Checks the table of one tensor, and converts it to a Tensor."""
    where = f" in [{name}]"
    _check_table(table, _TENSOR_KEYS, ("file", "dtype") if name == "output" else ("file",), where)
    if any(character < " " for character in table["file"]):
        raise AscendError(
            f"file{where} is {table['file']!r}: in double quotes a backslash is an escape. "
            "Use forward slashes."
        )
    tensor = Tensor(**table | {"file": table["file"].replace("\\", "/")})
    if tensor.layout is not None:
        tensor = dataclasses.replace(tensor, layout=tensor.layout.lower())
    if name == "golden":  # It is never read, so a mistake in it must not stop the case.
        return tensor
    check_choice(f"layout{where}", tensor.layout, LAYOUTS)
    if tensor.dtype is not None:
        type_name = dtype_name(tensor.dtype, f"dtype{where}")
        if type_name == "hifloat8" and name not in ("x1", "x2"):
            raise AscendError(f"dtype{where} is hifloat8, which is a format for x1 and x2 only.")
    if tensor.shape is not None:
        if not all(type(size) is int and size >= 0 for size in tensor.shape):
            raise AscendError(
                f"shape{where} is {brief(tensor.shape)}; give whole numbers of at least 0, "
                "with no quotes, such as [64, 256]."
            )
        check_shape(f"shape{where}", tensor.shape)
    return tensor


def _check_table(
    table: _TomlTable, types: dict[str, tuple[type, ...]], required: Collection[str], where: str
) -> None:
    """Rejects unknown keys, values of the wrong type and missing keys."""
    for key, value in table.items():
        if key not in types:
            raise AscendError(
                f"{brief(key)}{where} is not known; {_unknown_key_advice(key, types, where)}."
            )
        if type(value) not in types[key]:
            expected = _TYPE_NAMES[types[key][0]]
            raise AscendError(f"{key}{where} is {brief(value)}; it must be {expected}.")
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, list | dict) and item is not value:
                raise AscendError(f"{key}{where} is {brief(value)}; give a flat list of numbers.")
            if isinstance(item, int) and abs(item) >= 2**63:
                raise AscendError(
                    f"{key}{where} is {brief(value)}, outside TOML's 64-bit integers."
                )
    for key in required:
        if key not in table:
            raise AscendError(f"{key}{where} is missing; add it, as {_TYPE_NAMES[types[key][0]]}.")


def _unknown_key_advice(key: str, known: Collection[str], where: str) -> str:
    """Returns advice on how to fix an unknown key."""
    if where and key in _SETTINGS:
        return "move it above the first [table]"
    if key == "output_dtype":
        return "give that as dtype in [output]"
    # A key in a tensor's table may be a top-level setting that is also misnamed.
    meanings = {name: name for name in known}
    for name, synonyms in _SYNONYMS.items():
        if name in known or name in _SETTINGS:
            meanings |= dict.fromkeys(synonyms.split(), name)
    similar = difflib.get_close_matches(key.lower(), meanings, 1)
    if not similar:
        return f"use {one_of(known)}"
    meant = meanings[similar[0]]
    return f"use {meant}" if meant in known else f"use {meant}, above the first [table]"
