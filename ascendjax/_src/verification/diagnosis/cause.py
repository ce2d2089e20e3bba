"""A cause that a family of questions proposes, before it has been checked."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ascendjax._src.verification.diagnosis.evidence import Evidence, Grid
from ascendjax._src.verification.diagnosis.scene import Theory
from ascendjax._src.verification.report import FindingKind


class Cause(NamedTuple):
    """A supposed fault, and the words for it. The fields of `Finding` mean what they do there.

    Attributes:
        what: the fault, without its place in the output.
        advice: what to check.
        theory: grades the output as if the fault were there.
        is_fitted: whether it has a number that was chosen to suit the output.
        is_subtle: whether it moves values so little that it fits many elements by chance.
        is_evident: whether a fit shows it beyond chance, however small the errors are.
        is_costly: whether only part of a large output can be checked.
        refit: gives the cause fitted to these elements too, or None if no number suits them.
    """

    kind: FindingKind
    what: str
    advice: str
    theory: Theory
    rank: int | None = None
    k_block: int | None = None
    factor: float | None = None
    factor_range: tuple[float, float] | None = None
    k_range: tuple[int, int] | None = None
    is_fitted: bool = False
    is_subtle: bool = False
    is_evident: bool = False
    is_costly: bool = False
    refit: "Callable[[Grid], Cause | None] | None" = None


Family = Callable[[Evidence], Iterator[Cause]]
