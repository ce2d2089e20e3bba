import chex
import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.formats.table import FORMATS
from tests.oracles import numbers
from tests.oracles.numbers import DTYPES, ELEMENT_FORMATS, assert_same, raw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
E8M0 = "float8_e8m0fnu"
PATTERNS = np.arange(2**16, dtype=np.uint16)
HALVES = [PATTERNS.view(np.float16), PATTERNS.view(ml_dtypes.bfloat16)]


def hard_inputs(format):
    """Every 16-bit value, and each tie of the format with its float32 neighbours."""
    points = numbers.grid(format)
    ties = ((points[1:] + points[:-1]) / 2).astype(np.float32)
    around = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([*(x.astype(np.float32) for x in HALVES), ties, *around])


@pytest.mark.parametrize("format", [*ELEMENT_FORMATS, "int4", E8M0])
def test_decode_gives_the_value_of_every_code(format):
    expected = numbers.table(format).astype(np.float32)
    codes = np.arange(len(expected), dtype=np.uint8)
    assert_same(aj.decode(codes, format), expected)
    assert_same(jax.jit(lambda c: aj.decode(c, format))(codes.view(DTYPES[format])), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_format_values_and_range_are_correct(name):
    format, expected = FORMATS[name], numbers.table(name).astype(np.float32)
    assert_same(format.values(), expected)
    finite = expected[np.isfinite(expected)]
    assert (format.min, format.max) == (finite.min(), finite.max())


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_encode_equals_ml_dtypes_on_every_16_bit_pattern(format):
    for x in HALVES:
        expected = raw(x.astype(DTYPES[format]))
        if format == "float4_e2m1fn":
            expected = np.where(np.isnan(x), 0, expected)
        np.testing.assert_array_equal(raw(aj.encode(x, format, saturate=False)), expected)


@pytest.mark.parametrize(("format", "theirs"), [("hifloat8", "hifloat8"), (E8M0, "float8_e8m0")])
def test_codecs_equal_en_dtypes(format, theirs):
    dtype = getattr(pytest.importorskip("en_dtypes"), theirs)
    for x in [*HALVES, hard_inputs(format)]:
        if format == E8M0:  # Below the least value, en_dtypes gives NaN and the chip code 0.
            x = x[~((x > 0) & (x.astype(np.float64) < 2.0**-127))]
        expected = x.astype(np.float32).astype(dtype)
        np.testing.assert_array_equal(raw(aj.encode(x, format, saturate=False)), raw(expected))
    assert_same(aj.decode(raw(expected), format), expected.astype(np.float32))


@pytest.mark.parametrize("rounding", [None, "ties_even", "ties_away", "floor"])
@pytest.mark.parametrize("format", [*ELEMENT_FORMATS, "int4"])
def test_saturating_encode_equals_a_search_of_the_values(format, rounding):
    x = hard_inputs(format)
    codes = aj.encode(x, format, saturate=True, rounding=rounding)
    assert codes.dtype == DTYPES[format]
    expected = numbers.round_saturating(x, format, rounding)
    np.testing.assert_array_equal(numbers.values(codes, format), expected)
    assert not raw(codes)[np.isnan(x)].any()


def test_saturating_encode_equals_gfloat():
    x = HALVES[0][~np.isnan(HALVES[0])]
    expected = gfloat.round_ndarray(gfloat.formats.format_info_ocp_e4m3, x.astype(float), sat=True)
    assert_same(
        aj.decode(aj.encode(x, "float8_e4m3fn", saturate=True)), expected.astype(np.float32)
    )


@pytest.mark.parametrize(
    ("format", "saturate", "x", "expected"),
    [
        ("float8_e4m3fn", False, [464, 465, -1000], [448, np.nan, np.nan]),
        ("hifloat8", False, [40959, 40960, -np.inf, np.nan], [32768, np.inf, -np.inf, np.nan]),
        ("hifloat8", False, [2.0**-23, 2.0**-24, -0.0, -1e-9], [2.0**-22, 0, 0, 0]),
        ("int8", False, [127.5, 300, -300, 2.0**23 + 3], [-128, 44, -44, 3]),
        ("int8", False, [2.0**29 + 64, 2.0**31 - 128, 2.0**31], [64, -128, 0]),
        ("int8", False, [np.inf, -np.inf, np.nan, 1e30], [127, -128, 0, 0]),
        (E8M0, True, [-3.9, np.inf, np.nan, 0], [2, 2.0**127, np.nan, 2.0**-127]),
        (E8M0, False, [-3.9, np.inf, 1.9, 0], [np.nan, np.nan, 1, np.nan]),
    ],
)
def test_edges_of_the_range(format, saturate, x, expected):
    codes = aj.encode(np.float32(x), format, saturate=saturate)
    assert_same(aj.decode(codes, format), np.float32(expected))


def test_e8m0_rounded_to_nearest_equals_ml_dtypes():
    x = HALVES[1][~((HALVES[1] > 0) & (HALVES[1].astype(np.float64) < 2.0**-126))]
    codes = aj.encode(x, E8M0, saturate=False, rounding="ties_even")
    np.testing.assert_array_equal(raw(codes), raw(x.astype(DTYPES[E8M0])))


def test_float64_is_rounded_once():
    x = np.array([17 + 1e-9, 19 - 1e-9, -17 - 1e-9, 17, 1e300, -1e-300, np.nan])
    result = aj.decode(aj.encode(x, "float8_e4m3fn", saturate=True))
    assert_same(result, np.float32([18, 18, -18, 16, 448, -0.0, 0]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_hybrid_rounding_follows_the_vendors_rule(rng, dtype):
    x = (rng.normal(size=20_000) * 2.0 ** rng.integers(-25, 13, 20_000)).astype(dtype)
    x = np.append(x, dtype([16, 256, 0, 15.5]))
    size = np.abs(x).astype(np.float64)
    points = numbers.grid("hifloat8")
    index = np.searchsorted(points, size, "right") - 1
    below, above = points[index], points[np.minimum(index + 1, len(points) - 1)]
    fraction = (size - below) / (above - below)
    if dtype == np.float32:
        up = np.floor(fraction * 2**14) >= raw(x) % 2**14
    else:
        up = np.floor(fraction * 4) >= 2 * (raw(x) % 2) + 1
    up = np.where((size >= 2.0**-3) & (size < 2.0**4), fraction >= 0.5, up) & (size >= 2.0**-23)
    codes = aj.encode(x, "hifloat8", saturate=True, rounding="hybrid")
    np.testing.assert_array_equal(
        aj.decode(codes, "hifloat8"), np.sign(x) * np.where(up, above, below)
    )


@pytest.mark.thorough
@pytest.mark.parametrize("format", [*ELEMENT_FORMATS, E8M0])
def test_stochastic_rounding_is_unbiased(rng, format):
    points, draws = numbers.grid(format), 20_000
    index = np.append(
        rng.integers(1, len(points) - 1, 12), np.searchsorted(points, 0) + (format == E8M0)
    )
    share = np.append(rng.uniform(size=11), [0, 0.002])
    x = (points[index] + share * (points[index + 1] - points[index])).astype(np.float32)
    codes = aj.encode(
        np.tile(x, (draws, 1)), format, saturate=True, rounding="stochastic", key=jax.random.key(0)
    )
    rounded = numbers.values(codes, format)
    went_up = rounded == points[index + 1]
    assert (went_up | (rounded == points[index])).all()
    assert (np.abs(went_up.mean(0) - share) <= 4 * np.sqrt(share * (1 - share) / draws)).all()


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_codes_round_trip(self):
        codes = np.arange(256, dtype=np.uint8)
        again = self.variant(
            lambda c: aj.encode(aj.decode(c, "hifloat8"), "hifloat8", saturate=False)
        )
        np.testing.assert_array_equal(again(codes), codes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aj.decode(np.zeros(2, np.uint8)), "format="),
        (lambda: aj.decode(np.zeros(2, np.float32)), "type of codes"),
        (lambda: aj.decode(np.zeros(2, np.int8), "hifloat8"), "Only uint8"),
        (lambda: aj.decode(np.uint8([0x21]), "float4_e2m1fn"), "unpack_fp4"),
        (lambda: aj.encode(1.0, "fp7", saturate=True), "hifloat8"),
        (lambda: aj.encode(1.0, ml_dtypes.float8_e4m3, saturate=True), "float8_e4m3fn"),
        (lambda: aj.encode(1j, "int8", saturate=True), "real"),
        (lambda: aj.encode(1.0, "int8", saturate="no"), "True or False"),
        (lambda: aj.encode(1.0, "int8", saturate=True, rounding="hybrid"), "ties_even"),
        (lambda: aj.encode(1.0, "int8", saturate=True, rounding="stochastic"), "key"),
        (lambda: aj.encode(1.0, "int8", saturate=True, rounding="stochastic", key=3), "key"),
        (
            lambda: jax.grad(lambda x: aj.decode(aj.encode(x, "int8", saturate=True)))(1.0),
            "fake_quantize",
        ),
        (lambda: jax.grad(lambda x: aj.decode(x.astype(jnp.float8_e5m2)))(1.0), "no gradient"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(aj.AscendError, match=message):
        call()


def test_traced_packed_fp4_is_nan_and_not_a_wrong_number():
    result = jax.jit(lambda c: aj.decode(c, "float4_e2m1fn"))(np.uint8([0x21, 0x01]))
    assert_same(result, np.float32([np.nan, 0.5]))


@pytest.mark.parametrize(
    ("format", "saturate", "integers", "expected"),
    [
        ("int8", True, [2**32 + 5, 2**31, -(2**33)], [127, 127, -128]),
        ("int8", False, [2**32 + 5, 2**24 + 1, -(2**24) - 3], [5, 1, -3]),
        ("int4", False, [2**32 + 5, 2**24 + 9, -(2**24) - 3], [5, -7, -3]),
        ("float8_e4m3fn", True, [2**32 + 5, 2**31, -(2**33)], [448, 448, -448]),
        (E8M0, True, [2**40, 2**25 - 1, 2**63 - 1], [2**40, 2**24, 2**62]),
    ],
)
def test_wide_integers_are_not_truncated_or_rounded_twice(format, saturate, integers, expected):
    codes = aj.encode(np.int64(integers), format, saturate=saturate)
    assert aj.decode(codes).tolist() == expected


def test_traced_integers_are_rounded_once():
    encode = jax.jit(lambda x: aj.encode(x, E8M0, saturate=True))
    assert aj.decode(encode(np.int32([2**25 - 1, 2**31 - 1, 3]))).tolist() == [2**24, 2**30, 2]
