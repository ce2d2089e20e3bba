"""The schemes by name, and their operands from float matrices."""

from typing import Any

import jax
import numpy as np

from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.layers.recipe import PRESETS
from ascendjax._src.quantization.quantize import quantize
from ascendjax._src.quantization.quantizer import Quantizer

# A dtype's name for an unquantized matrix.
Storage = Quantizer | str

CASE_PRESETS: dict[str, tuple[Any, Any]] = {name: (name, name) for name in WIDE_FLOATS} | {
    name: (recipe.x, recipe.w) for name, recipe in PRESETS.items()
}


def convert_shards(shards: np.ndarray, storage: Storage, axis: int) -> Any:
    """Casts or quantizes each rank's matrix by itself, as that rank would. Stays on the host."""
    if isinstance(storage, str):
        with np.errstate(over="ignore"):
            return shards.astype(storage_dtype(storage))
    quantized = [quantize(shard, storage, axis=axis) for shard in shards]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *quantized)
