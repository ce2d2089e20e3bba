"""Is the sum over k held in 16 bits between its tiles, or are its factors rounded before it?"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ascendjax._src.verification.diagnosis import casts
from ascendjax._src.verification.diagnosis.arrays import values_in, with_values
from ascendjax._src.verification.diagnosis.casts import HALVES, Function
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.rounding import has_small_errors
from ascendjax._src.verification.diagnosis.scene import Crop, Scene, Theory
from ascendjax._src.verification.envelope import OperandTile, Sums
from ascendjax._src.verification.hypothesis import Hypothesis
from ascendjax._src.verification.intervals import round_to
from ascendjax._src.verification.judge import FITS, Chunk, Output

_ALL = slice(None)
_WIDTHS = (512, 256, 128, 64, 32, 16, 8)
_LONGEST_K_BY_ELEMENT = 2048
_ADVICE = "The operator keeps the whole sum over k in a 32-bit accumulator"
# Whether each tile's own sum is rounded, and whether the running sum is.
_WAYS = {
    (False, True): "the running sum is rounded to {type} after {tile}",
    (True, True): "the sum of {tile} is rounded to {type}, and added up in {type}",
    (True, False): "the sum of {tile} is rounded to {type} before it is added",
}


def narrow_accumulators(evidence: Evidence) -> Iterator[Cause]:
    """Follows the supposed accumulator tile by tile, on intervals."""
    scene, k = evidence.scene, evidence.scene.plan.k
    if scene.plan.output_dtype == np.int32 or not has_small_errors(evidence):
        return
    yield from (x for x in _rounded_factors(scene) if _tells_apart(evidence, x.theory))
    splits = [-(-k // parts) for parts in (2, 3, 4, 8)]
    widths = [*splits, scene.plan.k_block, *_WIDTHS, *[1] * (k <= _LONGEST_K_BY_ELEMENT)]
    has_scales = not scene.hypothesis.scales_in_sum and len(scene.arrays.keys() - {"bias"}) > 2
    for width, name, way in itertools.product(dict.fromkeys(widths), HALVES, _WAYS):
        tile = "each product" if width == 1 else f"each {width} indices of k"
        what = _WAYS[way].format(type=name, tile=tile)
        for is_scaled in (False, True)[: 1 + has_scales] if 0 < width < k else ():
            sums = functools.partial(_sums, width, casts.nearest(name), way, is_scaled)
            theory = functools.partial(_grades, scene, sums)
            words = what + ", with the scales applied" * is_scaled
            if _tells_apart(evidence, theory):
                yield Cause("rounding", words, _ADVICE, theory, is_subtle=True, is_costly=True)


def _tells_apart(evidence: Evidence, theory: Theory) -> bool:
    """Whether the errors fit and their opposites do not. Intervals can come to hold both."""
    if np.mean(theory(evidence.output(evidence.probe)) == FITS) < 0.8:
        return False
    grid, output = evidence.focus, evidence.output(evidence.focus)
    opposite = round_to(
        2 * grid.of(evidence.golden) - output.values, evidence.scene.plan.output_dtype
    )
    fit = theory(output._replace(values=opposite)) == FITS
    return bool(fit[grid.of(evidence.telling)].mean() < 0.5)


def _grades(scene: Scene, sums: Callable[[Crop], Sums], output: Output) -> np.ndarray:
    grades = np.zeros(output.values.shape, np.uint8)
    for positions, crop, part in scene.crops(output):
        grades[positions] = Chunk(crop.hypothesis, part, sums(crop)).grades()
    return grades


def _sums(
    width: int,
    rounded: Function,
    way: tuple[bool, bool],
    is_scaled: bool,
    crop: Crop,
) -> Sums:
    hypothesis, exact = crop.hypothesis, crop.sums
    a, b = (OperandTile(hypothesis, axis, _ALL).values for axis in (2, 1))
    terms, gains = hypothesis.terms(_ALL, _ALL), np.ones((1, 1, 1))
    for scale in (terms.x1_scale, terms.x2_scale) if is_scaled else ():
        gains = gains if scale is None else gains * scale
    is_exact = exact.size is None or (exact.grid is not None and exact.size < 2**24 * exact.grid)
    error = (np.sqrt(width) + 3) * 2.0**-22 * (is_scaled | ~np.asarray(is_exact))
    rounds_tiles, rounds_total = way
    ends = np.zeros((2, len(a), a.shape[1], b.shape[2]))
    signs = np.reshape([-1, 1], (2, 1, 1, 1)) * error
    for start in range(0, a.shape[2], width):
        left, right = a[:, :, start : start + width], b[:, start : start + width]
        tile = left @ right * gains + signs * (np.abs(left) @ np.abs(right) * np.abs(gains))
        ends = ends + (rounded(tile) if rounds_tiles else tile)
        ends = rounded(ends).astype(np.float64) if rounds_total else ends
    center, radius = ends.mean(axis=0) / gains, np.abs((ends[1] - ends[0]) / gains) / 2
    slack = np.nan_to_num(radius + 2.0**-21 * np.abs(center), nan=0, posinf=0)
    return Sums(center, slack=slack, extreme=not np.isfinite(center).all())


def _rounded_factors(scene: Scene) -> Iterator[Cause]:
    """A kernel that dequantizes first, into 16 bits, and then multiplies."""
    sides = tuple(side for side in ("x1", "x2") if f"{side}_scale" in scene.arrays)
    if scene.plan.weight_steps:
        return
    for chosen, name in itertools.product(dict.fromkeys([sides, sides[:1], sides[1:]]), HALVES):
        if chosen:
            what = f"{' and '.join(chosen)} {'are' if chosen[1:] else 'is'} dequantized to {name}"
            advice = "The operator multiplies the codes, and scales their sum in float32"
            theory = scene.supposing(functools.partial(_dequantized, chosen, casts.nearest(name)))
            yield Cause("rounding", f"{what} before the product", advice, theory, is_subtle=True)


def _dequantized(sides: tuple[str, ...], rounded: Function, crop: Crop) -> Hypothesis:
    hypothesis, plan = crop.hypothesis, crop.scene.plan
    for side in sides:
        scale = values_in(hypothesis, f"{side}_scale")
        spread = np.repeat(scale, plan.k_block, axis=2)[:, :, : plan.k]
        # A bias that precedes the scales still has to be multiplied by them, so they stay.
        values = rounded(values_in(hypothesis, side) * spread)
        hypothesis = with_values(hypothesis, side, np.nan_to_num(values / spread))
    return hypothesis
