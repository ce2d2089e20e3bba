"""A differentiable JAX reference for Huawei Ascend's low-precision arithmetic."""

# Names resolve on first use, so that the command line's help starts no JAX.
import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ascendjax._src.errors import AscendError as AscendError
    from ascendjax._src.formats.decode import decode as decode
    from ascendjax._src.formats.encode import encode as encode

_HOMES = {
    "AscendError": "errors",
    "decode": "formats.decode",
    "encode": "formats.encode",
}
_SUBMODULES = ("aclnn", "files", "vector")

__all__ = [*_HOMES, *_SUBMODULES]
__version__ = "0.1.0"


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"ascendjax.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ascendjax' has no attribute {name!r}")
    value = getattr(_importlib.import_module(f"ascendjax._src.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
