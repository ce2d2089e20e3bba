"""Quickly tests faults in which the device uses wrong input values.

A `Misreading` says which values the device uses. `Screener` tries hundreds of them on a few
elements, and turns those that fit into causes. The functions after it list the groups of arrays
that one mistake can affect together.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    CallData,
    Crop,
    Reader,
    StoredArray,
    argument_values,
    with_argument_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Grid, spread_sample
from ascendjax._src.diagnosis.injection import FaultHypothesis, ProductRange
from ascendjax._src.diagnosis.wording import format_list, format_range
from ascendjax._src.ops.run import apply_steps
from ascendjax._src.verification.envelope import OperandTile
from ascendjax._src.verification.intervals import UNROUNDED_BUT_TRUNCATING, finite_part
from ascendjax._src.verification.report import FindingKind

_SMALLEST_TILE = 16
_ALL = slice(None)

ArrayGroup = tuple[StoredArray, ...]
_ARRAYS_WITH_A_COMMON_INDEX = (
    ("x1_scale", "x2_scale"),
    ("x2_scale", "x2_offset"),
    ("x2_scale", "x2_offset", "bias"),
    ("x1", "x1_scale"),
    ("x2", "x2_scale", "x2_offset"),
)


class Misreading(NamedTuple):
    """A fault in which the device uses other values for some arrays.

    Attributes:
        description: the fault in words.
        names: the arrays that are affected.
        reader: gives the values that the device uses for each of them.
        by_holder: whether `reader` depends on the rank that holds the rows.
        by_tile: whether to look for the fault in single tiles of k, too.
        is_subtle: as in `Cause`.
        advice_if_all_k: more advice, which is true only if all of k is affected.
        rank_is_subject: whether the description continues a sentence that starts with the rank.
    """

    kind: FindingKind
    description: str
    advice: str
    names: tuple[str, ...]
    reader: Reader
    by_holder: bool = False
    by_tile: bool = False
    is_subtle: bool = False
    advice_if_all_k: str = ""
    rank_is_subject: bool = False

    def apply(self, crop: Crop, part: ProductRange | None = None) -> FaultHypothesis:
        """Returns the crop's hypothesis with this fault, in all products or only in `part`."""
        hypothesis = crop.hypothesis
        for name in self.names:
            array = crop.call_data.arrays[name]
            values = crop.read(array, self.reader)
            if part is not None:
                inside = np.zeros((len(values), 1, values.shape[2]), bool)
                k = crop.coordinates(array).k[0, 0]
                inside[part.ranks, 0] = (k >= part.start) & (k < part.stop) | (name == "residual")
                values = np.where(inside, values, argument_values(hypothesis, name))
            hypothesis = with_argument_values(hypothesis, name, values)
        return hypothesis


