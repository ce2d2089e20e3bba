"""Tables for the one-card matmuls: QuantMatmul, WeightQuantBatchMatmul and the 16-bit matmul."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from ascendjax._src.formats.table import E8M0
from ascendjax._src.targets.reduce_scatter import MX_FP4, MX_FP8, PER_BLOCK
from ascendjax._src.targets.schema import (
    BIAS_FIRST,
    BIAS_LAST,
    BYTE_FLOATS,
    E2M1,
    FLOATS,
    FP8,
    HALF_FLOATS,
    INVALID_ARGUMENT,
    LINE_SCALES,
    MAX_AXIS,
    NO_SCALE,
    NULL_ARGUMENT,
    RUNTIME_ERROR,
    TENSOR_SCALE,
    TRUNCATED,
    CommMode,
    Int4Kernel,
    ScaleRule,
    Signature,
    Sizes,
    Step,
    Support,
    sixteen_bit,
)

ANY_K = 0, 2**31 - 1
NOT_EMPTY = Sizes(low=1)


def changed(signatures: Iterable[Signature], **fields: Any) -> tuple[Signature, ...]:
    """Returns copies of the signatures, with these fields replaced."""
    return tuple(dataclasses.replace(signature, **fields) for signature in signatures)


def channel_or_tensor(*types: str) -> ScaleRule:
    """Returns the rule for a scale that is either per line or per tensor."""
    return ScaleRule(types, ((1, None), (None, None)), (1, 2))


WORDS = channel_or_tensor("int64")
FLOAT32_SCALES = channel_or_tensor("float32")
int8 = functools.partial(Signature, "channel", (("int8",),))
INT8_WITH_WORDS = int8(NO_SCALE, WORDS, ("int32",), ("float16",), BIAS_FIRST, saturates=True)
FLOAT32 = Signature(
    "unquantized", (("float32",),), NO_SCALE, NO_SCALE, ("output",), ("float32",), (Step.BIAS,)
)
INT8_TO_INT8 = int8(NO_SCALE, WORDS, ("int32",), ("int8",), (*BIAS_FIRST, Step.TO_INT8))
LINE_WORDS = LINE_SCALES._replace(types=WORDS.types)
# The bias is the correction for the split into digits. The kernel applies it and both scales.
W4A8 = Signature(
    "int4",
    (("int8",),),
    LINE_SCALES,
    LINE_WORDS,
    ("float32",),
    HALF_FLOATS,
    (),
    x2_types=("int4",),
    saturates=True,
    int4_kernels=(Int4Kernel.DIGITS,),
    required=("bias",),
    needs_even_axes=True,
    batched=(),
)
W4A8_MX = dataclasses.replace(
    MX_FP8,
    inputs=(("float8_e4m3fn",),),
    x2_types=(E2M1,),
    bias=("output",),
    outputs=HALF_FLOATS,
    bias_shift=6,
    transpose_x2=True,
    batched=(),
)
# x1 has a scale for each row and 128 values of k.
ROW_BLOCKS = dataclasses.replace(
    PER_BLOCK, x1_scale=PER_BLOCK.x1_scale._replace(blocks=((1, 128),)), group_size=(1, 128, 128)
)


def weight_only(dtype: str, bias: tuple[str, ...], *, rounds_sum: bool) -> Signature:
    """Returns the signature of `T(x1 @ W + bias)`, with W = `T((x2 + offset) * scale)`, T = dtype.

    With `rounds_sum`, `x2 + offset` is rounded to T too.
    """
    first = (Step.OFFSET, Step.ROUND) if rounds_sum else (Step.OFFSET,)
    return Signature(
        "weight_only",
        ((dtype,),),
        NO_SCALE,
        channel_or_tensor(dtype)._replace(groups=range(32, 2**31, 32)),
        bias,
        (dtype,),
        (Step.BIAS,),
        x2_types=("int8", "int4"),
        weight_steps=(*first, Step.X2_SCALE, Step.ROUND),
        offset_types=(dtype,),
        batched=(),
    )


WEIGHT_ONLY_ON_A2 = (
    weight_only("float16", ("output",), rounds_sum=True),
    weight_only("bfloat16", ("float32",), rounds_sum=False),
)
WEIGHT_ONLY_ON_950 = (
    weight_only("float16", ("output",), rounds_sum=True),
    weight_only("bfloat16", ("output", "float32"), rounds_sum=True),
)
FLOAT_WEIGHT_ONLY = tuple(
    dataclasses.replace(
        s,
        x2_scale=s.x2_scale._replace(types=(*s.x2_scale.types, *mx), axes=(0, 1, 2, 3)),
        x2_types=types,
        offset_types=(),
        not_modelled="weight-only calls with FP8, HiFloat8 or FP4 weights",
    )
    for s in WEIGHT_ONLY_ON_950
    for types, mx in (((*FP8, "hifloat8"), ()), ((E2M1,), (E8M0,)))
)

_STATIC = channel_or_tensor("float32", "bfloat16")
_STATIC_INT8 = (
    int8(NO_SCALE, _STATIC, ("int32",), ("bfloat16",), BIAS_FIRST),
    int8(NO_SCALE, _STATIC, ("float32", "bfloat16"), ("bfloat16",), BIAS_LAST),
    int8(NO_SCALE, _STATIC, ("int32",), ("int32",), (Step.BIAS,)),  # The scale goes unused.
)


def _per_token_int8(*, either_order: bool) -> tuple[Signature, ...]:
    """With `either_order`, the chip has a second kernel, which multiplies the two scales first."""
    return tuple(
        int8(
            LINE_SCALES,
            channel_or_tensor(scale_type),
            bias,
            outputs,
            steps,
            other_steps=(second_kernel,) if either_order else (),
        )
        for scale_type, outputs in (("float32", HALF_FLOATS), ("bfloat16", ("bfloat16",)))
        for bias, steps, second_kernel in (
            (("int32",), BIAS_FIRST, (Step.BIAS, Step.SCALES)),
            (("float32", "output"), BIAS_LAST, (Step.SCALES, Step.BIAS)),
        )
    )


def _as_w4a4(*signatures: Signature) -> tuple[Signature, ...]:
    return changed(signatures, inputs=(("int4",),), needs_even_axes=True, batched=("x1",))


_UNQUANTIZED = (
    *sixteen_bit(("output", "float32")),
    dataclasses.replace(FLOAT32, not_modelled="float32 matrices"),
)
# The chip checks this offset, but reads only the one in the scale words.
_TO_INT8 = dataclasses.replace(INT8_TO_INT8, offset_types=("float32",))
_INT8_BLOCKS = dataclasses.replace(
    ROW_BLOCKS, inputs=(("int8",),), bias=("float32",), outputs=("bfloat16",), steps=(Step.BIAS,)
)
_PER_TOKEN_ON_A2 = _per_token_int8(either_order=True)
_INT32_SIZES = Sizes(high=2**31 - 1)
_WEIGHT_SIZES = Sizes(1, MAX_AXIS)
_W4A8_MAX_K = 29576
_ON_A2 = (
    *_UNQUANTIZED,
    *changed(
        (INT8_WITH_WORDS, *_STATIC_INT8, _TO_INT8, *_as_w4a4(INT8_WITH_WORDS, *_PER_TOKEN_ON_A2)),
        m=_INT32_SIZES,
        n=_INT32_SIZES,
        max_last_axis=MAX_AXIS,
    ),
    *changed(_PER_TOKEN_ON_A2, m=_INT32_SIZES, n=_INT32_SIZES),
    dataclasses.replace(
        _INT8_BLOCKS,
        required=("bias",),
        bias_starts_sum=True,
        transpose_x2=True,
        k=Sizes(multiple=512),
        n=Sizes(multiple=256),
        batched=(),
    ),
    dataclasses.replace(W4A8, k=Sizes(high=_W4A8_MAX_K, multiple=2)),
    dataclasses.replace(
        W4A8,
        x1_scale=LINE_SCALES._replace(axes=(2,)),
        x2_scale=LINE_WORDS._replace(blocks=(), axes=(2,), groups=(256,), whole_groups=True),
        transpose_x2=False,
        k=Sizes(high=_W4A8_MAX_K, multiple=256),
    ),
    *changed(
        WEIGHT_ONLY_ON_A2,
        m=NOT_EMPTY,
        k=_WEIGHT_SIZES,
        n=_WEIGHT_SIZES,
        needs_even_axes=True,
        digit_kernel_rows=64,
    ),
)

FP8_WITH_WORDS = Signature(
    "channel", BYTE_FLOATS, NO_SCALE, WORDS, ("float32",), FLOATS, BIAS_FIRST
)
_ONE_SCALE = TENSOR_SCALE._replace(types=_STATIC.types)
INT8_PER_TENSOR = dataclasses.replace(
    INT8_WITH_WORDS, scheme="tensor", x2_scale=_ONE_SCALE, outputs=("bfloat16",), steps=TRUNCATED
)
_PER_TOKEN_ON_950 = _per_token_int8(either_order=False)
_ON_950 = (
    *_UNQUANTIZED,
    dataclasses.replace(INT8_WITH_WORDS, outputs=HALF_FLOATS),
    INT8_PER_TENSOR,
    *_STATIC_INT8,
    _TO_INT8,
    *_PER_TOKEN_ON_950,
    _INT8_BLOCKS,
    *_as_w4a4(INT8_WITH_WORDS, *_PER_TOKEN_ON_950),
    Signature("tensor", BYTE_FLOATS, TENSOR_SCALE, TENSOR_SCALE, (), FLOATS, TRUNCATED),
    Signature(
        "channel", BYTE_FLOATS, FLOAT32_SCALES, FLOAT32_SCALES, ("float32",), FLOATS, BIAS_LAST
    ),
    FP8_WITH_WORDS,
    PER_BLOCK,
    ROW_BLOCKS,
    MX_FP8,
    dataclasses.replace(MX_FP4, k=Sizes(low=4)),
    dataclasses.replace(W4A8_MX, m=NOT_EMPTY, k=Sizes(multiple=8), n=NOT_EMPTY),
    *changed(
        (*WEIGHT_ONLY_ON_950, *FLOAT_WEIGHT_ONLY),
        m=NOT_EMPTY,
        k=NOT_EMPTY,
        n=NOT_EMPTY,
        needs_even_axes=True,
    ),
)


def on_one_card(signatures: tuple[Signature, ...], **fields: Any) -> Support:
    """Returns the entry of an operator that has no ranks and no comm mode."""
    support = Support(
        comm_modes=(CommMode((), signatures, ()),),
        ranks=(1,),
        statuses={"missing_scale": NULL_ARGUMENT},
        usual_status=INVALID_ARGUMENT,
        k_range=ANY_K,
        empty_floats="mkn",
    )
    return dataclasses.replace(support, **fields)


_A2 = on_one_card(_ON_A2)
MATMUL = {
    "A2": _A2,
    "A3": _A2,
    "950": on_one_card(
        _ON_950,
        empty_codes="mn",
        statuses={**_A2.statuses, "int8 with int4": RUNTIME_ERROR},
    ),
}
