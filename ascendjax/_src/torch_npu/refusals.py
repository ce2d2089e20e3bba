"""Errors as a torch_npu script expects them: each is a RuntimeError, in torch_npu's names."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from ascendjax._src.errors import AscendError, NotModelledError

_COMMON_NAMES = {
    "aclnn.pack_scale": "npu_trans_quant_param",
    "matmul": "npu_quant_matmul",
    "matmul_all_reduce": "npu_mm_all_reduce_base",
}
# Advice that holds one of these is about options that torch_npu's functions do not have.
_OTHER_OPTIONS = re.compile(
    r"target=None|QuantizedArray|transpose_x2|np\.|simulate|vmap|split_k|case\.toml|The operator"
)
_TRANSPOSE_ADVICE = re.compile(r"transpose it and set transpose_x2=\w+")


class NpuError(AscendError, RuntimeError):
    """A refusal by one of torch_npu's functions."""


class NpuNotModelledError(NotModelledError, NpuError):
    """A call of one of torch_npu's functions that this library cannot compute."""


class MissingFunctionError(NpuNotModelledError, AttributeError):
    """A function that is not modelled. It is an AttributeError too, so that `hasattr` works."""


class WrongResultError(NpuError):
    """A device's result with a shape or a dtype that the call cannot give."""


@contextlib.contextmanager
def as_npu_errors(names: Mapping[str, str]) -> Iterator[None]:
    """Turns each AscendError into an NpuError. `names` maps our names to torch_npu's."""
    try:
        yield
    except NpuError:
        raise
    except AscendError as error:
        kind = NpuNotModelledError if isinstance(error, NotModelledError) else NpuError
        message = _TRANSPOSE_ADVICE.sub("store it so, and pass its (k, n) view", str(error))
        first, *others = re.split(r"(?=[.;] |, or )", message.removesuffix("."))
        kept = [first, *(part for part in others if not _OTHER_OPTIONS.search(part))]
        argument = error.argument and names.get(error.argument, error.argument)
        raise kind(rename("".join(kept), names) + ".", error.status, argument=argument) from None


def rename(text: str, names: Mapping[str, str]) -> str:
    """Replaces our names in a message with torch_npu's."""
    table = {**_COMMON_NAMES, **names}
    return re.sub(r"\w+(\.\w+)?", lambda word: table.get(word[0], word[0]), text)


def not_modelled(argument: str, complaint: str) -> NpuError:
    """Returns the error "<argument> <complaint>", for a value that a chip may accept."""
    return NpuNotModelledError(f"{argument} {complaint}", argument=argument)


def refusal(argument: str, complaint: str) -> NpuError:
    """Returns the error "<argument> <complaint>", for a value that torch_npu refuses too."""
    return NpuError(f"{argument} {complaint}", argument=argument)


def check_unused(**arguments: object) -> None:
    """Raises a NotModelledError for the first argument that is not None, 0 or an empty list."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int | float | list | tuple) and not value):
            raise not_modelled(name, "is not modelled; leave it out.")
