"""Was an array read at the right indices, but as another format, or put to the wrong use?"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.verification.diagnosis import casts
from ascendjax._src.verification.diagnosis.arrays import Array, Where, decoded
from ascendjax._src.verification.diagnosis.casts import Function
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.groups import (
    Group,
    kind_of,
    names_of,
    subject,
)
from ascendjax._src.verification.diagnosis.probe import Misreading, Probe
from ascendjax._src.verification.diagnosis.scene import Crop, Reader, Scene
from ascendjax._src.verification.diagnosis.words import listed
from ascendjax._src.verification.judge import Output
from ascendjax._src.verification.rank_sums import USUAL, Allowed

_BYTE_FORMATS = [name for name, format in FORMATS.items() if format.bits == 8 and name != E8M0]
_SAME_WIDTH = {2: ("float16", "bfloat16", "int16"), 4: ("float32", "int32")}


def _groups(scene: Scene) -> Iterator[Group]:
    """Both matrices, both scales, and each array alone."""
    for names in (("x1", "x2"), ("x1_scale", "x2_scale"), *((x,) for x in reversed(scene.arrays))):
        if all(name in scene.arrays for name in names):
            yield tuple(scene.arrays[name] for name in names)


def _mapping(function: Function) -> Reader:
    return lambda array, where, crop: array.sign * function(array.sign * array.read(where))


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
    groups = _groups(evidence.scene)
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
    for name in _SAME_WIDTH.get(first.stored.itemsize, ()):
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


def formats(evidence: Evidence) -> Iterator[Cause]:
    """Every other reading of the same bits, of the inputs and of the output."""
    yield from _output_formats(evidence)
    groups = _groups(evidence.scene)
    yield from Probe(evidence).causes(x for group in groups for x in _other_formats(group))


def _output_formats(evidence: Evidence) -> Iterator[Cause]:
    scene, dtype = evidence.scene, evidence.scene.plan.output_dtype
    advice = "Check the dtype that the kernel writes, and the one with which its dump is read"

    def rewritten(name: str, output: Output) -> np.ndarray:
        other = storage_dtype(name)
        values = output.values.astype(dtype).view(other).astype(np.float64)
        plan = scene.plan._replace(output_dtype=other)
        return scene.with_fields(plan=plan, allowed=Allowed(USUAL))(output._replace(values=values))

    def swapped(output: Output) -> np.ndarray:
        bits = output.values.astype(dtype).view(f"u{dtype.itemsize}").byteswap()
        return scene.grades(output._replace(values=bits.view(dtype).astype(np.float64)))

    others = [x for x in _SAME_WIDTH[dtype.itemsize] if x not in (dtype.name, "int16")]
    for name in others if dtype.itemsize == 2 or scene.hypothesis.integer else ():
        what = f"the output's bits are {name}, but are read as {dtype}"
        yield Cause("format", what, advice, functools.partial(rewritten, name))
    yield Cause("format", "the output's bytes are swapped", advice, swapped)


_SCALE_USES: dict[str, Function] = {
    "left out": np.ones_like,
    "applied twice": np.square,
    "divided by, not multiplied by": np.reciprocal,
    "taken without its sign": np.abs,
    "applied as its square root": np.sqrt,
    **{
        f"rounded {how} to a power of two": lambda x, f=f: (
            np.exp2(f(np.log2(np.abs(x)))) * np.sign(x)
        )  # type: ignore[misc]
        for how, f in (("down", np.floor), ("up", np.ceil), ("off", np.rint))
    },
}
_MATRIX_USES: dict[str, Function] = {
    "taken without its signs": np.abs,
    "read with zeros for its negative values": lambda x: np.maximum(x, 0),
    "read with -127 for -128": lambda x: np.where(x == -128, np.float32(-127), x),
    "cut to whole numbers": np.trunc,
    "rounded to whole numbers": np.rint,
    "read 1 too high": lambda x: x + 1,
    "read 1 too low": lambda x: x - 1,
}


def uses(evidence: Evidence) -> Iterator[Cause]:
    """A scale that is left out or misapplied, and any array that loses bits on its way."""
    scene, probe = evidence.scene, Probe(evidence)
    for group in _groups(scene):
        yield from probe.causes(_uses(scene, group))
    if "x1_scale" in scene.arrays and "x2_scale" in scene.arrays:
        yield from probe.causes(_exchanged(scene))


def _uses(scene: Scene, group: Group) -> Iterator[Misreading]:
    first, names = group[0], names_of(group)
    is_scale, varies = first.name.endswith("scale"), first.grid[1] > 1
    kind = "line_factor" if is_scale and not varies else kind_of(group)
    if is_scale:
        advice = "Each scale multiplies its part of the product once"
        for how, function in _SCALE_USES.items():
            reader = _mapping(function)
            yield Misreading(kind, f"{subject(group)} {how}", advice, names, reader, by_tile=varies)
        if varies:
            what = f"{subject(group)} applied to the running sum, and not to its own block's alone"
            yield Misreading(kind, what, advice, names, _with_later_scales)
        for name, reduce in (("mean", np.mean), ("largest", np.max), ("least", np.min)):
            for axes, over in (((1, 2), "all"), ((1,), "the lines"), ((2,), "k"))[: 1 + 2 * varies]:
                what = f"{subject(group)} replaced by the {name} scale over {over}"
                reader = functools.partial(_pooled, reduce, axes)
                yield Misreading(kind, what, "Each part has its own scale", names, reader)
    functions = dict(_MATRIX_USES) if not is_scale else {}
    if (
        first.type in FORMATS and FORMATS[first.type].kind == "minifloat"
    ) or first.type == "float16":
        functions["read with its subnormals as zeros"] = casts.flushing(first.type)
    for how, function in functions.items():
        advice = "Check how the kernel loads and converts it"
        kind = "format" if first.is_matrix else kind_of(group)
        yield Misreading(kind, f"{subject(group)} {how}", advice, names, _mapping(function))
    for how, function in casts.narrowings().items() if first.stored.itemsize > 1 else ():
        advice = f"The operator uses all the bits of {first.type}"
        kind = "line_factor" if is_scale and not varies else "rounding"
        reader = _mapping(function)
        yield Misreading(kind, f"{subject(group)} {how}", advice, names, reader, is_subtle=True)


def _with_later_scales(array: Array, where: Where, crop: Crop) -> np.ndarray:
    return array.read(where)[:, :, ::-1].cumprod(axis=2)[:, :, ::-1]


def _pooled(
    reduce: Function, axes: tuple[int, ...], array: Array, where: Where, crop: Crop
) -> np.ndarray:
    pooled = np.broadcast_to(reduce(array.table, axis=axes, keepdims=True), array.table.shape)  # type: ignore[call-arg]
    return pooled[where.entry, where.line // array.block[0], where.k // array.block[1]]


def _exchanged(scene: Scene) -> Iterator[Misreading]:
    """One scale array is read in place of the other."""

    def the_other(array: Array, where: Where, crop: Crop) -> np.ndarray:
        other = scene.arrays["x2_scale" if array.side == "x1" else "x1_scale"]
        entry = where.entry if scene.plan.operator.sums_ranks else crop.where(other).entry[:, :1]
        return other.read(where._replace(entry=entry, line=where.line % other.extent[0]))

    kind = "scale_layout" if scene.plan.scale_block else "line_factor"
    advice = "x1_scale goes with the rows, and x2_scale with the columns"

    def across(moved: str, array: Array, where: Where, crop: Crop) -> np.ndarray:
        own = array.read(where)
        return np.ones_like(own) if array.name == moved else own * the_other(array, where, crop)

    for moved, lines in (("x1_scale", "columns"), ("x2_scale", "rows")):
        what, reader = f"{moved} is applied along the {lines}", functools.partial(across, moved)
        yield Misreading(kind, what, advice, ("x1_scale", "x2_scale"), reader)  # type: ignore[arg-type]
    for what, names in (
        ("x1_scale and x2_scale are swapped", ("x1_scale", "x2_scale")),
        ("x2_scale is read in place of x1_scale", ("x1_scale",)),
        ("x1_scale is read in place of x2_scale", ("x2_scale",)),
    ):
        yield Misreading(kind, what, advice, names, the_other)  # type: ignore[arg-type]
