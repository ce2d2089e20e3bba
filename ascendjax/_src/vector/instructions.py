"""The public vector instructions. Each passes its entry in `plan.py` and its arguments on."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
from typing_extensions import TypeVar

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.vector import plan
from ascendjax._src.vector.arithmetic import Scalar
from ascendjax._src.vector.buffer import UnifiedBuffer
from ascendjax._src.vector.execute import execute
from ascendjax._src.vector.params import (
    BinaryConfig,
    BinaryRepeatParams,
    Form,
    MaskLike,
    MaskRegister,
    UnaryRepeatParams,
    check_type,
    layouts_of,
)
from ascendjax._src.vector.plan import ArrayOrView, TensorOrScalar, VectorCall, split_sources

# An instruction returns a buffer if it is given one, and otherwise an array.
Result = TypeVar("Result", bound=jax.Array | UnifiedBuffer, default=jax.Array)

_UNARY = UnaryRepeatParams()
_BINARY = BinaryRepeatParams()
_SCALAR_LAST = BinaryConfig()


def ands(
    dst: ArrayOrView,
    src0: TensorOrScalar,
    src1: TensorOrScalar,
    count: int | None = None,
    *,
    mask: MaskLike | None = None,
    repeat_time: int | None = None,
    repeat_params: UnaryRepeatParams = _UNARY,
    config: BinaryConfig = _SCALAR_LAST,
    is_set_mask: bool = True,
    mask_register: MaskRegister | None = None,
    buffer: Result | None = None,
) -> Result:
    """Returns dst with `vector & scalar` in every element that an active lane writes.

    With E elements in a 32-byte block, lane j of repeat r is element
    `(r * rep_stride + j // E * blk_stride) * E + j % E` of each tensor. Other elements keep dst's
    value, and where repeats collide the last one wins. Tensors are flat, and share one dtype:
    int16 or uint16, and with `count` also int64 or uint64. Integers have no gradient.

    Args:
        dst: a flat array, or a `LocalTensor` with `buffer`.
        src0: the vector, like dst, or the scalar.
        src1: the other of the two. The scalar is a number that fits the signed or the unsigned
            type, a 0-d array, which may be traced, or a tensor whose element 0 is taken.
        count: process the first `count` elements. Give this, or `mask` with `repeat_time`.
        mask: the first `mask` lanes of each repeat, or one bit a lane in `[low, high]`.
        repeat_time: how many repeats run, from 0 to 255.
        repeat_params: the strides.
        config: which source is the scalar when both are tensors.
        is_set_mask: False ignores `mask` and takes the one in `mask_register`.
        mask_register: the mask mode, and the mask for `is_set_mask=False`. `count` ignores it.
        buffer: the `UnifiedBuffer` that the views lie in.

    Returns:
        The new dst, or with `buffer` the new buffer. With x64 off, 64-bit NumPy input gives an
        exact NumPy result.

    Raises:
        AscendError: while tracing, for an overrun, a parameter out of range, mixed dtypes, or
            views that are misaligned or overlap illegally.

    Examples:
        >>> x = np.int16([1, 2, 3, 4])
        >>> aj.ands(np.full(4, -1, np.int16), x, 6, 3)
        Array([ 0,  2,  2, -1], dtype=int16)
        >>> aj.ands(x, 0, x, mask=[0b0101, 0], repeat_time=1)
        Array([0, 2, 0, 4], dtype=int16)
    """
    return cast(Result, execute(_call_of(plan.ANDS, locals())))


def ors(
    dst: ArrayOrView,
    src0: TensorOrScalar,
    src1: TensorOrScalar,
    count: int | None = None,
    *,
    mask: MaskLike | None = None,
    repeat_time: int | None = None,
    repeat_params: UnaryRepeatParams = _UNARY,
    config: BinaryConfig = _SCALAR_LAST,
    is_set_mask: bool = True,
    mask_register: MaskRegister | None = None,
    buffer: Result | None = None,
) -> Result:
    """Returns dst with `vector | scalar` in the active lanes. Arguments are as for `ands`.

    Examples:
        >>> x = np.uint16([1, 2, 3, 4])
        >>> aj.vector.ors(x, x, 1, 4)
        Array([1, 3, 3, 5], dtype=uint16)
    """
    return cast(Result, execute(_call_of(plan.ORS, locals())))


def adds(
    dst: ArrayOrView,
    src0: TensorOrScalar,
    src1: TensorOrScalar,
    count: int | None = None,
    *,
    mask: MaskLike | None = None,
    repeat_time: int | None = None,
    repeat_params: UnaryRepeatParams = _UNARY,
    config: BinaryConfig = _SCALAR_LAST,
    saturate: bool = False,
    is_set_mask: bool = True,
    mask_register: MaskRegister | None = None,
    buffer: Result | None = None,
) -> Result:
    """Returns dst with `vector + scalar` in the active lanes. Arguments are as for `ands`.

    Takes int16, int32, float16, bfloat16 and float32, and with `count` 8- and 64-bit integers.
    Integers wrap. Floats round to nearest even and keep subnormals. `saturate` clamps integers,
    and turns float16 infinities into +-65504 and NaN into 0. Chips differ on `saturate` with
    bfloat16, and on `count` with `is_set_mask=False`, so both are refused. On plain float arrays
    the gradient is that of the formula, for dst, the vector and the scalar; it ignores rounding
    and saturation.

    Examples:
        >>> x = np.int16([1, 32767])
        >>> aj.vector.adds(x, x, 1, 2), aj.vector.adds(x, x, 1, 2, saturate=True)
        (Array([     2, -32768], dtype=int16), Array([    2, 32767], dtype=int16))
    """
    return cast(Result, execute(_call_of(plan.ADDS, locals())))


def muls(
    dst: ArrayOrView,
    src0: TensorOrScalar,
    src1: TensorOrScalar,
    count: int | None = None,
    *,
    mask: MaskLike | None = None,
    repeat_time: int | None = None,
    repeat_params: UnaryRepeatParams = _UNARY,
    config: BinaryConfig = _SCALAR_LAST,
    saturate: bool = False,
    is_set_mask: bool = True,
    mask_register: MaskRegister | None = None,
    buffer: Result | None = None,
) -> Result:
    """Returns dst with `vector * scalar` in the active lanes. Arguments are as for `ands`.

    Types, overflow and gradient are those of `adds`, but there is no 8-bit form. The product is
    rounded before any later instruction uses it, under `jit` too.

    Examples:
        >>> x = np.float32([1, 2, 4])
        >>> jax.grad(lambda s: aj.vector.muls(x, x, s, 2).sum())(0.5).item()
        3.0
    """
    return cast(Result, execute(_call_of(plan.MULS, locals())))


def shift_right(
    dst: ArrayOrView,
    src: ArrayOrView,
    scalar: Scalar,
    count: int | None = None,
    *,
    mask: MaskLike | None = None,
    repeat_time: int | None = None,
    repeat_params: UnaryRepeatParams = _UNARY,
    round_en: bool = False,
    is_set_mask: bool = True,
    mask_register: MaskRegister | None = None,
    buffer: Result | None = None,
) -> Result:
    """Returns dst with `src >> scalar` in the active lanes. Other arguments are as for `ands`.

    Takes 16- and 32-bit integers, and with `count` 8- and 64-bit ones. Signed types shift
    arithmetically, and a shift past the width gives 0 or -1. `round_en` adds the last bit shifted
    out, as A2 and A3 do in the masked forms on int16 and int32; the 950 ignores that flag, so
    leave it off there. Integers have no gradient.

    Examples:
        >>> x = np.int16([17, -17])
        >>> aj.vector.shift_right(x, x, 2, 2)
        Array([ 4, -5], dtype=int16)
    """
    return cast(Result, execute(_call_of(plan.SHIFT_RIGHT, locals())))


def duplicate(
    dst: ArrayOrView,
    scalar: TensorOrScalar,
    count: int | None = None,
    *,
    mask: MaskLike | None = None,
    repeat_time: int | None = None,
    dst_blk_stride: int = 1,
    dst_rep_stride: int = 8,
    is_set_mask: bool = True,
    mask_register: MaskRegister | None = None,
    buffer: Result | None = None,
) -> Result:
    """Returns dst with `scalar` in the active lanes. Other arguments are as for `ands`.

    Takes 16- and 32-bit integers and floats, and with `count` 8- and 64-bit integers. The scalar's
    bits are copied, a NaN's too. On plain float arrays it is differentiable in dst and the scalar.

    Examples:
        >>> aj.vector.duplicate(np.ones(4, np.float16), 0, mask=[0b1100, 0], repeat_time=1)
        Array([1., 1., 0., 0.], dtype=float16)
    """
    return cast(Result, execute(_call_of(plan.DUPLICATE, locals())))


def add(
    dst: ArrayOrView,
    src0: ArrayOrView,
    src1: ArrayOrView,
    count: int | None = None,
    *,
    mask: MaskLike | None = None,
    repeat_time: int | None = None,
    repeat_params: BinaryRepeatParams = _BINARY,
    saturate: bool = False,
    is_set_mask: bool = True,
    mask_register: MaskRegister | None = None,
    buffer: Result | None = None,
) -> Result:
    """Returns dst with `src0 + src1`, two vectors, in the active lanes. The rest is as for `adds`.

    It also takes uint16 and uint32. In a buffer it can accumulate: for float16, float32 and int32,
    a repeat may read as src1 what an earlier one wrote, if the repeat stride of dst or src1 is 0.

    Examples:
        >>> x = np.int32([1, 2, 3])
        >>> aj.vector.add(x, x, 10 * x, mask=2, repeat_time=1)
        Array([11, 22,  3], dtype=int32)
    """
    return cast(Result, execute(_call_of(plan.ADD, locals())))


def read_call(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> VectorCall:
    """Returns the call that `function(*args, **keywords)` would run."""
    functions = (ands, ors, adds, muls, shift_right, duplicate, add)
    if not any(function is known for known in functions):
        raise AscendError(
            f"instruction is {getattr(function, '__name__', type(function).__name__)}; pass one of "
            f"the functions of ascendjax.vector itself: {one_of(plan.INSTRUCTIONS)}."
        )
    try:
        bound = inspect.signature(function).bind(*args, **keywords)
    except TypeError as error:
        raise AscendError(f"the arguments do not fit {function.__name__}: {error}.") from None
    bound.apply_defaults()
    return _call_of(plan.INSTRUCTIONS[function.__name__], bound.arguments)


def _call_of(instruction: plan.Instruction, given: Mapping[str, Any]) -> VectorCall:
    """Sorts the arguments of an instruction's public function, which are given by name."""
    scalar: tuple[str, TensorOrScalar] | None
    if instruction is plan.DUPLICATE:
        sources, scalar = {}, ("scalar", given["scalar"])
        strides = UnaryRepeatParams(given["dst_blk_stride"], 1, given["dst_rep_stride"])
        layouts = layouts_of(strides, UnaryRepeatParams)[:1]
    elif instruction is plan.ADD:
        sources, scalar = {"src0": given["src0"], "src1": given["src1"]}, None
        layouts = layouts_of(given["repeat_params"], BinaryRepeatParams)
    else:
        if instruction is plan.SHIFT_RIGHT:
            sources, scalar = {"src": given["src"]}, ("scalar", given["scalar"])
        else:
            sources, scalar = split_sources(given["src0"], given["src1"], given["config"])
        layouts = layouts_of(given["repeat_params"], UnaryRepeatParams)
    form = Form(*(given[field.name] for field in dataclasses.fields(Form)))
    buffer = given["buffer"]
    return VectorCall(
        instruction,
        {"dst": given["dst"], **sources},
        layouts,
        scalar,
        form,
        None if buffer is None else check_type("buffer", buffer, UnifiedBuffer),
        given.get("saturate", False),
        given.get("round_en", False),
    )
