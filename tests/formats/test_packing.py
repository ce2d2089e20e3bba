import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import aclnn
from tests.oracles.numbers import DTYPES, assert_same, raw


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_fp4_puts_the_even_index_in_the_low_nibble(array):
    codes = np.arange(16, dtype=np.uint8).reshape(2, 8).view(DTYPES["float4_e2m1fn"])
    packed = aclnn.pack_fp4(array(codes))
    assert_same(packed, np.uint8([[0x10, 0x32, 0x54, 0x76], [0x98, 0xBA, 0xDC, 0xFE]]))
    assert_same(aclnn.unpack_fp4(packed), codes)


@pytest.mark.parametrize(("dtype", "width"), [("int8", 32), ("bfloat16", 16)])
def test_fractal_nz_follows_its_index_formula(rng, dtype, width):
    matrix = rng.integers(1, 100, (37, 70)).astype(DTYPES[dtype])
    expected = np.zeros((-(-70 // width), 3, 16, width), matrix.dtype)
    for (i, j), value in np.ndenumerate(matrix):
        expected[j // width, i // 16, i % 16, j % width] = value
    for pack in (aclnn.pack_fractal_nz, jax.jit(aclnn.pack_fractal_nz)):
        assert_same(pack(matrix), expected)
    assert_same(aclnn.unpack_fractal_nz(expected[None], (37, 70)), matrix[None])


def test_group_size_has_k_in_its_low_bits():
    assert aclnn.pack_group_size((1, 2, 3)) == 0x0001_0002_0003
    assert aclnn.unpack_group_size(np.int64(0xFFFF_0002_0003)) == (65535, 2, 3)


def test_scale_words_truncate_or_round_to_even():
    bits = np.uint32([0x3F801FFF, 0x3F801000, 0x3F803000, 0xBF801001, 0x807FFFFF, 0x7F7FFFFF])
    truncated = [0x3F800000, 0x3F800000, 0x3F802000, 0xBF800000, 0x807FE000, 0x7F7FE000]
    rounded = [0x3F802000, 0x3F800000, 0x3F804000, 0xBF802000, 0x80000000, 0x7F800000]
    for mode, expected in enumerate([truncated, rounded]):
        words = aclnn.pack_scale(bits.view(np.float32), round_mode=mode)
        assert words.tolist() == [word | 1 << 46 for word in expected]
        assert raw(aclnn.unpack_scale(words)).tolist() == expected


def test_offsets_are_nine_bits_of_twos_complement():
    words = aclnn.pack_scale(1.0, [-1, 2.5, 999, -999])
    assert ((words >> 37) & 0x1FF).tolist() == [511, 2, 255, 256]


def test_untruncated_sign_extended_words_are_read():
    scale = np.float32([-1.2345678, 0.1])
    words = scale.view(np.int32).astype(np.int64)
    assert_same(aclnn.unpack_scale(words, truncate=False), scale)
    assert_same(raw(jax.jit(aclnn.unpack_scale)(words)), raw(scale) & np.uint32(0xFFFFE000))


@pytest.mark.parametrize(
    "call",
    [
        lambda: aclnn.pack_fp4(np.zeros(3, DTYPES["float4_e2m1fn"])),
        lambda: aclnn.pack_fp4([1, 2]),
        lambda: aclnn.unpack_fp4(np.zeros(2, np.int8)),
        lambda: aclnn.pack_fractal_nz(np.zeros((4, 4), np.float64)),
        lambda: aclnn.unpack_fractal_nz(np.zeros((1, 1, 16, 32), np.int8), (17, 32)),
        lambda: aclnn.pack_group_size((1, 1, 65536)),
        lambda: aclnn.pack_group_size((1, 32)),
        lambda: aclnn.unpack_group_size(2**48),
        lambda: aclnn.pack_scale(np.nan),
        lambda: aclnn.pack_scale([1, 2], [1, 2, 3]),
        lambda: aclnn.pack_scale(1.0, round_mode=2),
        lambda: jax.jit(aclnn.pack_scale)(1.0),
        lambda: aclnn.unpack_scale(np.ones(2, np.float32)),
    ],
)
def test_refusals(call):
    with pytest.raises(aj.AscendError):
        call()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_int4_packs_eight_to_a_word(rng, wrap):
    values = rng.integers(-8, 8, (16, 3)).T
    words = ((values.reshape(3, 2, 8) & 15) << (4 * np.arange(8))).sum(-1).astype(np.int32)
    packed = wrap(aj.aclnn.pack_int4)(values.astype(jnp.int4))
    np.testing.assert_array_equal(packed, words, strict=True)
    assert wrap(aj.aclnn.unpack_int4)(np.asfortranarray(words)).tolist() == values.tolist()


def test_int4_packing_refuses_what_does_not_fit():
    with pytest.raises(aj.AscendError, match="from 1 to 8"):
        aj.aclnn.pack_int4(np.arange(1, 9))
    with pytest.raises(aj.AscendError, match="multiple of 8"):
        aj.aclnn.pack_int4(np.arange(4))


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float4_e2m1fn])
def test_fractal_nz_refuses_4_bit_elements(dtype):
    with pytest.raises(aj.AscendError, match="8- to 32-bit"):
        aclnn.pack_fractal_nz(np.ones((16, 64), dtype))
