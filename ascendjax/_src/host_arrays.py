"""Converts user input, including torch tensors, to NumPy arrays, and arrays to torch tensors.

This file does not import JAX. Only `to_torch` imports torch: a caller that passes a tensor has
already imported it.
"""

import sys
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from ascendjax._src.errors import bad_argument, import_extra
from ascendjax._src.nibbles import pack_nibbles, unpack_nibbles

_Other = TypeVar("_Other")
_TorchTensor = Any  # torch is optional, and so are its types.

# The float types that users may pass. The operators round float64 to float32.
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
TORCH_FP4 = "torch.float4_e2m1fn_x2"


def host_array(x: object, argument: str) -> np.ndarray:
    """Converts any array, tensor or nested list of numbers to a NumPy array, bit for bit."""
    if isinstance(x, list | tuple) and x and is_torch_tensor(x[0]):  # For example, one per rank.
        x = [from_torch(item, argument) for item in x]
    readable = from_torch(x, argument)
    try:
        array = np.asarray(readable)
    except (TypeError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise bad_argument(
            argument,
            f"cannot become a NumPy array ({reason}). "
            "Pass a NumPy, JAX or torch array whose values are known, outside jit.",
        ) from None
    if array.dtype.kind in "OSU":
        raise bad_argument(
            argument,
            f"is a {type(x).__name__}; pass a NumPy, JAX or torch array of numbers. "
            "ascendjax.files.read_tensor reads one from a file.",
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_torch(x: _Other, argument: str) -> _Other | np.ndarray:
    """Converts a torch tensor on any device to a NumPy array. Anything else is returned as is."""
    if not is_torch_tensor(x):
        return x
    tensor: _TorchTensor = x
    words = tensor_words(tensor, argument)
    if str(tensor.dtype) == TORCH_FP4:
        # The pairs lie along the contiguous axis. After `weight.t()`, that is the first axis.
        transposed = tensor.ndim > 1 and tensor.stride(-2) == 1 != tensor.stride(-1)
        if transposed:
            return _unpack_fp4(words.swapaxes(-1, -2)).swapaxes(-1, -2)
        return _unpack_fp4(words)
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)
    if dtype is None:
        raise bad_argument(argument, f"is {tensor.dtype}, which NumPy cannot hold; convert it.")
    return words.view(dtype)


def to_torch(x: object) -> _TorchTensor:
    """Copies an array into a torch tensor on the CPU, bit for bit. It needs the `torch` extra.

    No function is needed for the other direction: a torch tensor is accepted wherever an array is.
    No gradient passes in either direction.

    Args:
        x: a JAX or NumPy array, outside jit. For a QuantizedArray, pass its `codes` and its
            `scale` one by one.

    Returns:
        A tensor of the same shape and dtype, bfloat16, FP8 and E8M0 included. torch has no single
        4-bit elements, so FP4 becomes float4_e2m1fn_x2 with half the last axis, and int4 int8.

    Examples:
        >>> aj.to_torch(jnp.array([1.5, -2], jnp.bfloat16))
        tensor([ 1.5000, -2.0000], dtype=torch.bfloat16)
    """
    torch = import_extra("torch", "torch")
    array = host_array(x, "x")
    name = array.dtype.name
    if name == "int4":
        array, name = array.astype(np.int8), "int8"
    elif name == "float4_e2m1fn":
        array, name = _pack_fp4(array), TORCH_FP4.removeprefix("torch.")
    if array.dtype.kind == "c" or not isinstance(getattr(torch, name, None), torch.dtype):
        raise bad_argument("x", f"is {name}; convert it to a real dtype that torch has.")
    words = np.array(array.view(f"int{8 * array.itemsize}"), order="C")
    return torch.from_numpy(words).view(getattr(torch, name))


def check_dense(tensor: _TorchTensor, argument: str) -> None:
    """Refuses a torch tensor that is not a plain array of real numbers."""
    is_strided = str(tensor.layout) == "torch.strided" and not tensor.is_nested
    if not is_strided or tensor.is_quantized or tensor.is_meta or tensor.is_complex():
        raise bad_argument(
            argument,
            "is a sparse, nested, meta, complex or torch-quantized tensor; use a dense one, "
            "from to_dense() or int_repr().",
        )


def tensor_words(tensor: _TorchTensor, argument: str) -> np.ndarray:
    """Returns the bits of a torch tensor's elements, as NumPy integers of the same width."""
    check_dense(tensor, argument)
    integer = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    try:
        return tensor.detach().cpu().resolve_neg().view(integer).numpy()
    except (RuntimeError, TypeError, AssertionError):  # The error depends on the subclass.
        raise bad_argument(
            argument,
            f"is a {type(tensor).__name__} whose elements cannot be read. Pass the plain tensors "
            "inside it, such as its codes and its scale, or a DTensor's to_local().",
        ) from None


def is_torch_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def _unpack_fp4(pairs: np.ndarray) -> np.ndarray:
    return unpack_nibbles(np.atleast_1d(pairs).view(np.uint8), ml_dtypes.float4_e2m1fn)


def _pack_fp4(codes: np.ndarray) -> np.ndarray:
    if codes.ndim == 0 or codes.shape[-1] % 2:
        raise bad_argument(
            "x",
            f"is FP4 of shape {codes.shape}, but torch holds FP4 in pairs along the last axis. "
            "Pad that to an even length, or decode the codes.",
        )
    return pack_nibbles(codes)
