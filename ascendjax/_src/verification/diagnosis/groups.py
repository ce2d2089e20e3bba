"""The sets of a call's arrays that one mistake can affect together."""

from collections.abc import Iterator

from ascendjax._src.verification.diagnosis.arrays import Array
from ascendjax._src.verification.diagnosis.scene import Scene
from ascendjax._src.verification.diagnosis.words import listed
from ascendjax._src.verification.report import FindingKind

Group = tuple[Array, ...]
_SHARING_AN_INDEX = (
    ("x1_scale", "x2_scale"),
    ("x2_scale", "x2_offset"),
    ("x2_scale", "x2_offset", "bias"),
    ("x1", "x1_scale"),
    ("x2", "x2_scale", "x2_offset"),
)


def groups_of(scene: Scene) -> list[Group]:
    """Each array alone, and those that a kernel finds by one index. The cheapest come first."""
    sets = *((name,) for name in scene.arrays), *_SHARING_AN_INDEX
    present = dict.fromkeys(tuple(x for x in some if x in scene.arrays) for some in sets)
    groups = [tuple(scene.arrays[name] for name in some) for some in present if some]
    return sorted(groups, key=lambda x: (x[0].is_matrix, len(x), x[0].side == "x1"))


def alike(scene: Scene) -> Iterator[Group]:
    """Both matrices, both scales, and each array alone."""
    for names in (("x1", "x2"), ("x1_scale", "x2_scale"), *((x,) for x in reversed(scene.arrays))):
        if all(name in scene.arrays for name in names):
            yield tuple(scene.arrays[name] for name in names)


def names_of(group: Group) -> tuple[str, ...]:
    return tuple(array.name for array in group)


def subject(group: Group) -> str:
    """ "x1 is" or "x1 and x2 are"."""
    return f"{listed(names_of(group))} {'are' if len(group) > 1 else 'is'}"


def kind_of(group: Group) -> FindingKind:
    """The kind of finding for a misreading of these arrays."""
    first = group[0]
    if first.name.endswith(("scale", "offset")):
        is_grid = first.grid[1] > 1 or 1 < first.block[0] < first.extent[0]
        return "scale_layout" if is_grid else "line_factor"
    return "bias" if first.name == "bias" else "operand_layout"
