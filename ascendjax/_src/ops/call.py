"""Splits a user's arguments into arrays and a hashable description of the call."""

import dataclasses
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypedDict

import jax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import flag
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.names import dtype_name
from ascendjax._src.formats.scale_words import WORD_TYPES
from ascendjax._src.formats.table import E8M0
from ascendjax._src.ops.group_size import GroupSize, read_group_size
from ascendjax._src.ops.held_scales import with_usual_scale
from ascendjax._src.ops.operators import Operator
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.operand import (
    Leaf,
    Operand,
    Spec,
    array_or_shape,
    dtype_in_jax,
    weight_axis,
)
from ascendjax._src.targets.chips import check_comm_mode_type, get_target
from ascendjax._src.targets.rows import INVALID_ARGUMENT, NULL_ARGUMENT

Matrix = ArrayLike | QuantizedArray
GroupSizeLike = int | Sequence[int]


class Keywords(TypedDict, total=False):
    """The keywords that the operators share. `quant_matmul` describes them."""

    bias: object
    x1_scale: object
    x2_scale: object
    group_size: GroupSizeLike | None
    transpose_x2: bool
    x1_dtype: DTypeLike | None
    x2_dtype: DTypeLike | None
    output_dtype: DTypeLike | None
    target: str | None
    comm_mode: str | None


class Inputs(NamedTuple, Generic[Leaf]):
    """The arrays of a call."""

    x1: Operand[Leaf]
    x2: Operand[Leaf]
    bias: Leaf | None = None

    def by_name(self) -> dict[str, Leaf]:
        """Each array that is present, under the name of its argument."""
        arrays = {
            "x1": self.x1.codes,
            "x2": self.x2.codes,
            "bias": self.bias,
            "x1_scale": self.x1.scale,
            "x2_scale": self.x2.scale,
        }
        return {name: x for name, x in arrays.items() if x is not None}


class Call(NamedTuple):
    """Everything about a call but its values: the key under which its plan is cached.

    `inputs` are one rank's. `ranks` is 1 for an operator that has none.
    """

    operator: Operator
    inputs: Inputs[Spec]
    group_size: GroupSize | None
    output_type: str
    target: str | None
    comm_mode: str | None
    ranks: int

    @property
    def m(self) -> int:
        return self.inputs.x1.lines

    @property
    def k(self) -> int:
        return self.inputs.x1.k

    @property
    def n(self) -> int:
        return self.inputs.x2.lines


def read_call(
    operator: Operator,
    x1: object,
    x2: object,
    ranks: int | None,
    keywords: Keywords,
    *,
    as_held: bool = False,
) -> tuple[Call, Inputs[jax.Array]]:
    """Reads shapes and dtypes only. With `ranks` None, a collective's arrays have a rank axis."""
    for name, matrix in (("x1", x1), ("x2", x2)):
        if matrix is None:
            raise AscendError(f"{name} is None; pass a matrix.", NULL_ARGUMENT)
    target, comm_mode = keywords.get("target"), keywords.get("comm_mode")
    target = None if target is None else get_target(target).name
    stacked = operator.has_ranks and ranks is None
    try:
        check_comm_mode_type(comm_mode)
        comm_mode = comm_mode and comm_mode.lower()
        inputs = _read_inputs(x1, x2, keywords)
        if as_held or target is None:
            left, right = (with_usual_scale(x, stacked=stacked) for x in (inputs.x1, inputs.x2))
            inputs = inputs._replace(x1=left, x2=right)
        if stacked:
            ranks = _length_of_rank_axis(inputs)
        specs = _describe(inputs, leading_axes=int(stacked))
        _check_matrices(specs, stacked)
        output_type = _output_type(keywords.get("output_dtype"), specs)
    except AscendError as error:
        raise AscendError(str(error), INVALID_ARGUMENT, argument=error.argument) from None
    group_size = read_group_size(keywords.get("group_size"))
    ranks = 1 if ranks is None else ranks
    return Call(operator, specs, group_size, output_type, target, comm_mode, ranks), inputs


