"""Reads the arguments of an operator, and describes them as a `Call`.

`read_call` is the entry point. It reads the arrays, separates their leading axes (ranks, experts or
a batch) from those of one product, and chooses the default output dtype. It looks at no values.
"""

from collections.abc import Mapping
from typing import cast

import jax
import numpy as np
from jax.typing import DTypeLike

from ascendjax._src.arguments import flag, float_array, scale_array
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.codecs import check_unpacked, plain_codes
from ascendjax._src.formats.table import dtype_name, element_type
from ascendjax._src.ops import scale_layouts
from ascendjax._src.ops.call import Arguments, Call, Keywords, MatrixArgument, read_group_size
from ascendjax._src.ops.group_list import read_group_list_type
from ascendjax._src.ops.operators import OPERATORS, Operator
from ascendjax._src.quantization.array import QuantizedArray, check_leaves_match, check_signed
from ascendjax._src.quantization.operand import Spec, array_or_shape, weight_axis
from ascendjax._src.quantization.tiling import Shape, tiling_of
from ascendjax._src.targets.chips import check_comm_mode_type, get_target
from ascendjax._src.targets.schema import BYTE_FLOATS, INVALID_ARGUMENT, NULL_ARGUMENT

_EXTRA_INPUTS = {name for operator in OPERATORS.values() for name in operator.extra_inputs}
_PER_EXPERT_INPUTS = ("x2", "x2_scale", "x2_offset", "bias")


def read_call(
    operator: Operator,
    x1: object,
    x2: object,
    ranks: int | None,
    keywords: Keywords,
    *,
    normalize_scales: bool = False,
) -> tuple[Call, Arguments[jax.Array]]:
    """Returns the description of a call, and its arrays. `plan_call` describes the options."""
    for name, matrix in (("x1", x1), ("x2", x2)):
        if matrix is None:
            raise AscendError(f"{name} is None; pass a matrix.", NULL_ARGUMENT)
    target, comm_mode = keywords.get("target"), keywords.get("comm_mode")
    target = None if target is None else get_target(target).name
    has_rank_axis = operator.has_ranks and ranks is None
    try:
        check_comm_mode_type(comm_mode)
        _check_extra_inputs(operator, keywords)
        arguments = _read_arguments(x1, x2, keywords)
        if normalize_scales or target is None:
            arguments = arguments._replace(
                x1=scale_layouts.normalize_scale(arguments.x1, has_rank_axis=has_rank_axis),
                x2=scale_layouts.normalize_scale(arguments.x2, has_rank_axis=has_rank_axis),
            )
        experts = 0
        batch: Shape = ()
        leading_axes: dict[str, int] = {}
        if has_rank_axis:
            ranks = _count_ranks(arguments)
            leading_axes = dict.fromkeys(arguments.by_name(), 1)
        elif operator.has_experts:
            experts = _count_experts(arguments)
            leading_axes = dict.fromkeys(_PER_EXPERT_INPUTS, 1)
            if _has_x1_scale_per_expert(arguments, experts, target):
                leading_axes["x1_scale"] = len(arguments.by_name()["x1_scale"].shape)
        elif operator.has_batch_axes and (batch := _batch_shape(arguments)):
            leading_axes = _count_batch_axes(arguments, batch)
        specs = _specs_of_one_product(arguments, leading_axes)
        _check_matrices(specs, has_rank_axis)
        output_type = _output_type(operator, keywords.get("output_dtype"), specs)
    except AscendError as error:
        if operator.has_experts:
            _check_no_tensor_lists({"x1": x1, "x2": x2, **keywords})
        raise AscendError(str(error), INVALID_ARGUMENT, argument=error.argument) from None
    call = Call(
        operator,
        specs,
        read_group_size(keywords.get("group_size")),
        output_type,
        target,
        comm_mode=None if comm_mode is None else comm_mode.lower(),
        ranks=1 if ranks is None else ranks,
        batch=batch,
        experts=experts,
        group_list_type=read_group_list_type(keywords.get("group_list_type")) if experts else None,
        leading_axes=tuple(
            (name, x.shape[: leading_axes[name]])
            for name, x in arguments.by_name().items()
            if leading_axes.get(name) and not has_rank_axis
        ),
    )
    return call, arguments


def _check_extra_inputs(operator: Operator, keywords: Keywords) -> None:
    """Refuses an argument that only other operators have."""
    for name in sorted(_EXTRA_INPUTS.difference(operator.extra_inputs)):
        if keywords.get(name) is not None:
            operators = one_of(
                other.name for other in OPERATORS.values() if name in other.extra_inputs
            )
            raise AscendError(f"{operator.name} has no {name}; leave it out, or use {operators}.")


def _check_no_tensor_lists(arguments: Mapping[str, object]) -> None:
    """Explains an error that comes from torch_npu's way to pass each tensor, as `[w]`."""
    for name, x in arguments.items():
        if isinstance(x, list | tuple) and len(x) == 1 and getattr(x[0], "ndim", 0) > 0:
            raise AscendError(
                f"{name} is a list of one array, as torch_npu takes it. Pass the array itself, "
                f"{name}[0].",
                INVALID_ARGUMENT,
            ) from None


