"""Was an array read at the wrong indices, or in another layout?

Was an array read some lines off, by a distance that no rule foresees? Each is tried.

Did a rank, an expert or a batch entry use the arrays of another?
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    Array,
    Crop,
    IndexMap,
    Scene,
    Where,
    counted,
    lines,
    listed,
    plural,
    with_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Grid, spread
from ascendjax._src.diagnosis.faults import catalogs
from ascendjax._src.diagnosis.faults.catalogs import Layout, Rule, rules
from ascendjax._src.diagnosis.screening import (
    Group,
    Misreading,
    Probe,
    groups_of,
    kind_of,
    names_of,
    partials_of,
    subject,
)
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.report import FindingKind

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
        yield catalogs.reordered("transposed", shape, (1, 0, 2))
        yield catalogs.reordered("with its MX pairs not interleaved", shape, (0, 2, 1))
        yield catalogs.reordered("transposed and unpaired", shape, (1, 2, 0))
        yield catalogs.reordered("with its MX pairs in two planes", shape, (2, 0, 1))
        yield catalogs.reordered("with all its axes reversed", shape, (2, 1, 0))
    elif len(shape) == 2:
        yield from catalogs.plain_layouts(*shape, array.stored.itemsize)
        if array.is_matrix:
            yield from catalogs.tilings(*shape, (16, 32))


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
    for layout in catalogs.pitches(rows, columns):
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


# Elements of an array that are read to try the distances for one line.
_ELEMENTS = 2**20
_LINES, _ACROSS, _MOST_PIECES = 3, 6, 16


def shifted_reads(evidence: Evidence) -> Iterator[Cause]:
    """Each expert or batch entry may have a distance of its own."""
    scene, probe = evidence.scene, Probe(evidence)
    numbers = scene.piece_numbers[evidence.top + evidence.whole.rows]
    wrong = np.flatnonzero(evidence.telling.any(axis=1))
    first = int(numbers[evidence.focus.rows[0]])
    for group in groups_of(scene):
        is_one_side = len({array.side for array in group}) == 1
        if not is_one_side or group[0].block[0] > 1 or all(x.is_constant for x in group):
            continue
        if (group[0].is_matrix and not evidence.is_gross) or not (
            distance := _distance(evidence, group, evidence.focus)
        ):
            continue
        distances = {first: distance}
        for number in np.unique(numbers[wrong]).tolist()[:_MOST_PIECES]:
            rows = wrong[numbers[wrong] == number]
            grid = Grid(rows, np.flatnonzero(evidence.telling[rows].any(axis=0)))
            distances.setdefault(number, _distance(evidence, group, grid))
        yield from probe.causes([_misreading(evidence, group, distances)])


def _distance(evidence: Evidence, group: Group, grid: Grid) -> int:
    """The distance that brings a few lines nearest to their values, on one rank or on all."""
    scene, is_rows, count = evidence.scene, group[0].side == "x1", group[0].extent[0]
    reach = max(_ELEMENTS // (2 * scene.hypothesis.ranks * _involved(scene, group)[0].grid[1]), 16)
    distances = np.arange(-min(reach, count // 2), min(reach, (count + 1) // 2))
    lines, across = grid if is_rows else grid[::-1]
    across, errors = spread(across, _ACROSS), np.zeros((1, 1))
    for line in spread(lines, 1 if group[0].is_matrix else _LINES):
        one = np.array([line])
        output = evidence.output(Grid(one, across) if is_rows else Grid(across, one))
        crop = scene.crop(output.rows, output.columns)
        right, moved = partials_of(crop.hypothesis), _at_distances(crop, group, distances)
        totals = np.concatenate([moved.sum(axis=0)[None], right.sum(axis=0) + moved - right])
        misses = np.abs(totals - output.values) / np.abs(output.values).mean()
        errors = errors + np.nan_to_num(np.median(misses, axis=1 + is_rows), nan=np.inf)
    best = np.unravel_index(errors.argmin(), errors.shape)
    return int(distances[best[1]]) if errors[best] < _LINES * evidence.noise else 0


def _at_distances(crop: Crop, group: Group, distances: np.ndarray) -> np.ndarray:
    """The partials of a crop's one line, with a line in its place for each distance."""
    hypothesis = crop.hypothesis
    for array in _involved(crop.scene, group):
        where, by = crop.where(array), distances * (array.name in names_of(group))
        where = where._replace(line=(where.line + by[:, None]) % array.extent[0])
        hypothesis = with_values(hypothesis, array.name, array.read(where))
    return partials_of(hypothesis)


