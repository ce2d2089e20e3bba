"""Times `linear` on a few rows and a quantized 4096 x 4096 weight, as in token generation."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import ascendjax as aj
from ascendjax._src.layers.recipe import PRESETS

from . import workloads
from .harness import OURS, Comparison, Goal

ALLOCATORS = ("default",)
SIZE = 4096
_BASELINES = {"float32 dot": jnp.float32, "bfloat16 dot": jnp.bfloat16}
_NOISE = 0.25  # The plain dots are not quantized, and some presets have 4 bits.


def suite() -> Iterator[Comparison]:
    """Compares each preset with a plain dot, with the weight stored as (k, n) and as (n, k).

    Under a target, the (n, k) weight is a `QuantizedLinear`.
    """
    w = jnp.asarray(workloads.gaussian(SIZE, SIZE))
    dot = jax.jit(functools.partial(jnp.dot, preferred_element_type=jnp.float32))
    plain = {name: w.astype(dtype) for name, dtype in _BASELINES.items()}
    for preset, recipe in PRESETS.items():
        assert recipe.w is not None
        layer = jax.jit(functools.partial(aj.linear, recipe=preset))
        k_first = aj.quantize(w, recipe.w, axis=0)
        target: Any = "A2" if recipe.w.format.startswith("int") else "950"
        on_chip = jax.jit(functools.partial(_call, target=target))
        layer_on_chip = jax.jit(functools.partial(aj.linear, recipe=preset, target=target))
        frozen = aj.QuantizedLinear(k_first.T, recipe, dtype=jnp.bfloat16)
        for rows, stored, call, weight in (
            (1, "stored (k, n)", layer, k_first),
            (1, "stored (n, k)", layer, k_first.T),
            (1, f"stored (k, n) on {target}", layer_on_chip, k_first),
            (1, f"stored (n, k) on {target}", on_chip, frozen),
            (8, "stored (k, n)", layer, k_first),
            (8, "stored (n, k)", layer, k_first.T),
        ):
            x = jnp.asarray(workloads.gaussian(rows, SIZE), jnp.bfloat16)
            baselines = {
                name: functools.partial(dot, x.astype(b.dtype), b) for name, b in plain.items()
            }
            yield Comparison(
                f"m = {rows}, {stored}, {preset}",
                {OURS: functools.partial(call, x, weight)} | baselines,
                [Goal(tuple(_BASELINES), default=_goal(preset, rows, stored))],
                dict.fromkeys(_BASELINES, _NOISE),
                rounds=21,
            )


def _call(x: jax.Array, layer: aj.QuantizedLinear, target: Any) -> jax.Array:
    return layer(x, target)


def _goal(preset: str, rows: int, stored: str) -> float:
    if rows > 1:
        return 1.6
    return 2.0 if preset == "mxfp4" and "(n, k)" in stored else 1.25
