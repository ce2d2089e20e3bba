"""A chip takes a call, refuses it, or runs something that is not modelled. Advice must be true."""

# ruff: noqa: E501

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.cli.check import _parse_tensor
from ascendjax._src.ops.operators import get_operator
from ascendjax._src.ops.plan import plan_call

NOT_MODELLED = "not modelled"
W4A8 = "x1=int8:4x64 x2=int4:64x8 x1_scale=f32:4 x2_scale=int64:8 bias=f32:8"
EXPERTS = "grouped_matmul", {"group_list_type": "sizes"}
ALL_REDUCE = "matmul_all_reduce", {"ranks": 2}
MATMUL = "matmul", {}
E4M3, E2M1, E8M0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"


def plan(operator, target, tensors, **keywords):
    name, options = operator
    arrays = {}
    for tensor in tensors.split():
        arrays |= _parse_tensor(*tensor.split("="))
    if "group_list_type" in options:
        arrays |= _parse_tensor("group_list", f"int64:{arrays['x2'].shape[0]}")
    return plan_call(get_operator(name), **arrays, **options, **keywords, target=target)[0]


def answer(*call, **keywords):
    try:
        plan(*call, **keywords)
    except aj.NotModelledError as error:
        return error.status or NOT_MODELLED
    except aj.AscendError as error:
        return error.status
    return 0


@pytest.mark.parametrize(
    ("operator", "target", "tensors", "keywords", "expected"),
    [
        (MATMUL, "A2", "x1=f16:2x64 x2=int8:64x8 x2_scale=f16:1x1", {}, 0),
        (MATMUL, "A2", "x1=f16:3x2x64 x2=int8:64x8 x2_scale=f16:8", {}, 161002),
        (MATMUL, "950", "x1=f16:0x64 x2=int8:64x8 x2_scale=f16:8", {}, 161002),
        (MATMUL, "950", "x1=f16:2x64 x2=int4:64x7 x2_scale=f16:7", {}, 161002),
        (MATMUL, "950", "x1=f16:2x64 x2=int4:7x64 x2_scale=f16:7", {"transpose_x2": True}, 0),
        (MATMUL, "950", "x1=int8:0x64 x2=int8:64x8 x1_scale=f32:0 x2_scale=f32:8", {}, 0),
        (MATMUL, "A2", "x1=int8:0x64 x2=int8:64x8 x1_scale=f32:0 x2_scale=f32:8", {}, 161002),
        (MATMUL, "A2", "x1=int8:1x65536 x2=int8:65536x1 x2_scale=f32:1", {}, 161002),
        (MATMUL, "A2", "x1=int8:3x2x8 x2=int8:8x4 x1_scale=f32:3x2x1 x2_scale=f32:4", {}, 161002),
        (MATMUL, "A2", "x1=int8:3x2x8 x2=int8:8x4 x2_scale=f32:4 bias=int32:3x1x4", {}, 0),
        (MATMUL, "A2", "x1=int8:3x3x2x8 x2=int8:8x4 x2_scale=f32:4 bias=int32:3x1x4", {}, 161002),
        (
            MATMUL,
            "950",
            f"x1={E4M3}:3x2x64 x2={E4M3}:64x4 x1_scale={E8M0}:2x1x2 x2_scale={E8M0}:1x4x2",
            {},
            161002,
        ),
        (MATMUL, "A2", W4A8, {}, 0),
        (MATMUL, "A2", W4A8.removesuffix("bias=f32:8"), {}, 161002),
        (MATMUL, "A2", W4A8.replace("x64", "x29578").replace(":64", ":29578"), {}, 161002),
        (MATMUL, "950", W4A8, {}, 361001),
        (MATMUL, "950", f"x1=f16:2x64 x2={E4M3}:64x8 x2_scale=f16:8", {}, NOT_MODELLED),
        (MATMUL, "A2", f"x1=f16:2x64 x2={E4M3}:64x8 x2_scale=f16:8", {}, 161002),
        (MATMUL, "A2", "x1=f32:2x64 x2=f32:64x8", {}, NOT_MODELLED),
        (MATMUL, "950", "x1=int8:1x131072 x2=int8:131072x1 x2_scale=f32:1", {}, NOT_MODELLED),
        (EXPERTS, "950", "x1=int8:4x64 x2=int4:2x64x8 x1_scale=f32:4 x2_scale=f32:2x8", {}, NOT_MODELLED),
        (EXPERTS, "A2", "x1=int8:4x96 x2=int4:2x96x8 x1_scale=f32:4 x2_scale=int64:2x1x8", {}, 161002),
        (EXPERTS, "A2", "x1=int8:0x64 x2=int8:2x64x8 x1_scale=f32:0 x2_scale=bf16:2x8", {}, 0),
        (EXPERTS, "A2", "x1=int8:4x64 x2=int8:2x64x8 x2_scale=bf16:2", {}, 161002),
        (EXPERTS, "A2", "x1=f16:4x64 x2=int8:2x64x8 x2_scale=f16:2x8", {}, 161002),
        (EXPERTS, "A2", "x1=f16:4x8 x2=f16:2x8x65536", {}, 161002),
        (EXPERTS, "A2", "x1=f16:4x8 x2=f16:2x65536x8", {"transpose_x2": True}, 0),
        (EXPERTS, "950", "x1=f16:4x192 x2=int4:2x192x8 x2_scale=f16:2x2x8", {"group_size": 96}, 161002),
        (ALL_REDUCE, "A2", "x1=f16:0x8 x2=f16:8x4", {}, 161002),
        (ALL_REDUCE, "950", "x1=f16:1x8 x2=int8:8x65536 x2_scale=f16:1", {}, 161002),
        (ALL_REDUCE, "950", "x1=f16:1x9 x2=int8:9x5 x2_scale=f16:5", {}, 0),
        (("all_gather_matmul", {"ranks": 2}), "A2", "x1=int4:2x256 x2=int4:256x8 x2_scale=f32:1x8", {}, NOT_MODELLED),
    ],
)  # fmt: skip
def test_the_chips_answer(operator, target, tensors, keywords, expected):
    assert answer(operator, target, tensors, **keywords) == expected


