"""The part of planning that depends on values: checks, and conversions for particular kernels.

A traced value cannot be refused, so `check` turns it into NaN instead.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.arguments import is_known
from ascendjax._src.errors import AscendError, NotModelledError
from ascendjax._src.formats.scale_words import OFFSET_SHIFT, SIGNED_OUTPUT_FLAG, unpack_scale
from ascendjax._src.gradients import straight_through
from ascendjax._src.ops.call import Inputs
from ascendjax._src.quantization.operand import JaxOperand
from ascendjax._src.quantization.tiling import PER_LINE
from ascendjax._src.targets.schema import CommMode


def check(
    inputs: Inputs[jax.Array], target: str | None, mode: CommMode | None
) -> Inputs[jax.Array]:
    """Refuses values that the call cannot take. Traced ones are replaced with NaN instead."""
    x2, bias = inputs.x2, inputs.bias
    if bias is not None and mode and mode.zero_bias_only:
        bias = _require_zeros(
            bias,
            f"On {target}, comm_mode {mode.name!r} takes only a bias of zeros. "
            'Leave it out, or use comm_mode="aiv".',
        )
    if x2.scale is not None and x2.tiling and x2.tiling.scale_type == "word":
        x2 = dataclasses.replace(x2, scale=_check_words(x2.scale))
    return inputs._replace(x2=x2, bias=bias)


def with_x1_scale_per_row(inputs: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """Gives each row of x1 the scale of its expert."""
    assert inputs.groups is not None and inputs.x1.scale is not None
    experts, sizes = jnp.maximum(inputs.groups, 0).T
    expert_of_row = jnp.repeat(experts, sizes, total_repeat_length=inputs.x1.lines)
    scale = exact.widen(jnp.ravel(inputs.x1.scale))[expert_of_row]
    return inputs._replace(x1=dataclasses.replace(inputs.x1, scale=scale, tiling=PER_LINE))


def with_offsets_of_words(x2: JaxOperand) -> JaxOperand:
    """Takes the offsets of an int8 output from the upper half of the words, as a zero point."""
    if not is_known(x2.scale) or x2.scale.dtype.itemsize < 8:
        raise AscendError(
            "An int8 output needs all 64 bits of the words in x2_scale, known while tracing. "
            "Pass them as a NumPy int64 array; under jit or vmap, close over it."
        )
    words = np.asarray(x2.scale).astype(np.int64)
    if not (words & SIGNED_OUTPUT_FLAG).all():
        raise NotModelledError(
            "A word in x2_scale has bit 46 clear, so the chip writes unsigned bytes, which "
            "ascendjax does not model. For an int8 output, make the words with aclnn.pack_scale."
        )
    offsets = (((words >> OFFSET_SHIFT & 0x1FF) ^ 0x100) - 0x100).astype(np.float32)
    if is_known(x2.zero_point):
        given = np.clip(np.rint(-np.asarray(x2.zero_point)), -256, 255)
        if ((given != 0) & (given != offsets)).any():
            raise AscendError(
                "The chip never reads x2_offset for an int8 output, and the words in x2_scale hold "
                "other offsets. To have it added, pass x2_scale=aclnn.pack_scale(scale, offset). "
                "For the chip's result without it, leave x2_offset out."
            )
    return dataclasses.replace(x2, zero_point=-offsets)  # type: ignore[arg-type]


def with_whole_scales(x2: JaxOperand) -> JaxOperand:
    """Replaces words with the float32 in their low half. Not every int4 kernel truncates it."""
    assert x2.scale is not None and x2.tiling is not None
    tiling = x2.tiling._replace(scale_type="float32")
    return dataclasses.replace(x2, scale=unpack_scale(x2.scale, truncate=False), tiling=tiling)


def shift_and_back(bias: jax.Array, shift: int) -> jax.Array:
    """Divides a 16-bit bias by 2**shift in its own dtype, which can lose bits, and undoes that."""
    bias = jnp.asarray(bias)
    value = lax.stop_gradient(exact.opaque(bias))
    for exponent in (-shift, shift):
        value = exact.ldexp(exact.widen(value), jnp.int32(exponent)).astype(bias.dtype)
    return straight_through(value, bias)


def _require_zeros(x: jax.Array, message: str) -> jax.Array:
    """Refuses a known `x` that is not all zeros. In a traced one, other values become NaN."""
    if is_known(x) and np.asarray(x).astype(np.float32).any():
        raise AscendError(message)
    return jnp.where(x == 0, x, np.array(np.nan, x.dtype)) if isinstance(x, jax.core.Tracer) else x


def _check_words(words: jax.Array) -> jax.Array:
    """Refuses plain integers, such as 2, as scales. Read as words, they would be zero."""
    if not (is_known(words) or isinstance(words, jax.core.Tracer)):
        return words
    values = np.asarray(words) if is_known(words) else words
    smallest_normal = exact.IMPLICIT_ONE.astype(values.dtype)
    is_plain = (values != 0) & (values < smallest_normal)
    if values.dtype.kind == "i":
        is_plain &= values > -smallest_normal
    if not is_known(words):
        return jnp.where(is_plain, exact.NAN.view(np.int32).astype(words.dtype), words)
    if is_plain.any():
        raise AscendError(
            "x2_scale holds small integers, but integer scales are read as packed words, and "
            "these would mean 0 or NaN. Pass float32 scales, or words from aclnn.pack_scale."
        )
    return words
