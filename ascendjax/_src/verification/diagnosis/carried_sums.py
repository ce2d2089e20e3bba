"""Does a tile hold its own sum on top of another's, as when an accumulator is not cleared?"""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import Array, Where
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.moved_values import moves_of
from ascendjax._src.verification.diagnosis.probe import Misreading, Probe
from ascendjax._src.verification.diagnosis.scene import Crop, Scene
from ascendjax._src.verification.diagnosis.words import listed
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import Epilogue, finite_part
from ascendjax._src.verification.judge import Output

_WIDTHS, _MOST_TILES = (8, 16, 32, 64, 128, 256, 512), 32
_ACCUMULATOR_ADVICE = (
    "Check that the accumulator is cleared before each tile, and the offsets of atomic adds"
)


def uncleared_accumulators(evidence: Evidence) -> Iterator[Cause]:
    """Tiles that follow each other along one axis, and then a search for what was added."""
    if evidence.is_gross:
        yield from Probe(evidence).causes(_along_one_axis(evidence.scene))
        yield from _found_elsewhere(evidence)


def _along_one_axis(scene: Scene) -> Iterator[Misreading]:
    for side, noun in (("x2", "columns"), ("x1", "rows")):
        lines = scene.arrays[side].extent[0]
        share = (scene.plan.output_rows,) * (side == "x1")
        for width in (x for x in dict.fromkeys((*_WIDTHS, *share)) if x < lines):
            before = (lines - 1) // width
            for tiles in dict.fromkeys((before, 1)) if before <= _MOST_TILES else (1,):
                earlier = "those of all earlier tiles" if tiles > 1 else "that of the tile before"
                what = f"the sum of each tile of {width} {noun} is added to {earlier}"
                reader = functools.partial(_with_earlier, width, tiles)
                yield Misreading("output_layout", what, _ACCUMULATOR_ADVICE, (side,), reader)


def _with_earlier(width: int, tiles: int, array: Array, where: Where, crop: Crop) -> np.ndarray:
    """A product is linear in each matrix, so adding lines of it adds their sums."""
    scale = crop.scene.arrays.get(f"{array.name}_scale")
    offset, total = crop.scene.arrays.get(f"{array.name}_offset"), array.read(where)
    for tile in range(1, min(tiles, int(where.line.max()) // width) + 1):
        there = where._replace(line=where.line - tile * width)
        codes = array.read(there) - (0 if offset is None else offset.read(there))
        if scale is not None and crop.hypothesis.scales_in_sum:
            codes = codes * finite_part(scale.read(there) / scale.read(where))
        total = total + codes
    return total


def _found_elsewhere(evidence: Evidence) -> Iterator[Cause]:
    """The excess is sought among the right values, and among those of the output itself."""
    excess = evidence.floats - evidence.golden
    for noun, source in (("right values", evidence.golden), ("output", evidence.floats)):
        moves = moves_of(evidence, excess, source)
        if moves:
            places = listed([f"from {x.place} on, that of {x.source}" for x in moves])
            what = f"tiles have the {noun} of other tiles added to their own: {places}"
            theory = functools.partial(_grades, evidence, source, [x.distance for x in moves])
            yield Cause("output_layout", what, _ACCUMULATOR_ADVICE, theory, is_fitted=True)


def _grades(
    evidence: Evidence, source: np.ndarray, distances: list[int], output: Output
) -> np.ndarray:
    def with_added(crop: Crop) -> Hypothesis:
        flat = (crop.rows - evidence.top)[:, None] * source.shape[1] + crop.columns
        excess = evidence.floats.take(flat) - evidence.golden.take(flat)
        added = source.take(flat + distances[0], mode="clip")
        for distance in distances[1:]:
            other = source.take(flat + distance, mode="clip")
            added = np.where(np.abs(other - excess) < np.abs(added - excess), other, added)
        epilogue = Epilogue(crop.hypothesis.plan.output_dtype, bias=added)
        return crop.hypothesis._replace(epilogue=epilogue)

    return evidence.scene.grades(output, with_added)
