import json

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import DTYPES, assert_same, raw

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


@pytest.mark.parametrize("op", ["dynamic_quant", "dynamic_block_quant", "dynamic_mx_quant"])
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
