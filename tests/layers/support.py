"""A NumPy reference for the layers, and a helper that calls a layer under each kind of map."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tests.oracles import numbers
from tests.selection import quick_cases

MODES = ("pmap", "vmap", "shard_map", "shard_map_unchecked")
PRESETS = ("int8", "fp8", "hifloat8", "fp8_block", "fp8_deepseek", "mxfp8", "mxfp4")
WEIGHT_PRESETS = ("w8a16", "w4a16", "w4a8_mx")


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def fake(x, quantizer, axis):
    """A matrix's dequantized values, in float64."""
    x = np.asarray(x).astype(np.float32)
    if quantizer is None:
        return x.astype(np.float64)
    if axis == 0:
        return fake(x.T, quantizer, 1).T
    granularity = quantizer.granularity
    named = {"tensor": x.shape, "channel": (1, x.shape[1]), "mx": (1, 32)}
    rows, columns = named.get(granularity, granularity)
    top = np.float32(quantizer.dst_type_max or numbers.grid(quantizer.format)[-1])
    out = np.zeros(x.shape)
    for i, j in itertools.product(range(0, x.shape[0], rows), range(0, x.shape[1], columns)):
        block = np.s_[i : i + rows, j : j + columns]
        if not quantizer.symmetric:
            out[block] = with_zero_point(x[block], quantizer.format, top)
        elif amax := np.abs(x[block]).max():
            if granularity == "mx":
                scale = np.float32(2.0 ** (np.frexp(amax)[1] - np.frexp(top)[1]))
            else:
                scale = amax * (1 / top) if granularity in named else amax / top
            out[block] = numbers.round_saturating(x[block] / scale, quantizer.format) * scale
    return out


def with_zero_point(x, format, top):
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) * (1 / (2 * top + 1)) or np.float32(1)
    zero = np.rint(top - high / scale)
    return (numbers.round_saturating(x / scale + zero, format) - zero) * scale


def gradients(x, w, g, recipe):
    """(dx, dw) of one rank's `x @ w` for the cotangent g."""
    if recipe.grad is None:
        g = np.asarray(g).astype(np.float64)
        return g @ fake(w, recipe.w, 0).T, fake(x, recipe.x, 1).T @ g
    return (
        fake(g, recipe.grad, 1) @ fake(w, recipe.w, 1).T,
        fake(x, recipe.x, 0).T @ fake(g, recipe.grad, 0),
    )


def assert_close(actual, expected):
    """Equal but for the order of float32 additions: 1000 times closer than one 8-bit step."""
    expected = np.asarray(expected, np.float64)
    assert np.shape(actual) == expected.shape
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=4e-6 * np.abs(expected).max())


def pullback(f, g, *args):
    """The value of f and its gradients for the cotangent g, compiled as one program."""

    def both(g, *args):
        y, back = jax.vjp(f, *args)
        return y, back(g)

    return jax.jit(both)(g, *args)


def mapped(mode, f, in_axes, ranks):
    """Maps f over axis "r". An argument whose entry in `in_axes` is None is replicated."""
    if mode in ("pmap", "vmap"):
        return getattr(jax, mode)(f, axis_name="r", in_axes=in_axes)

    def on_rank(*args):
        own = [
            a if axis is None else jax.tree.map(lambda leaf: leaf[0], a)
            for a, axis in zip(args, in_axes, strict=True)
        ]
        return jnp.expand_dims(f(*own), 0)

    return jax.shard_map(
        on_rank,
        mesh=Mesh(jax.devices()[:ranks], ("r",)),
        in_specs=tuple(P() if axis is None else P("r") for axis in in_axes),
        out_specs=P("r"),
        check_vma=mode == "shard_map",
    )


def combinations(*axes, quick):
    """Every combination of `axes`, named as in "row-pmap". Those not in `quick` are thorough."""
    return quick_cases(itertools.product(*axes), *quick, name=case_name)


def case_name(case):
    return "-".join(map(str, case))
