"""Turns stored bytes into an array, where what the file says and what the caller says agree."""

import dataclasses
import itertools
import math
import operator

import numpy as np

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.files.limits import check_shape
from ascendjax._src.files.stored import ReadError, Stored, is_widened, narrowed
from ascendjax._src.formats.table import is_float, storage_dtype
from ascendjax._src.formats.tiles import fractal_nz_shape, untile
from ascendjax._src.nibbles import unpack_nibbles

FP4 = "float4_e2m1fn"
_NARROW_FLOATS = ("float8_e4m3fn", "float8_e5m2", "hifloat8", "float8_e8m0fnu", FP4)
# Types that some tools lack travel as their bit patterns, in an integer of their width.
_CARRIED = {
    "uint8": (*_NARROW_FLOATS, "int4"),
    "int8": _NARROW_FLOATS,
    "uint16": ("bfloat16", "float16"),
    "int16": ("bfloat16", "float16"),
}
NZ_LAYOUTS = ("fractal_nz", "fractal_nz_16")
PACKED_TYPES = {"packed_fp4": FP4, "packed_int4": "int4"}
LAYOUTS = (None, *NZ_LAYOUTS, *PACKED_TYPES)
_TYPES_BY_BITS = {
    4: "FP4 with layout 'packed_fp4', or int4 with 'packed_int4'",
    8: "an 8-bit dtype (int8, float8_e4m3fn, float8_e5m2, hifloat8)",
    16: "a 16-bit dtype (float16, bfloat16, int16)",
    32: "a 32-bit dtype (float32, int32)",
    64: "a 64-bit dtype (float64, int64)",
}
# Past both of these, a tensor is unpacked only for a caller who states its shape.
_FREE_BYTES = 2**28
_FREE_EXPANSION = 100


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What the caller says about a tensor; None leaves it to the file."""

    type: str | None
    shape: tuple[int, ...] | None
    layout: str | None

    def bits(self) -> int:
        """The width of an element in the file."""
        assert self.type is not None
        return 4 if self.layout in PACKED_TYPES else 8 * storage_dtype(self.type).itemsize

    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the elements in the file, padding included."""
        assert self.type is not None and self.shape is not None
        if self.layout in NZ_LAYOUTS:
            square = self.layout == "fractal_nz_16"
            return fractal_nz_shape(self.shape, storage_dtype(self.type), square=square)
        return self.shape

    def fits(self, nbytes: int) -> bool:
        """Whether the options describe exactly this many bytes."""
        if self.type is None or self.shape is None:
            return False
        return math.prod(self.stored_shape()) * self.bits() == 8 * nbytes


