"""Was an array read rightly, but put to the wrong use or robbed of bits?"""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.formats.table import FORMATS
from ascendjax._src.verification.diagnosis import casts
from ascendjax._src.verification.diagnosis.arrays import Array, Where
from ascendjax._src.verification.diagnosis.casts import Function
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.groups import (
    Group,
    alike,
    kind_of,
    names_of,
    subject,
)
from ascendjax._src.verification.diagnosis.probe import Misreading, Probe
from ascendjax._src.verification.diagnosis.scene import Crop, Reader, Scene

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
