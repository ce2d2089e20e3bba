"""Errors for torch_npu's names, where they are passed to the operators or to `verify`."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ascendjax._src.errors import AscendError, bad_argument

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# torch_npu's keywords, each with ours for the same thing if there is one.
_KEYWORDS = {
    **dict.fromkeys(("pertoken_scale", "per_token_scale"), "x1_scale"),
    **dict.fromkeys(("scale", "dequant_scale", "antiquant_scale"), "x2_scale"),
    **dict.fromkeys(("group_sizes", "antiquant_group_size"), "group_size"),
    "antiquant_offset": "x2_offset",
    "x3": "residual",
    "x_dtype": "x1_dtype",
    "weight_dtype": "x2_dtype",
    "y_dtype": "output_dtype",
    "hcom": "axis_name",
    **dict.fromkeys(("offset", "y_scale", "quant_scale", "quant_offset", "inner_precise")),
    **dict.fromkeys(("scale_dtype", "x1_scale_dtype", "x2_scale_dtype", "dequant_scale_dtype")),
    **dict.fromkeys(("pertoken_scale_dtype", "per_token_scale_dtype")),
    **dict.fromkeys(("split_item", "group_type", "act_type", "tuning_config")),
    **dict.fromkeys(("world_size", "reduce_op", "comm_turn", "gather_index", "gather_output")),
}


def explains_torch_npu_keywords(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    """Makes a function refuse torch_npu's keywords with an error that points to `TorchNpu`."""
    own = inspect.signature(function).parameters

    @functools.wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        __tracebackhide__ = True  # pytest then leaves this frame out.
        for keyword in kwargs:
            if keyword in _KEYWORDS and keyword not in own:
                ours = _KEYWORDS[keyword]
                here = f"calls it {ours}" if ours in own else "does not have it"
                raise bad_argument(
                    keyword,
                    f"is torch_npu's keyword, and {function.__name__} {here}. To run or verify a "
                    "torch_npu call as it is, use ascendjax.TorchNpu(target).",
                )
        return function(*args, **kwargs)

    return wrapper


def refuse_torch_npu_function(operator: object, choices: str) -> None:
    """Refuses the name of one of torch_npu's functions as an operator."""
    if isinstance(operator, str) and operator.removeprefix("torch_npu.").startswith("npu_"):
        raise AscendError(
            f"operator is {operator!r}, which is torch_npu's name; use {choices}. To run or verify "
            "a torch_npu call as it is, use ascendjax.TorchNpu(target)."
        )
