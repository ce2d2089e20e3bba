import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import ascendjax as aj
from tests.oracles import vector as oracle

ONES = 2**64 - 1
X = np.arange(1, 257, dtype=np.int16)
D = np.full(256, -7, np.int16)

words = st.sampled_from([0, ONES, 0xFFFF, 0x5555555555555555]) | st.integers(0, ONES)
masks = st.integers(0, 128) | st.tuples(words, words)
repeat_strides = st.sampled_from([8, 0, 1, 3, 16])


@settings(max_examples=40)
@given(
    dtype=st.sampled_from([np.int16, np.uint16]),
    mask=masks,
    repeat_time=st.sampled_from([3, 1, 2, 5, 0]),
    strides=st.tuples(st.integers(1, 3), st.integers(0, 3), repeat_strides, repeat_strides),
    spare=st.tuples(*[st.sampled_from([0, 5, 16, 3000])] * 2),
    scalar=st.sampled_from([0x7F80, -2, 0xFFFF, 0xAAAA, -32768]),
)
@example(np.int16, 128, 255, (1, 1, 8, 8), (0, 0), -2)
@example(np.int16, 20, 2, (1, 0, 8, 1), (0, 0), -2)
@example(np.uint16, (0x00FF_FF00_00FF_FF00, 1), 4, (1, 1, 1, 8), (16, 16), 0xAAAA)
def test_masked_forms_match_the_lane_loop(dtype, mask, repeat_time, strides, spare, scalar):
    rng = np.random.default_rng(0)
    repeats = oracle.schedule(dtype, mask=mask, repeat_time=repeat_time)
    pairs = [strides[0::2], strides[1::2]]
    dst, src = (
        oracle.random_bits(rng, dtype, oracle.needed(dtype, repeats, pair) + extra)
        for pair, extra in zip(pairs, spare, strict=True)
    )
    bits = np.array(scalar).astype(dtype)
    expected = oracle.run(lambda x: x & bits, dst.copy(), [src], repeats, pairs)
    options = {
        "mask": mask,
        "repeat_time": repeat_time,
        "repeat_params": aj.UnaryRepeatParams(*strides),
    }
    call = functools.partial(aj.ands, src1=scalar, **options)
    for run in (call, jax.jit(call)):
        assert_array_equal(run(dst, src), expected, strict=True)
    if len(src) > spare[1]:
        with pytest.raises(aj.AscendError, match=f"needs {len(src) - spare[1]}: repeat"):
            aj.ands(dst, src[: -spare[1] - 1], scalar, **options)


@pytest.mark.parametrize(
    ("count", "dst_length", "src_length"),
    [(0, 4, 0), (1, 1, 1), (17, 40, 17), (130, 130, 999), (33, 999, 48), (40000, 40001, 40001)],
)
def test_count_form_leaves_the_rest_of_dst(rng, count, dst_length, src_length):
    dst, src = (oracle.random_bits(rng, np.uint16, n) for n in (dst_length, src_length))
    expected = np.concatenate([src[:count] & 0x7F80, dst[count:]])
    for run in (aj.ands, jax.jit(aj.ands, static_argnums=3)):
        assert_array_equal(run(dst, src, 0x7F80, count), expected, strict=True)


def test_bitwise_mask_is_low_word_first():
    out = aj.ands(D, X, -1, mask=[8, 2], repeat_time=1)
    assert np.flatnonzero(np.asarray(out) != D).tolist() == [3, 65]


@pytest.mark.parametrize(
    "mask",
    [(ONES, ONES), [np.uint64(ONES), ONES], np.array([ONES, ONES], np.uint64), np.uint64(128)],
)
def test_masks_of_each_accepted_type(mask):
    assert_array_equal(aj.ands(D, X, 6, mask=mask, repeat_time=np.uint8(2)), X & 6)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_scalar_on_either_side_or_from_a_tensor(transform):
    def spellings(dst, x, t, number):
        first = aj.BinaryConfig(0)
        sources = [(x, number), (number, x), (x, t[0]), (t[0], x), (x, t), (x, t[:1])]
        outs = [aj.ands(dst, a, b, 256) for a, b in sources]
        return [
            *outs,
            aj.ands(dst, t, x, 256, config=first),
            aj.ands(dst, x, 0xFFF6, 256, config=first),
        ]

    for out in transform(spellings)(D, X, np.int16([-10, 99]), 0xFFF6):
        assert_array_equal(out, X & -10, strict=True)


def test_numpy_scalars_and_byte_order():
    for scalar in (np.int64(6), np.uint16(6), np.array(6, ">i2"), jnp.asarray(6)):
        assert_array_equal(aj.ands(D.astype(">i2"), X.astype(">i2"), scalar, 256), X & 6)


@pytest.mark.parametrize("mapper", [jax.vmap, jax.pmap])
def test_batches_with_a_scalar_each(rng, mapper):
    dst, src, scalars = (oracle.random_bits(rng, np.uint16, s) for s in ((4, 256), (4, 512), 4))
    params = aj.UnaryRepeatParams(1, 2, 8, 16)
    call = mapper(lambda d, x, s: aj.ands(d, x, s, mask=100, repeat_time=2, repeat_params=params))
    repeats = oracle.schedule(np.uint16, mask=100, repeat_time=2)
    for out, d, x, s in zip(np.asarray(call(dst, src, scalars)), dst, src, scalars, strict=True):
        assert_array_equal(out, oracle.run(s.__and__, d.copy(), [x], repeats, [(1, 8), (2, 16)]))


