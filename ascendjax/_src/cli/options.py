"""The options that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import MAX_RANKS

if TYPE_CHECKING:
    from ascendjax._src.ops.operators import Operator

OperatorOption = Annotated[
    str, typer.Option(help="The operator's name, such as matmul or all_gather_matmul.")
]
RanksOption = Annotated[
    int | None, typer.Option(min=1, max=MAX_RANKS, help="The world size of a collective operator.")
]
ListTypeOption = Annotated[
    str | None, typer.Option(help="For experts: totals (the default), sizes or pairs; or 0, 1, 2.")
]
OutputDtypeOption = Annotated[str | None, typer.Option(help="A float dtype, int32 or int8.")]


def read_list_type(text: str | None, operator: "Operator") -> str | None:
    """Returns the type of group list: the vendor's by default, and None if there are no experts."""
    from ascendjax._src.ops.group_list import read_group_list_type

    if not operator.has_experts:
        if text is not None:
            raise AscendError(f"{operator.name} has no experts; leave --group-list-type out.")
        return None
    name = "totals" if text is None else text.strip().lower()
    return read_group_list_type(int(name) if name in ("0", "1", "2") else name)


def read_dtype(text: str | None, flag: str) -> str | None:
    """Returns the canonical name of a dtype, from any spelling."""
    from ascendjax._src.formats.table import dtype_name

    return None if text is None else dtype_name(text, flag)


def read_ranks(ranks: int | None, operator: "Operator", default: int | None = None) -> int:
    """Returns the number of ranks, which is 1 for an operator that runs on one card."""
    if not operator.has_ranks:
        if ranks not in (None, 1):
            raise AscendError(f"{operator.name} runs on one card; leave --ranks out.")
        return 1
    count = ranks or default
    if count is None:
        raise AscendError(f"{operator.name} needs --ranks, the world size.")
    return count
