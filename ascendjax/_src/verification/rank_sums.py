"""The ways in which a device may add the ranks' partials, on intervals."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.errors import check_choice
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.rank_sum import ACCUMULATES, ORDERS, Accumulate, OrderName, RankSum
from ascendjax._src.verification.floats import (
    TINY,
    finite_part,
    precision,
    round_to,
    wrapped_to_int32,
)
from ascendjax._src.verification.intervals import Interval, hull

_FIXED_ORDERS = tuple(name for name, row in ORDERS.items() if row.rotates_from is None)
_ROTATED_ORDERS = tuple(name for name in ORDERS if name not in _FIXED_ORDERS)
_ROTATED_FORM: dict[OrderName | None, OrderName] = {
    "own_first": "rotated_own_first",
    "ascending": "rotated_ascending",
}
_CHUNKED_MESH = RankSum("rotated_own_first", "stepwise")
# Elements, over all its rotations, in one batch of sums.
_BATCH = 2**13

# The sums that a report says the output fits or does not, whatever the target allows.
USUAL = (
    *(RankSum(order, accumulate) for accumulate in ACCUMULATES for order in _FIXED_ORDERS),
    *(RankSum(order, "stepwise") for order in _ROTATED_ORDERS),
)


class Allowed(NamedTuple):
    """The rank sums that pass. With `any_order`, other orders of these widths are only suspect."""

    sums: tuple[RankSum, ...]
    any_order: bool = False

    def __str__(self) -> str:
        widths = " or ".join(dict.fromkeys(rank_sum.accumulate for rank_sum in self.sums))
        return f"{'any order' if self.any_order else self.sums[0].order}/{widths}"


class Epilogue(NamedTuple):
    """`dtype(sum * factor + bias)`, give or take a relative `tolerance` before the rounding.

    `bias` broadcasts to the piece's (m, n). `cast` is another way to round, if one is supposed.
    """

    dtype: np.dtype
    factor: float = 1.0
    bias: np.ndarray | None = None
    tolerance: float = 0.0
    cast: Callable[[np.ndarray], np.ndarray] | None = None

    def apply(self, total: Interval) -> Interval:
        points = total.ends.astype(np.float64) * self.factor
        if self.bias is not None:
            points = points + self.bias
        points = np.concatenate([points * (1 - self.tolerance), points * (1 + self.tolerance)])
        nan = np.zeros(points.shape[1:], bool) if total.nan is None else total.nan
        if self.dtype != np.int32:
            points = points.astype(np.float32)
        return hull(round_to(self.cast(points) if self.cast else points, self.dtype), nan)


def allowed_sums(
    plan: Plan, order: OrderName | None = None, accumulate: Accumulate | None = None
) -> Allowed:
    """The plan's rank sums, with whatever the user states in place of what the plan says."""
    check_choice("order", order, (None, *ORDERS))
    check_choice("accumulate", accumulate, (None, *ACCUMULATES))
    own, on_chip = plan.rank_sum, plan.sum_on_chip
    if on_chip == "same":
        order = order or own.order
    elif on_chip == "rotated":
        order = order or _ROTATED_FORM[own.order]
    # HCCL's algorithms for large outputs are not known, so it is not held to one width.
    if on_chip in ("same", "rotated") or plan.target is None:
        accumulate = accumulate or own.accumulate
    widths = (accumulate,) if accumulate else ACCUMULATES
    if order is not None:
        return Allowed(tuple(RankSum(order, width) for width in widths))
    sums = tuple(RankSum(name, width) for width in widths for name in _FIXED_ORDERS)
    if on_chip == "hccl" and _CHUNKED_MESH.accumulate in widths:
        sums += (_CHUNKED_MESH,)
    return Allowed(sums, any_order=plan.operator.sums_ranks and plan.ranks > 2)


