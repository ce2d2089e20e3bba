"""How torch_npu's tensors hold their elements: dtype tags, packed codes and transposed views."""

from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from ascendjax._src.errors import one_of
from ascendjax._src.formats.table import E8M0, FORMATS, FOUR_BIT, WIDE_FLOATS, storage_dtype
from ascendjax._src.host_arrays import is_torch_tensor, tensor_words, to_torch
from ascendjax._src.nibbles import pack_nibbles, unpack_nibbles
from ascendjax._src.quantization.tiling import Shape
from ascendjax._src.targets.schema import E2M1
from ascendjax._src.torch_npu.refusals import WrongResultError, not_modelled, refusal

Tensor = Any  # torch is optional, and so are its types.
DType = Any  # A torch dtype, or one of the numbers below.

# torch_npu's dtype tags. Each is 256 plus the number of the aclDataType.
TAGS = {
    "float32": 256,
    "float16": 257,
    "int8": 258,
    "int32": 259,
    "uint8": 260,
    "bfloat16": 283,
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}
# Below 256 a tag is the number of one of torch's own dtypes.
_TORCH_NUMBERS = {
    "uint8": 0,
    "int8": 1,
    "int32": 3,
    "float16": 5,
    "float32": 6,
    "qint8": 12,
    "bfloat16": 15,
    "quint4x2": 16,
    "float8_e5m2": 23,
    "float8_e4m3fn": 24,
}
_NAME_OF_NUMBER = {number: name for name, number in (*TAGS.items(), *_TORCH_NUMBERS.items())}
_OUR_NAMES = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
    "quint4x2": "int4",
    "float4_e2m1fn_x2": E2M1,
    "bits8": "uint8",
}
_TENSOR_TYPES = (*WIDE_FLOATS, *FORMATS, "uint8", "int32", "int64", "uint64")
# The dtype of a tensor that holds 4-bit codes, unless a tag says otherwise.
_PACKED_AS = {"int4": "int32", E2M1: "uint8"}


class Argument(NamedTuple):
    """A tensor under torch_npu's name for it, with the value of its `_dtype` argument."""

    name: str
    tensor: Tensor
    tag: DType = None

    @property
    def tag_name(self) -> str:
        return "x1_dtype" if self.name == "input" else f"{self.name.partition('[')[0]}_dtype"

    @property
    def element_type(self) -> str:
        """Our name of the type that the tag gives, or else of the tensor's dtype."""
        own = tensor_type(self.tensor, self.name)
        tagged = own if self.tag is None else type_name(self.tag, self.tag_name)
        holds_codes = self.tensor.element_size() == 1 or tagged in FOUR_BIT
        if tagged != own and not (tagged in FORMATS and holds_codes):
            raise refusal(
                self.tag_name,
                f"is {tagged}, but {self.name} is {own}. A tag only names the format of the codes "
                "in a tensor of bytes; leave it out, or convert the tensor.",
            )
        return tagged


def type_name(dtype: DType, argument: str) -> str:
    """Returns our name of a torch dtype or of a dtype tag."""
    name = None
    if isinstance(dtype, SupportsIndex):
        name = _NAME_OF_NUMBER.get(int(dtype))
    elif type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    if name is None:
        raise refusal(
            argument, f"is {dtype!r}; pass a torch dtype, or a tag such as torch_npu.hifloat8."
        )
    if name == "float4_e1m2fn_x2":
        raise not_modelled(argument, f"is {name}, which is not modelled; use float4_e2m1fn_x2.")
    return _OUR_NAMES.get(name, name)


def tensor_type(tensor: Tensor, argument: str, allowed: tuple[str, ...] = _TENSOR_TYPES) -> str:
    """Returns our name of a tensor's dtype, which must be among `allowed`."""
    if not is_torch_tensor(tensor):
        raise refusal(argument, f"is a {type(tensor).__name__}; pass a torch tensor.")
    name = type_name(tensor.dtype, argument)
    if name not in allowed:
        fix = "the dtype that the device gets" if allowed is _TENSOR_TYPES else one_of(allowed)
        raise refusal(argument, f"is {name}; convert it to {fix}.")
    return name


def read_tensor(
    tensor: Tensor, argument: str, allowed: tuple[str, ...] = _TENSOR_TYPES
) -> np.ndarray:
    """Returns the elements of a tensor that has no tag. On the CPU it does not copy them."""
    name = tensor_type(tensor, argument, allowed)
    return tensor_words(tensor, argument).view(storage_dtype(name))


