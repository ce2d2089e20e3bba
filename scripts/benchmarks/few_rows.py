"""`linear` on a few rows and a quantized 4096 x 4096 weight, as in decoding."""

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
_BARE = {"float32 dot": jnp.float32, "bfloat16 dot": jnp.bfloat16}
_NOISE = 0.25  # The bare dots are unquantized, and some presets have 4 bits.


def suite() -> Iterator[Comparison]:
    """Every preset, with the weight stored either way, against the faster bare dot."""
    w = jnp.asarray(workloads.gaussian(SIZE, SIZE))
    dot = jax.jit(functools.partial(jnp.dot, preferred_element_type=jnp.float32))
    plain = {name: w.astype(dtype) for name, dtype in _BARE.items()}
    for preset, recipe in PRESETS.items():
        assert recipe.w is not None
        layer = jax.jit(functools.partial(aj.linear, recipe=preset))
        k_first = aj.quantize(w, recipe.w, axis=0)
        for rows, stored, weight in (
            (1, "k, n", k_first),
            (8, "k, n", k_first),
            (1, "n, k", k_first.T),
        ):
            x = jnp.asarray(workloads.gaussian(rows, SIZE), jnp.bfloat16)
            bare = {name: functools.partial(dot, x.astype(b.dtype), b) for name, b in plain.items()}
            yield Comparison(
                f"m = {rows}, stored ({stored}), {preset}",
                {OURS: functools.partial(layer, x, weight)} | bare,
                [Goal(tuple(_BARE), default=2.5)],
                dict.fromkeys(_BARE, _NOISE),
                rounds=21,
            )
