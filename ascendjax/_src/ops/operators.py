"""Table of operators. Each is one matmul on each rank, with an optional collective around it."""

import enum
import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ascendjax._src.errors import check_choice, one_of
from ascendjax._src.ops.torch_npu_names import refuse_torch_npu_function
from ascendjax._src.targets.schema import BIAS_FIRST, BIAS_LAST, Step

CollectiveOperatorName = Literal["matmul_reduce_scatter", "all_gather_matmul", "matmul_all_reduce"]
OperatorName = Literal[CollectiveOperatorName, "quant_matmul", "matmul", "grouped_matmul"]


class Collective(enum.Enum):
    """How the ranks exchange rows."""

    GATHER = "every rank gets the rows of x1 of all ranks"
    SCATTER = "the partials are summed, and each rank gets its share of the rows"
    ALL_REDUCE = "the partials are summed, and every rank gets the whole sum"


class Operator(NamedTuple):
    """One operator. The calls that each chip takes for it are listed in `targets`.

    Attributes:
        name: the name of the public function.
        before, after: the collective on either side of the matmul, or None.
        extra_inputs: the arguments that it has besides those of `quant_matmul`.
        has_comm_mode: whether a chip has comm modes for it.
        takes_weight_only: whether it takes a float x1 with integer codes for x2.
        takes_int32: whether the bias and the output may be int32.
        takes_int8_output: whether the output may be int8.
        takes_int4_words: whether it has the kernels for integer rows by int4 weights with words.
        takes_16_bit_scales: whether scales may be float16 or bfloat16.
        takes_2d_bias: whether the bias may have shape (1, n).
        words_include_x1_scale: whether a packed int64 x2_scale may hold the product of both scales,
            so that codes of any format need no x1_scale.
        has_1d_scales: whether the vendor's usual shape of a per-token or per-channel scale is 1-D.
        derives_group_size: whether a chip derives each zero in group_size from the shapes.
        has_batch_axes: whether the matrices may have batch axes.
        published_steps: the steps for per-tensor and per-channel scales, if they differ from those
            of the scheme.
    """

    name: OperatorName
    before: Collective | None = None
    after: Collective | None = None
    extra_inputs: tuple[str, ...] = ()
    has_comm_mode: bool = True
    takes_weight_only: bool = False
    takes_int32: bool = False
    takes_int8_output: bool = False
    takes_int4_words: bool = False
    takes_16_bit_scales: bool = False
    takes_2d_bias: bool = False
    words_include_x1_scale: bool = False
    has_1d_scales: bool = False
    derives_group_size: bool = True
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
    def all_reduces(self) -> bool:
        return self.after is Collective.ALL_REDUCE

    def output_rows(self, m: int, ranks: int) -> int:
        """Returns the number of rows in each rank's result, if each rank's x1 has `m` rows."""
        if self.gathers:
            return m * ranks
        return m // ranks if self.scatters else m


REDUCE_SCATTER = Operator("matmul_reduce_scatter", after=Collective.SCATTER)
ALL_GATHER = Operator("all_gather_matmul", before=Collective.GATHER)
QUANT_MATMUL = Operator("quant_matmul")
# The vendor's one-card matmuls, and the operators built on them, take more kinds of input.
_one_card_family = functools.partial(
    Operator,
    takes_weight_only=True,
    takes_int32=True,
    takes_16_bit_scales=True,
    takes_2d_bias=True,
    words_include_x1_scale=True,
    has_1d_scales=True,
    derives_group_size=False,
)
ALL_REDUCE = _one_card_family(
    "matmul_all_reduce",
    after=Collective.ALL_REDUCE,
    extra_inputs=("x2_offset", "residual"),
    published_steps=BIAS_FIRST,
)
MATMUL = _one_card_family(
    "matmul",
    extra_inputs=("x2_offset",),
    has_comm_mode=False,
    takes_int8_output=True,
    takes_int4_words=True,
    has_batch_axes=True,
    published_steps=BIAS_LAST,
)
GROUPED = _one_card_family(
    "grouped_matmul",
    extra_inputs=("x2_offset", "group_list", "group_list_type"),
    has_comm_mode=False,
    takes_int8_output=True,
    takes_int4_words=True,
    published_steps=BIAS_LAST,
)

OPERATORS: dict[str, Operator] = {
    operator.name: operator
    for operator in (REDUCE_SCATTER, ALL_GATHER, QUANT_MATMUL, ALL_REDUCE, MATMUL, GROUPED)
}
COLLECTIVE_OPERATORS = tuple(operator for operator in OPERATORS.values() if operator.has_ranks)


def get_operator(name: str, among: Iterable[Operator] = OPERATORS.values()) -> Operator:
    """Returns the operator whose public function has this name."""
    names = [operator.name for operator in among]
    refuse_torch_npu_function(name, one_of(map(repr, names)))
    check_choice("operator", name, names)
    return OPERATORS[name]
