"""Turns the bytes of a stored tensor into an array.

The file and the caller can each give a type, a shape and a layout. `interpret` combines the two,
and raises an error where they disagree.
"""

import dataclasses
import itertools
import math
import operator

import numpy as np

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.files.limits import check_shape
from ascendjax._src.files.stored import ReadError, StoredTensor, is_widened, narrow_tensor
from ascendjax._src.formats.table import is_float, storage_dtype
from ascendjax._src.formats.tiles import fractal_nz_shape, untile
from ascendjax._src.nibbles import unpack_nibbles

_FP4 = "float4_e2m1fn"
_NARROW_FLOATS = ("float8_e4m3fn", "float8_e5m2", "hifloat8", "float8_e8m0fnu", _FP4)
# A tool that lacks a type saves its bit patterns in an integer type of the same width.
_BIT_PATTERN_TYPES = {
    "uint8": (*_NARROW_FLOATS, "int4"),
    "int8": _NARROW_FLOATS,
    "uint16": ("bfloat16", "float16"),
    "int16": ("bfloat16", "float16"),
}
NZ_LAYOUTS = ("fractal_nz", "fractal_nz_16")
PACKED_TYPES = {"packed_fp4": _FP4, "packed_int4": "int4"}
LAYOUTS = (None, *NZ_LAYOUTS, *PACKED_TYPES)
_TYPES_BY_BITS = {
    4: "FP4 with layout 'packed_fp4', or int4 with 'packed_int4'",
    8: "an 8-bit dtype (int8, float8_e4m3fn, float8_e5m2, hifloat8)",
    16: "a 16-bit dtype (float16, bfloat16, int16)",
    32: "a 32-bit dtype (float32, int32)",
    64: "a 64-bit dtype (float64, int64)",
}
# A tensor that exceeds both of these limits is unpacked only if the caller gives its shape.
_MAX_UNCONFIRMED_BYTES = 2**28
_MAX_UNCONFIRMED_EXPANSION = 100


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The type, shape and layout that the caller gives. For None, the file decides."""

    type: str | None
    shape: tuple[int, ...] | None
    layout: str | None

    def bits(self) -> int:
        """Returns the width in bits of an element in the file."""
        assert self.type is not None
        return 4 if self.layout in PACKED_TYPES else 8 * storage_dtype(self.type).itemsize

    def stored_shape(self) -> tuple[int, ...]:
        """Returns the shape of the elements in the file, including padding."""
        assert self.type is not None and self.shape is not None
        if self.layout in NZ_LAYOUTS:
            square = self.layout == "fractal_nz_16"
            return fractal_nz_shape(self.shape, storage_dtype(self.type), square=square)
        return self.shape

    def fits(self, nbytes: int) -> bool:
        """Returns whether the options describe exactly this many bytes."""
        if self.type is None or self.shape is None:
            return False
        return math.prod(self.stored_shape()) * self.bits() == 8 * nbytes


def interpret(stored: StoredTensor, options: ReadOptions) -> tuple[np.ndarray, str]:
    """Returns the array and its element type. Every size is checked before the data is read."""
    if options.layout == "fractal_nz" and (stored.shape or ())[2:][-2:] == (16, 16):
        # The shape in the file shows that the tiles are 16 x 16.
        options = dataclasses.replace(options, layout="fractal_nz_16")
    if options.layout == "packed_int4" and stored.type in ("int8", "int32"):
        stored = _as_bytes(stored)
    if options.type and options.layout not in PACKED_TYPES:
        if is_widened(stored.type, options.type):
            if options.shape is None:
                _check_expansion(stored)
            stored = narrow_tensor(stored, options.type)
        elif _is_raw_float32(stored, options):
            try:
                return interpret(dataclasses.replace(stored, type="float32"), options)
            except ReadError:
                raise _wrong_size_error(stored, options) from None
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
    options = dataclasses.replace(options, shape=_result_shape(stored, options))
    assert options.shape is not None
    check_shape("shape", options.shape)

    data = stored.read_data()
    if options.layout in PACKED_TYPES:
        return unpack_nibbles(data, storage_dtype(type_name)).reshape(options.shape), type_name
    if type_name == _FP4 and data.max(initial=0) > 15:
        raise ReadError(
            "it has bytes above 15, so it is not one FP4 code per byte; give layout 'packed_fp4'.",
            option="layout",
        )
    if type_name == "int4" and data.max(initial=0) > 15:
        raise ReadError(
            "it has bytes above 15, so it is not one int4 code per byte; "
            "give layout 'packed_int4'.",
            option="layout",
        )
    if type_name == "bool" and data.max(initial=0) > 1:
        raise ReadError("it has bytes above 1, so it is not bool; check the dtype.", option="dtype")
    array = data.view(storage_dtype(type_name)).reshape(options.stored_shape())
    if options.layout in NZ_LAYOUTS:
        rows, columns = options.shape[-2:]
        array = np.ascontiguousarray(untile(array, rows, columns))
    return array, type_name


def can_view_as(stored: StoredTensor, type_name: str | None) -> bool:
    """Returns whether the stored bits may be read as this type, without a conversion."""
    return stored.type in (None, type_name) or type_name in _BIT_PATTERN_TYPES.get(
        str(stored.type), ()
    )


def _only_merges_axes(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Returns whether one shape comes from the other by merging neighbouring axes."""
    boundaries_a, boundaries_b = (
        {1, *itertools.accumulate(shape, operator.mul)} for shape in (a, b)
    )
    return math.prod(a) == math.prod(b) and (
        boundaries_a <= boundaries_b or boundaries_b <= boundaries_a
    )


