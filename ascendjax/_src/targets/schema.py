"""The types of the entries in the chips' tables, and the vendor's status codes.

A `Target` has a `Support` for each operator, and that has one or more `CommMode`s. A comm mode
lists the `Signature`s that it takes and its `SumRule`s. Constants that several tables use follow
the types. Entries that hold a mapping are compared by identity, so that a plan can be hashed.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ascendjax._src.formats.table import E8M0

NULL_ARGUMENT = 161001
INVALID_ARGUMENT = 161002
RUNTIME_ERROR = 361001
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
    TO_INT8 = "clamp(clamp(rint(y), -256, 255) + the offset in x2_scale, -128, 127)"


class Int4Kernel(enum.Enum):
    """How integer rows are multiplied by int4 weights that have scale words. See `ops.int4`."""

    DIGITS = "split x1 into two int4 digits, scale and add the groups of each in float16"
    DIGITS_FLOAT32 = "split x1 into two int4 digits, scale and add the groups of each in float32"
    UNSPLIT = "ignore the bias, scale and add groups in float16, or scale a channel in float32"
    FLOAT16 = "scale and add the groups in float16"
    PUBLISHED = "scale and add the groups in float32"


SchemeName = Literal["unquantized", "tensor", "channel", "block", "mx", "weight_only", "int4"]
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
            rule. None means no limit.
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
        groups: the lengths of the groups along k that x2's scale may also cover.
        whole_groups: whether such a length must divide k. If not, it must be less than k.
    """

    types: tuple[str, ...]
    blocks: tuple[tuple[int | None, int | None], ...]
    axes: tuple[int, ...]
    optional: bool = False
    groups: Sequence[int] = ()
    whole_groups: bool = False


class Sizes(NamedTuple):
    """The values that m, k or n may have."""

    low: int = 0
    high: int | None = None
    multiple: int = 1


