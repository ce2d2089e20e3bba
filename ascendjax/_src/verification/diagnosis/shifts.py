"""Was an array read some lines off, by a distance that no rule foresees? Each is tried."""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import Array, Where, with_values
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid, spread
from ascendjax._src.verification.diagnosis.groups import (
    Group,
    groups_of,
    kind_of,
    names_of,
    subject,
)
from ascendjax._src.verification.diagnosis.probe import Misreading, Probe, partials_of
from ascendjax._src.verification.diagnosis.scene import Crop, Scene
from ascendjax._src.verification.diagnosis.words import counted, listed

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
