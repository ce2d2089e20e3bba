"""All rules about the layout of scales: which shapes and dtypes are taken, and what they mean.

The file has three parts, in the order in which a call meets them:

1. Before a call is described, `normalize_scale`, `scale_type_name` and `count_batch_axes` read a
   scale as frameworks store it.
2. `infer_tilings` finds which elements each scale covers. It never guesses a block size from a
   ratio of shapes.
3. `scale_fits` and `infer_chip_tilings` compare the scales with those of a chip's signature.
"""

import math
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src import exact
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.scale_words import WORD_TYPES
from ascendjax._src.formats.table import E8M0, FORMATS, WIDE_FLOATS
from ascendjax._src.ops.call import Call, GroupSize, Inputs, MatrixArgument
from ascendjax._src.quantization.array import E8M0_DTYPES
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
from ascendjax._src.targets.schema import INVALID_ARGUMENT, TILING_FAILED, ScaleRule, Signature

_FLOAT_BLOCK = 128


def normalize_scale(
    x: MatrixArgument[jax.Array], *, has_rank_axis: bool
) -> MatrixArgument[jax.Array]:
    """Pairs MX scales that are a plain grid, and reshapes a scalar scale to (1,) on each rank.

    With a rank axis, that turns (ranks,) into (ranks, 1) too.
    Any other scale is returned unchanged, and `infer_tilings` checks it.
    """
    scale, shape = x.scale, x.codes.shape
    if (
        not isinstance(scale, jax.Array | np.ndarray)
        or x.quantizer_tiling is not None
        or len(shape) < 2
    ):
        return x
    if scale.dtype.name in E8M0_DTYPES:
        if scale.shape == MX.grid_shape(shape, x.k_axis):
            scale = MX.from_grid(exact.opaque(jnp.asarray(scale)), x.k_axis)
    elif not has_rank_axis:
        scale = scale.reshape(scale.shape or (1,))
    elif scale.shape in ((), shape[:1]):
        scale = scale.__array_namespace__().broadcast_to(scale[..., None], (shape[0], 1))
    return x._replace(scale=scale)


def scale_type_name(name: str) -> str:
    """Names a scale's type. Wide integers are packed words, even if JAX narrowed them.

    Bytes are E8M0 codes.
    """
    if name in WORD_TYPES:
        return "int64"
    return E8M0 if name == "uint8" else name


def count_batch_axes(name: str, x: MatrixArgument[jax.Array]) -> int:
    """Returns how many of the leading axes of the scale of `x` are batch axes."""
    matrix_axes = x.codes.ndim - 2
    if x.scale is None or matrix_axes <= 0:
        return 0
    if x.quantizer_tiling is None or not x.quantizer_tiling.per_tensor:
        return max(x.scale.ndim - (3 if x.scale.dtype.name in E8M0_DTYPES else 2), 0)
    scale_axes = min(x.scale.ndim - 1, matrix_axes)
    if 0 < scale_axes < matrix_axes:
        raise AscendError(
            f"{name} is {x.codes.shape} with per-tensor scales {x.scale.shape}, which cover only "
            "some of its batch axes. Map matmul over those with vmap."
        )
    return scale_axes


