"""Derivatives against those of the dense formula, on data for which both are exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.mapping import AXIS, MAPS
from tests.oracles.numbers import DTYPES
from tests.selection import quick_cases

RANKS, M, K, N = 4, 4, 40, 6
f32 = np.float32


def draw(rng, *shape):
    return rng.choice(f32([-2, -1, 0.5, 1, 2]), (RANKS, *shape))


def sixteen_bit(rng):
    """The gradients of the 16-bit x1 are small enough to be exact in float16."""
    floats = {"x1": draw(rng, M, K).astype(np.float16), "bias": draw(rng, N)}
    x2 = draw(rng, K, N).astype(np.float16)

    def dense(x1, bias):
        return x1.astype(f32) @ x2.astype(f32) + bias[:, None]

    return floats, {"x2": x2}, {"output_dtype": f32}, dense


def tensor(rng):
    x2 = draw(rng, K, N)
    floats = {"x1": draw(rng, M, K), "bias": draw(rng, N)}
    floats |= {"x1_scale": draw(rng, 1), "x2_scale": draw(rng, 1)}

    def dense(x1, bias, x1_scale, x2_scale):
        return (x1_scale * x2_scale)[:, None] * (x1 @ x2 + bias[:, None])

    return floats, {"x2": x2.astype(DTYPES["float8_e4m3fn"])}, {}, dense


def channel(rng):
    floats = {"x1": draw(rng, M, K), "x2": draw(rng, K, N), "bias": draw(rng, N)}
    floats |= {"x1_scale": draw(rng, M, 1), "x2_scale": draw(rng, 1, N)}

    def dense(x1, x2, bias, x1_scale, x2_scale):
        return x1_scale * x2_scale * (x1 @ x2 + bias[:, None])

    return floats, {}, {}, dense


def block(rng):
    x2 = draw(rng, N, K)
    floats = {"x1": draw(rng, M, K), "x1_scale": draw(rng, 2, 3), "x2_scale": draw(rng, 2, 3)}

    def dense(x1, x1_scale, x2_scale):
        left = x1 * x1_scale.repeat(2, 1).repeat(16, 2)[..., :K]
        return left @ (x2 * x2_scale.repeat(4, 1).repeat(16, 2)[:, :N, :K]).mT

    codes = {"x2": x2.astype(DTYPES["float8_e4m3fn"])}
    return floats, codes, {"group_size": (2, 4, 16), "transpose_x2": True}, dense


def mx(rng):
    x2, scale = draw(rng, K, N), rng.integers(126, 129, (RANKS, 1, N, 2), np.uint8)
    spread = (2.0 ** (scale[:, 0].mT - 127.0)).repeat(32, 1)[:, :K].astype(f32)

    def dense(x1, bias):
        return x1 @ (x2 * spread) + bias[:, None]

    codes = {"x2": x2.astype(DTYPES["float8_e5m2"]), "x2_scale": scale}
    return {"x1": draw(rng, M, K), "bias": draw(rng, N)}, codes, {}, dense


def derivatives(f, floats, direction, weights):
    """A gradient, a directional derivative, and a Hessian-vector product."""
    gradient = jax.grad(lambda floats: (f(floats).reshape(M, N) * weights).sum())
    along = jax.jvp(lambda floats: f(floats).reshape(M, N), (floats,), (direction,))[1]
    return along, *jax.jvp(gradient, (floats,), (direction,))


@pytest.mark.parametrize(
    ("scheme", "mode"),
    quick_cases(
        [
            *((scheme, "pmap") for scheme in (sixteen_bit, tensor, block, mx)),
            *((channel, mode) for mode in [*MAPS, "serial"]),
            (block, "shard_map"),
            (block, "serial"),
        ],
        "sixteen_bit-pmap",
        "tensor-pmap",
        "channel-pmap",
        "block-pmap",
        "mx-pmap",
        name=lambda case: f"{case[0].__name__}-{case[1]}",
    ),
)
def test_derivatives_equal_the_dense_formulas(rng, scheme, mode):
    floats, codes, options, dense = scheme(rng)
    direction = {name: draw(rng, *x.shape[1:]).astype(x.dtype) for name, x in floats.items()}
    weights = rng.integers(-3, 4, (M, N)).astype(f32)

    def ours(floats):
        if mode == "serial":
            return aj.simulate(**floats, **codes, **options)
        rank = functools.partial(aj.matmul_reduce_scatter, axis_name=AXIS, **options)
        return MAPS[mode](lambda arrays: rank(**arrays))(floats | codes)

    run = jax.jit(derivatives, static_argnums=0)
    expected = run(lambda floats: dense(**floats).sum(0), floats, direction, weights)
    jax.tree.map(np.testing.assert_array_equal, run(ours, floats, direction, weights), expected)


def test_gradients_are_not_rounded_at_a_chips_float16_step():
    x1, x2 = np.ones((1, 256), np.int8), np.ones((256, 1), np.int8)
    words = aj.aclnn.pack_scale([[1.0]])

    def run(scale):
        return (
            aj.quant_matmul(x1, x2, x1_scale=scale, x2_scale=words, target="A2").astype(f32).sum()
        )

    assert jax.grad(run)(f32([[1e-9]])) == 256


def test_the_19_bit_cut_passes_its_gradient_through():
    x = np.ones((256, 256), DTYPES["float8_e4m3fn"])

    def run(scale):
        options = {"x2_scale": f32([1 + 2**-15]), "target": "950", "output_dtype": f32}
        return aj.quant_matmul(x[:1], x[:, :1], x1_scale=scale, **options).sum()

    assert jax.value_and_grad(run)(f32([1])) == (256, 256 * (1 + 2**-15))


@pytest.mark.parametrize("dtype", quick_cases(["float16", "bfloat16"], "float16"))
def test_16_bit_operands_through_a_stepwise_sum(rng, dtype):
    x1, x2 = (draw(rng, *shape).astype(DTYPES[dtype]) for shape in ((M, 256), (256, N)))
    weights = rng.integers(-3, 4, (RANKS, 1, N)).astype(f32)
    expected = (weights[:, 0] @ x2.astype(f32).mT).astype(DTYPES[dtype])
    for driver in ("pmap", "serial"):
        run = functools.partial(aj.simulate, target="A3", driver=driver)
        gradient = jax.grad(lambda x1, run=run: (run(x1, x2).astype(f32) * weights).sum())(x1)
        np.testing.assert_array_equal(gradient, expected, strict=True)


@pytest.mark.parametrize("mode", quick_cases(MAPS, "shard_map"))
def test_the_gradient_of_an_ordered_sum_is_an_all_gather(rng, mode):
    run = MAPS[mode](functools.partial(aj.reduce_scatter, axis_name=AXIS, order="ring"))
    cotangent = rng.normal(size=(RANKS, 1, N)).astype(f32)
    (gradient,) = jax.vjp(run, draw(rng, M, N))[1](cotangent)
    np.testing.assert_array_equal(gradient, np.stack([cotangent[:, 0]] * RANKS))


@pytest.mark.parametrize("mode", quick_cases(["pmap", "shard_map"], "pmap"))
def test_all_gather_matmul_gradients(rng, mode):
    floats, weights = channel(rng)[0], draw(rng, RANKS * M, N)

    def dense(x1, x2, bias, x1_scale, x2_scale):
        return x1_scale.reshape(1, -1, 1) * x2_scale * (x1.reshape(1, -1, K) @ x2 + bias[:, None])

    ours = MAPS[mode](lambda floats: aj.all_gather_matmul(**floats, axis_name=AXIS))
    gradients = (
        jax.jit(jax.grad(lambda x, f=f: (f(x) * weights).sum()))(floats)
        for f in (ours, lambda x: dense(**x))
    )
    jax.tree.map(np.testing.assert_array_equal, *gradients)


def test_differentiating_codes_raises_rather_than_rounding_the_gradient():
    def run(x):
        return aj.quant_matmul(x.astype(jnp.float8_e4m3fn), x, x1_scale=1.0).sum()

    with pytest.raises(aj.AscendError, match="codes have no gradient"):
        jax.grad(run)(np.ones((2, 2), f32))
