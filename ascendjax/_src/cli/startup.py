"""Prepares a command to run under `ulimit -v`, before it imports NumPy or JAX.

When their native code runs out of address space, it cannot raise MemoryError. It ends the process,
and OpenBLAS does so with exit code 1.
"""

import ctypes
import math
import os
import platform

from ascendjax._src.errors import AscendError
from ascendjax._src.files.limits import unused_address_space

# The address space that each needs to start, with a margin.
NUMPY_BYTES = 250_000_000
JAX_BYTES = 1_000_000_000

_BYTES_PER_BLAS_THREAD = 500_000_000
_M_ARENA_MAX = -8  # From glibc's malloc.h.


def prepare_address_space(needed: int) -> None:
    """Rejects a limit that is too low to start. Under a higher limit, saves address space."""
    left = unused_address_space()
    if left == math.inf:
        return
    if left < needed:
        raise AscendError(
            f"This command needs {needed / 1e9:.2f} GB of address space to start, and ulimit "
            f"leaves {left / 1e9:.2f} GB. Raise ulimit -v or -d."
        )
    # OpenBLAS and malloc reserve tens of MB per thread, which can reach the limit with many cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(int(left // _BYTES_PER_BLAS_THREAD) or 1))
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