def _involved(scene: Scene, group: Group) -> Group:
    """The arrays that need a line for each distance. Codes and their block scales go together."""
    if not scene.hypothesis.scales_in_sum or not group[0].name.startswith(group[0].side):
        return group
    together = (x for x in scene.arrays.values() if x.name.startswith(group[0].side))
    return *together, *(x for x in group if x.name == "bias")


def _shifted(distances: dict[int, int], array: Array, where: Where, crop: Crop) -> np.ndarray:
    distance = distances.get(int(crop.scene.piece_numbers[crop.rows[0]]), 0)
    return array.read(where._replace(line=(where.line + distance) % array.extent[0]))


def _misreading(evidence: Evidence, group: Group, distances: dict[int, int]) -> Misreading:
    noun, pieces = "row" if group[0].side == "x1" else "column", evidence.scene.pieces
    offs = [
        f"{counted(abs(by), noun)} too {'late' if by > 0 else 'early'}"
        + f" for {pieces[number].name}" * bool(pieces[number].name)
        for number, by in sorted(distances.items())
        if by
    ]
    advice = f"Check the {noun} offset with which {listed(names_of(group))} is read"
    reader = functools.partial(_shifted, distances)
    what = f"{subject(group)} read {listed(offs)}"
    return Misreading(kind_of(group), what, advice, names_of(group), reader)


_COLUMNS, _MOST_PAIRS = 8, 28
_Choice = Callable[[np.ndarray, Crop], np.ndarray]


def wrong_entries(evidence: Evidence) -> Iterator[Cause]:
    """Rules serve for ranks. Experts and batch entries are many, so each row is matched to one."""
    scene, probe = evidence.scene, Probe(evidence)
    whole_x2 = tuple(x for x in scene.arrays.values() if x.side == "x2")
    for group in {names_of(x): x for x in (*groups_of(scene), whole_x2)}.values():
        count = group[0].entries
        if count < 2 or any(x.entries != count for x in group) or all(x.is_constant for x in group):
            continue
        if scene.plan.operator.has_ranks or group[0].side == "x1":
            yield from probe.causes(_by_rules(scene, group))
        elif any(probe.causes(_reading(group, "", _the(entry)) for entry in range(count))):
            yield from _row_by_row(evidence, group)
        if all(array.grid[1] > 1 for array in group) and group[0].name != "residual":
            what = f"{subject(group)} still that of the {scene.entry_noun} before"
            stale = _reading(group, what, lambda own, crop: np.maximum(own - 1, 0))
            yield from probe.causes([stale._replace(by_tile=True)])


def _kind(group: Group) -> FindingKind:
    return "bias" if names_of(group) == ("bias",) else "operand_rank"


def _the(entry: int) -> _Choice:
    return lambda own, crop: np.full_like(own, entry)


def _from_entry(choice: _Choice, array: Array, where: Where, crop: Crop) -> np.ndarray:
    return array.read(where._replace(entry=choice(where.entry, crop)))


def _reading(group: Group, what: str, choice: _Choice) -> Misreading:
    advice = f"Check the offset at which each finds its own {listed(names_of(group))}"
    reader = functools.partial(_from_entry, choice)
    return Misreading(_kind(group), what, advice, names_of(group), reader)


