"""A differentiable JAX reference for Huawei Ascend's low-precision arithmetic."""

import lazy_loader as _lazy_loader

__version__ = "0.3.0"

# `__init__.pyi` lists the public names. Each is imported on first use, so that reading files and
# the command line's help do not start JAX.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
