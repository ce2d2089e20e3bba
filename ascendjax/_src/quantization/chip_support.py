"""Which dynamic quantizers each chip has. The limits are published."""

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import FORMATS
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import tiling_of
from ascendjax._src.targets.chips import get_target
from ascendjax._src.targets.schema import E2M1

_BLOCK_ROWS, _BLOCK_COLUMNS = (1, 64, 128, 256, 512), (64, 128, 192, 256)
_BLOCK_DST_TYPE_MAX = (15, 56, 224, 32768)
_ROUNDINGS = {E2M1: ("ties_even", "ties_away", "floor"), "hifloat8": ("ties_away", "hybrid")}


def quantizing_chip(quantizer: Quantizer, target: str | None) -> str | None:
    """Returns the chip's name if it has this dynamic quantizer, and None otherwise."""
    if target is None or _limit_broken(quantizer, target):
        return None
    return get_target(target).name


def check_chip_supports(quantizer: Quantizer, target: str) -> None:
    """Refuses a dynamic quantizer for which the chip has no kernel."""
    if limit := _limit_broken(quantizer, target):
        raise AscendError(f"{target} {limit}. Change the quantizer, or use target=None.")


def _limit_broken(quantizer: Quantizer, target: str) -> str | None:
    """Describes the first limit of the chip that the quantizer breaks, if there is one."""
    format, granularity = quantizer.format, quantizer.granularity
    if quantizer.scale_rule == "round_amax":
        return 'has no scale_rule "round_amax", which only checkpoint tools use'
    if tiling_of(granularity).varies_along_k and not quantizer.symmetric:
        return f"finds no zero points for {granularity} blocks"
    if get_target(target).quantizes_by_reciprocal:
        found = format, granularity
        if found not in (("int8", "channel"), ("int4", "channel"), ("int8", (1, 128))):
            return (
                'quantizes to int8 or int4 per "channel", and to int8 in (1, 128) blocks, but the '
                f"quantizer is {found}"
            )
    elif limit := _type_or_block_limit(quantizer):
        return limit
    roundings = _ROUNDINGS.get(format, ("ties_even",))
    if quantizer.rounding not in roundings:
        return f"quantizes to {format} with rounding {one_of(roundings)}, not {quantizer.rounding}"
    return None


def _type_or_block_limit(quantizer: Quantizer) -> str | None:
    """Does the same for the formats and 2-D blocks of the 950."""
    format, block = quantizer.format, quantizer.granularity
    if format == E2M1 and block != "mx":
        return f'quantizes to {E2M1} with granularity "mx" only, not {block!r}'
    if not isinstance(block, tuple):
        return None
    if FORMATS[format].bits != 8:
        return f"quantizes 2-D blocks to 8-bit formats only, not to {format}"
    # Either axis of the matrix may be the contracted one.
    if not any(r in _BLOCK_ROWS and c in _BLOCK_COLUMNS for r, c in (block, block[::-1])):
        return f"has blocks with rows in {_BLOCK_ROWS} and columns in {_BLOCK_COLUMNS}, not {block}"
    if quantizer.dst_type_max not in (None, *_BLOCK_DST_TYPE_MAX):
        return f"takes a dst_type_max in {_BLOCK_DST_TYPE_MAX} for 2-D blocks"
    return None