def _by_rules(scene: Scene, group: Group) -> Iterator[Misreading]:
    count, noun, names = group[0].entries, scene.entry_noun, listed(names_of(group))
    is_gathered = scene.plan.operator.gathers and group[0].side == "x1"
    each = f"the rows gathered from rank r have the {names}" if is_gathered else ""
    each = each or f"{noun} r uses the {names}"
    for entry in range(count):
        what = f"{noun} {entry}'s {names} is used in place of another {noun}'s own"
        if scene.plan.operator.sums_ranks:
            what = f"{{rank}} uses rank {entry}'s {names}"
        elif is_gathered:
            what = f"the gathered rows of other ranks have rank {entry}'s {names}"
        yield _reading(group, what, _the(entry))
    if scene.holders[0] >= 0:
        what = f"the rank that holds a row uses its own {names} in place of those of the others"
        holders = _reading(group, what, lambda own, crop: np.full_like(own, crop.holder))
        yield holders._replace(by_holder=True)
    ranks = np.arange(count)
    maps = {
        f"r {by:+}".replace("+", "+ ").replace("-", "- "): (ranks + by) % count
        for by in (1, -1, 2, -2)
    }
    maps |= {"r - 1, or its own if it is the first": np.maximum(ranks - 1, 0)}
    maps |= {"r + 1, or its own if it is the last": np.minimum(ranks + 1, count - 1)}
    maps |= {f"{count - 1} - r": ranks[::-1], "r ^ 1": (ranks ^ 1) % count, "r // 2": ranks // 2}
    maps |= {f"r % {size}": ranks % size for size in (2, 4, 8) if size < count}
    maps |= {f"r + {count // 2}": (ranks + count // 2) % count}
    for formula, table in maps.items():
        yield _reading(group, f"{each} of {noun} {formula}", functools.partial(_looked_up, table))
    for one, other in itertools.islice(itertools.combinations(range(count), 2), _MOST_PAIRS):
        table = np.where(ranks == one, other, np.where(ranks == other, one, ranks))
        what = f"{plural(noun)} {one} and {other} have each other's {names}"
        yield _reading(group, what, functools.partial(_looked_up, table))


def _looked_up(table: np.ndarray, own: np.ndarray, crop: Crop) -> np.ndarray:
    return table[own]


def _row_by_row(evidence: Evidence, group: Group) -> Iterator[Cause]:
    """Gives each wrong row the entry under which it comes nearest to its values."""
    scene = evidence.scene
    rows = np.flatnonzero(evidence.telling.any(axis=1))
    grid = Grid(rows, spread(evidence.focus.columns, _COLUMNS))
    own = np.array([piece.entry for piece in scene.pieces])[scene.piece_numbers]
    used = own.copy()
    for _, crop, part in scene.crops(evidence.output(grid)):
        errors = []
        for entry in range(group[0].entries):
            (total,) = partials_of(_reading(group, "", _the(entry)).applied(crop))
            errors.append(np.median(np.abs(total - part.values), axis=1))
        size = np.abs(finite_part(part.values)).mean(axis=1)
        is_near = np.fmin.reduce(errors) <= evidence.noise * size
        used[crop.rows[is_near]] = np.nan_to_num(errors, nan=np.inf).argmin(axis=0)[is_near]
    if (used != own).any():
        misreading = _reading(
            group, "", lambda entry, crop: np.full_like(entry, used[crop.rows[0]])
        )
        what, advice = _in_words(scene, listed(names_of(group)), own, used)
        theory = scene.supposing(misreading.applied, used)
        yield Cause(_kind(group), what, advice or misreading.advice, theory)


def _in_words(scene: Scene, names: str, own: np.ndarray, used: np.ndarray) -> tuple[str, str]:
    """The fault, and advice if the groups' edges are to blame."""
    noun, judged = scene.entry_noun, scene.piece_numbers >= 0
    rows = np.flatnonzero(judged & (own != used))
    pairs = sorted(set(zip(own[rows].tolist(), used[rows].tolist(), strict=True)))
    if all((used[judged & (own == right)] == taken).all() for right, taken in pairs):
        moves = listed([f"{noun} {right} uses {noun} {taken}'s" for right, taken in pairs])
        if len(pairs) > 1 and not np.ptp(used[judged]):
            return f"every {noun} uses {noun} {pairs[0][1]}'s {names}", ""
        if len(pairs) > 1 and np.array_equal(used[judged], scene.piece_numbers[judged]):
            advice = "Check that an empty group still takes up an expert, and the pairs' order"
            return f"the groups with rows take the experts' {names} in turn: {moves}", advice
        return (f"{moves} {names}" if len(pairs) == 1 else f"the {names} are mixed up: {moves}"), ""
    moves = listed(
        [_strayed(noun, rows[(own[rows] == a) & (used[rows] == b)], a, b) for a, b in pairs]
    )
    if not scene.plan.operator.has_experts:
        return f"some rows use another {noun}'s {names}: {moves}", ""
    what = f"the edges between the groups are misplaced for {names}{_list_reading(scene, used)}"
    advice = "Check each group's ends, tiles that span two groups, and group_list_type"
    return f"{what}: {moves}", advice


def _strayed(noun: str, rows: np.ndarray, right: int, taken: int) -> str:
    verb = "go" if len(rows) > 1 else "goes"
    return f"{lines('row', rows)} of {noun} {right} {verb} to {noun} {taken}"


def _list_reading(scene: Scene, used: np.ndarray) -> str:
    """The misreading of the group list that gives these experts, if one does."""
    assert scene.stored.groups is not None
    sizes, rows = scene.stored.groups[:, 1], np.flatnonzero(scene.piece_numbers >= 0)
    ends = {
        "the totals were read as sizes": sizes.cumsum().cumsum(),
        "the sizes were read as totals": np.maximum.accumulate(sizes),
        "the rows were shared equally": np.arange(1, len(sizes) + 1) * (len(used) // len(sizes)),
    }
    for reading, stops in ends.items():
        experts = np.searchsorted(stops, rows, side="right")
        if (experts == used[rows])[experts < len(sizes)].all() and stops[-1] > sizes[0]:
            return f", as if {reading}"
    return ""
