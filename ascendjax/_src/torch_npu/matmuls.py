"""torch_npu's one-card matmuls, translated to `matmul`."""

from collections.abc import Sequence

import numpy as np

from ascendjax._src.formats.scale_words import pack_scale
from ascendjax._src.formats.table import E8M0, WIDE_FLOATS
from ascendjax._src.ops.operators import MATMUL
from ascendjax._src.torch_npu.calls import OneCardCall
from ascendjax._src.torch_npu.product import read_group_sizes, read_product
from ascendjax._src.torch_npu.refusals import check_unused, refusal
from ascendjax._src.torch_npu.tensors import TAGS, Argument, DType, Tensor, type_name


def npu_quant_matmul(
    target: str,
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: DType = None,
    x1_dtype: DType = None,
    x2_dtype: DType = None,
    pertoken_scale_dtype: DType = None,
    scale_dtype: DType = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> OneCardCall:
    """The product of two quantized matrices. The output is int8 unless `output_dtype` is given."""
    check_unused(y_scale=y_scale)
    left, right = Argument("x1", x1, x1_dtype), Argument("x2", x2, x2_dtype)
    if left.element_type in WIDE_FLOATS:
        raise refusal(
            "x1", f"is {left.element_type}; quantize it, or use npu_weight_quant_batchmatmul."
        )
    if scale is None:
        raise refusal("scale", "is None; pass a tensor.")
    is_w4a8 = left.element_type == "int8" and right.element_type in ("int32", "int4")
    if is_w4a8 and bias is not None:
        raise refusal("bias", "cannot go with an int8 x1 and an int4 x2; add it to the result.")
    product = read_product(
        "npu_quant_matmul",
        MATMUL,
        target,
        x1=left,
        x2=right,
        x1_scale=Argument("pertoken_scale", pertoken_scale, pertoken_scale_dtype),
        x2_scale=Argument("scale", scale, scale_dtype),
        bias=Argument("offset", offset) if is_w4a8 else Argument("bias", bias),
        x2_offset=Argument("offset", None if is_w4a8 else offset),
    )
    output = "int8" if output_dtype is None else type_name(output_dtype, "output_dtype")
    product = product.with_settings(output_dtype=output, group_size=read_group_sizes(group_sizes))
    product.names["group_size"] = "group_sizes"
    has_plain_integers = x1_dtype is None and left.element_type in ("int8", "int32")
    keeps_floats = output == "int32" or (output == "bfloat16" and has_plain_integers)
    scales, offsets = product.arrays["x2_scale"], product.arrays.get("x2_offset")
    if scales.dtype == np.float32 and pertoken_scale is None and not keeps_floats:
        product = product.with_arrays(x2_scale=pack_scale(scales, offsets))
    return OneCardCall([product])


def npu_weight_quant_batchmatmul(
    target: str,
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: DType = None,
) -> OneCardCall:
    """The product of a 16-bit matrix and a quantized weight, in the dtype of `x`."""
    check_unused(quant_scale=quant_scale, quant_offset=quant_offset, inner_precise=inner_precise)
    if antiquant_scale is None:
        raise refusal("antiquant_scale", "is None; pass a tensor.")
    left = Argument("x", x)
    if left.element_type not in WIDE_FLOATS:
        raise refusal("x", f"is {left.element_type}; for a quantized x, use npu_quant_matmul.")
    product = read_product(
        "npu_weight_quant_batchmatmul",
        MATMUL,
        target,
        x1=left,
        x2=Argument("weight", weight, weight_dtype),
        x1_scale=Argument("a scale of x", None),
        x2_scale=antiquant_argument("antiquant_scale", antiquant_scale),
        x2_offset=Argument("antiquant_offset", antiquant_offset),
        bias=Argument("bias", bias),
    )
    product.names["group_size"] = "antiquant_group_size"
    group_size = antiquant_group_size or None
    return OneCardCall(
        [product.with_settings(output_dtype=left.element_type, group_size=group_size)]
    )


def antiquant_argument(name: str, scale: Tensor | None) -> Argument:
    """Returns an `antiquant_scale`. It has no dtype tag, and its bytes are MX scales."""
    is_mx = scale is not None and Argument(name, scale).element_type == "uint8"
    return Argument(name, scale, TAGS[E8M0] if is_mx else None)
