"""The static arguments of an instruction: strides, masks, counts and the scalar's side.

The public classes come first. Each is a pytree with no leaves, so it can be passed through `jit`.
`Form` checks `count`, `mask` and `repeat_time`, and converts them to the active lanes.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np

from ascendjax._src.arguments import flag
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.vector.addressing import REPEAT_BYTES, LaneSchedule, Layout

_T = TypeVar("_T")


# A mask is a count of lanes, or words with a bit for each lane. `_Mask` is the checked form.
MaskLike = int | Sequence[int] | np.ndarray
_Mask = int | tuple[int, ...]

_UINT8_MAX = 2**8 - 1
_UINT16_MAX = 2**16 - 1

_MASK_WORD_BITS = 64
_MAX_COUNT = 2**31 - 1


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
        _check_strides(self, _UINT16_MAX)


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
        _check_strides(self, _UINT8_MAX)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BinaryConfig:
    """Selects which source is the scalar when both are tensors.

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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MaskRegister:
    """A core's mask register and mask mode, as a value that calls take in `mask_register`.

    No instruction changes it. `MaskRegister()` is the state after a reset.

    Attributes:
        mask: what a call with `is_set_mask=False` uses as its mask: an int, or `[low, high]`,
            the reverse of `SetVectorMask(high, low)`. None activates every lane.
        counter: counter mode. The mask, the call's or this one, is then the total number of
            elements; strides apply and `repeat_time` is ignored.

    Examples:
        >>> x = np.ones(300, np.int16)
        >>> register = aj.vector.MaskRegister(130, counter=True)
        >>> int(aj.ands(x, x, 0, is_set_mask=False, mask_register=register).sum())
        170
    """

    mask: MaskLike | None = None
    _: dataclasses.KW_ONLY
    counter: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "counter", flag(self.counter, "counter"))
        if self.mask is not None:
            object.__setattr__(self, "mask", _read_mask(self.mask))


@dataclasses.dataclass(frozen=True)
class Form:
    """The arguments that select the count form or a masked form, as the caller gave them."""

    count: int | None = None
    mask: MaskLike | None = None
    repeat_time: int | None = None
    is_set_mask: bool = True
    mask_register: MaskRegister | None = None

    def schedule(self, dtype: np.dtype, layouts: tuple[Layout, ...]) -> LaneSchedule:
        """Checks the arguments and returns the active lanes, for elements of `dtype`."""
        is_set_mask = flag(self.is_set_mask, "is_set_mask")
        register = MaskRegister() if self.mask_register is None else self.mask_register
        check_type("mask_register", register, MaskRegister)
        if self.count is not None:
            return self._count_form(dtype, layouts)
        if is_set_mask and self.mask is None:
            raise AscendError(
                "count and mask are both missing; give count, or mask with repeat_time. "
                "To use the mask in a mask_register, give is_set_mask=False."
            )
        if not is_set_mask and self.mask_register is None:
            raise AscendError(
                "is_set_mask is False, but mask_register is missing. No mask is kept between "
                "calls: give mask_register=MaskRegister(mask)."
            )
        given = self.mask if is_set_mask else register.mask
        mask = None if given is None else _read_mask(given)
        width = REPEAT_BYTES // dtype.itemsize
        if not register.counter:
            lanes = _lane_bits(width if mask is None else mask, dtype)
            return LaneSchedule.masked(
                dtype.itemsize, lanes, _checked_repeat_time(self.repeat_time)
            )
        if mask is None:
            raise AscendError(
                "mask_register is in counter mode but holds no count; "
                "give MaskRegister(elements, counter=True)."
            )
        total = mask if isinstance(mask, int) else mask[0]
        return LaneSchedule.counted(
            dtype.itemsize,
            static_int("mask, a count in counter mode,", total, 0, _UINT16_MAX * width),
        )

    def refuse_chip_dependent_count(self) -> None:
        """Refuses a count that the 950 would use while A2 and A3 would use a different mask."""
        if self.count is None or self.is_set_mask:
            return
        if self.mask_register != MaskRegister(self.count, counter=True):
            raise AscendError(
                "count is given with is_set_mask=False, where the result depends on the chip. "
                "The 950 uses count: for that, leave is_set_mask out. A2 and A3 use the mask "
                "register: for that, leave count out and give MaskRegister(n, counter=True)."
            )

    def _count_form(self, dtype: np.dtype, layouts: tuple[Layout, ...]) -> LaneSchedule:
        if self.mask is not None or self.repeat_time is not None:
            extra = "repeat_time" if self.mask is None else "mask"
            raise AscendError(
                f"count and {extra} are both given; give count, or mask with repeat_time."
            )
        if set(layouts) != {Layout()}:
            raise AscendError(
                "count and strides are both given, but the count form takes consecutive elements. "
                "For strides, give mask and repeat_time, or use counter mode."
            )
        return LaneSchedule.counted(dtype.itemsize, static_int("count", self.count, 0, _MAX_COUNT))


