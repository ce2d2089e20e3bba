"""What an output is judged against: a plan, its operands in NumPy, and perhaps a supposed fault."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.run import Terms
from ascendjax._src.targets.rows import Step
from ascendjax._src.verification.rank_sums import Allowed, Epilogue

Lines = np.ndarray | slice
Side = Literal["x1", "x2"]


class Part(NamedTuple):
    """The products of one rank, or of all if `rank` is None, with k from `start` up to `stop`."""

    rank: int | None
    start: int
    stop: int

    @property
    def ranks(self) -> slice:
        return slice(None) if self.rank is None else slice(self.rank, self.rank + 1)


class Detour(NamedTuple):
    """A function of each partial, before those of the plan's steps whose numbers are `places`.

    The place after the last step precedes the rounding to the output dtype. With no places, the
    function takes the place of the cut to 19 bits in a product of scales.
    """

    places: tuple[int, ...]
    function: Callable[[np.ndarray], np.ndarray]


class Hypothesis(NamedTuple):
    """The arithmetic that a device is held to, for one (m, n) piece of its output.

    Attributes:
        plan: the call.
        inputs: the piece's, as `pieces.Piece` describes them.
        allowed: the legal rank sums.
        accumulator_bits: the significant bits of a float accumulator.
        output_uncertainty: how far the values read from a file may be from the device's.
        part, factor: a supposed fault, in which these products count `factor` times.
        detour: a supposed fault between the steps.
        epilogue: a supposed fault that follows the sum over ranks.
        has_fractions: whether a supposed fault has made integer codes other than whole numbers.
    """

    plan: Plan
    inputs: Inputs[np.ndarray]
    allowed: Allowed
    accumulator_bits: int = 24
    output_uncertainty: float = 0.0
    part: Part | None = None
    factor: float = 1.0
    detour: Detour | None = None
    epilogue: Epilogue | None = None
    has_fractions: bool = False

    @property
    def ranks(self) -> int:
        """How many partials are summed."""
        return len(self.inputs.x1.codes)

    @property
    def rows_per_owner(self) -> int:
        """How many consecutive rows one rank receives, and sums in its own order."""
        return max(
            self.plan.output_shape[0] if self.plan.operator.scatters else self.inputs.x1.lines, 1
        )

    @property
    def scales_in_sum(self) -> bool:
        return self.plan.scheme.scales_in_sum

    @property
    def integer(self) -> bool:
        """Whether the accumulator is an int32."""
        has_integers = self.plan.x1.is_integer and self.plan.x2.is_integer
        return has_integers and not self.scales_in_sum and not self.has_fractions

    @property
    def bias_in_sum(self) -> bool:
        """Whether the bias is one more term of the accumulator, at any place in its order."""
        is_first = self.plan.steps[:1] == (Step.BIAS,)
        is_apart = self.integer or (self.detour is not None and 0 in self.detour.places)
        return is_first and (self.plan.adds_integers or not is_apart)

    @property
    def after_sum(self) -> Plan:
        """The plan with only those steps that follow the accumulator."""
        return self.plan._replace(steps=self.plan.steps[self.bias_in_sum :])

    def terms(self, rows: Lines, columns: Lines) -> Terms[np.ndarray]:
        """The bias and the scales that the steps use for these rows and columns, and no others."""
        bias, x1_scale, x2_scale = self.inputs.bias, self.inputs.x1.scale, self.inputs.x2.scale
        if bias is not None and not self.bias_in_sum:
            bias = bias.astype(np.float32, copy=False)
        residual = self.inputs.residual
        return Terms(
            None if bias is None or Step.BIAS not in self.plan.steps else bias[:, None, columns],
            None if x1_scale is None or self.scales_in_sum else x1_scale[:, rows],
            None if x2_scale is None or self.scales_in_sum else x2_scale[:, :, columns],
            None if residual is None else residual[:, rows][:, :, columns],
        )

    def with_plan(self, **changes: object) -> "Hypothesis":
        return self._replace(plan=self.plan._replace(**changes))  # type: ignore[arg-type]

    def with_bias(self, bias: np.ndarray) -> "Hypothesis":
        return self._replace(inputs=self.inputs._replace(bias=bias))

    def with_operand(self, side: Side, **changes: object) -> "Hypothesis":
        operand = dataclasses.replace(getattr(self.inputs, side), **changes)
        return self._replace(inputs=self.inputs._replace(**{side: operand}))
