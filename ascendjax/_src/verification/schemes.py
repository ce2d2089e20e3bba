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
Kind = Quantizer | str

SCHEMES: dict[str, tuple[Any, Any]] = {name: (name, name) for name in WIDE_FLOATS} | {
    name: (recipe.x, recipe.w) for name, recipe in PRESETS.items()
}


def convert_shards(shards: np.ndarray, kind: Kind, axis: int) -> Any:
    """Casts or quantizes each rank's matrix by itself, as that rank would. Stays on the host."""
    if isinstance(kind, str):
        with np.errstate(over="ignore"):
            return shards.astype(storage_dtype(kind))
    quantized = [quantize(shard, kind, axis=axis) for shard in shards]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *quantized)