def test_parameters_pass_through_jit_without_retracing():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def call(scalar, params):
        return aj.ands(D, X, scalar, mask=128, repeat_time=2, repeat_params=params)

    for scalar in (1, 6):
        assert_array_equal(call(scalar, aj.UnaryRepeatParams()), X & scalar)


def test_program_does_not_grow_with_the_repeats():
    def lines(repeats):
        params = aj.UnaryRepeatParams(1, 2, 8, 16)
        call = jax.jit(
            lambda d, x: aj.ands(d, x, 6, mask=99, repeat_time=repeats, repeat_params=params)
        )
        return (
            call.lower(*(np.zeros(n * repeats, np.int16) for n in (128, 256))).as_text().count("\n")
        )

    assert lines(255) <= lines(2)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("scalar", [0xF0F0_0000_FFFF_0001, -(2**40), 5])
def test_64_bits_are_never_truncated(rng, dtype, scalar):
    dst, src = oracle.random_bits(rng, dtype, (2, 40))
    bits = np.array(scalar & ONES, np.uint64).view(dtype)
    expected = np.concatenate([src[:37] & bits, dst[37:]])
    with jax.enable_x64(False):
        out = aj.ands(dst, src, scalar, 37)
        assert isinstance(out, np.ndarray)
        assert_array_equal(out, expected, strict=True)
        assert_array_equal(aj.ands(dst, src, bits.reshape(1), 37), expected)
    with jax.enable_x64(True):
        assert_array_equal(jax.jit(aj.ands, static_argnums=3)(dst, src, bits, 37), expected)


def test_64_bits_under_jit_without_x64():
    x = np.full(4, 2**40 + 3)
    with jax.enable_x64(False):
        with pytest.raises(aj.AscendError, match="x64 is off"):
            jax.jit(lambda: aj.ands(x, x, 2**40, 4))()
        with pytest.raises(aj.AscendError, match=r"jit .* made it 32-bit"):
            jax.jit(lambda x: aj.ands(x, x, 1, 4))(x)
        with pytest.raises(aj.AscendError, match="x64 is off"):
            jax.jit(lambda s: aj.ands(x, x, s, 4))(1)


def masked(mask, repeat_time=1, *strides):
    params = aj.UnaryRepeatParams(*strides)
    return aj.ands(D, X, 1, mask=mask, repeat_time=repeat_time, repeat_params=params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: aj.ands(D, X, 1, 257),
            r"dst has 256 .* needs 257: repeat 2 writes bytes 512\.\.513",
        ),
        (lambda: aj.ands(D, X, 1, 2**31 - 1), "repeat 2 writes"),
        (lambda: masked(16, 2, 1, 1, 8, 16), r"src0 has 256 .* repeat 1 reads bytes 512\.\.543"),
        (lambda: aj.ands(D, X[:1], X, 256), r"src0 has 1 .* The scalar is src1\[0\]"),
        (lambda: aj.ands(D, X, 1, -1), "count is -1"),
        (lambda: masked(129), "mask is 129"),
        (lambda: masked(-1), "mask is -1"),
        (lambda: masked([2**64, 0]), r"mask\[0\] is"),
        (lambda: masked([1]), "one word"),
        (lambda: masked([1, 0, 1]), "3 entries"),
        (lambda: masked(np.array([ONES, 1])), "float64"),
        (lambda: masked(jnp.ones(2, jnp.uint32)), "top halves"),
        (lambda: jax.jit(masked)(5), "known while tracing"),
        (lambda: masked(1, 256), "would read it as 0"),
        (lambda: masked(1, None), "repeat_time is missing"),
        (lambda: masked(1, 1, 0), "dst_blk_stride is 0"),
        (lambda: masked(1, 1, 1, 65536), "src_blk_stride is 65536"),
        (lambda: masked(1, 1, 1, 1, 256), "dst_rep_stride is 256"),
        (lambda: masked(1, 1, 1, 1, 8, -1), "src_rep_stride is -1"),
        (lambda: aj.ands(D, X, 1), "both missing"),
        (lambda: aj.ands(D, X, 1, 4, mask=4), "count and mask"),
        (lambda: aj.ands(D, X, 1, 4, repeat_params=aj.UnaryRepeatParams(2)), "count and strides"),
        (lambda: aj.ands(D, X, 1, 4, repeat_params=(1, 1, 8, 8)), "must be a UnaryRepeatParams"),
        (lambda: aj.BinaryConfig(2), "scalar_tensor_index is 2"),
        (lambda: aj.ands(D, 1, X[0], 1), "both scalars"),
        (lambda: aj.ands(D, X, 65536, 1), "neither int16 nor uint16"),
        (lambda: aj.ands(D, -32769, X, 1), "src0 is -32769"),
        (lambda: aj.ands(D, X, 1.0, 1), "must be an integer"),
        (lambda: aj.ands(D, X, True, 1), "must be an integer"),
        (lambda: aj.ands(D, X, X[:0], 1), "src1 is empty"),
        (lambda: aj.ands(D, X.view(np.uint16), 1, 1), "src0 is uint16, but dst is int16"),
        (lambda: aj.ands(D, X, jnp.int32(1), 1), "src1 is int32, but dst is int16"),
        (lambda: aj.ands(D, X, np.uint16([1]), 1), "src1 is uint16, but dst is int16"),
        (lambda: aj.ands(D.view(np.float16), X, 1, 1), "dst is float16"),
        (lambda: aj.ands(*[D.view(np.int64)] * 2, 1, mask=1, repeat_time=1), "Give count"),
        (lambda: aj.ands(D.reshape(2, -1), X, 1, 1), "tensors are flat"),
        (lambda: aj.ands(D, [1, 2], 1, 1), "src0 is of type list"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(aj.AscendError, match=message):
        call()
