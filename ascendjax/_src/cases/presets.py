"""The schemes by name, and their operands from float matrices."""

import contextlib

import jax
import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.formats.table import WIDE_FLOATS, dtype_name, storage_dtype
from ascendjax._src.layers.recipe import ALIASES, PRESETS
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.quantize import quantize
from ascendjax._src.quantization.quantizer import Quantizer

# How a matrix is held: by a quantizer, or unquantized in the dtype of this name.
Storage = Quantizer | str
# Every rank's matrix, along a first axis.
Shards = QuantizedArray | np.ndarray

# The schemes that hold x1 and x2 alike, quantized or not, and how.
CASE_PRESETS: dict[str, tuple[Storage, Storage]] = {name: (name, name) for name in WIDE_FLOATS} | {
    name: (recipe.x, recipe.w) for name, recipe in PRESETS.items() if recipe.x and recipe.w
}
# The schemes that leave x1 in 16 bits, and how they hold x2.
WEIGHT_ONLY_PRESETS = {
    name: recipe.w for name, recipe in PRESETS.items() if recipe.w and not recipe.x
}


def preset_name(text: str) -> str:
    """A scheme's own name, from any letter case, or any spelling of a dtype such as bf16."""
    name = text.strip().lower()
    with contextlib.suppress(AscendError):
        if dtype_name(name) in CASE_PRESETS:
            return dtype_name(name)
    return ALIASES.get(name, name)


def convert_shards(shards: np.ndarray, storage: Storage, axis: int) -> Shards:
    """Casts or quantizes each rank's matrix by itself, as that rank would. Stays on the host."""
    if isinstance(storage, str):
        with np.errstate(over="ignore"):
            return shards.astype(storage_dtype(storage))
    quantized = [quantize(shard, storage, axis=axis) for shard in shards]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *quantized)