def read_matrix(matrix: Argument, *, float32_is_fp4: bool = False) -> tuple[np.ndarray, str]:
    """Returns a matrix's unpacked elements, with its axes as in memory, and their type."""
    name = matrix.element_type
    if matrix.tensor.ndim < 2:
        raise refusal(matrix.name, f"has shape {tuple(matrix.tensor.shape)}; pass a matrix.")
    if name == "int32":
        name = "int4"
    elif name == "float32" and float32_is_fp4:
        name = E2M1
    elif name == "uint8":
        raise refusal(
            matrix.name,
            "is uint8, which does not say what its codes mean. Name their format, as in "
            f"{matrix.tag_name}=torch_npu.hifloat8.",
        )
    words = tensor_words(matrix.tensor, matrix.name)
    return _elements(words.swapaxes(-1, -2) if is_transposed(matrix.tensor) else words, name), name


def read_scale(scale: Argument) -> np.ndarray:
    """Returns the elements of a scale, with its axes as the tensor shows them."""
    name = scale.element_type
    if name not in (*WIDE_FLOATS, E8M0, "int64", "uint64"):
        fix = "pass floats, or int64 words from npu_trans_quant_param"
        if name == "uint8":
            fix = f"for MX scales, pass {scale.tag_name}=torch_npu.{E8M0}"
        raise refusal(scale.name, f"is {name}; {fix}.")
    return tensor_words(scale.tensor, scale.name).view(storage_dtype(name))


def is_transposed(tensor: Tensor) -> bool:
    """Whether a tensor is a contiguous one with its last two axes swapped."""
    # The strides decide, since a single row or column counts as contiguous either way.
    rows, columns = tensor.shape[-2:]
    has_swapped_strides = tensor.stride()[-2:] == (1, rows) and (rows, columns) != (1, 1)
    return has_swapped_strides and tensor.transpose(-1, -2).is_contiguous()


def codes_to_tensor(codes: object, format: str) -> Tensor:
    """Copies codes to a tensor. 4-bit codes are packed along the last axis."""
    array = np.asarray(codes)
    if format in FOUR_BIT:
        array = np.ascontiguousarray(pack_nibbles(array)).view(_PACKED_AS[format])
    return to_torch(array)


def packed_shape(shape: Shape, format: str, argument: str) -> Shape:
    """Returns the shape of the tensor that holds codes of this shape."""
    count = 2 * np.dtype(_PACKED_AS[format]).itemsize if format in FOUR_BIT else 1
    if shape[-1] % count:
        raise refusal(
            argument,
            f"has shape {shape}, but {format} codes are packed {count} to an element along the "
            f"last axis. Pad that axis to a multiple of {count}.",
        )
    return *shape[:-1], shape[-1] // count


def read_result(tensor: Tensor, argument: str, shape: Shape, name: str) -> np.ndarray:
    """Returns a device's result, unpacked. `shape` and `name` are those of its elements.

    Float codes may be given as their bytes.
    """
    stored = packed_shape(shape, name, argument) if shape else shape
    types = [_PACKED_AS.get(name, "uint8" if name == "hifloat8" else name)]
    if name in FORMATS and FORMATS[name].kind != "int":
        types += [name, "uint8"]
    if not is_torch_tensor(tensor):
        raise WrongResultError(f"{argument} is a {type(tensor).__name__}, but must be a tensor.")
    given = type_name(tensor.dtype, argument)
    if given not in types or tuple(tensor.shape) != stored:
        raise WrongResultError(
            f"{argument} is {given} of shape {tuple(tensor.shape)}, but this call gives "
            f"{types[0]} of shape {stored}."
        )
    return _elements(tensor_words(tensor, argument), name)


def split_result(actual: object, count: int) -> list[Tensor]:
    """Returns the parts of the result of a function that returns `count` tensors."""
    if not isinstance(actual, list | tuple) or len(actual) != count:
        raise WrongResultError(
            f"actual must be what the function returned: a tuple or list of length {count}."
        )
    return list(actual)


def _elements(words: np.ndarray, name: str) -> np.ndarray:
    if name in FOUR_BIT:
        return unpack_nibbles(np.ascontiguousarray(words).view(np.uint8), storage_dtype(name))
    return words.view(storage_dtype(name))
