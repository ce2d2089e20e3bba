"""Refuses at once the work that this machine's memory cannot hold."""

import contextlib
import math
import os
from pathlib import Path

from ascendjax._src.errors import AscendError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def capacity() -> float:
    """The bytes of physical memory, or the container's limit if lower. Inf where unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_fits(needed: int) -> None:
    """Raises if `needed` bytes are more than there are."""
    if needed > (available := capacity()):
        raise AscendError(
            f"This needs about {needed / 1e9:,.1f} GB of memory, and the machine has "
            f"{available / 1e9:,.1f} GB. Use a smaller shape or fewer ranks."
        )
