"""The kernels for a few rows give the bits of the whole product, where its sums are exact."""

import functools

import jax
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.kernels import few_rows
from tests.oracles.numbers import DTYPES, assert_same

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
M, K, N = 3, 1100, 22  # k and n both end in a short strip, and k in a ragged block.
CASES = {
    "fp8": ((E4M3, "tensor"), (E4M3, "tensor")),
    "int8": (("int8", "channel"), ("int8", "channel")),
    "blocks": ((E4M3, (1, 128)), (E4M3, (128, 128))),
    "mx": ((E4M3, "mx"), (E2M1, "mx")),
    "weight-only": (None, ("int4", (1, 64))),
}
E5M2, WHOLE_K = "float8_e5m2", 2048
ROUTES = {
    "int8": (("int8", "channel"), ("int8", "channel")),
    "w4a8": (("int8", "channel"), ("int4", "channel")),
    "fp8": ((E4M3, "channel"), (E5M2, "channel")),
    "blocks": ((E4M3, (1, 128)), (E4M3, (1, 128))),
    "mxfp8": ((E4M3, "mx"), (E4M3, "mx")),
    "mxfp4": ((E4M3, "mx"), (E2M1, "mx")),
    "weight-only": (None, ("int4", (1, 64))),
}
REFERENCE = {
    "weight-only": jax.jit(aj.reference.weight_only),
    "mx": aj.reference.mx,
    "channel": jax.jit(aj.reference.one_card),
    (1, 128): functools.partial(aj.reference.per_block, group_size=(1, 1, 128)),
}


