"""The guards against XLA's rewrites: a canary for each, then their values and gradients."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ascendjax._src import exact
from ascendjax._src.gradients import straight_through
from tests.oracles.numbers import assert_same, raw


@pytest.fixture
def abc(rng):
    return rng.normal(size=(3, 64, 64)).astype(np.float32)


def canary(expression, guard, plain, *arguments, expected):
    """`expression(guard, *arguments)` must be right, and wrong with `plain` for the guard.

    Where XLA leaves the plain form alone, the check of the guard proves nothing, so the test skips.
    """

    def run(step):
        return np.asarray(jax.jit(lambda *arrays: expression(step, *arrays))(*arguments))

    assert_same(run(guard), expected)
    if np.array_equal(raw(run(plain)), raw(np.asarray(expected))):
        pytest.skip(f"JAX {jax.__version__} is right without the guard on this processor")


def identity(x):
    return x


def to_float32(x):
    return x.astype(jnp.float32)


@pytest.mark.parametrize("guard", [exact.pin, lambda x: exact.round_to(x, jnp.float32)])
def test_pin_stops_a_fused_multiply_add(abc, guard):
    a, b, c = abc
    canary(lambda pin, a, b, c: pin(a * b) + c, guard, identity, a, b, c, expected=a * b + c)


def test_pin_stops_a_fused_multiply_add_after_an_integer_conversion(abc):
    count, c, scale = (abc[0] * 1e4).astype(np.int32), abc[2], np.float32(0.0123)

    def scale_and_add(pin, count, c):
        return pin(to_float32(count) * scale) + c

    canary(scale_and_add, exact.pin, identity, count, c, expected=to_float32(count) * scale + c)


def test_pin_stops_constants_from_merging(abc):
    a, c1, c2 = abc[0], np.float32(0.3), np.float32(1.7)
    canary(lambda pin, a: pin(a * c1) * c2, exact.pin, identity, a, expected=a * c1 * c2)


@pytest.mark.parametrize("transform", [identity, jax.vmap])
def test_divide_by_a_constant_does_not_use_a_reciprocal(abc, transform):
    a, top = abc[0], np.float32(448)

    def quotient(divide, a):
        return transform(lambda a: divide(a, top))(a)

    canary(quotient, exact.divide, jnp.divide, a, expected=a / top)


@pytest.mark.parametrize("transform", [identity, jax.vmap])
def test_divide_by_a_column_does_not_use_a_reciprocal(abc, transform):
    a, b = abc[0], abc[1][:, :1]
    canary(lambda f, a, b: transform(f)(a, b), exact.divide, jnp.divide, a, b, expected=a / b)


def test_widen_keeps_the_rounding_that_made_a_bfloat16(abc):
    a, b, _ = abc.astype(jnp.bfloat16)
    expected = to_float32(a + b)
    canary(lambda widen, a, b: widen(a + b), exact.widen, to_float32, a, b, expected=expected)


def test_round_to_survives_a_sum(rng):
    x = rng.normal(size=(2, 64, 1024)).astype(np.float32)

    def casts(x, dtype):
        return to_float32(x.astype(dtype))

    def total(round_to, x):
        return round_to(x, jnp.bfloat16).sum(0)

    canary(total, exact.round_to, casts, x, expected=total(casts, x))


def test_opaque_keeps_the_order_of_a_transposed_constant(abc):
    stored = jnp.asarray(abc[0, :4, :8])

    def bits_in_a_loop(opaque, start):
        def step(index, _):
            return exact.to_bits(opaque(lax.dynamic_slice_in_dim(stored.T, 8 * index, 8)))

        return lax.fori_loop(0, 1, step, start)

    expected = abc[0, :4, :8].T.view(np.int32)
    canary(bits_in_a_loop, exact.opaque, identity, np.zeros_like(expected), expected=expected)


def test_opaque_keeps_an_addition_of_zeros():
    zeros = np.zeros(4, np.float32)
    canary(lambda opaque, x: opaque(zeros) + x, exact.opaque, identity, -zeros, expected=zeros)


def test_add_keeps_a_constant_zero_even_where_opaque_does_not():
    zeros = np.zeros((1, 1), np.float32)

    def plus_a_row(add, y):
        return add(y, exact.opaque(np.zeros(1, np.float32))[None, :])

    canary(plus_a_row, exact.add, jnp.add, -zeros, expected=zeros)


def test_to_unsigned_moves_nans_unchanged():
    codes = np.arange(256, dtype=np.uint8)

    def twice(convert, x):
        return jnp.concatenate([convert(x), convert(x)[::-1]]).view(jnp.uint8)

    expected = np.concatenate([codes, codes[::-1]])
    canary(twice, exact.to_unsigned, identity, codes.view(jnp.float8_e5m2), expected=expected)


def test_power_of_two_is_exact():
    exponents = np.arange(-126, 128, dtype=np.int32)

    def exp2(exponent):
        return jnp.exp2(to_float32(exponent))

    canary(operator.call, exact.power_of_two, exp2, exponents, expected=to_float32(2.0**exponents))


def test_ldexp_does_not_flush():
    x, exponent = np.float32([1e-40, 1]), np.int32([30, -140])
    canary(operator.call, exact.ldexp, jnp.ldexp, x, exponent, expected=np.ldexp(x, exponent))


def test_straight_through_keeps_second_derivatives_inside_a_scan():
    @jax.custom_jvp
    def by_custom_jvp(value, surrogate):
        return value

    by_custom_jvp.defjvp(lambda primals, tangents: (by_custom_jvp(*primals), tangents[1]))

    def second_derivative(join, x):
        def cube_plus_x(x):
            def step(total, _):
                return total + join(lax.stop_gradient(x * total), x * total) ** 2, None

            return lax.scan(step, np.float32(1), length=1)[0] * x

        return jax.grad(jax.grad(cube_plus_x))(x)

    x = np.float32(3)
    canary(second_derivative, straight_through, by_custom_jvp, x, expected=np.float32(18))


def test_float16_keeps_its_rounding_before_a_widening_and_a_sum(abc):
    """On a CPU, XLA keeps them unguarded too. `widen_float16_on_gpu` is the guard for a GPU."""
    a, b, _ = abc.astype(np.float16)
    assert_same(jax.jit(lambda a, b: exact.widen(a + b))(a, b), to_float32(a + b))
    x = abc[:2]
    total = jax.jit(lambda x: exact.round_to(x, jnp.float16).sum(0))(x)
    assert_same(total, to_float32(x.astype(np.float16)).sum(0))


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


@pytest.mark.thorough
def test_a_corrected_quotient_has_the_gradient_of_a_division():
    gradient = jax.grad(lambda a, b: exact.correct_quotient(a, b, a / b), (0, 1))
    assert gradient(np.float32(3), np.float32(2)) == (0.5, -0.75)


def test_every_float16_widens_with_its_sign_and_its_gradient():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    value, tangent = jax.jvp(jax.jit(exact.widen_float16_on_gpu), (x,), (np.ones_like(x),))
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


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_straight_through_with_one_argument_mapped(in_axes):
    def f(x):
        value, surrogate = (x if axis == 0 else x[0] for axis in in_axes)
        mapped = jax.vmap(straight_through, in_axes)
        return exact.pin(mapped(lax.stop_gradient(value), 2 * surrogate)).sum()

    expected = [[2, 2]] * 3 if in_axes[1] == 0 else [[6, 6], [0, 0], [0, 0]]
    assert jax.grad(f)(np.ones((3, 2), np.float32)).tolist() == expected


def test_ldexp_keeps_subnormals_and_specials(rng):
    bits = rng.integers(0, 2**32, 50_000, dtype=np.uint32)
    bits[:10_000] &= 0x807FFFFF
    x = np.append(bits.view(np.float32), np.float32([0, -0.0, np.inf, -np.inf]))
    exponent = rng.integers(-260, 260, x.size, dtype=np.int32)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float64) * 2.0**exponent).astype(np.float32)
    assert_same(jax.jit(exact.ldexp)(x, exponent), expected)
