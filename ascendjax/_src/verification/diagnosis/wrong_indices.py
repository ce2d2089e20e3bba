"""Was an array read at the wrong indices, or in another layout?"""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.verification.diagnosis import layouts
from ascendjax._src.verification.diagnosis.arrays import Array, IndexMap, Where
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.groups import (
    Group,
    groups_of,
    kind_of,
    names_of,
    subject,
)
from ascendjax._src.verification.diagnosis.index_rules import Rule, rules
from ascendjax._src.verification.diagnosis.layouts import Layout
from ascendjax._src.verification.diagnosis.probe import Misreading, Probe
from ascendjax._src.verification.diagnosis.scene import Crop, Scene
from ascendjax._src.verification.diagnosis.words import listed

_OFFSETS = (1, -1, 2, 4, 8, 16, 32)


def wrong_indices(evidence: Evidence) -> Iterator[Cause]:
    """Asks each question of each set of arrays."""
    scene, probe = evidence.scene, Probe(evidence)
    for questions in (_in_other_layouts, _with_other_strides, _by_other_lines, _by_other_k):
        for group in groups_of(scene):
            misreadings = questions(scene, group)
            if group[0].is_matrix and not evidence.is_gross:  # Then only a tile can be misread.
                misreadings = (x for x in misreadings if x.by_tile)
            if not all(array.is_constant for array in group):
                yield from probe.causes(misreadings)


def _stored_advice(group: Group) -> str:
    return f"The operator takes {listed([str(x.stored.shape[1:]) for x in group])}, row-major"


def _layouts(array: Array) -> Iterator[Layout]:
    shape = array.stored.shape[1:]
    if array.paired:
        yield layouts.reordered("transposed", shape, (1, 0, 2))
        yield layouts.reordered("with its MX pairs not interleaved", shape, (0, 2, 1))
        yield layouts.reordered("transposed and unpaired", shape, (1, 2, 0))
        yield layouts.reordered("with its MX pairs in two planes", shape, (2, 0, 1))
        yield layouts.reordered("with all its axes reversed", shape, (2, 1, 0))
    elif len(shape) == 2:
        yield from layouts.plain_layouts(*shape, array.stored.itemsize)
        if array.is_matrix:
            yield from layouts.tilings(*shape, (16, 32))


def _in_layout(maps: dict[str, IndexMap], array: Array, where: Where, crop: Crop) -> np.ndarray:
    return array.read(where, maps[array.name])


def _in_other_layouts(scene: Scene, group: Group) -> Iterator[Misreading]:
    """Each layout, as the reader's mistake and as the writer's."""
    if len(group) > 1 and group[0].is_matrix:
        return
    each = [{layout.name: layout for layout in _layouts(array)} for array in group[1:]]
    for layout in _layouts(group[0]):
        if not all(layout.name in x for x in each):
            continue
        chosen = dict(zip(names_of(group), [layout, *(x[layout.name] for x in each)], strict=True))
        wordings = f"read {layout.name}", f"stored {layout.name}, but read as plain"
        if "transposed" not in layout.name and "MX" not in layout.name:
            wordings = f"read as if stored {layout.name}", wordings[1]
        for direction, how in enumerate(wordings, 1):
            maps = {name: x[direction] for name, x in chosen.items()}
            reader = functools.partial(_in_layout, maps)  # type: ignore[arg-type]
            advice = _stored_advice(group) + "; check transpose_x2" * (
                group[0].name == "x2" and layout.name == "transposed"
            )
            yield Misreading(
                kind_of(group), f"{subject(group)} {how}", advice, names_of(group), reader
            )


def _past_the_end(move: IndexMap, edge: str, array: Array, where: Where, crop: Crop) -> np.ndarray:
    size = array.stored[0].size
    if edge == "wrap":
        return array.read(where, lambda flat: move(flat) % size)
    if edge == "clip":
        return array.read(where, lambda flat: np.clip(move(flat), 0, size - 1))
    return array.read(where, move)


def _with_other_strides(scene: Scene, group: Group) -> Iterator[Misreading]:
    """A wrong row stride or start address. What lies past the end is not known, so it varies."""
    array, shape = group[0], group[0].stored.shape[1:]
    if len(group) > 1 or min(array.grid) == 1:
        return
    rows, columns = shape[0], array.stored[0].size // shape[0]
    moves = []
    for layout in layouts.pitches(rows, columns):
        moves.append((f"is read {layout.name}", layout.address))
        if layout.address(np.array(columns)) > columns:
            moves.append((f"is stored {layout.name}, but read as if dense", layout.element))
    for by in _OFFSETS:
        moves.append(
            (f"is read from a start that is {by:+} elements off", functools.partial(np.add, by))
        )
    for how, move in moves:
        reach = move(np.array([0, rows * columns - 1]))
        overruns = "read as if dense" not in how and (reach[0] < 0 or reach[1] >= rows * columns)
        for edge in ("zero", "wrap", "clip") if overruns else ("zero",):
            reader = functools.partial(_past_the_end, move, edge)
            what = f"{array.name} {how}"
            yield Misreading(kind_of(group), what, _stored_advice(group), (array.name,), reader)


