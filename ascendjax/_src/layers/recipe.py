"""`Recipe`, which says how a layer quantizes its operands, and the table of preset recipes."""

import dataclasses

from ascendjax._src.arguments import flag
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.quantization.array import QuantizedArray, check_leaves_match
from ascendjax._src.quantization.quantizer import Quantizer, check_quantizer


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a layer quantizes. Frozen and hashable, so it can be a static argument of jit.

    Attributes:
        x: the activations' quantizer, or None to leave them as they are.
        w: the weights' quantizer, or None to leave them as they are.
        grad: the output gradient's quantizer. With one, both backward products are quantized, and
            only reverse mode works. With None they are float32 products of the forward operands.
        zero_saturated: whether a value that the cast clipped gets a zero gradient, in place of a
            straight-through one.

    Examples:
        >>> weights_only = aj.Recipe(None, aj.Quantizer("int8", "channel"))
        >>> aj.linear(jnp.ones((1, 2)), jnp.array([[127.0], [0.4]]), recipe=weights_only).tolist()
        [[127.0]]
    """

    x: Quantizer | None
    w: Quantizer | None
    grad: Quantizer | None = None
    _: dataclasses.KW_ONLY
    zero_saturated: bool = False

    def __post_init__(self) -> None:
        for name in ("x", "w", "grad"):
            if getattr(self, name) is not None:
                check_quantizer(getattr(self, name), f"Recipe.{name}")
        flag(self.zero_saturated, "zero_saturated")
        if self.x and self.w and (self.x.granularity == "mx") != (self.w.granularity == "mx"):
            raise AscendError(
                f"Recipe.x has granularity {self.x.granularity!r} and Recipe.w has "
                f"{self.w.granularity!r}, but the operator pairs MX scales only with MX scales or "
                'an unquantized side. Make both "mx", or neither.'
            )

    @classmethod
    def preset(cls, name: str) -> "Recipe":
        """Returns the preset recipe with this name. Use `dataclasses.replace` to vary it.

        Args:
            name: "int8", "fp8", "hifloat8", "fp8_block", "fp8_deepseek", "mxfp8" (also "mixfp8"),
                "mxfp4", "w8a16", "w4a16", "w4a8", "w4a4" or "w4a8_mx".

        Examples:
            >>> aj.Recipe.preset("fp8_deepseek").x.granularity
            (1, 128)
        """
        known = ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else None
        if known not in PRESETS:
            raise AscendError(
                f"recipe is {name!r}; use {one_of(map(repr, PRESETS))}, or build one with "
                "Recipe(x, w). Under jit, close over it or make it a static argument."
            )
        return PRESETS[known]


def as_recipe(recipe: Recipe | str) -> Recipe:
    """Returns `recipe` itself, or the preset that it names."""
    return recipe if isinstance(recipe, Recipe) else Recipe.preset(recipe)


def check_fits_recipe(w: QuantizedArray, wanted: Quantizer | None, argument: str) -> None:
    """Refuses quantized weights whose format or granularity differs from that of `wanted`."""
    check_leaves_match(w, argument)
    found = w.quantizer.format, w.quantizer.granularity
    if wanted is not None and found != (wanted.format, wanted.granularity):
        raise AscendError(
            f"{argument} is quantized as {found}, but recipe.w is "
            f"{(wanted.format, wanted.granularity)}. Quantize {argument} with recipe.w, or use "
            "Recipe(recipe.x, None) to take it as it is."
        )


def _same_for_x_and_w(quantizer: Quantizer) -> Recipe:
    return Recipe(quantizer, quantizer)


_E4M3 = "float8_e4m3fn"
PRESETS = {
    "int8": _same_for_x_and_w(Quantizer("int8", "channel")),
    "fp8": _same_for_x_and_w(Quantizer(_E4M3, "tensor")),
    # 15 is the largest HiFloat8 value with 3 mantissa bits. docs/model-study.md compares others.
    "hifloat8": _same_for_x_and_w(Quantizer("hifloat8", "tensor", dst_type_max=15)),
    "fp8_block": _same_for_x_and_w(Quantizer(_E4M3, (128, 128))),
    "fp8_deepseek": Recipe(Quantizer(_E4M3, (1, 128)), Quantizer(_E4M3, (128, 128))),
    "mxfp8": _same_for_x_and_w(Quantizer(_E4M3, "mx")),
    "mxfp4": _same_for_x_and_w(Quantizer("float4_e2m1fn", "mx")),
    "w8a16": Recipe(None, Quantizer("int8", "channel")),
    "w4a16": Recipe(None, Quantizer("int4", (1, 128))),
    "w4a8": Recipe(Quantizer("int8", "channel"), Quantizer("int4", "channel")),
    "w4a4": _same_for_x_and_w(Quantizer("int4", "channel")),
    "w4a8_mx": Recipe(Quantizer(_E4M3, "mx"), Quantizer("float4_e2m1fn", "mx")),
}
ALIASES = {"mixfp8": "mxfp8"}
