"""Quantized replacements for `lax.dot_general` and `jnp.einsum`.

An einsum is translated to a `dot_general`. `layer_dot` reshapes the operands of that to stacks of
matrices, and calls `product` for each pair. The helpers for subscripts and for stacks are last.
"""

import dataclasses
import functools
import math
import string
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import Array, CommModeName, TargetName, as_array, prng_key
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.layers.product import (
    Layer,
    key_per_matrix,
    make_layer,
    product,
    product_on_simulated_ranks,
)
from ascendjax._src.layers.recipe import Recipe, check_fits_recipe
from ascendjax._src.layers.shared_code import jit_layer
from ascendjax._src.layers.storage import MaybeQuantized
from ascendjax._src.quantization.array import QuantizedArray, StaticScale, unsharded_array
from ascendjax._src.quantization.tiling import tiling_of

Axes = tuple[int, ...]
# The contracted axes of lhs and rhs, followed by their batch axes.
DimensionNumbers = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]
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
        comm_mode: one of the chip's communication modes.

    Examples:
        >>> dot_general = aj.dot_general_with("mxfp8")
        >>> dot_general(jnp.full(32, 17.0), jnp.ones(32), (((0,), (0,)), ((), ()))).item()
        512.0
    """
    return _DotGeneral(make_layer(recipe, target, comm_mode))


def einsum_with(
    recipe: Recipe | str, *, target: TargetName | None = None, comm_mode: CommModeName | None = None
) -> Callable[..., jax.Array]:
    """Returns a drop-in for `jnp.einsum(subscripts, x, w)`, as `nnx.Einsum` takes for `einsum_op`.

    The first operand is always `linear`'s x and the second its w, whatever the order of the
    output. An axis that only one operand has, and the output lacks, is summed before quantizing.
    All else is as for `dot_general_with`, whose arguments these are.

    Examples:
        >>> einsum = aj.einsum_with("mxfp8")
        >>> einsum("...d,hd->h...", jnp.full((1, 32), 17.0), jnp.ones((2, 32))).tolist()
        [[512.0], [512.0]]
    """
    return _Einsum(dot_general_with(recipe, target=target, comm_mode=comm_mode))


@dataclasses.dataclass(frozen=True)
class _DotGeneral:
    """A callable that compares by value, so a module that holds an equal one is not retraced."""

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


@dataclasses.dataclass(frozen=True)
class _Einsum:
    """A callable that compares by value, so a module that holds an equal one is not retraced."""

    dot_general: Callable[..., jax.Array]

    def __call__(
        self,
        subscripts: str,
        *operands: ArrayLike | QuantizedArray,
        optimize: object = "auto",
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        out_sharding: OutSharding = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        del optimize, precision
        if not isinstance(subscripts, str) or len(operands) != 2:
            raise AscendError(
                f"einsum got {len(operands)} operands after a {type(subscripts).__name__}; pass "
                'subscripts, x and w, as in ("bk,kn->bn", x, w). Split a longer product into pairs.'
            )
        x = as_array(operands[0], "x")
        w = operands[1] if isinstance(operands[1], QuantizedArray) else as_array(operands[1], "w")
        dtype = _result_type(subscripts, x, w, preferred_element_type)
        left, right, output = _labels(subscripts, len(x.shape), len(w.shape))
        x_sizes = dict(zip(left, x.shape, strict=True))
        w_sizes = dict(zip(right, w.shape, strict=True))
        x_labels = _needed_labels(x_sizes, w_sizes, output)
        w_labels = _needed_labels(w_sizes, x_sizes, output)
        shared = [label for label in w_labels if label in x_labels]
        batch = [label for label in shared if label in output]
        contracted = [label for label in shared if label not in output]
        numbers = [
            ([x_labels.index(c) for c in labels], [w_labels.index(c) for c in labels])
            for labels in (contracted, batch)
        ]
        result = batch + [label for label in x_labels + w_labels if label not in shared]
        y = self.dot_general(
            _reduce_to_labels(x, left, x_labels),
            _reduce_to_labels(w, right, w_labels),
            numbers,
            preferred_element_type=dtype,
            out_sharding=_permute_sharding(out_sharding, [output.index(label) for label in result]),
            key=key,
        )
        return y.transpose([result.index(label) for label in output])


@jit_layer(static_argnums=(0, 1, 2, 3))
def layer_dot(
    layer: Layer,
    numbers: DimensionNumbers,
    dtype: np.dtype | None,
    out_sharding: OutSharding,
    lhs: jax.Array,
    weights: jax.Array | QuantizedArray,
    key: jax.Array | None,
    x_static: StaticScale | None = None,
) -> jax.Array:
    """Computes a `dot_general` with a layer. `x_static` holds one scale for all of lhs."""
    if isinstance(weights, QuantizedArray):
        check_fits_recipe(weights, layer.recipe.w, "rhs")
        rhs = jnp.zeros_like(weights.codes, lhs.dtype)
    else:
        rhs = weights
    try:
        # This product is never computed. It makes lax check the call and give the result's type.
        result = jax.typeof(
            lax.dot_general(lhs, rhs, numbers, None, dtype, out_sharding=out_sharding)
        )
    except (TypeError, ValueError) as error:
        raise AscendError(f"lhs is {lhs.shape} and rhs is {rhs.shape}: {error}") from None
    if result.dtype.name not in FLOAT_DTYPES or any(map(jnp.iscomplexobj, (lhs, rhs))):
        raise AscendError(
            f"lhs is {lhs.dtype}, rhs is {rhs.dtype} and their product would be {result.dtype}; "
            "pass real operands and a float16, bfloat16 or float32 preferred_element_type."
        )
    compute = functools.partial(_batched_product, layer, numbers, result.shape, result.dtype)
    if explicit := result.sharding.mesh.explicit_axes:
        # Merging axes and splitting into blocks have no explicit sharding rules, so the compiler
        # chooses the shardings.
        compute = jax.sharding.auto_axes(compute, axes=explicit, out_sharding=result.sharding)
    return compute(lhs, weights, key, x_static)


def _batched_product(
    layer: Layer,
    numbers: DimensionNumbers,
    shape: Axes,
    dtype: np.dtype,
    lhs: jax.Array,
    rhs: jax.Array | QuantizedArray,
    key: jax.Array | None,
    x_static: StaticScale | None,
) -> jax.Array:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = numbers
    # jnp.einsum lists the contracted axes in the alphabetical order of their letters.
    in_weights_order = np.argsort(rhs_k)
    lhs_k, rhs_k = (tuple(axes[i] for i in in_weights_order) for axes in (lhs_k, rhs_k))
    x = as_stack(lhs, lhs_batch, _other_axes(lhs.shape, lhs_batch + lhs_k), lhs_k)
    w = weight_stack(rhs, rhs_batch, rhs_k, _other_axes(rhs.shape, rhs_batch + rhs_k))
    output_dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    multiply = product if layer.simulated_ranks is None else product_on_simulated_ranks

    def multiply_matrices(
        x: jax.Array, w: jax.Array | QuantizedArray, key: jax.Array | None
    ) -> jax.Array:
        return multiply(layer, x, w, output_dtype, key, x_static)

    if lhs_batch:
        y = jax.vmap(multiply_matrices)(x, w, key_per_matrix(x, key))
    else:
        y = multiply_matrices(x[0], jax.tree.map(lambda leaf: leaf[0], w), key)
    return y.reshape(shape).astype(dtype)


def _axes(axes: Sequence[int]) -> Axes:
    return tuple(map(int, axes))


def _other_axes(shape: Axes, taken: Axes) -> Axes:
    return tuple(axis for axis in range(len(shape)) if axis not in taken)


def _result_type(
    subscripts: str, x: Array, w: Array | QuantizedArray, preferred: DTypeLike | None
) -> DTypeLike:
    """Lets JAX check the einsum, and returns the dtype of its result."""
    w_dtype = x.dtype if isinstance(w, QuantizedArray) else w.dtype
    shapes = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(w.shape, w_dtype)
    try:
        return jax.eval_shape(
            lambda x, w: jnp.einsum(subscripts, x, w, preferred_element_type=preferred), *shapes
        ).dtype
    except (TypeError, ValueError) as error:
        raise AscendError(f"{subscripts!r} with x {x.shape} and w {w.shape}: {error}") from None


def _labels(subscripts: str, x_axes: int, w_axes: int) -> tuple[str, str, str]:
    """Returns one letter for each axis of x, w and the output. The subscripts must be valid."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    left, right = inputs.split(",")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    unused = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    ellipsis_axes = x_axes - len(left.replace("...", "")), w_axes - len(right.replace("...", ""))

    def expand_ellipsis(term: str, count: int) -> str:
        return term.replace("...", unused[max(ellipsis_axes) - count : max(ellipsis_axes)])

    return (
        expand_ellipsis(left, ellipsis_axes[0]),
        expand_ellipsis(right, ellipsis_axes[1]),
        expand_ellipsis(output, max(ellipsis_axes)),
    )


