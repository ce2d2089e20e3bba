"""Calibrated static scales, with a record of the format for which they were made."""

from collections.abc import Iterable
from typing import Any

import jax

from ascendjax._src.quantization.quantizer import Quantizer


@jax.tree_util.register_pytree_with_keys_class
class Calibrated(dict[str, Any]):
    """A dict with `x_scale` and, for an asymmetric quantizer, `x_zero_point`.

    Attributes:
        made_for: the `range_name` of its quantizer. It is part of the tree structure.
    """

    def __init__(self, made_for: str, items: Iterable[tuple[str, Any]]) -> None:
        super().__init__(items)
        self.made_for = made_for

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Any]], tuple[str, ...]]:
        """Returns the values in the order of their keys, as JAX does for any dict."""
        names = sorted(self)
        return [(jax.tree_util.DictKey(x), self[x]) for x in names], (self.made_for, *names)

    @classmethod
    def tree_unflatten(cls, static: tuple[str, ...], values: Iterable[Any]) -> "Calibrated":
        """The inverse of `tree_flatten_with_keys`."""
        return cls(static[0], zip(static[1:], values, strict=True))


def range_name(quantizer: Quantizer) -> str:
    """Names the range of a quantizer's codes. Quantizers with equal names can share scales."""
    max_value = quantizer.dst_type_max
    return quantizer.format if max_value is None else f"{quantizer.format} up to {max_value:g}"
