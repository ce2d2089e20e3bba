"""Table of the orders in which the ranks' partials are added.

This file does not depend on the type of a partial. So the operators add JAX arrays, and `verify`
adds intervals, by the same table. An order depends on the *owner*, which is the rank that receives
the rows being summed. A *place* is the position of a term in the sum.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ascendjax._src.errors import AscendError, check_choice

Term = TypeVar("Term")
RankNumbers = NDArray[np.intp]

Accumulate = Literal["float32", "stepwise"]
# The orders that the operators can run. `verify` also knows those that a device may follow.
RunnableOrder = Literal["ascending", "own_first", "ring", "nhr"]
OrderName = Literal[
    RunnableOrder, "reverse_ring", "tree", "halving", "rotated_own_first", "rotated_ascending"
]
ACCUMULATES: tuple[Accumulate, ...] = ("float32", "stepwise")
RUNNABLE_ORDERS: tuple[RunnableOrder, ...] = ("ascending", "own_first", "ring", "nhr")


def _ascending(owner: RankNumbers, place: RankNumbers) -> RankNumbers:
    return place


def _own_first(owner: RankNumbers, place: RankNumbers) -> RankNumbers:
    others = np.where(place <= owner, place - 1, place)
    return np.where(place == 0, owner, others)


def _up_from_owner(owner: RankNumbers, place: RankNumbers) -> RankNumbers:
    return owner + place


def _up_to_owner(owner: RankNumbers, place: RankNumbers) -> RankNumbers:
    return owner + 1 + place


def _down_to_owner(owner: RankNumbers, place: RankNumbers) -> RankNumbers:
    return owner - 1 - place


class Order(NamedTuple):
    """Says which rank is at each place of a sum, and how the terms are grouped.

    Attributes:
        rank_at: returns that rank, modulo the number of ranks, for an owner and a place.
        brackets: "chain" is ((a + b) + c) + d, "pairs" is (a + b) + (c + d), and "halves" is
            (a + c) + (b + d).
        rotates_from: if given, the places from this one on may be rotated, by an amount that
            differs between the elements of one output.
    """

    rank_at: Callable[[RankNumbers, RankNumbers], RankNumbers]
    brackets: Literal["chain", "pairs", "halves"]
    rotates_from: int | None = None


ORDERS: dict[OrderName, Order] = {
    "ascending": Order(_ascending, "chain"),
    "own_first": Order(_own_first, "chain"),  # HCCL's mesh.
    "ring": Order(_up_to_owner, "chain"),
    "reverse_ring": Order(_down_to_owner, "chain"),
    "tree": Order(_ascending, "pairs"),
    "halving": Order(_ascending, "halves"),
    "nhr": Order(_up_from_owner, "pairs"),  # HCCL's nonuniform hierarchical ring.
    "rotated_own_first": Order(_own_first, "chain", rotates_from=1),  # Also HCCL's chunked mesh.
    "rotated_ascending": Order(_ascending, "chain", rotates_from=0),
}


@dataclasses.dataclass(frozen=True)
class RankSum:
    """How the ranks' partials are added.

    Attributes:
        order: a key of `ORDERS`. None leaves it to `lax.psum_scatter`; where no collective runs,
            that is modelled as ascending from +0, which is what it does on CPU devices.
        accumulate: "float32", or "stepwise" to round to the output dtype after each addition.
        from_zero: whether the sum starts from +0, which turns a sum of -0s into +0.
    """

    order: OrderName | None = None
    accumulate: Accumulate = "float32"
    from_zero: bool = False

    def __str__(self) -> str:
        return f"{self.order or 'psum_scatter'}/{self.accumulate}"

    @property
    def pattern(self) -> Order:
        """The order's entry in `ORDERS`."""
        return ORDERS[self.order or "ascending"]

    @property
    def never_negative_zero(self) -> bool:
        return self.from_zero or self.order is None

    def running_dtype(self, output_dtype: DTypeLike) -> np.dtype:
        """Returns the dtype to which each addition is rounded."""
        return np.dtype(output_dtype if self.accumulate == "stepwise" else np.float32)

    def rotations(self, ranks: int) -> range:
        """Returns the amounts by which the order may be rotated. For most orders that is only 0."""
        start = self.pattern.rotates_from
        return range(1 if start is None else max(ranks - start, 1))

    def rotated_place(self, place: int, rotations: range, ranks: int) -> RankNumbers:
        """Returns, for each rotation, the place of the term that it moves to `place`."""
        start = self.pattern.rotates_from
        if start is None or place < start:
            return np.full(len(rotations), place)
        return start + (place - start + np.array(rotations)) % (ranks - start)

    def term_ranks(self, owners: ArrayLike, ranks: int) -> RankNumbers:
        """Returns the rank at each place before any rotation, as `(*owners.shape, ranks)`."""
        owner = np.asarray(owners)[..., None]
        table = self.pattern.rank_at(owner, np.arange(ranks)) % ranks
        return np.broadcast_to(table, (*owner.shape[:-1], ranks))

    def fold(self, terms: Iterable[Term], add: Callable[[Term, Term], Term]) -> Term:
        """Sums terms that are in the order of `term_ranks`. `add` does the rounding."""
        if self.pattern.brackets == "chain":
            return functools.reduce(add, terms)
        terms = list(terms)
        while len(terms) > 1:
            if self.pattern.brackets == "pairs":
                left, right = terms[::2], terms[1::2]
            else:
                half = (len(terms) + 1) // 2
                left, right = terms[:half], terms[half:]
            unpaired = left[len(right) :]
            terms = [*map(add, left, right), *unpaired]
        return terms[0]

    def with_overrides(
        self, order: RunnableOrder | None, accumulate: Accumulate | None
    ) -> "RankSum":
        """Returns this sum with the order and the accumulation that the user stated, if any."""
        check_choice("order", order, (None, *RUNNABLE_ORDERS))
        check_choice("accumulate", accumulate, (None, *ACCUMULATES))
        stated = RankSum(
            order or self.order, accumulate or self.accumulate, self.from_zero and order is None
        )
        if stated.order is None and stated.accumulate == "stepwise":
            raise AscendError(
                'accumulate="stepwise" depends on the order; pass one, such as order="ascending".'
            )
        return stated
