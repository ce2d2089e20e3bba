"""The integer steps that the casts share."""

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact

# A significand has 24 bits, so any longer shift rounds alike; this one still fits int32.
_LONGEST_SHIFT = 30


def round_magnitude(
    bits: jax.Array, step: jax.Array | int, rounding: str, key: jax.Array | None
) -> jax.Array:
    """Rounds |x| / 2**step to an integer, where `bits` is x's float32 pattern.

    The step must be coarser than x's own. "floor" is toward minus infinity, so it rounds the
    magnitude of a negative number up.
    """
    magnitude = bits & exact.MAGNITUDE
    field = jnp.maximum(magnitude >> 23, 1)
    significand = magnitude - ((field - 1) << 23)
    wanted = step + 150 - field
    shift = jnp.minimum(wanted, _LONGEST_SHIFT)
    if rounding == "ties_even":
        return exact.shift_ties_even(significand, shift)
    if rounding == "ties_away":
        return (significand + (1 << (shift - 1))) >> shift
    dropped = (1 << shift) - 1
    if rounding == "floor":
        return (significand + jnp.where(bits < 0, dropped, 0)) >> shift
    assert key is not None
    noise = jax.random.bits(key, bits.shape, jnp.uint32).astype(jnp.int32)
    return ((significand >> jnp.minimum(wanted - shift, 24)) + (noise & dropped)) >> shift


def look_up(table: np.ndarray, index: jax.Array) -> jax.Array:
    """`table[index]` for indices that are known to be in range."""
    entries = jnp.asarray(table).at[index.astype(jnp.int32)]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)