def infer_tilings(call: Call, group_size: GroupSize | None) -> Inputs[Spec]:
    """Returns the call's inputs with their tilings. A zero in `group_size` means the default."""
    x1, x2 = call.arguments.x1, call.arguments.x2
    float_types = WIDE_FLOATS if call.operator.takes_16_bit_scales else ("float32",)
    is_mx = _check_scale_types(x1, x2, float_types)
    _check_offset(call)
    _check_not_flat(call)
    if call.is_weight_only and x2.scale is not None:
        return call.arguments.with_tilings(None, _weight_tiling(x2, group_size))
    if call.has_int4_words:
        x1_tiling = _matrix_tiling("x1", x1, (1, max(x1.k, 1)), stated=False, may_be_grid=False)
        if x1_tiling and x1_tiling.varies_along_k:
            _refuse("With an int64 x2_scale, x1's scales cannot be in blocks; quantize per token.")
        return call.arguments.with_tilings(x1_tiling, _weight_tiling(x2, group_size))
    stated = group_size is not None and any(group_size)
    default = (1, 1, MX_BLOCK) if is_mx else (_FLOAT_BLOCK,) * 3
    m, n, k = (size or usual for size, usual in zip(group_size or default, default, strict=True))
    if is_mx and (m, n, k) != default:
        _refuse(f"group_size is {group_size}, but MX has {default}; leave it out.")
    # A small scale can have the shape of both a per-line scale and a grid of blocks. If the scales
    # of both matrices can be per line, they are.
    may_be_grids = stated or not (_fits_lines("x1", x1) and _fits_lines("x2", x2))
    x1_tiling = _matrix_tiling("x1", x1, (m, k), stated, may_be_grids)
    x2_tiling = _matrix_tiling("x2", x2, (n, k), stated, may_be_grids)
    if call.output_type != "int32":
        _check_required_scales(call, x2_tiling)
    has_blocks = any(tiling and tiling.varies_along_k for tiling in (x1_tiling, x2_tiling))
    if stated and not has_blocks:
        _refuse(f"group_size is {group_size}, but no scale is a grid of blocks; leave it out.")
    if has_blocks and x2_tiling and x2_tiling.scale_type == "word":
        _refuse("An int64 x2_scale is per channel; block scales are float32.")
    return call.arguments.with_tilings(x1_tiling, x2_tiling)


def scale_fits(scale: Spec | None, wanted: ScaleRule) -> bool:
    """Whether a scale has a dtype and a number of axes that the rule allows."""
    if scale is None:
        return wanted.optional
    return scale.type in wanted.types and len(scale.shape) in wanted.axes


def infer_chip_tilings(
    call: Call, signature: Signature, alternatives: list[Signature]
) -> Inputs[Spec]:
    """Returns the call's inputs with the tilings that the chip would use under this signature.

    `alternatives` are all the signatures for the call's element types.
    """
    group_size = signature.group_size
    # Where a chip has a choice of blocks, the user makes it. It is never guessed from shapes.
    choices = {s.group_size for s in alternatives if s.scheme == signature.scheme}
    if signature.x2_scale.groups or (len(choices) > 1 and call.group_size is None):
        group_size = call.group_size
    try:
        inputs = infer_tilings(call, group_size)
        fits = _covers(inputs.x1, signature.x1_scale) and _covers(inputs.x2, signature.x2_scale)
        if fits and not _needs_block_kernel(inputs, signature, alternatives):
            return inputs
    except AscendError as error:
        # If the scales are valid without this chip, the message below describes them.
        try:
            inputs = infer_tilings(call, call.group_size)
        except AscendError:
            raise error from None
    x1, x2 = inputs.x1, inputs.x2
    raise AscendError(
        f"{call.operator.name} does not take {x1.element_type} with "
        f"{_describe_tiling('x1', x1.tiling)} on x1 and {_describe_tiling('x2', x2.tiling)} on x2. "
        f"{describe_scales(alternatives)} Quantize them that way, or use target=None."
    )


def describe_scales(signatures: list[Signature]) -> str:
    """Returns a sentence that lists the scales of these signatures."""

    def describe(name: str, scale: ScaleRule) -> str:
        if not scale.types:
            return f"no scale on {name}"
        kinds = [_describe_tiling(name, tiling) for tiling in _tilings_of(scale)]
        if scale.groups:
            kinds.append(_describe_groups(scale))
        axes = one_of(f"{count}-D" for count in scale.axes)
        return f"{one_of(kinds)} ({axes} {one_of(scale.types)}) on {name}"

    options = [
        f"{describe('x1', s.x1_scale)}, and {describe('x2', s.x2_scale)}" for s in signatures
    ]
    return f"They need {'; or '.join(dict.fromkeys(options))}."


def _refuse(message: str) -> NoReturn:
    raise AscendError(message, TILING_FAILED)


