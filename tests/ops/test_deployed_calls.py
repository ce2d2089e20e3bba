"""The deployed matmuls give the very bits of an oracle that shares no code with the library."""

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles import deployed as oracle
from tests.oracles.deployed import BF16, F16, F32

INT4, E2M1 = ml_dtypes.int4, ml_dtypes.float4_e2m1fn
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
SIZES = (5, 0, 1, 7)  # Uneven, and one expert gets nothing.
E, M, N = len(SIZES), sum(SIZES), 64


def cases(names, values):
    """Parametrizes a test. The default suite runs its first and its last case."""
    values = [x if isinstance(x, tuple) else (x,) for x in values]
    middle = [pytest.param(*x, marks=pytest.mark.thorough) for x in values[1:-1]]
    names = [names] if isinstance(names, str) else names
    return pytest.mark.parametrize(names, [values[0], *middle, values[-1]])


@pytest.fixture
def rng():
    return np.random.default_rng(2718)


def codes(rng, dtype, *shape):
    """Integers over their whole range, or floats coarse enough to have exact sums."""
    if dtype in (np.int8, INT4):
        top = 128 if dtype == np.int8 else 8
        return rng.integers(-top, top, shape).astype(dtype)
    return (rng.integers(-12, 13, shape) / 2).astype(dtype)


def scales(rng, *shape, near=0.01):
    """Positive float32 values that use all their bits."""
    return (near * rng.uniform(0.5, 2, shape)).astype(F32)


def words_of(scale):
    """Scale words that keep all 32 bits, so that the operator has to cut them."""
    return scale.view(np.uint32).astype(np.int64)


def int_bias(rng, *shape):
    return rng.integers(-3000, 3000, shape).astype(np.int32)


def grouped(x, w, target, dtype, sizes=SIZES, **keywords):
    keywords |= {"group_list_type": "sizes", "output_dtype": np.dtype(dtype).name}
    return aj.grouped_matmul(x, w, np.int64(sizes), target=target, **keywords)


def one_card(x, w, target, dtype, **keywords):
    return aj.matmul(x, w, target=target, output_dtype=np.dtype(dtype).name, **keywords)


