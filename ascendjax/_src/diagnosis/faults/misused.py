"""Faults in which an input is read from the right place, but is used wrongly.

`misapplied_inputs` tries a misapplied scale, and an input that loses precision or whose values are
changed, for example to their absolute values.
`wrong_input_formats` reads an input's bits as another format. `wrong_scale_spans` applies a scale
to the wrong k indices. `reads_past_k` continues the sum past the end of k.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from ascendjax._src.diagnosis.call_data import (
    CallData,
    Coordinates,
    Crop,
    IndexMap,
    Reader,
    StoredArray,
    decode,
    with_argument_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence
from ascendjax._src.diagnosis.faults import catalogs
from ascendjax._src.diagnosis.faults.catalogs import TILE_SIZES, ArrayFn
from ascendjax._src.diagnosis.injection import FaultHypothesis
from ascendjax._src.diagnosis.screening import (
    ArrayGroup,
    Misreading,
    Screener,
    finding_kind,
    format_subject,
    names_of,
    same_role_groups,
)
from ascendjax._src.diagnosis.wording import format_list
from ascendjax._src.formats.table import E8M0, FORMATS, storage_dtype
from ascendjax._src.quantization.operand import Operand, Spec
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.report import FindingKind

# Functions that a kernel may apply to a scale. Each key completes "the scale is ...".
_SCALE_MISUSES: dict[str, ArrayFn] = {
    "not applied": np.ones_like,
    "applied twice": np.square,
    "used as a divisor, not as a factor": np.reciprocal,
    "used without its sign": np.abs,
    "applied as its square root": np.sqrt,
    "rounded down to a power of two": lambda x: np.exp2(np.floor(np.log2(abs(x)))) * np.sign(x),
    "rounded up to a power of two": lambda x: np.exp2(np.ceil(np.log2(abs(x)))) * np.sign(x),
    "rounded to the nearest power of two": lambda x: np.exp2(np.rint(np.log2(abs(x)))) * np.sign(x),
}
# The same for the arrays that are not scales.
_VALUE_MISUSES: dict[str, ArrayFn] = {
    "replaced by its absolute values": np.abs,
    "read with zeros for its negative values": lambda x: np.maximum(x, 0),
    "read with -127 for -128": lambda x: np.where(x == -128, np.float32(-127), x),
    "truncated to whole numbers": np.trunc,
    "rounded to whole numbers": np.rint,
    "read 1 too high": lambda x: x + 1,
    "read 1 too low": lambda x: x - 1,
}

_BYTE_FORMATS = [name for name, format in FORMATS.items() if format.bits == 8 and name != E8M0]
# The types that can be confused with each other, by their size in bytes.
SAME_WIDTH = {2: ("float16", "bfloat16", "int16"), 4: ("float32", "int32")}

# Wrong widths of a scale block to try.
_BLOCK_WIDTHS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class _Padding(enum.Enum):
    """What a matrix gives past the end of k. The value is its description in a finding."""

    NEXT_IN_MEMORY = "what follows it in memory"
    FIRST_VALUES = "its own first values"
    LAST_VALUE = "its own last value"


def misapplied_inputs(evidence: Evidence) -> Iterator[Cause]:
    """Tries scales that are left out or misapplied, and inputs whose values are changed."""
    call_data, screener = evidence.call_data, Screener(evidence)
    for group in same_role_groups(call_data):
        yield from screener.causes(_misuses(call_data, group))
    if "x1_scale" in call_data.arrays and "x2_scale" in call_data.arrays:
        yield from screener.causes(_exchanged_scales(call_data))


def wrong_input_formats(evidence: Evidence) -> Iterator[Cause]:
    """Tries each other format in which the inputs' bits can be read."""
    groups = same_role_groups(evidence.call_data)
    yield from Screener(evidence).causes(x for group in groups for x in _other_formats(group))


def byte_formats(evidence: Evidence) -> Iterator[Cause]:
    """Tries codes that are read as another 8-bit format."""
    groups = same_role_groups(evidence.call_data)
    return Screener(evidence).causes(x for group in groups for x in _other_byte_formats(group))


def wrong_scale_spans(evidence: Evidence) -> Iterator[Cause]:
    """Tries scale blocks of another width, and a scale that applies to only part of the sum."""
    call_data, screener = evidence.call_data, Screener(evidence)
    sides = tuple(side for side in ("x2", "x1") if f"{side}_scale" in call_data.arrays)
    for chosen in dict.fromkeys([sides[:1], sides[1:], sides]):
        if chosen:
            yield from screener.causes(_wrong_spans(call_data, chosen))


