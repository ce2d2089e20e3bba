"""The chips, as data: what each accepts, where it rounds and how it sums ranks.

`docs/chips.md` says which of these facts are published, read from vendor source or assumed.
"""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any, Literal

from ascendjax._src.errors import AscendError, one_of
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


OnChip = Literal["same", "rotated", "hccl", "unknown"]


@dataclasses.dataclass(frozen=True)
class SumRule:
    """How a chip adds the ranks' partials, and in which calls.

    Attributes:
        order, accumulate, from_zero: the `ops.rank_sum.RankSum` that this model runs.
        on_chip: how the chip's own sum relates to that. It is the "same"; or "rotated", where each
            element may start the order's ascending run at any rank; or one of the algorithms that
            "hccl", the collectives library, chooses among; or "unknown".
        ranks, scheme, max_m, min_n, max_output_elements: limits on the calls that get this rule.
            A limit of None always holds.
    """

    order: Literal["ascending", "own_first"]
    accumulate: Literal["float32", "stepwise"]
    from_zero: bool = False
    on_chip: OnChip = "same"
    ranks: tuple[int, ...] | None = None
    scheme: str | None = None
    max_m: int | None = None
    min_n: int | None = None
    max_output_elements: int | None = None


@dataclasses.dataclass(frozen=True)
class Signature:
    """One kind of call that a chip takes.

    Attributes:
        scheme: "unquantized", "tensor", "channel", "block" or "mx".
        inputs: x1 and x2 may be any two types of one of these groups.
        x1_scale: its dtypes; None among them means that it may be absent.
        x2_scale: the same; "int64" is a packed word.
        bias: its dtypes; "output" stands for the output's.
        outputs: the output dtypes.
        steps: from the accumulator to the partial. A step whose operand is absent is skipped.
        group_size: the only (M, N, K) that it takes, where the scheme has one.
        even_rows: whether the contiguous axes, and k, must be even: FP4 comes two to a byte.
        ignores_block_size: whether aclnn's `block_size` may be other than 0.
        statuses: refusals whose status differs from the chip's usual one for that rule.
    """

    scheme: str
    inputs: tuple[tuple[str, ...], ...]
    x1_scale: tuple[str | None, ...]
    x2_scale: tuple[str | None, ...]
    bias: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
    group_size: tuple[int, int, int] | None = None
    even_rows: bool = False
    ignores_block_size: bool = False
    statuses: Mapping[str, int | None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class CommMode:
    """One way in which a chip communicates. The first sum rule that matches applies."""

    names: tuple[str, ...]
    signatures: tuple[Signature, ...]
    sums: tuple[SumRule, ...]
    zero_bias_only: bool = False


@dataclasses.dataclass(frozen=True)
class Target:
    """One chip.

    Attributes:
        name: as users give it.
        comm_modes: the default first.
        ranks: the rank counts that it takes.
        statuses: the status of each admission rule, where it is not TILING_FAILED. None marks a
            call outside the documented contract, which the chip does not check.
        unified_buffer_bytes: the vector unit's memory.
        takes_empty_floats: whether 16-bit matrices may have m = 0 or n = 0.
        empty_amax_out: whether aclnn's `amax_out` may be an empty tensor.
        gather_bias: whether AllGather matmul takes a bias.
        ungathered_scales: the schemes in which it applies this rank's x1_scale to all rows.
        size_cap: `(rows, bytes)`, where ceil(m / rows) output rows must fit in bytes.
        k_range: the least and the greatest k.
    """

    name: str
    comm_modes: tuple[CommMode, ...]
    ranks: tuple[int, ...]
    statuses: Mapping[str, int | None]
    unified_buffer_bytes: int
    takes_empty_floats: bool = False
    empty_amax_out: bool = False
    gather_bias: bool = False
    ungathered_scales: tuple[str, ...] = ()
    size_cap: tuple[int, int] | None = None
    k_range: tuple[int, int] = (256, 65534)


_HALVES = ("float16", "bfloat16")
_FLOATS = (*_HALVES, "float32")
_F32 = ("float32",)
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_ANY_BIAS = ("output", "float32")
_UNKNOWN_SUM = SumRule("ascending", "float32", on_chip="unknown")
_HCCL_SUM = SumRule("own_first", "stepwise", on_chip="hccl")


def _unquantized(bias: tuple[str, ...], **statuses: int | None) -> tuple[Signature, ...]:
    return tuple(
        Signature(
            "unquantized", ((t,),), (None,), (None,), bias, (t,), (Step.BIAS,), statuses=statuses
        )
        for t in _HALVES
    )


def _int8(
    x1_scale: tuple[str | None, ...], x2_scale: str, outputs: tuple[str, ...], *steps: Step
) -> Signature:
    return Signature("channel", (("int8",),), x1_scale, (x2_scale,), _ANY_BIAS, outputs, steps)


def _a2_family(name: str, *sums: SumRule) -> Target:
    signatures = (
        *_unquantized(_ANY_BIAS, scale_type=None),
        _int8((None, "float32"), "float32", _HALVES, Step.X2_SCALE, Step.X1_SCALE, Step.BIAS),
        _int8(_F32, "int64", ("float16",), Step.X2_SCALE, Step.FLOAT16, Step.X1_SCALE, Step.BIAS),
        _int8((None,), "int64", ("float16",), Step.X2_SCALE),  # The kernel never adds this bias.
    )
    own_first = SumRule("own_first", "stepwise", on_chip="rotated")
    older = _unquantized(("output",), scale_type=None)
    unchecked = ("empty", "empty_scale", "scale_shape", "bias_shape", "group_size")
    return Target(
        name,
        comm_modes=(
            CommMode(("aiv",), signatures, (*sums, own_first)),
            CommMode(("ai_cpu", "aicpu"), older, (_HCCL_SUM,), zero_bias_only=True),
        ),
        ranks=(2, 4, 8),
        statuses=dict.fromkeys((*unchecked, "quant_scale", "amax_out", "block_size")),
        unified_buffer_bytes=192 * 1024,
        empty_amax_out=True,
    )


_A2_SMALL_M = SumRule(
    "ascending",
    "stepwise",
    from_zero=True,
    on_chip="rotated",
    scheme="unquantized",
    max_m=2048,
    min_n=513,
    max_output_elements=90 * 2**20 - 1,
)

_scaled_950 = functools.partial(Signature, bias=_F32, outputs=_FLOATS, ignores_block_size=True)
_FLOAT_SCALED = ((_FP8, ("hifloat8",)), _F32, _F32)
_MX_FP8 = _scaled_950("mx", (_FP8,), (E8M0,), (E8M0,), steps=(Step.BIAS,), group_size=(1, 1, 32))
_SIGNATURES_950 = (
    *_unquantized(("output",), bias_type=INVALID_ARGUMENT, output_type=INVALID_ARGUMENT),
    _scaled_950("tensor", *_FLOAT_SCALED, steps=(Step.BIAS, Step.SCALES_19_BITS)),
    _scaled_950("block", *_FLOAT_SCALED, bias=(), steps=(), group_size=(128, 128, 128)),
    _MX_FP8,
    dataclasses.replace(
        _MX_FP8,
        inputs=(("float4_e2m1fn",),),
        even_rows=True,
        ignores_block_size=False,
        statuses={"scale_type": INVALID_ARGUMENT},
    ),
)
_950 = Target(
    "950",
    comm_modes=(
        CommMode(("ai_cpu",), _SIGNATURES_950, (_HCCL_SUM,)),
        CommMode(
            ("ccu",),
            _SIGNATURES_950,
            (SumRule("ascending", "float32", from_zero=True, ranks=(4, 8)), _UNKNOWN_SUM),
        ),
    ),
    ranks=(2, 4, 8, 16, 32, 64),
    statuses=dict.fromkeys(
        (
            "comm_mode",
            "amax_out",
            "pairing",
            "missing_scale",
            "empty_scale",
            "scale_axes",
            "parity",
            "empty",
        ),
        INVALID_ARGUMENT,
    ),
    unified_buffer_bytes=248 * 1024,
    takes_empty_floats=True,
    gather_bias=True,
    ungathered_scales=("tensor",),
    size_cap=(63, 256 * 2**20),
)

TARGETS = {row.name: row for row in (_a2_family("A2", _A2_SMALL_M), _a2_family("A3"), _950)}


def get_target(name: Any) -> Target:
    """Looks a chip up by name, in any letter case."""
    if isinstance(name, str | int) and str(name).upper() in TARGETS:
        return TARGETS[str(name).upper()]
    raise AscendError(f"target is {name!r}; use {one_of(map(repr, TARGETS))}.", UNKNOWN_CHIP)


def check_comm_mode_type(comm_mode: Any) -> None:
    """Refuses what is not a name. Which names exist depends on the chip."""
    if not isinstance(comm_mode, str | None):
        raise AscendError(f'comm_mode is {comm_mode!r}; pass a name such as "aiv".')
