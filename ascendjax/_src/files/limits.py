"""Limits on the shapes and the memory that a file or a command may ask for.

They are checked before any work starts.
"""

import contextlib
import math
import os
import reprlib
from collections.abc import Sequence
from pathlib import Path

from ascendjax._src.errors import AscendError

MAX_RANKS = 4096
MAX_AXES = 32
# With fewer elements than this, a tensor's bytes can be counted in 64 bits.
MAX_ELEMENTS = 2**59

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_shape(argument: str, sizes: Sequence[int]) -> None:
    """Raises an error if the shape has too many axes or elements."""
    if not shape_is_within_limits(sizes):
        raise AscendError(
            f"{argument} is {brief(sizes)}; a shape may have {MAX_AXES} axes and "
            "fewer than 2^59 elements."
        )


def shape_is_within_limits(sizes: Sequence[int]) -> bool:
    """Returns whether NumPy can make an array of this shape.

    The other sizes must be within the limit even if one size is 0.
    """
    return len(sizes) <= MAX_AXES and math.prod(size or 1 for size in sizes) < MAX_ELEMENTS


def check_fits(needed: int) -> None:
    """Raises an error if `needed` bytes are more memory than this process can use."""
    available, limited_by = _installed_memory(), "the machine has"
    if (allowed := unused_address_space()) < available:
        available, limited_by = allowed, "ulimit leaves"
    if needed > available:
        raise AscendError(
            f"This needs about {needed / 1e9:,.1f} GB of memory, and {limited_by} "
            f"{available / 1e9:,.1f} GB. Use a smaller shape or fewer ranks."
        )


def unused_address_space() -> float:
    """Returns the bytes that `ulimit -v` and `ulimit -d` still allow on Linux. Inf if unknown."""
    try:
        import resource

        pages = Path("/proc/self/statm").read_text().split()
    except (ImportError, OSError):
        return math.inf
    left = math.inf
    for kind, pages_used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            left = min(left, max(limit - int(pages_used) * resource.getpagesize(), 0))
    return left


def brief(value: object) -> str:
    """Returns the repr of a user's value for a message, shortened if it is long."""
    return _BriefRepr().repr(value)


class _BriefRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Past 4300 digits, Python raises an error or prints an address, depending on its version.
        if abs(x) >= 10**2000:
            return "thousands of digits long"
        return super().repr_int(x, level)


def _installed_memory() -> float:
    """Returns the bytes of physical memory, or the container's limit if lower. Inf if unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