def _as_bytes(stored: StoredTensor) -> StoredTensor:
    """Describes integers that hold packed codes as uint8."""
    assert stored.type is not None
    shape = stored.shape
    if shape is not None:
        *leading, last = shape or (1,)
        shape = (*leading, last * storage_dtype(stored.type).itemsize)
    return dataclasses.replace(stored, type="uint8", shape=shape)


def _is_raw_float32(stored: StoredTensor, options: ReadOptions) -> bool:
    """Returns whether raw data has the size that the given shape would have in float32."""
    if stored.type or stored.itemsize or options.shape is None or options.type is None:
        return False
    could_be_widened = is_float(options.type) and is_widened("float32", options.type)
    return could_be_widened and 0 < stored.nbytes == 4 * math.prod(options.stored_shape())


def _element_type(stored: StoredTensor, options: ReadOptions) -> str:
    """Returns the element type, after checking the caller's type against the file's."""
    file_type, given_type = stored.type, options.type
    if given_type is None and file_type is None:
        if stored.itemsize is None:
            raise ReadError(
                f"it is {stored.nbytes} raw bytes with no header; give a dtype, such as float16.",
                option="dtype",
            )
        raise ReadError(
            "NumPy saved its elements as raw bytes, without their type; "
            f"give a dtype, such as {one_of(_NARROW_FLOATS)}.",
            option="dtype",
        )
    if given_type is None:
        assert file_type is not None
        return file_type
    if file_type is None and stored.itemsize not in (None, storage_dtype(given_type).itemsize):
        raise ReadError(
            f"dtype is {given_type}, but its elements are {stored.itemsize} byte wide; "
            f"use {one_of(_NARROW_FLOATS)}.",
            option="dtype",
        )
    if not can_view_as(stored, given_type):
        raise ReadError(
            f"dtype is {given_type}, but the file says {file_type}, which cannot be read as "
            f"{given_type}. If the tensor is {file_type}, give that dtype; if not, save it again.",
            option="dtype",
        )
    return given_type


