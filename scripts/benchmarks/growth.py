"""How compile time and run time grow with the sizes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

import ascendjax as aj

from . import workloads
from .harness import OURS, Comparison, Goal

ALLOCATORS = ("warm",)
_SCHEMES = ("per-tensor FP8", "int8", "per-block FP8", "MXFP8")
_BASE = {"m": 512, "k": 512, "n": 512}


def _compiler(scheme: str, k: int) -> Callable[[], Any]:
    """Traces and compiles one partial. Each call has a new n, which no cache has seen."""
    kind = workloads.SCHEMES[scheme]

    def quantized(shape: tuple[int, int], axis: int) -> Any:
        struct = jax.ShapeDtypeStruct(shape, "float32")
        return jax.eval_shape(functools.partial(aj.quantize, quantizer=kind, axis=axis), struct)

    shapes = iter(
        [(quantized((1024, k), -1), quantized((k, n), 0)) for n in range(1024, 4096, 128)]
    )
    return lambda: jax.jit(aj.quant_matmul).lower(*next(shapes)).compile()


def suite() -> Iterator[Comparison]:
    """The longest k against a short one, then ten times each size."""
    for scheme in _SCHEMES:
        contenders = {OURS: _compiler(scheme, 65534), "k = 1024": _compiler(scheme, 1024)}
        yield Comparison(
            f"compile, k = 65534, {scheme}", contenders, [Goal(("k = 1024",), 2)], rounds=3
        )
    for scheme in _SCHEMES:
        base = workloads.ours(*workloads.operands(scheme, **_BASE))
        for axis, size in _BASE.items():
            large = workloads.ours(*workloads.operands(scheme, **_BASE | {axis: 10 * size}))
            contenders = {OURS: large, "512 x 512 x 512": base}
            yield Comparison(
                f"ten times {axis}, {scheme}",
                contenders,
                [Goal(("512 x 512 x 512",), 12)],
                rounds=7,
            )
