"""Reads which elements each scale covers. A block size is never guessed from a ratio of shapes."""

from typing import NamedTuple

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.ops.call import Call, Granularity, Spec
from ascendjax._src.ops.group_size import GroupSize
from ascendjax._src.quantization.blocks import Shape, grid_shape, paired_shape
from ascendjax._src.quantization.quantizer import MX_BLOCK
from ascendjax._src.targets import INVALID_ARGUMENT, TILING_FAILED

_FLOAT_BLOCK = 128


class Side(NamedTuple):
    """How one matrix is scaled.

    Attributes:
        type: the type of its elements.
        scaling: "tensor", "channel", "block", "mx", or None where it has no scale.
        block: the (kept, contracted) elements that share a scale, clipped to the matrix.
        word: whether its scale is a packed int64 word.
    """

    type: str
    scaling: str | None
    block: tuple[int, int]
    word: bool = False


class _Given(NamedTuple):
    """One matrix and its scale. `axis` is the contracted one, as stored."""

    name: str
    matrix: Spec
    scale: Spec | None
    granularity: Granularity | None
    axis: int

    @property
    def extents(self) -> tuple[int, int]:
        return self.matrix.shape[-3 - self.axis], self.matrix.shape[self.axis]

    def stored_grid(self, block: tuple[int, int]) -> Shape:
        return grid_shape(self.matrix.shape, block if self.axis == -1 else block[::-1])

    def side(self, scaling: str | None, block: tuple[int, int]) -> Side:
        word = self.scale is not None and self.scale.type == "int64"
        return Side(self.matrix.type, scaling, clip_block(block, self.extents), word)


def clip_block(block: tuple[int, int], extents: tuple[int, int]) -> tuple[int, int]:
    """Shrinks a block to the matrix, so that blocks which cover the same elements are equal."""
    return max(min(block[0], extents[0]), 1), max(min(block[1], extents[1]), 1)


def read_scales(call: Call, group_size: GroupSize | None) -> tuple[str, Side, Side]:
    """The scheme of a call and its two sides. A zero in `group_size` is the scheme's own size."""
    x1 = _Given("x1", call.x1, call.x1_scale, call.x1_granularity, -1)
    x2 = _Given("x2", call.x2, call.x2_scale, call.x2_granularity, -1 if call.transpose_x2 else -2)
    is_mx = _check_scale_types(x1, x2)
    explicit = group_size is not None and any(group_size)
    own = (1, 1, MX_BLOCK) if is_mx else (_FLOAT_BLOCK,) * 3
    m, n, k = (size or default for size, default in zip(group_size or own, own, strict=True))
    if is_mx and (m, n, k) != own:
        raise AscendError(
            f"group_size is {group_size}, but MX has {own}; leave it out.", TILING_FAILED
        )
    lines = not explicit and all(_fits_a_line(x) for x in (x1, x2))
    sides = _side(x1, (m, k), explicit, lines), _side(x2, (n, k), explicit, lines)
    scalings = {side.scaling for side in sides}
    scheme = next((s for s in ("mx", "block", "channel", "tensor") if s in scalings), "unquantized")
    _check_none_missing(*sides)
    if explicit and scheme not in ("mx", "block"):
        raise AscendError(
            f"group_size is {group_size}, but no scale is a grid of blocks; leave it out.",
            TILING_FAILED,
        )
    if sides[1].word and scheme == "block":
        raise AscendError(
            "An int64 x2_scale is per channel; block scales are float32.", TILING_FAILED
        )
    return scheme, *sides


def _check_scale_types(x1: _Given, x2: _Given) -> bool:
    for x, allowed in ((x1, ("float32", E8M0)), (x2, ("float32", E8M0, "int64"))):
        if x.scale is not None and x.scale.type not in allowed:
            raise AscendError(
                f"{x.name}_scale is {x.scale.type}; convert it to {one_of(allowed)}.", TILING_FAILED
            )
    is_mx = {x.scale.type == E8M0 for x in (x1, x2) if x.scale is not None}
    if len(is_mx) == 2:
        raise AscendError(
            f"x1_scale is {x1.scale} and x2_scale is {x2.scale}. MX scales pair only with MX "
            "scales or an unscaled float matrix; quantize both sides alike.",
            TILING_FAILED,
        )
    return True in is_mx


def _line_shapes(x: _Given) -> list[Shape]:
    """The shapes of a per-token or per-channel scale, the usual one first."""
    kept = x.extents[0]
    if x.name == "x1":
        return [(kept, 1), (kept,)]
    return [(1, kept), (kept,), *([(kept, 1)] if x.axis == -1 else [])]


def _fits_a_line(x: _Given) -> bool:
    if x.granularity is not None:
        return x.granularity in ("tensor", "channel")
    return x.scale is None or x.scale.shape in [(), (1,), *_line_shapes(x)]


def _side(x: _Given, block: tuple[int, int], explicit: bool, lines: bool) -> Side:
    kept, k = x.extents
    if x.scale is None:
        return x.side(None, x.extents)
    if isinstance(x.granularity, tuple):
        if explicit and x.granularity != block:
            raise AscendError(
                f"{x.name} was quantized in blocks of {x.granularity}, but this call takes "
                f"{block}. Quantize it with that block, or leave group_size and target out.",
                TILING_FAILED,
            )
        return x.side("block", x.granularity)
    shape, grid = x.scale.shape, x.stored_grid(block)
    if x.scale.type == E8M0:
        if shape == paired_shape(grid, x.axis):
            return x.side("mx", block)
        expected = (
            f"MX scales for it are {paired_shape(grid, x.axis)}, in pairs along k. "
            "QuantizedArray.from_codes pairs those of a checkpoint"
        )
    else:
        if shape == grid and not lines and x.granularity is None:
            return x.side("block", block)
        if shape in ((), (1,)):
            return x.side("tensor", (kept, k))
        if shape in _line_shapes(x) and not (explicit and len(shape) == 2 and not x.granularity):
            return x.side("channel", (1, k))
        expected = f"blocks of {block} need {grid}, a ragged last block included"
        if not explicit:
            expected = (
                f"it must be (1,) per tensor or {_line_shapes(x)[0]} per channel, while "
                f"{expected}. For other blocks give group_size"
            )
    stored = " (stored n-first)" if x.name == "x2" and x.axis == -1 else ""
    raise AscendError(
        f"{x.name}_scale has shape {shape}, but {x.name} is {x.matrix.shape}{stored} "
        f"and {expected}.",
        TILING_FAILED,
    )


def _check_none_missing(x1: Side, x2: Side) -> None:
    per_token_optional = x2.scaling == "channel" or (x1.type, x2.scaling) == ("int8", "tensor")
    for name, side, optional in (("x2", x2, False), ("x1", x1, per_token_optional)):
        if side.type in FORMATS and side.scaling is None and not optional:
            raise AscendError(
                f"{name} is {side.type}, but {name}_scale is missing. Pass it or a QuantizedArray. "
                f"For codes that need no scale, pass {name}_scale=np.ones(1, np.float32).",
                INVALID_ARGUMENT,
            )
