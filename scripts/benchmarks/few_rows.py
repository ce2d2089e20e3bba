"""Times `linear` on a few rows and a quantized 4096 x 4096 weight, as in token generation."""

import functools
from collections.abc import Iterator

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
    """Compares each preset with a plain dot, with the weight stored as (k, n) and as (n, k)."""
    w = jnp.asarray(workloads.gaussian(SIZE, SIZE))
    dot = jax.jit(functools.partial(jnp.dot, preferred_element_type=jnp.float32))
    plain = {name: w.astype(dtype) for name, dtype in _BASELINES.items()}
    for preset, recipe in PRESETS.items():
        assert recipe.w is not None
        layer = jax.jit(functools.partial(aj.linear, recipe=preset))
        k_first = aj.quantize(w, recipe.w, axis=0)
        for rows, stored, weight in (
            (1, "k, n", k_first),
            (8, "k, n", k_first),
            (1, "n, k", k_first.T),
            (8, "n, k", k_first.T),
        ):
            x = jnp.asarray(workloads.gaussian(rows, SIZE), jnp.bfloat16)
            baselines = {
                name: functools.partial(dot, x.astype(b.dtype), b) for name, b in plain.items()
            }
            yield Comparison(
                f"m = {rows}, stored ({stored}), {preset}",
                {OURS: functools.partial(layer, x, weight)} | baselines,
                [Goal(tuple(_BASELINES), default=_goal(preset, rows, stored))],
                dict.fromkeys(_BASELINES, _NOISE),
                rounds=21,
            )


def _goal(preset: str, rows: int, stored: str) -> float:
    if rows > 1:
        return 1.6
    return 2.0 if (preset, stored) == ("mxfp4", "n, k") else 1.25
