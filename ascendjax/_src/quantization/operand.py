"""Defines `Operand`, the matrix with its scales that operators, kernels and `verify` share."""

import dataclasses
import math
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.arguments import AnyArray, as_array
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.codecs import (
    bytes_from_codes,
    element_values,
    refuse_code_gradient,
)
from ascendjax._src.formats.scale_words import unpack_scale
from ascendjax._src.formats.table import FORMATS
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.default_axis import is_square
from ascendjax._src.quantization.tiling import (
    PER_TENSOR,
    Tiling,
    ceil_div,
    dequantize,
    expand,
    other_axis,
)


class Spec(NamedTuple):
    """The shape and element type of an array, which is all that planning needs."""

    shape: tuple[int, ...]
    type: str

    def __str__(self) -> str:
        return f"{self.type} of shape {self.shape}"


# An operand holds JAX arrays to compute, NumPy arrays in `verify`, and Specs in a plan.
Leaf = TypeVar("Leaf", bound=jax.Array | np.ndarray | Spec)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand(Generic[Leaf]):
    """x1 or x2, as it is stored. It is a pytree, and its arrays may have leading axes.

    Attributes:
        codes: the matrix, in a low-precision format or in plain floats.
        scale: laid out as `tiling` says, or None.
        element_type: what the codes mean.
        tiling: which elements share a scale. It is None exactly when there is no scale.
        k_axis: the contracted axis, -1 or -2. A *line* is a row of x1 or a column of x2.
        zero_point: laid out as the scale, or None. A value is `(code - zero_point) * scale`.
    """

    codes: Leaf
    scale: Leaf | None
    element_type: str = dataclasses.field(metadata={"static": True})
    tiling: Tiling | None = dataclasses.field(metadata={"static": True})
    k_axis: int = dataclasses.field(metadata={"static": True})
    zero_point: Leaf | None = None

    @property
    def k(self) -> int:
        return self.codes.shape[self.k_axis]

    @property
    def lines(self) -> int:
        return self.codes.shape[other_axis(self.k_axis)]

    @property
    def is_integer(self) -> bool:
        return is_integer_format(self.element_type)

    @property
    def block(self) -> tuple[int, int]:
        """The size (kept, contracted) of a block that shares a scale, clipped to this matrix."""
        return (self.tiling or PER_TENSOR).clipped(self.lines, self.k)

    def transposed(self: "Operand[AnyArray]") -> "Operand[AnyArray]":
        """Returns the same values with k on the other axis."""
        scale, zero_point = self.scale, self.zero_point
        if self.tiling is not None:
            scale, zero_point = jax.tree.map(self.tiling.transpose, (scale, zero_point))
        codes, k_axis = self.codes.swapaxes(-1, -2), other_axis(self.k_axis)
        return Operand(codes, scale, self.element_type, self.tiling, k_axis, zero_point)

    def k_first(self: "Operand[AnyArray]") -> "Operand[AnyArray]":
        """Returns the operand as (k, lines), which is how x2 enters a product."""
        return self if self.k_axis == -2 else self.transposed()

    def as_bytes(self: "Operand[jax.Array]") -> "Operand[jax.Array]":
        """Stores narrow float codes as bytes. XLA widens FP8 even to pad or slice (JAX 0.10)."""
        codes = refuse_code_gradient(self.codes, self.element_type)
        return dataclasses.replace(self, codes=bytes_from_codes(codes))

    def values(self: "Operand[jax.Array]") -> jax.Array:
        """Dequantizes to float32. The scale must not be packed in words."""
        if self.scale is None or self.tiling is None:
            return element_values(self.codes, self.element_type)
        return dequantize(
            self.codes, self.element_type, self.scale, self.tiling, self.k_axis, self.zero_point
        )

    def with_canonical_scales(
        self: "Operand[jax.Array]", k_block: int | None
    ) -> "Operand[jax.Array]":
        """Returns the same values with one scale for each line and each `k_block` along k.

        If `k_block` is None, one scale covers all of k. This is the only layout that the arithmetic
        handles. The scales form a plain grid of float32 values, or for MX of uint8 codes.
        """
        scale, tiling = self.scale, self.tiling
        if scale is None or tiling is None:
            return self
        if tiling.powers_of_two:
            scale = refuse_gradient(
                scale, "E8M0 scales have no gradient; use float32 block scales."
            )
        if tiling.scale_type == "word":
            scale = unpack_scale(scale)
        canonical = Tiling((1, k_block), "e8m0" if tiling.powers_of_two else "float32")
        shape = self.codes.shape
        if not self.k and scale.size and k_block is None:  # An empty line may still have a scale.
            shape = (self.lines, 1) if self.k_axis == -1 else (1, self.lines)
        canonical_shape = canonical.grid_shape(shape, self.k_axis)

        def to_canonical(stored: jax.Array) -> jax.Array:
            grid = tiling.to_grid(stored, shape, self.k_axis)
            if not tiling.powers_of_two:
                grid = exact.widen(grid)
            if not tiling.varies_along_k:
                return jnp.broadcast_to(grid, canonical_shape)
            kept, contracted = self.block
            repeats = kept, ceil_div(contracted, k_block or contracted)
            return expand(grid, repeats if self.k_axis == -1 else repeats[::-1], canonical_shape)

        scale, zero_point = jax.tree.map(to_canonical, (scale, self.zero_point))
        return dataclasses.replace(self, scale=scale, zero_point=zero_point, tiling=canonical)


