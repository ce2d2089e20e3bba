"""Tables for GroupedMatmul on each chip. The rows of x1 are grouped by expert.

A scale is described without its expert axis. So one with no axes has one value for each expert.
"""

import dataclasses
import functools
from collections.abc import Sequence

from ascendjax._src.targets.one_card import (
    FLOAT32,
    FLOAT_WEIGHT_ONLY,
    INT8_TO_INT8,
    LINE_WORDS,
    ROW_BLOCKS,
    W4A8,
    W4A8_MX,
    WEIGHT_ONLY_ON_950,
    WEIGHT_ONLY_ON_A2,
    changed,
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
    MAX_AXIS,
    NO_SCALE,
    TENSOR_SCALE,
    TRUNCATED,
    Int4Kernel,
    ScaleRule,
    Signature,
    Sizes,
    Step,
    sixteen_bit,
)

_PER_TOKEN = LINE_SCALES._replace(optional=True)
_PER_TENSOR = TENSOR_SCALE._replace(axes=(0, 1))
_PER_EXPERT = TENSOR_SCALE._replace(axes=(0,))
_TO_INT32 = int8(NO_SCALE, NO_SCALE, ("int32",), ("int32",), (Step.BIAS,))
_TO_INT8 = dataclasses.replace(INT8_TO_INT8, x2_scale=LINE_WORDS)
_ANY_LENGTH = range(1, 2**31)


def _in_groups(rule: ScaleRule, lengths: Sequence[int]) -> ScaleRule:
    return rule._replace(groups=lengths, whole_groups=True)


def _weight_only(signature: Signature, weights: str, groups: Sequence[int] = ()) -> Signature:
    """Derives a grouped signature, whose scales are per channel or in these groups along k."""
    scales = _in_groups(LINE_SCALES._replace(types=signature.x2_scale.types), groups)
    return dataclasses.replace(
        signature, x2_types=(weights,), x2_scale=scales, needs_even_axes=True
    )


_FLOAT16, _BFLOAT16 = sixteen_bit(("output",))
_BFLOAT16_LINE_SCALES = LINE_SCALES._replace(types=("bfloat16",))
_W4A8 = dataclasses.replace(
    W4A8,
    x2_scale=_in_groups(LINE_WORDS, _ANY_LENGTH),
    reads_sizes=True,
    transpose_x2=False,
    k=Sizes(high=18432, multiple=64),
    n=Sizes(multiple=8),
)
_W4A8_WITH_OFFSET = dataclasses.replace(
    _W4A8,
    x1_scale=LINE_SCALES._replace(axes=(2,)),
    x2_scale=LINE_WORDS,
    outputs=("float16",),
    offset_types=("float32",),
)
_INT4_IN_32S = _weight_only(WEIGHT_ONLY_ON_A2[1], "int4", (32,))
_ON_A2 = (
    _FLOAT16,
    dataclasses.replace(_BFLOAT16, bias=("float32",)),
    FLOAT32,
    int8(_PER_TOKEN, _BFLOAT16_LINE_SCALES, ("int32",), ("bfloat16",), BIAS_FIRST),
    int8(_PER_TOKEN, LINE_SCALES, ("int32",), ("float16",), BIAS_FIRST),
    dataclasses.replace(_TO_INT32, x2_scale=LINE_WORDS._replace(optional=True)),
    _TO_INT8,
    dataclasses.replace(
        _W4A8, int4_kernels=(Int4Kernel.DIGITS, Int4Kernel.DIGITS_FLOAT32, Int4Kernel.UNSPLIT)
    ),
    dataclasses.replace(_W4A8, bias=(), required=(), int4_kernels=(Int4Kernel.UNSPLIT,)),
    _W4A8_WITH_OFFSET,
    dataclasses.replace(
        _W4A8_WITH_OFFSET, required=("x2_offset",), not_modelled="W4A8 with an offset but no bias"
    ),
    dataclasses.replace(
        W4A8,
        inputs=(("int4",),),
        x2_types=None,
        x1_scale=_PER_TOKEN,
        x2_scale=_in_groups(LINE_WORDS, range(2, 2**31, 2)),
        bias=(),
        required=(),
        int4_kernels=(Int4Kernel.FLOAT16,),
        n=Sizes(multiple=8),
    ),
    *changed(
        (_weight_only(s, "int8") for s in WEIGHT_ONLY_ON_A2),
        required=("x2_offset",),
        digit_kernel_rows=64,
    ),
    _weight_only(WEIGHT_ONLY_ON_A2[0], "int4", _ANY_LENGTH),
    # int4 has a digit kernel for two shapes.
    *(
        dataclasses.replace(
            _INT4_IN_32S,
            x2_scale=_INT4_IN_32S.x2_scale._replace(blocks=()),
            bias=(),
            offset_types=(),
            digit_kernel_rows=16,
            transpose_x2=True,
            k=Sizes(k, k),
            n=Sizes(n, n),
        )
        for k, n in ((2048, 7168), (7168, 4096))
    ),
    _weight_only(WEIGHT_ONLY_ON_A2[1], "int4", _ANY_LENGTH),
)


