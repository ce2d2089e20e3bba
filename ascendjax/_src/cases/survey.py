"""Runs one row-parallel layer in every scheme, and measures its error, size and time."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ascendjax._src.cases.spec import CASE_PRESETS, convert_shards
from ascendjax._src.ops.simulate import simulate
from ascendjax._src.quantization.array import split_k

_TIMED_CALLS = 3


class SchemeResult(NamedTuple):
    """The measurements of one scheme. Errors are against float64, and bytes are per rank."""

    scheme: str
    output_dtype: str
    relative_error: float
    max_error: float
    weight_bytes: int
    bytes_sent: int
    seconds: float


def survey(x: np.ndarray, w: np.ndarray, ranks: int) -> Iterator[SchemeResult]:
    """Runs `x @ w` under pmap with k split over the ranks, padded with zeros if necessary."""
    reference = x.astype(np.float64) @ w.astype(np.float64)
    padding = -len(w) % ranks
    x_shards = split_k(np.pad(x, ((0, 0), (0, padding))), ranks)
    w_shards = split_k(np.pad(w, ((0, padding), (0, 0))), ranks, axis=0)
    for scheme, (x_storage, w_storage) in CASE_PRESETS.items():
        x1, x2 = convert_shards(x_shards, x_storage, -1), convert_shards(w_shards, w_storage, 0)
        seconds = []
        for _ in range(1 + _TIMED_CALLS):
            start = time.perf_counter()
            result = simulate(x1, x2, driver="pmap")
            seconds.append(time.perf_counter() - start)
        error = np.asarray(result).reshape(reference.shape).astype(np.float64) - reference
        weight_bits = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(x2))
        yield SchemeResult(
            scheme,
            result.dtype.name,
            float(np.linalg.norm(error) / (np.linalg.norm(reference) or 1)),
            float(np.abs(error).max()),
            weight_bits // 8 // ranks,
            result.nbytes // ranks * (ranks - 1),
            min(seconds[1:]),
        )


def peak_bytes(m: int, k: int, n: int, ranks: int) -> int:
    """Estimates the peak memory of `survey`."""
    return 24 * (m * k + k * n) + (24 + 10 * ranks) * m * n
