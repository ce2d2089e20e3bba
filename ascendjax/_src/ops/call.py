"""The types that describe a call of an operator, and the vendor's packed `group_size`.

`Arguments` are the arrays as the user gave them. A `Call` holds their shapes and dtypes, and is the
key under which a plan is cached. Planning finds the tiling of each scale, which turns `Arguments`
into `Inputs`.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypedDict, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.ops.group_list import GroupListName
from ascendjax._src.ops.operators import Operator
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.operand import Leaf, Operand, Spec, is_integer_format
from ascendjax._src.quantization.tiling import Shape, Tiling, other_axis
from ascendjax._src.targets.schema import TILING_FAILED

Matrix = ArrayLike | QuantizedArray
GroupSize = tuple[int, int, int]
GroupSizeLike = int | Sequence[int]
GroupList = ArrayLike | Sequence[int] | Sequence[Sequence[int]]
_NewLeaf = TypeVar("_NewLeaf", bound=jax.Array | np.ndarray | Spec)


class Keywords(TypedDict, total=False):
    """The keywords that the operators share. `quant_matmul` and `matmul` describe them."""

    bias: object
    x1_scale: object
    x2_scale: object
    x2_offset: object
    residual: object
    group_list: object
    group_list_type: object
    group_size: GroupSizeLike | None
    transpose_x2: bool | None
    x1_dtype: DTypeLike | None
    x2_dtype: DTypeLike | None
    output_dtype: DTypeLike | None
    target: str | None
    comm_mode: str | None


class Inputs(NamedTuple, Generic[Leaf]):
    """The arrays of a planned call. `groups` is the result of `group_list.read_groups`."""

    x1: Operand[Leaf]
    x2: Operand[Leaf]
    bias: Leaf | None = None
    residual: Leaf | None = None
    groups: Leaf | None = None

    def by_name(self) -> dict[str, Leaf]:
        """Returns the arrays that are present, except the groups, under their keywords."""
        return _by_name(self)


class MatrixArgument(NamedTuple, Generic[Leaf]):
    """x1 or x2 before planning, when the tiling of its scale is not yet known.

    The fields are those of `Operand`, except for `quantizer_tiling`. That is the tiling of a
    QuantizedArray's quantizer, and None for a plain array.
    """

    codes: Leaf
    scale: Leaf | None
    element_type: str
    k_axis: int
    zero_point: Leaf | None
    quantizer_tiling: Tiling | None

    @property
    def k(self) -> int:
        return self.codes.shape[self.k_axis]

    @property
    def lines(self) -> int:
        return self.codes.shape[other_axis(self.k_axis)]

    @property
    def is_integer(self) -> bool:
        return is_integer_format(self.element_type)

    def with_tiling(self, tiling: Tiling | None) -> Operand[Leaf]:
        """Returns the operand whose scale has this tiling."""
        assert (tiling is None) == (self.scale is None)
        return Operand(
            self.codes, self.scale, self.element_type, tiling, self.k_axis, self.zero_point
        )


class Arguments(NamedTuple, Generic[Leaf]):
    """The arrays of a call before planning, without the group list."""

    x1: MatrixArgument[Leaf]
    x2: MatrixArgument[Leaf]
    bias: Leaf | None
    residual: Leaf | None

    def by_name(self) -> dict[str, Leaf]:
        """Returns the arrays that are present, under the names of their keywords."""
        return _by_name(self)

    def map(self, function: Callable[[str, Leaf], _NewLeaf]) -> "Arguments[_NewLeaf]":
        """Replaces each array with `function(name, array)`."""
        new = {name: function(name, x) for name, x in self.by_name().items()}

        def matrix(name: str, x: MatrixArgument[Leaf]) -> MatrixArgument[_NewLeaf]:
            scale, zero_point = new.get(f"{name}_scale"), new.get(f"{name}_offset")
            return MatrixArgument(
                new[name], scale, x.element_type, x.k_axis, zero_point, x.quantizer_tiling
            )

        x1, x2 = matrix("x1", self.x1), matrix("x2", self.x2)
        return Arguments(x1, x2, new.get("bias"), new.get("residual"))

    def with_tilings(self, x1_tiling: Tiling | None, x2_tiling: Tiling | None) -> Inputs[Leaf]:
        """Returns the inputs whose scales have these tilings."""
        x1, x2 = self.x1.with_tiling(x1_tiling), self.x2.with_tiling(x2_tiling)
        return Inputs(x1, x2, self.bias, self.residual)


class Call(NamedTuple):
    """Everything about a call except its values. It is the key under which a plan is cached.

    `arguments` describe one product: that of one rank, one expert or one entry of the `batch`.
    `ranks` is 1 for an operator that has no ranks. `leading_axes` has the batch or expert axes that
    were taken off each array that has any.
    """

    operator: Operator
    arguments: Arguments[Spec]
    group_size: GroupSize | None
    output_type: str
    target: str | None
    comm_mode: str | None
    ranks: int
    batch: Shape = ()
    experts: int = 0
    group_list_type: GroupListName | None = None
    leading_axes: tuple[tuple[str, Shape], ...] = ()

    @property
    def m(self) -> int:
        return self.arguments.x1.lines

    @property
    def k(self) -> int:
        return self.arguments.x1.k

    @property
    def n(self) -> int:
        return self.arguments.x2.lines

    @property
    def is_weight_only(self) -> bool:
        """Whether x2 is dequantized before the product."""
        x1, x2 = self.arguments.x1, self.arguments.x2
        has_plain_x1 = x1.element_type in WIDE_FLOATS and x1.scale is None
        has_float_scale = x2.scale is None or x2.scale.type in WIDE_FLOATS
        return (
            self.operator.takes_weight_only and has_plain_x1 and x2.is_integer and has_float_scale
        )

    @property
    def has_int4_words(self) -> bool:
        """Whether integer rows meet int4 weights with scale words, which may cover groups."""
        x1, x2 = self.arguments.x1, self.arguments.x2
        has_words = x2.element_type == "int4" and x2.scale is not None and x2.scale.type == "int64"
        return self.operator.takes_int4_words and x1.is_integer and has_words

    @property
    def has_x1_scale_per_expert(self) -> bool:
        return self.experts > 0 and "x1_scale" in dict(self.leading_axes)

    @property
    def bias_shapes(self) -> list[Shape]:
        return [(self.n,), (1, self.n)] if self.operator.takes_2d_bias else [(self.n,)]


def pack_group_size(group_size: Sequence[int]) -> int:
    """Packs `(M, N, K)` as `K | N << 16 | M << 32`.

    Examples:
        >>> aj.aclnn.pack_group_size((1, 1, 32))
        4295032864
    """
    if not isinstance(group_size, tuple | list) or len(group_size) != 3:
        raise AscendError(f"group_size is {group_size!r}; give (M, N, K).", TILING_FAILED)
    m, n, k = (_group_size_field(size, 2**16 - 1) for size in group_size)
    return m << 32 | n << 16 | k


def unpack_group_size(packed: int) -> GroupSize:
    """Reverses `pack_group_size`.

    Examples:
        >>> aj.aclnn.unpack_group_size(549764202624)
        (128, 128, 128)
    """
    word = _group_size_field(packed, 2**48 - 1)
    return word >> 32, word >> 16 & 0xFFFF, word & 0xFFFF


def read_group_size(value: int | Sequence[int] | None) -> GroupSize | None:
    """Reads `(M, N, K)`, or the vendor's packed integer."""
    if value is None:
        return None
    return unpack_group_size(pack_group_size(value) if isinstance(value, Sequence) else value)


def _group_size_field(value: int, high: int) -> int:
    try:
        return static_int("group_size", value, 0, high)
    except AscendError as error:
        raise AscendError(str(error), TILING_FAILED) from None


def _by_name(inputs: Inputs[Leaf] | Arguments[Leaf]) -> dict[str, Leaf]:
    arrays = {
        "x1": inputs.x1.codes,
        "x2": inputs.x2.codes,
        "bias": inputs.bias,
        "x1_scale": inputs.x1.scale,
        "x2_scale": inputs.x2.scale,
        "x2_offset": inputs.x2.zero_point,
        "residual": inputs.residual,
    }
    return {name: x for name, x in arrays.items() if x is not None}
