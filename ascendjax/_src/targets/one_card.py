"""Tables for the one-card matmuls: QuantMatmul, WeightQuantBatchMatmul and the 16-bit matmul."""

import dataclasses
import functools

from ascendjax._src.targets.reduce_scatter import MX_FP4, MX_FP8, PER_BLOCK
from ascendjax._src.targets.schema import (
    BIAS_FIRST,
    BIAS_LAST,
    BYTE_FLOATS,
    E2M1,
    FLOATS,
    HALF_FLOATS,
    INVALID_ARGUMENT,
    LINE_SCALES,
    NO_SCALE,
    NULL_ARGUMENT,
    TENSOR_SCALE,
    TRUNCATED,
    CommMode,
    ScaleRule,
    Signature,
    Step,
    Support,
    sixteen_bit,
)

ANY_K = 0, 2**31 - 1
_MAX_AXIS_ON_A2 = 65535


def channel_or_tensor(*types: str) -> ScaleRule:
    """Returns the rule for a scale that is either per line or per tensor."""
    return ScaleRule(types, ((1, None), (None, None)), (1, 2))


WORDS = channel_or_tensor("int64")
FLOAT32_SCALES = channel_or_tensor("float32")
int8 = functools.partial(Signature, "channel", (("int8",),))
INT8_WITH_WORDS = int8(NO_SCALE, WORDS, ("int32",), ("float16",), BIAS_FIRST, saturates=True)


def weight_only(
    dtype: str, bias: tuple[str, ...], *, rounds_sum: bool, **more: object
) -> Signature:
    """Returns the signature of `T(x1 @ W + bias)`, with W = `T((x2 + offset) * scale)`, T = dtype.

    With `rounds_sum`, `x2 + offset` is rounded to T too.
    """
    first = (Step.OFFSET, Step.ROUND) if rounds_sum else (Step.OFFSET,)
    signature = Signature(
        "weight_only",
        ((dtype,),),
        NO_SCALE,
        channel_or_tensor(dtype)._replace(groups="of_32s"),
        bias,
        (dtype,),
        (Step.BIAS,),
        x2_types=("int8", "int4"),
        weight_steps=(*first, Step.X2_SCALE, Step.ROUND),
    )
    return dataclasses.replace(signature, **more)  # type: ignore[arg-type]


WEIGHT_ONLY_ON_A2 = (
    weight_only("float16", ("output",), rounds_sum=True),
    weight_only("bfloat16", ("float32",), rounds_sum=False),
)
WEIGHT_ONLY_ON_950 = (
    weight_only("float16", ("output",), rounds_sum=True),
    weight_only("bfloat16", ("output", "float32"), rounds_sum=True),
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


_SIXTEEN_BIT = sixteen_bit(("output", "float32"))
_QUANTIZED_ON_A2 = (
    INT8_WITH_WORDS,
    *_STATIC_INT8,
    *_per_token_int8(either_order=True),
)
_ON_A2 = (
    *_SIXTEEN_BIT,
    *(dataclasses.replace(s, max_last_axis=_MAX_AXIS_ON_A2) for s in _QUANTIZED_ON_A2),
    *(
        dataclasses.replace(s, max_axis=_MAX_AXIS_ON_A2, digit_kernel_rows=64)
        for s in WEIGHT_ONLY_ON_A2
    ),
)

FP8_WITH_WORDS = Signature(
    "channel", BYTE_FLOATS, NO_SCALE, WORDS, ("float32",), FLOATS, BIAS_FIRST
)
_ONE_SCALE = TENSOR_SCALE._replace(types=_STATIC.types)
INT8_PER_TENSOR = dataclasses.replace(
    INT8_WITH_WORDS, scheme="tensor", x2_scale=_ONE_SCALE, outputs=("bfloat16",), steps=TRUNCATED
)
_ON_950 = (
    *_SIXTEEN_BIT,
    dataclasses.replace(INT8_WITH_WORDS, outputs=HALF_FLOATS),
    INT8_PER_TENSOR,
    *_STATIC_INT8,
    *_per_token_int8(either_order=False),
    Signature("tensor", BYTE_FLOATS, TENSOR_SCALE, TENSOR_SCALE, (), FLOATS, TRUNCATED),
    Signature(
        "channel", BYTE_FLOATS, FLOAT32_SCALES, FLOAT32_SCALES, ("float32",), FLOATS, BIAS_LAST
    ),
    FP8_WITH_WORDS,
    PER_BLOCK,
    dataclasses.replace(
        PER_BLOCK,
        x1_scale=PER_BLOCK.x1_scale._replace(blocks=((1, 128),)),
        group_size=(1, 128, 128),
    ),
    MX_FP8,
    MX_FP4,
    dataclasses.replace(
        MX_FP8,
        inputs=(("float8_e4m3fn",),),
        x2_types=(E2M1,),
        bias=("output",),
        outputs=HALF_FLOATS,
        needs_transposed_x2=True,
        k_multiple=8,
    ),
    *WEIGHT_ONLY_ON_950,
)


def on_one_card(signatures: tuple[Signature, ...]) -> Support:
    """Returns the entry of an operator that has no ranks and no comm mode."""
    return Support(
        comm_modes=(CommMode((), signatures, ()),),
        ranks=(1,),
        statuses={"missing_scale": NULL_ARGUMENT},
        usual_status=INVALID_ARGUMENT,
        k_range=ANY_K,
        takes_empty_floats=True,
    )


MATMUL = {"A2": on_one_card(_ON_A2), "A3": on_one_card(_ON_A2), "950": on_one_card(_ON_950)}