def _check_scale_types(
    x1: MatrixArgument[Spec], x2: MatrixArgument[Spec], floats: tuple[str, ...]
) -> bool:
    """Checks the dtypes of the scales, and returns whether they are MX scales."""
    scale_types = (*floats, E8M0)
    for name, x, allowed in (("x1", x1, scale_types), ("x2", x2, (*scale_types, "int64"))):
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
    """Refuses an offset unless the call is weight-only and the offset has the scale's shape."""
    x1, x2 = call.arguments.x1, call.arguments.x2
    if x2.zero_point is None:
        return
    if not call.operator.takes_weight_only:
        _refuse(f"x2 has zero points, which {call.operator.name} does not take; use matmul.")
    if call.output_type == "int8":
        if call.target is None:
            _refuse("An int8 output takes its offset in x2_scale; use aclnn.pack_scale.")
        if x2.zero_point.shape not in ((1,), (call.n,)):
            _refuse(f"x2_offset is {x2.zero_point}; give it the shape (1,) or ({call.n},).")
        return
    if not (call.is_weight_only or call.has_int4_words):
        _refuse(
            "x2_offset, or a zero point, is for weight-only calls: a float x1 without a scale, "
            f"and an int8 or int4 x2. Here x1 is {x1.element_type} and x2 is {x2.element_type}."
        )
    if x2.scale is None or (x2.scale.shape or (1,)) != (x2.zero_point.shape or (1,)):
        _refuse(f"x2_offset is {x2.zero_point} and x2_scale is {x2.scale}; give both one shape.")


def _check_not_flat(call: Call) -> None:
    """Refuses per-token scales that list the rows of all batch entries on one axis."""
    scale, batch = call.arguments.x1.scale, dict(call.leading_axes).get("x1", ())
    rows = math.prod(batch) * call.m
    if scale is not None and rows > call.m and scale.shape in ((rows,), (rows, 1)):
        _refuse(
            f"x1_scale has shape {scale.shape}, one value for each row of all batch entries. "
            f"Reshape x1 to {(rows, call.k)}, and the result back to {(*batch, call.m, call.n)}."
        )


def _weight_tiling(x2: MatrixArgument[Spec], group_size: GroupSize | None) -> Tiling:
    """Returns x2's tiling in a call whose group_size is the length of x2's groups along k."""
    assert x2.scale is not None
    _, channels, group = group_size or (0, 0, 0)
    block = channels or 1, group or max(x2.k, 1)
    if not group and x2.scale.shape == (1, 1) and x2.lines > 1 and x2.scale.type != "int64":
        return PER_TENSOR
    if not group and x2.quantizer_tiling is None and not _fits_lines("x2", x2):
        _refuse(
            f"x2_scale has shape {x2.scale.shape}, but x2 is {x2.codes.shape} and it must be (1,) "
            f"per tensor or ({x2.lines},) per channel. For groups along k, give group_size."
        )
    tiling = _matrix_tiling("x2", x2, block, stated=group > 0, may_be_grid=group > 0)
    assert tiling is not None
    if group and not tiling.varies_along_k:
        _refuse(f"group_size is {group}, but x2_scale has no groups along k; leave it out.")
    return tiling


def _line_shapes(name: str, x: MatrixArgument[Spec]) -> list[Shape]:
    """Returns the shapes that a per-token or per-channel scale may have, the usual one first."""
    if name == "x1":
        return [(x.lines, 1), (x.lines,)]
    shapes: list[Shape] = [(1, x.lines), (x.lines,)]
    return [*shapes, (x.lines, 1)] if x.k_axis == -1 else shapes


def _fits_lines(name: str, x: MatrixArgument[Spec]) -> bool:
    """Whether the scale of `x` can be read as per-tensor, per-token or per-channel."""
    if x.quantizer_tiling is not None:
        return not x.quantizer_tiling.varies_along_k
    return x.scale is None or x.scale.shape in [(), (1,), *_line_shapes(name, x)]


def _matrix_tiling(
    name: str, x: MatrixArgument[Spec], block: tuple[int, int], stated: bool, may_be_grid: bool
) -> Tiling | None:
    """Returns the tiling of one matrix, or None if it has no scale.

    `block` is the block that a grid of scales would have. `stated` says that group_size gave it.
    """
    if x.scale is None:
        return None
    if x.quantizer_tiling is not None and x.quantizer_tiling.varies_along_k:
        if stated and x.quantizer_tiling.block != block:
            _refuse(
                f"{name} was quantized in blocks of {x.quantizer_tiling.block}, but this call "
                f"takes {block}. Quantize it with that block, or leave group_size out."
            )
        return x.quantizer_tiling
    shape, is_plain = x.scale.shape, x.quantizer_tiling is None
    grid = MX if x.scale.type == E8M0 else Tiling(block)
    tiling = None
    if shape == grid.stored_shape(x.codes.shape, x.k_axis) and is_plain and may_be_grid:
        tiling = grid
    elif grid is not MX and shape in ((), (1,)):
        tiling = PER_TENSOR
    elif grid is not MX and shape in _line_shapes(name, x):
        # If a block is stated, a 2-D scale must be its grid. It is not read as per line.
        tiling = None if stated and is_plain and len(shape) == 2 else PER_LINE
    if tiling is None:
        _refuse(_wrong_shape_message(name, x, shape, grid, stated))
    return tiling._replace(scale_type="word") if x.scale.type == "int64" else tiling


