"""The static arguments of an instruction. Each is a pytree with no leaves, so `jit` takes it."""

import dataclasses
from typing import TypeVar

import jax

from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.vector.addressing import Layout

T = TypeVar("T")

U8 = 2**8 - 1
U16 = 2**16 - 1


def _checked_stride(name: str, value: object, high: int) -> int:
    """Returns a stride as a Python int, refusing what its field on the chip cannot hold."""
    stride = static_int(name, value)
    if name == "dst_blk_stride" and stride == 0:
        raise AscendError(
            "dst_blk_stride is 0, so all 8 blocks of a repeat would write one block, which the "
            "vendor leaves undefined. Use 1 for consecutive blocks."
        )
    if not 0 <= stride <= high:
        raise AscendError(
            f"{name} is {stride}; it must be from 0 to {high}. "
            "Strides count 32-byte blocks, not elements or bytes."
        )
    return stride


def _check_strides(params: object, highest_block_stride: int) -> None:
    for name, value in list(vars(params).items()):
        high = highest_block_stride if name.endswith("blk_stride") else U8
        object.__setattr__(params, name, _checked_stride(name, value, high))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UnaryRepeatParams:
    """The strides of an instruction with one vector source, start to start, in 32-byte blocks.

    Attributes:
        dst_blk_stride: between dst's blocks within a repeat, from 1 to 65535.
        src_blk_stride: the same for the source, from 0 to 65535.
        dst_rep_stride: between dst's repeats, from 0 to 255.
        src_rep_stride: the same for the source.

    Examples:
        >>> aj.UnaryRepeatParams(src_blk_stride=2, src_rep_stride=16).dst_rep_stride
        8
    """

    dst_blk_stride: int = 1
    src_blk_stride: int = 1
    dst_rep_stride: int = 8
    src_rep_stride: int = 8

    def __post_init__(self) -> None:
        _check_strides(self, U16)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BinaryRepeatParams:
    """The strides of an instruction with two vector sources, start to start, in 32-byte blocks.

    The fields mean what those of `UnaryRepeatParams` do, but here none may exceed 255.

    Examples:
        >>> aj.vector.BinaryRepeatParams(src1_rep_stride=0).src0_rep_stride
        8
    """

    dst_blk_stride: int = 1
    src0_blk_stride: int = 1
    src1_blk_stride: int = 1
    dst_rep_stride: int = 8
    src0_rep_stride: int = 8
    src1_rep_stride: int = 8

    def __post_init__(self) -> None:
        _check_strides(self, U8)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BinaryConfig:
    """Says which source is the scalar when both are tensors.

    Attributes:
        scalar_tensor_index: 1 takes element 0 of `src1` as the scalar, and 0 that of `src0`.

    Examples:
        >>> scalar, x = np.int16([6]), np.int16([1, 2, 3])
        >>> aj.ands(x, scalar, x, 3, config=aj.BinaryConfig(0))
        Array([0, 2, 2], dtype=int16)
    """

    scalar_tensor_index: int = 1

    def __post_init__(self) -> None:
        index = static_int("scalar_tensor_index", self.scalar_tensor_index, 0, 1)
        object.__setattr__(self, "scalar_tensor_index", index)


def check_type(argument: str, value: object, expected: type[T]) -> T:
    """Returns a parameter object, refusing one of the wrong class."""
    if not isinstance(value, expected):
        came = repr(value) if isinstance(value, tuple | int | None) else type(value).__name__
        raise AscendError(f"{argument} is {came}; it must be a {expected.__name__}.")
    return value


def layouts_of(params: object, expected: type) -> tuple[Layout, ...]:
    """Each operand's layout, dst first, from repeat parameters of the class `expected`."""
    check_type("repeat_params", params, expected)
    strides = list(vars(params).values())
    operands = len(strides) // 2
    return tuple(map(Layout, strides[:operands], strides[operands:]))
