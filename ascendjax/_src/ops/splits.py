"""How a product is split on a mesh with explicit axes: as its rows and its columns were."""

from collections.abc import Mapping
from typing import Any

from ascendjax._src.meshes import Splits, splits_of
from ascendjax._src.quantization.array import QuantizedArray


def operator_splits(arguments: Mapping[str, Any]) -> Splits:
    """The rule for a function of x1 and x2."""
    x2_k_axis = -1 if arguments.get("transpose_x2") else -2
    return _without_k(arguments["x1"], -1) + _without_k(arguments["x2"], x2_k_axis)[-1:]


def layer_splits(arguments: Mapping[str, Any]) -> Splits:
    """The rule for a function of x and w."""
    return _without_k(arguments["x"], -1) + _without_k(arguments["w"], -2)


def _without_k(x: object, k_axis: int) -> Splits:
    splits = splits_of(x)
    if splits:
        del splits[x.axis if isinstance(x, QuantizedArray) else k_axis]
    return splits
