"""Does each scale cover other k indices than it should?

The arithmetic has one scale for each k-block. So the codes are changed instead, by the ratio of
the scale that was used to the right one.
"""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.verification.diagnosis.arrays import Array, IndexMap, Where
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.groups import subject
from ascendjax._src.verification.diagnosis.probe import Misreading, Probe
from ascendjax._src.verification.diagnosis.scene import Crop, Scene
from ascendjax._src.verification.diagnosis.words import listed
from ascendjax._src.verification.intervals import finite_part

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
