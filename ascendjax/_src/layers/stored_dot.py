"""Computes a `dot_general` or a `ragged_dot` whose weight is part of a `QuantizedLinear`.

The weight operand is an *index*: an int32 array shaped like the weight, but with length 1 along k.
Each entry is `matrix * n + column`, or -1 for a selection that was out of bounds. So a model can
transpose, slice or scan a weight without moving its codes. A product runs the whole matrix that the
index names, and then takes the index's columns from the result.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.table import E8M0
from ascendjax._src.layers.dot_general import Axes, as_stack, merge_axes
from ascendjax._src.layers.fused import Fused
from ascendjax._src.layers.product import Key, Layer, key_per_matrix
from ascendjax._src.layers.quantized_linear import (
    QuantizedLinear,
    folded_terms,
    sizes_of,
    stored_product,
    weight_axes,
    without_bias,
)
from ascendjax._src.layers.ragged_dot import layer_ragged_dot
from ascendjax._src.layers.shared_code import jit_layer
from ascendjax._src.meshes import Splits, on_any_mesh
from ascendjax._src.quantization.array import StaticScale


class StoredDot(NamedTuple):
    """The static description of a product of x and an index.

    Attributes:
        x_batch, x_rows, x_k: the axes of x. Those of k are in the stored order.
        batch, stack, columns: the axes of the index. The matrix may change along the first two.
        order: for each axis of the result, its place among `batch + stack + x_rows + columns`.
        has_all_columns: whether the index holds all columns, in the stored order.
        has_all_matrices: whether `stack` holds all matrices, in the stored order.
        may_be_missing: whether the index may hold -1.
    """

    x_batch: Axes
    x_rows: Axes
    x_k: Axes
    batch: Axes
    stack: Axes
    columns: Axes
    order: Axes
    has_all_columns: bool
    has_all_matrices: bool
    may_be_missing: bool


def whole_index(layer: QuantizedLinear) -> jax.Array:
    """Returns the index of a whole layer."""
    stack, k, n = weight_axes(layer)
    sizes = [layer.shape[axis] for axis in stack + n]
    numbers = jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(*sizes, *[1] * len(k))
    return numbers.transpose(np.argsort(stack + n + k))


def _output_splits(arguments: Mapping[str, Any]) -> Splits:
    return list(arguments["splits"])


@on_any_mesh(_output_splits)
@jit_layer(static_argnames=("options", "dot", "dtype", "splits", "fuses_bias"))
def stored_dot(
    x: jax.Array,
    index: jax.Array,
    layer: QuantizedLinear,
    key: Key,
    options: Layer,
    dot: StoredDot,
    dtype: np.dtype,
    splits: tuple[tuple[str, ...], ...],
    fuses_bias: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the product, sharded as `splits` says.

    With `fuses_bias` it includes the layer's bias, which is returned too, in the same shape.
    """
    del splits
    layer = lax.stop_gradient(layer if fuses_bias else without_bias(layer))
    output_dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    _, _, n = sizes_of(layer)

    def one_matrix(x: jax.Array, index: jax.Array, key: Key) -> Any:
        matrix = _take_matrices(layer, index.max() // n)
        y = stored_product(options, x, matrix, output_dtype, key)
        bias = None if matrix.bias is None else jnp.broadcast_to(matrix.bias, y.shape)
        if not dot.has_all_columns:
            y, bias = jax.tree.map(lambda whole: whole[:, index % n], (y, bias))
        return jnp.where(index[None, :] < 0, exact.NAN, y) if dot.may_be_missing else y, bias

    def one_batch_entry(x: jax.Array, indices: jax.Array, key: Key) -> Any:
        if not dot.stack:
            return one_matrix(x, indices[0], key)
        return jax.vmap(one_matrix, (None, 0, None))(x, indices, key)

    rows, indices = as_stack(x, dot.x_batch, dot.x_rows, dot.x_k), _merged_index(index, dot)
    if dot.batch:
        results = jax.vmap(one_batch_entry)(rows, indices, key_per_matrix(rows, key))
    else:
        results = one_batch_entry(rows[0], indices[0], key)
    sizes = [index.shape[axis] for axis in dot.batch + dot.stack]
    sizes += [x.shape[axis] for axis in dot.x_rows] + [index.shape[axis] for axis in dot.columns]
    return jax.tree.map(lambda y: y.reshape(sizes).transpose(dot.order).astype(dtype), results)


@on_any_mesh(_output_splits)
@functools.partial(jax.jit, static_argnames=("options", "dot", "dtype", "splits"))
def stored_ragged_dot(
    x: jax.Array,
    index: jax.Array,
    sizes: jax.Array,
    layer: QuantizedLinear,
    key: Key,
    options: Layer,
    dot: StoredDot,
    dtype: np.dtype,
    splits: tuple[tuple[str, ...], ...],
) -> jax.Array:
    """Like `stored_dot` without the bias. `dot.stack` is the axis of the experts."""
    del splits
    layer = lax.stop_gradient(without_bias(layer))
    stack, _, n = sizes_of(layer)

    def one_batch_entry(x: jax.Array, indices: jax.Array, sizes: jax.Array, key: Key) -> jax.Array:
        is_whole = dot.has_all_matrices and len(stack) == 1
        experts = layer if is_whole else _take_matrices(layer, indices.max(1) // n)
        y = _grouped_product(options, x, experts, sizes, dtype, key)
        y = y if dot.has_all_columns else y[:, indices.max(0) % n]
        return jnp.where(indices.min() < 0, jnp.nan, y) if dot.may_be_missing else y

    indices = _merged_index(index, dot)
    if not dot.batch:
        return one_batch_entry(x, indices[0], sizes, key)
    rows = merge_axes(x, (dot.x_batch, dot.x_rows, dot.x_k))
    sizes = jnp.broadcast_to(sizes, (*x.shape[:-2], indices.shape[1])).reshape(indices.shape[:2])
    y = jax.vmap(one_batch_entry)(rows, indices, sizes, key_per_matrix(rows, key))
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _grouped_product(
    options: Layer,
    x: jax.Array,
    experts: QuantizedLinear,
    sizes: jax.Array,
    dtype: np.dtype,
    key: Key,
) -> jax.Array:
    """Runs `grouped_matmul`. Each row of x takes the static scale of its own expert."""
    w, quantizer = experts.weight, options.recipe.x
    static, fused = None, Fused(None, experts.deq_scale, experts.quant_bias)
    if experts.x_scale is not None and quantizer is not None:
        static = jax.tree.map(
            lambda values: jnp.repeat(values, sizes, total_repeat_length=len(x))[:, None],
            StaticScale(experts.x_scale, experts.x_zero_point),
        )
        if fused.deq_scale is None and _folds_zero_point(experts):
            fused = folded_terms(experts)
        per_row = dataclasses.replace(quantizer, granularity="channel")
        options = options._replace(recipe=dataclasses.replace(options.recipe, x=per_row))
    return layer_ragged_dot(
        options, dtype, x, w if w.axis == -2 else w.T, sizes, key, static, fused
    )


def _folds_zero_point(layer: QuantizedLinear) -> bool:
    """Whether x has one static zero point, which an int32 bias can cancel."""
    x, w = layer.recipe.x, layer.weight.quantizer
    has_one = x is not None and not x.symmetric and (x.format, x.granularity) == ("int8", "tensor")
    return has_one and w.symmetric and w.format == "int8" and w.granularity in ("tensor", "channel")


def _merged_index(index: jax.Array, dot: StoredDot) -> jax.Array:
    """Reshapes an index to `(batch, stack, columns)`."""
    others = tuple(i for i in range(index.ndim) if i not in dot.batch + dot.stack + dot.columns)
    return merge_axes(index, (dot.batch, dot.stack, dot.columns + others))


def _take_matrices(layer: QuantizedLinear, numbers: jax.Array) -> QuantizedLinear:
    """Takes matrices from a stack by their numbers. The result has the stack shape of `numbers`."""
    stack, _, _ = sizes_of(layer)

    def take(leaf: jax.Array) -> jax.Array:
        if not stack:
            return jnp.broadcast_to(leaf, numbers.shape + leaf.shape)
        if leaf.dtype.name == E8M0:  # XLA may move these as floats, and flush code 0.
            return take(leaf.view(jnp.uint8)).view(leaf.dtype)
        return leaf.reshape(math.prod(stack), *leaf.shape[len(stack) :])[numbers]

    return jax.tree.map(take, layer)
