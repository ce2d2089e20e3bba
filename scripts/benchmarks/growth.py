"""Measures how compile time, run time and memory grow with the sizes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

import ascendjax as aj

from . import workloads
from .harness import OURS, Comparison, Goal, Ratio

ALLOCATORS = ("warm",)
_SCHEMES = ("per-tensor FP8", "int8", "per-block FP8", "MXFP8")
_BASE = {"m": 512, "k": 512, "n": 512}


def _shapes(scheme: str, m: int, k: int, n: int) -> list[Any]:
    quantize = functools.partial(aj.quantize, quantizer=workloads.SCHEMES[scheme])
    return [
        jax.eval_shape(
            functools.partial(quantize, axis=axis), jax.ShapeDtypeStruct(shape, "float32")
        )
        for shape, axis in (((m, k), -1), ((k, n), 0))
    ]


def _compiler(scheme: str, k: int) -> Callable[[], Any]:
    """Returns a function that compiles one partial, with a new n each time to avoid the caches."""
    shapes = iter([_shapes(scheme, 1024, k, n) for n in range(1024, 4096, 128)])
    return lambda: jax.jit(aj.quant_matmul).lower(*next(shapes)).compile()


def _temporaries(scheme: str) -> float:
    """Returns the largest ratio of temporary memory to operands and output, over several sizes."""
    ratios = []
    for grown in ({}, *({axis: 10 * size} for axis, size in _BASE.items())):
        compiled = jax.jit(aj.quant_matmul).lower(*_shapes(scheme, **_BASE | grown)).compile()
        sizes: Any = compiled.memory_analysis()
        ratios.append(
            sizes.temp_size_in_bytes / (sizes.argument_size_in_bytes + sizes.output_size_in_bytes)
        )
    return max(ratios)


def suite() -> Iterator[Comparison | Ratio]:
    """Measures memory, compile time for the largest k, and run time for ten times each size."""
    for scheme in _SCHEMES:
        yield Ratio(
            f"temporaries, {scheme}", "operands and output", functools.partial(_temporaries, scheme)
        )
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