@pytest.fixture(scope="module", autouse=True)
def small_strips():
    """Makes small weights use the kernel for large ones. No other test has their shape."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(few_rows, "MIN_WEIGHT_SIZE", K * N)
        patch.setattr(few_rows, "STRIP_ELEMENTS", 4 * K)
        yield


def operand(rng, lines, kind):
    """A (lines, K) matrix of small integers under powers of two, and its values."""
    top = 128 if kind and kind[0] == "int8" else 4
    values = rng.integers(top // 2, top, (lines, K)).astype(np.float32)
    if kind is None:
        return values, values.astype(np.float64)
    named = {"tensor": (lines, K), "channel": (1, K), "mx": (1, 32)}
    lines_per_scale, width = named.get(kind[1], kind[1])
    exponents = rng.integers(-1, 2, (-(-lines // lines_per_scale), -(-K // width)))
    scale = np.uint8(exponents + 127) if kind[1] == "mx" else np.float32(2.0**exponents)
    codes = values.astype(DTYPES[kind[0]])
    spread = (2.0**exponents).repeat(lines_per_scale, 0).repeat(width, 1)[:lines, :K]
    return aj.QuantizedArray.from_codes(codes, scale, aj.Quantizer(*kind)), values * spread


@pytest.mark.parametrize("n_first", [False, True], ids=["k_first", "n_first"])
@pytest.mark.parametrize("case", CASES)
def test_strips(rng, case, n_first):
    (x1, a), (x2, b) = operand(rng, M, CASES[case][0]), operand(rng, N, CASES[case][1])

    def call(x1, x2):
        return aj.matmul(x1, x2 if n_first else x2.T, output_dtype="float32")

    assert "scan" in str(jax.make_jaxpr(call)(x1, x2))
    assert_same(jax.jit(call)(x1, x2), (a @ b.T).astype(np.float32))


@pytest.mark.thorough
def test_extreme_mx_scales_stay_right():
    def ones(lines, code):
        scale = np.full((lines, -(-K // 32)), 127, np.uint8)
        scale[:, 5] = code
        codes = np.ones((lines, K), DTYPES[E4M3])
        return aj.QuantizedArray.from_codes(codes, scale, aj.Quantizer(E4M3, "mx"))

    result = aj.matmul(ones(M, 254), ones(N, 1).T, output_dtype="float32")
    assert_same(result, np.full((M, N), K + 32, np.float32))


def random_case(rng, case, rows, extreme):
    """x1, an (n, k) x2 and the reference's result. Block sums are exact, but no sum of blocks."""
    x_kind, w_kind = ROUTES[case]

    def draw(lines, kind):
        name = kind[0] if kind else "float32"
        values = rng.choice([-6, -4, -3, -1, 0, 1, 2, 6], (lines, WHOLE_K))
        if name == "int8":  # The sums pass 2**24.
            values = rng.integers(100, 128, values.shape)
        codes = values.astype(np.float32)
        if extreme and name in (E4M3, E5M2):
            codes[0, :32] *= 2.0 ** (-9 if name == E4M3 else -16) * (kind[1] == "mx")
            codes[1:2, 40], codes[2:3, 77] = np.nan, np.inf if name == E5M2 else np.nan
        if kind is None:
            return codes, codes, None
        _, width = {"channel": (1, WHOLE_K), "mx": (1, 32)}.get(kind[1], kind[1])
        shape = lines, WHOLE_K // width
        if kind[1] == "mx":
            scale = rng.integers(126, 129, shape).astype(np.uint8)
            if extreme:  # Each of x1's scales is cancelled by some of x2's.
                scale[:, 1:4] = rng.choice([0, 1, 2, 127, 252, 253, 254], (lines, 3))
                scale[3:4, 9] = 255
        elif x_kind is None:
            scale = np.float32(2.0 ** rng.integers(-1, 2, shape))
        else:
            scale = np.float32(rng.lognormal(size=shape))
            if extreme:
                scale[:, 0] *= np.float32(2.0) ** rng.choice([-130, -100, 0, 100], lines)
        codes = codes.astype(DTYPES[name])
        return aj.QuantizedArray.from_codes(codes, scale, aj.Quantizer(*kind)), codes, scale

    (x1, a, s1), (x2, b, s2) = draw(rows, x_kind), draw(N, w_kind)
    a, b = (x.astype(np.int32 if "int" in x.dtype.name else np.float32) for x in (a, b.T))
    if x_kind is None:
        return x1, x2, REFERENCE["weight-only"](a, b, s2.T.repeat(WHOLE_K // len(s2.T), 0))
    if x_kind[1] == "mx":
        pairs = s1.reshape(rows, -1, 2), s2.reshape(N, -1, 2).swapaxes(0, 1)
        return x1, x2, REFERENCE["mx"](a, b, *pairs)
    return x1, x2, REFERENCE[x_kind[1]](a, b, s1, s2.T)


@pytest.mark.parametrize("rows", [1, pytest.param(8, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("n_first", [False, True], ids=["k_first", "n_first"])
@pytest.mark.parametrize("case", ROUTES)
def test_each_route_has_the_bits_of_the_reference(rng, case, n_first, rows):
    def call(x1, x2):
        return aj.matmul(x1, x2, output_dtype="float32")

    for extreme in (False, True, True, True):
        x1, x2, expected = random_case(rng, case, rows, extreme)
        x2 = x2 if n_first else x2.T
        assert_same(jax.jit(call)(x1, x2), expected)
    assert ("reduce_precision" in str(jax.make_jaxpr(call)(x1, x2))) == (rows == 1)


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["blocks", "mxfp4", "int8"])
@pytest.mark.parametrize("mapped", ["pmap", "shard_map", "explicit"])
def test_one_row_on_devices(rng, case, mapped):
    """Each device has its own row, and all share the weight."""
    x1, x2, expected = random_case(rng, case, 2, extreme=True)
    rows, x2 = jax.tree.map(lambda x: np.asarray(x), (x1, x2.T))

    def call(x1, x2):
        return aj.matmul(x1, x2, output_dtype="float32")

    if mapped == "pmap":
        stack = jax.tree.map(lambda x: x[:, None], rows)
        assert_same(np.asarray(jax.pmap(call, in_axes=(0, None))(stack, x2))[:, 0], expected)
        return
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        if mapped == "shard_map":
            each = jax.shard_map(call, out_specs=jax.P("rows"))
            result = jax.jit(each)(jax.device_put(rows, jax.P("rows")), jax.device_put(x2, jax.P()))
        else:
            first, expected = jax.tree.map(lambda x: np.asarray(x)[:1], (rows, expected))
            result = jax.jit(call)(*jax.device_put((first, x2), jax.P()))
    assert_same(result, expected)


@pytest.mark.parametrize("n_first", [False, True], ids=["k_first", "n_first"])
def test_a_row_of_zeros_gives_positive_zeros(n_first):
    w = aj.quantize(-np.ones((N, WHOLE_K), np.float32), aj.Quantizer("int8", "channel"))
    x = np.zeros((1, WHOLE_K), np.float32)
    result = aj.matmul(x, w if n_first else w.T, output_dtype="float32")
    assert_same(result, np.zeros((1, N), np.float32))
