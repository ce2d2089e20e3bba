"""Compares the operators with `ascendjax.reference`, bit for bit, on inputs whose sums are exact.

Each case compiles once and then takes many seeded draws. Other tests compare the operators with
NumPy oracles, so these tests check the reference too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import reference
from tests.mapping import AXIS, MAPS
from tests.oracles.numbers import assert_same
from tests.selection import quick_cases

E4M3, E5M2, E2M1 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
DRAWS = 20


class Case(NamedTuple):
    formula: str
    x1: str
    x2: str
    shape: tuple[int, int, int] = (4, 70, 5)  # m, k, n
    group_size: tuple[int, int, int] | None = None
    transpose_x2: bool = False
    without: str = ""

    def __str__(self):
        return "-".join(str(field).replace(" ", "") for field in self if field)


def small_integers(rng, shape, dtype):
    if dtype == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    values = rng.integers(-4, 5, shape).astype(np.float32)
    if dtype == "hifloat8":
        return np.asarray(aj.encode(values, dtype, saturate=True))
    return values.astype(jnp.dtype(dtype))


def draw(rng, case, *, round_scales=False):
    """The reference's arguments. Float scales and the bias use every bit unless `round_scales`."""
    m, k, n = case.shape

    def floats(*shape):
        values = rng.choice([-2, 0.5, 1, 3], shape) if round_scales else rng.normal(size=shape)
        return values.astype(np.float32)

    def codes(*shape):
        return rng.integers(126, 130, (*shape, 2), np.uint8)

    rows, columns, depth = case.group_size or (128, 128, 128)
    blocks, pairs = -(-k // depth), -(-k // 64)
    scales = {
        "unquantized": (),
        "per_tensor": (floats(1), floats(1)),
        "per_channel": (floats(m, 1), floats(1, n)),
        "per_block": (floats(-(-m // rows), blocks), floats(blocks, -(-n // columns))),
        "mx": (codes(m, pairs), codes(pairs, n)),
    }[case.formula]
    arrays = {
        "x1": small_integers(rng, (m, k), case.x1),
        "x2": small_integers(rng, (k, n), case.x2),
        "bias": floats(n),
        **dict(zip(("x1_scale", "x2_scale"), scales, strict=False)),
    }
    return {name: None if name == case.without else x for name, x in arrays.items()}


def by_formula(case, arrays):
    values = {x: aj.decode(arrays[x], "hifloat8") for x in ("x1", "x2") if case.x1 == "hifloat8"}
    options = {"group_size": case.group_size} if case.group_size else {}
    return getattr(reference, case.formula)(**(arrays | values), **options)


def by_operator(case, arrays, operator=aj.quant_matmul, output_dtype="float32"):
    if case.transpose_x2:
        arrays = arrays | {"x2": arrays["x2"].T}
        if case.formula in ("per_block", "mx"):
            arrays["x2_scale"] = arrays["x2_scale"].swapaxes(0, 1)
    return operator(
        **arrays,
        group_size=case.group_size,
        transpose_x2=case.transpose_x2,
        x1_dtype=case.x1,
        x2_dtype=case.x2,
        output_dtype=output_dtype,
    )


@pytest.mark.usefixtures("either_carrier")
class TestEachRouteOfTheDot:
    @pytest.mark.parametrize(
        "case",
        quick_cases(
            [
                Case("unquantized", "float16", "float16"),
                Case("unquantized", "bfloat16", "bfloat16", transpose_x2=True, without="bias"),
                Case("per_tensor", E4M3, E5M2),
                Case("per_tensor", "hifloat8", "hifloat8", transpose_x2=True),
                Case("per_channel", "int8", "int8", (65, 70, 3)),
                Case("per_channel", "bfloat16", "int8", without="x1_scale"),
                Case("per_block", E4M3, E4M3, (130, 260, 3)),
                Case("per_block", "int8", "int8", (4, 70, 5), (1, 2, 8), transpose_x2=True),
                Case("mx", E2M1, E2M1, transpose_x2=True),
            ],
            "per_channel-bfloat16-int8-(4,70,5)-x1_scale",
        ),
    )
    def test_a_partial_has_the_formulas_bits(self, rng, case):
        both = jax.jit(lambda arrays: (by_operator(case, arrays), by_formula(case, arrays)))
        for _ in range(DRAWS):
            assert_same(*both(draw(rng, case)))

    def test_mx_with_scales_from_the_whole_range(self, rng):
        case = Case("mx", E4M3, E5M2, without="bias")
        both = jax.jit(lambda arrays: (by_operator(case, arrays), by_formula(case, arrays)))
        outputs = []
        for first in (0, 1, 8, 40, 126, 200, 245, 251, 252):
            for second in (0, 60, 126, 190, 252, 252 - first):
                arrays = draw(rng, case)  # Its codes are 126 to 129.
                arrays["x1_scale"] = arrays["x1_scale"] - np.uint8(126) + np.uint8(first)
                arrays["x2_scale"] = arrays["x2_scale"] - np.uint8(126) + np.uint8(second)
                actual, expected = both(arrays)
                assert_same(actual, expected)
                outputs.append(expected)
        assert all(seen(outputs).any() for seen in (np.isnan, np.isinf, np.logical_not))


def test_a_per_block_output_of_several_tiles(rng):
    case = Case("per_block", E5M2, E4M3, (515, 20, 520), (128, 128, 8))
    both = jax.jit(lambda arrays: (by_operator(case, arrays), by_formula(case, arrays)))
    assert_same(*both(draw(rng, case)))


def test_closed_over_constants_give_the_bits_of_arguments(rng):
    """JAX 0.10 would fold the blocks' terms into constants, and add those in another order."""
    case = Case("per_block", E4M3, E4M3, (32, 200, 1), (1, 1, 50), without="bias")
    arrays, f = draw(rng, case), functools.partial(by_formula, case)
    assert_same(jax.jit(lambda: f(arrays))(), jax.jit(f)(arrays))


def test_an_int8_sum_past_float32s_integers_is_rounded_once(rng):
    x1, x2 = rng.integers(100, 128, (2, 4, 8192), np.int8)
    expected = (x1.astype(np.int64) @ x2.T).astype(np.float32)
    assert_same(reference.per_channel(x1, x2.T, None, np.ones((1, 4))), expected)


def test_mx_takes_scales_of_the_e8m0_dtype():
    x, scale = np.ones((1, 40), jnp.dtype(E4M3)), np.array([[[0.5, 4]]], jnp.float8_e8m0fnu)
    assert jax.jit(reference.mx)(x, x.T, scale, scale).item() == 32 * 0.25 + 8 * 16


def assert_same_gradients(rng, operator, formula, arrays):
    """Compares the pullbacks to every float argument. A zero may have either sign."""
    floats = ("float16", "bfloat16", "float32")
    free = {name: x for name, x in arrays.items() if x is not None and x.dtype.name in floats}
    output = jax.eval_shape(formula, arrays)
    cotangent = small_integers(rng, output.shape, output.dtype.name)

    def pull_back(f):
        return jax.jit(lambda free: jax.vjp(lambda a: f(arrays | a), free)[1](cotangent)[0])(free)

    actual, expected = pull_back(operator), pull_back(formula)
    for name in free:
        assert np.any(expected[name])
        np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)


@pytest.mark.parametrize(
    "case",
    quick_cases(
        [
            Case("unquantized", "bfloat16", "bfloat16"),
            Case("per_tensor", "float32", "float16"),
            Case("per_channel", "int8", "int8"),
            Case("per_block", "float32", "bfloat16", group_size=(3, 2, 32), transpose_x2=True),
            Case("mx", "float32", "float32"),
        ],
        "unquantized-bfloat16-bfloat16-(4,70,5)",
    ),
)
def test_a_partial_has_the_formulas_gradients(rng, case):
    operator, formula = (functools.partial(f, case) for f in (by_operator, by_formula))
    assert_same_gradients(rng, operator, formula, draw(rng, case, round_scales=True))


def over_ranks(case, mode, output_dtype):
    """The operator and the reference, on arrays with a leading rank axis."""
    fused = functools.partial(aj.matmul_reduce_scatter, axis_name=AXIS)
    return (
        MAPS[mode](lambda a: by_operator(case, a, fused, output_dtype)),
        MAPS[mode](lambda a: reference.reduce_scatter(by_formula(case, a), AXIS, output_dtype)),
    )


def draw_ranks(rng, case):
    ranks = [draw(rng, case, round_scales=True) for _ in range(4)]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *ranks)


@pytest.mark.parametrize(
    ("case", "mode", "output_dtype"),
    quick_cases(
        [
            (Case("unquantized", "float16", "float16"), "pmap", "float16"),
            (Case("per_tensor", E4M3, E5M2), "pmap", "bfloat16"),
            (Case("per_channel", "int8", "int8"), "pmap", "bfloat16"),
            (Case("per_block", E4M3, E4M3, group_size=(1, 2, 32)), "pmap", "float16"),
            (Case("mx", E4M3, E4M3), "pmap", "bfloat16"),
            (Case("per_block", E4M3, E4M3, group_size=(1, 2, 32)), "shard_map", "float16"),
            (Case("mx", E4M3, E4M3), "vmap", "bfloat16"),
        ],
        "unquantized-pmap",
        "per_tensor-pmap",
        "per_channel-pmap",
        "per_block-pmap",
        "mx-pmap",
        name=lambda case: f"{case[0].formula}-{case[1]}",
    ),
)
def test_the_sum_over_ranks_has_the_formulas_bits(rng, case, mode, output_dtype):
    operator, formula = (
        f if mode == "pmap" else jax.jit(f) for f in over_ranks(case, mode, output_dtype)
    )
    for _ in range(DRAWS):
        arrays = draw_ranks(rng, case)
        assert_same(np.asarray(operator(arrays)), formula(arrays))


@pytest.mark.parametrize("dtype", quick_cases(["float16", "bfloat16"], "float16"))
def test_each_partial_is_rounded_before_the_sum(rng, dtype):
    partials = rng.normal(size=(2, 64, 1024)).astype(np.float32)
    expected = partials.astype(jnp.dtype(dtype)).astype(np.float32).sum(0).astype(jnp.dtype(dtype))
    actual = jax.jit(MAPS["vmap"](lambda p: reference.reduce_scatter(p, AXIS, dtype)))(partials)
    assert_same(actual.reshape(64, 1024), expected)


def test_the_sum_over_ranks_has_the_formulas_gradients(rng):
    case = Case("per_channel", "float32", "float32")
    assert_same_gradients(rng, *over_ranks(case, "pmap", "bfloat16"), draw_ranks(rng, case))
