"""Measures the memory that `load_checkpoint` needs, on a generated folder of 1 GB."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

import ascendjax as aj


def peak_over_result(preset: str) -> float:
    """Returns the growth of a process's peak memory, divided by the bytes that it loaded."""
    recipe = aj.Recipe.preset(preset)
    assert recipe.w is not None
    floats = np.random.default_rng(0).standard_normal((8192, 2048), np.float32)
    weight = aj.quantize(floats, recipe.w, axis=-1)
    layer = aj.QuantizedLinear(weight, recipe, dtype=ml_dtypes.bfloat16)
    count = 48 if recipe.w.format == "int8" else 96
    params: dict[str, object] = {f"layers.{i}.up_proj.weight": layer for i in range(count)}
    params["lm_head.weight"] = np.ones((49152, 2048), ml_dtypes.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        aj.files.save_checkpoint(folder, params, format="compressed-tensors")
        code = f"from benchmarks.checkpoints import load_once; load_once({folder!r})"
        output = subprocess.check_output(
            [sys.executable, "-c", code], cwd=Path(__file__).parents[1]
        )
    return float(output)


def load_once(folder: str) -> None:
    """Prints the ratio. It must run in a new process, on Linux."""
    jax.block_until_ready(jax.numpy.zeros(1))
    before = _status_bytes("VmRSS")
    params = aj.files.load_checkpoint(folder)
    # Unlike nbytes, this counts half a byte for a 4-bit code.
    size = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) // 8 for x in jax.tree.leaves(params))
    print((_status_bytes("VmHWM") - before) / size)


def _status_bytes(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])
