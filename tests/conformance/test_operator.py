import json

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import DTYPES, assert_same

TENSORS = ("x1", "x2", "bias", "x1_scale", "x2_scale")


def test_operator_vectors_eagerly_and_under_pmap(conformance_dir):
    cases = json.loads((conformance_dir / "operator_vectors.json").read_text())
    stored = np.load(conformance_dir / "operator_vectors.npz")
    assert cases
    for case in cases:
        arrays = {
            name: stored[f"{case['name']}/{name}"].view(DTYPES[dtype])
            for name, dtype in case["dtypes"].items()
        }
        partials, output = arrays.pop("partials"), arrays.pop("output")
        keys = ("target", "comm_mode", "transpose_x2", "group_size", "output_dtype")
        options = {key: case[key] for key in keys}
        options |= {f"{name}_dtype": case["dtypes"][name] for name in ("x1", "x2")}
        for rank, expected in enumerate(partials):
            own = {name: array[rank] for name, array in arrays.items()}
            np.testing.assert_array_equal(aj.quant_matmul(**own, **options), expected, strict=True)
        run = jax.pmap(lambda a, o=options: aj.matmul_reduce_scatter(**a, **o, axis_name="r"), "r")
        result = run(arrays)
        np.testing.assert_array_equal(result, output.reshape(result.shape), strict=True)
        assert_same(aj.simulate(**arrays, **options, driver="serial"), result)


def has_counterpart(case):
    views = case["transpose_x1"] or not case["x2_contiguous"]
    return not views and case["output_dtype"] is not None and case["comm_mode"] is not None


def struct(tensor):
    return tensor and jax.ShapeDtypeStruct(tensor["shape"], DTYPES[tensor["dtype"]])


def first_phase(case):
    keys = (
        "world_size comm_mode transpose_x2 output_dtype group_size "
        "block_size comm_turn stream_mode reduce_op"
    )
    return aj.aclnn.matmul_reduce_scatter_v2_get_workspace_size(
        **{name: struct(case[name]) for name in (*TENSORS, "quant_scale", "amax_out")},
        **{f"{name}_dtype": case[name] and case[name]["dtype"] for name in ("x1", "x2")},
        **{key: case[key] for key in keys.split()},
        target=case["profile"],
    )


def test_verdicts_and_statuses_equal_the_vendors(conformance_dir):
    lines = (conformance_dir / "mmrs_cases.jsonl").read_text().splitlines()
    cases = list(filter(has_counterpart, map(json.loads, lines)))
    assert len(cases) > 130
    for case in cases:
        if case["expect_real"] == "ok":
            output = first_phase(case)[1].output
            assert list(output.shape) == case["output_shape"], case["id"]
            assert output.dtype.name == case["output_dtype"], case["id"]
        else:
            with pytest.raises(aj.AscendError) as refusal:
                first_phase(case)
            assert case["status_real"] in (None, refusal.value.status), (case["id"], refusal.value)
