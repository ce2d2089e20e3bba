"""`gen`, `check` and `verify` for the layer operators, with the oracle as the device."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.oracles import layer_operators as oracle
from tests.oracles.layer_operators import ALL_REDUCE, GROUPED, MATMUL, Call
from tests.oracles.numbers import DTYPES
from tests.selection import quick_cases

INPUTS = ("x1", "x2", "bias", "x1_scale", "x2_scale", "x2_offset", "residual")
ON_BOTH = ["float16", "bfloat16", "int8", "w8a16", "w4a16"]
ON_950 = [*ON_BOTH, "fp8", "hifloat8", "mxfp8", "mxfp4"]
SCHEMES = {
    MATMUL: [*ON_950, "fp8_block", "fp8_deepseek", "w4a8_mx"],
    ALL_REDUCE: [*ON_950, "fp8_block"],
    GROUPED: ON_950,
}
SHAPE = "--shape 6x256x64"


def read(table, ranks):
    stack = []
    for rank in range(ranks):
        data = np.fromfile(Path("case", table["file"].format(rank=rank)), np.uint8)
        if "layout" in table:
            data = np.stack([data & 15, data >> 4], axis=1)
        stack.append(data.ravel().view(DTYPES[table["dtype"]]).reshape(table["shape"]))
    return np.stack(stack)


def call_of(toml):
    def scaling(name):
        if name not in toml:
            return None
        if toml[name]["dtype"] == "float8_e8m0fnu":
            return "mx"
        if "group_size" not in toml:
            return "tensor" if toml[name]["shape"] == [1] else "channel"
        if toml["group_size"] == 128:
            return "group"
        return "row_block" if (name, toml["group_size"][0]) == ("x1_scale", 1) else "block"

    x1, x2, s2, bias, out = (
        toml.get(name, {}).get("dtype") for name in ("x1", "x2", "x2_scale", "bias", "output")
    )
    scalings = scaling("x1_scale"), scaling("x2_scale")
    target = None if toml["target"] == "none" else toml["target"]
    offset, transpose = "x2_offset" in toml, toml["transpose_x2"]
    return Call(toml["operator"], target, x1, x2, *scalings, s2, bias, out, offset, transpose)


def pairs_of(group_list, kind):
    if kind == "pairs":
        return group_list
    return enumerate(np.diff(group_list, prepend=0) if kind == "totals" else group_list)


def run_device(monkeypatch):
    """Writes the oracle's outputs. Gives the call that it saw, those outputs and the golden."""
    monkeypatch.setattr(oracle, "GROUP", 128)
    toml = tomllib.loads(Path("case/case.toml").read_text())
    call, ranks = call_of(toml), toml["ranks"]
    arrays = {name: read(toml[name], ranks) for name in INPUTS if name in toml}
    first = {name: x[0] for name, x in arrays.items()}
    if call.operator == ALL_REDUCE:
        output = oracle.all_reduce(call.partials(arrays), stepwise=call.target == "A2")
    elif call.operator == GROUPED:
        pairs = pairs_of(read(toml["group_list"], 1)[0], toml["group_list_type"])
        output = call.grouped(first, pairs)
    else:
        output = call.product(**first)
    for rank in range(ranks):
        output.tofile(f"case/rank{rank}/output/output.bin")
    return call, np.stack([output] * ranks), read(toml["golden"], ranks)


QUICK = [
    f"{MATMUL} --target A2 --scheme int8 --no-x1-scale --bias-dtype int32",
    f"{MATMUL} --scheme w4a16 --x2-offset --bias --output-dtype bf16 --transpose-x2",
    f"{ALL_REDUCE} --target A2 --scheme int8 --bias --residual",
    f"{GROUPED} --scheme fp8 --group-list-type 2",
]
MORE = [
    f"{MATMUL} --target A2 --scheme int8 --output-dtype int32 --bias",
    f"{GROUPED} --target A3 --scheme int8 --output-dtype int32 --bias --group-list-type sizes",
    f"{MATMUL} --target A2 --scheme int8 --int64-scale --bias",
    f"{MATMUL} --scheme int8 --scale-dtype bfloat16 --bias",
    f"{MATMUL} --scheme fp8 --int64-scale --bias",
    f"{ALL_REDUCE} --scheme w8a16 --x2-offset --residual --bias --ranks 16",
    f"{GROUPED} --target none --scheme w4a16 --x2-offset --bias --experts 9",
    *(
        f"{operator} --target {target} --scheme {scheme}"
        for operator, schemes in SCHEMES.items()
        for target, names in (("A2", ON_BOTH), ("950", schemes))
        for scheme in names
    ),
]


