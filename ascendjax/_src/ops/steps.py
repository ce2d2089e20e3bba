"""The rounding steps from an accumulator to a partial, for JAX and NumPy arrays alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ascendjax._src import exact
from ascendjax._src.formats.scale_words import truncate_to_19_bits
from ascendjax._src.ops.call import Operands
from ascendjax._src.ops.plan import Plan
from ascendjax._src.targets import Step


class Arithmetic(NamedTuple):
    """What the steps need besides `+` and `*`. Each takes and returns float32 arrays.

    Attributes:
        settle: applied to the result of each operation.
        round_to: rounds to a dtype and widens again.
        truncate: cuts to 19 bits.
    """

    settle: Callable[[Any], Any]
    round_to: Callable[[Any, Any], Any]
    truncate: Callable[[Any], Any]


XLA = Arithmetic(exact.pin, exact.round_to, truncate_to_19_bits)


def finish(plan: Plan, y: Any, loaded: Operands, arithmetic: Arithmetic = XLA) -> Any:
    """Takes an accumulator through the plan's steps and the rounding to the output dtype."""
    for step in plan.steps:
        y = arithmetic.settle(_apply(step, y, loaded, arithmetic))
    return arithmetic.round_to(y, plan.output_dtype)


def _apply(step: Step, y: Any, loaded: Operands, arithmetic: Arithmetic) -> Any:
    match step:
        case Step.BIAS:
            return y + loaded.bias[..., None, :]
        case Step.X1_SCALE:
            return y * loaded.x1_scale
        case Step.X2_SCALE:
            return y * loaded.x2_scale
        case Step.SCALES:
            return y * _both_scales(loaded, arithmetic)
        case Step.SCALES_19_BITS:
            return y * arithmetic.truncate(_both_scales(loaded, arithmetic))
        case Step.FLOAT16:
            return arithmetic.round_to(y, np.float16)


def _both_scales(loaded: Operands, arithmetic: Arithmetic) -> Any:
    if loaded.x1_scale is None or loaded.x2_scale is None:
        return loaded.x2_scale if loaded.x1_scale is None else loaded.x1_scale
    return arithmetic.settle(loaded.x1_scale * loaded.x2_scale)
