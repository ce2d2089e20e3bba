"""Screens misreadings of the arrays on a few elements, and finds the rank and tile at fault.

The sets of a call's arrays that one mistake can affect together.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.diagnosis.call_data import (
    Array,
    Crop,
    Reader,
    Scene,
    listed,
    span,
    values_in,
    with_values,
)
from ascendjax._src.diagnosis.evidence import Cause, Evidence, Grid, spread
from ascendjax._src.ops.run import apply_steps
from ascendjax._src.verification.envelope import OperandTile
from ascendjax._src.verification.hypothesis import Hypothesis, Part
from ascendjax._src.verification.intervals import UNBIASED, finite_part
from ascendjax._src.verification.report import FindingKind

_SMALLEST_TILE = 16
_ALL = slice(None)


class Misreading(NamedTuple):
    """Other values in place of those of some arrays.

    Attributes:
        names: the arrays, each of which `reader` reads.
        what: the fault, with "{rank}" where the rank that has it is named, if not at the start.
        by_holder: whether `reader` goes by the rank that holds the rows.
        by_tile: whether to look for it in single tiles of k, too.
        if_whole: more advice, which holds only if all of k is misread.
    """

    kind: FindingKind
    what: str
    advice: str
    names: tuple[str, ...]
    reader: Reader
    by_holder: bool = False
    by_tile: bool = False
    is_subtle: bool = False
    if_whole: str = ""

    def applied(self, crop: Crop, part: Part | None = None) -> Hypothesis:
        """The crop's hypothesis with the misreading, everywhere or in one part of the sum."""
        hypothesis = crop.hypothesis
        for name in self.names:
            array = crop.scene.arrays[name]
            values = crop.read(array, self.reader)
            if part is not None:
                inside = np.zeros((len(values), 1, values.shape[2]), bool)
                k = crop.where(array).k[0, 0]
                inside[part.ranks, 0] = (k >= part.start) & (k < part.stop) | (name == "residual")
                values = np.where(inside, values, values_in(hypothesis, name))
            hypothesis = with_values(hypothesis, name, values)
        return hypothesis


def partials_of(hypothesis: Hypothesis, products: np.ndarray | None = None) -> np.ndarray:
    """The (ranks, rows, columns) partials in float64, with no rounding."""
    if products is None:
        products = OperandTile(hypothesis, 2, _ALL).values @ OperandTile(hypothesis, 1, _ALL).values
    return apply_steps(hypothesis.plan, products, hypothesis.terms(_ALL, _ALL), UNBIASED)