@pytest.mark.parametrize(
    "run",
    [
        lambda x, w: aj.linear(x, w, recipe=aj.Recipe(None, aj.Quantizer(E4M3, "channel")), target="950"),
        lambda x, w: aj.linear(x, w, recipe=aj.Recipe(None, aj.Quantizer(E2M1, "mx")), target="950"),
        lambda x, w: aj.ragged_dot_with("w4a8", target="950")(x, w[None], [64]),
        lambda x, w: aj.quantize_model(jnp.dot, aj.Recipe(None, aj.Quantizer(E4M3, "channel")), target="950")(w, x),
    ],
)  # fmt: skip
def test_a_layer_does_not_turn_not_modelled_into_a_refusal(run):
    square = jax.ShapeDtypeStruct((64, 64), np.float16)
    with pytest.raises(aj.NotModelledError) as error:
        jax.eval_shape(run, square, square)
    assert error.value.status is None


def message(function, *args, **keywords):
    with pytest.raises(aj.AscendError) as error:
        function(*args, **keywords)
    return str(error.value)


def test_advice_names_only_what_takes_the_call():
    x = jax.ShapeDtypeStruct((256, 256), np.float16)
    first_phase = aj.aclnn.matmul_reduce_scatter_v2_get_workspace_size
    assert "takes this" not in message(first_phase, x, x, world_size=2, target="A2", comm_mode="x")
    fp8 = f"x1={E4M3}:2x8 x2={E4M3}:8x4 x1_scale=f32:2 x2_scale=f32:4"
    assert "The target '950' takes" in message(plan, MATMUL, "A2", fp8)
    nowhere = message(
        plan, ("matmul_reduce_scatter", {"ranks": 2}), "A2", "x1=f32:2x256 x2=f32:256x4"
    )
    assert "target" not in nowhere and "case.toml" not in nowhere


@pytest.mark.thorough
def test_advice_for_the_habits_of_torch_npu():
    x, w = np.ones((2, 8), np.float16), np.ones((2, 8, 8), np.float16)
    assert "x2[0]" in message(aj.grouped_matmul, x, [w], [1, 1], group_list_type="sizes")
    assert "unpack_int4" in message(plan, MATMUL, "A2", "x1=f16:2x8 x2=int32:8x1 x2_scale=f16:8")
    flat = "x1=int8:3x2x8 x2=int8:8x4 x1_scale=f32:6 x2_scale=f32:4"
    assert "Reshape x1 to (6, 8)" in message(plan, MATMUL, "A2", flat)