def in_groups(k, groups):
    return {"group_size": k // groups} if groups > 1 else {}


def assert_same_bits(actual, expected):
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


@cases(("dtype", "k", "groups"), [(F16, 70, 1), (BF16, 256, 1), (F16, 1024, 4), (BF16, 768, 3)])
def test_w4a8(rng, dtype, k, groups):
    x, w = codes(rng, np.int8, M, k), codes(rng, INT4, k, N)
    words = words_of(scales(rng, groups, N) if groups > 1 else scales(rng, N))
    s1 = scales(rng, M, 1) if groups > 1 else scales(rng, M)
    c = oracle.w4a8_correction(w, words)
    y = one_card(x, w, "A2", dtype, x1_scale=s1, x2_scale=words, bias=c, **in_groups(k, groups))
    assert_same_bits(y, oracle.w4a8(x, w, words, s1, c, dtype))


@cases("near", [200, 1e-8])  # Saturated, and subnormal.
def test_w4a8_digit_sums_have_the_range_of_float16(rng, near):
    x, w = codes(rng, np.int8, M, 128), codes(rng, INT4, 128, N)
    words, s1 = words_of(scales(rng, N, near=near)), scales(rng, M)
    c = scales(rng, N, near=100 * near)  # Not the true correction: it is used as given.
    y = one_card(x, w, "A2", BF16, x1_scale=s1, x2_scale=words, bias=c)
    assert_same_bits(y, oracle.w4a8(x, w, words, s1, c, BF16))


@cases(
    ("dtype", "k", "groups", "has_offset"),
    [(BF16, 192, 1, False), (F16, 1024, 4, False), (BF16, 768, 3, False), (F16, 128, 1, True)],
)
def test_grouped_w4a8(rng, dtype, k, groups, has_offset):
    x, w = codes(rng, np.int8, M, k), codes(rng, INT4, E, k, N)
    words = words_of(scales(rng, E, groups, N))
    c = np.stack([oracle.w4a8_correction(w[e], words[e]) for e in range(E)])
    s1 = scales(rng, M, 1) if has_offset else scales(rng, M)
    offset = scales(rng, E, 1, N) - F32(0.01) if has_offset else None
    call = {"x1_scale": s1, "x2_scale": words, "x2_offset": offset, "bias": c}
    y = grouped(x, w, "A2", dtype, **call, **in_groups(k, groups))
    experts = {"w": w, "words": words, "correction": c, "offset": offset}
    expected = oracle.by_expert(oracle.w4a8, SIZES, {"x": x, "s1": s1}, experts, dtype=dtype)
    assert_same_bits(y, expected)


@cases(("dtype", "groups"), [(F16, 1), (BF16, 1), (BF16, 3)])
def test_grouped_w4a8_without_a_correction(rng, dtype, groups):
    k = 256 * groups
    x, w, s1 = codes(rng, np.int8, M, k), codes(rng, INT4, E, k, N), scales(rng, M)
    words = words_of(scales(rng, E, groups, N) * rng.choice(F32([-1, 1]), N))
    y = grouped(x, w, "A2", dtype, x1_scale=s1, x2_scale=words, **in_groups(k, groups))
    model = oracle.unsplit if groups > 1 else oracle.w4a8_unsplit_per_channel
    rows, experts = {"x": x, "s1": s1}, {"w": w, "words": words}
    assert_same_bits(y, oracle.by_expert(model, SIZES, rows, experts, dtype=dtype))


@cases("target", ["A2", "950"])
def test_w4a4(rng, target):
    x, w, b = codes(rng, INT4, M, 66), codes(rng, INT4, 66, N), int_bias(rng, N)
    s1, s2 = scales(rng, M), scales(rng, N, near=20)
    y = one_card(x, w, target, F16, x2_scale=words_of(s2), bias=b)
    assert_same_bits(y, oracle.cut_scale(x, w, s2, F16, b))

    # This float bias cancels the first row, which then shows every float32 rounding.
    cancelling = -oracle.whole_scales(x, w, s2, F32, s1)[0]
    for dtype, bias in ((F16, b), (BF16, cancelling)):
        y = one_card(x, w, target, dtype, x1_scale=s1, x2_scale=s2, bias=bias)
        assert_same_bits(y, oracle.whole_scales(x, w, s2, dtype, s1, bias))


@cases(("dtype", "groups", "has_s1"), [(BF16, 1, False), (F16, 1, True), (F16, 4, True)])
def test_grouped_w4a4(rng, dtype, groups, has_s1):
    x, w = codes(rng, INT4, M, 256), codes(rng, INT4, E, 256, N)
    words = words_of(scales(rng, E, groups, N) if groups > 1 else scales(rng, E, N))
    s1 = scales(rng, M) if has_s1 else None
    y = grouped(x, w, "A2", dtype, x1_scale=s1, x2_scale=words, **in_groups(256, groups))
    rows, experts = {"x": x, "s1": s1}, {"w": w, "words": words}
    assert_same_bits(y, oracle.by_expert(oracle.unsplit, SIZES, rows, experts, dtype=dtype))


@cases(("dtype", "experts"), [(F16, ()), (F16, (E,)), (BF16, (E,))])
def test_w4a8_mx_with_a_tiny_bias(rng, dtype, experts):
    x, w = codes(rng, E4M3, M, 128), codes(rng, E2M1, *experts, N, 128)
    s1 = rng.integers(116, 118, (M, 2, 2)).astype(np.uint8)
    s2 = rng.integers(116, 119, (*experts, N, 2, 2)).astype(np.uint8)
    b = (rng.integers(-2000, 2000, (*(experts or (1,)), N)) * 2.0**-24).astype(dtype)
    call = {"x1_scale": s1, "x2_scale": s2, "bias": b, "transpose_x2": True}
    if experts:
        rows, each = {"x": x, "s1": s1}, {"stored_w": w, "s2": s2, "bias": b}
        expected = oracle.by_expert(oracle.w4a8_mx, SIZES, rows, each, dtype=dtype)
        assert_same_bits(grouped(x, w, "950", dtype, **call), expected)
    else:
        y = one_card(x, w, "950", dtype, **call, group_size=(1, 1, 32))
        assert_same_bits(y, oracle.w4a8_mx(x, w, s1, s2, dtype, b))


@cases(("dtype", "transposed"), [(F32, False), (BF16, True)])
def test_grouped_fp8_in_blocks(rng, dtype, transposed):
    x, w = codes(rng, E4M3, M, 416), codes(rng, E4M3, E, 416, 160)
    s1, s2 = scales(rng, M, 4), scales(rng, E, 4, 2)
    x2, x2_scale = (w.swapaxes(1, 2), s2.swapaxes(1, 2)) if transposed else (w, s2)
    call = {"x1_scale": s1, "x2_scale": x2_scale, "transpose_x2": transposed}
    y = grouped(x, x2, "950", dtype, **call, group_size=(1, 128, 128))
    rows, experts = {"x": x, "s1": s1}, {"w": w, "s2": s2}
    assert_same_bits(y, oracle.by_expert(oracle.blocks, SIZES, rows, experts, dtype=dtype))


@cases(
    ("kind", "dtype", "shape", "packed", "near"),
    [
        (np.int8, BF16, (E,), False, 0.01),
        (np.int8, F16, (E, 1), False, 1),  # Saturates.
        (np.int8, F16, (E, N), True, 1),  # Saturates.
        (np.int8, BF16, (E, 1), True, 0.01),
        (E4M3, F32, (E,), False, 0.01),
        (E5M2, F16, (E, N), True, 400),  # Overflows to Inf.
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_grouped_scale_is_cut_without_x1_scale(rng, kind, dtype, shape, packed, near):
    x, w, s2 = codes(rng, kind, M, 96), codes(rng, kind, E, 96, N), scales(rng, *shape, near=near)
    b = int_bias(rng, E, N) if kind == np.int8 else None
    y = grouped(x, w, "950", dtype, x2_scale=words_of(s2) if packed else s2, bias=b)
    experts = {"w": w, "s2": s2, "bias": b}
    assert_same_bits(y, oracle.by_expert(oracle.cut_scale, SIZES, {"x": x}, experts, dtype=dtype))


@cases(
    ("kind", "dtype", "shape", "has_s1", "bias"),
    [
        (np.int8, BF16, (E,), False, F32),
        (np.int8, F16, (E, 1), True, np.int32),
        (E4M3, F32, (E,), True, None),
        (E5M2, F32, (E, N), False, None),
    ],
)
def test_grouped_scale_stays_whole(rng, kind, dtype, shape, has_s1, bias):
    x, w, s2 = codes(rng, kind, M, 96), codes(rng, kind, E, 96, N), scales(rng, *shape)
    s1 = scales(rng, M) if has_s1 else None
    b = None if bias is None else int_bias(rng, E, N).astype(bias)
    y = grouped(x, w, "950", dtype, x1_scale=s1, x2_scale=s2, bias=b)
    rows, experts = {"x": x, "s1": s1}, {"w": w, "s2": s2, "bias": b}
    assert_same_bits(y, oracle.by_expert(oracle.whole_scales, SIZES, rows, experts, dtype=dtype))


@cases(
    ("sizes", "s1_shape", "s2_shape"),
    [
        (SIZES, (E,), (E,)),
        (SIZES, (E, 1), (E, N)),
        (SIZES, (E, 1), (E, 1)),
        ((3, 0, 1, 0), (E,), (E, 1)),  # As many rows as experts, so these scales are per token.
    ],
)
def test_grouped_fp8_with_an_x1_scale_for_each_expert(rng, sizes, s1_shape, s2_shape):
    x, w = codes(rng, E4M3, sum(sizes), 96), codes(rng, E5M2, E, 96, N)
    s1, s2 = scales(rng, *s1_shape), scales(rng, *s2_shape)
    y = grouped(x, w, "950", F32, sizes, x1_scale=s1, x2_scale=s2)
    if s1_shape == (len(x),):
        model, rows, experts = oracle.whole_scales, {"x": x, "s1": s1}, {"w": w, "s2": s2}
    elif s2_shape == (E, N):
        model, rows, experts = oracle.whole_scales, {"x": x}, {"w": w, "s1": s1, "s2": s2}
    else:
        model, rows, experts = oracle.cut_scale, {"x": x}, {"w": w, "s2": s2 * s1}
    assert_same_bits(y, oracle.by_expert(model, sizes, rows, experts, dtype=F32))


def test_an_x1_scale_that_fits_both_rows_and_experts_is_refused(rng):
    x, w = codes(rng, E4M3, E, 96), codes(rng, E5M2, E, 96, N)
    with pytest.raises(aj.AscendError, match="could be for either") as refusal:
        grouped(x, w, "950", F32, (3, 0, 1, 0), x1_scale=scales(rng, E, 1), x2_scale=scales(rng, E))
    assert refusal.value.status is None


@cases("target", ["A2", "950"])
def test_grouped_float32(rng, target):
    x = (rng.integers(-(2**15), 2**15, (M + 2, 32)) / 2**15).astype(F32)  # Two spare rows.
    w, b = codes(rng, F32, E, 32, N), codes(rng, F32, E, N)
    expected = oracle.by_expert(oracle.unscaled, SIZES, {"x": x}, {"w": w, "bias": b})
    assert_same_bits(grouped(x, w, target, F32, bias=b), expected)
    assert_same_bits(grouped(x[:0], w, target, F32, (0,) * E, bias=b), expected[:0])


@cases("dtype", [F16, BF16])
def test_grouped_int4_with_offsets(rng, dtype):
    x, w = rng.integers(-1, 2, (M, 128)).astype(dtype), codes(rng, INT4, E, 128, N)
    scale = rng.uniform(0.5, 1, (E, 4, N)).astype(dtype)
    # No shifted code is near zero, which keeps the sums exact.
    offset = (rng.integers(-2, 2, (E, 4, N)) + rng.uniform(0.25, 0.75, (E, 4, N))).astype(dtype)
    y = grouped(x, w, "A2", dtype, x2_scale=scale, x2_offset=offset, group_size=32)
    experts = {"w": w, "scale": scale, "offset": offset}
    assert_same_bits(y, oracle.by_expert(oracle.a2_weight_only, SIZES, {"x": x}, experts))


@cases("target", ["A2", "950"])
def test_int8_output(rng, target):
    x, w, b = codes(rng, INT4, M, 32), codes(rng, INT4, E, 32, N), int_bias(rng, E, N) // 8
    x, w, s2 = x.astype(np.int8), w.astype(np.int8), scales(rng, E, N, near=0.5)
    s2[:, ::2] = 0.5001  # Cut to a half, so every odd sum is a tie.
    offset = rng.integers(-256, 256, (E, N))
    words = words_of(s2) | (offset & 511) << 37 | 1 << 46
    for mine in (words[0], words[0, :1]):
        y = one_card(x, w[0], target, np.int8, x2_scale=mine, bias=b[0])
        assert_same_bits(y, oracle.int8_output(x, w[0], mine, b[0]))
    y = grouped(x, w, target, np.int8, x2_scale=words, bias=b)
    experts = {"w": w, "words": words, "bias": b}
    assert_same_bits(y, oracle.by_expert(oracle.int8_output, SIZES, {"x": x}, experts))


@cases(
    ("target", "k", "n", "transposed"),
    [("A2", 512, 256, True), ("950", 512, 256, True), ("950", 300, 130, False)],
)
def test_int8_in_blocks(rng, target, k, n, transposed):
    x, w = codes(rng, np.int8, 3, k), codes(rng, np.int8, k, n)
    s1, s2 = scales(rng, 3, -(-k // 128)), scales(rng, -(-k // 128), 2)
    # The bias cancels the first row, which then shows the order of the additions.
    b = -oracle.blocks(x, w, s1, s2, F32)[0]
    x2, x2_scale = (w.T, s2.T) if transposed else (w, s2)
    call = {"x1_scale": s1, "x2_scale": x2_scale, "bias": b, "transpose_x2": transposed}
    y = one_card(x, x2, target, BF16, **call, group_size=(1, 128, 128))
    assert_same_bits(y, oracle.blocks(x, w, s1, s2, BF16, b, bias_first=target == "A2"))


def test_figures_that_can_be_checked_by_hand():
    """These pin the oracle as well as the library."""

    def check(y, model, rows, experts, values, **shared):
        expected = oracle.by_expert(model, (1, 1), rows, experts, **shared)
        assert (expected.astype(F32) == F32(values).reshape(-1, 1)).all()
        assert_same_bits(y, expected)

    x, w = np.ones((2, 256), E4M3), np.ones((2, 256, 128), E4M3)
    s1, s2 = np.ones((2, 2), F32), F32([[[1], [2]], [[4], [8]]])
    y = grouped(x, w, "950", BF16, (1, 1), x1_scale=s1, x2_scale=s2)  # Shapes imply the blocks.
    check(y, oracle.blocks, {"x": x, "s1": s1}, {"w": w, "s2": s2}, [384, 1536], dtype=BF16)

    w = np.full((2, N, 256), 1.5, E2M1)
    s1, s2 = np.full((2, 4, 2), 127, np.uint8), np.full((2, N, 4, 2), 126, np.uint8)
    y = grouped(x, w, "950", BF16, (1, 1), x1_scale=s1, x2_scale=s2, transpose_x2=True)
    check(y, oracle.w4a8_mx, {"x": x, "s1": s1}, {"stored_w": w, "s2": s2}, 192, dtype=BF16)

    x, w = np.ones((2, 256), F16), np.tile([[-8], [7]], (2, 128, N)).astype(INT4)
    scale, offset = np.ones((2, 2, N), F16), np.full((2, 2, N), 8, F16)
    y = grouped(x, w, "A2", F16, (1, 1), x2_scale=scale, x2_offset=offset, group_size=128)
    check(y, oracle.a2_weight_only, {"x": x}, {"w": w, "scale": scale, "offset": offset}, 1920)
