"""One rank's partial against the NumPy oracle, bit for bit."""

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.matmul import Case
from tests.oracles.numbers import DTYPES, assert_same
from tests.selection import quick_cases

pytestmark = pytest.mark.usefixtures("either_carrier")
E4M3, E5M2, HIF8, E2M1 = "float8_e4m3fn", "float8_e5m2", "hifloat8", "float4_e2m1fn"
F16, BF16, F32 = "float16", "bfloat16", "float32"
BLOCK = (128, 128)

PUBLISHED = [
    Case(F16, F16, bias=F16, out=F16),
    Case(BF16, BF16, bias=F32, transpose=True),
    Case(F32, BF16, bias=BF16, out=F32),
    Case(E4M3, E5M2, "tensor", "tensor", F32, F32),
    Case(HIF8, HIF8, "tensor", "tensor", F32, F16, transpose=True),
    Case("int8", "int8", "channel", "channel", F32, F32, shape=(24, 2100, 33)),
    Case("int8", "int8", None, "channel", BF16, transpose=True),
    Case("int8", "int8", "channel", "word", F32, F16),
    Case(E4M3, E4M3, None, "channel", out=F32),
    Case(E5M2, "int8", "channel", "tensor", F32, F32),
    Case(F16, "int8", None, "channel", F32, F32),
    Case(E4M3, E4M3, BLOCK, BLOCK, F32, F32, shape=(515, 290, 515)),
    Case(HIF8, HIF8, (1, 128), BLOCK, out=F16, transpose=True, shape=(24, 290, 601)),
    Case(E4M3, E5M2, (1, 16), (7, 16), F32, F16, shape=(515, 290, 515)),
    Case("int8", "int8", (5, 32), (7, 32), out=F32, transpose=True, shape=(515, 290, 515)),
    Case(E5M2, E4M3, (1, 16), (7, 16), F32, F16, transpose=True, shape=(40, 290, 6600)),
    Case("int8", "int8", (5, 48), (7, 48), F32, F32),
    Case(E4M3, E5M2, "channel", BLOCK, F32, F32),
    Case(BF16, E4M3, None, BLOCK, out=F32, transpose=True),
    Case(E4M3, E5M2, "mx", "mx", F32, F32, shape=(24, 270, 301)),
    Case(E4M3, E4M3, "mx", "mx", transpose=True),
    Case(E2M1, E2M1, "mx", "mx", F32, F16, transpose=True, shape=(24, 270, 133)),
    Case(F32, E2M1, None, "mx", out=F32),
]
CHIPS = [
    Case("int8", "int8", "channel", "channel", F32, F16, target="A2", shape=(200, 290, 400)),
    Case("int8", "int8", None, "channel", BF16, BF16, transpose=True, target="A3"),
    Case("int8", "int8", "channel", "word", F16, F16, target="A2"),
    Case("int8", "int8", None, "word", None, F16, target="A3"),
    Case(E4M3, E5M2, "tensor", "tensor", F32, F32, target="950"),
    Case(HIF8, HIF8, BLOCK, BLOCK, None, F32, target="950"),
    Case(E2M1, E2M1, "mx", "mx", F32, F32, transpose=True, target="950"),
]


QUICK = [
    "float16-float16-float16-float16-(24,290,133)",
    "float8_e4m3fn-float8_e5m2-tensor-tensor-float32-float32-(24,290,133)",
    "int8-int8-channel-channel-float32-float32-(24,2100,33)",
    "float8_e5m2-float8_e4m3fn-(1,16)-(7,16)-float32-float16-True-(40,290,6600)",
    "float8_e4m3fn-float8_e4m3fn-mx-mx-bfloat16-True-(24,290,133)",
    "int8-int8-channel-word-float16-float16-(24,290,133)-A2",
]


@pytest.mark.parametrize("case", quick_cases(PUBLISHED + CHIPS, *QUICK))
def test_partial_equals_the_oracle(rng, case):
    arrays, options = case.draw(rng, 1)
    own = {name: x[0] for name, x in arrays.items()}
    assert_same(aj.quant_matmul(**own, **options), case.partial(**own))


