"""What a call means, and what is refused, with target=None."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import DTYPES

E4M3 = "float8_e4m3fn"


def ones(*shape, dtype="float32"):
    return np.ones(shape, DTYPES.get(dtype, dtype))


X1, X2 = ones(8, 192, dtype=E4M3), ones(192, 6, dtype=E4M3)
TENSOR = {"x1_scale": ones(1), "x2_scale": ones(1)}
MX = {"x1_scale": ones(8, 3, 2, dtype="uint8"), "x2_scale": ones(3, 6, 2, dtype="uint8")}


def quantized(shape, granularity, *axis):
    stated = {"axis": axis[0]} if axis else {}
    return aj.quantize(ones(*shape), aj.Quantizer(E4M3, granularity), **stated)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "x2_scale is missing"),
        ({"x2_scale": ones(1)}, "x1_scale is missing"),
        ({"x2_scale": MX["x2_scale"]}, "x1_scale is missing"),
        ({"x1_scale": ones(1, 2)}, "x2_scale is missing"),
        (TENSOR | {"x1_scale": ones(7, 1)}, r"\(8, 1\) per channel.*\(1, 2\)"),
        (TENSOR | {"x2_scale": ones(6, 1)}, r"\(1, 6\) per channel"),
        (TENSOR | {"x1_scale": ones(1, dtype="float16")}, "float32"),
        (TENSOR | {"x1_scale": ones(1, dtype="int32")}, "float32"),
        (TENSOR | {"group_size": (128, 128, 128)}, "no scale is a grid"),
        (TENSOR | {"group_size": (1, 128)}, r"\(M, N, K\)"),
        ({"x1_scale": ones(8, 1), "x2_scale": ones(2, 1), "group_size": (1, 128, 128)}, "partial"),
        (MX | {"x1_scale": ones(8, 5, dtype="uint8")}, "in pairs along k"),
        (MX | {"x2_scale": ones(6, 3, 2, dtype="uint8")}, r"\(3, 6, 2\)"),
        (MX | {"x1_scale": ones(1)}, "pair only with MX"),
        (MX | {"group_size": (1, 1, 64)}, "MX has"),
        (TENSOR | {"x2": X2[:100]}, "k differs"),
        (TENSOR | {"transpose_x2": True}, "k differs"),
        (TENSOR | {"x1": X1[None]}, "simulate"),
        (TENSOR | {"x1": None}, "x1 is None"),
        (TENSOR | {"x1": X1.view(np.uint8)}, 'x1_dtype="hifloat8"'),
        (TENSOR | {"x1_dtype": "hifloat8"}, "Only uint8"),
        (TENSOR | {"x1": X1.view(np.uint8), "x1_dtype": "float4_e2m1fn"}, "unpack_fp4"),
        (TENSOR | {"x1": ones(8, 192, dtype="int32")}, "x1 is int32"),
        (TENSOR | {"bias": ones(1, 6)}, r"\(6,\)"),
        (TENSOR | {"bias": ones(6, dtype="int32")}, "bias is int32"),
        (TENSOR | {"output_dtype": "int8"}, "output_dtype"),
        (TENSOR | {"comm_mode": "aiv"}, "needs a chip"),
        (TENSOR | {"target": "910"}, "'A2', 'A3' or '950'"),
    ],
)
def test_bad_operands(changes, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.quant_matmul(**{"x1": X1, "x2": X2} | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aj.simulate(ones(4, 6, 8), ones(4, 8, 2)), "zero rows to 8"),
        (lambda: aj.simulate(ones(4, 8), ones(8, 2)), "split_k"),
        (lambda: aj.simulate(ones(4, 4, 8), ones(4, 8, 2), bias=ones(2)), "leading axis of 4"),
        (
            lambda: aj.simulate(ones(16, 16, 8), ones(16, 8, 2), driver="pmap"),
            r"use_virtual_devices\(16\)",
        ),
        (lambda: aj.simulate(ones(2, 2, 8), ones(2, 8, 2), driver="vmap"), "'serial'"),
        (lambda: aj.matmul_reduce_scatter(ones(4, 8), ones(8, 2), axis_name="r"), "not bound"),
        (lambda: aj.reduce_scatter(ones(4), axis_name="r"), "not bound"),
        (lambda: aj.reduce_scatter(ones(4), axis_name="r", order="tree"), "'ring'"),
        (lambda: aj.reduce_scatter(ones(4), axis_name="r", accumulate="stepwise"), "order"),
        (lambda: aj.reduce_scatter(ones(4, dtype="int8"), axis_name="r"), "bfloat16"),
        (
            lambda: jax.vmap(lambda x: aj.reduce_scatter(x, axis_name="r"), axis_name="r")(
                ones(2, 3)
            ),
            "not divisible",
        ),
        (lambda: aj.use_virtual_devices(99), "too late"),
        (
            lambda: aj.quant_matmul(quantized((4, 8), "channel"), ones(8, 2), x1_scale=1.0),
            "leave x1_scale out",
        ),
        (lambda: aj.quant_matmul(quantized((4, 8), "channel", 0), ones(8, 2)), "axis=-1"),
        (lambda: aj.quant_matmul(ones(4, 8), quantized((8, 4), "channel")), "axis=0"),
        (
            lambda: aj.quant_matmul(ones(4, 4), quantized((4, 4), "channel", 0), transpose_x2=True),
            "along that axis",
        ),
        (lambda: aj.quant_matmul(ones(4, 4), quantized((4, 4), "tensor")), "square"),
        (
            lambda: aj.quant_matmul(
                ones(1, 2**17, dtype="int8"), ones(2**17, 1, dtype="int8"), **TENSOR
            ),
            "overflow",
        ),
    ],
)
def test_bad_calls(call, message):
    jax.devices()
    with pytest.raises(aj.AscendError, match=message):
        call()


def test_default_output_dtypes():
    def dtype(x1, x2, **operands):
        return jax.eval_shape(lambda: aj.quant_matmul(x1, x2, **operands)).dtype

    assert dtype(X1.astype(np.float16), X2.astype(np.float16)) == jnp.float16
    assert dtype(X1.astype(np.float32), X2, x2_scale=1.0) == jnp.float32
    assert dtype(X1, X2, **TENSOR) == jnp.bfloat16
    assert dtype(X1, X2, x2_scale=aj.aclnn.pack_scale(ones(1, 6))) == jnp.float16


def test_a_python_int_is_a_scale_and_not_a_word():
    def run(scale):
        return aj.quant_matmul(X1, X2, x1_scale=1.0, x2_scale=scale)[0, 0]

    assert run(2) == jax.jit(run)(2) == 384


def test_group_size_makes_scales_that_also_fit_per_channel_a_grid():
    operands = {
        "x1_scale": 2 * ones(8, 1),
        "x2_scale": ones(1, 6),
        "bias": ones(6),
        "output_dtype": "float32",
    }
    assert aj.quant_matmul(X1, X2, **operands)[0, 0] == 2 * (192 + 1)
    packed = aj.aclnn.pack_group_size((1, 1, 256))
    assert aj.quant_matmul(X1, X2, **operands, group_size=packed)[0, 0] == 2 * 192 + 1


@pytest.mark.thorough
def test_a_quantized_x2_brings_its_own_orientation():
    w = np.float32([[127, 0], [127, 127]])
    for axis, expected in ((0, w), (1, w.T)):
        q = aj.quantize(w, aj.Quantizer("int8", "channel"), axis=axis)
        np.testing.assert_array_equal(aj.quant_matmul(np.eye(2, dtype=np.float32), q), expected)
    for shape in ((8, 3), (3, 8)):
        assert aj.quant_matmul(ones(2, 8), quantized(shape, "tensor")).shape == (2, 3)


def test_a_weakly_typed_array_of_ints_is_still_words():
    words = jnp.full((1, 6), 0x40000000)
    assert aj.quant_matmul(X1, X2, x2_scale=words)[0, 0] == 384
