"""Canaries: each guard against XLA's rewrites, on an expression that XLA is known to rewrite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascendjax._src import exact
from ascendjax._src.gradients import straight_through
from tests.oracles.numbers import assert_same


@pytest.fixture
def abc(rng):
    return rng.normal(size=(3, 64, 64)).astype(np.float32)


def test_pin_stops_a_fused_multiply_add(abc):
    a, b, c = abc
    assert_same(jax.jit(lambda a, b, c: exact.pin(a * b) + c)(a, b, c), a * b + c)


def test_pin_stops_it_after_an_integer_conversion(abc):
    count, c, scale = (abc[0] * 1e4).astype(np.int32), abc[2], np.float32(0.0123)
    result = jax.jit(lambda i, c: exact.pin(i.astype(jnp.float32) * scale) + c)(count, c)
    assert_same(result, count.astype(np.float32) * scale + c)


def test_pin_stops_constants_from_merging(abc):
    c1, c2 = np.float32(0.3), np.float32(1.7)
    assert_same(jax.jit(lambda a: exact.pin(a * c1) * c2)(abc[0]), abc[0] * c1 * c2)


@pytest.mark.parametrize("transform", [jax.jit, lambda f: jax.jit(jax.vmap(f))])
def test_divide_is_not_a_multiplication_by_the_reciprocal(abc, transform):
    a, b, top = abc[0], abc[1][:, :1], np.float32(448)
    assert_same(transform(exact.divide)(a, b), a / b)
    assert_same(transform(lambda a: exact.divide(a, top))(a), a / top)


@pytest.mark.parametrize("ulps", [-3, -1, 0, 1, 3])
def test_an_approximate_quotient_is_corrected(rng, ulps):
    bits = rng.integers(0, 2**32, (2, 100_000), dtype=np.uint32)
    # These quotients lie on and beside powers of two.
    bits[1, :5000] = bits[0, :5000] + rng.integers(-3, 4, 5000).astype(np.uint32)
    a, b = bits.view(np.float32)
    with np.errstate(all="ignore"):
        sizes = np.abs([a, b, a / b])
    a, b = (x[((sizes > 2.0**-125) & (sizes < 2.0**127)).all(0)] for x in (a, b))
    rough = ((a / b).view(np.int32) + np.int32(ulps)).view(np.float32)
    assert_same(jax.jit(exact.correct_quotient)(a, b, rough), a / b)


def test_special_quotients_are_left_as_they_are():
    values = np.float32([0, -0.0, 1, -(2.0**127), 2.0**-126, np.inf, -np.inf, np.nan])
    a, b = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        assert_same(jax.jit(exact.correct_quotient)(a, b, a / b), a / b)


def test_a_corrected_quotient_has_the_gradient_of_a_division():
    gradient = jax.grad(lambda a, b: exact.correct_quotient(a, b, a / b), (0, 1))
    assert gradient(np.float32(3), np.float32(2)) == (0.5, -0.75)


@pytest.mark.parametrize(("dtype", "large"), [(jnp.bfloat16, 256), (jnp.float16, 2048)])
def test_widen_keeps_the_rounding_that_made_a_16_bit_float(dtype, large):
    a, b = jnp.full(64, large, dtype), jnp.ones(64, dtype)
    assert_same(jax.jit(lambda a, b: exact.widen(a + b))(a, b), np.full(64, large, np.float32))


def test_every_float16_widens_with_its_sign_and_its_gradient():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    value, tangent = jax.jvp(jax.jit(exact.widen_sign_apart), (x,), (np.ones_like(x),))
    with np.errstate(invalid="ignore"):
        assert_same(value, x.astype(np.float32))
    np.testing.assert_array_equal(np.signbit(value), np.signbit(x))
    assert_same(tangent, np.ones(x.shape, np.float32))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_round_to_rounds_the_value_and_not_the_gradient(abc, dtype):
    a, cotangent = abc[:2]
    value, pull_back = jax.vjp(jax.jit(lambda a: exact.round_to(a, dtype)), a)
    assert_same(value, a.astype(dtype).astype(np.float32))
    assert_same(pull_back(cotangent)[0], cotangent)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_round_to_survives_a_sum(rng, dtype):
    x = rng.normal(size=(2, 64, 1024)).astype(np.float32)
    result = jax.jit(lambda x: exact.round_to(x, dtype).sum(0))(x)
    assert_same(result, x.astype(dtype).astype(np.float32).sum(0))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_straight_through_with_one_argument_mapped(in_axes):
    def f(x):
        value, surrogate = (x if axis == 0 else x[0] for axis in in_axes)
        mapped = jax.vmap(straight_through, in_axes)
        return exact.pin(mapped(jax.lax.stop_gradient(value), 2 * surrogate)).sum()

    expected = [[2, 2]] * 3 if in_axes[1] == 0 else [[6, 6], [0, 0], [0, 0]]
    assert jax.grad(f)(np.ones((3, 2), np.float32)).tolist() == expected


def test_straight_through_keeps_second_derivatives_inside_a_scan():
    def cube(x):
        def step(total, _):
            return total + exact.round_to(x * total, jnp.float16) ** 2, None

        return jax.lax.scan(step, np.float32(1), length=1)[0] * x

    assert jax.grad(jax.grad(cube))(np.float32(3)) == 18


def test_power_of_two_is_exact():
    exponents = np.arange(-126, 128, dtype=np.int32)
    assert_same(jax.jit(exact.power_of_two)(exponents), (2.0**exponents).astype(np.float32))


def test_ldexp_keeps_subnormals_and_specials(rng):
    bits = rng.integers(0, 2**32, 50_000, dtype=np.uint32)
    bits[:10_000] &= 0x807FFFFF
    x = np.append(bits.view(np.float32), np.float32([0, -0.0, np.inf, -np.inf]))
    exponent = rng.integers(-260, 260, x.size, dtype=np.int32)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float64) * 2.0**exponent).astype(np.float32)
    assert_same(jax.jit(exact.ldexp)(x, exponent), expected)