def _int8_on_950(scale_type: str, outputs: tuple[str, ...]) -> list[Signature]:
    lines, tensor = (rule._replace(types=(scale_type,)) for rule in (LINE_SCALES, _PER_TENSOR))
    float_bias = ("float32", "output")
    return [
        int8(_PER_TOKEN, lines, ("int32",), outputs, BIAS_FIRST),
        int8(_PER_TOKEN, lines, float_bias, outputs, BIAS_LAST),
        int8(LINE_SCALES, tensor, ("int32",), outputs, BIAS_FIRST),
        int8(NO_SCALE, tensor, ("int32",), outputs, TRUNCATED, saturates=True),
        int8(_PER_TOKEN, tensor, float_bias, outputs, BIAS_LAST),
    ]


_fp8 = functools.partial(Signature, "channel", BYTE_FLOATS, bias=(), outputs=FLOATS)
_WORDS = (LINE_WORDS, _PER_TENSOR._replace(types=LINE_WORDS.types))
_ON_950 = (
    *sixteen_bit(("output", "float32")),
    FLOAT32,
    *_int8_on_950("bfloat16", ("bfloat16",)),
    *_int8_on_950("float32", HALF_FLOATS),
    *(int8(NO_SCALE, x, ("int32",), HALF_FLOATS, BIAS_FIRST, saturates=True) for x in _WORDS),
    _TO_INT32,
    _TO_INT8,
    _fp8(_PER_TOKEN, LINE_SCALES, steps=BIAS_LAST),
    _fp8(_PER_EXPERT, LINE_SCALES, steps=BIAS_LAST),
    _fp8(LINE_SCALES, _PER_TENSOR, steps=BIAS_LAST),
    _fp8(_PER_EXPERT._replace(optional=True), _PER_TENSOR, steps=TRUNCATED),
    *(_fp8(NO_SCALE, words, steps=BIAS_FIRST) for words in _WORDS),
    ROW_BLOCKS,
    dataclasses.replace(MX_FP8, bias=()),
    MX_FP4,
    dataclasses.replace(W4A8_MX, k=Sizes(multiple=64), n=Sizes(multiple=64)),
    dataclasses.replace(
        W4A8,
        x2_scale=_in_groups(LINE_SCALES._replace(types=("float16", "float32")), _ANY_LENGTH),
        required=(),
        not_modelled="integer W4A8",
    ),
    *(_weight_only(s, "int8") for s in WEIGHT_ONLY_ON_950),
    *(_weight_only(s, "int4", (32, 64, 128, 256)) for s in WEIGHT_ONLY_ON_950),
    *FLOAT_WEIGHT_ONLY,
)

_support = functools.partial(on_one_card, max_experts=1024, empty_floats="mn", empty_codes="mn")
_A2 = _support(changed(_ON_A2, max_last_axis=MAX_AXIS), stops_at_empty_pair=True)
GROUPED = {"A2": _A2, "A3": _A2, "950": _support(_ON_950, pairs_need_quantized_x1=True)}