def layouts_of(params: object, expected: type) -> tuple[Layout, ...]:
    """Returns each operand's layout, dst first. `params` must be an instance of `expected`."""
    check_type("repeat_params", params, expected)
    strides = list(vars(params).values())
    operands = len(strides) // 2
    return tuple(map(Layout, strides[:operands], strides[operands:]))


def check_type(argument: str, value: object, expected: type[_T]) -> _T:
    """Returns `value` after checking that it is an instance of `expected`."""
    if not isinstance(value, expected):
        found = repr(value) if isinstance(value, tuple | int | None) else type(value).__name__
        raise AscendError(f"{argument} is {found}; it must be a {expected.__name__}.")
    return value


def _checked_stride(name: str, value: object, high: int) -> int:
    """Returns a stride as a Python int, and refuses one that does not fit the chip's field."""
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
        high = highest_block_stride if name.endswith("blk_stride") else _UINT8_MAX
        object.__setattr__(params, name, _checked_stride(name, value, high))


def _read_mask(mask: MaskLike) -> _Mask:
    """Returns a contiguous mask as an int, and a bitwise one as a tuple of its words."""
    if isinstance(mask, int) or (not isinstance(mask, list | tuple) and np.ndim(mask) == 0):
        return static_int("mask", mask, 0)
    if len(mask) not in (1, 2):
        raise AscendError(
            f"mask has {len(mask)} entries; a bitwise mask is two 64-bit words, [low, high], "
            "with one bit for each lane."
        )
    if isinstance(mask, np.ndarray | jax.Array) and mask.dtype.kind == "f":
        raise AscendError(
            f"mask is a {mask.dtype} array, which cannot hold 64 bits exactly. "
            "Pass a list of ints, or build the array with dtype=np.uint64."
        )
    if isinstance(mask, jax.Array) and mask.dtype.itemsize < 8:
        raise AscendError(
            f"mask is a JAX array of {mask.dtype}, so its words may have lost their top halves. "
            "Pass a list of Python ints, known while tracing."
        )
    return tuple(
        static_int(f"mask[{i}]", word, 0, 2**_MASK_WORD_BITS - 1) for i, word in enumerate(mask)
    )


def _lane_bits(mask: _Mask, dtype: np.dtype) -> int:
    """Checks a mask, and returns an int in which bit j is set if lane j is active."""
    width = REPEAT_BYTES // dtype.itemsize
    if isinstance(mask, int):
        if mask > width:
            raise AscendError(
                f"mask is {mask}, but a repeat has {width} lanes of {dtype}; it must be from 0 to "
                f"{width}. A contiguous mask counts the lanes of one repeat: for a total, give "
                "count or use counter mode; for a bit pattern, give [low, high]."
            )
        return (1 << mask) - 1
    if len(mask) * _MASK_WORD_BITS < width:
        raise AscendError(
            f"mask has one word, but a repeat has {width} lanes of {dtype}; give [low, high]."
        )
    lanes = sum(word << (_MASK_WORD_BITS * i) for i, word in enumerate(mask))
    if lanes >> width:
        raise AscendError(
            f"mask[1] is {mask[1]:#x}, but a repeat has only {width} lanes of {dtype}; it must be "
            "0. The order is [low, high]."
        )
    return lanes


def _checked_repeat_time(repeat_time: int | None) -> int:
    if repeat_time is None:
        raise AscendError(
            f"repeat_time is missing; with a mask, give it too, from 0 to {_UINT8_MAX}."
        )
    repeats = static_int("repeat_time", repeat_time, 0)
    if repeats > _UINT8_MAX:
        raise AscendError(
            f"repeat_time is {repeats}; it must be from 0 to {_UINT8_MAX}, and the chip would "
            f"read it as {repeats % (_UINT8_MAX + 1)}. Split the call, "
            "or use count or counter mode."
        )
    return repeats
