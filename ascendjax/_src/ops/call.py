"""Splits a user's arguments into arrays and a hashable description of the call.

The axes that stand before one product's own: of ranks, of experts, or of a batch.

The vendor's groupSize: (M, N, K) in 16 bits each.

Scales as frameworks hold them, put into the form that the operators take.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src import exact
from ascendjax._src.arguments import AnyArray, flag
from ascendjax._src.errors import AscendError, one_of, static_int
from ascendjax._src.formats.scale_words import WORD_TYPES
from ascendjax._src.formats.table import E8M0, WIDE_FLOATS, dtype_name
from ascendjax._src.ops.group_list import GroupListName, read_group_list_type
from ascendjax._src.ops.operators import OPERATORS, Operator
from ascendjax._src.quantization.array import E8M0_DTYPES, QuantizedArray
from ascendjax._src.quantization.operand import (
    Leaf,
    Operand,
    Spec,
    array_or_shape,
    dtype_in_jax,
    weight_axis,
)
from ascendjax._src.quantization.tiling import MX, Shape
from ascendjax._src.targets.chips import check_comm_mode_type, get_target
from ascendjax._src.targets.rows import INVALID_ARGUMENT, NULL_ARGUMENT, TILING_FAILED

Matrix = ArrayLike | QuantizedArray
GroupSizeLike = int | Sequence[int]
GroupList = ArrayLike | Sequence[int] | Sequence[Sequence[int]]
_EXTRA_INPUTS = {name for row in OPERATORS.values() for name in row.extra_inputs}
Changed = TypeVar("Changed", bound=jax.Array | np.ndarray | Spec)


class Keywords(TypedDict, total=False):
    """The keywords that the operators share. `quant_matmul` and `matmul` describe them."""

    bias: object
    x1_scale: object
    x2_scale: object
    x2_offset: object
    residual: object
    group_list: object
    group_list_type: object
    group_size: GroupSizeLike | None
    transpose_x2: bool | None
    x1_dtype: DTypeLike | None
    x2_dtype: DTypeLike | None
    output_dtype: DTypeLike | None
    target: str | None
    comm_mode: str | None


class Inputs(NamedTuple, Generic[Leaf]):
    """The arrays of a call. `groups` is a group list, as `group_list.read_groups` gives it."""

    x1: Operand[Leaf]
    x2: Operand[Leaf]
    bias: Leaf | None = None
    residual: Leaf | None = None
    groups: Leaf | None = None

    def by_name(self) -> dict[str, Leaf]:
        """Each array but the groups, if present, under the name of its argument."""
        arrays = {
            "x1": self.x1.codes,
            "x2": self.x2.codes,
            "bias": self.bias,
            "x1_scale": self.x1.scale,
            "x2_scale": self.x2.scale,
            "x2_offset": self.x2.zero_point,
            "residual": self.residual,
        }
        return {name: x for name, x in arrays.items() if x is not None}

    def mapped(self, change: Callable[[str, Leaf], Changed]) -> "Inputs[Changed]":
        """The inputs with `change(name, array)` for each array that `by_name` gives."""
        new = {name: change(name, x) for name, x in self.by_name().items()}

        def operand(name: str, x: Operand[Leaf]) -> Operand[Changed]:
            scale, zero_point = new.get(f"{name}_scale"), new.get(f"{name}_offset")
            return Operand(new[name], scale, x.element_type, x.tiling, x.k_axis, zero_point)

        x1, x2 = operand("x1", self.x1), operand("x2", self.x2)
        return Inputs(x1, x2, new.get("bias"), new.get("residual"))


GroupSize = tuple[int, int, int]


class Call(NamedTuple):
    """Everything about a call but its values: the key under which its plan is cached.

    `inputs` are those of one product: of one rank, one expert or one entry of the `batch`. `ranks`
    is 1 for an operator that has none.
    """

    operator: Operator
    inputs: Inputs[Spec]
    group_size: GroupSize | None
    output_type: str
    target: str | None
    comm_mode: str | None
    ranks: int
    batch: Shape = ()
    experts: int = 0
    group_list_type: GroupListName | None = None

    @property
    def m(self) -> int:
        return self.inputs.x1.lines

    @property
    def k(self) -> int:
        return self.inputs.x1.k

    @property
    def n(self) -> int:
        return self.inputs.x2.lines

    @property
    def is_weight_only(self) -> bool:
        """Whether x2 is turned into floats before the product."""
        x1, x2 = self.inputs.x1, self.inputs.x2
        has_plain_x1 = x1.element_type in WIDE_FLOATS and x1.scale is None
        has_float_scale = x2.scale is None or x2.scale.type in WIDE_FLOATS
        return (
            self.operator.takes_checkpoints and has_plain_x1 and x2.is_integer and has_float_scale
        )

    @property
    def bias_shapes(self) -> list[Shape]:
        return [(self.n,), (1, self.n)] if self.operator.takes_checkpoints else [(self.n,)]

    def with_batch_axes(self, inputs: Inputs[AnyArray]) -> Inputs[AnyArray]:
        """Gives every array all the batch axes, with length 1 for those that it lacks."""
        specs = self.inputs.by_name()

        def padded(name: str, x: AnyArray) -> AnyArray:
            missing = len(self.batch) + len(specs[name].shape) - x.ndim
            return x.reshape((1,) * missing + x.shape)

        return inputs.mapped(padded)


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
        _check_extra_inputs(operator, keywords)
        inputs = _read_inputs(x1, x2, keywords)
        if as_held or target is None:
            left, right = (with_usual_scale(x, stacked=stacked) for x in (inputs.x1, inputs.x2))
            inputs = inputs._replace(x1=left, x2=right)
        leading = _leading_axes(operator, inputs, stacked)
        specs = _describe(inputs, leading.counts)
        _check_matrices(specs, stacked)
        output_type = _output_type(operator, keywords.get("output_dtype"), specs)
    except AscendError as error:
        raise AscendError(str(error), INVALID_ARGUMENT, argument=error.argument) from None
    group_size = read_group_size(keywords.get("group_size"))
    ranks = 1 if ranks is None else ranks
    call = Call(operator, specs, group_size, output_type, target, comm_mode, ranks)
    if stacked:
        return call._replace(ranks=leading.shape[0]), inputs
    if operator.has_experts:
        kind = read_group_list_type(keywords.get("group_list_type"))
        return call._replace(experts=leading.shape[0], group_list_type=kind), inputs
    return call._replace(batch=leading.shape), inputs


def check_types(
    call: Call, inputs: Sequence[str], biases: Sequence[str], outputs: Sequence[str]
) -> None:
    """Refuses a matrix, bias or output whose type is not among these."""
    x1, x2, bias = call.inputs.x1, call.inputs.x2, call.inputs.bias
    if bias and bias.type == "int32" and not call.operator.takes_checkpoints:
        raise AscendError(
            f"bias is int32, which {call.operator.name} does not take. Such a bias goes before the "
            "scales, so do not convert it to a float: use matmul, or matmul_all_reduce.",
            INVALID_ARGUMENT,
        )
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
                if given == "float32" and name in ("x1", "x2"):
                    complaint += ". If it was saved widened, cast it back or set dtype in case.toml"
            raise AscendError(f"{complaint}.", INVALID_ARGUMENT)


def _read_inputs(x1: object, x2: object, keywords: Keywords) -> Inputs[jax.Array]:
    stated = keywords.get("transpose_x2")
    transposed = None if stated is None else flag(stated, "transpose_x2")
    left = Operand.of("x1", x1, keywords.get("x1_scale"), keywords.get("x1_dtype"), -1)
    if isinstance(x1, QuantizedArray) and x1.axis != -1:
        raise AscendError("x1 was not quantized along its last axis, k. Quantize it with axis=-1.")
    if left.zero_point is not None:
        raise AscendError(
            "x1 has zero points, which no operator takes. Use linear, which folds them into an "
            "int32 bias as the chip's pipeline does."
        )
    k_axis = -1 if transposed else -2
    if isinstance(x2, QuantizedArray) and left.codes.shape:
        k_axis = weight_axis("x2", x2, left.k, transposed=transposed)
    scale, label = keywords.get("x2_scale"), keywords.get("x2_dtype")
    right = Operand.of("x2", x2, scale, label, k_axis, keywords.get("x2_offset"))
    bias, residual = keywords.get("bias"), keywords.get("residual")
    return Inputs(
        left,
        right,
        None if bias is None else array_or_shape(bias, "bias"),
        None if residual is None else array_or_shape(residual, "residual"),
    )


def _check_extra_inputs(operator: Operator, keywords: Keywords) -> None:
    for name in sorted(_EXTRA_INPUTS.difference(operator.extra_inputs)):
        if keywords.get(name) is not None:
            takers = one_of(row.name for row in OPERATORS.values() if name in row.extra_inputs)
            raise AscendError(f"{operator.name} has no {name}; leave it out, or use {takers}.")


class LeadingAxes(NamedTuple):
    """Their shape, and how many of them each argument has. One that is not listed has none."""

    shape: Shape
    counts: dict[str, int]


def _leading_axes(operator: Operator, inputs: Inputs[jax.Array], stacked: bool) -> LeadingAxes:
    if stacked:
        return rank_axis(inputs)
    if operator.has_experts:
        return expert_axis(inputs)
    if operator.has_batch_axes:
        return batch_axes(inputs)
    return LeadingAxes((), {})


def _describe(inputs: Inputs[jax.Array], leading: dict[str, int]) -> Inputs[Spec]:
    labels = {"x1": inputs.x1.element_type, "x2": inputs.x2.element_type}

    def spec(name: str, x: jax.Array) -> Spec:
        type_name = labels.get(name) or dtype_in_jax(x).name
        if name.endswith("scale"):
            type_name = _scale_type(type_name)
        return Spec(x.shape[leading.get(name, 0) :], type_name)

    return inputs.mapped(spec)


def _scale_type(name: str) -> str:
    """Integers are packed words, whatever JAX has left of them, and bytes are E8M0 codes."""
    if name in WORD_TYPES:
        return "int64"
    return E8M0 if name == "uint8" else name


def _check_matrices(inputs: Inputs[Spec], stacked: bool) -> None:
    fix = "Reshape batch axes into m or use matmul; use simulate if the first axis is the ranks"
    if stacked:
        fix = "Use split_k to add the rank axis"
    for name, x, axes in (("x1", inputs.x1, "m, k"), ("x2", inputs.x2, "k, n")):
        if len(x.codes.shape) != 2:
            raise AscendError(f"{name} has shape {x.codes.shape} on a rank, not ({axes}). {fix}.")


def _output_type(operator: Operator, output_dtype: DTypeLike | None, inputs: Inputs[Spec]) -> str:
    if output_dtype is not None:
        return dtype_name(output_dtype, "output_dtype")
    is_unscaled = inputs.x1.scale is None and inputs.x2.scale is None
    if operator.takes_checkpoints and is_unscaled and inputs.x1.is_integer and inputs.x2.is_integer:
        return "int32"
    if inputs.x2.scale is not None and inputs.x2.scale.type == "int64":
        return "float16"
    x1_type = inputs.x1.element_type
    return x1_type if x1_type in ("float16", "float32") else "bfloat16"


if TYPE_CHECKING:
    pass

_OF_EACH_EXPERT = ("x2", "x2_scale", "x2_offset", "bias")


def rank_axis(inputs: "Inputs[jax.Array]") -> LeadingAxes:
    """Every array has one axis for the ranks."""
    shape, arrays = inputs.x1.codes.shape, inputs.by_name()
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
    return LeadingAxes((ranks,), dict.fromkeys(arrays, 1))


def expert_axis(inputs: "Inputs[jax.Array]") -> LeadingAxes:
    """x2, and all that goes with it, has one axis for the experts."""
    shape = inputs.x2.codes.shape
    if len(shape) != 3 or shape[0] == 0:
        raise AscendError(
            f"x2 has shape {shape}, but here it is (experts, k, n). For one weight, use matmul."
        )
    experts = shape[0]
    for name, x in inputs.by_name().items():
        if name in _OF_EACH_EXPERT and x.shape[:1] != (experts,):
            raise AscendError(
                f"{name} has shape {x.shape}, but it needs a leading axis of {experts} experts, as "
                "x2 has. Each expert has its own; to quantize each per tensor, vmap over quantize."
            )
    return LeadingAxes((experts,), dict.fromkeys(_OF_EACH_EXPERT, 1))


def batch_axes(inputs: "Inputs[jax.Array]") -> LeadingAxes:
    """The matrices' leading axes broadcast. A scale or a bias may have them too, or serve all."""
    x1, x2, bias = inputs.x1, inputs.x2, inputs.bias
    try:
        batch = np.broadcast_shapes(x1.codes.shape[:-2], x2.codes.shape[:-2])
    except ValueError:
        raise AscendError(
            f"x1 is {x1.codes.shape} and x2 is {x2.codes.shape}, whose batch axes do not broadcast."
        ) from None
    if not batch:
        return LeadingAxes((), {})
    counts = {
        "x1": max(x1.codes.ndim - 2, 0),
        "x2": max(x2.codes.ndim - 2, 0),
        "x1_scale": _batch_axes_of_scale("x1", x1),
        "x2_scale": _batch_axes_of_scale("x2", x2),
        "x2_offset": _batch_axes_of_scale("x2", x2),
        "bias": 0 if bias is None else max(bias.ndim - 2, 0),
    }
    for name, x in inputs.by_name().items():
        own = x.shape[: counts[name]]
        fits = all(size in (1, whole) for size, whole in zip(own[::-1], batch[::-1], strict=False))
        if not fits or len(own) > len(batch):
            raise AscendError(
                f"{name} has shape {x.shape}, whose leading axes {own} do not broadcast to the "
                f"batch, {batch}. Give it those axes, or none."
            )
    return LeadingAxes(batch, counts)


