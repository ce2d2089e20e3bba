"""Did a rank, an expert or a batch entry use the arrays of another?"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import Array, Where
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid, spread
from ascendjax._src.verification.diagnosis.groups import (
    Group,
    groups_of,
    names_of,
    subject,
)
from ascendjax._src.verification.diagnosis.probe import Misreading, Probe, partials_of
from ascendjax._src.verification.diagnosis.scene import Crop, Scene
from ascendjax._src.verification.diagnosis.words import lines, listed, plural
from ascendjax._src.verification.intervals import finite_part
from ascendjax._src.verification.report import FindingKind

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
