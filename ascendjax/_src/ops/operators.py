"""The operators, as rows. Each is one matmul on each rank, with a collective before or after it."""

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ascendjax._src.errors import check_choice
from ascendjax._src.targets.rows import BIAS_FIRST, BIAS_LAST, Step

CollectiveOperatorName = Literal["matmul_reduce_scatter", "all_gather_matmul", "matmul_all_reduce"]
OperatorName = Literal[CollectiveOperatorName, "quant_matmul", "matmul", "grouped_matmul"]


class Collective(enum.Enum):
    """How the ranks exchange rows."""

    GATHER = "every rank gets the rows of x1 of all ranks"
    SCATTER = "the partials are summed, and each rank gets its share of the rows"
    SUM_TO_ALL = "the partials are summed, and every rank gets the whole sum"


class Operator(NamedTuple):
    """One operator. What each chip takes for it is in `targets`.

    Attributes:
        name: the public function's.
        before, after: the collective on either side of the matmul, or None.
        extra_inputs: the arguments that it has besides those of `quant_matmul`.
        takes_checkpoints: whether it takes what one-card checkpoints hold: 16-bit scales, an int32
            bias or output, and weight-only codes.
        has_batch_axes: whether the matrices may have them.
        published_steps: for per-tensor and per-channel scales, where they are not the scheme's.
    """

    name: OperatorName
    before: Collective | None = None
    after: Collective | None = None
    extra_inputs: tuple[str, ...] = ()
    takes_checkpoints: bool = False
    has_batch_axes: bool = False
    published_steps: tuple[Step, ...] = ()

    @property
    def has_experts(self) -> bool:
        return "group_list" in self.extra_inputs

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
    def moves_rows(self) -> bool:
        return self.gathers or self.scatters

    @property
    def sums_ranks(self) -> bool:
        return self.after is not None

    @property
    def sums_to_all(self) -> bool:
        return self.after is Collective.SUM_TO_ALL

    def output_rows(self, m: int, ranks: int) -> int:
        """How many rows each rank ends up with, when each starts with `m`."""
        if self.gathers:
            return m * ranks
        return m // ranks if self.scatters else m


REDUCE_SCATTER = Operator("matmul_reduce_scatter", after=Collective.SCATTER)
ALL_GATHER = Operator("all_gather_matmul", before=Collective.GATHER)
RANK_PARTIAL = Operator("quant_matmul")
ALL_REDUCE = Operator(
    "matmul_all_reduce",
    after=Collective.SUM_TO_ALL,
    extra_inputs=("x2_offset", "residual"),
    takes_checkpoints=True,
    published_steps=BIAS_FIRST,
)
MATMUL = Operator(
    "matmul",
    extra_inputs=("x2_offset",),
    takes_checkpoints=True,
    has_batch_axes=True,
    published_steps=BIAS_LAST,
)
GROUPED = Operator(
    "grouped_matmul",
    extra_inputs=("x2_offset", "group_list", "group_list_type"),
    takes_checkpoints=True,
    published_steps=BIAS_LAST,
)

OPERATORS: dict[str, Operator] = {
    row.name: row for row in (REDUCE_SCATTER, ALL_GATHER, RANK_PARTIAL, ALL_REDUCE, MATMUL, GROUPED)
}
COLLECTIVE_OPERATORS = tuple(row for row in OPERATORS.values() if row.has_ranks)


def get_operator(name: str, among: Iterable[Operator] = OPERATORS.values()) -> Operator:
    """Looks an operator up by its function's name."""
    check_choice("operator", name, [row.name for row in among])
    return OPERATORS[name]