def _batch_axes_of_scale(name: str, x: Operand[jax.Array]) -> int:
    own = x.codes.ndim - 2
    if x.scale is None or own <= 0:
        return 0
    if x.tiling is None or not x.tiling.per_tensor:
        return max(x.scale.ndim - (3 if x.scale.dtype.name in E8M0_DTYPES else 2), 0)
    stacked = min(x.scale.ndim - 1, own)
    if 0 < stacked < own:
        raise AscendError(
            f"{name} is {x.codes.shape} with per-tensor scales {x.scale.shape}, which cover only "
            "some of its batch axes. Map matmul over those with vmap."
        )
    return stacked


def pack_group_size(group_size: Sequence[int]) -> int:
    """Packs `(M, N, K)` as `K | N << 16 | M << 32`.

    Examples:
        >>> aj.aclnn.pack_group_size((1, 1, 32))
        4295032864
    """
    if not isinstance(group_size, tuple | list) or len(group_size) != 3:
        raise AscendError(f"group_size is {group_size!r}; give (M, N, K).", TILING_FAILED)
    m, n, k = (_field(size, 2**16 - 1) for size in group_size)
    return m << 32 | n << 16 | k


def unpack_group_size(packed: int) -> GroupSize:
    """The inverse of `pack_group_size`.

    Examples:
        >>> aj.aclnn.unpack_group_size(549764202624)
        (128, 128, 128)
    """
    word = _field(packed, 2**48 - 1)
    return word >> 32, word >> 16 & 0xFFFF, word & 0xFFFF


