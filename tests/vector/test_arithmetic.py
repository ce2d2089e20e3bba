import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ascendjax import AscendError, vector
from tests.oracles import vector as oracle

FLOATS = [np.float16, jnp.bfloat16, np.float32]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def awkward_floats(rng, dtype, n):
    """Random patterns, many of them subnormal or with short significands, and special values."""
    info, bits = jnp.finfo(dtype), oracle.random_bits(rng, f"u{np.dtype(dtype).itemsize}", n)
    sign = bits & (1 << (info.bits - 1))
    small = sign | (bits >> rng.integers(1, info.bits, n).astype(bits.dtype))
    short = bits >> (info.nmant - 2) << (info.nmant - 2)
    x = np.choose(rng.integers(0, 3, n), [bits, small, short]).view(dtype)
    specials = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, 0.5, info.max, info.tiny], dtype)
    return np.where(rng.random(n) < 0.1, rng.choice(specials, n), x)


def reference(operation, a, b):
    return operation(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)


def pairwise(instruction, a, b, **options):
    """The instruction with a different scalar for each element."""
    return jax.vmap(lambda x, s: instruction(x, x, s, 1, **options))(a[:, None], b)[:, 0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_ieee_with_subnormals(rng, dtype):
    a, b = awkward_floats(rng, dtype, 200_000), awkward_floats(rng, dtype, 200_000)
    oracle.assert_same_bits(vector.add(a, a, b, len(a)), reference(np.add, a, b))
    oracle.assert_same_bits(pairwise(vector.muls, a, b), reference(np.multiply, a, b))


def test_a_subnormal_product_is_rounded_once(rng):
    a, b = (np.ldexp(1 + rng.random(200_000), e).astype(np.float32) for e in (-64, -65))
    twice = np.ldexp(np.ldexp(a, 64) * b, -64)
    assert (twice != a * b).any()
    oracle.assert_same_bits(pairwise(vector.muls, a, b), a * b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_jit_neither_fuses_nor_folds_instructions(rng, dtype):
    x = np.concatenate([rng.normal(size=4000).astype(dtype), awkward_floats(rng, dtype, 4000)])
    steps = [("muls", 1.7), ("adds", 0.3), ("adds", -1.1), ("muls", 0.9), ("muls", 3.3)]

    def kernel(x):
        y = x
        for name, scalar in steps:
            y = getattr(vector, name)(y, y, scalar, len(x))
        return (
            y,
            vector.adds(x, x, 0, len(x)),
            vector.add(x, vector.muls(x, x, 1.7, len(x)), x, len(x)),
        )

    chain = x
    for name, scalar in steps:
        chain = reference(np.multiply if name == "muls" else np.add, chain, np.array(scalar, dtype))
    product = reference(np.multiply, x, np.array(1.7, dtype))
    expected = chain, reference(np.add, x, np.zeros_like(x)), reference(np.add, product, x)
    jax.tree.map(oracle.assert_same_bits, jax.jit(kernel)(x), expected)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_python_number_gives_the_same_bits_under_jit(dtype, x64):
    def fill(scalar):
        return vector.duplicate(np.zeros(1, dtype), scalar, 1)

    with jax.enable_x64(x64):
        for scalar in (0.1, -1e-39, -0.0, 1 + 2**-11 + 2**-40, 257):
            expected = np.float32([scalar]).astype(dtype)
            oracle.assert_same_bits(fill(scalar), expected)
            oracle.assert_same_bits(jax.jit(fill)(scalar), expected)


def test_unwritten_nans_keep_their_payloads():
    bits = np.arange(0x7F81, 0x7F81 + 64, dtype=np.uint16)
    x = bits.view(jnp.bfloat16)

    def call(x):
        return vector.adds(x, x, 1, mask=[2, 0], repeat_time=1), vector.adds(x, x, 1, 2)

    for out in (*call(x), *jax.jit(call)(x)):
        assert_array_equal(np.asarray(out).view(np.uint16)[2:], bits[2:])


def test_only_float16_saturates():
    values = [np.inf, -np.inf, np.nan, 6e4, 1]
    x = np.float16(values)
    assert vector.muls(x, x, 2, 5, saturate=True).tolist() == [65504, -65504, 0, 65504, 2]
    x = np.float32(values)
    oracle.assert_same_bits(vector.muls(x, x, 2, 5, saturate=True), x + x)
    with pytest.raises(AscendError, match="depends on the chip"):
        vector.muls(*[x.astype(jnp.bfloat16)] * 2, 2, 5, saturate=True)


def awkward_integers(rng, dtype):
    info = np.iinfo(dtype)
    root = 2 ** (info.bits // 2)
    edges = [info.min, info.min + 1, -root, -root // 2, -2, -1, 0, 1, 2, root - 1, root, info.max]
    return [n for n in edges if n >= info.min] + oracle.random_bits(rng, dtype, 6).tolist()


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "int64", "uint64"])
def test_integers_wrap_or_saturate(rng, dtype, saturate):
    pairs = list(itertools.product(awkward_integers(rng, dtype), repeat=2))
    a, b = np.array(pairs, dtype).T

    def expected(operation):
        return oracle.integer_result(itertools.starmap(operation, pairs), dtype, saturate)

    total = vector.add(a, a, b, len(a), saturate=saturate)
    assert_array_equal(total, expected(operator.add), strict=True)
    if dtype in ("int16", "int32", "int64", "uint64"):
        with jax.enable_x64("64" in dtype):
            product = np.asarray(pairwise(vector.muls, a, b, saturate=saturate))
        assert_array_equal(product, expected(operator.mul), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_shift_right_by_any_count(rng, dtype):
    values = awkward_integers(rng, dtype)
    x, width = np.array(values, dtype), np.iinfo(dtype).bits
    traced = jax.jit(lambda x, shift: vector.shift_right(x, x, shift, len(x)))
    for shift in (0, 1, 5, width - 1, width, width + 1, 256, 32767):
        expected = [n >> shift for n in values]
        assert vector.shift_right(x, x, shift, len(x)).tolist() == expected
        if width < 64:
            assert traced(x, shift).tolist() == expected
        if dtype in ("int16", "int32"):
            rounded = vector.shift_right(x, x, shift, mask=len(x), repeat_time=1, round_en=True)
            assert rounded.tolist() == [(2 * n + 2**shift) >> (shift + 1) for n in values]


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_gradients_follow_the_lanes(rng, dtype, transform):
    dst, src, weights = rng.integers(-3, 4, (3, 200)).astype(dtype)
    src[199] = np.nan
    scalar = np.array(2, dtype)
    params = vector.UnaryRepeatParams(1, 0, 1, 2)
    repeats = oracle.schedule(dtype, mask=20, repeat_time=3)
    origin = oracle.run(
        lambda i: i,
        np.full(200, -1, dtype),
        [np.arange(200).astype(dtype)],
        repeats,
        [(1, 1), (0, 2)],
    ).astype(int)
    written = origin >= 0

    def loss(*operands):
        out = vector.muls(*operands, mask=20, repeat_time=3, repeat_params=params)
        return (out * weights).sum()

    d_dst, d_src, d_scalar = transform(jax.grad(loss, (0, 1, 2)))(dst, src, scalar)
    wide = weights.astype(float)[written]
    assert_array_equal(np.float32(d_dst), np.where(written, 0, np.float32(weights)))
    assert_array_equal(np.float32(d_src), np.bincount(origin[written], 2 * wide, 200))
    assert float(d_scalar) == wide @ src.astype(float)[origin[written]]


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_forward_and_second_derivatives(transform):
    x = np.float32([1, 2, 4, np.inf])

    def cubic(s):
        y = vector.duplicate(x, s, 3)
        y = vector.muls(x, vector.adds(x, y, s, 3), s, 3)
        return vector.add(x, vector.muls(x, s, y, 3), x, 3)[:3].sum()

    derivatives = transform(
        lambda s: (*jax.jvp(cubic, (s,), (jnp.ones_like(s),)), jax.hessian(cubic)(s))
    )
    assert derivatives(np.float32(2)) == (3 * 2 * 8 + 7, 3 * 6 * 4, 3 * 12 * 2)


@pytest.mark.thorough
def test_gradient_of_a_replicated_scalar_under_shard_map():
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "rank"), jax.sharding.PartitionSpec

    def shard(x, s):
        return vector.muls(np.zeros(4, np.float32), x, s, mask=3, repeat_time=1)

    call = jax.shard_map(shard, mesh=mesh, in_specs=(spec("rank"), spec()), out_specs=spec("rank"))
    gradient = jax.jit(jax.grad(lambda s: call(jnp.arange(8, dtype=np.float32), s).sum()))
    assert gradient(np.float32(2)) == 0 + 1 + 2 + 4 + 5 + 6


H, I16 = np.ones(4, np.float16), np.ones(4, np.int16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vector.adds(H, H, 1e6, 4), "beyond float16's largest"),
        (lambda: vector.adds(H, H, 1j, 4), "must be a real number"),
        (lambda: vector.adds(I16, I16, 0.5, 4), "must be an integer"),
        (lambda: vector.adds(H, H, jnp.float32(1), 4), "src1 is float32, but dst is float16"),
        (lambda: vector.adds(H, H, 1, 4, saturate="no"), "True or False"),
        (lambda: vector.adds(*[I16.view(np.uint16)] * 2, 1, 4), "dst is uint16; adds takes"),
        (lambda: vector.muls(*[np.ones(4)] * 2, 1, 4), "dst is float64"),
        (lambda: vector.add(H, H, 1.0, 4), "src1 is of type float"),
        (
            lambda: vector.add(H, H, H, 4, repeat_params=vector.UnaryRepeatParams()),
            "a BinaryRepeat",
        ),
        (lambda: vector.BinaryRepeatParams(src0_blk_stride=256), "from 0 to 255"),
        (lambda: vector.duplicate(H, 1, mask=1, repeat_time=1, dst_blk_stride=0), "is 0"),
        (lambda: vector.shift_right(I16, I16, -1, 4), "a shift must be"),
        (lambda: vector.shift_right(I16, I16, I16, 4), "one number"),
        (lambda: vector.shift_right(I16, I16, 1, 4, round_en=True), "round_en is True with count"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(AscendError, match=message):
        call()
