"""The unified buffer, and `LocalTensor`, a static view of it.

The two public classes come first, then the checks of arrays and views, then the functions that
read and write elements in the buffer's 16-bit words.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, TargetName
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.formats.table import FOUR_BIT, dtype_name, storage_dtype
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.host_arrays import from_torch
from ascendjax._src.lru_jit import lru_jit
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.targets.chips import get_target
from ascendjax._src.vector.arithmetic import is_float_dtype
from ascendjax._src.vector.params import check_type
from ascendjax._src.vector.programs import is_compiling, is_traced

WORD = np.dtype(np.uint16)

NO_GRADIENT = (
    "A gradient cannot pass through a UnifiedBuffer, which holds bytes. Call the instructions on "
    "plain arrays, which are differentiable, or wrap the value in jax.lax.stop_gradient."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class LocalTensor:
    """A static view of a unified buffer: an address and a type, with no data.

    As in Ascend C, `t[i]` is the view from element i on; as a scalar operand it gives that
    element. `t[a:b]` is the view of elements a to b - 1.

    Attributes:
        offset: bytes from the buffer's start, a multiple of the element size.
        dtype: the element type, or its name.
        length: the number of elements.

    Examples:
        >>> aj.vector.LocalTensor(64, "float32", 24)[8].reinterpret("uint16")
        LocalTensor(offset=96, dtype=dtype('uint16'), length=32)
    """

    offset: int
    dtype: np.dtype
    length: int

    def __init__(self, offset: int, dtype: DTypeLike, length: int) -> None:
        object.__setattr__(self, "offset", static_int("offset", offset, 0))
        object.__setattr__(self, "dtype", _element_type(dtype))
        object.__setattr__(self, "length", static_int("length", length, 0))
        if self.offset % self.dtype.itemsize:
            raise AscendError(
                f"offset is {self.offset}; it counts bytes, and for {self.dtype} must be a "
                f"multiple of {self.dtype.itemsize}."
            )

    @property
    def end(self) -> int:
        """The offset of the first byte after the view."""
        return self.offset + self.length * self.dtype.itemsize

    def __getitem__(self, index: int | slice) -> "LocalTensor":
        if not isinstance(index, slice):
            index = slice(static_int("index", index, -self.length, self.length - 1), None)
        if index.step not in (None, 1):
            raise AscendError(
                f"the slice's step is {index.step!r}; a view is contiguous. "
                "To skip elements, use a mask or strides."
            )
        for bound in (index.start, index.stop):
            if bound is not None:
                static_int("a bound of the slice", bound, -self.length, self.length)
        kept = range(self.length)[index]
        return LocalTensor(self.offset + kept.start * self.dtype.itemsize, self.dtype, len(kept))

    def reinterpret(self, dtype: DTypeLike) -> "LocalTensor":
        """Returns a view of the same bytes as little-endian elements of another type."""
        dtype = _element_type(dtype)
        size = self.end - self.offset
        if size % dtype.itemsize:
            raise AscendError(
                f"dtype is {dtype}, but the view's {size} bytes are no whole number of those "
                "elements. Slice the view first."
            )
        return LocalTensor(self.offset, dtype, size // dtype.itemsize)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class UnifiedBuffer:
    """The memory of a vector core, as an immutable pytree. Make one with `zeros`.

    It holds bytes, so differentiating through it raises.

    Attributes:
        words: the bytes, as little-endian uint16 pairs: the unit that the masked forms move.

    Examples:
        >>> view = aj.vector.LocalTensor(0, "int16", 4)
        >>> ub = aj.vector.UnifiedBuffer.zeros().write(view, np.int16([1, 2, 3, 4]))
        >>> aj.ands(view, view, 6, 4, buffer=ub).read(view)
        Array([0, 2, 2, 4], dtype=int16)
    """

    words: jax.Array

    @classmethod
    def zeros(cls, target: TargetName = "950") -> "UnifiedBuffer":
        """Returns a buffer of zeros with the capacity of the chip "A2", "A3" or "950"."""
        return cls(jnp.zeros(get_target(target).unified_buffer_bytes // WORD.itemsize, WORD))

    @property
    def capacity(self) -> int:
        """The size in bytes."""
        return self.words.shape[-1] * WORD.itemsize

    def read(self, view: LocalTensor) -> Array:
        """Returns the view's elements.

        With x64 off, 64-bit elements are returned as a NumPy array, and only outside `jit`.
        """
        check_view("view", view, self)
        if not needs_x64_enabled(view.dtype):
            return read_elements(self.words, view)
        if is_traced(self.words):
            raise AscendError(
                f"view is {view.dtype} and the buffer is traced, but x64 is off. Read it outside "
                'jit, or read view.reinterpret("uint32").'
            )
        return np.frombuffer(np.array(self.words), view.dtype, view.length, view.offset)

    def write(self, view: LocalTensor, values: Array) -> "UnifiedBuffer":
        """Returns a new buffer whose view holds `values`, a flat array of its type and length."""
        check_view("view", view, self)
        values = check_flat("values", values)
        if values.dtype.name != view.dtype.name or len(values) != view.length:
            hint = truncation_hint(values.dtype) if needs_x64_enabled(view.dtype) else ""
            raise AscendError(
                f"values is {len(values)} elements of {values.dtype.name}, but the view is "
                f"{view.length} of {view.dtype}. Slice or reinterpret the view, or convert the "
                f"values.{hint}"
            )
        if isinstance(values, np.ndarray) or needs_x64_enabled(view.dtype):
            values = np.ascontiguousarray(values, view.dtype).view(np.uint8)
        return UnifiedBuffer(write_elements(self.words, values, view.offset))


def check_flat(argument: str, tensor: object) -> Array:
    """Returns `tensor` as an array, and refuses anything that is not a one-dimensional array."""
    if isinstance(tensor, LocalTensor):
        raise AscendError(
            f"{argument} is a LocalTensor, which holds no data; give the instruction buffer=, "
            "or pass buffer.read(view)."
        )
    tensor = from_torch(tensor, argument)
    if not isinstance(tensor, np.ndarray | jax.Array):
        raise AscendError(
            f"{argument} is of type {type(tensor).__name__}; it must be a flat array, "
            "such as np.array(values, np.int16)."
        )
    if tensor.ndim != 1:
        raise AscendError(
            f"{argument} has shape {tensor.shape}; tensors are flat. "
            "Use reshape(-1), or batch with jax.vmap."
        )
    return tensor


def check_view(argument: str, view: object, buffer: UnifiedBuffer) -> LocalTensor:
    """Returns `view` after checking that it is a `LocalTensor` within a single buffer."""
    words = buffer.words
    if getattr(words, "ndim", None) != 1 or words.dtype != WORD:
        found = f"{words.dtype}{list(words.shape)}" if hasattr(words, "shape") else repr(words)
        raise AscendError(
            f"the buffer's words are {found}; one buffer is a flat uint16 array. Make it with "
            "UnifiedBuffer.zeros(), and use a batch of buffers through jax.vmap."
        )
    view = check_type(f"{argument}, in a buffer,", view, LocalTensor)
    if view.end > buffer.capacity:
        raise AscendError(
            f"{argument} covers bytes {view.offset}..{view.end - 1}, but the buffer has "
            f"{buffer.capacity}. Move or shorten the view."
        )
    return view


def needs_x64_enabled(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is a 64-bit type and x64 is off, so that JAX would truncate it."""
    return jax.dtypes.canonicalize_dtype(dtype) != dtype


