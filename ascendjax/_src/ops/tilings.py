"""Reads which elements each scale covers. A block size is never guessed from a ratio of shapes."""

import dataclasses
from typing import NoReturn

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import E8M0, FORMATS, WIDE_FLOATS
from ascendjax._src.ops.call import Call, GroupSize, Inputs
from ascendjax._src.quantization.operand import Operand, Spec
from ascendjax._src.quantization.tiling import (
    MX,
    MX_BLOCK,
    PER_LINE,
    PER_TENSOR,
    Shape,
    Tiling,
    other_axis,
)
from ascendjax._src.targets.rows import INVALID_ARGUMENT, TILING_FAILED

_FLOAT_BLOCK = 128


def with_tilings(call: Call, group_size: GroupSize | None) -> Inputs[Spec]:
    """Fills in each operand's tiling. A zero in `group_size` is the scheme's own size."""
    inputs = call.inputs
    x1, x2 = inputs.x1, inputs.x2
    is_mx = _check_scale_types(x1, x2, WIDE_FLOATS if call.operator.takes_checkpoints else ())
    _check_offset(call)
    if call.is_weight_only and x2.scale is not None:
        return inputs._replace(x2=dataclasses.replace(x2, tiling=_weight_tiling(x2, group_size)))
    stated = group_size is not None and any(group_size)
    own = (1, 1, MX_BLOCK) if is_mx else (_FLOAT_BLOCK,) * 3
    m, n, k = (size or default for size, default in zip(group_size or own, own, strict=True))
    if is_mx and (m, n, k) != own:
        _refuse(f"group_size is {group_size}, but MX has {own}; leave it out.")
    # Small scales can fit both a line and a grid of blocks. They are lines if both can be.
    may_be_grids = stated or not (_fits_lines("x1", x1) and _fits_lines("x2", x2))
    x1 = dataclasses.replace(x1, tiling=_tiling("x1", x1, (m, k), stated, may_be_grids))
    x2 = dataclasses.replace(x2, tiling=_tiling("x2", x2, (n, k), stated, may_be_grids))
    if call.output_type != "int32":
        _check_none_missing(x1, x2, words_hold_both=call.operator.takes_checkpoints)
    has_blocks = any(x.tiling and x.tiling.varies_along_k for x in (x1, x2))
    if stated and not has_blocks:
        _refuse(f"group_size is {group_size}, but no scale is a grid of blocks; leave it out.")
    if has_blocks and x2.tiling and x2.tiling.scale_type == "word":
        _refuse("An int64 x2_scale is per channel; block scales are float32.")
    return inputs._replace(x1=x1, x2=x2)


def in_words(name: str, tiling: Tiling | None) -> str:
    """How the scales of x1 or x2 cover it, for a message."""
    if tiling is None:
        return "no scale"
    if tiling.powers_of_two:
        return "MX scales"
    if tiling.varies_along_k:
        return f"scales on blocks of {tiling.block}"
    if tiling.per_tensor:
        return "a per-tensor scale"
    return "per-token scales" if name == "x1" else "per-channel scales"


def _refuse(message: str) -> NoReturn:
    raise AscendError(message, TILING_FAILED)


def _check_scale_types(x1: Operand[Spec], x2: Operand[Spec], floats: tuple[str, ...]) -> bool:
    """Returns whether the scales are MX scales. float32 is allowed, and so are `floats`."""
    either = (*(floats or ("float32",)), E8M0)
    for name, x, allowed in (("x1", x1, either), ("x2", x2, (*either, "int64"))):
        if x.scale is not None and x.scale.type not in allowed:
            _refuse(f"{name}_scale is {x.scale.type}; convert it to {one_of(allowed)}.")
    is_mx = {x.scale.type == E8M0 for x in (x1, x2) if x.scale is not None}
    if len(is_mx) == 2:
        _refuse(
            f"x1_scale is {x1.scale} and x2_scale is {x2.scale}. MX scales pair only with MX "
            "scales or an unscaled float matrix; quantize both sides alike."
        )
    return True in is_mx


def _check_offset(call: Call) -> None:
    x1, x2 = call.inputs.x1, call.inputs.x2
    if x2.zero_point is None:
        return
    if not call.operator.takes_checkpoints:
        _refuse(f"x2 has zero points, which {call.operator.name} does not take; use matmul.")
    if not call.is_weight_only:
        _refuse(
            "x2_offset, or a zero point, is for weight-only calls: a float x1 without a scale, "
            f"and an int8 or int4 x2. Here x1 is {x1.element_type} and x2 is {x2.element_type}."
        )
    if x2.scale is None or (x2.scale.shape or (1,)) != (x2.zero_point.shape or (1,)):
        _refuse(f"x2_offset is {x2.zero_point} and x2_scale is {x2.scale}; give both one shape.")


