"""Vector instructions feed the operator under one pmap, as they do in a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import vector
from tests.mapping import AXIS
from tests.oracles.numbers import assert_same
from tests.selection import quick_cases

LOW_HALVES = [0x5555555555555555] * 2
M, K, N = 8, 256, 6


def mx_exponents(x, max_exponent):
    """The E8M0 code of each 32 bfloat16 values of a row."""
    bits = x.view(jnp.uint16).ravel()
    fields = aj.ands(bits, bits, 0x7F80, bits.size)
    largest = fields.reshape(len(x), -1, 32).max(axis=-1) >> 7
    codes = jnp.maximum(largest, max_exponent) - max_exponent
    return jnp.where(largest == 255, 255, codes).astype(jnp.uint8)


def truncate_arrays(scales):
    h = scales.view(jnp.uint16)
    return aj.ands(h, h, 0xE000, mask=LOW_HALVES, repeat_time=len(h) // 128).view(jnp.float32)


def truncate_in_a_buffer(scales):
    view = vector.LocalTensor(32, "float32", len(scales))
    h, ub = view.reinterpret("uint16"), vector.UnifiedBuffer.zeros().write(view, scales)
    ub = aj.ands(h, h, 0xE000, mask=LOW_HALVES, repeat_time=len(scales) // 64, buffer=ub)
    return ub.read(view)


@pytest.mark.parametrize(
    ("format", "max_exponent"),
    quick_cases(
        [("float8_e4m3fn", 8), ("float8_e5m2", 15), ("float4_e2m1fn", 2)],
        "float8_e4m3fn",
        name=lambda case: case[0],
    ),
)
def test_mx_exponents_from_ands_are_those_of_quantize(rng, format, max_exponent):
    ranks, mx = 4, aj.Quantizer(format, "mx")
    sizes = 2.0 ** rng.integers(-6, 7, (M, ranks * K // 32)).repeat(32, axis=1)
    x = rng.normal(size=sizes.shape) * sizes
    x[0, :32], x[0, 32:64], x[0, 64:96] = 0, 2.0**-130, -(2.0**-126)
    x[1, 5], x[2, 300] = np.nan, -np.inf
    x = x.astype(jnp.bfloat16)
    whole = aj.quantize(x, mx)
    w = aj.split_k(aj.quantize(rng.normal(size=(N, ranks * K)), mx), ranks)

    def kernel(x, w):
        exponents = mx_exponents(x, max_exponent)
        qx = aj.quantize(x, mx, scale=exponents)
        return exponents, aj.matmul_reduce_scatter(qx, w, axis_name=AXIS, target="950")

    exponents, y = jax.pmap(kernel, axis_name=AXIS)(aj.split_k(x, ranks), w)
    expected = np.asarray(whole.scale).view(np.uint8).reshape(M, -1)
    np.testing.assert_array_equal(np.hstack(np.asarray(exponents)), expected)
    assert expected[0, :3].tolist() == [0, 0, 0]
    assert expected[1, 0] == expected[2, 9] == 255
    assert_same(y, aj.simulate(aj.split_k(whole, ranks), w, target="950"))
    assert np.isnan(np.float32(y)).reshape(M, N).any(axis=1).nonzero()[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    "truncate",
    quick_cases(
        [truncate_arrays, truncate_in_a_buffer], "truncate_arrays", name=lambda f: f.__name__
    ),
)
def test_scales_truncated_by_a_bitwise_mask_are_the_950s(rng, truncate):
    ranks = 2  # One addition, so the order of the rank sum does not matter.
    x1, x2 = (
        rng.integers(-8, 9, (ranks, *shape)).astype(jnp.float8_e4m3fn) for shape in ((M, K), (K, N))
    )
    s1, s2 = rng.uniform(0.01, 2, (2, ranks, 192)).astype(np.float32)

    def kernel(x1, x2, s1, s2):
        def product(a, b, target):
            options = {"output_dtype": "float32", "target": target, "axis_name": AXIS}
            return aj.matmul_reduce_scatter(x1, x2, x1_scale=a, x2_scale=b, **options)

        scales, own = truncate(s1 * s2), (s1[-1:], s2[-1:])
        by_ands = product(np.ones(1, np.float32), scales[-1:], None)
        return scales, by_ands, product(*own, "950"), product(*own, None)

    scales, by_ands, chip, untruncated = jax.pmap(kernel, axis_name=AXIS)(x1, x2, s1, s2)
    fraction, exponent = np.frexp(s1 * s2)
    assert_same(scales, np.ldexp(np.trunc(fraction * 2**11), exponent - 11))
    assert_same(scales, aj.aclnn.unpack_scale(aj.aclnn.pack_scale(s1 * s2)))
    assert_same(by_ands, chip)
    assert (np.asarray(untruncated) != np.asarray(chip)).mean() > 0.9
