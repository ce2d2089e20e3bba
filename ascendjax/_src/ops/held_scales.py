"""Scales as frameworks hold them, put into the form that the operators take."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.quantization.array import E8M0_DTYPES
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import MX


def with_usual_scale(x: Operand[jax.Array], *, stacked: bool) -> Operand[jax.Array]:
    """Pairs MX scales that are a plain grid, and makes a 0-d scale (1,), on every rank.

    `stacked` says that the arrays have a rank axis. Any other scale is left for planning to judge.
    """
    scale, shape = x.scale, x.codes.shape
    if not isinstance(scale, jax.Array | np.ndarray) or x.tiling is not None or len(shape) < 2:
        return x
    if scale.dtype.name in E8M0_DTYPES:
        if scale.shape == MX.grid_shape(shape, x.k_axis):
            scale = MX.from_grid(exact.opaque(jnp.asarray(scale)), x.k_axis)
    elif not stacked:
        scale = scale.reshape(scale.shape or (1,))
    elif scale.shape in ((), shape[:1]):
        scale = scale.__array_namespace__().broadcast_to(scale[..., None], (shape[0], 1))
    return dataclasses.replace(x, scale=scale)
