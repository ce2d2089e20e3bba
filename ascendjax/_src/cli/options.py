"""The options that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import MAX_RANKS

if TYPE_CHECKING:
    from ascendjax._src.ops.operators import Operator

OperatorOption = Annotated[
    str, typer.Option(help="The name of its function, such as matmul or all_gather_matmul.")
]
RanksOption = Annotated[
    int | None, typer.Option(min=1, max=MAX_RANKS, help="The world size of a collective operator.")
]


def read_ranks(ranks: int | None, operator: "Operator", default: int | None = None) -> int:
    """The number of ranks, which is 1 for a one-card operator."""
    if not operator.has_ranks:
        if ranks not in (None, 1):
            raise AscendError(f"{operator.name} runs on one card; leave --ranks out.")
        return 1
    count = ranks or default
    if count is None:
        raise AscendError(f"{operator.name} needs --ranks, the world size.")
    return count
