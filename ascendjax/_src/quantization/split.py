"""Splitting the contracted axis over ranks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.arguments import AnyArray, Array, as_array
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.meshes import Splits, on_any_mesh, splits_of
from ascendjax._src.quantization import blocks
from ascendjax._src.quantization.array import QuantizedArray, check_intact
from ascendjax._src.quantization.default_axis import read_axis
from ascendjax._src.quantization.tiling import tiling_of


def _ranks_first(arguments: Mapping[str, Any]) -> Splits:
    """On a mesh, the ranks are split as k was."""
    x = arguments["x"]
    splits = splits_of(x)
    if not splits:
        return []
    axis = x.axis if isinstance(x, QuantizedArray) else arguments["axis"]
    axis = -1 if axis is None else axis
    of_k, splits[axis] = splits[axis], ()
    return [of_k, *splits]


@overload
def split_k(x: QuantizedArray, ranks: int, *, axis: int | None = ...) -> QuantizedArray: ...
@overload
def split_k(x: AnyArray, ranks: int, *, axis: int | None = ...) -> AnyArray: ...
@on_any_mesh(_ranks_first)
def split_k(
    x: Array | QuantizedArray, ranks: int, *, axis: int | None = None
) -> Array | QuantizedArray:
    """Cuts the contracted axis into equal shards and stacks them on a new leading rank axis.

    The values do not change. A QuantizedArray's scales are regrouped, which is exact when no
    block of a shard straddles two of the original blocks; any other split is refused.
    Differentiable in a float array or a float scale.

    Args:
        x: an array or a QuantizedArray.
        ranks: the number of shards, which must divide k.
        axis: the contracted axis. By default a QuantizedArray's own, and otherwise the last.

    Examples:
        >>> aj.split_k(jnp.ones((256, 16)), 4, axis=0).shape
        (4, 64, 16)
    """
    ranks = static_int("ranks", ranks, 1)
    if not isinstance(x, QuantizedArray):
        array = as_array(x, "x")
        return _split(array, ranks, read_axis(axis, array.shape)[0])  # type: ignore[type-var]
    if axis not in (None, -1) and read_axis(axis, x.shape)[0] != x.axis:
        raise AscendError(
            f"axis is {axis}, but x was quantized with contracted axis {x.axis + len(x.shape)}. "
            "Leave axis out, or quantize along the axis that the matmul contracts."
        )
    check_intact(x, "x")
    codes = _split(x.codes, ranks, x.axis)
    # Shards of a matrix that is not square say which axis is k, and so does a stated axis.
    in_doubt = x.axis_source == "default of a square" and axis is None
    return dataclasses.replace(
        x,
        codes=codes,
        scale=_split_scale(x, x.scale, ranks),
        zero_point=None if x.zero_point is None else _split_scale(x, x.zero_point, ranks),
        axis_source=x.axis_source if in_doubt else "stated",
        k=codes.shape[x.axis],
    )


def _split(x: AnyArray, ranks: int, axis: int) -> AnyArray:
    k, position = x.shape[axis], x.ndim + axis
    if k % ranks:
        raise AscendError(
            f"k is {k}, which {ranks} ranks cannot share equally. "
            f"Pad it with zeros to {blocks.ceil_div(k, ranks) * ranks}, or check axis."
        )
    shards = x.reshape(*x.shape[:position], ranks, k // ranks, *x.shape[position + 1 :])
    return x.__array_namespace__().moveaxis(shards, position, 0)


def _split_scale(q: QuantizedArray, scale: jax.Array, ranks: int) -> jax.Array:
    """Splits q's scale, or its zero point, which is laid out alike."""
    tiling = tiling_of(q.quantizer.granularity)
    if not tiling.varies_along_k:
        return jnp.broadcast_to(scale, (ranks, *scale.shape))
    grid = tiling.to_grid(exact.opaque(scale), q.shape, q.axis)
    k, width = q.shape[q.axis], tiling.block_in(q.shape, q.axis)[q.axis]
    shard = k // ranks
    starts = np.arange(0, shard, width)
    offsets = shard * np.arange(ranks)[:, None]
    source = (offsets + starts) // width
    if (source != (offsets + np.minimum(starts + width, shard) - 1) // width).any():
        raise AscendError(
            f"k = {k} over {ranks} ranks gives shards of {shard}, so a shard starts inside a block "
            f"of {width} and no regrouping of the scales is exact. Split the float array first and "
            f"quantize each shard, or pad k to a multiple of {ranks * width}."
        )
    grids = _split(jnp.take(grid, source.ravel(), axis=q.axis), ranks, q.axis)
    return tiling.from_grid(grids, q.axis)