class Summer:
    """Adds the (ranks, rows, columns) partials of rows that go to the ranks `owner_ranks`.

    If those are None, each element may be summed in the order of any owner.
    """

    def __init__(self, partials: Interval, owner_ranks: np.ndarray | None, dtype: np.dtype) -> None:
        self._ranks, rows = partials.ends.shape[1:3]
        self._other_owners, self._any_owner = [], owner_ranks is None
        if owner_ranks is None:
            owner_ranks = np.zeros(rows, int)
            owners = range(1, self._ranks)
            self._other_owners = [Summer(partials, owner_ranks + x, dtype) for x in owners]
        self._partials, self._owner_ranks, self._dtype = partials, owner_ranks, dtype
        self._one_owner = bool((owner_ranks == owner_ranks[0]).all())
        self._known: dict[Hashable, Interval] = {}

    def only(self, rows: np.ndarray, columns: np.ndarray) -> "Summer":
        """The summer of single elements, whose positions are given as (elements, 1) arrays."""
        owner_ranks = None if self._any_owner else self._owner_ranks[rows[:, 0]]
        return Summer(self._partials.pick(slice(None), rows, columns), owner_ranks, self._dtype)

    @property
    def ends(self) -> np.ndarray:
        return self._partials.ends

    def reach(self) -> np.ndarray:
        """The sum of the partials' finite magnitudes."""
        return finite_part(np.abs(self._partials.ends[0]).sum(axis=0))

    def totals(self, rank_sum: RankSum) -> Iterator[Interval]:
        """The sum under each of the order's rotations, and for each possible owner."""
        if self._dtype == np.int32:
            yield self._integer_total()
            return
        if self._ranks <= 2:  # There is at most one addition, so all sums are the same.
            rank_sum = USUAL[0]
        rotations = rank_sum.rotations(self._ranks)
        # The first rotation often fits, so it goes alone. On a small output the others go in
        # batches, since R rotations of R terms would otherwise cost R * R calls of NumPy.
        size = max(_BATCH // self._partials.ends[0, 0].size, 1)
        batches = [rotations[:1], *(rotations[i : i + size] for i in rotations[1::size])]
        for batch in batches:
            totals = self._totals(rank_sum, batch)
            yield from (totals.pick(position) for position in range(len(batch)))
        for other in self._other_owners if self._ranks > 2 else ():
            yield next(other.totals(rank_sum))

    def in_every_float32_order(self) -> Interval | None:
        """Values that are possible however the partials are added in float32, if they are tame."""
        ends, nan = self._partials
        if nan is not None or self._dtype.itemsize != 2:
            return None
        sizes = np.abs(ends)
        reach = sizes.sum(axis=1)
        # Partials of so like a size are multiples of one unit, and their sums all fit in 24 bits.
        rounds = sizes.min(axis=1) <= reach * np.float32(2.0 ** (precision(self._dtype) - 23))
        error = reach * rounds * np.float32(self._ranks * 2.0**-22)
        total = ends.sum(axis=1)
        return Interval(np.stack([total[0] + error[0], total[-1] - error[-1]])).rounded(self._dtype)

    def _integer_total(self) -> Interval:
        """An int32 sum is the same in every order."""
        return Interval(wrapped_to_int32(self._partials.ends.sum(axis=1)))

    def _totals(self, rank_sum: RankSum, rotations: range) -> Interval:
        """The (rotations, rows, columns) sums."""
        width, row = rank_sum.running_dtype(self._dtype), rank_sum.row
        # Two names can mean one sum: a rotation by 0, or "stepwise" in float32.
        key = row.rank_at, row.brackets, rotations, width
        if key not in self._known:
            total = rank_sum.fold(self._terms(rank_sum, rotations), lambda a, b: a.plus(b, width))
            self._known[key] = total if width == self._dtype else total.rounded(self._dtype)
        return self._known[key]

    def _terms(self, rank_sum: RankSum, rotations: range) -> Iterator[Interval]:
        if self._one_owner and len(rotations) == 1:  # Each term is then a view, not a copy.
            term_ranks = rank_sum.term_ranks(self._owner_ranks[0], self._ranks)
            for place in range(self._ranks):
                (rank,) = term_ranks[rank_sum.rotated_place(place, rotations, self._ranks)]
                yield self._partials.pick(slice(rank, rank + 1))
            return
        rows = np.arange(len(self._owner_ranks))
        ranks_by_place = rank_sum.term_ranks(self._owner_ranks, self._ranks).T
        for place in range(self._ranks):
            sources = rank_sum.rotated_place(place, rotations, self._ranks)
            yield self._partials.pick(ranks_by_place[sources], rows)

    def any_order(self, allowed: Allowed) -> Interval:
        """Bounds the sum under every tree of additions, each at least as wide as is allowed."""
        if self._dtype == np.int32:
            return self._integer_total()
        width = min((x.running_dtype(self._dtype) for x in allowed.sums), key=precision)
        ends, nan = self._partials
        low, high = ends[0].astype(np.float64), ends[-1].astype(np.float64)
        least, most = low, high
        if nan is not None:
            # Beside a finite end, an end at Inf stands for large finite values too.
            least, most = (np.where(low < high, x, finite_part(x)) for x in (low, high))
        # No running sum exceeds that of all the terms of one sign, but for its own error.
        down, up = np.minimum(least, 0).sum(axis=0), np.maximum(most, 0).sum(axis=0)
        reach = np.maximum(up, -down)
        growth = (1 + 2.0 ** -precision(width) + 2.0**-23) ** (self._ranks - 1) - 1
        error = growth * reach + 2 * self._ranks * TINY * (reach > 0)
        # Single values on so coarse a grid that every running sum fits the width add exactly.
        grid = np.ldexp(1.0, np.frexp(reach * (1 - 2.0**-53))[1] - precision(width))
        steps = low / grid
        error *= ~(((steps == np.rint(steps)) & (low == high)).all(axis=0) & (grid >= TINY))
        points = np.stack([low.sum(axis=0) - error, high.sum(axis=0) + error])
        if nan is None:
            return Interval(points.astype(np.float32)).rounded(self._dtype)
        extremes = np.stack([down - error, up + error]).astype(np.float32)
        falls, rises = np.isinf(round_to(extremes, width))
        forced = np.where((low == high) & np.isinf(low) | np.isnan(low), low, 0).sum(axis=0)
        points = np.where([falls, rises], np.reshape([-np.inf, np.inf], (2, 1, 1)), points)
        points = np.where(forced == 0, points, forced).astype(np.float32)
        opposed = (falls | (low == -np.inf).any(axis=0)) & (rises | (high == np.inf).any(axis=0))
        return hull(round_to(points, self._dtype), nan.any(axis=0) | opposed)
