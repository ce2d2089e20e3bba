"""The strips give the bits of the whole product, on data whose sums are exact."""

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


def test_extreme_mx_scales_stay_right():
    def ones(lines, code):
        scale = np.full((lines, -(-K // 32)), 127, np.uint8)
        scale[:, 5] = code
        codes = np.ones((lines, K), DTYPES[E4M3])
        return aj.QuantizedArray.from_codes(codes, scale, aj.Quantizer(E4M3, "mx"))

    result = aj.matmul(ones(M, 254), ones(N, 1).T, output_dtype="float32")
    assert_same(result, np.full((M, N), K + 32, np.float32))
