"""Tables for MatmulReduceScatterV2 on each chip, and for the similar AllGatherMatmulV2."""

import dataclasses
import functools
from collections.abc import Callable

from ascendjax._src.targets.schema import (
    BIAS_LAST,
    BLOCK_SCALES,
    BYTE_FLOATS,
    E2M1,
    FLOATS,
    FP8,
    HALF_FLOATS,
    INVALID_ARGUMENT,
    LINE_SCALES,
    MX_SCALES,
    NO_SCALE,
    TENSOR_SCALE,
    TRUNCATED,
    CommMode,
    ScaleRule,
    Signature,
    Sizes,
    Step,
    SumRule,
    Support,
    sixteen_bit,
)

_K_RANGE = 256, 65534
_ANY_BIAS = ("output", "float32")
_WORDS = LINE_SCALES._replace(types=("int64",))

UNKNOWN_SUM = SumRule("ascending", "float32", on_chip="unknown")
_HCCL_SUM = SumRule("own_first", "stepwise", on_chip="hccl")
_AIV_SUM = SumRule("own_first", "stepwise", on_chip="rotated")
_A2_SMALL_M_SUM = SumRule(
    "ascending",
    "stepwise",
    from_zero=True,
    on_chip="rotated",
    scheme="unquantized",
    max_m=2048,
    min_n=513,
    max_output_elements=90 * 2**20 - 1,
)
_CCU_SUM = SumRule("ascending", "float32", from_zero=True, ranks=(4, 8))


def _int8(
    x1_scale: ScaleRule, x2_scale: ScaleRule, outputs: tuple[str, ...], *steps: Step
) -> Signature:
    signature = Signature("channel", (("int8",),), x1_scale, x2_scale, _ANY_BIAS, outputs, steps)
    return dataclasses.replace(signature, saturates=x2_scale is _WORDS)


def _a2_family(*sums: SumRule) -> Support:
    optional = LINE_SCALES._replace(optional=True)
    through_float16 = Step.X2_SCALE, Step.FLOAT16, Step.X1_SCALE, Step.BIAS
    signatures = (
        *sixteen_bit(_ANY_BIAS, scale_type=None),
        _int8(optional, LINE_SCALES, HALF_FLOATS, *BIAS_LAST),
        _int8(LINE_SCALES, _WORDS, ("float16",), *through_float16),
        _int8(NO_SCALE, _WORDS, ("float16",), Step.X2_SCALE),  # The kernel never adds this bias.
    )
    ai_cpu_signatures = sixteen_bit(("output",), scale_type=None)
    unchecked = ("empty", "empty_scale", "scale_shape", "bias_shape", "group_size")
    return Support(
        comm_modes=(
            CommMode(("aiv",), signatures, sums),
            CommMode(("ai_cpu", "aicpu"), ai_cpu_signatures, (_HCCL_SUM,), zero_bias_only=True),
        ),
        ranks=(2, 4, 8),
        statuses=dict.fromkeys((*unchecked, "quant_scale", "amax_out", "block_size")),
        k_range=_K_RANGE,
    )


_scaled = functools.partial(Signature, bias=("float32",), outputs=FLOATS, ignores_block_size=True)
_PER_TENSOR = _scaled("tensor", BYTE_FLOATS, TENSOR_SCALE, TENSOR_SCALE, steps=TRUNCATED)
# `matmul`, AllReduce and AllGather use this entry too.
PER_BLOCK = _scaled(
    "block", BYTE_FLOATS, BLOCK_SCALES, BLOCK_SCALES, bias=(), steps=(), group_size=(128,) * 3
)
MX_FP8 = _scaled("mx", (FP8,), MX_SCALES, MX_SCALES, steps=(Step.BIAS,), group_size=(1, 1, 32))
MX_FP4 = dataclasses.replace(
    MX_FP8,
    inputs=((E2M1,),),
    needs_even_axes=True,
    ignores_block_size=False,
    statuses={"scale_type": INVALID_ARGUMENT},
)
_SIGNATURES_950 = (
    *sixteen_bit(("output",), bias_type=INVALID_ARGUMENT, output_type=INVALID_ARGUMENT),
    _PER_TENSOR,
    PER_BLOCK,
    MX_FP8,
    MX_FP4,
)
_CHECKED_EARLY_ON_950 = (
    "comm_mode",
    "amax_out",
    "pairing",
    "missing_scale",
    "empty_scale",
    "scale_axes",
    "parity",
    "empty",
)

REDUCE_SCATTER = {
    "A2": _a2_family(_A2_SMALL_M_SUM, _AIV_SUM),
    "A3": _a2_family(_AIV_SUM),
    "950": Support(
        comm_modes=(
            CommMode(("ai_cpu",), _SIGNATURES_950, (_HCCL_SUM,)),
            CommMode(("ccu",), _SIGNATURES_950, (_CCU_SUM, UNKNOWN_SUM)),
        ),
        ranks=(2, 4, 8, 16, 32, 64),
        statuses=dict.fromkeys(_CHECKED_EARLY_ON_950, INVALID_ARGUMENT),
        k_range=_K_RANGE,
        empty_floats="mn",
        size_cap=(63, 256 * 2**20),
    ),
}


def _as_all_gather(support: Support, change: Callable[[Signature], list[Signature]]) -> Support:
    """Derives an AllGather entry from a ReduceScatter entry, by changing each signature."""
    modes = tuple(
        dataclasses.replace(mode, signatures=tuple(x for s in mode.signatures for x in change(s)))
        for mode in support.comm_modes
    )
    return dataclasses.replace(support, comm_modes=modes, size_cap=None)


def _all_gather_on_a2(signature: Signature) -> list[Signature]:
    signature = dataclasses.replace(signature, bias=())
    if signature.scheme == "unquantized":
        return [signature]
    int4 = dataclasses.replace(signature, inputs=(("int4",),), not_modelled="int4 matrices")
    return [signature, int4]


def _all_gather_on_950(signature: Signature) -> list[Signature]:
    if signature.scheme == "tensor":
        return [dataclasses.replace(signature, gathers_x1_scale=False)]
    if signature.scheme == "block":  # Each rank's rows must be whole blocks.
        return [dataclasses.replace(signature, m=Sizes(multiple=128))]
    return [signature]


ALL_GATHER = {
    "A2": _as_all_gather(REDUCE_SCATTER["A2"], _all_gather_on_a2),
    "A3": _as_all_gather(REDUCE_SCATTER["A3"], _all_gather_on_a2),
    "950": _as_all_gather(REDUCE_SCATTER["950"], _all_gather_on_950),
}
