"""Tables for MatmulAllReduce on each chip. The A3 does not have this operator."""

import dataclasses
import functools

from ascendjax._src.targets.one_card import (
    ANY_K,
    FLOAT32_SCALES,
    FLOAT_WEIGHT_ONLY,
    FP8_WITH_WORDS,
    INT8_PER_TENSOR,
    INT8_WITH_WORDS,
    NOT_EMPTY,
    WEIGHT_ONLY_ON_950,
    WEIGHT_ONLY_ON_A2,
    changed,
    channel_or_tensor,
    int8,
)
from ascendjax._src.targets.reduce_scatter import MX_FP4, MX_FP8, PER_BLOCK, UNKNOWN_SUM
from ascendjax._src.targets.schema import (
    BIAS_FIRST,
    BYTE_FLOATS,
    FLOATS,
    INVALID_ARGUMENT,
    LINE_SCALES,
    MAX_AXIS,
    NULL_ARGUMENT,
    TENSOR_SCALE,
    CommMode,
    Signature,
    Sizes,
    Step,
    SumRule,
    Support,
    sixteen_bit,
)

_BFLOAT16_SCALES = channel_or_tensor("bfloat16")
_INT8 = (
    INT8_WITH_WORDS,
    int8(LINE_SCALES, FLOAT32_SCALES, ("int32",), ("float16",), BIAS_FIRST),
    int8(
        LINE_SCALES._replace(optional=True), _BFLOAT16_SCALES, ("int32",), ("bfloat16",), BIAS_FIRST
    ),
)
_WEIGHT_SIZES = Sizes(high=MAX_AXIS)
_weight_only = functools.partial(changed, bias=("output",), k=_WEIGHT_SIZES, n=_WEIGHT_SIZES)
_ON_A2 = (
    *sixteen_bit(("output",)),
    *changed(_INT8, max_last_axis=MAX_AXIS),
    *_weight_only(WEIGHT_ONLY_ON_A2),
)

# The vendor's newest source rounds before it adds a 16-bit bias. Its July 2026 source does not.
_ROUNDS_BEFORE_BIAS = tuple(
    dataclasses.replace(s, steps=(Step.ROUND, Step.BIAS), other_steps=(s.steps,))
    for s in sixteen_bit(("output",))
)
_ONE_BFLOAT16_SCALE = TENSOR_SCALE._replace(types=("bfloat16",))
_ON_950 = (
    *_ROUNDS_BEFORE_BIAS,
    dataclasses.replace(INT8_PER_TENSOR, x2_scale=_ONE_BFLOAT16_SCALE),
    *_INT8,
    Signature(
        "channel", BYTE_FLOATS, LINE_SCALES, FLOAT32_SCALES, ("float32",), FLOATS, BIAS_FIRST
    ),
    FP8_WITH_WORDS,
    PER_BLOCK,
    dataclasses.replace(MX_FP8, transpose_x2=True),
    dataclasses.replace(MX_FP4, transpose_x2=True, needs_whole_scale_pairs=True),
    *_weight_only(
        dataclasses.replace(s, x2_scale=s.x2_scale._replace(groups=())) for s in WEIGHT_ONLY_ON_950
    ),
    # Only groups along k need aligned sizes.
    *(
        signature
        for weights, multiple in (("int8", 32), ("int4", 64))
        for sizes in [_WEIGHT_SIZES._replace(multiple=multiple)]
        for signature in _weight_only(WEIGHT_ONLY_ON_950, x2_types=(weights,), k=sizes, n=sizes)
    ),
    *_weight_only(FLOAT_WEIGHT_ONLY),
)

# The kernel adds the partials itself on 4 ranks, and on 8 unless k is large. Otherwise HCCL does.
_OWN_SUM = SumRule("ascending", "float32", from_zero=True, ranks=(8,))
_SUMS_ON_950 = (
    dataclasses.replace(_OWN_SUM, ranks=(4,)),
    dataclasses.replace(_OWN_SUM, scheme="unquantized"),
    dataclasses.replace(_OWN_SUM, scheme="weight_only", max_k=2047),
    dataclasses.replace(UNKNOWN_SUM, scheme="weight_only"),
    dataclasses.replace(_OWN_SUM, max_k=4607),
)


def _support(ranks: tuple[int, ...], *comm_modes: CommMode) -> Support:
    return Support(
        comm_modes,
        ranks,
        statuses={"missing_scale": NULL_ARGUMENT},
        usual_status=INVALID_ARGUMENT,
        k_range=ANY_K,
        empty_floats="mkn",
    )


_WITH_ROWS_ON_950 = changed(_ON_950, m=NOT_EMPTY)
ALL_REDUCE = {
    "A2": _support((1, 2, 4, 8), CommMode(("ai_cpu", "aicpu"), changed(_ON_A2, m=NOT_EMPTY), ())),
    "950": _support(
        (1, 2, 4, 8, 16, 32, 64),
        CommMode(("ai_cpu",), _WITH_ROWS_ON_950, _SUMS_ON_950),
        CommMode(("ccu",), _WITH_ROWS_ON_950, _SUMS_ON_950),
    ),
}
