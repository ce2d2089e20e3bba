"""The operators, as rows. Each is one matmul on each rank, with a collective before or after it."""

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ascendjax._src.errors import check_choice

CollectiveOperatorName = Literal["matmul_reduce_scatter", "all_gather_matmul"]
OperatorName = Literal[CollectiveOperatorName, "quant_matmul"]


class Collective(enum.Enum):
    """How the ranks exchange rows."""

    GATHER = "every rank gets the rows of x1 of all ranks"
    SCATTER = "the partials are summed, and each rank gets its share of the rows"


class Operator(NamedTuple):
    """One operator. What each chip takes for it is in `targets`.

    Attributes:
        name: the public function's.
        before, after: the collective on either side of the matmul, or None.
    """

    name: OperatorName
    before: Collective | None = None
    after: Collective | None = None

    @property
    def has_ranks(self) -> bool:
        return self.before is not None or self.after is not None

    @property
    def gathers(self) -> bool:
        return self.before is Collective.GATHER

    @property
    def scatters(self) -> bool:
        return self.after is Collective.SCATTER

    @property
    def sums_ranks(self) -> bool:
        return self.after is not None

    def output_rows(self, m: int, ranks: int) -> int:
        """How many rows each rank ends up with, when each starts with `m`."""
        if self.gathers:
            return m * ranks
        return m // ranks if self.scatters else m


REDUCE_SCATTER = Operator("matmul_reduce_scatter", after=Collective.SCATTER)
ALL_GATHER = Operator("all_gather_matmul", before=Collective.GATHER)
RANK_PARTIAL = Operator("quant_matmul")

OPERATORS: dict[str, Operator] = {
    row.name: row for row in (REDUCE_SCATTER, ALL_GATHER, RANK_PARTIAL)
}
COLLECTIVE_OPERATORS = tuple(row for row in OPERATORS.values() if row.has_ranks)


def get_operator(name: str, among: Iterable[Operator] = OPERATORS.values()) -> Operator:
    """Looks an operator up by its function's name."""
    check_choice("operator", name, [row.name for row in among])
    return OPERATORS[name]
