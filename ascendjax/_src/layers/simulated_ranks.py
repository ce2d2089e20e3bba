"""A row-parallel product of whole matrices, with the ranks on an axis of vmap."""

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.layers.product import Layer, product
from ascendjax._src.ops.operators import REDUCE_SCATTER
from ascendjax._src.quantization.array import QuantizedArray, Static, split_k

_AXIS = "ascendjax_simulated_rank"


def product_on_simulated_ranks(
    layer: Layer,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    output_dtype: np.dtype,
    key: jax.Array | None,
    x_static: Static | None,
) -> jax.Array:
    """`product`, with k shared by `layer.simulated_ranks` ranks and their rows joined again."""
    ranks, rows = layer.simulated_ranks, len(x)
    assert ranks is not None
    on_each_rank = layer._replace(operator=REDUCE_SCATTER, axis_name=_AXIS)

    def rank(x: jax.Array, w: jax.Array | QuantizedArray) -> jax.Array:
        return product(on_each_rank, x, w, output_dtype, key, x_static)

    padded = jnp.pad(x, ((0, -rows % ranks), (0, 0)))
    shares = jax.vmap(rank, axis_name=_AXIS)(split_k(padded, ranks), split_k(w, ranks, axis=0))
    return shares.reshape(len(padded), shares.shape[-1])[:rows]