@pytest.mark.parametrize("k", quick_cases([1024, 1026, 65534], "65534"))
@pytest.mark.parametrize(
    ("m", "transpose"),
    quick_cases([(4, False), (72, False), (72, True)], "(4, False)", "(72, True)"),
)
def test_int8_is_exact_with_extreme_values(rng, m, k, transpose):
    x1 = rng.choice(np.int8([-128, -127, 127]), (m, k))
    x2 = np.stack([x1[0], -np.maximum(x1[1], -127), np.full(k, -128, np.int8)], 1)
    x1[2], x1[3] = -128, np.repeat(np.int8([127, -127]), k // 2)
    x1[3, -1] = -126  # A huge running sum that cancels to a small one.
    expected = (x1.astype(np.int64) @ x2.astype(np.int64)).astype(np.float32)
    assert expected[3, 2] == -128
    options = {"x2_scale": np.ones((1, 3), F32), "transpose_x2": transpose, "output_dtype": F32}
    assert_same(aj.quant_matmul(x1, x2.T if transpose else x2, **options), expected)


def test_a_long_int8_sum_is_not_left_to_float32():
    x1, x2 = np.full((72, 8192), 127, np.int8), np.full((8192, 72), 127, np.int8)
    y = aj.quant_matmul(x1, x2, x2_scale=np.ones((1, 72), F32), output_dtype=F32)
    assert_same(y, np.full((72, 72), 8192 * 127**2, F32))


@pytest.mark.parametrize("k", quick_cases([128, 384, 1152], "128"))
def test_a_per_block_sum_starts_from_plus_zero(k):
    scale = np.ones((1, k // 128), F32)
    x = np.zeros((2, k), DTYPES[E4M3])
    y = aj.quant_matmul(x, x.T, x1_scale=-scale, x2_scale=scale.T, output_dtype=F32)
    assert_same(y, np.zeros((2, 2), F32))


def mx_product(x1, x2, codes1, codes2):
    """Each block of x1 (m, k) and of x2 (n, k) takes its scale code."""
    quantizer = aj.Quantizer(E5M2, "mx")
    a, b = (
        aj.QuantizedArray.from_codes(np.asarray(x).astype(DTYPES[E5M2]), np.uint8(codes), quantizer)
        for x, codes in ((x1, codes1), (x2, codes2))
    )
    return np.asarray(aj.quant_matmul(a, b, output_dtype=F32))


@pytest.mark.parametrize("value", quick_cases([1.0, 2.0**-16, 57344.0], "57344.0"))
def test_mx_is_right_for_every_pair_of_scale_codes(value):
    codes = np.arange(256)[:, None]
    x = np.full((256, 32), value)
    with np.errstate(over="ignore"):
        expected = (32 * value**2 * 2.0 ** (codes + codes.T - 254)).astype(np.float32)
    if jax.default_backend() == "cpu":  # A GPU keeps subnormal results.
        expected[expected < 2.0**-126] = 0
    expected[255], expected[:, 255] = np.nan, np.nan
    assert_same(mx_product(x, x, codes, codes), expected)


@pytest.mark.parametrize("value", quick_cases([1.0, 2.0**-16, 57344.0], "57344.0"))
def test_mx_is_right_on_both_sides_of_the_switch_to_summing_by_blocks(value):
    x = np.full((1, 64), value)
    alternating = x * np.repeat([1, -1, 1, -1], 16)
    pairs = [(c, 254 - c) for c in range(255)] + [(c, c + d) for c in range(254) for d in (0, 1)]
    for first, second in pairs:
        codes = [[first] * 2], [[second] * 2]
        block = 32 * value**2 * 2.0 ** (first + second - 254)
        if 2.0**-126 <= block < 2.0**127:
            assert mx_product(x, x, *codes) == 2 * block, (first, second)
        assert mx_product(alternating, x, *codes) == 0, (first, second)


@pytest.mark.parametrize("transpose", quick_cases([False, True], "False"))
def test_mx_summed_by_blocks_equals_the_oracle(rng, transpose):
    case = Case(E4M3, E5M2, "mx", "mx", F32, F16, transpose, shape=(150, 270, 33))
    arrays, options = case.draw(rng, 1)
    own = {name: x[0] for name, x in arrays.items()}
    expected = case.partial(**own)
    for name, shift in (("x1_scale", -125), ("x2_scale", 125)):  # The products stay the same.
        own[name] = (own[name].view(np.uint8) + np.int32(shift)).astype(np.uint8)
    assert_same(aj.quant_matmul(**own, **options), expected)


def test_mx_codes_0_and_254_give_1_in_either_order():
    x = np.ones((1, 96))
    assert mx_product(x, x, [[0, 254, 127]], [[254, 0, 127]]) == 96


@pytest.mark.parametrize(
    "code", quick_cases([0, 16, 17], "0", "17")
)  # From 17 on, every E5M2 value folds.
def test_one_value_under_a_tiny_mx_scale_counts_on_either_side(code):
    sparse, codes = np.zeros((5, 64)), np.zeros((5, 2))
    sparse[3, 40], codes[3, 1] = 2.0**-16, code
    ones, large = np.ones((4, 64)), np.full((4, 2), 170)
    expected = np.zeros((5, 4), F32)
    expected[3] = 2.0 ** (code + 170 - 254 - 16)
    assert_same(mx_product(sparse, ones, codes, large), expected)
    assert_same(mx_product(ones, sparse, large, codes), expected.T)


def test_mx_zero_blocks_add_nothing_whatever_their_scale():
    x = np.repeat([[0, 0, 1]], 32, axis=1)
    assert mx_product(x, np.ones((1, 96)), [[0, 254, 127]], [[127, 130, 127]]) == 32
    assert np.isnan(mx_product(x, np.ones((1, 96)), [[255, 0, 127]], [[127] * 3]))


@pytest.mark.parametrize(
    "granularity",
    ["channel", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("tensor", "mx", (1, 32)))],
)
def test_zero_rows_give_zero_and_nan_reaches_the_product(granularity):
    quantizer = aj.Quantizer(E4M3, granularity)
    x, w = np.ones((3, 64), np.float32), aj.quantize(np.ones((64, 2)), quantizer, axis=0)
    x[0] = 0
    assert aj.quant_matmul(aj.quantize(x, quantizer), w).tolist() == [[0, 0], [64, 64], [64, 64]]
    for special in (np.nan, np.inf):
        x[1, 5] = special
        assert np.isnan(aj.quant_matmul(aj.quantize(x, quantizer), w)[1]).all()


def test_quantized_arrays_may_have_different_blocks(rng):
    x1, x2 = rng.integers(-9, 9, (6, 100), np.int8), rng.integers(-9, 9, (7, 100), np.int8)
    s1, s2 = 2.0 ** rng.integers(-2, 3, (3, 3)), 2.0 ** rng.integers(-2, 3, (3, 4))
    a = aj.QuantizedArray.from_codes(x1, s1, aj.Quantizer("int8", (2, 48)))
    b = aj.QuantizedArray.from_codes(x2, s2, aj.Quantizer("int8", (3, 32)))
    left, right = (
        x1 * s1.repeat(2, 0).repeat(48, 1)[:, :100],
        x2 * s2.repeat(3, 0).repeat(32, 1)[:7, :100],
    )
    assert_same(aj.quant_matmul(a, b, output_dtype=F32), (left @ right.T).astype(np.float32))
