"""The vendor's goldens for matmul, matmul_all_reduce and grouped_matmul."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import DTYPES, assert_same
from tests.selection import quick_cases

FOLDER = Path(os.environ.get("ASCENDJAX_CONFORMANCE_DIR", "absent"))
LISTING = FOLDER / "sibling_vectors.json"
OPERATORS = {
    "quant_matmul": "matmul",
    "weight_quant_matmul": "matmul",
    "matmul_all_reduce": "matmul_all_reduce",
    "grouped_matmul": "grouped_matmul",
}
CASES = json.loads(LISTING.read_text()) if LISTING.exists() else []
QUICK = (
    "00_matmul_int8_words",
    "10_matmul_fp8_token",
    "15_all_reduce_float16",
    "19_all_reduce_int8_token",
    "25_w4a16_group",
    "33_grouped_int8_token",
)
ARGUMENTS = ("x1", "x2", "bias", "x1_scale", "x2_scale", "x2_offset", "group_list")


def arrays_of(case):
    with np.load(FOLDER / "sibling_vectors.npz") as stored:
        bits = {name: stored[f"{case['name']}/{name}"] for name in case["dtypes"]}
    types = {name: DTYPES.get(t, t) for name, t in case["dtypes"].items()}
    return {name: x.view(types[name]) for name, x in bits.items()}


@pytest.mark.parametrize(
    "case",
    quick_cases(
        [case for case in CASES if case["op"] in OPERATORS],
        *(QUICK if CASES else ()),
        name=lambda case: case["name"],
    ),
)
def test_the_vendors_output_is_ours_and_verifies(case):
    operator, stored = OPERATORS[case["op"]], arrays_of(case)
    arrays = {name: stored[name] for name in ARGUMENTS if name in stored}
    if "x3" in stored:
        arrays["residual"] = stored["x3"]
    options = {key: case[key] for key in ("target", "transpose_x2", "output_dtype", "group_size")}
    options |= {key: case[key] for key in ("comm_mode", "group_list_type") if key in case}
    rows = stored["x1"].shape[-2]

    def padded(output):  # The vendor's grouped output ends with its last group.
        return np.pad(output, ((0, rows - len(output)), (0, 0)))

    def run(arrays):
        if operator != "matmul_all_reduce":
            return getattr(aj, operator)(**arrays, **options)
        return aj.simulate(**arrays, **options, operator=operator)[-1]

    expected = padded(stored.get("output_kernel", stored["output"]))
    assert_same(run(arrays), expected)
    assert_same(jax.jit(run)(arrays), expected)
    for output in (expected, padded(stored.get("output_alt", expected))):
        aj.assert_verifies(output, **arrays, **options, operator=operator)
    wrong = (expected.astype(np.float64) * 2).astype(expected.dtype)
    assert aj.verify(wrong, **arrays, **options, operator=operator).verdict == "fail"
