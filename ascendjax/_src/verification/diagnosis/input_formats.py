"""Were the bits of an array read as another format?"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.formats.table import E8M0, FORMATS, storage_dtype
from ascendjax._src.verification.diagnosis import casts
from ascendjax._src.verification.diagnosis.arrays import Array, Where, decoded
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.groups import (
    Group,
    alike,
    names_of,
)
from ascendjax._src.verification.diagnosis.probe import Misreading, Probe
from ascendjax._src.verification.diagnosis.scene import Crop, Reader
from ascendjax._src.verification.diagnosis.words import listed

_BYTE_FORMATS = [name for name, format in FORMATS.items() if format.bits == 8 and name != E8M0]
SAME_WIDTH = {2: ("float16", "bfloat16", "int16"), 4: ("float32", "int32")}


def _as_type(name: str) -> Reader:
    def reader(array: Array, where: Where, crop: Crop) -> np.ndarray:
        stored = array.elements(where)
        return decoded(stored if stored.itemsize == 1 else stored.view(storage_dtype(name)), name)

    return reader


def _by_code(table: np.ndarray) -> Reader:
    values = np.resize(table, 256).astype(np.float32)
    return lambda array, where, crop: values.take(array.elements(where).view(np.uint8))


def _format(group: Group, how: str, reader: Reader) -> Misreading:
    noun = "codes" if group[0].is_matrix and group[0].stored.itemsize == 1 else "bits"
    given = " and ".join(dict.fromkeys(array.type for array in group))
    advice = f"They are {given}; check the dtype that the kernel gets"
    what = f"the {noun} of {listed(names_of(group))} are read {how}"
    return Misreading("format", what, advice, names_of(group), reader)


def _byte_formats(group: Group) -> Iterator[Misreading]:
    types = {array.type for array in group}
    for name in _BYTE_FORMATS if types <= set(_BYTE_FORMATS) else ():
        if name not in types:
            yield _format(group, f"as {name}", _as_type(name))


def byte_formats(evidence: Evidence) -> Iterator[Cause]:
    """Codes that are read as another 8-bit format."""
    groups = alike(evidence.scene)
    return Probe(evidence).causes(x for group in groups for x in _byte_formats(group))


def _other_codes(type_name: str) -> dict[str, np.ndarray]:
    """For a format of 8 bits or fewer, the values of its codes under other readings."""
    bits = FORMATS[type_name].bits
    codes, half = np.arange(2**bits), 2 ** (bits - 1)
    readings = {f"as uint{bits}": codes}
    if FORMATS[type_name].kind == "int":
        readings[f"as unsigned, less {half}"] = codes - half
        readings[f"with {half} added, as if made unsigned"] = codes ^ half
        readings["as a sign and a magnitude"] = np.where(codes < half, codes, half - codes)
        readings["as one's complement"] = np.where(codes < half, codes, codes - 2 * half + 1)
    if type_name == "int8":
        readings["as int4, from their low halves"] = (codes + 8) % 16 - 8
    if type_name == E8M0:
        readings["as exponents, not powers of two"] = codes - 127
        readings["with the exponent negated"] = 2.0 ** (127 - codes)
    if bits == 4:
        readings |= {f"as {x}": FORMATS[x].values() for x in ("int4", "float4_e2m1fn")}
        readings["as float4_e1m2"] = np.where(codes < half, codes, half - codes) / 4
    if type_name.startswith("float8_e") and type_name != E8M0:
        for name in ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3", "float8_e3m4"):
            readings[f"as {name}"] = codes.astype(np.uint8).view(getattr(ml_dtypes, name))
    return readings


def _other_formats(group: Group) -> Iterator[Misreading]:
    first = group[0]
    yield from _byte_formats(group)
    if any(array.type != first.type for array in group):
        return
    if first.type in FORMATS:
        for how, table in _other_codes(first.type).items():
            yield _format(group, how, _by_code(table))
        if first.type == "int4":
            yield from _one_half_unsigned(group)
        return
    for name in SAME_WIDTH.get(first.stored.itemsize, ()):
        if name != first.type:
            yield _format(group, f"as {name}", _as_type(name))
    yield _format(group, "with their bytes swapped", _bytes_swapped)
    for name in casts.HALVES if first.stored.itemsize == 4 else ("float32",):
        yield _format(group, f"as a buffer of {name}", functools.partial(_as_buffer, name))


def _one_half_unsigned(group: Group) -> Iterator[Misreading]:
    """Of two codes in a byte, one is not sign-extended."""

    def reader(axis: str, half: int, array: Array, where: Where, crop: Crop) -> np.ndarray:
        values = array.read(where)
        return np.where(getattr(where, axis) % 2 == half, values % 16, values)

    for axis, half in itertools.product(("k", "line"), (0, 1)):
        how = f"as uint4 in the {('low', 'high')[half]} half of each byte"
        yield _format(group, how, functools.partial(reader, axis, half))


def _bytes_swapped(array: Array, where: Where, crop: Crop) -> np.ndarray:
    stored = array.elements(where)
    return decoded(stored.view(f"u{stored.itemsize}").byteswap().view(stored.dtype), array.type)


def _as_buffer(name: str, array: Array, where: Where, crop: Crop) -> np.ndarray:
    """The same memory, read in elements of another width."""
    own = array.memory.reshape(array.entries, -1)
    whole_words = own[:, : own.shape[1] // 2 * 2] if name == "float32" else own
    if not whole_words.size:
        return array.read(where)
    viewed = np.ascontiguousarray(whole_words).view(storage_dtype(name))
    return dataclasses.replace(array, stored=viewed, type=name).read(where)


def wrong_input_formats(evidence: Evidence) -> Iterator[Cause]:
    """Every other reading of the same bits."""
    groups = alike(evidence.scene)
    yield from Probe(evidence).causes(x for group in groups for x in _other_formats(group))
