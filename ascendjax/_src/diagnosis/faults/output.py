"""Is each element one function of its right value, or of the right partials?

Were the bits of the output, or of the partials, taken for another type?
"""

import functools
from collections.abc import Iterator

import numpy as np

from ascendjax._src.diagnosis.call_data import Scene
from ascendjax._src.diagnosis.evidence import Cause, Evidence, least_squares, spread
from ascendjax._src.diagnosis.faults.catalogs import Function
from ascendjax._src.diagnosis.faults.misused import SAME_WIDTH
from ascendjax._src.formats.table import storage_dtype
from ascendjax._src.verification.hypothesis import Detour
from ascendjax._src.verification.intervals import (
    USUAL,
    Allowed,
    Epilogue,
    finite_part,
    precision,
    round_to,
)
from ascendjax._src.verification.judge import FAR, FITS, NEAR, Output

_ADVICE = "The operator has no such step; check what is fused into the kernel's end"
_KNOTS = 256
_REDUCTIONS = {"maximum": np.maximum, "minimum": np.minimum, "product": np.multiply}


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gelu(x: np.ndarray) -> np.ndarray:
    """The form with erf, by Abramowitz and Stegun's 7.1.26, whose error is below 2e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x) / 2**0.5)
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    tail = series * np.exp(-x * x / 2) / 2
    return x * np.where(x < 0, tail, 1 - tail)


_FUNCTIONS: dict[str, Function] = {
    "ReLU": lambda x: np.maximum(x, 0),
    "the absolute value": np.abs,
    "min(y, 0)": lambda x: np.minimum(x, 0),
    "GELU": _gelu,
    "GELU, in its tanh form,": lambda x: x * _sigmoid(1.5957691216 * (x + 0.044715 * x**3)),
    "GELU, in its fast form,": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "a sigmoid": _sigmoid,
    "tanh": np.tanh,
    "squaring": np.square,
    "a truncation to whole numbers": np.trunc,
    "a rounding to whole numbers": np.rint,
    "a floor": np.floor,
}


def known_functions(evidence: Evidence) -> Iterator[Cause]:
    """Activations, and functions with a number or two that the output shows."""
    scene, grid = evidence.scene, evidence.review
    wrong = grid.of(evidence.wrong)
    values, golden = (grid.of(x)[wrong].astype(float) for x in (evidence.floats, evidence.golden))
    fitted = dict(_fitted_functions(evidence, values, golden)) if evidence.is_gross else {}
    # These are held to the intervals of any order of the rank sum, which may explain it alone.
    unchanged = _grades(evidence, lambda x: x, evidence.output(grid))[wrong]
    functions = _FUNCTIONS | fitted if np.mean(unchanged == FITS) < 0.5 else {}
    for name, function in functions.items():
        result = function(golden)
        errors = np.abs(result - values)
        is_nearer = 2 * errors < np.abs(golden - values)
        if np.mean(is_nearer & (errors <= evidence.noise * (abs(result) + abs(golden)))) > 0.4:
            theory = functools.partial(_grades, evidence, function)
            what = f"{name} is applied to the result"
            kind = "rounding" if "clamp" in name and _is_a_types_limit(values) else "elementwise"
            is_fitted = name in fitted and "clamp" not in name
            yield Cause(kind, what, _ADVICE, theory, is_fitted=is_fitted)  # type: ignore[arg-type]
    for name, reduce in _REDUCTIONS.items() if scene.hypothesis.ranks > 1 else ():
        what = f"the ranks' partials are reduced to their {name}, not their sum"
        theory = functools.partial(_reduced, evidence, reduce)
        yield Cause("elementwise", what, "Check the operation that the collective is given", theory)
    steps = scene.plan.steps
    places = {len(steps): "each rank's partial"} if scene.hypothesis.ranks > 1 else {}
    places |= {place: f"y, before {step.value}" for place, step in enumerate(steps)}
    for place, where in places.items():
        for name in ("ReLU", "the absolute value", "GELU", "SiLU"):
            what, detour = (
                f"{name} is applied to {where}",
                Detour((place,), _in_float32(_FUNCTIONS[name])),
            )
            yield Cause("elementwise", what, _ADVICE, scene.with_fields(detour=detour))


def _reduced(evidence: Evidence, reduce: np.ufunc, output: Output) -> np.ndarray:
    ends = np.zeros((2, *output.values.shape))
    evidence.scene.survey(output, ends, lambda chunk: reduce.reduce(chunk.partials, axis=1))
    low, high = np.sort(ends, axis=0)
    margin = evidence.noise * np.abs(low) * (reduce is np.multiply)
    is_near = (low - margin <= output.values) & (output.values <= high + margin)
    return np.where(is_near, np.uint8(NEAR if reduce is np.multiply else FITS), np.uint8(FAR))


def _in_float32(function: Function) -> Function:
    return lambda x: function(x).astype(x.dtype)


def _is_a_types_limit(values: np.ndarray) -> bool:
    return np.abs(values).max() in (127, 128, 448, 32767, 32768, 57344, 65504, 65536)


def _fitted_functions(
    evidence: Evidence, values: np.ndarray, golden: np.ndarray
) -> Iterator[tuple[str, Function]]:
    finite = np.isfinite(values) & np.isfinite(golden)
    values, golden = values[finite], golden[finite]
    if values.size < 2:
        return
    low, high = (
        float(np.median(values[side])) if side.any() else limit
        for side, limit in ((values > golden, -np.inf), (values < golden, np.inf))
    )
    if low < high:
        yield f"a clamp to [{low:g}, {high:g}]", lambda x: np.clip(x, low, high)
    if np.mean(golden < 0) > 0.9:
        slope = float(f"{np.median(values / golden):.2g}")
        yield f"a leaky ReLU of slope {slope:g}", lambda x: np.where(x < 0, slope * x, x)
    # The smallest values round least, so they show a constant best.
    smallest = np.argsort(np.abs(values) + np.abs(golden))[: len(values) // 2 + 1]
    constant = float(np.median((values - golden)[smallest]))
    for shown in dict.fromkeys(float(f"{constant:.{digits}g}") for digits in (2, 6)):
        yield f"an addition of {shown:g}", functools.partial(np.add, shown)
    factor, shift = least_squares(np.stack([golden, np.ones_like(golden)]), values)
    if abs(shift) > evidence.noise * np.abs(values).mean() and abs(factor - 1) > evidence.noise:
        yield f"{factor:.4g} * y + {shift:.4g}", lambda x: factor * x + shift
    step = np.diff(np.unique(values)).min(initial=np.inf)
    if evidence.noise * np.abs(values).max() < step < np.inf:
        step = np.abs(values).max() / np.rint(np.abs(values).max() / step)
        yield f"a rounding to multiples of {step:.4g}", lambda x: np.rint(x / step) * step


def _bounds(evidence: Evidence, output: Output) -> np.ndarray:
    is_whole = output.values.shape == evidence.values.shape
    return evidence.bounds if is_whole else evidence.scene.bounds(output)


def _grades(evidence: Evidence, function: Function, output: Output) -> np.ndarray:
    """FITS if the function of some right value, rounded, is the element. Before that, NEAR."""
    dtype, bounds = evidence.scene.plan.output_dtype, _bounds(evidence, output)
    grades = np.full(output.values.shape, FAR, np.uint8)
    for rows in np.array_split(np.arange(len(grades)), -(-grades.size // 2**16)):
        (low, high), values = bounds[:, rows], output.values[rows]
        for grade, share in ((NEAR, 2.0 ** (1 - min(precision(dtype), 20))), (FITS, 0)):
            start, stop = low - share * np.abs(low), high + share * np.abs(high)
            results = function(np.stack([start, stop, np.clip(0, start, stop)]))
            least, most = results.min(axis=0), results.max(axis=0)
            ends = np.stack([least - share * np.abs(least), most + share * np.abs(most)])
            ends = round_to(ends.astype(bounds.dtype), dtype)
            inside = (ends[0] <= values) & (values <= ends[1])
            grades[rows] = np.where(
                inside | (np.isnan(low) & np.isnan(values)), grade, grades[rows]
            )
    return grades


def any_function(evidence: Evidence) -> Iterator[Cause]:
    """A curve through a sample's pairs of right and actual values, if it is a smooth one."""
    grid = evidence.spread_grid((48, 96), (16, 32))
    golden, values = (grid.of(x).ravel().astype(float) for x in (evidence.golden, evidence.floats))
    order = np.argsort(golden)
    order = order[np.isfinite(golden[order] + values[order])]
    if not evidence.is_gross or len(order) < _KNOTS:
        return
    golden, values = golden[order], values[order]
    if np.abs(np.diff(values)).mean() > 0.05 * values.std():
        return
    shown = spread(np.arange(len(golden)), 4)
    examples = ", ".join(f"f({golden[i]:.3g}) = {values[i]:.3g}" for i in shown)

    def theory(output: Output) -> np.ndarray:
        # The curve may lie anywhere between its neighbouring knots. Past the last it is free.
        low, high = _bounds(evidence, output)
        first = np.searchsorted(golden, low) - 2
        last = np.searchsorted(golden, high) + 1
        ends = values.take(first, mode="clip"), values.take(last, mode="clip")
        margin = evidence.noise * finite_part(np.abs(ends[0]) + np.abs(ends[1]) + values.std())
        least, most = np.minimum(*ends) - margin, np.maximum(*ends) + margin
        is_outside = (first < 0) | (last >= len(golden))
        fits = is_outside | ((least <= output.values) & (output.values <= most))
        return np.where(fits, np.uint8(NEAR), np.uint8(FAR))

    what = f"the output is a function f of the right value, with {examples}"
    yield Cause("elementwise", what, _ADVICE, theory, is_fitted=True)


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