def truncation_hint(dtype: np.dtype) -> str:
    """Returns a hint for a message if JAX may have truncated 64-bit data to `dtype`, or ""."""
    if dtype.name not in ("int32", "uint32") or not needs_x64_enabled(np.dtype(np.int64)):
        return ""
    return (
        " If this was 64-bit data, jit or another JAX call made it 32-bit, because x64 is off: "
        "pass the NumPy arrays outside jit, or enable x64."
    )


def read_elements(words: jax.Array, view: LocalTensor) -> jax.Array:
    """Returns the elements of a view that has been checked."""
    if is_traced(words) and is_compiling():
        return _read(view, words, None)
    skipped = view.offset % WORD.itemsize
    first = np.int32(view.offset // WORD.itemsize)
    return _read(LocalTensor(skipped, view.dtype, view.length), words, first)


def write_elements(words: jax.Array, values: Array, offset: int) -> jax.Array:
    """Returns the words with `values` written at byte `offset`."""
    if is_traced(words, values) and is_compiling():
        return _write(offset, words, values, None)
    return _write(offset % WORD.itemsize, words, values, np.int32(offset // WORD.itemsize))


def read_at(words: jax.Array, offset: int, dtype: np.dtype, length: int) -> jax.Array:
    """Returns `length` elements from byte `offset`. Use it inside a compiled function."""
    covering = words[offset // 2 : (offset + length * dtype.itemsize + 1) // 2]
    return bitcast_flat(covering, dtype)[offset % 2 : offset % 2 + length]


def write_at(words: jax.Array, offset: int, values: jax.Array) -> jax.Array:
    """Returns the words with `values` written at byte `offset`. Use it in a compiled function."""
    if values.dtype.itemsize == 1:
        covering = words[offset // 2 : (offset + len(values) + 1) // 2]
        values = replace_slice(
            bitcast_flat(covering, np.uint8), bitcast_flat(values, np.uint8), offset % 2
        )
    return replace_slice(words, bitcast_flat(values, WORD), offset // 2)


def bitcast_flat(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns the same bytes as a flat array of `dtype`."""
    ratio = np.dtype(dtype).itemsize // x.dtype.itemsize
    return lax.bitcast_convert_type(x.reshape(-1, ratio) if ratio > 1 else x, dtype).reshape(-1)


def replace_slice(whole: jax.Array, piece: jax.Array, start: int) -> jax.Array:
    """Returns `whole` with `piece` written at index `start`.

    Under vmap, this is faster than `dynamic_update_slice`.
    """
    if len(piece) == len(whole):
        return piece
    return jnp.concatenate([whole[:start], piece, whole[start + len(piece) :]])


# In an eager call, `_read` and `_write` count offsets from the word `first`. It is a run-time
# argument, so that all offsets share one compiled program.
@on_any_mesh()
@lru_jit
def _read(view: LocalTensor, words: jax.Array, first: jax.Array | None) -> jax.Array:
    if first is not None:
        words = lax.dynamic_slice(words, [first], [(view.end + 1) // 2])
    return read_at(words, view.offset, view.dtype, view.length)


@on_any_mesh()
@lru_jit
def _write(offset: int, words: jax.Array, values: jax.Array, first: jax.Array | None) -> jax.Array:
    if is_float_dtype(values.dtype):
        values = refuse_gradient(values, NO_GRADIENT)
    values = exact.opaque(values)
    if first is None:
        return write_at(words, offset, values)
    end = offset + len(values) * values.dtype.itemsize
    covering = lax.dynamic_slice(words, [first], [(end + 1) // 2])
    return lax.dynamic_update_slice(words, write_at(covering, offset, values), [first])


def _element_type(dtype: DTypeLike) -> np.dtype:
    name = dtype_name(dtype)
    if name in ("bool", *FOUR_BIT):
        raise AscendError(f"dtype is {name}, which does not fill a byte; view it as uint8.")
    return storage_dtype(name)