def _needed_labels(own: dict[str, int], other: dict[str, int], output: str) -> str:
    """Returns the labels of an operand's axes that the product needs, without broadcast axes."""

    def is_needed(label: str) -> bool:
        if label in other and other[label] != own[label]:
            return own[label] != 1 and label in output
        return label in other or label in output

    return "".join(filter(is_needed, own))


def _reduce_to_labels(
    x: Array | QuantizedArray, labels: str, needed: str
) -> Array | QuantizedArray:
    """Takes an operand's diagonals, and sums the axes that the product does not need."""
    if labels == needed:
        return x
    if isinstance(x, QuantizedArray):
        raise AscendError(
            f"w is a QuantizedArray {x.shape}, but the subscripts sum, repeat or broadcast one of "
            "its axes before the product. Do that to the floats, and then quantize."
        )
    return jnp.einsum(f"{labels}->{needed}", x)


def _permute_sharding(sharding: OutSharding, axes: list[int]) -> OutSharding:
    if sharding is None:
        return None
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    moved = PartitionSpec(*(spec[axis] if axis < len(spec) else None for axis in axes))
    return NamedSharding(sharding.mesh, moved) if isinstance(sharding, NamedSharding) else moved


def as_stack(x: jax.Array, *groups: Axes) -> jax.Array:
    """Merges each group of axes into one, and casts to a float type that the operators accept."""
    return merge_axes(x if x.dtype.name in WIDE_FLOATS else x.astype(jnp.float32), groups)


