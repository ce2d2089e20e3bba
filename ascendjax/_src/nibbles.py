"""Packs 4-bit codes two to a byte along the last axis, with the even index in the low nibble.

NumPy input gives NumPy output, and JAX input gives JAX output. This file does not import JAX.
"""

from typing import TYPE_CHECKING, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    import jax

SameKind = TypeVar("SameKind", "jax.Array", np.ndarray)


def pack_nibbles(codes: SameKind) -> SameKind:
    """Packs `(..., 2 * n)` codes of a 4-bit dtype into `(..., n)` uint8."""
    # NumPy holds a 4-bit element in a byte, while JAX views it only as another 4-bit type.
    on_host = isinstance(codes, np.ndarray)
    nibbles = codes.view(np.uint8) if on_host else codes.view(ml_dtypes.uint4).astype(np.uint8)
    return (nibbles[..., 0::2] & 15) | (nibbles[..., 1::2] << 4)


def unpack_nibbles(packed: SameKind, dtype: DTypeLike) -> SameKind:
    """Unpacks `(..., n)` uint8 into `(..., 2 * n)` codes of a 4-bit dtype."""
    xp, shape = packed.__array_namespace__(), (*packed.shape[:-1], 2 * packed.shape[-1])
    nibbles = xp.stack([packed & 15, packed >> 4], axis=-1).reshape(shape)
    return (nibbles if xp is np else nibbles.astype(ml_dtypes.uint4)).view(dtype)