def _wrong_shape_message(
    name: str, x: MatrixArgument[Spec], shape: Shape, grid: Tiling, stated: bool
) -> str:
    """Returns the message for a scale whose shape matches no layout."""
    wanted = grid.stored_shape(x.codes.shape, x.k_axis)
    if grid is MX:
        expected = f"MX scales for it are {wanted}, in pairs along k"
        fix = "QuantizedArray.from_codes pairs those of a checkpoint"
    elif stated:
        expected = f"blocks of {grid.block} need {wanted}, counting a partial last block"
        fix = "Check the scales against that block"
    else:
        expected = (
            f"it must be (1,) per tensor or {_line_shapes(name, x)[0]} per channel, while blocks "
            f"of {grid.block} need {wanted}, counting a partial last block"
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


def _check_required_scales(call: Call, x2_tiling: Tiling | None) -> None:
    """Refuses codes without a scale, except where a per-token scale is optional."""
    x1, x2 = call.arguments.x1, call.arguments.x2
    per_token_optional = x2_tiling is not None and (
        x2_tiling.block == PER_LINE.block
        or (x2_tiling.per_tensor and (x1.element_type == "int8" or call.operator.has_experts))
        or (call.operator.words_include_x1_scale and x2_tiling.scale_type == "word")
    )
    for name, x, optional in (("x2", x2, False), ("x1", x1, per_token_optional)):
        if x.element_type in FORMATS and x.scale is None and not optional:
            raise AscendError(
                f"{name} is {x.element_type}, but {name}_scale is missing. Pass it or a "
                f"QuantizedArray. For codes that need no scale, pass {name}_scale=np.ones(1, "
                "np.float32).",
                INVALID_ARGUMENT,
            )


def _needs_block_kernel(
    inputs: Inputs[Spec], signature: Signature, alternatives: list[Signature]
) -> bool:
    """Whether grids of scales need the block kernel, and not this per-channel one.

    One block covers the same elements as a per-tensor scale, but its kernel rounds differently.
    """
    are_grids = all(x.tiling and x.tiling.varies_along_k for x in (inputs.x1, inputs.x2))
    has_block_kernel = any(
        s.scheme == "block" and _covers(inputs.x2, s.x2_scale) for s in alternatives
    )
    return signature.scheme == "channel" and are_grids and has_block_kernel


def _covers(x: Operand[Spec], wanted: ScaleRule) -> bool:
    """Whether each scale of `x` covers the elements that the chip would apply it to."""
    if x.tiling is None or any(x.block == t.clipped(x.lines, x.k) for t in _tilings_of(wanted)):
        return True
    lines, group = x.block
    if not x.tiling.varies_along_k:
        return False
    return lines == 1 and group in wanted.groups and not (wanted.whole_groups and x.k % group)


def _describe_groups(scale: ScaleRule) -> str:
    lengths = scale.groups
    limit = "divides k" if scale.whole_groups else "is less than k"
    if not isinstance(lengths, range):
        return f"groups whose length is {one_of(lengths)} and {limit}"
    multiple = f"is a multiple of {lengths.step} and " if lengths.step > 1 else ""
    return f"groups whose length {multiple}{limit}"


def _tilings_of(scale: ScaleRule) -> list[Tiling]:
    return [Tiling(block, "e8m0" if E8M0 in scale.types else "float32") for block in scale.blocks]


def _describe_tiling(name: str, tiling: Tiling | None) -> str:
    """Returns the words that a message uses for the tiling of x1 or x2."""
    if tiling is None:
        return "no scale"
    if tiling.powers_of_two:
        return "MX scales"
    if tiling.varies_along_k:
        return f"scales on blocks of {tiling.block}"
    if tiling.per_tensor:
        return "a per-tensor scale"
    return "per-token scales" if name == "x1" else "per-channel scales"