ANY_SIZE = Sizes()


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """One kind of call that a chip takes, and the steps by which it computes the result.

    Attributes:
        scheme: how the scales enter the product.
        inputs: x1 and x2 may be any two types of one of these groups.
        x1_scale, x2_scale: the scales.
        bias: the bias's dtypes; "output" stands for the output's.
        outputs: the output dtypes.
        steps: the operations from the accumulator to the partial. A step whose operand is absent is
            skipped.
        group_size: the only (M, N, K) that it takes, where the scheme has one.
        x2_types: x2's types, if they differ from x1's. `inputs` then lists only those of x1.
        other_steps: the steps of the chip's other kernels for this call, which are legal too.
        saturates: whether the product with x2's scale is clamped to the output dtype's finite
            range. The matrix unit does that where it scales an int32 accumulator itself.
        weight_steps: in a weight-only call, the operations that dequantize x2.
        digit_kernel_rows: up to this m, the chip may use a kernel that is not modelled, which
            splits x1 into integer digits. `verify` bounds it.
        int4_kernels: in the int4 scheme, the usual kernel, and those that a tuning hint selects.
        not_modelled: what the call is called, if this library cannot compute it.
        offset_types: the dtypes of x2_offset, if it takes one.
        required: the optional arguments that this call needs.
        bias_starts_sum: whether the sum over blocks starts from the bias.
        bias_shift: the kernel divides the bias by 2 to this power in its own dtype, and undoes that
            in float32.
        reads_sizes: whether the group list is read as sizes, whatever its declared type.
        needs_even_axes: whether the contiguous axis of a 4-bit matrix must be even, because it is
            packed two to a byte.
        needs_whole_scale_pairs: whether the number of MX blocks along k must be even.
        transpose_x2: whether x2 must be stored (n, k), or must not. None allows both.
        m, k, n: the sizes.
        max_last_axis: the limit on the contiguous axes only.
        batched: those of x1, x2 and the bias that may have batch axes.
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
    int4_kernels: tuple[Int4Kernel, ...] = ()
    not_modelled: str | None = None
    offset_types: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    bias_starts_sum: bool = False
    bias_shift: int = 0
    reads_sizes: bool = False
    needs_even_axes: bool = False
    needs_whole_scale_pairs: bool = False
    transpose_x2: bool | None = None
    m: Sizes = ANY_SIZE
    k: Sizes = ANY_SIZE
    n: Sizes = ANY_SIZE
    max_last_axis: int | None = None
    batched: tuple[str, ...] = ("x1", "x2", "bias")
    gathers_x1_scale: bool = True
    ignores_block_size: bool = False
    statuses: Mapping[str, int | None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class CommMode:
    """One way in which a chip communicates. The first sum rule that matches applies.

    A one-card operator has a single comm mode, which has no names.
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
        comm_modes: its comm modes, with the default one first.
        ranks: the rank counts that it takes.
        statuses: the status of each admission rule, where it is not `usual_status`. None marks a
            call outside the documented contract, which the chip does not check. A pair of types
            that the chip lacks can have its own, under a key such as "int8 with int4".
        k_range: the smallest and the largest k.
        empty_floats, empty_codes: the axes of which one may be 0, if x1 is a float matrix and if
            it is quantized.
        size_cap: `(rows, bytes)`, where ceil(m / rows) output rows must fit in bytes.
        max_batch_axes: how many batch axes the matrices may have.
        max_experts: the greatest length of a group list.
        stops_at_empty_pair: whether a list of pairs ends at its first empty group.
        pairs_need_quantized_x1: whether a list of pairs needs a quantized x1.
    """

    comm_modes: tuple[CommMode, ...]
    ranks: tuple[int, ...]
    statuses: Mapping[str, int | None]
    k_range: tuple[int, int]
    empty_floats: str = ""
    empty_codes: str = ""
    size_cap: tuple[int, int] | None = None
    usual_status: int = TILING_FAILED
    max_batch_axes: int = 4
    max_experts: int = 0
    stops_at_empty_pair: bool = False
    pairs_need_quantized_x1: bool = False


@dataclasses.dataclass(frozen=True)
class Target:
    """One chip.

    Attributes:
        name: the name that users pass as `target`.
        operators: its operators, by the names of their public functions.
        unified_buffer_bytes: the size of the vector unit's memory.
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


HALF_FLOATS = ("float16", "bfloat16")
FLOATS = (*HALF_FLOATS, "float32")
FP8 = ("float8_e4m3fn", "float8_e5m2")
BYTE_FLOATS = (FP8, ("hifloat8",))
E2M1 = "float4_e2m1fn"
MAX_AXIS = 65535

BIAS_FIRST = Step.BIAS, Step.X2_SCALE, Step.X1_SCALE
BIAS_LAST = Step.X2_SCALE, Step.X1_SCALE, Step.BIAS
TRUNCATED = Step.BIAS, Step.SCALES_19_BITS
X2_SCALE_STEPS = Step.X2_SCALE, Step.SCALES, Step.SCALES_19_BITS

NO_SCALE = ScaleRule((), (), (), optional=True)
TENSOR_SCALE = ScaleRule(("float32",), ((None, None),), (1,))
LINE_SCALES = ScaleRule(("float32",), ((1, None),), (1, 2))
BLOCK_SCALES = ScaleRule(("float32",), ((128, 128),), (2,))
MX_SCALES = ScaleRule((E8M0,), ((1, 32),), (3,))


def sixteen_bit(bias: tuple[str, ...], **statuses: int | None) -> tuple[Signature, ...]:
    """Returns the signatures of `T(x1 @ x2 + bias)`, where T is float16 or bfloat16."""
    steps = (Step.BIAS,)
    return tuple(
        Signature("unquantized", ((t,),), NO_SCALE, NO_SCALE, bias, (t,), steps, statuses=statuses)
        for t in HALF_FLOATS
    )
