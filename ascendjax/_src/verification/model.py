"""What an output is judged against: a plan, its operands in NumPy, and perhaps a supposed fault."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.load import load
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.rank_sum import RankSum
from ascendjax._src.targets import Step
from ascendjax._src.verification.rank_sums import Allowed, Epilogue

Lines = np.ndarray | slice


class Part(NamedTuple):
    """The products of one rank, or of all if `rank` is None, with k from `start` up to `stop`."""

    rank: int | None
    start: int
    stop: int

    @property
    def ranks(self) -> slice:
        return slice(None) if self.rank is None else slice(self.rank, self.rank + 1)


class Model(NamedTuple):
    """The arithmetic that a device is held to.

    Attributes:
        plan: the call.
        loaded: its operands as `ops.load.load` gives them, in NumPy, with a leading rank axis.
        allowed: the legal rank sums.
        accumulator_bits: the significant bits of a float accumulator.
        part, factor: a supposed fault, in which these products count `factor` times.
        epilogue: a supposed fault that follows the sum over ranks.
    """

    plan: Plan
    loaded: Operands
    allowed: Allowed
    accumulator_bits: int = 24
    part: Part | None = None
    factor: float = 1.0
    epilogue: Epilogue | None = None

    @property
    def ranks(self) -> int:
        return len(self.loaded.x1)

    @property
    def scales_in_sum(self) -> bool:
        """Whether the scales vary along k, and so belong to the accumulator."""
        return self.plan.scheme in ("block", "mx")

    @property
    def integer(self) -> bool:
        """Whether the accumulator is an int32."""
        return self.plan.x1.type == self.plan.x2.type == "int8" and not self.scales_in_sum

    @property
    def bias_in_sum(self) -> bool:
        """Whether the bias is one more term of the accumulator, at any place in its order."""
        return self.plan.steps[:1] == (Step.BIAS,) and not self.integer

    @property
    def after_sum(self) -> Plan:
        """The plan with only those steps that follow the accumulator."""
        return self.plan._replace(steps=self.plan.steps[self.bias_in_sum :])

    def step_operands(self, rows: Lines, columns: Lines) -> Operands:
        """The bias and the scales that the steps use for these rows and columns, and no others."""
        _, _, bias, x1_scale, x2_scale = self.loaded
        return Operands(
            None,
            None,
            bias[:, columns] if Step.BIAS in self.plan.steps else None,
            None if x1_scale is None or self.scales_in_sum else x1_scale[:, rows],
            None if x2_scale is None or self.scales_in_sum else x2_scale[:, :, columns],
        )

    def with_plan(self, **changes: object) -> "Model":
        return self._replace(plan=self.plan._replace(**changes))  # type: ignore[arg-type]

    def with_operands(self, **changes: np.ndarray | None) -> "Model":
        return self._replace(loaded=self.loaded._replace(**changes))


def load_on_host(plan: Plan, stacked: Operands) -> Operands:
    """`load` for all ranks. The matrices are viewed, not copied."""
    small = stacked._replace(x1=None, x2=None)
    if any(x is not None for x in small):
        # What `load` does not read is blanked, so that more calls share a compiled program.
        blank = plan._replace(
            x1=plan.x1._replace(type=""),
            x2=plan.x2._replace(type=""),
            steps=(),
            output_dtype=np.dtype(np.float32),
            rank_sum=RankSum(),
            sum_on_chip="unknown",
            target=None,
            comm_mode=None,
        )
        small = jax.tree.map(np.asarray, _load_small(blank, jax.tree.map(np.asarray, small)))
    x1, x2 = np.asarray(stacked.x1), np.asarray(stacked.x2)
    return small._replace(x1=x1, x2=x2.swapaxes(1, 2) if plan.transpose_x2 else x2)


@functools.partial(jax.jit, static_argnums=0)
def _load_small(plan: Plan, small: Operands) -> Operands:
    def one_rank(own: Operands) -> Operands:
        return load(plan, own._replace(x2=np.empty((0, 0), np.float32)))._replace(x2=None)

    return jax.vmap(one_rank)(small)
