"""Any array as a stack of matrices, by merging its batch, contracted and other axes."""

import math

import jax
import jax.numpy as jnp

from ascendjax._src.errors import AscendError
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.layers.factors import MaybeQuantized
from ascendjax._src.quantization.array import QuantizedArray, whole_array
from ascendjax._src.quantization.tiling import tiling_of

Axes = tuple[int, ...]


def as_stack(x: jax.Array, *groups: Axes) -> jax.Array:
    """Merges each group of axes into one, in a float type that the operators take."""
    return _merge(x if x.dtype.name in WIDE_FLOATS else x.astype(jnp.float32), groups)


def weight_stack(w: MaybeQuantized, batch: Axes, k: Axes, n: Axes) -> MaybeQuantized:
    """Weights, quantized or not, as `(batch, k, n)`."""
    if isinstance(w, QuantizedArray):
        return _quantized_stack(w, batch, k, n)
    return as_stack(w, batch, k, n)


def _quantized_stack(w: QuantizedArray, batch: Axes, k: Axes, n: Axes) -> QuantizedArray:
    """The same values as `(batch, k, n)`, where every matrix then has w's granularity."""
    tiling, ndim = tiling_of(w.quantizer.granularity), len(w.shape)
    _check_blocks_survive(w, k, n)
    stack = [w.shape[axis] if axis in batch else 1 for axis in range(ndim)]

    def regroup(stored: jax.Array) -> jax.Array:
        grid = tiling.to_grid(stored, w.shape, w.axis)
        if tiling.per_tensor:
            return _merge(jnp.broadcast_to(grid, stack), (batch, k + n))
        return tiling.from_grid(_merge(grid, (batch, k, n)), -2)

    scale, zero_point = jax.tree.map(regroup, (w.scale, w.zero_point))
    return whole_array(_merge(w.codes, (batch, k, n)), scale, w.quantizer, -2, zero_point)


def _check_blocks_survive(w: QuantizedArray, k: Axes, n: Axes) -> None:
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


def _merge(x: jax.Array, groups: tuple[Axes, ...]) -> jax.Array:
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)