def _weight_tiling(x2: Operand[Spec], group_size: GroupSize | None) -> Tiling:
    """For a weight-only call, whose group_size is the group along k."""
    assert x2.scale is not None
    _, channels, group = group_size or (0, 0, 0)
    block = channels or 1, group or max(x2.k, 1)
    if not group and x2.tiling is None and not _fits_lines("x2", x2):
        _refuse(
            f"x2_scale has shape {x2.scale.shape}, but x2 is {x2.codes.shape} and it must be (1,) "
            f"per tensor or ({x2.lines},) per channel. For groups along k, give group_size."
        )
    tiling = _tiling("x2", x2, block, stated=group > 0, may_be_grid=group > 0)
    assert tiling is not None
    if group and not tiling.varies_along_k:
        _refuse(f"group_size is {group}, but x2_scale has no groups along k; leave it out.")
    return tiling


def _line_shapes(name: str, x: Operand[Spec]) -> list[Shape]:
    """The shapes of a per-token or per-channel scale, the usual one first."""
    if name == "x1":
        return [(x.lines, 1), (x.lines,)]
    shapes: list[Shape] = [(1, x.lines), (x.lines,)]
    return [*shapes, (x.lines, 1)] if x.k_axis == -1 else shapes


def _fits_lines(name: str, x: Operand[Spec]) -> bool:
    if x.tiling is not None:
        return not x.tiling.varies_along_k
    return x.scale is None or x.scale.shape in [(), (1,), *_line_shapes(name, x)]


def _tiling(
    name: str, x: Operand[Spec], block: tuple[int, int], stated: bool, may_be_grid: bool
) -> Tiling | None:
    """`block` is the one that a grid would have, and `stated` says that group_size gave it."""
    if x.scale is None:
        return None
    if x.tiling is not None and x.tiling.varies_along_k:
        if stated and x.tiling.block != block:
            _refuse(
                f"{name} was quantized in blocks of {x.tiling.block}, but this call takes "
                f"{block}. Quantize it with that block, or leave group_size out."
            )
        return x.tiling
    shape, is_plain = x.scale.shape, x.tiling is None
    grid = MX if x.scale.type == E8M0 else Tiling(block)
    tiling = None
    if shape == grid.stored_shape(x.codes.shape, x.k_axis) and is_plain and may_be_grid:
        tiling = grid
    elif grid is not MX and shape in ((), (1,)):
        tiling = PER_TENSOR
    elif grid is not MX and shape in _line_shapes(name, x):
        # With a stated block, a 2-D scale that is not its grid is a mistake, not a line.
        tiling = None if stated and is_plain and len(shape) == 2 else PER_LINE
    if tiling is None:
        _refuse(_wrong_shape(name, x, shape, grid, stated))
    return tiling._replace(scale_type="word") if x.scale.type == "int64" else tiling


def _wrong_shape(name: str, x: Operand[Spec], shape: Shape, grid: Tiling, stated: bool) -> str:
    wanted = grid.stored_shape(x.codes.shape, x.k_axis)
    if grid is MX:
        expected = f"MX scales for it are {wanted}, in pairs along k"
        fix = "QuantizedArray.from_codes pairs those of a checkpoint"
    elif stated:
        expected = f"blocks of {grid.block} need {wanted}, a ragged last block included"
        fix = "Check the scales against that block"
    else:
        expected = (
            f"it must be (1,) per tensor or {_line_shapes(name, x)[0]} per channel, while blocks "
            f"of {grid.block} need {wanted}, a ragged last block included"
        )
        fix = "For other blocks give group_size"
    is_n_first = name == "x2" and x.k_axis == -1
    if name == "x2" and shape == grid.stored_shape(x.codes.shape[::-1], other_axis(x.k_axis)):
        fix = (
            f"This scale goes with x2 stored {'(k, n)' if is_n_first else '(n, k)'}: pass x2.T "
            f"with transpose_x2={not is_n_first}, or keep x2 and pass x2_scale.swapaxes(0, 1)"
        )
    stored = " (stored n-first)" if is_n_first else ""
    return (
        f"{name}_scale has shape {shape}, but {name} is {x.codes.shape}{stored} and {expected}. "
        f"{fix}."
    )


def _check_none_missing(x1: Operand[Spec], x2: Operand[Spec], *, words_hold_both: bool) -> None:
    per_token_optional = x2.tiling is not None and (
        x2.tiling.block == PER_LINE.block
        or (x1.element_type == "int8" and x2.tiling.per_tensor)
        or (words_hold_both and x2.tiling.scale_type == "word")
    )
    for name, x, optional in (("x2", x2, False), ("x1", x1, per_token_optional)):
        if x.element_type in FORMATS and x.tiling is None and not optional:
            raise AscendError(
                f"{name} is {x.element_type}, but {name}_scale is missing. Pass it or a "
                f"QuantizedArray. For codes that need no scale, pass {name}_scale=np.ones(1, "
                "np.float32).",
                INVALID_ARGUMENT,
            )
