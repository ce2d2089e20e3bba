"""int8 with a scale that is cut to 19 bits saturates, where other calls overflow to Inf."""

import jax
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj

X1 = np.full((2, 256), 127, np.int8)
X2 = np.tile(np.int8([127, -127, 1]), (256, 1))
WORDS = np.asarray(aj.aclnn.pack_scale(np.full(3, 1 / 32, np.float32)))
ROW = [65504, -65504, 1016]  # Unclamped, the first is 129032.


def on_two_ranks(**arrays):
    """The second rank's x1 is zero, so that the sum is the first rank's partial."""
    return {name: np.stack([x, x * (name != "x1")]) for name, x in arrays.items()}


@pytest.mark.parametrize(
    ("operator", "target"),
    [
        ("matmul", "950"),
        ("matmul", "A3"),
        ("matmul_all_reduce", "950"),
        ("matmul_all_reduce", "A2"),
        ("matmul_reduce_scatter", "A2"),
        ("all_gather_matmul", "A2"),
    ],
)
def test_words_saturate_and_only_the_950_must(operator, target):
    call = {"x1": X1, "x2": X2, "x2_scale": WORDS}
    if operator != "matmul":
        call = on_two_ranks(**call | {"x2_scale": WORDS[None]})
    call |= {"target": target, "output_dtype": np.float16}
    y = aj.matmul(**call) if operator == "matmul" else aj.simulate(**call, operator=operator)
    y, call = np.asarray(y), call | {"operator": operator}
    assert y.reshape(-1, 3)[0].tolist() == ROW
    report = aj.verify(y, **call)
    assert (report.verdict, report.max_abs_error) == ("pass", 0)
    report = aj.verify(np.where(abs(y) == 65504, np.copysign(np.inf, y), y), **call)
    assert report.verdict == ("fail" if target == "950" else "pass")
    if target == "950":
        assert "overflow gives Inf" in report.findings[0].message


@pytest.mark.thorough
def test_the_clamp_precedes_a_per_token_scale():
    x1_scale = np.full((2, 1), 0.25, np.float32)
    y = aj.quant_matmul(X1, X2, x1_scale=x1_scale, x2_scale=WORDS[None], target="A2")
    assert y[0].tolist() == [16376, -16376, 254]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("target", "scale", "size"),
    [("950", 2.0**120, 255 * 2.0**120), ("950", np.inf, np.inf), ("A2", 2.0**120, np.inf)],
)
def test_one_float_scale_saturates_only_where_it_is_cut(target, scale, size):
    call = {"target": target, "output_dtype": ml_dtypes.bfloat16}
    y = jax.jit(lambda s: aj.matmul(X1, X2, x2_scale=s, **call))(np.float32([scale]))
    assert y[0].tolist() == [size, -size, size]


def test_a_float_accumulator_overflows():
    x1, x2 = (np.full(x.shape, 128, ml_dtypes.float8_e4m3fn) for x in (X1, X2))
    y = aj.matmul(x1, x2, x2_scale=WORDS, target="950", output_dtype=np.float16)
    assert np.isposinf(y).all()
