import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import Quantizer
from tests.oracles import numbers
from tests.oracles.numbers import DTYPES, assert_same, raw

E4M3, E5M2, E2M1 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
MX = Quantizer(E4M3, "mx")
f32 = np.float32


def block_scale(amax, quantizer, source):
    top = f32(quantizer.dst_type_max or numbers.grid(quantizer.format)[-1])
    if quantizer.granularity == "mx":
        if not np.isfinite(amax):
            return np.nan
        if quantizer.scale_rule == "floor":
            wanted = math.frexp(amax)[1] - math.frexp(top)[1] if amax else -127
        else:
            if quantizer.format == E2M1:  # This kernel holds amax in bfloat16.
                cut = (amax.view(np.uint32) & 0xFFFF0000).view(f32)
                amax = f32(amax.astype(jnp.bfloat16)) if source == np.float16 else cut
            wanted = math.ceil(math.log2(float(amax * (f32(1) / top)) or 2.0**-127))
        return 2.0 ** max(wanted, -127)
    if isinstance(quantizer.granularity, str):
        return amax * (f32(1) / top)
    capped = quantizer.min_scale and np.isfinite(amax)
    return min(amax / top, f32(1) / f32(quantizer.min_scale)) if capped else amax / top


def oracle(x, quantizer):
    """The values of the codes and the grid of scales, block by block, with k last."""
    x, source = x.astype(f32), x.dtype
    named = {"tensor": x.shape, "channel": (1, x.shape[1]), "mx": (1, 32)}
    rows, columns = named.get(quantizer.granularity, quantizer.granularity)
    values = np.zeros(x.shape)
    grid = np.zeros((-(-x.shape[0] // rows), -(-x.shape[1] // columns)))
    for i, j in np.ndindex(grid.shape):
        where = np.s_[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
        grid[i, j] = scale = block_scale(np.abs(x[where]).max(), quantizer, source)
        with np.errstate(all="ignore"):
            quotient = x[where] / (np.float64 if quantizer.granularity == "mx" else f32)(scale)
        if not (quantizer.scale_rule == "floor" and scale == 2.0**-127):
            values[where] = numbers.round_saturating(quotient, quantizer.format, quantizer.rounding)
    return values, grid, grid.repeat(rows, 0).repeat(columns, 1)[: x.shape[0], : x.shape[1]]


@pytest.mark.parametrize(
    ("quantizer", "axis", "dtype"),
    [
        (Quantizer("int8", "channel"), 1, "float16"),
        (Quantizer(E4M3, "channel"), 0, "float32"),
        (Quantizer("hifloat8", "channel", dst_type_max=15), 1, "float32"),
        (Quantizer(E5M2, "tensor"), 1, "bfloat16"),
        (Quantizer(E4M3, (1, 128)), 0, "float32"),
        (Quantizer("int8", (5, 48)), 0, "float32"),
        (Quantizer("hifloat8", (128, 128), dst_type_max=224), 1, "bfloat16"),
        (Quantizer(E4M3, (2, 64), min_scale=100), 1, "float32"),
        (MX, 1, "bfloat16"),
        (Quantizer(E5M2, "mx", scale_rule="ceil"), 0, "float32"),
        (Quantizer(E2M1, "mx", rounding="floor"), 0, "float16"),
        (Quantizer(E2M1, "mx", scale_rule="ceil"), 1, "float32"),
    ],
    ids=str,
)
def test_quantize_equals_a_loop_over_blocks(rng, quantizer, axis, dtype):
    x = rng.normal(size=(141, 200)) * 2.0 ** rng.integers(-6, 6, (141, 1))
    x[10:20] = 0
    if quantizer.granularity != "tensor":
        x[30, 3], x[50, 199], x[70, 40] = np.nan, np.inf, -np.inf
    x = x.astype(DTYPES[dtype])
    q = aj.quantize(x if axis else x.T, quantizer, axis=axis)
    values, grid, spread = oracle(x, quantizer)
    k_last = (lambda a: np.asarray(a)) if axis else (lambda a: np.asarray(a).swapaxes(0, 1))
    np.testing.assert_array_equal(numbers.values(k_last(q.codes), quantizer.format), values)
    if quantizer.granularity == "mx":
        paired = np.pad(grid, [(0, 0), (0, 1)], constant_values=2.0**-127).reshape(141, 4, 2)
        np.testing.assert_array_equal(numbers.values(k_last(q.scale), "float8_e8m0fnu"), paired)
    elif quantizer.granularity == "tensor":
        assert_same(q.scale, grid.astype(f32).ravel())
    else:
        assert_same(k_last(q.scale), grid.astype(f32))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(k_last(q.dequantize()), (values * spread).astype(f32))


@pytest.mark.parametrize("rule", ["floor", "ceil"])
@pytest.mark.parametrize("format", [E4M3, E2M1])
def test_mx_over_the_whole_range_of_float32(rng, format, rule):
    quantizer = Quantizer(format, "mx", scale_rule=rule)
    x = (rng.uniform(-1, 1, (277, 32)) * 2.0 ** np.arange(-149, 128)[:, None]).astype(f32)
    edges = numbers.grid(format)[-1] * 2.0 ** np.array([[-127], [-126], [0]])
    near = (raw(edges.astype(f32)).astype(np.int32) + np.arange(-3, 4, dtype=np.int32)).view(f32)
    x = np.concatenate([x, near.reshape(-1, 1).repeat(32, 1)])
    q = aj.quantize(x, quantizer)
    values, grid, spread = oracle(x, quantizer)
    np.testing.assert_array_equal(numbers.values(q.scale[:, :, 0], "float8_e8m0fnu"), grid)
    np.testing.assert_array_equal(numbers.values(q.codes, format), values)
    np.testing.assert_array_equal(q.dequantize(), (values * spread).astype(f32))


def test_a_static_scale_saturates_and_keeps_nan():
    x = f32([[1, 1000], [np.nan, 1], [np.inf, 1]])
    q = aj.quantize(x, Quantizer("int8", "channel"), scale=0.5)
    assert_same(q.dequantize(), f32([[1, 63.5], [np.nan] * 2, [np.nan] * 2]))
    q = aj.quantize(x, MX, scale=np.uint8(127))
    assert_same(q.dequantize(), f32([[1, 448], [np.nan] * 2, [np.nan] * 2]))


@pytest.mark.thorough
@pytest.mark.parametrize("granularity", ["tensor", "channel", "mx", (2, 32)])
def test_a_stack_from_vmap_dequantizes_like_its_members(rng, granularity):
    x = (rng.normal(size=(2, 70, 3)) * [[[1]], [[100]]]).astype(f32)

    def quantize(x):
        return aj.quantize(x, Quantizer(E4M3, granularity), axis=0)

    assert_same(jax.vmap(quantize)(x).dequantize(), np.stack([quantize(a).dequantize() for a in x]))


@pytest.mark.thorough
def test_empty_arrays():
    for granularity in ("tensor", "channel", "mx", (2, 32)):
        q = aj.quantize(np.zeros((0, 40), f32), Quantizer(E4M3, granularity))
        assert_same(q.dequantize(), np.zeros((0, 40), f32))


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_ties_are_not_moved_by_a_reciprocal(self):
        top = np.random.default_rng(0).uniform(1, 2, (64, 1)).astype(f32)
        x = np.concatenate([top, top * (f32(1) / f32(127)) * np.arange(0.5, 126, dtype=f32)], 1)
        quantizer = Quantizer("int8", "channel")
        q = self.variant(lambda x: aj.quantize(x, quantizer))(x)
        np.testing.assert_array_equal(q.codes, oracle(x, quantizer)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Quantizer("float16", "tensor"), "int8"),
        (lambda: Quantizer("float8_e8m0fnu", "tensor"), "for scales"),
        (lambda: Quantizer("int8", "mx"), "MX elements"),
        (lambda: Quantizer("int8", "token"), "per-token"),
        (lambda: Quantizer("int8", (0, 128)), "at least 1"),
        (lambda: Quantizer("int8", "tensor", scale_rule="ceil"), "scale_rule applies"),
        (lambda: Quantizer(E4M3, "mx", scale_rule="round"), "'ceil'"),
        (lambda: Quantizer("int8", "tensor", min_scale=2), "min_scale applies"),
        (lambda: Quantizer("int8", "tensor", dst_type_max=15), "dst_type_max applies"),
        (lambda: Quantizer("hifloat8", "tensor", dst_type_max=40000), "32768"),
        (lambda: aj.quantize(np.ones(4), "int8"), "Quantizer"),
        (lambda: aj.quantize(np.ones(4, np.int8), MX), "from_codes"),
        (lambda: aj.quantize(np.ones(4), MX, axis=1), "axis"),
        (lambda: aj.quantize(1.0, MX), "0-d"),
        (lambda: aj.quantize(np.ones((4, 0)), MX), "nothing along"),
        (lambda: aj.quantize(np.ones((4, 4, 4)), Quantizer(E4M3, (2, 2)), axis=0), "last two"),
        (
            lambda: aj.quantize(np.ones((4, 4)), Quantizer(E4M3, "channel"), scale=np.ones(3)),
            r"\(4, 1\)",
        ),
        (
            lambda: jax.grad(lambda x: aj.quantize(x, MX).dequantize().sum())(jnp.ones(4)),
            "fake_quantize",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(aj.AscendError, match=message):
        call()


def test_equivalent_quantizers_are_equal():
    spelled = Quantizer(jnp.float8_e4m3fn, "mx", rounding="ties_even", scale_rule="floor")
    assert len({MX, spelled}) == 1
    assert Quantizer("int8", [1, 128], min_scale=0) == Quantizer("INT8", (1, 128))