def _result_shape(stored: StoredTensor, options: ReadOptions) -> tuple[int, ...]:
    """Returns the shape of the result, after checking the caller's shape against the file's."""
    file_shape = stored.shape
    if file_shape is not None and options.layout in PACKED_TYPES and stored.layout is None:
        file_shape = (*file_shape[:-1], 2 * file_shape[-1]) if file_shape else (2,)
    if options.shape is None:
        count, remainder = divmod(8 * stored.nbytes, options.bits())
        if remainder:
            raise ReadError(
                f"it holds {stored.nbytes} bytes, which is not a whole number of {options.type} "
                f"elements of {options.bits() // 8} bytes. Check the dtype, or copy it again.",
                option="dtype",
            )
        return (count,) if file_shape is None else file_shape
    if file_shape is None:
        if not options.fits(stored.nbytes):
            raise _wrong_size_error(stored, options)
    elif not _only_merges_axes(file_shape, options.stored_shape()):
        as_nz = ""
        if options.layout in NZ_LAYOUTS:
            as_nz = f", {options.stored_shape()} as FRACTAL_NZ"
        fix = "transpose the array" if options.shape == file_shape[::-1] else "check the file"
        raise AscendError(
            f"shape is {options.shape}{as_nz}, but the file says {file_shape}. "
            f"Leave shape out, or {fix}."
        )
    return options.shape


def _wrong_size_error(stored: StoredTensor, options: ReadOptions) -> AscendError:
    """Returns the error for data whose size does not match the options."""
    needed = -(-math.prod(options.stored_shape()) * options.bits() // 8)
    layout = f" as {options.layout}" if options.layout else ""
    message = (
        f"it holds {stored.nbytes} bytes, but {options.type} of shape {options.shape}{layout} "
        f"takes {needed}. "
    )
    if alternatives := _options_that_fit(stored, options):
        message += f"What would fit: {'; '.join(alternatives)}. "
    return ReadError(
        message + "Check the dtype and shape, and that the file is complete.", option="dtype"
    )


def _options_that_fit(stored: StoredTensor, options: ReadOptions) -> list[str]:
    """Describes the other dtypes, layouts and shapes that would match the size of the data."""
    assert options.shape is not None
    shape, file_bits, bits = options.shape, 8 * stored.nbytes, options.bits()
    is_nz = options.layout in NZ_LAYOUTS
    alternatives = []
    if is_nz:
        if bits * math.prod(shape) == file_bits:
            alternatives.append("no layout")
    elif stored.type is None:
        for width, text in _TYPES_BY_BITS.items():
            if width * math.prod(shape) == file_bits:
                alternatives.append(text)
    if len(shape) > 1 and bits <= 32 and options.type not in (_FP4, "int4"):
        layouts = NZ_LAYOUTS if bits == 32 else ("fractal_nz",)
        for layout in layouts:
            if dataclasses.replace(options, layout=layout).fits(stored.nbytes):
                alternatives.append(f"layout {layout!r}")
    if file_bits % bits == 0:
        count = file_bits // bits
        if len(shape) > 1 and not is_nz:
            for axis in range(len(shape)):
                others = math.prod(shape[:axis] + shape[axis + 1 :])
                if others and count % others == 0:
                    resized = (*shape[:axis], count // others, *shape[axis + 1 :])
                    alternatives.append(f"shape {resized}")
        alternatives.append(f"shape {(count,)}")
    return alternatives


def _check_expansion(stored: StoredTensor) -> None:
    """Rejects a small file that would expand to a very large tensor."""
    disk_bytes = stored.nbytes if stored.disk_bytes is None else stored.disk_bytes
    if stored.nbytes > max(_MAX_UNCONFIRMED_BYTES, _MAX_UNCONFIRMED_EXPANSION * disk_bytes):
        raise AscendError(
            f"{disk_bytes} bytes in the file would unpack to {stored.nbytes}. "
            f"If you expect that, confirm it by giving its shape, {stored.shape}."
        )
