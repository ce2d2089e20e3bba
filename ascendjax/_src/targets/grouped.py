"""Tables for GroupedMatmul on each chip. The rows of x1 are grouped by expert."""

import dataclasses

from ascendjax._src.targets.one_card import (
    WEIGHT_ONLY_ON_950,
    WEIGHT_ONLY_ON_A2,
    int8,
    on_one_card,
)
from ascendjax._src.targets.reduce_scatter import MX_FP4, MX_FP8
from ascendjax._src.targets.schema import (
    BIAS_FIRST,
    BIAS_LAST,
    BYTE_FLOATS,
    FLOATS,
    HALF_FLOATS,
    LINE_SCALES,
    NO_SCALE,
    Signature,
    Step,
    sixteen_bit,
)

_PER_TOKEN = LINE_SCALES._replace(optional=True)
_BFLOAT16_LINE_SCALES = LINE_SCALES._replace(types=("bfloat16",))
_TO_INT32 = int8(NO_SCALE, NO_SCALE, ("int32",), ("int32",), (Step.BIAS,))


def _weight_only(
    signatures: tuple[Signature, ...], *, digit_kernel_rows: int, zero_group_offsets: bool
) -> list[Signature]:
    """Derives the grouped signatures: scales per channel, and for int4 also in groups along k."""
    derived = []
    for s in signatures:
        channels = LINE_SCALES._replace(types=s.x2_scale.types)
        per_channel = dataclasses.replace(s, x2_scale=channels)
        derived += [
            dataclasses.replace(
                per_channel, x2_types=("int8",), digit_kernel_rows=digit_kernel_rows
            ),
            dataclasses.replace(per_channel, x2_types=("int4",)),
            dataclasses.replace(
                s,
                x2_types=("int4",),
                x2_scale=channels._replace(groups="dividing_k"),
                zero_offset_only=zero_group_offsets,
            ),
        ]
    return derived


_FLOAT16, _BFLOAT16 = sixteen_bit(("output",))
_ON_A2 = (
    _FLOAT16,
    dataclasses.replace(_BFLOAT16, bias=("float32",)),
    int8(_PER_TOKEN, _BFLOAT16_LINE_SCALES, ("int32",), ("bfloat16",), BIAS_FIRST),
    int8(_PER_TOKEN, LINE_SCALES, ("int32",), ("float16",), BIAS_FIRST),
    _TO_INT32,
    *_weight_only(WEIGHT_ONLY_ON_A2, digit_kernel_rows=64, zero_group_offsets=True),
)
_ON_950 = (
    *sixteen_bit(("output", "float32")),
    *(
        int8(_PER_TOKEN, scales, bias, outputs, steps)
        for scales, outputs in ((_BFLOAT16_LINE_SCALES, ("bfloat16",)), (LINE_SCALES, HALF_FLOATS))
        for bias, steps in ((("int32",), BIAS_FIRST), (("float32", "output"), BIAS_LAST))
    ),
    _TO_INT32,
    Signature("channel", BYTE_FLOATS, LINE_SCALES, LINE_SCALES, (), FLOATS, BIAS_LAST),
    dataclasses.replace(MX_FP8, bias=()),
    MX_FP4,
    *_weight_only(WEIGHT_ONLY_ON_950, digit_kernel_rows=0, zero_group_offsets=False),
)

_A2 = dataclasses.replace(on_one_card(_ON_A2), max_experts=1024, stops_at_empty_pair=True)
GROUPED = {
    "A2": _A2,
    "A3": _A2,
    "950": dataclasses.replace(
        on_one_card(_ON_950), max_experts=1024, pairs_need_quantized_x1=True
    ),
}
