"""Were the bits of the output, or of the partials, taken for another type?"""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.formats.table import storage_dtype
from ascendjax._src.verification.diagnosis.cause import Cause
from ascendjax._src.verification.diagnosis.evidence import Evidence
from ascendjax._src.verification.diagnosis.input_formats import SAME_WIDTH
from ascendjax._src.verification.diagnosis.scene import Scene
from ascendjax._src.verification.hypothesis import Detour
from ascendjax._src.verification.intervals import USUAL, Allowed, Epilogue
from ascendjax._src.verification.judge import Output


def wrong_output_formats(evidence: Evidence) -> Iterator[Cause]:
    """Each type of the same width."""
    yield from _of_the_output(evidence)
    if evidence.scene.hypothesis.ranks > 1 and evidence.scene.plan.output_dtype.itemsize == 2:
        yield from _of_the_partials(evidence.scene)


def _viewed(given: np.dtype, taken: np.dtype, x: np.ndarray) -> np.ndarray:
    """Rounds to one dtype, or wraps if it is an integer's, and reads the bits as another."""
    held = x.astype(np.int64) if given.kind == "i" else x
    return held.astype(given).view(taken).astype(np.float32)


def _of_the_partials(scene: Scene) -> Iterator[Cause]:
    plan, dtype = scene.plan, scene.plan.output_dtype
    for other in (storage_dtype(name) for name in SAME_WIDTH[2] if name != dtype.name):
        theory = scene.with_fields(
            plan=plan._replace(output_dtype=np.dtype(np.float32) if other.kind == "i" else other),
            allowed=Allowed(USUAL),
            detour=Detour((len(plan.steps),), functools.partial(_viewed, dtype, other)),
            epilogue=Epilogue(dtype, cast=functools.partial(_viewed, other, dtype)),
        )
        what = f"the partials are {dtype}, but their bits are summed over ranks as {other}"
        yield Cause("format", what, "Check the dtype that the collective is given", theory)


def _of_the_output(evidence: Evidence) -> Iterator[Cause]:
    scene, dtype = evidence.scene, evidence.scene.plan.output_dtype
    advice = "Check the dtype that the kernel writes, and the one with which its dump is read"

    def rewritten(name: str, output: Output) -> np.ndarray:
        other = storage_dtype(name)
        values = output.values.astype(dtype).view(other).astype(np.float64)
        plan = scene.plan._replace(output_dtype=other)
        return scene.with_fields(plan=plan, allowed=Allowed(USUAL))(output._replace(values=values))

    def swapped(output: Output) -> np.ndarray:
        bits = output.values.astype(dtype).view(f"u{dtype.itemsize}").byteswap()
        return scene.grades(output._replace(values=bits.view(dtype).astype(np.float64)))

    others = [x for x in SAME_WIDTH[dtype.itemsize] if x not in (dtype.name, "int16")]
    for name in others if dtype.itemsize == 2 or scene.hypothesis.integer else ():
        what = f"the output's bits are {name}, but are read as {dtype}"
        yield Cause("format", what, advice, functools.partial(rewritten, name))
    yield Cause("format", "the output's bytes are swapped", advice, swapped)
