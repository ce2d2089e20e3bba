"""The results that the vendor prints for the vector instructions."""

import json

import numpy as np
import pytest

from ascendjax import vector
from tests.oracles.vector import assert_same_bits

INSTRUCTIONS = {
    "Ands": vector.ands,
    "Ors": vector.ors,
    "Adds": vector.adds,
    "Muls": vector.muls,
    "ShiftRight": vector.shift_right,
    "Duplicate": vector.duplicate,
    "Add": vector.add,
}


def array(values, dtype):
    if isinstance(values, dict):
        ((maker, arguments),) = values.items()
        return {"arange": np.arange, "full": np.full}[maker](*arguments).astype(dtype)
    return np.array([float(v) if isinstance(v, str) else v for v in values], dtype)


def arguments(case):
    """The operands after dst, and the keywords."""
    options = {key: case[key] for key in ("count", "mask", "repeat_time")}
    options |= {key: case[key] for key in ("saturate", "round_en") if key in case}
    if case["strides"] and case["op"] == "Duplicate":
        options |= case["strides"]
    elif case["strides"]:
        params = vector.BinaryRepeatParams if case["op"] == "Add" else vector.UnaryRepeatParams
        options["repeat_params"] = params(**case["strides"])
    operands = [array(values, case["dtype"]) for values in case["inputs"].values()]
    if case["scalar"] is not None:
        scalar = array([case["scalar"]], case["dtype"])
        operands.append(scalar if case.get("scalar_from_tensor") else scalar.item())
    if case.get("scalar_position") == "first":
        operands.reverse()
        options["config"] = vector.BinaryConfig(0)
    return operands, options


def in_a_buffer(instruction, operands, options):
    ub, placed = vector.UnifiedBuffer.zeros(), []
    for slot, x in enumerate(operands):
        is_tensor = isinstance(x, np.ndarray)
        placed.append(vector.LocalTensor(4096 * slot, x.dtype, len(x)) if is_tensor else x)
        ub = ub.write(placed[-1], x) if is_tensor else ub
    return instruction(*placed, buffer=ub, **options).read(placed[0])


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_every_ok_case(conformance_dir, name):
    lines = (conformance_dir / "vector_cases.jsonl").read_text(encoding="utf-8").splitlines()
    cases = [c for c in map(json.loads, lines) if c["op"] == name and c["status"] == "ok"]
    assert cases
    for case in cases:
        printed = np.array([value is not None for value in case["expected"]])
        expected = array([value for value in case["expected"] if value is not None], case["dtype"])
        operands, options = arguments(case)
        operands.insert(0, np.full(len(printed), 77, case["dtype"]))
        results = [INSTRUCTIONS[name](*operands, **options)]
        if not case["id"].startswith("edge"):
            results.append(in_a_buffer(INSTRUCTIONS[name], operands, options))
        for result in results:
            try:
                assert_same_bits(np.asarray(result)[printed], expected)
            except AssertionError as error:
                error.add_note(f"in case {case['id']}")
                raise
