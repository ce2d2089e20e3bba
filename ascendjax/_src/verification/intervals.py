"""Interval arithmetic in float32, and the sum over ranks on intervals.

`allowed_sums` lists the orders in which a device may add the ranks' partials, and `RankSummer` adds
`Interval`s in those orders. The roundings below them use NumPy, which keeps subnormals and needs no
compilation.
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import check_choice
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.rank_sum import ACCUMULATES, ORDERS, Accumulate, OrderName, RankSum
from ascendjax._src.ops.terms import Arithmetic

_FIXED_ORDERS = tuple(name for name, order in ORDERS.items() if order.rotates_from is None)
_ROTATED_ORDERS = tuple(name for name in ORDERS if name not in _FIXED_ORDERS)
_ROTATED_FORM: dict[OrderName | None, OrderName] = {
    "own_first": "rotated_own_first",
    "ascending": "rotated_ascending",
}
_CHUNKED_MESH = RankSum("rotated_own_first", "stepwise")
# The number of elements, counted over all rotations, that are summed in one batch.
_BATCH = 2**13

# The rank sums that every output is tested against, whether or not the target allows them.
USUAL_SUMS = (
    *(RankSum(order, accumulate) for accumulate in ACCUMULATES for order in _FIXED_ORDERS),
    *(RankSum(order, "stepwise") for order in _ROTATED_ORDERS),
)

# The smallest normal float32, and the largest finite one.
TINY = 2.0**-126
LARGEST = float(np.finfo(np.float32).max)
# A value is "ordinary" if it is zero or its magnitude is in this range. Products of three such
# values, and sums of those, stay far inside float32's normal range.
_ORDINARY = 2.0**-36, 2.0**36
_EXPONENT = np.int32(0x7F800000)
_FLOAT16_EXPONENTS = np.array([2.0**-14, 2.0**16], np.float32).view(np.int32)

UNROUNDED: Arithmetic[np.ndarray] = Arithmetic(np.add, lambda x: x, lambda x, dtype: x, lambda x: x)


class AllowedSums(NamedTuple):
    """The rank sums that pass. With `any_order`, other orders of these widths are only suspect."""

    sums: tuple[RankSum, ...]
    any_order: bool = False

    def __str__(self) -> str:
        widths = " or ".join(dict.fromkeys(rank_sum.accumulate for rank_sum in self.sums))
        return f"{'any order' if self.any_order else self.sums[0].order}/{widths}"


class Interval(NamedTuple):
    """The range of values that each element of an array may have.

    Attributes:
        ends: float32, with a leading axis for the low and the high end. That axis has length 1
            where all elements are single values. NaN ends mean that only NaN is possible.
        nan: where NaN is possible. None promises that sums of these intervals meet no NaN, Inf
            or subnormal, which makes them much cheaper.
    """

    ends: np.ndarray
    nan: np.ndarray | None = None

    def pick(self, *index: Any) -> "Interval":
        """Returns the intervals of the elements at `index`."""
        return Interval(self.ends[:, *index], None if self.nan is None else self.nan[index])

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Marks the values that lie in their intervals. -0 and +0 count as equal."""
        inside = (self.ends[0] <= values) & (values <= self.ends[-1])
        return inside if self.nan is None else inside | (self.nan & np.isnan(values))

    def undecided(self, tolerable_width: float) -> np.ndarray:
        """Marks the intervals that are unbounded, or that contain zero and are too wide."""
        low, high = self.ends[0], self.ends[-1]
        width = high - low
        return np.isinf(width) | ((low <= 0) & (high >= 0) & (width > tolerable_width))

    def is_nonzero(self) -> np.ndarray:
        """Marks the intervals that contain a value other than zero."""
        return (self.ends[0] != 0) | (self.ends[-1] != 0)

    def widened(self, margin: np.ndarray) -> "Interval":
        return self._replace(ends=np.stack([self.ends[0] - margin, self.ends[-1] + margin]))

    def rounded(self, dtype: DTypeLike) -> "Interval":
        rounding = round_without_nan if self.nan is None else round_to
        return self._replace(ends=rounding(self.ends, dtype))

    def plus(self, other: "Interval", dtype: DTypeLike) -> "Interval":
        """Adds two intervals in float32, and rounds the result to `dtype`."""
        if self.nan is None or other.nan is None:
            return Interval(self.ends + other.ends).rounded(dtype)
        ends = round_to(self.ends + other.ends, dtype)
        has_opposite_infs = np.isnan(self.ends + other.ends[::-1]).any(axis=0)
        return hull(ends, self.nan | other.nan | has_opposite_infs)


