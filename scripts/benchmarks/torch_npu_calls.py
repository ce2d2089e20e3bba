"""Measures what `TorchNpu` adds to the time of an operator, and its memory over many shapes."""

import functools
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

import ascendjax as aj

from .harness import OURS, Comparison, Footprint, Goal, Ratio, footprint, optional

ALLOCATORS = ("warm",)


def suite() -> Iterator[Comparison | Ratio]:
    """Times a W8A8 layer against eager `matmul`, and compares the memory of two sweeps."""
    if optional("torch") is None:
        return
    rng = np.random.default_rng(0)
    for rows, limit in ((2048, 1.3), (128, None)):
        arrays = (
            rng.integers(-127, 128, (rows, 2048), np.int8),
            rng.integers(-127, 128, (2048, 2048), np.int8),
            rng.random(rows, np.float32),
            rng.random(2048, np.float32),
        )
        contenders = {OURS: _npu_call(*arrays), "matmul": _own_call(*arrays)}
        work = f"npu_quant_matmul, W8A8, {rows} x 2048 x 2048"
        yield Comparison(work, contenders, [Goal(("matmul",), limit)], rounds=31)
    yield Ratio("peak memory, 200 row counts", "100 row counts", _memory_ratio, at_most=1.1)


def sweep(row_counts: int) -> None:
    """Quantizes and multiplies a small matrix, with each number of rows up to `row_counts`."""
    torch, torch_npu = optional("torch"), aj.TorchNpu("A2")
    w, scale = torch.ones(64, 64, dtype=torch.int8), torch.ones(64)
    for rows in range(1, row_counts + 1):
        x, x_scale = torch_npu.npu_dynamic_quant(torch.randn(rows, 64).half())
        torch_npu.npu_quant_matmul(x, w.t(), scale, pertoken_scale=x_scale, output_dtype=torch.half)


def _npu_call(*arrays: np.ndarray) -> Callable[[], object]:
    x, w, x_scale, scale = map(aj.to_torch, arrays)
    call = {"pertoken_scale": x_scale, "output_dtype": optional("torch").bfloat16}
    return functools.partial(aj.TorchNpu("A2").npu_quant_matmul, x, w.t(), scale, **call)


def _own_call(*arrays: np.ndarray) -> Callable[[], object]:
    x, w, x_scale, scale = map(jnp.asarray, arrays)
    return functools.partial(
        aj.matmul, x, w, x1_scale=x_scale, x2_scale=scale, transpose_x2=True, target="A2"
    )


def _memory_ratio() -> float:
    code = "from benchmarks.torch_npu_calls import sweep; sweep({})"
    short, long = (footprint(Footprint("", code.format(count)))[1] for count in (100, 200))
    return long / short
