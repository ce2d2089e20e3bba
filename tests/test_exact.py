"""Canaries: each guard against XLA's rewrites, on an expression that XLA is known to rewrite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascendjax._src import exact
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


def test_widen_keeps_the_rounding_that_made_a_bfloat16():
    a, b = jnp.full(64, 256, jnp.bfloat16), jnp.ones(64, jnp.bfloat16)
    assert_same(jax.jit(lambda a, b: exact.widen(a + b))(a, b), np.full(64, 256, np.float32))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_round_to_rounds_the_value_and_not_the_gradient(abc, dtype):
    a, cotangent = abc[:2]
    value, pull_back = jax.vjp(jax.jit(lambda a: exact.round_to(a, dtype)), a)
    assert_same(value, a.astype(dtype).astype(np.float32))
    assert_same(pull_back(cotangent)[0], cotangent)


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
