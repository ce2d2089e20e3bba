"""A quantized stand-in for `lax.dot_general`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import CommModeName, TargetName, as_array, prng_key
from ascendjax._src.errors import AscendError
from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.layers.factors import keys_for
from ascendjax._src.layers.product import Layer, make_layer, product
from ascendjax._src.layers.recipe import Recipe, check_fits_recipe
from ascendjax._src.layers.simulated_ranks import product_on_simulated_ranks
from ascendjax._src.layers.stacks import Axes, as_stack, weight_stack
from ascendjax._src.quantization.array import QuantizedArray, Static

Numbers = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]  # The contracted axes, the batch axes.
OutSharding = jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None


def dot_general_with(
    recipe: Recipe | str, *, target: TargetName | None = None, comm_mode: CommModeName | None = None
) -> Callable[..., jax.Array]:
    """Returns a drop-in for `lax.dot_general` that treats lhs as `linear`'s x and rhs as its w.

    The contracted axes merge into k in the order in which they stand in rhs, so the blocks of
    a weight do not depend on how the call is spelled. Each side's other axes merge into m or n.
    Each entry of the batch axes is a product of its own, with its own scales. The result has the
    shape, dtype and sharding that lax gives; `precision` has no effect. Special values and
    gradients are those of `linear`. For stochastic rounding the returned function takes `key=`.
    rhs may be a QuantizedArray that was quantized along the contracted axis.

    Args:
        recipe: a Recipe, or a preset's name.
        target: "A2", "A3" or "950", for what that chip refuses and where its product rounds.
        comm_mode: the chip's.

    Examples:
        >>> dot_general = aj.dot_general_with("mxfp8")
        >>> dot_general(jnp.full(32, 17.0), jnp.ones(32), (((0,), (0,)), ((), ()))).item()
        512.0
    """
    return _DotGeneral(make_layer(recipe, target, comm_mode))


@dataclasses.dataclass(frozen=True)
class _DotGeneral:
    """Equal recipes give equal functions, so a module that holds one is not traced again."""

    layer: Layer

    def __call__(
        self,
        lhs: ArrayLike,
        rhs: ArrayLike | QuantizedArray,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: OutSharding = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        del precision
        left = as_array(lhs, "lhs")
        right = rhs if isinstance(rhs, QuantizedArray) else as_array(rhs, "rhs")
        (lhs_k, rhs_k), (lhs_batch, rhs_batch) = dimension_numbers
        numbers = (_axes(lhs_k), _axes(rhs_k)), (_axes(lhs_batch), _axes(rhs_batch))
        dtype = None if preferred_element_type is None else np.dtype(preferred_element_type)
        return layer_dot(self.layer, numbers, dtype, out_sharding, left, right, prng_key(key))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def layer_dot(
    layer: Layer,
    numbers: Numbers,
    dtype: np.dtype | None,
    out_sharding: OutSharding,
    lhs: jax.Array,
    weights: jax.Array | QuantizedArray,
    key: jax.Array | None,
    x_static: Static | None = None,
) -> jax.Array:
    """A `dot_general` by a layer. `x_static` holds one number for all of lhs."""
    if isinstance(weights, QuantizedArray):
        check_fits_recipe(weights, layer.recipe.w, "rhs")
        rhs = jnp.zeros_like(weights.codes, lhs.dtype)
    else:
        rhs = weights
    try:
        # Never computed: lax checks the call and says what the result's type is.
        like = jax.typeof(
            lax.dot_general(lhs, rhs, numbers, None, dtype, out_sharding=out_sharding)
        )
    except (TypeError, ValueError) as error:
        raise AscendError(f"lhs is {lhs.shape} and rhs is {rhs.shape}: {error}") from None
    if like.dtype.name not in FLOAT_DTYPES or any(map(jnp.iscomplexobj, (lhs, rhs))):
        raise AscendError(
            f"lhs is {lhs.dtype}, rhs is {rhs.dtype} and their product would be {like.dtype}; "
            "pass real operands and a float16, bfloat16 or float32 preferred_element_type."
        )
    compute = functools.partial(_batched_product, layer, numbers, like.shape, like.dtype)
    if explicit := like.sharding.mesh.explicit_axes:
        # Merging axes and cutting blocks have no explicit sharding rules; the compiler finds some.
        compute = jax.sharding.auto_axes(compute, axes=explicit, out_sharding=like.sharding)
    return compute(lhs, weights, key, x_static)


def _batched_product(
    layer: Layer,
    numbers: Numbers,
    shape: Axes,
    dtype: np.dtype,
    lhs: jax.Array,
    rhs: jax.Array | QuantizedArray,
    key: jax.Array | None,
    x_static: Static | None,
) -> jax.Array:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = numbers
    # jnp.einsum lists the contracted axes in the alphabetical order of their letters.
    in_weights_order = np.argsort(rhs_k)
    lhs_k, rhs_k = (tuple(axes[i] for i in in_weights_order) for axes in (lhs_k, rhs_k))
    x = as_stack(lhs, lhs_batch, _others(lhs.shape, lhs_batch + lhs_k), lhs_k)
    w = weight_stack(rhs, rhs_batch, rhs_k, _others(rhs.shape, rhs_batch + rhs_k))
    output_dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    multiply = product if layer.simulated_ranks is None else product_on_simulated_ranks

    def one(x: jax.Array, w: jax.Array | QuantizedArray, key: jax.Array | None) -> jax.Array:
        return multiply(layer, x, w, output_dtype, key, x_static)

    if lhs_batch:
        y = jax.vmap(one)(x, w, keys_for(x, key))
    else:
        y = one(x[0], jax.tree.map(lambda leaf: leaf[0], w), key)
    return y.reshape(shape).astype(dtype)


def _axes(axes: Sequence[int]) -> Axes:
    return tuple(map(int, axes))


def _others(shape: Axes, taken: Axes) -> Axes:
    return tuple(axis for axis in range(len(shape)) if axis not in taken)