class Screener:
    """Tests misreadings on the evidence's `screen_grid`, with no intervals, which is fast."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._scene = evidence, evidence.call_data
        grid = evidence.screen_grid
        output = evidence.output(grid)
        self._crop = self._scene.crop(output.rows, output.columns)
        self._values = output.values.astype(np.float64)
        self._counted = ~grid.of(evidence.ignored)
        hypothesis = self._crop.hypothesis
        self._a, self._b = (OperandTile(hypothesis, axis, _ALL).values for axis in (2, 1))
        self._products = self._a @ self._b
        self._partials = unrounded_partials(hypothesis, self._products)
        self._total = self._partials.sum(axis=0)
        sizes = finite_part(np.abs(self._partials).sum(axis=0)) + finite_part(np.abs(self._values))
        self._unit = sizes + sizes.mean() / 8 + 1e-300
        self._error = float(self._errors(self._total))
        self._seen: set[bytes] = set()
        self._tiles: dict[int, np.ndarray] = {}

    def causes(self, misreadings: Iterable[Misreading]) -> Iterator[Cause]:
        """Yields a cause for each misreading that fits, with the rank and k range where it does."""
        for misreading in misreadings:
            for part, total in self._fitting_ranges(misreading):
                if total.tobytes() != self._total.tobytes() and self._is_new(misreading, part):
                    yield self._make_cause(misreading, part)

    def _is_new(self, misreading: Misreading, part: ProductRange | None) -> bool:
        """Whether no earlier misreading gave the same values.

        This uses a larger grid, since different misreadings often agree on the screen grid.
        """
        evidence, labels = self._evidence, self._scene.holders if misreading.by_holder else None
        grid = Grid(
            np.union1d(spread_sample(evidence.check_grid.rows, 8), evidence.screen_grid.rows),
            np.union1d(spread_sample(evidence.check_grid.columns, 8), evidence.screen_grid.columns),
        )
        crops = self._scene.crops(evidence.output(grid), labels)
        totals = (
            unrounded_partials(misreading.apply(crop, part)).sum(axis=0) for _, crop, _ in crops
        )
        key = np.concatenate(list(totals)).astype(np.float32).tobytes()
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _errors(self, totals: np.ndarray) -> np.ndarray:
        """Returns the mean error of each (rows, columns) total, without its worst elements."""
        same = (totals == self._values) | (np.isnan(totals) & np.isnan(self._values))
        errors = np.where(same, 0, np.abs(totals - self._values) / self._unit)[..., self._counted]
        errors = np.sort(np.where(np.isnan(errors), np.inf, errors), axis=-1)
        return errors[..., : errors.shape[-1] - errors.shape[-1] // 7].mean(axis=-1)

    def _fitting_ranges(
        self, misreading: Misreading
    ) -> Iterator[tuple[ProductRange | None, np.ndarray]]:
        """Yields the products in which the misreading fits (None for all), and the new totals."""
        a, b, partials = self._evaluate(misreading)
        k, noise, ranks = self._scene.plan.k, self._evidence.rounding_tolerance / 2, len(partials)
        total = partials.sum(axis=0)
        # This test cannot tell a small error from a rounding, so it accepts more in that case.
        limit = min(noise, (1.0 if self._evidence.has_large_errors else 1.5) * self._error)
        if self._errors(total) <= limit:
            yield None, total
            if self._evidence.has_large_errors:
                return
        limit = min(noise, (0.5 if self._evidence.has_large_errors else 0.9) * self._error)
        if ranks > 1:
            totals = self._total + (partials - self._partials)
            rank = int((errors := self._errors(totals)).argmin())
            if errors[rank] <= limit:
                yield ProductRange(rank, 0, k), totals[rank]
        if misreading.by_tile and not misreading.by_holder:
            yield from self._best_tile(misreading, a, b, min(noise, 0.4 * self._error))

    def _evaluate(self, misreading: Misreading) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the two operands and the partials of the screen grid, under a misreading."""
        if misreading.by_holder:
            rows, columns = self._crop.rows, self._crop.columns
            crops = (self._scene.crop(rows[[i]], columns) for i in range(len(rows)))
            each = [unrounded_partials(misreading.apply(crop)) for crop in crops]
            return self._a, self._b, np.concatenate(each, axis=1)
        hypothesis, (a, b) = misreading.apply(self._crop), (self._a, self._b)
        in_sum = [x for x in misreading.names if hypothesis.scales_in_sum or x in ("x1", "x2")]
        if any(name.startswith("x1") for name in in_sum):
            a = OperandTile(hypothesis, 2, _ALL).values
        if any(name.startswith("x2") for name in in_sum):
            b = OperandTile(hypothesis, 1, _ALL).values
        products = self._products if a is self._a and b is self._b else a @ b
        return a, b, unrounded_partials(hypothesis, products)

    def _best_tile(
        self, misreading: Misreading, a: np.ndarray, b: np.ndarray, limit: float
    ) -> Iterator[tuple[ProductRange, np.ndarray]]:
        """Yields the range of k in which the misreading fits best, if its error is small enough."""
        plan = self._scene.plan
        has_scales = any(name not in ("x1", "x2") for name in misreading.names)
        width = plan.k_block if has_scales else _SMALLEST_TILE
        if width >= plan.k:
            return
        if width not in self._tiles:
            self._tiles[width] = _running_sums(self._a, self._b, width)
        changes = (_running_sums(a, b, width) - self._tiles[width]) * self._scales[:, None]
        owners: list[int | None] = [*range(len(changes))]
        if len(changes) > 1:
            changes, owners = np.concatenate([changes, changes.sum(axis=0)[None]]), [*owners, None]
        starts, stops = _tile_ranges(changes.shape[1] - 1)
        # The L1 norm picks the range, since `_errors` would be slow for so many candidates.
        weights = self._counted / self._unit
        changes = finite_part(changes * weights).reshape(*changes.shape[:2], -1).astype(np.float32)
        wanted = finite_part((self._values - self._total) * weights).ravel().astype(np.float32)
        distances = np.abs(changes[:, stops] - changes[:, starts] - wanted) @ np.ones_like(wanted)
        owner, best = np.unravel_index(distances.argmin(), distances.shape)
        change = (changes[owner, stops[best]] - changes[owner, starts[best]]).reshape(weights.shape)
        total = self._total + change * self._unit
        if self._errors(total) <= limit:
            stop = min(int(stops[best]) * width, plan.k)
            yield ProductRange(owners[owner], int(starts[best]) * width, stop), total

    @functools.cached_property
    def _scales(self) -> np.ndarray:
        """The change in each partial when its accumulator grows by 1."""
        hypothesis, ones = self._crop.hypothesis, np.ones_like(self._products)
        return unrounded_partials(hypothesis, ones) - unrounded_partials(hypothesis, 0 * ones)

    def _make_cause(self, misreading: Misreading, part: ProductRange | None) -> Cause:
        call_data, description = self._scene, misreading.description
        rank = None if part is None or not call_data.plan.operator.sums_ranks else part.rank
        k_range = None if part is None or part[1:] == (0, call_data.plan.k) else part[1:]
        if misreading.rank_is_subject:
            if rank is None:
                description = f"every rank {description}"
            else:
                description = f"rank {rank} {description}"
        elif rank is not None:
            description = f"on rank {rank}, {description}"
        advice = misreading.advice
        if k_range:
            description += f", for {format_range('k index', *k_range)}"
        else:
            advice += misreading.advice_if_all_k
        change = functools.partial(misreading.apply, part=part)
        grade_fn = call_data.grader(change, call_data.holders if misreading.by_holder else None)
        return Cause(
            misreading.kind,
            description,
            advice,
            grade_fn,
            rank,
            k_range=k_range,
            is_subtle=misreading.is_subtle,
            is_fitted=k_range is not None,
        )


