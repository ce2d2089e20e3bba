"""Does the sum run past the end of k, into whatever lies there?"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.quantization.operand import Operand, Spec
from ascendjax._src.verification.diagnosis.arrays import Array, decoded, with_values
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.layouts import TILES
from ascendjax._src.verification.diagnosis.scene import Crop
from ascendjax._src.verification.hypothesis import Hypothesis

_PADDINGS = "what follows it in memory", "its own first values", "its own last value"


def reads_past_k(evidence: Evidence) -> Iterator[Cause]:
    """Each length to which k may be padded, with each thing that the padding may hold."""
    plan, k = evidence.scene.plan, evidence.scene.plan.k
    # Past the last block there is no scale to go by.
    longest = k + -k % plan.k_block if plan.scale_block else 2 * k
    for length in dict.fromkeys(
        x for x in (k + 1, *(k + -k % x for x in TILES)) if k < x <= longest
    ):
        for paddings in itertools.product(_PADDINGS, repeat=2):
            what = (
                f"the sum over k runs to {length}, not {k}; past the end, "
                f"x1 gives {paddings[0]} and x2 {paddings[1]}"
            )
            theory = evidence.scene.supposing(functools.partial(_padded, length, paddings))
            advice = "Check that the padding of the last tile is masked or zeroed"
            yield Cause("k_block_factor", what, advice, theory, k_range=(k, length))


def _read(padding: str, length: int, array: Array, crop: Crop) -> np.ndarray:
    (lines, k), index, where = array.extent, np.arange(length)[None, None], crop.where(array)
    if padding != _PADDINGS[0]:
        inside = index % k if padding == _PADDINGS[1] else np.minimum(index, k - 1)
        return array.read(where._replace(k=inside))
    address = where.line * k + index if array.k_last else index * lines + where.line
    flat = where.entry * lines * k + address
    # Experts and batch entries follow each other, but a rank has a memory of its own.
    is_known = (
        address < lines * k if crop.scene.plan.operator.has_ranks else flat < array.memory.size
    )
    return np.where(is_known, decoded(array.memory.take(flat, mode="clip"), array.type), 0)


def _padded(length: int, paddings: tuple[str, ...], crop: Crop) -> Hypothesis:
    hypothesis, plan = crop.hypothesis, crop.hypothesis.plan
    for side, padding in zip(("x1", "x2"), paddings, strict=True):
        array = crop.scene.arrays[side]
        hypothesis = with_values(hypothesis, side, _read(padding, length, array, crop))
    x1, x2 = (_with_k(x, length) for x in (plan.x1, plan.x2))
    return hypothesis.with_plan(x1=x1, x2=x2)


def _with_k(operand: Operand[Spec], k: int) -> Operand[Spec]:
    shape = (operand.lines, k) if operand.k_axis == -1 else (k, operand.lines)
    return dataclasses.replace(operand, codes=operand.codes._replace(shape=shape))