JaxOperand = Operand[jax.Array]


def is_integer_format(name: str) -> bool:
    """Whether an element type is int8 or int4."""
    return name in FORMATS and FORMATS[name].kind == "int"


def common_k_block(x1: Operand[Leaf], x2: Operand[Leaf]) -> int:
    """Returns the length of the longest stretch of k in which no scale changes."""
    widths = [x.block[1] for x in (x1, x2) if x.block[1] < x1.k]
    return math.gcd(*widths) or max(x1.k, 1)


def weight_axis(name: str, w: QuantizedArray, k: int, *, transposed: bool | None = None) -> int:
    """Returns the contracted axis of a quantized weight that multiplies rows of length `k`.

    `transposed` is the user's `transpose_x2`: whether the weight is stored (n, k), if stated.
    """
    is_matrix, by_default = len(w.shape) > 1, w.axis_source != "stated"
    if w.axis == -1 and is_matrix and not transposed and w.quantizer.granularity == "tensor":
        # A single scale fits both layouts, so the shapes or transpose_x2 decide.
        only_this_way_fits = w.shape[-2] == k and not is_square(w.shape)
        if only_this_way_fits or (transposed is False and by_default):
            return -2
    if w.axis < -2 or (is_matrix and transposed is not None and transposed != (w.axis == -1)):
        raise AscendError(
            f"{name} was quantized along axis {w.axis}, but with transpose_x2={bool(transposed)} "
            f"its k is axis {-1 if transposed else -2}. Quantize it along that axis"
            + ("." if w.axis < -2 else ", or leave transpose_x2 out to go by its own.")
        )
    was_square = is_square(w.shape) or w.axis_source == "default of a square"
    if w.axis == -1 and is_matrix and transposed is None and by_default and was_square:
        raise AscendError(
            f"{name} is a square matrix, or a shard of one, and was quantized with axis left at "
            "its default, so its k is unclear. If it is stored (k, n), quantize it with axis=-2; "
            "if (n, k), say so with axis=-1."
        )
    return w.axis


def array_or_shape(x: object, argument: str) -> jax.Array:
    """Reads an array, or a `jax.ShapeDtypeStruct` in its place. A Python number is float32."""
    if type(x) in (int, float):
        x = np.float32(x)  # type: ignore[arg-type]
    return cast(jax.Array, x if isinstance(x, jax.ShapeDtypeStruct) else as_array(x, argument))