def check_types(
    call: Call, inputs: Sequence[str], biases: Sequence[str], outputs: Sequence[str]
) -> None:
    """Refuses a matrix, bias or output whose type is not among these."""
    x1, x2, bias = call.inputs.x1, call.inputs.x2, call.inputs.bias
    for name, given, allowed in (
        ("x1", x1.element_type, inputs),
        ("x2", x2.element_type, inputs),
        ("bias", bias and bias.type, biases),
        ("output_dtype", call.output_type, outputs),
    ):
        if given and given not in allowed:
            complaint = f"{name} is {given}; it must be {one_of(dict.fromkeys(allowed))}"
            if call.target:
                complaint = f"On {call.target}, {complaint}, or take another target"
            raise AscendError(f"{complaint}.", INVALID_ARGUMENT)


def _read_inputs(x1: object, x2: object, keywords: Keywords) -> Inputs[jax.Array]:
    transposed = flag(keywords.get("transpose_x2", False), "transpose_x2")
    left = Operand.of("x1", x1, keywords.get("x1_scale"), keywords.get("x1_dtype"), -1)
    if isinstance(x1, QuantizedArray) and x1.axis != -1:
        raise AscendError("x1 was not quantized along its last axis, k. Quantize it with axis=-1.")
    k_axis = -1 if transposed else -2
    if isinstance(x2, QuantizedArray) and left.codes.shape:
        k_axis = weight_axis("x2", x2, left.k, transposed=transposed)
    right = Operand.of("x2", x2, keywords.get("x2_scale"), keywords.get("x2_dtype"), k_axis)
    bias = keywords.get("bias")
    return Inputs(left, right, None if bias is None else array_or_shape(bias, "bias"))


def _length_of_rank_axis(inputs: Inputs[jax.Array]) -> int:
    shape = inputs.x1.codes.shape
    if len(shape) != 3 or shape[0] == 0:
        raise AscendError(
            f"x1 has shape {shape}, but here it is (ranks, m, k). "
            "Use split_k to shard whole matrices, or quant_matmul for one rank."
        )
    ranks = shape[0]
    for name, x in inputs.by_name().items():
        if x.shape[:1] != (ranks,):
            raise AscendError(
                f"{name} has shape {x.shape}, but every array needs a leading axis of {ranks} "
                f"ranks, as x1 has. To give all ranks one value, use np.stack([{name}] * {ranks})."
            )
    return ranks


def _describe(inputs: Inputs[jax.Array], leading_axes: int) -> Inputs[Spec]:
    def spec(x: jax.Array | None, type_name: str | None = None) -> Spec | None:
        return (
            None if x is None else Spec(x.shape[leading_axes:], type_name or dtype_in_jax(x).name)
        )

    def operand(x: Operand[jax.Array]) -> Operand[Spec]:
        codes, scale = spec(x.codes, x.element_type), spec(x.scale, _scale_type(x.scale))
        return dataclasses.replace(x, codes=codes, scale=scale)  # type: ignore[arg-type,return-value]

    return Inputs(operand(inputs.x1), operand(inputs.x2), spec(inputs.bias))


def _scale_type(scale: jax.Array | None) -> str | None:
    """Integers are packed words, whatever JAX has left of them, and bytes are E8M0 codes."""
    if scale is None:
        return None
    name = dtype_in_jax(scale).name
    if name in WORD_TYPES:
        return "int64"
    return E8M0 if name == "uint8" else name


def _check_matrices(inputs: Inputs[Spec], stacked: bool) -> None:
    fix = "Reshape batch axes into m, or use simulate if the first axis is the ranks"
    if stacked:
        fix = "Use split_k to add the rank axis"
    for name, x, axes in (("x1", inputs.x1, "m, k"), ("x2", inputs.x2, "k, n")):
        if len(x.codes.shape) != 2:
            raise AscendError(f"{name} has shape {x.codes.shape} on a rank, not ({axes}). {fix}.")


def _output_type(output_dtype: DTypeLike | None, inputs: Inputs[Spec]) -> str:
    if output_dtype is not None:
        return dtype_name(output_dtype, "output_dtype")
    if inputs.x2.scale is not None and inputs.x2.scale.type == "int64":
        return "float16"
    x1_type = inputs.x1.element_type
    return x1_type if x1_type in ("float16", "float32") else "bfloat16"