def array_groups(call_data: CallData) -> list[ArrayGroup]:
    """Returns each array alone, and the sets that share an index. The cheapest come first."""
    sets = *((name,) for name in call_data.arrays), *_ARRAYS_WITH_A_COMMON_INDEX
    present = dict.fromkeys(tuple(x for x in some if x in call_data.arrays) for some in sets)
    groups = [tuple(call_data.arrays[name] for name in some) for some in present if some]
    return sorted(groups, key=lambda x: (x[0].is_matrix, len(x), x[0].side == "x1"))


def same_role_groups(call_data: CallData) -> Iterator[ArrayGroup]:
    """Yields both matrices together, both scales together, and then each array alone."""
    for names in (
        ("x1", "x2"),
        ("x1_scale", "x2_scale"),
        *((x,) for x in reversed(call_data.arrays)),
    ):
        if all(name in call_data.arrays for name in names):
            yield tuple(call_data.arrays[name] for name in names)


def names_of(group: ArrayGroup) -> tuple[str, ...]:
    return tuple(array.name for array in group)


def format_subject(group: ArrayGroup) -> str:
    """Returns "x1 is" or "x1 and x2 are"."""
    return f"{format_list(names_of(group))} {'are' if len(group) > 1 else 'is'}"


def finding_kind(group: ArrayGroup) -> FindingKind:
    """Returns the kind of finding for a misreading of these arrays."""
    first = group[0]
    if first.name.endswith(("scale", "offset")):
        is_grid = first.grid[1] > 1 or 1 < first.block[0] < first.extent[0]
        return "scale_layout" if is_grid else "line_factor"
    return "bias" if first.name == "bias" else "operand_layout"


def unrounded_partials(
    hypothesis: FaultHypothesis, products: np.ndarray | None = None
) -> np.ndarray:
    """Returns the (ranks, rows, columns) partials in float64, with no rounding."""
    if products is None:
        products = OperandTile(hypothesis, 2, _ALL).values @ OperandTile(hypothesis, 1, _ALL).values
    return apply_steps(
        hypothesis.plan, products, hypothesis.terms(_ALL, _ALL), UNROUNDED_BUT_TRUNCATING
    )


def _running_sums(a: np.ndarray, b: np.ndarray, width: int) -> np.ndarray:
    """Returns the (ranks, tiles + 1, rows, columns) sums of the products before each k tile."""
    (ranks, rows, k), columns = a.shape, b.shape[2]
    whole = k // width * width
    left = a[:, :, :whole].reshape(ranks, rows, -1, width).swapaxes(1, 2)
    tiles = [
        np.zeros((ranks, 1, rows, columns)),
        left @ b[:, :whole].reshape(ranks, -1, width, columns),
    ]
    if whole < k:
        tiles.append((a[:, :, whole:] @ b[:, whole:])[:, None])
    return np.concatenate(tiles, axis=1).cumsum(axis=1)


@functools.cache
def _tile_ranges(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and stops of all prefixes, suffixes and aligned power-of-two ranges."""
    ranges = {(0, cut) for cut in range(1, count)} | {(cut, count) for cut in range(1, count)}
    for power in range((count - 1).bit_length()):
        ranges |= {(x, min(x + 2**power, count)) for x in range(0, count, 2**power)}
    starts, stops = np.array(sorted(ranges)).T
    return starts, stops