def reads_past_k(evidence: Evidence) -> Iterator[Cause]:
    """Tries each length to which k may be padded, with each content of the padding."""
    plan, k = evidence.call_data.plan, evidence.call_data.plan.k
    # There is no scale past the last block.
    longest = k + -k % plan.k_block if plan.scale_block else 2 * k
    lengths = k + 1, *(k + -k % tile for tile in TILE_SIZES)
    for length in dict.fromkeys(x for x in lengths if k < x <= longest):
        for paddings in itertools.product(_Padding, repeat=2):
            description = (
                f"the sum over k runs to {length}, not {k}; past the end, "
                f"x1 gives {paddings[0].value}, and x2 gives {paddings[1].value}"
            )
            grade_fn = evidence.call_data.grader(functools.partial(_pad_k, length, paddings))
            advice = "Check that the padding of the last tile is masked or zeroed"
            yield Cause("k_block_factor", description, advice, grade_fn, k_range=(k, length))


def _read_through(function: ArrayFn) -> Reader:
    """Returns the reader that applies `function` to each value, as the user passed it."""
    return lambda array, where, crop: array.sign * function(array.sign * array.read(where))


def _misuses(call_data: CallData, group: ArrayGroup) -> Iterator[Misreading]:
    """Yields each wrong function of the group's values."""
    first, names = group[0], names_of(group)
    is_scale, varies_along_k = first.name.endswith("scale"), first.grid[1] > 1
    kind = "line_factor" if is_scale and not varies_along_k else finding_kind(group)
    if is_scale:
        advice = "Each scale multiplies its part of the product once"
        for how, function in _SCALE_MISUSES.items():
            reader = _read_through(function)
            yield Misreading(
                kind,
                f"{format_subject(group)} {how}",
                advice,
                names,
                reader,
                by_tile=varies_along_k,
            )
        if varies_along_k:
            how = "applied to the running sum, and not only to its own block"
            description = f"{format_subject(group)} {how}"
            yield Misreading(kind, description, advice, names, _read_times_later_scales)
        pools: dict[tuple[int, ...], str] = {(1, 2): "the whole array"}
        if varies_along_k:
            pools |= {(1,): "the rows" if first.side == "x1" else "the columns", (2,): "k"}
        for name, reduce in (("mean", np.mean), ("largest", np.max), ("smallest", np.min)):
            for axes, over in pools.items():
                description = f"{format_subject(group)} replaced by the {name} scale over {over}"
                reader = functools.partial(_read_pooled, reduce, axes)
                yield Misreading(kind, description, "Each part has its own scale", names, reader)
    functions = dict(_VALUE_MISUSES) if not is_scale else {}
    is_minifloat = first.type in FORMATS and FORMATS[first.type].kind == "minifloat"
    if is_minifloat or first.type == "float16":
        functions["read with its subnormals as zeros"] = catalogs.flushing(first.type)
    for how, function in functions.items():
        advice = "Check how the kernel loads and converts it"
        kind = "format" if first.is_matrix else finding_kind(group)
        yield Misreading(
            kind, f"{format_subject(group)} {how}", advice, names, _read_through(function)
        )
    if first.stored.itemsize == 1:
        return
    for how, function, _ in catalogs.narrowings():
        advice = f"The operator uses all the bits of {first.type}"
        kind = "line_factor" if is_scale and not varies_along_k else "rounding"
        reader = _read_through(function)
        yield Misreading(
            kind, f"{format_subject(group)} {how}", advice, names, reader, is_subtle=True
        )


def _read_times_later_scales(array: StoredArray, where: Coordinates, crop: Crop) -> np.ndarray:
    """Multiplies each block's scale by all later ones, as scaling the running sum does."""
    return array.read(where)[:, :, ::-1].cumprod(axis=2)[:, :, ::-1]


