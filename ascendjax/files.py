"""Reading the files that tensors come in, and saving quantized models."""

from ascendjax._src.files.quantized_file import load_quantized, save_quantized
from ascendjax._src.files.read import read_tensor

__all__ = ["load_quantized", "read_tensor", "save_quantized"]
