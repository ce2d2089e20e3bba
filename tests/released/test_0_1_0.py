"""A program written against release 0.1.0. Every later release must pass it unedited.

It uses the public API alone, and each expected value can be worked out by hand.
"""

import json
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import aclnn, files, vector

E4M3 = "float8_e4m3fn"
MX = aj.Quantizer(E4M3, "mx")
X = (np.arange(4 * 512).reshape(4, 512) % 7 - 3).astype(np.float32)
W = (np.arange(512 * 3).reshape(512, 3) % 5 - 1).astype(np.float32)


def test_casts_and_quantizers():
    x = np.float32([17, 465, np.nan])
    assert aj.decode(aj.encode(x, E4M3, saturate=True)).tolist() == [16, 448, 0]
    assert aj.decode(aj.encode(x, "hifloat8", saturate=True), "hifloat8").tolist() == [16, 512, 0]

    int8, row = aj.Quantizer("int8", "tensor"), np.float32([[0.6, -100]])
    q = aj.quantize(row, int8, scale=0.5)
    assert (q.codes.tolist(), q.scale.tolist(), q.shape) == ([[1, -128]], [0.5], (1, 2))
    assert aj.fake_quantize(row, int8, scale=0.5).tolist() == [[0.5, -64]]

    ones = np.full((1, 64), 0x38, np.uint8)
    w = aj.QuantizedArray.from_codes(ones, np.uint8([[127, 129]]), MX)
    assert w.dequantize()[0, ::32].tolist() == [1, 4]


def test_the_operator_and_its_verdicts():
    x1, x2 = aj.split_k(aj.quantize(X, MX), 2), aj.split_k(aj.quantize(W, MX, axis=0), 2)
    call = {"target": "950", "output_dtype": "float32"}
    y = jax.pmap(lambda a, b: aj.matmul_reduce_scatter(a, b, axis_name="r", **call), "r")(x1, x2)
    y = np.asarray(y)
    assert y.tolist() == (X @ W).reshape(2, 2, 3).tolist()
    assert aj.simulate(x1, x2, driver="serial", **call).tolist() == y.tolist()
    aj.assert_verifies(y, x1, x2, **call)

    report = aj.verify(y / 2, x1, x2, **call)
    assert (report.verdict, report.elements, report.failing) == ("fail", 12, np.count_nonzero(y))
    assert (report.findings[0].kind, report.findings[0].factor) == ("uniform_factor", 0.5)
    assert report.to_dict()["verdict"] == "fail"


def test_a_chip_has_its_own_order_of_steps_and_refusals():
    x1, x2 = np.ones((2, 256), np.int8), np.ones((256, 1), np.int8)
    call = {"x2_scale": np.float32([[0.5]]), "bias": np.float32([8])}
    assert aj.quant_matmul(x1, x2, **call).tolist() == [[0.5 * (256 + 8)]] * 2
    assert aj.quant_matmul(x1, x2, **call, target="A2").tolist() == [[0.5 * 256 + 8]] * 2
    with pytest.raises(aj.AscendError) as refusal:
        aj.quant_matmul(x1, x2, **call, target="950")
    assert refusal.value.status == 161002


def test_the_two_phase_call_and_the_collectives():
    spec, x = jax.ShapeDtypeStruct((2, 256), np.float16), np.ones((2, 2, 256), np.float16)
    _, executor = aclnn.matmul_reduce_scatter_v2_get_workspace_size(
        spec, spec, world_size=2, target="A3", group="r", transpose_x2=True
    )
    assert (executor.output.shape, executor.output.dtype) == ((1, 2), np.float16)
    assert aclnn.pack_group_size((1, 2, 3)) == (1 << 32) + (2 << 16) + 3

    def rank(x):
        return (
            aclnn.matmul_reduce_scatter_v2(executor, x, x),
            aj.all_gather_matmul(x, x.T, axis_name="r"),
            aj.reduce_scatter(x[:, 0], axis_name="r", order="ring", accumulate="stepwise"),
        )

    fused, gathered, summed = jax.jit(jax.vmap(rank, axis_name="r"))(x)
    assert fused.tolist() == [[[512, 512]]] * 2
    assert gathered.tolist() == [[[256, 256]] * 4] * 2
    assert summed.tolist() == [[2], [2]]


def test_layers_and_their_gradients():
    recipe = aj.Recipe(aj.Quantizer("int8", "tensor"), None)

    def total(x):
        return aj.linear(x, np.eye(2, dtype=np.float32), recipe=recipe, x_scale=0.5).sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(np.float32([0.6, 100]))
    assert (value, gradient.tolist()) == (0.5 + 63.5, [1, 1])

    def rank(x, w):
        return aj.row_parallel_linear(x, w, axis_name="r", recipe="mxfp8")

    y = jax.jit(jax.vmap(rank, axis_name="r"))(aj.split_k(X, 2), aj.split_k(W, 2, axis=0))
    assert y.reshape(4, 3).tolist() == (X @ W).tolist()
    dot_general = aj.dot_general_with(aj.Recipe.preset("mxfp8"))
    assert dot_general(X, W, (((1,), (0,)), ((), ()))).tolist() == (X @ W).tolist()


def test_the_vector_unit():
    src, dst = np.arange(64, dtype=np.int16), np.full(64, -1, np.int16)
    strides = aj.UnaryRepeatParams(src_blk_stride=2)
    out = aj.ands(dst, src, 0x3C, mask=[1 << 5 | 1 << 20, 0], repeat_time=1, repeat_params=strides)
    assert {i: x for i, x in enumerate(out.tolist()) if x != -1} == {5: 4, 20: 36}

    view = vector.LocalTensor(0, "float32", 8)
    buffer = vector.UnifiedBuffer.zeros().write(view, jnp.ones(8, jnp.float32))
    assert vector.muls(view, view, 3.0, 2, buffer=buffer).read(view)[:3].tolist() == [3, 3, 1]


def test_files_and_commands(tmp_path, monkeypatch, capsys):
    def run(line):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["ascendjax", *line.split()])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("ascendjax", run_name="__main__")
        return stop.value.code

    monkeypatch.chdir(tmp_path)
    assert run("gen case --target A2 --scheme int8 --ranks 2 --shape 4x256x4") == 0
    assert run("verify case --actual rank{rank}/output/golden.bin --json") == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "pass"

    np.float16([1, 2]).tofile("dump.bin")
    dump = files.read_tensor("dump.bin", dtype="float16")
    assert dump.tolist() == [1, 2]
    assert aj.compare(dump, np.float32([1, 2.5])).max_abs_error == 0.5