def _regroups(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether one shape comes from the other by merging neighbouring axes, so none is swapped."""
    cuts_a, cuts_b = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (a, b))
    return math.prod(a) == math.prod(b) and (cuts_a <= cuts_b or cuts_b <= cuts_a)


def takes_label(stored: Stored, type_name: str | None) -> bool:
    """Whether the caller may say that the elements have this type."""
    return stored.type in (None, type_name) or type_name in _CARRIED.get(str(stored.type), ())


def interpret(stored: Stored, options: ReadOptions) -> tuple[np.ndarray, str]:
    """Returns the array and its element type. Every size is checked before the data is read."""
    if options.layout == "fractal_nz" and (stored.shape or ())[2:][-2:] == (16, 16):
        options = dataclasses.replace(options, layout="fractal_nz_16")  # The file shows its tiles.
    if options.layout == "packed_int4" and stored.type in ("int8", "int32"):
        stored = _as_bytes(stored)
    if options.type and options.layout not in PACKED_TYPES:
        if is_widened(stored.type, options.type):
            if options.shape is None:
                _check_expansion(stored)
            stored = narrowed(stored, options.type)
        elif _is_raw_float32(stored, options):
            try:
                return interpret(dataclasses.replace(stored, type="float32"), options)
            except ReadError:
                raise _wrong_size(stored, options) from None
    type_name = _element_type(stored, options)
    if stored.layout == "fractal_nz" and options.layout not in NZ_LAYOUTS:
        raise ReadError(
            "it is laid out as FRACTAL_NZ; give layout 'fractal_nz' and a shape.", option="layout"
        )
    if stored.layout == "packed_fp4" and options.layout in NZ_LAYOUTS:
        raise ReadError(
            "layout is 'fractal_nz', but it holds packed FP4; leave layout out.", option="layout"
        )
    if options.shape is None:
        _check_expansion(stored)
    options = ReadOptions(type_name, options.shape, options.layout or stored.layout)
    options = dataclasses.replace(options, shape=_shape(stored, options))
    assert options.shape is not None
    check_shape("shape", options.shape)

    data = stored.read_data()
    if options.layout in PACKED_TYPES:
        return unpack_nibbles(data, storage_dtype(type_name)).reshape(options.shape), type_name
    if type_name == FP4 and data.max(initial=0) > 15:
        raise ReadError(
            "it has bytes above 15, so it is not one FP4 code a byte; give layout 'packed_fp4'.",
            option="layout",
        )
    if type_name == "int4" and data.max(initial=0) > 15:
        raise ReadError(
            "it has bytes above 15, so it is not one int4 code a byte; give layout 'packed_int4'.",
            option="layout",
        )
    if type_name == "bool" and data.max(initial=0) > 1:
        raise ReadError("it has bytes above 1, so it is not bool; check the dtype.", option="dtype")
    array = data.view(storage_dtype(type_name)).reshape(options.stored_shape())
    if options.layout in NZ_LAYOUTS:
        rows, columns = options.shape[-2:]
        array = np.ascontiguousarray(untile(array, rows, columns))
    return array, type_name


def _as_bytes(stored: Stored) -> Stored:
    """Integers that hold packed codes, as their bytes."""
    assert stored.type is not None
    shape = stored.shape
    if shape is not None:
        *lines, last = shape or (1,)
        shape = (*lines, last * storage_dtype(stored.type).itemsize)
    return dataclasses.replace(stored, type="uint8", shape=shape)


def _is_raw_float32(stored: Stored, options: ReadOptions) -> bool:
    """Whether raw data has the size of the stated floats, had they been widened to float32."""
    if stored.type or stored.itemsize or options.shape is None or options.type is None:
        return False
    may_be = is_float(options.type) and is_widened("float32", options.type)
    return may_be and 0 < stored.nbytes == 4 * math.prod(options.stored_shape())


def _element_type(stored: Stored, options: ReadOptions) -> str:
    own, asked = stored.type, options.type
    if asked is None and own is None:
        if stored.itemsize is None:
            raise ReadError(
                f"it is {stored.nbytes} raw bytes with no header; give a dtype, such as float16.",
                option="dtype",
            )
        raise ReadError(
            "NumPy saved its elements as bare bytes, without their type; "
            f"give a dtype, such as {one_of(_NARROW_FLOATS)}.",
            option="dtype",
        )
    if asked is None:
        assert own is not None
        return own
    if own is None and stored.itemsize not in (None, storage_dtype(asked).itemsize):
        raise ReadError(
            f"dtype is {asked}, but its elements are {stored.itemsize} byte wide; "
            f"use {one_of(_NARROW_FLOATS)}.",
            option="dtype",
        )
    if not takes_label(stored, asked):
        raise ReadError(
            f"dtype is {asked}, but the file says {own}, which is neither its bits nor a wider "
            f"type for its values. If the tensor is {own}, give that; if not, save it again.",
            option="dtype",
        )
    return asked


def _shape(stored: Stored, options: ReadOptions) -> tuple[int, ...]:
    own = stored.shape
    if own is not None and options.layout in PACKED_TYPES and stored.layout is None:
        own = (*own[:-1], 2 * own[-1]) if own else (2,)
    if options.shape is None:
        count, left = divmod(8 * stored.nbytes, options.bits())
        if left:
            raise ReadError(
                f"it holds {stored.nbytes} bytes, which is no whole number of {options.type} "
                f"elements of {options.bits() // 8} bytes. Check the dtype, or copy it again.",
                option="dtype",
            )
        return (count,) if own is None else own
    if own is None:
        if not options.fits(stored.nbytes):
            raise _wrong_size(stored, options)
    elif not _regroups(own, options.stored_shape()):
        as_nz = f", {options.stored_shape()} as FRACTAL_NZ" * (options.layout in NZ_LAYOUTS)
        fix = "transpose the array" if options.shape == own[::-1] else "check the file"
        raise AscendError(
            f"shape is {options.shape}{as_nz}, but the file says {own}. Leave shape out, or {fix}."
        )
    return options.shape


def _wrong_size(stored: Stored, options: ReadOptions) -> AscendError:
    assert options.shape is not None and options.type is not None
    shape, held, bits = options.shape, 8 * stored.nbytes, options.bits()
    fits = [text for width, text in _TYPES_BY_BITS.items() if width * math.prod(shape) == held]
    if options.layout in NZ_LAYOUTS:
        fits = ["no layout"] * (bits * math.prod(shape) == held)
    elif stored.type is not None:
        fits = []
    if len(shape) > 1 and bits <= 32 and options.type not in (FP4, "int4"):
        for layout in NZ_LAYOUTS if bits == 32 else NZ_LAYOUTS[:1]:
            padded = dataclasses.replace(options, layout=layout)
            fits += [f"layout {layout!r}"] * padded.fits(stored.nbytes)
    if held % bits == 0:
        count = held // bits
        for axis in range(len(shape) if options.layout not in NZ_LAYOUTS else 0):
            others = math.prod(shape[:axis] + shape[axis + 1 :])
            if len(shape) > 1 and others and count % others == 0:
                fits.append(f"shape {(*shape[:axis], count // others, *shape[axis + 1 :])}")
        fits.append(f"shape {(count,)}")
    needed = -(-math.prod(options.stored_shape()) * bits // 8)
    return ReadError(
        f"it holds {stored.nbytes} bytes, but {options.type} of shape {shape}"
        f"{f' as {options.layout}' if options.layout else ''} takes {needed}. "
        + (f"What would fit: {'; '.join(fits)}. " if fits else "")
        + "Check the dtype and shape, and that the file is complete.",
        option="dtype",
    )


def _check_expansion(stored: Stored) -> None:
    room = stored.nbytes if stored.disk_bytes is None else stored.disk_bytes
    if stored.nbytes > max(_FREE_BYTES, _FREE_EXPANSION * room):
        raise AscendError(
            f"{room} bytes in the file would unpack to {stored.nbytes}. "
            f"If you expect that, confirm it by giving its shape, {stored.shape}."
        )