def read_group_size(value: int | Sequence[int] | None) -> GroupSize | None:
    """Takes either spelling."""
    if value is None:
        return None
    return unpack_group_size(pack_group_size(value) if isinstance(value, Sequence) else value)


def _field(value: int, high: int) -> int:
    try:
        return static_int("group_size", value, 0, high)
    except AscendError as error:
        raise AscendError(str(error), TILING_FAILED) from None


def with_usual_scale(x: Operand[jax.Array], *, stacked: bool) -> Operand[jax.Array]:
    """Pairs MX scales that are a plain grid, and makes a 0-d scale (1,), on every rank.

    `stacked` says that the arrays have a rank axis. Any other scale is left for planning to judge.
    """
    scale, shape = x.scale, x.codes.shape
    if not isinstance(scale, jax.Array | np.ndarray) or x.tiling is not None or len(shape) < 2:
        return x
    if scale.dtype.name in E8M0_DTYPES:
        if scale.shape == MX.grid_shape(shape, x.k_axis):
            scale = MX.from_grid(exact.opaque(jnp.asarray(scale)), x.k_axis)
    elif not stacked:
        scale = scale.reshape(scale.shape or (1,))
    elif scale.shape in ((), shape[:1]):
        scale = scale.__array_namespace__().broadcast_to(scale[..., None], (shape[0], 1))
    return dataclasses.replace(x, scale=scale)
