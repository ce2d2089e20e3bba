"""The unified buffer, and static views of it.

Carries out a sweep on arrays.

`run_sweep` has no loop over repeats and no scatter. The sweep is inverted while tracing, into the
source element that each element of dst takes. What is left for XLA is a slice or a gather of whole
blocks, the arithmetic and one select, which it fuses into a single pass.
"""

import dataclasses
from collections.abc import Callable, Sequence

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
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.targets.chips import get_target
from ascendjax._src.vector.addressing import Layout, Sweep
from ascendjax._src.vector.arithmetic import is_float_dtype
from ascendjax._src.vector.params import check_type
from ascendjax._src.vector.programs import bounded_jit, is_compiling, is_traced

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
        """The same bytes as elements of another type, little-endian."""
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
        """A cleared buffer with the capacity of this chip: "A2", "A3" or "950"."""
        return cls(jnp.zeros(get_target(target).unified_buffer_bytes // WORD.itemsize, WORD))

    @property
    def capacity(self) -> int:
        """The size in bytes."""
        return self.words.shape[-1] * WORD.itemsize

    def read(self, view: LocalTensor) -> Array:
        """The view's elements. With x64 off, 64-bit ones come as NumPy, outside jit only."""
        check_view("view", view, self)
        if not lacks_x64(view.dtype):
            return read_elements(self.words, view)
        if is_traced(self.words):
            raise AscendError(
                f"view is {view.dtype} and the buffer is traced, but x64 is off. Read it outside "
                'jit, or read view.reinterpret("uint32").'
            )
        return np.frombuffer(np.array(self.words), view.dtype, view.length, view.offset)

    def write(self, view: LocalTensor, values: Array) -> "UnifiedBuffer":
        """A new buffer with `values`, a flat array of the view's type and length, in the view."""
        check_view("view", view, self)
        values = check_flat("values", values)
        if values.dtype.name != view.dtype.name or len(values) != view.length:
            raise AscendError(
                f"values is {len(values)} elements of {values.dtype.name}, but the view is "
                f"{view.length} of {view.dtype}. Slice or reinterpret the view, or convert the "
                f"values.{truncation_hint(values.dtype) if lacks_x64(view.dtype) else ''}"
            )
        if isinstance(values, np.ndarray) or lacks_x64(view.dtype):
            values = np.ascontiguousarray(values, view.dtype).view(np.uint8)
        return UnifiedBuffer(write_elements(self.words, values, view.offset))


def lacks_x64(dtype: np.dtype) -> bool:
    """Whether JAX would now cut elements of this type in half."""
    return jax.dtypes.canonicalize_dtype(dtype) != dtype


def truncation_hint(dtype: np.dtype) -> str:
    """Explains a 32-bit type that may have been a 64-bit one, if it may."""
    if dtype.name not in ("int32", "uint32") or not lacks_x64(np.dtype(np.int64)):
        return ""
    return (
        " If this was 64-bit data, jit or another JAX call made it 32-bit, because x64 is off: "
        "pass the NumPy arrays outside jit, or enable x64."
    )


def check_flat(argument: str, tensor: object) -> Array:
    """Returns `tensor`, refusing anything but a flat array."""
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
    """Returns `view`, refusing anything but a view that lies within one buffer."""
    words = buffer.words
    if getattr(words, "ndim", None) != 1 or words.dtype != WORD:
        came = f"{words.dtype}{list(words.shape)}" if hasattr(words, "shape") else repr(words)
        raise AscendError(
            f"the buffer's words are {came}; one buffer is a flat uint16 array. Make it with "
            "UnifiedBuffer.zeros(), and use a batch of buffers through jax.vmap."
        )
    view = check_type(f"{argument}, in a buffer,", view, LocalTensor)
    if view.end > buffer.capacity:
        raise AscendError(
            f"{argument} covers bytes {view.offset}..{view.end - 1}, but the buffer has "
            f"{buffer.capacity}. Move or shorten the view."
        )
    return view


def read_elements(words: jax.Array, view: LocalTensor) -> jax.Array:
    """The elements of a checked view."""
    if is_traced(words) and is_compiling():
        return _read(view, words, None)
    skipped = view.offset % WORD.itemsize
    first = np.int32(view.offset // WORD.itemsize)
    return _read(LocalTensor(skipped, view.dtype, view.length), words, first)


def write_elements(words: jax.Array, values: Array, offset: int) -> jax.Array:
    """The words with `values` in place from byte `offset`."""
    if is_traced(words, values) and is_compiling():
        return _write(offset, words, values, None)
    return _write(offset % WORD.itemsize, words, values, np.int32(offset // WORD.itemsize))


# In an eager call, offsets count from the word `first`, which is data: one program serves them all.
@on_any_mesh()
@bounded_jit
def _read(view: LocalTensor, words: jax.Array, first: jax.Array | None) -> jax.Array:
    if first is not None:
        words = lax.dynamic_slice(words, [first], [(view.end + 1) // 2])
    return read_at(words, view.offset, view.dtype, view.length)


@on_any_mesh()
@bounded_jit
def _write(offset: int, words: jax.Array, values: jax.Array, first: jax.Array | None) -> jax.Array:
    if is_float_dtype(values.dtype):
        values = refuse_gradient(values, NO_GRADIENT)
    values = exact.opaque(values)
    if first is None:
        return write_at(words, offset, values)
    end = offset + len(values) * values.dtype.itemsize
    covering = lax.dynamic_slice(words, [first], [(end + 1) // 2])
    return lax.dynamic_update_slice(words, write_at(covering, offset, values), [first])


def read_at(words: jax.Array, offset: int, dtype: np.dtype, length: int) -> jax.Array:
    """`length` elements from byte `offset`, as a step of a compiled program."""
    covering = words[offset // 2 : (offset + length * dtype.itemsize + 1) // 2]
    return regroup(covering, dtype)[offset % 2 : offset % 2 + length]


def write_at(words: jax.Array, offset: int, values: jax.Array) -> jax.Array:
    """The words with `values` in place from byte `offset`, as a step of a compiled program."""
    if values.dtype.itemsize == 1:
        covering = words[offset // 2 : (offset + len(values) + 1) // 2]
        values = splice(regroup(covering, np.uint8), regroup(values, np.uint8), offset % 2)
    return splice(words, regroup(values, WORD), offset // 2)


def regroup(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The same bytes as a flat array of `dtype`."""
    merged = np.dtype(dtype).itemsize // x.dtype.itemsize
    return lax.bitcast_convert_type(x.reshape(-1, merged) if merged > 1 else x, dtype).reshape(-1)


def _element_type(dtype: DTypeLike) -> np.dtype:
    name = dtype_name(dtype)
    if name in ("bool", *FOUR_BIT):
        raise AscendError(f"dtype is {name}, which does not fill a byte; view it as uint8.")
    return storage_dtype(name)


Compute = Callable[..., jax.Array]

# Selecting over all of dst takes one pass where splicing a piece into it takes two. It pays if
# the piece is a fair share of dst, and dst is small enough to tabulate.
_WHOLE_SHARE = 4
_WHOLE_LIMIT = 2**20


def run_sweep(
    compute: Compute,
    sweep: Sweep,
    layouts: Sequence[Layout],
    dst: jax.Array,
    sources: Sequence[jax.Array],
) -> jax.Array:
    """Returns dst with `compute(like, *source lanes)` in the active lanes; the last repeat wins.

    `like` is the piece of dst being replaced, for its shape. Layouts are dst's, then the sources'.
    """
    if not sweep.repeats:
        return dst
    target, *others = layouts
    start, stop = target.start, sweep.extent(target)
    span = stop - start
    if len(dst) <= min(_WHOLE_SHARE * span, _WHOLE_LIMIT):
        start, stop = 0, len(dst)
    old = dst[start:stop]
    pairs = list(zip(sources, others, strict=True))
    if len(old) == span and all(map(sweep.is_dense, layouts)):
        new = compute(old, *(x[layout.start : layout.start + span] for x, layout in pairs))
    else:
        writer = np.full(len(old), -1)
        targets = sweep.touched(target) - start
        np.maximum.at(writer, targets, np.arange(len(targets)))
        written = writer >= 0
        lanes = [_fetch(x, sweep.touched(at)[writer], written, sweep.block) for x, at in pairs]
        new = compute(old, *lanes) if written.all() else compute_where(written, compute, old, lanes)
    return splice(dst, new, start)


def compute_where(
    active: Array, compute: Compute, old: jax.Array, lanes: Sequence[jax.Array]
) -> jax.Array:
    """`compute(old, *lanes)` where `active`, and `old` elsewhere."""
    if jnp.issubdtype(old.dtype, jnp.floating):
        # An Inf or NaN in an inactive lane would turn its zero cotangent into NaN.
        lanes = [lax.select(active, lane, jnp.zeros_like(lane)) for lane in lanes]
    return lax.select(active, compute(old, *lanes), old)


def run_listed(
    compute: Compute, places: Sequence[Array], dst: jax.Array, sources: Sequence[jax.Array]
) -> jax.Array:
    """`run_sweep` from each operand's element for each lane. A negative one is skipped.

    No two lanes may have the same element of dst.
    """
    lanes = [
        x.at[place].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        for x, place in zip((dst, *sources), places, strict=True)
    ]
    return dst.at[places[0]].set(
        compute(*lanes), mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def run_in_order(compute: Compute, places: Sequence[Array], memory: jax.Array) -> jax.Array:
    """`run_listed` within one array, a row of `places` at a time: a row reads what others wrote."""

    def repeat(memory: jax.Array, row: list[jax.Array]) -> tuple[jax.Array, None]:
        return run_listed(compute, row, memory, [memory] * len(row[1:])), None

    return lax.scan(repeat, memory, list(map(jnp.asarray, places)))[0]


def splice(whole: jax.Array, piece: jax.Array, start: int) -> jax.Array:
    """Replaces `whole[start:start + len(piece)]`. Under vmap this beats `dynamic_update_slice`."""
    if len(piece) == len(whole):
        return piece
    return jnp.concatenate([whole[:start], piece, whole[start + len(piece) :]])


def _fetch(source: jax.Array, picks: np.ndarray, written: np.ndarray, block: int) -> jax.Array:
    """`source[picks]` where `written`, and anything elsewhere, by the cheapest means."""
    size = len(picks)
    places = np.flatnonzero(written)
    shifts = picks[places] - places
    shift = int(shifts[0])
    if (shifts == shift).all() and 0 <= shift <= len(source) - size:
        return source[shift : shift + size]
    # A lane keeps its place within a block, so whole blocks can move, unless the source ends
    # inside one that is read, or colliding repeats fill one block of dst from two.
    whole_blocks = len(source) // block
    rows = np.zeros(-(-size // block), int)
    rows[places // block] = picks[places] // block
    if rows.max() < whole_blocks and (rows[places // block] == picks[places] // block).all():
        return _take(source[: whole_blocks * block].reshape(-1, block), rows).reshape(-1)[:size]
    return _take(source, picks)


def _take(x: jax.Array, indices: np.ndarray) -> jax.Array:
    return x.at[indices.astype(np.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)
