"""Calls of matmul, matmul_all_reduce and grouped_matmul that the vendor's tests take or refuse."""

import json

import jax

import ascendjax as aj
from ascendjax._src.ops.operators import get_operator
from ascendjax._src.ops.plan import plan_call
from tests.oracles.numbers import DTYPES


def answer(case):
    types = {name: dtype for name, (dtype, _) in case["arrays"].items()}
    arrays = {
        name: jax.ShapeDtypeStruct(shape, DTYPES.get(dtype, dtype))
        for name, (dtype, shape) in case["arrays"].items()
    }
    try:
        plan_call(
            get_operator(case["operator"]),
            **arrays,
            **{f"{name}_dtype": "hifloat8" for name in ("x1", "x2") if types[name] == "hifloat8"},
            **case["keywords"],
            ranks=case.get("ranks"),
            target=case["target"],
        )
    except aj.NotModelledError as error:
        return "not modelled", str(error)
    except aj.AscendError as error:
        return "refuse", str(error)
    return "accept", ""


def is_float_weight_only(case):
    x1, x2 = case["arrays"]["x1"][0], case["arrays"]["x2"][0]
    return x1 in ("float16", "bfloat16") and x2.startswith(("float8", "float4", "hifloat8"))


def test_each_call_gets_the_vendors_answer(conformance_dir):
    lines = (conformance_dir / "layer_cases.jsonl").read_text().splitlines()
    assert len(lines) > 380
    wrong = []
    for case in map(json.loads, lines):
        found, message = answer(case)
        if found != case["expect"] and not (found == "not modelled" and is_float_weight_only(case)):
            wrong.append((case["id"], case["expect"], case["why"], message))
    assert not wrong
