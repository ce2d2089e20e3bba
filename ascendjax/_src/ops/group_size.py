"""The vendor's groupSize: (M, N, K) in 16 bits each."""

from collections.abc import Sequence

from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.targets.rows import TILING_FAILED

GroupSize = tuple[int, int, int]


def pack_group_size(group_size: Sequence[int]) -> int:
    """Packs `(M, N, K)` as `K | N << 16 | M << 32`.

    Examples:
        >>> aj.aclnn.pack_group_size((1, 1, 32))
        4295032864
    """
    if not isinstance(group_size, tuple | list) or len(group_size) != 3:
        raise AscendError(f"group_size is {group_size!r}; give (M, N, K).", TILING_FAILED)
    m, n, k = (_field(size, 2**16 - 1) for size in group_size)
    return m << 32 | n << 16 | k


def unpack_group_size(packed: int) -> GroupSize:
    """The inverse of `pack_group_size`.

    Examples:
        >>> aj.aclnn.unpack_group_size(549764202624)
        (128, 128, 128)
    """
    word = _field(packed, 2**48 - 1)
    return word >> 32, word >> 16 & 0xFFFF, word & 0xFFFF


def read_group_size(value: int | Sequence[int] | None) -> GroupSize | None:
    """Takes either spelling."""
    if value is None:
        return None
    return unpack_group_size(pack_group_size(value) if isinstance(value, Sequence) else value)


def _field(value: int, high: int) -> int:
    try:
        return static_int("group_size", value, 0, high)
    except AscendError as error:
        raise AscendError(str(error), TILING_FAILED) from None