def _read_pooled(
    reduce: Callable[..., np.ndarray],
    axes: tuple[int, ...],
    array: StoredArray,
    where: Coordinates,
    crop: Crop,
) -> np.ndarray:
    """Reads one scale, such as the mean or the largest, in place of all those along `axes`."""
    pooled = np.broadcast_to(
        reduce(array.all_values, axis=axes, keepdims=True), array.all_values.shape
    )
    return pooled[where.entry, where.line // array.block[0], where.k // array.block[1]]


def _exchanged_scales(call_data: CallData) -> Iterator[Misreading]:
    """Yields the faults in which one scale array is used in place of the other."""

    def read_other(array: StoredArray, where: Coordinates, crop: Crop) -> np.ndarray:
        other = call_data.arrays["x2_scale" if array.side == "x1" else "x1_scale"]
        if call_data.plan.operator.sums_ranks:
            entry = where.entry
        else:
            entry = crop.coordinates(other).entry[:, :1]
        return other.read(where._replace(entry=entry, line=where.line % other.extent[0]))

    kind: FindingKind = "scale_layout" if call_data.plan.scale_block else "line_factor"
    advice = "x1_scale belongs to the rows, and x2_scale to the columns"

    def read_transposed(
        moved: str, array: StoredArray, where: Coordinates, crop: Crop
    ) -> np.ndarray:
        own = array.read(where)
        return np.ones_like(own) if array.name == moved else own * read_other(array, where, crop)

    for moved, lines in (("x1_scale", "columns"), ("x2_scale", "rows")):
        description = f"{moved} is applied along the {lines}"
        reader = functools.partial(read_transposed, moved)
        yield Misreading(kind, description, advice, ("x1_scale", "x2_scale"), reader)
    for description, names in (
        ("x1_scale and x2_scale are swapped", ("x1_scale", "x2_scale")),
        ("x2_scale is read in place of x1_scale", ("x1_scale",)),
        ("x1_scale is read in place of x2_scale", ("x2_scale",)),
    ):
        yield Misreading(kind, description, advice, names, read_other)


def _read_as_type(name: str) -> Reader:
    def reader(array: StoredArray, where: Coordinates, crop: Crop) -> np.ndarray:
        stored = array.elements(where)
        return decode(stored if stored.itemsize == 1 else stored.view(storage_dtype(name)), name)

    return reader


def _read_by_table(table: np.ndarray) -> Reader:
    """Returns the reader that looks each stored code up in `table`."""
    values = np.resize(table, 256).astype(np.float32)
    return lambda array, where, crop: values.take(array.elements(where).view(np.uint8))


def _format_misreading(group: ArrayGroup, how: str, reader: Reader) -> Misreading:
    noun = "codes" if group[0].is_matrix and group[0].stored.itemsize == 1 else "bits"
    given = " and ".join(dict.fromkeys(array.type for array in group))
    advice = f"They are {given}; check the dtype that the kernel gets"
    description = f"the {noun} of {format_list(names_of(group))} are read {how}"
    return Misreading("format", description, advice, names_of(group), reader)


def _other_byte_formats(group: ArrayGroup) -> Iterator[Misreading]:
    types = {array.type for array in group}
    if not types <= set(_BYTE_FORMATS):
        return
    for name in _BYTE_FORMATS:
        if name not in types:
            yield _format_misreading(group, f"as {name}", _read_as_type(name))


def _other_code_values(type_name: str) -> dict[str, np.ndarray]:
    """Returns the values of a format's codes under each wrong decoding, by its description."""
    bits = FORMATS[type_name].bits
    codes, half = np.arange(2**bits), 2 ** (bits - 1)
    readings = {f"as uint{bits}": codes}
    if FORMATS[type_name].kind == "int":
        readings[f"as unsigned, minus {half}"] = codes - half
        readings[f"with {half} added"] = codes ^ half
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


def _other_formats(group: ArrayGroup) -> Iterator[Misreading]:
    first = group[0]
    yield from _other_byte_formats(group)
    if any(array.type != first.type for array in group):
        return
    if first.type in FORMATS:
        for how, table in _other_code_values(first.type).items():
            yield _format_misreading(group, how, _read_by_table(table))
        if first.type == "int4":
            yield from _one_half_unsigned(group)
        return
    for name in SAME_WIDTH.get(first.stored.itemsize, ()):
        if name != first.type:
            yield _format_misreading(group, f"as {name}", _read_as_type(name))
    yield _format_misreading(group, "with their bytes swapped", _read_bytes_swapped)
    other_widths = catalogs.HALF_TYPES if first.stored.itemsize == 4 else ("float32",)
    for name in other_widths:
        yield _format_misreading(
            group, f"as a buffer of {name}", functools.partial(_read_as_buffer, name)
        )


def _one_half_unsigned(group: ArrayGroup) -> Iterator[Misreading]:
    """Yields the faults in which one of the two int4 codes in a byte is not sign-extended."""

    def reader(
        axis: str, half: int, array: StoredArray, where: Coordinates, crop: Crop
    ) -> np.ndarray:
        values = array.read(where)
        return np.where(getattr(where, axis) % 2 == half, values % 16, values)

    for axis, half in itertools.product(("k", "line"), (0, 1)):
        how = f"as uint4 in the {('low', 'high')[half]} half of each byte"
        yield _format_misreading(group, how, functools.partial(reader, axis, half))


def _read_bytes_swapped(array: StoredArray, where: Coordinates, crop: Crop) -> np.ndarray:
    stored = array.elements(where)
    return decode(stored.view(f"u{stored.itemsize}").byteswap().view(stored.dtype), array.type)


def _read_as_buffer(name: str, array: StoredArray, where: Coordinates, crop: Crop) -> np.ndarray:
    """Reads the same memory as elements of another width."""
    own = array.memory.reshape(array.entries, -1)
    whole_words = own[:, : own.shape[1] // 2 * 2] if name == "float32" else own
    if not whole_words.size:
        return array.read(where)
    viewed = np.ascontiguousarray(whole_words).view(storage_dtype(name))
    return dataclasses.replace(array, stored=viewed, type=name).read(where)


def _wrong_spans(call_data: CallData, sides: tuple[str, ...]) -> Iterator[Misreading]:
    scales = [call_data.arrays[f"{side}_scale"] for side in sides]
    shown = format_list([scale.name for scale in scales])
    if all(scale.grid[1] == 1 for scale in scales):
        advice = "A scale multiplies the whole sum over k, once"
        for power, how in ((-1, "not applied"), (1, "applied twice")):
            reader = functools.partial(_read_times_scale, power)
            description = f"{format_subject(tuple(scales))} {how}"
            yield Misreading("line_factor", description, advice, sides, reader, by_tile=True)
    if any(scale.grid[1] == 1 or scale.block[1] != scales[0].block[1] for scale in scales):
        return
    width, count = scales[0].block[1], scales[0].grid[1]
    advice = f"The index k must use scale number k // {width}"
    for how, block_of in _block_rules(width, count):
        reader = functools.partial(_read_rescaled, block_of)
        yield Misreading("scale_layout", f"for {shown}, {how}", advice, sides, reader)


def _block_rules(width: int, count: int) -> Iterator[tuple[str, IndexMap]]:
    """Yields wrong maps from a k index to the number of its scale, with their descriptions."""
    for other in _BLOCK_WIDTHS:
        if other % width:
            how = f"the block size along k is {other}, not {width}"
            yield how, lambda k, other=other: np.minimum(k // other, count - 1)  # type: ignore[misc]
            yield how, lambda k, other=other: k // other % count  # type: ignore[misc]
    for by in (1, -1, 16, -16, width // 2, -width // 2):
        how = f"the index k uses scale number (k {'+' if by > 0 else '-'} {abs(by)}) // {width}"
        yield how, lambda k, by=by: np.clip((k + by) // width, 0, count - 1)  # type: ignore[misc]
    yield f"the index k uses scale number k % {count}", lambda k: k % count


def _read_times_scale(power: int, array: StoredArray, where: Coordinates, crop: Crop) -> np.ndarray:
    scale = crop.call_data.arrays[f"{array.name}_scale"]
    return array.read(where) * finite_part(
        scale.read(where._replace(k=0 * where.k[..., :1])) ** power
    )


def _read_rescaled(
    block_of: IndexMap, array: StoredArray, where: Coordinates, crop: Crop
) -> np.ndarray:
    """Reads codes as if they had the scale that `block_of` selects.

    A hypothesis has one scale for each k-block, and cannot express other blocks. So the codes are
    multiplied instead, by the ratio of the scale that was used to the correct one.
    """
    scale, offset = (crop.call_data.arrays.get(f"{array.name}_{x}") for x in ("scale", "offset"))
    assert scale is not None
    used = where._replace(k=block_of(where.k) * scale.block[1])
    ratio = finite_part(scale.read(used) / scale.read(where))
    if offset is None:
        return array.read(where) * ratio
    return (array.read(where) - offset.read(used)) * ratio + offset.read(where)


def _read_padded(padding: _Padding, length: int, array: StoredArray, crop: Crop) -> np.ndarray:
    (lines, k), index, where = array.extent, np.arange(length)[None, None], crop.coordinates(array)
    if padding is not _Padding.NEXT_IN_MEMORY:
        inside = index % k if padding is _Padding.FIRST_VALUES else np.minimum(index, k - 1)
        return array.read(where._replace(k=inside))
    address = where.line * k + index if array.k_last else index * lines + where.line
    flat = where.entry * lines * k + address
    # Experts and batch entries follow each other, but a rank has a memory of its own.
    if crop.call_data.plan.operator.has_ranks:
        is_known = address < lines * k
    else:
        is_known = flat < array.memory.size
    return np.where(is_known, decode(array.memory.take(flat, mode="clip"), array.type), 0)


def _pad_k(length: int, paddings: tuple[_Padding, ...], crop: Crop) -> FaultHypothesis:
    hypothesis, plan = crop.hypothesis, crop.hypothesis.plan
    for side, padding in zip(("x1", "x2"), paddings, strict=True):
        array = crop.call_data.arrays[side]
        hypothesis = with_argument_values(
            hypothesis, side, _read_padded(padding, length, array, crop)
        )
    x1, x2 = (_with_k(x, length) for x in (plan.x1, plan.x2))
    return hypothesis.with_plan(inputs=hypothesis.plan.inputs._replace(x1=x1, x2=x2))


def _with_k(operand: Operand[Spec], k: int) -> Operand[Spec]:
    shape = (operand.lines, k) if operand.k_axis == -1 else (k, operand.lines)
    return dataclasses.replace(operand, codes=operand.codes._replace(shape=shape))