def _read_arguments(x1: object, x2: object, keywords: Keywords) -> Arguments[jax.Array]:
    stated = keywords.get("transpose_x2")
    transposed = None if stated is None else flag(stated, "transpose_x2")
    x1_argument = _read_matrix("x1", x1, keywords.get("x1_scale"), keywords.get("x1_dtype"), -1)
    if isinstance(x1, QuantizedArray) and x1.axis != -1:
        raise AscendError("x1 was not quantized along its last axis, k. Quantize it with axis=-1.")
    if x1_argument.zero_point is not None:
        raise AscendError(
            "x1 has zero points, which no operator takes. Use linear, which folds them into an "
            "int32 bias as the chip's pipeline does."
        )
    k_axis = -1 if transposed else -2
    if isinstance(x2, QuantizedArray) and x1_argument.codes.shape:
        k_axis = weight_axis("x2", x2, x1_argument.k, transposed=transposed)
    scale, label = keywords.get("x2_scale"), keywords.get("x2_dtype")
    x2_argument = _read_matrix("x2", x2, scale, label, k_axis, keywords.get("x2_offset"))
    bias, residual = keywords.get("bias"), keywords.get("residual")
    return Arguments(
        x1_argument,
        x2_argument,
        None if bias is None else array_or_shape(bias, "bias"),
        None if residual is None else array_or_shape(residual, "residual"),
    )


def _read_matrix(
    name: str, matrix: object, scale: object, label: object, k_axis: int, offset: object = None
) -> MatrixArgument[jax.Array]:
    """Reads the argument `name` with its `_scale`, its `_dtype` (the label) and its `_offset`.

    A `jax.ShapeDtypeStruct` may stand in place of any array.
    """
    tiling, zero_point = None, None
    if isinstance(matrix, QuantizedArray):
        _check_not_given_twice(name, matrix, scale, label, offset)
        check_leaves_match(matrix, name)
        tiling, zero_point = tiling_of(matrix.quantizer.granularity), matrix.zero_point
        scale, label, matrix = matrix.scale, matrix.quantizer.format, matrix.codes
    codes = array_or_shape(matrix, name)
    if codes.dtype == np.int32:
        raise AscendError(
            f"{name} is int32, which no operator multiplies. If it holds packed int4, pass "
            f"aclnn.unpack_int4({name}); otherwise convert it to int8."
        )
    elements = element_type(_dtype_in_jax(codes), label, name, f"{name}_dtype")
    check_unpacked(codes, elements, name)
    if tiling is None:
        check_signed(codes.dtype, elements, name)
    if scale is not None and not isinstance(scale, jax.ShapeDtypeStruct):
        scale = scale_array(scale, f"{name}_scale", may_be_words=True)
    if offset is not None:
        zero_point = _zero_point_from_offset(offset, f"{name}_offset")
    return MatrixArgument(plain_codes(codes), scale, elements, k_axis, zero_point, tiling)  # type: ignore[arg-type]


def _zero_point_from_offset(offset: object, argument: str) -> jax.Array:
    """Converts the vendor's offset, which is added, to a zero point, which is subtracted."""
    if isinstance(offset, jax.ShapeDtypeStruct):
        return cast(jax.Array, offset)
    return cast(jax.Array, -float_array(scale_array(offset, argument), argument))


def _check_not_given_twice(
    name: str, q: QuantizedArray, scale: object, label: object, offset: object
) -> None:
    """Refuses keywords that repeat or contradict what a QuantizedArray holds."""
    for part, given in (("scale", scale), ("offset", offset)):
        if given is not None:
            raise AscendError(
                f"{name} is a QuantizedArray, which has its {part}; leave {name}_{part} out."
            )
    if label is not None and dtype_name(label, f"{name}_dtype") != q.quantizer.format:
        raise AscendError(
            f"{name}_dtype is {label!r}, but {name} is {q.quantizer.format}; leave it out."
        )


def _dtype_in_jax(x: jax.Array | np.ndarray | jax.ShapeDtypeStruct) -> np.dtype:
    """Returns the dtype that JAX gives `x`. float64 becomes float32 unless x64 is on."""
    if x.dtype == np.float64 and not isinstance(x, jax.ShapeDtypeStruct):
        return np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    return x.dtype


def _count_ranks(arguments: Arguments[jax.Array]) -> int:
    """Returns the length of the leading rank axis, which every array must have."""
    shape, arrays = arguments.x1.codes.shape, arguments.by_name()
    if len(shape) != 3 or shape[0] == 0:
        raise AscendError(
            f"x1 has shape {shape}, but here it is (ranks, m, k). Use split_k to shard whole "
            "matrices. The operator for one card is matmul, and for one partial quant_matmul."
        )
    ranks = shape[0]
    for name, x in arrays.items():
        if x.shape[:1] != (ranks,):
            raise AscendError(
                f"{name} has shape {x.shape}, but every array needs a leading axis of {ranks} "
                f"ranks, as x1 has. To give all ranks one value, use np.stack([{name}] * {ranks})."
            )
    return ranks


