"""The schemes by name, and their operands from float matrices."""

from typing import Any

import jax
import numpy as np

from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.quantization.quantize import quantize
from ascendjax._src.quantization.quantizer import Quantizer

# A dtype's name for an unquantized matrix.
Kind = Quantizer | str

_E4M3 = "float8_e4m3fn"
SCHEMES: dict[str, tuple[Kind, Kind]] = {name: (name, name) for name in WIDE_FLOATS} | {
    "int8": (Quantizer("int8", "channel"),) * 2,
    "fp8": (Quantizer(_E4M3, "tensor"),) * 2,
    "hifloat8": (Quantizer("hifloat8", "tensor", dst_type_max=15),) * 2,
    "fp8_block": (Quantizer(_E4M3, (128, 128)),) * 2,
    "fp8_deepseek": (Quantizer(_E4M3, (1, 128)), Quantizer(_E4M3, (128, 128))),
    "mxfp8": (Quantizer(_E4M3, "mx"),) * 2,
    "mxfp4": (Quantizer("float4_e2m1fn", "mx"),) * 2,
}


def convert_shards(shards: np.ndarray, kind: Kind, axis: int) -> Any:
    """Casts or quantizes each rank's matrix by itself, as that rank would. Stays on the host."""
    if isinstance(kind, str):
        with np.errstate(over="ignore"):
            return shards.astype(storage_dtype(kind))
    quantized = [quantize(shard, kind, axis=axis) for shard in shards]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *quantized)
