"""Moving bits between the ranks of a mapped axis."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.codecs import bytes_from_codes


def axis_size(axis_name: Hashable) -> int:
    """The number of ranks, refusing a name that no enclosing map binds."""
    try:
        if axis_name is not None:
            return lax.axis_size(axis_name)
    except (NameError, TypeError):
        pass
    raise AscendError(
        f"axis_name {axis_name!r} is not bound. Call this inside jax.pmap, jax.vmap or "
        "jax.shard_map with that axis name, or use simulate on arrays with a leading rank axis."
    )


def vary(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Marks `x` as differing by rank. Under vmap, a collective mishandles one that does not."""
    return jnp.where(lax.axis_index(axis_name) >= 0, x, x)


def all_to_all(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Sends `x[d]` to rank d. The result's entry r came from rank r."""
    return lax.all_to_all(vary(exact.to_unsigned(x), axis_name), axis_name, 0, 0).view(x.dtype)


def all_gather(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Concatenates every rank's `x` along the first axis. Narrow float codes arrive as bytes."""
    return lax.all_gather(vary(bytes_from_codes(x), axis_name), axis_name, tiled=True)


def all_gather_invariant(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Stacks every rank's float32 `x`. shard_map knows that the result is the same on all.

    Each rank adds its bits to the others' zeros. `all_gather(to="invarying")` fails an assertion
    when it is traced outside shard_map (JAX 0.10).
    """
    ranks = lax.broadcasted_iota(jnp.int32, (lax.axis_size(axis_name), *x.shape), 0)
    placed = jnp.where(ranks == lax.axis_index(axis_name), exact.to_bits(x)[None], 0)
    return exact.from_bits(lax.psum(placed, axis_name))
