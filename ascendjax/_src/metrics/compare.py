"""Measures a tensor against a golden, when only the two are at hand."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ascendjax._src.errors import AscendError, check_choice, static_int
from ascendjax._src.formats.table import FORMATS, dtype_name, is_float
from ascendjax._src.metrics.comparison import Comparison, Mismatch
from ascendjax._src.metrics.differences import Typed, chunks, differences, typed
from ascendjax._src.metrics.standards import STANDARDS, Scorer, StandardName, choose_standard
from ascendjax._src.vector.addressing import BLOCK_BYTES, REPEAT_BYTES


def compare(
    actual: ArrayLike,
    golden: ArrayLike,
    *,
    benchmark: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    standard: StandardName | None = None,
    worst: int = 10,
) -> Comparison:
    """Measures `actual` against `golden`, and scores it under each of the vendor's standards.

    The absolute error is |actual - golden|, in float64. The relative error divides it by
    |golden| + 1e-7, and the error in ULP by the spacing of actual's type at golden. Integers are
    compared exactly, 64-bit ones too. NaN matches NaN, Inf matches Inf of its sign, and -0 matches
    0; any other NaN or Inf fails. It runs on the host, in chunks, so it has no gradient and does
    not work under `jit`. Where the operator's inputs are at hand, `verify` is the better judge.

    Args:
        actual: the device's output, in the device's dtype, which selects each standard's limits.
        golden: the expected values, of the same shape and any dtype.
        benchmark: another result of actual's precision, for the dual-benchmark standard.
        dtype: the format of the codes in those arrays that are uint8, such as "hifloat8".
            Without it they are integers.
        standard: the one that decides the verdict. By default "dual_benchmark_l1" given a
            benchmark, else "mixed_tolerance", and "exact" for types that those leave out. Their
            tolerances are partly absolute, so the default also fails an error above a quarter of
            both its own golden value and the golden's root mean square.
        worst: how many mismatches to list.

    Returns:
        A `Comparison`, with `.verdict` ("pass" or "fail"), `.standards`, the errors, `.cosine` and
        `.worst`. `str()` gives a report and `bool()` raises.

    Examples:
        >>> result = aj.compare(np.float16([1, 2, 3.004]), np.float32([1, 2, 3]))
        >>> result.verdict, result.max_ulp_error, result.worst[0].index
        ('pass', 2.0, (2,))
        >>> result.standards["sample_isclose"].verdict
        'pass'
    """
    label = None if dtype is None else dtype_name(dtype)
    codes = label if label in FORMATS and FORMATS[label].kind != "int" else None
    given = {"actual": actual, "golden": golden}
    if benchmark is not None:
        given["benchmark"] = benchmark
    tensors = [typed(x, argument, codes) for argument, x in given.items()]
    if label is not None and label not in (x.type for x in tensors):
        raise AscendError(
            f"dtype is {label}, but actual is {tensors[0].type} and golden is {tensors[1].type}. "
            "dtype only names the format of uint8 codes; to convert values, use .astype."
        )
    return compare_typed(*tensors, standard=standard, worst=worst)


def compare_typed(
    actual: Typed,
    golden: Typed,
    benchmark: Typed | None = None,
    *,
    standard: StandardName | None = None,
    worst: int = 10,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """`compare` for arrays whose types are settled. `progress` counts elements."""
    check_choice("standard", standard, (None, *STANDARDS))
    worst = static_int("worst", worst, 0)
    others = {"golden": golden} | ({} if benchmark is None else {"benchmark": benchmark})
    _check_alike(actual, others)

    scorer = Scorer(actual.type, golden.type)
    lanes = np.zeros(REPEAT_BYTES // actual.array.itemsize, bool)
    places, severities = np.zeros(0, np.int64), np.zeros(0)
    with np.errstate(all="ignore"):
        for run in chunks(actual, *others.values()):
            start = scorer.totals.size
            severity = scorer.add(*run).severity()
            if not is_float(actual.type):
                severity = np.sign(severity)  # All are equally wrong, so the first are listed.
                lanes[(start + np.flatnonzero(severity)) % lanes.size] = True
            if worst:
                least_listed = severities[-1] if severities.size == worst else 0
                new = np.flatnonzero(severity > least_listed)
                places = np.append(places, start + new)
                severities = np.append(severities, severity[new])
                kept = np.argsort(-severities, kind="stable")[:worst]
                places, severities = places[kept], severities[kept]
            progress(start + severity.size, actual.array.size)
        listed = _mismatches(actual, golden, places)

    totals, outcomes = scorer.totals, scorer.outcomes()
    chosen = choose_standard(standard, outcomes)
    passed = outcomes[chosen].verdict == "pass" and not totals.special_mismatches
    if standard is None and totals.has_gross_error:
        passed = False
    return Comparison(
        verdict="pass" if passed else "fail",
        standard=chosen,
        standards=outcomes,
        shape=actual.array.shape,
        actual_dtype=actual.type,
        golden_dtype=golden.type,
        mismatches=totals.mismatches,
        nonfinite_mismatches=totals.special_mismatches,
        has_gross_error=totals.has_gross_error,
        max_abs_error=totals.max_absolute,
        mean_abs_error=totals.mean(totals.sum_absolute),
        rmse=totals.rmse,
        max_rel_error=totals.max_relative,
        mean_rel_error=totals.mean(totals.sum_relative),
        max_ulp_error=totals.max_ulp,
        mean_ulp_error=totals.mean(totals.sum_ulp),
        cosine=totals.cosine,
        worst=listed,
        lanes=tuple(np.flatnonzero(lanes).tolist()),
    )


def _check_alike(actual: Typed, others: dict[str, Typed]) -> None:
    shape = actual.array.shape
    for argument, other in others.items():
        if other.array.shape != shape:
            fix = "Check that they are the same tensor."
            if other.array.size == actual.array.size:
                fix = "They are equal in size, so reshape or transpose one."
            raise AscendError(
                f"actual has shape {shape} and {argument} has {other.array.shape}; "
                f"they must be the same. {fix}"
            )
        pair = (actual.type, other.type)
        if "uint8" in pair and any(map(is_float, pair)):
            raise AscendError(
                f"actual is {actual.type} and {argument} is {other.type}, and uint8 does not say "
                "what its bytes mean. Give their format as dtype, such as hifloat8; "
                "if they are integers, convert them with .astype."
            )
    if not math.prod(shape):
        raise AscendError(f"actual has shape {shape}, so there is nothing to compare.")


def _mismatches(actual: Typed, golden: Typed, places: np.ndarray) -> tuple[Mismatch, ...]:
    if not places.size:
        return ()
    pair = [Typed(x.array.flat[places], x.type) for x in (actual, golden)]
    part = differences(*pair)
    actuals, goldens = ((x.values() if is_float(x.type) else x.array).tolist() for x in pair)
    absolutes, relatives, ulps = (
        np.where(part.special_mismatch, np.inf, error).tolist()
        for error in (part.absolute, part.relative, part.absolute / part.ulp)
    )
    listed = []
    for i, place in enumerate(places.tolist()):
        index = tuple(map(int, np.unravel_index(place, actual.array.shape)))
        mismatch = Mismatch(index, actuals[i], goldens[i], absolutes[i], relatives[i], ulps[i])
        if not is_float(actual.type):
            repeat, offset = divmod(place * actual.array.itemsize, REPEAT_BYTES)
            block, lane = offset // BLOCK_BYTES, offset // actual.array.itemsize
            mismatch = dataclasses.replace(mismatch, repeat=repeat, block=block, lane=lane)
        listed.append(mismatch)
    return tuple(listed)