@pytest.mark.parametrize("target", [None, "A2", "950"])
@pytest.mark.parametrize("scales", [1, 3])
def test_a_weight_only_all_reduce_with_no_k_adds_the_biases(target, scales):
    x1, x2 = np.ones((2, 1, 0), np.float16), np.ones((2, 0, 3), np.int8)
    scale, bias = np.ones((2, scales), np.float16), np.full((2, 3), 1.5, np.float16)
    call = {"x2_scale": scale, "x2_offset": scale, "bias": bias, "target": target}
    y = aj.simulate(x1, x2, **call, operator="matmul_all_reduce")
    assert y.tolist() == [[[3.0] * 3]] * 2
    aj.assert_verifies(y, x1, x2, **call, operator="matmul_all_reduce")


def test_an_int8_output_needs_the_whole_word():
    x1, x2, words = np.int8([[3]]), np.int8([[2]]), aj.aclnn.pack_scale([0.5], [-10])

    def run(x2_scale, **more):
        return aj.matmul(x1, x2, x2_scale=x2_scale, output_dtype="int8", target="A2", **more)

    assert jax.jit(lambda: run(words))().tolist() == [[-7]]
    assert "close over" in message(jax.jit(run), words)
    with pytest.raises(aj.NotModelledError, match="unsigned"):
        run(words & 0xFFFFFFFF)
    assert run(words, x2_offset=np.float32([-10])).tolist() == [[-7]]
    with pytest.raises(aj.AscendError, match="never reads"):
        run(words, x2_offset=np.float32([5]))


@pytest.mark.thorough
def test_grouped_w4a8_refuses_a_list_that_the_chip_would_misread():
    x1, x2 = np.ones((4, 64), np.int8), np.ones((2, 64, 8), ml_dtypes.int4)
    call = {"x1_scale": np.ones(4, np.float32), "x2_scale": aj.aclnn.pack_scale(np.ones((2, 1, 8)))}
    with pytest.raises(aj.AscendError, match="as sizes"):
        aj.grouped_matmul(x1, x2, [1, 2], group_list_type="totals", **call, target="A2")
    y = aj.grouped_matmul(x1, x2, [1, 2], group_list_type="sizes", **call, target="A2")
    assert y[:, 0].tolist() == [64, 64, 64, 0]


@pytest.mark.thorough
def test_the_published_w4a8_takes_the_bias_as_the_correction():
    x1, x2 = np.int8([[100, -3, 7]]), np.array([[2], [-5], [1]], ml_dtypes.int4)
    words = aj.aclnn.pack_scale([[0.5], [0.25]])

    def run(x1_scale, bias):
        scales = {"x1_scale": x1_scale, "x2_scale": words, "group_size": 2}
        return aj.matmul(x1, x2, **scales, bias=bias, output_dtype="float32")[0, 0]

    correction = np.float32([8 * (-3 * 0.5 + 0.25)])
    value, gradients = jax.value_and_grad(run, (0, 1))(np.float32([2]), correction)
    assert (value, *np.ravel(gradients)) == (218.5, 109.25, 2)


def test_words_do_not_pair_with_blocks_of_x1():
    x1 = aj.quantize(np.ones((2, 64), np.float32), aj.Quantizer("int8", (1, 32)))
    x2, words = np.ones((64, 8), ml_dtypes.int4), aj.aclnn.pack_scale(np.ones(8))
    assert "per token" in message(aj.matmul, x1, x2, x2_scale=words)


def test_only_the_listed_int4_experts_have_a_digit_kernel():
    def has_one(rows, n):
        tensors = f"x1=bf16:{rows}x2048 x2=int4:2x{n}x2048 x2_scale=bf16:2x{n}x64"
        return plan(EXPERTS, "A2", tensors, transpose_x2=True, group_size=32).may_use_digit_kernel

    assert [has_one(32, 7168), has_one(33, 7168), has_one(32, 4096)] == [True, False, False]