def _count_experts(arguments: Arguments[jax.Array]) -> int:
    """Returns the length of the leading axis of x2, and of its scale, offset and bias."""
    shape = arguments.x2.codes.shape
    if len(shape) != 3 or shape[0] == 0:
        raise AscendError(
            f"x2 has shape {shape}, but here it is (experts, k, n). For one weight, use matmul."
        )
    experts = shape[0]
    for name, x in arguments.by_name().items():
        if name in _PER_EXPERT_INPUTS and x.shape[:1] != (experts,):
            raise AscendError(
                f"{name} has shape {x.shape}, but it needs a leading axis of {experts} experts, as "
                "x2 has. Each expert has its own; to quantize each per tensor, vmap over quantize."
            )
    return experts


def _has_x1_scale_per_expert(
    arguments: Arguments[jax.Array], experts: int, target: str | None
) -> bool:
    """Whether x1 is in 8-bit floats and has one scale for each expert. `(M,)` is per token."""
    x1, x2 = arguments.x1, arguments.x2
    is_byte_float = any(x1.element_type in group for group in BYTE_FLOATS)
    if x1.scale is None or x1.quantizer_tiling is not None or not is_byte_float:
        return False
    if x2.scale is not None and x2.scale.ndim > 2:  # Then (E, 1) may be a grid of blocks.
        return False
    if x1.codes.shape[:1] != (experts,):
        return x1.scale.shape in ((experts,), (experts, 1))
    return x1.scale.shape == (experts, 1) and experts > 1 and target == "950"


def _batch_shape(arguments: Arguments[jax.Array]) -> Shape:
    """Broadcasts the leading axes of the two matrices."""
    x1, x2 = arguments.x1, arguments.x2
    try:
        return np.broadcast_shapes(x1.codes.shape[:-2], x2.codes.shape[:-2])
    except ValueError:
        raise AscendError(
            f"x1 is {x1.codes.shape} and x2 is {x2.codes.shape}, whose batch axes do not broadcast."
        ) from None


def _count_batch_axes(arguments: Arguments[jax.Array], batch: Shape) -> dict[str, int]:
    """Returns how many batch axes each array has. A scale or a bias may have none."""
    x1, x2, bias = arguments.x1, arguments.x2, arguments.bias
    counts = {
        "x1": max(x1.codes.ndim - 2, 0),
        "x2": max(x2.codes.ndim - 2, 0),
        "x1_scale": scale_layouts.count_batch_axes("x1", x1),
        "x2_scale": scale_layouts.count_batch_axes("x2", x2),
        "x2_offset": scale_layouts.count_batch_axes("x2", x2),
        "bias": 0 if bias is None else max(bias.ndim - 2, 0),
    }
    for name, x in arguments.by_name().items():
        leading = x.shape[: counts[name]]
        fits = all(
            size in (1, whole) for size, whole in zip(leading[::-1], batch[::-1], strict=False)
        )
        if not fits or len(leading) > len(batch):
            raise AscendError(
                f"{name} has shape {x.shape}, whose leading axes {leading} do not broadcast to the "
                f"batch, {batch}. Give it those axes, or none."
            )
    return counts


def _specs_of_one_product(
    arguments: Arguments[jax.Array], leading_axes: dict[str, int]
) -> Arguments[Spec]:
    """Returns the shape and type of each array, without its leading axes."""
    labels = {"x1": arguments.x1.element_type, "x2": arguments.x2.element_type}

    def spec(name: str, x: jax.Array) -> Spec:
        type_name = labels.get(name) or _dtype_in_jax(x).name
        if name.endswith("scale"):
            type_name = scale_layouts.scale_type_name(type_name)
        return Spec(x.shape[leading_axes.get(name, 0) :], type_name)

    return arguments.map(spec)


def _check_matrices(arguments: Arguments[Spec], has_rank_axis: bool) -> None:
    fix = "Reshape batch axes into m or use matmul; use simulate if the first axis is the ranks"
    if has_rank_axis:
        fix = "Use split_k to add the rank axis"
    for name, x, axes in (("x1", arguments.x1, "m, k"), ("x2", arguments.x2, "k, n")):
        if len(x.codes.shape) != 2:
            raise AscendError(f"{name} has shape {x.codes.shape} on a rank, not ({axes}). {fix}.")


def _output_type(
    operator: Operator, output_dtype: DTypeLike | None, arguments: Arguments[Spec]
) -> str:
    """Returns the name of the stated output dtype, or else of the default one."""
    if output_dtype is not None:
        return dtype_name(output_dtype, "output_dtype")
    is_unscaled = arguments.x1.scale is None and arguments.x2.scale is None
    if operator.takes_int32 and is_unscaled and arguments.x1.is_integer and arguments.x2.is_integer:
        return "int32"
    if arguments.x2.scale is not None and arguments.x2.scale.type == "int64":
        return "float16"
    x1_type = arguments.x1.element_type
    return x1_type if x1_type in ("float16", "float32") else "bfloat16"
