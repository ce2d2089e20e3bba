"""Reading the files that tensors come in, and loading and saving quantized models."""

from ascendjax._src.files.checkpoints.api import load_checkpoint, save_checkpoint
from ascendjax._src.files.quantized_file import load_quantized, save_quantized
from ascendjax._src.files.read import read_tensor

__all__ = ["load_checkpoint", "load_quantized", "read_tensor", "save_checkpoint", "save_quantized"]
