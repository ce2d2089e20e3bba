"""A quantized replacement for `lax.ragged_dot`, for mixture-of-experts layers.

`layer_ragged_dot` checks the arguments. `_grouped_product` then multiplies each expert's rows of x
by that expert's weight.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src import exact
from ascendjax._src.arguments import CommModeName, TargetName, as_array, is_known, prng_key
from ascendjax._src.errors import AscendError
from ascendjax._src.gradients import straight_through
from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.layers import product
from ascendjax._src.layers.dot_general import OutSharding, as_stack, weight_stack
from ascendjax._src.layers.fused import Fused, plan_fused
from ascendjax._src.layers.product import (
    Layer,
    LayerOperand,
    key_per_matrix,
    make_layer,
    noise_keys,
    quantize_operand,
    quantize_x,
    zero_unused_rows,
)
from ascendjax._src.layers.recipe import Recipe, check_fits_recipe
from ascendjax._src.layers.storage import MaybeQuantized
from ascendjax._src.meshes import Splits, on_any_mesh, splits_of
from ascendjax._src.ops.call import Keywords
from ascendjax._src.ops.group_list import read_groups
from ascendjax._src.ops.operators import GROUPED
from ascendjax._src.ops.run import run_rank
from ascendjax._src.quantization.array import QuantizedArray, StaticScale


def ragged_dot_with(
    recipe: Recipe | str, *, target: TargetName | None = None, comm_mode: CommModeName | None = None
) -> Callable[..., jax.Array]:
    """Returns a drop-in for `lax.ragged_dot(x, w, group_sizes)`, which runs `grouped_matmul`.

    x is `(m, k)`, with its rows sorted by expert, and is quantized as one matrix. w is `(E, k, n)`,
    and each expert is quantized by itself; or it is a QuantizedArray with `axis=1`. Rows past the
    last group give zeros, and what they hold changes nothing. The sizes may be traced. Sizes that
    are negative or exceed m are refused, or if traced give NaN.

    The result's dtype is the one that lax gives, and `precision` has no effect. Special values and
    gradients are those of `linear`. For stochastic rounding the returned function takes `key=`.

    Args:
        recipe: a Recipe, or a preset's name.
        target: "A2", "A3" or "950", for what that chip refuses and where its product rounds.
        comm_mode: one of the chip's communication modes. It has no effect, as nothing is sent.

    Examples:
        >>> x, w = jnp.ones((4, 32)), jnp.stack([jnp.ones((32, 1)), jnp.full((32, 1), 17.0)])
        >>> aj.ragged_dot_with("mxfp8")(x, w, jnp.array([1, 2])).tolist()
        [[32.0], [512.0], [512.0], [0.0]]
    """
    return _RaggedDot(make_layer(recipe, target, comm_mode))


@dataclasses.dataclass(frozen=True)
class _RaggedDot:
    """A callable that compares by value, so a module that holds an equal one is not retraced."""

    layer: Layer

    def __call__(
        self,
        lhs: ArrayLike,
        rhs: ArrayLike | QuantizedArray,
        group_sizes: ArrayLike,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        group_offset: ArrayLike | None = None,
        out_sharding: OutSharding = None,
        *,
        key: jax.Array | None = None,
    ) -> jax.Array:
        del precision
        if group_offset is not None:
            raise AscendError("group_offset is not supported; slice w and group_sizes instead.")
        y = layer_ragged_dot(self.layer, preferred_element_type, lhs, rhs, group_sizes, key)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def _output_splits(arguments: Mapping[str, Any]) -> Splits:
    """Returns the sharding of the result: that of x's rows and of w's columns."""
    return (splits_of(arguments["lhs"]) or [()])[:1] + splits_of(arguments["rhs"])[2:]


@on_any_mesh(_output_splits)
def layer_ragged_dot(
    layer: Layer,
    dtype: DTypeLike | None,
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedArray,
    group_sizes: ArrayLike,
    key: jax.Array | None,
    x_static: StaticScale | None = None,
    fused: Fused | None = None,
) -> jax.Array:
    """Computes a `ragged_dot` with a layer. `fused` may hold static terms, but no float bias."""
    x = as_array(lhs, "x")
    w = rhs if isinstance(rhs, QuantizedArray) else as_array(rhs, "w")
    if len(x.shape) != 2 or len(w.shape) != 3 or x.shape[1] != w.shape[1] or not w.shape[0]:
        raise AscendError(f"x is {x.shape} and w is {w.shape}; pass (m, k) and (experts, k, n).")
    if isinstance(w, QuantizedArray):
        check_fits_recipe(w, layer.recipe.w, "w")
    floats = [x] if isinstance(w, QuantizedArray) else [x, w]
    result = _lax_result_type(x.dtype, floats[-1].dtype, dtype)
    if result.name not in FLOAT_DTYPES or any(map(jnp.iscomplexobj, floats)):
        raise AscendError(
            f"x is {x.dtype} and the product would be {result}; pass real operands and a float16, "
            "bfloat16 or float32 preferred_element_type."
        )
    try:
        groups = read_groups(group_sizes, "sizes", w.shape[0], len(x), empty_pairs_last=False)
    except AscendError as error:
        shown = group_sizes.tolist() if is_known(group_sizes) else group_sizes
        raise AscendError(
            f"group_sizes is {shown}; give {w.shape[0]} integers, one for each expert, that are at "
            f"least 0 and add up to at most the {len(x)} rows of x.",
            error.status,
        ) from None
    return _ragged_dot(layer, result, x, w, groups, prng_key(key), x_static, fused)


def _lax_result_type(x: np.dtype, w: np.dtype, preferred: DTypeLike | None) -> np.dtype:
    """Returns the dtype that lax gives. For example, float16 by bfloat16 gives bfloat16."""
    shape = jax.ShapeDtypeStruct
    ragged_dot = functools.partial(lax.ragged_dot, preferred_element_type=preferred)
    try:
        y = jax.eval_shape(ragged_dot, shape((1, 1), x), shape((1, 1, 1), w), shape((1,), "int32"))
    except (TypeError, ValueError) as error:
        raise AscendError(f"x is {x} and w is {w}: {error}") from None
    return y.dtype


@functools.partial(jax.jit, static_argnums=(0, 1))
def _ragged_dot(
    layer: Layer,
    dtype: np.dtype,
    x: jax.Array,
    w: jax.Array | QuantizedArray,
    groups: jax.Array,
    key: jax.Array | None,
    x_static: StaticScale | None,
    fused: Fused | None,
) -> jax.Array:
    stack = weight_stack(w, (0,), (1,), (2,))
    output_dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    rows = as_stack(x, (0,), (1,))
    y = _grouped_product(layer, rows, stack, groups, output_dtype, key, x_static, fused)
    return y.astype(dtype)


def _grouped_product(
    layer: Layer,
    x: jax.Array,
    w: MaybeQuantized,
    groups: jax.Array,
    output_dtype: np.dtype,
    key: jax.Array | None,
    x_static: StaticScale | None,
    fused: Fused | None,
) -> jax.Array:
    """Like `product`, for w `(E, k, n)`. `groups` comes from `read_groups`, in expert order."""
    recipe = layer.recipe
    x, w, x_static = exact.opaque((x, w, x_static))
    x_key, w_key, *backward_keys = noise_keys(layer, key)
    rows = zero_unused_rows(x, groups)
    left = quantize_x(layer, rows, x_key, x_static)

    def expert(w: MaybeQuantized, key: jax.Array | None) -> LayerOperand:
        return quantize_operand("w", w, recipe.w, -2, key, None, recipe.zero_saturated)

    right = jax.vmap(expert)(w, key_per_matrix(groups, w_key))
    options: Keywords = {"target": layer.target, "comm_mode": layer.comm_mode}
    options |= {"group_list": groups[:, 1], "group_list_type": "sizes"}
    plan, inputs, _ = plan_fused(
        GROUPED, left.stored, right.stored, fused, output_dtype, None, options
    )
    value = exact.widen(run_rank(plan, inputs))
    if value.size == 0:
        return value
    if recipe.grad is None:
        return straight_through(value, product.plain_dot(left.values, right.values, groups))
    dense = product.dot_with_quantized_gradients(recipe, left, right, backward_keys, groups)
    return straight_through(value, dense)