def _by_rule(
    axis: str, rule: Rule, unit: int, array: Array, where: Where, crop: Crop
) -> np.ndarray:
    index = getattr(where, axis)
    return array.read(where._replace(**{axis: rule.apply(index // unit) * unit + index % unit}))


def _ruled(group: Group, axis: str, noun: str, rule: Rule, unit: int, advice: str) -> Misreading:
    wanted, taken = rule.words(noun, "i")
    what = f"for {wanted}, {subject(group)} read at {taken}"
    reader = functools.partial(_by_rule, axis, rule, unit)
    by_tile = rule.is_local and group[0].name != "residual" and all(x.grid[1] > 1 for x in group)
    return Misreading(kind_of(group), what, advice, names_of(group), reader, by_tile=by_tile)


def _by_other_lines(scene: Scene, group: Group) -> Iterator[Misreading]:
    """A wrong row of x1's side, or a wrong column of x2's."""
    first, plan = group[0], scene.plan
    if any(array.side != first.side for array in group):
        return
    unit, noun = first.block[0], "row" if first.side == "x1" else "column"
    count, share = first.grid[0], plan.output_rows if plan.operator.scatters else 0
    advice = f"Check the {noun} offset with which {'they are' if len(group) > 1 else 'it is'} read"
    if first.side == "x1" and len(scene.pieces) > 1 and not plan.operator.has_ranks:
        what = f"{subject(group)} read from row 0 for each {scene.entry_noun}"
        yield Misreading(kind_of(group), what, advice, names_of(group), _from_the_top)
    if first.side == "x1" and share:
        what = f"each rank reads its own shard's rows of {listed(names_of(group))} for every shard"
        reader = functools.partial(_own_shard, share)
        yield Misreading(kind_of(group), what, advice, names_of(group), reader)
    widths = [share * x // unit for x in range(1, min(plan.ranks, 5))] if noun == "row" else []
    for rule in rules(count, widths):
        yield _ruled(group, "line", noun if unit == 1 else f"{noun} block", rule, unit, advice)
    if 1 < unit < first.extent[0]:  # The blocks' edges may be elsewhere.
        for rule in rules(first.extent[0]):
            if "//" in rule.formula or "2 *" in rule.formula or rule.is_local:
                yield _ruled(group, "line", noun, rule, 1, advice)


def _from_the_top(array: Array, where: Where, crop: Crop) -> np.ndarray:
    line = where.line - crop.piece.top if crop.scene.plan.operator.has_experts else where.line
    return array.read(where._replace(entry=0 * where.entry, line=line))


def _own_shard(share: int, array: Array, where: Where, crop: Crop) -> np.ndarray:
    return array.read(where._replace(line=where.entry * share + where.line % share))


def _by_other_k(scene: Scene, group: Group) -> Iterator[Misreading]:
    """A wrong place along k: in a matrix, in a grid of scales, or in both."""
    if any(array.grid[1] == 1 for array in group):
        return
    unit, extent = max(array.block[1] for array in group), group[0].extent[1]
    noun = "column" if group[0].name == "residual" else "k index" if unit == 1 else "k-block"
    advice = f"Check the {noun} with which {'they are' if len(group) > 1 else 'it is'} read"
    if group[0].type in ("int4", "float4_e2m1fn"):
        advice += ", and the order of the two codes in a byte"
    for rule in rules(-(-extent // unit), edges=True):
        misreading = _ruled(group, "k", noun, rule, unit, advice)
        if group[0].paired and rule.formula.endswith("^ 1"):
            what = f"{subject(group)} read with the halves of each MX pair swapped"
            misreading = misreading._replace(what=what, advice=_stored_advice(group))
        index = np.arange(extent)
        if group[0].is_matrix and np.array_equal(np.sort(rule.apply(index)), index):
            other = "x1" if group[0].side == "x2" else "x2"
            same = f"; the opposite mistake in {other} gives the same output"
            misreading = misreading._replace(if_whole=same * (not scene.plan.scale_block))
        yield misreading
