"""The grouped product: each expert's rows of x times that expert's weights."""

import jax
import numpy as np

from ascendjax._src import exact
from ascendjax._src.gradients import straight_through
from ascendjax._src.layers import backward
from ascendjax._src.layers.factors import Factor, MaybeQuantized, factor, keys_for
from ascendjax._src.layers.groups import without_spare_rows
from ascendjax._src.layers.product import Layer, noise_keys
from ascendjax._src.layers.storage import plan_product
from ascendjax._src.ops.call import Keywords
from ascendjax._src.ops.operators import GROUPED
from ascendjax._src.ops.run import run_rank
from ascendjax._src.quantization.array import Static


def grouped_product(
    layer: Layer,
    x: jax.Array,
    w: MaybeQuantized,
    groups: jax.Array,
    output_dtype: np.dtype,
    key: jax.Array | None,
    x_static: Static | None,
) -> jax.Array:
    """As `product`, for w `(E, k, n)` and the groups of `read_groups`, in the experts' order."""
    recipe = layer.recipe
    x, w, x_static = exact.opaque((x, w, x_static))
    x_key, w_key, *backward_keys = noise_keys(layer, key)
    rows = without_spare_rows(x, groups)
    left = factor("x", rows, recipe.x, -1, x_key, x_static, recipe.zero_saturated)

    def expert(w: MaybeQuantized, key: jax.Array | None) -> Factor:
        return factor("w", w, recipe.w, -2, key, None, recipe.zero_saturated)

    right = jax.vmap(expert)(w, keys_for(groups, w_key))
    options: Keywords = {"target": layer.target, "comm_mode": layer.comm_mode}
    options |= {"group_list": groups[:, 1], "group_list_type": "sizes"}
    plan, inputs = plan_product(GROUPED, left.stored, right.stored, output_dtype, None, options)
    value = exact.widen(run_rank(plan, inputs))
    if value.size == 0:
        return value
    if recipe.grad is None:
        return straight_through(value, backward.plain_dot(left.values, right.values, groups))
    dense = backward.dot_with_quantized_gradients(recipe, left, right, backward_keys, groups)
    return straight_through(value, dense)
