"""Reads the data of a checkpoint folder, one layer at a time."""

import math
import os
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from ascendjax._src.errors import AscendError
from ascendjax._src.files.checkpoints.folder import open_checkpoint
from ascendjax._src.files.checkpoints.layout import FLOATS, build_layer, read_fields
from ascendjax._src.files.interpret import ReadOptions, interpret
from ascendjax._src.files.limits import check_fits
from ascendjax._src.files.stored import StoredTensor, errors_with_path, to_jax


def load(folder: str | os.PathLike[str], dtype: DTypeLike | None) -> dict[str, Any]:
    """Does the work of `load_checkpoint`.

    A tensor is in memory more than once while it is converted. So the largest come first, when
    little else is there.
    """
    params: dict[str, Any] = {}
    with open_checkpoint(folder, dtype) as (layers, others, model_dtype):
        sizes = [math.prod(layer.shape) for layer in layers]
        check_fits(sum(sizes) + sum(stored.nbytes for stored in others.values()))
        for name in sorted(others, key=lambda name: -others[name].nbytes):
            cast_to = None if dtype is None else model_dtype
            params[name] = jax.block_until_ready(to_jax(_read(name, others[name], cast_to)))
        for layer in sorted(layers, key=lambda layer: -math.prod(layer.shape)):
            assert model_dtype is not None
            fields = read_fields(layer)
            if "bias" in layer.tensors:
                name = f"{layer.name}.bias"
                params[name] = fields["bias"] = to_jax(
                    _read(name, layer.tensors["bias"], model_dtype)
                )
            with errors_with_path(layer.name):
                loaded = build_layer(layer.layout, fields, model_dtype)
            params[f"{layer.name}.weight"] = jax.block_until_ready(loaded)
    return dict(sorted(params.items()))


def _read(name: str, stored: StoredTensor, dtype: np.dtype | None) -> np.ndarray:
    """Reads a tensor, and casts it to `dtype` if it holds floats."""
    array, type_name = interpret(stored, ReadOptions(None, None, None))
    if dtype is None or type_name not in FLOATS or array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    if np.isinf(cast).sum() > np.isinf(array).sum():
        raise AscendError(f"{name} has values that overflow {dtype}. Pass a wider dtype.")
    return cast