@pytest.mark.parametrize("inputs", ["--exact", pytest.param("", marks=pytest.mark.slow)])
@pytest.mark.parametrize("line", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in MORE)])
def test_gen_makes_a_call_that_the_chip_takes_and_a_device_passes(cli, monkeypatch, line, inputs):
    cli(f"gen case --operator {line} {SHAPE} {inputs}")
    call, output, golden = run_device(monkeypatch)
    assert call.target is None or oracle.takes(call) is not False
    assert len(np.unique(golden)) > 10
    if inputs == "--exact":
        np.testing.assert_array_equal(output, golden)
    assert cli("verify case").startswith("pass")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{GROUPED} --scheme fp8_block", "target=None"),
        (f"{ALL_REDUCE} --target A3 --scheme int8", "has no matmul_all_reduce"),
        (f"{ALL_REDUCE} --target A2 --scheme int8 --bias-dtype float32", "int32"),
        (f"{ALL_REDUCE} --scheme w8a16 --probe", "--scheme float16"),
        (f"{MATMUL} --scheme int8 --residual", "matmul_all_reduce"),
        (f"{MATMUL} --scheme int8 --x2-offset", "w8a16"),
        (f"{MATMUL} --experts 2", "--experts"),
        (f"{MATMUL} --scale-dtype bf16", "no float scales"),
        (f"{MATMUL} --scheme int8 --scale-dtype int32", "--int64-scale"),
        (f"{GROUPED} --group-list-type cumsum", "totals"),
        (f"{GROUPED} --experts 2000", "1024"),
        (f"{GROUPED} --target 950 --scheme w4a8", "does not model"),
        (f"{MATMUL} --target A2 --scheme w4a8 --exact", "bit-exact"),
    ],
)
def test_gen_keeps_what_was_asked_for_or_refuses(cli, options, message):
    assert message in " ".join(cli(f"gen case --operator {options}", exit_code=2).split())
    assert not Path("case").exists()


def write_case(settings, **tables):
    """Each table is an array, or an array and more keys."""
    text = f"version = 1\n{settings}\n"
    for name, table in tables.items():
        array, keys = table if isinstance(table, tuple) else (table, "")
        np.save(f"{name}.npy", array)
        text += f'[{name}]\nfile = "{name}.npy"\n{keys}\n'
    Path("case.toml").write_text(text)


def test_a_case_with_batch_axes_and_int4_in_int32_words(cli, rng):
    x1, codes = np.float16(rng.integers(-2, 3, (2, 3, 1, 4))), rng.integers(-8, 8, (4, 8))
    words = ((codes & 15) << 4 * np.arange(8)).sum(1, keepdims=True).astype(np.int32)
    y = np.float16(x1 @ (codes + 1) / 2)
    tables = {"x1": x1, "x2": (words, 'layout = "packed_int4"')}
    tables |= {"x2_scale": np.float16([0.5]), "x2_offset": np.float16([1])}
    settings = 'operator = "matmul"\ntarget = "none"'
    write_case(settings, **tables, output=(y, 'dtype = "half"\nshape = [2, 3, 1, 8]'))
    assert cli("verify .").startswith("pass: all 48")
    y[1, 2] += 1
    np.save("output.npy", y)
    cli("verify . --rank 0 --plot errors.svg", exit_code=1)


def test_one_file_may_hold_an_all_reduces_one_sum(cli):
    x, y = np.ones((2, 2), np.float16), np.full((2, 2), 12, np.float16)
    settings = 'operator = "matmul_all_reduce"\ntarget = "A2"\nranks = 4'
    write_case(settings, x1=x, x2=x, residual=x, output=(y, 'dtype = "half"\nshape = [2, 2]'))
    cli("verify .")
    np.save("copies.npy", np.stack([y, y, y, y - 1]))
    cli("verify . --actual copies.npy", exit_code=1)
    np.save("output.npy", y - 4)
    cli("verify . --plot errors.svg", exit_code=1)


def test_a_grouped_case_must_say_what_kind_its_list_is(cli):
    x1, x2 = np.ones((3, 1), np.float16), np.float16([[[1]], [[2]]])
    output = np.float16([[1], [2], [np.nan]]), 'dtype = "half"'
    tables = {"x1": x1, "x2": x2, "group_list": np.int64([1, 2]), "output": output}
    settings = 'operator = "grouped_matmul"\ntarget = "A2"\n'
    for line, exit_code in (("group_list_type = 0", 0), ('group_list_type = "Sizes"', 1), ("", 2)):
        write_case(settings + line, **tables)
        printed = cli("verify .", exit_code)
    assert "group_list_type is missing" in printed


