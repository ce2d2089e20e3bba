"""Detects the properties of this machine and JAX version that decide which dot is fastest."""

import functools
from pathlib import Path

import jax


def is_cpu() -> bool:
    """Returns whether JAX's default backend is the CPU."""
    return jax.default_backend() == "cpu"


def ranks_share_cores() -> bool:
    """Returns whether the code being traced runs on several CPU devices at once."""
    mesh = jax.sharding.get_abstract_mesh()
    return is_cpu() and any(mesh.shape[axis] > 1 for axis in mesh.manual_axes)


@functools.cache
def has_fast_bfloat16_dot() -> bool:
    """Returns whether a bfloat16 dot is faster than a float32 one, which needs CPU support."""
    if not is_cpu():
        return True
    try:
        words = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
    # With only AVX-512, a bfloat16 dot takes half the time on AMD, but a third longer on Intel.
    return "amx_bf16" in words or {"avx512_bf16", "AuthenticAMD"} <= words


def has_fast_int8_dot() -> bool:
    """Returns whether an int8 dot is faster than a bfloat16 one at every size."""
    return jax.__version_info__ >= (0, 11)
