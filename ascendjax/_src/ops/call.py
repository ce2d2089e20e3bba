"""Splits a user's arguments into arrays and a hashable description of the call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.decode import as_array, check_unpacked, plain_codes
from ascendjax._src.formats.names import dtype_name
from ascendjax._src.formats.scale_words import WORD_TYPES
from ascendjax._src.formats.table import E8M0, element_type
from ascendjax._src.ops.group_size import GroupSize, read_group_size
from ascendjax._src.quantization.array import QuantizedArray, check_intact
from ascendjax._src.targets import INVALID_ARGUMENT, NULL_ARGUMENT, check_comm_mode_type, get_target

Matrix = chex.Array | QuantizedArray
GroupSizeLike = int | Sequence[int]
Granularity = str | tuple[int, int]


class Operands(NamedTuple):
    """The arrays of a call, as stored. An absent one is None."""

    x1: Any
    x2: Any
    bias: Any
    x1_scale: Any
    x2_scale: Any


class Spec(NamedTuple):
    """One rank's shape of an operand, and the type of its elements."""

    shape: tuple[int, ...]
    type: str

    def __str__(self) -> str:
        return f"{self.type} of shape {self.shape}"


class Call(NamedTuple):
    """Everything about a call but its values.

    A granularity is that of a QuantizedArray. `ranks` is None for one rank's partial alone, and
    `gather` marks an AllGather matmul.
    """

    x1: Spec
    x2: Spec
    bias: Spec | None
    x1_scale: Spec | None
    x2_scale: Spec | None
    x1_granularity: Granularity | None
    x2_granularity: Granularity | None
    transpose_x2: bool
    group_size: GroupSize | None
    output_type: str
    target: str | None
    comm_mode: str | None
    ranks: int | None
    gather: bool

    @property
    def m(self) -> int:
        return self.x1.shape[0]

    @property
    def k(self) -> int:
        return self.x1.shape[1]

    @property
    def n(self) -> int:
        return self.x2.shape[0 if self.transpose_x2 else 1]


def check_types(
    call: Call, inputs: Sequence[str], biases: Sequence[str], outputs: Sequence[str]
) -> None:
    """Refuses a matrix, bias or output whose type is not among these."""
    for name, given, allowed in (
        ("x1", call.x1.type, inputs),
        ("x2", call.x2.type, inputs),
        ("bias", call.bias and call.bias.type, biases),
        ("output_dtype", call.output_type, outputs),
    ):
        if given and given not in allowed:
            where, other = (
                (f"On {call.target}, ", ", or take another target") if call.target else ("", "")
            )
            raise AscendError(
                f"{where}{name} is {given}; it must be {one_of(dict.fromkeys(allowed))}{other}.",
                INVALID_ARGUMENT,
            )


def describe(
    given: Operands,
    *,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool = False,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    output_dtype: Any = None,
    target: str | None = None,
    comm_mode: str | None = None,
    ranks: int | None = None,
    stacked: bool = False,
    gather: bool = False,
) -> tuple[Call, Operands]:
    """Reads shapes and dtypes only. With `stacked`, a leading axis gives the ranks."""
    for name in ("x1", "x2"):
        if getattr(given, name) is None:
            raise AscendError(f"{name} is None; pass a matrix.", NULL_ARGUMENT)
    target = None if target is None else get_target(target).name
    try:
        if not isinstance(transpose_x2, bool | np.bool_):
            raise AscendError(
                f"transpose_x2 is {transpose_x2!r}; pass True or False, static under jit."
            )
        check_comm_mode_type(comm_mode)
        x1, x1_scale, x1_dtype = _unwrap("x1", given.x1, given.x1_scale, x1_dtype)
        x2, x2_scale, x2_dtype = _unwrap("x2", given.x2, given.x2_scale, x2_dtype)
        arrays = Operands(*map(_array, Operands._fields, (x1, x2, given.bias, x1_scale, x2_scale)))
        if stacked:
            ranks = _common_ranks(arrays)
        x1_type = element_type(_dtype(arrays.x1), x1_dtype, "x1", "x1_dtype")
        x2_type = element_type(_dtype(arrays.x2), x2_dtype, "x2", "x2_dtype")
        check_unpacked(arrays.x1, x1_type, "x1")
        check_unpacked(arrays.x2, x2_type, "x2")
        x1_spec, x2_spec = (
            Spec(arrays.x1.shape[stacked:], x1_type),
            Spec(arrays.x2.shape[stacked:], x2_type),
        )
        _check_matrices(x1_spec, x2_spec, stacked)
        transpose_x2 = _orientation(given, x1_spec, x2_spec, bool(transpose_x2))
        x2_scale_spec = _spec(arrays.x2_scale, stacked, is_scale=True)
        output_type = _output_type(output_dtype, x1_type, x2_scale_spec)
    except AscendError as error:
        raise AscendError(str(error), INVALID_ARGUMENT) from None
    call = Call(
        x1_spec,
        x2_spec,
        _spec(arrays.bias, stacked),
        _spec(arrays.x1_scale, stacked, is_scale=True),
        x2_scale_spec,
        _granularity(given.x1),
        _granularity(given.x2),
        transpose_x2,
        read_group_size(group_size),
        output_type,
        target,
        comm_mode,
        ranks,
        gather,
    )
    return call, arrays._replace(x1=plain_codes(arrays.x1), x2=plain_codes(arrays.x2))


