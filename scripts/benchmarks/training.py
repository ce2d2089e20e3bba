"""Times a training step through `row_parallel_linear` against plain float32 and qwix."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import ascendjax as aj

from . import peers
from .harness import OURS, Comparison, Goal
from .peers import Layer

RANKS, M, K, N = 4, 1024, 1024, 4096  # K is the length of one rank's shard.
_X, _W, _Y = P(None, "rank"), P("rank", None), P("rank", None)


def suite() -> Iterator[Comparison]:
    """Times the output and both gradients of one layer, with operands already on the devices."""
    mesh = Mesh(jax.devices()[:RANKS], ("rank",))
    rng = np.random.default_rng(0)
    arrays = [
        jax.device_put(rng.standard_normal(shape, np.float32), NamedSharding(mesh, spec))
        for shape, spec in (((M, RANKS * K), _X), ((RANKS * K, N), _W), ((M, N), _Y))
    ]
    layers: dict[str, Layer] = {
        OURS: functools.partial(aj.row_parallel_linear, axis_name="rank", recipe="mxfp8"),
        "float32": _then_scatter(jnp.matmul),
    }
    for name, layer in peers.qwix_layer("mxfp8").items():
        layers[name] = _then_scatter(layer)
    yield Comparison(
        "row_parallel_linear, mxfp8, forward and backward",
        {name: functools.partial(_step(layer, mesh), *arrays) for name, layer in layers.items()},
        goals=(Goal(("float32",), 1.5), Goal(("qwix",), 1.0)),
        # float32 is not quantized, and qwix has another scale rule.
        tolerances={"float32": 0.06, "qwix": 0.06},
        rounds=7,
    )


def _then_scatter(layer: Layer) -> Layer:
    return lambda x, w: lax.psum_scatter(layer(x, w), "rank", tiled=True)


def _step(layer: Layer, mesh: Mesh) -> Callable[..., Any]:
    # qwix's MXFP8 gradient is right only with check_vma off.
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=(_X, _W), out_specs=_Y, check_vma=False)

    @jax.jit
    def step(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> Any:
        y, pullback = jax.vjp(mapped, x, w)
        return y, pullback(cotangent)

    return step
