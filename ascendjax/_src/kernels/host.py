"""The facts about this machine and this JAX that the arithmetic's speed depends on."""

import functools
from pathlib import Path

import jax


def is_cpu() -> bool:
    """Whether JAX computes on the CPU, unless it is told otherwise."""
    return jax.default_backend() == "cpu"


@functools.cache
def has_fast_bfloat16_dot() -> bool:
    """Whether a bfloat16 dot beats a float32 one. Without instructions for it, it is slower."""
    if not is_cpu():
        return True
    try:
        words = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
    # With AVX-512's instructions alone, AMD's takes half the time, but Intel's a third more.
    return "amx_bf16" in words or {"avx512_bf16", "AuthenticAMD"} <= words


def has_fast_int8_dot() -> bool:
    """Whether an int8 dot beats a bfloat16 one at any size."""
    return jax.__version_info__ >= (0, 11)
