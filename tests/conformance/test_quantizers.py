import functools
import json

import jax
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.formats.table import storage_dtype
from tests.oracles.numbers import DTYPES, assert_same, raw
from tests.selection import quick_cases

INT8 = aj.Quantizer("int8", "channel")
ROUNDINGS = {"rint": "ties_even", "round": "ties_away", "floor": "floor"}


@pytest.fixture(scope="module")
def vectors(conformance_dir):
    cases = json.loads((conformance_dir / "quantizer_vectors.json").read_text())["cases"]
    return cases, np.load(conformance_dir / "quantizer_vectors.npz")


def quantizer_of(case):
    params = case["params"]
    if case["op"] == "dynamic_quant":
        granularity = "tensor" if params["quant_mode"] == "pertensor" else "channel"
        axis = -2 if params["quant_mode"] == "perchannel" else -1
        return aj.Quantizer(params["dst"], granularity), axis
    rounding = ROUNDINGS[params["round_mode"]]
    if case["op"] == "dynamic_block_quant":
        block = params["row_block_size"], params["col_block_size"]
        return aj.Quantizer(
            params["dst"], block, rounding=rounding, min_scale=params["min_scale"]
        ), -1
    rule = ("floor", "ceil")[params["scale_alg"]]
    return aj.Quantizer(params["dst"], "mx", rounding=rounding, scale_rule=rule), params["axis"]


@pytest.mark.parametrize(
    "op", quick_cases(["dynamic_quant", "dynamic_block_quant", "dynamic_mx_quant"], "dynamic_quant")
)
def test_quantizers_equal_the_vendors_eagerly_and_under_jit(vectors, op):
    cases, arrays = vectors
    chosen = [case for case in cases if case["op"] == op]
    assert chosen
    jitted = jax.jit(aj.quantize, static_argnames=("quantizer", "axis"))
    for case in chosen:
        x = arrays[case["x"]].astype(DTYPES[case["src_dtype"]])
        quantizer, axis = quantizer_of(case)
        codes = arrays[case.get("y_kernel", case["y"])]
        scale = arrays[case.get("scale_kernel", case["scale"])]
        for q in (aj.quantize(x, quantizer, axis=axis), jitted(x, quantizer=quantizer, axis=axis)):
            np.testing.assert_array_equal(raw(q.codes), codes, case["name"])
            if op == "dynamic_mx_quant":
                np.testing.assert_array_equal(raw(q.scale), scale, case["name"], strict=True)
            else:
                assert_same(q.scale.reshape(scale.shape), scale)


def test_scale_words_equal_the_vendors(vectors):
    cases, arrays = vectors
    chosen = [case for case in cases if case["op"] == "trans_quant_param"]
    assert chosen
    for case in chosen:
        offset = arrays[case["offset"]] if case["offset"] else None
        words = aj.aclnn.pack_scale(arrays[case["x"]], offset, **case["params"])
        np.testing.assert_array_equal(words.view(np.uint64), arrays[case["y"]], case["name"])


def test_hifloat8_values_equal_the_vendors(conformance_dir):
    table = np.loadtxt(conformance_dir / "hifloat8_values.csv", delimiter=",", skiprows=1)
    assert_same(aj.decode(table[:, 0].astype(np.uint8), "hifloat8"), table[:, 1].astype(np.float32))


def eager_and_jitted(f, *arrays):
    return f(*arrays), jax.jit(f)(*arrays)


def sibling_cases(folder, chosen):
    """Each chosen case, with its arrays in their own dtypes."""
    arrays = np.load(folder / "sibling_vectors.npz")
    cases = list(filter(chosen, json.loads((folder / "sibling_vectors.json").read_text())))
    assert cases
    for case in cases:
        types = case["dtypes"].items()
        yield (
            case,
            {key: arrays[f"{case['name']}/{key}"].view(storage_dtype(t)) for key, t in types},
        )


def test_the_static_quantizer_equals_the_vendors(conformance_dir):
    for case, a in sibling_cases(conformance_dir, lambda case: case["op"] == "static_quant"):
        f = functools.partial(aj.aclnn.ascend_quant, div_mode=case["div_mode"])
        for codes in eager_and_jitted(f, a["x"], a["scale"], a["offset"]):
            np.testing.assert_array_equal(codes, a["output"], case["name"], strict=True)


