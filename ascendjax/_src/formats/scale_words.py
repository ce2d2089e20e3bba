"""The int64 scale word: a float32 truncated to 19 bits, packed with an offset and a flag."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import as_array
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.gradients import straight_through
from ascendjax._src.meshes import on_any_mesh

WORD_TYPES = ("int64", "uint64", "int32", "uint32")
_TOP_19_BITS = np.int32(-(2**13))
OFFSET_SHIFT = 37
SIGNED_OUTPUT_FLAG = 1 << 46


def pack_scale(
    scale: ArrayLike | Sequence[float],
    offset: ArrayLike | Sequence[float] | None = None,
    *,
    round_mode: Literal[0, 1] = 0,
) -> np.ndarray:
    """Packs float32 scales into int64 words, as the vendor's TransQuantParam does.

    Bits 13 to 31 hold the top 19 bits of the scale, bits 37 to 45 the offset, and bit 46 is set.
    This runs on the host, since JAX drops the upper half of a word unless x64 is on.

    Args:
        scale: finite values.
        offset: rounded and clamped to [-256, 255]; only an int8 output uses it.
        round_mode: 0 truncates. 1 rounds to nearest even and flushes subnormals.

    Returns:
        NumPy int64, shaped like `scale` and `offset` broadcast together.

    Examples:
        >>> hex(aj.aclnn.pack_scale(1.0))
        '0x40003f800000'
    """
    static_int("round_mode", round_mode, 0, 1)
    scales, offsets = (
        _finite_float32("scale", scale),
        _finite_float32("offset", 0.0 if offset is None else offset),
    )
    if 1 not in (scales.size, offsets.size) and scales.shape != offsets.shape:
        raise AscendError(
            f"scale is {scales.shape} and offset {offsets.shape}; give them the same shape, "
            "or give one a single value."
        )
    bits = scales.view(np.uint32).astype(np.int64)
    if round_mode == 1:
        nearest = bits + 0xFFF + ((bits >> 13) & 1)
        bits = np.where(bits & exact.INFINITY, nearest, bits & 2**31)
    nine_bits = np.clip(np.rint(offsets), -256, 255).astype(np.int64) & 0x1FF
    return np.asarray((bits & _TOP_19_BITS) | nine_bits << OFFSET_SHIFT | SIGNED_OUTPUT_FLAG)


@on_any_mesh()
def unpack_scale(words: ArrayLike, *, truncate: bool = True) -> jax.Array:
    """Returns the float32 scale in each int64 word, or in its low half. There is no gradient.

    Args:
        words: from `pack_scale`, or from msmodelslim, which stores all 32 bits of the scale.
        truncate: keep only the 19 bits that the chip reads.

    Examples:
        >>> aj.aclnn.unpack_scale(aj.aclnn.pack_scale([1.0, 1.0009])).tolist()
        [1.0, 1.0]
    """
    given = as_array(words, "words")
    if given.dtype.name not in WORD_TYPES:
        raise AscendError(f"words is {given.dtype}; scale words are int64, or their low 32 bits.")
    scale = exact.from_bits(exact.opaque(jnp.asarray(given.astype(np.uint32))))
    return truncate_to_19_bits(scale) if truncate else scale


def truncate_to_19_bits(x: jax.Array) -> jax.Array:
    """Truncates float32 to 10 mantissa bits. The gradient passes straight through."""
    truncated = exact.from_bits(exact.to_bits(lax.stop_gradient(x)) & _TOP_19_BITS)
    return straight_through(truncated, x)


def _finite_float32(argument: str, values: object) -> np.ndarray:
    if isinstance(values, jax.core.Tracer):
        raise AscendError(
            f"{argument} is traced, but words are packed on the host: call this outside jit."
        )
    with np.errstate(over="ignore"):
        array = np.asarray(as_array(values, argument), np.float32)
    if not np.isfinite(array).all():
        raise AscendError(
            f"{argument} holds NaN or Inf, which a scale word cannot store; pass finite values."
        )
    return array
