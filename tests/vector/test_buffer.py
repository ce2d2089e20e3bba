import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ascendjax import AscendError, vector
from ascendjax.vector import LocalTensor, UnifiedBuffer
from tests.oracles import vector as oracle

MEMORY = oracle.random_bits(np.random.default_rng(0), np.uint8, 4096)
T = LocalTensor(0, "int16", 1024)


def small(memory=MEMORY):
    return UnifiedBuffer(jnp.array(memory.view(np.uint16)))


def contents(ub, dtype=np.uint8):
    return np.asarray(ub.words).view(dtype)


def test_capacity_matches_the_chip():
    assert UnifiedBuffer.zeros().capacity == 248 * 1024
    assert UnifiedBuffer.zeros("A2").capacity == 192 * 1024


def test_views_index_slice_and_reinterpret():
    view = LocalTensor(64, np.float32, 10)
    assert view[2] == view[2:] == view[-8] == LocalTensor(72, "float32", 8)
    assert view[2:4].reinterpret("half") == LocalTensor(72, "float16", 4)
    assert view.end == 104


@pytest.mark.parametrize(
    ("dtype", "offset"),
    [("int8", 3), ("float8_e5m2", 2), ("bfloat16", 6), ("float32", 36), ("uint64", 8)],
)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_write_and_read_move_exactly_the_views_bytes(rng, dtype, offset, convert):
    view = LocalTensor(offset, dtype, 7)
    values = oracle.random_bits(rng, view.dtype, 7)
    expected = MEMORY.copy()
    expected[offset : view.end] = values.view(np.uint8)
    with jax.enable_x64(dtype == "uint64" and convert is jnp.asarray):
        ub = small().write(view, convert(values))
        read = np.asarray(ub.read(view))
        if dtype != "uint64":
            assert_array_equal(contents(jax.jit(small().write)(view, values)), expected)
            assert np.asarray(jax.jit(UnifiedBuffer.read)(ub, view)).tobytes() == values.tobytes()
    assert_array_equal(contents(ub), expected)
    assert (read.dtype, read.tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.thorough
@settings(max_examples=60)
@given(
    dtype=st.sampled_from(["int16", "int32"]),
    starts=st.tuples(*[st.sampled_from([0, 1, 4, 8, 16, 40])] * 2),
    mask=st.sampled_from([64, 20, (0xFFFF0000FF00, 0), (2**63 + 1, 0)]),
    repeat_time=st.integers(1, 3),
    strides=st.tuples(st.integers(1, 2), st.integers(0, 2), *[st.sampled_from([8, 0, 4, 16])] * 2),
)
def test_a_call_is_refused_or_matches_the_chips_loop(dtype, starts, mask, repeat_time, strides):
    memory = MEMORY.view(dtype).copy()
    first, second = (start * 32 // memory.itemsize for start in starts)
    whole = LocalTensor(0, dtype, len(memory))
    repeats = oracle.schedule(dtype, mask=mask, repeat_time=repeat_time)
    pairs, params = [strides[0::2], strides[1::2]], vector.UnaryRepeatParams(*strides)

    def call(ub):
        options = {"mask": mask, "repeat_time": repeat_time, "repeat_params": params}
        return vector.shift_right(whole[first], whole[second], 3, buffer=ub, **options)

    if rule := oracle.forbidden_overlap(dtype, repeats, first, second, pairs):
        with pytest.raises(AscendError, match=f"overlap {rule}"):
            call(small())
    else:
        oracle.run(lambda x: x >> 3, memory[first:], [memory[second:]], repeats, pairs)
        for run in (call, jax.jit(call)):
            assert_array_equal(contents(run(small()), dtype), memory)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16", "int32", "float32", "int64"])
def test_views_give_what_plain_arrays_do(dtype):
    memory = MEMORY.view(dtype)
    whole, half = LocalTensor(0, dtype, len(memory)), len(memory) // 2
    with jax.enable_x64(dtype == "int64"):
        call = functools.partial(vector.adds, whole[half], whole, whole[77], 75)
        buffers = call(buffer=small()), jax.jit(call)(buffer=small())
    expected = vector.adds(memory[half:], memory, memory[77], 75)
    for ub in buffers:
        assert contents(ub).tobytes() == memory[:half].tobytes() + np.asarray(expected).tobytes()


def test_in_place_with_a_scalar_element_on_either_side():
    x = MEMORY.view(np.int16)
    expected = np.concatenate([x[:512] & x[515], x[512:]])
    left = vector.ands(T, T[515], T, 512, config=vector.BinaryConfig(0), buffer=small())
    right = vector.ands(T, T, T[515], mask=128, repeat_time=4, buffer=small())
    assert_array_equal(contents(left, np.int16), expected)
    assert_array_equal(contents(right, np.int16), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_ands_under_jit_needs_no_x64(x64):
    view, x = LocalTensor(0, "int64", 512), MEMORY.view(np.int64)

    def kernel(ub, traced):
        ub = vector.ands(view, view, 0x7FF0_FFFF_0F0F_00FF, 5, buffer=ub)
        ub = vector.ands(view[8], view[40], traced, 5, buffer=ub)
        ub = vector.ors(view[16], view[16], view[99], 5, buffer=ub)
        return vector.duplicate(view[200], x[7:], 300, buffer=ub)

    expected = x.copy()
    expected[:5] &= 0x7FF0_FFFF_0F0F_00FF
    expected[8:13] = x[40:45] & -256
    expected[16:21] |= x[99]
    expected[200:500] = x[7]
    with jax.enable_x64(x64):
        for run in (kernel, jax.jit(kernel)):
            assert_array_equal(np.asarray(run(small(), -256).read(view)), expected, strict=True)


@pytest.mark.parametrize("mapper", [jax.vmap, jax.pmap])
def test_buffers_are_batched_and_carried_through_scan(rng, mapper):
    x, scalars = oracle.random_bits(rng, np.int16, (3, 1024)), np.int16([-2, -9, 0x7FFF])

    def kernel(x):
        def step(ub, scalar):
            return vector.ands(T, T, scalar, mask=64, repeat_time=8, buffer=ub), None

        return jax.lax.scan(step, UnifiedBuffer.zeros().write(T, x), scalars)[0].read(T)

    assert_array_equal(mapper(kernel)(x), np.where(np.arange(1024) % 128 < 64, x & 0x7FF6, x))


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_add_accumulates_into_src1(rng, dtype):
    memory = (100 * rng.normal(size=4096 // np.dtype(dtype).itemsize)).astype(dtype)
    whole = LocalTensor(0, dtype, len(memory))
    options = {
        "mask": 600,
        "mask_register": vector.MaskRegister(counter=True),
        "repeat_params": vector.BinaryRepeatParams(1, 1, 1, 0, 8, 0),
    }
    call = functools.partial(vector.add, whole, whole[128], whole, **options)
    buffers = call(buffer=small(memory)), jax.jit(call)(buffer=small(memory))
    repeats = oracle.schedule(dtype, count=600)
    oracle.run(np.add, memory, [memory[128:], memory], repeats, [(1, 0), (1, 8), (1, 0)])
    for ub in buffers:
        assert_array_equal(contents(ub, dtype), memory)


def test_a_gradient_through_a_buffer_raises():
    view, x = LocalTensor(0, "float32", 4), np.ones(4, np.float32)
    for loss in (
        lambda s: small().write(view, s * x).read(view).sum(),
        lambda s: vector.muls(view, view, s, 4, buffer=small()).read(view).sum(),
    ):
        with pytest.raises(AscendError, match="cannot pass through a UnifiedBuffer"):
            jax.grad(jax.jit(loss))(2.0)
    stopped = jax.grad(
        lambda s: s * small().write(view, jax.lax.stop_gradient(s * x)).read(view)[0]
    )
    assert stopped(2.0) == 2


def ands(dst, src, scalar=1, repeat_time=2, strides=()):
    options = {"repeat_time": repeat_time, "repeat_params": vector.UnaryRepeatParams(*strides)}
    return jax.eval_shape(
        lambda ub: vector.ands(dst, src, scalar, mask=128, buffer=ub, **options), small()
    )


def accumulate(dst, src0, src1, *repeat_strides):
    params = vector.BinaryRepeatParams(1, 1, 1, *repeat_strides)
    return vector.add(dst, src0, src1, mask=64, repeat_time=2, repeat_params=params, buffer=small())


F, Q = T.reinterpret("float32"), T.reinterpret("int64")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ands(T[1], T[512]), "dst starts at byte 2, so repeat 0"),
        (lambda: ands(T, T[520]), "src0 starts at byte 1040"),
        (lambda: ands(T[:200], T[512]), r"repeat 1 writes bytes 400\.\.511"),
        (lambda: ands(LocalTensor(4064, "int16", 256), T), r"bytes 4064\.\.4575, but the buffer"),
        (lambda: ands(T[16], T), r"in part: repeat 0 both reads and writes bytes 32\.\.255"),
        (lambda: ands(T[128], T), r"repeat 0 writes bytes 256\.\.511, which repeat 1 reads"),
        (lambda: ands(T[384], T, repeat_time=4), "repeat 0 writes .* repeat 3 reads"),
        (lambda: ands(T, T, strides=(1, 1, 0, 0)), "across repeats"),
        (lambda: ands(T, T[512], T[130]), r"scalar, src1\[0\]: repeat 1 writes bytes 260\.\.261"),
        (lambda: ands(T, T, F), "src1 is float32"),
        (lambda: ands(T, np.zeros(256, np.int16)), "src0, in a buffer, is ndarray"),
        (
            lambda: vector.ands(T, T[128], 1, 256, buffer=small()),
            "must be the same view as dst or not overlap it",
        ),
        (lambda: vector.ands(T, T, 1, 4), "give the instruction buffer="),
        (lambda: accumulate(F, F, F[128], 0, 0, 8), "dst and src0 overlap across"),
        (lambda: accumulate(T, T[256], T, 0, 8, 0), "dst and src1 overlap across"),
        (lambda: accumulate(F[64], F[256], F, 8, 8, 8), "dst and src1 overlap across"),
        (lambda: vector.adds(Q, Q, 1, 4, buffer=small()), "needs x64"),
        (lambda: jax.jit(lambda ub: ub.read(Q))(small()), "x64 is off"),
        (lambda: jax.jit(small().write)(Q, np.zeros(256, np.int64)), "made it 32-bit"),
        (lambda: small().write(T, np.zeros(4, np.int16)), "the view is 1024 of int16"),
        (lambda: UnifiedBuffer(jnp.zeros((2, 2048), jnp.uint16)).read(T), "jax.vmap"),
        (lambda: LocalTensor(2, "float32", 1), "multiple of 4"),
        (lambda: LocalTensor(0, "float4_e2m1fn", 1), "does not fill a byte"),
        (lambda: LocalTensor(0, "int4", 1), "does not fill a byte"),
        (lambda: T[1024], "index is 1024"),
        (lambda: T[:1025], "is 1025"),
        (lambda: T[::2], "a view is contiguous"),
        (lambda: T[:3].reinterpret("int32"), "no whole number"),
        (lambda: jax.jit(lambda i: T[i])(0), "known while tracing"),
    ],
)
def test_refusals(call, message):
    with jax.enable_x64(False), pytest.raises(AscendError, match=message):
        call()
