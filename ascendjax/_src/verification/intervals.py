"""The ways in which a device may add the ranks' partials, on intervals.

Sets of float32 values, held as their two ends.

Float32 arithmetic in NumPy, which keeps subnormals and compiles nothing.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import check_choice
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.rank_sum import ACCUMULATES, ORDERS, Accumulate, OrderName, RankSum
from ascendjax._src.ops.run import Arithmetic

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


class Interval(NamedTuple):
    """For each element, the values that it may have.

    Attributes:
        ends: float32, with a leading axis for the low and the high end. That axis has length 1
            where all elements are single values. NaN ends mean that only NaN is possible.
        nan: where NaN is possible. None promises that sums of these intervals meet no NaN, Inf
            or subnormal, which makes them much cheaper.
    """

    ends: np.ndarray
    nan: np.ndarray | None = None

    def pick(self, *index: Any) -> "Interval":
        """Indexes the elements."""
        return Interval(self.ends[:, *index], None if self.nan is None else self.nan[index])

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Where the values are possible. The two zeros count as one value."""
        inside = (self.ends[0] <= values) & (values <= self.ends[-1])
        return inside if self.nan is None else inside | (self.nan & np.isnan(values))

    def undecided(self, tolerable_width: float) -> np.ndarray:
        """Where the interval is open on a side, or holds zero and is wider than is tolerable."""
        low, high = self.ends[0], self.ends[-1]
        width = high - low
        return np.isinf(width) | ((low <= 0) & (high >= 0) & (width > tolerable_width))

    def is_nonzero(self) -> np.ndarray:
        """Where a value other than zero is possible."""
        return (self.ends[0] != 0) | (self.ends[-1] != 0)

    def widened(self, margin: np.ndarray) -> "Interval":
        return self._replace(ends=np.stack([self.ends[0] - margin, self.ends[-1] + margin]))

    def rounded(self, dtype: DTypeLike) -> "Interval":
        rounding = round_numbers_to if self.nan is None else round_to
        return self._replace(ends=rounding(self.ends, dtype))

    def plus(self, other: "Interval", dtype: DTypeLike) -> "Interval":
        """The float32 sums, rounded to `dtype`."""
        if self.nan is None or other.nan is None:
            return Interval(self.ends + other.ends).rounded(dtype)
        ends = round_to(self.ends + other.ends, dtype)
        opposed = np.isnan(self.ends + other.ends[::-1]).any(axis=0)
        return hull(ends, self.nan | other.nan | opposed)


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
    own, on_chip = plan.rank_sum, plan.sum_rule.on_chip if plan.sum_rule else "unknown"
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
        width, row = rank_sum.running_dtype(self._dtype), rank_sum.pattern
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


def hull(points: np.ndarray, nan: np.ndarray) -> Interval:
    """The interval that spans the points along axis 0, with subnormals flushed or kept."""
    low, high = np.fmin.reduce(points), np.fmax.reduce(points)
    low[(low > 0) & (low < TINY)] = 0
    high[(high < 0) & (high > -TINY)] = 0
    return Interval(np.stack([low, high]), nan | np.isnan(points).any(axis=0))


TINY = 2.0**-126
LARGEST = float(np.finfo(np.float32).max)
# Products of three such values, and sums of them, stay far inside float32's normal range.
_ORDINARY = 2.0**-36, 2.0**36
_EXPONENT = np.int32(0x7F800000)
_FLOAT16_EXPONENTS = np.array([2.0**-14, 2.0**16], np.float32).view(np.int32)


def round_to(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Rounds float32 to `dtype` and widens it again."""
    if dtype == np.int32:  # Such sums are held in float64, where they are exact.
        return x
    if dtype != np.float16:
        return x.astype(dtype, copy=False).astype(np.float32, copy=False)
    # NumPy's own cast is several times slower. Adding 1.5 * 2**13 times x's power of two drops the
    # bits that float16 lacks, and the two products turn 2**16 and above into Inf.
    power = x.view(np.int32) & _EXPONENT
    np.maximum(power, _FLOAT16_EXPONENTS[0], out=power)
    np.minimum(power, _FLOAT16_EXPONENTS[1], out=power)
    power += np.int32(13 << 23 | 1 << 22)
    y = x + power.view(np.float32)
    y -= power.view(np.float32)
    y *= np.float32(2.0**112)
    y *= np.float32(2.0**-112)
    return np.copysign(y, x, out=y)


def round_numbers_to(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`round_to` for an array that holds no NaN, which is faster for bfloat16."""
    if dtype != ml_dtypes.bfloat16:
        return round_to(x, dtype)
    bits = x.view(np.int32) >> 16
    bits &= 1
    bits += 0x7FFF
    bits += x.view(np.int32)
    bits &= -(2**16)
    return bits.view(np.float32)


def wrapped_to_int32(x: np.ndarray) -> np.ndarray:
    """What an int32 sum makes of whole float64 values."""
    return (x + 2.0**31) % 2.0**32 - 2.0**31


def flush(x: np.ndarray) -> np.ndarray:
    """Replaces float32 subnormals by zero."""
    return np.where(np.abs(x) < TINY, np.float32(0), x)


def _flush_result(x: np.ndarray) -> np.ndarray:
    """As `flush`, and also what may have been rounded up to the least normal value."""
    return np.where(np.abs(x) <= TINY, np.float32(0), x)


def _truncate(x: np.ndarray) -> np.ndarray:
    return (x.view(np.int32) & np.int32(-(2**13))).view(np.float32)


KEEPING = Arithmetic(np.add, lambda x: x, round_to, _truncate)
FLUSHING = Arithmetic(np.add, _flush_result, round_to, _truncate)
UNROUNDED: Arithmetic[np.ndarray] = Arithmetic(np.add, lambda x: x, lambda x, dtype: x, lambda x: x)
# It keeps the cut of a scale to 19 bits, which moves a whole partial one way.
UNBIASED = UNROUNDED._replace(truncate=_truncate)


def precision(dtype: DTypeLike) -> int:
    """The significant bits of an output dtype."""
    if dtype == np.int32:
        return 31
    return int(ml_dtypes.finfo(dtype).nmant) + 1


def is_ordinary(x: np.ndarray | None) -> bool:
    """Whether all of x is zero or of a size that can neither overflow nor underflow."""
    if x is None or not x.size:
        return True
    size = np.abs(x)
    return bool(size.max() <= _ORDINARY[1]) and not has_small(size, _ORDINARY[0])


def has_small(size: np.ndarray, limit: float) -> bool:
    """Whether any of these magnitudes lies between 0 and `limit`."""
    return bool(np.count_nonzero(size < limit) > np.count_nonzero(size == 0))


def is_extreme(x: np.ndarray) -> np.ndarray:
    """Marks the finite values that are not ordinary."""
    size = np.abs(finite_part(x))
    return (size > _ORDINARY[1]) | ((size < _ORDINARY[0]) & (size > 0))


def finite_part(x: np.ndarray) -> np.ndarray:
    """x with zeros for NaN and Inf."""
    return np.where(np.isfinite(x), x, 0)


def grid_of(x: np.ndarray) -> np.ndarray:
    """The largest power of two that divides each value, in float64; Inf for zero, NaN and Inf."""
    size = np.abs(x, dtype=np.float64)
    bits = size.view(np.int64)
    # Clearing the lowest set bit takes that power away. A power of two has no such bit in store.
    cleared = (bits - 1) & bits
    cleared *= (bits << 12) != 0
    size -= cleared.view(np.float64)
    size[~(size > 0)] = np.inf
    return size
