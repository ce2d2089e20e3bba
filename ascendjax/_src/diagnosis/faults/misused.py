"""Was an array read rightly, but put to the wrong use or robbed of bits?

Were the bits of an array read as another format?

Does each scale cover other k indices than it should?

The arithmetic has one scale for each k-block. So the codes are changed instead, by the ratio of
the scale that was used to the right one.

Does the sum run past the end of k, into whatever lies there?
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.diagnosis.call_data import (
    Array,
    Crop,
    IndexMap,
    Reader,
    Scene,
    Where,
    decoded,
    listed,
    with_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence
from ascendjax._src.diagnosis.faults import catalogs
from ascendjax._src.diagnosis.faults.catalogs import TILES, Function
from ascendjax._src.diagnosis.screening import (
    Group,
    Misreading,
    Probe,
    alike,
    kind_of,
    names_of,
    subject,
)
from ascendjax._src.formats.table import E8M0, FORMATS, storage_dtype
from ascendjax._src.quantization.operand import Operand, Spec
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import finite_part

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


def misapplied_inputs(evidence: Evidence) -> Iterator[Cause]:
    """A scale that is left out or misapplied, and any array that loses bits on its way."""
    scene, probe = evidence.scene, Probe(evidence)
    for group in alike(scene):
        yield from probe.causes(_uses(scene, group))
    if "x1_scale" in scene.arrays and "x2_scale" in scene.arrays:
        yield from probe.causes(_exchanged(scene))


def _mapping(function: Function) -> Reader:
    return lambda array, where, crop: array.sign * function(array.sign * array.read(where))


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
        functions["read with its subnormals as zeros"] = catalogs.flushing(first.type)
    for how, function in functions.items():
        advice = "Check how the kernel loads and converts it"
        kind = "format" if first.is_matrix else kind_of(group)
        yield Misreading(kind, f"{subject(group)} {how}", advice, names, _mapping(function))
    for how, function in catalogs.narrowings().items() if first.stored.itemsize > 1 else ():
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
    for name in catalogs.HALVES if first.stored.itemsize == 4 else ("float32",):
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


_WIDTHS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


def wrong_scale_spans(evidence: Evidence) -> Iterator[Cause]:
    """Blocks of another width, and a scale that reaches only part of the sum."""
    scene, probe = evidence.scene, Probe(evidence)
    sides = tuple(side for side in ("x2", "x1") if f"{side}_scale" in scene.arrays)
    for chosen in dict.fromkeys([sides[:1], sides[1:], sides]):
        if chosen:
            yield from probe.causes(_misreadings(scene, chosen))


def _misreadings(scene: Scene, sides: tuple[str, ...]) -> Iterator[Misreading]:
    scales = [scene.arrays[f"{side}_scale"] for side in sides]
    shown = listed([scale.name for scale in scales])
    if all(scale.grid[1] == 1 for scale in scales):
        advice = "A scale multiplies the whole sum over k, once"
        for power, how in ((-1, "left out"), (1, "applied twice")):
            reader = functools.partial(_times_scale, power)
            yield Misreading(
                "line_factor",
                f"{subject(tuple(scales))} {how}",
                advice,
                sides,
                reader,
                by_tile=True,
            )
    if any(scale.grid[1] == 1 or scale.block[1] != scales[0].block[1] for scale in scales):
        return
    width, count = scales[0].block[1], scales[0].grid[1]
    advice = f"Scale number k // {width} goes with the index k"
    for how, block_of in _block_rules(width, count):
        reader = functools.partial(_rescaled, block_of)
        yield Misreading("scale_layout", f"for {shown}, {how}", advice, sides, reader)


def _block_rules(width: int, count: int) -> Iterator[tuple[str, IndexMap]]:
    for other in _WIDTHS:
        if other % width:
            how = f"a block is taken to span {other} indices of k, not {width}"
            yield how, lambda k, other=other: np.minimum(k // other, count - 1)  # type: ignore[misc]
            yield how, lambda k, other=other: k // other % count  # type: ignore[misc]
    for by in (1, -1, 16, -16, width // 2, -width // 2):
        how = f"the blocks' edges come {abs(by)} too {'early' if by > 0 else 'late'} along k"
        yield how, lambda k, by=by: np.clip((k + by) // width, 0, count - 1)  # type: ignore[misc]
    yield f"the index k takes scale number k % {count}", lambda k: k % count


def _times_scale(power: int, array: Array, where: Where, crop: Crop) -> np.ndarray:
    scale = crop.scene.arrays[f"{array.name}_scale"]
    return array.read(where) * finite_part(
        scale.read(where._replace(k=0 * where.k[..., :1])) ** power
    )


def _rescaled(block_of: IndexMap, array: Array, where: Where, crop: Crop) -> np.ndarray:
    scale, offset = (crop.scene.arrays.get(f"{array.name}_{x}") for x in ("scale", "offset"))
    assert scale is not None
    used = where._replace(k=block_of(where.k) * scale.block[1])
    ratio = finite_part(scale.read(used) / scale.read(where))
    if offset is None:
        return array.read(where) * ratio
    return (array.read(where) - offset.read(used)) * ratio + offset.read(where)


_PADDINGS = "what follows it in memory", "its own first values", "its own last value"


def reads_past_k(evidence: Evidence) -> Iterator[Cause]:
    """Each length to which k may be padded, with each thing that the padding may hold."""
    plan, k = evidence.scene.plan, evidence.scene.plan.k
    # Past the last block there is no scale to go by.
    longest = k + -k % plan.k_block if plan.scale_block else 2 * k
    for length in dict.fromkeys(
        x for x in (k + 1, *(k + -k % x for x in TILES)) if k < x <= longest
    ):
        for paddings in itertools.product(_PADDINGS, repeat=2):
            what = (
                f"the sum over k runs to {length}, not {k}; past the end, "
                f"x1 gives {paddings[0]} and x2 {paddings[1]}"
            )
            theory = evidence.scene.supposing(functools.partial(_padded, length, paddings))
            advice = "Check that the padding of the last tile is masked or zeroed"
            yield Cause("k_block_factor", what, advice, theory, k_range=(k, length))


def _read(padding: str, length: int, array: Array, crop: Crop) -> np.ndarray:
    (lines, k), index, where = array.extent, np.arange(length)[None, None], crop.where(array)
    if padding != _PADDINGS[0]:
        inside = index % k if padding == _PADDINGS[1] else np.minimum(index, k - 1)
        return array.read(where._replace(k=inside))
    address = where.line * k + index if array.k_last else index * lines + where.line
    flat = where.entry * lines * k + address
    # Experts and batch entries follow each other, but a rank has a memory of its own.
    is_known = (
        address < lines * k if crop.scene.plan.operator.has_ranks else flat < array.memory.size
    )
    return np.where(is_known, decoded(array.memory.take(flat, mode="clip"), array.type), 0)


def _padded(length: int, paddings: tuple[str, ...], crop: Crop) -> Hypothesis:
    hypothesis, plan = crop.hypothesis, crop.hypothesis.plan
    for side, padding in zip(("x1", "x2"), paddings, strict=True):
        array = crop.scene.arrays[side]
        hypothesis = with_values(hypothesis, side, _read(padding, length, array, crop))
    x1, x2 = (_with_k(x, length) for x in (plan.x1, plan.x2))
    return hypothesis.with_plan(inputs=hypothesis.plan.inputs._replace(x1=x1, x2=x2))


def _with_k(operand: Operand[Spec], k: int) -> Operand[Spec]:
    shape = (operand.lines, k) if operand.k_axis == -1 else (k, operand.lines)
    return dataclasses.replace(operand, codes=operand.codes._replace(shape=shape))
