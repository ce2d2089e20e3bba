"""Reading the files that tensors come in."""

from ascendjax._src.files.read import read_tensor

__all__ = ["read_tensor"]
