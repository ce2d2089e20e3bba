"""The ways in which a device may add the ranks' partials, on intervals."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascendjax._src.errors import check_choice
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.reduce import rank_order
from ascendjax._src.verification.floats import TINY, finite_part, precision, round_to
from ascendjax._src.verification.intervals import Interval, hull

_ORDERS = ("ascending", "own_first", "ring", "reverse_ring", "tree", "halving")
_ROTATED = ("rotated_own_first", "rotated_ascending")
_WIDTHS = ("float32", "stepwise")
_FLOAT32 = np.dtype(np.float32)


class Method(NamedTuple):
    """An order and a width. In a rotated order, each element may follow another rotation."""

    order: str
    accumulate: str

    def __str__(self) -> str:
        return f"{self.order}/{self.accumulate}"


USUAL = (
    *(Method(order, width) for width in _WIDTHS for order in _ORDERS),
    *(Method(order, "stepwise") for order in _ROTATED),
)


class Allowed(NamedTuple):
    """The rank sums that pass. With `any_order`, other orders of these widths are only suspect."""

    methods: tuple[Method, ...]
    any_order: bool = False

    def __str__(self) -> str:
        widths = " or ".join(dict.fromkeys(method.accumulate for method in self.methods))
        return f"{'any order' if self.any_order else self.methods[0].order}/{widths}"


class Epilogue(NamedTuple):
    """`dtype(sum * factor + bias)`, give or take a relative `tolerance` before the rounding."""

    dtype: np.dtype
    factor: float = 1.0
    bias: np.ndarray | None = None
    tolerance: float = 0.0

    def apply(self, total: Interval) -> Interval:
        points = total.ends.astype(np.float64) * self.factor
        if self.bias is not None:
            points = points + self.bias
        points = np.concatenate([points * (1 - self.tolerance), points * (1 + self.tolerance)])
        nan = np.zeros(points.shape[1:], bool) if total.nan is None else total.nan
        return hull(round_to(points.astype(np.float32), self.dtype), nan)


def allowed_sums(plan: Plan, order: str | None = None, accumulate: str | None = None) -> Allowed:
    """The plan's rank sums, with whatever the user states in place of what the plan says."""
    check_choice("order", order, (None, *_ORDERS, *_ROTATED))
    check_choice("accumulate", accumulate, (None, *_WIDTHS))
    own = plan.rank_sum
    if order is None and own.on_chip != "unknown":
        order = f"rotated_{own.order}" if own.on_chip == "rotated" else own.order
    if accumulate is None and (own.on_chip != "unknown" or plan.target is None):
        accumulate = own.accumulate
    orders, widths = (order,) if order else _ORDERS, (accumulate,) if accumulate else _WIDTHS
    methods = tuple(Method(o, width) for width in widths for o in orders)
    return Allowed(methods, any_order=order is None and (plan.ranks or 1) > 2)


@functools.cache
def _turns(order: str, ranks: int) -> tuple[np.ndarray, ...]:
    """For each rotation of an order, the table that `rank_order` would give."""
    if order == "reverse_ring":
        home, turn = np.indices((ranks, ranks))
        return ((home - 1 - turn) % ranks,)
    if order not in _ROTATED:
        return (rank_order(order, ranks),)
    base = rank_order(order.removeprefix("rotated_"), ranks)
    fixed = int(order == "rotated_own_first")
    return tuple(
        np.hstack([base[:, :fixed], np.roll(base[:, fixed:], -start, axis=1)])
        for start in range(max(ranks - fixed, 1))
    )


class Summer:
    """Adds the (ranks, rows, columns) partials of rows that go to the ranks `homes`."""

    def __init__(self, partials: Interval, homes: np.ndarray, dtype: np.dtype) -> None:
        self._partials, self._homes, self._dtype = partials, homes, dtype
        self._ranks = partials.ends.shape[1]
        self._one_home = bool((homes == homes[0]).all())
        self._known: dict[tuple[str, bytes, np.dtype], Interval] = {}

    def totals(self, method: Method) -> Iterator[Interval]:
        """The sum under each of the method's rotations."""
        if self._ranks <= 2:  # There is at most one addition.
            method = USUAL[0]
        width = self._dtype if method.accumulate == "stepwise" else _FLOAT32
        shape = method.order if method.order in ("tree", "halving") else "chain"
        for turns in _turns(method.order, self._ranks):
            key = shape, turns.tobytes(), width
            if key not in self._known:
                total = _fold(self._terms(turns), shape, width)
                self._known[key] = total if width == self._dtype else total.rounded(self._dtype)
            yield self._known[key]

    def _terms(self, turns: np.ndarray) -> list[Interval]:
        if self._one_home:
            return [self._partials.pick(rank) for rank in turns[self._homes[0]]]
        rows = np.arange(len(self._homes))
        return [self._partials.pick(ranks, rows) for ranks in turns[self._homes].T]

    def any_order(self, allowed: Allowed) -> Interval:
        """Bounds the sum under every tree of additions, each at least as wide as is allowed."""
        stepwise = any(method.accumulate == "stepwise" for method in allowed.methods)
        width = self._dtype if stepwise else _FLOAT32
        ends, nan = self._partials
        low, high = ends[0].astype(np.float64), ends[-1].astype(np.float64)
        least, most = low, high
        if (
            nan is not None
        ):  # Beside a finite end, an end at Inf stands for large finite values too.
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


def _fold(terms: list[Interval], shape: str, width: np.dtype) -> Interval:
    if shape == "chain":
        return functools.reduce(lambda a, b: a.plus(b, width), terms)
    while len(terms) > 1:
        half = (len(terms) + 1) // 2
        left, right = (terms[::2], terms[1::2]) if shape == "tree" else (terms[:half], terms[half:])
        terms = [a.plus(b, width) for a, b in zip(left, right, strict=False)] + left[len(right) :]
    return terms[0]