DEPLOYED = [
    f"{GROUPED} --target A2 --scheme w4a8 --output-dtype bf16",
    f"{GROUPED} --target A2 --scheme w4a8 --x2-offset",
    f"{GROUPED} --target A2 --scheme w4a8_group",
    f"{GROUPED} --target A2 --scheme w4a4",
    f"{GROUPED} --target A2 --scheme w4a16 --x2-offset",
    f"{GROUPED} --target A2 --scheme w8a16",
    f"{GROUPED} --target A2 --scheme float32 --bias",
    f"{GROUPED} --target A2 --scheme int8 --output-dtype int8 --bias",
    f"{GROUPED} --target 950 --scheme w4a8_mx --bias --output-dtype f16",
    f"{GROUPED} --target 950 --scheme fp8_deepseek",
    f"{GROUPED} --target 950 --scheme fp8 --no-x1-scale",
    f"{GROUPED} --target 950 --scheme int8 --no-x1-scale --int64-scale",
    f"{MATMUL} --target A2 --scheme w4a8",
    f"{MATMUL} --target A2 --scheme w4a8_group",
    f"{MATMUL} --target none --scheme w4a8_group --int64-scale --bias",
    f"{MATMUL} --target A2 --scheme w4a4 --bias",
    f"{MATMUL} --target A2 --scheme int8_block",
    f"{MATMUL} --target 950 --scheme int8_block --bias",
    f"{MATMUL} --target 950 --scheme int8 --output-dtype int8",
    f"{MATMUL} --target none --scheme int8 --output-dtype int8 --bias",
]


@pytest.mark.parametrize("options", quick_cases(DEPLOYED, DEPLOYED[0], DEPLOYED[-2]))
def test_a_deployed_calls_golden_passes_and_a_shifted_one_fails(cli, options):
    cli(f"gen case --operator {options} --shape 12x512x256")
    cli("verify case --actual rank0/output/golden.bin")
    golden = Path("case/rank0/output/golden.bin").read_bytes()
    Path("case/rank0/output/output.bin").write_bytes(golden[32:] + golden[:32])
    cli("verify case --plot errors.svg", exit_code=1)


def test_check_has_an_exit_code_for_what_is_not_modelled(cli):
    call = "--x1 f16:2x64 --x2 float8_e4m3fn:64x8 --x2-scale f16:8"
    assert cli(f"check --operator matmul --target 950 {call}", exit_code=3).startswith("not model")
    w4a8 = "--x1 int8:4x64 --x2 int4:2x64x8 --x1-scale f32:4 --x2-scale int64:2x1x8 --bias f32:2x8"
    found = facts(cli, f"grouped_matmul --target A2 {w4a8} --group-list-type sizes")
    assert "digits" in found["steps"][0]
    assert len(found["other_kernels"]) == 1


def facts(cli, line):
    return json.loads(cli(f"check --json --operator {line}"))


def test_check_shows_weight_steps_the_residual_and_other_kernels(cli):
    weights = "--x1 bf16:4x64 --x2 int4:64x32 --x2-scale bf16:32 --x2-offset bf16:32"
    found = facts(cli, f"matmul --target A2 {weights}")
    assert found["weight_steps"] == ["x2 + x2_offset", "x2 * x2_scale", "bfloat16(x2)"]
    halves = "--x1 f16:1x8 --x2 f16:8x4 --bias f16:4 --residual f16:1x4"
    found = facts(cli, f"matmul_all_reduce --target 950 --ranks 4 {halves}")
    older = ["y + bias", "float16(y)", "y + residual", "float16(y)"]
    assert (found["steps"], found["other_kernels"]) == (["float16(y)", *older], [", ".join(older)])
    experts = "grouped_matmul --target A2 --x1 f16:4x64 --x2 int8:8x64x32 --x2-scale f16:8x32"
    experts += " --x2-offset f16:8x32"
    assert "digit kernel" in cli(f"check --operator {experts} --group-list-type pairs")
    assert "8 experts" in cli(f"check --operator {experts} --group-list int64:7", exit_code=1)


def test_check_takes_an_all_reduces_batch_and_sequence_axes_as_rows(cli):
    line = "Matmul_All_Reduce --target A2 --ranks 2 --x1 f16:2x3x8 --x2 f16:8x4 --residual"
    assert facts(cli, f"{line} f16:2x3x4")["output"] == "float16:2x3x4"
    assert "residual" in cli(f"check --operator {line} f16:3x2x4", exit_code=1)
