"""Other implementations of the matmul and ReduceScatter, to compare ascendjax with."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import ascendjax as aj

from .harness import optional
from .workloads import on_ranks

Contenders = dict[str, Callable[[], Any]]
Layer = Callable[[jax.Array, jax.Array], jax.Array]
BASELINE = ("baseline (float32)", "baseline (bfloat16)")
# The last is our own shortcut, not a part of qwix: it rounds the dequantized values to bfloat16.
QWIX = ("qwix dot_general", "qwix dequantize, dot", "qwix dequantize, bfloat16 dot")


def _scatter(partial: jax.Array) -> jax.Array:
    return lax.psum_scatter(partial, "rank", tiled=True)


def _plain_product(x1: jax.Array, x2: jax.Array) -> jax.Array:
    return _scatter(jnp.dot(x1, x2, preferred_element_type=jnp.float32))


def baseline(x1: np.ndarray, x2: np.ndarray) -> Contenders:
    """Returns a plain dot with a float32 `psum_scatter`, on float32 and on bfloat16 operands."""
    return {
        name: on_ranks(_plain_product, x1.astype(dtype), x2.astype(dtype))
        for name, dtype in zip(BASELINE, (jnp.float32, jnp.bfloat16), strict=True)
    }


def _grid(q: aj.QuantizedArray) -> np.ndarray:
    """Returns one float32 scale for each block, with as many axes as the codes."""
    scale = np.asarray(q.scale).astype(np.float32)
    if q.quantizer.granularity == "mx":
        scale = np.moveaxis(scale, -1, q.axis)
        shape = list(q.shape)
        shape[q.axis] = -1
        return scale.reshape(shape)
    return scale.reshape(-1, 1, 1) if q.quantizer.granularity == "tensor" else scale


def qwix_methods(x1: aj.QuantizedArray, x2: aj.QuantizedArray) -> Contenders:
    """Returns the ways in which qwix can multiply the same codes and scales."""
    qwix = optional("qwix")
    if qwix is None or x1.quantizer.format == "hifloat8":
        return {}
    qtype = "mxfp8" if x1.quantizer.granularity == "mx" else x1.codes.dtype
    arrays = [qwix.QArray(q.codes, _grid(q), qtype=qtype) for q in (x1, x2)]

    def direct(a: Any, b: Any) -> jax.Array:
        axes = (((1,), (0,)), ((), ()))
        return _scatter(qwix.dot_general(a, b, axes, preferred_element_type=jnp.float32))

    def dequantized(dtype: Any) -> Callable[..., jax.Array]:
        return lambda a, b: _plain_product(*(qwix.dequantize(q).astype(dtype) for q in (a, b)))

    routes = [direct, dequantized(jnp.float32), dequantized(jnp.bfloat16)]
    return {name: on_ranks(route, *arrays) for name, route in zip(QWIX, routes, strict=True)}


def scaled_dot(x1: aj.QuantizedArray, x2: aj.QuantizedArray) -> Contenders:
    """Returns JAX's own MX product, if the operands are MX."""
    if x1.quantizer.granularity != "mx":
        return {}

    def rank(a: jax.Array, b: jax.Array, s1: jax.Array, s2: jax.Array) -> jax.Array:
        return _scatter(
            lax.scaled_dot(a, b, lhs_scale=s1, rhs_scale=s2, preferred_element_type=jnp.float32)
        )

    scales = (_grid(q).astype(jnp.float8_e8m0fnu) for q in (x1, x2))
    return {"lax.scaled_dot": on_ranks(rank, x1.codes, x2.codes, *scales)}


def numpy_golden(x1: aj.QuantizedArray, x2: aj.QuantizedArray) -> Contenders:
    """Dequantizes, multiplies in float32 BLAS, rounds each partial and sums them."""
    grids = _grid(x1), _grid(x2)
    table = np.asarray(aj.decode(np.arange(256, dtype=np.uint8), "hifloat8"))

    def dequantize(codes: np.ndarray, grid: np.ndarray) -> np.ndarray:
        values = table[codes] if codes.dtype == np.uint8 else codes.astype(np.float32)
        tiles = values.reshape(grid.shape[0], -1, grid.shape[1], codes.shape[1] // grid.shape[1])
        return (tiles * grid[:, None, :, None]).reshape(codes.shape)

    def run() -> np.ndarray:
        total = np.zeros((x1.shape[1], x2.shape[2]), np.float32)
        for a, s1, b, s2 in zip(x1.codes, grids[0], x2.codes, grids[1], strict=True):
            total += (dequantize(a, s1) @ dequantize(b, s2)).astype(jnp.bfloat16).astype(np.float32)
        return total.astype(jnp.bfloat16)

    return {"NumPy golden": run}


def qwix_layer(preset: str) -> dict[str, Layer]:
    """Returns qwix's layer for a preset. Only its private API has an MX gradient."""
    training = optional("qwix._src.core.dot_general_qt")
    if training is None:
        return {}
    qtype = preset if preset.startswith(("mx", "int")) else jnp.float8_e4m3fn
    tile_size = {"mxfp8": 32, "mxfp4": 32, "fp8_block": 128, "fp8_deepseek": 128}.get(preset)
    config = training.DotGeneralQtConfig(lhs_qtype=qtype, rhs_qtype=qtype, tile_size=tile_size)
    return {"qwix": lambda x, w: training.dot_general_qt(x, w, (((1,), (0,)), ((), ())), config)}