class Probe:
    """The evidence's probe, on which a misreading costs little more than reading its lines."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._scene = evidence, evidence.scene
        grid = evidence.probe
        output = evidence.output(grid)
        self._crop = self._scene.crop(output.rows, output.columns)
        self._values = output.values.astype(np.float64)
        self._counted = ~grid.of(evidence.excused)
        hypothesis = self._crop.hypothesis
        self._a, self._b = (OperandTile(hypothesis, axis, _ALL).values for axis in (2, 1))
        self._products = self._a @ self._b
        self._partials = partials_of(hypothesis, self._products)
        self._total = self._partials.sum(axis=0)
        sizes = finite_part(np.abs(self._partials).sum(axis=0)) + finite_part(np.abs(self._values))
        self._unit = sizes + sizes.mean() / 8 + 1e-300
        self._miss = float(self._misses(self._total))
        self._seen: set[bytes] = set()
        self._tiles: dict[int, np.ndarray] = {}

    def causes(self, misreadings: Iterable[Misreading]) -> Iterator[Cause]:
        """Those of the misreadings that bring the probe near its values, wherever they do."""
        for misreading in misreadings:
            for part, total in self._best_places(misreading):
                if total.tobytes() != self._total.tobytes() and self._is_new(misreading, part):
                    yield self._cause(misreading, part)

    def _is_new(self, misreading: Misreading, part: Part | None) -> bool:
        """Several rules can read the same elements, and more agree on the probe alone."""
        evidence, labels = self._evidence, self._scene.holders if misreading.by_holder else None
        grid = Grid(
            *(
                np.union1d(spread(x, 8), y)
                for x, y in zip(evidence.review, evidence.probe, strict=True)
            )
        )
        crops = self._scene.crops(evidence.output(grid), labels)
        totals = (partials_of(misreading.applied(crop, part)).sum(axis=0) for _, crop, _ in crops)
        key = np.concatenate(list(totals)).astype(np.float32).tobytes()
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _misses(self, totals: np.ndarray) -> np.ndarray:
        """How far each of (..., rows, columns) totals is off, but for its worst few elements."""
        same = (totals == self._values) | (np.isnan(totals) & np.isnan(self._values))
        errors = np.where(same, 0, np.abs(totals - self._values) / self._unit)[..., self._counted]
        errors = np.sort(np.where(np.isnan(errors), np.inf, errors), axis=-1)
        return errors[..., : errors.shape[-1] - errors.shape[-1] // 7].mean(axis=-1)

    def _best_places(self, misreading: Misreading) -> Iterator[tuple[Part | None, np.ndarray]]:
        a, b, partials = self._evaluated(misreading)
        k, noise, ranks = self._scene.plan.k, self._evidence.noise / 2, len(partials)
        total = partials.sum(axis=0)
        # Errors as small as a rounding's cannot be told from one here, so those are let through.
        limit = min(noise, (1.0 if self._evidence.is_gross else 1.5) * self._miss)
        if self._misses(total) <= limit:
            yield None, total
            if self._evidence.is_gross:
                return
        limit = min(noise, (0.5 if self._evidence.is_gross else 0.9) * self._miss)
        if ranks > 1:
            totals = self._total + (partials - self._partials)
            rank = int((misses := self._misses(totals)).argmin())
            if misses[rank] <= limit:
                yield Part(rank, 0, k), totals[rank]
        if misreading.by_tile and not misreading.by_holder:
            yield from self._best_tile(misreading, a, b, min(noise, 0.4 * self._miss))

    def _evaluated(self, misreading: Misreading) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probe's two factors, and its partials, under a misreading."""
        if misreading.by_holder:
            rows, columns = self._crop.rows, self._crop.columns
            crops = (self._scene.crop(rows[[i]], columns) for i in range(len(rows)))
            each = [partials_of(misreading.applied(crop)) for crop in crops]
            return self._a, self._b, np.concatenate(each, axis=1)
        hypothesis, (a, b) = misreading.applied(self._crop), (self._a, self._b)
        in_sum = [x for x in misreading.names if hypothesis.scales_in_sum or x in ("x1", "x2")]
        if any(name.startswith("x1") for name in in_sum):
            a = OperandTile(hypothesis, 2, _ALL).values
        if any(name.startswith("x2") for name in in_sum):
            b = OperandTile(hypothesis, 1, _ALL).values
        products = self._products if a is self._a and b is self._b else a @ b
        return a, b, partials_of(hypothesis, products)

    def _best_tile(
        self, misreading: Misreading, a: np.ndarray, b: np.ndarray, limit: float
    ) -> Iterator[tuple[Part, np.ndarray]]:
        plan = self._scene.plan
        has_scales = any(name not in ("x1", "x2") for name in misreading.names)
        width = plan.k_block if has_scales else _SMALLEST_TILE
        if width >= plan.k:
            return
        if width not in self._tiles:
            self._tiles[width] = _running_sums(self._a, self._b, width)
        moved = (_running_sums(a, b, width) - self._tiles[width]) * self._gains[:, None]
        owners: list[int | None] = [*range(len(moved))]
        if len(moved) > 1:
            moved, owners = np.concatenate([moved, moved.sum(axis=0)[None]]), [*owners, None]
        starts, stops = _tile_ranges(moved.shape[1] - 1)
        # A plain norm picks the range, since sorting the errors of them all would be slow.
        weights = self._counted / self._unit
        moved = finite_part(moved * weights).reshape(*moved.shape[:2], -1).astype(np.float32)
        wanted = finite_part((self._values - self._total) * weights).ravel().astype(np.float32)
        distances = np.abs(moved[:, stops] - moved[:, starts] - wanted) @ np.ones_like(wanted)
        owner, best = np.unravel_index(distances.argmin(), distances.shape)
        change = (moved[owner, stops[best]] - moved[owner, starts[best]]).reshape(weights.shape)
        total = self._total + change * self._unit
        if self._misses(total) <= limit:
            stop = min(int(stops[best]) * width, plan.k)
            yield Part(owners[owner], int(starts[best]) * width, stop), total

    @functools.cached_property
    def _gains(self) -> np.ndarray:
        """What the scales make of each accumulator's 1."""
        ones = np.ones_like(self._products)
        return partials_of(self._crop.hypothesis, ones) - partials_of(
            self._crop.hypothesis, 0 * ones
        )

    def _cause(self, misreading: Misreading, part: Part | None) -> Cause:
        scene, what = self._scene, misreading.what
        rank = None if part is None or not scene.plan.operator.sums_ranks else part.rank
        k_range = None if part is None or part[1:] == (0, scene.plan.k) else part[1:]
        if "{rank}" in what:
            what = what.format(rank="every rank" if rank is None else f"rank {rank}")
        elif rank is not None:
            what = f"on rank {rank}, {what}"
        if k_range:
            what += f", for {span('k index', *k_range)}"
        change = functools.partial(misreading.applied, part=part)
        theory = scene.supposing(change, scene.holders if misreading.by_holder else None)
        return Cause(
            misreading.kind,
            what,
            misreading.advice + misreading.if_whole * (k_range is None),
            theory,
            rank,
            k_range=k_range,
            is_subtle=misreading.is_subtle,
            is_fitted=k_range is not None,
        )