@pytest.mark.parametrize(
    ("target", "expected"),
    quick_cases([("950", "output"), ("A2", "output_kernel")], "A2", name=lambda case: case[0]),
)
def test_each_chips_dynamic_quantizer(conformance_dir, target, expected):
    for _, a in sibling_cases(conformance_dir, lambda case: case["op"] == "dynamic_quant"):
        assert (a["output"] != a["output_kernel"]).any()
        f = functools.partial(aj.quantize, quantizer=INT8, target=target)
        for q in eager_and_jitted(f, a["x"]):
            np.testing.assert_array_equal(q.codes, a[expected], strict=True)
            assert_same(q.scale[..., 0], a["output_scale"])


def test_int4_words_equal_the_vendors(conformance_dir):
    for _, a in sibling_cases(conformance_dir, lambda case: "x2_packed" in case["dtypes"]):
        for words in eager_and_jitted(aj.aclnn.pack_int4, a["x2"]):
            np.testing.assert_array_equal(words, a["x2_packed"], strict=True)
        for codes in eager_and_jitted(aj.aclnn.unpack_int4, a["x2_packed"]):
            assert codes.tolist() == a["x2"].tolist()


def printed(folder, name):
    return json.loads((folder / "printed" / f"{name}.json").read_text())


@pytest.mark.parametrize("target", quick_cases(["950", "A2"], "950"))
def test_the_manuals_dynamic_examples(conformance_dir, target):
    case = printed(conformance_dir, "npu_dynamic_quant")
    plain, to_smooth = (np.float16(case[key]).reshape(3, 3) for key in ("x", "x_b"))
    smoothed = to_smooth.astype(np.float32) * np.float16(case["smooth_b"])
    for x, suffix in ((plain, ""), (smoothed, "_b")):
        for q in eager_and_jitted(lambda x: aj.quantize(x, INT8, target=target), x):
            assert q.codes.ravel().tolist() == case[f"codes{suffix}"]
            assert [round(s, 4) for s in q.scale.ravel().tolist()] == case[f"scale{suffix}"]


@pytest.mark.parametrize(
    ("key", "dtype", "scale"),
    quick_cases(
        [("bf16", "bfloat16", 0.1), ("f32", "float32", 3), ("f16", "float16", 3)],
        "bf16",
        name=lambda case: case[0],
    ),
)
def test_the_manuals_static_examples(conformance_dir, key, dtype, scale):
    case = printed(conformance_dir, "npu_static_quantize")
    x, scale = np.array(case[f"x_{key}"], DTYPES[dtype]), np.array([scale], DTYPES[dtype])
    f = functools.partial(aj.aclnn.ascend_quant, div_mode=False)
    for codes in eager_and_jitted(f, x, scale):
        assert codes.tolist() == case[f"y_{key}"]


def test_the_manuals_scale_words_are_packed_as_ours_are(conformance_dir):
    """The manual does not print the inputs, so they are read back from the words."""
    words = np.int64(printed(conformance_dir, "npu_trans_quant_param")["words"])
    offsets = (((words >> 37) & 511) ^ 256) - 256
    scales = np.asarray(aj.aclnn.unpack_scale(words))
    assert_same(scales, words.astype(np.uint32).view(np.float32))
    packed = aj.aclnn.pack_scale(scales, offsets.astype(np.float32), round_mode=1)
    np.testing.assert_array_equal(packed, words)


@pytest.mark.parametrize(
    ("folder", "rounding"),
    [("ms_mxfp4", "ties_away"), ("ct_mxfp4", "ties_even")],
)
def test_round_amax_gives_the_output_of_the_checkpoint_tools(conformance_dir, folder, rounding):
    folder, layer = conformance_dir / "checkpoints" / folder, "model.layers.0.mlp.down_proj"
    expected = np.load(folder / "expected.npz")
    w, y = expected[f"{layer}.w_rows_0_to_16"], expected[f"{layer}.y"][:, :16]

    def error(**options):
        quantizer = aj.Quantizer("float4_e2m1fn", "mx", rounding=rounding, **options)
        x = np.asarray(aj.fake_quantize(expected[f"{layer}.x"], quantizer), np.float64)
        return np.linalg.norm(x @ w.T - y) / np.linalg.norm(y)

    assert error(scale_rule="round_amax") < 2.0**-8  # The tools round y to bfloat16.
    assert min(error(scale_rule="floor"), error(scale_rule="ceil")) > 0.02