def _unwrap(name: str, x: Any, scale: Any, label: Any) -> tuple[Any, Any, Any]:
    if not isinstance(x, QuantizedArray):
        return x, scale, label
    if scale is not None:
        raise AscendError(
            f"{name} is a QuantizedArray, which has its scale; leave {name}_scale out."
        )
    if label is not None and dtype_name(label, f"{name}_dtype") != x.quantizer.format:
        raise AscendError(
            f"{name}_dtype is {label!r}, but {name} is {x.quantizer.format}; leave it out."
        )
    check_intact(x, name)
    return x.codes, x.scale, x.quantizer.format


def _granularity(x: Any) -> Granularity | None:
    return x.quantizer.granularity if isinstance(x, QuantizedArray) else None


def _array(name: str, x: Any) -> Any:
    if x is None or isinstance(x, jax.ShapeDtypeStruct):
        return x
    # A Python number, also after jit has made it a weak array, is a value and never a scale word.
    if type(x) in (int, float):
        return np.float32(x)
    weak = name.endswith("scale") and getattr(x, "weak_type", False)
    if weak and (x.ndim == 0 or x.dtype.kind == "f"):
        return x.astype(np.float32)
    return as_array(x, name)


def _dtype(x: Any) -> np.dtype:
    """The dtype that `x` has once JAX holds it: float64 becomes float32 unless x64 is on."""
    narrows = x.dtype == np.float64 and not isinstance(x, jax.ShapeDtypeStruct)
    return jax.dtypes.canonicalize_dtype(x.dtype) if narrows else x.dtype


def _spec(x: Any, stacked: bool, *, is_scale: bool = False) -> Spec | None:
    if x is None:
        return None
    name = _dtype(x).name
    if is_scale:
        name = "int64" if name in WORD_TYPES else E8M0 if name == "uint8" else name
    return Spec(x.shape[stacked:], name)


def _common_ranks(arrays: Operands) -> int:
    if len(arrays.x1.shape) != 3 or arrays.x1.shape[0] == 0:
        raise AscendError(
            f"x1 has shape {arrays.x1.shape}, but here it is (ranks, m, k). "
            "Use split_k to shard whole matrices, or quant_matmul for one rank."
        )
    ranks = arrays.x1.shape[0]
    for name, x in zip(Operands._fields, arrays, strict=True):
        if x is not None and x.shape[:1] != (ranks,):
            raise AscendError(
                f"{name} has shape {x.shape}, but every array needs a leading axis of {ranks} "
                f"ranks, as x1 has. To give all ranks one value, use np.stack([{name}] * {ranks})."
            )
    return ranks


def _check_matrices(x1: Spec, x2: Spec, stacked: bool) -> None:
    for name, spec, axes in (("x1", x1, "m, k"), ("x2", x2, "k, n")):
        if len(spec.shape) != 2:
            fix = (
                "Use split_k to add the rank axis"
                if stacked
                else ("Reshape batch axes into m, or use simulate if the first axis is the ranks")
            )
            raise AscendError(f"{name} has shape {spec.shape} on a rank, not ({axes}). {fix}.")


def _orientation(given: Operands, x1: Spec, x2: Spec, transpose_x2: bool) -> bool:
    """Whether x2 is stored (n, k). A QuantizedArray says so by its contracted axis."""
    if isinstance(given.x1, QuantizedArray) and given.x1.axis != -1:
        raise AscendError("x1 was not quantized along its last axis, k. Quantize it with axis=-1.")
    if not isinstance(given.x2, QuantizedArray):
        return transpose_x2
    if given.x2.axis < -2 or (transpose_x2 and given.x2.axis != -1):
        raise AscendError(
            f"x2 was quantized along axis {given.x2.axis}, but with transpose_x2={transpose_x2} "
            f"its k is axis {-1 if transpose_x2 else -2}. Quantize it along that axis."
        )
    # One scale fits either way, so people leave a per-tensor array's axis at its default.
    may_be_plain = given.x2.quantizer.granularity == "tensor" and x2.shape[0] == x1.shape[1]
    if given.x2.axis == -1 and may_be_plain and not transpose_x2:
        if x2.shape[0] == x2.shape[1]:
            raise AscendError(
                "x2 is square and was quantized per tensor with axis=-1, so its k is unclear. If "
                "it is stored (k, n), quantize it with axis=0; if (n, k), pass transpose_x2=True."
            )
        return False
    return given.x2.axis == -1


def _output_type(output_dtype: Any, x1_type: str, x2_scale: Spec | None) -> str:
    if output_dtype is not None:
        return dtype_name(output_dtype, "output_dtype")
    if x2_scale is not None and x2_scale.type == "int64":
        return "float16"
    return x1_type if x1_type in ("float16", "float32") else "bfloat16"
