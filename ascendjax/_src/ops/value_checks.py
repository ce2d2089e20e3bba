"""The checks that a cached plan cannot make: on values, and warnings that each call repeats.

A value that is traced cannot be refused, so it gives NaN instead.
"""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.arguments import is_known
from ascendjax._src.errors import AscendError, warn
from ascendjax._src.ops.call import Inputs
from ascendjax._src.targets.rows import Step

if TYPE_CHECKING:
    from ascendjax._src.ops.plan import Plan


def checked_values(plan: "Plan", inputs: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """The inputs, with NaN for any traced value that would have been refused."""
    x2, bias = inputs.x2, inputs.bias
    if bias is not None and Step.BIAS not in plan.steps:
        warn(
            f"On {plan.target}, the kernel for an int64 x2_scale without x1_scale never adds the "
            "bias, and neither does this model. Pass a float32 x2_scale, or an x1_scale of ones."
        )
    if bias is not None and plan.zero_bias_only:
        bias = _zeros_only(
            bias,
            f"On {plan.target}, comm_mode {plan.comm_mode!r} takes only a bias of zeros. "
            'Leave it out, or use comm_mode="aiv".',
        )
    if x2.zero_point is not None and plan.zero_offset_only:
        zeros = _zeros_only(
            x2.zero_point,
            f"On {plan.target}, {plan.operator.name} takes only offsets of zero with groups along "
            "k. Quantize symmetrically, or per channel.",
        )
        x2 = dataclasses.replace(x2, zero_point=zeros)
    if x2.scale is not None and x2.tiling and x2.tiling.scale_type == "word":
        x2 = dataclasses.replace(x2, scale=_checked_words(x2.scale))
    return inputs._replace(x2=x2, bias=bias)


def _zeros_only(x: jax.Array, refusal: str) -> jax.Array:
    if is_known(x) and np.asarray(x).astype(np.float32).any():
        raise AscendError(refusal)
    return jnp.where(x == 0, x, np.array(np.nan, x.dtype)) if isinstance(x, jax.core.Tracer) else x


def _checked_words(words: jax.Array) -> jax.Array:
    """Catches plain integers, such as 2, given as scales. As words they are subnormal: zero."""
    if not (is_known(words) or isinstance(words, jax.core.Tracer)):
        return words
    values = np.asarray(words) if is_known(words) else words
    is_plain = (values != 0) & (values < exact.IMPLICIT_ONE.astype(values.dtype))
    if values.dtype.kind == "i":
        is_plain &= values > -exact.IMPLICIT_ONE
    if not is_known(words):
        return jnp.where(is_plain, exact.NAN.view(np.int32).astype(words.dtype), words)
    if is_plain.any():
        raise AscendError(
            "x2_scale holds small integers, but integer scales are read as packed words, and "
            "these would mean 0 or NaN. Pass float32 scales, or words from aclnn.pack_scale."
        )
    return words