def _running_sums(a: np.ndarray, b: np.ndarray, width: int) -> np.ndarray:
    """The (ranks, tiles + 1, rows, columns) sums of the products before each tile of k."""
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
    """The starts and stops of all heads, tails, and aligned tiles of a power of two."""
    ranges = {(0, cut) for cut in range(1, count)} | {(cut, count) for cut in range(1, count)}
    for power in range((count - 1).bit_length()):
        ranges |= {(x, min(x + 2**power, count)) for x in range(0, count, 2**power)}
    starts, stops = np.array(sorted(ranges)).T
    return starts, stops


Group = tuple[Array, ...]
_SHARING_AN_INDEX = (
    ("x1_scale", "x2_scale"),
    ("x2_scale", "x2_offset"),
    ("x2_scale", "x2_offset", "bias"),
    ("x1", "x1_scale"),
    ("x2", "x2_scale", "x2_offset"),
)


def groups_of(scene: Scene) -> list[Group]:
    """Each array alone, and those that a kernel finds by one index. The cheapest come first."""
    sets = *((name,) for name in scene.arrays), *_SHARING_AN_INDEX
    present = dict.fromkeys(tuple(x for x in some if x in scene.arrays) for some in sets)
    groups = [tuple(scene.arrays[name] for name in some) for some in present if some]
    return sorted(groups, key=lambda x: (x[0].is_matrix, len(x), x[0].side == "x1"))


def alike(scene: Scene) -> Iterator[Group]:
    """Both matrices, both scales, and each array alone."""
    for names in (("x1", "x2"), ("x1_scale", "x2_scale"), *((x,) for x in reversed(scene.arrays))):
        if all(name in scene.arrays for name in names):
            yield tuple(scene.arrays[name] for name in names)


def names_of(group: Group) -> tuple[str, ...]:
    return tuple(array.name for array in group)


def subject(group: Group) -> str:
    """ "x1 is" or "x1 and x2 are"."""
    return f"{listed(names_of(group))} {'are' if len(group) > 1 else 'is'}"


def kind_of(group: Group) -> FindingKind:
    """The kind of finding for a misreading of these arrays."""
    first = group[0]
    if first.name.endswith(("scale", "offset")):
        is_grid = first.grid[1] > 1 or 1 < first.block[0] < first.extent[0]
        return "scale_layout" if is_grid else "line_factor"
    return "bias" if first.name == "bias" else "operand_layout"
