"""Creates the operands for the operator's suites, and places them on their devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ascendjax as aj
from ascendjax._src.ops.simulate import Driver

E4M3 = "float8_e4m3fn"
SCHEMES: dict[str, Any] = {
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "per-tensor FP8": aj.Quantizer(E4M3, "tensor"),
    "per-tensor HiFloat8": aj.Quantizer("hifloat8", "tensor", dst_type_max=15),
    "int8": aj.Quantizer("int8", "channel"),
    "per-block FP8": aj.Quantizer(E4M3, (128, 128)),
    "MXFP8": aj.Quantizer(E4M3, "mx"),
}


@functools.lru_cache(maxsize=2)
def gaussian(*shape: int) -> np.ndarray:
    """Returns seeded Gaussian float32 data."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def stack(x: np.ndarray, scheme: str, axis: int) -> Any:
    """Converts each rank's matrix to the scheme's format, and stacks them on the host."""
    kind = SCHEMES[scheme]
    if not isinstance(kind, aj.Quantizer):
        return x.astype(kind)
    shards = [aj.quantize(shard, kind, axis=axis) for shard in x]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *shards)


def operands(scheme: str, m: int, k: int, n: int, ranks: int = 4) -> tuple[Any, Any]:
    """Returns x1 and x2 with a leading rank axis, on the host."""
    return stack(gaussian(ranks, m, k), scheme, -1), stack(gaussian(ranks, k, n), scheme, 0)


def on_ranks(rank: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    """Places the arrays on the devices, and returns a function that runs `rank` on them.

    It uses pmap, or vmap if there are too few devices, as with one GPU.
    """
    if jax.local_device_count() < len(jax.tree.leaves(arrays)[0]):
        return functools.partial(jax.jit(jax.vmap(rank, axis_name="rank")), *jax.device_put(arrays))
    return functools.partial(jax.pmap(rank, "rank"), *jax.pmap(lambda *xs: xs)(*arrays))


def ours(x1: Any, x2: Any, **options: Any) -> Callable[[], Any]:
    """Returns a function that runs ascendjax's operator on all ranks."""
    return on_ranks(
        functools.partial(aj.matmul_reduce_scatter, axis_name="rank", **options), x1, x2
    )


def run_large(scheme: str, driver: Driver, ranks: int, m: int, k: int, n: int) -> None:
    """Runs `simulate` once, to measure its memory. Every rank holds the same data."""
    aj.use_virtual_devices(ranks)
    x1, x2 = jax.tree.map(lambda x: np.repeat(x, ranks, axis=0), operands(scheme, m, k, n, ranks=1))
    result = aj.simulate(x1, x2, driver=driver)
    if not jnp.isfinite(result[:, -1]).all():
        raise SystemExit(f"{scheme} is not finite")