def weight_stack(w: MaybeQuantized, batch: Axes, k: Axes, n: Axes) -> MaybeQuantized:
    """Reshapes float or quantized weights to `(batch, k, n)`."""
    if isinstance(w, QuantizedArray):
        return _quantized_stack(w, batch, k, n)
    return as_stack(w, batch, k, n)


def _quantized_stack(w: QuantizedArray, batch: Axes, k: Axes, n: Axes) -> QuantizedArray:
    """Reshapes codes and scales to `(batch, k, n)`. Each matrix keeps w's granularity."""
    tiling, ndim = tiling_of(w.quantizer.granularity), len(w.shape)
    _check_blocks_can_merge(w, k, n)
    stack = [w.shape[axis] if axis in batch else 1 for axis in range(ndim)]

    def regroup(stored: jax.Array) -> jax.Array:
        grid = tiling.to_grid(stored, w.shape, w.axis)
        if tiling.per_tensor:
            return merge_axes(jnp.broadcast_to(grid, stack), (batch, k + n))
        return tiling.from_grid(merge_axes(grid, (batch, k, n)), -2)

    scale, zero_point = jax.tree.map(regroup, (w.scale, w.zero_point))
    return unsharded_array(merge_axes(w.codes, (batch, k, n)), scale, w.quantizer, -2, zero_point)


def _check_blocks_can_merge(w: QuantizedArray, k: Axes, n: Axes) -> None:
    """Refuses a weight whose blocks would not keep their granularity when its axes are merged."""
    tiling, ndim = tiling_of(w.quantizer.granularity), len(w.shape)
    own, last_two = ndim + w.axis, {ndim - 2, ndim - 1}
    if tiling.per_tensor:
        fits = all(size == 1 or i not in k + n for i, size in enumerate(w.scale.shape[:-1]))
    elif w.kept is None:
        fits = k == (own,)
    else:
        is_matrix = len(k) == len(n) == 1 and set(k + n) == last_two
        fits = is_matrix and (k == (own,) or tiling.same_on_both_axes)
    if not fits:
        raise AscendError(
            f"The weight {w.shape} has {w.quantizer.granularity!r} scales along axis {own}, but "
            f"the product contracts axes {k} and keeps {n}. Quantize it along the contracted axis, "
            "after merging several into one, or pass it in floats."
        )


def merge_axes(x: jax.Array, groups: tuple[Axes, ...]) -> jax.Array:
    """Merges each group of axes into one."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)