def allowed_sums(
    plan: Plan, order: OrderName | None = None, accumulate: Accumulate | None = None
) -> AllowedSums:
    """Returns the legal rank sums. A stated `order` or `accumulate` overrides the plan's."""
    check_choice("order", order, (None, *ORDERS))
    check_choice("accumulate", accumulate, (None, *ACCUMULATES))
    own = plan.rank_sum
    on_chip = plan.sum_rule.on_chip if plan.sum_rule else "unknown"
    if on_chip == "same":
        order = order or own.order
    elif on_chip == "rotated":
        order = order or _ROTATED_FORM[own.order]
    # HCCL's algorithms for large outputs are not known, so both widths are allowed.
    if on_chip in ("same", "rotated") or plan.target is None:
        accumulate = accumulate or own.accumulate
    widths = (accumulate,) if accumulate else ACCUMULATES
    if order is not None:
        return AllowedSums(tuple(RankSum(order, width) for width in widths))
    sums = tuple(RankSum(name, width) for width in widths for name in _FIXED_ORDERS)
    if on_chip == "hccl" and _CHUNKED_MESH.accumulate in widths:
        sums += (_CHUNKED_MESH,)
    return AllowedSums(sums, any_order=plan.operator.sums_ranks and plan.ranks > 2)


class RankSummer:
    """Adds (ranks, rows, columns) intervals of partials over the ranks.

    The order of a sum depends on the rank that receives the row, which `owner_ranks` gives. If that
    is None, each element may be summed in the order of any rank.
    """

    def __init__(self, partials: Interval, owner_ranks: np.ndarray | None, dtype: np.dtype) -> None:
        self._ranks, rows = partials.ends.shape[1:3]
        self._other_owners, self._any_owner = [], owner_ranks is None
        if owner_ranks is None:
            owner_ranks = np.zeros(rows, int)
            owners = range(1, self._ranks)
            self._other_owners = [RankSummer(partials, owner_ranks + x, dtype) for x in owners]
        self._partials, self._owner_ranks, self._dtype = partials, owner_ranks, dtype
        self._one_owner = bool((owner_ranks == owner_ranks[0]).all())
        self._known: dict[Hashable, Interval] = {}

    def only(self, rows: np.ndarray, columns: np.ndarray) -> "RankSummer":
        """Returns a summer for single elements, whose positions are (elements, 1) arrays."""
        owner_ranks = None if self._any_owner else self._owner_ranks[rows[:, 0]]
        return RankSummer(self._partials.pick(slice(None), rows, columns), owner_ranks, self._dtype)

    @property
    def ends(self) -> np.ndarray:
        return self._partials.ends

    def magnitude_sum(self) -> np.ndarray:
        """Returns the sum of the partials' magnitudes, or 0 where that is not finite."""
        return finite_part(np.abs(self._partials.ends[0]).sum(axis=0))

    def totals(self, rank_sum: RankSum) -> Iterator[Interval]:
        """Yields the sum under each rotation of the order, and for each possible owner."""
        if self._dtype == np.int32:
            yield self._integer_total()
            return
        if self._ranks <= 2:  # There is at most one addition, so all sums are the same.
            rank_sum = USUAL_SUMS[0]
        rotations = rank_sum.rotations(self._ranks)
        # The first rotation often fits, so it goes alone. On a small output the others go in
        # batches, since R rotations of R terms would otherwise cost R * R calls of NumPy.
        size = max(_BATCH // self._partials.ends[0, 0].size, 1)
        batches = [rotations[:1], *(rotations[i : i + size] for i in rotations[1::size])]
        for batch in batches:
            totals = self._totals(rank_sum, batch)
            yield from (totals.pick(position) for position in range(len(batch)))
        if self._ranks > 2:
            for other in self._other_owners:
                yield next(other.totals(rank_sum))

    def common_float32_range(self) -> Interval | None:
        """Returns values that lie in the interval of every order of float32 additions.

        Returns None unless the output has 16 bits and no NaN, Inf or subnormal can occur.
        """
        ends, nan = self._partials
        if nan is not None or self._dtype.itemsize != 2:
            return None
        sizes = np.abs(ends)
        total_size = sizes.sum(axis=1)
        # Partials of similar size are multiples of one unit, so their sums are exact in 24 bits.
        rounds = sizes.min(axis=1) <= total_size * np.float32(2.0 ** (precision(self._dtype) - 23))
        error = total_size * rounds * np.float32(self._ranks * 2.0**-22)
        total = ends.sum(axis=1)
        return Interval(np.stack([total[0] + error[0], total[-1] - error[-1]])).rounded(self._dtype)

    def _integer_total(self) -> Interval:
        """Returns the int32 sum, which is the same in every order."""
        return Interval(wrapped_to_int32(self._partials.ends.sum(axis=1)))

    def _totals(self, rank_sum: RankSum, rotations: range) -> Interval:
        """Returns the (rotations, rows, columns) sums, and caches them."""
        width, pattern = rank_sum.running_dtype(self._dtype), rank_sum.pattern
        # Two names can mean one sum: a rotation by 0, or "stepwise" in float32.
        key = pattern.rank_at, pattern.brackets, rotations, width
        if key not in self._known:
            total = rank_sum.fold(self._terms(rank_sum, rotations), lambda a, b: a.plus(b, width))
            self._known[key] = total if width == self._dtype else total.rounded(self._dtype)
        return self._known[key]

    def _terms(self, rank_sum: RankSum, rotations: range) -> Iterator[Interval]:
        """Yields the partials in the order in which they are added."""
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

    def any_order(self, allowed: AllowedSums) -> Interval:
        """Bounds the sum under every tree of additions, each at least as wide as is allowed."""
        if self._dtype == np.int32:
            return self._integer_total()
        width = min((x.running_dtype(self._dtype) for x in allowed.sums), key=precision)
        ends, nan = self._partials
        low, high = ends[0].astype(np.float64), ends[-1].astype(np.float64)
        least, most = low, high
        if nan is not None:
            # An interval with one finite end and one at Inf also contains large finite values.
            least, most = (np.where(low < high, x, finite_part(x)) for x in (low, high))
        # Apart from its error, no running sum exceeds the sum of all the terms of one sign.
        down, up = np.minimum(least, 0).sum(axis=0), np.maximum(most, 0).sum(axis=0)
        largest_sum = np.maximum(up, -down)
        growth = (1 + 2.0 ** -precision(width) + 2.0**-23) ** (self._ranks - 1) - 1
        error = growth * largest_sum + 2 * self._ranks * TINY * (largest_sum > 0)
        # The sum is exact if all terms are multiples of a unit in which every running sum fits.
        unit = np.ldexp(1.0, np.frexp(largest_sum * (1 - 2.0**-53))[1] - precision(width))
        steps = low / unit
        error *= ~(((steps == np.rint(steps)) & (low == high)).all(axis=0) & (unit >= TINY))
        points = np.stack([low.sum(axis=0) - error, high.sum(axis=0) + error])
        if nan is None:
            return Interval(points.astype(np.float32)).rounded(self._dtype)
        extremes = np.stack([down - error, up + error]).astype(np.float32)
        may_be_minus_inf, may_be_plus_inf = np.isinf(round_to(extremes, width))
        forced = np.where((low == high) & np.isinf(low) | np.isnan(low), low, 0).sum(axis=0)
        points = np.where(
            [may_be_minus_inf, may_be_plus_inf], np.reshape([-np.inf, np.inf], (2, 1, 1)), points
        )
        points = np.where(forced == 0, points, forced).astype(np.float32)
        has_opposite_infs = (may_be_minus_inf | (low == -np.inf).any(axis=0)) & (
            may_be_plus_inf | (high == np.inf).any(axis=0)
        )
        return hull(round_to(points, self._dtype), nan.any(axis=0) | has_opposite_infs)


def hull(points: np.ndarray, nan: np.ndarray) -> Interval:
    """Returns the interval that spans the points along axis 0. A subnormal may also be zero."""
    low, high = np.fmin.reduce(points), np.fmax.reduce(points)
    low[(low > 0) & (low < TINY)] = 0
    high[(high < 0) & (high > -TINY)] = 0
    return Interval(np.stack([low, high]), nan | np.isnan(points).any(axis=0))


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


def round_without_nan(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Does what `round_to` does, but faster for bfloat16. `x` must contain no NaN."""
    if dtype != ml_dtypes.bfloat16:
        return round_to(x, dtype)
    bits = x.view(np.int32) >> 16
    bits &= 1
    bits += 0x7FFF
    bits += x.view(np.int32)
    bits &= -(2**16)
    return bits.view(np.float32)


def wrapped_to_int32(x: np.ndarray) -> np.ndarray:
    """Wraps whole float64 values around, as an int32 sum does when it overflows."""
    return (x + 2.0**31) % 2.0**32 - 2.0**31


def flush(x: np.ndarray) -> np.ndarray:
    """Replaces float32 subnormals by zero."""
    return np.where(np.abs(x) < TINY, np.float32(0), x)


def _flush_result(x: np.ndarray) -> np.ndarray:
    """Flushes subnormals, and values that may have been rounded up to the smallest normal one."""
    return np.where(np.abs(x) <= TINY, np.float32(0), x)


def _truncate(x: np.ndarray) -> np.ndarray:
    """Keeps the first 19 bits of each float32."""
    return (x.view(np.int32) & np.int32(-(2**13))).view(np.float32)


# The kinds of arithmetic with which `apply_steps` runs in NumPy.
KEEP_SUBNORMALS = Arithmetic(np.add, lambda x: x, round_to, _truncate)
FLUSH_SUBNORMALS = Arithmetic(np.add, _flush_result, round_to, _truncate)

# This one still truncates a scale to 19 bits, since that biases a whole partial.
UNROUNDED_BUT_TRUNCATING = UNROUNDED._replace(truncate=_truncate)


def precision(dtype: DTypeLike) -> int:
    """Returns the number of significant bits of an output dtype."""
    if np.dtype(dtype).kind == "i":
        return 8 * np.dtype(dtype).itemsize - 1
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
    """Returns x with zeros in place of NaN and Inf."""
    return np.where(np.isfinite(x), x, 0)


def granularity_of(x: np.ndarray) -> np.ndarray:
    """Returns the largest power of two that divides each value, or Inf for zero, NaN and Inf."""
    size = np.abs(x, dtype=np.float64)
    bits = size.view(np.int64)
    # Clearing the lowest set bit subtracts that power. A power of two has no fraction bit set.
    cleared = (bits - 1) & bits
    cleared *= (bits << 12) != 0
    size -= cleared.view(np.float64)
    size[~(size > 0)] = np.inf
    return size
