"""Off the CPU, int8 matrices are multiplied in floats."""

import re

import jax
import numpy as np

import ascendjax as aj
from ascendjax._src.kernels.dot import int8_dot_in_floats


def test_the_float_route_is_exact_past_the_float32_integers(rng):
    a, b = rng.integers(-128, 128, (3, 2500), np.int8), rng.integers(-128, 128, (2500, 3), np.int8)
    a[0], b[:, 0], a[1], b[:, 1] = -128, -128, 127, 127
    a[1, 0] = 126  # An odd sum above 2**24.
    expected = a.astype(np.int64) @ b.astype(np.int64)
    assert jax.jit(int8_dot_in_floats)(a, b).tolist() == expected.tolist()


def test_no_integer_dot_is_lowered_for_cuda():
    def dots(platform, group_size, x1_scale, x2_scale):
        def call(x1, x2):
            scales = np.ones(x1_scale, np.float32), np.ones(x2_scale, np.float32)
            return aj.quant_matmul(
                x1, x2, x1_scale=scales[0], x2_scale=scales[1], group_size=group_size
            )

        traced = jax.jit(call).trace(np.ones((2, 256), np.int8), np.ones((256, 2), np.int8))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return set(re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>", text))

    for scales in ((None, (2, 1), (1, 2)), ((1, 128, 128), (2, 2), (2, 1))):
        assert "i8" in dots("cpu", *scales)
        assert "bf16" in dots("cuda", *scales)
        assert "i8" not in dots("cuda", *scales)
