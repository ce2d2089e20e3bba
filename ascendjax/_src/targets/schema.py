"""The kinds of row in which a chip is described, and the vendor's status codes."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ascendjax._src.formats.table import E8M0

NULL_ARGUMENT = 161001
INVALID_ARGUMENT = 161002
UNKNOWN_CHIP = 561000
TILING_FAILED = 561002


class Step(enum.Enum):
    """One float32 operation between the accumulator `y` and its rounding to the output dtype."""

    BIAS = "y + bias"
    X1_SCALE = "y * x1_scale"
    X2_SCALE = "y * x2_scale"
    SCALES = "y * (x1_scale * x2_scale)"
    SCALES_19_BITS = "y * t19(x1_scale * x2_scale)"
    FLOAT16 = "float16(y)"
    ROUND = "output_dtype(y)"
    OFFSET = "y + x2_offset"


SchemeName = Literal["unquantized", "tensor", "channel", "block", "mx", "weight_only"]
OnChip = Literal["same", "rotated", "hccl", "unknown"]


@dataclasses.dataclass(frozen=True)
class SumRule:
    """How a chip adds the ranks' partials, and in which calls.

    Attributes:
        order, accumulate, from_zero: the `ops.rank_sum.RankSum` that this model runs.
        on_chip: how the chip's own sum relates to that. It is the "same"; or "rotated", where each
            element may start the order's ascending run at any rank; or one of the algorithms that
            "hccl", the collectives library, chooses among; or "unknown".
        ranks, scheme, max_m, min_n, max_k, max_output_elements: limits on the calls that get this
            rule. A limit of None always holds.
    """

    order: Literal["ascending", "own_first"]
    accumulate: Literal["float32", "stepwise"]
    from_zero: bool = False
    on_chip: OnChip = "same"
    ranks: tuple[int, ...] | None = None
    scheme: SchemeName | None = None
    max_m: int | None = None
    min_n: int | None = None
    max_k: int | None = None
    max_output_elements: int | None = None


class ScaleRule(NamedTuple):
    """The scales that a chip takes for one operand.

    Attributes:
        types: their dtypes. "int64" is a packed word.
        blocks: the (kept, contracted) elements that one may cover. None is a whole axis.
        axes: how many axes their array may have.
        optional: whether they may be left out.
        groups: which groups along k a weight-only scale may also cover: those "of_32s", or those
            "dividing_k".
    """

    types: tuple[str, ...]
    blocks: tuple[tuple[int | None, int | None], ...]
    axes: tuple[int, ...]
    optional: bool = False
    groups: Literal["of_32s", "dividing_k"] | None = None


HALF_FLOATS = ("float16", "bfloat16")
FLOATS = (*HALF_FLOATS, "float32")
FP8 = ("float8_e4m3fn", "float8_e5m2")
BYTE_FLOATS = (FP8, ("hifloat8",))
E2M1 = "float4_e2m1fn"

BIAS_FIRST = Step.BIAS, Step.X2_SCALE, Step.X1_SCALE
BIAS_LAST = Step.X2_SCALE, Step.X1_SCALE, Step.BIAS
TRUNCATED = Step.BIAS, Step.SCALES_19_BITS
X2_SCALE_STEPS = Step.X2_SCALE, Step.SCALES, Step.SCALES_19_BITS

NO_SCALE = ScaleRule((), (), (), optional=True)
TENSOR_SCALE = ScaleRule(("float32",), ((None, None),), (1,))
LINE_SCALES = ScaleRule(("float32",), ((1, None),), (1, 2))
BLOCK_SCALES = ScaleRule(("float32",), ((128, 128),), (2,))
MX_SCALES = ScaleRule((E8M0,), ((1, 32),), (3,))


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """One kind of call that a chip takes.

    Attributes:
        scheme: how the scales enter the product.
        inputs: x1 and x2 may be any two types of one of these groups.
        x1_scale, x2_scale: the scales.
        bias: its dtypes; "output" stands for the output's.
        outputs: the output dtypes.
        steps: from the accumulator to the partial. A step whose operand is absent is skipped.
        group_size: the only (M, N, K) that it takes, where the scheme has one.
        x2_types: x2's types, where they are not x1's. `inputs` then holds x1's alone.
        other_steps: the steps of the chip's other kernels for this call, which are legal too.
        saturates: whether the product with x2's scale is clamped to the output dtype's finite
            range. The matrix unit does that where it scales an int32 accumulator itself.
        weight_steps: for weight-only calls, from x2's codes to the weights that are multiplied.
        digit_kernel_rows: up to this m, the chip may use a kernel that is not modelled, which
            splits x1 into integer digits. `verify` bounds it.
        zero_offset_only: whether x2_offset must be all zeros.
        even_rows: whether the contiguous axes, and k, must be even: FP4 comes two to a byte.
        whole_scale_pairs: whether the number of MX blocks along k must be even.
        needs_transposed_x2: whether x2 must be stored (n, k).
        m_multiple, k_multiple, n_multiple: what each size must be a multiple of.
        longest_axis, longest_last_axis: limits on k and n, or only on the contiguous axes.
        gathers_x1_scale: in an AllGather, whether x1's scale travels with its rows. If not, each
            rank applies its own to the rows of all.
        ignores_block_size: whether aclnn's `block_size` may be other than 0.
        statuses: refusals whose status differs from the chip's usual one for that rule.
    """

    scheme: SchemeName
    inputs: tuple[tuple[str, ...], ...]
    x1_scale: ScaleRule
    x2_scale: ScaleRule
    bias: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
    group_size: tuple[int, int, int] | None = None
    x2_types: tuple[str, ...] | None = None
    other_steps: tuple[tuple[Step, ...], ...] = ()
    saturates: bool = False
    weight_steps: tuple[Step, ...] = ()
    digit_kernel_rows: int = 0
    zero_offset_only: bool = False
    even_rows: bool = False
    whole_scale_pairs: bool = False
    needs_transposed_x2: bool = False
    m_multiple: int = 1
    k_multiple: int = 1
    n_multiple: int = 1
    longest_axis: int | None = None
    longest_last_axis: int | None = None
    gathers_x1_scale: bool = True
    ignores_block_size: bool = False
    statuses: Mapping[str, int | None] = dataclasses.field(default_factory=dict)


def sixteen_bit(bias: tuple[str, ...], **statuses: int | None) -> tuple[Signature, ...]:
    """`T(x1 @ x2 + bias)`, for T of float16 and of bfloat16."""
    steps = (Step.BIAS,)
    return tuple(
        Signature("unquantized", ((t,),), NO_SCALE, NO_SCALE, bias, (t,), steps, statuses=statuses)
        for t in HALF_FLOATS
    )


@dataclasses.dataclass(frozen=True, eq=False)
class CommMode:
    """One way in which a chip communicates. The first sum rule that matches applies.

    A one-card operator has one, with no names.
    """

    names: tuple[str, ...]
    signatures: tuple[Signature, ...]
    sums: tuple[SumRule, ...]
    zero_bias_only: bool = False

    @property
    def name(self) -> str | None:
        return self.names[0] if self.names else None


@dataclasses.dataclass(frozen=True, eq=False)
class Support:
    """How one chip runs one operator.

    Attributes:
        comm_modes: the default first.
        ranks: the rank counts that it takes.
        statuses: the status of each admission rule, where it is not `usual_status`. None marks a
            call outside the documented contract, which the chip does not check.
        k_range: the least and the greatest k.
        takes_empty_floats: whether 16-bit matrices may have m = 0 or n = 0.
        size_cap: `(rows, bytes)`, where ceil(m / rows) output rows must fit in bytes.
        most_batch_axes: how many batch axes the matrices may have.
        most_experts: the longest group list.
        stops_at_empty_pair: whether a list of pairs ends at its first empty group.
        pairs_need_codes: whether a list of pairs needs a quantized x1.
    """

    comm_modes: tuple[CommMode, ...]
    ranks: tuple[int, ...]
    statuses: Mapping[str, int | None]
    k_range: tuple[int, int]
    takes_empty_floats: bool = False
    size_cap: tuple[int, int] | None = None
    usual_status: int = TILING_FAILED
    most_batch_axes: int = 4
    most_experts: int = 0
    stops_at_empty_pair: bool = False
    pairs_need_codes: bool = False


@dataclasses.dataclass(frozen=True)
class Target:
    """One chip.

    Attributes:
        name: as users give it.
        operators: by the name of their function.
        unified_buffer_bytes: the vector unit's memory.
        empty_amax_out: whether aclnn's `amax_out` may be an empty tensor.
        quantizes_by_reciprocal: whether its dynamic quantizers multiply, where others divide.
        saturation_is_assumed: whether Inf is legal too, in the calls whose signature saturates.
    """

    name: str
    operators: Mapping[str, Support]
    unified_buffer_bytes: int
    empty_amax_out: bool = False
    quantizes_by_reciprocal: bool = False
    saturation_is_assumed: bool = False
